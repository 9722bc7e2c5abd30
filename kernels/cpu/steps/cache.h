// The KV cache in each of its formats: where a position lies, how it is written, and how it is multiplied.
//
// In 8 bits, a position's key and its value each have one step, a float that follows the codes. Keys and
// queries are rotated first, which spreads the few large channels that keys have, and are multiplied as
// integers. Values are multiplied as floats, since the softmax's weights would lose too much in 8 bits.
#pragma once

#include "rounding.h"

// The queries of one task, as the keys' format needs them.
typedef struct {
    Size count;
    union {
        _Alignas(64) float floats[MAX_HEAD_SIZE / CHUNK][BLOCK_QUERIES][CHUNK];
        int8_t codes[MAX_HEAD_SIZE * BLOCK_QUERIES];  // and the two arrays below, as in a Block
    };
    float steps[MAX_HEAD_SIZE / CHUNK * BLOCK_QUERIES];
    int32_t totals[MAX_HEAD_SIZE / CHUNK * BLOCK_QUERIES];
} Queries;

// What one position takes in `cache`, which is either the keys or the values.
INLINE Size bytes_in(const Attention *a, const void *cache) {
    return cache == a->keys ? position_bytes(a) : bytes_of_value(a);
}

// Where the keys or the values of a position start. This is the only function that follows the block table.
INLINE char *cache_at(const Attention *a, void *cache, const Sequence *sequence, Size kv_head,
                      Size position) {
    if (sequence->blocks) position = (Size)sequence->blocks[position / CHUNK] * CHUNK + position % CHUNK;
    Size head = sequence->slot * a->kv_heads + kv_head;
    return (char *)cache + (head * a->capacity + position) * bytes_in(a, cache);
}

// The same for a cell of block 0, which holds the branch tokens of the pass.
INLINE char *branch_cell(const Attention *a, void *cache, Size kv_head, Size cell) {
    return (char *)cache + (kv_head * a->capacity + cell) * bytes_in(a, cache);
}

INLINE void store_floats(void *cache, Format format, Size place, const Size stride, const float *x,
                         Size count) {
    if (format == FLOAT16)
        for (Size i = 0; i < count; i++) ((Half *)cache)[place + i * stride] = (Half)x[i];
    else
        for (Size i = 0; i < count; i++) ((float *)cache)[place + i * stride] = x[i];
}

// Pads a key or a query with zeros, and rotates it. That leaves their product as it was.
INLINE void pad_and_rotate(const Attention *a, float *x) {
    clear(x + a->head_size, padded_head_size(a) - a->head_size);
    for (Size i = 0; i < a->head_size; i += CHUNK) rotate(x + i);
}

// Rounds to signed codes, and returns what one unit of them stands for.
INLINE float round_position(const float *restrict x, Size count, int8_t *restrict codes) {
    int32_t peak = bits_of(1e-30f);  // as bits, under which a NaN wins and so reaches the result
    for (Size i = 0; i < count; i++) peak = bits_of(fabsf(x[i])) > peak ? bits_of(fabsf(x[i])) : peak;
    float inverse_step = 127 / float_of(peak);
    for (Size i = 0; i < count; i++) codes[i] = (int8_t)bits_of(fmaf(x[i], inverse_step, ROUNDER));
    return float_of(peak) / 127;
}

// `key` has room for MAX_HEAD_SIZE numbers, and is overwritten.
INLINE void store_key(const Attention *a, char *panel, Size column, float *key) {
    if (a->format != INT8) {
        store_floats(panel, a->format, column, PANEL, key, a->head_size);
        return;
    }
    // A panel of keys has the layout of a panel of 8-bit weights.
    Size size = padded_head_size(a);
    int8_t codes[MAX_HEAD_SIZE];
    pad_and_rotate(a, key);
    ((float *)(panel + size * PANEL))[column] = round_position(key, size, codes);
    for (Size i = 0; i < size; i++) codes[i] ^= (int8_t)zero_point(INT8);
    for (Size i = 0; i < size; i += 4) memcpy(panel + i * PANEL + 4 * column, codes + i, 4);
}

INLINE void store_value(const Attention *a, char *row, const float *value) {
    if (a->format != INT8) store_floats(row, a->format, 0, 1, value, value_size(a));
    else *(float *)(row + padded_head_size(a)) = round_position(value, a->head_size, (int8_t *)row);
}

INLINE Block block_of(Queries *queries) {
    return (Block){queries->count, queries->codes, queries->steps, queries->totals, NULL};
}

// `query` has room for MAX_HEAD_SIZE numbers, and is overwritten.
INLINE void set_query(const Attention *a, Queries *queries, Size q, float *query) {
    if (a->format != INT8) {
        for (Size from = 0; from < a->head_size; from += CHUNK)
            for (Size i = 0; i < smaller(CHUNK, a->head_size - from); i++)
                queries->floats[from / CHUNK][q][i] = query[from + i];
        return;
    }
    Block block = block_of(queries);
    pad_and_rotate(a, query);
    for (Size from = 0; from < a->head_size; from += CHUNK)
        quantize_group(&block, q, from / CHUNK, query + from, CHUNK);
}

// Writes each query's scores for one panel of keys into a row of CHUNK. `later` is as in FloatProduct.
INLINE void score_panel(const Attention *a, Queries *queries, const char *keys, float *restrict scores,
                        Size later) {
    Size count = queries->count, size = padded_head_size(a);
    if (a->format != INT8) {
        for (Size q = 0; q < count; q++) clear(scores + q * CHUNK, PANEL);
        for (Size from = 0; from < a->head_size; from += CHUNK)
            multiply_floats(&(FloatProduct){count, smaller(CHUNK, a->head_size - from), PANEL,
                                            (const float *)queries->floats[from / CHUNK], a->format,
                                            skip(keys, a->format, from * PANEL), scores, CHUNK, later, 0});
        return;
    }
    // The weights' scales are in fp16, whose range is too small for a key's step. So that comes afterwards.
    Half ones[MAX_HEAD_SIZE / CHUNK * PANEL];
    for (Size i = 0; i < size / CHUNK * PANEL; i++) ones[i] = 1;
    _Alignas(64) float sums[BLOCK_QUERIES][PANEL];
    clear((float *)sums, count * PANEL);
    // The product prefetches straight on, which misses a next block that lies elsewhere.
    if (later && later != CHUNK * position_bytes(a)) prefetch_bytes(keys + later, PANEL * position_bytes(a));
    Block block = block_of(queries);
    Weights panel = {
        .format = INT8, .panels = 1, .depth = size, .values = keys, .group = CHUNK, .scales = ones};
    multiply_codes(&block, &panel, 0, sums);
    const float *steps = (const float *)(keys + size * PANEL);
    for (Size q = 0; q < count; q++)
        for (Size i = 0; i < PANEL; i++) scores[q * CHUNK + i] = sums[q][i] * steps[i];
}

// mixed += weights @ values, for `count` queries and so many consecutive positions. The weights lie in rows
// of CHUNK, and are overwritten.
INLINE void mix_values(const Attention *a, Size count, Size positions, float *restrict weights,
                       const char *values, float *mixed, Size later) {
    Size pitch = 0;
    if (a->format == INT8) {
        float steps[CHUNK];
        pitch = position_bytes(a);
        for (Size i = 0; i < positions; i++)
            steps[i] = *(const float *)(values + i * pitch + padded_head_size(a));
        for (Size q = 0; q < count; q++)
            for (Size i = 0; i < positions; i++) weights[q * CHUNK + i] *= steps[i];
    }
    multiply_floats(&(FloatProduct){count, positions, value_size(a), weights, a->format, values, mixed,
                                    value_size(a), later, pitch});
}
