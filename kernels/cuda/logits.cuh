// specdec.ReduceLogits: each row's 64 largest logits, and its softmax denominator.
//
// A row is cut into chunks by the vocabulary's size alone. One kernel reduces each chunk, and a second the
// chunks.
#pragma once

#include <numbers.cuh>

constexpr int TOP = 64;

struct LogitsArguments {
    const float *logits, *inverse_temperatures;
    float *top_logits;
    int *top_ids;
    float *denominators;
    u64 *chunk_tops;    // [rows, TOP, chunks]
    float *chunk_sums;  // [rows, chunks], each relative to its chunk's largest logit
    int vocab_size, chunks;
};

// A key orders logits by value, and equal ones by falling id. No two are equal, and 0 stands for none.
DEVICE u64 key_of(float logit, int id) {
    const u32 bits = bits_of(logit + 0);  // which makes -0 into 0
    return (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (u32)~id;
}
DEVICE int id_of(u64 key) { return ~(u32)key; }
DEVICE float logit_of(u64 key) {
    const u32 bits = key >> 32;
    return float_of(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

// Finds the TOP largest of a block's keys, of which each thread has COUNT.
template <int COUNT>
struct Selection {
    static constexpr int THREADS = 256;

    u64 thread_tops[THREADS];
    u64 candidates[THREADS * COUNT];
    u64 top[TOP];  // the result, from the largest down
    u64 thresholds[THREADS / WARP];
    u32 candidate_count;
    float warp_sums[THREADS / WARP];

    static DEVICE int rank_among(const u64 *keys, int count, u64 key) {
        int rank = 0;
        UNROLL_BY_4 for (int i = 0; i < count; i++) rank += keys[i] > key;
        return rank;
    }

    // Each warp finds a key that SHARE of its threads reach. TOP keys reach the lowest of those, so nothing
    // below it is wanted, and usually fewer than twice TOP remain to be ranked.
    DEVICE void select(const u64 (&keys)[COUNT]) {
        constexpr int WARPS = THREADS / WARP, SHARE = TOP / WARPS;
        const int warp = thread_index() / WARP;
        u64 own_top = 0;
        UNROLL for (int i = 0; i < COUNT; i++) own_top = keys[i] > own_top ? keys[i] : own_top;
        thread_tops[thread_index()] = own_top;
        if (thread_index() < TOP) top[thread_index()] = 0;
        if (thread_index() < WARPS) thresholds[thread_index()] = 1;
        if (thread_index() == 0) candidate_count = 0;
        barrier();
        if (own_top && rank_among(thread_tops + warp * WARP, WARP, own_top) == SHARE - 1)
            thresholds[warp] = own_top;
        barrier();
        u64 threshold = thresholds[0];
        UNROLL for (int i = 1; i < WARPS; i++) threshold =
            thresholds[i] < threshold ? thresholds[i] : threshold;
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (keys[i] >= threshold) candidates[take_ticket(&candidate_count)] = keys[i];
        }
        barrier();
        for (int i = thread_index(); i < (int)candidate_count; i += THREADS) {
            const int rank = rank_among(candidates, candidate_count, candidates[i]);
            if (rank < TOP) top[rank] = candidates[i];
        }
        barrier();
    }

    // The sum of one value from each thread.
    DEVICE float sum(float value) {
        value = sum_over_warp(value);
        if (thread_index() % WARP == 0) warp_sums[thread_index() / WARP] = value;
        barrier();
        float total = 0;
        UNROLL for (int warp = 0; warp < THREADS / WARP; warp++) total += warp_sums[warp];
        return total;
    }
};

// The largest logit of a chunk. It is finite if all are minus infinity, so that they then sum to 0.
DEVICE float chunk_largest(u64 key) { return fmaxf(logit_of(key), -3.4e38f); }

// The grid is [chunks, rows].
template <int COUNT>
struct ReduceChunks {
    using Arguments = LogitsArguments;
    static constexpr int THREADS = Selection<COUNT>::THREADS, RESIDENT_BLOCKS = 1;

    static DEVICE void run(const Arguments &a) {
        let_next_kernel_start();
        wait_for_last_kernel();
        Selection<COUNT> &selection = *(Selection<COUNT> *)shared_memory();
        const u64 row = block_y();
        const float inverse_temperature = a.inverse_temperatures[row];
        u64 keys[COUNT];
        UNROLL for (int i = 0; i < COUNT; i++) {
            const int id = (block_x() * COUNT + i) * THREADS + thread_index();
            const float logit = a.logits[row * a.vocab_size + smaller(id, a.vocab_size - 1)];
            keys[i] = id < a.vocab_size ? key_of(logit, id) : 0;
        }
        selection.select(keys);

        const float largest = chunk_largest(selection.top[0]);
        float sum = 0;
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (keys[i]) sum += expf((logit_of(keys[i]) - largest) * inverse_temperature);
        }
        sum = selection.sum(sum);
        if (thread_index() == 0) a.chunk_sums[row * a.chunks + block_x()] = sum;
        if (thread_index() < TOP)
            a.chunk_tops[(row * TOP + thread_index()) * a.chunks + block_x()] = selection.top[thread_index()];
    }
};

// The grid is [rows].
template <int COUNT>
struct MergeChunks {
    using Arguments = LogitsArguments;
    static constexpr int THREADS = Selection<COUNT>::THREADS, RESIDENT_BLOCKS = 1;

    static DEVICE void run(const Arguments &a) {
        let_next_kernel_start();
        wait_for_last_kernel();
        Selection<COUNT> &selection = *(Selection<COUNT> *)shared_memory();
        const u64 row = block_x();
        const float inverse_temperature = a.inverse_temperatures[row];
        // Neighbouring keys go to different warps, so that each warp has some of the largest.
        const int own = thread_index() % WARP * (THREADS / WARP) + thread_index() / WARP;
        u64 keys[COUNT];  // If there is a chunk number `own`, its largest key comes first.
        UNROLL for (int i = 0; i < COUNT; i++) {
            const int index = i * THREADS + own;
            keys[i] = index < TOP * a.chunks ? a.chunk_tops[row * TOP * a.chunks + index] : 0;
        }
        const float chunk_sum = a.chunk_sums[row * a.chunks + smaller(own, a.chunks - 1)];
        selection.select(keys);

        const float share = expf((chunk_largest(keys[0]) - logit_of(selection.top[0])) * inverse_temperature);
        const float denominator = selection.sum(own < a.chunks ? chunk_sum * share : 0);
        if (thread_index() == 0) a.denominators[row] = denominator;
        const int count = smaller(TOP, a.vocab_size);
        if (thread_index() < count) {
            a.top_logits[row * count + thread_index()] = logit_of(selection.top[thread_index()]);
            a.top_ids[row * count + thread_index()] = id_of(selection.top[thread_index()]);
        }
    }
};
