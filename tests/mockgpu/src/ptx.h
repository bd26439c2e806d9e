#pragma once

// Interprets the PTX that nvcc has put in a fat binary. Every access is checked: its alignment, its
// bounds, its device, and in shared memory that a barrier separates it from other threads'.

#include "streams.h"

namespace mockgpu {

struct Kernel;
struct Shape {
  unsigned blocks[3], threads[3];
  size_t shared_bytes;
};

// Gives null if the fat binary has no PTX, as torch's have not.
const Kernel* find_kernel(const void* fat_binary, const char* name);

// Copies the arguments. Gives nothing if a GPU would refuse the launch.
Action prepare_launch(const Kernel& kernel, const Shape& shape, void** arguments, int device);

}  // namespace mockgpu
