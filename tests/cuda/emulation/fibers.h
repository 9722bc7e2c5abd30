// Threads that take turns on one processor. `swapcontext` would make a system call at every turn.
#pragma once

#include <stddef.h>

// Leaves this fiber's stack pointer in `from`, and continues the fiber whose stack pointer is `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(void **from, void *to);
asm(R"(
    .pushsection .text
switch_fiber:
    .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
    .endr
    ret
    .popsection
)");

// The stack pointer of a fiber that will begin with `start`, which must never return.
inline void *new_fiber(char *top_of_stack, void (*start)()) {
    void **top = (void **)top_of_stack;
    top[-1] = nullptr;  // where a call would have left its return address
    top[-2] = (void *)start;
    return top - 8;  // below the six registers
}
