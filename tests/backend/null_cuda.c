/* A CUDA driver and runtime whose GPUs compute nothing.
 *
 * Memory is the host's and copies are real, but no kernel runs. That is enough for the real CUDA provider to
 * parse its options, place every node, check every shape, and capture and replay graphs.
 * Our own kernels are the exception: null_launches.c runs them under emulation.
 * The functions that are not here return 0, which is success: support.py writes those.
 *
 * NULL_GPU_SM is the compute capability, as in "75" (default 80). NULL_GPU_COUNT is the number of GPUs
 * (default 1), and NULL_GPU_GIB the memory that they share (default 2). NULL_GPU_MULTIPROCESSORS replaces
 * the number that goes with the capability.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "null_cuda.h"

enum { TO_DEVICE = 1, TO_HOST = 2, ON_DEVICE = 3 };
enum { GLOBAL_MODE = 0, RELAXED_MODE = 2 };
enum { HEADER = 256 };

/* Read by the tests. `null_timings` counts the kernels that were timed, and `null_device` is the GPU of the
 * last allocation. `null_waits` counts the times that the host waited for a stream, an event or the device.
 * `null_capturing_thread` is the id of the thread that began the last capture.
 * `null_kernels` has a line for each launch, until it is full: the grid and the name.
 * Writing a 0 to its first byte empties it. */
_Atomic long null_captures, null_replays, null_launches, null_timings, null_waits, null_capturing_thread;
_Atomic long null_allocated, null_held, null_device, null_uploaded, null_downloaded;
char null_kernels[1 << 20];

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
int capability(void) { return setting("NULL_GPU_SM", 80); }
static int gpu_count(void) { return setting("NULL_GPU_COUNT", 1); }
static size_t memory_size(void) { return (size_t)setting("NULL_GPU_GIB", 2) << 30; }
static int handle(void **out) { *out = null_kernels; return 0; }
static int number(int *out, int value) { *out = value; return 0; }

/* The sizes are those of a T4 below 8.0, of an H100 at 9.0, and otherwise of an A100. */
static int multiprocessors(void) {
    return setting("NULL_GPU_MULTIPROCESSORS", capability() < 80 ? 40 : capability() == 90 ? 132 : 108);
}
int shared_memory(void) { return (capability() < 80 ? 64 : capability() == 90 ? 227 : 163) << 10; }

/* Contexts. The primary context of GPU n is the number n + 1, and a new thread has none. */
_Thread_local intptr_t context;

int cuDevicePrimaryCtxRetain(intptr_t *out, int device) { *out = device + 1; return 0; }
int cuCtxSetCurrent(intptr_t chosen) { context = chosen; return 0; }
int cuCtxGetCurrent(intptr_t *out) { *out = context; return 0; }
int cudaSetDevice(int device) { return device < gpu_count() ? cuCtxSetCurrent(device + 1) : INVALID_DEVICE; }
int cudaGetDevice(int *out) { return number(out, context ? context - 1 : 0); }

/* Captures. A call that is refused spoils the capture, as in CUDA. Two rules are stricter than CUDA's, since
 * a pass needs neither: no host callback or wait for an event, and one copy up and one down at most. */
typedef struct Node { struct Node *next; Work *work; _Alignas(16) char details[]; } Node;
static _Thread_local struct { int active, mode, spoiled, copies[ON_DEVICE]; Node *first, *last; } capture;
static _Atomic int global_captures; /* these forbid allocations and waits on every thread */

static int refuse_in_capture(int error) {
    capture.spoiled |= capture.active;
    return capture.active ? error : 0;
}
static int refuse_in_any_capture(void) {
    return refuse_in_capture(1) || global_captures ? NOT_WHILE_CAPTURING : 0;
}

int enqueue(Work *work, const void *details, size_t size) {
    if (!capture.active) return work(details);
    Node *node = calloc(1, sizeof *node + size); /* never freed */
    node->work = work;
    memcpy(node->details, details, size);
    capture.last = capture.last->next = node;
    return 0;
}

int cudaStreamBeginCapture(void *stream, int mode) {
    if (capture.active) return NOT_WHILE_CAPTURING;
    memset(&capture, 0, sizeof capture);
    capture.active = 1;
    capture.mode = mode;
    capture.first = capture.last = calloc(1, sizeof(Node)); /* it has no work, and stands for the graph */
    global_captures += mode == GLOBAL_MODE;
    null_captures++;
    null_capturing_thread = gettid();
    return 0;
}
int cudaStreamEndCapture(void *stream, void **graph) {
    global_captures -= capture.active && capture.mode == GLOBAL_MODE;
    capture.active = 0;
    *graph = capture.first;
    return capture.spoiled ? CAPTURE_INVALIDATED : 0;
}
int cudaStreamIsCapturing(void *stream, int *out) { return number(out, capture.active); }
int cudaGraphInstantiate(Node **out, Node *graph) { *out = graph; return 0; }
int cudaGraphLaunch(const Node *node) {
    int error = 0;
    null_replays++;
    while (!error && (node = node->next)) error = node->work(node->details);
    return error;
}
int cudaStreamSynchronize(void) { null_waits++; return refuse_in_any_capture(); }
int cudaDeviceSynchronize(void) { null_waits++; return refuse_in_any_capture(); }
int cudaStreamQuery(void) { return refuse_in_capture(NOT_WHILE_CAPTURING); }
int cudaStreamWaitEvent(void) { return refuse_in_capture(NOT_WHILE_CAPTURING); }
int cudaLaunchHostFunc(void) { return refuse_in_capture(NOT_WHILE_CAPTURING); }
int cudaEventSynchronize(void) { null_waits++; return refuse_in_capture(CAPTURED_EVENT); }
int cudaEventQuery(void) { return refuse_in_capture(CAPTURED_EVENT); }
int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 1;
    null_timings++;
    return refuse_in_capture(CAPTURED_EVENT);
}
int cudaStreamCreate(void **out) { return handle(out); }
int cudaStreamCreateWithFlags(void **out) { return handle(out); }
int cudaEventCreate(void **out) { return handle(out); }
int cudaEventCreateWithFlags(void **out) { return handle(out); }

/* What the GPU is. */
int cuDriverGetVersion(int *out) { return number(out, 13000); }
int cuDeviceGetCount(int *out) { return number(out, gpu_count()); }
int cuDeviceGet(int *out, int index) { return index < gpu_count() ? number(out, index) : INVALID_DEVICE; }
int cuDeviceGetName(char *out) { strcpy(out, "Null GPU"); return 0; }
int cuDeviceTotalMem_v2(size_t *out) { *out = memory_size(); return 0; }
int cuDeviceGetAttribute(int *out, int attribute) {
    switch (attribute) {
    case 1: return number(out, 1024);      /* threads in a block */
    case 5: return number(out, INT_MAX);   /* blocks in a grid */
    case 8: return number(out, 48 << 10);  /* shared memory of a block */
    case 16: return number(out, multiprocessors());
    case 75: return number(out, capability() / 10);
    case 76: return number(out, capability() % 10);
    case 81: case 97: return number(out, shared_memory());
    default: return number(out, 0);
    }
}

int cudaDriverGetVersion(int *out) { return number(out, 13000); }
int cudaRuntimeGetVersion(int *out) { return number(out, 13000); }
int cudaGetDeviceCount(int *out) { return cuDeviceGetCount(out); }
int cudaDeviceGetAttribute(int *out, int attribute) { return cuDeviceGetAttribute(out, attribute); }
/* CUB picks its algorithms by `ptxVersion`, the ninth word of cudaFuncAttributes. `binaryVersion` follows. */
int cudaFuncGetAttributes(int *out) { out[8] = out[9] = capability(); return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out) { return number(out, 2); }

int cudaGetDeviceProperties(char *out) {
    /* {offset in CUDA 13's cudaDeviceProp, value}: the limits above, and those of blocks and grids. */
    const int fields[][2] = {
        {296, 48 << 10}, {304, 65536}, {308, 32}, {320, 1024}, {324, 1024}, {328, 1024}, {332, 64},
        {336, INT_MAX}, {340, 65535}, {344, 65535}, {384, multiprocessors()}, {596, 40 << 20}, {604, 2048},
        {624, shared_memory()}, {672, shared_memory()}, {360, capability() / 10}, {364, capability() % 10},
    };
    const size_t memory = memory_size();
    memset(out, 0, 1008);
    strcpy(out, "Null GPU");
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) memcpy(out + fields[i][0], &fields[i][1], 4);
    memcpy(out + 288, &memory, sizeof memory);
    return 0;
}

const char *cudaGetErrorString(int error) {
    switch (error) {
    case OUT_OF_MEMORY: return "out of memory";
    case NO_CONTEXT: return "invalid device context";
    case NOT_WHILE_CAPTURING: case CAPTURED_EVENT: return "operation not permitted during capture";
    case LAUNCH_FAILED: return "an emulated kernel failed";
    case CAPTURE_INVALIDATED: return "operation failed due to a previous error during capture";
    default: return "invalid argument";
    }
}
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
int cuGetErrorString(int error, const char **out) { *out = cudaGetErrorString(error); return 0; }

/* Memory. A block of device memory has its size before it. */
int cudaMemGetInfo(size_t *left, size_t *total) {
    *total = memory_size();
    *left = *total - null_held;
    return 0;
}
int cudaMalloc(char **out, size_t size) {
    const int relaxed = capture.active && capture.mode == RELAXED_MODE;
    if (!relaxed && refuse_in_any_capture()) return NOT_WHILE_CAPTURING;
    if (size > memory_size() - null_held) return OUT_OF_MEMORY;
    if (posix_memalign((void **)out, HEADER, HEADER + size)) return OUT_OF_MEMORY;
    *(size_t *)*out = size;
    *out += HEADER;
    note_allocation(*out, size);
    null_allocated += size;
    null_held += size;
    null_device = context ? context - 1 : 0;
    return 0;
}
int cudaFree(char *memory) {
    if (!memory) return 0;
    note_release(memory);
    null_held -= *(size_t *)(memory - HEADER);
    free(memory - HEADER);
    return 0;
}
int cudaMallocHost(void **out, size_t size) { return posix_memalign(out, HEADER, size) ? OUT_OF_MEMORY : 0; }
int cudaHostAlloc(void **out, size_t size) { return cudaMallocHost(out, size); }
int cudaFreeHost(void *memory) { free(memory); return 0; }

typedef struct { char *to; const char *from; size_t to_pitch, from_pitch, width, height; } Rows;
typedef struct { void *to; int value; size_t size; } Fill;

static int copy_rows(const void *details) {
    const Rows *rows = details;
    for (size_t row = 0; row < rows->height; row++)
        memmove(rows->to + row * rows->to_pitch, rows->from + row * rows->from_pitch, rows->width);
    return 0;
}
static int fill(const void *details) {
    const Fill *asked = details;
    memset(asked->to, asked->value, asked->size);
    return 0;
}

int cudaMemcpy2DAsync(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width,
                      size_t height, int direction) {
    if (direction == TO_DEVICE || direction == TO_HOST) {
        if (capture.active && capture.copies[direction]++) return refuse_in_capture(NOT_WHILE_CAPTURING);
        *(direction == TO_DEVICE ? &null_uploaded : &null_downloaded) += width * height;
    }
    return enqueue(copy_rows, &(Rows){to, from, to_pitch, from_pitch, width, height}, sizeof(Rows));
}
int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction) {
    return cudaMemcpy2DAsync(to, size, from, size, size, 1, direction);
}
int cudaMemsetAsync(void *to, int value, size_t size) { return enqueue(fill, &(Fill){to, value, size}, sizeof(Fill)); }
int cudaMemcpy(void *to, const void *from, size_t size, int direction) {
    null_waits++;
    return refuse_in_any_capture() ? NOT_WHILE_CAPTURING : cudaMemcpyAsync(to, from, size, direction);
}

/* The driver API, which cuda-bindings calls. Unlike the runtime API, it gives a thread no context unasked. */

/* One side of a CUDA_MEMCPY3D. Its `kind` is 1 for the host's memory. */
typedef struct {
    size_t x, y, z, level;
    int kind;
    char *host, *device;
    void *array, *reserved;
    size_t pitch, height;
} CopySide;
typedef struct { CopySide from, to; size_t width, height, depth; } Copy;

int cuMemcpy3DAsync_v2(const Copy *copy) {
    const CopySide from = copy->from, to = copy->to;
    const int direction = from.kind == 1 ? TO_DEVICE : to.kind == 1 ? TO_HOST : ON_DEVICE;
    if (copy->depth != 1 || from.pitch < copy->width || to.pitch < copy->width) return INVALID_VALUE;
    if (from.pitch > INT_MAX || to.pitch > INT_MAX) return INVALID_VALUE;
    return IN_CONTEXT(cudaMemcpy2DAsync(to.kind == 1 ? to.host : to.device, to.pitch,
                                        from.kind == 1 ? from.host : from.device, from.pitch, copy->width,
                                        copy->height, direction));
}
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t n) { return IN_CONTEXT(cudaMemcpyAsync(to, from, n, TO_DEVICE)); }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t n) { return IN_CONTEXT(cudaMemcpyAsync(to, from, n, TO_HOST)); }
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t n) { return IN_CONTEXT(cudaMemcpyAsync(to, from, n, ON_DEVICE)); }
int cuMemsetD8Async(void *to, unsigned char value, size_t n) { return IN_CONTEXT(cudaMemsetAsync(to, value, n)); }
int cuMemGetInfo_v2(size_t *left, size_t *total) { return IN_CONTEXT(cudaMemGetInfo(left, total)); }
int cuMemAlloc_v2(char **out, size_t size) { return IN_CONTEXT(size ? cudaMalloc(out, size) : INVALID_VALUE); }
int cuMemAllocHost_v2(void **out, size_t size) { return IN_CONTEXT(cudaMallocHost(out, size)); }
int cuMemFree_v2(char *memory) { return IN_CONTEXT(cudaFree(memory)); }
int cuMemFreeHost(void *memory) { return IN_CONTEXT(cudaFreeHost(memory)); }
int cuStreamCreate(void **out) { return IN_CONTEXT(handle(out)); }
int cuStreamSynchronize(void) { return IN_CONTEXT(cudaStreamSynchronize()); }
int cuStreamBeginCapture_v2(void *stream, int mode) { return IN_CONTEXT(cudaStreamBeginCapture(stream, mode)); }
int cuStreamEndCapture(void *stream, void **graph) { return IN_CONTEXT(cudaStreamEndCapture(stream, graph)); }
int cuGraphInstantiateWithFlags(Node **out, Node *graph) { return IN_CONTEXT(cudaGraphInstantiate(out, graph)); }
int cuGraphLaunch(const Node *graph) { return IN_CONTEXT(cudaGraphLaunch(graph)); }
int cuGraphDestroy(void) { return 0; }
int cuGraphExecDestroy(void) { return 0; }

/* Both APIs can look a function up by a name that lacks its version. Hopper's kernels do so. */
int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *missing) {
    char versioned[128];
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    *out = dlsym(RTLD_DEFAULT, versioned);
    if (!*out) *out = dlsym(RTLD_DEFAULT, name);
    if (missing) *missing = !*out;
    return 0;
}
int cudaGetDriverEntryPointByVersion(const char *name, void **out, int version, uint64_t flags, int *missing) {
    return cuGetProcAddress_v2(name, out, version, flags, missing);
}

/* Launches. A kernel is known by the address of its stub on the host. */
static struct { const void *stub; const char *name; } kernels[1 << 16];
static int kernel_count;
static _Thread_local Dimensions pushed;

void __cudaRegisterFunction(void *module, const void *stub, const char *name) {
    kernels[kernel_count].stub = stub;
    kernels[kernel_count++].name = name;
}
int __cudaGetKernel(const char **kernel, const void *stub) {
    *kernel = "?";
    for (int i = 0; i < kernel_count; i++)
        if (kernels[i].stub == stub) *kernel = kernels[i].name;
    return 0;
}
int __cudaPushCallConfiguration(Dimensions grid) { pushed = grid; return 0; }
int __cudaPopCallConfiguration(Dimensions *grid) { *grid = pushed; return 0; }
void note_launch(const char *name, Dimensions grid) {
    static _Atomic size_t logged;
    const size_t used = null_kernels[0] ? logged : 0, room = sizeof null_kernels - used;
    if (strlen(name) + 40 < room)
        logged = used + snprintf(null_kernels + used, room, "%u %u %u %s\n", grid.x, grid.y, grid.z, name);
    null_launches++;
}
int __cudaLaunchKernel(const char *name, Dimensions grid) { note_launch(name, grid); return 0; }
int cudaLaunchKernel(const void *stub, Dimensions grid) {
    const char *name;
    __cudaGetKernel(&name, stub);
    return __cudaLaunchKernel(name, grid);
}
int cudaLaunchKernelExC(const Dimensions *grid, const void *stub) { return cudaLaunchKernel(stub, *grid); }

/* TensorRT's interface is C++ classes, so it gets no further than its first real use. */
int getInferLibVersion(void) { return 101401; }
void getPluginRegistry(void) { fputs("null TensorRT ends here\n", stderr); _Exit(1); }
void createInferBuilder_INTERNAL(void) { getPluginRegistry(); }
