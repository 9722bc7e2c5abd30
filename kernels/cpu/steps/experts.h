// The two ends of a mixture of experts: choosing them, and adding up their results. The rest is linear.h.
#pragma once

#include "arithmetic.h"

// Turns logits into weights, in place. `x` has room for a whole number of LANES.
INLINE void score_experts(const Router *router, float *x) {
    Size count = router->experts, padded = divide_up(count, LANES) * LANES;
    if (router->sigmoid) {
        for (Size i = 0; i < count; i++) x[i] = 1 / (1 + exponential(-x[i]));
        return;
    }
    float most = maximum(x, count), lanes[LANES] = {0};
    for (Size i = 0; i < count; i++) x[i] = exponential(x[i] - most);
    clear(x + count, padded - count);
    add_to_lanes(lanes, x, padded);
    float total = sum_of_lanes(lanes);
    for (Size i = 0; i < count; i++) x[i] /= total;
}

// Ties go to the lowest expert. Even NaN gives `top_k` different ones, and then reaches the result.
static TARGET void route(const Router *router, const float *logits, Pick *picks) {
    float scores[MAX_EXPERTS], total = 0;
    int32_t keys[MAX_EXPERTS];  // INT32_MIN once chosen
    Size count = router->experts;
    memcpy(scores, logits, count * sizeof(float));
    score_experts(router, scores);
    for (Size i = 0; i < count; i++) {
        // Logits are in the order of their scores, and stay apart where those round to 0 or 1.
        float rank = router->choice_bias ? scores[i] + router->choice_bias[i] : logits[i];
        keys[i] = ordered(bits_of(rank == rank ? rank : INFINITY));
    }
    for (Size slot = 0; slot < router->top_k; slot++) {
        int32_t most = INT32_MIN, best = 0;
        for (Size i = 0; i < count; i++) most = keys[i] > most ? keys[i] : most;
        while (keys[best] != most) best++;
        keys[best] = INT32_MIN;
        picks[slot] = (Pick){.expert = best, .weight = scores[best]};
        total += scores[best];
    }
    for (Size slot = 0; slot < router->top_k; slot++) {
        if (router->normalized) picks[slot].weight /= total + 1e-20f;
        if (router->factors) picks[slot].weight *= router->factors[picks[slot].expert];
    }
}

static TARGET void mix(const Mixture *mixture, Size token) {
    const Pick *picks = mixture->picks + token * mixture->top_k;
    Size size = mixture->size;
    float *restrict y = mixture->y + token * size;
    clear(y, size);
    for (Size slot = 0; slot < mixture->top_k; slot++) {
        const float *result = mixture->results + picks[slot].row * size;
        float weight = picks[slot].weight;
        for (Size i = 0; i < size; i++) y[i] = fmaf(weight, result[i], y[i]);
    }
    if (mixture->scale)
        for (Size i = 0; i < size; i++) y[i] *= mixture->scale;
    if (mixture->residual)
        for (Size i = 0; i < size; i++) y[i] += mixture->residual[token * size + i];
}
