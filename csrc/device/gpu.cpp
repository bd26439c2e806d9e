#include "device/gpu.h"

#include <ATen/ops/empty.h>

#include "transport/backoff.h"

namespace densecoll {

using c10::impl::getDeviceGuardImpl;

// torch hands out a few streams in turn. The program is less likely to share one of high priority.
Gpu::Gpu(c10::Device device)
    : accelerator_(find_accelerator(device.type())),
      own_(getDeviceGuardImpl(device.type())->getStreamFromGlobalPool(device, true)) {
  accelerator_->load_kernels(device);
}

c10::Stream Gpu::another_stream() const {
  return getDeviceGuardImpl(own_.device_type())->getStreamFromGlobalPool(device(), true);
}

c10::Stream Gpu::current_stream() const {
  return getDeviceGuardImpl(own_.device_type())->getStream(device());
}

void Gpu::order(Hazard hazard, const Mark& mark, c10::Stream stream) const {
  if (prevents(hazard)) mark.block(stream);
}

void Gpu::await(Hazard hazard, const Mark& mark, const Task* task) const {
  if (!prevents(hazard)) return;
  for (Backoff backoff(std::chrono::milliseconds(2)); !mark.reached();) {
    const Clock::duration waited = backoff.pause();
    if (task && task->overdue(waited))
      task->time_out("work on " + device().str() + " has not ended.");
  }
}

void Gpu::keep(Hazard hazard, const c10::Storage& memory, c10::Stream stream) const {
  if (!prevents(hazard)) return;
  getDeviceGuardImpl(stream.device_type())->recordDataPtrOnStream(memory.data_ptr(), stream);
}

std::function<void(const Task&)> Gpu::barrier() const {
  if (accelerator_->is_capturing(current_stream())) return nullptr;
  return [*this, callers = std::make_shared<Mark>(current_stream()),
          ours = std::make_shared<Mark>(own_)](const Task& task) {
    await(Hazard::kBarrier, *callers, &task);
    await(Hazard::kBarrier, *ours, &task);
  };
}

c10::Storage Gpu::allocate(int64_t bytes) const {
  return at::empty({bytes}, at::TensorOptions(device()).dtype(at::kByte)).storage();
}

}  // namespace densecoll
