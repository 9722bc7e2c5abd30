/* A CUDA driver and runtime with one GPU that computes nothing.
 *
 * Memory is the host's and copies are real, but no kernel runs. That is enough for the real CUDA provider to
 * parse its options, place every node, check every shape, and capture and replay graphs.
 * The functions that are not here return 0, which is success: test_gpu_wheel.py writes those.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_MEMORY = 2, NOT_WHILE_CAPTURING = 900, TO_DEVICE = 1, TO_HOST = 2 };
static const size_t MEMORY = (size_t)8 << 30;
static int capturing;

/* Read by the tests. */
long null_captures, null_replays, null_launches, null_allocated, null_uploaded, null_downloaded, null_captured_copies;

static int handle(void **out) { *out = &capturing; return 0; }
static int number(int *out, int value) { *out = value; return 0; }

int cuDriverGetVersion(int *out) { return number(out, 13000); }
int cuDeviceGetCount(int *out) { return number(out, 1); }
int cuDeviceGet(int *out) { return number(out, 0); }
int cuDeviceGetName(char *out) { strcpy(out, "Null GPU"); return 0; }
int cuDeviceTotalMem_v2(size_t *out) { *out = MEMORY; return 0; }
int cuDeviceGetAttribute(int *out, int attribute) {
    switch (attribute) {
    case 1: return number(out, 1024);                    /* threads in a block */
    case 8: return number(out, 48 << 10);                /* shared memory of a block */
    case 16: return number(out, 108);                    /* multiprocessors */
    case 75: return number(out, 8);                      /* compute capability 8.0 */
    case 81: case 97: return number(out, 160 << 10);     /* the most shared memory */
    default: return number(out, 0);
    }
}

int cudaDriverGetVersion(int *out) { return number(out, 13000); }
int cudaRuntimeGetVersion(int *out) { return number(out, 13000); }
int cudaGetDeviceCount(int *out) { return number(out, 1); }
int cudaGetDevice(int *out) { return number(out, 0); }
int cudaDeviceGetAttribute(int *out, int attribute) { return cuDeviceGetAttribute(out, attribute); }
int cudaMemGetInfo(size_t *left, size_t *total) { *left = *total = MEMORY; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out) { return number(out, 2); }
const char *cudaGetErrorString(int error) { return error == OUT_OF_MEMORY ? "out of memory" : "not permitted"; }
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

int cudaGetDeviceProperties(char *out) {
    /* {offset in CUDA 13's cudaDeviceProp, value}: the limits above, and those of blocks and grids. */
    static const int fields[][2] = {
        {296, 48 << 10}, {304, 65536}, {308, 32}, {320, 1024}, {324, 1024}, {328, 1024}, {332, 64},
        {336, 0x7fffffff}, {340, 65535}, {344, 65535}, {360, 8}, {384, 108}, {596, 40 << 20}, {604, 2048},
        {624, 160 << 10}, {672, 160 << 10},
    };
    memset(out, 0, 1008);
    strcpy(out, "Null GPU");
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) memcpy(out + fields[i][0], &fields[i][1], 4);
    memcpy(out + 288, &MEMORY, sizeof MEMORY);
    return 0;
}

int cudaMalloc(char **out, size_t size) {
    if (capturing) return NOT_WHILE_CAPTURING;
    if (size > MEMORY || posix_memalign((void **)out, 256, size)) return OUT_OF_MEMORY;
    null_allocated += size;
    return 0;
}
int cudaMallocHost(char **out, size_t size) { return cudaMalloc(out, size); }
int cudaHostAlloc(char **out, size_t size) { return cudaMalloc(out, size); }
int cudaFree(void *memory) { free(memory); return 0; }
int cudaFreeHost(void *memory) { return cudaFree(memory); }

int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction) {
    if (direction == TO_DEVICE) null_uploaded += size;
    if (direction == TO_HOST) null_downloaded += size;
    if (capturing && (direction == TO_DEVICE || direction == TO_HOST)) null_captured_copies++;
    memmove(to, from, size);
    return 0;
}
int cudaMemsetAsync(void *to, int value, size_t size) { memset(to, value, size); return 0; }
int cudaMemcpy(void *to, const void *from, size_t size, int direction) {
    return capturing ? NOT_WHILE_CAPTURING : cudaMemcpyAsync(to, from, size, direction);
}

int cudaStreamCreate(void **out) { return handle(out); }
int cudaStreamCreateWithFlags(void **out) { return handle(out); }
int cudaEventCreateWithFlags(void **out) { return handle(out); }
int cudaStreamSynchronize(void) { return capturing ? NOT_WHILE_CAPTURING : 0; }
int cudaDeviceSynchronize(void) { return cudaStreamSynchronize(); }
int cudaStreamIsCapturing(void *stream, int *out) { return number(out, capturing); }
int cudaStreamBeginCapture(void) { capturing = 1; null_captures++; return 0; }
int cudaStreamEndCapture(void *stream, void **graph) { capturing = 0; return handle(graph); }
int cudaGraphInstantiate(void **out) { return handle(out); }
int cudaGraphLaunch(void) { null_replays++; return 0; }
int __cudaLaunchKernel(void) { null_launches++; return 0; }

/* TensorRT's interface is C++ classes, so it gets no further than its first real use. */
int getInferLibVersion(void) { return 101401; }
void getPluginRegistry(void) { fputs("null TensorRT ends here\n", stderr); _Exit(1); }
void createInferBuilder_INTERNAL(void) { getPluginRegistry(); }
