#include "device/exportable_pool.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <list>
#include <mutex>

#include "base/process.h"
#include "device/device_scope.h"

namespace densecoll {
namespace {

struct ExportableBlock {
  c10::Device device;
  int64_t bytes;
  void* data;
  std::atomic<bool> leased{true};  // Publishes that the last holder is done with the memory.
};

struct ExportablePool {
  std::mutex mutex;
  std::list<ExportableBlock> blocks;
};

void* allocate_exportable(c10::Device device, int64_t bytes) {
  const DeviceScope scope(device);
  if (void* const data = cuda_try_malloc(bytes)) return data;
  c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
  void* const data = cuda_try_malloc(bytes);
  TORCH_CHECK_WITH(OutOfMemoryError, data, "the GPU has no room for a workspace of ", bytes,
                   " bytes. Lower DENSECOLL_CUDA_WORKSPACE.");
  return data;
}

ExportableBlock& take_block(c10::Device device, int64_t bytes) {
  ExportablePool& pool = process_state<ExportablePool>();
  std::unique_lock lock(pool.mutex);
  for (ExportableBlock& block : pool.blocks) {
    if (block.device == device && block.bytes == bytes && !block.leased.exchange(true))
      return block;
  }
  lock.unlock();
  void* const data = allocate_exportable(device, bytes);
  lock.lock();
  return pool.blocks.emplace_back(device, bytes, data);
}

}  // namespace

c10::Storage lease_exportable(c10::Device device, int64_t bytes) {
  ExportableBlock& block = take_block(device, bytes);
  const auto give_back = [](void* held) { static_cast<ExportableBlock*>(held)->leased = false; };
  return {{}, static_cast<size_t>(bytes), c10::DataPtr(block.data, &block, give_back, device)};
}

}  // namespace densecoll
