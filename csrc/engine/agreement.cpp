#include "engine/agreement.h"

#include <algorithm>
#include <span>

#include "engine/mismatch.h"

namespace densecoll {
namespace {

// A 64-bit hash of a sequence of numbers, with SplitMix64's mixing.
class Digest {
 public:
  void add(uint64_t value) {
    uint64_t x = state_ + value + 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    state_ = x ^ (x >> 31);
  }
  uint64_t nonzero() const { return state_ | 1; }

 private:
  uint64_t state_ = 0;
};

uint8_t traits_of(std::span<const Block> blocks, const Block& single, bool in_place) {
  uint8_t traits = kAdjacent | kStrided;
  const std::byte* next = blocks.front().view.data();
  for (const Block& block : blocks) {
    if (block.view.contiguous()) traits &= ~kStrided;
    if (!block.view.contiguous() || block.view.data() != next) traits &= ~kAdjacent;
    next = block.view.data() + block.view.extent();
  }
  return single.view.contiguous() && !in_place ? traits | kSeparate : traits;
}

// A call's views with their dimensions in storage order. The blocks choose it, being the larger
// side.
struct StorageOrder {
  uint64_t digest = 0;
  std::vector<Block> blocks;
  Block single;
};

StorageOrder storage_order(const Call& call, int rank) {
  const auto contiguous = [](const Block& block) { return block.view.contiguous(); };
  if (std::ranges::all_of(call.blocks, contiguous) ||
      !std::ranges::all_of(call.blocks, &Block::whole) ||
      (call.splits() && !call.single.view.same_shape(call.blocks[rank].view))) {
    return {};
  }
  StorageOrder stored;
  stored.blocks.reserve(call.blocks.size());
  Digest digest;
  for (const Block& block : call.blocks) {
    const std::vector<int> order = block.view.storage_order();
    digest.add(order.size());
    for (int d : order) {
      digest.add(d);
      digest.add(block.view.dims()[d].size);
    }
    if (call.splits() && &block == &call.blocks[rank]) {
      stored.single = Block(call.single.view.permuted(order));
    }
    stored.blocks.emplace_back(block.view.permuted(order));
  }
  stored.digest = digest.nonzero();
  return stored;
}

// Fills in what follows from the arguments alone.
Record describe(const Call& call, uint64_t sequence, Agreement& agreement) {
  Record record{};
  record.sequence = static_cast<uint32_t>(sequence);
  record.operation = call.operation;
  record.refused = call.refused;
  if (call.refused) return record;
  record.dtype = call.dtype.name;
  record.op = call.op;
  record.factor = call.factor;
  record.root = call.root;
  Digest splits;
  for (const Block& block : call.blocks) {
    record.count += block.count();
    splits.add(block.count());
    agreement.longest = std::max(agreement.longest, block.count());
    agreement.even = agreement.even && block.count() == call.blocks.front().count();
  }
  record.splits = agreement.even ? 0 : splits.nonzero();
  return record;
}

void pack_inputs(const Call& call, int rank, const Kernels& kernels, std::byte* to) {
  if (call.operation == Operation::kBroadcast && rank != call.root) return;
  for (const Block& block : call.operation == Operation::kAllGather ? std::span(&call.single, 1)
                                                                    : std::span(call.blocks)) {
    kernels.pack(block.view, block.range, to);
    to += block.count() * call.dtype.width;
  }
}

}  // namespace

Agreement agree(Call& call, const Task& task, Transport& transport, const Kernels& kernels) {
  Agreement agreement;
  Record mine = describe(call, task.sequence, agreement);
  const std::span<std::byte> greeting = transport.greeting();
  const int64_t input = call.operation == Operation::kAllGather ? agreement.longest : mine.count;
  agreement.carried = input * call.dtype.width <= std::ssize(greeting.subspan(kRecordBytes));
  StorageOrder stored;
  if (!agreement.carried) {
    mine.logical_traits = traits_of(call.blocks, call.single, call.in_place);
    stored = storage_order(call, transport.rank());
    mine.layout = stored.digest;
    if (mine.layout) mine.storage_traits = traits_of(stored.blocks, stored.single, call.in_place);
  } else if (input > 0) {
    pack_inputs(call, transport.rank(), kernels, &greeting[kRecordBytes]);
  }
  std::memcpy(greeting.data(), &mine, sizeof mine);

  transport.agree(task);

  bool dense = mine.layout != 0;
  uint8_t storage_traits = 0xFF;
  for (int rank = 0; rank < transport.size(); ++rank) {
    const Record theirs = record_from(transport, rank);
    if (theirs.signature() != mine.signature() || theirs.refused) {
      throw Mismatch(explain_mismatch(call, transport));
    }
    dense = dense && theirs.layout == mine.layout;
    agreement.traits &= theirs.logical_traits;
    storage_traits &= theirs.storage_traits;
    if (call.op == ReduceOp::kPremulSum) agreement.factors.push_back(theirs.factor);
  }
  if (dense) {
    call.blocks = std::move(stored.blocks);
    call.single = std::move(stored.single);
    agreement.traits = storage_traits;
  }
  return agreement;
}

}  // namespace densecoll
