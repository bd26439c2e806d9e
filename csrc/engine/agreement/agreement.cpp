#include "engine/agreement/agreement.h"

#include <algorithm>
#include <ranges>

#include "engine/agreement/mismatch.h"
#include "engine/agreement/wire_order.h"
#include "engine/partials.h"
#include "engine/select.h"

namespace densecoll {
namespace {

// More than any address space holds, and little enough for arithmetic on chunks not to overflow.
constexpr int64_t kMostBlockBytes = int64_t{1} << 57;

// Packs a whole block at `to`, and returns the end of the packed data.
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

// Packs this rank's input after its next header, and returns the bytes. A block for the rank itself
// is left out, unless it is reduced on the way. In a pairwise call, each block takes the room of
// the rank's largest. algorithms/inline.cpp reads all this.
int64_t pack_inputs(const Call& call, const Facts& facts, const Resources& with) {
  const int rank = with.headers.rank();
  std::byte* const start = with.headers.next_header().data() + kHeaderBytes;
  if (facts.longest == 0 || (call.operation == Operation::kBroadcast && rank != call.root))
    return 0;
  if (!is_pairwise(call.operation) && call.operation != Operation::kReduceScatter) {
    return pack_inline(call, call.has_single() ? call.single : call.blocks[0], start, with) - start;
  }
  std::byte* end = start;
  for (int peer = 0; peer < facts.size; ++peer) {
    if (peer == rank && !facts.merged) continue;
    if (!is_pairwise(call.operation)) {
      end = pack_inline(call, call.blocks[peer], end, with);
    } else if (call.outgoing[peer].count() > 0) {
      const int place = call.operation == Operation::kGather ? 0 : peer - (peer > rank);
      end =
          pack_inline(call, call.outgoing[peer], start + place * facts.longest * facts.width, with);
    }
  }
  return end - start;
}

// Whether the headers bring something that the call cannot do without.
bool needs_exchange(const Facts& facts, const Capabilities& capabilities) {
  if (facts.operation == Operation::kBarrier) return true;
  return facts.longest > 0 && (facts.is_inline || needs_factors(facts, capabilities));
}

// Sends this rank's header, with its input if that is inline, and waits for all the others.
void exchange_headers(const Call& call, const Header& mine, const Facts& facts,
                      const Resources& with) {
  Connection& connection = with.headers;
  const int64_t bytes = facts.is_inline ? pack_inputs(call, facts, with) : 0;
  if (facts.merged && bytes > 0) {
    const auto add = [&](std::span<const InlineOperand> operands, std::byte* partial) {
      Partials(facts, *facts.merged, with.kernels, partial).add(operands, mine.count, partial);
    };
    const InlineReducer reducer{mine.count * facts.merged->width, std::ref(add)};
    connection.share(mine, bytes, &reducer);
  } else {
    connection.share(mine, bytes);
  }
}

// Gives consider() every rank's header. Throws Mismatch if they differ.
void compare_headers(const Call& call, const Header& mine, Facts& facts, Connection& connection,
                     auto consider) {
  const bool match = headers_match(connection, mine, [&](int peer, const Header& theirs) {
    facts.unexportable |= theirs.unexportable != 0;
    consider(peer, theirs);
  });
  if (!match || call.refused) throw Mismatch(explain_mismatch({call, mine}, connection));
}

bool headers_are_alike(const Connection& connection) {
  return std::ranges::all_of(std::views::iota(1, connection.size()), [&](int rank) {
    return std::memcmp(connection.header_from(rank), connection.header_from(0), kHeaderBytes) == 0;
  });
}

// Puts the call in the wire order, once `order` has considered all headers.
void take_order(WireOrder order, const Call& call, Agreement& agreed, const Resources& with) {
  Facts& facts = agreed.facts;
  facts.traits = order.logical_traits();
  if (facts.all(kContiguous)) return;
  if (!agreed.ordered) agreed.ordered = call;
  facts.traits = std::move(order).apply(*agreed.ordered,
                                        expected_chunk_bytes(facts, with.data.capabilities()));
}

// The rest of agree() for a call that is not inline. A call whose blocks are all staged can pack
// its first chunk while the headers travel, on a guess. A wrong one wastes that work, so a group
// guesses only while its ranks have been alike.
void agree_on_order(const Call& call, Header& mine, Agreement& agreed, const Resources& with,
                    bool has_headers) {
  Connection& connection = with.headers;
  Facts& facts = agreed.facts;
  agreed.ordered = with_matched_shapes(call, connection.rank());
  WireOrder order(agreed.ordered ? *agreed.ordered : call, connection.rank(), mine);
  const auto consider = [&](int, const Header& theirs) {
    order.consider(theirs);
    if (call.op == ReduceOp::kPremulSum) facts.factors.push_back(theirs.factor);
  };
  const bool can_guess = facts.longest > 0 && &with.data == &connection && order.stays_strided();
  if (can_guess && !has_headers && connection.ranks_were_alike) {
    std::memcpy(connection.next_header().data(), &mine, sizeof mine);
    agreed.is_guess = connection.send_header_ahead();
  }
  if (agreed.is_guess) {
    for (int peer = 0; peer < facts.size; ++peer) consider(peer, mine);
  } else {
    if (!has_headers) exchange_headers(call, mine, facts, with);
    if (can_guess) connection.ranks_were_alike = headers_are_alike(connection);
    compare_headers(call, mine, facts, connection, consider);
  }
  take_order(std::move(order), call, agreed, with);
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

  PairOrder order(call, with.headers.rank(), mine);
  choose_inlining(facts, capabilities, 0);  // As far as this rank's own blocks go.
  exchange_headers(call, mine, facts, with);
  compare_headers(call, mine, facts, with.headers, [&](int peer, const Header& theirs) {
    if (theirs.count < 0 || theirs.count > kMostBlockBytes / call.dtype.width) throw_corrupt(peer);
    facts.longest = std::max(facts.longest, theirs.count);
    facts.even &= theirs.declared_shape != 0;
    order.consider(theirs);
  });
  choose_inlining(facts, capabilities, 0);
  if (facts.is_inline) return;
  facts.traits = order.logical_traits();
  if (facts.all(kContiguous)) return;
  facts.traits =
      order.apply(agreed.ordered.emplace(call), expected_chunk_bytes(facts, capabilities));
}

}  // namespace

Agreement agree(const Call& call, const OperationContext& context, const Resources& with,
                bool has_headers) {
  Connection& connection = with.headers;
  const Capabilities& capabilities = with.data.capabilities();
  const int rank = connection.rank();
  if (!has_headers) connection.begin(context);
  Agreement agreed{{.operation = call.operation,
                    .reduction = call.reduction(),
                    .width = call.dtype.width,
                    .float32 = call.float32,
                    .size = connection.size(),
                    .on_gpu = call.on_gpu,
                    .unexportable = call.unexportable,
                    .reducing = with.rules.reducing},
                   std::nullopt};
  Facts& facts = agreed.facts;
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
  choose_inlining(facts, capabilities, facts.longest > 0 ? mine.count : 0);
  if (with.rules.agreeing != Agreeing::kAlways) {
    if (call.refused) throw Mismatch("the arguments were refused.");
    if (!needs_exchange(facts, capabilities)) {
      if (with.rules.agreeing == Agreeing::kAssume && facts.longest > 0) {
        facts.traits = assume_wire_order(agreed.ordered.emplace(call), rank,
                                         expected_chunk_bytes(facts, capabilities));
      }
      return agreed;
    }
  }

  if (!facts.is_inline) {
    agree_on_order(call, mine, agreed, with, has_headers);
    return agreed;
  }
  exchange_headers(call, mine, facts, with);
  compare_headers(call, mine, facts, connection, [&](int, const Header& theirs) {
    if (call.op == ReduceOp::kPremulSum) facts.factors.push_back(theirs.factor);
  });
  return agreed;
}

bool confirm_guess(Connection& connection) {
  connection.exchange_headers(0);
  return headers_are_alike(connection);
}

}  // namespace densecoll
