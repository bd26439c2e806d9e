#pragma once

// A block moves one ElementTile through shared memory, so that both sides are coalesced.

#include "kernels/cuda/table.h"

namespace densecoll::cuda {

// A thread's way through one side of its block's tile, which is rows of *lanes* that are neighbours
// in memory. The way is a straight line, so a word costs a few additions.
class Walk {
 public:
  DENSECOLL_ANYWHERE Walk(const Work& work, int thread, Side side) {
    const ElementTile& tile = work.element_tile();
    const bool reads = side == Side::kFrom;
    const auto step_of = [&](const Loop& loop) { return reads ? loop.from : loop.to; };
    const Loop* const loops = work.loops();
    uint32_t index = work.block;
    uint32_t counts[2];
    address_ = reads ? work.box().from : work.box().to;
    DENSECOLL_UNROLL
    for (int d = 0; d < 2; ++d) {
      const uint32_t at = loops[d].take(index);
      address_ += at * step_of(loops[d]);
      counts[d] = least<uint32_t>(tile.extents[d], tile.sizes[d] - at * tile.extents[d]);
    }
    DENSECOLL_NO_UNROLL
    for (int d = 2; d < work.box().loop_count; ++d) {
      address_ += loops[d].take(index) * step_of(loops[d]);
    }

    const bool lanes_are_short = reads == tile.source_is_short;
    const uint32_t lanes = tile.lanes[!lanes_are_short], rows = tile.rows[!lanes_are_short];
    const uint32_t row = thread / lanes, lane = thread - row * lanes;
    const uint32_t s = lanes_are_short ? lane : row, l = lanes_are_short ? row : lane;
    address_ += row * tile.pitches[!reads] + lane * tile.steps[!reads];
    slot_ = tile.slot(s, l);

    // Threads move to later rows, unless the rows are few and long. Then each has its own warps.
    const bool along_row = !lanes_are_short && lanes < tile.extents[1];
    const bool along_long = lanes_are_short || along_row;
    const uint32_t stride = along_row ? lanes : rows;
    address_step_ = along_row ? lanes * tile.steps[!reads] : rows * tile.pitches[!reads];
    slot_step_ = along_long ? tile.slot(0, stride) : stride;
    const bool idle = row >= rows || s >= counts[0] || l >= counts[1];
    steps_ = idle ? 0 : ((along_long ? counts[1] - l : counts[0] - s) + stride - 1) / stride;
  }

  DENSECOLL_ANYWHERE bool done() const { return steps_ <= 0; }

  // Calls visit(i, address, slot, active) for the next Depth steps, and moves on. It keeps running
  // sums, since the compiler would hold each multiple of a step in registers of its own.
  template <int Depth, class Visit>
  DENSECOLL_ANYWHERE void advance(Visit visit) {
    DENSECOLL_UNROLL
    for (int i = 0; i < Depth; ++i, address_ += address_step_, slot_ += slot_step_) {
      visit(i, address_, slot_, i < steps_);
    }
    steps_ -= Depth;
  }

  template <class Thread, class Word, int Depth>
  DENSECOLL_ANYWHERE void load(Thread& thread, Address base, Word (&words)[Depth]) const {
    Address address = base + address_;
    DENSECOLL_UNROLL
    for (int i = 0; i < Depth; ++i, address += address_step_) {
      words[i] = thread.template load<Word>(address, i < steps_);
    }
  }

 private:
  Address address_;
  uint64_t address_step_;
  int slot_;
  int slot_step_;
  int steps_;
};

template <class Word, int Depth, class Reader, class Thread>
DENSECOLL_ANYWHERE void move_element_tile(const Work& work, Thread& thread) {
  constexpr int kSlotBytes = slot_bytes(sizeof(Word));
  Word words[Depth];
  if (thread.before_barrier()) {
    DENSECOLL_NO_UNROLL
    for (Walk walk(work, thread.index(), Side::kFrom); !walk.done();) {
      Reader::read(work, thread, walk, words);
      walk.advance<Depth>([&](int i, Address, int slot, bool active) {
        thread.put(slot * kSlotBytes, words[i], active);
      });
    }
  }
  if (!thread.after_barrier()) return;
  DENSECOLL_NO_UNROLL
  for (Walk walk(work, thread.index(), Side::kTo); !walk.done();) {
    // All are read first, since the compiler cannot tell that a store leaves the tile alone.
    Walk(walk).advance<Depth>([&](int i, Address, int slot, bool active) {
      words[i] = thread.template get<Word>(slot * kSlotBytes, active);
    });
    walk.advance<Depth>(
        [&](int i, Address address, int, bool active) { thread.store(address, words[i], active); });
  }
}

}  // namespace densecoll::cuda
