#pragma once

#include <c10/util/FunctionRef.h>

#include <array>

#include "device/stream_workspace.h"
#include "transport/c10d/c10d_adapter.h"

namespace densecoll {

// Moves a GPU's chunks through torch's NCCL backend, by queueing work on the current stream. Only
// exchange_headers() blocks the host. An instance serves one thread, for one collective, one
// message or one batch of messages.
class NcclConnection final : public Connection, private NativeCollectives {
 public:
  // What all connections of a group share.
  struct Communicator {
    Communicator(c10::intrusive_ptr<c10d::Backend> backend, const Gpu& gpu,
                 const Topology& topology, int64_t workspace_bytes);

    const C10dAdapter nccl;
    const Gpu gpu;
    const Capabilities capabilities;
    // Whether the NCCL communicator of all ranks exists. torch creates it at the first call that
    // needs it.
    bool exists = false;
  };
  struct Setup {
    StreamWorkspace& workspace;
    std::array<at::TensorList, 2> tensors;  // Those of the call.
    Timeout timeout;
    // Every call goes on NCCL's own stream, for which torch returns a work.
    bool keeps_works = true;
    // Each step is one message outside a group, which torch gives a stream for its pair.
    bool single_messages = false;
    // Runs once, before the peers are first sent anything. May be null.
    c10::function_ref<void()> before_sending{};
  };

  NcclConnection(Communicator& communicator, const Setup& setup);
  // After an error, orders the stream behind the transfers that still use the staging.
  ~NcclConnection() override;

  std::vector<C10dAdapter::Handle> take_works() { return std::move(works_); }
  bool has_sent() const { return has_sent_; }
  // Records that the peers are about to learn of the call, and runs Setup::before_sending.
  void note_sending();

  // Blocks the host. Needed only for the factors of a PREMUL_SUM that NCCL cannot compute, in a
  // group with no agreement on the host.
  void exchange_headers(int64_t) override;
  void prepare(int64_t staging_bytes, bool some_may_be_idle) override;
  std::byte* acquire(Channel lane, int64_t bytes) override {
    return setup_.workspace.acquire(lane, bytes);
  }
  void start(Channel lane, std::span<Transfer> transfers) override;
  void wait(Channel lane, std::span<Transfer> = {}) override;
  void release(Channel lane) override { setup_.workspace.release(lane); }

 private:
  void start_native(Channel lane, std::span<const NativeCall> calls) override;
  void note_work(Channel lane, C10dAdapter::Handle work);
  const std::byte* allocation_of(const std::byte* data);

  Communicator& communicator_;
  const Setup setup_;
  bool has_sent_ = false;
  std::array<std::byte, kHeaderBytes> own_header_{};
  at::Tensor all_headers_;
  std::vector<const std::byte*> storages_;  // The tensors', sorted. Empty until a send needs them.
  C10dAdapter::Handle pending_[2];          // Null if a lane's work is on the current stream.
  std::vector<C10dAdapter::Handle> works_;
};

}  // namespace densecoll
