#include "transport/subgroup.h"

#include <numeric>
#include <utility>

namespace densecoll {

std::byte* Lane::acquire(int64_t bytes) {
  std::byte* const data = subgroup_.connection.acquire(channel_, bytes);
  subgroup_.traffic.staged += bytes;
  const size_t size = aligned_up(bytes);
  std::span<std::byte>* const last = acquired_.empty() ? nullptr : &acquired_.back();
  if (last && (data == last->data() + last->size() || data + size == last->data())) {
    *last = {std::min(data, last->data()), last->size() + size};
  } else {
    acquired_.emplace_back(data, size);
  }
  return data;
}

bool Lane::is_staging(const std::byte* data) const {
  return std::ranges::any_of(acquired_, [&](std::span<std::byte> buffer) {
    return data >= buffer.data() && data < buffer.data() + buffer.size();
  });
}

void Lane::count_transfer(const std::byte* data, int64_t bytes) const {
  if (!data || is_staging(data)) return;
  const std::span<const std::byte> scratch = subgroup_.scratch;
  const bool in_scratch = data >= scratch.data() && data < scratch.data() + scratch.size();
  (in_scratch ? subgroup_.traffic.staged : subgroup_.traffic.passed_through) += bytes;
}

void Lane::send(int peer, const std::byte* data, int64_t bytes) {
  count_transfer(data, bytes);
  transfers_.push_back({peer, true, const_cast<std::byte*>(data), bytes});
}

void Lane::receive(int peer, std::byte* into, int64_t bytes) {
  if (!into && !subgroup_.connection.capabilities().shared_buffers) into = acquire(bytes);
  count_transfer(into, bytes);
  transfers_.push_back({peer, false, into, bytes});
}

// For Traffic, the call's larger buffer is counted, or the smaller if only that is a tensor's own
// memory.
void Lane::call(NativeCall call) {
  const int64_t unit = call.reduces() ? width(call.reduction.scalar) : 1;
  const std::vector<int>& counts = call.uneven_counts;
  const int64_t own = unit * (counts.empty() ? call.count : counts[subgroup_.rank]);
  if (call.kind == NativeCall::kAllGather || call.kind == NativeCall::kReduceScatter) {
    const bool gathers = call.kind == NativeCall::kAllGather;
    const std::byte* const all = gathers ? call.output : call.input;
    count_transfer(all, counts.empty() ? own * subgroup_.size
                                       : unit * std::reduce(counts.begin(), counts.end()));
    if (is_staging(all)) count_transfer(gathers ? call.input : call.output, own);
  } else if (call.kind == NativeCall::kAllToAll) {
    count_transfer(call.input, own * subgroup_.size);
    count_transfer(call.output, own * subgroup_.size);
  } else {
    count_transfer(call.output, own);
  }
  call_ = std::move(call);
}

void Lane::launch() {
  if (std::exchange(launched_, true)) return;
  if (subgroup_.before_step) subgroup_.before_step();
  if (!call_) return subgroup_.connection.start(channel_, transfers_);
  subgroup_.connection.native()->start_native(channel_, *call_);
}

void Lane::wait() {
  launch();
  subgroup_.connection.wait(channel_, transfers_);
  for (const Transfer& transfer : transfers_) {
    if (transfer.outgoing) continue;
    received_.resize(subgroup_.size);
    received_[transfer.peer] = transfer.data;
  }
  launched_ = false;
  transfers_.clear();
  call_.reset();
}

void Lane::release() {
  subgroup_.connection.release(channel_);
  acquired_.clear();
}

}  // namespace densecoll
