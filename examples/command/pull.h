// `hive pull`: the state that the peers of a run share, as a checkpoint.

#ifndef COMMAND_PULL_H
#define COMMAND_PULL_H

#include "open_node.h"
#include "output.h"
#include "wait.h"

// The hash leaves out what a trainer adds to the model, so that it equals the trainers' own.
static int print_pulled(const hive_bundle *state) {
    hive_tensor *model = calloc(state->tensor_count + 1, sizeof *model);
    if (!model) {
        return complain(EXIT_FAILURE, "out of memory");
    }
    size_t count = 0;
    for (size_t i = 0; i < state->tensor_count; i++) {
        if (strncmp(state->tensors[i].name, "hive.", strlen("hive.")) != 0) {
            model[count++] = state->tensors[i];
        }
    }
    printf("saved %zu %s\n", state->tensor_count, plural(state->tensor_count, "tensor", "tensors"));
    print_model_hash(model, count);
    free(model);
    return 0;
}

static int run_pull(command *given) {
    int code = require(given, OPTION_OUTPUT);
    code = code ? code : catch_signals();
    code = code ? code : probe_output(given, NULL);
    code = code ? code : open_node(given, true);
    if (!code) {
        hive_op *op = hive_download(given->node, given->operands[0], NULL);
        code = await_with_bar(given->node, op);
        code = code ? code : save_output(given, hive_op_bundle(op));
        code = code ? code : print_pulled(hive_op_bundle(op));
        hive_op_free(op);
    }
    return code;
}

#endif // COMMAND_PULL_H
