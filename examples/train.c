// Trains one neural network in processes that come and go, each on its own shard of the data.
//
// train() below is an ordinary training loop, in which a hive_trainer says what to do next.
//
//   cc -O2 examples/train.c -o train -pthread
//   ./train --group-size 2                                      prints its address
//   ./train --group-size 2 --shard 1 --peers 127.0.0.1:PORT

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include "common/peer.h"

#define MAX_LOSS 1e6 // past which, in nats, a run has diverged

typedef struct {
    peer_settings common;
    long mode;
    long codec;
    bool overlap;
    bool error_feedback;
    long rank;
    long steps;
    long target;
    long batches;
    double momentum;
    long min_peers;
    long wait_s;
    long reports;
} settings;

typedef struct {
    settings chosen;
    peer self;
    hive_trainer *trainer;
    hive_advice advice;
    uint64_t samples; // that this peer has computed
} training;

static settings read_settings(char **arguments) {
    settings chosen = {peer_defaults("train"), .steps = 500,  .batches = 8,
                       .momentum = 0.9,        .wait_s = 120, .reports = 10};
    const flag flags[] = {
        PEER_FLAGS(chosen.common),
        {"--mode", "what a step averages", .integer = &chosen.mode,
         .choices = "gradients|local|diloco"},
        PEER_AGGREGATOR_FLAGS(chosen.common, "mean|median|trimmed-mean"),
        {"--overlap", "exchange during the next batches", .on = &chosen.overlap},
        {"--codec", "for what is sent", .integer = &chosen.codec,
         .choices = "none|bf16|16bit|8bit|4bit"},
        {"--error-feedback", "make up for what the codec lost", .on = &chosen.error_feedback},
        {"--rank", "gradients: PowerSGD's; 0 sends them whole", .integer = &chosen.rank,
         .most = 128},
        {"--steps", "of the whole run", .integer = &chosen.steps, .least = 1, .most = 1e8},
        {"--target", "gradients: examples in a step; 0 is a batch from each peer",
         .integer = &chosen.target, .most = 1e9},
        {"--batches", "local and diloco: a peer's batches in a step", .integer = &chosen.batches,
         .least = 1, .most = 1e6},
        {"--momentum", "of the optimizer", .real = &chosen.momentum, .most = 0.999},
        {"--min-peers", "steps wait for this many; 0 is --group-size", .integer = &chosen.min_peers,
         .most = HIVE_MAX_GROUP_SIZE},
        {"--wait", "seconds to wait for them, and to join", .integer = &chosen.wait_s, .least = 1,
         .most = 1e6},
        {"--reports", "evaluations in the run", .integer = &chosen.reports, .least = 1,
         .most = 1000},
        PEER_CURVE_FLAGS(chosen.common),
        {0}};
    flags_parse("train",
                "Trains one model with other processes. Give them all the same flags, except for\n"
                "--shard, --peers and --listen. Beyond loopback, they need the same HIVE_SECRET.",
                flags, arguments);
    return chosen;
}

static hive_status save(void *trainer, const char *path, hive_error *error) {
    return hive_trainer_save(trainer, path, error);
}

// PowerSGD needs each layer as a matrix, so then there are two tensors. Returns how many.
static size_t describe(const training *run, float *values, int64_t shapes[2][2],
                       hive_tensor tensors[2]) {
    const model *net = &run->self.net;
    tensors[0] = peer_weights(&run->self);
    tensors[0].data = values;
    if (run->chosen.rank == 0) {
        return 1;
    }
    const size_t sizes[] = {net->inputs, net->hidden, net->classes};
    for (size_t i = 0; i < 2; i++) {
        shapes[i][0] = (int64_t)sizes[i] + 1;
        shapes[i][1] = (int64_t)sizes[i + 1];
        tensors[i] = (hive_tensor){.data = values,
                                   .count = (sizes[i] + 1) * sizes[i + 1],
                                   .name = i == 0 ? "hidden" : "output",
                                   .shape = shapes[i],
                                   .dimensions = 2};
        values += tensors[i].count;
    }
    return 2;
}

static bool open_trainer(training *run) {
    const settings *chosen = &run->chosen;
    model *net = &run->self.net;
    net->momentum = (float)chosen->momentum;
    int64_t shapes[2][2];
    hive_tensor weights[2];
    hive_tensor gradients[2];
    size_t count = describe(run, net->weights, shapes, weights);
    describe(run, net->gradients, shapes, gradients);
    hive_tensor velocities = {.data = net->velocities, .count = net->count, .name = "velocities"};
    hive_trainer_config config = {
        .run = chosen->common.name,
        .parameters = {weights, count},
        .gradients = {gradients, count},
        .optimizer_state = {&velocities, 1},
        .mode = (hive_mode)chosen->mode,
        .target_batch_size = (uint64_t)chosen->target,
        .local_steps = (int)chosen->batches,
        .overlap = chosen->overlap,
        .codec = (hive_codec)chosen->codec,
        .error_feedback = chosen->error_feedback,
        .steps = (uint64_t)chosen->steps,
        .min_peers = (int)(chosen->min_peers ? chosen->min_peers : chosen->common.group_size),
        .timeout_ms = (int)chosen->wait_s * 1000,
        .seed = (uint64_t)chosen->common.seed,
        .checkpoint = chosen->common.checkpoint,
        .nonblocking = true,
        .rank = (int)chosen->rank,
        .aggregator = peer_aggregator(&chosen->common)};
    hive_error error;
    run->trainer = hive_trainer_open(run->self.node, &config, &error);
    run->self.checkpoint.save = save;
    run->self.checkpoint.handle = run->trainer;
    return run->trainer || complain("%s", error.message);
}

// Such a model must not replace the checkpoint, from which a lower rate can go on.
static bool stop_diverged(training *run, const char *symptom) {
    run->self.checkpoint.handle = NULL;
    return complain("%s; try a lower --rate", symptom);
}

// -- Reports --

static bool report(training *run) {
    const settings *chosen = &run->chosen;
    peer_score score = peer_report(&run->self, "step", (long)run->advice.step, chosen->steps);
    if (!(score.loss < MAX_LOSS)) {
        return stop_diverged(run, "the run has diverged");
    }
    return peer_plot(&run->self, &chosen->common, run->advice.step, score);
}

static bool report_is_due(const training *run) {
    const curve *losses = &run->self.losses;
    uint64_t reports = (uint64_t)run->chosen.reports;
    return losses->count == 0 ||
           run->advice.step * reports / losses->steps !=
               losses->points[losses->count - 1].step * reports / losses->steps;
}

static bool report_and_save_if_due(training *run) {
    saver *checkpoint = &run->self.checkpoint;
    return report_is_due(run) ? report(run) && saver_save(checkpoint)
                              : saver_save_if_due(checkpoint);
}

static void report_news(const hive_advice *before, const hive_advice *now) {
    if (now->action == HIVE_LOADED) {
        printf("loaded step %" PRIu64 "\n", now->step);
    }
    if (now->peers != before->peers) {
        printf("peers: %zu -> %zu at step %" PRIu64 "\n", before->peers, now->peers, now->step);
    }
}

// -- The loop --

// Leaves the mean gradient of a batch in the model, and returns the batch's size.
static size_t compute_gradients(training *run) {
    model *net = &run->self.net;
    size_t count = (size_t)run->chosen.common.batch_size;
    memset(net->gradients, 0, net->count * sizeof(float));
    run->self.random = run->advice.seed;
    hive_trainer_set_metric(run->trainer, "loss", peer_backward(&run->self, count), NULL);
    model_add_scaled(net->gradients, net->gradients, 1 / (float)count - 1, net->count);
    run->samples += count;
    return count;
}

// The learning rate falls to zero over the run.
static void apply_gradients(training *run) {
    double left = 1 - (double)run->advice.step / (double)run->chosen.steps;
    model_update(&run->self.net, (float)(run->chosen.common.rate * left), 1);
}

// The trainer is nonblocking only so that a signal can end its wait. False after that or an error.
static bool ask_trainer(training *run, size_t samples) {
    hive_error error;
    hive_status status = HIVE_PENDING;
    while (status == HIVE_PENDING && !stop_signal) {
        status = hive_trainer_next(run->trainer, samples, &run->advice, &error);
        if (status == HIVE_PENDING) {
            poll_unless_stopped(run->self.node, SIGNALS_LONGEST_SLEEP_MS);
        }
    }
    return status < HIVE_OK ? complain("%s", error.message) : status == HIVE_OK;
}

static bool train(training *run) {
    size_t samples = 0;
    for (;;) {
        hive_advice before = run->advice;
        if (!ask_trainer(run, samples)) {
            return false;
        }
        report_news(&before, &run->advice);
        if (run->advice.skipped) {
            return stop_diverged(run, "the gradients are not finite");
        }
        if (run->advice.action == HIVE_DONE) {
            return report(run);
        }
        if (run->advice.action == HIVE_APPLY) {
            apply_gradients(run);
            samples = 0;
        } else if (report_and_save_if_due(run)) {
            samples = compute_gradients(run);
        } else {
            return false;
        }
    }
}

int main(int argc, char **argv) {
    system_start(argc, argv);
    static training run;
    run.chosen = read_settings(argv + (argc > 0));
    run.self.losses.unit = "step";
    run.self.losses.steps = (uint64_t)run.chosen.steps;
    bool trained = peer_open(&run.self, &run.chosen.common) && open_trainer(&run) &&
                   peer_join(&run.self, run.chosen.wait_s) && train(&run);
    trained = saver_finish(&run.self.checkpoint, trained);
    if (trained) {
        printf("computed %" PRIu64 " examples, and sent %" PRIu64 " bytes\n", run.samples,
               run.advice.sent_bytes);
        peer_print_hash(&run.self);
    }
    hive_trainer_close(run.trainer);
    peer_close(&run.self);
    return peer_exit_code(trained);
}
