// Functions of floats that give the same bits everywhere, which libm's do not, in forms that compilers
// vectorise.
#pragma once

#include <math.h>
#include <string.h>

#include "products.h"

// A long sum is taken as this many interleaved sums, whatever the width of the processor's vectors.
enum { LANES = 16 };

INLINE int32_t bits_of(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float float_of(int32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// Not memset: Zig links its own, which writes a byte at a time.
INLINE void clear(float *x, Size count) {
    for (Size i = 0; i < count; i++) x[i] = 0;
}

// Turns a float's bits into an integer of the same order, and back. Integer maxima vectorise.
INLINE int32_t ordered(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

INLINE float maximum(const float *x, Size count) {
    int32_t most = INT32_MIN;
    for (Size i = 0; i < count; i++) {
        int32_t key = ordered(bits_of(x[i]));
        most = key > most ? key : most;
    }
    return float_of(ordered(most));
}

// `count` is a multiple of LANES.
INLINE void add_to_lanes(float *restrict lanes, const float *restrict x, Size count) {
    for (Size i = 0; i < count; i += LANES)
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += x[i + lane];
}

INLINE float sum_of_lanes(const float *lanes) {
    float fours[4];
    for (int i = 0; i < 4; i++) fours[i] = (lanes[i] + lanes[i + 8]) + (lanes[i + 4] + lanes[i + 12]);
    return (fours[0] + fours[2]) + (fours[1] + fours[3]);
}

// Added to a small float, this leaves the nearest integer in the low bits. Unlike a cast, it is defined for
// NaN.
#define ROUNDER 0x1.8p23f

// exp(x) = 2^n * exp(r), with the Taylor series for |r| <= ln(2) / 2. It is 0 below -80, so that no slow
// subnormal number arises, and stops growing at 80.
INLINE float exponential(float x) {
    float clamped = x > 80 ? 80 : x < -80 ? -80 : x;
    float rounded = fmaf(clamped, 1.44269504f, ROUNDER), n = rounded - ROUNDER;
    float r = fmaf(n, -1.42860682e-6f, fmaf(n, -0.693145752f, clamped));  // ln(2) in two parts
    float series = fmaf(fmaf(fmaf(1.f / 720, r, 1.f / 120), r, 1.f / 24), r, 1.f / 6);
    series = fmaf(fmaf(fmaf(series, r, 0.5f), r, 1), r, 1);
    float power = float_of((int32_t)(((uint32_t)bits_of(rounded) + 127) << 23));
    return x < -80 ? 0 : series * power;
}

INLINE float hyperbolic_tangent(float x) { return 1 - 2 / (exponential(2 * x) + 1); }

// The normal distribution's CDF, by formula 7.1.26 of Abramowitz and Stegun.
INLINE float normal_cdf(float x) {
    float t = 1 / fmaf(fabsf(x), 0.3275911f * 0.707106781f, 1);
    float series = fmaf(fmaf(1.061405429f, t, -1.453152027f), t, 1.421413741f);
    series = fmaf(fmaf(series, t, -0.284496736f), t, 0.254829592f) * t;
    float tail = 0.5f * series * exponential(-0.5f * x * x);
    return x < 0 ? tail : 1 - tail;
}

INLINE void activate(Activation activation, float *x, Size count) {
    switch (activation) {
    case NO_ACTIVATION:
        break;
    case SILU:
        for (Size i = 0; i < count; i++) x[i] /= 1 + exponential(-x[i]);
        break;
    case GELU:
        for (Size i = 0; i < count; i++) x[i] *= normal_cdf(x[i]);
        break;
    case GELU_TANH:
        for (Size i = 0; i < count; i++)
            x[i] /= 1 + exponential(-1.59576912f * x[i] * fmaf(0.044715f * x[i], x[i], 1));
        break;
    case RELU:
        for (Size i = 0; i < count; i++) x[i] = x[i] < 0 ? 0 : x[i];
        break;
    case RELU2:
        for (Size i = 0; i < count; i++) x[i] = x[i] < 0 ? 0 : x[i] * x[i];
        break;
    case XIELU:  // it has coefficients, and so a function of its own
        break;
    }
}

INLINE void activate_xielu(Xielu xielu, float *x, Size count) {
    for (Size i = 0; i < count; i++) {
        float curve = exponential(x[i] < xielu.ceiling ? x[i] : xielu.ceiling) - 1;
        float bent = x[i] > 0 ? xielu.positive * x[i] * x[i] : xielu.negative * (curve - x[i]);
        x[i] = fmaf(xielu.slope, x[i], bent);
    }
}

// Multiplies CHUNK values by Sylvester's Hadamard matrix, scaled so that it is its own inverse.
INLINE void rotate(float *x) {
    _Static_assert(CHUNK == 64, "six butterflies, and a scale of 1 / sqrt(64)");
    float y[CHUNK];
    for (int twice = 0; twice < 3; twice++) {
        for (int i = 0; i < CHUNK / 2; i++) {
            y[i] = x[2 * i] + x[2 * i + 1];
            y[i + CHUNK / 2] = x[2 * i] - x[2 * i + 1];
        }
        for (int i = 0; i < CHUNK / 2; i++) {
            x[i] = y[2 * i] + y[2 * i + 1];
            x[i + CHUNK / 2] = y[2 * i] - y[2 * i + 1];
        }
    }
    for (int i = 0; i < CHUNK; i++) x[i] *= 0.125f;
}
