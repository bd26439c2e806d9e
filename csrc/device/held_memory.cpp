#include "device/held_memory.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

namespace densecoll {

// Nothing is allocated or freed under the mutex. The allocator may take the GIL to record a
// traceback, and a thread that polls a work holds the GIL.
c10::Storage AsyncStaging::acquire(int64_t bytes, c10::Stream callers, uint64_t sequence) {
  std::unique_lock lock(mutex_);
  last_user_ = sequence;
  const c10::Storage old = memory_;
  lock.unlock();
  if (old && static_cast<int64_t>(old.nbytes()) >= bytes) return old;
  const c10::StreamGuard guard(callers);
  // Growing once keeps the total under twice the workspace, while the old block is still busy.
  c10::Storage larger = gpu_.allocate(old ? std::max(bytes, most_bytes_) : bytes);
  // Another thread may have used and freed the block since the call began.
  Event(callers).block(gpu_.own_stream());
  retire(old);
  lock.lock();
  owner_ = callers;
  memory_ = larger;
  lock.unlock();
  return larger;
}

void AsyncStaging::release(uint64_t sequence, std::optional<c10::Stream> stream) {
  c10::Storage idle;
  const std::lock_guard lock(mutex_);
  if (sequence >= last_user_ && (!stream || stream == owner_)) std::swap(idle, memory_);
}

void AsyncStaging::retire(const c10::Storage& memory) const noexcept {
  if (memory) gpu_.keep(memory, gpu_.own_stream());
}

HeldTensors::HeldTensors(const Gpu& gpu, c10::Stream callers, c10::Stream ours,
                         std::vector<c10::Storage> memory)
    : gpu_(gpu), callers_(callers), ours_(ours), memory_(std::move(memory)) {}

HeldTensors::~HeldTensors() {
  release(ours_);
}

void HeldTensors::release(std::optional<c10::Stream> stream) {
  std::unique_lock lock(mutex_);
  const std::vector<c10::Storage> memory = std::exchange(memory_, {});
  lock.unlock();  // Dropping a storage may need the GIL.
  if (!stream || stream == callers_) return;
  for (const c10::Storage& storage : memory) gpu_.keep(storage, ours_);
}

}  // namespace densecoll
