// `hive doctor`: tests the seeds and this machine, and says what to change.

#ifndef COMMAND_DOCTOR_H
#define COMMAND_DOCTOR_H

#include "open_node.h"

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

// Returns whether it answers in both ways.
static bool examine_seed(const hive_seed *seed, hive_op *probe) {
    bool over_udp = seed->state.status == HIVE_OK;
    bool over_tcp = hive_wait(probe) == HIVE_OK;
    printf("%-10s %s\n", "seed", seed->address);
    if (over_udp) {
        printf("%-10s ok: a round trip takes %.2f ms\n", "  udp",
               (double)seed->round_trip_us / 1000);
    } else {
        print_finding("  udp", "FAILED", seed->state.message);
    }
    print_finding("  tcp", over_tcp ? "ok" : "FAILED", hive_op_message(probe));
    if (over_udp && !over_tcp) {
        printf("%-10s open that port for TCP too: averaging and large records need it\n", "");
    }
    return over_udp && over_tcp;
}

// Counts the problems, and sets *answered if any seed would let this node join.
static size_t examine_seeds(hive_node *node, bool *answered) {
    size_t count = hive_dht_seeds(node, NULL, 0);
    hive_seed *seeds = calloc(count + 1, sizeof *seeds);
    hive_op **probes = calloc(count + 1, sizeof(hive_op *));
    size_t problems = 0;
    if (seeds && probes) {
        hive_dht_seeds(node, seeds, count);
        // Handshakes would add to the round trips, so they come second.
        await_seeds(node, seeds, count);
        for (size_t i = 0; i < count; i++) {
            probes[i] = hive_probe(node, seeds[i].address);
        }
        for (size_t i = 0; i < count; i++) {
            problems += !examine_seed(&seeds[i], probes[i]);
            *answered = *answered || seeds[i].state.status == HIVE_OK;
            hive_op_free(probes[i]);
        }
    } else {
        print_finding("seed", "FAILED", "out of memory");
    }
    free(seeds);
    free(probes);
    return problems;
}

// Returns false if this node can't join, or is known to be out of reach.
static bool examine_reach(hive_node *node) {
    hive_op *op = hive_probe(node, NULL);
    hive_status status = hive_wait(op);
    bool joined = hive_info(node).joined;
    const char *verdict = status == HIVE_E_TIMEOUT ? "unknown" : "FAILED";
    print_finding(joined ? "dial-back" : "join", status == HIVE_OK ? "ok" : verdict,
                  hive_op_message(op));
    if (joined && status == HIVE_E_UNREACHABLE) {
        printf("%-10s until then it works as a client, if some other peer can be reached\n", "");
    }
    hive_op_free(op);
    return status == HIVE_OK || status == HIVE_E_TIMEOUT;
}

// One connection moves at most a socket buffer in each round trip.
static void examine_socket_buffers(void) {
    const double wanted = 32.0 * 1024 * 1024;
    char text[128] = "";
    FILE *file = fopen("/proc/sys/net/ipv4/tcp_wmem", "r");
    if (!file) {
        return;
    }
    const char *last = fgets(text, sizeof text, file) ? strrchr(text, '\t') : NULL;
    fclose(file);
    double most = last ? strtod(last, NULL) : 0;
    if (most > 0) {
        printf("%-10s %.0f MiB: at most %.0f Mbit/s to a peer with a round trip of 100 ms\n",
               "buffers", most / 1024 / 1024, most * 8 * 10 / 1e6);
    }
    if (most > 0 && most < wanted) {
        printf("%-10s for more: sysctl -w net.ipv4.tcp_wmem='4096 16384 %.0f' "
               "net.ipv4.tcp_rmem='4096 131072 %.0f'\n",
               "", wanted, wanted);
    }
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
    examine_socket_buffers();
    bool answered = false;
    size_t problems = examine_seeds(given->node, &answered);
    if (!answered) {
        print_finding("dial-back", "unknown", "it needs a seed that answers over UDP");
    }
    return answered && examine_reach(given->node) && problems == 0 ? 0 : EXIT_FAILURE;
}

#endif // COMMAND_DOCTOR_H
