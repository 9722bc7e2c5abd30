// The part of latent attention's scores that comes from the latent vectors.
//
// Those are stored once, position after position, as values are. So here the cache is the product's left side
// and the queries are its columns: the other way round from keys, which lie in panels.
#pragma once

#include "cache.h"

typedef struct {
    Size count;
    _Alignas(64) float columns[MAX_HEAD_SIZE][BLOCK_QUERIES];
} LatentQueries;

// A product takes whole vectors of columns, so there are some of zeros after the last query.
INLINE Size columns_of(const LatentQueries *queries) { return divide_up(queries->count, LANES) * LANES; }

INLINE void start_latent_queries(const Attention *a, LatentQueries *queries, Size count) {
    queries->count = count;
    clear((float *)queries->columns, a->latent_size * BLOCK_QUERIES);
}

INLINE void set_latent_query(const Attention *a, LatentQueries *queries, Size q, const float *query) {
    for (Size i = 0; i < a->latent_size; i++) queries->columns[i][q] = query[i] * a->scale;
}

// Adds each query's products with PANEL latent vectors to its row of CHUNK scores.
static TARGET void add_latent_scores(const Attention *a, const LatentQueries *queries, const char *latents,
                                     float *restrict scores) {
    _Alignas(64) float chunk[PANEL][CHUNK], sums[PANEL][BLOCK_QUERIES];
    clear((float *)sums, PANEL * BLOCK_QUERIES);
    for (Size start = 0; start < a->latent_size; start += CHUNK) {
        Size depth = smaller(CHUNK, a->latent_size - start);
        for (Size position = 0; position < PANEL; position++) {
            const void *row = skip(latents, a->format, position * a->latent_size + start);
            if (a->format == FLOAT16)
                for (Size i = 0; i < depth; i++) chunk[position][i] = (float)((const Half *)row)[i];
            else
                for (Size i = 0; i < depth; i++) chunk[position][i] = ((const float *)row)[i];
        }
        multiply_floats(&(FloatProduct){PANEL, depth, columns_of(queries), (float *)chunk, FLOAT32,
                                        queries->columns[start], (float *)sums, BLOCK_QUERIES, 0,
                                        BLOCK_QUERIES});
    }
    for (Size q = 0; q < queries->count; q++)
        for (Size position = 0; position < PANEL; position++)
            scores[q * CHUNK + position] += sums[position][q];
}
