// Fuzzes what a peer sends over TCP, between two simulated nodes. The first byte picks the stage
// (its low two bits), `plaintext` (4) and ChaCha20 (8). The rest is, by stage:
//
//   0  the dialler's first bytes          2  a sealed greeting's payload, and a proof
//   1  the listener's first bytes         3  steps after the handshake
//
// A step is: kind u8, lane u8, channel u8, size u8, and `size` bytes. Kinds under 128 are frame
// types, and the others are in step_kind. Whatever was sent, the victim must then answer a call.

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include "sim.h"

typedef enum {
    STEP_CALL = 128, // the victim's method number `lane`, with the bytes as its request
    STEP_PADDED,     // a frame of type `lane` % 8 in lane `lane` / 8, 64 times as long
    STEP_WAIT,       // `lane` times 20 ms
    STEP_QUIT        // the victim closes its own channel
} step_kind;

enum {
    MAX_STEPS = 64,
    CHANNEL_OPEN = 1, // the victim has it open, with chunks to send and credit to give
    CHANNEL_CALL = 2  // stands for the victim's own call
};

typedef struct {
    sim_world *world;
    hive_node *victim;
    hive_node *peer;
    hivei_call call;
    hive_status outcome;
    hivei_call victim_call;
    hivei_method hold;
    hivei_channel *channel;
    uint8_t *chunk; // freed when `channel` closes
    hive_bytes first_bytes;
    const sim_host *forger;
} scene;

static hivei_contact contact_of(const hive_node *node) {
    return (hivei_contact){node->identity.id, node->address};
}

static void call_ended(hivei_call *call, const hive_error *failure, hive_bytes reply) {
    (void)reply;
    HIVEI_OWNER(call, scene, call)->outcome = failure ? failure->status : HIVE_OK;
}

static hive_status call_victim(scene *run) {
    hivei_contact victim = contact_of(run->victim);
    run->outcome = HIVE_PENDING;
    hivei_enter(run->peer);
    hivei_call_start(run->peer, &run->call, &victim, "absent", hivei_bytes(NULL, 0), HIVEI_SECOND,
                     call_ended);
    hivei_leave(run->peer);
    while (run->outcome == HIVE_PENDING) {
        sim_step(run->world, INT64_MAX);
    }
    return run->outcome;
}

// -- Before the handshake is over --

static bool replace_first_bytes(sim_traffic *traffic, void *user) {
    scene *run = user;
    if (traffic->stream && traffic->sender == run->forger) {
        traffic->data = (uint8_t *)run->first_bytes.data;
        traffic->size = run->first_bytes.size;
        run->forger = NULL;
    }
    return true;
}

static void fuzz_first_bytes(scene *run, size_t forger, hive_bytes input) {
    run->forger = run->world->hosts[forger];
    run->first_bytes = input;
    run->world->hook = replace_first_bytes;
    run->world->hook_user = run;
    call_victim(run);
}

static void fuzz_payloads(hive_node *node, hive_bytes input) {
    hivei_handshake ends[2];
    uint8_t message[HIVEI_MAX_HANDSHAKE];
    hive_bytes payload = {input.data, HIVEI_MIN(input.size, sizeof message - HIVEI_NOISE_OVERHEAD)};
    hivei_handshake_begin(&ends[0], node, true);
    hivei_handshake_begin(&ends[1], node, false);
    for (size_t i = 0; i < 2; i++) {
        SIM_REQUIRE(hivei_noise_write(&ends[i].noise, payload, message), "can't seal a greeting");
        hivei_handshake_read(&ends[1 - i],
                             hivei_bytes(message, payload.size + HIVEI_NOISE_OVERHEAD));
    }
    hive_id id;
    hivei_handshake_verify(&ends[0], input, &id);
}

// -- The victim's own channel and call --

static void forget_channel(hivei_channel *channel, const hive_error *failure, hive_bytes last) {
    (void)failure, (void)last;
    scene *run = channel->owner;
    free(run->chunk);
    run->chunk = NULL;
    run->channel = NULL;
}

static hive_bytes produce_chunk(hivei_channel *channel, size_t lane, bool *lend) {
    *lend = lane == 0;
    return hivei_bytes(((scene *)channel->owner)->chunk, 2 * (size_t)HIVEI_INBOX_SIZE);
}

static uint8_t *place_chunk(hivei_channel *channel, size_t lane, size_t size) {
    (void)lane;
    return size <= 2 * (size_t)HIVEI_INBOX_SIZE ? ((scene *)channel->owner)->chunk : NULL;
}

static void take_chunk(hivei_channel *channel, size_t lane, hive_bytes chunk) {
    (void)chunk;
    SIM_REQUIRE(channel->lanes[lane].received <= 4, "a chunk came without credit");
}

static void close_channel(scene *run) {
    hivei_channel *channel = run->channel;
    if (channel) {
        hivei_enter(run->victim);
        hivei_channel_close(channel, HIVE_OK, hivei_bytes(NULL, 0));
        forget_channel(channel, NULL, hivei_bytes(NULL, 0));
        hivei_leave(run->victim);
    }
}

static void ignore_reply(hivei_call *call, const hive_error *failure, hive_bytes reply) {
    (void)call, (void)failure, (void)reply;
}

static void hold_call(hivei_method *method, hivei_channel *channel, hive_bytes request) {
    (void)method, (void)request;
    static const hivei_channel_handler handler;
    hivei_call_hold(channel, &handler, NULL);
}

static void occupy_victim(scene *run) {
    static const hivei_channel_handler handler = {NULL, forget_channel, produce_chunk, place_chunk,
                                                  take_chunk};
    hivei_contact peer = contact_of(run->peer);
    hivei_method_register(run->peer, &run->hold, "hold", hold_call);
    hivei_enter(run->victim);
    hivei_call_start(run->victim, &run->victim_call, &peer, "hold", hivei_bytes(NULL, 0),
                     10 * HIVEI_SECOND, ignore_reply);
    run->chunk = sim_allocate(2 * (size_t)HIVEI_INBOX_SIZE);
    run->channel = hivei_channel_open(run->victim, &peer, CHANNEL_OPEN, &handler, run);
    for (size_t lane = 0; lane < HIVEI_LANES; lane++) {
        hivei_channel_offer(run->channel, lane, 4);
        hivei_channel_grant(run->channel, lane, 4);
    }
    hivei_leave(run->victim);
}

// -- After the handshake --

static void send_frame(scene *run, hivei_frame frame, hive_bytes body) {
    hivei_link *link = hivei_link_listed(run->peer, &run->victim->identity.id);
    if (link && link->state == HIVEI_LINK_OPEN) {
        hivei_enter(run->peer);
        hivei_link_pause_send(link);
        hivei_link_put(link, frame, body, false);
        hivei_leave(run->peer);
    }
}

static const char *method_name(const hive_node *node, size_t number) {
    HIVEI_EACH (method, &node->methods, hivei_method, item) {
        if (number-- == 0) {
            return method->name;
        }
    }
    return "absent";
}

static void take_step(scene *run, const uint8_t head[3], hive_bytes body) {
    uint8_t bytes[64 * UINT8_MAX] = {0};
    hivei_frame frame = {head[0], head[1], 0, 0, head[2]};
    if (head[2] == CHANNEL_CALL && run->victim_call.channel) {
        frame.channel = run->victim_call.channel->name.id;
    } else if (head[2] >= 128 || head[0] == STEP_CALL) {
        frame.channel |= HIVEI_CHANNEL_SERVED;
    }
    if (head[0] == STEP_CALL) {
        hive_writer writer = hive_writer_make(bytes, sizeof bytes);
        hive_write_array(&writer, 2);
        hive_write_text(&writer, method_name(run->victim, head[1]));
        hive_write_binary(&writer, body.data, body.size);
        frame.type = HIVEI_FRAME_MESSAGE;
        send_frame(run, frame, hivei_written(&writer));
    } else if (head[0] == STEP_PADDED) {
        hivei_copy(bytes, body.data, body.size);
        frame.type = head[1] % 8;
        frame.lane = head[1] / 8;
        send_frame(run, frame, hivei_bytes(bytes, 64 * body.size));
    } else if (head[0] == STEP_WAIT) {
        sim_run(run->world, 20 * HIVEI_MILLISECOND * head[1] + 1100);
    } else if (head[0] == STEP_QUIT) {
        close_channel(run);
    } else {
        send_frame(run, frame, body);
    }
}

static void fuzz_steps(scene *run, hive_bytes input) {
    SIM_REQUIRE(call_victim(run) == HIVE_E_NOT_FOUND, "the link did not open");
    occupy_victim(run);
    for (size_t at = 0, steps = 0; at + 4 <= input.size && steps < MAX_STEPS; steps++) {
        size_t size = HIVEI_MIN(input.data[at + 3], input.size - at - 4);
        take_step(run, input.data + at, hivei_bytes(input.data + at + 4, size));
        at += 4 + size;
    }
}

static hive_node *open_node(sim_world *world, uint8_t options) {
    hive_config config = {.listen = "0.0.0.0:0", .secret = "fuzz", .plaintext = options & 4};
    hive_node *node = sim_open(sim_host_add(world), &config, NULL);
    SIM_REQUIRE(node != NULL, "a node did not open");
    node->cpu_features &= options & 8 ? ~(unsigned)HIVEI_CPU_AES : ~0U;
    return node;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0) {
        return 0;
    }
    scene run = {.world = sim_world_open(1)};
    run.peer = open_node(run.world, data[0]);
    run.victim = open_node(run.world, data[0]);
    hive_bytes input = {data + 1, size - 1};
    size_t stage = data[0] & 3;
    if (stage < 2) {
        fuzz_first_bytes(&run, stage, input);
    } else if (stage == 2) {
        fuzz_payloads(run.victim, input);
    } else {
        fuzz_steps(&run, input);
    }
    sim_run(run.world, HIVEI_SECOND);
    // A link that waits for the rest of a greeting is only replaced once a call has timed out.
    hive_status status = call_victim(&run);
    status = status == HIVE_E_TIMEOUT && stage < 2 ? call_victim(&run) : status;
    SIM_REQUIRE(status == HIVE_E_NOT_FOUND, "the victim no longer answers");

    close_channel(&run);
    hivei_call_cancel(&run.victim_call);
    hive_close(run.victim);
    hive_close(run.peer);
    sim_world_close(run.world);
    return 0;
}
