// Gloo's all-reduce algorithms and its other collectives, for C to call. An error ends the program.

#ifndef GLOO_WRAPPER_H
#define GLOO_WRAPPER_H

#include "job.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    WRAPPER_RING, // this and the next are gloo::allreduce, which PyTorch calls
    WRAPPER_BCUBE,
    WRAPPER_RING_WHOLE, // these four are classes that register their buffers once
    WRAPPER_RING_CHUNKED,
    WRAPPER_HALVING_DOUBLING,
    WRAPPER_BCUBE_REGISTERED,
    WRAPPER_MIN,
    WRAPPER_MAX,
    WRAPPER_BROADCAST, // from rank 0
    WRAPPER_GATHER,    // of each member's share of `data`, into `out`
    WRAPPER_SCATTER    // leaves the sum of its share at the start of `data`
} wrapper_algorithm;

typedef struct wrapper wrapper;

// Each run works on `work->data` in place.
wrapper *wrapper_open(const job *work, wrapper_algorithm algorithm);
void wrapper_run(wrapper *self);
void wrapper_close(wrapper *self);

#ifdef __cplusplus
}
#endif

#endif
