#pragma once

#include "kernels/cpu/gather.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/tiled_transpose.h"
#include "kernels/cpu/transpose.h"
#include "layout/plan.h"

namespace densecoll::cpu {
namespace {

void stream_run(const std::byte* from, std::byte* to, int64_t bytes) {
  if (!kStreams || bytes < 4096) return void(std::memcpy(to, from, bytes));
  stream(from, to, bytes);
  stream_fence();
}

void copy_run(const std::byte* from, std::byte* to, int64_t bytes) {
  if (bytes >= kUncachedBytes) return stream_run(from, to, bytes);
  std::memcpy(to, from, bytes);
}

// Copies rows of at least Step bytes. A row that is no multiple of that ends with a step that
// overlaps the last. Short rows, such as pixels, take two steps and no loop.
template <int Step, bool Short = false>
__attribute__((flatten)) void copy_rows_by(const Plan& plan, const std::byte* from, std::byte* to) {
  const int64_t last = plan.inner.size * plan.width - Step;
  const Axis rows = plan.next;
  const int64_t quarter = rows.size * (last + Step) >= kManyStreamsBytes ? rows.size / 4 : 0;
  for_each_plane(plan, [=](int64_t f, int64_t t) {
    const auto move = [=](int64_t row, int64_t offset) {
      std::memcpy(to + t + row * rows.to + offset, from + f + row * rows.from + offset, Step);
    };
    const auto along = [=](auto step) {
      if constexpr (Short) {
        step(0);
      } else {
        for (int64_t offset = 0; offset < last; offset += Step) step(offset);
      }
      step(last);
    };
    for (int64_t row = 0; row < quarter; ++row) {
      along([=](int64_t offset) { unrolled<4>([=](int i) { move(i * quarter + row, offset); }); });
    }
    for (int64_t row = 4 * quarter; row < rows.size; ++row) {
      along([=](int64_t offset) { move(row, offset); });
    }
  });
}

// The row length picks the loop once, since a call of memcpy costs more than a short row.
void copy_rows(const Plan& plan, const std::byte* from, std::byte* to) {
  const int64_t bytes = plan.inner.size * plan.width;
  if (bytes >= 4096 && plan.next.size < 4) {
    return for_each_plane(plan, [&](int64_t f, int64_t t) {
      for (int64_t row = 0; row < plan.next.size; ++row) {
        copy_run(from + f + row * plan.next.from, to + t + row * plan.next.to, bytes);
      }
    });
  }
  if (bytes >= 64) return copy_rows_by<64>(plan, from, to);
  if (bytes > 32) return copy_rows_by<32, true>(plan, from, to);
  if (bytes > 16) return copy_rows_by<16, true>(plan, from, to);
  if (bytes > 8) return copy_rows_by<8, true>(plan, from, to);
  if (bytes > 4) return copy_rows_by<4, true>(plan, from, to);
  if (bytes >= 2) return copy_rows_by<2, true>(plan, from, to);
  copy_rows_by<1>(plan, from, to);
}

// Whether TiledTransposer is faster than transpose(), which skips the pass through a buffer.
bool suits_tiles(const Plan& plan, Uncached uncached) {
  const int64_t row_step = plan.inner.from, column_step = plan.next.to;
  const bool compete_for_cache_sets = row_step % 512 == 0 && column_step % 512 == 0;
  const bool both_scattered = std::min(row_step, column_step) >= 2048;
  // Bytes take so many shuffles that non-temporal stores do not make up for the extra pass.
  const bool gains_by_streaming = kStreams && uncached.to && plan.width > 1;
  return compete_for_cache_sets || gains_by_streaming ||
         (both_scattered && (uncached.from || uncached.to));
}

template <int Width>
void copy_strided(const Plan& plan, const std::byte* from, std::byte* to, Uncached uncached) {
  if constexpr (Width < kLaneBytes) {
    if (plan.kind == Plan::Kind::kTranspose) {
      if (suits_tiles(plan, uncached)) {
        const TiledTransposer<Width> tiled(plan);
        if (tiled.fits()) return tiled.run(from, to, kStreams && uncached.to);
      }
      return transpose<Width>(plan, from, to);
    }
  }
  gather<Width>(plan, from, to);
}

void copy(const Plan& plan, const std::byte* from, std::byte* to, Uncached uncached) {
  if (plan.kind == Plan::Kind::kRows) return copy_rows(plan, from, to);
  switch (plan.width) {
    case 1:
      return copy_strided<1>(plan, from, to, uncached);
    case 2:
      return copy_strided<2>(plan, from, to, uncached);
    case 4:
      return copy_strided<4>(plan, from, to, uncached);
    case 8:
      return copy_strided<8>(plan, from, to, uncached);
    default:
      return copy_strided<16>(plan, from, to, uncached);
  }
}

}  // namespace
}  // namespace densecoll::cpu
