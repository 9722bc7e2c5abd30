// RMSNorm and LayerNorm of one row.
#pragma once

#include "arithmetic.h"

typedef struct {
    float mean, inverse_deviation;
} Moments;

// The mean of x - centre, or of its square.
INLINE float average(const float *x, Size size, float centre, bool squared) {
    float lanes[LANES] = {0}, terms[CHUNK];
    for (Size start = 0; start < size; start += CHUNK) {
        Size count = smaller(CHUNK, size - start);
        if (count < CHUNK) clear(terms, CHUNK);
        for (Size i = 0; i < count; i++) {
            float offset = x[start + i] - centre;
            terms[i] = squared ? offset * offset : offset;
        }
        add_to_lanes(lanes, terms, CHUNK);
    }
    return sum_of_lanes(lanes) / (float)size;
}

INLINE Moments moments_of(const Norm *norm, const float *x, Size size) {
    if (!norm->weight) return (Moments){0, 1};
    float mean = norm->centred ? average(x, size, 0, false) : 0;
    return (Moments){mean, 1 / sqrtf(average(x, size, mean, true) + norm->epsilon)};
}

// y = norm(x)[start : start + count]
INLINE void normalize_part(const Norm *norm, Moments moments, const float *x, Size start, Size count,
                           float *restrict y) {
    for (Size i = 0; i < count; i++) y[i] = (x[start + i] - moments.mean) * moments.inverse_deviation;
    if (norm->weight)
        for (Size i = 0; i < count; i++) y[i] *= norm->weight[start + i];
    if (norm->bias)
        for (Size i = 0; i < count; i++) y[i] += norm->bias[start + i];
}

static TARGET void normalize(const Norm *norm, const float *x, Size size, float *y) {
    normalize_part(norm, moments_of(norm, x, size), x, 0, size, y);
}
