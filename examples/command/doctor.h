// `hive doctor`: tests the paths to the swarm and back, and says the one thing to do next.

#ifndef COMMAND_DOCTOR_H
#define COMMAND_DOCTOR_H

#include "open_node.h"

#include <time.h>

enum {
    DOCTOR_PEERS = 8,   // of the swarm's, and of its assistants, that are tried
    MAPPING_SECONDS = 4 // which a router that knows only NAT-PMP may need
};

// What the tests have shown, from which the advice follows.
typedef struct {
    bool is_refused;
    bool lacks_name;
    bool seed_answers;
    bool lacks_udp;
    bool lacks_tcp;
    size_t failed_seeds;
    hive_status dial_back;
    bool behind_nat;
    bool has_assistant;
} findings;

static void print_finding(const char *subject, const char *verdict, const char *message) {
    printf("%-10s %s: ", subject, verdict);
    print_message(stdout, message);
}

static void await_seeds(hive_node *node, hive_seed *seeds, size_t count) {
    for (size_t i = 0; i < count; i++) {
        while (seeds[i].state.status == HIVE_PENDING) {
            hive_poll(node, 100);
            hive_dht_seeds(node, seeds, count);
        }
    }
}

static void print_round_trip(int64_t microseconds) {
    printf("%-10s ok: a round trip takes %.2f ms\n", "  udp", (double)microseconds / 1000);
}

// Frees the probe, and returns whether it got through.
static bool examine_probe(hive_op *probe) {
    bool over_tcp = hive_wait(probe) == HIVE_OK;
    print_finding("  tcp", over_tcp ? "ok" : "FAILED", hive_op_message(probe));
    hive_op_free(probe);
    return over_tcp;
}

static void examine_seed(const hive_seed *seed, hive_op *probe, findings *found) {
    bool over_udp = seed->state.status == HIVE_OK;
    printf("%-10s %s\n", "seed", seed->address);
    if (over_udp) {
        print_round_trip(seed->round_trip_us);
    } else {
        print_finding("  udp", "FAILED", seed->state.message);
    }
    bool over_tcp = examine_probe(probe);
    found->is_refused |= seed->state.status == HIVE_E_DENIED;
    found->lacks_name |= strstr(seed->state.message, "doesn't resolve") != NULL;
    found->seed_answers |= over_udp;
    found->lacks_udp |= over_tcp && !over_udp;
    found->lacks_tcp |= over_udp && !over_tcp;
    found->failed_seeds += !over_udp || !over_tcp;
}

static void examine_seeds(hive_node *node, findings *found) {
    size_t count = hive_dht_seeds(node, NULL, 0);
    hive_seed *seeds = calloc(count + 1, sizeof *seeds);
    hive_op **probes = calloc(count + 1, sizeof(hive_op *));
    if (seeds && probes) {
        hive_dht_seeds(node, seeds, count);
        // Handshakes would add to the round trips, so they come second.
        await_seeds(node, seeds, count);
        for (size_t i = 0; i < count; i++) {
            probes[i] = hive_probe(node, seeds[i].address);
        }
        for (size_t i = 0; i < count; i++) {
            examine_seed(&seeds[i], probes[i], found);
        }
    } else {
        print_finding("seed", "FAILED", "out of memory");
    }
    free(seeds);
    free(probes);
}

static void examine_dial_back(hive_node *node, findings *found) {
    hive_op *op = hive_probe(node, NULL);
    found->dial_back = hive_wait(op);
    found->behind_nat = strstr(hive_op_message(op), "behind a NAT") != NULL;
    const char *verdict = found->dial_back == HIVE_E_TIMEOUT ? "unknown" : "FAILED";
    print_finding(hive_info(node).joined ? "dial-back" : "join",
                  found->dial_back == HIVE_OK ? "ok" : verdict, hive_op_message(op));
    hive_op_free(op);
}

// A seed that answers says little of the others, which may be on networks of their own.
static void examine_peers(hive_node *node) {
    hive_peer peers[DOCTOR_PEERS];
    hive_op *probes[DOCTOR_PEERS];
    size_t count = hive_dht_peers(node, peers, DOCTOR_PEERS);
    count = count < DOCTOR_PEERS ? count : DOCTOR_PEERS;
    for (size_t i = 0; i < count; i++) {
        probes[i] = hive_probe(node, peers[i].address);
    }
    for (size_t i = 0; i < count; i++) {
        printf("%-10s %s\n", "peer", peers[i].address);
        if (peers[i].silent) {
            print_finding("  udp", "FAILED", "it has not answered lately");
        } else {
            print_round_trip(peers[i].round_trip_us);
        }
        examine_probe(probes[i]);
    }
}

static void examine_assistants(hive_node *node, findings *found) {
    hive_op *listing = hive_list(node, "hive.relays", true);
    size_t count = 0;
    hive_wait(listing);
    const hive_announcement *assistants = hive_announcements(listing, &count);
    for (size_t i = 0; i < count && i < DOCTOR_PEERS && !found->has_assistant; i++) {
        if (assistants[i].address[0]) {
            printf("%-10s %s\n", "assistant", assistants[i].address);
            found->has_assistant = examine_probe(hive_probe(node, assistants[i].address));
        }
    }
    if (count == 0) {
        printf("%-10s none\n", "assistant");
    }
    hive_op_free(listing);
}

static const char *next_step(const findings *found) {
    if (found->is_refused) {
        return "give this machine and the seed the same secret, version and allowed ids; two users "
               "of one machine need a secret too";
    }
    if (found->lacks_name) {
        return "check the spelling of the seed's name, or give its address";
    }
    if (found->lacks_udp || found->lacks_tcp) {
        return found->lacks_udp ? "open the seed's port for UDP too"
                                : "open the seed's port for TCP too";
    }
    if (found->failed_seeds > 0) {
        return "check the address of the seed that failed, and that it runs with --listen "
               "0.0.0.0:PORT and that port open";
    }
    if (found->dial_back != HIVE_E_UNREACHABLE) {
        return "nothing";
    }
    if (found->has_assistant) {
        return "nothing: this machine works as a client, and the assistant introduces it to others";
    }
    return found->behind_nat
               ? "if other peers are behind NAT too, run hive node --assist RUN on a public host"
               : "open this machine's port for TCP and UDP; until then it works as a client";
}

static int run_doctor(command *given) {
    int code = open_node(given, true);
    if (code) {
        return code;
    }
    hive_node_info info = hive_info(given->node);
    printf("%-10s %s\n", "version", HIVE_VERSION);
    printf("%-10s %s\n", "backend", hive_backend_name(info.backend));
    printf("%-10s %s\n", "simd", hive_simd_name(info.simd));
    printf("%-10s %s\n", "address", hive_address(given->node));
    for (time_t end = time(NULL) + MAPPING_SECONDS;
         given->values[OPTION_MAP_PORT] && time(NULL) < end;) {
        hive_poll(given->node, 100);
    }
    findings found = {0};
    examine_seeds(given->node, &found);
    if (found.seed_answers) {
        examine_dial_back(given->node, &found);
    } else {
        print_finding("dial-back", "unknown", "it needs a seed that answers over UDP");
    }
    if (hive_info(given->node).joined) {
        examine_peers(given->node);
        examine_assistants(given->node, &found);
    }
    printf("%-10s %s\n", "next", next_step(&found));
    bool is_reached = found.dial_back == HIVE_OK || found.dial_back == HIVE_E_TIMEOUT;
    return found.seed_answers && found.failed_seeds == 0 && is_reached ? 0 : EXIT_FAILURE;
}

#endif // COMMAND_DOCTOR_H
