// Fuzzes the safetensors reader, and the writer with whatever loads.

#include "checked.h"

#include "safetensors.h"

static void require_properties(hive_bytes file) {
    const char *broken = safetensors_check(file);
    if (broken) {
        fprintf(stderr, "%s\n", broken);
        abort();
    }
}

// Few mutations keep a header's size right. So the input is tried as a file, and then as a line
// that is the header, followed by the data.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    require_properties(hivei_bytes(data, size));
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
