// Loads a checkpoint, says what it holds, and saves it again: hive.h's half of
// check_safetensors.py.
//
//   resave IN OUT    prints {"metadata": ..., "tensors": [[name, dtype, shape, sha256], ...]}

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include <stdio.h>

static void describe_tensor(hive_writer *out, const hive_tensor *tensor) {
    uint8_t digest[32];
    hive_model_hash(digest, tensor, 1);
    hive_write_array(out, 4);
    hive_write_text(out, tensor->name);
    hive_write_text(out, hive_dtype_name(tensor->dtype));
    hive_write_array(out, (size_t)tensor->dimensions);
    for (int i = 0; i < tensor->dimensions; i++) {
        hive_write_int(out, tensor->shape[i]);
    }
    hive_write_binary(out, digest, sizeof digest);
}

static bool print_description(const hive_bundle *bundle) {
    static uint8_t packed[1 << 20];
    static char json[4 << 20];
    hive_writer out = hive_writer_make(packed, sizeof packed);
    hive_write_map(&out, 2);
    hive_write_text(&out, "metadata");
    if (bundle->metadata.size > 0) {
        hive_write_raw(&out, bundle->metadata.data, bundle->metadata.size);
    } else {
        hive_write_nil(&out);
    }
    hive_write_text(&out, "tensors");
    hive_write_array(&out, bundle->tensor_count);
    for (size_t i = 0; i < bundle->tensor_count; i++) {
        describe_tensor(&out, &bundle->tensors[i]);
    }
    hive_reader reader = hive_reader_make(packed, out.status == HIVE_OK ? out.size : 0);
    return hive_read_json(&reader, json, sizeof json, NULL) == HIVE_OK && puts(json) >= 0;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: resave IN OUT\n");
        return 2;
    }
    hive_error error = {.message = "the description is too long"};
    hive_bundle *bundle = hive_checkpoint_load(argv[1], &error);
    bool done = bundle && print_description(bundle) &&
                hive_checkpoint_save(argv[2], bundle, &error) == HIVE_OK;
    if (!done) {
        fprintf(stderr, "%s\n", error.message);
    }
    hive_checkpoint_free(bundle);
    return !done;
}
