#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace densecoll {

// The instruction sets that this build has and this processor runs, fastest first.
std::vector<std::string> cpu_instruction_sets();

// Kernels for one of those. Throws std::invalid_argument for others.
const Kernels& cpu_kernels(std::string_view instruction_set);

}  // namespace densecoll
