#include "engine/algorithms/collective.h"

namespace densecoll {
namespace {

// The result goes to the workspace, unless a single chunk can land in the output.
void gather_natively(const Collective& c) {
  // In MPI a call is in place on all ranks or on none.
  const bool sends_input =
      c.capabilities().native.in_place || (c.chosen.whole && c.facts.all(kSeparate));
  const bool is_placed = c.chosen.whole && c.call.in_place;
  c.pipeline_native(
      [&](Lane& lane, Range chunk) {
        const int64_t bytes = chunk.size() * c.width;
        std::byte* const all =
            c.chosen.whole ? c.call.blocks[0].contiguous_data(chunk) : lane.acquire(c.size * bytes);
        const std::byte* const mine = sends_input ? c.call.single.contiguous_data(chunk) : nullptr;
        if (!mine && !is_placed) c.pack(c.call.single, chunk, all + c.rank * bytes);
        lane.call({.kind = NativeCall::kAllGather,
                   .input = mine,
                   .output = all,
                   .count = bytes,
                   .overlapped = c.chosen.overlapped});
        return all;
      },
      [&](const std::byte* all, Range chunk) {
        c.unpack_each(c.call.blocks, chunk, c.call.in_place ? c.rank : c.kNobody,
                      [&](int peer) { return all + peer * chunk.size() * c.width; });
      });
}

void gather_pairwise(const Collective& c) {
  const Block& own = c.call.blocks[c.rank];
  c.pipeline(
      c.facts.longest,
      [&](Lane& lane, Range range) {
        std::byte* mine = c.uncopied(c.call.single, range);
        if (!mine) {
          mine = c.buffer_for(lane, own, range);
          c.pack_outgoing(c.call.single, range, mine);
        }
        c.start_gather(lane, mine, c.call.blocks, range);
        lane.launch();
        if (c.call.in_place) return;
        // The input is still in the cache, which the buffer may have bypassed.
        const std::byte* const input = c.call.single.contiguous_data(range);
        c.unpack(input ? input : mine, own, range);
      },
      [&](Lane& lane, Range range) { c.finish_gather(lane, c.call.blocks, range); });
}

}  // namespace

void all_gather(const Collective& c) {
  c.chosen.algorithm == Algorithm::kNative ? gather_natively(c) : gather_pairwise(c);
}

}  // namespace densecoll
