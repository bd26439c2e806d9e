#include "device/gpu.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "kernels/cuda/cuda_kernels.h"

namespace densecoll {

using c10::impl::getDeviceGuardImpl;

namespace {

// Far longer than a kernel takes for one chunk.
constexpr Timeout kKernelGrace = std::chrono::seconds(1);

// torch hands out streams from a small pool. The program is less likely to share a high-priority
// one. Filling the pool calls CUDA, which without the scope would make a context on GPU 0.
c10::Stream pooled_stream(c10::Device device) {
  const DeviceScope scope(device);
  return getDeviceGuardImpl(c10::kCUDA)->getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

}  // namespace

bool cuda_is_in_use() {
  return kHasCuda && c10::impl::hasDeviceGuardImpl(c10::kCUDA) &&
         c10::getDeviceAllocator(c10::kCUDA)->initialized();
}

c10::Stream current_stream(c10::Device device) {
  return getDeviceGuardImpl(c10::kCUDA)->getStream(device);
}

std::unique_ptr<Kernels> current_kernels(c10::Device device) {
  return cuda_kernels(current_stream(device).native_handle());
}

uint64_t capture_of(c10::Stream stream) {
  if (stream.id() == 0) return 0;  // The default stream cannot be captured.
  const c10::DeviceGuard guard(stream.device());
  return cuda_capture_id(stream.native_handle());
}

Gpu::Gpu(c10::Device device) : own_(pooled_stream(device)) {
  const DeviceScope scope(device);
  cuda_load_kernels();
}

c10::Stream Gpu::another_stream() const {
  return pooled_stream(device());
}

void Gpu::await_own_kernels(const OperationContext& context) const {
  Event(own_).await(context, std::min(kKernelGrace, context.timeout));
}

bool Gpu::drain() const noexcept {
  try {
    Cancellation never;
    await_own_kernels({"", 0, "", 0, kKernelGrace, never});
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void Gpu::keep(const c10::Storage& memory, c10::Stream stream) const noexcept {
  try {
    getDeviceGuardImpl(c10::kCUDA)->recordDataPtrOnStream(memory.data_ptr(), stream);
  } catch (const c10::Error&) {  // cudaMallocAsync's backend refuses memory that is not its own.
  }
}

c10::Storage Gpu::allocate(int64_t bytes) const {
  return at::empty({bytes}, at::TensorOptions(device()).dtype(at::kByte)).storage();
}

c10::Storage Gpu::allocate_pinned(int64_t bytes) const {
  const DeviceScope scope(device());
  return {{},
          static_cast<size_t>(bytes),
          at::detail::getCUDAHooks().getPinnedMemoryAllocator()->allocate(bytes)};
}

}  // namespace densecoll
