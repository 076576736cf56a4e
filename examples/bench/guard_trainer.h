// The runs of guard.c in which every peer has a trainer.

#ifndef BENCH_GUARD_TRAINER_H
#define BENCH_GUARD_TRAINER_H

#include "guard.h"

typedef struct {
    peer *self;
    hive_trainer *trainer;
    size_t samples; // to report
    bool waiting;
    bool done;
    uint64_t step; // the last that it was told of
} training_peer;

// What the peers compute between them while the fastest does its batches of a step.
static uint64_t target_batch_size(const trial *run) {
    int64_t samples = 0;
    for (const peer *each = run->peers; each < run->peers + run->peer_count; each++) {
        samples += run->step_batches * BATCH_TIME / each->batch_time * each->batch_size;
    }
    return run->step_batches > 1 ? (uint64_t)samples : 0;
}

static training_peer open_trainer(trial *run, peer *self, uint64_t steps) {
    hive_tensor weights = weights_of(self);
    hive_tensor gradients = {.data = self->net.gradients, .count = self->net.count};
    hive_tensor velocities = {.data = self->net.velocities, .count = self->net.count};
    hive_trainer_config config = {.run = "bench",
                                  .parameters = {&weights, 1},
                                  .gradients = {&gradients, 1},
                                  .optimizer_state = {&velocities, 1},
                                  .mode = run->mode->mode,
                                  .target_batch_size = target_batch_size(run),
                                  .local_steps = run->step_batches,
                                  .overlap = run->mode->overlap,
                                  .steps = steps,
                                  .min_peers = run->peer_count - run->scene->bad_peer,
                                  .checkpoint = self->checkpoint,
                                  .nonblocking = true};
    hive_error error;
    training_peer opened = {self, .trainer = hive_trainer_open(self->node, &config, &error)};
    require(run, opened.trainer, error.message);
    return opened;
}

static void follow_advice(trial *run, training_peer *each, const hive_advice *advice) {
    count_refusal(run, each->self, advice->refused);
    run->result.updates += !each->self->bad && advice->step == each->step + 1;
    each->step = advice->step;
    each->done = advice->action == HIVE_DONE;
    if (advice->action == HIVE_APPLY) {
        apply_gradient(run, each->self, advice->step);
    } else if (!each->done) {
        compute_batch(run, each->self);
        each->samples = (size_t)each->self->batch_size;
    }
}

// One turn of a user's loop, if one is due. A bad peer may diverge, and then leaves.
static bool poll_trainer(trial *run, training_peer *each) {
    bool is_idle = each->waiting || each->done;
    if (is_idle ? !each->trainer->peer.woken : is_busy(run, each->self)) {
        return false;
    }
    hive_advice advice;
    hive_error error;
    hive_status status = hive_trainer_next(each->trainer, each->samples, &advice, &error);
    require(run, status >= HIVE_OK || each->self->bad, error.message);
    each->samples = 0;
    each->waiting = status == HIVE_PENDING;
    each->done = each->done || status < HIVE_OK;
    if (status == HIVE_OK) {
        follow_advice(run, each, &advice);
    }
    return true;
}

// Trains up to that step, and saves.
static const model *run_trainers(trial *run, uint64_t steps) {
    training_peer all[MAX_PEERS] = {0};
    for (int i = 0; i < run->peer_count; i++) {
        all[i] = open_trainer(run, &run->peers[i], steps);
    }
    for (int done = 0; done < run->peer_count;) {
        bool called = false;
        done = 0;
        for (int i = 0; i < run->peer_count; i++) {
            called = poll_trainer(run, &all[i]) || called;
            done += all[i].done;
        }
        if (!called) {
            step_world(run);
        }
    }
    for (int i = 0; i < run->peer_count; i++) {
        hive_error error;
        hive_status status = hive_trainer_save(all[i].trainer, all[i].self->checkpoint, &error);
        require(run, status == HIVE_OK || all[i].self->bad, error.message);
        hive_trainer_close(all[i].trainer);
    }
    return &run->peers[0].net;
}

#endif
