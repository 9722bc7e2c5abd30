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

template <typename Number>
DEVICE u16 narrow(float value) {
    return (u16)Number::pair(value, 0);
}

template <typename Number>
DEVICE float number_of(const Piece &piece, int index) {
    return Number::widen((u16)(piece.words[index / 2] >> index % 2 * 16));
}

template <typename Number>
DEVICE u32 multiply_pairs(u32 a, u32 b) {
    constexpr u32 NEGATIVE_ZEROS = 0x80008000;
    return Number::fma_pairs(a, b, NEGATIVE_ZEROS);
}

// Every lane gets the same bits.
DEVICE float sum_over_warp(float value) {
    UNROLL for (int mask = 1; mask < WARP; mask *= 2) value += shuffle_xor(value, mask);
    return value;
}

// ROWS rows of PIECES pieces in shared memory. Eight lanes that read one column of eight rows must meet
// different banks. So each row is swizzled: it has its pieces in another order. Otherwise it is padded, which
// takes copies off the 128-byte lines on which they are fastest.
template <int ROWS, int PIECES, bool IS_SWIZZLED = true>
struct alignas(128) Table {
    static_assert(!IS_SWIZZLED || PIECES % 8 == 0, "a swizzled row is whole lines");
    Piece pieces[ROWS][PIECES + !IS_SWIZZLED];

    DEVICE Piece &at(int row, int piece) { return pieces[row][IS_SWIZZLED ? piece ^ (row & 7) : piece]; }
};

// Shares a table of ROWS by COLUMNS out among a block's threads, with neighbouring lanes along a row.
template <int THREADS, int ROWS, int COLUMNS>
struct Share {
    static constexpr int LANES = COLUMNS > 16  ? 32
                                 : COLUMNS > 8 ? 16
                                 : COLUMNS > 4 ? 8
                                 : COLUMNS > 2 ? 4
                                               : COLUMNS;
    static constexpr int ROWS_AT_ONCE = THREADS / LANES;
    static constexpr int TURNS = divide_up(ROWS, ROWS_AT_ONCE), PARTS = divide_up(COLUMNS, LANES);

    // Calls `visit(row, column, turn, part)` for this thread's cells: it is the thread's row number `turn`,
    // and its cell number `part` of that row. Those two are known at compile time, so they can index
    // registers.
    template <bool ALSO_OUTSIDE = false, typename Visit>
    static DEVICE void for_each(Visit visit) {
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            UNROLL for (int part = 0; part < PARTS; part++) {
                const int row = turn * ROWS_AT_ONCE + thread_index() / LANES % ROWS_AT_ONCE;
                const int column = part * LANES + thread_index() % LANES;
                const bool is_inside =
                    (ROWS % ROWS_AT_ONCE == 0 || row < ROWS) && (COLUMNS % LANES == 0 || column < COLUMNS);
                if (ALSO_OUTSIDE || is_inside) visit(row, column, turn, part);
            }
        }
    }

    // Keeps `number_of(row, column)` for each of this thread's cells.
    template <typename Compute>
    DEVICE explicit Share(Compute number_of) {
        for_each<true>([&](int row, int column, int turn, int part) {
            numbers[turn][part] = kept(number_of(row, column));
        });
    }

    u32 numbers[TURNS][PARTS];
};
