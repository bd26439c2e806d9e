#pragma once

// A transpose for memory that is not in the cache. Each tile is a few hundred bytes long in both
// the source and the destination, and is prefetched while the tile before it moves. The results
// pass through a buffer in the L1 cache, so that whole lines are stored one after another.

#include <algorithm>

#include "kernels/cpu/simd.h"
#include "layout/plan.h"

namespace densecoll::cpu {
namespace {

// The axes that together are contiguous on one side of a copy, innermost first. A layout with all
// of its dimensions reversed needs several to make a run of useful length.
class Run {
 public:
  Run(Axis first, int64_t Axis::* own, int64_t Axis::* other) : own_(own), other_(other) {
    add(first);
  }

  int64_t size() const { return size_; }

  // Takes over the plan's outer axis that continues the run, if there is one.
  bool extend(Plan& plan) {
    for (int d = 0; d < plan.outer_count; ++d) {
      if (plan.outer[d].*own_ != size_ * plan.width) continue;
      add(plan.outer[d]);
      for (--plan.outer_count; d < plan.outer_count; ++d) plan.outer[d] = plan.outer[d + 1];
      return true;
    }
    return false;
  }

  // Where some of the run's elements lie on the other side. Past its end, the run starts again.
  void locate(int64_t first, int64_t count, int64_t* offsets) const {
    while (count > 0) {
      int64_t offset = 0;
      int64_t index = first;
      for (int d = 0; d < count_; index /= axes_[d++].size) {
        offset += index % axes_[d].size * axes_[d].*other_;
      }
      const int64_t length = std::min(count, axes_[0].size - first % axes_[0].size);
      for (int64_t i = 0; i < length; ++i, offset += axes_[0].*other_) *offsets++ = offset;
      first += length;
      count -= length;
    }
  }

 private:
  void add(Axis axis) {
    axes_[count_++] = axis;
    size_ *= axis.size;
  }

  int64_t Axis::* own_;
  int64_t Axis::* other_;
  Axis axes_[kMaxDims];
  int count_ = 0;
  int64_t size_ = 1;
};

// A tile's *rows* are contiguous in the source, and its *columns* in the destination.
template <int Width>
class TiledTransposer {
 public:
  explicit TiledTransposer(const Plan& plan)
      : outer_(plan),
        row_(plan.next, &Axis::from, &Axis::to),
        column_(plan.inner, &Axis::to, &Axis::from) {
    // An axis may continue both runs, so the shorter one chooses first.
    const auto extend = [&](Run& run) { return run.size() * Width < 4096 && run.extend(outer_); };
    while (row_.size() < column_.size() ? extend(row_) || extend(column_)
                                        : extend(column_) || extend(row_)) {
    }
  }

  bool fits() const { return std::min(row_.size(), column_.size()) >= kLine; }

  __attribute__((flatten)) void run(const std::byte* from, std::byte* to, bool streams) const {
    // Rows a whole number of pages apart compete for the same sets of the L2 cache.
    const bool compete = outer_.inner.from % 4096 == 0;
    const int64_t height = piece_of(column_.size(), compete ? kCompetingHeight : kHeight);
    const int64_t length = piece_of(row_.size(), kLength);
    const int64_t next_plane = outer_.outer_count > 0 ? outer_.outer[0].from : 0;
    int64_t rows[2 * kHeight], columns[kLength];
    for_each_plane(outer_, [&](int64_t f, int64_t t) {
      for_each_piece(column_.size(), height, [&](Range down) {
        column_.locate(down.begin, 2 * down.size(), rows);
        const int64_t below = down.end < column_.size() ? 0 : next_plane;
        for_each_piece(row_.size(), length, [&](Range across) {
          row_.locate(across.begin, across.size(), columns);
          const bool last = across.end == row_.size();
          move({.from = from + f + across.begin * Width,
                .rows = rows,
                .height = down.size(),
                .to = to + t + down.begin * Width,
                .columns = columns,
                .length = across.size(),
                .next_from = last ? below - across.begin * Width : across.size() * Width,
                .next_rows = last ? rows + down.size() : rows},
               streams);
        });
      });
    });
    if (streams) stream_fence();
  }

 private:
  static constexpr int kSide = kLaneBytes / Width;
  static constexpr int kLine = kLineBytes / Width;
  static constexpr int kLength = 512 / Width;
  static constexpr int kHeight = std::min(256, kLength);
  static constexpr int kCompetingHeight = Width == 2 ? 128 : kHeight;
  static constexpr int kPitch = kHeight * Width + kLineBytes;

  struct Tile {
    const std::byte* from;
    const int64_t* rows;  // Offsets from `from`.
    int64_t height;
    std::byte* to;
    const int64_t* columns;  // Offsets from `to`.
    int64_t length;
    int64_t next_from;  // The next tile's `from`, less this one's.
    const int64_t* next_rows;
  };

  // The length of equal pieces of whole cache lines.
  static int64_t piece_of(int64_t size, int64_t most) {
    const int64_t pieces = (size + most - 1) / most;
    return (size + pieces * kLine - 1) / (pieces * kLine) * kLine;
  }

  // A last piece that would be shorter than a cache line overlaps the one before it.
  static DENSECOLL_INLINE void for_each_piece(int64_t size, int64_t length, auto visit) {
    for (int64_t first = 0; first < size; first += length) {
      visit(Range{std::min(first, size - kLine), std::min(first + length, size)});
    }
  }

  // Moves a strip of one line of every row at a time. Last strips and rows overlap earlier ones.
  static DENSECOLL_INLINE void move(const Tile tile, bool streams) {
    alignas(kLineBytes) std::byte strip[kLine * kPitch];
    const int64_t row_bytes = tile.length * Width, column_bytes = tile.height * Width;
    const int64_t* next_row = tile.next_rows;
    const int64_t* const last_row = next_row + tile.height - 1;
    int64_t next_byte = 0;
    for (int64_t c = 0; c < tile.length; c += kLine) {
      const int64_t column = std::min(c, tile.length - kLine);
      // A line that a column shares with its neighbour has to be read.
      for (int i = 0; i < kLine; ++i) {
        const int64_t start = tile.columns[column + i];
        if (!starts_line(tile.to + start)) prefetch(tile.to, start);
        if (!starts_line(tile.to + start + column_bytes)) prefetch(tile.to, start + column_bytes);
      }
      for (int64_t r = 0; r < tile.height; r += kSide) {
        unrolled<kSide>([&](int) {
          prefetch(tile.from, tile.next_from + *next_row + next_byte);
          if ((next_byte += kLineBytes) < row_bytes) return;
          prefetch(tile.from, tile.next_from + *next_row + row_bytes - 1);
          next_byte = 0;
          next_row += next_row < last_row;
        });
        const int64_t row = std::min(r, tile.height - kSide);
        transpose_lines(tile.from + column * Width, tile.rows + row, strip + row * Width);
      }
      for (int i = 0; i < kLine; ++i) {
        put(strip + i * kPitch, tile.to + tile.columns[column + i], column_bytes, streams);
      }
    }
  }

  static DENSECOLL_INLINE bool starts_line(const std::byte* address) {
    return reinterpret_cast<uintptr_t>(address) % kLineBytes == 0;
  }

  static DENSECOLL_INLINE void transpose_lines(const std::byte* from, const int64_t* rows,
                                               std::byte* to) {
#pragma GCC unroll 1
    for (int at = 0; at < kLineBytes; at += kVectorBytes, to += kLanes * kSide * kPitch) {
      Register<kLanes> block[kSide];
      unrolled<kSide>([&](int i) { block[i] = load<Register<kLanes>>(from + rows[i] + at); });
      transpose_lanes<Width>(block);
      unrolled<kLanes>([&](auto l) __attribute__((always_inline)) {
        unrolled<kSide>([&](int i) {
          store(to + (l * kSide + i) * kPitch, lane<decltype(l)::value>(block[i]));
        });
      });
    }
  }

  static DENSECOLL_INLINE void put(const std::byte* from, std::byte* to, int64_t bytes,
                                   bool streams) {
    if (streams) return stream(from, to, bytes);
    for (int64_t done = 0; done < bytes; done += kLineBytes) {
      const int64_t at = std::min(done, bytes - kLineBytes);
      for (int i = 0; i < kLineBytes; i += kVectorBytes)
        store(to + at + i, load<Register<kLanes>>(from + at + i));
    }
  }

  Plan outer_;  // The plan, without the outer axes that the runs have taken.
  Run row_;
  Run column_;
};

}  // namespace
}  // namespace densecoll::cpu
