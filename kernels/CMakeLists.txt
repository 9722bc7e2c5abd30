cmake_minimum_required(VERSION 3.20)

# Zig's Clang, a build requirement in pyproject.toml, serves on machines with no compiler and with an old one.
# It is told the oldest processor and C library to build for, or it would take this machine's.
if(NOT CMAKE_C_COMPILER AND Python_EXECUTABLE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ziglang; print(ziglang.__path__[0], end='')"
    OUTPUT_VARIABLE zig_folder ERROR_QUIET)
  find_program(zig zig PATHS "${zig_folder}" NO_DEFAULT_PATH)
  if(zig)
    set(CMAKE_C_COMPILER "${zig}" cc -mcpu=baseline)
    if(CMAKE_HOST_SYSTEM_NAME STREQUAL Linux)
      list(APPEND CMAKE_C_COMPILER -target native-linux-gnu.2.28)
    endif()
    set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
  endif()
endif()
project(specdec_kernel C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
# A multiplication and an addition that the compiler fused on its own would round differently in each variant.
add_compile_options(-O3 -ffp-contract=off -fno-math-errno -fno-builtin-memset -Wall -Wextra -Wno-unused-parameter -Werror)
# A token's pass spends its time in one short loop, whose speed varies by 3% with its alignment.
add_compile_options(-falign-loops=32)

set(variants reference)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND variants avx2 avx_vnni avx512 avx512_vnni amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  list(APPEND variants dotprod i8mm)
endif()
list(TRANSFORM variants REPLACE ".+" "cpu/arch/\\0.c")
file(GLOB operators cpu/operators/*.c)

add_library(specdec_kernel MODULE cpu/dispatch.c ${variants} ${operators})
if(NOT WIN32)
  target_link_libraries(specdec_kernel m)
endif()
set_target_properties(specdec_kernel PROPERTIES PREFIX lib)
install(TARGETS specdec_kernel LIBRARY DESTINATION specdec/backend/kernels)
# The CUDA kernels ship as source, which NVRTC compiles at load for the card at hand.
install(DIRECTORY cuda/ DESTINATION specdec/backend/kernels/cuda/source FILES_MATCHING PATTERN "*.cuh")
