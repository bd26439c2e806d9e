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

int64_t RendezvousPipeline::most_per_chunk(const Message& message, bool both_are_plain) const {
  const MessageLimits& limits = connection_.limits_for(message.peer);
  const int64_t slot_bytes =
      std::min(message.stager->slot_bytes, limits.shared_slots ? limits.slot_bytes : kAnySize);
  return (both_are_plain && is_zero_copy(message) ? kZeroCopyChunkBytes : slot_bytes) /
         message.call.dtype.width;
}

void RendezvousPipeline::add(MessagePtr message) {
  if (message->block().count() == 0) return complete_(message);
  // Without a thread, a sender may have gone on to other work. It must not hold slots meanwhile.
  const bool may_be_away = !connection_.is_threaded() && !shares_slots(*message);
  if (leads(*message) && !may_be_away) {
    return (message->sends() ? outgoing_ : incoming_).push_back({message});
  }
  following_[{message->peer, message->id, leads(*message)}] = message;
  if (may_be_away && message->sends()) {
    send_queue_.post(message->peer, {.kind = PacketHeader::Kind::kReady, .id = message->id});
  }
}

void RendezvousPipeline::on_chunk(int peer, const PacketHeader& head) {
  const auto found = following_.find({peer, head.id, head.kind == PacketHeader::Kind::kReady});
  if (found == following_.end()) throw_corrupt(peer);
  Message& message = *found->second;
  if (leads(message)) return incoming_.push_back({following_.extract(found).mapped()});
  const int64_t left = message.block().count() - message.started;
  if (head.amount <= 0 || head.amount > std::min(message.chunk, left) || head.slot >= kSlots) {
    throw_corrupt(peer);
  }
  const Range range = Range{0, head.amount}.shifted(message.started);
  (message.sends() ? outgoing_ : shared_).push_back({found->second, range, head.slot});
  message.started += head.amount;
  if (head.amount == left) following_.erase(found);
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
Transfer RendezvousPipeline::place(Chunk& chunk, Channel slot) const {
  const Message& message = *chunk.message;
  Stager& stager = *message.stager;
  const int64_t bytes = message.block().bytes(chunk.range);
  if (is_zero_copy(message)) {
    chunk.data = message.block().contiguous_data(chunk.range);
    stager.traffic->passed_through += bytes;
    return {message.peer, message.sends(), chunk.data, bytes, message.memory, /*staged=*/false};
  }
  chunk.data = connection_.limits_for(message.peer).shared_slots
                   ? connection_.acquire(slot, bytes)
                   : stager.staging() + (slot - kFirstSendSlot) * stager.slot_bytes;
  stager.traffic->staged += bytes;
  return {message.peer, message.sends(), chunk.data, bytes, message.stager, /*staged=*/true};
}

// Puts the queue's first chunk in a free slot.
void RendezvousPipeline::start_next(std::deque<Chunk>& queue, Chunk& chunk, Channel slot) {
  chunk = std::move(queue.front());
  queue.pop_front();
  Message& message = *chunk.message;
  const Block& block = message.block();
  if (leads(message)) {
    chunk.range = Range{0, message.chunk}.shifted(message.started).clipped(block.count());
    chunk.slot = (slot - kFirstSendSlot) % kSlots;
    message.started = chunk.range.end;
    if (message.started < block.count()) queue.push_back({chunk.message});
  }
  Transfer placed = place(chunk, slot);
  if (message.sends() && placed.staged) {
    const bool is_shared = connection_.limits_for(message.peer).shared_slots;
    (*message.stager.*(is_shared ? &Stager::pack_for_peer : &Stager::pack))(block.view, chunk.range,
                                                                            chunk.data);
    if (!block.view.contiguous()) message.stager->traffic->packed += placed.bytes;
  }
  if (!shares_slots(message)) connection_.start(slot, {&placed, 1});
  if (!leads(message)) return;
  send_queue_.post(message.peer, {.kind = PacketHeader::Kind::kChunk,
                                  .slot = static_cast<uint8_t>(chunk.slot),
                                  .id = message.id,
                                  .amount = chunk.range.size()});
}

void RendezvousPipeline::take_shared() {
  Chunk chunk = std::move(shared_.front());
  shared_.pop_front();
  const int sender = chunk.message->peer;
  Transfer shared{sender, /*outgoing=*/false, nullptr, chunk.message->block().bytes(chunk.range)};
  if (sender != connection_.rank()) connection_.start(kFirstSendSlot + chunk.slot, {&shared, 1});
  chunk.data = shared.data ? shared.data : sending_[chunk.slot].data;
  unpack(chunk);
  send_queue_.post(sender,
                   {.kind = PacketHeader::Kind::kTaken, .slot = static_cast<uint8_t>(chunk.slot)});
  finish(chunk);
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
  bool moved = false;
  const auto serve = [&](std::deque<Chunk>& queue, Chunk& chunk, Channel slot) {
    if (chunk.message && !shares_slots(*chunk.message) && connection_.test(slot)) {
      if (!chunk.message->sends()) unpack(chunk);
      finish(chunk);
      moved = true;
    }
    if (chunk.message || queue.empty()) return;
    if (!entered) entered = queue.front().message->stager->enter();
    start_next(queue, chunk, slot);
    moved = true;
  };
  for (int slot = 0; slot < kSlots; ++slot) {
    serve(incoming_, receiving_[slot], kFirstReceiveSlot + slot);
    serve(outgoing_, sending_[slot], kFirstSendSlot + slot);
    if (shared_.empty()) continue;
    take_shared();
    moved = true;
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
