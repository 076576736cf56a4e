// `hive average`: the weighted mean of a checkpoint and those of other peers.

#ifndef COMMAND_AVERAGE_H
#define COMMAND_AVERAGE_H

#include "compare.h"
#include "open_node.h"
#include "output.h"
#include "wait.h"

#include <strings.h>

enum {
    DEFAULT_WAIT_MS = 600 * 1000,
    NAMING_WAIT_MS = 10 * 1000,
    NAMING_TAG = 1
};

#define MAX_WEIGHT 1e15

typedef struct {
    hive_averager_config group;
    double weight;
    hive_codec codec;
    hive_bundle *checkpoint;
    hive_bundle output; // its tensors, with `metadata`
    uint8_t *metadata;
    // All but the counters: the floats and then the rest, each by name, since the files may have
    // other orders.
    hive_tensor *tensors;
    compared_tensor *compared; // one for each of those
    size_t count;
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
    if (require(given, OPTION_OUTPUT) || require(given, OPTION_GROUP_SIZE) ||
        parse_number(given, OPTION_GROUP_SIZE, 1, HIVE_MAX_GROUP_SIZE, &size) ||
        (size > 1 && require(given, OPTION_NAME)) ||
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

// -- The file --

static int compare_tensors(const void *left, const void *right) {
    const hive_tensor *first = left;
    const hive_tensor *second = right;
    if (is_float(first) != is_float(second)) {
        return is_float(first) ? -1 : 1;
    }
    return strcmp(first->name, second->name);
}

static int choose_tensors(averaging *job, const char *path) {
    const hive_bundle *checkpoint = job->checkpoint;
    job->tensors = calloc(checkpoint->tensor_count + 1, sizeof *job->tensors);
    job->compared = calloc(checkpoint->tensor_count + 1, sizeof *job->compared);
    if (!job->tensors || !job->compared) {
        return complain(EXIT_FAILURE, "out of memory");
    }
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        hive_tensor tensor = checkpoint->tensors[i];
        tensor.codec = job->codec;
        if (!is_counter(&tensor)) {
            job->tensors[job->count++] = tensor;
        }
        job->float_count += is_float(&tensor);
    }
    if (job->float_count == 0) {
        return complain(EXIT_FAILURE, "%s has no f32, f16, bf16 or f64 tensor to average", path);
    }
    qsort(job->tensors, job->count, sizeof *job->tensors, compare_tensors);
    int code = 0;
    for (size_t i = 0; i < job->count && !code; i++) {
        job->compared[i].tensor = &job->tensors[i];
        code = prepare_comparison(&job->compared[i], path);
    }
    return code;
}

// These tie a checkpoint to its run and its values, and neither holds for a mean.
static bool is_field_of_run(hive_bytes key) {
    static const char *const fields[] = {"hive.run", "hive.hash", "hive.lineage"};
    hive_reader reader = hive_reader_make(key.data, key.size);
    hive_bytes name = hive_read_string(&reader);
    for (size_t i = 0; i < COUNT(fields); i++) {
        if (name.size == strlen(fields[i]) && memcmp(name.data, fields[i], name.size) == 0) {
            return true;
        }
    }
    return false;
}

// Copies the pairs of a map that are not a run's, and counts them.
static size_t copy_other_fields(hive_bytes map, hive_writer *writer) {
    hive_reader reader = hive_reader_make(map.data, map.size);
    size_t copied = 0;
    for (size_t pairs = hive_read_map(&reader); pairs > 0; pairs--) {
        hive_bytes key = hive_read_raw(&reader);
        hive_bytes value = hive_read_raw(&reader);
        if (!is_field_of_run(key)) {
            hive_write_raw(writer, key.data, key.size);
            hive_write_raw(writer, value.data, value.size);
            copied++;
        }
    }
    return copied;
}

static int prepare_output(averaging *job) {
    job->output = *job->checkpoint;
    hive_bytes given = job->checkpoint->metadata;
    hive_reader reader = hive_reader_make(given.data, given.size);
    hive_writer measure = hive_writer_make(NULL, 0);
    size_t kept = copy_other_fields(given, &measure);
    if (kept == hive_read_map(&reader)) {
        return 0;
    }
    job->metadata = malloc(given.size);
    if (!job->metadata) {
        return complain(EXIT_FAILURE, "out of memory");
    }
    hive_writer writer = hive_writer_make(job->metadata, given.size);
    hive_write_map(&writer, kept);
    copy_other_fields(given, &writer);
    job->output.metadata = (hive_bytes){job->metadata, writer.size};
    return 0;
}

// Whatever is wrong with the two files comes out here, before any peer depends on this one.
static int prepare_files(const command *given, averaging *job) {
    hive_error error;
    job->checkpoint = hive_checkpoint_load(given->operands[0], &error);
    if (!job->checkpoint) {
        return complain_of(error.status, error.message);
    }
    int code = choose_tensors(job, given->operands[0]);
    code = code ? code : prepare_output(job);
    code = code ? code : catch_signals();
    return code ? code : probe_output(given, &job->output);
}

// -- The round --

// A tensor that is not averaged goes in with no elements, so that every file must have its name.
// Each peer shows the others one digest of all that must be the same.
static hive_op *start_round(hive_averager *averager, const averaging *job) {
    hive_tensor *sent = calloc(job->count + 1, sizeof *sent);
    if (!sent) {
        return NULL;
    }
    for (size_t i = 0; i < job->count; i++) {
        const hive_tensor *tensor = &job->tensors[i];
        sent[i] = is_float(tensor) ? *tensor : (hive_tensor){.name = tensor->name};
    }
    uint8_t digest[DIGEST_BYTES];
    uint8_t packed[DIGEST_BYTES + 2];
    hive_writer writer = hive_writer_make(packed, sizeof packed);
    digest_all(digest, job->compared, job->count);
    hive_write_binary(&writer, digest, sizeof digest);
    hive_round_options shown = {.gather = {packed, writer.size}};
    hive_op *op = hive_average(averager, sent, job->count, job->weight, &shown);
    free(sent);
    return op;
}

static bool digests_agree(const hive_round *round) {
    hive_bytes own = round->members[round->own_index].gather;
    for (size_t i = 0; i < round->member_count; i++) {
        const hive_member *member = &round->members[i];
        bool same =
            member->gather.size == own.size && memcmp(member->gather.data, own.data, own.size) == 0;
        if (member->role != HIVE_ROLE_AUX && !same) {
            return false;
        }
    }
    return true;
}

// Every member has seen that the digests differ, so all come to this second round, which has a
// number for each tensor.
static int refuse_differences(hive_node *node, hive_averager *averager, const averaging *job) {
    double *numbers = calloc(job->count + 1, sizeof *numbers);
    if (!numbers) {
        return complain(EXIT_FAILURE, "out of memory");
    }
    for (size_t i = 0; i < job->count; i++) {
        numbers[i] = number_of_digest(&job->compared[i]);
    }
    hive_tensor tensor = {.data = numbers, .count = job->count, .dtype = HIVE_F64};
    hive_op *op = hive_average(averager, &tensor, 1, 1, &(hive_round_options){.tag = NAMING_TAG});
    if (wait_unless_stopped(node, op, NAMING_WAIT_MS) == HIVE_OK) {
        name_differences(job->compared, numbers, job->count);
    }
    hive_op_free(op);
    free(numbers);
    return complain(EXIT_FAILURE,
                    "nothing was written: the files differ in what can't be averaged");
}

static int check_weight(double total) {
    return total > 0 ? 0 : complain(EXIT_FAILURE, "every peer has --weight 0, so there is no mean");
}

static int check_members(const hive_round *round, averaging *job) {
    double total = 0;
    job->member_count = 0;
    for (size_t i = 0; i < round->member_count; i++) {
        total += round->members[i].weight;
        job->member_count += round->members[i].role != HIVE_ROLE_AUX;
    }
    return check_weight(total);
}

static int average_floats(hive_node *node, averaging *job) {
    hive_error error;
    hive_averager *averager = hive_averager_open(node, &job->group, &error);
    if (!averager) {
        return complain_of(error.status, error.message);
    }
    hive_op *op = start_round(averager, job);
    if (hive_op_status(op) == HIVE_PENDING) {
        print_address(node);
        complain(0, "waiting up to %g s for a group of %d", job->group.match_timeout_ms / 1000.0,
                 job->group.group_size);
    }
    int code = await_with_bar(node, op);
    code = code ? code : check_members(hive_op_round(op), job);
    if (!code && !digests_agree(hive_op_round(op))) {
        code = refuse_differences(node, averager, job);
    }
    hive_op_free(op);
    hive_averager_close(averager);
    return code;
}

// -- The verb --

// One file is its own mean, and needs no swarm.
static int find_mean(command *given, averaging *job) {
    if (job->group.group_size == 1) {
        job->member_count = 1;
        return check_weight(job->weight);
    }
    int code = open_node(given, false);
    return code ? code : average_floats(given->node, job);
}

static int save_mean(command *given, const averaging *job) {
    for (size_t i = 0; i < job->float_count; i++) {
        restore_infinities(&job->compared[i]);
    }
    int code = save_output(given, &job->output);
    if (!code) {
        printf("averaged %zu %s over %zu %s, and kept %zu unchanged\n", job->float_count,
               plural(job->float_count, "tensor", "tensors"), job->member_count,
               plural(job->member_count, "peer", "peers"),
               job->output.tensor_count - job->float_count);
        print_model_hash(job->tensors, job->float_count);
    }
    return code;
}

static void free_averaging(averaging *job) {
    for (size_t i = 0; i < job->count; i++) {
        free(job->compared[i].kinds);
    }
    free(job->compared);
    free(job->tensors);
    free(job->metadata);
    hive_checkpoint_free(job->checkpoint);
}

static int run_average(command *given) {
    averaging job = {0};
    int code = parse_averaging(given, &job);
    code = code ? code : prepare_files(given, &job);
    code = code ? code : find_mean(given, &job);
    code = code ? code : save_mean(given, &job);
    free_averaging(&job);
    return code;
}

#endif // COMMAND_AVERAGE_H
