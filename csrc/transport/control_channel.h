#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/context.h"

namespace densecoll {

class HostConnection;

// The kinds of traffic that share a host's connection. A rank ends each separately, since its
// messages may outlast its collectives and the other way round.
enum Service : uint8_t { kCollectives = 1, kMessages = 2, kAllServices = 3 };

// A small message that is copied. Packets keep their order between two ranks.
struct Packet {
  enum Kind : int32_t {
    kMessage,    // A small message with its data, for the progress engine.
    kHandshake,  // Any other packet of the progress engine's. It holds no tensor's data.
    kCallCheck,  // Describes messages on NCCL, for the MessageCheck.
    kNotice,     // Holds a Notice.
    kPresent,    // The sender is waiting in a collective, and some rank has timed out.
    kSubscribe,  // The sender wants the receiver's notices.
  };

  int sender = 0;
  Kind kind = kMessage;
  std::vector<std::byte> data;
};

// What a rank tells its peers when it ends a service, in good order or after a failure.
struct Notice {
  static constexpr int kMostPerRank = 3;
  static constexpr size_t kLeastBytes = 3 * sizeof(uint64_t);
  static constexpr size_t kMostBytes = kLeastBytes + kLongestReason;

  uint64_t ended = 0;  // All the services that the rank has ended so far.
  // If this notice ends its collectives, the first that it will not complete. Otherwise 0.
  uint64_t first_incomplete = 0;
  Failure reason;  // Nothing unless the rank gives the group up.

  bool is_last() const { return ended == kAllServices; }
  std::vector<std::byte> encode() const;
  static Notice decode(const Packet& packet);
};

// Tells a group's ranks who has left, who has given up and why, and who is alive. Its protocol is
// the same on every transport. All packets pass through it, so whichever thread polls finds the
// notices, and keeps the other packets for their readers. Any thread may call it.
class ControlChannel {
 public:
  ControlChannel(HostConnection& connection, int rank, int size);

  // Returns false if there is no room now. A packet to a rank that has gone may vanish.
  bool post(int peer, Packet::Kind kind, std::span<const std::byte> data);
  // Whether the packets that were posted need no more polling to arrive.
  bool is_flushed();
  // Takes the progress engine's next packet, if one has come. Throws if a rank has given up.
  bool fetch_message(Packet& packet);
  std::vector<Packet> fetch_call_checks();

  // Tells the peers, without waiting for them. Only a service's first call counts. With a reason,
  // the group fails on all ranks.
  void end(Service service, const Failure& reason, uint64_t first_incomplete = 0) noexcept;

  // Sends a notice over one part of the connection alone.
  void tell(HostConnection& part, const Notice& notice) noexcept;

  // Why the group is out of use, if this rank or another has given it up.
  Failure failure();
  // Why a peer will never take part in the service again, if it has ended that or has died. Its
  // last packets may still be on their way. Asking costs a system call or a packet.
  Failure fate(int peer, Service service);

  // The rest is for the waits of the collective with this number.
  //
  // Throws if some rank will never complete the collective. Also answers a peer's find_absent().
  void check(uint64_t collective);
  // The failure detector. The rank that a wait is for may be waiting too, so a rank that has timed
  // out asks all the others, and returns those that are not waiting in the group.
  std::vector<int> find_absent(uint64_t collective);
  // If another rank has timed out, throws its error as soon as that comes.
  void await_failure_detector(uint64_t collective);

 private:
  struct Peer {
    uint8_t ended = 0;
    bool is_present = false;
    bool knows_we_are_present = false;
  };
  // The earliest collective that some rank will not complete.
  struct Ending {
    uint64_t collective = UINT64_MAX;
    Failure why;
  };
  using Lock = std::unique_lock<std::mutex>;

  bool receive(Packet& packet);
  void poll();
  void note(int sender, const Notice& notice);
  void say_present(int peer);
  Timeout patience() const { return Timeout(250 + peers_.size()); }

  HostConnection& connection_;

  std::mutex mutex_;  // Also guards the connection's packets.
  std::vector<Peer> peers_;
  std::deque<Packet> messages_;
  std::vector<Packet> call_checks_;
  uint8_t ended_ = 0;
  Failure failure_;
  Ending first_failure_;
  Ending first_departure_;
  bool is_failure_announced_ = false;  // All ranks have been sent a notice of a failure.
  bool has_timed_out_ = false;         // Some rank is running the failure detector.
};

}  // namespace densecoll
