#pragma once

#include "streams.h"

namespace mockgpu {

// MVAPICH's kernels have no PTX. This stands in for those with which it sums a built-in type, and
// gives nothing for a kernel of any other name.
Action mpi_kernel(const std::string& name, void** arguments);

}  // namespace mockgpu
