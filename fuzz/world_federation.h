// Worlds of a federation. Each peer's user draws new marks after each round, so a joiner's marks
// say whose model it has been given, and of which round.

#ifndef WORLD_FEDERATION_H
#define WORLD_FEDERATION_H

#include "world.h"

// A joiner is expected to know of the peers that came before it, and have been there for this long.
#define WORLD_FEDERATION_NOTICE (3 * HIVEI_SECOND)

static void world_federation_choose(test_world *world) {
    static const hive_rule rules[] = {HIVE_RULE_MEAN, HIVE_RULE_MEAN, HIVE_RULE_MEDIAN,
                                      HIVE_RULE_TRIMMED_MEAN, HIVE_RULE_KRUM};
    hive_federation_config *config = &world->federation;
    *config = (hive_federation_config){.size = (int)world->members};
    config->deadline_ms = world_milliseconds(world->timeout);
    config->topology = (hive_topology)world_below(world, HIVE_TOPOLOGY_LIST);
    config->degree = config->topology == HIVE_TOPOLOGY_RANDOM ? 2 : 0;
    config->aggregator.rule = rules[world_below(world, HIVEI_COUNT(rules))];
    world_choose_lists(world, true);
    world->features |= config->topology == HIVE_TOPOLOGY_FULL ? WORLD_HALVES : 0;
}

static void world_federation_note(test_world *world) {
    world_note(world, "topology %d, rule %d", world->federation.topology,
               world->federation.aggregator.rule);
}

static void *world_federation_open(world_peer *peer, hive_error *error) {
    hive_tensor tensors[WORLD_ALL_TENSORS];
    hive_federation_config config = peer->world->federation;
    config.name = peer->world->name;
    hivei_model_lists lists = world_lists(peer, tensors);
    config.model = lists.weights;
    config.buffers = lists.buffers;
    config.frozen = lists.frozen;
    config.rank = (int)peer->launch.rank;
    config.size += peer->launch.odd_settings;
    config.checkpoint = world_checkpoint(peer);
    return hive_federation_open(world_node(peer), &config, error);
}

static void world_federation_call(world_peer *peer) {
    peer->op = peer->joined ? hive_federation_round(peer->handle, 10 + 7 * peer->index)
                            : hive_federation_join(peer->handle);
}

static void world_federation_record_join(world_peer *peer) {
    test_world *world = peer->world;
    const ledger_version *version = world_recognise(peer, LEDGER_ANY_STEP);
    int64_t since = HIVEI_MIN(peer->opened_at, world_now(world) - WORLD_FEDERATION_NOTICE);
    const ledger_version *best = world_best_of_others(peer, since);
    // The run goes on while the model travels, and a source offers what it began its round with.
    while (best && best->made_at > peer->opened_at) {
        best = best->parent;
    }
    best = best ? best->parent : NULL;
    ledger_entry *entry = ledger_add(&world->ledger, LEDGER_JOIN, &peer->process);
    entry->from = best;
    entry->to = version;
    if (version != peer->process.held) {
        world_hold(peer, LEDGER_LOAD, version);
    }
    peer->joined = true;
}

// A round may hand over a neighbour's model whole: under Krum, which is one way to mix, or in place
// of a model that gives way. Only that changes the origin or the count of rounds.
static void world_federation_record_round(world_peer *peer, const hive_federation_report *report) {
    test_world *world = peer->world;
    const ledger_version *held = peer->process.held;
    const ledger_version *given =
        ledger_find(&world->ledger, world_marks(&peer->model), LEDGER_ANY_STEP);
    bool counts_on = report->round == peer->round + 1;
    if (given && given != held && (given->root != held->root || !counts_on)) {
        world_hold(peer, LEDGER_LOAD, given);
    }
    peer->missing = report->missing + report->refused;
    if (peer->process.held != held && report->round == given->step) {
        return; // its source had only just joined
    }
    world_draw_marks(&peer->model, &world->random);
    world_take_step(peer, world_add_step(peer, report->round, world_marks(&peer->model),
                                         report->received + 1, world->members));
}

static void world_federation_take_answer(world_peer *peer) {
    const hive_federation_report *result = hive_op_federation_report(peer->op);
    hive_federation_report report = result ? *result : (hive_federation_report){0};
    if (!world_end_op(peer)) {
        return;
    }
    if (peer->joined) {
        world_federation_record_round(peer, &report);
    } else {
        world_federation_record_join(peer);
    }
    peer->round = report.round;
    world_save_if_asked(peer);
    world_draw_gradient(peer);
    world_apply_gradient(peer);
    world_compute(peer, 1);
}

static hive_status world_federation_save(world_peer *peer, const char *path, hive_error *error) {
    return hive_federation_save(peer->handle, path, error);
}

static void world_federation_close(world_peer *peer) {
    hive_federation_close(peer->handle);
}

static const world_kind world_federation = {.name = "federation",
                                            .features = WORLD_LARGE | WORLD_HALVES | WORLD_OVER_TWO,
                                            .least_members = 3,
                                            .mixes = true,
                                            .choose = world_federation_choose,
                                            .note = world_federation_note,
                                            .open = world_federation_open,
                                            .call = world_federation_call,
                                            .has_answer = world_op_has_ended,
                                            .take_answer = world_federation_take_answer,
                                            .save = world_federation_save,
                                            .close = world_federation_close};

#endif // WORLD_FEDERATION_H
