#pragma once

#include <memory>

#include "kernels/cuda/launch.h"
#include "kernels/kernels.h"

namespace densecoll::cuda {

// Kernels that describe each call in as few tables as will hold it, and hand those to `launcher`.
// reduce() throws std::runtime_error if its sources alone overfill a table.
std::unique_ptr<Kernels> table_kernels(std::unique_ptr<const Launcher> launcher);

}  // namespace densecoll::cuda
