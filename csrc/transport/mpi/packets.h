#pragma once

#include <memory>
#include <vector>

#include "transport/control_channel.h"
#include "transport/mpi/communicator.h"
#include "transport/mpi/departures.h"

namespace densecoll::mpi {

// Carries one rank's packets as MPI messages in memory of its own. One thread at a time may use it.
//
// A failure is announced to all ranks. Other notices go only to subscribers: the neighbours in the
// exchange of headers, and every peer that a packet has gone to or come from. The communicator can
// be freed once the subscribers' last notices are in, since no message is in flight then.
class Packets {
 public:
  Packets(std::shared_ptr<Communicator> communicator, int64_t longest);

  bool post(int peer, Packet::Kind kind, std::span<const std::byte> data);
  bool fetch(Packet& packet);
  bool flush();
  void announce(const Notice& notice) noexcept;
  // Asks for the peer's notices.
  void subscribe(int peer);

  // After this rank's last notice: receives what is still to come.
  Departure depart() noexcept;

 private:
  // Precedes each fragment's data.
  struct Frame {
    int32_t sender;
    Packet::Kind kind;
    int32_t bytes;
    int16_t is_first, is_last;
  };
  struct Outgoing {
    int peer;
    std::vector<std::byte> data;
    Handle request = 0;
  };
  struct Peer {
    bool is_neighbour = false;
    bool is_subscriber = false;
    bool has_left = false;
    int unfinished_sends = 0;
    std::vector<std::byte> fragments;  // Of the packet that is arriving.
  };

  void send(int peer, Packet::Kind kind, std::span<const std::byte> data);
  std::optional<Frame> receive();
  void add_subscriber(int peer);

  const std::shared_ptr<Communicator> communicator_;
  const Library& mpi_;
  const int64_t longest_;
  std::vector<Peer> peers_;
  std::vector<Outgoing> outgoing_;
  std::vector<std::byte> incoming_;
  Handle receiving_ = 0;
  std::vector<std::vector<std::byte>> notices_;  // This rank's so far, for later subscribers.
};

}  // namespace densecoll::mpi
