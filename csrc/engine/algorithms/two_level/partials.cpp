#include "engine/algorithms/two_level/partials.h"

namespace densecoll {
namespace {

ReduceOp undivided(ReduceOp op) {
  return op == ReduceOp::kAvg ? ReduceOp::kSum : op;
}

// A complex32 is two float16.
Scalar half_type_of(const Collective& c) {
  return simplified(c.facts.reduction).scalar;
}
int64_t halves_in(const Collective& c, int64_t count) {
  return count * c.width / 2;
}

}  // namespace

void Partials::reduce(Reduction reduction, std::span<const Operand> operands, int64_t count,
                      std::byte* to, bool widens) const {
  std::vector<const std::byte*> data;
  std::vector<double> factors;
  for (const Operand& operand : operands) {
    data.push_back(operand.data);
    if (reduction.op != ReduceOp::kPremulSum) continue;
    factors.push_back(operand.rank == kPartial ? 1 : c_.facts.factors[operand.rank]);
  }
  const View result = View::flat(to, widens ? sizeof(float) : width(reduction.scalar), count);
  (c_.kernels.*(widens ? &Kernels::reduce_widened : &Kernels::reduce))(
      reduction, {data, factors, c_.size}, result, {0, count});
}

// The operands are all inputs, or are two, of which at least one is a partial.
void Partials::add_widened(std::span<const Operand> operands, int64_t count,
                           std::byte* partial) const {
  const int64_t halves = halves_in(c_, count);
  const Reduction narrow{half_type_of(c_), undivided(c_.facts.reduction.op)};
  if (std::ranges::count(operands, kPartial, &Operand::rank) == 0) {
    return reduce(narrow, operands, halves, partial, /*widens=*/true);
  }
  const auto widened = [&](const Operand& operand, std::byte* to) {
    if (operand.rank == kPartial) return operand;
    reduce(narrow, {&operand, 1}, halves, to, /*widens=*/true);
    return Operand{to, kPartial};
  };
  const Operand both[] = {widened(operands[0], partial), widened(operands[1], spare_)};
  reduce({Scalar::kFloat32, narrow.op}, both, halves, partial);
}

void Partials::add(std::span<const Operand> operands, int64_t count, std::byte* partial) const {
  if (count == 0) return;
  if (c_.chosen.wire.widened) return add_widened(operands, count, partial);
  reduce({c_.facts.reduction.scalar, undivided(c_.facts.reduction.op)}, operands, count, partial);
}

void Partials::finish(std::span<const Operand> operands, int64_t count, std::byte* partial,
                      std::byte* result) const {
  if (count == 0) return;
  const bool is_unrounded = c_.facts.result_width() > c_.width;
  if (!c_.chosen.wire.widened) {
    return reduce(c_.facts.reduction, operands, count, result, /*widens=*/is_unrounded);
  }
  const bool divides = c_.facts.reduction.op == ReduceOp::kAvg;
  add_widened(operands, count, partial);
  if (is_unrounded) {
    return reduce({Scalar::kFloat32, divides ? ReduceOp::kAvg : ReduceOp::kSum},
                  {{{partial, kPartial}}}, count, result);
  }
  const View halves = View::flat(result, 2, halves_in(c_, count));
  c_.kernels.unpack_converted(half_type_of(c_), {{{&halves, {0, halves.count()}, partial}}},
                              divides ? c_.size : 1);
}

}  // namespace densecoll
