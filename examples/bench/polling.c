// What a node costs its caller's loop: the CPU time of each call during an encrypted round of
// 1 GiB in place between two processes, and the CPU that the steady group then uses when idle.

#define HIVE_IMPLEMENTATION
#include "../../hive.h"

#include "values.h"
#include "with_hive.h"

#define ROUND_BYTES (1024 * MIB)

enum {
    MEMBERS = 2,
    ROUNDS = 2, // the first also meets the group, and touches the library's memory
    IDLE_MS = 5000
};

typedef struct {
    double polls;
    double usual_poll_ms; // the 99th percentile
    double worst_poll_ms;
    double worst_start_ms;
    double worst_free_ms;
    double idle_percent;
} costs;

typedef struct {
    hive_backend backend;
    label addresses[MEMBERS];
    costs members[MEMBERS];
} shared_state;

static void keep_worst(double *worst, double value) {
    *worst = value > *worst ? value : *worst;
}

static void idle(void *user, wait_set *waits) {
    method *used = user;
    if (used->state) {
        swarm_idle(used, waits);
    }
}

static void sleep_on(const hive_node *node, int most_ms) {
    int wait_ms = hive_timeout_ms(node);
    struct pollfd descriptor = {.fd = hive_fd(node), .events = POLLIN};
    poll(&descriptor, 1, wait_ms < most_ms ? wait_ms : most_ms);
}

static void time_round(method *used, const job *work, samples *polls, costs *own) {
    hive_node *node = ((swarm *)used->state)->node;
    double start = cpu_ms();
    hive_op *op = swarm_start(used, work);
    keep_worst(&own->worst_start_ms, cpu_ms() - start);
    while (hive_op_status(op) == HIVE_PENDING) {
        sleep_on(node, INT_MAX);
        start = cpu_ms();
        hive_poll(node, 0);
        samples_add(polls, cpu_ms() - start);
    }
    start = cpu_ms();
    swarm_finish(op);
    keep_worst(&own->worst_free_ms, cpu_ms() - start);
}

static double idle_percent(hive_node *node) {
    double end = wall_ms() + IDLE_MS;
    double start = clock_ms(CLOCK_PROCESS_CPUTIME_ID);
    for (int left = IDLE_MS; left > 0; left = (int)(end - wall_ms())) {
        sleep_on(node, left);
        hive_poll(node, 0);
    }
    return 100 * (clock_ms(CLOCK_PROCESS_CPUTIME_ID) - start) / IDLE_MS;
}

static void run_member(void) {
    process self = processes_join(sizeof(shared_state));
    shared_state *shared = self.shared;
    costs *own = &shared->members[self.rank];
    job work = {.rank = self.rank,
                .size = MEMBERS,
                .count = ROUND_BYTES / sizeof(float),
                .data = allocate(ROUND_BYTES),
                .host = "127.0.0.1",
                .folder = self.folder};
    method used = {.family = "encrypted",
                   .variant = hive_backend_name(shared->backend),
                   .calls = &swarm_library,
                   .algorithm = (int)shared->backend,
                   .in_place = true};
    swarm_listen(&used, &work, &shared->addresses[self.rank]);
    processes_barrier(&self, idle, &used);
    swarm_connect(&used, &work, shared->addresses);
    processes_barrier(&self, idle, &used);

    samples polls = {0};
    for (size_t round = 0; round < ROUNDS; round++) {
        values_fill(&work, round);
        processes_barrier(&self, idle, &used);
        time_round(&used, &work, &polls, own);
        processes_barrier(&self, idle, &used);
        values_check(&used, &work, round);
    }
    own->polls = (double)polls.count;
    own->usual_poll_ms = samples_quantile(&polls, 0.99);
    own->worst_poll_ms = samples_quantile(&polls, 1);
    own->idle_percent = idle_percent(((swarm *)used.state)->node);

    processes_barrier(&self, idle, &used);
    swarm_close(&used);
    samples_free(&polls);
    free(work.data);
}

static void measure(hive_backend backend) {
    shared_state shared = {.backend = backend};
    processes_run(MEMBERS, NULL, &shared, sizeof shared);
    costs worst = {0};
    for (int rank = 0; rank < MEMBERS; rank++) {
        const costs *member = &shared.members[rank];
        keep_worst(&worst.polls, member->polls);
        keep_worst(&worst.usual_poll_ms, member->usual_poll_ms);
        keep_worst(&worst.worst_poll_ms, member->worst_poll_ms);
        keep_worst(&worst.worst_start_ms, member->worst_start_ms);
        keep_worst(&worst.worst_free_ms, member->worst_free_ms);
        keep_worst(&worst.idle_percent, member->idle_percent);
    }
    printf("\n%s, %.0f polls\n", hive_backend_name(backend), worst.polls);
    printf("  hive_poll, 99th percentile  %s\n", verdict(worst.usual_poll_ms, AT_MOST, 2).text);
    printf("  hive_poll, worst            %s\n", verdict(worst.worst_poll_ms, AT_MOST, 10).text);
    printf("  hive_average, worst         %6s\n", figure_label(worst.worst_start_ms).text);
    printf("  hive_op_free, worst         %6s\n", figure_label(worst.worst_free_ms).text);
    printf("  idle, percent of a core     %s\n", verdict(worst.idle_percent, AT_MOST, 0.1).text);
}

int main(void) {
    if (processes_is_member()) {
        run_member();
        return 0;
    }
    printf("CPU ms a call in %d encrypted rounds of %s in place; the worse of %d members\n", ROUNDS,
           size_label(ROUND_BYTES).text, MEMBERS);
    measure(HIVE_BACKEND_EPOLL);
    if (swarm_has_backend(HIVE_BACKEND_IO_URING)) {
        measure(HIVE_BACKEND_IO_URING);
    }
    return 0;
}
