# Builds every later target under DENSECOLL_SANITIZERS. Any finding is fatal.

if(DENSECOLL_SANITIZERS)
  set(sanitizers -fsanitize=${DENSECOLL_SANITIZERS} -fno-sanitize-recover=all)
endif()
add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
# Otherwise the kernels take minutes to compile.
if(DENSECOLL_SANITIZERS MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_compile_options(-Og --param=asan-instrumentation-with-call-threshold=0)
endif()
add_link_options(${sanitizers})
