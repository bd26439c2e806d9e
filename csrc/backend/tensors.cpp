#include "backend/tensors.h"

#include "device/gpu.h"
#include "transport/c10d/torch_types.h"

namespace densecoll {
namespace {

std::string dtype_name(const at::Tensor& tensor) {
  return std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

bool add_up_to(std::span<const int64_t> sizes, int64_t total) {
  for (int64_t size : sizes) total = size < 0 || size > total ? -1 : total - size;
  return total == 0;
}

}  // namespace

Dtype dtype_of(at::ScalarType type) {
  Dtype dtype;
  const auto names = c10::getDtypeNames(type);
  names.first.copy(dtype.name.data(), dtype.name.size());
  dtype.scalar = scalar_of(type);
  dtype.width = static_cast<int>(c10::elementSize(type));
  return dtype;
}

Dtype dtype_of(const at::Tensor& tensor) {
  return dtype_of(tensor.scalar_type());
}

View view_of(const at::Tensor& tensor) {
  if (!has_kernels(tensor.device())) {
    throw Refusal("passed a tensor on " + tensor.device().str() +
                  ", for which this build of densecoll has no kernels.");
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    throw Refusal(
        "passed a sparse, nested or quantized tensor. Pass a dense one; all_reduce also takes "
        "sparse COO.");
  }
  if (tensor.key_set().has(c10::DispatchKey::Python) && tensor.numel() > 0 &&
      !tensor.storage().data_ptr()) {
    throw Refusal("passed a tensor subclass with no memory of its own, such as a DTensor.");
  }
  if (tensor.is_conj() || tensor.is_neg()) {
    throw Refusal("passed a lazily conjugated or negated tensor. Resolve it first.");
  }
  const View view(tensor.data_ptr(), static_cast<int>(tensor.element_size()), tensor.sizes(),
                  tensor.strides());
  // FSDP frees a parameter by resizing its storage, and leaves the tensor's shape alone.
  const int64_t end = tensor.storage_offset() * view.width() + view.extent();
  if (view.count() > 0 && end > static_cast<int64_t>(tensor.storage().nbytes())) {
    throw Refusal("passed a tensor whose storage has been freed or shrunk.");
  }
  return view;
}

void check_same_device(const at::Tensor& tensor, const at::Tensor& like) {
  if (tensor.device() == like.device()) return;
  throw Refusal("passed tensors on both " + like.device().str() + " and " + tensor.device().str() +
                ". All must be on one device.");
}

void check_alike(const at::Tensor& tensor, const at::Tensor& like) {
  if (tensor.scalar_type() != like.scalar_type()) {
    throw Refusal("passed both " + dtype_name(like) + " and " + dtype_name(tensor) +
                  " tensors. All must have one dtype.");
  }
  check_same_device(tensor, like);
}

View view_of(const at::Tensor& tensor, const at::Tensor& like) {
  check_alike(tensor, like);
  return view_of(tensor);
}

std::vector<View> views_of(const std::vector<at::Tensor>& tensors, const at::Tensor& like) {
  std::vector<View> views;
  views.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) views.push_back(view_of(tensor, like));
  return views;
}

std::vector<View> split_views(const at::Tensor& tensor, const at::Tensor& like,
                              const std::vector<int64_t>& splits, int size,
                              const std::string& side) {
  using std::to_string;
  view_of(tensor, like);
  if (tensor.dim() == 0) throw Refusal("passed an " + side + " with no dimension to split.");
  const int64_t rows = tensor.size(0);
  if (splits.empty() && rows % size != 0) {
    throw Refusal("passed an " + side + " of " + to_string(rows) + " rows, which " +
                  to_string(size) + " ranks cannot share equally. Pass " + side + "_split_sizes.");
  }
  if (!splits.empty() && (std::ssize(splits) != size || !add_up_to(splits, rows))) {
    throw Refusal(c10::str("passed ", side, "_split_sizes ", c10::IntArrayRef(splits),
                           ", but needs ", size, " sizes, none negative, that add up to the ", rows,
                           " rows of its ", side, "."));
  }
  return parts_of(tensor, 0, splits.empty() ? std::vector(size, rows / size) : splits);
}

std::vector<View> parts_of(const at::Tensor& tensor, int64_t dim, std::span<const int64_t> sizes) {
  const View whole = view_of(tensor);
  if (dim < 0 || dim >= tensor.dim() || !add_up_to(sizes, tensor.size(dim))) {
    throw Refusal("passed sizes that do not add up to its tensor's extent.");
  }
  std::vector<View> views;
  views.reserve(sizes.size());
  c10::SmallVector<int64_t, 5> shape(tensor.sizes().begin(), tensor.sizes().end());
  int64_t start = 0;
  for (const int64_t size : sizes) {
    shape[dim] = size;
    const bool empty = size == 0 || whole.count() == 0;
    views.emplace_back(whole.data() + (empty ? 0 : start * tensor.stride(dim) * whole.width()),
                       whole.width(), std::span(shape.data(), shape.size()), tensor.strides());
    start += size;
  }
  return views;
}

void set_reduction(Call& call, const c10d::ReduceOp& op) {
  for (const auto& [theirs, ours] : kReduceOps) {
    if (theirs == op.op_) return set_reduction(call, ours, 1);
  }
  throw Refusal("asked for an unknown reduce operator.");
}

const c10d::NCCLPreMulSumSupplement& premul_of(const c10d::ReduceOp& op) {
  const auto* premul = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (!premul) throw Refusal("asked for PREMUL_SUM without a factor.");
  return *premul;
}

double premul_factor(const c10d::ReduceOp& op) {
  const c10d::NCCLPreMulSumSupplement& premul = premul_of(op);
  if (!premul.tensor_factor.defined()) return premul.double_factor;
  if (premul.tensor_factor.is_complex()) throw Refusal("passed a complex factor to PREMUL_SUM.");
  return premul.tensor_factor.item<double>();
}

bool are_scattered(at::TensorList tensors) {
  return std::ranges::any_of(tensors, [&](const at::Tensor& tensor) {
    return !tensor.is_cpu() && !tensor.is_alias_of(tensors.front());
  });
}

}  // namespace densecoll
