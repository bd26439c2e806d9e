// The end of a collective whose inputs came with the headers. agreement.cpp packs those.

#include "engine/agreement/header.h"
#include "engine/algorithms/collective.h"
#include "engine/partials.h"

namespace densecoll {
namespace {

using Room = std::unique_ptr<std::byte[]>;

const std::byte* inline_from(const Collective& c, int rank) {
  return c.ranks.connection.header_from(rank) + kHeaderBytes;
}

// The block's own memory if that is its packed form, and otherwise the room.
std::byte* buffer_for(const Block& block, Room& room) {
  const Range all{0, block.count()};
  if (block.is_packed()) return block.contiguous_data(all);
  room = std::make_unique_for_overwrite<std::byte[]>(block.bytes(all));
  return room.get();
}

const std::byte* packed(const Collective& c, const Block& block, Room& room) {
  std::byte* const data = buffer_for(block, room);
  if (room) c.pack(block, {0, block.count()}, data);
  return data;
}

void finish_reduction(const Collective& c) {
  const Block& output = c.call.splits() ? c.call.single : c.call.blocks.front();
  const Range all{0, output.count()};
  if (all.empty() || (c.call.operation == Operation::kReduce && c.rank != c.call.root)) return;
  int64_t before = 0;
  for (int peer = 0; c.call.splits() && peer < c.rank; ++peer)
    before += c.call.blocks[peer].count();

  Room room;
  if (const std::optional<WireType>& wire = c.facts.merged) {
    const Partials::Operand total{c.ranks.connection.merged() + before * wire->width,
                                  Partials::kPartial};
    std::byte* const result = buffer_for(output, room);
    Partials(c.facts, *wire, c.kernels, nullptr).finish({&total, 1}, all.size(), nullptr, result);
    return c.unpack(result, output, all);
  }
  if (c.call.splits()) {
    const std::byte* const own = packed(c, c.call.blocks[c.rank], room);
    const auto source = [&](int peer) {
      const int64_t kept = peer < c.rank ? c.call.blocks[peer].count() : 0;
      return peer == c.rank ? own : inline_from(c, peer) + (before - kept) * c.width;
    };
    return c.reduce(source, output, all);
  }
  const auto source = [&](int peer) { return inline_from(c, peer); };
  if (!output.converts()) return c.reduce(source, output, all);
  // A result that is wider than the wire is first rounded, as it is by any other algorithm.
  const Block rounded(View::flat(buffer_for(output, room), c.width, all.size()));
  c.reduce(source, rounded, all);
  c.unpack(room.get(), output, all);
}

// Each block has the room of its sender's largest. In a gather there is only one.
void finish_pairwise(const Collective& c) {
  for (int peer = 0; peer < c.size; ++peer) {
    const Block& block = c.call.blocks[peer];
    if (block.count() == 0 || (peer == c.rank && c.call.in_place)) continue;
    // In shared memory the header can have changed since it was first read.
    const int64_t longest = c.ranks.connection.header_as<Header>(peer).count;
    if (longest < block.count() || longest > c.facts.longest) throw_corrupt(peer);
    const int place = c.call.operation == Operation::kGather ? 0 : c.rank - (c.rank > peer);
    Room room;
    c.unpack(peer == c.rank ? packed(c, c.call.outgoing[peer], room)
                            : inline_from(c, peer) + place * longest * c.width,
             block, {0, block.count()});
  }
}

}  // namespace

void finish_inline(const Collective& c) {
  if (reduces(c.call.operation)) return finish_reduction(c);
  if (is_pairwise(c.call.operation)) return finish_pairwise(c);
  const Range all{0, c.facts.longest};
  if (c.call.operation == Operation::kBroadcast) {
    if (c.rank != c.call.root) c.unpack(inline_from(c, c.call.root), c.call.blocks.front(), all);
    return;
  }
  for (int peer = 0; peer < c.size; ++peer) {
    if (peer != c.rank || !c.call.in_place)
      c.unpack(inline_from(c, peer), c.call.blocks[peer], all);
  }
}

}  // namespace densecoll
