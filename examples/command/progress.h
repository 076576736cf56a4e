// `hive progress`: the peers of a run, as a table or as JSON, once or every second.

#ifndef COMMAND_PROGRESS_H
#define COMMAND_PROGRESS_H

#include "open_node.h"
#include "wait.h"

#include <inttypes.h>

enum {
    WATCH_INTERVAL_MS = 1000,
    SHORT_ID_BYTES = 8
};

static void print_progress_json(const hive_run_progress *run) {
    printf("{\"step\":%" PRIu64 ",\"samples\":%" PRIu64 ",\"target_batch_size\":%" PRIu64
           ",\"samples_per_second\":%.9g,\"next_step_ms\":",
           run->step, run->samples, run->target_batch_size, run->samples_per_second);
    printf(run->next_step_ms < 0 ? "null" : "%.0f", run->next_step_ms);
    printf(",\"metrics\":{");
    for (size_t i = 0; i < run->metric_count; i++) {
        printf("%s\"%s\":%.9g", i ? "," : "", run->metrics[i].name, run->metrics[i].value);
    }
    printf("},\"peers\":[");
    for (size_t i = 0; i < run->peer_count; i++) {
        const hive_peer_progress *peer = &run->peers[i];
        printf("%s{\"id\":\"", i ? "," : "");
        print_hex(peer->id.bytes);
        printf("\",\"step\":%" PRIu64 ",\"samples\":%" PRIu64 ",\"samples_per_second\":%.9g,"
               "\"client\":%s,\"age_ms\":%" PRId64 "}",
               peer->step, peer->samples, peer->samples_per_second, peer->client ? "true" : "false",
               peer->age_ms);
    }
    printf("]}\n");
}

static void print_progress_totals(const hive_run_progress *run) {
    printf("step %" PRIu64 ": %zu %s, %" PRIu64, run->step, run->peer_count,
           plural(run->peer_count, "peer", "peers"), run->samples);
    if (run->target_batch_size > 0) {
        printf(" of %" PRIu64, run->target_batch_size);
    }
    printf(" samples, %.1f samples/s", run->samples_per_second);
    if (run->next_step_ms >= 0) {
        printf(", next step in %.1f s", run->next_step_ms / 1000);
    }
    for (size_t i = 0; i < run->metric_count; i++) {
        printf(", %s %.5g", run->metrics[i].name, run->metrics[i].value);
    }
    putchar('\n');
}

static void print_progress_table(const hive_run_progress *run) {
    if (run->peer_count == 0) {
        printf("nobody trains this run now\n");
        return;
    }
    print_progress_totals(run);
    printf("%-16s %10s %10s %12s %8s  %s\n", "peer", "step", "samples", "samples/s", "age", "mode");
    for (size_t i = 0; i < run->peer_count; i++) {
        const hive_peer_progress *peer = &run->peers[i];
        for (size_t at = 0; at < SHORT_ID_BYTES; at++) {
            printf("%02x", peer->id.bytes[at]);
        }
        printf(" %10" PRIu64 " %10" PRIu64 " %12.1f %6.1f s  %s\n", peer->step, peer->samples,
               peer->samples_per_second, (double)peer->age_ms / 1000,
               peer->client ? "client" : "node");
    }
}

static void print_progress(const command *given, const hive_run_progress *run) {
    if (given->values[OPTION_JSON]) {
        print_progress_json(run);
        return;
    }
    if (given->values[OPTION_WATCH]) {
        fputs(system_is_terminal(stdout) ? "\x1b[H\x1b[J" : "\n", stdout);
    }
    print_progress_table(run);
}

static int show_progress(const command *given) {
    hive_op *op = hive_progress(given->node, given->operands[0]);
    int code = await(op);
    if (!code && hive_op_run_progress(op)->peer_count == 0) {
        code = complain(EXIT_FAILURE, "nobody trains the run \"%s\"", given->operands[0]);
    } else if (!code) {
        print_progress(given, hive_op_run_progress(op));
    }
    hive_op_free(op);
    return code;
}

// Only a first fetch that fails is an error: later ones may meet a network that comes back.
static int watch_progress(const command *given) {
    int code = catch_signals();
    bool going = true;
    for (bool first = true; going && !code; first = false) {
        int64_t next_at = clock_ms() + WATCH_INTERVAL_MS;
        hive_op *op = hive_progress(given->node, given->operands[0]);
        while (going && hive_op_status(op) == HIVE_PENDING) {
            going = poll_unless_stopped(given->node, WATCH_INTERVAL_MS);
        }
        if (hive_op_status(op) == HIVE_OK) {
            print_progress(given, hive_op_run_progress(op));
            going = going && fflush(stdout) == 0;
        } else if (going) {
            code =
                first ? await(op) : complain(0, "warning: %s; still trying", hive_op_message(op));
        }
        hive_op_free(op);
        for (int64_t now = clock_ms(); going && !code && now < next_at; now = clock_ms()) {
            going = poll_unless_stopped(given->node, (int)(next_at - now));
        }
    }
    return code;
}

static int run_progress(command *given) {
    int code = open_node(given, true);
    if (code) {
        return code;
    }
    return given->values[OPTION_WATCH] ? watch_progress(given) : show_progress(given);
}

#endif // COMMAND_PROGRESS_H
