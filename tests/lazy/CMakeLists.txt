find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(lazy_device MODULE WITH_SOABI module.cpp)
target_link_libraries(lazy_device PRIVATE kernels torch_libraries)
