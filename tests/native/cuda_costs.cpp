// What decides speed on a GPU, counted from the addresses that the programs really use.

#include "cuda_counts.h"

namespace densecoll::test {
namespace {

void check_vectors(const Emulator& emulator, double share, double sector_use) {
  for (const Traffic& traffic : {emulator.loads, emulator.stores}) {
    CHECK(traffic.share_of(16) >= share);
    CHECK(traffic.sector_use() >= sector_use);
  }
}

void rows() {
  for (bool packs : {true, false}) {
    for (int width : {1, 2, 4, 8, 16}) {
      check_vectors(copy(flat(width, 1 << 14), packs), 1, 1);
      check_vectors(copy({width, {5, 40, 64}, {8192, 128, 1}}, packs), 1, 1);
    }
    check_vectors(copy(flat(2, 50'001), packs, 6, 6), 0.99, 0.9);
    check_vectors(copy(flat(1, 50'001), packs, 3, 10), 0.99, 0.9);
    check_vectors(copy({2, {20, 2001}, {2004, 1}}, packs), 0.95, 0.9);
  }
  for (Scalar scalar : {Scalar::kFloat16, Scalar::kBFloat16, Scalar::kFloat32}) {
    check_vectors(sum(scalar, flat(width(scalar), 1 << 14)), 1, 1);
    check_vectors(sum(scalar, flat(width(scalar), 20'001), 4, 4), 0.99, 0.9);
  }
}

// The most of each of Costs that a layout may have.
struct Bound {
  double requests;
  double sectors;
  double wavefronts;
};

void check_bound(const NamedLayout& named, const Emulator& emulator, int sources, Bound bound) {
  const Costs costs(emulator, named.layout, sources);
  if (costs.requests > bound.requests || costs.sectors > bound.sectors ||
      costs.wavefronts > bound.wavefronts) {
    std::printf("width %d, %s: %.2f requests, %.2f sectors, %.2f wavefronts\n", named.layout.width,
                named.name.c_str(), costs.requests, costs.sectors, costs.wavefronts);
    CHECK(!"within its bound");
  }
}

// Kernels that move one element for each thread need 16 / width times a perfect copy's requests.
Bound bound_of(const std::string& name, int width) {
  const auto by_width = [&](double bytes, double halves, double floats) {
    return width == 1 ? bytes : width == 2 ? halves : floats;
  };
  if (name == "contiguous" || name == "rows of 4096 in 8192" || name == "heads of 64") {
    return {1, 1, 0};
  }
  if (name == "64 x 64" || name == "256 x 256") return {1, 1, 1};
  if (name == "rows of 61 in 64")
    return {by_width(5.4, 2.2, 1.4), by_width(1.6, 1.35, 1.2), 4.5 / width + 0.5};
  if (name.starts_with("rows")) return {by_width(2.2, 1.45, 1.25), 1.2, 1.9};
  if (name == "129 x 49") return {1.35, 1.2, by_width(3.4, 2.8, 2.8)};
  if (name.starts_with("301 x 299")) return {by_width(2.4, 1.5, 1.3), 1.5, by_width(4.5, 2.3, 2)};
  return {by_width(1.8, 1.35, 1.15), 1.25, by_width(4, 2.6, 1.9)};
}

void common_layouts() {
  constexpr int64_t kBytes = 48 << 10;
  for (int width : {1, 2, 4}) {
    for (auto layouts : {row_layouts, transposed_layouts}) {
      for (const NamedLayout& named : layouts(width, kBytes)) {
        const Bound bound = bound_of(named.name, width);
        check_bound(named, copy(named.layout, true, named.skew), 1, bound);
        // A sum takes the way of an unpack, with the same tiles.
        if (width != 4) check_bound(named, copy(named.layout, false, named.skew), 1, bound);
        const Scalar scalar = width == 2 ? Scalar::kBFloat16 : Scalar::kFloat32;
        if (width != 1) check_bound(named, sum(scalar, named.layout, named.skew), 2, bound);
      }
    }
  }
}

// Sweeps seeded channels and pixels. Many are next to a multiple of 16, where the rows'
// misalignments can cancel the step between them, and leave all rows in the same banks.
void banks_for_any_extents() {
  const auto check = [](int width, int64_t channels, int64_t pixels, int skew) {
    const int64_t images = cuda::ceil_div(10'000, width * channels * pixels);
    const NamedLayout named{std::to_string(channels) + " x " + std::to_string(pixels),
                            channels_last(width, images, channels, pixels), skew};
    const double wavefronts = width > 1 ? 4 : 7.5;
    for (bool packs : {true, false}) {
      check_bound(named, copy(named.layout, packs, skew), 1, {INFINITY, INFINITY, wavefronts});
    }
  };
  for (int seed = 0; seed < 120; ++seed) {
    Random random(seed);
    const int width = random.one_of({1, 1, 2, 4});
    const auto extent = [&](int64_t most) {
      const int64_t size = 2 + random.up_to(most);
      return random.up_to(2) ? size : (size + 15) / 16 * 16 + random.one_of({-1, 0, 1});
    };
    int64_t channels = extent(random.one_of({14, 60, 160}));
    int64_t pixels = extent(std::min<int64_t>(600, 24'000 / width / channels));
    if (random.up_to(1)) std::swap(channels, pixels);
    check(width, channels, pixels, width * random.one_of({0, 0, 1, 3}));
  }
}

// Aligned rows of narrow elements reach shared memory in words of 4 bytes or more, not in elements.
void transposes_in_registers() {
  for (int width : {1, 2}) {
    for (bool packs : {true, false}) {
      const Emulator triples = copy(channels_last(width, 1, 3, 4096), packs);
      CHECK(triples.shared.bytes == 512 * triples.shared.requests && triples.shared.conflicts == 0);
      const Emulator blocks = copy(channels_last(width, 1, 64, 256), packs);
      CHECK(blocks.shared.bytes >= 200 * blocks.shared.requests && blocks.shared.conflicts == 0);
    }
  }
}

// The float32 side moves in 16-byte words and the half side in 8-byte words, in whole sectors.
void conversions() {
  for (const Layout& layout :
       {flat(2, 1 << 13), channels_last(2, 1, 64, 128), channels_last(2, 1, 3, 2048)}) {
    const View view = layout.at(place(0));
    Emulator widens{.mode = Emulator::Mode::kCount};
    widens.kernels()->pack_converted(Scalar::kFloat16, {{{&view, whole(layout), place(1)}}});
    CHECK(widens.loads.share_of(8) == 1 && widens.loads.sector_use() == 1);
    CHECK(widens.stores.share_of(16) == 1 && widens.stores.sector_use() == 1);
    Emulator narrows{.mode = Emulator::Mode::kCount};
    narrows.kernels()->unpack_converted(Scalar::kFloat16, {{{&view, whole(layout), place(1)}}}, 2);
    CHECK(narrows.loads.share_of(16) == 1 && narrows.loads.sector_use() == 1);
    CHECK(narrows.stores.share_of(8) == 1 && narrows.stores.sector_use() == 1);
  }
}

// With odd sizes a warp's run of words starts anywhere, which costs one more sector.
void check_element_tiles(const Emulator& emulator, int width) {
  CHECK(emulator.shared.requests > 0 && emulator.shared.conflicts == 0);
  for (const Traffic& traffic : {emulator.loads, emulator.stores}) {
    CHECK(traffic.share_of(width) == 1);
    CHECK(traffic.sectors <= (width + 1) * traffic.requests);
    CHECK(traffic.bytes >= 26 * width * traffic.requests);  // Of a warp's 32 threads.
  }
}

// Element tiles serve the widest copies, and the types that have no reduction of 16-byte words.
void element_tiles() {
  for (int channels : {3, 64, 85}) {
    const int64_t pixels = channels == 3 ? 75 * 75 : 21 * 21;
    for (bool packs : {true, false}) {
      check_element_tiles(copy(channels_last(16, 1, channels, pixels), packs), 16);
    }
    for (Scalar scalar : {Scalar::kInt8, Scalar::kInt16, Scalar::kInt32, Scalar::kFloat64}) {
      check_element_tiles(sum(scalar, channels_last(width(scalar), 1, channels, pixels)),
                          width(scalar));
    }
  }
}

// Slots of 4 bytes serve all narrower words, and the two directions swap their phases.
void banks_for_any_channels() {
  for (int width : {4, 8, 16}) {
    for (int channels = 2; channels <= 130; channels += channels < 36 ? 1 : 7) {
      const Layout layout = channels_last(width, 1, channels, 1024 / channels + 131);
      const Emulator emulator = width == 16
                                    ? copy(layout, true)
                                    : sum(width == 4 ? Scalar::kInt32 : Scalar::kInt64, layout);
      CHECK(emulator.shared.requests > 0 && emulator.shared.conflicts == 0);
    }
  }
}

}  // namespace

void check_costs() {
  rows();
  common_layouts();
  banks_for_any_extents();
  transposes_in_registers();
  conversions();
  element_tiles();
  banks_for_any_channels();
}

}  // namespace densecoll::test
