#include "device/stream_workspace.h"

#include <algorithm>
#include <utility>

#include "transport/transport.h"

namespace densecoll {

void StreamWorkspace::end() {
  if (std::exchange(in_use_, false)) last_use_.emplace(Gpu::mark(*stream_));
}

std::byte* StreamWorkspace::borrow(int64_t bytes) {
  if (lent_ + bytes > bytes_ || (!in_use_ && gpu_.accelerator().is_capturing(*stream_))) {
    return static_cast<std::byte*>(occasional_.emplace_back(gpu_.allocate(bytes)).mutable_data());
  }
  if (!in_use_) {
    if (!memory_) memory_ = gpu_.allocate(bytes_);
    if (last_use_) gpu_.order(Hazard::kWorkspace, *last_use_, *stream_);
    gpu_.keep(Hazard::kWorkspaceFreed, memory_, *stream_);
    in_use_ = true;
  }
  return static_cast<std::byte*>(memory_.mutable_data()) +
         std::exchange(lent_, lent_ + aligned_up(bytes));
}

bool StreamWorkspace::has_lent(const std::byte* data) const {
  const auto holds = [&](const c10::Storage& memory) {
    const auto* const start = static_cast<const std::byte*>(memory.data());
    return data >= start && data < start + memory.nbytes();
  };
  return (memory_ && holds(memory_)) || std::ranges::any_of(occasional_, holds);
}

// The allocator gives freed memory only to later work on the same stream.
void StreamWorkspace::release() {
  lent_ = 0;
  occasional_.clear();
}

}  // namespace densecoll
