#include "engine/algorithms/collective.h"

namespace densecoll {
namespace {

// Off the root the tensor is an input, so its own memory is never where a result lands.

void reduce_to_root_natively(const Collective& c, const Block& tensor, int root) {
  c.pipeline_native(
      [&](Lane& lane, Range range) {
        // MPICH can crash on MPI_IN_PLACE at a root other than 0, so MPI reads a copy there.
        const bool apart = c.rank == root && !c.capabilities().native.in_place;
        const bool copied = apart || c.chosen.premultiplies(c.facts);
        std::byte* const mine = copied ? lane.acquire(range.size() * c.chosen.wire.width)
                                       : c.packed_native(lane, range);
        if (copied) c.pack_native(tensor, range, mine);
        c.premultiply(mine, range.size());
        std::byte* const result = apart ? c.native_buffer_for(lane, tensor, range) : mine;
        lane.call({NativeCall::kReduce, mine, result, range.size(), c.native_reduction(), root,
                   c.chosen.overlapped});
        return result;
      },
      [&](const std::byte* result, Range range) {
        if (c.rank == root) c.finish_native(result, tensor, range);
      });
}

void reduce_flat(const Collective& c, const Block& tensor, int root) {
  c.pipeline(
      tensor.count(),
      [&](Lane& lane, Range range) {
        if (c.rank == root) return c.receive_operands(lane, tensor.bytes(range));
        lane.send(root, c.packed(lane, tensor, range), tensor.bytes(range));
      },
      [&](Lane& lane, Range range) {
        if (c.rank == root) c.finish_scatter(lane, tensor, range, tensor, range);
      });
}

// Each rank reduces a share, in rank order, and sends the result to the root.
void reduce_two_shot_to_root(const Collective& c, const Block& tensor, int root) {
  const std::vector<Block> shares = c.shares_of(tensor);
  const Block& own = shares[c.rank];
  c.pipeline(
      shares.front().count(),
      [&](Lane& lane, Range range) { c.start_scatter(lane, shares, range); },
      [&](Lane& lane, Range range) {
        if (c.rank == root) {
          c.finish_scatter(lane, own, range, own, range);
          c.receive_each(lane, shares, range);
        } else if (const int64_t bytes = own.bytes(range); bytes > 0) {
          const Block result(View::flat(lane.acquire(bytes), c.width, bytes / c.width));
          c.finish_scatter(lane, own, range, result, result.range);
          lane.send(root, result.view.data(), bytes);
        }
        lane.wait();
        if (c.rank == root) c.finish_gather(lane, shares, range);
      });
}

}  // namespace

void reduce(const Collective& c) {
  const Block& tensor = c.call.blocks.front();
  const int root = c.call.root;
  switch (c.chosen.algorithm) {
    case Algorithm::kNative:
      return reduce_to_root_natively(c, tensor, root);
    case Algorithm::kFlat:
      return reduce_flat(c, tensor, root);
    default:
      return reduce_two_shot_to_root(c, tensor, root);
  }
}

}  // namespace densecoll
