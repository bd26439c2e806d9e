// The planner, the overlap search and panels, beside brute force.

#include <bit>
#include <set>

#include "engine/agreement/order_code.h"
#include "layout/overlap.h"
#include "layout/panels.h"
#include "layout/plan.h"
#include "layout/suspects.h"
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

// Memory that is never touched, for views whose addresses alone matter.
std::byte* const kNowhere = reinterpret_cast<std::byte*>(uintptr_t{1} << 32);

void no_overlapping_pair_escapes_suspicion(Random random) {
  const int64_t pitch = random.one_of({24, 35, 64});
  std::vector<View> views(5 + random.up_to(30));
  std::vector<Operand> operands;
  for (View& view : views) {
    Layout layout{static_cast<int>(random.one_of({1, 2, 4})), {}, {}};
    for (int64_t d = random.up_to(3); d > 0; --d) {
      layout.sizes.push_back(random.one_of({0, 1, 2, 2, 3, 3, 4, 6}));
      layout.strides.push_back(random.one_of({0, 1, 2, 3, pitch, pitch, pitch + 1, 3 * pitch}));
    }
    view = layout.at(kNowhere + random.up_to(8 * pitch));
    operands.push_back({&view, random.up_to(2) > 0, operands.size()});
  }
  std::set<std::pair<size_t, size_t>> suspects;
  for_each_suspect_pair(operands, [&](const Operand& a, const Operand& b) {
    CHECK(a.index != b.index && (a.written || b.written));
    CHECK(suspects.insert(std::minmax(a.index, b.index)).second);
  });
  for (size_t b = 0; b < views.size(); ++b) {
    for (size_t a = 0; a < b; ++a) {
      if (!operands[a].written && !operands[b].written) continue;
      CHECK(suspects.contains({a, b}) || overlap(views[a], views[b]) == Overlap::kNo);
    }
  }
}

// `tile` gives the offset and the layout of each of 4096 views that share no byte.
void tiling_takes_few_steps(int line, const auto& tile, int64_t steps_for_each = 33) {
  constexpr int64_t kCount = 4096;
  current_seed = line;
  std::vector<View> views;
  for (int64_t i = 0; i < kCount; ++i) {
    const auto [offset, layout] = tile(i);
    views.push_back(layout.at(kNowhere + offset * layout.width));
  }
  std::vector<Operand> operands;
  for (const View& view : views) operands.push_back({&view, true, operands.size()});
  int64_t comparisons = 0;
  const int64_t steps = for_each_suspect_pair(operands, [&](const Operand& a, const Operand& b) {
    CHECK(overlap(*a.view, *b.view) == Overlap::kNo);
    ++comparisons;
  });
  CHECK(comparisons <= 4 * kCount && steps <= steps_for_each * kCount);
}

void tilings_take_few_steps() {
  using Tile = std::pair<int64_t, Layout>;
  constexpr int64_t kPitch = 20'011;
  const auto check = [](int line, auto tile) { tiling_takes_few_steps(line, tile); };
  // Columns: whole, of a triangle, cut in two at different heights, and each with its own step.
  check(__LINE__, [](int64_t i) { return Tile{i, {4, {32}, {kPitch}}}; });
  check(__LINE__, [](int64_t i) { return Tile{i * kPitch + 4095 - i, {4, {4097 - i}, {kPitch}}}; });
  check(__LINE__, [](int64_t i) {
    const int64_t cut = 2 + i / 2 * 37 % 90;
    return Tile{i / 2 + i % 2 * cut * kPitch, {1, {i % 2 ? 100 - cut : cut}, {kPitch}}};
  });
  check(__LINE__, [](int64_t i) { return Tile{i, {2, {3}, {(i + 1) * kPitch}}}; });
  // Diagonals.
  check(__LINE__, [](int64_t i) { return Tile{i, {4, {50}, {kPitch + 1}}}; });
  // Rows that alternate with columns crowd every axis, but few reach the exact comparison.
  const auto rows_and_columns = [](int64_t i) {
    const int64_t corner = i / 2 * (kPitch + 1);
    return Tile{corner + i % 2 * kPitch, {4, {3000 - i / 2}, {i % 2 ? kPitch : 1}}};
  };
  tiling_takes_few_steps(__LINE__, rows_and_columns, 1100);
  // Blocks of a matrix and of a cube.
  check(__LINE__, [](int64_t i) {
    return Tile{i / 1024 * 7 * kPitch + i % 1024 * 3, {4, {3, 7}, {1, kPitch}}};
  });
  check(__LINE__, [](int64_t i) {
    return Tile{i / 64 * 2 * 200 + i % 64 * 3, {8, {5, 2, 3}, {30'000, 200, 1}}};
  });
  // x[:, j::4096] and x[i::4, j::1024], whose steps do not divide the pitch.
  check(__LINE__, [](int64_t i) { return Tile{i, {4, {9, 4}, {kPitch, 4096}}}; });
  check(__LINE__, [](int64_t i) {
    return Tile{i / 1024 * kPitch + i % 1024, {4, {9, 19}, {4 * kPitch, 1024}}};
  });
  // The columns of many matrices, each of which has a pitch of its own.
  check(__LINE__,
        [](int64_t i) { return Tile{i / 256 << 20 | i % 256, {4, {8}, {257 + i / 256}}}; });
}

void every_order_has_its_own_code() {
  std::set<OrderCode> codes{kNoOrder, kLogicalOrder};
  for (size_t dims = 2; dims <= kMostCodedDims; ++dims) {
    std::vector<int> order(dims);
    std::iota(order.begin(), order.end(), 0);
    CHECK(encode_order(order) == kLogicalOrder && decode_order(kLogicalOrder, dims) == order);
    while (std::ranges::next_permutation(order).found) {
      const OrderCode code = encode_order(order);
      CHECK(codes.insert(code).second && decode_order(code, dims) == order);
      CHECK(decode_order(code, dims - 1).empty() && decode_order(code, dims + 1).empty());
    }
  }
}

// The cache lines that a chunk from the middle of a view touches, per line of data in the chunk.
double lines_touched(const View& view, int64_t chunk_bytes) {
  const View& head = view.parts().empty() ? view : view.parts().front();
  const int64_t begin = head.count() / 3;
  std::vector<int64_t> lines;
  for_each_plan(
      head, {begin, begin + chunk_bytes / view.width()}, Direction::kPack, [&](const Plan& plan) {
        for_each_plane(plan, [&](int64_t from, int64_t) {
          const bool by_rows = plan.inner.from < plan.next.from;
          const Axis near = by_rows ? plan.inner : plan.next;
          const Axis far = by_rows ? plan.next : plan.inner;
          for (int64_t j = 0; j < far.size; ++j) {
            for (int64_t i = 0; i < near.size; ++i) {
              const int64_t line = (plan.view_offset + from + j * far.from + i * near.from) / 64;
              if (lines.empty() || lines.back() != line) lines.push_back(line);
            }
          }
        });
      });
  return std::set(lines.begin(), lines.end()).size() * 64.0 / chunk_bytes;
}

void panels_use_their_cache_lines_at_any_size() {
  constexpr int64_t kChunk = 128 << 10;
  const int by_rows[] = {0, 1}, by_columns[] = {1, 0};
  for (int width : {1, 2, 4, 8, 16}) {
    for (int64_t side : {12'000, 46'340}) {
      const View plain = Layout{width, {side, side + 1}, {side + 1, 1}}.at(kNowhere);
      const View transposed = Layout{width, {side, side + 1}, {1, side}}.at(kNowhere);
      CHECK(reach_of_run(plain, by_rows, by_rows, {kChunk, plain.width()}) <= kChunk);
      CHECK(reach_of_run(plain, by_rows, by_columns, {kChunk, plain.width()}) > kChunk);
      for (const View& view : {plain, transposed}) {
        CHECK(lines_touched(in_panels(view, by_rows, by_columns, {kChunk, plain.width()}), kChunk) <
              1.3);
      }
    }
  }
  CHECK(lines_touched(Layout{1, {12'000, 12'000}, {1, 12'000}}.at(kNowhere), kChunk) > 5);
}

}  // namespace

int main() {
  common_layouts_get_the_fast_kinds();
  huge_slices_are_decided();
  tilings_take_few_steps();
  every_order_has_its_own_code();
  panels_use_their_cache_lines_at_any_size();
  for (int seed = 0; seed < 500; ++seed) no_overlapping_pair_escapes_suspicion(Random(seed));
  for (int seed = 0; seed < 2000; ++seed) plans_cover_the_range(Random(seed));
  int verdicts[2] = {};
  for (int seed = 0; seed < 30'000; ++seed) overlap_is_exact(Random(seed), verdicts);
  CHECK(verdicts[0] > 3000 && verdicts[1] > 3000);
  std::puts("All cases passed");
}
