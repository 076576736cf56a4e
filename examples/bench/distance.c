// Averaging over long links, on the simulator: how much of the links a large round uses, and how
// many round trips a small one takes. Time is virtual, so the CPU plays no part.

#define HIVE_IMPLEMENTATION
#include "../../hive.h"

#include "../../fuzz/sim.h"
#include "values.h"

#define ROUND_TRIP_MS 100
#define BYTES_PER_SECOND (1e9 / 8)
#define LARGE_BYTES (256 * MIB)
#define SMALL_BYTES (4 * KIB)

enum {
    MAX_MEMBERS = 4,
    SMALL_ROUNDS = 9
};

typedef struct {
    sim_world *world;
    int size;
    size_t rounds;
    hive_node *nodes[MAX_MEMBERS];
    hive_averager *averagers[MAX_MEMBERS];
    job jobs[MAX_MEMBERS];
} group;

static void group_open(group *self, int size, size_t socket_buffer, size_t bytes) {
    *self = (group){.world = sim_world_open(1), .size = size};
    self->world->defaults = (sim_traits){.delay = ROUND_TRIP_MS / 2 * HIVEI_MILLISECOND,
                                         .up_bytes_per_second = BYTES_PER_SECOND,
                                         .down_bytes_per_second = BYTES_PER_SECOND,
                                         .socket_buffer = socket_buffer};
    for (int rank = 0; rank < size; rank++) {
        hive_config config = {.listen = "0.0.0.0:4000",
                              .peers = rank ? hive_address(self->nodes[0]) : NULL,
                              .secret = "bench"};
        hive_averager_config meeting = {
            .name = "bench", .group_size = size, .min_group_size = size};
        hive_error error;
        hive_node *node = sim_open(sim_host_add(self->world), &config, &error);
        self->nodes[rank] = node;
        self->averagers[rank] = node ? hive_averager_open(node, &meeting, &error) : NULL;
        if (!self->averagers[rank]) {
            fail("%s", error.message);
        }
        self->jobs[rank] =
            (job){.rank = rank, .size = size, .data = allocate(bytes), .out = allocate(bytes)};
    }
}

static void group_close(group *self) {
    for (int rank = 0; rank < self->size; rank++) {
        hive_averager_close(self->averagers[rank]);
        hive_close(self->nodes[rank]);
        free(self->jobs[rank].data);
        free(self->jobs[rank].out);
    }
    sim_world_close(self->world);
}

// From the common start to the last finish.
static double group_round_ms(group *self, size_t bytes) {
    static const library means = {.result = RESULT_MEAN};
    static const method used = {.family = "encrypted", .variant = "simulated", .calls = &means};
    hive_op *ops[MAX_MEMBERS] = {0};
    size_t round = self->rounds++;
    int64_t start = sim_now(self->world);
    for (int rank = 0; rank < self->size; rank++) {
        job *work = &self->jobs[rank];
        work->count = bytes / sizeof(float);
        values_fill(work, round);
        hive_tensor tensor = {.data = work->data, .count = work->count, .out = work->out};
        hive_round_options options = {.tag = round};
        ops[rank] = hive_average(self->averagers[rank], &tensor, 1, 1.0, &options);
    }
    for (int rank = 0; rank < self->size; rank++) {
        if (hive_wait(ops[rank]) != HIVE_OK) {
            fail("%s", hive_op_message(ops[rank]));
        }
        hive_op_free(ops[rank]);
        values_check(&used, &self->jobs[rank], round);
    }
    return (double)(sim_now(self->world) - start) / HIVEI_MILLISECOND;
}

static void measure_large(int size, size_t socket_buffer) {
    group members;
    group_open(&members, size, socket_buffer, LARGE_BYTES);
    group_round_ms(&members, SMALL_BYTES);
    double first_ms = group_round_ms(&members, LARGE_BYTES);
    double second_ms = group_round_ms(&members, LARGE_BYTES);
    group_close(&members);
    // A member sends the others' shares once, and its own share to each of them.
    double least_ms = 2.0 * LARGE_BYTES * (size - 1) / size / BYTES_PER_SECOND * 1e3;
    printf("  %7d %14s %10.0f %10.0f   %s\n", size, size_label(socket_buffer).text, first_ms,
           second_ms, verdict(least_ms / second_ms, AT_LEAST, 0.8).text);
    fflush(stdout);
}

static void measure_small(int size) {
    group members;
    group_open(&members, size, 4 * MIB, SMALL_BYTES);
    group_round_ms(&members, SMALL_BYTES);
    samples times = {0};
    for (int i = 0; i < SMALL_ROUNDS; i++) {
        samples_add(&times, group_round_ms(&members, SMALL_BYTES));
    }
    double ms = samples_median(&times);
    samples_free(&times);
    group_close(&members);
    // Each message takes half a round trip. What is over is the time that the bytes take to leave.
    double round_trips = (int)(2 * ms / ROUND_TRIP_MS + 0.5) / 2.0;
    printf("  %7d %10.1f   %s\n", size, ms, verdict(round_trips, AT_MOST, 3).text);
}

int main(void) {
    printf("Simulated links: %d ms round trip, %.0f Gbit/s each way; encrypted\n", ROUND_TRIP_MS,
           BYTES_PER_SECOND * 8 / 1e9);
    printf("\n%s, a steady group\n  members         ms   round trips\n",
           size_label(SMALL_BYTES).text);
    for (int size = 2; size <= MAX_MEMBERS; size *= 2) {
        measure_small(size);
    }
    printf("\n%s\n  members  socket buffer  first, ms   next, ms   part of the links' rate\n",
           size_label(LARGE_BYTES).text);
    for (int size = 2; size <= MAX_MEMBERS; size *= 2) {
        measure_large(size, 4 * MIB);
        measure_large(size, 32 * MIB);
    }
    return 0;
}
