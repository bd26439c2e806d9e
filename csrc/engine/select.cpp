#include "engine/select.h"

#include <algorithm>
#include <ranges>

namespace densecoll {
namespace {

// Up to here, a block from every rank is so little that latency counts for more than copies.
constexpr int64_t kSmallBlockBytes = 8 << 10;

// A shorter chunk over a network is worth more steps with fewer peers in each.
constexpr int64_t kLeastNetworkChunkBytes = 64 << 10;

// Up to here, two hosts gain more from a step less than they lose by each doing all the arithmetic.
constexpr int64_t kMostOneShotInPair = 512 << 10;

// Under DENSECOLL_REDUCE=native, only a loss or a norm is kept from the library's own reduction.
constexpr int64_t kMostInlineIfNative = 64;

// Between two ranks every collective is an exchange of messages. MPI has no better algorithm for
// that, and its own gathers and reductions copy more.
bool is_network_pair(const Facts& facts, const Capabilities& capabilities) {
  return facts.size == 2 && !facts.on_gpu && !capabilities.shared_buffers;
}

// An integer sum could wrap before it is divided.
bool averages_by_sum(Reduction reduction) {
  return reduction.op == ReduceOp::kAvg && reduction.scalar >= Scalar::kFloat32;
}

// The sum that DENSECOLL_REDUCE=native gives to the library, with half types as float32.
std::optional<Reduction> requested_sum(const Facts& facts, const Capabilities& capabilities) {
  if (facts.reducing != Reducing::kNative || !reduces(facts.operation) || facts.float32) return {};
  const auto [scalar, op] = facts.reduction;
  const Reduction sum{is_half(scalar) ? Scalar::kFloat32 : scalar, ReduceOp::kSum};
  const bool sums = op == ReduceOp::kSum || averages_by_sum({sum.scalar, op});
  return sums && capabilities.native.on_request.contains(sum) ? std::optional(sum) : std::nullopt;
}

// Whether sums in float32 put fewer bytes on a host's link as the library's own float32 collective
// than as a pairwise exchange of a half type. An all_reduce's second step gathers halves either
// way.
bool widening_saves_bytes(const Facts& facts, const Capabilities& capabilities) {
  const int64_t gathered = facts.operation == Operation::kAllReduce ? facts.width : 0;
  return (facts.size - 1) * (int64_t{sizeof(float)} + gathered) <
         capabilities.native.pairs_across_link * (facts.width + gathered);
}

// On a host connection, the factors of PREMUL_SUM come with the headers, and our own kernel applies
// them.
std::optional<Reduction> preferred_reduction(const Facts& facts, const Capabilities& capabilities) {
  if (facts.reducing == Reducing::kExact || !facts.even || !reduces(facts.operation)) return {};
  if (!has_native(facts, capabilities)) return {};
  if (facts.float32 && !widening_saves_bytes(facts, capabilities)) return {};
  const Reduction wanted{facts.float32 ? Scalar::kFloat32 : facts.reduction.scalar,
                         facts.reduction.op};
  const ReductionSet& preferred = capabilities.native.preferred;
  if (preferred.contains(wanted)) return wanted;
  const Reduction sum{wanted.scalar, ReduceOp::kSum};
  const bool by_sum = averages_by_sum(wanted) || (wanted.op == ReduceOp::kPremulSum &&
                                                  capabilities.on_stream && !facts.float32);
  return by_sum && preferred.contains(sum) ? std::optional(sum) : std::nullopt;
}

// Over shared buffers, zero-copy saves a copy only if both sides are contiguous. It makes an
// all_reduce slower, which soon overwrites what the peers have read. In broadcast and gather, the
// copy that it saves runs on a core that has nothing else to do, so only a setting forces it there.
bool sends_uncopied(const Facts& facts, const Capabilities& capabilities) {
  const int64_t bytes = facts.longest * facts.width;
  if (facts.unexportable || bytes < capabilities.least_zero_copy ||
      bytes > capabilities.most_zero_copy) {
    return false;
  }
  const bool senders_idle =
      facts.operation == Operation::kBroadcast || facts.operation == Operation::kGather;
  return !capabilities.shared_buffers ||
         (facts.all(kContiguous) && facts.operation != Operation::kAllReduce &&
          (!senders_idle || capabilities.most_zero_copy == kAnySize));
}

bool fits_one_all_gather(const Facts& facts, const Capabilities& capabilities) {
  return facts.operation == Operation::kAllGather && facts.even && facts.all(kAdjacent) &&
         has_native(facts, capabilities) &&
         facts.longest * facts.width * facts.size <= capabilities.native.largest_all_gather;
}

class Selector {
 public:
  Selector(const Facts& facts, const Capabilities& capabilities)
      : facts_(facts), can_(capabilities), size_(facts.size) {
    const std::optional<Reduction> sum = requested_sum(facts, can_);
    is_requested_ = sum.has_value();
    chosen_.native = sum ? sum : preferred_reduction(facts, can_);
    chosen_.wire.widened = chosen_.native && chosen_.native->scalar != facts.reduction.scalar;
    chosen_.wire.width = chosen_.wire.widened ? int{sizeof(float)} : facts.width;
    chosen_.sends_uncopied = sends_uncopied(facts, can_);
    chosen_.whole = can_.native.always_best && !facts.float32 && facts.even &&
                    facts.all(kAdjacent) && zero_copy();
  }

  Selection all_gather() {
    chosen_.whole |= chosen_.sends_uncopied && fits_one_all_gather(facts_, can_);
    if (chosen_.whole) return native(facts_.longest);
    // A native call needs one buffer of equal blocks. Sends can be uneven, and can land straight in
    // whichever outputs are contiguous.
    const bool stages_anyway = facts_.all(kStrided) || !chosen_.sends_uncopied;
    if (has_native() && facts_.even && (stages_anyway || can_.native.always_best || is_small())) {
      return native(native_chunk(size_));
    }
    return take(Algorithm::kPairwise, chunk(1, zero_copy() ? 0 : size_ - 1));
  }

  // A native call takes one buffer, of bounded size. Chunks of contiguous blocks do not form one,
  // and are sent from where they lie rather than copied together.
  Selection reduce_scatter() {
    const int64_t most = native_chunk(size_, 1);
    if (is_requested_) return native(most);
    if (chosen_.wire.widened) return native_widened(facts_.longest);
    if (chosen_.native && chosen_.whole && !chosen_.premultiplies(facts_))
      return native(facts_.longest);
    const bool is_one_buffer =
        (facts_.all(kAdjacent) && facts_.longest <= most) || facts_.all(kStrided);
    if (chosen_.native && (is_one_buffer || can_.native.always_best || is_small()))
      return native(most);
    if (can_.native.has_all_to_all && facts_.even) return native_all_to_all(facts_.longest);
    return reduce_shares(Algorithm::kPairwise, chunk(size_, size_ - 1));
  }

  Selection all_reduce() {
    if (chosen_.native && facts_.float32) return native_widened(divided_up(facts_.longest, size_));
    if (chosen_.native) return native(chosen_.whole ? facts_.longest : native_chunk(1));
    const bool saves_step = is_network_pair(facts_, can_) && !can_.within_host;
    if (is_small(saves_step ? kMostOneShotInPair : kSmallBlockBytes))
      return take(Algorithm::kOneShot, facts_.longest);
    if (can_.native.has_all_to_all) return native_all_to_all(divided_up(facts_.longest, size_));
    return reduce_shares(Algorithm::kTwoShot,
                         chunk(size_ + 1, (zero_copy() ? 1 : 2) * (size_ - 1)));
  }

  Selection broadcast() {
    if (facts_.longest * facts_.width <= can_.native.largest_broadcast) {
      return native(zero_copy() ? kLargestTransfer / facts_.width : native_chunk(1));
    }
    if (can_.shared_buffers || size_ <= 3 || is_small()) {
      return take(Algorithm::kFlat, chunk(1, zero_copy() ? 0 : 1));
    }
    return take(Algorithm::kTwoShot, chunk(size_, zero_copy() ? 0 : size_));
  }

  Selection reduce() {
    if (chosen_.native) return native(native_chunk(1, can_.native.in_place ? 0 : 1));
    if (can_.native.has_all_to_all && !is_small()) {
      return native_all_to_all(divided_up(facts_.longest, size_));
    }
    if (size_ <= 2 || is_small()) return take(Algorithm::kFlat, chunk(1, size_ - 1));
    return reduce_shares(Algorithm::kTwoShot,
                         chunk(size_ + 1, zero_copy() ? size_ : 2 * (size_ - 1)));
  }

  Selection pairwise() {
    if (can_.native.has_all_to_all && facts_.even) return native_all_to_all(facts_.longest);
    const auto chunk_with = [&](int peers) {
      const int sends = facts_.operation == Operation::kGather ? 1 : peers + 1;
      const int receives = facts_.operation == Operation::kScatter ? 1 : peers;
      return chunk(sends, zero_copy() ? 0 : receives);
    };
    const int64_t least_bytes =
        can_.shared_bytes > 0 ? kLeastSharedChunkBytes : kLeastNetworkChunkBytes;
    const auto is_enough = [&](int peers) {
      return chunk_with(peers) >= std::min(facts_.longest, least_bytes / facts_.width);
    };
    chosen_.window = std::max(size_ - 1, 1);
    if (!can_.on_stream && !is_enough(chosen_.window) && is_enough(1)) {
      chosen_.window = *std::ranges::partition_point(std::views::iota(1, size_), is_enough) - 1;
    }
    return take(Algorithm::kPairwise, chunk_with(size_ > 1 ? chosen_.window : 0));
  }

 private:
  // Whether every rank sends from its tensors and receives into them, with no staging.
  bool zero_copy() const { return chosen_.sends_uncopied && facts_.all(kContiguous); }
  bool has_native() const { return densecoll::has_native(facts_, can_); }
  bool is_small(int64_t most_bytes = kSmallBlockBytes) const {
    const int64_t fitting =
        has_native() ? native_chunk(size_, 1) : can_.lane_bytes / 2 / size_ / facts_.width;
    return facts_.longest * facts_.width <= most_bytes && facts_.longest <= fitting;
  }

  // The elements in a chunk, if a lane holds `packed` chunks of this rank's and `received` of
  // peers'.
  int64_t chunk(int packed, int received) const {
    const bool reads_in_place = can_.shared_buffers && !chosen_.sends_uncopied;
    const int buffers = (zero_copy() ? 0 : packed) + (reads_in_place ? 0 : received);
    const int64_t best = facts_.all(kContiguous) ? can_.contiguous_chunk_bytes : can_.chunk_bytes;
    return aligned_down(buffers > 0 ? std::min(can_.lane_bytes / buffers, best)
                                    : can_.chunk_bytes) /
           facts_.width;
  }
  // The elements in a chunk, for a native call on one buffer of `buffers` chunks, with `results`
  // more chunks in the lane.
  int64_t native_chunk(int buffers, int results = 0) const {
    const int64_t room = can_.lane_bytes / (buffers + results);
    return aligned_down(std::min(room, can_.native.chunk_bytes / buffers)) / chosen_.wire.width;
  }

  Selection take(Algorithm algorithm, int64_t chunk) {
    chosen_.algorithm = algorithm;
    chosen_.chunk = chunk;
    return chosen_;
  }
  // The algorithm holds a chunk from every rank at once, unless that would make messages short.
  Selection reduce_shares(Algorithm algorithm, int64_t chunk) {
    const bool splits = facts_.operation == Operation::kReduceScatter;
    const int64_t share = splits ? facts_.longest : divided_up(facts_.longest, size_);
    const int64_t least = kLeastNetworkChunkBytes / facts_.width;
    const std::optional<WireType> type = type_of_partials(facts_);
    if (!type || can_.shared_bytes > 0 || can_.on_stream || chunk >= std::min(share, least)) {
      return take(algorithm, chunk);
    }
    // The lane holds a partial, and a chunk to and from each peer of the window.
    const int64_t window = (can_.lane_bytes - least * type->width) / (2 * kLeastNetworkChunkBytes);
    if (window < 1) return take(algorithm, chunk);
    chosen_.window = std::min<int64_t>(window, size_ - 1);
    chosen_.wire = *type;
    return take(Algorithm::kInRankOrder, least);
  }

  // Overlapping is worth it only if there is a next chunk, and some rank has to pack it. A user who
  // asks for MPI's own reductions gets the blocking ones, which are those that vendors tune.
  Selection native(int64_t chunk) {
    chosen_.overlapped = can_.native.overlaps && !is_requested_ && facts_.longest > chunk &&
                         !(facts_.all(kAdjacent) && zero_copy());
    return take(Algorithm::kNative, chunk);
  }

  // The lane holds each block's chunk as float32, and twice more in the half type.
  Selection native_widened(int64_t block) {
    const int64_t chunk = std::max(native_chunk(2 * size_), kBufferAlignment / facts_.width);
    chosen_.overlapped = can_.native.overlaps && block > chunk;
    return take(Algorithm::kNativeWidened, chunk);
  }

  // The lane holds each block's chunk as it is sent, and as it is received.
  Selection native_all_to_all(int64_t block) {
    const int64_t chunk = native_chunk(2 * size_);
    chosen_.overlapped = can_.native.overlaps && block > chunk;
    return take(Algorithm::kNativeAllToAll, chunk);
  }

  const Facts& facts_;
  const Capabilities& can_;
  const int size_;
  bool is_requested_;  // DENSECOLL_REDUCE=native applies.
  Selection chosen_;
};

Selection select_flat(const Facts& facts, const Capabilities& capabilities) {
  Selector selector(facts, capabilities);
  switch (facts.operation) {
    case Operation::kAllGather:
      return selector.all_gather();
    case Operation::kReduceScatter:
      return selector.reduce_scatter();
    case Operation::kAllReduce:
      return selector.all_reduce();
    case Operation::kBroadcast:
      return selector.broadcast();
    case Operation::kReduce:
      return selector.reduce();
    default:
      return selector.pairwise();
  }
}

}  // namespace

std::string_view Selection::name() const {
  switch (algorithm) {
    case Algorithm::kInline:
      return "inline";
    case Algorithm::kPairwise:
      return "pairwise";
    case Algorithm::kNativeAllToAll:
      return "native all-to-all";
    case Algorithm::kOneShot:
      return "one-shot";
    case Algorithm::kFlat:
      return "flat";
    case Algorithm::kTwoShot:
      return "two-shot";
    case Algorithm::kInRankOrder:
      return "in rank order";
    case Algorithm::kTwoLevelPairwise:
      return "two-level pairwise";
    case Algorithm::kTwoLevelBruck:
      return "two-level Bruck";
    case Algorithm::kCombined:
      return "combined by host";
    case Algorithm::kWindowed:
      return "windowed";
    default:
      return wire.widened ? "native in float32" : "native";
  }
}

Selection select(const Facts& facts, const Capabilities& capabilities) {
  if (facts.is_inline) return {Algorithm::kInline, facts.longest, {facts.width}};
  const Selection flat = select_flat(facts, capabilities);
  if (!capabilities.topology || is_network_pair(facts, capabilities)) return flat;
  return (capabilities.spans_hosts() ? select_between_hosts(facts, capabilities)
                                     : select_windows(facts, capabilities, flat))
      .value_or(flat);
}

// Two ranks have nothing to reduce on the way, and the factors of PREMUL_SUM are not known then.
void choose_inlining(Facts& facts, const Capabilities& capabilities, int64_t total) {
  const Operation operation = facts.operation;
  auto [own, received] = capabilities.inlined;
  const bool is_network = received != kAnySize;
  const bool is_native = facts.reducing == Reducing::kNative && reduces(operation) &&
                         capabilities.native.chunk_bytes > 0;
  if (is_native) own = std::min(own, kMostInlineIfNative);
  // Within a host, a step costs less than the copies. An all_reduce saves two steps.
  if (capabilities.within_host && operation != Operation::kAllReduce) {
    own = std::min(own, kSmallBlockBytes);
  }
  if (is_network && reduces(operation) && facts.size > 2 &&
      facts.reduction.op != ReduceOp::kPremulSum) {
    facts.merged = wire_type_of_partials(facts);
  }
  // A rank's input is `blocks` times `count`. The inputs of `senders` ranks reach each rank.
  const int64_t count = operation == Operation::kReduceScatter ? total : facts.longest;
  const int peers = std::max(facts.size - 1, 1);
  const int blocks = is_pairwise(operation) && operation != Operation::kGather ? facts.size : 1;
  const bool has_one_sender =
      operation == Operation::kBroadcast || operation == Operation::kScatter;
  const int senders = has_one_sender || facts.merged ? 1 : peers;
  const int64_t most = std::min(own, received / senders);
  facts.is_inline = count <= most && count * blocks * facts.width <= most &&
                    (operation != Operation::kAllGather || total * facts.width <= received);
  if (!facts.is_inline) facts.merged.reset();
}

bool has_native(const Facts& facts, const Capabilities& capabilities) {
  return capabilities.native.chunk_bytes > 0 && !is_network_pair(facts, capabilities);
}

bool needs_factors(const Facts& facts, const Capabilities& capabilities) {
  return facts.reduction.op == ReduceOp::kPremulSum && !preferred_reduction(facts, capabilities);
}

// A rank that sends the same data to all peers needs room for it only once.
int64_t expected_chunk_bytes(const Facts& facts, const Capabilities& capabilities) {
  if (fits_one_all_gather(facts, capabilities)) return kLargestTransfer;
  if (capabilities.spans_hosts()) {
    const int64_t ranks = capabilities.topology->most_ranks();
    return std::min(
        std::max(capabilities.scratch_bytes / 2 / ranks / ranks, kLeastSharedChunkBytes),
        aligned_down(capabilities.scratch_bytes / 32));
  }
  const bool sends_one = facts.operation == Operation::kBroadcast ||
                         facts.operation == Operation::kAllGather ||
                         facts.operation == Operation::kGather;
  const int buffers = (sends_one ? 1 : facts.size) + (capabilities.shared_buffers ? 0 : facts.size);
  return std::min(capabilities.chunk_bytes, capabilities.lane_bytes / buffers);
}

}  // namespace densecoll
