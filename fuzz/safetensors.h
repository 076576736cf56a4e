// Safetensors files in memory, and what must hold for any of them. The tests use this too.

#ifndef FUZZ_SAFETENSORS_H
#define FUZZ_SAFETENSORS_H

typedef struct {
    const hive_allocator *allocator;
    hivei_buffer *bytes;
} safetensors_sink;

static hive_status safetensors_fetch(void *file, uint64_t offset, void *out, size_t size,
                                     hive_error *error) {
    const hive_bytes *bytes = file;
    (void)error;
    if (offset > bytes->size || size > bytes->size - offset) {
        abort();
    }
    if (size > 0) {
        memcpy(out, bytes->data + offset, size);
    }
    return HIVE_OK;
}

static hive_status safetensors_load(const hive_allocator *allocator, hivei_owned_bundle *owned,
                                    hive_bytes file, hive_error *error) {
    hivei_safetensors_source source = {file.size, safetensors_fetch, &file, false};
    return hivei_safetensors_read(allocator, owned, &source, error);
}

static int safetensors_append(void *file, hive_bytes piece) {
    const safetensors_sink *sink = file;
    return !hivei_buffer_append(sink->allocator, sink->bytes, piece.data, piece.size);
}

// The caller frees `file`, whatever the outcome.
static hive_status safetensors_save(const hive_allocator *allocator, hivei_buffer *file,
                                    const hive_bundle *bundle, hive_error *error) {
    hivei_buffer head = {0};
    safetensors_sink sink = {allocator, file};
    hive_status status = hivei_safetensors_make_head(allocator, &head, bundle, error);
    if (status == HIVE_OK && hivei_safetensors_write(NULL, hivei_buffer_bytes(&head), bundle,
                                                     safetensors_append, &sink)) {
        status = hivei_fail_memory(error);
    }
    hivei_buffer_free(allocator, &head);
    return status;
}

// For bundles in which every tensor has a name and a shape.
static bool safetensors_same(const hive_bundle *left, const hive_bundle *right) {
    bool same = left->tensor_count == right->tensor_count &&
                hivei_bytes_equal(left->metadata, right->metadata);
    for (size_t i = 0; i < left->tensor_count && same; i++) {
        const hive_tensor *first = &left->tensors[i];
        const hive_tensor *second = &right->tensors[i];
        same = strcmp(first->name, second->name) == 0 && first->dimensions == second->dimensions &&
               hivei_tensor_check_fits(first, i, second, NULL) == HIVE_OK &&
               hivei_bytes_equal(hivei_bytes(first->data, hivei_data_size(first)),
                                 hivei_bytes(second->data, hivei_data_size(second)));
    }
    return same;
}

// Whether it saves, and loads again as the same.
static bool safetensors_survives(const hive_bundle *bundle) {
    const hive_allocator allocator = {0};
    hivei_buffer file = {0};
    hivei_owned_bundle again = {0};
    bool same = safetensors_save(&allocator, &file, bundle, NULL) == HIVE_OK &&
                safetensors_load(&allocator, &again, hivei_buffer_bytes(&file), NULL) == HIVE_OK &&
                safetensors_same(bundle, &again.bundle);
    hivei_buffer_free(&allocator, &file);
    hivei_owned_free(&allocator, &again);
    return same;
}

// The property that these bytes break, or NULL.
static const char *safetensors_check(hive_bytes file) {
    const hive_allocator allocator = {0};
    hivei_owned_bundle owned = {0};
    hive_error error = {0};
    hive_status status = safetensors_load(&allocator, &owned, file, &error);
    if (status != HIVE_OK) {
        bool explained = (status == HIVE_E_FORMAT || status == HIVE_E_LIMIT) &&
                         error.status == status && error.message[0];
        return explained && !owned.tensors ? NULL : "a refusal is unexplained, or leaves a bundle";
    }
    const char *broken = NULL;
    if (hivei_bundle_check(&owned.bundle, NULL) != HIVE_OK) {
        broken = "what loads is not a valid bundle";
    } else if (!hive_bundle_find(&owned.bundle, "") && !safetensors_survives(&owned.bundle)) {
        broken = "what loads does not save and load as the same"; // "" would be saved as an index
    }
    hivei_owned_free(&allocator, &owned);
    return broken;
}

#endif
