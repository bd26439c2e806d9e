#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/agreement/header.h"
#include "engine/call.h"

namespace densecoll {

// About the size of a chunk of a point-to-point message.
inline constexpr int64_t kMessageChunkBytes = 256 << 10;

// A contiguous view can take any shape, so one side of a large all_gather or reduce_scatter can
// take the other's. That lets a flat buffer follow the wire order of a transposed tensor. Returns
// nothing if the call stays as it is.
std::optional<Call> with_matched_shapes(const Call& call, int rank);

// The storage orders that the ranks' headers report, and the wire order that suits them.
class StorageOrders {
 public:
  // For each rank's header, in rank order.
  void consider(const Header& theirs);
  // Whether some rank has a large view that is not stored in logical order.
  bool any() const { return !permuted_.empty(); }
  // Whether the large views are stored in more than one order.
  bool several() const { return permuted_.size() + logical_ > 1; }

  // Puts a whole block in its wire order. `shared` is the storage order that all ranks have for the
  // block, or is empty. The block's own strides play no part in the choice. Returns whether the
  // order is neither that shared one nor logical order. A block that one rank gathers from or
  // reduces to has that rank as its `owner`.
  bool arrange(Block& block, std::span<const int> shared, const Call& call, int64_t chunk_bytes,
               std::optional<int> owner = std::nullopt) const;
  // An all_reduce's tensor as a share for each rank, cut along the first dimension and arranged for
  // its owner. The result is empty unless the shares would be about equal, and whole in each order.
  std::vector<Block> shares_of(const Block& block, const Call& call, int64_t chunk_bytes) const;

 private:
  struct Held {
    OrderCode code;
    bool by_blocks;  // Some rank's blocks have the order, and not only its single tensor.
  };

  void add(OrderCode code, bool by_blocks);
  std::vector<int> favoured_order(const View& view, std::optional<int> owner) const;
  // The same orders, for views that lack the first of so many dimensions.
  StorageOrders without_first_of(size_t dims) const;

  std::vector<Held> permuted_;
  std::map<int, OrderCode> permuted_blocks_;  // By rank.
  int ranks_ = 0;
  bool logical_ = false;  // Some large view is stored in logical order.
};

// Chooses the order in which elements travel. That is logical row-major order, unless all ranks
// hold the same shapes. Then any order is correct, and the first of these is taken:
//
// - the storage order, if all ranks' blocks share one. Then no rank transposes them.
// - on the CPU, the storage order of the rank that owns the block, or the share of an all_reduce.
//   Then the ranks divide the transposing between them.
// - the storage order of a rank on which logical order would be slow.
//
// If a chunk of that order would still hold only short runs of some view on the CPU, the order is
// cut into panels, as layout/panels.h describes.
class WireOrder {
 public:
  // Fills in the header's layout fields from this rank's views, at least one of which has elements.
  WireOrder(const Call& call, int rank, Header& mine);

  // Whether every block of this rank's has to be staged, in any order.
  bool stays_strided() const {
    return (mine_.orders != 0 ? mine_.storage_traits : mine_.logical_traits) & kStrided;
  }
  // For each rank's header, in rank order.
  void consider(const Header& theirs);
  // The traits that all ranks have in logical order.
  uint8_t logical_traits() const { return logical_traits_; }
  // Permutes the call's views to the chosen order, and returns the traits that all ranks have in
  // it. All ranks must pass the same size of chunk.
  uint8_t apply(Call& call, int64_t chunk_bytes = kMessageChunkBytes) &&;

 private:
  const Header& mine_;
  const int rank_;
  std::vector<Block> stored_blocks_;
  Block stored_single_;

  bool same_shapes_ = true;
  bool same_orders_ = true;
  StorageOrders held_;
  uint8_t logical_traits_ = 0xFF;
  uint8_t storage_traits_ = 0xFF;
};

// WireOrder for a pairwise call, in which shapes and orders need match only between the two ends of
// each pair.
class PairOrder {
 public:
  PairOrder(const Call& call, int rank, Header& mine);

  void consider(const Header& theirs);
  uint8_t logical_traits() const { return logical_traits_; }
  uint8_t apply(Call& call, int64_t chunk_bytes) const;

 private:
  uint64_t shapes_ = 0;
  uint64_t orders_ = 0;
  StorageOrders held_;
  bool whole_ = true;
  uint8_t logical_traits_ = kContiguous;
  uint8_t storage_traits_ = kContiguous;
};

// Applies WireOrder without an exchange, assuming that all ranks pass the same shapes and strides.
// Nothing else that could differ between ranks is used.
uint8_t assume_wire_order(Call& call, int rank, int64_t chunk_bytes);

// Whether the call's blocks are one contiguous buffer on this rank, in rank order.
bool adjacent(const Call& call);

}  // namespace densecoll
