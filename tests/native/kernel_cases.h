#pragma once

// The seeded cases that every device's kernels must pass: any range of any layout, in buffers with
// no slack and no alignment.

#include <array>
#include <bit>
#include <cmath>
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

// The value of a half type's bits, from the format's definition.
inline float value_of(Scalar half, uint16_t bits) {
  if (half == Scalar::kBFloat16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float size = std::ldexp(exponent ? fraction + 1024.f : 2.f * fraction, exponent - 25);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

// Whether `bits` is the nearest value of the half type to `exact`, with ties to even.
inline bool is_rounded(Scalar half, uint16_t bits, float exact) {
  const float got = value_of(half, bits);
  if (std::isnan(got) || std::isnan(exact)) return std::isnan(got) && std::isnan(exact);
  if (std::signbit(got) != std::signbit(exact)) return false;
  // For rounding, infinity stands where the next power of two would.
  const double top = std::ldexp(1.0, half == Scalar::kFloat16 ? 16 : 128);
  const auto error = [&](int size) {
    return std::abs(std::min<double>(value_of(half, size), top) -
                    std::min<double>(std::abs(exact), top));
  };
  const int size = bits & 0x7FFF;
  const auto beats = [&](int other) {
    return error(size) < error(other) || (error(size) == error(other) && size % 2 == 0);
  };
  return (size == 0 || beats(size - 1)) && (std::isinf(got) || beats(size + 1));
}

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// The offset of each element of a range: in the view, or else in its packed form of that width.
inline std::vector<int64_t> places_of(const Layout& layout, Range range, bool in_view, int width) {
  const std::vector<int64_t> offsets = layout.offsets();
  std::vector<int64_t> places(range.size());
  for (int64_t i = 0; i < range.size(); ++i) {
    places[i] = in_view ? offsets[range.begin + i] : i * width;
  }
  return places;
}

// Packs a view of the half type, or unpacks into one of float32.
inline void widens(const Kernels& kernels, Scalar half, const Layout& layout, Random& random) {
  const Range range = random.range_of(layout.at(nullptr).count());
  const bool packs = layout.width == 2;
  const int64_t skew = random.one_of({0, 0, 2, 6});
  Bytes halves = random.bytes(skew + (packs ? layout.extent() : 2 * range.size()));
  Bytes floats = random.bytes(packs ? 4 * range.size() : layout.extent());
  Bytes want = floats;
  const View view = layout.at(packs ? halves.data() + skew : floats.data());
  const Piece piece{&view, range, packs ? floats.data() : halves.data() + skew};
  packs ? kernels.pack_converted(half, {&piece, 1})
        : kernels.unpack_converted(half, {&piece, 1}, 1);
  const auto from = places_of(layout, range, packs, 2), to = places_of(layout, range, !packs, 4);
  for (int64_t i = 0; i < range.size(); ++i) {
    const float exact = value_of(half, read<uint16_t>(&halves[skew + from[i]]));
    const bool both_nan = std::isnan(exact) && std::isnan(read<float>(&floats[to[i]]));
    std::memcpy(&want[to[i]], both_nan ? static_cast<const void*>(&floats[to[i]]) : &exact, 4);
  }
  CHECK(floats == want);
}

// Unpacks into a view of the half type, or packs one of float32.
inline void narrows(const Kernels& kernels, Scalar half, const Layout& layout, Random& random) {
  const Range range = random.range_of(layout.at(nullptr).count());
  const bool packs = layout.width == 4;
  const int64_t skew = random.one_of({0, 0, 2, 6});
  const int divisor = packs ? 1 : random.one_of({1, 1, 2, 3, 7});
  Bytes floats = random.bytes(packs ? layout.extent() : 4 * range.size());
  const auto from = places_of(layout, range, packs, 4), to = places_of(layout, range, !packs, 2);
  // A sum of two halves is often a tie, and may be subnormal, too large, infinite or NaN.
  for (const int64_t at : from) {
    const int64_t bits = random.up_to(0xFFFF);
    const float sum = value_of(half, bits) + value_of(half, bits ^ random.up_to(0xFFF));
    std::memcpy(&floats[at], &sum, 4);
  }
  Bytes halves = random.bytes(skew + (packs ? 2 * range.size() : layout.extent()));
  Bytes want = halves;
  const View view = layout.at(packs ? floats.data() : halves.data() + skew);
  const Piece piece{&view, range, packs ? halves.data() + skew : floats.data()};
  packs ? kernels.pack_converted(half, {&piece, 1})
        : kernels.unpack_converted(half, {&piece, 1}, divisor);
  for (int64_t i = 0; i < range.size(); ++i) {
    const int64_t at = skew + to[i];
    CHECK(is_rounded(half, read<uint16_t>(&halves[at]), read<float>(&floats[from[i]]) / divisor));
    std::memcpy(&want[at], &halves[at], 2);
  }
  CHECK(halves == want);
}

// The result must be that of a reduction of float32 on the same values.
inline void reduces_widened(const Kernels& kernels, Scalar half, const Layout& layout, int count,
                            Random& random) {
  using enum ReduceOp;
  const ReduceOp op = std::array{kSum, kAvg, kProduct, kMin, kMax, kPremulSum}[random.up_to(5)];
  const Range range = random.range_of(layout.at(nullptr).count());
  std::vector<std::vector<uint16_t>> halves(count);
  std::vector<std::vector<float>> floats(count);
  std::vector<const std::byte*> narrow, wide;
  std::vector<double> factors;
  for (int source = 0; source < count; ++source) {
    const int64_t skew = random.one_of({0, 0, 0, 0, 0, 1, 4});
    for (int64_t i = 0; i < skew + range.size(); ++i) {
      // Numbers near 1, in either type, so that no result is a NaN.
      halves[source].push_back((half == Scalar::kFloat16 ? 0x3BC0 : 0x3F70) + random.up_to(0x1F));
      floats[source].push_back(value_of(half, halves[source].back()));
    }
    narrow.push_back(reinterpret_cast<const std::byte*>(halves[source].data() + skew));
    wide.push_back(reinterpret_cast<const std::byte*>(floats[source].data() + skew));
    factors.push_back(0.3 * (source + 1));
  }
  Bytes got = random.bytes(layout.extent());
  Bytes want = got;
  kernels.reduce_widened({half, op}, {narrow, factors, count}, layout.at(got.data()), range);
  kernels.reduce({Scalar::kFloat32, op}, {wide, factors, count}, layout.at(want.data()), range);
  CHECK(got == want);
}

inline void converts_seeded_layouts(const Kernels& kernels) {
  for (int seed = 0; seed < 300; ++seed) {
    const Scalar half = seed % 2 ? Scalar::kFloat16 : Scalar::kBFloat16;
    const int width = seed / 2 % 2 ? 2 : 4;
    // Random layouts seldom span several tiles in both directions, as these transposes do.
    const Layout large[] = {{width, {2, 37, 531}, {37 * 531, 1, 37}}, {width, {531, 37}, {1, 533}}};
    Random random(seed);
    const auto draw = [&](bool is_read) {
      return seed < 16 ? large[seed / 8] : random_layout(random, width, is_read && random.up_to(1));
    };
    widens(kernels, half, draw(width == 2), random);
    narrows(kernels, half, draw(width == 4), random);
    if (width == 4)
      reduces_widened(kernels, half, draw(false), random.one_of({1, 2, 3, 7}), random);
  }
  Random random(0);
  reduces_widened(kernels, Scalar::kBFloat16, {4, {3, 20}, {1, 3}}, 600, random);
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
