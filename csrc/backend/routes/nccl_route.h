#pragma once

#include <c10/core/StreamGuard.h>

#include <map>
#include <mutex>

#include "backend/routes/route.h"
#include "backend/work/stream_work.h"
#include "transport/nccl/nccl_connection.h"

namespace densecoll {

// Moves GPU tensors over NCCL. The calling thread queues each call. One that needs no kernel of
// ours is left to torch's NCCL backend. Any other runs on the caller's stream, or if it is
// asynchronous, on a stream of ours that first waits for the caller's. Any thread may call the
// route.
class NcclRoute final : public Route, public std::enable_shared_from_this<NcclRoute> {
 public:
  struct Nccl {
    c10::intrusive_ptr<c10d::Backend> backend;
    Topology topology;
    int64_t workspace_bytes;
    // Single messages have a communicator for each pair, unless the group is connected eagerly.
    bool has_pair_communicators;
  };

  // The setup's group carries the agreement, and is null if there is to be none. Calls are compared
  // afterwards, unless `checked_over`, the group for CPU tensors, is null.
  NcclRoute(Setup setup, Nccl nccl, const std::shared_ptr<Group>& checked_over,
            const std::string& group_name);
  // The same group on another GPU. `other` must have made only barriers, and must outlive this.
  NcclRoute(const NcclRoute& other, c10::Device device);
  ~NcclRoute() override;

  // Sets Call::forwarded, which launch() needs.
  void decide_forwarding(Call& call, at::TensorList outputs) const;
  Handle launch(Call&& call, const Request& request) override;
  uint64_t refuse(Call call) override;
  Handle post(std::span<MessageCall> messages, bool batched) override;
  void close() override;
  void abort() override;

  const c10::intrusive_ptr<c10d::Backend>& nccl() const { return nccl_->torch; }
  const std::shared_ptr<CallChecker>& checker() const { return nccl_->checker; }  // May be null.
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
  // One call, while it is being queued.
  struct Launch {
    const Request& request;
    const c10::Stream callers;
    const bool keeps_works;  // The call gets a StreamWork.
    StreamWork::Queued queued{};
    c10::OptionalStreamGuard guard{};
    bool is_nccls_alone = false;
    bool has_sent = false;
  };

  NcclRoute(Setup setup, Nccl settings, std::shared_ptr<NcclBackend> nccl);
  void check(std::span<const MessageCall> messages, bool batched) const;
  void raise_if_out_of_use(const auto& prefix) const;
  void note(const Call& call, const OperationContext& context, Launch* launch) const;
  Failure run_here(const Call& call, const Executor& executor);
  void run(const Call& call, const OperationContext& context, HostConnection* host, Launch& launch);
  void run_forwarded(const Call& call, const OperationContext& context, Launch& launch,
                     StreamWorkspace* workspace);
  void run_in_chunks(const Call& call, const OperationContext& context, HostConnection* host,
                     Launch& launch, StreamWorkspace& workspace);
  void leave_to_nccl(Launch& launch, bool is_in_turn);
  void move_to(c10::Stream ours, Launch& launch);
  c10::Stream stream_for(int peer);
  Handle new_work(Launch& launch, bool is_in_turn);
  bool drains();

  const Nccl settings_;
  const std::shared_ptr<NcclBackend> nccl_;
  std::atomic<bool> ended_{false};  // Publishes nothing but itself.
  std::atomic<Timeout> timeout_{};  // Likewise.

  std::recursive_mutex mutex_;  // Recursive, so that a signal handler gets the group's error.
  NcclConnection::Communicator communicator_;
  const std::shared_ptr<NcclState> state_;
  std::map<int, c10::Stream> pair_streams_;
  bool has_pair_communicators_;
};

}  // namespace densecoll
