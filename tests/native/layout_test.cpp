// The planner and the overlap search, beside brute force.

#include <set>

#include "layout/overlap.h"
#include "layout/plan.h"
#include "random_views.h"

using namespace densecoll;
using namespace densecoll::test;

namespace {

// Running the plans by hand must pair each wire position of the range with its element, once.
void plans_cover_the_range(Random random) {
  const Layout layout = random_layout(random, random.one_of({1, 2, 4, 8, 16}), true);
  const std::vector<int64_t> offsets = layout.offsets();
  const Range range = random.range_of(offsets.size());
  std::vector<int64_t> found(offsets.size(), -1);
  int64_t next = range.begin;
  size_t boxes = 0;
  for_each_plan(layout.at(nullptr), range, Direction::kPack, [&](const Plan& plan) {
    CHECK(plan.range.begin == next);
    next = plan.range.end;
    ++boxes;
    for_each_plane(plan, [&](int64_t from, int64_t to) {
      for (int64_t j = 0; j < plan.next.size; ++j) {
        for (int64_t i = 0; i < plan.inner.size; ++i) {
          for (int byte = 0; byte < plan.width; byte += layout.width) {
            const int64_t wire = to + j * plan.next.to + i * plan.inner.to + byte;
            int64_t& entry = found.at(plan.range.begin + wire / layout.width);
            CHECK(entry == -1);
            entry = plan.view_offset + from + j * plan.next.from + i * plan.inner.from + byte;
          }
        }
      }
    });
  });
  CHECK(next == range.end && boxes < 2 * std::max<size_t>(layout.sizes.size(), 1));
  CHECK(std::equal(found.begin() + range.begin, found.begin() + range.end,
                   offsets.begin() + range.begin));
}

Plan only_plan(const Layout& layout) {
  std::vector<Plan> plans;
  const View view = layout.at(nullptr);
  for_each_plan(view, {0, view.count()}, Direction::kPack,
                [&](const Plan& plan) { plans.push_back(plan); });
  CHECK(plans.size() == 1);
  return plans.front();
}

void common_layouts_get_the_fast_kinds() {
  const Plan image = only_plan({2, {8, 3, 5, 7}, {105, 1, 21, 3}});
  CHECK(image.kind == Plan::Kind::kTranspose && image.inner.size == 35 && image.next.size == 3);
  const Plan complex_image = only_plan({4, {3, 35, 2}, {2, 6, 1}});
  CHECK(complex_image.kind == Plan::Kind::kTranspose && complex_image.width == 8);
  const Plan narrowed = only_plan({4, {6, 1, 5, 7}, {50, 999, 10, 1}});
  CHECK(narrowed.kind == Plan::Kind::kRows && narrowed.next.size == 30);
  CHECK(only_plan({4, {9}, {2}}).kind == Plan::Kind::kGather);
}

Layout any_strides(Random& random, int width) {
  Layout layout{width, {}, {}};
  for (int64_t d = random.up_to(3); d > 0; --d) {
    layout.sizes.push_back(1 + random.up_to(4));
    layout.strides.push_back(random.up_to(24));
  }
  return layout;
}

void overlap_is_exact(Random random, int verdicts[2]) {
  static std::byte memory[1 << 12];
  const int width = random.one_of({1, 4});
  const Layout a = any_strides(random, width);
  const Layout b = any_strides(random, width);
  const int64_t shift = random.up_to(40);
  std::set<int64_t> bytes_of_a;
  for (int64_t offset : a.offsets()) {
    for (int byte = 0; byte < width; ++byte) bytes_of_a.insert(offset + byte);
  }
  const bool repeats = bytes_of_a.size() < a.offsets().size() * width;
  CHECK(self_overlap(a.at(memory)) == (repeats ? Overlap::kYes : Overlap::kNo));
  const bool shared = std::ranges::any_of(b.offsets(), [&](int64_t offset) {
    return bytes_of_a.contains(shift + offset) || bytes_of_a.contains(shift + offset + width - 1);
  });
  const Overlap want = shared ? Overlap::kYes : Overlap::kNo;
  CHECK(overlap(a.at(memory), b.at(memory + shift)) == want);
  CHECK(overlap(b.at(memory + shift), a.at(memory)) == want);
  ++verdicts[shared];
}

void huge_slices_are_decided() {
  static std::byte memory[64];
  const Layout left{4, {1 << 30, 3}, {16, 1}};
  const Layout right{4, {1 << 29, 3}, {32, 1}};
  CHECK(overlap(left.at(memory), right.at(memory + 12)) == Overlap::kNo);
  CHECK(overlap(left.at(memory), right.at(memory + 8)) == Overlap::kYes);
}

}  // namespace

int main() {
  common_layouts_get_the_fast_kinds();
  huge_slices_are_decided();
  for (int seed = 0; seed < 2000; ++seed) plans_cover_the_range(Random(seed));
  int verdicts[2] = {};
  for (int seed = 0; seed < 30'000; ++seed) overlap_is_exact(Random(seed), verdicts);
  CHECK(verdicts[0] > 3000 && verdicts[1] > 3000);
  std::puts("All cases passed");
}
