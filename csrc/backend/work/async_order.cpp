#include "backend/work/async_order.h"

#include "backend/work/work.h"

namespace densecoll {

NcclsCall::NcclsCall(const Gpu& gpu, c10::intrusive_ptr<c10d::Work> work, const Request& request,
                     c10::Stream callers)
    : gpu_(gpu), callers_(callers), work_(std::move(work)) {
  for (const c10::Storage& storage : request.storages()) {
    memory_.push_back(storage.getWeakStorageImpl());
  }
}

NcclsCall::~NcclsCall() {
  drop_on_device(work_, gpu_);
}

void NcclsCall::prepare_wait(c10::Stream waiter) const {
  if (waiter == callers_) return;
  for (const auto& weak : memory_) {
    if (auto storage = weak.lock()) gpu_.keep(c10::Storage(std::move(storage)), waiter);
  }
}

void NcclsCall::block_current_stream() const {
  prepare_wait(gpu_.current_stream());
  work_->synchronize();
}

// CUDA allows no wait across the bounds of a graph capture.
std::optional<AsyncOrder::Last> AsyncOrder::ahead_of(c10::Stream callers, bool is_ours) {
  const std::lock_guard lock(mutex_);
  const bool is_ahead = last_.is_pending && last_.is_ours == is_ours && last_.waiter != callers &&
                        last_.capture == capture_of(callers);
  return is_ahead ? std::optional(last_) : std::nullopt;
}

bool AsyncOrder::must_pass_our_stream(c10::Stream callers) {
  return ahead_of(callers, /*is_ours=*/true).has_value();
}

void AsyncOrder::follow_nccls_stream(c10::Stream callers) {
  const std::optional<Last> last = ahead_of(callers, /*is_ours=*/false);
  if (last && last->nccls) {
    last->nccls->block_current_stream();
  } else if (last && capture_of(*last->waiter) == last->capture) {
    Event(*last->waiter).block(gpu_.own_stream());
  }
}

uint64_t AsyncOrder::note_queued(c10::Stream callers, std::shared_ptr<NcclsCall> nccls) {
  Last queued{true, !nccls, capture_of(callers), std::move(nccls), std::nullopt};
  const std::lock_guard lock(mutex_);
  std::swap(queued, last_);
  return ++turn_;
}

// The call's work still holds `nccls`, so nothing is freed here.
void AsyncOrder::note_waited(uint64_t turn, std::optional<c10::Stream> stream) {
  const std::lock_guard lock(mutex_);
  if (turn != turn_) return;
  last_.nccls.reset();
  last_.is_pending &= stream.has_value();
  if (!last_.waiter) last_.waiter = stream;
}

}  // namespace densecoll
