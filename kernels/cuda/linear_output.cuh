// A linear layer's arguments, and what it does after the matrix product.
#pragma once

#include <input_scaling.cuh>

enum Activation { NO_ACTIVATION, SILU, GELU, GELU_TANH, RELU };

struct LinearArguments {
    const Piece *x, *values;
    const u32 *scales;  // in pairs
    const u16 *bias;
    const u16 *residual;
    void *y;
    const float *token_scales;  // from ScaleInput, if that has made `x`
    const u16 *unscaled_x;
    const int *outliers;  // inputs that are multiplied by weights of their own, which are not quantised
    const u16 *outlier_weights;
    InputScaling scaling;
    int tokens, input_size, output_size, outlier_count;
    int gated;  // if so, row n of the weights is the gate of row output_size + n
    int activation;
    int is_float32;  // the type of y, if not that of x
    float scale;
};

DEVICE float activate(int activation, float x) {
    switch (activation) {
    case SILU:
        return x / (1 + expf(-x));
    case GELU:
        return 0.5f * x * (1 + erff(0.70710678f * x));
    case GELU_TANH:
        return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    case RELU:
        return x < 0 ? 0 : x;
    default:
        return x;
    }
}

// One output of one token, but for the residual. `product` and `gated_product` are those of its weights'
// rows.
template <typename Number>
DEVICE float finish_output(const LinearArguments &a, int token, int output, float product,
                           float gated_product) {
    UNROLL_BY_4 for (int i = 0; i < a.outlier_count; i++) {
        const u16 x = a.unscaled_x[(u64)token * a.input_size + within(a.outliers[i], a.input_size)];
        const u16 weight = a.outlier_weights[(u64)i * a.output_size + output];
        product = fmaf(Number::widen(x), Number::widen(weight), product);
    }
    if (a.bias) product += Number::widen(a.bias[output]);
    if (a.bias && a.gated) gated_product += Number::widen(a.bias[a.output_size + output]);
    const float activated = activate(a.activation, product);
    return (a.gated ? activated * gated_product : activated) * a.scale;
}

template <typename Number>
DEVICE void store_output(const LinearArguments &a, u64 index, float value) {
    if (a.is_float32) ((float *)a.y)[index] = value;
    else ((u16 *)a.y)[index] = narrow<Number>(value);
}
