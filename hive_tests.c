// The tests of hive.h, in the order of its sections.
//
//   hive_tests            runs them all
//   hive_tests NAME...    runs those whose name contains a NAME
//   hive_tests --soak     runs the same tests with more seeds and larger swarms
//
// HIVE_SEED=N replays one seed of a seeded test. HIVE_VECTORS names the folder of public vectors.
// Each test has a process of its own, and one runs on each core. In gdb: set follow-fork-mode child

#include "fuzz/checked.h"

#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

// >>harness: registers, runs and counts the tests

typedef struct {
    const char *name;
    void (*run)(void);
    int order;
} test_case;

typedef enum {
    TEST_PASSED,
    TEST_FAILED,
    TEST_SKIPPED
} test_outcome;

// An exit code that no sanitizer uses.
enum {
    TEST_EXIT_SKIPPED = 77
};

static test_case test_cases[1024];
static size_t test_count;
static bool test_soak;
static uint64_t test_seed; // the seed in use, for a failure to print

#define TEST(name)                                                                                 \
    static void test_##name(void);                                                                 \
    __attribute__((constructor)) static void register_##name(void) {                               \
        test_cases[test_count++] = (test_case){#name, test_##name, __COUNTER__};                   \
    }                                                                                              \
    static void test_##name(void)

HIVEI_PRINTF(2) _Noreturn static void test_end(test_outcome outcome, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("     ");
    vprintf(format, arguments);
    va_end(arguments);
    if (test_seed) {
        printf(" (HIVE_SEED=%llu)", (unsigned long long)test_seed);
    }
    printf("\n");
    // Not exit: a test that ends early has freed nothing, which LeakSanitizer would report.
    _exit(outcome == TEST_SKIPPED ? TEST_EXIT_SKIPPED : EXIT_FAILURE);
}

#define SKIP(reason) test_end(TEST_SKIPPED, "%s", reason)
#define FAIL(format, ...) test_end(TEST_FAILED, "%s:%d: " format, __FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))

// `format` is for the two values that follow it.
_Noreturn static void test_fail_comparison(const char *file, int line, const char *comparison,
                                           const char *format, ...) {
    char values[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(values, sizeof values, format, arguments);
    va_end(arguments);
    test_end(TEST_FAILED, "%s:%d: %s is false: the sides are %s", file, line, comparison, values);
}

// clang-format off
#define FORMAT_FOR_TWO(value)                                                                      \
    _Generic((value),                                                                              \
        int: "%d and %d",                                                                          \
        long: "%ld and %ld",                                                                       \
        long long: "%lld and %lld",                                                                \
        unsigned: "%u and %u",                                                                     \
        unsigned long: "%lu and %lu",                                                              \
        unsigned long long: "%llu and %llu",                                                       \
        float: "%.9g and %.9g",                                                                    \
        double: "%.17g and %.17g",                                                                 \
        long double: "%.21Lg and %.21Lg",                                                          \
        default: "%p and %p")
// clang-format on

// `?:` finds the type that C would compare the sides in, and __typeof__ evaluates neither.
#define CHECK_SIDES(left, relation, right, comparison)                                             \
    do {                                                                                           \
        typedef __typeof__(1 ? (left) : (right)) side_type;                                        \
        side_type left_side = (side_type)(left);                                                   \
        side_type right_side = (side_type)(right);                                                 \
        if (!(left_side relation right_side)) {                                                    \
            test_fail_comparison(__FILE__, __LINE__, comparison, FORMAT_FOR_TWO(left_side),        \
                                 left_side, right_side);                                           \
        }                                                                                          \
    } while (0)

// For numbers and pointers. Each side is evaluated once, and a failure prints both.
#define CHECK_EQUAL(left, right) CHECK_SIDES(left, ==, right, #left " == " #right)
#define CHECK_COMPARE(left, relation, right)                                                       \
    CHECK_SIDES(left, relation, right, #left " " #relation " " #right)

static void test_check_text(const char *file, int line, const char *actual, const char *expected) {
    if (strcmp(actual, expected) != 0) {
        test_end(TEST_FAILED, "%s:%d: \"%s\" is not \"%s\"", file, line, actual, expected);
    }
}

static void test_check_bytes(const char *file, int line, const void *left, const void *right,
                             size_t size) {
    if (memcmp(left, right, size) == 0) {
        return;
    }
    const uint8_t *left_bytes = left;
    const uint8_t *right_bytes = right;
    size_t at = 0;
    while (left_bytes[at] == right_bytes[at]) {
        at++;
    }
    test_end(TEST_FAILED, "%s:%d: byte %zu of %zu differs: the sides are 0x%02x and 0x%02x", file,
             line, at, size, left_bytes[at], right_bytes[at]);
}

#define CHECK_TEXT(actual, expected) test_check_text(__FILE__, __LINE__, actual, expected)
// Takes what memcmp takes.
#define CHECK_BYTES(...) test_check_bytes(__FILE__, __LINE__, __VA_ARGS__)

#define CHECK_CONTAINS(text, part)                                                                 \
    (strstr(text, part) ? (void)0 : FAIL("\"%s\" lacks \"%s\"", text, part))

// HIVE_SEED is one seed, or a range such as 1-5000. This is its start, or 0 if it isn't set.
static uint64_t test_only_seed(void) {
    const char *text = getenv("HIVE_SEED");
    return text ? strtoull(text, NULL, 10) : 0;
}

static uint64_t test_last_seed(uint64_t quick, uint64_t soak) {
    const char *text = getenv("HIVE_SEED");
    const char *dash = text ? strchr(text, '-') : NULL;
    if (test_only_seed()) {
        return dash ? strtoull(dash + 1, NULL, 10) : test_only_seed();
    }
    return test_soak ? soak : quick;
}

// Runs its body with test_seed at 1, 2, ... up to `quick`, or up to `soak` under --soak.
#define FOR_SEEDS(quick, soak)                                                                     \
    for (test_seed = HIVEI_MAX(test_only_seed(), 1); test_seed <= test_last_seed(quick, soak);     \
         test_seed++)

static uint64_t random_next(uint64_t *state) {
    *state += 0x9e3779b97f4a7c15U;
    return hivei_mix(*state);
}

// In [0, 1).
static double random_unit(uint64_t *state) {
    return (double)(random_next(state) >> 11) / (double)(1ULL << 53);
}

static void random_fill(uint64_t *state, void *out, size_t size) {
    for (size_t i = 0; i < size; i++) {
        ((uint8_t *)out)[i] = (uint8_t)random_next(state);
    }
}

static double distance(double left, double right) {
    return left > right ? left - right : right - left;
}

// Reads pairs of hex digits, with or without dashes, up to the first other character.
static size_t from_hex(uint8_t *out, size_t capacity, const char *hex) {
    size_t size = 0;
    while (hex[0] && hex[1] && strchr("0123456789abcdef", hex[0])) {
        char pair[3] = {hex[0], hex[1], 0};
        CHECK_COMPARE(size, <, capacity);
        out[size++] = (uint8_t)strtoul(pair, NULL, 16);
        hex += hex[2] == '-' ? 3 : 2;
    }
    return size;
}

static bool equals_hex(const void *data, size_t size, const char *hex) {
    uint8_t expected[4096];
    return hivei_bytes_equal(hivei_bytes(data, size),
                             hivei_bytes(expected, from_hex(expected, sizeof expected, hex)));
}

// The text of a public vector file, for the caller to free. Skips the test if it is absent.
static char *read_vectors(const char *name) {
    const char *folder = getenv("HIVE_VECTORS");
    char path[1024];
    snprintf(path, sizeof path, "%s/%s", folder ? folder : "../shared/vectors", name);
    FILE *file = fopen(path, "rb");
    if (!file) {
        test_end(TEST_SKIPPED, "%s is absent; HIVE_VECTORS names its folder", path);
    }
    fseek(file, 0, SEEK_END);
    size_t size = (size_t)ftell(file);
    rewind(file);
    char *text = calloc(size + 1, 1);
    CHECK(text);
    CHECK_EQUAL(fread(text, 1, size, file), size);
    fclose(file);
    return text;
}

// -- The runner --

typedef struct {
    const test_case *test;
    pid_t id;
    FILE *output; // held back until the end, to be printed in one piece
} test_process;

static test_process test_running[64];
static size_t test_running_count;
static int test_outcome_counts[3];

_Noreturn static void test_abandon_run(const char *call) {
    perror(call);
    exit(EXIT_FAILURE);
}

static void test_start(const test_case *test) {
    FILE *output = tmpfile();
    if (!output) {
        test_abandon_run("tmpfile");
    }
    pid_t id = fork();
    if (id < 0) {
        test_abandon_run("fork");
    }
    if (id == 0) {
        dup2(fileno(output), STDOUT_FILENO);
        dup2(fileno(output), STDERR_FILENO);
        test->run();
        exit(EXIT_SUCCESS); // which is when leaks are looked for, and gcov writes its counts
    }
    test_running[test_running_count++] = (test_process){test, id, output};
}

static test_outcome test_outcome_of(int status) {
    if (WIFEXITED(status) && WEXITSTATUS(status) == TEST_EXIT_SKIPPED) {
        return TEST_SKIPPED;
    }
    return status == 0 ? TEST_PASSED : TEST_FAILED;
}

static void test_report(const test_process *process, int status) {
    static const char *const labels[] = {"ok  ", "FAIL", "skip"};
    rewind(process->output);
    for (int byte = getc(process->output); byte != EOF; byte = getc(process->output)) {
        putchar(byte);
    }
    fclose(process->output);
    if (WIFSIGNALED(status)) {
        printf("     ended by signal %d (%s)\n", WTERMSIG(status), strsignal(WTERMSIG(status)));
    }
    test_outcome outcome = test_outcome_of(status);
    printf("%s %s\n", labels[outcome], process->test->name);
    test_outcome_counts[outcome]++;
}

// Reports tests as they end, until no more than `limit` are running.
static void test_wait_until_at_most(size_t limit) {
    while (test_running_count > limit) {
        int status = 0;
        pid_t id = wait(&status);
        if (id < 0) {
            test_abandon_run("wait");
        }
        for (size_t i = 0; i < test_running_count; i++) {
            if (test_running[i].id == id) {
                test_report(&test_running[i], status);
                test_running[i] = test_running[--test_running_count];
            }
        }
    }
}

static size_t test_core_count(void) {
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
    return cores < 1 ? 1 : HIVEI_MIN((size_t)cores, HIVEI_COUNT(test_running));
}

static bool test_is_chosen(const test_case *test, char **names, int name_count) {
    for (int i = 0; i < name_count; i++) {
        if (strstr(test->name, names[i])) {
            return true;
        }
    }
    return name_count == 0;
}

// Last to first: the longest tests are in the later sections, and no core should wait for them.
static int test_compare(const void *left, const void *right) {
    return ((const test_case *)right)->order - ((const test_case *)left)->order;
}

int main(int argc, char **argv) {
    const int *counts = test_outcome_counts;
    size_t cores = test_core_count();
    test_soak = argc > 1 && strcmp(argv[1], "--soak") == 0;
    int first_name = test_soak ? 2 : 1;
    setvbuf(stdout, NULL, _IOLBF, 0);
    qsort(test_cases, test_count, sizeof *test_cases, test_compare);
    for (size_t i = 0; i < test_count; i++) {
        if (test_is_chosen(&test_cases[i], argv + first_name, argc - first_name)) {
            test_wait_until_at_most(cores - 1);
            test_start(&test_cases[i]);
        }
    }
    test_wait_until_at_most(0);
    printf("%d passed, %d failed", counts[TEST_PASSED], counts[TEST_FAILED]);
    if (counts[TEST_SKIPPED]) {
        printf(", %d skipped", counts[TEST_SKIPPED]);
    }
    printf("\n");
    return counts[TEST_FAILED] > 0 || counts[TEST_PASSED] + counts[TEST_SKIPPED] == 0;
}

// >>swarm: the one fixture for nodes, simulated or on real loopback sockets
//
//   FOR_SWARM_KINDS (kind) {                             // or FOR_REAL_KINDS, or just SWARM_SIM
//       test_swarm *swarm = swarm_open(kind, 4, NULL);   // the last is a template for configs
//       hive_op *op = hive_join(swarm->nodes[3]);
//       CHECK_OP(swarm, op, HIVE_OK);                    // runs every node until the op ends
//       hive_op_free(op);
//       swarm_kill(swarm, 1);
//       SWARM_UNTIL(swarm, hive_info(swarm->nodes[2]).joined);
//       swarm_close(swarm);                              // fails the test on a leak
//   }
//
// Each node gets a secret, the counting allocator, and as `peers` the first node that is open.
// A simulated swarm is seeded by test_seed and gives each node a host: see fuzz/sim.h for
// swarm->world and swarm->hosts[i]->traits. To set world->defaults, open it with no nodes and then
// swarm_grow. Every wait fails the test after swarm->timeout. Times are in microseconds.
// On real sockets hive_wait polls only the op's own node, so use swarm_finish.

#include "fuzz/sim.h"

// Counts what passes through it, on any thread.
typedef struct {
    _Atomic size_t live_bytes;
    _Atomic size_t peak_bytes;
    _Atomic size_t live_blocks;
    _Atomic size_t allocations;
    _Atomic size_t failing; // the number of the allocation that fails; 0 for none
} test_memory;

static void *memory_allocate(size_t size, void *user) {
    test_memory *memory = user;
    bool fails = ++memory->allocations == memory->failing;
    max_align_t *header = fails ? NULL : malloc(sizeof *header + size);
    if (!header) {
        return NULL;
    }
    memcpy(header, &size, sizeof size);
    memory->live_blocks++;
    memory->live_bytes += size;
    size_t live = memory->live_bytes;
    if (live > memory->peak_bytes) {
        memory->peak_bytes = live;
    }
    // Fresh memory is often zero, which would hide a field that was never set.
    return memset(header + 1, 0xa5, HIVEI_MIN(size, 4096));
}

static void memory_release(void *block, void *user) {
    test_memory *memory = user;
    max_align_t *header = (max_align_t *)block - 1;
    size_t size = 0;
    memcpy(&size, header, sizeof size);
    memory->live_blocks--;
    memory->live_bytes -= size;
    free(header);
}

static hive_allocator memory_allocator(test_memory *memory) {
    return (hive_allocator){memory_allocate, memory_release, memory};
}

// Fails one allocation: the next is number 1.
static void memory_fail_at(test_memory *memory, size_t number) {
    memory->failing = memory->allocations + number;
}

// Whether that allocation has come. A loop over the numbers ends when it hasn't.
static bool memory_has_failed(const test_memory *memory) {
    return memory->failing != 0 && memory->allocations >= memory->failing;
}

typedef enum {
    SWARM_SIM = HIVE_BACKEND_AUTO,
    SWARM_EPOLL = HIVE_BACKEND_EPOLL,
    SWARM_URING = HIVE_BACKEND_IO_URING
} swarm_kind;

enum {
    SWARM_MAX_NODES = 16384
};

typedef struct {
    swarm_kind kind;
    sim_world *world; // NULL on real sockets
    hive_config config;
    char secret[48];
    test_memory memory;
    int64_t timeout;
    size_t count;
    hive_node *nodes[SWARM_MAX_NODES]; // NULL once killed or closed
    sim_host *hosts[SWARM_MAX_NODES];
    bool paused[SWARM_MAX_NODES];
    struct pollfd watched[SWARM_MAX_NODES];
} test_swarm;

// io_uring counts only where it is compiled in and the kernel allows it.
static swarm_kind swarm_last_kind(void) {
    hivei_io *io = hivei_backend_open(HIVE_BACKEND_IO_URING, &sim_allocator, NULL);
    if (io) {
        io->destroy(io);
    }
    return io ? SWARM_URING : SWARM_EPOLL;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is declared here
#define FOR_KINDS_FROM(kind, first)                                                                \
    for (swarm_kind kind = (first), kind##_last = swarm_last_kind(); kind <= kind##_last; kind++)
// NOLINTEND(bugprone-macro-parentheses)
#define FOR_SWARM_KINDS(kind) FOR_KINDS_FROM(kind, SWARM_SIM)
#define FOR_REAL_KINDS(kind) FOR_KINDS_FROM(kind, SWARM_EPOLL)

static const char *swarm_kind_name(const test_swarm *swarm) {
    return swarm->world ? "the simulator" : hive_backend_name((hive_backend)swarm->kind);
}

// -- Nodes --

// The config that the next node would get, to be changed and passed to swarm_add.
static hive_config swarm_config(const test_swarm *swarm) {
    hive_config config = swarm->config;
    for (size_t i = 0; i < swarm->count && !config.peers; i++) {
        config.peers = swarm->nodes[i] ? hive_address(swarm->nodes[i]) : NULL;
    }
    return config;
}

// Opens a node in an empty place, on the host that it had, or in a new one at swarm->count.
// A NULL config is swarm_config. NULL on failure.
static hive_node *swarm_try_start(test_swarm *swarm, size_t index, const hive_config *config,
                                  hive_error *error) {
    CHECK_COMPARE(index, <=, swarm->count);
    CHECK_COMPARE(index, <, SWARM_MAX_NODES);
    CHECK(!swarm->nodes[index]);
    hive_config chosen = config ? *config : swarm_config(swarm);
    if (swarm->world && !swarm->hosts[index]) {
        swarm->hosts[index] = sim_host_add(swarm->world);
    }
    hive_node *node =
        swarm->world ? sim_open(swarm->hosts[index], &chosen, error) : hive_open(&chosen, error);
    swarm->nodes[index] = node;
    swarm->paused[index] = false;
    swarm->count += node && index == swarm->count;
    return node;
}

static hive_node *swarm_start(test_swarm *swarm, size_t index, const hive_config *config) {
    hive_error error;
    hive_node *node = swarm_try_start(swarm, index, config, &error);
    if (!node) {
        FAIL("node %zu on %s: %s", index, swarm_kind_name(swarm), error.message);
    }
    return node;
}

static hive_node *swarm_add(test_swarm *swarm, const hive_config *config) {
    return swarm_start(swarm, swarm->count, config);
}

static void swarm_grow(test_swarm *swarm, size_t count) {
    for (size_t i = 0; i < count; i++) {
        swarm_add(swarm, NULL);
    }
}

// The nodes have not joined yet. The template's strings must outlive the swarm.
static test_swarm *swarm_open(swarm_kind kind, size_t count, const hive_config *template) {
    test_swarm *swarm = sim_allocate(sizeof *swarm);
    swarm->kind = kind;
    swarm->world = kind == SWARM_SIM ? sim_world_open(test_seed) : NULL;
    swarm->timeout = (swarm->world ? 600 : 30) * HIVEI_SECOND;
    swarm->config = template ? *template : (hive_config){0};
    hive_config *config = &swarm->config;
    config->listen = config->listen ? config->listen : swarm->world ? "0.0.0.0:0" : "127.0.0.1:0";
    // A port that a node has left may go to another process's test, whose nodes must not join.
    snprintf(swarm->secret, sizeof swarm->secret, "the secret of process %ld", (long)getpid());
    if (!config->secret) {
        config->secret = swarm->world ? "the swarm's secret" : swarm->secret;
    }
    config->backend = (hive_backend)kind;
    config->allocator = memory_allocator(&swarm->memory);
    swarm_grow(swarm, count);
    return swarm;
}

// A free loopback address for a test that closes a port and takes it again. The kernel gives no
// port below 32768 to a program that asks for any, and each process starts at a port of its own.
static hivei_text unassigned_address(void) {
    for (long i = 0; i < 100; i++) {
        hivei_text address;
        snprintf(address.text, sizeof address.text, "127.0.0.1:%ld",
                 20000 + (getpid() + i * 101) % 10000);
        hive_config config = {.listen = address.text, .backend = HIVE_BACKEND_EPOLL};
        hive_node *node = hive_open(&config, NULL);
        if (node) {
            hive_close(node);
            return address;
        }
    }
    FAIL("%s", "found no free port");
}

// Leaves in good order.
static void swarm_stop(test_swarm *swarm, size_t index) {
    hive_close(swarm->nodes[index]);
    swarm->nodes[index] = NULL;
}

static void swarm_flush_nothing(hivei_io *io) {
    (void)io;
}

static int swarm_send_nothing(hivei_io *io, hivei_socket *socket, const hivei_datagram_path *path,
                              hive_bytes datagram) {
    (void)io, (void)socket, (void)path, (void)datagram;
    return 0;
}

// Dies without a word: peers only see its sockets close. Its ops must still be freed.
static void swarm_kill(test_swarm *swarm, size_t index) {
    hive_node *node = swarm->nodes[index];
    if (swarm->world) {
        sim_crash(node);
    } else {
        hivei_background_stop(node);
        node->io->flush = swarm_flush_nothing;
        node->io->send_datagram = swarm_send_nothing;
    }
    swarm_stop(swarm, index);
}

// The swarm stops polling the node, or starts again.
static void swarm_pause(test_swarm *swarm, size_t index, bool paused) {
    swarm->paused[index] = paused;
    if (swarm->world) {
        sim_pause(swarm->nodes[index], paused);
    }
}

// Every op must have been freed, and every averager closed.
static void swarm_close(test_swarm *swarm) {
    for (size_t i = 0; i < swarm->count; i++) {
        swarm_stop(swarm, i);
    }
    if (swarm->memory.live_blocks > 0) {
        FAIL("%zu bytes in %zu blocks leaked on %s", (size_t)swarm->memory.live_bytes,
             (size_t)swarm->memory.live_blocks, swarm_kind_name(swarm));
    }
    if (swarm->world) {
        sim_world_close(swarm->world);
    }
    free(swarm);
}

// -- Running --

static int64_t swarm_now(const test_swarm *swarm) {
    return swarm->world ? sim_now(swarm->world) : hivei_system_time(CLOCK_MONOTONIC);
}

// One turn of the loop that a user would write. A node with a thread is only checked on, often.
static void swarm_poll(test_swarm *swarm, int wait_ms) {
    for (size_t i = 0; i < swarm->count; i++) {
        hive_node *node = swarm->paused[i] ? NULL : swarm->nodes[i];
        bool polled = node && !node->background;
        swarm->watched[i] = (struct pollfd){polled ? hive_fd(node) : -1, POLLIN, 0};
        int timeout_ms = polled ? hive_timeout_ms(node) : node ? 1 : wait_ms;
        wait_ms = HIVEI_MIN(wait_ms, timeout_ms);
    }
    poll(swarm->watched, swarm->count, wait_ms);
    for (size_t i = 0; i < swarm->count; i++) {
        if (swarm->watched[i].fd >= 0 &&
            (swarm->watched[i].revents || hive_timeout_ms(swarm->nodes[i]) == 0)) {
            hive_poll(swarm->nodes[i], 0);
        }
    }
}

// Does a little work. False once the deadline has come.
static bool swarm_step(test_swarm *swarm, int64_t deadline) {
    if (swarm->world) {
        return sim_step(swarm->world, deadline);
    }
    int64_t left = deadline - swarm_now(swarm);
    swarm_poll(swarm, hivei_wait_milliseconds(HIVEI_MAX(left, 0)));
    return left > 0;
}

// On real sockets this takes real time, so wait for a condition there instead.
static void swarm_run(test_swarm *swarm, int64_t duration) {
    int64_t deadline = swarm_now(swarm) + duration;
    while (swarm_step(swarm, deadline)) {
    }
}

// A call, so that clang doesn't warn that the loop below never changes its condition.
static bool swarm_is_waiting(bool condition) {
    return !condition;
}

// Runs until the condition holds. It is tested after every event, so keep it cheap.
#define SWARM_UNTIL(swarm, condition)                                                              \
    for (int64_t swarm_deadline = swarm_now(swarm) + (swarm)->timeout;                             \
         swarm_is_waiting(condition);)                                                             \
    (swarm_step(swarm, swarm_deadline) || (condition)                                              \
         ? (void)0                                                                                 \
         : FAIL("gave up on %s waiting for %s", swarm_kind_name(swarm), #condition))

// Runs until the op has ended, and gives its status.
static hive_status swarm_finish(test_swarm *swarm, const hive_op *op) {
    SWARM_UNTIL(swarm, hive_op_status(op) != HIVE_PENDING);
    return hive_op_status(op);
}

// Runs until all of them have ended, and counts those that succeeded.
static size_t swarm_finish_all(test_swarm *swarm, hive_op *const *ops, size_t count) {
    size_t succeeded = 0;
    for (size_t i = 0; i < count; i++) {
        succeeded += swarm_finish(swarm, ops[i]) == HIVE_OK;
    }
    return succeeded;
}

#define CHECK_OP(swarm, op, expected)                                                              \
    do {                                                                                           \
        const hive_op *checked_op = (op);                                                          \
        if (swarm_finish(swarm, checked_op) != (expected)) {                                       \
            FAIL("%s on %s is not %s: %s", #op, swarm_kind_name(swarm), #expected,                 \
                 hive_op_message(checked_op));                                                     \
        }                                                                                          \
    } while (0)

// Runs until every node that is open has joined.
static void swarm_join(test_swarm *swarm) {
    for (size_t i = 0; i < swarm->count; i++) {
        SWARM_UNTIL(swarm, !swarm->nodes[i] || hive_info(swarm->nodes[i]).joined);
    }
}

static uint64_t stat_of(const hive_node *node, const char *name) {
    hive_stat stats[64];
    size_t count = hive_stats(node, stats, HIVEI_COUNT(stats));
    for (size_t i = 0; i < count; i++) {
        if (strcmp(stats[i].name, name) == 0) {
            return stats[i].value;
        }
    }
    FAIL("no figure is called %s", name);
}

// >>dht_fixture: puts and gets of numbers, for the tests of the DHT

static const hive_put_options owned_slot = {.owned = true};

static hive_bytes encode_number(uint8_t buffer[9], int64_t number) {
    hive_writer writer = hive_writer_make(buffer, 9);
    hive_write_int(&writer, number);
    return hivei_written(&writer);
}

static int64_t decode_number(hive_bytes value) {
    hive_reader reader = hive_reader_make(value.data, value.size);
    int64_t number = hive_read_int(&reader);
    CHECK_EQUAL(reader.status, HIVE_OK);
    return number;
}

// One msgpack value of exactly `size` bytes, at least 5, for the caller to free.
static uint8_t *make_blob(size_t size, uint64_t seed) {
    uint8_t *blob = sim_allocate(size);
    blob[0] = 0xc6;
    hivei_store32(blob + 1, __builtin_bswap32((uint32_t)size - 5));
    random_fill(&seed, blob + 5, size - 5);
    return blob;
}

static hivei_text numbered(const char *stem, size_t number) {
    hivei_text out;
    snprintf(out.text, sizeof out.text, "%s%zu", stem, number);
    return out;
}

static hive_op *start_put(hive_node *node, const char *key, int64_t number,
                          const hive_put_options *options) {
    uint8_t buffer[9];
    hive_bytes value = encode_number(buffer, number);
    return hive_dht_put(node, key, value.data, value.size, options);
}

// Checks how the op ends and what it says, and frees it.
#define CHECK_ENDS(swarm, start, expected, part)                                                   \
    do {                                                                                           \
        hive_op *ending = (start);                                                                 \
        CHECK_OP(swarm, ending, expected);                                                         \
        CHECK_CONTAINS(hive_op_message(ending), part);                                             \
        hive_op_free(ending);                                                                      \
    } while (0)

// Returns the number of replicas.
static int put_number(test_swarm *swarm, size_t index, const char *key, int64_t number,
                      const hive_put_options *options) {
    hive_op *put = start_put(swarm->nodes[index], key, number, options);
    CHECK_OP(swarm, put, HIVE_OK);
    int replicas = hive_dht_replicas(put, 0);
    hive_op_free(put);
    return replicas;
}

// The sum of a finished get's records, or -1 if it has none. Frees the op.
static int64_t take_sum(hive_op *get) {
    size_t count = 0;
    const hive_record *records = hive_dht_records(get, 0, &count);
    int64_t sum = count ? 0 : -1;
    for (size_t i = 0; i < count; i++) {
        sum += decode_number(records[i].value);
    }
    hive_op_free(get);
    return sum;
}

static int64_t get_sum(test_swarm *swarm, size_t index, const char *key) {
    hive_op *get = hive_dht_get(swarm->nodes[index], key, NULL);
    if (swarm_finish(swarm, get) != HIVE_E_NOT_FOUND) {
        CHECK_OP(swarm, get, HIVE_OK);
    }
    return take_sum(get);
}

static const hivei_stored_key *stored_key_of(const hive_node *node, const char *key) {
    hivei_digest digest = hivei_record_key(hivei_bytes_of_text(key));
    return node ? hivei_store_find(&hivei_dht_of(node)->store, &digest) : NULL;
}

static size_t count_holders(const test_swarm *swarm, const char *key) {
    size_t holders = 0;
    for (size_t i = 0; i < swarm->count; i++) {
        holders += stored_key_of(swarm->nodes[i], key) != NULL;
    }
    return holders;
}

static size_t count_live_peers(const hive_node *node) {
    hive_peer peers[256];
    size_t count = hive_dht_peers(node, peers, HIVEI_COUNT(peers));
    size_t live = 0;
    for (size_t i = 0; i < count && i < HIVEI_COUNT(peers); i++) {
        live += !peers[i].silent;
    }
    return live;
}

// A simulated swarm that has joined and come to rest.
static test_swarm *swarm_settled(size_t count, const hive_config *template) {
    test_swarm *swarm = swarm_open(SWARM_SIM, count, template);
    swarm_join(swarm);
    swarm_run(swarm, 4 * HIVEI_SECOND);
    return swarm;
}

// A record as `node` would sign it. The value is borrowed.
static hivei_record signed_record(const hive_node *node, const char *key, hivei_slot_kind kind,
                                  uint64_t version, hive_bytes value) {
    hivei_digest digest = hivei_record_key(hivei_bytes_of_text(key));
    hivei_record record = {.kind = kind, .value = value, .version = version, .lifetime_ms = 600000};
    hivei_record_sign(node, &digest, &record);
    return record;
}

// Gives a record straight to a node's store; if `unchecked`, as a lying replica would take it.
static hivei_store_result plant_record(hive_node *node, const char *key, hivei_record record,
                                       bool unchecked) {
    hivei_digest digest = hivei_record_key(hivei_bytes_of_text(key));
    record.expires = node->clock.now + record.lifetime_ms * HIVEI_MILLISECOND;
    record.kept = record.expires;
    return hivei_store_offer(&hivei_dht_of(node)->store, &digest, &record, unchecked);
}

// >>basics: text that stays text, errors and memory

// Hands out `*user` more blocks, and then fails.
static void *base_allocate_some(size_t size, void *user) {
    int *left = user;
    return (*left)-- > 0 ? malloc(size) : NULL;
}

static void base_release(void *memory, void *user) {
    (void)user;
    CHECK(memory);
    free(memory);
}

TEST(base_every_status_has_its_own_text) {
    CHECK_EQUAL(hive_abi_version(), HIVE_ABI_VERSION);
    CHECK_TEXT(hive_status_text(HIVE_OK), "ok");
    CHECK_TEXT(hive_status_text(HIVE_E_LIMIT), "over a limit");
    CHECK_TEXT(hive_status_text(HIVE_E_PEER_LOST), "peer lost");
    CHECK_CONTAINS(hive_status_text((hive_status)2), "unknown");
    CHECK_CONTAINS(hive_status_text((hive_status)INT_MIN), "unknown");
}

// Lays `character` out in `length` bytes, whether or not UTF-8 allows that.
static void base_encode(uint8_t out[4], uint32_t character, size_t length) {
    static const uint8_t leads[] = {0, 0, 0xc0, 0xe0, 0xf0};
    for (size_t i = length - 1; i > 0; i--) {
        out[i] = (uint8_t)(0x80 | (character & 0x3f));
        character >>= 6;
    }
    out[0] = (uint8_t)(leads[length] | character);
}

TEST(base_utf8_accepts_only_the_shortest_form_of_a_character) {
    static const uint32_t ends[] = {0, 0x80, 0x800, 0x10000, 0x200000};
    for (size_t length = 1; length <= 4; length++) {
        for (uint32_t character = 0; character < ends[length]; character++) {
            uint8_t bytes[4];
            uint32_t decoded = 0;
            base_encode(bytes, character, length);
            bool valid =
                character >= ends[length - 1] && character <= 0x10ffff && character >> 11 != 0x1b;
            CHECK_EQUAL(hivei_utf8_next(bytes, length, &decoded), valid ? length : 0);
            if (valid) {
                CHECK_EQUAL(decoded, character);
            }
            if (length != 1) {
                CHECK_EQUAL(hivei_utf8_next(bytes, length - 1, &decoded), 0);
            }
        }
    }
}

TEST(base_escaped_text_fits_and_holds_no_control) {
    FOR_SEEDS(2000, 200000) {
        uint64_t random = test_seed;
        uint8_t raw[24];
        char out[128];
        size_t capacity = 1 + random_next(&random) % (sizeof out - 1);
        random_fill(&random, raw, sizeof raw);
        memset(out, '?', sizeof out);
        hivei_escape(out, capacity, raw, sizeof raw);
        CHECK(memchr(out, '\0', capacity));
        CHECK_EQUAL(out[capacity], '?');
        for (const char *at = out; *at;) {
            uint32_t character = 0;
            size_t length = hivei_utf8_next((const uint8_t *)at, strlen(at), &character);
            CHECK_COMPARE(length, >, 0);
            CHECK(!hivei_is_control(character));
            at += length;
        }
    }
}

TEST(base_errors_are_safe_to_print) {
    hive_error error;
    CHECK_EQUAL(hivei_fail(NULL, HIVE_E_LIMIT, "ignored"), HIVE_E_LIMIT);
    hivei_fail(&error, HIVE_E_DENIED, "from %s", "\x1b[2J\n\xff caf\xc3\xa9");
    CHECK_EQUAL(error.status, HIVE_E_DENIED);
    CHECK_TEXT(error.message, "from \\x1b[2J\\x0a\\xff caf\xc3\xa9");
    hivei_fail(&error, HIVE_E_INVALID, "again: %s", error.message);
    CHECK_CONTAINS(error.message, "again: from");
}

TEST(base_allocation_is_zeroed_or_null) {
    int left = 1;
    hive_allocator allocator = {base_allocate_some, base_release, &left};
    CHECK(!HIVEI_NEW(&allocator, uint64_t, SIZE_MAX / 4));
    CHECK_EQUAL(left, 1);
    uint32_t *words = HIVEI_NEW(&allocator, uint32_t, 2);
    bool zeroed = words && words[0] == 0 && words[1] == 0;
    hivei_release(&allocator, words);
    hivei_release(&allocator, NULL);
    CHECK(zeroed);
    CHECK(!HIVEI_NEW(&allocator, uint32_t, 2));
}

TEST(base_trims_and_compares_bytes) {
    hive_bytes trimmed = hivei_trim(hivei_bytes_of_text(" \ta b\r\n"));
    CHECK(hivei_bytes_equal(trimmed, hivei_bytes("a b", 3)));
    CHECK(hivei_bytes_equal(hivei_trim(hivei_bytes(" \n", 2)), hivei_bytes_of_text(NULL)));
    CHECK_EQUAL(hivei_trim(hivei_bytes("\0", 1)).size, 1);
    uint8_t secret[32] = {0};
    const uint8_t zeros[32] = {0};
    for (size_t bit = 0; bit < 8 * sizeof secret; bit++) {
        secret[bit / 8] = (uint8_t)(1U << bit % 8);
        CHECK(!hivei_secrets_equal(secret, zeros, sizeof secret));
        hivei_wipe(secret, sizeof secret);
        CHECK(hivei_secrets_equal(secret, zeros, sizeof secret));
    }
}

TEST(base_finite_is_read_from_the_bits) {
    static const uint64_t patterns[] = {0, 0x7fefffffffffffff, 0xfff0000000000000,
                                        0x7ff0000000000001};
    for (size_t i = 0; i < HIVEI_COUNT(patterns); i++) {
        double value;
        hivei_store64(&value, patterns[i]);
        CHECK_EQUAL(hivei_is_finite(value), i < 2);
    }
}

// >>containers: each against a plain array that does the same job

enum {
    CONTAINERS_ITEMS = 100
};

typedef struct {
    int list;  // in the model: which list holds it, from 1, or 0
    int stamp; // in the model: when it was appended
    hivei_list item;
    hivei_entry entry;
    bool stored; // in the model: whether the table holds it
    uint8_t key[20];
} containers_item;

static void containers_check_list(const hivei_list *head, int list, const containers_item *items) {
    int count = 0;
    int stamp = -1;
    HIVEI_EACH (item, head, containers_item, item) {
        CHECK_EQUAL(item->list, list);
        CHECK_COMPARE(item->stamp, >, stamp);
        stamp = item->stamp;
        count++;
    }
    CHECK_EQUAL(hivei_list_linked(head), count > 0);
    for (int i = 0; i < CONTAINERS_ITEMS; i++) {
        CHECK_EQUAL(hivei_list_linked(&items[i].item), items[i].list != 0);
        count -= items[i].list == list;
    }
    CHECK_EQUAL(count, 0);
}

TEST(containers_list_keeps_order) {
    FOR_SEEDS(10, 1000) {
        uint64_t random = test_seed;
        containers_item items[CONTAINERS_ITEMS] = {0};
        hivei_list heads[2] = {0};
        for (int step = 0; step < 500; step++) {
            containers_item *item = &items[random_next(&random) % CONTAINERS_ITEMS];
            item->list = (int)(random_next(&random) % 3);
            item->stamp = step;
            if (item->list) {
                hivei_list_append(&heads[item->list - 1], &item->item);
            } else {
                hivei_list_remove(&item->item);
            }
            containers_check_list(&heads[0], 1, items);
            containers_check_list(&heads[1], 2, items);
        }
        HIVEI_EACH (each, &heads[0], containers_item, item) {
            hivei_list_remove(&each->item);
        }
        CHECK(!HIVEI_FIRST(&heads[0], containers_item, item));
    }
}

TEST(containers_buffer_survives_failed_growth) {
    FOR_SEEDS(20, 2000) {
        uint64_t random = test_seed;
        int left = 0;
        hive_allocator allocator = {base_allocate_some, base_release, &left};
        hivei_buffer buffer = {0};
        uint8_t model[50 * 100];
        size_t size = 0;
        for (int step = 0; step < 50; step++) {
            size_t extra = random_next(&random) % 100;
            random_fill(&random, model + size, extra);
            left = (int)(random_next(&random) % 2);
            bool appended = hivei_buffer_append(&allocator, &buffer, model + size, extra);
            CHECK_EQUAL(appended, left >= 0);
            size += appended ? extra : 0;
            CHECK(hivei_bytes_equal(hivei_buffer_bytes(&buffer), hivei_bytes(model, size)));
        }
        left = 1;
        CHECK(!hivei_buffer_reserve(&allocator, &buffer, SIZE_MAX));
        CHECK_EQUAL(left, 1);
        hivei_buffer_free(&allocator, &buffer);
    }
}

// Keys of every length up to 19, many of which differ only in their length or their last byte.
static hive_bytes containers_key(containers_item *items, size_t index) {
    size_t size = index ? 1 + index % 19 : 0;
    if (size) {
        items[index].key[size - 1] = (uint8_t)(index / 19);
    }
    return hivei_bytes(items[index].key, size);
}

TEST(containers_table_survives_failed_growth) {
    FOR_SEEDS(10, 1000) {
        uint64_t random = test_seed;
        int left = 0;
        hive_allocator allocator = {base_allocate_some, base_release, &left};
        containers_item items[CONTAINERS_ITEMS] = {0};
        hivei_table table = {.seed = test_seed};
        for (int step = 0; step < 500; step++) {
            size_t index = random_next(&random) % CONTAINERS_ITEMS;
            containers_item *item = &items[index];
            left = (int)(random_next(&random) % 2);
            if (item->stored) {
                hivei_table_remove(&table, &item->entry);
                item->stored = false;
            } else {
                hive_bytes key = containers_key(items, index);
                item->stored = hivei_table_add(&allocator, &table, &item->entry, key);
                CHECK_EQUAL(item->stored, left >= 0);
            }
            size_t count = 0;
            for (size_t i = 0; i < CONTAINERS_ITEMS; i++) {
                void *found = HIVEI_FIND(&table, containers_key(items, i), containers_item, entry);
                CHECK_EQUAL(found, items[i].stored ? &items[i] : NULL);
                count += items[i].stored;
            }
            CHECK_EQUAL(table.count, count);
        }
        hivei_table_free(&allocator, &table);
    }
}

// >>msgpack: the specification's values, the public suite, and random values whole and damaged

#include "fuzz/msgpack.h"

// A reader of some hex digits, good until the next call.
static hive_reader msgpack_reader(const char *hex) {
    static uint8_t bytes[256];
    return hive_reader_make(bytes, from_hex(bytes, sizeof bytes, hex));
}

// Whether the writer holds these bytes. Empties it.
static bool msgpack_wrote(hive_writer *writer, const char *hex) {
    bool same = writer->status == HIVE_OK && equals_hex(writer->data, writer->size, hex);
    writer->size = 0;
    return same;
}

TEST(msgpack_integers_change_width_at_the_bounds) {
    static const struct {
        int64_t value;
        const char *hex;
    } cases[] = {{0, "00"},
                 {127, "7f"},
                 {128, "cc80"},
                 {255, "ccff"},
                 {256, "cd0100"},
                 {65535, "cdffff"},
                 {65536, "ce00010000"},
                 {UINT32_MAX, "ceffffffff"},
                 {1LL << 32, "cf0000000100000000"},
                 {INT64_MAX, "cf7fffffffffffffff"},
                 {-1, "ff"},
                 {-32, "e0"},
                 {-33, "d0df"},
                 {-128, "d080"},
                 {-129, "d1ff7f"},
                 {-32768, "d18000"},
                 {-32769, "d2ffff7fff"},
                 {INT32_MIN, "d280000000"},
                 {INT32_MIN - 1LL, "d3ffffffff7fffffff"},
                 {INT64_MIN, "d38000000000000000"}};
    uint8_t buffer[9];
    hive_writer writer = hive_writer_make(buffer, sizeof buffer);
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_write_int(&writer, cases[i].value);
        CHECK(msgpack_wrote(&writer, cases[i].hex));
        hive_reader reader = msgpack_reader(cases[i].hex);
        CHECK_EQUAL(hive_read_int(&reader), cases[i].value);
        CHECK_EQUAL(reader.status, HIVE_OK);
        CHECK_EQUAL(reader.offset, reader.size);
    }
}

TEST(msgpack_sizes_change_width_at_the_bounds) {
    static const struct {
        size_t size;
        const char *heads[5]; // string, binary, ext, array, map
    } cases[] = {{0, {"a0", "c400", "c70007", "90", "80"}},
                 {15, {"af", "c40f", "c70f07", "9f", "8f"}},
                 {16, {"b0", "c410", "d807", "dc0010", "de0010"}},
                 {31, {"bf", "c41f", "c71f07", "dc001f", "de001f"}},
                 {32, {"d920", "c420", "c72007", "dc0020", "de0020"}},
                 {255, {"d9ff", "c4ff", "c7ff07", "dc00ff", "de00ff"}},
                 {256, {"da0100", "c50100", "c8010007", "dc0100", "de0100"}},
                 {65535, {"daffff", "c5ffff", "c8ffff07", "dcffff", "deffff"}},
                 {65536, {"db00010000", "c600010000", "c90001000007", "dd00010000", "df00010000"}}};
    static const char zeros[2 * 65536];
    static uint8_t buffers[5][sizeof zeros + 8];
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        size_t size = cases[i].size;
        hive_writer writers[5];
        for (size_t kind = 0; kind < 5; kind++) {
            writers[kind] = hive_writer_make(buffers[kind], sizeof buffers[kind]);
        }
        hive_write_string(&writers[0], zeros, size);
        hive_write_binary(&writers[1], zeros, size);
        hive_write_ext(&writers[2], 7, zeros, size);
        hive_write_array(&writers[3], size);
        hive_write_raw(&writers[3], zeros, size);
        hive_write_map(&writers[4], size);
        hive_write_raw(&writers[4], zeros, 2 * size);
        for (size_t kind = 0; kind < 5; kind++) {
            const char *head = cases[i].heads[kind];
            CHECK(equals_hex(buffers[kind], strlen(head) / 2, head));
            CHECK(hivei_is_one_value(hivei_written(&writers[kind])));
        }
    }
}

TEST(msgpack_timestamps_take_the_shortest_form) {
    static const struct {
        int64_t seconds;
        uint32_t nanoseconds;
        const char *hex;
    } cases[] = {{UINT32_MAX, 0, "d6ff-ffffffff"},
                 {1, 1, "d7ff-0000000400000001"},
                 {(1LL << 34) - 1, 0, "d7ff-00000003ffffffff"},
                 {1LL << 34, 0, "c70cff-00000000-0000000400000000"},
                 {-1, 999999999, "c70cff-3b9ac9ff-ffffffffffffffff"}};
    uint8_t buffer[15];
    hive_writer writer = hive_writer_make(buffer, sizeof buffer);
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_write_timestamp(&writer, cases[i].seconds, cases[i].nanoseconds);
        CHECK(msgpack_wrote(&writer, cases[i].hex));
        uint32_t nanoseconds = 0;
        hive_reader reader = msgpack_reader(cases[i].hex);
        CHECK_EQUAL(hive_read_timestamp(&reader, &nanoseconds), cases[i].seconds);
        CHECK_EQUAL(nanoseconds, cases[i].nanoseconds);
    }
    hive_write_timestamp(&writer, 0, 1000000000);
    CHECK_EQUAL(writer.status, HIVE_E_INVALID);
    hive_reader reader = msgpack_reader("c70cff-3b9aca00-0000000000000001");
    CHECK_EQUAL(hive_read_type(&reader), HIVE_TYPE_EXT);
    CHECK_EQUAL(hive_read_timestamp(&reader, NULL), 0);
    CHECK_EQUAL(reader.status, HIVE_E_FORMAT);
}

TEST(msgpack_writer_counts_past_its_end) {
    uint8_t buffer[4] = {0};
    hive_writer writer = hive_writer_make(buffer, 3);
    hive_write_text(&writer, NULL);
    hive_write_uint(&writer, 256);
    hive_write_nil(&writer); // would fit, but the error sticks
    CHECK_EQUAL(writer.status, HIVE_E_LIMIT);
    CHECK_EQUAL(writer.size, 5);
    CHECK(equals_hex(buffer, sizeof buffer, "a0000000"));
    CHECK_EQUAL(hivei_written(&writer).size, 0);
    if (sizeof(size_t) > sizeof(uint32_t)) {
        hive_write_binary(&writer, buffer, SIZE_MAX);
        CHECK_EQUAL(writer.status, HIVE_E_INVALID);
        CHECK_EQUAL(writer.size, SIZE_MAX);
    }
}

TEST(msgpack_first_error_sticks) {
    hive_reader reader = msgpack_reader("01-ff-a161");
    CHECK_EQUAL(hive_read_uint(&reader), 1);
    CHECK_EQUAL(hive_read_uint(&reader), 0);
    int8_t type = 1;
    CHECK_EQUAL(hive_read_int(&reader), 0);
    CHECK_EQUAL(hive_read_double(&reader), 0);
    CHECK_EQUAL(hive_read_string(&reader).size, 0);
    CHECK_EQUAL(hive_read_raw(&reader).size, 0);
    CHECK_EQUAL(hive_read_ext(&reader, &type).size, 0);
    CHECK_EQUAL(type, 0);
    CHECK_EQUAL(hive_read_type(&reader), HIVE_TYPE_NONE);
    CHECK_EQUAL(hive_read_map(&reader), 0);
    CHECK_EQUAL(reader.status, HIVE_E_FORMAT);
    CHECK_EQUAL(reader.offset, 1);
    CHECK_CONTAINS(reader.problem, "unsigned");
    reader = msgpack_reader("cf8000000000000000");
    CHECK_EQUAL(hive_read_int(&reader), 0);
    CHECK_EQUAL(reader.status, HIVE_E_FORMAT);
    reader = hive_reader_make(NULL, 0);
    CHECK_EQUAL(hive_read_type(&reader), HIVE_TYPE_NONE);
    CHECK_EQUAL(reader.status, HIVE_OK);
}

TEST(msgpack_refuses_claims_that_the_bytes_cannot_hold) {
    static const char *const cases[] = {"c1",         "9200",       "8100", "ddffffffff00",
                                        "df80000000", "dbffffffff", "c700", "d401"};
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_reader reader = msgpack_reader(cases[i]);
        CHECK_EQUAL(hive_read_type(&reader), HIVE_TYPE_NONE);
        CHECK_EQUAL(reader.status, HIVE_E_FORMAT);
    }
}

TEST(msgpack_depth_is_limited) {
    uint8_t nested[HIVE_MAX_DEPTH + 1];
    memset(nested, 0x91, sizeof nested);
    nested[HIVE_MAX_DEPTH] = 0x90;
    CHECK(hivei_is_one_value(hivei_bytes(nested + 1, HIVE_MAX_DEPTH)));
    CHECK(!msgpack_check(nested + 1, HIVE_MAX_DEPTH));
    CHECK(!msgpack_check(nested, sizeof nested));
    hive_reader reader = hive_reader_make(nested, sizeof nested);
    hive_read_raw(&reader);
    CHECK_EQUAL(reader.status, HIVE_E_LIMIT);
}

TEST(msgpack_messages_skip_later_fields) {
    uint8_t exact[2];
    hive_reader reader = msgpack_reader("94-05-c402abcd-8101c0-90");
    size_t extra = hivei_read_fields(&reader, 2);
    CHECK_EQUAL(hivei_read_bounded(&reader, 5), 5);
    hivei_read_exact(&reader, exact, sizeof exact);
    hivei_skip_fields(&reader, extra);
    CHECK_EQUAL(reader.status, HIVE_OK);
    CHECK_EQUAL(reader.offset, reader.size);
    CHECK(equals_hex(exact, 2, "abcd"));
    reader = msgpack_reader("9105");
    CHECK_EQUAL(hivei_read_fields(&reader, 2), 0);
    CHECK_EQUAL(reader.status, HIVE_E_FORMAT);
    reader = msgpack_reader("06");
    CHECK_EQUAL(hivei_read_bounded(&reader, 5), 0);
    CHECK_EQUAL(reader.status, HIVE_E_FORMAT);
    reader = msgpack_reader("c401ab");
    hivei_read_exact(&reader, exact, sizeof exact);
    CHECK_EQUAL(reader.status, HIVE_E_FORMAT);
    CHECK(equals_hex(exact, 2, "0000"));
    CHECK(!hivei_is_one_value(hivei_bytes("\x01\x02", 2)));
}

// Whether the reader's value is what the suite gives, in JSON with no white space, for this kind.
static bool msgpack_suite_matches(hive_reader *reader, const char *kind, const char *expected) {
    char text[256] = "";
    uint8_t body[64];
    char *rest = NULL;
    if (strcmp(kind, "binary") == 0) {
        hive_bytes bytes = hive_read_binary(reader);
        return equals_hex(bytes.data, bytes.size, expected + 1);
    }
    if (strcmp(kind, "ext") == 0) {
        int8_t type = 0;
        hive_bytes bytes = hive_read_ext(reader, &type);
        return type == strtol(expected + 1, &rest, 10) &&
               hivei_bytes_equal(bytes, hivei_bytes(body, from_hex(body, sizeof body, rest + 2)));
    }
    if (strcmp(kind, "timestamp") == 0) {
        uint32_t nanoseconds = 0;
        return hive_read_timestamp(reader, &nanoseconds) == strtoll(expected + 1, &rest, 10) &&
               nanoseconds == strtoul(rest + 1, NULL, 10);
    }
    if (strcmp(kind, "number") == 0) {
        return hive_read_double(reader) == strtod(expected, NULL);
    }
    expected += strcmp(kind, "bignum") == 0; // it is in quotes
    size_t length = 0;
    hive_read_json(reader, text, sizeof text, &length);
    return strncmp(text, expected, length) == 0 && strchr("\",", expected[length]);
}

// Checks each encoding of the entry `{"kind":value,"msgpack":[...]}`, and returns their number.
static int msgpack_suite_entry(const char *entry, const char *list) {
    char kind[16] = "";
    CHECK_EQUAL(sscanf(entry, "{\"%15[a-z]", kind), 1);
    int count = 0;
    for (const char *hex = list; *hex != ']'; hex = strchr(hex + 2, '"') + 1, count++) {
        hive_reader reader = msgpack_reader(hex + 2);
        hive_reader again = reader;
        if (!msgpack_suite_matches(&reader, kind, strchr(entry, ':') + 1)) {
            FAIL("%.40s is misread in %.60s", hex + 2, entry);
        }
        CHECK_EQUAL(reader.status, HIVE_OK);
        CHECK_EQUAL(reader.offset, reader.size);
        CHECK(!msgpack_check(reader.data, reader.size));
        uint8_t buffer[256];
        hive_writer writer = hive_writer_make(buffer, sizeof buffer);
        msgpack_copy(&writer, &again);
        bool listed = false;
        for (const char *other = list; *other != ']'; other = strchr(other + 2, '"') + 1) {
            listed = listed || equals_hex(buffer, writer.size, other + 2);
        }
        CHECK(listed);
    }
    return count;
}

TEST(msgpack_public_suite) {
    static const char marker[] = ",\"msgpack\":";
    char *suite = read_vectors("msgpack-test-suite.json");
    char *end = suite;
    for (const char *at = suite; *at; at++) {
        *end = *at;
        end += !strchr(" \r\n", *at); // none of its strings holds white space
    }
    *end = '\0';
    int count = 0;
    const char *previous = suite + 1;
    for (const char *list = strstr(suite, marker); list; list = strstr(list + 1, marker)) {
        count += msgpack_suite_entry(strchr(previous, '{'), list + strlen(marker));
        previous = list;
    }
    free(suite);
    CHECK_EQUAL(count, 233);
}

static void msgpack_write_random_leaf(hive_writer *writer, uint64_t *random) {
    uint8_t bytes[40];
    size_t size = random_next(random) % sizeof bytes;
    uint64_t bits = random_next(random);
    bits >>= random_next(random) % 64;
    random_fill(random, bytes, size);
    switch (random_next(random) % 10) {
    case 0:
        hive_write_nil(writer);
        break;
    case 1:
        hive_write_bool(writer, bits & 1);
        break;
    case 2:
        hive_write_uint(writer, bits);
        break;
    case 3:
        hive_write_int(writer, (int64_t)~bits);
        break;
    case 4:
        hive_write_float(writer, (float)bits / 7);
        break;
    case 5:
        hive_write_double(writer, (double)bits / -7);
        break;
    case 6:
        hive_write_string(writer, (const char *)bytes, size);
        break;
    case 7:
        hive_write_binary(writer, bytes, size);
        break;
    case 8:
        hive_write_ext(writer, (int8_t)(bits % 128), bytes, size);
        break;
    default:
        hive_write_timestamp(writer, (int64_t)bits, (uint32_t)(size % 2 * size));
    }
}

static void msgpack_write_random(hive_writer *writer, uint64_t *random) {
    int containers = 6;
    for (size_t owed = 1; owed > 0; owed--) {
        size_t count = random_next(random) % 18;
        if (containers == 0 || random_next(random) % (owed + 1) > 1) {
            msgpack_write_random_leaf(writer, random);
        } else if (containers-- % 2) {
            hive_write_array(writer, count);
            owed += count;
        } else {
            hive_write_map(writer, count);
            owed += 2 * count;
        }
    }
}

TEST(msgpack_random_values_whole_cut_and_damaged) {
    static uint8_t original[8192];
    static uint8_t copy[sizeof original];
    FOR_SEEDS(100, 10000) {
        uint64_t random = test_seed;
        hive_writer writer = hive_writer_make(original, sizeof original);
        hive_writer copier = hive_writer_make(copy, sizeof copy);
        msgpack_write_random(&writer, &random);
        hive_reader reader = hive_reader_make(original, writer.size);
        msgpack_copy(&copier, &reader);
        CHECK(hivei_is_one_value(hivei_written(&writer)));
        CHECK(hivei_bytes_equal(hivei_written(&writer), hivei_written(&copier)));
        for (size_t size = 0; size < writer.size; size++) {
            CHECK(!hivei_is_one_value(hivei_bytes(original, size)));
        }
        for (int damage = 0; damage < 8; damage++) {
            const char *broken = msgpack_check(original, writer.size);
            if (broken) {
                FAIL("%s", broken);
            }
            random_fill(&random, original + random_next(&random) % HIVEI_MAX(writer.size, 1), 1);
        }
    }
}

// >>json_print: each documented form, and floats that read back

static void json_expect(const char *hex, const char *expected) {
    char text[256];
    size_t length = 0;
    hive_reader reader = msgpack_reader(hex);
    CHECK_EQUAL(hive_read_json(&reader, text, sizeof text, &length), HIVE_OK);
    if (strcmp(text, expected) != 0 || length != strlen(expected)) {
        FAIL("%s prints as %s, not %s", hex, text, expected);
    }
}

TEST(json_print_writes_every_type) {
    json_expect("82-a161-93c0c2c3-a162-80", "{\"a\":[null,false,true],\"b\":{}}");
    json_expect("92-d38000000000000000-cfffffffffffffffff",
                "[-9223372036854775808,18446744073709551615]");
    json_expect("c40200ff", "{\"$binary\":\"00ff\"}");
    json_expect("d5f900ff", "{\"$ext\":-7,\"data\":\"00ff\"}");
    json_expect("d7ff0000000800000001", "{\"$timestamp\":1,\"nanoseconds\":2}");
    json_expect("84-c000-ff00-ca3fc0000000-ca7fc0000000",
                "{\"null\":0,\"-1\":0,\"1.5\":0,\"NaN\":0}");
    json_expect("82-81a0c0-01-c401ab-02", "{\"0x81a0c0\":1,\"0xc401ab\":2}");
}

TEST(json_print_strings_are_safe_in_a_terminal) {
    json_expect("a7-225c0a0d09001b", "\"\\\"\\\\\\n\\r\\t\\u0000\\u001b\"");
    json_expect("a6-7f-c29b-e280ae", "\"\\u007f\\u009b\\u202e\"");
    json_expect("a6-c3a9-f09f909d", "\"\xc3\xa9\xf0\x9f\x90\x9d\"");
    json_expect("a4-c080-61-e2", "\"\\ufffd\\ufffda\\ufffd\"");
}

static void json_expect_floats(void) {
    json_expect("92-ca3dcccccd-cb3fb999999999999a", "[0.1,0.1]");
    json_expect("93-ca40000000-ca80000000-ca7149f2ca", "[2.0,-0.0,1e+30]");
    json_expect("92-cb3fd3333333333334-cb3e8421f5f40d8376", "[0.30000000000000004,1.5e-07]");
    json_expect("93-caffc00000-ca7f800000-cbfff0000000000000",
                "[\"NaN\",\"Infinity\",\"-Infinity\"]");
}

TEST(json_print_floats_are_short_in_any_locale) {
    json_expect_floats();
    if (setlocale(LC_NUMERIC, "de_DE.UTF-8") || setlocale(LC_NUMERIC, "")) {
        json_expect_floats();
        setlocale(LC_NUMERIC, "C");
    }
}

// Prints the float or the double whose big-endian bytes follow `encoding[0]`, and parses it.
static void json_check_round_trip(const uint8_t *encoding, size_t size) {
    char text[32];
    hive_reader reader = hive_reader_make(encoding, size);
    hive_reader printer = reader;
    double value = hive_read_double(&reader);
    CHECK_EQUAL(hive_read_json(&printer, text, sizeof text, NULL), HIVE_OK);
    if (hivei_is_finite(value)) {
        CHECK_EQUAL(value, size == 5 ? (double)strtof(text, NULL) : strtod(text, NULL));
    }
}

TEST(json_print_floats_read_back) {
    FOR_SEEDS(5000, 500000) {
        uint64_t random = test_seed;
        uint8_t encoding[9] = {HIVEI_MSGPACK_FLOAT64};
        random_fill(&random, encoding + 1, 8);
        json_check_round_trip(encoding, 9);
        encoding[0] = HIVEI_MSGPACK_FLOAT32;
        json_check_round_trip(encoding, 5);
    }
}

TEST(json_print_that_does_not_fit_can_be_read_again) {
    char text[6] = "?";
    size_t length = 0;
    hive_reader reader = msgpack_reader("920102-c1");
    CHECK_EQUAL(hive_read_json(&reader, text, 5, &length), HIVE_E_LIMIT);
    CHECK_EQUAL(length, 5);
    CHECK_EQUAL(text[0], '\0');
    CHECK_EQUAL(reader.status, HIVE_OK);
    CHECK_EQUAL(reader.offset, 0);
    CHECK_EQUAL(hive_read_json(&reader, text, 6, NULL), HIVE_OK);
    CHECK_TEXT(text, "[1,2]");
    CHECK_EQUAL(hive_read_json(&reader, text, 6, &length), HIVE_E_FORMAT);
    CHECK_EQUAL(length, 0);
    CHECK_EQUAL(text[0], '\0');
}

TEST(json_print_of_keys_within_keys_stays_in_proportion) {
    uint8_t nested[2 * HIVE_MAX_DEPTH + 1];
    memset(nested, 0xa0, sizeof nested);
    memset(nested, 0x81, HIVE_MAX_DEPTH);
    CHECK(hivei_is_one_value(hivei_bytes(nested, sizeof nested)));
    CHECK(!msgpack_check(nested, sizeof nested));
}

// >>json_scan: JSON that is valid, and JSON that nearly is

// Skips one value in a buffer of exactly its size. Returns the problem, or "".
static const char *scanner_problem(const char *text) {
    size_t size = strlen(text);
    hivei_scanner scanner = {.text = sim_allocate(HIVEI_MAX(size, 1)), .size = size};
    hivei_copy(scanner.text, text, size);
    hivei_scan_skip(&scanner, 0);
    hivei_scan_end(&scanner);
    free(scanner.text);
    return scanner.problem ? scanner.problem : "";
}

TEST(json_scan_accepts_json_and_nothing_else) {
    static const char *const valid[] = {"0",
                                        "-0.5e+10",
                                        "12E3",
                                        "\"\"",
                                        " [ ] ",
                                        "{}",
                                        "\t{ \"a\" : [null,true , false,{\"\":1}],\r\n\"b\":2}\n"};
    static const char *const invalid[][2] = {{"", "too soon"},
                                             {"[1,]", "a value"},
                                             {"[,1]", "a value"},
                                             {"[1 2]", ", or ]"},
                                             {"[1}", ", or ]"},
                                             {"{\"a\":1,}", "a string"},
                                             {"{\"a\" 1}", ":"},
                                             {"{a:1}", "a string"},
                                             {"{\"a\":1]", ", or }"},
                                             {"01", "more follows"},
                                             {"1. ", "a value"},
                                             {".5", "a value"},
                                             {"+1", "a value"},
                                             {"1e ", "a value"},
                                             {"NaN", "a value"},
                                             {"nul", "a value"},
                                             {"\"a", "too soon"},
                                             {"\"\\", "too soon"},
                                             {"\"\n\"", "control"},
                                             {"\"\xff\"", "UTF-8"},
                                             {"\"\xed\xa0\x80\"", "UTF-8"},
                                             {"\"\\x41\"", "escape"},
                                             {"\"\\u12g4\"", "hex"},
                                             {"\"\\ud83d\"", "partner"},
                                             {"\"\\udc1d\\udc1d\"", "partner"},
                                             {"\"\\ud83d\\u0041\"", "partner"},
                                             {"{} {}", "more follows"}};
    for (size_t i = 0; i < HIVEI_COUNT(valid); i++) {
        CHECK(!*scanner_problem(valid[i]));
    }
    for (size_t i = 0; i < HIVEI_COUNT(invalid); i++) {
        CHECK_CONTAINS(scanner_problem(invalid[i][0]), invalid[i][1]);
    }
}

TEST(json_scan_bounds_depth_and_numbers) {
    for (size_t depth = HIVE_MAX_DEPTH; depth <= HIVE_MAX_DEPTH + 1; depth++) {
        char text[2 * HIVE_MAX_DEPTH + 3] = "";
        memset(text, '[', depth);
        memset(text + depth, ']', depth);
        CHECK_EQUAL(strstr(scanner_problem(text), "deeper") != NULL, depth > HIVE_MAX_DEPTH);
    }
    uint8_t text[] = "0 9223372036854775807 9223372036854775808";
    hivei_scanner scanner = {.text = text, .size = sizeof text - 1};
    CHECK_EQUAL(hivei_scan_size(&scanner), 0);
    CHECK_EQUAL(hivei_scan_size(&scanner), INT64_MAX);
    CHECK(!scanner.problem);
    CHECK_EQUAL(hivei_scan_size(&scanner), 0);
    CHECK(scanner.problem);
}

TEST(json_scan_decodes_every_kind_of_escape) {
    uint8_t text[] = "\"\\\"\\\\\\/\\b\\f\\n\\r\\t\\u0000\\u007F\\u0080\\u07ff\\u0800\\uFFFF"
                     "\\ud800\\udc00\\uDBFF\\uDFFF\xf0\x9f\x90\x9d\"";
    hivei_scanner scanner = {.text = text, .size = sizeof text - 1};
    hive_bytes decoded = hivei_scan_string(&scanner);
    CHECK(equals_hex(decoded.data, decoded.size,
                     "225c2f080c0a0d09-00-7f-c280-dfbf-e0a080-efbfbf-f0908080-f48fbfbf-f09f909d"));
}

// >>sha2: known digests, every path, and every way to cut a message

static void sha256_in_two(uint8_t digest[32], unsigned features, hive_bytes message, size_t cut) {
    hivei_sha256 hash;
    hivei_sha256_begin(&hash);
    hash.stream.compress = hivei_sha256_pick(features);
    hivei_sha256_add(&hash, message.data, cut);
    hivei_sha256_add(&hash, message.data + cut, message.size - cut);
    hivei_sha256_end(&hash, digest);
}

static void sha512_in_two(uint8_t digest[64], hive_bytes message, size_t cut) {
    hivei_sha512 hash;
    hivei_sha512_begin(&hash);
    hivei_sha512_add(&hash, message.data, cut);
    hivei_sha512_add(&hash, message.data + cut, message.size - cut);
    hivei_sha512_end(&hash, digest);
}

TEST(sha2_gives_the_fips_digests) {
    uint8_t digest[64];
    hive_sha256(digest, NULL, 0);
    CHECK(
        equals_hex(digest, 32, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"));
    hive_sha256(digest, "abc", 3);
    CHECK(
        equals_hex(digest, 32, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"));
    sha512_in_two(digest, hivei_bytes_of_text("abc"), 1);
    CHECK(equals_hex(digest, 64,
                     "ddaf35a193617abacc417349ae20413112e6fa4e89a97ea20a9eeee64b55d39a"
                     "2192992a274fc1a836ba3c23a3feebbd454d4423643ce80e2a9ac94fa54ca49f"));
}

// The expected value is from Python's hashlib: one hash over both digests of every prefix.
TEST(sha2_pads_every_length) {
    uint8_t message[300];
    hivei_sha256 all;
    hivei_sha256_begin(&all);
    for (size_t size = 0; size < sizeof message; size++) {
        uint8_t digests[96];
        message[size] = (uint8_t)size;
        sha256_in_two(digests, 0, hivei_bytes(message, size), 0);
        sha512_in_two(digests + 32, hivei_bytes(message, size), 0);
        hivei_sha256_add(&all, digests, sizeof digests);
    }
    hivei_sha256_end(&all, message);
    CHECK(equals_hex(message, 32,
                     "f62c6b6439c2767f6f04bf55f8913cae856c07f90746ebb91c0354e51b3f6162"));
}

TEST(sha2_paths_agree_wherever_a_message_is_cut) {
    FOR_SEEDS(20, 1000) {
        uint64_t random = test_seed;
        uint8_t buffer[600];
        random_fill(&random, buffer, sizeof buffer);
        hive_bytes message = hivei_bytes(buffer + test_seed % 16, random_next(&random) % 580);
        uint8_t whole[96];
        sha256_in_two(whole, 0, message, 0);
        sha512_in_two(whole + 32, message, 0);
        for (size_t cut = 0; cut <= message.size; cut++) {
            uint8_t pieces[96];
            sha256_in_two(pieces, hivei_cpu_features(), message, cut);
            sha512_in_two(pieces + 32, message, cut);
            CHECK_BYTES(whole, pieces, sizeof whole);
        }
    }
}

TEST(sha2_hmac_matches_rfc_4231_and_works_in_place) {
    const char *expected = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";
    uint8_t key[32] = "Jefe";
    uint8_t data[32] = "what do ya want for nothing?";
    uint8_t copy[32];
    memcpy(copy, data, sizeof copy);
    hivei_hmac(data, key, data, 28);
    CHECK(equals_hex(data, 32, expected));
    hivei_hmac(key, key, copy, 28);
    CHECK(equals_hex(key, 32, expected));
}

TEST(sha2_labels_end_where_the_data_begins) {
    uint8_t digests[3][32];
    hivei_sha256_labelled(digests[0], "ab", "c", 1);
    hivei_sha256_labelled(digests[1], "a", "bc", 2);
    hive_sha256(digests[2], "ab\0c", 4);
    CHECK_COMPARE(memcmp(digests[0], digests[1], 32), !=, 0);
    CHECK_BYTES(digests[0], digests[2], 32);
}

// >>curve25519: the field at its limits, scalars, the table, and RFC 7748

static const char *const curve_base_hex =
    "5866666666666666666666666666666666666666666666666666666666666666";

static hivei_point curve_point(const char *hex) {
    uint8_t bytes[32] = {0};
    hivei_point point;
    from_hex(bytes, sizeof bytes, hex);
    CHECK(hivei_point_decode_vartime(&point, bytes));
    return point;
}

static hivei_point curve_add(hivei_point left, hivei_point right) {
    hivei_addend addend;
    hivei_addend_of(&addend, &right);
    hivei_point_add(&left, &addend, &right.z);
    return left;
}

// Bit by bit, with none of the library's recoding.
static hivei_point curve_multiply(hivei_point point, hivei_scalar scalar) {
    hivei_point sum = hivei_point_neutral();
    for (size_t i = 256; i-- > 0;) {
        hivei_point_double(&sum, true);
        if (hivei_scalar_bit(&scalar, i)) {
            sum = curve_add(sum, point);
        }
    }
    return sum;
}

static bool curve_points_equal(hivei_point left, hivei_point right) {
    uint8_t bytes[2][32];
    hivei_point_encode(bytes[0], &left);
    hivei_point_encode(bytes[1], &right);
    return memcmp(bytes[0], bytes[1], 32) == 0;
}

// Random words, with the values at which carries go wrong made common.
static hivei_scalar curve_awkward_scalar(uint64_t *random) {
    hivei_scalar scalar;
    for (size_t i = 0; i < 4; i++) {
        uint64_t order = hivei_scalar_order.words[i];
        uint64_t choices[] = {0, 1, UINT64_MAX, order, order, order - 1, random_next(random)};
        scalar.words[i] = choices[random_next(random) % HIVEI_COUNT(choices)];
    }
    return scalar;
}

TEST(curve25519_field_encodes_canonically_around_p) {
    for (uint64_t above = 0; above < 60; above++) {
        const uint64_t full = HIVEI_FIELD_MASK;
        hivei_field value = {{full - 19 + above, full, full, full, full}};
        uint8_t bytes[32];
        uint8_t expected[32] = {(uint8_t)(above - 1)};
        if (above == 0) {
            memset(expected, 0xff, sizeof expected);
            expected[0] = 0xec;
            expected[31] = 0x7f;
        }
        hivei_field_encode(bytes, &value);
        CHECK_BYTES(bytes, expected, 32);
    }
}

TEST(curve25519_field_multiplies_factors_of_the_largest_size) {
    FOR_SEEDS(300, 20000) {
        uint64_t random = test_seed;
        hivei_field large;
        hivei_field carried;
        hivei_field results[3];
        for (size_t i = 0; i < 5; i++) {
            large.limbs[i] =
                8 * HIVEI_FIELD_MASK - (random_next(&random) >> (10 + test_seed % 54)) / 2;
        }
        hivei_field_scale(&carried, &large, 1);
        hivei_field_multiply(&results[0], &carried, &carried);
        hivei_field_multiply(&results[1], &large, &large);
        hivei_field_square(&results[2], &large);
        for (size_t i = 0; i < 3; i++) {
            CHECK(hivei_field_equal(&results[i], &results[0]));
            for (size_t limb = 0; limb < 5; limb++) {
                CHECK_COMPARE(results[i].limbs[limb], <, HIVEI_FIELD_MASK + (1 << 20));
            }
        }
        hivei_field_invert(&carried, &carried);
        hivei_field_multiply(&carried, &carried, &large);
        CHECK(hivei_field_equal(&carried, &hivei_field_one));
    }
}

TEST(curve25519_scalars_reduce_as_long_division_does) {
    FOR_SEEDS(1000, 100000) {
        uint64_t random = test_seed;
        hivei_scalar halves[2] = {curve_awkward_scalar(&random), {{0}}};
        if (test_seed % 4) {
            halves[1] = curve_awkward_scalar(&random);
        }
        hivei_scalar expected = {{0}};
        for (size_t i = 512; i-- > 0;) {
            hivei_scalar_add(&expected, &expected, &expected);
            expected.words[0] |= hivei_scalar_bit(&halves[i / 256], i % 256);
            if (!hivei_scalar_is_below(&expected, &hivei_scalar_order)) {
                hivei_scalar_subtract(&expected, &expected, &hivei_scalar_order);
            }
        }
        uint64_t words[8];
        hivei_scalar reduced;
        memcpy(words, halves, sizeof words);
        hivei_scalar_reduce(&reduced, words);
        CHECK_BYTES(&reduced, &expected, sizeof expected);
    }
}

TEST(curve25519_table_is_what_its_comment_says) {
    for (size_t entry = 0; entry < HIVEI_COUNT(hivei_comb_table); entry++) {
        hivei_scalar factor = {{0}};
        size_t signs = HIVEI_COMB_ENTRIES + entry % HIVEI_COMB_ENTRIES;
        for (size_t tooth = 0; tooth < HIVEI_COMB_TEETH; tooth++) {
            size_t bit =
                HIVEI_COMB_COLUMNS * (entry / HIVEI_COMB_ENTRIES * HIVEI_COMB_TEETH + tooth);
            hivei_scalar power = {{0}};
            power.words[bit / 64] = UINT64_C(1) << bit % 64;
            if (signs >> tooth & 1) {
                hivei_scalar_add(&factor, &factor, &power);
            } else {
                hivei_scalar_subtract(&factor, &factor, &power);
            }
        }
        // Encoding and decoding brings z to 1.
        uint8_t bytes[96];
        hivei_addend addend;
        hivei_point point = curve_multiply(curve_point(curve_base_hex), factor);
        hivei_point_encode(bytes, &point);
        CHECK(hivei_point_decode_vartime(&point, bytes));
        hivei_addend_of(&addend, &point);
        hivei_field_encode(bytes, &addend.sum);
        hivei_field_encode(bytes + 32, &addend.difference);
        hivei_field_encode(bytes + 64, &addend.product);
        CHECK_BYTES(bytes, hivei_comb_table[entry], sizeof bytes);
    }
}

TEST(curve25519_comb_matches_plain_multiplication) {
    FOR_SEEDS(100, 5000) {
        uint64_t random = test_seed;
        hivei_scalar scalar = test_seed == 1 ? hivei_scalar_order : curve_awkward_scalar(&random);
        hivei_point point;
        hivei_point_of_scalar(&point, &scalar);
        CHECK(curve_points_equal(point, curve_multiply(curve_point(curve_base_hex), scalar)));
    }
}

TEST(curve25519_x25519_matches_rfc_7748) {
    uint8_t secret[32];
    uint8_t public_key[32];
    from_hex(secret, 32, "77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a");
    hivei_x25519_public(public_key, secret);
    CHECK(equals_hex(public_key, 32,
                     "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"));
    uint8_t k[32] = {9};
    uint8_t u[32] = {9};
    for (int i = 0; i < 1000; i++) {
        uint8_t next[32];
        CHECK(hivei_x25519(next, k, u));
        memcpy(u, k, 32);
        memcpy(k, next, 32);
    }
    CHECK(equals_hex(k, 32, "684cf59ba83309552800ef566f2f4d3c1c3887c49360e3875f2eb94d99532c51"));
}

TEST(curve25519_x25519_public_matches_the_ladder) {
    FOR_SEEDS(50, 5000) {
        uint64_t random = test_seed;
        uint8_t secret[32];
        uint8_t by_table[32];
        uint8_t point[32] = {9};
        point[31] = test_seed % 2 ? 0x80 : 0; // the top bit is ignored
        random_fill(&random, secret, sizeof secret);
        hivei_x25519_public(by_table, secret);
        CHECK(hivei_x25519(point, secret, point));
        CHECK_BYTES(by_table, point, 32);
    }
}

TEST(curve25519_x25519_refuses_points_of_small_order) {
    static const char *const points[] = {
        "00",
        "01",
        "e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800",
        "5f9c95bca3508c24b1d0b1559c83ef5b04445cc4581c8e86d8224eddd09f1157",
        "ecffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
        "edffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
        "eeffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f"};
    for (size_t i = 0; i < HIVEI_COUNT(points); i++) {
        uint8_t secret[32] = {1, 2, 3};
        uint8_t point[32] = {0};
        from_hex(point, sizeof point, points[i]);
        CHECK(!hivei_x25519(point, secret, point));
    }
}

// >>ed25519: the published vectors, and each clause of the acceptance rule

static const char *const ed25519_order_8_hex =
    "26e8958fc2b227b045c3f489f2ef98f0d5dfac05d3c63339b13802886d53fc05";

// A line is seed and key : key : message : signature and message.
static void ed25519_check_line(const char *line) {
    uint8_t fields[4][1100] = {{0}};
    size_t sizes[4];
    for (size_t i = 0; i < 4; i++) {
        sizes[i] = from_hex(fields[i], sizeof fields[i], line);
        line += 2 * sizes[i] + 1;
    }
    hive_identity identity;
    uint8_t signature[64];
    const uint8_t *message = sizes[2] ? fields[2] : NULL;
    hive_identity_from_seed(&identity, fields[0]);
    CHECK_BYTES(identity.id.bytes, fields[1], 32);
    hive_sign(signature, &identity, message, sizes[2]);
    CHECK_BYTES(signature, fields[3], 64);
    CHECK(hive_verify(signature, &identity.id, message, sizes[2]));
    CHECK(!hive_verify(signature, &identity.id, fields[2], sizes[2] + 1));
}

TEST(ed25519_matches_rfc_8032) {
    ed25519_check_line("9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60:"
                       "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a:"
                       ":"
                       "e5564300c360ac729086e2cc806e828a84877f1eb8e5d974d873e06522490155"
                       "5fb8821590a33bacc61e39701cf9b46bd25bf5f0595bbe24655141438e7a100b");
    ed25519_check_line("4ccd089b28ff96da9db6c346ec114e0f5b8a319f35aba624da8cf6ed4fb8a6fb:"
                       "3d4017c3e843895a92b70aa74d1b7ebc9c982ccf2ec4968cc0cd55f12af4660c:"
                       "72:"
                       "92a009a9f0d4cab8720e820b5f642540a2b27b5416503f8fb3762223ebdb69da"
                       "085ac1e43e15996e458f3613d0f11d8c387b2eaeb4302aeeb00d291612bb0c00");
    ed25519_check_line("c5aa8df43f9f837bedb7442f31dcb7b166d38535076f094b85ce3a2e0b4458f7:"
                       "fc51cd8e6218a1a38da47ed00230f0580816ed13ba3303ac5deb911548908025:"
                       "af82:"
                       "6291d657deec24024827e69c3abe01a30ce548a284743a445e3680d7db5ac3ac"
                       "18ff9b538d16f290ae67f760984dc6594a7c15e9716ed28dc027beceea1ec40a");
}

TEST(ed25519_passes_the_reference_vectors) {
    char *text = read_vectors("ed25519-sign.input");
    size_t count = 0;
    for (char *line = strtok(text, "\r\n"); line; line = strtok(NULL, "\r\n")) {
        ed25519_check_line(line);
        count++;
    }
    free(text);
    CHECK_EQUAL(count, 1024);
}

TEST(ed25519_refuses_any_flipped_bit) {
    uint8_t all[64 + 32 + 4] = {7};
    hive_identity identity;
    hive_identity_from_seed(&identity, all);
    memcpy(all + 64, &identity.id, 32);
    hive_sign(all, &identity, all + 96, 4);
    for (size_t bit = 0; bit < 8 * sizeof all; bit++) {
        all[bit / 8] ^= 1U << bit % 8;
        CHECK(!hive_verify(all, (const hive_id *)(all + 64), all + 96, 4));
        all[bit / 8] ^= 1U << bit % 8;
    }
    CHECK(hive_verify(all, (const hive_id *)(all + 64), all + 96, 4));
}

// A signature made by hand, from points that may have a part of small order.
typedef struct {
    hivei_scalar secret, nonce;
    hive_id id;
    uint8_t signature[64];
} ed25519_draft;

// The key is secret B + key_part T, and R is nonce B + nonce_part T, where T has order 8.
static ed25519_draft ed25519_draft_of(uint64_t secret, uint64_t key_part, uint64_t nonce,
                                      uint64_t nonce_part) {
    ed25519_draft draft = {.secret = {{secret}}, .nonce = {{nonce}}};
    hivei_point base = curve_point(curve_base_hex);
    hivei_point small = curve_point(ed25519_order_8_hex);
    hivei_point key = curve_add(curve_multiply(base, draft.secret),
                                curve_multiply(small, (hivei_scalar){{key_part}}));
    hivei_point commitment = curve_add(curve_multiply(base, draft.nonce),
                                       curve_multiply(small, (hivei_scalar){{nonce_part}}));
    hivei_point_encode(draft.id.bytes, &key);
    hivei_point_encode(draft.signature, &commitment);
    return draft;
}

// Fills in the S that satisfies the equation, so that only another clause can refuse it.
static bool ed25519_draft_passes(ed25519_draft *draft) {
    hivei_scalar response;
    hivei_ed25519_challenge(&response, draft->signature, &draft->id, hivei_bytes("m", 1));
    hivei_scalar_multiply_add(&response, &response, &draft->secret, &draft->nonce);
    memcpy(draft->signature + 32, &response, 32);
    return hive_verify(draft->signature, &draft->id, "m", 1);
}

TEST(ed25519_rule_1_s_is_below_the_order) {
    ed25519_draft draft = ed25519_draft_of(5, 0, 6, 0);
    CHECK(ed25519_draft_passes(&draft));
    for (int i = 0; i < 14; i++) {
        hivei_scalar response;
        memcpy(&response, draft.signature + 32, 32);
        hivei_scalar_add(&response, &response, &hivei_scalar_order);
        memcpy(draft.signature + 32, &response, 32);
        CHECK(!hive_verify(draft.signature, &draft.id, "m", 1));
    }
}

TEST(ed25519_rule_2_points_are_canonical) {
    static const char *const aliases_of_small_points[] = {
        "0100000000000000000000000000000000000000000000000000000000000080",  // x = -0, y = 1
        "ecffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff",  // x = -0, y = -1
        "edffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",  // y = p
        "eeffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f"}; // y = p + 1
    ed25519_draft draft = ed25519_draft_of(5, 0, 0, 0);
    CHECK(ed25519_draft_passes(&draft));
    for (size_t i = 0; i < HIVEI_COUNT(aliases_of_small_points); i++) {
        from_hex(draft.signature, 32, aliases_of_small_points[i]);
        CHECK(!ed25519_draft_passes(&draft));
    }
    // Nobody can sign for the other aliases, so the decoder is asked directly.
    hivei_point point;
    uint8_t bytes[32] = {2};
    CHECK(!hivei_point_decode_vartime(&point, bytes));
    bytes[0] = 3;
    CHECK(hivei_point_decode_vartime(&point, bytes));
    memset(bytes, 0xff, sizeof bytes);
    for (unsigned i = 0; i < 2 * 19; i++) {
        bytes[0] = (uint8_t)(0xed + i / 2);
        bytes[31] ^= 0x80;
        CHECK(!hivei_point_decode_vartime(&point, bytes));
    }
}

TEST(ed25519_rule_3_only_the_key_must_not_have_small_order) {
    for (uint64_t part = 0; part < 8; part++) {
        ed25519_draft weak_key = ed25519_draft_of(0, part, 6, 0);
        ed25519_draft weak_commitment = ed25519_draft_of(5, 0, 0, part);
        CHECK(!ed25519_draft_passes(&weak_key));
        CHECK(ed25519_draft_passes(&weak_commitment));
    }
}

TEST(ed25519_rule_4_the_cofactor_is_cleared) {
    hivei_point small = curve_point(ed25519_order_8_hex);
    CHECK(!curve_points_equal(curve_multiply(small, (hivei_scalar){{4}}), hivei_point_neutral()));
    for (uint64_t parts = 0; parts < 64; parts++) {
        ed25519_draft draft = ed25519_draft_of(5, parts / 8, 6, parts % 8);
        CHECK(ed25519_draft_passes(&draft));
        draft.nonce.words[0]++;
        CHECK(!ed25519_draft_passes(&draft));
    }
}

// Hashes never give these challenges, whose quotients are huge, so they are fed in directly.
TEST(ed25519_shortens_any_challenge) {
    FOR_SEEDS(3000, 300000) {
        uint64_t random = test_seed;
        hivei_scalar zero = {{0}};
        hivei_scalar one = {{1}};
        hivei_scalar limit = {{0, UINT64_C(1) << 63}};
        hivei_scalar k = curve_awkward_scalar(&random);
        hivei_scalar_multiply_add(&k, &k, &one, &zero);
        hivei_ed25519_fraction fraction = hivei_ed25519_shorten_vartime(&k);
        CHECK(hivei_scalar_is_below(&fraction.numerator, &limit));
        CHECK(hivei_scalar_is_below(&fraction.denominator, &limit));
        CHECK(hivei_scalar_is_below(&zero, &fraction.denominator));
        hivei_scalar rest = fraction.numerator;
        if (fraction.sign > 0) {
            hivei_scalar_subtract(&rest, &hivei_scalar_order, &rest);
        }
        hivei_scalar_multiply_add(&rest, &k, &fraction.denominator, &rest);
        CHECK_BYTES(&rest, &zero, sizeof zero);
    }
}

// >>chacha: RFC 8439's values, and each vector path against the portable one

// Fills `paths` with the features that force each path of this CPU, the portable one first.
static size_t chacha_paths(unsigned paths[5]) {
    static const unsigned all[] = {0, HIVEI_CPU_SSE2, HIVEI_CPU_NEON, HIVEI_CPU_AVX2,
                                   HIVEI_CPU_AVX512};
    size_t count = 0;
    for (size_t i = 0; i < HIVEI_COUNT(all); i++) {
        if (hivei_has_all(hivei_cpu_features(), all[i])) {
            paths[count++] = all[i];
        }
    }
    return count;
}

static void poly_tag(unsigned path, const uint8_t key[32], const uint8_t *data, size_t size,
                     uint8_t tag[16]) {
    hivei_poly poly;
    hivei_poly_init(&poly, key, path);
    hivei_poly_absorb(&poly, data, size);
    hivei_poly_finish(&poly, tag);
}

TEST(chacha_stream_matches_rfc_8439) {
    uint8_t stream[128] = {0};
    hivei_chacha_stream(stream, 0, NULL, 0);
    hivei_chacha_stream(stream, 0, stream, sizeof stream); // over its own key
    CHECK(equals_hex(stream, sizeof stream,
                     "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
                     "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586"
                     "9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6533e32ee7aed"
                     "29b721769ce64e43d57133b074d839d531ed1f28510afb45ace10a1f4b794d6f"));
}

TEST(chacha_stream_is_the_same_on_every_path_and_in_any_pieces) {
    unsigned paths[5];
    size_t path_count = chacha_paths(paths);
    FOR_SEEDS(20, 500) {
        uint64_t random = test_seed;
        uint64_t nonce = random_next(&random);
        uint8_t key[32];
        uint8_t expected[5000];
        random_fill(&random, key, sizeof key);
        hivei_chacha_stream(key, nonce, expected, sizeof expected);
        for (size_t i = 0; i < path_count; i++) {
            uint8_t stream[sizeof expected] = {0};
            hivei_chacha chacha;
            hivei_chacha_init(&chacha, key, nonce, sizeof stream, paths[i]);
            for (size_t at = 0; at < sizeof stream;) {
                size_t part = (size_t)(random_next(&random) % (test_seed % 2 ? 100 : 2500));
                part = HIVEI_MIN(part, sizeof stream - at);
                hivei_chacha_xor(&chacha, stream + at, part, stream + at);
                at += part;
            }
            CHECK_BYTES(stream, expected, sizeof stream);
        }
    }
}

// Appendix A.3, vectors 5 to 9: sums that land on or beside the prime, and a pad that overflows.
TEST(chacha_poly_reduces_the_edge_cases_of_rfc_8439) {
    static const struct {
        uint8_t r;
        uint8_t pad;
        const char *message;
        const char *tag;
    } cases[] = {
        {2, 0, "ffffffffffffffffffffffffffffffff", "03000000000000000000000000000000"},
        {2, 0xff, "02000000000000000000000000000000", "03000000000000000000000000000000"},
        {1, 0,
         "fffffffffffffffffffffffffffffffff0ffffffffffffffffffffffffffffff"
         "11000000000000000000000000000000",
         "05000000000000000000000000000000"},
        {1, 0,
         "fffffffffffffffffffffffffffffffffbfefefefefefefefefefefefefefefe"
         "01010101010101010101010101010101",
         "00000000000000000000000000000000"},
        {2, 0, "fdffffffffffffffffffffffffffffff", "faffffffffffffffffffffffffffffff"},
    };
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        uint8_t key[32] = {cases[i].r};
        uint8_t message[48];
        uint8_t tag[16];
        memset(key + 16, cases[i].pad, 16);
        poly_tag(0, key, message, from_hex(message, sizeof message, cases[i].message), tag);
        CHECK(equals_hex(tag, sizeof tag, cases[i].tag));
    }
}

TEST(chacha_poly_paths_agree_when_limbs_are_full) {
    unsigned paths[5];
    size_t path_count = chacha_paths(paths);
    uint8_t ones[2048];
    memset(ones, 0xff, sizeof ones);
    for (size_t size = 0; size <= sizeof ones; size += 8) {
        uint8_t expected[16];
        poly_tag(0, ones, ones, size, expected);
        for (size_t i = 1; i < path_count; i++) {
            uint8_t tag[16];
            poly_tag(paths[i], ones, ones, size, tag);
            CHECK_BYTES(tag, expected, sizeof tag);
        }
    }
}

// >>aes: a plain AES-256-GCM, written from the standards, for the fast paths to be compared with

typedef struct {
    uint8_t box[256];
    uint8_t keys[240];
} reference_aes;

static uint8_t reference_aes_times(uint8_t a, uint8_t b) {
    uint8_t product = 0;
    for (; b; b >>= 1) {
        product ^= b & 1 ? a : 0;
        a = (uint8_t)(a << 1 ^ (a & 0x80 ? 0x1b : 0));
    }
    return product;
}

static void reference_aes_init(reference_aes *aes, const uint8_t key[32]) {
    for (unsigned value = 0; value < 256; value++) {
        unsigned inverse = 255;
        while (inverse && reference_aes_times((uint8_t)value, (uint8_t)inverse) != 1) {
            inverse--;
        }
        unsigned mixed = inverse ^ inverse << 1 ^ inverse << 2 ^ inverse << 3 ^ inverse << 4;
        aes->box[value] = (uint8_t)(mixed ^ mixed >> 8 ^ 0x63);
    }
    memcpy(aes->keys, key, 32);
    for (size_t at = 32; at < sizeof aes->keys; at++) {
        size_t word = at - at % 4;
        uint8_t byte = aes->keys[word - 4 + (at + (word % 32 == 0)) % 4];
        byte = word % 16 == 0 ? aes->box[byte] : byte;
        aes->keys[at] = (uint8_t)(aes->keys[at - 32] ^ byte ^ (at % 32 ? 0 : 1 << (at / 32 - 1)));
    }
}

static void reference_aes_encrypt(const reference_aes *aes, uint8_t block[16]) {
    for (size_t round = 0; round < 14; round++) {
        uint8_t shifted[16];
        for (size_t i = 0; i < 16; i++) {
            size_t from = (i + 4 * (i % 4)) % 16;
            shifted[i] = aes->box[block[from] ^ aes->keys[16 * round + from]];
        }
        for (size_t i = 0; i < 16; i++) {
            const uint8_t *column = shifted + i - i % 4;
            uint8_t mixed = reference_aes_times(column[i % 4], 2) ^
                            reference_aes_times(column[(i + 1) % 4], 3) ^ column[(i + 2) % 4] ^
                            column[(i + 3) % 4];
            block[i] = round < 13 ? mixed : shifted[i] ^ aes->keys[224 + i];
        }
    }
}

static void reference_ghash(uint8_t hash[16], const uint8_t key[16], hive_bytes data) {
    for (size_t at = 0; at < data.size; at += 16) {
        for (size_t i = 0; i < 16 && at + i < data.size; i++) {
            hash[i] ^= data.data[at + i];
        }
        uint64_t high = __builtin_bswap64(hivei_load64(key));
        uint64_t low = __builtin_bswap64(hivei_load64(key + 8));
        uint64_t product[2] = {0};
        for (int bit = 0; bit < 128; bit++) {
            uint64_t taken = hash[bit / 8] >> (7 - bit % 8) & 1;
            uint64_t dropped = low & 1;
            product[0] ^= taken * high;
            product[1] ^= taken * low;
            low = low >> 1 | high << 63;
            high = high >> 1 ^ dropped * 0xe100000000000000U;
        }
        hivei_store64(hash, __builtin_bswap64(product[0]));
        hivei_store64(hash + 8, __builtin_bswap64(product[1]));
    }
}

static void reference_gcm_stream(const reference_aes *aes, const uint8_t nonce[12],
                                 uint32_t counter, uint8_t *data, size_t size) {
    uint8_t block[16];
    for (size_t at = 0; at < size; at++) {
        if (at % 16 == 0) {
            memcpy(block, nonce, 12);
            hivei_store32(block + 12, __builtin_bswap32(counter++));
            reference_aes_encrypt(aes, block);
        }
        data[at] ^= block[at % 16];
    }
}

static void reference_gcm_seal(const reference_aes *aes, const uint8_t nonce[12],
                               hive_bytes associated, uint8_t *data, size_t size, uint8_t tag[16]) {
    uint8_t key[16] = {0};
    uint8_t bits[16];
    hivei_store64(bits, __builtin_bswap64(8ULL * associated.size));
    hivei_store64(bits + 8, __builtin_bswap64(8ULL * size));
    reference_aes_encrypt(aes, key);
    reference_gcm_stream(aes, nonce, 2, data, size);
    memset(tag, 0, 16);
    reference_ghash(tag, key, associated);
    reference_ghash(tag, key, hivei_bytes(data, size));
    reference_ghash(tag, key, hivei_bytes(bits, sizeof bits));
    reference_gcm_stream(aes, nonce, 1, tag, 16);
}

// Test case 16 of the GCM specification, whose nonce the library's own layout can't express.
TEST(aes_reference_matches_the_gcm_specification) {
    uint8_t key[32];
    uint8_t nonce[12];
    uint8_t associated[20];
    uint8_t data[60];
    uint8_t tag[16];
    reference_aes aes;
    from_hex(key, sizeof key, "feffe9928665731c6d6a8f9467308308feffe9928665731c6d6a8f9467308308");
    from_hex(nonce, sizeof nonce, "cafebabefacedbaddecaf888");
    from_hex(associated, sizeof associated, "feedfacedeadbeeffeedfacedeadbeefabaddad2");
    from_hex(data, sizeof data,
             "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72"
             "1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b39");
    reference_aes_init(&aes, key);
    reference_gcm_seal(&aes, nonce, hivei_bytes(associated, sizeof associated), data, sizeof data,
                       tag);
    CHECK(equals_hex(data, sizeof data,
                     "522dc1f099567d07f47f37a32a84427d643a8cdcbfe5c0c97598a2bd2555d1aa"
                     "8cb08e48590dbb3da7b08b1056828838c5f61e6393ba7a0abcc9f662"));
    CHECK(equals_hex(tag, sizeof tag, "76fc6ece0f4e1768cddf8853bb2d551b"));
}

// Fills `paths` with the features that force each path of this CPU. Skips the test if it has none.
static size_t aes_paths(unsigned paths[3]) {
    paths[0] = HIVEI_CPU_AES;
    paths[1] = paths[0] | HIVEI_CPU_VAES;
    paths[2] = paths[1] | HIVEI_CPU_AVX512;
    size_t count = 0;
    while (count < 3 && hivei_has_all(hivei_cpu_features(), paths[count])) {
        count++;
    }
    if (!count) {
        SKIP("this CPU has no AES instructions");
    }
    return count;
}

// >>aead: published values, then every path against a reference at every length, and tampering

// What a reference made of a message.
typedef struct {
    hivei_cipher cipher;
    uint8_t key[32];
    uint64_t nonce;
    hive_bytes associated;
    hive_bytes plain;
    uint8_t *sealed;
    uint8_t tag[HIVEI_TAG_SIZE];
} aead_case;

// A copy that ends where its allocation does, so that a sanitizer sees any overrun.
static uint8_t *aead_copy(const uint8_t *data, size_t size, size_t offset) {
    uint8_t *memory = malloc(offset + size);
    CHECK(memory);
    hivei_copy(memory + offset, data, size);
    return memory + offset;
}

static void aead_check_round_trip(const hivei_aead *aead, const aead_case *c, uint64_t *random) {
    size_t size = c->plain.size;
    size_t in_offset = (size_t)(1 + random_next(random) % 64);
    size_t out_offset = (size_t)(1 + random_next(random) % 64);
    uint8_t *in = aead_copy(c->plain.data, size, in_offset);
    uint8_t *out = aead_copy(c->plain.data, size, out_offset);
    uint8_t tag[HIVEI_TAG_SIZE];
    bool right = true;
    for (int in_place = 0; in_place < 2; in_place++) {
        uint8_t *sealed = in_place ? in : out;
        random_fill(random, out, size);
        hivei_aead_seal(aead, c->nonce, c->associated, in, size, sealed, tag);
        right &= memcmp(sealed, c->sealed, size) == 0 && memcmp(tag, c->tag, sizeof tag) == 0;
        random_fill(random, in_place ? out : in, size);
        right &= hivei_aead_open(aead, c->nonce, c->associated, sealed, size, in, tag);
        right &= memcmp(in, c->plain.data, size) == 0;
    }
    free(in - in_offset);
    free(out - out_offset);
    if (!right) {
        FAIL("path %#x is wrong for %zu bytes", aead->cpu_features, size);
    }
}

// Flips one bit of the nonce, the tag, the associated data and the ciphertext in turn.
static void aead_check_tampering(const hivei_aead *aead, const aead_case *c, uint64_t *random) {
    size_t size = c->plain.size;
    size_t sizes[4] = {sizeof c->nonce, sizeof c->tag, c->associated.size, size};
    for (size_t target = 0; target < 4; target++) {
        if (sizes[target] == 0) {
            continue;
        }
        aead_case bad = *c;
        uint8_t *associated = aead_copy(c->associated.data, c->associated.size, 1);
        uint8_t *data = aead_copy(c->sealed, size, 1);
        uint8_t *fields[4] = {(uint8_t *)&bad.nonce, bad.tag, associated, data};
        uint64_t bit = random_next(random) % (8 * sizes[target]);
        fields[target][bit / 8] ^= (uint8_t)(1 << bit % 8);
        bad.associated.data = associated;
        bool opened = hivei_aead_open(aead, bad.nonce, bad.associated, data, size, data, bad.tag);
        bool leaked = false;
        for (size_t at = 0; at + 8 <= size; at++) {
            leaked |= hivei_load64(data + at) == hivei_load64(c->plain.data + at);
        }
        free(associated - 1);
        free(data - 1);
        CHECK(!opened);
        CHECK(!leaked);
    }
}

static void aead_check_paths(const aead_case *c, uint64_t *random) {
    unsigned paths[5];
    size_t path_count = c->cipher == HIVEI_AES256_GCM ? aes_paths(paths) : chacha_paths(paths);
    for (size_t i = 0; i < path_count; i++) {
        hivei_aead aead;
        hivei_aead_init(&aead, c->cipher, c->key, paths[i]);
        aead_check_round_trip(&aead, c, random);
        aead_check_tampering(&aead, c, random);
    }
}

static void aead_seal_by_reference(aead_case *c, const reference_aes *aes) {
    size_t size = c->plain.size;
    if (c->cipher == HIVEI_AES256_GCM) {
        uint8_t nonce[12] = {0};
        hivei_store64(nonce + 4, __builtin_bswap64(c->nonce));
        memcpy(c->sealed, c->plain.data, size);
        reference_gcm_seal(aes, nonce, c->associated, c->sealed, size, c->tag);
    } else {
        hivei_aead portable;
        hivei_aead_init(&portable, c->cipher, c->key, 0);
        hivei_aead_seal(&portable, c->nonce, c->associated, c->plain.data, size, c->sealed, c->tag);
    }
}

// Every length past two of AES's widest batches, then ever sparser ones up to a whole frame.
static void aead_check_lengths(hivei_cipher cipher) {
    static uint8_t plain[256 * HIVEI_KIB];
    static uint8_t sealed[sizeof plain];
    FOR_SEEDS(2, 20) {
        uint64_t random = test_seed;
        aead_case c = {.cipher = cipher, .sealed = sealed};
        reference_aes aes;
        random_fill(&random, c.key, sizeof c.key);
        random_fill(&random, plain, sizeof plain);
        reference_aes_init(&aes, c.key);
        for (size_t size = 0;; size += size < 1100 ? 1 : size < 4200 ? 61 : 2 * size) {
            size_t most_associated = size % 7 == 0 ? 1500 : 40;
            c.nonce = size % 50 == 0 ? UINT64_MAX : random_next(&random);
            c.plain = hivei_bytes(plain, HIVEI_MIN(size, sizeof plain));
            c.associated = hivei_bytes(plain + 3, (size_t)(random_next(&random) % most_associated));
            aead_seal_by_reference(&c, &aes);
            aead_check_paths(&c, &random);
            if (size >= sizeof plain) {
                break;
            }
        }
    }
}

// Appendix A.5. The tag covers the ciphertext, so it checks that too.
TEST(aead_chacha_matches_rfc_8439) {
    const char *text = "Internet-Drafts are draft documents valid for a maximum of six months and "
                       "may be updated, replaced, or obsoleted by other documents at any time. It "
                       "is inappropriate to use Internet-Drafts as reference material or to cite "
                       "them other than as /\xe2\x80\x9cwork in progress./\xe2\x80\x9d";
    uint8_t associated[12];
    uint8_t sealed[265];
    uint64_t random = 1;
    aead_case c = {
        .nonce = 0x0807060504030201, .plain = hivei_bytes_of_text(text), .sealed = sealed};
    from_hex(c.key, 32, "1c9240a5eb55d38af333888604f6b5f0473917c1402b80099dca5cbc207075c0");
    c.associated = hivei_bytes(associated, from_hex(associated, 12, "f33388860000000000004e91"));
    aead_seal_by_reference(&c, NULL);
    CHECK(equals_hex(c.tag, sizeof c.tag, "eead9d67890cbb22392336fea1851f38"));
    aead_check_paths(&c, &random);
}

// Test cases 13 and 14: a zero key and nonce, with nothing and with one zero block.
TEST(aead_aes_matches_the_gcm_specification) {
    uint8_t key[32] = {0};
    unsigned paths[3];
    size_t path_count = aes_paths(paths);
    for (size_t i = 0; i < path_count; i++) {
        uint8_t block[16] = {0};
        uint8_t tag[HIVEI_TAG_SIZE];
        hivei_aead aead;
        hivei_aead_init(&aead, HIVEI_AES256_GCM, key, paths[i]);
        hivei_aead_seal(&aead, 0, hivei_bytes(NULL, 0), NULL, 0, NULL, tag);
        CHECK(equals_hex(tag, sizeof tag, "530f8afbc74536b9a963b4f1c4cb738b"));
        hivei_aead_seal(&aead, 0, hivei_bytes(NULL, 0), block, sizeof block, block, tag);
        CHECK(equals_hex(block, sizeof block, "cea7403d4d606b6e074ec5d3baf39d18"));
        CHECK(equals_hex(tag, sizeof tag, "d0d1c8a799996bf0265b98b5d48ab919"));
    }
}

TEST(aead_chacha_paths_match_the_portable_one) {
    aead_check_lengths(HIVEI_CHACHA20_POLY1305);
}

TEST(aead_aes_paths_match_the_reference) {
    aead_check_lengths(HIVEI_AES256_GCM);
}

TEST(aead_takes_null_for_an_empty_message) {
    uint8_t key[32] = {1};
    int last = hivei_cpu_features() & HIVEI_CPU_AES ? HIVEI_AES256_GCM : HIVEI_CHACHA20_POLY1305;
    for (int cipher = 0; cipher <= last; cipher++) {
        uint8_t tag[HIVEI_TAG_SIZE];
        hivei_aead aead;
        hivei_aead_init(&aead, (hivei_cipher)cipher, key, hivei_cpu_features());
        hivei_aead_seal(&aead, 1, hivei_bytes(NULL, 0), NULL, 0, NULL, tag);
        CHECK(hivei_aead_open(&aead, 1, hivei_bytes(NULL, 0), NULL, 0, NULL, tag));
        CHECK(!hivei_aead_open(&aead, 2, hivei_bytes(NULL, 0), NULL, 0, NULL, tag));
    }
}

// >>simd_kernels: every path against plain arithmetic, at every alignment and length

#define FOR_PATHS(simd)                                                                            \
    for (hive_simd simd = HIVE_SIMD_SCALAR; (simd) <= HIVE_SIMD_NEON; (simd)++)                    \
        if (hivei_simd_available(simd))
#define FOR_DTYPES(dtype) for (hive_dtype dtype = HIVE_F32; (dtype) <= HIVE_F64; (dtype)++)

// The bits of each dtype's infinity. One less is its largest number.
static const uint64_t kernels_infinity[] = {0x7f800000, 0x7c00, 0x7f80, 0x7ff0000000000000};

static uint64_t kernels_sign(hive_dtype dtype) {
    return (uint64_t)128 << (8 * (hive_dtype_size(dtype) - 1) & 63);
}

static uint64_t kernels_get_bits(hive_dtype dtype, const void *data, size_t index) {
    uint64_t bits = 0;
    memcpy(&bits, (const uint8_t *)data + index * hive_dtype_size(dtype), hive_dtype_size(dtype));
    return bits;
}

static void kernels_set_bits(hive_dtype dtype, void *data, size_t index, uint64_t bits) {
    memcpy((uint8_t *)data + index * hive_dtype_size(dtype), &bits, hive_dtype_size(dtype));
}

// The value of a finite element, from the definition of its format.
static double kernels_value(hive_dtype dtype, uint64_t bits) {
    if (dtype == HIVE_F16) {
        unsigned exponent = bits >> 10 & 31;
        uint64_t units = exponent ? (1024 + (bits & 1023)) << (exponent - 1) : bits & 1023;
        double value = (double)units * 0x1p-24;
        bits = hivei_load64(&value) | (bits & 0x8000) << 48;
    } else if (dtype != HIVE_F64) {
        return hivei_f32_of_bits((uint32_t)(dtype == HIVE_BF16 ? bits << 16 : bits));
    }
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static double kernels_get(hive_dtype dtype, const void *data, size_t index) {
    return kernels_value(dtype, kernels_get_bits(dtype, data, index));
}

// The nearest finite element, found by bisection for the narrow dtypes.
static uint64_t kernels_nearest(hive_dtype dtype, double value) {
    uint64_t sign = hivei_load64(&value) >> 63 ? kernels_sign(dtype) : 0;
    uint64_t high = kernels_infinity[dtype] - 1;
    if (dtype == HIVE_F64 || dtype == HIVE_F32) {
        uint64_t bits = dtype == HIVE_F64 ? hivei_load64(&value) : hivei_f32_bits((float)value);
        return sign | HIVEI_MIN(bits & ~kernels_sign(dtype), high);
    }
    double size = kernels_value(HIVE_F64, hivei_load64(&value) & INT64_MAX);
    uint64_t low = 0;
    while (low < high && size > 0) {
        uint64_t middle = (low + high) / 2;
        double border = (kernels_value(dtype, middle) + kernels_value(dtype, middle + 1)) / 2;
        if (size > border || (size == border && middle % 2)) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return sign | low;
}

static void kernels_set(hive_dtype dtype, void *data, size_t index, double value) {
    kernels_set_bits(dtype, data, index, kernels_nearest(dtype, value));
}

// Any finite bits, with the extremes more often than by chance.
static void kernels_fill_extreme(uint64_t *state, hive_dtype dtype, void *data, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint64_t choice = random_next(state);
        uint64_t bits = random_next(state) % kernels_infinity[dtype];
        bits = choice % 8 == 0 ? kernels_infinity[dtype] - 1 : choice % 8 == 1 ? bits % 3 : bits;
        kernels_set_bits(dtype, data, i, bits | (choice & 8 ? kernels_sign(dtype) : 0));
    }
}

static void kernels_fill_moderate(uint64_t *state, hive_dtype dtype, void *data, size_t count) {
    for (size_t i = 0; i < count; i++) {
        kernels_set(dtype, data, i, 8 * random_unit(state) - 4);
    }
}

static void kernels_random_weights(uint64_t *state, double *weights, size_t count) {
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        weights[i] = 0.01 + random_unit(state);
        total += weights[i];
    }
    for (size_t i = 0; i < count; i++) {
        weights[i] /= total;
    }
}

// One element of a reduction. The volatile variables round each step, whatever the flags.
static uint64_t kernels_plain_mean(hive_dtype dtype, const void *const *inputs,
                                   const double *weights, size_t input_count, size_t index) {
    volatile double wide = 0;
    volatile float narrow = 0;
    for (size_t i = 0; i < input_count; i++) {
        volatile double value = kernels_get(dtype, inputs[i], index);
        volatile float weight = (float)weights[i];
        volatile double wide_term = weights[i] * value;
        volatile float narrow_term = weight * (dtype == HIVE_F64 ? 0 : (float)value);
        wide = i ? wide + wide_term : wide_term;
        narrow = i ? narrow + narrow_term : narrow_term;
    }
    return kernels_nearest(dtype, dtype == HIVE_F64 ? wide : narrow);
}

TEST(kernels_name_paths_and_dtypes) {
    CHECK_COMPARE(hivei_simd_best(), !=, HIVE_SIMD_AUTO);
    CHECK(hivei_simd_available(hivei_simd_best()));
    CHECK(hivei_simd_available(HIVE_SIMD_SCALAR));
    CHECK(!hivei_simd_available((hive_simd)6));
    CHECK(!hivei_simd_available(HIVE_SIMD_SSE2) || !hivei_simd_available(HIVE_SIMD_NEON));
#if defined(HIVEI_X86) || (defined(HIVEI_ARM) && defined(__linux__))
    CHECK_COMPARE(hivei_simd_best(), !=, HIVE_SIMD_SCALAR);
#endif
    CHECK_TEXT(hive_simd_name(HIVE_SIMD_AVX512), "avx512");
    CHECK_TEXT(hive_simd_name((hive_simd)-1), "unknown");
    CHECK_TEXT(hive_dtype_name(HIVE_BF16), "bf16");
    CHECK_EQUAL(hive_dtype_size(HIVE_F64), 8);
    CHECK_EQUAL(hive_dtype_size((hive_dtype)16), 0);
}

TEST(kernels_find_one_bad_element_anywhere) {
    uint8_t buffer[8 * 150 + 8];
    uint64_t state = 1;
    FOR_DTYPES(dtype) {
        for (size_t count = 0; count <= 150; count++) {
            uint8_t *data = buffer + count % 8;
            kernels_fill_extreme(&state, dtype, data, count);
            FOR_PATHS(simd) {
                CHECK(hivei_all_finite(simd, dtype, data, count));
                for (size_t i = 0; i < count; i++) {
                    uint64_t bits = kernels_get_bits(dtype, data, i);
                    kernels_set_bits(dtype, data, i, bits | kernels_infinity[dtype]);
                    CHECK(!hivei_all_finite(simd, dtype, data, count));
                    CHECK(hivei_all_finite(simd, dtype, data, i));
                    kernels_set_bits(dtype, data, i, bits);
                }
            }
        }
    }
}

TEST(kernels_convert_every_half_and_round_every_tie) {
    static uint16_t all[1 << 16];
    static uint16_t back[1 << 16];
    static float wide[1 << 16];
    for (size_t i = 0; i < HIVEI_COUNT(all); i++) {
        all[i] = (uint16_t)i;
    }
    for (hive_dtype dtype = HIVE_F16; dtype <= HIVE_BF16; dtype++) {
        size_t largest = (size_t)kernels_infinity[dtype] - 1;
        FOR_PATHS(simd) {
            hivei_to_f32(simd, dtype, wide, all, HIVEI_COUNT(all));
            hivei_from_f32(simd, dtype, back, wide, HIVEI_COUNT(all));
            for (size_t i = 0; i < HIVEI_COUNT(all); i++) {
                bool finite = (i & 0x7fff) <= largest;
                CHECK_EQUAL(hivei_all_finite(simd, HIVE_F32, &wide[i], 1), finite);
                if (finite) {
                    CHECK_EQUAL(back[i], i);
                    CHECK_EQUAL(wide[i], kernels_value(dtype, i));
                }
            }
            for (int nudge = -1; nudge <= 1; nudge++) {
                for (size_t i = 0; i <= largest; i++) {
                    double middle =
                        (kernels_value(HIVE_F16, i) + kernels_value(HIVE_F16, i + 1)) / 2;
                    uint32_t bits = dtype == HIVE_F16 ? hivei_f32_bits((float)middle)
                                                      : (uint32_t)i << 16 | 0x8000;
                    wide[i] = hivei_f32_of_bits(bits + (uint32_t)nudge);
                }
                hivei_from_f32(simd, dtype, back, wide, largest + 1);
                for (size_t i = 0; i <= largest; i++) {
                    CHECK_EQUAL(back[i], HIVEI_MIN(i + (nudge ? nudge > 0 : i % 2), largest));
                }
            }
        }
    }
}

static void kernels_check_reduce(uint64_t *state, hive_dtype dtype, size_t count) {
    enum {
        ROOM = 8 * 1500 + 16
    };
    static uint8_t buffers[8][ROOM];
    static uint8_t expected[ROOM];
    static uint8_t actual[ROOM];
    const void *inputs[8];
    double weights[8];
    size_t input_count = 1 + random_next(state) % 8;
    size_t size = count * hive_dtype_size(dtype);
    kernels_random_weights(state, weights, input_count);
    bool extreme = random_next(state) % 2;
    for (size_t i = 0; i < input_count; i++) {
        uint8_t *data = buffers[i] + random_next(state) % 8;
        (extreme ? kernels_fill_extreme : kernels_fill_moderate)(state, dtype, data, count);
        inputs[i] = data;
    }
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = kernels_plain_mean(dtype, inputs, weights, input_count, i);
        kernels_set_bits(dtype, expected, i, bits);
    }
#if __FLT_EVAL_METHOD__ != 0
    // x87 rounds an f64 twice, and the compiler chooses where.
    if (dtype == HIVE_F64) {
        hivei_reduce(HIVE_SIMD_SCALAR, dtype, expected, inputs, weights, input_count, count);
    }
#endif
    uint8_t *out = actual + count % 8;
    FOR_PATHS(simd) {
        memset(out, 0x55, size + 1);
        CHECK(hivei_reduce(simd, dtype, out, inputs, weights, input_count, count));
        CHECK_BYTES(out, expected, size);
        CHECK_EQUAL(out[size], 0x55);

        size_t shared = random_next(state) % input_count;
        const void *original = inputs[shared];
        inputs[shared] = memcpy(out, original, size);
        CHECK(hivei_reduce(simd, dtype, out, inputs, weights, input_count, count));
        CHECK_BYTES(out, expected, size);
        inputs[shared] = original;
    }
}

TEST(kernels_reduce_as_plain_arithmetic_does) {
    FOR_SEEDS(1, 50) {
        uint64_t state = test_seed;
        FOR_DTYPES(dtype) {
            for (size_t count = 0; count <= 1500; count += count < 140 ? 1 : 113) {
                kernels_check_reduce(&state, dtype, count);
            }
        }
    }
}

TEST(kernels_reduce_refuses_and_leaves_the_culprit_to_be_found) {
    enum {
        COUNT = 333
    };
    uint8_t data[3][8 * COUNT];
    const void *inputs[] = {data[0], data[1], data[2]};
    const double weights[] = {0.5, 0.5, 1e-300};
    uint64_t state = 1;
    FOR_DTYPES(dtype) {
        FOR_PATHS(simd) {
            for (size_t at = 0; at < COUNT; at += 4) {
                for (size_t i = 0; i < 3; i++) {
                    kernels_fill_extreme(&state, dtype, data[i], COUNT);
                }
                kernels_set_bits(dtype, data[at % 3], at, kernels_infinity[dtype] + at / 4 % 2);
                CHECK(!hivei_reduce(simd, dtype, data[0], inputs, weights, 3, COUNT));
                for (size_t i = 0; i < 3; i++) {
                    CHECK_EQUAL(hivei_all_finite(simd, dtype, data[i], COUNT), i != at % 3);
                }
            }
        }
    }
}

TEST(kernels_reduce_never_overflows) {
    enum {
        COUNT = 70
    };
    uint8_t data[8 * COUNT];
    uint8_t out[8 * COUNT];
    const void *inputs[HIVEI_MAX_MEMBERS];
    double weights[HIVEI_MAX_MEMBERS];
    FOR_DTYPES(dtype) {
        uint64_t largest = kernels_infinity[dtype] - 1;
        for (size_t i = 0; i < COUNT; i++) {
            kernels_set_bits(dtype, data, i, largest | (i % 2 ? kernels_sign(dtype) : 0));
        }
        for (size_t members = 1; members <= HIVEI_MAX_MEMBERS; members++) {
            for (size_t i = 0; i < members; i++) {
                inputs[i] = data;
                weights[i] = 1.0 / (double)members;
            }
            FOR_PATHS(simd) {
                CHECK(hivei_reduce(simd, dtype, out, inputs, weights, members, COUNT));
                for (size_t i = 0; i < COUNT; i++) {
                    CHECK_COMPARE(
                        kernels_get_bits(dtype, data, i) - kernels_get_bits(dtype, out, i), <, 256);
                }
            }
        }
    }
}

TEST(kernels_copy_past_the_cache_at_any_alignment_and_length) {
    uint8_t source[400];
    uint64_t random = 1;
    random_fill(&random, source, sizeof source);
    for (size_t offset = 0; offset < 64; offset++) {
        for (size_t size = 0; size < 300; size++) {
            uint8_t copied[sizeof source] = {0};
            uint8_t expected[sizeof source] = {0};
            hivei_copy_past_cache(copied + offset, source + size % 7, size);
            memcpy(expected + offset, source + size % 7, size);
            CHECK_BYTES(copied, expected, sizeof copied);
        }
    }
}

// >>codecs: the wire format, error bounds, hostile values and hostile bytes

#define FOR_CODECS(codec, first)                                                                   \
    for (hive_codec codec = (first); (codec) <= HIVE_CODEC_4BIT; (codec)++)

enum {
    CODECS_COUNT = 1000,
    CODECS_ROOM = 8 * CODECS_COUNT + 16
};

// Turns flush-to-zero on or off, as linking with -ffast-math does, and returns what it was.
static bool codecs_flush_to_zero(bool on) {
#if defined(HIVEI_X86)
    unsigned old = _mm_getcsr();
    _mm_setcsr(on ? old | 0x8040U : old & ~0x8040U);
    return old & 0x8040U;
#elif defined(HIVEI_ARM)
    const uint64_t flag = 1 << 24;
    uint64_t old;
    __asm__ volatile("mrs %0, fpcr" : "=r"(old));
    __asm__ volatile("msr fpcr, %0" : : "r"(on ? old | flag : old & ~flag) : "memory");
    return old & flag;
#else
    return on;
#endif
}

// Decodes on every path, with and without flush-to-zero, and checks that all agree.
static bool codecs_decode_everywhere(hive_codec codec, hive_dtype dtype, void *data,
                                     const void *wire, size_t count) {
    uint8_t other[CODECS_ROOM];
    size_t size = count * hive_dtype_size(dtype);
    bool valid = hivei_codec_decode(HIVE_SIMD_SCALAR, codec, dtype, data, wire, count);
    CHECK(!valid || hivei_all_finite(HIVE_SIMD_SCALAR, dtype, data, count));
    FOR_PATHS(simd) {
        CHECK_EQUAL(hivei_codec_valid(simd, codec, dtype, wire, count), valid);
        for (int flush = 0; flush < 2; flush++) {
            other[1 + size] = 0x55;
            bool before = codecs_flush_to_zero(flush);
            bool decoded = hivei_codec_decode(simd, codec, dtype, other + 1, wire, count);
            codecs_flush_to_zero(before);
            CHECK_EQUAL(decoded, valid);
            CHECK_EQUAL(other[1 + size], 0x55);
            if (valid) {
                CHECK_BYTES(other + 1, data, size);
            }
        }
    }
    return valid;
}

static void codecs_round_trip(hive_codec codec, hive_dtype dtype, void *out, const void *data,
                              size_t count) {
    uint8_t wire[CODECS_ROOM];
    uint8_t other[CODECS_ROOM];
    size_t size = (size_t)hivei_codec_size(codec, dtype, count);
    memset(wire, 0xaa, size);
    CHECK(hivei_codec_encode(HIVE_SIMD_SCALAR, codec, dtype, wire, data, count, NULL, NULL));
    FOR_PATHS(simd) {
        memset(other, 0x55, size + 4);
        CHECK(hivei_codec_encode(simd, codec, dtype, other + 3, data, count, NULL, NULL));
        CHECK_BYTES(other + 3, wire, size);
        CHECK_EQUAL(other[3 + size], 0x55);
    }
    CHECK(codecs_decode_everywhere(codec, dtype, out, other + 3, count));
}

// Half a step, and what rounding to f32 and to the dtype adds.
static void codecs_check_error(hive_codec codec, hive_dtype dtype, const void *data, size_t count) {
    static const double steps[] = {0, 0, 1.0 / 65535, 1.0 / 255, 1.0 / 15};
    static const double places[] = {0, 0x1p-11, 0x1p-8, 0};
    uint8_t out[CODECS_ROOM];
    codecs_round_trip(codec, dtype, out, data, count);
    if (codec == HIVE_CODEC_NONE) {
        CHECK_BYTES(out, data, count * hive_dtype_size(dtype));
    }
    for (size_t at = 0; at < count; at += HIVEI_BLOCK) {
        size_t end = HIVEI_MIN(at + HIVEI_BLOCK, count);
        double least = kernels_get(dtype, data, at);
        double greatest = least;
        for (size_t i = at; i < end; i++) {
            least = HIVEI_MIN(least, kernels_get(dtype, data, i));
            greatest = HIVEI_MAX(greatest, kernels_get(dtype, data, i));
        }
        double half_step = (greatest - least) * steps[codec] / 2;
        double place = 0x1p-21 + places[dtype] + (codec == HIVE_CODEC_BF16 ? 0x1p-8 : 0);
        double bound = half_step + (HIVEI_MAX(-least, greatest) + half_step) * place +
                       (dtype == HIVE_F16 ? 0x1p-25 : 0x1p-125);
        for (size_t i = at; i < end; i++) {
            CHECK_COMPARE(distance(kernels_get(dtype, out, i), kernels_get(dtype, data, i)), <=,
                          bound);
        }
    }
}

TEST(codecs_have_names_and_sizes) {
    static const uint64_t block_sizes[] = {1024, 512, 520, 264, 136};
    static const uint64_t sizes_of_three[] = {12, 6, 16, 12, 12};
    const uint64_t blocks = (uint64_t)1 << 40;
    FOR_CODECS(codec, HIVE_CODEC_NONE) {
        CHECK(hivei_codec_name(codec));
        CHECK_EQUAL(hivei_codec_size(codec, HIVE_F32, 0), 0);
        CHECK_EQUAL(hivei_codec_size(codec, HIVE_F32, blocks * HIVEI_BLOCK + 3),
                    blocks * block_sizes[codec] + sizes_of_three[codec]);
        CHECK(hivei_codec_encode(hivei_simd_best(), codec, HIVE_F32, NULL, NULL, 0, NULL, NULL));
        CHECK(hivei_codec_decode(hivei_simd_best(), codec, HIVE_F32, NULL, NULL, 0));
    }
    CHECK(!hivei_codec_name((hive_codec)5));
    CHECK(!hivei_codec_name((hive_codec)-1));
}

TEST(codecs_write_the_documented_bytes) {
    const float data[] = {-1, 0, 0.5F, 126.5F, 7, 1};
    uint8_t wire[16];
    CHECK(hivei_codec_encode(hivei_simd_best(), HIVE_CODEC_8BIT, HIVE_F32, wire, data, 6, NULL,
                             NULL));
    CHECK(equals_hex(wire, 16, "0000003f-feffffff-00031000-02ff0400"));
}

TEST(codecs_stay_within_half_a_step_at_every_length) {
    uint8_t buffer[CODECS_ROOM];
    FOR_SEEDS(1, 30) {
        uint64_t state = test_seed;
        for (size_t count = 1; count <= CODECS_COUNT; count += count < 260 ? 1 : 37) {
            hive_dtype dtype = (hive_dtype)(random_next(&state) % 4);
            kernels_fill_moderate(&state, dtype, buffer + count % 8, count);
            FOR_CODECS(codec, HIVE_CODEC_NONE) {
                codecs_check_error(codec, dtype, buffer + count % 8, count);
            }
        }
    }
}

// Blocks of any magnitude and any width, from a few last places to the whole range.
TEST(codecs_survive_extreme_blocks) {
    uint8_t narrow[CODECS_ROOM];
    uint8_t wide[CODECS_ROOM];
    FOR_SEEDS(300, 30000) {
        uint64_t state = test_seed;
        hive_dtype dtype = (hive_dtype)(test_seed % 3);
        size_t count = 1 + random_next(&state) % 300;
        kernels_fill_extreme(&state, dtype, narrow, count);
        uint64_t varying = ((uint64_t)1 << random_next(&state) % 24) - 1;
        for (size_t i = 1; i < count && test_seed % 4; i++) {
            uint64_t change = random_next(&state) & varying & (dtype == HIVE_F32 ? ~0U : 0x7f);
            kernels_set_bits(dtype, narrow, i, kernels_get_bits(dtype, narrow, 0) ^ change);
        }
        for (size_t i = 0; i < count; i++) {
            kernels_set(HIVE_F64, wide, i, kernels_get(dtype, narrow, i));
        }
        FOR_CODECS(codec, HIVE_CODEC_NONE) {
            codecs_check_error(codec, dtype, narrow, count);
            codecs_check_error(codec, HIVE_F64, wide, count);
        }
    }
}

TEST(codecs_keep_constants_and_zeros_exact) {
    static const float constants[] = {
        0, 0.1F, -60000, 0x1p-126F, 0x1.fffffep127F, -0x1.fffffep127F};
    float data[300];
    float out[300];
    uint64_t state = 1;
    FOR_CODECS(codec, HIVE_CODEC_16BIT) {
        for (size_t k = 0; k < HIVEI_COUNT(constants); k++) {
            for (size_t i = 0; i < 300; i++) {
                data[i] = constants[k];
            }
            codecs_round_trip(codec, HIVE_F32, out, data, 300);
            CHECK_EQUAL(out[0], constants[k]);
            CHECK_EQUAL(out[299], constants[k]);
        }
        kernels_fill_moderate(&state, HIVE_F32, data, 300);
        data[7] = 0;
        codecs_round_trip(codec, HIVE_F32, out, data, 300);
        CHECK_EQUAL(out[7], 0);
    }
}

TEST(codecs_refuse_values_that_are_not_finite) {
    uint8_t data[CODECS_ROOM];
    uint8_t wire[CODECS_ROOM];
    float residual[300] = {0};
    float next[300];
    FOR_CODECS(codec, HIVE_CODEC_NONE) {
        FOR_PATHS(simd) {
            for (size_t at = 0; at < 300; at += 13) {
                FOR_DTYPES(dtype) {
                    uint64_t bad = kernels_infinity[dtype] + at % 2;
                    memset(data, 0, sizeof data);
                    kernels_set_bits(dtype, data, at, bad | (at % 3 ? kernels_sign(dtype) : 0));
                    CHECK(!hivei_codec_encode(simd, codec, dtype, wire, data, 300, NULL, NULL));
                    CHECK(!hivei_codec_encode(simd, codec, dtype, wire, data, 300, residual, next));
                }
                kernels_set(HIVE_F64, data, at, -1e39);
                CHECK_EQUAL(hivei_codec_encode(simd, codec, HIVE_F64, wire, data, 300, NULL, NULL),
                            codec == HIVE_CODEC_NONE);
            }
        }
    }
}

TEST(codecs_refuse_forbidden_headers) {
    static const struct {
        uint32_t step;
        int32_t offset;
        bool valid;
    } cases[] = {{0x7f800000, 0, false},         {0xffc00000, 0, false},
                 {0x007fffff, 0, false},         {0x3f800000, (1 << 23) + 1, false},
                 {0x3f800000, INT32_MIN, false}, {0x80000000, 0, true},
                 {0x00800000, -(1 << 23), true}, {0x7f7fffff, 1 << 23, true}};
    uint8_t wire[CODECS_ROOM] = {0};
    uint8_t out[CODECS_ROOM];
    FOR_DTYPES(dtype) {
        for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
            uint8_t *header = wire + hivei_codec_size(HIVE_CODEC_8BIT, dtype, HIVEI_BLOCK);
            hivei_store32(header, cases[i].step);
            hivei_store32(header + 4, (uint32_t)cases[i].offset);
            CHECK_EQUAL(codecs_decode_everywhere(HIVE_CODEC_8BIT, dtype, out, wire, 400),
                        cases[i].valid);
        }
    }
}

TEST(codecs_decode_and_reduce_any_bytes) {
    uint8_t wires[2][CODECS_ROOM];
    uint8_t expected[CODECS_ROOM];
    uint8_t out[CODECS_ROOM];
    const void *inputs[] = {wires[0], wires[1]};
    const double weights[] = {0.3, 0.7};
    FOR_SEEDS(600, 60000) {
        uint64_t state = test_seed;
        hive_codec codec = (hive_codec)(test_seed % 5);
        hive_dtype dtype = (hive_dtype)(test_seed % 4);
        size_t count = 1 + random_next(&state) % 300;
        size_t size = (size_t)hivei_codec_size(codec, dtype, count);
        bool valid = true;
        for (size_t i = 0; i < 2; i++) {
            random_fill(&state, wires[i], size);
            for (size_t at = 0; at < count; at += HIVEI_BLOCK) {
                // Few random offsets would be in range.
                uint8_t *offset = wires[i] + hivei_codec_size(codec, dtype, at) + 4;
                hivei_store32(offset, (uint32_t)((int32_t)random_next(&state) >> (7 + count % 24)));
            }
            valid &= codecs_decode_everywhere(codec, dtype, out, wires[i], count);
        }
        CHECK_EQUAL(valid, hivei_codec_reduce(HIVE_SIMD_SCALAR, codec, dtype, expected, inputs,
                                              weights, 2, count, NULL, 0));
        CHECK(!valid || codecs_decode_everywhere(codec, dtype, out, expected, count));
        FOR_PATHS(simd) {
            CHECK_EQUAL(valid, hivei_codec_reduce(simd, codec, dtype, out, inputs, weights, 2,
                                                  count, NULL, 0));
            if (valid) {
                CHECK_BYTES(out, expected, size);
            }
        }
    }
}

// A round among equals, in which the first member reduces everything. `residuals` may be NULL.
static void codecs_average(hive_codec codec, hive_dtype dtype, void *out, const void *const *data,
                           size_t members, float (*residuals)[CODECS_COUNT]) {
    static uint8_t wires[8][CODECS_ROOM];
    hive_simd simd = hivei_simd_best();
    const void *inputs[8];
    double weights[8];
    for (size_t i = 0; i < members; i++) {
        float *residual = residuals ? residuals[i] : NULL;
        CHECK(hivei_codec_encode(simd, codec, dtype, wires[i], data[i], CODECS_COUNT, residual,
                                 residual));
        inputs[i] = wires[i];
        weights[i] = 1.0 / (double)members;
    }
    CHECK(hivei_codec_reduce(simd, codec, dtype, wires[0], inputs, weights, members, CODECS_COUNT,
                             residuals ? residuals[0] : NULL, (float)members));
    CHECK(hivei_codec_decode(simd, codec, dtype, out, wires[0], CODECS_COUNT));
}

static double codecs_squared_error(hive_codec codec, const float *left, const float *right) {
    const void *data[] = {left, right};
    float out[CODECS_COUNT];
    codecs_average(codec, HIVE_F32, out, data, 2, NULL);
    double sum = 0;
    for (size_t i = 0; i < CODECS_COUNT; i++) {
        double error = out[i] - ((double)left[i] + right[i]) / 2;
        sum += error * error;
    }
    return sum / CODECS_COUNT;
}

static float codecs_root(double square) {
    double root = 1;
    for (int i = 0; i < 60; i++) {
        root = (root + square / root) / 2;
    }
    return (float)root;
}

// Close to a standard normal.
static float codecs_normal(uint64_t *state) {
    double sum = -6;
    for (int i = 0; i < 12; i++) {
        sum += random_unit(state);
    }
    return (float)sum;
}

TEST(codecs_keep_a_round_within_its_error_bounds) {
    float data[4][CODECS_COUNT];
    uint64_t state = 1;
    for (size_t i = 0; i < CODECS_COUNT; i++) {
        double ramp = 500.0 * (double)i / (CODECS_COUNT - 1);
        data[0][i] = codecs_root(ramp);
        data[1][i] = codecs_root(300 + ramp);
        data[2][i] = codecs_normal(&state);
        data[3][i] = codecs_normal(&state);
    }
    for (size_t i = 0; i < 4; i += 2) {
        double fine = codecs_squared_error(HIVE_CODEC_16BIT, data[i], data[i + 1]);
        double coarse = codecs_squared_error(HIVE_CODEC_8BIT, data[i], data[i + 1]);
        CHECK_COMPARE(fine, >, 0);
        CHECK_COMPARE(fine, <=, 1e-5);
        CHECK_COMPARE(coarse, >, 1e-5);
        CHECK_COMPARE(coarse, <=, 1e-2);
    }
}

TEST(codecs_average_large_halves) {
    uint16_t halves[CODECS_COUNT];
    uint16_t out[CODECS_COUNT];
    const void *data[8] = {halves, halves, halves, halves, halves, halves, halves, halves};
    for (size_t i = 0; i < CODECS_COUNT; i++) {
        kernels_set(HIVE_F16, halves, i, 60000);
    }
    FOR_CODECS(codec, HIVE_CODEC_NONE) {
        codecs_average(codec, HIVE_F16, out, data, 8, NULL);
        for (size_t i = 0; i < CODECS_COUNT; i++) {
            CHECK_EQUAL(kernels_get(HIVE_F16, out, i), codec == HIVE_CODEC_BF16 ? 59904 : 60000);
        }
    }
}

// What the rounds have delivered and what the residuals still owe add up to the exact total.
TEST(codecs_lose_nothing_with_error_feedback) {
    enum {
        ROUNDS = 20
    };
    uint8_t tensors[2][CODECS_ROOM];
    uint8_t out[CODECS_ROOM];
    const void *data[] = {tensors[0], tensors[1]};
    uint64_t state = 1;
    FOR_DTYPES(dtype) {
        kernels_fill_moderate(&state, dtype, tensors[0], CODECS_COUNT);
        kernels_fill_moderate(&state, dtype, tensors[1], CODECS_COUNT);
        FOR_CODECS(codec, HIVE_CODEC_BF16) {
            float residuals[2][CODECS_COUNT] = {{0}};
            double delivered[CODECS_COUNT] = {0};
            for (int round = 0; round < ROUNDS; round++) {
                codecs_average(codec, dtype, out, data, 2, residuals);
                for (size_t i = 0; i < CODECS_COUNT; i++) {
                    delivered[i] += kernels_get(dtype, out, i);
                }
            }
            for (size_t i = 0; i < CODECS_COUNT; i++) {
                double mean = (kernels_get(dtype, data[0], i) + kernels_get(dtype, data[1], i)) / 2;
                double owed = (residuals[0][i] + residuals[1][i]) / 2;
                CHECK_COMPARE(distance(delivered[i] + owed, ROUNDS * mean), <, 2e-5);
                CHECK_COMPARE(distance(owed, 0), <, 1);
            }
        }
    }
}

// >>tensor_lists: bundles read by name, owned bundles, and the model's hash

TEST(tensors_are_read_by_name_and_all_or_nothing) {
    float weights[6] = {1, 2, 3, 4, 5, 6};
    int64_t step = 7;
    const int64_t wide[] = {2, 3};
    const int64_t tall[] = {3, 2};
    const hive_tensor held[] = {
        {.data = weights, .count = 6, .name = "weights", .shape = wide, .dimensions = 2},
        {.name = "extra"},
        {.data = &step, .count = 1, .dtype = HIVE_I64, .name = "step"}};
    hive_bundle bundle = {.tensors = held, .tensor_count = 3};
    float own_weights[6] = {0};
    int64_t own_step = 0;
    hive_tensor own[2] = {{.data = &own_step, .count = 1, .dtype = HIVE_I64, .name = "step"}};
    const struct {
        hive_tensor tensor;
        const char *cause;
    } misfits[] = {
        {{.count = 6, .name = "weight"}, "tensor 1 (\"weight\") is missing"},
        {{.count = 5, .name = "weights"}, "should be 5 f32, but is 6 f32 [2,3]"},
        {{.count = 6, .name = "weights", .dtype = HIVE_I32}, "should be 6 i32"},
        {{.count = 6, .name = "weights", .shape = tall, .dimensions = 2}, "should be 6 f32 [3,2]"},
        {{.count = 6}, "tensor 1 should be 6 f32, but is 0 f32"},
    };
    hive_error error;
    for (size_t i = 0; i < HIVEI_COUNT(misfits); i++) {
        own[1] = misfits[i].tensor;
        own[1].data = own_weights;
        CHECK_EQUAL(hive_bundle_read(&bundle, own, 2, &error), HIVE_E_LAYOUT);
        CHECK_CONTAINS(error.message, misfits[i].cause);
        CHECK_EQUAL(own_step, 0);
    }
    own[1].name = "weights";
    CHECK_EQUAL(hive_bundle_read(NULL, own, 2, &error), HIVE_E_LAYOUT);
    CHECK_EQUAL(hive_bundle_read(&bundle, own, 2, &error), HIVE_OK);
    CHECK_EQUAL(own_step, 7);
    CHECK_EQUAL(own_weights[0], 1);
    CHECK_EQUAL(own_weights[5], 6);
    CHECK_EQUAL(hive_bundle_find(&bundle, "step"), &held[2]);
    CHECK(!hive_bundle_find(&bundle, "steps"));
    CHECK(!hive_bundle_find(NULL, "step"));
}

TEST(tensors_in_an_owned_bundle_are_aligned_copies) {
    char letters[] = "abc";
    double value = 0.5;
    const int64_t shape[] = {1, 3};
    const hive_tensor held[] = {
        {.data = letters, .count = 3, .dtype = HIVE_U8, .shape = shape, .dimensions = 2},
        {.data = &value, .count = 1, .dtype = HIVE_F64, .name = "value"}};
    hive_bundle bundle = {hivei_bytes("\x05", 1), held, 2};
    hivei_owned_bundle owned = {0};
    CHECK(hivei_owned_copy(&sim_allocator, &owned, &bundle));
    letters[0] = 'x';
    CHECK(equals_hex(owned.data, (size_t)owned.data_size, "6162630000000000000000000000e03f"));
    CHECK(hivei_bytes_equal(owned.bundle.metadata, bundle.metadata));
    CHECK_TEXT(owned.tensors[0].name, "");
    CHECK_TEXT(owned.tensors[1].name, "value");
    CHECK_COMPARE(owned.tensors[0].shape, !=, shape);
    CHECK_EQUAL(owned.tensors[0].shape[1], 3);
    hivei_owned_free(&sim_allocator, &owned);
}

TEST(tensors_hash_as_their_bytes_end_to_end) {
    char letters[] = "abc";
    const hive_tensor model[] = {{.data = letters, .count = 1, .dtype = HIVE_F16},
                                 {0},
                                 {.data = letters + 2, .count = 1, .dtype = HIVE_BOOL}};
    uint8_t digest[32];
    hive_model_hash(digest, model, 3);
    CHECK(
        equals_hex(digest, 32, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"));
}

TEST(tensors_of_integers_take_no_codec) {
    int32_t value = 0;
    hive_tensor tensor = {.data = &value, .count = 1, .dtype = HIVE_I32, .codec = HIVE_CODEC_8BIT};
    hive_error error;
    CHECK_EQUAL(hivei_tensors_check(&tensor, 1, &error), HIVE_E_INVALID);
    CHECK_CONTAINS(error.message, "has a codec");
}

// >>load_balance: known shares, optimal cost, and bad arguments

typedef struct {
    uint64_t size;
    uint64_t min_size;
    size_t count;
    double bandwidths[5];
    uint64_t shares[5];
} balance_case;

// The time that the slowest member takes.
static double balance_cost(uint64_t size, const double *bandwidths, const uint64_t *shares,
                           size_t count) {
    double worst = 0;
    for (size_t i = 0; i < count; i++) {
        double moved = (double)size + ((double)count - 2) * (double)shares[i];
        worst = bandwidths[i] > 0 ? HIVEI_MAX(worst, moved / bandwidths[i]) : worst;
    }
    return worst;
}

TEST(load_balance_gives_the_known_shares) {
    const double unknown = HIVE_BANDWIDTH_UNKNOWN;
    const balance_case cases[] = {
        {60, 10, 3, {.55, .44, .40}, {41, 19, 0}},
        {60, 10, 3, {.32, .55, .44}, {0, 40, 20}},
        {2, 10, 3, {.55, .20, .44}, {1, 0, 1}},
        {1, 10, 3, {.55, .20, .44}, {1, 0, 0}},
        {0, 0, 3, {.55, .20, .44}, {0, 0, 0}},
        {100, 0, 5, {0, 0, 0, unknown, unknown}, {0, 0, 0, 50, 50}},
        {100, 0, 4, {unknown, unknown, unknown, unknown}, {25, 25, 25, 25}},
        {102, 0, 4, {7, 7, 7, 7}, {26, 26, 25, 25}},
        {1024, 0, 3, {.3, .5, .9}, {0, 256, 768}},
        {90, 0, 3, {1, unknown, 3}, {0, 30, 60}},
        {90, 0, 3, {1e-300, 2e-300, 3e-300}, {0, 30, 60}},
        {90, 0, 3, {1e-300, 1e300, 2e300}, {0, 30, 60}},
        {101, 0, 2, {1, 100}, {51, 50}},
        {100, 0, 2, {0, 5}, {0, 100}},
        {100, 0, 3, {0, 5, 0}, {0, 100, 0}},
        {100, 1000, 1, {unknown}, {100}},
    };
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        const balance_case *known = &cases[i];
        uint64_t shares[5] = {0};
        CHECK_EQUAL(hive_balance(known->size, known->bandwidths, known->count, known->min_size,
                                 shares, NULL),
                    HIVE_OK);
        for (size_t k = 0; k < known->count; k++) {
            CHECK_EQUAL(shares[k], known->shares[k]);
        }
    }
}

TEST(load_balance_costs_no_more_than_known_good_shares) {
    static const balance_case cases[] = {
        {60, 0, 3, {.44, .33, .22}, {42, 18, 0}},
        {60, 0, 3, {.55, .44, .40}, {35, 16, 9}},
        {1 << 20, 0, 4, {.3, .5, .9, .6}, {0, 169327, 602629, 276620}},
    };
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        const balance_case *known = &cases[i];
        uint64_t shares[5] = {0};
        CHECK_EQUAL(hive_balance(known->size, known->bandwidths, known->count, 0, shares, NULL),
                    HIVE_OK);
        CHECK_COMPARE(balance_cost(known->size, known->bandwidths, shares, known->count), <=,
                      balance_cost(known->size, known->bandwidths, known->shares, known->count) *
                          (1 + 1e-12));
    }
}

// The least possible cost, by bisection: is a time enough for everyone to send, and for the rest
// of it to cover the reducing?
static double balance_best_cost(uint64_t size, const double *bandwidths, size_t count) {
    double low = 0;
    double high = 2.0 * HIVEI_MAX_MEMBERS;
    for (int step = 0; step < 100; step++) {
        double time = (low + high) / 2;
        double spare = 0;
        bool late = false;
        for (size_t i = 0; i < count; i++) {
            late |= bandwidths[i] > 0 && time * bandwidths[i] < 1;
            spare += HIVEI_MAX(time * bandwidths[i] - 1, 0);
        }
        *(late || spare < (double)count - 2 ? &low : &high) = time;
    }
    return high * (double)size;
}

TEST(load_balance_adds_up_and_is_optimal_for_random_groups) {
    FOR_SEEDS(1000, 100000) {
        uint64_t state = test_seed;
        size_t count = 1 + random_next(&state) % (test_seed % 2 ? HIVEI_MAX_MEMBERS : 8);
        uint64_t size = random_next(&state) >> (16 + random_next(&state) % 48);
        size = test_seed % 7 ? size : HIVEI_BALANCE_MAX_SIZE;
        uint64_t min_size = test_seed % 3 ? 0 : random_next(&state) % (2 * size / count + 1);
        uint64_t fastest = (HIVEI_BANDWIDTH_UNKNOWN - 1) >> random_next(&state) % 4 * 10;
        uint64_t spread = 1 + (fastest - 1) / (1 + random_next(&state) % 4);
        uint32_t bandwidths[HIVEI_MAX_MEMBERS];
        double real[HIVEI_MAX_MEMBERS];
        for (size_t i = 0; i < count; i++) {
            bool client = i > 0 && random_next(&state) % 5 == 0;
            bandwidths[i] = client ? 0 : (uint32_t)(fastest - random_next(&state) % spread);
            real[i] = bandwidths[i];
        }
        uint64_t shares[HIVEI_MAX_MEMBERS];
        CHECK(hivei_balance(size, bandwidths, count, min_size, shares));
        uint64_t total = 0;
        uint64_t largest = 0;
        for (size_t i = 0; i < count; i++) {
            CHECK_COMPARE(shares[i], <=, size);
            CHECK(bandwidths[i] || !shares[i]);
            total += shares[i];
            largest = HIVEI_MAX(largest, shares[i]);
        }
        CHECK_EQUAL(total, size);
        for (size_t i = 0; i < count && largest > min_size + count; i++) {
            if (shares[i] != 0) {
                CHECK_COMPARE(shares[i], >=, min_size);
            }
        }
        if (min_size == 0 && count > 2 && size > 0) {
            double rounding = 1 + 1e-9 + (double)(count * count) / (double)size;
            CHECK_COMPARE(balance_cost(size, real, shares, count), <=,
                          balance_best_cost(size, real, count) * rounding);
        }
    }
}

TEST(load_balance_names_what_is_wrong) {
    double bandwidths[HIVEI_MAX_MEMBERS + 1] = {0};
    uint64_t shares[HIVEI_MAX_MEMBERS + 1];
    hive_error error;
    CHECK_EQUAL(hive_balance(9, bandwidths, 3, 0, shares, &error), HIVE_E_INVALID);
    CHECK_CONTAINS(error.message, "every bandwidth is 0");
    bandwidths[0] = 1;
    CHECK_EQUAL(hive_balance(9, bandwidths, 0, 0, shares, NULL), HIVE_E_INVALID);
    CHECK_EQUAL(hive_balance(9, NULL, 3, 0, shares, NULL), HIVE_E_INVALID);
    CHECK_EQUAL(hive_balance(9, bandwidths, 3, 0, NULL, NULL), HIVE_E_INVALID);
    CHECK_EQUAL(hive_balance(9, bandwidths, 257, 0, shares, &error), HIVE_E_LIMIT);
    CHECK_CONTAINS(error.message, "257 members");
    CHECK_EQUAL(hive_balance(HIVEI_BALANCE_MAX_SIZE + 1, bandwidths, 3, 0, shares, NULL),
                HIVE_E_LIMIT);
    const uint64_t nan_infinity_and_minus_two[] = {0x7ff8000000000000, 0x7ff0000000000000,
                                                   0xc000000000000000};
    for (size_t i = 0; i < 3; i++) {
        hivei_store64(&bandwidths[2], nan_infinity_and_minus_two[i]);
        CHECK_EQUAL(hive_balance(9, bandwidths, 3, 0, shares, &error), HIVE_E_INVALID);
        CHECK_CONTAINS(error.message, "bandwidth 2 is");
    }
}

// >>trimmed_mean: the sorting network, and trimmed means against a plain sort

static int trim_value_order(const void *left, const void *right) {
    double first = *(const double *)left;
    double second = *(const double *)right;
    return first < second ? -1 : first > second;
}

// Sorts the values.
static double trim_plain_mean(double *values, size_t count, size_t dropped) {
    qsort(values, count, sizeof *values, trim_value_order);
    double mean = 0;
    for (size_t i = dropped; i < count - dropped; i++) {
        mean += values[i] / (double)(count - 2 * dropped);
    }
    return mean;
}

// A few roundings of a number below 4.
static double trim_tolerance(hive_dtype dtype) {
    static const double tolerances[] = {2e-6, 2e-3, 2e-2, 1e-14};
    return tolerances[dtype];
}

TEST(trimmed_mean_sorts_any_number_of_rows) {
    static hivei_row rows[HIVEI_MAX_MEMBERS];
    static double columns[19][HIVEI_MAX_MEMBERS];
    uint64_t random = 1;
    for (size_t count = 1; count <= HIVEI_MAX_MEMBERS; count += count < 36 || test_soak ? 1 : 55) {
        hive_dtype dtype = count % 3 ? HIVE_F32 : HIVE_F64;
        FOR_PATHS(simd) {
            for (size_t row = 0; row < count; row++) {
                kernels_fill_extreme(&random, dtype, &rows[row], HIVEI_COUNT(columns));
                for (size_t i = 0; i < HIVEI_COUNT(columns); i++) {
                    columns[i][row] = kernels_get(dtype, &rows[row], i);
                }
            }
            hivei_rows_sort(simd, dtype, rows, count, HIVEI_COUNT(columns));
            for (size_t i = 0; i < HIVEI_COUNT(columns); i++) {
                qsort(columns[i], count, sizeof(double), trim_value_order);
                for (size_t row = 0; row < count; row++) {
                    CHECK_EQUAL(kernels_get(dtype, &rows[row], i), columns[i][row]);
                }
            }
        }
    }
}

enum {
    TRIM_INPUTS = 6,
    TRIM_LENGTH = 300
};

static void trim_check(hive_codec codec, hive_dtype dtype, size_t dropped) {
    static hivei_row rows[TRIM_INPUTS];
    static double data[TRIM_INPUTS][TRIM_LENGTH];
    static double wires[TRIM_INPUTS][TRIM_LENGTH];
    const void *inputs[TRIM_INPUTS];
    uint64_t random = 5;
    for (size_t i = 0; i < TRIM_INPUTS; i++) {
        kernels_fill_moderate(&random, dtype, data[i], TRIM_LENGTH);
        CHECK(hivei_codec_encode(HIVE_SIMD_SCALAR, codec, dtype, wires[i], data[i], TRIM_LENGTH,
                                 NULL, NULL));
        CHECK(hivei_codec_decode(HIVE_SIMD_SCALAR, codec, dtype, data[i], wires[i], TRIM_LENGTH));
        inputs[i] = wires[i];
    }
    double first[TRIM_LENGTH];
    double other[TRIM_LENGTH];
    FOR_PATHS(simd) {
        hivei_trimmer trimmer = {simd, rows, TRIM_INPUTS, dropped};
        void *out = simd == HIVE_SIMD_SCALAR ? first : other;
        CHECK(hivei_trimmer_reduce(&trimmer, codec, dtype, out, inputs, TRIM_LENGTH));
        CHECK_BYTES(out, first, (size_t)hivei_codec_size(codec, dtype, TRIM_LENGTH));
    }
    static const double half_steps[] = {0, 1.0 / 64, 4.1 / 65535, 4.1 / 255, 4.3 / 15};
    CHECK(hivei_codec_decode(HIVE_SIMD_SCALAR, codec, dtype, other, first, TRIM_LENGTH));
    for (size_t element = 0; element < TRIM_LENGTH; element++) {
        double column[TRIM_INPUTS];
        for (size_t i = 0; i < TRIM_INPUTS; i++) {
            column[i] = kernels_get(dtype, data[i], element);
        }
        CHECK_COMPARE(distance(kernels_get(dtype, other, element),
                               trim_plain_mean(column, TRIM_INPUTS, dropped)),
                      <=, trim_tolerance(dtype) + half_steps[codec]);
    }
}

TEST(trimmed_mean_matches_a_plain_sort_with_the_same_bits_on_every_path) {
    for (hive_codec codec = HIVE_CODEC_NONE; codec <= HIVE_CODEC_4BIT; codec++) {
        FOR_DTYPES(dtype) {
            trim_check(codec, dtype, 1);
            trim_check(codec, dtype, 2);
        }
    }
}

TEST(trimmed_mean_refuses_an_infinity_that_it_would_drop) {
    hivei_row rows[3];
    FOR_DTYPES(dtype) {
        double data[3][5] = {{0}};
        double out[5];
        kernels_set_bits(dtype, data[1], 4, kernels_infinity[dtype]);
        const void *inputs[] = {data[0], data[1], data[2]};
        hivei_trimmer trimmer = {hivei_simd_best(), rows, 3, 1};
        CHECK(hivei_trimmer_reduce(&trimmer, HIVE_CODEC_NONE, dtype, out, inputs, 4));
        CHECK(!hivei_trimmer_reduce(&trimmer, HIVE_CODEC_NONE, dtype, out, inputs, 5));
    }
}

// >>aggregate: each rule against values that were worked out another way

// Newton's method from above, since the tests link no libm.
static double plain_root(double value) {
    double root = value + 1;
    double last = 2 * root;
    while (root < last && root > 1e-30) {
        last = root;
        root = (root + value / root) / 2;
    }
    return root;
}

// For a number from -1 to 1: (1 + x / n)^n, corrected to the fourth order, with n = 1024.
static double plain_exp(double value) {
    double small = value / 1024;
    double power = 1 + small * (1 + small / 2 * (1 + small / 3 * (1 + small / 4)));
    for (int i = 0; i < 10; i++) {
        power *= power;
    }
    return power;
}

TEST(aggregate_arithmetic_is_right_to_the_last_digits) {
    CHECK_COMPARE(distance(hivei_exp(1), 2.718281828459045), <, 1e-15);
    CHECK_COMPARE(distance(hivei_exp(-1), 0.36787944117144233), <, 2e-16);
    CHECK_COMPARE(distance(hivei_exp(0.3), 1.3498588075760032), <, 5e-16);
    CHECK_COMPARE(distance(hivei_sqrt(2), 1.4142135623730951), <, 5e-16);
    uint64_t random = 1;
    for (int i = 0; i < 10000; i++) {
        uint64_t exponent = 523 + random_next(&random) % 1000;
        double root = kernels_value(HIVE_F64, exponent << 52 | random_next(&random) >> 12);
        CHECK_COMPARE(distance(hivei_sqrt(root * root) / root, 1), <, 5e-16);
    }
}

enum {
    POOL_MAX_MODELS = 9,
    POOL_MAX_LENGTH = 1000
};

// Models of three tensors, of which the second is empty. The one after the last is the result.
typedef struct {
    hive_dtype dtype;
    size_t count;
    size_t edge; // where the last tensor begins
    size_t length;
    double data[POOL_MAX_MODELS + 1][POOL_MAX_LENGTH];
    hive_tensor tensors[POOL_MAX_MODELS + 1][3];
    hive_tensors models[POOL_MAX_MODELS + 1];
} model_pool;

static model_pool *pool_init(hive_dtype dtype, size_t count, size_t edge, size_t length) {
    static model_pool pool;
    pool = (model_pool){.dtype = dtype, .count = count, .edge = edge, .length = length};
    for (size_t i = 0; i <= count; i++) {
        uint8_t *data = (uint8_t *)pool.data[i];
        hive_tensor *tensors = pool.tensors[i];
        tensors[0] = (hive_tensor){data, edge, dtype, .name = "weights"};
        tensors[1] = (hive_tensor){.dtype = dtype};
        tensors[2] = (hive_tensor){data + edge * hive_dtype_size(dtype), length - edge, dtype,
                                   .name = "bias"};
        pool.models[i] = (hive_tensors){tensors, 3};
    }
    return &pool;
}

static double pool_get(const model_pool *pool, size_t model, size_t element) {
    return kernels_get(pool->dtype, pool->data[model], element);
}

static hive_error pool_aggregate(model_pool *pool, hive_aggregator aggregator,
                                 const double *weights) {
    hive_error error = {0};
    error.status = hive_aggregate(&aggregator, pool->models, weights, pool->count,
                                  pool->models[pool->count], &error);
    return error;
}

// The expected values are from Python's math module.
TEST(aggregate_gives_the_worked_examples) {
    static const double models[5][5] = {
        {40, -9, 8, 2, -7}, {0, 5, -1, -1, 1}, {-3, 1, 2, 3, 3}, {1, 2, 3, 1, 0}, {2, 0, 4, 0, 2}};
    static const double weights[] = {10, 4, 3, 1, 2};
    static const struct {
        hive_aggregator aggregator;
        double result[5];
    } cases[] = {
        {{HIVE_RULE_MEAN, 0}, {19.8, -3.25, 4.65, 1.3, -2.65}},
        {{HIVE_RULE_MEDIAN, 0}, {1, 1, 3, 1, 1}},
        {{HIVE_RULE_TRIMMED_MEAN, 0}, {1, 1, 3, 1, 1}},
        {{HIVE_RULE_TRIMMED_MEAN, 99}, {1, 1, 3, 1, 1}},
        {{HIVE_RULE_KRUM, 1}, {1, 2, 3, 1, 0}},
        {{HIVE_RULE_TWO_STAGE, 0},
         {11.697101263086015, -1.3944092319601664, 4.122081506934805, 1.2058166293189987,
          -1.122929171164257}},
    };
    model_pool *pool = pool_init(HIVE_F64, 5, 3, 5);
    for (size_t i = 0; i < 5; i++) {
        memcpy(pool->data[i], models[i], sizeof models[i]);
    }
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        CHECK_EQUAL(pool_aggregate(pool, cases[i].aggregator, weights).status, HIVE_OK);
        for (size_t element = 0; element < 5; element++) {
            CHECK_COMPARE(distance(pool->data[5][element], cases[i].result[element]), <, 1e-14);
        }
    }
}

static size_t pool_plain_krum(const model_pool *pool, size_t faulty) {
    size_t best = 0;
    double scores[POOL_MAX_MODELS] = {0};
    for (size_t i = 0; i < pool->count; i++) {
        double squares[POOL_MAX_MODELS] = {0};
        for (size_t other = 0; other < pool->count; other++) {
            for (size_t element = 0; element < pool->length; element++) {
                double gap = pool_get(pool, i, element) - pool_get(pool, other, element);
                squares[other] += gap * gap;
            }
        }
        qsort(squares, pool->count, sizeof *squares, trim_value_order);
        for (size_t near = 1; near + faulty + 2 <= pool->count; near++) {
            scores[i] += squares[near];
        }
        best = scores[i] < scores[best] ? i : best;
    }
    return best;
}

static double pool_plain_cosine(const model_pool *pool, size_t model, size_t first, size_t end) {
    double sums[3] = {0};
    for (size_t element = first; element < end; element++) {
        double global = 0;
        for (size_t i = 0; i < pool->count; i++) {
            global += pool_get(pool, i, element) / (double)pool->count;
        }
        double value = pool_get(pool, model, element);
        sums[0] += value * global;
        sums[1] += value * value;
        sums[2] += global * global;
    }
    return sums[1] == 0 ? 0 : sums[0] / plain_root(sums[1]) / plain_root(sums[2]);
}

// `faulty` is the number that holds, and `weights` are for the mean.
static void pool_plain_aggregate(const model_pool *pool, hive_rule rule, size_t faulty,
                                 const double *weights, double *out) {
    double shares[POOL_MAX_MODELS];
    double total = 0;
    size_t chosen = rule == HIVE_RULE_KRUM ? pool_plain_krum(pool, faulty) : 0;
    for (size_t i = 0; i < pool->count; i++) {
        shares[i] = rule == HIVE_RULE_MEAN ? weights[i] : i == chosen;
        if (rule == HIVE_RULE_TWO_STAGE) {
            shares[i] = plain_exp(pool_plain_cosine(pool, i, 0, pool->edge) / 2 +
                                  pool_plain_cosine(pool, i, pool->edge, pool->length) / 2);
        }
        total += shares[i];
    }
    for (size_t element = 0; element < pool->length; element++) {
        double column[POOL_MAX_MODELS];
        out[element] = 0;
        for (size_t i = 0; i < pool->count; i++) {
            column[i] = pool_get(pool, i, element);
            out[element] += shares[i] / total * column[i];
        }
        if (rule == HIVE_RULE_MEDIAN || rule == HIVE_RULE_TRIMMED_MEAN) {
            out[element] = trim_plain_mean(column, pool->count, faulty);
        }
    }
}

static void pool_check(model_pool *pool, hive_aggregator aggregator, size_t faulty,
                       double tolerance) {
    static const double weights[] = {3, 1, 4, 1.5, 9, 2, 6, 0.5, 5};
    double expected[POOL_MAX_LENGTH];
    pool_plain_aggregate(pool, aggregator.rule, faulty, weights, expected);
    CHECK_EQUAL(pool_aggregate(pool, aggregator, weights).status, HIVE_OK);
    for (size_t element = 0; element < pool->length; element++) {
        if (distance(pool_get(pool, pool->count, element), expected[element]) > tolerance) {
            FAIL("%s of %zu %s gives %g, not %g", hivei_rule_name(aggregator.rule), pool->count,
                 hive_dtype_name(pool->dtype), pool_get(pool, pool->count, element),
                 expected[element]);
        }
    }
}

TEST(aggregate_matches_plain_arithmetic_for_every_rule_count_and_dtype) {
    // By the count of models: what the median drops, and the defaults of the two others.
    static const size_t tolerated[][3] = {{0, 0, 0}, {0, 0, 0}, {0, 0, 0}, {1, 1, 0}, {1, 1, 0},
                                          {2, 1, 1}, {2, 1, 1}, {3, 2, 2}, {3, 2, 2}, {4, 2, 3}};
    uint64_t random = 3;
    FOR_DTYPES(dtype) {
        double tolerance = HIVEI_MAX(trim_tolerance(dtype), 1e-12);
        for (size_t count = 1; count <= POOL_MAX_MODELS; count++) {
            model_pool *pool = pool_init(dtype, count, 531, 550);
            for (size_t i = 0; i < count; i++) {
                kernels_fill_moderate(&random, dtype, pool->data[i], i == 1 ? pool->edge : 550);
            }
            pool_check(pool, (hive_aggregator){HIVE_RULE_MEAN, 0}, 0, tolerance);
            pool_check(pool, (hive_aggregator){HIVE_RULE_TWO_STAGE, 0}, 0, tolerance);
            for (hive_rule rule = HIVE_RULE_MEDIAN; rule <= HIVE_RULE_KRUM; rule++) {
                pool_check(pool, (hive_aggregator){rule, 0}, tolerated[count][rule - 1], tolerance);
            }
            pool_check(pool, (hive_aggregator){HIVE_RULE_TRIMMED_MEAN, 1}, count > 2, tolerance);
            pool_check(pool, (hive_aggregator){HIVE_RULE_KRUM, 1}, count > 4, 0);
        }
    }
}

TEST(aggregate_is_not_won_by_the_largest_finite_values) {
    uint64_t random = 4;
    FOR_DTYPES(dtype) {
        model_pool *pool = pool_init(dtype, 7, 300, 400);
        for (size_t i = 0; i < 7; i++) {
            kernels_fill_moderate(&random, dtype, pool->data[i], 400);
        }
        for (size_t element = 0; element < 400; element++) {
            uint64_t largest = kernels_infinity[dtype] - 1;
            kernels_set_bits(dtype, pool->data[0], element, largest);
            kernels_set_bits(dtype, pool->data[1], element,
                             largest | (element % 4 ? 0 : kernels_sign(dtype)));
        }
        for (hive_rule rule = HIVE_RULE_MEAN; rule <= HIVE_RULE_TWO_STAGE; rule++) {
            CHECK_EQUAL(pool_aggregate(pool, (hive_aggregator){rule, 2}, NULL).status, HIVE_OK);
            CHECK(hivei_all_finite(HIVE_SIMD_SCALAR, dtype, pool->data[7], 400));
            for (size_t i = 0; i < 400 && rule != HIVE_RULE_MEAN && rule <= HIVE_RULE_KRUM; i++) {
                CHECK_COMPARE(distance(pool_get(pool, 7, i), 0), <=, 4);
            }
        }
        if (dtype == HIVE_F32) {
            pool_check(pool, (hive_aggregator){HIVE_RULE_TWO_STAGE, 0}, 0, 3e38 * 1e-6);
        }
    }
}

TEST(aggregate_works_in_place_and_leaves_out_weight_zero) {
    const double weights[] = {1, 0, 1, 1, 1};
    for (hive_rule rule = HIVE_RULE_MEAN; rule <= HIVE_RULE_TWO_STAGE; rule++) {
        uint64_t random = 6;
        hive_aggregator aggregator = {rule, 0};
        model_pool *pool = pool_init(HIVE_F32, 5, 700, 1000);
        for (size_t i = 0; i < 5; i++) {
            kernels_fill_moderate(&random, HIVE_F32, pool->data[i], 1000);
        }
        kernels_set_bits(HIVE_F32, pool->data[1], 0, kernels_infinity[HIVE_F32]);
        CHECK_EQUAL(pool_aggregate(pool, aggregator, weights).status, HIVE_OK);
        pool->models[1] = pool->models[0];
        CHECK_EQUAL(hive_aggregate(&aggregator, pool->models + 1, NULL, 4, pool->models[2], NULL),
                    HIVE_OK);
        CHECK(hivei_secrets_equal(pool->data[2], pool->data[5], 1000 * sizeof(float)));
    }
}

static void pool_check_refusal(model_pool *pool, hive_aggregator aggregator, const double *weights,
                               hive_status status, const char *part) {
    hive_error error = pool_aggregate(pool, aggregator, weights);
    CHECK_EQUAL(error.status, status);
    CHECK_CONTAINS(error.message, part);
    CHECK_EQUAL(pool_get(pool, 3, 0), 0);
}

TEST(aggregate_refuses_by_name_and_writes_nothing) {
    const hive_aggregator median = {HIVE_RULE_MEDIAN, 0};
    uint64_t random = 7;
    model_pool *pool = pool_init(HIVE_F32, 3, 4, 6);
    for (size_t i = 0; i < 3; i++) {
        kernels_fill_moderate(&random, HIVE_F32, pool->data[i], 6);
    }
    pool_check_refusal(pool, (hive_aggregator){(hive_rule)5, 0}, NULL, HIVE_E_INVALID, "rule");
    pool_check_refusal(pool, (hive_aggregator){HIVE_RULE_KRUM, -1}, NULL, HIVE_E_INVALID, "faulty");
    pool_check_refusal(pool, median, (double[]){1, -1, 1}, HIVE_E_INVALID, "model 1: the weight");
    pool_check_refusal(pool, median, (double[]){0, 0, 0}, HIVE_E_INVALID, "no model");
    kernels_set_bits(HIVE_F32, pool->data[2], 5, kernels_infinity[HIVE_F32] + 1);
    pool_check_refusal(pool, median, NULL, HIVE_E_NOT_FINITE, "model 2: tensor 2 (\"bias\") holds");
    pool->tensors[1][2].count = 1;
    pool_check_refusal(pool, median, NULL, HIVE_E_LAYOUT,
                       "model 1: tensor 2 (\"bias\") should be 2 f32, but is 1 f32");
    pool->models[0].count = 2;
    pool_check_refusal(pool, median, NULL, HIVE_E_LAYOUT,
                       "model 0: tensor 2 (\"bias\") is missing");
    pool->tensors[3][0].dtype = HIVE_I32;
    pool_check_refusal(pool, median, NULL, HIVE_E_INVALID, "(\"weights\") is i32");
    CHECK_EQUAL(hive_aggregate(NULL, pool->models, NULL, 257, pool->models[0], NULL), HIVE_E_LIMIT);
    CHECK_EQUAL(hive_aggregate(NULL, NULL, NULL, 1, pool->models[0], NULL), HIVE_E_INVALID);
}

// >>safetensors: headers that are right, wrong and foreign

#include "fuzz/safetensors.h"

// Headers here have ' for ".
#define SAFETENSORS_ENTRY(name, dtype, shape, range)                                               \
    "'" name "':{'dtype':'" dtype "','shape':[" shape "],'data_offsets':[" range "]}"
#define SAFETENSORS_BYTES(name, shape, range) SAFETENSORS_ENTRY(name, "U8", shape, range)

// The data counts up from 0.
static hive_status safetensors_parse(hivei_owned_bundle *owned, const char *header,
                                     size_t data_size, hive_error *error) {
    size_t size = strlen(header);
    uint8_t *file = sim_allocate(8 + size + data_size);
    hivei_store64(file, size);
    for (size_t i = 0; i < size + data_size; i++) {
        file[8 + i] = (uint8_t)(i >= size ? i - size : header[i] == '\'' ? '"' : (size_t)header[i]);
    }
    hive_status status =
        safetensors_load(&sim_allocator, owned, hivei_bytes(file, 8 + size + data_size), error);
    free(file);
    return status;
}

// Every later version must read these bytes.
static const char safetensors_kept[] =
    "\x10\1\0\0\0\0\0\0"
    "{\"__metadata__\":{\"hive.msgpack\":\"81a1787b\"},"
    "\"0\":{\"dtype\":\"U8\",\"shape\":[3],\"data_offsets\":[16,19]},"
    "\"w\xc3\xa9\":{\"dtype\":\"F32\",\"shape\":[2,1],\"data_offsets\":[8,16]},"
    "\"step\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[0,8]},"
    "\"none\":{\"dtype\":\"BF16\",\"shape\":[0],\"data_offsets\":[16,16]}}  "
    "\7\0\0\0\0\0\0\0"
    "\0\0\x80\x3f\0\0\0\xc0"
    "abc";

static hive_bytes safetensors_kept_bytes(void) {
    return hivei_bytes(safetensors_kept, sizeof safetensors_kept - 1);
}

static const hive_bundle *safetensors_sample(void) {
    static uint8_t letters[] = {'a', 'b', 'c'};
    static float weights[] = {1, -2};
    static int64_t step = 7;
    static const int64_t shape[] = {2, 1};
    static const hive_tensor tensors[] = {
        {.data = letters, .count = 3, .dtype = HIVE_U8},
        {.data = weights, .count = 2, .name = "w\xc3\xa9", .shape = shape, .dimensions = 2},
        {.data = &step, .count = 1, .dtype = HIVE_I64, .name = "step"},
        {.dtype = HIVE_BF16, .name = "none"}};
    static const hive_bundle bundle = {{(const uint8_t *)"\x81\xa1x\x7b", 4}, tensors, 4};
    return &bundle;
}

TEST(safetensors_writes_and_reads_the_kept_bytes) {
    hivei_buffer file = {0};
    CHECK_EQUAL(safetensors_save(&sim_allocator, &file, safetensors_sample(), NULL), HIVE_OK);
    CHECK(hivei_bytes_equal(hivei_buffer_bytes(&file), safetensors_kept_bytes()));
    hivei_buffer_free(&sim_allocator, &file);

    hivei_owned_bundle owned = {0};
    CHECK_EQUAL(safetensors_load(&sim_allocator, &owned, safetensors_kept_bytes(), NULL), HIVE_OK);
    const hive_tensor *tensors = owned.tensors;
    CHECK(hivei_bytes_equal(owned.bundle.metadata, safetensors_sample()->metadata));
    CHECK_EQUAL(owned.bundle.tensor_count, 4);
    CHECK_TEXT(tensors[0].name, "0");
    CHECK_EQUAL(tensors[0].shape[0], 3);
    CHECK_BYTES(tensors[0].data, "abc", 3);
    CHECK_TEXT(hivei_tensor_form(&tensors[1]).text, "2 f32 [2,1]");
    CHECK_TEXT(tensors[1].name, "w\xc3\xa9");
    CHECK_EQUAL(((float *)tensors[1].data)[1], -2);
    CHECK_EQUAL(tensors[2].dimensions, 0);
    CHECK_EQUAL(*(int64_t *)tensors[2].data, 7);
    CHECK_TEXT(hivei_tensor_form(&tensors[3]).text, "0 bf16 [0]");
    hivei_owned_free(&sim_allocator, &owned);
}

TEST(safetensors_reads_any_order_spacing_and_alignment) {
    hivei_owned_bundle owned = {0};
    const char *header = " {'\\ud83d\\udc1d' : {'new':[1.5,{}], 'data_offsets':[1, 9],\r\n"
                         "'shape':[1], 'd\\u0074ype':'U64'}, '__metadata__':{'b':'1','a':'\\n'},"
                         "'':{'dtype':'I8','shape':[],'data_offsets':[0,1]},"
                         "'none':{'dtype':'F16','shape':[0,99999999999],'data_offsets':[1,1]}}\n";
    CHECK_EQUAL(safetensors_parse(&owned, header, 9, NULL), HIVE_OK);
    CHECK_EQUAL(owned.bundle.tensor_count, 3);
    CHECK_TEXT(owned.tensors->name, "\xf0\x9f\x90\x9d");
    CHECK_EQUAL(*(uint64_t *)owned.tensors->data, 0x0807060504030201);
    CHECK(equals_hex(owned.text, owned.bundle.metadata.size, "82-a162-a131-a161-a10a"));
    hivei_owned_free(&sim_allocator, &owned);
    CHECK_EQUAL(safetensors_parse(&owned, "{'__metadata__':null}", 0, NULL), HIVE_OK);
    CHECK_EQUAL(owned.bundle.metadata.size, 0);
    CHECK_EQUAL(owned.bundle.tensor_count, 0);
    hivei_owned_free(&sim_allocator, &owned);
}

TEST(safetensors_names_what_is_wrong_with_a_header) {
    static const struct {
        const char *header;
        size_t data_size;
        const char *message;
    } cases[] = {
        {"{'a':1}", 0, "malformed at byte 13: expected {"},
        {"{} x", 0, "more follows"},
        {"{'a':{'shape':[],'data_offsets':[0,1]}}", 1, "needs one dtype"},
        {"{'a':{'dtype':'U8','dtype':'U8','shape':[],'data_offsets':[0,1]}}", 1, "one dtype"},
        {"{" SAFETENSORS_BYTES("a", "1", "0,1,1") "}", 1, "one pair"},
        {"{" SAFETENSORS_BYTES("a", "-1", "0,1") "}", 1, "from 0 up"},
        {"{" SAFETENSORS_BYTES("a", "1.0", "0,1") "}", 1, "expected , or ]"},
        {"{" SAFETENSORS_BYTES("a", "1", "0,18446744073709551617") "}", 1, "too large"},
        {"{" SAFETENSORS_BYTES("a", "4294967296,4294967296", "0,0") "}", 0, "limit of 2^44"},
        {"{" SAFETENSORS_BYTES("a", "17592186044417", "0,17592186044417") "}", 0, "limit of 2^44"},
        {"{" SAFETENSORS_BYTES("a", "1,1,1,1,1,1,1,1,1", "0,1") "}", 1, "8 dimensions"},
        {"{" SAFETENSORS_BYTES("a", "2", "0,1") "}", 1, "needs 2 bytes, but its offsets span 1"},
        {"{" SAFETENSORS_BYTES("a", "1", "1,0") "}", 1, "span -1"},
        {"{" SAFETENSORS_BYTES("a", "1", "1,2") "}", 2, "belong to no tensor"},
        {"{" SAFETENSORS_BYTES("a", "1", "0,1") "}", 3, "3 bytes of data, not 1"},
        {"{" SAFETENSORS_BYTES("a", "999999999", "0,999999999") "}", 9, "999999990 of its"},
        {"{" SAFETENSORS_BYTES("a\\u0000", "1", "0,1") "}", 1, "(\"a\\x00\") has a zero byte"},
        {"{" SAFETENSORS_ENTRY("a", "F4\\u001b", "2", "0,1") "}", 1, "\"F4\\x1b\", which hive.h"},
        {"{" SAFETENSORS_BYTES("a", "2", "0,2") "," SAFETENSORS_BYTES("b", "1", "1,2") "}", 2,
         "tensor 1 (\"b\") overlaps"},
        {"{" SAFETENSORS_BYTES("a", "1", "0,1") "," SAFETENSORS_BYTES("\\u0061", "1", "1,2") "}", 2,
         "two tensors are named \"a\""},
        {"{'__metadata__':{'step':1}}", 0, "expected a string"},
        {"{'__metadata__':{'a':'','b':'','a':''}}", 0, "the key \"a\" twice"},
        {"{'__metadata__':{},'__metadata__':{}}", 0, "__metadata__ twice"},
        {"{'__metadata__':{'hive.msgpack':'c'}}", 0, "in hex"},
        {"{'__metadata__':{'hive.msgpack':'0101'}}", 0, "one msgpack value"}};
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hivei_owned_bundle owned = {0};
        hive_error error = {0};
        hive_status status = safetensors_parse(&owned, cases[i].header, cases[i].data_size, &error);
        CHECK_CONTAINS(error.message, cases[i].message);
        CHECK_EQUAL(status, strstr(error.message, "limit") ? HIVE_E_LIMIT : HIVE_E_FORMAT);
    }
}

TEST(safetensors_says_what_a_foreign_file_is) {
    static const char cases[][2][64] = {
        {"PK\3\4\0\0\10\10", "torch.save"},
        {"\x80\2\x8a\nl\xfc\x9c\x46", "pickle"},
        {"GGUF\3", "GGUF"},
        {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
        {"\xef\xbb\xbf\r\n<!DOCTYPE html>", "HTML"},
        {"{\n  \"metadata\": {", "index"},
        {"Entry not found\x1b", "starts \"Entry not found\\x1b"},
        {"", "starts \"\\x00\\x00"},
        {"\1\xe1\xf5\5\0\0\0\0{", "100000001 bytes; the limit is 100000000"}};
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hivei_owned_bundle owned = {0};
        hive_error error = {0};
        CHECK_COMPARE(
            safetensors_load(&sim_allocator, &owned, hivei_bytes(cases[i][0], 64), &error), <, 0);
        CHECK_CONTAINS(error.message, cases[i][1]);
    }
    // The size of this header starts as a pickle does.
    char header[0x280 + 1];
    snprintf(header, sizeof header, "%-640s", "{}");
    hivei_owned_bundle owned = {0};
    CHECK_EQUAL(safetensors_parse(&owned, header, 0, NULL), HIVE_OK);
    hivei_owned_free(&sim_allocator, &owned);
}

TEST(safetensors_cut_anywhere_is_called_truncated) {
    hive_bytes whole = safetensors_kept_bytes();
    size_t data_start = whole.size - 19;
    for (size_t size = 0; size < whole.size; size++) {
        hivei_owned_bundle owned = {0};
        hive_error error;
        CHECK_EQUAL(safetensors_load(&sim_allocator, &owned, hivei_bytes(whole.data, size), &error),
                    HIVE_E_FORMAT);
        size_t missing = (size < data_start ? data_start : whole.size) - size;
        hivei_text amount = numbered("truncated: ", missing);
        CHECK_CONTAINS(error.message, size > 8 ? amount.text : size ? "truncated" : "empty");
    }
}

TEST(safetensors_survives_mutations) {
    FOR_SEEDS(2000, 200000) {
        uint64_t state = test_seed;
        uint8_t file[sizeof safetensors_kept - 1];
        memcpy(file, safetensors_kept, sizeof file);
        for (uint64_t i = 0; i <= test_seed % 3; i++) {
            uint8_t other = file[random_next(&state) % sizeof file];
            file[random_next(&state) % sizeof file] = other;
        }
        const char *broken = safetensors_check(hivei_bytes(file, sizeof file));
        if (broken) {
            FAIL("%s", broken);
        }
    }
}

TEST(safetensors_metadata_loads_as_it_was_saved) {
    static const char *const cases[][2] = {
        {"", "{}"},
        {"80", "\"__metadata__\":{}"},
        {"82-a162-a22200-a161-a0", "{\"b\":\"\\\"\\u0000\",\"a\":\"\"}"},
        {"c0", "\"hive.msgpack\":\"c0\""},
        {"81-a161-a1ff", "\"81a161a1ff\""},                  // not UTF-8
        {"82-a161-a0-a161-a0", "\"82a161a0a161a0\""},        // a key twice
        {"81-d90161-a0", "\"81d90161a0\""},                  // not the shortest encoding
        {"81-ac686976652e6d73677061636b-a26330", ":\"81ac"}, // {"hive.msgpack": "c0"}
        {"82-ac686976652e6d73677061636b-a26330-a161-a0", ":\"c0\",\"a\""}};
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        uint8_t value[32];
        hive_bundle bundle = {.metadata = {value, from_hex(value, sizeof value, cases[i][0])}};
        hivei_buffer file = {0};
        CHECK_EQUAL(safetensors_save(&sim_allocator, &file, &bundle, NULL), HIVE_OK);
        CHECK_EQUAL(file.size % 8, 0);
        CHECK(hivei_buffer_append(&sim_allocator, &file, "", 1));
        CHECK_CONTAINS((char *)file.data + 8, cases[i][1]);
        hivei_buffer_free(&sim_allocator, &file);
        CHECK(safetensors_survives(&bundle));
    }
}

TEST(safetensors_refuses_to_write_what_would_not_load) {
    static const char *const cases[][3] = {{"a", "a", "two tensors are named \"a\""},
                                           {"1", NULL, "two tensors are named \"1\""},
                                           {"a", "\xff", "UTF-8"},
                                           {"a", "__metadata__", "other than __metadata__"}};
    hivei_buffer file = {0};
    hive_error error;
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_tensor tensors[] = {{.name = cases[i][0]}, {.name = cases[i][1]}};
        hive_bundle bundle = {.tensors = tensors, .tensor_count = 2};
        CHECK_EQUAL(safetensors_save(&sim_allocator, &file, &bundle, &error), HIVE_E_INVALID);
        CHECK_CONTAINS(error.message, cases[i][2]);
    }
    size_t size = HIVEI_SAFETENSORS_MAX_HEADER / 2;
    uint8_t *blob = sim_allocate(size);
    blob[0] = 0xc6;
    hivei_store32(blob + 1, __builtin_bswap32((uint32_t)size - 5));
    hive_bundle bundle = {.metadata = {blob, size}};
    CHECK_EQUAL(safetensors_save(&sim_allocator, &file, &bundle, NULL), HIVE_E_LIMIT);
    free(blob);
}

TEST(safetensors_reads_up_to_its_limits) {
    char *header = sim_allocate((HIVEI_MAX_TENSORS + 1) * 64);
    for (int excess = 0; excess < 2; excess++) {
        hive_status expected = excess ? HIVE_E_LIMIT : HIVE_OK;
        hivei_owned_bundle owned = {0};
        sprintf(header, "{" SAFETENSORS_BYTES("%0*d", "1,1,1,1,1,1,1,1", "0,1") "}",
                HIVEI_MAX_NAME + excess, 0);
        CHECK_EQUAL(safetensors_parse(&owned, header, 1, NULL), expected);
        hivei_owned_free(&sim_allocator, &owned);
        char *end = header;
        for (int i = 0; i < HIVEI_MAX_TENSORS + excess; i++) {
            end += sprintf(end, "%c" SAFETENSORS_BYTES("%d", "0", "0,0"), i ? ',' : '{', i);
        }
        memcpy(end, "}", 2);
        CHECK_EQUAL(safetensors_parse(&owned, header, 0, NULL), expected);
        hivei_owned_free(&sim_allocator, &owned);
    }
    free(header);
}

// >>platform: files, signals and randomness

TEST(platform_files_are_private_whole_and_never_replaced) {
    char folder[] = "/tmp/hive_tests.XXXXXX";
    char path[64];
    char text[8];
    size_t size = 0;
    struct stat status;
    CHECK(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/file", folder);
    CHECK_EQUAL(hivei_file_read(path, text, sizeof text, &size), ENOENT);
    CHECK_EQUAL(hivei_file_create(path, "first", 5), 0);
    CHECK_EQUAL(hivei_file_create(path, "second", 6), EEXIST);
    CHECK_EQUAL(stat(path, &status), 0);
    CHECK_EQUAL(status.st_mode & 0777, 0600);
    CHECK_EQUAL(hivei_file_read(path, text, 4, &size), EFBIG);
    CHECK_EQUAL(hivei_file_read(path, text, 5, &size), 0);
    CHECK_EQUAL(size, 5);
    CHECK_BYTES(text, "first", 5);
    CHECK_EQUAL(hivei_file_read(folder, text, sizeof text, &size), EISDIR);
    // The folder can be removed only if no temporary file was left in it.
    CHECK_EQUAL(unlink(path), 0);
    CHECK_EQUAL(rmdir(folder), 0);
    CHECK_EQUAL(hivei_file_create(path, "first", 5), ENOENT);
}

TEST(platform_signal_is_readable_until_cleared) {
    int signal = -1;
    CHECK_EQUAL(hivei_signal_open(&signal), 0);
    CHECK(fcntl(signal, F_GETFD) & FD_CLOEXEC);
    hivei_signal_clear(signal);
    CHECK(!hivei_wait_readable(signal, -1, 0));
    hivei_signal_raise(signal);
    hivei_signal_raise(signal);
    CHECK(hivei_wait_readable(signal, -1, 0));
    CHECK(hivei_wait_readable(signal, -1, 0));
    CHECK(!hivei_wait_readable(-1, signal, 1000 * HIVEI_SECOND));
    hivei_signal_clear(signal);
    CHECK(!hivei_wait_readable(signal, -1, 0));
    hivei_signal_close(signal);
    hivei_signal_close(-1);
}

TEST(platform_random_fills_to_the_end) {
    uint64_t words[1024] = {0};
    CHECK_EQUAL(hivei_system_random(words, sizeof words), 0);
    CHECK_COMPARE(words[0], !=, words[1023]);
    CHECK_COMPARE(words[1023], !=, 0);
}

static void *platform_read_mask(void *mask) {
    pthread_sigmask(SIG_SETMASK, NULL, mask);
    return NULL;
}

TEST(platform_background_thread_alone_blocks_signals) {
    pthread_t thread;
    sigset_t mask;
    CHECK_EQUAL(hivei_thread_start(&thread, platform_read_mask, &mask), 0);
    pthread_join(thread, NULL);
    CHECK(sigismember(&mask, SIGINT));
    CHECK(sigismember(&mask, SIGTERM));
    platform_read_mask(&mask);
    CHECK(!sigismember(&mask, SIGTERM));
}

static int platform_pipe[2];
static volatile sig_atomic_t platform_interruptions;

// Each signal interrupts the read, and every second one gives it a byte.
static void platform_feed(int signal_number) {
    (void)signal_number;
    if (++platform_interruptions % 2 == 0 && write(platform_pipe[1], "x", 1) != 1) {
        abort();
    }
}

TEST(platform_reads_on_after_signals) {
    struct sigaction feed = {.sa_handler = platform_feed};
    struct sigaction before;
    struct itimerval timer = {{0, 1000}, {0, 1000}};
    char text[5] = "";
    size_t size = 0;
    CHECK_EQUAL(pipe(platform_pipe), 0);
    CHECK_EQUAL(sigaction(SIGALRM, &feed, &before), 0);
    setitimer(ITIMER_REAL, &timer, NULL);
    int failure = hivei_file_fill(platform_pipe[0], text, 4, &size);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
    sigaction(SIGALRM, &before, NULL);
    close(platform_pipe[0]);
    close(platform_pipe[1]);
    CHECK_EQUAL(failure, 0);
    CHECK_TEXT(text, "xxxx");
}

// >>address: text, classes and the wire

static hivei_address address_of(const char *text) {
    hivei_io io = {.resolve = hivei_socket_resolve};
    hivei_address address;
    CHECK_EQUAL(hivei_address_resolve(&io, "test", text, &address, NULL), HIVE_OK);
    return address;
}

// Resolves a list in a world where "pair" names two hosts, and prints what it holds.
static hive_error address_list(const char *text) {
    sim_world *world = sim_world_open(1);
    sim_host_name(sim_host_add(world), "pair");
    sim_host_name(sim_host_add(world), "pair");
    hivei_io *io = sim_io_open(world->hosts[0]);
    static hivei_seeds seeds;
    hive_error result = {0};
    hivei_seeds_resolve(io, text, &seeds, &result);
    for (size_t i = 0, used = 0; result.status == HIVE_OK && i < seeds.count; i++) {
        used += (size_t)snprintf(result.message + used, sizeof result.message - used, "%s;",
                                 hivei_address_text(&seeds.addresses[i]).text);
    }
    io->destroy(io);
    sim_world_close(world);
    return result;
}

TEST(address_classes_text_and_wire) {
    static const struct {
        const char *text;
        bool ipv4, loopback, wildcard, dialable;
    } cases[] = {
        {"127.0.0.1:80", 1, 1, 0, 1},     {"127.9.9.9:0", 1, 1, 0, 0},
        {"0.0.0.0:1", 1, 0, 1, 0},        {"10.1.2.3:65535", 1, 0, 0, 1},
        {"224.0.0.1:1", 1, 0, 0, 0},      {"255.255.255.255:1", 1, 0, 0, 0},
        {"[::1]:258", 0, 1, 0, 1},        {"[::]:1", 0, 0, 1, 0},
        {"[ff02::1]:1", 0, 0, 0, 0},      {"[fe80::1]:1", 0, 0, 0, 0},
        {"[2001:db8::7f]:1", 0, 0, 0, 1},
    };
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hivei_address address = address_of(cases[i].text);
        CHECK_TEXT(hivei_address_text(&address).text, cases[i].text);
        CHECK_EQUAL(hivei_address_is_ipv4(&address), cases[i].ipv4);
        CHECK_EQUAL(hivei_address_is_loopback(&address), cases[i].loopback);
        CHECK_EQUAL(hivei_address_is_wildcard(&address), cases[i].wildcard);
        CHECK_EQUAL(hivei_address_is_dialable(&address), cases[i].dialable);
        uint8_t bytes[20];
        hive_writer writer = hive_writer_make(bytes, sizeof bytes);
        hivei_write_address(&writer, &address);
        CHECK_EQUAL(writer.size, cases[i].ipv4 ? 8 : 20);
        hive_reader reader = hive_reader_make(bytes, writer.size);
        hivei_address read;
        hivei_read_address(&reader, &read);
        CHECK_EQUAL(reader.status, HIVE_OK);
        CHECK(hivei_address_equal(&read, &address));
        bytes[1]--;
        reader = hive_reader_make(bytes, writer.size);
        hivei_read_address(&reader, &read);
        CHECK_EQUAL(reader.status, HIVE_E_FORMAT);
        CHECK_EQUAL(read.port, 0);
    }
}

TEST(address_lists_as_people_type_them) {
    static const char *const cases[][2] = {
        {NULL, ""},
        {" ,\r\n", ""},
        {" 1.2.3.4:5, [::1]:6 ,\r\n\t[FD00::A]:7,", "1.2.3.4:5;[::1]:6;[fd00::a]:7;"},
        {"PAIR:1 10.0.0.2:1 [::ffff:10.0.0.1]:1 pair:1", "10.0.0.1:1;10.0.0.2:1;"},
        {"absent:1,1.2.3.4:5,absent:2", "[::]:0;1.2.3.4:5;[::]:0;"},
        {"\xef\xbb\xbf"
         "1.2.3.4:5\r\n",
         "1.2.3.4:5;"},
    };
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_error result = address_list(cases[i][0]);
        CHECK_CONTAINS(cases[i][1], result.message);
        CHECK_CONTAINS(result.message, cases[i][1]);
    }
}

TEST(address_errors_name_the_setting_the_entry_and_the_cause) {
    static const char *const cases[][2] = {
        {"1.2.3.4:5,pair", "`peers`: \"pair\" has no port"},
        {"pair:", "no port"},
        {"[::1]", "no port"},
        {":80", "no host"},
        {"::1:80", "in brackets"},
        {"[1.2.3.4]:80", "no IPv6 address"},
        {"[:80", "neither"},
        {"1.2.3:80", "neither"},
        {"1.2.3.256:80", "neither"},
        {"pair:65536", "up to 65535"},
        {"pair:4294967297", "up to 65535"},
        {"pair:-1", "up to 65535"},
        {"pair:0,1.2.3.4:5", "port 0"},
        {"0.0.0.0:80,1.2.3.4:5", "not one machine"},
        {"tcp://pair:80", "is a URL"},
        {"http://pair", "is a URL"},
        {"/ip4/1.2.3.4/tcp/80/p2p/12D3KooW", "multiaddr"},
        {"pair:80/run", "has a slash"},
        {"1.2.3.4:5;1.2.3.4:6", "put commas"},
        {"a\033[2J:80", "\"a\\x1b[2J:80\""},
    };
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_error result = address_list(cases[i][0]);
        CHECK_CONTAINS(result.message, cases[i][1]);
        CHECK_EQUAL(result.status, HIVE_E_INVALID);
    }
    char many[4 * (HIVEI_MAX_SEEDS + 1) + 1] = {0};
    for (size_t i = 0; i <= HIVEI_MAX_SEEDS; i++) {
        memcpy(many + 4 * i, "a:1,", 4);
    }
    hive_error result = address_list(many);
    CHECK_EQUAL(result.status, HIVE_E_LIMIT);
    char long_name[400] = {0};
    memset(long_name, 'a', 300);
    memcpy(long_name + 300, ":80", 4);
    result = address_list(long_name);
    CHECK_CONTAINS(result.message, "aaa...\" has a host over the limit of 253");
}

// >>io_table: one contract for the I/O table, held against epoll, io_uring and the simulator

// A table with no node, which listens. A request is `active` until it has been reaped.
typedef struct {
    hivei_io *io;
    hivei_address address;
    hivei_socket *listener;
    hivei_socket *datagrams;
} backend_side;

static backend_side backend_listen(hivei_io *io, hivei_address address) {
    backend_side side = {io, address, NULL, NULL};
    CHECK_EQUAL(io->listen(io, &side.address, &side.listener, &side.datagrams), 0);
    return side;
}

static hivei_io *backend_io(test_swarm *swarm) {
    hivei_io *io = swarm->world
                       ? sim_io_open(sim_host_add(swarm->world))
                       : hivei_backend_open(swarm->config.backend, &swarm->config.allocator, NULL);
    CHECK(io);
    return io;
}

static backend_side backend_open(test_swarm *swarm) {
    hivei_io *io = backend_io(swarm);
    return backend_listen(io, swarm->world ? sim_address(((sim_process *)io)->host, 0)
                                           : address_of("127.0.0.1:0"));
}

static backend_side backend_open_unassigned(test_swarm *swarm) {
    hivei_text address = unassigned_address();
    return backend_listen(backend_io(swarm), address_of(address.text));
}

static void backend_close(const backend_side *side) {
    side->io->close(side->io, side->listener);
    side->io->close(side->io, side->datagrams);
    side->io->destroy(side->io);
}

static void backend_submit(hivei_io *io, hivei_request *request) {
    request->active = true;
    io->submit(io, request);
}

static void backend_start(hivei_io *io, hivei_request *request, hivei_request_kind kind,
                          hivei_socket *socket, void *data, size_t size) {
    *request = (hivei_request){
        .kind = kind, .socket = socket, .parts = {{data, size}}, .part_count = data != NULL};
    backend_submit(io, request);
}

// Returns the bytes that the finished requests moved.
static int64_t backend_reap(hivei_io *io, int64_t wait) {
    hivei_list finished = {0};
    int64_t moved = 0;
    io->reap(io, wait, &finished);
    HIVEI_EACH (request, &finished, hivei_request, item) {
        CHECK(request->active);
        request->active = false;
        moved += request->result;
        hivei_list_remove(&request->item);
    }
    return moved;
}

// The result, or -EINPROGRESS after `timeout`. A real table is reaped only when its descriptor or
// `busy` says so, which holds both to their contract.
static int64_t backend_await(hivei_io *io, const hivei_request *request, int64_t timeout) {
    int64_t deadline = io->now(io) + timeout;
    while (request->active && io->now(io) < deadline) {
        int64_t left = deadline - io->now(io);
        if (io->descriptor < 0) {
            backend_reap(io, left);
        } else if (io->busy(io) || hivei_wait_readable(io->descriptor, -1, HIVEI_MAX(left, 0))) {
            backend_reap(io, 0);
        }
    }
    return request->active ? -EINPROGRESS : request->result;
}

static int64_t backend_finish(hivei_io *io, const hivei_request *request) {
    int64_t result = backend_await(io, request, 10 * HIVEI_SECOND);
    CHECK(!request->active);
    return result;
}

static int64_t backend_do(hivei_io *io, hivei_request_kind kind, hivei_socket *socket, void *data,
                          size_t size) {
    hivei_request request;
    backend_start(io, &request, kind, socket, data, size);
    return backend_finish(io, &request);
}

static void backend_dial(hivei_io *io, hivei_request *request, const hivei_address *to) {
    *request = (hivei_request){.kind = HIVEI_CONNECT, .address = *to};
    CHECK_EQUAL(io->open_stream(io, to, NULL, &request->socket), 0);
    backend_submit(io, request);
}

typedef struct {
    hivei_socket *near;
    hivei_socket *far;
} backend_stream;

static backend_stream backend_connect(const backend_side *near, const backend_side *far) {
    hivei_request connect;
    hivei_request accept;
    backend_start(far->io, &accept, HIVEI_ACCEPT, far->listener, NULL, 0);
    backend_dial(near->io, &connect, &far->address);
    CHECK_EQUAL(backend_finish(near->io, &connect), 0);
    CHECK_EQUAL(backend_finish(far->io, &accept), 0);
    CHECK(hivei_address_is_dialable(&accept.address));
    return (backend_stream){connect.socket, accept.accepted};
}

// Two tables with a stream between them.
typedef struct {
    test_swarm *swarm;
    backend_side near;
    backend_side far;
    backend_stream stream;
} backend_pair;

static backend_pair backend_pair_in(test_swarm *swarm) {
    backend_pair pair = {.swarm = swarm, .near = backend_open(swarm)};
    pair.far = backend_open(swarm);
    pair.stream = backend_connect(&pair.near, &pair.far);
    return pair;
}

static void backend_hang_up(hivei_io *io, hivei_socket **socket) {
    if (*socket) {
        io->close(io, *socket);
        *socket = NULL;
    }
}

static void backend_pair_close(backend_pair *pair) {
    backend_hang_up(pair->near.io, &pair->stream.near);
    backend_hang_up(pair->far.io, &pair->stream.far);
    backend_close(&pair->near);
    backend_close(&pair->far);
    swarm_close(pair->swarm);
}

// Asks to move the next of `left` bytes, in a random number of parts of random sizes.
static void backend_scatter(hivei_io *io, hivei_request *request, void *data, size_t left,
                            uint64_t *random) {
    size_t wanted = 1 + random_next(random) % HIVEI_MAX_PARTS;
    for (request->part_count = 0; request->part_count < wanted && left > 0;) {
        size_t size = 1 + random_next(random) % HIVEI_MIN(left, 100000);
        request->parts[request->part_count++] = (hivei_slice){data, size};
        data = (uint8_t *)data + size;
        left -= size;
    }
    backend_submit(io, request);
}

TEST(io_table_stream_keeps_every_byte_in_order) {
    enum {
        SIZE = 6 << 20
    };
    static uint8_t sent[SIZE];
    static uint8_t received[SIZE];
    FOR_SEEDS(1, 20) {
        uint64_t random = test_seed;
        random_fill(&random, sent, SIZE);
        FOR_SWARM_KINDS(kind) {
            backend_pair pair = backend_pair_in(swarm_open(kind, 0, NULL));
            hivei_request send = {.kind = HIVEI_SEND, .socket = pair.stream.near};
            hivei_request receive = {.kind = HIVEI_RECEIVE, .socket = pair.stream.far};
            int64_t deadline = swarm_now(pair.swarm) + pair.swarm->timeout;
            memset(received, 0, SIZE);
            for (size_t out = 0, in = 0; in < SIZE || out < SIZE;) {
                if (!send.active && out < SIZE) {
                    backend_scatter(pair.near.io, &send, sent + out, SIZE - out, &random);
                }
                if (!receive.active && in < SIZE) {
                    backend_scatter(pair.far.io, &receive, received + in, SIZE - in, &random);
                }
                out += (size_t)backend_reap(pair.near.io, 0);
                in += (size_t)backend_reap(pair.far.io, 0);
                if (!send.active) {
                    CHECK_COMPARE(send.result, >, 0);
                }
                if (!receive.active) {
                    CHECK_COMPARE(receive.result, >, 0);
                }
                CHECK_COMPARE(swarm_now(pair.swarm), <, deadline);
            }
            CHECK_BYTES(sent, received, SIZE);
            backend_pair_close(&pair);
        }
    }
}

TEST(io_table_end_that_came_with_the_data_is_seen) {
    FOR_SWARM_KINDS(kind) {
        backend_pair pair = backend_pair_in(swarm_open(kind, 0, NULL));
        char text[16] = "x";
        hivei_request send;
        // Flush alone must send it.
        backend_start(pair.near.io, &send, HIVEI_SEND, pair.stream.near, text, 1);
        pair.near.io->flush(pair.near.io);
        pair.near.io->cancel(pair.near.io, &send);
        CHECK_EQUAL(send.result, 1);
        backend_hang_up(pair.near.io, &pair.stream.near);
        CHECK_EQUAL(backend_do(pair.far.io, HIVEI_RECEIVE, pair.stream.far, text, 16), 1);
        CHECK_EQUAL(backend_do(pair.far.io, HIVEI_RECEIVE, pair.stream.far, text, 16), 0);
        // Writing on is an error sooner or later, and never a signal.
        int64_t result = 1;
        for (int i = 0; i < 100000 && result > 0; i++) {
            result = backend_do(pair.far.io, HIVEI_SEND, pair.stream.far, text, 1);
        }
        CHECK(result == -EPIPE || result == -ECONNRESET);
        backend_pair_close(&pair);
    }
}

TEST(io_table_close_with_unread_input_delivers_what_was_sent) {
    static uint8_t bytes[16 << 20];
    FOR_SWARM_KINDS(kind) {
        backend_pair pair = backend_pair_in(swarm_open(kind, 0, NULL));
        CHECK_COMPARE(backend_do(pair.far.io, HIVEI_SEND, pair.stream.far, bytes, 2), >, 0);
        CHECK_EQUAL(backend_do(pair.near.io, HIVEI_RECEIVE, pair.stream.near, bytes, 1), 1);
        int64_t left = backend_do(pair.near.io, HIVEI_SEND, pair.stream.near, bytes, sizeof bytes);
        CHECK_COMPARE(left, >, 0);
        CHECK_COMPARE(left, <, (int64_t)sizeof bytes);
        backend_hang_up(pair.near.io, &pair.stream.near);
        for (int64_t result = 1; result > 0; left -= result) {
            result = backend_do(pair.far.io, HIVEI_RECEIVE, pair.stream.far, bytes, sizeof bytes);
            CHECK_COMPARE(result, >=, 0);
        }
        CHECK_EQUAL(left, 0);
        backend_pair_close(&pair);
    }
}

TEST(io_table_cancel_gives_the_memory_back_and_loses_nothing) {
    FOR_SWARM_KINDS(kind) {
        backend_pair pair = backend_pair_in(swarm_open(kind, 0, NULL));
        hivei_io *io = pair.far.io;
        hivei_request receive;
        char byte = 0;
        char abandoned = 0;
        for (int started = 0; started < 2; started++) {
            backend_start(io, &receive, HIVEI_RECEIVE, pair.stream.far, &abandoned, 1);
            if (started) {
                backend_reap(io, 0);
                CHECK(!io->busy(io));
            }
            io->cancel(io, &receive);
            CHECK_EQUAL(receive.result, -ECANCELED);
            CHECK_EQUAL(backend_do(pair.near.io, HIVEI_SEND, pair.stream.near, "a", 1), 1);
            CHECK_EQUAL(backend_do(io, HIVEI_RECEIVE, pair.stream.far, &byte, 1), 1);
            CHECK_EQUAL(byte, 'a');
            CHECK_EQUAL(abandoned, 0);
        }
        // When the byte races the cancel, exactly one receive gets it.
        backend_start(io, &receive, HIVEI_RECEIVE, pair.stream.far, &byte, 1);
        backend_reap(io, 0);
        CHECK_EQUAL(backend_do(pair.near.io, HIVEI_SEND, pair.stream.near, "b", 1), 1);
        io->cancel(io, &receive);
        if (receive.result == -ECANCELED) {
            CHECK_EQUAL(byte, 'a');
            CHECK_EQUAL(backend_do(io, HIVEI_RECEIVE, pair.stream.far, &byte, 1), 1);
        }
        CHECK_EQUAL(byte, 'b');
        CHECK_EQUAL(backend_reap(io, 0), 0);
        backend_pair_close(&pair);
    }
}

TEST(io_table_port_is_exclusive_and_free_again_after_close) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 0, NULL);
        backend_pair pair = {.swarm = swarm, .near = backend_open(swarm)};
        pair.far = swarm->world ? backend_open(swarm) : backend_open_unassigned(swarm);
        pair.stream = backend_connect(&pair.near, &pair.far);
        backend_side *far = &pair.far;
        hivei_socket *unused = NULL;
        CHECK_EQUAL(far->io->listen(far->io, &far->address, &unused, &unused), EADDRINUSE);
        hivei_request requests[2];
        char byte = 0;
        backend_start(far->io, &requests[0], HIVEI_ACCEPT, far->listener, NULL, 0);
        backend_start(far->io, &requests[1], HIVEI_RECEIVE_FROM, far->datagrams, &byte, 1);
        backend_reap(far->io, 0);
        far->io->cancel(far->io, &requests[0]);
        far->io->cancel(far->io, &requests[1]);
        backend_hang_up(far->io, &pair.stream.far);
        backend_hang_up(far->io, &far->listener);
        backend_hang_up(far->io, &far->datagrams);
        backend_dial(pair.near.io, requests, &far->address);
        CHECK_EQUAL(backend_finish(pair.near.io, requests), -ECONNREFUSED);
        backend_hang_up(pair.near.io, &requests[0].socket);
        *far = backend_listen(far->io, far->address);
        backend_pair_close(&pair);
    }
}

static void backend_post(const backend_side *from, const hivei_address *to, const char *text) {
    CHECK_EQUAL(from->io->send_datagram(from->io, from->datagrams,
                                        &(hivei_datagram_path){.to = *to},
                                        hivei_bytes_of_text(text)),
                0);
}

TEST(io_table_datagrams_are_whole_or_cut_and_errors_stay_out) {
    FOR_SWARM_KINDS(kind) {
        backend_pair pair = backend_pair_in(swarm_open(kind, 0, NULL));
        backend_side gone = backend_open(pair.swarm);
        backend_close(&gone);
        backend_post(&pair.far, &gone.address, "to a closed port");
        static const char *const texts[] = {"abc", "", "longer than the buffer", "z"};
        for (size_t i = 0; i < HIVEI_COUNT(texts); i++) {
            backend_post(&pair.near, &pair.far.address, texts[i]);
        }
        for (size_t i = 0; i < HIVEI_COUNT(texts); i++) {
            char text[8];
            hivei_request receive;
            backend_start(pair.far.io, &receive, HIVEI_RECEIVE_FROM, pair.far.datagrams, text, 8);
            CHECK_EQUAL(backend_finish(pair.far.io, &receive), HIVEI_MIN(strlen(texts[i]), 8));
            CHECK_BYTES(text, texts[i], (size_t)receive.result);
            CHECK(hivei_address_equal(&receive.address, &pair.near.address));
        }
        backend_pair_close(&pair);
    }
}

TEST(io_table_ipv6_loopback) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 0, NULL);
        backend_side side = {backend_io(swarm), address_of("[::1]:0"), NULL, NULL};
        if (side.io->listen(side.io, &side.address, &side.listener, &side.datagrams) != 0) {
            side.io->destroy(side.io);
            swarm_close(swarm);
            SKIP("this machine has no IPv6");
        }
        backend_stream stream = backend_connect(&side, &side);
        backend_post(&side, &side.address, "a");
        char byte = 0;
        hivei_request receive;
        backend_start(side.io, &receive, HIVEI_RECEIVE_FROM, side.datagrams, &byte, 1);
        CHECK_EQUAL(backend_finish(side.io, &receive), 1);
        CHECK(hivei_address_equal(&receive.address, &side.address));
        backend_hang_up(side.io, &stream.near);
        backend_hang_up(side.io, &stream.far);
        backend_close(&side);
        swarm_close(swarm);
    }
}

// More sockets than one system call takes, all ready at once, and all served again and again.
TEST(io_table_many_ready_sockets_take_turns) {
    enum {
        COUNT = 200
    };
    static backend_stream streams[COUNT];
    static hivei_request receives[COUNT];
    static uint8_t bytes[32 << 10];
    FOR_SWARM_KINDS(kind) {
        backend_pair pair = backend_pair_in(swarm_open(kind, 0, NULL));
        hivei_io *io = pair.far.io;
        for (size_t i = 0; i < COUNT; i++) {
            streams[i] = backend_connect(&pair.near, &pair.far);
            backend_start(io, &receives[i], HIVEI_RECEIVE, streams[i].far, bytes, sizeof bytes);
        }
        io->flush(io);
        for (size_t i = 0; i < COUNT; i++) {
            CHECK_COMPARE(
                backend_do(pair.near.io, HIVEI_SEND, streams[i].near, bytes, sizeof bytes), >, 0);
        }
        if (kind == SWARM_EPOLL) {
            CHECK_COMPARE(backend_reap(io, 0), <=, HIVEI_BYTES_PER_REAP + (int64_t)sizeof bytes);
        }
        for (size_t i = 0; i < COUNT; i++) {
            CHECK_COMPARE(backend_finish(io, &receives[i]), >, 0);
        }
        for (size_t i = 0; i < COUNT; i++) {
            backend_hang_up(pair.near.io, &streams[i].near);
            backend_hang_up(io, &streams[i].far);
        }
        backend_pair_close(&pair);
    }
}

TEST(io_table_sockets_have_their_options) {
    FOR_REAL_KINDS(kind) {
        backend_pair pair = backend_pair_in(swarm_open(kind, 0, NULL));
        const hivei_socket *sockets[] = {pair.stream.near, pair.stream.far, pair.far.listener};
        for (size_t i = 0; i < HIVEI_COUNT(sockets); i++) {
            int descriptor = sockets[i]->descriptor;
            int no_delay = 0;
            int keepalive = 0;
            socklen_t size = sizeof(int);
            getsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &no_delay, &size);
            getsockopt(descriptor, SOL_SOCKET, SO_KEEPALIVE, &keepalive, &size);
            CHECK(no_delay);
            CHECK(keepalive);
            CHECK(fcntl(descriptor, F_GETFD) & FD_CLOEXEC);
        }
        CHECK(fcntl(pair.far.datagrams->descriptor, F_GETFD) & FD_CLOEXEC);
        CHECK(fcntl(pair.far.io->descriptor, F_GETFD) & FD_CLOEXEC);
        backend_pair_close(&pair);
    }
}

TEST(io_table_accept_reports_a_failed_allocation_and_goes_on) {
    FOR_REAL_KINDS(kind) {
        backend_pair pair = backend_pair_in(swarm_open(kind, 0, NULL));
        hivei_request connect;
        backend_dial(pair.near.io, &connect, &pair.far.address);
        CHECK_EQUAL(backend_finish(pair.near.io, &connect), 0);
        memory_fail_at(&pair.swarm->memory, 1);
        CHECK_EQUAL(backend_do(pair.far.io, HIVEI_ACCEPT, pair.far.listener, NULL, 0), -ENOMEM);
        backend_hang_up(pair.near.io, &connect.socket);
        backend_stream stream = backend_connect(&pair.near, &pair.far);
        backend_hang_up(pair.near.io, &stream.near);
        backend_hang_up(pair.far.io, &stream.far);
        backend_pair_close(&pair);
    }
}

static void *backend_flush_and_exit(void *io) {
    ((hivei_io *)io)->flush(io);
    return NULL;
}

TEST(io_table_request_outlives_the_background_thread_that_started_it) {
    FOR_REAL_KINDS(kind) {
        backend_pair pair = backend_pair_in(swarm_open(kind, 0, NULL));
        hivei_request receive;
        char byte = 0;
        pthread_t thread;
        backend_start(pair.far.io, &receive, HIVEI_RECEIVE, pair.stream.far, &byte, 1);
        CHECK_EQUAL(hivei_thread_start(&thread, backend_flush_and_exit, pair.far.io), 0);
        pthread_join(thread, NULL);
        CHECK_EQUAL(backend_do(pair.near.io, HIVEI_SEND, pair.stream.near, "a", 1), 1);
        CHECK_EQUAL(backend_finish(pair.far.io, &receive), 1);
        CHECK_EQUAL(byte, 'a');
        backend_pair_close(&pair);
    }
}

TEST(io_table_port_of_a_background_thread_that_exited_is_free_after_close) {
    FOR_REAL_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 0, NULL);
        backend_side side = backend_open_unassigned(swarm);
        for (int i = 0; i < 20; i++) {
            hivei_request requests[2];
            char byte = 0;
            pthread_t thread;
            backend_start(side.io, &requests[0], HIVEI_ACCEPT, side.listener, NULL, 0);
            backend_start(side.io, &requests[1], HIVEI_RECEIVE_FROM, side.datagrams, &byte, 1);
            CHECK_EQUAL(hivei_thread_start(&thread, backend_flush_and_exit, side.io), 0);
            pthread_join(thread, NULL);
            side.io->cancel(side.io, &requests[0]);
            side.io->cancel(side.io, &requests[1]);
            backend_close(&side);
            side = backend_listen(backend_io(swarm), side.address);
        }
        backend_close(&side);
        swarm_close(swarm);
    }
}

// >>sim: the simulator's models. Its times are virtual, so they can be checked exactly

static sim_host *network_host(const backend_side *side) {
    return ((sim_process *)side->io)->host;
}

static backend_pair network_pair(int64_t delay) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
    swarm->world->defaults.delay = delay;
    return backend_pair_in(swarm);
}

// Reads datagrams until none has come for a second. Each holds a number.
static size_t network_collect(const backend_side *side, size_t *out_of_order, hivei_address *from) {
    hivei_request receive;
    long last = 0;
    for (size_t count = 0;; count++) {
        char text[16] = {0};
        backend_start(side->io, &receive, HIVEI_RECEIVE_FROM, side->datagrams, text, 15);
        if (backend_await(side->io, &receive, HIVEI_SECOND) < 0) {
            side->io->cancel(side->io, &receive);
            return count;
        }
        long number = strtol(text, NULL, 10);
        if (out_of_order) {
            *out_of_order += number < last;
        }
        if (from) {
            *from = receive.address;
        }
        last = number;
    }
}

static size_t network_exchange(const backend_side *from, const backend_side *to, int count,
                               size_t *out_of_order) {
    for (int i = 0; i < count; i++) {
        char text[16];
        snprintf(text, sizeof text, "%d", i);
        backend_post(from, &to->address, text);
    }
    return network_collect(to, out_of_order, NULL);
}

// Streams from one side to each of the others for a while, and counts what each got.
static void network_flood(const backend_side *from, const backend_side *to, size_t count,
                          int64_t duration, double *bytes_per_second) {
    static uint8_t bytes[256 << 10];
    backend_stream streams[2];
    hivei_request sends[2] = {0};
    hivei_request receives[2] = {0};
    for (size_t i = 0; i < count; i++) {
        streams[i] = backend_connect(from, &to[i]);
        bytes_per_second[i] = 0;
    }
    for (int64_t end = from->io->now(from->io) + duration; from->io->now(from->io) < end;) {
        for (size_t i = 0; i < count; i++) {
            if (!sends[i].active) {
                backend_start(from->io, &sends[i], HIVEI_SEND, streams[i].near, bytes,
                              sizeof bytes);
            }
            if (!receives[i].active) {
                backend_start(to[i].io, &receives[i], HIVEI_RECEIVE, streams[i].far, bytes,
                              sizeof bytes);
            }
            bytes_per_second[i] += (double)backend_reap(to[i].io, 0) * 1e6 / (double)duration;
        }
        backend_reap(from->io, 500);
    }
    for (size_t i = 0; i < count; i++) {
        from->io->cancel(from->io, &sends[i]);
        to[i].io->cancel(to[i].io, &receives[i]);
        backend_hang_up(from->io, &streams[i].near);
        backend_hang_up(to[i].io, &streams[i].far);
    }
}

static uint64_t network_trace(uint64_t seed) {
    test_seed = seed;
    backend_pair pair = network_pair(5000);
    sim_traits *traits = &network_host(&pair.near)->traits;
    traits->jitter = 3000;
    traits->loss = 0.1;
    traits->up_bytes_per_second = 1e7;
    double rate = 0;
    network_exchange(&pair.near, &pair.far, 100, NULL);
    network_flood(&pair.near, &pair.far, 1, HIVEI_SECOND / 10, &rate);
    uint64_t trace = pair.swarm->world->trace;
    backend_pair_close(&pair);
    return trace;
}

TEST(sim_seed_replays_a_run) {
    uint64_t first = network_trace(7);
    CHECK_COMPARE(network_trace(8), !=, first);
    CHECK_EQUAL(network_trace(7), first);
}

TEST(sim_datagrams_are_lost_doubled_and_reordered_only_as_asked) {
    backend_pair pair = network_pair(5000);
    sim_host *host = network_host(&pair.far);
    size_t out_of_order = 0;
    CHECK_EQUAL(network_exchange(&pair.near, &pair.far, 2000, &out_of_order), 2000);
    CHECK_EQUAL(out_of_order, 0);
    CHECK_EQUAL(host->received.datagrams, 2000);
    CHECK_EQUAL(host->received.datagram_bytes, network_host(&pair.near)->sent.datagram_bytes);
    host->traits.loss = 0.25;
    CHECK_COMPARE(distance((double)network_exchange(&pair.near, &pair.far, 2000, NULL), 1500), <,
                  100);
    host->traits.loss = 0;
    host->traits.reordering = 0.1;
    CHECK_EQUAL(network_exchange(&pair.near, &pair.far, 2000, &out_of_order), 2000);
    CHECK_COMPARE(out_of_order, >, 20);
    host->traits.duplication = 0.5;
    CHECK_COMPARE(distance((double)network_exchange(&pair.near, &pair.far, 2000, NULL), 3000), <,
                  100);
    backend_pair_close(&pair);
}

TEST(sim_links_are_shared_and_buffers_bound_a_long_path) {
    backend_pair pair = network_pair(HIVEI_MILLISECOND);
    backend_side receivers[2] = {pair.far, backend_open(pair.swarm)};
    sim_traits *sender = &network_host(&pair.near)->traits;
    double rates[2];
    sender->up_bytes_per_second = 1e7;
    network_flood(&pair.near, receivers, 2, HIVEI_SECOND, rates);
    CHECK_COMPARE(distance(rates[0], 5e6), <, 1e5);
    CHECK_COMPARE(distance(rates[1], 5e6), <, 1e5);
    // What a slow receiver can't take is left for the other.
    sender->socket_buffer = 100000;
    network_host(&pair.far)->traits.down_bytes_per_second = 2e6;
    network_flood(&pair.near, receivers, 2, HIVEI_SECOND, rates);
    CHECK_COMPARE(distance(rates[0], 2e6), <, 1e5);
    CHECK_COMPARE(distance(rates[1], 8e6), <, 2e5);
    *sender = pair.swarm->world->defaults;
    sender->delay = 99 * HIVEI_MILLISECOND;
    network_flood(&pair.near, receivers + 1, 1, HIVEI_SECOND, rates);
    CHECK_COMPARE(distance(rates[0], 10.0 * 4 * HIVEI_MIB), <, 1e6);
    backend_close(&receivers[1]);
    backend_pair_close(&pair);
}

TEST(sim_reader_that_stops_holds_the_writer_back) {
    static uint8_t bytes[1 << 20];
    backend_pair pair = network_pair(HIVEI_MILLISECOND);
    hivei_request send;
    do {
        backend_start(pair.near.io, &send, HIVEI_SEND, pair.stream.near, bytes, sizeof bytes);
    } while (backend_await(pair.near.io, &send, HIVEI_SECOND) > 0 &&
             network_host(&pair.near)->sent.stream_bytes < 20 * HIVEI_MIB);
    CHECK_EQUAL(network_host(&pair.near)->sent.stream_bytes, 8 * HIVEI_MIB);
    CHECK_COMPARE(backend_do(pair.far.io, HIVEI_RECEIVE, pair.stream.far, bytes, sizeof bytes), >,
                  0);
    CHECK_COMPARE(backend_finish(pair.near.io, &send), >, 0);
    backend_pair_close(&pair);
}

TEST(sim_partition_stalls_streams_until_it_heals) {
    backend_pair pair = network_pair(25 * HIVEI_MILLISECOND);
    sim_world *world = pair.swarm->world;
    CHECK_COMPARE(distance((double)sim_now(world), 50 * HIVEI_MILLISECOND), <, 10);
    network_host(&pair.far)->traits.side = 1;
    hivei_request connect;
    hivei_request receive;
    char byte = 0;
    CHECK_EQUAL(backend_do(pair.near.io, HIVEI_SEND, pair.stream.near, "a", 1), 1);
    backend_dial(pair.near.io, &connect, &pair.far.address);
    backend_start(pair.far.io, &receive, HIVEI_RECEIVE, pair.stream.far, &byte, 1);
    CHECK_EQUAL(network_exchange(&pair.near, &pair.far, 1, NULL), 0);
    CHECK_EQUAL(backend_await(pair.near.io, &connect, 60 * HIVEI_SECOND), -EINPROGRESS);
    CHECK_EQUAL(backend_await(pair.far.io, &receive, 1), -EINPROGRESS);
    network_host(&pair.far)->traits.side = 0;
    CHECK_EQUAL(backend_finish(pair.far.io, &receive), 1);
    CHECK_EQUAL(byte, 'a');
    CHECK_EQUAL(backend_finish(pair.near.io, &connect), 0);
    backend_hang_up(pair.near.io, &connect.socket);
    sim_cut(network_host(&pair.near), network_host(&pair.far), true);
    CHECK_EQUAL(network_exchange(&pair.near, &pair.far, 1, NULL), 0);
    CHECK_EQUAL(network_exchange(&pair.far, &pair.near, 1, NULL), 1);
    sim_cut(network_host(&pair.near), network_host(&pair.far), false);
    CHECK_EQUAL(network_exchange(&pair.near, &pair.far, 1, NULL), 1);
    backend_pair_close(&pair);
}

TEST(sim_nat_admits_only_answers) {
    backend_pair pair = network_pair(HIVEI_MILLISECOND);
    sim_host *host = sim_host_add(pair.swarm->world);
    host->traits.nat = true;
    backend_side hidden = backend_listen(sim_io_open(host), address_of("0.0.0.0:4000"));
    backend_post(&hidden, &pair.near.address, "1");
    CHECK_EQUAL(network_collect(&pair.near, NULL, &hidden.address), 1);
    CHECK_EQUAL(sim_host_at(host->world, &hidden.address), host);
    CHECK_COMPARE(hidden.address.port, !=, 4000);
    CHECK_EQUAL(network_exchange(&pair.near, &hidden, 1, NULL), 1);
    CHECK_EQUAL(network_exchange(&pair.far, &hidden, 1, NULL), 0);
    backend_stream stream = backend_connect(&hidden, &pair.near);
    backend_hang_up(hidden.io, &stream.near);
    backend_hang_up(pair.near.io, &stream.far);
    hivei_request connect;
    backend_dial(pair.near.io, &connect, &hidden.address);
    CHECK_EQUAL(backend_await(pair.near.io, &connect, 200 * HIVEI_SECOND), -ETIMEDOUT);
    backend_hang_up(pair.near.io, &connect.socket);
    CHECK_EQUAL(network_exchange(&pair.near, &hidden, 1, NULL), 0);
    backend_close(&hidden);
    backend_pair_close(&pair);
}

TEST(sim_dead_process_closes_and_dead_machine_is_silent) {
    for (int machine = 0; machine < 2; machine++) {
        backend_pair pair = network_pair(HIVEI_MILLISECOND);
        sim_host *host = network_host(&pair.far);
        int64_t uptime = pair.far.io->now(pair.far.io) - sim_now(host->world);
        if (machine) {
            sim_power_off(host);
        } else {
            sim_kill((sim_process *)pair.far.io);
        }
        hivei_request request;
        char byte = 0;
        backend_start(pair.far.io, &request, HIVEI_SEND, pair.stream.far, "a", 1);
        pair.far.io->flush(pair.far.io);
        pair.far.io->cancel(pair.far.io, &request);
        CHECK_EQUAL(network_exchange(&pair.far, &pair.near, 1, NULL), 0);
        CHECK_EQUAL(backend_do(pair.near.io, HIVEI_SEND, pair.stream.near, "a", 1), 1);
        backend_start(pair.near.io, &request, HIVEI_RECEIVE, pair.stream.near, &byte, 1);
        CHECK_EQUAL(backend_await(pair.near.io, &request, HIVEI_SECOND),
                    machine ? -EINPROGRESS : 0);
        backend_side again = backend_listen(sim_io_open(host), pair.far.address);
        CHECK_EQUAL(backend_finish(pair.near.io, &request), machine ? -ECONNRESET : 0);
        CHECK_EQUAL(again.io->now(again.io) - sim_now(host->world) != uptime, machine);
        CHECK_EQUAL(network_exchange(&pair.near, &again, 1, NULL), 1);
        host->traits.wall_offset = 3600 * HIVEI_SECOND;
        CHECK_EQUAL(again.io->wall_clock(again.io) - pair.near.io->wall_clock(pair.near.io),
                    3600 * HIVEI_SECOND);
        backend_close(&again);
        backend_pair_close(&pair);
    }
}

static bool network_alter(sim_traffic *traffic, void *user) {
    if (traffic->stream && traffic->offset == 0) {
        traffic->data = user;
        traffic->size = 3;
    } else if (traffic->stream) {
        traffic->data[0] = '!';
    } else if (traffic->data[0] == '0') {
        sim_inject(traffic->sender->world, &traffic->from, &traffic->to, hivei_bytes("9", 1));
    }
    return traffic->stream;
}

TEST(sim_hook_drops_alters_and_injects) {
    backend_pair pair = network_pair(HIVEI_MILLISECOND);
    pair.swarm->world->hook = network_alter;
    pair.swarm->world->hook_user = "xyz";
    CHECK_EQUAL(network_exchange(&pair.near, &pair.far, 5, NULL), 1);
    CHECK_EQUAL(backend_do(pair.near.io, HIVEI_SEND, pair.stream.near, "a", 1), 1);
    CHECK_EQUAL(backend_do(pair.near.io, HIVEI_SEND, pair.stream.near, "b", 1), 1);
    for (const char *expected = "xyz!"; *expected; expected++) {
        char byte = 0;
        CHECK_EQUAL(backend_do(pair.far.io, HIVEI_RECEIVE, pair.stream.far, &byte, 1), 1);
        CHECK_EQUAL(byte, *expected);
    }
    backend_pair_close(&pair);
}

// -- Routers, families and addresses --

// Tables that each listen on a wildcard. Closing it closes every socket that they have left.
typedef struct {
    sim_world *world;
    backend_side sides[8];
    size_t count;
} network_lab;

enum {
    NETWORK_PORT = 4000
};

static network_lab network_lab_open(void) {
    network_lab lab = {.world = sim_world_open(1)};
    lab.world->defaults.delay = 10 * HIVEI_MILLISECOND;
    return lab;
}

// Its `address` is the host's outside one.
static backend_side *network_listen(network_lab *lab, sim_host *host, uint16_t port) {
    backend_side *side = &lab->sides[lab->count++];
    *side = backend_listen(sim_io_open(host), sim_ipv4(0, 0, 0, port));
    side->address = sim_address(host, port);
    return side;
}

// With no router, the host is public.
static backend_side *network_add(network_lab *lab, sim_router *router) {
    sim_host *host = sim_host_add(lab->world);
    if (router) {
        sim_host_put_behind(host, router);
    }
    return network_listen(lab, host, NETWORK_PORT);
}

static void network_lab_close(network_lab *lab) {
    for (size_t i = 0; i < lab->count; i++) {
        hivei_io *io = lab->sides[i].io;
        HIVEI_EACH (socket, &((sim_process *)io)->sockets, sim_socket, item) {
            io->close(io, &socket->socket);
        }
        io->destroy(io);
    }
    sim_world_close(lab->world);
}

// Its result is -ECANCELED if nothing came within a second.
static hivei_request network_expect(const backend_side *side, hivei_request_kind kind,
                                    hivei_socket *socket, void *data, size_t size) {
    hivei_request request;
    backend_start(side->io, &request, kind, socket, data, size);
    if (backend_await(side->io, &request, HIVEI_SECOND) == -EINPROGRESS) {
        side->io->cancel(side->io, &request);
    }
    return request;
}

static int network_send(const backend_side *from, hivei_datagram_path path) {
    return from->io->send_datagram(from->io, from->datagrams, &path, hivei_bytes("1", 1));
}

// Where `to` sees a datagram come from. The port is 0 if it did not come.
static hivei_address network_seen(const backend_side *from, hivei_address address,
                                  const backend_side *to) {
    hivei_address seen = {0};
    backend_post(from, &address, "1");
    network_collect(to, NULL, &seen);
    return seen;
}

static bool network_reaches(const backend_side *from, hivei_address address,
                            const backend_side *to) {
    return network_seen(from, address, to).port != 0;
}

static void network_check_address(hivei_address actual, hivei_address expected) {
    hivei_text texts[2] = {hivei_address_text(&actual), hivei_address_text(&expected)};
    CHECK_TEXT(texts[0].text, texts[1].text);
}

static void network_dial_from_port(const backend_side *side, hivei_request *request,
                                   hivei_address to) {
    hivei_address from = sim_ipv4(0, 0, 0, side->address.port);
    *request = (hivei_request){.kind = HIVEI_CONNECT, .address = to};
    CHECK_EQUAL(side->io->open_stream(side->io, &to, &from, &request->socket), 0);
    backend_submit(side->io, request);
    side->io->flush(side->io);
}

// The result of a connect after a second. The stream is closed again.
static int64_t network_try_dial(const backend_side *side, hivei_address to) {
    hivei_request connect;
    backend_dial(side->io, &connect, &to);
    int64_t result = backend_await(side->io, &connect, HIVEI_SECOND);
    side->io->cancel(side->io, &connect);
    backend_hang_up(side->io, &connect.socket);
    return result;
}

// Whether a byte gets through within a second. It does both ways or neither.
static bool network_carries(const backend_side *near, const backend_side *far,
                            backend_stream stream) {
    char byte = 0;
    CHECK_EQUAL(backend_do(near->io, HIVEI_SEND, stream.near, "a", 1), 1);
    CHECK_EQUAL(backend_do(far->io, HIVEI_SEND, stream.far, "b", 1), 1);
    int64_t result = network_expect(far, HIVEI_RECEIVE, stream.far, &byte, 1).result;
    CHECK_EQUAL(network_expect(near, HIVEI_RECEIVE, stream.near, &byte, 1).result, result);
    return result == 1;
}

TEST(sim_router_chooses_ports_as_it_is_set) {
    for (sim_port_choice choice = SIM_PORTS_KEPT; choice <= SIM_PORTS_RANDOM; choice++) {
        network_lab lab = network_lab_open();
        sim_router *router = sim_router_add(lab.world);
        router->mapping = choice;
        backend_side *home = network_add(&lab, router);
        backend_side *mate = network_add(&lab, router);
        backend_side *first = network_add(&lab, NULL);
        backend_side *second = network_add(&lab, NULL);
        hivei_address seen = network_seen(home, first->address, first);
        network_check_address(seen, sim_router_address(router, seen.port));
        network_check_address(network_seen(home, first->address, first), seen);
        CHECK_EQUAL(seen.port == NETWORK_PORT, choice == SIM_PORTS_KEPT);
        CHECK_EQUAL(network_seen(home, second->address, second).port == seen.port,
                    choice != SIM_PORTS_RANDOM);
        hivei_address mate_seen = network_seen(mate, first->address, first);
        CHECK_COMPARE(mate_seen.port, !=, seen.port);
        CHECK(network_reaches(first, seen, home));
        CHECK(network_reaches(first, mate_seen, mate));
        // What UDP has opened is closed to TCP.
        router->filtering = SIM_ADMIT_ALL;
        CHECK_EQUAL(network_try_dial(first, seen), -EINPROGRESS);
        router->rejects = true;
        CHECK_EQUAL(network_try_dial(first, seen), -ECONNREFUSED);
        network_lab_close(&lab);
    }
}

TEST(sim_router_filters_as_it_is_set) {
    for (sim_filtering filtering = SIM_ADMIT_ANSWERS; filtering <= SIM_ADMIT_ALL; filtering++) {
        network_lab lab = network_lab_open();
        sim_router *router = sim_router_add(lab.world);
        router->filtering = filtering;
        router->datagram_timeout = 20 * HIVEI_SECOND;
        backend_side *home = network_add(&lab, router);
        backend_side *known = network_add(&lab, NULL);
        backend_side *other_port = network_listen(&lab, network_host(known), 5000);
        backend_side *stranger = network_add(&lab, NULL);
        CHECK(!network_reaches(known, home->address, home));
        CHECK_EQUAL(network_send(home, (hivei_datagram_path){.to = known->address, .hops = 2}), 0);
        CHECK_EQUAL(network_collect(known, NULL, NULL), 0);
        CHECK(network_reaches(known, home->address, home));
        CHECK_EQUAL(network_reaches(other_port, home->address, home),
                    filtering != SIM_ADMIT_ANSWERS);
        CHECK_EQUAL(network_reaches(stranger, home->address, home), filtering == SIM_ADMIT_ALL);
        sim_run(lab.world, router->datagram_timeout);
        CHECK(!network_reaches(known, home->address, home));
        network_lab_close(&lab);
    }
}

TEST(sim_lans_share_a_range_and_hairpin_only_as_asked) {
    network_lab lab = network_lab_open();
    sim_router *router = sim_router_add(lab.world);
    backend_side *home = network_add(&lab, router);
    backend_side *mate = network_add(&lab, router);
    backend_side *away = network_add(&lab, sim_router_add(lab.world));
    hivei_address inside = sim_own_address(network_host(home), NETWORK_PORT);
    hivei_address mate_inside = sim_own_address(network_host(mate), NETWORK_PORT);
    network_check_address(network_seen(mate, inside, home), mate_inside);
    CHECK_EQUAL(network_try_dial(mate, inside), 0);
    CHECK(network_reaches(away, inside, away));
    CHECK(!network_reaches(away, mate_inside, mate));
    sim_router_forward(router, 80, network_host(home), NETWORK_PORT);
    hivei_address outside = sim_router_address(router, 80);
    network_check_address(network_seen(home, network_seen(away, outside, home), away), outside);
    CHECK_EQUAL(network_try_dial(away, outside), 0);
    CHECK(!network_reaches(mate, outside, home));
    CHECK_EQUAL(network_try_dial(mate, outside), -EINPROGRESS);
    router->hairpin = true;
    network_check_address(network_seen(mate, outside, home), mate->address);
    CHECK_EQUAL(network_try_dial(mate, outside), 0);
    network_lab_close(&lab);
}

TEST(sim_stream_that_is_forgotten_stalls_for_good) {
    enum {
        IDLE,
        FORGET,
        NEW_ROUTER_ADDRESS,
        NEW_HOST_ADDRESS
    };
    for (int cause = IDLE; cause <= NEW_HOST_ADDRESS; cause++) {
        network_lab lab = network_lab_open();
        sim_router *router = sim_router_add(lab.world);
        router->stream_timeout = 30 * HIVEI_SECOND;
        backend_side *home = network_add(&lab, cause == NEW_HOST_ADDRESS ? NULL : router);
        backend_side *far = network_add(&lab, NULL);
        backend_stream stream = backend_connect(home, far);
        sim_run(lab.world, 29 * HIVEI_SECOND);
        CHECK(network_carries(home, far, stream));
        if (cause == IDLE) {
            sim_run(lab.world, 31 * HIVEI_SECOND);
        } else if (cause == NEW_HOST_ADDRESS) {
            sim_host_renumber(network_host(home));
        } else {
            (cause == FORGET ? sim_router_forget : sim_router_renumber)(router);
        }
        CHECK(!home->io->is_stalled(home->io, stream.near));
        CHECK(!network_carries(home, far, stream));
        CHECK(home->io->is_stalled(home->io, stream.near));
        CHECK(network_carries(home, far, backend_connect(home, far)));
        CHECK(!network_carries(home, far, stream));
        hivei_address seen = network_seen(home, far->address, far);
        CHECK_EQUAL(hivei_address_equal(&seen, &home->address), cause <= FORGET);
        CHECK_EQUAL(network_reaches(far, home->address, home), cause <= FORGET);
        CHECK(network_reaches(far, seen, home));
        network_lab_close(&lab);
    }
}

TEST(sim_stream_stalls_by_a_cut_either_way_and_not_by_a_slow_reader) {
    static uint8_t bytes[4096];
    for (int way = 0; way < 3; way++) {
        backend_pair pair = network_pair(HIVEI_MILLISECOND);
        sim_host *near = network_host(&pair.near);
        sim_host *far = network_host(&pair.far);
        far->traits.socket_buffer = 1;
        sim_cut(near, far, way == 1);
        sim_cut(far, near, way == 2);
        backend_do(pair.near.io, HIVEI_SEND, pair.stream.near, bytes, sizeof bytes);
        sim_run(near->world, 1390 * HIVEI_MILLISECOND);
        CHECK(!pair.near.io->is_stalled(pair.near.io, pair.stream.near));
        sim_run(near->world, 20 * HIVEI_MILLISECOND);
        CHECK_EQUAL(pair.near.io->is_stalled(pair.near.io, pair.stream.near), way != 0);
        backend_pair_close(&pair);
    }
}

TEST(sim_connects_that_cross_become_one_stream) {
    enum {
        PUBLIC,
        FIREWALLS,
        ROUTERS,
        RANDOM_PORTS
    };
    for (int kind = PUBLIC; kind <= RANDOM_PORTS; kind++) {
        network_lab lab = network_lab_open();
        lab.world->defaults.blocks_streams = kind == FIREWALLS;
        sim_router *router = sim_router_add(lab.world);
        router->mapping = kind == RANDOM_PORTS ? SIM_PORTS_RANDOM : SIM_PORTS_KEPT;
        backend_side *near = network_add(&lab, kind >= ROUTERS ? router : NULL);
        backend_side *far = network_add(&lab, kind >= ROUTERS ? sim_router_add(lab.world) : NULL);
        hivei_request connects[3];
        network_dial_from_port(near, &connects[0], far->address);
        sim_run(lab.world, (kind == PUBLIC ? 5 : 500) * HIVEI_MILLISECOND);
        network_dial_from_port(far, &connects[1], near->address);
        network_dial_from_port(far, &connects[2], near->address);
        CHECK_EQUAL(backend_finish(far->io, &connects[2]), -EADDRNOTAVAIL);
        int expected = kind == RANDOM_PORTS ? -ETIMEDOUT : 0;
        CHECK_EQUAL(backend_await(near->io, &connects[0], 200 * HIVEI_SECOND), expected);
        CHECK_EQUAL(backend_await(far->io, &connects[1], 200 * HIVEI_SECOND), expected);
        backend_stream stream = {connects[0].socket, connects[1].socket};
        CHECK(kind == RANDOM_PORTS || network_carries(near, far, stream));
        CHECK_EQUAL(network_host(near)->received.connections, 0);
        CHECK_EQUAL(network_host(far)->received.connections, 0);
        network_lab_close(&lab);
    }
}

TEST(sim_dial_from_a_port_again_resets_the_stream_that_was_lost) {
    network_lab lab = network_lab_open();
    sim_router *router = sim_router_add(lab.world);
    backend_side *home = network_add(&lab, router);
    backend_side *far = network_add(&lab, NULL);
    hivei_request accepts[2];
    for (size_t i = 0; i < 2; i++) {
        hivei_request connect;
        network_dial_from_port(home, &connect, far->address);
        CHECK_EQUAL(backend_finish(home->io, &connect), 0);
        accepts[i] = network_expect(far, HIVEI_ACCEPT, far->listener, NULL, 0);
        network_check_address(accepts[i].address, home->address);
        sim_router_forget(router);
        backend_hang_up(home->io, &connect.socket);
    }
    char byte = 0;
    CHECK_EQUAL(backend_do(far->io, HIVEI_RECEIVE, accepts[0].accepted, &byte, 1), -ECONNRESET);
    network_lab_close(&lab);
}

TEST(sim_families_meet_only_their_own) {
    network_lab lab = network_lab_open();
    backend_side *four = network_add(&lab, NULL);
    lab.world->defaults.ipv6 = true;
    backend_side *six = network_add(&lab, NULL);
    lab.world->defaults.dual_stack = true;
    backend_side *both = network_add(&lab, NULL);
    backend_side *home = network_add(&lab, sim_router_add(lab.world));
    hivei_address source;
    CHECK_EQUAL(network_send(four, (hivei_datagram_path){.to = six->address}), ENETUNREACH);
    CHECK_EQUAL(network_try_dial(six, four->address), -ENETUNREACH);
    CHECK_EQUAL(six->io->source_host(six->io, &four->address, &source), ENETUNREACH);
    CHECK(network_reaches(four, both->address, both));
    CHECK_EQUAL(network_try_dial(six, sim_ipv6_address(network_host(both), NETWORK_PORT)), 0);
    hivei_address home_six = sim_ipv6_address(network_host(home), NETWORK_PORT);
    CHECK(!network_reaches(six, home_six, home));
    network_check_address(network_seen(home, six->address, six), home_six);
    CHECK(network_reaches(six, home_six, home));
    CHECK_EQUAL(network_try_dial(six, home_six), -EINPROGRESS);
    CHECK(network_carries(home, six, backend_connect(home, six)));
    network_lab_close(&lab);
}

TEST(sim_host_has_several_addresses_and_a_name_for_them) {
    network_lab lab = network_lab_open();
    backend_side *other = network_add(&lab, NULL);
    lab.world->defaults.dual_stack = true;
    backend_side *side = network_add(&lab, NULL);
    hivei_address bridge = sim_host_add_address(network_host(side), false);
    hivei_address second = sim_host_add_address(network_host(side), true);
    hivei_address found[8];
    size_t count = 8;
    CHECK_EQUAL(side->io->own_hosts(side->io, found, &count), 0);
    CHECK_EQUAL(count, 4);
    CHECK(!network_reaches(other, sim_with_port(bridge, NETWORK_PORT), side));
    CHECK_EQUAL(network_try_dial(other, sim_with_port(second, NETWORK_PORT)), 0);
    network_send(other, (hivei_datagram_path){.to = sim_with_port(second, NETWORK_PORT)});
    network_check_address(network_expect(side, HIVEI_RECEIVE_FROM, side->datagrams, found, 1).local,
                          second);
    network_check_address(network_seen(side, other->address, other), side->address);
    CHECK_EQUAL(network_send(side, (hivei_datagram_path){other->address, second, 0}), 0);
    CHECK_EQUAL(network_send(side, (hivei_datagram_path){other->address, bridge, 0}), 0);
    CHECK_EQUAL(network_collect(other, NULL, found), 1);
    network_check_address(found[0], sim_with_port(second, NETWORK_PORT));
    CHECK_EQUAL(network_send(other, (hivei_datagram_path){side->address, second, 0}), EINVAL);
    sim_host_name(network_host(side), "server");
    CHECK_EQUAL(other->io->resolve(other->io, "server", found, &count), 0);
    CHECK_EQUAL(count, 3);
    network_check_address(found[2], second);
    sim_name_forget(lab.world, "server");
    CHECK_EQUAL(other->io->resolve(other->io, "server", found, &count), ENOENT);
    network_lab_close(&lab);
}

TEST(sim_firewall_drops_only_new_flows_of_its_protocol) {
    for (int streams = 0; streams < 2; streams++) {
        network_lab lab = network_lab_open();
        backend_side *other = network_add(&lab, NULL);
        backend_side *side = network_add(&lab, NULL);
        network_host(side)->traits.blocks_streams = streams;
        network_host(side)->traits.blocks_datagrams = !streams;
        CHECK_EQUAL(network_reaches(other, side->address, side), streams);
        CHECK_EQUAL(network_try_dial(other, side->address), streams ? -EINPROGRESS : 0);
        CHECK(network_reaches(side, other->address, other));
        CHECK(network_reaches(other, side->address, side));
        CHECK(network_carries(side, other, backend_connect(side, other)));
        network_lab_close(&lab);
    }
}

// Sends the gateway a request, and checks the reply. Both are in hex.
static void network_ask_router(const backend_side *side, const char *request, const char *reply) {
    uint8_t bytes[64];
    uint8_t expected[64] = {0};
    hivei_datagram_path path = {0};
    CHECK_EQUAL(side->io->gateway(side->io, &path.to), 0);
    path.to.port = 5351;
    size_t size = from_hex(bytes, sizeof bytes, request);
    side->io->send_datagram(side->io, side->datagrams, &path, hivei_bytes(bytes, size));
    int64_t result = network_expect(side, HIVEI_RECEIVE_FROM, side->datagrams, bytes, 64).result;
    size = from_hex(expected, sizeof expected, reply);
    CHECK_EQUAL(HIVEI_MAX(result, 0), size);
    // The epoch depends on how long the test has taken.
    memset(bytes + (expected[0] == 2 ? 8 : 4), 0, 4);
    CHECK_BYTES(bytes, expected, size);
}

// For TCP from port 80 to 4000. The hosts are IPv4's, and all is in hex.
#define NETWORK_PCP_MAP(nonce, host)                                                               \
    "0000000000000000000000" nonce "-06000000-0fa0-0050-00000000000000000000ffff" host
#define NETWORK_PCP_REQUEST(seconds, client, nonce)                                                \
    "02010000-0000" seconds "-00000000000000000000ffff" client NETWORK_PCP_MAP(nonce, "00000000")
#define NETWORK_PCP_REPLY(result, seconds, nonce, host)                                            \
    "028100" result "-0000" seconds                                                                \
    "-00000000-000000000000000000000000" NETWORK_PCP_MAP(nonce, host)

TEST(sim_router_maps_ports_by_pcp) {
    static const char map[] = NETWORK_PCP_REQUEST("1c20", "c0a80002", "01");
    static const char granted[] = NETWORK_PCP_REPLY("00", "003c", "01", "0b000000");
    network_lab lab = network_lab_open();
    sim_router *router = sim_router_add(lab.world);
    backend_side *home = network_add(&lab, router);
    backend_side *far = network_add(&lab, NULL);
    hivei_address outside = sim_router_address(router, 80);
    network_ask_router(home, map, "");
    router->port_mapping = SIM_MAPS_BY_PCP;
    router->longest_mapping = 60 * HIVEI_SECOND;
    network_ask_router(home, NETWORK_PCP_REQUEST("1c20", "c0a80003", "01"),
                       NETWORK_PCP_REPLY("0c", "0708", "01", "00000000"));
    for (int renewal = 0; renewal < 2; renewal++) {
        network_ask_router(home, map, granted);
        sim_run(lab.world, 50 * HIVEI_SECOND);
    }
    network_ask_router(home, NETWORK_PCP_REQUEST("0000", "c0a80002", "02"),
                       NETWORK_PCP_REPLY("02", "0708", "02", "00000000"));
    CHECK_EQUAL(sim_router_mappings(router), 1);
    CHECK_EQUAL(network_try_dial(far, outside), 0);
    CHECK(!network_reaches(far, outside, home));
    sim_run(lab.world, 10 * HIVEI_SECOND);
    CHECK_EQUAL(sim_router_mappings(router), 0);
    CHECK_EQUAL(network_try_dial(far, outside), -EINPROGRESS);
    network_ask_router(home, map, granted);
    network_ask_router(home, NETWORK_PCP_REQUEST("0000", "c0a80002", "01"),
                       NETWORK_PCP_REPLY("00", "0000", "01", "00000000"));
    CHECK_EQUAL(network_try_dial(far, outside), -EINPROGRESS);
    network_ask_router(home, map, granted);
    sim_router_forget(router);
    CHECK_EQUAL(sim_router_mappings(router), 0);
    network_lab_close(&lab);
}

TEST(sim_router_maps_ports_by_nat_pmp) {
    network_lab lab = network_lab_open();
    sim_router *router = sim_router_add(lab.world);
    router->port_mapping = SIM_MAPS_BY_NAT_PMP;
    backend_side *home = network_add(&lab, router);
    backend_side *far = network_add(&lab, NULL);
    hivei_address outside = sim_router_address(router, 80);
    network_ask_router(home, NETWORK_PCP_REQUEST("1c20", "c0a80002", "01"), "00810001-00000000");
    network_ask_router(home, "0000", "00800000-00000000-0b000000");
    network_ask_router(home, "00010000-0fa0-0050-00001c20", "00810000-00000000-0fa0-0050-00001c20");
    CHECK(network_reaches(far, outside, home));
    CHECK_EQUAL(network_try_dial(far, outside), -EINPROGRESS);
    network_ask_router(home, "00020000-0fa0-0050-00001c20", "00820000-00000000-0fa0-0050-00001c20");
    CHECK_EQUAL(network_try_dial(far, outside), 0);
    network_ask_router(home, "00020000-0fa0-0000-00000000", "00820000-00000000-0fa0-0000-00000000");
    CHECK_EQUAL(sim_router_mappings(router), 1);
    CHECK_EQUAL(network_try_dial(far, outside), -EINPROGRESS);
    network_lab_close(&lab);
}

// >>identity_file: key files as tools and people save them

// The example key of RFC 8410, and its seed.
#define IDENTITY_BASE64 "MC4CAQAwBQYDK2VwBCIEINTuctv5E1hK1bbY8fdp+K06/nwoy/HU++CXqI9EdVhC"
#define IDENTITY_SEED "d4ee72dbf913584ad5b6d8f1f769f8ad3afe7c28cbf1d4fbe097a88f44755842"
#define IDENTITY_PEM(label, body) "-----BEGIN " label "-----\n" body "\n-----END " label "-----\n"
#define IDENTITY_KEY(body) IDENTITY_PEM("PRIVATE KEY", body)

// A path in a new folder, at which there is no file yet.
typedef struct {
    char folder[32];
    char path[64];
} identity_temp;

static identity_temp identity_temp_open(void) {
    identity_temp temp = {.folder = "/tmp/hive-identity-XXXXXX"};
    CHECK(mkdtemp(temp.folder));
    snprintf(temp.path, sizeof temp.path, "%s/key.pem", temp.folder);
    return temp;
}

static void identity_temp_close(const identity_temp *temp) {
    unlink(temp->path);
    CHECK_EQUAL(rmdir(temp->folder), 0);
}

static hive_status identity_load_bytes(hive_identity *identity, hive_bytes text,
                                       hive_error *error) {
    identity_temp temp = identity_temp_open();
    FILE *file = fopen(temp.path, "wb");
    CHECK(file);
    CHECK_EQUAL(fwrite(text.data, 1, text.size, file), text.size);
    CHECK_EQUAL(fclose(file), 0);
    hive_status status = hive_identity_load(identity, temp.path, error);
    if (status != HIVE_OK) {
        // A file that can't be used is never replaced.
        CHECK_EQUAL(hivei_identity_load_or_create(identity, temp.path, NULL), status);
    }
    identity_temp_close(&temp);
    return status;
}

static void identity_check_loads(hive_bytes text) {
    hive_identity identity = {0};
    CHECK_EQUAL(identity_load_bytes(&identity, text, NULL), HIVE_OK);
    CHECK(equals_hex(identity.seed, 32, IDENTITY_SEED));
    CHECK(equals_hex(&identity.id, 32,
                     "19bf44096984cdfe8541bac167dc3b96c85086aa30b6b6cb0c5c38ad703166e1"));
}

TEST(identity_file_base64_maps_exactly_the_alphabet) {
    const char *alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    for (unsigned symbol = 0; symbol < 256; symbol++) {
        const char *found = symbol ? strchr(alphabet, (int)symbol) : NULL;
        CHECK_EQUAL(hivei_base64_map(symbol, 0), found ? found - alphabet : -1);
        CHECK_EQUAL(hivei_base64_map(symbol, 1), symbol < 64 ? alphabet[symbol] : -1);
    }
}

TEST(identity_file_loads_however_it_was_saved) {
    const char *plain = IDENTITY_KEY(IDENTITY_BASE64);
    // The last two are of version 1, which adds the public key, and the last has an attribute too.
    const char *others[] = {
        "\xef\xbb\xbf-----BEGIN PRIVATE KEY-----\r\n" IDENTITY_BASE64
        "\r\n-----END PRIVATE KEY-----\r\n",
        "  -----BEGIN PRIVATE KEY----- \t" IDENTITY_BASE64 " -----END PRIVATE KEY-----",
        ("Worker 3\n" IDENTITY_PEM("CERTIFICATE", "AAAA")
             IDENTITY_KEY(IDENTITY_BASE64) "priv: d4\n"),
        IDENTITY_KEY("MFECAQEwBQYDK2VwBCIEINTuctv5E1hK1bbY8fdp+K06/nwoy/HU++CXqI9EdVhC\n"
                     "gSEAGb9ECWmEzf6FQbrBZ9w7lshQhqowtrbLDFw4rXAxZuE="),
        IDENTITY_KEY("MIGFAgEBMAUGAytlcAQiBCDU7nLb+RNYStW22PH3afitOv58KMvx1Pvgl6iPRHVY\n"
                     "QqAyMDAGCiqGSIb3DQEJCRQxIgwgYSBuYW1lIGxvbmcgZW5vdWdoIGZvciB0d28g\n"
                     "Ynl0ZXOBIQAZv0QJaYTN/oVBusFn3DuWyFCGqjC2tssMXDitcDFm4Q==")};
    identity_check_loads(hivei_bytes_of_text(plain));
    for (size_t i = 0; i < HIVEI_COUNT(others); i++) {
        identity_check_loads(hivei_bytes_of_text(others[i]));
    }
    uint16_t utf16[200] = {0xfeff};
    for (size_t i = 0; plain[i]; i++) {
        utf16[1 + i] = (uint8_t)plain[i];
    }
    identity_check_loads(hivei_bytes(utf16, 2 + 2 * strlen(plain)));
}

TEST(identity_file_says_what_a_wrong_file_holds) {
    static const char *const cases[][2] = {
        {"", "holds nothing"},
        {"hello", "no PEM block"},
        {IDENTITY_PEM("ENCRYPTED PRIVATE KEY", "AAAA"), "encrypted"},
        {IDENTITY_PEM("OPENSSH PRIVATE KEY", "AAAA"), "OpenSSH"},
        {IDENTITY_PEM("RSA PRIVATE KEY", "AAAA"), "RSA"},
        {IDENTITY_PEM("PUBLIC KEY", "AAAA"), "only a public key"},
        {IDENTITY_KEY("MIIEvQIBADANBgkqhkiG9w0BAQEFAASC"), "RSA"},
        {IDENTITY_KEY("MIGHAgEAMBMGByqGSM49AgEGCCqGSM49"), "ECDSA"},
        {IDENTITY_KEY("MC4CAQAwBQYDK2VuBCIEINTuctv5E1hK1bbY8fdp+K06/nwoy/HU++CXqI9EdVhC"),
         "X25519"},
        {IDENTITY_KEY(""), "damaged"},
        {IDENTITY_KEY("MC4CAQAwBQYDK2VwBCIEINTuctv5E1hK1bbY8fdp+K06/nwoy/HU++CXqI9EdVh"),
         "damaged"},
        {IDENTITY_KEY(IDENTITY_BASE64 "AAAA"), "damaged"},
        {IDENTITY_KEY(IDENTITY_BASE64 "!"), "damaged"},
        {"-----BEGIN PRIVATE KEY-----\n" IDENTITY_BASE64, "cut short"},
        {IDENTITY_KEY("MFECAQEwBQYDK2VwBCIEINTuctv5E1hK1bbY8fdp+K06/nwoy/HU++CXqI9EdVhC\n"
                      "gSEA4WYxcK04XAzLtrYwqoZQyJY73GfBukGF/s2EaQlEvxk="),
         "doesn't belong"}};
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_identity identity = {0};
        hive_error error = {0};
        CHECK_EQUAL(identity_load_bytes(&identity, hivei_bytes_of_text(cases[i][0]), &error),
                    HIVE_E_FORMAT);
        CHECK_CONTAINS(error.message, cases[i][1]);
        CHECK_CONTAINS(error.message, "key.pem");
        CHECK_BYTES(&identity, &(hive_identity){0}, sizeof identity);
    }
}

TEST(identity_file_parser_survives_damage) {
    FOR_SEEDS(2000, 200000) {
        uint64_t random = test_seed;
        char text[] = IDENTITY_KEY(IDENTITY_BASE64);
        size_t size = sizeof text - 1;
        size_t at = random_next(&random) % size;
        size_t cut = random_next(&random) % 4 % (size - at);
        text[at] = (char)random_next(&random);
        memmove(text + at + 1, text + at + 1 + cut, size - at - cut);
        hive_identity identity;
        hive_identity derived;
        if (!hivei_identity_parse(&identity, text, size - cut)) {
            hive_identity_from_seed(&derived, identity.seed);
            CHECK(hivei_id_equal(&derived.id, &identity.id));
        }
    }
}

TEST(identity_file_has_a_size_limit) {
    static char text[HIVEI_IDENTITY_MAX_FILE + 1] = IDENTITY_KEY(IDENTITY_BASE64);
    memset(text + strlen(IDENTITY_KEY(IDENTITY_BASE64)), '#',
           sizeof text - strlen(IDENTITY_KEY(IDENTITY_BASE64)));
    identity_check_loads(hivei_bytes(text, sizeof text - 1));
    hive_identity identity;
    hive_error error = {0};
    CHECK_EQUAL(identity_load_bytes(&identity, hivei_bytes(text, sizeof text), &error),
                HIVE_E_LIMIT);
    CHECK_CONTAINS(error.message, "32 KiB");
}

TEST(identity_file_saves_as_openssl_does_and_never_overwrites) {
    identity_temp temp = identity_temp_open();
    hive_identity identity;
    hive_identity other;
    hive_error error = {0};
    CHECK_EQUAL(hive_identity_load(&identity, temp.path, &error), HIVE_E_NOT_FOUND);
    CHECK_CONTAINS(error.message, temp.path);
    CHECK_EQUAL(hive_identity_load(&identity, temp.folder, NULL), HIVE_E_SYSTEM);
    CHECK_EQUAL(hive_identity_load(&identity, NULL, NULL), HIVE_E_INVALID);
    from_hex(identity.seed, 32, IDENTITY_SEED);
    hive_identity_from_seed(&identity, identity.seed);
    CHECK_EQUAL(hive_identity_save(&identity, "", NULL), HIVE_E_INVALID);
    CHECK_EQUAL(hive_identity_save(&identity, temp.path, NULL), HIVE_OK);
    CHECK_EQUAL(hive_identity_generate(&other, NULL), HIVE_OK);
    CHECK_EQUAL(hive_identity_save(&other, temp.path, &error), HIVE_E_SYSTEM);
    CHECK_CONTAINS(error.message, "exists");

    char text[200] = "";
    size_t size = 0;
    struct stat facts;
    CHECK_EQUAL(hivei_file_read(temp.path, text, sizeof text - 1, &size), 0);
    CHECK_TEXT(text, IDENTITY_KEY(IDENTITY_BASE64));
    CHECK_EQUAL(stat(temp.path, &facts), 0);
    CHECK_EQUAL(facts.st_mode & 0777, 0600);
    identity_temp_close(&temp);
    CHECK_EQUAL(hivei_identity_load_or_create(&other, temp.path, &error), HIVE_E_SYSTEM);
    CHECK_CONTAINS(error.message, "can't create");
}

typedef struct {
    const char *path;
    hive_identity identity;
    hive_status status;
} identity_racer;

static void *identity_race(void *argument) {
    identity_racer *racer = argument;
    racer->status = hivei_identity_load_or_create(&racer->identity, racer->path, NULL);
    return NULL;
}

TEST(identity_file_racing_creators_end_with_one_key) {
    hive_id previous = {{0}};
    FOR_SEEDS(5, 100) {
        identity_temp temp = identity_temp_open();
        identity_racer racers[6];
        pthread_t threads[HIVEI_COUNT(racers)];
        for (size_t i = 0; i < HIVEI_COUNT(racers); i++) {
            racers[i].path = temp.path;
            CHECK_EQUAL(pthread_create(&threads[i], NULL, identity_race, &racers[i]), 0);
        }
        for (size_t i = 0; i < HIVEI_COUNT(racers); i++) {
            pthread_join(threads[i], NULL);
        }
        identity_temp_close(&temp);
        for (size_t i = 0; i < HIVEI_COUNT(racers); i++) {
            CHECK_EQUAL(racers[i].status, HIVE_OK);
            CHECK(hivei_id_equal(&racers[i].identity.id, &racers[0].identity.id));
        }
        CHECK(!hivei_id_equal(&racers[0].identity.id, &previous));
        previous = racers[0].identity.id;
    }
}

// >>checkpoint_file: files that are replaced whole, whatever goes wrong

#include <glob.h>

// A new folder, in which `path` holds the sample.
typedef struct {
    char folder[32];
    char path[64];
} checkpoint_temp;

static checkpoint_temp checkpoint_temp_open(void) {
    checkpoint_temp temp = {.folder = "/tmp/hive-checkpoint-XXXXXX"};
    CHECK(mkdtemp(temp.folder));
    snprintf(temp.path, sizeof temp.path, "%s/model", temp.folder);
    CHECK_EQUAL(hive_checkpoint_save(temp.path, safetensors_sample(), NULL), HIVE_OK);
    return temp;
}

// Fails if anything else was left there.
static void checkpoint_temp_close(const checkpoint_temp *temp) {
    CHECK_EQUAL(unlink(temp->path), 0);
    CHECK_EQUAL(rmdir(temp->folder), 0);
}

static hivei_text checkpoint_beside(const checkpoint_temp *temp, const char *name) {
    hivei_text path;
    snprintf(path.text, sizeof path.text, "%s/%s", temp->folder, name);
    return path;
}

static bool checkpoint_holds_sample(const char *path) {
    uint8_t file[sizeof safetensors_kept];
    size_t size = 0;
    return hivei_file_read(path, file, sizeof file, &size) == 0 &&
           hivei_bytes_equal(hivei_bytes(file, size), safetensors_kept_bytes());
}

static unsigned checkpoint_mode(const char *path) {
    struct stat status;
    CHECK_EQUAL(lstat(path, &status), 0);
    return status.st_mode;
}

// A megabyte.
static const hive_bundle *checkpoint_larger(void) {
    static float values[1 << 18] = {0};
    static const hive_tensor tensor = {.data = values, .count = HIVEI_COUNT(values), .name = "w"};
    static const hive_bundle bundle = {.tensors = &tensor, .tensor_count = 1};
    return &bundle;
}

TEST(checkpoint_file_replaces_a_file_and_keeps_its_mode) {
    mode_t mask = umask(027);
    checkpoint_temp temp = checkpoint_temp_open();
    CHECK(checkpoint_holds_sample(temp.path));
    CHECK_EQUAL(checkpoint_mode(temp.path) & 0777, 0640);
    CHECK_EQUAL(chmod(temp.path, 0606), 0);
    CHECK_EQUAL(hive_checkpoint_probe(temp.path, checkpoint_larger(), NULL), HIVE_OK);
    hive_bundle *loaded = hive_checkpoint_load(temp.path, NULL);
    CHECK(loaded);
    CHECK_EQUAL(*(int64_t *)hive_bundle_find(loaded, "step")->data, 7);
    hive_checkpoint_free(loaded);
    CHECK_EQUAL(hive_checkpoint_save(temp.path, NULL, NULL), HIVE_OK);
    umask(mask);
    CHECK_EQUAL(checkpoint_mode(temp.path) & 0777, 0606);
    loaded = hive_checkpoint_load(temp.path, NULL);
    CHECK(loaded);
    CHECK_EQUAL(loaded->tensor_count, 0);
    CHECK_EQUAL(loaded->metadata.size, 0);
    hive_checkpoint_free(loaded);
    hive_checkpoint_free(NULL);
    checkpoint_temp_close(&temp);
}

TEST(checkpoint_file_writes_through_symbolic_links) {
    checkpoint_temp temp = checkpoint_temp_open();
    hivei_text relative = checkpoint_beside(&temp, "relative");
    hivei_text absolute = checkpoint_beside(&temp, "absolute");
    CHECK_EQUAL(symlink("model", relative.text), 0);
    CHECK_EQUAL(symlink(relative.text, absolute.text), 0);
    CHECK_EQUAL(hive_checkpoint_save(absolute.text, NULL, NULL), HIVE_OK);
    CHECK(!checkpoint_holds_sample(temp.path));
    CHECK_EQUAL(unlink(temp.path), 0);
    CHECK_EQUAL(hive_checkpoint_save(absolute.text, safetensors_sample(), NULL), HIVE_OK);
    CHECK(checkpoint_holds_sample(temp.path));
    CHECK(S_ISLNK(checkpoint_mode(absolute.text)));
    CHECK(S_ISLNK(checkpoint_mode(relative.text)));
    CHECK_EQUAL(unlink(relative.text), 0);
    CHECK_EQUAL(symlink("absolute", relative.text), 0);
    CHECK_EQUAL(hive_checkpoint_save(absolute.text, NULL, NULL), HIVE_E_SYSTEM);
    CHECK_EQUAL(unlink(relative.text), 0);
    CHECK_EQUAL(unlink(absolute.text), 0);
    checkpoint_temp_close(&temp);
}

static void checkpoint_check_refused(const char *path, hive_status status, const char *on_load,
                                     const char *on_save) {
    hive_error error;
    CHECK(!hive_checkpoint_load(path, &error));
    CHECK_EQUAL(error.status, status);
    CHECK_CONTAINS(error.message, on_load);
    CHECK_EQUAL(hive_checkpoint_save(path, NULL, &error), status);
    CHECK_CONTAINS(error.message, on_save);
    CHECK_EQUAL(hive_checkpoint_probe(path, NULL, NULL), status);
}

TEST(checkpoint_file_says_what_is_wrong_with_a_path) {
    checkpoint_temp temp = checkpoint_temp_open();
    checkpoint_check_refused(NULL, HIVE_E_INVALID, "needs a path", "needs a path");
    checkpoint_check_refused(temp.folder, HIVE_E_SYSTEM, "a folder", "a folder");
    checkpoint_check_refused(checkpoint_beside(&temp, "absent/model").text, HIVE_E_NOT_FOUND,
                             "absent/model: No such file", "no such folder");
    hivei_text named_pipe = checkpoint_beside(&temp, "pipe");
    CHECK_EQUAL(mkfifo(named_pipe.text, 0600), 0);
    checkpoint_check_refused(named_pipe.text, HIVE_E_SYSTEM, "a pipe", "a pipe");
    CHECK_EQUAL(unlink(named_pipe.text), 0);

    char path[2 * HIVEI_MAX_PATH];
    snprintf(path, sizeof path, "%s/%0*d", temp.folder, HIVEI_MAX_PATH, 0);
    checkpoint_check_refused(path, HIVE_E_SYSTEM, "too long", "too long");
    path[strlen(temp.folder) + 1 + NAME_MAX] = '\0';
    CHECK_EQUAL(hive_checkpoint_save(path, NULL, NULL), HIVE_OK);
    CHECK_EQUAL(unlink(path), 0);
    checkpoint_temp_close(&temp);
}

static void checkpoint_die(int signal_number) {
    (void)signal_number;
    raise(SIGKILL);
}

// A child saves with room for only `room` bytes, and meets the end of it in `handler`. Returns what
// waitpid says of it.
static int checkpoint_save_limited(const char *path, rlim_t room, void (*handler)(int)) {
    pid_t child = fork();
    if (child == 0) {
        struct rlimit limit = {room, room};
        bool refused = signal(SIGXFSZ, handler) != SIG_ERR && !setrlimit(RLIMIT_FSIZE, &limit) &&
                       hive_checkpoint_save(path, checkpoint_larger(), NULL) == HIVE_E_SYSTEM &&
                       hive_checkpoint_probe(path, checkpoint_larger(), NULL) == HIVE_E_SYSTEM;
        _exit(!refused);
    }
    int status = 0;
    CHECK_COMPARE(child, >, 0);
    CHECK_EQUAL(waitpid(child, &status, 0), child);
    return status;
}

static const rlim_t checkpoint_cuts[] = {0, 5, 40, 4096, 1 << 20};

TEST(checkpoint_file_stays_whole_when_killed_in_mid_save) {
    checkpoint_temp temp = checkpoint_temp_open();
    for (size_t i = 0; i < HIVEI_COUNT(checkpoint_cuts); i++) {
        int status = checkpoint_save_limited(temp.path, checkpoint_cuts[i], checkpoint_die);
        CHECK(WIFSIGNALED(status));
        CHECK_EQUAL(WTERMSIG(status), SIGKILL);
        CHECK(checkpoint_holds_sample(temp.path));
        glob_t left_files;
        struct stat left_file;
        CHECK_EQUAL(glob(checkpoint_beside(&temp, "model.*.tmp").text, 0, NULL, &left_files), 0);
        CHECK_EQUAL(stat(left_files.gl_pathv[0], &left_file), 0);
        CHECK_EQUAL(unlink(left_files.gl_pathv[0]), 0);
        CHECK_EQUAL(left_file.st_size, checkpoint_cuts[i]);
        globfree(&left_files);
    }
    checkpoint_temp_close(&temp);
}

TEST(checkpoint_file_stays_whole_and_alone_when_there_is_no_room) {
    checkpoint_temp temp = checkpoint_temp_open();
    for (size_t i = 0; i < HIVEI_COUNT(checkpoint_cuts); i++) {
        CHECK_EQUAL(checkpoint_save_limited(temp.path, checkpoint_cuts[i], SIG_IGN), 0);
        CHECK(checkpoint_holds_sample(temp.path));
    }
    checkpoint_temp_close(&temp);
}

TEST(checkpoint_file_makes_no_second_copy) {
    checkpoint_temp temp = checkpoint_temp_open();
    test_memory memory = {0};
    hive_allocator allocator = memory_allocator(&memory);
    hivei_owned_bundle owned = {0};
    CHECK_EQUAL(hivei_checkpoint_with_temp(&allocator, temp.path, checkpoint_larger(),
                                           hivei_checkpoint_replace, NULL, NULL),
                HIVE_OK);
    CHECK_COMPARE(memory.peak_bytes, <, 4096);
    CHECK_EQUAL(hivei_checkpoint_load(&allocator, &owned, temp.path, NULL), HIVE_OK);
    CHECK_COMPARE(memory.peak_bytes, <, HIVEI_MIB + 4096);
    hivei_owned_free(&allocator, &owned);
    checkpoint_temp_close(&temp);
}

TEST(checkpoint_file_survives_each_failed_allocation) {
    checkpoint_temp temp = checkpoint_temp_open();
    hive_bundle bundle = *safetensors_sample();
    const hive_bytes metadata[] = {bundle.metadata, hivei_bytes("\x81\xa1k\xa1v", 5)};
    for (size_t i = 0; i < HIVEI_COUNT(metadata); i++) {
        bundle.metadata = metadata[i];
        hive_status status = HIVE_E_MEMORY;
        for (size_t number = 1; status != HIVE_OK; number++) {
            test_memory memory = {.failing = number};
            hive_allocator allocator = memory_allocator(&memory);
            hivei_owned_bundle owned = {0};
            status = hivei_checkpoint_with_temp(&allocator, temp.path, &bundle,
                                                hivei_checkpoint_replace, NULL, NULL);
            if (status == HIVE_OK) {
                status = hivei_checkpoint_load(&allocator, &owned, temp.path, NULL);
            }
            CHECK_EQUAL(status, memory_has_failed(&memory) ? HIVE_E_MEMORY : HIVE_OK);
            CHECK_EQUAL(memory.live_blocks > 0, status == HIVE_OK);
            hivei_owned_free(&allocator, &owned);
            CHECK_EQUAL(memory.live_blocks, 0);
        }
    }
    checkpoint_temp_close(&temp);
}

// A sparse file stands for a large one, and only its last tensor is read.
TEST(checkpoint_file_has_offsets_beyond_4_gib) {
    if (sizeof(size_t) < 8) {
        SKIP("a 32-bit process can't hold such a checkpoint");
    }
    checkpoint_temp temp = checkpoint_temp_open();
    uint8_t last[4] = {0};
    uint64_t large = (uint64_t)5 << 30;
    hive_tensor tensors[] = {{.data = last, .count = (size_t)large, .dtype = HIVE_U8},
                             {.data = last, .count = 4, .dtype = HIVE_U8}};
    hive_bundle bundle = {.tensors = tensors, .tensor_count = 2};
    hivei_buffer head = {0};
    CHECK_EQUAL(hivei_safetensors_make_head(&sim_allocator, &head, &bundle, NULL), HIVE_OK);
    int file = open(temp.path, O_RDWR | O_TRUNC);
    CHECK_EQUAL(hivei_file_write(file, head.data, head.size), 0);
    CHECK_EQUAL(pwrite(file, "end", 3, (off_t)(head.size + large)), 3);
    hive_error error;
    CHECK(!hive_checkpoint_load(temp.path, &error));
    CHECK_CONTAINS(error.message, "1 of its 5368709124 bytes of data are missing");
    CHECK_EQUAL(hivei_checkpoint_read(&file, head.size + large, last, 4, &error), HIVE_E_FORMAT);
    CHECK_CONTAINS(error.message, "while it was being read");
    CHECK_BYTES(last, "end", 4);
    close(file);
    hivei_buffer_free(&sim_allocator, &head);
    checkpoint_temp_close(&temp);
}

// >>timers: the heap against a plain array of deadlines

enum {
    TIMERS_COUNT = 64
};

typedef struct timers_world timers_world;

typedef struct {
    hivei_timer timer;
    timers_world *world;
    int64_t due; // in the model; 0 while stopped
} timers_item;

struct timers_world {
    hivei_clock clock;
    timers_item items[TIMERS_COUNT];
    uint64_t random;
    int expired;
};

// The model's earliest deadline, or INT64_MAX.
static int64_t timers_earliest(const timers_world *world) {
    int64_t earliest = INT64_MAX;
    for (size_t i = 0; i < TIMERS_COUNT; i++) {
        const timers_item *item = &world->items[i];
        CHECK_EQUAL(hivei_timer_running(&item->timer), item->due != 0);
        earliest = item->due ? HIVEI_MIN(earliest, item->due) : earliest;
    }
    return earliest;
}

static void timers_expired(hivei_timer *timer);

// Starts, starts again or stops one timer. Delays tie often, and some are not positive.
static void timers_disturb(timers_world *world) {
    timers_item *item = &world->items[random_next(&world->random) % TIMERS_COUNT];
    int64_t delay = (int64_t)(random_next(&world->random) % 100) - 5;
    item->world = world;
    if (random_next(&world->random) % 4) {
        hivei_timer_start(&world->clock, &item->timer, delay, timers_expired);
        item->due = world->clock.now + HIVEI_MAX(delay, 1);
    } else {
        hivei_timer_stop(&item->timer);
        item->due = 0;
    }
}

static void timers_expired(hivei_timer *timer) {
    timers_item *item = HIVEI_OWNER(timer, timers_item, timer);
    timers_world *world = item->world;
    int64_t due = item->due;
    item->due = 0;
    CHECK_COMPARE(due, !=, 0);
    CHECK_COMPARE(due, <=, world->clock.now);
    CHECK_COMPARE(due, <=, timers_earliest(world));
    world->expired++;
    timers_disturb(world);
}

TEST(timers_expire_in_order_while_others_start_and_stop) {
    FOR_SEEDS(20, 2000) {
        timers_world world = {.random = test_seed};
        for (int step = 0; step < 500; step++) {
            for (int i = 0; i < 4; i++) {
                timers_disturb(&world);
            }
            world.clock.now += (int64_t)(random_next(&world.random) % 8);
            int64_t left = timers_earliest(&world) - world.clock.now;
            CHECK_EQUAL(hivei_clock_sleep(&world.clock, 5), HIVEI_MAX(HIVEI_MIN(left, 5), 0));
            world.expired = 0;
            hivei_clock_expire(&world.clock, 3);
            CHECK_COMPARE(world.expired, <=, 3);
            if (world.expired != 3) {
                CHECK_COMPARE(timers_earliest(&world), >, world.clock.now);
            }
        }
    }
}

static void timers_ignore(hivei_timer *timer) {
    (void)timer;
}

// Equal deadlines give the widest heap, on which a recursive meld would overflow the stack.
TEST(timers_by_the_hundred_thousand) {
    static hivei_timer timers[200000];
    hivei_clock clock = {0};
    for (size_t i = 0; i < HIVEI_COUNT(timers); i++) {
        hivei_timer_start(&clock, &timers[i], 1, timers_ignore);
    }
    clock.now = 1;
    hivei_clock_expire(&clock, INT_MAX);
    CHECK(!clock.first);
    for (size_t i = 0; i < HIVEI_COUNT(timers); i++) {
        CHECK(!hivei_timer_running(&timers[i]));
    }
}

// >>event_loop: clocks, tasks, polling and the thread, through an op that only waits

typedef struct {
    int starts;
    int stops;
    int destroys;
} delay_counts;

typedef struct {
    hive_op op;
    hivei_timer timer;
    hivei_clock *clock;
    int64_t duration;
    delay_counts *counts;
} delay_op;

static void delay_expired(hivei_timer *timer) {
    hivei_op_succeed(&HIVEI_OWNER(timer, delay_op, timer)->op);
}

static void delay_start(hive_op *op) {
    delay_op *delay = (delay_op *)op;
    delay->counts->starts++;
    hivei_timer_start(delay->clock, &delay->timer, delay->duration, delay_expired);
}

static void delay_stop(hive_op *op) {
    ((delay_op *)op)->counts->stops++;
    hivei_timer_stop(&((delay_op *)op)->timer);
}

static void delay_destroy(hive_op *op) {
    ((delay_op *)op)->counts->destroys++;
}

#define DELAY_FOREVER (1000000 * HIVEI_SECOND)

// An op that succeeds after a while on one of the node's clocks.
static hive_op *delay_on(hive_node *node, hivei_clock *clock, int64_t duration,
                         delay_counts *counts) {
    static const hivei_op_kind kind = {sizeof(delay_op), delay_start, delay_stop, delay_destroy};
    hivei_enter(node);
    delay_op *delay = (delay_op *)hivei_op_new(node, &kind);
    if (delay) {
        delay->clock = clock;
        delay->duration = duration;
        delay->counts = counts;
        hivei_op_begin(&delay->op);
    }
    hivei_leave(node);
    return (hive_op *)delay;
}

static hive_op *delay_for(hive_node *node, int64_t duration, delay_counts *counts) {
    return delay_on(node, &node->clock, duration, counts);
}

static void loop_set_joined(hive_node *node) {
    hivei_enter(node);
    hivei_set_joined(node);
    hivei_leave(node);
}

// One node that has joined.
static test_swarm *loop_open(swarm_kind kind, bool background) {
    test_swarm *swarm = swarm_open(kind, 1, &(hive_config){.background = background});
    loop_set_joined(swarm->nodes[0]);
    return swarm;
}

typedef struct {
    hivei_request request;
    hivei_socket *listener;
    hivei_socket *datagrams;
    hivei_address address;
    hive_op *op;
    char byte;
} loop_trigger;

static void loop_trigger_fired(hivei_request *request) {
    hivei_op_succeed(HIVEI_OWNER(request, loop_trigger, request)->op);
}

// Ends the op when a datagram comes to a port of its own.
static void loop_trigger_open(loop_trigger *trigger, hive_op *op) {
    hive_node *node = op->node;
    *trigger = (loop_trigger){.address = address_of("127.0.0.1:0"), .op = op};
    hivei_enter(node);
    CHECK_EQUAL(
        node->io->listen(node->io, &trigger->address, &trigger->listener, &trigger->datagrams), 0);
    trigger->request = (hivei_request){.kind = HIVEI_RECEIVE_FROM,
                                       .socket = trigger->datagrams,
                                       .parts = {{&trigger->byte, 1}},
                                       .part_count = 1};
    hivei_submit(node, &trigger->request, loop_trigger_fired);
    hivei_leave(node);
}

static void loop_trigger_close(loop_trigger *trigger, hive_node *node) {
    hivei_enter(node);
    hivei_retract(node, &trigger->request);
    node->io->close(node->io, trigger->listener);
    node->io->close(node->io, trigger->datagrams);
    hivei_leave(node);
}

static void loop_trigger_send(test_swarm *swarm, const loop_trigger *trigger) {
    backend_side side = backend_open(swarm);
    backend_post(&side, &trigger->address, "a");
    backend_close(&side);
}

TEST(event_loop_runs_inside_the_callers_own_poll) {
    FOR_REAL_KINDS(kind) {
        test_swarm *swarm = loop_open(kind, false);
        hive_node *node = swarm->nodes[0];
        delay_counts counts = {0};
        hive_op *timed = delay_for(node, HIVEI_MILLISECOND, &counts);
        CHECK_EQUAL(hive_timeout_ms(node), 0);
        CHECK_OP(swarm, timed, HIVE_OK);
        loop_trigger trigger;
        loop_trigger_open(&trigger, delay_for(node, DELAY_FOREVER, &counts));
        SWARM_UNTIL(swarm, hive_timeout_ms(node) > 0);
        CHECK(!hivei_wait_readable(hive_fd(node), -1, 0));
        loop_trigger_send(swarm, &trigger);
        // Level-triggered: it stays ready until the node is polled.
        for (int looks = 0, tries = 0; looks < 2; tries++) {
            looks += hivei_wait_readable(hive_fd(node), -1, HIVEI_SECOND);
            CHECK_COMPARE(tries, <, 10);
        }
        CHECK_EQUAL(hive_poll(node, 0), HIVE_OK);
        CHECK_EQUAL(hive_op_status(trigger.op), HIVE_OK);
        CHECK_EQUAL(hive_poll(node, -1), HIVE_E_INVALID);
        loop_trigger_close(&trigger, node);
        hive_op_free(trigger.op);
        hive_op_free(timed);
        swarm_close(swarm);
    }
}

TEST(event_loop_polled_clock_stands_still_over_a_pause) {
    test_swarm *swarm = loop_open(SWARM_SIM, false);
    hive_node *node = swarm->nodes[0];
    delay_counts counts = {0};
    hive_op *real = delay_for(node, 5 * HIVEI_SECOND, &counts);
    hive_op *polled = delay_on(node, &node->polled, 5 * HIVEI_SECOND, &counts);
    swarm_run(swarm, HIVEI_SECOND);
    swarm_pause(swarm, 0, true);
    swarm_run(swarm, 60 * HIVEI_SECOND);
    CHECK_EQUAL(hive_op_status(real), HIVE_PENDING);
    swarm_pause(swarm, 0, false);
    swarm_run(swarm, 3 * HIVEI_SECOND);
    CHECK_EQUAL(hive_op_status(real), HIVE_OK);
    CHECK_EQUAL(hive_op_status(polled), HIVE_PENDING);
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_EQUAL(hive_op_status(polled), HIVE_OK);
    hive_op_free(real);
    hive_op_free(polled);
    swarm_close(swarm);
}

static void loop_cancel(void *op) {
    hive_op_cancel(op);
}

TEST(event_loop_wait_on_a_simulated_node_runs_the_world) {
    test_swarm *swarm = loop_open(SWARM_SIM, false);
    hive_node *other = swarm_add(swarm, NULL);
    loop_set_joined(other);
    delay_counts counts = {0};
    hive_op *ops[] = {delay_for(other, HIVEI_SECOND, &counts),
                      delay_for(swarm->nodes[0], 2 * HIVEI_SECOND, &counts),
                      delay_for(swarm->nodes[0], DELAY_FOREVER, &counts)};
    sim_after(swarm->world, 3 * HIVEI_SECOND, loop_cancel, ops[2]);
    CHECK_EQUAL(hive_wait(ops[1]), HIVE_OK);
    CHECK_EQUAL(hive_op_status(ops[0]), HIVE_OK);
    CHECK_COMPARE(distance((double)swarm_now(swarm), 2 * HIVEI_SECOND), <, 10);
    CHECK_EQUAL(hive_wait(ops[2]), HIVE_E_CANCELLED);
    CHECK_COMPARE(distance((double)swarm_now(swarm), 3 * HIVEI_SECOND), <, 10);
    CHECK_EQUAL(swarm_finish_all(swarm, ops, 3), 2);
    for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
        hive_op_free(ops[i]);
    }
    swarm_close(swarm);
}

typedef struct {
    hivei_task task;
    hive_node *node;
    int runs;
} loop_spinner;

static void loop_spin(hivei_task *task) {
    loop_spinner *spinner = HIVEI_OWNER(task, loop_spinner, task);
    spinner->runs++;
    hivei_defer(spinner->node, task, loop_spin);
}

TEST(event_loop_task_that_never_ends_starves_nothing) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = loop_open(kind, false);
        loop_spinner spinner = {.node = swarm->nodes[0]};
        delay_counts counts = {0};
        loop_spin(&spinner.task);
        hive_poll(spinner.node, INT_MAX);
        CHECK_COMPARE(spinner.runs, <=, 1 + 2 * HIVEI_TASKS_PER_PASS);
        CHECK_EQUAL(hive_timeout_ms(spinner.node), 0);
        hive_op *op = delay_for(spinner.node, 10, &counts);
        CHECK_EQUAL(hive_wait(op), HIVE_OK);
        hivei_task_cancel(&spinner.task);
        hive_op_free(op);
        swarm_close(swarm);
    }
}

TEST(event_loop_background_works_unpolled_and_signals_finished_ops) {
    FOR_REAL_KINDS(kind) {
        test_swarm *swarm = loop_open(kind, true);
        hive_node *node = swarm->nodes[0];
        delay_counts counts = {0};
        loop_trigger triggers[2];
        loop_trigger_open(&triggers[0], delay_for(node, DELAY_FOREVER, &counts));
        loop_trigger_open(&triggers[1], delay_for(node, DELAY_FOREVER, &counts));
        CHECK(!hivei_wait_readable(hive_fd(node), -1, 0));
        loop_trigger_send(swarm, &triggers[0]);
        CHECK(hivei_wait_readable(hive_fd(node), -1, 10 * HIVEI_SECOND));
        CHECK_EQUAL(hive_next_done(node), triggers[0].op);
        CHECK(!hive_next_done(node));
        CHECK(!hivei_wait_readable(hive_fd(node), -1, 0));
        for (size_t i = 0; i < 2; i++) {
            loop_trigger_close(&triggers[i], node);
            hive_op_free(triggers[i].op);
        }
        swarm_close(swarm);
    }
}

static void *loop_call_from_a_thread(void *node) {
    delay_counts counts = {0};
    bool right = true;
    for (int i = 0; i < 100; i++) {
        hive_op *op = delay_for(node, i % 4 == 0 ? 1 : DELAY_FOREVER, &counts);
        if (i % 4 == 1) {
            hive_op_cancel(op);
        }
        if (i % 4 < 2) {
            right = hive_wait(op) == (i % 4 ? HIVE_E_CANCELLED : HIVE_OK) && right;
        }
        right = hive_info(node).joined && right;
        hive_op_free(op);
    }
    return right && counts.stops == 100 && counts.destroys == 100 ? node : NULL;
}

TEST(event_loop_background_takes_calls_from_many_threads) {
    FOR_REAL_KINDS(kind) {
        test_swarm *swarm = loop_open(kind, true);
        pthread_t threads[4];
        for (size_t i = 0; i < HIVEI_COUNT(threads); i++) {
            CHECK(!pthread_create(&threads[i], NULL, loop_call_from_a_thread, swarm->nodes[0]));
        }
        for (size_t i = 0; i < HIVEI_COUNT(threads); i++) {
            void *result = NULL;
            CHECK(!pthread_join(threads[i], &result));
            CHECK(result);
        }
        swarm_close(swarm);
    }
}

static void *loop_wait_from_a_thread(void *op) {
    return hive_wait(op) == HIVE_E_CLOSED ? op : NULL;
}

TEST(event_loop_background_close_wakes_a_waiter) {
    FOR_REAL_KINDS(kind) {
        test_swarm *swarm = loop_open(kind, true);
        delay_counts counts = {0};
        hive_op *op = delay_for(swarm->nodes[0], DELAY_FOREVER, &counts);
        pthread_t thread;
        void *result = NULL;
        CHECK(!pthread_create(&thread, NULL, loop_wait_from_a_thread, op));
        swarm_stop(swarm, 0);
        CHECK(!pthread_join(thread, &result));
        CHECK(result);
        hive_op_free(op);
        swarm_close(swarm);
    }
}

// >>ops: each ends once, is delivered once, and can be freed at any time

TEST(ops_null_reads_as_out_of_memory) {
    test_swarm *swarm = loop_open(SWARM_SIM, false);
    memory_fail_at(&swarm->memory, 1);
    hive_op *op = hive_join(swarm->nodes[0]);
    CHECK(!op);
    CHECK_EQUAL(hive_op_status(op), HIVE_E_MEMORY);
    CHECK_EQUAL(hive_wait(op), HIVE_E_MEMORY);
    CHECK_CONTAINS(hive_op_message(op), "out of memory");
    hive_op_set_user(op, swarm);
    CHECK(!hive_op_user(op));
    CHECK_EQUAL(hive_op_progress(op).total_bytes, 0);
    hive_op_cancel(op);
    hive_op_free(op);
    hive_close(NULL);
    swarm_close(swarm);
}

TEST(ops_next_done_gives_each_unwaited_op_once_in_order) {
    test_swarm *swarm = loop_open(SWARM_SIM, false);
    hive_node *node = swarm->nodes[0];
    delay_counts counts = {0};
    hive_op *ops[5];
    for (int i = 0; i < 5; i++) {
        ops[i] = delay_for(node, (5 - i) * HIVEI_SECOND, &counts);
        hive_op_set_user(ops[i], &ops[i]);
    }
    CHECK(!hive_next_done(node));
    CHECK_CONTAINS(hive_op_message(ops[0]), "pending");
    CHECK_EQUAL(hive_wait(ops[0]), HIVE_OK);
    CHECK_EQUAL(hive_wait(ops[2]), HIVE_OK);
    hive_op_free(ops[3]);
    ops[3] = NULL;
    CHECK_EQUAL(hive_op_user(hive_next_done(node)), &ops[4]);
    CHECK_EQUAL(hive_next_done(node), ops[1]);
    CHECK(!hive_next_done(node));
    for (int i = 0; i < 5; i++) {
        hive_op_free(ops[i]);
    }
    swarm_close(swarm);
}

TEST(ops_wait_for_the_join_but_not_forever) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, &(hive_config){.join_timeout_ms = 3000});
    hive_config config = swarm_config(swarm);
    config.peers = "10.9.9.9:4000";
    hive_node *node = swarm_add(swarm, &config);
    delay_counts counts = {0};
    hive_op *early = delay_for(node, 1, &counts);
    CHECK_COMPARE(hive_wait(early), <, 0);
    CHECK_EQUAL(counts.starts, 0);
    CHECK_EQUAL(counts.stops, 1);
    CHECK_COMPARE(distance((double)swarm_now(swarm), 3 * HIVEI_SECOND), <, 10);
    hive_op *late = delay_for(node, 1, &counts);
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_EQUAL(counts.starts, 0);
    loop_set_joined(node);
    CHECK_OP(swarm, late, HIVE_OK);
    hive_op_free(early);
    hive_op_free(late);
    swarm_close(swarm);
}

TEST(ops_past_stopping_ignore_cancel_and_finish_on_close) {
    test_swarm *swarm = loop_open(SWARM_SIM, false);
    delay_counts counts = {0};
    hive_op *op = delay_for(swarm->nodes[0], DELAY_FOREVER, &counts);
    op->finish = hivei_op_succeed;
    hive_op_cancel(op);
    CHECK_EQUAL(hive_op_status(op), HIVE_PENDING);
    swarm_kill(swarm, 0);
    CHECK_EQUAL(hive_op_status(op), HIVE_OK);
    CHECK_EQUAL(counts.stops, 1);
    hive_op_free(op);
    swarm_close(swarm);
}

static void ops_count_and_free(hive_op *op) {
    ++*(int *)op->user;
    hivei_op_free(op);
}

TEST(ops_of_the_library_never_reach_the_user) {
    test_swarm *swarm = loop_open(SWARM_SIM, false);
    delay_counts counts = {0};
    int followed = 0;
    hive_op *ended = delay_for(swarm->nodes[0], DELAY_FOREVER, &counts);
    hive_op_cancel(ended);
    hivei_op_then(ended, ops_count_and_free, &followed);
    hivei_op_then(delay_for(swarm->nodes[0], 1, &counts), ops_count_and_free, &followed);
    CHECK_EQUAL(followed, 0);
    CHECK(!hive_next_done(swarm->nodes[0]));
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_EQUAL(followed, 2);
    CHECK_EQUAL(counts.destroys, 2);
    CHECK(!hive_next_done(swarm->nodes[0]));
    swarm_close(swarm);
}

// Polls, cancels, frees and closes in a random order. A status that has been seen never changes.
static void ops_shuffle(swarm_kind kind, bool background) {
    enum {
        COUNT = 8
    };
    uint64_t random = test_seed;
    test_swarm *swarm = loop_open(kind, background);
    delay_counts counts = {0};
    hive_op *ops[COUNT];
    hive_status seen[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        ops[i] = delay_for(swarm->nodes[0], i % 2 ? 1 : DELAY_FOREVER, &counts);
        seen[i] = HIVE_PENDING;
    }
    for (int step = 0; step < 40; step++) {
        size_t i = random_next(&random) % COUNT;
        uint64_t action = random_next(&random) % 16;
        if (action == 0) {
            swarm_stop(swarm, 0);
        } else if (action < 3) {
            hive_op_free(ops[i]);
            ops[i] = NULL;
        } else if (action < 6) {
            hive_op_cancel(ops[i]);
            CHECK_COMPARE(hive_op_status(ops[i]), !=, HIVE_PENDING);
        } else if (swarm->nodes[0]) {
            hive_poll(swarm->nodes[0], 0);
        } else if (ops[i]) {
            CHECK_COMPARE(hive_wait(ops[i]), !=, HIVE_PENDING);
        }
        if (ops[i]) {
            CHECK(seen[i] == HIVE_PENDING || seen[i] == hive_op_status(ops[i]));
            seen[i] = hive_op_status(ops[i]);
        }
    }
    for (size_t i = 0; i < COUNT; i++) {
        hive_op_free(ops[i]);
    }
    CHECK_COMPARE(counts.starts, <=, COUNT);
    CHECK_EQUAL(counts.stops, COUNT);
    CHECK_EQUAL(counts.destroys, COUNT);
    swarm_close(swarm);
}

TEST(ops_end_once_in_any_order) {
    FOR_SWARM_KINDS(kind) {
        FOR_SEEDS(30, 1000) {
            ops_shuffle(kind, false);
        }
    }
}

TEST(ops_end_once_in_any_order_in_the_background) {
    FOR_REAL_KINDS(kind) {
        FOR_SEEDS(10, 300) {
            ops_shuffle(kind, true);
        }
    }
}

// >>noise_handshake: the cacophony vector, and what a handshake refuses

// Reads the hex string of the next field called `name`, and moves past the name.
static size_t noise_field(const char **cursor, const char *name, uint8_t *out, size_t capacity) {
    const char *field = strstr(*cursor, name);
    CHECK(field);
    *cursor = field + strlen(name) + 1;
    return from_hex(out, capacity, strchr(*cursor, '"') + 1);
}

static void noise_begin_from_vector(hivei_noise *noise, const char **cursor, bool initiator) {
    uint8_t prologue[64];
    uint8_t psk[32];
    uint8_t secret[32];
    size_t size = noise_field(cursor, "_prologue", prologue, sizeof prologue);
    CHECK_EQUAL(noise_field(cursor, "_psks", psk, sizeof psk), 32);
    CHECK_EQUAL(noise_field(cursor, "_ephemeral", secret, sizeof secret), 32);
    hivei_noise_begin(noise, initiator, psk, hivei_bytes(prologue, size), secret);
}

TEST(noise_reproduces_the_cacophony_vector) {
    char *text = read_vectors("noise-cacophony.json");
    const char *cursor = text;
    hivei_noise sides[2];
    uint8_t hash[32];
    uint8_t send_keys[2][32];
    uint8_t receive_keys[2][32];
    noise_begin_from_vector(&sides[0], &cursor, true);
    noise_begin_from_vector(&sides[1], &cursor, false);
    noise_field(&cursor, "handshake_hash", hash, sizeof hash);
    size_t count = 0;
    for (; strstr(cursor, "payload"); count++) {
        uint8_t plain[64];
        uint8_t expected[128];
        uint8_t wire[128];
        uint8_t opened[64];
        hive_bytes payload = {plain, noise_field(&cursor, "payload", plain, sizeof plain)};
        size_t size = noise_field(&cursor, "ciphertext", expected, sizeof expected);
        size_t from = count % 2;
        if (count < 2) {
            CHECK_EQUAL(size, payload.size + HIVEI_NOISE_OVERHEAD);
            CHECK(hivei_noise_write(&sides[from], payload, wire));
            CHECK(hivei_noise_read(&sides[!from], hivei_bytes(wire, size), opened));
        } else {
            hivei_aead cipher;
            hive_bytes none = {NULL, 0};
            uint64_t nonce = count / 2 - 1;
            uint8_t *tag = wire + payload.size;
            hivei_aead_init(&cipher, HIVEI_CHACHA20_POLY1305, send_keys[from], 0);
            hivei_aead_seal(&cipher, nonce, none, plain, payload.size, wire, tag);
            hivei_aead_init(&cipher, HIVEI_CHACHA20_POLY1305, receive_keys[!from], 0);
            CHECK(hivei_aead_open(&cipher, nonce, none, wire, payload.size, opened, tag));
        }
        CHECK_BYTES(wire, expected, size);
        CHECK_BYTES(opened, plain, payload.size);
        for (size_t side = 0; count == 1 && side < 2; side++) {
            hivei_noise_split(&sides[side], send_keys[side], receive_keys[side]);
            CHECK_BYTES(sides[side].hash, hash, 32);
        }
    }
    CHECK_EQUAL(count, 6);
    free(text);
}

static hivei_noise noise_side(bool initiator, uint8_t psk_byte, const char *prologue) {
    hivei_noise noise;
    uint8_t psk[32] = {psk_byte};
    uint8_t secret[32] = {0, initiator};
    hivei_noise_begin(&noise, initiator, psk, hivei_bytes_of_text(prologue), secret);
    return noise;
}

static void noise_check_refused(const hivei_noise *noise, const uint8_t *message, size_t size) {
    hivei_noise tried = *noise;
    uint8_t payload[64];
    CHECK(!hivei_noise_read(&tried, hivei_bytes(message, size), payload));
    CHECK_BYTES(&tried, noise, sizeof tried);
}

TEST(noise_survives_damaged_messages_and_then_agrees) {
    hivei_noise sides[2] = {noise_side(true, 1, "hive"), noise_side(false, 1, "hive")};
    for (size_t from = 0; from < 2; from++) {
        uint8_t wire[HIVEI_NOISE_OVERHEAD + 5];
        memcpy(wire + 32, "hello", 6);
        CHECK(hivei_noise_write(&sides[from], hivei_bytes(wire + 32, 5), wire));
        for (size_t bit = 0; bit < 8 * sizeof wire; bit++) {
            wire[bit / 8] ^= 1U << bit % 8;
            noise_check_refused(&sides[!from], wire, sizeof wire);
            wire[bit / 8] ^= 1U << bit % 8;
        }
        for (size_t size = 0; size < sizeof wire; size++) {
            noise_check_refused(&sides[!from], wire, size);
        }
        noise_check_refused(&sides[from], wire, sizeof wire);
        CHECK(hivei_noise_read(&sides[!from], hivei_bytes(wire, sizeof wire), wire + 32));
        CHECK_BYTES(wire + 32, "hello", 5);
    }
    uint8_t keys[4][32];
    hivei_noise_split(&sides[0], keys[0], keys[1]);
    hivei_noise_split(&sides[1], keys[3], keys[2]);
    CHECK_BYTES(keys[0], keys[2], 32);
    CHECK_BYTES(keys[1], keys[3], 32);
    CHECK_COMPARE(memcmp(keys[0], keys[1], 32), !=, 0);
    hivei_noise only_hash = {0};
    memcpy(only_hash.hash, sides[0].hash, 32);
    CHECK_BYTES(&sides[1], &only_hash, sizeof only_hash);
}

TEST(noise_refuses_outsiders_wrong_turns_and_oversized_payloads) {
    hive_bytes empty = {NULL, 0};
    uint8_t wire[HIVEI_NOISE_OVERHEAD];
    hivei_noise initiator = noise_side(true, 1, "hive");
    hivei_noise responder = noise_side(false, 1, "hive");
    CHECK(!hivei_noise_write(&responder, empty, wire));
    size_t too_large = HIVEI_NOISE_MAX_MESSAGE - HIVEI_NOISE_OVERHEAD + 1;
    CHECK(!hivei_noise_write(&initiator, hivei_bytes(wire, too_large), wire));
    CHECK(hivei_noise_write(&initiator, empty, wire));
    CHECK(!hivei_noise_write(&initiator, empty, wire));
    hivei_noise others[] = {noise_side(false, 2, "hive"),
                            noise_side(false, 1, "hiv"),
                            noise_side(true, 1, "hive"),
                            {0}};
    for (size_t i = 0; i < HIVEI_COUNT(others); i++) {
        noise_check_refused(&others[i], wire, sizeof wire);
    }
    CHECK(hivei_noise_read(&responder, hivei_bytes(wire, sizeof wire), NULL));
    noise_check_refused(&responder, wire, sizeof wire);
}

// A message that is properly sealed, but whose ephemeral key is the point 0.
static void noise_write_weak(hivei_noise noise, bool second, uint8_t wire[HIVEI_NOISE_OVERHEAD]) {
    hivei_aead cipher;
    memset(wire, 0, 32);
    memset(noise.their_public, 0, 32);
    hivei_noise_mix_tokens(&noise, wire, second);
    hivei_aead_init(&cipher, HIVEI_CHACHA20_POLY1305, noise.key, 0);
    hivei_aead_seal(&cipher, 0, hivei_bytes(noise.hash, 32), NULL, 0, wire + 32, wire + 32);
}

TEST(noise_refuses_an_ephemeral_key_of_small_order) {
    hive_bytes empty = {NULL, 0};
    uint8_t wire[HIVEI_NOISE_OVERHEAD];
    hivei_noise initiator = noise_side(true, 1, "hive");
    hivei_noise responder = noise_side(false, 1, "hive");
    noise_write_weak(initiator, false, wire);
    CHECK(hivei_noise_read(&responder, hivei_bytes(wire, sizeof wire), NULL));
    CHECK(!hivei_noise_write(&responder, empty, wire));

    CHECK(hivei_noise_write(&initiator, empty, wire));
    noise_write_weak(initiator, true, wire);
    noise_check_refused(&initiator, wire, sizeof wire);
}

// >>datagram: what is on the wire, replays, and addresses that have not proved themselves

typedef struct {
    size_t count;
    struct {
        hivei_address from, to;
        size_t size;
        uint8_t data[HIVEI_DATAGRAM_BYTES];
    } items[512];
} datagram_capture;

static bool datagram_record(sim_traffic *traffic, void *user) {
    datagram_capture *capture = user;
    if (!traffic->stream && capture->count < HIVEI_COUNT(capture->items)) {
        CHECK_COMPARE(traffic->size, <=, HIVEI_DATAGRAM_BYTES);
        capture->items[capture->count].from = traffic->from;
        capture->items[capture->count].to = traffic->to;
        capture->items[capture->count].size = traffic->size;
        memcpy(capture->items[capture->count++].data, traffic->data, traffic->size);
    }
    return true;
}

// Two nodes, of which the second has joined and put a value, and all that they sent.
static test_swarm *datagram_captured_swarm(datagram_capture *capture) {
    static const char value[] = "\xb0the taped value.";
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
    capture->count = 0;
    swarm->world->hook = datagram_record;
    swarm->world->hook_user = capture;
    swarm_grow(swarm, 2);
    CHECK_ENDS(swarm, hive_dht_put(swarm->nodes[1], "key", value, sizeof value - 1, NULL), HIVE_OK,
               "");
    swarm->world->hook = NULL;
    return swarm;
}

static datagram_capture test_capture;

TEST(datagram_hides_values_and_repeats_no_nonce) {
    test_swarm *swarm = datagram_captured_swarm(&test_capture);
    for (size_t i = 0; i < test_capture.count; i++) {
        const uint8_t *data = test_capture.items[i].data;
        for (size_t at = 0; at + 5 <= test_capture.items[i].size; at++) {
            CHECK_COMPARE(memcmp(data + at, "taped", 5), !=, 0);
        }
        for (size_t j = 0; j < i && data[1] >= HIVEI_DATAGRAM_HELLO; j++) {
            CHECK_COMPARE(memcmp(data, test_capture.items[j].data, sizeof(hivei_datagram_header)),
                          !=, 0);
        }
    }
    swarm_close(swarm);
}

TEST(datagram_replays_change_nothing) {
    test_swarm *swarm = datagram_captured_swarm(&test_capture);
    hive_node *first = swarm->nodes[0];
    hivei_store_expired(&((hivei_stored *)stored_key_of(first, "key")->slots.plain)->timer);
    // The second round comes after the node has forgotten the session.
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < test_capture.count; i++) {
            sim_inject(swarm->world, &test_capture.items[i].from, &test_capture.items[i].to,
                       hivei_bytes(test_capture.items[i].data, test_capture.items[i].size));
        }
        swarm_run(swarm, 10 * HIVEI_MILLISECOND);
        CHECK(!stored_key_of(first, "key"));
        if (round == 0) {
            hivei_routing_remove(first, hivei_routes(hivei_dht_of(first), &(size_t){0}));
            hivei_peer_forget(first, hivei_peer_find(first, &swarm->nodes[1]->identity.id));
            swarm_pause(swarm, 1, true);
        }
    }
    swarm_pause(swarm, 1, false);
    CHECK_EQUAL(put_number(swarm, 1, "other", 1, NULL), 2);
    swarm_close(swarm);
}

TEST(datagram_never_amplifies) {
    test_swarm *swarm = datagram_captured_swarm(&test_capture);
    sim_host *victim = sim_host_add(swarm->world);
    hivei_io *io = sim_io_open(victim);
    hivei_address bound = sim_address(victim, 4000);
    hivei_socket *stream = NULL;
    hivei_socket *datagram = NULL;
    CHECK_EQUAL(io->listen(io, &bound, &stream, &datagram), 0);
    uint64_t answered = 0;
    for (size_t i = 0; i < 2 * test_capture.count; i++) {
        size_t size = test_capture.items[i / 2].size;
        size = i % 2 ? size : HIVEI_MIN(size, 200);
        uint64_t before = victim->received.datagram_bytes;
        sim_inject(swarm->world, &bound, &test_capture.items[i / 2].to,
                   hivei_bytes(test_capture.items[i / 2].data, size));
        swarm_run(swarm, 3 * HIVEI_SECOND);
        CHECK_COMPARE(victim->received.datagram_bytes - before, <=, size);
        answered += victim->received.datagram_bytes > before;
    }
    CHECK_COMPARE(answered, >, 0);
    CHECK_EQUAL(put_number(swarm, 1, "other", 1, NULL), 2);
    io->close(io, stream);
    io->close(io, datagram);
    io->destroy(io);
    swarm_close(swarm);
}

TEST(datagram_hello_can_not_write) {
    test_swarm *swarm = swarm_settled(1, NULL);
    hive_config config = swarm_config(swarm);
    config.peers = "";
    hive_node *outsider = swarm_add(swarm, &config);
    hivei_digest key = hivei_record_key(hivei_bytes_of_text("key"));
    hivei_put_attempt attempt = {.record = {.value = hivei_bytes("\x01", 1), .lifetime_ms = 9000}};
    hive_writer store = hivei_put_compose(outsider, &key, &attempt, 1);
    hivei_contact contact =
        hivei_contact_make(&swarm->nodes[0]->identity.id, &swarm->nodes[0]->address);
    hivei_peer *peer = hivei_peer_obtain(outsider, &contact);
    hivei_datagram_ask(outsider, peer, &contact.address, hivei_written(&store));
    hivei_peer_release(outsider, peer);
    hivei_release(&outsider->allocator, store.data);
    swarm_pause(swarm, 1, true);
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_EQUAL(swarm->hosts[1]->received.datagrams, 1);
    CHECK_EQUAL(stat_of(swarm->nodes[0], "records"), 0);
    CHECK_EQUAL(hive_dht_peers(swarm->nodes[0], NULL, 0), 0);
    swarm_close(swarm);
}

TEST(datagram_limits_the_rate_of_one_host) {
    test_swarm *swarm = datagram_captured_swarm(&test_capture);
    hivei_address flooder = sim_address(sim_host_add(swarm->world), 1);
    uint64_t before = stat_of(swarm->nodes[0], "datagrams_sent");
    for (int i = 0; i < 4 * HIVEI_DATAGRAM_UNPROVED_RATE; i++) {
        flooder.port++;
        sim_inject(swarm->world, &flooder, &swarm->nodes[0]->address,
                   hivei_bytes(test_capture.items[0].data, test_capture.items[0].size));
        swarm_run(swarm, 5);
    }
    uint64_t allowance = 2 * (uint64_t)HIVEI_DATAGRAM_UNPROVED_RATE;
    CHECK_COMPARE(stat_of(swarm->nodes[0], "datagrams_sent") - before, <, allowance);
    CHECK_COMPARE(stat_of(swarm->nodes[0], "datagrams_over_rate"), >, allowance);
    CHECK_EQUAL(put_number(swarm, 1, "other", 1, NULL), 2);
    swarm_close(swarm);
}

static bool datagram_damage(sim_traffic *traffic, void *user) {
    if (!traffic->stream && random_next(user) % 16 == 0) {
        traffic->data[random_next(user) % traffic->size] ^= (uint8_t)(1 << random_next(user) % 8);
        traffic->size -= random_next(user) % 2 ? random_next(user) % traffic->size : 0;
    }
    return true;
}

TEST(datagram_survives_damage_loss_and_reordering) {
    FOR_SEEDS(3, 100) {
        uint64_t state = test_seed;
        test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
        swarm->world->defaults.loss = 0.05;
        swarm->world->defaults.duplication = 0.2;
        swarm->world->defaults.reordering = 0.3;
        swarm->world->hook = datagram_damage;
        swarm->world->hook_user = &state;
        swarm_grow(swarm, 6);
        swarm_run(swarm, 10 * HIVEI_SECOND);
        for (size_t i = 0; i < 30; i++) {
            put_number(swarm, i % 6, "key", (int64_t)i, NULL);
            CHECK_EQUAL(get_sum(swarm, (i + 3) % 6, "key"), i);
        }
        swarm_close(swarm);
    }
}

static void datagram_settle_and_pause(test_swarm *swarm, size_t index) {
    swarm_run(swarm, HIVEI_SECOND);
    swarm_pause(swarm, index, true);
}

// Node 1 sends node 0 a hello with `size` bytes of body. Returns whether it gets an answer.
static bool datagram_hello_is_answered(test_swarm *swarm, size_t size, bool genuine) {
    hive_node *node = swarm->nodes[1];
    hivei_contact contact =
        hivei_contact_make(&swarm->nodes[0]->identity.id, &swarm->nodes[0]->address);
    hivei_peer *peer = hivei_peer_obtain(node, &contact);
    hivei_datagram hello = {0};
    hello.header = hivei_datagram_begin(node, HIVEI_DATAGRAM_HELLO, &peer->ticket, ++peer->sent);
    hivei_datagram_body(node, &hello, 3, hivei_bytes(NULL, 0), &contact.address);
    hivei_token run = genuine ? node->datagrams->boot_id : peer->salt;
    hivei_datagram_seal(node, peer, &hello, size, &run, hivei_datagram_path_to(&contact.address));
    hivei_peer_release(node, peer);
    uint64_t before = swarm->hosts[1]->received.datagrams;
    swarm_run(swarm, HIVEI_SECOND);
    return swarm->hosts[1]->received.datagrams > before;
}

TEST(datagram_hello_that_is_short_or_false_leaves_no_trace) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 2, &(hive_config){.peers = ""});
    datagram_settle_and_pause(swarm, 1);
    size_t padded = HIVEI_DATAGRAM_BYTES - sizeof(hivei_datagram_header) - HIVEI_TAG_SIZE;
    CHECK(!datagram_hello_is_answered(swarm, padded - 1, true));
    CHECK(!datagram_hello_is_answered(swarm, padded, false));
    CHECK_EQUAL(swarm->nodes[0]->datagrams->peers.count, 0);
    CHECK_EQUAL(swarm->nodes[0]->datagrams->idle_count, 0);
    CHECK(datagram_hello_is_answered(swarm, padded, true));
    swarm_close(swarm);
}

TEST(datagram_replayed_whos_do_not_crowd_out_hellos) {
    test_swarm *swarm = datagram_captured_swarm(&test_capture);
    datagram_settle_and_pause(swarm, 1);
    CHECK_EQUAL(test_capture.items[0].data[1], HIVEI_DATAGRAM_WHO);
    const hivei_address *from = &test_capture.items[0].from;
    for (int i = 0; i < 2 * HIVEI_DATAGRAM_UNPROVED_RATE; i++) {
        sim_inject(swarm->world, from, &test_capture.items[0].to,
                   hivei_bytes(test_capture.items[0].data, test_capture.items[0].size));
        swarm_run(swarm, 5);
    }
    CHECK_COMPARE(stat_of(swarm->nodes[0], "datagrams_over_rate"), >, 0);
    for (int i = 0; i < 100; i++) {
        CHECK(hivei_datagram_admit(swarm->nodes[0], from, HIVEI_SENDER_UNPROVED));
    }
    swarm_close(swarm);
}

// Node 1 sends node 0 a reply that asks for an introduction, and perhaps takes its ticket back.
static void datagram_send_reply(test_swarm *swarm, uint64_t answers, bool reset) {
    hive_node *node = swarm->nodes[1];
    const hive_node *asker = swarm->nodes[0];
    hivei_token ticket = hivei_peer_find(asker, &node->identity.id)->ticket;
    hivei_datagram reply;
    reply.header = hivei_datagram_begin(node, HIVEI_DATAGRAM_REPLY, &ticket, node->datagrams->sent);
    hive_writer body = hivei_datagram_body(node, &reply, 5, hivei_bytes(NULL, 0), &asker->address);
    hive_write_uint(&body, answers);
    hive_write_bool(&body, true);
    hivei_datagram_seal(node, hivei_peer_find(node, &asker->identity.id), &reply, body.size,
                        &asker->datagrams->boot_id, hivei_datagram_path_to(&asker->address));
    swarm_run(swarm, 2 * swarm->world->defaults.delay + 100);
    if (reset) {
        hivei_datagram_signal(node, hivei_datagram_path_to(&asker->address), HIVEI_DATAGRAM_RESET,
                              &ticket, 0);
    }
    swarm_run(swarm, 2 * swarm->world->defaults.delay + 100);
}

TEST(datagram_exchange_ends_whatever_the_peer_repeats) {
    for (int reset = 0; reset < 2; reset++) {
        test_swarm *swarm = swarm_settled(2, NULL);
        datagram_settle_and_pause(swarm, 1);
        hivei_peer *peer = hivei_peer_find(swarm->nodes[0], &swarm->nodes[1]->identity.id);
        hivei_contact contact = hivei_peer_contact(peer);
        peer->has_ticket = false;
        hivei_enter(swarm->nodes[0]);
        hivei_query_ping(swarm->nodes[0], &contact, HIVEI_QUERY_WRITES);
        hivei_leave(swarm->nodes[0]);
        uint64_t hello = peer->sent;
        datagram_send_reply(swarm, hello, reset);
        int64_t start = swarm_now(swarm);
        for (int send = 0; hivei_exchange_find(peer, 0, &send);) {
            // As if there were old requests to answer, which each bring a ticket.
            peer->answered = hello - 1;
            datagram_send_reply(swarm, reset ? hello : 0, reset);
            CHECK_COMPARE(swarm_now(swarm) - start, <, 3 * HIVEI_SECOND);
        }
        swarm_close(swarm);
    }
}

TEST(datagram_reply_that_nobody_waits_for_causes_no_traffic) {
    test_swarm *swarm = swarm_settled(2, NULL);
    datagram_settle_and_pause(swarm, 1);
    hivei_peer *peer = hivei_peer_find(swarm->nodes[0], &swarm->nodes[1]->identity.id);
    hivei_address elsewhere = sim_address(sim_host_add(swarm->world), 4000);
    peer->address = elsewhere;
    uint64_t sent = ++peer->sent;
    datagram_send_reply(swarm, sent + 1, true);
    CHECK_COMPARE(peer->answered, <, sent);
    datagram_send_reply(swarm, sent, true);
    CHECK_EQUAL(peer->answered, sent);
    CHECK_EQUAL(peer->sent, sent);
    CHECK(hivei_address_equal(&peer->address, &elsewhere));
    swarm_close(swarm);
}

TEST(datagram_rate_bounds_the_checks_of_forgeries) {
    test_swarm *swarm = swarm_settled(2, NULL);
    hive_node *node = swarm->nodes[1];
    put_number(swarm, 1, "other", 1, NULL);
    hivei_digest key = hivei_record_key(hivei_bytes_of_text("key"));
    hivei_put_attempt attempt = {.record = {.value = hivei_bytes("\x01", 1), .lifetime_ms = 9000}};
    hive_writer store = hivei_put_compose(node, &key, &attempt, 1);
    store.data[8] ^= 1; // in the key
    hivei_peer *peer = hivei_peer_find(node, &swarm->nodes[0]->identity.id);
    for (int i = 0; i < 1500; i++) {
        hivei_datagram_ask(node, peer, &peer->address, hivei_written(&store));
        swarm_run(swarm, 100);
    }
    hivei_release(&node->allocator, store.data);
    uint64_t checked = stat_of(swarm->nodes[0], "records_invalid");
    CHECK_COMPARE(checked, >, 900);
    CHECK_COMPARE(checked, <, 1200);
    swarm_close(swarm);
}

// >>link_handshake: keys, ciphers and proofs, alone and between nodes

// -- Nodes that call each other, for this section and the next three --

// Runs its body as a public call would.
#define INSIDE(node)                                                                               \
    for (bool inside = (hivei_enter(node), true); inside; inside = leave_node(node))

static bool leave_node(hive_node *node) {
    hivei_leave(node);
    return false;
}

// Serves "echo" at once, and holds a call to "hold".
typedef struct {
    hivei_method echo;
    hivei_method hold;
    size_t echoes;
    hivei_channel *held;
    size_t callers_gone;
} echo_server;

static void echo_server_reply(hivei_method *method, hivei_channel *channel, hive_bytes request) {
    HIVEI_OWNER(method, echo_server, echo)->echoes++;
    hivei_call_reply(channel, request);
}

static void echo_server_lose_caller(hivei_channel *channel, const hive_error *failure,
                                    hive_bytes last) {
    (void)failure, (void)last;
    echo_server *server = channel->owner;
    CHECK_COMPARE(channel->address.port, !=, 0);
    server->held = NULL;
    server->callers_gone++;
}

static void echo_server_hold(hivei_method *method, hivei_channel *channel, hive_bytes request) {
    (void)request;
    static const hivei_channel_handler handler = {.closed = echo_server_lose_caller};
    echo_server *server = HIVEI_OWNER(method, echo_server, hold);
    server->held = channel;
    hivei_channel_claim(channel, &handler, server);
}

static void echo_server_start(echo_server *server, hive_node *node) {
    *server = (echo_server){0};
    hivei_method_register(node, &server->echo, "echo", echo_server_reply);
    hivei_method_register(node, &server->hold, "hold", echo_server_hold);
}

// The nodes have no seeds, so the only links are those that the test causes.
static test_swarm *echo_servers_open(swarm_kind kind, echo_server *servers, size_t count) {
    test_swarm *swarm = swarm_open(kind, count, &(hive_config){.peers = ""});
    for (size_t i = 0; i < count; i++) {
        echo_server_start(&servers[i], swarm->nodes[i]);
    }
    return swarm;
}

static hivei_contact contact_of_node(const hive_node *node) {
    return hivei_contact_make(&node->identity.id, &node->address);
}

static hivei_link *link_between(const test_swarm *swarm, size_t from, size_t to) {
    hivei_link *link = hivei_link_listed(swarm->nodes[from], &swarm->nodes[to]->identity.id);
    CHECK_COMPARE(link, !=, NULL);
    return link;
}

typedef struct {
    hivei_call call;
    hive_bytes request;
    hive_error outcome;
    bool echoed;
    size_t notes;
} test_caller;

static void caller_finish(hivei_call *call, const hive_error *failure, hive_bytes reply) {
    test_caller *caller = HIVEI_OWNER(call, test_caller, call);
    CHECK_EQUAL(caller->outcome.status, HIVE_PENDING);
    caller->outcome = failure ? *failure : (hive_error){HIVE_OK, "ok"};
    caller->echoed = hivei_bytes_equal(reply, caller->request);
}

static void caller_start(test_caller *caller, hive_node *node, hivei_contact peer,
                         const char *method, hive_bytes request, int64_t timeout) {
    *caller = (test_caller){.request = request, .outcome.status = HIVE_PENDING};
    INSIDE(node) {
        bool started =
            hivei_call_start(node, &caller->call, &peer, method, request, timeout, caller_finish);
        CHECK_EQUAL(caller->outcome.status, HIVE_PENDING);
        if (!started) {
            hivei_fail_memory(&caller->outcome);
        }
    }
}

static hive_error caller_wait(test_swarm *swarm, const test_caller *caller) {
    SWARM_UNTIL(swarm, caller->outcome.status != HIVE_PENDING);
    return caller->outcome;
}

static hive_error echo_contact(test_swarm *swarm, size_t from, hivei_contact peer,
                               hive_bytes request) {
    test_caller caller;
    caller_start(&caller, swarm->nodes[from], peer, "echo", request, swarm->timeout / 2);
    hive_error outcome = caller_wait(swarm, &caller);
    CHECK(outcome.status != HIVE_OK || caller.echoed);
    return outcome;
}

static hive_error echo_between(test_swarm *swarm, size_t from, size_t to) {
    return echo_contact(swarm, from, contact_of_node(swarm->nodes[to]),
                        hivei_bytes_of_text("a request that is nobody's business"));
}

#define CHECK_OUTCOME(outcome, expected, part)                                                     \
    do {                                                                                           \
        hive_error checked_outcome = (outcome);                                                    \
        CHECK_CONTAINS(checked_outcome.message, part);                                             \
        CHECK_EQUAL(checked_outcome.status, expected);                                             \
    } while (0)

// Runs until no channel is left anywhere.
static void channels_settle(test_swarm *swarm) {
    for (size_t i = 0; i < swarm->count; i++) {
        const hive_node *node = swarm->nodes[i];
        SWARM_UNTIL(swarm, !node || node->channels->by_name.count == 0);
        if (node) {
            CHECK_EQUAL(node->channels->queued_bytes, 0);
        }
    }
}

// -- The handshake alone --

static void handshake_pass(hivei_handshake *from, hivei_handshake *to) {
    uint8_t message[HIVEI_MAX_HANDSHAKE];
    size_t size = hivei_handshake_write(from, message);
    CHECK_COMPARE(size, >, 2);
    CHECK_EQUAL(hivei_handshake_read(to, hivei_bytes(message + 2, size - 2)), NULL);
}

static void handshake_shake(hive_node *node, hivei_handshake ends[2]) {
    memset(ends, 0, 2 * sizeof *ends);
    hivei_handshake_begin(&ends[0], node, true);
    hivei_handshake_begin(&ends[1], node, false);
    handshake_pass(&ends[0], &ends[1]);
    handshake_pass(&ends[1], &ends[0]);
    hivei_handshake_split(&ends[0]);
    hivei_handshake_split(&ends[1]);
}

TEST(handshake_binds_a_proof_to_its_session_and_role) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    hive_node *node = swarm->nodes[0];
    hivei_handshake ends[2];
    hivei_handshake others[2];
    handshake_shake(node, ends);
    handshake_shake(node, others);
    CHECK_BYTES(ends[0].send_key.key, ends[1].receive_key.key, 32);
    CHECK_COMPARE(memcmp(ends[0].send_key.key, ends[0].receive_key.key, 32), !=, 0);
    CHECK_COMPARE(memcmp(ends[0].send_key.key, others[0].send_key.key, 32), !=, 0);

    uint8_t proof[128];
    hive_writer writer = hive_writer_make(proof, sizeof proof);
    hivei_handshake_prove(&ends[0], &node->identity, (hivei_instance){UINT64_MAX, -7}, &writer);
    hive_id id;
    hivei_instance instance;
    CHECK(hivei_handshake_verify(&ends[1], hivei_written(&writer), &id, &instance));
    CHECK(hivei_id_equal(&id, &node->identity.id));
    CHECK_EQUAL(instance.number, UINT64_MAX);
    CHECK_EQUAL(instance.opened_at, -7);
    CHECK(!hivei_handshake_verify(&ends[0], hivei_written(&writer), &id, &instance));
    CHECK(!hivei_handshake_verify(&others[1], hivei_written(&writer), &id, &instance));
    for (size_t size = 0; size < writer.size; size++) {
        CHECK(!hivei_handshake_verify(&ends[1], hivei_bytes(proof, size), &id, &instance));
    }
    swarm_close(swarm);
}

TEST(handshake_skips_what_a_later_version_adds) {
    static const struct {
        const char *payload;
        bool accepted;
    } offers[] = {{"940781c2c0", false}, {"940741c2c0", true}, {"930001c2", true},
                  {"930140c2", false},   {"920101", false},    {"", false}};
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    for (size_t i = 0; i < HIVEI_COUNT(offers); i++) {
        hivei_handshake dialler;
        hivei_handshake listener;
        hivei_handshake_begin(&dialler, swarm->nodes[0], true);
        hivei_handshake_begin(&listener, swarm->nodes[0], false);
        uint8_t payload[8];
        uint8_t message[sizeof payload + HIVEI_NOISE_OVERHEAD];
        size_t size = from_hex(payload, sizeof payload, offers[i].payload);
        CHECK(hivei_noise_write(&dialler.noise, hivei_bytes(payload, size), message));
        const char *problem =
            hivei_handshake_read(&listener, hivei_bytes(message, size + HIVEI_NOISE_OVERHEAD));
        CHECK_EQUAL(problem == NULL, offers[i].accepted);
    }
    swarm_close(swarm);
}

// -- Between nodes --

TEST(handshake_agrees_on_a_cipher_and_on_plaintext) {
    bool has_aes = (hivei_cpu_features() & HIVEI_CPU_AES) != 0;
    FOR_SWARM_KINDS(kind) {
        for (unsigned asks = 0; asks < 16; asks++) {
            echo_server servers[2];
            test_swarm *swarm = echo_servers_open(kind, servers, 2);
            for (size_t i = 0; i < 2; i++) {
                swarm->nodes[i]->plaintext = asks >> i & 1;
                swarm->nodes[i]->cpu_features &= asks >> i & 4 ? ~0U : ~(unsigned)HIVEI_CPU_AES;
            }
            CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_OK, "ok");
            for (size_t i = 0; i < 2; i++) {
                const hivei_handshake *handshake = &link_between(swarm, i, 1 - i)->handshake;
                CHECK_EQUAL(handshake->plaintext, (asks & 3) == 3);
                CHECK_EQUAL(handshake->cipher == HIVEI_AES256_GCM, has_aes && asks >= 12);
            }
            swarm_close(swarm);
        }
    }
}

TEST(handshake_refuses_a_wrong_secret_and_a_wrong_id) {
    FOR_SWARM_KINDS(kind) {
        echo_server servers[2];
        test_swarm *swarm = echo_servers_open(kind, servers, 2);
        hive_config config = swarm_config(swarm);
        config.secret = "another secret";
        swarm_add(swarm, &config);
        CHECK_OUTCOME(echo_between(swarm, 2, 1), HIVE_E_DENIED, "different secret");
        CHECK_OUTCOME(echo_between(swarm, 2, 1), HIVE_E_DENIED, hive_address(swarm->nodes[1]));
        hivei_contact moved =
            hivei_contact_make(&swarm->nodes[2]->identity.id, &swarm->nodes[1]->address);
        CHECK_OUTCOME(echo_contact(swarm, 0, moved, hivei_bytes(NULL, 0)), HIVE_E_UNREACHABLE,
                      "another peer");
        SWARM_UNTIL(swarm, swarm->nodes[1]->links->count == 0);
        CHECK_EQUAL(swarm->nodes[1]->links->by_peer.bucket_count, 0);
        CHECK_EQUAL(servers[1].echoes, 0);
        swarm_close(swarm);
    }
}

TEST(handshake_admits_only_allowed_ids) {
    FOR_SWARM_KINDS(kind) {
        echo_server servers[3];
        test_swarm *swarm = echo_servers_open(kind, servers, 2);
        hive_config config = swarm_config(swarm);
        config.allowed_ids = &swarm->nodes[0]->identity.id;
        config.allowed_id_count = 1;
        echo_server_start(&servers[2], swarm_add(swarm, &config));
        CHECK_OUTCOME(echo_between(swarm, 1, 2), HIVE_E_PEER_LOST, hive_address(swarm->nodes[2]));
        CHECK_OUTCOME(echo_between(swarm, 2, 1), HIVE_E_DENIED, "allowed_ids");
        CHECK_EQUAL(servers[1].echoes + servers[2].echoes, 0);
        CHECK_OUTCOME(echo_between(swarm, 0, 2), HIVE_OK, "ok");
        CHECK_OUTCOME(echo_between(swarm, 2, 0), HIVE_OK, "ok");
        swarm_close(swarm);
    }
}

TEST(handshake_rotates_keys_under_traffic) {
    static const uint8_t request[100000];
    FOR_SWARM_KINDS(kind) {
        echo_server servers[2];
        test_swarm *swarm = echo_servers_open(kind, servers, 2);
        CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_OK, "ok");
        channels_settle(swarm);
        hivei_frame_key *keys[4];
        hivei_frame_key before[4];
        for (size_t i = 0; i < 4; i++) {
            hivei_handshake *handshake = &link_between(swarm, i % 2, 1 - i % 2)->handshake;
            keys[i] = i < 2 ? &handshake->send_key : &handshake->receive_key;
            keys[i]->frames = HIVEI_FRAMES_PER_KEY - 5;
            before[i] = *keys[i];
        }
        CHECK_OUTCOME(echo_contact(swarm, 0, contact_of_node(swarm->nodes[1]),
                                   hivei_bytes(request, sizeof request)),
                      HIVE_OK, "ok");
        for (size_t i = 0; i < 4; i++) {
            CHECK_COMPARE(memcmp(keys[i]->key, before[i].key, 32), !=, 0);
            CHECK_COMPARE(memcmp(&keys[i]->aead.key, &before[i].aead.key, 32), !=, 0);
        }
        swarm_close(swarm);
    }
}

// >>link: what is on the wire, which link is used, and when it ends

// Records the streams between the first two hosts, and may alter one byte.
typedef struct {
    hivei_buffer sent[2];
    size_t flip_host;
    uint64_t flip_offset;
    uint8_t flip;
} test_tap;

static bool tap_see(sim_traffic *traffic, void *user) {
    test_tap *tap = user;
    size_t host = traffic->sender->index;
    if (traffic->stream && host < 2) {
        if (host == tap->flip_host && tap->flip_offset - traffic->offset < traffic->size) {
            traffic->data[tap->flip_offset - traffic->offset] ^= tap->flip;
        }
        CHECK(hivei_buffer_append(&sim_allocator, &tap->sent[host], traffic->data, traffic->size));
    }
    return true;
}

static void tap_start(test_tap *tap, test_swarm *swarm) {
    *tap = (test_tap){0};
    swarm->world->hook = tap_see;
    swarm->world->hook_user = tap;
}

static void tap_stop(test_tap *tap, test_swarm *swarm) {
    swarm->world->hook = NULL;
    hivei_buffer_free(&sim_allocator, &tap->sent[0]);
    hivei_buffer_free(&sim_allocator, &tap->sent[1]);
}

static bool tap_saw(const test_tap *tap, const void *data, size_t size) {
    for (const hivei_buffer *sent = tap->sent; sent < tap->sent + 2; sent++) {
        for (size_t at = 0; at + size <= sent->size; at++) {
            if (memcmp(sent->data + at, data, size) == 0) {
                return true;
            }
        }
    }
    return false;
}

static void links_drop(test_swarm *swarm, size_t index) {
    hive_node *node = swarm->nodes[index];
    INSIDE(node) {
        HIVEI_EACH (link, &node->links->all, hivei_link, item) {
            hivei_link_fail(link, HIVE_E_PEER_LOST, "dropped by the test");
        }
    }
}

// Sends a frame that no channel asked for.
static void link_inject(hivei_link *link, hivei_frame frame, hive_bytes body) {
    INSIDE(link->node) {
        hivei_link_pause_send(link);
        hivei_link_put(link, frame, body, false);
    }
}

TEST(link_shows_no_message_or_id_even_under_plaintext) {
    for (int plaintext = 0; plaintext < 2; plaintext++) {
        echo_server servers[2];
        test_swarm *swarm = echo_servers_open(SWARM_SIM, servers, 2);
        swarm->nodes[0]->plaintext = swarm->nodes[1]->plaintext = plaintext;
        test_tap tap;
        tap_start(&tap, swarm);
        CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_OK, "ok");
        CHECK_COMPARE(tap.sent[0].size, >, 0);
        CHECK(!tap_saw(&tap, "business", 8));
        CHECK(!tap_saw(&tap, "echo", 4));
        CHECK(!tap_saw(&tap, &swarm->nodes[0]->identity.id, 8));
        CHECK(!tap_saw(&tap, &swarm->nodes[1]->identity.id, 8));
        tap_stop(&tap, swarm);
        swarm_close(swarm);
    }
}

TEST(link_acts_on_nothing_that_was_altered) {
    echo_server servers[2];
    test_swarm *swarm = echo_servers_open(SWARM_SIM, servers, 2);
    test_tap tap;
    tap_start(&tap, swarm);
    CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_OK, "ok");
    size_t sizes[2] = {tap.sent[0].size, tap.sent[1].size};
    for (size_t host = 0; host < 2; host++) {
        for (size_t offset = 0; offset < sizes[host]; offset++) {
            links_drop(swarm, 0);
            SWARM_UNTIL(swarm, swarm->nodes[1]->links->count == 0);
            size_t echoes = servers[1].echoes;
            tap.flip_host = host;
            tap.flip_offset = offset;
            tap.flip = (uint8_t)(1U << offset % 8);
            hive_status status = echo_between(swarm, 0, 1).status;
            // The dialler's last bytes only confirm the close.
            bool harmless = host == 0 && sizes[0] - offset <= HIVEI_HEADER_SIZE + HIVEI_TAG_SIZE;
            CHECK(status != HIVE_OK || harmless);
            if (host != 1 && status != HIVE_OK) {
                CHECK_EQUAL(servers[1].echoes, echoes);
            }
        }
    }
    tap_stop(&tap, swarm);
    swarm_close(swarm);
}

static void link_run_request(test_swarm *swarm, hivei_io *io, hivei_request *request) {
    hivei_list finished = {0};
    io->submit(io, request);
    while (!hivei_list_linked(&finished)) {
        io->reap(io, swarm->timeout, &finished);
    }
    hivei_list_remove(&request->item);
}

TEST(link_acts_on_nothing_that_is_replayed) {
    echo_server servers[2];
    test_swarm *swarm = echo_servers_open(SWARM_SIM, servers, 2);
    test_tap tap;
    tap_start(&tap, swarm);
    CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_OK, "ok");
    channels_settle(swarm);
    const hivei_link *genuine = link_between(swarm, 1, 0);
    sim_host *host = sim_host_add(swarm->world);
    host->traits.short_io = 0;
    hivei_io *io = sim_io_open(host);
    for (size_t i = 0; i < 2; i++) {
        hivei_request request = {.kind = HIVEI_CONNECT, .address = swarm->nodes[1]->address};
        CHECK_EQUAL(io->open_stream(io, &request.address, NULL, &request.socket), 0);
        link_run_request(swarm, io, &request);
        request.kind = HIVEI_SEND;
        request.parts[request.part_count++] = (hivei_slice){tap.sent[i].data, tap.sent[i].size};
        link_run_request(swarm, io, &request);
        CHECK_EQUAL(request.result, tap.sent[i].size);
        swarm_run(swarm, HIVEI_SECOND);
        CHECK_EQUAL(swarm->hosts[1]->received.connections, 2 + i);
        CHECK_EQUAL(swarm->nodes[1]->links->count, 1);
        io->close(io, request.socket);
    }
    io->destroy(io);
    CHECK_EQUAL(servers[1].echoes, 1);
    CHECK_EQUAL(link_between(swarm, 1, 0), genuine);
    tap_stop(&tap, swarm);
    swarm_close(swarm);
}

TEST(link_skips_an_unknown_frame_and_ends_at_an_oversized_one) {
    static const uint8_t body[HIVEI_MAX_CHUNK + 1];
    static const struct {
        uint8_t type;
        size_t size;
        size_t links_left;
    } frames[] = {{200, HIVEI_MAX_SMALL_BODY, 1},
                  {HIVEI_FRAME_PROOF, 0, 1},
                  {HIVEI_FRAME_CHUNK, HIVEI_MAX_CHUNK, 1},
                  {HIVEI_FRAME_CHUNK, HIVEI_MAX_CHUNK + 1, 0},
                  {HIVEI_FRAME_CHUNK, 0, 0},
                  {HIVEI_FRAME_MESSAGE, HIVEI_MAX_SMALL_BODY + 1, 0}};
    echo_server servers[2];
    test_swarm *swarm = echo_servers_open(SWARM_SIM, servers, 2);
    for (size_t i = 0; i < HIVEI_COUNT(frames); i++) {
        CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_OK, "ok");
        link_inject(link_between(swarm, 0, 1), (hivei_frame){.type = frames[i].type},
                    hivei_bytes(body, frames[i].size));
        swarm_run(swarm, HIVEI_SECOND);
        CHECK_EQUAL(swarm->nodes[1]->links->count, frames[i].links_left);
    }
    swarm_close(swarm);
}

TEST(link_serves_both_ends_dialling_at_once) {
    FOR_SEEDS(20, 1000) {
        FOR_SWARM_KINDS(kind) {
            echo_server servers[2];
            test_swarm *swarm = echo_servers_open(kind, servers, 2);
            test_caller callers[2];
            for (size_t i = 0; i < 2; i++) {
                if (swarm->world) {
                    swarm->hosts[i]->traits.jitter = 5 * HIVEI_MILLISECOND;
                }
                caller_start(&callers[i], swarm->nodes[i], contact_of_node(swarm->nodes[1 - i]),
                             "echo", hivei_bytes_of_text("hello"), swarm->timeout);
            }
            for (size_t i = 0; i < 2; i++) {
                CHECK_OUTCOME(caller_wait(swarm, &callers[i]), HIVE_OK, "ok");
                CHECK_OUTCOME(echo_between(swarm, i, 1 - i), HIVE_OK, "ok");
                CHECK_COMPARE(swarm->nodes[i]->links->count, <=, 2);
            }
            channels_settle(swarm);
            CHECK_EQUAL(servers[0].echoes, 2);
            CHECK_EQUAL(servers[1].echoes, 2);
            swarm_close(swarm);
        }
    }
}

TEST(link_reaches_a_peer_behind_nat_once_it_dials) {
    for (int has_port = 0; has_port < 2; has_port++) {
        echo_server servers[2];
        test_swarm *swarm = echo_servers_open(SWARM_SIM, servers, 1);
        swarm->world->defaults.nat = true;
        echo_server_start(&servers[1], swarm_add(swarm, NULL));
        hivei_contact hidden = contact_of_node(swarm->nodes[1]);
        hidden.address.port = has_port ? hidden.address.port : 0;
        test_caller caller;
        caller_start(&caller, swarm->nodes[0], hidden, "echo", hivei_bytes(NULL, 0), HIVEI_SECOND);
        CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_E_TIMEOUT, "did not answer");

        caller_start(&caller, swarm->nodes[0], hidden, "echo", hivei_bytes(NULL, 0), HIVEI_SECOND);
        CHECK_OUTCOME(echo_between(swarm, 1, 0), HIVE_OK, "ok");
        CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_OK, "ok");

        // A timeout casts doubt on the only link, until the peer is heard on it again.
        caller_start(&caller, swarm->nodes[0], hidden, "hold", hivei_bytes(NULL, 0), HIVEI_SECOND);
        CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_E_TIMEOUT, "did not answer");
        CHECK_OUTCOME(echo_contact(swarm, 0, hidden, hivei_bytes(NULL, 0)), HIVE_OK, "ok");
        CHECK_EQUAL(swarm->hosts[1]->sent.connections, 1);
        swarm_close(swarm);
    }
}

TEST(link_closes_when_idle_but_not_under_a_held_call) {
    echo_server servers[3];
    test_swarm *swarm = echo_servers_open(SWARM_SIM, servers, 3);
    test_caller caller;
    caller_start(&caller, swarm->nodes[0], contact_of_node(swarm->nodes[2]), "hold",
                 hivei_bytes(NULL, 0), 3 * HIVEI_LINK_CLOSED_AFTER);
    CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_OK, "ok");
    swarm_run(swarm, HIVEI_LINK_STALE_AFTER - HIVEI_SECOND);
    CHECK_OUTCOME(echo_between(swarm, 1, 0), HIVE_OK, "ok");
    CHECK_EQUAL(swarm->hosts[1]->sent.connections, 0);
    swarm_run(swarm, HIVEI_LINK_CLOSED_AFTER + 2 * HIVEI_LINK_SWEEP_PERIOD);
    CHECK_EQUAL(swarm->nodes[0]->links->count, 1);
    CHECK_EQUAL(swarm->nodes[1]->links->count, 0);
    INSIDE(swarm->nodes[2]) {
        hivei_call_reply(servers[2].held, hivei_bytes(NULL, 0));
    }
    CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_OK, "ok");
    CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_OK, "ok");
    swarm_close(swarm);
}

TEST(link_gives_up_on_a_silent_handshake) {
    echo_server servers[2];
    test_swarm *swarm = echo_servers_open(SWARM_SIM, servers, 2);
    swarm_pause(swarm, 1, true);
    CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_E_UNREACHABLE, "no answer");
    // Also when no call is left to keep the polled clock going.
    test_caller caller;
    caller_start(&caller, swarm->nodes[0], contact_of_node(swarm->nodes[1]), "echo",
                 hivei_bytes(NULL, 0), HIVEI_SECOND);
    swarm_run(swarm, HIVEI_HANDSHAKE_TIMEOUT + 3 * HIVEI_LINK_SWEEP_PERIOD);
    CHECK_EQUAL(swarm->nodes[0]->links->count, 0);
    swarm_close(swarm);
}

static int link_connect_unproved(const hive_node *node) {
    hivei_endpoint endpoint;
    socklen_t size = hivei_endpoint_make(&endpoint, &node->address, false);
    int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    CHECK_COMPARE(descriptor, >=, 0);
    CHECK(hivei_address_is_loopback(&node->address));
    CHECK(connect(descriptor, &endpoint.any, size) == 0 || errno == EINPROGRESS);
    return descriptor;
}

static void link_allow_descriptors(void) {
    struct rlimit limit;
    CHECK_EQUAL(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = HIVEI_MAX(limit.rlim_cur, HIVEI_MIN(limit.rlim_max, 2048));
    if (limit.rlim_cur < 2048 || setrlimit(RLIMIT_NOFILE, &limit) != 0) {
        SKIP("it needs 2,048 descriptors");
    }
}

TEST(link_lets_a_peer_through_a_thousand_unproved_links) {
    int unproved[1000];
    link_allow_descriptors();
    FOR_REAL_KINDS(kind) {
        echo_server servers[3];
        test_swarm *swarm = echo_servers_open(kind, servers, 3);
        hive_node *node = swarm->nodes[0];
        CHECK_OUTCOME(echo_between(swarm, 1, 0), HIVE_OK, "ok");
        const hivei_link *older = link_between(swarm, 0, 1);
        size_t bytes_before = swarm->memory.live_bytes;
        for (size_t i = 0; i < HIVEI_COUNT(unproved); i++) {
            unproved[i] = link_connect_unproved(node);
        }
        SWARM_UNTIL(swarm, node->links->unproved_count >= HIVEI_MAX_UNPROVED - 1);
        // Every other one trickles a long greeting. Their grace passes without a wait.
        node->polled.now += HIVEI_UNPROVED_GRACE;
        test_caller caller;
        caller_start(&caller, swarm->nodes[2], contact_of_node(node), "echo", hivei_bytes(NULL, 0),
                     HIVEI_HANDSHAKE_TIMEOUT / 3);
        for (size_t i = 0; i < 4 * HIVEI_COUNT(unproved); i += 2) {
            send(unproved[i % HIVEI_COUNT(unproved)], "\3", 1, MSG_NOSIGNAL);
            swarm_poll(swarm, 0);
        }
        CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_OK, "ok");
        CHECK_OUTCOME(echo_between(swarm, 1, 0), HIVE_OK, "ok");
        CHECK_EQUAL(link_between(swarm, 0, 1), older);
        CHECK_COMPARE(swarm->memory.peak_bytes - bytes_before, <, 7 * HIVEI_MIB);
        swarm_close(swarm);
        for (size_t i = 0; i < HIVEI_COUNT(unproved); i++) {
            close(unproved[i]);
        }
    }
}

// >>channel: messages and chunks under credit, opened and closed at any moment

// One end of a channel that sends and receives `chunks` chunks in each lane, with a credit of two.
typedef struct {
    hivei_channel *channel;
    size_t chunk_size;
    size_t chunks;
    uint8_t *out;
    uint8_t *in;
    size_t arrived;
    size_t messages;
    size_t message_bytes;
    bool quits_in_place;
    hive_error outcome;
} test_end_point;

static uint8_t *end_chunk(const test_end_point *end, uint8_t *bytes, size_t lane, uint64_t index) {
    CHECK_COMPARE(index, <, end->chunks);
    return bytes + (lane * end->chunks + index) * end->chunk_size;
}

static void end_forget(test_end_point *end) {
    free(end->out);
    free(end->in);
    end->out = NULL;
    end->in = NULL;
    end->channel = NULL;
}

static void end_take_message(hivei_channel *channel, hive_bytes message) {
    test_end_point *end = channel->owner;
    end->messages++;
    end->message_bytes += message.size;
}

static void end_take_close(hivei_channel *channel, const hive_error *failure, hive_bytes last) {
    test_end_point *end = channel->owner;
    CHECK_EQUAL(end->channel, channel);
    end->outcome = failure ? *failure : (hive_error){HIVE_OK, "ok"};
    end->message_bytes += last.size;
    end_forget(end);
}

static hive_bytes end_produce(hivei_channel *channel, size_t lane, bool *lend) {
    test_end_point *end = channel->owner;
    *lend = lane == 0 || channel->lanes[lane].sent % 2 == 0;
    return hivei_bytes(end_chunk(end, end->out, lane, channel->lanes[lane].sent), end->chunk_size);
}

static uint8_t *end_place(hivei_channel *channel, size_t lane, size_t size) {
    test_end_point *end = channel->owner;
    CHECK_EQUAL(size, end->chunk_size);
    uint8_t *place = end_chunk(end, end->in, lane, channel->lanes[lane].received);
    if (end->quits_in_place) {
        hivei_channel_close(channel, HIVE_E_LAYOUT, hivei_bytes_of_text("wrong size"));
    }
    return place;
}

// Both ends send the same bytes.
static void end_take_chunk(hivei_channel *channel, size_t lane, hive_bytes chunk) {
    test_end_point *end = channel->owner;
    uint64_t received = channel->lanes[lane].received;
    CHECK(!end->quits_in_place);
    CHECK_EQUAL(chunk.data, end_chunk(end, end->in, lane, received - 1));
    CHECK_BYTES(chunk.data, end_chunk(end, end->out, lane, received - 1), chunk.size);
    end->arrived++;
    hivei_channel_grant(channel, lane, HIVEI_MIN(received + 2, end->chunks));
}

static void end_open(test_end_point *end, const test_swarm *swarm, size_t side, uint64_t id,
                     size_t chunk_size, size_t chunks) {
    static const hivei_channel_handler handler = {end_take_message, end_take_close, end_produce,
                                                  end_place, end_take_chunk};
    size_t size = HIVEI_LANES * chunks * chunk_size;
    *end = (test_end_point){.chunk_size = chunk_size,
                            .chunks = chunks,
                            .out = malloc(size + 8),
                            .in = malloc(size + 1),
                            .outcome.status = HIVE_PENDING};
    CHECK(end->out);
    CHECK(end->in);
    for (size_t at = 0; at < size; at += 8) {
        hivei_store64(end->out + at, hivei_mix((id << 32) + at + 1));
    }
    hive_node *node = swarm->nodes[side];
    hivei_contact peer = contact_of_node(swarm->nodes[1 - side]);
    INSIDE(node) {
        end->channel = hivei_channel_open(node, &peer, id, HIVEI_WAY_SOCKET, &handler, end);
        for (size_t lane = 0; lane < HIVEI_LANES && end->channel; lane++) {
            hivei_channel_offer(end->channel, lane, chunks);
            hivei_channel_grant(end->channel, lane, HIVEI_MIN(chunks, 2));
        }
    }
    if (!end->channel) {
        hivei_fail_memory(&end->outcome);
    }
}

static void end_send(test_end_point *end, size_t size) {
    uint8_t *message = sim_allocate(size + 1);
    INSIDE(end->channel->node) {
        hivei_channel_send(end->channel, hivei_bytes(message, size));
    }
    free(message);
}

// Frees its buffers at once. Accepts an end that is closed.
static void end_close(test_end_point *end) {
    if (end->channel) {
        INSIDE(end->channel->node) {
            hivei_channel_close(end->channel, HIVE_OK, hivei_bytes_of_text("bye"));
        }
    }
    end_forget(end);
}

static void ends_open(test_end_point ends[2], const test_swarm *swarm, uint64_t id,
                      size_t chunk_size, size_t chunks) {
    end_open(&ends[0], swarm, 0, id, chunk_size, chunks);
    end_open(&ends[1], swarm, 1, id, chunk_size, chunks);
}

static bool ends_have_all(const test_end_point ends[2]) {
    return ends[0].arrived + ends[1].arrived == 2 * (HIVEI_LANES * ends[0].chunks);
}

static void ends_finish(test_swarm *swarm, test_end_point ends[2]) {
    SWARM_UNTIL(swarm, ends_have_all(ends) || !ends[0].channel || !ends[1].channel);
    CHECK_OUTCOME(ends[0].outcome, HIVE_PENDING, "");
    CHECK_OUTCOME(ends[1].outcome, HIVE_PENDING, "");
    end_close(&ends[0]);
    SWARM_UNTIL(swarm, !ends[1].channel);
    CHECK_OUTCOME(ends[1].outcome, HIVE_OK, "ok");
}

static test_swarm *pair_open(swarm_kind kind, bool plaintext) {
    return swarm_open(kind, 2, &(hive_config){.peers = "", .plaintext = plaintext});
}

TEST(channel_carries_chunks_of_any_size_in_both_lanes) {
    static const size_t sizes[] = {1, 1000, HIVEI_INBOX_SIZE, HIVEI_INBOX_SIZE + 1,
                                   HIVEI_MAX_CHUNK};
    FOR_SEEDS(2, 50) {
        FOR_SWARM_KINDS(kind) {
            test_swarm *swarm = pair_open(kind, test_seed % 2);
            test_end_point ends[HIVEI_COUNT(sizes)][2];
            for (size_t i = 0; i < HIVEI_COUNT(sizes); i++) {
                ends_open(ends[i], swarm, i, sizes[i], 7);
            }
            for (size_t i = 0; i < HIVEI_COUNT(sizes); i++) {
                ends_finish(swarm, ends[i]);
            }
            channels_settle(swarm);
            swarm_close(swarm);
        }
    }
}

TEST(channel_shows_chunks_only_if_both_ends_ask_for_plaintext) {
    for (unsigned asks = 0; asks < 4; asks++) {
        test_swarm *swarm = pair_open(SWARM_SIM, asks & 1);
        swarm->nodes[1]->plaintext = asks & 2;
        test_tap tap;
        tap_start(&tap, swarm);
        test_end_point ends[2];
        ends_open(ends, swarm, 1, 10000, 1);
        uint64_t word = hivei_load64(ends[0].out + 5000);
        ends_finish(swarm, ends);
        CHECK_EQUAL(tap_saw(&tap, &word, sizeof word), asks == 3);
        tap_stop(&tap, swarm);
        swarm_close(swarm);
    }
}

TEST(channel_never_hands_over_an_altered_chunk) {
    test_swarm *swarm = pair_open(SWARM_SIM, false);
    test_tap tap;
    tap_start(&tap, swarm);
    tap.flip_offset = 5000;
    tap.flip = 1;
    test_end_point ends[2];
    ends_open(ends, swarm, 1, 10000, 1);
    SWARM_UNTIL(swarm, !ends[0].channel && !ends[1].channel);
    CHECK_OUTCOME(ends[1].outcome, HIVE_E_FORMAT, "damaged");
    tap_stop(&tap, swarm);
    swarm_close(swarm);
}

TEST(channel_sends_no_chunk_without_credit_and_takes_none) {
    test_swarm *swarm = pair_open(SWARM_SIM, false);
    test_end_point ends[2];
    end_open(&ends[0], swarm, 0, 1, 100, 3);
    end_open(&ends[1], swarm, 1, 1, 100, 0);
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_EQUAL(ends[0].channel->lanes[0].sent + ends[0].channel->lanes[1].sent, 0);
    link_inject(ends[0].channel->out, hivei_channel_frame(ends[0].channel, HIVEI_FRAME_CHUNK, 0),
                hivei_bytes(ends[0].out, 100));
    SWARM_UNTIL(swarm, !ends[0].channel && !ends[1].channel);
    CHECK_OUTCOME(ends[1].outcome, HIVE_E_FORMAT, "without credit");
    swarm_close(swarm);
}

// Closes one of two channels after each number of steps in turn.
static void channel_close_at_every_step(test_swarm *swarm, size_t chunk_size, size_t side) {
    size_t mid_receive = 0;
    size_t mid_borrow = 0;
    bool whole = false;
    for (uint64_t steps = 0; !whole; steps++) {
        test_end_point closed[2];
        test_end_point kept[2];
        ends_open(closed, swarm, 2 * steps, chunk_size, 2);
        ends_open(kept, swarm, 2 * steps + 1, chunk_size, 2);
        for (uint64_t i = 0; i < steps && !ends_have_all(closed); i++) {
            swarm_step(swarm, swarm_now(swarm) + swarm->timeout);
        }
        whole = ends_have_all(closed);
        const hivei_link *in = closed[side].channel->in;
        mid_receive += in && hivei_link_in_chunk(in) && in->frame.channel == 2 * steps;
        mid_borrow += closed[side].channel->out->borrowed_count > 0;
        end_close(&closed[side]);
        ends_finish(swarm, kept);
        SWARM_UNTIL(swarm, !closed[1 - side].channel);
        CHECK_OUTCOME(closed[1 - side].outcome, HIVE_OK, "ok");
        channels_settle(swarm);
    }
    if (swarm->world) {
        CHECK_COMPARE(mid_receive, >, 0);
        CHECK_EQUAL(mid_borrow > 0, swarm->config.plaintext);
    }
}

TEST(channel_closes_mid_chunk_and_leaves_its_neighbour_intact) {
    FOR_SEEDS(4, 100) {
        FOR_SWARM_KINDS(kind) {
            test_swarm *swarm = pair_open(kind, test_seed & 1);
            for (size_t i = 0; i < 2 && swarm->world; i++) {
                swarm->hosts[i]->traits.socket_buffer = 4000;
            }
            channel_close_at_every_step(swarm, swarm->world ? 9000 : HIVEI_MAX_CHUNK,
                                        test_seed >> 1 & 1);
            swarm_close(swarm);
        }
    }
}

TEST(channel_may_be_closed_while_placing_a_chunk) {
    test_swarm *swarm = pair_open(SWARM_SIM, true);
    test_end_point ends[2];
    ends_open(ends, swarm, 1, 50000, 2);
    ends[1].quits_in_place = true;
    memset(ends[1].in, 0, 200000);
    SWARM_UNTIL(swarm, !ends[0].channel);
    CHECK_OUTCOME(ends[0].outcome, HIVE_E_LAYOUT, "wrong size");
    CHECK_EQUAL(hivei_load64(ends[1].in), 0);
    CHECK_EQUAL(hivei_load64(ends[1].in + 100000), 0);
    end_forget(&ends[1]);
    channels_settle(swarm);
    swarm_close(swarm);
}

TEST(channel_keeps_what_comes_before_it_is_opened) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = pair_open(kind, false);
        test_end_point ends[2];
        end_open(&ends[0], swarm, 0, 1, 1000, 3);
        end_send(&ends[0], 20000);
        end_send(&ends[0], 0);
        SWARM_UNTIL(swarm, swarm->nodes[1]->channels->queued_bytes > 20000);
        end_open(&ends[1], swarm, 1, 1, 1000, 3);
        ends_finish(swarm, ends);
        CHECK_EQUAL(ends[1].messages, 2);
        CHECK_EQUAL(ends[1].message_bytes, 20003);

        // Even if the link has ended since.
        end_open(&ends[0], swarm, 0, 2, 0, 0);
        end_send(&ends[0], 20000);
        end_close(&ends[0]);
        const hivei_channel *early = NULL;
        SWARM_UNTIL(swarm, (early = hivei_channel_find(swarm->nodes[1],
                                                       &swarm->nodes[0]->identity.id, 2)) &&
                               early->closed_there);
        links_drop(swarm, 0);
        SWARM_UNTIL(swarm, early->broken);
        end_open(&ends[1], swarm, 1, 2, 0, 0);
        SWARM_UNTIL(swarm, !ends[1].channel);
        CHECK_OUTCOME(ends[1].outcome, HIVE_OK, "ok");
        CHECK_EQUAL(ends[1].messages, 1);
        CHECK_EQUAL(ends[1].message_bytes, 20003);
        swarm_close(swarm);
    }
}

TEST(channel_that_is_opened_too_late_or_never_fails) {
    for (int late = 0; late < 2; late++) {
        test_swarm *swarm = pair_open(SWARM_SIM, false);
        test_end_point ends[2];
        end_open(&ends[0], swarm, 0, 1, 1000, 3);
        end_send(&ends[0], 100);
        SWARM_UNTIL(swarm, !ends[0].channel);
        CHECK_OUTCOME(ends[0].outcome, HIVE_E_NOT_FOUND, "not taking part");
        if (late) {
            end_open(&ends[1], swarm, 1, 1, 1000, 3);
            SWARM_UNTIL(swarm, !ends[1].channel);
            CHECK_OUTCOME(ends[1].outcome, HIVE_E_PEER_LOST, "too late");
        }
        channels_settle(swarm);
        swarm_close(swarm);
    }
}

TEST(channel_falls_silent_after_a_close_that_was_answered_late) {
    test_swarm *swarm = pair_open(SWARM_SIM, false);
    test_end_point ends[2];
    ends_open(ends, swarm, 1, 1000, 1);
    SWARM_UNTIL(swarm, ends_have_all(ends));
    swarm_pause(swarm, 1, true);
    end_close(&ends[0]);
    SWARM_UNTIL(swarm, swarm->nodes[0]->channels->by_name.count == 0);
    swarm_pause(swarm, 1, false);
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_OUTCOME(ends[1].outcome, HIVE_OK, "ok");
    uint64_t bytes = swarm->hosts[0]->sent.stream_bytes;
    swarm_run(swarm, 10 * HIVEI_SECOND);
    CHECK_EQUAL(swarm->hosts[0]->sent.stream_bytes, bytes);
    swarm_close(swarm);
}

TEST(channel_close_arrives_though_its_node_closes_at_once) {
    FOR_SEEDS(6, 200) {
        FOR_SWARM_KINDS(kind) {
            test_swarm *swarm = pair_open(kind, false);
            test_end_point ends[2];
            end_open(&ends[0], swarm, 0, 1, 1000, 1);
            SWARM_UNTIL(swarm, swarm->nodes[1]->channels->by_name.count == 1);
            end_open(&ends[1], swarm, 1, 1, 1000, 1);
            SWARM_UNTIL(swarm, ends_have_all(ends));
            size_t size = swarm->world ? 300000 : 20000;
            swarm_pause(swarm, 1, true);
            end_send(&ends[0], size);
            end_close(&ends[0]);
            swarm_stop(swarm, 0);
            if (swarm->world) {
                swarm_run(swarm, HIVEI_SECOND);
            }
            // What it sends to the closed socket fails before it has read everything.
            swarm_pause(swarm, 1, false);
            end_send(&ends[1], test_seed % 2 ? 8 * HIVEI_MIB : 0);
            SWARM_UNTIL(swarm, !ends[1].channel);
            CHECK_OUTCOME(ends[1].outcome, HIVE_OK, "ok");
            CHECK_EQUAL(ends[1].message_bytes, size + 3);
            swarm_close(swarm);
        }
    }
}

TEST(channel_close_goes_out_with_no_further_poll) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = pair_open(kind, false);
        test_end_point ends[2];
        ends_open(ends, swarm, 1, 1000, 1);
        SWARM_UNTIL(swarm, ends_have_all(ends));
        swarm_pause(swarm, 0, true);
        end_send(&ends[0], 10);
        hivei_flush(swarm->nodes[0]);
        end_close(&ends[0]);
        hivei_flush(swarm->nodes[0]);
        SWARM_UNTIL(swarm, !ends[1].channel);
        CHECK_OUTCOME(ends[1].outcome, HIVE_OK, "ok");
        swarm_close(swarm);
    }
}

TEST(channel_bounds_what_it_queues) {
    test_swarm *swarm = pair_open(SWARM_SIM, false);
    test_end_point ends[2];
    ends_open(ends, swarm, 1, 0, 0);
    end_send(&ends[0], 9 * HIVEI_MIB);
    end_send(&ends[0], 9 * HIVEI_MIB);
    SWARM_UNTIL(swarm, !ends[0].channel && !ends[1].channel);
    CHECK_OUTCOME(ends[0].outcome, HIVE_E_LIMIT, "too many bytes");
    CHECK_OUTCOME(ends[1].outcome, HIVE_E_LIMIT, "it gave up: too many bytes");
    CHECK_EQUAL(ends[1].message_bytes, 9 * HIVEI_MIB);
    channels_settle(swarm);
    swarm_close(swarm);
}

static bool channel_survives_allocation(swarm_kind kind, bool plaintext, size_t number) {
    test_swarm *swarm = pair_open(kind, plaintext);
    memory_fail_at(&swarm->memory, number);
    test_end_point ends[2];
    end_open(&ends[0], swarm, 0, 1, 20000, 3);
    if (ends[0].channel) {
        end_send(&ends[0], 20000);
    }
    SWARM_UNTIL(swarm, !ends[0].channel || swarm->nodes[1]->channels->by_name.count > 0);
    end_open(&ends[1], swarm, 1, 1, 20000, 3);
    SWARM_UNTIL(swarm, ends[0].arrived > 0 || !ends[0].channel || !ends[1].channel);
    end_close(&ends[0]);
    // A lone end would wait for a timeout, which on real sockets takes real time.
    if (swarm->world || !memory_has_failed(&swarm->memory)) {
        SWARM_UNTIL(swarm, !ends[1].channel);
        channels_settle(swarm);
    }
    bool failed = memory_has_failed(&swarm->memory);
    if (!failed) {
        CHECK_EQUAL(ends[1].outcome.status, HIVE_OK);
    }
    end_close(&ends[1]);
    swarm_close(swarm);
    return failed;
}

TEST(channel_survives_each_allocation_failing) {
    FOR_SWARM_KINDS(kind) {
        for (int plaintext = 0; plaintext < 2; plaintext++) {
            for (size_t number = 1; channel_survives_allocation(kind, plaintext, number);) {
                number++;
            }
        }
    }
}

// >>method_call: replies, refusals, timeouts, limits and probes

// Node 0 calls node 1, which holds the call.
static void call_until_held(test_swarm *swarm, echo_server servers[2], test_caller *caller,
                            int64_t timeout) {
    caller_start(caller, swarm->nodes[0], contact_of_node(swarm->nodes[1]), "hold",
                 hivei_bytes_of_text("later"), timeout);
    SWARM_UNTIL(swarm, servers[1].held != NULL);
}

static hivei_channel *call_take_held(echo_server *server) {
    hivei_channel *held = server->held;
    server->held = NULL;
    return held;
}

TEST(method_call_echoes_any_size_up_to_the_limit_and_refuses_more) {
    uint8_t *request = sim_allocate(HIVEI_MAX_MESSAGE + 8);
    for (size_t at = 0; at <= HIVEI_MAX_MESSAGE; at += 8) {
        hivei_store64(request + at, hivei_mix(at));
    }
    FOR_SWARM_KINDS(kind) {
        echo_server servers[2];
        test_swarm *swarm = echo_servers_open(kind, servers, 2);
        hivei_contact peer = contact_of_node(swarm->nodes[1]);
        for (size_t i = 0; i < 48; i++) {
            size_t size = i < 16 ? i : i / 16 * HIVEI_MAX_SMALL_BODY - 12 + i % 16;
            CHECK_OUTCOME(echo_contact(swarm, 0, peer, hivei_bytes(request, size)), HIVE_OK, "ok");
        }
        CHECK_OUTCOME(echo_contact(swarm, 0, peer, hivei_bytes(request, HIVEI_MAX_MESSAGE)),
                      HIVE_OK, "ok");
        hive_bytes excess = hivei_bytes(request, HIVEI_MAX_MESSAGE + 1);
        CHECK_OUTCOME(echo_contact(swarm, 0, peer, excess), HIVE_E_LIMIT, "16777217 bytes");
        test_caller caller;
        call_until_held(swarm, servers, &caller, swarm->timeout);
        INSIDE(swarm->nodes[1]) {
            hivei_call_reply(call_take_held(&servers[1]), excess);
        }
        CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_E_LIMIT, "16777217 bytes");
        channels_settle(swarm);
        CHECK_EQUAL(servers[1].echoes, 49);
        swarm_close(swarm);
    }
    free(request);
}

TEST(method_call_outlasts_a_slow_link_and_holds_up_no_other) {
    echo_server servers[2];
    test_swarm *swarm = echo_servers_open(SWARM_SIM, servers, 2);
    swarm->timeout = 3600 * HIVEI_SECOND;
    swarm->hosts[1]->traits.up_bytes_per_second = 2000;
    swarm->hosts[1]->traits.down_bytes_per_second = 2000;
    swarm->hosts[0]->traits.socket_buffer = swarm->hosts[1]->traits.socket_buffer = 20000;
    uint8_t *request = sim_allocate(HIVEI_MIB);
    test_caller caller;
    caller_start(&caller, swarm->nodes[0], contact_of_node(swarm->nodes[1]), "echo",
                 hivei_bytes(request, HIVEI_MIB), swarm->timeout);
    CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_OK, "ok");
    CHECK_EQUAL(servers[1].echoes, 1);
    CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_OK, "ok");
    CHECK(caller.echoed);
    free(request);
    swarm_close(swarm);
}

TEST(method_call_reports_refusals_and_unknown_methods) {
    static const hive_status statuses[][2] = {{HIVE_E_DENIED, HIVE_E_DENIED},
                                              {HIVE_E_MEMORY, HIVE_E_PEER_LOST},
                                              {HIVE_E_CLOSED, HIVE_E_PEER_LOST}};
    FOR_SWARM_KINDS(kind) {
        echo_server servers[2];
        test_swarm *swarm = echo_servers_open(kind, servers, 2);
        test_caller caller;
        for (size_t i = 0; i < HIVEI_COUNT(statuses); i++) {
            call_until_held(swarm, servers, &caller, swarm->timeout);
            INSIDE(swarm->nodes[1]) {
                hivei_call_refuse(call_take_held(&servers[1]), statuses[i][0], "not %s", "today");
            }
            CHECK_OUTCOME(caller_wait(swarm, &caller), statuses[i][1], "not today");
        }
        caller_start(&caller, swarm->nodes[0], contact_of_node(swarm->nodes[1]), "ec\nho",
                     hivei_bytes(NULL, 0), swarm->timeout);
        CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_E_NOT_FOUND, "no method \"ec\\x0aho\"");
        hivei_list_remove(&servers[1].echo.item);
        CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_E_NOT_FOUND, "no method \"echo\"");

        test_end_point end;
        end_open(&end, swarm, 0, HIVEI_CHANNEL_SERVED, 0, 0);
        end_send(&end, 10);
        SWARM_UNTIL(swarm, !end.channel);
        CHECK_OUTCOME(end.outcome, HIVE_E_FORMAT, "malformed");
        channels_settle(swarm);
        swarm_close(swarm);
    }
}

static void call_count_note(hivei_call *call, hive_bytes message) {
    HIVEI_OWNER(call, test_caller, call)->notes += message.size;
    hivei_call_extend(call, 20 * HIVEI_SECOND);
}

TEST(method_call_that_is_held_gets_notes_and_then_its_reply) {
    FOR_SWARM_KINDS(kind) {
        echo_server servers[2];
        test_swarm *swarm = echo_servers_open(kind, servers, 2);
        test_caller caller;
        call_until_held(swarm, servers, &caller, 20 * HIVEI_SECOND);
        caller.call.noted = call_count_note;
        CHECK(hivei_id_equal(hivei_channel_peer(servers[1].held), &swarm->nodes[0]->identity.id));
        CHECK(hivei_address_same_host(&servers[1].held->address, &swarm->nodes[0]->address));
        for (size_t i = 0; i < 20; i++) {
            swarm_run(swarm, swarm->world ? 10 * HIVEI_SECOND : 0);
            INSIDE(swarm->nodes[1]) {
                hivei_channel_send(servers[1].held, hivei_bytes_of_text("."));
            }
        }
        INSIDE(swarm->nodes[1]) {
            hivei_call_reply(call_take_held(&servers[1]), hivei_bytes_of_text("later"));
        }
        CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_OK, "ok");
        CHECK(caller.echoed);
        CHECK_EQUAL(caller.notes, 20);
        CHECK_EQUAL(servers[1].callers_gone, 0);
        swarm_close(swarm);
    }
}

TEST(method_call_ends_on_the_server_after_a_timeout_a_cancel_or_a_crash) {
    FOR_SWARM_KINDS(kind) {
        echo_server servers[2];
        test_swarm *swarm = echo_servers_open(kind, servers, 2);
        test_caller caller;
        call_until_held(swarm, servers, &caller, swarm->timeout);
        INSIDE(swarm->nodes[0]) {
            hivei_call_extend(&caller.call, HIVEI_MILLISECOND);
        }
        CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_E_TIMEOUT, "did not answer");
        SWARM_UNTIL(swarm, servers[1].callers_gone == 1);

        call_until_held(swarm, servers, &caller, swarm->timeout);
        INSIDE(swarm->nodes[0]) {
            hivei_call_cancel(&caller.call);
            hivei_call_cancel(&caller.call);
        }
        channels_settle(swarm);
        CHECK_EQUAL(servers[1].callers_gone, 2);
        CHECK_EQUAL(caller.outcome.status, HIVE_PENDING);

        call_until_held(swarm, servers, &caller, swarm->timeout);
        hivei_call_cancel(&caller.call);
        hivei_contact gone = contact_of_node(swarm->nodes[0]);
        swarm_kill(swarm, 0);
        SWARM_UNTIL(swarm, servers[1].callers_gone == 3 && swarm->nodes[1]->links->count == 0);
        CHECK_OUTCOME(echo_contact(swarm, 1, gone, hivei_bytes(NULL, 0)), HIVE_E_UNREACHABLE,
                      hivei_address_text(&gone.address).text);
        swarm_close(swarm);
    }
}

TEST(method_call_past_the_limit_of_open_calls_fails_alone) {
    size_t count = HIVEI_MAX_LINK_CHANNELS + 100;
    test_caller *callers = sim_allocate(count * sizeof *callers);
    FOR_SWARM_KINDS(kind) {
        echo_server servers[2];
        test_swarm *swarm = echo_servers_open(kind, servers, 2);
        for (size_t i = 0; i < count; i++) {
            caller_start(&callers[i], swarm->nodes[0], contact_of_node(swarm->nodes[1]), "echo",
                         hivei_bytes(&callers[i].request, sizeof(hive_bytes)), swarm->timeout);
        }
        for (size_t i = 0; i < count; i++) {
            bool fits = i < HIVEI_MAX_LINK_CHANNELS;
            CHECK_EQUAL(caller_wait(swarm, &callers[i]).status, fits ? HIVE_OK : HIVE_E_LIMIT);
            CHECK_EQUAL(callers[i].echoed, fits);
        }
        channels_settle(swarm);
        swarm_close(swarm);
    }
    free(callers);
}

typedef struct {
    hivei_probe probe;
    hive_error outcome;
    hive_id who;
} test_prober;

static void prober_finish(hivei_probe *probe, const hive_error *failure, const hive_id *who) {
    test_prober *prober = HIVEI_OWNER(probe, test_prober, probe);
    CHECK_EQUAL(prober->outcome.status, HIVE_PENDING);
    prober->outcome = failure ? *failure : (hive_error){HIVE_OK, "ok"};
    prober->who = who ? *who : prober->who;
}

static void prober_start(test_prober *prober, const test_swarm *swarm, int64_t timeout) {
    *prober = (test_prober){.outcome.status = HIVE_PENDING};
    INSIDE(swarm->nodes[0]) {
        if (!hivei_probe_start(swarm->nodes[0], &prober->probe, &swarm->nodes[1]->address, false,
                               timeout, prober_finish)) {
            hivei_fail_memory(&prober->outcome);
        }
    }
}

TEST(method_call_probe_learns_who_is_there_and_disturbs_no_link) {
    FOR_SWARM_KINDS(kind) {
        echo_server servers[2];
        test_swarm *swarm = echo_servers_open(kind, servers, 2);
        CHECK_OUTCOME(echo_between(swarm, 1, 0), HIVE_OK, "ok");
        const hivei_link *link = link_between(swarm, 1, 0);
        test_prober prober;
        for (int i = 0; i < 30; i++) {
            prober_start(&prober, swarm, swarm->timeout);
            SWARM_UNTIL(swarm, prober.outcome.status != HIVE_PENDING);
            CHECK(hivei_id_equal(&prober.who, &swarm->nodes[1]->identity.id));
            SWARM_UNTIL(swarm, swarm->nodes[1]->links->count == 1);
            CHECK_EQUAL(link_between(swarm, 1, 0), link);
        }
        swarm_pause(swarm, 1, true);
        prober_start(&prober, swarm, HIVEI_MILLISECOND);
        SWARM_UNTIL(swarm, prober.outcome.status != HIVE_PENDING);
        CHECK_OUTCOME(prober.outcome, HIVE_E_TIMEOUT, "no answer");
        prober_start(&prober, swarm, swarm->timeout);
        hivei_probe_cancel(&prober.probe);
        CHECK_EQUAL(swarm->nodes[0]->links->count, 1);
        swarm_close(swarm);
        CHECK_EQUAL(prober.outcome.status, HIVE_PENDING);
    }
}

TEST(method_call_survives_each_allocation_failing) {
    static const uint8_t request[20000];
    FOR_SWARM_KINDS(kind) {
        bool failed = true;
        for (size_t number = 1; failed; number++) {
            echo_server servers[2];
            test_swarm *swarm = echo_servers_open(kind, servers, 2);
            memory_fail_at(&swarm->memory, number);
            test_prober prober;
            prober_start(&prober, swarm, swarm->timeout / 2);
            SWARM_UNTIL(swarm, prober.outcome.status != HIVE_PENDING);
            hive_error outcome = echo_contact(swarm, 0, contact_of_node(swarm->nodes[1]),
                                              hivei_bytes(request, sizeof request));
            failed = memory_has_failed(&swarm->memory);
            CHECK_COMPARE(outcome.status, !=, HIVE_E_TIMEOUT);
            if (!failed) {
                CHECK_EQUAL(outcome.status, HIVE_OK);
            }
            swarm->memory.failing = 0;
            channels_settle(swarm);
            CHECK_OUTCOME(echo_between(swarm, 0, 1), HIVE_OK, "ok");
            swarm_close(swarm);
        }
    }
}

// >>dht_records: signatures, order, and records that are forged, altered or old

TEST(dht_records_sign_every_field) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 2, NULL);
    hive_node *node = swarm->nodes[0];
    hivei_digest key = hivei_record_key(hivei_bytes_of_text("key"));
    hivei_record good = signed_record(node, "key", HIVEI_SLOT_SHARED, 5, hivei_bytes("\x01", 1));
    hivei_record bad[] = {good, good, good, good, good, good, good};
    bad[0].kind = HIVEI_SLOT_PLAIN;
    bad[1].subkey = hivei_bytes_of_text("x");
    bad[2].value = hivei_bytes("\x02", 1);
    bad[3].value.size = 0;
    bad[4].version++;
    bad[5].lifetime_ms++;
    bad[6].writer = swarm->nodes[1]->identity.id;
    CHECK(hivei_record_verify(swarm->nodes[1], &key, &good));
    for (size_t i = 0; i < HIVEI_COUNT(bad); i++) {
        CHECK(!hivei_record_verify(swarm->nodes[1], &key, &bad[i]));
    }
    hive_config other = swarm_config(swarm);
    other.secret = "another swarm";
    CHECK(!hivei_record_verify(swarm_add(swarm, &other), &key, &good));
    key.bytes[31] ^= 1;
    CHECK(!hivei_record_verify(swarm->nodes[1], &key, &good));
    swarm_close(swarm);
}

TEST(dht_records_have_one_order) {
    uint64_t state = 1;
    for (int i = 0; i < 1000; i++) {
        hivei_record pair[2] = {0};
        for (size_t side = 0; side < 2; side++) {
            pair[side].version = random_next(&state) % 3 - 1;
            pair[side].writer.bytes[0] = random_next(&state) % 2;
            pair[side].value = hivei_bytes(&"\x01\x02"[random_next(&state) % 2], 1);
        }
        CHECK_EQUAL(hivei_record_outranks(&pair[0], &pair[1]) +
                        hivei_record_outranks(&pair[1], &pair[0]) +
                        hivei_record_is_same(&pair[0], &pair[1]),
                    1);
    }
}

TEST(dht_records_of_others_can_not_be_forged_altered_or_rolled_back) {
    test_swarm *swarm = swarm_settled(5, NULL);
    hive_node *owner = swarm->nodes[1];
    hive_node *liar = swarm->nodes[2];
    put_number(swarm, 1, "progress", 1, &owned_slot);
    hivei_record old =
        HIVEI_FIRST(&stored_key_of(owner, "progress")->slots.records, hivei_held, item)->record;
    old.value = hivei_bytes("\x01", 1);
    old.subkey = hivei_bytes(NULL, 0);
    put_number(swarm, 1, "progress", 2, &owned_slot);
    put_number(swarm, 3, "progress", 10, &owned_slot);

    hivei_record forged = signed_record(liar, "progress", HIVEI_SLOT_OWNED,
                                        old.version + 100 * HIVEI_SECOND, hivei_bytes("\x63", 1));
    forged.writer = owner->identity.id;
    hivei_record altered = old;
    altered.version = forged.version;
    CHECK_EQUAL(plant_record(swarm->nodes[0], "progress", forged, false), HIVEI_RESULT_INVALID);
    CHECK_EQUAL(plant_record(swarm->nodes[0], "progress", altered, false), HIVEI_RESULT_INVALID);
    CHECK_EQUAL(plant_record(swarm->nodes[0], "progress", old, false), HIVEI_RESULT_OUTRANKED);

    // A replica that serves the forgery hides nothing, and can't push the owner's version on.
    CHECK_EQUAL(plant_record(liar, "progress", forged, true), HIVEI_RESULT_TAKEN);
    CHECK_EQUAL(get_sum(swarm, 4, "progress"), 12);
    CHECK_EQUAL(stat_of(swarm->nodes[4], "records_invalid"), 1);
    CHECK_EQUAL(put_number(swarm, 1, "progress", 3, &owned_slot), 4);
    CHECK_COMPARE(hivei_dht_of(owner)->last_version, <, forged.version);
    CHECK_EQUAL(get_sum(swarm, 4, "progress"), 13);
    swarm_close(swarm);
}

TEST(dht_records_can_not_be_locked_by_any_version) {
    static const uint64_t versions[] = {UINT64_MAX, INT64_MAX, (uint64_t)1 << 63};
    FOR_SEEDS(8, 200) {
        uint64_t state = test_seed;
        test_swarm *swarm = swarm_settled(6, NULL);
        uint64_t honest = (uint64_t)(SIM_EPOCH + swarm_now(swarm));
        for (size_t i = 0; i < swarm->count; i++) {
            uint64_t version = test_seed <= 3   ? versions[test_seed - 1]
                               : test_seed == 4 ? honest + INT64_MAX + 100 * i
                                                : random_next(&state);
            plant_record(swarm->nodes[i], "key",
                         signed_record(swarm->nodes[0], "key", HIVEI_SLOT_PLAIN, version,
                                       hivei_bytes("\x63", 1)),
                         false);
        }
        CHECK_EQUAL(put_number(swarm, 1, "key", 7, NULL), 6);
        CHECK_EQUAL(get_sum(swarm, 2, "key"), 7);
        swarm_close(swarm);
    }
}

// >>dht_store: lifetimes, tombstones and quotas

TEST(dht_store_expires_subkeys_one_by_one) {
    test_swarm *swarm = swarm_settled(3, NULL);
    put_number(swarm, 0, "key", 1, &(hive_put_options){.subkey = "a", .lifetime_ms = 1000});
    put_number(swarm, 1, "key", 2, &(hive_put_options){.subkey = "b", .lifetime_ms = 3000});
    CHECK_EQUAL(get_sum(swarm, 2, "key"), 3);
    swarm_run(swarm, 2 * HIVEI_SECOND);
    CHECK_EQUAL(get_sum(swarm, 2, "key"), 2);
    swarm_run(swarm, 2 * HIVEI_SECOND);
    CHECK_EQUAL(get_sum(swarm, 2, "key"), -1);
    CHECK_EQUAL(stat_of(swarm->nodes[2], "record_bytes"), 0);
    swarm_close(swarm);
}

TEST(dht_store_lets_nothing_come_back_that_was_replaced) {
    for (int deletes = 0; deletes < 2; deletes++) {
        test_swarm *swarm = swarm_settled(4, NULL);
        hive_put_options brief = {.lifetime_ms = 1000};
        put_number(swarm, 0, "key", 1, &(hive_put_options){.lifetime_ms = 300000});
        swarm->hosts[3]->traits.side = 1;
        hive_node *node = swarm->nodes[1];
        CHECK_ENDS(swarm,
                   deletes ? hive_dht_delete(node, "key", &brief)
                           : start_put(node, "key", 2, &brief),
                   HIVE_OK, "");
        swarm_run(swarm, 100 * HIVEI_SECOND);
        swarm->hosts[3]->traits.side = 0;
        swarm_run(swarm, 40 * HIVEI_SECOND);
        for (size_t i = 0; i < swarm->count; i++) {
            CHECK_EQUAL(get_sum(swarm, i, "key"), -1);
        }
        swarm_run(swarm, 170 * HIVEI_SECOND);
        CHECK_EQUAL(count_holders(swarm, "key"), 0);
        swarm_close(swarm);
    }
}

TEST(dht_store_keeps_a_flood_within_its_quota) {
    hive_config config = {.storage_bytes = 256 * HIVEI_KIB};
    test_swarm *swarm = swarm_settled(4, &config);
    for (size_t i = 0; i < 10; i++) {
        put_number(swarm, 1, numbered("kept", i).text, 1, NULL);
    }
    uint64_t before = stat_of(swarm->nodes[0], "record_bytes");
    hive_op *flood[200];
    for (size_t i = 0; i < HIVEI_COUNT(flood); i++) {
        flood[i] = start_put(swarm->nodes[2], numbered("flood", i).text, 1, NULL);
    }
    CHECK_COMPARE(swarm_finish_all(swarm, flood, HIVEI_COUNT(flood)), <, 30);
    CHECK_EQUAL(hive_op_status(flood[199]), HIVE_E_LIMIT);
    CHECK_CONTAINS(hive_op_message(flood[199]), "16384 bytes from one writer");
    for (size_t i = 0; i < HIVEI_COUNT(flood); i++) {
        hive_op_free(flood[i]);
    }
    CHECK_COMPARE(stat_of(swarm->nodes[0], "record_bytes") - before, <=, 16384);
    CHECK_COMPARE(stat_of(swarm->nodes[0], "records_over_quota"), >, 170);
    for (size_t i = 0; i < 10; i++) {
        CHECK_EQUAL(count_holders(swarm, numbered("kept", i).text), 4);
    }
    CHECK_EQUAL(put_number(swarm, 3, "later", 1, NULL), 4);
    CHECK_EQUAL(put_number(swarm, 2, "flood0", 2, NULL), 4);
    swarm_close(swarm);
}

TEST(dht_store_refuses_past_its_total) {
    hive_config config = {.storage_bytes = 2000, .writer_storage_bytes = 9000};
    test_swarm *swarm = swarm_settled(1, &config);
    for (size_t i = 0; i < 3; i++) {
        put_number(swarm, 0, numbered("key", i).text, 1, NULL);
    }
    CHECK_ENDS(swarm, start_put(swarm->nodes[0], "more", 1, NULL), HIVE_E_LIMIT,
               "2000 bytes in all");
    swarm_close(swarm);
}

TEST(dht_store_charges_no_writer_for_time_that_it_did_not_sign) {
    test_swarm *swarm = swarm_settled(2, &(hive_config){.writer_storage_bytes = 2000});
    hive_node *node = swarm->nodes[0];
    hive_put_options brief = {.lifetime_ms = 1000};
    for (size_t i = 0; i < 10; i++) {
        hivei_text name = numbered("key", i);
        if (i < 3) {
            put_number(swarm, 1, name.text, 1, &(hive_put_options){.lifetime_ms = 100000});
            put_number(swarm, 0, name.text, 2, &brief);
        } else {
            hivei_digest key = hivei_record_key(hivei_bytes_of_text(name.text));
            hivei_record replayed =
                signed_record(node, name.text, HIVEI_SLOT_OWNED, 1, hivei_bytes("\x01", 1));
            replayed.expires = node->clock.now;
            replayed.kept = node->clock.now + 3600 * HIVEI_SECOND;
            CHECK_EQUAL(hivei_store_offer(&hivei_dht_of(node)->store, &key, &replayed, false),
                        HIVEI_RESULT_TAKEN);
        }
        swarm_run(swarm, 2 * HIVEI_SECOND);
        CHECK(!hivei_store_account(&hivei_dht_of(node)->store, &node->identity.id));
        CHECK_COMPARE(stat_of(node, "record_bytes"), <=, 2000);
    }
    // With the common account full, a writer's tombstone still outlives its own value.
    put_number(swarm, 0, "own", 1, &owned_slot);
    brief.owned = true;
    CHECK_ENDS(swarm, hive_dht_delete(node, "own", &brief), HIVE_OK, "");
    swarm_run(swarm, 10 * HIVEI_SECOND);
    CHECK_EQUAL(count_holders(swarm, "own"), 2);
    CHECK_EQUAL(count_holders(swarm, "key0"), 2);
    swarm_close(swarm);
}

// >>dht_routing: who is in the table, and what a silent peer costs

TEST(dht_routing_keeps_clients_out) {
    test_swarm *swarm = swarm_settled(3, NULL);
    hive_config config = swarm_config(swarm);
    config.client = true;
    swarm->world->defaults.nat = true;
    swarm_add(swarm, &config);
    CHECK_EQUAL(put_number(swarm, 3, "key", 5, NULL), 3);
    CHECK_EQUAL(get_sum(swarm, 3, "key"), 5);
    swarm_run(swarm, 10 * HIVEI_SECOND);
    CHECK_EQUAL(stat_of(swarm->nodes[3], "records"), 0);
    CHECK_EQUAL(hive_dht_peers(swarm->nodes[0], NULL, 0), 2);

    swarm->nodes[2]->client = true;
    swarm_run(swarm, 3 * HIVEI_SECOND);
    hive_peer peer;
    CHECK_EQUAL(hive_dht_peers(swarm->nodes[0], &peer, 1), 1);
    CHECK_TEXT(peer.address, hive_address(swarm->nodes[1]));
    CHECK_COMPARE(peer.round_trip_us, >, 0);
    swarm_stop(swarm, 1);
    swarm_run(swarm, 100 * HIVEI_MILLISECOND);
    CHECK_EQUAL(hive_dht_peers(swarm->nodes[0], NULL, 0), 0);
    swarm_close(swarm);
}

TEST(dht_routing_passes_on_the_announced_address) {
    test_swarm *swarm = swarm_settled(1, NULL);
    hive_config config = swarm_config(swarm);
    config.announce = "10.9.9.9:77";
    swarm_add(swarm, &config);
    swarm_run(swarm, HIVEI_SECOND);
    hive_peer peer;
    CHECK_EQUAL(hive_dht_peers(swarm->nodes[0], &peer, 1), 1);
    CHECK_CONTAINS(peer.address, "10.9.9.9:77");
    swarm_close(swarm);
}

TEST(dht_routing_counts_a_restarted_peer_once) {
    char path[64];
    snprintf(path, sizeof path, "/tmp/hive-test-routing-%ld.pem", (long)getpid());
    FOR_SEEDS(3, 50) {
        test_swarm *swarm = swarm_settled(4, NULL);
        hive_config config = swarm_config(swarm);
        config.identity_file = path;
        config.listen = "0.0.0.0:5000";
        swarm_add(swarm, &config);
        put_number(swarm, 4, "progress", 1, &owned_slot);
        swarm_run(swarm, (int64_t)(test_seed % 2) * 3 * HIVEI_SECOND);
        swarm_kill(swarm, 4);
        swarm->hosts[4]->traits.wall_offset = -3600 * HIVEI_SECOND;
        config.listen = test_seed % 3 ? "0.0.0.0:5001" : config.listen;
        swarm_start(swarm, 4, &config);
        remove(path);
        CHECK_EQUAL(put_number(swarm, 4, "progress", 2, &owned_slot), 5);
        for (size_t i = 0; i < 4; i++) {
            hive_peer peers[8];
            CHECK_EQUAL(get_sum(swarm, i, "progress"), 2);
            CHECK_EQUAL(put_number(swarm, i, "key", 1, NULL), 5);
            CHECK_EQUAL(hive_dht_peers(swarm->nodes[i], peers, 8), 4);
        }
        swarm_close(swarm);
    }
}

TEST(dht_routing_backs_off_from_a_dead_peer_and_then_drops_it) {
    test_swarm *swarm = swarm_settled(3, NULL);
    swarm_pause(swarm, 2, true);
    swarm_run(swarm, 200 * HIVEI_SECOND);
    uint64_t before = swarm->hosts[2]->received.datagrams;
    for (int i = 0; i < 100; i++) {
        put_number(swarm, 1, "key", i, NULL);
        swarm_run(swarm, 300 * HIVEI_MILLISECOND);
    }
    CHECK_COMPARE(swarm->hosts[2]->received.datagrams - before, <, 12);
    swarm_run(swarm, 3600 * HIVEI_SECOND);
    CHECK_EQUAL(hive_dht_peers(swarm->nodes[0], NULL, 0), 1);
    swarm_close(swarm);
}

// >>dht_wire: messages that are cut, garbled or too many

TEST(dht_wire_takes_any_bytes) {
    test_swarm *swarm = swarm_settled(3, NULL);
    hive_node *node = swarm->nodes[0];
    put_number(swarm, 1, "key", 1, &owned_slot);
    hivei_digest key = hivei_record_key(hivei_bytes_of_text("key"));
    hivei_put_attempt attempts[2] = {
        {.record = {.value = hivei_bytes("\x01", 1), .lifetime_ms = 9000}},
        {.record = {HIVEI_SLOT_SHARED, hivei_bytes("a", 1), hivei_bytes("\x02", 1),
                    .lifetime_ms = 9000}}};
    hive_writer store = hivei_put_compose(swarm->nodes[1], &key, attempts, 2);
    uint8_t find[HIVEI_MESSAGE_HEAD_BYTES];
    hive_bytes messages[] = {hivei_written(&store), hivei_message_find(find, &key, true)};
    uint64_t state = 1;
    for (int i = 0; i < (test_soak ? 200000 : 3000); i++) {
        uint8_t message[512];
        uint8_t reply[HIVEI_DATAGRAM_MESSAGE_BYTES];
        size_t size = messages[i % 2].size;
        CHECK_COMPARE(size, >, 0);
        memcpy(message, messages[i % 2].data, size);
        message[random_next(&state) % size] = (uint8_t)random_next(&state);
        size -= random_next(&state) % 4 ? 0 : random_next(&state) % size;
        hive_writer writer = hive_writer_make(reply, sizeof reply);
        hivei_answer_datagram(node, NULL, true, hivei_bytes(message, size), &writer);
        CHECK(writer.size == 0 || hivei_is_one_value(hivei_written(&writer)));
        hivei_find_reply found;
        reply[random_next(&state) % (writer.size + 1)] = (uint8_t)random_next(&state);
        hivei_find_reply_read(hivei_written(&writer), &found);
    }
    hivei_release(&node->allocator, store.data);
    // One bad record of the two was dropped alone, and nothing false was taken.
    CHECK_EQUAL(stat_of(node, "records"), 3);
    CHECK_EQUAL(get_sum(swarm, 0, "key"), 4);
    swarm_close(swarm);
}

TEST(dht_wire_holds_calls_within_a_limit) {
    test_swarm *swarm = swarm_settled(2, NULL);
    hivei_dht *dht = hivei_dht_of(swarm->nodes[0]);
    uint8_t *blob = make_blob(5000, 1);
    for (int full = 1; full >= 0; full--) {
        size_t waiting = full ? HIVEI_HELD_CALL_BYTES - 5000 : 0;
        dht->held_call_bytes = waiting;
        hive_op *put = hive_dht_put(swarm->nodes[1], "key", blob, 5000, NULL);
        CHECK_OP(swarm, put, HIVE_OK);
        CHECK_EQUAL(hive_dht_replicas(put, 0), 2 - full);
        CHECK_EQUAL(dht->held_call_bytes, waiting);
        hive_op_free(put);
    }
    free(blob);
    swarm_close(swarm);
}

// >>dht_lookup: silent peers in small swarms, and the cost and the success of gets in large ones

TEST(dht_lookup_waits_briefly_for_silent_peers_and_takes_them_back) {
    for (size_t size = 2; size <= 16; size *= 2) {
        test_swarm *swarm = swarm_settled(size, NULL);
        for (int pause = 0; pause < 5; pause++) {
            swarm_pause(swarm, 0, true);
            int64_t start = swarm_now(swarm);
            CHECK_EQUAL(get_sum(swarm, 1, "absent"), -1);
            put_number(swarm, 1, "key", pause, NULL);
            CHECK_EQUAL(get_sum(swarm, size - 1, "key"), pause);
            CHECK_COMPARE(swarm_now(swarm) - start, <, 300 * HIVEI_MILLISECOND);
            swarm_run(swarm, (pause % 2 ? 500 : 20000) * HIVEI_MILLISECOND);
            swarm_pause(swarm, 0, false);
            swarm_run(swarm, 50 * HIVEI_MILLISECOND);
            CHECK_EQUAL(count_live_peers(swarm->nodes[1]), size - 1);
            CHECK_EQUAL(count_live_peers(swarm->nodes[0]), size - 1);
            CHECK_EQUAL(get_sum(swarm, 0, "key"), pause);
        }
        swarm_close(swarm);
    }
}

TEST(dht_lookup_serves_a_node_whose_peers_all_pause) {
    test_swarm *swarm = swarm_settled(4, NULL);
    for (size_t i = 1; i < 4; i++) {
        swarm_pause(swarm, i, true);
    }
    for (size_t i = 0; i < 5; i++) {
        CHECK_EQUAL(put_number(swarm, 0, numbered("key", i).text, 1, NULL), 1);
        swarm_run(swarm, 5 * HIVEI_SECOND);
    }
    for (size_t i = 1; i < 4; i++) {
        swarm_pause(swarm, i, false);
    }
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_EQUAL(stat_of(swarm->nodes[3], "records"), 5);
    swarm_close(swarm);
}

TEST(dht_lookup_of_a_client_outlasts_a_pause_of_its_only_peer) {
    test_swarm *swarm = swarm_settled(1, NULL);
    hive_config config = swarm_config(swarm);
    config.client = true;
    hive_node *client = swarm_add(swarm, &config);
    put_number(swarm, 1, "key", 3, NULL);
    swarm_pause(swarm, 0, true);
    hive_op *get = hive_dht_get(client, "key", NULL);
    swarm_run(swarm, 6 * HIVEI_SECOND);
    swarm_pause(swarm, 0, false);
    CHECK_OP(swarm, get, HIVE_OK);
    CHECK_EQUAL(take_sum(get), 3);
    swarm_pause(swarm, 0, true);
    CHECK_ENDS(swarm, start_put(client, "key", 4, NULL), HIVE_E_UNREACHABLE,
               hive_address(swarm->nodes[0]));
    swarm_close(swarm);
}

// -- Large swarms --

#define WIDE_ROUND_TRIP (50 * HIVEI_MILLISECOND)

enum {
    WIDE_WAVE = 50,
    WIDE_MAX_KEYS = 5000
};

typedef struct {
    size_t found;
    double round_trips; // the median
    double queries;     // the mean
} wide_figures;

static size_t wide_pick(const test_swarm *swarm, uint64_t *state) {
    size_t index = 0;
    do {
        index = random_next(state) % swarm->count;
    } while (!swarm->nodes[index]);
    return index;
}

static int wide_compare(const void *left, const void *right) {
    return (*(const int64_t *)left > *(const int64_t *)right) -
           (*(const int64_t *)left < *(const int64_t *)right);
}

static void wide_put(test_swarm *swarm, uint64_t *state, size_t keys, int64_t number) {
    hive_put_options options = {.lifetime_ms = 36000000};
    for (size_t first = 0; first < keys; first += WIDE_WAVE) {
        hive_op *puts[WIDE_WAVE];
        for (size_t i = 0; i < WIDE_WAVE; i++) {
            puts[i] = start_put(swarm->nodes[wide_pick(swarm, state)],
                                numbered("key", first + i).text, number, &options);
        }
        CHECK_EQUAL(swarm_finish_all(swarm, puts, WIDE_WAVE), WIDE_WAVE);
        for (size_t i = 0; i < WIDE_WAVE; i++) {
            hive_op_free(puts[i]);
        }
    }
}

typedef struct {
    hive_op *op;
    uint64_t sent; // by its node, when it started
    int64_t started;
} wide_get;

// Notes when each get ends, and how many datagrams its node sent meanwhile, for any reason.
static wide_figures wide_get_all(test_swarm *swarm, uint64_t *state, size_t keys, int64_t number) {
    static int64_t times[WIDE_MAX_KEYS];
    wide_figures figures = {0};
    size_t ended = 0;
    for (size_t first = 0; first < keys; first += WIDE_WAVE) {
        wide_get gets[WIDE_WAVE];
        for (size_t i = 0; i < WIDE_WAVE; i++) {
            hive_node *node = swarm->nodes[wide_pick(swarm, state)];
            gets[i] = (wide_get){hive_dht_get(node, numbered("key", first + i).text, NULL),
                                 node->datagrams->sent, swarm_now(swarm)};
            // In a small swarm, gets at the same time would be counted for each other.
            if (swarm->count < 1000) {
                swarm_finish(swarm, gets[i].op);
                times[ended++] = swarm_now(swarm) - gets[i].started;
                figures.queries += (double)(node->datagrams->sent - gets[i].sent);
                figures.found += take_sum(gets[i].op) == number;
                gets[i].op = NULL;
            }
        }
        while (ended < first + WIDE_WAVE) {
            swarm_run(swarm, HIVEI_MILLISECOND);
            for (size_t i = 0; i < WIDE_WAVE; i++) {
                if (gets[i].op && hive_op_status(gets[i].op) != HIVE_PENDING) {
                    times[ended++] = swarm_now(swarm) - gets[i].started;
                    figures.queries += (double)(gets[i].op->node->datagrams->sent - gets[i].sent);
                    figures.found += take_sum(gets[i].op) == number;
                    gets[i].op = NULL;
                }
            }
        }
    }
    qsort(times, keys, sizeof *times, wide_compare);
    int64_t median = times[keys / 2];
    figures.round_trips = (double)median / WIDE_ROUND_TRIP;
    figures.queries /= (double)keys;
    return figures;
}

static wide_figures wide_run(size_t size, size_t keys) {
    uint64_t state = size;
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
    swarm->world->defaults.delay = WIDE_ROUND_TRIP / 2;
    swarm->world->defaults.jitter = 0;
    swarm->world->defaults.loss = 0.02;
    while (swarm->count < size) {
        swarm_grow(swarm, HIVEI_MIN(size - swarm->count, 1 + swarm->count / 8));
        swarm_run(swarm, 400 * HIVEI_MILLISECOND);
    }
    swarm_join(swarm);
    swarm_run(swarm, 10 * HIVEI_SECOND);
    wide_put(swarm, &state, keys, 1);
    wide_put(swarm, &state, keys, 2);
    wide_figures figures = wide_get_all(swarm, &state, keys, 2);
    for (size_t i = 0; i < size * 3 / 10; i++) {
        swarm_kill(swarm, wide_pick(swarm, &state));
    }
    wide_figures after = wide_get_all(swarm, &state, keys, 2);
    if (test_soak) {
        printf("     %zu nodes: %zu of %zu gets found the newest, in a median %.1f round trips, "
               "sending %.1f datagrams; after 30%% died, %zu, in %.1f\n",
               size, figures.found, keys, figures.round_trips, figures.queries, after.found,
               after.round_trips);
    }
    CHECK_COMPARE(figures.found * 1000, >=, keys * 999);
    CHECK_COMPARE(after.found * 1000, >=, keys * 999);
    CHECK_COMPARE(figures.round_trips, <=, 6);
    swarm_close(swarm);
    return figures;
}

TEST(dht_lookup_finds_the_newest_in_a_lossy_swarm_and_after_deaths) {
    wide_figures small = wide_run(100, test_soak ? 2000 : 100);
    if (test_soak) {
        wide_run(1000, 2000);
        // The logarithm of 10,000 is twice that of 100.
        CHECK_COMPARE(wide_run(10000, WIDE_MAX_KEYS).queries, <=, 2 * small.queries);
    }
}

TEST(dht_lookup_loses_nothing_on_real_sockets) {
    size_t size = test_soak ? 1024 : 24;
    size_t keys = 16 * size;
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = HIVEI_MAX(files.rlim_cur, HIVEI_MIN(files.rlim_max, 16 * size));
    if (setrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur < 8 * size) {
        SKIP("the limit on open files is too low");
    }
    test_swarm *swarm = swarm_open(SWARM_EPOLL, 0, NULL);
    int64_t times[4] = {swarm_now(swarm)};
    while (swarm->count < size) {
        swarm_grow(swarm, HIVEI_MIN(size - swarm->count, 1 + swarm->count / 8));
        swarm_join(swarm);
    }
    times[1] = swarm_now(swarm);
    for (size_t phase = 2; phase < 4; phase++) {
        for (size_t first = 0; first < keys; first += 32) {
            hive_op *ops[32];
            for (size_t i = 0, key = first; i < 32; i++, key++) {
                hive_node *node = swarm->nodes[hivei_mix(key * 4 + phase) % size];
                hivei_text name = numbered("key", key);
                ops[i] = phase == 2 ? start_put(node, name.text, (int64_t)key, NULL)
                                    : hive_dht_get(node, name.text, NULL);
            }
            CHECK_EQUAL(swarm_finish_all(swarm, ops, 32), 32);
            for (size_t i = 0; i < 32; i++) {
                CHECK_EQUAL(take_sum(ops[i]), phase == 2 ? -1 : (int64_t)(first + i));
            }
        }
        times[phase] = swarm_now(swarm);
    }
    if (test_soak) {
        printf(
            "     %zu nodes in one thread joined in %.1f s; %zu records, none lost: %.2f ms a put "
            "and %.2f ms a get; %zu KiB a node\n",
            size, (double)(times[1] - times[0]) / 1e6, keys,
            (double)(times[2] - times[1]) / 1e3 / (double)keys,
            (double)(times[3] - times[2]) / 1e3 / (double)keys,
            (size_t)swarm->memory.live_bytes / size / HIVEI_KIB);
    }
    swarm_close(swarm);
}

// >>dht_bulk_jobs: bulk ops, cancelling, and running out of memory

TEST(dht_batches_put_and_get_many) {
    FOR_SWARM_KINDS(kind) {
        enum {
            COUNT = 60
        };
        test_swarm *swarm = swarm_open(kind, 3, NULL);
        hivei_text names[COUNT];
        const char *keys[COUNT];
        uint8_t values[COUNT];
        hive_put puts[COUNT];
        for (size_t i = 0; i < COUNT; i++) {
            names[i] = numbered("key", i);
            keys[i] = names[i].text;
            values[i] = (uint8_t)i;
            puts[i] = (hive_put){keys[i], &values[i], 1, .remove = i % 10 == 0};
        }
        hive_op *put = hive_dht_put_many(swarm->nodes[1], puts, COUNT);
        CHECK_OP(swarm, put, HIVE_OK);
        hive_op *get = hive_dht_get_many(swarm->nodes[2], keys, COUNT, NULL);
        CHECK_OP(swarm, get, HIVE_OK);
        for (size_t i = 0; i <= COUNT; i++) {
            size_t count = 0;
            const hive_record *records = hive_dht_records(get, i, &count);
            CHECK_EQUAL(hive_dht_replicas(put, i) > 0, i < COUNT);
            CHECK_EQUAL(count, i % 10 != 0);
            if (count != 0) {
                CHECK_EQUAL(decode_number(records->value), (int64_t)i);
            }
        }
        CHECK(!hive_dht_records(put, 0, NULL));
        CHECK(!hive_dht_records(NULL, 0, NULL));
        CHECK_EQUAL(hive_dht_replicas(get, 0) + hive_dht_replicas(NULL, 0), 0);
        CHECK_ENDS(swarm, hive_dht_put_many(swarm->nodes[1], NULL, 0), HIVE_OK, "");
        CHECK_ENDS(swarm, hive_dht_get_many(swarm->nodes[1], NULL, 1, NULL), HIVE_E_INVALID,
                   "NULL");
        hive_op_free(put);
        hive_op_free(get);
        swarm_close(swarm);
    }
}

// Every kind of op, by datagram and by call.
static void batches_start_all(test_swarm *swarm, hive_op *ops[5]) {
    uint8_t *blob = make_blob(3000, 1);
    ops[0] = start_put(swarm->nodes[1], "small", 1, &(hive_put_options){.subkey = "a"});
    ops[1] = hive_dht_put(swarm->nodes[1], "large", blob, 3000, NULL);
    ops[2] = hive_dht_get(swarm->nodes[1], "old", NULL);
    ops[3] = hive_announce(swarm->nodes[1], "group", NULL, 0, 0);
    ops[4] = hive_list(swarm->nodes[1], "group", false);
    free(blob);
}

static test_swarm *batches_swarm(void) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    uint8_t *blob = make_blob(3000, 2);
    CHECK_ENDS(swarm, hive_dht_put(swarm->nodes[0], "old", blob, 3000, NULL), HIVE_OK, "");
    free(blob);
    swarm_grow(swarm, 1);
    return swarm;
}

TEST(dht_batches_can_be_dropped_at_any_moment) {
    bool finished = false;
    for (int steps = 0; !finished; steps++) {
        test_swarm *swarm = batches_swarm();
        hive_op *ops[5];
        batches_start_all(swarm, ops);
        for (int i = 0; i < steps; i++) {
            swarm_step(swarm, INT64_MAX);
        }
        if (steps % 2) {
            swarm_stop(swarm, 1);
        }
        finished = true;
        for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
            finished = finished && hive_op_status(ops[i]) == HIVE_OK;
            hive_op_free(ops[i]);
        }
        swarm_run(swarm, HIVEI_SECOND);
        swarm_close(swarm);
    }
}

TEST(dht_batches_survive_any_failed_allocation) {
    bool failed = true;
    for (size_t number = 1; failed; number++) {
        test_swarm *swarm = batches_swarm();
        memory_fail_at(&swarm->memory, number);
        hive_op *ops[5];
        batches_start_all(swarm, ops);
        for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
            if (swarm_finish(swarm, ops[i]) != HIVE_E_MEMORY) {
                CHECK_OP(swarm, ops[i], HIVE_OK);
            }
            hive_op_free(ops[i]);
        }
        swarm_run(swarm, HIVEI_SECOND);
        failed = memory_has_failed(&swarm->memory);
        swarm_close(swarm);
    }
}

TEST(dht_batches_let_a_get_but_no_put_overtake_a_list_of_puts) {
    enum {
        COUNT = 60
    };
    test_swarm *swarm = swarm_settled(3, NULL);
    hivei_text names[COUNT];
    hive_put puts[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        names[i] = numbered("key", i);
        puts[i] = (hive_put){names[i].text, "\x01", .size = 1};
    }
    hive_op *many = hive_dht_put_many(swarm->nodes[0], puts, COUNT);
    hive_op *later = start_put(swarm->nodes[0], names[COUNT - 1].text, 2, NULL);
    CHECK_EQUAL(get_sum(swarm, 0, "other"), -1);
    CHECK_EQUAL(hive_op_status(many), HIVE_PENDING);
    CHECK_ENDS(swarm, many, HIVE_OK, "");
    CHECK_ENDS(swarm, later, HIVE_OK, "");
    CHECK_EQUAL(get_sum(swarm, 1, names[COUNT - 1].text), 2);
    swarm_close(swarm);
}

// >>dht_schemas: puts that break one, and others' records that do

static const hive_field progress_fields[] = {
    {"step", HIVE_FIELD_INTEGER, .minimum = 0, .maximum = 1000},
    {"loss", HIVE_FIELD_NUMBER, .optional = true},
    {"tag", HIVE_FIELD_STRING, .optional = true, .minimum = 1, .maximum = 2}};

static hive_op *schemas_put(hive_node *node, const char *key, const char *hex) {
    uint8_t value[64];
    return hive_dht_put(node, key, value, from_hex(value, sizeof value, hex), &owned_slot);
}

TEST(dht_schemas_name_the_field_that_a_put_breaks) {
    static const char *const cases[][2] = {
        {"81-a473746570-05", NULL},
        {"83-a473746570-cd03e8-a46c6f7373-c0-01-02", NULL},
        {"82-a473746570-00-a46c6f7373-07", NULL},
        {"05", "not a map"},
        {"80", "\"step\" is missing"},
        {"81-a473746570-c0", "\"step\" is not an integer"},
        {"81-a473746570-ca3f800000", "\"step\" is not an integer"},
        {"81-a473746570-ff", "\"step\" is -1, outside 0 to 1000"},
        {"82-a473746570-01-a473746570-cd03e9", "\"step\" is 1001"},
        {"82-a473746570-01-a46c6f7373-ca7fc00000", "\"loss\" is not a finite number"},
        {"82-a473746570-01-a3746167-a3616263", "\"tag\" has a length of 3"}};
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    hive_node *node = swarm->nodes[0];
    CHECK_EQUAL(hive_dht_schema(node, "run/", progress_fields, 3, NULL), HIVE_OK);
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        const char *problem = cases[i][1];
        CHECK_ENDS(swarm, schemas_put(node, "run/a", cases[i][0]),
                   problem ? HIVE_E_SCHEMA : HIVE_OK, problem ? problem : "ok");
    }
    CHECK_ENDS(swarm, schemas_put(node, "run", "05"), HIVE_OK, "");
    CHECK_ENDS(swarm, hive_dht_delete(node, "run/a", &owned_slot), HIVE_OK, "");
    hive_field whole = {.type = HIVE_FIELD_BOOL};
    CHECK_EQUAL(hive_dht_schema(node, "run/flag", &whole, 1, NULL), HIVE_OK);
    CHECK_ENDS(swarm, schemas_put(node, "run/flag", "c3"), HIVE_OK, "");
    CHECK_ENDS(swarm, schemas_put(node, "run/flag", "05"), HIVE_E_SCHEMA,
               "the value is not a boolean");
    CHECK_EQUAL(hive_dht_schema(node, "run/flag", NULL, 0, NULL), HIVE_OK);
    CHECK_ENDS(swarm, schemas_put(node, "run/flag", "05"), HIVE_OK, "");
    hive_error error;
    hive_field open_ended = {"step", HIVE_FIELD_INTEGER, .minimum = 1};
    CHECK_EQUAL(hive_dht_schema(node, "x", &open_ended, 1, &error), HIVE_E_INVALID);
    CHECK_CONTAINS(error.message, "\"step\" has an empty range");
    CHECK_EQUAL(hive_dht_schema(node, "x", progress_fields, 65, &error), HIVE_E_LIMIT);
    swarm_close(swarm);
}

TEST(dht_schemas_leave_out_and_count_others_records) {
    test_swarm *swarm = swarm_settled(3, NULL);
    CHECK_EQUAL(hive_dht_schema(swarm->nodes[0], "run/", progress_fields, 3, NULL), HIVE_OK);
    CHECK_ENDS(swarm, schemas_put(swarm->nodes[1], "run/a", "80"), HIVE_OK, "");
    CHECK_ENDS(swarm, hive_dht_get(swarm->nodes[0], "run/a", NULL), HIVE_E_NOT_FOUND, "schema");
    CHECK_ENDS(swarm, schemas_put(swarm->nodes[2], "run/a", "81-a473746570-05"), HIVE_OK, "");
    for (size_t i = 0; i < 2; i++) {
        size_t count = 0;
        hive_op *get = hive_dht_get(swarm->nodes[i], "run/a", NULL);
        CHECK_OP(swarm, get, HIVE_OK);
        hive_dht_records(get, 0, &count);
        CHECK_EQUAL(count, 1 + i);
        hive_op_free(get);
    }
    CHECK_EQUAL(stat_of(swarm->nodes[0], "records_against_schema"), 2);
    swarm_close(swarm);
}

// >>dht_get: every slot on the first try, large values and large dictionaries

TEST(dht_get_reads_four_peers_progress_on_the_first_try) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 4, NULL);
        hive_op *puts[4];
        for (size_t i = 0; i < 4; i++) {
            puts[i] = start_put(swarm->nodes[i], "progress", 1 << i, &owned_slot);
        }
        CHECK_EQUAL(swarm_finish_all(swarm, puts, 4), 4);
        swarm_grow(swarm, 1);
        CHECK_EQUAL(get_sum(swarm, 4, "progress"), 15);
        for (size_t i = 0; i < 4; i++) {
            hive_op_free(puts[i]);
        }
        swarm_close(swarm);
    }
}

TEST(dht_get_keeps_the_kinds_of_slot_apart) {
    test_swarm *swarm = swarm_settled(12, NULL);
    put_number(swarm, 1, "key", 8, &owned_slot);
    put_number(swarm, 2, "key", 4, &(hive_put_options){.subkey = "b"});
    put_number(swarm, 3, "key", 2, &(hive_put_options){.subkey = ""});
    CHECK_EQUAL(put_number(swarm, 4, "key", 1, &(hive_put_options){.lifetime_ms = 5000}), 8);
    hive_op *get = hive_dht_get(swarm->nodes[5], "key", NULL);
    CHECK(!hive_dht_records(get, 0, NULL));
    CHECK_OP(swarm, get, HIVE_OK);
    size_t count = 0;
    const hive_record *records = hive_dht_records(get, 0, &count);
    CHECK_EQUAL(count, 4);
    for (size_t i = 0; i < count; i++) {
        CHECK_EQUAL(decode_number(records[i].value), 1 << i);
        CHECK(hivei_id_equal(&records[i].writer, &swarm->nodes[4 - i]->identity.id));
        CHECK_EQUAL(records[i].owned, i == 3);
        CHECK_EQUAL(records[i].subkey != NULL, i == 1 || i == 2);
    }
    CHECK_COMPARE(records[0].time_left_ms, >, 4900);
    CHECK_COMPARE(records[0].time_left_ms, <=, 5010);
    hive_op_free(get);
    CHECK_ENDS(swarm, hive_dht_delete(swarm->nodes[6], "key", &owned_slot), HIVE_OK, "");
    CHECK_ENDS(swarm, hive_dht_delete(swarm->nodes[6], "key", NULL), HIVE_OK, "");
    CHECK_EQUAL(get_sum(swarm, 7, "key"), 14);
    CHECK_ENDS(swarm, hive_dht_get(swarm->nodes[0], "no\x1b", NULL), HIVE_E_NOT_FOUND,
               "\"no\\x1b\"");
    swarm_close(swarm);
}

TEST(dht_get_of_the_first_hit_is_sooner) {
    test_swarm *swarm = swarm_settled(30, NULL);
    put_number(swarm, 0, "key", 5, NULL);
    int64_t spent[2] = {0};
    for (size_t i = 0; i < 2 * swarm->count; i++) {
        int64_t start = swarm_now(swarm);
        hive_op *get = hive_dht_get(swarm->nodes[i / 2], "key", &(hive_get_options){i % 2});
        CHECK_OP(swarm, get, HIVE_OK);
        CHECK_EQUAL(take_sum(get), 5);
        spent[i % 2] += swarm_now(swarm) - start;
    }
    CHECK_COMPARE(spent[1], <, spent[0] * 3 / 4);
    swarm_close(swarm);
}

TEST(dht_get_returns_values_of_every_size) {
    static const size_t sizes[] = {5, 700, 850, 900, 930, 960, 1000, 1300, HIVE_MAX_VALUE_BYTES};
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 3, NULL);
        hive_config config = swarm_config(swarm);
        config.client = true;
        swarm_add(swarm, &config);
        swarm_join(swarm);
        for (size_t i = 0; i < HIVEI_COUNT(sizes); i++) {
            uint8_t *blob = make_blob(sizes[i], i);
            CHECK_ENDS(swarm, hive_dht_put(swarm->nodes[1], "key", blob, sizes[i], NULL), HIVE_OK,
                       "");
            hive_op *get = hive_dht_get(swarm->nodes[3], "key", NULL);
            CHECK_OP(swarm, get, HIVE_OK);
            CHECK(hivei_bytes_equal(hive_dht_records(get, 0, NULL)->value,
                                    hivei_bytes(blob, sizes[i])));
            hive_op_free(get);
            free(blob);
        }
        swarm_close(swarm);
    }
}

static bool get_block_streams(sim_traffic *traffic, void *user) {
    return !traffic->stream || (user && traffic->sender != user);
}

TEST(dht_get_does_without_a_replica_whose_stream_stalls) {
    test_swarm *swarm = swarm_settled(3, NULL);
    uint8_t *blob = make_blob(5000, 1);
    CHECK_ENDS(swarm, hive_dht_put(swarm->nodes[0], "key", blob, 5000, NULL), HIVE_OK, "");
    free(blob);
    hive_config config = swarm_config(swarm);
    config.client = true;
    swarm->world->hook = get_block_streams;
    for (size_t i = 0; i <= 3; i++) {
        swarm->world->hook_user = i < 3 ? swarm->hosts[i] : NULL;
        int64_t start = swarm_now(swarm);
        CHECK_ENDS(swarm, hive_dht_get(swarm_add(swarm, &config), "key", NULL),
                   i < 3 ? HIVE_OK : HIVE_E_UNREACHABLE, i < 3 ? "" : "TCP");
        if (i != 3) {
            CHECK_COMPARE(swarm_now(swarm) - start, <, HIVEI_SECOND / 2);
        }
    }
    swarm_close(swarm);
}

TEST(dht_get_is_not_fooled_by_a_replica_that_garbles_what_the_others_hold) {
    for (size_t liar = 0; liar < 3; liar++) {
        test_swarm *swarm = swarm_settled(3, NULL);
        uint8_t *blob = make_blob(5000, 1);
        CHECK_ENDS(swarm, hive_dht_put(swarm->nodes[0], "key", blob, 5000, NULL), HIVE_OK, "");
        free(blob);
        stored_key_of(swarm->nodes[liar], "key")->slots.plain->record.version++;
        hive_config config = swarm_config(swarm);
        config.client = true;
        CHECK_ENDS(swarm, hive_dht_get(swarm_add(swarm, &config), "key", NULL), HIVE_OK, "");
        swarm_close(swarm);
    }
}

// Puts `count` shared subkeys, each with the value 1.
static hive_op *start_dictionary(hive_node *node, const char *key, size_t count) {
    hivei_text *names = sim_allocate(count * sizeof *names);
    hive_put *puts = sim_allocate(count * sizeof *puts);
    for (size_t i = 0; i < count; i++) {
        names[i] = numbered("subkey", i);
        puts[i] = (hive_put){key, "\x01", 1, .options.subkey = names[i].text};
    }
    hive_op *op = hive_dht_put_many(node, puts, count);
    free(names);
    free(puts);
    return op;
}

TEST(dht_get_pages_through_a_large_dictionary_in_slices) {
    size_t count = test_soak ? HIVE_MAX_SUBKEYS : 2100;
    test_swarm *swarm = swarm_settled(2, NULL);
    CHECK_ENDS(swarm, start_dictionary(swarm->nodes[0], "key", count), HIVE_OK, "");
    hive_config config = swarm_config(swarm);
    config.client = true;
    hive_op *get = hive_dht_get(swarm_add(swarm, &config), "key", NULL);
    const hivei_slots *slots = &((hivei_get *)get)->items->slots;
    for (size_t merged = 0; hive_op_status(get) == HIVE_PENDING;
         merged = hivei_slots_count(slots)) {
        swarm_step(swarm, INT64_MAX);
        CHECK_COMPARE(hivei_slots_count(slots) - merged, <=, 25);
    }
    CHECK_EQUAL(take_sum(get), count);
    // The replicas hold the same, so only one was read, and neither reads the other.
    CHECK_COMPARE(swarm->hosts[2]->received.stream_bytes, <, count * 200);
    uint64_t before = swarm->hosts[1]->received.stream_bytes;
    CHECK_EQUAL(get_sum(swarm, 1, "key"), count);
    CHECK_COMPARE(swarm->hosts[1]->received.stream_bytes - before, <, 1000);
    swarm_close(swarm);
}

TEST(dht_get_lets_other_nodes_only_fill_what_the_replicas_left_empty) {
    test_swarm *swarm = swarm_settled(20, NULL);
    put_number(swarm, 0, "key", 1, NULL);
    hive_node *liar = swarm->nodes[1];
    hivei_record huge =
        signed_record(liar, "key", HIVEI_SLOT_PLAIN, (uint64_t)1 << 62, hivei_bytes("\x63", 1));
    size_t outsider = 0;
    for (size_t i = 0; i < swarm->count; i++) {
        if (!stored_key_of(swarm->nodes[i], "key")) {
            plant_record(swarm->nodes[i], "key", huge, false);
            // It has had its one hand-over, and a later put has gone above that.
            ((hivei_stored_key *)stored_key_of(swarm->nodes[i], "key"))->displaced = true;
            outsider = i;
        }
    }
    for (size_t i = 0; i < swarm->count; i++) {
        CHECK_EQUAL(get_sum(swarm, i, "key"), 1);
    }
    plant_record(swarm->nodes[outsider], "key",
                 signed_record(liar, "key", HIVEI_SLOT_OWNED, 1, hivei_bytes("\x02", 1)), false);
    CHECK_EQUAL(get_sum(swarm, outsider, "key"), 3);
    swarm_close(swarm);
}

static void get_shift_expiry(const hive_node *node, int64_t shift) {
    HIVEI_EACH (held, &stored_key_of(node, "key")->slots.records, hivei_held, item) {
        held->record.expires += shift;
    }
}

TEST(dht_get_is_not_fooled_by_a_replica_that_says_time_is_up) {
    test_swarm *swarm = swarm_settled(3, NULL);
    CHECK_ENDS(swarm, start_dictionary(swarm->nodes[0], "key", 30), HIVE_OK, "");
    hive_config config = swarm_config(swarm);
    config.client = true;
    swarm_add(swarm, &config);
    for (size_t liar = 0; liar < 3; liar++) {
        get_shift_expiry(swarm->nodes[liar], -700 * HIVEI_SECOND);
        CHECK_EQUAL(get_sum(swarm, 3, "key"), 30);
        CHECK_EQUAL(get_sum(swarm, liar, "key"), 30);
        get_shift_expiry(swarm->nodes[liar], 700 * HIVEI_SECOND);
    }
    swarm_close(swarm);
}

TEST(dht_get_gives_up_on_a_lone_peer_that_sends_junk_or_nothing) {
    test_swarm *swarm = swarm_settled(4, NULL);
    hive_node *liar = swarm->nodes[0];
    uint8_t *blob = make_blob(60000, 1);
    hivei_record junk = signed_record(liar, "key", HIVEI_SLOT_SHARED, 1, hivei_bytes(blob, 60000));
    for (size_t i = 0; i < 20; i++) {
        hivei_text subkey = numbered("", i);
        junk.subkey = hivei_bytes_of_text(subkey.text);
        plant_record(liar, "key", junk, true);
    }
    free(blob);
    CHECK_EQUAL(get_sum(swarm, 1, "key"), -1);
    CHECK_COMPARE(swarm->hosts[1]->received.stream_bytes, <, 2 * HIVEI_PAGE_BYTES);
    hivei_list_remove(&hivei_dht_of(liar)->method.item);
    CHECK_EQUAL(get_sum(swarm, 2, "key"), -1);
    swarm_close(swarm);
}

// Node 0 holds "key". Node 1 has joined, and `later` after that node 0 falls silent.
static test_swarm *get_lose_the_seed(int64_t later) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
    swarm->world->defaults.delay = 10 * HIVEI_MILLISECOND;
    CHECK_ENDS(swarm, hive_dht_put(swarm_add(swarm, NULL), "key", "\x07", 1, NULL), HIVE_OK, "ok");
    swarm_grow(swarm, 1);
    swarm_join(swarm);
    swarm_run(swarm, later);
    swarm_pause(swarm, 0, true);
    return swarm;
}

TEST(dht_get_takes_no_key_for_empty_on_a_node_that_was_never_handed_its_records) {
    test_swarm *swarm = get_lose_the_seed(0);
    hive_op *get = hive_dht_get(swarm->nodes[1], "key", NULL);
    swarm_run(swarm, 5 * HIVEI_SECOND);
    swarm_pause(swarm, 0, false);
    CHECK_ENDS(swarm, get, HIVE_OK, "ok");
    swarm_close(swarm);

    swarm = get_lose_the_seed(0);
    hive_node *joiner = swarm->nodes[1];
    CHECK_ENDS(swarm, hive_dht_get(joiner, "key", NULL), HIVE_E_UNREACHABLE,
               hive_address(swarm->nodes[0]));
    CHECK_ENDS(swarm, hive_dht_put(joiner, "own", "\x07", 1, NULL), HIVE_OK, "ok");
    CHECK_ENDS(swarm, hive_dht_get(joiner, "own", NULL), HIVE_OK, "ok");
    swarm_run(swarm, 60 * HIVEI_SECOND);
    CHECK_ENDS(swarm, hive_dht_get(joiner, "key", NULL), HIVE_E_NOT_FOUND, "no record");
    swarm_close(swarm);

    swarm = get_lose_the_seed(15 * HIVEI_SECOND);
    CHECK_ENDS(swarm, hive_dht_get(swarm->nodes[1], "other", NULL), HIVE_E_NOT_FOUND, "no record");
    swarm_close(swarm);
}

// >>dht_put: which put wins, and what is refused

TEST(dht_put_that_is_later_wins_whatever_the_clocks_say) {
    FOR_SEEDS(2, 50) {
        uint64_t state = test_seed;
        test_swarm *swarm = swarm_settled(12, NULL);
        for (int64_t number = 0; number < 30; number++) {
            size_t writer = random_next(&state) % 3;
            hive_put_options options = {.subkey = "shared", .lifetime_ms = 5000};
            int64_t hours = (int64_t)(random_next(&state) % 3) - 1;
            swarm->hosts[writer]->traits.wall_offset = hours * 3600 * HIVEI_SECOND;
            CHECK_EQUAL(put_number(swarm, writer, "key", number, &options), 8);
            CHECK_EQUAL(get_sum(swarm, random_next(&state) % 12, "key"), number);
        }
        swarm_run(swarm, 6 * HIVEI_SECOND);
        CHECK_EQUAL(get_sum(swarm, 0, "key"), -1);
        swarm_close(swarm);
    }
}

TEST(dht_put_keeps_the_order_of_one_node_and_settles_a_race) {
    FOR_SEEDS(3, 100) {
        test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
        swarm->world->defaults.reordering = 0.5;
        swarm_grow(swarm, 5);
        swarm_run(swarm, HIVEI_SECOND);
        hive_op *puts[20];
        for (size_t i = 0; i < 20; i++) {
            puts[i] = i < 10 ? start_put(swarm->nodes[0], "ordered", (int64_t)i, NULL)
                             : start_put(swarm->nodes[i % 5], "raced", (int64_t)i, NULL);
        }
        CHECK_EQUAL(swarm_finish_all(swarm, puts, 20), 20);
        for (size_t i = 0; i < 20; i++) {
            CHECK_EQUAL(get_sum(swarm, i % 5, "ordered"), 9);
            CHECK_EQUAL(get_sum(swarm, i % 5, "raced"), get_sum(swarm, 0, "raced"));
            hive_op_free(puts[i]);
        }
        swarm_close(swarm);
    }
}

TEST(dht_put_of_large_values_is_whole_on_a_slow_link_and_brief_with_a_paused_peer) {
    enum {
        COUNT = 40
    };
    test_swarm *swarm = swarm_settled(5, NULL);
    swarm->hosts[1]->traits.up_bytes_per_second = 125000;
    uint8_t *blob = make_blob(HIVE_MAX_VALUE_BYTES, 1);
    hivei_text names[COUNT];
    const char *keys[COUNT];
    hive_put puts[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        names[i] = numbered("key", i);
        keys[i] = names[i].text;
        puts[i] = (hive_put){keys[i], blob, .size = HIVE_MAX_VALUE_BYTES};
    }
    CHECK_ENDS(swarm, hive_dht_put_many(swarm->nodes[1], puts, COUNT), HIVE_OK, "");
    swarm_run(swarm, 10 * HIVEI_SECOND);
    for (size_t i = 0; i < COUNT; i++) {
        CHECK_EQUAL(count_holders(swarm, keys[i]), 5);
    }
    hive_config config = swarm_config(swarm);
    config.client = true;
    swarm->world->defaults.down_bytes_per_second = 125000;
    CHECK_ENDS(swarm, hive_dht_get_many(swarm_add(swarm, &config), keys, COUNT, NULL), HIVE_OK, "");
    swarm_pause(swarm, 0, true);
    int64_t start = swarm_now(swarm);
    CHECK_ENDS(swarm, hive_dht_put_many(swarm->nodes[2], puts, 1), HIVE_OK, "");
    CHECK_COMPARE(swarm_now(swarm) - start, <, 300 * HIVEI_MILLISECOND);
    free(blob);
    swarm_close(swarm);
}

static void check_refused_at_once(hive_op *op, hive_status status, const char *part) {
    CHECK_EQUAL(hive_op_status(op), status);
    CHECK_CONTAINS(hive_op_message(op), part);
    hive_op_free(op);
}

TEST(dht_put_over_a_limit_is_refused_at_once) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    hive_node *node = swarm->nodes[0];
    uint8_t *blob = make_blob(HIVE_MAX_VALUE_BYTES + 1, 1);
    char name[HIVE_MAX_KEY_BYTES + 2] = {0};
    memset(name, 'k', HIVE_MAX_KEY_BYTES + 1);
    check_refused_at_once(hive_dht_put(node, "key", blob, HIVE_MAX_VALUE_BYTES + 1, NULL),
                          HIVE_E_LIMIT, "65536");
    check_refused_at_once(start_put(node, name, 1, NULL), HIVE_E_LIMIT, "limit is 1024");
    check_refused_at_once(hive_dht_get(node, name, NULL), HIVE_E_LIMIT, "limit is 1024");
    check_refused_at_once(start_put(node, "key", 1, &(hive_put_options){.subkey = name}),
                          HIVE_E_LIMIT, "limit is 1024");
    check_refused_at_once(start_dictionary(node, "key", HIVE_MAX_SUBKEYS + 1), HIVE_E_LIMIT,
                          "10000");
    check_refused_at_once(start_put(node, "key", 1, &(hive_put_options){.lifetime_ms = INT64_MAX}),
                          HIVE_E_LIMIT, "366 days");
    check_refused_at_once(start_put(node, "key", 1, &(hive_put_options){.lifetime_ms = -1}),
                          HIVE_E_INVALID, "negative");
    check_refused_at_once(start_put(node, "key", 1, &(hive_put_options){"a", .owned = true}),
                          HIVE_E_INVALID, "not both");
    check_refused_at_once(start_put(node, NULL, 1, NULL), HIVE_E_INVALID, "empty");
    check_refused_at_once(hive_dht_put(node, "key", "hello", 5, NULL), HIVE_E_INVALID, "msgpack");
    check_refused_at_once(hive_dht_put(node, "key", NULL, 0, NULL), HIVE_E_INVALID, "msgpack");
    put_number(swarm, 0, name + 1, 4, &(hive_put_options){.subkey = name + 1});
    CHECK_EQUAL(get_sum(swarm, 0, name + 1), 4);
    free(blob);
    swarm_close(swarm);
}

TEST(dht_put_into_a_full_dictionary_is_refused) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    hive_node *node = swarm->nodes[0];
    hivei_record record = signed_record(node, "key", HIVEI_SLOT_SHARED, 1, hivei_bytes("\x01", 1));
    for (size_t i = 0; i < HIVE_MAX_SUBKEYS; i++) {
        hivei_text subkey = numbered("", i);
        record.subkey = hivei_bytes_of_text(subkey.text);
        CHECK_EQUAL(plant_record(node, "key", record, true), HIVEI_RESULT_TAKEN);
    }
    hive_put_options one_more = {.subkey = "one more"};
    CHECK_ENDS(swarm, start_put(node, "key", 1, &one_more), HIVE_E_LIMIT, "10000 subkeys");
    put_number(swarm, 0, "key", 1, &owned_slot);
    CHECK_ENDS(swarm, hive_dht_delete(node, "key", &(hive_put_options){.subkey = "7"}), HIVE_OK,
               "");
    put_number(swarm, 0, "key", 1, &one_more);
    swarm_close(swarm);
}

// >>dht_handover: records follow the nearest nodes

// How many of the nodes that should hold a key do.
static size_t count_nearest_holders(const test_swarm *swarm, const char *name) {
    hivei_digest key = hivei_record_key(hivei_bytes_of_text(name));
    uint64_t target = hivei_position(key.bytes);
    size_t holders = 0;
    for (size_t i = 0; i < swarm->count; i++) {
        size_t nearer = 0;
        for (size_t j = 0; swarm->nodes[i] && j < swarm->count; j++) {
            nearer += swarm->nodes[j] && (hivei_dht_of(swarm->nodes[j])->position ^ target) <
                                             (hivei_dht_of(swarm->nodes[i])->position ^ target);
        }
        holders += nearer < HIVEI_REPLICAS && stored_key_of(swarm->nodes[i], name);
    }
    return holders;
}

TEST(dht_handover_takes_records_from_one_node_to_fifty) {
    FOR_SEEDS(2, 100) {
        test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
        hive_put_options options = {.lifetime_ms = 100000};
        for (size_t i = 0; i < 10; i++) {
            put_number(swarm, 0, numbered("key", i).text, 1, &options);
        }
        CHECK_ENDS(swarm, start_dictionary(swarm->nodes[0], "dictionary", 40), HIVE_OK, "");
        while (swarm->count < 50) {
            swarm_grow(swarm, test_seed % 2 ? 49 : 1);
            swarm_run(swarm, 200 * HIVEI_MILLISECOND);
        }
        swarm_run(swarm, 30 * HIVEI_SECOND - swarm_now(swarm));
        swarm_kill(swarm, 0);
        for (size_t i = 0; i < 10; i++) {
            CHECK_COMPARE(count_nearest_holders(swarm, numbered("key", i).text), >=,
                          HIVEI_REPLICAS - 1);
            CHECK_EQUAL(get_sum(swarm, 40 + i, numbered("key", i).text), 1);
        }
        CHECK_EQUAL(get_sum(swarm, 49, "dictionary"), 40);
        swarm_run(swarm, 72 * HIVEI_SECOND);
        CHECK_EQUAL(count_holders(swarm, "key0"), 0);
        swarm_close(swarm);
    }
}

TEST(dht_handover_repairs_after_losses) {
    FOR_SEEDS(1, 30) {
        test_swarm *swarm = swarm_settled(40, NULL);
        put_number(swarm, 0, "key", 1, NULL);
        for (int wave = 0; wave < 3; wave++) {
            for (size_t i = 0, killed = 0; killed < 6; i++) {
                if (stored_key_of(swarm->nodes[i], "key")) {
                    swarm_kill(swarm, i);
                    killed++;
                }
            }
            swarm_run(swarm, 90 * HIVEI_SECOND);
            CHECK_EQUAL(count_nearest_holders(swarm, "key"), HIVEI_REPLICAS);
        }
        swarm_close(swarm);
    }
}

// >>dht_upkeep: joining, why it fails, splits, and the cost of idling

TEST(dht_upkeep_joins_past_a_dead_seed) {
    test_swarm *swarm = swarm_settled(2, NULL);
    char peers[128];
    snprintf(peers, sizeof peers, "10.9.9.9:9, %s,", hive_address(swarm->nodes[1]));
    hive_config config = swarm_config(swarm);
    config.peers = peers;
    int64_t start = swarm_now(swarm);
    CHECK_ENDS(swarm, hive_join(swarm_add(swarm, &config)), HIVE_OK, "");
    CHECK_COMPARE(swarm_now(swarm) - start, <, 10 * (swarm->world->defaults.delay + 100));
    hive_seed seeds[2];
    CHECK_EQUAL(hive_dht_seeds(swarm->nodes[2], seeds, 2), 2);
    CHECK_EQUAL(seeds[0].state.status, HIVE_PENDING);
    CHECK_EQUAL(seeds[1].state.status, HIVE_OK);
    CHECK_COMPARE(seeds[1].round_trip_us, >, 0);
    CHECK(hivei_id_equal(&seeds[1].id, &swarm->nodes[1]->identity.id));
    swarm_run(swarm, 2 * HIVEI_SECOND);
    hive_dht_seeds(swarm->nodes[2], seeds, 1);
    CHECK_EQUAL(seeds[0].state.status, HIVE_E_UNREACHABLE);
    swarm_close(swarm);
}

static void check_join_fails(test_swarm *swarm, const hive_config *config, hive_status status,
                             const char *cause) {
    hive_op *get = hive_dht_get(swarm_add(swarm, config), "key", NULL);
    CHECK_OP(swarm, get, status);
    CHECK_CONTAINS(hive_op_message(get), config->peers);
    CHECK_CONTAINS(hive_op_message(get), cause);
    hive_op_free(get);
}

TEST(dht_upkeep_says_why_a_join_fails) {
    test_swarm *swarm = swarm_settled(1, NULL);
    hive_config config = swarm_config(swarm);
    config.secret = "another secret";
    check_join_fails(swarm, &config, HIVE_E_DENIED, "different secret");
    config = swarm_config(swarm);
    config.allowed_ids = &swarm->nodes[1]->identity.id;
    config.allowed_id_count = 1;
    check_join_fails(swarm, &config, HIVE_E_DENIED, "is not in this node's `allowed_ids`");
    config = swarm_config(swarm);
    config.peers = hive_address(swarm->nodes[2]);
    check_join_fails(swarm, &config, HIVE_E_DENIED, "does not have this node in its");
    config.peers = "10.9.9.9:9";
    check_join_fails(swarm, &config, HIVE_E_UNREACHABLE, "firewall");
    config.client = true;
    config.peers = hive_address(swarm_add(swarm, &config));
    check_join_fails(swarm, &config, HIVE_E_UNREACHABLE, "is a client");
    CHECK_EQUAL(hive_dht_peers(swarm->nodes[0], NULL, 0), 0);
    config = swarm_config(swarm);
    config.secret = "the swarm's secret\r\n";
    CHECK_ENDS(swarm, hive_join(swarm_add(swarm, &config)), HIVE_OK, "");
    swarm_close(swarm);
}

TEST(dht_upkeep_counts_a_node_among_its_own_seeds_as_joined) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
    hive_config config = swarm_config(swarm);
    config.listen = "0.0.0.0:5000";
    config.peers = "10.0.0.1:5000";
    CHECK(hive_info(swarm_add(swarm, &config)).joined);
    config.peers = "10.9.9.9:9,127.0.0.1:5000";
    CHECK_ENDS(swarm, hive_join(swarm_add(swarm, &config)), HIVE_OK, "");
    put_number(swarm, 0, "key", 1, NULL);
    config.peers = "10.0.0.3:5000,10.0.0.1:5000";
    swarm_add(swarm, &config);
    CHECK_EQUAL(get_sum(swarm, 2, "key"), 1);
    swarm_close(swarm);
}

static void check_one_swarm(test_swarm *swarm, const char *stem) {
    for (size_t i = 0; i < swarm->count; i++) {
        put_number(swarm, i, numbered(stem, i).text, 1, NULL);
        CHECK_EQUAL(count_nearest_holders(swarm, numbered(stem, i).text),
                    HIVEI_MIN(swarm->count, HIVEI_REPLICAS));
    }
}

TEST(dht_upkeep_makes_one_swarm_of_peers_that_start_together) {
    FOR_SEEDS(6, 200) {
        uint64_t state = test_seed;
        size_t count = 2 + random_next(&state) % (test_soak ? 100 : 30);
        test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
        hive_config config = swarm_config(swarm);
        config.listen = "0.0.0.0:5000";
        // Each names the next, or the last, or a random later one: none of which has started.
        for (size_t i = 0; i < count; i++) {
            size_t ahead = i + 1 + random_next(&state) % 5;
            size_t later[] = {(i + 1) % count, count - 1, HIVEI_MIN(ahead, count - 1)};
            char peers[32];
            snprintf(peers, sizeof peers, "10.0.0.%zu:5000", later[test_seed % 3] + 1);
            config.peers = peers;
            swarm_add(swarm, &config);
            swarm_run(swarm, (int64_t)(test_seed % 2 * random_next(&state) % 20000));
        }
        swarm_run(swarm, 6 * HIVEI_SECOND);
        check_one_swarm(swarm, "key");
        swarm_close(swarm);
    }
}

TEST(dht_upkeep_mends_a_split) {
    FOR_SEEDS(2, 40) {
        test_swarm *swarm = swarm_settled(24, NULL);
        for (size_t i = 0; i < swarm->count; i++) {
            swarm->hosts[i]->traits.side = (int)(i % 2);
        }
        // After the longer split, only the seed is remembered.
        swarm_run(swarm, (test_seed % 2 ? 100 : 3000) * HIVEI_SECOND);
        put_number(swarm, 0, "both", 1, &owned_slot);
        put_number(swarm, 1, "both", 2, &owned_slot);
        for (size_t i = 0; i < swarm->count; i++) {
            swarm->hosts[i]->traits.side = 0;
        }
        swarm_run(swarm, 45 * HIVEI_SECOND);
        check_one_swarm(swarm, "key");
        CHECK_EQUAL(get_sum(swarm, 5, "both"), 3);
        swarm_close(swarm);
    }
}

TEST(dht_upkeep_finds_a_seed_that_restarted_with_a_new_key) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
    hive_config config = swarm_config(swarm);
    config.listen = "0.0.0.0:5000";
    swarm_add(swarm, &config);
    swarm_grow(swarm, 3);
    put_number(swarm, 1, "key", 1, NULL);
    swarm_run(swarm, 100 * HIVEI_SECOND);
    swarm_kill(swarm, 0);
    swarm_start(swarm, 0, &config);
    swarm_run(swarm, 6 * HIVEI_SECOND);
    CHECK_EQUAL(count_live_peers(swarm->nodes[0]), 3);
    CHECK_EQUAL(count_holders(swarm, "key"), 4);
    swarm_close(swarm);
}

TEST(dht_upkeep_of_an_idle_swarm_sends_little) {
    test_swarm *swarm = swarm_settled(16, NULL);
    put_number(swarm, 1, "key", 1, NULL);
    swarm_run(swarm, 100 * HIVEI_SECOND);
    uint64_t before = stat_of(swarm->nodes[5], "datagrams_sent");
    swarm_run(swarm, 300 * HIVEI_SECOND);
    CHECK_COMPARE(stat_of(swarm->nodes[5], "datagrams_sent") - before, <, 300);
    swarm_close(swarm);
}

TEST(dht_upkeep_recovers_from_the_reflection_of_its_own_question) {
    test_swarm *swarm = swarm_settled(1, NULL);
    swarm->hosts[0]->traits.side = 1;
    hive_node *node = swarm_add(swarm, NULL);
    const hivei_seed *seed = hivei_dht_of(node)->upkeep->seeds;
    hivei_datagram_header here = hivei_datagram_begin(node, HIVEI_DATAGRAM_HERE, &seed->token, 0);
    hivei_address reflector = sim_address(sim_host_add(swarm->world), 4000);
    sim_inject(swarm->world, &reflector, &node->address, hivei_bytes(&here, sizeof here));
    swarm_run(swarm, 100 * HIVEI_MILLISECOND);
    CHECK(seed->is_self);
    CHECK(!hivei_token_equal(&seed->token, &here.ticket));
    swarm->hosts[0]->traits.side = 0;
    swarm_run(swarm, HIVEI_SECOND);
    CHECK(!seed->is_self);
    CHECK_EQUAL(count_live_peers(node), 1);
    swarm_close(swarm);
}

// >>presence: announcing, listing, withdrawing, and staying announced

// The sum of the values that are listed, an empty one counting as 100.
static int64_t presence_sum(test_swarm *swarm, size_t index, bool active_only) {
    hive_op *list = hive_list(swarm->nodes[index], "group", active_only);
    CHECK_OP(swarm, list, HIVE_OK);
    size_t count = 0;
    const hive_announcement *found = hive_announcements(list, &count);
    int64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += found[i].value.size ? decode_number(found[i].value) : 100;
    }
    hive_op_free(list);
    return sum;
}

TEST(presence_is_announced_renewed_withdrawn_and_listed) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 3, NULL);
        hive_node *node = swarm->nodes[1];
        CHECK_EQUAL(presence_sum(swarm, 2, false), 0);
        CHECK_ENDS(swarm, hive_announce(node, "group", "\x01", 1, 9000), HIVE_OK, "");
        CHECK_ENDS(swarm, hive_announce(node, "group", "\x02", 1, 90000), HIVE_OK, "");
        put_number(swarm, 0, "group", 5, &owned_slot);
        hive_op *list = hive_list(swarm->nodes[2], "group", true);
        CHECK_OP(swarm, list, HIVE_OK);
        size_t count = 0;
        const hive_announcement *found = hive_announcements(list, &count);
        CHECK_EQUAL(count, 1);
        CHECK(found->active);
        CHECK_COMPARE(found->time_left_ms, >, 9000);
        CHECK(hivei_id_equal(&found->id, &node->identity.id));
        CHECK_TEXT(found->address, hive_address(node));
        hive_op_free(list);
        CHECK_EQUAL(presence_sum(swarm, 2, true), 2);
        CHECK_ENDS(swarm, hive_withdraw(node, "group"), HIVE_OK, "");
        CHECK_EQUAL(presence_sum(swarm, 2, true), 0);
        CHECK_EQUAL(presence_sum(swarm, 2, false), 100);
        uint8_t *blob = make_blob(257, 1);
        CHECK_ENDS(swarm, hive_announce(node, "group", blob, 257, 0), HIVE_E_LIMIT, "256");
        free(blob);
        CHECK_ENDS(swarm, hive_announce(node, "group", "ab", 2, 0), HIVE_E_INVALID, "msgpack");
        CHECK_ENDS(swarm, hive_list(node, "", true), HIVE_E_INVALID, "empty");
        swarm_close(swarm);
    }
}

static hivei_presence *presence_open_with(hive_node *node, uint8_t number) {
    hivei_enter(node);
    hivei_presence *presence = hivei_presence_open(node, hivei_bytes_of_text("group"));
    hivei_presence_set(presence, true, hivei_bytes(&number, 1));
    hivei_leave(node);
    return presence;
}

TEST(presence_stays_alive_and_the_last_change_wins) {
    FOR_SEEDS(6, 100) {
        uint64_t state = test_seed;
        test_swarm *swarm = swarm_settled(test_seed % 2 ? 3 : 20, NULL);
        hive_node *node = swarm->nodes[1];
        hivei_presence *presence = presence_open_with(node, 0);
        for (uint8_t number = 1; number <= 20; number++) {
            swarm_run(swarm, (int64_t)(random_next(&state) %
                                       (uint64_t)(4 * swarm->world->defaults.delay)));
            hivei_presence_close(presence);
            presence = presence_open_with(node, number);
        }
        swarm_run(swarm, HIVEI_SECOND);
        CHECK_EQUAL(presence_sum(swarm, 2, true), 20);
        swarm_run(swarm, 100 * HIVEI_SECOND);
        CHECK_EQUAL(presence_sum(swarm, 2, true), 20);
        if (test_seed % 3) {
            hivei_enter(node);
            hivei_presence_close(presence);
            hivei_leave(node);
        } else {
            swarm_stop(swarm, 1);
        }
        swarm_run(swarm, 100 * HIVEI_MILLISECOND);
        CHECK_EQUAL(presence_sum(swarm, 2, false), 0);
        swarm_close(swarm);
    }
}

TEST(presence_lists_a_crowd_that_changes_every_round) {
    size_t count = test_soak ? 1000 : 40;
    test_swarm *swarm = swarm_settled(count, NULL);
    for (uint8_t round = 1; round <= 3; round++) {
        hive_op *ops[1000];
        for (size_t i = 0; i < count; i++) {
            ops[i] = hive_announce(swarm->nodes[i], "group", &round, 1, 0);
        }
        CHECK_EQUAL(swarm_finish_all(swarm, ops, count), count);
        for (size_t i = 0; i < count; i++) {
            hive_op_free(ops[i]);
        }
        for (size_t i = 0; i < 5; i++) {
            CHECK_EQUAL(presence_sum(swarm, i, true), count * round);
        }
    }
    swarm_close(swarm);
}

TEST(presence_of_a_new_client_loses_its_address_and_of_the_dead_expires) {
    test_swarm *swarm = swarm_settled(3, NULL);
    presence_open_with(swarm->nodes[1], 7);
    swarm_run(swarm, HIVEI_SECOND);
    swarm->nodes[1]->client = true;
    swarm_run(swarm, 3 * HIVEI_SECOND);
    hive_op *list = hivei_presence_list(swarm->nodes[2], hivei_bytes_of_text("group"), true);
    swarm->nodes[2]->io->touched(swarm->nodes[2]->io);
    CHECK_OP(swarm, list, HIVE_OK);
    size_t count = 0;
    const hivei_announcement *found = hivei_presence_results(list, &count);
    CHECK_EQUAL(count, 1);
    CHECK_EQUAL(found->contact.address.port, 0);
    hive_op_free(list);
    swarm_kill(swarm, 1);
    swarm_run(swarm, 31 * HIVEI_SECOND);
    CHECK_EQUAL(presence_sum(swarm, 2, false), 0);
    swarm_close(swarm);
}

// >>reachability: dial-backs, and nodes that become clients by themselves

typedef struct {
    int count;
    char last[256];
} reach_warnings;

static void reach_log(hive_log_level level, const char *line, void *user) {
    reach_warnings *warnings = user;
    if (level == HIVE_LOG_WARNING) {
        warnings->count++;
        snprintf(warnings->last, sizeof warnings->last, "%s", line);
    }
}

static hive_node *reach_add(test_swarm *swarm, bool nat, const char *announce,
                            reach_warnings *warnings) {
    hive_config config = swarm_config(swarm);
    config.announce = announce;
    config.log = warnings ? reach_log : NULL;
    config.log_user = warnings;
    if (swarm->world) {
        swarm->hosts[swarm->count] = sim_host_add(swarm->world);
        swarm->hosts[swarm->count]->traits.nat = nat;
    }
    return swarm_add(swarm, &config);
}

static void reach_settle(test_swarm *swarm, const hive_node *node) {
    SWARM_UNTIL(swarm, node->joined);
    int64_t joined_at = swarm_now(swarm);
    SWARM_UNTIL(swarm, node->reach_known);
    if (swarm->world) {
        CHECK_COMPARE(swarm_now(swarm) - joined_at, <, 6 * HIVEI_SECOND);
    }
}

static void reach_check_probe(test_swarm *swarm, hive_node *node, const char *address,
                              hive_status status, const char *part) {
    hive_op *op = hive_probe(node, address);
    CHECK_OP(swarm, op, status);
    CHECK_CONTAINS(hive_op_message(op), part);
    hive_op_free(op);
}

TEST(reachability_is_settled_at_once_where_there_is_nothing_to_ask) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 2, NULL);
        hive_config config = swarm_config(swarm);
        config.client = true;
        CHECK(swarm_add(swarm, &config)->reach_known);
        CHECK(swarm->nodes[0]->reach_known);
        CHECK_EQUAL(swarm->nodes[1]->reach_known, kind != SWARM_SIM);
        swarm_close(swarm);
    }
}

TEST(reachability_only_nodes_behind_a_nat_become_clients) {
    FOR_SEEDS(3, 50) {
        test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
        swarm->world->defaults.delay = 25 * HIVEI_MILLISECOND;
        reach_warnings warnings[12] = {0};
        for (size_t i = 0; i < HIVEI_COUNT(warnings); i++) {
            reach_add(swarm, i % 3 != 0, NULL, &warnings[i]);
        }
        swarm_join(swarm);
        swarm_run(swarm, 6 * HIVEI_SECOND);
        for (size_t i = 0; i < swarm->count; i++) {
            CHECK(swarm->nodes[i]->reach_known);
            CHECK_EQUAL(hive_info(swarm->nodes[i]).client, i % 3 != 0);
            CHECK_EQUAL(warnings[i].count, i % 3 != 0);
        }
        CHECK_CONTAINS(warnings[1].last, "to be dialled, forward a fixed port");
        swarm_run(swarm, 5 * HIVEI_SECOND);
        CHECK_EQUAL(hive_dht_peers(swarm->nodes[0], NULL, 0), 3);
        swarm_close(swarm);
    }
}

TEST(reachability_another_key_at_the_address_is_a_no) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 2, NULL);
    hive_config config = swarm_config(swarm);
    config.announce = hive_address(swarm->nodes[1]);
    swarm->hosts[2] = swarm->hosts[1];
    hive_node *node = swarm_add(swarm, &config);
    reach_settle(swarm, node);
    CHECK(node->client);
    CHECK(!swarm->nodes[1]->client);
    swarm_close(swarm);
}

TEST(reachability_never_dials_another_host) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    hive_config config = swarm->config;
    const char *bystander = hive_address(swarm_add(swarm, &config));
    hive_node *node = reach_add(swarm, false, bystander, NULL);
    reach_settle(swarm, node);
    reach_check_probe(swarm, node, NULL, HIVE_E_TIMEOUT, "can't be tested");
    CHECK(!node->client);
    CHECK_EQUAL(swarm->hosts[1]->received.connections, 0);
    swarm_close(swarm);
}

TEST(reachability_a_silent_peer_proves_nothing_and_is_asked_again) {
    for (int nat = 0; nat < 2; nat++) {
        test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
        hive_node *node = reach_add(swarm, nat, NULL, NULL);
        SWARM_UNTIL(swarm, node->joined);
        swarm_pause(swarm, 0, true);
        reach_settle(swarm, node);
        CHECK(!node->client);
        swarm_pause(swarm, 0, false);
        swarm_run(swarm, 60 * HIVEI_SECOND);
        CHECK_EQUAL(node->client, nat);
        swarm_close(swarm);
    }
}

TEST(reachability_its_own_pause_proves_nothing) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 2, NULL);
    SWARM_UNTIL(swarm, hivei_list_linked(&hivei_reach_of(swarm->nodes[0])->dials));
    swarm_pause(swarm, 1, true);
    swarm_run(swarm, 20 * HIVEI_SECOND);
    swarm_pause(swarm, 1, false);
    reach_settle(swarm, swarm->nodes[1]);
    CHECK(!swarm->nodes[1]->client);
    swarm_close(swarm);
}

TEST(reachability_waits_for_a_late_join) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    swarm_pause(swarm, 0, true);
    hive_node *node = reach_add(swarm, true, NULL, NULL);
    swarm_run(swarm, 35 * HIVEI_SECOND);
    CHECK(!node->reach_known);
    CHECK(!hive_next_done(node));
    swarm_pause(swarm, 0, false);
    reach_settle(swarm, node);
    CHECK(node->client);
    swarm_close(swarm);
}

TEST(reachability_dial_backs_are_limited) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    hive_node *hidden = reach_add(swarm, true, NULL, NULL);
    hive_node *open = reach_add(swarm, false, NULL, NULL);
    swarm_run(swarm, 10 * HIVEI_SECOND);
    const sim_counters *tester = &swarm->hosts[0]->sent;
    uint64_t before = tester->connections;
    for (int64_t end = swarm_now(swarm) + 2 * HIVEI_SECOND; swarm_now(swarm) < end;) {
        hive_op *op = hive_probe(open, NULL);
        swarm_run(swarm, 2 * HIVEI_MILLISECOND);
        hive_op_free(op);
    }
    CHECK_COMPARE(tester->connections - before, >=, HIVEI_REACH_DIAL_RATE);
    CHECK_COMPARE(tester->connections - before, <=, 3 * HIVEI_REACH_DIAL_RATE + 1);

    hivei_op_clear(&hivei_reach_of(hidden)->check);
    hivei_timer_stop(&hivei_reach_of(hidden)->retry_timer);
    swarm_run(swarm, 10 * HIVEI_SECOND);
    before = tester->connections;
    hive_op *ops[3 * HIVEI_REACH_MAX_HOST_DIALS];
    for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
        ops[i] = hive_probe(hidden, NULL);
    }
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_EQUAL(tester->connections - before, HIVEI_REACH_MAX_HOST_DIALS);
    swarm_stop(swarm, 0);
    for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
        hive_op_free(ops[i]);
    }
    swarm_close(swarm);
}

TEST(reachability_probes_say_what_they_found) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 3, NULL);
        hive_node *node = swarm->nodes[1];
        hivei_text closed = swarm->nodes[2]->address_text;
        swarm_stop(swarm, 2);
        reach_check_probe(swarm, node, hive_address(swarm->nodes[0]), HIVE_OK, "answers over TCP");
        reach_check_probe(swarm, node, closed.text, HIVE_E_UNREACHABLE, closed.text);
        reach_check_probe(swarm, node, "127.0.0.1:0", HIVE_E_INVALID, "nobody can dial");
        reach_check_probe(swarm, node, "127.0.0.1", HIVE_E_INVALID, "port");
        reach_check_probe(swarm, node, NULL, HIVE_OK, hive_address(node));

        hive_config config = swarm_config(swarm);
        config.announce = closed.text;
        config.client = true;
        reach_check_probe(swarm, swarm_start(swarm, 2, &config), NULL, HIVE_E_UNREACHABLE,
                          "open that port");
        config = swarm->config;
        config.secret = "another";
        hive_node *outsider = swarm_add(swarm, &config);
        reach_check_probe(swarm, node, hive_address(outsider), HIVE_E_DENIED, "secret");
        reach_check_probe(swarm, outsider, NULL, HIVE_E_TIMEOUT, "knows no peer");
        swarm_close(swarm);
    }
}

TEST(reachability_survives_each_failed_allocation) {
    bool failed = true;
    for (size_t number = 1; failed; number++) {
        test_swarm *swarm = swarm_open(SWARM_SIM, 2, NULL);
        swarm_join(swarm);
        memory_fail_at(&swarm->memory, number);
        reach_settle(swarm, swarm->nodes[1]);
        failed = memory_has_failed(&swarm->memory);
        CHECK(!swarm->nodes[1]->client);
        swarm_close(swarm);
    }
}

// Says without trying that the dial failed.
static void reach_deny(hivei_method *method, hivei_channel *channel, hive_bytes request) {
    (void)method;
    hive_reader reader = hive_reader_make(request.data, request.size);
    hivei_address address = channel->address;
    hivei_read_fields(&reader, 1);
    address.port = (uint16_t)hive_read_uint(&reader);
    uint8_t reply[128];
    hive_writer writer = hive_writer_make(reply, sizeof reply);
    hive_write_array(&writer, 3);
    hivei_write_address(&writer, &address);
    hive_write_bool(&writer, false);
    hive_write_binary(&writer, NULL, 0);
    hivei_call_reply(channel, hivei_written(&writer));
}

TEST(reachability_takes_a_no_from_two_peers_or_from_a_seed) {
    // Bit n: node n says no. The others refuse to dial, and node 0 is the seed.
    static const int deniers[] = {2, 6, 1};
    for (size_t turn = 0; turn < HIVEI_COUNT(deniers); turn++) {
        test_swarm *swarm = swarm_settled(3, NULL);
        for (size_t i = 0; i < 3; i++) {
            hivei_method *method = &hivei_reach_of(swarm->nodes[i])->method;
            method->serve = reach_deny;
            method->name = deniers[turn] >> i & 1 ? method->name : "none";
        }
        hive_node *node = swarm_add(swarm, NULL);
        reach_settle(swarm, node);
        CHECK_EQUAL(node->client, turn > 0);
        swarm_close(swarm);
    }
}

// >>device_fixture: memory that only a device's hooks can touch, since any other touch crashes

typedef struct {
    hive_device hooks;
    uint8_t *memory;
    size_t size;
    size_t read_bytes;
    size_t written_bytes;
    size_t reads;
    size_t writes;
    size_t failing_read;  // the number of the one that fails; 0 for none
    size_t failing_write; // likewise, and it leaves rubbish
    bool broken;          // every write fails
} test_device;

static void device_copy(const test_device *device, void *to, const void *from, size_t size) {
    CHECK_EQUAL(mprotect(device->memory, device->size, PROT_READ | PROT_WRITE), 0);
    memcpy(to, from, size);
    CHECK_EQUAL(mprotect(device->memory, device->size, PROT_NONE), 0);
}

static size_t device_place(const test_device *device, const void *data, size_t offset,
                           size_t size) {
    size_t place = (size_t)((const uint8_t *)data - device->memory) + offset;
    CHECK_COMPARE(size, >, 0);
    CHECK_COMPARE(place + size, <=, device->size);
    return place;
}

static bool device_read(void *user, const void *data, size_t offset, void *host, size_t size) {
    test_device *device = user;
    device->read_bytes += size;
    if (++device->reads == device->failing_read) {
        memset(host, 0xff, size);
        return false;
    }
    device_copy(device, host, device->memory + device_place(device, data, offset, size), size);
    return true;
}

static bool device_write(void *user, void *data, size_t offset, const void *host, size_t size) {
    test_device *device = user;
    uint8_t *range = device->memory + device_place(device, data, offset, size);
    bool fails = ++device->writes == device->failing_write || device->broken;
    device->written_bytes += size;
    device_copy(device, range, fails ? "rubbish!" : host, fails ? HIVEI_MIN(size, 8) : size);
    return !fails;
}

// Its first bytes are a copy of `values`, and `spare` more follow.
static test_device *device_open(const void *values, size_t size, size_t spare) {
    test_device *device = sim_allocate(sizeof *device);
    device->hooks = (hive_device){device_read, device_write, device};
    device->size = size + spare;
    device->memory = mmap(NULL, device->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(device->memory != MAP_FAILED);
    device_copy(device, device->memory, values, size);
    return device;
}

// Accepts NULL.
static void device_close(test_device *device) {
    if (device) {
        CHECK_EQUAL(munmap(device->memory, device->size), 0);
        free(device);
    }
}

// The tensor, which lies in the memory that the device is a copy of, as it lies on the device.
static hive_tensor device_tensor(const test_device *device, const void *original,
                                 hive_tensor tensor) {
    if (device) {
        tensor.data = device->memory + ((uint8_t *)tensor.data - (const uint8_t *)original);
        tensor.out = tensor.out
                         ? device->memory + ((uint8_t *)tensor.out - (const uint8_t *)original)
                         : NULL;
        tensor.device = &device->hooks;
    }
    return tensor;
}

// >>averaging_fixture: a swarm in which each node has an averager and a tensor

enum {
    AVERAGING_MAX_MEMBERS = 1024
};

typedef struct {
    hive_averager *averager;
    hive_op *op;
    double weight;
    hive_codec codec;
    bool in_place;
    float *values; // averaged in place, or into `out` and then copied back by averaging_check
    float *out;
    float *before;
} averaging_member;

typedef struct {
    test_swarm *swarm;
    hive_averager_config config;
    size_t length;
    uint64_t random;
    uint64_t tag;
    size_t count;
    averaging_member members[AVERAGING_MAX_MEMBERS];
} test_averaging;

static void averaging_refill(test_averaging *run, size_t index) {
    for (size_t i = 0; i < run->length; i++) {
        run->members[index].values[i] = (float)(2 * random_unit(&run->random) - 1);
    }
}

// Gives the next node, which is opened unless it is there, an averager with the run's config.
static averaging_member *averaging_add(test_averaging *run) {
    size_t index = run->count++;
    averaging_member *member = &run->members[index];
    swarm_grow(run->swarm, index == run->swarm->count);
    hive_error error;
    member->averager = hive_averager_open(run->swarm->nodes[index], &run->config, &error);
    if (!member->averager) {
        FAIL("%s", error.message);
    }
    member->weight = 1;
    member->in_place = index % 2 == 0;
    member->values = sim_allocate((3 * run->length + 1) * sizeof(float));
    member->out = member->values + run->length;
    member->before = member->out + run->length;
    averaging_refill(run, index);
    return member;
}

// The run takes over the swarm. The name defaults to "averaging".
static test_averaging *averaging_open(test_swarm *swarm, size_t count, size_t length,
                                      hive_averager_config config) {
    test_averaging *run = sim_allocate(sizeof *run);
    run->swarm = swarm;
    run->config = config;
    run->config.name = config.name ? config.name : "averaging";
    run->length = length;
    run->random = test_seed;
    for (size_t i = 0; i < count; i++) {
        averaging_add(run);
    }
    return run;
}

// A simulated swarm with no nodes yet, and some distance between its hosts.
static test_swarm *swarm_open_wide(int64_t delay) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
    swarm->world->defaults.delay = delay;
    swarm->world->defaults.jitter = delay / 4;
    return swarm;
}

// Leaves the swarm open.
static void averaging_close_members(test_averaging *run) {
    for (size_t i = 0; i < run->count; i++) {
        hive_op_free(run->members[i].op);
        hive_averager_close(run->members[i].averager);
        free(run->members[i].values);
    }
    free(run);
}

static void averaging_close(test_averaging *run) {
    test_swarm *swarm = run->swarm;
    averaging_close_members(run);
    swarm_close(swarm);
}

// Starts an op on tensors of the test's own.
static void averaging_start_with(test_averaging *run, size_t index, const hive_tensor *tensors,
                                 size_t count, hive_bytes gather) {
    averaging_member *member = &run->members[index];
    hive_round_options options = {.tag = run->tag, .gather = gather};
    hive_op_free(member->op);
    member->op = hive_average(member->averager, tensors, count, member->weight, &options);
}

// The member gathers its index, by which the checks find it.
static void averaging_start(test_averaging *run, size_t index) {
    averaging_member *member = &run->members[index];
    uint8_t gather[9];
    hive_writer writer = hive_writer_make(gather, sizeof gather);
    hive_write_uint(&writer, index);
    memcpy(member->before, member->values, run->length * sizeof(float));
    hive_tensor tensor = {.data = member->values, .count = run->length, .name = "weights"};
    tensor.out = member->in_place ? NULL : member->out;
    tensor.codec = member->codec;
    averaging_start_with(run, index, &tensor, 1, hivei_written(&writer));
}

// Under a new tag, on every node that is open.
static void averaging_start_all(test_averaging *run) {
    run->tag++;
    for (size_t i = 0; i < run->count; i++) {
        hive_op_free(run->members[i].op);
        run->members[i].op = NULL;
        if (run->swarm->nodes[i]) {
            averaging_start(run, i);
        }
    }
}

static const hive_round *averaging_round(const test_averaging *run, size_t index) {
    return hive_op_round(run->members[index].op);
}

static size_t averaging_index_of(const hive_member *member) {
    hive_reader reader = hive_reader_make(member->gather.data, member->gather.size);
    return (size_t)hive_read_uint(&reader);
}

static const float *averaging_result(const test_averaging *run, size_t index) {
    const averaging_member *member = &run->members[index];
    return member->in_place ? member->values : member->out;
}

static bool averaging_floats_equal(const test_averaging *run, const void *left, const void *right) {
    return memcmp(left, right, run->length * sizeof(float)) == 0;
}

// The worst distance from the weighted mean of its round, worked out in double precision.
static double averaging_error(const test_averaging *run, size_t index) {
    const hive_round *round = averaging_round(run, index);
    const float *inputs[HIVE_MAX_GROUP_SIZE];
    double total = 0;
    for (size_t i = 0; i < round->member_count; i++) {
        inputs[i] = run->members[averaging_index_of(&round->members[i])].before;
        total += round->members[i].weight;
    }
    bool keeps = total == 0 || round->members[round->own_index].role == HIVE_ROLE_AUX;
    double worst = 0;
    for (size_t element = 0; element < run->length; element++) {
        double mean = keeps ? run->members[index].before[element] : 0;
        for (size_t i = 0; i < round->member_count && !keeps; i++) {
            mean += round->members[i].weight / total * inputs[i][element];
        }
        double error = distance(averaging_result(run, index)[element], mean);
        CHECK(hivei_is_finite(error));
        worst = HIVEI_MAX(worst, error);
    }
    return worst;
}

// Whoever is in this member's round and succeeded did so in the same round, with the same bits.
static void averaging_check_agreement(const test_averaging *run, size_t index) {
    const hive_round *round = averaging_round(run, index);
    bool receives = round->members[round->own_index].role != HIVE_ROLE_AUX;
    double total = 0;
    for (size_t i = 0; i < round->member_count; i++) {
        total += round->members[i].weight;
    }
    for (size_t i = 0; i < round->member_count; i++) {
        const hive_member *member = &round->members[i];
        size_t other = averaging_index_of(member);
        if (member->gather.size > 0 && averaging_round(run, other)) {
            CHECK_EQUAL(averaging_round(run, other)->id, round->id);
            CHECK(!receives || total == 0 || member->role == HIVE_ROLE_AUX ||
                  averaging_floats_equal(run, averaging_result(run, index),
                                         averaging_result(run, other)));
            if (member->role != HIVE_ROLE_AUX) {
                CHECK_EQUAL(member->weight, run->members[other].weight);
            }
        }
    }
}

// Waits for the ops that were started, checks the promises, and counts those that succeeded.
static size_t averaging_check(test_averaging *run) {
    size_t succeeded = 0;
    for (size_t i = 0; i < run->count; i++) {
        succeeded += run->members[i].op && swarm_finish(run->swarm, run->members[i].op) == HIVE_OK;
    }
    for (size_t i = 0; i < run->count; i++) {
        averaging_member *member = &run->members[i];
        if (averaging_round(run, i)) {
            averaging_check_agreement(run, i);
            // A 4-bit step over [-1, 1] is 0.13, a round rounds twice, and feedback adds as much.
            CHECK_COMPARE(averaging_error(run, i), <=,
                          member->codec == HIVE_CODEC_NONE ? 1e-6 : 0.3);
        }
        if (member->op && !(averaging_round(run, i) && member->in_place)) {
            CHECK(averaging_floats_equal(run, member->values, member->before));
        }
    }
    for (size_t i = 0; i < run->count; i++) {
        if (averaging_round(run, i)) {
            memmove(run->members[i].values, averaging_result(run, i), run->length * sizeof(float));
        }
    }
    return succeeded;
}

// Every op that was started succeeds, in a group of `size`.
static void averaging_expect(test_averaging *run, size_t size) {
    for (size_t i = 0; i < run->count; i++) {
        if (run->members[i].op) {
            CHECK_OP(run->swarm, run->members[i].op, HIVE_OK);
            CHECK_EQUAL(averaging_round(run, i)->member_count, size);
        }
    }
    averaging_check(run);
}

// One round of every open node. Returns how long it took.
static int64_t averaging_average(test_averaging *run, size_t size) {
    int64_t start = swarm_now(run->swarm);
    averaging_start_all(run);
    averaging_expect(run, size);
    return swarm_now(run->swarm) - start;
}

// The member that is no longer open fails as it must, and is left out of later checks.
static void averaging_kill(test_averaging *run, size_t index) {
    swarm_kill(run->swarm, index);
    hive_op_free(run->members[index].op);
    run->members[index].op = NULL;
}

// Of the first element, over the nodes that are open.
static double averaging_mean(const test_averaging *run) {
    double sum = 0;
    double count = 0;
    for (size_t i = 0; i < run->count; i++) {
        sum += run->swarm->nodes[i] ? run->members[i].values[0] : 0;
        count += run->swarm->nodes[i] != NULL;
    }
    return sum / count;
}

// Between the nodes that are open, summed over the elements.
static double averaging_variance(const test_averaging *run) {
    double variance = 0;
    for (size_t element = 0; element < run->length; element++) {
        double sum = 0;
        double squares = 0;
        double count = 0;
        for (size_t i = 0; i < run->count; i++) {
            double value = run->swarm->nodes[i] ? run->members[i].values[element] : 0;
            sum += value;
            squares += value * value;
            count += run->swarm->nodes[i] != NULL;
        }
        variance += squares / count - sum / count * (sum / count);
    }
    return variance;
}

// >>tensor_layout: what users may pass, and how a difference is named

static hive_error layout_refusal(hive_tensor tensor) {
    hivei_layout layout = {0};
    hive_error error = {0};
    hivei_layout_describe(&sim_allocator, &layout, &tensor, 1, &error);
    hivei_layout_free(&sim_allocator, &layout);
    return error;
}

TEST(layout_refuses_bad_tensors_by_name) {
    float data[8];
    const int64_t shape[] = {2, 3, -1};
    const struct {
        hive_tensor tensor;
        const char *cause;
    } cases[] = {
        {{.count = 1, .name = "b\x1bias"}, "tensor 0 (\"b\\x1bias\") has no data"},
        {{.data = data, .count = 1, .dtype = (hive_dtype)99}, "unknown dtype"},
        {{.data = data, .count = 1, .codec = (hive_codec)9}, "unknown codec"},
        {{.data = data, .count = SIZE_MAX}, "limit of 2^44"},
        {{.data = data, .count = 5, .shape = shape, .dimensions = 2}, "product"},
        {{.data = data, .count = 6, .shape = shape, .dimensions = 3}, "product"},
        {{.data = data, .count = 6, .dimensions = 2}, "`shape`"},
        {{.data = data, .count = 4, .out = data + 3}, "overlaps"},
    };
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_error error = layout_refusal(cases[i].tensor);
        CHECK_EQUAL(error.status, HIVE_E_INVALID);
        CHECK_CONTAINS(error.message, cases[i].cause);
    }
    CHECK_EQUAL(layout_refusal((hive_tensor){.data = data, .count = 4, .out = data}).status,
                HIVE_OK);
    CHECK_EQUAL(layout_refusal((hive_tensor){0}).status, HIVE_OK);
}

TEST(layout_from_a_peer_is_refused_when_cut_short) {
    float data[6];
    const int64_t shape[] = {2, 3};
    hive_tensor tensor = {.data = data, .count = 6, .name = "w", .shape = shape, .dimensions = 2};
    hivei_layout own = {0};
    CHECK_EQUAL(hivei_layout_describe(&sim_allocator, &own, &tensor, 1, NULL), HIVE_OK);
    CHECK(equals_hex(own.encoded.data, own.encoded.size, "9195060000a177920203"));
    for (size_t size = 0; size <= own.encoded.size; size++) {
        hivei_layout copy = {0};
        hive_status status =
            hivei_layout_parse(&sim_allocator, &copy, hivei_bytes(own.encoded.data, size), NULL);
        CHECK_EQUAL(status, size == own.encoded.size ? HIVE_OK : HIVE_E_FORMAT);
        if (status == HIVE_OK) {
            CHECK_BYTES(copy.hash, own.hash, sizeof own.hash);
        }
        hivei_layout_free(&sim_allocator, &copy);
    }
    hivei_layout_free(&sim_allocator, &own);
}

// >>tensor_chunks: they cover every element once

TEST(chunks_cover_any_layout_once) {
    FOR_SEEDS(200, 5000) {
        uint64_t random = test_seed;
        hive_tensor tensors[40] = {{0}};
        size_t covered[40] = {0};
        for (size_t i = 0; i < HIVEI_COUNT(tensors); i++) {
            tensors[i].data = tensors;
            tensors[i].count = (size_t)(random_next(&random) % (1U << random_next(&random) % 17));
            tensors[i].dtype = (hive_dtype)(random_next(&random) % 4);
            tensors[i].codec = (hive_codec)(random_next(&random) % 5);
        }
        hivei_layout layout = {0};
        CHECK_EQUAL(hivei_layout_describe(&sim_allocator, &layout, tensors, 40, NULL), HIVE_OK);
        size_t most = HIVEI_LEAST_CHUNK + (size_t)(random_next(&random) % 50000);
        for (hivei_range rest = {0, layout.wire_size}; rest.start < rest.end;) {
            hivei_range chunk = hivei_chunks_first(&layout, rest, most);
            CHECK_COMPARE(chunk.end, >, chunk.start);
            CHECK_COMPARE(hivei_range_size(chunk), <=, most);
            HIVEI_EACH_PIECE (piece, &layout, chunk) {
                const hivei_tensor *tensor = piece.tensor;
                CHECK_EQUAL(piece.first, covered[tensor - layout.tensors]);
                CHECK_EQUAL(hivei_codec_size(tensor->codec, tensor->dtype, piece.count),
                            hivei_range_size(piece.range));
                covered[tensor - layout.tensors] += piece.count;
            }
            rest.start = chunk.end;
        }
        for (size_t i = 0; i < HIVEI_COUNT(tensors); i++) {
            CHECK_EQUAL(covered[i], tensors[i].count);
        }
        hivei_layout_free(&sim_allocator, &layout);
    }
}

// >>bundle_stream: bundles of every dtype and codec, of any size, both ways

// Node 1 serves "work". Node 0 is the first caller.
static hive_service *work_open(test_swarm *swarm, size_t index, hive_service_config config) {
    hive_error error;
    config.method = "work";
    hive_service *service = hive_service_open(swarm->nodes[index], &config, &error);
    CHECK_OUTCOME(error, HIVE_OK, "ok");
    return service;
}

static hive_call_options work_options(const test_swarm *swarm) {
    return (hive_call_options){.peer = &swarm->nodes[1]->identity.id,
                               .address = hive_address(swarm->nodes[1])};
}

static hive_op *work_call(test_swarm *swarm, size_t from, const hive_bundle *request) {
    hive_call_options options = work_options(swarm);
    return hive_call(swarm->nodes[from], "work", request, &options);
}

static hive_op *work_pull(test_swarm *swarm, hive_service *service) {
    hive_op *request = hive_service_next(service, 0);
    CHECK_OP(swarm, request, HIVE_OK);
    return request;
}

// Answers the next request with itself.
static void work_echo(test_swarm *swarm, hive_service *service) {
    hive_op *request = work_pull(swarm, service);
    CHECK_ENDS(swarm, hive_reply(request, hive_op_bundle(request)), HIVE_OK, "ok");
    hive_op_free(request);
}

static test_swarm *work_swarm(swarm_kind kind, size_t count, bool plaintext) {
    test_swarm *swarm = swarm_open(kind, count, &(hive_config){.plaintext = plaintext});
    swarm_join(swarm);
    return swarm;
}

// One tensor of random bytes, for payload_free.
static hive_bundle payload_of(size_t size) {
    hive_tensor *tensor = sim_allocate(sizeof *tensor + size + 8);
    *tensor = (hive_tensor){.data = tensor + 1, .count = size, .dtype = HIVE_U8, .name = "bytes"};
    for (size_t at = 0; at < size; at += 8) {
        hivei_store64((uint8_t *)tensor->data + at, hivei_mix(at + size));
    }
    return (hive_bundle){.tensors = tensor, .tensor_count = 1};
}

static void payload_free(hive_bundle payload) {
    free((void *)payload.tensors);
}

static bool payload_came(const hive_op *op, hive_bundle payload) {
    const hive_tensor *tensor = hive_bundle_find(hive_op_bundle(op), "bytes");
    return tensor && tensor->count == payload.tensors->count &&
           memcmp(tensor->data, payload.tensors->data, tensor->count) == 0;
}

// With no codec the bits are random, so some floats are NaNs.
static hive_tensor bundle_stream_tensor(uint64_t *random, hive_dtype dtype, hive_codec codec,
                                        size_t count) {
    hive_tensor tensor = {.count = count, .dtype = dtype, .codec = codec};
    tensor.data = sim_allocate(hivei_data_size(&tensor) + 1);
    random_fill(random, tensor.data, codec ? 0 : hivei_data_size(&tensor));
    for (size_t i = 0; codec && i < count; i++) {
        float value = (float)(random_unit(random) * 8 - 3);
        hivei_from_f32(HIVE_SIMD_SCALAR, dtype, (uint8_t *)tensor.data + i * hive_dtype_size(dtype),
                       &value, 1);
    }
    return tensor;
}

// `got` must be what the codec alone makes of `sent`.
static void bundle_stream_check_bundle(const hive_bundle *got, const hive_bundle *sent) {
    CHECK(got);
    CHECK(hivei_bytes_equal(got->metadata, sent->metadata));
    CHECK_EQUAL(got->tensor_count, sent->tensor_count);
    for (size_t i = 0; i < sent->tensor_count; i++) {
        const hive_tensor *from = &sent->tensors[i];
        const hive_tensor *to = &got->tensors[i];
        CHECK_EQUAL(hivei_tensor_check_fits(from, i, to, NULL), HIVE_OK);
        CHECK_EQUAL(to->codec, from->codec);
        CHECK_EQUAL(to->dimensions, from->dimensions);
        CHECK_TEXT(to->name, from->name ? from->name : "");
        size_t size = hivei_data_size(from);
        void *wire = sim_allocate(hivei_codec_size(from->codec, from->dtype, from->count) + 1);
        void *decoded = sim_allocate(size + 1);
        if (from->codec) {
            CHECK(hivei_codec_encode(hivei_simd_best(), from->codec, from->dtype, wire, from->data,
                                     from->count, NULL, NULL));
            CHECK(hivei_codec_decode(hivei_simd_best(), from->codec, from->dtype, decoded, wire,
                                     from->count));
        }
        CHECK_BYTES(to->data, from->codec ? decoded : from->data, size);
        free(wire);
        free(decoded);
    }
}

static void bundle_stream_exchange(test_swarm *swarm, hive_service *service,
                                   const hive_bundle *bundle) {
    hive_op *call = work_call(swarm, 0, bundle);
    hive_op *request = work_pull(swarm, service);
    bundle_stream_check_bundle(hive_op_bundle(request), bundle);
    CHECK(hivei_id_equal(hive_op_peer(request), &swarm->nodes[0]->identity.id));
    hive_op *reply = hive_reply(request, bundle);
    hive_op_free(request);
    CHECK_OP(swarm, call, HIVE_OK);
    bundle_stream_check_bundle(hive_op_bundle(call), bundle);
    CHECK(hivei_id_equal(hive_op_peer(call), &swarm->nodes[1]->identity.id));
    CHECK_OP(swarm, reply, HIVE_OK);
    CHECK_EQUAL(hive_op_progress(reply).done_bytes, hive_op_progress(reply).total_bytes);
    CHECK_EQUAL(hive_op_progress(call).done_bytes, 2 * hive_op_progress(reply).total_bytes);
    CHECK_EQUAL(hive_op_progress(call).done_bytes, hive_op_progress(call).total_bytes);
    hive_op_free(reply);
    hive_op_free(call);
}

static void bundle_stream_exchange_every_kind(test_swarm *swarm, hive_service *service,
                                              size_t most) {
    uint64_t random = most + test_seed;
    hive_tensor tensors[32];
    int64_t shapes[32][2];
    uint8_t metadata[9];
    hive_bundle bundle = {encode_number(metadata, 123), tensors, 0};
    for (hive_dtype dtype = HIVE_F32; dtype <= HIVE_C64; dtype++) {
        hive_codec last = hivei_dtype_is_float(dtype) ? HIVE_CODEC_4BIT : HIVE_CODEC_NONE;
        for (hive_codec codec = HIVE_CODEC_NONE; codec <= last; codec++) {
            size_t i = bundle.tensor_count++;
            tensors[i] = bundle_stream_tensor(&random, dtype, codec, random_next(&random) % most);
            shapes[i][0] = 1;
            shapes[i][1] = (int64_t)tensors[i].count;
            tensors[i].shape = shapes[i];
            tensors[i].dimensions = i % 2 ? 2 : 0;
            tensors[i].name = i % 3 ? hive_dtype_name(dtype) : NULL;
        }
    }
    bundle_stream_exchange(swarm, service, &bundle);
    for (size_t i = 0; i < bundle.tensor_count; i++) {
        free(tensors[i].data);
    }
}

TEST(bundle_stream_carries_every_dtype_and_codec_both_ways) {
    static const size_t sizes[] = {1, 4, 700, 9000, 100000};
    FOR_SEEDS(1, 20) {
        FOR_SWARM_KINDS(kind) {
            for (int plaintext = 0; plaintext < 2; plaintext++) {
                test_swarm *swarm = work_swarm(kind, 2, plaintext);
                hive_service *service = work_open(swarm, 1, (hive_service_config){0});
                bundle_stream_exchange(swarm, service, &(hive_bundle){0});
                for (size_t i = 0; i < HIVEI_COUNT(sizes); i++) {
                    bundle_stream_exchange_every_kind(swarm, service, sizes[i]);
                }
                channels_settle(swarm);
                hive_service_close(service);
                swarm_close(swarm);
            }
        }
    }
}

TEST(bundle_stream_refuses_a_nan_under_a_codec_by_name) {
    static float values[300000];
    static const size_t counts[] = {10, HIVEI_COUNT(values)};
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = work_swarm(kind, 2, false);
        hive_service *service = work_open(swarm, 1, (hive_service_config){0});
        for (size_t i = 0; i < HIVEI_COUNT(counts); i++) {
            hive_tensor tensor = {values, counts[i], .name = "bias", .codec = HIVE_CODEC_8BIT};
            hive_bundle bad = {.tensors = &tensor, .tensor_count = 1};
            hivei_store32(&values[counts[i] - 1], 0x7fc00000);
            hive_op *request = hive_service_next(service, 0);
            CHECK_ENDS(swarm, work_call(swarm, 0, &bad), HIVE_E_NOT_FINITE, "(\"bias\") holds");
            hive_op *call = work_call(swarm, 0, NULL);
            CHECK_OP(swarm, request, HIVE_OK);
            CHECK_EQUAL(hive_op_bundle(request)->tensor_count, 0);
            CHECK_ENDS(swarm, hive_reply(request, &bad), HIVE_E_NOT_FINITE, "(\"bias\") holds");
            CHECK_ENDS(swarm, call, HIVE_E_NOT_FINITE, "(\"bias\") holds");
            hive_op_free(request);
            values[counts[i] - 1] = 0;
        }
        hive_service_close(service);
        swarm_close(swarm);
    }
}

TEST(bundle_stream_takes_the_most_tensors_and_metadata) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 2, false);
    hive_service *service = work_open(swarm, 1, (hive_service_config){0});
    size_t count = test_soak ? HIVEI_MAX_TENSORS : 5000;
    hive_tensor *tensors = sim_allocate(count * sizeof *tensors);
    uint8_t *blob = make_blob(HIVEI_MAX_METADATA, 1);
    for (size_t i = 0; i < count; i++) {
        tensors[i] = (hive_tensor){blob + i, i % 7, HIVE_U8, .name = "a layer's name"};
    }
    hive_bundle bundle = {hivei_bytes(blob, HIVEI_MAX_METADATA), tensors, count};
    bundle_stream_exchange(swarm, service, &bundle);
    bundle.metadata.size++;
    CHECK_ENDS(swarm, work_call(swarm, 0, &bundle), HIVE_E_LIMIT, "8388609 bytes");
    free(blob);
    free(tensors);
    hive_service_close(service);
    swarm_close(swarm);
}

// The round trips that an echo takes over a link that is open.
static double bundle_stream_round_trips(size_t size, double bytes_per_second) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 2, true);
    for (size_t i = 0; i < 2; i++) {
        swarm->hosts[i]->traits = (sim_traits){.delay = 50 * HIVEI_MILLISECOND,
                                               .up_bytes_per_second = bytes_per_second,
                                               .socket_buffer = 32 * HIVEI_MIB};
    }
    hive_service *service = work_open(swarm, 1, (hive_service_config){0});
    bundle_stream_exchange(swarm, service, &(hive_bundle){0});
    hive_bundle payload = payload_of(size);
    int64_t start = swarm_now(swarm);
    hive_op *call = work_call(swarm, 0, &payload);
    hive_op *request = work_pull(swarm, service);
    hive_op *reply = hive_reply(request, &payload);
    CHECK_OP(swarm, call, HIVE_OK);
    double trips = (double)(swarm_now(swarm) - start) / (100 * HIVEI_MILLISECOND);
    CHECK(payload_came(call, payload));
    hive_op_free(call);
    hive_op_free(request);
    hive_op_free(reply);
    payload_free(payload);
    hive_service_close(service);
    swarm_close(swarm);
    return trips;
}

TEST(bundle_stream_takes_one_round_trip_when_small_and_fills_a_long_fat_link) {
    CHECK_COMPARE(bundle_stream_round_trips(HIVEI_SMALL_REQUEST - 300, 0), <, 1.05);
    CHECK_COMPARE(distance(bundle_stream_round_trips(HIVEI_SMALL_REQUEST, 0), 2), <, 0.05);
    // 25 MB each way at a gigabit take four round trips' time.
    CHECK_COMPARE(distance(bundle_stream_round_trips(25000000, 125e6), 2 + 4), <, 0.1);
}

TEST(bundle_stream_outlasts_a_slow_link_in_little_memory_and_reports_progress) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 2, false);
    swarm->timeout = 3600 * HIVEI_SECOND;
    swarm->hosts[0]->traits.up_bytes_per_second = 3000;
    swarm->hosts[0]->traits.socket_buffer = swarm->hosts[1]->traits.socket_buffer = 64000;
    hive_service *service = work_open(swarm, 1, (hive_service_config){0});
    hive_bundle payload = payload_of(3 * HIVEI_MIB);
    swarm->memory.peak_bytes = swarm->memory.live_bytes;
    size_t before = swarm->memory.live_bytes;
    hive_op *call = work_call(swarm, 0, &payload);
    hive_op *request = hive_service_next(service, 0);
    SWARM_UNTIL(swarm, hive_op_progress(request).done_bytes >= HIVEI_MIB);
    CHECK_EQUAL(hive_op_progress(request).total_bytes, 3 * HIVEI_MIB);
    CHECK_EQUAL(hive_op_progress(call).total_bytes, 3 * HIVEI_MIB);
    CHECK_COMPARE(hive_op_progress(call).done_bytes, <, 2 * HIVEI_MIB);
    // A pull that ends leaves what has come to the next.
    hive_op_free(request);
    request = work_pull(swarm, service);
    CHECK(payload_came(request, payload));
    CHECK_COMPARE(swarm->memory.peak_bytes - before, <, 4 * HIVEI_MIB);
    CHECK_ENDS(swarm, hive_reply(request, NULL), HIVE_OK, "ok");
    CHECK_ENDS(swarm, call, HIVE_OK, "ok");
    hive_op_free(request);
    payload_free(payload);
    hive_service_close(service);
    swarm_close(swarm);
}

// -- BUNDLE messages that no honest peer sends --

typedef struct {
    const char *metadata; // in hex, as is the layout
    const char *layout;
    size_t value_size;
    hive_status status;
} bundle_stream_forgery;

static const bundle_stream_forgery bundle_stream_forgeries[] = {
    {"c1", "90", 0, HIVE_E_FORMAT},                             // metadata that is no msgpack
    {"0101", "90", 0, HIVE_E_FORMAT},                           // two values
    {"", "", 0, HIVE_E_FORMAT},                                 // no layout
    {"", "ddffffffff", 0, HIVE_E_FORMAT},                       // four billion tensors
    {"", "9195011000a090", 4, HIVE_E_FORMAT},                   // an unknown dtype
    {"", "9195010005a090", 4, HIVE_E_FORMAT},                   // an unknown codec
    {"", "9195010803a090", 12, HIVE_E_FORMAT},                  // a codec on integers
    {"", "9195010000a2610090", 4, HIVE_E_FORMAT},               // a zero in a name
    {"", "9195010000a09102", 4, HIVE_E_FORMAT},                 // a shape that is not its count
    {"", "9195010000a092ffff", 4, HIVE_E_FORMAT},               // negative sizes
    {"", "9195010000a0c0", 4, HIVE_E_FORMAT},                   // a shape that is no array
    {"", "9195010000a099010101010101010101", 4, HIVE_E_FORMAT}, // nine dimensions
    {"", "9195cfffffffffffffffff0000a090", 0, HIVE_E_FORMAT},   // 2^64 - 1 elements
    {"", "9195ce7fffffff0000a090", 0, HIVE_E_LIMIT},            // 8 GiB
    {"", "9195010000a090", 3, HIVE_E_FORMAT},                   // too few values
    {"", "9195010000a090", 5, HIVE_E_FORMAT},                   // too many
    {"", "9195010003a090", 12, HIVE_E_FORMAT},                  // a step that is a NaN
    {"01", "9196010000a090c0", 4, HIVE_OK}};                    // a field from a later version

static hive_bytes bundle_stream_forge(uint8_t out[128], const bundle_stream_forgery *forgery) {
    uint8_t field[32];
    hive_writer writer = hive_writer_make(out, 128);
    hive_write_array(&writer, 4);
    hive_write_uint(&writer, HIVEI_STREAM_NOTE_BUNDLE);
    hive_write_binary(&writer, field, from_hex(field, sizeof field, forgery->metadata));
    hive_write_binary(&writer, field, from_hex(field, sizeof field, forgery->layout));
    hive_write_binary(&writer, memset(field, 0xff, sizeof field), forgery->value_size);
    return hivei_written(&writer);
}

TEST(bundle_stream_refuses_forged_replies_before_it_allocates) {
    echo_server servers[2];
    test_swarm *swarm = echo_servers_open(SWARM_SIM, servers, 2);
    hive_call_options options = work_options(swarm);
    for (size_t i = 0; i < HIVEI_COUNT(bundle_stream_forgeries) + 2; i++) {
        hive_op *call = hive_call(swarm->nodes[0], "hold", NULL, &options);
        SWARM_UNTIL(swarm, servers[1].held != NULL);
        uint8_t described[128];
        bool forged = i < HIVEI_COUNT(bundle_stream_forgeries);
        INSIDE(swarm->nodes[1]) {
            hivei_channel *channel = servers[1].held;
            if (forged) {
                hivei_channel_send(channel,
                                   bundle_stream_forge(described, &bundle_stream_forgeries[i]));
            } else if (i == HIVEI_COUNT(bundle_stream_forgeries)) {
                link_inject(channel->out, hivei_channel_frame(channel, HIVEI_FRAME_CHUNK, 0),
                            hivei_bytes_of_text("values with no manifest"));
            } else {
                servers[1].held = NULL;
                hivei_call_reply(channel, hivei_bytes_of_text("no bundle"));
            }
        }
        CHECK_ENDS(swarm, call, forged ? bundle_stream_forgeries[i].status : HIVE_E_FORMAT, "");
        channels_settle(swarm);
    }
    CHECK_COMPARE(swarm->memory.peak_bytes, <, 4 * HIVEI_MIB);
    swarm_close(swarm);
}

static void bundle_stream_ignore(hivei_bundle_stream *stream) {
    (void)stream;
}

TEST(bundle_stream_reads_a_damaged_message_as_a_valid_bundle_or_not_at_all) {
    static const hivei_bundle_stream_handler handler = {.moved = bundle_stream_ignore};
    test_swarm *swarm = work_swarm(SWARM_SIM, 1, false);
    float values[6] = {1, 2, 3, 4, 5, 6};
    const int64_t shape[] = {2, 3};
    hive_tensor tensors[] = {{values, 3, HIVE_U8, .name = "a"},
                             {values, 6, .shape = shape, .dimensions = 2, .codec = HIVE_CODEC_4BIT},
                             {values, 2, HIVE_F64, .codec = HIVE_CODEC_BF16}};
    uint8_t metadata[9];
    hive_bundle bundle = {encode_number(metadata, 1000), tensors, HIVEI_COUNT(tensors)};
    size_t accepted = 0;
    FOR_SEEDS(5000, 500000) {
        uint64_t random = test_seed;
        hivei_bundle_stream stream = {swarm->nodes[0], &handler, .expecting = true,
                                      .most_size = 4096};
        CHECK_EQUAL(hivei_bundle_stream_load(&stream, &bundle, 4096, NULL), HIVE_OK);
        for (size_t i = 0; i <= test_seed % 3; i++) {
            uint8_t *byte = &stream.message.data[random_next(&random) % stream.message.size];
            *byte ^= (uint8_t)(1U << random_next(&random) % 8);
        }
        hive_bytes described = hivei_buffer_bytes(&stream.message);
        if (hivei_bundle_stream_read_bundle(&stream, described, NULL) == HIVE_OK) {
            CHECK_EQUAL(hivei_bundle_check(&stream.owned.bundle, NULL), HIVE_OK);
            CHECK_COMPARE(stream.owned.data_size, <=, 4096);
            accepted++;
        }
        hivei_bundle_stream_free(&stream);
    }
    CHECK(accepted > 0 || test_only_seed());
    swarm_close(swarm);
}

// >>service_request: options, deadlines, silence, and finding the server

TEST(service_request_says_what_is_wrong_with_its_arguments) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 2, false);
    hive_node *node = swarm->nodes[0];
    const hive_id *peer = &swarm->nodes[1]->identity.id;
    const hive_id unset = {{0}};
    const struct {
        const char *method;
        hive_call_options options;
        const char *part;
    } cases[] = {{NULL, {.peer = peer}, "from 1 to 255"},
                 {"", {.peer = peer}, "from 1 to 255"},
                 {HIVEI_DHT_METHOD, {.peer = peer}, "the library's"},
                 {"work", {.peer = peer, .timeout_ms = -1}, "negative"},
                 {"work", {.address = "127.0.0.1:9"}, "needs `peer`"},
                 {"work", {.peer = peer, .address = "localhost:9"}, "write the IP address"},
                 {"work", {.peer = peer, .address = "127.0.0.1"}, "has no port"},
                 {"work", {.peer = &unset}, "all zeros"},
                 {"work", {.peer = &node->identity.id}, "itself"}};
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_op *call = hive_call(node, cases[i].method, NULL, &cases[i].options);
        CHECK(!hive_op_bundle(call));
        CHECK(!hive_op_peer(call));
        CHECK_ENDS(swarm, call, HIVE_E_INVALID, cases[i].part);
    }
    hive_bundle bad = {.metadata = hivei_bytes_of_text("text")};
    CHECK_ENDS(swarm, work_call(swarm, 0, &bad), HIVE_E_INVALID, "msgpack");
    CHECK_ENDS(swarm, work_call(swarm, 0, NULL), HIVE_E_NOT_FOUND, "no method \"work\"");
    HIVEI_EACH (method, &node->methods, hivei_method, item) {
        CHECK_EQUAL(hivei_method_check_public(method->name, NULL), HIVE_E_INVALID);
    }
    CHECK(!hive_op_bundle(NULL));
    CHECK(!hive_op_peer(NULL));
    swarm_close(swarm);
}

TEST(service_request_tells_the_server_its_deadline_and_its_cancellation) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 2, false);
    swarm->hosts[1]->traits.wall_offset = 3600 * HIVEI_SECOND;
    hive_service *service = work_open(swarm, 1, (hive_service_config){0});
    hive_call_options options = work_options(swarm);
    options.timeout_ms = 8000;
    hive_op *call = hive_call(swarm->nodes[0], "work", NULL, &options);
    swarm_run(swarm, 3 * HIVEI_SECOND);
    hive_op *request = work_pull(swarm, service);
    CHECK_COMPARE(distance((double)hive_request_time_left_ms(request), 5000), <, 200);
    // The server needs no word from the caller to know that the time is up.
    swarm_pause(swarm, 0, true);
    swarm_run(swarm, 6 * HIVEI_SECOND);
    CHECK_EQUAL(hive_request_time_left_ms(request), 0);
    CHECK_ENDS(swarm, hive_reply(request, NULL), HIVE_E_TIMEOUT, "deadline");
    swarm_pause(swarm, 0, false);
    CHECK_ENDS(swarm, call, HIVE_E_TIMEOUT, "peer");
    hive_op_free(request);

    hive_op_free(work_call(swarm, 0, NULL));
    call = work_call(swarm, 0, NULL);
    swarm_run(swarm, HIVEI_SECOND);
    hive_op_free(call);
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_ENDS(swarm, hive_service_next(service, 1000), HIVE_E_TIMEOUT, "no call to \"work\"");

    call = work_call(swarm, 0, NULL);
    request = work_pull(swarm, service);
    hive_op_cancel(call);
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_EQUAL(hive_request_time_left_ms(request), 0);
    CHECK_ENDS(swarm, hive_reply(request, NULL), HIVE_E_CANCELLED, "cancelled");
    hive_op_free(request);
    hive_op_free(call);
    hive_service_close(service);
    swarm_close(swarm);
}

TEST(service_request_waits_for_a_server_that_computes_but_not_for_one_that_is_silent) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 2, false);
    swarm->timeout = 3600 * HIVEI_SECOND;
    hive_service *service = work_open(swarm, 1, (hive_service_config){0});
    hive_op *call = work_call(swarm, 0, NULL);
    swarm_run(swarm, 60 * HIVEI_SECOND);
    hive_op *request = work_pull(swarm, service);
    swarm_run(swarm, 60 * HIVEI_SECOND);
    CHECK_ENDS(swarm, hive_reply(request, NULL), HIVE_OK, "ok");
    CHECK_ENDS(swarm, call, HIVE_OK, "ok");
    hive_op_free(request);

    int64_t start = swarm_now(swarm);
    CHECK_ENDS(swarm, work_call(swarm, 0, NULL), HIVE_E_TIMEOUT, "did not answer \"work\"");
    CHECK_EQUAL((swarm_now(swarm) - start) / HIVEI_SECOND, 600);

    swarm_pause(swarm, 1, true);
    start = swarm_now(swarm);
    CHECK_ENDS(swarm, work_call(swarm, 0, NULL), HIVE_E_TIMEOUT, "`background`");
    CHECK_COMPARE(swarm_now(swarm) - start, <, 36 * HIVEI_SECOND);
    swarm_pause(swarm, 1, false);

    call = work_call(swarm, 0, NULL);
    swarm_run(swarm, HIVEI_SECOND);
    request = work_pull(swarm, service);
    swarm_pause(swarm, 0, true);
    CHECK_ENDS(swarm, hive_reply(request, NULL), HIVE_E_TIMEOUT, "no word");
    swarm_pause(swarm, 0, false);
    CHECK_ENDS(swarm, call, HIVE_OK, "ok");
    hive_op_free(request);
    hive_service_close(service);
    swarm_close(swarm);
}

TEST(service_request_with_no_peer_spreads_over_the_announcers_and_skips_those_that_are_gone) {
    test_swarm *swarm = swarm_settled(7, NULL);
    CHECK_ENDS(swarm, hive_call(swarm->nodes[0], "work", NULL, NULL), HIVE_E_NOT_FOUND,
               "no other peer has announced \"work\"");
    hive_service *services[6];
    for (size_t i = 0; i < 6; i++) {
        services[i] = work_open(swarm, i, (hive_service_config){.announce = true});
    }
    swarm_run(swarm, HIVEI_SECOND);
    // One has died, one is off, and one still announces what it no longer serves.
    links_drop(swarm, 0);
    swarm_kill(swarm, 3);
    sim_power_off(swarm->hosts[4]);
    hivei_list_remove(&services[5]->method.item);
    hive_op *calls[40];
    for (size_t i = 0; i < HIVEI_COUNT(calls); i++) {
        calls[i] = hive_call(swarm->nodes[0], "work", NULL, NULL);
    }
    swarm_run(swarm, 20 * HIVEI_SECOND);
    for (size_t i = 1; i <= 2; i++) {
        size_t served = 0;
        for (; hivei_list_linked(&services[i]->queue); served++) {
            work_echo(swarm, services[i]);
        }
        CHECK_COMPARE(served, >=, 8);
    }
    for (size_t i = 0; i < HIVEI_COUNT(calls); i++) {
        CHECK_ENDS(swarm, calls[i], HIVE_OK, "ok");
    }

    // A server's own word is final, even if it sounds like a missing method.
    hive_op *call = hive_call(swarm->nodes[0], "work", NULL, NULL);
    SWARM_UNTIL(swarm,
                hivei_list_linked(&services[1]->queue) || hivei_list_linked(&services[2]->queue));
    hive_op *request = work_pull(swarm, services[hivei_list_linked(&services[1]->queue) ? 1 : 2]);
    hive_refuse(request, HIVE_E_NOT_FOUND, "no such layer");
    CHECK_ENDS(swarm, call, HIVE_E_NOT_FOUND, "no such layer");
    hive_op_free(request);
    for (size_t i = 0; i < 6; i++) {
        hive_service_close(services[i]);
    }
    swarm_close(swarm);
}

static void request_moves_on(bool in_mid_upload) {
    test_swarm *swarm = swarm_settled(3, NULL);
    hive_service *services[3] = {NULL};
    for (size_t i = 1; i < 3; i++) {
        services[i] = work_open(swarm, i, (hive_service_config){.announce = true});
    }
    swarm_run(swarm, HIVEI_SECOND);
    hive_bundle payload = payload_of(HIVEI_MIB);
    hive_op *call = hive_call(swarm->nodes[0], "work", &payload, NULL);
    swarm_run(swarm, HIVEI_SECOND);
    size_t first = hivei_list_linked(&services[1]->queue) ? 1 : 2;
    if (in_mid_upload) {
        hive_op *pull = hive_service_next(services[first], 0);
        SWARM_UNTIL(swarm, hive_op_progress(pull).done_bytes > 0);
        hive_service_close(services[first]);
        services[first] = NULL;
        CHECK_ENDS(swarm, pull, HIVE_E_CLOSED, "closed");
    } else {
        sim_power_off(swarm->hosts[first]);
    }
    work_echo(swarm, services[3 - first]);
    CHECK(payload_came(call, payload));
    CHECK(hivei_id_equal(hive_op_peer(call), &swarm->nodes[3 - first]->identity.id));
    hive_op_free(call);
    payload_free(payload);
    hive_service_close(services[1]);
    hive_service_close(services[2]);
    swarm_close(swarm);
}

TEST(service_request_that_is_large_moves_on_from_an_announcer_that_dies_before_it_pulls) {
    request_moves_on(false);
}

TEST(service_request_that_is_large_moves_on_from_a_service_that_closes_in_mid_upload) {
    request_moves_on(true);
}

TEST(service_request_that_was_given_up_before_it_left_is_never_pulled) {
    test_swarm *swarm = swarm_settled(3, NULL);
    hive_service *slow = work_open(swarm, 1, (hive_service_config){.announce = true});
    hive_service *quick = work_open(swarm, 2, (hive_service_config){.announce = true});
    hive_op *pull = hive_service_next(slow, 0);
    swarm_run(swarm, HIVEI_SECOND);
    links_drop(swarm, 0);
    swarm_pause(swarm, 1, true);
    hive_op *calls[12];
    for (size_t i = 0; i < HIVEI_COUNT(calls); i++) {
        calls[i] = hive_call(swarm->nodes[0], "work", NULL, NULL);
    }
    int64_t start = swarm_now(swarm);
    for (size_t i = 0; i < HIVEI_COUNT(calls); i++) {
        work_echo(swarm, quick);
    }
    // So some tried the slow one first.
    CHECK_COMPARE(swarm_now(swarm) - start, >=, HIVEI_STREAM_HEARTBEAT);
    for (size_t i = 0; i < HIVEI_COUNT(calls); i++) {
        CHECK_ENDS(swarm, calls[i], HIVE_OK, "ok");
    }
    hive_op *cancelled = work_call(swarm, 0, NULL);
    swarm_run(swarm, HIVEI_SECOND);
    hive_op_free(cancelled);
    swarm_pause(swarm, 1, false);
    swarm_run(swarm, 3 * HIVEI_SECOND);
    CHECK_EQUAL(hive_op_status(pull), HIVE_PENDING);
    hive_op_free(pull);
    hive_service_close(slow);
    hive_service_close(quick);
    swarm_close(swarm);
}

TEST(service_request_keeps_nothing_of_a_malformed_reply_for_the_next_announcer) {
    test_swarm *swarm = swarm_settled(3, NULL);
    hive_service *services[3] = {NULL};
    for (size_t i = 1; i < 3; i++) {
        services[i] = work_open(swarm, i, (hive_service_config){.announce = true});
    }
    swarm_run(swarm, HIVEI_SECOND);
    hive_bundle payload = payload_of(HIVEI_MIB);
    hive_bundle other = payload_of(10);
    hive_op *call = hive_call(swarm->nodes[0], "work", &payload, NULL);
    swarm_run(swarm, HIVEI_SECOND);
    size_t first = hivei_list_linked(&services[1]->queue) ? 1 : 2;
    INSIDE(swarm->nodes[first]) {
        hivei_bundle_stream *stream =
            &HIVEI_FIRST(&services[first]->queue, hivei_incoming, item)->stream;
        hivei_bundle_stream_load(stream, &other, 0, NULL);
        hivei_bundle_stream_write_bundle(stream, other.metadata, hivei_bytes_of_text("few"), NULL);
        hivei_bundle_stream_send(stream);
    }
    work_echo(swarm, services[3 - first]);
    CHECK(payload_came(call, payload));
    hive_op_free(call);
    payload_free(payload);
    payload_free(other);
    hive_service_close(services[1]);
    hive_service_close(services[2]);
    swarm_close(swarm);
}

TEST(service_request_with_no_address_takes_the_routing_table_or_a_clients_link) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = work_swarm(kind, 1, false);
        hive_config config = swarm_config(swarm);
        config.client = true;
        swarm_add(swarm, &config);
        swarm_join(swarm);
        for (size_t server = 0; server < 2; server++) {
            hive_service *service = work_open(swarm, server, (hive_service_config){0});
            hive_call_options options = {.peer = &swarm->nodes[server]->identity.id, .address = ""};
            hive_op *call = hive_call(swarm->nodes[1 - server], "work", NULL, &options);
            work_echo(swarm, service);
            CHECK_ENDS(swarm, call, HIVE_OK, "ok");
            hive_service_close(service);
        }
        if (swarm->world) {
            hive_call_options options = {.peer = &(hive_id){{1}}};
            CHECK_ENDS(swarm, hive_call(swarm->nodes[0], "work", NULL, &options),
                       HIVE_E_UNREACHABLE, "no known address");
        }
        swarm_close(swarm);
    }
}

TEST(service_request_lands_its_reply_in_the_callers_tensors_if_it_fits) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 2, true);
    hive_service *service = work_open(swarm, 1, (hive_service_config){0});
    hive_bundle payload = payload_of(4 * HIVEI_MIB);
    hive_bundle other = payload_of(10);
    hive_tensor into = {sim_allocate(4 * HIVEI_MIB), 4 * HIVEI_MIB, .dtype = HIVE_U8};
    hivei_request_terms terms = {contact_of_node(swarm->nodes[1]), .into = &into, .into_count = 1};
    hive_tensor two[2] = {payload.tensors[0], other.tensors[0]};
    const hive_bundle replies[] = {payload, other, {.tensor_count = 0}, {{0}, two, 2}};
    static const char *const messages[] = {"ok", "should be 4194304 u8", "missing", "2 tensors"};
    for (size_t i = 0; i < HIVEI_COUNT(replies); i++) {
        hive_op *call = NULL;
        INSIDE(swarm->nodes[0]) {
            call = hivei_request_start(swarm->nodes[0], "work", NULL, &terms);
        }
        hive_op *request = work_pull(swarm, service);
        CHECK_ENDS(swarm, hive_reply(request, &replies[i]), i ? HIVE_E_LAYOUT : HIVE_OK,
                   messages[i]);
        if (i == 0) {
            CHECK(payload_came(call, payload));
            CHECK_EQUAL(hive_op_bundle(call)->tensors->data, into.data);
        }
        CHECK_ENDS(swarm, call, i ? HIVE_E_LAYOUT : HIVE_OK, messages[i]);
        hive_op_free(request);
    }
    CHECK_COMPARE(swarm->memory.peak_bytes, <, 3 * HIVEI_MIB);
    free(into.data);
    payload_free(payload);
    payload_free(other);
    hive_service_close(service);
    swarm_close(swarm);
}

// >>service: limits, the queue, answers, and ending at any moment

TEST(service_checks_its_config) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 2, false);
    hive_service *service = work_open(swarm, 1, (hive_service_config){0});
    static const struct {
        hive_service_config config;
        const char *part;
    } cases[] = {{{.method = NULL}, "needs a name"},
                 {{.method = "hive.mine"}, "the library's"},
                 {{.method = "work"}, "already has a service \"work\""},
                 {{.method = "more", .queue_length = -1}, "`queue_length` is -1"},
                 {{.method = "more", .queue_length = 4097}, "to 4096"}};
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_error error;
        CHECK(!hive_service_open(swarm->nodes[1], &cases[i].config, &error));
        CHECK_OUTCOME(error, HIVE_E_INVALID, cases[i].part);
    }
    CHECK(!hive_service_open(swarm->nodes[1], NULL, NULL));
    CHECK_ENDS(swarm, hive_service_next(service, -1), HIVE_E_INVALID, "negative");
    hive_service_close(service);
    hive_service_close(work_open(swarm, 1, (hive_service_config){0}));
    hive_service_close(NULL);
    swarm_close(swarm);
}

TEST(service_names_that_the_library_takes_all_have_its_prefix) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 1, false);
    CHECK_EQUAL(hive_assist(swarm->nodes[0], "run", NULL), HIVE_OK);
    CHECK(hivei_list_linked(&swarm->nodes[0]->methods));
    HIVEI_EACH (method, &swarm->nodes[0]->methods, hivei_method, item) {
        CHECK_EQUAL(strncmp(method->name, "hive.", 5), 0);
    }
    swarm_close(swarm);
}

TEST(service_moves_nothing_before_a_pull_and_keeps_both_size_limits) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 2, false);
    hive_service *service =
        work_open(swarm, 1, (hive_service_config){.max_request_bytes = 4 * HIVEI_MIB});
    hive_bundle payload = payload_of(4 * HIVEI_MIB);
    CHECK_ENDS(swarm, work_call(swarm, 0, &payload), HIVE_E_LIMIT, "max_request_bytes is 4194304");
    // It is the decoded size that counts.
    hive_tensor packed = {payload.tensors->data, HIVEI_MIB, .codec = HIVE_CODEC_4BIT};
    CHECK_ENDS(swarm, work_call(swarm, 0, &(hive_bundle){{0}, &packed, 1}), HIVE_E_LIMIT,
               "4194304");
    payload_free(payload);

    payload = payload_of(3 * HIVEI_MIB);
    hive_call_options options = work_options(swarm);
    options.max_reply_bytes = 1000;
    hive_op *calls[] = {hive_call(swarm->nodes[0], "work", &payload, &options),
                        work_call(swarm, 0, &payload)};
    swarm_run(swarm, 10 * HIVEI_SECOND);
    CHECK_COMPARE(swarm->hosts[0]->sent.stream_bytes, <, 4000);
    CHECK_COMPARE(swarm->memory.peak_bytes, <, 2 * HIVEI_MIB);
    hive_op *request = work_pull(swarm, service);
    swarm_run(swarm, 10 * HIVEI_SECOND);
    CHECK_COMPARE(swarm->hosts[0]->sent.stream_bytes, <, 4 * HIVEI_MIB);
    CHECK_ENDS(swarm, hive_reply(request, &payload), HIVE_E_LIMIT, "max_reply_bytes is 1000");
    CHECK_ENDS(swarm, calls[0], HIVE_E_LIMIT, "max_reply_bytes is 1000");
    hive_op_free(request);
    hive_service_close(service);
    CHECK_ENDS(swarm, calls[1], HIVE_E_NOT_FOUND, "closed the service");
    payload_free(payload);
    swarm_close(swarm);
}

TEST(service_answers_each_request_once) {
    static const hive_status statuses[][2] = {{HIVE_E_LAYOUT, HIVE_E_LAYOUT},
                                              {HIVE_E_MEMORY, HIVE_E_PEER_LOST},
                                              {HIVE_OK, HIVE_E_DENIED},
                                              {(hive_status)-256, HIVE_E_DENIED}};
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = work_swarm(kind, 2, false);
        hive_service *service = work_open(swarm, 1, (hive_service_config){0});
        for (size_t i = 0; i < HIVEI_COUNT(statuses); i++) {
            hive_op *call = work_call(swarm, 0, NULL);
            hive_op *request = work_pull(swarm, service);
            CHECK_ENDS(swarm, hive_reply(call, NULL), HIVE_E_INVALID, "hive_service_next");
            hive_refuse(request, statuses[i][0], "100%s\nwrong");
            CHECK_ENDS(swarm, hive_reply(request, NULL), HIVE_E_INVALID, "answered already");
            CHECK_ENDS(swarm, call, statuses[i][1], "100%s\\x0awrong");
            hive_op_free(request);
        }
        hive_op *call = work_call(swarm, 0, NULL);
        hive_op_free(work_pull(swarm, service));
        CHECK_ENDS(swarm, call, HIVE_E_DENIED, "without an answer");

        call = work_call(swarm, 0, NULL);
        hive_op *request = work_pull(swarm, service);
        hive_op *pull = hive_service_next(service, 0);
        hive_service_close(service);
        CHECK_ENDS(swarm, pull, HIVE_E_CLOSED, "the service was closed");
        CHECK_ENDS(swarm, hive_reply(request, &(hive_bundle){.tensor_count = 1}), HIVE_E_INVALID,
                   "`tensors` is NULL");
        hive_op *reply = hive_reply(request, NULL);
        hive_refuse(request, HIVE_E_DENIED, "too late");
        CHECK_ENDS(swarm, reply, HIVE_OK, "ok");
        CHECK_ENDS(swarm, call, HIVE_OK, "ok");
        hive_op_free(request);
        swarm_close(swarm);
    }
}

TEST(service_shares_its_queue_among_callers) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 3, false);
    hive_service *service = work_open(swarm, 1, (hive_service_config){.queue_length = 4});
    hive_op *calls[9];
    uint8_t metadata[9];
    for (size_t i = 0; i < HIVEI_COUNT(calls); i++) {
        calls[i] = work_call(swarm, i < 6 ? 0 : 2,
                             &(hive_bundle){.metadata = encode_number(metadata, (int64_t)i)});
        swarm_run(swarm, HIVEI_SECOND);
    }
    for (size_t i = 0; i < HIVEI_COUNT(calls); i++) {
        if (i % 6 < 2) {
            work_echo(swarm, service);
            CHECK_EQUAL(decode_number(hive_op_bundle(calls[i])->metadata), i);
            hive_op_free(calls[i]);
        } else {
            CHECK_ENDS(swarm, calls[i], HIVE_E_LIMIT, "queue of calls is full");
        }
    }
    hive_service_close(service);
    swarm_close(swarm);
}

TEST(service_serves_others_past_a_trickle_and_then_drops_it) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 3, false);
    hive_service *service = work_open(swarm, 1, (hive_service_config){0});
    hive_bundle payload = payload_of(HIVEI_MIB);
    hive_op *trickles[] = {work_call(swarm, 2, &payload), work_call(swarm, 2, &payload)};
    SWARM_UNTIL(swarm, service->queue.next != service->queue.previous);
    swarm->hosts[2]->traits.up_bytes_per_second = 700;
    int64_t start = swarm_now(swarm);
    for (size_t i = 0; i < 4; i++) {
        hive_op *call = work_call(swarm, 0, i % 2 ? &payload : NULL);
        work_echo(swarm, service);
        CHECK_ENDS(swarm, call, HIVE_OK, "ok");
    }
    CHECK_COMPARE(swarm_now(swarm) - start, <, 11 * HIVEI_SECOND);
    CHECK_EQUAL(hive_op_progress(trickles[1]).done_bytes, 0);
    CHECK_ENDS(swarm, trickles[0], HIVE_E_TIMEOUT, "under 1 kB/s");
    hive_op_free(trickles[1]);
    payload_free(payload);
    hive_service_close(service);
    swarm_close(swarm);
}

// Calls with a header of the test's own making, and then sends `described` unless it was in there.
static hive_error service_forge(test_swarm *swarm, uint64_t size, hive_bytes described, bool small,
                                uint64_t timeout_ms) {
    uint8_t header[256];
    hive_writer writer = hive_writer_make(header, sizeof header);
    hive_write_array(&writer, 5);
    hive_write_uint(&writer, size);
    hive_write_uint(&writer, timeout_ms);
    hive_write_uint(&writer, UINT32_MAX);
    hive_write_uint(&writer, UINT64_MAX);
    hive_write_binary(&writer, described.data, small ? described.size : 0);
    test_caller caller;
    caller_start(&caller, swarm->nodes[0], contact_of_node(swarm->nodes[1]), "work",
                 hivei_written(&writer), swarm->timeout);
    if (!small) {
        INSIDE(swarm->nodes[0]) {
            hivei_channel_send(caller.call.channel, described);
        }
    }
    return caller_wait(swarm, &caller);
}

TEST(service_passes_over_forged_requests) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 2, false);
    hive_service *service = work_open(swarm, 1, (hive_service_config){0});
    uint8_t buffer[128];
    hive_bytes honest = bundle_stream_forge(buffer, &(bundle_stream_forgery){"", "90", 0, HIVE_OK});
    CHECK_OUTCOME(service_forge(swarm, 1000, honest, false, 0), HIVE_E_FORMAT, "malformed");
    hive_op *pull = hive_service_next(service, 0);
    CHECK_OUTCOME(service_forge(swarm, UINT64_MAX, honest, false, 0), HIVE_E_LIMIT, "takes");
    CHECK_OUTCOME(service_forge(swarm, HIVEI_MIB, honest, true, 0), HIVE_E_FORMAT, "malformed");
    CHECK_OUTCOME(service_forge(swarm, 1000, honest, true, UINT64_MAX), HIVE_E_FORMAT, "malformed");
    CHECK_OUTCOME(service_forge(swarm, 0, honest, true, 0), HIVE_E_LIMIT, "the limit is 0");
    hive_bytes empty =
        bundle_stream_forge(buffer, &(bundle_stream_forgery){"", "9195010000a090", 0, HIVE_OK});
    CHECK_OUTCOME(service_forge(swarm, 1000, empty, true, 0), HIVE_E_FORMAT, "malformed");
    CHECK_OUTCOME(service_forge(swarm, 1000, empty, false, 0), HIVE_E_TIMEOUT, "under 1 kB/s");
    for (size_t i = 0; bundle_stream_forgeries[i].status != HIVE_OK; i++) {
        hive_bytes described = bundle_stream_forge(buffer, &bundle_stream_forgeries[i]);
        for (int small = 0; small < 2; small++) {
            CHECK_OUTCOME(service_forge(swarm, 1000, described, small, 0),
                          bundle_stream_forgeries[i].status, "");
        }
    }
    CHECK_COMPARE(swarm->memory.peak_bytes, <, 2 * HIVEI_MIB);
    CHECK_EQUAL(hive_op_status(pull), HIVE_PENDING);
    hive_op_free(pull);
    hive_service_close(service);
    swarm_close(swarm);
}

// -- Ending at any moment --

// One call from start to finish. Each end has its own values, freed as soon as its op is.
typedef struct {
    test_swarm *swarm;
    hive_service *service;
    hive_bundle payloads[2];
    hive_op *call;
    hive_op *request;
    hive_op *reply;
    bool replied;
} test_exchange;

static void exchange_start(test_exchange *exchange, test_swarm *swarm, size_t size, bool announce) {
    *exchange = (test_exchange){.swarm = swarm, .payloads = {payload_of(size), payload_of(size)}};
    hive_service_config config = {.method = "work", .announce = announce};
    exchange->service = hive_service_open(swarm->nodes[1], &config, NULL);
    swarm_run(swarm, announce ? HIVEI_SECOND : 0);
    exchange->request = hive_service_next(exchange->service, 0);
    exchange->call = announce ? hive_call(swarm->nodes[0], "work", &exchange->payloads[0], NULL)
                              : work_call(swarm, 0, &exchange->payloads[0]);
}

// Returns whether the call or its reply is still under way.
static bool exchange_advance(test_exchange *exchange) {
    if (!exchange->replied && hive_op_status(exchange->request) == HIVE_OK) {
        CHECK(payload_came(exchange->request, exchange->payloads[1]));
        exchange->reply = hive_reply(exchange->request, &exchange->payloads[1]);
        exchange->replied = true;
        hive_op_free(exchange->request);
        exchange->request = NULL;
    }
    return hive_op_status(exchange->call) == HIVE_PENDING ||
           hive_op_status(exchange->reply) == HIVE_PENDING;
}

static void exchange_drop(test_exchange *exchange, size_t side) {
    hive_op **op = side == 0 ? &exchange->call : &exchange->reply;
    hive_op_free(*op);
    *op = NULL;
    payload_free(exchange->payloads[side]);
    exchange->payloads[side].tensors = NULL;
    if (side == 1) {
        hive_op_free(exchange->request);
        exchange->request = NULL;
        hive_service_close(exchange->service);
        exchange->service = NULL;
    }
}

// Returns whether the call succeeded.
static bool exchange_finish(test_exchange *exchange, size_t size) {
    SWARM_UNTIL(exchange->swarm, !exchange_advance(exchange));
    hive_bundle expected = payload_of(size);
    bool succeeded = hive_op_status(exchange->call) == HIVE_OK;
    CHECK(!succeeded || payload_came(exchange->call, expected));
    payload_free(expected);
    exchange_drop(exchange, 0);
    exchange_drop(exchange, 1);
    return succeeded;
}

typedef enum {
    EXCHANGE_FREE_CALL,
    EXCHANGE_FREE_REPLY,
    EXCHANGE_CLOSE_SERVICE,
    EXCHANGE_CLOSE_CALLER,
    EXCHANGE_CLOSE_SERVER,
    EXCHANGE_KILL_SERVER,
    EXCHANGE_ENDINGS
} exchange_ending;

// Returns whether the call was still under way after that many steps.
static bool exchange_end_after(test_swarm *swarm, size_t size, exchange_ending ending,
                               size_t steps) {
    test_exchange exchange;
    exchange_start(&exchange, swarm, size, false);
    for (size_t i = 0; i < steps && exchange_advance(&exchange); i++) {
        swarm_step(swarm, swarm_now(swarm) + swarm->timeout);
    }
    bool under_way = hive_op_status(exchange.call) == HIVE_PENDING ||
                     hive_op_status(exchange.reply) == HIVE_PENDING;
    if (ending <= EXCHANGE_FREE_REPLY) {
        exchange_drop(&exchange, ending);
    } else if (ending == EXCHANGE_CLOSE_SERVICE) {
        hive_service_close(exchange.service);
        exchange.service = NULL;
    } else if (ending == EXCHANGE_KILL_SERVER) {
        swarm_kill(swarm, 1);
    } else {
        swarm_stop(swarm, ending == EXCHANGE_CLOSE_SERVER);
    }
    if (!exchange_finish(&exchange, size) && !under_way) {
        CHECK_EQUAL(ending, EXCHANGE_FREE_CALL);
    }
    return under_way;
}

TEST(service_and_call_can_end_at_every_step) {
    FOR_SWARM_KINDS(kind) {
        for (exchange_ending ending = 0; ending < EXCHANGE_ENDINGS; ending++) {
            for (int large = 0; large < 2; large++) {
                bool more = true;
                for (size_t steps = 0; more; steps += test_soak ? 1 : 1 + steps / 12) {
                    test_swarm *swarm = work_swarm(kind, 2, steps % 2);
                    more = exchange_end_after(swarm, large ? 300000 : 100, ending, steps);
                    channels_settle(swarm);
                    swarm_close(swarm);
                }
            }
        }
    }
}

static bool exchange_survives_allocation(swarm_kind kind, size_t size, bool announce,
                                         size_t number) {
    test_swarm *swarm = work_swarm(kind, 2, false);
    memory_fail_at(&swarm->memory, number);
    test_exchange exchange;
    exchange_start(&exchange, swarm, size, announce);
    if (!exchange.request) {
        exchange_drop(&exchange, 1);
    }
    bool succeeded = exchange_finish(&exchange, size);
    bool failed = memory_has_failed(&swarm->memory);
    CHECK(succeeded || failed);
    swarm_close(swarm);
    return failed;
}

TEST(service_and_call_survive_each_allocation_failing) {
    FOR_SWARM_KINDS(kind) {
        for (int large = 0; large < 2; large++) {
            bool announce = kind == SWARM_SIM && !large;
            for (size_t number = 1;
                 exchange_survives_allocation(kind, large ? 140000 : 100, announce, number);) {
                number++;
            }
        }
    }
}

TEST(service_answers_through_the_background_thread) {
    FOR_REAL_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 2, &(hive_config){.background = true});
        hive_service *service = work_open(swarm, 1, (hive_service_config){0});
        for (size_t size = 1; size <= 4 * HIVEI_MIB; size *= 8) {
            hive_bundle payload = payload_of(size);
            hive_op *call = work_call(swarm, 0, &payload);
            hive_op *request = hive_service_next(service, 0);
            CHECK_EQUAL(hive_wait(request), HIVE_OK);
            CHECK_COMPARE(hive_request_time_left_ms(request), >, 0);
            hive_op *reply = hive_reply(request, hive_op_bundle(request));
            CHECK_EQUAL(hive_wait(reply), HIVE_OK);
            CHECK_EQUAL(hive_wait(call), HIVE_OK);
            CHECK(payload_came(call, payload));
            hive_op_free(reply);
            hive_op_free(request);
            hive_op_free(call);
            payload_free(payload);
        }
        swarm_stop(swarm, 1);
        CHECK_ENDS(swarm, hive_service_next(service, 0), HIVE_E_CLOSED, "closed");
        hive_service_close(service);
        swarm_close(swarm);
    }
}

// >>relay: calls to clients, over their own links and through tunnels

enum {
    RELAYED_SEED,
    RELAYED_CLIENT, // serves "work"
    RELAYED_CALLER, // a client too
    RELAYED_RELAY   // the first
};

#define RELAYED_NAT_TIMEOUT (30 * HIVEI_SECOND)

typedef struct {
    test_swarm *swarm;
    hive_service *service;
    hive_id client;
} test_relayed;

static void relayed_add_relay(test_swarm *swarm) {
    hive_node *node = swarm_add(swarm, NULL);
    CHECK_EQUAL(hive_assist(node, "run", NULL), HIVE_OK);
}

// Behind a simulated NAT, it has to find out by itself that it is a client.
static hive_node *relayed_add_client(test_swarm *swarm) {
    hive_config config = swarm_config(swarm);
    config.client = !swarm->world;
    if (swarm->world) {
        swarm->hosts[swarm->count] = sim_host_add(swarm->world);
        sim_router *router = sim_router_add(swarm->world);
        router->mapping = SIM_PORTS_RANDOM; // so that no hole can be punched
        router->stream_timeout = RELAYED_NAT_TIMEOUT;
        sim_host_put_behind(swarm->hosts[swarm->count], router);
    }
    return swarm_add(swarm, &config);
}

static bool relayed_is_announced(const hivei_presence *presence) {
    return presence && presence->was_put && !presence->put && !presence->changed;
}

static void relayed_await_registrations(test_swarm *swarm, size_t count) {
    const hivei_relay_client *relay = hivei_relay_client_of(swarm->nodes[RELAYED_CLIENT]);
    SWARM_UNTIL(swarm, hivei_relay_client_count_accepted(relay) == count &&
                           relayed_is_announced(relay->presence));
}

// The client has registered with the relays, if there are any.
static test_relayed relayed_open(swarm_kind kind, size_t relays, const hive_config *template) {
    test_swarm *swarm = swarm_open(kind, 1, template);
    relayed_add_client(swarm);
    relayed_add_client(swarm);
    for (size_t i = 0; i < relays; i++) {
        relayed_add_relay(swarm);
        SWARM_UNTIL(swarm, relayed_is_announced(
                               hivei_relay_server_of(swarm->nodes[swarm->count - 1])->presence));
    }
    swarm_join(swarm);
    SWARM_UNTIL(swarm,
                swarm->nodes[RELAYED_CLIENT]->client && swarm->nodes[RELAYED_CALLER]->client);
    hive_service *service = work_open(swarm, RELAYED_CLIENT, (hive_service_config){0});
    if (relays > 0) {
        relayed_await_registrations(swarm, HIVEI_MIN(relays, 2));
    }
    return (test_relayed){swarm, service, swarm->nodes[RELAYED_CLIENT]->identity.id};
}

static void relayed_close(test_relayed *fixture) {
    hive_service_close(fixture->service);
    swarm_close(fixture->swarm);
}

static hive_op *relayed_call(test_relayed *fixture, size_t from, const hive_bundle *request) {
    hive_call_options options = {.peer = &fixture->client};
    return hive_call(fixture->swarm->nodes[from], "work", request, &options);
}

// Echoes until the call has ended, and frees it. A call that succeeds has brought the payload back.
static hive_error relayed_serve(test_relayed *fixture, hive_op *call, hive_bundle payload) {
    while (hive_op_status(call) == HIVE_PENDING) {
        hive_op *request = hive_service_next(fixture->service, 0);
        SWARM_UNTIL(fixture->swarm, hive_op_status(request) != HIVE_PENDING ||
                                        hive_op_status(call) != HIVE_PENDING);
        hive_op *reply = hive_reply(request, hive_op_bundle(request));
        SWARM_UNTIL(fixture->swarm,
                    hive_op_status(reply) != HIVE_PENDING || hive_op_status(call) != HIVE_PENDING);
        hive_op_free(reply);
        hive_op_free(request);
    }
    hive_error outcome;
    hivei_fail(&outcome, hive_op_status(call), "%s", hive_op_message(call));
    CHECK(outcome.status != HIVE_OK || payload_came(call, payload));
    hive_op_free(call);
    return outcome;
}

static hive_error relayed_echo(test_relayed *fixture, size_t from, size_t size) {
    hive_bundle payload = payload_of(size);
    hive_error outcome = relayed_serve(fixture, relayed_call(fixture, from, &payload), payload);
    payload_free(payload);
    return outcome;
}

static size_t relayed_tunnels(const test_swarm *swarm, size_t index) {
    size_t count = 0;
    HIVEI_EACH (link, &swarm->nodes[index]->links->all, hivei_link, item) {
        count += link->tunnelled && link->state != HIVEI_LINK_DEAD;
    }
    return count;
}

// -- Reaching a client --

TEST(relay_carries_calls_of_any_size_from_clients_and_from_reachable_nodes) {
    FOR_SWARM_KINDS(kind) {
        test_relayed fixture = relayed_open(kind, 1, NULL);
        test_swarm *swarm = fixture.swarm;
        size_t reachable = swarm->count;
        swarm_add(swarm, NULL);
        for (size_t size = 3 * HIVEI_MIB; size > 0; size /= 11) {
            CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, size), HIVE_OK, "ok");
            CHECK_OUTCOME(relayed_echo(&fixture, reachable, size / 2), HIVE_OK, "ok");
            CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_RELAY, size / 4), HIVE_OK, "ok");
        }
        CHECK_EQUAL(relayed_tunnels(swarm, RELAYED_CLIENT), 2);
        CHECK_EQUAL(relayed_tunnels(swarm, RELAYED_RELAY), 0);
        CHECK_EQUAL(hivei_relay_server_of(swarm->nodes[RELAYED_RELAY])->count, 2);
        relayed_close(&fixture);
    }
}

TEST(relay_serves_a_call_that_starts_with_the_swarm) {
    FOR_SEEDS(5, 200) {
        test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
        swarm->world->defaults.delay = (int64_t)(test_seed % 5) * 20 * HIVEI_MILLISECOND;
        relayed_add_relay(swarm);
        test_relayed fixture = {swarm, NULL, relayed_add_client(swarm)->identity.id};
        relayed_add_client(swarm);
        swarm_grow(swarm, test_seed % 4);
        fixture.service = work_open(swarm, RELAYED_CLIENT, (hive_service_config){.announce = true});
        CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 100), HIVE_OK, "ok");
        hive_bundle payload = payload_of(100);
        hive_op *call = hive_call(swarm->nodes[swarm->count - 1], "work", &payload, NULL);
        CHECK_OUTCOME(relayed_serve(&fixture, call, payload), HIVE_OK, "ok");
        payload_free(payload);
        relayed_close(&fixture);
    }
}

TEST(relay_works_between_background_threads) {
    FOR_REAL_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 0, &(hive_config){.background = true});
        relayed_add_relay(swarm);
        test_relayed fixture = {swarm, NULL, hive_info(relayed_add_client(swarm)).id};
        relayed_add_client(swarm);
        fixture.service = work_open(swarm, RELAYED_CLIENT, (hive_service_config){0});
        CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 2 * HIVEI_MIB), HIVE_OK, "ok");
        relayed_close(&fixture);
    }
}

// Each client calls each other at the same moment, so that tunnels cross.
TEST(relay_carries_calls_among_many_clients_at_once) {
    enum {
        CLIENTS = 6,
        CALLS = CLIENTS * (CLIENTS - 1)
    };
    hive_bundle payload = payload_of(140000);
    FOR_SEEDS(1, 30) {
        test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
        swarm->world->defaults.jitter = 30 * HIVEI_MILLISECOND;
        swarm->world->defaults.short_io = 0.3;
        swarm->world->defaults.loss = 0.02;
        swarm_grow(swarm, 1);
        hive_service *services[CLIENTS];
        for (size_t i = 0; i < CLIENTS; i++) {
            relayed_add_client(swarm);
            services[i] = work_open(swarm, 1 + i, (hive_service_config){0});
        }
        for (size_t i = 0; i <= test_seed % 3; i++) {
            relayed_add_relay(swarm);
        }
        swarm_run(swarm, 20 * HIVEI_SECOND);
        hive_op *calls[CALLS];
        for (size_t i = 0; i < CALLS; i++) {
            size_t to = (i % CLIENTS + 1 + i / CLIENTS) % CLIENTS;
            hive_call_options options = {.peer = &swarm->nodes[1 + to]->identity.id};
            calls[i] = hive_call(swarm->nodes[1 + i % CLIENTS], "work", &payload, &options);
        }
        for (size_t i = 0; i < CALLS; i++) {
            work_echo(swarm, services[i % CLIENTS]);
        }
        for (size_t i = 0; i < CALLS; i++) {
            CHECK(payload_came(calls[i], payload));
            hive_op_free(calls[i]);
        }
        for (size_t i = 0; i < CLIENTS; i++) {
            hive_service_close(services[i]);
        }
        swarm_close(swarm);
    }
    payload_free(payload);
}

TEST(relay_is_missed_by_name_and_found_when_it_comes) {
    test_relayed fixture = relayed_open(SWARM_SIM, 0, NULL);
    test_swarm *swarm = fixture.swarm;
    swarm_run(swarm, 200 * HIVEI_SECOND);
    size_t late = swarm->count;
    relayed_add_client(swarm);
    // This one still knows the address that the client had before it found its NAT.
    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 1), HIVE_E_UNREACHABLE, "--assist");
    int64_t start = swarm_now(swarm);
    CHECK_OUTCOME(relayed_echo(&fixture, late, 1), HIVE_E_UNREACHABLE, "no relay");
    CHECK_COMPARE(swarm_now(swarm) - start, <, 6 * HIVEI_SECOND);
    relayed_add_relay(swarm);
    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 1), HIVE_OK, "ok");
    relayed_close(&fixture);
}

TEST(relay_is_asked_when_an_address_that_was_known_leads_nowhere) {
    for (int refuses = 0; refuses < 2; refuses++) {
        test_relayed fixture = relayed_open(SWARM_SIM, 1, NULL);
        test_swarm *swarm = fixture.swarm;
        size_t late = swarm->count;
        swarm_add(swarm, NULL);
        swarm_join(swarm);
        hivei_contact stale = contact_of_node(swarm->nodes[RELAYED_CLIENT]);
        stale.address = refuses ? sim_address(swarm->hosts[RELAYED_SEED], 1) : stale.address;
        hivei_peer *known = hivei_peer_obtain(swarm->nodes[late], &stale);
        known->announced = stale.address;
        hivei_peer_release(swarm->nodes[late], known);
        for (size_t i = 0; i < 3; i++) {
            int64_t start = swarm_now(swarm);
            CHECK_OUTCOME(relayed_echo(&fixture, late, 1), HIVE_OK, "ok");
            CHECK_COMPARE(swarm_now(swarm) - start, <, 2 * HIVEI_SECOND);
        }
        CHECK_EQUAL(relayed_tunnels(swarm, late), 1);
        relayed_close(&fixture);
    }
}

TEST(relay_is_passed_by_when_the_peer_can_be_dialled) {
    test_relayed fixture = relayed_open(SWARM_SIM, 1, NULL);
    test_swarm *swarm = fixture.swarm;
    size_t reachable = swarm->count;
    hive_node *node = swarm_add(swarm, NULL);
    CHECK_OUTCOME(relayed_echo(&fixture, reachable, 1), HIVE_OK, "ok");
    swarm_run(swarm, HIVEI_SECOND);
    uint64_t relayed = swarm->hosts[RELAYED_RELAY]->received.stream_bytes;
    test_relayed back = {swarm, work_open(swarm, reachable, (hive_service_config){0}),
                         node->identity.id};
    hive_bundle payload = payload_of(HIVEI_MIB);
    hive_call_options options = {.peer = &back.client, .address = hive_address(node)};
    hive_op *call = hive_call(swarm->nodes[RELAYED_CLIENT], "work", &payload, &options);
    CHECK_OUTCOME(relayed_serve(&back, call, payload), HIVE_OK, "ok");
    CHECK_OUTCOME(relayed_echo(&fixture, reachable, HIVEI_MIB), HIVE_OK, "ok");
    CHECK_COMPARE(swarm->hosts[RELAYED_RELAY]->received.stream_bytes - relayed, <, 10000);
    payload_free(payload);
    hive_service_close(back.service);
    relayed_close(&fixture);
}

TEST(relay_brings_state_from_one_client_to_another) {
    FOR_SWARM_KINDS(kind) {
        test_relayed fixture = relayed_open(kind, 1, NULL);
        hive_node **nodes = fixture.swarm->nodes;
        hive_donor *donor = hive_donor_open(nodes[RELAYED_CLIENT], "state", NULL);
        hive_donor_set(donor, true, 1);
        hive_service_close(fixture.service);
        fixture.service = NULL;
        SWARM_UNTIL(fixture.swarm, relayed_is_announced(donor->presence));
        hive_op *download = hive_download(nodes[RELAYED_CALLER], "state", NULL);
        hive_bundle payload = payload_of(2 * HIVEI_MIB);
        hive_op *asked = hive_donor_next(donor);
        SWARM_UNTIL(fixture.swarm, hive_op_status(asked) != HIVE_PENDING ||
                                       hive_op_status(download) != HIVE_PENDING);
        hive_op_free(asked);
        CHECK_EQUAL(hive_donor_give(donor, &payload, NULL), HIVE_OK);
        CHECK_OP(fixture.swarm, download, HIVE_OK);
        CHECK(payload_came(download, payload));
        hive_op_free(download);
        payload_free(payload);
        hive_donor_close(donor);
        relayed_close(&fixture);
    }
}

// -- Staying alive --

TEST(relay_and_clients_keep_their_links_through_a_nats_timeout) {
    for (size_t relays = 0; relays < 2; relays++) {
        test_relayed fixture = relayed_open(SWARM_SIM, relays, NULL);
        test_swarm *swarm = fixture.swarm;
        // With no relay, the seed has the link over which it was asked to dial back.
        size_t from = relays ? RELAYED_CALLER : RELAYED_SEED;
        for (int64_t idle = 0; idle < 1000; idle = 3 * idle + 35) {
            size_t via = relays ? RELAYED_RELAY : RELAYED_SEED;
            int64_t opened_at = link_between(swarm, RELAYED_CLIENT, via)->opened_at;
            swarm_run(swarm, idle * 2 * HIVEI_SECOND);
            int64_t start = swarm_now(swarm);
            CHECK_OUTCOME(relayed_echo(&fixture, from, 1000), HIVE_OK, "ok");
            CHECK_COMPARE(swarm_now(swarm) - start, <, 2 * HIVEI_SECOND);
            CHECK_EQUAL(link_between(swarm, RELAYED_CLIENT, via)->opened_at, opened_at);
        }
        hive_service_close(fixture.service);
        fixture.service = NULL;
        swarm_run(swarm, 4 * HIVEI_LINK_CLOSED_AFTER);
        // Those that are left lead to the peers that test whether its port has opened.
        for (size_t i = RELAYED_CLIENT; i <= RELAYED_CALLER; i++) {
            CHECK_EQUAL(swarm->nodes[i]->links->count, 1 + relays);
        }
        relayed_close(&fixture);
    }
}

TEST(relay_is_found_again_after_a_nat_has_forgotten_everything) {
    test_relayed fixture = relayed_open(SWARM_SIM, 1, NULL);
    test_swarm *swarm = fixture.swarm;
    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 1), HIVE_OK, "ok");
    swarm->hosts[RELAYED_CLIENT]->traits.side = 1;
    swarm_run(swarm, 2 * RELAYED_NAT_TIMEOUT);
    swarm->hosts[RELAYED_CLIENT]->traits.side = 0;
    relayed_await_registrations(swarm, 1);
    int64_t start = swarm_now(swarm);
    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 1), HIVE_OK, "ok");
    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_RELAY, 1), HIVE_OK, "ok");
    CHECK_COMPARE(swarm_now(swarm) - start, <, 2 * HIVEI_SECOND);
    relayed_close(&fixture);
}

TEST(relay_waits_for_a_client_that_computes) {
    test_relayed fixture = relayed_open(SWARM_SIM, 1, NULL);
    swarm_pause(fixture.swarm, RELAYED_CLIENT, true);
    hive_bundle payload = payload_of(10);
    hive_op *call = relayed_call(&fixture, RELAYED_CALLER, &payload);
    swarm_run(fixture.swarm, 25 * HIVEI_SECOND);
    swarm_pause(fixture.swarm, RELAYED_CLIENT, false);
    CHECK_OUTCOME(relayed_serve(&fixture, call, payload), HIVE_OK, "ok");
    payload_free(payload);
    relayed_close(&fixture);
}

// -- A relay that is curious, or dishonest --

// Sees each piece that a relay takes in. The test's payload is made of `secret`.
static struct {
    uint64_t seen;
    uint64_t flip_at; // the byte of all that pass, counted from 1, that it alters; 0 for none
    bool saw_secret;
    const hive_id *redirect; // where it sends a tunnel instead
} relayed_spy;

static const char relayed_secret[] = "only for you";

static void relayed_spy_on_piece(hivei_channel *channel, size_t lane, hive_bytes chunk) {
    for (size_t at = 0; at + sizeof relayed_secret <= chunk.size; at++) {
        relayed_spy.saw_secret |= chunk.data[at] == 'o' &&
                                  !memcmp(chunk.data + at, relayed_secret, sizeof relayed_secret);
    }
    if (relayed_spy.flip_at - 1 - relayed_spy.seen < chunk.size) {
        ((uint8_t *)chunk.data)[relayed_spy.flip_at - 1 - relayed_spy.seen] ^= 1;
    }
    relayed_spy.seen += chunk.size;
    hivei_hop_arrived(channel, lane, chunk);
}

static void relayed_spy_on_circuit(hivei_method *method, hivei_channel *channel,
                                   hive_bytes request) {
    static const hivei_channel_handler handler = {NULL, hivei_hop_closed, hivei_circuit_produce,
                                                  hivei_hop_place, relayed_spy_on_piece};
    if (relayed_spy.redirect) {
        memcpy((uint8_t *)request.data + 3, relayed_spy.redirect, sizeof(hive_id));
    }
    hivei_circuit_serve(method, channel, request);
    CHECK(channel->handler);
    channel->handler = &handler;
    HIVEI_OWNER(channel->owner, hivei_circuit_side, hop)->other->hop.channel->handler = &handler;
}

// Under `plaintext`, where the relay's own links hide no chunk.
static test_relayed relayed_open_spied(swarm_kind kind) {
    test_relayed fixture = relayed_open(kind, 1, &(hive_config){.plaintext = true});
    memset(&relayed_spy, 0, sizeof relayed_spy);
    hivei_relay_server_of(fixture.swarm->nodes[RELAYED_RELAY])->circuit_method.serve =
        relayed_spy_on_circuit;
    return fixture;
}

TEST(relay_sees_no_plaintext) {
    hive_bundle payload = payload_of(40000 * sizeof relayed_secret);
    for (size_t at = 0; at < payload.tensors->count; at += sizeof relayed_secret) {
        memcpy((uint8_t *)payload.tensors->data + at, relayed_secret, sizeof relayed_secret);
    }
    FOR_SWARM_KINDS(kind) {
        test_relayed fixture = relayed_open_spied(kind);
        hive_op *call = relayed_call(&fixture, RELAYED_CALLER, &payload);
        CHECK_OUTCOME(relayed_serve(&fixture, call, payload), HIVE_OK, "ok");
        CHECK_COMPARE(relayed_spy.seen, >, 2 * payload.tensors->count);
        CHECK(!relayed_spy.saw_secret);
        relayed_close(&fixture);
    }
    payload_free(payload);
}

// A flip in the handshake costs a second tunnel. Any later one fails the call.
TEST(relay_can_alter_no_byte_unnoticed) {
    static const size_t sizes[] = {200, 200000};
    size_t failures = 0;
    for (size_t i = 0; i < HIVEI_COUNT(sizes); i++) {
        size_t stride = test_soak ? 1 + sizes[i] / 200 : 37 + sizes[i] / 4;
        for (size_t at = 1; at < 2 * sizes[i] + 600; at += stride) {
            test_relayed fixture = relayed_open_spied(SWARM_SIM);
            relayed_spy.flip_at = at;
            hive_error outcome = relayed_echo(&fixture, RELAYED_CALLER, sizes[i]);
            CHECK_COMPARE(relayed_spy.seen, >=, at);
            if (outcome.status == HIVE_OK) {
                CHECK_COMPARE(at, <, 600);
            } else {
                CHECK_CONTAINS(outcome.message, "through a relay");
                failures++;
            }
            CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 10), HIVE_OK, "ok");
            relayed_close(&fixture);
        }
    }
    CHECK_COMPARE(failures, >, 15);
}

TEST(relay_can_stand_in_for_neither_end) {
    test_relayed fixture = relayed_open_spied(SWARM_SIM);
    test_swarm *swarm = fixture.swarm;
    size_t other = swarm->count;
    const hivei_relay_client *registered = hivei_relay_client_of(relayed_add_client(swarm));
    hive_service *service = work_open(swarm, other, (hive_service_config){0});
    SWARM_UNTIL(swarm, hivei_relay_client_count_accepted(registered) == 1);
    relayed_spy.redirect = &swarm->nodes[other]->identity.id;
    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 1), HIVE_E_UNREACHABLE, "another peer");
    CHECK(!hivei_list_linked(&service->queue));

    // The relay ends a tunnel itself, and tells the client that it leads to the caller.
    hive_node *relay = swarm->nodes[RELAYED_RELAY];
    const hive_id *caller = &swarm->nodes[RELAYED_CALLER]->identity.id;
    INSIDE(relay) {
        hivei_tunnel *tunnel = hivei_tunnel_new(relay, &fixture.client, true, NULL);
        tunnel->hop.channel = hivei_hop_call(&tunnel->hop, &(hivei_contact){.id = fixture.client},
                                             HIVEI_TUNNEL_METHOD, hivei_contact_make(caller, NULL),
                                             &hivei_tunnel_handler);
        hivei_hop_grant(&tunnel->hop);
        hivei_link_greet(tunnel->link);
    }
    SWARM_UNTIL(swarm, relayed_tunnels(swarm, RELAYED_CLIENT) == 1);
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_EQUAL(relayed_tunnels(swarm, RELAYED_CLIENT) + relayed_tunnels(swarm, RELAYED_RELAY), 0);
    hive_service_close(service);
    relayed_close(&fixture);
}

TEST(relay_can_forge_no_refusal) {
    test_relayed fixture = relayed_open(SWARM_SIM, 1, NULL);
    hive_op *call = relayed_call(&fixture, RELAYED_CALLER, NULL);
    hive_op *request = work_pull(fixture.swarm, fixture.service);
    hive_node *relay = fixture.swarm->nodes[RELAYED_RELAY];
    INSIDE(relay) {
        hivei_circuit_free(HIVEI_FIRST(&hivei_relay_server_of(relay)->all, hivei_circuit, item),
                           HIVE_E_NOT_FOUND, "it has no such method");
    }
    CHECK_ENDS(fixture.swarm, call, HIVE_E_PEER_LOST, "through a relay");
    hive_op_free(request);
    relayed_close(&fixture);
}

// -- Quota and limits --

TEST(relay_keeps_to_its_quota_and_shares_it) {
    enum {
        RATE = 200000,
        SIZE = 15 * RATE
    };
    test_relayed fixture =
        relayed_open(SWARM_SIM, 1, &(hive_config){.relay_bytes_per_second = RATE});
    test_swarm *swarm = fixture.swarm;
    size_t other = swarm->count;
    swarm_add(swarm, NULL);
    swarm_run(swarm, 100 * HIVEI_SECOND);
    hive_bundle payload = payload_of(SIZE);
    int64_t start = swarm_now(swarm);
    size_t memory = swarm->memory.live_bytes;
    hive_op *call = relayed_call(&fixture, RELAYED_CALLER, &payload);
    hive_op *request = hive_service_next(fixture.service, 0);
    swarm_run(swarm, 5 * HIVEI_SECOND);
    const hivei_relay_server *server = hivei_relay_server_of(swarm->nodes[RELAYED_RELAY]);
    const hivei_hop *hop = &HIVEI_FIRST(&server->all, hivei_circuit, item)->sides[0].hop;
    CHECK_COMPARE(hop->arrived - hop->released, <=, HIVEI_HOP_WINDOW);
    CHECK_COMPARE(swarm->memory.live_bytes - memory, <, SIZE + 3 * HIVEI_MIB);

    hive_call_options options = {.peer = &fixture.client};
    CHECK_ENDS(swarm, hive_call(swarm->nodes[other], "other", NULL, &options), HIVE_E_NOT_FOUND,
               "no method");
    CHECK_COMPARE(swarm_now(swarm) - start, <, 8 * HIVEI_SECOND);
    CHECK_OP(swarm, request, HIVE_OK);
    CHECK_ENDS(swarm, hive_reply(request, &payload), HIVE_OK, "ok");
    double rate = 2.0 * SIZE * HIVEI_SECOND / (double)(swarm_now(swarm) - start);
    CHECK(payload_came(call, payload));
    CHECK_COMPARE(rate, >, 0.95 * RATE);
    CHECK_COMPARE(rate, <, 1.01 * RATE);
    hive_op_free(request);
    hive_op_free(call);
    payload_free(payload);
    relayed_close(&fixture);
}

TEST(relay_works_at_the_least_quota_and_refuses_a_lower_one) {
    hive_config config = {.relay_bytes_per_second = HIVEI_LEAST_RELAY_RATE};
    test_relayed fixture = relayed_open(SWARM_SIM, 1, &config);
    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 1500000), HIVE_OK, "ok");
    relayed_close(&fixture);
    config.relay_bytes_per_second--;
    hive_error error;
    CHECK(!hive_open(&config, &error));
    CHECK_OUTCOME(error, HIVE_E_INVALID, "relay_bytes_per_second is 9999");
}

static void relayed_ignore_attempt(hivei_tunnel_attempt *attempt, const hive_error *failure) {
    (void)attempt;
    CHECK(!failure);
}

static void relayed_note_refusal(hive_log_level level, const char *line, void *user) {
    *(bool *)user |= level == HIVE_LOG_INFO && strstr(line, "limit of 2048 clients");
}

TEST(relay_refuses_at_once_past_its_limits) {
    bool refused = false;
    test_relayed fixture = relayed_open(
        SWARM_SIM, 1, &(hive_config){.log = relayed_note_refusal, .log_user = &refused});
    test_swarm *swarm = fixture.swarm;
    hivei_relay_server *server = hivei_relay_server_of(swarm->nodes[RELAYED_RELAY]);
    int64_t start = swarm_now(swarm);
    server->count += HIVEI_MAX_CIRCUITS;
    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 1), HIVE_E_LIMIT, "limit of 1024 tunnels");
    server->count -= HIVEI_MAX_CIRCUITS;
    CHECK_COMPARE(swarm_now(swarm) - start, <, 2 * HIVEI_SECOND);

    hivei_contact relay = contact_of_node(swarm->nodes[RELAYED_RELAY]);
    for (size_t i = 0; i < HIVEI_MAX_PEER_CIRCUITS; i++) {
        hivei_tunnel_attempt attempt = {NULL, relayed_ignore_attempt};
        INSIDE(swarm->nodes[RELAYED_SEED]) {
            hivei_tunnel_dial(swarm->nodes[RELAYED_SEED], &relay, HIVEI_CIRCUIT_METHOD,
                              &(hivei_contact){.id = fixture.client}, &attempt);
        }
        SWARM_UNTIL(swarm, !attempt.tunnel);
    }
    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 1), HIVE_E_LIMIT, "256 tunnels for peer");
    swarm_stop(swarm, RELAYED_SEED);
    SWARM_UNTIL(swarm, server->count == 0);
    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 1), HIVE_OK, "ok");

    server->registration_count += HIVEI_MAX_REGISTRATIONS - 1;
    hive_service *service = work_open(swarm, RELAYED_CALLER, (hive_service_config){0});
    SWARM_UNTIL(swarm, refused);
    server->registration_count -= HIVEI_MAX_REGISTRATIONS - 1;
    SWARM_UNTIL(swarm, server->registration_count == 2);
    hive_service_close(service);
    SWARM_UNTIL(swarm, server->registration_count == 1);
    relayed_close(&fixture);
}

TEST(relay_and_client_refuse_requests_that_are_out_of_place) {
    test_relayed fixture = relayed_open(SWARM_SIM, 1, NULL);
    test_swarm *swarm = fixture.swarm;
    hive_node *node = swarm->nodes[RELAYED_CALLER];
    hivei_contact relay = contact_of_node(swarm->nodes[RELAYED_RELAY]);
    uint8_t nobody[12 + sizeof(hive_id)] = {0x92, 0xc4, sizeof(hive_id), [35] = 0x91, 0xc4, 6};
    test_caller caller;
    for (size_t size = 0; size <= sizeof nobody; size++) {
        caller_start(&caller, node, relay, HIVEI_CIRCUIT_METHOD, hivei_bytes(nobody, size),
                     swarm->timeout);
        bool whole = size == sizeof nobody;
        CHECK_OUTCOME(caller_wait(swarm, &caller), whole ? HIVE_E_UNREACHABLE : HIVE_E_FORMAT,
                      whole ? "not registered" : "names no peer");
    }
    hivei_contact client = {.id = fixture.client};
    caller_start(&caller, node, contact_of_node(swarm->nodes[RELAYED_SEED]), HIVEI_CIRCUIT_METHOD,
                 hivei_bytes(nobody, sizeof nobody), swarm->timeout);
    CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_E_UNREACHABLE, "relays for nobody");

    caller_start(&caller, node, client, HIVEI_REACH_METHOD, hivei_bytes(NULL, 0), swarm->timeout);
    CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_E_DENIED, "no host to dial back");

    hive_id allowed[] = {swarm->nodes[RELAYED_RELAY]->identity.id};
    size_t outsider = swarm->count;
    swarm_add(swarm, NULL);
    swarm->nodes[RELAYED_CLIENT]->allowed_ids = allowed;
    swarm->nodes[RELAYED_CLIENT]->allowed_id_count = 1;
    CHECK_OUTCOME(relayed_echo(&fixture, outsider, 1), HIVE_E_DENIED, "allowed_ids");
    swarm->nodes[RELAYED_CLIENT]->allowed_ids = NULL;
    swarm->nodes[RELAYED_CLIENT]->allowed_id_count = 0;
    relayed_close(&fixture);
}

// -- Deaths, closes and failed allocations --

typedef enum {
    RELAYED_CLOSES,
    RELAYED_CRASHES,
    RELAYED_LOSES_POWER
} relayed_ending;

static void relayed_end(test_swarm *swarm, size_t index, relayed_ending ending) {
    if (ending == RELAYED_LOSES_POWER) {
        sim_power_off(swarm->hosts[index]);
    }
    (ending == RELAYED_CLOSES ? swarm_stop : swarm_kill)(swarm, index);
}

static size_t relayed_busy_relay(const test_swarm *swarm) {
    size_t index = RELAYED_RELAY;
    while (!swarm->nodes[index] || hivei_relay_server_of(swarm->nodes[index])->count == 0) {
        CHECK_COMPARE(++index, <, swarm->count);
    }
    return index;
}

TEST(relay_that_dies_fails_its_calls_and_the_next_takes_another) {
    FOR_SEEDS(1, 20) {
        FOR_SWARM_KINDS(kind) {
            relayed_ending last = kind == SWARM_SIM ? RELAYED_LOSES_POWER : RELAYED_CRASHES;
            size_t relays = kind == SWARM_SIM ? 4 : 2;
            for (relayed_ending way = RELAYED_CLOSES; way <= last; way++) {
                test_relayed fixture = relayed_open(kind, relays, NULL);
                test_swarm *swarm = fixture.swarm;
                for (size_t left = relays - 1; left > 0; left--) {
                    hive_op *call = relayed_call(&fixture, RELAYED_CALLER, NULL);
                    hive_op *request = work_pull(swarm, fixture.service);
                    int64_t start = swarm_now(swarm);
                    relayed_end(swarm, relayed_busy_relay(swarm), way);
                    CHECK_ENDS(swarm, call, HIVE_E_PEER_LOST, "through a relay");
                    SWARM_UNTIL(swarm, hivei_request_time_left(request) == 0);
                    hive_op_free(request);
                    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 200000), HIVE_OK, "ok");
                    if (swarm->world) {
                        CHECK_COMPARE(swarm_now(swarm) - start, <,
                                      (way == last ? 30 : 3) * HIVEI_SECOND);
                    }
                    if (left > 1) {
                        relayed_await_registrations(swarm, 2);
                    }
                }
                relayed_close(&fixture);
            }
        }
    }
}

// Ends one of the three, or with no node the call, after so many steps. Returns whether the call
// was still under way then.
static bool relayed_end_after(swarm_kind kind, size_t victim, relayed_ending ending, size_t steps) {
    test_relayed fixture = relayed_open(kind, 1, NULL);
    test_swarm *swarm = fixture.swarm;
    hive_bundle payload = payload_of(150000);
    hive_op *call = relayed_call(&fixture, RELAYED_CALLER, &payload);
    hive_op *request = hive_service_next(fixture.service, 0);
    hive_op *reply = NULL;
    for (size_t i = 0; i < steps && hive_op_status(call) == HIVE_PENDING; i++) {
        swarm_step(swarm, swarm_now(swarm) + HIVEI_SECOND);
        reply = reply || hive_op_status(request) != HIVE_OK ? reply : hive_reply(request, &payload);
    }
    bool early = hive_op_status(call) == HIVE_PENDING;
    hive_op_free(reply);
    hive_op_free(request);
    if (victim == RELAYED_SEED) {
        hive_op_cancel(call);
        swarm_finish(swarm, call);
        hive_op_free(call);
        CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 10), HIVE_OK, "ok");
    } else {
        relayed_end(swarm, victim, ending);
        if (swarm->world) {
            CHECK(swarm_finish(swarm, call) != HIVE_OK || payload_came(call, payload));
            const hive_node *relay = swarm->nodes[RELAYED_RELAY];
            SWARM_UNTIL(swarm, !relay || hivei_relay_server_of(relay)->count == 0);
        }
        hive_op_free(call);
    }
    payload_free(payload);
    relayed_close(&fixture);
    return early;
}

TEST(relay_client_caller_or_call_may_end_at_any_step) {
    FOR_SWARM_KINDS(kind) {
        size_t stride = test_soak ? 1 : kind == SWARM_SIM ? 17 : 7;
        for (size_t victim = RELAYED_SEED; victim <= RELAYED_RELAY; victim++) {
            size_t steps = victim % stride;
            while (relayed_end_after(kind, victim, (relayed_ending)(steps % 2), steps)) {
                steps += stride;
            }
        }
    }
}

// From the first offer to relay, through registering, to the end of a call.
static bool relayed_survives_allocation(size_t number) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    test_relayed fixture = {swarm, NULL, relayed_add_client(swarm)->identity.id};
    relayed_add_client(swarm);
    SWARM_UNTIL(swarm,
                swarm->nodes[RELAYED_CLIENT]->client && swarm->nodes[RELAYED_CALLER]->client);
    memory_fail_at(&swarm->memory, number);
    hive_service_config config = {.method = "work"};
    for (int tries = 0; tries < 2; tries++) {
        hive_assist(swarm->nodes[RELAYED_SEED], "run", NULL);
        fixture.service = fixture.service
                              ? fixture.service
                              : hive_service_open(swarm->nodes[RELAYED_CLIENT], &config, NULL);
    }
    hive_error outcome = relayed_echo(&fixture, RELAYED_CALLER, 140000);
    bool failed = memory_has_failed(&swarm->memory);
    CHECK(outcome.status == HIVE_OK || failed);
    swarm->memory.failing = 0;
    swarm_run(swarm, 10 * HIVEI_SECOND);
    CHECK_OUTCOME(relayed_echo(&fixture, RELAYED_CALLER, 10), HIVE_OK, "ok");
    relayed_close(&fixture);
    return failed;
}

TEST(relay_and_its_ends_survive_each_allocation_failing) {
    for (size_t number = 1; relayed_survives_allocation(number);) {
        number += test_soak ? 1 : 7;
    }
}

// >>allreduce: the values that a round gives, for every role, type, codec and size

TEST(allreduce_gives_the_weighted_mean_at_any_size) {
    static const size_t lengths[] = {0, 1, 1000, 40000, 1000003};
    FOR_SWARM_KINDS(kind) {
        for (size_t i = 0; i < 2 * HIVEI_COUNT(lengths); i++) {
            hive_config config = {.plaintext = i % 2};
            test_averaging *run = averaging_open(swarm_open(kind, 0, &config), 3, lengths[i / 2],
                                                 (hive_averager_config){.group_size = 3});
            run->members[1].weight = 2.5;
            averaging_average(run, 3);
            averaging_refill(run, 2);
            averaging_average(run, 3);
            hive_op_bytes progress = hive_op_progress(run->members[0].op);
            CHECK_EQUAL(progress.done_bytes, run->length * sizeof(float));
            CHECK_EQUAL(progress.total_bytes, progress.done_bytes);
            averaging_close(run);
        }
    }
}

static test_averaging *averaging_open_mixed(test_swarm *swarm, size_t clients, size_t aux,
                                            size_t length) {
    test_averaging *run = averaging_open(swarm, 0, length, (hive_averager_config){.group_size = 4});
    for (size_t i = 0; i < 4; i++) {
        bool is_client = i >= 4 - clients;
        run->config.role = is_client ? HIVE_ROLE_CLIENT : i < aux ? HIVE_ROLE_AUX : HIVE_ROLE_NODE;
        averaging_add(run);
    }
    return run;
}

TEST(allreduce_takes_every_mix_of_roles) {
    static const size_t mixes[][2] = {{0, 0}, {0, 1}, {0, 2}, {1, 0}, {1, 1}, {1, 2}, {2, 0},
                                      {2, 1}, {2, 2}, {0, 4}, {1, 3}, {0, 3}, {3, 1}};
    FOR_SWARM_KINDS(kind) {
        for (size_t i = 0; i < HIVEI_COUNT(mixes); i++) {
            test_averaging *run =
                averaging_open_mixed(swarm_open(kind, 0, NULL), mixes[i][0], mixes[i][1], 100000);
            averaging_average(run, 4);
            size_t counts[3] = {0};
            for (size_t member = 0; member < 4; member++) {
                const hive_member *seen = &averaging_round(run, 0)->members[member];
                counts[seen->role]++;
                if (seen->role == HIVE_ROLE_CLIENT) {
                    CHECK_EQUAL(seen->share, 0);
                }
            }
            CHECK_EQUAL(counts[HIVE_ROLE_CLIENT], mixes[i][0]);
            CHECK_EQUAL(counts[HIVE_ROLE_AUX], mixes[i][1]);
            averaging_close(run);
        }
    }
}

TEST(allreduce_weighs_members_and_lets_weight_zero_receive) {
    FOR_SWARM_KINDS(kind) {
        test_averaging *run = averaging_open_mixed(swarm_open(kind, 0, NULL), 2, 0, 100000);
        const double weights[][4] = {
            {0.3, 7, 1e-3, 42}, {0, 1, 0, 3}, {0, 0, 0, 5}, {0, 0, 0, 0}, {1e308, 1e308, 1, 1e308}};
        for (size_t row = 0; row < HIVEI_COUNT(weights) - 1; row++) {
            for (size_t i = 0; i < 4; i++) {
                averaging_refill(run, i);
                run->members[i].weight = weights[row][i];
            }
            averaging_average(run, 4);
        }
        for (size_t i = 0; i < 4; i++) {
            run->members[i].values[0] = (float)i;
            run->members[i].weight = weights[4][i];
            averaging_start(run, i);
        }
        CHECK_OP(run->swarm, run->members[0].op, HIVE_OK);
        CHECK_COMPARE(distance(run->members[0].values[0], 4.0 / 3), <, 1e-6);
        averaging_close(run);
    }
}

// Averages a ramp and a normal tensor between a node and a client, and gives the squared errors.
static void allreduce_codec_errors(test_averaging *run, const hive_codec codecs[2],
                                   double errors[2], float results[2][1000]) {
    static float inputs[2][2][1000];
    static float others[2][1000];
    uint64_t random = 7;
    run->tag++;
    for (size_t member = 0; member < 2; member++) {
        hive_tensor tensors[2];
        for (size_t i = 0; i < 1000; i++) {
            double normal = -6;
            for (int term = 0; term < 12; term++) {
                normal += random_unit(&random);
            }
            inputs[member][0][i] =
                (float)plain_root(300.0 * (double)member + 500.0 * (double)i / 999);
            inputs[member][1][i] = (float)normal;
        }
        for (size_t i = 0; i < 2; i++) {
            tensors[i] =
                (hive_tensor){.data = inputs[member][i], .count = 1000, .codec = codecs[i]};
            tensors[i].out = member ? others[i] : results[i];
        }
        averaging_start_with(run, member, tensors, 2, hivei_bytes(NULL, 0));
    }
    CHECK_OP(run->swarm, run->members[0].op, HIVE_OK);
    CHECK_OP(run->swarm, run->members[1].op, HIVE_OK);
    CHECK(hivei_secrets_equal(results, others, sizeof others));
    for (size_t tensor = 0; tensor < 2; tensor++) {
        errors[tensor] = 0;
        for (size_t i = 0; i < 1000; i++) {
            double mean = ((double)inputs[0][tensor][i] + inputs[1][tensor][i]) / 2;
            errors[tensor] += (results[tensor][i] - mean) * (results[tensor][i] - mean) / 1000;
        }
    }
}

TEST(allreduce_codecs_keep_their_error_bounds_and_to_themselves) {
    FOR_SWARM_KINDS(kind) {
        test_averaging *run = averaging_open(swarm_open(kind, 0, NULL), 1, 0,
                                             (hive_averager_config){.group_size = 2});
        run->config.role = HIVE_ROLE_CLIENT;
        averaging_add(run);
        float fine[2][1000];
        float coarse[2][1000];
        float mixed[2][1000];
        double errors[2];
        allreduce_codec_errors(run, (hive_codec[]){HIVE_CODEC_16BIT, HIVE_CODEC_16BIT}, errors,
                               fine);
        CHECK_COMPARE(errors[0], >, 0);
        CHECK_COMPARE(errors[0], <=, 1e-5);
        CHECK_COMPARE(errors[1], >, 0);
        CHECK_COMPARE(errors[1], <=, 1e-5);
        allreduce_codec_errors(run, (hive_codec[]){HIVE_CODEC_8BIT, HIVE_CODEC_8BIT}, errors,
                               coarse);
        CHECK_COMPARE(errors[0], >, 1e-5);
        CHECK_COMPARE(errors[0], <=, 1e-2);
        CHECK_COMPARE(errors[1], >, 1e-5);
        CHECK_COMPARE(errors[1], <=, 1e-2);
        allreduce_codec_errors(run, (hive_codec[]){HIVE_CODEC_16BIT, HIVE_CODEC_8BIT}, errors,
                               mixed);
        CHECK(hivei_secrets_equal(mixed[0], fine[0], sizeof fine[0]));
        CHECK(hivei_secrets_equal(mixed[1], coarse[1], sizeof coarse[1]));
        averaging_close(run);
    }
}

TEST(allreduce_of_large_halves_does_not_overflow) {
    const uint16_t sixty_thousand = 0x7b53;
    FOR_SWARM_KINDS(kind) {
        test_averaging *run = averaging_open(swarm_open(kind, 0, NULL), 8, 0,
                                             (hive_averager_config){.group_size = 8});
        uint16_t halves[8][300];
        for (size_t i = 0; i < 8; i++) {
            for (size_t element = 0; element < 300; element++) {
                halves[i][element] = sixty_thousand;
            }
            hive_tensor tensor = {.data = halves[i], .count = 300, .dtype = HIVE_F16};
            averaging_start_with(run, i, &tensor, 1, hivei_bytes(NULL, 0));
        }
        for (size_t i = 0; i < 8; i++) {
            CHECK_OP(run->swarm, run->members[i].op, HIVE_OK);
            CHECK_EQUAL(averaging_round(run, i)->member_count, 8);
            CHECK_EQUAL(halves[i][0], sixty_thousand);
            CHECK_EQUAL(halves[i][299], sixty_thousand);
        }
        averaging_close(run);
    }
}

// A whole number under 128, which every dtype holds exactly.
static void store_small_number(uint8_t *at, hive_dtype dtype, unsigned number) {
    float single = (float)number;
    double wide = number;
    uint32_t bits = hivei_load32(&single);
    uint16_t half = (uint16_t)(dtype == HIVE_BF16 ? bits >> 16
                               : number           ? (bits >> 13) - (112 << 10)
                                                  : 0);
    const void *source = dtype == HIVE_F32   ? (void *)&single
                         : dtype == HIVE_F64 ? (void *)&wide
                                             : (void *)&half;
    memcpy(at, source, hive_dtype_size(dtype));
}

// Lays thousands of tensors end to end, so that most are unaligned. Returns the bytes used.
static size_t allreduce_lay_tensors(hive_tensor *tensors, size_t count, uint8_t *memory,
                                    unsigned shift, bool with_codecs) {
    uint64_t random = test_seed;
    size_t used = 1;
    for (size_t i = 0; i < count; i++) {
        size_t most = i % 500 == 0 ? 100000 : i % 7 == 0 ? 1 : 60;
        tensors[i] = (hive_tensor){.data = memory + used};
        tensors[i].count = (size_t)(random_next(&random) % most);
        tensors[i].dtype = (hive_dtype)(random_next(&random) % 4);
        tensors[i].codec = (hive_codec)(with_codecs ? random_next(&random) % 5 : 0);
        for (size_t element = 0; element < tensors[i].count; element++) {
            store_small_number(memory + used, tensors[i].dtype,
                               (unsigned)(i + element) % 97 + shift);
            used += hive_dtype_size(tensors[i].dtype);
        }
    }
    return used;
}

// Each member runs on another SIMD path, where the CPU has them.
TEST(allreduce_of_thousands_of_tensors_gives_the_same_bits_on_every_simd_path) {
    enum {
        COUNT = 3000,
        BYTES = 8 << 20
    };
    static hive_tensor tensors[COUNT];
    uint8_t *memory = sim_allocate((size_t)5 * BYTES);
    FOR_SEEDS(2, 40) {
        test_swarm *swarm =
            swarm_open(SWARM_SIM, 0, &(hive_config){.plaintext = test_seed % 4 < 2});
        for (hive_simd simd = HIVE_SIMD_SCALAR; swarm->count < 4;
             simd = simd % HIVE_SIMD_NEON + 1) {
            swarm->config.simd = simd;
            swarm_grow(swarm, hivei_simd_available(simd));
        }
        test_averaging *run = averaging_open(swarm, 4, 0, (hive_averager_config){.group_size = 4});
        bool with_codecs = test_seed % 2 == 0;
        uint8_t *mean = memory + (size_t)4 * BYTES;
        size_t used = allreduce_lay_tensors(tensors, COUNT, mean, 3, with_codecs);
        for (size_t i = 0; i < 4; i++) {
            allreduce_lay_tensors(tensors, COUNT, memory + i * BYTES, 2 * (unsigned)i, with_codecs);
            averaging_start_with(run, i, tensors, COUNT, hivei_bytes(NULL, 0));
        }
        for (size_t i = 0; i < 4; i++) {
            CHECK_OP(swarm, run->members[i].op, HIVE_OK);
            CHECK_BYTES(memory + i * BYTES, with_codecs ? memory : mean, used);
        }
        averaging_close(run);
    }
    free(memory);
}

// The mean of many results, against the true mean.
static double allreduce_bias(bool error_feedback) {
    enum {
        LENGTH = 300000,
        ROUNDS = 16,
        SAMPLES = 1000
    };
    hive_averager_config config = {.group_size = 2, .error_feedback = error_feedback};
    test_averaging *run = averaging_open(swarm_open(SWARM_SIM, 0, NULL), 2, LENGTH, config);
    averaging_member *members = run->members;
    members[0].in_place = false;
    members[0].codec = members[1].codec = HIVE_CODEC_4BIT;
    double sums[SAMPLES] = {0};
    for (int round = 0; round < ROUNDS; round++) {
        averaging_start_all(run);
        CHECK_OP(run->swarm, members[1].op, HIVE_OK);
        CHECK_OP(run->swarm, members[0].op, HIVE_OK);
        for (size_t i = 0; i < SAMPLES; i++) {
            sums[i] += members[0].out[i * (LENGTH / SAMPLES)];
        }
    }
    double bias = 0;
    for (size_t i = 0; i < SAMPLES; i++) {
        size_t at = i * (LENGTH / SAMPLES);
        bias += distance(sums[i] / ROUNDS, (members[0].values[at] + members[1].values[at]) / 2.0);
    }
    averaging_close(run);
    return bias / SAMPLES;
}

TEST(allreduce_error_feedback_removes_the_bias) {
    CHECK_COMPARE(allreduce_bias(true), <, allreduce_bias(false) / 8);
}

TEST(allreduce_error_feedback_is_kept_by_a_failed_round) {
    float last_results[2];
    for (int fails = 0; fails < 2; fails++) {
        hive_averager_config config = {.group_size = 2, .error_feedback = true};
        test_averaging *run = averaging_open(swarm_open_wide(1000), 2, 300000, config);
        run->members[0].codec = run->members[1].codec = HIVE_CODEC_4BIT;
        averaging_average(run, 2);
        averaging_refill(run, 0);
        if (fails) {
            averaging_start_all(run);
            SWARM_UNTIL(run->swarm, hive_op_progress(run->members[0].op).done_bytes > 0);
            hive_op_cancel(run->members[0].op);
            CHECK_EQUAL(averaging_check(run), 0);
        }
        averaging_average(run, 2);
        uint8_t digest[32];
        hive_sha256(digest, run->members[0].values, run->length * sizeof(float));
        memcpy(&last_results[fails], digest, sizeof(float));
        averaging_close(run);
    }
    CHECK_EQUAL(hivei_load32(&last_results[0]), hivei_load32(&last_results[1]));
}

static double averaging_share(const test_averaging *run, size_t index) {
    const hive_round *round = averaging_round(run, index);
    return round->members[round->own_index].share;
}

TEST(allreduce_spares_a_slow_link_whether_declared_or_measured) {
    for (int declared = 0; declared < 2; declared++) {
        test_averaging *run = averaging_open(swarm_open_wide(1000), 0, 1000000,
                                             (hive_averager_config){.group_size = 4});
        for (size_t i = 0; i < 4; i++) {
            double megabits = i == 2 ? 50 : 200;
            run->config.bandwidth_mbps = declared ? megabits : 0;
            averaging_add(run);
            run->swarm->hosts[i]->traits.up_bytes_per_second = megabits * 125000;
            run->swarm->hosts[i]->traits.down_bytes_per_second =
                (declared ? megabits : 200) * 125000;
        }
        averaging_average(run, 4);
        if (declared) {
            CHECK_EQUAL(averaging_share(run, 2), 0);
        } else {
            CHECK_COMPARE(averaging_share(run, 2), >, 0.24);
        }
        for (int round = 0; round < 4; round++) {
            // All of its tensor must leave through 50 Mbit/s, which takes 640 ms.
            CHECK_COMPARE(averaging_average(run, 4), <, 750 * HIVEI_MILLISECOND);
            CHECK_COMPARE(averaging_share(run, 2), <, 0.05);
        }
        averaging_close(run);
    }
}

TEST(allreduce_windows_grow_to_fill_a_long_link) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, &(hive_config){.plaintext = true});
    swarm->world->defaults.delay = 50 * HIVEI_MILLISECOND;
    swarm->world->defaults.up_bytes_per_second = 12.5e6;
    test_averaging *run =
        averaging_open(swarm, 2, 6250000, (hive_averager_config){.group_size = 2});
    averaging_average(run, 2);
    // The link needs 2 s. With the least window it would take about 5.
    CHECK_COMPARE(averaging_average(run, 2), <, 2500 * HIVEI_MILLISECOND);
    averaging_close(run);
}

TEST(allreduce_memory_does_not_grow_with_the_tensor) {
    FOR_SWARM_KINDS(kind) {
        test_averaging *run = averaging_open(swarm_open(kind, 0, NULL), 4, 4 << 20,
                                             (hive_averager_config){.group_size = 4});
        for (hive_codec codec = HIVE_CODEC_NONE; codec <= HIVE_CODEC_BF16; codec++) {
            for (size_t i = 0; i < 4; i++) {
                run->members[i].in_place = false;
                run->members[i].codec = codec;
            }
            averaging_average(run, 4);
        }
        CHECK_COMPARE(run->swarm->memory.peak_bytes / 4, <, (8 + 4) * HIVEI_MIB / 2);
        averaging_close(run);
    }
}

TEST(allreduce_takes_more_than_four_gibibytes_in_one_tensor) {
    if (!test_soak || SIZE_MAX == UINT32_MAX) {
        SKIP("it needs --soak, and 13 GiB of memory");
    }
    size_t count = (size_t)((1ULL << 30) + 1000);
    test_averaging *run = averaging_open(swarm_open(SWARM_EPOLL, 0, NULL), 2, 0,
                                         (hive_averager_config){.group_size = 2});
    float *values = sim_allocate(count * sizeof *values);
    float *out = sim_allocate(count * sizeof *out);
    for (size_t i = 0; i < count; i += 1000) {
        values[i] = (float)i;
    }
    run->members[1].weight = 0;
    run->swarm->timeout = 300 * HIVEI_SECOND;
    hive_tensor tensor = {.data = values, .count = count, .out = out};
    averaging_start_with(run, 1, &tensor, 1, hivei_bytes(NULL, 0));
    tensor.out = sim_allocate(count * sizeof *out);
    averaging_start_with(run, 0, &tensor, 1, hivei_bytes(NULL, 0));
    CHECK_OP(run->swarm, run->members[0].op, HIVE_OK);
    CHECK_OP(run->swarm, run->members[1].op, HIVE_OK);
    CHECK(hivei_bytes_equal(hivei_bytes(values, count * 4), hivei_bytes(out, count * 4)));
    CHECK(hivei_bytes_equal(hivei_bytes(values, count * 4), hivei_bytes(tensor.out, count * 4)));
    averaging_close(run);
    free(values);
    free(out);
    free(tensor.out);
}

// >>round_commit: the promises under crashes, freezes, partitions and poison

typedef enum {
    ROUND_FAULT_KILL,
    ROUND_FAULT_POWER_OFF,
    ROUND_FAULT_FREEZE,
    ROUND_FAULT_CUT_OFF,
    ROUND_FAULT_DEAF,
    ROUND_FAULT_CANCEL,
    ROUND_FAULT_CUT_ONE_LINK,
    ROUND_FAULT_SPLIT,
    ROUND_FAULT_COUNT
} round_fault;

typedef enum {
    PHASE_LOOKING,
    PHASE_IN_ROUND,
    PHASE_EXCHANGING,
    PHASE_WHOLE,
    PHASE_COMMITTED,
    PHASE_COUNT
} test_phase;

static bool member_has_reached(const averaging_member *member, test_phase phase) {
    const hive_averager *averager = member->averager;
    const hivei_round *round = &averager->round;
    switch (hive_op_status(member->op) == HIVE_PENDING ? phase : PHASE_LOOKING) {
    case PHASE_LOOKING:
        return true;
    case PHASE_IN_ROUND:
        return averager->match.state == HIVEI_MATCH_IN_ROUND;
    case PHASE_EXCHANGING:
        return round->allreduce.received_bytes > 0;
    case PHASE_WHOLE:
        return round->plan.count > 0 && round->voters &&
               hivei_round_own(round)->vote == HIVEI_VOTE_WHOLE;
    default:
        return false;
    }
}

static size_t averaging_leader(const test_averaging *run, size_t otherwise) {
    for (size_t i = 0; i < run->count; i++) {
        if (run->members[i].averager->match.leading.generation > 0) {
            return i;
        }
    }
    return otherwise;
}

static void round_fault_cut(test_averaging *run, size_t victim, round_fault fault, bool cut) {
    sim_host **hosts = run->swarm->hosts;
    size_t next = (victim + 1) % run->count;
    hosts[victim]->traits.side =
        cut && (fault == ROUND_FAULT_CUT_OFF || fault == ROUND_FAULT_SPLIT);
    hosts[next]->traits.side = cut && fault == ROUND_FAULT_SPLIT;
    for (size_t i = 0; i < run->count; i++) {
        if (i != victim &&
            (fault == ROUND_FAULT_DEAF || (fault == ROUND_FAULT_CUT_ONE_LINK && i == next))) {
            sim_cut(hosts[i], hosts[victim], cut);
        }
    }
}

// Injects the fault, and after `length` mends what can be mended.
static void round_fault_inject(test_averaging *run, size_t victim, round_fault fault,
                               int64_t length) {
    test_swarm *swarm = run->swarm;
    if (fault == ROUND_FAULT_POWER_OFF) {
        sim_power_off(swarm->hosts[victim]);
    }
    if (fault == ROUND_FAULT_KILL || fault == ROUND_FAULT_POWER_OFF) {
        swarm_kill(swarm, victim);
    } else if (fault == ROUND_FAULT_CANCEL) {
        hive_op_cancel(run->members[victim].op);
    } else if (fault == ROUND_FAULT_FREEZE) {
        swarm_pause(swarm, victim, true);
        swarm_run(swarm, length);
        swarm_pause(swarm, victim, false);
    } else {
        round_fault_cut(run, victim, fault, true);
        swarm_run(swarm, length);
        round_fault_cut(run, victim, fault, false);
    }
}

// Two members can be dialled, and any others may be clients.
static test_averaging *averaging_open_at_random(uint64_t *random) {
    test_swarm *swarm = swarm_open_wide((int64_t)(random_next(random) % 20000));
    swarm->config.plaintext = random_next(random) % 2;
    swarm->world->defaults.up_bytes_per_second = 5e6;
    swarm->world->defaults.short_io = 0.2;
    size_t count = 4 + (size_t)(random_next(random) % 3);
    hive_averager_config config = {.group_size = (int)count, .stall_timeout_ms = 2000};
    config.min_group_size = 3; // a pair can't outlive one of its two
    test_averaging *run = averaging_open(swarm, 2, random_next(random) % 2 ? 100 : 70000, config);
    while (run->count < count) {
        run->config.role = random_next(random) % 3 ? HIVE_ROLE_NODE : HIVE_ROLE_CLIENT;
        averaging_add(run)->weight = 1 + random_unit(random);
    }
    // Until they know each other, the seed is all that holds them together.
    swarm_run(swarm, HIVEI_SECOND);
    return run;
}

static void averaging_run_to_phase(test_averaging *run, uint64_t *random) {
    const averaging_member *watched = &run->members[random_next(random) % run->count];
    test_phase phase = (test_phase)(random_next(random) % PHASE_COUNT);
    SWARM_UNTIL(run->swarm, member_has_reached(watched, phase));
    int64_t deadline = swarm_now(run->swarm) + HIVEI_SECOND / 10;
    for (uint64_t events = random_next(random) % (phase ? 40 : 400); events > 0; events--) {
        swarm_step(run->swarm, deadline);
    }
}

// Whether this member has sent plans that have not all arrived.
static bool averaging_is_sending_plans(const test_averaging *run, size_t leader) {
    const hivei_match *leader_match = &run->members[leader].averager->match;
    for (size_t i = 0; i < run->count && leader_match->state == HIVEI_MATCH_IN_ROUND; i++) {
        const hivei_match *match = &run->members[i].averager->match;
        if (match->call.channel &&
            hivei_id_equal(&match->leader_id, &leader_match->node->identity.id)) {
            return true;
        }
    }
    return false;
}

// Otherwise the rest may have no majority, and then have only to fail untouched. A leader can take
// others with it, by plans that never arrive, or by grouping tickets whose withdrawal it can't
// hear.
static bool round_fault_has_one_victim(const test_averaging *run, size_t victim,
                                       round_fault fault) {
    const hivei_match *match = &run->members[victim].averager->match;
    bool leader_is_deaf =
        fault == ROUND_FAULT_DEAF && (match->leading.generation > 0 || match->leading.count > 0);
    return fault < ROUND_FAULT_CUT_ONE_LINK && !leader_is_deaf &&
           !averaging_is_sending_plans(run, victim);
}

TEST(round_keeps_its_promises_whatever_fails_in_any_phase) {
    size_t retried = 0;
    FOR_SEEDS(400, 10000) {
        uint64_t random = test_seed;
        test_averaging *run = averaging_open_at_random(&random);
        if (random_next(&random) % 4 > 0) {
            averaging_average(run, run->count);
            averaging_refill(run, 1);
        }
        size_t victim = (size_t)(random_next(&random) % run->count);
        victim = random_next(&random) % 3 ? victim : averaging_leader(run, victim);
        round_fault fault = (round_fault)(test_seed % ROUND_FAULT_COUNT);
        averaging_start_all(run);
        averaging_run_to_phase(run, &random);
        bool must_survive = round_fault_has_one_victim(run, victim, fault);
        round_fault_inject(run, victim, fault,
                           (int64_t)(random_next(&random) % (20 * HIVEI_SECOND)));
        averaging_check(run);
        for (size_t i = 0; i < run->count && must_survive; i++) {
            if (i != victim) {
                CHECK_OP(run->swarm, run->members[i].op, HIVE_OK);
                retried += averaging_round(run, i)->retries > 0;
            }
        }
        averaging_close(run);
    }
    CHECK(retried > 0 || test_only_seed());
}

// -- Links that open late, or are reset --

static void averaging_cut_pair(test_averaging *run, size_t left, size_t right, bool cut) {
    sim_cut(run->swarm->hosts[left], run->swarm->hosts[right], cut);
    sim_cut(run->swarm->hosts[right], run->swarm->hosts[left], cut);
}

static void averaging_mend(test_averaging *run) {
    for (size_t i = 0; i < run->count; i++) {
        swarm_pause(run->swarm, i, false);
        for (size_t other = 0; other < i; other++) {
            averaging_cut_pair(run, i, other, false);
        }
    }
}

// averaging_check lets members that have no round in common differ. Those of one plan may not.
static void averaging_check_one_result(const test_averaging *run) {
    for (size_t pair = 0; pair < run->count * run->count; pair++) {
        const hive_op *left = run->members[pair / run->count].op;
        const hive_op *right = run->members[pair % run->count].op;
        if (hive_op_round(left) && hive_op_round(right) &&
            hivei_bytes_equal(hivei_buffer_bytes(&((const hivei_average *)left)->plan.encoded),
                              hivei_buffer_bytes(&((const hivei_average *)right)->plan.encoded))) {
            CHECK_EQUAL(hive_op_round(left)->id, hive_op_round(right)->id);
        }
    }
}

// A bit for each member. Later members dial earlier ones, so half of the draws split by place in
// the plan.
static uint64_t sides_draw(const hivei_plan *plan, uint64_t *random) {
    if (random_next(random) % 2 || plan->count == 0) {
        return random_next(random);
    }
    uint64_t sides = 0;
    for (size_t i = plan->count / 2 + random_next(random) % 2; i < plan->count; i++) {
        sides |=
            (uint64_t)1 << averaging_index_of(&(hive_member){.gather = plan->members[i].gather});
    }
    return sides;
}

static bool sides_differ(uint64_t sides, size_t left, size_t right) {
    return (sides >> left ^ sides >> right) & 1;
}

// Closes the links between the sides, but for the leader's, and holds back new ones.
static void round_fault_make_links_late(test_averaging *run, size_t leader, uint64_t sides) {
    for (size_t pair = 0; pair < run->count * run->count; pair++) {
        size_t left = pair / run->count;
        size_t right = pair % run->count;
        if (left != leader && right != leader && sides_differ(sides, left, right)) {
            sim_reset(run->swarm->hosts[left], run->swarm->hosts[right]);
            averaging_cut_pair(run, left, right, true);
        }
    }
}

// Freezes or cancels one member, or resets or cuts its links to the other side. Or it mends all.
static void round_fault_inject_links(test_averaging *run, size_t victim, uint64_t sides,
                                     uint64_t *random) {
    uint64_t choice = random_next(random) % 10;
    for (size_t i = 0; i < run->count && choice < 6; i++) {
        if (sides_differ(sides, victim, i) && choice < 4) {
            sim_reset(run->swarm->hosts[victim], run->swarm->hosts[i]);
        } else if (sides_differ(sides, victim, i)) {
            averaging_cut_pair(run, victim, i, true);
        }
    }
    if (choice == 6) {
        swarm_pause(run->swarm, victim, true);
    } else if (choice == 7) {
        hive_op_cancel(run->members[victim].op);
    } else if (choice > 7) {
        averaging_mend(run);
    }
}

static size_t averaging_count_pending(const test_averaging *run) {
    size_t count = 0;
    for (size_t i = 0; i < run->count; i++) {
        count += hive_op_status(run->members[i].op) == HIVE_PENDING;
    }
    return count;
}

// A leader is in the round first, while its plans are on their way.
static size_t averaging_run_until_planned(test_averaging *run) {
    size_t leader = 0;
    averaging_start_all(run);
    while (!member_has_reached(&run->members[leader], PHASE_IN_ROUND)) {
        leader = (leader + 1) % run->count;
        CHECK(leader > 0 || swarm_step(run->swarm, swarm_now(run->swarm) + run->swarm->timeout));
    }
    return leader;
}

static void averaging_refill_and_poison(test_averaging *run, uint64_t *random) {
    bool poisons = random_next(random) % 4 == 0;
    for (size_t i = 0; i < run->count; i++) {
        averaging_refill(run, i);
        if (poisons && random_next(random) % 3 == 0) {
            hivei_store32(run->members[i].values, 0x7fc00000);
        }
    }
}

// Otherwise those who were lost in one round would be left out of the next.
static void averaging_forget_losses(test_averaging *run) {
    swarm_run(run->swarm, 2 * SIM_RETRANSMIT);
    for (size_t i = 0; i < run->count; i++) {
        HIVEI_EACH (peer, &run->members[i].averager->match.leading.peers.all, hivei_match_peer,
                    item) {
            hivei_match_peer_reset(peer);
            peer->in_touch = false;
        }
    }
}

// Returns how many members succeeded.
static size_t averaging_run_fault_schedule(test_averaging *run, uint64_t *random) {
    test_swarm *swarm = run->swarm;
    averaging_forget_losses(run);
    averaging_refill_and_poison(run, random);
    size_t leader = averaging_run_until_planned(run);
    uint64_t sides = sides_draw(&run->members[leader].averager->round.plan, random);
    if (random_next(random) % 4 > 0) {
        round_fault_make_links_late(run, leader, sides);
    }
    // With no faults, a round takes about four one-way delays.
    swarm_run(swarm, (int64_t)(5 * random_unit(random) * (double)swarm->world->defaults.delay));
    for (uint64_t strikes = 1 + random_next(random) % 4; strikes > 0; strikes--) {
        size_t victim =
            random_next(random) % 2 ? leader : (size_t)(random_next(random) % run->count);
        round_fault_inject_links(run, victim, sides, random);
        sides = random_next(random) % 4 ? sides : random_next(random);
        int64_t deadline = swarm_now(swarm) + (8 * HIVEI_SECOND >> random_next(random) % 12);
        while (averaging_count_pending(run) > 0 && swarm_step(swarm, deadline)) {
        }
    }
    averaging_mend(run);
    size_t succeeded = averaging_check(run);
    averaging_check_one_result(run);
    return succeeded;
}

// Each seed is a swarm that goes through many schedules, since to open one costs more than a round.
TEST(round_has_one_result_though_links_open_late_or_are_reset) {
    size_t schedules = 0;
    size_t partial = 0;
    FOR_SEEDS(12, 400) {
        uint64_t random = test_seed;
        size_t count = 3 + test_seed % 4;
        // A node takes three seconds to say that it knows no such round, which must not be a stall.
        hive_averager_config config = {
            .group_size = (int)count, .stall_timeout_ms = 5000, .match_timeout_ms = 1000};
        int64_t delay = HIVEI_MILLISECOND + (int64_t)(random_next(&random) % 20000);
        test_averaging *run = averaging_open(swarm_open_wide(delay), 2, 4, config);
        while (run->count < count) {
            run->config.role = random_next(&random) % 4 ? HIVE_ROLE_NODE : HIVE_ROLE_CLIENT;
            averaging_add(run);
        }
        swarm_run(run->swarm, HIVEI_SECOND);
        for (int i = 0; i < 100; i++, schedules++) {
            size_t succeeded = averaging_run_fault_schedule(run, &random);
            partial += succeeded > 0 && succeeded < count;
        }
        averaging_close(run);
    }
    printf("     %zu schedules, of which %zu ended well for only some\n", schedules, partial);
    CHECK_COMPARE(partial, >, 0);
}

// Five members have their first round, so only the leader has links. It is the one reducer, and
// this returns its index once it has everybody's values, before its result has arrived anywhere.
static size_t averaging_run_until_reduced(test_averaging *run) {
    swarm_run(run->swarm, 1000 * HIVEI_SECOND); // the links of the join close
    size_t reducer = averaging_run_until_planned(run);
    SWARM_UNTIL(run->swarm, hive_op_progress(run->members[reducer].op).done_bytes > 0);
    swarm_run(run->swarm, HIVEI_MILLISECOND);
    return reducer;
}

static test_averaging *averaging_open_five(hive_role last_role) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
    swarm->world->defaults.delay = 20 * HIVEI_MILLISECOND;
    test_averaging *run = averaging_open(swarm, 4, 1, (hive_averager_config){.group_size = 5});
    run->config.role = last_role;
    averaging_add(run);
    return run;
}

TEST(round_does_not_let_a_minority_go_again_while_the_rest_commit) {
    test_averaging *run = averaging_open_five(HIVE_ROLE_NODE);
    size_t reducer = averaging_run_until_reduced(run);
    for (size_t i = 0; i < 5; i++) {
        if (run->members[i].averager->round.plan.own >= 3) {
            sim_reset(run->swarm->hosts[reducer], run->swarm->hosts[i]);
        }
    }
    CHECK_EQUAL(averaging_check(run), 3);
    CHECK_EQUAL(averaging_round(run, reducer)->member_count, 5);
    averaging_close(run);
}

TEST(round_does_not_let_a_minority_commit_while_the_rest_go_again) {
    test_averaging *run = averaging_open_five(HIVE_ROLE_CLIENT);
    size_t reducer = averaging_run_until_reduced(run);
    for (size_t i = 0; i < 4; i++) {
        averaging_cut_pair(run, reducer, i, i != reducer);
        averaging_cut_pair(run, 4, i, i != reducer);
    }
    swarm_pause(run->swarm, reducer, true);
    swarm_pause(run->swarm, 4, true);
    swarm_run(run->swarm, 15 * HIVEI_SECOND);
    for (size_t i = 0; i < 4; i++) {
        averaging_cut_pair(run, 4, i, false);
    }
    swarm_pause(run->swarm, reducer, false);
    swarm_pause(run->swarm, 4, false);
    CHECK_EQUAL(averaging_check(run), 3);
    CHECK_OP(run->swarm, run->members[reducer].op, HIVE_E_PEER_LOST);
    averaging_close(run);
}

TEST(round_fails_untouched_without_a_majority) {
    test_averaging *run =
        averaging_open(swarm_open_wide(1000), 4, 200000, (hive_averager_config){.group_size = 4});
    averaging_start_all(run);
    SWARM_UNTIL(run->swarm, hive_op_progress(run->members[0].op).done_bytes > 0);
    round_fault_cut(run, 0, ROUND_FAULT_SPLIT, true);
    CHECK_EQUAL(averaging_check(run), 0);
    CHECK_EQUAL(hive_op_status(run->members[2].op), HIVE_E_PEER_LOST);
    CHECK_CONTAINS(hive_op_message(run->members[2].op), "no majority");
    CHECK_CONTAINS(hive_op_message(run->members[2].op), "fell silent");
    averaging_close(run);
}

TEST(round_loses_only_one_member_to_one_broken_link) {
    FOR_SEEDS(30, 500) {
        test_averaging *run = averaging_open(swarm_open_wide(4000), 4, 200000,
                                             (hive_averager_config){.group_size = 4});
        averaging_start_all(run);
        SWARM_UNTIL(run->swarm, hive_op_progress(run->members[0].op).done_bytes > 0);
        averaging_cut_pair(run, 1, 2, true);
        CHECK_COMPARE(averaging_check(run), >=, 3);
        averaging_close(run);
    }
}

static size_t averaging_count_naming(const test_averaging *run) {
    size_t count = 0;
    for (size_t i = 0; i < run->count; i++) {
        const hivei_round *round = &run->members[i].averager->round;
        count += round->voters && hivei_round_own(round)->blamed_count > 0;
    }
    return count;
}

TEST(round_does_not_count_a_poisoner_on_both_sides_of_a_split) {
    test_averaging *run =
        averaging_open(swarm_open_wide(4000), 5, 200000, (hive_averager_config){.group_size = 5});
    averaging_average(run, 5);
    for (size_t i = 0; i < 5; i++) {
        run->members[i].codec = HIVE_CODEC_8BIT;
    }
    hivei_store32(run->members[4].values, 0x7fc00000);
    averaging_start_all(run);
    SWARM_UNTIL(run->swarm, averaging_count_naming(run) >= 4);
    round_fault_cut(run, 0, ROUND_FAULT_SPLIT, true);
    CHECK_EQUAL(averaging_check(run), 0);
    averaging_close(run);
}

TEST(round_commits_everywhere_though_the_first_to_finish_closes_at_once) {
    FOR_SWARM_KINDS(kind) {
        FOR_SEEDS(10, 200) {
            size_t count = 2 + test_seed % 2;
            test_averaging *run =
                averaging_open(swarm_open(kind, 0, NULL), count, test_seed % 3 * 100000 + 1,
                               (hive_averager_config){.group_size = (int)count});
            averaging_start_all(run);
            size_t first = test_seed / 2 % count;
            swarm_finish(run->swarm, run->members[first].op);
            swarm_stop(run->swarm, first);
            averaging_expect(run, count);
            averaging_close(run);
        }
    }
}

TEST(round_refuses_a_nan_by_name_and_the_rest_go_on) {
    const uint32_t poisons[] = {0x7fc00000, 0xff800000};
    FOR_SWARM_KINDS(kind) {
        FOR_SEEDS(8, 100) {
            test_averaging *run =
                averaging_open_mixed(swarm_open(kind, 0, NULL), 1, 0, test_seed % 2 ? 9 : 200000);
            size_t culprits[2] = {test_seed % 4, test_seed / 4 % 4};
            for (size_t i = 0; i < 4; i++) {
                run->members[i].codec = test_seed % 3 ? HIVE_CODEC_NONE : HIVE_CODEC_8BIT;
                if (i == culprits[0] || i == culprits[1]) {
                    hivei_store32(&run->members[i].values[run->length - 1], poisons[i % 2]);
                }
            }
            averaging_start_all(run);
            for (size_t i = 0; i < 4; i++) {
                bool is_culprit = i == culprits[0] || i == culprits[1];
                CHECK_OP(run->swarm, run->members[i].op, is_culprit ? HIVE_E_NOT_FINITE : HIVE_OK);
                CHECK_CONTAINS(hive_op_message(run->members[i].op),
                               is_culprit ? "(\"weights\")" : "ok");
            }
            averaging_check(run);
            averaging_close(run);
        }
    }
}

TEST(round_goes_on_though_most_members_hold_a_nan) {
    FOR_SEEDS(20, 400) {
        test_averaging *run = averaging_open(swarm_open_wide(4000), 5, test_seed % 2 ? 9 : 200000,
                                             (hive_averager_config){.group_size = 5});
        for (size_t i = 0; i < 5; i++) {
            run->members[i].codec = test_seed % 3 ? HIVE_CODEC_NONE : HIVE_CODEC_8BIT;
            if (i < 3) {
                size_t element = (size_t)(random_next(&run->random) % run->length);
                hivei_store32(&run->members[i].values[element], 0x7fc00000);
            }
        }
        averaging_start_all(run);
        for (size_t i = 0; i < 5; i++) {
            CHECK_OP(run->swarm, run->members[i].op, i < 3 ? HIVE_E_NOT_FINITE : HIVE_OK);
        }
        averaging_check(run);
        averaging_close(run);
    }
}

TEST(round_goes_on_without_a_member_that_ignores_its_refusal) {
    test_averaging *run =
        averaging_open(swarm_open_wide(4000), 3, 9, (hive_averager_config){.group_size = 3});
    averaging_average(run, 3);
    size_t culprit = (averaging_leader(run, 0) + 1) % 3;
    hivei_store32(run->members[culprit].values, 0x7fc00000);
    averaging_start_all(run);
    SWARM_UNTIL(run->swarm, member_has_reached(&run->members[culprit], PHASE_IN_ROUND));
    hivei_round_own(&run->members[culprit].averager->round)->vote = HIVEI_VOTE_WHOLE;
    CHECK_EQUAL(averaging_check(run), 2);
    averaging_close(run);
}

static size_t count_descriptors(void) {
    size_t count = 0;
    for (int descriptor = 0; descriptor < 1024; descriptor++) {
        count += fcntl(descriptor, F_GETFD) >= 0;
    }
    return count;
}

TEST(round_leaks_nothing_over_a_thousand_aborts) {
    FOR_SWARM_KINDS(kind) {
        test_averaging *run =
            averaging_open(swarm_open(kind, 0, &(hive_config){.plaintext = true}), 3, 50000,
                           (hive_averager_config){.group_size = 3, .min_group_size = 3});
        size_t blocks = 0;
        size_t descriptors = 0;
        for (size_t round = 0; round < 1100; round++) {
            averaging_start_all(run);
            test_phase phase = round % 2 ? PHASE_IN_ROUND : PHASE_EXCHANGING;
            SWARM_UNTIL(run->swarm, member_has_reached(&run->members[round % 3], phase));
            for (size_t i = 0; i < 3; i++) {
                hive_op_cancel(run->members[i].op);
            }
            blocks = round == 99 ? run->swarm->memory.live_blocks : blocks;
            descriptors = round == 99 ? count_descriptors() : descriptors;
        }
        averaging_average(run, 3);
        SWARM_UNTIL(run->swarm, run->swarm->memory.live_blocks <= blocks + 20);
        CHECK_COMPARE(count_descriptors(), <=, descriptors + 2);
        averaging_close(run);
    }
}

// -- Real processes --

// Averages until a round has had to go again, and checks it. The first process tells its address.
// The last kills itself in mid-round. Each writes the time of its end to `pipe_end`.
static int process_run(size_t index, const char *peers, int pipe_end) {
    enum {
        LENGTH = 4 << 20
    };
    hive_node *node = hive_open(&(hive_config){.peers = peers}, NULL);
    hive_averager_config config = {
        .name = "kill", .group_size = 4, .timeout_ms = 60000, .window_ms = 50000};
    hive_averager *averager = hive_averager_open(node, &config, NULL);
    float *values = sim_allocate(LENGTH * sizeof *values);
    for (size_t i = 0; i < LENGTH; i++) {
        values[i] = (float)(i % 1000 + 3 * index);
    }
    bool right = peers || write(pipe_end, &node->address_text, sizeof node->address_text) > 0;
    hive_op *op =
        hive_average(averager, &(hive_tensor){.data = values, .count = LENGTH}, 1, 1, NULL);
    while (hive_op_status(op) == HIVE_PENDING &&
           (index < 3 || hive_op_progress(op).done_bytes == 0)) {
        hive_poll(node, 100);
    }
    int64_t now = hivei_system_time(CLOCK_MONOTONIC);
    right = right && write(pipe_end, &now, sizeof now) > 0;
    if (index == 3) {
        raise(SIGKILL);
    }
    right = right && hive_op_round(op) && hive_op_round(op)->retries == 1;
    for (size_t i = 0; i < LENGTH; i++) {
        right = right && distance(values[i], (double)(i % 1000 + 3)) < 1e-3;
    }
    hive_close(node);
    return !right;
}

TEST(round_survives_a_sigkill_among_real_processes) {
    int pipe_ends[2];
    pid_t children[4];
    hivei_text address = {{0}};
    CHECK_EQUAL(pipe(pipe_ends), 0);
    for (size_t i = 0; i < 4; i++) {
        children[i] = fork();
        CHECK_COMPARE(children[i], >=, 0);
        if (children[i] == 0) {
            _exit(process_run(i, i ? address.text : NULL, pipe_ends[1]));
        }
        if (i == 0) {
            CHECK_EQUAL(read(pipe_ends[0], &address, sizeof address), sizeof address);
        }
    }
    for (size_t i = 0; i < 4; i++) {
        int status = 0;
        CHECK_EQUAL(waitpid(children[i], &status, 0), children[i]);
        if (i == 3) {
            CHECK(WIFSIGNALED(status));
        } else {
            CHECK_EQUAL(status, 0);
        }
    }
    int64_t times[4];
    CHECK_EQUAL(read(pipe_ends[0], times, sizeof times), sizeof times);
    printf("     the survivors were done %.0f ms after the kill\n",
           (double)(times[3] - times[0]) / 1e3);
    close(pipe_ends[0]);
    close(pipe_ends[1]);
}

// >>matchmaking: who ends up in a group with whom, and how soon

static uint64_t swarm_datagrams(const test_swarm *swarm) {
    uint64_t count = 0;
    for (size_t i = 0; i < swarm->count; i++) {
        count += swarm->hosts[i]->sent.datagrams;
    }
    return count;
}

TEST(match_of_a_steady_group_needs_no_lookup_and_no_window) {
    const int64_t round_trip = 100 * HIVEI_MILLISECOND;
    for (size_t length = 1000; length <= 1000000; length *= 1000) {
        test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
        swarm->world->defaults.delay = round_trip / 2;
        test_averaging *run = averaging_open(swarm, 4, length, (hive_averager_config){0});
        CHECK_COMPARE(averaging_average(run, 4), >, 3 * HIVEI_SECOND);
        swarm_run(swarm, HIVEI_SECOND);
        for (size_t i = 0; i < 4; i++) {
            swarm->hosts[i]->traits.loss = 1;
        }
        for (int round = 0; round < 5; round++) {
            CHECK_COMPARE(averaging_average(run, 4), <, (length == 1000 ? 3 : 5) * round_trip);
        }
        averaging_close(run);
    }
}

TEST(match_of_a_steady_group_sends_few_datagrams) {
    test_averaging *run =
        averaging_open(swarm_open_wide(1000), 4, 10, (hive_averager_config){.group_size = 4});
    averaging_average(run, 4);
    swarm_run(run->swarm, 5 * HIVEI_SECOND);
    uint64_t before = swarm_datagrams(run->swarm);
    for (int round = 0; round < 200; round++) {
        averaging_average(run, 4);
    }
    CHECK_COMPARE(swarm_datagrams(run->swarm) - before, <, 200);
    averaging_close(run);
}

// Each member starts its next op `pause` after its last, under one tag, until all are in one round.
static void averaging_free_run_until_all_meet(test_averaging *run, int64_t pause, int64_t most) {
    int64_t deadline = swarm_now(run->swarm) + most;
    int64_t ended_at[8] = {0};
    for (bool met = false; !met;) {
        swarm_run(run->swarm, HIVEI_MILLISECOND);
        int64_t now = swarm_now(run->swarm);
        CHECK_COMPARE(now, <, deadline);
        for (size_t i = 0; i < run->count; i++) {
            met |= averaging_round(run, i) && averaging_round(run, i)->member_count == run->count;
            if (hive_op_status(run->members[i].op) == HIVE_PENDING) {
                ended_at[i] = now;
            } else if (!run->members[i].op || now - ended_at[i] > pause) {
                averaging_start(run, i);
            }
        }
    }
}

TEST(match_lets_a_newcomer_into_a_steady_group) {
    FOR_SEEDS(30, 1000) {
        int64_t pause =
            test_seed % 3 == 0 ? 8 * HIVEI_SECOND : (int64_t)(test_seed % 3 - 1) * HIVEI_SECOND;
        test_averaging *run =
            averaging_open(swarm_open_wide(5000), 3, 10, (hive_averager_config){0});
        averaging_average(run, 3);
        run->config.role = test_seed % 2 ? HIVE_ROLE_NODE : HIVE_ROLE_CLIENT;
        averaging_add(run);
        averaging_free_run_until_all_meet(run, pause, 2 * pause + 2 * HIVEI_SECOND);
        averaging_close(run);
    }
}

TEST(match_merges_two_steady_groups_after_a_partition) {
    FOR_SEEDS(10, 300) {
        test_averaging *run =
            averaging_open(swarm_open_wide(5000), 4, 10, (hive_averager_config){0});
        averaging_average(run, 4);
        round_fault_cut(run, test_seed % 4, ROUND_FAULT_SPLIT, true);
        averaging_average(run, 2);
        averaging_average(run, 2);
        round_fault_cut(run, test_seed % 4, ROUND_FAULT_SPLIT, false);
        averaging_free_run_until_all_meet(run, HIVEI_SECOND / 10, 60 * HIVEI_SECOND);
        averaging_close(run);
    }
}

TEST(match_does_not_wait_for_a_member_that_has_exited) {
    FOR_SEEDS(16, 400) {
        test_averaging *run =
            averaging_open(swarm_open_wide(2000), 4, 10, (hive_averager_config){.group_size = 4});
        averaging_average(run, 4);
        averaging_kill(run, test_seed % 2 ? averaging_leader(run, 0) : test_seed / 2 % 4);
        CHECK_COMPARE(averaging_average(run, 3), <, 2 * HIVEI_SECOND);
        CHECK_COMPARE(averaging_average(run, 3), <, HIVEI_SECOND / 20);
        averaging_close(run);
    }
}

TEST(match_waits_for_a_member_that_computes_without_polling) {
    FOR_SEEDS(24, 600) {
        hive_averager_config config = {.group_size = 4, .min_group_size = 4};
        test_averaging *run = averaging_open(swarm_open_wide(2000), 4, 10, config);
        averaging_average(run, 4);
        for (size_t i = 0; i < 4; i++) {
            swarm_pause(run->swarm, i, true);
        }
        swarm_run(run->swarm, (int64_t)(test_seed % 3) * 400 * HIVEI_SECOND);
        for (size_t turn = 0; turn < 4; turn++) {
            swarm_run(run->swarm, (int64_t)(random_next(&run->random) % (7 * HIVEI_SECOND)));
            swarm_pause(run->swarm, (turn + test_seed) % 4, false);
            averaging_start(run, (turn + test_seed) % 4);
        }
        int64_t last_start = swarm_now(run->swarm);
        averaging_expect(run, 4);
        CHECK_COMPARE(swarm_now(run->swarm) - last_start, <, 4 * HIVEI_SECOND);
        averaging_close(run);
    }
}

TEST(match_does_not_group_tickets_that_were_withdrawn_during_a_pause) {
    FOR_SEEDS(8, 200) {
        hive_averager_config config = {.group_size = 4, .min_group_size = 4};
        test_averaging *run = averaging_open(swarm_open_wide(2000), 4, 10, config);
        averaging_average(run, 4);
        size_t host = averaging_leader(run, 0);
        averaging_start(run, (host + 1) % 4);
        averaging_start(run, (host + 2) % 4);
        swarm_run(run->swarm, 2 * HIVEI_SECOND);
        averaging_start(run, (host + 3) % 4);
        swarm_run(run->swarm, HIVEI_SECOND / 10);
        swarm_pause(run->swarm, host, true);
        swarm_run(run->swarm, 2 * HIVEI_SECOND);
        swarm_pause(run->swarm, host, false);
        averaging_start(run, host);
        averaging_expect(run, 4);
        CHECK_EQUAL(averaging_round(run, host)->retries, 0);
        averaging_close(run);
    }
}

TEST(match_goes_on_when_a_plan_crosses_half_of_the_withdrawals) {
    hive_averager_config config = {.group_size = 4, .min_group_size = 4};
    test_averaging *run = averaging_open(swarm_open_wide(20000), 4, 10, config);
    averaging_average(run, 4);
    size_t host = averaging_leader(run, 0);
    averaging_start_all(run);
    SWARM_UNTIL(run->swarm, member_has_reached(&run->members[host], PHASE_IN_ROUND));
    averaging_start(run, (host + 1) % 4);
    averaging_start(run, (host + 2) % 4);
    averaging_expect(run, 4);
    CHECK_EQUAL(averaging_round(run, host)->retries, 1);
    averaging_close(run);
}

TEST(match_tells_a_peer_left_alone_that_the_other_had_other_tensors) {
    test_averaging *run =
        averaging_open(swarm_open_wide(1000), 2, 10, (hive_averager_config){.group_size = 2});
    for (size_t i = 0; i < 2; i++) {
        hive_tensor tensor = {.data = run->members[i].values, .count = 9 + i};
        averaging_start_with(run, i, &tensor, 1, hivei_bytes(NULL, 0));
    }
    swarm_run(run->swarm, 5 * HIVEI_SECOND);
    size_t odd = hive_op_status(run->members[0].op) == HIVE_PENDING;
    CHECK_OP(run->swarm, run->members[odd].op, HIVE_E_LAYOUT);
    swarm_stop(run->swarm, odd);
    CHECK_OP(run->swarm, run->members[1 - odd].op, HIVE_E_NO_GROUP);
    CHECK_CONTAINS(hive_op_message(run->members[1 - odd].op), "1 with other tensors");
    averaging_close(run);
}

TEST(match_that_sees_nobody_says_what_to_check) {
    for (size_t nodes = 1; nodes <= 2; nodes++) {
        test_averaging *run =
            averaging_open(swarm_open(SWARM_SIM, nodes, NULL), 1, 10, (hive_averager_config){0});
        averaging_start(run, 0);
        CHECK_OP(run->swarm, run->members[0].op, HIVE_E_NO_GROUP);
        CHECK_CONTAINS(hive_op_message(run->members[0].op), nodes == 1 ? "`secret`" : "same name");
        averaging_close(run);
    }
}

TEST(match_pairs_newcomers_while_the_steady_leader_waits_on_another_tag) {
    FOR_SEEDS(4, 200) {
        test_averaging *run =
            averaging_open(swarm_open_wide(2000), 2, 10, (hive_averager_config){0});
        averaging_average(run, 2);
        averaging_start(run, averaging_leader(run, 0));
        run->tag++;
        for (size_t i = 2; i < 4; i++) {
            averaging_add(run);
            averaging_start(run, i);
        }
        CHECK_OP(run->swarm, run->members[2].op, HIVE_OK);
        CHECK_EQUAL(averaging_round(run, 2)->member_count, 2);
        averaging_close(run);
    }
}

static void averaging_set_bits(test_averaging *run, size_t index, size_t number, size_t width) {
    char bits[HIVE_MAX_GROUP_BITS + 1] = {0};
    for (size_t i = 0; i < width; i++) {
        bits[i] = number >> (width - 1 - i) & 1 ? '1' : '0';
    }
    CHECK_EQUAL(hive_averager_set_bits(run->members[index].averager, bits, NULL), HIVE_OK);
}

TEST(match_by_bits_mixes_pairs_to_the_global_mean) {
    FOR_SWARM_KINDS(kind) {
        test_averaging *run = averaging_open(swarm_open(kind, 0, NULL), 8, 1,
                                             (hive_averager_config){.group_size = 2});
        for (size_t i = 0; i < 8; i++) {
            averaging_set_bits(run, i, i / 2, 2);
        }
        double mean = averaging_mean(run);
        for (int round = 1; round <= 6; round++) {
            averaging_average(run, 2);
            CHECK_COMPARE(distance(averaging_mean(run), mean), <, 1e-6);
            for (size_t i = 0; i < 8 && round >= 3; i++) {
                CHECK_COMPARE(distance(run->members[i].values[0], mean), <, 1e-6);
            }
        }
        averaging_close(run);
    }
}

static hive_bytes gather_of(size_t index, uint8_t buffer[64]) {
    hive_writer writer = hive_writer_make(buffer, 64);
    hive_write_map(&writer, 2);
    hive_write_text(&writer, "batch_size");
    hive_write_uint(&writer, 123 + index);
    hive_write_text(&writer, "foo");
    hive_write_text(&writer, "bar");
    return hivei_written(&writer);
}

TEST(match_splits_a_crowd_and_each_group_gathers_its_own) {
    uint8_t buffer[64];
    FOR_SWARM_KINDS(kind) {
        hive_averager_config config = {.group_size = 4, .group_bits = " 000\r\n"};
        test_averaging *run = averaging_open(swarm_open(kind, 0, NULL), 8, 0, config);
        for (size_t i = 0; i < 8; i++) {
            averaging_start_with(run, i, NULL, 0, gather_of(i, buffer));
        }
        size_t with_first = 0;
        for (size_t i = 0; i < 8; i++) {
            CHECK_OP(run->swarm, run->members[i].op, HIVE_OK);
            CHECK_EQUAL(averaging_round(run, i)->member_count, 4);
            with_first += averaging_round(run, i)->id == averaging_round(run, 0)->id;
        }
        CHECK_EQUAL(with_first, 4);
        for (size_t pair = 0; pair < 64; pair++) {
            const hive_round *round = averaging_round(run, pair / 8);
            const hive_round *other = averaging_round(run, pair % 8);
            const hive_member *member = &round->members[other->own_index];
            hive_id id = hive_info(run->swarm->nodes[pair % 8]).id;
            CHECK_EQUAL(hivei_id_equal(&member->id, &id), round->id == other->id);
            CHECK_EQUAL(hivei_bytes_equal(member->gather, gather_of(pair % 8, buffer)),
                        round->id == other->id);
        }
        char bits[HIVE_MAX_GROUP_BITS + 1];
        hive_averager *averager = run->members[0].averager;
        CHECK_EQUAL(hive_averager_set_bits(averager, "00101011101010", NULL), HIVE_OK);
        CHECK_EQUAL(hive_averager_set_bits(averager, "012", NULL), HIVE_E_INVALID);
        hive_averager_bits(averager, bits);
        CHECK_TEXT(bits, "00101011101010");
        averaging_close(run);
    }
}

TEST(match_drops_bits_until_lone_peers_meet) {
    FOR_SWARM_KINDS(kind) {
        hive_averager_config config = {.group_size = 2, .window_ms = 400};
        test_averaging *run = averaging_open(swarm_open(kind, 0, NULL), 4, 10, config);
        swarm_join(run->swarm);
        for (size_t i = 0; i < 4; i++) {
            averaging_set_bits(run, i, i, 3);
        }
        averaging_average(run, 2);
        averaging_close(run);
    }
}

TEST(match_pairs_a_crowd_with_no_bits_round_after_round) {
    FOR_SWARM_KINDS(kind) {
        FOR_SEEDS(kind == SWARM_SIM ? 10U : 1U, kind == SWARM_SIM ? 100U : 5U) {
            test_swarm *swarm =
                kind == SWARM_SIM ? swarm_open_wide(10000) : swarm_open(kind, 0, NULL);
            test_averaging *run =
                averaging_open(swarm, 16, 50, (hive_averager_config){.group_size = 2});
            double variance = averaging_variance(run);
            for (int round = 0; round < 5; round++) {
                int64_t duration = averaging_average(run, 2);
                if (kind == SWARM_SIM) {
                    CHECK_COMPARE(duration, <, 5 * HIVEI_SECOND);
                }
            }
            if (kind == SWARM_SIM) {
                CHECK_COMPARE(averaging_variance(run), <, variance / 8);
            }
            averaging_close(run);
        }
    }
}

// Every peer has a delay of its own, so some come after a leader has formed its groups.
TEST(match_brings_together_those_who_are_left_over) {
    int64_t longest = 0;
    FOR_SEEDS(24, 10000) {
        uint64_t random = test_seed;
        int64_t most_delay = 200 * HIVEI_MILLISECOND >> random_next(&random) % 4;
        size_t count = 5 + (size_t)(random_next(&random) % 16);
        hive_averager_config config = {.group_size = 2 + (int)(random_next(&random) % 3)};
        test_averaging *run = averaging_open(swarm_open(SWARM_SIM, 0, NULL), 0, 1, config);
        while (run->count < count) {
            run->swarm->world->defaults.delay =
                1 + (int64_t)(random_next(&random) % (uint64_t)most_delay);
            averaging_add(run);
        }
        swarm_run(run->swarm, 3 * HIVEI_SECOND);
        for (int round = 0; round < 3; round++) {
            int64_t start = swarm_now(run->swarm);
            averaging_start_all(run);
            SWARM_UNTIL(run->swarm, averaging_count_pending(run) < 2);
            longest = HIVEI_MAX(longest, swarm_now(run->swarm) - start);
            for (size_t i = 0; i < count; i++) {
                CHECK_COMPARE(hive_op_status(run->members[i].op), >=, HIVE_OK);
            }
        }
        averaging_close(run);
    }
    printf("     the slowest match took %.1f s\n", (double)longest / HIVEI_SECOND);
}

TEST(match_by_bits_reaches_the_exact_mean_of_a_grid_in_two_rounds) {
    size_t width = test_soak ? 5 : 3;
    size_t size = (size_t)1 << width;
    test_averaging *run = averaging_open(swarm_open_wide(10000), size * size, 1,
                                         (hive_averager_config){.group_size = (int)size});
    for (size_t i = 0; i < run->count; i++) {
        averaging_set_bits(run, i, i / size, width);
    }
    swarm_join(run->swarm);
    double mean = averaging_mean(run);
    averaging_average(run, size);
    averaging_average(run, size);
    for (size_t i = 0; i < run->count; i++) {
        CHECK_COMPARE(distance(run->members[i].values[0], mean), <, 1e-6);
    }
    averaging_close(run);
}

TEST(match_mixes_a_large_swarm_by_itself_even_as_peers_crash) {
    size_t count = test_soak ? 256 : 64;
    for (int crashing = 0; crashing < 2; crashing++) {
        test_averaging *run = averaging_open(swarm_open_wide(10000), count, 20,
                                             (hive_averager_config){.group_size = 16});
        swarm_join(run->swarm);
        double variance = averaging_variance(run);
        int rounds = crashing ? 9 : 6;
        for (int round = 0; round < rounds; round++) {
            averaging_start_all(run);
            for (size_t turn = 0; crashing && turn < (count + 10) / 20; turn++) {
                swarm_run(run->swarm, (int64_t)(random_next(&run->random) % (HIVEI_SECOND / 10)));
                size_t victim = (size_t)(random_next(&run->random) % count);
                while (!run->swarm->nodes[victim]) {
                    victim = (victim + 1) % count;
                }
                averaging_kill(run, victim);
            }
            averaging_check(run);
        }
        double left = averaging_variance(run) / variance;
        printf("     %zu peers%s: %.1e of the variance is left after %d rounds\n", count,
               crashing ? ", 5% crashing" : "", left, rounds);
        CHECK_COMPARE(left, <, 1e-6);
        averaging_close(run);
    }
}

TEST(match_takes_a_vector_and_a_tensor_with_no_shape_for_the_same) {
    const int64_t shape[] = {12};
    test_averaging *run =
        averaging_open(swarm_open_wide(1000), 2, 12, (hive_averager_config){.group_size = 2});
    for (size_t i = 0; i < 2; i++) {
        hive_tensor tensor = {run->members[i].values, 12, .shape = shape, .dimensions = (int)i};
        averaging_start_with(run, i, &tensor, 1, hivei_bytes(NULL, 0));
    }
    CHECK_OP(run->swarm, run->members[0].op, HIVE_OK);
    CHECK_OP(run->swarm, run->members[1].op, HIVE_OK);
    CHECK(averaging_floats_equal(run, run->members[0].values, run->members[1].values));
    averaging_close(run);
}

TEST(match_turns_away_another_layout_by_name_even_the_leaders) {
    static const int64_t shapes[2][2] = {{2, 3}, {3, 2}};
    static const char *const causes[] = {"shape [3,2], codec none here, but 6 f32, shape [2,3]",
                                         "6 bf16",
                                         "codec 8",
                                         "is 5 f32",
                                         "(\"other\") here",
                                         "1 tensors here and 2 in the group"};
    FOR_SEEDS(24, 240) {
        test_averaging *run =
            averaging_open(swarm_open_wide(1000), 4, 12, (hive_averager_config){.group_size = 4});
        averaging_average(run, 4);
        size_t odd = test_seed / 6 % 2 ? averaging_leader(run, 0) : test_seed % 4;
        size_t change = test_seed % 6;
        for (size_t i = 0; i < 4; i++) {
            float *values = run->members[i].values;
            hive_tensor tensors[2] = {{.data = values, .count = 6},
                                      {.data = values + 6, .count = 6}};
            bool differs = i == odd;
            tensors[1].shape = shapes[differs && change == 0];
            tensors[1].dtype = differs && change == 1 ? HIVE_BF16 : HIVE_F32;
            tensors[1].codec = differs && change == 2 ? HIVE_CODEC_8BIT : HIVE_CODEC_NONE;
            tensors[1].count -= differs && change == 3;
            tensors[1].dimensions = differs && change == 3 ? 0 : 2;
            tensors[1].name = differs && change == 4 ? "other" : "bias";
            averaging_start_with(run, i, tensors, differs && change == 5 ? 1 : 2,
                                 hivei_bytes(NULL, 0));
        }
        for (size_t i = 0; i < 4; i++) {
            CHECK_OP(run->swarm, run->members[i].op, i == odd ? HIVE_E_LAYOUT : HIVE_OK);
            if (i != odd) {
                CHECK_EQUAL(averaging_round(run, i)->member_count, 3);
            }
        }
        CHECK_CONTAINS(hive_op_message(run->members[odd].op), causes[change]);
        CHECK_CONTAINS(hive_op_message(run->members[odd].op), "tensor 1 (\"");
        averaging_close(run);
    }
}

TEST(match_that_fails_says_whom_it_saw_and_why) {
    FOR_SEEDS(8, 200) {
        hive_averager_config config = {
            .group_size = 4, .min_group_size = 4, .match_timeout_ms = 20000};
        test_averaging *run = averaging_open(swarm_open_wide(1000), 4, 10, config);
        averaging_average(run, 4);
        size_t asker = averaging_leader(run, 0);
        averaging_start(run, asker);
        swarm_run(run->swarm, HIVEI_SECOND);
        averaging_start(run, (asker + 1) % 4);
        run->tag++;
        averaging_start(run, (asker + 2) % 4);
        CHECK_OP(run->swarm, run->members[asker].op, HIVE_E_NO_GROUP);
        const char *message = hive_op_message(run->members[asker].op);
        CHECK_CONTAINS(message, "no group of 4 for \"averaging\", tag 1: saw 3 other peers");
        CHECK_CONTAINS(message, "1 not averaging");
        CHECK_CONTAINS(message, "1 with another tag");
        CHECK_CONTAINS(message, " has 2)");
        CHECK_CONTAINS(message, "1 waiting too");
        averaging_close(run);
    }
}

TEST(match_of_clients_alone_says_that_nobody_can_be_dialled) {
    test_averaging *run = averaging_open(swarm_open_wide(1000), 2, 10,
                                         (hive_averager_config){.role = HIVE_ROLE_CLIENT});
    averaging_start_all(run);
    CHECK_OP(run->swarm, run->members[0].op, HIVE_E_NO_GROUP);
    CHECK_CONTAINS(hive_op_message(run->members[0].op), "1 not to be dialled either");
    CHECK_CONTAINS(hive_op_message(run->members[0].op), "hive_assist");
    averaging_close(run);
}

// >>averager: ops, their order and their ends

TEST(averager_refuses_bad_settings_and_weights) {
    test_averaging *run =
        averaging_open(swarm_open(SWARM_SIM, 0, NULL), 1, 4, (hive_averager_config){0});
    const struct {
        hive_averager_config config;
        const char *cause;
    } cases[] = {
        {{.name = NULL}, "needs a name"},
        {{.name = "a#1"}, "'#'"},
        {{.name = " averaging\n"}, "already has"},
        {{.name = "a", .group_size = 257}, "256"},
        {{.name = "a", .group_size = 2, .min_group_size = 3},
         "`min_group_size` is 3; it can be from 0 to 2"},
        {{.name = "a", .window_ms = -1}, "`window_ms` is -1"},
        {{.name = "a", .bandwidth_mbps = -1}, "bandwidth_mbps"},
        {{.name = "a", .group_bits = "2"}, "'0' and '1'"},
    };
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_error error;
        CHECK(!hive_averager_open(run->swarm->nodes[0], &cases[i].config, &error));
        CHECK_CONTAINS(error.message, cases[i].cause);
    }
    const uint64_t weights[] = {0xbff0000000000000, 0x7ff0000000000000, 0x7ff8000000000000};
    for (size_t i = 0; i < HIVEI_COUNT(weights); i++) {
        hivei_store64(&run->members[0].weight, weights[i]);
        averaging_start(run, 0);
        CHECK_EQUAL(hive_op_status(run->members[0].op), HIVE_E_INVALID);
        CHECK_CONTAINS(hive_op_message(run->members[0].op), "weight");
    }
    int64_t counter = 0;
    hive_tensor integers = {.data = &counter, .count = 1, .dtype = HIVE_I64, .name = "steps"};
    hive_op *op = hive_average(run->members[0].averager, &integers, 1, 1, NULL);
    CHECK_CONTAINS(hive_op_message(op), "(\"steps\") is i64, which can't be averaged");
    hive_op_free(op);
    static const uint8_t zeros[HIVE_MAX_GATHER_BYTES + 1];
    run->members[0].weight = 1;
    averaging_start_with(run, 0, NULL, 0, hivei_bytes(zeros, 2));
    CHECK_CONTAINS(hive_op_message(run->members[0].op), "one msgpack value");
    averaging_start_with(run, 0, NULL, 0, hivei_bytes(zeros, sizeof zeros));
    CHECK_CONTAINS(hive_op_message(run->members[0].op), "the limit is 1024");
    averaging_close(run);
}

TEST(averager_alone_keeps_its_values_exactly) {
    for (hive_role role = HIVE_ROLE_NODE; role <= HIVE_ROLE_AUX; role++) {
        hive_averager_config config = {.group_size = 1, .role = role};
        test_averaging *run = averaging_open(swarm_open(SWARM_SIM, 0, NULL), 1, 1000, config);
        run->members[0].codec = HIVE_CODEC_4BIT;
        run->members[0].in_place = false;
        CHECK_COMPARE(averaging_average(run, 1), <, HIVEI_SECOND / 10);
        CHECK(averaging_floats_equal(run, run->members[0].out, run->members[0].before));
        averaging_close(run);
    }
}

TEST(averager_runs_queued_ops_in_order_with_changing_layouts) {
    enum {
        BUCKETS = 6
    };
    FOR_SWARM_KINDS(kind) {
        test_averaging *run = averaging_open(swarm_open(kind, 0, NULL), 3, 1 << BUCKETS,
                                             (hive_averager_config){.group_size = 3});
        hive_op *ops[3 * BUCKETS];
        for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
            size_t bucket = i % BUCKETS;
            hive_tensor tensor = {.data = run->members[i / BUCKETS].values + (1 << bucket)};
            tensor.count = (size_t)1 << bucket;
            ops[i] = hive_average(run->members[i / BUCKETS].averager, &tensor, 1, 1,
                                  &(hive_round_options){.tag = bucket});
        }
        CHECK_EQUAL(swarm_finish_all(run->swarm, ops, HIVEI_COUNT(ops)), HIVEI_COUNT(ops));
        for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
            CHECK_EQUAL(hive_next_done(run->swarm->nodes[i / BUCKETS]), ops[i]);
            CHECK_EQUAL(hive_op_round(ops[i])->member_count, 3);
            hive_op_free(ops[i]);
        }
        CHECK(hivei_secrets_equal(run->members[0].values + 1, run->members[2].values + 1,
                                  (run->length - 1) * sizeof(float)));
        averaging_close(run);
    }
}

TEST(averager_shares_its_node_with_another_and_with_the_dht) {
    test_swarm *swarm = swarm_open_wide(1000);
    swarm->world->defaults.up_bytes_per_second = 10e6;
    test_averaging *large =
        averaging_open(swarm, 3, 4000000, (hive_averager_config){.name = "large", .group_size = 3});
    test_averaging *small =
        averaging_open(swarm, 3, 100000, (hive_averager_config){.name = "small", .group_size = 3});
    averaging_start_all(large);
    SWARM_UNTIL(swarm, hive_op_progress(large->members[0].op).done_bytes > 0);
    averaging_average(small, 3);
    hive_op *list = hive_list(swarm->nodes[0], "large#", false);
    CHECK_OP(swarm, list, HIVE_OK);
    size_t count = 0;
    hive_announcements(list, &count);
    CHECK_EQUAL(count, 3);
    hive_op_free(list);
    hive_op_bytes progress = hive_op_progress(large->members[0].op);
    CHECK_COMPARE(progress.done_bytes, <, progress.total_bytes / 2);
    averaging_expect(large, 3);
    averaging_close_members(small);
    averaging_close(large);
}

TEST(averager_timeout_bounds_the_whole_op_and_zero_lets_a_slow_link_work) {
    for (int timeout_ms = 0; timeout_ms <= 20000; timeout_ms += 20000) {
        test_swarm *swarm = swarm_open_wide(1000);
        swarm->world->defaults.up_bytes_per_second = 10e3;
        hive_averager_config config = {.group_size = 2, .timeout_ms = timeout_ms};
        test_averaging *run = averaging_open(swarm, 2, 300000, config);
        averaging_start_all(run);
        CHECK_EQUAL(averaging_check(run), timeout_ms ? 0 : 2);
        if (timeout_ms) {
            CHECK_COMPARE(swarm_now(swarm), <, 21 * HIVEI_SECOND);
        } else {
            CHECK_COMPARE(swarm_now(swarm), >, 100 * HIVEI_SECOND);
        }
        if (timeout_ms) {
            CHECK_EQUAL(hive_op_status(run->members[0].op), HIVE_E_TIMEOUT);
        }
        averaging_close(run);
    }
}

TEST(averager_commit_is_finished_by_cancel_free_and_close) {
    for (int way = 0; way < 4; way++) {
        test_averaging *run = averaging_open(swarm_open(SWARM_SIM, 0, NULL), 2, 3 << 20,
                                             (hive_averager_config){.group_size = 2});
        averaging_member *member = &run->members[0];
        averaging_start_all(run);
        SWARM_UNTIL(run->swarm, member->op->finish);
        CHECK_EQUAL(hive_op_status(member->op), HIVE_PENDING);
        if (way == 0) {
            hive_op_cancel(member->op);
            CHECK_OP(run->swarm, member->op, HIVE_OK);
        } else if (way == 1) {
            hive_op_free(member->op);
            member->op = NULL;
        } else if (way == 2) {
            hive_averager_close(member->averager);
            member->averager = NULL;
        } else {
            swarm_stop(run->swarm, 0);
        }
        if (member->op) {
            CHECK_EQUAL(hive_op_status(member->op), HIVE_OK);
        }
        CHECK_OP(run->swarm, run->members[1].op, HIVE_OK);
        CHECK(averaging_floats_equal(run, member->values, run->members[1].out));
        averaging_close(run);
    }
}

// Under ASan, a later touch of the freed tensor fails the test.
TEST(averager_never_touches_a_tensor_after_its_op_is_freed) {
    FOR_SWARM_KINDS(kind) {
        FOR_SEEDS(12, 300) {
            test_swarm *swarm = swarm_open(kind, 0, &(hive_config){.plaintext = test_seed % 2});
            test_averaging *run =
                averaging_open(swarm, 3, 1 << 20, (hive_averager_config){.group_size = 3});
            averaging_member *leaver = &run->members[1];
            averaging_start_all(run);
            uint64_t bytes = test_seed % 6 * 400000;
            SWARM_UNTIL(swarm, hive_op_progress(leaver->op).done_bytes > bytes);
            hive_op_free(leaver->op);
            leaver->op = NULL;
            float *kept = sim_allocate(run->length * sizeof *kept);
            memcpy(kept, leaver->before, run->length * sizeof *kept);
            free(leaver->values);
            leaver->values = leaver->before = kept;
            CHECK_EQUAL(averaging_check(run), 2);
            averaging_close(run);
        }
    }
}

TEST(averager_and_its_ops_outlive_their_node) {
    test_averaging *run =
        averaging_open(swarm_open(SWARM_SIM, 0, NULL), 1, 10, (hive_averager_config){0});
    averaging_start_all(run);
    swarm_run(run->swarm, HIVEI_SECOND);
    swarm_stop(run->swarm, 0);
    CHECK_EQUAL(hive_op_status(run->members[0].op), HIVE_E_CLOSED);
    averaging_start(run, 0);
    CHECK_EQUAL(hive_op_status(run->members[0].op), HIVE_E_CLOSED);
    averaging_close(run);
}

TEST(averager_works_from_the_background_thread) {
    FOR_REAL_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 0, &(hive_config){.background = true});
        test_averaging *run =
            averaging_open(swarm, 3, 300000, (hive_averager_config){.group_size = 3});
        for (int round = 0; round < 5; round++) {
            averaging_refill(run, 0);
            averaging_start_all(run);
            CHECK_EQUAL(hive_wait(run->members[round % 3].op), HIVE_OK);
            averaging_expect(run, 3);
        }
        averaging_start_all(run);
        averaging_close(run);
    }
}

// A failure that the op doesn't report must have been made good by a retry.
TEST(averager_survives_each_failed_allocation_of_a_join_and_a_round) {
    size_t refused = 0;
    bool reached = true;
    for (size_t number = 1; reached; number++) {
        hive_averager_config config = {.group_size = 2, .error_feedback = true};
        test_averaging *run = averaging_open(swarm_open_wide(1000), 2, 40000, config);
        run->members[0].codec = run->members[1].codec = HIVE_CODEC_BF16;
        memory_fail_at(&run->swarm->memory, number);
        averaging_start_all(run);
        size_t succeeded = averaging_check(run);
        reached = memory_has_failed(&run->swarm->memory);
        run->swarm->memory.failing = 0;
        if (!reached) {
            CHECK_EQUAL(succeeded, 2);
        }
        refused += hive_op_status(run->members[0].op) == HIVE_E_MEMORY;
        averaging_average(run, 2);
        averaging_close(run);
    }
    CHECK_COMPARE(refused, >, 5);
}

// >>assistant: peers behind NAT, and one public host

// The assistant is the seed, and the last node of the swarm, so that the fixture leaves it alone.
static test_averaging *averaging_open_assisted(size_t count, size_t length,
                                               hive_averager_config config) {
    test_swarm *swarm = swarm_open_wide(5000);
    swarm_grow(swarm, 1);
    CHECK_EQUAL(hive_assist(swarm->nodes[0], "run", NULL), HIVE_OK);
    swarm->world->defaults.nat = true;
    swarm_grow(swarm, count);
    hive_node *assistant = swarm->nodes[0];
    sim_host *host = swarm->hosts[0];
    swarm->nodes[0] = swarm->nodes[count];
    swarm->hosts[0] = swarm->hosts[count];
    swarm->nodes[count] = assistant;
    swarm->hosts[count] = host;
    return averaging_open(swarm, count, length, config);
}

TEST(assist_lets_peers_behind_nat_average) {
    FOR_SEEDS(4, 100) {
        hive_averager_config config = {.name = "run/gradients", .group_size = 3};
        test_averaging *run = averaging_open_assisted(3, 300000, config);
        averaging_average(run, 3 + 1);
        const hive_member *members = averaging_round(run, 0)->members;
        CHECK_EQUAL(members[0].role, HIVE_ROLE_CLIENT);
        CHECK_EQUAL(members[3].role, HIVE_ROLE_AUX);
        CHECK_EQUAL(members[3].share, 1);
        for (size_t i = 0; i < 3; i++) {
            averaging_refill(run, i);
            run->members[i].codec = HIVE_CODEC_8BIT;
        }
        CHECK_COMPARE(averaging_average(run, 3 + 1), <, HIVEI_SECOND / 5);
        averaging_start_all(run);
        SWARM_UNTIL(run->swarm, member_has_reached(&run->members[0], PHASE_IN_ROUND));
        averaging_kill(run, 2);
        CHECK_EQUAL(averaging_check(run), 2);
        averaging_close(run);
    }
}

TEST(assist_holds_no_model_sized_buffer) {
    test_averaging *run =
        averaging_open_assisted(2, 8 << 20, (hive_averager_config){.name = "run", .group_size = 2});
    run->members[0].in_place = false;
    run->swarm->world->defaults.delay = 0;
    for (size_t i = 0; i < 3; i++) {
        run->swarm->hosts[i]->traits.delay = 100;
        run->swarm->hosts[i]->traits.jitter = 0;
    }
    averaging_average(run, 2 + 1);
    CHECK_COMPARE(run->swarm->memory.peak_bytes, <, 8 * HIVEI_MIB);
    averaging_close(run);
}

TEST(assist_serves_several_groups_and_only_its_own_run) {
    test_averaging *run =
        averaging_open_assisted(6, 1000, (hive_averager_config){.name = "run", .group_size = 2});
    for (int round = 0; round < 3; round++) {
        averaging_average(run, 2 + 1);
    }
    test_averaging *outsiders =
        averaging_open(run->swarm, 2, 10, (hive_averager_config){.name = "runway"});
    averaging_start_all(outsiders);
    CHECK_EQUAL(averaging_check(outsiders), 0);
    averaging_close_members(outsiders);
    hive_error error;
    CHECK_EQUAL(hive_assist(run->swarm->nodes[0], "run", &error), HIVE_E_INVALID);
    CHECK_CONTAINS(error.message, "client");
    averaging_close(run);
}

// >>robust_averaging: the median and the trimmed mean in an averager's rounds

enum {
    ROBUST_MEMBERS = 7,
    ROBUST_LENGTH = 40000
};

static double robust_inputs[ROBUST_MEMBERS][ROBUST_LENGTH];
static double robust_results[ROBUST_MEMBERS][ROBUST_LENGTH];

// Member 0 sends values a thousand times too large.
static void robust_start(test_averaging *run, hive_dtype dtype, hive_codec codec, size_t length) {
    run->tag++;
    for (size_t i = 0; i < run->count; i++) {
        for (size_t element = 0; element < length; element++) {
            double value = (8 * random_unit(&run->random) - 4) * (i == 0 ? 1000 : 1);
            kernels_set(dtype, robust_inputs[i], element, value);
        }
        hive_tensor tensor = {robust_inputs[i],  length,        dtype, robust_results[i],
                              .name = "weights", .codec = codec};
        averaging_start_with(run, i, &tensor, 1, hivei_bytes(NULL, 0));
    }
}

// The first `voters` members vote, and the first `receivers` hold the same bits.
static void robust_check(test_averaging *run, hive_dtype dtype, size_t length, size_t voters,
                         size_t receivers, size_t dropped, double tolerance) {
    for (size_t i = 0; i < receivers; i++) {
        CHECK_OP(run->swarm, run->members[i].op, HIVE_OK);
        CHECK_BYTES(robust_results[i], robust_results[0], length * hive_dtype_size(dtype));
    }
    for (size_t element = 0; element < length; element++) {
        double column[ROBUST_MEMBERS];
        for (size_t i = 0; i < voters; i++) {
            column[i] = kernels_get(dtype, robust_inputs[i], element);
        }
        CHECK_COMPARE(distance(kernels_get(dtype, robust_results[0], element),
                               trim_plain_mean(column, voters, dropped)),
                      <=, tolerance);
    }
}

TEST(robust_rounds_give_one_vote_to_each_member_with_a_weight) {
    FOR_SWARM_KINDS(kind) {
        bool is_median = kind != SWARM_EPOLL;
        hive_averager_config config = {.group_size = 7};
        config.aggregator =
            (hive_aggregator){is_median ? HIVE_RULE_MEDIAN : HIVE_RULE_TRIMMED_MEAN, 1};
        test_averaging *run = averaging_open(swarm_open(kind, 0, NULL), 6, 0, config);
        run->config.role = HIVE_ROLE_AUX;
        averaging_add(run);
        run->members[0].weight = 1e9;
        run->members[5].weight = 0;
        robust_start(run, HIVE_F32, HIVE_CODEC_NONE, ROBUST_LENGTH);
        robust_check(run, HIVE_F32, ROBUST_LENGTH, 5, 6, is_median ? 2 : 1, is_median ? 0 : 1e-6);
        averaging_close(run);
    }
}

// The bad member's coarse levels move it within the order, so only the bounds hold under a codec.
TEST(robust_rounds_keep_the_same_bits_under_every_codec_and_dtype) {
    hive_averager_config config = {.group_size = 4, .error_feedback = true};
    config.aggregator.rule = HIVE_RULE_MEDIAN;
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
    for (hive_simd simd = HIVE_SIMD_SCALAR; simd <= HIVE_SIMD_AVX512; simd++) {
        swarm->config.simd = hivei_simd_available(simd) ? simd : HIVE_SIMD_AUTO;
        swarm_grow(swarm, 1);
    }
    test_averaging *run = averaging_open(swarm, 4, 0, config);
    for (hive_codec codec = HIVE_CODEC_NONE; codec <= HIVE_CODEC_4BIT; codec++) {
        FOR_DTYPES(dtype) {
            robust_start(run, dtype, codec, 777);
            static const double coarseness[] = {0, 0.04, 0.04, 4, 4};
            robust_check(run, dtype, 777, 4, 4, 1, trim_tolerance(dtype) + coarseness[codec]);
        }
    }
    averaging_close(run);
}

TEST(robust_rounds_are_reduced_by_assistants_too) {
    hive_averager_config config = {.name = "run", .group_size = 5};
    config.aggregator = (hive_aggregator){HIVE_RULE_TRIMMED_MEAN, 1};
    test_averaging *run = averaging_open_assisted(5, 0, config);
    robust_start(run, HIVE_F32, HIVE_CODEC_NONE, 1000);
    robust_check(run, HIVE_F32, 1000, 5, 5, 1, 1e-6);
    CHECK_EQUAL(averaging_round(run, 0)->members[5].share, 1);
    averaging_close(run);
}

TEST(robust_rounds_refuse_another_rule_and_an_infinity_by_name) {
    hive_averager_config config = {.group_size = 5};
    config.aggregator = (hive_aggregator){HIVE_RULE_TRIMMED_MEAN, 2};
    test_averaging *run = averaging_open(swarm_open(SWARM_SIM, 0, NULL), 4, 0, config);
    run->config.aggregator.rule = HIVE_RULE_MEAN;
    averaging_add(run);
    robust_start(run, HIVE_F32, HIVE_CODEC_NONE, 1000);
    kernels_set_bits(HIVE_F32, robust_inputs[3], 9, kernels_infinity[HIVE_F32]);
    robust_check(run, HIVE_F32, 1000, 3, 3, 1, 0);
    CHECK_OP(run->swarm, run->members[3].op, HIVE_E_NOT_FINITE);
    CHECK_CONTAINS(hive_op_message(run->members[3].op), "(\"weights\")");
    CHECK_OP(run->swarm, run->members[4].op, HIVE_E_LAYOUT);
    CHECK_CONTAINS(hive_op_message(run->members[4].op),
                   "the mean here, but the trimmed mean with `faulty` 2 in the group");
    hive_error error;
    config.name = "other";
    config.aggregator.rule = HIVE_RULE_KRUM;
    CHECK(!hive_averager_open(run->swarm->nodes[0], &config, &error));
    CHECK_CONTAINS(error.message, "whole models");
    averaging_close(run);
}

// >>donors_fixture: a swarm in which some nodes are donors of "state"

enum {
    DONORS_MAX = 32
};

// A donor's user. Its state is {x: version}, f32 "weights" that follow from that, and an i64.
typedef struct {
    hive_donor *donor;
    hive_id id;
    hive_op *next;
    int64_t version;
    int64_t delay; // from being asked to giving; negative for never
    int64_t asked_at;
    int copies;
} donor_user;

typedef struct {
    test_swarm *swarm;
    size_t length;
    float *weights;
    int64_t weights_version;
    size_t count;
    donor_user donors[DONORS_MAX]; // on the first nodes
} test_donors;

static const float *donors_weights(test_donors *fixture, int64_t version) {
    for (size_t i = 0; fixture->weights_version != version && i < fixture->length; i++) {
        fixture->weights[i] = (float)(i % 1000003) + (float)version / 2;
    }
    fixture->weights_version = version;
    return fixture->weights;
}

static hive_status donors_give(test_donors *fixture, size_t index) {
    donor_user *user = &fixture->donors[index];
    uint8_t metadata[16];
    hive_writer writer = hive_writer_make(metadata, sizeof metadata);
    hive_write_map(&writer, 1);
    hive_write_text(&writer, "x");
    hive_write_int(&writer, user->version);
    int64_t steps[] = {user->version, INT64_MIN, INT64_MAX};
    hive_tensor tensors[] = {{.data = (void *)donors_weights(fixture, user->version),
                              .count = fixture->length,
                              .name = "weights"},
                             {.data = steps, .count = 3, .dtype = HIVE_I64, .name = "steps"}};
    user->copies++;
    return hive_donor_give(user->donor, &(hive_bundle){hivei_written(&writer), tensors, 2}, NULL);
}

// What each donor's user does between polls.
static void donors_step(test_donors *fixture) {
    for (size_t i = 0; i < fixture->count; i++) {
        donor_user *user = &fixture->donors[i];
        if (!user->donor || !fixture->swarm->nodes[i] || user->delay < 0) {
            continue;
        }
        user->next = user->next ? user->next : hive_donor_next(user->donor);
        if (hive_op_status(user->next) != HIVE_OK) {
            user->asked_at = swarm_now(fixture->swarm);
        } else if (swarm_now(fixture->swarm) - user->asked_at >= user->delay) {
            donors_give(fixture, i);
            hive_op_free(user->next);
            user->next = NULL;
        }
    }
}

#define DONORS_UNTIL(fixture, condition)                                                           \
    SWARM_UNTIL((fixture)->swarm, (donors_step(fixture), (condition)))

#define CHECK_DOWNLOAD(fixture, op, expected)                                                      \
    do {                                                                                           \
        DONORS_UNTIL(fixture, hive_op_status(op) != HIVE_PENDING);                                 \
        CHECK_OP((fixture)->swarm, op, expected);                                                  \
    } while (0)

static bool donors_is_announced(const hive_donor *donor) {
    hivei_lock(donor->base.node);
    bool announced = !donor->presence->changed && !donor->presence->put;
    hivei_unlock(donor->base.node);
    return announced;
}

// Runs until what the donors have set is in the DHT.
static void donors_settle(test_donors *fixture) {
    swarm_join(fixture->swarm);
    for (size_t i = 0; i < fixture->count; i++) {
        SWARM_UNTIL(fixture->swarm, donors_is_announced(fixture->donors[i].donor));
    }
}

// Takes over the swarm. Every donor starts at version 123 and priority 0.
static test_donors *donors_open(test_swarm *swarm, size_t donor_count, size_t length) {
    test_donors *fixture = sim_allocate(sizeof *fixture);
    fixture->swarm = swarm;
    fixture->length = length;
    fixture->weights = sim_allocate(length * sizeof(float) + 1);
    fixture->weights_version = INT64_MIN;
    fixture->count = donor_count;
    swarm_join(swarm);
    for (size_t i = 0; i < donor_count; i++) {
        fixture->donors[i].donor = hive_donor_open(swarm->nodes[i], "state", NULL);
        fixture->donors[i].id = swarm->nodes[i]->identity.id;
        fixture->donors[i].version = 123;
        CHECK(fixture->donors[i].donor);
    }
    donors_settle(fixture);
    return fixture;
}

// Simulated, 10 ms apart, at 10 MB/s.
static test_donors *donors_open_wide(size_t donor_count, size_t other_count, size_t length) {
    test_swarm *swarm = swarm_open_wide(10 * HIVEI_MILLISECOND);
    swarm->world->defaults.up_bytes_per_second = 10e6;
    swarm_grow(swarm, donor_count + other_count);
    return donors_open(swarm, donor_count, length);
}

// Gives a donor a state of its own, whose version is its priority.
static void donors_set_version(test_donors *fixture, size_t index, int64_t version) {
    fixture->donors[index].version = version;
    CHECK_EQUAL(hive_donor_set(fixture->donors[index].donor, true, (double)version), HIVE_OK);
}

// Downloads will try the donors in order, whatever their versions.
static void donors_set_order(test_donors *fixture) {
    for (size_t i = 0; i < fixture->count; i++) {
        hive_donor_set(fixture->donors[i].donor, true, -(double)i);
    }
    donors_settle(fixture);
}

static void donors_run(test_donors *fixture, int64_t duration) {
    int64_t deadline = swarm_now(fixture->swarm) + duration;
    do {
        donors_step(fixture);
    } while (swarm_step(fixture->swarm, deadline));
}

// Runs until no donor holds anything for a download.
static void donors_drain(test_donors *fixture) {
    for (size_t i = 0; i < fixture->count; i++) {
        const hive_donor *donor = fixture->donors[i].donor;
        if (donor) {
            DONORS_UNTIL(fixture, !hivei_list_linked(&donor->leases));
            CHECK_EQUAL(donor->copy_count, 0);
            CHECK_EQUAL(donor->load, 0);
            CHECK_EQUAL(donor->waiting_count, 0);
        }
    }
}

// The donor's user gives now, and no more by itself. Returns the snapshot, not yet hashed.
static hivei_snapshot *donors_give_by_hand(test_donors *fixture, size_t index) {
    hive_donor *donor = fixture->donors[index].donor;
    fixture->donors[index].delay = -1;
    DONORS_UNTIL(fixture, hivei_donor_wanted(donor));
    CHECK_EQUAL(donors_give(fixture, index), HIVE_OK);
    return &HIVEI_OWNER(donor->copies.previous, hivei_donor_copy, item)->snapshot;
}

static void donors_await_bytes(test_donors *fixture, const hive_op *op, uint64_t bytes) {
    DONORS_UNTIL(fixture, hive_op_progress(op).done_bytes >= bytes);
    CHECK_EQUAL(hive_op_status(op), HIVE_PENDING);
}

static void donors_close(test_donors *fixture) {
    for (size_t i = 0; i < fixture->count; i++) {
        hive_op_free(fixture->donors[i].next);
        hive_donor_close(fixture->donors[i].donor);
    }
    swarm_close(fixture->swarm);
    free(fixture->weights);
    free(fixture);
}

// From the last node.
static hive_op *donors_download(test_donors *fixture, const hive_download_options *options) {
    return hive_download(fixture->swarm->nodes[fixture->swarm->count - 1], "state", options);
}

static size_t donors_index_of(const test_donors *fixture, const hive_op *op) {
    for (size_t i = 0; i < fixture->count; i++) {
        if (hivei_id_equal(hive_op_peer(op), &fixture->donors[i].id)) {
            return i;
        }
    }
    FAIL("%s", "the peer is no donor");
}

// Finishes a download, checks all that it brought, and frees it. Returns whose it was.
static size_t donors_expect(test_donors *fixture, hive_op *op, int64_t version) {
    CHECK_DOWNLOAD(fixture, op, HIVE_OK);
    const hive_bundle *state = hive_op_bundle(op);
    hive_reader reader = hive_reader_make(state->metadata.data, state->metadata.size);
    CHECK_EQUAL(hive_read_map(&reader), 1);
    CHECK(hivei_bytes_equal(hive_read_string(&reader), hivei_bytes_of_text("x")));
    CHECK_EQUAL(hive_read_int(&reader), version);
    const hive_tensor *weights = hive_bundle_find(state, "weights");
    const hive_tensor *steps = hive_bundle_find(state, "steps");
    CHECK_EQUAL(state->tensor_count, 2);
    CHECK(weights);
    CHECK(steps);
    CHECK_EQUAL(weights->dtype, HIVE_F32);
    CHECK_EQUAL(weights->count, fixture->length);
    CHECK_BYTES(weights->data, donors_weights(fixture, version), hivei_data_size(weights));
    CHECK_EQUAL(steps->dtype, HIVE_I64);
    CHECK_EQUAL(steps->count, 3);
    CHECK_BYTES(steps->data, (int64_t[]){version, INT64_MIN, INT64_MAX}, 24);
    size_t donor = donors_index_of(fixture, op);
    hive_op_free(op);
    return donor;
}

static void donors_expect_failure(test_donors *fixture, hive_op *op, hive_status status,
                                  const char *words) {
    CHECK_DOWNLOAD(fixture, op, status);
    CHECK_CONTAINS(hive_op_message(op), words);
    CHECK(!hive_op_bundle(op));
    hive_op_free(op);
}

// >>state_donor: snapshots, switching, and what a donor refuses

TEST(state_donor_gives_a_whole_fresh_state_and_can_be_switched_off) {
    FOR_SWARM_KINDS(kind) {
        test_donors *fixture = donors_open(swarm_open(kind, 3, NULL), 1, 100001);
        donor_user *user = &fixture->donors[0];
        donors_expect(fixture, donors_download(fixture, NULL), 123);
        user->version = 124;
        donors_expect(fixture, donors_download(fixture, NULL), 124);
        hive_donor_set(user->donor, false, 0);
        donors_expect_failure(fixture, donors_download(fixture, NULL), HIVE_E_NOT_FOUND,
                              "none available");
        donors_settle(fixture);
        hive_donor_set(user->donor, true, 0);
        donors_expect(fixture, donors_download(fixture, NULL), 124);
        CHECK_EQUAL(user->copies, 3);
        donors_close(fixture);
    }
}

TEST(state_donor_that_is_absent_closed_or_local_is_not_found) {
    test_donors *fixture = donors_open_wide(1, 2, 10);
    hive_node **nodes = fixture->swarm->nodes;
    int64_t start = swarm_now(fixture->swarm);
    donors_expect_failure(fixture, hive_download(nodes[1], "other", NULL), HIVE_E_NOT_FOUND,
                          "\"other\"");
    donors_expect_failure(fixture, hive_download(nodes[0], "state", NULL), HIVE_E_NOT_FOUND,
                          "none available");
    hive_donor_close(fixture->donors[0].donor);
    fixture->donors[0].donor = NULL;
    donors_expect_failure(fixture, donors_download(fixture, NULL), HIVE_E_NOT_FOUND,
                          "none available");
    CHECK_COMPARE(swarm_now(fixture->swarm) - start, <, 2 * HIVEI_SECOND);
    donors_close(fixture);
}

TEST(state_donor_calls_check_their_arguments) {
    test_donors *fixture = donors_open_wide(1, 1, 10);
    hive_node *node = fixture->swarm->nodes[0];
    hive_donor *donor = fixture->donors[0].donor;
    char name[HIVEI_MAX_STATE_NAME + 2] = {0};
    memset(name, 'n', sizeof name - 1);
    const char *const bad_names[] = {NULL, "", name};
    hive_error error;
    for (size_t i = 0; i < HIVEI_COUNT(bad_names); i++) {
        CHECK(!hive_donor_open(node, bad_names[i], &error));
        CHECK_CONTAINS(error.message, bad_names[i] == name ? "240" : "needs a name");
        donors_expect_failure(fixture, hive_download(node, bad_names[i], NULL), HIVE_E_INVALID,
                              "240");
    }
    CHECK(!hive_donor_open(node, "state", &error));
    CHECK_CONTAINS(error.message, "already");
    hive_donor *longest = hive_donor_open(node, name + 1, &error);
    CHECK(longest);
    CHECK_EQUAL(error.status, HIVE_OK);
    hive_donor_close(longest);
    CHECK_EQUAL(hive_donor_set(donor, false, __builtin_nan("")), HIVE_E_INVALID);
    CHECK_EQUAL(hive_donor_set(NULL, true, 0), HIVE_E_INVALID);
    CHECK_EQUAL(hive_donor_give(NULL, NULL, NULL), HIVE_E_INVALID);
    CHECK(!hive_donor_next(NULL));
    hive_download_options options[] = {
        {.timeout_ms = -1}, {.patience_ms = 600001}, {.max_bytes = 9}};
    donors_expect_failure(fixture, donors_download(fixture, &options[0]), HIVE_E_INVALID,
                          "timeout_ms");
    donors_expect_failure(fixture, donors_download(fixture, &options[1]), HIVE_E_INVALID,
                          "patience_ms");
    donors_expect_failure(fixture, donors_download(fixture, &options[2]), HIVE_E_LIMIT,
                          "max_bytes");
    donors_expect(fixture, donors_download(fixture, NULL), 123);
    donors_close(fixture);
}

// Returns the download, once it has ended.
static hive_op *donors_transfer(test_donors *fixture, const hive_bundle *state, hive_status given) {
    hive_op *op = donors_download(fixture, NULL);
    while (hive_op_status(op) == HIVE_PENDING) {
        hive_donor *donor = fixture->donors[0].donor;
        SWARM_UNTIL(fixture->swarm,
                    hivei_donor_wanted(donor) || hive_op_status(op) != HIVE_PENDING);
        if (hivei_donor_wanted(donor)) {
            CHECK_EQUAL(hive_donor_give(donor, state, NULL), given);
        }
    }
    return op;
}

TEST(state_donor_keeps_any_dtype_shape_and_bits) {
    static const int64_t shapes[][3] = {{1}, {0, 5}, {7}, {3, 100, 41}};
    static const int dimensions[] = {0, 2, 1, 3};
    static const size_t counts[] = {1, 0, 7, 12300};
    static uint8_t bytes[12300 * 8];
    uint64_t random = 1;
    random_fill(&random, bytes, sizeof bytes);
    hive_tensor tensors[64];
    size_t count = 0;
    for (int dtype = 0; dtype <= HIVE_C64; dtype++) {
        for (size_t i = 0; i < HIVEI_COUNT(counts); i++) {
            tensors[count++] = (hive_tensor){.data = bytes,
                                             .count = counts[i],
                                             .dtype = (hive_dtype)dtype,
                                             .shape = shapes[i],
                                             .dimensions = dimensions[i],
                                             .codec = HIVE_CODEC_BF16};
        }
    }
    tensors[0].name = "größe";
    test_donors *fixture = donors_open_wide(1, 1, 0);
    hive_op *op = donors_transfer(
        fixture, &(hive_bundle){.tensors = tensors, .tensor_count = count}, HIVE_OK);
    CHECK_OP(fixture->swarm, op, HIVE_OK);
    const hive_bundle *state = hive_op_bundle(op);
    CHECK_EQUAL(state->tensor_count, count);
    CHECK_EQUAL(hive_bundle_find(state, "größe"), state->tensors);
    for (size_t i = 0; i < count; i++) {
        const hive_tensor *came = &state->tensors[i];
        CHECK_EQUAL(came->dtype, tensors[i].dtype);
        CHECK_EQUAL(came->count, tensors[i].count);
        CHECK_EQUAL(came->dimensions, tensors[i].dimensions);
        CHECK_BYTES(came->shape, tensors[i].shape, (size_t)came->dimensions * sizeof(int64_t));
        CHECK_BYTES(came->data, bytes, hivei_data_size(came));
    }
    hive_op_free(op);
    op = donors_transfer(fixture, NULL, HIVE_OK);
    CHECK(hive_op_bundle(op));
    CHECK_EQUAL(hive_op_bundle(op)->tensor_count, 0);
    hive_op_free(op);
    op = donors_transfer(fixture, &(hive_bundle){.metadata = hivei_bytes("\xc1", 1)},
                         HIVE_E_INVALID);
    donors_expect_failure(fixture, op, HIVE_E_PEER_LOST, "could not copy its state");
    donors_close(fixture);
}

TEST(state_donor_is_found_under_an_untidy_name) {
    test_donors *fixture = donors_open_wide(1, 1, 10);
    donors_expect(fixture, hive_download(fixture->swarm->nodes[1], " state\r\n", NULL), 123);
    donors_expect_failure(fixture, hive_download(fixture->swarm->nodes[1], " \n", NULL),
                          HIVE_E_INVALID, "from 1 to 240");
    donors_close(fixture);
}

TEST(state_donor_sends_metadata_that_takes_minutes_to_move) {
    static uint8_t metadata[HIVEI_MIB] = {0xc6, 0x00, 0x0f, 0xff, 0xfb}; // one binary value
    test_swarm *swarm = swarm_open_wide(10 * HIVEI_MILLISECOND);
    swarm->world->defaults.up_bytes_per_second = 5e3;
    swarm->timeout = 600 * HIVEI_SECOND;
    swarm_grow(swarm, 2);
    test_donors *fixture = donors_open(swarm, 1, 10);
    hive_tensor tensor = {.data = fixture->weights, .count = 10};
    hive_bundle state = {hivei_bytes(metadata, sizeof metadata), &tensor, 1};
    hive_op *op = donors_transfer(fixture, &state, HIVE_OK);
    CHECK_OP(swarm, op, HIVE_OK);
    CHECK(hivei_bytes_equal(hive_op_bundle(op)->metadata, state.metadata));
    hive_op_free(op);
    donors_close(fixture);
}

TEST(state_donor_copies_only_when_asked_and_keeps_the_copy_as_it_was) {
    test_donors *fixture = donors_open_wide(1, 1, 500000);
    test_memory *memory = &fixture->swarm->memory;
    size_t allocations = memory->allocations;
    CHECK_EQUAL(donors_give(fixture, 0), HIVE_OK);
    CHECK_EQUAL(memory->allocations, allocations);
    hive_op *op = donors_download(fixture, NULL);
    donors_give_by_hand(fixture, 0);
    donors_weights(fixture, 5);
    donors_expect(fixture, op, 123);
    donors_drain(fixture);
    CHECK_COMPARE(memory->live_bytes, <, fixture->length * sizeof(float));
    donors_close(fixture);
}

TEST(state_donor_switched_off_in_mid_download_stops_at_once) {
    test_donors *fixture = donors_open_wide(1, 1, 1000000);
    hive_op *op = donors_download(fixture, NULL);
    donors_await_bytes(fixture, op, 1);
    hive_donor_set(fixture->donors[0].donor, false, 0);
    CHECK_EQUAL(fixture->donors[0].donor->copy_count, 0);
    donors_expect_failure(fixture, op, HIVE_E_NOT_FOUND, "switched sharing off");
    donors_close(fixture);
}

TEST(state_donor_holds_few_snapshots_and_one_of_a_state_that_stays) {
    for (int changes = 0; changes < 2; changes++) {
        test_donors *fixture = donors_open_wide(1, 6, 100000);
        donor_user *user = &fixture->donors[0];
        fixture->swarm->hosts[0]->traits.up_bytes_per_second = 100e3;
        hive_op *ops[6];
        for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
            user->version = changes ? (int64_t)i : 0;
            ops[i] = hive_download(fixture->swarm->nodes[1 + i], "state", NULL);
            DONORS_UNTIL(fixture, user->donor->load == i + 1);
            donors_run(fixture, 10 * HIVEI_MILLISECOND);
        }
        CHECK_EQUAL(user->donor->copy_count, changes ? HIVEI_MAX_SNAPSHOTS : 1);
        for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
            donors_expect(fixture, ops[i],
                          changes && i < HIVEI_MAX_SNAPSHOTS ? (int64_t)i : user->version);
        }
        donors_drain(fixture);
        donors_close(fixture);
    }
}

TEST(state_donor_limits_one_peer_and_forgets_one_that_is_gone) {
    test_donors *fixture = donors_open_wide(1, 2, 500000);
    hive_op *ops[HIVEI_MAX_PEER_LEASES];
    fixture->donors[0].delay = -1;
    for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
        ops[i] = donors_download(fixture, NULL);
    }
    DONORS_UNTIL(fixture, fixture->donors[0].donor->load == HIVEI_COUNT(ops));
    donors_expect_failure(fixture, donors_download(fixture, NULL), HIVE_E_LIMIT,
                          "too many downloads");
    sim_power_off(fixture->swarm->hosts[2]);
    fixture->donors[0].delay = 0;
    donors_expect(fixture, hive_download(fixture->swarm->nodes[1], "state", NULL), 123);
    donors_drain(fixture);
    for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
        hive_op_free(ops[i]);
    }
    donors_close(fixture);
}

TEST(state_donor_takes_back_a_snapshot_that_is_not_used) {
    test_donors *fixture = donors_open_wide(1, 1, 10);
    hive_donor *donor = fixture->donors[0].donor;
    hive_op *op = donors_download(fixture, NULL);
    donors_give_by_hand(fixture, 0);
    // The download still sends heartbeats, but no longer acts.
    hivei_download_sources *sources = &((hivei_download *)op)->sources;
    sources->changed = hivei_task_cancel;
    hivei_task_cancel(&sources->task);
    donors_run(fixture, HIVEI_LEASE_QUIET - HIVEI_SECOND);
    CHECK_EQUAL(donor->copy_count, 1);
    donors_run(fixture, 2 * HIVEI_STREAM_HEARTBEAT);
    CHECK_EQUAL(donor->copy_count, 0);
    hive_op_free(op);
    donors_close(fixture);
}

TEST(state_donor_serves_pieces_only_to_their_lease) {
    test_donors *fixture = donors_open_wide(1, 2, 100000);
    hive_donor *donor = fixture->donors[0].donor;
    hive_op *op = donors_download(fixture, NULL);
    donors_give_by_hand(fixture, 0);
    hivei_lease *lease = HIVEI_FIRST(&donor->leases, hivei_lease, item);
    uint64_t id = lease->stream.channel->name.id;
    fixture->swarm->hosts[0]->traits.up_bytes_per_second = 20e3;
    const struct {
        size_t caller;
        uint64_t lease;
        uint64_t index;
        const char *words;
    } cases[] = {{2, id, 7, "no such piece"},
                 {2, id, UINT64_MAX, "no such piece"},
                 {2, id + 1, 0, "no snapshot"},
                 {1, id, 0, "no snapshot"},
                 {2, id, 0, "too many pieces"}};
    hive_op *calls[HIVEI_COUNT(cases)];
    DONORS_UNTIL(fixture, lease->state == HIVEI_LEASE_SERVED && lease->pieces_left == 0);
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        uint8_t metadata[24];
        hive_writer writer = hive_writer_make(metadata, sizeof metadata);
        hive_write_array(&writer, 2);
        hive_write_uint(&writer, cases[i].lease);
        hive_write_uint(&writer, cases[i].index);
        hivei_request_terms terms = {.peer.id = donor->base.node->identity.id};
        calls[i] =
            hivei_request_start(fixture->swarm->nodes[cases[i].caller], donor->service->base.name,
                                &(hive_bundle){.metadata = hivei_written(&writer)}, &terms);
    }
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        CHECK_COMPARE(swarm_finish(fixture->swarm, calls[i]), <, HIVE_OK);
        CHECK_CONTAINS(hive_op_message(calls[i]), cases[i].words);
        hive_op_free(calls[i]);
    }
    donors_expect(fixture, op, 123);
    donors_close(fixture);
}

TEST(state_donor_serves_in_the_middle_of_a_round) {
    test_donors *fixture = donors_open_wide(1, 3, 50000);
    test_averaging *run =
        averaging_open(fixture->swarm, 3, 300000, (hive_averager_config){.group_size = 3});
    fixture->swarm->hosts[2]->traits.up_bytes_per_second = 500e3;
    for (size_t i = 0; i < run->count; i++) {
        averaging_start(run, i);
    }
    const hive_op *round = run->members[0].op;
    donors_await_bytes(fixture, round, 1);
    donors_expect(fixture, hive_download(fixture->swarm->nodes[1], "state", NULL), 123);
    donors_expect(fixture, donors_download(fixture, NULL), 123);
    CHECK_EQUAL(hive_op_status(round), HIVE_PENDING);
    averaging_expect(run, 3);
    averaging_close_members(run);
    donors_close(fixture);
}

TEST(state_donor_serves_from_the_background_thread) {
    FOR_REAL_KINDS(kind) {
        hive_config config = {.background = true, .plaintext = kind == SWARM_URING};
        test_donors *fixture = donors_open(swarm_open(kind, 2, &config), 1, 1000000);
        hive_op *op = donors_download(fixture, NULL);
        hive_op *next = hive_donor_next(fixture->donors[0].donor);
        CHECK_EQUAL(hive_wait(next), HIVE_OK);
        CHECK_EQUAL(donors_give(fixture, 0), HIVE_OK);
        donors_weights(fixture, 5);
        CHECK_EQUAL(hive_wait(op), HIVE_OK);
        donors_expect(fixture, op, 123);
        hive_op_free(next);
        donors_close(fixture);
    }
}

TEST(state_donor_outlives_its_node) {
    test_donors *fixture = donors_open_wide(1, 1, 10);
    hive_donor *donor = fixture->donors[0].donor;
    hive_op *before = hive_donor_next(donor);
    swarm_stop(fixture->swarm, 0);
    donors_expect_failure(fixture, before, HIVE_E_CLOSED, "closed");
    donors_expect_failure(fixture, hive_donor_next(donor), HIVE_E_CLOSED, "closed");
    CHECK_EQUAL(hive_donor_set(donor, true, 1), HIVE_E_CLOSED);
    CHECK_EQUAL(donors_give(fixture, 0), HIVE_E_CLOSED);
    donors_close(fixture);
}

// >>download_sources: which donor a download takes

TEST(download_sources_prefer_the_highest_priority) {
    FOR_SEEDS(1, 20) {
        test_donors *fixture = donors_open_wide(12, 1, 10);
        size_t best = test_seed % fixture->count;
        for (size_t i = 0; i < fixture->count; i++) {
            donors_set_version(fixture, i, i == best ? 100 : (int64_t)i);
        }
        donors_settle(fixture);
        CHECK_EQUAL(donors_expect(fixture, donors_download(fixture, NULL), 100), best);
        for (size_t i = 0; i < fixture->count; i++) {
            CHECK_EQUAL(fixture->donors[i].copies, i == best);
        }
        size_t next = best + 1 < fixture->count ? best + 1 : 0;
        donors_set_version(fixture, next, 101);
        donors_settle(fixture);
        CHECK_EQUAL(donors_expect(fixture, donors_download(fixture, NULL), 101), next);
        hive_donor_set(fixture->donors[next].donor, false, 101);
        CHECK_EQUAL(donors_expect(fixture, donors_download(fixture, NULL), 100), best);
        donors_close(fixture);
    }
}

// With `fast`, every donor's priority rises 100 times a second, so no two offers are equal.
static void download_sources_check_spread(bool fast) {
    test_donors *fixture = donors_open_wide(5, 16, 100000);
    hive_op *ops[16] = {0};
    donors_set_version(fixture, 4, -1000);
    for (size_t i = 0; i < 4; i++) {
        // So that none is done, which lightens its donor, before all have chosen.
        fixture->swarm->hosts[i]->traits.up_bytes_per_second = 1e6;
    }
    for (int step = 0; step < 400; step++) {
        for (size_t i = 0; i < 4 && fast; i++) {
            hive_donor_set(fixture->donors[i].donor, true, step - (double)i);
        }
        for (size_t i = 0; i < HIVEI_COUNT(ops) && step == 250; i++) {
            ops[i] = hive_download(fixture->swarm->nodes[5 + i], "state", NULL);
        }
        donors_run(fixture, 10 * HIVEI_MILLISECOND);
    }
    size_t served[5] = {0};
    for (size_t i = 0; i < HIVEI_COUNT(ops); i++) {
        served[donors_expect(fixture, ops[i], 123)]++;
    }
    for (size_t i = 0; i < 4; i++) {
        CHECK_EQUAL(served[i], 4);
    }
    donors_drain(fixture);
    donors_close(fixture);
}

TEST(download_sources_spread_16_joiners_over_4_donors) {
    FOR_SEEDS(1, 30) {
        download_sources_check_spread(false);
        download_sources_check_spread(true);
    }
}

TEST(download_sources_pass_over_a_donor_that_never_gives) {
    for (int equal = 0; equal < 2; equal++) {
        test_donors *fixture = donors_open_wide(2, 1, 10);
        donors_set_order(fixture);
        fixture->donors[0].delay = -1;
        hive_donor_set(fixture->donors[1].donor, !equal, -1);
        int64_t start = swarm_now(fixture->swarm);
        hive_op *op = donors_download(fixture, &(hive_download_options){.patience_ms = 8000});
        DONORS_UNTIL(fixture, fixture->donors[0].donor->load == 1);
        hive_donor_set(fixture->donors[1].donor, true, equal ? 0 : -1);
        CHECK_EQUAL(donors_expect(fixture, op, 123), 1);
        CHECK_EQUAL((swarm_now(fixture->swarm) - start) / HIVEI_SECOND, equal ? 1 : 8);
        donors_drain(fixture);
        donors_close(fixture);
    }
}

TEST(download_sources_wait_for_a_slow_donor_but_not_for_ever) {
    test_donors *fixture = donors_open_wide(1, 1, 10);
    fixture->swarm->timeout *= 2;
    fixture->donors[0].delay = 120 * HIVEI_SECOND;
    donors_expect(fixture, donors_download(fixture, NULL), 123);
    fixture->donors[0].delay = -1;
    donors_expect_failure(fixture,
                          donors_download(fixture, &(hive_download_options){.timeout_ms = 500}),
                          HIVE_E_TIMEOUT, "had not given");
    donors_expect_failure(fixture, donors_download(fixture, NULL), HIVE_E_TIMEOUT,
                          "hive_donor_give");
    donors_close(fixture);
}

TEST(download_sources_are_not_held_up_by_announcements_of_the_dead) {
    test_donors *fixture = donors_open_wide(4, 6, 10);
    donors_set_order(fixture);
    donors_run(fixture, 3 * HIVEI_SECOND); // so that the joiner knows more peers than the seed
    sim_power_off(fixture->swarm->hosts[0]);
    swarm_kill(fixture->swarm, 1);
    swarm_pause(fixture->swarm, 2, true);
    int64_t start = swarm_now(fixture->swarm);
    CHECK_EQUAL(donors_expect(fixture, donors_download(fixture, NULL), 123), 3);
    CHECK_COMPARE(swarm_now(fixture->swarm) - start, <, 8 * HIVEI_SECOND);
    swarm_kill(fixture->swarm, 3);
    donors_expect_failure(fixture, donors_download(fixture, NULL), HIVE_E_NOT_FOUND,
                          "none available");
    donors_close(fixture);
}

// They are asked in two batches, so one batch is always pending when the other has failed.
TEST(download_sources_give_up_on_many_clients_that_are_gone) {
    test_swarm *swarm = swarm_open_wide(10 * HIVEI_MILLISECOND);
    swarm_grow(swarm, 1);
    hive_config client = swarm_config(swarm);
    client.client = true;
    while (swarm->count < HIVEI_SOURCES_BATCH + 4) {
        swarm_add(swarm, &client);
    }
    swarm_grow(swarm, 1);
    test_donors *fixture = donors_open(swarm, swarm->count - 1, 10);
    hive_donor_set(fixture->donors[0].donor, false, 0);
    for (size_t i = 1; i < fixture->count; i++) {
        swarm_kill(swarm, i);
    }
    swarm->timeout = 30 * HIVEI_SECOND;
    donors_expect_failure(fixture, donors_download(fixture, NULL), HIVE_E_NOT_FOUND,
                          "none available");
    donors_close(fixture);
}

TEST(download_sources_are_not_called_absent_by_a_joiner_that_has_lost_its_only_peer) {
    test_donors *fixture = donors_open_wide(1, 0, 10);
    swarm_grow(fixture->swarm, 1);
    swarm_join(fixture->swarm);
    sim_power_off(fixture->swarm->hosts[0]);
    donors_expect_failure(fixture, donors_download(fixture, NULL), HIVE_E_UNREACHABLE,
                          hive_address(fixture->swarm->nodes[0]));
    donors_close(fixture);
}

TEST(download_sources_are_narrowed_by_the_terms) {
    test_donors *fixture = donors_open_wide(3, 1, 10);
    hive_node **nodes = fixture->swarm->nodes;
    donors_set_order(fixture);
    hivei_contact donors[] = {hivei_own_contact(nodes[2]), hivei_own_contact(nodes[1])};
    hivei_download_terms terms = {.donors = donors, .donor_count = 2};
    hivei_enter(nodes[3]);
    hive_op *some = hivei_download_start(nodes[3], "state", &terms);
    hivei_leave(nodes[3]);
    CHECK_EQUAL(donors_expect(fixture, some, 123), 1);
    donors_close(fixture);
}

TEST(download_sources_give_up_on_a_donor_that_is_always_busy) {
    test_donors *fixture = donors_open_wide(1, 1, 10);
    hive_donor *donor = fixture->donors[0].donor;
    fixture->donors[0].delay = -1;
    hive_op *op = donors_download(fixture, NULL);
    while (hive_op_status(op) == HIVE_PENDING) {
        DONORS_UNTIL(fixture, donor->load > 0 || hive_op_status(op) != HIVE_PENDING);
        hivei_enter(donor->base.node);
        HIVEI_EACH (lease, &donor->leases, hivei_lease, item) {
            lease->state = HIVEI_LEASE_OFFERED;
            donor->load = donor->waiting_count = 0;
            hivei_lease_offer(lease, HIVEI_NOTE_BUSY);
        }
        hivei_leave(donor->base.node);
    }
    donors_expect_failure(fixture, op, HIVE_E_FORMAT, "offer is not valid");
    donors_close(fixture);
}

// >>state_download: donors that die, stall and lie, and ending at any moment

// Kills the first donor once it has sent so many bytes over TCP.
typedef struct {
    test_swarm *swarm;
    uint64_t bytes_left;
    bool silently;
    bool fired;
} kill_point;

static void kill_point_fire(void *user) {
    kill_point *point = user;
    if (point->silently) {
        sim_power_off(point->swarm->hosts[0]);
    } else {
        sim_crash(point->swarm->nodes[0]);
    }
}

static bool kill_point_count(sim_traffic *traffic, void *user) {
    kill_point *point = user;
    if (!traffic->stream || traffic->sender != point->swarm->hosts[0]) {
        return true;
    }
    if (traffic->size > point->bytes_left && !point->fired) {
        point->fired = true;
        sim_after(point->swarm->world, 0, kill_point_fire, point);
    }
    traffic->size = (size_t)HIVEI_MIN(traffic->size, point->bytes_left);
    point->bytes_left -= traffic->size;
    return traffic->size > 0;
}

// The other donor's state is the same or not, and the death is silent or not, as `byte` has it.
// False if the first donor was done before that byte.
static bool download_survives_death(size_t length, uint64_t byte) {
    test_donors *fixture = donors_open_wide(2, 0, length);
    fixture->donors[1].version += (int64_t)(byte & 1);
    donors_set_order(fixture);
    hive_config config = swarm_config(fixture->swarm);
    config.client = true; // so that it has no link yet, and the handshake counts too
    swarm_add(fixture->swarm, &config);
    donors_run(fixture, HIVEI_SECOND);
    kill_point point = {fixture->swarm, byte, (byte & 2) != 0, false};
    fixture->swarm->world->hook = kill_point_count;
    fixture->swarm->world->hook_user = &point;
    hive_op *op = donors_download(fixture, NULL);
    CHECK_DOWNLOAD(fixture, op, HIVE_OK);
    size_t donor = donors_index_of(fixture, op);
    donors_expect(fixture, op, fixture->donors[donor].version);
    CHECK_EQUAL(donor, point.fired);
    donors_close(fixture);
    return donor == 1;
}

TEST(download_survives_a_donors_death_at_any_byte) {
    uint64_t byte = 0;
    while (download_survives_death(25, byte)) {
        byte += test_soak ? 1 : 37;
    }
    CHECK_COMPARE(byte, >, 600);
    FOR_SEEDS(6, 400) {
        CHECK(download_survives_death(150000, hivei_mix(test_seed) % 600000));
    }
}

TEST(download_resumes_from_a_donor_of_the_same_state) {
    FOR_SWARM_KINDS(kind) {
        for (int same = 0; same < 2; same++) {
            test_donors *fixture = kind == SWARM_SIM
                                       ? donors_open_wide(2, 1, 250000)
                                       : donors_open(swarm_open(kind, 3, NULL), 2, 250000);
            fixture->donors[1].version += !same;
            donors_set_order(fixture);
            hive_op *op = donors_download(fixture, NULL);
            donors_await_bytes(fixture, op, kind == SWARM_SIM ? 500000 : 1);
            swarm_kill(fixture->swarm, 0);
            CHECK_EQUAL(donors_expect(fixture, op, 124 - same), 1);
            if (kind == SWARM_SIM) {
                uint64_t sent = fixture->swarm->hosts[1]->sent.stream_bytes;
                if (same) {
                    CHECK_COMPARE(sent, <, 510000);
                } else {
                    CHECK_COMPARE(sent, >, 1000000);
                }
            }
            donors_close(fixture);
        }
    }
}

TEST(download_says_how_its_only_donor_was_lost) {
    for (int silently = 0; silently < 2; silently++) {
        test_donors *fixture = donors_open_wide(1, 2, 250000);
        hive_op *op = donors_download(fixture, NULL);
        donors_await_bytes(fixture, op, 1);
        kill_point_fire(&(kill_point){.swarm = fixture->swarm, .silently = silently});
        donors_expect_failure(fixture, op, silently ? HIVE_E_TIMEOUT : HIVE_E_PEER_LOST,
                              "no donor could give");
        donors_close(fixture);
    }
}

// How long 24 MB take from three donors of one state, of which two send 10 MB a second.
static int64_t download_time_striped(double third_rate) {
    test_donors *fixture = donors_open_wide(3, 1, 6000000);
    fixture->swarm->hosts[2]->traits.up_bytes_per_second = third_rate;
    int64_t start = swarm_now(fixture->swarm);
    donors_expect(fixture, donors_download(fixture, NULL), 123);
    int64_t time = swarm_now(fixture->swarm) - start;
    donors_close(fixture);
    return time;
}

TEST(download_that_is_large_comes_from_several_donors_at_once) {
    CHECK_COMPARE(download_time_striped(10e6), <, 1300 * HIVEI_MILLISECOND);
    CHECK_COMPARE(download_time_striped(50e3), <, 5 * HIVEI_SECOND);
}

TEST(download_leaves_a_stalled_donor_only_for_another) {
    for (size_t donors = 1; donors <= 2; donors++) {
        test_donors *fixture = donors_open_wide(donors, 1, 50000);
        donors_set_order(fixture);
        fixture->swarm->hosts[0]->traits.up_bytes_per_second = 2000;
        CHECK_EQUAL(donors_expect(fixture, donors_download(fixture, NULL), 123), donors - 1);
        donors_close(fixture);
    }
}

TEST(download_does_not_start_over_for_ever) {
    test_donors *fixture = donors_open_wide(1, 1, 250000);
    donor_user *user = &fixture->donors[0];
    hive_op *op = donors_download(fixture, NULL);
    for (int i = 1; i <= HIVEI_DOWNLOAD_STATES; i++) {
        DONORS_UNTIL(fixture, user->copies == i && hive_op_progress(op).done_bytes == 0);
        donors_await_bytes(fixture, op, 1);
        hive_donor_set(user->donor, false, 0);
        hive_donor_set(user->donor, true, 0);
        user->version++;
    }
    donors_expect_failure(fixture, op, HIVE_E_LIMIT, "32 states");
    donors_close(fixture);
}

// -- Lies --

typedef enum {
    LIE_PIECE,
    LIE_HASH,
    LIE_LAYOUT,
    LIE_METADATA,
    LIE_PIECE_COUNT,
    LIE_PIECE_SIZE,
    LIE_OFFER,
    LIE_KINDS
} test_lie;

// Has the first donor tell it to the download that is under way.
static void lie_tell(test_donors *fixture, test_lie lie) {
    hive_donor *donor = fixture->donors[0].donor;
    if (lie == LIE_OFFER) {
        donor->claim.priority = __builtin_inf();
        return;
    }
    hivei_snapshot *snapshot = donors_give_by_hand(fixture, 0);
    while (!hivei_snapshot_hash(snapshot)) {
    }
    snapshot->state.data[snapshot->state.data_size - 70000] ^= lie == LIE_PIECE;
    snapshot->hashes[2].bytes[31] ^= lie == LIE_HASH;
    snapshot->layout.encoded.size -= lie == LIE_LAYOUT;
    if (lie == LIE_METADATA) {
        snapshot->state.bundle.metadata = hivei_bytes("\xc0", 1);
        snapshot->state.data[0] ^= 1;
    } else if (lie == LIE_PIECE_COUNT) {
        snapshot->state.data_size -= HIVEI_LEAST_PIECE;
        snapshot->hashed--;
    } else if (lie == LIE_PIECE_SIZE) {
        snapshot->state.data_size--;
    }
}

TEST(download_is_never_taken_from_a_lying_donor) {
    static const char *const words[] = {"wrong SHA-256",     "wrong SHA-256",     "malformed",
                                        "wrong SHA-256",     "one hash for each", "wrong size",
                                        "offer is not valid"};
    for (test_lie lie = 0; lie < LIE_KINDS; lie++) {
        for (size_t donors = 1; donors <= 2; donors++) {
            test_donors *fixture = donors_open_wide(donors, 1, 70000);
            donors_set_order(fixture);
            hive_op *op = donors_download(fixture, NULL);
            lie_tell(fixture, lie);
            if (donors == 1) {
                donors_expect_failure(fixture, op, HIVE_E_FORMAT, words[lie]);
            } else {
                CHECK_EQUAL(donors_expect(fixture, op, 123), 1);
            }
            CHECK_COMPARE(fixture->donors[0].copies, <=, 1);
            donors_close(fixture);
        }
    }
}

TEST(download_manifest_is_refused_or_consistent_whatever_its_layout) {
    static const int64_t shape[] = {2, 3};
    int64_t values[6] = {0};
    hive_tensor tensors[] = {{.data = values, .count = 6, .shape = shape, .dimensions = 2},
                             {.data = values, .count = 5, .dtype = HIVE_I64, .name = "steps"}};
    test_memory memory = {0};
    hive_allocator allocator = memory_allocator(&memory);
    hivei_snapshot snapshot = {0};
    hive_bundle bundle = {.tensors = tensors, .tensor_count = 2};
    CHECK_EQUAL(hivei_snapshot_open(&allocator, &snapshot, &bundle, NULL), HIVE_OK);
    hivei_tensors_copy(snapshot.state.tensors, tensors, 2);
    CHECK(hivei_snapshot_hash(&snapshot));
    hivei_manifest manifest = hivei_snapshot_manifest(&snapshot);
    size_t accepted = 0;
    for (size_t i = 0; i < manifest.layout.size * 256; i++) {
        hivei_owned_bundle state = {0};
        snapshot.layout.encoded.data[i / 256] ^= (uint8_t)i;
        if (hivei_manifest_describe(&allocator, &manifest, 1000, &state, NULL) == HIVE_OK) {
            CHECK_COMPARE(state.data_size, <=, 1000);
            CHECK_EQUAL(hivei_manifest_piece_count(&state), 1);
            accepted++;
        }
        snapshot.layout.encoded.data[i / 256] ^= (uint8_t)i;
        hivei_owned_free(&allocator, &state);
    }
    CHECK_COMPARE(accepted, >=, manifest.layout.size);
    hivei_snapshot_free(&allocator, &snapshot);
    CHECK_EQUAL(memory.live_blocks, 0);
}

// -- Ending at any moment --

// Both ends share the allocator, so either may be hit. False if the allocation never came.
static bool download_survives_allocation(test_donors *fixture, size_t number) {
    test_swarm *swarm = fixture->swarm;
    hive_error error;
    memory_fail_at(&swarm->memory, number);
    hive_donor *other = hive_donor_open(swarm->nodes[0], "other", &error);
    if (!other) {
        CHECK_EQUAL(error.status, HIVE_E_MEMORY);
    }
    hive_donor_close(other);
    hive_op *op = donors_download(fixture, NULL);
    DONORS_UNTIL(fixture, hive_op_status(op) != HIVE_PENDING);
    bool failed = memory_has_failed(&swarm->memory);
    swarm->memory.failing = 0;
    if (hive_op_status(op) != HIVE_OK) {
        CHECK(failed);
        donors_expect_failure(fixture, op, HIVE_E_MEMORY, "memory");
        op = donors_download(fixture, NULL);
    }
    donors_expect(fixture, op, 123);
    donors_drain(fixture);
    return failed;
}

TEST(download_survives_each_allocation_failing) {
    size_t number = 1;
    for (bool failed = true; failed; number++) {
        test_donors *fixture = donors_open_wide(1, 1, 20000);
        failed = download_survives_allocation(fixture, number);
        donors_close(fixture);
    }
    CHECK_COMPARE(number, >, 100);
}

typedef enum {
    EXIT_FREE_OP,
    EXIT_CLOSE_JOINER,
    EXIT_SWITCH_OFF,
    EXIT_CLOSE_DONOR,
    EXIT_CLOSE_DONORS_NODE,
    EXIT_KINDS
} test_exit_kind;

// False if the download was over before that many events.
static bool download_survives_exit(test_donors *fixture, test_exit_kind kind, int events) {
    test_swarm *swarm = fixture->swarm;
    donors_set_order(fixture);
    hive_op *op = donors_download(fixture, NULL);
    for (int i = 0; i < events && hive_op_status(op) == HIVE_PENDING; i++) {
        donors_step(fixture);
        swarm_step(swarm, swarm_now(swarm) + HIVEI_SECOND);
    }
    bool pending = hive_op_status(op) == HIVE_PENDING;
    if (kind == EXIT_CLOSE_JOINER) {
        swarm_stop(swarm, 2);
        CHECK_EQUAL(hive_op_status(op), pending ? HIVE_E_CLOSED : HIVE_OK);
    } else if (kind == EXIT_SWITCH_OFF) {
        hive_donor_set(fixture->donors[0].donor, false, 0);
    } else if (kind == EXIT_CLOSE_DONOR) {
        hive_donor_close(fixture->donors[0].donor);
        fixture->donors[0].donor = NULL;
    } else if (kind == EXIT_CLOSE_DONORS_NODE) {
        swarm_stop(swarm, 0);
    }
    if (kind <= EXIT_CLOSE_JOINER) {
        hive_op_free(op);
    } else {
        donors_expect(fixture, op, 123);
    }
    donors_drain(fixture);
    donors_close(fixture);
    return pending;
}

TEST(download_can_be_closed_or_freed_at_any_step) {
    for (test_exit_kind kind = 0; kind < EXIT_KINDS; kind++) {
        int events = test_soak ? 0 : (int)kind;
        while (download_survives_exit(donors_open_wide(2, 1, 20000), kind, events)) {
            events += test_soak ? 1 : 13;
        }
        CHECK_COMPARE(events, >, 50);
    }
}

// -- Clients --

// A seed whose donor is off, two donors and a joiner that are clients, and the relays. Behind a
// simulated NAT, the donors have announced themselves before they know that.
static test_donors *donors_open_as_clients(swarm_kind kind, size_t relays) {
    test_swarm *swarm = swarm_open(kind, 1, NULL);
    for (size_t i = 0; i < 3; i++) {
        relayed_add_client(swarm);
    }
    for (size_t i = 0; i < relays; i++) {
        relayed_add_relay(swarm);
    }
    test_donors *fixture = donors_open(swarm, 3, 250000);
    hive_donor_set(fixture->donors[0].donor, false, 0);
    return fixture;
}

TEST(download_passes_between_clients_through_a_relay) {
    FOR_SWARM_KINDS(kind) {
        test_donors *fixture = donors_open_as_clients(kind, 1);
        hive_node **nodes = fixture->swarm->nodes;
        hive_donor_set(fixture->donors[2].donor, false, 0);
        CHECK_EQUAL(donors_expect(fixture, hive_download(nodes[3], "state", NULL), 123), 1);
        CHECK_COMPARE(hivei_relay_server_of(nodes[4])->count, >, 0);
        CHECK_EQUAL(donors_expect(fixture, hive_download(nodes[0], "state", NULL), 123), 1);
        donors_close(fixture);
    }
}

TEST(download_between_clients_survives_the_loss_of_a_donor_or_a_relay) {
    FOR_SEEDS(1, 20) {
        for (int of_relay = 0; of_relay < 2; of_relay++) {
            test_donors *fixture = donors_open_as_clients(SWARM_SIM, 2);
            test_swarm *swarm = fixture->swarm;
            hive_donor_set(fixture->donors[1].donor, true, 1);
            hive_donor_set(fixture->donors[2].donor, !of_relay, 0);
            donors_run(fixture, 20 * HIVEI_SECOND);
            swarm->hosts[1]->traits.up_bytes_per_second = 1e6;
            hive_op *op = hive_download(swarm->nodes[3], "state", NULL);
            donors_await_bytes(fixture, op, 300000);
            size_t relay = swarm->hosts[4]->sent.stream_bytes > 300000 ? 4 : 5;
            swarm_kill(swarm, of_relay ? relay : 1);
            CHECK_EQUAL(donors_expect(fixture, op, 123), of_relay ? 1 : 2);
            donors_close(fixture);
        }
    }
}

TEST(download_from_a_client_with_no_relay_is_out_of_reach) {
    test_donors *fixture = donors_open_as_clients(SWARM_SIM, 0);
    donors_run(fixture, 20 * HIVEI_SECOND);
    hive_op *op = donors_download(fixture, NULL);
    donors_expect_failure(fixture, op, HIVE_E_NOT_FOUND, "relay");
    hive_donor_set(fixture->donors[0].donor, true, 0);
    CHECK_EQUAL(donors_expect(fixture, donors_download(fixture, NULL), 123), 0);
    donors_close(fixture);
}

// >>update_guard: sizes of updates, and what they are measured against

static hivei_guard_entry guard_entry(double norm, double peak) {
    return (hivei_guard_entry){{norm, 8, 1}, {peak, 8, 1}, 0};
}

TEST(update_guard_reference_is_no_bad_minoritys_to_choose) {
    FOR_SEEDS(200, 20000) {
        uint64_t random = test_seed;
        size_t count = 3 + random_next(&random) % 30;
        hivei_guard_entry entries[32];
        for (size_t i = 0; i < count; i++) {
            bool is_bad = i < (count - 1) / 2;
            double norm = !is_bad ? 1 + random_unit(&random) : test_seed % 2 ? 1e30 : 0;
            entries[i] = guard_entry(norm, norm);
        }
        double norm = hivei_guard_reference(entries, count).norm;
        CHECK_COMPARE(norm, >=, 1);
        CHECK_COMPARE(norm, <=, 2);
    }
}

TEST(update_guard_of_a_pair_goes_by_the_past) {
    hivei_guard_entry learned[] = {guard_entry(1e-6, 1e-6), guard_entry(2, 3)};
    CHECK_EQUAL(hivei_guard_reference(learned, 2).norm, 3);
    hivei_guard_entry spoilt[] = {guard_entry(1e25, 3), guard_entry(2, 2)};
    CHECK_EQUAL(hivei_guard_reference(spoilt, 2).norm, 3);
    hivei_guard_entry first[] = {guard_entry(1e25, 0), guard_entry(2, 0)};
    CHECK_EQUAL(hivei_guard_reference(first, 2).norm, 2);
}

TEST(update_guard_allows_for_fewer_samples_and_more_steps) {
    hivei_update_size reference = {2, 100, 4};
    CHECK_EQUAL(hivei_update_excess((hivei_update_size){20, 100, 4}, reference), 10);
    CHECK_EQUAL(hivei_update_excess((hivei_update_size){20, 1, 4}, reference), 1);
    CHECK_EQUAL(hivei_update_excess((hivei_update_size){20, 100, 40}, reference), 1);
    CHECK_EQUAL(hivei_update_excess((hivei_update_size){20, 1e9, 4}, reference), 10);
    CHECK_EQUAL(hivei_update_excess((hivei_update_size){20, 1, 1}, (hivei_update_size){0, 1, 1}),
                0);
}

// >>drift_sketch: rounding passes, and a changed value doesn't

TEST(drift_sketch_tells_one_changed_value_from_the_rounding_of_all) {
    enum {
        COUNT = 5000
    };
    static float copies[2][COUNT];
    hive_simd simd = HIVE_SIMD_SCALAR;
    FOR_SEEDS(50, 5000) {
        uint64_t random = test_seed;
        size_t count = 1 + random_next(&random) % COUNT;
        for (size_t i = 0; i < count; i++) {
            copies[0][i] = (float)(random_unit(&random) - 0.5);
            copies[1][i] = copies[0][i] * (random_next(&random) % 2 ? 1 + 0x1p-22F : 1 - 0x1p-22F);
        }
        const hive_tensor tensors[] = {{.data = copies[0], .count = count},
                                       {.data = copies[1], .count = count}};
        hive_tensors first = {tensors, 1};
        hivei_sketch sketches[2] = {0};
        hivei_sketches_make(simd, NULL, sketches, (hive_tensors){tensors, 2});
        CHECK_EQUAL(hivei_sketches_compare(&sketches[0], &sketches[1], first, 1), 1);
        copies[1][random_next(&random) % count] += 0.01F;
        hivei_sketches_make(simd, NULL, sketches, (hive_tensors){tensors, 2});
        CHECK_EQUAL(hivei_sketches_compare(&sketches[0], &sketches[1], first, 1), 0);
    }
}

// >>model_work_history: forks, work, and which of two models goes on

static void history_step(hivei_history *history, uint64_t membership, size_t steps) {
    for (size_t i = 0; i < steps; i++) {
        hivei_step_time time = {HIVEI_SECOND, HIVEI_SECOND};
        hivei_history_take_step(history, membership, membership + history->step, 1, time);
    }
}

TEST(model_history_counts_the_steps_since_a_fork) {
    FOR_SEEDS(200, 20000) {
        uint64_t random = test_seed;
        hivei_history lines[2] = {0};
        size_t own[2] = {0};
        for (size_t i = 1 + random_next(&random) % 40; i > 0; i--) {
            history_step(&lines[0], random_next(&random), 1 + random_next(&random) % 5);
        }
        lines[1] = lines[0];
        // One of them may go on in the same membership.
        own[0] = random_next(&random) % 3;
        history_step(&lines[0], lines[0].membership, own[0]);
        for (size_t i = random_next(&random) % 20; i > 0; i--) {
            size_t line = random_next(&random) % 2;
            own[line] += 3;
            history_step(&lines[line], random_next(&random), 3);
        }
        CHECK_EQUAL(hivei_history_lacks(&lines[0], &lines[1]), own[1]);
        CHECK_EQUAL(hivei_history_lacks(&lines[1], &lines[0]), own[0]);
    }
}

TEST(model_history_does_not_take_a_forgotten_branch_to_be_shared) {
    hivei_history model = {0};
    history_step(&model, 1, 10);
    hivei_history other = model;
    history_step(&other, 2, 7);
    for (uint64_t membership = 3; membership < 3 + 2 * HIVEI_BRANCHES; membership++) {
        history_step(&model, membership, 1);
    }
    CHECK_EQUAL(hivei_history_lacks(&model, &other), 7);
}

// Its work is in seconds.
static hivei_model_claim history_claim(uint64_t origin, bool from_file, size_t work, bool stepping,
                                       int64_t joined_at) {
    hivei_model_claim claim = {{.origin = origin, .from_file = from_file}, stepping, joined_at};
    claim.history.hash = (uint64_t)joined_at;
    history_step(&claim.history, (uint64_t)joined_at, work);
    return claim;
}

TEST(model_history_settles_each_meeting_as_the_manual_says) {
    const uint64_t nothing[] = {4 | HIVEI_ORIGIN_NOTHING, 8 | HIVEI_ORIGIN_NOTHING};
    const uint64_t file[] = {4 | HIVEI_ORIGIN_FILE, 8 | HIVEI_ORIGIN_FILE};
    const hivei_model_claim young = history_claim(nothing[0], false, 59, true, 1);
    const hivei_model_claim old = history_claim(nothing[0], false, 61, true, 1);
    const hivei_model_claim tuned = history_claim(file[0], true, 10, true, 1);
    const struct {
        hivei_model_claim run;
        hivei_model_claim newcomer;
        hivei_resolution resolutions[2];
    } meetings[] = {
        {young, history_claim(0, false, 0, false, 2), {HIVEI_RESOLVED_KEEP, HIVEI_RESOLVED_LOAD}},
        {young,
         history_claim(file[1], true, 0, false, 2),
         {HIVEI_RESOLVED_LOAD, HIVEI_RESOLVED_KEEP}},
        {old,
         history_claim(file[1], true, 0, false, 2),
         {HIVEI_RESOLVED_KEEP, HIVEI_RESOLVED_LOAD}},
        {young,
         history_claim(nothing[1], true, 9, false, 2),
         {HIVEI_RESOLVED_KEEP, HIVEI_RESOLVED_LOAD}},
        {old,
         history_claim(nothing[1], true, 99, false, 2),
         {HIVEI_RESOLVED_LOAD, HIVEI_RESOLVED_KEEP}},
        {tuned,
         history_claim(file[1], true, 9, false, 2),
         {HIVEI_RESOLVED_KEEP, HIVEI_RESOLVED_LOAD}},
        {tuned,
         history_claim(file[1], true, 11, false, 2),
         {HIVEI_RESOLVED_KEEP, HIVEI_RESOLVED_LEAVE}},
        {tuned,
         history_claim(file[0], true, 11, false, 2),
         {HIVEI_RESOLVED_LOAD, HIVEI_RESOLVED_KEEP}},
        {tuned,
         history_claim(file[1], true, 11, true, 2),
         {HIVEI_RESOLVED_APART, HIVEI_RESOLVED_APART}}};
    for (size_t i = 0; i < HIVEI_COUNT(meetings); i++) {
        CHECK_EQUAL(hivei_resolve_claims(&meetings[i].run, &meetings[i].newcomer),
                    meetings[i].resolutions[0]);
        CHECK_EQUAL(hivei_resolve_claims(&meetings[i].newcomer, &meetings[i].run),
                    meetings[i].resolutions[1]);
    }
}

static hivei_history history_of_longest_encoding(void) {
    hivei_history history = {INT64_MAX, UINT64_MAX, UINT64_MAX, INT64_MAX, .from_file = true};
    history.work = HIVEI_MAX_WORK;
    history.age = HIVEI_MAX_WORK;
    history.membership = UINT64_MAX;
    history.branch_count = HIVEI_BRANCHES;
    return history;
}

// >>warnings_fixture: keeps what nodes warn of

typedef struct {
    char text[16384];
    size_t size;
} test_warnings;

static void warnings_keep(hive_log_level level, const char *line, void *user) {
    test_warnings *warnings = user;
    if (level == HIVE_LOG_WARNING && warnings->size + strlen(line) + 2 <= sizeof warnings->text) {
        warnings->size += (size_t)sprintf(warnings->text + warnings->size, "%s\n", line);
    }
}

// For the nodes that the swarm starts from here on.
static void warnings_listen(test_warnings *warnings, test_swarm *swarm) {
    swarm->config.log = warnings_keep;
    swarm->config.log_user = warnings;
}

// >>run_checkpoint: what a run's checkpoint records, and what a save does to the file that is there

typedef struct {
    checkpoint_temp temp;
    test_swarm *swarm;
    test_warnings warnings;
} save_fixture;

static void save_fixture_open(save_fixture *fixture) {
    *fixture = (save_fixture){checkpoint_temp_open(), .swarm = swarm_open(SWARM_SIM, 0, NULL)};
    warnings_listen(&fixture->warnings, fixture->swarm);
    swarm_add(fixture->swarm, NULL);
}

static void save_fixture_close(save_fixture *fixture) {
    swarm_close(fixture->swarm);
    checkpoint_temp_close(&fixture->temp);
}

// Its one weight is its step.
static void save_history(save_fixture *fixture, const hivei_history *history) {
    float weight = (float)history->step;
    const hive_tensor tensor = {.data = &weight, .count = 1, .name = "weight"};
    hivei_run_info label = {hivei_bytes_of_text("run"), .history = *history};
    CHECK_EQUAL(hivei_run_checkpoint_save(fixture->swarm->nodes[0], fixture->temp.path, &label,
                                          (hive_tensors){&tensor, 1}, NULL),
                HIVE_OK);
}

static hive_status load_history(save_fixture *fixture, const char *path, const char *name,
                                hivei_history *history, hive_error *error) {
    hive_node *node = fixture->swarm->nodes[0];
    hivei_owned_bundle file = {0};
    hivei_run_info label = {0};
    hive_status status =
        hivei_run_checkpoint_load(node, path, hivei_bytes_of_text(name), &file, &label, error);
    hivei_owned_free(&node->allocator, &file);
    *history = label.history;
    return status;
}

// The steps of the file at the path, and of the one beside it or 0. Removes that one.
static void expect_saved_steps(save_fixture *fixture, uint64_t at_path, uint64_t beside) {
    hivei_history history;
    glob_t kept;
    CHECK_EQUAL(load_history(fixture, fixture->temp.path, "run", &history, NULL), HIVE_OK);
    CHECK_EQUAL(history.step, at_path);
    glob(checkpoint_beside(&fixture->temp, "model.kept-*").text, 0, NULL, &kept);
    CHECK_EQUAL(kept.gl_pathc, beside > 0);
    CHECK_EQUAL(strstr(fixture->warnings.text, "both are kept") != NULL, beside > 0);
    if (beside > 0) {
        CHECK_EQUAL(load_history(fixture, kept.gl_pathv[0], "run", &history, NULL), HIVE_OK);
        CHECK_EQUAL(history.step, beside);
        CHECK_EQUAL(unlink(kept.gl_pathv[0]), 0);
    }
    globfree(&kept);
    fixture->warnings = (test_warnings){0};
}

TEST(run_checkpoint_save_keeps_a_file_with_work_that_the_model_lacks) {
    save_fixture fixture;
    save_fixture_open(&fixture);
    hivei_history run = {0};
    hivei_history foreign = {0};
    history_step(&run, 1, 10);
    history_step(&foreign, 2, 3);
    hivei_history straggler = run;
    save_history(&fixture, &run);
    history_step(&run, 3, 20);
    save_history(&fixture, &run);
    expect_saved_steps(&fixture, 30, 0);
    history_step(&straggler, 4, 5);
    save_history(&fixture, &straggler);
    history_step(&straggler, 4, 1);
    save_history(&fixture, &straggler);
    expect_saved_steps(&fixture, 30, 16);
    history_step(&straggler, 4, 24);
    save_history(&fixture, &straggler);
    expect_saved_steps(&fixture, 40, 30);
    save_history(&fixture, &foreign);
    expect_saved_steps(&fixture, 3, 40);
    save_fixture_close(&fixture);
}

// As in a federation, whose membership stays the same through a partition.
TEST(run_checkpoint_save_keeps_a_file_with_more_work_and_fewer_steps) {
    save_fixture fixture;
    save_fixture_open(&fixture);
    hivei_history lone_peer = {0};
    history_step(&lone_peer, 1, 10);
    hivei_history rest = lone_peer;
    hivei_history_take_step(&rest, 1, 1, 100, (hivei_step_time){HIVEI_SECOND, HIVEI_SECOND});
    history_step(&lone_peer, 1, 5);
    save_history(&fixture, &rest);
    save_history(&fixture, &lone_peer);
    expect_saved_steps(&fixture, 11, 15);
    save_fixture_close(&fixture);
}

TEST(run_checkpoint_save_beside_a_file_replaces_no_later_one_there) {
    save_fixture fixture;
    save_fixture_open(&fixture);
    hivei_history steps[3] = {0};
    glob_t kept;
    for (size_t i = 0; i < HIVEI_COUNT(steps); i++) {
        history_step(&steps[i], 1, 30 - 10 * i);
        save_history(&fixture, &steps[i]);
    }
    glob(checkpoint_beside(&fixture.temp, "model.kept-*").text, 0, NULL, &kept);
    CHECK_EQUAL(kept.gl_pathc, 2);
    CHECK_EQUAL(unlink(kept.gl_pathv[0]), 0);
    CHECK_EQUAL(unlink(kept.gl_pathv[1]), 0);
    globfree(&kept);
    save_fixture_close(&fixture);
}

// The temporary file takes the last descriptor.
TEST(run_checkpoint_save_replaces_no_file_that_it_cannot_look_at) {
    save_fixture fixture;
    save_fixture_open(&fixture);
    hivei_history run = {0};
    history_step(&run, 1, 10);
    save_history(&fixture, &run);
    struct rlimit usual;
    CHECK_EQUAL(getrlimit(RLIMIT_NOFILE, &usual), 0);
    int last = dup(0);
    close(last);
    CHECK_EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)last + 1, usual.rlim_max}), 0);
    hivei_run_info blank = {.name = hivei_bytes_of_text("run")};
    hive_status status = hivei_run_checkpoint_save(fixture.swarm->nodes[0], fixture.temp.path,
                                                   &blank, (hive_tensors){NULL, 0}, NULL);
    CHECK_EQUAL(setrlimit(RLIMIT_NOFILE, &usual), 0);
    CHECK_EQUAL(status, HIVE_E_SYSTEM);
    expect_saved_steps(&fixture, 10, 0);
    save_fixture_close(&fixture);
}

TEST(run_checkpoint_save_replaces_its_own_last_file_after_any_churn) {
    save_fixture fixture;
    save_fixture_open(&fixture);
    hivei_history run = {0};
    history_step(&run, 1, 10);
    save_history(&fixture, &run);
    for (uint64_t membership = 2; membership < 102; membership++) {
        history_step(&run, membership, 1);
    }
    save_history(&fixture, &run);
    expect_saved_steps(&fixture, 110, 0);
    save_fixture_close(&fixture);
}

TEST(run_checkpoint_under_another_name_begins_an_origin_with_the_step_and_no_work) {
    save_fixture fixture;
    save_fixture_open(&fixture);
    hivei_history run = {0};
    hivei_history loaded[3];
    history_step(&run, 1, 10);
    save_history(&fixture, &run);
    const char *names[] = {"run", "second", "third"};
    for (size_t i = 0; i < HIVEI_COUNT(names); i++) {
        CHECK_EQUAL(load_history(&fixture, fixture.temp.path, names[i], &loaded[i], NULL), HIVE_OK);
        CHECK_EQUAL(loaded[i].step, 10);
        CHECK(loaded[i].from_file);
        CHECK_EQUAL(loaded[i].work, i == 0 ? run.work : 0);
        CHECK_EQUAL(loaded[i].origin == run.origin, i == 0);
    }
    CHECK_COMPARE(loaded[1].origin, !=, loaded[2].origin);
    save_fixture_close(&fixture);
}

// A change may leave the file as good as it was, or make plain weights of it. It never gives the
// run's origin with another weight or history.
TEST(run_checkpoint_with_any_byte_changed_is_not_taken_for_the_run) {
    save_fixture fixture;
    save_fixture_open(&fixture);
    hivei_history run = {0};
    history_step(&run, 1, 10);
    save_history(&fixture, &run);
    uint8_t bytes[2048];
    size_t size = 0;
    size_t told = 0;
    CHECK_EQUAL(hivei_file_read(fixture.temp.path, bytes, sizeof bytes, &size), 0);
    int file = open(fixture.temp.path, O_WRONLY);
    for (size_t at = 0; at < size; at++) {
        uint8_t changed = bytes[at] ^ 1;
        hivei_history loaded;
        hive_error error;
        CHECK_EQUAL(pwrite(file, &changed, 1, (off_t)at), 1);
        if (load_history(&fixture, fixture.temp.path, "run", &loaded, &error) == HIVE_OK) {
            CHECK_COMPARE(at, <, size - sizeof(float));
            if (loaded.origin == run.origin) {
                CHECK_EQUAL(loaded.work, run.work);
                CHECK_EQUAL(loaded.step, 10);
            }
        } else {
            told += strstr(error.message, "hive average") != NULL;
        }
        CHECK_EQUAL(pwrite(file, &bytes[at], 1, (off_t)at), 1);
    }
    close(file);
    CHECK_COMPARE(told, >, 100);
    save_fixture_close(&fixture);
}

TEST(run_checkpoint_save_removes_the_temporary_files_of_dead_writers_and_no_other_file) {
    checkpoint_temp temp = checkpoint_temp_open();
    const char *names[] = {"model.0123456789abcdef.tmp", "model.0123456789abcdee.tmp",
                           "model.my-own-old-notes.tmp", "other.0123456789abcdef.tmp"};
    int files[HIVEI_COUNT(names)];
    for (size_t i = 0; i < HIVEI_COUNT(names); i++) {
        files[i] = open(checkpoint_beside(&temp, names[i]).text, O_CREAT | O_WRONLY, 0600);
    }
    CHECK_EQUAL(flock(files[1], LOCK_EX), 0);
    CHECK_EQUAL(hive_checkpoint_save(temp.path, safetensors_sample(), NULL), HIVE_OK);
    for (size_t i = 0; i < HIVEI_COUNT(names); i++) {
        CHECK_EQUAL(unlink(checkpoint_beside(&temp, names[i]).text) == 0, i > 0);
        close(files[i]);
    }
    checkpoint_temp_close(&temp);
}

// >>train_progress: records under a run, and their totals

static hivei_presence *progress_write(test_swarm *swarm, size_t index, uint64_t step,
                                      uint64_t samples, double rate) {
    hive_node *node = swarm->nodes[index];
    hivei_enter(node);
    hivei_presence *presence = hivei_progress_open(node, hivei_bytes_of_text("run"), NULL);
    CHECK(presence);
    hivei_progress_publish(presence->node, presence, step, samples, rate, 1000);
    hivei_leave(node);
    SWARM_UNTIL(swarm, presence->was_put && !presence->put);
    return presence;
}

static hive_op *progress_fetch(test_swarm *swarm, size_t peer_count) {
    hive_op *op = hive_progress(swarm->nodes[0], " run\r\n");
    CHECK_OP(swarm, op, HIVE_OK);
    CHECK_EQUAL(hive_op_run_progress(op)->peer_count, peer_count);
    return op;
}

TEST(train_progress_adds_up_the_peers_at_the_swarms_step) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 5, NULL);
        hive_op *op = progress_fetch(swarm, 0);
        CHECK_COMPARE(hive_op_run_progress(op)->next_step_ms, <, 0);
        hive_op_free(op);
        progress_write(swarm, 1, 7, 100, 1);
        progress_write(swarm, 2, 7, 300, 3);
        progress_write(swarm, 3, 0, 0, 0);
        progress_write(swarm, 4, 0, 0, 0);
        op = progress_fetch(swarm, 4);
        const hive_run_progress *totals = hive_op_run_progress(op);
        CHECK_EQUAL(totals->step, 7);
        CHECK_EQUAL(totals->samples, 400);
        CHECK_EQUAL(totals->target_batch_size, 1000);
        CHECK_EQUAL(totals->samples_per_second, 4);
        CHECK_COMPARE(totals->next_step_ms, <=, 150000);
        CHECK_COMPARE(totals->next_step_ms, >=, 120000);
        CHECK_COMPARE(hivei_id_compare(&totals->peers[0].id, &totals->peers[1].id), <, 0);
        hive_op_free(op);
        swarm_close(swarm);
    }
}

TEST(train_progress_is_not_moved_by_an_absurd_or_malformed_record) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 4, NULL);
    progress_write(swarm, 1, 7, 100, 1);
    progress_write(swarm, 2, 1000000000, 999999, 1e9);
    hive_put_options owned = {.owned = true};
    for (size_t i = 2; i < 4; i++) {
        hive_op *put = hive_dht_put(swarm->nodes[i], "run_progress", "\x80", 1, &owned);
        CHECK_OP(swarm, put, i == 2 ? HIVE_E_SCHEMA : HIVE_OK);
        hive_op_free(put);
    }
    hive_op *op = progress_fetch(swarm, 2);
    const hive_run_progress *totals = hive_op_run_progress(op);
    CHECK_EQUAL(totals->step, 7);
    CHECK_EQUAL(totals->samples, 100);
    CHECK_EQUAL(totals->samples_per_second, 1);
    hive_op_free(op);
    swarm_close(swarm);
}

TEST(train_progress_refuses_a_bad_name) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    char name[HIVE_MAX_RUN_BYTES + 2] = "";
    memset(name, 'x', sizeof name - 1);
    const char *names[] = {NULL, "a#b", name, name + 1};
    const hive_status expected[] = {HIVE_E_INVALID, HIVE_E_INVALID, HIVE_E_LIMIT, HIVE_OK};
    for (size_t i = 0; i < HIVEI_COUNT(names); i++) {
        hive_op *op = hive_progress(swarm->nodes[0], names[i]);
        CHECK_OP(swarm, op, expected[i]);
        CHECK_EQUAL(!hive_op_run_progress(op), expected[i] != HIVE_OK);
        hive_op_free(op);
    }
    swarm_close(swarm);
}

// >>training_fixture: a swarm in which each node has a trainer and a small model
//
// The loss is half the squared distance from a goal, and each sample adds noise to the gradient.
// A batch takes time on the swarm's clock, during which the node is polled only if `threaded`.

enum {
    TRAINING_MAX_PEERS = 32,
    TRAINING_LOG_BATCHES = 4096,
    MODEL_SIZE = 300,
    MODEL_BIASES = 20
};

typedef struct {
    float weights[MODEL_SIZE];
    float variance[4];
    float first_moment[MODEL_SIZE];
    float second_moment[MODEL_SIZE];
    int64_t updates;
} test_model;

typedef struct {
    test_model model;
    float gradients[MODEL_SIZE];
    float means[MODEL_SIZE];
    hive_trainer *trainer;
    bool keeps_means;
    bool on_device;
    test_device *device; // has a copy of all up to `trainer`, which is what the trainer is given
    size_t epoch;        // it finishes after as many batches; 0 for never
    size_t batch;
    int64_t batch_time;
    bool threaded;
    bool poisoned;            // its batches are not finite
    float drift;              // added by each update, as another compiler's rounding would be
    float excess;             // its gradients are 1 + this times what they should be
    hive_tensor extra_state;  // more optimizer state, which the test owns
    hive_tensor extra_buffer; // likewise
    hive_tensor extra_gradient;

    bool computing;
    bool held; // the fixture makes no call for it
    int64_t ready_at;
    hive_status status;
    hive_error error;
    hive_advice advice;
    size_t loads;
    size_t batches;
    size_t skips;
    size_t refusals;
} training_peer;

typedef struct {
    uint64_t step;
    uint64_t seed;
    size_t samples;
} test_batch;

typedef struct test_training {
    test_swarm *swarm;
    hive_trainer_config config;
    training_peer pattern; // for those that start later
    bool adam;
    bool same_start;
    bool eager; // peers go from an APPLY straight to a batch
    uint64_t random;
    void (*answered)(struct test_training *run, size_t index); // before the peer acts on it
    void *user;
    training_peer peers[TRAINING_MAX_PEERS];
    test_batch log[TRAINING_LOG_BATCHES];
    size_t logged;
} test_training;

// -- The model --

static void model_start(test_model *model, uint64_t seed) {
    memset(model, 0, sizeof *model);
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        model->weights[i] = (float)(2 * random_unit(&seed) - 1);
    }
}

static double model_goal(size_t index) {
    return (double)(index % 7) - 3;
}

static double model_gradient(double weight, size_t index, uint64_t *seed) {
    return weight - model_goal(index) + random_unit(seed) - 0.5;
}

static void model_compute(test_model *model, float *gradients, uint64_t seed) {
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        gradients[i] = (float)model_gradient(model->weights[i], i, &seed);
    }
    for (size_t i = 0; i < HIVEI_COUNT(model->variance); i++) {
        model->variance[i] = 0.5F * model->variance[i] + 0.5F * gradients[i] * gradients[i];
    }
}

static float model_root(float square) {
    float root = 1 + square;
    for (int i = 0; i < 12; i++) {
        root = (root + square / root) / 2;
    }
    return root;
}

// SGD, or Adam without its correction of the bias.
static void model_update(test_model *model, const float *gradients, bool adam) {
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        float gradient = gradients[i];
        model->first_moment[i] = 0.5F * model->first_moment[i] + 0.5F * gradient;
        model->second_moment[i] = 0.9F * model->second_moment[i] + 0.1F * gradient * gradient;
        model->weights[i] -=
            0.1F * (adam ? model->first_moment[i] / model_root(model->second_moment[i]) : gradient);
    }
    model->updates++;
}

// The mean distance from the goal, which starts at about 1.8.
static double model_error(const test_model *model) {
    double sum = 0;
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        sum += distance(model->weights[i], model_goal(i));
    }
    return sum / MODEL_SIZE;
}

static bool same_bytes(const void *left, const void *right, size_t size) {
    return memcmp(left, right, size) == 0;
}

// -- Peers --

// The fixture computes in main memory, so it copies to the device before a call, and back after it.
static void training_copy_device(training_peer *peer, bool to_device) {
    test_device *device = peer->device;
    if (device) {
        device_copy(device, to_device ? device->memory : (void *)peer,
                    to_device ? (void *)peer : device->memory, device->size);
    }
}

// On a node that is open. NULL on failure.
static hive_trainer *training_open_peer(training_peer *peer, hive_node *node,
                                        hive_trainer_config config) {
    test_model *model = &peer->model;
    const size_t count = MODEL_SIZE - MODEL_BIASES;
    const int64_t shape[] = {(int64_t)count / 10, 10};
    hive_tensor parameters[] = {
        {.data = model->weights, .count = count, .name = "w", .shape = shape, .dimensions = 2},
        {.data = model->weights + count, .count = MODEL_BIASES}};
    hive_tensor gradients[] = {{.data = peer->gradients, .count = count},
                               {.data = peer->gradients + count, .count = MODEL_BIASES},
                               peer->extra_gradient};
    hive_tensor means[] = {{.data = peer->means, .count = count},
                           {.data = peer->means + count, .count = MODEL_BIASES}};
    hive_tensor state[] = {{.data = model->first_moment, .count = MODEL_SIZE, .name = "w"},
                           {.data = &model->updates, .count = 1, .dtype = HIVE_I64},
                           peer->extra_state};
    hive_tensor statistic = {.data = model->second_moment, .count = MODEL_SIZE, .name = "w"};
    hive_tensor buffers[] = {{.data = model->variance, .count = 4, .name = "variance"},
                             peer->extra_buffer};
    hive_tensor *movable[] = {parameters, parameters + 1, gradients, gradients + 1, means,
                              means + 1,  state,          state + 1, &statistic,    buffers};
    peer->device = peer->on_device ? device_open(peer, offsetof(training_peer, trainer), 0) : NULL;
    for (size_t i = 0; i < HIVEI_COUNT(movable); i++) {
        *movable[i] = device_tensor(peer->device, peer, *movable[i]);
    }
    config.parameters = (hive_tensors){parameters, 2};
    config.gradients = (hive_tensors){gradients, peer->extra_gradient.count ? 3 : 2};
    config.gradient_means = (hive_tensors){means, peer->keeps_means ? 2 : 0};
    config.optimizer_state = (hive_tensors){state, peer->extra_state.count ? 3 : 2};
    config.statistics = (hive_tensors){&statistic, 1};
    config.buffers = (hive_tensors){buffers, peer->extra_buffer.count ? 2 : 1};
    peer->trainer = hive_trainer_open(node, &config, &peer->error);
    peer->status = peer->trainer ? HIVE_OK : peer->error.status;
    training_copy_device(peer, false);
    return peer->trainer;
}

// Opens the node too, unless it is there. Its trainer is NULL on failure.
static training_peer *training_try_start(test_training *run, size_t index) {
    test_swarm *swarm = run->swarm;
    training_peer *peer = &run->peers[index];
    *peer = run->pattern;
    model_start(&peer->model, run->same_start ? 1 : random_next(&run->random));
    training_open_peer(peer,
                       swarm->nodes[index] ? swarm->nodes[index] : swarm_start(swarm, index, NULL),
                       run->config);
    return peer;
}

static training_peer *training_start(test_training *run, size_t index) {
    training_peer *peer = training_try_start(run, index);
    if (!peer->trainer) {
        FAIL("%s", peer->error.message);
    }
    return peer;
}

// The run takes over the swarm, and has no peers yet.
static test_training *training_open(test_swarm *swarm, hive_trainer_config config) {
    test_training *run = sim_allocate(sizeof *run);
    run->swarm = swarm;
    swarm->timeout = 100 * HIVEI_SECOND;
    run->config = config;
    run->config.run = "training";
    run->config.nonblocking = true;
    run->random = test_seed;
    run->pattern.batch = 8;
    run->pattern.batch_time = swarm->world ? 10 * HIVEI_MILLISECOND : 0;
    run->pattern.threaded = true;
    return run;
}

// Starts peers on the next nodes.
static void training_grow(test_training *run, size_t count) {
    for (size_t i = 0; i < count; i++) {
        training_start(run, run->swarm->count);
    }
}

// Closes the trainer and its node in good order.
static void training_stop(test_training *run, size_t index) {
    hive_trainer_close(run->peers[index].trainer);
    device_close(run->peers[index].device);
    run->peers[index].trainer = NULL;
    run->peers[index].device = NULL;
    swarm_stop(run->swarm, index);
}

static void training_kill(test_training *run, size_t index) {
    swarm_kill(run->swarm, index);
    training_stop(run, index);
}

static void training_close(test_training *run) {
    for (size_t i = 0; i < run->swarm->count; i++) {
        training_stop(run, i);
    }
    swarm_close(run->swarm);
    free(run);
}

// -- Running --

static void training_compute(test_training *run, size_t index) {
    training_peer *peer = &run->peers[index];
    model_compute(&peer->model, peer->gradients, peer->advice.seed);
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        peer->gradients[i] *= 1 + peer->excess;
    }
    if (peer->poisoned) {
        hivei_store32(&peer->gradients[MODEL_SIZE - 1], 0x7fc00000);
        hivei_store32(&peer->model.variance[0], 0x7f800000);
    } else if (run->logged < TRAINING_LOG_BATCHES) {
        run->log[run->logged++] = (test_batch){peer->advice.step, peer->advice.seed, peer->batch};
    }
    double share = (double)peer->batch / (double)(peer->advice.accumulated + peer->batch);
    for (size_t i = 0; i < MODEL_SIZE && peer->keeps_means; i++) {
        double earlier = peer->advice.accumulated > 0 ? peer->means[i] : 0;
        peer->means[i] = (float)(earlier + share * (peer->gradients[i] - earlier));
    }
    peer->batches++;
    peer->computing = true;
    peer->ready_at = swarm_now(run->swarm) + peer->batch_time;
    swarm_pause(run->swarm, index, !peer->threaded);
}

// One turn of a user's loop.
static void training_call(test_training *run, size_t index) {
    training_peer *peer = &run->peers[index];
    size_t samples = peer->computing ? peer->batch : 0;
    peer->computing = false;
    swarm_pause(run->swarm, index, false);
    training_copy_device(peer, true);
    peer->status = hive_trainer_next(peer->trainer, samples, &peer->advice, &peer->error);
    training_copy_device(peer, false);
    if (peer->status != HIVE_OK) {
        return;
    }
    hive_action action = peer->advice.action;
    peer->loads += action == HIVE_LOADED;
    peer->skips += peer->advice.skipped;
    peer->refusals += peer->advice.refused;
    if (run->answered) {
        run->answered(run, index);
    }
    if (action == HIVE_APPLY) {
        model_update(&peer->model, peer->gradients, run->adam);
        peer->model.weights[0] += peer->drift;
    }
    training_copy_device(peer, true);
    if (peer->epoch > 0 && peer->batches == peer->epoch) {
        hive_trainer_finish(peer->trainer);
    } else if (action != HIVE_DONE && (action != HIVE_APPLY || run->eager)) {
        training_compute(run, index);
    }
}

static bool training_peer_is_done(const training_peer *peer) {
    return peer->status == HIVE_OK && peer->advice.action == HIVE_DONE;
}

// Makes the calls that are due, or else runs the swarm a little. False once the deadline has come.
static bool training_step(test_training *run, int64_t deadline) {
    int64_t until = deadline;
    bool called = false;
    for (size_t i = 0; i < run->swarm->count; i++) {
        training_peer *peer = &run->peers[i];
        if (!peer->trainer || peer->held || peer->status < 0) {
            continue;
        }
        bool waits = peer->status == HIVE_PENDING || training_peer_is_done(peer);
        if (waits ? peer->trainer->peer.woken : peer->ready_at <= swarm_now(run->swarm)) {
            training_call(run, i);
            called = true;
        } else if (!waits) {
            until = HIVEI_MIN(until, peer->ready_at);
        }
    }
    if (!called) {
        swarm_step(run->swarm, until);
    }
    return swarm_now(run->swarm) < deadline;
}

static void training_run(test_training *run, int64_t duration) {
    int64_t deadline = swarm_now(run->swarm) + duration;
    while (training_step(run, deadline)) {
    }
}

static void training_fail(const test_training *run, const char *condition, int line) {
    for (size_t i = 0; i < run->swarm->count; i++) {
        const training_peer *peer = &run->peers[i];
        if (peer->trainer) {
            const hivei_train_peer *inner = &peer->trainer->peer;
            printf("     peer %zu: step %llu, phase %d, blocker %d, %s\n", i,
                   (unsigned long long)inner->history.step, inner->phase, inner->blocker,
                   peer->status < 0 ? peer->error.message : inner->round_error.message);
        }
    }
    FAIL("gave up at line %d waiting for %s", line, condition);
}

#define TRAINING_UNTIL(run, condition)                                                             \
    for (int64_t training_deadline = swarm_now((run)->swarm) + (run)->swarm->timeout;              \
         swarm_is_waiting(condition);)                                                             \
    (training_step(run, training_deadline) || (condition)                                          \
         ? (void)0                                                                                 \
         : training_fail(run, #condition, __LINE__))

// Whether every peer that is open has been told of this step, or that it is done.
static bool training_has_reached(const test_training *run, uint64_t step) {
    for (size_t i = 0; i < run->swarm->count; i++) {
        const training_peer *peer = &run->peers[i];
        if (peer->trainer && peer->status < 0) {
            FAIL("peer %zu: %s", i, peer->error.message);
        }
        if (peer->trainer && peer->advice.step < step && !training_peer_is_done(peer)) {
            return false;
        }
    }
    return true;
}

// Runs to the end, checks that all hold one model, and returns that.
static const test_model *training_finish(test_training *run) {
    TRAINING_UNTIL(run, training_has_reached(run, UINT64_MAX));
    const test_model *first = NULL;
    for (size_t i = 0; i < run->swarm->count; i++) {
        const training_peer *peer = &run->peers[i];
        if (peer->trainer) {
            first = first ? first : &peer->model;
            CHECK(run->config.steps == 0 || peer->advice.step == run->config.steps);
            CHECK(same_bytes(peer->model.weights, first->weights, sizeof first->weights));
            CHECK(same_bytes(peer->model.variance, first->variance, sizeof first->variance));
        }
    }
    CHECK(first);
    return first;
}

static size_t training_loads(const test_training *run) {
    size_t loads = 0;
    for (size_t i = 0; i < run->swarm->count; i++) {
        loads += run->peers[i].loads;
    }
    return loads;
}

// Every mode, plain and then with overlap.
static hive_trainer_config training_mode(uint64_t number, uint64_t steps) {
    hive_trainer_config config = {.mode = (hive_mode)(number % 3), .overlap = number / 3 % 2};
    config.target_batch_size = 64;
    config.local_steps = 3;
    config.steps = steps;
    return config;
}

enum {
    TRAINING_MODES = 6
};

// A simulated run whose peers start from the same weights, and wait for each other.
static test_training *training_open_equal(size_t count, hive_trainer_config config) {
    config.min_peers = (int)count;
    test_training *run = training_open(swarm_open_wide(2000), config);
    run->same_start = true;
    training_grow(run, count);
    return run;
}

// -- What one process would have done --

// One process's SGD step, in double precision, on all the batches that the log has for the step.
static size_t reference_step(const test_training *run, uint64_t step, double *weights) {
    double sums[MODEL_SIZE] = {0};
    size_t samples = 0;
    for (size_t batch = 0; batch < run->logged; batch++) {
        test_batch logged = run->log[batch];
        for (size_t i = 0; i < MODEL_SIZE && logged.step == step; i++) {
            sums[i] += (double)logged.samples * model_gradient(weights[i], i, &logged.seed);
        }
        samples += logged.step == step ? logged.samples : 0;
    }
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        weights[i] -= 0.1 * sums[i] / (double)samples;
    }
    return samples;
}

// The worst distance of the run's last model from one process's.
static double reference_distance(test_training *run) {
    const test_model *trained = training_finish(run);
    test_model start;
    double weights[MODEL_SIZE];
    model_start(&start, 1);
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        weights[i] = start.weights[i];
    }
    for (uint64_t step = 0; step < run->config.steps; step++) {
        CHECK_COMPARE(reference_step(run, step, weights), >=, run->config.target_batch_size);
    }
    double worst = 0;
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        worst = HIVEI_MAX(worst, distance(weights[i], trained->weights[i]));
    }
    return worst;
}

// >>train_quotas: quotas that reach the target, and no more

TEST(train_pace_quotas_reach_the_target_together_and_waste_no_batch) {
    FOR_SEEDS(300, 100000) {
        uint64_t random = test_seed;
        hivei_pace paces[8];
        hivei_quota quotas[8];
        size_t count = 1 + random_next(&random) % 8;
        uint64_t target = 1000 + random_next(&random) % 100000;
        uint64_t largest = 0;
        for (size_t i = 0; i < count; i++) {
            paces[i].batch = 1 + random_next(&random) % 100;
            paces[i].done = random_next(&random) % 2 * paces[i].batch;
            paces[i].batch_time = 1 + (int64_t)(random_next(&random) % 100000);
            largest = HIVEI_MAX(largest, paces[i].batch);
        }
        hivei_paces_divide(paces, count, (hivei_goal){target, false}, quotas);
        uint64_t total = 0;
        for (size_t i = 0; i < count; i++) {
            uint64_t work = HIVEI_MAX(quotas[i].work, paces[i].done);
            total += work;
            CHECK_COMPARE(work, >, 0);
            CHECK_COMPARE(hivei_pace_time_for(&paces[i], work), <=,
                          HIVEI_MAX(quotas[i].time, paces[i].batch_time));
        }
        CHECK_COMPARE(total, >=, target);
        CHECK_COMPARE(total, <, target + largest);
    }
}

// >>train_leader: whose model is the run's, and who is waited for

static test_training *training_open_mixed(size_t count, hive_trainer_config config) {
    test_training *run = training_open(swarm_open_wide(2000), config);
    training_grow(run, count);
    return run;
}

TEST(train_leader_peers_with_different_weights_agree_on_one_model) {
    FOR_SEEDS(TRAINING_MODES, 20 * TRAINING_MODES) {
        hive_trainer_config config = training_mode(test_seed, 30);
        config.min_peers = test_seed % 4 ? 4 : 1;
        test_training *run = training_open_mixed(4, config);
        CHECK_COMPARE(model_error(training_finish(run)), <, 0.3);
        if (config.min_peers != 1) {
            CHECK_EQUAL(training_loads(run), 3);
        }
        training_close(run);
    }
}

// What each peer held when it was last asked for a step's first batch.
typedef struct {
    test_model models[TRAINING_MAX_PEERS][2];
    uint64_t steps[TRAINING_MAX_PEERS];
    uint64_t loaded_at;
    size_t compared;
} test_joining;

static void compare_with_joiner(test_training *run, size_t index) {
    test_joining *joining = run->user;
    const training_peer *peer = &run->peers[index];
    uint64_t step = peer->advice.step;
    if (peer->advice.action == HIVE_APPLY || step == joining->steps[index]) {
        return;
    }
    joining->steps[index] = step;
    joining->models[index][step % 2] = peer->model;
    joining->loaded_at = peer->advice.action == HIVE_LOADED ? step : joining->loaded_at;
    if (joining->loaded_at > 0 && joining->steps[0] == step && joining->steps[2] == step) {
        test_model joiner = joining->models[2][step % 2];
        // A donor's running variance has moved on with its batches.
        if (step == joining->loaded_at) {
            memcpy(joiner.variance, joining->models[0][step % 2].variance, sizeof joiner.variance);
        }
        CHECK(same_bytes(&joiner, &joining->models[0][step % 2], sizeof joiner));
        CHECK_EQUAL(joiner.updates, step);
        joining->compared |= (size_t)1 << HIVEI_MIN(step - joining->loaded_at, 2);
    }
}

TEST(train_leader_joiner_has_the_swarms_weights_moments_and_step) {
    static test_joining joining;
    FOR_SEEDS(3, 100) {
        memset(&joining, 0, sizeof joining);
        test_training *run = training_open_equal(2, training_mode(0, 0));
        run->adam = true;
        run->same_start = false;
        run->answered = compare_with_joiner;
        run->user = &joining;
        for (size_t i = 0; i < 2; i++) {
            CHECK_EQUAL(hive_trainer_set_metadata(run->peers[i].trainer, "\x7b", 1, NULL), 0);
        }
        TRAINING_UNTIL(run, training_has_reached(run, 10));
        const training_peer *joiner = training_start(run, 2);
        TRAINING_UNTIL(run, joining.compared & 4);
        CHECK_EQUAL(joining.compared, 7); // as it loaded, one step later, and after that
        CHECK_COMPARE(joining.loaded_at, >=, 10);
        CHECK_EQUAL(joiner->advice.peers, 3);
        CHECK_EQUAL(training_loads(run), 1);
        CHECK(hivei_bytes_equal(hive_trainer_metadata(joiner->trainer), hivei_bytes("\x7b", 1)));
        training_close(run);
    }
}

TEST(train_leader_trained_peer_prevails_over_a_crowd_of_joiners_in_every_mode) {
    FOR_SEEDS(3, 20 * TRAINING_MODES) {
        test_training *run = training_open_mixed(1, training_mode(test_seed, 60));
        TRAINING_UNTIL(run, training_has_reached(run, 20));
        training_grow(run, 5);
        training_finish(run);
        CHECK_EQUAL(run->peers[0].loads, 0);
        CHECK_EQUAL(training_loads(run), 5);
        const hivei_replica *trained_peer = &run->peers[0].trainer->replica;
        const hivei_replica *joiner = &run->peers[5].trainer->replica;
        for (size_t i = trained_peer->starts[HIVEI_USE_MOMENTUM];
             i < trained_peer->starts[HIVEI_USE_GRADIENT]; i++) {
            CHECK(same_bytes(trained_peer->state[i].data, joiner->state[i].data,
                             hivei_data_size(&trained_peer->state[i])));
        }
        CHECK_EQUAL(run->peers[0].advice.peers, 6);
        training_close(run);
    }
}

TEST(train_leader_joiner_needs_no_announcement_of_a_donor) {
    test_training *run = training_open_equal(1, training_mode(0, 30));
    hivei_presence *presence = run->peers[0].trainer->donor->presence;
    presence->key.size--;
    TRAINING_UNTIL(run, training_has_reached(run, 5));
    const training_peer *joiner = training_start(run, 1);
    training_finish(run);
    CHECK_EQUAL(joiner->loads, 1);
    training_close(run);
}

TEST(train_leader_crowd_that_starts_together_has_one_leader_and_one_model) {
    hive_trainer_config config = {.steps = 5, .min_peers = test_soak ? TRAINING_MAX_PEERS : 12};
    test_training *run = training_open_mixed((size_t)config.min_peers, config);
    training_finish(run);
    CHECK_EQUAL(run->peers[0].advice.peers, config.min_peers);
    CHECK_COMPARE(swarm_now(run->swarm), <, 5 * HIVEI_SECOND);
    training_close(run);
}

TEST(train_leader_rounding_drift_causes_no_reload_and_is_repaired) {
    hive_trainer_config config = {.repair_steps = 10, .steps = 25};
    test_training *run = training_open_equal(3, config);
    const training_peer *peers = run->peers;
    run->peers[1].drift = 1e-4F;
    TRAINING_UNTIL(run, training_has_reached(run, 8));
    CHECK_COMPARE(distance(peers[0].model.weights[0], peers[1].model.weights[0]), >, 5e-4);
    TRAINING_UNTIL(run, training_has_reached(run, 10));
    CHECK_COMPARE(distance(peers[0].model.weights[0], peers[1].model.weights[0]), <, 2e-4);
    training_finish(run);
    CHECK_EQUAL(training_loads(run), 0);
    training_close(run);
}

// How long the others wait at most, for one answer, once the paces are known.
typedef struct {
    int64_t longest;
    int64_t answered_at[TRAINING_MAX_PEERS];
} test_waits;

static void note_wait(test_training *run, size_t index) {
    test_waits *waits = run->user;
    const training_peer *peer = &run->peers[index];
    int64_t asked_at = HIVEI_MAX(peer->ready_at, waits->answered_at[index]);
    waits->answered_at[index] = swarm_now(run->swarm);
    // With overlap the others may be a whole step ahead, which they wait out at the end.
    bool drains = run->config.overlap && peer->advice.action == HIVE_DONE;
    if (peer->batch_time == run->pattern.batch_time && peer->advice.step > 1 && !drains) {
        waits->longest = HIVEI_MAX(waits->longest, swarm_now(run->swarm) - asked_at);
    }
}

TEST(train_leader_slow_peer_holds_nobody_up_for_more_than_one_batch) {
    FOR_SEEDS(8, 200) {
        test_waits waits = {0};
        hive_trainer_config config = training_mode(test_seed % 2, 8);
        config.overlap = test_seed / 2 % 2 && test_seed % 3 == 0;
        config.target_batch_size = 8 * (4 + test_seed * 17 % 100);
        config.local_steps = 1 + (int)(test_seed * 7 % 30);
        config.min_peers = 4;
        test_training *run = training_open(swarm_open_wide(1000), config);
        run->pattern.batch_time = 100 * HIVEI_MILLISECOND;
        run->pattern.threaded = test_seed / 2 % 2;
        training_grow(run, 4);
        run->peers[test_seed / 4 % 4].batch_time = HIVEI_SECOND;
        run->answered = note_wait;
        run->user = &waits;
        training_finish(run);
        // The round itself takes a few milliseconds, with or without a slow peer.
        CHECK_COMPARE(waits.longest, >, 0);
        CHECK_COMPARE(waits.longest, <=, HIVEI_SECOND + 15 * HIVEI_MILLISECOND);
        CHECK_EQUAL(run->peers[0].advice.peers, 4);
        training_close(run);
    }
}

TEST(train_leader_peers_that_stop_at_different_times_all_exit) {
    FOR_SEEDS(TRAINING_MODES, 20 * TRAINING_MODES) {
        test_training *run = training_open(swarm_open_wide(2000), training_mode(test_seed, 0));
        for (size_t i = 0; i < 4; i++) {
            run->config.steps = 20 + 7 * ((i + test_seed) % 4);
            training_start(run, i);
        }
        for (size_t left = 0; left < 4; left++) {
            size_t index = (4 + left - test_seed % 4) % 4;
            int64_t start = swarm_now(run->swarm);
            // Two may take the leader's place at once, and then have to merge.
            int64_t limit = 2 * HIVEI_SECOND + HIVEI_MERGE_WAIT;
            TRAINING_UNTIL(run, training_peer_is_done(&run->peers[index]));
            CHECK_COMPARE(run->peers[index].advice.step, >=, 20 + 7 * left);
            if (left != 0) {
                CHECK_COMPARE(swarm_now(run->swarm) - start, <, limit);
            }
            training_stop(run, index);
        }
        training_close(run);
    }
}

TEST(train_leader_peer_that_is_done_serves_a_latecomer) {
    test_training *run = training_open_equal(2, training_mode(2, 5));
    training_finish(run);
    const training_peer *latecomer = training_start(run, 2);
    training_finish(run);
    CHECK_EQUAL(latecomer->batches, 0);
    training_close(run);
}

TEST(train_leader_hung_peer_is_left_behind_after_the_timeout_and_comes_back) {
    hive_trainer_config config = training_mode(0, 0);
    config.timeout_ms = 3000;
    test_training *run = training_open_mixed(3, config);
    TRAINING_UNTIL(run, training_has_reached(run, 5) && run->peers[2].computing);
    size_t loads = run->peers[2].loads;
    uint64_t step = run->peers[0].advice.step;
    run->peers[2].held = true;
    training_run(run, 6 * HIVEI_SECOND);
    CHECK_COMPARE(run->peers[0].advice.step, >, step + 10);
    CHECK_EQUAL(run->peers[0].advice.peers, 2);
    run->peers[2].held = false;
    TRAINING_UNTIL(run, run->peers[0].advice.peers == 3);
    CHECK_EQUAL(run->peers[2].loads, loads + 1);
    training_close(run);
}

TEST(train_leader_absurd_epoch_in_a_progress_record_changes_nothing) {
    test_swarm *swarm = swarm_open_wide(2000);
    swarm_grow(swarm, 1);
    hivei_enter(swarm->nodes[0]);
    hivei_presence *record = hivei_progress_open(swarm->nodes[0], hivei_bytes("training", 6), NULL);
    hivei_progress_publish(record->node, record, 1000000000, 1000000000, 1e9, 64);
    hivei_leave(swarm->nodes[0]);
    test_training *run = training_open(swarm, training_mode(0, 20));
    run->config.min_peers = 2;
    run->same_start = true;
    training_grow(run, 2);
    CHECK_COMPARE(reference_distance(run), <, 1e-5);
    training_close(run);
}

TEST(train_leader_absurd_epoch_with_no_state_behind_it_does_not_derail_the_run) {
    FOR_SEEDS(2, 40) {
        size_t honest = test_seed % 2 ? 3 : 1;
        hive_trainer_config config = training_mode(0, 0);
        config.stall_timeout_ms = 2000;
        test_training *run = training_open_equal(honest, config);
        TRAINING_UNTIL(run, training_has_reached(run, 5));
        training_peer *liar = training_start(run, honest);
        hivei_history *claim = &liar->trainer->peer.history;
        claim->step = 1000000000;
        claim->origin = 1;
        claim->work = HIVEI_MAX_WORK;
        TRAINING_UNTIL(run, liar->status < 0);
        CHECK_CONTAINS(liar->error.message, "could not load this peer's state");
        training_stop(run, honest);
        uint64_t step = run->peers[0].advice.step;
        TRAINING_UNTIL(run, training_has_reached(run, step + 10));
        CHECK_COMPARE(step, <, 1000);
        CHECK_EQUAL(training_loads(run), 0);
        CHECK_EQUAL(run->peers[0].advice.peers, honest);
        training_close(run);
    }
}

TEST(train_leader_joiner_that_cannot_load_leaves_and_the_trained_peer_keeps_its_model) {
    hive_trainer_config config = training_mode(0, 0);
    config.stall_timeout_ms = 2000;
    test_training *run = training_open_equal(1, config);
    training_peer *trained_peer = &run->peers[0];
    TRAINING_UNTIL(run, trained_peer->advice.step == 5);
    hivei_list_remove(&trained_peer->trainer->donor->method.item);
    const training_peer *joiner = training_start(run, 1);
    TRAINING_UNTIL(run, joiner->status < 0);
    CHECK_CONTAINS(joiner->error.message, "can't load the run's state");
    uint64_t step = trained_peer->advice.step;
    TRAINING_UNTIL(run, trained_peer->advice.step > step + 5);
    CHECK_EQUAL(trained_peer->loads, 0);
    training_close(run);
}

// Having failed to load the claim says nothing about the trained peer's state.
TEST(train_leader_joiners_that_met_a_false_claim_load_the_trained_peers_state_after_it) {
    hive_trainer_config config = training_mode(0, 0);
    config.stall_timeout_ms = 2000;
    test_training *run = training_open_equal(1, config);
    const training_peer *trained_peer = &run->peers[0];
    TRAINING_UNTIL(run, trained_peer->advice.step == 5);
    training_peer *liar = training_start(run, 1);
    liar->trainer->peer.history.step = 1000000000;
    liar->trainer->peer.history.origin = 1;
    liar->trainer->peer.history.work = HIVEI_MAX_WORK;
    TRAINING_UNTIL(run, trained_peer->trainer->peer.phase == HIVEI_PHASE_LOADING);
    training_grow(run, 2);
    TRAINING_UNTIL(run, liar->status < 0);
    training_stop(run, 1);
    TRAINING_UNTIL(run, training_has_reached(run, 50));
    CHECK_EQUAL(trained_peer->loads, 0);
    CHECK_EQUAL(trained_peer->advice.peers, 3);
    training_close(run);
}

// As when a laptop has slept through a batch, and then sleeps again.
TEST(train_leader_peer_whose_batch_took_hours_is_not_awaited_past_the_timeout) {
    for (size_t index = 0; index < 3; index++) {
        hive_trainer_config config = training_mode(0, 0);
        config.timeout_ms = 3000;
        config.stall_timeout_ms = 1000;
        test_training *run = training_open_mixed(3, config);
        training_peer *sleeper = &run->peers[index];
        training_peer *other = &run->peers[(index + 1) % 3];
        TRAINING_UNTIL(run, training_has_reached(run, 5) && other->advice.peers == 3);
        sleeper->trainer->peer.pace.batch_time = 100000 * HIVEI_SECOND;
        TRAINING_UNTIL(run, training_has_reached(run, 8) && sleeper->computing);
        TRAINING_UNTIL(run, sleeper->trainer->peer.phase == HIVEI_PHASE_IN_ROUND);
        sleeper->held = true;
        swarm_pause(run->swarm, index, true);
        uint64_t step = other->advice.step;
        int64_t deadline = swarm_now(run->swarm) + 15 * HIVEI_SECOND;
        while (other->advice.step < step + 5) {
            CHECK(training_step(run, deadline));
            for (size_t i = 0; i < 3; i++) {
                hive_status *status = &run->peers[i].status;
                *status = *status == HIVE_E_NO_GROUP ? HIVE_PENDING : *status;
            }
        }
        swarm_pause(run->swarm, index, false);
        training_close(run);
    }
}

// >>train_model_choice: work that must outlive partitions, files and joiners

// Starting weights that no run has made.
static void choice_write_plain_file(const char *path) {
    test_model model;
    model_start(&model, 99);
    const size_t count = MODEL_SIZE - MODEL_BIASES;
    const int64_t shape[] = {(int64_t)count / 10, 10};
    const hive_tensor tensors[] = {
        {.data = model.weights, .count = count, .name = "w", .shape = shape, .dimensions = 2},
        {.data = model.weights + count, .count = MODEL_BIASES, .name = "parameter.1"},
        {.data = model.variance, .count = 4, .name = "variance"}};
    const hive_bundle bundle = {.tensors = tensors, .tensor_count = HIVEI_COUNT(tensors)};
    CHECK_EQUAL(hive_checkpoint_save(path, &bundle, NULL), HIVE_OK);
}

// Whether a pair that has run for so long goes on when a third brings plain weights.
static bool choice_run_outlives_a_file(bool overlap, int64_t batch_time, int64_t delay,
                                       int64_t age) {
    checkpoint_temp temp = checkpoint_temp_open();
    hive_trainer_config config = {.min_peers = 2, .overlap = overlap};
    test_training *run = training_open(swarm_open_wide(delay), config);
    choice_write_plain_file(temp.path);
    run->pattern.batch_time = batch_time;
    run->same_start = true;
    training_grow(run, 2);
    training_run(run, age);
    run->config.checkpoint = temp.path;
    const training_peer *newcomer = training_start(run, 2);
    TRAINING_UNTIL(run, newcomer->advice.peers == 3);
    bool outlives = run->peers[0].loads == 0;
    CHECK_EQUAL(newcomer->loads > 0, outlives);
    training_close(run);
    checkpoint_temp_close(&temp);
    return outlives;
}

TEST(train_model_choice_run_of_very_short_steps_grows_old_by_the_clock) {
    CHECK(choice_run_outlives_a_file(false, 900, 2000, 62 * HIVEI_SECOND));
    CHECK(!choice_run_outlives_a_file(false, 900, 2000, 2 * HIVEI_SECOND));
}

TEST(train_model_choice_run_with_overlap_grows_old_by_the_clock) {
    int64_t batch_time = 50 * HIVEI_MILLISECOND;
    CHECK(choice_run_outlives_a_file(true, batch_time, batch_time / 2, 63 * HIVEI_SECOND));
    CHECK(!choice_run_outlives_a_file(true, batch_time, batch_time / 2, 55 * HIVEI_SECOND));
}

// Alone, it exchanges nothing, and takes many more steps.
TEST(train_model_choice_lone_peer_never_outworks_a_larger_side_on_a_slow_link) {
    FOR_SEEDS(TRAINING_MODES, 20 * TRAINING_MODES) {
        test_warnings warnings = {0};
        size_t count = 3 + test_seed % 4;
        test_training *run =
            training_open(swarm_open_wide(100 * HIVEI_MILLISECOND), training_mode(test_seed, 0));
        warnings_listen(&warnings, run->swarm);
        run->pattern.batch_time = 20 * HIVEI_MILLISECOND;
        training_grow(run, count);
        const training_peer *remaining = &run->peers[0];
        const training_peer *lone_peer = &run->peers[count - 1];
        TRAINING_UNTIL(run, remaining->advice.peers == count);
        size_t loads = remaining->loads;
        run->swarm->hosts[count - 1]->traits.side = 1;
        training_run(run, 40 * HIVEI_SECOND);
        CHECK_COMPARE(lone_peer->advice.step, >, remaining->advice.step);
        run->swarm->hosts[count - 1]->traits.side = 0;
        TRAINING_UNTIL(run, remaining->advice.peers == count);
        CHECK_EQUAL(remaining->loads, loads);
        CHECK_CONTAINS(warnings.text, "of this peer's steps are discarded");
        training_close(run);
    }
}

// Each download takes 8 s, and the timeout is 5 s.
TEST(train_model_choice_slow_joiners_expel_no_trained_peer_and_hold_up_only_gradients) {
    static float extra_state[100000];
    for (size_t mode = 0; mode < 2; mode++) {
        hive_trainer_config config = {.mode = (hive_mode)mode, .timeout_ms = 5000};
        test_training *run = training_open(swarm_open_wide(2000), config);
        run->pattern.extra_state =
            (hive_tensor){.data = extra_state, .count = HIVEI_COUNT(extra_state)};
        run->pattern.batch_time = 100 * HIVEI_MILLISECOND;
        training_grow(run, 2);
        const training_peer *trained_peer = &run->peers[0];
        TRAINING_UNTIL(run, trained_peer->advice.peers == 2);
        uint64_t step = trained_peer->advice.step;
        size_t loads = trained_peer->loads;
        training_grow(run, 3);
        for (size_t i = 2; i < 5; i++) {
            run->swarm->hosts[i]->traits.down_bytes_per_second = sizeof extra_state / 8.0;
        }
        training_run(run, 7 * HIVEI_SECOND);
        CHECK_COMPARE(trained_peer->advice.step, >, step + (mode == HIVE_MODE_GRADIENTS ? 15 : 60));
        training_run(run, 13 * HIVEI_SECOND);
        CHECK_COMPARE(trained_peer->status, >=, 0);
        CHECK_COMPARE(run->peers[1].status, >=, 0);
        CHECK_EQUAL(trained_peer->loads, loads);
        CHECK_EQUAL(trained_peer->advice.peers, mode == HIVE_MODE_GRADIENTS ? 2 : 5);
        for (size_t i = 2; i < 5 && mode == HIVE_MODE_GRADIENTS; i++) {
            CHECK_EQUAL(run->peers[i].loads, 1);
            CHECK_EQUAL(run->peers[i].status, HIVE_E_TIMEOUT);
            CHECK_CONTAINS(run->peers[i].error.message, "can't catch up");
        }
        training_close(run);
    }
}

static bool choice_damage_tensors(sim_traffic *traffic, void *host) {
    if (traffic->stream && traffic->receiver == host && traffic->size > 20000) {
        traffic->data[traffic->size / 2] ^= 1;
    }
    return true;
}

// They have yet to take a step, and its download fails the pieces' hashes.
TEST(train_model_choice_newcomer_with_a_faulty_link_expels_no_resumed_peer) {
    static float extra_state[100000];
    checkpoint_temp temp = checkpoint_temp_open();
    test_training *run = training_open(swarm_open_wide(2000), (hive_trainer_config){.steps = 5});
    run->swarm->config.plaintext = true;
    run->pattern.extra_state =
        (hive_tensor){.data = extra_state, .count = HIVEI_COUNT(extra_state)};
    training_grow(run, 1);
    training_finish(run);
    CHECK_EQUAL(hive_trainer_save(run->peers[0].trainer, temp.path, NULL), HIVE_OK);
    training_stop(run, 0);
    run->config.steps = 0;
    run->config.min_peers = 2;
    run->config.checkpoint = temp.path;
    const training_peer *holder = training_start(run, 0);
    run->config.checkpoint = NULL;
    const training_peer *newcomer = training_start(run, 1);
    run->swarm->world->hook = choice_damage_tensors;
    run->swarm->world->hook_user = run->swarm->hosts[1];
    TRAINING_UNTIL(run, holder->status < 0 || newcomer->status < 0);
    CHECK_COMPARE(holder->status, >=, 0);
    CHECK_CONTAINS(newcomer->error.message, "SHA-256");
    training_close(run);
    checkpoint_temp_close(&temp);
}

TEST(train_model_choice_peer_that_comes_to_a_full_run_is_told_of_the_limit) {
    enum {
        COUNT = HIVEI_MAX_FOLLOWERS + 1
    };
    float weight = 0;
    hive_trainer *trainers[COUNT];
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
    hive_trainer_config config = {
        .run = "full", .mode = HIVE_MODE_LOCAL_STEPS, .nonblocking = true};
    config.parameters = (hive_tensors){&(hive_tensor){.data = &weight, .count = 1}, 1};
    for (size_t i = 0; i < COUNT; i++) {
        hive_config node = swarm_config(swarm);
        node.client = i > 0;
        trainers[i] = hive_trainer_open(swarm_add(swarm, &node), &config, NULL);
        SWARM_UNTIL(swarm, i == HIVEI_MAX_FOLLOWERS
                               ? trainers[i]->peer.failure.status != HIVE_OK
                               : trainers[0]->peer.election.leader.established);
        if (i + 1 == HIVEI_MAX_FOLLOWERS) {
            SWARM_UNTIL(swarm, trainers[0]->peer.election.leader.count == HIVEI_MAX_FOLLOWERS);
        }
    }
    hive_advice advice;
    hive_error error;
    CHECK_EQUAL(hive_trainer_next(trainers[COUNT - 1], 0, &advice, &error), HIVE_E_LIMIT);
    CHECK_CONTAINS(error.message, "its limit is 255 peers");
    for (size_t i = 0; i < COUNT; i++) {
        hive_trainer_close(trainers[i]);
    }
    swarm_close(swarm);
}

// >>train_ready_peers: peers whose updates are absurd, or whose parameters drift

TEST(train_ready_peers_absurd_gradient_ruins_no_model_and_its_peer_steps_on) {
    FOR_SEEDS(2 * TRAINING_MODES, 40 * TRAINING_MODES) {
        test_warnings warnings = {0};
        size_t count = 2 + test_seed / TRAINING_MODES % 3;
        hive_trainer_config config = training_mode(test_seed, 40);
        config.min_peers = (int)count;
        test_training *run = training_open(swarm_open_wide(2000), config);
        warnings_listen(&warnings, run->swarm);
        run->adam = config.mode == HIVE_MODE_GRADIENTS;
        training_grow(run, count);
        training_peer *bad = &run->peers[count - 1];
        TRAINING_UNTIL(run, training_has_reached(run, 5));
        bad->excess = 1e4F;
        TRAINING_UNTIL(run, bad->refusals > 0);
        bad->excess = 0;
        CHECK_COMPARE(model_error(training_finish(run)), <, 1);
        CHECK_EQUAL(run->peers[0].refusals, 0);
        CHECK_CONTAINS(warnings.text,
                       hivei_id_text(&run->swarm->nodes[count - 1]->identity.id).text);
        CHECK_CONTAINS(warnings.text, "times too large");
        training_close(run);
    }
}

// All gradients shrink, as they do when a rate falls.
TEST(train_ready_peers_one_that_is_always_too_large_stays_refused_as_updates_shrink) {
    test_training *run = training_open_equal(4, (hive_trainer_config){0});
    for (uint64_t step = 1; step <= 40; step++) {
        for (size_t i = 0; i < 4; i++) {
            run->peers[i].excess = (i == 3 ? 100.0F : 1.0F) / (step > 20 ? 64.0F : 1.0F) - 1;
        }
        TRAINING_UNTIL(run, training_has_reached(run, step));
    }
    CHECK_COMPARE(run->peers[3].refusals, >=, 40);
    training_close(run);
}

TEST(train_ready_peers_one_that_is_being_refused_takes_no_step_alone) {
    FOR_SEEDS(2 * TRAINING_MODES, 10 * TRAINING_MODES) {
        hive_trainer_config config = training_mode(test_seed, 0);
        config.timeout_ms = 5000;
        test_training *run = training_open(swarm_open_wide(2000), config);
        training_grow(run, 2);
        training_peer *bad = &run->peers[1];
        TRAINING_UNTIL(run, bad->advice.peers == 2);
        bad->excess = 1e4F;
        TRAINING_UNTIL(run, bad->refusals > test_seed % 5);
        training_kill(run, 0);
        TRAINING_UNTIL(run, bad->status < 0);
        CHECK_EQUAL(bad->status, HIVE_E_NO_GROUP);
        CHECK_CONTAINS(bad->error.message, "too large");
        training_close(run);
    }
}

// Its optimizer has seen its own gradients, and a joiner with that state would be as bad.
TEST(train_ready_peers_joiner_gets_no_optimizer_state_from_a_peer_that_is_being_refused) {
    FOR_SEEDS(6, 100) {
        size_t count = 2 + test_seed % 3;
        test_training *run =
            training_open(swarm_open_wide(2000), (hive_trainer_config){.mode = HIVE_MODE_DILOCO});
        training_grow(run, count);
        training_peer *bad = &run->peers[count - 1];
        const training_peer *joiner = &run->peers[0];
        TRAINING_UNTIL(run, bad->advice.peers == count);
        bad->excess = 1e4F;
        TRAINING_UNTIL(run, bad->refusals > 2);
        training_kill(run, 0);
        training_start(run, 0);
        TRAINING_UNTIL(run, joiner->loads > 0);
        CHECK_COMPARE(joiner->model.second_moment[0], <, 100);
        TRAINING_UNTIL(run, joiner->advice.peers == count);
        training_run(run, HIVEI_SECOND);
        CHECK_COMPARE(model_error(&joiner->model), <, 2);
        training_close(run);
    }
}

TEST(train_ready_peers_guard_never_refuses_both_of_a_pair) {
    test_training *run = training_open_equal(2, (hive_trainer_config){0});
    training_peer *bad = &run->peers[1];
    TRAINING_UNTIL(run, training_has_reached(run, 5));
    for (int64_t end = swarm_now(run->swarm) + HIVEI_SECOND; training_step(run, end);) {
        for (size_t i = 0; i < HIVEI_COUNT(bad->model.variance) && bad->computing; i++) {
            bad->gradients[i] = 1e6F;
            bad->model.variance[i] = 1e-9F;
        }
    }
    CHECK_COMPARE(bad->refusals, >, 20);
    CHECK_EQUAL(run->peers[0].refusals, 0);
    training_close(run);
}

TEST(train_ready_peers_median_withstands_a_peer_that_the_guard_lets_pass) {
    double errors[2];
    for (size_t robust = 0; robust < 2; robust++) {
        hive_trainer_config config = {.steps = 60};
        config.aggregator.rule = robust ? HIVE_RULE_MEDIAN : HIVE_RULE_MEAN;
        test_training *run = training_open_equal(3, config);
        run->peers[2].excess = -4;
        errors[robust] = model_error(training_finish(run));
        CHECK_EQUAL(run->peers[2].refusals, 0);
        training_close(run);
    }
    CHECK_COMPARE(errors[0], >, 2);
    CHECK_COMPARE(errors[1], <, 0.3);
}

TEST(train_ready_peers_one_that_keeps_drifting_is_never_blended_and_leaves) {
    test_training *run = training_open_equal(3, (hive_trainer_config){.repair_steps = 1});
    training_peer *drifter = &run->peers[1];
    drifter->drift = 100;
    TRAINING_UNTIL(run, drifter->status < 0);
    CHECK_EQUAL(drifter->status, HIVE_E_INVALID);
    CHECK_EQUAL(drifter->loads, HIVEI_MAX_RELOADS);
    CHECK_CONTAINS(drifter->error.message, "(\"w\") keeps drifting");
    CHECK_EQUAL(run->peers[0].loads, 0);
    CHECK_COMPARE(distance(run->peers[0].model.weights[0], 0), <, 3);
    training_close(run);
}

// >>train_election: runs that lose their leader, split, churn, or lie behind NAT

static size_t training_leader(const test_training *run) {
    for (size_t i = 0; i < run->swarm->count; i++) {
        const hive_trainer *trainer = run->peers[i].trainer;
        if (trainer && trainer->peer.election.leader.count > 1) {
            return i;
        }
    }
    FAIL("%s", "nobody leads");
}

TEST(train_election_run_outlives_each_leader) {
    FOR_SEEDS(3, 200) {
        test_training *run = training_open_mixed(4, training_mode(test_seed, 0));
        TRAINING_UNTIL(run, training_has_reached(run, 10));
        for (uint64_t left = 3; left > 0; left--) {
            size_t leader = training_leader(run);
            uint64_t step = run->peers[leader].advice.step;
            int64_t start = swarm_now(run->swarm);
            training_run(run, (int64_t)(random_next(&run->random) % 50000));
            (left == 2 ? training_stop : training_kill)(run, leader);
            TRAINING_UNTIL(run, training_has_reached(run, step + 10));
            CHECK_COMPARE(swarm_now(run->swarm) - start, <, 5 * HIVEI_SECOND);
        }
        training_close(run);
    }
}

TEST(train_election_failed_round_is_no_step_on_local_gradients) {
    FOR_SEEDS(4, 100) {
        hive_trainer_config config = {.target_batch_size = 64, .timeout_ms = 5000};
        test_training *run = training_open_equal(2, config);
        training_peer *survivor = &run->peers[test_seed % 2];
        TRAINING_UNTIL(run, training_has_reached(run, 3));
        TRAINING_UNTIL(run, survivor->trainer->peer.phase == HIVEI_PHASE_IN_ROUND);
        test_model before = survivor->model;
        training_kill(run, 1 - test_seed % 2);
        TRAINING_UNTIL(run, survivor->status < 0);
        CHECK_EQUAL(survivor->status, HIVE_E_NO_GROUP);
        CHECK_CONTAINS(survivor->error.message, "1 so far, and min_peers is 2");
        // The round may have been far enough on to commit.
        CHECK_EQUAL(survivor->advice.peers, 2);
        CHECK_COMPARE(survivor->model.updates, <=, before.updates + 1);
        survivor->status = HIVE_PENDING;
        training_call(run, test_seed % 2);
        training_start(run, 1 - test_seed % 2);
        TRAINING_UNTIL(run, training_has_reached(run, 10));
        CHECK_EQUAL(survivor->loads, 0);
        training_close(run);
    }
}

static void check_step_is_full(test_training *run, size_t index) {
    const hive_advice *advice = &run->peers[index].advice;
    if (advice->action == HIVE_APPLY && run->config.mode == HIVE_MODE_GRADIENTS) {
        CHECK_COMPARE(advice->samples, >=, run->config.target_batch_size);
    }
}

TEST(train_election_round_that_loses_a_member_makes_up_its_samples) {
    for (size_t victim = 0; victim < 3; victim++) {
        test_training *run = training_open_mixed(3, training_mode(0, 20));
        const hivei_train_peer *inner = &run->peers[victim].trainer->peer;
        run->answered = check_step_is_full;
        TRAINING_UNTIL(run, training_has_reached(run, 5));
        TRAINING_UNTIL(run, inner->phase == HIVEI_PHASE_IN_ROUND);
        training_kill(run, victim);
        training_finish(run);
        CHECK_EQUAL(run->peers[(victim + 1) % 3].advice.peers, 2);
        training_close(run);
    }
}

TEST(train_election_minority_that_was_cut_off_reloads_however_far_it_raced) {
    FOR_SEEDS(2, 100) {
        hive_trainer_config config = training_mode(test_seed, 0);
        config.stall_timeout_ms = 1000;
        test_training *run = training_open_mixed(4, config);
        training_peer *lone_peer = &run->peers[test_seed % 4];
        const training_peer *other = &run->peers[(test_seed + 1) % 4];
        TRAINING_UNTIL(run, training_has_reached(run, 10));
        size_t loads = training_loads(run);
        size_t own_loads = lone_peer->loads;
        lone_peer->batch_time /= 5;
        run->swarm->hosts[test_seed % 4]->traits.side = 1;
        training_run(run, 6 * HIVEI_SECOND);
        CHECK_COMPARE(lone_peer->advice.step, >, other->advice.step);
        CHECK_EQUAL(lone_peer->advice.peers, 1);
        run->swarm->hosts[test_seed % 4]->traits.side = 0;
        TRAINING_UNTIL(run, other->advice.peers == 4);
        CHECK_COMPARE(lone_peer->loads, >, own_loads);
        CHECK_EQUAL(training_loads(run) - loads, lone_peer->loads - own_loads);
        training_close(run);
    }
}

// Kills, stops, unplugs or pauses one peer, and has it come back.
static void training_disrupt(test_training *run, size_t index) {
    uint64_t fault = random_next(&run->random) % 5;
    training_peer *peer = &run->peers[index];
    if (fault == 0) {
        sim_power_off(run->swarm->hosts[index]);
    }
    if (fault == 4) {
        peer->held = true;
        swarm_pause(run->swarm, index, true);
    } else {
        (fault == 1 ? training_stop : training_kill)(run, index);
    }
    training_run(run, (int64_t)(random_next(&run->random) % (2 * HIVEI_SECOND)));
    if (fault == 4) {
        peer->held = false;
        swarm_pause(run->swarm, index, false);
    } else {
        run->pattern.threaded = random_next(&run->random) % 2;
        run->pattern.batch_time = 20000 + (int64_t)(random_next(&run->random) % 60000);
        training_start(run, index);
    }
}

static void check_nothing_is_lost(test_training *run, size_t index) {
    check_step_is_full(run, index);
    if (run->peers[index].advice.action == HIVE_LOADED) {
        CHECK_COMPARE(run->peers[index].advice.step, >=, 10);
    }
}

TEST(train_election_churn_ends_in_equal_models) {
    FOR_SEEDS(TRAINING_MODES, 50 * TRAINING_MODES) {
        hive_trainer_config config = training_mode(test_seed, 80);
        config.stall_timeout_ms = 1000;
        config.repair_steps = 7;
        config.codec = test_seed % 5 == 0 ? HIVE_CODEC_8BIT : HIVE_CODEC_NONE;
        config.error_feedback = true;
        test_swarm *swarm = swarm_open_wide(5000);
        swarm_grow(swarm, 1); // a seed, which stays
        CHECK_EQUAL(hive_assist(swarm->nodes[0], "training", NULL), HIVE_OK);
        swarm->world->defaults.nat = test_seed % 11 % 3 == 0;
        test_training *run = training_open(swarm, config);
        run->eager = test_seed % 7 == 0;
        run->pattern.batch_time = 40 * HIVEI_MILLISECOND;
        training_grow(run, 4);
        TRAINING_UNTIL(run, training_has_reached(run, 12));
        run->answered = check_nothing_is_lost;
        for (int disruptions = 0; disruptions < 5; disruptions++) {
            size_t index = 1 + random_next(&run->random) % 4;
            training_run(run, (int64_t)(random_next(&run->random) % HIVEI_SECOND));
            // Two at least hold the model, so that it outlives the next one.
            TRAINING_UNTIL(run, run->peers[1 + index % 4].advice.step >= 10);
            training_disrupt(run, index);
        }
        CHECK_COMPARE(model_error(training_finish(run)), <, 0.15);
        training_close(run);
    }
}

static uint64_t training_connections(const test_training *run) {
    uint64_t connections = 0;
    for (size_t i = 0; i < run->swarm->count; i++) {
        connections += run->swarm->hosts[i]->sent.connections;
    }
    return connections;
}

static void count_departures(hive_log_level level, const char *line, void *user) {
    *(size_t *)user +=
        level > HIVE_LOG_INFO || strstr(line, "has left") || strstr(line, "has gone");
}

// The simulator polls a node while its peer computes, as the background thread does.
TEST(train_election_step_of_a_minute_loses_no_member_and_no_link) {
    for (int threaded = 0; threaded <= 1; threaded++) {
        size_t departures = 0;
        hive_config template = {.log = count_departures, .log_user = &departures};
        hive_trainer_config config = {.steps = 3, .min_peers = 3};
        test_training *run = training_open(swarm_open(SWARM_SIM, 0, &template), config);
        run->swarm->timeout = 600 * HIVEI_SECOND;
        run->same_start = true;
        training_grow(run, 3);
        run->peers[1].batch_time = threaded ? run->pattern.batch_time : 60 * HIVEI_SECOND;
        run->peers[1].threaded = threaded;
        TRAINING_UNTIL(run, training_has_reached(run, 1));
        uint64_t connections = training_connections(run);
        departures = 0;
        run->peers[1].batch_time = 60 * HIVEI_SECOND;
        training_finish(run);
        CHECK_COMPARE(swarm_now(run->swarm), >, 60 * HIVEI_SECOND);
        CHECK_EQUAL(departures, 0);
        CHECK_EQUAL(training_loads(run), 0);
        if (threaded) {
            CHECK_EQUAL(training_connections(run), connections);
        }
        CHECK_EQUAL(run->peers[0].advice.peers, 3);
        training_close(run);
    }
}

TEST(train_election_peers_behind_nat_train_with_an_assistant_and_a_joiner_gets_the_state) {
    FOR_SEEDS(2, 20 * TRAINING_MODES) {
        test_swarm *swarm = swarm_open_wide(5000);
        swarm_grow(swarm, 1);
        CHECK_EQUAL(hive_assist(swarm->nodes[0], "training", NULL), HIVE_OK);
        swarm->world->defaults.nat = true;
        test_training *run = training_open(swarm, training_mode(test_seed - 1, 100));
        run->config.min_peers = 3;
        run->pattern.batch_time = 50 * HIVEI_MILLISECOND;
        training_grow(run, 3);
        TRAINING_UNTIL(run, training_has_reached(run, 10));
        CHECK_EQUAL(run->peers[1].advice.peers, 3);
        const training_peer *joiner = training_start(run, 4);
        TRAINING_UNTIL(run, joiner->loads == 1);
        CHECK_COMPARE(joiner->advice.step, >=, 10);
        CHECK(hive_info(swarm->nodes[4]).client);
        CHECK_COMPARE(model_error(training_finish(run)), <, 0.1);
        CHECK_EQUAL(joiner->advice.peers, 4);
        training_close(run);
    }
}

TEST(train_election_peers_behind_nat_need_no_assistant_if_one_is_public) {
    FOR_SEEDS(2, 60) {
        test_training *run = training_open(swarm_open_wide(5000), training_mode(test_seed, 20));
        run->config.min_peers = 3;
        training_grow(run, 1);
        run->swarm->world->defaults.nat = true;
        training_grow(run, 2);
        training_finish(run);
        training_close(run);
    }
}

// Damages the next report or order of one peer's call to its leader, as a faulty peer might.
static void training_garble(test_training *run, size_t index, bool as_leader) {
    hivei_train_election *election = &run->peers[index].trainer->peer.election;
    hivei_train_leader *leader = &run->peers[training_leader(run)].trainer->peer.election.leader;
    uint8_t buffer[HIVEI_REPORT_BYTES + 2 * sizeof(hivei_sketch)];
    hive_writer writer = hive_writer_make(buffer, sizeof buffer);
    hivei_channel *channel = election->followed->call.channel;
    HIVEI_EACH (follower, &leader->followers, hivei_follower, item) {
        if (as_leader && hivei_id_equal(&follower->id, &election->node->identity.id)) {
            hivei_order order = {.kind = random_next(&run->random) % HIVEI_ORDER_FINISH};
            order.serial = follower->serial;
            order.body = hivei_bytes("\x95\x01\x02\x03\x04\x91\x00", 7);
            hivei_order_wire(hivei_writing(&writer), &order);
            channel = follower->channel;
        }
    }
    if (!as_leader) {
        hivei_report report = {.serial = election->serial};
        election->describe(election, &report);
        hivei_report_wire(hivei_writing(&writer), &report, election->node->clock.now);
    }
    size_t size = writer.size - (random_next(&run->random) % 2 ? 0 : writer.size / 2);
    buffer[size - 1] ^= (uint8_t)random_next(&run->random);
    hivei_enter(channel->node);
    hivei_channel_send(channel, hivei_bytes(buffer, size));
    hivei_leave(channel->node);
}

TEST(train_election_malformed_reports_and_orders_do_not_stop_the_run) {
    FOR_SEEDS(6, 200) {
        test_training *run = training_open_equal(3, training_mode(test_seed, 20));
        TRAINING_UNTIL(run, training_has_reached(run, 3));
        training_run(run, (int64_t)(random_next(&run->random) % 50000));
        training_garble(run, (training_leader(run) + 1) % 3, random_next(&run->random) % 2);
        CHECK_COMPARE(model_error(training_finish(run)), <, 0.6);
        training_close(run);
    }
}

TEST(train_election_peer_with_other_settings_or_tensors_is_told_which) {
    test_training *run = training_open_equal(2, training_mode(0, 0));
    TRAINING_UNTIL(run, training_has_reached(run, 3));
    run->config.target_batch_size = 65;
    const training_peer *outsider = training_start(run, 2);
    TRAINING_UNTIL(run, outsider->status < 0);
    CHECK_CONTAINS(outsider->error.message,
                   "this peer has target_batch_size 65, but the run has target_batch_size 64");
    training_stop(run, 2);
    float values[2] = {0};
    hive_tensor tensor = {.data = values, .count = 2, .name = "w"};
    hive_trainer_config config = training_mode(0, 0);
    config.run = "training";
    config.nonblocking = true;
    config.parameters = config.gradients = (hive_tensors){&tensor, 1};
    run->peers[3].trainer = hive_trainer_open(swarm_add(run->swarm, NULL), &config, NULL);
    TRAINING_UNTIL(run, run->peers[3].status < 0);
    CHECK_EQUAL(run->peers[3].status, HIVE_E_LAYOUT);
    CHECK_CONTAINS(run->peers[3].error.message, "tensor 0 (\"w\") is 2 f32");
    training_stop(run, 3);
    uint64_t step = run->peers[0].advice.step;
    TRAINING_UNTIL(run, training_has_reached(run, step + 3));
    CHECK_EQUAL(training_loads(run), 0);
    training_close(run);
}

TEST(train_election_peer_with_steps_is_not_turned_away_by_other_settings_that_have_none) {
    hive_trainer_config config = training_mode(0, 0);
    config.min_peers = 2;
    test_training *run = training_open_mixed(1, config);
    const training_peer *outsider = &run->peers[0];
    TRAINING_UNTIL(run, outsider->trainer->peer.election.has_led);
    run->config.target_batch_size = 65;
    const training_peer *trained_peer = training_start(run, 1);
    trained_peer->trainer->peer.history.step = 5;
    trained_peer->trainer->peer.history.origin = 1;
    TRAINING_UNTIL(run, outsider->status < 0 || trained_peer->status < 0);
    CHECK_EQUAL(trained_peer->status, HIVE_PENDING);
    CHECK_CONTAINS(outsider->error.message, "but the run has target_batch_size 65");
    training_close(run);
}

// >>train_mode_buffers: what each mode computes

TEST(train_buffers_lone_peer_equals_plain_training_bit_for_bit) {
    const hive_trainer_config configs[] = {
        {.steps = 30, .repair_steps = 7},
        {.steps = 30, .target_batch_size = 8, .codec = HIVE_CODEC_4BIT, .error_feedback = true},
        {.steps = 10, .mode = HIVE_MODE_LOCAL_STEPS, .local_steps = 3},
        {.steps = 10, .mode = HIVE_MODE_LOCAL_STEPS, .local_steps = 3, .overlap = true},
        {.steps = 10, .mode = HIVE_MODE_LOCAL_STEPS, .local_steps = 3, .codec = HIVE_CODEC_8BIT}};
    for (size_t i = 0; i < HIVEI_COUNT(configs); i++) {
        test_training *run = training_open_equal(1, configs[i]);
        run->adam = true;
        const test_model *trained = training_finish(run);
        test_model plain;
        float gradients[MODEL_SIZE];
        model_start(&plain, 1);
        CHECK_EQUAL(run->logged, 30);
        for (size_t batch = 0; batch < run->logged; batch++) {
            model_compute(&plain, gradients, run->log[batch].seed);
            model_update(&plain, gradients, true);
        }
        CHECK(same_bytes(trained, &plain, sizeof plain));
        CHECK_EQUAL(run->peers[0].advice.sent_bytes, 0);
        training_close(run);
    }
}

TEST(train_buffers_four_peers_match_one_process_on_the_same_samples) {
    FOR_SEEDS(2, 100) {
        hive_trainer_config config = {.target_batch_size = 200, .steps = 20};
        test_training *run = training_open_equal(4, config);
        for (size_t i = 0; i < 4; i++) {
            run->peers[i].batch = 3 + 5 * i;
            run->peers[i].batch_time = (int64_t)(20 - 5 * i) * HIVEI_MILLISECOND;
            run->peers[i].threaded = test_seed % 2;
        }
        double worst = reference_distance(run);
        CHECK_COMPARE(worst, <, 1e-5);
        CHECK_EQUAL(training_loads(run), 0);
        CHECK_EQUAL(run->peers[0].advice.peers, 4);
        CHECK_COMPARE(run->peers[0].advice.samples, <, 200 + 18);
        CHECK_COMPARE(run->peers[3].batches, >, 2 * run->peers[0].batches);
        for (size_t i = 1; i < run->logged; i++) {
            CHECK_COMPARE(run->log[i].seed, !=, run->log[i - 1].seed);
        }
        training_close(run);
    }
}

// What two peers held as they went into a round, and how many means they have checked.
typedef struct {
    training_peer before[2][2];
    size_t checked;
} test_means;

// By way of memory, since x87 keeps a sum wider than an f32 until it is stored.
static void check_mean(const float *mean, const float *first, const float *second) {
    float expected[MODEL_SIZE];
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        expected[i] = (first[i] + second[i]) / 2;
    }
    CHECK(same_bytes(mean, expected, sizeof expected));
}

static void check_means(test_training *run, size_t index) {
    test_means *means = run->user;
    const training_peer *peer = &run->peers[index];
    uint64_t step = peer->advice.step;
    if (peer->advice.action == HIVE_APPLY) {
        training_peer *next = &means->before[step % 2][index];
        *next = *peer;
        model_update(&next->model, next->gradients, true);
    } else if (step > 0) {
        const training_peer *pair = means->before[(step - 1) % 2];
        CHECK_COMPARE(pair[0].gradients[0], !=, pair[1].gradients[0]);
        check_mean(peer->model.weights, pair[0].model.weights, pair[1].model.weights);
        check_mean(peer->gradients, pair[0].gradients, pair[1].gradients);
        check_mean(peer->model.second_moment, pair[0].model.second_moment,
                   pair[1].model.second_moment);
        CHECK(same_bytes(peer->model.first_moment, pair[index].model.first_moment,
                         sizeof peer->model.first_moment));
        means->checked++;
        run->peers[index].held = peer->advice.action == HIVE_DONE;
    }
}

TEST(train_buffers_two_adam_peers_hold_the_exact_means) {
    static test_means means;
    hive_trainer_config config = {.mode = HIVE_MODE_LOCAL_STEPS, .steps = 10};
    config.average_gradients = true;
    test_training *run = training_open_equal(2, config);
    run->adam = true;
    run->answered = check_means;
    run->user = &means;
    training_finish(run);
    CHECK_EQUAL(means.checked, 2 * 10);
    training_close(run);
}

TEST(train_buffers_diloco_takes_a_nesterov_step_on_the_mean_change) {
    hive_trainer_config config = {.mode = HIVE_MODE_DILOCO, .local_steps = 1, .steps = 8};
    test_training *run = training_open_equal(3, config);
    const test_model *trained = training_finish(run);
    test_model start;
    double anchor[MODEL_SIZE];
    double moved[MODEL_SIZE];
    double momentum[MODEL_SIZE] = {0};
    model_start(&start, 1);
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        anchor[i] = start.weights[i];
    }
    for (uint64_t step = 0; step < config.steps; step++) {
        memcpy(moved, anchor, sizeof moved);
        reference_step(run, step, moved);
        for (size_t i = 0; i < MODEL_SIZE; i++) {
            double change = moved[i] - anchor[i];
            momentum[i] = 0.9 * momentum[i] + change;
            anchor[i] += 0.7 * (change + 0.9 * momentum[i]);
        }
    }
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        CHECK_COMPARE(distance(anchor[i], trained->weights[i]), <, 1e-5);
    }
    // An outer step would have carried a variance that falls so fast below zero.
    CHECK_COMPARE(trained->variance[0], >, 0);
    CHECK_COMPARE(trained->variance[1], >, 0);
    training_close(run);
}

TEST(train_buffers_model_learns_in_every_mode_and_codec) {
    FOR_SEEDS(2 * TRAINING_MODES, 40 * TRAINING_MODES) {
        hive_trainer_config config = training_mode(test_seed, 60);
        config.codec = (hive_codec)(test_seed / TRAINING_MODES * 3 % 5);
        config.error_feedback = true;
        test_training *run = training_open_equal(3, config);
        run->eager = test_seed % 5 == 0;
        CHECK_COMPARE(model_error(training_finish(run)), <, 0.1);
        CHECK_EQUAL(training_loads(run), 0);
        training_close(run);
    }
}

// Whatever the model, each batch pulls the first weight down by 1. One batch is an outlier, whose
// variance decays while its round is under way.
static void pull_steadily(test_training *run, size_t index) {
    training_peer *peer = &run->peers[index];
    CHECK_COMPARE(peer->model.variance[1], >=, 0);
    peer->gradients[0] = 10;
    if (index == 0 && peer->batches == 4 && peer->advice.action == HIVE_APPLY) {
        peer->model.variance[1] = 1e6F;
    }
}

TEST(train_buffers_overlap_keeps_the_change_made_meanwhile) {
    for (hive_codec codec = HIVE_CODEC_NONE; codec <= HIVE_CODEC_BF16; codec++) {
        hive_trainer_config config = {.mode = HIVE_MODE_LOCAL_STEPS, .local_steps = 4, .steps = 10};
        config.overlap = true;
        config.codec = codec;
        test_training *run = training_open_equal(2, config);
        float start = run->peers[0].model.weights[0];
        run->answered = pull_steadily;
        run->swarm->hosts[0]->traits.delay = 30 * HIVEI_MILLISECOND;
        const test_model *trained = training_finish(run);
        CHECK_EQUAL(run->logged, 2 * 4 * 10);
        CHECK_COMPARE(distance(trained->weights[0], start - 4 * 10), <, 1e-3);
        training_close(run);
    }
}

// The time of 20 steps, each of 100 ms of batches, over links of 20 ms.
static int64_t time_twenty_steps(hive_trainer_config config) {
    config.target_batch_size = 3 * 10 * 8;
    config.local_steps = 10;
    config.min_peers = 3;
    test_training *run = training_open(swarm_open_wide(20 * HIVEI_MILLISECOND), config);
    training_grow(run, 3);
    TRAINING_UNTIL(run, training_has_reached(run, 3));
    int64_t start = swarm_now(run->swarm);
    TRAINING_UNTIL(run, training_has_reached(run, 23));
    int64_t duration = swarm_now(run->swarm) - start;
    training_close(run);
    return duration;
}

TEST(train_buffers_overlap_hides_the_exchange) {
    for (uint64_t mode = 0; mode < 3; mode++) {
        int64_t plain = time_twenty_steps(training_mode(mode, 0));
        int64_t overlapped = time_twenty_steps(training_mode(mode + 3, 0));
        CHECK_COMPARE(overlapped, <, plain * 6 / 10);
    }
}

// A gradient that is constant, and whose small elements 4 bits round away.
static double lose_small_gradients(bool error_feedback) {
    hive_trainer_config config = {.codec = HIVE_CODEC_4BIT, .steps = 50, .repair_steps = -1};
    config.error_feedback = error_feedback;
    test_training *run = training_open_equal(2, config);
    float start = run->peers[0].model.weights[1];
    while (!training_has_reached(run, UINT64_MAX)) {
        for (size_t i = 0; i < 2; i++) {
            training_peer *peer = &run->peers[i];
            if (peer->computing) {
                memset(peer->gradients, 0, sizeof peer->gradients);
                peer->gradients[0] = 15;
                peer->gradients[1] = 0.2F;
            }
        }
        CHECK(training_step(run, run->swarm->timeout));
    }
    double error = distance(training_finish(run)->weights[1], start - 50 * 0.1 * 0.2);
    training_close(run);
    return error;
}

TEST(train_buffers_error_feedback_carries_what_the_codec_lost) {
    CHECK_COMPARE(lose_small_gradients(false), >, 0.9);
    CHECK_COMPARE(lose_small_gradients(true), <, 0.15);
}

TEST(train_buffers_take_halves_and_doubles) {
    const hive_dtype dtypes[] = {HIVE_F16, HIVE_BF16, HIVE_F64};
    for (size_t number = 0; number < 3 * TRAINING_MODES; number++) {
        test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
        hive_dtype dtype = dtypes[number / TRAINING_MODES];
        double storage[2][MODEL_SIZE] = {{0}};
        const hive_tensor tensors[] = {{.data = storage[0], .count = MODEL_SIZE, .dtype = dtype},
                                       {.data = storage[1], .count = MODEL_SIZE, .dtype = dtype}};
        hive_trainer_config config = training_mode(number, 40);
        config.run = "dtypes";
        config.parameters = (hive_tensors){&tensors[0], 1};
        config.gradients = (hive_tensors){&tensors[1], 1};
        hive_trainer *trainer = hive_trainer_open(swarm->nodes[0], &config, NULL);
        hive_advice advice = {0};
        test_model model;
        float gradients[MODEL_SIZE];
        for (size_t samples = 0; advice.action != HIVE_DONE;) {
            CHECK_EQUAL(hive_trainer_next(trainer, samples, &advice, NULL), HIVE_OK);
            model_start(&model, 0);
            hivei_to_f32(HIVE_SIMD_SCALAR, dtype, model.weights, storage[0], MODEL_SIZE);
            hivei_to_f32(HIVE_SIMD_SCALAR, dtype, gradients, storage[1], MODEL_SIZE);
            samples = advice.action == HIVE_APPLY ? 0 : 16;
            if (samples == 0) {
                model_update(&model, gradients, false);
                hivei_from_f32(HIVE_SIMD_SCALAR, dtype, storage[0], model.weights, MODEL_SIZE);
            } else {
                model_compute(&model, gradients, advice.seed);
                hivei_from_f32(HIVE_SIMD_SCALAR, dtype, storage[1], gradients, MODEL_SIZE);
            }
        }
        CHECK_COMPARE(model_error(&model), <, 0.15);
        hive_trainer_close(trainer);
        swarm_close(swarm);
    }
}

// >>trainer: checkpoints, bad batches, bad arguments, threads and failed allocations

TEST(trainer_checkpoint_is_adopted_by_empty_peers) {
    FOR_SEEDS(TRAINING_MODES, 30 * TRAINING_MODES) {
        checkpoint_temp temp = checkpoint_temp_open();
        test_training *run = training_open_mixed(2, training_mode(test_seed, 120));
        run->adam = true;
        training_finish(run);
        test_model saved = run->peers[0].model;
        hive_trainer *trainer = run->peers[0].trainer;
        CHECK_EQUAL(hive_trainer_set_metadata(trainer, "\xa2hi", 3, NULL), HIVE_OK);
        CHECK_EQUAL(hive_trainer_save(trainer, temp.path, NULL), HIVE_OK);
        training_close(run);

        // The empty ones may have a head start.
        run = training_open_mixed(3, training_mode(test_seed, 0));
        training_run(run, (int64_t)(test_seed % 4) * 400 * HIVEI_MILLISECOND);
        run->config.checkpoint = temp.path;
        const training_peer *restored = training_start(run, 3);
        CHECK(same_bytes(&restored->model, &saved, sizeof saved));
        TRAINING_UNTIL(run, restored->advice.peers == 4);
        CHECK_EQUAL(restored->loads, 0);
        CHECK_COMPARE(restored->advice.step, >=, 120);
        for (size_t i = 0; i < 3; i++) {
            hive_bytes metadata = hive_trainer_metadata(run->peers[i].trainer);
            CHECK(hivei_bytes_equal(metadata, hivei_bytes("\xa2hi", 3)));
        }
        training_close(run);
        checkpoint_temp_close(&temp);
    }
}

TEST(trainer_resumes_from_its_checkpoint_as_if_it_had_never_stopped) {
    checkpoint_temp temp = checkpoint_temp_open();
    test_training *run = training_open_equal(1, training_mode(2, 5));
    run->adam = true;
    training_finish(run);
    CHECK_EQUAL(hive_trainer_save(run->peers[0].trainer, temp.path, NULL), HIVE_OK);
    hive_bundle *file = hive_checkpoint_load(temp.path, NULL);
    CHECK_EQUAL(hive_bundle_find(file, "w")->dimensions, 2);
    CHECK(hive_bundle_find(file, "parameter.1"));
    CHECK_COMPARE(((const float *)hive_bundle_find(file, "hive.outer_momentum.0.w")->data)[0], !=,
                  0);
    hive_checkpoint_free(file);
    training_stop(run, 0);
    run->config.checkpoint = temp.path;
    run->config.steps = 10;
    training_start(run, 0);
    test_model resumed = *training_finish(run);

    test_training *straight = training_open_equal(1, training_mode(2, 10));
    training_peer *peer = &straight->peers[0];
    straight->adam = true;
    while (!training_peer_is_done(peer)) {
        size_t batches = peer->batches;
        test_model before = peer->model;
        CHECK(training_step(straight, straight->swarm->timeout));
        if (peer->batches > batches) {
            memcpy(peer->model.variance, before.variance, sizeof before.variance);
            model_compute(&peer->model, peer->gradients, run->log[batches].seed);
        }
    }
    CHECK(same_bytes(&peer->model, &resumed, sizeof resumed));
    training_close(straight);
    training_close(run);
    checkpoint_temp_close(&temp);
}

TEST(trainer_takes_starting_values_from_a_plain_file_and_refuses_a_wrong_one) {
    checkpoint_temp temp = checkpoint_temp_open();
    test_training *run = training_open(swarm_open(SWARM_SIM, 1, NULL), training_mode(1, 30));
    run->config.checkpoint = temp.path;
    const training_peer *peer = training_try_start(run, 0);
    CHECK_EQUAL(peer->status, HIVE_E_LAYOUT);
    CHECK_CONTAINS(peer->error.message, "/model: tensor 0 (\"w\") is missing");
    test_model model;
    model_start(&model, 77);
    const int64_t shape[] = {28, 10};
    const hive_tensor tensors[] = {
        {.data = model.variance, .count = 4, .name = "variance"},
        {.data = model.weights + 280, .count = 20, .name = "parameter.1"},
        {.data = model.weights, .count = 280, .name = "w", .shape = shape, .dimensions = 2}};
    hive_bundle bundle = {.tensors = tensors, .tensor_count = 3};
    CHECK_EQUAL(hive_checkpoint_save(temp.path, &bundle, NULL), HIVE_OK);
    run->config.checkpoint = NULL;
    const training_peer *empty = training_start(run, 1);
    TRAINING_UNTIL(run, empty->advice.step == 2);
    run->config.checkpoint = temp.path;
    CHECK(same_bytes(&training_start(run, 0)->model, &model, sizeof model));
    training_finish(run);
    CHECK_EQUAL(empty->loads, 1);
    CHECK_EQUAL(peer->loads, 0);
    training_stop(run, 0);
    hivei_store32(&model.weights[290], 0x7fc00000);
    CHECK_EQUAL(hive_checkpoint_save(temp.path, &bundle, NULL), HIVE_OK);
    CHECK_EQUAL(training_try_start(run, 0)->status, HIVE_E_NOT_FINITE);
    CHECK_EQUAL(truncate(temp.path, 100), 0);
    CHECK_EQUAL(training_try_start(run, 0)->status, HIVE_E_FORMAT);
    run->config.checkpoint = "/no/such/file";
    training_start(run, 0);
    training_close(run);
    checkpoint_temp_close(&temp);
}

TEST(trainer_skips_a_batch_that_is_not_finite_and_does_not_count_it) {
    for (uint64_t mode = 0; mode < TRAINING_MODES; mode++) {
        test_training *run = training_open_equal(3, training_mode(mode, 20));
        training_peer *peer = &run->peers[1];
        TRAINING_UNTIL(run, training_has_reached(run, 3));
        peer->poisoned = true;
        TRAINING_UNTIL(run, training_has_reached(run, 10));
        peer->poisoned = false;
        CHECK_COMPARE(model_error(training_finish(run)), <, 0.6);
        if (mode == 0) {
            CHECK_COMPARE(reference_distance(run), <, 1e-5);
        }
        CHECK_COMPARE(peer->skips, >=, 5);
        CHECK_EQUAL(run->peers[0].skips, 0);
        CHECK_EQUAL(training_loads(run), 0);
        training_close(run);
    }
}

TEST(trainer_whose_parameters_are_not_finite_leaves_and_poisons_nobody) {
    for (uint64_t mode = 0; mode < 3; mode++) {
        checkpoint_temp temp = checkpoint_temp_open();
        test_training *run = training_open_mixed(3, training_mode(mode, 20));
        training_peer *peer = &run->peers[1];
        TRAINING_UNTIL(run, training_has_reached(run, 5));
        hivei_store32(&peer->drift, 0x7fc00000);
        TRAINING_UNTIL(run, peer->status < 0);
        CHECK_EQUAL(peer->status, HIVE_E_NOT_FINITE);
        CHECK_CONTAINS(peer->error.message, "\"w\"");
        CHECK_EQUAL(hive_trainer_save(peer->trainer, temp.path, NULL),
                    mode == 0 ? HIVE_E_NOT_FINITE : HIVE_OK);
        training_stop(run, 1);
        CHECK_COMPARE(model_error(training_finish(run)), <, 0.6);
        training_close(run);
        checkpoint_temp_close(&temp);
    }
}

TEST(trainer_publishes_its_progress_and_shares_its_state) {
    hive_trainer_config config = {.target_batch_size = 4000};
    test_training *run = training_open_equal(2, config);
    hive_node *watcher = swarm_add(run->swarm, NULL);
    TRAINING_UNTIL(run, training_has_reached(run, 2));
    training_run(run, 1200 * HIVEI_MILLISECOND);
    hive_op *op = hive_progress(watcher, "training");
    TRAINING_UNTIL(run, hive_op_status(op) != HIVE_PENDING);
    const hive_run_progress *totals = hive_op_run_progress(op);
    int64_t due = swarm_now(run->swarm) + (int64_t)(totals->next_step_ms * HIVEI_MILLISECOND);
    CHECK_EQUAL(totals->peer_count, 2);
    CHECK_EQUAL(totals->step, 2);
    CHECK_EQUAL(totals->target_batch_size, 4000);
    CHECK_COMPARE(totals->samples, >, 0);
    CHECK_COMPARE(distance(totals->samples_per_second, 1600), <, 100);
    TRAINING_UNTIL(run, training_has_reached(run, 3));
    CHECK_COMPARE(distance((double)swarm_now(run->swarm), (double)due), <, 200 * HIVEI_MILLISECOND);
    hive_op_free(op);
    op = hive_download(watcher, "training", NULL);
    TRAINING_UNTIL(run, hive_op_status(op) != HIVE_PENDING);
    const hive_tensor *weights = hive_bundle_find(hive_op_bundle(op), "w");
    CHECK(weights);
    CHECK(same_bytes(weights->data, run->peers[0].model.weights, 280 * 4));
    hive_op_free(op);
    training_close(run);
}

// A node that is polled between trainer calls must neither read nor write the user's tensors.
TEST(trainer_touches_the_tensors_only_inside_its_calls) {
    for (uint64_t mode = 0; mode < TRAINING_MODES; mode++) {
        test_training *run = training_open_mixed(2, training_mode(mode, 15));
        training_peer *peer = &run->peers[1];
        training_peer scrambled;
        memset(&scrambled, 0xff, sizeof scrambled);
        while (!training_has_reached(run, UINT64_MAX)) {
            training_peer kept = *peer;
            peer->model = scrambled.model;
            memcpy(peer->gradients, scrambled.gradients, sizeof peer->gradients);
            peer->held = true;
            training_run(run, 3 * HIVEI_MILLISECOND);
            CHECK(
                same_bytes(peer, &scrambled, offsetof(training_peer, gradients) + 4 * MODEL_SIZE));
            *peer = kept;
            CHECK(training_step(run, run->swarm->timeout));
        }
        CHECK_COMPARE(model_error(training_finish(run)), <, 0.8);
        training_close(run);
    }
}

static void check_refused(hive_node *node, hive_trainer_config config, const char *cause) {
    hive_error error;
    CHECK(!hive_trainer_open(node, &config, &error));
    CHECK_COMPARE(error.status, <, 0);
    CHECK_CONTAINS(error.message, cause);
}

TEST(trainer_refuses_bad_arguments_by_name) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    hive_node *node = swarm->nodes[0];
    float values[4] = {0};
    hivei_store32(&values[3], 0xffc00000);
    const hive_tensor tensors[] = {{.data = values, .count = 2},
                                   {.data = values, .count = 3},
                                   {.data = values, .count = 2, .dtype = HIVE_I32},
                                   {.data = values, .count = 4, .name = "mask"},
                                   {.count = 2}};
    const hive_trainer_config good = {" run\r\n", {tensors, 1}, {tensors, 1}, .steps = 1};
    hive_trainer_config bad[15];
    for (size_t i = 0; i < HIVEI_COUNT(bad); i++) {
        bad[i] = good;
    }
    bad[0].run = NULL;
    bad[1].parameters.count = 0;
    bad[2].gradients.count = 0;
    bad[3].gradients.tensors = &tensors[1];
    bad[4].statistics = (hive_tensors){&tensors[2], 1};
    bad[5].buffers = (hive_tensors){&tensors[3], 1};
    bad[6].optimizer_state = (hive_tensors){&tensors[4], 1};
    bad[7].mode = (hive_mode)3;
    bad[8].min_peers = 256;
    bad[9].outer_momentum = 1;
    bad[10].timeout_ms = -1;
    bad[11].steps = UINT64_MAX;
    bad[12].buffers = (hive_tensors){NULL, 1};
    bad[13].mode = HIVE_MODE_DILOCO;
    bad[13].overlap = bad[13].average_gradients = true;
    const hive_tensor same_names[] = {{.data = values, .count = 1, .name = "same"},
                                      {.data = values + 1, .count = 1, .name = "same"}};
    bad[14].buffers = (hive_tensors){same_names, 2};
    const char *causes[] = {"needs a name",
                            "no `parameters`",
                            "one tensor for each",
                            "`gradients`: tensor 0 has 3 elements",
                            "`statistics`: tensor 0 is i32",
                            "\"mask\"",
                            "`optimizer_state`: tensor 0 has no data",
                            "mode",
                            "min_peers",
                            "outer_momentum",
                            "`timeout_ms` is -1",
                            "`steps` is",
                            "`buffers`",
                            "overlap",
                            "same"};
    for (size_t i = 0; i < HIVEI_COUNT(bad); i++) {
        check_refused(node, bad[i], causes[i]);
    }
    hive_trainer *trainer = hive_trainer_open(node, &good, NULL);
    check_refused(node, good, "already has a trainer \"run\"");
    hive_advice advice;
    CHECK_EQUAL(hive_trainer_next(NULL, 0, &advice, NULL), HIVE_E_INVALID);
    CHECK_EQUAL(hive_trainer_next(trainer, (size_t)-1, &advice, NULL),
                sizeof(size_t) > 4 ? HIVE_E_INVALID : HIVE_OK);
    CHECK_EQUAL(hive_trainer_set_metadata(trainer, "\x01\x02", 2, NULL), HIVE_E_INVALID);
    CHECK_EQUAL(hive_trainer_set_metadata(trainer, values, 65537, NULL), HIVE_E_LIMIT);
    CHECK_EQUAL(hive_trainer_save(trainer, "/no/such/folder", NULL), HIVE_E_NOT_FOUND);
    CHECK_EQUAL(hive_trainer_next(trainer, 0, &advice, NULL), HIVE_OK);
    swarm_stop(swarm, 0);
    CHECK_EQUAL(hive_trainer_next(trainer, 1, &advice, NULL), HIVE_E_CLOSED);
    hive_trainer_close(trainer);
    hive_trainer_close(NULL);
    swarm_close(swarm);
}

TEST(trainer_says_why_it_could_not_join) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    hive_config config = swarm_config(swarm);
    config.secret = "another secret";
    test_training *run = training_open(swarm, training_mode(0, 0));
    swarm_add(swarm, &config);
    const training_peer *peer = training_start(run, 1);
    TRAINING_UNTIL(run, peer->status < 0);
    CHECK_CONTAINS(peer->error.message, "secret");
    CHECK_EQUAL(peer->batches, 0);
    training_close(run);
}

// -- On real sockets --

typedef struct {
    training_peer peer;
    hive_node *node;
    int pause_ms; // of its third batch
    bool kept_links;
} trainer_thread;

// A digest of which links the node has to the run's other peers.
static uint64_t thread_links(const trainer_thread *user) {
    uint64_t digest = 0;
    hivei_lock(user->node);
    HIVEI_EACH (colleague, &user->peer.trainer->peer.election.peers, hivei_known_peer, item) {
        digest += hivei_mix((uintptr_t)hivei_link_find(user->node, &colleague->contact.id));
    }
    hivei_unlock(user->node);
    return digest;
}

// The manual's loop. A nonblocking one sleeps on hive_fd alone, so a lost wake-up shows.
static void *thread_train(void *argument) {
    trainer_thread *user = argument;
    training_peer *peer = &user->peer;
    size_t samples = 0;
    while (!training_peer_is_done(peer) && peer->status >= 0) {
        peer->status = hive_trainer_next(peer->trainer, samples, &peer->advice, &peer->error);
        samples = 0;
        if (peer->status == HIVE_PENDING) {
            struct pollfd watched = {hive_fd(user->node), POLLIN, 0};
            peer->status = poll(&watched, 1, 90000) == 0 ? HIVE_E_TIMEOUT : HIVE_PENDING;
        } else if (peer->advice.action == HIVE_APPLY) {
            model_update(&peer->model, peer->gradients, false);
        } else if (peer->advice.action != HIVE_DONE) {
            model_compute(&peer->model, peer->gradients, peer->advice.seed);
            samples = 8;
            peer->loads += peer->advice.action == HIVE_LOADED;
        }
        if (samples > 0 && ++peer->batches == 3 && user->pause_ms > 0) {
            uint64_t links = thread_links(user);
            poll(NULL, 0, user->pause_ms);
            user->kept_links = links == thread_links(user);
        }
    }
    hive_trainer_close(peer->trainer);
    return NULL;
}

// Each of three nodes trains on a thread of its own, the second without blocking. Closes the swarm.
static void train_on_threads(test_swarm *swarm, trainer_thread users[3],
                             hive_trainer_config config) {
    pthread_t threads[3];
    config.run = "threads";
    config.min_peers = 3;
    config.timeout_ms = 100000;
    for (size_t i = 0; i < 3; i++) {
        config.nonblocking = i == 1;
        users[i].node = swarm->nodes[i];
        model_start(&users[i].peer.model, i);
        CHECK(training_open_peer(&users[i].peer, swarm->nodes[i], config));
        CHECK_EQUAL(pthread_create(&threads[i], NULL, thread_train, &users[i]), 0);
    }
    for (size_t i = 0; i < 3; i++) {
        pthread_join(threads[i], NULL);
    }
    for (size_t i = 0; i < 3; i++) {
        const training_peer *peer = &users[i].peer;
        if (!training_peer_is_done(peer)) {
            FAIL("worker %zu: %d, %s", i, peer->status, peer->error.message);
        }
        CHECK(same_bytes(peer->model.weights, users[0].peer.model.weights,
                         sizeof peer->model.weights));
        CHECK_COMPARE(model_error(&peer->model), <, 0.15);
    }
    swarm_close(swarm);
}

TEST(trainer_blocks_or_signals_on_real_sockets_with_and_without_the_thread) {
    FOR_REAL_KINDS(kind) {
        FOR_SEEDS(2, 5 * TRAINING_MODES) {
            trainer_thread users[3] = {0};
            test_swarm *swarm = swarm_open(kind, 2, &(hive_config){.background = true});
            swarm->config.background = false;
            swarm_grow(swarm, 1);
            train_on_threads(swarm, users, training_mode(test_seed + 1, 40));
        }
    }
}

// Under --soak the batch takes a real minute.
TEST(trainer_long_batch_beside_the_thread_loses_no_member_and_no_link) {
    trainer_thread users[3] = {{.pause_ms = test_soak ? 60000 : 50}};
    test_swarm *swarm = swarm_open(SWARM_EPOLL, 3, &(hive_config){.background = true});
    train_on_threads(swarm, users, (hive_trainer_config){.steps = 40});
    CHECK(users[0].kept_links);
    CHECK_EQUAL(users[0].peer.loads + users[1].peer.loads + users[2].peer.loads, 2);
    CHECK_EQUAL(users[1].peer.batches, 40);
}

// -- Failed allocations --

// False once the allocation of that number no longer comes.
static bool train_short_of_memory(size_t number) {
    hive_trainer_config config = training_mode(number, 4);
    config.codec = HIVE_CODEC_8BIT;
    config.error_feedback = true;
    config.stall_timeout_ms = 1000;
    config.min_peers = 2; // or a connection that is lost near the end lets each finish alone
    test_swarm *swarm = swarm_open(SWARM_SIM, 2, NULL);
    test_training *run = training_open(swarm, config);
    run->pattern.batch_time = 30 * HIVEI_MILLISECOND;
    swarm_join(swarm);
    memory_fail_at(&swarm->memory, number);
    size_t failures = 0;
    for (size_t i = 0; i < 2; i++) {
        training_try_start(run, i);
    }
    for (bool running = true; running;) {
        CHECK(training_step(run, swarm->timeout));
        running = false;
        for (size_t i = 0; i < 2; i++) {
            training_peer *peer = &run->peers[i];
            if (peer->status < 0) {
                CHECK_EQUAL(peer->status, HIVE_E_MEMORY);
                CHECK_EQUAL(++failures, 1);
                hive_trainer_close(peer->trainer);
                training_start(run, i);
            }
            running |= !training_peer_is_done(peer);
        }
    }
    bool failed = memory_has_failed(&swarm->memory);
    swarm->memory.failing = 0;
    training_finish(run);
    training_close(run);
    return failed;
}

TEST(trainer_survives_or_reports_any_failed_allocation) {
    size_t number = 1;
    for (size_t misses = 0; misses < TRAINING_MODES; number += test_soak ? 1 : 13) {
        test_seed = number;
        misses = train_short_of_memory(number) ? 0 : misses + 1;
    }
    CHECK_COMPARE(number, >, 200);
}

TEST(trainer_neither_saves_nor_serves_a_state_that_is_not_finite) {
    for (hivei_use use = HIVEI_USE_OPTIMIZER; use <= HIVEI_USE_MOMENTUM; use++) {
        checkpoint_temp temp = checkpoint_temp_open();
        hive_trainer_config config = training_mode(2, 2);
        config.stall_timeout_ms = 1000;
        test_training *run = training_open_equal(1, config);
        training_finish(run);
        hive_trainer *trainer = run->peers[0].trainer;
        const hive_tensor *tensor = &trainer->replica.state[trainer->replica.starts[use]];
        hive_error error;
        CHECK_EQUAL(hive_trainer_save(trainer, temp.path, NULL), HIVE_OK);
        hivei_store32(tensor->data, 0x7f800000);
        CHECK_EQUAL(hive_trainer_save(trainer, temp.path, &error), HIVE_E_NOT_FINITE);
        CHECK_CONTAINS(error.message, tensor->name);
        const training_peer *joiner = training_start(run, 1);
        TRAINING_UNTIL(run, joiner->status < 0);
        CHECK_CONTAINS(joiner->error.message, "can't load the run's state");
        CHECK_EQUAL(joiner->loads, 0);
        training_stop(run, 1);
        run->config.checkpoint = temp.path;
        training_start(run, 1);
        training_close(run);
        checkpoint_temp_close(&temp);
    }
}

// >>trainer_finish: runs that end when every peer's data has

// Peers with epochs of 5, 17 and 38 batches, which is no whole number of steps in any mode.
static test_training *epochs_open(hive_trainer_config config) {
    static const size_t epochs[] = {5, 17, 38};
    test_training *run = training_open_equal(3, config);
    for (size_t i = 0; i < 3; i++) {
        run->peers[i].epoch = epochs[(i + test_seed) % 3];
    }
    return run;
}

TEST(trainer_finish_leaves_all_peers_with_one_model) {
    for (uint64_t mode = 0; mode < TRAINING_MODES; mode++) {
        test_training *run = epochs_open(training_mode(mode, 0));
        run->adam = true;
        run->peers[1].drift = 1e-7F;
        training_finish(run);
        for (size_t i = 0; i < 3; i++) {
            CHECK_EQUAL(run->peers[i].batches, run->peers[i].epoch);
            CHECK_EQUAL(run->peers[i].advice.step, run->peers[0].advice.step);
        }
        CHECK_COMPARE(run->peers[0].advice.step, >, 4);
        CHECK_EQUAL(training_loads(run), 0);
        training_close(run);
    }
}

TEST(trainer_finish_drops_no_batch) {
    test_training *run = epochs_open(training_mode(0, 0));
    const test_model *trained = training_finish(run);
    test_model start;
    double weights[MODEL_SIZE];
    size_t samples = 0;
    model_start(&start, 1);
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        weights[i] = start.weights[i];
    }
    for (uint64_t step = 0; step < run->peers[0].advice.step; step++) {
        size_t taken = reference_step(run, step, weights);
        CHECK(taken >= 64 || step + 1 == run->peers[0].advice.step);
        samples += taken;
    }
    CHECK_EQUAL(samples, (5 + 17 + 38) * 8);
    for (size_t i = 0; i < MODEL_SIZE; i++) {
        CHECK_COMPARE(distance(weights[i], trained->weights[i]), <, 1e-5);
    }
    training_close(run);
}

TEST(trainer_finish_ends_alone_and_after_the_loss_of_any_peer) {
    for (uint64_t round = 0; round < 4 * (uint64_t)TRAINING_MODES; round++) {
        test_training *run = training_open(swarm_open_wide(2000), training_mode(round, 0));
        size_t lost = (size_t)(round / TRAINING_MODES);
        run->pattern.epoch = 40;
        training_grow(run, lost < 3 ? 3 : 1);
        run->peers[0].epoch = 7;
        TRAINING_UNTIL(run, run->peers[0].batches == 7);
        training_run(run, (int64_t)(random_next(&run->random) % 500) * HIVEI_MILLISECOND);
        if (lost < 3) {
            training_kill(run, lost);
        }
        CHECK_COMPARE(training_finish(run)->updates, >, 0);
        training_close(run);
    }
}

TEST(trainer_that_has_finished_ends_when_the_peer_that_its_min_peers_needs_leaves) {
    for (uint64_t mode = 0; mode < TRAINING_MODES; mode++) {
        test_training *run = training_open_equal(2, training_mode(mode, 0));
        run->peers[0].epoch = 5;
        TRAINING_UNTIL(run, run->peers[1].batches == 50);
        training_stop(run, 1);
        CHECK_COMPARE(model_error(training_finish(run)), <, 1.5);
        training_close(run);
    }
}

TEST(trainer_that_finishes_before_any_batch_ends_with_the_runs_model) {
    for (uint64_t mode = 0; mode < TRAINING_MODES; mode++) {
        test_training *run = training_open(swarm_open_wide(2000), training_mode(mode, 0));
        run->pattern.epoch = 400;
        training_grow(run, 1);
        TRAINING_UNTIL(run, training_has_reached(run, 2));
        training_grow(run, 1);
        run->peers[1].epoch = 1;
        run->peers[1].batches = 1;
        hive_trainer_finish(run->peers[1].trainer);
        CHECK_COMPARE(model_error(training_finish(run)), <, 0.5);
        CHECK_EQUAL(run->peers[1].batches, 1);
        training_close(run);
    }
}

TEST(trainer_finish_waits_for_no_peer_that_the_guard_keeps_refusing) {
    for (uint64_t mode = 0; mode < TRAINING_MODES; mode++) {
        hive_trainer_config config = training_mode(mode, 0);
        config.timeout_ms = 5000;
        test_training *run = training_open_equal(3, config);
        for (size_t i = 0; i < 3; i++) {
            run->peers[i].epoch = i == 2 ? 90 : 40;
        }
        TRAINING_UNTIL(run, training_has_reached(run, 5));
        run->peers[2].excess = config.mode == HIVE_MODE_GRADIENTS ? 1000 : -60;
        training_finish(run);
        CHECK_COMPARE(run->peers[2].refusals, >, 0);
        CHECK_COMPARE(model_error(&run->peers[0].model), <, 1.5);
        training_close(run);
    }
}

TEST(trainer_that_comes_after_the_finish_gets_the_model_whatever_its_min_peers) {
    test_training *run = training_open(swarm_open_wide(2000), training_mode(0, 0));
    run->config.min_peers = 2;
    run->config.timeout_ms = 5000;
    run->pattern.epoch = 20;
    training_grow(run, 2);
    training_finish(run);
    training_grow(run, 1);
    run->peers[2].batches = 20;
    hive_trainer_finish(run->peers[2].trainer);
    training_finish(run);
    training_close(run);
}

TEST(trainer_finish_waits_through_the_last_peers_bad_batches) {
    for (uint64_t mode = 0; mode < TRAINING_MODES; mode++) {
        test_training *run = training_open_equal(3, training_mode(mode, 0));
        for (size_t i = 0; i < 3; i++) {
            run->peers[i].epoch = i == 2 ? 90 : 5;
        }
        TRAINING_UNTIL(run, run->peers[2].batches == 30);
        run->peers[2].poisoned = true;
        TRAINING_UNTIL(run, run->peers[2].batches == 60);
        run->peers[2].poisoned = false;
        training_finish(run);
        training_close(run);
    }
}

// The joiner comes at any moment before the others have been told that they are done.
TEST(trainer_finish_ends_with_one_model_whenever_a_joiner_brings_work) {
    size_t in_time = 0;
    for (uint64_t round = 0; round < 30 * (uint64_t)TRAINING_MODES; round++) {
        test_training *run = training_open_equal(2, training_mode(round, 0));
        training_peer *peers = run->peers;
        peers[0].epoch = 30;
        peers[1].epoch = 30;
        peers[1].drift = 1e-7F;
        TRAINING_UNTIL(run, peers[0].batches >= 26);
        training_run(run, (int64_t)(round / TRAINING_MODES) * 2 * HIVEI_MILLISECOND);
        run->config.min_peers = 1;
        run->pattern.epoch = 10;
        training_grow(run, 1);
        TRAINING_UNTIL(run, training_peer_is_done(&peers[0]) || training_peer_is_done(&peers[1]) ||
                                peers[2].trainer->peer.phase == HIVEI_PHASE_LOADING);
        bool is_in_time = !training_peer_is_done(&peers[0]) && !training_peer_is_done(&peers[1]);
        TRAINING_UNTIL(run, training_has_reached(run, UINT64_MAX));
        size_t size = sizeof peers[0].model.weights;
        CHECK(same_bytes(peers[0].model.weights, peers[1].model.weights, size));
        CHECK(!is_in_time || same_bytes(peers[0].model.weights, peers[2].model.weights, size));
        in_time += is_in_time;
        training_close(run);
    }
    CHECK_COMPARE(in_time, >, 10);
}

// >>trainer_lists: frozen tensors, constant buffers, the user's own means, and trained weights

static const float lists_mask[] = {0.1F, -__builtin_inff(), 0.7F, __builtin_inff(), -0.0F, 1e-3F};

TEST(trainer_keeps_constant_buffers_and_their_infinities_bit_for_bit) {
    checkpoint_temp temp = checkpoint_temp_open();
    for (uint64_t mode = 0; mode < TRAINING_MODES; mode++) {
        float masks[4][HIVEI_COUNT(lists_mask)];
        test_training *run = training_open(swarm_open_wide(2000), training_mode(mode, 60));
        for (size_t i = 0; i < 4; i++) {
            memcpy(masks[i], lists_mask, sizeof lists_mask);
            run->pattern.extra_buffer = (hive_tensor){masks[i], 6, .name = "mask"};
            run->pattern.batch = 3 + 2 * i;
            run->config.checkpoint = i == 3 ? temp.path : NULL;
            training_grow(run, 1);
            TRAINING_UNTIL(run, training_has_reached(run, 10 * i + 1));
            CHECK_EQUAL(unlink(temp.path), 0);
            CHECK_EQUAL(hive_trainer_save(run->peers[i].trainer, temp.path, NULL), HIVE_OK);
        }
        training_finish(run);
        for (size_t i = 0; i < 4; i++) {
            CHECK(same_bytes(masks[i], lists_mask, sizeof lists_mask));
            CHECK_EQUAL(run->peers[i].skips, 0);
        }
        training_close(run);
    }
    checkpoint_temp_close(&temp);
}

// As the least value that a quantizer has seen starts at infinity.
TEST(trainer_averages_a_buffer_once_its_infinities_have_gone) {
    float least[2] = {__builtin_inff(), __builtin_inff()};
    hive_trainer_config config = {.min_peers = 2, .steps = 3};
    test_training *run = training_open(swarm_open_wide(2000), config);
    run->same_start = true;
    for (size_t i = 0; i < 2; i++) {
        run->pattern.extra_buffer = (hive_tensor){&least[i], 1, .name = "least"};
        training_grow(run, 1);
        least[i] = (float)(2 + 2 * i);
    }
    training_finish(run);
    CHECK_EQUAL(least[0], 3);
    CHECK_EQUAL(least[1], 3);
    training_close(run);
}

TEST(trainer_closes_though_only_one_peer_opened_with_an_infinity) {
    for (uint64_t mode = 0; mode < TRAINING_MODES; mode++) {
        float least[2] = {2, __builtin_inff()};
        test_training *run = training_open(swarm_open_wide(2000), training_mode(mode, 3));
        run->config.min_peers = 2;
        run->swarm->timeout = 20 * HIVEI_SECOND;
        for (size_t i = 0; i < 2; i++) {
            run->config.trained = i == 0;
            run->pattern.extra_buffer = (hive_tensor){&least[i], 1, .name = "least"};
            training_grow(run, 1);
        }
        training_finish(run);
        CHECK_EQUAL(least[1], 2);
        training_close(run);
    }
}

static training_peer *lists_start_frozen(test_training *run, void *values) {
    const hive_tensor frozen = {values, 2, HIVE_I32, .name = "base.weight"};
    run->config.frozen = (hive_tensors){&frozen, 1};
    training_peer *peer = training_start(run, run->swarm->count);
    run->config.frozen = (hive_tensors){NULL, 0};
    return peer;
}

TEST(trainer_gives_saves_and_loads_frozen_tensors_under_their_own_names) {
    checkpoint_temp temp = checkpoint_temp_open();
    for (uint64_t mode = 0; mode < TRAINING_MODES; mode++) {
        int32_t values[3][2] = {{7, 8}};
        test_training *run = training_open(swarm_open_wide(2000), training_mode(mode, 60));
        lists_start_frozen(run, values[0]);
        TRAINING_UNTIL(run, training_has_reached(run, 2));
        training_peer *joiner = lists_start_frozen(run, values[1]);
        training_finish(run);
        CHECK_EQUAL(values[1][1], 8);
        CHECK_EQUAL(unlink(temp.path), 0);
        CHECK_EQUAL(hive_trainer_save(joiner->trainer, temp.path, NULL), HIVE_OK);
        hive_bundle *file = hive_checkpoint_load(temp.path, NULL);
        CHECK(hive_bundle_find(file, "base.weight"));
        file->metadata.size = mode % 2 ? 0 : file->metadata.size; // which makes plain weights
        CHECK_EQUAL(hive_checkpoint_save(temp.path, file, NULL), HIVE_OK);
        hive_checkpoint_free(file);
        run->config.checkpoint = temp.path;
        lists_start_frozen(run, values[2]);
        CHECK_EQUAL(values[2][1], 8);
        training_close(run);
    }
    checkpoint_temp_close(&temp);
}

TEST(trainer_finds_frozen_tensors_that_were_saved_as_optimizer_state_and_warns_of_others) {
    checkpoint_temp temp = checkpoint_temp_open();
    for (size_t saved = 0; saved < 2; saved++) {
        int32_t values[2][2] = {{7, 8}, {1, 2}};
        test_warnings warnings = {0};
        test_training *run = training_open(swarm_open_wide(2000), training_mode(0, 2));
        warnings_listen(&warnings, run->swarm);
        run->pattern.extra_state =
            (hive_tensor){values[0], 2 * saved, HIVE_I32, .name = "base.weight"};
        training_grow(run, 1);
        training_finish(run);
        CHECK_EQUAL(unlink(temp.path), 0);
        CHECK_EQUAL(hive_trainer_save(run->peers[0].trainer, temp.path, NULL), HIVE_OK);
        run->pattern.extra_state.count = 0;
        run->config.checkpoint = temp.path;
        lists_start_frozen(run, values[1]);
        CHECK_EQUAL(values[1][1], saved ? 8 : 2);
        CHECK_EQUAL(strstr(warnings.text, "lacks 1 frozen") == NULL, saved);
        training_close(run);
    }
    checkpoint_temp_close(&temp);
}

TEST(trainer_with_trained_weights_prevails_over_an_earlier_peers_random_ones) {
    test_training *run =
        training_open(swarm_open_wide(2000), (hive_trainer_config){.min_peers = 2});
    training_grow(run, 1);
    training_run(run, 2 * HIVEI_SECOND);
    run->config.trained = true;
    training_grow(run, 1);
    TRAINING_UNTIL(run, training_has_reached(run, 1));
    CHECK_EQUAL(run->peers[0].loads, 1);
    CHECK_EQUAL(run->peers[1].loads, 0);
    training_close(run);
}

TEST(trainer_on_the_users_own_means_matches_one_process) {
    hive_trainer_config config = {.target_batch_size = 200, .steps = 12, .min_peers = 3};
    test_training *run = training_open(swarm_open_wide(2000), config);
    run->same_start = true;
    run->pattern.keeps_means = true;
    for (size_t i = 0; i < 3; i++) {
        run->pattern.batch = 3 + 4 * i;
        run->pattern.batch_time = (int64_t)(3 + 5 * i) * HIVEI_MILLISECOND;
        training_grow(run, 1);
    }
    CHECK_COMPARE(reference_distance(run), <, 1e-5);
    training_close(run);
}

TEST(trainer_leaves_out_skipped_batches_and_a_mean_that_is_not_finite) {
    for (size_t told = 0; told < 2; told++) {
        test_training *run = training_open(swarm_open_wide(2000), training_mode(0, 20));
        run->config.min_peers = 2;
        run->pattern.keeps_means = true;
        training_grow(run, 2);
        training_peer *peer = &run->peers[1];
        TRAINING_UNTIL(run, training_has_reached(run, 3) && peer->computing);
        if (told) {
            hive_trainer_skip(peer->trainer);
        } else {
            hivei_store32(&peer->means[5], 0x7fc00000);
        }
        CHECK_COMPARE(model_error(training_finish(run)), <, 0.5);
        CHECK_EQUAL(peer->skips, 1);
        training_close(run);
    }
}

TEST(trainer_averages_extra_gradients_exactly_and_without_the_guard) {
    float flags[2][3] = {{0, 1, 1e30F}, {0, 0, 0}};
    hive_trainer_config config = {.steps = 1, .min_peers = 2, .codec = HIVE_CODEC_4BIT};
    test_training *run = training_open(swarm_open_wide(2000), config);
    run->same_start = true;
    for (size_t i = 0; i < 2; i++) {
        run->pattern.extra_gradient = (hive_tensor){.data = flags[i], .count = 3};
        training_grow(run, 1);
    }
    training_finish(run);
    CHECK_EQUAL(flags[1][0], 0);
    CHECK_EQUAL(flags[1][1], 0.5);
    CHECK_EQUAL(run->peers[0].refusals, 0);
    training_close(run);
}

// >>device_memory: averaging, files, state sharing and training, with tensors that crash on a touch

enum {
    DEVICE_LENGTH = 1500000 // more than one portion, in any dtype
};

// Splits a member's values into a large tensor and two small ones, which share a chunk.
static void device_start_average(test_averaging *run, size_t index, const test_device *device) {
    averaging_member *member = &run->members[index];
    const size_t ends[] = {0, 3, run->length - 700, run->length};
    hive_tensor tensors[3];
    uint8_t gather = (uint8_t)index;
    for (size_t i = 0; i < 3; i++) {
        hive_tensor tensor = {member->values + ends[i], ends[i + 1] - ends[i],
                              .codec = member->codec};
        tensor.out = member->in_place ? NULL : member->out + ends[i];
        tensors[i] = device_tensor(device, member->values, tensor);
    }
    memcpy(member->before, member->values, run->length * sizeof(float));
    averaging_start_with(run, index, tensors, 3, hivei_bytes(&gather, 1));
}

// The first two members are on devices, one in place and one with `out`.
static void device_average(test_averaging *run, test_device **devices) {
    for (size_t i = 0; i < run->count; i++) {
        device_start_average(run, i, i < 2 ? devices[i] : NULL);
    }
    for (size_t i = 0; i < HIVEI_MIN(run->count, 2); i++) {
        swarm_finish(run->swarm, run->members[i].op);
        device_copy(devices[i], run->members[i].values, devices[i]->memory, devices[i]->size);
    }
}

static void device_open_pair(const test_averaging *run, test_device **devices) {
    size_t size = run->length * sizeof(float);
    for (size_t i = 0; i < 2; i++) {
        devices[i] = device_open(run->members[HIVEI_MIN(i, run->count - 1)].values, size, size);
    }
}

static void device_close_averaging(test_averaging *run, test_device **devices) {
    averaging_close(run);
    device_close(devices[0]);
    device_close(devices[1]);
}

TEST(device_tensors_average_to_the_same_bits_as_main_memory_and_cross_once) {
    for (hive_codec codec = HIVE_CODEC_NONE; codec <= HIVEI_LAST_CODEC; codec++) {
        hive_averager_config config = {.group_size = 3, .error_feedback = true};
        test_averaging *run = averaging_open(swarm_open_wide(200), 3, DEVICE_LENGTH, config);
        test_device *devices[2];
        device_open_pair(run, devices);
        for (size_t i = 0; i < 3; i++) {
            run->members[i].codec = codec;
            run->members[i].weight = (double)(i + 1);
        }
        device_average(run, devices);
        CHECK_EQUAL(averaging_check(run), 3);
        for (size_t i = 0; i < 2; i++) {
            CHECK_EQUAL(devices[i]->read_bytes, DEVICE_LENGTH * sizeof(float));
            CHECK_EQUAL(devices[i]->written_bytes, DEVICE_LENGTH * sizeof(float));
        }
        device_close_averaging(run, devices);
    }
}

TEST(device_tensors_of_a_round_that_changes_nothing_reach_their_out) {
    hive_averager_config config = {.group_size = 2};
    test_averaging *run = averaging_open(swarm_open_wide(200), 2, DEVICE_LENGTH, config);
    test_device *devices[2];
    device_open_pair(run, devices);
    run->members[0].weight = 0;
    run->members[1].weight = 0;
    device_average(run, devices);
    CHECK_EQUAL(averaging_check(run), 2);
    device_close_averaging(run, devices);
}

TEST(device_round_takes_its_windows_with_out_and_one_copy_more_in_place) {
    const size_t length = 8 * HIVEI_MIB;
    test_memory memories[2][2] = {0};
    test_swarm *swarm = swarm_open_wide(200);
    for (size_t i = 0; i < 2; i++) {
        swarm->config.allocator = memory_allocator(&memories[i][0]);
        swarm->config.staging = memory_allocator(&memories[i][1]);
        swarm_grow(swarm, 1);
    }
    test_averaging *run = averaging_open(swarm, 2, length, (hive_averager_config){.group_size = 2});
    test_device *devices[2];
    device_open_pair(run, devices);
    device_average(run, devices);
    CHECK_EQUAL(averaging_check(run), 2);
    for (size_t i = 0; i < 2; i++) {
        size_t copy = run->members[i].in_place ? length * sizeof(float) : 0;
        CHECK_COMPARE(memories[i][1].peak_bytes, >, copy);
        CHECK_COMPARE(memories[i][0].peak_bytes + memories[i][1].peak_bytes, <,
                      copy + 10 * HIVEI_MIB);
    }
    device_close_averaging(run, devices);
    CHECK_EQUAL(memories[0][1].live_blocks + memories[1][1].live_blocks, 0);
}

TEST(device_failure_ends_only_its_own_op_and_says_what_became_of_the_tensors) {
    for (size_t failure = 0; failure < 12; failure++) {
        hive_averager_config config = {.group_size = 3, .min_group_size = 2};
        test_averaging *run = averaging_open(swarm_open_wide(200), 3, DEVICE_LENGTH, config);
        size_t index = failure % 2;
        bool reads = failure / 2 % 2;
        test_device *devices[2];
        device_open_pair(run, devices);
        *(reads ? &devices[index]->failing_read : &devices[index]->failing_write) = 1 + failure / 4;
        device_average(run, devices);
        averaging_member *failed = &run->members[index];
        CHECK_EQUAL(hive_op_status(failed->op), reads ? HIVE_E_SYSTEM : HIVE_E_PARTIAL_WRITE);
        CHECK_CONTAINS(hive_op_message(failed->op), reads ? "from the device" : "unspecified");
        if (!reads && failed->in_place) {
            memcpy(failed->values, failed->before, DEVICE_LENGTH * sizeof(float));
        }
        CHECK_EQUAL(averaging_check(run), 2);
        device_close_averaging(run, devices);
    }
}

typedef struct {
    float *values;
    test_device *device;
    hive_tensor host;
    hive_tensor tensor;
    hive_bundle bundle;
} device_state;

static void device_state_open(device_state *state) {
    uint64_t random = test_seed;
    state->values = sim_allocate(DEVICE_LENGTH * sizeof(float));
    for (size_t i = 0; i < DEVICE_LENGTH; i++) {
        state->values[i] = (float)random_unit(&random);
    }
    state->device = device_open(state->values, DEVICE_LENGTH * sizeof(float), 0);
    state->host = (hive_tensor){state->values, DEVICE_LENGTH, .name = "weights"};
    state->tensor = device_tensor(state->device, state->values, state->host);
    state->bundle = (hive_bundle){.tensors = &state->tensor, .tensor_count = 1};
}

static void device_state_close(device_state *state) {
    device_close(state->device);
    free(state->values);
}

TEST(device_tensors_are_saved_in_portions_and_a_failed_read_keeps_the_old_file) {
    checkpoint_temp temp = checkpoint_temp_open();
    device_state state;
    device_state_open(&state);
    test_memory memory = {0};
    hive_allocator allocator = memory_allocator(&memory);
    hive_error error;
    CHECK_EQUAL(hivei_checkpoint_with_temp(&allocator, temp.path, &state.bundle,
                                           hivei_checkpoint_replace, NULL, NULL),
                HIVE_OK);
    CHECK_COMPARE(memory.peak_bytes, <, HIVEI_MIB + 4096);
    state.device->failing_read = state.device->reads + 3;
    CHECK_EQUAL(hive_checkpoint_save(temp.path, &state.bundle, &error), HIVE_E_SYSTEM);
    CHECK_CONTAINS(error.message, "from the device");
    hive_bundle *file = hive_checkpoint_load(temp.path, NULL);
    CHECK(same_bytes(file->tensors[0].data, state.values, state.device->size));

    uint8_t digests[2][32];
    state.device->failing_write = 1;
    CHECK_EQUAL(hive_bundle_read(file, &state.tensor, 1, NULL), HIVE_E_PARTIAL_WRITE);
    CHECK_EQUAL(hive_bundle_read(file, &state.tensor, 1, NULL), HIVE_OK);
    hive_model_hash(digests[0], &state.host, 1);
    hive_model_hash(digests[1], &state.tensor, 1);
    CHECK(same_bytes(digests[0], digests[1], 32));
    hive_checkpoint_free(file);
    device_state_close(&state);
    checkpoint_temp_close(&temp);
}

TEST(device_state_is_given_from_one_host_copy_and_never_after_a_failed_read) {
    test_memory memory = {0};
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    swarm->config.allocator = memory_allocator(&memory);
    hive_donor *donor = hive_donor_open(swarm_add(swarm, NULL), "state", NULL);
    device_state state;
    device_state_open(&state);
    state.device->failing_read = 1;
    hive_donor_set(donor, true, 1);
    swarm_run(swarm, 2 * HIVEI_SECOND);
    hive_op *download = hive_download(swarm->nodes[0], "state", NULL);
    for (size_t tries = 0; tries < 2; tries++) {
        CHECK_ENDS(swarm, hive_donor_next(donor), HIVE_OK, "");
        CHECK_EQUAL(hive_donor_give(donor, &state.bundle, NULL), tries ? HIVE_OK : HIVE_E_SYSTEM);
    }
    CHECK_OP(swarm, download, HIVE_OK);
    CHECK(same_bytes(hive_op_bundle(download)->tensors[0].data, state.values, state.device->size));
    hive_op_free(download);
    CHECK_COMPARE(memory.peak_bytes, <, state.device->size + 2 * HIVEI_MIB);
    hive_donor_close(donor);
    swarm_close(swarm);
    device_state_close(&state);
}

TEST(device_tensors_are_refused_by_name_where_they_would_be_touched) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    device_state state;
    device_state_open(&state);
    hive_error error;
    CHECK_ENDS(swarm, hive_call(swarm->nodes[0], "method", &state.bundle, NULL), HIVE_E_INVALID,
               "(\"weights\") is on a device");
    CHECK_EQUAL(hive_bundle_read(&state.bundle, &state.host, 1, &error), HIVE_E_INVALID);
    CHECK_CONTAINS(error.message, "is on a device");
#ifndef HIVE_NO_FEDERATED
    hive_server_config server = {.name = "server", .model = {&state.tensor, 1}};
    CHECK(!hive_server_open(swarm->nodes[0], &server, &error));
    CHECK_CONTAINS(error.message, "is on a device");
#endif
    state.device->hooks.write = NULL;
    CHECK_EQUAL(hive_checkpoint_save("unwritten", &state.bundle, &error), HIVE_E_INVALID);
    CHECK_CONTAINS(error.message, "lacks `read` or `write`");
    swarm_close(swarm);
    device_state_close(&state);
}

// -- Training --

// A peer, a late joiner with a bad batch, and a save that a third resumes from.
static test_model device_train(hive_trainer_config config, bool on_device, const char *path) {
    test_training *run = training_open(swarm_open_wide(2000), config);
    run->adam = true;
    run->pattern.on_device = on_device;
    training_grow(run, 1);
    TRAINING_UNTIL(run, training_has_reached(run, 2));
    training_grow(run, 1);
    TRAINING_UNTIL(run, training_has_reached(run, 30));
    run->peers[1].poisoned = true;
    TRAINING_UNTIL(run, run->peers[1].skips > 0);
    run->peers[1].poisoned = false;
    test_model model = *training_finish(run);
    CHECK_COMPARE(run->peers[1].loads, >, 0);
    CHECK_EQUAL(unlink(path), 0);
    CHECK_EQUAL(hive_trainer_save(run->peers[1].trainer, path, NULL), HIVE_OK);
    run->config.checkpoint = path;
    training_grow(run, 1);
    CHECK(same_bytes(&run->peers[2].model, &run->peers[1].model, sizeof model));
    training_close(run);
    return model;
}

TEST(device_trainers_join_step_save_and_resume_bit_for_bit_as_in_main_memory) {
    checkpoint_temp temp = checkpoint_temp_open();
    for (uint64_t mode = 0; mode < 2 * (uint64_t)TRAINING_MODES; mode++) {
        hive_trainer_config config = training_mode(mode, 45);
        config.codec = mode < TRAINING_MODES ? HIVE_CODEC_NONE : HIVE_CODEC_8BIT;
        config.repair_steps = 7;
        config.average_gradients = !config.overlap;
        test_model on_host = device_train(config, false, temp.path);
        test_model on_device = device_train(config, true, temp.path);
        CHECK(same_bytes(&on_host, &on_device, sizeof on_host));
    }
    checkpoint_temp_close(&temp);
}

TEST(device_gradients_cross_once_a_step_however_many_batches_it_has) {
    hive_trainer_config config = {.target_batch_size = 800, .min_peers = 2};
    test_training *run = training_open(swarm_open_wide(2000), config);
    run->pattern.on_device = true;
    run->pattern.keeps_means = true;
    training_grow(run, 2);
    TRAINING_UNTIL(run, training_has_reached(run, 3));
    test_device before = *run->peers[0].device;
    TRAINING_UNTIL(run, training_has_reached(run, 13));
    const test_device *after = run->peers[0].device;
    CHECK_COMPARE(run->peers[0].batches, >, 500);
    CHECK_EQUAL(after->read_bytes - before.read_bytes, 10 * (2 * MODEL_SIZE + 4) * sizeof(float));
    CHECK_EQUAL(after->written_bytes - before.written_bytes, 10 * (MODEL_SIZE + 4) * sizeof(float));
    training_close(run);
}

// Counted from the open, the failing write falls into a load or into a step.
TEST(device_trainer_reloads_after_any_failed_write) {
    for (uint64_t round = 0; round < 16 * (uint64_t)TRAINING_MODES; round++) {
        test_training *run = training_open(swarm_open_wide(2000), training_mode(round, 120));
        run->adam = true;
        training_grow(run, 1);
        TRAINING_UNTIL(run, training_has_reached(run, 2));
        run->pattern.on_device = true;
        training_grow(run, 1);
        training_peer *peer = &run->peers[1];
        peer->device->failing_write = 1 + (size_t)(round / TRAINING_MODES);
        training_finish(run);
        CHECK_COMPARE(peer->device->writes, >, peer->device->failing_write);
        CHECK_EQUAL(run->peers[0].loads, 0);
        CHECK(same_bytes(peer->model.second_moment, run->peers[0].model.second_moment,
                         MODEL_SIZE * sizeof(float)) ||
              run->config.overlap);
        training_close(run);
    }
}

TEST(device_trainer_reloads_if_it_cannot_undo_a_bad_batch) {
    test_training *run = training_open(swarm_open_wide(2000), training_mode(0, 60));
    run->pattern.on_device = true;
    training_grow(run, 2);
    training_peer *peer = &run->peers[1];
    TRAINING_UNTIL(run, training_has_reached(run, 20) && peer->computing);
    hivei_store32(&peer->gradients[0], 0x7fc00000);
    hivei_store32(&peer->model.variance[0], 0x7fc00000);
    peer->device->failing_write = peer->device->writes + 1;
    size_t loads = peer->loads;
    training_finish(run);
    CHECK_EQUAL(peer->loads, loads + 1);
    training_close(run);
}

// The peer with random weights leads, and its min_peers keeps it from loading the holder's model.
TEST(device_trainer_that_has_failed_does_not_start_again_from_random_weights) {
    test_training *run = training_open(swarm_open_wide(2000), training_mode(0, 0));
    run->config.min_peers = 3;
    training_grow(run, 1);
    training_run(run, 2 * HIVEI_SECOND);
    run->config.min_peers = 1;
    run->pattern.on_device = true;
    training_grow(run, 1);
    training_peer *holder = &run->peers[1];
    TRAINING_UNTIL(run, holder->advice.step >= 30);
    size_t loads = holder->loads;
    holder->device->failing_write = holder->device->writes + 1;
    TRAINING_UNTIL(run, holder->status < 0 || holder->loads > loads);
    CHECK_EQUAL(holder->status, HIVE_E_PARTIAL_WRITE);
    CHECK_COMPARE(model_error(&holder->model), <, 0.5);
    training_close(run);
}

TEST(device_trainer_that_cannot_write_leaves_and_saves_no_part_of_a_step) {
    checkpoint_temp temp = checkpoint_temp_open();
    for (uint64_t round = 0; round < 4; round++) {
        bool alone = round % 2;
        test_training *run =
            training_open(swarm_open_wide(2000), training_mode(round < 2 ? 0 : 2, 400));
        run->pattern.on_device = true;
        training_grow(run, alone ? 1 : 2);
        training_peer *peer = &run->peers[0];
        TRAINING_UNTIL(run, training_has_reached(run, 30));
        peer->device->broken = true;
        TRAINING_UNTIL(run, peer->status < 0);
        CHECK_EQUAL(peer->status, HIVE_E_PARTIAL_WRITE);
        // Only the gradient was being written, so the last step's model is whole.
        bool is_whole = alone && run->config.mode == HIVE_MODE_GRADIENTS;
        CHECK_EQUAL(hive_trainer_save(peer->trainer, temp.path, NULL),
                    is_whole ? HIVE_OK : HIVE_E_PARTIAL_WRITE);
        training_stop(run, 0);
        CHECK(alone || model_error(training_finish(run)) < 0.5);
        training_close(run);
    }
    checkpoint_temp_close(&temp);
}

TEST(device_trainer_that_fails_to_read_leaves_with_its_model_and_spoils_no_other) {
    checkpoint_temp temp = checkpoint_temp_open();
    for (uint64_t round = 0; round < 24; round++) {
        test_training *run = training_open(swarm_open_wide(2000), training_mode(round % 3, 60));
        run->pattern.on_device = true;
        training_grow(run, 2);
        training_peer *peer = &run->peers[0];
        TRAINING_UNTIL(run, training_has_reached(run, 20));
        peer->device->failing_read = peer->device->reads + 1 + (size_t)round;
        TRAINING_UNTIL(run, peer->status < 0);
        CHECK_EQUAL(peer->status, HIVE_E_SYSTEM);
        CHECK_EQUAL(unlink(temp.path), 0);
        CHECK_EQUAL(hive_trainer_save(peer->trainer, temp.path, NULL), HIVE_OK);
        training_stop(run, 0);
        CHECK_COMPARE(model_error(training_finish(run)), <, 0.8);
        training_close(run);
    }
    checkpoint_temp_close(&temp);
}

// Two peers of a bf16 model of several portions. Each batch adds to its parameters and buffer.
typedef struct {
    uint16_t *values; // the parameters, the gradients and a buffer
    test_device *device;
    hive_trainer *trainer;
    test_memory memory;
    hive_advice advice;
    hive_status status;
} device_peer;

enum {
    DEVICE_MODEL = 600000,
    DEVICE_MODEL_BYTES = 3 * DEVICE_MODEL * 2
};

static void device_peer_open(device_peer *peer, test_swarm *swarm, hive_trainer_config config,
                             bool on_device) {
    hive_tensor tensors[3];
    peer->values = sim_allocate(DEVICE_MODEL_BYTES);
    peer->device = on_device ? device_open(peer->values, DEVICE_MODEL_BYTES, 0) : NULL;
    for (size_t i = 0; i < 3; i++) {
        hive_tensor tensor = {peer->values + i * DEVICE_MODEL, DEVICE_MODEL, .dtype = HIVE_BF16};
        tensors[i] = device_tensor(peer->device, peer->values, tensor);
    }
    config.run = "large";
    config.nonblocking = true;
    config.min_peers = 2;
    config.parameters = (hive_tensors){&tensors[0], 1};
    config.gradients = (hive_tensors){&tensors[1], 1};
    config.buffers = (hive_tensors){&tensors[2], 1};
    swarm->config.allocator = memory_allocator(&peer->memory);
    peer->trainer = hive_trainer_open(swarm_add(swarm, NULL), &config, NULL);
    CHECK(peer->trainer);
}

static void device_peer_call(device_peer *peer, bool local, uint64_t *random) {
    test_device *device = peer->device;
    bool computes =
        peer->status == HIVE_OK && peer->advice.action != HIVE_APPLY && peer->advice.seed != 0;
    for (size_t i = local ? 0 : DEVICE_MODEL; computes && i < 3 * (size_t)DEVICE_MODEL; i += 97) {
        peer->values[i] = (uint16_t)(0x3f00 + random_next(random) % 256);
    }
    if (device) {
        device_copy(device, device->memory, peer->values, device->size);
    }
    peer->status = hive_trainer_next(peer->trainer, computes ? 32 : 0, &peer->advice, NULL);
    CHECK_COMPARE(peer->status, >=, 0);
    if (device) {
        device_copy(device, peer->values, device->memory, device->size);
    }
}

// Returns the first peer's peak of memory.
static size_t device_train_large(hive_trainer_config config, bool on_device, uint8_t digest[32]) {
    test_swarm *swarm = swarm_open_wide(200);
    device_peer peers[2] = {0};
    uint64_t random = test_seed;
    for (size_t i = 0; i < 2; i++) {
        device_peer_open(&peers[i], swarm, config, on_device);
    }
    while (peers[0].advice.action != HIVE_DONE || peers[1].advice.action != HIVE_DONE) {
        for (size_t i = 0; i < 2; i++) {
            if (peers[i].advice.action != HIVE_DONE &&
                (peers[i].status == HIVE_OK || peers[i].trainer->peer.woken)) {
                device_peer_call(&peers[i], config.mode != HIVE_MODE_GRADIENTS, &random);
            }
        }
        swarm_run(swarm, HIVEI_MILLISECOND);
        CHECK_COMPARE(swarm_now(swarm), <, 100000 * HIVEI_SECOND);
    }
    hive_sha256(digest, peers[0].values, DEVICE_MODEL_BYTES);
    for (size_t i = 0; i < 2; i++) {
        hive_trainer_close(peers[i].trainer);
        device_close(peers[i].device);
        free(peers[i].values);
    }
    swarm_close(swarm);
    return peers[0].memory.peak_bytes;
}

TEST(device_trainers_of_many_portions_match_main_memory_with_one_portion_more) {
    for (uint64_t mode = 0; mode < TRAINING_MODES; mode++) {
        uint8_t digests[2][32];
        size_t on_host = device_train_large(training_mode(mode, 3), false, digests[0]);
        size_t on_device = device_train_large(training_mode(mode, 3), true, digests[1]);
        CHECK(same_bytes(digests[0], digests[1], 32));
        CHECK_COMPARE(on_device, <=, on_host + HIVEI_MIB);
    }
}

// >>duplicate_identity: nodes that share an identity, and nodes that only start again

static hive_node *duplicate_start(test_swarm *swarm, size_t index, const char *identity_file) {
    hive_config config = swarm_config(swarm);
    config.identity_file = identity_file;
    return swarm_start(swarm, index, &config);
}

TEST(duplicate_identity_is_reported_in_the_dht_alone_and_the_older_goes_on) {
    FOR_SEEDS(30, 1000) {
        checkpoint_temp temp = checkpoint_temp_open();
        test_warnings warnings = {0};
        test_swarm *swarm = swarm_open(SWARM_SIM, 2, NULL);
        CHECK_EQUAL(unlink(temp.path), 0);
        warnings_listen(&warnings, swarm);
        hive_node *duplicates[2] = {duplicate_start(swarm, 2, temp.path)};
        swarm_run(swarm, (int64_t)(test_seed % 3) * HIVEI_SECOND);
        duplicates[1] = duplicate_start(swarm, 3, temp.path);
        SWARM_UNTIL(swarm, duplicates[0]->fatal.status || duplicates[1]->fatal.status);
        swarm_run(swarm, 5 * HIVEI_SECOND);
        size_t younger = duplicates[1]->fatal.status != HIVE_OK;
        CHECK(younger == 1 || test_seed % 3 < 2);
        CHECK_CONTAINS(warnings.text, "has met another node with this node's identity");
        for (size_t i = 0; i < 2; i++) {
            hive_op *get = hive_dht_get(duplicates[i], "key", NULL);
            CHECK_OP(swarm, get, i == younger ? HIVE_E_DENIED : HIVE_E_NOT_FOUND);
            CHECK_EQUAL(strstr(hive_op_message(get), "identity_file") != NULL, i == younger);
            hive_op_free(get);
        }
        swarm_close(swarm);
        checkpoint_temp_close(&temp);
    }
}

// The peer asks the node itself to sign, and sends back whatever it can make of that.
TEST(duplicate_identity_proof_needs_the_nodes_own_key) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 2, NULL);
    hive_node *victim = swarm->nodes[1];
    swarm_join(swarm);
    hivei_link *link =
        hivei_link_dial(swarm->nodes[0], &victim->address, &victim->identity.id, false);
    SWARM_UNTIL(swarm, link->state == HIVEI_LINK_OPEN);
    hivei_duplicate_proof proof = {.signer = {1}};
    memcpy(proof.number, &victim->instance.number, sizeof proof.number);
    hivei_digest statement = hivei_duplicate_statement(victim, &proof);
    hivei_link_signal(link, HIVEI_FRAME_CHALLENGE, proof.number, sizeof proof.number);
    const hive_identity *signers[] = {&swarm->nodes[0]->identity, &victim->identity};
    for (size_t i = 0; i < 2; i++) {
        hive_sign(proof.signature, signers[i], &statement, sizeof statement);
        hivei_link_signal(link, HIVEI_FRAME_DUPLICATE, &proof, sizeof proof);
        hivei_link_wake(link);
        swarm_run(swarm, HIVEI_SECOND);
        CHECK_EQUAL(victim->fatal.status, i == 0 ? HIVE_OK : HIVE_E_DENIED);
        if (i != 1) {
            CHECK_EQUAL(victim->links->next_response_at, 0);
        }
    }
    swarm_close(swarm);
}

#ifndef HIVE_NO_FEDERATED

// >>model_sweep: checks of a model, and sweeps

TEST(model_sweep_needs_named_f32_tensors_that_are_not_empty) {
    float values[4] = {0};
    hive_tensor tensors[] = {{.data = values, .count = 3},
                             {.data = values, .count = 1, .name = "b"}};
    hive_tensors both = {tensors, 2};
    size_t elements = 0;
    hive_error error = {0};
    CHECK_EQUAL(hivei_model_check(both, HIVE_CODEC_8BIT, &elements, &error), HIVE_OK);
    CHECK_EQUAL(elements, 4);
    CHECK_EQUAL(hivei_model_check(both, (hive_codec)7, &elements, &(hive_error){0}),
                HIVE_E_INVALID);
    CHECK_EQUAL(hivei_model_check((hive_tensors){0}, 0, &elements, &(hive_error){0}),
                HIVE_E_INVALID);
    tensors[1].dtype = HIVE_BF16;
    CHECK_EQUAL(hivei_model_check(both, 0, &elements, &error), HIVE_E_INVALID);
    CHECK_CONTAINS(error.message, "tensor 1 (\"b\") is bf16");
}

TEST(model_sweep_names_the_tensor_that_does_not_fit) {
    hive_tensor own[] = {{.count = 3, .name = "a"}, {.count = 3, .name = "b"}};
    hive_tensor other[] = {{.count = 3}, {.count = 3, .name = "b"}, {.count = 1, .name = "c"}};
    hive_bundle model = {.tensors = own, .tensor_count = 2};
    hive_bundle given = {.tensors = other, .tensor_count = 2};
    hive_error error;
    CHECK_EQUAL(hivei_model_check_fits(&model, &given, &error), HIVE_OK);
    given.tensor_count = 3;
    CHECK_EQUAL(hivei_model_check_fits(&model, &given, &error), HIVE_E_LAYOUT);
    CHECK_CONTAINS(error.message, "(\"c\") is not in the model");
    given.tensor_count = 1;
    CHECK_EQUAL(hivei_model_check_fits(&model, &given, &error), HIVE_E_LAYOUT);
    CHECK_CONTAINS(error.message, "(\"b\") is missing");
    other[0].name = "b";
    CHECK_EQUAL(hivei_model_check_fits(&model, &given, &error), HIVE_E_LAYOUT);
    CHECK_CONTAINS(error.message, "(\"b\") stands where tensor 0 (\"a\") should");
}

typedef struct {
    hivei_sweep sweep;
    size_t visited;
    size_t endings;
} sweep_tally;

static bool sweep_tally_visit(hivei_sweep *sweep, hivei_span span) {
    sweep_tally *tally = (sweep_tally *)sweep;
    CHECK_EQUAL(span.flat, tally->visited);
    CHECK_EQUAL(span.first, span.flat - (span.tensor == 0 ? 0 : 5));
    tally->visited += span.count;
    return true;
}

static void sweep_tally_done(hivei_sweep *sweep, const hive_error *failure) {
    CHECK(!failure);
    ((sweep_tally *)sweep)->endings++;
}

TEST(model_sweep_takes_a_bounded_piece_in_each_pass) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    hive_tensor tensors[] = {{.count = 5}, {.count = 0}, {.count = 3 * HIVEI_SWEEP_ELEMENTS}};
    hive_bundle model = {.tensors = tensors, .tensor_count = 3};
    sweep_tally tally = {0};
    hivei_sweep_start(swarm->nodes[0], &tally.sweep, &model, sweep_tally_visit, sweep_tally_done);
    hivei_run_tasks(&swarm->nodes[0]->slices, 1);
    CHECK_COMPARE(tally.visited, >, 5);
    CHECK_COMPARE(tally.visited, <=, HIVEI_SWEEP_ELEMENTS);
    CHECK(hivei_sweep_running(&tally.sweep));
    CHECK_EQUAL(tally.endings, 0);
    hivei_sweep_finish(&tally.sweep);
    CHECK_EQUAL(tally.visited, 5 + 3 * HIVEI_SWEEP_ELEMENTS);
    CHECK(!hivei_sweep_running(&tally.sweep));
    CHECK_EQUAL(tally.endings, 1);
    swarm_close(swarm);
}

// >>fedavg_arithmetic: the server's rules, against values worked out by hand

// From w = 10, two steps on one element, with shares of 1/4 and 3/4:
//   d = 4, 0:  g = 1, and nothing precedes it, so w = 9
//   d = -1, 1: g = 1/2, c = 1, and w_t - w_(t-1) = -1; or twice that d: g = 1, c = 4
static double fedavg_two_steps(hivei_fedavg rule, float scale) {
    const float changes[2][2] = {{4, 0}, {-scale, scale}};
    const hivei_span span = {.count = 1};
    float weight = 10;
    CHECK(hivei_fedavg_allocate(&sim_allocator, &rule, 1));
    for (size_t step = 0; step < 2; step++) {
        hivei_fedavg_add(&rule, span, &changes[step][0], 20);
        rule.samples += 20;
        hivei_fedavg_add(&rule, span, &changes[step][1], 60);
        rule.samples += 60;
        CHECK(hivei_fedavg_step_fits(&rule, span, &weight));
        hivei_fedavg_step(&rule, span, &weight, &weight);
        rule.samples = 0;
    }
    hivei_fedavg_free(&sim_allocator, &rule);
    return weight;
}

TEST(fedavg_rules_match_hand_worked_values) {
    const struct {
        hivei_fedavg rule;
        float scale;
        double weight;
    } cases[] = {
        {{.momentum = 0}, 1, 8.5},
        {{.momentum = 0.5}, 1, 8},                          // v = 0.5 + 0.5
        {{.compensation = 0.04}, 1, 8.54},                  // h = 0.5 - 0.04
        {{.compensation = 0.04}, 2, 8.64},                  // h = 1 - 0.04 * 16
        {{.compensation = 0.04, .momentum = 0.5}, 2, 8.46}, // v = 0.5 * (1 - 0.64) + 0.36
        {{.compensation = 0.04, .momentum = 0.5, .plain = true}, 2, 8.14}}; // v = 0.5 + 0.36
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        CHECK_COMPARE(distance(fedavg_two_steps(cases[i].rule, cases[i].scale), cases[i].weight), <,
                      1e-6);
    }
}

TEST(fedavg_extra_work_matches_hand_worked_values) {
    CHECK_COMPARE(distance(hivei_extra_work(3, 1), 1.8), <, 1e-12);
    CHECK_COMPARE(distance(hivei_extra_work(0.5, 0.4), 0.225), <, 1e-12);
    CHECK_EQUAL(hivei_extra_work(2, 2), 0);
    CHECK_EQUAL(hivei_extra_work(0, 2), 0);
    CHECK_EQUAL(hivei_extra_work(2, 0), 0);
    CHECK_EQUAL(hivei_extra_work(1e9, 1), HIVEI_MAX_EXTRA_WORK);
}

// >>server_wire: a parameter server's messages, whole, cut short and out of range

static hive_status server_wire_read_any(size_t kind, hive_bytes message, hive_error *error) {
    hivei_worker_ask ask;
    hivei_worker_job job;
    hivei_upload upload;
    return kind == 0   ? hivei_worker_ask_read(message, &ask, 0, error)
           : kind == 1 ? hivei_worker_job_read(message, &job, error)
                       : hivei_upload_read(message, &upload, error);
}

TEST(server_wire_messages_fit_their_buffer_and_must_be_whole) {
    uint8_t buffers[3][HIVEI_SERVER_MESSAGE_BYTES];
    hive_writer writers[3];
    for (size_t kind = 0; kind < 3; kind++) {
        writers[kind] = hive_writer_make(buffers[kind], HIVEI_SERVER_MESSAGE_BYTES);
    }
    hivei_worker_ask ask = {UINT64_MAX, true, HIVEI_MAX_ASK_HOLD,
                            .problem = {HIVE_E_NOT_FINITE, ""}};
    ask.claim = (hivei_model_claim){history_of_longest_encoding(), true, -(int64_t)HIVEI_MAX_WORK};
    memset(ask.problem.message, 'x', sizeof ask.problem.message - 1);
    hivei_worker_ask_wire(hivei_writing(&writers[0]), &ask, 0);
    hivei_worker_job job = {
        UINT64_MAX, true, {INT64_MAX, 0.1, true, true, true}, 0.1, ask.claim.history};
    hivei_worker_job_wire(hivei_writing(&writers[1]), &job);
    hivei_upload_wire(hivei_writing(&writers[2]),
                      &(hivei_upload){1, 2, 3, HIVEI_MAX_UPLOAD_SAMPLES, 0.1, 4});
    for (size_t kind = 0; kind < 3; kind++) {
        hive_bytes message = hivei_written(&writers[kind]);
        CHECK_EQUAL(server_wire_read_any(kind, message, NULL), HIVE_OK);
        for (size_t size = 0; size < message.size; size++) {
            CHECK_EQUAL(server_wire_read_any(kind, hivei_bytes(message.data, size), NULL),
                        HIVE_E_FORMAT);
        }
    }
}

TEST(server_wire_uploads_with_numbers_out_of_range_are_refused) {
    hivei_upload uploads[] = {{.samples = 0, .epochs = 1},
                              {.samples = HIVEI_MAX_UPLOAD_SAMPLES + 1, .epochs = 1},
                              {.samples = 1, .epochs = 0},
                              {.samples = 1, .epochs = 1e300},
                              {.samples = 1, .epochs = hivei_f32_of_bits(0x7fc00000)},
                              {.samples = 1, .epochs = 1, .training_time = -1}};
    for (size_t i = 0; i < HIVEI_COUNT(uploads); i++) {
        uint8_t buffer[HIVEI_SERVER_MESSAGE_BYTES];
        hive_writer writer = hive_writer_make(buffer, sizeof buffer);
        hivei_upload_wire(hivei_writing(&writer), &uploads[i]);
        hive_error error;
        CHECK_EQUAL(server_wire_read_any(2, hivei_written(&writer), &error), HIVE_E_FORMAT);
        CHECK_CONTAINS(error.message, "the upload is malformed");
    }
}

// >>server_fixture: a parameter server on node 0, and workers that train by themselves
//
// Worker i is on node i, and has 10 i samples. Its training takes `epoch_time` for an epoch, and
// moves each element half way to a target of its own.

enum {
    SERVER_MAX_NODES = 34,
    SERVER_BIAS = 3 // elements in the second tensor
};

typedef struct {
    float *values;
    hive_tensor tensors[2];
    hive_worker *worker;
    hive_op *op;
    hive_instruction instruction; // the last
    hive_error failure;           // after which it rests
    bool manual;                  // the test makes its calls
    bool training;
    int64_t epoch_time;
    int64_t busy_until;
    int64_t training_time; // in all
} server_worker;

typedef struct {
    test_swarm *swarm;
    size_t elements;
    hive_server *server;
    hive_worker_config worker_config;
    server_worker peers[SERVER_MAX_NODES];
} test_server;

static double server_train(double value, size_t worker, size_t at) {
    return (value + (double)worker * (double)((int)(at % 7) - 3)) / 2;
}

static double server_first_value(size_t at) {
    return (double)(at % 5) / 4;
}

static hive_tensors server_model(test_server *run, size_t index) {
    server_worker *peer = &run->peers[index];
    size_t weights = run->elements - SERVER_BIAS;
    peer->values = peer->values ? peer->values : sim_allocate(run->elements * sizeof(float));
    peer->tensors[0] = (hive_tensor){.data = peer->values, .count = weights, .name = "weight"};
    peer->tensors[1] =
        (hive_tensor){.data = peer->values + weights, .count = SERVER_BIAS, .name = "bias"};
    return (hive_tensors){peer->tensors, 2};
}

// The nodes have joined. Those of even workers are clients.
static test_server *server_open_swarm(swarm_kind kind, size_t workers, size_t elements) {
    test_server *run = sim_allocate(sizeof *run);
    run->swarm = swarm_open(kind, 0, NULL);
    run->elements = elements;
    run->worker_config.name = "server";
    for (size_t i = 0; i <= workers; i++) {
        hive_config config = swarm_config(run->swarm);
        config.client = i > 0 && i % 2 == 0;
        swarm_add(run->swarm, &config);
        server_model(run, i);
        run->peers[i].epoch_time = kind == SWARM_SIM ? HIVEI_SECOND : 0;
    }
    for (size_t at = 0; at < elements; at++) {
        run->peers[0].values[at] = (float)server_first_value(at);
    }
    swarm_join(run->swarm);
    return run;
}

// Unless the config says otherwise, the first round waits for a worker on each other node.
static void server_open(test_server *run, hive_server_config config) {
    hive_error error;
    config.name = "server";
    config.model = server_model(run, 0);
    config.workers = config.workers ? config.workers : (int)run->swarm->count - 1;
    run->server = hive_server_open(run->swarm->nodes[0], &config, &error);
    CHECK_CONTAINS(error.message, "ok");
}

static void server_add_worker(test_server *run, size_t index) {
    server_worker *peer = &run->peers[index];
    hive_worker_config config = run->worker_config;
    config.model = (hive_tensors){peer->tensors, 2};
    peer->worker = hive_worker_open(run->swarm->nodes[index], &config, NULL);
    CHECK(peer->worker);
    peer->op = hive_worker_next(peer->worker, 0);
}

static void server_start(test_server *run, hive_server_config config) {
    for (size_t i = 1; i < run->swarm->count; i++) {
        server_add_worker(run, i);
    }
    server_open(run, config);
}

static void server_close_worker(test_server *run, size_t index) {
    server_worker *peer = &run->peers[index];
    hive_worker_close(peer->worker);
    hive_op_free(peer->op);
    peer->worker = NULL;
    peer->op = NULL;
    peer->training = false;
}

static void server_close(test_server *run) {
    hive_server_close(run->server);
    for (size_t i = 0; i < SERVER_MAX_NODES; i++) {
        server_close_worker(run, i);
        free(run->peers[i].values);
    }
    swarm_close(run->swarm);
    free(run);
}

// -- Running --

static void server_upload(test_server *run, size_t index) {
    server_worker *peer = &run->peers[index];
    for (size_t at = 0; at < run->elements; at++) {
        peer->values[at] = (float)server_train(peer->values[at], index, at);
    }
    peer->training = false;
    hive_op_free(peer->op);
    peer->op = hive_worker_next(peer->worker, 10 * index);
}

static void server_take_instruction(server_worker *peer, int64_t now) {
    const hive_instruction *instruction = hive_op_instruction(peer->op);
    hivei_fail(&peer->failure, hive_op_status(peer->op), "%s", hive_op_message(peer->op));
    if (instruction) {
        int64_t duration = (int64_t)(instruction->epochs * (double)peer->epoch_time);
        peer->instruction = *instruction;
        peer->training = !instruction->finished;
        peer->busy_until = now + duration;
        peer->training_time += peer->training ? duration : 0;
    }
    hive_op_free(peer->op);
    peer->op = NULL;
}

// One event of the swarm's, or of a worker's. False once the deadline has come.
static bool server_step(test_server *run, int64_t deadline) {
    int64_t now = swarm_now(run->swarm);
    int64_t until = deadline;
    for (size_t i = 1; i < run->swarm->count; i++) {
        server_worker *peer = &run->peers[i];
        if (peer->manual || run->swarm->paused[i]) {
            continue;
        }
        if (peer->op && hive_op_status(peer->op) != HIVE_PENDING) {
            server_take_instruction(peer, now);
            until = now;
        }
        if (peer->training && peer->busy_until <= now) {
            server_upload(run, i);
        }
        until = peer->training ? HIVEI_MIN(until, peer->busy_until) : until;
    }
    swarm_step(run->swarm, until);
    return now < deadline;
}

#define SERVER_UNTIL(run, condition)                                                               \
    for (int64_t server_deadline = swarm_now((run)->swarm) + (run)->swarm->timeout;                \
         swarm_is_waiting(condition);)                                                             \
    (server_step(run, server_deadline) ? (void)0 : FAIL("gave up waiting for %s", #condition))

static void server_run(test_server *run, int64_t duration) {
    int64_t deadline = swarm_now(run->swarm) + duration;
    while (server_step(run, deadline)) {
    }
}

// Runs until the server's op has succeeded, and frees it.
static hive_server_report server_report(test_server *run, hive_op *op) {
    SERVER_UNTIL(run, hive_op_status(op) != HIVE_PENDING);
    CHECK_OP(run->swarm, op, HIVE_OK);
    hive_server_report report = *hive_op_server_report(op);
    hive_op_free(op);
    return report;
}

static hive_server_report server_round(test_server *run) {
    return server_report(run, hive_server_round(run->server));
}

// How long that many rounds take, each with that many workers.
static int64_t server_rounds(test_server *run, size_t rounds, size_t workers) {
    int64_t began = swarm_now(run->swarm);
    for (size_t i = 0; i < rounds; i++) {
        CHECK_EQUAL(server_round(run).workers, workers);
    }
    return swarm_now(run->swarm) - began;
}

// Every worker that was added ends with the server's very bytes.
static hive_server_report server_finish(test_server *run) {
    hive_server_report report = server_report(run, hive_server_finish(run->server));
    for (size_t i = 1; i < run->swarm->count; i++) {
        server_worker *peer = &run->peers[i];
        if (peer->worker) {
            SERVER_UNTIL(run, peer->instruction.finished);
            CHECK_EQUAL(peer->instruction.round, report.round);
            CHECK_BYTES(peer->values, run->peers[0].values, run->elements * sizeof(float));
        }
    }
    return report;
}

static float *server_snapshot(const test_server *run, size_t index) {
    size_t size = run->elements * sizeof(float);
    return memcpy(sim_allocate(size), run->peers[index].values, size);
}

// Frees the snapshot.
static void server_check_untouched(const test_server *run, size_t index, float *snapshot) {
    CHECK_BYTES(snapshot, run->peers[index].values, run->elements * sizeof(float));
    free(snapshot);
}

// Checks that the server's model is one synchronous step of those workers, a bit for each, from the
// snapshot, which it frees.
static void server_check_step(const test_server *run, float *snapshot, uint64_t workers) {
    for (size_t at = 0; at < run->elements; at++) {
        double sum = 0;
        double samples = 0;
        for (size_t i = 1; workers >> i; i++) {
            double weight = (double)((workers >> i & 1) * 10 * i);
            sum += weight * server_train(snapshot[at], i, at);
            samples += weight;
        }
        CHECK_COMPARE(distance(run->peers[0].values[at], sum / samples), <, 1e-5);
    }
    free(snapshot);
}

static void server_limit_link(test_server *run, size_t index, double bytes_per_second) {
    run->swarm->hosts[index]->traits.up_bytes_per_second = bytes_per_second;
    run->swarm->hosts[index]->traits.down_bytes_per_second = bytes_per_second;
}

// >>parameter_server: what rounds compute, and how long they take

enum {
    SERVER_LARGE = 40000 // elements, so that an upload is streamed rather than sent at once
};

TEST(server_averages_by_samples_and_finishes) {
    FOR_SWARM_KINDS(kind) {
        test_server *run = server_open_swarm(kind, 3, HIVEI_SWEEP_ELEMENTS + 100);
        server_start(run, (hive_server_config){.epochs = 2.5, .round = 7});
        for (uint64_t round = 7; round < 10; round++) {
            float *before = server_snapshot(run, 0);
            hive_server_report report = server_round(run);
            server_check_step(run, before, 0xe);
            CHECK_EQUAL(report.round, round);
            CHECK_EQUAL(report.workers, 3);
            CHECK_EQUAL(report.samples, 60);
            CHECK_EQUAL(report.missing + report.dropped + report.refused, 0);
            CHECK_EQUAL(run->peers[2].instruction.round, round);
            CHECK_EQUAL(run->peers[2].instruction.epochs, 2.5);
        }
        hive_server_report report = server_finish(run);
        CHECK_EQUAL(report.round, 9);
        CHECK_EQUAL(report.workers, 3);
        CHECK_EQUAL(report.missing, 0);
        server_close(run);
    }
}

TEST(server_codecs_shrink_the_traffic_but_not_the_final_model) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, SERVER_LARGE);
    run->worker_config.codec = HIVE_CODEC_8BIT;
    server_start(run, (hive_server_config){.codec = HIVE_CODEC_BF16, .overlap = true});
    server_rounds(run, 4, 2);
    const sim_host *host = run->swarm->hosts[1];
    CHECK_COMPARE(host->sent.stream_bytes, <, 4 * SERVER_LARGE * 1.2);
    CHECK_COMPARE(host->received.stream_bytes, <, 4 * SERVER_LARGE * 2.2);
    server_finish(run);
    server_close(run);
}

// -- The whole scheme, in doubles --

enum {
    SCHEME_WORKERS = 3,
    SCHEME_ROUNDS = 10,
    SCHEME_ELEMENTS = 35
};

// It follows the manual's formulas, and shares no code with the library.
typedef struct {
    bool overlap;
    size_t max_age;
    double lambda;
    double beta;
    bool plain;
    double w[SCHEME_ROUNDS + 2][SCHEME_ELEMENTS]; // by the round that starts from it
    double v[SCHEME_ELEMENTS];
    double start[SCHEME_WORKERS + 1][SCHEME_ELEMENTS];
    size_t base[SCHEME_WORKERS + 1];
    size_t newest[SCHEME_WORKERS + 1];
    double d[SCHEME_WORKERS + 1][SCHEME_ELEMENTS];
    double samples[SCHEME_WORKERS + 1]; // in this round
} server_scheme;

static void scheme_begin(server_scheme *scheme) {
    for (size_t k = 1; k <= SCHEME_WORKERS; k++) {
        scheme->base[k] = scheme->newest[k] = 1;
        for (size_t at = 0; at < SCHEME_ELEMENTS; at++) {
            scheme->w[0][at] = scheme->w[1][at] = scheme->start[k][at] = server_first_value(at);
        }
    }
}

// Whether it counts.
static bool scheme_upload(server_scheme *scheme, size_t k, size_t t) {
    bool counts = t - scheme->base[k] <= scheme->max_age;
    scheme->samples[k] = counts ? 10.0 * (double)k : 0;
    for (size_t at = 0; at < SCHEME_ELEMENTS; at++) {
        scheme->d[k][at] = scheme->start[k][at] - server_train(scheme->start[k][at], k, at);
    }
    scheme->base[k] = scheme->overlap ? scheme->newest[k] : t + 1;
    scheme->newest[k] = t + 1;
    return counts;
}

static void scheme_step(server_scheme *scheme, size_t t) {
    double total = scheme->samples[1] + scheme->samples[2] + scheme->samples[3];
    for (size_t at = 0; at < SCHEME_ELEMENTS; at++) {
        double g = 0;
        double c = 0;
        for (size_t k = 1; k <= SCHEME_WORKERS; k++) {
            g += scheme->samples[k] / total * scheme->d[k][at];
            c += scheme->samples[k] / total * scheme->d[k][at] * scheme->d[k][at];
        }
        double h = g + scheme->lambda * c * c * (scheme->w[t][at] - scheme->w[t - 1][at]);
        double v = scheme->v[at];
        scheme->v[at] = scheme->plain ? scheme->beta * v + h : scheme->beta * (v + h - g) + h;
        scheme->w[t + 1][at] = scheme->w[t][at] - scheme->v[at];
        for (size_t k = 1; k <= SCHEME_WORKERS; k++) {
            double pending = scheme->overlap ? scheme->d[k][at] : 0;
            scheme->start[k][at] = scheme->w[scheme->base[k]][at] - pending;
        }
    }
    memset(scheme->samples, 0, sizeof scheme->samples);
}

static void scheme_compare(const float *values, const double *expected) {
    for (size_t at = 0; at < SCHEME_ELEMENTS; at++) {
        if (distance(values[at], expected[at]) > 2e-5) {
            FAIL("element %zu is %.7f, not %.7f", at, values[at], expected[at]);
        }
    }
}

// Worker 3 hands in only in the rounds that `attends` marks. Returns how many uploads were dropped.
static size_t scheme_check(hive_server_config config, server_scheme scheme, const char *attends) {
    test_server *run = server_open_swarm(SWARM_SIM, SCHEME_WORKERS, SCHEME_ELEMENTS);
    size_t dropped = 0;
    size_t reported = 0;
    size_t told = 0;
    config.deadline_ms = 5000;
    server_start(run, config);
    scheme_begin(&scheme);
    for (size_t t = 1; t <= SCHEME_ROUNDS; t++) {
        hive_op *round = hive_server_round(run->server);
        for (size_t k = attends[t - 1] == 'x' ? 3 : 2; k > 0; k--) {
            server_worker *peer = &run->peers[k];
            CHECK_OP(run->swarm, peer->op, HIVE_OK);
            scheme_compare(peer->values, scheme.start[k]);
            told += hive_op_instruction(peer->op)->dropped;
            dropped += !scheme_upload(&scheme, k, t);
            server_upload(run, k);
            swarm_run(run->swarm, 100 * HIVEI_MILLISECOND);
        }
        CHECK_OP(run->swarm, round, HIVE_OK);
        reported += server_report(run, round).dropped;
        scheme_step(&scheme, t);
        scheme_compare(run->peers[0].values, scheme.w[t + 1]);
    }
    CHECK_EQUAL(reported, dropped);
    CHECK_EQUAL(told, dropped);
    server_close(run);
    return dropped;
}

TEST(server_matches_an_independent_model_of_each_scheme) {
    const char *always = "xxxxxxxxxx";
    scheme_check((hive_server_config){0}, (server_scheme){0}, always);
    scheme_check((hive_server_config){.momentum = 0.5}, (server_scheme){.beta = 0.5}, always);
    hive_server_config config = {.overlap = true};
    server_scheme scheme = {.overlap = true, .max_age = 2, .lambda = 0.04};
    scheme_check(config, scheme, always);
    config.compensation = -1;
    scheme.lambda = 0;
    scheme_check(config, scheme, always);
    config.compensation = scheme.lambda = 0.01;
    config.momentum = scheme.beta = 0.3;
    scheme_check(config, scheme, always);
    config.plain_momentum = scheme.plain = true;
    scheme_check(config, scheme, always);
}

TEST(server_counts_right_when_uploads_are_late_or_dropped) {
    hive_server_config config = {.overlap = true};
    server_scheme scheme = {.overlap = true, .max_age = 2, .lambda = 0.04};
    CHECK_EQUAL(scheme_check(config, scheme, "xx.xxxxxxx"), 0);
    CHECK_EQUAL(scheme_check(config, scheme, "xx..xxxxxx"), 2);
    config.max_age = 3;
    scheme.max_age = 3;
    CHECK_EQUAL(scheme_check(config, scheme, "xx..xxxxxx"), 0);
    CHECK_EQUAL(scheme_check((hive_server_config){0}, (server_scheme){0}, "xx.xxx..xx"), 2);
}

// -- Time --

// Four workers, whose model takes half an epoch each way, over links with a round trip of 20 ms.
static int64_t server_time_twenty_rounds(bool overlap, hive_server_report *report) {
    test_server *run = server_open_swarm(SWARM_SIM, 4, SERVER_LARGE);
    for (size_t i = 0; i <= 4; i++) {
        run->swarm->hosts[i]->traits.delay = 10 * HIVEI_MILLISECOND;
        server_limit_link(run, i, i == 0 ? 0 : sizeof(float) * SERVER_LARGE / 0.47);
    }
    // The fixture's changes are far too large for the default compensation.
    server_start(run, (hive_server_config){.overlap = overlap, .compensation = 1e-6});
    int64_t began = swarm_now(run->swarm);
    server_rounds(run, 19, 4);
    *report = server_round(run);
    server_finish(run);
    int64_t elapsed = swarm_now(run->swarm) - began;
    server_close(run);
    return elapsed;
}

TEST(server_timing_overlap_hides_the_transfers) {
    hive_server_report report;
    double overlapped = (double)server_time_twenty_rounds(true, &report) / HIVEI_SECOND;
    double synchronous = (double)server_time_twenty_rounds(false, &report) / HIVEI_SECOND;
    if (test_soak) {
        printf("     training %.0f ms, communication %.0f ms: 20 rounds take %.1f s, and with "
               "overlap %.1f s, %.2f times sooner\n",
               report.training_ms, report.communication_ms, synchronous, overlapped,
               synchronous / overlapped);
    }
    CHECK_COMPARE(distance(report.training_ms, 1000), <, 1);
    CHECK_COMPARE(distance(report.communication_ms, 1000), <, 50);
    CHECK_COMPARE(synchronous, >=, 1.6 * overlapped);
}

// The seconds in which worker 1 doesn't train, over 20 rounds in which transfers take no time and
// worker 3 is three times slower.
static double server_idle_seconds(bool extra_work, bool overlap) {
    test_server *run = server_open_swarm(SWARM_SIM, 3, 10);
    run->peers[3].epoch_time = 3 * HIVEI_SECOND;
    server_start(run, (hive_server_config){.extra_work = extra_work, .overlap = overlap});
    int64_t elapsed = server_rounds(run, 19, 3);
    int64_t began = swarm_now(run->swarm);
    hive_server_report report = server_round(run);
    elapsed += swarm_now(run->swarm) - began;
    const server_worker *fast = &run->peers[1];
    int64_t ahead = fast->training ? fast->busy_until - swarm_now(run->swarm) : 0;
    double idle = (double)(elapsed - fast->training_time + ahead) / HIVEI_SECOND;
    CHECK_COMPARE(elapsed, <, 61 * HIVEI_SECOND);
    CHECK_COMPARE(distance(fast->instruction.epochs, extra_work ? 2.8 : 1), <, 1e-3);
    CHECK_EQUAL(run->peers[3].instruction.epochs, 1);
    if (!overlap) {
        CHECK_COMPARE(distance(report.idle_ms, (extra_work ? 200 : 2000) * 2 / 3.0), <, 5);
    }
    server_close(run);
    return idle;
}

TEST(server_timing_extra_work_fills_the_idle_time) {
    for (int overlap = 0; overlap < 2; overlap++) {
        double before = server_idle_seconds(false, overlap);
        double after = server_idle_seconds(true, overlap);
        if (test_soak) {
            printf("     %s: a fast worker idles %.1f s, and with extra work %.1f s, %.0f%% less\n",
                   overlap ? "with overlap" : "synchronous", before, after,
                   100 * (1 - after / before));
        }
        CHECK_COMPARE(after, <=, 0.3 * before);
    }
}

// Its training time would have the others train for longer than the deadline.
TEST(server_takes_no_pace_from_a_worker_that_is_too_slow) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, 10);
    run->peers[2].epoch_time = 12 * HIVEI_SECOND;
    server_start(run, (hive_server_config){.extra_work = true, .deadline_ms = 5000, .max_age = 99});
    size_t most_workers = 0;
    for (int i = 0; i < 12; i++) {
        size_t workers = server_round(run).workers;
        most_workers = HIVEI_MAX(most_workers, workers);
        CHECK_EQUAL(run->peers[1].instruction.epochs, 1);
    }
    CHECK_EQUAL(most_workers, 2);
    server_close(run);
}

// -- Memory --

// Of the server's node alone, beyond what it held before the server opened.
static size_t server_peak_bytes(size_t workers, size_t elements) {
    test_memory memory = {0};
    test_server *run = server_open_swarm(SWARM_SIM, 0, elements);
    hive_config config = run->swarm->config;
    config.allocator = memory_allocator(&memory);
    swarm_stop(run->swarm, 0);
    swarm_start(run->swarm, 0, &config);
    for (size_t i = 1; i <= workers; i++) {
        swarm_add(run->swarm, NULL);
        server_model(run, i);
    }
    server_start(run, (hive_server_config){.max_uploads = 2});
    server_rounds(run, 1, workers);
    server_close(run);
    CHECK_EQUAL(memory.live_blocks, 0);
    return memory.peak_bytes;
}

TEST(server_memory_holds_no_model_for_each_worker) {
    size_t elements = 1 << 19;
    size_t model = elements * sizeof(float);
    size_t few = server_peak_bytes(8, elements);
    size_t many = server_peak_bytes(test_soak ? 32 : 14, elements);
    size_t each = (many - few) / (test_soak ? 24 : 6);
    if (test_soak) {
        printf("     a model of %zu KiB: %zu KiB with 8 workers, and %zu KiB for each more\n",
               model / HIVEI_KIB, few / HIVEI_KIB, each / HIVEI_KIB);
    }
    // A copy, sums of twice the size, two uploads, and those that the guard judges the first by.
    // What a worker adds is its connection.
    CHECK_COMPARE(few, <, (5 + HIVEI_MOST_UNJUDGED) * model + 4 * HIVEI_MIB);
    CHECK_COMPARE(each, <, 400 * HIVEI_KIB);
}

// >>worker: workers and servers that come late, die, freeze, or bring bad tensors

#define SERVER_DEADLINE (10 * HIVEI_SECOND)

static const hive_server_config server_short_deadline = {.deadline_ms = 10000};

typedef enum {
    SERVER_KILLED,
    SERVER_POWERED_OFF,
    SERVER_FROZEN,
    SERVER_FAULTS
} server_fault;

static void server_inject_fault(test_server *run, size_t index, server_fault fault) {
    if (fault == SERVER_FROZEN) {
        swarm_pause(run->swarm, index, true);
        return;
    }
    if (fault == SERVER_POWERED_OFF) {
        sim_power_off(run->swarm->hosts[index]);
        swarm_stop(run->swarm, index);
    } else {
        swarm_kill(run->swarm, index);
    }
    server_close_worker(run, index);
}

// -- Workers that come and go --

// The fault comes at any point of a round: in the download, the training, the upload or the wait.
TEST(worker_that_is_lost_costs_one_deadline) {
    FOR_SEEDS(18, 300) {
        uint64_t random = test_seed;
        hive_server_config config = server_short_deadline;
        config.overlap = test_seed % 2;
        config.max_uploads = 1;
        test_server *run = server_open_swarm(SWARM_SIM, 3, SERVER_LARGE);
        server_limit_link(run, 3, 400e3);
        run->peers[1].epoch_time = 2 * HIVEI_SECOND;
        server_start(run, config);
        server_rounds(run, 1, 3);
        int64_t began = swarm_now(run->swarm);
        hive_op *op = hive_server_round(run->server);
        server_run(run, (int64_t)(random_unit(&random) * 2 * HIVEI_SECOND));
        server_fault fault = (server_fault)(test_seed % SERVER_FAULTS);
        server_inject_fault(run, 3, fault);
        size_t missing = server_report(run, op).missing;
        for (int i = 0; i < 3; i++) {
            hive_server_report report = server_round(run);
            CHECK_EQUAL(report.samples, 30);
            missing += report.missing;
        }
        CHECK_EQUAL(missing, 1);
        CHECK_COMPARE(swarm_now(run->swarm) - began, <,
                      SERVER_DEADLINE + 3 * 2100 * HIVEI_MILLISECOND);
        if (fault == SERVER_FROZEN) {
            swarm_pause(run->swarm, 3, false);
        } else {
            swarm_start(run->swarm, 3, NULL);
            server_add_worker(run, 3);
        }
        for (int i = 0; i < 4; i++) {
            server_round(run);
        }
        server_rounds(run, 1, 3);
        server_finish(run);
        server_close(run);
    }
}

TEST(worker_whose_upload_breaks_off_leaves_no_trace) {
    for (server_fault fault = 0; fault < SERVER_FAULTS; fault++) {
        test_server *run = server_open_swarm(SWARM_SIM, 3, 4 * SERVER_LARGE);
        run->swarm->hosts[3]->traits.up_bytes_per_second = 200e3;
        run->swarm->hosts[3]->traits.socket_buffer = 64 * HIVEI_KIB;
        run->peers[3].epoch_time = 0;
        server_start(run,
                     (hive_server_config){.deadline_ms = 10000, .quorum = 2, .max_uploads = 1});
        float *before = server_snapshot(run, 0);
        hive_op *op = hive_server_round(run->server);
        SERVER_UNTIL(run, run->swarm->hosts[3]->sent.stream_bytes > 400e3);
        server_inject_fault(run, 3, fault);
        CHECK_EQUAL(server_report(run, op).workers, 2);
        server_check_step(run, before, 0x6);
        server_close(run);
    }
}

// The service lets uploads pass one slow peer by itself, but not two.
TEST(worker_frozen_in_mid_upload_does_not_keep_the_others_out) {
    test_server *run = server_open_swarm(SWARM_SIM, 3, 4 * SERVER_LARGE);
    for (size_t i = 2; i <= 3; i++) {
        run->swarm->hosts[i]->traits.up_bytes_per_second = 50e3;
        run->swarm->hosts[i]->traits.socket_buffer = 64 * HIVEI_KIB;
        run->peers[i].epoch_time = 0;
    }
    run->peers[1].epoch_time = 10 * HIVEI_SECOND;
    server_start(run, (hive_server_config){.deadline_ms = 20000, .max_uploads = 1});
    float *before = server_snapshot(run, 0);
    hive_op *op = hive_server_round(run->server);
    sim_host *const *hosts = run->swarm->hosts;
    SERVER_UNTIL(run, hosts[2]->sent.stream_bytes > 50e3 && hosts[3]->sent.stream_bytes > 50e3);
    server_inject_fault(run, 2, SERVER_FROZEN);
    server_inject_fault(run, 3, SERVER_FROZEN);
    CHECK_EQUAL(server_report(run, op).missing, 2);
    server_check_step(run, before, 0x2);
    server_close(run);
}

TEST(worker_that_comes_late_joins_the_next_round) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, 10);
    server_open(run, (hive_server_config){.workers = 1});
    server_add_worker(run, 1);
    hive_op *op = hive_server_round(run->server);
    SERVER_UNTIL(run, run->peers[1].training);
    server_add_worker(run, 2);
    CHECK_EQUAL(server_report(run, op).workers, 1);
    float *before = server_snapshot(run, 0);
    server_rounds(run, 1, 2);
    server_check_step(run, before, 0x6);
    server_finish(run);
    server_close_worker(run, 2);
    server_add_worker(run, 2);
    CHECK_OP(run->swarm, run->peers[2].op, HIVE_OK);
    CHECK(hive_op_instruction(run->peers[2].op)->finished);
    server_close(run);
}

TEST(worker_that_restarts_on_its_node_does_the_round_again) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, 10);
    server_start(run, server_short_deadline);
    server_rounds(run, 1, 2);
    hive_op *op = hive_server_round(run->server);
    SERVER_UNTIL(run, run->peers[2].training);
    server_close_worker(run, 2);
    server_add_worker(run, 2);
    CHECK_EQUAL(server_report(run, op).workers, 2);
    server_close(run);
}

TEST(worker_finds_its_server_under_an_untidy_name) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, 10);
    run->worker_config.name = " server\r\n";
    server_start(run, server_short_deadline);
    server_rounds(run, 1, 2);
    hive_worker_config again = {.name = "server\t", .model = server_model(run, 1)};
    hive_error error;
    CHECK(!hive_worker_open(run->swarm->nodes[1], &again, &error));
    CHECK_OUTCOME(error, HIVE_E_INVALID, "already has a worker \"server\"");
    server_close(run);
}

TEST(worker_with_no_samples_skips_the_round) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, 10);
    server_start(run, server_short_deadline);
    float *before = server_snapshot(run, 0);
    hive_op *op = hive_server_round(run->server);
    SERVER_UNTIL(run, run->peers[2].training);
    run->peers[2].training = false;
    run->peers[2].op = hive_worker_next(run->peers[2].worker, 0);
    CHECK_EQUAL(server_report(run, op).missing, 0);
    server_check_step(run, before, 0x2);
    server_rounds(run, 1, 2);
    server_close(run);
}

TEST(worker_count_under_the_quorum_keeps_the_round_open) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, 10);
    run->worker_config.timeout_ms = 2000;
    run->peers[2].epoch_time = 25 * HIVEI_SECOND;
    server_open(run, (hive_server_config){.deadline_ms = 10000, .quorum = 2});
    server_add_worker(run, 1);
    const char *const messages[] = {"had 1 workers", "had 1 uploads", "had 1 uploads"};
    for (size_t i = 0; i < HIVEI_COUNT(messages); i++) {
        float *before = server_snapshot(run, 0);
        hive_op *op = hive_server_round(run->server);
        SERVER_UNTIL(run, hive_op_status(op) != HIVE_PENDING);
        CHECK_OP(run->swarm, op, HIVE_E_NO_GROUP);
        CHECK_CONTAINS(hive_op_message(op), messages[i]);
        CHECK(!hive_op_server_report(op));
        hive_op_free(op);
        server_check_untouched(run, 0, before);
        if (i == 0) {
            server_add_worker(run, 2);
        }
    }
    float *before = server_snapshot(run, 0);
    CHECK_EQUAL(server_round(run).round, 1);
    server_check_step(run, before, 0x6);
    server_close(run);
}

// -- Servers and connections that go --

TEST(worker_gives_up_on_a_lost_server_in_time) {
    for (server_fault fault = 0; fault < SERVER_FAULTS; fault++) {
        test_server *run = server_open_swarm(SWARM_SIM, 2, 10);
        run->worker_config.timeout_ms = 8000;
        server_start(run, server_short_deadline);
        server_rounds(run, 1, 2);
        float *before = server_snapshot(run, 1);
        int64_t began = swarm_now(run->swarm);
        server_inject_fault(run, 0, fault);
        SERVER_UNTIL(run, run->peers[1].failure.status && run->peers[2].failure.status);
        CHECK_COMPARE(swarm_now(run->swarm) - began, <=, 8001 * HIVEI_MILLISECOND);
        CHECK_EQUAL(run->peers[1].failure.status, HIVE_E_UNREACHABLE);
        CHECK_CONTAINS(run->peers[1].failure.message, "no word from the server \"server\"");
        server_check_untouched(run, 1, before);
        server_close(run);
    }
}

TEST(worker_that_gave_up_can_still_hand_in) {
    test_server *run = server_open_swarm(SWARM_SIM, 1, SERVER_LARGE);
    run->worker_config.timeout_ms = 2000;
    server_start(run, (hive_server_config){0});
    float *before = server_snapshot(run, 0);
    hive_op *op = hive_server_round(run->server);
    SERVER_UNTIL(run, run->peers[1].training);
    swarm_pause(run->swarm, 0, true);
    SERVER_UNTIL(run, run->peers[1].failure.status == HIVE_E_UNREACHABLE);
    swarm_pause(run->swarm, 0, false);
    run->peers[1].op = hive_worker_next(run->peers[1].worker, 0);
    CHECK_EQUAL(server_report(run, op).samples, 10);
    server_check_step(run, before, 0x2);
    server_close(run);
}

TEST(worker_follows_a_restarted_server_which_drops_its_old_work) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, 10);
    server_start(run, server_short_deadline);
    hive_op *op = hive_server_round(run->server);
    SERVER_UNTIL(run, run->peers[1].training && run->peers[2].training);
    swarm_kill(run->swarm, 0);
    CHECK_EQUAL(hive_op_status(op), HIVE_E_CLOSED);
    hive_op_free(op);
    hive_server_close(run->server);
    run->peers[0].values[0] = 100;
    swarm_start(run->swarm, 0, NULL);
    server_open(run, server_short_deadline);
    float *before = server_snapshot(run, 0);
    CHECK_EQUAL(server_round(run).dropped, 2);
    server_check_step(run, before, 0x6);
    server_close(run);
}

// With a quorum of all, each step must hold each worker's upload exactly once.
TEST(worker_mends_broken_connections_and_counts_once) {
    FOR_SEEDS(6, 200) {
        uint64_t random = test_seed;
        test_server *run = server_open_swarm(SWARM_SIM, 2, test_seed % 2 ? SERVER_LARGE : 10);
        for (size_t i = 0; i <= 2; i++) {
            run->swarm->hosts[i]->traits.delay = 20 * HIVEI_MILLISECOND;
            run->peers[i].epoch_time = 50 * HIVEI_MILLISECOND;
        }
        server_start(run, (hive_server_config){.quorum = 2, .max_age = 5});
        for (int round = 0; round < 6; round++) {
            float *before = server_snapshot(run, 0);
            hive_op *op = hive_server_round(run->server);
            server_run(run, (int64_t)(random_unit(&random) * 200 * HIVEI_MILLISECOND));
            hive_node *node = run->swarm->nodes[1];
            hivei_link *link = hivei_link_find(node, &run->swarm->nodes[0]->identity.id);
            if (link) {
                hivei_enter(node);
                hivei_link_fail(link, HIVE_E_PEER_LOST, "cut");
                hivei_leave(node);
            }
            hive_server_report report = server_report(run, op);
            CHECK_EQUAL(report.samples, 30);
            CHECK_EQUAL(report.dropped, 0);
            server_check_step(run, before, 0x6);
        }
        server_close(run);
    }
}

TEST(worker_outwaits_a_download_that_is_longer_than_its_timeout) {
    test_server *run = server_open_swarm(SWARM_SIM, 1, 1 << 19);
    run->worker_config.timeout_ms = 2000;
    server_limit_link(run, 1, 400e3);
    server_start(run, (hive_server_config){0});
    CHECK_COMPARE(server_rounds(run, 1, 1), >, 10 * HIVEI_SECOND);
    server_close(run);
}

// -- Bad tensors --

TEST(worker_with_another_shape_is_refused_by_name) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, 10);
    run->peers[2].tensors[1].count--;
    server_start(run, server_short_deadline);
    float *before = server_snapshot(run, 0);
    float *own = server_snapshot(run, 2);
    int64_t began = swarm_now(run->swarm);
    hive_server_report report = server_round(run);
    CHECK_COMPARE(swarm_now(run->swarm) - began, <, SERVER_DEADLINE / 2);
    CHECK_EQUAL(report.refused, 1);
    CHECK_EQUAL(report.refusal.status, HIVE_E_LAYOUT);
    CHECK_EQUAL(report.missing, 0);
    CHECK_CONTAINS(report.refusal.message, "(\"bias\")");
    CHECK_EQUAL(run->peers[2].failure.status, HIVE_E_LAYOUT);
    CHECK_CONTAINS(run->peers[2].failure.message, "(\"bias\") should be 2 f32, but is 3 f32");
    server_check_step(run, before, 0x2);
    server_check_untouched(run, 2, own);
    server_close(run);
}

TEST(worker_with_a_nan_is_refused_by_name_and_can_go_on) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, 10);
    server_worker *peer = &run->peers[2];
    server_start(run, server_short_deadline);
    float *before = server_snapshot(run, 0);
    hive_op *op = hive_server_round(run->server);
    SERVER_UNTIL(run, peer->training);
    peer->values[9] = hivei_f32_of_bits(0x7fc00000);
    hive_server_report report = server_report(run, op);
    CHECK_EQUAL(report.refused, 1);
    CHECK_EQUAL(report.refusal.status, HIVE_E_NOT_FINITE);
    CHECK_EQUAL(report.missing, 0);
    CHECK_CONTAINS(report.refusal.message, "(\"bias\") holds a NaN");
    CHECK_EQUAL(peer->failure.status, HIVE_E_NOT_FINITE);
    CHECK_CONTAINS(peer->failure.message, "(\"bias\") holds a NaN");
    server_check_step(run, before, 0x2);
    peer->op = hive_worker_next(peer->worker, 20);
    before = server_snapshot(run, 0);
    server_rounds(run, 1, 2);
    server_check_step(run, before, 0x6);
    server_close(run);
}

// An upload for the first round from node 2, which has no worker to check it.
static hive_op *server_upload_unchecked(test_server *run, uint64_t samples) {
    hivei_upload upload = {1, run->server->workers.job.run, 1, samples, 1, 1};
    uint8_t buffer[HIVEI_SERVER_MESSAGE_BYTES];
    hive_writer writer = hive_writer_make(buffer, sizeof buffer);
    hivei_upload_wire(hivei_writing(&writer), &upload);
    hive_bundle bundle = {hivei_written(&writer), run->peers[2].tensors, 2};
    hive_node *server = run->swarm->nodes[0];
    hivei_request_terms terms = {.peer = {.id = server->identity.id, .address = server->address}};
    hivei_enter(run->swarm->nodes[2]);
    hive_op *op = hivei_request_start(run->swarm->nodes[2], "hive.upload/server", &bundle, &terms);
    hivei_leave(run->swarm->nodes[2]);
    return op;
}

TEST(worker_bad_uploads_stay_out_of_the_servers_sums) {
    const hive_status statuses[] = {HIVE_E_NOT_FINITE, HIVE_E_LAYOUT, HIVE_E_FORMAT};
    const char *const messages[] = {"(\"bias\") holds a NaN", "(\"bias\") should be 3",
                                    "no samples"};
    for (size_t i = 0; i < HIVEI_COUNT(statuses); i++) {
        test_server *run = server_open_swarm(SWARM_SIM, 2, HIVEI_SWEEP_ELEMENTS + 100);
        server_open(run, (hive_server_config){.workers = 1});
        server_add_worker(run, 1);
        float *before = server_snapshot(run, 0);
        hive_op *op = hive_server_round(run->server);
        run->peers[2].values[0] = 1e6F;
        run->peers[2].values[run->elements - 1] = i == 0 ? hivei_f32_of_bits(0x7f800000) : 0;
        run->peers[2].tensors[1].count -= i == 1;
        hive_op *upload = server_upload_unchecked(run, i == 2 ? 0 : 5);
        CHECK_OP(run->swarm, upload, statuses[i]);
        CHECK_CONTAINS(hive_op_message(upload), messages[i]);
        hive_op_free(upload);
        hive_server_report report = server_report(run, op);
        CHECK_CONTAINS(report.refusal.message, messages[i]);
        server_check_step(run, before, 0x2);
        server_close(run);
    }
}

TEST(worker_gets_no_model_and_the_server_makes_none_that_is_not_finite) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, 10);
    server_open(run, (hive_server_config){.workers = 1, .deadline_ms = 10000});
    server_add_worker(run, 1);
    run->peers[0].values[9] = hivei_f32_of_bits(0x7f800000);
    hive_op *op = hive_server_round(run->server);
    CHECK_OP(run->swarm, op, HIVE_E_NOT_FINITE);
    CHECK_CONTAINS(hive_op_message(op), "(\"bias\")");
    hive_op_free(op);
    run->peers[0].values[9] = 3e38F;
    run->peers[2].values[9] = -3e38F;
    float *before = server_snapshot(run, 0);
    op = hive_server_round(run->server);
    hive_op *upload = server_upload_unchecked(run, 1000);
    SERVER_UNTIL(run, hive_op_status(op) != HIVE_PENDING);
    CHECK_OP(run->swarm, op, HIVE_E_NOT_FINITE);
    CHECK_CONTAINS(hive_op_message(op), "after it tensor 1 (\"bias\")");
    server_check_untouched(run, 0, before);
    hive_op_free(op);
    hive_op_free(upload);
    server_close_worker(run, 2);
    run->peers[0].values[9] = 0;
    before = server_snapshot(run, 0);
    CHECK_EQUAL(server_round(run).round, 2);
    server_check_step(run, before, 0x2);
    server_close(run);
}

// >>federated_resume: a parameter server that starts again, and the guard over its uploads

static void resume_restart_server(test_server *run, hive_server_config config) {
    hive_server_close(run->server);
    memset(run->peers[0].values, 0, run->elements * sizeof(float));
    server_open(run, config);
}

TEST(server_resume_gets_the_model_and_the_round_from_a_worker) {
    test_server *run = server_open_swarm(SWARM_SIM, 3, 100);
    server_start(run, (hive_server_config){0});
    server_rounds(run, 4, 3);
    float *sent = server_snapshot(run, 0);
    server_rounds(run, 1, 3);
    resume_restart_server(run, (hive_server_config){0});
    hive_server_report report = server_round(run);
    CHECK(report.loaded);
    CHECK_EQUAL(report.round, 4);
    CHECK_EQUAL(hive_server_rounds(run->server), 4);
    server_check_untouched(run, 0, sent);
    report = server_round(run);
    CHECK(!report.loaded);
    CHECK_EQUAL(report.round, 5);
    server_finish(run);
    server_close(run);
}

TEST(server_resume_from_a_checkpoint_as_if_it_had_never_stopped) {
    checkpoint_temp temp = checkpoint_temp_open();
    hive_server_config config = {.momentum = 0.5};
    test_server *run = server_open_swarm(SWARM_SIM, 2, 100);
    server_start(run, config);
    server_rounds(run, 3, 2);
    CHECK_EQUAL(hive_server_save(run->server, temp.path, NULL), HIVE_OK);
    hive_op *round = hive_server_round(run->server);
    CHECK_EQUAL(hive_server_save(run->server, temp.path, NULL), HIVE_E_INVALID);
    server_report(run, round);
    float *expected = server_snapshot(run, 0);
    server_close(run);

    config.checkpoint = temp.path;
    run = server_open_swarm(SWARM_SIM, 2, 100);
    server_start(run, config);
    CHECK_EQUAL(hive_server_rounds(run->server), 3);
    CHECK_EQUAL(server_round(run).round, 4);
    server_check_untouched(run, 0, expected);
    server_close(run);
    checkpoint_temp_close(&temp);
}

TEST(server_resume_is_not_stopped_by_a_worker_with_other_weights) {
    checkpoint_temp temp = checkpoint_temp_open();
    hivei_text plain = checkpoint_beside(&temp, "plain");
    test_server *run = server_open_swarm(SWARM_SIM, 2, 100);
    server_start(run, (hive_server_config){0});
    server_rounds(run, 3, 2);
    CHECK_EQUAL(hive_server_save(run->server, temp.path, NULL), HIVE_OK);
    const hive_bundle weights = {.tensors = run->peers[0].tensors, .tensor_count = 2};
    CHECK_EQUAL(hive_checkpoint_save(plain.text, &weights, NULL), HIVE_OK);
    server_close_worker(run, 2);
    run->worker_config.checkpoint = plain.text;
    server_add_worker(run, 2);
    server_run(run, 2 * HIVEI_SECOND);
    resume_restart_server(run, (hive_server_config){.checkpoint = temp.path});
    CHECK_EQUAL(server_round(run).round, 4);
    server_finish(run);
    server_close(run);
    CHECK_EQUAL(unlink(plain.text), 0);
    checkpoint_temp_close(&temp);
}

TEST(server_resume_leaves_out_an_absurd_change_from_the_first_round_on) {
    test_server *run = server_open_swarm(SWARM_SIM, 3, 100);
    server_worker *bad = &run->peers[3];
    server_start(run, (hive_server_config){0});
    for (size_t i = 0; i < 2; i++) {
        float *snapshot = server_snapshot(run, 0);
        hive_op *round = hive_server_round(run->server);
        SERVER_UNTIL(run, bad->training);
        CHECK_EQUAL(bad->instruction.refused, i > 0);
        bad->values[7] = 1e25F;
        hive_server_report report = server_report(run, round);
        CHECK_EQUAL(report.workers, 2);
        CHECK_EQUAL(report.refused, 1);
        CHECK_CONTAINS(report.refusal.message, "times too large");
        server_check_step(run, snapshot, 1 << 1 | 1 << 2);
    }
    server_rounds(run, 2, 3);
    server_finish(run);
    server_close(run);
}

TEST(server_resume_goes_on_refusing_a_worker_that_is_left_alone) {
    test_server *run = server_open_swarm(SWARM_SIM, 2, 100);
    server_worker *bad = &run->peers[2];
    server_start(run, (hive_server_config){.deadline_ms = 5000});
    for (size_t i = 0; i < 2; i++) {
        float *snapshot = server_snapshot(run, 0);
        hive_op *round = hive_server_round(run->server);
        while (hive_op_status(round) == HIVE_PENDING) {
            bad->values[7] = bad->training ? 1e9F : bad->values[7];
            server_step(run, INT64_MAX);
        }
        CHECK_OP(run->swarm, round, i == 0 ? HIVE_OK : HIVE_E_NO_GROUP);
        CHECK_COMPARE(distance(run->peers[0].values[7], snapshot[7]), <, 10);
        hive_op_free(round);
        free(snapshot);
        server_close_worker(run, 1);
    }
    server_close(run);
}

TEST(server_resume_takes_the_median_whatever_the_samples) {
    test_server *run = server_open_swarm(SWARM_SIM, 3, 5000);
    server_start(run, (hive_server_config){.aggregator.rule = HIVE_RULE_MEDIAN});
    float *snapshot = server_snapshot(run, 0);
    server_rounds(run, 1, 3);
    server_check_step(run, snapshot, 1 << 2);
    server_close(run);
}

// >>server_and_worker: settings, cancels, closes and failed allocations

TEST(server_and_worker_refuse_bad_settings_by_name) {
    test_server *run = server_open_swarm(SWARM_SIM, 1, 10);
    const struct {
        hive_server_config config;
        const char *message;
    } cases[] = {{{.quorum = -1}, "quorum"},
                 {{.workers = 4097}, "workers"},
                 {{.max_uploads = 257}, "max_uploads"},
                 {{.deadline_ms = -1}, "deadline_ms"},
                 {{.max_age = -1}, "max_age"},
                 {{.round = UINT64_MAX}, "round"},
                 {{.epochs = -1}, "epochs"},
                 {{.momentum = 1}, "momentum"},
                 {{.compensation = hivei_f32_of_bits(0x7fc00000)}, "compensation"},
                 {{.quorum = 257, .aggregator.rule = HIVE_RULE_MEDIAN}, "to 256"},
                 {{.quorum = 1}, "model"}};
    server_start(run, server_short_deadline);
    hive_error error;
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_server_config bad = cases[i].config;
        bad.name = "other";
        CHECK(!hive_server_open(run->swarm->nodes[0], &bad, &error));
        CHECK_CONTAINS(error.message, cases[i].message);
    }
    hive_worker_config config = {.name = "server", .model = server_model(run, 1)};
    CHECK(!hive_worker_open(run->swarm->nodes[1], &config, &error));
    CHECK_CONTAINS(error.message, "already");
    config.timeout_ms = -1;
    config.name = "other";
    CHECK(!hive_worker_open(run->swarm->nodes[1], &config, &error));
    CHECK_CONTAINS(error.message, "timeout_ms");
    CHECK(!hive_server_open(NULL, NULL, NULL));
    CHECK(!hive_worker_open(NULL, NULL, NULL));
    server_close(run);
}

static void server_check_fails(hive_op *op, hive_status status) {
    CHECK_EQUAL(hive_op_status(op), status);
    CHECK(!hive_op_server_report(op));
    CHECK(!hive_op_instruction(op));
    hive_op_free(op);
}

TEST(server_and_worker_have_one_op_and_outlive_their_nodes) {
    test_server *run = server_open_swarm(SWARM_SIM, 1, 10);
    hive_op *op = NULL;
    server_start(run, server_short_deadline);
    server_check_fails(hive_worker_next(run->peers[1].worker, 1), HIVE_E_INVALID);
    op = hive_server_round(run->server);
    server_check_fails(hive_server_finish(run->server), HIVE_E_INVALID);
    server_report(run, op);
    server_finish(run);
    server_check_fails(hive_server_round(run->server), HIVE_E_INVALID);
    server_check_fails(hive_worker_next(run->peers[1].worker, UINT64_MAX), HIVE_E_LIMIT);
    swarm_stop(run->swarm, 0);
    swarm_stop(run->swarm, 1);
    server_check_fails(hive_server_finish(run->server), HIVE_E_CLOSED);
    server_check_fails(hive_worker_next(run->peers[1].worker, 1), HIVE_E_CLOSED);
    server_close(run);
}

// Cancels an op after that many steps. One that has not succeeded must not have changed the model.
static bool server_survives_cancel(test_server *run, size_t index, hive_op *op, uint64_t steps) {
    float *before = server_snapshot(run, index);
    for (uint64_t i = 0; i < steps && hive_op_status(op) == HIVE_PENDING; i++) {
        server_step(run, swarm_now(run->swarm) + HIVEI_SECOND);
    }
    hive_op_cancel(op);
    bool survives = swarm_finish(run->swarm, op) == HIVE_OK;
    if (survives) {
        free(before);
    } else {
        server_check_untouched(run, index, before);
    }
    hive_op_free(op);
    return survives;
}

TEST(server_and_worker_cancelled_server_ops_change_and_lose_nothing) {
    FOR_SEEDS(1, 40) {
        uint64_t random = test_seed;
        test_server *run = server_open_swarm(SWARM_SIM, 1, 2 * HIVEI_SWEEP_ELEMENTS + 9);
        run->peers[1].epoch_time = 0;
        server_start(run, server_short_deadline);
        for (int round = 0; round < 2; round++) {
            float *before = server_snapshot(run, 0);
            while (!server_survives_cancel(run, 0, hive_server_round(run->server),
                                           random_next(&random) % 24)) {
            }
            server_check_step(run, before, 0x2);
        }
        server_close(run);
    }
}

// With one worker and no compensation, the overlapped run is plain training, one step behind.
TEST(server_and_worker_cancelled_worker_ops_change_and_lose_nothing) {
    FOR_SEEDS(2, 40) {
        uint64_t random = test_seed;
        test_server *run = server_open_swarm(SWARM_SIM, 1, 2 * HIVEI_SWEEP_ELEMENTS + 9);
        server_worker *peer = &run->peers[1];
        peer->manual = true;
        server_start(run, (hive_server_config){.overlap = test_seed % 2, .compensation = -1});
        hive_op_cancel(peer->op);
        for (int round = 0; round < 3; round++) {
            float *before = server_snapshot(run, 0);
            hive_op *op = hive_server_round(run->server);
            while ((round == 0 || test_seed % 2 == 0) &&
                   !server_survives_cancel(run, 1, hive_worker_next(peer->worker, 10),
                                           random_next(&random) % 24)) {
            }
            server_upload(run, 1);
            hive_op_cancel(peer->op);
            while (hive_op_status(op) == HIVE_PENDING &&
                   !server_survives_cancel(run, 1, hive_worker_next(peer->worker, 10),
                                           random_next(&random) % 24)) {
            }
            CHECK_EQUAL(server_report(run, op).samples, 10);
            server_check_step(run, before, 0x2);
        }
        server_close(run);
    }
}

TEST(server_and_worker_close_at_any_point) {
    FOR_SEEDS(12, 400) {
        uint64_t random = test_seed;
        test_server *run = server_open_swarm(SWARM_SIM, 1, HIVEI_SWEEP_ELEMENTS + 9);
        run->peers[1].epoch_time = 0;
        server_open(run, (hive_server_config){.overlap = test_seed % 2});
        swarm_run(run->swarm, HIVEI_SECOND);
        server_add_worker(run, 1);
        float *before = server_snapshot(run, 0);
        hive_op *op = hive_server_round(run->server);
        for (uint64_t steps = random_next(&random) % 200; steps > 0; steps--) {
            server_step(run, swarm_now(run->swarm) + HIVEI_SECOND);
        }
        swarm_stop(run->swarm, test_seed / 2 % 2);
        hive_server_close(run->server);
        run->server = NULL;
        if (hive_op_status(op) == HIVE_OK) {
            server_check_step(run, before, 0x2);
        } else {
            CHECK_EQUAL(hive_op_status(op), HIVE_E_CLOSED);
            server_check_untouched(run, 0, before);
        }
        hive_op_free(op);
        server_close(run);
    }
}

// An open or an op that memory was out for is simply tried again.
TEST(server_and_worker_survive_each_failed_allocation) {
    bool failed = true;
    for (size_t number = 1; failed; number += test_soak ? 1 : 3) {
        test_server *run = server_open_swarm(SWARM_SIM, 1, 10);
        server_worker *peer = &run->peers[1];
        hive_server_config config = {
            .name = "server", .model = server_model(run, 0), .overlap = true};
        run->worker_config.model = server_model(run, 1);
        float *before = server_snapshot(run, 0);
        memory_fail_at(&run->swarm->memory, number);
        hive_op *op = NULL;
        for (int tries = 0; tries < 2; tries++) {
            hive_node *const *nodes = run->swarm->nodes;
            run->server = run->server ? run->server : hive_server_open(nodes[0], &config, NULL);
            peer->worker =
                peer->worker ? peer->worker : hive_worker_open(nodes[1], &run->worker_config, NULL);
            op = op ? op : hive_server_round(run->server);
        }
        while (hive_op_status(op) == HIVE_PENDING) {
            peer->op = peer->op || peer->training ? peer->op : hive_worker_next(peer->worker, 10);
            server_step(run, swarm_now(run->swarm) + HIVEI_SECOND);
        }
        server_report(run, op);
        server_check_step(run, before, 0x2);
        failed = memory_has_failed(&run->swarm->memory);
        server_close(run);
    }
}

TEST(worker_uploads_in_the_background_while_it_trains) {
    FOR_REAL_KINDS(kind) {
        test_server *run = server_open_swarm(kind, 0, SERVER_LARGE);
        hive_config config = swarm_config(run->swarm);
        config.background = true;
        swarm_add(run->swarm, &config);
        server_model(run, 1);
        run->peers[1].manual = true;
        server_start(run, (hive_server_config){.overlap = true, .compensation = -1});
        hive_op *op = hive_server_round(run->server);
        CHECK_OP(run->swarm, run->peers[1].op, HIVE_OK);
        for (uint64_t round = 1; round <= 3; round++) {
            float *before = server_snapshot(run, 0);
            op = round == 1 ? op : hive_server_round(run->server);
            server_upload(run, 1);
            CHECK_OP(run->swarm, run->peers[1].op, HIVE_OK);
            CHECK_EQUAL(hive_op_instruction(run->peers[1].op)->round, round + 1);
            server_report(run, op);
            server_check_step(run, before, 0x2);
        }
        server_close(run);
    }
}

// >>federation_topology: the graphs that peers work out, each for itself

static bool graph_edges[HIVEI_MAX_MEMBERS][HIVEI_MAX_MEMBERS];

static void graph_work_out(hive_federation_config config) {
    for (config.rank = 0; config.rank < config.size; config.rank++) {
        hive_error error = {0};
        hivei_topology_check(&config, &error);
        CHECK_EQUAL(error.status, HIVE_OK);
        hivei_topology_mark(&config, graph_edges[config.rank]);
    }
}

// How many can be reached from this rank, among those not yet seen.
static int graph_reach(int size, int rank, bool *seen) {
    int queue[HIVEI_COUNT(graph_edges)] = {rank};
    int reached = 1;
    seen[rank] = true;
    for (int next = 0; next < reached; next++) {
        for (int other = 0; other < size; other++) {
            if (graph_edges[queue[next]][other] && !seen[other]) {
                seen[other] = true;
                queue[reached++] = other;
            }
        }
    }
    return reached;
}

TEST(federation_topology_gives_the_named_shapes) {
    static const struct {
        hive_topology kind;
        int size;
        const char *rows;
    } cases[] = {
        {HIVE_TOPOLOGY_FULL, 3, ".xx x.x xx."},
        {HIVE_TOPOLOGY_RING, 1, "."},
        {HIVE_TOPOLOGY_RING, 2, ".x x."},
        {HIVE_TOPOLOGY_RING, 5, ".x..x x.x.. .x.x. ..x.x x..x."},
        {HIVE_TOPOLOGY_STAR, 4, ".xxx x... x... x..."},
        {HIVE_TOPOLOGY_RANDOM, 3, ".xx x.x xx."},
    };
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        int size = cases[i].size;
        graph_work_out((hive_federation_config){"run", .size = size, .topology = cases[i].kind});
        for (int cell = 0; cell < size * size; cell++) {
            CHECK_EQUAL(graph_edges[cell / size][cell % size],
                        cases[i].rows[cell + cell / size] == 'x');
        }
    }
}

static void graph_check_random(const char *name, int size, int degree) {
    graph_work_out((hive_federation_config){name, .size = size, .topology = HIVE_TOPOLOGY_RANDOM,
                                            .degree = degree});
    int wanted = HIVEI_MIN(degree, size - 1);
    int lacking = 0;
    for (int rank = 0; rank < size; rank++) {
        int count = 0;
        for (int other = 0; other < size; other++) {
            CHECK_EQUAL(graph_edges[rank][other], graph_edges[other][rank]);
            count += graph_edges[rank][other];
        }
        CHECK_COMPARE(count, <=, wanted);
        CHECK(!graph_edges[rank][rank]);
        lacking += wanted - count;
    }
    bool seen[HIVEI_MAX_MEMBERS] = {0};
    CHECK_EQUAL(lacking, size * wanted % 2);
    CHECK_EQUAL(graph_reach(size, 0, seen), size);
}

TEST(federation_topology_at_random_is_connected_and_has_the_degree) {
    for (int size = 1; size <= (test_soak ? 40 : 12); size++) {
        for (int degree = 2; degree <= size + 1; degree++) {
            graph_check_random("run", size, degree);
        }
    }
    graph_check_random("run", test_soak ? HIVEI_MAX_MEMBERS : 64, 5);
}

// The pattern that it starts from has as many triangles as ranks, and a random graph about four.
TEST(federation_topology_at_random_is_no_lattice_and_follows_the_name) {
    static bool first[HIVEI_MAX_MEMBERS][HIVEI_MAX_MEMBERS];
    graph_check_random("one", 48, 4);
    memcpy(first, graph_edges, sizeof first);
    graph_check_random("other", 48, 4);
    int triangles = 0;
    int shared = 0;
    for (int one = 0; one < 48; one++) {
        for (int two = 0; two < one; two++) {
            shared += graph_edges[one][two] && first[one][two];
            for (int three = 0; three < two; three++) {
                triangles += first[one][two] && first[two][three] && first[three][one];
            }
        }
    }
    CHECK_COMPARE(triangles, <, 16);
    CHECK_COMPARE(shared, <, 24);
}

// >>federation_fixture: peers that join, train for a while, and run rounds
//
// Each peer starts from a model of its own, and training adds a known change. Node 0 is no peer.

enum {
    FEDERATION_MAX_PEERS = 8,
    FEDERATION_MAX_ROUNDS = 32,
    FEDERATION_MAX_LENGTH = 150000,
    FEDERATION_BIASES = 3
};

#define FEDERATION_DEADLINE (10 * HIVEI_SECOND)

typedef struct {
    size_t node;
    hive_federation *federation;
    hive_op *op;
    bool halted;
    int64_t training;
    int64_t wakes_at;
    int64_t longest_op;
    uint64_t samples;
    size_t ops; // that have succeeded; the first is the join
    hive_federation_report reports[FEDERATION_MAX_ROUNDS + 1];
    float models[3][FEDERATION_MAX_LENGTH]; // its own, the global and the historical
    hive_tensor tensors[3][2];
} federation_peer;

typedef struct {
    test_swarm *swarm;
    hive_federation_config config;
    size_t length;
    int64_t training;
    federation_peer *peers;
    bool leaves; // a peer closes its federation after the last round of a run
} test_federation;

static float federation_first_value(size_t rank, size_t element) {
    return (float)(hivei_mix((uint64_t)rank << 32 | element) % 256) / 128 - 1;
}

static float federation_change(size_t rank, size_t round, size_t element) {
    return federation_first_value(rank + round * FEDERATION_MAX_PEERS, element) / 4;
}

// The config for a peer, whose model is as new. To be changed and passed to federation_open_peer.
static hive_federation_config federation_config(test_federation *run, size_t rank) {
    federation_peer *peer = &run->peers[rank];
    size_t edge = run->length - FEDERATION_BIASES;
    for (size_t i = 0; i < 3; i++) {
        float *data = peer->models[i];
        peer->tensors[i][0] = (hive_tensor){data, edge, .name = "weights"};
        peer->tensors[i][1] = (hive_tensor){data + edge, FEDERATION_BIASES, .name = "bias"};
    }
    for (size_t i = 0; i < run->length; i++) {
        peer->models[0][i] = federation_first_value(rank, i);
    }
    hive_federation_config config = run->config;
    bool two_stage = config.aggregator.rule == HIVE_RULE_TWO_STAGE;
    config.rank = (int)rank;
    config.model = (hive_tensors){peer->tensors[0], 2};
    config.global = (hive_tensors){peer->tensors[1], two_stage ? 2 : 0};
    config.historical = (hive_tensors){peer->tensors[2], 2};
    return config;
}

// On a new node.
static federation_peer *federation_open_peer(test_federation *run, size_t rank,
                                             hive_federation_config config) {
    federation_peer *peer = &run->peers[rank];
    hive_error error;
    memset(peer, 0, offsetof(federation_peer, models));
    peer->node = run->swarm->count;
    peer->training = run->training;
    peer->samples = 10 + 7 * rank;
    peer->federation = hive_federation_open(swarm_add(run->swarm, NULL), &config, &error);
    if (!peer->federation) {
        FAIL("%s", error.message);
    }
    return peer;
}

static federation_peer *federation_add_peer(test_federation *run, size_t rank) {
    return federation_open_peer(run, rank, federation_config(run, rank));
}

// With no peers yet.
static test_federation federation_open(swarm_kind kind, size_t length,
                                       hive_federation_config config) {
    test_federation run = {swarm_open(kind, 0, NULL), config, length,
                           .peers = sim_allocate(FEDERATION_MAX_PEERS * sizeof(federation_peer))};
    run.config.name = "run";
    run.config.deadline_ms =
        config.deadline_ms ? config.deadline_ms : (int)(FEDERATION_DEADLINE / HIVEI_MILLISECOND);
    if (run.swarm->world) {
        run.swarm->world->defaults.delay = 5 * HIVEI_MILLISECOND;
        run.swarm->world->defaults.jitter = 3 * HIVEI_MILLISECOND;
        run.training = HIVEI_SECOND;
    }
    swarm_grow(run.swarm, 1);
    return run;
}

static void federation_fill(test_federation *run) {
    for (size_t rank = 0; rank < (size_t)run->config.size; rank++) {
        if (!run->peers[rank].federation) {
            federation_add_peer(run, rank);
        }
    }
}

static void federation_close_peer(federation_peer *peer) {
    hive_federation_close(peer->federation);
    hive_op_free(peer->op);
    peer->federation = NULL;
    peer->op = NULL;
}

static void federation_kill(test_federation *run, size_t rank) {
    swarm_kill(run->swarm, run->peers[rank].node);
    federation_close_peer(&run->peers[rank]);
}

static void federation_freeze(test_federation *run, size_t rank, bool frozen) {
    run->peers[rank].halted = frozen;
    swarm_pause(run->swarm, run->peers[rank].node, frozen);
}

static void federation_close(test_federation *run) {
    for (size_t rank = 0; rank < FEDERATION_MAX_PEERS; rank++) {
        federation_close_peer(&run->peers[rank]);
    }
    swarm_close(run->swarm);
    free(run->peers);
}

static void federation_start_op(test_federation *run, size_t rank) {
    federation_peer *peer = &run->peers[rank];
    for (size_t i = 0; i < run->length && peer->ops > 0; i++) {
        peer->models[0][i] += federation_change(rank, peer->ops, i);
    }
    peer->wakes_at = swarm_now(run->swarm);
    peer->op = peer->ops == 0 ? hive_federation_join(peer->federation)
                              : hive_federation_round(peer->federation, peer->samples);
}

static void federation_end_op(test_federation *run, federation_peer *peer) {
    int64_t now = swarm_now(run->swarm);
    CHECK_OP(run->swarm, peer->op, HIVE_OK);
    peer->reports[peer->ops++] = *hive_op_federation_report(peer->op);
    peer->longest_op = HIVEI_MAX(peer->longest_op, now - peer->wakes_at);
    peer->wakes_at = now + peer->training;
    hive_op_free(peer->op);
    peer->op = NULL;
}

// Runs until each peer has finished that round, or until `until`. Returns the time.
static int64_t federation_run_until(test_federation *run, uint64_t round, int64_t until) {
    for (bool busy = true; busy && swarm_now(run->swarm) < until;) {
        int64_t next = until;
        busy = false;
        for (size_t rank = 0; rank < FEDERATION_MAX_PEERS; rank++) {
            federation_peer *peer = &run->peers[rank];
            if (peer->op && !peer->halted && hive_op_status(peer->op) != HIVE_PENDING) {
                federation_end_op(run, peer);
            }
            bool done = peer->ops > 0 && peer->reports[peer->ops - 1].round >= round;
            if (done && run->leaves) {
                federation_close_peer(peer);
            }
            if (done || !peer->federation || peer->halted) {
                continue;
            }
            if (!peer->op && peer->wakes_at <= swarm_now(run->swarm)) {
                federation_start_op(run, rank);
            }
            next = peer->op ? next : HIVEI_MIN(next, peer->wakes_at);
            busy = true;
        }
        if (busy) {
            swarm_step(run->swarm, next);
        }
    }
    return swarm_now(run->swarm);
}

static int64_t federation_run(test_federation *run, uint64_t round) {
    int64_t until = swarm_now(run->swarm) + run->swarm->timeout;
    int64_t now = federation_run_until(run, round, until);
    CHECK_COMPARE(now, <, until);
    return now;
}

static const hive_federation_report *federation_report(const test_federation *run, size_t rank) {
    return &run->peers[rank].reports[run->peers[rank].ops - 1];
}

static bool federation_equal(const test_federation *run, size_t one, size_t other) {
    return hivei_secrets_equal(run->peers[one].models[0], run->peers[other].models[0],
                               run->length * sizeof(float));
}

static bool federation_has_first_model(const test_federation *run, size_t rank, size_t source) {
    bool same = true;
    for (size_t i = 0; i < run->length; i++) {
        same = same && run->peers[rank].models[0][i] == federation_first_value(source, i);
    }
    return same;
}

// >>serverless_federation: joins and rounds, against plain arithmetic and with peers that fail

enum {
    FEDERATION_LENGTH = 40
};

// One round of every peer, in double precision.
static void federation_plain_round(const test_federation *run, size_t round,
                                   double models[][FEDERATION_LENGTH]) {
    size_t size = (size_t)run->config.size;
    hive_rule rule = run->config.aggregator.rule;
    double trained[FEDERATION_MAX_PEERS][FEDERATION_LENGTH];
    for (size_t rank = 0; rank < size; rank++) {
        for (size_t i = 0; i < FEDERATION_LENGTH; i++) {
            trained[rank][i] = models[rank][i] + federation_change(rank, round, i);
        }
    }
    for (size_t rank = 0; rank < size; rank++) {
        model_pool *pool =
            pool_init(HIVE_F64, 0, FEDERATION_LENGTH - FEDERATION_BIASES, FEDERATION_LENGTH);
        double weights[FEDERATION_MAX_PEERS];
        for (size_t other = 0; other < size; other++) {
            if ((other == rank || graph_edges[rank][other]) && run->peers[other].samples > 0) {
                weights[pool->count] = (double)run->peers[other].samples;
                memcpy(pool->data[pool->count++], trained[other], sizeof trained[other]);
            }
        }
        size_t faulty = rule == HIVE_RULE_MEDIAN ? (pool->count - 1) / 2 : 1;
        pool_plain_aggregate(pool, rule, faulty, weights, models[rank]);
    }
}

// `graph_edges` holds the topology.
static void federation_check_rounds(test_federation *run, size_t rounds) {
    size_t size = (size_t)run->config.size;
    double models[FEDERATION_MAX_PEERS][FEDERATION_LENGTH] = {{0}};
    for (size_t i = 0; i < size * FEDERATION_LENGTH; i++) {
        models[i / FEDERATION_LENGTH][i % FEDERATION_LENGTH] =
            federation_first_value(0, i % FEDERATION_LENGTH);
    }
    federation_run(run, rounds);
    for (size_t round = 1; round <= rounds; round++) {
        federation_plain_round(run, round, models);
    }
    for (size_t rank = 0; rank < size; rank++) {
        CHECK_EQUAL(federation_report(run, rank)->round, rounds);
        CHECK_EQUAL(federation_report(run, rank)->missing, 0);
        for (size_t i = 0; i < FEDERATION_LENGTH; i++) {
            CHECK_COMPARE(distance(run->peers[rank].models[0][i], models[rank][i]), <, 2e-6);
        }
    }
}

TEST(federation_matches_plain_arithmetic_on_every_topology) {
    FOR_SEEDS(1, 20) {
        for (hive_topology kind = HIVE_TOPOLOGY_FULL; kind <= HIVE_TOPOLOGY_STAR; kind++) {
            uint64_t random = test_seed;
            test_federation run =
                federation_open(SWARM_SIM, FEDERATION_LENGTH,
                                (hive_federation_config){.size = 7, .topology = kind});
            graph_work_out(run.config);
            for (size_t rank = 0; rank < 7; rank++) {
                federation_peer *peer = federation_add_peer(&run, rank);
                peer->training = (int64_t)(random_next(&random) % 3) * 20 * HIVEI_MILLISECOND;
                peer->wakes_at = swarm_now(run.swarm) + (int64_t)(random_next(&random) % 2000000);
            }
            run.peers[4].samples = 0;
            federation_check_rounds(&run, 5);
            federation_close(&run);
        }
    }
}

TEST(federation_and_its_random_graph_are_the_same_under_an_untidy_name) {
    hive_federation_config common = {.size = 7, .topology = HIVE_TOPOLOGY_RANDOM, .degree = 3};
    test_federation run = federation_open(SWARM_SIM, FEDERATION_LENGTH, common);
    graph_work_out(run.config);
    for (size_t rank = 0; rank < 7; rank++) {
        hive_federation_config config = federation_config(&run, rank);
        config.name = rank % 2 ? " run\r\n" : "run";
        federation_open_peer(&run, rank, config);
    }
    federation_check_rounds(&run, 2);
    federation_close(&run);
}

TEST(federation_takes_lists_and_names_one_that_is_one_sided) {
    static const int lists[4][2] = {{2, 2}, {2, 3}, {0, 1}, {1, 0}};
    for (size_t last_count = 1; last_count <= 2; last_count++) {
        test_federation run =
            federation_open(SWARM_SIM, FEDERATION_LENGTH,
                            (hive_federation_config){.size = 4, .topology = HIVE_TOPOLOGY_LIST});
        memset(graph_edges, 0, sizeof graph_edges);
        for (size_t rank = 0; rank < 4; rank++) {
            hive_federation_config config = federation_config(&run, rank);
            config.neighbours = lists[rank];
            config.neighbour_count = rank == 3 ? last_count : 2;
            federation_open_peer(&run, rank, config);
            graph_edges[rank][lists[rank][0]] = true;
            graph_edges[rank][lists[rank][1]] = rank != 3;
        }
        federation_check_rounds(&run, 3);
        CHECK_EQUAL(federation_report(&run, 3)->refused, last_count - 1);
        CHECK_CONTAINS(federation_report(&run, 3)->refusal.message,
                       last_count == 2 ? "rank 3 is not among its neighbours" : "");
        CHECK_COMPARE(run.peers[3].longest_op, <, HIVEI_SECOND);
        federation_close(&run);
    }
}

TEST(federation_applies_each_rule_with_the_same_bits_on_all) {
    for (hive_rule rule = HIVE_RULE_MEDIAN; rule <= HIVE_RULE_TWO_STAGE; rule++) {
        test_federation run =
            federation_open(SWARM_SIM, FEDERATION_LENGTH,
                            (hive_federation_config){.size = 5, .aggregator = {rule, 1}});
        graph_work_out(run.config);
        federation_fill(&run);
        federation_check_rounds(&run, 3);
        for (size_t rank = 1; rank < 5; rank++) {
            CHECK(federation_equal(&run, 0, rank));
        }
        federation_close(&run);
    }
}

TEST(federation_keeps_the_global_and_the_historical_model) {
    FOR_SWARM_KINDS(kind) {
        hive_federation_config config = {.size = 3, .deadline_ms = 25000};
        config.aggregator.rule = HIVE_RULE_TWO_STAGE;
        test_federation run = federation_open(kind, FEDERATION_MAX_LENGTH, config);
        const federation_peer *peer = &run.peers[2];
        federation_fill(&run);
        federation_run(&run, 0);
        CHECK(federation_has_first_model(&run, 2, 0));
        CHECK(hivei_secrets_equal(peer->models[0], peer->models[1], sizeof peer->models[0]));
        CHECK(hivei_secrets_equal(peer->models[0], peer->models[2], sizeof peer->models[0]));
        federation_run(&run, 1);
        CHECK(federation_equal(&run, 0, 1));
        CHECK(federation_equal(&run, 0, 2));
        for (size_t i = 0; i < FEDERATION_MAX_LENGTH; i++) {
            double change = federation_change(0, 1, i) + federation_change(1, 1, i) +
                            federation_change(2, 1, i);
            CHECK_COMPARE(distance(peer->models[1][i], federation_first_value(0, i) + change / 3),
                          <, 1e-6);
            CHECK_EQUAL(peer->models[2][i],
                        federation_first_value(0, i) + federation_change(2, 1, i));
        }
        federation_close(&run);
    }
}

TEST(federation_runs_alone_with_no_samples_and_behind_nat) {
    for (int size = 1; size <= 3; size += 2) {
        test_federation run =
            federation_open(SWARM_SIM, FEDERATION_LENGTH,
                            (hive_federation_config){.size = size, .topology = HIVE_TOPOLOGY_STAR});
        federation_add_peer(&run, 0)->samples = 0;
        run.swarm->world->defaults.nat = true;
        federation_fill(&run);
        federation_run(&run, 1);
        CHECK_EQUAL(federation_report(&run, 0)->received, size - 1);
        if (size == 1) {
            CHECK_EQUAL(run.peers[0].models[0][0],
                        federation_first_value(0, 0) + federation_change(0, 1, 0));
        }
        federation_run(&run, 20);
        CHECK_EQUAL(federation_report(&run, 0)->received, size - 1);
        federation_close(&run);
    }
}

// -- Peers that fail --

typedef enum {
    FEDERATION_NO_FAULT,
    FEDERATION_KILL,
    FEDERATION_FREEZE,
    FEDERATION_HANG // its node goes on, but it runs no more rounds
} federation_fault;

// How long 8 rounds of 6 peers take, on links where a model needs about 0.1 s.
static int64_t federation_time_with(hive_topology kind, federation_fault fault, size_t victim,
                                    int64_t moment) {
    test_federation run =
        federation_open(SWARM_SIM, 2500, (hive_federation_config){.size = 6, .topology = kind});
    run.swarm->world->defaults.up_bytes_per_second = 100e3;
    federation_fill(&run);
    int64_t began = swarm_now(run.swarm);
    federation_run_until(&run, 8, began + moment);
    if (fault == FEDERATION_KILL) {
        federation_kill(&run, victim);
    } else if (fault == FEDERATION_FREEZE) {
        federation_freeze(&run, victim, true);
    }
    run.peers[victim].halted = fault != FEDERATION_NO_FAULT;
    // The first peer also waits for up to half a deadline to hear of a rank that has not joined.
    began += fault && run.peers[victim].ops == 0 ? FEDERATION_DEADLINE / 2 : 0;
    run.leaves = true;
    int64_t taken = federation_run(&run, 8) - began;
    graph_work_out(run.config);
    for (size_t rank = 0; rank < 6; rank++) {
        const federation_peer *peer = &run.peers[rank];
        if (rank != victim && peer->ops > 3) {
            CHECK_EQUAL(peer->reports[peer->ops - 3].missing, fault && graph_edges[rank][victim]);
        }
    }
    federation_close(&run);
    return taken;
}

// The margin is for the links, which the survivors may then use in another order.
TEST(federation_loses_one_deadline_to_a_peer_that_dies_freezes_or_hangs) {
    int64_t worst[4] = {0};
    FOR_SEEDS(2, 60) {
        uint64_t random = test_seed;
        for (hive_topology kind = HIVE_TOPOLOGY_FULL; kind <= HIVE_TOPOLOGY_STAR; kind++) {
            int64_t clean = federation_time_with(kind, FEDERATION_NO_FAULT, 0, 0);
            for (federation_fault fault = FEDERATION_KILL; fault <= FEDERATION_HANG; fault++) {
                size_t victim = random_next(&random) % 6;
                int64_t moment = (int64_t)(random_next(&random) % (uint64_t)(clean / 3));
                int64_t cost = federation_time_with(kind, fault, victim, moment) - clean;
                worst[fault] = HIVEI_MAX(worst[fault], cost);
                if (cost > FEDERATION_DEADLINE + HIVEI_SECOND / 2) {
                    FAIL("fault %d of rank %zu in topology %d at %lld cost %lld", fault, victim,
                         kind, (long long)moment, (long long)cost);
                }
            }
        }
    }
    if (test_soak) {
        printf("     in deadlines, a death cost at most %.3f, a freeze %.3f and a hang %.3f\n",
               (double)worst[1] / FEDERATION_DEADLINE, (double)worst[2] / FEDERATION_DEADLINE,
               (double)worst[3] / FEDERATION_DEADLINE);
    }
}

TEST(federation_starts_from_the_lowest_rank_that_comes) {
    for (federation_fault fault = FEDERATION_NO_FAULT; fault <= FEDERATION_FREEZE; fault++) {
        const int64_t deadline = 40 * HIVEI_SECOND; // longer than a call bears silence
        test_federation run =
            federation_open(SWARM_SIM, FEDERATION_LENGTH,
                            (hive_federation_config){.size = 4, .deadline_ms = 40000});
        if (fault != FEDERATION_NO_FAULT) {
            federation_add_peer(&run, 0);
            federation_run_until(&run, 0, swarm_now(run.swarm) + HIVEI_SECOND);
            fault == FEDERATION_KILL ? federation_kill(&run, 0) : federation_freeze(&run, 0, true);
        }
        int64_t began = swarm_now(run.swarm);
        for (size_t rank = 1; rank < 4; rank++) {
            federation_add_peer(&run, rank)->wakes_at = began + (int64_t)(rank % 3) * HIVEI_SECOND;
        }
        federation_run(&run, 0);
        for (size_t rank = 1; rank < 4; rank++) {
            CHECK(federation_has_first_model(&run, rank, 1));
            CHECK_EQUAL(federation_report(&run, rank)->source, 1);
        }
        CHECK_COMPARE(federation_run(&run, 2) - began, <, deadline + 5 * HIVEI_SECOND);
        CHECK_EQUAL(federation_report(&run, 3)->received, 2);
        federation_close(&run);
    }
}

// Whether all have swapped with all in their last rounds.
static bool federation_is_whole(const test_federation *run) {
    bool whole = true;
    for (size_t rank = 0; rank < (size_t)run->config.size; rank++) {
        whole = whole && federation_report(run, rank)->missing == 0 &&
                federation_report(run, rank)->refused == 0;
    }
    return whole;
}

// Peers may differ in their counts of rounds, so each runs for the same time, at the full pace.
static void federation_check_recovery(test_federation *run) {
    federation_run_until(run, FEDERATION_MAX_ROUNDS, swarm_now(run->swarm) + 4 * HIVEI_SECOND);
    size_t before = run->peers[0].ops;
    federation_run_until(run, FEDERATION_MAX_ROUNDS, swarm_now(run->swarm) + 5 * HIVEI_SECOND);
    CHECK(federation_is_whole(run));
    CHECK_COMPARE(run->peers[0].ops - before, >=, 4);
}

TEST(federation_takes_back_a_peer_that_thaws_or_starts_again) {
    FOR_SEEDS(4, 60) {
        uint64_t random = test_seed;
        size_t victim = test_seed / 2 % 4;
        hive_federation_config config = {.size = 4, .deadline_ms = 3000};
        config.topology = (hive_topology)(random_next(&random) % 2);
        test_federation run = federation_open(SWARM_SIM, FEDERATION_LENGTH, config);
        federation_fill(&run);
        int64_t now = federation_run(&run, 2);
        now = federation_run_until(&run, 30, now + (int64_t)(random_next(&random) % 1100000));
        test_seed % 2 ? federation_kill(&run, victim) : federation_freeze(&run, victim, true);
        federation_run_until(&run, 30, now + (int64_t)(random_next(&random) % 8000000));
        test_seed % 2 ? (void)federation_add_peer(&run, victim)
                      : federation_freeze(&run, victim, false);
        federation_check_recovery(&run);
        if (test_seed % 2 != 0) {
            CHECK_COMPARE(run.peers[victim].reports[0].round, >=, 2);
        }
        if (test_seed % 2 != 0) {
            CHECK_EQUAL(run.peers[victim].reports[0].source, victim == 0);
        }
        federation_close(&run);
    }
}

TEST(federation_mends_after_a_partition) {
    FOR_SEEDS(2, 30) {
        test_federation run = federation_open(
            SWARM_SIM, FEDERATION_LENGTH, (hive_federation_config){.size = 4, .deadline_ms = 3000});
        federation_fill(&run);
        federation_run(&run, 2);
        for (int side = 1; side >= 0; side--) {
            run.swarm->hosts[run.peers[2].node]->traits.side = side;
            run.swarm->hosts[run.peers[3].node]->traits.side = side;
            federation_run_until(&run, 30,
                                 swarm_now(run.swarm) + 5 * HIVEI_SECOND +
                                     (int64_t)(hivei_mix(test_seed) % 3000000));
            if (side != 0) {
                CHECK_EQUAL(federation_report(&run, 0)->missing, 2);
            }
        }
        federation_check_recovery(&run);
        federation_close(&run);
    }
}

TEST(federation_lets_no_neighbour_move_the_count_of_rounds) {
    test_federation run =
        federation_open(SWARM_SIM, FEDERATION_LENGTH, (hive_federation_config){.size = 3});
    federation_fill(&run);
    federation_run(&run, 1);
    run.peers[2].federation->peers.turn = HIVEI_FEDERATION_LAST_TURN;
    run.peers[2].federation->peers.claim.history.step = 1000;
    federation_start_op(&run, 2);
    federation_run(&run, 2);
    federation_kill(&run, 2);
    federation_run(&run, 5);
    CHECK_EQUAL(run.peers[0].ops, 6);
    CHECK_EQUAL(federation_report(&run, 0)->received, 1);
    CHECK(federation_equal(&run, 0, 1));
    federation_close(&run);
}

// -- Refusals --

static void federation_check_join_fails(test_federation *run, hive_federation_config config,
                                        hive_status status, const char *part) {
    federation_peer *peer = federation_open_peer(run, 1, config);
    peer->op = hive_federation_join(peer->federation);
    CHECK_OP(run->swarm, peer->op, status);
    CHECK_CONTAINS(hive_op_message(peer->op), part);
    CHECK(!hive_op_federation_report(peer->op));
    CHECK(federation_has_first_model(run, 1, 1));
    federation_close_peer(peer);
}

TEST(federation_refuses_a_join_with_other_tensors_or_settings) {
    test_federation run =
        federation_open(SWARM_SIM, FEDERATION_LENGTH, (hive_federation_config){.size = 3});
    federation_add_peer(&run, 0);
    federation_start_op(&run, 0);
    hive_federation_config config = federation_config(&run, 1);
    config.historical.count = 0;
    run.peers[1].tensors[0][1].count = 2;
    federation_check_join_fails(&run, config, HIVE_E_LAYOUT,
                                "tensor 1 (\"bias\") should be 2 f32, but is 3 f32");
    config = federation_config(&run, 1);
    config.topology = HIVE_TOPOLOGY_RANDOM;
    federation_check_join_fails(&run, config, HIVE_E_INVALID,
                                "has 3 peers all joined, not 3 peers at random, of degree 2");
    config = federation_config(&run, 1);
    hivei_model_snapshot *snapshot = run.peers[0].federation->peers.snapshot;
    kernels_set_bits(HIVE_F32, snapshot->owned.tensors[0].data, 5, kernels_infinity[HIVE_F32]);
    federation_check_join_fails(&run, config, HIVE_E_NOT_FINITE,
                                "rank 0: tensor 0 (\"weights\") holds");
    federation_close(&run);
}

// Rank 2 runs first, and has its snapshot damaged before the others ask for it.
TEST(federation_refuses_a_bad_model_by_name_and_goes_on) {
    static const char *const causes[] = {"tensor 1 (\"bias\") holds a NaN or an infinity",
                                         "tensor 1 (\"bias\") should be 3 f32, but is 2 f32",
                                         "tensor 1 (\"gain\") stands where", "is malformed"};
    test_federation run =
        federation_open(SWARM_SIM, FEDERATION_LENGTH, (hive_federation_config){.size = 3});
    federation_fill(&run);
    federation_run(&run, 0);
    for (size_t i = 0; i < HIVEI_COUNT(causes); i++) {
        hivei_federation_peers *peers = &run.peers[2].federation->peers;
        float expected =
            run.peers[0].models[0][0] +
            (10 * federation_change(0, i + 1, 0) + 17 * federation_change(1, i + 1, 0)) / 27;
        federation_start_op(&run, 2);
        SWARM_UNTIL(run.swarm, peers->collecting);
        hive_tensor *bias = &peers->snapshot->owned.tensors[1];
        kernels_set_bits(HIVE_F32, bias->data, 2, i == 0 ? kernels_infinity[HIVE_F32] + 1 : 0);
        bias->count -= i == 1;
        bias->name = i == 2 ? "gain" : bias->name;
        peers->snapshot->note.round += i == 3 ? INT64_MAX : 0;
        federation_run(&run, i + 1);
        const hive_federation_report *report = federation_report(&run, 0);
        CHECK_EQUAL(report->received, 1);
        CHECK_EQUAL(report->refused, 1);
        CHECK_EQUAL(report->missing, 0);
        CHECK_CONTAINS(report->refusal.message, "rank 2: ");
        CHECK_CONTAINS(report->refusal.message, causes[i]);
        CHECK_COMPARE(distance(run.peers[0].models[0][0], expected), <, 1e-6);
        CHECK(federation_equal(&run, 0, 1));
        CHECK_COMPARE(run.peers[0].longest_op, <, 2 * HIVEI_SECOND);
    }
    federation_close(&run);
}

TEST(federation_keeps_a_rank_for_its_holder) {
    test_federation run =
        federation_open(SWARM_SIM, FEDERATION_LENGTH, (hive_federation_config){.size = 2});
    federation_fill(&run);
    federation_run(&run, 1);
    hive_federation_config config = federation_config(&run, 2);
    config.rank = 1;
    federation_open_peer(&run, 2, config);
    federation_run(&run, 4);
    CHECK(federation_is_whole(&run));
    CHECK(federation_equal(&run, 0, 1));
    CHECK_CONTAINS(federation_report(&run, 2)->refusal.message, "it knows rank 1 as peer");
    federation_close(&run);
}

static void federation_check_op(test_federation *run, hive_op *op, hive_status status,
                                const char *part) {
    CHECK_OP(run->swarm, op, status);
    CHECK_CONTAINS(hive_op_message(op), part);
    hive_op_free(op);
}

TEST(federation_refuses_ops_out_of_turn_and_an_own_nan) {
    test_federation run =
        federation_open(SWARM_SIM, FEDERATION_LENGTH, (hive_federation_config){.size = 2});
    federation_fill(&run);
    federation_peer *peer = &run.peers[1];
    federation_check_op(&run, hive_federation_round(peer->federation, 1), HIVE_E_INVALID,
                        "must succeed before");
    federation_run(&run, 0);
    federation_check_op(&run, hive_federation_join(peer->federation), HIVE_E_INVALID, "already");
    kernels_set_bits(HIVE_F32, peer->models[0], 0, kernels_infinity[HIVE_F32] + 1);
    federation_check_op(&run, hive_federation_round(peer->federation, 1), HIVE_E_NOT_FINITE,
                        "(\"weights\")");
    peer->models[0][0] = federation_first_value(0, 0);
    hive_op *op = hive_federation_round(peer->federation, 1);
    federation_check_op(&run, hive_federation_round(peer->federation, 1), HIVE_E_INVALID,
                        "has not ended");
    swarm_run(run.swarm, HIVEI_SECOND);
    hive_op_cancel(op);
    federation_check_op(&run, op, HIVE_E_CANCELLED, "");
    CHECK(federation_has_first_model(&run, 1, 0));
    federation_run(&run, 2);
    CHECK(federation_is_whole(&run));
    CHECK(federation_equal(&run, 0, 1));
    op = hive_federation_round(peer->federation, 1);
    swarm_stop(run.swarm, peer->node);
    federation_check_op(&run, op, HIVE_E_CLOSED, "closed");
    federation_check_op(&run, hive_federation_round(peer->federation, 1), HIVE_E_CLOSED, "closed");
    federation_close(&run);
}

TEST(federation_refuses_bad_settings_by_name) {
    static const int outside[] = {1, 4};
    static const struct {
        hive_federation_config config;
        const char *part;
    } cases[] = {
        {{.size = 0}, "`size` is 0"},
        {{.size = 257}, "`size` is 257"},
        {{.size = 4, .rank = 4}, "`rank` is 4"},
        {{.size = 4, .deadline_ms = -1}, "`deadline_ms`"},
        {{.size = 4, .aggregator = {(hive_rule)9, 0}}, "rule"},
        {{.size = 4, .topology = (hive_topology)5}, "`topology`"},
        {{.size = 4, .degree = 2}, "`degree` needs"},
        {{.size = 4, .topology = HIVE_TOPOLOGY_RANDOM, .degree = 1}, "`degree` must be at least 2"},
        {{.size = 4, .neighbours = outside, .neighbour_count = 1}, "`neighbours` needs"},
        {{.size = 4, .topology = HIVE_TOPOLOGY_LIST, .neighbour_count = 1}, "is NULL"},
        {{.size = 4, .topology = HIVE_TOPOLOGY_LIST, .neighbours = outside, .neighbour_count = 2},
         "holds 4"},
        {{.size = 4, .global = {NULL, 2}}, "`global` needs"},
        {{.size = 4, .historical = {NULL, 2}}, "`historical`: "},
    };
    test_federation run =
        federation_open(SWARM_SIM, FEDERATION_LENGTH, (hive_federation_config){.size = 4});
    const federation_peer *peer = federation_add_peer(&run, 0);
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_federation_config config = cases[i].config;
        hive_error error;
        config.name = "other";
        config.model = (hive_tensors){peer->tensors[0], 2};
        CHECK(!hive_federation_open(run.swarm->nodes[peer->node], &config, &error));
        CHECK_CONTAINS(error.message, cases[i].part);
    }
    CHECK(!hive_federation_open(NULL, NULL, NULL));
    CHECK(!hive_federation_join(NULL));
    federation_close(&run);
}

// -- Stopping --

TEST(federation_completes_a_round_that_has_begun_to_write) {
    for (int steps = 0; steps < 3; steps++) {
        hive_federation_config config = {.size = 2, .aggregator = {HIVE_RULE_TWO_STAGE, 0}};
        test_federation run = federation_open(SWARM_SIM, FEDERATION_MAX_LENGTH, config);
        federation_peer *peer = &run.peers[1];
        federation_fill(&run);
        federation_run(&run, 0);
        federation_start_op(&run, 0);
        federation_start_op(&run, 1);
        SWARM_UNTIL(run.swarm, peer->op->finish != NULL);
        SWARM_UNTIL(run.swarm, steps < 1 || !peer->federation->aggregation.measuring);
        SWARM_UNTIL(run.swarm, steps < 2 || hivei_sweep_running(&peer->federation->sweep));
        hive_op_cancel(peer->op);
        CHECK_EQUAL(hive_op_status(peer->op), HIVE_PENDING);
        hive_federation_close(peer->federation);
        peer->federation = NULL;
        CHECK_EQUAL(hive_op_status(peer->op), HIVE_OK);
        CHECK_OP(run.swarm, run.peers[0].op, HIVE_OK);
        CHECK(federation_equal(&run, 0, 1));
        CHECK_COMPARE(peer->models[2][FEDERATION_MAX_LENGTH - 1], !=, 0);
        federation_close(&run);
    }
}

// An op that has failed is started again.
static void federation_retry(test_federation *run, hive_federation *federations[2], bool joins) {
    hive_op *ops[2] = {0};
    for (size_t done = 0; done < 2;) {
        done = 0;
        for (size_t i = 0; i < 2; i++) {
            if (hive_op_status(ops[i]) < HIVE_OK) {
                CHECK_EQUAL(hive_op_status(ops[i]), HIVE_E_MEMORY);
                hive_op_free(ops[i]);
                ops[i] = joins ? hive_federation_join(federations[i])
                               : hive_federation_round(federations[i], 1);
            }
            done += hive_op_status(ops[i]) == HIVE_OK;
        }
        CHECK(swarm_step(run->swarm, 100 * FEDERATION_DEADLINE));
    }
    hive_op_free(ops[0]);
    hive_op_free(ops[1]);
}

TEST(federation_survives_any_failed_allocation) {
    bool failed = true;
    for (size_t number = 1; failed; number += test_soak || number < 40 ? 1 : 7) {
        hive_federation_config config = {.size = 2, .aggregator = {HIVE_RULE_TWO_STAGE, 0}};
        test_federation run = federation_open(SWARM_SIM, FEDERATION_LENGTH, config);
        hive_federation *federations[2] = {0};
        swarm_grow(run.swarm, 1);
        swarm_join(run.swarm);
        memory_fail_at(&run.swarm->memory, number);
        for (size_t rank = 0; rank < 2; rank++) {
            config = federation_config(&run, rank);
            while (!federations[rank]) {
                hive_error error;
                federations[rank] = hive_federation_open(run.swarm->nodes[rank], &config, &error);
                CHECK_EQUAL(error.status, federations[rank] ? HIVE_OK : HIVE_E_MEMORY);
            }
            run.peers[rank].federation = federations[rank];
        }
        federation_retry(&run, federations, true);
        CHECK(federation_has_first_model(&run, 1, 0));
        federation_retry(&run, federations, false);
        failed = memory_has_failed(&run.swarm->memory);
        federation_close(&run);
    }
}

// >>contrast: the gradient of the neighbours example's loss, against differences of the loss

#include "examples/common/contrast.h"

// `sets` holds the scores, the historical and the global ones. One score is moved by `step`.
static double contrast_plain_loss(float sets[3][10], size_t moved, double step) {
    double products[3] = {0};
    double squares[3] = {0};
    for (size_t i = 0; i < 10; i++) {
        double score = sets[0][i] + (i == moved ? step : 0);
        for (size_t set = 0; set < 3; set++) {
            double value = set == 0 ? score : sets[set][i];
            products[set] += score * value;
            squares[set] += value * value;
        }
    }
    return 0.5 / 2 *
           (products[1] / plain_root(squares[0] * squares[1]) -
            products[2] / plain_root(squares[0] * squares[2]));
}

TEST(contrast_gradient_matches_central_differences) {
    FOR_SEEDS(20, 1000) {
        uint64_t random = test_seed;
        double scale = test_seed % 2 ? 0.01 : 10;
        float sets[3][10];
        float slopes[10] = {0};
        for (size_t i = 0; i < 30; i++) {
            sets[i / 10][i % 10] = (float)(scale * (2 * random_unit(&random) - 1));
        }
        contrast_add(slopes, sets[0], sets[1], sets[2], 10, 0.5);
        for (size_t i = 0; i < 10; i++) {
            double rise = contrast_plain_loss(sets, i, scale * 1e-5) -
                          contrast_plain_loss(sets, i, -scale * 1e-5);
            CHECK_COMPARE(distance(slopes[i] * scale, rise / 2e-5), <, 1e-6);
        }
        const float zeros[10] = {0};
        float untouched[10] = {0};
        contrast_add(untouched, zeros, sets[1], sets[2], 10, 0.5);
        contrast_add(untouched, sets[0], zeros, zeros, 10, 0.5);
        CHECK(hivei_secrets_equal(untouched, zeros, sizeof zeros));
    }
}

// >>split_fixture: split learners that do their tasks by themselves, and the unsplit model
//
// Peer i is on node i, and peer 0 serves first. The front is a layer with x / (1 + |x|) after it,
// the back is linear, and the loss is the squared error. Both step with momentum, at a rate that
// falls with the round. Peer i's batches have 2 + 3 i rows.

enum {
    SPLIT_MAX_PEERS = 6,
    SPLIT_MAX_ROWS = 2 + 3 * SPLIT_MAX_PEERS,
    SPLIT_MAX_ROUNDS = 256,
    SPLIT_INPUTS = 5,
    SPLIT_WIDTH = 4,
    SPLIT_FRONT = SPLIT_INPUTS * SPLIT_WIDTH
};

#define SPLIT_DEADLINE (2 * HIVEI_SECOND)
#define SPLIT_MOMENTUM 0.5

static float split_value(uint64_t place) {
    return (float)(2 * random_unit(&place) - 1);
}

// The data is a function of where it stands. The input past the last is the label.
static float split_datum(size_t peer, hive_split_pass pass, uint64_t batch, size_t row,
                         size_t input) {
    uint64_t first = (((peer * 3 + pass) * 1000 + batch) * 100 + row) * 10;
    return input == SPLIT_INPUTS ? split_value(first) - split_value(first + 1)
                                 : split_value(first + input);
}

static double split_rate(uint64_t round) {
    return 0.2 / (double)(1 + round);
}

static float split_first_weight(size_t at) {
    return (float)((int)(at * 7 % 11) - 5) / 8;
}

// -- The unsplit model, in double precision --

typedef struct {
    double weights[SPLIT_FRONT + SPLIT_WIDTH]; // the front's, and then the back's
    double velocities[SPLIT_FRONT + SPLIT_WIDTH];
} unsplit_model;

static unsplit_model unsplit_open(void) {
    unsplit_model model = {0};
    for (size_t at = 0; at < HIVEI_COUNT(model.weights); at++) {
        model.weights[at] = split_first_weight(at);
    }
    return model;
}

// The mean loss over the joined batch of those peers, a bit for each.
static double unsplit_loss(const unsplit_model *model, unsigned peers, hive_split_pass pass,
                           uint64_t batch) {
    double sum = 0;
    double rows = 0;
    for (size_t peer = 0; peers >> peer; peer++) {
        for (size_t row = 0; peers >> peer & 1 && row < 2 + 3 * peer; row++) {
            double error = -split_datum(peer, pass, batch, row, SPLIT_INPUTS);
            for (size_t unit = 0; unit < SPLIT_WIDTH; unit++) {
                double x = 0;
                for (size_t i = 0; i < SPLIT_INPUTS; i++) {
                    x += model->weights[unit * SPLIT_INPUTS + i] *
                         split_datum(peer, pass, batch, row, i);
                }
                error += model->weights[SPLIT_FRONT + unit] * x / (1 + distance(x, 0));
            }
            sum += error * error;
            rows++;
        }
    }
    return sum / rows;
}

// The back learns from the batches of some peers, and the front from those of others, or none.
// Slopes come from differences, so they owe nothing to the fixture's backward pass.
static void unsplit_step_apart(unsplit_model *model, unsigned back_peers, unsigned front_peers,
                               uint64_t round, uint64_t batch) {
    const unsplit_model before = *model;
    for (size_t at = front_peers ? 0 : SPLIT_FRONT; at < HIVEI_COUNT(model->weights); at++) {
        unsigned peers = at < SPLIT_FRONT ? front_peers : back_peers;
        unsplit_model nudged = before;
        nudged.weights[at] += 1e-6;
        double above = unsplit_loss(&nudged, peers, HIVE_SPLIT_TRAINING, batch);
        nudged.weights[at] -= 2e-6;
        double slope = (above - unsplit_loss(&nudged, peers, HIVE_SPLIT_TRAINING, batch)) / 2e-6;
        model->velocities[at] = SPLIT_MOMENTUM * model->velocities[at] + slope;
        model->weights[at] -= split_rate(round) * model->velocities[at];
    }
}

// Steps through the batches from `first` up to `end`.
static void unsplit_steps(unsplit_model *model, unsigned peers, uint64_t round, uint64_t first,
                          uint64_t end) {
    for (uint64_t batch = first; batch < end; batch++) {
        unsplit_step_apart(model, peers, peers, round, batch);
    }
}

static void unsplit_round(unsplit_model *model, bool parallel, unsigned peers, uint64_t round,
                          uint64_t batches) {
    for (unsigned turn = 1; !parallel && turn <= peers; turn *= 2) {
        unsplit_steps(model, turn, round, 0, peers & turn ? batches : 0);
    }
    unsplit_steps(model, peers, round, 0, parallel ? batches : 0);
}

// -- A peer --

typedef struct {
    hive_split_config config;
    hive_split *split;
    hive_op *op;
    size_t index;
    uint64_t batches; // of training; the other passes have two, or none if it has none
    int64_t task_time;
    double battery;
    double threshold;

    float front[2][SPLIT_FRONT]; // the weights, and their velocities
    float back[2][SPLIT_WIDTH];
    float gradients[SPLIT_FRONT];
    hive_tensor tensors[5];
    float activations[SPLIT_MAX_ROWS][SPLIT_WIDTH];
    float labels[SPLIT_MAX_ROWS];
    uint64_t batch;

    bool busy; // with `task`
    int64_t busy_until;
    hive_split_task task;
    size_t tasks[HIVE_SPLIT_REPORT + 1];
    float *poisoned; // is set to NaN after each task
    bool persists;   // after a failure
    hive_error failure;
    uint64_t reported; // the last round
    hive_split_report report;
    hive_split_client clients[SPLIT_MAX_PEERS];
} split_peer;

static void split_step_half(float *weights, float *velocities, const float *gradients, size_t count,
                            uint64_t round) {
    for (size_t at = 0; at < count; at++) {
        velocities[at] = (float)SPLIT_MOMENTUM * velocities[at] + gradients[at];
        weights[at] -= (float)split_rate(round) * velocities[at];
    }
}

static size_t split_forward(split_peer *peer, const hive_split_task *task) {
    uint64_t batches = task->pass == HIVE_SPLIT_TRAINING || !peer->batches ? peer->batches : 2;
    size_t rows = task->batch < batches ? 2 + 3 * peer->index : 0;
    peer->batch = task->batch;
    for (size_t row = 0; row < rows; row++) {
        peer->labels[row] = split_datum(peer->index, task->pass, task->batch, row, SPLIT_INPUTS);
        for (size_t unit = 0; unit < SPLIT_WIDTH; unit++) {
            float x = 0;
            for (size_t i = 0; i < SPLIT_INPUTS; i++) {
                x += peer->front[0][unit * SPLIT_INPUTS + i] *
                     split_datum(peer->index, task->pass, task->batch, row, i);
            }
            peer->activations[row][unit] = x / (1 + (float)distance(x, 0));
        }
    }
    return rows;
}

// A row's score is its label, so that a mix-up of rows shows.
static void split_serve(split_peer *peer, const hive_split_task *task) {
    float gradients[SPLIT_WIDTH] = {0};
    for (size_t row = 0; row < task->rows; row++) {
        const float *activations = task->activations + row * SPLIT_WIDTH;
        task->scores[row] = ((const float *)task->labels)[row];
        float error = -task->scores[row];
        for (size_t unit = 0; unit < SPLIT_WIDTH; unit++) {
            error += peer->back[0][unit] * activations[unit];
        }
        task->losses[row] = error * error;
        float slope = 2 * error / (float)task->rows;
        for (size_t unit = 0; unit < SPLIT_WIDTH; unit++) {
            task->gradient[row * SPLIT_WIDTH + unit] = slope * peer->back[0][unit];
            gradients[unit] += slope * activations[unit];
        }
    }
    if (task->pass == HIVE_SPLIT_TRAINING) {
        split_step_half(peer->back[0], peer->back[1], gradients, SPLIT_WIDTH, task->round);
    }
}

static void split_backward(split_peer *peer, const hive_split_task *task) {
    CHECK_EQUAL(task->rows, 2 + 3 * peer->index);
    memset(peer->gradients, 0, sizeof peer->gradients);
    for (size_t row = 0; row < task->rows; row++) {
        for (size_t at = 0; at < SPLIT_FRONT; at++) {
            size_t unit = at / SPLIT_INPUTS;
            float gap = 1 - (float)distance(peer->activations[row][unit], 0);
            peer->gradients[at] +=
                task->gradient[row * SPLIT_WIDTH + unit] * gap * gap *
                split_datum(peer->index, task->pass, peer->batch, row, at % SPLIT_INPUTS);
        }
    }
}

// Does its task, and asks for the next. A row costs it one unit of battery, forward or served.
static void split_do_task(split_peer *peer) {
    const hive_split_task *task = &peer->task;
    hive_split_result result = {0, peer->activations[0], peer->labels, peer->threshold, 0};
    peer->busy = false;
    peer->tasks[task->action]++;
    if (task->action == HIVE_SPLIT_FORWARD) {
        result.rows = split_forward(peer, task);
        peer->battery -= (double)result.rows;
    } else if (task->action == HIVE_SPLIT_SERVE) {
        split_serve(peer, task);
        peer->battery -= (double)task->rows;
    } else if (task->action == HIVE_SPLIT_BACKWARD) {
        split_backward(peer, task);
    } else if (task->action == HIVE_SPLIT_UPDATE) {
        split_step_half(peer->front[0], peer->front[1], peer->gradients, SPLIT_FRONT, task->round);
    } else {
        peer->reported = task->round;
        peer->report = *task->report;
        CHECK_COMPARE(peer->report.client_count, <=, SPLIT_MAX_PEERS);
        memcpy(peer->clients, task->report->clients,
               peer->report.client_count * sizeof *peer->clients);
    }
    if (peer->poisoned) {
        *peer->poisoned = hivei_f32_of_bits(0x7fc00000);
    }
    result.battery = peer->battery;
    peer->op = peer->report.finished ? NULL : hive_split_next(peer->split, &result);
    peer->busy = !peer->op && !peer->report.finished; // memory is out
}

// -- The run --

typedef struct {
    test_swarm *swarm;
    split_peer peers[SPLIT_MAX_PEERS];
    hive_id ids[SPLIT_MAX_PEERS];
    size_t servers[SPLIT_MAX_ROUNDS]; // who last served a batch in each round
} test_split;

// Only the first server has the first model. It has data only if the role rotates.
static void split_init_peer(split_peer *peer, size_t index, hive_split_config config) {
    static const char *const names[] = {"weight", "velocity", "head", "head velocity", "slope"};
    float *data[] = {peer->front[0], peer->front[1], peer->back[0], peer->back[1], peer->gradients};
    for (size_t i = 0; i < HIVEI_COUNT(data); i++) {
        size_t count = i / 2 == 1 ? SPLIT_WIDTH : SPLIT_FRONT;
        peer->tensors[i] = (hive_tensor){.data = data[i], .count = count, .name = names[i]};
    }
    for (size_t at = 0; index == 0 && at < SPLIT_FRONT; at++) {
        peer->front[0][at] = split_first_weight(at);
        peer->back[0][at % SPLIT_WIDTH] = split_first_weight(SPLIT_FRONT + at % SPLIT_WIDTH);
    }
    config.name = "split";
    config.server = index == 0;
    config.front = (hive_tensors){peer->tensors, 2};
    config.back = (hive_tensors){peer->tensors + 2, 2};
    config.gradients = (hive_tensors){peer->tensors + 4, 1};
    config.width = SPLIT_WIDTH;
    peer->config = config;
    peer->index = index;
    peer->batches = index > 0 || config.rotate ? 3 : 0;
    peer->battery = 1e6;
}

// Unless the role rotates, the nodes of even clients can't be dialled.
static test_split *split_open(swarm_kind kind, size_t count, hive_split_config config) {
    test_split *run = sim_allocate(sizeof *run);
    run->swarm = swarm_open(kind, 0, NULL);
    config.clients = config.clients ? config.clients : (int)count - 1;
    config.deadline_ms = kind == SWARM_SIM ? SPLIT_DEADLINE / HIVEI_MILLISECOND : 20000;
    for (size_t i = 0; i < count; i++) {
        hive_config node_config = swarm_config(run->swarm);
        node_config.client = !config.rotate && i > 0 && i % 2 == 0;
        run->ids[i] = hive_info(swarm_add(run->swarm, &node_config)).id;
        split_init_peer(&run->peers[i], i, config);
        run->peers[i].task_time = kind == SWARM_SIM ? 5 * HIVEI_MILLISECOND : 0;
    }
    swarm_join(run->swarm);
    return run;
}

static void split_close_peer(test_split *run, size_t index) {
    split_peer *peer = &run->peers[index];
    hive_split_close(peer->split);
    hive_op_free(peer->op);
    peer->split = NULL;
    peer->op = NULL;
    peer->busy = false;
}

static void split_close(test_split *run) {
    for (size_t i = 0; i < SPLIT_MAX_PEERS; i++) {
        split_close_peer(run, i);
    }
    swarm_close(run->swarm);
    free(run);
}

static void split_collect(test_split *run, split_peer *peer, int64_t now) {
    const hive_split_task *task = hive_op_split_task(peer->op);
    if (task) {
        peer->task = *task;
        peer->busy = true;
        peer->busy_until = now + peer->task_time;
    } else {
        hivei_fail(&peer->failure, hive_op_status(peer->op), "%s", hive_op_message(peer->op));
    }
    if (task && task->action == HIVE_SPLIT_SERVE && task->round < SPLIT_MAX_ROUNDS) {
        run->servers[task->round] = peer->index;
    }
    hive_op_free(peer->op);
    peer->op = !task && peer->persists ? hive_split_next(peer->split, NULL) : NULL;
}

// One event of the swarm's, or of a peer's. False once the deadline has come.
static bool split_step(test_split *run, int64_t deadline) {
    int64_t now = swarm_now(run->swarm);
    int64_t until = deadline;
    for (size_t i = 0; i < run->swarm->count; i++) {
        split_peer *peer = &run->peers[i];
        if (run->swarm->paused[i]) {
            continue;
        }
        if (peer->busy && peer->busy_until <= now) {
            split_do_task(peer);
            until = now;
        } else if (peer->op && hive_op_status(peer->op) != HIVE_PENDING) {
            split_collect(run, peer, now);
            until = now;
        }
        until = peer->busy ? HIVEI_MIN(until, peer->busy_until) : until;
    }
    swarm_step(run->swarm, until);
    return now < deadline;
}

#define SPLIT_UNTIL(run, condition)                                                                \
    for (int64_t split_deadline = swarm_now((run)->swarm) + (run)->swarm->timeout;                 \
         swarm_is_waiting(condition);)                                                             \
    (split_step(run, split_deadline) ? (void)0 : FAIL("gave up waiting for %s", #condition))

static void split_open_peer(test_split *run, size_t index) {
    split_peer *peer = &run->peers[index];
    hive_error error;
    peer->split = hive_split_open(run->swarm->nodes[index], &peer->config, &error);
    CHECK_CONTAINS(error.message, "ok");
    peer->op = hive_split_next(peer->split, &(hive_split_result){.battery = peer->battery});
}

// Opens the first peers one by one, so that their turns come in that order.
static void split_start(test_split *run, size_t count) {
    for (size_t i = 0; i < count; i++) {
        split_open_peer(run, i);
        SPLIT_UNTIL(run, run->peers[0].split->server.clients.count > i);
    }
}

static void split_kill(test_split *run, size_t index) {
    swarm_kill(run->swarm, index);
    split_close_peer(run, index);
}

// Runs until the peer has been given that task of training, and has not done it.
static void split_await_task(test_split *run, size_t index, hive_split_action action,
                             uint64_t round, uint64_t batch) {
    const split_peer *peer = &run->peers[index];
    const hive_split_task *task = &peer->task;
    SPLIT_UNTIL(run, peer->busy && task->action == action && task->round == round &&
                         task->pass == HIVE_SPLIT_TRAINING &&
                         (action == HIVE_SPLIT_BACKWARD ? peer->batch : task->batch) == batch);
}

// Those peers, a bit for each, must finish with the very same front. Gives the server's index.
static size_t split_finish(test_split *run, unsigned peers) {
    size_t server = 0;
    const split_peer *first = &run->peers[__builtin_ctz(peers)];
    for (size_t i = 0; peers >> i; i++) {
        const split_peer *peer = &run->peers[i];
        if (peers >> i & 1) {
            SPLIT_UNTIL(run, peer->report.finished || (!peer->op && !peer->busy));
            CHECK_CONTAINS(peer->report.finished ? "finished" : peer->failure.message, "finished");
            CHECK(hivei_bytes_equal(hivei_bytes(peer->front, sizeof peer->front),
                                    hivei_bytes(first->front, sizeof first->front)));
            server = hivei_id_equal(&first->report.server, &run->ids[i]) ? i : server;
        }
    }
    return server;
}

// How far the peer's front and back are from the model's, with their velocities.
static double split_distance(const test_split *run, size_t index, const unsplit_model *model) {
    const split_peer *peer = &run->peers[index];
    const double *wanted[] = {model->weights, model->velocities};
    double gap = 0;
    for (size_t kind = 0; kind < 2; kind++) {
        for (size_t at = 0; at < SPLIT_FRONT + SPLIT_WIDTH; at++) {
            float value =
                at < SPLIT_FRONT ? peer->front[kind][at] : peer->back[kind][at - SPLIT_FRONT];
            CHECK(hivei_is_finite(value));
            gap = HIVEI_MAX(gap, distance(value, wanted[kind][at]));
        }
    }
    return gap;
}

static void split_check_result(test_split *run, unsigned peers, const unsplit_model *model) {
    double gap = split_distance(run, split_finish(run, peers), model);
    if (gap > 1e-5) {
        FAIL("the model is %g from the unsplit one", gap);
    }
}

// What the last report that the viewer had says of a peer.
static const hive_split_client *split_client(const test_split *run, size_t viewer, size_t index) {
    const split_peer *peer = &run->peers[viewer];
    size_t at = 0;
    while (at < peer->report.client_count &&
           !hivei_id_equal(&peer->clients[at].id, &run->ids[index])) {
        at++;
    }
    CHECK_COMPARE(at, <, peer->report.client_count);
    return &peer->clients[at];
}

static int64_t split_undisturbed_time(size_t count, hive_split_config config) {
    test_split *run = split_open(SWARM_SIM, count, config);
    split_start(run, count);
    int64_t began = swarm_now(run->swarm);
    split_finish(run, (1U << count) - 1);
    int64_t time = swarm_now(run->swarm) - began;
    split_close(run);
    return time;
}

typedef enum {
    SPLIT_KILLED,
    SPLIT_FROZEN,
    SPLIT_HUNG, // its node goes on, but its program does not
    SPLIT_FAULTS
} split_fault;

static void split_inject_fault(test_split *run, size_t index, split_fault fault) {
    if (fault == SPLIT_KILLED) {
        split_kill(run, index);
    } else if (fault == SPLIT_FROZEN) {
        swarm_pause(run->swarm, index, true);
    } else {
        run->peers[index].busy_until = INT64_MAX;
        run->peers[index].task_time = HIVEI_MAX_COMMAND_TIME;
    }
}

// >>split_server: turns and parallel steps against the unsplit model, with clients that fail

TEST(split_server_with_one_client_equals_the_unsplit_model) {
    FOR_SWARM_KINDS(kind) {
        for (int parallel = 0; parallel < 2; parallel++) {
            test_split *run =
                split_open(kind, 2, (hive_split_config){.rounds = 2, .parallel = parallel});
            run->peers[1].batches = 25;
            split_start(run, 2);
            unsplit_model model = unsplit_open();
            CHECK_EQUAL(split_distance(run, 0, &model), 0);
            unsplit_steps(&model, 2, 1, 0, 25);
            unsplit_steps(&model, 2, 2, 0, 25);
            CHECK_COMPARE(split_distance(run, 0, &model), >, 0.1);
            split_check_result(run, 3, &model);
            CHECK_EQUAL(run->peers[1].tasks[HIVE_SPLIT_BACKWARD], 50);
            split_close(run);
        }
    }
}

TEST(split_server_turns_start_from_the_last_clients_weights) {
    test_split *run = split_open(SWARM_SIM, 4, (hive_split_config){.round = 7, .rounds = 8});
    split_start(run, 4);
    unsplit_model model = unsplit_open();
    unsplit_round(&model, false, 14, 7, 3);
    double validated[4];
    for (size_t i = 1; i < 4; i++) {
        unsplit_steps(&model, 1U << i, 8, 0, 3);
        validated[i] = unsplit_loss(&model, 1U << i, HIVE_SPLIT_VALIDATION, 0) / 2 +
                       unsplit_loss(&model, 1U << i, HIVE_SPLIT_VALIDATION, 1) / 2;
    }
    split_check_result(run, 15, &model);
    for (size_t i = 1; i < 4; i++) {
        const hive_split_metrics *passes = split_client(run, 3, i)->passes;
        CHECK_COMPARE(distance(passes[HIVE_SPLIT_VALIDATION].loss, validated[i]), <, 1e-5);
    }
    split_close(run);
}

// Peer 2 runs out of batches first, and must still apply every update.
TEST(split_server_parallel_clients_with_unequal_batches_equal_the_joined_batch) {
    FOR_SWARM_KINDS(kind) {
        test_split *run = split_open(kind, 4, (hive_split_config){.rounds = 2, .parallel = 1});
        const uint64_t batches[] = {25, 25, 10, 25};
        for (size_t i = 0; i < 4; i++) {
            run->peers[i].batches = batches[i];
        }
        split_start(run, 4);
        unsplit_model model = unsplit_open();
        for (uint64_t round = 1; round <= 2; round++) {
            unsplit_steps(&model, 15, round, 0, 10);
            unsplit_steps(&model, 11, round, 10, 25);
        }
        split_check_result(run, 15, &model);
        CHECK_EQUAL(run->peers[2].tasks[HIVE_SPLIT_BACKWARD], 20);
        CHECK_EQUAL(run->peers[2].tasks[HIVE_SPLIT_UPDATE], 50);
        split_close(run);
    }
}

TEST(split_server_reports_each_clients_metrics_and_timings) {
    test_split *run = split_open(SWARM_SIM, 3, (hive_split_config){.parallel = true});
    run->peers[2].task_time = 40 * HIVEI_MILLISECOND;
    split_start(run, 3);
    unsplit_model model = unsplit_open();
    split_await_task(run, 2, HIVE_SPLIT_BACKWARD, 1, 0);
    CHECK_COMPARE(distance(run->peers[2].task.loss, unsplit_loss(&model, 4, 0, 0)), <, 1e-5);
    CHECK_EQUAL(run->peers[2].task.sent_bytes, 8 * (SPLIT_WIDTH + 1) * sizeof(float));
    unsplit_round(&model, true, 6, 1, 3);
    split_check_result(run, 7, &model);
    for (size_t i = 1; i < 3; i++) {
        const hive_split_client *client = split_client(run, 1, i);
        size_t rows = 2 + 3 * i;
        CHECK_EQUAL(client->passes[HIVE_SPLIT_TRAINING].rows, 3 * rows);
        CHECK_EQUAL(client->battery, run->peers[i].battery);
        CHECK_EQUAL(client->failures, 0);
        for (hive_split_pass pass = HIVE_SPLIT_VALIDATION; pass <= HIVE_SPLIT_TEST; pass++) {
            const hive_split_metrics *metrics = &client->passes[pass];
            double loss =
                unsplit_loss(&model, 1U << i, pass, 0) + unsplit_loss(&model, 1U << i, pass, 1);
            double score = 0;
            for (size_t at = 0; at < 2 * rows; at++) {
                score += split_datum(i, pass, at / rows, at % rows, SPLIT_INPUTS);
            }
            CHECK_EQUAL(metrics->rows, 2 * rows);
            CHECK_COMPARE(distance(metrics->loss, loss / 2), <, 1e-5);
            CHECK_COMPARE(distance(metrics->score, score / (double)(2 * rows)), <, 1e-5);
            CHECK_COMPARE(distance(metrics->computing_ms, i == 2 ? 3 * 40 : 3 * 5), <, 1);
            CHECK_COMPARE(metrics->waiting_ms, >, metrics->computing_ms);
        }
    }
    CHECK_COMPARE(distance(run->peers[1].report.serving_ms, (3 + 2 + 2) * 5), <, 1);
    split_close(run);
}

TEST(split_server_threshold_skips_the_backward_pass_and_counts_it) {
    for (int parallel = 0; parallel < 2; parallel++) {
        test_split *run = split_open(SWARM_SIM, 2, (hive_split_config){.parallel = parallel});
        run->peers[1].batches = 30;
        run->peers[0].threshold = 0.2;
        split_start(run, 2);
        unsplit_model model = unsplit_open();
        uint64_t skipped = 0;
        for (uint64_t batch = 0; batch < 30; batch++) {
            bool skips = unsplit_loss(&model, 2, HIVE_SPLIT_TRAINING, batch) < 0.2;
            unsplit_step_apart(&model, 2, skips ? 0 : 2, 1, batch);
            skipped += skips;
        }
        CHECK_COMPARE(skipped, >, 3);
        CHECK_COMPARE(skipped, <, 27);
        split_check_result(run, 3, &model);
        CHECK_EQUAL(run->peers[1].report.batches, 30);
        CHECK_EQUAL(run->peers[1].report.skipped, skipped);
        CHECK_EQUAL(run->peers[1].tasks[HIVE_SPLIT_BACKWARD], 30 - skipped);
        split_close(run);
    }
}

// A turn of the first round that breaks off after some batches, from which only the back learns.
static void unsplit_fail_turn(unsplit_model *model, unsigned peer, uint64_t batches) {
    unsplit_model last_good = *model;
    unsplit_steps(model, peer, 1, 0, batches);
    memcpy(model->weights, last_good.weights, SPLIT_FRONT * sizeof(double));
    memcpy(model->velocities, last_good.velocities, SPLIT_FRONT * sizeof(double));
}

TEST(split_server_client_that_failed_its_turn_comes_back_to_the_adopted_front) {
    test_split *run = split_open(SWARM_SIM, 3, (hive_split_config){0});
    const split_peer *server = &run->peers[0];
    run->peers[0].task_time = 200 * HIVEI_MILLISECOND;
    split_start(run, 3);
    split_await_task(run, 2, HIVE_SPLIT_FORWARD, 1, 2);
    run->peers[2].busy_until = INT64_MAX;
    SPLIT_UNTIL(run, server->task.pass == HIVE_SPLIT_TEST);
    run->peers[2].busy_until = 0;
    unsplit_model model = unsplit_open();
    unsplit_steps(&model, 2, 1, 0, 3);
    unsplit_fail_turn(&model, 4, 2);
    split_check_result(run, 7, &model);
    double tested = split_client(run, 0, 2)->passes[HIVE_SPLIT_TEST].loss;
    CHECK_COMPARE(distance(tested, unsplit_loss(&model, 4, HIVE_SPLIT_TEST, 1)), <, 1e-5);
    split_close(run);
}

// Peer 2 fails in its second backward pass, so the back has learned from that batch.
TEST(split_server_lost_client_costs_one_deadline) {
    for (int trial = 0; trial < 2 * SPLIT_FAULTS; trial++) {
        hive_split_config config = {.rounds = 3, .parallel = trial % 2};
        int64_t undisturbed = split_undisturbed_time(4, config);
        test_split *run = split_open(SWARM_SIM, 4, config);
        split_start(run, 4);
        int64_t began = swarm_now(run->swarm);
        split_await_task(run, 2, HIVE_SPLIT_BACKWARD, 1, 1);
        split_inject_fault(run, 2, trial / 2);
        unsplit_model model = unsplit_open();
        if (config.parallel) {
            unsplit_steps(&model, 14, 1, 0, 1);
            unsplit_step_apart(&model, 14, 10, 1, 1);
            unsplit_steps(&model, 10, 1, 2, 3);
        } else {
            unsplit_steps(&model, 2, 1, 0, 3);
            unsplit_fail_turn(&model, 4, 2);
            unsplit_steps(&model, 8, 1, 0, 3);
        }
        SPLIT_UNTIL(run, run->peers[1].reported == 1);
        CHECK_EQUAL(split_client(run, 1, 2)->failures, 1);
        unsplit_round(&model, config.parallel, 10, 2, 3);
        unsplit_round(&model, config.parallel, 10, 3, 3);
        split_check_result(run, 11, &model);
        CHECK_COMPARE(swarm_now(run->swarm) - began, <=, undisturbed + SPLIT_DEADLINE);
        split_close(run);
    }
}

// It comes back while the server computes, and either lacks one update or needs the whole front.
TEST(split_server_client_that_missed_batches_catches_up) {
    for (uint64_t missed = 1; missed <= 3; missed += 2) {
        test_split *run = split_open(SWARM_SIM, 3, (hive_split_config){.parallel = true});
        run->peers[1].batches = 8;
        run->peers[2].batches = 8;
        run->peers[0].task_time = 200 * HIVEI_MILLISECOND;
        split_start(run, 3);
        split_await_task(run, 2, HIVE_SPLIT_FORWARD, 1, 2);
        run->peers[2].busy_until = INT64_MAX;
        split_await_task(run, 0, HIVE_SPLIT_SERVE, 1, 1 + missed);
        run->peers[2].busy_until = 0;
        unsplit_model model = unsplit_open();
        unsplit_steps(&model, 6, 1, 0, 2);
        unsplit_steps(&model, 2, 1, 2, 2 + missed);
        unsplit_steps(&model, 6, 1, 2 + missed, 8);
        split_check_result(run, 7, &model);
        CHECK_EQUAL(run->peers[2].tasks[HIVE_SPLIT_UPDATE], missed == 1 ? 8 : 5);
        split_close(run);
    }
}

static void split_add_flaw(split_peer *peer, size_t flaw) {
    peer->config.width -= flaw == 0;
    peer->config.label_dtype = flaw == 1 ? HIVE_I32 : HIVE_F32;
    peer->tensors[1].count -= flaw == 2;
    peer->poisoned = flaw == 3 ? &peer->activations[1][2] : flaw == 4 ? &peer->labels[0] : NULL;
}

TEST(split_server_refuses_bad_batches_and_fronts_by_name) {
    static const char *const causes[] = {
        "tensor 0 (\"activations\") should be 32 f32 [8,4], but is 24 f32 [8,3]",
        "tensor 1 (\"labels\") should be 8 f32 [8,1], but is 8 i32 [8,1]",
        "in `front`, tensor 1 (\"velocity\") should be 19 f32, but is 20 f32",
        "(\"activations\") holds a NaN", "(\"labels\") holds a NaN"};
    for (size_t trial = 0; trial < 2 * HIVEI_COUNT(causes); trial++) {
        size_t flaw = trial / 2;
        test_split *run = split_open(SWARM_SIM, 3, (hive_split_config){.parallel = trial % 2});
        split_add_flaw(&run->peers[2], flaw);
        split_start(run, 3);
        int64_t began = swarm_now(run->swarm);
        unsplit_model model = unsplit_open();
        unsplit_steps(&model, 2, 1, 0, 3);
        split_check_result(run, 3, &model);
        CHECK_COMPARE(swarm_now(run->swarm) - began, <, SPLIT_DEADLINE);
        const hive_error *errors[] = {&run->peers[2].failure, &run->peers[1].report.refusal};
        for (size_t i = 0; i < HIVEI_COUNT(errors); i++) {
            CHECK_EQUAL(errors[i]->status, flaw < 3 ? HIVE_E_LAYOUT : HIVE_E_NOT_FINITE);
            CHECK_CONTAINS(errors[i]->message, causes[flaw]);
        }
        CHECK_CONTAINS(errors[1]->message, hivei_id_text(&run->ids[2]).text);
        split_close(run);
    }
}

// The client comes back after each refusal, and its NaN reaches nobody.
TEST(split_server_refuses_poisoned_gradients_and_weights_by_name) {
    for (int parallel = 0; parallel < 2; parallel++) {
        test_split *run = split_open(SWARM_SIM, 3, (hive_split_config){.parallel = parallel});
        split_peer *faulty = &run->peers[2];
        faulty->persists = true;
        split_start(run, 3);
        split_await_task(run, 2, HIVE_SPLIT_FORWARD, 1, parallel ? 0 : 3);
        faulty->poisoned = parallel ? &faulty->gradients[3] : &faulty->front[1][3];
        SPLIT_UNTIL(run, faulty->failure.status != HIVE_OK);
        faulty->poisoned = NULL;
        CHECK_CONTAINS(faulty->failure.message, parallel ? "in `gradients`, tensor 0 (\"slope\")"
                                                         : "in `front`, tensor 1 (\"velocity\")");
        unsplit_model model = unsplit_open();
        CHECK_COMPARE(split_distance(run, split_finish(run, 7), &model), <, 10);
        CHECK_EQUAL(run->peers[0].report.refusal.status, HIVE_E_NOT_FINITE);
        split_close(run);
    }
}

// Past the client's own check, as another implementation might send it.
TEST(split_server_checks_values_itself) {
    test_split *run = split_open(SWARM_SIM, 3, (hive_split_config){.parallel = true});
    split_start(run, 3);
    split_await_task(run, 2, HIVE_SPLIT_FORWARD, 1, 0);
    split_do_task(&run->peers[2]);
    *(float *)run->peers[2].split->client.answer.tensors[0].data = hivei_f32_of_bits(0x7f800000);
    unsplit_model model = unsplit_open();
    unsplit_steps(&model, 2, 1, 0, 3);
    split_check_result(run, 3, &model);
    CHECK_CONTAINS(run->peers[2].failure.message, "(\"activations\") holds a NaN or an infinity");
    split_close(run);
}

TEST(split_server_keeps_its_own_nan_from_the_clients) {
    test_split *run = split_open(SWARM_SIM, 2, (hive_split_config){0});
    split_peer *server = &run->peers[0];
    server->persists = true;
    split_start(run, 2);
    split_await_task(run, 0, HIVE_SPLIT_SERVE, 1, 2);
    server->poisoned = server->task.gradient;
    split_do_task(server);
    server->poisoned = NULL;
    unsplit_model model = unsplit_open();
    unsplit_steps(&model, 2, 1, 0, 2);
    unsplit_step_apart(&model, 2, 0, 1, 2);
    split_check_result(run, 3, &model);
    CHECK_CONTAINS(server->failure.message, "(\"gradient\") holds a NaN");
    CHECK_EQUAL(server->report.skipped, 1);
    split_close(run);
}

TEST(split_server_round_with_no_batch_fails_and_can_be_tried_again) {
    test_split *run = split_open(SWARM_SIM, 2, (hive_split_config){0});
    split_peer *server = &run->peers[0];
    server->persists = true;
    split_start(run, 1);
    SPLIT_UNTIL(run, server->failure.status == HIVE_E_NO_GROUP);
    CHECK_CONTAINS(server->failure.message, "no client had a batch for round 1");
    split_open_peer(run, 1);
    unsplit_model model = unsplit_open();
    unsplit_steps(&model, 2, 1, 0, 3);
    split_check_result(run, 3, &model);
    split_close(run);
}

// Only the file holds the back that was trained.
TEST(split_server_that_restarts_without_its_file_gets_the_front_and_keeps_that_file) {
    checkpoint_temp temp = checkpoint_temp_open();
    test_split *run = split_open(SWARM_SIM, 2, (hive_split_config){.rounds = 100});
    split_peer *server = &run->peers[0];
    run->peers[1].persists = true;
    split_start(run, 2);
    for (uint64_t round = 3; round <= 9; round += 3) {
        SPLIT_UNTIL(run, server->busy && server->task.report && server->task.round >= round);
        CHECK_EQUAL(server->task.round, round);
        CHECK_EQUAL(hive_split_save(server->split, temp.path, NULL), HIVE_OK);
        if (round == 3) {
            SPLIT_UNTIL(run, run->peers[1].task.round == 4);
            split_close_peer(run, 0);
            split_open_peer(run, 0);
            SPLIT_UNTIL(run, server->busy);
            CHECK_EQUAL(server->task.round, 4);
        }
    }
    glob_t kept;
    glob(checkpoint_beside(&temp, "model.kept-*").text, 0, NULL, &kept);
    CHECK_EQUAL(kept.gl_pathc, 1);
    CHECK_EQUAL(unlink(kept.gl_pathv[0]), 0);
    globfree(&kept);
    split_close(run);
    checkpoint_temp_close(&temp);
}

// >>split_failover: the server's role as it rotates, is lost, and is held twice

TEST(split_failover_role_moves_to_the_most_battery_with_its_state) {
    FOR_SWARM_KINDS(kind) {
        hive_split_config config = {.rounds = 6, .parallel = true, .rotate = true};
        test_split *run = split_open(kind, 3, config);
        double batteries[] = {1000, 990, 1040};
        for (size_t i = 0; i < 3; i++) {
            run->peers[i].battery = batteries[i];
        }
        split_start(run, 3);
        unsplit_model model = unsplit_open();
        for (uint64_t round = 1; round <= config.rounds; round++) {
            unsplit_round(&model, true, 7, round, 3);
        }
        split_check_result(run, 7, &model);
        size_t server = 0;
        unsigned servers = 0;
        for (uint64_t round = 1; round <= config.rounds; round++) {
            CHECK_EQUAL(run->servers[round], server);
            servers |= 1U << server;
            batteries[server] -= 5 * (2 + 5 + 8);
            for (size_t i = 0; i < 3; i++) {
                batteries[i] -= (double)(5 * (2 + 3 * i));
            }
            for (size_t i = 0; i < 3; i++) {
                server = batteries[i] > batteries[server] ? i : server;
            }
        }
        CHECK_EQUAL(servers, 7);
        split_close(run);
    }
}

TEST(split_failover_role_passes_over_peers_that_cannot_serve) {
    test_split *run = split_open(SWARM_SIM, 3, (hive_split_config){.rounds = 4, .rotate = 1});
    run->peers[1].config.back.count = 0;
    run->peers[1].battery *= 2;
    split_start(run, 3);
    split_finish(run, 7);
    CHECK_EQUAL(run->peers[1].tasks[HIVE_SPLIT_SERVE], 0);
    CHECK_COMPARE(run->peers[2].tasks[HIVE_SPLIT_SERVE], >, 0);
    split_close(run);
}

static uint64_t split_rounds_of_battery(bool rotate) {
    hive_split_config config = {.rounds = 200, .parallel = true, .rotate = rotate};
    test_split *run = split_open(SWARM_SIM, 4, config);
    split_peer *peers = run->peers;
    for (size_t i = 0; i < 4; i++) {
        peers[i].battery = 1500;
        peers[i].batches = 3;
    }
    split_start(run, 4);
    SPLIT_UNTIL(run, HIVEI_MIN(HIVEI_MIN(peers[0].battery, peers[1].battery),
                               HIVEI_MIN(peers[2].battery, peers[3].battery)) <= 0);
    uint64_t rounds = peers[0].reported;
    split_close(run);
    return rounds;
}

// A round has 130 rows, of which the fixed server forwards 10: 1500 / 140 rounds.
TEST(split_failover_rotation_outlasts_a_fixed_server) {
    CHECK_EQUAL(split_rounds_of_battery(false), 10);
    CHECK_COMPARE(split_rounds_of_battery(true), >=, 20);
}

// The server fails as it is given its last batch of a round, which is then done again.
TEST(split_failover_lost_server_costs_one_deadline_and_its_round) {
    for (int trial = 0; trial < 2 * SPLIT_FAULTS; trial++) {
        uint64_t lost_round = trial % 2 ? 3 : 1;
        hive_split_config config = {.rounds = 4, .parallel = true, .rotate = true};
        int64_t undisturbed = split_undisturbed_time(4, config);
        test_split *run = split_open(SWARM_SIM, 4, config);
        split_start(run, 4);
        int64_t began = swarm_now(run->swarm);
        split_await_task(run, 0, HIVE_SPLIT_FORWARD, lost_round, 2);
        size_t server = run->servers[lost_round];
        split_await_task(run, server, HIVE_SPLIT_SERVE, lost_round, 2);
        split_inject_fault(run, server, trial / 2);
        unsigned survivors = 15 & ~(1U << server);
        for (size_t i = 0; i < 4; i++) {
            run->peers[i].back[0][0] = 9; // a successor must go by its own copy
        }
        unsplit_model model = unsplit_open();
        for (uint64_t round = 1; round <= config.rounds; round++) {
            unsplit_round(&model, true, round < lost_round ? 15 : survivors, round, 3);
        }
        split_check_result(run, survivors, &model);
        int64_t allowed = undisturbed / 4 + (trial / 2 == SPLIT_KILLED ? 0 : SPLIT_DEADLINE);
        CHECK_COMPARE(swarm_now(run->swarm) - began, <=, undisturbed + allowed);
        split_close(run);
    }
}

TEST(split_failover_server_that_thaws_yields_to_its_successor) {
    FOR_SEEDS(3, 100) {
        hive_split_config config = {.rounds = 40, .parallel = test_seed % 2, .rotate = true};
        test_split *run = split_open(SWARM_SIM, 4, config);
        split_start(run, 4);
        split_await_task(run, 0, HIVE_SPLIT_FORWARD, 1, 1);
        swarm_pause(run->swarm, 0, true);
        SPLIT_UNTIL(run, run->peers[1].reported == 2);
        swarm_pause(run->swarm, 0, false);
        hivei_split_clients *thawed = &run->peers[0].split->server.clients;
        swarm_run(run->swarm, HIVEI_MILLISECOND);
        CHECK_EQUAL(hivei_split_clients_peer_count(thawed), 1);
        split_finish(run, 15);
        CHECK_EQUAL(run->peers[0].report.client_count, 4);
        split_close(run);
    }
}

// Whoever fails, and whenever, the rest finish with one model.
TEST(split_failover_swarm_survives_a_loss_at_any_moment) {
    FOR_SEEDS(24, 3000) {
        uint64_t random = test_seed;
        hive_split_config config = {.rounds = 20, .parallel = test_seed % 2, .rotate = true};
        test_split *run = split_open(SWARM_SIM, 4, config);
        for (size_t i = 0; i < 4; i++) {
            run->peers[i].batches = 1;
            run->swarm->hosts[i]->traits.jitter = 4 * HIVEI_MILLISECOND;
        }
        split_start(run, 4);
        SPLIT_UNTIL(run, run->peers[3].reported == 1);
        int64_t moment = swarm_now(run->swarm) + (int64_t)(random_unit(&random) * 5e5);
        while (split_step(run, moment)) {
        }
        size_t victim = random_next(&random) % 4;
        split_inject_fault(run, victim, random_next(&random) % SPLIT_FAULTS);
        split_finish(run, 15 & ~(1U << victim));
        split_close(run);
    }
}

// The successor looks for a rival at once, and finds one that its clients have yet to leave.
TEST(split_failover_successor_does_not_yield_to_a_server_that_hangs) {
    FOR_SEEDS(4, 40) {
        hive_split_config config = {.rounds = 3, .parallel = true, .rotate = true};
        test_split *run = split_open(SWARM_SIM, 5, config);
        run->peers[1].battery *= 2;
        for (size_t i = 2; i < 5; i++) {
            run->peers[i].config.deadline_ms += 500;
        }
        split_start(run, 5);
        split_await_task(run, 0, HIVE_SPLIT_SERVE, 1, 1);
        split_inject_fault(run, 0, SPLIT_HUNG);
        int64_t began = swarm_now(run->swarm);
        split_finish(run, 30);
        CHECK_COMPARE(swarm_now(run->swarm) - began, <, 2 * SPLIT_DEADLINE);
        CHECK_EQUAL(run->servers[1], 1);
        split_close(run);
    }
}

// Both sides go on, and the smaller one gives way when they meet again.
TEST(split_failover_swarm_that_was_partitioned_ends_with_one_model) {
    FOR_SEEDS(2, 200) {
        hive_split_config config = {.rounds = 250, .parallel = true, .rotate = true};
        test_split *run = split_open(SWARM_SIM, 5, config);
        split_start(run, 5);
        SPLIT_UNTIL(run, run->peers[0].reported == 2);
        for (size_t i = 0; i < 5; i++) {
            run->peers[i].batches = 1;
            run->peers[i].task_time = 40 * HIVEI_MILLISECOND;
            run->swarm->hosts[i]->traits.side = (i + test_seed) % 5 < 2;
        }
        SPLIT_UNTIL(run, run->peers[0].reported > 4 && run->peers[2].reported > 4 &&
                             run->peers[3].reported > 4);
        for (size_t i = 0; i < 5; i++) {
            run->swarm->hosts[i]->traits.side = 0;
        }
        split_finish(run, 31);
        split_close(run);
    }
}

TEST(split_failover_latecomer_joins_a_rotating_swarm) {
    hive_split_config config = {.rounds = 12, .clients = 2, .parallel = true, .rotate = true};
    test_split *run = split_open(SWARM_SIM, 4, config);
    split_start(run, 3);
    SPLIT_UNTIL(run, run->peers[0].reported == 3);
    split_open_peer(run, 3);
    split_finish(run, 15);
    CHECK_COMPARE(run->peers[3].tasks[HIVE_SPLIT_SERVE], >, 0);
    split_close(run);
}

TEST(split_failover_client_gives_up_after_one_deadline_and_finds_a_new_server) {
    for (split_fault fault = 0; fault < SPLIT_FAULTS; fault++) {
        test_split *run = split_open(SWARM_SIM, 4, (hive_split_config){.clients = 1});
        split_peer *client = &run->peers[1];
        client->persists = true;
        split_start(run, 2);
        split_await_task(run, 0, HIVE_SPLIT_SERVE, 1, 1);
        split_inject_fault(run, 0, fault);
        int64_t began = swarm_now(run->swarm);
        SPLIT_UNTIL(run, client->failure.status != HIVE_OK);
        CHECK_CONTAINS(client->failure.message, "no word from the server \"split\"");
        CHECK_COMPARE(swarm_now(run->swarm) - began, <=, SPLIT_DEADLINE + 20 * HIVEI_MILLISECOND);
        split_close_peer(run, 0);
        split_init_peer(&run->peers[3], 0, client->config);
        run->peers[3].persists = true;
        split_open_peer(run, 3);
        unsplit_model model = unsplit_open();
        unsplit_steps(&model, 2, 1, 0, 3);
        split_check_result(run, 10, &model);
        split_close(run);
    }
}

TEST(split_failover_client_waits_out_turns_that_are_longer_than_the_deadline) {
    test_split *run = split_open(SWARM_SIM, 3, (hive_split_config){0});
    run->peers[0].task_time = SPLIT_DEADLINE / 2;
    run->peers[1].task_time = SPLIT_DEADLINE / 4;
    split_start(run, 3);
    unsplit_model model = unsplit_open();
    unsplit_round(&model, false, 6, 1, 3);
    split_check_result(run, 7, &model);
    split_close(run);
}

static void split_check_restart(bool serves) {
    hive_split_config config = {.rounds = 60, .parallel = true, .rotate = true};
    test_split *run = split_open(SWARM_SIM, 4, config);
    split_peer *peers = run->peers;
    peers[serves ? 0 : 1].battery *= 2;
    split_start(run, 4);
    split_await_task(run, 0, HIVE_SPLIT_FORWARD, 6, 1);
    split_close_peer(run, 0);
    split_open_peer(run, 0);
    SPLIT_UNTIL(run, peers[2].reported < 5 || peers[2].report.finished);
    CHECK_EQUAL(peers[2].reported, 60);
    split_finish(run, 15);
    split_close(run);
}

TEST(split_failover_first_server_that_restarts_as_a_rival_loses_no_round) {
    FOR_SEEDS(1, 50) {
        split_check_restart(false);
    }
}

TEST(split_failover_first_server_that_restarts_before_it_is_missed_loses_no_round) {
    FOR_SEEDS(1, 50) {
        split_check_restart(true);
    }
}

// On a 32-bit machine, so many rows times the width would wrap to 0 elements.
TEST(split_failover_server_refuses_a_claim_of_rows_that_is_over_the_limit) {
    test_split *run = split_open(SWARM_SIM, 1, (hive_split_config){0});
    run->peers[0].config.width = 4096;
    split_open_peer(run, 0);
    hivei_split_peer client = {.clients = &run->peers[0].split->server.clients};
    client.steps = HIVEI_COMMAND_FORWARD;
    hive_error error;
    CHECK_EQUAL(hivei_split_peer_check(&client, 1 << 20, hivei_bundle_or_empty(NULL), &error),
                HIVE_E_LIMIT);
    split_close(run);
}

// Otherwise it would take over, and finish alone with another model.
TEST(split_failover_client_that_missed_the_end_gets_the_result_from_the_finished_server) {
    for (int rotate = 0; rotate <= 1; rotate++) {
        hive_split_config config = {.rounds = 2, .parallel = true, .rotate = rotate};
        test_split *run = split_open(SWARM_SIM, 3, config);
        run->peers[0].battery *= 2;
        split_start(run, 3);
        split_await_task(run, 2, HIVE_SPLIT_FORWARD, 2, 1);
        swarm_pause(run->swarm, 2, true);
        split_finish(run, 3);
        swarm_pause(run->swarm, 2, false);
        CHECK_EQUAL(split_finish(run, 7), 0);
        split_close(run);
    }
}

// >>split_learner: configs, results, cancels, closing, memory, and messages that are not sound

TEST(split_refuses_bad_configs) {
    test_split *run = split_open(SWARM_SIM, 1, (hive_split_config){.rotate = true});
    hive_node *node = run->swarm->nodes[0];
    hive_tensor halves = {.data = run, .count = 1, .dtype = HIVE_F16};
    hive_tensor no_data = {.count = 1};
    static const char *const causes[] = {"needs a name",
                                         "`front` is empty",
                                         "`rotate` needs `back`",
                                         "`width`",
                                         "`label_dtype`",
                                         "`deadline_ms`",
                                         "`clients`",
                                         "`round` comes after",
                                         "must be f32",
                                         "in `back`",
                                         "`codec`",
                                         "`gradients` is empty"};
    hive_split_config configs[HIVEI_COUNT(causes)];
    for (size_t i = 0; i < HIVEI_COUNT(causes); i++) {
        configs[i] = run->peers[0].config;
    }
    configs[0].name = NULL;
    configs[1].front.count = 0;
    configs[2].back.count = 0;
    configs[3].width = 0;
    configs[4].label_dtype = (hive_dtype)99;
    configs[5].deadline_ms = -1;
    configs[6].clients = 256;
    configs[7].round = 2;
    configs[8].gradients = (hive_tensors){&halves, 1};
    configs[9].back = (hive_tensors){&no_data, 1};
    configs[10].codec = (hive_codec)99;
    configs[11].gradients.count = 0;
    hive_error error;
    for (size_t i = 0; i < HIVEI_COUNT(causes); i++) {
        CHECK(!hive_split_open(node, &configs[i], &error));
        CHECK_EQUAL(error.status, HIVE_E_INVALID);
        CHECK_CONTAINS(error.message, causes[i]);
    }
    CHECK(!hive_split_open(node, NULL, NULL));
    CHECK(!hive_split_next(NULL, NULL));
    split_open_peer(run, 0);
    CHECK(!hive_split_open(node, &run->peers[0].config, &error));
    CHECK_CONTAINS(error.message, "already");
    split_finish(run, 1);
    split_close(run);
}

TEST(split_client_finds_its_server_under_an_untidy_name) {
    test_split *run = split_open(SWARM_SIM, 2, (hive_split_config){.rounds = 1});
    run->peers[1].config.name = " split\r\n";
    split_start(run, 2);
    unsplit_model model = unsplit_open();
    unsplit_steps(&model, 2, 1, 0, 3);
    split_check_result(run, 3, &model);
    split_close(run);
}

TEST(split_keeps_the_task_after_a_bad_result) {
    test_split *run = split_open(SWARM_SIM, 2, (hive_split_config){0});
    test_swarm *swarm = run->swarm;
    split_start(run, 2);
    hive_split *split = run->peers[1].split;
    CHECK_ENDS(swarm, hive_split_next(split, NULL), HIVE_E_INVALID, "has not ended");
    split_await_task(run, 1, HIVE_SPLIT_FORWARD, 1, 1);
    hive_split_result result = {.rows = 1};
    CHECK_ENDS(swarm, hive_split_next(split, &result), HIVE_E_INVALID, "needs `activations`");
    result.rows = SIZE_MAX;
    CHECK_ENDS(swarm, hive_split_next(split, &result), HIVE_E_INVALID, "the limits are");
    result = (hive_split_result){.battery = hivei_f32_of_bits(0x7f800000)};
    CHECK_ENDS(swarm, hive_split_next(split, &result), HIVE_E_INVALID, "`battery`");
    unsplit_model model = unsplit_open();
    unsplit_steps(&model, 2, 1, 0, 3);
    split_check_result(run, 3, &model);
    CHECK_ENDS(swarm, hive_split_next(split, NULL), HIVE_E_INVALID, "has finished");
    split_close(run);
}

TEST(split_loses_nothing_to_cancels) {
    FOR_SEEDS(4, 200) {
        uint64_t random = test_seed;
        hive_split_config config = {.rounds = 3, .parallel = true, .rotate = test_seed % 2};
        test_split *run = split_open(SWARM_SIM, 3, config);
        split_start(run, 3);
        for (int i = 0; i < 3000 && run->peers[0].reported < 2; i++) {
            split_peer *peer = &run->peers[random_next(&random) % 3];
            peer->persists = true;
            hive_op_cancel(i % 8 ? NULL : peer->op);
            split_step(run, swarm_now(run->swarm) + HIVEI_MILLISECOND);
        }
        unsplit_model model = unsplit_open();
        for (uint64_t round = 1; round <= config.rounds; round++) {
            unsplit_round(&model, true, config.rotate ? 7 : 6, round, 3);
        }
        split_check_result(run, 7, &model);
        CHECK_EQUAL(run->peers[1].failure.status, HIVE_E_CANCELLED);
        split_close(run);
    }
}

TEST(split_activations_travel_under_their_codec) {
    hive_split_config config = {.parallel = true, .codec = HIVE_CODEC_BF16};
    test_split *run = split_open(SWARM_SIM, 2, config);
    split_start(run, 2);
    split_await_task(run, 1, HIVE_SPLIT_BACKWARD, 1, 0);
    CHECK_EQUAL(run->peers[1].task.sent_bytes, 5 * (2 * SPLIT_WIDTH + sizeof(float)));
    unsplit_model model = unsplit_open();
    unsplit_steps(&model, 2, 1, 0, 3);
    double gap = split_distance(run, split_finish(run, 3), &model);
    CHECK_COMPARE(gap, >, 1e-5);
    CHECK_COMPARE(gap, <, 1e-2);
    split_close(run);
}

TEST(split_outlives_its_node) {
    test_split *run = split_open(SWARM_SIM, 2, (hive_split_config){0});
    split_start(run, 2);
    split_await_task(run, 0, HIVE_SPLIT_SERVE, 1, 1);
    swarm_stop(run->swarm, 0);
    swarm_stop(run->swarm, 1);
    split_do_task(&run->peers[0]);
    CHECK_EQUAL(hive_op_status(run->peers[0].op), HIVE_E_CLOSED);
    CHECK_EQUAL(hive_op_status(run->peers[1].op), HIVE_E_CLOSED);
    split_close(run);
}

TEST(split_survives_each_failed_allocation) {
    size_t stride = test_soak ? 1 : 37;
    for (size_t number = 1, failed = 1; failed; number += number < 30 ? 1 : stride) {
        hive_split_config config = {.rounds = 2, .parallel = number % 2, .rotate = true};
        test_split *run = split_open(SWARM_SIM, 2, config);
        memory_fail_at(&run->swarm->memory, number);
        for (size_t i = 0; i < 2; i++) {
            split_peer *peer = &run->peers[i];
            peer->batches = 1;
            peer->persists = true;
            while (!peer->op) {
                hive_split_close(peer->split);
                peer->split = hive_split_open(run->swarm->nodes[i], &peer->config, NULL);
                peer->op = hive_split_next(peer->split, NULL);
            }
        }
        SPLIT_UNTIL(run, run->peers[0].report.finished || run->peers[1].report.finished);
        failed = memory_has_failed(&run->swarm->memory);
        split_close(run);
    }
}

TEST(split_refuses_a_malformed_ask) {
    test_split *run = split_open(SWARM_SIM, 2, (hive_split_config){0});
    split_start(run, 1);
    hivei_request_terms terms = {.peer = {run->ids[0], run->swarm->nodes[0]->address}};
    hive_op *call = hivei_request_start(run->swarm->nodes[1], "hive.split/split", NULL, &terms);
    CHECK_ENDS(run->swarm, call, HIVE_E_FORMAT, "the ask is malformed");
    split_close(run);
}

// The largest report fits its buffer, and one that is cut short or altered is read safely.
TEST(split_messages_are_read_within_their_limits) {
    static uint8_t
        bytes[HIVEI_COMMAND_BYTES + (HIVEI_MAX_SPLIT_PEERS + 1) * HIVEI_REPORT_CLIENT_BYTES];
    static hivei_split_report read;
    hive_split_client client = {.failures = UINT64_MAX};
    for (size_t pass = 0; pass < HIVEI_SPLIT_PASSES; pass++) {
        client.passes[pass] = (hive_split_metrics){UINT64_MAX, 0.1, 0.1, 0.1, 0.1};
    }
    hive_split_report report = {.batches = UINT64_MAX, .skipped = UINT64_MAX, .serving_ms = 0.1};
    memset(report.refusal.message, 'x', sizeof report.refusal.message - 1);
    const size_t counts[] = {HIVEI_MAX_SPLIT_PEERS + 1, HIVEI_MAX_SPLIT_PEERS, 2};
    hivei_split_command command = {0};
    for (size_t i = 0; i < HIVEI_COUNT(counts); i++) {
        hive_writer writer =
            hive_writer_make(bytes, HIVEI_COMMAND_BYTES + counts[i] * HIVEI_REPORT_CLIENT_BYTES);
        report.client_count = counts[i];
        hivei_split_report_wire(hivei_writing(&writer), &report);
        for (size_t at = 0; at < counts[i]; at++) {
            hivei_split_command_client_wire(hivei_writing(&writer), &client,
                                            &(hivei_address){.host = {0xfd}, .port = 1});
        }
        CHECK_EQUAL(writer.status, HIVE_OK);
        command.report = hivei_written(&writer);
        CHECK_EQUAL(hivei_split_report_read(&command, &read, NULL), i ? HIVE_OK : HIVE_E_FORMAT);
    }
    while (command.report.size-- > 0) {
        CHECK_EQUAL(hivei_split_report_read(&command, &read, NULL), HIVE_E_FORMAT);
    }
}

#endif // HIVE_NO_FEDERATED

// >>stats: each figure moves with its cause, and with no other

TEST(stats_keep_their_names_and_order_and_fill_only_what_fits) {
    static const char promised[] =
        "peers peers_silent links records record_bytes bytes_sent bytes_received datagrams_sent "
        "datagrams_received datagrams_resent rounds_committed rounds_failed rounds_retried "
        "datagrams_foreign datagrams_forged datagrams_replayed datagrams_over_rate links_denied "
        "links_damaged links_evicted calls_malformed calls_unknown calls_over_limit "
        "records_invalid records_over_quota records_against_schema ";
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    hive_stat stats[64] = {0};
    size_t count = hive_stats(swarm->nodes[0], NULL, 0);
    CHECK_EQUAL(hive_stats(swarm->nodes[0], stats, 2), count);
    CHECK(stats[1].name);
    CHECK(!stats[2].name);
    CHECK_EQUAL(hive_stats(swarm->nodes[0], stats, HIVEI_COUNT(stats)), count);
    const char *next = promised;
    for (size_t i = 0; *next; i++) {
        CHECK_COMPARE(i, <, count);
        CHECK_EQUAL(strncmp(next, stats[i].name, strlen(stats[i].name)), 0);
        CHECK_EQUAL(stats[i].value, 0);
        next += strlen(stats[i].name) + 1;
    }
    swarm_close(swarm);
}

TEST(stats_agree_with_the_network_and_show_no_refusal_in_a_sound_swarm) {
    test_averaging *run =
        averaging_open(swarm_open_wide(1000), 3, 50000, (hive_averager_config){.group_size = 3});
    test_swarm *swarm = run->swarm;
    averaging_average(run, 3);
    averaging_average(run, 3);
    swarm_run(swarm, HIVEI_SECOND);
    for (size_t i = 0; i < 3; i++) {
        const hive_node *node = swarm->nodes[i];
        sim_counters sent = swarm->hosts[i]->sent;
        sim_counters received = swarm->hosts[i]->received;
        CHECK_EQUAL(stat_of(node, "bytes_sent"), sent.datagram_bytes + sent.stream_bytes);
        CHECK_EQUAL(stat_of(node, "bytes_received"),
                    received.datagram_bytes + received.stream_bytes);
        CHECK_EQUAL(stat_of(node, "datagrams_sent"), sent.datagrams);
        CHECK_EQUAL(stat_of(node, "datagrams_received"), received.datagrams);
        CHECK_EQUAL(stat_of(node, "peers"), 2);
        CHECK_COMPARE(stat_of(node, "links"), >=, 2);
        CHECK_EQUAL(stat_of(node, "records"), 3);
        CHECK_EQUAL(stat_of(node, "record_bytes"), hivei_dht_of(node)->store.bytes);
        CHECK_EQUAL(stat_of(node, "rounds_committed"), 2);
        hive_stat stats[26];
        hive_stats(node, stats, HIVEI_COUNT(stats));
        for (size_t failure = 11; failure < HIVEI_COUNT(stats); failure++) {
            CHECK_EQUAL(stats[failure].value, 0);
        }
    }
    averaging_close(run);
}

static void stats_kill_in_a_round(test_averaging *run, size_t victim) {
    averaging_start_all(run);
    SWARM_UNTIL(run->swarm, hive_op_progress(run->members[0].op).done_bytes > 0);
    averaging_kill(run, victim);
}

TEST(stats_count_retries_and_failures_as_peers_die) {
    test_averaging *run =
        averaging_open(swarm_open_wide(4000), 3, 50000, (hive_averager_config){0});
    const hive_node *node = run->swarm->nodes[0];
    averaging_average(run, 3);
    uint64_t resent = stat_of(node, "datagrams_resent");
    stats_kill_in_a_round(run, 2);
    averaging_expect(run, 2);
    CHECK_EQUAL(stat_of(node, "rounds_retried"), 1);
    CHECK_EQUAL(stat_of(node, "rounds_failed"), 0);
    get_sum(run->swarm, 0, "anything");
    SWARM_UNTIL(run->swarm, stat_of(node, "peers_silent") == 1);
    CHECK_COMPARE(stat_of(node, "datagrams_resent"), >, resent);
    stats_kill_in_a_round(run, 1);
    CHECK_EQUAL(averaging_check(run), 0);
    CHECK_EQUAL(stat_of(node, "rounds_committed"), 2);
    CHECK_EQUAL(stat_of(node, "rounds_failed"), 1);
    averaging_close(run);
}

TEST(stats_tell_foreign_forged_and_replayed_datagrams_apart) {
    test_swarm *swarm = datagram_captured_swarm(&test_capture);
    const hive_node *node = swarm->nodes[0];
    size_t last = test_capture.count - 1;
    while (test_capture.items[last].data[1] != HIVEI_DATAGRAM_REQUEST ||
           !hivei_address_equal(&test_capture.items[last].to, &node->address)) {
        last--;
    }
    uint8_t *data = test_capture.items[last].data;
    size_t size = test_capture.items[last].size;
    const struct {
        size_t size;
        size_t flipped;
        const char *figure;
        uint64_t value;
    } cases[] = {{size, size, "datagrams_replayed", 1},
                 {size, size - 1, "datagrams_forged", 1},
                 {sizeof(hivei_datagram_header), size, "datagrams_forged", 2},
                 {size, 2, "datagrams_foreign", 1},
                 {5, size, "datagrams_foreign", 2}};
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        data[cases[i].flipped] ^= 1;
        sim_inject(swarm->world, &test_capture.items[last].from, &node->address,
                   hivei_bytes(data, cases[i].size));
        data[cases[i].flipped] ^= 1;
        swarm_run(swarm, 10 * HIVEI_MILLISECOND);
        CHECK_EQUAL(stat_of(node, cases[i].figure), cases[i].value);
    }
    CHECK_EQUAL(stat_of(node, "datagrams_replayed"), 1);
    CHECK_EQUAL(stat_of(node, "datagrams_forged"), 2);
    swarm_close(swarm);
}

TEST(stats_count_refused_links_and_calls_by_cause) {
    static const uint8_t oversized[HIVEI_MAX_SMALL_BODY + 1];
    echo_server servers[2];
    test_swarm *swarm = echo_servers_open(SWARM_SIM, servers, 2);
    const hive_node *node = swarm->nodes[0];
    hive_config config = swarm_config(swarm);
    config.secret = "another secret";
    swarm_add(swarm, &config);
    CHECK_OUTCOME(echo_between(swarm, 2, 0), HIVE_E_DENIED, "different secret");
    CHECK_EQUAL(stat_of(node, "links_denied"), 1);
    CHECK_EQUAL(stat_of(node, "links_damaged"), 0);

    test_caller caller;
    caller_start(&caller, swarm->nodes[1], contact_of_node(node), "absent", hivei_bytes(NULL, 0),
                 HIVEI_SECOND);
    CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_E_NOT_FOUND, "no method");
    CHECK_EQUAL(stat_of(node, "calls_unknown"), 1);
    CHECK_EQUAL(stat_of(node, "calls_malformed"), 0);
    caller_start(&caller, swarm->nodes[1], contact_of_node(node),
                 HIVEI_FIRST(&node->methods, hivei_method, item)->name, hivei_bytes("\xc1", 1),
                 HIVEI_SECOND);
    CHECK_EQUAL(caller_wait(swarm, &caller).status, HIVE_E_FORMAT);
    CHECK_EQUAL(stat_of(node, "calls_unknown"), 1);
    CHECK_EQUAL(stat_of(node, "calls_malformed"), 1);

    link_inject(link_between(swarm, 1, 0), (hivei_frame){.type = HIVEI_FRAME_MESSAGE},
                hivei_bytes(oversized, sizeof oversized));
    swarm_run(swarm, HIVEI_SECOND);
    CHECK_EQUAL(stat_of(node, "links_denied"), 1);
    CHECK_EQUAL(stat_of(node, "links_damaged"), 1);
    swarm_close(swarm);
}

TEST(stats_count_calls_past_a_queue_and_records_past_a_quota) {
    test_swarm *swarm = work_swarm(SWARM_SIM, 2, false);
    hive_service *service = work_open(swarm, 1, (hive_service_config){.queue_length = 1});
    hive_op *waiting = work_call(swarm, 0, NULL);
    CHECK_ENDS(swarm, work_call(swarm, 0, NULL), HIVE_E_LIMIT, "queue of calls is full");
    CHECK_EQUAL(stat_of(swarm->nodes[1], "calls_over_limit"), 1);
    hive_op_free(waiting);
    hive_service_close(service);
    swarm_close(swarm);

    swarm = swarm_settled(1, &(hive_config){.storage_bytes = 10});
    CHECK_ENDS(swarm, start_put(swarm->nodes[0], "key", 1, NULL), HIVE_E_LIMIT, "limit");
    CHECK_EQUAL(stat_of(swarm->nodes[0], "records_over_quota"), 1);
    swarm_close(swarm);
}

// >>node_setup: what hive_open accepts, and what it says when it doesn't

static void node_check_refused(test_swarm *swarm, const hive_config *config, hive_status status,
                               const char *part) {
    hive_error error;
    CHECK(!swarm_try_start(swarm, swarm->count, config, &error));
    CHECK_CONTAINS(error.message, part);
    CHECK_EQUAL(error.status, status);
}

TEST(node_defaults_to_loopback) {
    hive_node *node = hive_open(NULL, NULL);
    CHECK(node);
    CHECK_EQUAL(hive_info(node).backend, (hive_backend)swarm_last_kind());
    CHECK_CONTAINS(hive_address(node), "127.0.0.1:");
    hive_close(node);
}

TEST(node_port_in_use_is_named) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 1, NULL);
        hive_config config = swarm_config(swarm);
        config.listen = hive_address(swarm->nodes[0]);
        swarm->hosts[1] = swarm->hosts[0];
        node_check_refused(swarm, &config, HIVE_E_SYSTEM, config.listen);
        node_check_refused(swarm, &config, HIVE_E_SYSTEM, "another program has that port");
        swarm_close(swarm);
    }
}

static void node_restart(swarm_kind kind, bool background) {
    hivei_text address = unassigned_address();
    hive_config config = {.listen = kind == SWARM_SIM ? NULL : address.text,
                          .background = background};
    test_swarm *swarm = swarm_open(kind, 1, &config);
    address = swarm->nodes[0]->address_text;
    swarm->config.listen = address.text;
    for (int i = 0; i < 10; i++) {
        hive_op *op = hive_join(swarm->nodes[0]);
        loop_set_joined(swarm->nodes[0]);
        CHECK_OP(swarm, op, HIVE_OK);
        hive_op_free(op);
        (i % 2 ? swarm_kill : swarm_stop)(swarm, 0);
        CHECK_TEXT(hive_address(swarm_start(swarm, 0, NULL)), address.text);
    }
    swarm_close(swarm);
}

TEST(node_restarts_on_its_port_at_once) {
    FOR_SWARM_KINDS(kind) {
        node_restart(kind, false);
    }
}

TEST(node_with_a_background_thread_restarts_on_its_port_at_once) {
    FOR_REAL_KINDS(kind) {
        node_restart(kind, true);
    }
}

TEST(node_takes_names_and_untidy_peers) {
    FOR_SWARM_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 1, &(hive_config){.listen = " localhost:0\r\n"});
        CHECK_CONTAINS(hive_address(swarm->nodes[0]), "127.0.0.1:");
        char peers[128];
        int port = swarm->nodes[0]->bound.port;
        snprintf(peers, sizeof peers, " localhost:%d , 127.0.0.1:%d,\n", port, port);
        hive_config config = swarm_config(swarm);
        config.peers = peers;
        swarm_add(swarm, &config);
        config.peers = "127.0.0.1";
        node_check_refused(swarm, &config, HIVE_E_INVALID, "`peers`: \"127.0.0.1\" has no port");
        swarm_close(swarm);
    }
}

TEST(node_listens_no_wider_than_its_peers_need) {
    static const char *const cases[][2] = {
        {"", "127.0.0.1:"},
        {"[::1]:9", "[::1]:"},
        {"[::1]:9, 127.0.0.1:9", "127.0.0.1:"},
        {"10.9.9.9:9", "0.0.0.0:"},
        {"[fd00::99]:9,", "0.0.0.0:"},
        {"later:9", "0.0.0.0:"},
        {"localhost:9", "127.0.0.1:"},
    };
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, NULL);
    for (size_t i = 0; i < HIVEI_COUNT(cases); i++) {
        hive_config config = swarm->config;
        config.listen = NULL;
        config.peers = cases[i][0];
        hive_node *node = swarm_add(swarm, &config);
        CHECK_CONTAINS(hivei_address_text(&node->bound).text, cases[i][1]);
        CHECK(hivei_address_is_dialable(&node->address));
    }
    swarm_close(swarm);
}

TEST(node_beyond_loopback_needs_a_secret) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, &(hive_config){.secret = " \r\n"});
    hive_config config = swarm_config(swarm);
    node_check_refused(swarm, &config, HIVE_E_INVALID, "set `secret`");
    config.listen = NULL;
    config.peers = "10.9.9.9:9";
    node_check_refused(swarm, &config, HIVE_E_INVALID, "set `secret`");
    config.open_swarm = true;
    CHECK_CONTAINS(hive_address(swarm_add(swarm, &config)), "10.0.0.1:");
    swarm_close(swarm);
}

TEST(node_announces_what_it_is_told_unless_nobody_could_dial_it) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 0, &(hive_config){.listen = "0.0.0.0:4000"});
    hive_config config = swarm_config(swarm);
    config.announce = "10.7.7.7:0";
    CHECK_CONTAINS(hive_address(swarm_add(swarm, &config)), "10.7.7.7:4000");
    config.announce = "0.0.0.0:4000";
    node_check_refused(swarm, &config, HIVE_E_INVALID, "nobody can dial");
    config.announce = NULL;
    config.listen = "10.7.7.7:4000";
    node_check_refused(swarm, &config, HIVE_E_SYSTEM, "listen on 0.0.0.0");
    swarm_close(swarm);
}

TEST(node_runs_on_the_backend_that_is_forced_or_says_why_not) {
    FOR_REAL_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 1, NULL);
        CHECK_EQUAL(hive_info(swarm->nodes[0]).backend, kind);
        hive_config config = swarm_config(swarm);
        config.backend = (hive_backend)4;
        node_check_refused(swarm, &config, HIVE_E_INVALID, "`backend` is 4");
        config.backend = HIVE_BACKEND_KQUEUE;
        node_check_refused(swarm, &config, HIVE_E_INVALID, "for another system");
        swarm_close(swarm);
    }
    if (swarm_last_kind() != SWARM_URING) {
        hive_error error;
        CHECK(!hive_open(&(hive_config){.backend = HIVE_BACKEND_IO_URING}, &error));
        CHECK_CONTAINS(error.message, "leave `backend` at 0");
    }
}

// Descriptors are given out lowest first, so one that leaked changes the count.
static int node_count_descriptors(void) {
    int count = 0;
    for (int descriptor = 0; descriptor < 256; descriptor++) {
        count += fcntl(descriptor, F_GETFD) >= 0;
    }
    return count;
}

static void node_fail_each_allocation(swarm_kind kind, bool background) {
    int descriptors = node_count_descriptors();
    hive_id allowed = {{1}};
    hive_config config = {.background = background, .allowed_ids = &allowed, .allowed_id_count = 1};
    bool failed = true;
    for (size_t number = 1; failed; number++) {
        test_swarm *swarm = swarm_open(kind, 0, &config);
        hive_error error;
        memory_fail_at(&swarm->memory, number);
        hive_node *node = swarm_try_start(swarm, 0, NULL, &error);
        failed = memory_has_failed(&swarm->memory);
        if (!node && (!failed || error.status != HIVE_E_MEMORY)) {
            FAIL("allocation %zu on %s: %s", number, swarm_kind_name(swarm), error.message);
        }
        CHECK_COMPARE(swarm->memory.peak_bytes, <=, 128 * HIVEI_KIB);
        swarm_close(swarm);
        CHECK_EQUAL(node_count_descriptors(), descriptors);
    }
}

TEST(node_open_survives_each_failed_allocation) {
    FOR_SWARM_KINDS(kind) {
        node_fail_each_allocation(kind, false);
    }
}

TEST(node_open_with_a_background_thread_survives_each_failed_allocation) {
    FOR_REAL_KINDS(kind) {
        node_fail_each_allocation(kind, true);
    }
}

TEST(node_refuses_to_listen_where_no_seed_can_be_reached) {
    hive_error error;
    CHECK(!hive_open(&(hive_config){.listen = "127.0.0.1:0", .peers = "[::1]:1"}, &error));
    CHECK_CONTAINS(error.message, "[::1]:1: one is IPv4 and the other IPv6");
}

// >>stress: whole nodes with no descriptors or disk, under signals, and under floods

// Lets the process open `spare` more descriptors at most. Returns the limit to restore, which must
// come before any check.
static struct rlimit descriptors_limit(int spare) {
    struct rlimit before;
    int lowest_free = dup(STDOUT_FILENO);
    CHECK_EQUAL(close(lowest_free), 0);
    CHECK_EQUAL(getrlimit(RLIMIT_NOFILE, &before), 0);
    struct rlimit limit = {(rlim_t)lowest_free + (rlim_t)spare, before.rlim_max};
    CHECK_EQUAL(setrlimit(RLIMIT_NOFILE, &limit), 0);
    return before;
}

static void stress_check_refusal(const hive_error *error, int cause) {
    CHECK_CONTAINS(error->message, strerror(cause));
    CHECK_EQUAL(error->status, HIVE_E_SYSTEM);
}

TEST(stress_open_fails_cleanly_at_each_missing_descriptor) {
    checkpoint_temp temp = checkpoint_temp_open();
    hivei_text key = checkpoint_beside(&temp, "key.pem");
    FOR_REAL_KINDS(kind) {
        int descriptors = node_count_descriptors();
        hive_config config = {.background = true, .identity_file = key.text};
        int spare = 0;
        for (bool opened = false; !opened; spare++) {
            test_swarm *swarm = swarm_open(kind, 0, &config);
            hive_error error;
            struct rlimit before = descriptors_limit(spare);
            opened = swarm_try_start(swarm, 0, NULL, &error) != NULL;
            setrlimit(RLIMIT_NOFILE, &before);
            if (!opened) {
                stress_check_refusal(&error, EMFILE);
                CHECK(!strstr(error.message, "`listen`"));
            }
            swarm_close(swarm);
            CHECK_EQUAL(node_count_descriptors(), descriptors);
        }
        CHECK_COMPARE(spare, >, 5);
        CHECK_EQUAL(unlink(key.text), 0);
    }
    checkpoint_temp_close(&temp);
}

TEST(stress_files_stay_whole_with_no_descriptor_or_no_room) {
    checkpoint_temp temp = checkpoint_temp_open();
    hivei_text key = checkpoint_beside(&temp, "key.pem");
    hive_identity identity = {0};
    hive_error errors[4];
    struct rlimit before = descriptors_limit(0);
    hive_checkpoint_save(temp.path, checkpoint_larger(), &errors[0]);
    hive_checkpoint_free(hive_checkpoint_load(temp.path, &errors[1]));
    hive_identity_save(&identity, key.text, &errors[2]);
    hive_identity_load(&identity, temp.path, &errors[3]);
    setrlimit(RLIMIT_NOFILE, &before);
    for (size_t i = 0; i < HIVEI_COUNT(errors); i++) {
        stress_check_refusal(&errors[i], EMFILE);
    }
    CHECK(checkpoint_holds_sample(temp.path));

    CHECK_EQUAL(getrlimit(RLIMIT_FSIZE, &before), 0);
    void (*handler)(int) = signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){40, before.rlim_max});
    hive_close(hive_open(&(hive_config){.identity_file = key.text}, &errors[0]));
    setrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, handler);
    stress_check_refusal(&errors[0], EFBIG);
    checkpoint_temp_close(&temp); // fails if a key or a temporary file was left
}

// Runs until the status is known or the timer runs. Unlike SWARM_UNTIL, it never ends the test.
static void stress_run_while(test_swarm *swarm, const hive_status *status,
                             const hivei_timer *timer) {
    int64_t deadline = swarm_now(swarm) + swarm->timeout;
    while (*status == HIVE_PENDING && !hivei_timer_running(timer) && swarm_step(swarm, deadline)) {
    }
}

TEST(stress_dial_fails_and_accept_waits_while_no_descriptor_is_left) {
    FOR_REAL_KINDS(kind) {
        echo_server servers[2];
        test_swarm *swarm = echo_servers_open(kind, servers, 2);
        const hivei_timer *pause = &swarm->nodes[1]->links->accept_pause;
        test_caller caller;
        // With one to spare, the dial takes it and the accept has none.
        for (int spare = 0; spare < 2; spare++) {
            struct rlimit before = descriptors_limit(spare);
            hive_poll(swarm->nodes[1], 0);
            caller_start(&caller, swarm->nodes[0], contact_of_node(swarm->nodes[1]), "echo",
                         hivei_bytes(NULL, 0), swarm->timeout);
            stress_run_while(swarm, &caller.outcome.status, spare ? pause : &(hivei_timer){0});
            setrlimit(RLIMIT_NOFILE, &before);
            if (spare == 0) {
                stress_check_refusal(&caller.outcome, EMFILE);
            }
        }
        CHECK_EQUAL(caller.outcome.status, HIVE_PENDING);
        CHECK(hivei_timer_running(pause));
        CHECK_OUTCOME(caller_wait(swarm, &caller), HIVE_OK, "ok");
        swarm_close(swarm);
    }
}

static int stress_open_no_stream(hivei_io *io, const hivei_address *peer, const hivei_address *from,
                                 hivei_socket **stream) {
    (void)io, (void)peer, (void)from, (void)stream;
    return EMFILE;
}

TEST(stress_round_with_no_descriptors_says_so_and_then_works) {
    test_swarm *swarm = swarm_settled(2, NULL);
    hivei_io whole = *swarm->nodes[0]->io;
    for (size_t i = 0; i < 2; i++) {
        links_drop(swarm, i);
        swarm->nodes[i]->io->open_stream = stress_open_no_stream;
    }
    test_averaging *run = averaging_open(swarm, 2, 1000, (hive_averager_config){.group_size = 2});
    averaging_start_all(run);
    CHECK_EQUAL(averaging_check(run), 0);
    CHECK(strstr(hive_op_message(run->members[0].op), "no descriptors left") ||
          strstr(hive_op_message(run->members[1].op), "no descriptors left"));
    CHECK_EQUAL(put_number(swarm, 0, "small", 7, NULL), 2);
    for (size_t i = 0; i < 2; i++) {
        swarm->nodes[i]->io->open_stream = whole.open_stream;
    }
    averaging_average(run, 2);
    averaging_close(run);
}

static volatile sig_atomic_t stress_interruptions;

static void stress_count_interruption(int signal_number) {
    (void)signal_number;
    stress_interruptions++;
}

// The other nodes have threads, so this one can block in hive_wait, where the signals find it.
TEST(stress_signals_interrupt_no_join_put_round_or_save) {
    struct sigaction count = {.sa_handler = stress_count_interruption};
    struct sigaction before;
    checkpoint_temp temp = checkpoint_temp_open();
    FOR_REAL_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 2, &(hive_config){.background = true});
        swarm->config.background = false;
        test_averaging *run =
            averaging_open(swarm, 3, 20000, (hive_averager_config){.group_size = 3});
        hive_node *node = swarm->nodes[2];
        stress_interruptions = 0;
        CHECK_EQUAL(sigaction(SIGALRM, &count, &before), 0);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
        hive_op *put = start_put(node, "key", 7, NULL);
        bool fine = hive_wait(put) == HIVE_OK;
        while (fine && (run->tag < 2 || stress_interruptions < 50)) {
            averaging_start_all(run);
            for (size_t i = 3; i-- > 0;) {
                fine &= hive_wait(run->members[i].op) == HIVE_OK;
                hive_poll(node, 0);
            }
            fine &= hive_checkpoint_save(temp.path, safetensors_sample(), NULL) == HIVE_OK;
        }
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
        sigaction(SIGALRM, &before, NULL);
        CHECK_ENDS(swarm, put, HIVE_OK, "ok");
        averaging_expect(run, 3);
        CHECK(fine);
        CHECK(checkpoint_holds_sample(temp.path));
        CHECK_EQUAL(stat_of(node, "rounds_retried"), 0);
        averaging_close(run);
    }
    checkpoint_temp_close(&temp);
}

#ifdef HIVE_IO_URING
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

typedef struct {
    test_swarm *swarm;
    bool filtered;
    hive_error forced;
} stress_sandbox;

// Forbids io_uring as a container does, but for this thread alone, and opens two nodes.
static void *stress_open_in_sandbox(void *argument) {
    stress_sandbox *sandbox = argument;
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    struct sock_fprog filter = {HIVEI_COUNT(steps), steps};
    sandbox->filtered = prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) == 0 &&
                        prctl(PR_SET_SECCOMP, (long)SECCOMP_MODE_FILTER, &filter) == 0;
    for (size_t i = 0; i < 2 && sandbox->filtered; i++) {
        hive_config config = swarm_config(sandbox->swarm);
        hive_close(hive_open(&config, &sandbox->forced));
        config.backend = HIVE_BACKEND_AUTO;
        swarm_try_start(sandbox->swarm, sandbox->swarm->count, &config, NULL);
    }
    return NULL;
}

TEST(stress_io_uring_that_is_refused_gives_way_to_epoll_unless_forced) {
    stress_sandbox sandbox = {.swarm = swarm_open(SWARM_URING, 0, NULL)};
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, stress_open_in_sandbox, &sandbox), 0);
    pthread_join(thread, NULL);
    if (!sandbox.filtered) {
        swarm_close(sandbox.swarm);
        SKIP("it needs seccomp");
    }
    stress_check_refusal(&sandbox.forced, EPERM);
    CHECK_CONTAINS(sandbox.forced.message, "leave `backend` at 0");
    CHECK_EQUAL(sandbox.swarm->count, 2);
    CHECK_EQUAL(hive_info(sandbox.swarm->nodes[1]).backend, HIVE_BACKEND_EPOLL);
    test_averaging *run =
        averaging_open(sandbox.swarm, 2, 1000, (hive_averager_config){.group_size = 2});
    averaging_average(run, 2);
    averaging_close(run);
}
#endif

TEST(stress_links_stop_at_their_limit_and_only_idle_ones_make_room) {
    echo_server servers[4];
    test_swarm *swarm = echo_servers_open(SWARM_SIM, servers, 4);
    hive_node *node = swarm->nodes[0];
    test_caller held;
    caller_start(&held, node, contact_of_node(swarm->nodes[1]), "hold", hivei_bytes(NULL, 0),
                 swarm->timeout);
    CHECK_OUTCOME(echo_between(swarm, 0, 2), HIVE_OK, "ok");
    swarm_run(swarm, HIVEI_SECOND);
    // Dials to a host that never answers are neither idle nor unproved.
    hivei_address silent = sim_address(sim_host_add(swarm->world), 9);
    test_caller *dials = sim_allocate(HIVEI_MAX_LINKS * sizeof *dials);
    for (size_t i = 0; i < HIVEI_MAX_LINKS; i++) {
        hivei_contact contact = {.address = silent};
        hivei_store64(contact.id.bytes, i);
        CHECK_EQUAL(stat_of(node, "links_evicted"), i == HIVEI_MAX_LINKS - 1);
        caller_start(&dials[i], node, contact, "echo", hivei_bytes(NULL, 0), 5 * HIVEI_SECOND);
    }
    CHECK(!hivei_link_listed(node, &swarm->nodes[2]->identity.id));
    CHECK_OUTCOME(caller_wait(swarm, &dials[HIVEI_MAX_LINKS - 1]), HIVE_E_LIMIT, "4096 links");
    CHECK_COMPARE(echo_between(swarm, 3, 0).status, !=, HIVE_OK);
    CHECK_EQUAL(stat_of(node, "links"), HIVEI_MAX_LINKS);
    INSIDE(swarm->nodes[1]) {
        hivei_call_reply(servers[1].held, hivei_bytes(NULL, 0));
    }
    CHECK_OUTCOME(caller_wait(swarm, &held), HIVE_OK, "ok");
    SWARM_UNTIL(swarm, node->links->count < 10);
    CHECK_OUTCOME(echo_between(swarm, 3, 0), HIVE_OK, "ok");
    swarm_close(swarm);
    free(dials);
}

typedef struct {
    int unproved[1000];
    size_t turn;
    int junk_socket;
    hivei_endpoint target;
    socklen_t target_size;
    uint64_t random;
} stress_flood;

// Every other connection trickles a long greeting. Half of the junk has a valid version and kind.
static void stress_flood_on(stress_flood *flood) {
    for (int i = 0; i < 64; i++) {
        uint8_t junk[1500];
        size_t size = (size_t)(random_next(&flood->random) % sizeof junk);
        random_fill(&flood->random, junk, size);
        if (i % 2) {
            junk[0] = HIVEI_WIRE_VERSION;
            junk[1] = (uint8_t)(random_next(&flood->random) % (HIVEI_DATAGRAM_REPLY + 1));
        }
        sendto(flood->junk_socket, junk, size, 0, &flood->target.any, flood->target_size);
        flood->turn = (flood->turn + 2) % HIVEI_COUNT(flood->unproved);
        send(flood->unproved[flood->turn], "\3", 1, MSG_NOSIGNAL);
    }
}

static void stress_average_in_flood(test_averaging *run, stress_flood *flood) {
    averaging_start_all(run);
    for (size_t i = 0; i < run->count; i++) {
        while (hive_op_status(run->members[i].op) == HIVE_PENDING) {
            stress_flood_on(flood);
            for (int pass = 0; pass < 4; pass++) {
                swarm_poll(run->swarm, 1);
            }
        }
    }
    averaging_expect(run, run->count);
}

// The flood comes first, so the members' own links have to get past it.
TEST(stress_flood_of_connections_and_junk_stops_no_round_and_takes_bounded_memory) {
    link_allow_descriptors();
    FOR_REAL_KINDS(kind) {
        test_swarm *swarm = swarm_open(kind, 0, NULL);
        test_memory memory = {0};
        hive_config config = swarm_config(swarm);
        config.allocator = memory_allocator(&memory);
        hive_node *node = swarm_add(swarm, &config);
        stress_flood flood = {.junk_socket = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0)};
        flood.target_size = hivei_endpoint_make(&flood.target, &node->address, false);
        for (size_t i = 0; i < HIVEI_COUNT(flood.unproved); i++) {
            flood.unproved[i] = link_connect_unproved(node);
        }
        SWARM_UNTIL(swarm, stat_of(node, "links") >= HIVEI_MAX_UNPROVED - 1);
        node->polled.now += HIVEI_UNPROVED_GRACE; // which saves waiting for it
        test_averaging *run =
            averaging_open(swarm, 3, 20000, (hive_averager_config){.group_size = 3});
        while (run->tag < 3 || stat_of(node, "datagrams_foreign") < (test_soak ? 100000 : 1000)) {
            CHECK_COMPARE(run->tag, <, 100000);
            stress_average_in_flood(run, &flood);
        }
        CHECK_EQUAL(stat_of(node, "rounds_committed"), run->tag);
        CHECK_EQUAL(stat_of(node, "peers"), 2);
        CHECK_COMPARE(stat_of(node, "links_evicted"), >, 0);
        // The manual's limit, here with the rounds too.
        CHECK_COMPARE(memory.peak_bytes, <=, 8 * HIVEI_MIB);
        averaging_close(run);
        CHECK_EQUAL(memory.live_blocks, 0);
        close(flood.junk_socket);
        for (size_t i = 0; i < HIVEI_COUNT(flood.unproved); i++) {
            close(flood.unproved[i]);
        }
    }
}

#ifndef HIVE_NO_FEDERATED

// >>handle_lifecycle: all eight kinds open, refuse and close alike

typedef enum {
    KIND_AVERAGER,
    KIND_SERVICE,
    KIND_DONOR,
    KIND_TRAINER, // from here on they have a model, and take a checkpoint
    KIND_SERVER,
    KIND_WORKER,
    KIND_FEDERATION,
    KIND_SPLIT,
    KIND_COUNT
} handle_kind;

static float handle_weight;

static void *handle_open(handle_kind kind, hive_node *node, const char *name, const char *path,
                         hive_error *error) {
    hive_tensor tensor = {.data = &handle_weight, .count = 1, .name = "w"};
    hive_tensors model = {&tensor, 1};
    switch (kind) {
    case KIND_AVERAGER:
        return hive_averager_open(node, &(hive_averager_config){.name = name}, error);
    case KIND_SERVICE:
        return hive_service_open(node, &(hive_service_config){.method = name}, error);
    case KIND_DONOR:
        return hive_donor_open(node, name, error);
    case KIND_TRAINER:
        return hive_trainer_open(
            node,
            &(hive_trainer_config){
                .run = name, .parameters = model, .gradients = model, .checkpoint = path},
            error);
    case KIND_SERVER:
        return hive_server_open(
            node, &(hive_server_config){.name = name, .model = model, .checkpoint = path}, error);
    case KIND_WORKER:
        return hive_worker_open(
            node, &(hive_worker_config){.name = name, .model = model, .checkpoint = path}, error);
    case KIND_FEDERATION:
        return hive_federation_open(
            node,
            &(hive_federation_config){.name = name, .model = model, .size = 2, .checkpoint = path},
            error);
    default:
        return hive_split_open(
            node,
            &(hive_split_config){
                .name = name, .front = model, .gradients = model, .width = 1, .checkpoint = path},
            error);
    }
}

// One that stays pending on a lone node. A trainer has no ops.
static hive_op *handle_start_op(handle_kind kind, void *handle) {
    switch (kind) {
    case KIND_AVERAGER:
        return hive_average(handle, &(hive_tensor){.data = &handle_weight, .count = 1}, 1, 1, NULL);
    case KIND_SERVICE:
        return hive_service_next(handle, 0);
    case KIND_DONOR:
        return hive_donor_next(handle);
    case KIND_SERVER:
        return hive_server_round(handle);
    case KIND_WORKER:
        return hive_worker_next(handle, 0);
    case KIND_FEDERATION:
        return hive_federation_join(handle);
    case KIND_SPLIT:
        return hive_split_next(handle, NULL);
    default:
        return NULL;
    }
}

TEST(handles_refuse_null_and_bad_names_alike) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    char too_long[300] = "";
    memset(too_long, 'x', sizeof too_long - 1);
    for (handle_kind kind = 0; kind < KIND_COUNT; kind++) {
        hive_node *node = swarm->nodes[0];
        hive_error error;
        CHECK(!handle_open(kind, NULL, "x", NULL, NULL));
        CHECK(!handle_open(kind, NULL, "x", NULL, &error));
        CHECK_OUTCOME(error, HIVE_E_INVALID, "needs a node and a config");
        CHECK(!handle_start_op(kind, NULL));
        CHECK(!handle_open(kind, node, "", NULL, &error));
        CHECK_OUTCOME(error, HIVE_E_INVALID, "needs a name");
        CHECK(!handle_open(kind, node, too_long, NULL, &error));
        CHECK_OUTCOME(error, HIVE_E_LIMIT, "name has 299 bytes; the limit is");
        for (int again = 0; again < 2; again++) {
            void *handle = handle_open(kind, node, "x", NULL, &error);
            CHECK_OUTCOME(error, HIVE_OK, "ok");
            CHECK(!handle_open(kind, node, "x", NULL, &error));
            CHECK_OUTCOME(error, HIVE_E_INVALID, "this node already has a");
            hivei_handle_close(handle);
        }
    }
    swarm_close(swarm);
}

TEST(handles_and_their_nodes_close_in_either_order) {
    for (handle_kind kind = 0; kind < KIND_COUNT; kind++) {
        for (int node_first = 0; node_first < 2 && kind != KIND_TRAINER; node_first++) {
            test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
            void *handle = handle_open(kind, swarm->nodes[0], "x", NULL, NULL);
            hive_op *op = handle_start_op(kind, handle);
            swarm_run(swarm, HIVEI_MILLISECOND);
            CHECK_EQUAL(hive_op_status(op), HIVE_PENDING);
            if (node_first) {
                swarm_stop(swarm, 0);
                hive_op *late = handle_start_op(kind, handle);
                CHECK_OUTCOME(late->outcome, HIVE_E_CLOSED, "the node was closed");
                hive_op_free(late);
            }
            hivei_handle_close(handle);
            CHECK_OUTCOME(op->outcome, HIVE_E_CLOSED, "was closed");
            hive_op_free(op);
            swarm_close(swarm);
        }
    }
}

// The first handle may have trained these very tensors for hours.
TEST(handles_that_are_refused_their_name_load_no_checkpoint) {
    test_swarm *swarm = swarm_open(SWARM_SIM, 1, NULL);
    checkpoint_temp place = checkpoint_temp_open();
    float saved = 5;
    hive_tensor tensors[] = {{.data = &saved, .count = 1, .name = "w"},
                             {.data = &saved, .count = 1, .name = "front.w"}};
    CHECK_EQUAL(hive_checkpoint_save(place.path, &(hive_bundle){{0}, tensors, 2}, NULL), HIVE_OK);
    for (handle_kind kind = KIND_TRAINER; kind < KIND_COUNT; kind++) {
        void *handle = handle_open(kind, swarm->nodes[0], "x", place.path, NULL);
        CHECK_EQUAL(handle_weight, saved);
        handle_weight = 7;
        CHECK(!handle_open(kind, swarm->nodes[0], "x", place.path, NULL));
        CHECK_EQUAL(handle_weight, 7);
        hivei_handle_close(handle);
    }
    // A trainer shares its state under its name.
    void *donor = handle_open(KIND_DONOR, swarm->nodes[0], "x", NULL, NULL);
    CHECK(!handle_open(KIND_TRAINER, swarm->nodes[0], "x", place.path, NULL));
    CHECK_EQUAL(handle_weight, 7);
    hive_donor_close(donor);
    checkpoint_temp_close(&place);
    swarm_close(swarm);
}

#endif // HIVE_NO_FEDERATED

// >>released: files that earlier releases wrote

#include "fuzz/released.h"

// >>worlds: seeded worlds, in which runs of each kind are held to their promises

#include "fuzz/worlds.h"

// >>networks: seeded worlds of routers, firewalls and families, in which every job must finish

#include "fuzz/world_networks.h"

TEST(networks_any_peers_that_reach_an_assistant_finish_every_job) {
    FOR_SEEDS(200, 10000) {
        networks_run_world();
    }
}
