#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/context.h"
#include "engine/agreement/declared_shape.h"
#include "kernels/reduction.h"
#include "layout/view.h"

namespace densecoll {

enum class Operation : uint8_t {
  kAllGather,
  kReduceScatter,
  kAllReduce,
  kBroadcast,
  kBarrier,
  kReduce,
  // Pairwise: each rank has a block for each peer, and one from each, of any size.
  kGather,
  kScatter,
  kAllToAll,
  // Composite: the ranks agree on a manifest, and then on each of the calls that follow from it.
  kAllGatherCoalesced,
  kReduceScatterCoalesced,
  kAllReduceCoalesced,
  kSparseAllReduce,
  // Point to point.
  kSend,
  kReceive,
};

constexpr bool is_pairwise(Operation operation) {
  return operation >= Operation::kGather && operation <= Operation::kAllToAll;
}
constexpr bool reduces(Operation operation) {
  return operation == Operation::kAllReduce || operation == Operation::kReduceScatter ||
         operation == Operation::kReduce;
}
constexpr bool is_composite(Operation operation) {
  return operation >= Operation::kAllGatherCoalesced && operation <= Operation::kSparseAllReduce;
}

// The operation's name in torch.distributed.
std::string_view name(Operation operation);

struct Dtype {
  std::array<char, 16> name{};  // Padded with zeros. Ranks compare dtypes by it.
  Scalar scalar = Scalar::kOpaque;
  int width = 1;
};

std::string_view text(const std::array<char, 16>& name);

// The data of one rank: a range of a view's wire order. Chunks count from the range's start, and
// are clipped to it.
struct Block {
  Block() = default;
  explicit Block(View whole) : range{0, whole.count()}, view(std::move(whole)) {}
  Block(View whole, Range range) : range(range), view(std::move(whole)) {}

  // The block in another wire order. Both views must be whole.
  Block reordered(View other) const {
    Block block(std::move(other));
    block.packed_width = packed_width;
    return block;
  }

  int64_t count() const { return range.size(); }
  bool whole() const { return count() == view.count(); }
  bool converts() const { return packed_width != view.width(); }
  // Whether the block's memory is its packed form already.
  bool is_packed() const { return view.contiguous() && !converts(); }
  Range locate(Range chunk) const { return chunk.clipped(count()).shifted(range.begin); }
  int64_t bytes(Range chunk) const { return locate(chunk).size() * packed_width; }
  // The chunk's own memory, if is_packed(), or null.
  std::byte* contiguous_data(Range chunk) const {
    return is_packed() ? view.data() + locate(chunk).begin * packed_width : nullptr;
  }

  Range range{0, 0};
  View view;
  int packed_width = view.width();  // Less than the view's, if float32 travels as a half type.
};

// What is float32 in a call whose data travels in a half type.
enum Float32Part : uint8_t {
  kFloat32Input = 1,   // It is rounded as it is packed.
  kFloat32Output = 2,  // A reduce_scatter's result is not rounded. Other results are widened.
  kFloat32Sums = 4,    // Even on NCCL, whose own reductions round at each step.
};

struct Call;
class Kernels;

// What the ranks compare of a composite call, and a function that runs its parts.
struct Manifest {
  using Run = std::function<void(std::span<const Call>)>;  // In order.

  int64_t count = 0;    // Of tensors, or of a sparse tensor's elements.
  uint64_t digest = 0;  // Of all else in which the ranks must match.
  // Must own the memory that it gives to the parts. After an error the transport may still use
  // that, until the group has left the connection.
  std::function<void(const Run&, const Kernels&)> make_calls;
};

// One rank's arguments to a collective. The memory must outlive the call.
struct Call {
  Operation operation = Operation::kBarrier;
  Dtype dtype;          // On the wire.
  uint8_t float32 = 0;  // Float32Parts.
  ReduceOp op = ReduceOp::kSum;
  double factor = 1;  // Of PREMUL_SUM. Each rank has its own.
  int root = 0;

  // all_gather and reduce_scatter have a block for each rank, and `single` on the other side.
  // A pairwise call has a block from each rank, and an `outgoing` one for each. A composite call
  // has only its manifest. The others have one block, and an all_reduce that is not in place has
  // its input in `single`.
  std::vector<Block> blocks;
  std::vector<Block> outgoing;
  Block single;
  // Only in Agreement::ordered: an all_reduce's block and `single` again, if each rank's share has
  // an order of its own.
  std::vector<Block> shares;
  std::vector<Block> input_shares;
  Manifest manifest;
  std::shared_ptr<const DeclaredShape> declared;  // Null if only the counts have to match.
  bool in_place = false;  // This rank's own block is already where it belongs.
  bool flat = false;      // The blocks, here or in each part, are those of one tensor.
  // The blocks lie in several of a GPU's allocations. CUDA IPC exports one at a time, so they are
  // no single buffer even if their addresses touch.
  bool scattered = false;
  // The tensors go to torch's NCCL backend as they are, in one call, and no algorithm runs.
  bool forwarded = false;
  bool on_gpu = false;
  bool unexportable = false;  // CUDA IPC cannot export some tensor, so MPI must not be given it.
  uint64_t gpu_id = 0;        // In a barrier: identifies the GPU that this rank offers to NCCL.

  bool refused = false;  // The arguments were bad, so the call only tells the peers.
  std::string group;     // For errors.
  Timeout timeout{};

  bool splits() const {
    return operation == Operation::kAllGather || operation == Operation::kReduceScatter;
  }
  bool has_single() const { return splits() || single.count() > 0; }
  // The index of the block that has the shape of `single`.
  int single_block(int rank) const { return splits() ? rank : 0; }
  // Of a call with one block.
  const Block& input() const { return single.count() > 0 ? single : blocks.front(); }
  Reduction reduction() const { return {dtype.scalar, op}; }
};

// A call with the same dtype, operator and device, and no operands yet.
Call part_of(const Call& whole, Operation operation);

// Bad arguments. Callers put "rank 3 " in front of the message.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace densecoll
