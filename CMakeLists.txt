# setup.py drives this file. By hand: cmake -G Ninja -B build/dev -DTORCH_ROOT=<site-packages>/torch
cmake_minimum_required(VERSION 3.20)
project(densecoll LANGUAGES CXX)

option(DENSECOLL_NATIVE_TESTS "Build the C++ of the tests, and not the extension" OFF)
set(DENSECOLL_SANITIZERS "address,undefined" CACHE STRING "The sanitizers for tests/native")
option(DENSECOLL_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra $<$<BOOL:${DENSECOLL_WERROR}>:-Werror>)
# GCC 12 sees overlapping copies in plain std::string concatenation.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
include_directories(csrc)

# With paths relative to the checkout, builds for several versions of torch share what they can.
find_program(ccache ccache)
if(ccache AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${ccache}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

include(cmake/Torch.cmake)
if(DENSECOLL_NATIVE_TESTS)
  include(cmake/Sanitizers.cmake)
endif()
include(cmake/Kernels.cmake)
include(cmake/Cuda.cmake)

find_package(Threads REQUIRED)
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
  csrc/base/*.cpp csrc/engine/*.cpp csrc/transport/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "mpich_alias\\.cpp$|/transport/(c10d|gloo|nccl)/")
add_library(core STATIC ${core_sources})
# The standard library's headers would take most of each file's time.
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
target_link_libraries(core PUBLIC layout Threads::Threads ${CMAKE_DL_LIBS})

if(DENSECOLL_NATIVE_TESTS)
  add_subdirectory(tests/native)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
file(GLOB_RECURSE backend_sources CONFIGURE_DEPENDS
  csrc/backend/*.cpp csrc/bindings/*.cpp csrc/device/*.cpp
  csrc/transport/c10d/*.cpp csrc/transport/gloo/*.cpp csrc/transport/nccl/*.cpp)
Python_add_library(_C MODULE WITH_SOABI ${backend_sources})
# at::parallel_for is inline OpenMP code, and runs on the runtime that torch has loaded.
find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(_C PRIVATE core kernels torch_libraries OpenMP::OpenMP_CXX)
if(TARGET cuda_kernels)
  target_link_libraries(_C PRIVATE cuda_kernels)
  target_compile_definitions(_C PRIVATE DENSECOLL_HAS_CUDA)
endif()
# Each translation unit pays for torch's headers, so there is one for every four cores.
include(ProcessorCount)
ProcessorCount(cores)
list(LENGTH backend_sources files)
math(EXPR batch "${files} / (${cores} / 4 + 1) + 1")
if(batch LESS 8)
  set(batch 8)
endif()
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${batch})

add_library(mpich_alias MODULE csrc/transport/mpi/mpich_alias.cpp)
target_link_options(mpich_alias PRIVATE LINKER:-soname,libmpi.so.12)

file(WRITE "${CMAKE_BINARY_DIR}/_built_for.txt" "${TORCH_VERSION}\n")
install(TARGETS _C mpich_alias LIBRARY DESTINATION .)
install(FILES "${CMAKE_BINARY_DIR}/_built_for.txt" DESTINATION .)
