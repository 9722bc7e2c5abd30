cmake_minimum_required(VERSION 3.20)

if(NOT CMAKE_C_COMPILER AND Python_EXECUTABLE)
  include(zig.cmake)
endif()
project(specdec_kernel C)
# CMake doubts this of the generic system that zig.cmake names.
set_property(GLOBAL PROPERTY TARGET_SUPPORTS_SHARED_LIBS TRUE)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
# A multiplication and an addition that the compiler fused on its own would round differently in each variant.
add_compile_options(-O3 -ffp-contract=off -fno-math-errno -fno-builtin-memset -Wall -Wextra -Wno-unused-parameter -Werror)
# A token's pass spends its time in one short loop, whose speed varies by 3% with its alignment.
# For Windows on Arm, Clang 21 crashes on an aligned loop: it cannot then measure the function for unwinding.
if(NOT CMAKE_C_COMPILER_TARGET MATCHES "aarch64-windows")
  add_compile_options(-falign-loops=32)
endif()
# A thread on macOS has a stack of 512 KB.
add_compile_options(-Wframe-larger-than=262144)

set(variants reference)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND variants avx2 avx_vnni avx512 avx512_vnni amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  list(APPEND variants dotprod i8mm)
endif()
list(TRANSFORM variants REPLACE ".+" "cpu/arch/\\0.c")
file(GLOB operators cpu/operators/*.c)

add_library(specdec_kernel MODULE cpu/dispatch.c ${variants} ${operators})
# The runtime looks for one of these two names, on macOS too.
if(WIN32 OR zig_system MATCHES windows)
  set_target_properties(specdec_kernel PROPERTIES PREFIX lib SUFFIX .dll)
else()
  set_target_properties(specdec_kernel PROPERTIES PREFIX lib SUFFIX .so)
  target_link_libraries(specdec_kernel m)
endif()
# The linker strips, since this machine's `strip` cannot read another's library, or would void its signature.
target_link_options(specdec_kernel PRIVATE $<$<CONFIG:Release>:-s>)
install(TARGETS specdec_kernel LIBRARY DESTINATION specdec/backend/kernels)
# The CUDA kernels ship as source, which NVRTC compiles at load for the card at hand.
install(DIRECTORY cuda/ DESTINATION specdec/backend/kernels/cuda/source FILES_MATCHING PATTERN "*.cuh")
