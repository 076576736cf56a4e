// Times each collective of 100 MiB against Gloo's, in turns in the same processes.
//
// The size is that of the larger side: a gather's result, or a scatter's input. hive.h encrypts.

#define HIVE_IMPLEMENTATION
#include "../../hive.h"

#include "gloo_wrapper.h"
#include "values.h"
#include "with_hive.h"

#define BYTES (100 * MIB)
#define MOST_RATIO 1.2

enum {
    TURNS = 9
};

typedef enum {
    BY_GLOO,
    BY_HIVE,
    BY_HIVE_IN_PLACE,
    CONTENDERS
} contender;

typedef struct {
    const char *name;
    hive_operation operation;
    bool scatter;
    wrapper_algorithm algorithm;
} collective;

static const collective collectives[] = {
    {"sum", HIVE_OPERATION_SUM, false, WRAPPER_RING},
    {"minimum", HIVE_OPERATION_MIN, false, WRAPPER_MIN},
    {"maximum", HIVE_OPERATION_MAX, false, WRAPPER_MAX},
    {"broadcast", HIVE_OPERATION_BROADCAST, false, WRAPPER_BROADCAST},
    {"gather", HIVE_OPERATION_GATHER, false, WRAPPER_GATHER},
    {"scattered sum", HIVE_OPERATION_SUM, true, WRAPPER_SCATTER}};

typedef struct {
    label seed;
    double starts[MAX_PROCESSES];
    double finishes[MAX_PROCESSES];
    double ms[COUNT_OF(collectives)][CONTENDERS];
} shared_figures;

typedef struct {
    process process;
    shared_figures *shared;
    job work;
    swarm own;
    wrapper *gloo;
} member;

static void idle(void *user, wait_set *waits) {
    swarm_idle(&(method){.state = user}, waits);
}

static void meet(member *self) {
    processes_barrier(&self->process, self->own.node ? idle : NULL, &self->own);
}

static bool has_parts(const collective *chosen) {
    return chosen->scatter || chosen->operation == HIVE_OPERATION_GATHER;
}

static void run_hive(member *self, const collective *chosen, bool in_place) {
    const job *work = &self->work;
    bool is_root = chosen->operation == HIVE_OPERATION_BROADCAST && work->rank == 0;
    hive_tensor tensor = {
        .data = work->data, .count = work->count, .out = in_place || is_root ? NULL : work->out};
    if (chosen->operation == HIVE_OPERATION_GATHER) {
        tensor.data = work->data + share_start(work, work->rank);
        tensor.count = share_start(work, 1);
    }
    hive_round_options options = {.tag = self->own.step++, .scatter = chosen->scatter};
    swarm_finish(hive_collective(self->own.averager, chosen->operation, &tensor, 1, &options));
}

// What the ranks' values make, but for a gather.
static values expected_of(const job *work, const collective *chosen) {
    values right;
    values_make(&right, 0, chosen->operation == HIVE_OPERATION_SUM ? work->size : 1, 1);
    bool is_min = chosen->operation == HIVE_OPERATION_MIN;
    for (int rank = 1; rank < work->size && (is_min || chosen->operation == HIVE_OPERATION_MAX);
         rank++) {
        values other;
        values_make(&other, rank, rank + 1, 1);
        for (int i = 0; i < VALUES_PERIOD; i++) {
            right.period[i] =
                (other.period[i] < right.period[i]) == is_min ? other.period[i] : right.period[i];
        }
    }
    return right;
}

static void check(const job *work, const collective *chosen, contender who, size_t op) {
    if (who == BY_GLOO && chosen->scatter) {
        return; // Gloo may move a rank's sum over input that it is still sending
    }
    const method named = {.family = who == BY_GLOO ? "gloo" : "hive", .variant = chosen->name};
    bool is_root = chosen->operation == HIVE_OPERATION_BROADCAST && work->rank == 0;
    const float *result = who == BY_HIVE && !is_root ? work->out : work->data;
    values right = expected_of(work, chosen);
    if (chosen->operation == HIVE_OPERATION_GATHER) {
        for (int rank = 0; rank < work->size; rank++) {
            values_make(&right, rank, rank + 1, 1);
            values_compare(&named, work->out, &right, share_start(work, rank),
                           share_start(work, rank + 1), op);
        }
    } else if (chosen->scatter) {
        values_compare(&named, result, &right, 0, share_start(work, 1),
                       op + share_start(work, work->rank));
    } else {
        values_compare(&named, result, &right, 0, work->count, op);
    }
}

// From the first member's start to the last one's finish.
static double time_op(member *self, const collective *chosen, contender who, size_t op) {
    shared_figures *shared = self->shared;
    values_fill(&self->work, op);
    meet(self);
    shared->starts[self->work.rank] = wall_ms();
    if (who == BY_GLOO) {
        wrapper_run(self->gloo);
    } else {
        run_hive(self, chosen, who == BY_HIVE_IN_PLACE);
    }
    shared->finishes[self->work.rank] = wall_ms();
    meet(self);
    check(&self->work, chosen, who, op);
    double start = shared->starts[0];
    double finish = 0;
    for (int rank = 0; rank < self->work.size; rank++) {
        start = shared->starts[rank] < start ? shared->starts[rank] : start;
        finish = shared->finishes[rank] > finish ? shared->finishes[rank] : finish;
    }
    return finish - start;
}

static void measure(member *self, const collective *chosen, double medians[CONTENDERS]) {
    samples times[CONTENDERS] = {0};
    int count = has_parts(chosen) ? BY_HIVE_IN_PLACE : CONTENDERS;
    self->gloo = wrapper_open(&self->work, chosen->algorithm);
    for (int op = 0; op < (1 + TURNS) * count; op++) {
        double ms = time_op(self, chosen, (contender)(op % count), (size_t)op);
        if (op >= count) {
            samples_add(&times[op % count], ms);
        }
    }
    for (int who = 0; who < CONTENDERS; who++) {
        medians[who] = samples_median(&times[who]);
        samples_free(&times[who]);
    }
    meet(self);
    wrapper_close(self->gloo);
}

static void open_rank(member *self) {
    hive_error error;
    hive_averager_config config = {.name = "bench",
                                   .group_size = self->work.size,
                                   .ranked = true,
                                   .rank = self->work.rank,
                                   .needs_all = true,
                                   .stall_timeout_ms = SWARM_STALL_MS};
    self->own.node = hive_open(&(hive_config){.peers = self->shared->seed.text}, &error);
    self->own.averager =
        self->own.node ? hive_averager_open(self->own.node, &config, &error) : NULL;
    if (!self->own.averager) {
        fail("%s", error.message);
    }
}

static void as_member(void) {
    member self = {.process = processes_join(sizeof(shared_figures))};
    self.shared = self.process.shared;
    self.work = (job){.rank = self.process.rank,
                      .size = self.process.size,
                      .count = BYTES / sizeof(float),
                      .data = allocate(BYTES),
                      .out = allocate(BYTES),
                      .host = "127.0.0.1",
                      .folder = self.process.folder};
    if (self.work.rank == 0) {
        open_rank(&self);
        snprintf(self.shared->seed.text, sizeof self.shared->seed.text, "%s",
                 hive_address(self.own.node));
    }
    meet(&self);
    if (self.work.rank > 0) {
        open_rank(&self);
    }
    for (int i = 0; i < COUNT_OF(collectives); i++) {
        measure(&self, &collectives[i], self.shared->ms[i]);
    }
    hive_averager_close(self.own.averager);
    hive_close(self.own.node);
    free(self.work.data);
    free(self.work.out);
}

int main(void) {
    if (processes_is_member()) {
        as_member();
        return 0;
    }
    for (int size = 2; size <= 8; size *= 2) {
        shared_figures figures = {0};
        processes_run(size, NULL, &figures, sizeof figures);
        printf("%d processes, ms   Gloo  hive.h  over Gloo's            in place  over Gloo's\n",
               size);
        for (int i = 0; i < COUNT_OF(collectives); i++) {
            const double *ms = figures.ms[i];
            printf("%-14s %7s %7s %s", collectives[i].name, figure_label(ms[BY_GLOO]).text,
                   figure_label(ms[BY_HIVE]).text,
                   verdict(ms[BY_HIVE] / ms[BY_GLOO], AT_MOST, MOST_RATIO).text);
            if (!has_parts(&collectives[i])) {
                printf(" %10s %s", figure_label(ms[BY_HIVE_IN_PLACE]).text,
                       verdict(ms[BY_HIVE_IN_PLACE] / ms[BY_GLOO], AT_MOST, MOST_RATIO).text);
            }
            putchar('\n');
        }
    }
    return 0;
}
