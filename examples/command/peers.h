// `hive peers`: lists the peers of a swarm.

#ifndef COMMAND_PEERS_H
#define COMMAND_PEERS_H

#include "open_node.h"

enum {
    SURVEY_LOOKUPS = 64
};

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

#endif // COMMAND_PEERS_H
