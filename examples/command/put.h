// `hive put`: stores a record.

#ifndef COMMAND_PUT_H
#define COMMAND_PUT_H

#include "open_node.h"

enum {
    MAX_TTL_SECONDS = 366 * 24 * 3600
};

// A MessagePack string, for the caller to free; or NULL, having said why.
static char *pack_text(const char *text, size_t *size) {
    size_t capacity = strlen(text) + 5;
    char *packed = malloc(capacity);
    if (!packed) {
        complain(0, "out of memory");
        return NULL;
    }
    hive_writer writer = hive_writer_make(packed, capacity);
    hive_write_text(&writer, text);
    *size = writer.size;
    return packed;
}

// Likewise, the one value in a file.
static char *read_value(const char *path, size_t *size) {
    char *value = read_file(path, HIVE_MAX_VALUE_BYTES, size);
    if (!value) {
        return NULL;
    }
    hive_reader reader = hive_reader_make(value, *size);
    hive_read_raw(&reader);
    if (reader.status != HIVE_OK || reader.offset < *size) {
        complain(0, "%s is not one MessagePack value: at byte %zu, %s", path, reader.offset,
                 reader.status == HIVE_OK ? "more follows the first" : reader.problem);
        free(value);
        return NULL;
    }
    return value;
}

static int run_put(command *given) {
    const char *text = given->operands[1];
    const char *path = given->values[OPTION_MSGPACK];
    hive_put_options slot = {0};
    slot.subkey = given->values[OPTION_SUBKEY];
    slot.owned = given->values[OPTION_OWNED] != NULL;
    if (!text == !path) {
        return complain(EXIT_USAGE, "put needs either TEXT or --msgpack FILE after the key");
    }
    if (slot.owned && (slot.subkey || !given->values[OPTION_IDENTITY])) {
        return complain(EXIT_USAGE, "--owned needs --identity, and no --subkey");
    }
    if (parse_seconds(given, OPTION_TTL, MAX_TTL_SECONDS, &slot.lifetime_ms)) {
        return EXIT_USAGE;
    }
    size_t size = 0;
    char *value = text ? pack_text(text, &size) : read_value(path, &size);
    int code = value ? open_node(given, true) : EXIT_FAILURE;
    if (!code) {
        hive_op *op = hive_dht_put(given->node, given->operands[0], value, size, &slot);
        code = await(op);
        if (!code) {
            int replicas = hive_dht_replicas(op, 0);
            printf("stored on %d %s\n", replicas, plural((size_t)replicas, "peer", "peers"));
        }
        hive_op_free(op);
    }
    free(value);
    return code;
}

#endif // COMMAND_PUT_H
