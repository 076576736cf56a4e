// Waits for a node in a way that a request to stop ends. Include hive.h first.

#ifndef EXAMPLES_SIGNALS_H
#define EXAMPLES_SIGNALS_H

#include "system.h"

enum {
    SIGNALS_LONGEST_SLEEP_MS = 1000
};

// Sleeps for up to `most_ms`, and does the node's work. False once a signal has asked to stop.
static inline bool poll_unless_stopped(hive_node *node, int most_ms) {
    int due_ms = hive_timeout_ms(node);
    system_sleep(hive_fd(node), due_ms < most_ms ? due_ms : most_ms);
    hive_poll(node, 0);
    return !stop_signal;
}

// As hive_wait, but a signal cancels the op, as does the end of `most_ms`. The op still succeeds if
// it has begun to deliver its result.
static inline hive_status wait_unless_stopped(hive_node *node, hive_op *op, int64_t most_ms) {
    int64_t began_ms = clock_ms();
    bool waits = !stop_signal;
    while (waits && hive_op_status(op) == HIVE_PENDING) {
        waits =
            poll_unless_stopped(node, SIGNALS_LONGEST_SLEEP_MS) && clock_ms() - began_ms < most_ms;
    }
    hive_op_cancel(op);
    return hive_wait(op);
}

#endif
