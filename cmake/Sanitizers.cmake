# Builds every later target under DENSECOLL_SANITIZERS. Any finding is fatal.

if(DENSECOLL_SANITIZERS)
  set(sanitizers -fsanitize=${DENSECOLL_SANITIZERS} -fno-sanitize-recover=all)
endif()
add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})
