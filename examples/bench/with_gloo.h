// Gloo as a contender. Its `algorithm` is a glue_algorithm.

#ifndef WITH_GLOO_H
#define WITH_GLOO_H

#include "contender.h"
#include "gloo_glue.h"

static void gloo_connect(contender *self, const job *work, const label *addresses) {
    (void)addresses;
    self->state = glue_open(work, (glue_algorithm)self->algorithm);
}

static void gloo_run(contender *self, const job *work) {
    (void)work;
    glue_run(self->state);
}

static void gloo_close(contender *self) {
    glue_close(self->state);
}

static const library gloo_library = {.connect = gloo_connect,
                                     .run = gloo_run,
                                     .close = gloo_close,
                                     .result = RESULT_SUM,
                                     .best_only = true};

#endif
