// `hive node`: a peer for others to join through.

#ifndef COMMAND_NODE_H
#define COMMAND_NODE_H

#include "open_node.h"
#include "wait.h"

#include <limits.h>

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

#endif // COMMAND_NODE_H
