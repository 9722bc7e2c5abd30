# Chooses Zig's Clang, a build requirement in pyproject.toml. It serves on machines with no compiler or an old
# one, and builds for any platform on any other. Where Zig is absent, CMake looks for the system's compiler.
#
# KERNEL_PLATFORM is a wheel's platform tag, such as win_arm64. The default is the platform of the Python
# that builds, which under emulation is not the machine's.

function(ask_python result program)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${program}"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET ENCODING UTF-8)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

# A path may hold any letter, and Python on Windows would print it in the system's code page.
ask_python(zig_folder "import sys, ziglang; sys.stdout.buffer.write(ziglang.__path__[0].encode())")
find_program(zig zig PATHS "${zig_folder}" NO_DEFAULT_PATH)

set(platform "${KERNEL_PLATFORM}")
if(NOT platform AND CMAKE_HOST_APPLE)
  # sysconfig names both processors if Python was built for both.
  ask_python(platform "import platform; print('macosx_' + platform.machine())")
elseif(NOT platform)
  ask_python(platform "import sysconfig; print(sysconfig.get_platform())")
endif()

if(platform MATCHES "(x86_64|amd64)$")
  set(zig_processor x86_64)
elseif(platform MATCHES "(aarch64|arm64)$")
  set(zig_processor aarch64)
endif()

# The oldest C library and macOS are those of ONNX Runtime's wheels.
if(platform MATCHES "^(many)?linux")
  set(zig_system linux-gnu.2.28)
elseif(platform MATCHES "^macosx")
  set(zig_system macos.14.0)
elseif(platform MATCHES "^win")
  set(zig_system windows-gnu)
endif()

if(zig AND zig_processor AND zig_system)
  # The oldest processor is named, or Zig would build for this machine's.
  set(CMAKE_C_COMPILER "${zig}" cc -mcpu=baseline)
  set(CMAKE_C_COMPILER_TARGET ${zig_processor}-${zig_system})
  # Skip CMake's trial programs. To link them Zig would compile a second C runtime, which for Windows takes minutes.
  set(CMAKE_C_COMPILER_FORCED TRUE)
  # Zig takes the same options for every system. If CMake knew the system, it would look for that system's own
  # tools, such as windres and install_name_tool, and pass options that only that system's linker has.
  set(CMAKE_SYSTEM_NAME Generic)
  set(CMAKE_SYSTEM_PROCESSOR ${zig_processor})
  set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
elseif(KERNEL_PLATFORM)
  message(FATAL_ERROR "Cannot build for ${KERNEL_PLATFORM}. That needs the package ziglang, and a platform tag "
    "of Linux, Windows or macOS on x86-64 or 64-bit Arm.")
endif()
