// Every contender, each named FAMILY/VARIANT. Gloo and Open MPI come with -DBENCH_PEERS.

#ifndef ROSTER_H
#define ROSTER_H

#include "with_hive.h"
#include "with_sockets.h"

#ifdef BENCH_PEERS
#include "with_gloo.h"
#include "with_mpi.h"
#endif

// Two roundings, each to the nearest of 256 levels, which may be shifted by half a step.
#define ROSTER_8BIT_ERROR (2.0 / 255)

#define ROSTER_ENTRY(family, variant, calls, algorithm, options, in_place, tolerance)              \
    { family, variant, calls, algorithm, options, in_place, tolerance, NULL }

#define ROSTER_HIVE(family, ...)                                                                   \
    ROSTER_ENTRY(family, "epoll", &swarm_library, HIVE_BACKEND_EPOLL, __VA_ARGS__),                \
        ROSTER_ENTRY(family, "io_uring", &swarm_library, HIVE_BACKEND_IO_URING, __VA_ARGS__)

#define ROSTER_GLOO(variant, algorithm)                                                            \
    ROSTER_ENTRY("gloo", variant, &gloo_library, algorithm, 0, true, 0)

#define ROSTER_MPI(variant, algorithm)                                                             \
    ROSTER_ENTRY("mpi", variant, &mpi_library, algorithm, 0, false, 0),                            \
        ROSTER_ENTRY("mpi", variant "-in-place", &mpi_library, algorithm, 0, true, 0)

static contender roster[] = {
    ROSTER_ENTRY("bare", "sockets", &sockets_library, 0, 0, false, 0),
#ifdef BENCH_PEERS
    ROSTER_GLOO("ring", GLUE_RING),
    ROSTER_GLOO("bcube", GLUE_BCUBE),
    ROSTER_GLOO("ring-whole", GLUE_RING_WHOLE),
    ROSTER_GLOO("ring-chunked", GLUE_RING_CHUNKED),
    ROSTER_GLOO("halving-doubling", GLUE_HALVING_DOUBLING),
    ROSTER_GLOO("bcube-registered", GLUE_BCUBE_REGISTERED),
    ROSTER_MPI("default", 0),
    ROSTER_MPI("linear", 1),
    ROSTER_MPI("reduce-broadcast", 2),
    ROSTER_MPI("recursive-doubling", 3),
    ROSTER_MPI("ring", 4),
    ROSTER_MPI("segmented-ring", 5),
    ROSTER_MPI("rabenseifner", 6),
#endif
    ROSTER_HIVE("plaintext", SWARM_PLAINTEXT, false, 0),
    ROSTER_HIVE("in-place", SWARM_PLAINTEXT, true, 0),
    ROSTER_HIVE("encrypted", 0, false, 0),
    ROSTER_HIVE("8-bit", SWARM_8BIT, false, ROSTER_8BIT_ERROR),
    ROSTER_HIVE("measured", SWARM_MEASURED, false, 0),
    ROSTER_HIVE("measured-8-bit", SWARM_MEASURED | SWARM_8BIT, false, ROSTER_8BIT_ERROR),
};

enum {
    ROSTER_SIZE = COUNT_OF(roster)
};

static label roster_name(int entry) {
    label name;
    snprintf(name.text, sizeof name.text, "%s/%s", roster[entry].family, roster[entry].variant);
    return name;
}

// `name` is a whole name or a family.
static bool roster_matches(int entry, const char *name) {
    return strcasecmp(name, roster[entry].family) == 0 ||
           strcasecmp(name, roster_name(entry).text) == 0;
}

#endif
