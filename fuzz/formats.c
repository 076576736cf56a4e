// hive.h's half of check_formats.py.
//
//   formats           reads a msgpack array of binaries, and prints a line of JSON for each: null
//   if
//                     it starts with no value, or else [its size, it written anew, the value]
//   formats IN OUT    loads an identity file, saves it again, and prints its id

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include <stdio.h>

// Reads one item as its own type, and writes that. What an array or a map holds follows it.
static void copy_item(hive_reader *in, hive_writer *out) {
    hive_bytes bytes;
    int8_t ext_type = 0;
    uint32_t nanoseconds = 0;
    switch (hive_read_type(in)) {
    case HIVE_TYPE_NONE:
    case HIVE_TYPE_NIL:
        hive_read_nil(in);
        hive_write_nil(out);
        break;
    case HIVE_TYPE_BOOL:
        hive_write_bool(out, hive_read_bool(in));
        break;
    case HIVE_TYPE_INT:
        hive_write_int(out, hive_read_int(in));
        break;
    case HIVE_TYPE_UINT:
        hive_write_uint(out, hive_read_uint(in));
        break;
    case HIVE_TYPE_FLOAT:
        if (in->data[in->offset] == 0xca) {
            hive_write_float(out, (float)hive_read_double(in));
        } else {
            hive_write_double(out, hive_read_double(in));
        }
        break;
    case HIVE_TYPE_STRING:
        bytes = hive_read_string(in);
        hive_write_string(out, (const char *)bytes.data, bytes.size);
        break;
    case HIVE_TYPE_BINARY:
        bytes = hive_read_binary(in);
        hive_write_binary(out, bytes.data, bytes.size);
        break;
    case HIVE_TYPE_ARRAY:
        hive_write_array(out, hive_read_array(in));
        break;
    case HIVE_TYPE_MAP:
        hive_write_map(out, hive_read_map(in));
        break;
    case HIVE_TYPE_EXT:
        bytes = hive_read_ext(in, &ext_type);
        hive_write_ext(out, ext_type, bytes.data, bytes.size);
        break;
    case HIVE_TYPE_TIMESTAMP: {
        int64_t seconds = hive_read_timestamp(in, &nanoseconds);
        hive_write_timestamp(out, seconds, nanoseconds);
        break;
    }
    }
}

static void print_hex(const uint8_t *data, size_t size) {
    for (size_t i = 0; i < size; i++) {
        printf("%02x", data[i]);
    }
}

static void describe_case(hive_bytes bytes) {
    static uint8_t copy[4 << 20];
    static char json[32 << 20];
    hive_reader in = hive_reader_make(bytes.data, bytes.size);
    if (hive_read_json(&in, json, sizeof json, NULL) != HIVE_OK) {
        puts("null");
        return;
    }
    hive_writer out = hive_writer_make(copy, sizeof copy);
    for (in = hive_reader_make(bytes.data, in.offset); in.offset < in.size && !in.status;) {
        copy_item(&in, &out);
    }
    printf("[%zu,\"", in.size);
    print_hex(copy, out.status == HIVE_OK ? out.size : 0);
    printf("\",%s]\n", json);
}

static int describe_cases(void) {
    static uint8_t input[64 << 20];
    hive_reader cases = hive_reader_make(input, fread(input, 1, sizeof input, stdin));
    for (size_t left = hive_read_array(&cases); left > 0; left--) {
        describe_case(hive_read_binary(&cases));
    }
    return cases.status != HIVE_OK;
}

static int resave_identity(const char *from, const char *to) {
    hive_identity identity;
    hive_error error;
    if (hive_identity_load(&identity, from, &error) != HIVE_OK ||
        hive_identity_save(&identity, to, &error) != HIVE_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    print_hex(identity.id.bytes, sizeof identity.id.bytes);
    return 0;
}

int main(int argc, char **argv) {
    if (argc != 1 && argc != 3) {
        fprintf(stderr, "usage: formats [IN OUT]\n");
        return 2;
    }
    return argc == 1 ? describe_cases() : resave_identity(argv[1], argv[2]);
}
