// Small helpers that the kernels share.
#pragma once

#include <primitives.cuh>

constexpr int WARP = 32;

// Sixteen bytes, the most that a thread moves at once. They hold eight activations.
struct alignas(16) Piece {
    u32 words[4];
};

DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int larger(int a, int b) { return a > b ? a : b; }
DEVICE constexpr int divide_up(int count, int size) { return (count + size - 1) / size; }

// An index that comes from a tensor is forced into bounds, so that a damaged graph reads no foreign memory.
DEVICE int within(int index, int count) { return larger(0, smaller(index, count - 1)); }

template <typename Number> DEVICE u16 narrow(float value) { return (u16)Number::pair(value, 0); }

template <typename Number> DEVICE float number_of(const Piece &piece, int index) {
    return Number::widen((u16)(piece.words[index / 2] >> index % 2 * 16));
}

template <typename Number> DEVICE u32 multiply_pairs(u32 a, u32 b) {
    constexpr u32 NEGATIVE_ZEROS = 0x80008000;
    return Number::fma_pairs(a, b, NEGATIVE_ZEROS);
}

// Every lane gets the same bits.
DEVICE float sum_over_warp(float value) {
    UNROLL for (int mask = 1; mask < WARP; mask *= 2) value += shuffle_xor(value, mask);
    return value;
}

// Shares a table of ROWS by COLUMNS out among a block's threads, with neighbouring lanes along a row.
// Calls `visit(row, column, turn, part)` for this thread's cells. It is the thread's row number `turn`, and its
// cell number `part` of that row. Both are known at compile time, so they can index registers.
template <int THREADS, int ROWS, int COLUMNS, typename Visit> DEVICE void share_out(Visit visit) {
    constexpr int LANES = COLUMNS > 16 ? 32 : COLUMNS > 8 ? 16 : COLUMNS > 4 ? 8 : COLUMNS > 2 ? 4 : COLUMNS;
    constexpr int ROWS_AT_ONCE = THREADS / LANES;
    UNROLL for (int turn = 0; turn < divide_up(ROWS, ROWS_AT_ONCE); turn++) {
        UNROLL for (int part = 0; part < divide_up(COLUMNS, LANES); part++) {
            const int row = turn * ROWS_AT_ONCE + thread_index() / LANES;
            const int column = part * LANES + thread_index() % LANES;
            if ((ROWS % ROWS_AT_ONCE == 0 || row < ROWS) && (COLUMNS % LANES == 0 || column < COLUMNS))
                visit(row, column, turn, part);
        }
    }
}
