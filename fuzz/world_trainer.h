// Worlds of trainers, in every mode. A batch moves the peer's own mark and the common one, so each
// step leaves marks that no other step has.

#ifndef WORLD_TRAINER_H
#define WORLD_TRAINER_H

#include "world.h"

enum {
    WORLD_TRAINER_BATCH = 8
};

// Then a peer's parameters hold changes of its own that the run has yet to get. They are kept to
// its own mark, so that the others still tell the version.
static bool world_trainer_runs_ahead(const test_world *world) {
    return world->trainer.overlap && world->trainer.mode != HIVE_MODE_GRADIENTS;
}

static void world_trainer_choose(test_world *world) {
    static const hive_codec codecs[] = {HIVE_CODEC_NONE, HIVE_CODEC_NONE, HIVE_CODEC_BF16,
                                        HIVE_CODEC_8BIT};
    static const int repair_steps[] = {0, 1, 5};
    hive_trainer_config *config = &world->trainer;
    *config = (hive_trainer_config){.nonblocking = true};
    config->mode = (hive_mode)world_below(world, 3);
    config->overlap = world_one_in(world, 3);
    config->target_batch_size = world_below(world, 2) * world->members * WORLD_TRAINER_BATCH;
    config->local_steps = 1 + (int)world_below(world, 2);
    config->repair_steps = repair_steps[world_below(world, HIVEI_COUNT(repair_steps))];
    config->codec = codecs[world_below(world, HIVEI_COUNT(codecs))];
    config->error_feedback = world_one_in(world, 2);
    config->min_peers = world->members > 3 && world_one_in(world, 4) ? 2 : 1;
    config->timeout_ms = world_milliseconds(world->timeout);
    config->stall_timeout_ms = world_milliseconds(world->stall_timeout);
    if (!world_trainer_runs_ahead(world) && world_one_in(world, 6)) {
        config->aggregator.rule = HIVE_RULE_MEDIAN;
    }
    world->features |= WORLD_HALVES | WORLD_GUARD | WORLD_MIN_PEERS | WORLD_CLIENTS;
    world->features |= config->min_peers == 1 ? WORLD_LONE_STEPS : 0;
    world->features |= config->mode == HIVE_MODE_GRADIENTS ? WORLD_COPIES : 0;
}

static void world_trainer_note(test_world *world) {
    const hive_trainer_config *config = &world->trainer;
    world_note(world,
               "mode %d, overlap %d, target %d, local steps %d, repair steps %d, codec %d, "
               "feedback %d, rule %d, min_peers %d",
               config->mode, config->overlap, (int)config->target_batch_size, config->local_steps,
               config->repair_steps, config->codec, config->error_feedback, config->aggregator.rule,
               config->min_peers);
}

static void *world_trainer_open(world_peer *peer, hive_error *error) {
    hive_tensor parameters[WORLD_TENSORS];
    hive_tensor gradients[WORLD_TENSORS];
    const hive_tensor moments = {.data = peer->state_values, .count = world_bulk_of(peer)};
    hive_trainer_config config = peer->world->trainer;
    config.run = peer->world->name;
    config.parameters = world_describe(parameters, &peer->model, world_bulk_of(peer));
    config.gradients = world_describe(gradients, &peer->gradients, world_bulk_of(peer));
    config.optimizer_state = (hive_tensors){&moments, 1};
    config.checkpoint = world_checkpoint(peer);
    config.min_peers = HIVEI_MAX(config.min_peers, peer->launch.min_peers);
    config.overlap ^= peer->launch.odd_settings;
    return hive_trainer_open(world_node(peer), &config, error);
}

// The second moment is kept as Adam keeps it, so that an absurd gradient leaves an infinity there.
static void world_trainer_apply(world_peer *peer) {
    world_apply_gradient(peer);
    for (size_t i = 0; i < WORLD_SMALL_BULK - 1; i++) {
        float gradient = peer->gradients.bulk[i];
        peer->state_values[i] = 0.9F * peer->state_values[i] + 0.1F * gradient * gradient;
    }
}

static void world_trainer_record_step(world_peer *peer, uint64_t step, size_t peers) {
    ledger_marks marks = world_marks(&peer->model);
    const hive_trainer *trainer = peer->handle;
    // Such a peer keeps a part of its difference from all others, so only its copy of the shared
    // model tells the version.
    if (trainer->buffers.rises && trainer->config.overlap) {
        memcpy(marks.values, trainer->replica.anchors[0], sizeof marks.values);
    }
    marks.hidden = world_trainer_runs_ahead(peer->world) ? peer->index : LEDGER_NO_MARK;
    ledger_version *version = peers > 1 ? ledger_find(&peer->world->ledger, marks, step) : NULL;
    if (!version || version->peers != peers) {
        version = world_add_step(peer, step, marks, peers, peers);
    }
    world_take_step(peer, version);
}

// A step on gradients ends with the user's update. In the local modes it comes before any answer.
static void world_trainer_obey(world_peer *peer, const hive_advice *advice) {
    bool local = peer->world->trainer.mode != HIVE_MODE_GRADIENTS;
    peer->refused |= advice->refused;
    if (advice->action == HIVE_LOADED) {
        world_hold(peer, LEDGER_LOAD, world_recognise(peer, advice->step));
    } else if (local && advice->step != peer->process.held->step) {
        world_trainer_record_step(peer, advice->step, advice->peers);
    }
    if (advice->action == HIVE_APPLY) {
        world_trainer_apply(peer);
        if (!local) {
            world_trainer_record_step(peer, advice->step + 1, advice->peers);
        }
        world_compute(peer, 0);
        return;
    }
    world_save_if_asked(peer);
    world_draw_gradient(peer);
    world_draw_mark_gradient(peer, peer->index);
    if (!world_trainer_runs_ahead(peer->world)) {
        world_draw_mark_gradient(peer, WORLD_COMMON_MARK);
    }
    peer->samples = WORLD_TRAINER_BATCH;
    world_compute(peer, 1);
}

static void world_trainer_call(world_peer *peer) {
    hive_advice advice;
    hive_error error;
    hive_status status = hive_trainer_next(peer->handle, peer->samples, &advice, &error);
    peer->samples = 0;
    if (status == HIVE_OK) {
        world_trainer_obey(peer, &advice);
    } else if (status != HIVE_PENDING) {
        world_fail(peer, status, error.message, status == HIVE_E_NO_GROUP);
    }
}

// A user would call after every poll. Looking inside only saves those calls.
static bool world_trainer_has_answer(const world_peer *peer) {
    return ((const hive_trainer *)peer->handle)->peer.woken;
}

static hive_status world_trainer_save(world_peer *peer, const char *path, hive_error *error) {
    return hive_trainer_save(peer->handle, path, error);
}

static void world_trainer_close(world_peer *peer) {
    hive_trainer_close(peer->handle);
}

static const world_kind world_trainer = {.name = "trainer",
                                         .features = WORLD_LARGE | WORLD_LONE_STEPS | WORLD_HALVES |
                                                     WORLD_GUARD | WORLD_COPIES | WORLD_MIN_PEERS |
                                                     WORLD_CLIENTS | WORLD_OVER_TWO,
                                         .least_members = 2,
                                         .choose = world_trainer_choose,
                                         .note = world_trainer_note,
                                         .open = world_trainer_open,
                                         .call = world_trainer_call,
                                         .has_answer = world_trainer_has_answer,
                                         .take_answer = world_trainer_call,
                                         .save = world_trainer_save,
                                         .close = world_trainer_close};

#endif // WORLD_TRAINER_H
