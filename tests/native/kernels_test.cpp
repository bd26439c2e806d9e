// The CPU kernels on any range of any layout, in buffers with no slack and no alignment.

#include "kernel_cases.h"
#include "kernels/cpu/cpu_kernels.h"
#include "layout/panels.h"

using namespace densecoll;
using namespace densecoll::test;

namespace {

// A strided reduction must give what reducing each element by itself gives. Whether that arithmetic
// is right is for the Python tests, which have torch to compare with.
void reduces(const Kernels& kernels, Reduction reduction, const Layout& layout, Range range,
             int count, Random& random) {
  const int width = layout.width;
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

// Two layouts of one shape must have the same wire order in panels, wherever the chunks end.
void panels_pair_each_element_with_its_own(const Kernels& kernels, Random random) {
  const Layout strided = random_layout(random, random.one_of({1, 4}), false);
  const int width = strided.width;
  const int64_t count = strided.at(nullptr).count();
  if (count < 2) return;
  Bytes values = random.bytes(count * width);
  Bytes memory = random.bytes(strided.extent());
  Bytes want = memory;
  scatter(values, strided, {0, count}, want.data());

  const View view = strided.at(memory.data());
  const View plain = View::flat(values.data(), width, count).shaped_like(view);
  std::vector<int> along = plain.storage_order(), across = view.storage_order();
  if (random.up_to(1)) std::swap(along, across);
  const int64_t chunk_bytes = random.one_of({16, 300, 5000, 1 << 20});
  const View from = in_panels(plain, along, across, {chunk_bytes, view.width()});
  const View to = in_panels(view, along, across, {chunk_bytes, view.width()});
  CHECK(from.count() == count && to.count() == count);
  for (Range chunk{0, 0}; chunk.end < count;) {
    chunk = Range{chunk.end, chunk.end + 1 + random.up_to(count / 2)}.clipped(count);
    Bytes packed(chunk.size() * width);
    kernels.pack(from, chunk, packed.data());
    const std::byte* const source = packed.data();
    if (random.up_to(1)) {
      kernels.unpack(source, to, chunk);
    } else {
      const Reduction sum{width == 1 ? Scalar::kInt8 : Scalar::kInt32, ReduceOp::kSum};
      kernels.reduce(sum, {{&source, 1}, {}, 1}, to, chunk);
    }
  }
  CHECK(memory == want);
}

}  // namespace

int main() {
  for (const std::string& name : cpu_instruction_sets()) {
    const Kernels& kernels = cpu_kernels(name);
    copies_seeded_layouts(kernels);
    converts_seeded_layouts(kernels);
    for (int seed = 0; seed < 150; ++seed)
      panels_pair_each_element_with_its_own(kernels, Random(seed));
    for_each_seeded_reduction([&](auto&&... drawn) { reduces(kernels, drawn...); });
    std::printf("%s: all cases passed\n", name.c_str());
  }
}
