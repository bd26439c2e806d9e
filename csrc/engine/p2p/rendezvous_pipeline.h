#pragma once

#include <array>
#include <deque>
#include <map>

#include "engine/p2p/send_queue.h"

namespace densecoll {

// Moves the chunks of rendezvous messages after their clear-to-send, through a fixed number of
// slots. One thread at a time may use it.
//
// One end *leads*: it takes a slot and announces the chunk. Over a network that is the receiver, so
// every send finds its receive posted. With shared slots it is the sender. The other end's slots
// are held only for chunks that can complete, so no ring of ranks that make progress can deadlock.
class RendezvousPipeline {
 public:
  RendezvousPipeline(HostConnection& connection, SendQueue& send_queue,
                     std::function<void(const MessagePtr&)> complete)
      : connection_(connection), send_queue_(send_queue), complete_(std::move(complete)) {}

  // The most elements in a chunk. `both_are_plain` says that both tensors are contiguous in the
  // wire order, and that CUDA IPC can export them if they are a GPU's.
  int64_t most_per_chunk(const Message& message, bool both_are_plain) const;
  // Starts moving a message whose `id` and `chunk` are set.
  void add(MessagePtr message);
  // For kReady too.
  void on_chunk(int peer, const PacketHeader& head);
  void on_taken(int receiver, const PacketHeader& head);

  // Stager::enter() for the chunks in flight, which any call of the transport may move.
  std::shared_ptr<void> enter_device() const;
  // Packs and unpacks a few chunks at most. Returns whether anything happened.
  bool advance();
  // Whether the transport has a chunk, and may need polling to move it.
  bool transferring() const;
  // Whether the message can end only if its peer does something more.
  bool needs_peer(const Message& message) const;

 private:
  struct Chunk {
    MessagePtr message;  // Null for a slot that is free.
    Range range{};       // Empty for a message's next chunk, which this end is to announce.
    int slot = 0;        // The leader's.
    std::byte* data = nullptr;
  };

  // Whether the receiver reads the sender's slot where it lies.
  bool shares_slots(const Message& message) const;
  bool is_zero_copy(const Message& message) const;
  bool leads(const Message& message) const { return message.sends() == shares_slots(message); }
  Transfer place(Chunk& chunk, Channel slot) const;
  void start_next(std::deque<Chunk>& queue, Chunk& chunk, Channel slot);
  void take_shared();
  void unpack(const Chunk& chunk);
  void finish(Chunk& chunk);

  HostConnection& connection_;
  SendQueue& send_queue_;
  const std::function<void(const MessagePtr&)> complete_;
  // The messages that wait for the peer's packets, by peer, id, and whether this end leads.
  std::map<std::tuple<int, uint64_t, bool>, MessagePtr> following_;
  // Chunks that wait for a slot, and those that need none. Messages are served round-robin, and
  // announced chunks in the order in which each peer has started them.
  std::deque<Chunk> outgoing_, incoming_, shared_;
  std::array<Chunk, kSlots> sending_;
  std::array<Chunk, kSlots> receiving_;
};

}  // namespace densecoll
