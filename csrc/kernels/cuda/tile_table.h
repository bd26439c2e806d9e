#pragma once

// The two kinds of tile that a table can describe. A block moves one tile through shared memory.

#include "kernels/cuda/portable.h"

namespace densecoll::cuda {

// A tile that moves one element for each access, for the transposes that a VectorTile does not
// suit. Its plane has a short side, such as the channels, and a long one.
struct ElementTile {
  int64_t pitches[2];    // Bytes between the rows of the source, and of the destination.
  uint8_t steps[2];      // Bytes between the neighbours in those rows.
  uint8_t pad_shift;     // One slot stays empty after each 2^pad_shift steps along the long side.
  bool source_is_short;  // Whether the source's rows lie along the short side.
  uint32_t sizes[2];     // Of the plane. This and the arrays below have the short side first.
  uint16_t extents[2];   // Of a whole tile.
  uint16_t lanes[2];     // How many neighbouring threads take a row along that side.
  uint8_t rows[2];       // How many such rows a block takes at once.

  // Where a word waits in shared memory.
  DENSECOLL_ANYWHERE int slot(int along_short, int along_long) const {
    return along_long * lanes[0] + along_short + (along_long >> pad_shift);
  }
};

// A slot is never narrower than a bank, so that narrow words are as free of conflicts as others.
DENSECOLL_ANYWHERE constexpr int slot_bytes(int word) {
  return most(word, 4);
}

// Divides numbers below 2048 by a size of at most 1024.
struct Divisor {
  static constexpr int kShift = 21;

  uint32_t size;
  uint32_t reciprocal;  // 2^kShift / size, rounded up.

  // Divides `index` by the size, and returns the remainder.
  DENSECOLL_ANYWHERE uint32_t take(uint32_t& index) const {
    const uint32_t quotient = index * reciprocal >> kShift;
    const uint32_t remainder = index - quotient * size;
    index = quotient;
    return remainder;
  }
};

// The axes of a vector tile.
enum TileAxis : uint8_t { kAlong, kAcross, kBatch, kTileAxes };

// One side of a vector tile, as runs of global memory, which threads cover with aligned 16-byte
// words. A thread takes one *item* at a time: the same word of each run in a group of runs.
// Items are numbered by lane first, then by group, then by segment, and then along kBatch.
struct Runs {
  uint64_t run_step;  // Bytes between neighbouring runs, which lie along `axis`.
  uint64_t batch_step;
  Divisor lanes;     // Words in a segment of a run.
  Divisor groups;    // Groups of runs along `axis`.
  Divisor segments;  // Segments in a run.
  uint16_t planes;   // This is 1 if a run spans kBatch.
  uint16_t items;
  uint16_t spans[kTileAxes];  // The step of each axis that lies within a run, and 0 for the others.
  uint16_t shared_run_step;
  uint16_t shared_batch_step;
  uint16_t shared_scale;  // Bytes of shared memory for each byte along a run.
  uint8_t group_shift;    // A group has 2^group_shift runs.
  TileAxis axis;
};

// Some bits of a number, shifted down.
struct BitField {
  uint8_t shift;
  uint8_t mask;

  DENSECOLL_ANYWHERE int of(int number) const { return number >> shift & mask; }
};

// The byte of its word at which a thread starts VectorTile::Exchange::kRotated, if the row starts
// `begin` bytes after the word does. A rotation by `begin` undoes the row's misalignment, so that
// all rows are at the same column, and lie side by side in shared memory. The stagger then moves
// apart those words of one row that would share a bank.
DENSECOLL_ANYWHERE uint32_t word_rotation(int begin, BitField stagger) {
  return (begin + stagger.of(begin)) & (kVectorBytes - 1);
}

// The widest element that VectorTile::Exchange::kRotated takes.
inline constexpr int kMaxRotatedWidth = 4;

// A tile that moves 16-byte words to and from global memory, whatever its elements' width.
//
// The *staged* side lies in shared memory as it does in global memory, with the same alignment, so
// its words move whole. On the *row* side, each run is one row of kAlong. A thread holds a word of
// such a row in registers, and exchanges its elements with the staged side.
struct VectorTile {
  enum class Exchange : uint8_t {
    kElements,  // One access for each element. This suits any strides and alignments.
    kRotated,   // The same, but each thread starts at its own element, and wraps around.
    kSplice,    // The staged source has the same rows, so two of its words hold the elements.
    kBlocks,    // Words of 2 or 4 rows are transposed in registers, and move 4 bytes at a time.
    kTriples,   // Words of the 3 rows are transposed in registers, and move 16 bytes at a time.
  };

  Runs from;
  Runs to;
  Address source_end;           // Nothing is read from here on, or before the box's source.
  uint64_t halo_distance;       // The bytes that the halo covers in the source.
  uint32_t sizes[kTileAxes];    // Of the box, in elements.
  uint16_t extents[kTileAxes];  // Of a whole tile.
  uint16_t element_step;        // Bytes between a row's elements in shared memory.
  uint16_t ragged_runs;  // The destination's runs, or 0 if none starts or ends inside a word.
  // A destination row's words start up to this many elements before the tile does. The tile stages
  // those too, so that a word between two tiles is stored whole, by the later one.
  uint8_t halo;
  BitField swizzle;  // An offset in shared memory is XORed with these bits of itself.
  BitField stagger;  // Only kRotated has one, and it has no swizzle.
  Exchange exchange;
  bool stages_source;
  bool source_is_ragged;  // Whether the box's source starts or ends inside a word.
  bool across_first;  // Whether consecutive blocks take neighbours along kAcross, or along kAlong.

  DENSECOLL_ANYWHERE bool transposes_in_registers() const { return exchange >= Exchange::kBlocks; }
};

}  // namespace densecoll::cuda
