// Reads memory as fast as one thread can: a word of each cache line, asked for well ahead.
#include <stddef.h>
#include <stdint.h>

uint64_t read_memory(const uint64_t *words, size_t bytes) {
    enum { LINE = 8, AHEAD = 4096 };
    uint64_t sum = 0;
    for (size_t i = 0; i < bytes / sizeof *words; i += LINE) {
        __builtin_prefetch((const void *)((uintptr_t)(words + i) + AHEAD), 0, 2);
        sum += words[i];
    }
    return sum;
}
