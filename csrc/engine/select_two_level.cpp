// The part of select() that knows of hosts.

#include <algorithm>

#include "engine/select.h"

namespace densecoll {
namespace {

// A shorter message between hosts costs more in latency than in bytes.
constexpr int64_t kLeastMessageBytes = 32 << 10;
// Above this, the copies that combine blocks cost more than the messages that they save.
constexpr int64_t kLargestCombinedBlockBytes = 4 << 10;
// A chunk in shared memory, its source and its result fit in a core's cache.
constexpr int64_t kBestSharedChunkBytes = 256 << 10;

// A quarter of the scratch is left for what comes from the ranks of the host.
Selection with_buffers(Algorithm algorithm, WireType wire, const Facts& facts,
                       const Capabilities& capabilities, int64_t most_bytes) {
  const int64_t stash = std::max(capabilities.scratch_bytes / 4,
                                 capabilities.topology->most_ranks() * kBufferAlignment);
  const int64_t bytes = aligned_down(
      std::min((capabilities.scratch_bytes - stash) / buffers_of(algorithm), most_bytes));
  return {.algorithm = algorithm,
          .chunk = bytes / wire.width,
          .wire = wire,
          .sends_uncopied = !facts.unexportable &&
                            (capabilities.shared_buffers || capabilities.most_zero_copy > 0),
          .rails = capabilities.topology->fewest_ranks(),
          .buffer_bytes = bytes};
}

std::optional<Selection> combined_all_to_all(const Facts& facts, const Capabilities& capabilities) {
  const int64_t ranks = capabilities.topology->most_ranks();
  const int64_t block_bytes = facts.longest * facts.width;
  const Selection chosen =
      with_buffers(Algorithm::kCombined, {facts.width}, facts, capabilities, kAnySize);
  const bool suits = facts.operation == Operation::kAllToAll && ranks > 1 &&
                     block_bytes <= kLargestCombinedBlockBytes &&
                     ranks * ranks * block_bytes <= chosen.buffer_bytes;
  return suits ? std::optional(chosen) : std::nullopt;
}

}  // namespace

// A GPU's kernels widen only float16 and bfloat16.
std::optional<WireType> type_of_partials(const Facts& facts) {
  const WireType plain{facts.width};
  const auto [scalar, op] = simplified(facts.reduction);
  if (facts.result_width() > facts.width) return WireType{facts.result_width(), /*widened=*/true};
  if (op == ReduceOp::kMin || op == ReduceOp::kMax) return plain;
  if (scalar <= Scalar::kUInt64) return op == ReduceOp::kAvg ? std::nullopt : std::optional(plain);
  if (scalar == Scalar::kComplex32 || (scalar < Scalar::kFloat16 && facts.on_gpu)) return {};
  if (scalar >= Scalar::kFloat32) return plain;
  return WireType{facts.width / width(scalar) * int{sizeof(float)}, /*widened=*/true};
}

// Partials of float8 would be four times the bytes, and so it keeps rank order.
std::optional<WireType> wire_type_of_partials(const Facts& facts) {
  if (!reduces(facts.operation)) return WireType{facts.width};
  const std::optional<WireType> type = type_of_partials(facts);
  const bool suits = facts.reducing != Reducing::kExact && type && type->width <= 2 * facts.width;
  return suits ? type : std::nullopt;
}

std::optional<Selection> select_between_hosts(const Facts& facts,
                                              const Capabilities& capabilities) {
  if (is_pairwise(facts.operation)) return combined_all_to_all(facts, capabilities);
  const std::optional<WireType> wire = wire_type_of_partials(facts);
  if (!wire) return std::nullopt;
  const Topology& topology = *capabilities.topology;
  const int hosts = topology.hosts();
  const bool splits =
      facts.operation == Operation::kAllGather || facts.operation == Operation::kReduceScatter;
  const int64_t bytes = facts.longest * facts.width * (splits ? facts.size : 1);
  const auto rails_for = [&](int64_t message_bytes) {
    return std::clamp<int64_t>(message_bytes / kLeastMessageBytes, 1, topology.fewest_ranks());
  };

  // Up to three hosts, a pairwise exchange takes no more steps.
  if (hosts > 3 && bytes / hosts / topology.fewest_ranks() < kLeastMessageBytes) {
    Selection chosen =
        with_buffers(Algorithm::kTwoLevelBruck, *wire, facts, capabilities, kAnySize);
    chosen.rails = rails_for(bytes / 2);
    chosen.chunk -= hosts;  // Each host's slice is rounded up.
    if (chosen.chunk >= hosts) return chosen;
  }
  Selection chosen = with_buffers(Algorithm::kTwoLevelPairwise, *wire, facts, capabilities,
                                  capabilities.chunk_bytes);
  chosen.rails = rails_for(bytes / hosts);
  return chosen;
}

std::optional<Selection> select_windows(const Facts& facts, const Capabilities& capabilities,
                                        const Selection& flat) {
  const bool splits = facts.operation == Operation::kReduceScatter;
  const int64_t share = splits ? facts.longest : divided_up(facts.longest, facts.size);
  const bool is_cramped = flat.chunk < share && flat.chunk * facts.width < kLeastSharedChunkBytes;
  const bool has_room =
      capabilities.shared_bytes >= kLeastSharedChunkBytes &&
      capabilities.scratch_bytes - capabilities.shared_bytes >= facts.size * kLeastSharedChunkBytes;
  if (!reduces(facts.operation) || !is_cramped || !has_room) return std::nullopt;
  // A whole number of the chunks that the windows will take.
  const int64_t bytes = capabilities.shared_bytes / kLeastSharedChunkBytes * kLeastSharedChunkBytes;
  return with_buffers(Algorithm::kWindowed, {facts.result_width()}, facts, capabilities, bytes);
}

Windows windows_for(const Capabilities& shared, int ranks, int rails, int64_t stash_bytes,
                    int64_t slice_bytes) {
  const int shifts = rails - (rails == ranks);  // At shift 0, each rail is its own target.
  const int64_t wanted =
      std::max(shared.shared_bytes / std::max(shifts, 1), kLeastSharedChunkBytes);
  const int64_t bytes = aligned_down(std::min({wanted, shared.shared_bytes, stash_bytes / ranks,
                                               kBestSharedChunkBytes, aligned_up(slice_bytes)}));
  return {bytes, shifts, static_cast<int>(std::min<int64_t>(shared.shared_bytes / bytes, rails))};
}

int64_t multicast_chunk_bytes(const Capabilities& shared, int rails, int64_t stash_bytes) {
  return aligned_down(std::min({shared.shared_bytes, stash_bytes / rails, kBestSharedChunkBytes}));
}

}  // namespace densecoll
