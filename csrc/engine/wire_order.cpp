#include "engine/wire_order.h"

#include <algorithm>
#include <span>

#include "engine/digest.h"

namespace densecoll {
namespace {

// An order is spelled in four bits per dimension, the last in the lowest.
constexpr size_t kMostSpelledDims = 16;
// With neighbours in memory this many elements apart on the wire, a chunk is too short to use up
// the cache lines that it touches.
constexpr int64_t kTooFarApart = 16 << 10;

uint8_t traits_of(std::span<const Block> blocks, const Block& single, bool in_place) {
  uint8_t traits = kAdjacent | kStrided | (single.view.contiguous() ? kContiguous : 0);
  const std::byte* next = blocks.front().view.data();
  for (const Block& block : blocks) {
    traits &= block.view.contiguous() ? ~kStrided : ~kContiguous;
    if (!block.view.contiguous() || block.view.data() != next) traits &= ~kAdjacent;
    next = block.view.data() + block.view.extent();
  }
  return single.view.contiguous() && !in_place ? traits | kSeparate : traits;
}

// 0 if the call's views cannot be permuted alike.
uint64_t shape_digest(const Call& call, int rank) {
  if (!std::ranges::all_of(call.blocks, &Block::whole) ||
      (call.splits() && !call.single.view.same_shape(call.blocks[rank].view))) {
    return 0;
  }
  Digest digest;
  for (const Block& block : call.blocks) {
    digest.add(block.view.dims().size());
    for (Dim dim : block.view.dims()) digest.add(dim.size);
  }
  return digest.nonzero();
}

// The spelled order, if the view suffers more from logical order than a contiguous one would from
// this; or else 0. Channels-last with large images is the usual case.
uint64_t worth_asking_for(const View& view, std::span<const int> order) {
  if (order.empty() || order.size() > kMostSpelledDims) return 0;
  const int last = static_cast<int>(order.size()) - 1;
  int64_t ours = 1;
  for (int d = last; d > order.back(); --d) ours *= view.dims()[d].size;
  int64_t theirs = 1;
  for (auto d = order.rbegin(); *d != last; ++d) theirs *= view.dims()[*d].size;
  if (ours <= kTooFarApart || theirs >= ours) return 0;
  uint64_t spelled = 0;
  for (int d : order) spelled = spelled << 4 | d;
  return spelled;
}

// Empty unless it is an order of that many dimensions.
std::vector<int> read_order(uint64_t spelled, size_t dims) {
  if (dims > kMostSpelledDims) return {};
  std::vector<int> order(dims);
  unsigned seen = 0;
  for (size_t i = dims; i-- > 0; spelled >>= 4) {
    order[i] = static_cast<int>(spelled & 15);
    seen |= 1u << order[i];
  }
  return spelled == 0 && seen == (1u << dims) - 1 ? order : std::vector<int>();
}

// In the balance of orders, it stands for a rank with a block that is only part of a view.
constexpr uint64_t kUnpermutable = ~uint64_t{0};

void for_each_block(auto& call, const auto& visit) {
  for (auto* side : {&call.blocks, &call.outgoing}) {
    for (auto& block : *side) {
      if (block.count() > 0) visit(block);
    }
  }
}

}  // namespace

WireOrder::WireOrder(const Call& call, int rank, Record& mine) : mine_(mine) {
  mine.logical_traits = traits_of(call.blocks, call.single, call.in_place);
  mine.shapes = shape_digest(call, rank);
  const auto contiguous = [](const Block& block) { return block.view.contiguous(); };
  if (mine.shapes == 0 || std::ranges::all_of(call.blocks, contiguous)) return;

  // The blocks choose, being the larger side, and the single tensor follows this rank's.
  const size_t first_dims = call.blocks.front().view.dims().size();
  bool same_dims = true;
  Digest orders;
  stored_blocks_.reserve(call.blocks.size());
  for (const Block& block : call.blocks) {
    const std::vector<int> order = block.view.storage_order();
    for (int d : order) orders.add(d);
    stored_blocks_.emplace_back(block.view.permuted(order));
    if (call.splits() && &block == &call.blocks[rank]) {
      stored_single_ = Block(call.single.view.permuted(order));
    }
    same_dims = same_dims && order.size() == first_dims;
    if (mine.asked_order == 0) mine.asked_order = worth_asking_for(block.view, order);
  }
  if (!same_dims) mine.asked_order = 0;
  mine.orders = orders.nonzero();
  mine.storage_traits = traits_of(stored_blocks_, stored_single_, call.in_place);
}

void WireOrder::consider(const Record& theirs) {
  same_shapes_ = same_shapes_ && theirs.shapes != 0 && theirs.shapes == mine_.shapes;
  same_orders_ = same_orders_ && theirs.orders != 0 && theirs.orders == mine_.orders;
  if (asked_ == 0) asked_ = theirs.asked_order;
  logical_traits_ &= theirs.logical_traits;
  storage_traits_ &= theirs.storage_traits;
}

uint8_t WireOrder::apply(Call& call) && {
  if (same_shapes_ && same_orders_) {
    call.blocks = std::move(stored_blocks_);
    call.single = std::move(stored_single_);
    return storage_traits_;
  }
  if (!same_shapes_ || asked_ == 0) return logical_traits_;
  const std::vector<int> order = read_order(asked_, call.blocks.front().view.dims().size());
  if (order.empty()) throw std::runtime_error("a rank sent a corrupt record.");
  for (Block& block : call.blocks) block = Block(block.view.permuted(order));
  call.single = Block(call.single.view.permuted(order));
  return 0;  // Nobody has told how their memory lies in this order.
}

PairOrder::PairOrder(const Call& call, int rank, Record& mine) {
  mine.logical_traits = mine.storage_traits = kContiguous;
  bool whole = true;
  for_each_block(call, [&](const Block& block) {
    whole = whole && block.whole();
    if (block.view.contiguous()) return;
    const std::vector<int> order = block.view.storage_order();
    mine.logical_traits = 0;
    if (!block.view.permuted(order).contiguous()) mine.storage_traits = 0;
    if (mine.asked_order == 0) mine.asked_order = worth_asking_for(block.view, order);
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

void PairOrder::consider(const Record& theirs) {
  shapes_ += theirs.shapes;
  orders_ += theirs.orders;
  whole_ = whole_ && theirs.orders != kUnpermutable;
  if (asked_ == 0) asked_ = theirs.asked_order;
  logical_traits_ &= theirs.logical_traits;
  storage_traits_ &= theirs.storage_traits;
}

uint8_t PairOrder::apply(Call& call) const {
  if (!whole_ || shapes_ != 0 || (orders_ != 0 && asked_ == 0)) return logical_traits_;
  for_each_block(call, [&](Block& block) {
    if (orders_ == 0 && block.view.contiguous()) return;
    const std::vector<int> order =
        orders_ == 0 ? block.view.storage_order() : read_order(asked_, block.view.dims().size());
    if (!order.empty()) block = Block(block.view.permuted(order));
  });
  return orders_ == 0 ? storage_traits_ : 0;
}

uint8_t assume_wire_order(Call& call, int rank) {
  // Otherwise each rank would compare its single tensor with a different block.
  const auto like_first = [&](const Block& block) {
    return block.count() == call.blocks[0].count() &&
           block.view.dims() == call.blocks[0].view.dims();
  };
  if (!std::ranges::all_of(call.blocks, like_first)) return 0;
  Record mine{};
  WireOrder order(call, rank, mine);
  order.consider(mine);
  // Addresses are not promised: a list may happen to be adjacent, or a call be in place.
  const uint8_t promised = kStrided | kContiguous | (call.flat || !call.splits() ? kAdjacent : 0);
  return std::move(order).apply(call) & promised;
}

bool adjacent(std::span<const Block> blocks) {
  return (traits_of(blocks, {}, false) & kAdjacent) != 0;
}

}  // namespace densecoll
