// A linear layer in two steps: prepare each row of activations, then multiply each panel of weights.
#pragma once

#include "norm.h"
#include "rounding.h"

// The norm and, for quantised weights, the conditioning: set the outliers aside, scale, rotate and round.
// Kept weights take their inputs in their own order, and not rotated.
static TARGET void prepare_row(const Linear *linear, Size index) {
    const Weights *weights = &linear->weights;
    const Block *block = &linear->blocks[index / BLOCK_ROWS];
    const float *x = linear->x + index * linear->inputs;
    Size row = index % BLOCK_ROWS, group = is_quantized(weights->format) ? weights->group : CHUNK;
    if (index == 0) {  // a pass has swept these out of every cache since their last use
        if (linear->norm.weight) prefetch_bytes(linear->norm.weight, linear->inputs * sizeof(float));
        if (weights->factors) prefetch_bytes(weights->factors, weights->depth * sizeof(float));
        prefetch_bytes(weights->values, PREFETCH_DISTANCE);
    }
    Moments moments = moments_of(&linear->norm, x, linear->inputs);

    for (Size i = 0; i < weights->outlier_count; i++)
        normalize_part(&linear->norm, moments, x, weights->outliers[i], 1, &block->outliers[row * CHUNK + i]);
    for (Size start = 0; start < weights->depth; start += group) {
        float part[MAX_GROUP];
        Size count = larger(0, smaller(group, linear->inputs - start));  // a small group may be all padding
        if (weights->order)
            for (Size i = 0; i < count; i++)
                normalize_part(&linear->norm, moments, x, weights->order[start + i], 1, &part[i]);
        else if (count) normalize_part(&linear->norm, moments, x, start, count, part);
        clear(part + count, group - count);
        if (!is_quantized(weights->format)) {
            memcpy((float *)block->values + start * block->rows + row * CHUNK, part, CHUNK * sizeof(float));
            continue;
        }
        for (Size i = 0; i < group; i++) part[i] *= weights->factors[start + i];
        if (!weights->zeros)
            for (Size i = 0; i < group; i += CHUNK) rotate(part + i);
        quantize_group(block, row, start / group, part, group);
    }
}

// gpt-oss's activation, of a gated panel's two halves.
INLINE void activate_clamped(float *restrict sums, float alpha, float limit) {
    for (Size i = 0; i < PANEL / 2; i++) {
        float gate = sums[i] > limit ? limit : sums[i], up = sums[PANEL / 2 + i];
        sums[i] = gate / (1 + exponential(-alpha * gate));
        sums[PANEL / 2 + i] = (up > limit ? limit : up < -limit ? -limit : up) + 1;
    }
}

// The bias, the activation, the gate, the scale and the residual, for one row of a panel.
INLINE void finish_row(const Linear *linear, Size row, Size panel, float *restrict sums, const Size width) {
    if (linear->row_scales)
        for (Size i = 0; i < PANEL; i++) sums[i] *= linear->row_scales[row];
    if (linear->bias)
        for (Size i = 0; i < PANEL; i++) sums[i] += linear->bias[panel * PANEL + i];
    if (width < PANEL && linear->limit) activate_clamped(sums, linear->alpha, linear->limit);
    else if (linear->activation == XIELU) activate_xielu(linear->xielu, sums, width);
    else activate(linear->activation, sums, width);
    if (width < PANEL)
        for (Size i = 0; i < width; i++) sums[i] *= sums[width + i];
    if (linear->scale)
        for (Size i = 0; i < width; i++) sums[i] *= linear->scale;

    Size count = smaller(width, linear->outputs - panel * width),
         place = row * linear->outputs + panel * width;
    if (linear->residual)
        for (Size i = 0; i < count; i++) sums[i] += linear->residual[place + i];
    if (count == width) memcpy(linear->y + place, sums, width * sizeof(float));  // a constant size is inlined
    else memcpy(linear->y + place, sums, count * sizeof(float));
}

static TARGET void multiply_panel(const Linear *linear, Size index, Size panel) {
    const Weights *weights = &linear->weights;
    const Block *block = &linear->blocks[index];
    _Alignas(64) float sums[BLOCK_ROWS][PANEL];
    Size width = linear->gated ? PANEL / 2 : PANEL;
    for (Size row = 0; row < block->rows; row++) {
        clear(sums[row], PANEL);
        Size place = (index * BLOCK_ROWS + row) * linear->outputs + panel * width;
        prefetch_bytes(linear->y + place, width * sizeof(float));
        if (linear->residual) prefetch_bytes(linear->residual + place, width * sizeof(float));
    }
    if (weights->outlier_count) {
        Size count = weights->outlier_count * PANEL;
        prefetch_bytes(weights->outlier_weights + panel * count, count * sizeof(Half));
    }

    FloatProduct product = {.rows = block->rows, .columns = PANEL, .sums = (float *)sums, .stride = PANEL};
    if (is_quantized(weights->format)) {
        multiply_codes(block, weights, panel, sums);
    } else {
        product.depth = CHUNK, product.format = weights->format;
        for (Size start = 0; start < weights->depth; start += CHUNK) {
            product.a = (const float *)block->values + start * block->rows;
            product.b = skip(weights->values, weights->format, (panel * weights->depth + start) * PANEL);
            multiply_floats(&product);
        }
    }
    if (weights->outlier_count) {
        product.depth = weights->outlier_count, product.format = FLOAT16;
        product.a = block->outliers, product.b = weights->outlier_weights + panel * product.depth * PANEL;
        multiply_floats(&product);
    }
    for (Size row = 0; row < block->rows; row++) {
        if (linear->gated) finish_row(linear, index * BLOCK_ROWS + row, panel, sums[row], PANEL / 2);
        else finish_row(linear, index * BLOCK_ROWS + row, panel, sums[row], PANEL);
    }
}
