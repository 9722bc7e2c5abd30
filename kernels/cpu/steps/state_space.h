// Mamba-2's selective state space. It is the gated delta rule without the recall, so it shares its layout.
#pragma once

#include "recurrent.h"

// One position's update of `width` columns of a matrix. `before` and `after` may be the same.
INLINE void scan_panel(const Update *u, Size depth, Size column, Size width, const float *before,
                       float *after, float *y) {
    float added[PANEL], attended[PANEL] = {0};
    for (Size i = 0; i < width; i++) added[i] = u->rate * u->value[column + i];
    for (Size k = 0; k < depth; k++) {
        float row[PANEL], key = u->key[k], query = u->query[k], decay = u->decay;
        for (Size i = 0; i < width; i++) row[i] = fmaf(key, added[i], decay * before[k * width + i]);
        for (Size i = 0; i < width; i++) attended[i] = fmaf(row[i], query, attended[i]);
        for (Size i = 0; i < width; i++) after[k * width + i] = row[i];
    }
    for (Size i = 0; i < width; i++) y[column + i] = attended[i];
}

INLINE void convolve_and_activate(const Convolution *c, Size place, Size first, Size count, float *y) {
    convolve(c, place, first, count, y);
    activate(SILU, y, count);
}

// Takes one head's matrix through one place of the run. A token of this pass also gets its outputs.
static TARGET void scan(const Recurrence *r, Size head, Size place, const float *before, float *after) {
    const Convolution *c = &r->convolution;
    Size keys = r->key_heads * r->key_size, values = r->heads * r->value_size;
    Size key_head = head / (r->heads / r->key_heads) * r->key_size, value_head = head * r->value_size;
    const float *z = row_at(c, place) + c->channels, *dt = z + values;
    Update u;
    convolve_and_activate(c, place, key_head, r->key_size, u.query);
    convolve_and_activate(c, place, keys + key_head, r->key_size, u.key);
    convolve_and_activate(c, place, 2 * keys + value_head, r->value_size, u.value);
    float step = softplus(dt[head] + r->dt_bias[head]);
    u.rate = step < r->min_step ? r->min_step : step > r->max_step ? r->max_step : step;
    u.decay = exponential(-exponential(r->a_log[head]) * u.rate);

    float attended[MAX_DELTA_SIZE];
    for (Size column = 0; column < r->value_size; column += PANEL) {
        Size at = column * r->key_size, width = r->value_size - column;
        if (width >= PANEL) scan_panel(&u, r->key_size, column, PANEL, before + at, after + at, attended);
        else scan_panel(&u, r->key_size, column, width, before + at, after + at, attended);
    }
    Size token = c->run[place] - c->history_rows;
    if (token < 0) return;
    float *y = r->y + token * values + value_head, *gate = r->gate + token * values + value_head;
    for (Size i = 0; i < r->value_size; i++) y[i] = fmaf(r->skip[head], u.value[i], attended[i]);
    for (Size i = 0; i < r->value_size; i++) gate[i] = z[value_head + i];
    activate(SILU, gate, r->value_size);
}
