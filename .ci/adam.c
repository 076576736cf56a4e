// One of two peers that take 10,000 Adam steps together, and fail if either has to reload. Builds
// that round differently must not be taken for a drifted model. See adam.sh.
//
//   [HIVE_PEERS=ADDR] adam f32|bf16 SEED

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include "../examples/common/model.h"

#include <math.h>
#include <stdio.h>

enum {
    STEPS = 10000,
    INPUTS = 16,
    HIDDEN = 16,
    CLASSES = 4,
    COUNT = (INPUTS + 1) * HIDDEN + (HIDDEN + 1) * CLASSES,
    TENSORS = 4, // the weights and the biases of each layer
    BATCH_SIZE = 4
};

typedef union {
    float f32[COUNT];
    uint16_t bf16[COUNT];
} array;

// As in a framework, the gradients and the moments have the parameters' dtype.
static hive_dtype dtype;
static array parameters;
static array gradients;
static array first_moments;
static array second_moments;

static float get(const array *values, size_t index) {
    if (dtype == HIVE_F32) {
        return values->f32[index];
    }
    uint32_t bits = (uint32_t)values->bf16[index] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void set(array *values, size_t index, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (dtype == HIVE_F32) {
        values->f32[index] = value;
    } else {
        values->bf16[index] = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
}

static hive_tensors describe(const model *net, array *values, hive_tensor tensors[TENSORS]) {
    const size_t edges[] = {0, model_input_row(net, INPUTS), model_hidden_row(net, 0),
                            model_hidden_row(net, HIDDEN), COUNT};
    for (size_t i = 0; i < TENSORS; i++) {
        tensors[i] = (hive_tensor){.data = (char *)values + edges[i] * hive_dtype_size(dtype),
                                   .count = edges[i + 1] - edges[i],
                                   .dtype = dtype};
    }
    return (hive_tensors){tensors, TENSORS};
}

// -- Training --

// An example is noise, with the input of its class a little higher.
static void compute_gradients(model *net, uint64_t *random) {
    for (size_t i = 0; i < COUNT; i++) {
        net->weights[i] = get(&parameters, i);
        net->gradients[i] = 0;
    }
    for (size_t row = 0; row < BATCH_SIZE; row++) {
        model_input inputs[INPUTS];
        model_example example = {inputs, INPUTS, model_random(random) % CLASSES};
        for (uint32_t i = 0; i < INPUTS; i++) {
            float noise = (float)(model_random(random) >> 40) / (1 << 23) - 1;
            inputs[i] = (model_input){i, noise + (float)(i == example.label)};
        }
        model_backward(net, &example);
    }
    for (size_t i = 0; i < COUNT; i++) {
        set(&gradients, i, net->gradients[i] / BATCH_SIZE);
    }
}

// `step` counts from 1.
static void run_adam(uint64_t step) {
    float first_bias = 1 - powf(0.9F, (float)step);
    float second_bias = 1 - powf(0.999F, (float)step);
    for (size_t i = 0; i < COUNT; i++) {
        float gradient = get(&gradients, i);
        float first = 0.9F * get(&first_moments, i) + 0.1F * gradient;
        float second = 0.999F * get(&second_moments, i) + 0.001F * gradient * gradient;
        float change = 0.003F * (first / first_bias) / (sqrtf(second / second_bias) + 1e-8F);
        set(&first_moments, i, first);
        set(&second_moments, i, second);
        set(&parameters, i, get(&parameters, i) - change);
    }
}

static uint64_t mix_in_parameters(uint64_t hash) {
    for (size_t i = 0; i < COUNT; i++) {
        uint32_t bits;
        float value = get(&parameters, i);
        memcpy(&bits, &value, sizeof bits);
        hash ^= bits;
        hash = model_random(&hash);
    }
    return hash;
}

// Prints one hash over the parameters of every step, and one of the last step's alone.
static bool train(hive_trainer *trainer, model *net, uint64_t random, hive_error *error) {
    uint64_t all_steps = 0;
    hive_advice advice = {0};
    for (size_t samples = 0; advice.action != HIVE_DONE;) {
        if (hive_trainer_next(trainer, samples, &advice, error) != HIVE_OK) {
            return false;
        }
        // The builds may round the first weights differently, and then one loads the other's.
        if ((advice.action == HIVE_LOADED && advice.step > 0) || advice.refused) {
            snprintf(error->message, sizeof error->message, "%s at step %llu",
                     advice.refused ? "refused" : "reloaded", (unsigned long long)advice.step);
            return false;
        }
        if (advice.action == HIVE_APPLY) {
            run_adam(advice.step + 1);
            all_steps = mix_in_parameters(all_steps);
        } else {
            compute_gradients(net, &random);
        }
        samples = advice.action == HIVE_APPLY ? 0 : BATCH_SIZE;
    }
    printf("all steps %llx\n", (unsigned long long)all_steps);
    printf("step %llu with %zu peers %llx\n", (unsigned long long)advice.step, advice.peers,
           (unsigned long long)mix_in_parameters(0));
    return true;
}

static hive_trainer *open_trainer(hive_node *node, const model *net, hive_error *error) {
    for (size_t i = 0; i < COUNT; i++) {
        set(&parameters, i, net->weights[i]);
    }
    hive_tensor tensors[2][TENSORS];
    const hive_tensor moments[] = {{.data = &first_moments, .count = COUNT, .dtype = dtype},
                                   {.data = &second_moments, .count = COUNT, .dtype = dtype}};
    hive_trainer_config config = {.run = "adam",
                                  .parameters = describe(net, &parameters, tensors[0]),
                                  .gradients = describe(net, &gradients, tensors[1]),
                                  .optimizer_state = {moments, 2},
                                  .steps = STEPS,
                                  .min_peers = 2,
                                  .timeout_ms = 60000};
    return hive_trainer_open(node, &config, error);
}

static void print_warning(hive_log_level level, const char *line, void *user) {
    (void)user;
    if (level == HIVE_LOG_WARNING) {
        fprintf(stderr, "%s\n", line);
    }
}

int main(int argc, char **argv) {
    model net;
    if (argc != 3 || !model_open(&net, INPUTS, HIDDEN, CLASSES, 1)) {
        fprintf(stderr, "usage: %s f32|bf16 SEED\n", argv[0]);
        return 2;
    }
    dtype = strcmp(argv[1], "bf16") == 0 ? HIVE_BF16 : HIVE_F32;
    hive_error error;
    hive_config config = {.peers = getenv("HIVE_PEERS"), .log = print_warning};
    hive_node *node = hive_open(&config, &error);
    hive_trainer *trainer = node ? open_trainer(node, &net, &error) : NULL;
    if (trainer) {
        printf("listening on %s\n", hive_address(node));
        fflush(stdout);
    }
    bool trained = trainer && train(trainer, &net, strtoull(argv[2], NULL, 10), &error);
    if (!trained) {
        fprintf(stderr, "%s\n", error.message);
    }
    hive_trainer_close(trainer);
    hive_close(node);
    model_close(&net);
    return !trained;
}
