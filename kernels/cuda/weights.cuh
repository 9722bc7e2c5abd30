// Expands quantised weights, which lie as ONNX Runtime's MatMulNBits has them: each output's codes in the
// order of the inputs, with 128 or 8 for zero. A weight is its integer times its scale, rounded once.
#pragma once

#include <numbers.cuh>

// Eight weights of BITS = 4 or 8, from one or two words of codes. `scales` is a pair of their scale.
//
// Converting an integer is slow. So a code is put into the low bits of a float whose last place counts ones,
// and that float's own value is then subtracted, which is exact.
template <typename Number, int BITS>
DEVICE Piece expand_weights(const u32 *codes, u32 scales) {
    constexpr float BASE = 1 << Number::MANTISSA_BITS, ZERO = 1 << (BITS - 1);
    const u32 bases = Number::pair(BASE, BASE), ones = Number::pair(1, 1);
    const u32 offsets = Number::pair(-BASE - ZERO, -BASE - ZERO);
    Piece weights;
    UNROLL for (int pair = 0; pair < 4; pair++) {
        u32 integers;
        if constexpr (BITS == 4) {
            const u32 nibbles = pick_bytes(codes[0], codes[0] >> 4, 0x0400 + 0x0101 * pair);
            integers = Number::fma_pairs(mask_and_set(nibbles, 0x000f000f, bases), ones, offsets);
        } else if constexpr (Number::MANTISSA_BITS >= BITS) {
            const u32 bytes = pick_bytes(codes[pair / 2], bases, 0x5150 + 0x0202 * (pair % 2));
            integers = Number::fma_pairs(bytes, ones, offsets);
        } else {  // A byte does not fit in the mantissa of a bfloat16, so it goes through a float32.
            constexpr float WIDE_BASE = 1 << 23;
            const u32 first = pick_bytes(codes[pair / 2], bits_of(WIDE_BASE), 0x7440 + pair % 2 * 2);
            const u32 second = pick_bytes(codes[pair / 2], bits_of(WIDE_BASE), 0x7441 + pair % 2 * 2);
            integers =
                Number::pair(float_of(first) - (WIDE_BASE + ZERO), float_of(second) - (WIDE_BASE + ZERO));
        }
        weights.words[pair] = multiply_pairs<Number>(integers, scales);
    }
    return weights;
}
