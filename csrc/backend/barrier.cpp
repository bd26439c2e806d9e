// The barrier. On a group that uses NCCL it is NCCL's, and is ordered among the CUDA calls.
//
// Programs also rely on a barrier to make NCCL's communicator, but it names no tensor, and some
// ranks may have no GPU. So until all ranks are known to use NCCL, it runs on the host, and each
// header says which GPU its rank would use. If each rank has one of its own, NCCL's barrier
// follows.

#include <set>

#include "backend/backend.h"
#include "backend/work/work.h"
#include "base/backoff.h"
#include "engine/agreement/header.h"

namespace densecoll {
namespace {

bool each_has_own_gpu(const Connection& headers) {
  std::set<uint64_t> ids{0};
  for (int rank = 0; rank < headers.size(); ++rank) {
    if (!ids.insert(headers.header_as<Header>(rank).shapes).second) return false;
  }
  return true;
}

}  // namespace

Backend::Handle Backend::barrier(const c10d::BarrierOptions& options) {
  const bool is_usable = !ended_ && !cpu_->setup().group->inherited();
  const bool wants_gpu = barrier_gpu_ == BarrierGpu::kAlways ||
                         (barrier_gpu_ == BarrierGpu::kIfInUse && is_usable && cuda_is_in_use());
  std::optional<c10::Device> device;
  if (wants_gpu && !options.device_ids.empty()) device.emplace(c10::kCUDA, options.device_ids[0]);
  if (barriers_on_nccl_ || barrier_gpu_ == BarrierGpu::kAlways) {
    if (Handle work = barrier_on_nccl(options, device)) return work;
  }
  const Route* const gpu = is_usable ? gpu_.load() : nullptr;
  if (gpu) device = gpu->setup().device;
  std::optional<GpuOffer> offer;
  if (wants_gpu && (!gpu || nccl_route())) {
    offer = hooks_.offer_gpu(device);
  } else if (gpu) {
    offer = {*device, 0};
  }
  if (!offer || offer->id == 0) return barrier_on_host(options, offer, nullptr);

  // A rank whose first call is a batch of messages waits for NCCL's communicator before it comes
  // here, so the others must not wait for it on the host alone.
  Manner in_background(options);
  in_background.async = true;
  const auto all_have_gpus = std::make_shared<bool>(false);
  const auto on_host = c10::static_intrusive_pointer_cast<Work>(
      barrier_on_host(in_background, offer, all_have_gpus));
  Manner later(options);
  later.async = true;
  Handle on_nccl;
  bool is_asked = false;
  try {
    for (Timeout pause{10}; !is_asked && !on_host->ends_by(deadline_after(pause));) {
      is_asked = hooks_.batch_is_waiting();
      pause = std::min<Timeout>(2 * pause, std::chrono::milliseconds(500));
    }
  } catch (...) {
    cpu_->setup().group->fail(was_interrupted(rank_));
    throw;
  }
  if (is_asked) on_nccl = barrier_on_nccl(later, offer->device);
  on_host->wait();
  if (!is_asked && *all_have_gpus) on_nccl = barrier_on_nccl(later, offer->device);
  if (on_nccl && !options.asyncOp) on_nccl->wait();
  return on_nccl ? on_nccl : Handle(on_host);
}

// Returns null if the group has chosen another route.
Backend::Handle Backend::barrier_on_nccl(Manner manner, std::optional<c10::Device> device) {
  choose_route(device, {.barrier = true});
  if (!barriers_on_nccl_) return nullptr;
  manner.barrier_device = nccl_route()->setup().device;
  // As on gloo, a barrier also waits for the earlier asynchronous calls on CPU tensors.
  const std::shared_ptr<Group> host = cpu_->setup().group;
  manner.await_on_host =
      [host, calls = host->inherited() ? 0 : host->sequence()](const OperationContext& context) {
        for (Backoff backoff(std::chrono::milliseconds(2)); !host->has_run_queue_to(calls);) {
          if (context.overdue(backoff.pause()))
            context.time_out("a call on the CPU has not ended.");
        }
      };
  Handle work = launch(Operation::kBarrier, c10d::OpType::BARRIER, manner, {}, {}, [](Call&) {});
  extra_timeout_ = Timeout{};
  return work;
}

// First waits for the work that is queued on the offered GPU. `all_have_gpus` may be null.
Backend::Handle Backend::barrier_on_host(Manner manner, const std::optional<GpuOffer>& offer,
                                         std::shared_ptr<bool> all_have_gpus) {
  return launch(Operation::kBarrier, c10d::OpType::BARRIER, manner, {}, {}, [&](Call& call) {
    if (!offer) return;
    call.gpu_id = offer->id;
    std::shared_ptr<Event> queued;
    if (const c10::Stream callers = current_stream(offer->device); capture_of(callers) == 0) {
      queued = std::make_shared<Event>(callers);
    }
    // The messages on NCCL so far are compared before the barrier returns.
    const std::shared_ptr<CallChecker> checker = nccl_route() ? nccl_route()->checker() : nullptr;
    manner.host_barrier = [=, exchange = cpu_->blocking_executor()](const Call& call,
                                                                    const OperationContext& context,
                                                                    HostConnection* host) {
      if (queued) queued->await(context);
      if (checker) checker->await_barrier(checker->note_barrier(/*is_compared=*/false), context);
      exchange(call, context, host);
      if (all_have_gpus) *all_have_gpus = each_has_own_gpu(*host);
    };
  });
}

}  // namespace densecoll
