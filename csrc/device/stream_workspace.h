#pragma once

#include <functional>
#include <vector>

#include "base/arena.h"
#include "device/gpu.h"

namespace densecoll {

// One collective's staging on a GPU, for two lanes. The memory comes from torch's caching allocator
// when first needed, and goes back once the collective is queued. The allocator gives freed memory
// only to later work on the same stream, so groups share it with each other and with the program,
// and none waits for another. Nothing outlives the call, which torch.compile's graph pools require.
//
// The collective's stream must be current while this lives.
class StreamWorkspace {
 public:
  // Gives at least that many bytes, for use on the current stream.
  using Supplier = std::function<c10::Storage(int64_t)>;

  StreamWorkspace(const Gpu& gpu, int64_t lane_bytes, Supplier supplier)
      : gpu_(gpu), lane_bytes_(lane_bytes), supplier_(std::move(supplier)) {}

  c10::Device device() const { return gpu_.device(); }
  // Declares the most that the collective will acquire. Both lanes are then allocated at once, so
  // that memory does not run out in mid-collective, and a small collective takes little. No buffer
  // may be held during this call.
  void reserve(int64_t bytes);
  // A lane may take the other's half while that is idle. What does not fit is allocated separately.
  std::byte* acquire(int lane, int64_t bytes);
  void release(int lane);
  // The start of the allocation that holds this address, or null if it was not acquired here.
  const std::byte* allocation_of(const std::byte* data) const;
  // Never frees the memory. For use after an error, when a transfer may still be using it.
  void leak();

 private:
  const Gpu& gpu_;
  const int64_t lane_bytes_;
  const Supplier supplier_;
  int64_t reserved_ = 0;
  c10::Storage memory_;
  Arena arena_;  // Over that memory.
  std::vector<c10::Storage> apart_[2];
};

}  // namespace densecoll
