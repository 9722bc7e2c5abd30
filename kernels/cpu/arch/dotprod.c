// Arm's dot product: Apple silicon, Graviton 2 and later, Cortex-A55 and A75 and later.
#include <arm_neon.h>

#define VARIANT dotprod_variant
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#include "dotprod.h"
