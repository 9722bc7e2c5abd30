/* What the parts of the null driver share. */
#include <stddef.h>
#include <stdint.h>

/* The driver API and the runtime API number these errors alike. */
enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    NO_CONTEXT = 201,
    NOT_FOUND = 500,
    LAUNCH_FAILED = 719,
    NOT_WHILE_CAPTURING = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURED_EVENT = 907,
};

typedef struct { unsigned x, y, z; } Dimensions;
typedef int Work(const void *details);

#define IN_CONTEXT(call) (context ? (call) : NO_CONTEXT)

#pragma GCC visibility push(hidden)
extern _Thread_local intptr_t context;
int capability(void);
int shared_memory(void);

/* Does the work at once. During a capture it keeps a copy of the details instead, for every replay. */
int enqueue(Work *work, const void *details, size_t size);
void note_launch(const char *name, Dimensions grid);
void note_allocation(void *memory, size_t size);
void note_release(const void *memory);
#pragma GCC visibility pop
