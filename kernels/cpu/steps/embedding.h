// A token's embedding, read from the head's weights where a model ties the two.
#pragma once

#include "arithmetic.h"

static TARGET void embed(const Weights *weights, Size token, Size size, float *y) {
    Size panel = token / PANEL, column = token % PANEL;
    if (!is_quantized(weights->format)) {
        for (Size i = 0; i < size; i++)
            y[i] = float_at(weights->values, weights->format, (panel * weights->depth + i) * PANEL + column);
        return;
    }
    for (Size start = 0; start < size; start += CHUNK) {  // undoes the conditioning
        float part[CHUNK],
            scale = weights->scales[(panel * weights->depth + start) / weights->group * PANEL + column];
        for (Size i = 0; i < CHUNK; i++)
            part[i] =
                (float)(code_at(weights, panel, start + i, column) - zero_point(weights->format)) * scale;
        rotate(part);
        for (Size i = 0; i < smaller(CHUNK, size - start); i++)
            y[start + i] = part[i] * weights->factors[start + i];
    }
    for (Size i = 0; i < weights->outlier_count; i++)
        y[weights->outliers[i]] +=
            weights->outlier_weights[(panel * weights->outlier_count + i) * PANEL + column];
}
