# Defines the targets layout, which is the planner, and kernels, for each CPU instruction set.

file(GLOB layout_sources CONFIGURE_DEPENDS csrc/layout/*.cpp csrc/kernels/*.cpp)
add_library(layout STATIC ${layout_sources})

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/kernels/cpu/*.cpp)
add_library(kernels STATIC ${kernel_sources})
target_link_libraries(kernels PUBLIC layout PRIVATE torch_headers)
target_compile_definitions(kernels PRIVATE DENSECOLL_LOOPS=kPortableLoops)
# A fused multiply-add would round differently from one processor to the next.
target_compile_options(kernels PRIVATE -ffp-contract=off)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_library(avx2_loops STATIC csrc/kernels/cpu/loops.cpp)
  target_compile_definitions(avx2_loops PRIVATE DENSECOLL_LOOPS=kAvx2Loops)
  target_compile_options(avx2_loops PRIVATE -ffp-contract=off -mavx2 -mf16c)
  # Linked last, so that an inline function of the standard library is taken from portable code.
  target_link_libraries(kernels PRIVATE avx2_loops)
  target_compile_definitions(kernels PRIVATE DENSECOLL_HAS_AVX2)
endif()
