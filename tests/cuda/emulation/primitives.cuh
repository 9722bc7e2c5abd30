// kernels/cuda/primitives.cuh for g++, which says what each primitive does. machine.cpp carries them out.
// No system header is included, since hundreds of kernels are compiled against this one.
#pragma once

#include "machine.h"

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define UNROLL_BY_4
#define __device__

// The linker puts these at the two ends of a library.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

#define ENTRY_POINT(Kernel)                                                                                 \
    extern "C" __attribute__((visibility("default"))) const emulation::Module kernel = {                    \
        [](const void *arguments) { Kernel::run(*(const Kernel::Arguments *)arguments); }, Kernel::THREADS, \
        sizeof(Kernel::Arguments), __ehdr_start, _end};

extern "C" {
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float sqrtf(float) noexcept;
float expf(float) noexcept;
float tanhf(float) noexcept;
float erff(float) noexcept;
}

using emulation::barrier;
using emulation::block_x;
using emulation::block_y;
using emulation::blocks_in_x;
using emulation::commit_copies;
using emulation::pick_bytes;
using emulation::power_of_two;
using emulation::prefetch;
using emulation::thread_index;
using emulation::wait_for_last_kernel;
using emulation::warp_barrier;

DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }

DEVICE float shuffle_xor(float value, int mask) {
    return float_of(emulation::shuffle_xor(bits_of(value), mask));
}
DEVICE u32 take_ticket(u32 *counter) { return emulation::count_in_shared(counter); }
DEVICE u32 arrive(u32 *counter) { return emulation::count_in_global(counter); }
DEVICE void let_next_kernel_start() {}

DEVICE u32 kept(u32 value) { return emulation::shuffle_xor(value, 0); }
DEVICE u8 *shared_memory() { return emulation::shared_memory() + kept(0); }
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }

DEVICE void copy_4(void *to, const void *from, bool real = true) { emulation::copy(to, from, 4, real); }
DEVICE void copy_16(void *to, const void *from, bool real = true) { emulation::copy(to, from, 16, real); }
DEVICE void copy_16_once(void *to, const void *from, bool real = true) { copy_16(to, from, real); }
template <int PENDING>
DEVICE void wait_for_copies() {
    emulation::wait_for_copies(PENDING);
}

DEVICE void load_matrices(u32 (&to)[4], const void *row) { emulation::load_matrices(to, row, false); }
DEVICE void load_matrices_transposed(u32 (&to)[4], const void *row) {
    emulation::load_matrices(to, row, true);
}

template <emulation::Format FORMAT>
struct Emulated {
    static constexpr int MANTISSA_BITS = FORMAT == emulation::HALF ? 10 : 7;

    static float widen(u16 number) { return emulation::widen(FORMAT, number); }
    static u32 pair(float first, float second) { return emulation::pair(FORMAT, first, second); }
    static u32 fma_pairs(u32 a, u32 b, u32 c) { return emulation::fma_pairs(FORMAT, a, b, c); }
    static void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
        emulation::mma(FORMAT, sums, a, b0, b1);
    }
};

struct Half : Emulated<emulation::HALF> {};
struct BFloat : Emulated<emulation::BFLOAT> {};
