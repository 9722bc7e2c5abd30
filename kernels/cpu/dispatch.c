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

extern const Variant amx_variant, avx512_vnni_variant, avx512_variant, avx_vnni_variant, avx2_variant;
enum { AVX2 = 1, AVX_VNNI = 2, AVX512 = 4, AVX512_VNNI = 8, AMX = 16 };

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

// Options of arch_prctl, which older headers lack, and the number of the tiles among a thread's saved state.
enum { GET_SUPPORTED_STATE = 0x1021, REQUEST_STATE = 0x1023, TILE_DATA = 18 };

static bool system_supports_tiles(void) {
    uint64_t supported = 0;
    return syscall(SYS_arch_prctl, GET_SUPPORTED_STATE, &supported) == 0 && supported >> TILE_DATA & 1;
}

// The permission covers every thread and cannot be given back. Signal frames grow by 8 KB, so Linux refuses
// it if a thread has a small signal stack, and afterwards refuses such stacks. Hence only choosing AMX asks.
static bool ask_for_tiles(void) { return syscall(SYS_arch_prctl, REQUEST_STATE, (long)TILE_DATA) == 0; }
#else
static bool system_supports_tiles(void) { return false; }
static bool ask_for_tiles(void) { return false; }
#endif

static const Choice choices[] = {
    {"avx512-vnni", &avx512_vnni_variant, AVX512 | AVX512_VNNI},
    // AMX has run only in emulation. Behind a variant that it needs, it is never the default.
    {"amx", &amx_variant, AVX512 | AVX512_VNNI | AMX},
    {"avx512", &avx512_variant, AVX512},
    {"avx-vnni", &avx_vnni_variant, AVX2 | AVX_VNNI},
    {"avx2", &avx2_variant, AVX2},
    {"reference", &reference_variant, 0},
};

static bool permitted(const Choice *choice) { return !(choice->needs & AMX) || ask_for_tiles(); }

static bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

static unsigned features(void) {
    const unsigned ymm_state = 0x06, zmm_state = 0xe6, tile_state = 0x60000;
    const unsigned amx_tile = 1u << 24, amx_int8 = 1u << 25;
    unsigned a, b, c, d, saved;  // `saved`: the registers that the operating system keeps for a thread
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_FMA | bit_F16C)) return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has(saved, ymm_state) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) return 0;
    unsigned found = AVX2;
    if (has(saved, zmm_state) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
        found |= AVX512;
    if (has(c, bit_AVX512VNNI)) found |= AVX512_VNNI;
    if (has(saved, tile_state) && has(d, amx_tile | amx_int8) && system_supports_tiles()) found |= AMX;
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVXVNNI)) found |= AVX_VNNI;
    return found;
}

#elif defined(__aarch64__)
extern const Variant i8mm_variant, dotprod_variant;
enum { DOTPROD = 1, I8MM = 2 };

static const Choice choices[] = {
    {"i8mm", &i8mm_variant, DOTPROD | I8MM},
    {"dotprod", &dotprod_variant, DOTPROD},
    {"reference", &reference_variant, 0},
};

#if defined(__linux__)
#include <sys/auxv.h>
static unsigned features(void) {
    const unsigned long i8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? DOTPROD : 0) | (getauxval(AT_HWCAP2) & i8mm ? I8MM : 0);
}
#elif defined(_WIN32)
// Declared here, since windows.h has an INT8 of its own.
__declspec(dllimport) int IsProcessorFeaturePresent(unsigned long feature);
// Windows denies a feature whose number it does not know, and only its newer versions know the second.
enum { PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43, PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE = 66 };

static unsigned features(void) {
    return (IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) ? DOTPROD : 0) |
           (IsProcessorFeaturePresent(PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE) ? I8MM : 0);
}
#elif defined(__APPLE__)
#include <sys/sysctl.h>
static unsigned features(void) {
    int has_i8mm = 0;
    size_t size = sizeof has_i8mm;
    if (sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, NULL, 0) != 0) has_i8mm = 0;
    return DOTPROD | (has_i8mm ? I8MM : 0);  // every Arm Mac has the dot product
}
#else
static unsigned features(void) { return 0; }
#endif

#else
static const Choice choices[] = {{"reference", &reference_variant, 0}};
static unsigned features(void) { return 0; }
#endif

#if !defined(__x86_64__)
static bool permitted(const Choice *choice) { return true; }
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
        if (strcmp(choice->name, name) == 0) return permitted(choice) ? choice->variant : NULL;
    return NULL;
}
