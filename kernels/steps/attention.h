// Attention in two steps: write the new keys and values into the cache, then attend.
//
// The softmax is taken online, as in FlashAttention, over spans of CHUNK positions. Spans start at multiples
// of CHUNK and not at the start of the pass, so a query meets the same sums however the text was cut into
// passes. A block of the paged cache is one such span.
#pragma once

#include "arithmetic.h"

// One query's softmax so far.
typedef struct {
    float lanes[LANES];  // the denominator
    float most;          // the score that the denominator and the mixed values are relative to
    Size first, end;     // the positions that it sees
    Size cached_end;     // an alternative sees itself, and not the cache, at its own position
} Softmax;

// Head `head` of a token's queries, keys and values laid end to end.
INLINE const float *head_of(const Attention *a, const Sequence *sequence, Size token, Size head) {
    return a->qkv + (sequence->tokens[token].row * (a->heads + 2 * a->kv_heads) + head) * a->head_size;
}

// Where the keys or the values of a position start. This is the only function that follows the block table.
INLINE void *cache_at(const Attention *a, void *cache, const Sequence *sequence, Size kv_head,
                      Size position) {
    if (sequence->blocks) position = (Size)sequence->blocks[position / CHUNK] * CHUNK + position % CHUNK;
    Size head = sequence->slot * a->kv_heads + kv_head;
    return (void *)skip(cache, a->format, (head * a->capacity + position) * a->head_size);
}

INLINE void apply_rotary(const Attention *a, const float *x, Size position, float *restrict y) {
    Size pairs = a->rotary_pairs;
    for (Size i = 0; i < pairs; i++) {
        float cos = a->cos[position * pairs + i], sin = a->sin[position * pairs + i];
        y[i] = x[i] * cos - x[pairs + i] * sin;
        y[pairs + i] = x[pairs + i] * cos + x[i] * sin;
    }
    for (Size i = 2 * pairs; i < a->head_size; i++) y[i] = x[i];
}

INLINE void store(void *cache, Format format, Size place, const Size stride, const float *x, Size count) {
    if (format == FLOAT16)
        for (Size i = 0; i < count; i++) ((Half *)cache)[place + i * stride] = (Half)x[i];
    else
        for (Size i = 0; i < count; i++) ((float *)cache)[place + i * stride] = x[i];
}

static TARGET void store_head(const Attention *a, const Sequence *sequence, Size kv_head) {
    Size row_bytes = a->head_size * a->format / 8;
    prefetch_bytes(cache_at(a, a->keys, sequence, kv_head, sequence->start / PANEL * PANEL),
                   PANEL * row_bytes);
    prefetch_bytes(cache_at(a, a->values, sequence, kv_head, sequence->start),
                   smaller(sequence->width, PANEL) * row_bytes);
    for (Size token = 0; token < sequence->width; token++) {
        Size position = sequence->start + token, column = position % PANEL, size = a->head_size;
        float key[MAX_HEAD_SIZE];
        apply_rotary(a, head_of(a, sequence, token, a->heads + kv_head), position, key);
        store(cache_at(a, a->keys, sequence, kv_head, position - column), a->format, column, PANEL, key,
              size);
        const float *value = head_of(a, sequence, token, a->heads + a->kv_heads + kv_head);
        store(cache_at(a, a->values, sequence, kv_head, position), a->format, 0, 1, value, size);
    }
}

// Turns the scores of the span at `start` into weights, and rescales what is mixed so far to match them.
INLINE void update_softmax(const Attention *a, Softmax *softmax, Size start, float *restrict scores,
                           float *restrict mixed) {
    int from = (int)larger(softmax->first - start, 0), to = (int)smaller(softmax->end - start, CHUNK);
    if (from >= to) return;
    if (a->softcap != 0)
        for (int i = 0; i < CHUNK; i++) scores[i] = a->softcap * hyperbolic_tangent(scores[i] / a->softcap);
    if (to - from < CHUNK)
        for (int i = 0; i < CHUNK; i++) scores[i] = i >= from && i < to ? scores[i] : -INFINITY;

    float most = maximum(scores, CHUNK);
    if (most > softmax->most) {
        float shrink = exponential(softmax->most - most);
        for (int i = 0; i < LANES; i++) softmax->lanes[i] *= shrink;
        for (Size i = 0; i < a->head_size; i++) mixed[i] *= shrink;
        softmax->most = most;
    }
    most = softmax->most;
    for (int i = 0; i < CHUNK; i++) scores[i] = exponential(scores[i] - most);
    add_to_lanes(softmax->lanes, scores, CHUNK);
}

// A key or value as the cache would give it back.
INLINE float as_cached(const Attention *a, float x) { return a->format == FLOAT16 ? (float)(Half)x : x; }

// An alternative's score for its own key, by the very operations that `multiply_floats` would take.
INLINE float own_score(const Attention *a, const Sequence *sequence, Size token, Size kv_head,
                       float queries[][BLOCK_QUERIES][CHUNK], Size q) {
    float key[MAX_HEAD_SIZE], score = 0;
    apply_rotary(a, head_of(a, sequence, token, a->heads + kv_head), sequence->tokens[token].position, key);
    for (Size i = 0; i < a->head_size; i++)
        score = fmaf(queries[i / CHUNK][q][i % CHUNK], as_cached(a, key[i]), score);
    return score;
}

// The same for its own value, which is the last that it sees.
INLINE void mix_own_value(const Attention *a, const Sequence *sequence, Size token, Size kv_head,
                          float weight, float *restrict mixed) {
    const float *value = head_of(a, sequence, token, a->heads + a->kv_heads + kv_head);
    for (Size i = 0; i < a->head_size; i++) mixed[i] = fmaf(weight, as_cached(a, value[i]), mixed[i]);
}

// Whether the query is an alternative whose own position lies in the span at `start`.
INLINE bool meets_itself(const Softmax *softmax, Size start) {
    return softmax->cached_end < softmax->end && softmax->cached_end / CHUNK * CHUNK == start;
}

// Up to BLOCK_QUERIES of the queries that share a key head. They count through a token's heads, then the
// tokens.
static TARGET void attend(const Attention *a, const Sequence *sequence, Size kv_head, Size first_query) {
    Size group = a->heads / a->kv_heads, size = a->head_size;
    Size count = smaller(BLOCK_QUERIES, sequence->count * group - first_query);
    _Alignas(64) float queries[MAX_HEAD_SIZE / CHUNK][BLOCK_QUERIES][CHUNK];
    _Alignas(64) float scores[BLOCK_QUERIES][CHUNK], mixed[BLOCK_QUERIES * MAX_HEAD_SIZE];
    Softmax softmax[BLOCK_QUERIES];
    Size first = PTRDIFF_MAX, end = 0;  // the positions that any of them sees

    for (Size q = 0; q < count; q++) {
        Size token = (first_query + q) / group, head = kv_head * group + (first_query + q) % group;
        Size position = sequence->tokens[token].position;
        float query[MAX_HEAD_SIZE];
        apply_rotary(a, head_of(a, sequence, token, head), position, query);
        for (Size from = 0; from < size; from += CHUNK)
            for (Size i = 0; i < smaller(CHUNK, size - from); i++)
                queries[from / CHUNK][q][i] = query[from + i] * a->scale;
        Size chunk_start = a->chunk ? position / a->chunk * a->chunk : 0;
        Size last = a->bidirectional ? sequence->start + sequence->width - 1 : position;
        softmax[q] = (Softmax){.lanes = {a->sinks ? 1 : 0},
                               .most = a->sinks ? a->sinks[head] : -INFINITY,
                               .first = larger(a->window ? position + 1 - a->window : 0, chunk_start),
                               .end = last + 1,
                               .cached_end = last + (token < sequence->width)};
        first = smaller(first, softmax[q].first / CHUNK * CHUNK), end = larger(end, softmax[q].end);
    }
    clear(mixed, count * size);

    Size opening = smaller(CHUNK, end - first) * size * a->format / 8;  // the products prefetch the rest
    prefetch_bytes(cache_at(a, a->keys, sequence, kv_head, first), opening);
    prefetch_bytes(cache_at(a, a->values, sequence, kv_head, first), opening);
    for (Size start = first; start < end; start += CHUNK) {
        const void *keys = cache_at(a, a->keys, sequence, kv_head, start);
        const void *values = cache_at(a, a->values, sequence, kv_head, start);
        // The next span's block may lie anywhere, and its keys and values are equally far from this one's.
        const char *next_keys =
            start + CHUNK < end ? cache_at(a, a->keys, sequence, kv_head, start + CHUNK) : keys;
        Size later = next_keys - (const char *)keys;
        for (Size q = 0; q < count; q++) clear(scores[q], CHUNK);
        for (Size panel = start; panel < smaller(start + CHUNK, end); panel += PANEL)
            for (Size from = 0; from < size; from += CHUNK)
                multiply_floats(&(FloatProduct){count, smaller(CHUNK, size - from), PANEL,
                                                (const float *)queries[from / CHUNK], a->format,
                                                skip(keys, a->format, (panel - start) * size + from * PANEL),
                                                (float *)scores + (panel - start), CHUNK, later});

        for (Size q = 0; q < count; q++) {
            if (meets_itself(&softmax[q], start))
                scores[q][softmax[q].cached_end - start] =
                    own_score(a, sequence, (first_query + q) / group, kv_head, queries, q);
            update_softmax(a, &softmax[q], start, scores[q], mixed + q * size);
        }

        // A hidden value is left out, not weighted by 0: a later draft token may have made it infinite.
        // Queries that see the same part of the span share a product, which in most spans is all of them.
        for (Size q = 0, next; q < count; q = next) {
            Size from = larger(softmax[q].first, start), to = smaller(softmax[q].cached_end, start + CHUNK);
            for (next = q + 1; next < count; next++)
                if (larger(softmax[next].first, start) != from ||
                    smaller(softmax[next].cached_end, start + CHUNK) != to)
                    break;
            if (from < to)
                multiply_floats(&(FloatProduct){
                    next - q, to - from, size, (float *)scores + q * CHUNK + (from - start), a->format,
                    skip(values, a->format, (from - start) * size), mixed + q * size, size, later});
        }
        for (Size q = 0; q < count; q++)
            if (meets_itself(&softmax[q], start))
                mix_own_value(a, sequence, (first_query + q) / group, kv_head,
                              scores[q][softmax[q].cached_end - start], mixed + q * size);
    }

    for (Size q = 0; q < count; q++) {
        Size token = (first_query + q) / group, head = kv_head * group + (first_query + q) % group;
        float *y = a->y + (sequence->tokens[token].row * a->heads + head) * size;
        float inverse = 1 / sum_of_lanes(softmax[q].lanes);
        for (Size i = 0; i < size; i++) y[i] = mixed[q * size + i] * inverse;
    }
}
