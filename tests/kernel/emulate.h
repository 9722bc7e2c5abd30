// Included before a variant's own file, this makes it run on AVX2 alone: SIMDe stands in for the newer
// instructions, which QEMU does not emulate, and the attribute that would enable them is dropped.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/set1.h>

#define target(features) unused
#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

static inline simde__m512 widen_halves(__m256i halves) {
    union {
        __m256 parts[2];
        simde__m512 whole;
    } wide = {{_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
               _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))}};
    return wide.whole;
}
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps widen_halves
