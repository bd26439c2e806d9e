#pragma once

// The one parameter of every kernel is a *table*, which describes all the work of a launch:
//
//   Header | sources | factors | (Box [tile] Loop...)... | Entry...
//
// The host writes it (table_writer.h), and each block looks up its own part.

#include "kernels/cuda/tile_table.h"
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
DENSECOLL_ANYWHERE constexpr int fold_depth(int word) {
  return least(8, 32 / word);
}

// In place of the width of a program's elements, this marks the copy, which has all widths.
inline constexpr int kAnyWidth = 0;

// The most words that a thread moves on each side of a vector tile. A copy loads them all at once.
inline constexpr int kVectorTileTurns = gather_depth(kVectorBytes);

DENSECOLL_ANYWHERE constexpr int vector_tile_depth(int width) {
  return width == kAnyWidth ? kVectorTileTurns : fold_depth(kVectorBytes);
}
// Whether a program's threads hold enough words at once for VectorTile::Exchange::kTriples.
DENSECOLL_ANYWHERE constexpr bool has_triples(int width) {
  return vector_tile_depth(width) >= 3;
}

struct Arithmetic {
  Reduction reduction;
  int32_t divisor;
};

// With the type of a reduction, this picks the kernel.
enum class Job : uint8_t {
  kCopy,
  kReduce,
  kReduceMany,  // The sources need a large table.
  kWiden,
  kNarrow,
  kReduceWidened,  // The sources are of a half type, and the result is float32.
  kReduceManyWidened,
};

// A float32 takes this many times the bytes of a half type.
inline constexpr int kWidening = 2;

struct alignas(8) Header {
  Arithmetic arithmetic;
  uint16_t source_count;
  uint16_t box_count;
  uint16_t entries_at;
  Job job;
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
  DENSECOLL_ANYWHERE uint32_t take(uint32_t& index) const { return take(index, shift()); }
  DENSECOLL_ANYWHERE uint32_t take(uint32_t& index, int shift) const {
    const auto quotient = static_cast<uint32_t>(uint64_t{index} * reciprocal >> shift);
    const uint32_t remainder = index - quotient * size;
    index = quotient;
    return remainder;
  }
};

struct Box {
  enum class Kind : uint8_t {
    kGather,        // The loops count words. Rows are the case where the first one is contiguous.
    kElementTiles,  // The loops count tiles: along the short side, the long side, and the rest.
    kVectorTiles,   // The loops count tiles: along kAlong and kAcross, kBatch, and the rest.
  };

  Address from;  // In a reduction, of the first source.
  Address to;
  uint32_t count;  // The product of the loops' sizes.
  Kind kind;
  uint8_t word;  // Bytes of one access, or in a vector tile of one element.
  uint8_t loop_count;
  uint8_t loops_at;  // Bytes from the box to its loops.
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
  // How far each source lies from the first.
  DENSECOLL_ANYWHERE const Address* sources() const { return at<Address>(table + sizeof(Header)); }
  DENSECOLL_ANYWHERE const double* factors() const {
    return at<double>(table + sizeof(Header) + header().source_count * sizeof(Address));
  }
  DENSECOLL_ANYWHERE const Box& box() const { return *at<Box>(record); }
  DENSECOLL_ANYWHERE bool tiled() const { return box().kind != Box::Kind::kGather; }
  DENSECOLL_ANYWHERE const ElementTile& element_tile() const {
    return *at<ElementTile>(record + sizeof(Box));
  }
  DENSECOLL_ANYWHERE const VectorTile& vector_tile() const {
    return *at<VectorTile>(record + sizeof(Box));
  }
  DENSECOLL_ANYWHERE const Loop* loops() const { return at<Loop>(record + box().loops_at); }
};

// Calls `visit` with an unsigned integer as wide as the box's word, which has at most 8 bytes.
template <class Visit>
DENSECOLL_ANYWHERE void with_narrow_word(const Work& work, Visit visit) {
  if (work.box().word == 1) return visit(uint8_t{});
  if (work.box().word == 2) return visit(uint16_t{});
  if (work.box().word == 4) return visit(uint32_t{});
  visit(uint64_t{});
}

enum class Side { kFrom, kTo };

}  // namespace densecoll::cuda
