// Interleaved views have nearly the same range of addresses, so that range cannot tell them apart.
// The remainder of an address by a stride can: by a matrix's pitch, the remainder is the column.
// Each view gets a bounding box with one axis for the address and one for each such remainder.
// Views can share a byte only if their boxes intersect, and a sweep along one axis finds those
// pairs.

#include "layout/suspects.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <span>

namespace densecoll {
namespace {

// Up to this many operands, comparing every pair costs less than finding more axes.
constexpr size_t kFewOperands = 4;
// The number of strides whose remainders become axes.
constexpr size_t kMostStrides = 6;

// An axis takes the remainder of an address by each of these divisors in turn.
using Divisors = std::vector<int64_t>;

// The strides that most views have, from the largest to the smallest.
std::vector<int64_t> commonest_strides(std::span<const Operand> operands) {
  std::map<int64_t, int64_t, std::greater<>> uses;
  for (const Operand& operand : operands) {
    for (Dim dim : operand.view->dims()) {
      if (dim.stride > operand.view->width()) ++uses[dim.stride];
    }
  }
  std::vector<int64_t> strides;
  for (const auto& entry : uses) strides.push_back(entry.first);
  std::ranges::stable_sort(strides, std::greater{}, [&](int64_t stride) { return uses[stride]; });
  strides.resize(std::min(strides.size(), kMostStrides));
  std::ranges::sort(strides, std::greater{});
  return strides;
}

// The pitch of a matrix whose views each step over a different number of rows, or 0.
int64_t common_pitch(std::span<const Operand> operands) {
  int64_t pitch = 0;
  for (const Operand& operand : operands) {
    if (operand.view->contiguous()) continue;
    pitch = std::gcd(pitch, std::ranges::max(operand.view->dims(), {}, &Dim::stride).stride);
  }
  return pitch;
}

std::vector<Divisors> axes_for(std::span<const Operand> operands) {
  std::vector<Divisors> axes(1);  // The address itself.
  if (operands.size() <= kFewOperands) return axes;
  Divisors nested;
  for (int64_t stride : commonest_strides(operands)) {
    axes.push_back({stride});
    // In x[:, j::3] the step need not divide the pitch, so the pitch has to be taken out first.
    const bool divides =
        std::ranges::all_of(nested, [&](int64_t outer) { return outer % stride == 0; });
    nested.push_back(stride);
    if (!divides) axes.push_back(nested);
  }
  const Divisors pitch{common_pitch(operands)};
  if (pitch[0] > 0 && std::ranges::find(axes, pitch) == axes.end()) axes.push_back(pitch);
  return axes;
}

// Bounds the values that the view's bytes have on an axis, with addresses counted from `origin`.
Range bounds_on(const Divisors& axis, const View& view, const std::byte* origin) {
  int64_t begin = view.data() - origin;
  int64_t length = view.extent();
  for (size_t taken = 0; taken < axis.size(); ++taken) {
    begin %= axis[taken];
    length = view.width();
    for (Dim dim : view.dims()) {
      for (size_t i = 0; i <= taken; ++i) dim.stride %= axis[i];
      length += (dim.size - 1) * dim.stride;
    }
    if (begin + length > axis[taken]) return {0, axis.back()};  // The remainders wrap round.
  }
  return {begin, begin + length};
}

// An operand's bounds on one axis.
struct Interval : Range {
  size_t operand;
};

// Counts the pairs that intersect, apart from a constant. The intervals are sorted by their starts.
int64_t crowding(const std::vector<Interval>& intervals) {
  int64_t pairs = 0;
  for (const Interval& each : intervals) {
    pairs += std::ranges::lower_bound(intervals, each.end, {}, &Range::begin) - intervals.begin();
  }
  return pairs;
}

// Sweeps along the least crowded axis, and returns the number of pairs of boxes that it tested.
int64_t sweep(std::span<const Operand> operands, const ComparePair& compare) {
  const std::vector<Divisors> axes = axes_for(operands);
  std::vector<Range> boxes(operands.size() * axes.size());
  const auto box = [&](size_t operand) { return &boxes[operand * axes.size()]; };
  std::vector<Interval> best, intervals;
  int64_t least = INT64_MAX;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    intervals.resize(operands.size());
    for (size_t i = 0; i < operands.size(); ++i) {
      box(i)[axis] = bounds_on(axes[axis], *operands[i].view, operands.front().view->data());
      intervals[i] = {box(i)[axis], i};
    }
    std::ranges::sort(intervals, {}, &Range::begin);
    if (const int64_t pairs = crowding(intervals); pairs < least) {
      least = pairs;
      best.swap(intervals);
    }
  }
  const auto intersect = [](Range a, Range b) { return a.begin < b.end && b.begin < a.end; };
  int64_t steps = 0;
  for (auto a = best.begin(); a != best.end(); ++a) {
    for (auto b = a + 1; b != best.end() && b->begin < a->end; ++b, ++steps) {
      const size_t i = a->operand, j = b->operand;
      if ((operands[i].written || operands[j].written) &&
          std::equal(box(i), box(i) + axes.size(), box(j), intersect)) {
        compare(operands[i], operands[j]);
      }
    }
  }
  return steps;
}

const std::byte* end_of(const Operand& operand) {
  return operand.view->data() + operand.view->extent();
}

}  // namespace

int64_t for_each_suspect_pair(std::vector<Operand> operands, const ComparePair& compare) {
  std::erase_if(operands, [](const Operand& operand) { return operand.view->count() == 0; });
  std::ranges::sort(operands, {}, [](const Operand& operand) { return operand.view->data(); });
  int64_t steps = std::ssize(operands);
  // A cluster is a run of operands whose ranges of addresses are linked. Each has its own strides.
  for (auto first = operands.begin(), last = first; first != operands.end(); first = last) {
    const std::byte* end = end_of(*first);
    while (++last != operands.end() && last->view->data() < end) end = std::max(end, end_of(*last));
    if (last - first > 1) steps += sweep({first, last}, compare);
  }
  return steps;
}

}  // namespace densecoll
