#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/call.h"
#include "engine/record.h"

namespace densecoll {

// Chooses the order in which elements travel. It is logical row-major order, unless all ranks hold
// the same shapes. Then any order of the dimensions is right, and the first of these is taken:
//
// - the storage order, if all ranks share one. Nothing is transposed: the memory-dense path.
// - the storage order of a rank that asks for it, because logical order would be slow there.
class WireOrder {
 public:
  // Looks at this rank's views, of which one at least has elements, and fills in its part of the
  // record.
  WireOrder(const Call& call, int rank, Record& mine);

  // For each rank's record, in rank order.
  void consider(const Record& theirs);
  // Permutes the call's views to the chosen order, and returns the traits that all ranks have in
  // it.
  uint8_t apply(Call& call) &&;

 private:
  const Record& mine_;
  std::vector<Block> stored_blocks_;
  Block stored_single_;

  bool same_shapes_ = true;
  bool same_orders_ = true;
  uint64_t asked_ = 0;
  uint8_t logical_traits_ = 0xFF;
  uint8_t storage_traits_ = 0xFF;
};

// The same for a pairwise call. There the shapes and orders need match only between the two ends of
// each pair.
class PairOrder {
 public:
  PairOrder(const Call& call, int rank, Record& mine);

  void consider(const Record& theirs);
  uint8_t apply(Call& call) const;

 private:
  uint64_t shapes_ = 0;
  uint64_t orders_ = 0;
  uint64_t asked_ = 0;
  bool whole_ = true;
  uint8_t logical_traits_ = kContiguous;
  uint8_t storage_traits_ = kContiguous;
};

// WireOrder without an exchange, if all ranks pass the same shapes and strides. It uses nothing
// that could still differ between them.
uint8_t assume_wire_order(Call& call, int rank);

// Whether the blocks are one contiguous buffer on this rank, in rank order.
bool adjacent(std::span<const Block> blocks);

}  // namespace densecoll
