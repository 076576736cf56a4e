// A mixture of experts: a trainer holds a first layer and a gate, and hosts hold all the rest.
//
//   cc -O2 examples/experts.c -o experts -pthread
//   ./experts                                        the trainer, which prints its address
//   ./experts --host --shard 0 --peers ADDR          and likewise with the shards 1 and 2
//
// The grid has a row of experts for each host. An expert turns the first layer's units into scores
// for the classes.

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include "common/peer.h"

enum {
    COLUMNS = 4,
    PATH_BYTES = 4112,
    MAX_FAILURES = 10, // in a row
    REPORTS = 10,
    EVALUATED = 2000
};

typedef struct {
    peer_settings common;
    bool is_host;
    long width;
    long k;
    long steps;
} settings;

static settings parse_settings(char **arguments) {
    settings chosen = {.common = peer_defaults("experts"), .width = 32, .k = 2, .steps = 1000};
    chosen.common.group_size = 3;
    const flag flags[] = {
        PEER_FLAGS(chosen.common),
        {"--host", "serve the grid's row --shard, with a --checkpoint.COLUMN for each expert",
         .on = &chosen.is_host},
        {"--width", "units that an expert takes", .integer = &chosen.width, .least = 1,
         .most = MODEL_MAX_HIDDEN},
        {"--k", "experts for each example", .integer = &chosen.k, .least = 1, .most = 64},
        {"--steps", "of the trainer", .integer = &chosen.steps, .least = 1, .most = 1e9},
        {0}};
    flags_parse("experts",
                "A mixture of experts. Start a trainer, and --group-size hosts that each have a\n"
                "--shard. Beyond loopback, set HIVE_SECRET.",
                flags, arguments);
    return chosen;
}

// Its weights and its momentum.
static hive_tensors describe(const model *net, const char *const names[2], hive_tensor tensors[2]) {
    tensors[0] = (hive_tensor){.data = net->weights, .count = net->count, .name = names[0]};
    tensors[1] = (hive_tensor){.data = net->velocities, .count = net->count, .name = names[1]};
    return (hive_tensors){tensors, 2};
}

// -- A host --

static void compute_row(peer *self, model *expert, const hive_expert_batch *batch, size_t row) {
    model_example example = {self->inputs, expert->inputs, 0};
    for (size_t unit = 0; unit < expert->inputs; unit++) {
        self->inputs[unit] =
            (model_input){(uint32_t)unit, batch->inputs[row * expert->inputs + unit]};
    }
    model_pass pass;
    size_t size = expert->classes * sizeof(float);
    model_score(expert, &example, &pass);
    if (!batch->gradients) {
        memcpy(batch->results + row * expert->classes, pass.probabilities, size);
        return;
    }
    memcpy(pass.probabilities, batch->gradients + row * expert->classes, size);
    model_propagate(expert, &example, &pass);
    for (size_t unit = 0; unit < expert->inputs; unit++) {
        const float *weights = expert->weights + model_input_row(expert, unit);
        batch->results[row * expert->inputs + unit] =
            model_dot(weights, pass.hidden, expert->hidden);
    }
}

static hive_status save_host(void *host, const char *path, hive_error *error) {
    (void)path;
    return hive_expert_host_save(host, error);
}

// Until a signal comes.
static bool serve(peer *self, hive_expert_host *host, model *experts, float rate) {
    bool ok = true;
    while (ok && !stop_signal) {
        hive_op *op = hive_expert_host_next(host);
        hive_status status = wait_unless_stopped(self->node, op, SIGNALS_LONGEST_SLEEP_MS);
        const hive_expert_batch *batch = hive_op_expert_batch(op);
        for (size_t row = 0; batch && row < batch->rows; row++) {
            compute_row(self, &experts[batch->expert], batch, row);
        }
        if (batch && batch->gradients) {
            model_update(&experts[batch->expert], rate, 1);
        }
        ok = batch || status == HIVE_E_CANCELLED || complain("%s", hive_op_message(op));
        hive_op_free(op);
        ok = ok && saver_save_if_due(&self->checkpoint);
    }
    return ok;
}

static bool open_and_serve(peer *self, const settings *chosen, model *nets) {
    static const char *const names[] = {"weights", "velocities"};
    static char paths[COLUMNS][PATH_BYTES];
    hive_tensor tensors[COLUMNS][2];
    hive_expert experts[COLUMNS];
    for (int i = 0; i < COLUMNS; i++) {
        experts[i] = (hive_expert){.cell = {(int)chosen->common.shard, i},
                                   .state = describe(&nets[i], names, tensors[i])};
        if (self->checkpoint.path) {
            snprintf(paths[i], sizeof paths[i], "%s.%d", self->checkpoint.path, i);
            experts[i].checkpoint = paths[i];
        }
    }
    hive_expert_host_config config = {.name = chosen->common.name,
                                      .axes = 2,
                                      .experts = experts,
                                      .expert_count = COLUMNS,
                                      .input_width = nets->inputs,
                                      .output_width = nets->classes};
    hive_error error;
    hive_expert_host *host = hive_expert_host_open(self->node, &config, &error);
    self->checkpoint.save = save_host;
    self->checkpoint.handle = host;
    bool ok =
        host ? serve(self, host, nets, (float)chosen->common.rate) : complain("%s", error.message);
    ok = saver_finish(&self->checkpoint, ok);
    hive_expert_host_close(host);
    return ok;
}

static bool run_host(peer *self, const settings *chosen) {
    model nets[COLUMNS] = {0};
    bool ok = true;
    for (size_t i = 0; i < COLUMNS && ok; i++) {
        ok = model_open(&nets[i], (size_t)chosen->width, (size_t)chosen->common.hidden,
                        self->data.classes, model_random(&self->random)) ||
             complain("out of memory for the experts");
    }
    ok = ok && open_and_serve(self, chosen, nets);
    for (size_t i = 0; i < COLUMNS; i++) {
        model_close(&nets[i]);
    }
    return ok;
}

// -- The trainer --

typedef struct {
    peer *base;
    hive_mixture *mixture;
    model layers[2]; // the front and the gate: each a first layer with nothing after it
    size_t rows;
    size_t *indices;
    float *units[2]; // by layer; this and the rest have a row for each example
    float *slopes[2];
    float *outputs;
} trainer;

static bool open_layers(trainer *self, const settings *chosen) {
    const data_set *data = &self->base->data;
    const size_t widths[] = {(size_t)chosen->width, (size_t)chosen->common.group_size + COLUMNS};
    self->rows = (size_t)chosen->common.batch_size;
    self->indices = calloc(self->rows, sizeof *self->indices);
    self->outputs = calloc(self->rows, data->classes * sizeof(float));
    bool ok = self->indices && self->outputs;
    for (size_t i = 0; i < 2; i++) {
        self->units[i] = calloc(self->rows, widths[i] * sizeof(float));
        self->slopes[i] = calloc(self->rows, widths[i] * sizeof(float));
        ok = ok && self->units[i] && self->slopes[i] &&
             model_open(&self->layers[i], data->inputs, widths[i], 0,
                        model_random(&self->base->random));
    }
    return ok || complain("out of memory for the model and a batch");
}

static void close_layers(trainer *self) {
    for (size_t i = 0; i < 2; i++) {
        model_close(&self->layers[i]);
        free(self->units[i]);
        free(self->slopes[i]);
    }
    free(self->indices);
    free(self->outputs);
}

static hive_bundle trainer_bundle(const trainer *self, hive_tensor tensors[4]) {
    static const char *const names[] = {"front weights", "front velocities", "gate weights",
                                        "gate velocities"};
    describe(&self->layers[0], names, tensors);
    describe(&self->layers[1], names + 2, tensors + 2);
    return (hive_bundle){.tensors = tensors, .tensor_count = 4};
}

static hive_status save_trainer(void *self, const char *path, hive_error *error) {
    hive_tensor tensors[4];
    hive_bundle bundle = trainer_bundle(self, tensors);
    return hive_checkpoint_save(path, &bundle, error);
}

static bool resume_trainer(trainer *self, const char *path) {
    hive_tensor tensors[4];
    hive_bundle own = trainer_bundle(self, tensors);
    hive_error error = {.status = HIVE_E_NOT_FOUND};
    hive_bundle *file = path ? hive_checkpoint_load(path, &error) : NULL;
    bool ok = file ? hive_bundle_read(file, tensors, own.tensor_count, &error) == HIVE_OK
                   : error.status == HIVE_E_NOT_FOUND;
    hive_checkpoint_free(file);
    return ok || complain("%s", error.message);
}

// Of a random batch. The caller frees the op.
static hive_op *forward(trainer *self, const data_split *split, uint64_t *random) {
    peer *base = self->base;
    for (size_t row = 0; row < self->rows; row++) {
        self->indices[row] = (size_t)(model_random(random) % split->count);
        model_example example = data_example(&base->data, split, self->indices[row], base->inputs);
        for (size_t i = 0; i < 2; i++) {
            model_first_layer(&self->layers[i], &example,
                              self->units[i] + row * self->layers[i].hidden);
        }
    }
    return hive_mixture_forward(self->mixture, self->rows, self->units[0], self->units[1],
                                self->outputs);
}

// Adds the batch's losses and right guesses, and replaces its outputs by the gradient of their mean
// loss.
static void judge(trainer *self, const data_split *split, peer_score *sums) {
    peer *base = self->base;
    size_t classes = base->data.classes;
    for (size_t row = 0; row < self->rows; row++) {
        size_t label = data_example(&base->data, split, self->indices[row], base->inputs).label;
        float *outputs = self->outputs + row * classes;
        model_pass pass;
        memcpy(pass.probabilities, outputs, classes * sizeof(float));
        model_softmax(&pass, classes, label);
        sums->loss += pass.loss;
        sums->accuracy_percent += pass.guess == label ? 100 : 0;
        for (size_t i = 0; i < classes; i++) {
            outputs[i] = (pass.probabilities[i] - (float)(i == label)) / (float)self->rows;
        }
    }
}

static void update(trainer *self, float rate) {
    peer *base = self->base;
    for (size_t i = 0; i < 2; i++) {
        model *layer = &self->layers[i];
        for (size_t row = 0; row < self->rows; row++) {
            model_example example =
                data_example(&base->data, &base->data.train, self->indices[row], base->inputs);
            model_first_layer_backward(layer, &example, self->slopes[i] + row * layer->hidden);
        }
        model_update(layer, rate, 1);
    }
}

static bool take_step(trainer *self, float rate) {
    peer *base = self->base;
    hive_op *there = forward(self, &base->data.train, &base->random);
    hive_op *back = NULL;
    if (peer_await(base, there)) {
        judge(self, &base->data.train, &(peer_score){0});
        back = hive_mixture_backward(self->mixture, there, self->outputs, self->slopes[0],
                                     self->slopes[1]);
    }
    bool ok = back && peer_await(base, back);
    hive_op_free(back);
    hive_op_free(there);
    if (ok) {
        update(self, rate);
    }
    return ok;
}

static bool report(trainer *self, long step, long steps) {
    peer_score sums = {0};
    uint64_t random = 0; // so that each report has the same examples
    size_t rows = 0;
    for (; rows < EVALUATED; rows += self->rows) {
        hive_op *op = forward(self, &self->base->data.held_out, &random);
        bool ok = peer_await(self->base, op);
        hive_op_free(op);
        if (!ok) {
            return false;
        }
        judge(self, &self->base->data.held_out, &sums);
    }
    printf("step %5ld of %ld   held-out loss %.4f   accuracy %5.2f%%\n", step, steps,
           sums.loss / (double)rows, sums.accuracy_percent / (double)rows);
    return true;
}

// A batch whose experts were lost is skipped.
static bool train(trainer *self, const settings *chosen) {
    int failures = 0;
    bool ok = report(self, 0, chosen->steps);
    for (long step = 1; step <= chosen->steps && ok; step++) {
        failures = take_step(self, (float)chosen->common.rate) ? 0 : failures + 1;
        ok = failures < MAX_FAILURES && !stop_signal && saver_save_if_due(&self->base->checkpoint);
        if (ok && (int64_t)step * REPORTS % chosen->steps < REPORTS) {
            ok = report(self, step, chosen->steps);
        }
    }
    return ok;
}

static bool run_trainer(peer *base, const settings *chosen) {
    trainer self = {.base = base};
    hive_mixture_config config = {.name = chosen->common.name,
                                  .grid = {(int)chosen->common.group_size, COLUMNS},
                                  .input_width = (size_t)chosen->width,
                                  .output_width = base->data.classes,
                                  .k = (int)chosen->k};
    hive_error error;
    self.mixture = hive_mixture_open(base->node, &config, &error);
    bool ok = (self.mixture || complain("%s", error.message)) && open_layers(&self, chosen) &&
              resume_trainer(&self, base->checkpoint.path);
    if (ok) {
        base->checkpoint.save = save_trainer;
        base->checkpoint.handle = &self;
        ok = saver_finish(&base->checkpoint, train(&self, chosen));
    }
    close_layers(&self);
    hive_mixture_close(self.mixture);
    return ok;
}

int main(int argc, char **argv) {
    system_start(argc, argv);
    static peer self;
    settings chosen = parse_settings(argv + (argc > 0));
    bool ok = peer_open(&self, &chosen.common) && peer_join(&self, 60) &&
              (chosen.is_host ? run_host : run_trainer)(&self, &chosen);
    peer_close(&self);
    return peer_exit_code(ok);
}
