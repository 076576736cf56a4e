// What the runs of guard.c share: a scene, a mode, and simulated peers that each train on a shard.

#ifndef BENCH_GUARD_H
#define BENCH_GUARD_H

#include "../../fuzz/sim.h"
#include "../common/data.h"

#define BATCH_TIME (10 * HIVEI_MILLISECOND) // of the fastest peer
#define LONGEST_RUN (24 * 3600 * HIVEI_SECOND)

enum {
    MAX_PEERS = 4,
    SERVER = MAX_PEERS, // its place among the peers
    HIDDEN = 32,
    BATCH_SIZE = 32,
    UNEVEN = 100 // the ratio of uneven speeds or shards, and how much too large a bad gradient is
};

typedef enum {
    RESUME_NEVER,
    RESUME_CHECKPOINT, // all stop half way, and start again from their files
    RESUME_WEIGHTS     // the same, but from plain weights, which tell the guard nothing
} resume_kind;

// Zero is the plain case of every field but the first two.
typedef struct {
    const char *title;
    int batches;      // that the fastest peer computes in all
    int step_batches; // and in a step; the default is the mode's
    bool pair;        // in place of four peers
    bool skewed;      // the examples are sorted by class before they are shared out
    int single_peers; // the batches of the last so many are one example each
    int slow_peers;   // the last so many are UNEVEN times slower
    int small_shards; // the last so many shards are UNEVEN times smaller
    bool bad_peer;    // the last one's gradients are UNEVEN times too large
    resume_kind resume;
} scene;

typedef struct {
    const char *title;
    bool server;
    hive_mode mode;
    bool overlap;
    int step_batches;
} training_mode;

typedef struct {
    uint64_t updates; // that honest peers handed in
    uint64_t honest_refusals;
    uint64_t bad_refusals;
    double accuracy_percent;
} outcome;

typedef struct {
    hive_node *node;
    model net;
    char checkpoint[64];
    const size_t *shard;
    size_t shard_count;
    int batch_size;
    uint64_t random;
    int64_t batch_time;
    int64_t busy_until;
    bool bad;
} peer;

typedef struct {
    const data_set *data;
    const scene *scene;
    const training_mode *mode;
    const char *folder; // for checkpoints
    uint64_t seed;
    int peer_count;
    int step_batches;
    uint64_t steps;
    uint64_t forgotten_steps; // taken before a start from plain weights
    size_t *order;            // of the training examples
    sim_world *world;
    peer peers[MAX_PEERS + 1];
    outcome result;
} trial;

static void require(const trial *run, bool holds, const char *problem) {
    if (!holds) {
        fprintf(stderr, "\nguard: %s, %s%s: %s\n", run->scene->title, run->mode->title,
                run->mode->overlap ? " with overlap" : "", problem);
        exit(EXIT_FAILURE);
    }
}

static bool is_among_last(const trial *run, int index, int count) {
    return index < run->peer_count && index >= run->peer_count - count;
}

// -- Shards --

static void order_examples(trial *run) {
    const data_split *train = &run->data->train;
    run->order = sim_allocate(train->count * sizeof *run->order);
    size_t placed = 0;
    for (size_t label = 0; label < (run->scene->skewed ? run->data->classes : 1); label++) {
        for (size_t i = 0; i < train->count; i++) {
            if (!run->scene->skewed || train->labels[i] == label) {
                run->order[placed++] = i;
            }
        }
    }
}

static void share_examples(trial *run) {
    int small = run->scene->small_shards;
    size_t unit = run->data->train.count / (size_t)(small + UNEVEN * (run->peer_count - small));
    const size_t *next = run->order;
    for (int i = 0; i < run->peer_count; i++) {
        run->peers[i].shard = next;
        run->peers[i].shard_count = is_among_last(run, i, small) ? unit : UNEVEN * unit;
        next += run->peers[i].shard_count;
    }
}

// -- Training --

static model_input example_inputs[DATA_MAX_PIXELS];

// Leaves the mean gradient of a batch in the model, and keeps the peer busy for its time.
static void compute_batch(const trial *run, peer *self) {
    model *net = &self->net;
    memset(net->gradients, 0, net->count * sizeof(float));
    for (int i = 0; i < self->batch_size; i++) {
        size_t index = self->shard[model_random(&self->random) % self->shard_count];
        model_example example = data_example(run->data, &run->data->train, index, example_inputs);
        model_backward(net, &example);
    }
    float factor = (float)(self->bad ? UNEVEN : 1) / (float)self->batch_size;
    model_add_scaled(net->gradients, net->gradients, factor - 1, net->count);
    self->busy_until = HIVEI_MAX(self->busy_until, sim_now(run->world)) + self->batch_time;
}

// The rate falls to zero over the run. The gradient of one example needs a lower one, and stale
// gradients need less momentum, and so a higher one.
static void apply_gradient(const trial *run, peer *self, uint64_t step) {
    bool shared = !run->mode->server && run->mode->mode == HIVE_MODE_GRADIENTS;
    bool stale = shared && run->mode->overlap;
    bool single = (shared ? run->peers : self)->batch_size == 1;
    float done = (float)(run->forgotten_steps + step) / (float)run->steps;
    float rate = (single ? 0.001F : 0.02F) * (stale ? 3.0F : 1.0F);
    self->net.momentum = stale ? 0.5F : 0.9F;
    model_update(&self->net, done < 1 ? rate * (1 - done) : 0, 1);
}

static void count_refusal(trial *run, const peer *self, bool refused) {
    *(self->bad ? &run->result.bad_refusals : &run->result.honest_refusals) += refused;
}

static double accuracy_percent(const data_set *data, const model *net) {
    double correct = 0;
    for (size_t i = 0; i < data->held_out.count; i++) {
        model_example example = data_example(data, &data->held_out, i, example_inputs);
        model_pass pass;
        model_forward(net, &example, &pass);
        correct += pass.guess == example.label;
    }
    return 100 * correct / (double)data->held_out.count;
}

// -- The world --

static hive_tensor weights_of(const peer *self) {
    return (hive_tensor){.data = self->net.weights, .count = self->net.count, .name = "weights"};
}

static void open_peer(trial *run, int index) {
    peer *self = &run->peers[index];
    hive_config config = {.listen = "0.0.0.0:4000", .secret = "bench", .plaintext = true};
    config.peers = index > 0 ? hive_address(run->peers[0].node) : NULL;
    hive_error error;
    self->node = sim_open(sim_host_add(run->world), &config, &error);
    require(run, self->node, error.message);
    require(run, model_open(&self->net, run->data->inputs, HIDDEN, run->data->classes, run->seed),
            "out of memory");
    snprintf(self->checkpoint, sizeof self->checkpoint, "%s/%d", run->folder, index);
    self->random = sim_random(&run->world->random);
    self->batch_time =
        BATCH_TIME * (is_among_last(run, index, run->scene->slow_peers) ? UNEVEN : 1);
    self->batch_size = is_among_last(run, index, run->scene->single_peers) ? 1 : BATCH_SIZE;
    self->busy_until = 0;
    self->bad = is_among_last(run, index, run->scene->bad_peer);
}

// Every peer has a node that has joined, and the first weights.
static void open_world(trial *run, uint64_t seed) {
    run->world = sim_world_open(seed);
    run->world->defaults.short_io = 0;
    for (int i = 0; i <= SERVER; i++) {
        open_peer(run, i);
    }
    sim_run(run->world, HIVEI_SECOND);
}

static void close_world(trial *run) {
    for (int i = 0; i <= SERVER; i++) {
        hive_close(run->peers[i].node);
        model_close(&run->peers[i].net);
    }
    sim_world_close(run->world);
}

// Runs one event, unless a peer is due first.
static void step_world(trial *run) {
    int64_t now = sim_now(run->world);
    int64_t until = now + HIVEI_SECOND;
    for (int i = 0; i < run->peer_count; i++) {
        int64_t due = run->peers[i].busy_until;
        until = due > now ? HIVEI_MIN(until, due) : until;
    }
    require(run, now < LONGEST_RUN, "the run does not end");
    sim_step(run->world, until);
}

static bool is_busy(const trial *run, const peer *self) {
    return self->busy_until > sim_now(run->world);
}

#endif
