#include "engine/algorithms/collective.h"

namespace densecoll {
namespace {

// Reduces source(rank) into the whole output. If that is wider than the wire, the result is first
// rounded in the lane, so that it is the same as with any other algorithm.
void reduce_whole(const Collective& c, Lane& lane, auto source) {
  const Block& output = c.call.blocks.front();
  const Range all{0, output.count()};
  if (!output.converts()) return c.reduce(source, output, all);
  const Block rounded(View::flat(lane.acquire(output.bytes(all)), c.width, all.size()));
  c.reduce(source, rounded, all);
  c.unpack(rounded.view.data(), output, all);
}

// Every rank gathers all inputs, natively if has_native(), and reduces them. Sends from the
// tensor's own memory have completed before it is overwritten.
void reduce_one_shot(const Collective& c) {
  const Block& input = c.call.input();
  const Range all{0, input.count()};
  const int64_t bytes = input.bytes(all);
  Lane& lane = c.ranks.lane(0);
  if (has_native(c.facts, c.capabilities())) {
    std::byte* const staged = lane.acquire(c.size * bytes);
    c.pack(input, all, staged + c.rank * bytes);
    lane.call({NativeCall::kAllGather, nullptr, staged, bytes});
    lane.wait();
    reduce_whole(c, lane, [&](int peer) { return staged + peer * bytes; });
  } else {
    const std::byte* const mine = c.packed(lane, input, all);
    for (int step = 1; step < c.size; ++step) lane.send((c.rank + step) % c.size, mine, bytes);
    c.receive_operands(lane, bytes);
    lane.wait();
    reduce_whole(c, lane, [&](int peer) { return peer == c.rank ? mine : lane.received(peer); });
  }
  lane.release();
}

// Each rank reduces a share, in rank order, and sends the result to all.
void reduce_two_shot(const Collective& c) {
  const bool are_cut = !c.call.shares.empty();
  const std::vector<Block> outputs = are_cut ? c.call.shares : c.shares_of(c.call.blocks.front());
  const std::vector<Block> apart =
      are_cut || !c.call.has_single() ? c.call.input_shares : c.shares_of(c.call.single);
  const std::span<const Block> inputs = apart.empty() ? outputs : apart;
  const Block& own = outputs[c.rank];
  c.pipeline(
      outputs.front().count(),
      [&](Lane& lane, Range range) { c.start_scatter(lane, inputs, range); },
      [&](Lane& lane, Range range) {
        std::byte* const result = c.buffer_for(lane, own, range);
        const Block reduced(View::flat(result, c.width, own.locate(range).size()));
        c.finish_scatter(lane, inputs[c.rank], range, reduced, reduced.range);
        c.start_gather(lane, result, outputs, range);
        lane.launch();
        c.unpack(result, own, range);
        lane.wait();
        c.finish_gather(lane, outputs, range);
      });
}

void reduce_natively(const Collective& c) {
  c.pipeline_native(
      [&](Lane& lane, Range chunk) {
        std::byte* const data = c.packed_native(lane, chunk);
        c.premultiply(data, chunk.size());
        lane.call({NativeCall::kAllReduce, nullptr, data, chunk.size(), c.native_reduction(), 0,
                   c.chosen.overlapped});
        return data;
      },
      [&](const std::byte* result, Range chunk) {
        c.finish_native(result, c.call.blocks.front(), chunk);
      });
}

}  // namespace

void all_reduce(const Collective& c) {
  switch (c.chosen.algorithm) {
    case Algorithm::kNative:
      return reduce_natively(c);
    case Algorithm::kOneShot:
      return reduce_one_shot(c);
    default:
      return reduce_two_shot(c);
  }
}

}  // namespace densecoll
