// The implementation, with its invariants checked: a broken one names itself and aborts.

#ifndef CHECKED_H
#define CHECKED_H

#define HIVEI_ASSERT(condition)                                                                    \
    ((condition) ? (void)0 : (fprintf(stderr, "hive.h:%d: %s\n", __LINE__, #condition), abort()))

#define HIVEI_SHARD_BYTES 100

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#endif
