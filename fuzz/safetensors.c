// Fuzzes the readers of safetensors files and of their indexes, and the writer with whatever loads.

#include "checked.h"

#include "safetensors.h"

static void require_properties(hive_bytes file) {
    const char *broken = safetensors_check(file);
    if (broken) {
        fprintf(stderr, "%s\n", broken);
        abort();
    }
}

static void parse_index(hive_bytes text) {
    const hive_allocator allocator = {0};
    hive_error error;
    hivei_index index = {.header = {.allocator = &allocator, .error = &error}};
    index.header.scanner.text = hivei_allocate_raw(&allocator, text.size + 1);
    index.header.scanner.size = text.size;
    hivei_copy(index.header.scanner.text, text.data, text.size);
    hivei_index_parse(&index);
    for (size_t i = 0; i < index.pair_count; i++) {
        if (memchr(index.pairs[i].key.data, '/', index.pairs[i].key.size)) {
            abort();
        }
    }
    hivei_index_free(&index);
}

// Few mutations keep a header's size right. So the input is tried as a file, and then as a line
// that is the header, followed by the data.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    require_properties(hivei_bytes(data, size));
    parse_index(hivei_bytes(data, size));
    const uint8_t *line_end = size ? memchr(data, '\n', size) : NULL;
    uint8_t *file = line_end ? malloc(HIVEI_SAFETENSORS_PREFIX + size) : NULL;
    if (file) {
        hivei_store64(file, (uint64_t)(line_end - data) + 1);
        memcpy(file + HIVEI_SAFETENSORS_PREFIX, data, size);
        require_properties(hivei_bytes(file, HIVEI_SAFETENSORS_PREFIX + size));
    }
    free(file);
    return 0;
}
