#include "backend/direct_plans.h"

namespace densecoll {
namespace {

constexpr size_t kPlansPerThread = 16;

// The latest is last.
thread_local std::vector<std::unique_ptr<DirectPlan>> kept_plans;

// Unlike const_data_ptr(), data_ptr() gives a copy-on-write tensor its own memory.
uintptr_t address_of(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data_ptr());
}

bool is_half_type(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16;
}

}  // namespace

std::optional<Along> DirectCall::checked(int size) const {
  Along along{.operation = operation, .op = op};
  c10::SmallVector<int64_t, 5> shape(input.sizes().begin(), input.sizes().end());
  const auto cut = [&](Along::Cut& cut, int64_t dim, bool splits) {
    cut.dim = dim < 0 ? dim + input.dim() : dim;
    if (cut.dim < 0 || cut.dim >= input.dim() || (splits && shape[cut.dim] % size != 0))
      return false;
    int64_t& extent = shape[cut.dim];
    cut.sizes.assign(size, splits ? extent / size : extent);
    extent = splits ? extent / size : extent * size;
    return true;
  };
  const bool exchanges = operation == Operation::kAllToAll;
  if ((exchanges || operation == Operation::kReduceScatter) && !cut(along.split, split_dim, true)) {
    return std::nullopt;
  }
  if ((exchanges || operation == Operation::kAllGather) && !cut(along.concat, concat_dim, false)) {
    return std::nullopt;
  }
  const at::ScalarType given = input.scalar_type(), asked = dtype.value_or(given);
  const bool keeps_type = operation == Operation::kAllReduce;
  if (output.sizes() != at::IntArrayRef(shape) || output.device() != input.device() ||
      output.scalar_type() != (keeps_type ? given : asked)) {
    return std::nullopt;
  }
  if (dtype && is_half_type(asked) && (given == asked || given == at::kFloat)) {
    along.half = asked;
  } else if (!keeps_type && is_half_type(given) && asked == at::kFloat) {
    along.half = given;
  } else if (asked != given) {
    return std::nullopt;
  }
  return along;
}

// Whether the tensors overlap depends on their distance, but only if their extents meet. The room
// in their storages is checked for each call, since FSDP frees a parameter by resizing its storage.
DirectPlan::Key DirectPlan::key_of(const DirectCall& direct, uint64_t group) {
  Key key{static_cast<int64_t>(group),
          static_cast<int64_t>(direct.operation),
          direct.split_dim,
          direct.concat_dim,
          static_cast<int64_t>(direct.op),
          direct.dtype ? static_cast<int64_t>(*direct.dtype) : -1};
  const auto add = [&](const at::Tensor& tensor) {
    const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    int64_t extent = 1;
    for (size_t d = 0; d < sizes.size(); ++d) {
      key.push_back(sizes[d]);
      key.push_back(strides[d]);
      extent += (sizes[d] - 1) * strides[d];
    }
    const int64_t width = tensor.element_size();
    const bool fits = (tensor.storage_offset() + extent) * width <=
                      static_cast<int64_t>(tensor.unsafeGetTensorImpl()->unsafe_storage().nbytes());
    key.push_back(std::ssize(sizes) << 16 | static_cast<int64_t>(tensor.scalar_type()) << 1 | fits);
    return fits && tensor.numel() > 0 ? extent * width : 0;
  };
  const int64_t output_bytes = add(direct.output), input_bytes = add(direct.input);
  if (output_bytes > 0 && input_bytes > 0) {
    const int64_t distance = address_of(direct.input) - address_of(direct.output);
    if (-input_bytes < distance && distance < output_bytes) key.push_back(distance);
  }
  return key;
}

std::unique_ptr<DirectPlan> DirectPlan::take(const Key& key) {
  for (auto plan = kept_plans.rbegin(); plan != kept_plans.rend(); ++plan) {
    if ((*plan)->key_ != key) continue;
    std::unique_ptr<DirectPlan> found = std::move(*plan);
    kept_plans.erase(std::next(plan).base());
    return found;
  }
  return nullptr;
}

void DirectPlan::keep(std::unique_ptr<DirectPlan> plan) {
  if (kept_plans.size() == kPlansPerThread) kept_plans.erase(kept_plans.begin());
  kept_plans.push_back(std::move(plan));
}

DirectPlan::DirectPlan(Key key, Call call, const DirectCall& direct)
    : key_(std::move(key)),
      call_(std::move(call)),
      output_(address_of(direct.output)),
      input_(address_of(direct.input)) {}

const Call& DirectPlan::bound_to(const DirectCall& direct, Timeout timeout) {
  const int64_t output = address_of(direct.output) - output_;
  const int64_t input = address_of(direct.input) - input_;
  output_ += output;
  input_ += input;
  call_.timeout = timeout;
  const bool blocks_are_input = call_.operation == Operation::kReduceScatter;
  for (Block& block : call_.blocks) block.view.move_by(blocks_are_input ? input : output);
  for (Block& block : call_.outgoing) block.view.move_by(input);
  call_.single.view.move_by(blocks_are_input ? output : input);
  return call_;
}

}  // namespace densecoll
