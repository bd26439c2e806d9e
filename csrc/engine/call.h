#pragma once

#include <array>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/reduction.h"
#include "layout/view.h"
#include "transport/task.h"

namespace densecoll {

enum class Operation : uint8_t {
  kAllGather,
  kReduceScatter,
  kAllReduce,
  kBroadcast,
  kBarrier,
};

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

  int64_t count() const { return range.size(); }
  bool whole() const { return count() == view.count(); }
  Range locate(Range chunk) const { return chunk.clipped(count()).shifted(range.begin); }
  int64_t bytes(Range chunk) const { return locate(chunk).size() * view.width(); }
  // The chunk's own memory, if that is in wire order already, or null.
  std::byte* direct(Range chunk) const {
    return view.contiguous() ? view.data() + locate(chunk).begin * view.width() : nullptr;
  }

  Range range{0, 0};
  View view;
};

struct Call;
class Transport;
// Runs a call over its group's transport, with the kernels and streams that its device needs.
using Executor = std::function<void(Call&, const Task&, Transport&)>;

// One rank's arguments to a collective. The memory must outlive the call.
struct Call {
  Operation operation = Operation::kBarrier;
  Dtype dtype;
  ReduceOp op = ReduceOp::kSum;
  double factor = 1;  // Of PREMUL_SUM. Each rank has its own.
  int root = 0;

  // all_gather and reduce_scatter have a block for each rank, and `single` on the other side.
  // all_reduce and broadcast have one block.
  std::vector<Block> blocks;
  Block single;
  bool in_place = false;  // `single` is this rank's block.
  bool flat = false;      // The blocks are the parts of one tensor.
  bool on_gpu = false;
  Executor executor;

  bool refused = false;  // The arguments were bad, and all that is left is to tell the peers.
  std::string group;     // For errors.
  Timeout timeout{};

  bool splits() const {
    return operation == Operation::kAllGather || operation == Operation::kReduceScatter;
  }
  Reduction reduction() const { return {dtype.scalar, op}; }
};

// Bad arguments. The text continues "rank 3 ...".
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// These check a call's operands and add them to it, or throw Refusal.
void set_tensor(Call& call, View tensor, bool written);
void set_list(Call& call, View single, std::vector<View> list, int rank, int size);
void set_flat(Call& call, View single, const View& flat, int rank, int size);
void set_reduction(Call& call, ReduceOp op, double factor);

}  // namespace densecoll
