# Defines TORCH_VERSION and the targets torch_headers and torch_libraries.
#
# torch's own CMake package is not used: with a CUDA wheel it insists on a CUDA toolkit.

set(TORCH_ROOT "" CACHE PATH "The folder of the torch package to build against")
set(PYBIND11_INCLUDE "" CACHE PATH "pybind11's headers, for a torch that ships none")
if(NOT EXISTS "${TORCH_ROOT}/version.py")
  message(FATAL_ERROR "Set TORCH_ROOT to the folder of an installed torch package.")
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")
file(STRINGS "${TORCH_ROOT}/version.py" version_line REGEX "^__version__")
string(REGEX REPLACE ".*['\"](.+)['\"].*" "\\1" TORCH_VERSION "${version_line}")

add_library(torch_headers INTERFACE)
target_include_directories(torch_headers SYSTEM INTERFACE
  "${TORCH_ROOT}/include" "${TORCH_ROOT}/include/torch/csrc/api/include")
# A module sees torch's classes only if it was built with the same pybind11 internals.
if(NOT EXISTS "${TORCH_ROOT}/include/pybind11")
  target_include_directories(torch_headers SYSTEM INTERFACE ${PYBIND11_INCLUDE})
endif()

add_library(torch_libraries INTERFACE)
target_link_libraries(torch_libraries INTERFACE torch_headers)
# The extension needs no run path for these, since torch is always imported first.
foreach(name c10 torch_cpu torch_python)
  target_link_libraries(torch_libraries INTERFACE "${TORCH_ROOT}/lib/lib${name}.so")
endforeach()
