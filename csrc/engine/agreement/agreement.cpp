#include "engine/agreement/agreement.h"

#include <algorithm>

#include "engine/agreement/mismatch.h"
#include "engine/agreement/pair_agreement.h"
#include "engine/agreement/wire_order.h"
#include "engine/select.h"

namespace densecoll {
namespace {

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

}  // namespace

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

Facts agree(Call& call, const OperationContext& context, const Resources& with) {
  Connection& connection = with.headers;
  const Capabilities& capabilities = with.data.capabilities();
  const int rank = connection.rank();
  connection.begin(context);
  Facts facts{.operation = call.operation,
              .reduction = call.reduction(),
              .width = call.dtype.width,
              .float32 = call.float32,
              .size = connection.size(),
              .unexportable = call.unexportable,
              .reducing = with.rules.reducing};
  Header mine = header_of(call, context.sequence);
  if (is_pairwise(call.operation) && !call.refused) {
    agree_in_pairs(call, mine, facts, with);
    return facts;
  }
  if (!call.refused) set_counts(mine, call);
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
        facts.traits = assume_wire_order(call, rank, expected_chunk_bytes(facts, capabilities));
      }
      return facts;
    }
  }
  std::optional<WireOrder> order;
  int64_t inline_bytes = 0;
  if (!facts.is_inline) {
    match_shapes(call, rank);
    order.emplace(call, rank, mine);
  } else if (input > 0) {
    inline_bytes = pack_inputs(call, with);
  }
  std::memcpy(connection.next_header().data(), &mine, sizeof mine);

  connection.exchange_headers(inline_bytes);

  ShapeCheck shapes;
  for (int peer = 0; peer < facts.size; ++peer) {
    const Header theirs = header_from(connection, peer);
    if (theirs.signature() != mine.signature() || theirs.refused) {
      throw Mismatch(explain_mismatch(call, connection));
    }
    facts.unexportable |= theirs.unexportable != 0;
    shapes.consider(theirs);
    if (order) order->consider(theirs);
    if (call.op == ReduceOp::kPremulSum) facts.factors.push_back(theirs.factor);
  }
  if (shapes.differ()) throw Mismatch(explain_shapes(call, connection));
  if (order) {
    facts.traits = order->logical_traits();
    facts.traits = std::move(*order).apply(call, expected_chunk_bytes(facts, capabilities));
  }
  return facts;
}

}  // namespace densecoll
