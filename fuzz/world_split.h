// Worlds of split learning, where a round counts as a step. The model is the front. The first
// update of a round writes the number of the version that it changes into the last mark, so a front
// from the middle of a round says where it comes from.

#ifndef WORLD_SPLIT_H
#define WORLD_SPLIT_H

#include "world.h"

#define WORLD_SPLIT_TASK 0.125 // of a batch's time

enum {
    WORLD_SPLIT_PARENT_MARK = LEDGER_MARKS - 1
};

static void world_split_choose(test_world *world) {
    hive_split_config *config = &world->split;
    *config = (hive_split_config){.width = 1, .rounds = 1000000};
    config->clients = (int)world->members - 1;
    config->deadline_ms = world_milliseconds(world->timeout);
    config->parallel = world_one_in(world, 2);
    config->rotate = world_one_in(world, 2);
    config->sweeps = world_one_in(world, 4) ? 2 : 1;
    world->features |= config->rotate ? WORLD_LONE_STEPS | WORLD_HALVES : WORLD_CLIENTS;
    world->features |= config->parallel && !config->rotate ? WORLD_COPIES : 0;
    world_choose_lists(world, false);
    world->freezes &= !(world->features & WORLD_COPIES); // it is the fixed weights that drift
    world->stall_timeout = world->timeout;
}

static void world_split_note(test_world *world) {
    world_note(world, "parallel %d, rotate %d, sweeps %d", world->split.parallel,
               world->split.rotate, (int)world->split.sweeps);
}

static void *world_split_open(world_peer *peer, hive_error *error) {
    hive_tensor front[WORLD_ALL_TENSORS];
    hive_tensor gradients[WORLD_TENSORS + 1];
    const hive_tensor back = {.data = peer->state_values, .count = 1, .name = "fixed"};
    hive_split_config config = peer->world->split;
    config.name = peer->world->name;
    config.server = peer->launch.serves;
    hivei_model_lists lists = world_lists(peer, front);
    config.front = lists.weights;
    config.frozen = lists.frozen;
    config.buffers = lists.buffers;
    config.gradients = world_describe(gradients, &peer->gradients, world_bulk_of(peer));
    gradients[config.gradients.count++] = world_typed_weight(peer->world, &peer->gradients);
    config.back = (hive_tensors){&back, config.rotate};
    config.width += peer->launch.odd_settings;
    config.checkpoint = world_checkpoint(peer);
    peer->state_values[0] = peer->model.fixed[0];
    peer->result = (hive_split_result){.battery = 1};
    return hive_split_open(world_node(peer), &config, error);
}

static void world_split_call(world_peer *peer) {
    peer->op = hive_split_next(peer->handle, &peer->result);
    peer->result.rows = 0;
    peer->result.evaluate = world_one_in(peer->world, 100);
}

// The version that the front is, or that it was at the start of this round.
static const ledger_version *world_split_base(world_peer *peer) {
    test_ledger *ledger = &peer->world->ledger;
    const ledger_version *base = ledger_find(ledger, world_marks(&peer->model), LEDGER_ANY_STEP);
    if (!base) {
        base = ledger_numbered(ledger, (size_t)peer->model.marks[WORLD_SPLIT_PARENT_MARK]);
    }
    return base ? base : world_recognise(peer, LEDGER_ANY_STEP);
}

static void world_split_follow(world_peer *peer, const ledger_version *version) {
    if (version != peer->process.held) {
        world_hold(peer, LEDGER_LOAD, version);
    }
}

// With `rotate` the back travels with the front, and must be of the same origin.
static void world_split_record_report(world_peer *peer, const hive_split_task *task) {
    test_world *world = peer->world;
    ledger_marks marks = world_marks(&peer->model);
    ledger_version *version = ledger_find(&world->ledger, marks, LEDGER_ANY_STEP);
    if (!version) {
        size_t trained = 0;
        for (size_t i = 0; i < task->report->client_count; i++) {
            trained += task->report->clients[i].passes[HIVE_SPLIT_TRAINING].rows > 0;
        }
        world_split_follow(peer, world_split_base(peer));
        version = world_add_step(peer, task->round, marks, trained, task->report->client_count);
    }
    if (version->parent != peer->process.held) {
        world_split_follow(peer, version);
        return;
    }
    world_take_step(peer, version);
    if (world->split.rotate) {
        world->ledger.entries[world->ledger.count - 1].displacement +=
            distance(peer->state_values[0], version->root->fixed);
    }
}

// One batch of training from each client, and from the server too if its role rotates.
static void world_split_forward(world_peer *peer, const hive_split_task *task) {
    static const float row[2] = {1, 1};
    bool has_data = peer->world->split.rotate || !peer->launch.serves;
    peer->result.rows = has_data && task->pass == HIVE_SPLIT_TRAINING && task->batch == 0;
    peer->result.activations = row;
    peer->result.labels = row;
    // With `rotate` a model is both halves, and the back comes only with a report.
    if (!peer->world->split.rotate) {
        world_split_follow(peer, world_split_base(peer));
    }
}

static void world_split_perform(world_peer *peer, const hive_split_task *task) {
    if (task->action == HIVE_SPLIT_FORWARD) {
        world_split_forward(peer, task);
    } else if (task->action == HIVE_SPLIT_BACKWARD) {
        world_draw_gradient(peer);
        world_draw_mark_gradient(peer, peer->index);
        world_draw_mark_gradient(peer, WORLD_COMMON_MARK);
    } else if (task->action == HIVE_SPLIT_UPDATE) {
        const ledger_version *base = world_split_base(peer);
        world_apply_gradient(peer);
        peer->model.marks[WORLD_SPLIT_PARENT_MARK] = (float)base->number;
    } else if (task->action == HIVE_SPLIT_REPORT && !task->report->evaluation) {
        world_split_record_report(peer, task);
        world_save_if_asked(peer);
        if (world_one_in(peer->world, 4)) {
            peer->result.battery = random_unit(&peer->world->random);
        }
    }
}

static void world_split_take_answer(world_peer *peer) {
    const hive_split_task *result = hive_op_split_task(peer->op);
    hive_split_task task = result ? *result : (hive_split_task){0};
    if (world_end_op(peer)) {
        peer->joined = true;
        world_split_perform(peer, &task);
        world_compute(peer, WORLD_SPLIT_TASK);
    }
}

static hive_status world_split_save(world_peer *peer, const char *path, hive_error *error) {
    return hive_split_save(peer->handle, path, error);
}

static void world_split_close(world_peer *peer) {
    hive_split_close(peer->handle);
}

static const world_kind world_split = {.name = "split learning",
                                       .features = WORLD_LARGE | WORLD_LONE_STEPS | WORLD_HALVES |
                                                   WORLD_COPIES | WORLD_CLIENTS | WORLD_OVER_TWO,
                                       .least_members = 3,
                                       .file_prefix = "front.",
                                       .choose = world_split_choose,
                                       .note = world_split_note,
                                       .open = world_split_open,
                                       .call = world_split_call,
                                       .has_answer = world_op_has_ended,
                                       .take_answer = world_split_take_answer,
                                       .save = world_split_save,
                                       .close = world_split_close};

#endif // WORLD_SPLIT_H
