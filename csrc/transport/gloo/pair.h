#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/connection.h"

namespace densecoll::gloo {

using Handle = c10::intrusive_ptr<c10d::Work>;

enum Tag : int { kHeaderTag, kCollectiveTag, kPacketTag, kSlotTag, kTags };

// Turns what gloo has thrown on a peer's connection into a fault that names the peer.
Fault explain_loss(int peer, const std::exception& error);

// This rank's gloo connection to one peer: a gloo backend of two ranks. gloo's own lazy mode would
// take a device and a thread for each group, and block the first send until the peer had come.
//
// Making a backend blocks too, so a short-lived thread does it, and transfers that are started
// meanwhile are handed to gloo afterwards, in order. The backend has a socket on each interface,
// and a tag's transfers take those in turn. Any thread may use a pair.
class Pair : public std::enable_shared_from_this<Pair> {
 public:
  // How the connecting thread reaches the peer. It may outlive the group, and so must these.
  struct Handshake {
    std::function<void(std::span<const std::byte>)> send_address;
    std::function<void(const Fault&)> send_failure;
  };

  Pair(int rank, int peer, int interfaces) : rank_(rank), peer_(peer), interfaces_(interfaces) {}

  // Starts to connect, on the device of `prototype`. The peer must do the same.
  void connect(c10::intrusive_ptr<c10d::Backend> prototype, Handshake handshake);
  // Takes what the peer's send_address() was given.
  void add_address(std::vector<std::byte> address);
  bool is_connecting();
  // Never blocks or throws. An error comes from the handle's wait().
  Handle start(bool outgoing, std::byte* data, int64_t bytes, Tag tag);
  // Fails the transfers that gloo has not been given, and all later ones. The socket closes once
  // the handles of the others have been dropped.
  void close(const Fault& why);

 private:
  class Deferred;
  class AddressStore;

  void make_backend(c10d::Backend& prototype, const Handshake& handshake);
  Handle start_now(bool outgoing, std::byte* data, int64_t bytes, Tag tag);

  const int rank_;
  const int peer_;
  const int interfaces_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::vector<std::byte>> addresses_;
  std::list<Deferred*> deferred_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  Failure failure_;
  int next_interface_[kTags][2] = {};  // For receives and for sends.
};

}  // namespace densecoll::gloo
