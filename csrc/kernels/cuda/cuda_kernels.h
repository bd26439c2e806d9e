#pragma once

#include <memory>

#include "kernels/kernels.h"

namespace densecoll {

// These functions, and the kernels, act on the current device, and throw std::runtime_error for an
// error from CUDA.

// Kernels that queue their work on a cudaStream_t. Packed data may be in pinned host memory. None
// synchronises or allocates on the GPU, so all can be captured in a graph.
std::unique_ptr<Kernels> cuda_kernels(void* stream);

// Loads every kernel now, as its first launch would. This may synchronise.
void cuda_load_kernels();

// How many kernels this process has launched.
uint64_t cuda_launches();

}  // namespace densecoll
