// The runs of guard.c in which every peer is a worker of a parameter server.

#ifndef BENCH_GUARD_SERVER_H
#define BENCH_GUARD_SERVER_H

#include "guard.h"

typedef struct {
    peer *self;
    hive_worker *worker;
    hive_op *op; // NULL while it trains
    bool done;
} working_peer;

// The first shard is the largest. With uneven speeds, the fast do theirs as extra work.
static double epochs_in_round(const trial *run) {
    double batches = (double)run->step_batches / (run->scene->slow_peers > 0 ? UNEVEN : 1);
    return batches * run->peers[0].batch_size / (double)run->peers[0].shard_count;
}

static hive_server *open_server(trial *run) {
    peer *self = &run->peers[SERVER];
    hive_tensor weights = weights_of(self);
    hive_server_config config = {.name = "bench",
                                 .model = {&weights, 1},
                                 .workers = run->peer_count,
                                 .epochs = epochs_in_round(run),
                                 .extra_work = run->scene->slow_peers > 0,
                                 .overlap = run->mode->overlap,
                                 .checkpoint = self->checkpoint};
    hive_error error;
    hive_server *server = hive_server_open(self->node, &config, &error);
    require(run, server, error.message);
    return server;
}

static working_peer open_worker(trial *run, peer *self) {
    hive_tensor weights = weights_of(self);
    hive_worker_config config = {.name = "bench", .model = {&weights, 1}};
    hive_error error;
    working_peer opened = {self, .worker = hive_worker_open(self->node, &config, &error)};
    require(run, opened.worker, error.message);
    return opened;
}

static void follow_instruction(trial *run, working_peer *each,
                               const hive_instruction *instruction) {
    peer *self = each->self;
    count_refusal(run, self, instruction->refused);
    each->done = instruction->finished;
    if (each->done) {
        return;
    }
    double batches = instruction->epochs * (double)self->shard_count / self->batch_size;
    for (int batch = 0; batch == 0 || batch + 0.5 < batches; batch++) {
        compute_batch(run, self);
        apply_gradient(run, self, instruction->round - 1);
    }
    run->result.updates += !self->bad;
}

// A bad worker may diverge, and then asks again.
static void poll_worker(trial *run, working_peer *each) {
    if (each->op && hive_op_status(each->op) != HIVE_PENDING) {
        const hive_instruction *instruction = hive_op_instruction(each->op);
        require(run, instruction || each->self->bad, hive_op_message(each->op));
        if (instruction) {
            follow_instruction(run, each, instruction);
        }
        hive_op_free(each->op);
        each->op = NULL;
    }
    if (!each->op && !each->done && !is_busy(run, each->self)) {
        each->op = hive_worker_next(each->worker, each->self->shard_count);
    }
}

static void await_server(trial *run, working_peer *all, hive_op *op) {
    while (hive_op_status(op) == HIVE_PENDING) {
        step_world(run);
        for (int i = 0; i < run->peer_count; i++) {
            poll_worker(run, &all[i]);
        }
    }
    require(run, hive_op_status(op) == HIVE_OK, hive_op_message(op));
    hive_op_free(op);
}

// Trains up to that round, and saves.
static const model *run_server(trial *run, uint64_t rounds) {
    hive_server *server = open_server(run);
    working_peer all[MAX_PEERS] = {0};
    for (int i = 0; i < run->peer_count; i++) {
        all[i] = open_worker(run, &run->peers[i]);
    }
    while (hive_server_rounds(server) < rounds) {
        await_server(run, all, hive_server_round(server));
    }
    await_server(run, all, hive_server_finish(server));
    hive_error error;
    hive_status status = hive_server_save(server, run->peers[SERVER].checkpoint, &error);
    require(run, status == HIVE_OK, error.message);
    for (int i = 0; i < run->peer_count; i++) {
        hive_op_free(all[i].op);
        hive_worker_close(all[i].worker);
    }
    hive_server_close(server);
    return &run->peers[SERVER].net;
}

#endif
