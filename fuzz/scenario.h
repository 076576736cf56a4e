// Runs a scenario, which is a few simulated peers that use the public API, and edits their
// messages. An input is the scenario u8, its variant u8, and up to TAMPER_MAX_EDITS edits. With no
// edit every op must succeed. With any, no node may spin, and what an op says must be safe to
// print.

#ifndef SCENARIO_H
#define SCENARIO_H

#include "tamper.h"

#define SCENARIO_TICK (10 * HIVEI_MILLISECOND)
#define SCENARIO_LATE (300 * HIVEI_MILLISECOND)
#define SCENARIO_LONGEST (8 * HIVEI_SECOND)

enum {
    SCENARIO_MAX_COUNT = 16,
    SCENARIO_VARIANTS = 8,
    SCENARIO_HEAD_SIZE = 2,
    SCENARIO_MAX_EVENTS_PER_TICK = 8000, // a node that never sleeps has 10,000
    SCENARIO_MAX_FAILURES = 3,           // after which a peer gives up
    SCENARIO_TIMEOUT_MS = 1000,
    SCENARIO_MAX_VALUES = 20000
};

typedef struct {
    size_t index;
    unsigned variant;
    hive_node *node;
    hive_node *const *nodes;
    void *handle;
    hive_op *op; // the last one, which has ended
    int turn;    // how often `next` has run
    int failures;
    bool done;
    hive_tensor model[2];
    hive_tensor spare[2]; // of the same form
} scenario_peer;

typedef struct {
    const char *name;
    // A letter for each: n is a node, c a client, and l a node that comes late. The scenario
    // doesn't wait for those in capitals.
    const char *peers;
    // Starts the peer's next op. After NULL it runs again at the next tick, unless `done` is set.
    hive_op *(*next)(scenario_peer *peer);
    void (*close)(scenario_peer *peer); // optional
    bool edits_the_join;
} scenario;

typedef struct {
    tamper tampering;
    const scenario *script;
    unsigned variant;
    scenario_peer peers[TAMPER_MAX_NODES];
} scenario_run;

// How many messages each had in its last run, for the mutator to aim at.
static size_t scenario_lengths[SCENARIO_MAX_COUNT][SCENARIO_VARIANTS];

static void scenario_check_text(const char *text) {
    for (const char *at = text; *at; at++) {
        SIM_REQUIRE((uint8_t)*at >= ' ', "a message is not safe to print");
        SIM_REQUIRE(*at != 0x7f, "a message is not safe to print");
    }
}

static void scenario_log(hive_log_level level, const char *line, void *user) {
    (void)level, (void)user;
    scenario_check_text(line);
}

static void scenario_note(scenario_peer *peer, hive_status status, const char *message) {
    scenario_check_text(message);
    peer->failures += status < 0;
    peer->done |= peer->failures >= SCENARIO_MAX_FAILURES;
    if (status < 0 && getenv("HIVE_FUZZ_VERBOSE")) {
        fprintf(stderr, "peer %zu, turn %d: %s\n", peer->index, peer->turn, message);
    }
}

// Reads every byte, for the sanitizer to check.
static void scenario_touch(const void *data, size_t size) {
    void *copy = sim_allocate(size + 1);
    hivei_copy(copy, data, size);
    SIM_REQUIRE(size == 0 || memcmp(copy, data, size) == 0, "bytes changed while they were read");
    free(copy);
}

// The last two variants are large enough to be streamed in several chunks and pieces.
static void scenario_make_tensors(const scenario_peer *peer, hive_tensor tensors[2]) {
    static const int64_t shape[] = {2, 3};
    size_t count = peer->variant >= SCENARIO_VARIANTS - 2 ? SCENARIO_MAX_VALUES : 40;
    tensors[0] = (hive_tensor){.count = 6, .name = "bias", .shape = shape, .dimensions = 2};
    tensors[1] = (hive_tensor){.count = count, .name = "weights"};
    for (size_t i = 0; i < 2; i++) {
        tensors[i].data = sim_allocate(tensors[i].count * sizeof(float));
        *(float *)tensors[i].data = 1 + (float)peer->index;
    }
}

static void scenario_open_peer(scenario_run *run) {
    tamper *state = &run->tampering;
    scenario_peer *peer = &run->peers[state->node_count];
    *peer = (scenario_peer){.index = state->node_count, .variant = run->variant};
    hive_config config = {.listen = "0.0.0.0:0", .secret = "fuzz", .log = scenario_log};
    config.peers = peer->index > 0 ? hive_address(state->nodes[0]) : NULL;
    config.client = strchr("cC", run->script->peers[peer->index]) != NULL;
    config.plaintext = run->variant % 2;
    peer->node = sim_open(sim_host_add(state->world), &config, NULL);
    SIM_REQUIRE(peer->node != NULL, "a node did not open");
    peer->nodes = state->nodes;
    scenario_make_tensors(peer, peer->model);
    scenario_make_tensors(peer, peer->spare);
    tamper_add(state, peer->node);
}

static void scenario_tick(tamper *state) {
    int64_t end = sim_now(state->world) + SCENARIO_TICK;
    for (int events = 0; sim_step(state->world, end); events++) {
        SIM_REQUIRE(events < SCENARIO_MAX_EVENTS_PER_TICK, "a node spins");
        tamper_records(state);
    }
}

static void scenario_advance(const scenario *script, scenario_peer *peer) {
    if (peer->done || (peer->op && hive_op_status(peer->op) == HIVE_PENDING)) {
        return;
    }
    if (peer->op) {
        scenario_note(peer, hive_op_status(peer->op), hive_op_message(peer->op));
    }
    hive_op *next = peer->done ? NULL : script->next(peer);
    hive_op_free(peer->op);
    peer->op = next;
    peer->turn++;
}

// Returns whether all who are waited for are done.
static bool scenario_execute(scenario_run *run) {
    tamper *state = &run->tampering;
    const char *letters = run->script->peers;
    while (letters[state->node_count] && letters[state->node_count] != 'l') {
        scenario_open_peer(run);
    }
    if (!run->script->edits_the_join) {
        sim_run(state->world, SCENARIO_LATE);
    }
    state->active = true;
    bool over = false;
    for (int64_t time = 0; time < SCENARIO_LONGEST && !over; time += SCENARIO_TICK) {
        while (time >= SCENARIO_LATE && letters[state->node_count]) {
            scenario_open_peer(run);
        }
        over = !letters[state->node_count];
        for (size_t i = 0; i < state->node_count; i++) {
            scenario_advance(run->script, &run->peers[i]);
            over &= run->peers[i].done || letters[i] <= 'Z';
        }
        scenario_tick(state);
    }
    state->active = false;
    return over;
}

// Handles may be closed before their node or after it.
static void scenario_close_peer(const scenario *script, scenario_peer *peer) {
    bool node_first = (peer->index + peer->variant) % 2;
    hive_close(node_first ? peer->node : NULL);
    hive_op_free(peer->op);
    if (script->close) {
        script->close(peer);
    }
    hive_close(node_first ? NULL : peer->node);
    for (size_t i = 0; i < 2; i++) {
        free(peer->model[i].data);
        free(peer->spare[i].data);
    }
}

// `hook` may be NULL. It gets the tamper.
static void scenario_fuzz(const scenario *scenarios, size_t count, sim_hook *hook,
                          hive_bytes input) {
    if (input.size < SCENARIO_HEAD_SIZE) {
        return;
    }
    size_t number = input.data[0] % count;
    scenario_run run = {.script = &scenarios[number], .variant = input.data[1] % SCENARIO_VARIANTS};
    tamper *state = &run.tampering;
    state->edit_count =
        HIVEI_MIN((input.size - SCENARIO_HEAD_SIZE) / sizeof(edit), TAMPER_MAX_EDITS);
    hivei_copy(state->edits, input.data + SCENARIO_HEAD_SIZE, state->edit_count * sizeof(edit));
    state->world = sim_world_open(run.variant);
    state->world->defaults.delay = 2 * HIVEI_MILLISECOND;
    state->world->hook = hook;
    state->world->hook_user = state;

    bool succeeded = scenario_execute(&run);
    if (getenv("HIVE_FUZZ_VERBOSE")) {
        fprintf(stderr, "%s, variant %u: %zu messages in %.2f s\n", run.script->name, run.variant,
                state->message_count, (double)sim_now(state->world) / HIVEI_SECOND);
    }
    if (state->edit_count == 0) {
        scenario_lengths[number][run.variant] = state->message_count;
    }
    for (size_t i = 0; i < state->node_count; i++) {
        succeeded &= run.peers[i].failures == 0;
        scenario_close_peer(run.script, &run.peers[i]);
    }
    SIM_REQUIRE(succeeded || state->edit_count > 0, "a scenario failed with no edit");
    tamper_free(state);
    sim_world_close(state->world);
}

// -- Mutating --

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

// Most edits go to fields, since that is where the protocols differ.
static edit scenario_draw_edit(uint64_t *random, size_t length) {
    uint64_t words[2] = {sim_random(random), sim_random(random)};
    edit change;
    memcpy(&change, words, sizeof change);
    size_t message = sim_random(random) % length;
    change.message[0] = (uint8_t)message;
    change.message[1] = (uint8_t)(message >> 8);
    change.kind %= sim_random(random) % 2 ? EDIT_REPLACE : EDIT_KINDS;
    change.again |= sim_random(random) % 4 ? 0 : 248;
    return change;
}

// A run is too slow for blind changes to bytes. So this adds a whole edit, or draws one again.
static size_t scenario_mutate(size_t count, uint8_t *data, size_t size, size_t most,
                              unsigned seed) {
    uint64_t random = seed;
    if (most < SCENARIO_HEAD_SIZE + TAMPER_MAX_EDITS * sizeof(edit)) {
        return LLVMFuzzerMutate(data, size, most);
    }
    if (size < SCENARIO_HEAD_SIZE || sim_random(&random) % 4 == 0) {
        data[0] = (uint8_t)(sim_random(&random) % count);
        data[1] = (uint8_t)(sim_random(&random) % SCENARIO_VARIANTS);
        size = SCENARIO_HEAD_SIZE;
    }
    size_t length = scenario_lengths[data[0] % count][data[1] % SCENARIO_VARIANTS];
    if (length == 0) {
        return SCENARIO_HEAD_SIZE;
    }
    size_t edits = HIVEI_MIN((size - SCENARIO_HEAD_SIZE) / sizeof(edit), TAMPER_MAX_EDITS);
    size_t slot = sim_random(&random) % HIVEI_MIN(edits + 1, TAMPER_MAX_EDITS);
    edit *place = (edit *)(data + SCENARIO_HEAD_SIZE) + slot;
    edit change = scenario_draw_edit(&random, length + (edits ? length / 4 : 0));
    if (slot < edits && sim_random(&random) % 2) {
        memcpy(change.message, place->message, sizeof change.message);
    }
    *place = change;
    return SCENARIO_HEAD_SIZE + HIVEI_MAX(edits, slot + 1) * sizeof(edit);
}

#endif // SCENARIO_H
