/* A CUDA driver and runtime with one GPU that computes nothing.
 *
 * Memory is the host's and copies are real, but no kernel runs. That is enough for the real CUDA provider to
 * parse its options, place every node, check every shape, and capture and replay graphs.
 * The functions that are not here return 0, which is success: conftest.py writes those.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_MEMORY = 2, NOT_WHILE_CAPTURING = 900, TO_DEVICE = 1, TO_HOST = 2, HEADER = 256 };
enum { GLOBAL_MODE = 0, RELAXED_MODE = 2 };
static const size_t MEMORY = (size_t)2 << 30;
static _Thread_local int capturing;
static _Atomic int global_captures; /* these forbid allocations and waits on every thread */

/* Read by the tests. `null_kernels` has a line for each launch, until it is full: the grid and the name. */
_Atomic long null_captures, null_replays, null_launches, null_allocated, null_held, null_uploaded, null_downloaded;
char null_kernels[1 << 15];

/* The compute capability is 8.0, or NULL_GPU_SM as in "75". */
static int capability(void) { return getenv("NULL_GPU_SM") ? atoi(getenv("NULL_GPU_SM")) : 80; }
static int forbidden(void) { return capturing || global_captures ? NOT_WHILE_CAPTURING : 0; }
static int handle(void **out) { *out = null_kernels; return 0; }
static int number(int *out, int value) { *out = value; return 0; }

int cuDriverGetVersion(int *out) { return number(out, 13000); }
int cuDeviceGetCount(int *out) { return number(out, 1); }
int cuDeviceGet(int *out) { return number(out, 0); }
int cuDeviceGetName(char *out) { strcpy(out, "Null GPU"); return 0; }
int cuDeviceTotalMem_v2(size_t *out) { *out = MEMORY; return 0; }
int cuDeviceGetAttribute(int *out, int attribute) {
    switch (attribute) {
    case 1: return number(out, 1024);                    /* threads in a block */
    case 5: return number(out, 0x7fffffff);              /* blocks in a grid */
    case 8: return number(out, 48 << 10);                /* shared memory of a block */
    case 16: return number(out, 108);                    /* multiprocessors */
    case 75: return number(out, capability() / 10);
    case 76: return number(out, capability() % 10);
    case 81: case 97: return number(out, 160 << 10);     /* the most shared memory */
    default: return number(out, 0);
    }
}

int cudaDriverGetVersion(int *out) { return number(out, 13000); }
int cudaRuntimeGetVersion(int *out) { return number(out, 13000); }
int cudaGetDeviceCount(int *out) { return number(out, 1); }
int cudaGetDevice(int *out) { return number(out, 0); }
int cudaDeviceGetAttribute(int *out, int attribute) { return cuDeviceGetAttribute(out, attribute); }
int cudaMemGetInfo(size_t *left, size_t *total) { *total = MEMORY; *left = MEMORY - null_held; return 0; }
/* CUB picks its algorithms by `ptxVersion`, the ninth word of cudaFuncAttributes. `binaryVersion` follows. */
int cudaFuncGetAttributes(int *out) { out[8] = out[9] = capability(); return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out) { return number(out, 2); }
const char *cudaGetErrorString(int error) { return error == OUT_OF_MEMORY ? "out of memory" : "not permitted"; }
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

int cudaGetDeviceProperties(char *out) {
    /* {offset in CUDA 13's cudaDeviceProp, value}: the limits above, and those of blocks and grids. */
    const int fields[][2] = {
        {296, 48 << 10}, {304, 65536}, {308, 32}, {320, 1024}, {324, 1024}, {328, 1024}, {332, 64},
        {336, 0x7fffffff}, {340, 65535}, {344, 65535}, {384, 108}, {596, 40 << 20}, {604, 2048},
        {624, 160 << 10}, {672, 160 << 10}, {360, capability() / 10}, {364, capability() % 10},
    };
    memset(out, 0, 1008);
    strcpy(out, "Null GPU");
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) memcpy(out + fields[i][0], &fields[i][1], 4);
    memcpy(out + 288, &MEMORY, sizeof MEMORY);
    return 0;
}

/* A block of device memory has its size before it. */
int cudaMalloc(char **out, size_t size) {
    if (capturing != 1 + RELAXED_MODE && forbidden()) return forbidden();
    if (size > MEMORY - null_held || posix_memalign((void **)out, HEADER, HEADER + size)) return OUT_OF_MEMORY;
    *(size_t *)*out = size;
    *out += HEADER;
    null_allocated += size;
    null_held += size;
    return 0;
}
int cudaFree(char *memory) {
    if (!memory) return 0;
    null_held -= *(size_t *)(memory - HEADER);
    free(memory - HEADER);
    return 0;
}
int cudaMallocHost(void **out, size_t size) { return posix_memalign(out, HEADER, size) ? OUT_OF_MEMORY : 0; }
int cudaHostAlloc(void **out, size_t size) { return cudaMallocHost(out, size); }
int cudaFreeHost(void *memory) { free(memory); return 0; }

int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction) {
    if (direction == TO_DEVICE) null_uploaded += size;
    if (direction == TO_HOST) null_downloaded += size;
    memmove(to, from, size);
    return 0;
}
int cudaMemsetAsync(void *to, int value, size_t size) { memset(to, value, size); return 0; }
int cudaMemcpy(void *to, const void *from, size_t size, int direction) {
    return forbidden() ? forbidden() : cudaMemcpyAsync(to, from, size, direction);
}

int cudaStreamCreate(void **out) { return handle(out); }
int cudaStreamCreateWithFlags(void **out) { return handle(out); }
int cudaEventCreateWithFlags(void **out) { return handle(out); }
int cudaStreamSynchronize(void) { return forbidden(); }
int cudaDeviceSynchronize(void) { return forbidden(); }
int cudaStreamIsCapturing(void *stream, int *out) { return number(out, capturing > 0); }
int cudaStreamBeginCapture(void *stream, int mode) {
    capturing = 1 + mode;
    global_captures += mode == GLOBAL_MODE;
    null_captures++;
    return 0;
}
int cudaStreamEndCapture(void *stream, void **graph) {
    global_captures -= capturing == 1 + GLOBAL_MODE;
    capturing = 0;
    return handle(graph);
}
int cudaGraphInstantiate(void **out) { return handle(out); }
int cudaGraphLaunch(void) { null_replays++; return 0; }

/* A kernel is known by the address of its stub on the host. */
typedef struct { unsigned x, y, z; } Dimensions;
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
int __cudaLaunchKernel(const char *name, Dimensions grid) {
    size_t used = strnlen(null_kernels, sizeof null_kernels);
    snprintf(null_kernels + used, sizeof null_kernels - used, "%u %u %u %.120s\n", grid.x, grid.y, grid.z, name);
    null_launches++;
    return 0;
}
int cudaLaunchKernelExC(const Dimensions *grid, const void *stub) {
    const char *name;
    __cudaGetKernel(&name, stub);
    return __cudaLaunchKernel(name, *grid);
}

/* TensorRT's interface is C++ classes, so it gets no further than its first real use. */
int getInferLibVersion(void) { return 101401; }
void getPluginRegistry(void) { fputs("null TensorRT ends here\n", stderr); _Exit(1); }
void createInferBuilder_INTERNAL(void) { getPluginRegistry(); }
