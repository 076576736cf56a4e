// What `hive average` can't average, and so must be the same in every file: tensors that are not
// floats, and the infinities in those that are. Counters are exempt.
//
// A mean of scales beside one peer's own int8 weights would be no peer's model, and not their mean.

#ifndef COMMAND_COMPARE_H
#define COMMAND_COMPARE_H

#include "messages.h"

enum {
    DIGEST_BYTES = 32,
    MAX_NAMED_DIFFERENCES = 5
};

typedef enum {
    ELEMENT_FINITE,
    ELEMENT_PLUS_INFINITY,
    ELEMENT_MINUS_INFINITY,
    ELEMENT_NAN
} element_kind;

typedef struct {
    const hive_tensor *tensor;
    uint8_t *kinds; // an element_kind for each element, if the tensor has an infinity; or NULL
    uint8_t digest[DIGEST_BYTES]; // of what must be the same
} compared_tensor;

static bool is_float(const hive_tensor *tensor) {
    return tensor->dtype <= HIVE_F64;
}

// One integer, such as num_batches_tracked. A zero point belongs to the scale beside it.
static bool is_counter(const hive_tensor *tensor) {
    return tensor->dtype >= HIVE_I8 && tensor->dtype <= HIVE_U64 && tensor->count == 1 &&
           !strstr(tensor->name, "zero_point");
}

// -- Infinities --

static const struct {
    uint64_t sign;
    uint64_t infinity;
} float_bits[] = {[HIVE_F32] = {0x80000000, 0x7f800000},
                  [HIVE_F16] = {0x8000, 0x7c00},
                  [HIVE_BF16] = {0x8000, 0x7f80},
                  [HIVE_F64] = {0x8000000000000000, 0x7ff0000000000000}};

static uint64_t bits_of_element(const hive_tensor *tensor, size_t index) {
    switch (tensor->dtype) {
    case HIVE_F32:
        return ((const uint32_t *)tensor->data)[index];
    case HIVE_F64:
        return ((const uint64_t *)tensor->data)[index];
    default:
        return ((const uint16_t *)tensor->data)[index];
    }
}

static void set_element(const hive_tensor *tensor, size_t index, uint64_t bits) {
    size_t size = hive_dtype_size(tensor->dtype);
    memcpy((char *)tensor->data + index * size, &bits, size); // hive.h needs a little-endian CPU
}

static element_kind kind_of_element(const hive_tensor *tensor, size_t index) {
    uint64_t bits = bits_of_element(tensor, index);
    uint64_t magnitude = bits & ~float_bits[tensor->dtype].sign;
    uint64_t infinity = float_bits[tensor->dtype].infinity;
    if (magnitude != infinity) {
        return magnitude < infinity ? ELEMENT_FINITE : ELEMENT_NAN;
    }
    return bits == infinity ? ELEMENT_PLUS_INFINITY : ELEMENT_MINUS_INFINITY;
}

// A round takes only finite values, so zeros stand in for the infinities until it is over.
static int remove_infinities(compared_tensor *compared, const char *path) {
    const hive_tensor *tensor = compared->tensor;
    for (size_t i = 0; i < tensor->count; i++) {
        element_kind kind = kind_of_element(tensor, i);
        if (kind == ELEMENT_FINITE) {
            continue;
        }
        if (kind == ELEMENT_NAN) {
            return complain(EXIT_FAILURE, "%s: a tensor (\"%s\") holds a NaN", path, tensor->name);
        }
        compared->kinds = compared->kinds ? compared->kinds : calloc(tensor->count, 1);
        if (!compared->kinds) {
            return complain(EXIT_FAILURE, "out of memory");
        }
        compared->kinds[i] = (uint8_t)kind;
        set_element(tensor, i, 0);
    }
    return 0;
}

static void restore_infinities(const compared_tensor *compared) {
    const hive_tensor *tensor = compared->tensor;
    for (size_t i = 0; compared->kinds && i < tensor->count; i++) {
        element_kind kind = (element_kind)compared->kinds[i];
        uint64_t sign = kind == ELEMENT_MINUS_INFINITY ? float_bits[tensor->dtype].sign : 0;
        if (kind != ELEMENT_FINITE) {
            set_element(tensor, i, sign | float_bits[tensor->dtype].infinity);
        }
    }
}

// -- Digests --

// The round itself compares only the dtypes and shapes of floats.
static void digest_whole_tensor(compared_tensor *compared) {
    const hive_tensor *tensor = compared->tensor;
    struct {
        uint8_t values[DIGEST_BYTES];
        int64_t dtype;
        int64_t shape[HIVE_MAX_DIMENSIONS];
    } whole = {.dtype = tensor->dtype};
    hive_model_hash(whole.values, tensor, 1);
    for (int i = 0; i < tensor->dimensions; i++) {
        whole.shape[i] = tensor->shape[i];
    }
    hive_sha256(compared->digest, &whole, sizeof whole);
}

// `compared` is zeroed but for its tensor. The caller frees its `kinds`, even after a failure.
static int prepare_comparison(compared_tensor *compared, const char *path) {
    if (!is_float(compared->tensor)) {
        digest_whole_tensor(compared);
        return 0;
    }
    int code = remove_infinities(compared, path);
    if (!code && compared->kinds) {
        hive_sha256(compared->digest, compared->kinds, compared->tensor->count);
    }
    return code;
}

static void digest_all(uint8_t digest[DIGEST_BYTES], const compared_tensor *all, size_t count) {
    uint8_t chain[2 * DIGEST_BYTES] = {0};
    for (size_t i = 0; i < count; i++) {
        memcpy(chain + DIGEST_BYTES, all[i].digest, DIGEST_BYTES);
        hive_sha256(chain, chain, sizeof chain);
    }
    memcpy(digest, chain, DIGEST_BYTES);
}

// -- Naming the differences --

// A whole number whose mean over the peers is itself only if their digests are the same.
static double number_of_digest(const compared_tensor *compared) {
    uint32_t number;
    memcpy(&number, compared->digest, sizeof number);
    return number;
}

static void name_difference(const compared_tensor *compared) {
    const hive_tensor *tensor = compared->tensor;
    if (!is_float(tensor)) {
        complain(0, "\"%s\" differs between the files, and is %s, which can't be averaged",
                 tensor->name, hive_dtype_name(tensor->dtype));
    } else if (compared->kinds) {
        complain(0, "\"%s\" holds infinities that are not the same in every file", tensor->name);
    } else {
        complain(0, "\"%s\" holds an infinity in another peer's file", tensor->name);
    }
}

// `means` are those of number_of_digest over the peers.
static void name_differences(const compared_tensor *all, const double *means, size_t count) {
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        double gap = means[i] - number_of_digest(&all[i]);
        bool differs = gap > 0.5 || gap < -0.5;
        found += differs;
        if (differs && found <= MAX_NAMED_DIFFERENCES) {
            name_difference(&all[i]);
        }
    }
    if (found > MAX_NAMED_DIFFERENCES) {
        complain(0, "%zu tensors differ in all", found);
    }
}

#endif // COMMAND_COMPARE_H
