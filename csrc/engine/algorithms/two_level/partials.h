#pragma once

#include "engine/algorithms/collective.h"

namespace densecoll {

// The arithmetic of a reduction that is done in several steps. A *partial* is the reduction of some
// ranks' inputs, in the selection's wire type. Only the result is divided or rounded, and it
// has Facts::result_width().
class Partials {
 public:
  static constexpr int kPartial = -1;

  struct Operand {
    const std::byte* data;
    int rank;  // The rank whose packed input this is, or kPartial.
  };

  // If the wire type is wider than the tensors', `spare` must hold as much as any partial.
  Partials(const Collective& c, std::byte* spare) : c_(c), spare_(spare) {}

  // Reduces the operands, in their order, to a partial. That may be where the first one lies.
  void add(std::span<const Operand> operands, int64_t count, std::byte* partial) const;
  // The same for operands that cover all ranks. `partial` may be overwritten on the way.
  void finish(std::span<const Operand> operands, int64_t count, std::byte* partial,
              std::byte* result) const;

 private:
  void reduce(Reduction reduction, std::span<const Operand> operands, int64_t count, std::byte* to,
              bool widens = false) const;
  void add_widened(std::span<const Operand> operands, int64_t count, std::byte* partial) const;

  const Collective& c_;
  std::byte* const spare_;
};

}  // namespace densecoll
