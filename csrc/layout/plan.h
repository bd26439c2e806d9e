#pragma once

#include <cstdint>
#include <functional>

#include "layout/view.h"

namespace densecoll {

enum class Direction { kPack, kUnpack };

// One loop of a copy: its length, and the steps in bytes of the source and the destination.
struct Axis {
  int64_t size;
  int64_t from;
  int64_t to;
};

// A copy between one box of a view and that box's packed form, as nested loops.
struct Plan {
  enum class Kind {
    kRows,       // `inner` is contiguous on both sides.
    kTranspose,  // `inner` is contiguous in the destination, `next` in the source.
    kGather,     // Anything else.
  };

  Kind kind;
  int width;  // Bytes moved as one element. A short row, such as a complex pair, counts as one.
  Axis inner;
  Axis next;
  int outer_count;
  Axis outer[kMaxDims];  // Innermost first.

  Range range;          // The box's part of the wire order.
  int64_t view_offset;  // Bytes from View::data() to the box.
};

// Cuts a range of the wire order into at most 2 * dims - 1 boxes, and plans each, in wire order.
void for_each_plan(const View& view, Range range, Direction direction,
                   const std::function<void(const Plan&)>& visit);

// Calls visit(source offset, destination offset) for each inner x next plane of a plan.
template <class Visit>
inline void for_each_plane(const Plan& plan, Visit visit) {
  int64_t index[kMaxDims];
  for (int d = 0; d < plan.outer_count; ++d) index[d] = 0;
  for (int64_t from = 0, to = 0;;) {
    visit(from, to);
    for (int d = 0;; ++d) {
      if (d == plan.outer_count) return;
      const Axis& axis = plan.outer[d];
      from += axis.from;
      to += axis.to;
      if (++index[d] < axis.size) break;
      index[d] = 0;
      from -= axis.size * axis.from;
      to -= axis.size * axis.to;
    }
  }
}

}  // namespace densecoll
