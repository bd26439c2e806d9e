#include "transport/gloo/control_sockets.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <system_error>
#include <utility>

#include "transport/control_channel.h"
#include "transport/gloo/descriptors.h"

namespace densecoll::gloo {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

void append(std::vector<std::byte>& to, const auto& value) {
  const auto bytes = std::as_bytes(std::span(&value, 1));
  to.insert(to.end(), bytes.begin(), bytes.end());
}

}  // namespace

ControlSockets::ControlSockets(int listener, int rank, std::vector<Endpoint> endpoints,
                               size_t longest_frame)
    : rank_(rank), endpoints_(std::move(endpoints)), longest_frame_(longest_frame) {
  if ((epoll_ = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
      (listener_ = fcntl(listener, F_DUPFD_CLOEXEC, 0)) < 0 ||
      fcntl(listener_, F_SETFL, O_NONBLOCK) != 0 || !watch(listener_)) {
    const int error = errno;
    for (int descriptor : {epoll_, listener_}) ::close(descriptor);
    throw std::system_error(error, std::generic_category(), "cannot listen");
  }
  reserve_ = fcntl(epoll_, F_DUPFD_CLOEXEC, 0);
}

ControlSockets::~ControlSockets() {
  close();
  for (int descriptor : {listener_, reserve_, epoll_}) ::close(descriptor);
}

void ControlSockets::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  shutdown(listener_, SHUT_RDWR);  // This also wakes epoll_wait().
  while (!sockets_.empty()) drop(sockets_.begin()->first);
  writers_.clear();
}

// Events are edge-triggered, so a socket that has room again needs no change of its mask.
bool ControlSockets::watch(int descriptor) {
  const int on = 1;
  setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  epoll_event event{.events = EPOLLIN | EPOLLOUT | EPOLLET, .data = {.fd = descriptor}};
  return epoll_ctl(epoll_, EPOLL_CTL_ADD, descriptor, &event) == 0;
}

void ControlSockets::drop(int descriptor) {
  epoll_ctl(epoll_, EPOLL_CTL_DEL, descriptor, nullptr);
  shutdown(descriptor, SHUT_RDWR);
  ::close(descriptor);
  sockets_.erase(descriptor);
}

Fault ControlSockets::explain(const Socket& socket) const {
  if (is_short_) return lacks_descriptors(rank_);
  if (socket.error == EMFILE) return lacks_descriptors(socket.peer);
  const Endpoint& to = endpoints_[socket.peer];
  if (socket.error == ECONNREFUSED ? to.is_local
                                   : socket.error == ECONNRESET || socket.error == EPIPE) {
    return has_left(socket.peer, Fault::kDisconnected);
  }
  return "rank " + std::to_string(rank_) +
         (socket.is_connected ? " lost its connection to rank " : " cannot connect to rank ") +
         std::to_string(socket.peer) + " at " + to.host + ", port " + std::to_string(to.port) +
         ": " + std::generic_category().message(socket.error) +
         ". If that rank is running, check the firewall, or choose another network with "
         "GLOO_SOCKET_IFNAME.";
}

Failure ControlSockets::open(int peer) {
  const std::lock_guard lock(mutex_);
  if (is_closed_ || writers_.contains(peer)) return std::nullopt;
  const Endpoint& to = endpoints_[peer];
  const auto failure = [&](int error) {
    return explain({.peer = peer, .error = error, .is_connected = false});
  };
  if (!has_spare_descriptors()) is_short_ = true;
  if (is_short_) return lacks_descriptors(rank_);
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  if (getaddrinfo(to.host.c_str(), std::to_string(to.port).c_str(), &hints, &found) != 0) {
    return failure(EADDRNOTAVAIL);
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> address(found, freeaddrinfo);
  const int descriptor = socket(address->ai_family, SOCK_STREAM | kSocketFlags, 0);
  if (descriptor < 0 ||
      (::connect(descriptor, address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS) ||
      !watch(descriptor)) {
    const int error = errno;
    ::close(descriptor);
    if (error == EMFILE) is_short_ = true;
    return failure(error);
  }
  writers_[peer] = descriptor;
  Socket& socket = sockets_[descriptor] = {.peer = peer, .is_connected = false};
  append(socket.unwritten, Head{kOpened, sizeof(Hello)});
  append(socket.unwritten, Hello{to.token, rank_});
  return std::nullopt;
}

void ControlSockets::send(int peer, int32_t kind, std::span<const std::byte> data) {
  const std::lock_guard lock(mutex_);
  const auto writer = writers_.find(peer);
  if (writer == writers_.end()) return;
  std::vector<std::byte>& unwritten = sockets_.at(writer->second).unwritten;
  append(unwritten, Head{kind, static_cast<uint32_t>(data.size())});
  unwritten.insert(unwritten.end(), data.begin(), data.end());
  write(writer->second);
}

// After an error, epoll reports the socket, and read() finds it closed.
void ControlSockets::write(int descriptor) {
  Socket& socket = sockets_.at(descriptor);
  std::vector<std::byte>& bytes = socket.unwritten;
  while (!bytes.empty() && socket.error == 0) {
    const ssize_t count = ::send(descriptor, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && errno == EAGAIN) return;
    if (count < 0) socket.error = errno;
    if (count <= 0) continue;
    socket.is_connected = true;
    bytes.erase(bytes.begin(), bytes.begin() + count);
  }
}

void ControlSockets::read(int descriptor) {
  Socket& socket = sockets_.at(descriptor);
  for (std::byte buffer[4096]; socket.error != EPROTO;) {
    const ssize_t count = recv(descriptor, buffer, sizeof buffer, 0);
    if (count < 0 && errno == EAGAIN) break;
    if (count <= 0) {
      if (socket.error == 0) socket.error = count < 0 ? errno : ECONNRESET;
      break;
    }
    socket.unread.insert(socket.unread.end(), buffer, buffer + count);
    parse(descriptor);
  }
  if (socket.error != 0) broken_.push_back(descriptor);
}

void ControlSockets::parse(int descriptor) {
  Socket& socket = sockets_.at(descriptor);
  std::vector<std::byte>& bytes = socket.unread;
  for (Head head; bytes.size() >= sizeof head;) {
    std::memcpy(&head, bytes.data(), sizeof head);
    const bool is_first = socket.peer < 0;
    if (!is_first && head.kind == kTurnedAway) {
      socket.error = EMFILE;
      return;
    }
    if (is_first ? head.kind != kOpened || head.bytes != sizeof(Hello)
                 : head.kind < 0 || head.bytes > longest_frame_) {
      socket.error = EPROTO;
      return;
    }
    if (bytes.size() < sizeof head + head.bytes) return;
    const auto data = bytes.begin() + sizeof head;
    if (is_first) {
      Hello hello;
      std::memcpy(&hello, &*data, sizeof hello);
      if (hello.token != endpoints_[rank_].token || hello.sender < 0 ||
          hello.sender >= std::ssize(endpoints_) || hello.sender == rank_) {
        socket.error = EPROTO;
        return;
      }
      socket.peer = hello.sender;
      writers_.emplace(socket.peer, descriptor);
    }
    arrived_.push_back({socket.peer, head.kind, {data, data + head.bytes}});
    bytes.erase(bytes.begin(), data + head.bytes);
  }
}

void ControlSockets::accept_all() {
  has_backlog_ = false;
  for (pollfd waiting{listener_, POLLIN, 0}; poll(&waiting, 1, 0) > 0;) {
    const bool turns_away = !has_spare_descriptors();
    if (turns_away) {
      is_short_ = true;
      ::close(std::exchange(reserve_, -1));
    }
    const int descriptor = accept4(listener_, nullptr, nullptr, kSocketFlags);
    if (descriptor < 0) {
      has_backlog_ = errno != EAGAIN;
      return;
    }
    sockets_[descriptor] = {};
    const Head refusal{kTurnedAway, 0};
    if (turns_away) ::send(descriptor, &refusal, sizeof refusal, MSG_NOSIGNAL);
    !turns_away&& watch(descriptor) ? read(descriptor) : drop(descriptor);
  }
}

// A peer's last frames may be in its other socket, and that may not have been accepted yet.
void ControlSockets::drop_broken() {
  if (!broken_.empty()) accept_all();
  while (!broken_.empty()) {
    const auto found = sockets_.find(broken_.back());
    broken_.pop_back();
    if (found == sockets_.end()) continue;
    const int peer = found->second.peer;
    const Notice why{.reason = peer < 0 ? Failure() : explain(found->second)};
    drop(found->first);
    if (peer < 0) continue;
    for (auto next = sockets_.begin(); next != sockets_.end();) {
      const auto& [descriptor, socket] = *next++;
      if (socket.peer != peer) continue;
      read(descriptor);
      drop(descriptor);
    }
    writers_.erase(peer);
    arrived_.push_back({peer, kClosed, why.encode()});
  }
}

std::vector<ControlSockets::Frame> ControlSockets::receive(int most_milliseconds) {
  constexpr int kMostEvents = 64, kRetryMilliseconds = 50;
  epoll_event events[kMostEvents];
  if (has_backlog_ && most_milliseconds < 0) most_milliseconds = kRetryMilliseconds;
  const int count = epoll_wait(epoll_, events, kMostEvents, most_milliseconds);
  const std::lock_guard lock(mutex_);
  if (is_closed_) return {};
  if (has_backlog_) accept_all();
  for (int i = 0; i < count; ++i) {
    const int descriptor = events[i].data.fd;
    if (descriptor == listener_) accept_all();
    if (!sockets_.contains(descriptor)) continue;
    write(descriptor);
    read(descriptor);
  }
  drop_broken();
  return std::exchange(arrived_, {});
}

}  // namespace densecoll::gloo
