#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "engine/call.h"
#include "engine/p2p/stager.h"

namespace densecoll {

inline constexpr int kAnySource = -1;

// How every error about a message begins.
inline std::string message_prefix(Operation operation, const std::string& group, int peer,
                                  int64_t tag) {
  return "densecoll: " + std::string(operation == Operation::kSend ? "send to " : "recv from ") +
         (peer == kAnySource ? "any rank" : "rank " + std::to_string(peer)) +
         (tag == 0 || tag != static_cast<int>(tag) ? "" : " with tag " + std::to_string(tag)) +
         " in group \"" + group + "\": ";
}

// One send or receive.
struct Message {
  Call call;        // kSend or kReceive, with one block.
  int peer = 0;     // kAnySource is replaced by the sender, once that is known.
  int64_t tag = 0;  // Tags beyond an int's range are densecoll's own.
  std::shared_ptr<Stager> stager;
  std::shared_ptr<const void> memory;  // Keeps the tensor alive. Destroying it may need the GIL.
  std::function<bool()> ready;         // Whether the tensor may be touched yet. Null if it may.
  std::function<void(const Message&)> done;  // As Group::Done.

  // The remaining fields belong to the progress engine, under its mutex.
  uint64_t id = 0;      // The send's number on its rank. 0 until it is sent or matched.
  int64_t chunk = 0;    // The most elements in a chunk. 0 until the clear-to-send.
  int64_t started = 0;  // Elements whose chunks have started.
  int64_t finished = 0;
  std::optional<Clock::time_point> watched;  // When the program first waited for the message.
  bool moved = true;                         // Whether it has progressed since the last inspection.
  Clock::time_point still_since;
  Failure failure;
  std::atomic<bool> over{false};  // Publishes `failure` and `peer`.

  bool sends() const { return call.operation == Operation::kSend; }
  const Block& block() const { return call.blocks.front(); }
  bool is_ready() {
    if (ready && ready()) ready = nullptr;
    return !ready;
  }
  std::string prefix() const { return message_prefix(call.operation, call.group, peer, tag); }
};

using MessagePtr = std::shared_ptr<Message>;

// A message that the program waits for, as of the last inspection.
struct AwaitedMessage {
  Operation operation;
  int peer;
  int64_t tag;
  Clock::time_point still_since;
};

}  // namespace densecoll
