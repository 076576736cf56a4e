// How the verbs of hive.c wait: until SIGINT or SIGTERM, and with a progress bar.

#ifndef COMMAND_WAIT_H
#define COMMAND_WAIT_H

#include "../common/signals.h"
#include "messages.h"

// A closed pipe becomes an error of the write that meets it.
static int catch_signals(void) {
#ifdef SIGPIPE
    signal(SIGPIPE, SIG_IGN);
#endif
    if (!catch_stop_signals()) {
        return complain(EXIT_FAILURE, "can't catch signals: %s", strerror(errno));
    }
    return 0;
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
    line_is_open = system_is_terminal(stderr);
    fprintf(stderr, line_is_open ? "\r[%-*s] %3d%%  %-32s" : "[%-*s] %3d%%  %s\n", BAR_COLUMNS,
            cells, (int)(part * 100), figures);
    fflush(stderr);
}

// As `await`. A signal cancels the op, which still succeeds if it has begun to deliver its result.
static int await_with_bar(hive_node *node, hive_op *op) {
    int interval_ms = system_is_terminal(stderr) ? BAR_TERMINAL_MS : BAR_LOG_MS;
    int64_t idle_at = clock_ms(); // the last time at which no byte had moved
    int64_t drawn_at = idle_at;
    while (hive_op_status(op) == HIVE_PENDING && poll_unless_stopped(node, BAR_TERMINAL_MS)) {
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
