// Algorithms on NCCL that put a chunk of every rank's block in one buffer, for one native call: an
// all-to-all, or a reduce_scatter in float32. In an all_reduce, the blocks are shares of the
// tensor.

#include "engine/algorithms/collective.h"

namespace densecoll {
namespace {

std::vector<Block> inputs_of(const Collective& c) {
  if (is_pairwise(c.call.operation)) return c.call.outgoing;
  return c.call.splits() ? c.call.blocks : c.shares_of(c.call.input());
}

// Where each block's chunk goes in the buffer. A shorter block is padded with elements of the
// first, since torch's check for NaN would find some in memory that was never written.
std::vector<Piece> places_in(std::byte* all, int64_t width, const Collective& c,
                             std::span<const Block> blocks, Range chunk) {
  std::vector<Piece> pieces;
  for (const Block& block : blocks) {
    const int64_t own = block.locate(chunk).size();
    const Range padding{chunk.begin + own, chunk.end};
    if (own > 0) c.add_piece(pieces, block, chunk, all);
    if (!padding.empty()) c.add_piece(pieces, blocks.front(), padding, all + own * width);
    all += chunk.size() * width;
  }
  return pieces;
}

// The blocks' own memory, if their chunks form one buffer there; or else null.
std::byte* in_one_buffer(const Collective& c, std::span<const Block> blocks, Range chunk) {
  std::byte* const first = c.call.scattered ? nullptr : blocks.front().contiguous_data(chunk);
  const int64_t bytes = chunk.size() * c.width;
  for (int peer = 1; first && peer < c.size; ++peer) {
    const Block& block = blocks[peer];
    if (block.bytes(chunk) < bytes || block.contiguous_data(chunk) != first + peer * bytes) {
      return nullptr;
    }
  }
  return first;
}

std::byte* packed(const Collective& c, Lane& lane, std::span<const Block> blocks, Range chunk) {
  if (std::byte* const own = in_one_buffer(c, blocks, chunk)) return own;
  std::byte* const all = lane.acquire(c.size * chunk.size() * c.width);
  c.pack_pieces(places_in(all, c.width, c, blocks, chunk), blocks.front());
  return all;
}

// packed() as float32. Blocks of float32 are first rounded to the call's dtype.
std::byte* widened(const Collective& c, Lane& lane, std::span<const Block> blocks, Range chunk) {
  const int64_t count = c.size * chunk.size();
  std::byte* const all = lane.acquire(count * sizeof(float));
  if (blocks.front().converts()) {
    const View rounded = View::flat(packed(c, lane, blocks, chunk), c.width, count);
    c.kernels.pack_converted(c.call.dtype.scalar, {{{&rounded, {0, count}, all}}});
  } else {
    c.kernels.pack_converted(c.call.dtype.scalar, places_in(all, sizeof(float), c, blocks, chunk));
  }
  return all;
}

// This rank's place in such a buffer.
Block own_part(const Collective& c, std::byte* all, Range chunk) {
  return Block(View::flat(all + c.rank * chunk.size() * c.width, c.width, chunk.size()));
}

void unpack_parts(const Collective& c, const std::byte* all, std::span<const Block> blocks,
                  Range chunk) {
  c.unpack_each(blocks, chunk, c.kNobody,
                [&](int peer) { return all + peer * chunk.size() * c.width; });
}

// The second step of an all_reduce or a reduce, once own_part() holds this rank's result.
void gather_results(const Collective& c, Lane& lane, std::byte* all, Range chunk) {
  lane.call({NativeCall::kAllGather, nullptr, all, chunk.size() * c.width});
  lane.wait();
  if (c.call.operation == Operation::kReduce && c.rank != c.call.root) return;
  unpack_parts(c, all, c.shares_of(c.call.blocks.front()), chunk);
}

}  // namespace

// A reduction's operands arrive unchanged, and our kernel combines them in rank order.
void exchange_natively(const Collective& c) {
  const bool only_moves = is_pairwise(c.call.operation);
  const std::vector<Block> inputs = inputs_of(c);
  std::byte* received[2];
  c.pipeline(
      inputs.front().count(),
      [&](Lane& lane, Range chunk) {
        const int64_t bytes = chunk.size() * c.width;
        std::byte*& all = received[lane.index()];
        all = only_moves ? in_one_buffer(c, c.call.blocks, chunk) : nullptr;
        if (!all) all = lane.acquire(c.size * bytes);
        lane.call({.kind = NativeCall::kAllToAll,
                   .input = packed(c, lane, inputs, chunk),
                   .output = all,
                   .count = bytes,
                   .overlapped = c.chosen.overlapped});
      },
      [&](Lane& lane, Range chunk) {
        std::byte* const all = received[lane.index()];
        if (only_moves) return unpack_parts(c, all, c.call.blocks, chunk);
        const auto source = [&](int peer) { return all + peer * chunk.size() * c.width; };
        if (c.call.splits()) return c.reduce(source, c.call.single, chunk);
        c.reduce(source, own_part(c, all, chunk), {0, chunk.size()});
        gather_results(c, lane, all, chunk);
      });
}

// For a call whose dtype is a half type. select() takes this form where an all-to-all of halves
// would put more bytes on a host's link.
void reduce_natively_widened(const Collective& c) {
  const std::vector<Block> inputs = inputs_of(c);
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
        if (c.call.splits()) return c.finish_native(sums[lane.index()], c.call.single, chunk);
        std::byte* const all = lane.acquire(c.size * chunk.size() * c.width);
        c.finish_native(sums[lane.index()], own_part(c, all, chunk), {0, chunk.size()});
        gather_results(c, lane, all, chunk);
      });
}

}  // namespace densecoll
