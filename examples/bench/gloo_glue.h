// Gloo's all-reduce algorithms, for C to call. An error ends the program.

#ifndef GLOO_GLUE_H
#define GLOO_GLUE_H

#include "job.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    GLUE_RING, // this and the next are gloo::allreduce, which PyTorch calls
    GLUE_BCUBE,
    GLUE_RING_WHOLE, // the rest are classes that register their buffers once
    GLUE_RING_CHUNKED,
    GLUE_HALVING_DOUBLING,
    GLUE_BCUBE_REGISTERED
} glue_algorithm;

typedef struct glue glue;

// Each run sums `work->data` in place.
glue *glue_open(const job *work, glue_algorithm algorithm);
void glue_run(glue *self);
void glue_close(glue *self);

#ifdef __cplusplus
}
#endif

#endif
