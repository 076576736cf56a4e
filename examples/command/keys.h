// `hive keygen` and `hive secret`: a peer's key, and a swarm's secret.

#ifndef COMMAND_KEYS_H
#define COMMAND_KEYS_H

#include "messages.h"

static int run_keygen(command *given) {
    const char *path = given->operands[0] ? given->operands[0] : "identity.pem";
    hive_identity identity;
    hive_error error;
    bool done = given->values[OPTION_SHOW]
                    ? hive_identity_load(&identity, path, &error) == HIVE_OK
                    : hive_identity_generate(&identity, &error) == HIVE_OK &&
                          hive_identity_save(&identity, path, &error) == HIVE_OK;
    if (!done) {
        return complain_of(error.status, error.message);
    }
    print_hex(identity.id.bytes);
    putchar('\n');
    return given->values[OPTION_SHOW] ? 0 : complain(0, "the key is in %s", path);
}

static int run_secret(command *given) {
    (void)given;
    hive_identity random; // its seed is 32 bytes of the system's randomness
    hive_error error;
    if (hive_identity_generate(&random, &error) != HIVE_OK) {
        return complain_of(error.status, error.message);
    }
    print_hex(random.seed);
    putchar('\n');
    return 0;
}

#endif // COMMAND_KEYS_H
