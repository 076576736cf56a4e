// `hive average`: the weighted mean of a checkpoint and those of other peers.

#ifndef COMMAND_AVERAGE_H
#define COMMAND_AVERAGE_H

#include "command_wait.h"

#include <strings.h>

enum {
    DEFAULT_WAIT_MS = 600 * 1000
};

#define MAX_WEIGHT 1e15

typedef struct {
    hive_averager_config group;
    double weight;
    hive_codec codec;
    hive_bundle *checkpoint;
    hive_tensor *floats; // the checkpoint's, by name, since the files may have other orders
    size_t float_count;
    size_t member_count;
} averaging;

// -- The options --

// Case, hyphens and white space don't matter.
static int parse_codec(const char *text, hive_codec *codec) {
    static const char *const names[] = {"none", "bf16", "16bit", "8bit", "4bit"};
    char word[8] = "";
    for (size_t at = 0, length = 0; text[at] && length + 1 < sizeof word; at++) {
        if (!strchr("- \t\r\n", text[at])) {
            word[length++] = text[at];
        }
    }
    for (size_t i = 0; i < COUNT(names); i++) {
        if (strcasecmp(word, names[i]) == 0) {
            *codec = (hive_codec)i;
            return 0;
        }
    }
    return complain(EXIT_USAGE, "--codec is \"%s\", but must be " CODEC_NAMES, text);
}

static int parse_averaging(const command *given, averaging *job) {
    const char *codec = given->values[OPTION_CODEC];
    double size = 0;
    int64_t wait_ms = DEFAULT_WAIT_MS;
    job->weight = 1;
    if (require(given, OPTION_OUTPUT) || require(given, OPTION_NAME) ||
        require(given, OPTION_GROUP_SIZE) ||
        parse_number(given, OPTION_GROUP_SIZE, 2, HIVE_MAX_GROUP_SIZE, &size) ||
        parse_number(given, OPTION_WEIGHT, 0, MAX_WEIGHT, &job->weight) ||
        parse_seconds(given, OPTION_WAIT, MAX_WAIT_SECONDS, &wait_ms) ||
        (codec && parse_codec(codec, &job->codec))) {
        return EXIT_USAGE;
    }
    if (size != (int)size) {
        return complain(EXIT_USAGE, "--group-size must be a whole number");
    }
    job->group.name = given->values[OPTION_NAME];
    job->group.group_size = (int)size;
    job->group.min_group_size = (int)size; // a mean of fewer would pass for the one asked for
    job->group.match_timeout_ms = (int)wait_ms;
    return 0;
}

// -- The tensors --

static int compare_names(const void *left, const void *right) {
    return strcmp(((const hive_tensor *)left)->name, ((const hive_tensor *)right)->name);
}

static int choose_floats(averaging *job, const char *path) {
    const hive_bundle *checkpoint = job->checkpoint;
    job->floats = calloc(checkpoint->tensor_count + 1, sizeof *job->floats);
    if (!job->floats) {
        return complain(EXIT_FAILURE, "out of memory");
    }
    size_t left_out = 0;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        hive_tensor tensor = checkpoint->tensors[i];
        tensor.codec = job->codec;
        if (tensor.dtype <= HIVE_F64) {
            job->floats[job->float_count++] = tensor;
        }
        left_out += tensor.dtype > HIVE_BOOL;
    }
    if (job->float_count == 0) {
        return complain(EXIT_FAILURE, "%s has no f32, f16, bf16 or f64 tensor to average", path);
    }
    if (left_out > 0) {
        complain(0,
                 "warning: 8-bit floats and complex numbers are not averaged; %s has %zu such %s",
                 path, left_out, plural(left_out, "tensor", "tensors"));
    }
    qsort(job->floats, job->float_count, sizeof *job->floats, compare_names);
    return 0;
}

// Whatever is wrong with the two files comes out here, before any peer depends on this one.
static int prepare_files(const command *given, averaging *job) {
    hive_error error;
    job->checkpoint = hive_checkpoint_load(given->operands[0], &error);
    int code = job->checkpoint ? choose_floats(job, given->operands[0])
                               : complain_of(error.status, error.message);
    code = code ? code : catch_signals();
    return code ? code : probe_output(given, job->checkpoint);
}

// -- The round --

static int check_round(const hive_round *round, averaging *job) {
    double total = 0;
    for (size_t i = 0; i < round->member_count; i++) {
        total += round->members[i].weight;
        job->member_count += round->members[i].role != HIVE_ROLE_AUX;
    }
    return total > 0 ? 0 : complain(EXIT_FAILURE, "every peer has --weight 0, so there is no mean");
}

static int average_floats(hive_node *node, averaging *job) {
    hive_error error;
    hive_averager *averager = hive_averager_open(node, &job->group, &error);
    if (!averager) {
        return complain_of(error.status, error.message);
    }
    hive_op *op = hive_average(averager, job->floats, job->float_count, job->weight, NULL);
    if (hive_op_status(op) == HIVE_PENDING) {
        print_address(node);
        complain(0, "waiting up to %g s for a group of %d", job->group.match_timeout_ms / 1000.0,
                 job->group.group_size);
    }
    int code = await_with_bar(node, op);
    code = code ? code : check_round(hive_op_round(op), job);
    hive_op_free(op);
    hive_averager_close(averager);
    return code;
}

static int run_average(command *given) {
    averaging job = {0};
    int code = parse_averaging(given, &job);
    code = code ? code : prepare_files(given, &job);
    code = code ? code : open_node(given, false);
    code = code ? code : average_floats(given->node, &job);
    code = code ? code : save_output(given, job.checkpoint);
    if (!code) {
        printf("averaged %zu %s over %zu peers, and kept %zu unchanged\n", job.float_count,
               plural(job.float_count, "tensor", "tensors"), job.member_count,
               job.checkpoint->tensor_count - job.float_count);
        print_model_hash(job.floats, job.float_count);
    }
    free(job.floats);
    hive_checkpoint_free(job.checkpoint);
    return code;
}

#endif // COMMAND_AVERAGE_H
