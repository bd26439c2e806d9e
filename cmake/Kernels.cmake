# Defines the targets layout, which is the planner, and kernels, for each CPU instruction set.

file(GLOB layout_sources CONFIGURE_DEPENDS csrc/layout/*.cpp csrc/kernels/*.cpp)
add_library(layout STATIC ${layout_sources})

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/kernels/cpu/*.cpp)
add_library(kernels STATIC ${kernel_sources})
target_link_libraries(kernels PUBLIC layout PRIVATE torch_headers)
target_compile_definitions(kernels PRIVATE DENSECOLL_LOOPS=kPortableLoops)
# A fused multiply-add would round differently from one processor to the next.
target_compile_options(kernels PRIVATE -ffp-contract=off)

# Compiles the inner loops again, with the given flags. They are linked after the portable ones and
# in the order of these calls, so a shared inline function is taken from the least demanding code.
function(add_loops name table)
  add_library(${name}_loops STATIC csrc/kernels/cpu/loops.cpp)
  target_compile_definitions(${name}_loops PRIVATE DENSECOLL_LOOPS=${table})
  target_compile_options(${name}_loops PRIVATE -ffp-contract=off ${ARGN})
  target_link_libraries(kernels PRIVATE ${name}_loops)
  string(TOUPPER ${name} upper)
  target_compile_definitions(kernels PRIVATE DENSECOLL_HAS_${upper})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_loops(avx2 kAvx2Loops -mavx2 -mf16c)
  # The native tests run where they are built, so they need no code that this processor lacks.
  if(DENSECOLL_NATIVE_TESTS)
    file(STRINGS /proc/cpuinfo runs_avx512 REGEX "avx512bw" LIMIT_COUNT 1)
  endif()
  if(runs_avx512 OR NOT DENSECOLL_NATIVE_TESTS)
    add_loops(avx512 kAvx512Loops -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_loops(neon kNeonLoops -DDENSECOLL_NEON)
endif()
