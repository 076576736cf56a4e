// Fuzzes the MessagePack reader, the writer and the JSON printer.

#include "checked.h"

#include "msgpack.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *broken = msgpack_check(data, size);
    if (broken) {
        fprintf(stderr, "%s\n", broken);
        abort();
    }
    return 0;
}
