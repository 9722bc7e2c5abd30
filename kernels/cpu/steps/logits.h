// What the decoding loop reads of a row of logits: the largest, and the softmax denominator.
#pragma once

#include "arithmetic.h"

// Keeps the largest logits in falling order. Among equal ones the lowest id comes first.
INLINE void find_largest(const float *logits, Size size, float *top, int32_t *ids) {
    int32_t keys[TOP_CANDIDATES];
    Size found = 0;
    for (Size start = 0; start < size; start += CHUNK) {
        Size count = smaller(CHUNK, size - start);
        if (found == TOP_CANDIDATES && ordered(bits_of(maximum(logits + start, count))) <= keys[found - 1])
            continue;
        for (Size id = start; id < start + count; id++) {
            int32_t key = ordered(bits_of(logits[id]));
            if (found == TOP_CANDIDATES && key <= keys[found - 1]) continue;
            Size place = found < TOP_CANDIDATES ? found++ : found - 1;
            for (; place > 0 && keys[place - 1] < key; place--) {
                keys[place] = keys[place - 1];
                ids[place] = ids[place - 1];
            }
            keys[place] = key;
            ids[place] = (int32_t)id;
        }
    }
    for (Size i = 0; i < found; i++) top[i] = logits[ids[i]];
}

// Returns sum(exp((logits - max) * inverse_temperature)), which is NaN if a logit is NaN or +inf.
static TARGET float reduce_logits(const float *logits, Size size, float inverse_temperature, float *top,
                                  int32_t *ids) {
    find_largest(logits, size, top, ids);
    float lanes[LANES] = {0}, terms[CHUNK], most = top[0];
    for (Size start = 0; start < size; start += CHUNK) {
        Size count = smaller(CHUNK, size - start);
        if (count < CHUNK) clear(terms, CHUNK);
        for (Size i = 0; i < count; i++)
            terms[i] = exponential((logits[start + i] - most) * inverse_temperature);
        add_to_lanes(lanes, terms, CHUNK);
    }
    return sum_of_lanes(lanes);
}
