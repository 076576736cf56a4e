// `hive experts`: lists the experts of a grid, and their hosts. The section expert_grid of hive.h
// has the records and the ping.

#ifndef COMMAND_EXPERTS_H
#define COMMAND_EXPERTS_H

#include "open_node.h"
#include "wait.h"

enum {
    GRID_KEY_BYTES = 256,
    GRID_AXIS = 1024,
    GRID_MAX_HOSTS = 4096,
    GRID_MAX_LISTINGS = 200000,
    GRID_PING_MS = 3000
};

typedef struct {
    hive_id id;
    hive_op *ping;
    int64_t round_trip_ms;
} grid_host;

typedef struct {
    hive_node *node;
    const char *name;
    char root[GRID_KEY_BYTES];
    grid_host hosts[GRID_MAX_HOSTS];
    size_t host_count;
    size_t listings;
    size_t lines;
} grid_survey;

// Returns the axes of the host's grid, or 0 if it serves nothing under that coordinate.
static uint64_t grid_axes_under(const hive_announcement *host, size_t coordinate) {
    hive_reader reader = hive_reader_make(host->value.data, host->value.size);
    hive_read_array(&reader);
    hive_read_uint(&reader);
    uint64_t axes = hive_read_uint(&reader);
    hive_bytes bits = hive_read_binary(&reader);
    bool serves = coordinate / 8 < bits.size && bits.data[coordinate / 8] >> coordinate % 8 & 1;
    return serves && axes <= HIVE_MAX_GRID_AXES ? axes : 0;
}

// All at once, so that the dead ones cost one wait.
static void grid_ping_hosts(grid_survey *survey, const hive_announcement *listed, size_t count) {
    static const uint8_t ping[] = {0x96, 0, 0, 0, 0, 0, 0};
    const hive_bundle request = {.metadata = {ping, sizeof ping}};
    int64_t began_ms = clock_ms();
    survey->host_count = count < GRID_MAX_HOSTS ? count : GRID_MAX_HOSTS;
    for (size_t i = 0; i < survey->host_count; i++) {
        const hive_call_options terms = {&listed[i].id, listed[i].address, GRID_PING_MS, 1024};
        grid_host *host = &survey->hosts[i];
        *host =
            (grid_host){listed[i].id, hive_call(survey->node, survey->root, &request, &terms), -1};
        hive_op_set_user(host->ping, host);
    }
    while (clock_ms() - began_ms <= GRID_PING_MS && count > 0) {
        hive_op *ended = hive_next_done(survey->node);
        grid_host *host = hive_op_user(ended);
        if (host && hive_op_status(ended) == HIVE_OK) {
            host->round_trip_ms = clock_ms() - began_ms;
        }
        count -= host != NULL;
        hive_poll(survey->node, ended ? 0 : 100);
    }
    for (size_t i = 0; i < survey->host_count; i++) {
        hive_op_free(survey->hosts[i].ping);
    }
}

static void grid_print_expert(grid_survey *survey, const char *cell,
                              const hive_announcement *host) {
    int64_t round_trip_ms = -1;
    for (size_t i = 0; i < survey->host_count; i++) {
        if (memcmp(&survey->hosts[i].id, &host->id, sizeof host->id) == 0) {
            round_trip_ms = survey->hosts[i].round_trip_ms;
        }
    }
    printf("%s%s  ", survey->name, cell);
    print_hex(host->id.bytes);
    printf("  %s  ", host->address[0] ? host->address : "client");
    printf(round_trip_ms < 0 ? "silent\n" : "%lld ms\n", (long long)round_trip_ms);
    survey->lines++;
}

// `prefix` is such as ".3", and has `length` coordinates.
// NOLINTNEXTLINE(misc-no-recursion): a grid has at most four axes
static int grid_walk(grid_survey *survey, const char *prefix, uint64_t length) {
    char key[GRID_KEY_BYTES];
    snprintf(key, sizeof key, "experts%s/%s", prefix, survey->name);
    if (++survey->listings > GRID_MAX_LISTINGS) {
        return complain(EXIT_FAILURE, "the grid has over %d prefixes", GRID_MAX_LISTINGS);
    }
    hive_op *listing = hive_list(survey->node, key, true);
    int code = await(listing);
    size_t count = 0;
    const hive_announcement *listed = hive_announcements(listing, &count);
    if (length == 0) {
        memcpy(survey->root, key, sizeof key);
        grid_ping_hosts(survey, listed, count);
    }
    for (size_t coordinate = 0; coordinate < GRID_AXIS && !code; coordinate++) {
        char next[32];
        snprintf(next, sizeof next, "%.20s.%zu", prefix, coordinate);
        bool goes_on = false;
        for (size_t i = 0; i < count; i++) {
            uint64_t axes = grid_axes_under(&listed[i], coordinate);
            goes_on |= axes > length + 1;
            if (axes == length + 1) {
                grid_print_expert(survey, next, &listed[i]);
            }
        }
        code = goes_on ? grid_walk(survey, next, length + 1) : 0;
    }
    hive_op_free(listing);
    return code;
}

static int run_experts(command *given) {
    static grid_survey survey;
    survey.name = given->operands[0];
    if (strlen(survey.name) > 200) {
        return complain(EXIT_USAGE, "a grid's name has at most 200 bytes");
    }
    int code = open_node(given, true);
    survey.node = given->node;
    code = code ? code : grid_walk(&survey, "", 0);
    return code || survey.lines > 0
               ? code
               : complain(EXIT_FAILURE, "nobody serves an expert of \"%s\"", survey.name);
}

#endif // COMMAND_EXPERTS_H
