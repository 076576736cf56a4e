// `hive get`: prints a record as JSON.

#ifndef COMMAND_GET_H
#define COMMAND_GET_H

#include "open_node.h"

#include <inttypes.h>

static int print_json(const void *value, size_t size) {
    hive_reader reader = hive_reader_make(value, size);
    size_t length = 0;
    hive_read_json(&reader, NULL, 0, &length);
    char *json = malloc(length + 1);
    hive_status status = json ? hive_read_json(&reader, json, length + 1, NULL) : HIVE_E_MEMORY;
    if (status == HIVE_OK) {
        fputs(json, stdout);
    }
    free(json);
    return status == HIVE_OK ? 0 : complain_of(status, hive_status_text(status));
}

// A shared subkey that starts with $ gets another, so that it can't pose as one of the other two.
static int print_slot_name(const hive_record *record) {
    if (record->owned) {
        printf("\"$");
        print_hex(record->writer.bytes);
        printf("\"");
        return 0;
    }
    char name[HIVE_MAX_KEY_BYTES + 2] = "$value";
    if (record->subkey) {
        snprintf(name, sizeof name, "%s%s", record->subkey[0] == '$' ? "$" : "", record->subkey);
    }
    uint8_t packed[sizeof name + 5];
    hive_writer writer = hive_writer_make(packed, sizeof packed);
    hive_write_text(&writer, name);
    return print_json(packed, writer.size);
}

static int print_record(const hive_record *record, bool verbose) {
    if (verbose) {
        printf("{\"writer\":\"");
        print_hex(record->writer.bytes);
        printf("\",\"time_left_ms\":%" PRId64 ",\"value\":", record->time_left_ms);
    }
    int code = print_json(record->value.data, record->value.size);
    fputs(verbose ? "}" : "", stdout);
    return code;
}

static int print_dictionary(const hive_record *records, size_t count, bool verbose) {
    int code = 0;
    for (size_t i = 0; i < count && !code; i++) {
        putchar(i == 0 ? '{' : ',');
        code = print_slot_name(&records[i]);
        putchar(':');
        code = code ? code : print_record(&records[i], verbose);
    }
    putchar('}');
    return code;
}

static int print_records(const command *given, const hive_op *op) {
    const char *subkey = given->values[OPTION_SUBKEY];
    bool verbose = given->values[OPTION_VERBOSE] != NULL;
    size_t count = 0;
    const hive_record *records = hive_dht_records(op, 0, &count);
    const hive_record *single =
        count == 1 && !subkey && !records->subkey && !records->owned ? records : NULL;
    for (size_t i = 0; i < count && subkey; i++) {
        if (records[i].subkey && strcmp(records[i].subkey, subkey) == 0) {
            single = &records[i];
        }
    }
    if (subkey && !single) {
        return complain(EXIT_FAILURE, "\"%s\" has no subkey \"%s\"", given->operands[0], subkey);
    }
    int code = single ? print_record(single, verbose) : print_dictionary(records, count, verbose);
    putchar('\n');
    return code;
}

static int run_get(command *given) {
    int code = open_node(given, true);
    if (!code) {
        hive_op *op = hive_dht_get(given->node, given->operands[0], NULL);
        code = await(op);
        code = code ? code : print_records(given, op);
        hive_op_free(op);
    }
    return code;
}

#endif // COMMAND_GET_H
