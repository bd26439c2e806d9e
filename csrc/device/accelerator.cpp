#include "device/accelerator.h"

#include <array>

#ifdef DENSECOLL_HAS_CUDA
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "kernels/cuda/cuda_kernels.h"
#endif

namespace densecoll {
namespace {

#ifdef DENSECOLL_HAS_CUDA
class CudaAccelerator final : public Accelerator {
  void load_kernels(c10::Device device) const override { cuda_load_kernels(device.index()); }
  std::unique_ptr<Kernels> kernels(c10::Stream stream) const override {
    return cuda_kernels(stream.device_index(), stream.native_handle());
  }
  bool is_capturing(c10::Stream stream) const override {
    return cuda_is_capturing(stream.device_index(), stream.native_handle());
  }
  bool in_use() const override { return c10::getDeviceAllocator(c10::kCUDA)->initialized(); }
  c10::DataPtr allocate_pinned(int64_t bytes) const override {
    return at::detail::getCUDAHooks().getPinnedMemoryAllocator()->allocate(bytes);
  }
};
#endif

const Accelerator*& accelerator_of(c10::DeviceType type) {
  static auto table = [] {
    std::array<const Accelerator*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> found{};
#ifdef DENSECOLL_HAS_CUDA
    found[static_cast<size_t>(c10::kCUDA)] = new CudaAccelerator;
#endif
    return found;
  }();
  return table.at(static_cast<size_t>(type));
}

}  // namespace

const Accelerator* find_accelerator(c10::DeviceType type) {
  return accelerator_of(type);
}

bool any_accelerator_in_use() {
  for (int type = 0; type < c10::COMPILE_TIME_MAX_DEVICE_TYPES; ++type) {
    const Accelerator* const found = accelerator_of(static_cast<c10::DeviceType>(type));
    if (found && found->in_use()) return true;
  }
  return false;
}

void add_accelerator(c10::DeviceType type, const Accelerator& accelerator) {
  accelerator_of(type) = &accelerator;
}

}  // namespace densecoll
