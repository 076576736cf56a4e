// Turns SIGINT and SIGTERM into a request to stop, and waits for a node in a way that they end.
// Include hive.h first.

#ifndef EXAMPLES_SIGNALS_H
#define EXAMPLES_SIGNALS_H

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

enum {
    SIGNALS_LONGEST_SLEEP_MS = 1000
};

static volatile sig_atomic_t stop_signal; // 0 until one has come

// That flag alone would be missed if the signal came just before a wait.
static int stop_pipe[2];

static inline void request_stop(int signal_number) {
    int saved = errno;
    stop_signal = signal_number;
    ssize_t written = write(stop_pipe[1], "", 1);
    (void)written;
    errno = saved;
}

// A limit on file sizes becomes an error of the write that meets it. False sets errno.
static inline bool catch_stop_signals(void) {
    struct sigaction stop = {.sa_handler = request_stop, .sa_flags = SA_RESTART};
    struct sigaction ignore = {.sa_handler = SIG_IGN};
    return pipe(stop_pipe) == 0 && fcntl(stop_pipe[1], F_SETFL, O_NONBLOCK) == 0 &&
           sigaction(SIGINT, &stop, NULL) == 0 && sigaction(SIGTERM, &stop, NULL) == 0 &&
           sigaction(SIGXFSZ, &ignore, NULL) == 0;
}

// Sleeps for up to `most_ms`, and does the node's work. False once a signal has asked to stop.
static inline bool poll_unless_stopped(hive_node *node, int most_ms) {
    struct pollfd watched[2] = {{stop_pipe[0], POLLIN, 0}, {hive_fd(node), POLLIN, 0}};
    int due_ms = hive_timeout_ms(node);
    poll(watched, 2, due_ms < most_ms ? due_ms : most_ms);
    hive_poll(node, 0);
    return !stop_signal;
}

static inline int64_t clock_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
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
