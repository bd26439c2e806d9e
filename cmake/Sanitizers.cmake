# Builds every later target under DENSECOLL_SANITIZERS. Any finding is fatal.

set(sanitizers -fsanitize=${DENSECOLL_SANITIZERS} -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})
