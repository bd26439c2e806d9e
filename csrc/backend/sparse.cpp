#include "backend/sparse.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include "engine/digest.h"

namespace densecoll {
namespace {

// The ranks' tensors, concatenated in rank order.
at::Tensor gather_rows(const at::Tensor& mine, const std::vector<int64_t>& rows, int rank,
                       const Manifest::Run& run) {
  std::vector<int64_t> sizes = mine.sizes().vec();
  sizes[0] = std::reduce(rows.begin(), rows.end());
  const at::Tensor all = at::empty(sizes, mine.options());
  Call call;
  call.operation = Operation::kAllGather;
  call.dtype = dtype_of(mine);
  set_list(call, view_of(mine), views_of(all.split_with_sizes(rows), mine), rank, std::ssize(rows));
  run(call);
  return all;
}

void reduce_sparse(const at::Tensor& tensor, bool average, int rank, int size,
                   const Manifest::Run& run) {
  const c10::InferenceMode mode(tensor.is_inference());
  const at::NoGradGuard no_grad;
  const at::Tensor mine = tensor.coalesce();
  const at::Tensor counts =
      gather_rows(at::full({1}, mine._nnz(), at::kLong), std::vector<int64_t>(size, 1), rank, run);
  const std::vector rows(counts.data_ptr<int64_t>(), counts.data_ptr<int64_t>() + size);
  const at::Tensor indices = gather_rows(mine._indices().t(), rows, rank, run).t();
  at::Tensor values = gather_rows(mine._values(), rows, rank, run);
  if (values.is_floating_point() && values.element_size() < 4) values = values.to(at::kFloat);
  // coalesce() sorts stably on the CPU, and so adds in rank order.
  at::_validate_sparse_coo_tensor_args(indices, values, tensor.sizes());
  const at::Tensor total =
      at::_sparse_coo_tensor_unsafe(indices, values, tensor.sizes()).coalesce();
  values = average ? total._values().div(at::full({}, size, values.options())) : total._values();
  tensor.copy_(at::_sparse_coo_tensor_unsafe(total._indices(), values.to(tensor.scalar_type()),
                                             tensor.sizes())
                   ._coalesced_(true));
}

}  // namespace

void set_sparse(Call& call, const at::Tensor& tensor, int rank, int size) {
  const bool average = call.op == ReduceOp::kAvg;
  const bool inexact = tensor.is_floating_point() || tensor.is_complex();
  if (call.op != ReduceOp::kSum && !(average && inexact)) {
    throw Refusal("asked for " + std::string(name(call.op)) +
                  " on a sparse tensor, which takes SUM, and AVG if it is floating.");
  }
  Digest shape;
  shape.add(tensor.sparse_dim());
  for (int64_t extent : tensor.sizes()) shape.add(extent);
  call.manifest = {tensor.numel(), shape.nonzero(), [=](const Manifest::Run& run, const Kernels&) {
                     reduce_sparse(tensor, average, rank, size, run);
                   }};
}

}  // namespace densecoll
