#include "transport/c10d/nccl_transport.h"

#include <ATen/ops/empty.h>

#include <limits>

namespace densecoll {
namespace {

Profile nccl_profile(const Channel& channel, int64_t lane_bytes) {
  const int size = channel.backend().getSize();
  return {
      .name = "nccl",
      .rank = channel.backend().getRank(),
      .size = size,
      .lane_bytes = lane_bytes,
      .chunk_bytes = lane_bytes,
      // Alone, a rank has only its own kernels to run.
      .native_bytes = size > 1 ? lane_bytes : 0,
      .largest_all_gather = size > 1 ? std::numeric_limits<int64_t>::max() : 0,
      .streamed = true,
  };
}

class NcclGreeter final : public Transport {
 public:
  explicit NcclGreeter(const Channel& channel)
      : Transport({.name = "nccl",
                   .rank = channel.backend().getRank(),
                   .size = channel.backend().getSize()}),
        channel_(channel),
        greetings_(at::empty({size() * int64_t{kRecordBytes}}, at::kByte)) {}

  std::span<std::byte> greeting() override { return {at(greetings_, rank()), kRecordBytes}; }
  void begin(const Task& task) override { timeout_ = task.timeout; }
  void exchange_greetings() override {
    if (size() == 1) return;
    const c10::Device device = channel_.device();
    const c10::Stream stream = c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
    if (find_accelerator(device.type())->is_capturing(stream)) {
      throw Mismatch(
          "this PREMUL_SUM makes the host wait for the other ranks' factors, and so cannot be "
          "captured. Set DENSECOLL_AGREE=always.");
    }
    const at::Tensor all = greetings_.to(device);
    const Channel::Handle work = channel_.all_gather(at(all, rank()), at(all, 0), kRecordBytes,
                                                     {.own_stream = false, .timeout = timeout_});
    if (work) work->wait();
    greetings_.copy_(all);
  }
  const std::byte* greeting_from(int peer) const override { return at(greetings_, peer); }
  Lane& lane(int) override { throw std::logic_error("the transport only carries greetings"); }
  void abandon(const std::string&) noexcept override {}

 private:
  static std::byte* at(const at::Tensor& all, int rank) {
    return static_cast<std::byte*>(all.data_ptr()) + rank * kRecordBytes;
  }

  const Channel channel_;
  const at::Tensor greetings_;
  Timeout timeout_{};
};

}  // namespace

std::shared_ptr<Transport> make_nccl_greeter(const Channel& channel) {
  return std::make_shared<NcclGreeter>(channel);
}

int64_t NcclTransport::lane_bytes(int size, int64_t workspace_bytes) {
  return std::max(workspace_bytes / 2 / kBufferAlignment * kBufferAlignment,
                  least_lane_bytes(size));
}

NcclTransport::NcclTransport(const Channel& channel, const Gpu& gpu,
                             StreamWorkspace::Use& workspace, Transport& host, Timeout timeout,
                             std::shared_ptr<Traffic> traffic, bool& has_met)
    : Layered(nccl_profile(channel, workspace.lane_bytes()), host, std::move(traffic)),
      channel_(channel),
      has_met_(has_met),
      gpu_(gpu),
      timeout_(timeout),
      lanes_{{*this, workspace, 0}, {*this, workspace, 1}} {}

void NcclTransport::exchange_greetings() {
  spoken_ = true;
  Layered::exchange_greetings();
}

void meet_over_nccl(const Channel& channel, const Gpu& gpu, Timeout timeout, bool& has_met) {
  if (has_met || channel.backend().getSize() == 1) return;
  const c10::Storage byte = gpu.allocate(1);
  const Channel::Handle work = channel.broadcast(static_cast<std::byte*>(byte.mutable_data()), 1, 0,
                                                 {.own_stream = false, .timeout = timeout});
  if (work) work->wait();
  has_met = true;
}

NcclTransport::NcclLane::NcclLane(NcclTransport& transport, StreamWorkspace::Use& workspace,
                                  int index)
    : transport_(transport), workspace_(workspace), index_(index) {}

std::byte* NcclTransport::NcclLane::borrow(int64_t bytes) {
  transport_.traffic()->staged += bytes;
  return workspace_.borrow(index_, bytes);
}

void NcclTransport::NcclLane::note_transfer(const std::byte* data, int64_t bytes) const {
  if (!workspace_.has_lent(data)) transport_.traffic()->passed_through += bytes;
}

// On NCCL's own stream a transfer overlaps the packing of the next chunk. On ours it costs no
// event.
Channel::Manner NcclTransport::NcclLane::manner(Overlapped overlapped) const {
  return {overlapped == Overlapped::kYes, transport_.timeout_};
}

void NcclTransport::NcclLane::send(int peer, const std::byte* data, int64_t bytes) {
  note_transfer(data, bytes);
  messages_.push_back({peer, const_cast<std::byte*>(data), bytes, /*outgoing=*/true});
}

void NcclTransport::NcclLane::receive(int peer, std::byte* into, int64_t bytes) {
  received_.resize(transport_.size());
  received_[peer] = into ? into : borrow(bytes);
  note_transfer(received_[peer], bytes);
  messages_.push_back({peer, received_[peer], bytes, /*outgoing=*/false});
}

const std::byte* NcclTransport::NcclLane::received(int peer) const {
  return received_.empty() ? nullptr : received_[peer];
}

void NcclTransport::NcclLane::all_gather(const std::byte* mine, std::byte* all, int64_t bytes_each,
                                         Overlapped overlapped) {
  note_transfer(all, bytes_each * transport_.size());
  if (mine && workspace_.has_lent(all)) note_transfer(mine, bytes_each);
  work_ = transport_.speak().all_gather(mine ? mine : all + transport_.rank() * bytes_each, all,
                                        bytes_each, manner(overlapped));
}

void NcclTransport::NcclLane::broadcast(std::byte* data, int64_t bytes, int root,
                                        Overlapped overlapped) {
  note_transfer(data, bytes);
  work_ = transport_.speak().broadcast(data, bytes, root, manner(overlapped));
}

void NcclTransport::NcclLane::reduce_scatter(const std::byte* all, std::byte* mine,
                                             int64_t count_each, NativeReduction reduction,
                                             Overlapped overlapped) {
  const int64_t bytes = count_each * width(reduction.scalar);
  note_transfer(all, bytes * transport_.size());
  if (workspace_.has_lent(all)) note_transfer(mine, bytes);
  work_ = transport_.speak().reduce_scatter(all, mine, count_each, reduction, manner(overlapped));
}

void NcclTransport::NcclLane::all_reduce(std::byte* data, int64_t count, NativeReduction reduction,
                                         Overlapped overlapped) {
  note_transfer(data, count * width(reduction.scalar));
  work_ = transport_.speak().all_reduce(data, count, reduction, manner(overlapped));
}

void NcclTransport::NcclLane::reduce(const std::byte*, std::byte* result, int64_t count,
                                     NativeReduction reduction, int root, Overlapped overlapped) {
  note_transfer(result, count * width(reduction.scalar));
  work_ = transport_.speak().reduce(result, count, reduction, root, manner(overlapped));
}

void NcclTransport::NcclLane::launch() {
  if (!messages_.empty()) work_ = transport_.speak().exchange(std::exchange(messages_, {}));
}

void NcclTransport::NcclLane::wait() {
  launch();
  if (work_ && transport_.gpu_.prevents(Hazard::kTransfer)) work_->wait();
  work_.reset();
}

}  // namespace densecoll
