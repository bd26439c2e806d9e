foreach(name layout_test kernels_test)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE kernels)
endforeach()

add_executable(shm_test shm_test.cpp shm_messages.cpp shm_call_checks.cpp selection.cpp cluster.cpp)
set_target_properties(shm_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(shm_test PRIVATE core)

add_executable(cuda_test
  cuda_test.cpp cuda_conversions.cpp cuda_copies.cpp cuda_costs.cpp cuda_counts.cpp
  cuda_emulator.cpp cuda_reductions.cpp cuda_requests.cpp)
target_link_libraries(cuda_test PRIVATE cuda_geometry kernels torch_headers)
target_compile_options(cuda_test PRIVATE -ffp-contract=off)
# The standard library's headers would take most of each file's time.
set_target_properties(cuda_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# Unlike the CPU's kernels, these compile quickly with ASan's checks inline, and then run far faster.
if(DENSECOLL_SANITIZERS MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_compile_options(cuda_test PRIVATE --param=asan-instrumentation-with-call-threshold=100)
endif()
