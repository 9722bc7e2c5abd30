// The first half of specdec.Attention: it norms and rotates queries and keys, and stores keys and values.
#pragma once

#include <numbers.cuh>

constexpr int BLOCK_SIZE = 256;  // positions in a block of the cache

// Consecutive tokens of a pass, of which each follows the one before.
struct alignas(16) Run {
    int first, count;
    int table_row;
    int fork;  // keys from this position on are off the cached chain, and are found through `parents`
};

struct AttentionArguments {
    const u16 *qkv;
    u16 *keys, *values;  // [cells, kv_heads, head size]
    u16 *attended;       // holds the queries between the two kernels
    const int *positions, *cells, *parents;
    const Run *runs;
    const int *block_table;
    const u16 *cos, *sin, *sinks, *query_norm, *key_norm;
    u32 *arrivals;    // [tokens, heads], or null unless segments go to different blocks
    float *partials;  // [tokens, heads, segments, head size + 2], likewise
    int tokens, heads, kv_heads, blocks, run_count, table_rows, table_width, segments;
    int rotary_half, rotary_positions;
    int window, bidirectional;
    float scale, softcap, epsilon;
};

// A warp takes one head of one token: a query, a key or a value. The grid is [groups of heads, tokens].
template <typename Number, int HEAD>
struct CacheUpdate {
    using Arguments = AttentionArguments;
    static constexpr int THREADS = 4 * WARP, RESIDENT_BLOCKS = 1;
    static constexpr int COUNT = divide_up(HEAD, WARP);  // numbers that a lane takes

    static DEVICE void run(const Arguments &a) {
        let_next_kernel_start();
        const int lane = thread_index() % WARP, token = block_y();
        const int all_heads = a.heads + 2 * a.kv_heads;
        const int head = block_x() * (THREADS / WARP) + thread_index() / WARP;
        const bool is_query = head < a.heads, is_value = head >= a.heads + a.kv_heads;
        const u16 *norm = is_value ? nullptr : is_query ? a.query_norm : a.key_norm;
        const int half = is_value ? 0 : a.rotary_half;
        const auto partner_of = [&](int i) { return i < half ? i + half : i - half; };

        // A result is own * x[i] + other * x[partner_of(i)]. These factors do not depend on the kernel
        // before.
        const u64 angles = (u64)within(a.positions[token], a.rotary_positions) * half;
        const int cell = within(a.cells[token], a.blocks * BLOCK_SIZE);
        float own[COUNT], other[COUNT];
        UNROLL for (int n = 0; n < COUNT; n++) {
            const int i = smaller(lane + n * WARP, HEAD - 1), angle = i < half ? i : i - half;
            own[n] = i < 2 * half ? Number::widen(a.cos[angles + angle]) : 1;
            other[n] = i < 2 * half ? Number::widen(a.sin[angles + angle]) * (i < half ? -1 : 1) : 0;
            if (norm) {
                own[n] *= Number::widen(norm[i]);
                other[n] *= Number::widen(norm[partner_of(i)]);
            }
        }
        wait_for_last_kernel();
        if (head >= all_heads) return;

        const u16 *x = a.qkv + ((u64)token * all_heads + head) * HEAD;
        float results[COUNT], squares = 0;
        UNROLL for (int n = 0; n < COUNT; n++) {
            const int i = lane + n * WARP;
            const float value = i < HEAD ? Number::widen(x[i]) : 0;
            const float partner = i < 2 * half ? Number::widen(x[partner_of(i)]) : 0;
            squares = fmaf(value, value, squares);
            results[n] = fmaf(own[n], value, other[n] * partner);
        }
        float scale = norm ? 1 / sqrtf(sum_over_warp(squares) / HEAD + a.epsilon) : 1;

        // Attention multiplies a value that a query does not see by 0, which would keep an overflow. A draft
        // token could so spoil the tokens before it. So such a value becomes 0 and its key NaN, which only
        // the queries that see it meet.
        if (!is_query) {
            const u16 *value = is_value ? x : x + a.kv_heads * HEAD;
            float zero_or_nan = 0;
            UNROLL for (int n = 0; n < COUNT; n++) {
                const float product = 0 * Number::widen(value[smaller(lane + n * WARP, HEAD - 1)]);
                if (is_value && product != 0) results[n] = 0;
                zero_or_nan += product;
            }
            if (!is_value) scale += sum_over_warp(zero_or_nan);
        }

        const u64 query = (u64)token * a.heads + head;
        const u64 entry = (u64)cell * a.kv_heads + (head - a.heads) % a.kv_heads;
        u16 *to = is_query ? a.attended + query * HEAD : (is_value ? a.values : a.keys) + entry * HEAD;
        UNROLL for (int n = 0; n < COUNT; n++) {
            if (lane + n * WARP < HEAD) to[lane + n * WARP] = narrow<Number>(results[n] * scale);
        }
        if (a.arrivals && is_query && lane == 0) a.arrivals[query] = 0;
    }
};
