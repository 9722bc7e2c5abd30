// VNNI on 256 bits: Intel's laptops and desktops since Alder Lake.
#include <immintrin.h>

#define VARIANT avx_vnni_variant
#define TARGET __attribute__((target("avx2,fma,f16c,avxvnni")))
#define VECTOR_BYTES 32
#define TILE_ROWS 6
#define TILE_VECTORS 2
#include "vectors.h"

INLINE Ints dot(Ints sums, Bytes codes, Ints x) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)x);
}

INLINE Floats fused(Floats a, Floats b, Floats sums) { return _mm256_fmadd_ps(a, b, sums); }

INLINE Floats load_halves(const Half *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)source));
}

#include "tiles.h"
