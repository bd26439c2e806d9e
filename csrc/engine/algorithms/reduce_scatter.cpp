#include <algorithm>
#include <numeric>

#include "engine/agreement/agreement.h"
#include "engine/agreement/wire_order.h"
#include "engine/algorithms/collective.h"

namespace densecoll {
namespace {

void reduce_inline(const Collective& c) {
  int64_t offset = 0;
  for (int peer = 0; peer < c.rank; ++peer) offset += c.call.blocks[peer].count() * c.width;
  c.reduce([&](int peer) { return inline_from(c.ranks.connection, peer) + offset; }, c.call.single,
           {0, c.facts.longest});
}

// The chunks of all blocks as one buffer, in rank order.
const std::byte* concatenated(const Collective& c, Lane& lane, Range range,
                              std::span<const int> counts) {
  const std::vector<Block>& blocks = c.call.blocks;
  const WireType wire = c.chosen.wire;
  // MPI may not write where it reads, so a call in place sends a copy.
  if (range.size() == c.facts.longest && !wire.widened && !c.call.in_place && adjacent(c.call)) {
    if (const std::byte* const own = c.uncopied(blocks[0], range)) return own;
  }
  std::vector<int64_t> starts(c.size + 1);
  std::partial_sum(counts.begin(), counts.end(), starts.begin() + 1);
  std::byte* const all = lane.acquire(starts.back() * wire.width);
  const auto place = [&](int peer) { return all + starts[peer] * wire.width; };
  if (wire.widened) {
    for (int peer = 0; peer < c.size; ++peer) c.pack_native(blocks[peer], range, place(peer));
  } else {
    c.pack_each(blocks, range, c.kNobody, place);
  }
  return all;
}

std::byte* start_native_sum(const Collective& c, Lane& lane, Range range) {
  std::vector<int> counts;
  for (const Block& block : c.call.blocks) counts.push_back(block.locate(range).size());
  const std::byte* const all = concatenated(c, lane, range, counts);
  // MPI may look at the address of an empty result, and an empty tensor need not have one.
  std::byte* const result = counts[c.rank] > 0 ? c.native_buffer_for(lane, c.call.single, range)
                                               : lane.acquire(c.chosen.wire.width);
  if (c.facts.even) counts.clear();
  lane.call({.kind = NativeCall::kReduceScatter,
             .input = all,
             .output = result,
             .count = range.size(),
             .reduction = c.native_reduction(),
             .uneven_counts = std::move(counts)});
  return result;
}

std::byte* start_reduce_scatter(const Collective& c, Lane& lane, Range chunk) {
  const bool one_buffer =
      chunk.size() == c.facts.longest && adjacent(c.call) && !c.chosen.premultiplies(c.facts);
  const int64_t bytes = chunk.size() * c.width;
  std::byte* all = c.call.blocks[0].contiguous_data(chunk);
  if (!one_buffer) {
    all = lane.acquire(c.size * bytes);
    c.pack_each(c.call.blocks, chunk, c.kNobody, [&](int peer) { return all + peer * bytes; });
    c.premultiply(all, c.size * chunk.size());
  }
  const bool clashes = one_buffer && c.call.in_place && !c.capabilities().native.in_place;
  std::byte* const result =
      clashes ? lane.acquire(bytes) : c.buffer_for(lane, c.call.single, chunk);
  lane.call({NativeCall::kReduceScatter, all, result, chunk.size(), c.native_reduction(), 0,
             c.chosen.overlapped});
  return result;
}

}  // namespace

void reduce_scatter(const Collective& c) {
  const Block& output = c.call.single;
  const auto finish = [&](const std::byte* result, Range range) {
    c.finish_native(result, output, range);
  };
  switch (c.chosen.algorithm) {
    case Algorithm::kInline:
      return reduce_inline(c);
    case Algorithm::kNative:
      return c.pipeline_native(
          [&](Lane& lane, Range range) { return start_reduce_scatter(c, lane, range); }, finish);
    case Algorithm::kNativeSum:
      return c.pipeline_native(
          [&](Lane& lane, Range range) { return start_native_sum(c, lane, range); }, finish);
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
