#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "base/context.h"
#include "transport/capabilities.h"

namespace densecoll {

// Transfers on different channels are independent, and different threads may use them. Collectives
// have two lanes, 0 and 1, and a channel for their headers. Each slot for messages is a channel.
using Channel = int;
inline constexpr Channel kHeaderChannel = 2;
inline constexpr Channel kFirstSendSlot = 3;
inline constexpr Channel kFirstReceiveSlot = kFirstSendSlot + kSlots;
inline constexpr int kChannels = kFirstReceiveSlot + kSlots;
// Not for transfers: a two-level algorithm acquires its private memory here, and releases it at its
// end. Meanwhile it must not acquire or release the lanes, unless they are those of local().
inline constexpr Channel kScratch = -1;

// One send or receive, which is never empty and never to this rank itself.
struct Transfer {
  int peer;
  bool outgoing;
  // Where buffers are shared, a receive may leave this null, and is given the sender's buffer. A
  // receive of headers may be given another buffer, which lasts until the next from that peer.
  std::byte* data;
  int64_t bytes;
  // Only for slots: what keeps the memory alive, and whether it is staging or a tensor's own.
  std::shared_ptr<const void> owner{};
  bool staged = false;
};

struct NativeReduction : Reduction {
  double factor = 1;  // This rank's, for PREMUL_SUM.
};

// A call of a library's own collective. Only the addresses differ between ranks.
struct NativeCall {
  enum Kind { kAllGather, kAllToAll, kBroadcast, kReduceScatter, kAllReduce, kReduce };

  Kind kind;
  // Null if the call is in place. Unless NativeCapabilities::in_place, all ranks must choose alike.
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  // Of one rank's block: elements in a reduction, and otherwise bytes.
  int64_t count = 0;
  NativeReduction reduction{};
  int root = 0;
  // Whether the call is nonblocking. MPI does not match blocking collectives with nonblocking ones.
  bool overlapped = false;
  std::vector<int> uneven_counts{};  // For a reduce_scatter over MPI, in place of `count`.

  bool reduces() const { return kind >= kReduceScatter; }
};

// An operand of a reduction that is done in several steps.
struct InlineOperand {
  static constexpr int kPartial = -1;

  const std::byte* data;
  int rank;  // The rank whose packed input this is, or kPartial.
};

// Reduces inline data while the headers travel. add() may be given anything if the ranks disagree.
struct InlineReducer {
  int64_t partial_bytes;  // At most twice InlineLimits::own_bytes.
  std::function<void(std::span<const InlineOperand>, std::byte* partial)> add;
};

// The optional second interface of a connection.
class NativeCollectives {
 public:
  // Replaces Connection::start() in a step.
  virtual void start_native(Channel lane, const NativeCall& call) = 0;

 protected:
  ~NativeCollectives() = default;
};

// This rank's connection to the other ranks of a group, over one transport. A step on a channel is
// acquire(), start() and wait(), and release() ends one or more steps. A step on a lane has at most
// one send and one receive for each peer. In shared memory, all ranks must take the same steps.
//
// A step is started as a whole because NCCL needs it as one group, and because in shared memory one
// buffer then serves all of its readers. One thread at a time may use the collectives' channels.
class Connection {
 public:
  virtual ~Connection() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  const Capabilities& capabilities() const { return capabilities_; }
  NativeCollectives* native() const { return native_; }  // Null if there are none.
  // The connection among the ranks of this host. Null unless there is a Capabilities::topology.
  Connection* local() const { return local_; }

  // Starts a collective. The operation context governs its waits, and must outlive them.
  void begin(const OperationContext& context) {
    context_ = &context;
    ++begun_;
  }

  // Where this rank writes its next header. The input of a small collective follows it inline,
  // within Capabilities::inlined.
  std::span<std::byte> next_header() const { return next_header_; }
  // Gathers every rank's header, with the bytes that it has inline. Throws if the operation times
  // out or is cancelled first.
  virtual void exchange_headers(int64_t /*inline_bytes*/, const InlineReducer* = nullptr) {
    throw std::logic_error("the connection has no headers");
  }
  // Over a network, starts the exchange of a header with no inline data, and returns true. The next
  // call must be exchange_headers(0), except for acquire().
  virtual bool send_header_ahead() { return false; }
  const std::byte* header_from(int rank) const { return headers_[rank]; }
  // After an exchange with a reducer: the partial result of all ranks.
  const std::byte* merged() const { return merged_; }

  // An exchange of any small value in place of a header. header_as() then gives each rank's.
  template <class T>
  void share(const T& mine, int64_t inline_bytes = 0, const InlineReducer* reducer = nullptr) {
    static_assert(sizeof(T) <= kHeaderBytes);
    std::memcpy(next_header().data(), &mine, sizeof mine);
    exchange_headers(inline_bytes, reducer);
  }
  template <class T>
  T header_as(int rank) const {
    T theirs;
    std::memcpy(&theirs, header_from(rank), sizeof theirs);
    return theirs;
  }

  // Declares the most that the next steps will acquire.
  virtual void prepare(int64_t /*staging_bytes*/) {}
  // Returns staging memory, which is valid until release(). Once sent, it must not be written.
  virtual std::byte* acquire(Channel channel, int64_t bytes) = 0;
  // Starts a step without waiting for the peers. wait() must be given the same transfers.
  virtual void start(Channel channel, std::span<Transfer> transfers) = 0;
  // Completes the step, so that later kernels see what has arrived. A connection on a stream only
  // orders the stream, and does not block.
  virtual void wait(Channel channel, std::span<Transfer> transfers) = 0;
  // A lane that has taken no step may be released on one rank alone.
  virtual void release(Channel channel) = 0;

  // For the agreement: whether all headers were the same in the last call that had to be packed.
  bool ranks_were_alike = true;

 protected:
  Connection(int rank, int size, const Capabilities& capabilities)
      : capabilities_(capabilities), rank_(rank), size_(size) {}

  const OperationContext& context() const { return *whole_->context_; }
  uint64_t begun() const { return whole_->begun_; }  // The current collective's number, from 1.

  Capabilities capabilities_;
  NativeCollectives* native_ = nullptr;
  Connection* local_ = nullptr;
  Connection* whole_ = this;  // Or the connection that this one is a part of.
  std::span<std::byte> next_header_;
  std::vector<const std::byte*> headers_;
  const std::byte* merged_ = nullptr;

 private:
  const int rank_;
  const int size_;
  const OperationContext* context_ = nullptr;
  uint64_t begun_ = 0;
};

}  // namespace densecoll
