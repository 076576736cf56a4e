// Writes the checkpoint at --output.

#ifndef COMMAND_OUTPUT_H
#define COMMAND_OUTPUT_H

#include "messages.h"

static int probe_output(const command *given, const hive_bundle *bundle) {
    hive_error error;
    hive_status status = hive_checkpoint_probe(given->values[OPTION_OUTPUT], bundle, &error);
    return status == HIVE_OK ? 0 : complain_of(status, error.message);
}

// Leaves the swarm first, since the node would be silent for as long as the disk takes.
static int save_output(command *given, const hive_bundle *bundle) {
    hive_close(given->node);
    given->node = NULL;
    hive_error error;
    hive_status status = hive_checkpoint_save(given->values[OPTION_OUTPUT], bundle, &error);
    return status == HIVE_OK ? 0 : complain(EXIT_FAILURE, "%s", error.message);
}

static void print_model_hash(const hive_tensor *tensors, size_t count) {
    uint8_t digest[32];
    hive_model_hash(digest, tensors, count);
    printf("sha256 ");
    print_hex(digest);
    putchar('\n');
}

#endif // COMMAND_OUTPUT_H
