#include "engine/agreement/agreement.h"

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

// The room for this rank's inline input, after its next header.
std::span<std::byte> inline_room(const Resources& with) {
  const std::span<std::byte> room = with.headers.next_header().subspan(kHeaderBytes);
  return &with.headers == &with.data ? room : room.first(0);
}

// Packs a whole block into that room at `to`, and returns the end of the packed data.
std::byte* pack_inline(const Call& call, const Block& block, std::byte* to, const Resources& with) {
  const int64_t bytes = block.bytes({0, block.count()});
  if (block.converts()) {
    with.kernels.pack_converted(call.dtype.scalar, {{{&block.view, block.range, to}}});
  } else if (bytes > 0) {
    with.kernels.pack(block.view, block.range, to);
  }
  with.traffic.staged += bytes;
  if (!block.is_packed()) with.traffic.packed += bytes;
  return to + bytes;
}

// Returns their bytes.
int64_t pack_inputs(const Call& call, const Resources& with) {
  if (call.operation == Operation::kBroadcast && with.data.rank() != call.root) return 0;
  std::byte* to = inline_room(with).data();
  const bool is_single = call.has_single() && call.operation != Operation::kReduceScatter;
  for (const Block& block : is_single ? std::span(&call.single, 1) : std::span(call.blocks)) {
    to = pack_inline(call, block, to, with);
  }
  return to - inline_room(with).data();
}

// Whether the headers bring something that the call cannot do without.
bool needs_exchange(const Facts& facts, const Capabilities& capabilities) {
  if (facts.operation == Operation::kBarrier) return true;
  return facts.longest > 0 && (facts.is_inline || needs_factors(facts, capabilities));
}

// Sends this rank's header, and gives consider() every rank's. Throws Mismatch if they differ.
void compare_headers(const Call& call, const Header& mine, int64_t inline_bytes, Facts& facts,
                     Connection& connection, auto consider) {
  connection.share(mine, inline_bytes);
  const bool match = headers_match(connection, mine, [&](int peer, const Header& theirs) {
    facts.unexportable |= theirs.unexportable != 0;
    consider(peer, theirs);
  });
  if (!match || call.refused) throw Mismatch(explain_mismatch({call, mine}, connection));
}

// The rest of agree() for a pairwise call, in which a rank knows only the counts of its own pairs.
void agree_in_pairs(const Call& call, Header& mine, Agreement& agreed, const Resources& with) {
  Facts& facts = agreed.facts;
  facts.longest = mine.count;
  // On NCCL only the two ends of a pair must take the same steps. On a host connection all ranks
  // must, so they need the largest count of all, even under DENSECOLL_AGREE=assume.
  const Capabilities& capabilities = with.data.capabilities();
  facts.even = call.declared && call.declared->has_even_pairs();
  if (with.rules.agreeing != Agreeing::kAlways && capabilities.on_stream) return;

  Connection& connection = with.headers;
  PairOrder order(call, connection.rank(), mine);
  const std::span<std::byte> room = inline_room(with);
  int64_t inline_bytes = 0;
  for (int peer = 0; peer < facts.size && fits(call, mine.count, room.size()); ++peer) {
    std::byte* const to = room.data() + offset_of(call, mine.count, peer);
    const std::byte* const end = pack_inline(call, call.outgoing[peer], to, with);
    if (end > to) inline_bytes = end - room.data();
  }
  compare_headers(call, mine, inline_bytes, facts, connection, [&](int peer, const Header& theirs) {
    if (theirs.count < 0 || theirs.count > kMostBlockBytes / call.dtype.width) throw_corrupt(peer);
    facts.longest = std::max(facts.longest, theirs.count);
    facts.even &= theirs.declared_shape != 0;
    order.consider(theirs);
  });
  facts.is_inline = fits(call, facts.longest, room.size());
  if (facts.is_inline) return;
  facts.traits =
      order.apply(agreed.ordered.emplace(call), expected_chunk_bytes(facts, capabilities));
}

}  // namespace

Agreement agree(const Call& call, const OperationContext& context, const Resources& with) {
  Connection& connection = with.headers;
  const Capabilities& capabilities = with.data.capabilities();
  const int rank = connection.rank();
  connection.begin(context);
  Agreement agreed{{.operation = call.operation,
                    .reduction = call.reduction(),
                    .width = call.dtype.width,
                    .float32 = call.float32,
                    .size = connection.size(),
                    .unexportable = call.unexportable,
                    .reducing = with.rules.reducing},
                   std::nullopt};
  auto& [facts, ordered] = agreed;
  Header mine = counted_header_of(call, rank);
  mine.sequence = static_cast<uint32_t>(context.sequence);
  mine.among_threads = context.among_threads;
  if (is_pairwise(call.operation) && !call.refused) {
    agree_in_pairs(call, mine, agreed, with);
    return agreed;
  }

  if (!call.refused && !is_composite(call.operation)) {
    for (const Block& block : call.blocks) facts.longest = std::max(facts.longest, block.count());
    facts.even = mine.splits == 0;
  }
  const int64_t input = call.operation == Operation::kReduceScatter ? mine.count : facts.longest;
  facts.is_inline = input * call.dtype.width <= std::ssize(inline_room(with));
  if (with.rules.agreeing != Agreeing::kAlways) {
    if (call.refused) throw Mismatch("the arguments were refused.");
    if (!needs_exchange(facts, capabilities)) {
      if (with.rules.agreeing == Agreeing::kAssume && input > 0) {
        facts.traits = assume_wire_order(ordered.emplace(call), rank,
                                         expected_chunk_bytes(facts, capabilities));
      }
      return agreed;
    }
  }

  std::optional<WireOrder> order;
  int64_t inline_bytes = 0;
  if (!facts.is_inline) {
    match_shapes(ordered.emplace(call), rank);
    order.emplace(*ordered, rank, mine);
  } else if (input > 0) {
    inline_bytes = pack_inputs(call, with);
  }
  compare_headers(call, mine, inline_bytes, facts, connection, [&](int, const Header& theirs) {
    if (order) order->consider(theirs);
    if (call.op == ReduceOp::kPremulSum) agreed.facts.factors.push_back(theirs.factor);
  });
  if (order) {
    facts.traits = order->logical_traits();
    facts.traits = std::move(*order).apply(*ordered, expected_chunk_bytes(facts, capabilities));
  }
  return agreed;
}

// In shared memory the header can have changed since it was first read.
const std::byte* inline_for_us(const Call& call, const Connection& connection, int sender) {
  const int64_t longest = connection.header_as<Header>(sender).count;
  const int64_t room = std::ssize(connection.next_header()) - kHeaderBytes;
  if (longest < call.blocks[sender].count() || !fits(call, longest, room)) throw_corrupt(sender);
  return inline_from(connection, sender) + offset_of(call, longest, connection.rank());
}

}  // namespace densecoll
