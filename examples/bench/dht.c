// Measures the DHT on loopback: beside OpenDHT in small swarms, and alone in a large one.
//
//   build/bench/dht [ROUNDS]

#define HIVE_IMPLEMENTATION
#include "../../hive.h"

#include "dht.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_ROUNDS = 99,
    SETTLE_SECONDS = 2,
    WARMING_RECORDS = 4, // for each node
    TIMED_RECORDS = 512,
    LARGE_NODES = 1024,
    LARGE_RECORDS = 16384,
    LARGE_BATCH = 64,
    LARGE_TIMER_MS = 10,
    SWARM_SECONDS = 300 // a swarm's process is ended after this long
};

// -- Measuring --

static void require(bool condition, const char *problem) {
    if (!condition) {
        fprintf(stderr, "dht: %s\n", problem);
        _exit(EXIT_FAILURE);
    }
}

static double clock_ms(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static double now_ms(void) {
    return clock_ms(CLOCK_MONOTONIC);
}

static double resident_kib(void) {
    char line[256];
    FILE *file = fopen("/proc/self/statm", "r");
    require(file && fgets(line, sizeof line, file), "can't read /proc/self/statm");
    fclose(file);
    return strtod(line + strcspn(line, " "), NULL) * (double)sysconf(_SC_PAGESIZE) / 1024;
}

static int compare_doubles(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

typedef struct {
    char key[32];
    uint8_t value[DHT_VALUE_BYTES];
} record;

static record make_record(size_t number) {
    record made;
    snprintf(made.key, sizeof made.key, "record %zu", number);
    hive_sha256(made.value, made.key, strlen(made.key));
    hive_sha256(made.value + 32, made.value, 32);
    return made;
}

// -- hive.h --

typedef struct {
    uint8_t bytes[2 + DHT_VALUE_BYTES];
} packed_value;

static packed_value pack(const uint8_t *value) {
    packed_value packed;
    hive_writer writer = hive_writer_make(packed.bytes, sizeof packed.bytes);
    hive_write_binary(&writer, value, DHT_VALUE_BYTES);
    return packed;
}

static bool has_value(const hive_op *op, size_t index, const uint8_t *value) {
    size_t count = 0;
    const hive_record *found = hive_dht_records(op, index, &count);
    packed_value packed = pack(value);
    return count == 1 && found->value.size == sizeof packed &&
           memcmp(found->value.data, &packed, sizeof packed) == 0;
}

static bool finish(hive_op *op) {
    bool succeeded = hive_wait(op) == HIVE_OK;
    if (!succeeded) {
        fprintf(stderr, "dht: %s\n", hive_op_message(op));
    }
    hive_op_free(op);
    return succeeded;
}

static hive_node *open_unjoined(const hive_node *seed, bool background) {
    hive_config config = {0};
    config.listen = "127.0.0.1:0";
    config.peers = seed ? hive_address(seed) : NULL;
    config.secret = "the benchmark's secret";
    config.background = background;
    hive_error error;
    hive_node *node = hive_open(&config, &error);
    require(node != NULL, error.message);
    return node;
}

static void *open_node(void *seed) {
    hive_node *node = open_unjoined(seed, true);
    return finish(hive_join(node)) ? node : NULL;
}

static bool put(void *node, const char *key, const uint8_t *value) {
    packed_value packed = pack(value);
    return finish(hive_dht_put(node, key, &packed, sizeof packed, NULL));
}

static bool get(void *node, const char *key, const uint8_t *value) {
    hive_op *op = hive_dht_get(node, key, NULL);
    bool right = hive_wait(op) == HIVE_OK && has_value(op, 0, value);
    hive_op_free(op);
    return right;
}

static const dht_library hive_library = {"hive.h", open_node, put, get};

// -- A swarm --

typedef struct {
    const dht_library *library;
    size_t size;
    void *nodes[LARGE_NODES];
    int epoll; // these two are for the large swarm
    double timers_at;
} swarm;

typedef enum {
    PUT_MS,
    GET_MS,
    PUT_CPU_MS,
    GET_CPU_MS,
    JOINED_KIB,
    WARM_KIB,
    NODE_KIB,
    FAILURES,
    FIGURE_COUNT
} figure;

// -- A small swarm, with threads for each node --

// The writer's successor reads a record. Their ids are random, so they are no neighbours.
static bool use_record(const swarm *peers, size_t number, bool reads, const record *used) {
    void *node = peers->nodes[(number + reads) % peers->size];
    return (reads ? peers->library->get : peers->library->put)(node, used->key, used->value);
}

static void time_records(const swarm *peers, bool reads, double figures[FIGURE_COUNT]) {
    double times[TIMED_RECORDS];
    double cpu_before = clock_ms(CLOCK_PROCESS_CPUTIME_ID);
    for (size_t i = 0; i < TIMED_RECORDS; i++) {
        record used = make_record(i);
        double before = now_ms();
        figures[FAILURES] += !use_record(peers, i, reads, &used);
        times[i] = now_ms() - before;
    }
    figures[reads ? GET_CPU_MS : PUT_CPU_MS] =
        (clock_ms(CLOCK_PROCESS_CPUTIME_ID) - cpu_before) / TIMED_RECORDS;
    figures[reads ? GET_MS : PUT_MS] = median(times, TIMED_RECORDS);
}

static void measure_small(swarm *peers, double figures[FIGURE_COUNT]) {
    // A first node pages the library's code in, which is no node's memory.
    require(peers->library->open(peers->library->open(NULL)) != NULL, "a node could not join");
    double kib_before = resident_kib();
    for (size_t i = 0; i < peers->size; i++) {
        peers->nodes[i] = peers->library->open(peers->nodes[0]);
        require(peers->nodes[i] != NULL, "a node could not join");
    }
    sleep(SETTLE_SECONDS);
    figures[JOINED_KIB] = (resident_kib() - kib_before) / (double)peers->size;
    for (size_t i = TIMED_RECORDS; i < TIMED_RECORDS + WARMING_RECORDS * peers->size; i++) {
        record used = make_record(i);
        use_record(peers, i, false, &used);
        use_record(peers, i, true, &used);
    }
    sleep(SETTLE_SECONDS);
    figures[WARM_KIB] = (resident_kib() - kib_before) / (double)peers->size;
    time_records(peers, false, figures);
    time_records(peers, true, figures);
    figures[NODE_KIB] = (resident_kib() - kib_before) / (double)peers->size;
}

// -- A large swarm, in one loop --

static void poll_node(hive_node *node) {
    do {
        hive_poll(node, 0);
    } while (hive_timeout_ms(node) == 0);
}

// Polls the swarm until an op of `node` ends. Asking every node for its timeout on every turn would
// cost more than the work, so timers run a little late.
static hive_op *drive(swarm *peers, hive_node *node, hive_op *op) {
    poll_node(node);
    while (hive_op_status(op) == HIVE_PENDING) {
        struct epoll_event ready[64];
        int count = epoll_wait(peers->epoll, ready, 64, 1);
        for (int i = 0; i < count; i++) {
            poll_node(ready[i].data.ptr);
        }
        if (now_ms() >= peers->timers_at) {
            for (size_t i = 0; i < peers->size && peers->nodes[i]; i++) {
                if (hive_timeout_ms(peers->nodes[i]) == 0) {
                    poll_node(peers->nodes[i]);
                }
            }
            peers->timers_at = now_ms() + LARGE_TIMER_MS;
        }
    }
    return op;
}

static void start_large(swarm *peers) {
    peers->epoll = epoll_create1(0);
    for (size_t i = 0; i < peers->size; i++) {
        hive_node *node = open_unjoined(peers->nodes[0], false);
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = node};
        require(epoll_ctl(peers->epoll, EPOLL_CTL_ADD, hive_fd(node), &event) == 0,
                "can't watch a node");
        peers->nodes[i] = node;
        require(finish(drive(peers, node, hive_join(node))), "a node could not join");
    }
}

// Stores or fetches the records from `first` on, and counts those that failed.
static size_t use_batch(swarm *peers, hive_node *node, size_t first, bool reads) {
    record records[LARGE_BATCH];
    packed_value values[LARGE_BATCH];
    hive_put puts[LARGE_BATCH];
    const char *keys[LARGE_BATCH];
    for (size_t i = 0; i < LARGE_BATCH; i++) {
        records[i] = make_record(first + i);
        values[i] = pack(records[i].value);
        keys[i] = records[i].key;
        puts[i] = (hive_put){.key = keys[i], .value = &values[i], .size = sizeof values[i]};
    }
    hive_op *op = reads ? hive_dht_get_many(node, keys, LARGE_BATCH, NULL)
                        : hive_dht_put_many(node, puts, LARGE_BATCH);
    drive(peers, node, op);
    size_t failures = 0;
    for (size_t i = 0; i < LARGE_BATCH; i++) {
        failures += reads ? !has_value(op, i, records[i].value) : hive_dht_replicas(op, i) == 0;
    }
    finish(op);
    return failures;
}

static void measure_large(swarm *peers, double figures[FIGURE_COUNT]) {
    double before = now_ms();
    start_large(peers);
    printf("\n%zu nodes started and joined in %.1f s\n", peers->size, (now_ms() - before) / 1e3);
    for (size_t reads = 0; reads < 2; reads++) {
        size_t failures = 0;
        before = now_ms();
        for (size_t i = 0; i < LARGE_RECORDS / LARGE_BATCH; i++) {
            failures += use_batch(peers, peers->nodes[4 * i + reads], i * LARGE_BATCH, reads);
        }
        printf("%s %d records in batches of %d: %.3f ms a record, %zu %s\n",
               reads ? "fetched" : "stored", LARGE_RECORDS, LARGE_BATCH,
               (now_ms() - before) / LARGE_RECORDS, failures, reads ? "lost" : "refused");
        figures[FAILURES] += (double)failures;
    }
}

// -- The report --

// In a process of its own, so that no swarm's memory or upkeep counts against another.
static void measure(const dht_library *library, size_t size, void (*job)(swarm *, double *),
                    double figures[FIGURE_COUNT]) {
    size_t bytes = FIGURE_COUNT * sizeof *figures;
    memset(figures, 0, bytes);
    int ends[2];
    require(pipe(ends) == 0, "can't make a pipe");
    pid_t child = fork();
    require(child >= 0, "can't start a process");
    if (child == 0) {
        swarm peers = {.library = library, .size = size};
        alarm(SWARM_SECONDS);
        job(&peers, figures);
        _exit(write(ends[1], figures, bytes) == (ssize_t)bytes ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    close(ends[1]);
    bool reported = read(ends[0], figures, bytes) == (ssize_t)bytes;
    close(ends[0]);
    waitpid(child, NULL, 0);
    require(reported, "a swarm ended without a result");
}

// Returns whether every put and get of hive.h was right.
static bool compare(size_t size, size_t rounds) {
    static const char *const names[] = {"put, ms",
                                        "complete get, ms",
                                        "put, CPU ms",
                                        "get, CPU ms",
                                        "KiB a node, joined",
                                        "KiB a node, warm",
                                        "KiB a node, at end",
                                        "failed puts and gets"};
    const dht_library *libraries[2] = {&hive_library, &opendht_library};
    double figures[MAX_ROUNDS][2][FIGURE_COUNT];
    double failures[2] = {0};
    for (size_t round = 0; round < rounds; round++) {
        for (size_t turn = 0; turn < 2; turn++) {
            size_t which = (round + turn) % 2;
            measure(libraries[which], size, measure_small, figures[round][which]);
            failures[which] += figures[round][which][FAILURES];
        }
    }
    printf("\n%4zu nodes %20s %9s %7s\n", size, libraries[0]->name, libraries[1]->name, "ratio");
    for (size_t each = 0; each < FAILURES; each++) {
        double columns[3][MAX_ROUNDS];
        for (size_t round = 0; round < rounds; round++) {
            columns[0][round] = figures[round][0][each];
            columns[1][round] = figures[round][1][each];
            columns[2][round] = columns[0][round] / columns[1][round];
        }
        printf("%-21s %9.2f %9.2f %7.2f\n", names[each], median(columns[0], rounds),
               median(columns[1], rounds), median(columns[2], rounds));
    }
    printf("%-21s %9.0f %9.0f\n", names[FAILURES], failures[0], failures[1]);
    return failures[0] == 0;
}

int main(int argc, char **argv) {
    char *end = NULL;
    long rounds = argc > 1 ? strtol(argv[1], &end, 10) : 5;
    if (argc > 2 || (end && *end) || rounds < 1 || rounds > MAX_ROUNDS) {
        fprintf(stderr, "usage: dht [ROUNDS, from 1 to %d]\n", MAX_ROUNDS);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
    struct rlimit descriptors;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = descriptors.rlim_max;
    setrlimit(RLIMIT_NOFILE, &descriptors);

    printf("Medians over rounds (%ld). A ratio below 1 favours hive.h.\n", rounds);
    bool right = compare(64, (size_t)rounds);
    right = compare(256, (size_t)rounds) && right;
    double figures[FIGURE_COUNT];
    measure(&hive_library, LARGE_NODES, measure_large, figures);
    return right && figures[FAILURES] == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
