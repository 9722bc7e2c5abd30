// AVX-512 without VNNI: Intel's Skylake servers.
#include <immintrin.h>

#define VARIANT avx512_variant
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c" EVEX512)))
#define VECTOR_BYTES 64
#define TILE_ROWS 12
#define TILE_VECTORS 2
#define NARROW_SUMS
#include "vectors.h"

INLINE Ints narrow_dot(Ints sums, Bytes codes, Ints x) {
    return (Ints)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)codes, (__m512i)x));
}

INLINE Ints widen(Ints sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }

INLINE Ints dot(Ints sums, Bytes codes, Ints x) { return sums + widen(narrow_dot((Ints){0}, codes, x)); }

INLINE Floats fused(Floats a, Floats b, Floats sums) { return _mm512_fmadd_ps(a, b, sums); }

INLINE Floats load_halves(const Half *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)source));
}

#include "tiles.h"
