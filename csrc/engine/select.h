#pragma once

#include <optional>
#include <string_view>

#include "engine/facts.h"

namespace densecoll {

// `densecoll model` counts each algorithm's steps and bytes.
enum class Algorithm : uint8_t {
  kInline,          // The inputs came with the headers.
  kNative,          // The library's own collective, a chunk at a time.
  kNativeWidened,   // NCCL's reduce_scatter in float32, and for all_reduce its all_gather too.
  kNativeAllToAll,  // NCCL's all-to-all. A reduction then runs our kernel, and gathers the result.
  kPairwise,        // Each rank sends each peer what is meant for it.
  kOneShot,         // Every rank gathers all inputs, and does all the arithmetic.
  kFlat,            // The root sends to every rank, or receives from every rank.
  kTwoShot,         // Each rank reduces or is sent one share, and passes it on.
  kInRankOrder,     // A reduction over a network, with a few peers in each step.
  // The rest are in algorithms/two_level/.
  kTwoLevelPairwise,  // Within each host, then with every other host in turn.
  kTwoLevelBruck,     // Within each host, then in log2(hosts) steps.
  kCombined,          // An all_to_all with one message for each pair of hosts.
  kWindowed,          // A reduction on one host, with a few peers in each step.
};

// How many buffers a two-level algorithm has in the scratch.
constexpr int buffers_of(Algorithm algorithm) {
  return algorithm == Algorithm::kTwoLevelPairwise ? 9 : algorithm == Algorithm::kWindowed ? 1 : 4;
}

// Smaller chunks in shared memory spend their time on cache misses and counters.
inline constexpr int64_t kLeastSharedChunkBytes = 16 << 10;

// How all ranks run one collective.
struct Selection {
  Algorithm algorithm = Algorithm::kInline;
  int64_t chunk = 0;  // The elements of a block that travel in one step.
  WireType wire{};
  std::optional<Reduction> native{};  // What to ask of the library's own reduction.
  bool sends_uncopied = false;        // Zero-copy: contiguous memory is sent from where it lies.
  // Every rank's blocks are one buffer in the wire order, which goes in one native call.
  bool whole = false;
  // Native calls return early, so that the next chunk is packed meanwhile.
  bool overlapped = false;
  int window = 0;  // The peers that a step of a pairwise call or of kInRankOrder sends to.
  // For the two-level algorithms: the ranks of each host that use the network, and their buffers.
  int rails = 0;
  int64_t buffer_bytes = 0;

  // Whether the native reduction is a sum in place of PREMUL_SUM.
  bool premultiplies(const Facts& facts) const {
    return facts.reduction.op == ReduceOp::kPremulSum && native &&
           native->op != ReduceOp::kPremulSum;
  }
  std::string_view name() const;  // For the log.
};

// The one place that chooses an algorithm. The function is pure, so all ranks choose alike.
Selection select(const Facts& facts, const Capabilities& capabilities);

// Whether a gather or a reduction may use the library's own collectives unasked.
bool has_native(const Facts& facts, const Capabilities& capabilities);

// These two are parts of select(). With no result, the flat algorithm runs.
std::optional<Selection> select_between_hosts(const Facts& facts, const Capabilities& capabilities);
std::optional<Selection> select_windows(const Facts& facts, const Capabilities& capabilities,
                                        const Selection& flat);

// How a host's ranks send to its rails. Each host chooses for itself, by its own shared memory. At
// shift s, local rank r sends to rail r + s, and a step takes a window of shifts.
struct Windows {
  int64_t chunk_bytes;
  int shifts;
  int shifts_per_step;
};
Windows windows_for(const Capabilities& shared, int ranks, int rails, int64_t stash_bytes,
                    int64_t slice_bytes);
// The chunk in which each rail sends to the ranks of its host.
int64_t multicast_chunk_bytes(const Capabilities& shared, int rails, int64_t stash_bytes);

// The type in which partial reductions keep all the precision that the kernels have, if there is
// one.
std::optional<WireType> type_of_partials(const Facts& facts);
// The same, if the operands may also be grouped in any way.
std::optional<WireType> wire_type_of_partials(const Facts& facts);

// The agreement needs the rest before the layouts are known.
//
// Sets Facts::is_inline and Facts::merged. `total` is the count of all blocks, unless the call is
// pairwise.
void choose_inlining(Facts& facts, const Capabilities& capabilities, int64_t total);
// Whether PREMUL_SUM needs every rank's factor on every rank.
bool needs_factors(const Facts& facts, const Capabilities& capabilities);
// About the bytes of a chunk, whichever algorithm is chosen. `facts.traits` are those of logical
// order, or 0.
int64_t expected_chunk_bytes(const Facts& facts, const Capabilities& capabilities);

}  // namespace densecoll
