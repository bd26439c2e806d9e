#include "engine/collective.h"

namespace densecoll {

void broadcast(const Collective& c) {
  const Block& tensor = c.call.blocks.front();
  const int root = c.call.root;
  if (c.agreed.carried) {
    if (c.rank != root) c.unpack(carried_from(c.transport, root), tensor, tensor.range);
    return;
  }
  const int64_t chunk =
      c.agreed.all(kAdjacent) ? kLargestTransfer / c.width : c.native_chunk_for(1);
  PerLane<std::byte*> data(c.transport);
  c.pipeline(
      tensor.count(), chunk,
      [&](Lane& lane, Range range) {
        data[lane] =
            c.rank == root ? c.packed(lane, tensor, range) : c.landing(lane, tensor, range);
        lane.broadcast(data[lane], tensor.bytes(range), root, c.overlap(chunk));
      },
      [&](Lane& lane, Range range) {
        if (c.rank != root) c.unpack(data[lane], tensor, range);
      });
}

}  // namespace densecoll
