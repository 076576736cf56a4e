// Edits to one message. They know MessagePack, also inside binaries, so a message that was edited
// mostly still parses, and reaches the code that acts on it.

#ifndef EDIT_H
#define EDIT_H

typedef enum {
    // These change a field, or act as EDIT_BYTES where the message is no MessagePack.
    EDIT_NUDGE,   // a number moves a little, a bit flips, or an id becomes another peer's
    EDIT_EXTREME, // a number becomes a limit, and anything else changes its length
    EDIT_REPLACE, // by bytes of the edit
    // These change the bytes.
    EDIT_BYTES,
    EDIT_RESIZE,
    // These leave the bytes alone, and tamper.h carries them out.
    EDIT_DROP,
    EDIT_REPEAT,
    EDIT_REPLAY, // an earlier message comes first
    EDIT_HEADER,
    EDIT_WIRE, // the receiver of a frame sends one back; a datagram changes after it is sealed
    EDIT_HANG_UP,
    EDIT_PAUSE,
    EDIT_KINDS
} edit_kind;

// Any bytes are an edit.
typedef struct {
    uint8_t message[2]; // which one of the run, little-endian
    uint8_t kind;
    uint8_t field;
    uint8_t again; // above 247, up to 8 later messages of that size and receiver get it too
    uint8_t choice;
    uint8_t bytes[10];
} edit;

enum {
    EDIT_MAX_DEPTH = 8
};

typedef struct {
    const edit *change;
    hive_id other_id;
    size_t fields; // that have been passed
    size_t target;
} editor;

static uint64_t edit_extreme_integer(const edit *change) {
    static const uint8_t powers[] = {0, 1, 2, 3, 8, 10, 16, 20, 24, 31, 32, 40, 53, 62, 63, 64};
    uint8_t power = powers[change->bytes[0] % HIVEI_COUNT(powers)];
    return (power < 64 ? (uint64_t)1 << power : 0) - (change->bytes[1] & 1);
}

static double edit_extreme_float(const edit *change) {
    const double values[] = {
        0,      -1,      5e-324,          1e-300,           1e-9, 1e9, 1e19, 3e38, 1e300,
        -1e300, 1.7e308, __builtin_inf(), __builtin_nan("")};
    return values[change->bytes[0] % HIVEI_COUNT(values)];
}

// A little more or less than `size`, or anything up to twice that.
static size_t edit_size(const edit *change, size_t size) {
    size_t step = 1 + change->bytes[0] % 4;
    if (change->choice % 3 == 0) {
        return hivei_load32(change->bytes) % (2 * size + 2);
    }
    return change->choice % 3 == 1 ? size + step : size - HIVEI_MIN(size, step);
}

// Writes `size` bytes, going round `bytes`.
static void edit_write_cycle(hive_writer *out, hive_bytes bytes, size_t size) {
    bytes = bytes.size ? bytes : hivei_bytes_of_text("\x1b%n");
    for (size_t at = 0; at < size; at += bytes.size) {
        hive_write_raw(out, bytes.data, HIVEI_MIN(bytes.size, size - at));
    }
}

static void edit_array_length(const edit *change, hive_reader *field, hive_writer *out) {
    size_t count = hive_read_array(field);
    size_t length = change->choice < 240 ? edit_size(change, count) : 255U + change->choice % 4;
    hive_reader items = *field;
    hive_write_array(out, length);
    for (size_t i = 0; i < length; i++) {
        items = items.offset == items.size ? *field : items;
        hive_bytes item = count ? hive_read_raw(&items) : hivei_bytes(change->bytes, 1);
        hive_write_raw(out, item.data, item.size);
    }
}

static void edit_text(const editor *work, hive_reader *field, hive_writer *out) {
    const edit *change = work->change;
    bool binary = hive_read_type(field) == HIVE_TYPE_BINARY;
    hive_bytes text = binary ? hive_read_binary(field) : hive_read_string(field);
    uint8_t bytes[2 * HIVEI_INBOX_SIZE];
    hive_writer changed = hive_writer_make(bytes, sizeof bytes);
    if (change->kind % EDIT_KINDS == EDIT_EXTREME || text.size == 0) {
        edit_write_cycle(&changed, text, HIVEI_MIN(edit_size(change, text.size), sizeof bytes));
    } else if (text.size == sizeof(hive_id) && change->choice >= 64) {
        hive_write_raw(&changed, &work->other_id, sizeof(hive_id));
    } else {
        edit_write_cycle(&changed, text, HIVEI_MIN(text.size, sizeof bytes));
        bytes[hivei_load32(change->bytes) % changed.size] ^= 1 << change->choice % 8;
    }
    if (binary) {
        hive_write_binary(out, bytes, changed.size);
    } else {
        hive_write_string(out, (const char *)bytes, changed.size);
    }
}

static void edit_field(const editor *work, hive_bytes encoded, hive_writer *out) {
    const edit *change = work->change;
    hive_reader field = hive_reader_make(encoded.data, encoded.size);
    hive_type type = hive_read_type(&field);
    bool nudges = change->kind % EDIT_KINDS == EDIT_NUDGE;
    int step = change->choice % 8 - 4 + (change->choice % 8 >= 4);
    hive_reader own = hive_reader_make(change->bytes, sizeof change->bytes);
    if (change->kind % EDIT_KINDS == EDIT_REPLACE || type == HIVE_TYPE_NIL) {
        hive_bytes value = hive_read_raw(&own);
        hive_write_raw(out, change->bytes, HIVEI_MAX(value.size, 1));
    } else if (type == HIVE_TYPE_BOOL) {
        hive_write_bool(out, !hive_read_bool(&field));
    } else if (type == HIVE_TYPE_UINT) {
        uint64_t nudged = hive_read_uint(&field) + (uint64_t)step;
        hive_write_uint(out, nudges ? nudged : edit_extreme_integer(change));
    } else if (type == HIVE_TYPE_FLOAT) {
        hive_write_double(out,
                          nudges ? hive_read_double(&field) * step : edit_extreme_float(change));
    } else if (type == HIVE_TYPE_STRING || type == HIVE_TYPE_BINARY) {
        edit_text(work, &field, out);
    } else if (type == HIVE_TYPE_ARRAY) {
        edit_array_length(change, &field, out);
    } else {
        hive_write_int(out, (int64_t)edit_extreme_integer(change));
    }
}

// Whether it is one array or map, which other bytes seldom are by chance.
static bool edit_is_nested(hive_bytes bytes) {
    hive_reader reader = hive_reader_make(bytes.data, bytes.size);
    hive_type type = hive_read_type(&reader);
    return (type == HIVE_TYPE_ARRAY || type == HIVE_TYPE_MAP) && hivei_is_one_value(bytes);
}

// Copies one value, and edits the field in it that has the number `target`.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than EDIT_MAX_DEPTH
static void edit_walk(editor *work, hive_bytes value, int depth, hive_writer *out) {
    hive_reader reader = hive_reader_make(value.data, value.size);
    hive_type type = depth < EDIT_MAX_DEPTH ? hive_read_type(&reader) : HIVE_TYPE_NONE;
    hive_bytes inner = type == HIVE_TYPE_BINARY ? hive_read_binary(&reader) : hivei_bytes(NULL, 0);
    if (work->fields++ == work->target) {
        edit_field(work, value, out);
    } else if (type == HIVE_TYPE_ARRAY || type == HIVE_TYPE_MAP) {
        size_t count =
            type == HIVE_TYPE_MAP ? 2 * hive_read_map(&reader) : hive_read_array(&reader);
        hive_write_raw(out, value.data, reader.offset);
        for (size_t i = 0; i < count; i++) {
            edit_walk(work, hive_read_raw(&reader), depth + 1, out);
        }
    } else if (edit_is_nested(inner)) {
        uint8_t bytes[2 * HIVEI_INBOX_SIZE];
        hive_writer nested = hive_writer_make(bytes, sizeof bytes);
        edit_walk(work, inner, depth + 1, &nested);
        hive_write_binary(out, bytes, nested.status == HIVE_OK ? nested.size : 0);
    } else {
        hive_write_raw(out, value.data, value.size);
    }
}

static void edit_fields(editor *work, hive_bytes value, hive_writer *out) {
    hive_writer nowhere = hive_writer_make(NULL, 0);
    work->target = SIZE_MAX;
    edit_walk(work, value, 0, &nowhere);
    work->target = work->change->field % work->fields;
    work->fields = 0;
    edit_walk(work, value, 0, out);
}

// Half of the time it writes a float, at a place where a tensor has one.
static void edit_overwrite(const edit *change, uint8_t *bytes, size_t size) {
    size_t at = size ? change->field % size : 0;
    if (change->choice % 2 == 0) {
        double wide = edit_extreme_float(change);
        float value = wide > 3e38 || wide < -3e38 ? __builtin_inff() : (float)wide;
        at -= at % sizeof value;
        hivei_copy(bytes + at, &value, HIVEI_MIN(sizeof value, size - at));
    } else {
        hivei_copy(bytes + at, change->bytes, HIVEI_MIN(1U + change->choice / 2 % 8, size - at));
    }
}

// The edited message, in memory of exactly its size, which the caller frees. An edit that would
// make it longer than `most` is not made.
static hivei_slice edit_apply(const edit *change, const hive_id *other_id, hive_bytes message,
                              size_t most) {
    uint8_t *bytes = sim_allocate(most);
    hive_writer out = hive_writer_make(bytes, most);
    hive_reader reader = hive_reader_make(message.data, message.size);
    hive_bytes value = hive_read_raw(&reader);
    edit_kind kind = (edit_kind)(change->kind % EDIT_KINDS);
    if (kind < EDIT_BYTES && edit_is_nested(value)) {
        editor work = {.change = change, .other_id = *other_id};
        edit_fields(&work, value, &out);
        hive_write_raw(&out, message.data + value.size, message.size - value.size);
    } else if (kind == EDIT_RESIZE) {
        edit_write_cycle(&out, message, edit_size(change, message.size));
    } else {
        hive_write_raw(&out, message.data, message.size);
        if (kind <= EDIT_BYTES && out.status == HIVE_OK) {
            edit_overwrite(change, bytes, out.size);
        }
    }
    message = out.status == HIVE_OK ? hivei_written(&out) : message;
    hivei_slice edited = {sim_allocate(HIVEI_MAX(message.size, 1)), message.size};
    hivei_copy(edited.data, message.data, message.size);
    free(bytes);
    return edited;
}

#endif // EDIT_H
