#pragma once

#include <string_view>

namespace densecoll {

// Writes a line to stderr, after the local time and this process's global rank. It takes one write,
// so that the ranks' lines do not mix. Any thread may call it.
void log_line(int global_rank, std::string_view words);

}  // namespace densecoll
