#include "engine/agreement/pair_agreement.h"

#include <algorithm>

#include "engine/agreement/mismatch.h"
#include "engine/agreement/wire_order.h"
#include "engine/select.h"

namespace densecoll {
namespace {

// More than any address space holds, and little enough for arithmetic on chunks not to overflow.
constexpr int64_t kMostBlockBytes = int64_t{1} << 57;

// Inline blocks each take the room of their sender's largest. In a gather there is only one.
int64_t offset_of(const Call& call, int64_t senders_longest, int receiver) {
  return call.operation == Operation::kGather ? 0 : receiver * senders_longest * call.dtype.width;
}

bool fits(const Call& call, int64_t longest, int64_t room) {
  const int64_t blocks = call.operation == Operation::kGather ? 1 : std::ssize(call.blocks);
  return longest <= room / blocks / call.dtype.width;
}

}  // namespace

void agree_in_pairs(Call& call, Header& mine, Facts& facts, const Resources& with) {
  for (const auto* side : {&call.blocks, &call.outgoing}) {
    for (const Block& block : *side) facts.longest = std::max(facts.longest, block.count());
  }
  // On NCCL only the two ends of a pair must take the same steps. On a host connection all ranks
  // must, so they need the largest count of all, even under DENSECOLL_AGREE=assume.
  const Capabilities& capabilities = with.data.capabilities();
  facts.even = call.declared && call.declared->has_even_pairs();
  if (with.rules.agreeing != Agreeing::kAlways && capabilities.on_stream) return;
  Connection& connection = with.headers;
  mine.count = facts.longest;
  mine.splits = count_balance(call, connection.rank());
  PairOrder order(call, connection.rank(), mine);
  const std::span<std::byte> room = inline_room(with);
  int64_t inline_bytes = 0;
  for (int peer = 0; peer < facts.size && fits(call, mine.count, room.size()); ++peer) {
    std::byte* const to = room.data() + offset_of(call, mine.count, peer);
    const std::byte* const end = pack_inline(call, call.outgoing[peer], to, with);
    if (end > to) inline_bytes = end - room.data();
  }
  std::memcpy(connection.next_header().data(), &mine, sizeof mine);

  connection.exchange_headers(inline_bytes);

  uint64_t balance = 0;
  ShapeCheck shapes;
  for (int peer = 0; peer < facts.size; ++peer) {
    const Header theirs = header_from(connection, peer);
    if (theirs.signature() != mine.signature()) throw Mismatch(explain_mismatch(call, connection));
    if (theirs.count < 0 || theirs.count > kMostBlockBytes / call.dtype.width) throw_corrupt(peer);
    balance += theirs.splits;
    facts.longest = std::max(facts.longest, theirs.count);
    facts.unexportable |= theirs.unexportable != 0;
    facts.even &= theirs.declared_shape != 0;
    shapes.consider(theirs);
    order.consider(theirs);
  }
  if (shapes.differ()) throw Mismatch(explain_shapes(call, connection));
  if (balance != 0) throw Mismatch(explain_uneven_pair(call, connection));
  facts.is_inline = fits(call, facts.longest, room.size());
  if (!facts.is_inline) facts.traits = order.apply(call, expected_chunk_bytes(facts, capabilities));
}

// In shared memory the header can have changed since it was first read.
const std::byte* inline_for_us(const Call& call, const Connection& connection, int sender) {
  const int64_t longest = header_from(connection, sender).count;
  const int64_t room = std::ssize(connection.next_header()) - kHeaderBytes;
  if (longest < call.blocks[sender].count() || !fits(call, longest, room)) throw_corrupt(sender);
  return inline_from(connection, sender) + offset_of(call, longest, connection.rank());
}

}  // namespace densecoll
