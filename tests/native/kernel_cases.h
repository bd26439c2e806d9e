#pragma once

// The seeded cases that every device's kernels must pass: any range of any layout, in buffers with
// no slack and no alignment.

#include <cstring>

#include "kernels/kernels.h"
#include "random_views.h"

namespace densecoll::test {

using Bytes = std::vector<std::byte>;

inline void scatter(const Bytes& packed, const Layout& layout, Range range, std::byte* to) {
  const std::vector<int64_t> offsets = layout.offsets();
  for (int64_t i = 0; i < range.size(); ++i) {
    std::memcpy(to + offsets[range.begin + i], &packed[i * layout.width], layout.width);
  }
}

inline void packs(const Kernels& kernels, Random random) {
  const Layout layout = random_layout(random, random.one_of({1, 2, 4, 8, 16}), random.up_to(1));
  const std::vector<int64_t> offsets = layout.offsets();
  const Range range = random.range_of(offsets.size());
  const int64_t skew = random.one_of({0, 0, 1, 4});
  Bytes memory = random.bytes(skew + layout.extent());
  Bytes packed = random.bytes(range.size() * layout.width);
  kernels.pack(layout.at(memory.data() + skew), range, packed.data());
  for (int64_t i = 0; i < range.size(); ++i) {
    const std::byte* const want = &memory[skew + offsets[range.begin + i]];
    CHECK(std::memcmp(&packed[i * layout.width], want, layout.width) == 0);
  }
}

inline void unpacks(const Kernels& kernels, Random random) {
  const Layout layout = random_layout(random, random.one_of({1, 2, 4, 8, 16}), false);
  const Range range = random.range_of(layout.at(nullptr).count());
  const int64_t skew = random.one_of({0, 0, 1, 4});
  Bytes memory = random.bytes(skew + layout.extent());
  Bytes want = memory;
  const Bytes packed = random.bytes(range.size() * layout.width);
  scatter(packed, layout, range, want.data() + skew);
  kernels.unpack(packed.data(), layout.at(memory.data() + skew), range);
  CHECK(memory == want);
}

inline constexpr int kCopySeeds = 2500;

inline void copies_seeded_layouts(const Kernels& kernels) {
  for (int seed = 0; seed < kCopySeeds; ++seed) {
    packs(kernels, Random(seed));
    unpacks(kernels, Random(seed));
  }
}

inline std::vector<Reduction> meaningful_reductions() {
  std::vector<Reduction> found;
  for (int scalar = 0; scalar <= static_cast<int>(Scalar::kComplex128); ++scalar) {
    for (int op = 0; op <= static_cast<int>(ReduceOp::kPremulSum); ++op) {
      const Reduction reduction{static_cast<Scalar>(scalar), static_cast<ReduceOp>(op)};
      if (meaningful(reduction)) found.push_back(reduction);
    }
  }
  return found;
}

// Calls check(reduction, layout, range, number of sources, random).
template <class Check>
void for_each_seeded_reduction(Check check) {
  int seed = kCopySeeds;
  for (Reduction reduction : meaningful_reductions()) {
    for (int repeat = 0; repeat < 8; ++repeat) {
      Random random(++seed);
      const Layout layout = random_layout(random, width(reduction.scalar), false);
      const Range range = random.range_of(layout.at(nullptr).count());
      const int count = random.one_of({1, 2, 3, 7});
      check(reduction, layout, range, count, random);
    }
  }
}

}  // namespace densecoll::test
