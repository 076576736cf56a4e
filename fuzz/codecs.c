// Fuzzes the codecs: each input is tried as bytes from a peer and as the values of a tensor, on
// every path that this CPU has.
//
// An input is a codec, a dtype, a weight and a count of elements (1, 1, 1 and 2 bytes), and then
// bytes that repeat for as long as needed.

#include "checked.h"

#define REQUIRE(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))

enum {
    HEADER_SIZE = 5,
    MAX_COUNT = 3 * HIVEI_BLOCK
};

typedef struct {
    hive_codec codec;
    hive_dtype dtype;
    double weights[2];
    size_t count;
    size_t data_size;
    size_t wire_size;
    hive_bytes pattern;
} job;

_Noreturn static void fail(const char *condition, int line) {
    fprintf(stderr, "codecs.c:%d: %s\n", line, condition);
    abort();
}

// Buffers have their exact size, so that the sanitizer sees one byte too many.
static void *repeat(const job *work, size_t from, size_t size) {
    uint8_t *bytes = malloc(HIVEI_MAX(size, 1));
    REQUIRE(bytes);
    for (size_t i = 0; i < size; i++) {
        bytes[i] = work->pattern.data[(from + i) % work->pattern.size];
    }
    return bytes;
}

// Folds an output into a digest, by which the paths are compared.
static void note(uint64_t *digest, const void *output, size_t size) {
    for (size_t i = 0; i < size; i++) {
        *digest = (*digest ^ ((const uint8_t *)output)[i]) * 0x100000001b3U;
    }
}

static bool decode(const job *work, hive_simd simd, const void *wire, uint64_t *digest) {
    void *data = repeat(work, 0, work->data_size);
    bool valid = hivei_codec_decode(simd, work->codec, work->dtype, data, wire, work->count);
    REQUIRE(valid == hivei_codec_valid(simd, work->codec, work->dtype, wire, work->count));
    if (valid) {
        REQUIRE(hivei_all_finite(simd, work->dtype, data, work->count));
        note(digest, data, work->data_size);
    }
    free(data);
    return valid;
}

static void try_as_wire(const job *work, hive_simd simd, uint64_t *digest) {
    void *left = repeat(work, 0, work->wire_size);
    void *right = repeat(work, work->wire_size, work->wire_size);
    void *out = repeat(work, 0, work->wire_size);
    float *residual = calloc(work->count, sizeof(float));
    const void *inputs[] = {left, right};
    bool valid = decode(work, simd, left, digest);
    valid &= decode(work, simd, right, digest);
    REQUIRE(valid == hivei_codec_reduce(simd, work->codec, work->dtype, out, inputs, work->weights,
                                        2, work->count, residual));
    if (valid) {
        REQUIRE(decode(work, simd, out, digest));
        REQUIRE(hivei_all_finite(simd, HIVE_F32, residual, work->count));
        note(digest, out, work->wire_size);
        note(digest, residual, work->count * sizeof(float));
    }
    free(residual);
    free(out);
    free(right);
    free(left);
}

// Encodes three times: without error feedback, with none owed yet, and with what was lost.
static void try_as_values(const job *work, hive_simd simd, uint64_t *digest) {
    void *data = repeat(work, 0, work->data_size);
    void *wire = repeat(work, 0, work->wire_size);
    float *residual = calloc(work->count, sizeof(float));
    bool finite = hivei_all_finite(simd, work->dtype, data, work->count);
    bool narrowed = work->dtype == HIVE_F64 && work->codec != HIVE_CODEC_NONE;
    for (int round = 0; round < 3; round++) {
        float *owed = round ? residual : NULL;
        bool encoded =
            hivei_codec_encode(simd, work->codec, work->dtype, wire, data, work->count, owed, owed);
        REQUIRE(encoded == finite || (finite && narrowed));
        if (!encoded) {
            break;
        }
        REQUIRE(decode(work, simd, wire, digest));
        REQUIRE(hivei_all_finite(simd, HIVE_F32, residual, work->count));
        note(digest, wire, work->wire_size);
        note(digest, residual, work->count * sizeof(float));
    }
    free(residual);
    free(wire);
    free(data);
}

static uint64_t try_path(const job *work, hive_simd simd) {
    uint64_t digest = 1;
    try_as_wire(work, simd, &digest);
    try_as_values(work, simd, &digest);
    return digest;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    if (size <= HEADER_SIZE) {
        return 0;
    }
    job work;
    work.codec = (hive_codec)(input[0] % (HIVE_CODEC_4BIT + 1));
    work.dtype = (hive_dtype)(input[1] % (HIVE_F64 + 1));
    work.weights[0] = (input[2] + 1) / 257.0;
    work.weights[1] = 1 - work.weights[0];
    work.count = 1 + (size_t)(input[3] | input[4] << 8) % MAX_COUNT;
    work.data_size = work.count * hive_dtype_size(work.dtype);
    work.wire_size = (size_t)hivei_codec_size(work.codec, work.dtype, work.count);
    work.pattern = hivei_bytes(input + HEADER_SIZE, size - HEADER_SIZE);
    uint64_t expected = try_path(&work, HIVE_SIMD_SCALAR);
    for (hive_simd simd = HIVE_SIMD_SSE2; simd <= HIVE_SIMD_NEON; simd++) {
        REQUIRE(!hivei_simd_available(simd) || try_path(&work, simd) == expected);
    }
    return 0;
}
