#pragma once

#include <c10/core/DeviceGuard.h>

#include "device/cuda_calls.h"

namespace densecoll {

// Prepares this thread to poll a GPU, or to hand GPU memory to MPI. While the scope lives, the CUDA
// context is current, and the thread's calls do not invalidate a graph capture: in torch's default
// capture mode, even an event query from an unrelated thread would.
class DeviceScope {
 public:
  explicit DeviceScope(c10::Device device) : guard_(device) {
    cuda_set_device(device.index());
    previous_ = cuda_exchange_capture_mode(CaptureMode::kRelaxed);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { cuda_exchange_capture_mode(previous_); }

 private:
  const c10::DeviceGuard guard_;
  CaptureMode previous_;
};

}  // namespace densecoll
