#pragma once

// The one parameter of every kernel is a *table*, which describes all the work of a launch:
//
//   Header | sources | factors | (Box [Tile] Loop...)... | Entry...
//
// The host writes it (table_writer.h), and each block looks up its own part.

#include "kernels/cuda/portable.h"
#include "kernels/reduction.h"

namespace densecoll::cuda {

inline constexpr int kThreads = 256;  // Of every block.
inline constexpr int kWarpThreads = 32;
inline constexpr int kWarps = kThreads / kWarpThreads;

// A launch copies its whole parameter, so kernels come with room for tables of several sizes.
inline constexpr int kSmallTableBytes = 1024;
inline constexpr int kPortableTableBytes = 4096;
inline constexpr int kLargeTableBytes = 32760;  // Needs CUDA 12.1.

// Indices within a box have this many bits, which keeps division cheap. Addresses have 64.
inline constexpr int kIndexBits = 30;

// How many words a thread loads before it uses the first. Registers set the limits.
DENSECOLL_ANYWHERE constexpr int gather_depth(int word) {
  return least(8, 64 / word);
}
DENSECOLL_ANYWHERE constexpr int tile_depth(int word) {
  return least(32, 64 / word);
}
DENSECOLL_ANYWHERE constexpr int fold_depth(int word) {
  return least(8, 32 / word);
}

// A floating type narrower than float32, with a sign. Codes are given without it.
struct Minifloat {
  uint8_t mantissa_bits;
  uint8_t bias;
  uint16_t largest;   // Finite.
  uint16_t overflow;  // What anything larger becomes.
  uint16_t nan;       // If this is the sign bit, there is no negative zero.
  uint16_t infinity;  // 0 if there is none.
};

struct Arithmetic {
  Reduction reduction;
  Minifloat float8;
  int32_t divisor;
};

struct alignas(8) Header {
  Arithmetic arithmetic;
  uint16_t source_count;  // 0 for a copy.
  uint16_t box_count;
  uint16_t entries_at;
};

struct Entry {
  uint32_t first_block;
  uint32_t box_at;
};

// One of a box's nested loops, with its steps in bytes.
struct Loop {
  uint32_t size;
  uint32_t reciprocal;  // 2^shift() / size, rounded up.
  int64_t from;
  int64_t to;

  DENSECOLL_ANYWHERE int shift() const { return kIndexBits + 31 - leading_zeros(2 * size - 1); }

  // Divides `index` by the size, and returns the remainder. Exact below 2^kIndexBits.
  DENSECOLL_ANYWHERE uint32_t take(uint32_t& index) const {
    const auto quotient = static_cast<uint32_t>(uint64_t{index} * reciprocal >> shift());
    const uint32_t remainder = index - quotient * size;
    index = quotient;
    return remainder;
  }
};

// How a block's threads cover a tile on one side of a transpose: as `rows` rows of `lanes`
// neighbours in memory.
struct Cover {
  uint16_t lanes;
  uint8_t rows;
  uint8_t step;  // Bytes between neighbours.
};

// A transpose's plane has a short side, such as the channels, and a long one.
struct Tile {
  int64_t from_pitch;  // Bytes between rows.
  int64_t to_pitch;
  uint32_t short_size;  // Of the plane.
  uint32_t long_size;
  Cover from;
  Cover to;
  uint16_t long_extent;  // Of a whole tile.
  uint8_t short_extent;
  uint8_t slot_pitch;
  uint8_t pad_shift;
  bool source_is_short;  // Whether the source's neighbours lie along the short side.

  // Where a word waits in shared memory.
  DENSECOLL_ANYWHERE int slot(int along_short, int along_long) const {
    return along_long * slot_pitch + along_short + (along_long >> pad_shift);
  }
};

// A slot is never narrower than a bank, so that narrow words are as free of conflicts as others.
DENSECOLL_ANYWHERE constexpr int slot_bytes(int word) {
  return word < 4 ? 4 : word;
}

struct Box {
  enum class Kind : uint8_t {
    kGather,       // The loops count words. Rows are the case where the first one is contiguous.
    kShiftedRows,  // The same in 16-byte words, between rows that are not aligned alike.
    kTranspose,    // The loops count tiles: along the short side, the long side, and the rest.
  };

  Address from;  // In a reduction, an offset into each source.
  Address to;
  uint32_t count;  // The product of the loops' sizes.
  Kind kind;
  uint8_t word;  // Bytes of one access.
  uint8_t loop_count;
};

// One block's part of a table.
struct Work {
  const std::byte* table;
  const std::byte* record;
  uint32_t block;  // Counted from the box's first.

  template <class T>
  DENSECOLL_ANYWHERE static const T* at(const std::byte* bytes) {
    return reinterpret_cast<const T*>(bytes);
  }

  DENSECOLL_ANYWHERE Work(const std::byte* table, uint32_t grid_block) : table(table) {
    const Entry* entry = at<Entry>(table + header().entries_at);
    for (int count = header().box_count; count > 1;) {
      const int half = count / 2;
      if (entry[half].first_block <= grid_block) entry += half;
      count -= half;
    }
    record = table + entry->box_at;
    block = grid_block - entry->first_block;
  }

  DENSECOLL_ANYWHERE const Header& header() const { return *at<Header>(table); }
  DENSECOLL_ANYWHERE const Address* sources() const { return at<Address>(table + sizeof(Header)); }
  DENSECOLL_ANYWHERE const double* factors() const {
    return at<double>(table + sizeof(Header) + header().source_count * sizeof(Address));
  }
  DENSECOLL_ANYWHERE const Box& box() const { return *at<Box>(record); }
  DENSECOLL_ANYWHERE bool transposes() const { return box().kind == Box::Kind::kTranspose; }
  DENSECOLL_ANYWHERE const Tile& tile() const { return *at<Tile>(record + sizeof(Box)); }
  DENSECOLL_ANYWHERE const Loop* loops() const {
    return at<Loop>(record + sizeof(Box) + (transposes() ? sizeof(Tile) : 0));
  }
};

enum class Side { kFrom, kTo };

}  // namespace densecoll::cuda
