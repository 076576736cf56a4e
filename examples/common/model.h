// A classifier with one hidden layer of ReLUs, a softmax, and backpropagation.
//
// An example lists only its inputs that are not zero, so a one-hot byte costs one row of weights.
// All parameters lie in one array, and their gradients in another.

#ifndef EXAMPLES_MODEL_H
#define EXAMPLES_MODEL_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum {
    MODEL_MAX_HIDDEN = 4096,
    MODEL_MAX_CLASSES = 256
};

typedef struct {
    uint32_t index;
    float value;
} model_input;

typedef struct {
    model_input *inputs;
    size_t input_count;
    size_t label;
} model_example;

// Each layer is a matrix with a row for each of its inputs, and a last row of biases.
typedef struct {
    size_t inputs;
    size_t hidden;
    size_t classes;
    size_t count; // of floats in each of the arrays
    float *weights;
    float *gradients; // summed over the examples since the last update
    float *velocities;
    float momentum;
} model;

typedef struct {
    float hidden[MODEL_MAX_HIDDEN];
    float probabilities[MODEL_MAX_CLASSES];
    float loss; // cross-entropy, in nats
    size_t guess;
} model_pass;

// -- Arithmetic, with no libm --

// SplitMix64, so that a seed means the same on every machine.
static inline uint64_t model_random(uint64_t *state) {
    uint64_t value = *state += 0x9e3779b97f4a7c15U;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9U;
    value = (value ^ value >> 27) * 0x94d049bb133111ebU;
    return value ^ value >> 31;
}

#define MODEL_LN2 0.69314718F

// For x <= 0. It stops at e^-30, which keeps slow subnormal numbers out of the gradients.
static inline float model_exp(float x) {
    x = x > -30 ? x : -30;
    int twos = (int)(x * (1 / MODEL_LN2) - 0.5F);
    float rest = x - (float)twos * MODEL_LN2;
    float series = 1 / 6.0F + rest * (1 / 24.0F + rest * (1 / 120.0F));
    series = 1 + rest * (1 + rest * (0.5F + rest * series));
    uint32_t bits = (uint32_t)(127 + twos) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return series * power;
}

// For x >= 1.
static inline float model_log(float x) {
    float twos = 0;
    while (x > 1.5F) {
        x /= 2;
        twos++;
    }
    float ratio = (x - 1) / (x + 1);
    float square = ratio * ratio;
    return twos * MODEL_LN2 + 2 * ratio * (1 + square * (1 / 3.0F + square * (0.2F + square / 7)));
}

static inline float model_sqrt(float x) {
    return 1 / model_exp(-model_log(x) / 2);
}

// Four floats at any address, which gcc and clang compile to the CPU's vector instructions.
typedef float model_vector __attribute__((vector_size(16), aligned(4), may_alias));

static inline void model_add_scaled(float *sum, const float *row, float scale, size_t count) {
    size_t whole = count / 8 * 8;
    for (size_t i = 0; i < whole; i += 8) {
        *(model_vector *)(sum + i) += scale * *(const model_vector *)(row + i);
        *(model_vector *)(sum + i + 4) += scale * *(const model_vector *)(row + i + 4);
    }
    for (size_t i = whole; i < count; i++) {
        sum[i] += scale * row[i];
    }
}

static inline float model_dot(const float *left, const float *right, size_t count) {
    size_t whole = count / 8 * 8;
    model_vector sums = {0};
    for (size_t i = 0; i < whole; i += 8) {
        const model_vector *a = (const model_vector *)(left + i);
        const model_vector *b = (const model_vector *)(right + i);
        sums += a[0] * b[0] + a[1] * b[1];
    }
    float sum = sums[0] + sums[1] + sums[2] + sums[3];
    for (size_t i = whole; i < count; i++) {
        sum += left[i] * right[i];
    }
    return sum;
}

// -- The network --

// Where the weights that leave an input start. The one past the last input holds the biases.
static inline size_t model_input_row(const model *net, size_t input) {
    return input * net->hidden;
}

// Likewise for a hidden unit.
static inline size_t model_hidden_row(const model *net, size_t unit) {
    return (net->inputs + 1) * net->hidden + unit * net->classes;
}

static inline void model_randomize(float *weights, size_t count, size_t fan_in, uint64_t *random) {
    float bound = 1 / model_sqrt((float)fan_in);
    for (size_t i = 0; i < count; i++) {
        weights[i] = bound * ((float)(model_random(random) >> 40) / (1 << 23) - 1);
    }
}

// The same seed gives the same weights. False means out of memory.
static inline bool model_open(model *net, size_t inputs, size_t hidden, size_t classes,
                              uint64_t seed) {
    *net = (model){.inputs = inputs, .hidden = hidden, .classes = classes, .momentum = 0.9F};
    net->count = model_hidden_row(net, hidden + 1);
    net->weights = calloc(net->count, 3 * sizeof(float));
    if (!net->weights) {
        return false;
    }
    net->gradients = net->weights + net->count;
    net->velocities = net->gradients + net->count;
    model_randomize(net->weights, inputs * hidden, inputs, &seed);
    model_randomize(net->weights + model_hidden_row(net, 0), hidden * classes, hidden, &seed);
    return true;
}

static inline void model_close(model *net) {
    free(net->weights);
}

// Turns the scores in `pass->probabilities` into probabilities, and sets the guess and the loss.
static inline void model_softmax(model_pass *pass, size_t classes, size_t label) {
    float *scores = pass->probabilities;
    pass->guess = 0;
    for (size_t i = 1; i < classes; i++) {
        pass->guess = scores[i] > scores[pass->guess] ? i : pass->guess;
    }
    float best = scores[pass->guess];
    float shortfall = best - scores[label];
    float total = 0;
    for (size_t i = 0; i < classes; i++) {
        scores[i] = model_exp(scores[i] - best);
        total += scores[i];
    }
    for (size_t i = 0; i < classes; i++) {
        scores[i] *= 1 / total;
    }
    pass->loss = shortfall + model_log(total);
}

// The hidden units, before their ReLU.
static inline void model_first_layer(const model *net, const model_example *example,
                                     float *hidden) {
    memcpy(hidden, net->weights + model_input_row(net, net->inputs), net->hidden * sizeof(float));
    for (size_t i = 0; i < example->input_count; i++) {
        model_input input = example->inputs[i];
        const float *row = net->weights + model_input_row(net, input.index);
        model_add_scaled(hidden, row, input.value, net->hidden);
    }
}

// Adds that layer's gradient, from the loss's derivatives with respect to those units.
static inline void model_first_layer_backward(model *net, const model_example *example,
                                              const float *slopes) {
    model_add_scaled(net->gradients + model_input_row(net, net->inputs), slopes, 1, net->hidden);
    for (size_t i = 0; i < example->input_count; i++) {
        model_input input = example->inputs[i];
        float *row = net->gradients + model_input_row(net, input.index);
        model_add_scaled(row, slopes, input.value, net->hidden);
    }
}

// Stops before the softmax, so `pass->probabilities` holds the scores.
static inline void model_score(const model *net, const model_example *example, model_pass *pass) {
    const float *weights = net->weights;
    model_first_layer(net, example, pass->hidden);
    float *scores = pass->probabilities;
    memcpy(scores, weights + model_hidden_row(net, net->hidden), net->classes * sizeof(float));
    for (size_t unit = 0; unit < net->hidden; unit++) {
        if (pass->hidden[unit] > 0) {
            const float *row = weights + model_hidden_row(net, unit);
            model_add_scaled(scores, row, pass->hidden[unit], net->classes);
        }
    }
}

static inline void model_forward(const model *net, const model_example *example, model_pass *pass) {
    model_score(net, example, pass);
    model_softmax(pass, net->classes, example->label);
}

// Adds a gradient to the model's, from a pass whose `probabilities` have been replaced by the
// loss's derivatives with respect to the scores. Its `hidden` are replaced likewise.
static inline void model_propagate(model *net, const model_example *example, model_pass *pass) {
    const float *scores = pass->probabilities;
    float *hidden = pass->hidden;
    float *gradients = net->gradients;
    model_add_scaled(gradients + model_hidden_row(net, net->hidden), scores, 1, net->classes);
    for (size_t unit = 0; unit < net->hidden; unit++) {
        size_t row = model_hidden_row(net, unit);
        if (hidden[unit] > 0) {
            model_add_scaled(gradients + row, scores, hidden[unit], net->classes);
            hidden[unit] = model_dot(net->weights + row, scores, net->classes);
        } else {
            hidden[unit] = 0;
        }
    }
    model_first_layer_backward(net, example, hidden);
}

// Adds the gradient of one example's loss to the model's, and returns that loss.
static inline float model_backward(model *net, const model_example *example) {
    model_pass pass;
    model_forward(net, example, &pass);
    pass.probabilities[example->label] -= 1;
    model_propagate(net, example, &pass);
    return pass.loss;
}

// One step of SGD with momentum and weight decay, on the mean gradient of `batch` examples.
static inline void model_update(model *net, float rate, size_t batch) {
    const float decay = 1e-4F;
    model_add_scaled(net->velocities, net->velocities, net->momentum - 1, net->count);
    model_add_scaled(net->velocities, net->gradients, 1 / (float)batch, net->count);
    model_add_scaled(net->velocities, net->weights, decay, net->count);
    model_add_scaled(net->weights, net->velocities, -rate, net->count);
    memset(net->gradients, 0, net->count * sizeof(float));
}

#endif
