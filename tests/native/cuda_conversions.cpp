// Conversions give the CPU kernels' bits, except that any NaN stands for any other.

#include "cuda_cases.h"
#include "kernels/cpu/cpu_kernels.h"

namespace densecoll::test {
namespace {

// Each buffer starts with a skew of some elements that are not part of the operand.
struct Conversion {
  Scalar half;
  Layout layout;
  Range range;
  int view_skew = 0;
  int packed_skew = 0;

  View view(Bytes& memory) const { return layout.at(memory.data() + 2 * view_skew); }
  std::byte* packed(Bytes& floats) const { return floats.data() + 4 * packed_skew; }

  void compare_widened(Bytes memory) const {
    Bytes got(4 * (packed_skew + range.size()), std::byte{0x11});
    Bytes want = got;
    const View from = view(memory);
    cpu_kernels("portable").pack_converted(half, {{{&from, range, packed(want)}}});
    Emulator emulator{.readable = view(memory).data(), .readable_bytes = uint64_t(layout.extent())};
    emulator.kernels()->pack_converted(half, {{{&from, range, packed(got)}}});
    check_same({Scalar::kFloat32}, got, want);
  }

  void compare_narrowed(Bytes floats, int divisor) const {
    Bytes got(2 * view_skew + layout.extent(), std::byte{0x11});
    Bytes want = got;
    const View wanted = view(want), to = view(got);
    cpu_kernels("portable").unpack_converted(half, {{{&wanted, range, packed(floats)}}}, divisor);
    Emulator emulator{.readable = packed(floats), .readable_bytes = uint64_t(4 * range.size())};
    emulator.kernels()->unpack_converted(half, {{{&to, range, packed(floats)}}}, divisor);
    check_same({half}, got, want);
  }
};

void conversions_in_tiles() {
  for_each_tiled_layout({2}, 40, [](const Layout& layout, Range range, Random& random) {
    Conversion conversion{random.up_to(1) ? Scalar::kFloat16 : Scalar::kBFloat16, layout, range};
    conversion.view_skew = random.one_of({0, 0, 1, 3});
    conversion.packed_skew = random.one_of({0, 0, 1, 2});
    conversion.compare_widened(random.bytes(2 * conversion.view_skew + layout.extent()));
    // Numbers near 1 stay distinct in float16, so that a misplaced one shows.
    Bytes floats = random.bytes(4 * (conversion.packed_skew + range.size()));
    for (size_t top = 3; top < floats.size(); top += 4) floats[top] = std::byte{0x3F};
    conversion.compare_narrowed(floats, random.one_of({1, 3}));
  });
}

void float32_views_in_tiles() {
  for_each_tiled_layout({4}, 30, [](const Layout& layout, Range, Random& random) {
    const Scalar half = random.up_to(1) ? Scalar::kFloat16 : Scalar::kBFloat16;
    widens(*Emulator{}.kernels(), half, layout, random);
    narrows(*Emulator{}.kernels(), half, layout, random);
    reduces_widened(*Emulator{}.kernels(), half, layout, 3, random);
  });
}

// The float32 values have every sign and exponent, and lie on and beside both types' ties.
void every_half_value() {
  constexpr int kCount = 1 << 16;
  constexpr uint32_t kLowBits[] = {0, 0x0FFF, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001};
  Bytes halves(2 * kCount);
  Bytes floats(4 * kCount);
  for (uint32_t i = 0; i < kCount; ++i) {
    const uint32_t wide = i << 16 | kLowBits[i % std::size(kLowBits)];
    std::memcpy(&halves[2 * i], &i, 2);
    std::memcpy(&floats[4 * i], &wide, 4);
  }
  for (Scalar half : {Scalar::kFloat16, Scalar::kBFloat16}) {
    const Conversion conversion{half, flat(2, kCount), {0, kCount}};
    conversion.compare_widened(halves);
    for (int divisor : {1, 6}) conversion.compare_narrowed(floats, divisor);
  }
}

}  // namespace

void check_conversions() {
  converts_seeded_layouts(*Emulator{}.kernels());
  conversions_in_tiles();
  float32_views_in_tiles();
  every_half_value();
}

}  // namespace densecoll::test
