/* The part of the null driver that does compute: it runs our own kernels on the emulation in tests/cuda.
 *
 * NULL_GPU_COMPILER is a command that takes a file with a kernel's program, and prints the path of a library.
 * If NULL_GPU_BACKWARDS is set, blocks and warps run in the other order.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "null_cuda.h"

/* As in tests/cuda/emulation. */
typedef struct { void *run; int threads, argument_bytes; } Module;
typedef struct { const void *first; size_t bytes; int writable, early; } Region;
typedef struct {
    const Module *module;
    const void *arguments;
    const Region *regions;
    int region_count, argument_bytes, grid_x, grid_y, threads, shared_bytes, backwards;
    int finds_races; /* That is slow, and is left to the tests of the operators. */
} Launch;

/* A kernel may touch what was allocated on the device, and nothing of the host's. */
enum { MAX_REGIONS = 1 << 14, MAX_POISONED = 64 << 20 };
static Region regions[MAX_REGIONS];
static int region_count;
static pthread_mutex_t regions_mutex = PTHREAD_MUTEX_INITIALIZER;

void note_allocation(void *memory, size_t size) {
    if (!getenv("NULL_GPU_COMPILER")) return;
    memset(memory, 0xff, size < MAX_POISONED ? size : MAX_POISONED); /* NaN in every float type */
    pthread_mutex_lock(&regions_mutex);
    if (region_count == MAX_REGIONS) abort();
    regions[region_count++] = (Region){memory, size, 1, 1};
    pthread_mutex_unlock(&regions_mutex);
}
void note_release(const void *memory) {
    pthread_mutex_lock(&regions_mutex);
    for (int i = 0; i < region_count; i++)
        if (regions[i].first == memory) regions[i] = regions[--region_count];
    pthread_mutex_unlock(&regions_mutex);
}

/* A module has one function, so one of these stands for both. */
typedef struct {
    const Module *module;
    const char *(*emulate)(const Launch *);
    unsigned shared_limit;
    char name[256];
} Function;

static void *compiled(const char *program) {
    char source[] = "/tmp/null-cuda-XXXXXX", command[4096], path[4096] = "";
    FILE *file = fdopen(mkstemp(source), "w");
    fputs(program, file);
    fclose(file);
    snprintf(command, sizeof command, "%s %s", getenv("NULL_GPU_COMPILER"), source);
    FILE *answer = popen(command, "r");
    const int found = fscanf(answer, "%4095[^\n]", path);
    pclose(answer);
    unlink(source);
    return found == 1 ? dlopen(path, RTLD_NOW) : NULL;
}

int cuModuleLoadData(Function **out, const char *program) {
    if (!context) return NO_CONTEXT;
    void *library = getenv("NULL_GPU_COMPILER") ? compiled(program) : NULL;
    if (!library) return INVALID_IMAGE;
    Function *function = *out = calloc(1, sizeof *function); /* never freed */
    function->module = dlsym(library, "kernel");
    function->emulate = dlsym(library, "emulate");
    function->shared_limit = 48 << 10;
    /* The log of launches has "specdec::" and the structure's name, with no spaces. */
    char *name = stpcpy(function->name, "specdec::");
    const char *chosen = strstr(program, "Chosen = ") + strlen("Chosen = ");
    for (; *chosen != ';' && name < function->name + sizeof function->name - 1; chosen++)
        if (*chosen != ' ') *name++ = *chosen;
    return 0;
}
int cuModuleGetFunction(Function **out, Function *module, const char *name) {
    *out = module;
    return strcmp(name, "kernel") ? NOT_FOUND : 0;
}
int cuModuleUnload(Function *module) { module->module = NULL; return 0; }

enum { MAX_DYNAMIC_SHARED_BYTES = 8, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };

int cuFuncSetAttribute(Function *function, int attribute, int value) {
    if (attribute != MAX_DYNAMIC_SHARED_BYTES) return 0;
    if (value > shared_memory()) return INVALID_VALUE;
    function->shared_limit = value;
    return 0;
}

typedef struct { const Function *function; Launch launch; _Alignas(16) char arguments[1024]; } Queued;

static int run(const void *details) {
    const Queued *queued = details;
    Launch launch = queued->launch;
    launch.arguments = queued->arguments;
    pthread_mutex_lock(&regions_mutex);
    launch.regions = regions;
    launch.region_count = region_count;
    const char *fault = queued->function->module ? queued->function->emulate(&launch) : "it was unloaded";
    pthread_mutex_unlock(&regions_mutex);
    if (fault) fprintf(stderr, "%s: %s\n", queued->function->name, fault);
    return fault ? LAUNCH_FAILED : 0;
}

/* Puts a function of the host on the stream, as if it were a kernel. See built_in_operators.py. */
static int call(const void *details) { return (*(int (*const *)(void))details)(); }
int null_enqueue(int (*function)(void)) { return enqueue(call, &function, sizeof function); }

/* CUlaunchAttribute and CUlaunchConfig. */
typedef struct { int id, padding, value[16]; } Attribute;
typedef struct {
    Dimensions grid, block;
    unsigned shared_bytes;
    void *stream;
    const Attribute *attributes;
    unsigned attribute_count;
} Configuration;

int cuLaunchKernelEx(const Configuration *asked, const Function *function, void **parameters) {
    if (!context) return NO_CONTEXT;
    const Module *module = function->module;
    if (!module || !parameters || !asked->stream) return INVALID_VALUE; /* the default stream is not captured */
    if (asked->grid.z != 1 || asked->block.y != 1 || asked->block.z != 1) return INVALID_VALUE;
    if (asked->shared_bytes > function->shared_limit) return INVALID_VALUE;
    for (unsigned i = 0; i < asked->attribute_count; i++)
        if (asked->attributes[i].id == PROGRAMMATIC_STREAM_SERIALIZATION && capability() < 90) return INVALID_VALUE;
    Queued queued = {.function = function};
    queued.launch = (Launch){
        .module = module, .argument_bytes = module->argument_bytes, .grid_x = asked->grid.x,
        .grid_y = asked->grid.y, .threads = asked->block.x, .shared_bytes = asked->shared_bytes,
        .backwards = getenv("NULL_GPU_BACKWARDS") != NULL,
    };
    if ((size_t)module->argument_bytes > sizeof queued.arguments) return INVALID_VALUE;
    memcpy(queued.arguments, parameters[0], module->argument_bytes);
    note_launch(function->name, asked->grid);
    return enqueue(run, &queued, sizeof queued);
}
