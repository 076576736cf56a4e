// A method is one way to run an all-reduce: a library, with one choice of algorithm and options.

#ifndef METHOD_H
#define METHOD_H

#include "job.h"
#include "processes.h"

typedef struct method method;

typedef enum {
    RESULT_MEAN,
    RESULT_SUM,   // Gloo and Open MPI are spared the division
    RESULT_COPIES // each member's share of its own data
} result_kind;

// Every member makes the same calls in the same order, with a barrier after each.
typedef struct {
    // Optional. Writes this member's address, for the others.
    void (*listen)(method *self, const job *work, label *address);
    void (*connect)(method *self, const job *work, const label *addresses);
    void (*run)(method *self, const job *work);
    // Optional. An op may end here before its last bytes have left for the others.
    void (*flush)(method *self, wait_set *waits);
    // Optional. Keeps it alive between ops, its own and others'.
    void (*idle)(method *self, wait_set *waits);
    void (*close)(method *self);
    result_kind result;
    const char *launcher; // optional
    bool best_only;       // its variants compete, and only the fastest is quoted
} library;

struct method {
    const char *family;
    const char *variant;
    const library *calls;
    int algorithm; // the library's own number for the variant
    int options;   // likewise
    bool in_place;
    double tolerance; // beyond rounding, as a part of the values' range
    void *state;
};

// The first element of a member's share.
static inline size_t share_start(const job *work, int rank) {
    return work->count * (size_t)rank / (size_t)work->size;
}

#endif
