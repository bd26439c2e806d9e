// Sums in float32 by NCCL's own reduce_scatter, for a call whose dtype is a half type. select()
// takes this form where a pairwise exchange of halves would put more bytes on a host's link.

#include "engine/algorithms/collective.h"

namespace densecoll {
namespace {

// A chunk of every block as float32, in one buffer. A shorter block's part ends in padding.
std::byte* widened(const Collective& c, Lane& lane, std::span<const Block> blocks, Range chunk) {
  const int64_t count = c.size * chunk.size();
  std::byte* const all = lane.acquire(count * sizeof(float));
  std::vector<Piece> pieces;
  View rounded;
  if (blocks.front().converts()) {
    rounded = View::flat(lane.acquire(count * c.width), c.width, count);
    c.pack_each(blocks, chunk, c.kNobody,
                [&](int peer) { return rounded.data() + peer * chunk.size() * c.width; });
    pieces.push_back({&rounded, {0, count}, all});
  } else {
    for (int peer = 0; peer < c.size; ++peer) {
      c.add_piece(pieces, blocks[peer], chunk, all + peer * chunk.size() * sizeof(float));
    }
  }
  c.kernels.pack_converted(c.call.dtype.scalar, pieces);
  return all;
}

// The second step of an all_reduce.
void round_and_gather(const Collective& c, Lane& lane, const std::byte* sums,
                      std::span<const Block> outputs, Range chunk) {
  const int64_t bytes = chunk.size() * c.width;
  std::byte* const all = lane.acquire(c.size * bytes);
  const Block own(View::flat(all + c.rank * bytes, c.width, chunk.size()));
  c.finish_native(sums, own, own.range);
  lane.call({NativeCall::kAllGather, nullptr, all, bytes});
  lane.wait();
  c.unpack_each(outputs, chunk, c.kNobody, [&](int peer) { return all + peer * bytes; });
}

}  // namespace

void reduce_natively_widened(const Collective& c) {
  const bool scatters = c.call.splits();
  const std::vector<Block> inputs = scatters ? c.call.blocks : c.shares_of(c.call.input());
  const std::vector<Block> outputs =
      scatters ? std::vector<Block>() : c.shares_of(c.call.blocks[0]);
  std::byte* sums[2];
  c.pipeline(
      inputs.front().count(),
      [&](Lane& lane, Range chunk) {
        std::byte* const all = widened(c, lane, inputs, chunk);
        sums[lane.index()] = all + c.rank * chunk.size() * sizeof(float);
        lane.call({NativeCall::kReduceScatter, all, sums[lane.index()], chunk.size(),
                   c.native_reduction(), 0, c.chosen.overlapped});
      },
      [&](Lane& lane, Range chunk) {
        if (scatters) return c.finish_native(sums[lane.index()], c.call.single, chunk);
        round_and_gather(c, lane, sums[lane.index()], outputs, chunk);
      });
}

}  // namespace densecoll
