// Every method, each named FAMILY/VARIANT. Gloo and Open MPI come with -DBENCH_PEERS.

#ifndef ALL_METHODS_H
#define ALL_METHODS_H

#include "with_hive.h"
#include "with_sockets.h"

#ifdef BENCH_PEERS
#include "with_gloo.h"
#include "with_mpi.h"
#endif

// Two roundings, each to the nearest of 256 levels, which may be shifted by half a step.
#define METHOD_8BIT_ERROR (2.0 / 255)

#define METHOD_ENTRY(family, variant, calls, algorithm, options, in_place, tolerance)              \
    { family, variant, calls, algorithm, options, in_place, tolerance, NULL }

#define METHOD_HIVE(family, ...)                                                                   \
    METHOD_ENTRY(family, "epoll", &swarm_library, HIVE_BACKEND_EPOLL, __VA_ARGS__),                \
        METHOD_ENTRY(family, "io_uring", &swarm_library, HIVE_BACKEND_IO_URING, __VA_ARGS__)

#define METHOD_GLOO(variant, algorithm)                                                            \
    METHOD_ENTRY("gloo", variant, &gloo_library, algorithm, 0, true, 0)

#define METHOD_MPI(variant, algorithm)                                                             \
    METHOD_ENTRY("mpi", variant, &mpi_library, algorithm, 0, false, 0),                            \
        METHOD_ENTRY("mpi", variant "-in-place", &mpi_library, algorithm, 0, true, 0)

static method all_methods[] = {
    METHOD_ENTRY("bare", "sockets", &sockets_library, 0, 0, false, 0),
#ifdef BENCH_PEERS
    METHOD_GLOO("ring", WRAPPER_RING),
    METHOD_GLOO("bcube", WRAPPER_BCUBE),
    METHOD_GLOO("ring-whole", WRAPPER_RING_WHOLE),
    METHOD_GLOO("ring-chunked", WRAPPER_RING_CHUNKED),
    METHOD_GLOO("halving-doubling", WRAPPER_HALVING_DOUBLING),
    METHOD_GLOO("bcube-registered", WRAPPER_BCUBE_REGISTERED),
    METHOD_MPI("default", 0),
    METHOD_MPI("linear", 1),
    METHOD_MPI("reduce-broadcast", 2),
    METHOD_MPI("recursive-doubling", 3),
    METHOD_MPI("ring", 4),
    METHOD_MPI("segmented-ring", 5),
    METHOD_MPI("rabenseifner", 6),
#endif
    METHOD_HIVE("plaintext", SWARM_PLAINTEXT, false, 0),
    METHOD_HIVE("in-place", SWARM_PLAINTEXT, true, 0),
    METHOD_HIVE("encrypted", 0, false, 0),
    METHOD_HIVE("default", 0, true, 0), // encrypted, and in place
    METHOD_HIVE("8-bit", SWARM_8BIT, false, METHOD_8BIT_ERROR),
    METHOD_HIVE("measured", SWARM_MEASURED, false, 0),
    METHOD_HIVE("measured-8-bit", SWARM_MEASURED | SWARM_8BIT, false, METHOD_8BIT_ERROR),
};

enum {
    METHOD_COUNT = COUNT_OF(all_methods)
};

static label method_name(int entry) {
    label name;
    snprintf(name.text, sizeof name.text, "%s/%s", all_methods[entry].family,
             all_methods[entry].variant);
    return name;
}

// `name` is a whole name or a family.
static bool method_matches(int entry, const char *name) {
    return strcasecmp(name, all_methods[entry].family) == 0 ||
           strcasecmp(name, method_name(entry).text) == 0;
}

#endif
