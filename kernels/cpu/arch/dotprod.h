// The vector loops on Arm's dot product, which dotprod.c and i8mm.c share.
#pragma once

#define VECTOR_BYTES 16
#define TILE_ROWS 6
#define TILE_VECTORS 4
#define SIGNED_CODES
#include "vectors.h"

INLINE Ints dot(Ints sums, Bytes codes, Ints x) { return vdotq_s32(sums, (int8x16_t)codes, (int8x16_t)x); }

INLINE Floats fused(Floats a, Floats b, Floats sums) { return vfmaq_f32(sums, a, b); }

INLINE Floats load_halves(const Half *source) {
    return vcvt_f32_f16((float16x4_t)vld1_u16((const void *)source));
}

#include "tiles.h"
