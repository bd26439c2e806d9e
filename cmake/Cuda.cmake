# Defines the target cuda_kernels if the CUDA kernels are to be built. It always defines
# cuda_geometry, their host side, which needs no toolkit.
#
# nvcc runs as a custom command. CMake's own CUDA language cannot be tried and then given up, and
# refuses toolkits and architectures that are newer than it is.

set(DENSECOLL_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
set_property(CACHE DENSECOLL_CUDA PROPERTY STRINGS AUTO ON OFF)

file(GLOB geometry_sources CONFIGURE_DEPENDS csrc/kernels/cuda/*.cpp)
add_library(cuda_geometry STATIC EXCLUDE_FROM_ALL ${geometry_sources})
# The standard library's headers would take most of each file's time.
set_target_properties(cuda_geometry PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(cuda_geometry PUBLIC layout)

# Sets `flags` to nvcc's flags for TORCH_CUDA_ARCH_LIST, within the architectures in `known`.
function(cuda_architecture_flags known flags)
  set(Volta 7.0)
  set(Turing 7.5)
  set(Ampere 8.0 8.6)
  set(Ampere+Tegra 8.7)
  set(Ada 8.9)
  set(Hopper 9.0)
  set(Blackwell 10.0 10.3 12.0 12.1)
  set(Blackwell+Tegra 11.0)

  string(REGEX MATCHALL "[^ ;,]+" words "$ENV{TORCH_CUDA_ARCH_LIST}")
  set(oldest 9999)
  if(90 IN_LIST known)
    set(oldest 90)
  endif()
  if(NOT words OR words STREQUAL "native")
    set(oldest 80)  # A cluster's other nodes may have older GPUs, which then compile the PTX.
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE own ERROR_QUIET)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" words "${own}")
    list(TRANSFORM words STRIP)
    foreach(word IN LISTS words)
      string(REPLACE "." "" number "${word}")
      if(NOT number IN_LIST known)
        set(words "")
      endif()
    endforeach()
  endif()
  if(NOT words)
    set(words 8.0 9.0)
    if(100 IN_LIST known)
      list(APPEND words 10.0)
    endif()
  endif()
  set(entries "")
  foreach(word IN LISTS words)
    string(REGEX REPLACE "\\+PTX$" "" name "${word}")
    if(name MATCHES "^(Volta|Turing|Ampere|Ada|Hopper|Blackwell)" AND DEFINED ${name})
      list(APPEND entries ${${name}})
    else()
      list(APPEND entries ${word})
    endif()
  endforeach()

  # The kernels use nothing that a later architecture adds, so the oldest one's PTX serves them all.
  # Making PTX is most of the build's time. With nvcc 13.0, that of 10.0 spills registers.
  set(codes "")
  foreach(entry IN LISTS entries)
    # The kernels use nothing that a suffix, as in 9.0a, would add, and without it run on more GPUs.
    set(number 0)
    if(entry MATCHES "^([0-9]+)\\.([0-9])[af]?(\\+PTX)?$")
      set(number ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    endif()
    if(number LESS 70 OR NOT number IN_LIST known)
      message(WARNING "densecoll: skipping ${entry} in TORCH_CUDA_ARCH_LIST. The CUDA kernels need "
                      "an architecture from 7.0 on that this nvcc knows.")
      continue()
    endif()
    if(number LESS oldest)
      set(oldest ${number})
    endif()
    list(APPEND codes sm_${number})
  endforeach()
  list(REMOVE_DUPLICATES codes)
  # Every build keeps the PTX, which later GPUs compile and the tests' mock GPU interprets.
  if(codes)
    list(APPEND codes compute_${oldest})
  endif()
  list(TRANSFORM codes PREPEND -gencode=arch=compute_${oldest},code= OUTPUT_VARIABLE found)
  set(${flags} "${found}" PARENT_SCOPE)
endfunction()

# Defines cuda_kernels, or sets `problem` to why it cannot.
function(add_cuda_kernels torch_cuda problem)
  if(NOT "$ENV{CUDACXX}" STREQUAL "")
    find_program(nvcc_found NAMES "$ENV{CUDACXX}")
  else()
    find_program(nvcc_found nvcc
      HINTS ENV CUDA_HOME ENV CUDA_PATH ENV PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  endif()
  # Not cached, so that a rebuild follows the environment.
  set(nvcc "${nvcc_found}")
  unset(nvcc_found CACHE)
  if(NOT nvcc)
    set(${problem} "no nvcc was found. Set CUDA_HOME or CUDACXX" PARENT_SCOPE)
    return()
  endif()

  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+)\\.([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
    set(${problem} "${nvcc} is not the nvcc of CUDA 12 or later" PARENT_SCOPE)
    return()
  endif()
  set(major ${CMAKE_MATCH_1})
  set(version ${CMAKE_MATCH_1}.${CMAKE_MATCH_2})

  execute_process(COMMAND "${nvcc}" --list-gpu-arch OUTPUT_VARIABLE listed)
  string(REGEX MATCHALL "[0-9]+" known "${listed}")
  cuda_architecture_flags("${known}" architectures)
  if(NOT architectures)
    set(${problem} "TORCH_CUDA_ARCH_LIST names nothing that ${nvcc} can build" PARENT_SCOPE)
    return()
  endif()

  # These three settings give the CPU's bits.
  set(flags -std=c++20 -O2 --fmad=false --ftz=false --prec-div=true
            -Xcompiler=-fPIC,-fvisibility=hidden)
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    list(APPEND flags -ccbin "$ENV{CUDAHOSTCXX}")
  elseif("$ENV{NVCC_CCBIN}" STREQUAL "" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND flags -ccbin "${CMAKE_CXX_COMPILER}")
  endif()

  # Tries the host compiler, and learns where the toolkit is: nvcc may be a wrapper script.
  set(probe "${CMAKE_BINARY_DIR}/cuda_probe")
  file(WRITE "${probe}.cu" "#include <cuda_fp16.h>\n#include <span>\n__global__ void probe() {}\n")
  list(GET architectures 0 first_architecture)
  execute_process(
    COMMAND "${nvcc}" ${flags} ${first_architecture} -v -c "${probe}.cu" -o "${probe}.o"
    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    string(REGEX REPLACE "#\\$ [^\n]*\n" "" log "${log}")
    set(${problem} "${nvcc} cannot compile:\n${log}\nCUDAHOSTCXX picks another host compiler"
        PARENT_SCOPE)
    return()
  endif()
  string(REGEX MATCHALL "\"-L[^\"]+\"| -L[^ \n]+" folders "${log}")
  list(TRANSFORM folders REPLACE "^.-L|\"$" "")
  if(log MATCHES "#\\$ TOP=([^\n]+)")
    list(APPEND folders "${CMAKE_MATCH_1}/lib64" "${CMAKE_MATCH_1}/lib")
  endif()
  find_library(cudart_found NAMES libcudart.so.${major} cudart
    HINTS ${folders} NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH)
  set(cudart "${cudart_found}")
  unset(cudart_found CACHE)
  if(NOT cudart)
    set(${problem} "the toolkit of ${nvcc} has no libcudart.so" PARENT_SCOPE)
    return()
  endif()

  if(torch_cuda AND NOT torch_cuda MATCHES "^${major}\\.")
    message(WARNING "densecoll: nvcc is from CUDA ${version}, but torch was built for CUDA "
                    "${torch_cuda}. The driver must support both. CUDA_HOME picks another toolkit.")
  endif()
  if(DENSECOLL_WERROR)
    list(APPEND flags -Werror=all-warnings -Xcompiler=-Wall,-Wextra,-Werror
         -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  endif()

  file(GLOB headers CONFIGURE_DEPENDS
    csrc/kernels/cuda/*.h csrc/kernels/*.h csrc/layout/*.h csrc/device/cuda_calls.h)
  set(objects "")
  foreach(source kernels/cuda/cuda_kernels.cu device/cuda_calls.cu)
    get_filename_component(name "${source}" NAME_WE)
    set(source "${PROJECT_SOURCE_DIR}/csrc/${source}")
    set(object "${CMAKE_BINARY_DIR}/${name}.o")
    add_custom_command(
      OUTPUT "${object}"
      COMMAND ${CMAKE_CUDA_COMPILER_LAUNCHER} "${nvcc}" ${flags} ${architectures}
              "-I${PROJECT_SOURCE_DIR}/csrc" -isystem "${TORCH_ROOT}/include"
              -c "${source}" -o "${object}"
      DEPENDS "${source}" ${headers} "${nvcc}" "${TORCH_ROOT}/version.py"
      COMMENT "Building ${name}.cu"
      VERBATIM)
    list(APPEND objects "${object}")
  endforeach()
  add_library(cuda_kernels STATIC ${objects})
  set_target_properties(cuda_kernels PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(cuda_kernels PUBLIC layout PRIVATE cuda_geometry "${cudart}")
  # torch has loaded its own runtime by the time that the extension is. Another must be found.
  if(NOT torch_cuda MATCHES "^${major}\\.")
    get_filename_component(folder "${cudart}" DIRECTORY)
    target_link_options(cuda_kernels INTERFACE "LINKER:-rpath,${folder}")
  endif()

  list(TRANSFORM architectures REPLACE ".*code=" "")
  list(JOIN architectures " " architectures)
  message(STATUS "densecoll: building the CUDA kernels with CUDA ${version} for ${architectures}")
endfunction()

file(STRINGS "${TORCH_ROOT}/version.py" cuda_line REGEX "^cuda[ :].*= *['\"]")
string(REGEX MATCH "[0-9]+\\.[0-9]+" torch_cuda "${cuda_line}")
string(TOUPPER "${DENSECOLL_CUDA}" cuda_mode)
set(cuda_problem "")

if(NOT cuda_mode MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "DENSECOLL_CUDA must be AUTO, ON or OFF, not \"${DENSECOLL_CUDA}\".")
elseif(cuda_mode STREQUAL "OFF")
  message(STATUS "densecoll: no CUDA kernels, since DENSECOLL_CUDA is OFF")
elseif(cuda_mode STREQUAL "AUTO" AND NOT torch_cuda)
  message(STATUS "densecoll: no CUDA kernels, since torch ${TORCH_VERSION} is not a CUDA build")
else()
  add_cuda_kernels("${torch_cuda}" cuda_problem)
endif()

if(cuda_problem AND cuda_mode STREQUAL "ON")
  message(FATAL_ERROR "densecoll: DENSECOLL_CUDA is ON, but ${cuda_problem}.")
elseif(cuda_problem)
  message(WARNING "densecoll: no CUDA kernels, since ${cuda_problem}.")
endif()
