#include "kernels/cuda/geometry.h"

#include <algorithm>
#include <bit>

#include "kernels/cuda/tiling.h"

namespace densecoll::cuda {
namespace {

constexpr int kVectorBytes = sizeof(Vector);
// From these lengths, 16-byte words in the middle of a row repay a separate box for its ends.
constexpr int64_t kPeeledRowBytes = 256;
constexpr int64_t kShiftedRowBytes = 1024;
// What copy_shifted_rows() may leave undone at either end of a row.
constexpr int64_t kShiftedEndBytes = 48;
// A smaller plane would leave most of a tile empty. A gather's block takes several whole planes,
// so the L1 cache does the transposing.
constexpr int64_t kTiledPlaneWords = 1024;
// Words this far apart still share sectors, so a tile pays for stepped and misaligned views too.
constexpr int64_t kTiledStepWords = 4;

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

  // A power of two divides every step if it divides this.
  uint64_t step_bits() const {
    uint64_t bits = 0;
    for (int d = 0; d < axis_count; ++d) bits |= axes[d].from | axes[d].to;
    return bits;
  }
};

int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

Loop make_loop(int64_t size, int64_t from, int64_t to) {
  Loop loop{static_cast<uint32_t>(size), 0, from, to};
  loop.reciprocal = static_cast<uint32_t>(ceil_div(int64_t{1} << loop.shift(), size));
  return loop;
}

class Cutter {
 public:
  // `folding` is null for a copy.
  Cutter(TableWriter& table, const Folding* folding) : table_(table), folding_(folding) {}

  void add(const Region& region) const {
    const int word = widest_word(region);
    if (word < kVectorBytes && region.run >= kPeeledRowBytes && aligned_alike(region)) {
      const int64_t head = -region.to % kVectorBytes;
      const int64_t tail = region.run - (region.run - head) % kVectorBytes;
      add_in_words(region.part(head, tail));
      if (head > 0) add_in_words(region.part(0, head));
      if (tail < region.run) add_in_words(region.part(tail, region.run));
    } else if (word < 8 && region.run >= kShiftedRowBytes && !folding_) {
      add_shifted_rows(region);
    } else {
      add_in_words(region);
    }
  }

 private:
  Address source(const Region& region) const {
    return region.from + (folding_ ? folding_->first_source : 0);
  }

  int widest_word(const Region& region) const {
    const uint64_t bits = source(region) | region.to | region.run | region.step_bits();
    const int word = 1 << std::countr_zero(bits | kVectorBytes);
    if (!folding_) return word;
    return folding_->vectors && word == kVectorBytes ? word : folding_->element;
  }

  bool aligned_alike(const Region& region) const {
    return (!folding_ || folding_->vectors) &&
           ((source(region) - region.to) | region.step_bits()) % kVectorBytes == 0;
  }

  bool suits_tiles(const Region& region, int word) const {
    if (region.axis_count < 2) return false;
    if (folding_ && !(folding_->tiles && word == folding_->element)) return false;
    const Axis inner = region.axes[0];
    const Axis next = region.axes[1];
    return 0 < next.from && next.from < inner.from &&
           std::max(next.from, inner.to) <= kTiledStepWords * word &&
           inner.size * next.size >= kTiledPlaneWords;
  }

  // The two boxes overlap by a few bytes, for which they store the same values.
  void add_shifted_rows(const Region& region) const {
    const int64_t words = (region.run - kShiftedEndBytes + 1) / kVectorBytes;
    Region middle = region.part(kVectorBytes, (words + 1) * kVectorBytes);
    middle.insert(0, {words, kVectorBytes, kVectorBytes});
    add_boxes(middle, Box::Kind::kShiftedRows, kVectorBytes);

    Region ends = region.part(0, kShiftedEndBytes);
    ends.insert(0, {2, region.run - kShiftedEndBytes, region.run - kShiftedEndBytes});
    add_in_words(ends);
  }

  void add_in_words(Region region) const {
    const int word = widest_word(region);
    const bool tiled = suits_tiles(region, word);
    region.insert(tiled ? 2 : 0, {region.run / word, word, word});
    add_boxes(region, tiled ? Box::Kind::kTranspose : Box::Kind::kGather, word);
  }

  // The axes now count words. Halves the longest until an index has few enough bits.
  void add_boxes(Region& region, Box::Kind kind, int word) const {
    int64_t count = 1;
    for (Axis axis : region.all()) count *= axis.size;
    if (count <= int64_t{1} << kIndexBits) return add_box(region, kind, word);

    // A tile's two axes are cut only if long, so that each keeps at least two words.
    const auto length = [&](int d) {
      const int64_t size = region.axes[d].size;
      return kind == Box::Kind::kTranspose && d < 2 && size < kThreads ? 0 : size;
    };
    int longest = 0;
    for (int d = 1; d < region.axis_count; ++d) {
      if (length(d) >= length(longest)) longest = d;
    }
    const Axis axis = region.axes[longest];
    // An odd cut of a long axis would put every later warp astride two cache lines.
    const int64_t cut =
        axis.size < 4 * kThreads ? axis.size / 2 : axis.size / 2 / kThreads * kThreads;
    Region rest = region;
    region.axes[longest].size = cut;
    rest.axes[longest].size -= cut;
    rest.from += cut * axis.from;
    rest.to += cut * axis.to;
    add_boxes(region, kind, word);
    add_boxes(rest, kind, word);
  }

  void add_box(Region& region, Box::Kind kind, int word) const {
    Box box{region.from, region.to, 1, kind, static_cast<uint8_t>(word), 0};
    Loop loops[kIndexBits + 2];
    const auto add_loop = [&](int64_t size, int64_t from, int64_t to) {
      loops[box.loop_count++] = make_loop(size, from, to);
      box.count *= size;
    };
    const auto add_loops = [&](std::span<const Axis> axes) {
      for (Axis axis : axes) {
        if (axis.size > 1) add_loop(axis.size, axis.from, axis.to);
      }
    };
    if (kind != Box::Kind::kTranspose) {
      add_loops(region.all());
      const int depth = folding_ ? fold_depth(word) : gather_depth(word);
      table_.add(box, nullptr, {loops, box.loop_count}, ceil_div(box.count, depth * kThreads), 0);
      return;
    }
    const Tile tile = choose_tile(region.axes[0], region.axes[1], word);
    const auto add_tiles = [&](Axis axis, int extent) {
      add_loop(ceil_div(axis.size, extent), axis.from * extent, axis.to * extent);
    };
    add_tiles(region.axes[tile.source_is_short ? 1 : 0], tile.short_extent);
    add_tiles(region.axes[tile.source_is_short ? 0 : 1], tile.long_extent);
    add_loops(region.all().subspan(2));
    table_.add(box, &tile, {loops, box.loop_count}, box.count, shared_bytes(tile, word));
  }

  TableWriter& table_;
  const Folding* const folding_;
};

}  // namespace

void add_copy(TableWriter& table, const Plan& plan, Address from, Address to) {
  Cutter(table, nullptr).add(Region(plan, from, to));
}

void add_reduction(TableWriter& table, const Plan& plan, const Folding& folding, int64_t offset,
                   Address to) {
  Cutter(table, &folding).add(Region(plan, offset, to));
}

}  // namespace densecoll::cuda
