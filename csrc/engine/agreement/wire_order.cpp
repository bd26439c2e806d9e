#include "engine/agreement/wire_order.h"

#include <algorithm>
#include <span>

#include "base/digest.h"
#include "layout/panels.h"

namespace densecoll {
namespace {

// With neighbours in memory this many elements apart on the wire, a chunk is too short to use up
// the cache lines that it touches.
constexpr int64_t kTooFarApart = 16 << 10;
// A view with no more elements than this is fast in any wire order, so the header omits its order.
constexpr int64_t kMostUnreported = kTooFarApart;
// Shares of this many indices or more may differ by one.
constexpr int64_t kLeastUnevenShare = 8;

// The blocks and the single tensor are those of the call, in some order of their dimensions.
uint8_t traits_of(const Call& call, std::span<const Block> blocks, const Block& single) {
  uint8_t traits =
      (call.scattered ? 0 : kAdjacent) | kStrided | (single.is_packed() ? kContiguous : 0);
  const std::byte* next = blocks.front().view.data();
  for (const Block& block : blocks) {
    traits &= block.is_packed() ? ~kStrided : ~kContiguous;
    if (!block.is_packed() || block.view.data() != next) traits &= ~kAdjacent;
    next = block.view.data() + block.view.extent();
  }
  return single.is_packed() && !call.in_place ? traits | kSeparate : traits;
}

// Returns 0 if the call's views cannot all be permuted alike.
uint64_t shape_digest(const Call& call, int rank) {
  if (!std::ranges::all_of(call.blocks, &Block::whole) ||
      (call.has_single() &&
       !call.single.view.same_shape(call.blocks[call.single_block(rank)].view))) {
    return 0;
  }
  Digest digest;
  for (const Block& block : call.blocks) {
    digest.add(block.view.dims().size());
    for (Dim dim : block.view.dims()) digest.add(dim.size);
  }
  return digest.nonzero();
}

// Whether memory stored in that order suffers more from logical order than a contiguous view would
// from that order. Channels-last with large images is the usual case.
bool worth_favouring(const View& view, std::span<const int> order) {
  const int last = static_cast<int>(order.size()) - 1;
  int64_t ours = 1;
  for (int d = last; d > order.back(); --d) ours *= view.dims()[d].size;
  int64_t theirs = 1;
  for (auto d = order.rbegin(); *d != last; ++d) theirs *= view.dims()[*d].size;
  return ours > kTooFarApart && theirs < ours;
}

// Notes the view's storage order in the header. Of several, those that are not logical count most.
void report_order(const View& view, bool is_block, Header& mine) {
  if (view.count() <= kMostUnreported) return;
  OrderCode code = view.contiguous() ? kLogicalOrder : encode_order(view.storage_order());
  if (code == mine.block_order) return;
  if (is_block && mine.block_order <= kLogicalOrder && code > mine.block_order) {
    std::swap(code, mine.block_order);
  }
  if (mine.other_order == kNoOrder) mine.other_order = code;
}

// In place of the balance of orders, this marks a rank with a block that is only part of a view.
constexpr uint64_t kUnpermutable = ~uint64_t{0};

void for_each_block(auto& call, const auto& visit) {
  for (auto* side : {&call.blocks, &call.outgoing}) {
    for (auto& block : *side) {
      if (block.count() > 0) visit(block);
    }
  }
}

}  // namespace

std::optional<Call> with_matched_shapes(const Call& call, int rank) {
  const View& single = call.single.view;
  if (single.count() <= kMostUnreported || call.on_gpu || !call.splits()) return std::nullopt;
  const View& own = call.blocks[rank].view;
  if (single.same_shape(own) || !call.blocks[rank].whole()) return std::nullopt;
  const auto can_follow = [&](const Block& block) {
    return block.view.contiguous() && block.view.count() == single.count();
  };
  Call matched = call;
  if (std::ranges::all_of(call.blocks, can_follow)) {
    for (Block& block : matched.blocks) block.view = block.view.shaped_like(single);
  } else if (single.contiguous()) {
    matched.single.view = single.shaped_like(own);
  }
  return matched;
}

void StorageOrders::consider(const Header& theirs) {
  add(theirs.block_order, /*by_blocks=*/true);
  add(theirs.other_order, /*by_blocks=*/false);
  if (theirs.block_order > kLogicalOrder) permuted_blocks_[ranks_] = theirs.block_order;
  ++ranks_;
}

void StorageOrders::add(OrderCode code, bool by_blocks) {
  logical_ = logical_ || code == kLogicalOrder;
  if (code <= kLogicalOrder) return;
  const auto known = std::ranges::find(permuted_, code, &Held::code);
  if (known == permuted_.end()) return permuted_.push_back({code, by_blocks});
  known->by_blocks = known->by_blocks || by_blocks;
}

std::vector<int> StorageOrders::favoured_order(const View& view, std::optional<int> owner) const {
  if (owner) {
    const auto found = permuted_blocks_.find(*owner);
    const OrderCode code = found == permuted_blocks_.end() ? kLogicalOrder : found->second;
    if (std::vector<int> order = decode_order(code, view.dims().size()); !order.empty())
      return order;
  }
  for (Held held : permuted_) {
    const std::vector<int> order = decode_order(held.code, view.dims().size());
    if (held.by_blocks && !order.empty() && worth_favouring(view, order)) return order;
  }
  return decode_order(kLogicalOrder, view.dims().size());
}

bool StorageOrders::arrange(Block& block, std::span<const int> shared, const Call& call,
                            int64_t chunk_bytes, std::optional<int> owner) const {
  const View& view = block.view;
  const std::vector<int> wire =
      shared.empty() ? favoured_order(view, owner) : std::vector(shared.begin(), shared.end());
  const WireChunk chunk{chunk_bytes, call.dtype.width};
  std::vector<int> worst;
  int64_t longest_reach = chunk_bytes;
  const auto weigh = [&](OrderCode code) {
    std::vector<int> stored = decode_order(code, wire.size());
    const int64_t reach = stored.empty() ? 0 : reach_of_run(view, wire, stored, chunk);
    if (reach <= longest_reach) return;
    longest_reach = reach;
    worst = std::move(stored);
  };
  if (!call.on_gpu && view.count() > kMostUnreported) {
    if (logical_) weigh(kLogicalOrder);
    for (Held held : permuted_) weigh(held.code);
  }
  const bool departs = !worst.empty() || (shared.empty() && !std::ranges::is_sorted(wire));
  block =
      block.reordered(worst.empty() ? view.permuted(wire) : in_panels(view, wire, worst, chunk));
  return departs;
}

StorageOrders StorageOrders::without_first_of(size_t dims) const {
  const auto shorten = [&](OrderCode& code) {
    std::vector<int> order = decode_order(code, dims);
    std::erase(order, 0);
    for (int& d : order) --d;
    code = encode_order(order);
  };
  StorageOrders shorter = *this;
  for (Held& held : shorter.permuted_) shorten(held.code);
  for (auto& [rank, code] : shorter.permuted_blocks_) shorten(code);
  return shorter;
}

std::vector<Block> StorageOrders::shares_of(const Block& block, const Call& call,
                                            int64_t chunk_bytes) const {
  const View& view = block.view;
  const Dim first = view.dims().front();
  const auto starts_with_first = [&](Held held) {
    const std::vector<int> order = decode_order(held.code, view.dims().size());
    return !order.empty() && order.front() == 0;
  };
  const bool even = first.size % ranks_ == 0 || first.size >= kLeastUnevenShare * ranks_;
  if (!even || !std::ranges::all_of(permuted_, starts_with_first)) return {};
  // A view drops a dimension of size 1.
  const StorageOrders& orders = first.size > ranks_ ? *this : without_first_of(view.dims().size());
  std::vector<Block> shares;
  std::vector<Dim> dims = view.dims();
  for (int64_t rank = 0, begin = 0; rank < ranks_; ++rank, begin += dims[0].size) {
    dims[0].size = first.size / ranks_ + (rank < first.size % ranks_);
    shares.push_back(block.reordered(View(view.data() + begin * first.stride, view.width(), dims)));
    orders.arrange(shares.back(), {}, call, chunk_bytes, rank);
  }
  return shares;
}

WireOrder::WireOrder(const Call& call, int rank, Header& mine) : mine_(mine), rank_(rank) {
  mine.logical_traits = traits_of(call, call.blocks, call.single);
  mine.shapes = shape_digest(call, rank);
  const auto contiguous = [](const Block& block) { return block.view.contiguous(); };
  if (mine.shapes == 0) return;
  for (const Block& block : call.blocks) report_order(block.view, /*is_block=*/true, mine);
  report_order(call.single.view, /*is_block=*/false, mine);
  if (std::ranges::all_of(call.blocks, contiguous)) return;

  // The blocks are the larger side, so they set the order. The single tensor follows this rank's
  // block.
  Digest orders;
  stored_blocks_.reserve(call.blocks.size());
  for (const Block& block : call.blocks) {
    const std::vector<int> order = block.view.storage_order();
    for (int d : order) orders.add(d);
    stored_blocks_.push_back(block.reordered(block.view.permuted(order)));
    if (call.has_single() && &block == &call.blocks[call.single_block(rank)]) {
      stored_single_ = call.single.reordered(call.single.view.permuted(order));
    }
  }
  mine.orders = orders.nonzero();
  mine.storage_traits = traits_of(call, stored_blocks_, stored_single_);
}

void WireOrder::consider(const Header& theirs) {
  same_shapes_ = same_shapes_ && theirs.shapes != 0 && theirs.shapes == mine_.shapes;
  same_orders_ = same_orders_ && theirs.orders != 0 && theirs.orders == mine_.orders;
  held_.consider(theirs);
  logical_traits_ &= theirs.logical_traits;
  storage_traits_ &= theirs.storage_traits;
}

uint8_t WireOrder::apply(Call& call, int64_t chunk_bytes) && {
  if (!same_shapes_) return logical_traits_;
  const uint8_t traits = same_orders_ ? storage_traits_ : logical_traits_;
  if (!held_.any() || (same_orders_ && !held_.several())) {
    if (same_orders_) {
      call.blocks = std::move(stored_blocks_);
      call.single = std::move(stored_single_);
    }
    return traits;
  }
  const bool by_owner = !same_orders_ && !call.on_gpu;
  if (by_owner && call.operation == Operation::kAllReduce) {
    call.shares = held_.shares_of(call.blocks.front(), call, chunk_bytes);
    if (call.has_single()) call.input_shares = held_.shares_of(call.single, call, chunk_bytes);
  }
  bool departs = !call.shares.empty();
  for (int peer = 0; peer < std::ssize(call.blocks); ++peer) {
    Block& block = call.blocks[peer];
    const std::vector<int> shared = same_orders_ ? block.view.storage_order() : std::vector<int>();
    const auto owner = by_owner && call.splits() ? std::optional(peer) : std::nullopt;
    departs |= held_.arrange(block, shared, call, chunk_bytes, owner);
    if (call.has_single() && peer == call.single_block(rank_))
      held_.arrange(call.single, shared, call, chunk_bytes, owner);
  }
  return departs ? 0 : traits;  // The headers give no traits for any other order.
}

PairOrder::PairOrder(const Call& call, int rank, Header& mine) {
  mine.logical_traits = mine.storage_traits = kContiguous;
  bool whole = true;
  for_each_block(call, [&](const Block& block) {
    whole = whole && block.whole();
    report_order(block.view, /*is_block=*/true, mine);
    if (block.view.contiguous()) return;
    const std::vector<int> order = block.view.storage_order();
    mine.logical_traits = 0;
    if (!block.view.permuted(order).contiguous()) mine.storage_traits = 0;
  });
  mine.shapes = balance_of(call, rank, [](const Block& block, Digest& digest) {
    for (Dim dim : block.view.dims()) digest.add(dim.size);
  });
  mine.orders = balance_of(call, rank, [](const Block& block, Digest& digest) {
    if (block.view.contiguous()) return;
    const std::vector<int> order = block.view.storage_order();
    if (std::ranges::is_sorted(order)) return;
    for (int d : order) digest.add(d);
  });
  if (!whole) mine.orders = kUnpermutable;
}

void PairOrder::consider(const Header& theirs) {
  shapes_ += theirs.shapes;
  orders_ += theirs.orders;
  whole_ = whole_ && theirs.orders != kUnpermutable;
  held_.consider(theirs);
  logical_traits_ &= theirs.logical_traits;
  storage_traits_ &= theirs.storage_traits;
}

uint8_t PairOrder::apply(Call& call, int64_t chunk_bytes) const {
  if (!whole_ || shapes_ != 0 || (orders_ != 0 && !held_.any())) return logical_traits_;
  for_each_block(call, [&](Block& block) {
    if (orders_ != 0) {
      held_.arrange(block, {}, call, chunk_bytes);
    } else if (!block.view.contiguous()) {
      block = Block(block.view.permuted(block.view.storage_order()));
    }
  });
  return orders_ == 0 ? storage_traits_ : 0;
}

uint8_t assume_wire_order(Call& call, int rank, int64_t chunk_bytes) {
  if (std::optional<Call> matched = with_matched_shapes(call, rank)) call = *std::move(matched);
  // Otherwise each rank would compare its single tensor with a different block.
  const auto like_first = [&](const Block& block) {
    return block.count() == call.blocks[0].count() &&
           block.view.dims() == call.blocks[0].view.dims();
  };
  if (!std::ranges::all_of(call.blocks, like_first)) return 0;
  Header mine{};
  WireOrder order(call, rank, mine);
  order.consider(mine);
  // Addresses are not promised: a list may happen to be adjacent, or a call be in place.
  const uint8_t promised = kStrided | kContiguous | (call.flat || !call.splits() ? kAdjacent : 0);
  return std::move(order).apply(call, chunk_bytes) & promised;
}

bool adjacent(const Call& call) {
  return (traits_of(call, call.blocks, {}) & kAdjacent) != 0;
}

}  // namespace densecoll
