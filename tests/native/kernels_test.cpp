// The CPU kernels on any range of any layout, in buffers with no slack and no alignment.

#include "kernel_cases.h"
#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/loops.h"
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

// A tensor too large for the cache has loops of its own. Here the layout is the first of many like
// it in such a tensor, and only that first one has memory.
void moves_part_of_a_large_tensor(const Kernels& kernels, Layout layout, Random random) {
  const int width = layout.width;
  const std::vector<int64_t> offsets = layout.offsets();
  const Range range = random.range_of(offsets.size());
  if (range.empty()) return;
  const int64_t skew = random.one_of({0, 1, 4, 16, 32, 48});
  Bytes memory = random.bytes(skew + layout.extent());
  layout.strides.insert(layout.strides.begin(), layout.extent() / width);
  layout.sizes.insert(layout.sizes.begin(), cpu::kUncachedBytes);
  const View view = layout.at(memory.data() + skew);

  const Bytes first = random.bytes(range.size() * width), second = random.bytes(first.size());
  Bytes packed = first;
  Bytes want = memory;
  if (width <= 8 && random.up_to(1)) {
    const Scalar scalar = std::array{Scalar::kInt8, Scalar::kInt16, Scalar::kInt32,
                                     Scalar::kInt64}[std::countr_zero<unsigned>(width)];
    const std::byte* const sources[] = {first.data(), second.data()};
    kernels.reduce({scalar, ReduceOp::kXor}, {sources, {}, 2}, view, range);
    for (size_t i = 0; i < packed.size(); ++i) packed[i] ^= second[i];
  } else {
    kernels.unpack(first.data(), view, range);
  }
  for (int64_t i = 0; i < range.size(); ++i) {
    std::memcpy(&want[skew + offsets[range.begin + i]], &packed[i * width], width);
  }
  CHECK(memory == want);

  Bytes again(packed.size());
  kernels.pack(view, range, again.data());
  CHECK(again == packed);
}

void moves_parts_of_large_tensors(const Kernels& kernels) {
  int seed = 0;
  for (int width : {1, 2, 4, 8}) {
    // Random layouts seldom span several tiles both ways, or have runs of several axes.
    const Layout chosen[] = {
        {width, {135, 531}, {1, 137}},
        {width, {2, 256, 128}, {256 * 128, 1, 256}},
        {width, {9, 61, 7, 19}, {1, 9, 9 * 61, 9 * 61 * 7}},
        {width, {33, 5, 3, 4, 32}, {1, 33, 33 * 5, 33 * 5 * 3, 33 * 5 * 3 * 4 + 1}},
    };
    for (const Layout& layout : chosen) {
      for (int i = 0; i < 4; ++i) moves_part_of_a_large_tensor(kernels, layout, Random(++seed));
    }
  }
  while (seed < 400) {
    Random random(++seed);
    const Layout layout = random_layout(random, random.one_of({1, 2, 4, 8, 16}), false);
    moves_part_of_a_large_tensor(kernels, layout, random);
  }
}

// The non-temporal stores cover whole cache lines, so both ends fall anywhere within one.
void packs_for_a_peer(const Kernels& kernels, Random random) {
  Bytes memory = random.bytes(100'000);
  const View view = View::flat(memory.data(), 2, memory.size() / 2);
  const Range range{random.up_to(64), view.count() - random.up_to(30'000)};
  const int64_t skew = random.up_to(64);
  Bytes packed = random.bytes(memory.size() + 128);
  Bytes want = packed;
  std::memcpy(&want[skew], &memory[2 * range.begin], 2 * range.size());
  kernels.pack_all({{{&view, range, &packed[skew], /*for_peer=*/true}}});
  CHECK(packed == want);

  const View transposed(memory.data(), 2, {{250, 2}, {200, 500}});
  kernels.pack(transposed, range, &want[skew]);
  kernels.pack_all({{{&transposed, range, &packed[skew], /*for_peer=*/true}}});
  CHECK(packed == want);
}

bool is_nan(Scalar scalar, const std::byte* value) {
  if (is_half(scalar)) return std::isnan(value_of(scalar, read<uint16_t>(value)));
  if (scalar == Scalar::kFloat32) return std::isnan(read<float>(value));
  return scalar == Scalar::kFloat64 && std::isnan(read<double>(value));
}

// Any bits are operands here, subnormals and NaNs included. Only a NaN's sign and payload may
// differ.
void reduces_as_portable(const Kernels& kernels, Reduction reduction, Random random) {
  const int64_t count = 1024 + random.up_to(255);
  const int64_t bytes = count * width(reduction.scalar);
  const Bytes operands[] = {random.bytes(bytes), random.bytes(bytes), random.bytes(bytes)};
  const std::byte* const data[] = {operands[0].data(), operands[1].data(), operands[2].data()};
  const double factors[] = {0.3, -7, 1.5};
  const auto result = [&](const Kernels& each) {
    Bytes output(bytes);
    each.reduce(reduction, {data, factors, 3},
                View::flat(output.data(), width(reduction.scalar), count), {0, count});
    return output;
  };
  const Bytes got = result(kernels), want = result(cpu_kernels("portable"));
  const Scalar part = simplified(reduction).scalar;
  for (int64_t at = 0; at < bytes; at += width(part)) {
    CHECK(std::memcmp(&got[at], &want[at], width(part)) == 0 ||
          (is_nan(part, &got[at]) && is_nan(part, &want[at])));
  }
}

}  // namespace

// Tests the instruction sets that the arguments name, or else all that the processor runs.
int main(int argc, char** argv) {
  const std::vector<std::string> named(argv + 1, argv + argc);
  for (const std::string& name : named.empty() ? cpu_instruction_sets() : named) {
    const Kernels& kernels = cpu_kernels(name);
    int seeds = 0;
    for (Reduction reduction : meaningful_reductions()) {
      if (name != "portable") reduces_as_portable(kernels, reduction, Random(++seeds));
    }
    copies_seeded_layouts(kernels);
    moves_parts_of_large_tensors(kernels);
    for (int seed = 0; seed < 20; ++seed) packs_for_a_peer(kernels, Random(seed));
    converts_seeded_layouts(kernels);
    for (int seed = 0; seed < 150; ++seed)
      panels_pair_each_element_with_its_own(kernels, Random(seed));
    for_each_seeded_reduction([&](auto&&... drawn) { reduces(kernels, drawn...); });
    std::printf("%s: all cases passed\n", name.c_str());
  }
}
