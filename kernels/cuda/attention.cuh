// The second half of specdec.Attention: each query attends to the keys of its own path.
//
// Every sum has one order, which depends on the keys' positions alone. The context is cut into segments at
// fixed positions, and a segment into steps of 64 keys. Each of four warps takes its own 16 keys of every
// step, with a running softmax. The four results are merged in order, and then so are the segments. A key
// that a query does not see adds an exact zero, so it does not matter which other queries share the tile.
//
// A narrow pass gives each segment to a block of its own, and the last block to finish merges them. In a wide
// pass one block takes all the segments of its queries. Both give the same bits.
#pragma once

#include <cache_update.cuh>

constexpr int STEP = 64, KEY_WARPS = 4;
constexpr float LOG2_E = 1.44269504f;
constexpr float NO_SCORE = -1e30f;  // finite, so that the difference of two is 0

// Segments have 256 positions up to 4,096. From there on, every doubling of the context adds eight.
DEVICE int segment_of(int position) {
    int doublings = 0;
    while (position >> doublings >= 4096) doublings++;
    return 8 * doublings + (position >> (8 + doublings));
}

DEVICE int start_of(int segment) {
    const int doublings = larger(0, segment / 8 - 1);
    return (segment - 8 * doublings) << (8 + doublings);
}

// One query's attention over some keys, not yet divided by the softmax's denominator. Scores are in base 2.
// Eight threads share a query. Thread n holds numbers 2 n and 2 n + 1 of every 16.
template <int HEAD>
struct Partial {
    static constexpr int COUNT = HEAD / 8;
    float largest = NO_SCORE, denominator = 0;
    float sums[COUNT] = {};

    static DEVICE int column_of(int i) { return i / 2 * 16 + thread_index() % 8 * 2 + i % 2; }

    // In memory it is the HEAD sums, the largest score and the denominator.
    static DEVICE Partial load(const float *from) {
        Partial partial;
        UNROLL for (int i = 0; i < COUNT; i++) partial.sums[i] = from[column_of(i)];
        partial.largest = from[HEAD];
        partial.denominator = from[HEAD + 1];
        return partial;
    }

    DEVICE void store(float *to) const {
        UNROLL for (int i = 0; i < COUNT; i++) to[column_of(i)] = sums[i];
        if (thread_index() % 8 == 0) {
            to[HEAD] = largest;
            to[HEAD + 1] = denominator;
        }
    }

    DEVICE void merge(const Partial &later) {
        const float both = fmaxf(largest, later.largest);
        const float own_share = power_of_two(largest - both);
        const float later_share = power_of_two(later.largest - both);
        largest = both;
        denominator = fmaf(denominator, own_share, later.denominator * later_share);
        UNROLL for (int i = 0; i < COUNT; i++) {
            sums[i] = fmaf(sums[i], own_share, later.sums[i] * later_share);
        }
    }
};

// A block takes tiles of queries: those of a run's tokens, with all the heads that share one head of the
// cache. Only the device knows how many there are, so each block takes every so-many-th.
// The grid is [any, kv_heads].
template <typename Number, int HEAD, int QUERY_WARPS, int STAGES>
struct Attention {
    using Arguments = AttentionArguments;
    static constexpr int THREADS = KEY_WARPS * QUERY_WARPS * WARP, RESIDENT_BLOCKS = 1;
    static constexpr int QUERIES = 16 * QUERY_WARPS;
    static constexpr int PIECES = HEAD / 8;
    static constexpr bool IS_SWIZZLED =
        HEAD == 64 || HEAD == 128;  // A larger head has no registers to spare.

    struct Stage {
        Table<STEP, PIECES, IS_SWIZZLED> keys, values;
    };

    struct Shared {
        Table<QUERIES, PIECES, IS_SWIZZLED> queries;
        union {
            Stage stages[STAGES];
            float partials[KEY_WARPS][QUERIES][HEAD + 8];
        };
        Partial<HEAD> totals[THREADS];  // of the segments so far, for which a large head has no registers
        bool is_last;
    };

    // A warp's running softmax. Lane 4 g + t has a part of queries g and g + 8.
    struct Softmax {
        float largest[2] = {NO_SCORE, NO_SCORE}, denominators[2] = {};
        float sums[PIECES][4] = {};
    };

    const Arguments &a;
    const Run tokens;
    const int first_position;  // of the run
    const int first_query;     // of the tile, among the run's
    Shared &shared = *(Shared *)shared_memory();
    const int lane = thread_index() % WARP;
    const int own_keys = thread_index() / WARP % KEY_WARPS * 16;
    const int own_queries = thread_index() / WARP / KEY_WARPS * 16;
    const int group = a.heads / a.kv_heads;
    const int queries = smaller(QUERIES, (tokens.count * group) - first_query);
    const int begin = first_seen(a, position_of(0)), end = last_seen(queries - 1) + 1;  // the tile's keys
    const u32 own_positions[2] = {kept(position_of(own_queries + lane / 4)),
                                  kept(position_of(own_queries + lane / 4 + 8))};
    const int *const table = a.block_table + (u64)within(tokens.table_row, a.table_rows) * a.table_width;

    static DEVICE void run(const Arguments &a) {
        let_next_kernel_start();
        int task = block_x();
        for (int index = 0; index < a.run_count; index++) {
            const Run run = a.runs[index];
            if (run.count < 1 || run.first < 0 || run.count > a.tokens - run.first) break;
            const int position = within(a.positions[run.first], a.table_width * BLOCK_SIZE);
            const int last_segment = smaller(segment_of(position + run.count - 1), a.segments - 1);
            const int first_segment = segment_of(first_seen(a, position));
            const int segments = last_segment + 1 - first_segment, shares = a.partials ? segments : 1;
            const int tasks = divide_up(run.count * (a.heads / a.kv_heads), QUERIES) * shares;
            for (; task < tasks; task += blocks_in_x()) {
                const Attention tile{a, run, position, task / shares * QUERIES};
                tile.take(first_segment + task % shares, segments / shares, first_segment, segments);
            }
            task -= tasks;
        }
        // Idle blocks leave early, to make room. One stays, so that this kernel never ends before the last.
        if (block_x() == 0) wait_for_last_kernel();
    }

    // Takes `count` of the tile's `segments`, from `first` on: all of them, or one.
    DEVICE void take(int first, int count, int first_segment, int segments) const {
        start(first);
        Partial<HEAD> &so_far = shared.totals[thread_index()] = {};
        for (int segment = first; segment < first + count; segment++) so_far.merge(attend(segment));
        Partial<HEAD> total = so_far;
        const int query = thread_index() / 8;
        if (count < segments) {
            float *partials = a.partials + index_of(smaller(query, queries - 1)) * a.segments * (HEAD + 2);
            if (query < queries) total.store(partials + first * (HEAD + 2));
            barrier();
            if (thread_index() == 0) shared.is_last = (int)arrive(a.arrivals + index_of(0)) == segments - 1;
            barrier();
            if (!shared.is_last || query >= queries) return;
            total = {};
            UNROLL_BY_4 for (int segment = first_segment; segment < first_segment + segments; segment++) {
                total.merge(Partial<HEAD>::load(partials + segment * (HEAD + 2)));
            }
        }
        if (query < queries) finish(query, total);
    }

    static DEVICE int first_seen(const Arguments &a, int position) {
        return a.window ? larger(0, position - a.window + 1) : 0;
    }
    DEVICE int position_of(int query) const { return first_position + (first_query + query) / group; }
    DEVICE int last_seen(int query) const {
        return a.bidirectional ? first_position + tokens.count - 1 : position_of(query);
    }
    DEVICE int head_of(int query) const { return block_y() * group + (first_query + query) % group; }
    // Among all the queries of the pass.
    DEVICE u64 index_of(int query) const {
        return (u64)(tokens.first + (first_query + query) / group) * a.heads + head_of(query);
    }

    DEVICE int chain_cell(int position) const {
        const int block = within(table[smaller(position / BLOCK_SIZE, a.table_width - 1)], a.blocks);
        return block * BLOCK_SIZE + position % BLOCK_SIZE;
    }

    // Where a position of the run's path lies in the cache, if it is at the fork or past it.
    DEVICE int branch_cell(int position) const {
        int token = tokens.first + tokens.count - 1;
        NO_UNROLL for (int at = first_position + tokens.count - 1; at > position; at--) {
            token = within(a.parents[token], a.tokens);
        }
        return within(a.cells[token], a.blocks * BLOCK_SIZE);
    }

    // Where a cell's key, or its value, starts.
    DEVICE u64 entry_of(int cell) const { return ((u64)cell * a.kv_heads + block_y()) * HEAD; }

    // Asks for the first keys while the kernel before still runs, and then for the queries.
    DEVICE void start(int segment) const {
        const int first = larger(begin, start_of(segment));
        const int stop = smaller(smaller(end, tokens.fork), first + BLOCK_SIZE);
        NO_UNROLL for (int position = first + thread_index(); position < stop; position += THREADS) {
            const u64 entry = entry_of(chain_cell(position));
            prefetch(a.keys + entry, 2 * HEAD);
            prefetch(a.values + entry, 2 * HEAD);
        }
        wait_for_last_kernel();
        Share<THREADS, QUERIES, PIECES>::for_each([&](int query, int piece, int, int) {
            const u16 *from = a.attended + index_of(smaller(query, queries - 1)) * HEAD + 8 * piece;
            copy_16(&shared.queries.at(query, piece), from);
        });
    }

    // What no query of the tile sees becomes zeros, since a cache may hold a NaN there.
    DEVICE void copy_step(int first, int stop, Stage &stage) const {
        const auto copy = [&](int key, int piece, u64 entry) {
            const bool is_seen = first + key >= begin && first + key < end;
            copy_16(&stage.keys.at(key, piece), a.keys + entry + 8 * piece, is_seen);
            copy_16(&stage.values.at(key, piece), a.values + entry + 8 * piece, is_seen);
        };
        if (first < stop && first + STEP <= tokens.fork) {
            const u64 entry = entry_of(chain_cell(first));
            const u32 pitch = a.kv_heads * HEAD;
            Share<THREADS, STEP, PIECES>::for_each(
                [&](int key, int piece, int, int) { copy(key, piece, entry + key * pitch); });
        } else if (first < stop) {
            NO_UNROLL for (int i = thread_index(); i < STEP * PIECES; i += THREADS) {
                const int position = first + i / PIECES;
                const int cell = position < tokens.fork ? chain_cell(position) : branch_cell(position);
                copy(i / PIECES, i % PIECES, entry_of(cell));
            }
        }
        commit_copies();
    }

    // The result for query `thread_index() / 8`.
    DEVICE Partial<HEAD> attend(int segment) const {
        const int first = larger(start_of(segment), begin / STEP * STEP);
        const int stop = smaller(start_of(segment + 1), end);
        Softmax softmax;
        // The first turns only fill the stages.
        NO_UNROLL for (int position = first - STAGES * STEP, i = 0; position < stop; position += STEP) {
            if (position >= first) {
                wait_for_copies<STAGES - 1>();
                barrier();
                if (own_queries < queries) take_keys(position + own_keys, shared.stages[i], softmax);
                barrier();
            }
            copy_step(position + STAGES * STEP, stop, shared.stages[i]);
            i = (i + 1) % STAGES;
        }
        wait_for_copies<0>();  // for the queries, if the segment had no step

        share_softmax(softmax);
        barrier();
        Partial<HEAD> merged;
        UNROLL for (int warp = 0; warp < KEY_WARPS; warp++) {
            merged.merge(Partial<HEAD>::load(shared.partials[warp][thread_index() / 8]));
        }
        barrier();
        return merged;
    }

    // One warp's 16 keys, from `position` on.
    DEVICE void take_keys(int position, Stage &stage, Softmax &softmax) const {
        // For each half of the keys. Two sums, each of every other 16 numbers, halve the wait for the last,
        // where there are registers for them.
        float scores[2][4] = {}, odd_scores[2][4] = {};
        UNROLL for (int piece = 0; piece < PIECES; piece += 2) {
            u32 query_pairs[4], key_pairs[4];
            load_matrices(query_pairs, &shared.queries.at(own_queries + lane % 16, piece + lane / 16));
            load_matrices(key_pairs,
                          &stage.keys.at(own_keys + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
            auto &sums = piece % 4 && HEAD <= 128 ? odd_scores : scores;
            Number::mma(sums[0], query_pairs, key_pairs[0], key_pairs[1]);
            Number::mma(sums[1], query_pairs, key_pairs[2], key_pairs[3]);
        }
        UNROLL for (int i = 0; i < 8; i++) scores[i / 4][i % 4] += odd_scores[i / 4][i % 4];

        float scale = a.scale * LOG2_E;
        if (a.softcap) {
            UNROLL for (int i = 0; i < 8; i++) {
                scores[i / 4][i % 4] = tanhf(scores[i / 4][i % 4] * (a.scale / a.softcap));
            }
            scale = a.softcap * LOG2_E;
        }

        u32 weights[4];
        UNROLL for (int row = 0; row < 2; row++) {
            const int low = first_seen(a, own_positions[row]),
                      high = a.bidirectional ? end - 1 : own_positions[row];
            float own[4], largest = softmax.largest[row];
            bool is_seen[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const int key = position + i / 2 * 8 + lane % 4 * 2 + i % 2;
                own[i] = scores[i / 2][2 * row + i % 2] * scale;
                is_seen[i] = key >= low && key <= high;
                if (is_seen[i]) largest = fmaxf(largest, own[i]);
            }
            largest = fmaxf(largest, shuffle_xor(largest, 1));
            largest = fmaxf(largest, shuffle_xor(largest, 2));

            const float decay = power_of_two(softmax.largest[row] - largest);
            softmax.largest[row] = largest;
            softmax.denominators[row] *= decay;
            UNROLL for (int i = 0; i < 4; i++) {
                own[i] = is_seen[i] ? power_of_two(own[i] - largest) : 0;
                softmax.denominators[row] += own[i];
            }
            weights[row] = Number::pair(own[0], own[1]);
            weights[row + 2] = Number::pair(own[2], own[3]);
            UNROLL for (int piece = 0; piece < PIECES; piece++) {
                softmax.sums[piece][2 * row] *= decay;
                softmax.sums[piece][2 * row + 1] *= decay;
            }
        }

        UNROLL for (int piece = 0; piece < PIECES; piece += 2) {
            u32 value_pairs[4];
            load_matrices_transposed(value_pairs, &stage.values.at(own_keys + lane % 16, piece + lane / 16));
            Number::mma(softmax.sums[piece], weights, value_pairs[0], value_pairs[1]);
            Number::mma(softmax.sums[piece + 1], weights, value_pairs[2], value_pairs[3]);
        }
    }

    // Writes a warp's result as a `Partial` reads it.
    DEVICE void share_softmax(const Softmax &softmax) const {
        UNROLL for (int row = 0; row < 2; row++) {
            float *to = shared.partials[own_keys / 16][own_queries + lane / 4 + 8 * row];
            UNROLL for (int piece = 0; piece < PIECES; piece++) {
                to[8 * piece + lane % 4 * 2] = softmax.sums[piece][2 * row];
                to[8 * piece + lane % 4 * 2 + 1] = softmax.sums[piece][2 * row + 1];
            }
            float denominator = softmax.denominators[row];
            denominator += shuffle_xor(denominator, 1);
            denominator += shuffle_xor(denominator, 2);
            if (lane % 4 == 0) {
                to[HEAD] = softmax.largest[row];
                to[HEAD + 1] = denominator;
            }
        }
    }

    DEVICE void finish(int query, Partial<HEAD> &total) const {
        if (a.sinks) total.merge({Number::widen(a.sinks[head_of(query)]) * LOG2_E, 1, {}});
        u32 *to = (u32 *)(a.attended + index_of(query) * HEAD);
        const float inverse = 1 / total.denominator;
        UNROLL for (int i = 0; i < Partial<HEAD>::COUNT; i += 2) {
            to[Partial<HEAD>::column_of(i) / 2] =
                Number::pair(total.sums[i] * inverse, total.sums[i + 1] * inverse);
        }
    }
};
