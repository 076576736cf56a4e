// Gloo as a method. Its `algorithm` is a wrapper_algorithm.

#ifndef WITH_GLOO_H
#define WITH_GLOO_H

#include "gloo_wrapper.h"
#include "method.h"

static void gloo_connect(method *self, const job *work, const label *addresses) {
    (void)addresses;
    self->state = wrapper_open(work, (wrapper_algorithm)self->algorithm);
}

static void gloo_run(method *self, const job *work) {
    (void)work;
    wrapper_run(self->state);
}

static void gloo_close(method *self) {
    wrapper_close(self->state);
}

static const library gloo_library = {.connect = gloo_connect,
                                     .run = gloo_run,
                                     .close = gloo_close,
                                     .result = RESULT_SUM,
                                     .best_only = true};

#endif
