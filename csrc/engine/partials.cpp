#include "engine/partials.h"

namespace densecoll {
namespace {

ReduceOp undivided(ReduceOp op) {
  return op == ReduceOp::kAvg ? ReduceOp::kSum : op;
}

}  // namespace

void Partials::reduce(Reduction reduction, std::span<const Operand> operands, int64_t count,
                      std::byte* to, bool widens) const {
  std::vector<const std::byte*> data;
  std::vector<double> factors;
  for (const Operand& operand : operands) {
    data.push_back(operand.data);
    if (reduction.op != ReduceOp::kPremulSum) continue;
    factors.push_back(operand.rank == kPartial ? 1 : facts_.factors[operand.rank]);
  }
  const View result = View::flat(to, widens ? sizeof(float) : width(reduction.scalar), count);
  (kernels_.*(widens ? &Kernels::reduce_widened : &Kernels::reduce))(
      reduction, {data, factors, facts_.size}, result, {0, count});
}

// Returns where the partial is.
const std::byte* Partials::add_widened(std::span<const Operand> operands, int64_t count,
                                       std::byte* partial) const {
  const Reduction narrow{narrow_type(), undivided(facts_.reduction.op)};
  const auto widened = [&](std::span<const Operand> inputs, std::byte* to) {
    reduce(narrow, inputs, numbers_in(count), to, /*widens=*/true);
    return Operand{to, kPartial};
  };
  const size_t inputs = std::ranges::find(operands, kPartial, &Operand::rank) - operands.begin();
  Operand total = inputs > 0 ? widened(operands.first(inputs), partial) : operands.front();
  for (const Operand& next : operands.subspan(std::max(inputs, size_t{1}))) {
    const Operand both[] = {total, next.rank == kPartial ? next : widened({&next, 1}, spare_)};
    reduce({Scalar::kFloat32, narrow.op}, both, numbers_in(count), partial);
    total.data = partial;
  }
  return total.data;
}

void Partials::add(std::span<const Operand> operands, int64_t count, std::byte* partial) const {
  if (count == 0) return;
  if (wire_.widened) return void(add_widened(operands, count, partial));
  reduce({facts_.reduction.scalar, undivided(facts_.reduction.op)}, operands, count, partial);
}

void Partials::finish(std::span<const Operand> operands, int64_t count, std::byte* partial,
                      std::byte* result) const {
  if (count == 0) return;
  const bool is_unrounded = facts_.result_width() > facts_.width;
  if (!wire_.widened) {
    return reduce(facts_.reduction, operands, count, result, /*widens=*/is_unrounded);
  }
  const bool divides = facts_.reduction.op == ReduceOp::kAvg;
  const std::byte* const total = add_widened(operands, count, partial);
  if (is_unrounded) {
    return reduce({Scalar::kFloat32, divides ? ReduceOp::kAvg : ReduceOp::kSum},
                  {{{total, kPartial}}}, count, result);
  }
  const View narrow = View::flat(result, width(narrow_type()), numbers_in(count));
  const Piece piece{&narrow, {0, narrow.count()}, const_cast<std::byte*>(total)};
  kernels_.unpack_converted(narrow_type(), {&piece, 1}, divides ? facts_.size : 1);
}

}  // namespace densecoll
