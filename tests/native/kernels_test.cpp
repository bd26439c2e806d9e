// The CPU kernels on any range of any layout, in buffers with no slack and no alignment.

#include <cstring>

#include "kernels/cpu/cpu_kernels.h"
#include "random_views.h"

using namespace densecoll;
using namespace densecoll::test;

namespace {

using Bytes = std::vector<std::byte>;

void scatter(const Bytes& packed, const Layout& layout, Range range, std::byte* to) {
  const std::vector<int64_t> offsets = layout.offsets();
  for (int64_t i = 0; i < range.size(); ++i) {
    std::memcpy(to + offsets[range.begin + i], &packed[i * layout.width], layout.width);
  }
}

void packs(const Kernels& kernels, Random random) {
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

void unpacks(const Kernels& kernels, Random random) {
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

// A strided reduction must give what reducing each element by itself gives. Whether that arithmetic
// is right is for the Python tests, which have torch to compare with.
void reduces(const Kernels& kernels, Reduction reduction, Random random) {
  const int width = densecoll::width(reduction.scalar);
  const Layout layout = random_layout(random, width, false);
  const Range range = random.range_of(layout.at(nullptr).count());
  const int count = random.one_of({1, 2, 3, 7});
  std::vector<Bytes> operands;
  std::vector<const std::byte*> sources;
  for (int i = 0; i < count; ++i) {
    Bytes& operand = operands.emplace_back(random.bytes(range.size() * width));
    // With this bit clear a float is finite and small. NaNs' payloads may differ between loops.
    if (reduction.scalar >= Scalar::kFloat16) {
      for (std::byte& byte : operand) byte &= std::byte{0xBF};
    }
    sources.push_back(operand.data());
  }
  const std::vector<double> factors{0.5, 3, -1, 0.1, 7, 2, 1};
  Bytes memory = random.bytes(layout.extent());
  Bytes want = memory;
  kernels.reduce(reduction, {sources, factors, count}, layout.at(memory.data()), range);

  Bytes packed(range.size() * width);
  const View flat = View::flat(packed.data(), width, range.size());
  for (int64_t i = 0; i < range.size(); ++i) {
    kernels.reduce(reduction, {sources, factors, count}, flat, {i, i + 1});
    for (const std::byte*& source : sources) source += width;
  }
  scatter(packed, layout, range, want.data());
  CHECK(memory == want);
}

}  // namespace

int main() {
  for (const std::string& name : cpu_instruction_sets()) {
    const Kernels& kernels = cpu_kernels(name);
    int seed = 0;
    for (; seed < 2500; ++seed) {
      packs(kernels, Random(seed));
      unpacks(kernels, Random(seed));
    }
    for (int scalar = 0; scalar <= static_cast<int>(Scalar::kComplex128); ++scalar) {
      for (int op = 0; op <= static_cast<int>(ReduceOp::kPremulSum); ++op) {
        const Reduction reduction{static_cast<Scalar>(scalar), static_cast<ReduceOp>(op)};
        if (!meaningful(reduction)) continue;
        for (int repeat = 0; repeat < 8; ++repeat) reduces(kernels, reduction, Random(++seed));
      }
    }
    std::printf("%s: all cases passed\n", name.c_str());
  }
}
