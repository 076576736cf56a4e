// Federated averaging with a parameter server. One program is the server and its workers:
//
//     cc -O2 examples/server.c -o server -pthread
//     ./server --group-size 2 --overlap --json rounds.jsonl     prints the address to join
//     ./server --group-size 2 --worker --shard 0 --peers ADDRESS
//     ./server --group-size 2 --worker --shard 1 --peers ADDRESS

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include "common/peer.h"

enum {
    RECENT_SCORES = 5, // that the early stop looks at
    MAX_FAILED_ROUNDS = 3
};

typedef struct {
    peer_settings common;
    bool worker;
    bool overlap;
    bool extra_work;
    bool plain_momentum;
    long rounds;
    long quorum;
    long deadline_ms;
    long timeout_ms;
    long max_age;
    long max_lead;
    long optimizer;
    long sample;
    long codec;
    long stop_round;
    double stop_accuracy;
    double epochs;
    double compensation;
    double momentum;
    double server_rate;
    const char *json;
} settings;

static settings parse_settings(char **arguments) {
    settings chosen = {.common = peer_defaults("server"),
                       .rounds = 20,
                       .quorum = 1,
                       .deadline_ms = 60000,
                       .timeout_ms = 60000,
                       .epochs = 1,
                       .compensation = 0.04};
    const flag flags[] = {
        PEER_FLAGS(chosen.common),
        {"--worker", "train a shard, rather than serve", .on = &chosen.worker},
        {"--rounds", "the server runs these, and a worker's rate falls over them",
         .integer = &chosen.rounds, .least = 1, .most = 1e9},
        {"--codec", "for what this peer sends", .integer = &chosen.codec,
         .choices = "none|bf16|16bit|8bit|4bit"},
        {"--timeout-ms", "how long a worker does without a server", .integer = &chosen.timeout_ms,
         .least = 1, .most = INT32_MAX},
        {"--epochs", "in a round; this flag and the rest are the server's", .real = &chosen.epochs,
         .least = 1e-6, .most = 1e6},
        {"--quorum", "the least uploads that make a step", .integer = &chosen.quorum, .least = 1,
         .most = HIVE_MAX_GROUP_SIZE},
        {"--deadline-ms", "how long a round waits for a worker", .integer = &chosen.deadline_ms,
         .least = 1, .most = INT32_MAX},
        PEER_AGGREGATOR_FLAGS(chosen.common, "mean|median|trimmed-mean"),
        {"--extra-work", "faster workers train for longer", .on = &chosen.extra_work},
        {"--overlap", "workers train on while they exchange", .on = &chosen.overlap},
        {"--max-age", "drop uploads that are more steps old; 0 is the library's default",
         .integer = &chosen.max_age, .most = INT32_MAX},
        {"--max-lead", "the most rounds in one upload, with overlap; 0 is the library's default",
         .integer = &chosen.max_lead, .most = 1000},
        {"--sample", "workers that a round takes, by --seed; 0 is all", .integer = &chosen.sample,
         .most = HIVE_MAX_GROUP_SIZE},
        {"--optimizer", "of the server's steps", .integer = &chosen.optimizer,
         .choices = "average|adam|yogi"},
        {"--server-rate", "of those steps; 0 is the library's default", .real = &chosen.server_rate,
         .most = 1000},
        {"--compensation", "for stale uploads, with overlap", .real = &chosen.compensation,
         .most = 1e6},
        {"--momentum", "of the server's steps", .real = &chosen.momentum, .most = 0.999},
        {"--plain-momentum", "keep the compensation out of it", .on = &chosen.plain_momentum},
        {"--stop-round", "give up after this round if none of the last five",
         .integer = &chosen.stop_round, .most = 1e9},
        {"--stop-accuracy", "has reached this accuracy, in percent", .real = &chosen.stop_accuracy,
         .most = 100},
        {"--json", "write a line of JSON for each round to this file", .text = &chosen.json},
        PEER_CURVE_FLAGS(chosen.common),
        {0}};
    flags_parse("server",
                "Federated averaging. Start one server, and --group-size workers that each have a\n"
                "--shard. Beyond loopback, set HIVE_SECRET.",
                flags, arguments);
    return chosen;
}

// -- A worker --

static void train(peer *self, const settings *chosen, const hive_instruction *instruction) {
    double elapsed = (double)(instruction->round - 1) / (double)chosen->rounds;
    float rate = elapsed < 1 ? (float)(chosen->common.rate * (1 - elapsed)) : 0;
    size_t batch = (size_t)chosen->common.batch_size;
    double samples = instruction->epochs * (double)self->shard_count;
    peer_enter_round(self, instruction->round);
    for (uint64_t done = 0; (double)done < samples && !stop_signal; done += batch) {
        peer_backward(self, batch);
        model_update(&self->net, rate, batch);
    }
}

static bool follow_instructions(peer *self, const settings *chosen, hive_worker *worker) {
    bool ok = true;
    bool finished = false;
    while (ok && !finished && !stop_signal) {
        hive_op *op = hive_worker_next(worker, self->shard_count);
        ok = peer_await(self, op);
        const hive_instruction *instruction = hive_op_instruction(op);
        finished = ok && instruction->finished;
        if (ok && !finished) {
            printf("round %llu: %.3g epochs%s\n", (unsigned long long)instruction->round,
                   instruction->epochs, instruction->dropped ? "; an upload came too late" : "");
            ok = saver_save_if_due(&self->checkpoint);
        }
        if (ok && !finished) {
            train(self, chosen, instruction);
        }
        hive_op_free(op);
    }
    return finished;
}

static hive_status save_worker(void *worker, const char *path, hive_error *error) {
    return hive_worker_save(worker, path, error);
}

static bool work(peer *self, const settings *chosen) {
    hive_tensor weights = peer_weights(self);
    hive_worker_config config = {.name = chosen->common.name,
                                 .model = {&weights, 1},
                                 .codec = (hive_codec)chosen->codec,
                                 .timeout_ms = (int)chosen->timeout_ms,
                                 .checkpoint = chosen->common.checkpoint};
    hive_error error;
    hive_worker *worker = hive_worker_open(self->node, &config, &error);
    self->checkpoint.save = save_worker;
    self->checkpoint.handle = worker;
    bool ok = worker ? follow_instructions(self, chosen, worker) : complain("%s", error.message);
    ok = saver_finish(&self->checkpoint, ok);
    hive_worker_close(worker);
    return ok;
}

// -- The server --

typedef struct {
    FILE *json;  // may be NULL
    long rounds; // that the model holds, with those from before a restart
    double recent[RECENT_SCORES];
    double best;
    bool has_failed; // to write the curve
} history;

// The model as it is now, which holds `rounds`.
static peer_score evaluate(peer *self, const settings *chosen, history *past, uint64_t rounds) {
    past->rounds = (long)rounds;
    peer_score score = peer_report(self, "round", past->rounds, chosen->rounds);
    past->has_failed |= !peer_plot(self, &chosen->common, rounds, score);
    if (rounds > 0) {
        past->recent[rounds % RECENT_SCORES] = score.accuracy_percent;
        past->best = score.accuracy_percent > past->best ? score.accuracy_percent : past->best;
    }
    return score;
}

static void record(const history *past, const hive_server_report *report, peer_score score) {
    if (report->missing > 0) {
        printf("went on without %zu of the workers\n", report->missing);
    }
    if (past->json) {
        fprintf(
            past->json,
            "{\"round\":%llu,\"accuracy_percent\":%.2f,\"workers\":%zu,\"missing\":%zu,"
            "\"dropped\":%zu,\"training_ms\":%.1f,\"communication_ms\":%.1f,\"idle_ms\":%.1f}\n",
            (unsigned long long)report->round, score.accuracy_percent, report->workers,
            report->missing, report->dropped, report->training_ms, report->communication_ms,
            report->idle_ms);
        fflush(past->json);
    }
}

static bool should_stop_early(const history *past, const settings *chosen) {
    bool stops = past->rounds == chosen->stop_round;
    for (size_t i = 0; i < RECENT_SCORES; i++) {
        stops = stops && past->recent[i] < chosen->stop_accuracy;
    }
    return stops;
}

// A server that has started again with less than its workers hold gets their model, and no step.
static void take_report(peer *self, const settings *chosen, history *past,
                        const hive_server_report *report) {
    if (report->loaded) {
        printf("loaded round %llu\n", (unsigned long long)report->round);
    }
    peer_score score = evaluate(self, chosen, past, report->round);
    if (!report->loaded) {
        record(past, report, score);
    }
}

// A round that is short of its quorum goes on with the next call, so workers have time to return.
static bool run_round(peer *self, const settings *chosen, hive_server *server, history *past) {
    hive_status status = HIVE_E_NO_GROUP;
    for (int tries = 0; status == HIVE_E_NO_GROUP && tries < MAX_FAILED_ROUNDS; tries++) {
        hive_op *op = hive_server_round(server);
        if (peer_await(self, op)) {
            take_report(self, chosen, past, hive_op_server_report(op));
        }
        status = hive_op_status(op);
        hive_op_free(op);
    }
    return status == HIVE_OK && saver_save_if_due(&self->checkpoint);
}

static bool run_rounds(peer *self, const settings *chosen, hive_server *server, FILE *json) {
    history past = {.json = json};
    int64_t began_ms = clock_ms();
    bool stopped = false;
    self->losses.unit = "round";
    self->losses.steps = (uint64_t)chosen->rounds;
    evaluate(self, chosen, &past, hive_server_rounds(server));
    while (past.rounds < chosen->rounds && !stopped) {
        if (stop_signal || past.has_failed || !run_round(self, chosen, server, &past)) {
            return false;
        }
        stopped = should_stop_early(&past, chosen);
    }
    if (stopped) {
        printf("stopped early: the accuracy is still below %g%%\n", chosen->stop_accuracy);
    }
    hive_op *op = hive_server_finish(server);
    bool ok = peer_await(self, op);
    hive_op_free(op);
    if (ok && chosen->overlap) {
        evaluate(self, chosen, &past, hive_server_rounds(server)); // with the workers' last work
    }
    if (json) {
        fprintf(json,
                "{\"rounds\":%ld,\"stopped_early\":%s,\"best_accuracy_percent\":%.2f,"
                "\"total_ms\":%.1f}\n",
                past.rounds, stopped ? "true" : "false", past.best,
                (double)(clock_ms() - began_ms));
    }
    return ok && !past.has_failed;
}

static hive_status save_server(void *server, const char *path, hive_error *error) {
    return hive_server_save(server, path, error);
}

static bool serve(peer *self, const settings *chosen) {
    hive_tensor weights = peer_weights(self);
    hive_server_config config = {.name = chosen->common.name,
                                 .model = {&weights, 1},
                                 .quorum = (int)chosen->quorum,
                                 .deadline_ms = (int)chosen->deadline_ms,
                                 .workers = (int)chosen->common.group_size,
                                 .epochs = chosen->epochs,
                                 .extra_work = chosen->extra_work,
                                 .codec = (hive_codec)chosen->codec,
                                 .overlap = chosen->overlap,
                                 .max_age = (int)chosen->max_age,
                                 .compensation = chosen->compensation ? chosen->compensation : -1,
                                 .momentum = chosen->momentum,
                                 .plain_momentum = chosen->plain_momentum,
                                 .aggregator = peer_aggregator(&chosen->common),
                                 .checkpoint = chosen->common.checkpoint,
                                 .max_lead = (int)chosen->max_lead,
                                 .optimizer = (hive_server_optimizer)chosen->optimizer,
                                 .rate = chosen->server_rate,
                                 .sample = (int)chosen->sample,
                                 .seed = (uint64_t)chosen->common.seed};
    FILE *json = chosen->json ? system_open(chosen->json, "wb") : NULL;
    if (chosen->json && !json) {
        return complain("%s: %s", chosen->json, strerror(errno));
    }
    hive_error error;
    hive_server *server = hive_server_open(self->node, &config, &error);
    self->checkpoint.save = save_server;
    self->checkpoint.handle = server;
    bool ok = server ? run_rounds(self, chosen, server, json) : complain("%s", error.message);
    ok = saver_finish(&self->checkpoint, ok);
    hive_server_close(server);
    if (json && (ferror(json) | fclose(json))) {
        return complain("%s could not be written in full", chosen->json);
    }
    return ok;
}

int main(int argc, char **argv) {
    system_start(argc, argv);
    static peer self;
    settings chosen = parse_settings(argv + (argc > 0));
    bool ok = peer_open(&self, &chosen.common) && (chosen.worker ? work : serve)(&self, &chosen);
    if (ok) {
        peer_print_hash(&self);
    }
    peer_close(&self);
    return peer_exit_code(ok);
}
