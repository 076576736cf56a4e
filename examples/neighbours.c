// Federated learning with no server: each peer trains, and aggregates with its neighbours.
//
//     cc -O2 examples/neighbours.c -o neighbours -pthread
//     ./neighbours --group-size 3 --rule median                 prints the address to join
//     ./neighbours --group-size 3 --rule median --shard 1 --peers ADDRESS
//     ./neighbours --group-size 3 --rule median --shard 2 --peers ADDRESS

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include "common/contrast.h"
#include "common/peer.h"

#define RULES "mean|median|trimmed-mean|krum|two-stage"

enum {
    TENSORS = 4 // the weights and the biases of each layer
};

typedef struct {
    peer_settings common;
    long rounds;
    long deadline_ms;
    long topology;
    long degree;
    long report_every;
    const char *list;
    bool dirichlet;
    double epochs;
    double mu;
    double noise;
    int neighbours[HIVE_MAX_GROUP_SIZE];
    size_t neighbour_count;
} settings;

// It is large: make it static.
typedef struct {
    peer base;
    model global; // this one and the next only under two stages
    model historical;
    size_t *shard; // the indexes of this peer's examples
    size_t shard_count;
} federation_peer;

static void parse_list(settings *chosen) {
    for (const char *next = chosen->list; next;) {
        char *end = NULL;
        long rank = strtol(next, &end, 10);
        const char *after = end + strspn(end, " \t\r\n");
        if (end == next || (*after && *after != ',') || rank < 0 || rank >= HIVE_MAX_GROUP_SIZE ||
            chosen->neighbour_count == HIVE_MAX_GROUP_SIZE) {
            complain("--list takes shards with commas between, not \"%s\"", chosen->list);
            exit(EXIT_USAGE);
        }
        chosen->neighbours[chosen->neighbour_count++] = (int)rank;
        chosen->topology = HIVE_TOPOLOGY_LIST;
        next = *after ? after + 1 : NULL;
    }
}

static settings parse_settings(char **arguments) {
    settings chosen = {.common = peer_defaults("neighbours"),
                       .rounds = 20,
                       .deadline_ms = 60000,
                       .report_every = 1,
                       .epochs = 1,
                       .mu = 0.5};
    const flag flags[] = {
        PEER_FLAGS(chosen.common),
        PEER_CURVE_FLAGS(chosen.common),
        {"--rounds", "to run; the rate falls over them", .integer = &chosen.rounds, .least = 1,
         .most = 1e9},
        {"--epochs", "in a round", .real = &chosen.epochs, .least = 1e-6, .most = 1e6},
        {"--deadline-ms", "how long to wait for a peer", .integer = &chosen.deadline_ms, .least = 1,
         .most = INT32_MAX},
        {"--topology", "who is next to whom", .integer = &chosen.topology,
         .choices = "full|ring|random|star"},
        {"--degree", "of a random topology; 0 is the library's default", .integer = &chosen.degree,
         .most = HIVE_MAX_GROUP_SIZE},
        {"--list", "or this peer's neighbours, as shards with commas", .text = &chosen.list},
        PEER_AGGREGATOR_FLAGS(chosen.common, RULES),
        {"--rule", "another name for --aggregator", .integer = &chosen.common.rule,
         .choices = RULES},
        {"--mu", "the weight of the contrastive loss, under two stages", .real = &chosen.mu,
         .most = 1e3},
        {"--dirichlet", "share out each class unevenly, by Dirichlet(0.5)",
         .on = &chosen.dirichlet},
        {"--noise", "be a bad peer: send noise of up to this size for a model",
         .real = &chosen.noise, .most = 1e30},
        {"--report-every", "rounds between evaluations", .integer = &chosen.report_every,
         .least = 1, .most = 1e9},
        {0}};
    flags_parse("neighbours",
                "Federated learning with no server. Start --group-size peers that each have a\n"
                "--shard, which is also its rank. Beyond loopback, set HIVE_SECRET.",
                flags, arguments);
    parse_list(&chosen);
    return chosen;
}

// -- Shards --

// Above 0, and below 1.
static float draw_unit(uint64_t *random) {
    return ((float)(model_random(random) >> 41) + 0.5F) / (1 << 23);
}

// The square of a normal number, by the polar method. That is twice a draw from Gamma(0.5), and
// such draws over their sum are one from Dirichlet(0.5).
static float draw_squared_normal(uint64_t *random) {
    for (;;) {
        float x = draw_unit(random);
        float y = draw_unit(random);
        float square = x * x + y * y;
        if (square < 1) {
            return 2 * model_log(1 / square) * x * x / square;
        }
    }
}

// All peers draw the same numbers, so each example falls to exactly one of them.
static void choose_uneven_shard(federation_peer *self, const peer_settings *chosen) {
    const data_set *data = &self->base.data;
    uint64_t random = ~(uint64_t)chosen->seed;
    float starts[MODEL_MAX_CLASSES] = {0}; // of this peer's part of each class, as a fraction
    float ends[MODEL_MAX_CLASSES] = {0};
    for (size_t label = 0; label < data->classes; label++) {
        float total = 0;
        for (long shard = 0; shard < chosen->group_size; shard++) {
            starts[label] = shard == chosen->shard ? total : starts[label];
            total += draw_squared_normal(&random);
            ends[label] = shard == chosen->shard ? total : ends[label];
        }
        starts[label] /= total;
        ends[label] /= total;
    }
    for (size_t index = 0; index < data->train.count; index++) {
        size_t label = data->train.labels[index];
        float place = draw_unit(&random);
        if (place >= starts[label] && place < ends[label]) {
            self->shard[self->shard_count++] = index;
        }
    }
}

static bool choose_shard(federation_peer *self, const settings *chosen) {
    const peer *base = &self->base;
    self->shard =
        calloc(chosen->dirichlet ? base->data.train.count : base->shard_count, sizeof *self->shard);
    if (!self->shard) {
        return complain("out of memory for the shard");
    }
    if (chosen->dirichlet) {
        choose_uneven_shard(self, &chosen->common);
    }
    for (size_t i = 0; !chosen->dirichlet && i < base->shard_count; i++) {
        self->shard[self->shard_count++] = base->shard_first + i;
    }
    return true;
}

// -- Training --

// On CE(z, y) + (mu / 2) * (cos(z, z_historical) - cos(z, z_global)), over the logits z.
static void backward_with_contrast(federation_peer *self, const model_example *example, double mu) {
    model *net = &self->base.net;
    model_pass pass;
    model_pass global;
    model_pass historical;
    float scores[MODEL_MAX_CLASSES];
    model_score(net, example, &pass);
    model_score(&self->global, example, &global);
    model_score(&self->historical, example, &historical);
    memcpy(scores, pass.probabilities, net->classes * sizeof *scores);
    model_softmax(&pass, net->classes, example->label);
    pass.probabilities[example->label] -= 1;
    contrast_add(pass.probabilities, scores, historical.probabilities, global.probabilities,
                 net->classes, mu);
    model_propagate(net, example, &pass);
}

static void train(federation_peer *self, const settings *chosen, long rounds_done) {
    peer *base = &self->base;
    float rate = (float)(chosen->common.rate * (1 - (double)rounds_done / (double)chosen->rounds));
    size_t batch = (size_t)chosen->common.batch_size;
    double samples = chosen->epochs * (double)self->shard_count;
    peer_enter_round(base, (uint64_t)rounds_done + 1);
    for (uint64_t done = 0; (double)done < samples && !stop_signal; done += batch) {
        for (size_t i = 0; i < batch; i++) {
            size_t index = self->shard[model_random(&base->random) % self->shard_count];
            model_example example =
                data_example(&base->data, &base->data.train, index, base->inputs);
            if (chosen->common.rule == HIVE_RULE_TWO_STAGE && chosen->mu > 0) {
                backward_with_contrast(self, &example, chosen->mu);
            } else {
                model_backward(&base->net, &example);
            }
        }
        model_update(&base->net, rate, batch);
    }
}

static void make_noise(peer *base, double size) {
    for (size_t i = 0; i < base->net.count; i++) {
        base->net.weights[i] = (float)size * (2 * draw_unit(&base->random) - 1);
    }
}

// -- The federation --

// Empty for a model that was not opened.
static hive_tensors describe(const model *net, hive_tensor tensors[TENSORS]) {
    static const char *const names[] = {"hidden.weight", "hidden.bias", "out.weight", "out.bias"};
    const size_t edges[] = {0, model_input_row(net, net->inputs), model_hidden_row(net, 0),
                            model_hidden_row(net, net->hidden), net->count};
    size_t count = net->weights ? TENSORS : 0;
    for (size_t i = 0; i < count; i++) {
        tensors[i] = (hive_tensor){
            .data = net->weights + edges[i], .count = edges[i + 1] - edges[i], .name = names[i]};
    }
    return (hive_tensors){tensors, count};
}

static hive_federation *open_federation(federation_peer *self, const settings *chosen) {
    const model *net = &self->base.net;
    if (chosen->common.rule == HIVE_RULE_TWO_STAGE &&
        !(model_open(&self->global, net->inputs, net->hidden, net->classes, 0) &&
          model_open(&self->historical, net->inputs, net->hidden, net->classes, 0))) {
        complain("out of memory for two more models");
        return NULL;
    }
    hive_tensor tensors[3][TENSORS];
    hive_federation_config config = {.name = chosen->common.name,
                                     .model = describe(net, tensors[0]),
                                     .global = describe(&self->global, tensors[1]),
                                     .historical = describe(&self->historical, tensors[2]),
                                     .size = (int)chosen->common.group_size,
                                     .rank = (int)chosen->common.shard,
                                     .deadline_ms = (int)chosen->deadline_ms,
                                     .aggregator = peer_aggregator(&chosen->common),
                                     .topology = (hive_topology)chosen->topology,
                                     .degree = (int)chosen->degree,
                                     .neighbours = chosen->neighbours,
                                     .neighbour_count = chosen->neighbour_count,
                                     .checkpoint = chosen->common.checkpoint};
    hive_error error;
    hive_federation *federation = hive_federation_open(self->base.node, &config, &error);
    if (!federation) {
        complain("%s", error.message);
    }
    return federation;
}

// Waits for the op, reports on it, and frees it. Returns the rounds done, or -1.
static long finish_round(peer *base, const settings *chosen, hive_op *op) {
    if (!peer_await(base, op)) {
        hive_op_free(op);
        return -1;
    }
    const hive_federation_report *report = hive_op_federation_report(op);
    long done = report->round < (uint64_t)chosen->rounds ? (long)report->round : chosen->rounds;
    if (report->missing > 0) {
        printf("went on without %zu of the neighbours\n", report->missing);
    }
    if (report->refused > 0) {
        complain("%s", report->refusal.message);
    }
    bool ok = true;
    if (done % chosen->report_every == 0 || done == chosen->rounds) {
        peer_score score = peer_report(base, "round", done, chosen->rounds);
        ok = peer_plot(base, &chosen->common, (uint64_t)done, score);
    }
    peer_print_hash(base);
    hive_op_free(op);
    return ok ? done : -1;
}

static bool run_rounds(federation_peer *self, const settings *chosen, hive_federation *federation) {
    peer *base = &self->base;
    base->losses.unit = "round";
    base->losses.steps = (uint64_t)chosen->rounds;
    long done = finish_round(base, chosen, hive_federation_join(federation));
    while (done >= 0 && done < chosen->rounds && saver_save_if_due(&base->checkpoint)) {
        if (chosen->noise > 0) {
            make_noise(base, chosen->noise);
        } else {
            train(self, chosen, done);
        }
        if (stop_signal) {
            return false;
        }
        done = finish_round(base, chosen, hive_federation_round(federation, self->shard_count));
    }
    return done == chosen->rounds;
}

static hive_status save(void *federation, const char *path, hive_error *error) {
    return hive_federation_save(federation, path, error);
}

static bool federate(federation_peer *self, const settings *chosen) {
    hive_federation *federation = open_federation(self, chosen);
    self->base.checkpoint.save = save;
    self->base.checkpoint.handle = federation;
    bool ok = federation && run_rounds(self, chosen, federation);
    ok = saver_finish(&self->base.checkpoint, ok);
    hive_federation_close(federation);
    return ok;
}

int main(int argc, char **argv) {
    system_start(argc, argv);
    static federation_peer self;
    settings chosen = parse_settings(argv + (argc > 0));
    bool ok = peer_open(&self.base, &chosen.common) && choose_shard(&self, &chosen) &&
              federate(&self, &chosen);
    peer_close(&self.base);
    model_close(&self.global);
    model_close(&self.historical);
    free(self.shard);
    return peer_exit_code(ok);
}
