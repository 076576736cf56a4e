// The `hive` command: runs a bootstrap peer, inspects a swarm, and averages checkpoints.
//
//   cc -O2 examples/hive.c -o hive -pthread
//   ./hive node                                      prints its address
//   ./hive put greeting hello --peers 127.0.0.1:PORT
//   ./hive get greeting --peers 127.0.0.1:PORT
//
// A verb is a function in command/ and a row of `verbs`. Its options are rows of `options` in
// command/options.h.

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include "command/arguments.h"
#include "command/average.h"
#include "command/doctor.h"
#include "command/experts.h"
#include "command/get.h"
#include "command/keys.h"
#include "command/node.h"
#include "command/peers.h"
#include "command/progress.h"
#include "command/pull.h"
#include "command/put.h"

static const verb verbs[] = {
    {"node", "", 0, 0,
     TAKES_SWARM | TAKES_ADDRESS | TAKES(ASSIST) | TAKES(RELAY_RATE) | TAKES(VERBOSE), run_node,
     "Runs a peer for others to join through, until SIGINT or SIGTERM"},
    {"put", "KEY [TEXT]", 1, 2,
     TAKES_SWARM | TAKES(MSGPACK) | TAKES(SUBKEY) | TAKES(OWNED) | TAKES(TTL), run_put,
     "Stores a record"},
    {"get", "KEY", 1, 1, TAKES_SWARM | TAKES(SUBKEY) | TAKES(VERBOSE), run_get,
     "Prints a record as JSON; --verbose adds its writer and time left"},
    {"peers", "", 0, 0, TAKES_SWARM, run_peers, "Lists peers: id, address and round trip"},
    {"doctor", "", 0, 0, TAKES_SWARM | TAKES_ADDRESS, run_doctor,
     "Tests the seeds and this machine, and says what to change"},
    {"progress", "RUN", 1, 1, TAKES_SWARM | TAKES(WATCH) | TAKES(JSON), run_progress,
     "Prints the step and the speed of each peer that trains a run"},
    {"experts", "NAME", 1, 1, TAKES_SWARM, run_experts,
     "Lists the experts of a grid: name, host, address and round trip"},
    {"pull", "RUN -o FILE", 1, 1, TAKES_SWARM | TAKES(OUTPUT), run_pull,
     "Saves the current state of a run as a safetensors file"},
    {"average", "IN -o OUT --name NAME --group-size N", 1, 1,
     TAKES_SWARM | TAKES_ADDRESS | TAKES(OUTPUT) | TAKES(NAME) | TAKES(GROUP_SIZE) | TAKES(WEIGHT) |
         TAKES(CODEC) | TAKES(WAIT),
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
    system_start(argc, argv);
    // Whole lines, so that those of several processes don't mix.
    system_write_by_lines(stderr);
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
