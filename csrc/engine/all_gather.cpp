#include "engine/collective.h"
#include "engine/wire_order.h"

namespace densecoll {
namespace {

// One native call, straight into the output.
void gather_adjacent(const Collective& c) {
  c.note("native");
  const Range all{0, c.agreed.longest};
  const std::byte* mine = nullptr;
  if (c.agreed.all(kSeparate)) {
    mine = c.call.single.direct(all);
  } else if (!c.call.in_place) {
    c.pack(c.call.single, all, c.call.blocks[c.rank].direct(all));
  }
  Lane& lane = c.transport.lane(0);
  lane.all_gather(mine, c.call.blocks[0].direct(all), all.size() * c.width, Overlapped::kNo);
  lane.wait();
  lane.release();
}

// Native calls, into the workspace unless a single chunk can land in the output.
void gather_staged(const Collective& c, int64_t chunk) {
  c.note("native");
  const bool lands = c.goes_whole() && adjacent(c.call.blocks);
  PerLane<std::byte*> all(c.transport);
  c.pipeline(
      c.agreed.longest, chunk,
      [&](Lane& lane, Range range) {
        const int64_t bytes = range.size() * c.width;
        all[lane] = lands ? c.call.blocks[0].direct(range) : lane.borrow(c.size * bytes);
        const std::byte* const mine = c.profile.streamed ? c.call.single.direct(range) : nullptr;
        if (!mine) c.pack(c.call.single, range, all[lane] + c.rank * bytes);
        lane.all_gather(mine, all[lane], bytes, c.overlap(chunk));
      },
      [&](Lane& lane, Range range) {
        c.unpack_each(c.call.blocks, range, c.call.in_place ? c.rank : c.kNobody,
                      [&](int peer) { return all[lane] + peer * range.size() * c.width; });
      });
}

// A native call needs one buffer of equal blocks. Messages can be uneven, and can land straight in
// whichever outputs are contiguous.
void gather_pairwise(const Collective& c) {
  c.note("pairwise");
  const Block& own = c.call.blocks[c.rank];
  c.pipeline(
      c.agreed.longest, c.chunk_for(1, c.direct() ? 0 : c.size - 1),
      [&](Lane& lane, Range range) {
        std::byte* mine = c.on_wire(c.call.single, range);
        if (!mine) {
          mine = c.landing(lane, own, range);
          c.pack(c.call.single, range, mine);
        }
        c.start_gather(lane, mine, c.call.blocks, range);
        lane.launch();
        if (!c.call.in_place) c.unpack(mine, own, range);
      },
      [&](Lane& lane, Range range) { c.finish_gather(lane, c.call.blocks, range); });
}

}  // namespace

void all_gather(const Collective& c) {
  const Agreement& agreed = c.agreed;
  if (agreed.carried) {
    for (int peer = 0; peer < c.size; ++peer) {
      c.unpack(carried_from(c.transport, peer), c.call.blocks[peer], {0, agreed.longest});
    }
  } else if (c.goes_whole()) {
    gather_staged(c, agreed.longest);
  } else if (agreed.even && agreed.all(kAdjacent) && c.uncopied &&
             agreed.longest * c.width * c.size <= c.profile.largest_all_gather) {
    gather_adjacent(c);
  } else if (c.has_native() && agreed.even &&
             (agreed.all(kStrided) || !c.uncopied || c.profile.streamed || c.is_small())) {
    gather_staged(c, c.native_chunk_for(c.size));
  } else {
    gather_pairwise(c);
  }
}

}  // namespace densecoll
