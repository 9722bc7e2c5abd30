// A matrix product for each head: latent attention's way into its latent space, and out of it.
#pragma once

#include "arithmetic.h"

// Up to BLOCK_ROWS rows from `first_row` on.
static TARGET void multiply_head(const HeadLinear *h, Size head, Size first_row) {
    Size rows = smaller(BLOCK_ROWS, h->rows - first_row), stride = h->heads * h->outputs;
    float *y = h->y + first_row * stride + head * h->outputs;
    _Alignas(64) float chunk[BLOCK_ROWS][CHUNK];
    for (Size row = 0; row < rows; row++) clear(y + row * stride, h->outputs);
    for (Size start = 0; start < h->inputs; start += CHUNK) {
        Size depth = smaller(CHUNK, h->inputs - start);
        for (Size row = 0; row < rows; row++) {
            const float *x = h->x + ((first_row + row) * h->heads + head) * h->inputs + start;
            for (Size i = 0; i < depth; i++) chunk[row][i] = x[i];
        }
        const void *weights = skip(h->weights, h->format, (head * h->inputs + start) * h->outputs);
        multiply_floats(
            &(FloatProduct){rows, depth, h->outputs, (float *)chunk, h->format, weights, y, stride, 0, 0});
    }
}
