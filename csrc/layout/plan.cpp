#include "layout/plan.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace densecoll {
namespace {

constexpr int64_t kWidestElement = 16;

// Orders steps by how local they are. A step of 0 rereads, so it never needs a tile.
int64_t distance(int64_t step) {
  return step == 0 ? std::numeric_limits<int64_t>::max() : step;
}

// Removes and returns the plan's outer axis with the least key.
template <class Key>
Axis take(Plan& plan, Key key) {
  if (plan.outer_count == 0) return {1, plan.width, plan.width};
  Axis* least = std::ranges::min_element(plan.outer, plan.outer + plan.outer_count, {}, key);
  const Axis axis = *least;
  *least = plan.outer[--plan.outer_count];
  return axis;
}

// Picks the two innermost loops from the outer ones, and with them the kind.
void choose_loops(Plan& plan) {
  const auto is_row = [&](Axis axis) { return axis.from == plan.width && axis.to == plan.width; };
  const auto nearest = [](Axis axis) { return std::min(distance(axis.from), axis.to); };

  plan.inner = take(plan, &Axis::to);
  const int64_t row_bytes = plan.inner.size * plan.width;
  if (is_row(plan.inner) && row_bytes <= kWidestElement &&
      std::has_single_bit(static_cast<uint64_t>(row_bytes))) {
    plan.width = static_cast<int>(row_bytes);
    plan.inner = take(plan, &Axis::to);
  }
  if (is_row(plan.inner)) {
    plan.kind = Plan::Kind::kRows;
    plan.next = take(plan, &Axis::to);
  } else {
    plan.next = take(plan, [](Axis axis) { return distance(axis.from); });
    const bool transposes = plan.inner.to == plan.width && plan.next.from == plan.width &&
                            plan.inner.from != 0 && plan.next.size > 1;
    plan.kind = transposes ? Plan::Kind::kTranspose : Plan::Kind::kGather;
  }
  // Loops that stay within cache lines already touched go innermost.
  std::ranges::sort(plan.outer, plan.outer + plan.outer_count, {}, nearest);
}

struct Planner {
  const Direction direction;
  const int width;
  const std::function<void(const Plan&)>& visit;
  Dim dims[kMaxDims];
  int64_t step[kMaxDims];  // Elements of the wire order per index of each dimension.
  int dim_count;

  Planner(const View& view, Direction direction, const std::function<void(const Plan&)>& visit)
      : direction(direction), width(view.width()), visit(visit) {
    dim_count = fuse(view.dims(), dims);
    if (dim_count == 0) dims[dim_count++] = {1, width};
    step[dim_count - 1] = 1;
    for (int d = dim_count - 1; d > 0; --d) step[d - 1] = step[d] * dims[d].size;
  }

  // The box of `length` indices of dimension d, and all of the later dimensions.
  void box(int d, int64_t length, int64_t first, int64_t view_offset) const {
    Plan plan;
    plan.width = width;
    plan.range = {first, first + length * step[d]};
    plan.view_offset = view_offset;
    plan.outer_count = 0;
    for (int i = length > 1 ? d : d + 1; i < dim_count; ++i) {
      Axis axis{i == d ? length : dims[i].size, dims[i].stride, step[i] * width};
      if (direction == Direction::kUnpack) std::swap(axis.from, axis.to);
      plan.outer[plan.outer_count++] = axis;
    }
    choose_loops(plan);
    visit(plan);
  }

  // `range` counts from `first`, the wire position of index 0 of dimension d.
  void cut(int d, Range range, int64_t first, int64_t view_offset) const {
    while (!range.empty()) {
      const int64_t index = range.begin / step[d];
      const int64_t start = index * step[d];
      const int64_t offset = view_offset + index * dims[d].stride;
      if (range.begin == start && range.size() >= step[d]) {
        const int64_t length = range.size() / step[d];
        box(d, length, first + start, offset);
        range.begin += length * step[d];
      } else {
        cut(d + 1, range.shifted(-start).clipped(step[d]), first + start, offset);
        range.begin = start + step[d];
      }
    }
  }
};

}  // namespace

void for_each_plan(const View& view, Range range, Direction direction,
                   const std::function<void(const Plan&)>& visit) {
  Planner(view, direction, visit).cut(0, range, 0, 0);
}

}  // namespace densecoll
