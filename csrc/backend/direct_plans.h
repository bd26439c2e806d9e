#pragma once

#include <c10/util/SmallVector.h>

#include <memory>

#include "backend/along.h"

namespace densecoll {

// The arguments of a blocking collective of the Python package, with `out` and equal parts.
struct DirectCall {
  Operation operation;
  const at::Tensor& output;
  const at::Tensor& input;
  int64_t split_dim;  // These two may be negative. One that the operation lacks is 0.
  int64_t concat_dim;
  ReduceOp op;
  std::optional<at::ScalarType> dtype;  // Or the wire_dtype.

  // Nothing if the arguments are bad. Python then finds the words for that.
  std::optional<Along> checked(int size) const;
};

// A checked Call, which serves again for tensors that differ only in their addresses.
class DirectPlan {
 public:
  using Key = c10::SmallVector<int64_t, 32>;
  // `group` tells the backends of a process apart.
  static Key key_of(const DirectCall& direct, uint64_t group);

  // Each thread keeps its last few plans. A plan is out of the cache while it is in use, since a
  // signal handler may make another call meanwhile. take() returns null if there is none.
  static std::unique_ptr<DirectPlan> take(const Key& key);
  static void keep(std::unique_ptr<DirectPlan> plan);

  DirectPlan(Key key, Call call, const DirectCall& direct);

  // The call on these tensors, which have the plan's key. Allocates nothing.
  const Call& bound_to(const DirectCall& direct, Timeout timeout);

 private:
  const Key key_;
  Call call_;
  uintptr_t output_, input_;  // The addresses that the call is bound to.
};

}  // namespace densecoll
