// Attention in two steps: write the new keys and values into the cache, then attend.
//
// The softmax is taken online, as in FlashAttention, over spans of CHUNK positions. Spans start at multiples
// of CHUNK and not at the start of the pass, so a query meets the same sums however the text was cut into
// passes. A block of the paged cache is one such span.
//
// A token on a branch of a tree takes the same sums in the same order as it would in a chain. Only the keys
// and values of its branch come from another place.
#pragma once

#include "cache.h"
#include "latent.h"

// One query's softmax so far.
typedef struct {
    float lanes[LANES];  // the denominator
    float most;          // the score that the denominator and the mixed values are relative to
    Size first, end;     // the positions that it sees
    Size cached_end;     // from this position on, it sees its branch and not the cache
} Softmax;

// Head `head` of a token's queries, keys and values laid end to end.
INLINE const float *head_of(const Attention *a, const Sequence *sequence, Size token, Size head) {
    return a->qkv + sequence->tokens[token].row * row_size(a) + head * a->head_size;
}

// The latent part of a token's query `head`. After the last query's comes the token's own latent vector.
INLINE const float *latent_of(const Attention *a, const Sequence *sequence, Size token, Size head) {
    return head_of(a, sequence, token, a->heads + 1) + head * a->latent_size;
}

INLINE const float *value_of(const Attention *a, const Sequence *sequence, Size token, Size kv_head) {
    if (a->latent_size) return latent_of(a, sequence, token, a->heads);
    return head_of(a, sequence, token, a->heads + a->kv_heads + kv_head);
}

INLINE Size cell_of(const Sequence *sequence, Size token) {
    return sequence->first_cell + token - sequence->width;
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

static TARGET void store_head(const Attention *a, const Sequence *sequence, Size kv_head) {
    prefetch_bytes(cache_at(a, a->keys, sequence, kv_head, sequence->start / PANEL * PANEL),
                   PANEL * position_bytes(a));
    prefetch_bytes(cache_at(a, a->values, sequence, kv_head, sequence->start),
                   smaller(sequence->width, PANEL) * bytes_of_value(a));
    for (Size token = 0; token < sequence->count; token++) {
        bool on_trunk = token < sequence->width;
        Size position = sequence->tokens[token].position;
        Size place = on_trunk ? position : cell_of(sequence, token), column = place % PANEL;
        char *panel = on_trunk ? cache_at(a, a->keys, sequence, kv_head, place - column)
                               : branch_cell(a, a->keys, kv_head, place - column);
        char *row = on_trunk ? cache_at(a, a->values, sequence, kv_head, place)
                             : branch_cell(a, a->values, kv_head, place);
        float key[MAX_HEAD_SIZE];
        apply_rotary(a, head_of(a, sequence, token, a->heads + kv_head), position, key);
        store_key(a, panel, column, key);
        store_value(a, row, value_of(a, sequence, token, kv_head));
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
        for (Size i = 0; i < value_size(a); i++) mixed[i] *= shrink;
        softmax->most = most;
    }
    most = softmax->most;
    for (int i = 0; i < CHUNK; i++) scores[i] = exponential(scores[i] - most);
    add_to_lanes(softmax->lanes, scores, CHUNK);
}

// The end of the positions that a token reads from the cache: up to itself, or to where its branch forks.
INLINE Size cached_end_of(const Sequence *sequence, Size token) {
    while (token >= sequence->width) token = sequence->tokens[token].parent;
    return sequence->start + token + 1;
}

// How many later tokens of its trunk a token sees: all in a drafting head's block, and those of its image.
INLINE Size lookahead_of(const Attention *a, const Sequence *sequence, Size token) {
    Size later = larger(sequence->width - 1 - token, 0);
    if (a->bidirectional) return later;
    return a->lookahead ? smaller(larger(a->lookahead[sequence->tokens[token].row], 0), later) : 0;
}

// The queries' scores for the keys of the sequence's branch tokens, by cell.
INLINE void score_branches(const Attention *a, const Sequence *sequence, Size kv_head, Queries *queries,
                           const LatentQueries *latent_queries, float scores[][CHUNK]) {
    for (Size panel = sequence->first_cell / PANEL * PANEL; panel < cell_of(sequence, sequence->count);
         panel += PANEL) {
        score_panel(a, queries, branch_cell(a, a->keys, kv_head, panel), (float *)scores + panel, 0);
        if (a->latent_size)
            add_latent_scores(a, latent_queries, branch_cell(a, a->values, kv_head, panel),
                              (float *)scores + panel);
    }
}

// Puts the scores for a token's own branch at their positions in the span at `start`.
INLINE void place_branch_scores(const Sequence *sequence, Size token, Size start, const float *by_cell,
                                float *scores) {
    for (; token >= sequence->width; token = sequence->tokens[token].parent) {
        Size i = sequence->tokens[token].position - start;
        if (i >= 0 && i < CHUNK) scores[i] = by_cell[cell_of(sequence, token)];
    }
}

// Mixes in the values of that branch which the token sees in the span, in the order of their positions.
INLINE void mix_branch_values(const Attention *a, const Sequence *sequence, Size kv_head, Size token,
                              const Softmax *softmax, Size start, float *weights, float *mixed) {
    Size from = larger(larger(softmax->first, softmax->cached_end), start) - start;
    Size to = smaller(softmax->end - start, CHUNK), cells[CHUNK];
    if (from >= to) return;
    for (; token >= sequence->width; token = sequence->tokens[token].parent) {
        Size i = sequence->tokens[token].position - start;
        if (i >= from && i < to) cells[i] = cell_of(sequence, token);
    }
    for (Size i = from; i < to; i++)
        mix_values(a, 1, 1, weights + i, branch_cell(a, a->values, kv_head, cells[i]), mixed, 0);
}

// Up to BLOCK_QUERIES of the queries that share a key head. They count through a token's heads, then the
// tokens.
static TARGET void attend(const Attention *a, const Sequence *sequence, Size kv_head, Size first_query) {
    Size group = a->heads / a->kv_heads, size = value_size(a);
    Size count = smaller(BLOCK_QUERIES, sequence->count * group - first_query);
    Queries queries;
    queries.count = count;
    LatentQueries latent_queries;
    start_latent_queries(a, &latent_queries, count);
    _Alignas(64) float scores[BLOCK_QUERIES][CHUNK], mixed[BLOCK_QUERIES * MAX_HEAD_SIZE];
    _Alignas(64) float branch_scores[BLOCK_QUERIES][CHUNK];
    Softmax softmax[BLOCK_QUERIES];
    Size first = PTRDIFF_MAX, end = 0;  // the positions that any of them sees
    Size cached_end = 0;
    Size first_on_branch = larger(sequence->width * group - first_query, 0);

    for (Size q = 0; q < count; q++) {
        Size token = (first_query + q) / group, head = kv_head * group + (first_query + q) % group;
        Size position = sequence->tokens[token].position;
        float query[MAX_HEAD_SIZE];
        apply_rotary(a, head_of(a, sequence, token, head), position, query);
        for (Size i = 0; i < a->head_size; i++) query[i] *= a->scale;
        set_query(a, &queries, q, query);
        if (a->latent_size) set_latent_query(a, &latent_queries, q, latent_of(a, sequence, token, head));
        Size chunk_start = a->chunk ? position / a->chunk * a->chunk : 0;
        Size ahead = lookahead_of(a, sequence, token);
        softmax[q] = (Softmax){.lanes = {a->sinks ? 1 : 0},
                               .most = a->sinks ? a->sinks[head] : -INFINITY,
                               .first = larger(a->window ? position + 1 - a->window : 0, chunk_start),
                               .end = position + 1 + ahead,
                               .cached_end = cached_end_of(sequence, token) + ahead};
        first = smaller(first, softmax[q].first / CHUNK * CHUNK), end = larger(end, softmax[q].end);
        cached_end = larger(cached_end, softmax[q].cached_end);
    }
    clear(mixed, count * size);
    if (first_on_branch < count)
        score_branches(a, sequence, kv_head, &queries, &latent_queries, branch_scores);

    Size opening = smaller(CHUNK, end - first) * position_bytes(a);  // the products prefetch the rest
    // A branch may reach past the sequence's last block, so no span after this one is looked up in the table.
    Size last_span = (cached_end - 1) / CHUNK * CHUNK;
    prefetch_bytes(cache_at(a, a->keys, sequence, kv_head, smaller(first, last_span)), opening);
    prefetch_bytes(cache_at(a, a->values, sequence, kv_head, smaller(first, last_span)), opening);
    for (Size start = first; start < end; start += CHUNK) {
        const char *keys = cache_at(a, a->keys, sequence, kv_head, smaller(start, last_span));
        const char *values = cache_at(a, a->values, sequence, kv_head, smaller(start, last_span));
        // The next span's block may lie anywhere.
        Size next_span = smaller(start + CHUNK, last_span);
        Size later_keys = cache_at(a, a->keys, sequence, kv_head, next_span) - keys;
        Size later_values = cache_at(a, a->values, sequence, kv_head, next_span) - values;
        for (Size column = 0; column < CHUNK; column += PANEL) {
            if (start + column >= cached_end) {
                for (Size q = 0; q < count; q++) clear(scores[q] + column, PANEL);
                continue;
            }
            score_panel(a, &queries, keys + column * position_bytes(a), (float *)scores + column, later_keys);
            if (a->latent_size)
                add_latent_scores(a, &latent_queries, values + column * bytes_of_value(a),
                                  (float *)scores + column);
        }

        for (Size q = first_on_branch; q < count; q++)
            if (softmax[q].cached_end < start + CHUNK)
                place_branch_scores(sequence, (first_query + q) / group, start, branch_scores[q], scores[q]);
        for (Size q = 0; q < count; q++) update_softmax(a, &softmax[q], start, scores[q], mixed + q * size);

        // A hidden value is left out, not weighted by 0: a later draft token may have made it infinite.
        // Queries that see the same part of the span share a product, which in most spans is all of them.
        for (Size q = 0, next; q < count; q = next) {
            Size from = larger(softmax[q].first, start), to = smaller(softmax[q].cached_end, start + CHUNK);
            for (next = q + 1; next < count; next++)
                if (larger(softmax[next].first, start) != from ||
                    smaller(softmax[next].cached_end, start + CHUNK) != to)
                    break;
            if (from < to)
                mix_values(a, next - q, to - from, (float *)scores + q * CHUNK + (from - start),
                           values + (from - start) * bytes_of_value(a), mixed + q * size, later_values);
        }
        for (Size q = first_on_branch; q < count; q++)
            mix_branch_values(a, sequence, kv_head, (first_query + q) / group, &softmax[q], start, scores[q],
                              mixed + q * size);
    }

    for (Size q = 0; q < count; q++) {
        Size token = (first_query + q) / group, head = kv_head * group + (first_query + q) % group;
        float *y = a->y + (sequence->tokens[token].row * a->heads + head) * size;
        float inverse = 1 / sum_of_lanes(softmax[q].lanes);
        for (Size i = 0; i < size; i++) y[i] = mixed[q * size + i] * inverse;
    }
}
