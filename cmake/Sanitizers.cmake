# Builds every later target under ASan and UBSan. Any finding is fatal.

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})
