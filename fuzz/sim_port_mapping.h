// A simulated router's server for PCP (RFC 6887) or NAT-PMP (RFC 6886). It knows no PCP options,
// and sends no announcements. It is a part of sim.h, which includes it.

#ifndef SIM_PORT_MAPPING_H
#define SIM_PORT_MAPPING_H

enum {
    SIM_MAPPING_PORT = 5351,
    SIM_MAPPING_REPLY_BIT = 0x80,
    SIM_PCP_VERSION = 2,
    SIM_PCP_HEADER_SIZE = 24,
    SIM_PCP_MAP_SIZE = 60,
    SIM_PCP_MAX_SIZE = 1100,
    SIM_PCP_ERROR_SECONDS = 1800
};

enum {
    SIM_PCP_ANNOUNCE = 0,
    SIM_PCP_MAP = 1,
    SIM_NAT_PMP_ADDRESS = 0,
    SIM_NAT_PMP_MAP_TCP = 2
};

// The first three are the same in both protocols.
typedef enum {
    SIM_MAPPING_SUCCESS = 0,
    SIM_MAPPING_UNSUPPORTED_VERSION = 1,
    SIM_MAPPING_NOT_AUTHORIZED = 2,
    SIM_PCP_MALFORMED = 3,
    SIM_PCP_UNSUPPORTED_OPCODE = 4,
    SIM_NAT_PMP_UNSUPPORTED_OPCODE = 5,
    SIM_PCP_UNSUPPORTED_PROTOCOL = 9,
    SIM_PCP_ADDRESS_MISMATCH = 12
} sim_mapping_result;

// What is asked for, and then what was granted.
typedef struct {
    bool stream;
    hivei_address inside;
    uint16_t port;
    uint32_t seconds; // 0 deletes
    uint8_t nonce[12];
} sim_lease;

static uint32_t sim_router_epoch(const sim_router *router) {
    return (uint32_t)((sim_now(router->world) - router->started_at) / HIVEI_SECOND);
}

static sim_forward *sim_lease_find(const sim_router *router, const sim_lease *lease) {
    HIVEI_EACH (forward, &router->forwards, sim_forward, item) {
        if (forward->until != INT64_MAX && forward->stream == lease->stream &&
            hivei_address_equal(&forward->inside, &lease->inside)) {
            return forward;
        }
    }
    return NULL;
}

// Makes, renews or deletes a mapping.
static sim_mapping_result sim_lease_apply(sim_router *router, sim_lease *lease) {
    sim_router_expire(router);
    sim_forward *forward = sim_lease_find(router, lease);
    if (lease->inside.port == 0 ||
        (forward && memcmp(forward->nonce, lease->nonce, sizeof lease->nonce) != 0)) {
        return SIM_MAPPING_NOT_AUTHORIZED;
    }
    if (!forward) {
        uint16_t port = sim_free_port(router, lease->stream, &lease->inside, lease->port);
        forward = sim_forward_add(router, lease->stream, port, lease->inside);
        memcpy(forward->nonce, lease->nonce, sizeof lease->nonce);
    }
    if (router->longest_mapping > 0) {
        int64_t longest = HIVEI_MAX(router->longest_mapping / HIVEI_SECOND, 1);
        lease->seconds = (uint32_t)HIVEI_MIN((int64_t)lease->seconds, longest);
    }
    forward->until = sim_now(router->world) + lease->seconds * HIVEI_SECOND;
    lease->port = lease->seconds > 0 ? forward->port : 0;
    return SIM_MAPPING_SUCCESS;
}

// -- PCP --

static sim_mapping_result sim_pcp_check(const hivei_address *from, hive_bytes request) {
    const uint8_t *bytes = request.data;
    if (bytes[0] != SIM_PCP_VERSION) {
        return SIM_MAPPING_UNSUPPORTED_VERSION;
    }
    if (request.size % 4 != 0 || request.size > SIM_PCP_MAX_SIZE ||
        (bytes[1] == SIM_PCP_MAP && request.size < SIM_PCP_MAP_SIZE)) {
        return SIM_PCP_MALFORMED;
    }
    if (bytes[1] != SIM_PCP_ANNOUNCE && bytes[1] != SIM_PCP_MAP) {
        return SIM_PCP_UNSUPPORTED_OPCODE;
    }
    bool same = memcmp(bytes + 8, from->host, sizeof from->host) == 0;
    return same ? SIM_MAPPING_SUCCESS : SIM_PCP_ADDRESS_MISMATCH;
}

// `message` is the request, and becomes the reply.
static sim_mapping_result sim_pcp_map(sim_router *router, const hivei_address *from,
                                      uint8_t *message) {
    if (message[36] != IPPROTO_TCP && message[36] != IPPROTO_UDP) {
        return SIM_PCP_UNSUPPORTED_PROTOCOL;
    }
    sim_lease lease = {.stream = message[36] == IPPROTO_TCP,
                       .inside = sim_with_port(*from, (uint16_t)sim_load_big(message + 40, 2)),
                       .port = (uint16_t)sim_load_big(message + 42, 2),
                       .seconds = sim_load_big(message + 4, 4)};
    memcpy(lease.nonce, message + 24, sizeof lease.nonce);
    sim_mapping_result result = sim_lease_apply(router, &lease);
    if (result == SIM_MAPPING_SUCCESS && lease.seconds > 0) {
        hivei_address outside = sim_router_address(router, 0);
        sim_store_big(message + 4, 4, lease.seconds);
        sim_store_big(message + 42, 2, lease.port);
        memcpy(message + 44, outside.host, sizeof outside.host);
    }
    return result;
}

static size_t sim_pcp_answer(sim_router *router, const hivei_address *from, hive_bytes request,
                             uint8_t *reply) {
    if (request.data[0] == SIM_PCP_VERSION && request.size < SIM_PCP_HEADER_SIZE) {
        return 0;
    }
    memcpy(reply, request.data, HIVEI_MIN(request.size, SIM_PCP_MAP_SIZE));
    sim_mapping_result result = sim_pcp_check(from, request);
    if (result == SIM_MAPPING_SUCCESS && request.data[1] == SIM_PCP_MAP) {
        result = sim_pcp_map(router, from, reply);
    }
    if (result != SIM_MAPPING_SUCCESS) {
        sim_store_big(reply + 4, 4, SIM_PCP_ERROR_SECONDS);
    }
    reply[0] = SIM_PCP_VERSION;
    reply[1] |= SIM_MAPPING_REPLY_BIT;
    sim_store_big(reply + 2, 2, result);
    sim_store_big(reply + 8, 4, sim_router_epoch(router));
    memset(reply + 12, 0, 12);
    return request.size < SIM_PCP_MAP_SIZE ? SIM_PCP_HEADER_SIZE : SIM_PCP_MAP_SIZE;
}

// -- NAT-PMP --

static size_t sim_nat_pmp_map(sim_router *router, const hivei_address *from, const uint8_t *request,
                              uint8_t *reply) {
    sim_lease lease = {.stream = request[1] == SIM_NAT_PMP_MAP_TCP,
                       .inside = sim_with_port(*from, (uint16_t)sim_load_big(request + 4, 2)),
                       .port = (uint16_t)sim_load_big(request + 6, 2),
                       .seconds = sim_load_big(request + 8, 4)};
    sim_mapping_result result = sim_lease_apply(router, &lease);
    sim_store_big(reply + 2, 2, result);
    sim_store_big(reply + 8, 2, lease.inside.port);
    if (result == SIM_MAPPING_SUCCESS) {
        sim_store_big(reply + 10, 2, lease.port);
        sim_store_big(reply + 12, 4, lease.seconds);
    }
    return 16;
}

static size_t sim_nat_pmp_answer(sim_router *router, const hivei_address *from, hive_bytes request,
                                 uint8_t *reply) {
    uint8_t opcode = request.data[1];
    reply[1] = opcode | SIM_MAPPING_REPLY_BIT;
    sim_store_big(reply + 4, 4, sim_router_epoch(router));
    if (request.data[0] != 0 || opcode > SIM_NAT_PMP_MAP_TCP) {
        reply[3] =
            request.data[0] != 0 ? SIM_MAPPING_UNSUPPORTED_VERSION : SIM_NAT_PMP_UNSUPPORTED_OPCODE;
        return 8;
    }
    if (opcode == SIM_NAT_PMP_ADDRESS) {
        hivei_address outside = sim_router_address(router, 0);
        memcpy(reply + 8, outside.host + 12, 4);
        return 12;
    }
    return request.size < 12 ? 0 : sim_nat_pmp_map(router, from, request.data, reply);
}

// Gives the size of the reply, or 0 if there is none.
static size_t sim_router_answer(sim_router *router, const hivei_address *from, hive_bytes request,
                                uint8_t reply[SIM_PCP_MAP_SIZE]) {
    if (router->port_mapping == SIM_MAPS_NOTHING || request.size < 2 ||
        (request.data[1] & SIM_MAPPING_REPLY_BIT)) {
        return 0;
    }
    memset(reply, 0, SIM_PCP_MAP_SIZE);
    return router->port_mapping == SIM_MAPS_BY_PCP
               ? sim_pcp_answer(router, from, request, reply)
               : sim_nat_pmp_answer(router, from, request, reply);
}

#endif // SIM_PORT_MAPPING_H
