#pragma once

#include <c10/util/FunctionRef.h>

#include <array>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device/stream_workspace.h"
#include "transport/connection.h"

namespace densecoll {

// Moves a GPU's chunks through torch's NCCL backend, by queueing work on the current stream. Only
// exchange_headers() blocks the host. An instance serves one thread for one collective.
class NcclConnection final : public Connection, private NativeCollectives {
 public:
  // Null from NCCL for work that it has put on the current stream.
  using Handle = c10::intrusive_ptr<c10d::Work>;

  // What all connections of a group share.
  struct Communicator {
    Communicator(c10::intrusive_ptr<c10d::Backend> nccl, const Gpu& gpu, const Topology& topology,
                 int64_t workspace_bytes);

    const c10::intrusive_ptr<c10d::Backend> nccl;
    const Gpu gpu;
    const Capabilities capabilities;
    // Whether this rank has the NCCL communicator of all ranks. torch creates it at the first call
    // that needs it.
    bool exists = false;
  };
  struct Setup {
    StreamWorkspace& workspace;
    std::array<at::TensorList, 2> tensors;  // Those of the call.
    Scalar scalar;                          // Of the data that is only moved.
    Timeout timeout;
    // Every call goes on NCCL's own stream, for which torch returns a work.
    bool keeps_works;
    // Runs once, before the peers are first sent anything.
    c10::function_ref<void()> before_sending;
  };

  NcclConnection(Communicator& communicator, const Setup& setup);
  // After an error, orders the stream behind the transfers that still use the staging.
  ~NcclConnection() override;

  bool has_sent() const { return has_sent_; }
  // Records that the peers are about to learn of the call, and runs Setup::before_sending.
  void note_sending();
  // Ends the collective, and returns NCCL's works in the order of the calls.
  std::vector<Handle> finish();

  // Blocks the host. Needed only for the factors of a PREMUL_SUM that NCCL cannot compute, in a
  // group with no agreement on the host.
  void exchange_headers(int64_t, const InlineReducer*) override;
  void prepare(int64_t staging_bytes) override { setup_.workspace.reserve(staging_bytes); }
  std::byte* acquire(Channel lane, int64_t bytes) override {
    return setup_.workspace.acquire(lane, bytes);
  }
  void start(Channel lane, std::span<Transfer> transfers) override;
  void wait(Channel lane, std::span<Transfer> = {}) override;
  void release(Channel lane) override { setup_.workspace.release(lane); }

 private:
  void start_native(Channel lane, const NativeCall& call) override;
  Handle call_nccl(const NativeCall& call, Scalar moved, bool on_nccls_stream) const;
  void note_work(Channel lane, Handle work);
  const std::byte* allocation_of(const std::byte* data);

  Communicator& communicator_;
  const Setup setup_;
  bool has_sent_ = false;
  std::array<std::byte, kHeaderBytes> own_header_{};
  at::Tensor all_headers_;
  std::vector<const std::byte*> storages_;  // The tensors', sorted. Empty until a send needs them.
  Handle pending_[2];                       // Null if a lane's work is on the current stream.
  std::vector<Handle> works_;
};

// Makes the current stream wait for the work. Unlike Work::wait(), this never blocks the host,
// whatever TORCH_NCCL_BLOCKING_WAIT says.
inline void join(const NcclConnection::Handle& work) {
  if (work) work->synchronize();
}

// Runs post(), whose sends and receives become one NCCL group. Started singly, they would wait for
// each other.
NcclConnection::Handle as_one_group(c10d::Backend& nccl, c10::function_ref<void()> post);

}  // namespace densecoll
