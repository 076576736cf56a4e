// Reads input files: bytes, text, a list of ids, and a secret.

#ifndef COMMAND_INPUT_H
#define COMMAND_INPUT_H

#include "arguments.h"

#include <errno.h>

enum {
    MAX_SECRET_FILE_BYTES = 64 << 10,
    MAX_ALLOW_FILE_BYTES = 64 << 20
};

// The whole file and then a zero, for the caller to free; or NULL, having said why. "-" is stdin.
static char *read_file(const char *path, size_t limit, size_t *size) {
    FILE *file = strcmp(path, "-") == 0 ? stdin : system_open(path, "rb");
    char *data = file ? malloc(limit + 1) : NULL;
    *size = data ? fread(data, 1, limit + 1, file) : 0;
    bool failed = !data || ferror(file);
    if (failed) {
        complain(0, "can't read %s: %s", path, strerror(errno));
    } else if (*size > limit) {
        complain(0, "%s is over the limit of %zu bytes", path, limit);
    }
    if (file && file != stdin) {
        fclose(file);
    }
    if (failed || *size > limit) {
        free(data);
        return NULL;
    }
    data[*size] = '\0';
    return data;
}

// The same, for a file with no zero byte.
static char *read_text(const char *path, size_t limit) {
    size_t size = 0;
    char *text = read_file(path, limit, &size);
    if (!text) {
        return NULL;
    }
    if (strlen(text) < size) {
        complain(0, "%s holds a zero byte: it must be text, saved as UTF-8", path);
        free(text);
        return NULL;
    }
    return text;
}

static const char *skip_byte_order_mark(const char *text) {
    return strncmp(text, "\xef\xbb\xbf", 3) == 0 ? text + 3 : text;
}

static bool parse_id(const char *text, size_t length, hive_id *id) {
    if (length != 2 * sizeof id->bytes || strspn(text, "0123456789abcdefABCDEF") != length) {
        return false;
    }
    for (size_t i = 0; i < sizeof id->bytes; i++) {
        char pair[3] = {text[2 * i], text[2 * i + 1], '\0'};
        id->bytes[i] = (uint8_t)strtoul(pair, NULL, 16);
    }
    return true;
}

// `ids` has room for all that the text can hold.
static int parse_ids(const char *path, const char *text, hive_id *ids, size_t *count) {
    for (size_t line = 1; *text;) {
        size_t length = strcspn(text, *text == '#' ? "\r\n" : " \t\r\n,#");
        if (length > 0 && *text != '#' && !parse_id(text, length, &ids[(*count)++])) {
            return complain(EXIT_FAILURE,
                            "%s, line %zu: expected an id of 64 hex digits, as hive keygen prints "
                            "it, or a comment after #",
                            path, line);
        }
        line += *text == '\n' || (*text == '\r' && text[1] != '\n');
        text += length > 0 ? length : 1;
    }
    // To the library, an empty list means everyone.
    return *count > 0 ? 0 : complain(EXIT_FAILURE, "%s lists no id", path);
}

// The caller frees *ids, even after a failure.
static int read_ids(const char *path, hive_id **ids, size_t *count) {
    char *text = read_text(path, MAX_ALLOW_FILE_BYTES);
    if (!text) {
        return EXIT_FAILURE;
    }
    *ids = calloc(strlen(text) / (2 * sizeof **ids) + 1, sizeof **ids);
    int code = *ids ? parse_ids(path, skip_byte_order_mark(text), *ids, count)
                    : complain(EXIT_FAILURE, "out of memory");
    free(text);
    return code;
}

// The bytes stay as they are, so that HIVE_SECRET=$(cat FILE) is the same secret: the library trims
// both. The caller frees *secret, even after a failure.
static int read_secret(const char *path, char **secret) {
    *secret = read_text(path, MAX_SECRET_FILE_BYTES);
    if (*secret && is_blank(skip_byte_order_mark(*secret))) {
        return complain(EXIT_FAILURE, "%s is empty; hive secret prints a secret for it", path);
    }
    return *secret ? 0 : EXIT_FAILURE;
}

#endif // COMMAND_INPUT_H
