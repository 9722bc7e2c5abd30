// A card on the CPU. It runs one block at a time, with a fiber for each thread, and is as unkind as CUDA
// allows.
//
// A warp runs as far as it can before another gets a turn. A copy lands only at its wait. Shared memory, and
// the destination of a copy on its way, hold NaN. Kernels are compiled so that each load and store reports
// here, which finds races in shared memory, accesses outside any tensor, and those made before
// `wait_for_last_kernel`. It shows nothing of speed, nor of the order in which other blocks see stores.

#include "machine.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fibers.h"
#include "numbers.h"

namespace emulation {

// Global memory that a launch may touch.
struct Region {
    const u8 *first;
    u64 bytes;
    int writable;
    int early;  // whether it may be read before `wait_for_last_kernel`
};

struct Launch {
    const Module *module;
    const u8 *arguments;
    const Region *regions;
    int region_count, argument_bytes, grid_x, grid_y, threads, shared_bytes;
    int backwards;  // the order of the blocks, of a block's warps, and of a warp's lanes
    int finds_races;
};

namespace {

constexpr int MAX_THREADS = 1024, MAX_SHARED_BYTES = 227 << 10, MAX_COPIES = 1024, POISON = 0xff;
constexpr int STACK_BYTES =
    (64 << 10) + 320;  // no power of two, or the stacks would share lines of the cache

enum Instruction { WARP_BARRIER, SHUFFLE, LOAD, LOAD_TRANSPOSED, MMA_HALF, MMA_BFLOAT };

struct Copy {
    u8 *to;
    int bytes, group;
    u8 data[16];
};

struct Thread {
    void *fiber;
    int groups;          // how many groups of copies it has committed
    u32 issued, landed;  // counts of copies
    bool has_waited;     // for the last kernel
};

struct Warp {
    u32 runnable, at_barrier;  // a bit for each lane
    int arrived;               // at `instruction`
    Instruction instruction;
    u32 synchronised_at;
    Fragments fragments[32];
    struct {
        u32 *result;
        const u16 *row;
        u32 value;
        int mask;
    } operands[32];
};

// When something happened to a place in shared memory, and which thread did it. Threads may also be these:
constexpr u16 SEVERAL_LANES = 1 << 14, SEVERAL_WARPS = 1 << 15;
enum Access : u16 { READ, READ_BY_WARP, WRITE, ATOMIC, COPY_STARTS, COPY_LANDS };
struct Touch {
    u32 time;
    u16 thread;
    Access access;
};
struct History {
    Touch write, read;
};

Launch launch;
int x, y, current, living, at_barrier;
u32 now, block_start, last_barrier;  // the time goes up at each barrier of a block or a warp
bool any_has_waited;
Touch global_write, arrival;  // the latest of each
u8 *shared;
const Region *recent_regions[64];
void *host_fiber;
char complaint[512];
Thread threads[MAX_THREADS];
Warp warps[MAX_THREADS / 32];
Copy copies[MAX_THREADS][MAX_COPIES + 1];
History histories[MAX_SHARED_BYTES];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];

__attribute__((noreturn, format(printf, 1, 2))) void fail(const char *format, ...) {
    const int used = snprintf(complaint, sizeof complaint, "block (%d, %d), thread %d: ", x, y, current);
    va_list values;
    va_start(values, format);
    vsnprintf(complaint + used, sizeof complaint - used, format, values);
    va_end(values);
    switch_fiber(&threads[current].fiber, host_fiber);
    abort();
}

// Taking turns.

int first_lane(u32 lanes) { return launch.backwards ? 31 - __builtin_clz(lanes) : __builtin_ctz(lanes); }

int next_thread() {
    if (const u32 lanes = warps[current / 32].runnable) return current / 32 * 32 + first_lane(lanes);
    for (int turn = 0, count = launch.threads / 32; turn < count; turn++) {
        const int warp = launch.backwards ? count - 1 - turn : turn;
        if (warps[warp].runnable) return warp * 32 + first_lane(warps[warp].runnable);
    }
    fail("a deadlock: some lanes of a warp wait at an instruction that the others never reach");
}

void give_way() {
    const int last = current;
    current = next_thread();
    if (current != last) switch_fiber(&threads[last].fiber, threads[current].fiber);
}

void stop_running() { warps[current / 32].runnable &= ~(1u << current % 32); }

void open_barrier_if_full() {
    if (at_barrier < living) return;
    at_barrier = 0;
    last_barrier = ++now;
    int first = -1;
    for (int warp = 0; warp < launch.threads / 32; warp++) {
        warps[warp].runnable = warps[warp].at_barrier;
        warps[warp].at_barrier = 0;
        if (warps[warp].runnable && (first < 0 || launch.backwards)) first = warp;
    }
    // The warp that came last must not also leave first, or the order would turn round at every barrier.
    const int last = current;
    current = first * 32 + first_lane(warps[first].runnable);
    if (current != last) switch_fiber(&threads[last].fiber, threads[current].fiber);
}

// True for the lane that comes last, which then does the work of all. The others return once that is done.
bool is_last_at(Instruction instruction) {
    Warp &warp = warps[current / 32];
    if (warp.arrived && warp.instruction != instruction) fail("a warp's lanes are at different instructions");
    warp.instruction = instruction;
    if (++warp.arrived == 32) {
        warp.arrived = 0;
        warp.runnable = ~0u;
        return true;
    }
    stop_running();
    give_way();
    return false;
}

void run_thread() {
    launch.module->run(launch.arguments);
    any_has_waited |= threads[current].has_waited;
    if (--living == 0) switch_fiber(&threads[current].fiber, host_fiber);
    stop_running();
    open_barrier_if_full();
    give_way();
}

void run_block() {
    memset(shared, POISON, launch.shared_bytes);
    living = launch.threads;
    at_barrier = 0;
    block_start = last_barrier = ++now;
    for (int thread = 0; thread < launch.threads; thread++)
        threads[thread] = {new_fiber(stacks[thread] + STACK_BYTES, run_thread), 0, 0, 0, false};
    for (int warp = 0; warp < launch.threads / 32; warp++) {
        warps[warp].runnable = ~0u;
        warps[warp].at_barrier = warps[warp].arrived = warps[warp].synchronised_at = 0;
    }
    current = launch.backwards ? launch.threads - 1 : 0;
    switch_fiber(&host_fiber, threads[current].fiber);
}

// Watching memory.

bool within(const void *address, u64 bytes, const void *first, u64 size) {
    const u64 offset = (u64)address - (u64)first;
    return offset < size && bytes <= size - offset;
}

void check_alignment(const void *address, int bytes, const char *what) {
    if ((u64)address % bytes) fail("%s is misaligned", what);
}

bool same_warp(u16 thread) { return (thread & ~SEVERAL_LANES) / 32 == current / 32; }

bool is_unordered(Touch earlier) {
    if (earlier.time < last_barrier || earlier.thread == current) return false;
    return !same_warp(earlier.thread) || earlier.time >= warps[current / 32].synchronised_at;
}

void note_touch(History &history, Touch touch, long offset) {
    const bool writes = touch.access >= WRITE;
    const Touch write = history.write, read = history.read;
    if (writes && touch.access != COPY_LANDS && write.access == COPY_STARTS && write.time >= block_start)
        fail("a race: a copy is still on its way to byte %ld of shared memory", offset);
    if (is_unordered(write) && !(touch.access == ATOMIC && write.access == ATOMIC))
        fail("a race: thread %d wrote byte %ld of shared memory since the barrier", write.thread, offset);
    if (writes && is_unordered(read))
        fail("a race: another thread read byte %ld of shared memory since the barrier", offset);
    if (!writes && is_unordered(read)) touch.thread |= same_warp(read.thread) ? SEVERAL_LANES : SEVERAL_WARPS;
    (writes ? history.write : history.read) = touch;
}

void touch_shared(const void *address, u64 bytes, Access access) {
    const long offset = (const u8 *)address - shared;
    if (!within(address, bytes, shared, launch.shared_bytes))
        fail("byte %ld is outside the %d of shared memory", offset, launch.shared_bytes);
    if (!launch.finds_races) return;
    const Touch touch = {now, (u16)(access == READ_BY_WARP ? current | SEVERAL_LANES : current), access};
    // A history is that of two bytes. Mostly, all those of one access are alike.
    History *const first = histories + offset / 2, *const end = histories + (offset + bytes + 1) / 2;
    const History before = *first;
    note_touch(*first, touch, offset);
    const History after = *first;
    for (History *history = first + 1; history < end; history++) {
        if (memcmp(history, &before, sizeof before)) note_touch(*history, touch, offset);
        else *history = after;
    }
}

const Region *region_of(const void *address, u64 bytes) {
    const Region *&recent = recent_regions[((u64)address >> 16) % 64];
    if (recent && within(address, bytes, recent->first, recent->bytes)) return recent;
    for (const Region *region = launch.regions; region < launch.regions + launch.region_count; region++)
        if (within(address, bytes, region->first, region->bytes)) return recent = region;
    return nullptr;
}

__attribute__((noreturn)) void fail_outside(const void *address, u64 bytes, const char *verb) {
    for (int index = 0; index < launch.region_count; index++) {
        const Region &region = launch.regions[index];
        if (within(address, 1, region.first, region.bytes + 256))
            fail("it %s %llu bytes outside every tensor, at byte %ld of the %llu of tensor %d", verb, bytes,
                 (const u8 *)address - region.first, region.bytes, index);
    }
    fail("it %s %llu bytes outside every tensor, at %p (shared memory is at %p)", verb, bytes, address,
         shared);
}

void touch_global(const void *address, u64 bytes, bool writes) {
    const Module &module = *launch.module;
    const bool has_waited = threads[current].has_waited;
    if (writes && !has_waited) fail("it writes to global memory before wait_for_last_kernel");
    if (writes && is_unordered(arrival)) fail("it writes with no barrier after another thread arrived");
    if (writes) global_write = {now, is_unordered(global_write) ? SEVERAL_WARPS : (u16)current, WRITE};
    if (within(address, bytes, module.first, module.last - module.first)) return;
    const Region *region = region_of(address, bytes);
    if (!region) fail_outside(address, bytes, writes ? "writes" : "reads");
    if (writes && !region->writable) fail("it writes to tensor %ld, an input", region - launch.regions);
    if (!has_waited && !region->early)
        fail("it reads tensor %ld before wait_for_last_kernel", region - launch.regions);
}

inline void touch(const void *address, u64 bytes, bool writes) {
    if (within(address, bytes, stacks, sizeof stacks)) return;
    if (!writes && within(address, bytes, launch.arguments, launch.argument_bytes)) return;
    if (within(address, 1, shared, launch.shared_bytes + 1))
        return touch_shared(address, bytes, writes ? WRITE : READ);
    touch_global(address, bytes, writes);
}

const char *why_refused() {
    if (launch.threads != launch.module->threads) return "the launch's threads are not the kernel's THREADS";
    if (launch.argument_bytes != launch.module->argument_bytes) return "the arguments have the wrong size";
    if (launch.threads <= 0 || launch.threads > MAX_THREADS || launch.threads % 32) return "a bad block";
    if (launch.grid_x <= 0 || launch.grid_y <= 0 || launch.grid_y > 65535) return "a bad grid";
    if (launch.shared_bytes < 0 || launch.shared_bytes > MAX_SHARED_BYTES) return "too much shared memory";
    return nullptr;
}

void run_grid() {
    if (posix_memalign((void **)&shared, 128, launch.shared_bytes)) abort();
    memset(recent_regions, 0, sizeof recent_regions);
    if (now > 1u << 31) {
        now = 0;
        global_write = arrival = {};
        memset(histories, 0, sizeof histories);
    }
    any_has_waited = false;
    const long blocks = (long)launch.grid_x * launch.grid_y;
    for (long turn = 0; turn < blocks && !*complaint; turn++) {
        const long block = launch.backwards ? blocks - 1 - turn : turn;
        x = block % launch.grid_x;
        y = block / launch.grid_x;
        run_block();
    }
    free(shared);
    // It could then end before the last kernel, and the next would wait for too little.
    if (!*complaint && !any_has_waited) strcpy(complaint, "the kernel ends without wait_for_last_kernel");
}

}  // namespace

// The primitives.

int thread_index() { return current; }
int block_x() { return x; }
int block_y() { return y; }
int blocks_in_x() { return launch.grid_x; }
u8 *shared_memory() { return shared; }

void barrier() {
    warps[current / 32].at_barrier |= 1u << current % 32;
    stop_running();
    if (++at_barrier == living) return open_barrier_if_full();
    give_way();
}

void warp_barrier() {
    if (is_last_at(WARP_BARRIER)) warps[current / 32].synchronised_at = ++now;
}

u32 shuffle_xor(u32 value, int mask) {
    if (mask < 0 || mask > 31) fail("a shuffle's mask is %d", mask);
    u32 result;
    auto &lanes = warps[current / 32].operands;
    lanes[current % 32] = {&result, nullptr, value, mask};
    if (is_last_at(SHUFFLE))
        for (int lane = 0; lane < 32; lane++) *lanes[lane].result = lanes[lane ^ lanes[lane].mask].value;
    return result;
}

u32 count_in_shared(u32 *counter) {
    check_alignment(counter, 4, "a counter");
    touch_shared(counter, 4, ATOMIC);
    return (*counter)++;
}

u32 count_in_global(u32 *counter) {
    check_alignment(counter, 4, "a counter");
    if (is_unordered(global_write)) fail("it arrives with no barrier after other threads wrote");
    touch_global(counter, 4, true);
    arrival = {now, (u16)current, ATOMIC};
    return (*counter)++;
}

void wait_for_last_kernel() { threads[current].has_waited = true; }

void prefetch(const void *address, u32 bytes) {
    check_alignment(address, 16, "a prefetch");
    if (bytes % 16) fail("a prefetch of %u bytes", bytes);
    if (bytes && !region_of(address, bytes)) fail_outside(address, bytes, "prefetches");
}

void copy(void *to, const void *from, int bytes, bool real) {
    Thread &thread = threads[current];
    check_alignment(to, bytes, "a copy's destination");
    check_alignment(from, bytes, "a copy's source");
    if (thread.issued - thread.landed == MAX_COPIES) fail("more copies are on their way than are emulated");
    touch_shared(to, bytes, COPY_STARTS);
    if (real) touch_global(from, bytes, false);
    if (thread.issued == thread.landed) thread.issued = thread.landed = 0;
    Copy &copy = copies[current][thread.issued++ % MAX_COPIES];
    copy = {(u8 *)to, bytes, thread.groups, {}};
    if (real) memcpy(copy.data, from, bytes);
    memset(to, POISON, bytes);
}

void commit_copies() { threads[current].groups++; }

void wait_for_copies(int pending) {
    for (Thread &thread = threads[current]; thread.landed < thread.issued; thread.landed++) {
        const Copy &copy = copies[current][thread.landed % MAX_COPIES];
        if (copy.group >= thread.groups - pending) break;
        touch_shared(copy.to, copy.bytes, COPY_LANDS);
        memcpy(copy.to, copy.data, copy.bytes);
    }
}

void load_matrices(u32 *to, const void *row, bool transposed) {
    check_alignment(row, 16, "a matrix's row");
    touch_shared(row, 16, READ_BY_WARP);
    auto &lanes = warps[current / 32].operands;
    lanes[current % 32] = {to, (const u16 *)row, 0, 0};
    if (!is_last_at(transposed ? LOAD_TRANSPOSED : LOAD)) return;
    for (int lane = 0; lane < 32; lane++) {
        const int g = lane / 4, t = lane % 4;
        for (int matrix = 0; matrix < 4; matrix++) {
            const auto *rows = lanes + 8 * matrix;
            lanes[lane].result[matrix] = transposed ? rows[2 * t].row[g] | (u32)rows[2 * t + 1].row[g] << 16
                                                    : ((const u32 *)rows[g].row)[t];
        }
    }
}

u32 pick_bytes(u32 low, u32 high, u32 choice) {
    const u64 bytes = (u64)high << 32 | low;
    u32 picked = 0;
    for (int byte = 0; byte < 4; byte++) picked |= (bytes >> 8 * (choice >> 4 * byte & 7) & 255) << 8 * byte;
    return picked;
}

float power_of_two(float exponent) { return exponent < -126 ? 0 : exp2f(exponent); }

float widen(Format format, u16 number) {
    return format == HALF ? widened<HALF>(number) : widened<BFLOAT>(number);
}

u32 pair(Format format, float first, float second) {
    return format == HALF ? narrowed<HALF>(first) | narrowed<HALF>(second) << 16
                          : narrowed<BFLOAT>(first) | narrowed<BFLOAT>(second) << 16;
}

u32 fma_pairs(Format format, u32 a, u32 b, u32 c) {
    return format == HALF ? fused_pairs<HALF>(a, b, c) : fused_pairs<BFLOAT>(a, b, c);
}

void mma(Format format, float *sums, const u32 *a, u32 b0, u32 b1) {
    auto &lanes = warps[current / 32].fragments;
    lanes[current % 32] = {sums, a, {b0, b1}};
    if (!is_last_at(format == HALF ? MMA_HALF : MMA_BFLOAT)) return;
    if (format == HALF) return multiply<HALF>(lanes);
    multiply<BFLOAT>(lanes);
}

// Runs a launch to its end. Returns null, or what went wrong. Any thread may call it.
extern "C" const char *emulate(const Launch *given) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static thread_local char own_complaint[sizeof complaint];
    pthread_mutex_lock(&mutex);
    launch = *given;
    *complaint = 0;
    const char *refusal = why_refused();
    if (!refusal) run_grid();
    strcpy(own_complaint, refusal ? refusal : complaint);
    pthread_mutex_unlock(&mutex);
    return *own_complaint ? own_complaint : nullptr;
}

// What g++ calls from a kernel under -fsanitize=thread,alignment. Its own libraries know nothing of warps.

#define WATCH(BYTES)                                                                          \
    extern "C" void __tsan_read##BYTES(const void *address) { touch(address, BYTES, false); } \
    extern "C" void __tsan_write##BYTES(const void *address) { touch(address, BYTES, true); }
WATCH(1)
WATCH(2)
WATCH(4)
WATCH(8)
WATCH(16)
extern "C" void __tsan_read_range(const void *address, u64 bytes) { touch(address, bytes, false); }
extern "C" void __tsan_write_range(const void *address, u64 bytes) { touch(address, bytes, true); }
extern "C" void __tsan_init() {}

struct SourceLine {
    const char *file;
    u32 line;
};
extern "C" void __ubsan_handle_type_mismatch_v1(const SourceLine *source) {
    fail("a misaligned access at %s:%u", source->file, source->line);
}

}  // namespace emulation
