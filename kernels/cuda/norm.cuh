// specdec.Norm: an RMSNorm or a LayerNorm that no linear layer takes in.
#pragma once

#include <numbers.cuh>

// A block takes one row. THREADS_ follows from the row's size alone, and so does the order of its sums.
// The grid is [rows].
template <typename Number, int THREADS_>
struct Norm {
    static constexpr int THREADS = THREADS_, RESIDENT_BLOCKS = 1;

    struct Arguments {
        const Piece *x, *weight, *bias;
        Piece *y;
        int size, centred;
        float epsilon;
    };

    // The mean of `term(x)` over the row. `warp_sums` is shared memory that no other sum uses.
    template <typename Term>
    static DEVICE float mean(const Piece *row, int size, float *warp_sums, Term term) {
        float sum = 0;
        for (int piece = thread_index(); piece < size / 8; piece += THREADS) {
            const Piece x = row[piece];
            UNROLL for (int i = 0; i < 8; i++) sum += term(number_of<Number>(x, i));
        }
        sum = sum_over_warp(sum);
        if (thread_index() % WARP == 0) warp_sums[thread_index() / WARP] = sum;
        barrier();
        float total = 0;
        UNROLL for (int warp = 0; warp < THREADS / WARP; warp++) total += warp_sums[warp];
        return total / size;
    }

    static DEVICE void run(const Arguments &a) {
        let_next_kernel_start();
        if (block_x() == 0 && thread_index() == 0) prefetch(a.weight, 2 * a.size);
        wait_for_last_kernel();
        const u64 start = (u64)block_x() * (a.size / 8);
        const Piece *row = a.x + start;
        float *warp_sums = (float *)shared_memory();
        const float centre = a.centred ? mean(row, a.size, warp_sums, [](float x) { return x; }) : 0;
        const auto square = [&](float x) { return (x - centre) * (x - centre); };
        const float scale = 1 / sqrtf(mean(row, a.size, warp_sums + THREADS / WARP, square) + a.epsilon);

        for (int piece = thread_index(); piece < a.size / 8; piece += THREADS) {
            const Piece x = row[piece], weight = a.weight[piece], bias = a.bias ? a.bias[piece] : Piece{};
            const auto result = [&](int i) {
                const float normalized = (number_of<Number>(x, i) - centre) * scale;
                return fmaf(normalized, number_of<Number>(weight, i), number_of<Number>(bias, i));
            };
            Piece y;
            UNROLL for (int i = 0; i < 4; i++) y.words[i] = Number::pair(result(2 * i), result(2 * i + 1));
            a.y[start + piece] = y;
        }
    }
};
