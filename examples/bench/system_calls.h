// Counts this thread's system calls on the kernel's own tracepoint. Unlike strace it stops nothing,
// so work is batched as it is without it. It needs root, and tracefs mounted.

#ifndef SYSTEM_CALLS_H
#define SYSTEM_CALLS_H

#include "measure.h"

#include <linux/perf_event.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SYSTEM_CALLS_EVENT "/sys/kernel/tracing/events/raw_syscalls/sys_enter/id"

// -1, with errno set, if they can't be counted.
static int system_calls_open(void) {
    FILE *file = fopen(SYSTEM_CALLS_EVENT, "r");
    if (!file) {
        return -1;
    }
    char number[32] = "";
    require(fgets(number, sizeof number, file) != NULL, SYSTEM_CALLS_EVENT);
    fclose(file);
    struct perf_event_attr event = {
        .type = PERF_TYPE_TRACEPOINT, .size = sizeof event, .config = strtoull(number, NULL, 10)};
    return (int)syscall(SYS_perf_event_open, &event, 0, -1, -1, 0);
}

// Reading is itself one call.
static double system_calls_read(int counter) {
    uint64_t count = 0;
    require(read(counter, &count, sizeof count) == sizeof count, "read");
    return (double)count;
}

#endif
