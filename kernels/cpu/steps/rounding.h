// Rounds activations to 8 bits, for a product with quantised weights or keys.
#pragma once

#include "arithmetic.h"

// Stores `count` values of one chunk, and returns their sum.
INLINE int32_t round_run(int8_t *restrict values, const float *x, float inverse_step, const int count) {
    int32_t total = 0;
    for (int i = 0; i < count; i++) {
        values[i] = (int8_t)bits_of(fmaf(x[i], inverse_step, ROUNDER));
        total += values[i];
    }
    return total;
}

// Rounds one group of a row to 8 bits. The scale bounds each pair's sum as well as each value: a pair's
// product with two unsigned bytes is then at most 255 * 128, so x86's fast 16-bit product (vpmaddubsw) cannot
// saturate.
INLINE void quantize_group(const Block *block, Size row, Size index, const float *x, Size group) {
    int32_t peak = bits_of(1e-30f);  // as bits, under which a NaN wins and so reaches the result
    for (Size i = 0; i < group; i += 2) {
        // Neighbours of opposite signs cancel, and then the larger one counts.
        int32_t sum = bits_of(fabsf(x[i] + x[i + 1])), a = bits_of(fabsf(x[i])), b = bits_of(fabsf(x[i + 1]));
        int32_t most = a > b ? a : b;
        most = sum > most ? sum : most;
        peak = most > peak ? most : peak;
    }
    float inverse_step = 127 / float_of(peak);
    int32_t total = 0;
    int8_t *values = first_value(block, index * group) + row * CHUNK;
    if (group == MIN_GROUP) total = round_run(values, x, inverse_step, MIN_GROUP);
    else
        for (Size start = 0; start < group; start += CHUNK)
            total += round_run(values + start * block->rows, x + start, inverse_step, CHUNK);
    block->steps[index * block->rows + row] = float_of(peak) / 127;
    block->totals[index * block->rows + row] = total;
}
