#include "engine/p2p/rendezvous_pipeline.h"

#include <algorithm>

namespace densecoll {
namespace {

// The chunk size of a zero-copy transfer. A larger chunk would delay other messages, and would look
// like no progress to the timeout.
constexpr int64_t kZeroCopyChunkBytes = 16 << 20;

}  // namespace

bool RendezvousPipeline::shares_slots(const Message& message) const {
  return connection_.limits_for(message.peer).shared_slots || message.peer == connection_.rank();
}

bool RendezvousPipeline::is_zero_copy(const Message& message) const {
  return !shares_slots(message) && message.stager->reachable && !message.call.unexportable &&
         message.block().view.contiguous();
}

int64_t RendezvousPipeline::most_per_chunk(const Message& message) const {
  const MessageLimits& limits = connection_.limits_for(message.peer);
  const int64_t slot_bytes =
      std::min(message.stager->slot_bytes, limits.shared_slots ? limits.slot_bytes : kAnySize);
  return (is_zero_copy(message) ? kZeroCopyChunkBytes : slot_bytes) / message.call.dtype.width;
}

void RendezvousPipeline::add(MessagePtr message) {
  if (message->block().count() == 0) return complete_(message);
  if (message->sends()) return outgoing_.push_back(std::move(message));
  incoming_[{message->peer, message->id}] = message;
}

void RendezvousPipeline::on_chunk(int sender, const PacketHeader& head) {
  const auto found = incoming_.find({sender, head.id});
  if (found == incoming_.end()) throw_corrupt(sender);
  Message& message = *found->second;
  const int64_t left = message.block().count() - message.started;
  if (head.amount <= 0 || head.amount > std::min(message.chunk, left) || head.slot >= kSlots) {
    throw_corrupt(sender);
  }
  announced_.push_back({found->second, Range{0, head.amount}.shifted(message.started), head.slot});
  message.started += head.amount;
  if (head.amount == left) incoming_.erase(found);
}

void RendezvousPipeline::on_taken(int receiver, const PacketHeader& head) {
  if (head.slot >= kSlots) throw_corrupt(receiver);
  Chunk& chunk = sending_[head.slot];
  if (!chunk.message || chunk.message->peer != receiver || !shares_slots(*chunk.message)) {
    throw_corrupt(receiver);
  }
  finish(chunk);
}

// Chooses the chunk's memory on this side.
Transfer RendezvousPipeline::place(Chunk& chunk, int slot) const {
  const Message& message = *chunk.message;
  Stager& stager = *message.stager;
  const int64_t bytes = message.block().bytes(chunk.range);
  if (is_zero_copy(message)) {
    chunk.data = message.block().contiguous_data(chunk.range);
    stager.traffic->passed_through += bytes;
    return {message.peer, message.sends(), chunk.data, bytes, message.memory, /*staged=*/false};
  }
  chunk.data =
      connection_.limits_for(message.peer).shared_slots
          ? connection_.acquire(kFirstSendSlot + slot, bytes)
          : stager.staging() + (message.sends() ? slot : kSlots + slot) * stager.slot_bytes;
  stager.traffic->staged += bytes;
  return {message.peer, message.sends(), chunk.data, bytes, message.stager, /*staged=*/true};
}

void RendezvousPipeline::send_next(int slot) {
  const MessagePtr message = std::move(outgoing_.front());
  outgoing_.pop_front();
  const Block& block = message->block();
  const Range range = Range{0, message->chunk}.shifted(message->started).clipped(block.count());
  message->started = range.end;
  if (range.end < block.count()) outgoing_.push_back(message);
  Chunk& chunk = sending_[slot] = {message, range, slot};
  Transfer placed = place(chunk, slot);
  if (connection_.limits_for(message->peer).shared_slots) {
    message->stager->pack_for_peer(block.view, range, chunk.data);
  } else if (placed.staged) {
    message->stager->pack(block.view, range, chunk.data);
  }
  if (!block.view.contiguous()) message->stager->traffic->packed += placed.bytes;
  if (!shares_slots(*message)) connection_.start(kFirstSendSlot + slot, {&placed, 1});
  send_queue_.post(message->peer, {.kind = PacketHeader::Kind::kChunk,
                                   .slot = static_cast<uint8_t>(slot),
                                   .id = message->id,
                                   .amount = range.size()});
}

// In the order of the announcements, which is the order in which each peer sent.
bool RendezvousPipeline::receive_next() {
  if (announced_.empty()) return false;
  Chunk& chunk = announced_.front();
  const int sender = chunk.message->peer;
  if (shares_slots(*chunk.message)) {
    Transfer shared{sender, /*outgoing=*/false, nullptr, chunk.message->block().bytes(chunk.range)};
    if (sender != connection_.rank()) connection_.start(kFirstSendSlot + chunk.slot, {&shared, 1});
    chunk.data = shared.data ? shared.data : sending_[chunk.slot].data;
    unpack(chunk);
    send_queue_.post(
        sender, {.kind = PacketHeader::Kind::kTaken, .slot = static_cast<uint8_t>(chunk.slot)});
    finish(chunk);
  } else {
    const auto free = std::ranges::find(receiving_, nullptr, &Chunk::message);
    if (free == receiving_.end()) return false;
    *free = std::move(chunk);
    const int slot = free - receiving_.begin();
    Transfer placed = place(*free, slot);
    connection_.start(kFirstReceiveSlot + slot, {&placed, 1});
  }
  announced_.pop_front();
  return true;
}

void RendezvousPipeline::unpack(const Chunk& chunk) {
  const Message& message = *chunk.message;
  const Block& block = message.block();
  if (!block.view.contiguous()) message.stager->traffic->packed += block.bytes(chunk.range);
  if (!is_zero_copy(message)) message.stager->unpack(chunk.data, block.view, chunk.range);
}

void RendezvousPipeline::finish(Chunk& chunk) {
  const MessagePtr message = std::move(chunk.message);
  message->moved = true;
  message->finished += chunk.range.size();
  if (message->finished == message->block().count()) complete_(message);
}

// A group's messages are on the CPU and on one GPU at most.
std::shared_ptr<void> RendezvousPipeline::enter_device() const {
  for (const auto* chunks : {&sending_, &receiving_}) {
    for (const Chunk& chunk : *chunks) {
      if (std::shared_ptr<void> entered =
              chunk.message ? chunk.message->stager->enter() : nullptr) {
        return entered;
      }
    }
  }
  return nullptr;
}

bool RendezvousPipeline::advance() {
  std::shared_ptr<void> entered = enter_device();
  const auto enter = [&](const MessagePtr& message) {
    if (!entered) entered = message->stager->enter();
  };
  bool moved = false;
  for (int slot = 0; slot < kSlots; ++slot) {
    if (Chunk& in = receiving_[slot]; in.message && connection_.test(kFirstReceiveSlot + slot)) {
      unpack(in);
      finish(in);
      moved = true;
    }
    if (Chunk& out = sending_[slot];
        out.message && !shares_slots(*out.message) && connection_.test(kFirstSendSlot + slot)) {
      finish(out);
      moved = true;
    }
    if (!sending_[slot].message && !outgoing_.empty()) {
      enter(outgoing_.front());
      send_next(slot);
      moved = true;
    }
    if (!announced_.empty()) enter(announced_.front().message);
    moved = receive_next() || moved;
  }
  return moved;
}

bool RendezvousPipeline::transferring() const {
  const auto taken = [](const Chunk& chunk) { return chunk.message != nullptr; };
  return std::ranges::any_of(sending_, taken) || std::ranges::any_of(receiving_, taken);
}

bool RendezvousPipeline::needs_peer(const Message& message) const {
  return message.chunk == 0 || message.started < message.block().count() ||
         (message.sends() && shares_slots(message));
}

}  // namespace densecoll
