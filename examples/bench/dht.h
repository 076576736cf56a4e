// What dht.c needs of a DHT. Every node runs on threads of its own, and every call waits.

#ifndef BENCH_DHT_H
#define BENCH_DHT_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    DHT_VALUE_BYTES = 64
};

// Nodes are never closed: each swarm has a process of its own.
typedef struct {
    const char *name;
    // A node on 127.0.0.1 that has joined through `seed`, which is NULL for the first; or NULL.
    void *(*open)(void *seed);
    bool (*put)(void *node, const char *key, const uint8_t value[DHT_VALUE_BYTES]);
    // Asks every replica, and says whether the result was exactly this value.
    bool (*get)(void *node, const char *key, const uint8_t value[DHT_VALUE_BYTES]);
} dht_library;

extern const dht_library opendht_library;

#ifdef __cplusplus
}
#endif

#endif // BENCH_DHT_H
