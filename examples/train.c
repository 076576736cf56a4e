// Trains one neural network in several processes, each on its own shard of the data.
//
// In a step, every peer learns from a few batches alone, and then all of them average their
// weights. So they hold the same bits after each step, whatever their CPUs and compilers.
//
//   cc -O2 examples/train.c -o train -pthread
//   ./train --group-size 2                                      prints its address
//   ./train --group-size 2 --shard 1 --peers 127.0.0.1:PORT

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include "learner.h"

enum {
    REPORTS = 10
};

typedef struct {
    learner_settings common;
    long wait_s;
    long steps;
    long batches;
} settings;

static settings read_settings(char **arguments) {
    settings run = {learner_defaults("train"), .wait_s = 120, .steps = 250, .batches = 8};
    const flag flags[] = {
        LEARNER_FLAGS(run.common),
        {"--wait", "seconds to wait for the others", .integer = &run.wait_s, .least = 1,
         .most = 1e6},
        {"--steps", "rounds of averaging", .integer = &run.steps, .least = 1, .most = 1e8},
        {"--batches", "a peer's batches in each step", .integer = &run.batches, .least = 1,
         .most = 1e6},
        {0}};
    flags_parse("train",
                "Trains one model with other processes. Give them all the same flags, except for\n"
                "--shard, --peers and --listen. Beyond loopback, they need the same HIVE_SECRET.",
                flags, arguments);
    return run;
}

static void learn_alone(learner *self, const settings *run, long step) {
    double rate = run->common.rate * (double)(run->steps - step + 1) / (double)run->steps;
    for (long batch = 0; batch < run->batches; batch++) {
        learner_backward(self, (size_t)run->common.batch_size);
        model_update(&self->net, (float)rate, (size_t)run->common.batch_size);
    }
}

static bool average_weights(const learner *self, hive_averager *averager, long step) {
    hive_tensor weights = learner_weights(self);
    hive_round_options options = {.tag = (uint64_t)step};
    hive_op *op = hive_average(averager, &weights, 1, 1.0, &options);
    hive_status status = hive_wait(op);
    if (status != HIVE_OK) {
        complain("step %ld: %s%s", step, hive_op_message(op),
                 status == HIVE_E_NOT_FINITE ? "; try a lower --rate" : "");
    }
    hive_op_free(op);
    return status == HIVE_OK;
}

static bool train(learner *self, const settings *run, hive_averager *averager) {
    learner_report(self, "step", 0, run->steps);
    for (long step = 1; step <= run->steps; step++) {
        learn_alone(self, run, step);
        if (!average_weights(self, averager, step)) {
            return false;
        }
        if (step * REPORTS / run->steps > (step - 1) * REPORTS / run->steps) {
            learner_report(self, "step", step, run->steps);
        }
    }
    learner_print_hash(self);
    return true;
}

static bool join_and_train(learner *self, const settings *run) {
    // A round without everyone would leave the peers with different models.
    hive_averager_config group = {.name = run->common.name,
                                  .group_size = (int)run->common.group_size,
                                  .min_group_size = (int)run->common.group_size,
                                  .match_timeout_ms = (int)run->wait_s * 1000};
    hive_error error;
    hive_averager *averager = hive_averager_open(self->node, &group, &error);
    bool trained = averager ? train(self, run, averager) : complain("%s", error.message);
    hive_averager_close(averager);
    return trained;
}

int main(int argc, char **argv) {
    static learner self;
    settings run = read_settings(argv + (argc > 0));
    bool trained = learner_open(&self, &run.common) && join_and_train(&self, &run);
    learner_close(&self);
    return trained ? EXIT_SUCCESS : EXIT_FAILURE;
}
