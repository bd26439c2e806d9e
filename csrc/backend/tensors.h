#pragma once

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "engine/operands.h"

namespace densecoll {

// From torch's types to the engine's. Each throws Refusal for what densecoll cannot take.

// The one item of a list, which torch's interface has for one device per item.
template <class T>
T& only(std::vector<T>& items) {
  if (items.size() != 1) {
    throw Refusal("passed " + std::to_string(items.size()) +
                  " tensors where one is needed. Each rank has one device.");
  }
  return items.front();
}

Dtype dtype_of(at::ScalarType type);
Dtype dtype_of(const at::Tensor& tensor);
View view_of(const at::Tensor& tensor);
void check_same_device(const at::Tensor& tensor, const at::Tensor& like);
// Requires the dtype and device of `like`, as the next three do.
void check_alike(const at::Tensor& tensor, const at::Tensor& like);
View view_of(const at::Tensor& tensor, const at::Tensor& like);
std::vector<View> views_of(const std::vector<at::Tensor>& tensors, const at::Tensor& like);
// The parts of all_to_all_single's `side`: equal, or with these sizes in the first dimension.
std::vector<View> split_views(const at::Tensor& tensor, const at::Tensor& like,
                              const std::vector<int64_t>& splits, int size,
                              const std::string& side);
// The views that torch's split_with_sizes() would give.
std::vector<View> parts_of(const at::Tensor& tensor, int64_t dim, std::span<const int64_t> sizes);
// Leaves out the factor of a PREMUL_SUM, since reading one from a GPU makes the host wait.
void set_reduction(Call& call, const c10d::ReduceOp& op);
const c10d::NCCLPreMulSumSupplement& premul_of(const c10d::ReduceOp& op);
double premul_factor(const c10d::ReduceOp& op);
// Whether the tensors are on a GPU, and in more than one storage.
bool are_scattered(at::TensorList tensors);

}  // namespace densecoll
