#include "transport/nccl/nccl_connection.h"

#include <ATen/ops/empty.h>

#include <cstring>
#include <ranges>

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
                         .in_place = true,
                         .preferred = ReductionSet(C10dAdapter::nccl_reduces)};
  for (int host = 0; host < topology.hosts(); ++host) {
    const int64_t ranks = std::ssize(topology.ranks_on(host));
    int64_t& most = capabilities.native.pairs_across_link;
    most = std::max(most, ranks * (size - ranks));
  }
  return capabilities;
}

}  // namespace

NcclConnection::Communicator::Communicator(c10::intrusive_ptr<c10d::Backend> backend,
                                           const Gpu& gpu, const Topology& topology,
                                           int64_t workspace_bytes)
    : nccl(backend, gpu.device()),
      gpu(gpu),
      capabilities(nccl_capabilities(topology, workspace_bytes)) {}

NcclConnection::NcclConnection(Communicator& communicator, const Setup& setup)
    : Connection(communicator.nccl.backend().getRank(), communicator.nccl.backend().getSize(),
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
  if (!std::exchange(has_sent_, true) && setup_.before_sending) setup_.before_sending();
}

void NcclConnection::exchange_headers(int64_t) {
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
  gpu.await(Hazard::kInputs, Event(gpu.current_stream()), context());
  const at::Tensor all = all_headers_.to(gpu.device());
  const NativeCall call{NativeCall::kAllGather, nullptr, static_cast<std::byte*>(all.data_ptr()),
                        kHeaderBytes};
  C10dAdapter::join(
      communicator_.nccl.start({&call, 1}, {.own_stream = false, .timeout = setup_.timeout}));
  gpu.await(Hazard::kTransfer, Event(gpu.current_stream()), context());
  all_headers_.copy_(all);
}

// Making the communicator needs every rank, so a rank that may have nothing to move first takes
// part in a broadcast of one byte.
void NcclConnection::prepare(int64_t staging_bytes, bool some_may_be_idle) {
  setup_.workspace.reserve(staging_bytes);
  if (!some_may_be_idle || communicator_.exists || size() == 1) return;
  const c10::Storage byte = communicator_.gpu.allocate(1);
  const NativeCall call{NativeCall::kBroadcast, nullptr,
                        static_cast<std::byte*>(byte.mutable_data()), 1};
  note_sending();
  C10dAdapter::join(
      communicator_.nccl.start({&call, 1}, {.own_stream = false, .timeout = setup_.timeout}));
  communicator_.exists = true;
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
  std::vector<C10dAdapter::Message> messages;
  for (const Transfer& each : transfers) {
    messages.push_back({each.peer, each.data, each.bytes, each.outgoing, allocation_of(each.data)});
  }
  note_sending();
  if (setup_.single_messages) return note_work(lane, communicator_.nccl.start(messages.front()));
  communicator_.exists = true;
  note_work(lane, communicator_.nccl.exchange(messages));
}

// On NCCL's own stream a transfer overlaps the packing of the next chunk. On ours it costs no
// event.
void NcclConnection::start_native(Channel lane, std::span<const NativeCall> calls) {
  note_sending();
  communicator_.exists = true;
  const bool own_stream = calls.front().overlapped || setup_.keeps_works;
  note_work(lane, communicator_.nccl.start(calls, {own_stream, setup_.timeout}));
}

void NcclConnection::note_work(Channel lane, C10dAdapter::Handle work) {
  if (work && setup_.keeps_works) works_.push_back(work);
  pending_[lane] = std::move(work);
}

void NcclConnection::wait(Channel lane, std::span<Transfer>) {
  if (communicator_.gpu.prevents(Hazard::kTransfer)) C10dAdapter::join(pending_[lane]);
  pending_[lane].reset();
}

}  // namespace densecoll
