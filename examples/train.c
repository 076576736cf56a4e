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

#include "data.h"
#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    REPORTS = 10,
    MAX_EVALUATED = 10000, // held-out examples, spread evenly
    EXIT_USAGE = 2
};

// -- Flags --

typedef struct {
    const char *listen;
    const char *peers;
    const char *name;
    const char *text;
    const char *idx;
    long group_size;
    long shard;
    long wait_s;
    long steps;
    long batches;
    long batch_size;
    long hidden;
    long seed;
    double rate;
} settings;

// One of the three pointers is set.
typedef struct {
    const char *name;
    const char *help;
    const char **text;
    long *integer;
    double *real;
    double least;
    double most;
} flag;

static void print_help(const flag *flags) {
    printf("usage: train [--FLAG VALUE]...\n\n"
           "Trains one model with other processes. Give them all the same flags, except for\n"
           "--shard, --peers and --listen. Beyond loopback, they need the same HIVE_SECRET.\n\n");
    for (const flag *each = flags; each->name; each++) {
        printf("  %-13s %s", each->name, each->help);
        if (each->text && *each->text) {
            printf(" (%s)", *each->text);
        } else if (!each->text) {
            printf(" (%.10g)", each->integer ? (double)*each->integer : *each->real);
        }
        printf("\n");
    }
}

static bool set_flag(const flag *chosen, const char *value) {
    if (chosen->text) {
        *chosen->text = value;
        return true;
    }
    char *end = NULL;
    double number = chosen->integer ? (double)strtoll(value, &end, 10) : strtod(value, &end);
    bool in_range = number >= chosen->least && number <= chosen->most;
    if (end == value || end[strspn(end, " \t\r\n")] || !in_range) {
        fprintf(stderr, "train: %s takes %s from %.10g to %.10g, not \"%s\"\n", chosen->name,
                chosen->integer ? "a whole number" : "a number", chosen->least, chosen->most,
                value);
        return false;
    }
    if (chosen->integer) {
        *chosen->integer = (long)number;
    } else {
        *chosen->real = number;
    }
    return true;
}

// Takes `--flag value` and `--flag=value`. Exits after --help or a mistake.
static void parse_flags(const flag *flags, char **arguments) {
    for (; *arguments; arguments++) {
        const char *argument = *arguments;
        if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0) {
            print_help(flags);
            exit(EXIT_SUCCESS);
        }
        size_t length = strcspn(argument, "=");
        const flag *chosen = flags;
        while (chosen->name &&
               (strncmp(chosen->name, argument, length) != 0 || chosen->name[length])) {
            chosen++;
        }
        const char *value = argument[length] ? argument + length + 1 : *++arguments;
        if (!chosen->name || !value) {
            fprintf(stderr, "train: %s %s; see --help\n", argument,
                    chosen->name ? "needs a value" : "is not a flag");
            exit(EXIT_USAGE);
        }
        if (!set_flag(chosen, value)) {
            exit(EXIT_USAGE);
        }
    }
}

static settings read_settings(char **arguments) {
    settings run = {.peers = getenv("HIVE_PEERS"),
                    .name = "train",
                    .text = "hive.h",
                    .group_size = 4,
                    .wait_s = 120,
                    .steps = 250,
                    .batches = 8,
                    .batch_size = 96,
                    .hidden = 64,
                    .seed = 1,
                    .rate = 0.08};
    const flag flags[] = {
        {"--peers", "HOST:PORT of any members, with commas; or HIVE_PEERS", .text = &run.peers},
        {"--listen", "HOST:PORT; the default is a free port", .text = &run.listen},
        {"--name", "the name under which the peers meet", .text = &run.name},
        {"--group-size", "how many peers train", NULL, &run.group_size, NULL, 1,
         HIVE_MAX_GROUP_SIZE},
        {"--shard", "this peer's part of the data, from 0", NULL, &run.shard, NULL, 0,
         HIVE_MAX_GROUP_SIZE - 1},
        {"--wait", "seconds to wait for the others", NULL, &run.wait_s, NULL, 1, 1e6},
        {"--text", "learn to predict the next byte of this file", .text = &run.text},
        {"--idx", "or to classify the images in this folder of IDX files", .text = &run.idx},
        {"--steps", "rounds of averaging", NULL, &run.steps, NULL, 1, 1e8},
        {"--batches", "a peer's batches in each step", NULL, &run.batches, NULL, 1, 1e6},
        {"--batch-size", "examples in a batch", NULL, &run.batch_size, NULL, 1, 1e6},
        {"--hidden", "hidden units", NULL, &run.hidden, NULL, 1, MODEL_MAX_HIDDEN},
        {"--rate", "the first learning rate; it falls to 0", NULL, NULL, &run.rate, 0, 100},
        {"--seed", "of the first weights and the batches", NULL, &run.seed, NULL, 0, INT32_MAX},
        {0}};
    parse_flags(flags, arguments);
    if (run.shard >= run.group_size) {
        fprintf(stderr, "train: --shard counts from 0, and must be below --group-size (%ld)\n",
                run.group_size);
        exit(EXIT_USAGE);
    }
    return run;
}

// -- Training --

typedef struct {
    settings run;
    data_set data;
    model net;
    uint64_t random;
    model_input inputs[DATA_MAX_PIXELS];
} learner;

static void report(learner *self, long step) {
    const data_split *split = &self->data.held_out;
    size_t count = split->count < MAX_EVALUATED ? split->count : MAX_EVALUATED;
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
    printf("step %5ld of %ld   held-out loss %.4f   accuracy %5.2f%%\n", step, self->run.steps,
           loss / (double)count, 100 * correct / (double)count);
}

// Learns from random batches of this peer's shard.
static void learn_alone(learner *self, long step) {
    const settings *run = &self->run;
    const data_split *split = &self->data.train;
    size_t first = (size_t)((uint64_t)split->count * run->shard / run->group_size);
    size_t end = (size_t)((uint64_t)split->count * (run->shard + 1) / run->group_size);
    double rate = run->rate * (double)(run->steps - step + 1) / (double)run->steps;
    for (long batch = 0; batch < run->batches; batch++) {
        for (long i = 0; i < run->batch_size; i++) {
            size_t index = first + (size_t)(model_random(&self->random) % (end - first));
            model_example example = data_example(&self->data, split, index, self->inputs);
            model_backward(&self->net, &example);
        }
        model_update(&self->net, (float)rate, (size_t)run->batch_size);
    }
}

static bool average_weights(model *net, hive_averager *averager, long step) {
    hive_tensor weights = {.data = net->weights, .count = net->count, .name = "weights"};
    hive_round_options options = {.tag = (uint64_t)step};
    hive_op *op = hive_average(averager, &weights, 1, 1.0, &options);
    hive_status status = hive_wait(op);
    if (status != HIVE_OK) {
        fprintf(stderr, "train: step %ld: %s%s\n", step, hive_op_message(op),
                status == HIVE_E_NOT_FINITE ? "; try a lower --rate" : "");
    }
    hive_op_free(op);
    return status == HIVE_OK;
}

static void print_hash(const model *net) {
    uint8_t digest[32];
    hive_sha256(digest, net->weights, net->count * sizeof *net->weights);
    printf("sha256 ");
    for (size_t i = 0; i < sizeof digest; i++) {
        printf("%02x", digest[i]);
    }
    printf("\n");
}

static bool train(learner *self, hive_averager *averager) {
    const settings *run = &self->run;
    printf("%zu parameters, %zu examples, shard %ld of 0 to %ld\n", self->net.count,
           self->data.train.count, run->shard, run->group_size - 1);
    report(self, 0);
    for (long step = 1; step <= run->steps; step++) {
        learn_alone(self, step);
        if (!average_weights(&self->net, averager, step)) {
            return false;
        }
        if (step * REPORTS / run->steps > (step - 1) * REPORTS / run->steps) {
            report(self, step);
        }
    }
    print_hash(&self->net);
    return true;
}

static bool join_and_train(learner *self) {
    const settings *run = &self->run;
    // The background thread answers the swarm while this one computes.
    hive_config config = {.listen = run->listen,
                          .peers = run->peers,
                          .secret = getenv("HIVE_SECRET"),
                          .background = true};
    // A round without everyone would leave the peers with different models.
    hive_averager_config group = {.name = run->name,
                                  .group_size = (int)run->group_size,
                                  .min_group_size = (int)run->group_size,
                                  .match_timeout_ms = (int)run->wait_s * 1000};
    hive_error error;
    hive_node *node = hive_open(&config, &error);
    hive_averager *averager = node ? hive_averager_open(node, &group, &error) : NULL;
    if (averager) {
        printf("listening on %s\n", hive_address(node));
    } else {
        fprintf(stderr, "train: %s\n", error.message);
    }
    bool trained = averager && train(self, averager);
    hive_averager_close(averager);
    hive_close(node);
    return trained;
}

static bool load(learner *self) {
    const settings *run = &self->run;
    data_set *data = &self->data;
    if (!(run->idx ? data_load_idx(data, run->idx) : data_load_text(data, run->text))) {
        fprintf(stderr, "train: %s\n", data->error);
        return false;
    }
    if (data->train.count < (size_t)run->group_size) {
        fprintf(stderr, "train: %zu examples are too few for %ld shards\n", data->train.count,
                run->group_size);
        return false;
    }
    uint64_t seed = (uint64_t)run->seed;
    if (!model_open(&self->net, data->inputs, (size_t)run->hidden, data->classes, seed)) {
        fprintf(stderr, "train: out of memory for a model of %zu parameters\n", self->net.count);
        return false;
    }
    self->random = seed + ((uint64_t)(run->shard + 1) << 32);
    return true;
}

int main(int argc, char **argv) {
    static learner self;
    setvbuf(stdout, NULL, _IOLBF, 0);
    self.run = read_settings(argv + (argc > 0));
    bool trained = load(&self) && join_and_train(&self);
    model_close(&self.net);
    data_close(&self.data);
    return trained ? EXIT_SUCCESS : EXIT_FAILURE;
}
