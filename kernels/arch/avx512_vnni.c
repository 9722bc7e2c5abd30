// AVX-512 with VNNI: Intel's servers since Cascade Lake, AMD since Zen 4.
#include <immintrin.h>

#define VARIANT avx512_vnni_variant
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c" EVEX512)))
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
