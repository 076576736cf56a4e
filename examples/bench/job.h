// One process's part in an all-reduce. It is C and C++.

#ifndef JOB_H
#define JOB_H

#include <stddef.h>

typedef struct {
    int rank;
    int size;
    size_t count; // of elements in `data` and in `out`
    float *data;
    float *out;
    char host[16];      // this process's IPv4 address
    double mbps;        // of its link; 0 on loopback
    const char *folder; // that all members can write to
} job;

#endif
