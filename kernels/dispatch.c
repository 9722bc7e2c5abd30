// Which variants this processor, and its operating system, can run.
#include <string.h>

#include "kernels.h"

typedef struct {
    const char *name;
    const Variant *variant;
    unsigned needs;  // bits of features()
} Choice;

extern const Variant reference_variant;

#if defined(__x86_64__)
#include <cpuid.h>

extern const Variant avx512_vnni_variant, avx512_variant, avx_vnni_variant, avx2_variant;
enum { AVX2 = 1, AVX_VNNI = 2, AVX512 = 4, AVX512_VNNI = 8 };

static const Choice choices[] = {
    {"avx512-vnni", &avx512_vnni_variant, AVX512 | AVX512_VNNI},
    {"avx512", &avx512_variant, AVX512},
    {"avx-vnni", &avx_vnni_variant, AVX2 | AVX_VNNI},
    {"avx2", &avx2_variant, AVX2},
    {"reference", &reference_variant, 0},
};

static bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

static unsigned features(void) {
    const unsigned ymm_state = 0x06, zmm_state = 0xe6;
    unsigned a, b, c, d, saved;  // `saved`: the registers that the operating system keeps for a thread
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_FMA | bit_F16C)) return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has(saved, ymm_state) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) return 0;
    unsigned found = AVX2;
    if (has(saved, zmm_state) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
        found |= AVX512;
    if (has(c, bit_AVX512VNNI)) found |= AVX512_VNNI;
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVXVNNI)) found |= AVX_VNNI;
    return found;
}

#elif defined(__aarch64__)
extern const Variant dotprod_variant;
enum { DOTPROD = 1 };

static const Choice choices[] = {{"dotprod", &dotprod_variant, DOTPROD},
                                 {"reference", &reference_variant, 0}};

#if defined(__linux__)
#include <sys/auxv.h>
static unsigned features(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? DOTPROD : 0; }
#elif defined(_WIN32)
#include <windows.h>
static unsigned features(void) { return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE); }
#elif defined(__APPLE__)
static unsigned features(void) { return DOTPROD; }
#else
static unsigned features(void) { return 0; }
#endif

#else
static const Choice choices[] = {{"reference", &reference_variant, 0}};
static unsigned features(void) { return 0; }
#endif

static const Choice *usable(int index) {
    unsigned missing = ~features();
    for (size_t i = 0; i < sizeof choices / sizeof choices[0]; i++)
        if (!(choices[i].needs & missing) && index-- == 0) return &choices[i];
    return NULL;
}

const char *variant_name(int index) {
    const Choice *choice = usable(index);
    return choice ? choice->name : NULL;
}

const Variant *find_variant(const char *name) {
    const Choice *choice;
    for (int index = 0; (choice = usable(index)); index++)
        if (strcmp(choice->name, name) == 0) return choice->variant;
    return NULL;
}
