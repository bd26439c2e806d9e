#include "backend/work/async_order.h"

#include "backend/work/work.h"

namespace densecoll {

AsyncOrder::~AsyncOrder() {
  drop_future(last_.future, gpu_);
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
  if (last && last->future) {
    last->future->wait();
  } else if (last && capture_of(*last->waiter) == last->capture) {
    Event(*last->waiter).block(gpu_.own_stream());
  }
}

uint64_t AsyncOrder::note_queued(c10::Stream callers,
                                 c10::intrusive_ptr<c10::ivalue::Future> future) {
  Last queued{true, !future, capture_of(callers), std::move(future), std::nullopt};
  std::unique_lock lock(mutex_);
  std::swap(queued, last_);
  const uint64_t turn = ++turn_;
  lock.unlock();
  drop_future(queued.future, gpu_);
  return turn;
}

// The call's work still holds the future, so nothing is freed here.
void AsyncOrder::note_waited(uint64_t turn, std::optional<c10::Stream> stream) {
  const std::lock_guard lock(mutex_);
  if (turn != turn_) return;
  last_.future.reset();
  last_.is_pending &= stream.has_value();
  if (!last_.waiter) last_.waiter = stream;
}

}  // namespace densecoll
