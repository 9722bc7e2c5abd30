// Runs the dispatcher on a made-up Xeon with AMX, and prints what it offers and when it asks for permission.
// The argument says how Linux answers: "grants", "refuses", or "old" for a release that knows no AMX.
#include <cpuid.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *answer;

static int every_feature(unsigned *a, unsigned *b, unsigned *c, unsigned *d) {
    *a = *b = *c = *d = ~0u;
    return 1;
}

static long made_up_linux(long call, long option, uintptr_t argument) {
    if (call != SYS_arch_prctl || strcmp(answer, "old") == 0) return -1;
    if (option == 0x1021) {
        *(uint64_t *)argument = 0x602e7;
        return 0;
    }
    printf("asks ");
    return option == 0x1023 && argument == 18 && strcmp(answer, "grants") == 0 ? 0 : -1;
}

#define __get_cpuid(leaf, ...) every_feature(__VA_ARGS__)
#define __get_cpuid_count(leaf, subleaf, ...) every_feature(__VA_ARGS__)
#define __asm__(...) saved = 0x602e7  // in place of xgetbv
#define syscall(call, option, argument) made_up_linux(call, option, (uintptr_t)(argument))
#include "../../kernels/cpu/dispatch.c"

const Variant reference_variant, avx2_variant, avx_vnni_variant, avx512_variant, avx512_vnni_variant,
    amx_variant;

int main(int count, char **arguments) {
    answer = arguments[1];
    for (int i = 0; variant_name(i); i++) {
        printf("%s ", variant_name(i));
        if (!find_variant(variant_name(i))) printf("refused ");
    }
    return 0;
}
