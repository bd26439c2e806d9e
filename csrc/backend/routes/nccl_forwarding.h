#pragma once

// Passes a call on to the same method of torch's NCCL backend, with its tensors whole. Ranks do not
// agree on NCCL beforehand, so a contiguous rank sets the calls, and pays nothing for a strided
// peer.

#include "backend/request.h"
#include "backend/routes/packed_operands.h"
#include "engine/facts.h"
#include "transport/nccl/nccl_connection.h"

namespace densecoll {

// Whether the call is passed on. Otherwise an algorithm runs it in chunks: every rank then knows
// that data must be staged, or NCCL lacks the reduction. Only what all ranks share decides.
bool can_forward(const Call& call, at::TensorList outputs, const Rules& rules, int size);
// Whether NCCL can read the factor of the PREMUL_SUM from its tensor, so that the host need not.
bool can_forward_factor(const c10d::ReduceOp& op, at::TensorList outputs);
// Whether NCCL can take the request's own memory, with no kernel of ours.
bool needs_no_packing(const Call& call, const Request& request);

// The request's outputs and then its inputs.
std::vector<PackedOperands::Operand> operands_of(const Call& call, const Request& request,
                                                 int rank);
std::vector<PackedOperands::Operand> operands_of(std::span<const MessageCall> messages);

// These two make the call on contiguous tensors, which stand for those of the request or messages.
NcclConnection::Handle forward(c10d::Backend& nccl, const Call& call, const Request& request,
                               std::vector<at::Tensor> outputs, std::vector<at::Tensor> inputs,
                               bool on_nccls_stream);
NcclConnection::Handle forward(c10d::Backend& nccl, std::span<const MessageCall> messages,
                               std::vector<at::Tensor> tensors, bool batched);

}  // namespace densecoll
