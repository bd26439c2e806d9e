#pragma once

#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "backend/request.h"
#include "device/gpu.h"

namespace densecoll {

// A call that needs no kernel of ours. It is one work of torch's NCCL backend, which orders streams
// and holds the tensors.
class NcclsCall {
 public:
  NcclsCall(const Gpu& gpu, c10::intrusive_ptr<c10d::Work> work, const Request& request,
            c10::Stream callers);
  ~NcclsCall();

  // The work lets go of the tensors once any stream has waited for it. So this must come first, and
  // keeps the allocator from reusing them early if that stream is not the caller's.
  void prepare_wait(c10::Stream waiter) const;
  // Makes the current stream wait for the call. The work's future would not do: that of a
  // coalesced call has no tensors, and so records no event.
  void block_current_stream() const;

 private:
  const Gpu gpu_;
  const c10::Stream callers_;
  c10::intrusive_ptr<c10d::Work> work_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> memory_;
};

// torch's NCCL backend runs a group's asynchronous calls on one stream, so a call may use the
// result of the one before with no wait() in between. Here a call that needs no kernel of ours is
// on that stream alone, and any other begins and ends on the group's. This class keeps the order
// across the two kinds, and costs a run of one kind no CUDA call.
//
// One thread at a time may queue calls. Any thread may call note_waited().
class AsyncOrder {
 public:
  explicit AsyncOrder(const Gpu& gpu) : gpu_(gpu) {}

  // Whether a call with no kernel must be made from the group's stream, to follow the last one.
  bool must_pass_our_stream(c10::Stream callers);
  // Makes the group's stream, which must be current, wait for the last call if that was not on it.
  void follow_nccls_stream(c10::Stream callers);
  // Records a call and returns its turn. `nccls` is null if the call ends on our stream.
  uint64_t note_queued(c10::Stream callers, std::shared_ptr<NcclsCall> nccls);
  // Says that `stream` has waited for that call, or with no stream, that the call has ended.
  void note_waited(uint64_t turn, std::optional<c10::Stream> stream);

 private:
  struct Last {
    bool is_pending = false;
    bool is_ours = false;
    uint64_t capture = 0;
    // It holds the call's outputs, so a stream that has waited for it takes its place.
    std::shared_ptr<NcclsCall> nccls;
    std::optional<c10::Stream> waiter;
  };

  // The last call, if it is of that kind and a call from that stream has yet to follow it.
  std::optional<Last> ahead_of(c10::Stream callers, bool is_ours);

  const Gpu gpu_;
  std::mutex mutex_;  // No tensor is freed under it, since that may need the GIL.
  uint64_t turn_ = 0;
  Last last_;
};

}  // namespace densecoll
