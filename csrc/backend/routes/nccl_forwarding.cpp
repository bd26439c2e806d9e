#include "backend/routes/nccl_forwarding.h"

#include "backend/tensors.h"
#include "transport/nccl/nccl_types.h"

namespace densecoll {
namespace {

using Handle = NcclConnection::Handle;
using Tensors = std::vector<at::Tensor>;
using enum Operation;

bool are_even(std::span<const Block> blocks) {
  return std::ranges::adjacent_find(blocks, std::not_equal_to{}, &Block::count) == blocks.end();
}

// The lists that torch stages are even. A function of the Python package that cuts an inner
// dimension has strided parts on every rank.
bool is_staged_by_all(const Call& call) {
  if (call.float32 & (kFloat32Output | kFloat32Sums)) return true;
  if (call.flat) return false;
  if (call.operation == kAllToAll && call.declared) {
    return std::ranges::any_of(call.declared->dims, [](int64_t dim) { return dim != 0; });
  }
  return call.operation == kAllGatherCoalesced ||
         (call.splits() && (call.declared || are_even(call.blocks)));
}

// Gives a tensor whose type NCCL lacks a last dimension of bytes.
void retype(Tensors& tensors) {
  for (at::Tensor& tensor : tensors) {
    if (!nccl_moves(scalar_of(tensor.scalar_type()))) tensor = tensor.unsqueeze(-1).view(at::kByte);
  }
}

// torch wants the root's list to have the shape of its single tensor, where we compare only counts.
// Returns false if those differ too.
bool reshape_like(const at::Tensor& single, Tensors& list) {
  if (std::ranges::any_of(list, [&](auto& each) { return each.numel() != single.numel(); })) {
    return false;
  }
  for (at::Tensor& each : list) {
    if (each.sizes() != single.sizes()) each = each.view(single.sizes());
  }
  return true;
}

// The root's part of an uneven gather or scatter, which torch lacks. Its own are sends and receives
// too, so the other ranks need not know.
Handle exchange_as_root(c10d::Backend& nccl, const Tensors& received, const Tensors& sent,
                        bool on_nccls_stream) {
  const auto peer = [&](const Tensors& side, size_t i) {
    return side.size() > 1 ? i : nccl.getRank();
  };
  Handle work = as_one_group(nccl, [&] {
    for (const Tensors* side : {&received, &sent}) {
      for (size_t i = 0; i < side->size(); ++i) {
        Tensors one{(*side)[i]};
        side == &sent ? nccl.send(one, peer(*side, i), 0) : nccl.recv(one, peer(*side, i), 0);
      }
    }
  });
  if (!on_nccls_stream) join(std::exchange(work, {}));
  return work;
}

}  // namespace

bool can_forward(const Call& call, at::TensorList outputs, const Rules& rules, int size) {
  if (call.operation == kBarrier) return true;
  if (rules.agreeing != Agreeing::kNever || is_staged_by_all(call)) return false;
  const bool is_list = call.operation == kAllReduceCoalesced;
  if (!reduces(call.operation) && !is_list && call.operation != kReduceScatterCoalesced)
    return true;
  // On one rank NCCL scales with a kernel of its own, which has been reported to skip elements.
  const bool scales = call.op == ReduceOp::kAvg || call.op == ReduceOp::kPremulSum;
  if (rules.reducing == Reducing::kExact || (size == 1 && scales)) return false;
  return std::ranges::all_of(outputs, [&](const at::Tensor& output) {
    return nccl_reduces({scalar_of(output.scalar_type()), call.op}) &&
           (!is_list || output.dtype() == outputs.front().dtype());
  });
}

bool can_forward_factor(const c10d::ReduceOp& op, at::TensorList outputs) {
  const at::Tensor& factor = premul_of(op).tensor_factor;
  return factor.defined() && std::ranges::all_of(outputs, [&](const at::Tensor& output) {
           return output.device() == factor.device() && output.dtype() == factor.dtype() &&
                  output.scalar_type() != at::kBFloat16;
         });
}

bool needs_no_packing(const Call& call, const Request& request) {
  const auto is_contiguous = [](const at::Tensor& tensor) { return tensor.is_contiguous(); };
  const bool has_own_input = call.operation == kAllReduce && call.has_single();
  return !call.float32 && !has_own_input && std::ranges::all_of(request.outputs, is_contiguous) &&
         std::ranges::all_of(request.inputs, is_contiguous);
}

std::vector<PackedOperands::Operand> operands_of(const Call& call, const Request& request,
                                                 int rank) {
  const Operation operation = call.operation;
  const bool is_root = rank == call.root;
  const bool has_own_input = operation == kAllReduce && call.has_single();
  const bool is_read =
      operation == kBroadcast ? is_root : request.inputs.empty() && !is_pairwise(operation);
  const bool is_written = operation == kBroadcast ? !is_root : operation != kReduce || is_root;
  std::vector<PackedOperands::Operand> operands;
  for (const at::Tensor& output : request.outputs) {
    operands.push_back(
        {output, is_read || (operation == kAllReduce && !has_own_input), is_written});
  }
  const bool gathers = call.flat && (operation == kAllGather || operation == kAllGatherCoalesced);
  const bool scatters =
      call.flat && (operation == kReduceScatter || operation == kReduceScatterCoalesced);
  for (size_t i = 0; i < request.inputs.size() && (operation != kAllReduce || has_own_input); ++i) {
    const at::Tensor& input = request.inputs[i];
    PackedOperands::Operand& operand = operands.emplace_back(input, true, false);
    if (has_own_input) operand.within = 0;
    if (!gathers && !scatters) continue;
    // The smaller side of a flat form is packed where it belongs in the larger.
    const at::Tensor& output = request.outputs[i];
    const bool may_be_overwritten = !output.is_contiguous() && input.is_alias_of(output);
    if (gathers && (!input.is_contiguous() || call.float32 || may_be_overwritten)) {
      operand.within = i;
      operand.part = rank;
    } else if (scatters && !input.is_contiguous() && !output.is_contiguous()) {
      operands[i].within = operands.size() - 1;
      operands[i].part = rank;
    }
  }
  return operands;
}

std::vector<PackedOperands::Operand> operands_of(std::span<const MessageCall> messages) {
  std::vector<PackedOperands::Operand> operands;
  for (const MessageCall& each : messages)
    operands.push_back({each.tensor, each.sends(), !each.sends()});
  return operands;
}

Handle forward(c10d::Backend& nccl, const Call& call, const Request& request, Tensors outputs,
               Tensors inputs, bool on_nccls_stream) {
  const Manner& manner = *request.manner;
  const auto with = [&](auto options) {
    options.asyncOp = on_nccls_stream;
    options.timeout = manner.timeout;
    if constexpr (requires { options.reduceOp; }) {
      const bool has_tensor = manner.is_premul_sum() && can_forward_factor(*manner.op, outputs);
      options.reduceOp = has_tensor ? *manner.op : torch_op(call.op, call.factor);
    }
    if constexpr (requires { options.rootRank; }) options.rootRank = call.root;
    if constexpr (requires { options.device_ids; }) {
      options.device = manner.barrier_device;
      options.device_ids = {manner.barrier_device->index()};
    }
    return options;
  };
  retype(outputs);
  retype(inputs);
  // DTensor passes lists of one, which are plain calls to us.
  const bool is_list = request.type == c10d::OpType::COALESCED;
  const bool is_root = nccl.getRank() == call.root;
  std::vector<Tensors> lists;
  switch (call.operation) {
    case kAllReduce:
    case kAllReduceCoalesced:
      return is_list ? nccl.allreduce_coalesced(outputs, with(c10d::AllreduceCoalescedOptions()))
                     : nccl.allreduce(outputs, with(c10d::AllreduceOptions()));
    case kBroadcast:
      return nccl.broadcast(outputs, with(c10d::BroadcastOptions()));
    case kReduce:
      return nccl.reduce(outputs, with(c10d::ReduceOptions()));
    case kAllGather:
    case kAllGatherCoalesced: {
      const auto options = with(c10d::AllgatherOptions());
      if (!call.flat) return nccl.allgather(lists = {outputs}, inputs, options);
      return is_list ? nccl.allgather_into_tensor_coalesced(outputs, inputs, options)
                     : nccl._allgather_base(outputs[0], inputs[0], options);
    }
    case kReduceScatter:
    case kReduceScatterCoalesced: {
      const auto options = with(c10d::ReduceScatterOptions());
      if (!call.flat) return nccl.reduce_scatter(outputs, lists = {inputs}, options);
      return is_list ? nccl.reduce_scatter_tensor_coalesced(outputs, inputs, options)
                     : nccl._reduce_scatter_base(outputs[0], inputs[0], options);
    }
    case kAllToAll: {
      const auto options = with(c10d::AllToAllOptions());
      if (request.type != c10d::OpType::ALLTOALL_BASE)
        return nccl.alltoall(outputs, inputs, options);
      std::vector received = manner.output_splits.vec(), sent = manner.input_splits.vec();
      return nccl.alltoall_base(outputs[0], inputs[0], received, sent, options);
    }
    case kGather:
#if TORCH_VERSION_MINOR >= 14
      if (call.flat) {
        if (!is_root) outputs = {inputs[0].new_empty(0)};
        return nccl.gather_single(outputs[0], inputs[0], with(c10d::GatherOptions()));
      }
#endif
      if (!reshape_like(inputs[0], outputs)) {
        return exchange_as_root(nccl, outputs, inputs, on_nccls_stream);
      }
      if (is_root) lists = {outputs};
      return nccl.gather(lists, inputs, with(c10d::GatherOptions()));
    case kScatter:
      if (!reshape_like(outputs[0], inputs)) {
        return exchange_as_root(nccl, outputs, inputs, on_nccls_stream);
      }
      if (is_root) lists = {inputs};
      return nccl.scatter(outputs, lists, with(c10d::ScatterOptions()));
    default:
      return nccl.barrier(with(c10d::BarrierOptions()));
  }
}

Handle forward(c10d::Backend& nccl, std::span<const MessageCall> messages, Tensors tensors,
               bool batched) {
  retype(tensors);
  const auto post = [&](size_t i) {
    Tensors one{tensors[i]};
    const int peer = messages[i].peer, tag = static_cast<int>(messages[i].tag);
    return messages[i].sends() ? nccl.send(one, peer, tag) : nccl.recv(one, peer, tag);
  };
  if (!batched) return post(0);
  return as_one_group(nccl, [&] {
    for (size_t i = 0; i < messages.size(); ++i) post(i);
  });
}

}  // namespace densecoll
