#include "device/stream_workspace.h"

#include <algorithm>
#include <utility>

#include "transport/transport.h"

namespace densecoll {

std::byte* StreamWorkspace::Use::borrow(int lane, int64_t bytes) {
  const Gpu& gpu = shared_.gpu_;
  if (lent_[lane] + bytes > lane_bytes() ||
      (!entered_ && gpu.accelerator().is_capturing(stream_))) {
    return static_cast<std::byte*>(
        occasional_[lane].emplace_back(gpu.allocate(bytes)).mutable_data());
  }
  if (!entered_) {
    // Both lanes at once, so that memory cannot run out with half of a collective sent.
    if (!shared_.memory_) shared_.memory_ = gpu.allocate(2 * lane_bytes());
    if (shared_.last_use_) gpu.order(Hazard::kWorkspace, *shared_.last_use_, stream_);
    gpu.keep(Hazard::kWorkspaceFreed, shared_.memory_, stream_);
    entered_ = true;
  }
  return static_cast<std::byte*>(shared_.memory_.mutable_data()) + lane * lane_bytes() +
         std::exchange(lent_[lane], lent_[lane] + aligned_up(bytes));
}

bool StreamWorkspace::Use::has_lent(const std::byte* data) const {
  const auto holds = [&](const c10::Storage& memory) {
    const auto* const start = static_cast<const std::byte*>(memory.data());
    return data >= start && data < start + memory.nbytes();
  };
  return (entered_ && holds(shared_.memory_)) || std::ranges::any_of(occasional_[0], holds) ||
         std::ranges::any_of(occasional_[1], holds);
}

// The allocator gives freed memory only to later work on the same stream.
void StreamWorkspace::Use::release(int lane) {
  lent_[lane] = 0;
  occasional_[lane].clear();
}

void StreamWorkspace::Use::finish() {
  if (entered_) shared_.last_use_.emplace(stream_);
}

}  // namespace densecoll
