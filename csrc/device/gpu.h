#pragma once

#include <c10/core/Storage.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <span>

#include "device/event.h"
#include "kernels/kernels.h"

namespace densecoll {

// Whether this build has kernels for the device.
inline bool has_kernels(c10::Device device) {
  return device.is_cpu() || (kHasCuda && device.is_cuda());
}
// Whether the process has used CUDA. Asking does not start the driver.
bool cuda_is_in_use();
c10::Stream current_stream(c10::Device device);
// Kernels that queue their work on the device's current stream. The device must be current too.
std::unique_ptr<Kernels> current_kernels(c10::Device device);
// Identifies the graph capture that the stream is in, or is 0.
uint64_t capture_of(c10::Stream stream);

// A group's GPU and its stream there. Nothing synchronizes the whole device. Copies are cheap, and
// any thread may call it.
class Gpu {
 public:
  // Loads all kernels, which may wait for work on the GPU. Loading one at its first launch could
  // wait for work that is waiting for a peer.
  explicit Gpu(c10::Device device);

  c10::Device device() const { return own_.device(); }
  c10::Stream current_stream() const { return densecoll::current_stream(device()); }
  bool is_capturing() const { return capture_of(current_stream()) != 0; }
  // For work that must not hold up the caller's stream.
  c10::Stream own_stream() const { return own_; }
  c10::Stream another_stream() const;

  // Blocks until all that is queued on own_stream() has run. Peers may be in mid-transfer, so a
  // cancellation ends only a wait that has outlasted any healthy kernel.
  void await_own_kernels(const OperationContext& context) const;
  // After an error: whether the kernels on own_stream() end within a moment. If they do not, the
  // memory that they use must never be reused.
  bool drain() const noexcept;
  // record_stream: freed memory is not reused until the work then queued on the stream is done.
  void keep(const c10::Storage& memory, c10::Stream stream) const noexcept;
  // The same for the tensors of a call that failed, whose kernels on own_stream() may be stuck.
  void keep_for_kernels(std::span<const c10::Storage> memory) const noexcept {
    for (const c10::Storage& storage : memory) keep(storage, own_);
  }

  // From torch's caching allocator, for use on the current stream.
  c10::Storage allocate(int64_t bytes) const;
  // Host memory that kernels can read and write.
  c10::Storage allocate_pinned(int64_t bytes) const;

 private:
  c10::Stream own_;
};

}  // namespace densecoll
