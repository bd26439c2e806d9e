#pragma once

// Boxes that go straight from loads to stores. Neighbouring threads take neighbouring words.

#include "kernels/cuda/table.h"

namespace densecoll::cuda {

// Where a thread's Depth words lie on one side of a box.
template <int Depth>
struct Places {
  Address addresses[Depth];
  int remaining;

  DENSECOLL_ANYWHERE Places(const Work& work, uint32_t first, Side side)
      : remaining(static_cast<int>(work.box().count - first)) {
    uint32_t indices[Depth];
    DENSECOLL_UNROLL
    for (int i = 0; i < Depth; ++i) {
      indices[i] = first + i * kThreads;
      addresses[i] = side == Side::kFrom ? work.box().from : work.box().to;
    }
    const Loop* const loops = work.loops();
    DENSECOLL_NO_UNROLL
    for (int d = 0; d < work.box().loop_count; ++d) {
      const Loop loop = loops[d];
      const uint64_t step = side == Side::kFrom ? loop.from : loop.to;
      DENSECOLL_UNROLL
      for (int i = 0; i < Depth; ++i) addresses[i] += loop.take(indices[i]) * step;
    }
  }

  DENSECOLL_ANYWHERE bool active(int i) const { return i * kThreads < remaining; }

  template <class Thread, class Word>
  DENSECOLL_ANYWHERE void load(Thread& thread, Address base, Word (&words)[Depth]) const {
    DENSECOLL_UNROLL
    for (int i = 0; i < Depth; ++i) {
      words[i] = thread.template load<Word>(base + addresses[i], active(i));
    }
  }
};

// Reader::read() loads words, or in a reduction computes them.
template <class Word, int Depth, class Reader, class Thread>
DENSECOLL_ANYWHERE void gather(const Work& work, Thread& thread) {
  const uint32_t first = work.block * (Depth * kThreads) + thread.index();
  if (first >= work.box().count) return;
  Word words[Depth];
  Reader::read(work, thread, Places<Depth>(work, first, Side::kFrom), words);
  // Finding these only now leaves the registers to the loads.
  const Places<Depth> to(work, first, Side::kTo);
  DENSECOLL_UNROLL
  for (int i = 0; i < Depth; ++i) thread.store(to.addresses[i], words[i], to.active(i));
}

// The 16 bytes that start `skip` bytes into two consecutive words.
DENSECOLL_ANYWHERE Vector spliced(Vector low, Vector high, uint32_t skip) {
  uint32_t parts[8];
  DENSECOLL_UNROLL
  for (int i = 0; i < 4; ++i) {
    parts[i] = low.parts[i];
    parts[i + 4] = high.parts[i];
  }
  DENSECOLL_UNROLL
  for (int i = 0; i < 6; ++i) parts[i] = skip & 8 ? parts[i + 2] : parts[i];
  DENSECOLL_UNROLL
  for (int i = 0; i < 5; ++i) parts[i] = skip & 4 ? parts[i + 1] : parts[i];
  Vector word;
  DENSECOLL_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint64_t pair = uint64_t{parts[i + 1]} << 32 | parts[i];
    word.parts[i] = static_cast<uint32_t>(pair >> (skip & 3) * 8);
  }
  return word;
}

// Moves each word forward to where the destination is aligned, and splices it from the two aligned
// words of the source that hold it. So it reads from 15 bytes before a word's nominal place to 47
// after, and the host leaves the ends of each row to a gather.
template <class Thread>
DENSECOLL_ANYWHERE void copy_shifted_rows(const Work& work, Thread& thread) {
  constexpr int kDepth = gather_depth(sizeof(Vector));
  const uint32_t first = work.block * (kDepth * kThreads) + thread.index();
  if (first >= work.box().count) return;
  const Places<kDepth> from(work, first, Side::kFrom);
  const Places<kDepth> to(work, first, Side::kTo);
  Vector low[kDepth];
  Vector high[kDepth];
  uint32_t skips[kDepth];
  DENSECOLL_UNROLL
  for (int i = 0; i < kDepth; ++i) {
    const Address start = from.addresses[i] + (-to.addresses[i] & 15);
    skips[i] = start & 15;
    low[i] = thread.template load<Vector>(start - skips[i], to.active(i));
    high[i] = thread.template load<Vector>(start - skips[i] + 16, to.active(i));
  }
  DENSECOLL_UNROLL
  for (int i = 0; i < kDepth; ++i) {
    thread.store((to.addresses[i] + 15) & ~Address{15}, spliced(low[i], high[i], skips[i]),
                 to.active(i));
  }
}

}  // namespace densecoll::cuda
