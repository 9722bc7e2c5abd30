// AVX-512 with VNNI: Intel's servers since Cascade Lake, AMD since Zen 4.
#include <immintrin.h>

#define VARIANT avx512_vnni_variant
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c" EVEX512)))
#include "avx512_vnni.h"
