#include "transport/mpi/mpi_connection.h"

#include <array>

#include "base/backoff.h"
#include "transport/mpi/packets.h"
#include "transport/mpi/watch.h"

namespace densecoll::mpi {
namespace {

using namespace std::chrono_literals;

Capabilities capabilities_of(const Library& mpi, int size, int64_t workspace_bytes) {
  // MPI's half types are missing or wrong, and its floating MIN and MAX lose NaNs. The library
  // lists only the types that all MPIs reduce alike.
  const ReductionSet reductions([&](Reduction reduction) {
    const bool floating = reduction.scalar >= Scalar::kFloat32;
    const bool orders = reduction.op == ReduceOp::kMin || reduction.op == ReduceOp::kMax;
    return mpi.datatype(reduction.scalar) != 0 && mpi.op(reduction.op) != 0 &&
           !(floating && orders);
  });
  return {
      .name = "mpi",
      .lane_bytes = lane_bytes_within(workspace_bytes - message_bytes_of(workspace_bytes), size),
      // Large enough to hide a message's latency, and small enough to be in cache when it is used.
      .chunk_bytes = 1 << 20,
      .native = {
          // Reductions allocate scratch in proportion to the call.
          .chunk_bytes = 2 << 20,
          // Open MPI picks Bruck's algorithm even for large blocks, which copies most of the
          // output.
          .largest_all_gather = mpi.open_mpi && size > 2 ? 4 << 20 : kLargestTransfer,
          // MVAPICH sends a large broadcast in eager pieces, all of which a late rank must buffer.
          .largest_broadcast = 2 << 20,
          .preferred = reductions,
          .on_request = reductions,
      }};
}

// On a lane, MPI holds the user's memory and cannot be made to let go. So nothing is thrown there
// once a transfer has begun: an error or a timeout ends the job. Headers and packets are in memory
// of our own, and their waits can be given up.
class MpiConnection final : public HostConnection, private NativeCollectives {
 public:
  MpiConnection(std::shared_ptr<Communicator> communicator, int64_t workspace_bytes,
                const Membership& membership)
      : HostConnection(
            communicator->rank(), communicator->size(),
            capabilities_of(communicator->library(), communicator->size(), workspace_bytes),
            MessageLimits::within(workspace_bytes, communicator->size(), /*polled=*/true),
            membership.threaded),
        communicator_(*communicator),
        runtime_(communicator->runtime()),
        mpi_(communicator->library()),
        packets_(std::make_shared<Packets>(std::move(communicator),
                                           kPacketHeaderBytes + message_limits().inline_bytes)),
        workspace_(2 * capabilities().lane_bytes) {
    native_ = this;
    capabilities_.within_host = membership.within_host;
    set_exchange(
        std::make_shared<HeaderExchange>(Topology::regular(size(), 1), rank(), workspace_bytes));
  }

  // After a failure, MPI may still be sending from the headers.
  ~MpiConnection() override {
    leave_all();
    add_departure([packets = packets_, kept = exchange_] { return packets->depart(); });
  }

  std::byte* acquire(Channel lane, int64_t bytes) override {
    try {
      if (!arena_.has_memory()) arena_ = Arena(workspace_.get());
      return arena_.acquire(lane, bytes);
    } catch (const std::exception& error) {
      runtime_.abort(context().prefix() + error.what());
    }
  }
  void release(Channel lane) override { arena_.release(lane); }

  void start(Channel channel, std::span<Transfer> transfers) override {
    ChannelState& state = channels_[channel];
    const bool is_lane = channel < kHeaderChannel;
    const Tag tag = is_lane ? kChunkTag : channel == kHeaderChannel ? kHeaderTag : kSlotTag;
    // Where data flows one way, a sender could run ahead, and MPI would buffer all that it sent.
    // MPI also searches that backlog for each packet. An exchange of headers ends any such lead.
    if (channel == kHeaderChannel) channels_[0].steps = channels_[1].steps = 0;
    const bool is_paced = is_lane && state.steps % 8 == 7;
    for (const Transfer& transfer : transfers) {
      const auto call = [&](auto function) {
        return function(transfer.data, transfer.bytes, mpi_.byte, transfer.peer, tag,
                        communicator_.handle(), &state.requests.emplace_back(0));
      };
      const int code =
          transfer.outgoing ? call(is_paced ? mpi_.Issend : mpi_.Isend) : call(mpi_.Irecv);
      is_lane ? end_job_on_error(code)
              : mpi_.check(code, transfer.outgoing ? "MPI_Isend" : "MPI_Irecv");
      if (channel < kFirstSendSlot) continue;
      state.chunk = transfer;
      state.steps = ++chunks_;
    }
  }

  void start_native(Channel lane, const NativeCall& call) override {
    const auto block_on = [&](auto function, auto... arguments) {
      const Watch watch = watched();
      end_job_on_error(function(arguments..., communicator_.handle()));
    };
    const auto run = [&](auto blocking, auto nonblocking, auto... arguments) {
      if (!call.overlapped) return block_on(blocking, arguments...);
      end_job_on_error(nonblocking(arguments..., communicator_.handle(),
                                   &channels_[lane].requests.emplace_back(0)));
    };
    const void* const input = call.input ? call.input : mpi_.in_place;
    const Handle type = mpi_.datatype(call.reduction.scalar), op = mpi_.op(call.reduction.op);
    switch (call.kind) {
      case NativeCall::kAllToAll:
        throw std::logic_error("the connection has no native all-to-all");
      case NativeCall::kAllGather:
        return run(mpi_.Allgather, mpi_.Iallgather, input, call.count, mpi_.byte, call.output,
                   call.count, mpi_.byte);
      case NativeCall::kBroadcast:
        return run(mpi_.Bcast, mpi_.Ibcast, call.output, call.count, mpi_.byte, call.root);
      case NativeCall::kReduceScatter:
        if (!call.uneven_counts.empty()) {
          return block_on(mpi_.Reduce_scatter, input, call.output, call.uneven_counts.data(), type,
                          op);
        }
        return run(mpi_.Reduce_scatter_block, mpi_.Ireduce_scatter_block, input, call.output,
                   call.count, type, op);
      case NativeCall::kAllReduce:
        return run(mpi_.Allreduce, mpi_.Iallreduce, input, call.output, call.count, type, op);
      case NativeCall::kReduce:
        return run(mpi_.Reduce, mpi_.Ireduce, input, rank() == call.root ? call.output : nullptr,
                   call.count, type, op, call.root);
    }
  }

  void wait(Channel channel, std::span<Transfer>) override {
    if (channel == kHeaderChannel) return await_headers();
    ChannelState& state = channels_[channel];
    if (state.requests.empty()) return;
    const Watch watch = watched();
    Backoff backoff(100ms);  // Most MPIs move data only while they are polled.
    for (Handle& request : state.requests) {
      for (int done = 0;; backoff.pause()) {
        end_job_on_error(mpi_.Test(&request, &done, mpi_.status_ignore));
        if (done) break;
      }
    }
    state.requests.clear();
    ++state.steps;
  }

  bool test(Channel channel) override {
    ChannelState& state = channels_[channel];
    for (Handle& request : state.requests) {
      if (request != 0 && mpi_.test(request)) request = 0;
    }
    if (std::ranges::any_of(state.requests, std::identity())) return false;
    state.requests.clear();
    state.chunk.owner.reset();
    return true;
  }

  void leave(Service service, const Failure& reason) noexcept override {
    if (reason && service == kCollectives) abandon_collective(*reason);
    HostConnection::leave(service, reason);
    if (reason && service == kMessages) abandon_slots(reason->words);
  }

 private:
  struct ChannelState {
    std::vector<Handle> requests;  // 0 for one that has completed.
    uint64_t steps = 0;            // For a slot, the number of its chunk among those of all slots.
    Transfer chunk{};              // The transfer under way, if the channel is a slot.
  };

  bool post(int peer, Packet::Kind kind, std::span<const std::byte> data) override {
    return packets_->post(peer, kind, data);
  }
  bool fetch(Packet& packet) override { return packets_->fetch(packet); }
  bool flush() override { return packets_->flush(); }
  void announce(const Notice& notice) noexcept override { packets_->announce(notice); }
  // If a rank dies, the launcher ends the job. One that leaves tells only its subscribers.
  Failure loss_of(int peer) override {
    packets_->subscribe(peer);
    return std::nullopt;
  }

  void end_job_on_error(int code) const {
    if (code != 0) runtime_.abort(context().prefix() + "MPI failed: " + mpi_.error_text(code));
  }

  // A rank can give up in the instant in which the last one arrives. Checking for that also answers
  // the failure detector of a rank that has timed out.
  Watch watched() {
    return Watch(runtime_, context(), [this](bool is_overdue) -> Failure {
      if (timed_out_ || !runtime_.threaded()) return timed_out_;
      try {
        control().check(begun());
        if (is_overdue) return stopped_midway(control().find_absent(begun()));
      } catch (const std::exception& error) {
        return fault_of(error);
      }
      return std::nullopt;
    });
  }

  // A peer whose header came during a pause is in the transfer, and must not be left there.
  void await_headers() {
    for (Backoff backoff(2ms); !test(kHeaderChannel);) {
      const Clock::duration waited = backoff.pause();
      if (waited < 1ms || test(kHeaderChannel)) continue;
      control().check(begun());
      if (context().overdue(waited)) {
        context().time_out(never_arrived(control().find_absent(begun())));
      }
    }
  }

  // An error from a GPU can come with transfers under way. The peers start their halves of those
  // before they hear of the error. After a timeout in a cluster's shared memory, they may not.
  void abandon_collective(const Fault& reason) {
    if (reason.kind == Fault::kTimeout) timed_out_ = reason;
    for (Channel lane : {0, 1}) wait(lane, {});
    communicator_.retire();
    std::vector<Handle>& requests = channels_[kHeaderChannel].requests;
    // A step of headers ends with its one receive.
    if (!requests.empty() && requests.back() != 0) mpi_.Cancel(&requests.back());
    for (Handle& request : requests) {
      if (request != 0) mpi_.Request_free(&request);
    }
    requests.clear();
  }

  // A matched transfer cannot be cancelled. MPI may keep what it only reads, and our own staging.
  // Sends are awaited too, since a peer may need this rank's help to complete its receive.
  void abandon_slots(const std::string& reason) {
    communicator_.retire();
    // The newest receive is cancelled first, so that no chunk lands in the place of a later one.
    const auto receives = std::span(channels_).subspan(kFirstReceiveSlot);
    std::ranges::sort(receives, std::greater(), &ChannelState::steps);
    for (ChannelState& slot : receives) {
      if (!slot.requests.empty() && slot.requests[0] != 0) mpi_.Cancel(&slot.requests[0]);
    }
    try {
      for (Backoff backoff(100ms); backoff.pause() < kMpiGrace;) {
        bool done = true;
        for (Channel slot = kFirstSendSlot; slot < kChannels; ++slot) done &= test(slot);
        if (done) return;
      }
    } catch (const std::exception&) {
    }
    for (ChannelState& slot : std::span(channels_).subspan(kFirstSendSlot)) {
      if (slot.requests.empty() || slot.requests[0] == 0) continue;
      if (!slot.chunk.outgoing && !slot.chunk.staged) {
        runtime_.abort(
            "densecoll: MPI is still writing to a tensor that is being received from rank " +
            std::to_string(slot.chunk.peer) + ", after this error: " + reason);
      }
      mpi_.Request_free(&slot.requests[0]);
      new auto(std::move(slot.chunk.owner));
    }
  }

  Communicator& communicator_;  // The packets own it.
  const Runtime& runtime_;
  const Library& mpi_;
  const std::shared_ptr<Packets> packets_;
  HostMemory workspace_;
  Arena arena_;
  std::array<ChannelState, kChannels> channels_;
  uint64_t chunks_ = 0;
  Failure timed_out_;  // This rank's error, if it is leaving after a timeout.
};

}  // namespace

std::shared_ptr<HostConnection> connect(const Runtime& runtime, const Membership& membership,
                                        int64_t workspace_bytes, Timeout timeout) {
  sweep_departures();
  return std::make_shared<MpiConnection>(
      std::make_shared<Communicator>(runtime, membership.parent, membership.ranks, membership.tag,
                                     timeout),
      workspace_bytes, membership);
}

}  // namespace densecoll::mpi
