// Prints the comparisons' times, and each target that they bear on. A row of them has one size.

#ifndef TABLES_H
#define TABLES_H

#include "comparison.h"

typedef struct {
    const char *family;   // of hive; each backend gets a line
    const char *baseline; // a family, or NULL for the same one on epoll
    size_t bytes;
    double slowest_mbps; // 0 on loopback
    enum {
        TARGET_TIME,  // at most `limits` times the baseline's
        TARGET_SPEED, // at least
        TARGET_CALLS  // at most
    } kind;
    double limits[3]; // for 2, 4 and 8 processes
} target;

static const target targets[] = {
    {"plaintext", "bare", 100 * MIB, 0, TARGET_TIME, {1.25, 1.25, 1.25}},
    {"plaintext", "gloo", 100 * MIB, 0, TARGET_SPEED, {1.6, 1.25, 1}},
    {"in-place", "gloo", 100 * MIB, 0, TARGET_TIME, {1, 1, 1}},
    {"encrypted", "gloo", 100 * MIB, 0, TARGET_TIME, {0.8, 0.95, 1.1}},
    {"encrypted", "plaintext", 100 * MIB, 0, TARGET_TIME, {1.25, 1.25, 1.25}},
    {"default", "gloo", 100 * MIB, 0, TARGET_TIME, {0.95, 1, 1.2}},
    {"plaintext", "gloo", 4 * MIB, 0, TARGET_TIME, {1, 1, 1}},
    {"plaintext", "mpi", 4 * MIB, 0, TARGET_TIME, {1.1, 1.1, 1.1}},
    {"in-place", "gloo", 4 * MIB, 0, TARGET_TIME, {1, 1, 1}},
    {"encrypted", "gloo", 4 * KIB, 0, TARGET_TIME, {1, 1, 1}},
    {"default", "mpi", 4 * KIB, 0, TARGET_TIME, {2, 2, 2}},

    {"encrypted", "bare", 25000000, 200, TARGET_SPEED, {0, 0.9, 0}},
    {"8-bit", "gloo", 25000000, 200, TARGET_SPEED, {0, 3.3, 0}},
    {"encrypted", "gloo", 25000000, 50, TARGET_SPEED, {0, 1.35, 0}},
    {"8-bit", "gloo", 25000000, 50, TARGET_SPEED, {0, 5, 0}},

    {"plaintext", NULL, 4 * KIB, 0, TARGET_TIME, {1.03, 1.03, 1.03}},
    {"encrypted", NULL, 4 * KIB, 0, TARGET_TIME, {1.03, 1.03, 1.03}},
    {"plaintext", NULL, 4 * MIB, 0, TARGET_TIME, {1.03, 1.03, 1.03}},
    {"encrypted", NULL, 4 * MIB, 0, TARGET_TIME, {1.03, 1.03, 1.03}},
    {"plaintext", NULL, 100 * MIB, 0, TARGET_TIME, {1.03, 1.03, 1.03}},
    {"encrypted", NULL, 100 * MIB, 0, TARGET_TIME, {1.03, 1.03, 1.03}},
    {"plaintext", NULL, 4 * MIB, 0, TARGET_CALLS, {1.0 / 3, 1.0 / 3, 1.0 / 3}},
    {"encrypted", NULL, 4 * MIB, 0, TARGET_CALLS, {1.0 / 3, 1.0 / 3, 1.0 / 3}},
    {"plaintext", NULL, 100 * MIB, 0, TARGET_CALLS, {1.0 / 3, 1.0 / 3, 1.0 / 3}},
    {"encrypted", NULL, 100 * MIB, 0, TARGET_CALLS, {1.0 / 3, 1.0 / 3, 1.0 / 3}},
};

#define TABLES_MOST_GROWTH 12 // in time, for ten times the bytes

static void tables_heading(const comparison *row, int columns, const char *caption) {
    char title[256];
    snprintf(title, sizeof title, "%s, %s", size_label(row->bytes).text, caption);
    printf("\n%-46s", title);
    for (int i = 0; i < columns; i++) {
        printf("%11d processes", row[i].processes);
    }
    printf("\n");
}

static void tables_line(const comparison *row, int columns, const char *name, bool name_fastest) {
    printf("  %-44s", name);
    for (int i = 0; i < columns; i++) {
        int entry = comparison_best(&row[i], name);
        double bare = comparison_ms(&row[i], "bare");
        if (row->count_calls) {
            printf("%21.0f", row[i].calls[entry]);
        } else if (bare > 0) {
            printf("%13s (%5.2f)", figure_label(row[i].ms[entry]).text, row[i].ms[entry] / bare);
        } else {
            printf("%21s", figure_label(row[i].ms[entry]).text);
        }
    }
    for (int i = 0; i < columns && name_fastest; i++) {
        printf("%s%s",
               i ? ", " : "\n    fastest: ", all_methods[comparison_best(&row[i], name)].variant);
    }
    printf("\n");
}

static void tables_figures(const comparison *row, int columns) {
    const char *times = comparison_ms(row, "bare") > 0 ? "ms an op (and times bare)" : "ms an op";
    tables_heading(row, columns, row->count_calls ? "system calls an op, all members" : times);
    for (int entry = 0; entry < METHOD_COUNT; entry++) {
        const method *used = &all_methods[entry];
        if (used->calls->best_only && comparison_best(row, used->family) == entry) {
            tables_line(row, columns, used->family, true);
        } else if (!used->calls->best_only && row->selected[entry]) {
            tables_line(row, columns, method_name(entry).text, false);
        }
    }
}

static double tables_slowest_mbps(const comparison *run) {
    double slowest = run->mbps[0];
    for (int rank = 1; rank < run->processes; rank++) {
        slowest = run->mbps[rank] < slowest ? run->mbps[rank] : slowest;
    }
    return slowest;
}

static label tables_verdict(const comparison *run, const target *goal, int entry,
                            const char *baseline) {
    double limit = 0;
    for (int i = 0; i < COUNT_OF(goal->limits); i++) {
        limit = run->processes == 2 << i ? goal->limits[i] : limit;
    }
    int other = comparison_best(run, baseline);
    if (limit == 0) {
        return (label){"no target"};
    }
    if (goal->kind == TARGET_SPEED) {
        return verdict(run->ms[other] / run->ms[entry], AT_LEAST, limit);
    }
    const double *figures = goal->kind == TARGET_CALLS ? run->calls : run->ms;
    return verdict(figures[entry] / figures[other], AT_MOST, limit);
}

static void tables_target(const comparison *row, int columns, const target *goal) {
    static const char *const kinds[] = {"time", "speed", "calls"};
    label baseline;
    snprintf(baseline.text, sizeof baseline.text, "%s%s",
             goal->baseline ? goal->baseline : goal->family, goal->baseline ? "" : "/epoll");
    // Counting slows every call, so a comparison that counts is judged on nothing else.
    if (goal->bytes != row->bytes || goal->slowest_mbps != tables_slowest_mbps(row) ||
        (goal->kind == TARGET_CALLS) != row->count_calls ||
        comparison_best(row, baseline.text) < 0) {
        return;
    }
    for (int entry = 0; entry < METHOD_COUNT; entry++) {
        if (!row->selected[entry] || !method_matches(entry, goal->family) ||
            method_matches(entry, baseline.text)) {
            continue;
        }
        char title[256];
        snprintf(title, sizeof title, "%s, %s over %s", method_name(entry).text, kinds[goal->kind],
                 goal->baseline ? goal->baseline : "epoll");
        printf("  target: %-38s", title);
        for (int i = 0; i < columns; i++) {
            printf("%21s", tables_verdict(&row[i], goal, entry, baseline.text).text);
        }
        printf("\n");
    }
}

// `smaller` is a row with a tenth of the bytes.
static void tables_growth(const comparison *row, int columns, const comparison *smaller) {
    for (int entry = 0; entry < METHOD_COUNT; entry++) {
        if (!row->selected[entry] || all_methods[entry].calls != &swarm_library) {
            continue;
        }
        char title[256];
        snprintf(title, sizeof title, "%s, time over %s", method_name(entry).text,
                 size_label(smaller->bytes).text);
        printf("  target: %-38s", title);
        for (int i = 0; i < columns; i++) {
            double growth = row[i].ms[entry] / smaller[i].ms[entry];
            printf("%21s", verdict(growth, AT_MOST, TABLES_MOST_GROWTH).text);
        }
        printf("\n");
    }
}

// `previous` is the row before, or NULL.
static void tables_print(const comparison *row, int columns, const comparison *previous) {
    tables_figures(row, columns);
    for (int i = 0; i < COUNT_OF(targets); i++) {
        tables_target(row, columns, &targets[i]);
    }
    if (previous && row->bytes == 10 * previous->bytes && !row->count_calls) {
        tables_growth(row, columns, previous);
    }
}

#endif
