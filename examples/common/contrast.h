// The gradient of a loss that draws a model's scores z towards one model's and from another's:
//
//     (mu / 2) * (cos(z, historical) - cos(z, global))

#ifndef EXAMPLES_CONTRAST_H
#define EXAMPLES_CONTRAST_H

#include <stddef.h>

// For a positive number, with no libm: Newton's method, from above.
static inline double contrast_root(double value) {
    double root = value + 1;
    double next = (root + value / root) / 2;
    while (next < root) {
        root = next;
        next = (root + value / root) / 2;
    }
    return root;
}

// Adds `factor` times the gradient of cos(scores, other). Next to zero a cosine has none.
static inline void contrast_add_cosine(float *slopes, const float *scores, const float *other,
                                       size_t count, double factor) {
    double product = 0;
    double square = 0;
    double other_square = 0;
    for (size_t i = 0; i < count; i++) {
        product += (double)scores[i] * other[i];
        square += (double)scores[i] * scores[i];
        other_square += (double)other[i] * other[i];
    }
    if (square > 1e-16 && other_square > 1e-16) {
        double scale = factor / contrast_root(square * other_square);
        for (size_t i = 0; i < count; i++) {
            slopes[i] += (float)(scale * (other[i] - product / square * scores[i]));
        }
    }
}

static inline void contrast_add(float *slopes, const float *scores, const float *historical,
                                const float *global, size_t count, double mu) {
    contrast_add_cosine(slopes, scores, historical, count, mu / 2);
    contrast_add_cosine(slopes, scores, global, count, -mu / 2);
}

#endif
