// The two products for any vector instruction set, in tiles of TILE_ROWS rows by TILE_VECTORS vectors.
//
// A tile's sums stay in registers. The weights are read from memory once, as one forward stream that is
// prefetched at an even pace. The arithmetic for a few rows thus takes place while the next bytes arrive.
//
// The including file defines:
//   dot(sums, codes, x)    adds to each lane the products of its four unsigned codes and four signed x
//   fused(a, b, sums)      sums + a * b, rounded once
//   load_halves(source)    WIDTH fp16 numbers as floats
// With SIGNED_CODES, `dot` takes its codes as signed. With NARROW_SUMS there are also `narrow_dot`, which
// sums in 16 bits, and `widen`, which joins a lane's two such sums.
//
// With MATRIX_ROWS, blocks of that many rows or more go to `matrix_tiles`, which the file defines afterwards.
#pragma once

// Loops over a tile are unrolled, which keeps its arrays in registers. Loops over the inputs are not.
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#define ROLLED(i, count, step) _Pragma("GCC unroll 1") for (Size i = 0; i < (count); i += (step))

enum { TILE_COLUMNS = TILE_VECTORS * WIDTH };

// Calls `tile` with its number of rows as a constant, so that its loops unroll.
#define ROW_CASE(rows, tile, ...)                       \
    case rows:                                          \
        if (rows <= TILE_ROWS) tile(__VA_ARGS__, rows); \
        break;
#define FOR_ROWS(rows, ...)       \
    switch (rows) {               \
        ROW_CASE(1, __VA_ARGS__)  \
        ROW_CASE(2, __VA_ARGS__)  \
        ROW_CASE(3, __VA_ARGS__)  \
        ROW_CASE(4, __VA_ARGS__)  \
        ROW_CASE(5, __VA_ARGS__)  \
        ROW_CASE(6, __VA_ARGS__)  \
        ROW_CASE(7, __VA_ARGS__)  \
        ROW_CASE(8, __VA_ARGS__)  \
        ROW_CASE(9, __VA_ARGS__)  \
        ROW_CASE(10, __VA_ARGS__) \
        ROW_CASE(11, __VA_ARGS__) \
        ROW_CASE(12, __VA_ARGS__) \
    }

// Every tile that works on a stretch of weights prefetches its share of a later stretch.
// An address is an integer here because it may lie past the array, where a prefetch does no harm.
typedef struct {
    uintptr_t address, pace;
} Prefetcher;

// The stretch has `steps` steps of `step` bytes. The first of several tiles runs through it well ahead of the
// prefetches, which therefore start a whole stretch further on.
INLINE Prefetcher prefetcher_for(const void *stretch, Size steps, Size step, Size tiles) {
    Size distance = PREFETCH_DISTANCE + (tiles > 1 ? steps * step : 0);
    return (Prefetcher){(uintptr_t)stretch + distance, (uint32_t)(step + tiles - 1) / (uint32_t)tiles};
}

// One step of a tile that reads `bytes` in it. They go to the second-level cache, which can await more lines.
INLINE void prefetch(Prefetcher *ahead, const int bytes) {
    UNROLLED (line, (bytes + CACHE_LINE - 1) / CACHE_LINE)
        __builtin_prefetch((const void *)(ahead->address + line * CACHE_LINE), 0, 2);
    ahead->address += ahead->pace;
}

// Tiles are of even height, since a low one keeps too few sums under way.
INLINE Size tile_height(Size rows_left) {
    return rows_left <= TILE_ROWS ? rows_left : rows_left < 2 * TILE_ROWS ? rows_left / 2 : TILE_ROWS;
}

INLINE Floats load_floats(const void *array, const Format format, Size place) {
    if (format == FLOAT16) return load_halves((const Half *)array + place);
    if (format == FLOAT32) return (Floats)load((const float *)array + place);
    int8_t __attribute__((vector_size(WIDTH))) codes;
    memcpy(&codes, (const int8_t *)array + place, sizeof codes);
    return __builtin_convertvector(__builtin_convertvector(codes, Ints), Floats);
}

INLINE void float_tile(const FloatProduct *p, Prefetcher *prefetcher, Size row, Size column,
                       const Format format, const int vectors, const int rows) {
    float *out = p->sums + row * p->stride + column;
    const float *a = p->a + row * CHUNK;
    const Size depth = p->depth, pitch = pitch_of(p), stride = p->stride;
    Prefetcher ahead = *prefetcher;
    Floats sums[TILE_ROWS][TILE_VECTORS], b[TILE_VECTORS];
    UNROLLED (r, rows)
        UNROLLED (v, vectors) sums[r][v] = (Floats)load(out + r * stride + v * WIDTH);
    ROLLED (i, depth, 1) {
        prefetch(&ahead, vectors * WIDTH * format / 8);
        UNROLLED (v, vectors) b[v] = load_floats(p->b, format, i * pitch + column + v * WIDTH);
        UNROLLED (r, rows) {
            Floats x = (Floats)broadcast(a + r * CHUNK + i);
            UNROLLED (v, vectors) sums[r][v] = fused(x, b[v], sums[r][v]);
        }
    }
    UNROLLED (r, rows)
        UNROLLED (v, vectors) memcpy(out + r * stride + v * WIDTH, &sums[r][v], VECTOR_BYTES);
    *prefetcher = ahead;
}

INLINE void float_tiles(const FloatProduct *p, const Format format) {
    Size tiles = divide_up(p->rows, TILE_ROWS) * divide_up(p->columns, TILE_COLUMNS);
    Prefetcher ahead = prefetcher_for(p->b, p->depth, pitch_of(p) * format / 8, tiles);
    if (p->later) ahead.address = (uintptr_t)p->b + p->later;
    for (Size row = 0, rows; row < p->rows; row += rows) {
        rows = tile_height(p->rows - row);
        Size column = 0;
        for (; column + TILE_COLUMNS <= p->columns; column += TILE_COLUMNS)
            FOR_ROWS(rows, float_tile, p, &ahead, row, column, format, TILE_VECTORS)
        // Only an unusual head size leaves columns over.
        for (; column + WIDTH <= p->columns; column += WIDTH)
            FOR_ROWS(rows, float_tile, p, &ahead, row, column, format, 1)
        for (; column < p->columns; column++)
            for (Size r = row; r < row + rows; r++)
                for (Size i = 0; i < p->depth; i++) {
                    float *sum = &p->sums[r * p->stride + column];
                    *sum = fmaf(p->a[r * CHUNK + i], float_at(p->b, format, i * pitch_of(p) + column), *sum);
                }
    }
}

static TARGET void multiply_floats(const FloatProduct *product) {
    if (product->format == FLOAT16) float_tiles(product, FLOAT16);
    else if (product->format == INT8) float_tiles(product, INT8);
    else float_tiles(product, FLOAT32);
}

// One group of one panel's weights, and the activations that it meets.
typedef struct {
    const uint8_t *codes;
    const Half *scales;
    const uint8_t *zeros;  // or NULL
    const int8_t *x;
    const float *steps;
    const int32_t *totals;
    Size chunks, block_rows;
    Size run;  // its inputs in each chunk: all of them, unless the group is smaller than a chunk
} Group;

INLINE Group group_at(const Block *block, const Weights *weights, Size panel, Size index,
                      const Format format) {
    Size groups = weights->depth / weights->group;
    Group group = {
        .codes = skip(weights->values, format, (panel * groups + index) * weights->group * PANEL),
        .scales = weights->scales + (panel * groups + index) * PANEL,
        .zeros = weights->zeros ? weights->zeros + (panel * groups + index) * PANEL : NULL,
        .x = first_value(block, index * weights->group),
        .steps = block->steps + index * block->rows,
        .totals = block->totals + index * block->rows,
        .chunks = divide_up(weights->group, CHUNK),
        .block_rows = block->rows,
        .run = smaller(weights->group, CHUNK),
    };
    __builtin_prefetch((const void *)((uintptr_t)group.scales + 8 * CACHE_LINE));
    if (group.zeros) __builtin_prefetch((const void *)((uintptr_t)group.zeros + 4 * CACHE_LINE));
    return group;
}

// The zero points of a vector of outputs, in kept weights.
INLINE Ints load_zeros(const Group *group, Size column) {
    Ints zeros;
    UNROLLED (i, WIDTH) zeros[i] = group->zeros[column + i];
    return zeros;
}

// Adds the products of four inputs. In int4, `shift` chooses the bytes' low or high halves.
INLINE void add_four(Ints dots[][TILE_VECTORS], const uint8_t *codes, const int8_t *x, const Format format,
                     const int shift, const int rows) {
    Bytes weights[TILE_VECTORS];
    UNROLLED (v, TILE_VECTORS) {
        weights[v] = load(codes + v * VECTOR_BYTES);
        if (format == INT4) weights[v] = (Bytes)((Ints)weights[v] >> shift) & 15;
#ifdef SIGNED_CODES
        else weights[v] ^= 128;
#endif
    }
    UNROLLED (r, rows) {
        Ints four = broadcast(x + r * CHUNK);
        UNROLLED (v, TILE_VECTORS) {
#ifdef NARROW_SUMS
            if (format == INT4) dots[r][v] = narrow_dot(dots[r][v], weights[v], four);
            else
#endif
                dots[r][v] = dot(dots[r][v], weights[v], four);
        }
    }
}

INLINE void add_chunk(Ints dots[][TILE_VECTORS], Prefetcher *ahead, const uint8_t *codes, const int8_t *x,
                      Size run, const Format format, const int rows) {
    ROLLED (i, run, 32 / format) {
        const uint8_t *line = codes + i * (PANEL * format / 8);
        prefetch(ahead, 4 * TILE_COLUMNS);
        add_four(dots, line, x + i, format, 0, rows);
        if (format == INT4) add_four(dots, line, x + i + 4, format, 4, rows);
    }
}

INLINE void code_tile(const Group *group, Prefetcher *prefetcher, float sums[][PANEL], Size row, Size column,
                      const Format format, const int rows) {
    // sum((code - zero) * x) = sum(code * x) - zero * sum(x)
    int lowered = 0;  // by how much `add_four` lowers each code
#ifdef SIGNED_CODES
    if (format == INT8) lowered = zero_point(INT8);
#endif
    Prefetcher ahead = *prefetcher;
    Ints dots[TILE_ROWS][TILE_VECTORS];
    if (group->zeros) {
        UNROLLED (v, TILE_VECTORS) {
            Ints offsets = lowered - load_zeros(group, column + v * WIDTH);
            UNROLLED (r, rows) dots[r][v] = offsets * group->totals[row + r];
        }
    } else {
        UNROLLED (r, rows)
            UNROLLED (v, TILE_VECTORS)
                dots[r][v] = (Ints){0} + (lowered - zero_point(format)) * group->totals[row + r];
    }

    for (Size chunk = 0; chunk < group->chunks; chunk++) {
        const uint8_t *codes = group->codes + chunk * (CHUNK * PANEL * format / 8) + 4 * column;
        const int8_t *x = group->x + (chunk * group->block_rows + row) * CHUNK;
#ifdef NARROW_SUMS
        if (format == INT4) {  // a chunk's sum is at most 16 * 15 * 128, which fits
            Ints narrow[TILE_ROWS][TILE_VECTORS] = {0};
            add_chunk(narrow, &ahead, codes, x, group->run, format, rows);
            UNROLLED (r, rows)
                UNROLLED (v, TILE_VECTORS) dots[r][v] += widen(narrow[r][v]);
            continue;
        }
#endif
        add_chunk(dots, &ahead, codes, x, group->run, format, rows);
    }

    UNROLLED (v, TILE_VECTORS) {
        Floats scales = load_halves(group->scales + column + v * WIDTH);
        UNROLLED (r, rows) {
            float *out = &sums[row + r][column + v * WIDTH];
            Floats dot = __builtin_convertvector(dots[r][v], Floats);
            Floats sum = fused(dot, scales * group->steps[row + r], (Floats)load(out));
            memcpy(out, &sum, sizeof sum);
        }
    }
    *prefetcher = ahead;
}

// Group by group, so that the first tile brings the weights into the nearest cache for all the others.
INLINE void code_tiles(const Block *block, const Weights *weights, Size panel, float sums[][PANEL],
                       const Format format) {
    Size groups = weights->depth / weights->group;
    Size tiles = divide_up(block->rows, TILE_ROWS) * (PANEL / TILE_COLUMNS);
    for (Size index = 0; index < groups; index++) {
        Group group = group_at(block, weights, panel, index, format);
        Prefetcher ahead = prefetcher_for(group.codes, weights->group * format / 32, 4 * PANEL, tiles);
        for (Size row = 0, rows; row < block->rows; row += rows) {
            rows = tile_height(block->rows - row);
            for (Size column = 0; column < PANEL; column += TILE_COLUMNS)
                FOR_ROWS(rows, code_tile, &group, &ahead, sums, row, column, format)
        }
    }
}

#ifdef MATRIX_ROWS
INLINE void matrix_tiles(const Block *block, const Weights *weights, Size panel, float sums[][PANEL],
                         const Format format);

// Adds one vector of a row's products with a group's unsigned codes to its sums, as `code_tile` does.
INLINE void add_scaled(const Group *group, float sums[][PANEL], Size row, Size column, Ints dots,
                       const Format format) {
    if (group->zeros) dots -= load_zeros(group, column) * group->totals[row];
    else dots -= zero_point(format) * group->totals[row];
    Floats dot = __builtin_convertvector(dots, Floats);
    Floats scales = load_halves(group->scales + column) * group->steps[row];
    Floats sum = fused(dot, scales, (Floats)load(&sums[row][column]));
    memcpy(&sums[row][column], &sum, sizeof sum);
}
#endif

static TARGET void multiply_codes(const Block *block, const Weights *weights, Size panel,
                                  float sums[][PANEL]) {
#ifdef MATRIX_ROWS
    if (block->rows >= MATRIX_ROWS && weights->group >= CHUNK) {  // matrix tiles take whole chunks
        if (weights->format == INT8) matrix_tiles(block, weights, panel, sums, INT8);
        else matrix_tiles(block, weights, panel, sums, INT4);
        return;
    }
#endif
    if (weights->format == INT8) code_tiles(block, weights, panel, sums, INT8);
    else code_tiles(block, weights, panel, sums, INT4);
}
