// A deterministic network for hive.h. The shipped code runs on it unchanged, in virtual time, and
// a seed replays a run exactly. Include it after hive.h and its implementation. It is C11.
//
//   sim_world *world = sim_world_open(seed);
//   world->defaults.delay = 25 * HIVEI_MILLISECOND;   // for hosts that are added later
//   sim_host *host = sim_host_add(world);
//   host->traits.loss = 0.02;                         // traits may change at any time
//   hive_node *node = sim_open(host, &config, &error);
//   hive_wait(hive_join(node));                       // runs the whole world, as hive_poll does
//   sim_run(world, HIVEI_SECOND);
//   hive_close(node);
//   sim_world_close(world);
//
// The world polls each node whenever it has something to do, and a poll takes a microsecond.
// A packet waits for the sender's uplink, is delayed, and waits for the receiver's downlink. A link
// serves datagrams first, and then its streams in turn. Streams have no slow start and lose
// nothing. Nothing here touches a real socket. Times are in microseconds.
// Addresses, routers and firewalls are in sim_network.h.

#ifndef SIM_H
#define SIM_H

#include <strings.h>

#define SIM_API static __attribute__((unused))
#define SIM_EPOCH (1800000000 * HIVEI_SECOND)
#define SIM_RETRANSMIT (200 * HIVEI_MILLISECOND)
#define SIM_CONNECT_TIMEOUT (127 * HIVEI_SECOND)
#define SIM_STREAM_TIMEOUT (900 * HIVEI_SECOND)
#define SIM_STALL (7 * SIM_RETRANSMIT) // three tries, each after twice the wait of the last

enum {
    SIM_MAX_HOSTS = (1 << 20) - 2,
    SIM_MAX_ADDRESSES = 8, // of one host
    SIM_MAX_DATAGRAM = 65507,
    SIM_LEAST_SEGMENT = 1460,
    SIM_MAX_SEGMENT = 64 << 10,
    SIM_DATAGRAM_QUEUE = 256 << 10, // at a link with a rate; more are dropped
    SIM_DATAGRAM_OVERHEAD = 512     // what each takes of a socket's buffer, beyond its bytes
};

// == What a test sets and reads ==================================================================

typedef struct {
    // Between two hosts, the mean of their times applies, and the greater of their chances.
    int64_t delay;      // one way
    int64_t jitter;     // up to this much more
    double loss;        // chances for each datagram
    double duplication; //
    double reordering;  // it takes up to three times as long

    double up_bytes_per_second; // shared by all of the host's traffic; 0 is unlimited
    double down_bytes_per_second;
    size_t socket_buffer; // for each direction, so it also bounds a stream's bytes in flight
    double short_io;      // the chance that a send or a receive moves less than it could

    int side;              // hosts on different sides are partitioned
    bool blocks_streams;   // its own firewall drops connections that it did not dial
    bool blocks_datagrams; // and datagrams that answer none of its own
    int64_t nat_timeout;   // the `stream_timeout` of the router that `nat` gives it
    int64_t wall_offset;   // how wrong its wall clock is

    // Set these before it opens a node.
    bool nat;        // it has a router of its own, which changes ports and admits only answers
    bool ipv6;       // it has only IPv6
    bool dual_stack; // it has both families
} sim_traits;

typedef struct {
    uint64_t datagrams;
    uint64_t datagram_bytes;
    uint64_t stream_bytes;
    uint64_t connections;
} sim_counters;

typedef struct sim_world sim_world;
typedef struct sim_host sim_host;
typedef struct sim_router sim_router;
typedef struct sim_flow sim_flow;
typedef struct sim_place sim_place;

// A datagram, or a piece of a stream, as it is sent. The hook may change the bytes in place, or
// point `data` and `size` at others of its own, which are copied.
typedef struct {
    bool stream;
    sim_host *sender;
    sim_host *receiver; // NULL if no host has that address
    hivei_address from;
    hivei_address to;
    uint64_t offset; // within the stream, as its sender wrote it
    uint8_t *data;
    size_t size;
} sim_traffic;

// Returns false to drop the bytes. It runs inside the sender, so it must not call into a node; it
// may pause or crash one, change traits, inject datagrams and use sim_after.
typedef bool sim_hook(sim_traffic *traffic, void *user);

// Packets that wait for a link.
typedef struct {
    hivei_list item; // in the link's turns
    hivei_list packets;
    double turn_bytes; // that have passed in its present turn
} sim_lane;

// One direction of a host's connection to the network.
typedef struct {
    sim_host *host;
    hivei_timer timer;
    hivei_list turns;
    sim_lane datagrams;
    size_t datagram_bytes;
    double free_at;
} sim_link;

struct sim_host {
    sim_traits traits;
    sim_counters sent;
    sim_counters received;
    sim_world *world;
    size_t index;
    sim_router *router; // NULL unless it is behind one

    uint32_t number; // in its main addresses
    hivei_address lan_address;
    hivei_list lan_item;
    hivei_address further[SIM_MAX_ADDRESSES - 2];
    size_t further_count;
    bool off;
    int64_t clock_origin;
    int64_t last_departure;
    uint16_t last_port;
    sim_link up;
    sim_link down;
    hivei_list bindings;
    hivei_list processes;
};

struct sim_world {
    sim_traits defaults;
    sim_hook *hook;
    void *hook_user;
    sim_host **hosts;
    size_t host_count;
    uint64_t events;
    uint64_t trace; // a hash of what was delivered and when: equal for equal runs

    hivei_clock clock;
    uint64_t random;
    hivei_table pairs;
    hivei_table tuples; // the ends of streams that hold one
    sim_place *places;  // who has each address that came later than the hosts' first
    size_t place_count;
    hivei_list routers;
    hivei_list owned; // blocks that are freed with the world
    hivei_list names;
    hivei_list connections;
};

// == Inside ======================================================================================

typedef enum {
    SIM_DATAGRAM,
    SIM_SYN,
    SIM_SYN_ACK,
    SIM_DATA,
    SIM_ACK,
    SIM_FIN,
    SIM_RESET
} sim_packet_kind;

typedef struct sim_end sim_end;

typedef struct {
    hivei_list item; // first, so that the world can free a datagram in flight as any other block
    sim_packet_kind kind;
    sim_end *end; // that sent it, if it is part of a stream
    sim_host *sender;
    sim_host *receiver;
    hivei_address from;
    hivei_address to;
    bool direct; // a datagram that meets no router
    hivei_timer timer;
    int64_t due;
    uint64_t acknowledged;
    size_t read;
    size_t size;
    uint8_t data[];
} sim_packet;

typedef struct {
    hivei_io io;
    sim_host *host;
    hive_node *node;
    hivei_list item;
    hivei_list sockets;
    hivei_list ready; // requests that are worth a try
    hivei_list finished;
    hivei_timer wake;
    uint64_t random;
    bool polled;  // by the world, just now
    bool driving; // its own reap is running the world
    bool woken;
    bool paused;
    bool dead;
} sim_process;

typedef struct {
    hivei_socket socket;
    hivei_socket_role role;
    sim_process *process;
    hivei_list item;
    hivei_list binding;
    hivei_address bound;
    hivei_request *requests[2]; // the one that reads, and the one that writes
    hivei_list queue;           // datagrams, or ends that wait to be accepted
    size_t queued_bytes;
    int paced_at;
    sim_end *end;
} sim_socket;

// What tells a stream from the others of its host. There is no padding, so it can be hashed.
typedef struct {
    hivei_address local;
    hivei_address remote;
    uint32_t host;
} sim_tuple;

// One end of a connection, and the packets that it has sent.
struct sim_end {
    struct sim_connection *connection;
    sim_end *peer;
    sim_host *host;        // NULL if no host has the address that was dialled
    hivei_address address; // as the peer sees it
    sim_tuple tuple;
    hivei_entry entry;
    bool holds_tuple;
    sim_flow *flow; // in its host's router, if the stream passes that
    sim_socket *socket;
    hivei_list item; // in a listener's queue
    bool open;
    bool established;
    bool finished; // the peer's FIN has come
    bool reset;    // it has sent a reset
    int failure;

    sim_lane unsent;
    hivei_list flight;
    sim_lane arrived_packets;
    hivei_timer timer;
    uint64_t written;
    uint64_t sent;
    uint64_t acknowledged;

    hivei_list inbox;
    uint64_t arrived;
    uint64_t read;
    uint64_t granted;
};

typedef struct sim_connection {
    hivei_list item;
    sim_end ends[2];
} sim_connection;

typedef struct {
    hivei_list item;
    sim_host *host;
    char text[HIVEI_MAX_HOST_NAME + 1];
} sim_name;

typedef struct {
    hivei_list item;
    hivei_timer timer;
    void (*run)(void *user);
    void *user;
} sim_action;

static const hive_allocator sim_allocator;

_Noreturn static void sim_abort(const char *problem) {
    fprintf(stderr, "sim: %s\n", problem);
    abort();
}

#define SIM_REQUIRE(condition, problem) ((condition) ? (void)0 : sim_abort(problem))

static void *sim_allocate(size_t size) {
    void *memory = calloc(1, size);
    SIM_REQUIRE(memory != NULL, "out of memory");
    return memory;
}

// Makes room for one more in an array that has only ever grown this way.
static void *sim_grow(void *array, size_t count, size_t item_size) {
    if ((count & (count - 1)) != 0) {
        return array;
    }
    void *grown = sim_allocate(2 * (count + 1) * item_size);
    hivei_copy(grown, array, count * item_size);
    free(array);
    return grown;
}

// Takes out the first item of a list of blocks that begin with their item. NULL if it is empty.
static void *sim_take(hivei_list *list) {
    hivei_list *first = hivei_list_linked(list) ? list->next : NULL;
    if (first) {
        list->next = first->next;
        list->next->previous = list;
        *first = (hivei_list){0};
    }
    return first;
}

static void sim_free_all(hivei_list *list) {
    for (void *block = sim_take(list); block; block = sim_take(list)) {
        free(block);
    }
}

static uint64_t sim_random(uint64_t *state) {
    *state += 0x9e3779b97f4a7c15U;
    return hivei_mix(*state);
}

// From 0 to `most`.
static int64_t sim_up_to(sim_world *world, int64_t most) {
    return most > 0 ? (int64_t)(sim_random(&world->random) % ((uint64_t)most + 1)) : 0;
}

static bool sim_chance(sim_world *world, double left, double right) {
    double chance = HIVEI_MAX(left, right);
    return chance > 0 && (double)(sim_random(&world->random) >> 11) < chance * (double)(1ULL << 53);
}

SIM_API int64_t sim_now(const sim_world *world) {
    return world->clock.now;
}

#include "sim_network.h"
#include "sim_port_mapping.h"

// -- Ports --

// The socket of this role that takes what is sent to `to`, or NULL.
static sim_socket *sim_bound_socket(sim_host *host, hivei_socket_role role,
                                    const hivei_address *to) {
    HIVEI_EACH (socket, &host->bindings, sim_socket, binding) {
        const hivei_address *bound = &socket->bound;
        if (socket->role == role && bound->port == to->port &&
            (hivei_address_is_wildcard(bound) || hivei_address_same_host(bound, to))) {
            return socket;
        }
    }
    return NULL;
}

static uint16_t sim_next_port(sim_host *host) {
    host->last_port = host->last_port >= 60999 ? 32768 : host->last_port + 1;
    return host->last_port;
}

// -- Waking nodes --

static void sim_poll_process(hivei_timer *timer) {
    sim_process *process = HIVEI_OWNER(timer, sim_process, wake);
    if (process->node && !process->paused && !process->dead && !process->driving) {
        process->polled = true;
        hive_poll(process->node, 0);
        process->polled = false;
        hivei_timer_start(&process->host->world->clock, timer, hivei_sleep_time(process->node),
                          sim_poll_process);
    }
}

static void sim_wake(sim_process *process) {
    hivei_clock *clock = &process->host->world->clock;
    process->woken = true;
    bool soon = hivei_timer_running(&process->wake) && process->wake.due <= clock->now + 1;
    if (!soon && !process->polled) {
        hivei_timer_start(clock, &process->wake, 0, sim_poll_process);
    }
}

// Something has changed for the request that reads, or for the one that writes. Accepts NULL.
static void sim_mark_ready(sim_socket *socket, bool writes) {
    hivei_request *request = socket ? socket->requests[writes] : NULL;
    if (request && !hivei_list_linked(&request->item)) {
        hivei_list_append(&socket->process->ready, &request->item);
        sim_wake(socket->process);
    }
}

// -- Packets and links --

static void sim_propagate(sim_packet *packet);
static void sim_deliver(sim_packet *packet);

static sim_packet *sim_packet_new(sim_packet_kind kind, const void *data, size_t size) {
    sim_packet *packet = malloc(sizeof *packet + size);
    SIM_REQUIRE(packet != NULL, "out of memory");
    *packet = (sim_packet){.kind = kind, .size = size};
    if (data) {
        memcpy(packet->data, data, size);
    }
    return packet;
}

// Shows a packet to the hook, and returns what is to be sent in its place, or NULL.
static sim_packet *sim_intercept(sim_packet *packet, uint64_t offset) {
    sim_world *world = packet->sender->world;
    sim_traffic traffic = {packet->end != NULL, packet->sender, packet->receiver, packet->from,
                           packet->to,          offset,         packet->data,     packet->size};
    if (!world->hook) {
        return packet;
    }
    sim_packet *changed = NULL;
    if (world->hook(&traffic, world->hook_user)) {
        changed = sim_packet_new(packet->kind, traffic.data, traffic.size);
        *changed = *packet;
        changed->size = traffic.size;
    }
    free(packet);
    return changed;
}

static double sim_link_rate(const sim_link *link) {
    const sim_traits *traits = &link->host->traits;
    return link == &link->host->up ? traits->up_bytes_per_second : traits->down_bytes_per_second;
}

static void sim_link_pass(sim_link *link, sim_packet *packet) {
    (link == &link->host->up ? sim_propagate : sim_deliver)(packet);
}

// Streams share a link by bytes, not by packets, so one with short packets doesn't fall behind.
static void sim_link_count_turn(sim_link *link, sim_lane *lane, size_t size) {
    double share = HIVEI_MIN(sim_link_rate(link) / 1000, (double)SIM_MAX_SEGMENT);
    lane->turn_bytes += (double)size;
    if (!hivei_list_linked(&lane->packets)) {
        lane->turn_bytes = 0;
        hivei_list_remove(&lane->item);
    } else if (lane->turn_bytes >= share) {
        lane->turn_bytes = HIVEI_MIN(lane->turn_bytes - share, share);
        hivei_list_append(&link->turns, &lane->item);
    }
}

// Lets through each packet whose last byte the link has had the time for.
static void sim_link_serve(hivei_timer *timer) {
    sim_link *link = HIVEI_OWNER(timer, sim_link, timer);
    hivei_clock *clock = &link->host->world->clock;
    for (;;) {
        bool datagram = hivei_list_linked(&link->datagrams.packets);
        sim_lane *lane = datagram ? &link->datagrams : HIVEI_FIRST(&link->turns, sim_lane, item);
        if (!lane) {
            return;
        }
        size_t size = HIVEI_FIRST(&lane->packets, sim_packet, item)->size;
        double rate = sim_link_rate(link);
        double done_at = link->free_at + (rate > 0 ? (double)size * HIVEI_SECOND / rate : 0);
        if (done_at > (double)clock->now) {
            hivei_timer_start(clock, timer, (int64_t)done_at + 1 - clock->now, sim_link_serve);
            return;
        }
        link->free_at = done_at;
        sim_packet *packet = sim_take(&lane->packets);
        if (datagram) {
            link->datagram_bytes -= size;
        } else {
            sim_link_count_turn(link, lane, size);
        }
        sim_link_pass(link, packet);
    }
}

static void sim_link_enter(sim_link *link, sim_lane *lane, sim_packet *packet) {
    hivei_clock *clock = &link->host->world->clock;
    bool limited = sim_link_rate(link) > 0 && packet->sender != packet->receiver;
    if (!limited && !hivei_list_linked(&lane->packets)) {
        sim_link_pass(link, packet);
        return;
    }
    if (lane == &link->datagrams && link->datagram_bytes > SIM_DATAGRAM_QUEUE) {
        free(packet);
        return;
    }
    hivei_list_append(&lane->packets, &packet->item);
    if (lane == &link->datagrams) {
        link->datagram_bytes += packet->size;
    } else if (!hivei_list_linked(&lane->item)) {
        hivei_list_append(&link->turns, &lane->item);
    }
    if (!hivei_timer_running(&link->timer)) {
        link->free_at = (double)clock->now;
        hivei_timer_start(clock, &link->timer, 0, sim_link_serve);
    }
}

static void sim_lane_clear(sim_lane *lane) {
    hivei_list_remove(&lane->item);
    sim_free_all(&lane->packets);
}

// -- Datagrams --

static void sim_datagram_deliver(sim_packet *packet) {
    sim_host *host = packet->receiver;
    bool admitted = !host->traits.blocks_datagrams || packet->sender == host ||
                    sim_pair_holds(host, packet->to.port, &packet->from);
    sim_socket *socket = sim_bound_socket(host, HIVEI_SOCKET_DATAGRAM, &packet->to);
    if (!admitted || !socket || socket->queued_bytes >= host->traits.socket_buffer) {
        free(packet);
        return;
    }
    host->received.datagrams++;
    host->received.datagram_bytes += packet->size;
    socket->queued_bytes += packet->size + SIM_DATAGRAM_OVERHEAD;
    hivei_list_append(&socket->queue, &packet->item);
    sim_mark_ready(socket, false);
}

// One that was injected has no sender, so no cut or partition stands in its way.
static void sim_datagram_arrive(hivei_timer *timer) {
    sim_packet *packet = HIVEI_OWNER(timer, sim_packet, timer);
    hivei_list_remove(&packet->item);
    if (!packet->direct) {
        sim_header header = {.from = packet->from, .to = packet->to};
        packet->receiver = sim_enter(packet->receiver->world, &header);
        packet->to = header.to;
    }
    if (packet->sender ? sim_path_is_open(packet->sender, packet->receiver)
                       : packet->receiver != NULL) {
        sim_link_enter(&packet->receiver->down, &packet->receiver->down.datagrams, packet);
    } else {
        free(packet);
    }
}

static void sim_datagram_depart(sim_packet *packet, int64_t delay) {
    sim_world *world = packet->receiver->world;
    hivei_list_append(&world->owned, &packet->item);
    hivei_timer_start(&world->clock, &packet->timer, delay, sim_datagram_arrive);
}

static void sim_datagram_propagate(sim_packet *packet) {
    sim_host *sender = packet->sender;
    sim_world *world = sender->world;
    const sim_traits *near = &sender->traits;
    const sim_traits *far = &packet->receiver->traits;
    bool remote = near != far;
    if (remote && sim_chance(world, near->loss, far->loss)) {
        free(packet);
        return;
    }
    // Timers that are due together expire in any order, so no two datagrams leave together.
    sender->last_departure = HIVEI_MAX(sender->last_departure + 1, sim_now(world));
    int64_t delay = sender->last_departure - sim_now(world) +
                    HIVEI_MAX(sim_path_delay(sender, packet->receiver), 1);
    if (remote && sim_chance(world, near->reordering, far->reordering)) {
        delay += sim_up_to(world, 2 * delay);
    }
    if (remote && sim_chance(world, near->duplication, far->duplication)) {
        sim_packet *duplicate = sim_packet_new(SIM_DATAGRAM, packet->data, packet->size);
        *duplicate = *packet;
        sim_datagram_depart(duplicate, delay + sim_up_to(world, delay));
    }
    sim_datagram_depart(packet, delay);
}

static void sim_datagram_ask_router(const sim_packet *request) {
    uint8_t bytes[SIM_PCP_MAP_SIZE];
    size_t size = sim_router_answer(request->sender->router, &request->from,
                                    hivei_bytes(request->data, request->size), bytes);
    if (size > 0) {
        sim_packet *reply = sim_packet_new(SIM_DATAGRAM, bytes, size);
        reply->receiver = request->sender;
        reply->from = request->to;
        reply->to = request->from;
        reply->direct = true;
        sim_datagram_depart(reply, 2 * SIM_LAN_DELAY);
    }
}

static void sim_datagram_send(sim_process *process, sim_header *header, hive_bytes datagram) {
    sim_host *host = process->host;
    host->sent.datagrams++;
    host->sent.datagram_bytes += datagram.size;
    if (host->traits.blocks_datagrams) {
        sim_pair_of(host, header->from.port, &header->to, true)->until =
            sim_now(host->world) + SIM_NAT_LIFETIME;
    }
    sim_packet *packet = sim_packet_new(SIM_DATAGRAM, datagram.data, datagram.size);
    packet->sender = host;
    packet->receiver = sim_leave(host, header) ? sim_route(host, header) : NULL;
    packet->direct = sim_neighbour(host, &header->to) != NULL;
    packet->from = header->from;
    packet->to = header->to;
    packet = sim_intercept(packet, 0);
    if (!packet || process->dead) {
        free(packet);
    } else if (packet->receiver) {
        sim_link_enter(&host->up, &host->up.datagrams, packet);
    } else {
        if (sim_is_gateway(host, &packet->to) && packet->to.port == SIM_MAPPING_PORT) {
            sim_datagram_ask_router(packet);
        }
        free(packet);
    }
}

static int sim_send_datagram(hivei_io *io, hivei_socket *handle, const hivei_datagram_path *path,
                             hive_bytes datagram) {
    sim_process *process = (sim_process *)io;
    hivei_address bound = ((sim_socket *)handle)->bound;
    if (datagram.size > SIM_MAX_DATAGRAM) {
        return EMSGSIZE;
    }
    if (path->to.port == 0) {
        return EINVAL;
    }
    if (!hivei_address_is_wildcard(&path->from)) {
        bound = sim_with_port(path->from, bound.port);
    }
    sim_header header = {.hops = path->hops, .to = path->to};
    int failure = sim_choose_source(process->host, &bound, &path->to, &header.from);
    if (!failure && !process->dead) {
        sim_datagram_send(process, &header, datagram);
    }
    return failure;
}

// -- Streams --

static void sim_connection_free(sim_connection *connection);

static sim_end *sim_end_at(const sim_host *host, const hivei_address *local,
                           const hivei_address *remote) {
    sim_tuple tuple = {*local, *remote, (uint32_t)host->index};
    return HIVEI_FIND(&host->world->tuples, hivei_bytes(&tuple, sizeof tuple), sim_end, entry);
}

static void sim_end_take_tuple(sim_end *end) {
    end->tuple.host = (uint32_t)end->host->index;
    end->holds_tuple = true;
    SIM_REQUIRE(hivei_table_add(&sim_allocator, &end->host->world->tuples, &end->entry,
                                hivei_bytes(&end->tuple, sizeof end->tuple)),
                "out of memory");
}

static void sim_end_free_tuple(sim_end *end) {
    if (end->holds_tuple) {
        end->holds_tuple = false;
        hivei_table_remove(&end->host->world->tuples, &end->entry);
    }
}

// Accepts NULL.
static void sim_end_use_flow(sim_end *end, sim_flow *flow) {
    if (end->flow) {
        end->flow->connections--;
    }
    end->flow = flow;
    if (flow) {
        flow->connections++;
    }
}

// Whether its host still has its address, and its router still knows it.
static bool sim_end_is_routed(const sim_end *end) {
    return sim_is_local(end->host, &end->tuple.local) &&
           (!end->flow || sim_flow_is_live(end->host->router, end->flow));
}

static void sim_end_note_use(const sim_end *end) {
    if (end->flow) {
        end->flow->used_at = sim_now(end->host->world);
    }
}

static sim_packet *sim_segment_new(sim_end *end, sim_packet_kind kind, size_t size) {
    sim_packet *packet = sim_packet_new(kind, NULL, size);
    packet->end = end;
    packet->sender = end->host;
    packet->receiver = end->peer->host;
    packet->from = end->address;
    packet->to = end->peer->address;
    return packet;
}

static void sim_stream_signal(sim_end *end, sim_packet_kind kind) {
    sim_link_enter(&end->host->up, &end->unsent, sim_segment_new(end, kind, 0));
}

// What it had yet to send is lost.
static void sim_stream_reset(sim_end *end) {
    if (!end->reset) {
        end->reset = true;
        sim_lane_clear(&end->unsent);
        sim_stream_signal(end, SIM_RESET);
    }
}

static void sim_stream_fail(sim_end *end, int failure) {
    end->failure = end->failure ? end->failure : failure;
    sim_end_free_tuple(end);
    sim_lane_clear(&end->unsent);
    sim_mark_ready(end->socket, false);
    sim_mark_ready(end->socket, true);
}

// Acknowledges what has arrived, as far as it fits the buffer. That takes nothing of the link.
static void sim_stream_grant(sim_end *end) {
    uint64_t granted = HIVEI_MIN(end->arrived, end->read + end->host->traits.socket_buffer);
    if (granted > end->granted) {
        sim_packet *packet = sim_segment_new(end, SIM_ACK, 0);
        packet->acknowledged = granted;
        end->granted = granted;
        sim_propagate(packet);
    }
}

// Two connects have crossed. The socket of `dialling` gives up its own connection for this one.
static void sim_stream_join(sim_end *end, sim_end *dialling) {
    end->socket = dialling->socket;
    end->socket->end = end;
    end->open = true;
    sim_connection_free(dialling->connection);
    sim_end_take_tuple(end);
    sim_stream_signal(end, SIM_SYN_ACK);
}

static void sim_stream_answer(sim_end *end) {
    sim_end *holder = sim_end_at(end->host, &end->tuple.local, &end->tuple.remote);
    if (holder && holder != end->peer && holder == holder->connection->ends &&
        !holder->established && !holder->peer->open) {
        sim_stream_join(end, holder);
        return;
    }
    // The dialler has lost the older stream, and resets it when this host speaks of it.
    if (holder) {
        sim_stream_fail(holder, ECONNRESET);
    }
    sim_socket *listener = sim_bound_socket(end->host, HIVEI_SOCKET_LISTENER, &end->tuple.local);
    if (!listener) {
        sim_stream_reset(end);
        return;
    }
    end->open = true;
    end->established = true;
    sim_end_take_tuple(end);
    end->host->received.connections++;
    hivei_list_append(&listener->queue, &end->item);
    sim_mark_ready(listener, false);
    sim_stream_signal(end, SIM_SYN_ACK);
}

static void sim_stream_deliver(sim_packet *packet) {
    sim_end *end = packet->end->peer;
    if (packet->kind == SIM_DATA && end->open && !end->failure) {
        end->host->received.stream_bytes += packet->size;
        end->arrived += packet->size;
        hivei_list_append(&end->inbox, &packet->item);
        sim_stream_grant(end);
        sim_mark_ready(end->socket, false);
        return;
    }
    if (packet->kind == SIM_DATA) {
        sim_stream_reset(end);
    } else if (packet->kind == SIM_SYN) {
        sim_stream_answer(end);
    } else if (packet->kind == SIM_RESET) {
        sim_stream_fail(end, end->established ? ECONNRESET : ECONNREFUSED);
    } else if (packet->kind == SIM_FIN) {
        end->finished = true;
        sim_mark_ready(end->socket, false);
    } else {
        end->established = true;
        end->acknowledged = HIVEI_MAX(end->acknowledged, packet->acknowledged);
        sim_mark_ready(end->socket, true);
    }
    if (packet->kind == SIM_SYN_ACK && !end->peer->established) {
        sim_propagate(sim_segment_new(end, SIM_ACK, 0));
    }
    free(packet);
}

// Takes a SYN past its own router, which it opens. False if it gets no further.
static bool sim_syn_leave(sim_end *end, sim_header *header) {
    *header = (sim_header){.stream = true, .from = end->tuple.local, .to = end->tuple.remote};
    bool left = sim_is_local(end->host, &header->from) && sim_leave(end->host, header);
    sim_end_use_flow(end, header->flow);
    end->address = header->from;
    return left;
}

// Each try finds its way anew, and the one that gets through settles who the peer is.
static bool sim_syn_gets_through(sim_packet *packet) {
    sim_end *end = packet->end;
    sim_header header;
    sim_host *host = NULL;
    if (sim_syn_leave(end, &header)) {
        host = sim_neighbour(end->host, &header.to);
        host = host ? host : sim_enter(end->host->world, &header);
    }
    host = header.rejected ? sim_route(end->host, &header) : host;
    if (!sim_path_is_open(end->host, host)) {
        return false;
    }
    if (!header.rejected && host->traits.blocks_streams && host != end->host &&
        !sim_end_at(host, &header.to, &header.from)) {
        return false;
    }
    packet->receiver = host;
    end->peer->host = host;
    // A router's reset travels as if the host behind it had sent it, from a port that is closed.
    end->peer->tuple.local = header.rejected ? sim_own_address(host, 0) : header.to;
    end->peer->tuple.remote = header.from;
    sim_end_use_flow(end->peer, header.rejected ? NULL : header.flow);
    return true;
}

static bool sim_stream_gets_through(sim_packet *packet) {
    if (packet->kind == SIM_SYN) {
        return sim_syn_gets_through(packet);
    }
    return sim_path_is_open(packet->sender, packet->receiver) && sim_end_is_routed(packet->end) &&
           sim_end_is_routed(packet->end->peer);
}

// Packets arrive in order, so one that can't get through holds up the rest until it times out.
static void sim_stream_arrive(hivei_timer *timer) {
    sim_end *end = HIVEI_OWNER(timer, sim_end, timer);
    hivei_clock *clock = &end->host->world->clock;
    while (hivei_list_linked(&end->flight)) {
        sim_packet *packet = HIVEI_FIRST(&end->flight, sim_packet, item);
        if (packet->due > clock->now) {
            hivei_timer_start(clock, timer, packet->due - clock->now, sim_stream_arrive);
            return;
        }
        if (!sim_stream_gets_through(packet)) {
            int64_t limit = end->established ? SIM_STREAM_TIMEOUT : SIM_CONNECT_TIMEOUT;
            if (clock->now - packet->due < limit) {
                hivei_timer_start(clock, timer, SIM_RETRANSMIT, sim_stream_arrive);
            } else {
                sim_free_all(&end->flight);
                sim_stream_fail(end, ETIMEDOUT);
            }
            return;
        }
        sim_end_note_use(end);
        sim_end_note_use(end->peer);
        packet = sim_take(&end->flight);
        if (packet->kind == SIM_ACK) {
            sim_deliver(packet);
        } else {
            sim_link_enter(&packet->receiver->down, &end->arrived_packets, packet);
        }
    }
}

static void sim_propagate(sim_packet *packet) {
    sim_end *end = packet->end;
    if (!end) {
        sim_datagram_propagate(packet);
        return;
    }
    hivei_clock *clock = &end->host->world->clock;
    int64_t delay = sim_path_delay(packet->sender, packet->receiver);
    packet->due = clock->now + delay;
    hivei_list_append(&end->flight, &packet->item);
    if (!hivei_timer_running(&end->timer)) {
        hivei_timer_start(clock, &end->timer, delay, sim_stream_arrive);
    }
}

static void sim_deliver(sim_packet *packet) {
    sim_world *world = packet->receiver->world;
    uint8_t start[8] = {0};
    memcpy(start, packet->data, HIVEI_MIN(packet->size, sizeof start));
    world->trace = hivei_mix(world->trace + (uint64_t)sim_now(world)) + packet->size;
    world->trace = hivei_mix(world->trace + hivei_load64(start)) + packet->receiver->index;
    (packet->end ? sim_stream_deliver : sim_datagram_deliver)(packet);
}

static void sim_connection_free(sim_connection *connection) {
    for (sim_end *end = connection->ends; end < connection->ends + 2; end++) {
        hivei_timer_stop(&end->timer);
        sim_end_free_tuple(end);
        sim_end_use_flow(end, NULL);
        sim_lane_clear(&end->unsent);
        sim_lane_clear(&end->arrived_packets);
        sim_free_all(&end->flight);
        sim_free_all(&end->inbox);
    }
    hivei_list_remove(&connection->item);
    free(connection);
}

// Only the library drains a socket before closing it. The kernel resets one with unread input.
static void sim_stream_close(sim_end *end, bool drained) {
    bool unread = hivei_list_linked(&end->inbox) && !drained;
    end->open = false;
    end->socket = NULL;
    sim_end_free_tuple(end);
    sim_free_all(&end->inbox);
    if (!end->peer->open) {
        sim_connection_free(end->connection);
    } else if (end->host->off) {
        sim_lane_clear(&end->unsent);
    } else if (unread || end->failure) {
        sim_stream_reset(end);
    } else {
        end->read = end->arrived;
        sim_stream_grant(end);
        sim_stream_signal(end, SIM_FIN);
    }
}

// -- Requests: each gives its result, or -EAGAIN --

static sim_socket *sim_socket_new(sim_process *process, hivei_socket_role role) {
    sim_socket *socket = sim_allocate(sizeof *socket);
    socket->socket.descriptor = -1;
    socket->role = role;
    socket->process = process;
    hivei_list_append(&process->sockets, &socket->item);
    return socket;
}

static int64_t sim_accept(sim_socket *listener, hivei_request *request) {
    sim_end *end = HIVEI_FIRST(&listener->queue, sim_end, item);
    if (!end) {
        return -EAGAIN;
    }
    hivei_list_remove(&end->item);
    end->socket = sim_socket_new(listener->process, HIVEI_SOCKET_ACCEPTED);
    end->socket->end = end;
    request->accepted = &end->socket->socket;
    request->address = end->tuple.remote;
    return 0;
}

static void sim_dial(sim_socket *socket, const hivei_address *from, const hivei_address *to) {
    sim_host *host = socket->process->host;
    sim_connection *connection = sim_allocate(sizeof *connection);
    sim_end *near = &connection->ends[0];
    sim_end *far = &connection->ends[1];
    *near = (sim_end){.connection = connection, .peer = far, .host = host, .socket = socket};
    *far = (sim_end){.connection = connection, .peer = near, .address = *to};
    near->tuple.local = *from;
    near->tuple.remote = *to;
    near->open = true;
    sim_end_take_tuple(near);
    sim_header header;
    sim_syn_leave(near, &header);
    far->host = sim_route(host, &header);
    socket->end = near;
    host->sent.connections++;
    hivei_list_append(&host->world->connections, &connection->item);
    sim_stream_signal(near, SIM_SYN);
}

static int64_t sim_connect(sim_socket *socket, const hivei_request *request) {
    if (socket->end) {
        return socket->end->established ? 0
               : socket->end->failure   ? -socket->end->failure
                                        : -EAGAIN;
    }
    sim_host *host = socket->process->host;
    const hivei_address *to = &request->address;
    hivei_address from;
    int failure = sim_choose_source(host, &socket->bound, to, &from);
    if (failure) {
        return -failure;
    }
    while (socket->bound.port == 0 && (from.port == 0 || sim_end_at(host, &from, to))) {
        from.port = sim_next_port(host);
    }
    if (sim_end_at(host, &from, to)) {
        return -EADDRNOTAVAIL;
    }
    sim_dial(socket, &from, to);
    return -EAGAIN;
}

// How much of `size`, which is not 0, a send or a receive moves.
static size_t sim_shorten(sim_host *host, size_t size) {
    bool shortened = sim_chance(host->world, host->traits.short_io, 0);
    return shortened ? 1 + (size_t)sim_up_to(host->world, (int64_t)size - 1) : size;
}

// Copies between `bytes` and the request's parts, from `offset` on.
static void sim_copy(const hivei_request *request, size_t offset, uint8_t *bytes, size_t size) {
    for (const hivei_slice *part = request->parts; size > 0; part++) {
        size_t skipped = HIVEI_MIN(offset, part->size);
        size_t count = HIVEI_MIN(size, part->size - skipped);
        if (count > 0 && request->kind == HIVEI_SEND) {
            memcpy(bytes, (uint8_t *)part->data + skipped, count);
        } else if (count > 0) {
            memcpy((uint8_t *)part->data + skipped, bytes, count);
        }
        offset -= skipped;
        bytes += count;
        size -= count;
    }
}

// About a millisecond of the slower link, so that streams share it finely.
static size_t sim_segment_size(const sim_end *end) {
    double rates[2] = {end->host->traits.up_bytes_per_second,
                       end->peer->host->traits.down_bytes_per_second};
    double size = SIM_MAX_SEGMENT;
    for (size_t i = 0; i < 2; i++) {
        size = rates[i] > 0 ? HIVEI_MIN(size, rates[i] / 1000) : size;
    }
    return HIVEI_MAX((size_t)size, SIM_LEAST_SEGMENT);
}

static int64_t sim_send(sim_socket *socket, const hivei_request *request) {
    sim_end *end = socket->end;
    if (!end || end->failure) {
        return end ? -end->failure : -ENOTCONN;
    }
    sim_host *host = end->host;
    size_t buffered = (size_t)(end->sent - end->acknowledged);
    if (!end->established || buffered >= host->traits.socket_buffer) {
        return -EAGAIN;
    }
    size_t size = (size_t)hivei_request_size(request);
    SIM_REQUIRE(size > 0, "a send of no bytes");
    size = sim_shorten(host, HIVEI_MIN(size, host->traits.socket_buffer - buffered));
    size_t segment = sim_segment_size(end);
    // A hook that crashes the sender may free the connection.
    for (size_t at = 0; at < size && !socket->process->dead; at += segment) {
        sim_packet *packet = sim_segment_new(end, SIM_DATA, HIVEI_MIN(segment, size - at));
        sim_copy(request, at, packet->data, packet->size);
        host->sent.stream_bytes += packet->size;
        uint64_t offset = end->written;
        end->written += packet->size;
        packet = sim_intercept(packet, offset);
        if (packet && packet->size > 0 && !socket->process->dead) {
            end->sent += packet->size;
            sim_link_enter(&host->up, &end->unsent, packet);
        } else {
            free(packet);
        }
    }
    return (int64_t)size;
}

static int64_t sim_receive(sim_end *end, const hivei_request *request) {
    if (!end) {
        return -EAGAIN;
    }
    if (end->arrived == end->read) {
        return end->finished ? 0 : end->failure ? -end->failure : -EAGAIN;
    }
    size_t size = (size_t)hivei_request_size(request);
    SIM_REQUIRE(size > 0, "a receive of no bytes");
    size = sim_shorten(end->host, HIVEI_MIN(size, (size_t)(end->arrived - end->read)));
    for (size_t at = 0; at < size;) {
        sim_packet *packet = HIVEI_FIRST(&end->inbox, sim_packet, item);
        size_t count = HIVEI_MIN(size - at, packet->size - packet->read);
        sim_copy(request, at, packet->data + packet->read, count);
        at += count;
        packet->read += count;
        if (packet->read == packet->size) {
            free(sim_take(&end->inbox));
        }
    }
    end->read += size;
    sim_stream_grant(end);
    return (int64_t)size;
}

static int64_t sim_receive_from(sim_socket *socket, hivei_request *request) {
    sim_packet *packet = sim_take(&socket->queue);
    if (!packet) {
        return -EAGAIN;
    }
    size_t size = HIVEI_MIN(packet->size, request->parts[0].size);
    hivei_copy(request->parts[0].data, packet->data, size);
    request->address = packet->from;
    request->local = sim_with_port(packet->to, 0);
    socket->queued_bytes -= packet->size + SIM_DATAGRAM_OVERHEAD;
    free(packet);
    return (int64_t)size;
}

static int64_t sim_attempt(sim_socket *socket, hivei_request *request) {
    switch (request->kind) {
    case HIVEI_ACCEPT:
        return sim_accept(socket, request);
    case HIVEI_CONNECT:
        return sim_connect(socket, request);
    case HIVEI_SEND:
        return sim_send(socket, request);
    case HIVEI_RECEIVE:
        return sim_receive(socket->end, request);
    default:
        return sim_receive_from(socket, request);
    }
}

static void sim_perform(sim_process *process, bool only_writes) {
    HIVEI_EACH (request, &process->ready, hivei_request, item) {
        if (only_writes && !hivei_request_writes(request)) {
            continue;
        }
        sim_socket *socket = (sim_socket *)request->socket;
        int64_t result = process->dead ? -EAGAIN : sim_attempt(socket, request);
        hivei_list_remove(&request->item);
        if (result != -EAGAIN) {
            request->result = result;
            socket->requests[hivei_request_writes(request)] = NULL;
            hivei_list_append(&process->finished, &request->item);
        }
    }
}

// -- Time --

// Runs the next event, unless it comes after `deadline`: then it moves there, and returns false.
SIM_API bool sim_step(sim_world *world, int64_t deadline) {
    hivei_clock *clock = &world->clock;
    bool has_event = clock->first && clock->first->due <= deadline;
    clock->now = HIVEI_MAX(clock->now, has_event ? clock->first->due : deadline);
    if (has_event) {
        world->events++;
        hivei_clock_expire(clock, 1);
    }
    return has_event;
}

SIM_API void sim_run(sim_world *world, int64_t duration) {
    int64_t deadline = sim_now(world) + duration;
    while (sim_step(world, deadline)) {
    }
}

static void sim_action_run(hivei_timer *timer) {
    sim_action *action = HIVEI_OWNER(timer, sim_action, timer);
    hivei_list_remove(&action->item);
    action->run(action->user);
    free(action);
}

// Calls `run` later, between polls. It must not close the node that the test is waiting on.
SIM_API void sim_after(sim_world *world, int64_t delay, void (*run)(void *user), void *user) {
    sim_action *action = sim_allocate(sizeof *action);
    action->run = run;
    action->user = user;
    hivei_list_append(&world->owned, &action->item);
    hivei_timer_start(&world->clock, &action->timer, delay, sim_action_run);
}

// -- The table --

static int64_t sim_io_now(hivei_io *io) {
    const sim_host *host = ((sim_process *)io)->host;
    return host->clock_origin + sim_now(host->world);
}

static int64_t sim_io_wall_clock(hivei_io *io) {
    const sim_host *host = ((sim_process *)io)->host;
    return SIM_EPOCH + host->traits.wall_offset + sim_now(host->world);
}

static int sim_io_random(hivei_io *io, void *out, size_t size) {
    for (size_t i = 0; i < size; i++) {
        ((uint8_t *)out)[i] = (uint8_t)sim_random(&((sim_process *)io)->random);
    }
    return 0;
}

// Appends the addresses by which the world knows a host, while there is room.
static void sim_list_outside(const sim_host *host, hivei_address *out, size_t *count,
                             size_t capacity) {
    hivei_address own[SIM_MAX_ADDRESSES];
    size_t own_count = sim_own_addresses(host, own);
    own[0] = sim_address(host, 0);
    for (size_t i = 0; i < own_count && *count < capacity; i++) {
        if (!sim_is_private(&own[i])) {
            out[(*count)++] = own[i];
        }
    }
}

static int sim_io_resolve(hivei_io *io, const char *text, hivei_address *addresses, size_t *count) {
    size_t capacity = *count;
    *count = 0;
    if (strcasecmp(text, "localhost") == 0 && capacity > 0) {
        addresses[(*count)++] = hivei_address_of_ipv4((uint8_t[]){127, 0, 0, 1}, 0);
    }
    HIVEI_EACH (name, &((sim_process *)io)->host->world->names, sim_name, item) {
        if (strcasecmp(text, name->text) == 0) {
            sim_list_outside(name->host, addresses, count, capacity);
        }
    }
    return *count > 0 ? 0 : ENOENT;
}

// The simulator's lookups take no time, so they need no thread.
static int sim_io_run_aside(hivei_io *io, void *(*run)(void *), void *argument) {
    (void)io;
    run(argument);
    return 0;
}

static int sim_io_user_secret(hivei_io *io, uint8_t secret[32], int *problem) {
    *problem = 0;
    memset(secret, 1, 32);
    hivei_store64(secret, ((sim_process *)io)->host->index);
    return 0;
}

static int sim_io_source_host(hivei_io *io, const hivei_address *peer, hivei_address *source) {
    return sim_choose_source(((sim_process *)io)->host, &(hivei_address){0}, peer, source);
}

static int sim_io_own_hosts(hivei_io *io, hivei_address *hosts, size_t *count) {
    hivei_address own[SIM_MAX_ADDRESSES];
    size_t own_count = sim_own_addresses(((sim_process *)io)->host, own);
    *count = HIVEI_MIN(*count, own_count);
    hivei_copy(hosts, own, *count * sizeof *own);
    return 0;
}

static int sim_io_gateway(hivei_io *io, hivei_address *gateway) {
    const sim_host *host = ((sim_process *)io)->host;
    if (!host->router || !sim_has_ipv4(host)) {
        return ENETUNREACH;
    }
    *gateway = sim_gateway_address(0);
    return 0;
}

// Whether the oldest acknowledgement that it has in flight, or the oldest other packet, is stuck.
static bool sim_flight_is_stuck(const sim_end *end, bool acknowledgement) {
    HIVEI_EACH (packet, &end->flight, sim_packet, item) {
        if ((packet->kind == SIM_ACK) == acknowledgement) {
            return sim_now(end->host->world) - packet->due >= SIM_STALL;
        }
    }
    return false;
}

static bool sim_io_is_stalled(hivei_io *io, const hivei_socket *stream) {
    (void)io;
    const sim_end *end = ((const sim_socket *)stream)->end;
    return end && (sim_flight_is_stuck(end, false) || sim_flight_is_stuck(end->peer, true));
}

static int64_t sim_io_round_trip(hivei_io *io, const hivei_socket *stream) {
    (void)io;
    const sim_end *end = ((const sim_socket *)stream)->end;
    return end && end->peer->host ? 2 * sim_path_delay(end->host, end->peer->host) : 0;
}

// With what is in flight, which ranks its connections alike.
static size_t sim_io_unsent(hivei_io *io, const hivei_socket *stream) {
    (void)io;
    const sim_end *end = ((const sim_socket *)stream)->end;
    return end ? (size_t)(end->written - end->acknowledged) : 0;
}

// Its links drop nothing from a stream, so the rate is only noted.
static void sim_io_pace(hivei_io *io, const hivei_socket *stream, int bytes_per_second) {
    (void)io;
    ((sim_socket *)stream)->paced_at = bytes_per_second;
}

static bool sim_port_is_taken(sim_host *host, const hivei_address *address) {
    HIVEI_EACH (socket, &host->bindings, sim_socket, binding) {
        if (socket->bound.port == address->port &&
            (hivei_address_is_wildcard(address) || hivei_address_is_wildcard(&socket->bound) ||
             hivei_address_same_host(address, &socket->bound))) {
            return true;
        }
    }
    return false;
}

static hivei_socket *sim_bind(sim_process *process, hivei_socket_role role,
                              const hivei_address *address) {
    sim_socket *socket = sim_socket_new(process, role);
    socket->bound = *address;
    hivei_list_append(&process->host->bindings, &socket->binding);
    return &socket->socket;
}

static int sim_io_listen(hivei_io *io, hivei_address *address, hivei_socket **stream,
                         hivei_socket **datagram) {
    sim_process *process = (sim_process *)io;
    if (!hivei_address_is_wildcard(address) && !sim_is_local(process->host, address)) {
        return EADDRNOTAVAIL;
    }
    hivei_address bound = *address;
    while (address->port == 0 && (bound.port == 0 || sim_port_is_taken(process->host, &bound))) {
        bound.port = sim_next_port(process->host);
    }
    if (sim_port_is_taken(process->host, &bound)) {
        return EADDRINUSE;
    }
    *address = bound;
    *stream = sim_bind(process, HIVEI_SOCKET_LISTENER, address);
    *datagram = sim_bind(process, HIVEI_SOCKET_DATAGRAM, address);
    return 0;
}

static int sim_io_open_stream(hivei_io *io, const hivei_address *peer, const hivei_address *from,
                              hivei_socket **stream) {
    (void)peer;
    sim_socket *socket = sim_socket_new((sim_process *)io, HIVEI_SOCKET_DIALLED);
    socket->bound = from ? *from : socket->bound;
    *stream = &socket->socket;
    return 0;
}

// What the kernel does. The handle stays, and from here on nothing happens to it.
static void sim_socket_shut(sim_socket *socket, bool drained) {
    hivei_list_remove(&socket->binding);
    while (socket->role == HIVEI_SOCKET_LISTENER && hivei_list_linked(&socket->queue)) {
        sim_end *end = HIVEI_OWNER(sim_take(&socket->queue), sim_end, item);
        end->failure = ECONNRESET;
        sim_stream_close(end, false);
    }
    sim_free_all(&socket->queue);
    if (socket->end) {
        sim_stream_close(socket->end, drained);
        socket->end = NULL;
    }
}

static void sim_io_close(hivei_io *io, hivei_socket *handle) {
    (void)io;
    sim_socket *socket = (sim_socket *)handle;
    SIM_REQUIRE(!socket->requests[0], "closed a socket with a request");
    SIM_REQUIRE(!socket->requests[1], "closed a socket with a request");
    sim_socket_shut(socket, true);
    hivei_list_remove(&socket->item);
    free(socket);
}

static void sim_io_submit(hivei_io *io, hivei_request *request) {
    hivei_request **slot =
        &((sim_socket *)request->socket)->requests[hivei_request_writes(request)];
    SIM_REQUIRE(!*slot, "two requests on one side of a socket");
    *slot = request;
    request->result = -ECANCELED;
    hivei_list_append(&((sim_process *)io)->ready, &request->item);
    sim_wake((sim_process *)io);
}

static void sim_io_cancel(hivei_io *io, hivei_request *request) {
    (void)io;
    ((sim_socket *)request->socket)->requests[hivei_request_writes(request)] = NULL;
    hivei_list_remove(&request->item);
}

static void sim_io_touched(hivei_io *io) {
    sim_wake((sim_process *)io);
}

static void sim_io_flush(hivei_io *io) {
    sim_perform((sim_process *)io, true);
    sim_wake((sim_process *)io);
}

static bool sim_io_busy(const hivei_io *io) {
    const sim_process *process = (const sim_process *)io;
    return hivei_list_linked(&process->ready) || hivei_list_linked(&process->finished);
}

// Unless the world is the caller, this runs the world. Even a wait of 0 takes a microsecond, so
// that a loop which spins gets somewhere.
static void sim_io_reap(hivei_io *io, int64_t wait, hivei_list *finished) {
    sim_process *process = (sim_process *)io;
    sim_world *world = process->host->world;
    sim_perform(process, false);
    if (!process->polled) {
        int64_t deadline = sim_now(world) + (sim_io_busy(io) ? 1 : HIVEI_MAX(wait, 1));
        process->driving = true;
        process->woken = false;
        while (!process->woken && sim_step(world, deadline)) {
        }
        process->driving = false;
        sim_perform(process, false);
    }
    hivei_system_hand_over(&process->finished, finished);
}

static void sim_io_destroy(hivei_io *io) {
    sim_process *process = (sim_process *)io;
    SIM_REQUIRE(!hivei_list_linked(&process->sockets), "a socket was left open");
    SIM_REQUIRE(!process->driving, "closed a node during its own poll");
    SIM_REQUIRE(!process->polled, "closed a node during its own poll");
    hivei_timer_stop(&process->wake);
    hivei_list_remove(&process->item);
    free(process);
}

// == Worlds, hosts and nodes =====================================================================

SIM_API sim_world *sim_world_open(uint64_t seed) {
    sim_world *world = sim_allocate(sizeof *world);
    world->random = hivei_mix(seed);
    world->defaults.delay = HIVEI_MILLISECOND;
    world->defaults.socket_buffer = 4 * HIVEI_MIB;
    world->defaults.short_io = 0.1;
    return world;
}

// Its nodes must have been closed.
SIM_API void sim_world_close(sim_world *world) {
    HIVEI_EACH (connection, &world->connections, sim_connection, item) {
        sim_connection_free(connection);
    }
    for (size_t i = 0; i < world->host_count; i++) {
        sim_host *host = world->hosts[i];
        SIM_REQUIRE(!hivei_list_linked(&host->processes), "a node was left open");
        sim_lane_clear(&host->up.datagrams);
        sim_lane_clear(&host->down.datagrams);
        free(host);
    }
    sim_network_free(world);
    sim_free_all(&world->owned);
    sim_free_all(&world->names);
    hivei_table_free(&sim_allocator, &world->tuples);
    free(world->hosts);
    free(world);
}

SIM_API sim_host *sim_host_add(sim_world *world) {
    size_t index = world->host_count++;
    SIM_REQUIRE(index < SIM_MAX_HOSTS, "too many hosts");
    world->hosts = sim_grow(world->hosts, index, sizeof(sim_host *));
    sim_host *host = sim_allocate(sizeof *host);
    host->traits = world->defaults;
    host->world = world;
    host->index = index;
    host->number = (uint32_t)index + 1;
    host->off = true;
    host->last_port = (uint16_t)(32768 + sim_up_to(world, 20000));
    host->up.host = host;
    host->down.host = host;
    world->hosts[index] = host;
    return host;
}

// The name gives all of its outside addresses. Several hosts may share a name.
SIM_API void sim_host_name(sim_host *host, const char *text) {
    sim_name *name = sim_allocate(sizeof *name);
    name->host = host;
    snprintf(name->text, sizeof name->text, "%s", text);
    hivei_list_append(&host->world->names, &name->item);
}

SIM_API void sim_name_forget(sim_world *world, const char *text) {
    HIVEI_EACH (name, &world->names, sim_name, item) {
        if (strcasecmp(text, name->text) == 0) {
            hivei_list_remove(&name->item);
            free(name);
        }
    }
}

// A process with no node, for a test that speaks on the wire itself. A host is silent until its
// first process boots it, as it is after sim_power_off.
SIM_API hivei_io *sim_io_open(sim_host *host) {
    sim_host_apply_nat(host);
    if (host->off) {
        host->off = false;
        host->clock_origin = sim_up_to(host->world, 1000000 * HIVEI_SECOND);
    }
    sim_process *process = sim_allocate(sizeof *process);
    process->host = host;
    process->random = sim_random(&host->world->random);
    process->io = (hivei_io){.descriptor = -1,
                             .now = sim_io_now,
                             .wall_clock = sim_io_wall_clock,
                             .random = sim_io_random,
                             .resolve = sim_io_resolve,
                             .user_secret = sim_io_user_secret,
                             .run_aside = sim_io_run_aside,
                             .source_host = sim_io_source_host,
                             .own_hosts = sim_io_own_hosts,
                             .gateway = sim_io_gateway,
                             .is_stalled = sim_io_is_stalled,
                             .round_trip = sim_io_round_trip,
                             .unsent = sim_io_unsent,
                             .pace = sim_io_pace,
                             .listen = sim_io_listen,
                             .open_stream = sim_io_open_stream,
                             .close = sim_io_close,
                             .send_datagram = sim_send_datagram,
                             .submit = sim_io_submit,
                             .cancel = sim_io_cancel,
                             .flush = sim_io_flush,
                             .reap = sim_io_reap,
                             .busy = sim_io_busy,
                             .touched = sim_io_touched,
                             .destroy = sim_io_destroy};
    hivei_list_append(&host->processes, &process->item);
    return &process->io;
}

// hive_open on a host, which may run several nodes, or have run one before.
SIM_API hive_node *sim_open(sim_host *host, const hive_config *config, hive_error *error) {
    SIM_REQUIRE(!config->background, "a simulated node can't have a thread");
    hivei_io *io = sim_io_open(host);
    hive_node *node = hivei_node_open(config, io, error);
    if (node) {
        ((sim_process *)io)->node = node;
        sim_wake((sim_process *)io);
    }
    return node;
}

// == Faults ======================================================================================

// A paused node isn't polled, but its kernel goes on accepting, acknowledging and buffering.
SIM_API void sim_pause(hive_node *node, bool paused) {
    ((sim_process *)node->io)->paused = paused;
    sim_wake((sim_process *)node->io);
}

static void sim_kill(sim_process *process) {
    process->dead = true;
    HIVEI_EACH (socket, &process->sockets, sim_socket, item) {
        sim_socket_shut(socket, false);
    }
}

// Kills the process: peers see its sockets close, and nothing more of it gets out. The node must
// still be closed, to free its memory.
SIM_API void sim_crash(hive_node *node) {
    sim_kill((sim_process *)node->io);
}

// Kills the machine: peers hear nothing, until it boots again and resets what they send.
SIM_API void sim_power_off(sim_host *host) {
    host->off = true;
    HIVEI_EACH (process, &host->processes, sim_process, item) {
        sim_kill(process);
    }
}

// Cuts or mends one direction. To partition, set `side` in the traits.
SIM_API void sim_cut(sim_host *from, const sim_host *to, bool cut) {
    hivei_address key = sim_cut_key(to);
    sim_pair_of(from, 0, &key, true)->until = cut ? INT64_MAX : 0;
}

// Resets every connection between two hosts, at both ends at once. What is in flight is lost.
SIM_API void sim_reset(const sim_host *host, const sim_host *other) {
    HIVEI_EACH (connection, &host->world->connections, sim_connection, item) {
        for (sim_end *end = connection->ends; end < connection->ends + 2; end++) {
            if (end->host == host && end->peer->host == other && end->open) {
                sim_free_all(&end->flight);
                sim_free_all(&end->peer->flight);
                sim_stream_fail(end, ECONNRESET);
                sim_stream_fail(end->peer, ECONNRESET);
            }
        }
    }
}

// Delivers a datagram as if from any address, unseen by the hook.
SIM_API void sim_inject(sim_world *world, const hivei_address *from, const hivei_address *to,
                        hive_bytes datagram) {
    sim_host *receiver = sim_host_at(world, to);
    if (receiver) {
        sim_packet *packet = sim_packet_new(SIM_DATAGRAM, datagram.data, datagram.size);
        packet->receiver = receiver;
        packet->from = *from;
        packet->to = *to;
        sim_datagram_depart(packet, 0);
    }
}

#endif // SIM_H
