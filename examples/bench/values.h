// Fills a member's tensor before each op, and checks every element of the result.
//
// Values repeat with a prime period, which no chunk or share lines up with, and shift from op to
// op, so that a stale result is wrong. They are small integers, whose sum is exact in any order.

#ifndef VALUES_H
#define VALUES_H

#include "method.h"

#include <stdint.h>

enum {
    VALUES_PERIOD = 2039,
    VALUES_RANGE = 4096
};

#define VALUES_ROUNDING 1e-6 // of a mean, as a part of the range

typedef struct {
    float period[VALUES_PERIOD];
} values;

// The sum over members `first` up to `end`, divided by `divisor`.
static inline void values_make(values *made, int first, int end, int divisor) {
    for (uint32_t i = 0; i < VALUES_PERIOD; i++) {
        uint32_t sum = 0;
        for (int rank = first; rank < end; rank++) {
            uint32_t bits = (i + (uint32_t)rank * VALUES_PERIOD) * 0x9e3779b1U;
            sum += ((bits ^ bits >> 15) * 0x85ebca6bU >> 16) % VALUES_RANGE;
        }
        made->period[i] = (float)sum / (float)divisor;
    }
}

// How many elements from `at` on come before the period ends.
static inline size_t values_run(size_t at, size_t end, size_t op) {
    size_t left = VALUES_PERIOD - (at + op) % VALUES_PERIOD;
    return left < end - at ? left : end - at;
}

static inline void values_fill(const job *work, size_t op) {
    values own;
    values_make(&own, work->rank, work->rank + 1, 1);
    for (size_t at = 0; at < work->count; at += values_run(at, work->count, op)) {
        memcpy(work->data + at, own.period + (at + op) % VALUES_PERIOD,
               values_run(at, work->count, op) * sizeof(float));
    }
}

static inline void values_compare(const method *used, const float *result, const values *right,
                                  size_t start, size_t end, size_t op) {
    double tolerance = (used->tolerance + VALUES_ROUNDING) * VALUES_RANGE;
    for (size_t at = start; at < end; at += values_run(at, end, op)) {
        const float *expected = right->period + (at + op) % VALUES_PERIOD;
        size_t length = values_run(at, end, op);
        if (memcmp((const void *)(result + at), expected, length * sizeof(float)) == 0) {
            continue;
        }
        for (size_t i = 0; i < length; i++) {
            double error = result[at + i] - expected[i];
            if (!(error <= tolerance && error >= -tolerance)) {
                fail("%s/%s: element %zu is %g, not %g", used->family, used->variant, at + i,
                     result[at + i], expected[i]);
            }
        }
    }
}

static inline void values_check(const method *used, const job *work, size_t op) {
    const float *result = used->in_place ? work->data : work->out;
    values right;
    if (used->calls->result != RESULT_COPIES) {
        values_make(&right, 0, work->size, used->calls->result == RESULT_MEAN ? work->size : 1);
        values_compare(used, result, &right, 0, work->count, op);
        return;
    }
    // All peers wrote over this member's own share. Those bytes came before the ones checked here.
    for (int rank = 0; rank < work->size; rank++) {
        if (rank != work->rank) {
            values_make(&right, rank, rank + 1, 1);
            values_compare(used, result, &right, share_start(work, rank),
                           share_start(work, rank + 1), op);
        }
    }
}

#endif
