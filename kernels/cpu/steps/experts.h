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

enum { TAKEN = INT32_MIN };  // below the key of any rank

// Keys are in the order of their ranks. NaN comes first, so that it reaches the result.
INLINE int32_t key_of(float rank) { return ordered(bits_of(rank == rank ? rank : INFINITY)); }

// The index of the largest key, which becomes TAKEN. Ties go to the lowest.
INLINE int32_t take_best(int32_t *keys, Size count) {
    int32_t most = TAKEN, best = 0;
    for (Size i = 0; i < count; i++) most = keys[i] > most ? keys[i] : most;
    while (keys[best] != most) best++;
    keys[best] = TAKEN;
    return best;
}

// Marks every expert outside the best groups as TAKEN.
INLINE void keep_best_groups(const Router *router, const float *ranks, int32_t *keys) {
    Size size = router->experts / router->groups;
    int32_t group_keys[MAX_EXPERTS], members[MAX_EXPERTS];
    for (Size group = 0; group < router->groups; group++) {
        float total = 0;
        memcpy(members, keys + group * size, size * sizeof *keys);
        for (Size i = 0; i < router->scored_by; i++) total += ranks[group * size + take_best(members, size)];
        group_keys[group] = key_of(total);
    }
    for (Size i = 0; i < router->chosen_groups; i++) take_best(group_keys, router->groups);
    for (Size i = 0; i < router->experts; i++)
        if (group_keys[i / size] != TAKEN) keys[i] = TAKEN;
}

// The softmax of the logit `own`, among itself and the near experts that are not yet taken.
INLINE float sparse_weight(const Router *router, const float *logits, const int32_t *keys, float own) {
    float total = 1;
    for (Size i = 0; i < router->experts; i++) {
        float size = fabsf(logits[i]) > own ? fabsf(logits[i]) : own;
        bool is_far = (own - logits[i]) / size > router->margin;
        if (keys[i] != TAKEN && !is_far) total += exponential(logits[i] - own);
    }
    return 1 / total;
}

// Even NaN gives `top_k` different experts.
static TARGET void route(const Router *router, const float *logits, Pick *picks) {
    float scores[MAX_EXPERTS], ranks[MAX_EXPERTS], total = 0;
    int32_t keys[MAX_EXPERTS];
    Size count = router->experts;
    memcpy(scores, logits, count * sizeof(float));
    score_experts(router, scores);
    // Logits are in the order of their scores, and stay apart where those round to 0 or 1.
    const float *plain = router->groups ? scores : logits;
    for (Size i = 0; i < count; i++) {
        ranks[i] = router->choice_bias ? scores[i] + router->choice_bias[i] : plain[i];
        keys[i] = key_of(ranks[i]);
    }
    if (router->groups) keep_best_groups(router, ranks, keys);
    for (Size slot = 0; slot < router->top_k; slot++) {
        int32_t best = take_best(keys, count);
        float weight = router->sparsemixer ? sparse_weight(router, logits, keys, logits[best]) : scores[best];
        picks[slot] = (Pick){.expert = best, .weight = weight};
        total += weight;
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
