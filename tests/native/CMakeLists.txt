foreach(name layout_test kernels_test)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE kernels)
endforeach()
