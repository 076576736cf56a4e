// Lets a fuzzer edit the messages of simulated nodes while they run, as a member of their swarm
// could: frames once they are opened, datagrams under a new seal, and records under a new
// signature. A run is deterministic, so an edit names its message by number. Every key, id and
// state around that message is real.

#ifndef TAMPER_H
#define TAMPER_H

#include "sim.h"

#include "edit.h"

enum {
    TAMPER_MAX_NODES = 10,
    TAMPER_MAX_EDITS = 8,
    TAMPER_HISTORY = 16
};

// The message that an edit met first.
typedef struct {
    const hive_node *receiver;
    size_t size;
    int repeats_left;
} tamper_mark;

typedef struct {
    hivei_link_handler link_user; // first, so that a link leads here
    sim_world *world;
    hive_node *nodes[TAMPER_MAX_NODES];
    uint64_t sequences[TAMPER_MAX_NODES]; // of their stores, when last looked at
    size_t node_count;

    bool active;
    size_t message_count;
    edit edits[TAMPER_MAX_EDITS];
    tamper_mark marks[TAMPER_MAX_EDITS];
    size_t edit_count;
    hivei_slice history[TAMPER_HISTORY];
    size_t history_count;
} tamper;

// Counts a message, and returns its edit or NULL.
static const edit *tamper_count(tamper *state, const hive_node *receiver, size_t size) {
    if (!state->active) {
        return NULL;
    }
    size_t number = state->message_count++;
    for (size_t i = 0; i < state->edit_count; i++) {
        const edit *change = &state->edits[i];
        tamper_mark *mark = &state->marks[i];
        if (number == (size_t)(change->message[0] | change->message[1] << 8)) {
            *mark = (tamper_mark){receiver, size, change->again - 247};
            return change;
        }
        if (mark->repeats_left > 0 && mark->receiver == receiver && mark->size == size) {
            mark->repeats_left--;
            return change;
        }
    }
    return NULL;
}

static hivei_slice tamper_apply(const tamper *state, const edit *change, hive_bytes message,
                                size_t most) {
    const hive_node *other = state->nodes[change->bytes[4] % state->node_count];
    return edit_apply(change, &other->identity.id, message, most);
}

static void tamper_remember(tamper *state, hive_bytes message) {
    hivei_slice *slot = &state->history[state->history_count++ % TAMPER_HISTORY];
    free(slot->data);
    *slot = (hivei_slice){sim_allocate(HIVEI_MAX(message.size, 1)), message.size};
    hivei_copy(slot->data, message.data, message.size);
}

static hive_bytes tamper_recall(const tamper *state, const edit *change) {
    size_t age = 1 + change->choice % HIVEI_MIN(state->history_count, (size_t)TAMPER_HISTORY);
    const hivei_slice *slot = &state->history[(state->history_count - age) % TAMPER_HISTORY];
    return hivei_bytes(slot->data, slot->size);
}

static void tamper_resume(void *node) {
    sim_pause(node, false);
}

static void tamper_pause(tamper *state, hive_node *node, const edit *change) {
    sim_pause(node, true);
    sim_after(state->world, 10 * HIVEI_MILLISECOND * change->choice, tamper_resume, node);
}

// -- Frames --

static tamper *tamper_of(const hivei_link *link) {
    return (tamper *)link->user;
}

// Hands a frame up as the link would, unless the link would have refused it.
static void tamper_deliver(hivei_link *link, hivei_frame frame, hive_bytes body) {
    bool is_chunk = frame.type == HIVEI_FRAME_CHUNK;
    if (link->state != HIVEI_LINK_OPEN ||
        (is_chunk ? body.size == 0 : body.size > HIVEI_MAX_SMALL_BODY)) {
        return;
    }
    hivei_frame real = link->frame;
    link->frame = frame;
    link->frame.size = (uint32_t)body.size;
    uint8_t *place = is_chunk ? hivei_channel_place(link) : NULL;
    if (place) {
        memcpy(place, body.data, body.size);
        body.data = place;
    }
    if (place || !is_chunk) {
        hivei_channel_take_frame(link, body);
    }
    link->frame = real;
}

static hivei_frame tamper_header(hivei_frame frame, const edit *change) {
    frame.type = change->choice & 1 ? change->bytes[0] % 9 : frame.type;
    frame.lane = change->choice & 2 ? change->bytes[1] % 20 : frame.lane;
    frame.channel ^= change->choice >= 224 ? (uint64_t)1 << change->field % 64 : 0;
    return frame;
}

// This one is really sealed and sent, so it may be of a size that the link must refuse.
static void tamper_send_back(hivei_link *link, const edit *change, hive_bytes body) {
    size_t size = change->choice & 4 ? body.size : hivei_load32(change->bytes + 2) % (1U << 19);
    size >>= change->choice & 4 ? 0 : change->bytes[6] % 20;
    hive_writer out = hive_writer_make(sim_allocate(size + 1), size);
    edit_write_cycle(&out, body, size);
    hivei_link_pause_send(link);
    if (link->state == HIVEI_LINK_OPEN) {
        hivei_link_put(link, tamper_header(link->frame, change), hivei_written(&out), false);
    }
    free(out.data);
}

static void tamper_frame(hivei_link *link, const edit *change, hive_bytes body) {
    tamper *state = tamper_of(link);
    hivei_frame frame = link->frame;
    edit_kind kind = (edit_kind)(change->kind % EDIT_KINDS);
    size_t most = frame.type == HIVEI_FRAME_CHUNK ? HIVEI_MAX_CHUNK : HIVEI_MAX_SMALL_BODY;
    hivei_slice edited = tamper_apply(state, change, body, most);
    body = hivei_bytes(edited.data, edited.size);
    if (kind == EDIT_REPEAT) {
        tamper_deliver(link, frame, body);
    } else if (kind == EDIT_REPLAY && state->history_count > 0) {
        tamper_deliver(link, frame, tamper_recall(state, change));
    } else if (kind == EDIT_HEADER) {
        frame = tamper_header(frame, change);
    } else if (kind == EDIT_WIRE) {
        tamper_send_back(link, change, body);
    } else if (kind == EDIT_HANG_UP) {
        hivei_link_fail(link, HIVE_E_PEER_LOST, "it closed the connection");
    } else if (kind == EDIT_PAUSE) {
        tamper_pause(state, link->node, change);
    }
    if (kind != EDIT_DROP) {
        tamper_deliver(link, frame, body);
    }
    free(edited.data);
}

// A chunk has yet to arrive, so it is skipped, and its edit is made to zeros.
static uint8_t *tamper_place(hivei_link *link) {
    const edit *change = tamper_count(tamper_of(link), link->node, link->frame.size);
    if (!change) {
        return hivei_channel_place(link);
    }
    uint8_t *zeros = sim_allocate(link->frame.size);
    tamper_frame(link, change, hivei_bytes(zeros, link->frame.size));
    free(zeros);
    return NULL;
}

static void tamper_received(hivei_link *link, hive_bytes body) {
    tamper *state = tamper_of(link);
    bool is_chunk = link->frame.type == HIVEI_FRAME_CHUNK;
    const edit *change = is_chunk ? NULL : tamper_count(state, link->node, body.size);
    if (link->frame.type == HIVEI_FRAME_MESSAGE) {
        tamper_remember(state, body);
    }
    if (change) {
        tamper_frame(link, change, body);
    } else {
        hivei_channel_take_frame(link, body);
    }
}

// -- Records --

static void tamper_record(tamper *state, const hive_node *writer, const hivei_digest *key,
                          hivei_record record, const edit *change) {
    hivei_slice value = tamper_apply(state, change, record.value, HIVE_MAX_VALUE_BYTES);
    char subkey[HIVE_MAX_KEY_BYTES];
    hivei_copy(subkey, record.subkey.data, record.subkey.size);
    record.subkey = hivei_bytes(subkey, record.subkey.size);
    record.value = hivei_bytes(value.data, change->kind % EDIT_KINDS == EDIT_DROP ? 0 : value.size);
    record.version += change->kind % EDIT_KINDS == EDIT_HEADER ? edit_extreme_integer(change) : 1;
    hivei_digest own_key = *key;
    hivei_record_sign(writer, &own_key, &record);
    for (size_t i = 0; i < state->node_count; i++) {
        hive_node *replica = state->nodes[i];
        hivei_store *store = &hivei_dht_of(replica)->store;
        record.expires = replica->clock.now + record.lifetime_ms * HIVEI_MILLISECOND;
        record.kept = record.expires;
        uint64_t before = store->sequence;
        if (!replica->client) {
            hivei_store_offer(store, &own_key, &record, false);
        }
        state->sequences[i] += store->sequence - before;
    }
    free(value.data);
}

static hivei_stored *tamper_newest_record(const hivei_store *store) {
    HIVEI_EACH (stored_key, &store->keys, hivei_stored_key, item) {
        hivei_stored *last =
            HIVEI_OWNER(stored_key->slots.records.previous, hivei_stored, held.item);
        if (last->sequence == store->sequence) {
            return last;
        }
    }
    return NULL;
}

// A record is a message when its writer stores it. Call this between events.
static void tamper_records(tamper *state) {
    for (size_t i = 0; i < state->node_count; i++) {
        const hive_node *node = state->nodes[i];
        const hivei_store *store = &hivei_dht_of(node)->store;
        bool changed = state->sequences[i] != store->sequence;
        state->sequences[i] = store->sequence;
        const hivei_stored *stored = changed ? tamper_newest_record(store) : NULL;
        if (stored && hivei_id_equal(&stored->held.record.writer, &node->identity.id)) {
            const edit *change = tamper_count(state, node, stored->held.record.value.size);
            if (change) {
                tamper_record(state, node, &stored->stored_key->key, stored->held.record, change);
            }
        }
    }
}

// -- Nodes --

static void tamper_add(tamper *state, hive_node *node) {
    state->link_user = *node->links->user;
    state->link_user.place = tamper_place;
    state->link_user.received = tamper_received;
    node->links->user = &state->link_user;
    state->nodes[state->node_count++] = node;
}

static void tamper_free(tamper *state) {
    for (size_t i = 0; i < TAMPER_HISTORY; i++) {
        free(state->history[i].data);
    }
}

#endif // TAMPER_H
