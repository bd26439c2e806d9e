#include "engine/collective.h"

namespace densecoll {
namespace {

void reduce_natively(const Collective& c, const Block& tensor, Reduction reduction) {
  const int64_t chunk = c.native_chunk_for(1);
  PerLane<std::byte*> data(c.transport);
  c.pipeline(
      tensor.count(), chunk,
      [&](Lane& lane, Range range) {
        data[lane] = c.packed(lane, tensor, range);
        lane.all_reduce(data[lane], range.size(), reduction, c.overlap(chunk));
      },
      [&](Lane& lane, Range range) { c.finish_native(data[lane], tensor, range); });
}

// One exchange: every rank gathers all the data, and does all the arithmetic.
void reduce_everywhere(const Collective& c, const Block& tensor) {
  const Range all{0, tensor.count()};
  const int64_t bytes = tensor.bytes(all);
  Lane& lane = c.transport.lane(0);
  std::byte* const staged = lane.borrow(c.size * bytes);
  c.pack(tensor, all, staged + c.rank * bytes);
  lane.all_gather(nullptr, staged, bytes, Overlapped::kNo);
  lane.wait();
  c.reduce([&](int peer) { return staged + peer * bytes; }, tensor, all);
  lane.release();
}

// Two exchanges: each rank reduces a share, in rank order, and sends the result to all.
void reduce_in_shares(const Collective& c, const Block& tensor) {
  const int64_t share = (tensor.count() + c.size - 1) / c.size;
  std::vector<Block> shares;
  shares.reserve(c.size);
  for (int peer = 0; peer < c.size; ++peer) {
    shares.emplace_back(tensor.view, tensor.locate({peer * share, (peer + 1) * share}));
  }
  const Block& own = shares[c.rank];
  c.pipeline(
      share, c.chunk_for(3 * c.size - 1),
      [&](Lane& lane, Range range) { c.start_scatter(lane, shares, range); },
      [&](Lane& lane, Range range) {
        std::byte* const result = c.landing(lane, own, range);
        const Block reduced(View::flat(result, c.width, own.locate(range).size()));
        c.finish_scatter(lane, own, range, reduced, reduced.range);
        c.start_gather(lane, result, shares, range);
        c.unpack(result, own, range);
        lane.wait();
        c.finish_gather(lane, shares, range);
      });
}

}  // namespace

void all_reduce(const Collective& c) {
  const Block& tensor = c.call.blocks.front();
  if (c.agreed.carried) {
    c.reduce([&](int peer) { return carried_from(c.transport, peer); }, tensor, tensor.range);
  } else if (const std::optional<Reduction> native = c.native_reduction()) {
    reduce_natively(c, tensor, *native);
  } else if (c.is_small()) {
    reduce_everywhere(c, tensor);
  } else {
    reduce_in_shares(c, tensor);
  }
}

}  // namespace densecoll
