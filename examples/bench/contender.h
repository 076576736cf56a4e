// What the race needs from each way to run an all-reduce.

#ifndef CONTENDER_H
#define CONTENDER_H

#include "job.h"
#include "team.h"

typedef struct contender contender;

typedef enum {
    RESULT_MEAN,
    RESULT_SUM,   // Gloo and Open MPI are spared the division
    RESULT_COPIES // each member's share of its own data
} result_kind;

// Every member makes the same calls in the same order, with a barrier after each.
typedef struct {
    // Optional. Writes this member's address, for the others.
    void (*listen)(contender *self, const job *work, label *address);
    void (*connect)(contender *self, const job *work, const label *addresses);
    void (*run)(contender *self, const job *work);
    // Optional. An op may end here before its last bytes have left for the others.
    void (*flush)(contender *self, team_watch *watch);
    // Optional. Keeps it alive between ops, its own and others'.
    void (*idle)(contender *self, team_watch *watch);
    void (*close)(contender *self);
    result_kind result;
    const char *launcher; // optional
    bool best_only;       // its variants compete, and only the fastest is quoted
} library;

struct contender {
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
