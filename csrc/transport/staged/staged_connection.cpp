#include "transport/staged/staged_connection.h"

#include <cstring>
#include <utility>

namespace densecoll {
namespace {

// Each chunk costs a round trip between the host and the GPU.
constexpr int64_t kStagedChunkBytes = 16 << 20;

// The part of the workspace for the connection's own lanes, which is the same on all ranks. In a
// cluster, the rest is for the lanes within the host.
int64_t own_bytes(const Connection& host, int64_t most) {
  const Capabilities& its = host.capabilities();
  if (its.spans_hosts()) most /= 2;
  // Each of two lanes holds what a shared buffer does, as much from the peers, and results.
  if (its.shared_buffers) most = std::min(most, 6 * its.lane_bytes);
  return 2 * lane_bytes_within(most, host.size());
}

Capabilities staged_capabilities(const Connection& host, const StagedConnection::Setup& setup) {
  Capabilities staged = host.capabilities();
  // What is sent must also fit in a shared buffer.
  const int64_t room = staged.shared_buffers ? staged.lane_bytes / host.size() : kAnySize;
  staged.chunk_bytes = staged.contiguous_chunk_bytes = std::min(room, kStagedChunkBytes);
  staged.lane_bytes = own_bytes(host, setup.most_bytes) / 2;
  staged.scratch_bytes = std::min(staged.scratch_bytes, 2 * staged.lane_bytes);
  if (!host.capabilities().spans_hosts()) staged.topology = nullptr;
  staged.least_zero_copy = 0;
  staged.most_zero_copy = setup.device_pointers ? kAnySize : 0;
  staged.shared_buffers = false;
  staged.inlined = {};  // Kernels do not reach the headers.
  if (host.native())
    staged.native.chunk_bytes = staged.native.largest_broadcast = 2 * kStagedChunkBytes;
  // Not every CUDA-aware MPI takes device pointers in its nonblocking collectives.
  staged.native.overlaps = !setup.device_pointers;
  staged.native.preferred = {};  // By default, the GPU's kernels do the arithmetic.
  if (setup.device_pointers) {
    // MVAPICH 4.1 reduces other types on the host, and its reduce_scatter then copies back as much
    // as it was given, past the end of the output.
    staged.native.on_request = ReductionSet([&](Reduction sum) {
      using enum Scalar;
      return host.capabilities().native.on_request.contains(sum) &&
             (sum.scalar == kFloat32 || sum.scalar == kInt32 || sum.scalar == kInt64);
    });
  }
  return staged;
}

}  // namespace

int64_t StagedConnection::workspace_bytes(const Connection& host, int64_t most) {
  return own_bytes(host, most) +
         (host.capabilities().spans_hosts() ? own_bytes(*host.local(), most / 2) : 0);
}

StagedConnection::StagedConnection(Connection& host, Setup setup)
    : Connection(host.rank(), host.size(), staged_capabilities(host, setup)),
      host_(host),
      await_kernels_(setup.await_kernels),
      arena_(setup.workspace.first(2 * capabilities().lane_bytes)) {
  if (host.native()) native_ = this;
  if (!host.capabilities().spans_hosts()) return;
  setup.workspace = setup.workspace.subspan(2 * capabilities().lane_bytes);
  setup.most_bytes /= 2;
  within_host_ = std::make_unique<StagedConnection>(*host.local(), std::move(setup));
  local_ = within_host_.get();
}

// Receives wait too, since an earlier kernel may still be reading where they land. A buffer that
// goes to several peers is copied to a shared one only once.
void StagedConnection::start(Channel lane, std::span<Transfer> transfers) {
  if (!transfers.empty()) await_kernels_();
  const std::byte* copied = nullptr;
  std::byte* copy = nullptr;
  for (Transfer& send : transfers) {
    if (!send.outgoing || !host_.capabilities().shared_buffers) continue;
    if (std::exchange(copied, send.data) != send.data) {
      copy = host_.acquire(lane, send.bytes);
      std::memcpy(copy, send.data, send.bytes);
    }
    send.data = copy;
  }
  host_.start(lane, transfers);
}

void StagedConnection::start_native(Channel lane, const NativeCall& call) {
  await_kernels_();
  host_.native()->start_native(lane, call);
}

void StagedConnection::release(Channel channel) {
  if (channel != kScratch) host_.release(channel);
  arena_.release(channel == kScratch ? 0 : channel);
}

}  // namespace densecoll
