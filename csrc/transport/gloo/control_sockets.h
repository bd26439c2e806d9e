#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/errors.h"

namespace densecoll::gloo {

// Where a rank listens for one group. The random token keeps out whoever else finds that port.
struct Endpoint {
  std::string host;  // Numeric.
  int port;
  uint64_t token;
  bool is_local;   // On this rank's host, where a refusal can only mean that the peer has gone.
  int interfaces;  // The number of gloo's devices, which is the same on all ranks.
};

// Plain TCP sockets between the ranks of a group, each opened when it is first needed. gloo cannot
// do this itself, since it connects two ranks only while both ask for it.
//
// Frames to one peer keep their order. Two ranks that open sockets to each other at the same moment
// keep both, and each writes to its own. One thread calls receive(), and any may call the rest.
class ControlSockets {
 public:
  // The kinds of frames that receive() makes up. Callers use those from 0.
  enum : int32_t {
    kOpened = -1,  // The peer has opened a socket to this rank.
    kClosed = -2,  // Nothing more comes from the peer, or reaches it. The data is a Notice.
  };
  struct Frame {
    int peer;
    int32_t kind;
    std::vector<std::byte> data;
  };

  // Duplicates `listener`, a socket that listens at this rank's endpoint. Throws std::system_error.
  ControlSockets(int listener, int rank, std::vector<Endpoint> endpoints, size_t longest_frame);
  ~ControlSockets();

  // Starts to connect, unless there is a socket already. Returns why it cannot.
  Failure open(int peer);
  // Whether this rank has ever lacked a descriptor for a socket.
  bool is_short() const { return is_short_; }
  // Never blocks. The frame is dropped if there is no socket to the peer.
  void send(int peer, int32_t kind, std::span<const std::byte> data = {});
  // Also accepts sockets, and writes what send() could not. Waits without limit if given -1.
  std::vector<Frame> receive(int most_milliseconds);
  // Closes the sockets, also if a forked child holds them, and makes receive() return at once.
  void close();

 private:
  static constexpr int32_t kTurnedAway = -3;  // The only frame from a rank that lacks descriptors.

  struct Head {
    int32_t kind;
    uint32_t bytes;
  };
  // The data of a socket's first frame.
  struct Hello {
    uint64_t token;  // The receiver's.
    int64_t sender;
  };
  struct Socket {
    int peer = -1;  // Unknown until an accepted socket has said hello.
    std::vector<std::byte> unread{}, unwritten{};
    int error = 0;
    bool is_connected = true;
  };

  bool watch(int descriptor);
  Fault explain(const Socket& socket) const;
  void accept_all();
  void write(int descriptor);
  void read(int descriptor);
  void parse(int descriptor);
  void drop(int descriptor);
  void drop_broken();

  const int rank_;
  const std::vector<Endpoint> endpoints_;
  const size_t longest_frame_;
  int epoll_ = -1;
  int listener_ = -1;
  int reserve_ = -1;  // Is closed when no descriptor is left with which to turn a peer away.
  std::atomic<bool> is_short_{false};

  std::mutex mutex_;
  std::map<int, Socket> sockets_;  // By descriptor.
  std::map<int, int> writers_;     // The descriptor that each peer's frames are written to.
  std::vector<int> broken_;
  std::vector<Frame> arrived_;
  bool has_backlog_ = false;  // accept() has failed, as for want of descriptors.
  bool is_closed_ = false;
};

}  // namespace densecoll::gloo
