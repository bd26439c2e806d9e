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

// A range of a view's wire order, and where its packed form starts.
struct Piece {
  const View* view;
  Range range;
  std::byte* packed;
  bool for_peer = false;  // Another process reads the packed form next, from shared memory.
};

// The data movements of one device. Each covers a range of a view's wire order, whose packed form
// starts at the pointer given, and writes no byte outside that range. Any thread may call.
// A GPU's kernels queue the work on a stream, and keep no reference to their arguments.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void pack(const View& from, Range range, std::byte* to) const = 0;
  virtual void unpack(const std::byte* from, const View& to, Range range) const = 0;
  // Types narrower than float32 are combined in float32 and rounded once. A source may be the very
  // memory of a contiguous `to`. The reduction must be meaningful().
  virtual void reduce(Reduction reduction, const Sources& sources, const View& to,
                      Range range) const = 0;

  // These two convert between float32 and `half`, which is kFloat16 or kBFloat16. The views all
  // have one of the two types, and the packed forms have the other. Rounding is to nearest even.
  virtual void pack_converted(Scalar half, std::span<const Piece> pieces) const = 0;
  // A float32 is divided by `divisor` before it is rounded. Towards float32, the divisor must be 1.
  virtual void unpack_converted(Scalar half, std::span<const Piece> pieces, int divisor) const = 0;
  // reduce() for sources of a half type and a view of float32. Nothing is rounded to the half type.
  // On the CPU, this and unpack_converted() also take float8.
  virtual void reduce_widened(Reduction reduction, const Sources& sources, const View& to,
                              Range range) const = 0;

  // These two pack and unpack a list of views of one width, which a GPU takes in one launch.
  virtual void pack_all(std::span<const Piece> pieces) const {
    for (const Piece& piece : pieces) pack(*piece.view, piece.range, piece.packed);
  }
  virtual void unpack_all(std::span<const Piece> pieces) const {
    for (const Piece& piece : pieces) unpack(piece.packed, *piece.view, piece.range);
  }
};

}  // namespace densecoll
