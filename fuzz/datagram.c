// Fuzzes datagrams and the DHT. If the first byte is 128 or more, the rest is one datagram, which a
// node gets as it is, and then with the check that only a member can make. Otherwise it is a
// scenario (see scenario.h), in which datagrams are opened, edited and sealed again.

#include "checked.h"

#include "scenario.h"

enum {
    RAW = 128,
    BODY_ROOM = HIVEI_DATAGRAM_BYTES - sizeof(hivei_datagram_header) - HIVEI_TAG_SIZE
};

// -- Raw --

static void fuzz_raw(hive_bytes input) {
    sim_world *world = sim_world_open(1);
    hive_config config = {.listen = "0.0.0.0:0", .peers = "10.0.0.2:1", .secret = "fuzz"};
    config.log = scenario_log;
    hive_node *node = sim_open(sim_host_add(world), &config, NULL);
    SIM_REQUIRE(node != NULL, "the node did not open");
    sim_host *seed = sim_host_add(world);
    sim_host *outsider = sim_host_add(world);
    hivei_address from = sim_address(outsider, 1);
    sim_run(world, SCENARIO_TICK);

    const sim_counters *sent = &world->hosts[0]->sent;
    uint64_t before = sent->datagram_bytes;
    sim_inject(world, &from, &node->address, input);
    sim_run(world, SCENARIO_TICK);
    SIM_REQUIRE(sent->datagram_bytes - before <= input.size, "it sent more than it got");

    hivei_datagram checked = {0};
    size_t size = HIVEI_MIN(input.size, sizeof checked);
    hivei_copy(&checked, input.data, size);
    hivei_datagram_check(node->datagrams, &checked.header, checked.header.check);
    from = sim_address(seed, 1);
    sim_inject(world, &from, &node->address, hivei_bytes(&checked, size));
    sim_inject(world, &from, &node->address, hivei_bytes(&checked, sizeof checked));
    sim_run(world, SCENARIO_TICK);
    hive_close(node);
    sim_world_close(world);
}

// -- Sealed --

// A datagram on its way.
typedef struct {
    hive_node *sender;
    hive_node *receiver;
    hivei_datagram datagram;
    size_t size; // of the body, without the tag
} open_datagram;

// False if it is of a kind that has no seal, or the sender has no key for the receiver.
static bool find_cipher(const open_datagram *opened, hivei_aead *aead) {
    const hivei_datagram_header *header = &opened->datagram.header;
    const hivei_peer *peer = hivei_peer_find(opened->sender, &opened->receiver->identity.id);
    if (!peer || header->kind < HIVEI_DATAGRAM_HELLO) {
        return false;
    }
    bool is_reply = header->kind == HIVEI_DATAGRAM_REPLY;
    hivei_datagram_cipher(opened->sender, peer, header,
                          is_reply ? &opened->receiver->datagrams->boot_id : &header->boot_id,
                          aead);
    return true;
}

static void unseal_datagram(open_datagram *opened, hive_bytes sealed) {
    hivei_datagram *datagram = &opened->datagram;
    hivei_aead aead;
    memcpy(datagram, sealed.data, sealed.size);
    if (find_cipher(opened, &aead)) {
        opened->size = sealed.size - sizeof datagram->header - HIVEI_TAG_SIZE;
        hivei_aead_open(&aead, hivei_load64(datagram->header.counter),
                        hivei_bytes(datagram, sizeof datagram->header), datagram->body,
                        opened->size, datagram->body, datagram->body + opened->size);
    }
}

// Returns the size of the whole.
static size_t seal_datagram(open_datagram *opened) {
    hivei_datagram *datagram = &opened->datagram;
    hivei_aead aead;
    hivei_datagram_check(opened->sender->datagrams, &datagram->header, datagram->header.check);
    if (!find_cipher(opened, &aead)) {
        return sizeof datagram->header;
    }
    size_t size = datagram->header.kind == HIVEI_DATAGRAM_HELLO ? BODY_ROOM : opened->size;
    hivei_aead_seal(&aead, hivei_load64(datagram->header.counter),
                    hivei_bytes(datagram, sizeof datagram->header), datagram->body, size,
                    datagram->body, datagram->body + size);
    return sizeof datagram->header + size + HIVEI_TAG_SIZE;
}

static void edit_datagram(tamper *state, open_datagram *opened, const edit *change) {
    hivei_datagram *datagram = &opened->datagram;
    edit_kind kind = (edit_kind)(change->kind % EDIT_KINDS);
    hivei_slice edited = tamper_apply(state, change, hivei_bytes(datagram->body, opened->size),
                                      2 * (size_t)BODY_ROOM);
    opened->size = HIVEI_MIN(edited.size, BODY_ROOM);
    hivei_copy(datagram->body, edited.data, opened->size);
    free(edited.data);
    if (kind == EDIT_HEADER) {
        edit_overwrite(change, (uint8_t *)datagram, offsetof(hivei_datagram_header, check));
    } else if (kind == EDIT_HANG_UP) {
        datagram->header.kind = change->choice % (HIVEI_DATAGRAM_REPLY + 2);
    } else if (kind == EDIT_PAUSE) {
        tamper_pause(state, opened->receiver, change);
    }
}

static hive_node *node_at(const tamper *state, const sim_host *host) {
    return host && host->index < state->node_count ? state->nodes[host->index] : NULL;
}

// An edited datagram is injected in place of the real one.
static bool intercept(sim_traffic *traffic, void *user) {
    tamper *state = user;
    open_datagram opened = {.sender = node_at(state, traffic->sender)};
    opened.receiver = node_at(state, traffic->receiver);
    if (traffic->stream || !opened.sender || !opened.receiver) {
        return true;
    }
    const edit *change = tamper_count(state, opened.receiver, traffic->size);
    hive_bytes sealed = {traffic->data, traffic->size};
    tamper_remember(state, sealed);
    if (!change) {
        return true;
    }
    edit_kind kind = (edit_kind)(change->kind % EDIT_KINDS);
    unseal_datagram(&opened, sealed);
    edit_datagram(state, &opened, change);
    sealed = hivei_bytes(&opened.datagram, seal_datagram(&opened));
    if (kind == EDIT_WIRE) {
        edit_overwrite(change, (uint8_t *)&opened.datagram, sealed.size);
    } else if (kind == EDIT_REPLAY) {
        sealed = tamper_recall(state, change);
    }
    if (kind != EDIT_DROP) {
        sim_inject(state->world, &traffic->from, &traffic->to, sealed);
    }
    return kind == EDIT_REPEAT || kind == EDIT_REPLAY;
}

// -- Scenarios --

static void read_results(const hive_op *op) {
    size_t count = 0;
    const hive_record *records = hive_dht_records(op, 0, &count);
    for (size_t i = 0; i < count; i++) {
        SIM_REQUIRE(hivei_is_one_value(records[i].value), "a record holds no value");
        scenario_touch(records[i].subkey, hivei_bytes_of_text(records[i].subkey).size);
    }
    const hive_announcement *announcements = hive_announcements(op, &count);
    for (size_t i = 0; i < count; i++) {
        hive_bytes value = announcements[i].value;
        SIM_REQUIRE(value.size == 0 || hivei_is_one_value(value), "an announcement is malformed");
        scenario_check_text(announcements[i].address);
    }
}

// In the last variants, a value is too large for a datagram.
static hive_op *put_value(const scenario_peer *peer, const char *key, hive_put_options options) {
    uint8_t value[2048];
    hive_writer writer = hive_writer_make(value, sizeof value);
    hive_write_map(&writer, 2);
    hive_write_text(&writer, "step");
    hive_write_uint(&writer, peer->index);
    hive_write_text(&writer, "data");
    hive_write_binary(&writer, peer->model[1].data, HIVEI_MIN(peer->model[1].count, 2000));
    return hive_dht_put(peer->node, key, value, writer.size, &options);
}

static hive_op *use_records(scenario_peer *peer) {
    static const hive_field step = {.name = "step", .type = HIVE_FIELD_INTEGER, .maximum = 100};
    static const char *const keys[] = {"key", "absent"};
    read_results(peer->op);
    switch (peer->turn) {
    case 0:
        hive_dht_schema(peer->node, "key", &step, 1, NULL);
        return put_value(peer, "key", (hive_put_options){0});
    case 1:
        return put_value(peer, "key", (hive_put_options){.subkey = "shared"});
    case 2:
        return hive_dht_get(peer->node, "key", &(hive_get_options){.first_hit = peer->index % 2});
    case 3:
        return hive_dht_delete(peer->node, "key", NULL);
    case 4:
        return hive_dht_get_many(peer->node, keys, HIVEI_COUNT(keys), NULL);
    default:
        peer->done = true;
        return NULL;
    }
}

static hive_op *use_presence(scenario_peer *peer) {
    read_results(peer->op);
    switch (peer->turn) {
    case 0:
        return hive_announce(peer->node, "key", "\x92\x01\xa1x", 4, 0);
    case 1:
        return hive_list(peer->node, "key", false);
    case 2:
        return hive_withdraw(peer->node, "key");
    case 3:
        return hive_probe(peer->node, peer->index ? NULL : hive_address(peer->nodes[1]));
    default:
        peer->done = true;
        return NULL;
    }
}

// There are more nodes than replicas, so records are handed over to the one that comes late.
static hive_op *use_crowd(scenario_peer *peer) {
    read_results(peer->op);
    if (peer->index == 0 && peer->turn < 2) {
        return put_value(peer, peer->turn ? "other" : "key", (hive_put_options){.owned = true});
    }
    peer->done = peer->index < TAMPER_MAX_NODES - 1 || peer->turn > 50;
    return !peer->done && peer->turn == 50 ? hive_dht_get(peer->node, "key", NULL) : NULL;
}

static const scenario scenarios[] = {{"records", "ncl", use_records, NULL, true},
                                     {"presence", "nnc", use_presence, NULL, true},
                                     {"crowd", "nnnnnnnnnl", use_crowd, NULL, false}};

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    if (size > 0 && data[0] >= RAW) {
        size = LLVMFuzzerMutate(data, size, most);
        data[0] |= RAW;
        return size;
    }
    return scenario_mutate(HIVEI_COUNT(scenarios), data, size, most, seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size > 0 && data[0] >= RAW) {
        fuzz_raw(hivei_bytes(data + 1, size - 1));
    } else {
        scenario_fuzz(scenarios, HIVEI_COUNT(scenarios), intercept, hivei_bytes(data, size));
    }
    return 0;
}
