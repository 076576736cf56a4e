// What must hold when the MessagePack codec meets any bytes. The fuzz target and the tests share
// it. Include it after the implementation of hive.h.

#ifndef FUZZ_MSGPACK_H
#define FUZZ_MSGPACK_H

// NOLINTBEGIN(misc-no-recursion): values nest no deeper than HIVE_MAX_DEPTH

// Copies one value through the typed calls, which gives it its shortest encoding.
static void msgpack_copy(hive_writer *writer, hive_reader *reader) {
    size_t items = 0;
    hive_bytes bytes;
    switch (hive_read_type(reader)) {
    case HIVE_TYPE_NONE:
    case HIVE_TYPE_NIL:
        hive_read_nil(reader);
        hive_write_nil(writer);
        break;
    case HIVE_TYPE_BOOL:
        hive_write_bool(writer, hive_read_bool(reader));
        break;
    case HIVE_TYPE_INT:
        hive_write_int(writer, hive_read_int(reader));
        break;
    case HIVE_TYPE_UINT:
        hive_write_uint(writer, hive_read_uint(reader));
        break;
    case HIVE_TYPE_FLOAT:
        if (reader->data[reader->offset] == HIVEI_MSGPACK_FLOAT32) {
            hive_write_float(writer, (float)hive_read_double(reader));
        } else {
            hive_write_double(writer, hive_read_double(reader));
        }
        break;
    case HIVE_TYPE_STRING:
        bytes = hive_read_string(reader);
        hive_write_string(writer, (const char *)bytes.data, bytes.size);
        break;
    case HIVE_TYPE_BINARY:
        bytes = hive_read_binary(reader);
        hive_write_binary(writer, bytes.data, bytes.size);
        break;
    case HIVE_TYPE_ARRAY:
        items = hive_read_array(reader);
        hive_write_array(writer, items);
        break;
    case HIVE_TYPE_MAP:
        items = 2 * hive_read_map(reader);
        hive_write_map(writer, items / 2);
        break;
    case HIVE_TYPE_EXT: {
        int8_t type = 0;
        bytes = hive_read_ext(reader, &type);
        hive_write_ext(writer, type, bytes.data, bytes.size);
        break;
    }
    case HIVE_TYPE_TIMESTAMP: {
        uint32_t nanoseconds = 0;
        int64_t seconds = hive_read_timestamp(reader, &nanoseconds);
        hive_write_timestamp(writer, seconds, nanoseconds);
        break;
    }
    }
    for (size_t i = 0; i < items; i++) {
        msgpack_copy(writer, reader);
    }
}

// -- The grammar of RFC 8259, without white space. Each steps past what it recognizes. --

static bool json_word(const char **at, const char *word) {
    bool found = strncmp(*at, word, strlen(word)) == 0;
    *at += found ? strlen(word) : 0;
    return found;
}

static bool json_digits(const char **at) {
    size_t count = strspn(*at, "0123456789");
    *at += count;
    return count > 0;
}

static bool json_number(const char **at) {
    json_word(at, "-");
    if (!json_word(at, "0") && !json_digits(at)) {
        return false;
    }
    if (json_word(at, ".") && !json_digits(at)) {
        return false;
    }
    return !(json_word(at, "e+") || json_word(at, "e-")) || json_digits(at);
}

// Stricter than JSON: whatever could mislead a terminal must be escaped.
static bool json_character(const char **at) {
    if (json_word(at, "\\u")) {
        for (int i = 0; i < 4; i++, ++*at) {
            if (!**at || !strchr("0123456789abcdef", **at)) {
                return false;
            }
        }
        return true;
    }
    if (json_word(at, "\\")) {
        return **at && strchr("\"\\/bfnrt", *(*at)++);
    }
    uint32_t character = 0;
    size_t length = hivei_utf8_next((const uint8_t *)*at, 4, &character); // it stops at the zero
    *at += length;
    return length > 0 && !hivei_is_control(character);
}

static bool json_string(const char **at) {
    bool valid = json_word(at, "\"");
    while (valid && !json_word(at, "\"")) {
        valid = json_character(at);
    }
    return valid;
}

static bool json_value(const char **at) {
    bool object = json_word(at, "{");
    if (!object && !json_word(at, "[")) {
        return json_word(at, "null") || json_word(at, "true") || json_word(at, "false") ||
               (**at == '"' ? json_string(at) : json_number(at));
    }
    const char *end = object ? "}" : "]";
    if (json_word(at, end)) {
        return true;
    }
    do {
        if ((object && !(json_string(at) && json_word(at, ":"))) || !json_value(at)) {
            return false;
        }
    } while (json_word(at, ","));
    return json_word(at, end);
}

// NOLINTEND(misc-no-recursion)

// The buffers are of the exact size, so that a sanitizer sees one byte too many.
static const char *msgpack_check_json(hive_bytes value) {
    size_t length = 0;
    hive_reader reader = hive_reader_make(value.data, value.size);
    hive_read_json(&reader, NULL, 0, &length);
    if (length == 0 || length > 10 * value.size) {
        return "the size of the JSON is out of proportion";
    }
    char *text = malloc(length + 1);
    const char *at = text;
    bool valid = text && hive_read_json(&reader, text, length, NULL) == HIVE_E_LIMIT &&
                 hive_read_json(&reader, text, length + 1, NULL) == HIVE_OK && json_value(&at) &&
                 at == text + length && *at == '\0';
    free(text);
    return valid ? NULL : "the JSON is invalid, or not of the measured length";
}

static const char *msgpack_check_copy(hive_bytes value) {
    hive_reader reader = hive_reader_make(value.data, value.size);
    hive_writer measure = hive_writer_make(NULL, 0);
    msgpack_copy(&measure, &reader);
    if (reader.status != HIVE_OK || reader.offset != value.size) {
        return "reading and skipping disagree";
    }
    if (measure.size == 0 || measure.size > value.size) {
        return "the writer's encoding is not the shortest";
    }
    hive_writer first = hive_writer_make(malloc(measure.size), measure.size);
    hive_writer second = hive_writer_make(malloc(measure.size), measure.size);
    reader = hive_reader_make(value.data, value.size);
    msgpack_copy(&first, &reader);
    reader = hive_reader_make(first.data, first.size);
    msgpack_copy(&second, &reader);
    bool same = first.status == HIVE_OK && first.size == measure.size &&
                hivei_bytes_equal(hivei_written(&first), hivei_written(&second));
    free(first.data);
    free(second.data);
    return same ? NULL : "a copy of a copy differs";
}

// The promise that the codec broke on these bytes, or NULL.
static const char *msgpack_check(const uint8_t *data, size_t size) {
    hive_reader reader = hive_reader_make(data, size);
    hive_bytes value = hive_read_raw(&reader);
    if (reader.offset > size) {
        return "the reader went past the end";
    }
    if (reader.status == HIVE_OK) {
        const char *broken = msgpack_check_copy(value);
        return broken ? broken : msgpack_check_json(value);
    }
    hive_reader printer = hive_reader_make(data, size);
    char text[2] = "?";
    bool refused = hive_read_json(&printer, text, sizeof text, NULL) == reader.status && !text[0];
    return refused && value.size == 0 && reader.problem[0] ? NULL : "an error was not reported";
}

#endif
