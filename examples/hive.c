// The `hive` command: runs a bootstrap peer, inspects a swarm, and averages checkpoints.
//
//   cc -O2 examples/hive.c -o hive -pthread
//   ./hive node                                      prints its address
//   ./hive put greeting hello --peers 127.0.0.1:PORT
//   ./hive get greeting --peers 127.0.0.1:PORT
//
// A verb is one function and one row of `verbs`; the longer ones have a header each. Its options
// are rows of `options` in command.h.

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include "command.h"
#include "command_average.h"
#include "command_progress.h"
#include "command_pull.h"
#include "command_wait.h"

#include <inttypes.h>
#include <limits.h>

enum {
    MAX_TTL_SECONDS = 366 * 24 * 3600,
    SURVEY_LOOKUPS = 64
};

// -- node --

static void serve_until_stopped(hive_node *node) {
    hive_op *join = hive_join(node);
    while (poll_unless_stopped(node, INT_MAX)) {
        if (hive_next_done(node) && hive_op_status(join) != HIVE_OK) {
            complain(0, "warning: %s; still trying", hive_op_message(join));
        }
    }
    hive_op_free(join);
}

static int run_node(command *given) {
    if (given->values[OPTION_RELAY_RATE] && given->assist_count == 0) {
        return complain(EXIT_USAGE, "--relay-rate needs --assist: only a node that assists relays");
    }
    given->log_level = given->values[OPTION_VERBOSE] ? HIVE_LOG_DEBUG : HIVE_LOG_INFO;
    int code = catch_signals();
    code = code ? code : open_node(given, false);
    for (size_t i = 0; i < given->assist_count && !code; i++) {
        hive_error error;
        if (hive_assist(given->node, given->assists[i], &error) != HIVE_OK) {
            code = complain_of(error.status, error.message);
        }
    }
    if (!code) {
        print_address(given->node);
        serve_until_stopped(given->node);
    }
    return code;
}

// -- put --

// A MessagePack string, for the caller to free; or NULL, having said why.
static char *pack_text(const char *text, size_t *size) {
    size_t capacity = strlen(text) + 5;
    char *packed = malloc(capacity);
    if (!packed) {
        complain(0, "out of memory");
        return NULL;
    }
    hive_writer writer = hive_writer_make(packed, capacity);
    hive_write_text(&writer, text);
    *size = writer.size;
    return packed;
}

// Likewise, the one value in a file.
static char *read_value(const char *path, size_t *size) {
    char *value = read_file(path, HIVE_MAX_VALUE_BYTES, size);
    if (!value) {
        return NULL;
    }
    hive_reader reader = hive_reader_make(value, *size);
    hive_read_raw(&reader);
    if (reader.status != HIVE_OK || reader.offset < *size) {
        complain(0, "%s is not one MessagePack value: at byte %zu, %s", path, reader.offset,
                 reader.status == HIVE_OK ? "more follows the first" : reader.problem);
        free(value);
        return NULL;
    }
    return value;
}

static int run_put(command *given) {
    const char *text = given->operands[1];
    const char *path = given->values[OPTION_MSGPACK];
    hive_put_options slot = {0};
    slot.subkey = given->values[OPTION_SUBKEY];
    slot.owned = given->values[OPTION_OWNED] != NULL;
    if (!text == !path) {
        return complain(EXIT_USAGE, "put needs either TEXT or --msgpack FILE after the key");
    }
    if (slot.owned && (slot.subkey || !given->values[OPTION_IDENTITY])) {
        return complain(EXIT_USAGE, "--owned needs --identity, and no --subkey");
    }
    if (parse_seconds(given, OPTION_TTL, MAX_TTL_SECONDS, &slot.lifetime_ms)) {
        return EXIT_USAGE;
    }
    size_t size = 0;
    char *value = text ? pack_text(text, &size) : read_value(path, &size);
    int code = value ? open_node(given, true) : EXIT_FAILURE;
    if (!code) {
        hive_op *op = hive_dht_put(given->node, given->operands[0], value, size, &slot);
        code = await(op);
        if (!code) {
            int replicas = hive_dht_replicas(op, 0);
            printf("stored on %d %s\n", replicas, plural((size_t)replicas, "peer", "peers"));
        }
        hive_op_free(op);
    }
    free(value);
    return code;
}

// -- get --

static int print_json(const void *value, size_t size) {
    hive_reader reader = hive_reader_make(value, size);
    size_t length = 0;
    hive_read_json(&reader, NULL, 0, &length);
    char *json = malloc(length + 1);
    hive_status status = json ? hive_read_json(&reader, json, length + 1, NULL) : HIVE_E_MEMORY;
    if (status == HIVE_OK) {
        fputs(json, stdout);
    }
    free(json);
    return status == HIVE_OK ? 0 : complain_of(status, hive_status_text(status));
}

// A shared subkey that starts with $ gets another, so that it can't pose as one of the other two.
static int print_slot_name(const hive_record *record) {
    if (record->owned) {
        printf("\"$");
        print_hex(record->writer.bytes);
        printf("\"");
        return 0;
    }
    char name[HIVE_MAX_KEY_BYTES + 2] = "$value";
    if (record->subkey) {
        snprintf(name, sizeof name, "%s%s", record->subkey[0] == '$' ? "$" : "", record->subkey);
    }
    uint8_t packed[sizeof name + 5];
    hive_writer writer = hive_writer_make(packed, sizeof packed);
    hive_write_text(&writer, name);
    return print_json(packed, writer.size);
}

static int print_record(const hive_record *record, bool verbose) {
    if (verbose) {
        printf("{\"writer\":\"");
        print_hex(record->writer.bytes);
        printf("\",\"time_left_ms\":%" PRId64 ",\"value\":", record->time_left_ms);
    }
    int code = print_json(record->value.data, record->value.size);
    fputs(verbose ? "}" : "", stdout);
    return code;
}

static int print_dictionary(const hive_record *records, size_t count, bool verbose) {
    int code = 0;
    for (size_t i = 0; i < count && !code; i++) {
        putchar(i == 0 ? '{' : ',');
        code = print_slot_name(&records[i]);
        putchar(':');
        code = code ? code : print_record(&records[i], verbose);
    }
    putchar('}');
    return code;
}

static int print_records(const command *given, const hive_op *op) {
    const char *subkey = given->values[OPTION_SUBKEY];
    bool verbose = given->values[OPTION_VERBOSE] != NULL;
    size_t count = 0;
    const hive_record *records = hive_dht_records(op, 0, &count);
    const hive_record *single =
        count == 1 && !subkey && !records->subkey && !records->owned ? records : NULL;
    for (size_t i = 0; i < count && subkey; i++) {
        if (records[i].subkey && strcmp(records[i].subkey, subkey) == 0) {
            single = &records[i];
        }
    }
    if (subkey && !single) {
        return complain(EXIT_FAILURE, "\"%s\" has no subkey \"%s\"", given->operands[0], subkey);
    }
    int code = single ? print_record(single, verbose) : print_dictionary(records, count, verbose);
    putchar('\n');
    return code;
}

static int run_get(command *given) {
    int code = open_node(given, true);
    if (!code) {
        hive_op *op = hive_dht_get(given->node, given->operands[0], NULL);
        code = await(op);
        code = code ? code : print_records(given, op);
        hive_op_free(op);
    }
    return code;
}

// -- keygen and secret --

static int run_keygen(command *given) {
    const char *path = given->operands[0] ? given->operands[0] : "identity.pem";
    hive_identity identity;
    hive_error error;
    bool done = given->values[OPTION_SHOW]
                    ? hive_identity_load(&identity, path, &error) == HIVE_OK
                    : hive_identity_generate(&identity, &error) == HIVE_OK &&
                          hive_identity_save(&identity, path, &error) == HIVE_OK;
    if (!done) {
        return complain_of(error.status, error.message);
    }
    print_hex(identity.id.bytes);
    putchar('\n');
    return given->values[OPTION_SHOW] ? 0 : complain(0, "the key is in %s", path);
}

static int run_secret(command *given) {
    (void)given;
    hive_identity random; // its seed is 32 bytes of the system's randomness
    hive_error error;
    if (hive_identity_generate(&random, &error) != HIVE_OK) {
        return complain_of(error.status, error.message);
    }
    print_hex(random.seed);
    putchar('\n');
    return 0;
}

// -- peers --

// The join meets only this node's neighbours. Lookups of scattered keys meet the rest.
static int survey_swarm(hive_node *node) {
    char names[SURVEY_LOOKUPS][32];
    const char *keys[SURVEY_LOOKUPS];
    for (size_t i = 0; i < SURVEY_LOOKUPS; i++) {
        snprintf(names[i], sizeof names[i], "hive.survey.%zu", i);
        keys[i] = names[i];
    }
    hive_op *op = hive_dht_get_many(node, keys, SURVEY_LOOKUPS, NULL);
    int code = await(op);
    hive_op_free(op);
    return code;
}

static int compare_peers(const void *left, const void *right) {
    return strcmp(((const hive_peer *)left)->address, ((const hive_peer *)right)->address);
}

static int run_peers(command *given) {
    int code = open_node(given, true);
    code = code ? code : survey_swarm(given->node);
    if (code) {
        return code;
    }
    size_t count = hive_dht_peers(given->node, NULL, 0);
    hive_peer *peers = calloc(count + 1, sizeof *peers);
    if (!peers) {
        return complain(EXIT_FAILURE, "out of memory");
    }
    hive_dht_peers(given->node, peers, count);
    qsort(peers, count, sizeof *peers, compare_peers);
    for (size_t i = 0; i < count; i++) {
        print_hex(peers[i].id.bytes);
        if (peers[i].silent) {
            printf("  %s  silent\n", peers[i].address);
        } else {
            printf("  %s  %.2f ms\n", peers[i].address, (double)peers[i].round_trip_us / 1000);
        }
    }
    free(peers);
    return 0;
}

// -- doctor --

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

// -- The verbs --

static const verb verbs[] = {
    {"node", "", 0, 0,
     TAKES_SWARM | TAKES(LISTEN) | TAKES(ANNOUNCE) | TAKES(ASSIST) | TAKES(RELAY_RATE) |
         TAKES(VERBOSE),
     run_node, "Runs a peer for others to join through, until SIGINT or SIGTERM"},
    {"put", "KEY [TEXT]", 1, 2,
     TAKES_SWARM | TAKES(MSGPACK) | TAKES(SUBKEY) | TAKES(OWNED) | TAKES(TTL), run_put,
     "Stores a record"},
    {"get", "KEY", 1, 1, TAKES_SWARM | TAKES(SUBKEY) | TAKES(VERBOSE), run_get,
     "Prints a record as JSON; --verbose adds its writer and time left"},
    {"peers", "", 0, 0, TAKES_SWARM, run_peers, "Lists peers: id, address and round trip"},
    {"doctor", "", 0, 0, TAKES_SWARM | TAKES(LISTEN) | TAKES(ANNOUNCE), run_doctor,
     "Tests the seeds and this machine, and says what to change"},
    {"progress", "RUN", 1, 1, TAKES_SWARM | TAKES(WATCH) | TAKES(JSON), run_progress,
     "Prints the step and the speed of each peer that trains a run"},
    {"pull", "RUN -o FILE", 1, 1, TAKES_SWARM | TAKES(OUTPUT), run_pull,
     "Saves the current state of a run as a safetensors file"},
    {"average", "IN -o OUT --name NAME --group-size N", 1, 1,
     TAKES_SWARM | TAKES(LISTEN) | TAKES(ANNOUNCE) | TAKES(OUTPUT) | TAKES(NAME) |
         TAKES(GROUP_SIZE) | TAKES(WEIGHT) | TAKES(CODEC) | TAKES(WAIT),
     run_average, "Averages a safetensors file with those of other peers"},
    {"keygen", "[FILE]", 0, 1, TAKES(SHOW), run_keygen,
     "Creates a key in FILE or identity.pem, and prints its id"},
    {"secret", "", 0, 0, 0, run_secret, "Prints a new secret for a swarm"},
};

static void print_help(FILE *stream) {
    fprintf(stream, "usage: hive VERB [OPTION]...\n\n");
    for (size_t i = 0; i < COUNT(verbs); i++) {
        fprintf(stream, "  %-9s %s\n", verbs[i].name, verbs[i].summary);
    }
    fprintf(stream, "\nhive VERB --help lists a verb's options. The exit code is 0, 1 after a "
                    "failure or if\nnothing was found, or 2 if the command line is wrong.\n");
}

static int run_verb(const verb *chosen, char **words) {
    command given = {.log_level = HIVE_LOG_WARNING};
    int code = parse_command(chosen, words, &given);
    if (given.wants_help) {
        print_verb_help(chosen);
    } else if (!code) {
        code = chosen->run(&given);
    }
    hive_close(given.node);
    return code;
}

// `words` are those after the program's name, and end with NULL.
static int run(char **words) {
    for (size_t i = 0; i < COUNT(verbs); i++) {
        if (strcmp(words[0], verbs[i].name) == 0) {
            return run_verb(&verbs[i], words + 1);
        }
    }
    if (is_help(words[0]) || strcmp(words[0], "help") == 0) {
        print_help(stdout);
    } else if (strcmp(words[0], "--version") == 0) {
        printf("hive %s\n", HIVE_VERSION);
    } else {
        return complain(EXIT_USAGE, "\"%s\" is not a verb; see hive --help", words[0]);
    }
    return 0;
}

int main(int argc, char **argv) {
    // Whole lines, so that those of several processes don't mix.
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    int code = run(argv + 1);
    if (fflush(stdout) || ferror(stdout)) {
        return complain(EXIT_FAILURE, "can't write to stdout");
    }
    return code;
}
