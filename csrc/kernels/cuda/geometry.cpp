#include "kernels/cuda/geometry.h"

#include <algorithm>
#include <bit>

#include "kernels/cuda/vector_tiling.h"

namespace densecoll::cuda {
namespace {

// Where rows are aligned alike on both sides, wide words in their middles repay separate boxes for
// their ends from the first length on. From the second, that also costs less than vector tiles.
constexpr int64_t kPeeledRowBytes = 256;
constexpr int64_t kLongRowBytes = 4096;
// A copy's gather fills the memory's queues with words this wide.
constexpr int kWideEnoughBytes = 8;
// A smaller plane would leave most of a tile empty. A gather's block takes several whole planes,
// so the L1 cache does the transposing.
constexpr int64_t kTiledPlaneWords = 1024;
// Words this far apart still share sectors, so a tile pays for stepped and misaligned views too.
constexpr int64_t kTiledStepWords = 4;
// A gather of runs this long already uses whole sectors on both sides.
constexpr int64_t kSectorBytes = 32;
// The most words along the short side of an element tile.
constexpr int64_t kMaxShortExtent = 128;

// Nested loops around a run of bytes that is contiguous on both sides.
struct Region {
  Address from;
  Address to;
  int64_t run;
  int axis_count = 0;
  Axis axes[kMaxDims + 4];  // Innermost first.

  Region(const Plan& plan, Address from, Address to) : from(from), to(to), run(plan.width) {
    if (plan.kind == Plan::Kind::kRows) {
      run *= plan.inner.size;
    } else {
      insert(0, plan.inner);
    }
    insert(axis_count, plan.next);
    for (int d = 0; d < plan.outer_count; ++d) insert(axis_count, plan.outer[d]);
  }

  std::span<Axis> all() { return {axes, axes + axis_count}; }

  void insert(int at, Axis axis) {
    if (axis.size == 1) return;
    std::copy_backward(axes + at, axes + axis_count, axes + axis_count + 1);
    axes[at] = axis;
    ++axis_count;
  }

  // The same loops around bytes [begin, end) of the run.
  Region part(int64_t begin, int64_t end) const {
    Region part = *this;
    part.from += begin;
    part.to += begin;
    part.run = end - begin;
    return part;
  }

  int64_t words(int word) const {
    int64_t count = run / word;
    for (int d = 0; d < axis_count; ++d) count *= axes[d].size;
    return count;
  }

  // Cuts the longest loop, or the run if that has more words.
  std::pair<Region, Region> halves(int word) const {
    // An odd cut of a long loop would put every later warp astride two cache lines.
    const auto half = [](int64_t size) {
      return size < 4 * kThreads ? size / 2 : size / 2 / kThreads * kThreads;
    };
    const auto d = std::ranges::max_element(axes, axes + axis_count, {}, &Axis::size) - axes;
    if (axis_count == 0 || axes[d].size < run / word) {
      const int64_t cut = half(run / word) * word;
      return {part(0, cut), part(cut, run)};
    }
    Region first = *this, second = *this;
    const int64_t cut = first.axes[d].size = half(axes[d].size);
    second.axes[d].size -= cut;
    second.from += cut * axes[d].from;
    second.to += cut * axes[d].to;
    return {first, second};
  }

  // A power of two divides every step if it divides this.
  uint64_t step_bits() const {
    uint64_t bits = 0;
    for (int d = 0; d < axis_count; ++d) bits |= axes[d].from | axes[d].to;
    return bits;
  }
};

Loop make_loop(int64_t size, int64_t from, int64_t to) {
  Loop loop{static_cast<uint32_t>(size), 0, from, to};
  loop.reciprocal = static_cast<uint32_t>(ceil_div(int64_t{1} << loop.shift(), size));
  return loop;
}

// The tile for a plane whose words are neighbours along `inner` in the destination, and along
// `next` in the source. Neither filling nor draining it has a bank conflict.
ElementTile element_tile(Axis inner, Axis next, int word) {
  const auto [narrow, wide] = std::minmax(inner.size, next.size);
  const uint32_t depth = std::min(32, 64 / word);  // The most words that one thread moves.
  // The whole short side if it fits, so that a channels-last tile is one run of memory.
  const int64_t limit = std::min<int64_t>(kMaxShortExtent, depth * kWarps);
  const int64_t warps = ceil_div(narrow, ceil_div(narrow, limit) * kWarpThreads);
  const uint32_t shorts = narrow <= limit ? narrow : warps * kWarpThreads;

  // A warp along the short side takes consecutive slots, and one along the long side takes slots a
  // pitch apart. An odd pitch spreads those over all banks. So does a power of two with one slot of
  // padding each time that the banks come round, which leaves no lane idle.
  const uint32_t banks = kLineBytes / slot_bytes(word);
  const bool padded = std::has_single_bit(shorts);
  const uint32_t pitch = padded ? shorts : shorts | 1;

  const bool few_rows = shorts <= kWarps;
  const uint32_t useful = std::bit_ceil(std::clamp<uint32_t>(wide, kWarpThreads, kThreads));
  const uint32_t lanes = few_rows ? kWarps / shorts * kWarpThreads
                                  : std::min(useful, std::bit_floor(depth * kThreads / pitch));
  return {.pitches = {inner.from, next.to},
          .steps = {uint8_t(next.from), uint8_t(inner.to)},
          .pad_shift = uint8_t(padded ? std::countr_zero(banks / std::min(shorts, banks)) : 31),
          .source_is_short = next.size < inner.size,
          .sizes = {uint32_t(narrow), uint32_t(wide)},
          .extents = {uint16_t(shorts), uint16_t(few_rows ? lanes * depth : lanes)},
          .lanes = {uint16_t(pitch), uint16_t(lanes)},
          .rows = {uint8_t(kThreads / pitch), uint8_t(kThreads / lanes)}};
}

// The record of one box, as it is put together.
struct Record {
  Box box;
  Loop loops[kIndexBits + kTileAxes];

  Record(const Region& region, Box::Kind kind, int word)
      : box{region.from, region.to, 1, kind, static_cast<uint8_t>(word), 0, 0} {}

  void add_loop(int64_t size, int64_t from, int64_t to) {
    loops[box.loop_count++] = make_loop(size, from, to);
    box.count *= size;
  }
  void add_loops(std::span<const Axis> axes) {
    for (Axis axis : axes) {
      if (axis.size > 1) add_loop(axis.size, axis.from, axis.to);
    }
  }
  std::span<const Loop> all() const { return {loops, box.loop_count}; }
};

class Cutter {
 public:
  Cutter(TableWriter& table, const Abilities& abilities) : table_(table), abilities_(abilities) {}

  void add(const Region& region) const {
    const int word = widest_word(region);
    if (region.words(word) > int64_t{1} << kIndexBits) {
      const auto [first, second] = region.halves(word);
      add(first);
      return add(second);
    }
    if (!abilities_.vectors || word == kVectorBytes) return add_in_words(region);
    const bool peels = region.run >= kPeeledRowBytes &&
                       ((region.from - region.to) | region.step_bits()) % kVectorBytes == 0;
    const bool suits_gather =
        peels ? region.run >= kLongRowBytes : region.run > word && word >= kWideEnoughBytes;
    if (!suits_gather && add_vector_tiles(region, word)) return;
    if (!peels) return add_in_words(region);

    const int64_t head = -region.to % kVectorBytes;
    const int64_t tail = region.run - (region.run - head) % kVectorBytes;
    add_in_words(region.part(head, tail));
    if (head > 0) add_in_words(region.part(0, head));
    if (tail < region.run) add_in_words(region.part(tail, region.run));
  }

 private:
  int widest_word(const Region& region) const {
    const uint64_t bits = region.from | region.to | region.run | region.step_bits();
    const int word = 1 << std::countr_zero(bits | kVectorBytes);
    if (abilities_.element == kAnyWidth) return word;
    return abilities_.vectors && word == kVectorBytes ? word : abilities_.element;
  }

  bool suits_element_tiles(const Region& region, int word) const {
    if (region.axis_count < 2 || !abilities_.element_tiles) return false;
    if (abilities_.element != kAnyWidth && word != abilities_.element) return false;
    if (region.run >= kSectorBytes) return false;
    const Axis inner = region.axes[0];
    const Axis next = region.axes[1];
    return 0 < next.from && next.from < inner.from &&
           std::max(next.from, inner.to) <= kTiledStepWords * word &&
           inner.size * next.size >= kTiledPlaneWords;
  }

  // Returns false, having added nothing, if vector tiles do not suit the region.
  bool add_vector_tiles(Region region, int width) const {
    region.insert(0, {region.run / width, width, width});
    const std::optional<VectorTiling> tiling = choose_vector_tiling(
        {region.from, region.to, width, region.all()}, has_triples(abilities_.element));
    if (!tiling) return false;
    Record record(region, Box::Kind::kVectorTiles, width);
    for (Axis tiles : tiling->tiles) record.add_loop(tiles.size, tiles.from, tiles.to);
    record.add_loops(region.all().subspan(std::min<int>(kTileAxes, region.axis_count)));
    table_.add(record.box, std::as_bytes(std::span(&tiling->tile, 1)), record.all(),
               record.box.count, tiling->shared_bytes);
    return true;
  }

  void add_in_words(Region region) const {
    const int word = widest_word(region);
    const bool tiled = suits_element_tiles(region, word);
    region.insert(tiled ? 2 : 0, {region.run / word, word, word});
    if (tiled) return add_element_tiles(region, word);
    Record record(region, Box::Kind::kGather, word);
    record.add_loops(region.all());
    table_.add(record.box, {}, record.all(),
               ceil_div(record.box.count, abilities_.depth(word) * kThreads), 0);
  }

  void add_element_tiles(Region& region, int word) const {
    const ElementTile tile = element_tile(region.axes[0], region.axes[1], word);
    if (tile.source_is_short) std::swap(region.axes[0], region.axes[1]);
    Record record(region, Box::Kind::kElementTiles, word);
    for (int d = 0; d < 2; ++d) {
      const auto [size, from, to] = region.axes[d];
      record.add_loop(ceil_div(size, tile.extents[d]), from * tile.extents[d],
                      to * tile.extents[d]);
    }
    record.add_loops(region.all().subspan(2));
    const int slots = tile.slot(0, std::min<uint32_t>(tile.extents[1], tile.sizes[1]));
    table_.add(record.box, std::as_bytes(std::span(&tile, 1)), record.all(), record.box.count,
               slots * slot_bytes(word));
  }

  TableWriter& table_;
  const Abilities& abilities_;
};

}  // namespace

void add_plan(TableWriter& table, const Abilities& abilities, const Plan& plan, Address from,
              Address to) {
  Cutter(table, abilities).add(Region(plan, from, to));
}

}  // namespace densecoll::cuda
