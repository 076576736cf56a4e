// Clocks, statistics and verdicts, for every benchmark. Any failure ends the program.

#ifndef MEASURE_H
#define MEASURE_H

#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

__attribute__((format(printf, 1, 2))) _Noreturn static inline void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char line[1024];
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "bench: %s\n", line);
    exit(1);
}

// For calls that set errno.
static inline void require(bool worked, const char *what) {
    if (!worked) {
        fail("%s: %s", what, strerror(errno));
    }
}

// Every page is touched here, so that no page fault is timed.
static inline void *allocate(size_t size) {
    void *memory = NULL;
    if (posix_memalign(&memory, 4096, size) != 0) {
        fail("out of memory for %zu bytes", size);
    }
    return memset(memory, 0, size);
}

static inline double clock_ms(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec / 1e6;
}

// The same clock in every process.
static inline double wall_ms(void) {
    return clock_ms(CLOCK_MONOTONIC);
}

static inline double cpu_ms(void) {
    return clock_ms(CLOCK_THREAD_CPUTIME_ID);
}

// -- Samples --

typedef struct {
    double *values;
    size_t count;
    size_t capacity;
} samples;

static inline void samples_add(samples *set, double value) {
    if (set->count == set->capacity) {
        set->capacity = 2 * set->capacity + 64;
        double *values = realloc(set->values, set->capacity * sizeof(double));
        require(values != NULL, "realloc");
        set->values = values;
    }
    set->values[set->count++] = value;
}

static inline int samples_compare(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

// 0.5 gives the median and 1 the greatest. With no samples it is 0.
static inline double samples_quantile(samples *set, double fraction) {
    if (set->count == 0) {
        return 0;
    }
    qsort(set->values, set->count, sizeof(double), samples_compare);
    double place = fraction * (double)(set->count - 1);
    size_t below = (size_t)place;
    size_t above = below + 1 < set->count ? below + 1 : below;
    return set->values[below] + (place - (double)below) * (set->values[above] - set->values[below]);
}

static inline double samples_median(samples *set) {
    return samples_quantile(set, 0.5);
}

static inline void samples_free(samples *set) {
    free(set->values);
    *set = (samples){0};
}

// -- Text --

typedef struct {
    char text[96];
} label;

static inline label size_label(size_t bytes) {
    label result;
    if (bytes % MIB == 0) {
        snprintf(result.text, sizeof result.text, "%zu MiB", bytes / MIB);
    } else if (bytes % KIB == 0) {
        snprintf(result.text, sizeof result.text, "%zu KiB", bytes / KIB);
    } else if (bytes % 1000000 == 0) {
        snprintf(result.text, sizeof result.text, "%zu MB", bytes / 1000000);
    } else {
        snprintf(result.text, sizeof result.text, "%zu B", bytes);
    }
    return result;
}

// About three significant digits, and never an exponent.
static inline label figure_label(double value) {
    label result;
    int decimals = (value < 100) + (value < 10) + (value < 1);
    snprintf(result.text, sizeof result.text, "%.*f", decimals, value);
    return result;
}

typedef enum {
    AT_MOST,
    AT_LEAST
} bound;

// Such as "1.18 <= 1.25 met".
static inline label verdict(double value, bound kind, double limit) {
    label result;
    bool met = kind == AT_MOST ? value <= limit : value >= limit;
    snprintf(result.text, sizeof result.text, "%6.12s %s %-4.3g %-6s", figure_label(value).text,
             kind == AT_MOST ? "<=" : ">=", limit, met ? "met" : "MISSED");
    return result;
}

#endif
