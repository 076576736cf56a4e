// Times the methods for one number of processes and one size, in each of those processes.
//
// They take turns in the same processes, on the same buffers. An op lasts from the first member's
// start to the last one's finish. Filling and checking happen beyond a barrier on either side.

#ifndef COMPARISON_H
#define COMPARISON_H

#include "all_methods.h"
#include "system_calls.h"
#include "values.h"

#include <linux/sched.h>

typedef struct {
    int processes;
    size_t bytes;
    int turns;
    int warm_ups;
    bool count_calls;
    double mbps[MAX_PROCESSES]; // set only in the namespaces of links.sh
    bool selected[METHOD_COUNT];

    // Medians for one op. They are 0 for a method that didn't run, or dropped out.
    double ms[METHOD_COUNT];
    double calls[METHOD_COUNT]; // of all members together
} comparison;

typedef struct {
    comparison plan;
    label addresses[MAX_PROCESSES];
    struct {
        _Alignas(64) double start;
        double finish;
        double calls;
    } last_op[MAX_PROCESSES];
} comparison_shared;

typedef struct {
    process process;
    comparison_shared *shared;
    job work;
    size_t ops;
    int counter;                 // of system calls, or -1
    bool running[METHOD_COUNT];  // selected, and not dropped out
    samples ms[METHOD_COUNT];    // every member holds the same ones
    samples calls[METHOD_COUNT]; // likewise
} comparison_member;

static void comparison_flush(void *user, wait_set *waits) {
    method *used = user;
    if (used->calls->flush) {
        used->calls->flush(used, waits);
    }
}

static void comparison_idle_all(void *user, wait_set *waits) {
    (void)user;
    for (int entry = 0; entry < METHOD_COUNT; entry++) {
        method *used = &all_methods[entry];
        if (used->state && used->calls->idle) {
            used->calls->idle(used, waits);
        }
    }
}

static void comparison_record(comparison_member *self, int entry) {
    double start = self->shared->last_op[0].start;
    double finish = 0;
    double calls = 0;
    for (int rank = 0; rank < self->process.size; rank++) {
        start =
            self->shared->last_op[rank].start < start ? self->shared->last_op[rank].start : start;
        finish = self->shared->last_op[rank].finish > finish ? self->shared->last_op[rank].finish
                                                             : finish;
        calls += self->shared->last_op[rank].calls;
    }
    samples_add(&self->ms[entry], finish - start);
    samples_add(&self->calls[entry], calls);
}

static void comparison_op(comparison_member *self, int entry, bool timed) {
    method *used = &all_methods[entry];
    size_t op = self->ops++;
    processes_note(&self->process, method_name(entry));
    values_fill(&self->work, op);
    processes_barrier(&self->process, comparison_idle_all, NULL);

    double calls = self->counter < 0 ? 0 : system_calls_read(self->counter);
    self->shared->last_op[self->process.rank].start = wall_ms();
    used->calls->run(used, &self->work);
    self->shared->last_op[self->process.rank].finish = wall_ms();
    self->shared->last_op[self->process.rank].calls =
        self->counter < 0 ? 0 : system_calls_read(self->counter) - calls - 1;

    processes_barrier(&self->process, comparison_flush, used);
    values_check(used, &self->work, op);
    if (timed) {
        comparison_record(self, entry);
    }
}

// Small ops come in a batch, after one that warms the caches, as in a steady run.
static void comparison_turn(comparison_member *self, int entry) {
    size_t bytes = self->shared->plan.bytes;
    int batch = 1;
    if (bytes <= 16 * MIB) {
        batch = bytes <= 64 * KIB ? 30 : 4;
        comparison_op(self, entry, false);
    }
    for (int i = 0; i < batch; i++) {
        comparison_op(self, entry, true);
    }
}

// Of another library's algorithms, those that are `margin` times slower than its best drop out.
static void comparison_drop_slow_variants(comparison_member *self, double margin) {
    for (int slow = 0; slow < METHOD_COUNT; slow++) {
        for (int other = 0; other < METHOD_COUNT && all_methods[slow].calls->best_only; other++) {
            if (self->running[other] && all_methods[other].calls == all_methods[slow].calls &&
                samples_median(&self->ms[slow]) > margin * samples_median(&self->ms[other])) {
                self->running[slow] = false;
            }
        }
    }
}

static void comparison_enter_namespace(job *work) {
    char path[64];
    snprintf(path, sizeof path, "/run/netns/hive-bench-%d", work->rank + 1);
    int file = open(path, O_RDONLY);
    require(file >= 0 && syscall(SYS_setns, file, CLONE_NEWNET) == 0, path);
    close(file);
    snprintf(work->host, sizeof work->host, "10.77.0.%d", (uint8_t)(work->rank + 1));
}

static void comparison_prepare(comparison_member *self) {
    const comparison *plan = &self->shared->plan;
    self->work = (job){.rank = self->process.rank,
                       .size = self->process.size,
                       .count = plan->bytes / sizeof(float),
                       .data = allocate(plan->bytes),
                       .out = allocate(plan->bytes),
                       .host = "127.0.0.1",
                       .mbps = plan->mbps[self->process.rank],
                       .folder = self->process.folder};
    if (self->work.mbps > 0) {
        comparison_enter_namespace(&self->work);
    }
    self->counter = plan->count_calls ? system_calls_open() : -1;
    require(self->counter >= 0 || !plan->count_calls, "perf_event_open");
    memcpy(self->running, plan->selected, sizeof self->running);
    for (int entry = 0; entry < METHOD_COUNT; entry++) {
        method *used = &all_methods[entry];
        if (!plan->selected[entry]) {
            continue;
        }
        if (used->calls->listen) {
            used->calls->listen(used, &self->work, &self->shared->addresses[self->process.rank]);
        }
        processes_barrier(&self->process, comparison_idle_all, NULL);
        used->calls->connect(used, &self->work, self->shared->addresses);
        processes_barrier(&self->process, comparison_idle_all, NULL);
        for (int i = 0; i < plan->warm_ups; i++) {
            comparison_op(self, entry, false);
        }
    }
}

static void comparison_finish(comparison_member *self) {
    comparison *result = &self->shared->plan;
    for (int entry = 0; entry < METHOD_COUNT; entry++) {
        if (self->process.rank == 0 && self->running[entry]) {
            result->ms[entry] = samples_median(&self->ms[entry]);
            result->calls[entry] = samples_median(&self->calls[entry]);
        }
        samples_free(&self->ms[entry]);
        samples_free(&self->calls[entry]);
        if (result->selected[entry]) {
            processes_barrier(&self->process, NULL, NULL);
            all_methods[entry].calls->close(&all_methods[entry]);
        }
    }
    free(self->work.data);
    free(self->work.out);
}

static void comparison_as_member(void) {
    comparison_member self = {.process = processes_join(sizeof(comparison_shared))};
    self.shared = self.process.shared;
    comparison_prepare(&self);
    for (int turn = 0; turn < self.shared->plan.turns; turn++) {
        // Every other turn runs backwards, so that nobody always follows the same method.
        for (int i = 0; i < METHOD_COUNT; i++) {
            int entry = turn % 2 ? METHOD_COUNT - 1 - i : i;
            if (self.running[entry]) {
                comparison_turn(&self, entry);
            }
        }
        comparison_drop_slow_variants(&self, turn < 2 ? 1.5 : 1.15);
    }
    comparison_finish(&self);
}

// Fills in the medians.
static void comparison_run(comparison *plan) {
    const char *launcher = NULL;
    for (int entry = 0; entry < METHOD_COUNT; entry++) {
        if (plan->selected[entry] && all_methods[entry].calls->launcher) {
            launcher = all_methods[entry].calls->launcher;
        }
    }
    comparison_shared shared = {.plan = *plan};
    processes_run(plan->processes, launcher, &shared, sizeof shared);
    *plan = shared.plan;
}

// Of the methods with this name or family that did not drop out, the fastest; or -1.
static int comparison_best(const comparison *run, const char *name) {
    int best = -1;
    for (int entry = 0; entry < METHOD_COUNT; entry++) {
        if (run->ms[entry] > 0 && method_matches(entry, name) &&
            (best < 0 || run->ms[entry] < run->ms[best])) {
            best = entry;
        }
    }
    return best;
}

// Its time, or 0.
static double comparison_ms(const comparison *run, const char *name) {
    int best = comparison_best(run, name);
    return best < 0 ? 0 : run->ms[best];
}

#endif
