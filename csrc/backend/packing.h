#pragma once

// The kernels alone, for collectives.pack, the benchmark and the tests. A GPU's kernels go on its
// current stream, and the CPU's use up to `cores` threads. Bad arguments raise ValueError.

#include <ATen/core/Tensor.h>

#include <string>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

namespace densecoll {

void pack_tensor(const at::Tensor& tensor, const at::Tensor& flat, const std::string& isa,
                 int cores);
void unpack_tensor(const at::Tensor& flat, const at::Tensor& tensor, const std::string& isa,
                   int cores);
void reduce_packed(const std::vector<at::Tensor>& flats, const at::Tensor& output,
                   const c10d::ReduceOp& op, const std::string& isa, int cores);

}  // namespace densecoll
