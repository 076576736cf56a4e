// What a trainer's step costs beside the user's own computing: its CPU time as peers are added, its
// time against one hive_average, and its memory. Each peer is a process on loopback.

#define HIVE_IMPLEMENTATION
#include "../../hive.h"

#include "processes.h"

#include <stddef.h>

enum {
    LARGE_PARAMETERS = 124000000,
    TENSOR_ELEMENTS = 1000000, // at most
    MAX_TENSORS = LARGE_PARAMETERS / TENSOR_ELEMENTS,
    WARM_UP_STEPS = 5,
    TURNS = 5
};

typedef struct {
    double start_ms;
    double finish_ms;
    double cpu_ms;
    size_t peak_bytes;
} figures;

// What the peers are to do, and what they have measured.
typedef struct {
    size_t parameters;
    hive_mode mode;
    bool overlap;
    int steps;     // whose CPU time is taken
    bool compares; // steps then take turns with hive_average

    label address;
    figures peers[MAX_PROCESSES];
    double step_ms;
    double average_ms;
} trial;

typedef struct {
    process process;
    trial *shared;
    figures *own;
    size_t live_bytes;
    hive_node *node;
    hive_trainer *trainer;
    hive_averager *averager;
    hive_advice advice;
    hive_tensor parameters[MAX_TENSORS];
    hive_tensor gradients[MAX_TENSORS];
    size_t tensor_count;
} peer;

// -- A peer --

static void *counted_allocate(size_t size, void *user) {
    peer *self = user;
    max_align_t *header = malloc(sizeof *header + size);
    require(header != NULL, "malloc");
    memcpy(header, &size, sizeof size);
    self->live_bytes += size;
    if (self->live_bytes > self->own->peak_bytes) {
        self->own->peak_bytes = self->live_bytes;
    }
    return header + 1;
}

static void counted_release(void *block, void *user) {
    max_align_t *header = (max_align_t *)block - 1;
    size_t size = 0;
    memcpy(&size, header, sizeof size);
    ((peer *)user)->live_bytes -= size;
    free(header);
}

static void poll_node(void *user, wait_set *waits) {
    hive_node *node = user;
    hive_poll(node, 0);
    wait_set_add(waits, hive_fd(node), hive_timeout_ms(node));
}

static void meet(const peer *self) {
    processes_barrier(&self->process, poll_node, self->node);
}

static void open_node(peer *self) {
    hive_config config = {.secret = self->process.folder,
                          .peers = self->process.rank > 0 ? self->shared->address.text : NULL,
                          .allocator = {counted_allocate, counted_release, self}};
    hive_error error;
    self->node = hive_open(&config, &error);
    if (!self->node) {
        fail("%s", error.message);
    }
}

static void make_model(peer *self) {
    for (size_t left = self->shared->parameters; left > 0; self->tensor_count++) {
        size_t count = left < TENSOR_ELEMENTS ? left : TENSOR_ELEMENTS;
        float *parameters = allocate(count * sizeof(float));
        self->parameters[self->tensor_count] = (hive_tensor){.data = parameters, .count = count};
        self->gradients[self->tensor_count] =
            (hive_tensor){.data = allocate(count * sizeof(float)), .count = count};
        for (size_t i = 0; i < count; i++) {
            parameters[i] = (float)(i % 1000) / 1000;
        }
        left -= count;
    }
}

static void open_handles(peer *self) {
    int size = self->process.size;
    hive_trainer_config config = {.run = "steps",
                                  .parameters = {self->parameters, self->tensor_count},
                                  .gradients = {self->gradients, self->tensor_count},
                                  .mode = self->shared->mode,
                                  .overlap = self->shared->overlap,
                                  .min_peers = size};
    hive_averager_config group = {.name = "average", .group_size = size, .min_group_size = size};
    hive_error error;
    self->trainer = hive_trainer_open(self->node, &config, &error);
    self->averager = self->trainer ? hive_averager_open(self->node, &group, &error) : NULL;
    if (!self->averager) {
        fail("%s", error.message);
    }
}

// Only the first and the last element of each tensor, so that this takes no time. They differ
// between the peers, and their mean is 1.
static void set_gradients(const peer *self) {
    float value = (2.0F * (float)self->process.rank + 1) / (float)self->process.size;
    for (size_t i = 0; i < self->tensor_count; i++) {
        float *gradient = self->gradients[i].data;
        gradient[0] = value;
        gradient[self->gradients[i].count - 1] = value;
    }
}

static void check_gradients(const peer *self) {
    for (size_t i = 0; i < self->tensor_count; i++) {
        const float *gradient = self->gradients[i].data;
        float product = gradient[0] * gradient[self->gradients[i].count - 1];
        if (!(product > 0.999F && product < 1.001F)) {
            fail("tensor %zu does not hold the mean", i);
        }
    }
}

// A peer's gradients would otherwise be the same as the others', which a reducer need not sum.
static void fill_gradients(const peer *self) {
    for (size_t i = 0; i < self->tensor_count; i++) {
        float *gradient = self->gradients[i].data;
        for (size_t at = 0; at < self->gradients[i].count; at += 64) {
            gradient[at] = (float)(self->process.rank % 2 + 1);
        }
    }
    set_gradients(self);
}

static void call_trainer(peer *self, size_t sample_count) {
    hive_error error;
    if (hive_trainer_next(self->trainer, sample_count, &self->advice, &error) != HIVE_OK) {
        fail("%s", error.message);
    }
}

// The gradients are filled.
static void take_step(peer *self) {
    bool is_local = self->shared->mode != HIVE_MODE_GRADIENTS;
    uint64_t before = self->advice.step;
    do {
        call_trainer(self, is_local && self->advice.action == HIVE_APPLY ? 0 : 1);
    } while (is_local ? self->advice.step == before : self->advice.action != HIVE_APPLY);
    if (!is_local) {
        check_gradients(self);
    }
}

static void take_average(peer *self) {
    hive_op *op = hive_average(self->averager, self->gradients, self->tensor_count, 1, NULL);
    if (hive_wait(op) != HIVE_OK) {
        fail("%s", hive_op_message(op));
    }
    hive_op_free(op);
    check_gradients(self);
}

// From the first peer's start to the last one's finish.
static double time_ms(peer *self, void (*action)(peer *)) {
    fill_gradients(self);
    meet(self);
    self->own->start_ms = wall_ms();
    action(self);
    self->own->finish_ms = wall_ms();
    meet(self);
    figures span = *self->own;
    for (int rank = 0; rank < self->process.size; rank++) {
        const figures *other = &self->shared->peers[rank];
        span.start_ms = other->start_ms < span.start_ms ? other->start_ms : span.start_ms;
        span.finish_ms = other->finish_ms > span.finish_ms ? other->finish_ms : span.finish_ms;
    }
    return span.finish_ms - span.start_ms;
}

static void compare_with_average(peer *self) {
    samples steps = {0};
    samples averages = {0};
    time_ms(self, take_average);
    for (int turn = 0; turn < 2 * TURNS; turn++) {
        samples_add(&steps, time_ms(self, take_step));
        samples_add(&averages, time_ms(self, take_average));
    }
    if (self->process.rank == 0) {
        self->shared->step_ms = samples_median(&steps);
        self->shared->average_ms = samples_median(&averages);
    }
    samples_free(&steps);
    samples_free(&averages);
}

// Returns the CPU time that the trainer took for each.
static double take_steps(peer *self, int count) {
    double total_ms = 0;
    for (int step = 0; step < count; step++) {
        fill_gradients(self);
        double start_ms = cpu_ms();
        take_step(self);
        total_ms += cpu_ms() - start_ms;
    }
    return total_ms / count;
}

static void run_peer(void) {
    static peer self;
    self.process = processes_join(sizeof(trial));
    self.shared = self.process.shared;
    self.own = &self.shared->peers[self.process.rank];
    make_model(&self);
    if (self.process.rank == 0) {
        open_node(&self);
        snprintf(self.shared->address.text, sizeof(label), "%s", hive_address(self.node));
    }
    processes_barrier(&self.process, NULL, NULL);
    if (self.process.rank > 0) {
        open_node(&self);
    }
    open_handles(&self);
    call_trainer(&self, 0);
    take_steps(&self, WARM_UP_STEPS);
    self.own->cpu_ms = take_steps(&self, self.shared->steps);
    if (self.shared->compares) {
        compare_with_average(&self);
    }
    meet(&self);
    hive_averager_close(self.averager);
    hive_trainer_close(self.trainer);
    hive_close(self.node);
}

// -- The tables --

static trial run_trial(int peers, trial plan) {
    processes_run(peers, NULL, &plan, sizeof plan);
    return plan;
}

static double step_cpu_ms(int peers, size_t bytes, int steps) {
    trial run = run_trial(peers, (trial){.parameters = bytes / sizeof(float), .steps = steps});
    double total_ms = 0;
    for (int rank = 0; rank < peers; rank++) {
        total_ms += run.peers[rank].cpu_ms;
    }
    return total_ms;
}

static void print_many_peers(size_t bytes, int steps_of_64) {
    samples few = {0};
    samples many = {0};
    for (int turn = 0; turn < TURNS; turn++) {
        samples_add(&few, step_cpu_ms(8, bytes, 8 * steps_of_64));
        samples_add(&many, step_cpu_ms(64, bytes, steps_of_64));
    }
    double few_ms = samples_median(&few);
    double many_ms = samples_median(&many);
    printf("  %-22s %10s %10s   %s\n", size_label(bytes).text, figure_label(few_ms).text,
           figure_label(many_ms).text, verdict(many_ms / few_ms, AT_MOST, 12).text);
    samples_free(&few);
    samples_free(&many);
}

static void print_large_step(int peers) {
    trial run =
        run_trial(peers, (trial){.parameters = LARGE_PARAMETERS, .steps = 1, .compares = true});
    printf("  %d %-20s %10.0f %10.0f   %s\n", peers, "peers", run.average_ms, run.step_ms,
           verdict(run.step_ms / run.average_ms, AT_MOST, 1.2).text);
}

// A round's buffers add a few MiB, so the copies are judged to one decimal.
static void print_copies(const char *name, hive_mode mode, bool overlap, double most) {
    trial plan = {.parameters = LARGE_PARAMETERS, .mode = mode, .overlap = overlap, .steps = 1};
    double peak_bytes = (double)run_trial(2, plan).peers[0].peak_bytes;
    double copies = peak_bytes / (LARGE_PARAMETERS * sizeof(float));
    printf("  %-22s %10.0f %10.3f   %s\n", name, peak_bytes / 1e6, copies,
           verdict((int)(10 * copies + 0.5) / 10.0, AT_MOST, most).text);
}

int main(int argc, char **argv) {
    if (processes_is_member()) {
        run_peer();
        return 0;
    }
    const char *tables = argc > 1 ? argv[1] : "peers,time,memory";
    if (strstr(tables, "peers")) {
        printf("%-24s %10s %10s   64 over 8\n", "CPU of a step, ms", "8 peers", "64 peers");
        print_many_peers(64 * KIB, 200);
        print_many_peers(4 * MIB, 10);
    }
    if (strstr(tables, "time")) {
        printf("%-24s %10s %10s   step over average\n", "124M parameters, ms", "average", "step");
        print_large_step(2);
        print_large_step(4);
    }
    if (strstr(tables, "memory")) {
        printf("%-24s %10s %10s\n", "A peer's peak memory", "MB", "copies");
        print_copies("Gradients", HIVE_MODE_GRADIENTS, false, 2);
        print_copies("DiLoCo with overlap", HIVE_MODE_DILOCO, true, 5);
    }
    return 0;
}
