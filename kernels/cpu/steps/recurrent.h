// The recurrent layers of hybrids: a short causal convolution, and the gated delta rule.
#pragma once

#include "norm.h"

// y = the convolution at one place of the run, for `count` channels from `first` on.
static TARGET void convolve(const Convolution *c, Size place, Size first, Size count, float *restrict y) {
    for (Size i = 0; i < count; i++) y[i] = c->bias[first + i];
    for (Size tap = 0; tap < c->taps; tap++) {
        const float *x = row_at(c, place - c->taps + 1 + tap) + first;
        const float *weight = c->weight + tap * c->channels + first;
        for (Size i = 0; i < count; i++) y[i] = fmaf(weight[i], x[i], y[i]);
    }
}

static TARGET void sigmoid(const float *x, Size count, float *restrict y) {
    for (Size i = 0; i < count; i++) y[i] = 1 / (1 + exponential(-x[i]));
}

// log(1 + exp(x)), where log(1 + u) = 2 atanh(u / (2 + u)) is a short series for u <= 1.
INLINE float softplus(float x) {
    float u = exponential(-fabsf(x)), s = u / (2 + u), series = 0;
    for (int n = 15; n > 0; n -= 2) series = fmaf(series, s * s, 2.f / (float)n);
    return fmaf(series, s, x > 0 ? x : 0);
}

// A query or a key after the convolution and SiLU, scaled to this length.
INLINE void direction(const Convolution *c, Size place, Size first, Size size, float length, float *y) {
    convolve(c, place, first, size, y);
    activate(SILU, y, size);
    float factor = length / sqrtf(average(y, size, 0, true) * (float)size + 1e-6f);
    for (Size i = 0; i < size; i++) y[i] *= factor;
}

typedef struct {
    float query[MAX_DELTA_SIZE], key[MAX_DELTA_SIZE], value[MAX_DELTA_SIZE], decay, rate;
} Update;

// One position's update of `width` columns of a matrix. `before` and `after` may be the same.
INLINE void update_panel(const Update *u, Size depth, Size column, Size width, const float *before,
                         float *after, float *y) {
    float recalled[PANEL] = {0}, delta[PANEL], attended[PANEL] = {0};
    for (Size k = 0; k < depth; k++)
        for (Size i = 0; i < width; i++) recalled[i] = fmaf(before[k * width + i], u->key[k], recalled[i]);
    for (Size i = 0; i < width; i++) delta[i] = u->rate * (u->value[column + i] - u->decay * recalled[i]);
    for (Size k = 0; k < depth; k++) {
        float row[PANEL], key = u->key[k], query = u->query[k], decay = u->decay;
        for (Size i = 0; i < width; i++) row[i] = fmaf(key, delta[i], decay * before[k * width + i]);
        for (Size i = 0; i < width; i++) attended[i] = fmaf(row[i], query, attended[i]);
        for (Size i = 0; i < width; i++) after[k * width + i] = row[i];
    }
    for (Size i = 0; i < width; i++) y[column + i] = attended[i];
}

// Takes one head's matrix through one place of the run. A token of this pass also gets its outputs.
static TARGET void advance(const Recurrence *d, Size head, Size place, const float *before, float *after) {
    const Convolution *c = &d->convolution;
    Size keys = d->key_heads * d->key_size, values = d->heads * d->value_size;
    Size key_head = head / (d->heads / d->key_heads) * d->key_size, value_head = head * d->value_size;
    const float *z = row_at(c, place) + c->channels, *b = z + values, *a = b + d->heads;
    Update u;
    direction(c, place, key_head, d->key_size, 1 / sqrtf((float)d->key_size), u.query);
    direction(c, place, keys + key_head, d->key_size, 1, u.key);
    convolve(c, place, 2 * keys + value_head, d->value_size, u.value);
    activate(SILU, u.value, d->value_size);
    u.decay = exponential(-exponential(d->a_log[head]) * softplus(a[head] + d->dt_bias[head]));
    sigmoid(b + head, 1, &u.rate);

    float unused[MAX_DELTA_SIZE], *y = unused;
    Size token = c->run[place] - c->history_rows;
    if (token >= 0) {
        float *gate = d->gate + token * values + value_head;
        for (Size i = 0; i < d->value_size; i++) gate[i] = z[value_head + i];
        activate(SILU, gate, d->value_size);
        y = d->y + token * values + value_head;
    }
    for (Size column = 0; column < d->value_size; column += PANEL) {
        Size at = column * d->key_size, width = d->value_size - column;
        if (width >= PANEL) update_panel(&u, d->key_size, column, PANEL, before + at, after + at, y);
        else update_panel(&u, d->key_size, column, width, before + at, after + at, y);
    }
}
