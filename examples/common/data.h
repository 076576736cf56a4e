// Examples for model.h, from a text file or from a folder of IDX files such as MNIST's.

#ifndef EXAMPLES_DATA_H
#define EXAMPLES_DATA_H

#include "model.h"

#include "system.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

enum {
    DATA_MAX_FILE_BYTES = 2000 * 1000 * 1000,
    DATA_MAX_PIXELS = 256 * 256,
    DATA_MAX_PATH = 4096,
    DATA_MIN_TEXT_BYTES = 100,
    DATA_CONTEXT = 6 // the bytes from which the next one is predicted
};

typedef struct {
    const uint8_t *labels; // in a text, the bytes before a label are its context
    const uint8_t *images; // NULL in a text
    size_t count;
} data_split;

typedef struct {
    uint8_t *bytes;
    size_t size;
} data_file;

// Zero it before loading, and close it even if loading fails.
typedef struct {
    data_split train;
    data_split held_out;
    size_t inputs;
    size_t classes;
    data_file files[4];
    char error[DATA_MAX_PATH + 256];
} data_set;

PRINTF_LIKE(2) static inline void data_fail(data_set *data, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(data->error, sizeof data->error, format, arguments);
    va_end(arguments);
}

// For a path that the system has just refused.
static inline const char *data_explain_absence(const char *path) {
    const char *cause = strerror(errno);
    char packed[4100];
    system_file_status status;
    snprintf(packed, sizeof packed, "%s.gz", path);
    return system_status(packed, &status) == 0
               ? "only its .gz is there; unpack that with gunzip --keep"
               : cause;
}

// Reads a whole regular file. Returns what went wrong, or NULL.
static inline const char *data_read(data_file *file, const char *path) {
    system_file_status status;
    if (system_status(path, &status) != 0) {
        return data_explain_absence(path);
    }
    if (!S_ISREG(status.st_mode)) {
        return "not a regular file";
    }
    if (status.st_size > DATA_MAX_FILE_BYTES) {
        return "larger than the limit of 2 GB";
    }
    FILE *stream = system_open(path, "rb");
    if (!stream) {
        return strerror(errno);
    }
    file->bytes = malloc((size_t)status.st_size + 1);
    file->size = file->bytes ? fread(file->bytes, 1, (size_t)status.st_size, stream) : 0;
    const char *problem = !file->bytes || ferror(stream) ? strerror(errno) : NULL;
    fclose(stream);
    if (file->size >= 2 && file->bytes[0] == 0x1f && file->bytes[1] == 0x8b) {
        return "compressed; unpack it with gunzip";
    }
    return problem;
}

// Next-byte prediction. The last tenth of the text is held out.
static inline bool data_load_text(data_set *data, const char *path) {
    data_file *file = &data->files[0];
    const char *problem = data_read(file, path);
    if (problem) {
        data_fail(data, "%s: %s", path, problem);
        return false;
    }
    if (file->size < DATA_MIN_TEXT_BYTES) {
        data_fail(data, "%s: too short, with %zu bytes of at least %d", path, file->size,
                  DATA_MIN_TEXT_BYTES);
        return false;
    }
    size_t held = file->size / 10;
    data->train = (data_split){file->bytes + DATA_CONTEXT, NULL, file->size - held - DATA_CONTEXT};
    data->held_out = (data_split){file->bytes + file->size - held, NULL, held};
    data->inputs = DATA_CONTEXT * 256;
    data->classes = 256;
    return true;
}

typedef struct {
    const uint8_t *items;
    size_t count;
    size_t item_size;
} data_array;

static inline size_t data_big_endian(const uint8_t *bytes) {
    return (size_t)bytes[0] << 24 | (size_t)bytes[1] << 16 | (size_t)bytes[2] << 8 | bytes[3];
}

// An IDX file is 0, 0, a type (8: bytes), the number of dimensions, their sizes, and the values.
static inline const char *data_parse_idx(data_array *array, const data_file *file) {
    const uint8_t *bytes = file->bytes;
    if (file->size < 4 || memcmp(bytes, "\0\0\x08", 3) != 0 || bytes[3] == 0) {
        return "not an IDX file of unsigned bytes";
    }
    size_t header = 4 + 4 * (size_t)bytes[3];
    if (file->size < header) {
        return "truncated within its header";
    }
    *array = (data_array){bytes + header, data_big_endian(bytes + 4), 1};
    for (size_t at = 8; at < header; at += 4) {
        uint64_t item_size = (uint64_t)array->item_size * data_big_endian(bytes + at);
        if (item_size > DATA_MAX_PIXELS) {
            return "its items are larger than the limit of 65,536 values";
        }
        array->item_size = (size_t)item_size;
    }
    uint64_t size = header + (uint64_t)array->count * array->item_size;
    if (size != file->size) {
        return size > file->size ? "truncated: shorter than its header says"
                                 : "longer than its header says";
    }
    return size == header ? "holds no data" : NULL;
}

static inline bool data_load_array(data_set *data, data_file *file, data_array *array,
                                   const char *folder, const char *split, const char *kind) {
    char path[DATA_MAX_PATH];
    bool fits = snprintf(path, sizeof path, "%s/%s-%s-ubyte", folder, split, kind) < DATA_MAX_PATH;
    const char *problem = fits ? data_read(file, path) : strerror(ENAMETOOLONG);
    problem = problem ? problem : data_parse_idx(array, file);
    if (problem) {
        data_fail(data, "%s: %s", path, problem);
    }
    return !problem;
}

static inline bool data_load_split(data_set *data, data_split *split, data_file files[2],
                                   const char *folder, const char *name) {
    data_array images = {0};
    data_array labels = {0};
    if (!data_load_array(data, &files[0], &images, folder, name, "images-idx3") ||
        !data_load_array(data, &files[1], &labels, folder, name, "labels-idx1")) {
        return false;
    }
    if (labels.item_size != 1 || labels.count != images.count) {
        data_fail(data, "%s: the %s files hold %zu images but %zu labels", folder, name,
                  images.count, labels.count * labels.item_size);
        return false;
    }
    if (data->inputs && data->inputs != images.item_size) {
        data_fail(data, "%s: the train images have %zu pixels but the %s images have %zu", folder,
                  data->inputs, name, images.item_size);
        return false;
    }
    *split = (data_split){labels.items, images.items, images.count};
    data->inputs = images.item_size;
    for (size_t i = 0; i < labels.count; i++) {
        data->classes = labels.items[i] < data->classes ? data->classes : labels.items[i] + 1U;
    }
    return true;
}

// Classification of images. The folder holds {train,t10k}-{images-idx3,labels-idx1}-ubyte.
static inline bool data_load_idx(data_set *data, const char *folder) {
    return data_load_split(data, &data->train, &data->files[0], folder, "train") &&
           data_load_split(data, &data->held_out, &data->files[2], folder, "t10k");
}

static inline void data_close(data_set *data) {
    for (size_t i = 0; i < sizeof data->files / sizeof *data->files; i++) {
        free(data->files[i].bytes);
    }
}

// The example is built in `inputs`, which has room for DATA_MAX_PIXELS.
static inline model_example data_example(const data_set *data, const data_split *split,
                                         size_t index, model_input *inputs) {
    model_example example = {inputs, 0, split->labels[index]};
    if (split->images) {
        const uint8_t *image = split->images + index * data->inputs;
        for (uint32_t i = 0; i < data->inputs; i++) {
            inputs[example.input_count] = (model_input){i, (float)image[i] * (1 / 255.0F)};
            example.input_count += image[i] != 0;
        }
    } else {
        // One-hot, and scaled up to about an image's length, so that one learning rate suits both.
        const uint8_t *context = split->labels + index - DATA_CONTEXT;
        for (uint32_t i = 0; i < DATA_CONTEXT; i++) {
            inputs[example.input_count++] = (model_input){256 * i + context[i], 4};
        }
    }
    return example;
}

#endif
