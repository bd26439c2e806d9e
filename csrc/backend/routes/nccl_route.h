#pragma once

#include <map>
#include <mutex>

#include "backend/routes/route.h"
#include "backend/work/stream_work.h"
#include "transport/nccl/nccl_connection.h"

namespace densecoll {

// Moves GPU tensors over NCCL. The calling thread queues each call: on the caller's stream, or if
// the call is asynchronous, on a stream of ours that first waits for the caller's. Any thread may
// call it.
class NcclRoute final : public Route, public std::enable_shared_from_this<NcclRoute> {
 public:
  // The setup's group carries the agreement, and is null if there is to be none. Calls are compared
  // afterwards over `checked_over`, unless that is null.
  NcclRoute(Setup setup, const c10::intrusive_ptr<c10d::Backend>& nccl, const Topology& topology,
            int64_t workspace_bytes, const std::shared_ptr<Group>& checked_over);
  ~NcclRoute() override;

  Handle launch(Call& call, const Request& request) override;
  uint64_t refuse(Call call) override;
  Handle post(std::span<MessageCall> messages, bool batched) override;
  void close() override;
  void abort() override;

  const c10::intrusive_ptr<c10d::Backend>& nccl() const { return state_->nccl; }
  const std::shared_ptr<CallChecker>& checker() const { return state_->checker; }  // May be null.
  int64_t workspace_bytes() const { return 2 * communicator_.capabilities.lane_bytes; }
  void set_timeout(Timeout timeout);

  // Collective. Makes the communicator now, as the first call would.
  void connect();
  // Records that the communicator exists, as it does in a backend that came from shrink().
  void note_connected();
  bool can_shrink();
  // Collective over the ranks that remain, if can_shrink() is true on all of them.
  c10::intrusive_ptr<c10d::Backend> shrink(
      const std::vector<int64_t>& excluded, int flags,
      const c10::intrusive_ptr<c10d::Backend::Options>& options);

 private:
  void check(const MessageCall& message, bool batched) const;
  void raise_if_out_of_use(const auto& prefix) const;
  void note(const Call& call) const;
  Failure run_here(Call& call);
  std::exception_ptr run(Call& call, const OperationContext& context, HostConnection* host,
                         const Request& request, c10::Stream callers, StreamWork::Queued& queued);
  c10::Stream stream_for(int peer);
  std::unique_ptr<HeldTensors> follow(c10::Stream callers, const Request& request) const;
  Handle new_work(const Request& request, StreamWork::Queued queued);
  bool drains();

  std::atomic<bool> ended_{false};  // Publishes nothing but itself.
  std::atomic<Timeout> timeout_{};  // Likewise.

  std::recursive_mutex mutex_;  // Recursive, so that a signal handler gets the group's error.
  NcclConnection::Communicator communicator_;
  const std::shared_ptr<NcclState> state_;
  std::map<int, c10::Stream> pair_streams_;
  bool has_pair_communicators_;
};

}  // namespace densecoll
