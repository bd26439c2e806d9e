foreach(name layout_test kernels_test)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE kernels)
endforeach()

add_executable(shm_test shm_test.cpp)
target_link_libraries(shm_test PRIVATE core)
