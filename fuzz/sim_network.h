// The simulator's addresses, routers and firewalls: where a packet goes, and who lets it in.
// It is a part of sim.h, which includes it.
//
//   sim_router *router = sim_router_add(world);
//   router->mapping = SIM_PORTS_RANDOM;      // its settings may change at any time
//   sim_host_put_behind(host, router);       // before the host opens a node
//   sim_router_forward(router, 4000, host, 4000);
//
//   10.0.0.1, fd00::1 and on     the hosts, in the order in which they were added
//   11.0.0.0, fd00::100:0 and on routers, further addresses, and whatever was renumbered
//   192.168.0.2 and on           the hosts behind each router, which is 192.168.0.1 to them
//   172.16.0.1 and on            a host with `traits.nat`, in its own eyes
//   172.17.0.1, 172.18.0.1, ...  a host's bridges, which nobody else reaches

#ifndef SIM_NETWORK_H
#define SIM_NETWORK_H

#define SIM_NAT_LIFETIME (60 * HIVEI_SECOND)
#define SIM_CLOSED_FLOW_LIFETIME (120 * HIVEI_SECOND)
#define SIM_LAN_DELAY ((int64_t)200)

enum {
    SIM_FIRST_LATER_NUMBER = 1 << 24,
    SIM_FIRST_NAT_PORT = 1024,
    SIM_HOPS_TO_OPEN = 2, // a datagram with fewer dies at its own router, before the NAT
    SIM_HOPS_TO_CROSS = 3
};

// == What a test sets and reads ==================================================================

typedef enum {
    SIM_PORTS_KEPT,    // the outside port is the inside one if that is free, as on Linux
    SIM_PORTS_CHANGED, // one other port for each inside port, whatever the destination
    SIM_PORTS_RANDOM   // one for each destination
} sim_port_choice;

// Who may send to an outside port that is in use. Over IPv6, only answers are ever admitted.
typedef enum {
    SIM_ADMIT_ANSWERS,     // the address and port that it was opened to
    SIM_ADMIT_KNOWN_HOSTS, // any port of that address
    SIM_ADMIT_ALL
} sim_filtering;

typedef enum {
    SIM_MAPS_NOTHING,
    SIM_MAPS_BY_PCP,
    SIM_MAPS_BY_NAT_PMP
} sim_port_mapping;

struct sim_router {
    sim_port_choice mapping;
    sim_filtering filtering;
    bool rejects;             // a stranger's SYN gets a reset, and not silence
    bool hairpin;             // its hosts can reach its outside address
    int64_t stream_timeout;   // it forgets a stream that is idle this long, for good; 0 is never
    int64_t datagram_timeout; // after the last datagram that went out; a minute at first
    sim_port_mapping port_mapping;
    int64_t longest_mapping; // the longest lifetime that it grants; 0 is whatever is asked for

    hivei_list item;
    sim_world *world;
    const sim_host *owner; // whose `traits.nat` it stands for, if anybody's
    uint32_t number;
    uint16_t last_lan_number;
    int64_t started_at;
    hivei_list hosts;
    hivei_list flows; // the last is the one that last took a packet in
    hivei_list forwards;
};

// == Inside ======================================================================================

// An exchange that a router knows of. It lasts as long as the world, since streams point at it.
struct sim_flow {
    hivei_list item;
    bool stream;
    bool incoming; // it was opened from outside, and so opens the port to nobody else
    bool forgotten;
    hivei_address inside;
    hivei_address outside;
    hivei_address remote;
    int64_t used_at;
    size_t connections;
};

// An outside port that is open to all. New flows from its inside port leave by it too.
typedef struct {
    hivei_list item;
    bool stream;
    uint16_t port;
    hivei_address inside;
    int64_t until; // INT64_MAX unless a host asked for it
    uint8_t nonce[12];
} sim_forward;

// What an outside address leads to: a host, a router's NAT, or a host behind a router's firewall.
struct sim_place {
    sim_host *host;
    sim_router *router;
};

// What holds between a host and an address: a cut, or an opening in the host's firewall.
typedef struct {
    hivei_list item;
    hivei_entry entry;
    uint8_t key[sizeof(uint32_t) + sizeof(uint16_t) + sizeof(hivei_address)];
    int64_t until;
} sim_pair;

// The first packet of a stream, or any datagram, as the routers on its way rewrite it.
typedef struct {
    bool stream;
    int hops; // 0 is plenty
    hivei_address from;
    hivei_address to;
    sim_flow *flow; // of the router that it last passed
    bool rejected;
} sim_header;

// -- Addresses --

static uint32_t sim_load_big(const uint8_t *bytes, size_t size) {
    uint32_t value = 0;
    for (size_t i = 0; i < size; i++) {
        value = value << 8 | bytes[i];
    }
    return value;
}

static void sim_store_big(uint8_t *bytes, size_t size, uint32_t value) {
    for (size_t i = 0; i < size; i++) {
        bytes[i] = (uint8_t)(value >> 8 * (size - 1 - i));
    }
}

static hivei_address sim_ipv4(uint8_t first, uint8_t second, uint32_t offset, uint16_t port) {
    uint8_t bytes[4];
    sim_store_big(bytes, 4, ((uint32_t)first << 24 | (uint32_t)second << 16) + offset);
    return hivei_address_of_ipv4(bytes, port);
}

static hivei_address sim_with_port(hivei_address address, uint16_t port) {
    address.port = port;
    return address;
}

SIM_API hivei_address sim_router_address(const sim_router *router, uint16_t port) {
    return sim_ipv4(10, 0, router->number, port);
}

// Any router's address, in the eyes of its hosts.
static hivei_address sim_gateway_address(uint16_t port) {
    return sim_ipv4(192, 168, 1, port);
}

static bool sim_has_ipv4(const sim_host *host) {
    return !host->traits.ipv6 || host->traits.dual_stack;
}

static bool sim_has_ipv6(const sim_host *host) {
    return host->traits.ipv6 || host->traits.dual_stack;
}

SIM_API hivei_address sim_ipv6_address(const sim_host *host, uint16_t port) {
    hivei_address address = {{0xfd}, port};
    sim_store_big(address.host + 12, 4, host->number);
    return address;
}

// The host's main address, as it sees it itself. That is of IPv4 if it has both families.
SIM_API hivei_address sim_own_address(const sim_host *host, uint16_t port) {
    if (!sim_has_ipv4(host)) {
        return sim_ipv6_address(host, port);
    }
    return host->router ? sim_with_port(host->lan_address, port)
                        : sim_ipv4(10, 0, host->number, port);
}

// The host's main address, as the world sees it.
SIM_API hivei_address sim_address(const sim_host *host, uint16_t port) {
    return host->router && sim_has_ipv4(host) ? sim_router_address(host->router, port)
                                              : sim_own_address(host, port);
}

// Sets those of its interfaces, the main one first, and returns how many there are.
static size_t sim_own_addresses(const sim_host *host, hivei_address out[SIM_MAX_ADDRESSES]) {
    size_t count = 0;
    out[count++] = sim_own_address(host, 0);
    if (host->traits.dual_stack) {
        out[count++] = sim_ipv6_address(host, 0);
    }
    for (size_t i = 0; i < host->further_count; i++) {
        out[count++] = host->further[i];
    }
    return count;
}

static bool sim_host_has(const sim_host *host, const hivei_address *address) {
    hivei_address own[SIM_MAX_ADDRESSES];
    size_t count = sim_own_addresses(host, own);
    for (size_t i = 0; i < count; i++) {
        if (hivei_address_same_host(address, &own[i])) {
            return true;
        }
    }
    return false;
}

static bool sim_is_local(const sim_host *host, const hivei_address *address) {
    return hivei_address_is_loopback(address) || sim_host_has(host, address);
}

static bool sim_is_private(const hivei_address *address) {
    return hivei_address_is_ipv4(address) && address->host[12] != 10 && address->host[12] != 11;
}

static bool sim_is_gateway(const sim_host *host, const hivei_address *address) {
    hivei_address gateway = sim_gateway_address(0);
    return host->router && hivei_address_same_host(address, &gateway);
}

// Gives the number of a new address.
static uint32_t sim_place_add(sim_world *world, sim_place place) {
    size_t index = world->place_count++;
    world->places = sim_grow(world->places, index, sizeof place);
    world->places[index] = place;
    return (uint32_t)(SIM_FIRST_LATER_NUMBER + index);
}

// Who was given the number in this address. They may have left it since.
static sim_place sim_place_numbered(const sim_world *world, const hivei_address *address) {
    uint32_t number = sim_load_big(address->host + 12, 4);
    number -= hivei_address_is_ipv4(address) ? 10U << 24 : 0;
    if (number > 0 && number <= world->host_count) {
        return (sim_place){world->hosts[number - 1], world->hosts[number - 1]->router};
    }
    number -= SIM_FIRST_LATER_NUMBER;
    return number < world->place_count ? world->places[number] : (sim_place){0};
}

static sim_place sim_place_at(const sim_world *world, const hivei_address *address) {
    sim_place place = sim_place_numbered(world, address);
    if (place.host && sim_host_has(place.host, address)) {
        return (sim_place){place.host, hivei_address_is_ipv4(address) ? NULL : place.host->router};
    }
    if (!place.router) {
        return (sim_place){0};
    }
    hivei_address outside = sim_router_address(place.router, 0);
    return (sim_place){NULL, hivei_address_same_host(address, &outside) ? place.router : NULL};
}

// The host that has this address in the eyes of the world, or NULL. A router's is its first host's.
SIM_API sim_host *sim_host_at(const sim_world *world, const hivei_address *address) {
    sim_place place = sim_place_at(world, address);
    return place.host || !place.router ? place.host
                                       : HIVEI_FIRST(&place.router->hosts, sim_host, lan_item);
}

static sim_host *sim_lan_host(const sim_router *router, const hivei_address *address) {
    HIVEI_EACH (host, &router->hosts, sim_host, lan_item) {
        bool on_lan =
            !hivei_address_is_ipv4(address) || hivei_address_same_host(address, &host->lan_address);
        if (on_lan && sim_host_has(host, address)) {
            return host;
        }
    }
    return NULL;
}

// The host at this address if no router stands between: the sender, or another on its LAN.
static sim_host *sim_neighbour(sim_host *sender, const hivei_address *to) {
    if (sim_is_local(sender, to)) {
        return sender;
    }
    return sender->router ? sim_lan_host(sender->router, to) : NULL;
}

// Sets the host that a socket which is bound to `bound` sends from, or gives an errno.
static int sim_choose_source(const sim_host *host, const hivei_address *bound,
                             const hivei_address *to, hivei_address *source) {
    bool ipv4 = hivei_address_is_ipv4(to);
    bool local = sim_is_local(host, to);
    if (!local && !(ipv4 ? sim_has_ipv4(host) : sim_has_ipv6(host))) {
        return ENETUNREACH;
    }
    if (hivei_address_is_wildcard(bound)) {
        *source = local ? *to : ipv4 ? sim_own_address(host, 0) : sim_ipv6_address(host, 0);
        source->port = bound->port;
        return 0;
    }
    if (hivei_address_is_ipv4(bound) != ipv4) {
        return EAFNOSUPPORT;
    }
    *source = *bound;
    return sim_is_local(host, bound) && (local || !hivei_address_is_loopback(bound)) ? 0 : EINVAL;
}

// -- Paths --

// Finds it, or with `create`, adds it. Port 0 is for cuts.
static sim_pair *sim_pair_of(const sim_host *host, uint16_t port, const hivei_address *other,
                             bool create) {
    sim_world *world = host->world;
    uint8_t key[sizeof((sim_pair *)NULL)->key];
    hivei_store32(key, (uint32_t)host->index);
    memcpy(key + 4, &port, sizeof port);
    memcpy(key + 6, other, sizeof *other);
    sim_pair *pair = HIVEI_FIND(&world->pairs, hivei_bytes(key, sizeof key), sim_pair, entry);
    if (!pair && create) {
        pair = sim_allocate(sizeof *pair);
        memcpy(pair->key, key, sizeof key);
        hivei_list_append(&world->owned, &pair->item);
        SIM_REQUIRE(hivei_table_add(&sim_allocator, &world->pairs, &pair->entry,
                                    hivei_bytes(pair->key, sizeof key)),
                    "out of memory");
    }
    return pair;
}

static bool sim_pair_holds(const sim_host *host, uint16_t port, const hivei_address *other) {
    const sim_pair *pair = sim_pair_of(host, port, other, false);
    return pair && pair->until > sim_now(host->world);
}

// What stands for a host in a cut, whichever addresses it has.
static hivei_address sim_cut_key(const sim_host *host) {
    return sim_ipv4(0, 0, (uint32_t)host->index, 0);
}

static bool sim_path_is_open(const sim_host *sender, const sim_host *receiver) {
    if (!receiver || receiver->off) {
        return false;
    }
    hivei_address key = sim_cut_key(receiver);
    return sender->traits.side == receiver->traits.side && !sim_pair_holds(sender, 0, &key);
}

static int64_t sim_path_delay(const sim_host *sender, const sim_host *receiver) {
    if (!receiver || sender == receiver) {
        return 1;
    }
    if (sender->router && sender->router == receiver->router) {
        return SIM_LAN_DELAY;
    }
    return (sender->traits.delay + receiver->traits.delay) / 2 +
           sim_up_to(sender->world, (sender->traits.jitter + receiver->traits.jitter) / 2);
}

// -- A router's table --

static void sim_flow_forget(sim_router *router, sim_flow *flow) {
    flow->forgotten = true;
    hivei_list_append(&router->world->owned, &flow->item);
}

static int64_t sim_flow_timeout(const sim_router *router, const sim_flow *flow) {
    if (!flow->stream) {
        return router->datagram_timeout;
    }
    int64_t timeout = router->owner ? router->owner->traits.nat_timeout : router->stream_timeout;
    bool lingers = flow->connections == 0 && (timeout == 0 || timeout > SIM_CLOSED_FLOW_LIFETIME);
    return lingers ? SIM_CLOSED_FLOW_LIFETIME : timeout;
}

// Forgets it if it has been idle for too long.
static bool sim_flow_is_live(sim_router *router, sim_flow *flow) {
    int64_t timeout = sim_flow_timeout(router, flow);
    if (timeout > 0 && sim_now(router->world) - flow->used_at > timeout) {
        sim_flow_forget(router, flow);
    }
    return !flow->forgotten;
}

static void sim_router_expire(sim_router *router) {
    HIVEI_EACH (flow, &router->flows, sim_flow, item) {
        sim_flow_is_live(router, flow);
    }
    HIVEI_EACH (forward, &router->forwards, sim_forward, item) {
        if (forward->until <= sim_now(router->world)) {
            hivei_list_append(&router->world->owned, &forward->item);
        }
    }
}

static sim_flow *sim_flow_add(sim_router *router, sim_flow model) {
    sim_flow *flow = sim_allocate(sizeof *flow);
    *flow = model;
    flow->used_at = sim_now(router->world);
    hivei_list_append(&router->flows, &flow->item);
    return flow;
}

static sim_forward *sim_forward_add(sim_router *router, bool stream, uint16_t port,
                                    hivei_address inside) {
    sim_forward *forward = sim_allocate(sizeof *forward);
    *forward = (sim_forward){.stream = stream, .port = port, .inside = inside, .until = INT64_MAX};
    hivei_list_append(&router->forwards, &forward->item);
    return forward;
}

static const sim_forward *sim_forward_at(const sim_router *router, bool stream, uint16_t port) {
    HIVEI_EACH (forward, &router->forwards, sim_forward, item) {
        if (forward->stream == stream && forward->port == port) {
            return forward;
        }
    }
    return NULL;
}

// The inside address that an outside port of IPv4 is in use for, or NULL.
static const hivei_address *sim_port_user(const sim_router *router, bool stream, uint16_t port) {
    const sim_forward *forward = sim_forward_at(router, stream, port);
    if (forward) {
        return &forward->inside;
    }
    hivei_address outside = sim_router_address(router, port);
    HIVEI_EACH (flow, &router->flows, sim_flow, item) {
        if (flow->stream == stream && hivei_address_equal(&flow->outside, &outside)) {
            return &flow->inside;
        }
    }
    return NULL;
}

// `wanted` if nobody but `inside` uses it, or else any that is unused.
static uint16_t sim_free_port(sim_router *router, bool stream, const hivei_address *inside,
                              uint16_t wanted) {
    const hivei_address *user = sim_port_user(router, stream, wanted);
    if (wanted != 0 && (!user || hivei_address_equal(user, inside))) {
        return wanted;
    }
    for (;;) {
        int64_t offset = sim_up_to(router->world, UINT16_MAX - SIM_FIRST_NAT_PORT);
        uint16_t port = (uint16_t)(SIM_FIRST_NAT_PORT + offset);
        if (port != inside->port && !sim_port_user(router, stream, port)) {
            return port;
        }
    }
}

static uint16_t sim_outside_port(sim_router *router, bool stream, const hivei_address *inside) {
    HIVEI_EACH (forward, &router->forwards, sim_forward, item) {
        if (forward->stream == stream && hivei_address_equal(&forward->inside, inside)) {
            return forward->port;
        }
    }
    if (router->mapping == SIM_PORTS_RANDOM) {
        return sim_free_port(router, stream, inside, 0);
    }
    HIVEI_EACH (flow, &router->flows, sim_flow, item) {
        if (flow->stream == stream && !flow->incoming &&
            hivei_address_equal(&flow->inside, inside)) {
            return flow->outside.port;
        }
    }
    bool kept = router->mapping == SIM_PORTS_KEPT;
    return sim_free_port(router, stream, inside,
                         kept ? inside->port : (uint16_t)(65536 - inside->port));
}

// -- Through a router --

static void sim_router_send(sim_router *router, sim_header *header) {
    sim_router_expire(router);
    header->flow = NULL;
    HIVEI_EACH (flow, &router->flows, sim_flow, item) {
        if (flow->stream == header->stream && hivei_address_equal(&flow->remote, &header->to) &&
            hivei_address_equal(&flow->inside, &header->from)) {
            header->flow = flow;
        }
    }
    if (!header->flow) {
        sim_flow flow = {.stream = header->stream, .inside = header->from, .remote = header->to};
        flow.outside = flow.inside;
        if (hivei_address_is_ipv4(&flow.inside)) {
            uint16_t port = sim_outside_port(router, flow.stream, &flow.inside);
            flow.outside = sim_router_address(router, port);
        }
        header->flow = sim_flow_add(router, flow);
    }
    header->flow->used_at = sim_now(router->world);
    header->from = header->flow->outside;
}

// Where a packet that answers no flow may go all the same, or NULL.
static const hivei_address *sim_router_opening(const sim_router *router, const sim_header *header) {
    if (!hivei_address_is_ipv4(&header->to)) {
        return NULL;
    }
    const sim_forward *forward = sim_forward_at(router, header->stream, header->to.port);
    if (forward) {
        return &forward->inside;
    }
    HIVEI_EACH (flow, &router->flows, sim_flow, item) {
        bool known = hivei_address_same_host(&flow->remote, &header->from);
        bool admitted = router->filtering == SIM_ADMIT_ALL ||
                        (router->filtering == SIM_ADMIT_KNOWN_HOSTS && known);
        if (admitted && flow->stream == header->stream && !flow->incoming &&
            hivei_address_equal(&flow->outside, &header->to)) {
            return &flow->inside;
        }
    }
    return NULL;
}

static sim_flow *sim_router_admit(sim_router *router, const sim_header *header) {
    sim_router_expire(router);
    HIVEI_EACH (flow, &router->flows, sim_flow, item) {
        if (flow->stream == header->stream && hivei_address_equal(&flow->remote, &header->from) &&
            hivei_address_equal(&flow->outside, &header->to)) {
            hivei_list_append(&router->flows, &flow->item);
            return flow;
        }
    }
    const hivei_address *inside = sim_router_opening(router, header);
    if (!inside) {
        return NULL;
    }
    return sim_flow_add(router, (sim_flow){.stream = header->stream,
                                           .incoming = true,
                                           .inside = *inside,
                                           .outside = header->to,
                                           .remote = header->from});
}

// -- From host to host --

// Who would get it if it were let in. That decides its delay, before any router has seen it.
static sim_host *sim_route(sim_host *sender, const sim_header *header) {
    sim_host *neighbour = sim_neighbour(sender, &header->to);
    if (neighbour) {
        return neighbour;
    }
    sim_place place = sim_place_at(sender->world, &header->to);
    if (place.host || !place.router) {
        return place.host;
    }
    const hivei_address *user = sim_port_user(place.router, header->stream, header->to.port);
    sim_host *host = user ? sim_lan_host(place.router, user) : NULL;
    return host ? host : sim_host_at(sender->world, &header->to);
}

// Takes it past the sender's router, if that is on its way. False if it gets no further.
static bool sim_leave(sim_host *sender, sim_header *header) {
    if (sim_neighbour(sender, &header->to) || sim_is_gateway(sender, &header->to)) {
        return true;
    }
    bool ipv4 = hivei_address_is_ipv4(&header->to);
    int hops = ipv4 && header->hops > 0 ? header->hops : SIM_HOPS_TO_CROSS;
    sim_router *router = sender->router;
    if (!router || (ipv4 && !hivei_address_same_host(&header->from, &sender->lan_address))) {
        return hops >= SIM_HOPS_TO_CROSS && !sim_is_private(&header->from);
    }
    if (hops < SIM_HOPS_TO_OPEN) {
        return false;
    }
    sim_router_send(router, header);
    if (sim_place_at(sender->world, &header->to).router == router) {
        header->rejected = !router->hairpin && router->rejects;
        return router->hairpin;
    }
    return hops >= SIM_HOPS_TO_CROSS;
}

// Takes it past the receiver's router, and gives the host that it comes to, or NULL.
static sim_host *sim_enter(const sim_world *world, sim_header *header) {
    sim_place place = sim_place_at(world, &header->to);
    header->flow = place.router ? sim_router_admit(place.router, header) : NULL;
    if (!header->flow) {
        header->rejected = place.router && place.router->rejects;
        return place.router ? NULL : place.host;
    }
    header->to = header->flow->inside;
    return sim_lan_host(place.router, &header->to);
}

// == Routers and addresses =======================================================================

static sim_router *sim_router_new(sim_world *world) {
    sim_router *router = sim_allocate(sizeof *router);
    router->datagram_timeout = SIM_NAT_LIFETIME;
    router->world = world;
    router->last_lan_number = 1;
    router->started_at = sim_now(world);
    hivei_list_append(&world->routers, &router->item);
    return router;
}

// It lasts as long as the world.
SIM_API sim_router *sim_router_add(sim_world *world) {
    sim_router *router = sim_router_new(world);
    router->number = sim_place_add(world, (sim_place){NULL, router});
    return router;
}

// Call it before the host opens a node.
SIM_API void sim_host_put_behind(sim_host *host, sim_router *router) {
    SIM_REQUIRE(!host->router, "a host can be behind only one router");
    host->router = router;
    host->lan_address = sim_ipv4(192, 168, ++router->last_lan_number, 0);
    hivei_list_append(&router->hosts, &host->lan_item);
}

// The router that `traits.nat` stands for takes over the host's address.
static void sim_host_apply_nat(sim_host *host) {
    if (host->traits.nat && !host->router) {
        sim_router *router = sim_router_new(host->world);
        router->mapping = SIM_PORTS_CHANGED;
        router->owner = host;
        router->number = (uint32_t)host->index + 1;
        sim_host_put_behind(host, router);
        host->lan_address = sim_ipv4(172, 16, router->number, 0);
    }
}

// For TCP and UDP, and for good.
SIM_API void sim_router_forward(sim_router *router, uint16_t port, sim_host *host,
                                uint16_t inside_port) {
    SIM_REQUIRE(host->router == router, "forwarded a port to a host of another LAN");
    sim_forward_add(router, true, port, sim_with_port(host->lan_address, inside_port));
    sim_forward_add(router, false, port, sim_with_port(host->lan_address, inside_port));
}

// As if it had started again. Streams through it go silent, and only sim_router_forward is kept.
SIM_API void sim_router_forget(sim_router *router) {
    HIVEI_EACH (flow, &router->flows, sim_flow, item) {
        sim_flow_forget(router, flow);
    }
    HIVEI_EACH (forward, &router->forwards, sim_forward, item) {
        forward->until = forward->until == INT64_MAX ? INT64_MAX : 0;
    }
    sim_router_expire(router);
    router->started_at = sim_now(router->world);
}

SIM_API void sim_router_renumber(sim_router *router) {
    router->number = sim_place_add(router->world, (sim_place){NULL, router});
    sim_router_forget(router);
}

// How many live mappings its hosts have asked for. TCP and UDP count apart.
SIM_API size_t sim_router_mappings(const sim_router *router) {
    size_t count = 0;
    HIVEI_EACH (forward, &router->forwards, sim_forward, item) {
        count += forward->until != INT64_MAX && forward->until > sim_now(router->world);
    }
    return count;
}

// A further IPv4 address. All reach a routable one, past any router; nobody reaches the other kind.
SIM_API hivei_address sim_host_add_address(sim_host *host, bool routable) {
    SIM_REQUIRE(host->further_count < HIVEI_COUNT(host->further), "too many addresses");
    SIM_REQUIRE(!routable || sim_has_ipv4(host), "a routable address on a host with no IPv4");
    hivei_address address = sim_ipv4(172, (uint8_t)(17 + host->further_count), 1, 0);
    if (routable) {
        address = sim_ipv4(10, 0, sim_place_add(host->world, (sim_place){host, NULL}), 0);
    }
    host->further[host->further_count++] = address;
    return address;
}

// Changes its main address in each family, so the streams on those go silent. Behind a router, that
// is its private address, and the ports of sim_router_forward follow it.
SIM_API void sim_host_renumber(sim_host *host) {
    sim_host_apply_nat(host);
    host->number = sim_place_add(host->world, (sim_place){host, NULL});
    if (!host->router) {
        return;
    }
    hivei_address old = host->lan_address;
    host->lan_address = sim_ipv4(192, 168, ++host->router->last_lan_number, 0);
    HIVEI_EACH (forward, &host->router->forwards, sim_forward, item) {
        if (forward->until == INT64_MAX && hivei_address_same_host(&forward->inside, &old)) {
            forward->inside = sim_with_port(host->lan_address, forward->inside.port);
        }
    }
}

static void sim_network_free(sim_world *world) {
    HIVEI_EACH (router, &world->routers, sim_router, item) {
        sim_free_all(&router->flows);
        sim_free_all(&router->forwards);
        free(router);
    }
    hivei_table_free(&sim_allocator, &world->pairs);
    free(world->places);
}

#endif // SIM_NETWORK_H
