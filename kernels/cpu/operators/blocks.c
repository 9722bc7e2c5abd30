// The scratch memory in which activations wait to be multiplied.
#include <string.h>

#include "node.h"

static Size groups_of(const Weights *w) { return is_quantized(w->format) ? w->depth / w->group : 0; }
static Size value_bytes(const Weights *w) { return is_quantized(w->format) ? 1 : sizeof(float); }

Size row_bytes(const Weights *w) {
    return whole_lines(w->depth * value_bytes(w) + (CHUNK + 2 * groups_of(w)) * sizeof(float));
}

Block block_at(const Weights *w, char *scratch, Size first, Size rows) {
    char *values = scratch + first * row_bytes(w);
    float *outliers = (float *)(values + rows * w->depth * value_bytes(w)), *steps = outliers + rows * CHUNK;
    return (Block){rows, values, steps, (int32_t *)(steps + rows * groups_of(w)), outliers};
}

void copy_row(const Weights *w, const Block *from, Size source, const Block *to, Size row) {
    Size run = CHUNK * value_bytes(w), groups = groups_of(w);
    for (Size chunk = 0; chunk < w->depth / CHUNK; chunk++) {
        char *target = (char *)to->values + (chunk * to->rows + row) * run;
        const char *origin = (const char *)from->values + (chunk * from->rows + source) * run;
        for (Size i = 0; i < run; i += CHUNK) memcpy(target + i, origin + i, CHUNK);  // which is inlined
    }
    for (Size group = 0; group < groups; group++) {
        to->steps[group * to->rows + row] = from->steps[group * from->rows + source];
        to->totals[group * to->rows + row] = from->totals[group * from->rows + source];
    }
    memcpy(to->outliers + row * CHUNK, from->outliers + source * CHUNK, w->outlier_count * sizeof(float));
}
