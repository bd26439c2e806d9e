#include "engine/algorithms/collective.h"

namespace densecoll {
namespace {

void broadcast_natively(const Collective& c, const Block& tensor, int root) {
  c.pipeline_native(
      [&](Lane& lane, Range range) {
        std::byte* const data =
            c.rank == root ? c.packed(lane, tensor, range) : c.buffer_for(lane, tensor, range);
        lane.call({.kind = NativeCall::kBroadcast,
                   .output = data,
                   .count = tensor.bytes(range),
                   .root = root,
                   .overlapped = c.chosen.overlapped});
        return data;
      },
      [&](const std::byte* data, Range range) {
        if (c.rank != root) c.unpack(data, tensor, range);
      });
}

void broadcast_flat(const Collective& c, const Block& tensor, int root) {
  c.pipeline(
      tensor.count(),
      [&](Lane& lane, Range range) {
        const int64_t bytes = tensor.bytes(range);
        if (c.rank != root) return lane.receive(root, c.uncopied(tensor, range), bytes);
        const std::byte* const data = c.packed(lane, tensor, range);
        for (int step = 1; step < c.size; ++step) lane.send((root + step) % c.size, data, bytes);
      },
      [&](Lane& lane, Range range) {
        if (c.rank != root) c.unpack(lane.received(root), tensor, range);
      });
}

// The root sends each peer a share, which that peer passes on. So the root's link carries the data
// twice at most, however many ranks there are.
void broadcast_two_shot(const Collective& c, const Block& tensor, int root) {
  const std::vector<Block> shares = c.shares_of(tensor);
  const Block& own = shares[c.rank];
  c.pipeline(
      shares.front().count(),
      [&](Lane& lane, Range range) {
        if (c.rank == root) return c.send_each(lane, shares, range);
        if (own.bytes(range) > 0) lane.receive(root, c.uncopied(own, range), own.bytes(range));
      },
      [&](Lane& lane, Range range) {
        const std::byte* const mine =
            c.rank == root ? c.packed(lane, own, range) : lane.received(root);
        for (int step = 1; step < c.size && own.bytes(range) > 0; ++step) {
          const int target = (c.rank + step) % c.size;
          if (target != root) lane.send(target, mine, own.bytes(range));
        }
        if (c.rank != root) c.receive_each(lane, shares, range);
        lane.wait();
        if (c.rank == root) return;
        c.unpack(mine, own, range);
        c.finish_gather(lane, shares, range);
      });
}

}  // namespace

void broadcast(const Collective& c) {
  const Block& tensor = c.call.blocks.front();
  const int root = c.call.root;
  switch (c.chosen.algorithm) {
    case Algorithm::kNative:
      return broadcast_natively(c, tensor, root);
    case Algorithm::kFlat:
      return broadcast_flat(c, tensor, root);
    default:
      return broadcast_two_shot(c, tensor, root);
  }
}

}  // namespace densecoll
