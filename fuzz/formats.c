// hive.h's half of check_formats.py.
//
//   formats           reads a msgpack array of binaries, and prints a line of JSON for each:
//                     null if it starts with no value, or else
//                     [its size, it written anew, the value]
//   formats IN OUT    loads an identity file, saves it again, and prints its id

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include <stdio.h>

#include "msgpack.h"

static void print_hex(const uint8_t *data, size_t size) {
    for (size_t i = 0; i < size; i++) {
        printf("%02x", data[i]);
    }
}

static void describe_case(hive_bytes bytes) {
    static uint8_t copy[4 << 20];
    static char json[32 << 20];
    const char *problem = msgpack_check(bytes.data, bytes.size);
    if (problem) {
        fprintf(stderr, "%s\n", problem);
        exit(1);
    }
    hive_reader in = hive_reader_make(bytes.data, bytes.size);
    if (hive_read_json(&in, json, sizeof json, NULL) != HIVE_OK) {
        puts("null");
        return;
    }
    hive_writer out = hive_writer_make(copy, sizeof copy);
    in = hive_reader_make(bytes.data, in.offset);
    msgpack_copy(&out, &in);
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
