// The collectives of the Python package. They cut a tensor into views along any dimension, compare
// the ranks' shapes, and may send float32 as a half type.

#include "backend/backend.h"
#include "backend/tensors.h"

namespace densecoll {
namespace {

// On NCCL the flat and the list forms do not match each other, so this may depend only on what the
// ranks share. Leading dimensions of size 1 do not count: the flat form would stage the whole of a
// channels-last image that is cut by channel.
bool takes_flat_form(const Backend::Cut& cut) {
  return cut.dim == 0 &&
         std::ranges::adjacent_find(cut.sizes, std::not_equal_to{}) == cut.sizes.end();
}

void declare(Call& call, const at::Tensor& input, std::vector<int64_t> dims,
             std::vector<int64_t> sizes) {
  call.declared =
      std::make_shared<DeclaredShape>(input.sizes().vec(), std::move(dims), std::move(sizes));
}

// Sets the call's dtype, and returns its Float32Parts.
uint8_t set_wire(Call& call, const at::Tensor& output, const at::Tensor& input,
                 std::optional<at::ScalarType> half) {
  if (!half) {
    check_alike(output, input);
    call.dtype = dtype_of(input);
    return 0;
  }
  check_same_device(output, input);
  call.dtype = dtype_of(*half);
  const auto is_float32 = [&](const at::Tensor& tensor) {
    if (is_half(call.dtype.scalar) && tensor.scalar_type() == *half) return false;
    if (is_half(call.dtype.scalar) && tensor.scalar_type() == at::kFloat) return true;
    throw Refusal("asked for a conversion that is not between float32 and a half type.");
  };
  return (is_float32(input) ? kFloat32Input : 0) | (is_float32(output) ? kFloat32Output : 0) |
         (reduces(call.operation) ? kFloat32Sums : 0);
}

void set_cut(Call& call, const at::Tensor& single, const at::Tensor& whole, const Backend::Cut& cut,
             int rank, int size) {
  if (takes_flat_form(cut)) return set_flat(call, view_of(single), view_of(whole), rank, size);
  set_list(call, view_of(single), parts_of(whole, cut.dim, cut.sizes), rank, size);
}

}  // namespace

Backend::Handle Backend::all_gather_along(const at::Tensor& output, const at::Tensor& input,
                                          const Cut& cut, std::optional<at::ScalarType> half,
                                          bool async) {
  return launch(Operation::kAllGather, c10d::OpType::ALLGATHER, async, output, input,
                [&](Call& call) {
                  const uint8_t float32 = set_wire(call, output, input, half);
                  declare(call, input, {cut.dim}, cut.sizes);
                  set_cut(call, input, output, cut, rank_, size_);
                  set_float32_parts(call, float32);
                });
}

Backend::Handle Backend::reduce_scatter_along(const at::Tensor& output, const at::Tensor& input,
                                              const Cut& cut, ReduceOp op, double factor,
                                              std::optional<at::ScalarType> half, bool async) {
  return launch(Operation::kReduceScatter, c10d::OpType::REDUCE_SCATTER, async, output, input,
                [&](Call& call) {
                  const uint8_t float32 = set_wire(call, output, input, half);
                  declare(call, input, {cut.dim}, cut.sizes);
                  set_cut(call, output, input, cut, rank_, size_);
                  set_float32_parts(call, float32);
                  set_reduction(call, op, factor);
                });
}

Backend::Handle Backend::all_reduce_into(const at::Tensor& output, const at::Tensor& input,
                                         ReduceOp op, double factor,
                                         std::optional<at::ScalarType> half, bool async) {
  return launch(Operation::kAllReduce, c10d::OpType::ALLREDUCE, async, output, input,
                [&](Call& call) {
                  check_alike(output, input);
                  const uint8_t float32 = set_wire(call, output, input, half);
                  declare(call, input, {}, {});
                  set_input_and_output(call, view_of(input), view_of(output));
                  set_float32_parts(call, float32);
                  set_reduction(call, op, factor);
                });
}

Backend::Handle Backend::all_to_all_along(const at::Tensor& output, const at::Tensor& input,
                                          const Cut& split, const Cut& concat, bool async) {
  return launch(Operation::kAllToAll, c10d::OpType::ALLTOALL, async, output, input,
                [&](Call& call) {
                  set_wire(call, output, input, std::nullopt);
                  std::vector<int64_t> sizes;
                  if (split.dim != concat.dim) {
                    sizes = split.sizes;
                    sizes.insert(sizes.end(), concat.sizes.begin(), concat.sizes.end());
                  }
                  declare(call, input, {split.dim, concat.dim}, std::move(sizes));
                  set_all_to_all(call, parts_of(output, concat.dim, concat.sizes),
                                 parts_of(input, split.dim, split.sizes), rank_, size_);
                });
}

}  // namespace densecoll
