// The card's arithmetic on numbers of 16 bits. It needs no more than the first x86-64 processors had.
#pragma once

#include <math.h>

#include "machine.h"

namespace emulation {

inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }

struct HalfTable {
    float values[1 << 16];

    HalfTable() {
        for (int bits = 0; bits < 1 << 16; bits++) {
            const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
            const float size = exponent == 31  ? (mantissa ? NAN : INFINITY)
                               : exponent == 0 ? ldexpf(mantissa, -24)
                                               : ldexpf(1024 + mantissa, exponent - 25);
            values[bits] = bits >> 15 ? -size : size;
        }
    }
};
static const HalfTable halves;

template <Format FORMAT>
float widened(u16 number) {
    return FORMAT == HALF ? halves.values[number] : as_float((u32)number << 16);
}

// Rounds to the nearest number, and a tie to the even one.
template <Format FORMAT>
u32 narrowed(double value) {
    constexpr int MANTISSA = FORMAT == HALF ? 10 : 7, LOWEST = FORMAT == HALF ? -14 : -126;
    constexpr u64 INFINITE = FORMAT == HALF ? 0x7c00 : 0x7f80;
    if (value != value) return 0x7fff;
    const u64 bits = __builtin_bit_cast(u64, value);
    int exponent = (int)(bits >> 52 & 2047) - 1023;
    exponent = exponent < LOWEST ? LOWEST : exponent > 200 ? 200 : exponent;
    // The last bit of `anchor` is worth the last bit of the result, so the addition does the rounding.
    const u64 anchor = (u64)(exponent + 52 - MANTISSA + 1023) << 52;
    const u64 steps = __builtin_bit_cast(u64, fabs(value) + __builtin_bit_cast(double, anchor)) - anchor;
    const u64 size = ((u64)(exponent - LOWEST) << MANTISSA) + steps;
    return (bits >> 63 << 15) | (size < INFINITE ? size : INFINITE);
}

template <Format FORMAT>
u32 fused_pairs(u32 a, u32 b, u32 c) {
    const auto half = [=](int shift) {
        const double product = (double)widened<FORMAT>(a >> shift) * widened<FORMAT>(b >> shift);
        return narrowed<FORMAT>(product + widened<FORMAT>(c >> shift)) << shift;
    };
    return half(0) | half(16);
}

// One lane's part of an `mma`.
struct Fragments {
    float *sums;
    const u32 *a;
    u32 b[2];
};

// The 16 products are summed before they are added to `sums`. So, as on a card, a result depends on how a
// long sum is cut into instructions. A card rounds that inner sum in another way.
template <Format FORMAT>
void multiply(const Fragments (&lanes)[32]) {
    typedef float Four __attribute__((vector_size(16)));
    Four a[16][4];  // by column
    float b[8][16];
    for (int lane = 0; lane < 32; lane++) {
        const int g = lane / 4, t = lane % 4;
        for (int half = 0; half < 2; half++) {
            for (int word = 0; word < 4; word++) {
                const int row = g + word % 2 * 8, column = 2 * t + word / 2 * 8 + half;
                ((float *)a[column])[row] = widened<FORMAT>(lanes[lane].a[word] >> 16 * half);
            }
            for (int word = 0; word < 2; word++)
                b[g][2 * t + 8 * word + half] = widened<FORMAT>(lanes[lane].b[word] >> 16 * half);
        }
    }
    for (int column = 0; column < 8; column++) {
        Four sums[4] = {};
        for (int k = 0; k < 16; k++)
            for (int rows = 0; rows < 4; rows++) sums[rows] += a[k][rows] * b[column][k];
        for (int row = 0; row < 16; row++)
            lanes[row % 8 * 4 + column / 2].sums[row / 8 * 2 + column % 2] += sums[row / 4][row % 4];
    }
}

}  // namespace emulation
