// Saves a checkpoint, or checks that one holds what this program saves, for `make compat`.
//
//   checkpoint save|check FILE

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include <stdio.h>
#include <string.h>

static float weights[6] = {1, -2, 0.5F, 1e-20F, 3e20F, 6};
static int64_t step = 1LL << 40;
static const int64_t shape[2] = {2, 3};
static const hive_tensor tensors[2] = {
    {.name = "weights", .data = weights, .count = 6, .shape = shape, .dimensions = 2},
    {.name = "step", .data = &step, .count = 1, .dtype = HIVE_I64}};
static const uint8_t metadata[] = {0x92, 0x07, 0xc3}; // [7, true]

static bool holds(const hive_bundle *bundle, const hive_tensor *wanted) {
    const hive_tensor *found = hive_bundle_find(bundle, wanted->name);
    return found && found->dtype == wanted->dtype && found->count == wanted->count &&
           found->dimensions == wanted->dimensions &&
           !memcmp(found->data, wanted->data, wanted->count * hive_dtype_size(wanted->dtype));
}

static bool check(const char *path, hive_error *error) {
    hive_bundle *bundle = hive_checkpoint_load(path, error);
    bool same = bundle && holds(bundle, &tensors[0]) && holds(bundle, &tensors[1]) &&
                bundle->metadata.size == sizeof metadata &&
                !memcmp(bundle->metadata.data, metadata, sizeof metadata);
    hive_checkpoint_free(bundle);
    return same;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s save|check FILE\n", argv[0]);
        return 2;
    }
    hive_error error = {.message = "the checkpoint holds something else"};
    hive_bundle bundle = {{metadata, sizeof metadata}, tensors, 2};
    bool passed = strcmp(argv[1], "save") == 0
                      ? hive_checkpoint_save(argv[2], &bundle, &error) == HIVE_OK
                      : check(argv[2], &error);
    if (!passed) {
        fprintf(stderr, "%s\n", error.message);
    }
    return !passed;
}
