// The two products, which are all that an instruction set has to provide. arch/reference.c specifies them.
// The including file defines TARGET, the attribute that enables its instructions.
#pragma once

#include "../kernels.h"

#define INLINE static inline __attribute__((always_inline)) TARGET

// sums += a @ b
typedef struct {
    Size rows, depth, columns;  // depth is at most CHUNK
    const float *a;             // [rows, CHUNK]
    Format format;              // INT8 is signed here, and has no scale
    const void *b;              // [depth, columns]
    float *sums;
    Size stride;  // from one row of `sums` to the next
    Size later;   // bytes from `b` to the matrix to prefetch meanwhile; 0 if the stream goes straight on
    Size pitch;   // numbers from one row of `b` to the next; 0 if that is `columns`
} FloatProduct;

static TARGET void multiply_floats(const FloatProduct *product);

// sums += block @ one panel of quantised weights
static TARGET void multiply_codes(const Block *block, const Weights *weights, Size panel,
                                  float sums[][PANEL]);

INLINE Size pitch_of(const FloatProduct *p) { return p->pitch ? p->pitch : p->columns; }

INLINE float float_at(const void *array, Format format, Size index) {
    if (format == INT8) return ((const int8_t *)array)[index];
    return format == FLOAT16 ? (float)((const Half *)array)[index] : ((const float *)array)[index];
}

INLINE const void *skip(const void *array, Format format, Size count) {
    return (const char *)array + count * format / 8;
}

// Where a block's first row has this input, once it is rounded. Each further row is CHUNK bytes on.
INLINE int8_t *first_value(const Block *block, Size input) {
    Size within = input & (CHUNK - 1);
    return (int8_t *)block->values + (input - within) * block->rows + within;
}

// Unless it has `zeros`, a weight is stored as this much more than its value, which makes it unsigned.
INLINE int zero_point(Format format) { return 1 << (format - 1); }

// Four bytes hold four inputs of one output; in int4, their high halves hold the next four.
INLINE int code_at(const Weights *weights, Size panel, Size input, Size column) {
    const uint8_t *codes = skip(weights->values, weights->format, panel * weights->depth * PANEL);
    if (weights->format == INT8) return codes[(input / 4 * PANEL + column) * 4 + input % 4];
    return codes[(input / 8 * PANEL + column) * 4 + input % 4] >> (input & 4) & 15;
}
