// Gloo's all-reduce algorithms, for C to call. An error ends the program.

#ifndef GLOO_WRAPPER_H
#define GLOO_WRAPPER_H

#include "job.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    WRAPPER_RING, // this and the next are gloo::allreduce, which PyTorch calls
    WRAPPER_BCUBE,
    WRAPPER_RING_WHOLE, // the rest are classes that register their buffers once
    WRAPPER_RING_CHUNKED,
    WRAPPER_HALVING_DOUBLING,
    WRAPPER_BCUBE_REGISTERED
} wrapper_algorithm;

typedef struct wrapper wrapper;

// Each run sums `work->data` in place.
wrapper *wrapper_open(const job *work, wrapper_algorithm algorithm);
void wrapper_run(wrapper *self);
void wrapper_close(wrapper *self);

#ifdef __cplusplus
}
#endif

#endif
