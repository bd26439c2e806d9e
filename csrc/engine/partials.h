#pragma once

#include "engine/select.h"
#include "kernels/kernels.h"

namespace densecoll {

// The arithmetic of a reduction that is done in several steps. A *partial* is the reduction of some
// ranks' inputs, in the wire type. Only the result is divided or rounded, and it has
// Facts::result_width().
class Partials {
 public:
  using Operand = InlineOperand;
  static constexpr int kPartial = Operand::kPartial;

  // If the wire type is wider than the tensors', `spare` must hold as much as any partial. It is
  // used for an input that follows a partial.
  Partials(const Facts& facts, WireType wire, const Kernels& kernels, std::byte* spare)
      : facts_(facts), wire_(wire), kernels_(kernels), spare_(spare) {}

  // Reduces the operands, in their order, to a partial. That may be where the first one lies.
  void add(std::span<const Operand> operands, int64_t count, std::byte* partial) const;

  // The same for operands that cover all ranks. `partial` may be overwritten on the way, unless
  // there is only one operand.
  void finish(std::span<const Operand> operands, int64_t count, std::byte* partial,
              std::byte* result) const;

 private:
  void reduce(Reduction reduction, std::span<const Operand> operands, int64_t count, std::byte* to,
              bool widens = false) const;
  const std::byte* add_widened(std::span<const Operand> operands, int64_t count,
                               std::byte* partial) const;

  // A complex32 is two float16.
  Scalar narrow_type() const { return simplified(facts_.reduction).scalar; }
  int64_t numbers_in(int64_t count) const { return count * facts_.width / width(narrow_type()); }

  const Facts& facts_;
  const WireType wire_;
  const Kernels& kernels_;
  std::byte* const spare_;
};

}  // namespace densecoll
