// A peer of any training example: its node, shard of the data, model, checkpoint and flags.
// Include hive.h first.

#ifndef EXAMPLES_PEER_H
#define EXAMPLES_PEER_H

#include "curve.h"
#include "data.h"
#include "flags.h"
#include "model.h"
#include "saver.h"

#include <time.h>

enum {
    PEER_MAX_EVALUATED = 10000 // held-out examples, spread evenly
};

typedef struct {
    const char *peers;
    const char *listen;
    const char *announce;
    bool map_port;
    const char *name;
    const char *text;
    const char *idx;
    const char *checkpoint;
    const char *csv; // these two only where the flags have PEER_CURVE_FLAGS
    const char *svg;
    long group_size;
    long shard;
    long batch_size;
    long hidden;
    long seed;
    double rate;
    double save_every_s;
    long rule; // these two only where the flags have PEER_AGGREGATOR_FLAGS
    long faulty;
} peer_settings;

static inline peer_settings peer_defaults(const char *name) {
    return (peer_settings){.peers = system_variable("HIVE_PEERS"),
                           .name = name,
                           .text = "hive.h",
                           .group_size = 4,
                           .batch_size = 96,
                           .hidden = 64,
                           .seed = 1,
                           .rate = 0.08,
                           .save_every_s = 60};
}

// The first rows of a program's table of flags.
// clang-format off
#define PEER_FLAGS(chosen)                                                                      \
    {"--peers", "HOST:PORT of any members, with commas; or HIVE_PEERS", .text = &(chosen).peers},  \
    {"--listen", "HOST:PORT; the default is a free port", .text = &(chosen).listen},               \
    {"--announce", "HOST:PORT that others dial, if it differs", .text = &(chosen).announce},       \
    {"--map-port", "ask the router to forward the port, by PCP or NAT-PMP",                        \
     .on = &(chosen).map_port},                                                                    \
    {"--name", "the name under which the peers meet", .text = &(chosen).name},                     \
    {"--group-size", "how many peers share the data", .integer = &(chosen).group_size,             \
     .least = 1, .most = HIVE_MAX_GROUP_SIZE},                                                     \
    {"--shard", "this peer's part of the data, from 0", .integer = &(chosen).shard,                \
     .most = HIVE_MAX_GROUP_SIZE - 1},                                                             \
    {"--text", "learn to predict the next byte of this file", .text = &(chosen).text},             \
    {"--idx", "or to classify the images in this folder of IDX files", .text = &(chosen).idx},     \
    {"--batch-size", "examples in a batch", .integer = &(chosen).batch_size,                       \
     .least = 1, .most = 1e6},                                                                     \
    {"--hidden", "hidden units", .integer = &(chosen).hidden,                                      \
     .least = 1, .most = MODEL_MAX_HIDDEN},                                                        \
    {"--rate", "the first learning rate", .real = &(chosen).rate, .most = 100},                    \
    {"--seed", "of the first weights and the batches", .integer = &(chosen).seed,                  \
     .most = INT32_MAX},                                                                           \
    {"--checkpoint", "resume from this file, and save it, also on an error or a signal",           \
     .text = &(chosen).checkpoint},                                                                \
    {"--save-every", "seconds between those saves", .real = &(chosen).save_every_s, .most = 1e6}

// `rules` are the first of those in hive_rule, in its order.
#define PEER_AGGREGATOR_FLAGS(chosen, rules)                                                    \
    {"--aggregator", "how the peers' work becomes one", .integer = &(chosen).rule,                 \
     .choices = (rules)},                                                                          \
    {"--faulty", "the bad peers to bear; 0 is the library's default",                              \
     .integer = &(chosen).faulty, .most = HIVE_MAX_GROUP_SIZE}

#define PEER_CURVE_FLAGS(chosen)                                                                \
    {"--csv", "write the loss curve to this file", .text = &(chosen).csv},                         \
    {"--svg", "draw it in this one", .text = &(chosen).svg}
// clang-format on

static inline hive_aggregator peer_aggregator(const peer_settings *chosen) {
    return (hive_aggregator){(hive_rule)chosen->rule, (int)chosen->faulty};
}

// It is large: make it static. Close it even if opening fails.
typedef struct {
    hive_node *node;
    data_set data;
    size_t shard_first;
    size_t shard_count;
    model net;
    saver checkpoint;
    curve losses;
    uint64_t random;
    uint64_t round; // the last that it trained for
    model_input inputs[DATA_MAX_PIXELS];
} peer;

static inline bool peer_load(peer *self, const peer_settings *chosen) {
    data_set *data = &self->data;
    if (chosen->shard >= chosen->group_size) {
        complain("--shard counts from 0, and must be below --group-size (%ld)", chosen->group_size);
        exit(EXIT_USAGE);
    }
    if (!(chosen->idx ? data_load_idx(data, chosen->idx) : data_load_text(data, chosen->text))) {
        return complain("%s", data->error);
    }
    uint64_t count = data->train.count;
    if (count < (uint64_t)chosen->group_size) {
        return complain("%zu examples are too few for %ld shards", data->train.count,
                        chosen->group_size);
    }
    self->shard_first = (size_t)(count * chosen->shard / chosen->group_size);
    self->shard_count =
        (size_t)(count * (chosen->shard + 1) / chosen->group_size) - self->shard_first;
    uint64_t seed = (uint64_t)chosen->seed;
    self->random = seed + ((uint64_t)(chosen->shard + 1) << 32);
    return model_open(&self->net, data->inputs, (size_t)chosen->hidden, data->classes, seed) ||
           complain("out of memory for a model of %zu parameters", self->net.count);
}

// Shows warnings, and whom the peer is waiting for.
static inline void peer_log(hive_log_level level, const char *line, void *user) {
    (void)user;
    if (level == HIVE_LOG_WARNING) {
        complain("warning: %s", line);
    } else if (level == HIVE_LOG_INFO && strncmp(line, "waiting for", strlen("waiting for")) == 0) {
        complain("%s", line);
    }
}

// Loads the data, makes the model, opens the node and prints its address; or says why not.
static inline bool peer_open(peer *self, const peer_settings *chosen) {
    system_write_by_lines(stdout);
    system_write_by_lines(stderr);
    if (!peer_load(self, chosen) ||
        !saver_open(&self->checkpoint, chosen->checkpoint, chosen->save_every_s)) {
        return false;
    }
    if (!catch_stop_signals()) {
        return complain("can't catch signals: %s", strerror(errno));
    }
    // The background thread answers the swarm while this one computes.
    hive_config config = {.listen = chosen->listen,
                          .announce = chosen->announce,
                          .map_port = chosen->map_port,
                          .peers = chosen->peers,
                          .secret = system_variable("HIVE_SECRET"),
                          .background = true,
                          .log = peer_log};
    hive_error error;
    self->node = hive_open(&config, &error);
    if (!self->node) {
        bool lacks_secret = strstr(error.message, "`open_swarm`") != NULL;
        return complain("%s", lacks_secret ? "to work with other machines, set HIVE_SECRET on each "
                                             "to one output of `hive secret`"
                                           : error.message);
    }
    printf("listening on %s\n", hive_address(self->node));
    return true;
}

static inline void peer_close(peer *self) {
    hive_close(self->node);
    model_close(&self->net);
    data_close(&self->data);
}

// After a signal it is the code that a shell shows for a process that the signal has killed.
static inline int peer_exit_code(bool succeeded) {
    if (succeeded) {
        return EXIT_SUCCESS;
    }
    return stop_signal ? 128 + stop_signal : EXIT_FAILURE;
}

// Waits for an op, and says why if it failed. A signal cancels it.
static inline bool peer_await(peer *self, hive_op *op) {
    hive_status status = wait_unless_stopped(self->node, op, INT64_MAX);
    if (status != HIVE_OK && status != HIVE_E_CANCELLED) {
        complain("%s", hive_op_message(op));
    }
    return status == HIVE_OK;
}

// Waits for a first peer that starts later, or whose name doesn't resolve yet.
static inline bool peer_join(peer *self, long seconds) {
    hive_status status = HIVE_E_UNREACHABLE;
    time_t end = time(NULL) + seconds;
    for (int tries = 0; status == HIVE_E_UNREACHABLE && !stop_signal; tries++) {
        hive_op *op = hive_join(self->node);
        status = wait_unless_stopped(self->node, op, INT64_MAX);
        bool gives_up = status != HIVE_E_UNREACHABLE || time(NULL) >= end;
        if (status != HIVE_OK && status != HIVE_E_CANCELLED && (gives_up || tries == 0)) {
            complain("%s%s", gives_up ? "" : "still trying, but ", hive_op_message(op));
        }
        hive_op_free(op);
        if (gives_up) {
            break;
        }
    }
    return status == HIVE_OK;
}

// A peer that resumes at a later round must not draw the examples of its first rounds again.
static inline void peer_enter_round(peer *self, uint64_t round) {
    if (self->round == 0) {
        self->random += round - 1;
    }
    self->round = round;
}

static inline hive_tensor peer_weights(const peer *self) {
    return (hive_tensor){.data = self->net.weights, .count = self->net.count, .name = "weights"};
}

// A random example of this peer's shard. It lasts until the next one.
static inline model_example peer_draw(peer *self) {
    size_t index = self->shard_first + (size_t)(model_random(&self->random) % self->shard_count);
    return data_example(&self->data, &self->data.train, index, self->inputs);
}

// Adds the gradients of `count` random examples to the model's, and returns their mean loss.
static inline double peer_backward(peer *self, size_t count) {
    double loss = 0;
    for (size_t i = 0; i < count; i++) {
        model_example example = peer_draw(self);
        loss += model_backward(&self->net, &example);
    }
    return loss / (double)count;
}

typedef struct {
    double loss;
    double accuracy_percent;
} peer_score;

// On the held-out examples.
static inline peer_score peer_evaluate(peer *self) {
    const data_split *split = &self->data.held_out;
    size_t count = split->count < PEER_MAX_EVALUATED ? split->count : PEER_MAX_EVALUATED;
    double loss = 0;
    double correct = 0;
    for (size_t i = 0; i < count; i++) {
        size_t index = (size_t)((uint64_t)i * split->count / count);
        model_example example = data_example(&self->data, split, index, self->inputs);
        model_pass pass;
        model_forward(&self->net, &example, &pass);
        loss += pass.loss;
        correct += pass.guess == example.label;
    }
    return (peer_score){loss / (double)count, 100 * correct / (double)count};
}

// Such as: step 25 of 250, and the score.
static inline peer_score peer_report(peer *self, const char *unit, long done, long total) {
    peer_score score = peer_evaluate(self);
    printf("%s %5ld of %ld   held-out loss %.4f   accuracy %5.2f%%\n", unit, done, total,
           score.loss, score.accuracy_percent);
    return score;
}

// Adds a point to the curve, and writes its files again. It says why if it can't.
static inline bool peer_plot(peer *self, const peer_settings *chosen, uint64_t done,
                             peer_score score) {
    if (score.loss < CURVE_MAX_LOSS) {
        curve_add(&self->losses, (curve_point){done, score.loss, score.accuracy_percent});
    }
    return curve_write(&self->losses, chosen->csv, curve_print_csv) &&
           curve_write(&self->losses, chosen->svg, curve_print_svg);
}

static inline void peer_print_hash(const peer *self) {
    hive_tensor weights = peer_weights(self);
    uint8_t digest[32];
    hive_model_hash(digest, &weights, 1);
    printf("sha256 ");
    for (size_t i = 0; i < sizeof digest; i++) {
        printf("%02x", digest[i]);
    }
    printf("\n");
}

#endif
