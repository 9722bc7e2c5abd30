// Arm's 8-bit matrix product: Graviton 3 and later, Neoverse N2, V1 and V2, Cortex-A510 and A710 and later.
//
// One instruction multiplies two outputs by two rows over eight inputs, which is the work of two dot
// products.
#include <arm_neon.h>

#define VARIANT i8mm_variant
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod+i8mm")))
#define MATRIX_ROWS 3
#include "dotprod.h"

// A tile here is up to TILE_ROWS pairs of rows by PAIR_VECTORS vectors of outputs.
enum { PAIR_VECTORS = 2, PAIR_COLUMNS = PAIR_VECTORS * WIDTH };

// For every eight inputs of a group, a vector for each pair: the first row's eight, then the second row's.
typedef int8x16_t Pairs[MAX_GROUP / 8][TILE_ROWS];

// A last row that has no partner is paired with itself.
INLINE void pair_rows(const Group *group, Size row, Size count, Pairs pairs) {
    for (Size pair = 0; pair < count; pair++, row += 2)
        for (Size chunk = 0; chunk < group->chunks; chunk++) {
            const int8_t *x = group->x + (chunk * group->block_rows + row) * CHUNK;
            const int8_t *partner = row + 1 < group->block_rows ? x + CHUNK : x;
            UNROLLED (i, CHUNK / 16) {
                int64x2_t first = (int64x2_t)load(x + 16 * i), second = (int64x2_t)load(partner + 16 * i);
                pairs[chunk * CHUNK / 8 + 2 * i][pair] = (int8x16_t)vzip1q_s64(first, second);
                pairs[chunk * CHUNK / 8 + 2 * i + 1][pair] = (int8x16_t)vzip2q_s64(first, second);
            }
        }
}

INLINE void pair_tile(const Group *group, Prefetcher *prefetcher, Pairs pairs, float sums[][PANEL], Size row,
                      Size column, const Format format, const int count) {
    Prefetcher ahead = *prefetcher;
    Ints dots[TILE_ROWS][PAIR_VECTORS][2];  // the lanes: one output of both rows, then the next output
    UNROLLED (p, count)
        UNROLLED (v, PAIR_VECTORS) dots[p][v][0] = dots[p][v][1] = (Ints){0};

    ROLLED (i, group->chunks * CHUNK / 8, 1) {
        prefetch(&ahead, PAIR_COLUMNS * format);
        Bytes weights[PAIR_VECTORS][2];
        UNROLLED (v, PAIR_VECTORS) {
            // Each output's eight inputs are stored as two runs of four, which a zip brings together.
            const uint8_t *codes = group->codes + i * PANEL * format + 4 * column + v * VECTOR_BYTES;
            Ints early = (Ints)(format == INT8 ? load(codes) : load(codes) & 15);
            Ints late = (Ints)(format == INT8 ? load(codes + 4 * PANEL) : load(codes) >> 4);
            weights[v][0] = (Bytes)vzip1q_s32(early, late);
            weights[v][1] = (Bytes)vzip2q_s32(early, late);
        }
        UNROLLED (p, count)
            UNROLLED (v, PAIR_VECTORS)
                UNROLLED (h, 2) dots[p][v][h] = vusmmlaq_s32(dots[p][v][h], weights[v][h], pairs[i][p]);
    }

    UNROLLED (p, count)
        UNROLLED (v, PAIR_VECTORS) {
            Size first = row + 2 * p, place = column + v * WIDTH;
            add_scaled(group, sums, first, place, vuzp1q_s32(dots[p][v][0], dots[p][v][1]), format);
            if (p + 1 < count || first + 1 < group->block_rows)
                add_scaled(group, sums, first + 1, place, vuzp2q_s32(dots[p][v][0], dots[p][v][1]), format);
        }
    *prefetcher = ahead;
}

INLINE void matrix_tiles(const Block *block, const Weights *weights, Size panel, float sums[][PANEL],
                         const Format format) {
    Size total = divide_up(block->rows, 2), tiles = divide_up(total, TILE_ROWS) * (PANEL / PAIR_COLUMNS);
    for (Size index = 0; index < weights->depth / weights->group; index++) {
        Group group = group_at(block, weights, panel, index, format);
        Prefetcher ahead = prefetcher_for(group.codes, weights->group / 8, PANEL * format, tiles);
        for (Size pair = 0, count; pair < total; pair += count) {
            count = tile_height(total - pair);
            Pairs pairs;
            pair_rows(&group, 2 * pair, count, pairs);
            for (Size column = 0; column < PANEL; column += PAIR_COLUMNS)
                FOR_ROWS(count, pair_tile, &group, &ahead, pairs, sums, 2 * pair, column, format)
        }
    }
}
