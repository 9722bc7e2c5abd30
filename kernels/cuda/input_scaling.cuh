// What a linear layer does to its input first: an RMSNorm, or only a factor for each column.
//
// An RMSNorm is x * weight / rms(x). The division commutes with the matrix product, so it is left to the end,
// and the squares are summed while x goes by. One warp takes a token. Lane n takes its pieces n, n + 32 and
// so on, in that order, both inside a linear layer and in the kernel below.
#pragma once

#include <numbers.cuh>

struct InputScaling {
    const Piece *factors;  // the norm's weight, or the plain factors
    int normalizes;
    float epsilon;
    float headroom;  // a power of two that brings the factors to at most 1, so that no product overflows
};

// Multiplies the piece by its factors, and adds the squares of what it held to `squares`.
template <typename Number>
DEVICE Piece scale_piece(const InputScaling &scaling, Piece x, const Piece &factors, float &squares) {
    UNROLL for (int i = 0; i < 8; i++) {
        const float value = number_of<Number>(x, i);
        squares = fmaf(value, value, squares);
    }
    const u32 headroom = Number::pair(scaling.headroom, scaling.headroom);
    UNROLL for (int i = 0; i < 4; i++) {
        x.words[i] = multiply_pairs<Number>(x.words[i], multiply_pairs<Number>(factors.words[i], headroom));
    }
    return x;
}

// What the token's products must be multiplied by. The whole warp calls it, each lane with its own squares.
DEVICE float token_scale(const InputScaling &scaling, float squares, int size) {
    const float mean = sum_over_warp(squares) / size;
    return 1 / (scaling.headroom * (scaling.normalizes ? sqrtf(mean + scaling.epsilon) : 1));
}

// In a wide pass, every block of the linear layer would repeat this work for many tokens. So it is done once.
// The grid is [tokens].
template <typename Number>
struct ScaleInput {
    static constexpr int THREADS = WARP, RESIDENT_BLOCKS = 1;
    static constexpr int BATCH = 8;  // pieces that a lane loads before it uses the first

    struct Arguments {
        const Piece *x;
        Piece *scaled;
        float *token_scales;
        InputScaling scaling;
        int size;
    };

    static DEVICE void run(const Arguments &a) {
        let_next_kernel_start();
        wait_for_last_kernel();
        const int pieces = a.size / 8;
        const u64 row = (u64)block_x() * pieces;
        float squares = 0;
        for (int first = thread_index(); first < pieces; first += BATCH * WARP) {
            Piece x[BATCH], factors[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) {
                const int piece = smaller(first + i * WARP, pieces - 1);
                x[i] = a.x[row + piece];
                factors[i] = a.scaling.factors[piece];
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                const int piece = first + i * WARP;
                if (piece < pieces)
                    a.scaled[row + piece] = scale_piece<Number>(a.scaling, x[i], factors[i], squares);
            }
        }
        const float scale = token_scale(a.scaling, squares, a.size);
        if (thread_index() == 0) a.token_scales[block_x()] = scale;
    }
};
