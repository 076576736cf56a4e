// How the verbs of hive.c wait: until SIGINT or SIGTERM, and with a progress bar.

#ifndef COMMAND_WAIT_H
#define COMMAND_WAIT_H

#include "command.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

// -- Signals --

// A flag alone would be missed if the signal came just before the wait.
static int stop_pipe[2];

static void request_stop(int signal_number) {
    (void)signal_number;
    int saved = errno;
    ssize_t written = write(stop_pipe[1], "", 1);
    (void)written;
    errno = saved;
}

// A closed pipe and a limit on file sizes become errors of the write that meets them.
static int catch_signals(void) {
    struct sigaction stop = {.sa_handler = request_stop, .sa_flags = SA_RESTART};
    struct sigaction ignore = {.sa_handler = SIG_IGN};
    if (pipe(stop_pipe) || fcntl(stop_pipe[1], F_SETFL, O_NONBLOCK) ||
        sigaction(SIGINT, &stop, NULL) || sigaction(SIGTERM, &stop, NULL) ||
        sigaction(SIGPIPE, &ignore, NULL) || sigaction(SIGXFSZ, &ignore, NULL)) {
        return complain(EXIT_FAILURE, "can't catch signals: %s", strerror(errno));
    }
    return 0;
}

// Sleeps for up to `most_ms`, and does the node's work. False once a signal has asked to stop.
static bool serve(hive_node *node, int most_ms) {
    struct pollfd watched[2] = {{stop_pipe[0], POLLIN, 0}, {hive_fd(node), POLLIN, 0}};
    int due_ms = hive_timeout_ms(node);
    poll(watched, COUNT(watched), due_ms < most_ms ? due_ms : most_ms);
    hive_poll(node, 0);
    return !watched[0].revents;
}

static int64_t clock_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// -- The progress bar --

enum {
    BAR_COLUMNS = 24,
    BAR_TERMINAL_MS = 100, // between drawings
    BAR_LOG_MS = 10000
};

typedef struct {
    char text[16];
} amount;

// Such as "1.5 MB".
static amount amount_of_bytes(double bytes) {
    const char *prefix = " kMGTPE";
    for (; bytes >= 999.95 && prefix[1]; prefix++) {
        bytes /= 1000;
    }
    amount shown;
    snprintf(shown.text, sizeof shown.text, *prefix == ' ' ? "%.0f B" : "%.1f %cB", bytes, *prefix);
    return shown;
}

// A terminal gets it over the last one, and a log on a line of its own.
static void draw_bar(hive_op_bytes bytes, int64_t elapsed_ms) {
    double done = (double)bytes.done_bytes;
    double total = (double)bytes.total_bytes;
    double part = done < total ? done / total : 1;
    char cells[BAR_COLUMNS + 1] = "";
    memset(cells, '#', (size_t)(part * BAR_COLUMNS));
    char rate[32] = "";
    if (elapsed_ms > 0) {
        snprintf(rate, sizeof rate, ", %s/s",
                 amount_of_bytes(done * 1000 / (double)elapsed_ms).text);
    }
    char figures[80];
    snprintf(figures, sizeof figures, "%s of %s%s", amount_of_bytes(done).text,
             amount_of_bytes(total).text, rate);
    line_is_open = isatty(STDERR_FILENO);
    fprintf(stderr, line_is_open ? "\r[%-*s] %3d%%  %-32s" : "[%-*s] %3d%%  %s\n", BAR_COLUMNS,
            cells, (int)(part * 100), figures);
    fflush(stderr);
}

// As `await`. A signal cancels the op, which still succeeds if it has begun to deliver its result.
static int await_with_bar(hive_node *node, hive_op *op) {
    int interval_ms = isatty(STDERR_FILENO) ? BAR_TERMINAL_MS : BAR_LOG_MS;
    int64_t idle_at = clock_ms(); // the last time at which no byte had moved
    int64_t drawn_at = idle_at;
    while (hive_op_status(op) == HIVE_PENDING && serve(node, BAR_TERMINAL_MS)) {
        hive_op_bytes bytes = hive_op_progress(op);
        int64_t now = clock_ms();
        if (bytes.done_bytes == 0) {
            idle_at = now;
        } else if (now - drawn_at >= interval_ms && hive_op_status(op) == HIVE_PENDING) {
            draw_bar(bytes, now - idle_at);
            drawn_at = now;
        }
    }
    hive_op_cancel(op);
    int code = await(op);
    if (!code) {
        draw_bar(hive_op_progress(op), clock_ms() - idle_at);
        close_line();
    }
    return code;
}

#endif // COMMAND_WAIT_H
