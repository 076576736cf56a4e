// The tensors of the trainers' files in this folder, for the program that wrote them and the tests.

#ifndef RELEASED_MODEL_H
#define RELEASED_MODEL_H

// It has no padding, so it can be compared as bytes.
typedef struct {
    int64_t batches;   // a buffer
    int64_t updates;   // optimizer state
    float weights[4];  // a parameter
    uint16_t bias[4];  // a parameter in bf16
    float variance[2]; // a buffer
    float velocity[2]; // optimizer state
    float squares[2];  // a statistic
} released_model;

// `gradients` has 8 elements. NULL on failure.
static hive_trainer *released_trainer_open(hive_node *node, hive_trainer_config config,
                                           released_model *model, float *gradients,
                                           hive_error *error) {
    const int64_t shape[] = {2, 2};
    const hive_tensor parameters[] = {
        {.data = model->weights, .count = 4, .name = "weights", .shape = shape, .dimensions = 2},
        {.data = model->bias, .count = 4, .dtype = HIVE_BF16}};
    const hive_tensor slopes[] = {{.data = gradients, .count = 4},
                                  {.data = gradients + 4, .count = 4}};
    const hive_tensor buffers[] = {{.data = model->variance, .count = 2, .name = "variance"},
                                   {.data = &model->batches, .count = 1, .dtype = HIVE_I64}};
    const hive_tensor state[] = {{.data = model->velocity, .count = 2, .name = "velocity"},
                                 {.data = &model->updates, .count = 1, .dtype = HIVE_I64}};
    const hive_tensor statistic = {.data = model->squares, .count = 2, .name = "squares"};
    config.run = "released";
    config.parameters = (hive_tensors){parameters, 2};
    config.gradients = (hive_tensors){slopes, 2};
    config.buffers = (hive_tensors){buffers, 2};
    config.optimizer_state = (hive_tensors){state, 2};
    config.statistics = (hive_tensors){&statistic, 1};
    config.nonblocking = true;
    return hive_trainer_open(node, &config, error);
}

// Does what the advice says, and returns the samples to report.
static size_t released_model_obey(released_model *model, float *gradients, hive_action action) {
    if (action == HIVE_APPLY) {
        for (size_t i = 0; i < 4; i++) {
            model->weights[i] -= gradients[i] / 8;
            model->bias[i] += (uint16_t)(i + 1);
        }
        for (size_t i = 0; i < 2; i++) {
            model->velocity[i] += 3 * gradients[i];
            model->squares[i] += gradients[i] * gradients[i];
        }
        model->updates++;
        return 0;
    }
    for (size_t i = 0; i < 8; i++) {
        gradients[i] = (float)(i + 2) / 4;
    }
    model->variance[0] += 0.25F;
    model->variance[1] += 0.75F;
    model->batches++;
    return 1;
}

#endif
