#pragma once

#include "kernels/kernels.h"

namespace densecoll {

// The CPU's kernels, with each large range divided among torch's intra-op threads. OpenMP wakes
// all of those, so they are used only if there are `cores` for all. The result is never destroyed.
// It gives the bits that `serial` gives.
const Kernels& threaded_kernels(const Kernels& serial, int cores);

}  // namespace densecoll
