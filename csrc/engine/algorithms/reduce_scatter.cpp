#include <algorithm>
#include <utility>

#include "engine/agreement/wire_order.h"
#include "engine/algorithms/collective.h"

namespace densecoll {
namespace {

// Packs the chunks of all blocks into one buffer, in rank order.
std::byte* concatenated(const Collective& c, Lane& lane, Range chunk) {
  const std::vector<Block>& blocks = c.call.blocks;
  const WireType wire = c.chosen.wire;
  int64_t count = 0;
  for (const Block& block : blocks) count += block.locate(chunk).size();
  std::byte* const all = lane.acquire(count * wire.width);
  std::byte* next = all;
  const auto place = [&](int peer) {
    return std::exchange(next, next + blocks[peer].locate(chunk).size() * wire.width);
  };
  if (wire.widened) {
    for (int peer = 0; peer < c.size; ++peer) c.pack_native(blocks[peer], chunk, place(peer));
  } else {
    c.pack_each(blocks, chunk, c.kNobody, place);
  }
  c.premultiply(all, count);
  return all;
}

std::byte* start_reduce_scatter(const Collective& c, Lane& lane, Range chunk) {
  const bool is_one_buffer = chunk.size() == c.facts.longest && adjacent(c.call) &&
                             !c.chosen.wire.widened && !c.chosen.premultiplies(c.facts);
  const std::byte* const own = is_one_buffer ? c.uncopied(c.call.blocks[0], chunk) : nullptr;
  const std::byte* const all = own ? own : concatenated(c, lane, chunk);
  // MPI may not write where it reads. It may also look at the address of an empty result, and an
  // empty tensor need not have one.
  const bool clashes = own && c.call.in_place && !c.capabilities().native.in_place;
  const int64_t count = c.call.single.locate(chunk).size();
  std::byte* const result = clashes || count == 0
                                ? lane.acquire(std::max<int64_t>(count, 1) * c.chosen.wire.width)
                                : c.native_buffer_for(lane, c.call.single, chunk);
  std::vector<int> uneven_counts;
  if (!c.facts.even) {
    for (const Block& block : c.call.blocks) uneven_counts.push_back(block.locate(chunk).size());
  }
  lane.call({NativeCall::kReduceScatter, all, result, chunk.size(), c.native_reduction(), 0,
             c.chosen.overlapped, std::move(uneven_counts)});
  return result;
}

}  // namespace

void reduce_scatter(const Collective& c) {
  const Block& output = c.call.single;
  switch (c.chosen.algorithm) {
    case Algorithm::kNative:
      return c.pipeline_native(
          [&](Lane& lane, Range range) { return start_reduce_scatter(c, lane, range); },
          [&](const std::byte* result, Range range) { c.finish_native(result, output, range); });
    default:  // Each rank collects its block from all, and reduces in rank order.
      return c.pipeline(
          c.facts.longest,
          [&](Lane& lane, Range range) { c.start_scatter(lane, c.call.blocks, range); },
          [&](Lane& lane, Range range) {
            c.finish_scatter(lane, c.call.blocks[c.rank], range, output, range);
          });
  }
}

}  // namespace densecoll
