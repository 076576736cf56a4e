// When a training example writes its --checkpoint: every so often, and however it ends.
// Include hive.h first.

#ifndef EXAMPLES_SAVER_H
#define EXAMPLES_SAVER_H

#include "flags.h"
#include "signals.h"

typedef struct {
    const char *path; // with NULL, nothing is saved
    int64_t interval_ms;
    int64_t saved_at_ms;

    // The example sets these once it has opened its part in the run.
    hive_status (*save)(void *handle, const char *path, hive_error *error);
    void *handle;
} saver;

// A path that can't be written is found out now, and not after the work.
static inline bool saver_open(saver *self, const char *path, double interval_s) {
    *self = (saver){path && *path ? path : NULL, (int64_t)(interval_s * 1000),
                    .saved_at_ms = clock_ms()};
    hive_error error;
    return !self->path || hive_checkpoint_probe(path, NULL, &error) == HIVE_OK ||
           complain("%s", error.message);
}

// False, having said why, if it fails. A peer that has had no model yet has nothing to save.
static inline bool saver_save(saver *self) {
    if (!self->path || !self->handle) {
        return true;
    }
    hive_error error;
    hive_status status = self->save(self->handle, self->path, &error);
    if (status == HIVE_E_NOT_FOUND) {
        status = hive_checkpoint_probe(self->path, NULL, &error); // or was it the folder?
    }
    self->saved_at_ms = clock_ms();
    return status == HIVE_OK || complain("%s", error.message);
}

static inline bool saver_save_if_due(saver *self) {
    return clock_ms() - self->saved_at_ms < self->interval_ms || saver_save(self);
}

// Saves after an error or a signal too. True if both the run and the save succeeded.
static inline bool saver_finish(saver *self, bool succeeded) {
    bool saved = saver_save(self);
    self->handle = NULL;
    return succeeded && saved;
}

#endif
