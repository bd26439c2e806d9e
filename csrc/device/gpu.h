#pragma once

#include <c10/core/Storage.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <functional>

#include "device/accelerator.h"
#include "device/mark.h"
#include "transport/task.h"

namespace densecoll {

// A group's device. Every wait and keep-alive goes through here, and names its hazard. Nothing
// waits for the whole device. Copies are cheap, and any thread may call.
class Gpu {
 public:
  // The type must have an accelerator. This may wait for work on the GPU, to load the kernels.
  explicit Gpu(c10::Device device);

  c10::Device device() const { return own_.device(); }
  const Accelerator& accelerator() const { return *accelerator_; }
  bool prevents(Hazard hazard) const { return accelerator_->prevents(hazard); }

  c10::Stream current_stream() const;
  // For work that must not hold up the caller's stream.
  c10::Stream own_stream() const { return own_; }
  c10::Stream another_stream() const;

  // Makes later work on the stream wait for the mark. Does not block.
  void order(Hazard hazard, const Mark& mark, c10::Stream stream) const;
  // Blocks this thread. With a task, it throws if that times out or is stopped first.
  void await(Hazard hazard, const Mark& mark, const Task* task = nullptr) const;
  // If the memory is freed, it is not reused before the stream's work at that time is done.
  void keep(Hazard hazard, const c10::Storage& memory, c10::Stream stream) const;

  // Returns a wait for all that is now queued on the current stream and on ours, or null under
  // capture.
  std::function<void(const Task&)> barrier() const;

  // From torch's caching allocator, for use on the current stream.
  c10::Storage allocate(int64_t bytes) const;

 private:
  const Accelerator* accelerator_;
  c10::Stream own_;
};

}  // namespace densecoll
