#include "transport/nccl/nccl_connection.h"

#include <ATen/ops/empty.h>

#include <cstring>
#include <ranges>

#include "transport/nccl/nccl_types.h"

namespace densecoll {
namespace {

// A group of one rank needs no native collectives, and runs only densecoll's kernels.
Capabilities nccl_capabilities(const Topology& topology, int64_t workspace_bytes) {
  const int size = topology.size();
  const int64_t lane_bytes = lane_bytes_within(workspace_bytes, size);
  Capabilities capabilities{
      .name = "nccl", .lane_bytes = lane_bytes, .chunk_bytes = lane_bytes, .on_stream = true};
  if (size == 1) return capabilities;
  capabilities.native = {.chunk_bytes = lane_bytes,
                         .largest_all_gather = kAnySize,
                         .largest_broadcast = kAnySize,
                         .always_best = true,
                         .has_all_to_all = true,
                         .in_place = true,
                         .preferred = ReductionSet(nccl_reduces)};
  for (int host = 0; host < topology.hosts(); ++host) {
    const int64_t ranks = std::ssize(topology.ranks_on(host));
    int64_t& most = capabilities.native.pairs_across_link;
    most = std::max(most, ranks * (size - ranks));
  }
  return capabilities;
}

at::ScalarType type_for_moving(Scalar scalar) {
  return nccl_moves(scalar) ? torch_type(scalar) : at::kByte;
}

}  // namespace

NcclConnection::Handle as_one_group(c10d::Backend& nccl, c10::function_ref<void()> post) {
  nccl.startCoalescing();
  try {
    post();
  } catch (...) {
    nccl.endCoalescing();  // An open group would swallow this thread's later NCCL calls.
    throw;
  }
  return nccl.endCoalescing();
}

NcclConnection::Communicator::Communicator(c10::intrusive_ptr<c10d::Backend> nccl, const Gpu& gpu,
                                           const Topology& topology, int64_t workspace_bytes)
    : nccl(std::move(nccl)), gpu(gpu), capabilities(nccl_capabilities(topology, workspace_bytes)) {}

NcclConnection::NcclConnection(Communicator& communicator, const Setup& setup)
    : Connection(communicator.nccl->getRank(), communicator.nccl->getSize(),
                 communicator.capabilities),
      communicator_(communicator),
      setup_(setup) {
  native_ = this;
  next_header_ = own_header_;
}

NcclConnection::~NcclConnection() {
  try {
    for (Channel lane : {0, 1}) wait(lane);
  } catch (const std::exception&) {
    setup_.workspace.leak();
  }
}

void NcclConnection::note_sending() {
  if (!std::exchange(has_sent_, true)) setup_.before_sending();
}

void NcclConnection::exchange_headers(int64_t, const InlineReducer*) {
  note_sending();
  const Gpu& gpu = communicator_.gpu;
  all_headers_ = at::empty({size() * int64_t{kHeaderBytes}}, at::kByte);
  auto* const on_host = static_cast<std::byte*>(all_headers_.data_ptr());
  std::ranges::copy(own_header_, on_host + rank() * kHeaderBytes);
  headers_.resize(size());
  for (int peer = 0; peer < size(); ++peer) headers_[peer] = on_host + peer * kHeaderBytes;
  if (size() == 1) return;
  if (gpu.is_capturing()) {
    throw Mismatch(
        "this PREMUL_SUM makes the host wait for the other ranks' factors, and so cannot be "
        "captured. Set DENSECOLL_AGREE=always.");
  }
  // The two copies would wait for the stream with no deadline.
  Event(gpu.current_stream()).await(context());
  const at::Tensor all = all_headers_.to(gpu.device());
  const NativeCall call{NativeCall::kAllGather, nullptr, static_cast<std::byte*>(all.data_ptr()),
                        kHeaderBytes};
  join(call_nccl(call, Scalar::kUInt8, /*on_nccls_stream=*/false));
  Event(gpu.current_stream()).await(context());
  all_headers_.copy_(all);
}

// Making the communicator needs every rank. One that has had nothing to move takes part by a
// message to itself, which no peer has to match.
std::vector<NcclConnection::Handle> NcclConnection::finish() {
  note_sending();
  if (!communicator_.exists && size() > 1) {
    const at::Tensor bytes =
        at::empty({2}, at::device(communicator_.gpu.device()).dtype(at::kByte));
    std::vector sent{bytes[0]}, received{bytes[1]};
    join(as_one_group(*communicator_.nccl, [&] {
      communicator_.nccl->send(sent, rank(), 0);
      communicator_.nccl->recv(received, rank(), 0);
    }));
    communicator_.exists = true;
  }
  return std::move(works_);
}

const std::byte* NcclConnection::allocation_of(const std::byte* data) {
  if (const std::byte* const staging = setup_.workspace.allocation_of(data)) return staging;
  if (storages_.empty()) {
    for (const at::Tensor& tensor : setup_.tensors | std::views::join) {
      storages_.push_back(static_cast<const std::byte*>(tensor.storage().data()));
    }
    std::ranges::sort(storages_);
  }
  return *std::prev(std::ranges::upper_bound(storages_, data));
}

void NcclConnection::start(Channel lane, std::span<Transfer> transfers) {
  if (transfers.empty()) return;
  note_sending();
  communicator_.exists = true;
  c10d::Backend& nccl = *communicator_.nccl;
  const at::ScalarType type = type_for_moving(setup_.scalar);
  note_work(lane, as_one_group(nccl, [&] {
              for (const Transfer& each : transfers) {
                const int64_t count = each.bytes / c10::elementSize(type);
                std::vector one{borrow(each.data, count, type, communicator_.gpu.device(),
                                       allocation_of(each.data))};
                each.outgoing ? nccl.send(one, each.peer, 0) : nccl.recv(one, each.peer, 0);
              }
            }));
}

// On NCCL's own stream a transfer overlaps the packing of the next chunk. On ours it costs no
// event.
void NcclConnection::start_native(Channel lane, const NativeCall& call) {
  note_sending();
  communicator_.exists = true;
  note_work(lane, call_nccl(call, setup_.scalar, call.overlapped || setup_.keeps_works));
}

NcclConnection::Handle NcclConnection::call_nccl(const NativeCall& call, Scalar moved,
                                                 bool on_nccls_stream) const {
  const at::ScalarType type =
      call.reduces() ? torch_type(call.reduction.scalar) : type_for_moving(moved);
  const int64_t count = call.reduces() ? call.count : call.count / c10::elementSize(type);
  const auto wrap = [&](const std::byte* data, int blocks) {
    return borrow(data, blocks * count, type, communicator_.gpu.device(), data);
  };
  const auto with = [&](auto options) {
    options.asyncOp = on_nccls_stream;
    options.timeout = setup_.timeout;
    if constexpr (requires { options.reduceOp; }) {
      options.reduceOp = torch_op(call.reduction.op, call.reduction.factor);
    }
    if constexpr (requires { options.rootRank; }) options.rootRank = call.root;
    return options;
  };
  c10d::Backend& nccl = *communicator_.nccl;
  const bool gathers = call.kind == NativeCall::kAllGather || call.kind == NativeCall::kAllToAll;
  std::vector output{wrap(call.output, gathers ? size() : 1)};
  at::Tensor input;
  std::vector<int64_t> equal_splits;
  switch (call.kind) {
    case NativeCall::kAllGather:
      input = wrap(call.input ? call.input : call.output + rank() * call.count, 1);
      return nccl._allgather_base(output[0], input, with(c10d::AllgatherOptions()));
    case NativeCall::kAllToAll:
      input = wrap(call.input, size());
      return nccl.alltoall_base(output[0], input, equal_splits, equal_splits,
                                with(c10d::AllToAllOptions()));
    case NativeCall::kReduceScatter:
      input = wrap(call.input, size());
      return nccl._reduce_scatter_base(output[0], input, with(c10d::ReduceScatterOptions()));
    case NativeCall::kAllReduce:
      return nccl.allreduce(output, with(c10d::AllreduceOptions()));
    case NativeCall::kReduce:
      return nccl.reduce(output, with(c10d::ReduceOptions()));
    case NativeCall::kBroadcast:
      return nccl.broadcast(output, with(c10d::BroadcastOptions()));
  }
  __builtin_unreachable();
}

void NcclConnection::note_work(Channel lane, Handle work) {
  if (work && setup_.keeps_works) works_.push_back(work);
  pending_[lane] = std::move(work);
}

void NcclConnection::wait(Channel lane, std::span<Transfer>) {
  join(std::exchange(pending_[lane], {}));
}

}  // namespace densecoll
