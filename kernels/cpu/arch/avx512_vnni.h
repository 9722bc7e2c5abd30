// The vector loops on AVX-512 with VNNI, which avx512_vnni.c and amx.c share.
#pragma once

#define VECTOR_BYTES 64
#define TILE_ROWS 12
#define TILE_VECTORS 2
#include "vectors.h"

INLINE Ints dot(Ints sums, Bytes codes, Ints x) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
}

INLINE Floats fused(Floats a, Floats b, Floats sums) { return _mm512_fmadd_ps(a, b, sums); }

INLINE Floats load_halves(const Half *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)source));
}

#include "tiles.h"
