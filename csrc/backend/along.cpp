#include "backend/along.h"

#include "backend/tensors.h"

namespace densecoll {
namespace {

// Sets the call's dtype, and returns its Float32Parts.
uint8_t set_wire(Call& call, const at::Tensor& output, const at::Tensor& input,
                 std::optional<at::ScalarType> half) {
  if (!half || !call.splits()) check_alike(output, input);
  check_same_device(output, input);
  call.dtype = dtype_of(half.value_or(input.scalar_type()));
  if (!half) return 0;
  const auto is_float32 = [&](const at::Tensor& tensor) {
    if (is_half(call.dtype.scalar) && tensor.scalar_type() == *half) return false;
    if (is_half(call.dtype.scalar) && tensor.scalar_type() == at::kFloat) return true;
    throw Refusal("asked for a conversion that is not between float32 and a half type.");
  };
  return (is_float32(input) ? kFloat32Input : 0) | (is_float32(output) ? kFloat32Output : 0) |
         (reduces(call.operation) ? kFloat32Sums : 0);
}

// On NCCL the flat and the list forms do not match each other, so the choice may depend only on
// what the ranks share. Leading dimensions of size 1 do not count: the flat form would stage the
// whole of a channels-last image that is cut by channel.
void set_cut(Call& call, const at::Tensor& single, const at::Tensor& whole, const Along::Cut& cut,
             int rank, int size) {
  const bool is_even =
      std::ranges::adjacent_find(cut.sizes, std::not_equal_to{}) == cut.sizes.end();
  if (cut.dim == 0 && is_even) return set_flat(call, view_of(single), view_of(whole), rank, size);
  set_list(call, view_of(single), parts_of(whole, cut.dim, cut.sizes), rank, size);
}

}  // namespace

void Along::describe(Call& call, const at::Tensor& output, const at::Tensor& input, int rank,
                     int size) const {
  const uint8_t float32 = set_wire(call, output, input, half);
  DeclaredShape declared{input.sizes().vec(), {}, {}};
  const auto declare = [&](const Cut& cut, bool with_sizes = true) {
    declared.dims.push_back(cut.dim);
    if (with_sizes) declared.sizes.insert(declared.sizes.end(), cut.sizes.begin(), cut.sizes.end());
  };
  switch (operation) {
    case Operation::kAllGather:
      declare(concat);
      set_cut(call, input, output, concat, rank, size);
      break;
    case Operation::kReduceScatter:
      declare(split);
      set_cut(call, output, input, split, rank, size);
      break;
    case Operation::kAllReduce:
      set_input_and_output(call, view_of(input), view_of(output));
      break;
    default:
      for (const Cut* cut : {&split, &concat}) declare(*cut, split.dim != concat.dim);
      set_all_to_all(call, parts_of(output, concat.dim, concat.sizes),
                     parts_of(input, split.dim, split.sizes), rank, size);
  }
  call.declared = std::make_shared<DeclaredShape>(std::move(declared));
  set_float32_parts(call, float32);
  if (reduces(operation)) set_reduction(call, op, factor);
}

}  // namespace densecoll
