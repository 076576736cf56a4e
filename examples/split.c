// Split learning. Each client runs a first layer on its own shard, and a server runs two more:
//
//     cc -O2 examples/split.c -o split -pthread
//     ./split --group-size 2 --server --parallel     prints the address to join
//     ./split --group-size 2 --shard 1 --peers ADDRESS

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include "common/peer.h"

enum {
    VALIDATION_PART = 50, // one example in so many is kept from training
    MAX_VALIDATED = 500,
    MAX_FAILURES = 3 // in a row
};

typedef struct {
    peer_settings common;
    bool server;
    bool parallel;
    bool rotate;
    long width;
    long rounds;
    long batches;
    long sweeps;
    long test_every;
    long codec;
    long deadline_ms;
    double threshold;
    double threshold_decay;
    double enough_accuracy;
    double battery_gflop;
    double byte_flop;
} settings;

static settings parse_settings(char **arguments) {
    settings chosen = {.common = peer_defaults("split"),
                       .width = 32,
                       .rounds = 10,
                       .batches = 20,
                       .sweeps = 1,
                       .threshold_decay = 1,
                       .deadline_ms = 60000,
                       .battery_gflop = 1e6,
                       .byte_flop = 100};
    chosen.common.rate = 0.04;
    const flag flags[] = {
        PEER_FLAGS(chosen.common),
        PEER_CURVE_FLAGS(chosen.common),
        {"--server", "this peer serves first", .on = &chosen.server},
        {"--parallel", "all clients share each step, rather than take turns",
         .on = &chosen.parallel},
        {"--rotate", "the peer with the most battery serves next", .on = &chosen.rotate},
        {"--width", "units in the clients' layer", .integer = &chosen.width, .least = 1,
         .most = MODEL_MAX_HIDDEN},
        {"--rounds", "the rate falls over these", .integer = &chosen.rounds, .least = 1,
         .most = 1e9},
        {"--batches", "that this peer trains on in a round", .integer = &chosen.batches,
         .most = 1e9},
        {"--threshold", "clients don't learn from a batch with a lower loss",
         .real = &chosen.threshold, .most = 1e6},
        {"--threshold-decay", "each round multiplies the threshold by this",
         .real = &chosen.threshold_decay, .least = 1e-6, .most = 1},
        {"--sweeps", "times that a round goes over those batches", .integer = &chosen.sweeps,
         .least = 1, .most = 1e6},
        {"--test-every", "ask all for the test after so many rounds", .integer = &chosen.test_every,
         .most = 1e9},
        {"--enough", "end the run for all at this validation accuracy, in percent",
         .real = &chosen.enough_accuracy, .most = 100},
        {"--codec", "for activations and their gradients", .integer = &chosen.codec,
         .choices = "none|bf16|16bit|8bit|4bit"},
        {"--deadline-ms", "how long a peer is waited for", .integer = &chosen.deadline_ms,
         .least = 1, .most = INT32_MAX},
        {"--battery", "in GFLOP; the peer stops when it is empty", .real = &chosen.battery_gflop,
         .least = 1e-9, .most = 1e9},
        {"--byte-cost", "in FLOP, for each byte that is sent", .real = &chosen.byte_flop,
         .most = 1e9},
        {0}};
    flags_parse("split",
                "Split learning. Start --group-size peers that each have a --shard, and one of\n"
                "them with --server. Beyond loopback, set HIVE_SECRET.",
                flags, arguments);
    return chosen;
}

// It is large: make it static.
typedef struct {
    peer base; // its `net` is the front: a first layer with nothing after it
    model back;
    settings chosen;
    size_t validated;      // examples, which follow the shard
    uint64_t served;       // the last such round
    double flop;           // spent on arithmetic
    uint64_t sweep_random; // as the first sweep of a round began

    // The last batch.
    size_t *indices;
    float *activations;
    uint8_t *labels;
} split_peer;

static bool open_halves(split_peer *self) {
    peer *base = &self->base;
    const peer_settings *common = &self->chosen.common;
    size_t width = (size_t)self->chosen.width;
    size_t rows = (size_t)common->batch_size;
    uint64_t seed = (uint64_t)common->seed;
    self->validated = base->shard_count / VALIDATION_PART;
    self->validated = self->validated < MAX_VALIDATED ? self->validated : MAX_VALIDATED;
    base->shard_count -= self->validated;
    self->indices = calloc(rows, sizeof *self->indices);
    self->activations = calloc(rows, width * sizeof *self->activations);
    self->labels = calloc(rows, sizeof *self->labels);
    model_close(&base->net);
    return (model_open(&base->net, base->data.inputs, width, 0, seed) &&
            model_open(&self->back, width, (size_t)common->hidden, base->data.classes, ~seed) &&
            self->indices && self->activations && self->labels) ||
           complain("out of memory for the model and a batch");
}

static void close_halves(split_peer *self) {
    model_close(&self->back);
    free(self->indices);
    free(self->activations);
    free(self->labels);
}

// A forward pass costs a multiplication and an addition for each weight, and a backward pass two
// forward ones.
static void use_battery(split_peer *self, const model *half, size_t rows, int passes) {
    self->flop += 2 * (double)half->count * (double)rows * passes;
}

static float rate_in(const settings *chosen, uint64_t round) {
    double elapsed = (double)(round - 1) / (double)chosen->rounds;
    return elapsed < 1 ? (float)(chosen->common.rate * (1 - elapsed)) : 0;
}

// -- A client --

// The test is over the held-out examples that `train` uses, and each peer has a part of them.
static size_t tested_before(const split_peer *self, long shard) {
    size_t count = self->base.data.held_out.count;
    count = count < PEER_MAX_EVALUATED ? count : PEER_MAX_EVALUATED;
    return count * (size_t)shard / (size_t)self->chosen.common.group_size;
}

static size_t tested_index(const split_peer *self, size_t number) {
    size_t tested = tested_before(self, self->chosen.common.group_size);
    return (size_t)((uint64_t)number * self->base.data.held_out.count / tested);
}

// Which example has that number in this peer's pass. False if the pass is shorter.
static bool choose(split_peer *self, hive_split_pass pass, uint64_t number, size_t *index) {
    peer *base = &self->base;
    const peer_settings *common = &self->chosen.common;
    if (pass == HIVE_SPLIT_TRAINING) {
        *index = base->shard_first + (size_t)(model_random(&base->random) % base->shard_count);
        return number < (uint64_t)self->chosen.batches * (uint64_t)common->batch_size;
    }
    if (pass == HIVE_SPLIT_VALIDATION) {
        *index = base->shard_first + base->shard_count + (size_t)number;
        return number < self->validated;
    }
    number += tested_before(self, common->shard);
    *index = tested_index(self, (size_t)number);
    return number < tested_before(self, common->shard + 1);
}

// Gives the label.
static uint8_t run_front(peer *base, const data_split *split, size_t index, float *activations) {
    model_example example = data_example(&base->data, split, index, base->inputs);
    model_first_layer(&base->net, &example, activations);
    for (size_t unit = 0; unit < base->net.hidden; unit++) {
        activations[unit] = activations[unit] > 0 ? activations[unit] : 0;
    }
    return (uint8_t)example.label;
}

static size_t forward(split_peer *self, const hive_split_task *task) {
    peer *base = &self->base;
    const data_split *split =
        task->pass == HIVE_SPLIT_TEST ? &base->data.held_out : &base->data.train;
    size_t most = (size_t)self->chosen.common.batch_size;
    size_t rows = 0;
    peer_enter_round(base, task->round);
    if (task->pass == HIVE_SPLIT_TRAINING && task->batch == 0) {
        self->sweep_random = task->sweep == 0 ? base->random : self->sweep_random;
        base->random = self->sweep_random;
    }
    while (rows < most &&
           choose(self, task->pass, task->batch * most + rows, &self->indices[rows])) {
        self->labels[rows] = run_front(base, split, self->indices[rows],
                                       self->activations + rows * base->net.hidden);
        rows++;
    }
    use_battery(self, &base->net, rows, 1);
    return rows;
}

static void backward(split_peer *self, const hive_split_task *task) {
    peer *base = &self->base;
    size_t width = base->net.hidden;
    memset(base->net.gradients, 0, base->net.count * sizeof(float));
    for (size_t row = 0; row < task->rows; row++) {
        float *slopes = task->gradient + row * width;
        for (size_t unit = 0; unit < width; unit++) {
            slopes[unit] = self->activations[row * width + unit] > 0 ? slopes[unit] : 0;
        }
        model_example example =
            data_example(&base->data, &base->data.train, self->indices[row], base->inputs);
        model_first_layer_backward(&base->net, &example, slopes);
    }
    use_battery(self, &base->net, task->rows, 2);
}

// -- The server --

// The example lasts until the next one.
static model_example run_back(split_peer *self, const float *activations, size_t label,
                              model_pass *pass) {
    model_example example = {self->base.inputs, 0, label};
    for (uint32_t unit = 0; unit < self->back.inputs; unit++) {
        example.inputs[example.input_count] = (model_input){unit, activations[unit]};
        example.input_count += activations[unit] != 0;
    }
    model_forward(&self->back, &example, pass);
    return example;
}

static void serve(split_peer *self, const hive_split_task *task) {
    model *back = &self->back;
    bool trains = task->pass == HIVE_SPLIT_TRAINING;
    for (size_t row = 0; row < task->rows; row++) {
        // A client with other data may send any label.
        size_t label = ((const uint8_t *)task->labels)[row] % back->classes;
        model_pass pass;
        model_example example =
            run_back(self, task->activations + row * back->inputs, label, &pass);
        task->losses[row] = pass.loss;
        task->scores[row] = pass.guess == label ? 100 : 0;
        if (trains) {
            pass.probabilities[label] -= 1;
            model_propagate(back, &example, &pass);
        }
        for (size_t unit = 0; trains && unit < back->inputs; unit++) {
            const float *weights = back->weights + model_input_row(back, unit);
            task->gradient[row * back->inputs + unit] =
                model_dot(weights, pass.hidden, back->hidden) / (float)task->rows;
        }
    }
    if (trains) {
        model_update(back, rate_in(&self->chosen, task->round), task->rows);
    }
    use_battery(self, back, task->rows, trains ? 3 : 1);
}

// -- Reports --

static void print_score(const char *kind, peer_score score) {
    printf("%s loss %.4f   accuracy %5.2f%%\n", kind, score.loss, score.accuracy_percent);
}

// Every peer can make the first model from the seed, and so test it alone.
static void test_first_model(split_peer *self) {
    size_t count = tested_before(self, self->chosen.common.group_size);
    peer_score score = {0};
    for (size_t i = 0; i < count; i++) {
        size_t label = run_front(&self->base, &self->base.data.held_out, tested_index(self, i),
                                 self->activations);
        model_pass pass;
        run_back(self, self->activations, label, &pass);
        score.loss += pass.loss / (double)count;
        score.accuracy_percent += pass.guess == label ? 100 / (double)count : 0;
    }
    print_score("at first: held-out", score);
}

static peer_score score_of(const hive_split_report *report, hive_split_pass pass) {
    peer_score score = {0};
    double rows = 0;
    for (size_t i = 0; i < report->client_count; i++) {
        const hive_split_metrics *metrics = &report->clients[i].passes[pass];
        rows += (double)metrics->rows;
        double share = rows > 0 ? (double)metrics->rows / rows : 0;
        score.loss += share * (metrics->loss - score.loss);
        score.accuracy_percent += share * (metrics->score - score.accuracy_percent);
    }
    return score;
}

static void print_client(const hive_split_client *client) {
    static const char *const names[] = {"training", "validation", "test"};
    for (size_t pass = 0; pass < sizeof names / sizeof *names; pass++) {
        const hive_split_metrics *metrics = &client->passes[pass];
        printf("  client %02x%02x %-10s %6llu rows   loss %.4f   accuracy %5.2f%%   "
               "computed %.0f ms   awaited %.0f ms\n",
               client->id.bytes[0], client->id.bytes[1], names[pass],
               (unsigned long long)metrics->rows, metrics->loss, metrics->score,
               metrics->computing_ms, metrics->waiting_ms);
    }
}

static void print_report(const hive_split_task *task) {
    const hive_split_report *report = task->report;
    if (report->evaluation) {
        print_score("so far: held-out", score_of(report, HIVE_SPLIT_TEST));
        return;
    }
    if (report->refusal.status != HIVE_OK) {
        complain("%s", report->refusal.message);
    }
    printf("round %3llu   server %02x%02x   %zu peers   skipped %llu of %llu   ",
           (unsigned long long)task->round, report->server.bytes[0], report->server.bytes[1],
           report->client_count, (unsigned long long)report->skipped,
           (unsigned long long)report->batches);
    print_score("validation", score_of(report, HIVE_SPLIT_VALIDATION));
    if (report->finished) {
        for (size_t i = 0; i < report->client_count; i++) {
            print_client(&report->clients[i]);
        }
        print_score("at last: held-out", score_of(report, HIVE_SPLIT_TEST));
    }
}

// -- The loop --

static hive_split_result perform(split_peer *self, const hive_split_task *task) {
    const settings *chosen = &self->chosen;
    hive_split_result result = {.activations = self->activations, .labels = self->labels};
    switch (task->action) {
    case HIVE_SPLIT_FORWARD:
        result.rows = forward(self, task);
        break;
    case HIVE_SPLIT_SERVE:
        if (self->served != task->round) {
            printf("serving round %llu\n", (unsigned long long)task->round);
        }
        self->served = task->round;
        serve(self, task);
        break;
    case HIVE_SPLIT_BACKWARD:
        backward(self, task);
        break;
    case HIVE_SPLIT_UPDATE:
        model_update(&self->base.net, rate_in(chosen, task->round), 1);
        break;
    case HIVE_SPLIT_REPORT:
        print_report(task);
        break;
    }
    double spent = self->flop + chosen->byte_flop * (double)task->sent_bytes;
    result.battery = chosen->battery_gflop - spent / 1e9;
    return result;
}

// False if the curve can't be written.
static bool take_round(split_peer *self, const hive_split_task *task, hive_split_result *result) {
    const settings *chosen = &self->chosen;
    peer_score score = score_of(task->report, HIVE_SPLIT_VALIDATION);
    result->evaluate = chosen->test_every > 0 && task->round % (uint64_t)chosen->test_every == 0;
    result->finish =
        chosen->enough_accuracy > 0 && score.accuracy_percent >= chosen->enough_accuracy;
    return task->report->batches == 0 ||
           peer_plot(&self->base, &chosen->common, task->round, score);
}

// False if this peer can't go on. It saves between rounds, when the two halves belong together.
static bool take_task(split_peer *self, const hive_split_task *task, hive_split_result *result) {
    *result = perform(self, task);
    bool ends_round = task->report && !task->report->evaluation;
    if (ends_round && !take_round(self, task, result)) {
        return false;
    }
    if (task->report && task->report->finished) {
        return true;
    }
    if (result->battery <= 0) {
        printf("the battery is empty after %llu rounds\n",
               (unsigned long long)task->round - !ends_round);
        return false;
    }
    return !ends_round || saver_save_if_due(&self->base.checkpoint);
}

// After a failure the next call goes on, so a server or a client has time to come back.
static bool run(split_peer *self, hive_split *split) {
    hive_split_result result = {.battery = self->chosen.battery_gflop};
    bool finished = false;
    bool goes_on = true;
    for (int failures = 0; !finished && goes_on && !stop_signal;) {
        hive_op *op = hive_split_next(split, &result);
        if (peer_await(&self->base, op)) {
            const hive_split_task *task = hive_op_split_task(op);
            goes_on = take_task(self, task, &result);
            finished = goes_on && task->report && task->report->finished;
            failures = 0;
        } else {
            failures++;
            goes_on = failures < MAX_FAILURES;
        }
        hive_op_free(op);
    }
    return finished;
}

static hive_status save(void *split, const char *path, hive_error *error) {
    return hive_split_save(split, path, error);
}

static bool take_part(split_peer *self) {
    const settings *chosen = &self->chosen;
    const model *front = &self->base.net;
    const model *back = &self->back;
    const hive_tensor tensors[] = {
        {.data = front->weights, .count = front->count, .name = "front weights"},
        {.data = front->velocities, .count = front->count, .name = "front velocities"},
        {.data = back->weights, .count = back->count, .name = "back weights"},
        {.data = back->velocities, .count = back->count, .name = "back velocities"},
        {.data = front->gradients, .count = front->count, .name = "front gradients"}};
    hive_split_config config = {.name = chosen->common.name,
                                .server = chosen->server,
                                .front = {tensors, 2},
                                .back = {tensors + 2, 2},
                                .gradients = {tensors + 4, 1},
                                .width = (size_t)chosen->width,
                                .label_dtype = HIVE_U8,
                                .codec = (hive_codec)chosen->codec,
                                .deadline_ms = (int)chosen->deadline_ms,
                                .rounds = (uint64_t)chosen->rounds,
                                .clients = (int)chosen->common.group_size - 1,
                                .parallel = chosen->parallel,
                                .rotate = chosen->rotate,
                                .checkpoint = chosen->common.checkpoint,
                                .sweeps = (uint64_t)chosen->sweeps,
                                .threshold = chosen->threshold,
                                .threshold_decay = chosen->threshold_decay};
    self->base.losses.unit = "round";
    self->base.losses.steps = config.rounds;
    test_first_model(self);
    hive_error error;
    hive_split *split = hive_split_open(self->base.node, &config, &error);
    self->base.checkpoint.save = save;
    self->base.checkpoint.handle = split;
    bool ok = split ? run(self, split) : complain("%s", error.message);
    ok = saver_finish(&self->base.checkpoint, ok);
    hive_split_close(split);
    return ok;
}

int main(int argc, char **argv) {
    system_start(argc, argv);
    static split_peer self;
    self.chosen = parse_settings(argv + (argc > 0));
    bool ok = peer_open(&self.base, &self.chosen.common) && open_halves(&self) && take_part(&self);
    if (ok) {
        peer_print_hash(&self.base);
    }
    close_halves(&self);
    peer_close(&self.base);
    return peer_exit_code(ok);
}
