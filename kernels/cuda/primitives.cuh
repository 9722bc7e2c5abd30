// All that a kernel may use of the card. Nearly every function is one PTX instruction.
// tests/cuda has a header of the same name for the CPU, so the same kernels also run with no GPU.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define UNROLL_BY_4 _Pragma("unroll 4")
// Defines a module's one entry point. `Kernel` has `Arguments`, `THREADS`, `RESIDENT_BLOCKS` and `run`.
#define ENTRY_POINT(Kernel)                                                                        \
    extern "C" __global__ __launch_bounds__(Kernel::THREADS, Kernel::RESIDENT_BLOCKS) void kernel( \
        const __grid_constant__ Kernel::Arguments arguments) {                                     \
        Kernel::run(arguments);                                                                    \
    }

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

// Threads. A block has one dimension, and a grid has two.

DEVICE int thread_index() {
    const int index = threadIdx.x;
    __builtin_assume(index >= 0 && index < 1024);
    return index;
}
DEVICE int block_x() { return blockIdx.x; }
DEVICE int block_y() { return blockIdx.y; }
DEVICE int blocks_in_x() { return gridDim.x; }

// The same value, from a shuffle that the compiler cannot see through. So it keeps the value in a register,
// where it would compute it anew in every turn of a loop. All 32 lanes call it.
DEVICE u32 kept(u32 value) { return __shfl_sync(0xffffffff, value, threadIdx.x % 32); }

// All 32 lanes call it.
DEVICE u8 *shared_memory() {
    extern __shared__ __align__(128) u8 memory[];
    return (u8 *)__cvta_shared_to_generic(kept((u32)__cvta_generic_to_shared(memory)));
}

DEVICE void barrier() { __syncthreads(); }

// The value of the lane whose number differs from this one's in the bits of `mask`. All 32 lanes call it.
DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(0xffffffff, value, mask); }

// Adds 1 to a counter in shared memory, and returns what it held.
DEVICE u32 take_ticket(u32 *counter) { return atomicAdd(counter, 1); }

// The same in global memory, for one thread between two barriers. What this block wrote before the first is
// visible, after the second, to any block that arrives later.
DEVICE u32 arrive(u32 *counter) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(earlier) : "l"(counter) : "memory");
    return earlier;
}

// Overlapping kernels. From compute capability 9.0 on, a kernel may start before the last one has ended.
// Every thread must wait before it touches anything but weights and the graph's inputs.

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A hint to bring memory into the L2 cache. The address and the size are multiples of 16.
DEVICE void prefetch(const void *address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Copies from global to shared memory, which land at some time before their `wait_for_copies`.
// A copy that is not `real` reads nothing and writes zeros.

DEVICE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

#define COPY(instruction, operands, policy)                                                                  \
    asm volatile("{ .reg .pred zeros; setp.eq.u32 zeros, %2, 0; " instruction " [%0], [%1], " operands "; }" \
                 :                                                                                           \
                 : "r"(shared_address(to)), "l"(from), "r"((u32)real), "l"(policy)                           \
                 : "memory")

DEVICE void copy_4(void *to, const void *from, bool real = true) {
    COPY("cp.async.ca.shared.global.L2::128B", "4, zeros", 0ull);
}

DEVICE void copy_16(void *to, const void *from, bool real = true) {
    COPY("cp.async.cg.shared.global.L2::128B", "16, zeros", 0ull);
}

// For what is read only once, and so should be the first to leave the L2 cache.
DEVICE void copy_16_once(void *to, const void *from, bool real = true) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    COPY("cp.async.cg.shared.global.L2::cache_hint.L2::128B", "16, zeros, %3", policy);
}

// Closes a group of this thread's copies, which may be empty.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest `PENDING`.
template <int PENDING>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four matrices of 8 by 8 numbers of 16 bits, from shared memory. Lane 8 m + r gives the address of row r of
// matrix m. Of each matrix, lane 4 g + t gets columns 2 t and 2 t + 1 of row g.
DEVICE void load_matrices(u32 (&to)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The same, but lane 4 g + t gets rows 2 t and 2 t + 1 of column g.
DEVICE void load_matrices_transposed(u32 (&to)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Arithmetic. Kernels are compiled so that nothing is fused unasked. They also call fmaf, fmaxf, sqrtf, expf,
// tanhf and erff.

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }

// Each of the four low nibbles of `choice` picks one of the eight bytes of `low` and `high`.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 choice) { return __byte_perm(low, high, choice); }

// (word & mask) | bits, for which the compiler would take two instructions.
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
    return result;
}

// To about 22 bits. It is exactly 1 at 0, and 0 far below.
DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// The two types of activations. A pair is two numbers in a word, the first in its low half.
//
// `mma` adds a matrix of 16 by 16 times one of 16 by 8 to `sums`. Lane 4 g + t holds:
//   a      columns 2 t and 2 t + 1 of rows g and g + 8, and then columns 2 t + 8 and 2 t + 9 of those rows
//   b0 b1  rows 2 t and 2 t + 1 of column g, and rows 2 t + 8 and 2 t + 9
//   sums   columns 2 t and 2 t + 1 of row g, and then of row g + 8

struct Half {
    static constexpr int MANTISSA_BITS = 10;

    static DEVICE float widen(u16 number) {
        float wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(number));
        return wide;
    }
    static DEVICE u32 pair(float first, float second) {
        u32 both;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
        return both;
    }
    static DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
        u32 result;
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
        return result;
    }
    static DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
        asm volatile(
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    }
};

struct BFloat {
    static constexpr int MANTISSA_BITS = 7;

    static DEVICE float widen(u16 number) { return float_of((u32)number << 16); }
    static DEVICE u32 pair(float first, float second) {
        u32 both;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
        return both;
    }
    static DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
        u32 result;
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
        return result;
    }
    static DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
        asm volatile(
            "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    }
};
