cmake_minimum_required(VERSION 3.20)
project(forerun LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # so that the next attempt looks again
  message(FATAL_ERROR "forerun needs a C++20 compiler, and none that works was found. Install one:\n"
    "  Debian, Ubuntu:  sudo apt-get install g++ python3-dev\n"
    "  Fedora, RHEL:    sudo dnf install gcc-c++ python3-devel\n"
    "  macOS:           xcode-select --install")
endif()
enable_language(CXX)

option(FORERUN_EMULATED_SETS "Also build the AVX-512 and AVX-VNNI kernels in plain C++, for tests" OFF)
set(FORERUN_SANITIZERS "" CACHE STRING "What -fsanitize is given, for `make sanitize`")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(FORERUN_SANITIZERS)
  add_compile_options(-fsanitize=${FORERUN_SANITIZERS} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${FORERUN_SANITIZERS})
endif()

find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "forerun needs Python's header files. Install them:\n"
    "  Debian, Ubuntu:  sudo apt-get install python3-dev\n"
    "  Fedora, RHEL:    sudo dnf install python3-devel")
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB host_sources CONFIGURE_DEPENDS
  csrc/bindings/*.cpp csrc/core/*.cpp csrc/kernels/*.cpp csrc/ops/*.cpp csrc/sampling/*.cpp
  csrc/weights/*.cpp)
nanobind_add_module(_native NOMINSIZE ${host_sources})
target_link_libraries(_native PRIVATE Threads::Threads)

# The compiler must not fuse or reorder arithmetic on its own: results would then depend on how
# it happened to compile each row count.
function(use_project_flags target)
  target_include_directories(${target} PRIVATE csrc)
  target_compile_definitions(${target} PRIVATE $<$<BOOL:${FORERUN_EMULATED_SETS}>:FORERUN_EMULATED_SETS>)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno)
endfunction()
use_project_flags(_native)

# Only these objects are compiled for a particular processor. One is chosen at run time.
function(add_kernels name folder)
  add_library(${name} OBJECT csrc/kernels/${folder}/kernels.cpp csrc/kernels/${folder}/matmul.cpp)
  use_project_flags(${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_kernels(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 avx512 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl
    -mavx512vnni -mavx512bf16
    -Wno-uninitialized -Wno-maybe-uninitialized -Wno-unknown-warning-option)  # GCC 12's own headers
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon neon -march=armv8.2-a+dotprod)
endif()
if(FORERUN_EMULATED_SETS)
  add_kernels(emulated_avx512 avx512 -O0 -DFORERUN_EMULATING)
  if(TARGET avx2)
    add_kernels(emulated_avx_vnni avx2 -O0 -DFORERUN_EMULATING -mavx2 -mfma -mf16c)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION forerun)
