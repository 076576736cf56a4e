// The sums and the codecs against memcpy, on tensors that no cache holds. A rate counts the bytes
// of one f32 tensor, and for a sum those of all its inputs, as memcpy's counts what it reads.

#define HIVE_IMPLEMENTATION
#include "../../hive.h"

#include "values.h"

#define TENSOR_BYTES (128 * MIB)
#define TENSOR_COUNT (TENSOR_BYTES / sizeof(float))

enum {
    MAX_INPUTS = 8,
    TURNS = 7
};

typedef struct {
    const char *name;
    enum {
        COPY,
        SUM,
        ENCODE,
        DECODE // what the step before has encoded
    } action;
    int inputs;
    hive_codec codec;
    double tolerance; // as a part of the values' range
} step;

static const step steps[] = {
    {"memcpy", COPY, 1, HIVE_CODEC_NONE, 0},
    {"mean of 2", SUM, 2, HIVE_CODEC_NONE, 0},
    {"mean of 4", SUM, 4, HIVE_CODEC_NONE, 0},
    {"mean of 8", SUM, 8, HIVE_CODEC_NONE, 0},
    {"bf16 encode", ENCODE, 1, HIVE_CODEC_BF16, 0},
    {"bf16 decode", DECODE, 1, HIVE_CODEC_BF16, 1.0 / 256},
    {"16-bit encode", ENCODE, 1, HIVE_CODEC_16BIT, 0},
    {"16-bit decode", DECODE, 1, HIVE_CODEC_16BIT, 1.0 / 65535},
    {"8-bit encode", ENCODE, 1, HIVE_CODEC_8BIT, 0},
    {"8-bit decode", DECODE, 1, HIVE_CODEC_8BIT, 1.0 / 255},
    {"4-bit encode", ENCODE, 1, HIVE_CODEC_4BIT, 0},
    {"4-bit decode", DECODE, 1, HIVE_CODEC_4BIT, 1.0 / 15},
};

typedef struct {
    hive_simd simd;
    const void *inputs[MAX_INPUTS];
    void *wire;
    float *out;
} buffers;

static bool run(const step *what, const buffers *with) {
    double weights[MAX_INPUTS];
    switch (what->action) {
    case COPY:
        memcpy(with->out, with->inputs[0], TENSOR_BYTES);
        return true;
    case SUM:
        for (int i = 0; i < what->inputs; i++) {
            weights[i] = 1.0 / what->inputs;
        }
        return hivei_reduce(with->simd, HIVE_F32, with->out, with->inputs, weights, what->inputs,
                            TENSOR_COUNT);
    case ENCODE:
        return hivei_codec_encode(with->simd, what->codec, HIVE_F32, with->wire, with->inputs[0],
                                  TENSOR_COUNT, NULL, NULL);
    default:
        return hivei_codec_decode(with->simd, what->codec, HIVE_F32, with->out, with->wire,
                                  TENSOR_COUNT);
    }
}

// In GB/s. Checking the result, or clearing it, also drives the wire's bytes out of the cache.
static double measure(const step *what, const buffers *with) {
    static const library means = {.result = RESULT_MEAN};
    double start = cpu_ms();
    if (!run(what, with)) {
        fail("%s failed", what->name);
    }
    double ms = cpu_ms() - start;
    if (what->action == ENCODE) {
        memset(with->out, 0, TENSOR_BYTES);
    } else {
        method used = {.family = what->name,
                       .variant = hive_simd_name(with->simd),
                       .calls = &means,
                       .tolerance = what->tolerance};
        job work = {.size = what->inputs, .count = TENSOR_COUNT, .out = with->out};
        values_check(&used, &work, 0);
    }
    return (double)TENSOR_BYTES * what->inputs / ms / 1e6;
}

int main(void) {
    buffers with = {hivei_simd_best(), {0}, allocate(TENSOR_BYTES), allocate(TENSOR_BYTES)};
    for (int i = 0; i < MAX_INPUTS; i++) {
        job work = {.rank = i, .count = TENSOR_COUNT, .data = allocate(TENSOR_BYTES)};
        values_fill(&work, 0);
        with.inputs[i] = work.data;
    }
    samples rates[COUNT_OF(steps)] = {0};
    for (int turn = 0; turn < TURNS; turn++) {
        for (int i = 0; i < COUNT_OF(steps); i++) {
            samples_add(&rates[i], measure(&steps[i], &with));
        }
    }

    printf("GB/s of f32 read or decoded; %s tensors; %s; medians of %d\n",
           size_label(TENSOR_BYTES).text, hive_simd_name(with.simd), TURNS);
    double copy = samples_median(&rates[0]);
    printf("  %-14s %6s\n", steps[0].name, figure_label(copy).text);
    for (int i = 1; i < COUNT_OF(steps); i++) {
        double rate = samples_median(&rates[i]);
        double least = steps[i].action == SUM ? 0.8 * copy : HIVEI_MIN(5, copy / 3);
        printf("  %-14s %s  %.2f times memcpy\n", steps[i].name,
               verdict(rate, AT_LEAST, least).text, rate / copy);
    }
    return 0;
}
