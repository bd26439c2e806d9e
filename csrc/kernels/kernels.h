#pragma once

#include <cstddef>
#include <span>

#include "kernels/reduction.h"
#include "layout/view.h"

namespace densecoll {

// The packed operands of a reduction, in the order in which they are combined.
struct Sources {
  std::span<const std::byte* const> data;
  std::span<const double> factors;  // One per source, for PREMUL_SUM.
  int divisor;                      // For AVG.
};

// The three data movements of one device. Each covers a range of a view's wire order, whose packed
// form starts at the pointer given, and writes no byte outside that range. Any thread may call.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void pack(const View& from, Range range, std::byte* to) const = 0;
  virtual void unpack(const std::byte* from, const View& to, Range range) const = 0;
  // Types narrower than float32 are combined in float32 and rounded once. A source may be the very
  // memory of a contiguous `to`. The reduction must be meaningful().
  virtual void reduce(Reduction reduction, const Sources& sources, const View& to,
                      Range range) const = 0;
};

}  // namespace densecoll
