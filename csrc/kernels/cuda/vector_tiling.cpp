#include "kernels/cuda/vector_tiling.h"

#include <algorithm>
#include <bit>

#include "kernels/cuda/table_writer.h"

namespace densecoll::cuda {
namespace {

using Exchange = VectorTile::Exchange;

constexpr int64_t kLeastTileBytes = 2 << 10;
// A smaller transpose takes the time of one access to memory however it moves, and an ElementTile
// takes less of the table.
constexpr int64_t kLeastTransposeBytes = 8 << 10;
constexpr int64_t kLeastRowBytes = 32;
// A word of the source must on average hold this many bytes of the box.
constexpr int64_t kLeastWordUse = 4;

// A tile holds at least 2^8 elements, which leaves that many fewer bits of an index to other loops.
static_assert(kLeastTileBytes / sizeof(uint64_t) >= 1 << 8);
static_assert(sizeof(Entry) + sizeof(Box) + sizeof(VectorTile) +
                  (kTileAxes + kIndexBits - 8) * sizeof(Loop) <=
              TableWriter::kMaxBoxBytes);

Divisor make_divisor(int64_t size) {
  return {static_cast<uint32_t>(size), static_cast<uint32_t>(ceil_div(1 << Divisor::kShift, size))};
}

// Describes the tiles of a box to the kernel, with one choice of the staged side.
class Tiler : TileShaper {
 public:
  Tiler(const Elements& box, bool transposes, bool stages_source, bool triples)
      : TileShaper(box, transposes, stages_source),
        exchange_(choose_exchange(triples)),
        group_(choose_group()) {
    // With a pitch of whole words, all of a row lies in 8 banks, and no rotation changes that. Long
    // rows are padded to whole cache lines, so that a warp takes a line of each of four rows.
    if (exchange_ == Exchange::kElements && transposes && box.width < 4 &&
        staged_step(axes_[kAlong]) % kVectorBytes == 0 && row_words_ > 2 * kLineWords) {
      row_words_ = ceil_div(row_words_, kLineWords) * kLineWords;
    }
  }

  std::optional<VectorTiling> tiling() const {
    if (axes_[kAlong].size * box_.width < kLeastRowBytes) return {};
    const std::optional<Shape> shape = choose_shape(group_);
    if (!shape) return {};
    const Staging staging = stage(*shape);
    const int64_t bytes = tile_bytes(*shape);
    if (bytes < kLeastTileBytes || bytes < kLeastWordUse * staging.words()) return {};
    return describe(*shape, staging);
  }

 private:
  int64_t tile_bytes(Shape shape) const {
    return staged_length(shape) * shape.rows * shape.planes * box_.width;
  }

  Exchange choose_exchange(bool triples) const {
    const int width = box_.width;
    const int64_t pitch = staged_step(axes_[kAlong]);
    const Axis across = axes_[kAcross];
    if (stages_source_ && pitch == width) return Exchange::kSplice;
    if (!transposes_ || width >= 4 || staged_step(across) != width ||
        row_step(across) % kVectorBytes != 0) {
      return Exchange::kElements;
    }
    const uint64_t plane_bits = staged_start() | outer_bits_ | staged_step(axes_[kBatch]);
    if ((plane_bits | pitch | across.size * width) % 4 == 0) return Exchange::kBlocks;
    const bool aligned = (plane_bits | row_skip_ | axes_[kAlong].size * width) % kVectorBytes == 0;
    return triples && across.size == 3 && pitch == 3 * width && aligned ? Exchange::kTriples
                                                                        : Exchange::kElements;
  }

  // A warp's threads take the same elements of several rows. One thread takes a group of rows in
  // turn, where that puts its neighbours' rows an odd number of banks away. With only a few rows,
  // a last group that is not full would cost more.
  int choose_group() const {
    if (exchange_ == Exchange::kTriples) return 4;
    if (exchange_ == Exchange::kBlocks) return 4 / box_.width;
    if (exchange_ == Exchange::kSplice) return 1;
    const int group = 4 >> std::countr_zero(row_shift() | 4);
    return axes_[kAcross].size >= 4 * group ? group : 1;
  }

  // Bytes of shared memory from the words of one row to those of the next, modulo a word. Each row
  // has its own misalignment, and for some pairs of odd extents that cancels the step between rows.
  uint32_t row_shift() const {
    const Axis across = axes_[kAcross];
    const uint64_t skips = row_step(across) / box_.width;
    return (staged_step(across) - skips * staged_step(axes_[kAlong])) % kVectorBytes;
  }

  // The group and the swizzle avoid conflicts only where a warp takes a cache line of each of four
  // rows, and the rows' misalignments do not cancel the step between them. Elsewhere a rotation
  // does better, unless the pitch is whole words.
  bool rotates(Shape shape, const Staging& staging) const {
    if (exchange_ != Exchange::kElements || box_.width > kMaxRotatedWidth) return false;
    const bool four_rows = shape.words % kLineWords == 0 && shape.rows >= 4 * group_;
    if (four_rows && row_shift() * group_ % 8 == 4) return false;
    return staging.steps[kAlong] % kVectorBytes != 0;
  }

  // Threads along a row are an odd number times 2^zeros words apart in shared memory.
  int pitch_zeros(const Staging& staging) const {
    return std::countr_zero<uint32_t>(staging.steps[kAlong] / box_.width);
  }

  // The low `zeros` bits of a word's number are the same along a row, and the swizzle varies them.
  BitField swizzle(Shape shape, const Staging& staging) const {
    const int zeros = pitch_zeros(staging);
    // Where only four threads share a row, the warp's other rows need the next word too.
    if (shape.words == kLineWords / 2 && zeros >= 3) return {uint8_t(zeros - 1), 6 * kVectorBytes};
    return {uint8_t(most(zeros, 3)), uint8_t(((1 << least(zeros, 3)) - 1) * kVectorBytes)};
  }

  // Spreads the words that a warp takes of one row evenly over the banks. They return to the same
  // bank after 8 / 2^zeros words, so the higher bits of their numbers lead the rotation's bits.
  BitField stagger(const Runs& rows, const Staging& staging) const {
    const uint32_t lanes = rows.lanes.size;
    const uint32_t words =
        std::clamp(kWarpThreads / rows.groups.size, lanes, lanes * rows.segments.size);
    const int word_bits = std::clamp<int>(std::bit_width(words - 1), 2, 5);
    const int bits = std::clamp(word_bits + pitch_zeros(staging) - 3, 0, 4);
    return {uint8_t(word_bits), uint8_t((kVectorBytes - (kVectorBytes >> bits)) & -box_.width)};
  }

  // Eight threads take a cache line of one row, and the rest of the warp takes other rows.
  Runs row_runs(Shape shape, const Staging& staging, int group) const {
    const bool by_lines = exchange_ != Exchange::kSplice && shape.words % kLineWords == 0;
    const int64_t lanes = by_lines ? kLineWords : shape.words;
    const int64_t groups = ceil_div(shape.rows, group);
    Runs runs{};
    runs.axis = kAcross;
    runs.run_step = row_step(axes_[kAcross]);
    runs.batch_step = row_step(axes_[kBatch]);
    runs.lanes = make_divisor(lanes);
    runs.groups = make_divisor(groups);
    runs.segments = make_divisor(shape.words / lanes);
    runs.planes = shape.planes;
    runs.items = shape.words * groups * shape.planes;
    runs.spans[kAlong] = box_.width;
    runs.shared_run_step = staging.steps[kAcross];
    runs.shared_batch_step = staging.steps[kBatch];
    runs.shared_scale = staging.steps[kAlong] / box_.width;
    runs.group_shift = std::countr_zero<unsigned>(group);
    return runs;
  }

  Runs staged_runs(const Staging& staging) const {
    Runs runs{};
    runs.axis = staged_axis(1);
    runs.run_step = staged_step(axes_[runs.axis]);
    runs.batch_step = staged_step(axes_[kBatch]);
    runs.lanes = make_divisor(staging.run_words);
    runs.groups = make_divisor(staging.runs);
    runs.segments = make_divisor(1);
    runs.planes = staging.planes;
    runs.items = staging.words();
    for (int i = 0; i < staging.spanned; ++i) {
      runs.spans[staged_axis(i)] = staging.steps[staged_axis(i)];
    }
    runs.shared_run_step = staging.steps[runs.axis];
    runs.shared_batch_step = staging.steps[kBatch];
    runs.shared_scale = 1;
    return runs;
  }

  VectorTiling describe(Shape shape, const Staging& staging) const {
    VectorTiling tiling{};
    VectorTile& tile = tiling.tile;
    const bool rotated = rotates(shape, staging);
    const Runs rows = row_runs(shape, staging, rotated ? 1 : group_);
    (stages_source_ ? tile.to : tile.from) = rows;
    (stages_source_ ? tile.from : tile.to) = staged_runs(staging);
    tile.source_end = box_.from + box_.width;
    for (Axis axis : box_.axes) tile.source_end += (axis.size - 1) * axis.from;
    tile.source_is_ragged = (box_.from | tile.source_end) % kVectorBytes != 0;
    if (!stages_source_ || row_skip_ > 0 || axes_[kAlong].size * box_.width % kVectorBytes != 0) {
      tile.ragged_runs = (tile.to.groups.size << tile.to.group_shift) * tile.to.planes;
    }
    tile.halo = halo();
    tile.halo_distance = halo() * axes_[kAlong].from;
    tile.element_step = staging.steps[kAlong];
    const int64_t extents[] = {length(shape), shape.rows, shape.planes};
    for (int d = 0; d < kTileAxes; ++d) {
      const Axis axis = axes_[d];
      tiling.tiles[d] = {ceil_div(axis.size + (d == kAlong ? halo() : 0), extents[d]),
                         axis.from * extents[d], axis.to * extents[d]};
      tile.sizes[d] = axis.size;
      tile.extents[d] = extents[d];
    }
    tile.exchange = rotated ? Exchange::kRotated : exchange_;
    tile.swizzle = rotated ? BitField{} : swizzle(shape, staging);
    tile.stagger = rotated ? stagger(rows, staging) : BitField{};
    tile.stages_source = stages_source_;
    // Tiles that share sectors on either side then run close in time.
    tile.across_first = transposes_ && tiling.tiles[kAcross].size <= tiling.tiles[kAlong].size;
    if (tile.across_first) std::swap(tiling.tiles[kAlong], tiling.tiles[kAcross]);
    tiling.shared_bytes = staging.bytes;
    return tiling;
  }

  const Exchange exchange_;
  const int group_;  // The rows that one thread takes in turn, unless it rotates its words.
};

// A destination whose rows follow each other is best staged where those rows are short or not
// aligned. It is then one run, with two partial words for each tile and not for each row.
bool prefers_staged_destination(const Elements& box, bool transposes) {
  if (box.axes.size() < 2) return false;
  const Axis inner = box.axes[0];
  const Axis next = box.axes[1];
  const int64_t row_bytes = inner.size * box.width;
  if (next.to != row_bytes || (transposes ? next : inner).from != box.width) return false;
  const bool aligned = (box.to | row_bytes) % kVectorBytes == 0;
  if (!transposes) return !aligned && row_bytes <= 2 * kLineBytes;
  return !aligned || (row_bytes < kLineBytes && inner.size < next.size);
}

}  // namespace

std::optional<VectorTiling> choose_vector_tiling(const Elements& box, bool triples) {
  int64_t bytes = box.width;
  for (Axis axis : box.axes) bytes *= axis.size;
  if (bytes < kLeastTileBytes || box.width >= kVectorBytes) return {};
  const Axis inner = box.axes[0];
  if (inner.to != box.width || inner.from == 0) return {};
  if (inner.from != box.width && bytes < kLeastTransposeBytes) return {};
  const bool transposes =
      box.axes.size() > 1 && 0 < box.axes[1].from && box.axes[1].from < inner.from;
  if ((transposes ? box.axes[1] : inner).from > kVectorBytes) return {};

  if (prefers_staged_destination(box, transposes)) {
    if (auto tiling = Tiler(box, transposes, false, triples).tiling()) return tiling;
  }
  return Tiler(box, transposes, true, triples).tiling();
}

}  // namespace densecoll::cuda
