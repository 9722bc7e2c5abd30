// What the emulated primitives and the emulated card (machine.cpp) know of each other.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

namespace emulation {

// A compiled kernel. Its own variables and constants lie from `first` to `last`.
struct Module {
    void (*run)(const void *arguments);
    int threads;
    int argument_bytes;
    const char *first, *last;
};

enum Format { HALF, BFLOAT };

int thread_index();
int block_x();
int block_y();
int blocks_in_x();
u8 *shared_memory();

void barrier();
void warp_barrier();
u32 shuffle_xor(u32 value, int mask);
u32 count_in_shared(u32 *counter);
u32 count_in_global(u32 *counter);
void wait_for_last_kernel();
void prefetch(const void *address, u32 bytes);

void copy(void *to, const void *from, int bytes, bool real);
void commit_copies();
void wait_for_copies(int pending);
void load_matrices(u32 *to, const void *row, bool transposed);

u32 pick_bytes(u32 low, u32 high, u32 choice);
float power_of_two(float exponent);
float widen(Format format, u16 number);
u32 pair(Format format, float first, float second);
u32 fma_pairs(Format format, u32 a, u32 b, u32 c);
void mma(Format format, float *sums, const u32 *a, u32 b0, u32 b1);

}  // namespace emulation
