// Kernels that test the primitives, and the emulation's own checks. test_primitives.py reads their results.
#include <primitives.cuh>

struct Probe {
    static constexpr int THREADS = 64, RESIDENT_BLOCKS = 1, INPUTS = 16, OUTPUTS = 42;
    struct Arguments {
        const u32 *inputs;  // [THREADS, INPUTS]
        u32 *outputs;       // [blocks, THREADS, OUTPUTS]
        u32 *counter;
    };
};

// A thread's inputs are 6 pairs, then 8 floats, then 2 of any bits.
template <class T>
struct EachPrimitive : Probe {
    static DEVICE void run(const Arguments &arguments) {
        const int thread = thread_index(), block = block_y() * blocks_in_x() + block_x();
        const u32 *in = arguments.inputs + thread * INPUTS;
        u32 *out = arguments.outputs + (block * THREADS + thread) * OUTPUTS;
        u32 *rows = (u32 *)shared_memory(), *once = rows + 4 * THREADS, *maybe = once + 4 * THREADS;
        u32 *words = maybe + 4 * THREADS, *tickets = words + THREADS;
        let_next_kernel_start();
        prefetch(in, 64);
        copy_16(rows + 4 * thread, in);
        commit_copies();
        copy_16_once(once + 4 * thread, in + 4, thread % 3);
        copy_16(maybe + 4 * thread, in + 8, thread % 2);
        copy_4(words + thread, in + 15, thread % 5);
        commit_copies();
        commit_copies();
        if (thread == 0) *tickets = 0;
        wait_for_last_kernel();
        wait_for_copies<2>();
        barrier();

        u32 matrices[4];
        load_matrices(matrices, rows + 4 * (thread * 5 % THREADS));
        for (int i = 0; i < 4; i++) out[i] = matrices[i];
        load_matrices_transposed(matrices, rows + 4 * (thread * 5 % THREADS));
        for (int i = 0; i < 4; i++) out[4 + i] = matrices[i];
        wait_for_copies<1>();
        for (int i = 0; i < 4; i++) out[8 + i] = once[4 * thread + i];
        for (int i = 0; i < 4; i++) out[12 + i] = maybe[4 * thread + i];
        out[16] = words[thread];

        const u32 a[4] = {in[0], in[1], in[2], in[3]};
        float sums[4] = {float_of(in[6]), float_of(in[7]), float_of(in[8]), float_of(in[9])};
        T::mma(sums, a, in[4], in[5]);
        for (int i = 0; i < 4; i++) out[17 + i] = bits_of(sums[i]);
        out[21] = T::pair(float_of(in[10]), float_of(in[11]));
        out[22] = T::fma_pairs(in[0], in[1], in[2]);
        out[23] = bits_of(T::widen((u16)in[14]));
        out[24] = pick_bytes(in[14], in[0], in[15] & 0xffff7777);
        for (int i = 0; i < 5; i++) out[25 + i] = bits_of(shuffle_xor(float_of(in[6]), 1 << i));
        out[30] = bits_of(power_of_two(float_of(in[12])));
        const float value = float_of(in[13]);
        out[31] = bits_of(expf(value));
        out[32] = bits_of(tanhf(value));
        out[33] = bits_of(erff(value));
        out[34] = bits_of(sqrtf(fmaxf(value, 0)));
        out[35] = bits_of(fmaf(value, value, -(value * value)));
        out[36] = bits_of(value * value - float_of(in[6]));
        out[37] = take_ticket(tickets);
        barrier();
        const u32 earlier = thread ? 0 : arrive(arguments.counter);
        barrier();
        out[38] = earlier;
        out[39] = T::MANTISSA_BITS;
        out[40] = kept(in[14]);
        out[41] = mask_and_set(in[14], in[15], in[0]);
    }
};

// Each value of `MISTAKE` makes one, except 0.
template <int MISTAKE>
struct Mistaken : Probe {
    struct alignas(16) Vector {
        u32 words[4];
    };

    static DEVICE void run(const Arguments &arguments) {
        const int thread = thread_index(), other = THREADS - 1 - thread;
        u32 *words = (u32 *)shared_memory();
        if (MISTAKE == 1) arguments.outputs[thread] = 0;
        if (MISTAKE == 2) words[thread] = *arguments.counter;
        if (MISTAKE == 3) return;
        wait_for_last_kernel();
        copy_4(words + thread, arguments.inputs + thread * INPUTS + (MISTAKE == 4) * INPUTS);
        commit_copies();
        if (MISTAKE == 13) words[thread] = 0;
        if (MISTAKE != 5) wait_for_copies<0>();
        if (MISTAKE != 6) barrier();
        arguments.outputs[thread] = words[other];
        if (MISTAKE == 7) words[thread] = 0;
        if (MISTAKE == 8) arguments.outputs[thread] = words[thread + 1];
        if (MISTAKE == 9) *(Vector *)(arguments.outputs + 1) = Vector{};
        if (MISTAKE == 10 && thread % 2) shuffle_xor(0, 1);
        if (MISTAKE == 11) *(u32 *)arguments.inputs = 0;
        if (MISTAKE == 12 && thread == 63) arrive(arguments.counter);
        if (thread >= 40) return;  // these hold up no barrier
        barrier();
        if (thread % 32 == 0) arguments.outputs[THREADS + thread / 32] = (*arguments.counter)++;
    }
};

// It holds more numbers at once than so many threads have registers for.
struct Spilling : Probe {
    static constexpr int THREADS = 1024, RESIDENT_BLOCKS = 2, COUNT = 64;

    static DEVICE void run(const Arguments &arguments) {
        u32 words[COUNT];
        UNROLL for (int i = 0; i < COUNT; i++) words[i] = arguments.outputs[i * THREADS + thread_index()];
        barrier();
        UNROLL for (int i = 0; i < COUNT; i++) arguments.outputs[thread_index() * COUNT + i] = words[i];
    }
};

#ifdef __CUDACC_RTC__
template <int>
struct Careless : Probe {
    static DEVICE void run(const Arguments &) { int unused; }
};
#endif
