#include "engine/algorithms/two_level/shards.h"

namespace densecoll {

Shards::Shards(const Collective& c, const Host& host)
    : c_(c),
      host_(host),
      root_host_(host.topology.host_of(c.call.root)),
      inputs_(host.topology.hosts()),
      outputs_(host.topology.hosts()) {
  c.call.splits() ? divide_blocks() : divide_tensor();
  int64_t longest = 0, total = 0;
  for (const Slice& shard : inputs_) {
    const int64_t part = divided_up(shard.count(), host.rails);
    longest = std::max(longest, part);
    total += part;
  }
  const bool is_spread = c.chosen.algorithm == Algorithm::kTwoLevelBruck;
  rounds_ = divided_up(is_spread ? total : longest, c.chosen.chunk);
  slice_count_ = is_spread ? 0 : c.chosen.chunk;
  if (c.chosen.algorithm == Algorithm::kTwoLevelPairwise) {
    // Rounds of equal length leave no short message at the end.
    slice_count_ =
        std::min(slice_count_, aligned_up(divided_up(longest, rounds_) * c.width) / c.width);
  }
}

void Shards::divide_blocks() {
  const Call& call = c_.call;
  const bool gathers = call.operation == Operation::kAllGather;
  for (int rank = 0; rank < c_.size; ++rank) {
    const int host = host_.topology.host_of(rank);
    const Range all{0, call.blocks[rank].count()};
    const bool is_there = gathers && call.in_place && rank == c_.rank;
    (gathers ? outputs_ : inputs_)[host].append(
        {is_there ? nullptr : &call.blocks[rank], all, Slice::kEveryRank});
    (gathers ? inputs_ : outputs_)[host].append(
        {rank == c_.rank ? &call.single : nullptr, all, host_.topology.local_rank(rank)});
  }
}

// In a broadcast the root's host has no shard, so that it sends each byte once.
void Shards::divide_tensor() {
  const Block& tensor = c_.call.blocks.front();
  const bool broadcasts = c_.call.operation == Operation::kBroadcast;
  const int hosts = host_.topology.hosts(), owners = hosts - broadcasts;
  const int64_t share = aligned_up(divided_up(tensor.count(), owners) * c_.width) / c_.width;
  const Block* const on_root = c_.rank == c_.call.root ? &tensor : nullptr;
  const int root = host_.topology.local_rank(c_.call.root);
  Range range{0, share};
  for (int host = 0; host < hosts; ++host) {
    if (broadcasts && host == root_host_) continue;
    const Range own = range.clipped(tensor.count());
    range = range.shifted(share);
    const Slice::Extent at_root{on_root, own, root};
    inputs_[host].append(broadcasts ? at_root
                                    : Slice::Extent{&c_.call.input(), own, Slice::kEveryRank});
    if (c_.call.operation == Operation::kReduce) {
      outputs_[host].append(at_root);
    } else {
      outputs_[host].append({broadcasts && on_root ? nullptr : &tensor, own, Slice::kEveryRank});
    }
  }
}

bool Shards::are_wanted_on(int host) const {
  switch (c_.call.operation) {
    case Operation::kReduceScatter:
      return false;
    case Operation::kReduce:
      return host == root_host_;
    case Operation::kBroadcast:
      return host != root_host_;
    default:
      return true;
  }
}

Range Shards::range_of(int host, int rail, int64_t round) const {
  const int64_t count = inputs_[host].count(), part = divided_up(count, host_.rails);
  const int64_t slice = slice_count_ > 0 ? slice_count_ : divided_up(part, rounds_);
  return Range{round * slice, (round + 1) * slice}
      .clipped(part)
      .shifted(rail * part)
      .clipped(count);
}

int64_t Shards::count(int64_t round, int shift) const {
  const int rail = host_.local_rank();
  return rail < host_.rails ? range_of(host_.after(shift), rail, round).size() : 0;
}

Slices Shards::cut(const std::vector<Slice>& shards, int64_t round, int shift, int hosts) const {
  Slices slices(host_.rails);
  for (int rail = 0; rail < host_.rails; ++rail) {
    for (int host = 0; host < hosts; ++host) {
      const int owner = host_.after(shift + host);
      slices[rail].append(shards[owner], range_of(owner, rail, round));
    }
  }
  return slices;
}

}  // namespace densecoll
