// The shared library that the package loads with ctypes.
#define HIVE_IMPLEMENTATION
#include "hive.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

// A node's log, for _log.py. `user` is a pipe that never blocks, and a line goes into it whole or
// not at all: a digit for its level, and then its text.
void hive_python_log_all(hive_log_level level, const char *line, void *user) {
    dprintf((int)(intptr_t)user, "%d%.500s\n", (int)level, line);
}

void hive_python_log(hive_log_level level, const char *line, void *user) {
    if (level >= HIVE_LOG_INFO) {
        hive_python_log_all(level, line, user);
    }
}

// Device hooks and staging, for _copier.py. They run no Python themselves: each passes its request
// through the pipe in `user` to the copier's thread, and waits for the answer.

enum {
    REQUEST_READ,
    REQUEST_WRITE,
    REQUEST_ALLOCATE,
    REQUEST_RELEASE
};

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool given;
    uintptr_t result;
} answer_slot;

static uintptr_t ask(void *pipe, uintptr_t kind, const void *tensor, size_t offset,
                     const void *host, size_t size) {
    answer_slot slot = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, false, 0};
    uintptr_t request[] = {(uintptr_t)&slot, kind, (uintptr_t)tensor, offset,
                           (uintptr_t)host,  size};
    ssize_t written;
    do {
        written = write((int)(intptr_t)pipe, request, sizeof request);
    } while (written < 0 && errno == EINTR);
    pthread_mutex_lock(&slot.lock);
    while (written > 0 && !slot.given) {
        pthread_cond_wait(&slot.changed, &slot.lock);
    }
    pthread_mutex_unlock(&slot.lock);
    pthread_cond_destroy(&slot.changed);
    pthread_mutex_destroy(&slot.lock);
    return slot.result;
}

void hive_python_answer(answer_slot *slot, uintptr_t result) {
    pthread_mutex_lock(&slot->lock);
    slot->result = result;
    slot->given = true;
    pthread_cond_signal(&slot->changed);
    pthread_mutex_unlock(&slot->lock);
}

bool hive_python_read(void *user, const void *data, size_t offset, void *host, size_t size) {
    return ask(user, REQUEST_READ, data, offset, host, size);
}

bool hive_python_write(void *user, void *data, size_t offset, const void *host, size_t size) {
    return ask(user, REQUEST_WRITE, data, offset, host, size);
}

void *hive_python_allocate(size_t size, void *user) {
    return (void *)ask(user, REQUEST_ALLOCATE, NULL, 0, NULL, size);
}

void hive_python_release(void *memory, void *user) {
    ask(user, REQUEST_RELEASE, NULL, 0, memory, 0);
}
