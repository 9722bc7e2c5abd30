// Vectors of VECTOR_BYTES, in the notation that GCC and Clang share.
#pragma once

// These releases of Clang count 512-bit registers as a feature apart from AVX-512.
#if defined(__clang__) && __clang_major__ >= 18 && __clang_major__ <= 21
#define EVEX512 ",evex512"
#else
#define EVEX512
#endif

#include "../steps/variant.h"

enum { WIDTH = VECTOR_BYTES / 4 };

typedef uint8_t Bytes __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));

INLINE Bytes load(const void *source) {
    Bytes bytes;
    memcpy(&bytes, source, sizeof bytes);
    return bytes;
}

// Four bytes in every lane.
INLINE Ints broadcast(const void *source) {
    int32_t four;
    memcpy(&four, source, sizeof four);
    return (Ints){0} + four;
}
