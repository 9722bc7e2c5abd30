// AVX2: Intel since Haswell, AMD since Zen.
#include <immintrin.h>

#define VARIANT avx2_variant
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define VECTOR_BYTES 32
#define TILE_ROWS 5
#define TILE_VECTORS 2
#define NARROW_SUMS
#include "vectors.h"

INLINE Ints narrow_dot(Ints sums, Bytes codes, Ints x) {
    return (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)codes, (__m256i)x));
}

INLINE Ints widen(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

INLINE Ints dot(Ints sums, Bytes codes, Ints x) { return sums + widen(narrow_dot((Ints){0}, codes, x)); }

INLINE Floats fused(Floats a, Floats b, Floats sums) { return _mm256_fmadd_ps(a, b, sums); }

INLINE Floats load_halves(const Half *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)source));
}

#include "tiles.h"
