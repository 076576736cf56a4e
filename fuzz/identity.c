// Fuzzes identity files. Few mutations of base64 give DER that is nearly right, so the input is
// tried as a file's text, as DER, and as the same DER in a PEM block, where it must mean the same.

#include "checked.h"

static void require(bool holds, const char *problem) {
    if (!holds) {
        fprintf(stderr, "%s\n", problem);
        abort();
    }
}

// The copy has only the room that the parser is promised, so the sanitizer sees a byte too many.
static const char *parse_text(hive_identity *identity, const void *text, size_t size) {
    char *copy = malloc(size + 1);
    require(copy != NULL, "out of memory");
    hivei_copy(copy, text, size);
    const char *problem = hivei_identity_parse(identity, copy, size);
    free(copy);
    return problem;
}

static const char *parse_as_pem(hive_identity *identity, hive_bytes der) {
    char text[HIVEI_IDENTITY_MAX_FILE] = "-----BEGIN PRIVATE KEY-----\r\n";
    char *end = text + strlen(text);
    for (size_t at = 0; at < der.size; at += 3) {
        uint8_t group[3] = {0};
        size_t size = HIVEI_MIN(der.size - at, sizeof group);
        memcpy(group, der.data + at, size);
        hivei_base64_encode(end, group, sizeof group);
        memset(end + size + 1, '=', sizeof group - size);
        end += 4;
    }
    snprintf(end, sizeof text - (size_t)(end - text), "\r\n-----END PRIVATE KEY-----");
    return parse_text(identity, text, strlen(text));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    hive_identity direct;
    hive_identity wrapped;
    parse_text(&direct, data, size);
    hive_bytes der = {data, HIVEI_MIN(size, HIVEI_IDENTITY_MAX_FILE / 2)};
    const char *problem = hivei_identity_parse_der(&direct, der);
    const char *wrapped_problem = parse_as_pem(&wrapped, der);
    require(hivei_bytes_equal(hivei_bytes_of_text(problem), hivei_bytes_of_text(wrapped_problem)),
            "base64 changed the verdict");
    require(problem || memcmp(&direct, &wrapped, sizeof direct) == 0, "base64 changed the key");
    return 0;
}
