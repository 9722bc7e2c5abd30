// The two products in plain C. This is the specification: every other variant gives the same bits.
#define VARIANT reference_variant
#define TARGET
#include "../steps/variant.h"

static void multiply_floats(const FloatProduct *p) {
    for (Size row = 0; row < p->rows; row++)
        for (Size column = 0; column < p->columns; column++) {
            float *sum = &p->sums[row * p->stride + column];
            for (Size i = 0; i < p->depth; i++)
                *sum = fmaf(p->a[row * CHUNK + i], float_at(p->b, p->format, i * pitch_of(p) + column), *sum);
        }
}

static void multiply_codes(const Block *block, const Weights *weights, Size panel, float sums[][PANEL]) {
    const int8_t *x = block->values;
    Size groups = weights->depth / weights->group;
    for (Size row = 0; row < block->rows; row++)
        for (Size column = 0; column < PANEL; column++)
            for (Size group = 0; group < groups; group++) {
                Size place = (panel * groups + group) * PANEL + column;
                int zero = weights->zeros ? weights->zeros[place] : zero_point(weights->format);
                int32_t dot = 0;
                for (Size i = group * weights->group; i < (group + 1) * weights->group; i++) {
                    int weight = code_at(weights, panel, i, column) - zero;
                    dot += weight * x[(i / CHUNK * block->rows + row) * CHUNK + i % CHUNK];
                }
                float scale = weights->scales[place];
                float step = block->steps[group * block->rows + row];
                sums[row][column] = fmaf((float)dot, scale * step, sums[row][column]);
            }
}
