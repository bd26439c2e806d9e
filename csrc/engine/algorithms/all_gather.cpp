#include "engine/agreement/agreement.h"
#include "engine/agreement/wire_order.h"
#include "engine/algorithms/collective.h"
#include "engine/algorithms/slabs.h"

namespace densecoll {
namespace {

// Enough to hide a kernel's launch. A GPU's L2 cache can hold it between the two passes.
constexpr int64_t kPermutedBytes = 16 << 20;

void gather_zero_copy(const Collective& c) {
  const Range all{0, c.facts.longest};
  const std::byte* mine = nullptr;
  if (c.facts.all(kSeparate)) {
    mine = c.call.single.contiguous_data(all);
  } else if (!c.call.in_place) {
    c.pack(c.call.single, all, c.call.blocks[c.rank].contiguous_data(all));
  }
  Lane& lane = c.ranks.lane(0);
  lane.call(
      {NativeCall::kAllGather, mine, c.call.blocks[0].contiguous_data(all), all.size() * c.width});
  lane.wait();
  lane.release();
}

// The elements to permute at a time, if a strided output is better gathered in its own memory than
// staged whole; or else 0. The peers see the same native call either way.
int64_t permuted_count(const Collective& c) {
  if (!c.chosen.whole || !c.facts.blind) return 0;
  const View& output = c.call.strided_whole;
  const int64_t slab = output.count() > 0 ? slab_count(output) : 0;
  if (slab == 0) return 0;
  const int64_t slabs = std::min(kPermutedBytes, c.capabilities().lane_bytes) / (slab * c.width);
  const int64_t count = std::max<int64_t>(slabs, 1) * slab;
  return count < output.count() ? count : 0;
}

// One native call leaves the result in the output's memory in logical order. Then it is permuted to
// the output's layout, some slabs at a time.
void gather_and_permute(const Collective& c, int64_t step) {
  const Block output(c.call.strided_whole);
  const Block logical(View::flat(output.view.data(), c.width, output.count()));
  const Range own{c.rank * c.facts.longest, (c.rank + 1) * c.facts.longest};
  Lane& lane = c.ranks.lane(0);
  // Allocate first, so that nothing has been written or sent if memory runs out.
  c.ranks.connection.prepare(step * c.width, /*some_may_be_idle=*/false);
  std::byte* const staging = lane.acquire(step * c.width);
  const auto permute = [&](const Block& from, const Block& to, Range range) {
    for (int64_t begin = range.begin; begin < range.end; begin += step) {
      const Range slabs = Range{begin, begin + step}.clipped(range.end);
      c.pack(from, slabs, staging);
      c.unpack(staging, to, slabs);
    }
  };
  const std::byte* mine = nullptr;
  if (c.call.in_place) {
    permute(output, logical, own);  // The input is these very slabs of the output.
  } else if (mine = c.call.single.contiguous_data(c.call.single.range); !mine) {
    c.pack(c.call.single, c.call.single.range, logical.contiguous_data(own));
  }
  lane.call({NativeCall::kAllGather, mine, logical.view.data(), logical.bytes(own)});
  lane.wait();
  permute(logical, output, output.range);
  lane.release();
}

void gather_natively(const Collective& c) {
  if (const int64_t step = permuted_count(c)) return gather_and_permute(c, step);
  c.pipeline_native(
      [&](Lane& lane, Range range) {
        return start_all_gather(c, lane, range, c.chosen.overlapped);
      },
      [&](const std::byte* all, Range range) { finish_all_gather(c, all, range); });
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

// The result goes to the workspace, unless a single chunk can land in the output.
std::byte* start_all_gather(const Collective& c, Lane& lane, Range chunk, bool overlapped) {
  const int64_t bytes = chunk.size() * c.width;
  const bool lands = c.chosen.whole && adjacent(c.call.blocks);
  std::byte* const all =
      lands ? c.call.blocks[0].contiguous_data(chunk) : lane.acquire(c.size * bytes);
  const std::byte* const mine =
      c.capabilities().native.in_place ? c.call.single.contiguous_data(chunk) : nullptr;
  if (!mine) c.pack(c.call.single, chunk, all + c.rank * bytes);
  lane.call({.kind = NativeCall::kAllGather,
             .input = mine,
             .output = all,
             .count = bytes,
             .overlapped = overlapped});
  return all;
}

void finish_all_gather(const Collective& c, const std::byte* all, Range chunk) {
  c.unpack_each(c.call.blocks, chunk, c.call.in_place ? c.rank : c.kNobody,
                [&](int peer) { return all + peer * chunk.size() * c.width; });
}

void all_gather(const Collective& c) {
  switch (c.chosen.algorithm) {
    case Algorithm::kInline:
      for (int peer = 0; peer < c.size; ++peer) {
        c.unpack(inline_from(c.ranks.connection, peer), c.call.blocks[peer], {0, c.facts.longest});
      }
      return;
    case Algorithm::kNativeZeroCopy:
      return gather_zero_copy(c);
    case Algorithm::kNative:
      return gather_natively(c);
    default:
      return gather_pairwise(c);
  }
}

}  // namespace densecoll
