// Fuzzes the opening of a TCP link. The fuzzer holds one end, and a simulated node the other. The
// first byte says whether the node dials (1), asks for `plaintext` (2) and lacks AES (4), and in
// the bits above those, what the rest takes the place of:
//
//   0  the first bytes, as an outsider can send them
//   1  the payload of the greeting, which is then sealed as a member can
//   2  the frame with the proof: its type u8, how many KiB to add to its size u8, and its body
//   3  all that follows an honest proof
//
// Only an honest proof may open the link, and it must if the greeting was honest too.

#include "checked.h"

#include "sim.h"

typedef enum {
    FORGE_FIRST_BYTES,
    FORGE_GREETING,
    FORGE_PROOF,
    FORGE_LATER_BYTES,
    FORGERIES
} forgery;

typedef struct {
    sim_world *world;
    hive_node *node;
    hivei_io *io;
    hivei_socket *socket;
    hivei_handshake handshake;
    forgery kind;
    hive_bytes input;
} handshake_run;

// Runs the world until the request is done. Its result is negative if that takes too long.
static int64_t perform(handshake_run *run, hivei_request *request) {
    hivei_list finished = {0};
    run->io->submit(run->io, request);
    for (int i = 0; i < 8 && !hivei_list_linked(&finished); i++) {
        run->io->reap(run->io, 10 * HIVEI_MILLISECOND, &finished);
    }
    if (!hivei_list_linked(&finished)) {
        run->io->cancel(run->io, request);
    }
    return request->result;
}

static void send_bytes(handshake_run *run, const void *data, size_t size) {
    hivei_request request = {.kind = HIVEI_SEND, .socket = run->socket, .part_count = 1};
    request.parts[0] = (hivei_slice){(void *)data, size};
    if (size > 0) {
        perform(run, &request);
    }
}

static void connect_ends(handshake_run *run, bool node_dials) {
    hivei_request request = {.kind = HIVEI_CONNECT, .address = run->node->address};
    if (node_dials) {
        hivei_socket *datagram = NULL;
        request = (hivei_request){.kind = HIVEI_ACCEPT};
        hivei_address address = sim_address(run->world->hosts[1], 1);
        run->io->listen(run->io, &address, &request.socket, &datagram);
        hivei_enter(run->node);
        hivei_link_dial(run->node, &address, NULL, 0);
        hivei_leave(run->node);
        SIM_REQUIRE(perform(run, &request) == 0, "the node did not dial");
        run->socket = request.accepted;
        run->io->close(run->io, request.socket);
        run->io->close(run->io, datagram);
    } else {
        run->io->open_stream(run->io, &request.address, NULL, &request.socket);
        SIM_REQUIRE(perform(run, &request) == 0, "the node did not accept");
        run->socket = request.socket;
    }
}

static bool take_greeting(handshake_run *run) {
    uint8_t bytes[2 * HIVEI_MAX_HANDSHAKE] = {0};
    hivei_request request = {.kind = HIVEI_RECEIVE, .socket = run->socket, .part_count = 1};
    request.parts[0] = (hivei_slice){bytes, sizeof bytes};
    return perform(run, &request) > 0 &&
           !hivei_handshake_read(&run->handshake, hivei_bytes(bytes + 2, bytes[0]));
}

static void greet(handshake_run *run) {
    uint8_t message[2 * HIVEI_MAX_HANDSHAKE];
    if (run->kind == FORGE_GREETING) {
        hive_bytes payload = {run->input.data, HIVEI_MIN(run->input.size, HIVEI_MAX_HANDSHAKE)};
        uint16_t size = (uint16_t)(payload.size + HIVEI_NOISE_OVERHEAD);
        memcpy(message, &size, sizeof size);
        hivei_noise_write(&run->handshake.noise, payload, message + sizeof size);
        send_bytes(run, message, sizeof size + size);
    } else {
        send_bytes(run, message, hivei_handshake_write(&run->handshake, message));
    }
}

static void send_sealed(handshake_run *run, uint64_t nonce, const void *data, size_t size) {
    uint8_t *sealed = sim_allocate(size + HIVEI_TAG_SIZE);
    hivei_aead_seal(&run->handshake.send_key.aead, nonce, hivei_bytes(NULL, 0), data, size, sealed,
                    sealed + size);
    send_bytes(run, sealed, size + HIVEI_TAG_SIZE);
    free(sealed);
}

static void prove(handshake_run *run) {
    uint8_t honest[128];
    hivei_frame frame = {.type = HIVEI_FRAME_PROOF};
    hive_bytes body = run->input;
    if (run->kind == FORGE_PROOF) {
        frame.type = body.data[0];
        frame.size = (uint32_t)(body.data[1] * HIVEI_KIB);
        body = hivei_bytes(body.data + 2, body.size - 2);
    } else {
        hive_identity identity;
        hive_identity_from_seed(&identity, (uint8_t[32]){1});
        hive_writer writer = hive_writer_make(honest, sizeof honest);
        hivei_handshake_prove(&run->handshake, &identity, (hivei_instance){1, 0}, &writer);
        body = hivei_written(&writer);
    }
    frame.size += (uint32_t)body.size;
    hivei_handshake_split(&run->handshake);
    uint64_t nonce = hivei_handshake_next_nonce(&run->handshake, &run->handshake.send_key);
    send_sealed(run, nonce, &frame, sizeof frame);
    send_sealed(run, nonce + 1, body.data, body.size);
}

static void shake_hands(handshake_run *run, bool node_dials) {
    hivei_handshake_begin(&run->handshake, run->node, !node_dials);
    if (!node_dials) {
        greet(run);
    }
    if (take_greeting(run)) {
        if (node_dials) {
            greet(run);
        }
        prove(run);
    }
}

static bool link_opened(const handshake_run *run) {
    sim_run(run->world, 10 * HIVEI_MILLISECOND);
    const hivei_link *link = HIVEI_FIRST(&run->node->links->all, hivei_link, item);
    return link && link->state == HIVEI_LINK_OPEN;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 3) {
        return 0;
    }
    handshake_run run = {.world = sim_world_open(1), .input = {data + 1, size - 1}};
    run.kind = (forgery)(data[0] / 8 % FORGERIES);
    run.world->defaults.short_io = 0;
    hive_config config = {.listen = "0.0.0.0:0", .secret = "fuzz", .plaintext = data[0] & 2};
    run.node = sim_open(sim_host_add(run.world), &config, NULL);
    SIM_REQUIRE(run.node != NULL, "the node did not open");
    run.node->cpu_features &= data[0] & 4 ? ~(unsigned)HIVEI_CPU_AES : ~0U;
    run.io = sim_io_open(sim_host_add(run.world));
    connect_ends(&run, data[0] & 1);

    if (run.kind != FORGE_FIRST_BYTES) {
        shake_hands(&run, data[0] & 1);
    }
    if (run.kind == FORGE_LATER_BYTES) {
        SIM_REQUIRE(link_opened(&run), "an honest handshake failed");
    }
    if (run.kind == FORGE_FIRST_BYTES || run.kind == FORGE_LATER_BYTES) {
        run.world->hosts[0]->traits.short_io = 0.5;
        send_bytes(&run, run.input.data, run.input.size);
    }
    bool proved = run.kind == FORGE_GREETING || run.kind == FORGE_LATER_BYTES;
    SIM_REQUIRE(!link_opened(&run) || proved, "a link opened with no proof");

    run.io->close(run.io, run.socket);
    SIM_REQUIRE(!link_opened(&run), "a link outlived its socket");
    SIM_REQUIRE(run.node->links->count == 0, "a link outlived its socket");
    run.io->destroy(run.io);
    hive_close(run.node);
    sim_world_close(run.world);
    return 0;
}
