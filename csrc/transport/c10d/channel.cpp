#include "transport/c10d/channel.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "torch_versions.h"
#include "transport/c10d/torch_types.h"

namespace densecoll {
namespace {

template <class Options>
Options options_for(Channel::Manner manner) {
  Options options;
  options.asyncOp = manner.own_stream;
  options.timeout = manner.timeout;
  return options;
}

at::ScalarType torch_type(Scalar scalar) {
  return std::ranges::find(kScalars, scalar, [](auto pair) { return pair.second; })->first;
}

c10d::ReduceOp torch_op(NativeReduction reduction) {
  c10d::ReduceOp op;
  op.op_ =
      std::ranges::find(kReduceOps, reduction.op, [](auto pair) { return pair.second; })->first;
  if (reduction.op == ReduceOp::kPremulSum) {
    op.supplement_ = c10::make_intrusive<c10d::NCCLPreMulSumSupplement>(reduction.factor);
  }
  return op;
}

}  // namespace

bool Channel::nccl_reduces(Reduction reduction) {
  using enum Scalar;
  const Scalar scalar = reduction.scalar;
  const bool floating = scalar >= kFloat16 && scalar <= kFloat64;
  switch (reduction.op) {
    case ReduceOp::kSum:
    case ReduceOp::kProduct:
    case ReduceOp::kMin:
    case ReduceOp::kMax:
      return floating || scalar == kInt8 || scalar == kUInt8 || scalar == kInt32 ||
             scalar == kInt64;
    case ReduceOp::kAvg:
      return floating;  // An integer sum would wrap before it is divided.
    case ReduceOp::kPremulSum:
      return floating && (scalar != kBFloat16 || kNcclPremultipliesBFloat16);
    default:
      return false;
  }
}

at::Tensor Channel::wrap(const std::byte* data, int64_t count, at::ScalarType type) const {
  // Naming the device spares torch from asking the driver where the pointer is.
  return at::for_blob(const_cast<std::byte*>(data), {count})
      .options(at::TensorOptions(device_).dtype(type))
      .target_device(device_)
      .make_tensor();
}

Channel::Handle Channel::send(int peer, const std::byte* data, int64_t bytes, int tag) const {
  std::vector tensors{wrap(data, bytes)};
  return backend_->send(tensors, peer, tag);
}

Channel::Handle Channel::receive(int peer, std::byte* into, int64_t bytes, int tag) const {
  std::vector tensors{wrap(into, bytes)};
  return backend_->recv(tensors, peer, tag);
}

Channel::Handle Channel::receive_from_any(std::byte* into, int64_t bytes, int tag) const {
  std::vector tensors{wrap(into, bytes)};
  return backend_->recvAnysource(tensors, tag);
}

Channel::Handle Channel::exchange(std::span<const Message> messages) const {
  backend_->startCoalescing();
  try {
    for (const auto& [peer, data, bytes, outgoing] : messages) {
      outgoing ? send(peer, data, bytes) : receive(peer, data, bytes);
    }
  } catch (...) {
    backend_->endCoalescing();  // An open group would swallow this thread's later NCCL calls.
    throw;
  }
  return backend_->endCoalescing();
}

Channel::Handle Channel::all_gather(const std::byte* mine, std::byte* all, int64_t bytes_each,
                                    Manner manner) const {
  at::Tensor output = wrap(all, bytes_each * backend_->getSize());
  at::Tensor input = wrap(mine, bytes_each);
  return backend_->_allgather_base(output, input, options_for<c10d::AllgatherOptions>(manner));
}

Channel::Handle Channel::reduce_scatter(const std::byte* all, std::byte* mine, int64_t count_each,
                                        NativeReduction reduction, Manner manner) const {
  const at::ScalarType type = torch_type(reduction.scalar);
  at::Tensor output = wrap(mine, count_each, type);
  at::Tensor input = wrap(all, count_each * backend_->getSize(), type);
  auto options = options_for<c10d::ReduceScatterOptions>(manner);
  options.reduceOp = torch_op(reduction);
  return backend_->_reduce_scatter_base(output, input, options);
}

Channel::Handle Channel::all_reduce(std::byte* data, int64_t count, NativeReduction reduction,
                                    Manner manner) const {
  std::vector tensors{wrap(data, count, torch_type(reduction.scalar))};
  auto options = options_for<c10d::AllreduceOptions>(manner);
  options.reduceOp = torch_op(reduction);
  return backend_->allreduce(tensors, options);
}

Channel::Handle Channel::reduce(std::byte* data, int64_t count, NativeReduction reduction, int root,
                                Manner manner) const {
  std::vector tensors{wrap(data, count, torch_type(reduction.scalar))};
  auto options = options_for<c10d::ReduceOptions>(manner);
  options.reduceOp = torch_op(reduction);
  options.rootRank = root;
  return backend_->reduce(tensors, options);
}

Channel::Handle Channel::broadcast(std::byte* data, int64_t bytes, int root, Manner manner) const {
  std::vector tensors{wrap(data, bytes)};
  auto options = options_for<c10d::BroadcastOptions>(manner);
  options.rootRank = root;
  return backend_->broadcast(tensors, options);
}

}  // namespace densecoll
