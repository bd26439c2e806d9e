#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "engine/call.h"

namespace densecoll {

// A collective of the Python package. It cuts its tensors into views along any dimension, compares
// the ranks' shapes, and may send float32 as a half type.
struct Along {
  // A dimension, and each rank's extent along it.
  struct Cut {
    int64_t dim = 0;
    std::vector<int64_t> sizes;
  };

  Operation operation;
  Cut split{};   // Of the input, in reduce_scatter and all_to_all.
  Cut concat{};  // Of the output, in all_gather and all_to_all.
  ReduceOp op = ReduceOp::kSum;
  double factor = 1;
  std::optional<at::ScalarType> half{};  // The data travels in this type, and sums are in float32.

  // Adds the operands to the call, or throws Refusal.
  void describe(Call& call, const at::Tensor& output, const at::Tensor& input, int rank,
                int size) const;
};

}  // namespace densecoll
