// specdec.Embedding: rows of a matrix as a linear layer stores it, so that a tied embedding is stored once.
#pragma once

#include <weights.cuh>

// A thread takes eight numbers. BLOCK of them share a scale, if BITS is under 16. The grid is [parts of a
// row, tokens].
template <typename Number, int BITS, int BLOCK>
struct Embedding {
    static constexpr int THREADS = 128, RESIDENT_BLOCKS = 1;

    struct Arguments {
        const int *ids;
        const u32 *values;
        const u16 *scales;
        Piece *y;
        int rows, size;
    };

    static DEVICE void run(const Arguments &a) {
        let_next_kernel_start();
        wait_for_last_kernel();
        const int pieces = a.size / 8, piece = block_x() * THREADS + thread_index();
        if (piece >= pieces) return;
        const u64 source = (u64)within(a.ids[block_y()], a.rows) * pieces + piece;
        Piece &y = a.y[(u64)block_y() * pieces + piece];
        if constexpr (BITS == 16) {
            y = ((const Piece *)a.values)[source];
        } else {
            const u32 scale = a.scales[source / (BLOCK / 8)];
            y = expand_weights<Number, BITS>(a.values + source * (BITS / 4), scale << 16 | scale);
        }
    }
};
