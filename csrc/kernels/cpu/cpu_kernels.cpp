#include "kernels/cpu/cpu_kernels.h"

#if defined(DENSECOLL_HAS_AVX2)
#include <cpuid.h>
#elif defined(DENSECOLL_HAS_NEON)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <stdexcept>

#include "kernels/cpu/loops.h"

namespace densecoll {
namespace cpu {
namespace {

// A strided reduction or conversion goes through a tile this large, which stays in the L1 cache.
constexpr int64_t kTileBytes = 16 << 10;
// An output that is not in the cache needs longer runs than that tile holds.
constexpr int64_t kLargeTileBytes = 64 << 10;
// Below this, a call of a fold costs more than its work.
constexpr int64_t kShortRunBytes = 256;
// This much is written for a peer with non-temporal stores. Ordinary ones first take each
// line back from that peer's cache, which is several times slower if the two share none.
constexpr int64_t kStreamedForPeerBytes = 32 << 10;

bool is_uncached(const View& view) {
  return view.count() * view.width() >= kUncachedBytes;
}

// for_each_plan(), also for a joined view. Each plan's range and offset are those in the whole
// view.
void for_each_box(const View& view, Range range, Direction direction,
                  const std::function<void(const Plan&)>& visit) {
  if (view.parts().empty()) return for_each_plan(view, range, direction, visit);
  int64_t first = 0;
  for (const View& part : view.parts()) {
    if (range.end <= first) break;
    const Range within = Range{std::max(range.begin, first), range.end}.shifted(-first);
    for_each_plan(part, within.clipped(part.count()), direction, [&](Plan plan) {
      plan.range = plan.range.shifted(first);
      plan.view_offset += part.data() - view.data();
      visit(plan);
    });
    first += part.count();
  }
}

// Converts contiguous runs of a view into its packed form. Offsets and lengths count bytes of the
// view's type.
struct Converter {
  Fold fold;
  bool widens;
  std::byte* packed;

  int64_t scaled(int64_t bytes) const { return widens ? 2 * bytes : bytes / 2; }
  Converter from(int64_t offset) const { return {fold, widens, packed + scaled(offset)}; }
  void operator()(const std::byte* run, int64_t offset, int64_t bytes) const {
    fold({{&run, 1}, {}, 1}, 0, packed + scaled(offset), scaled(bytes));
  }
};

class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(const Loops& loops) : loops_(loops) {}

  void pack(const View& from, Range range, std::byte* to) const override {
    pack(from, range, to, /*streamed=*/false);
  }

  void pack_all(std::span<const Piece> pieces) const override {
    for (const auto& [view, range, packed, for_peer] : pieces) {
      pack(*view, range, packed, for_peer && range.size() * view->width() >= kStreamedForPeerBytes);
    }
  }

  void unpack(const std::byte* from, const View& to, Range range) const override {
    if (range.empty()) return;
    const int64_t width = to.width();
    if (to.contiguous()) {
      const auto copy = is_uncached(to) ? loops_.stream_run : loops_.copy_run;
      copy(from, to.data() + range.begin * width, range.size() * width);
      return;
    }
    for_each_box(to, range, Direction::kUnpack, [&](const Plan& plan) {
      loops_.copy(plan, from + (plan.range.begin - range.begin) * width,
                  to.data() + plan.view_offset, {.to = is_uncached(to)});
    });
  }

  void reduce(Reduction reduction, const Sources& sources, const View& to,
              Range range) const override {
    if (range.empty()) return;
    fold_into(find_fold(simplified(reduction)), sources, to, range);
  }

  void pack_converted(Scalar half, std::span<const Piece> pieces) const override {
    for (const auto& [view, range, packed, _] : pieces) {
      const bool widens = view->width() == width(half);
      const auto find = widens ? loops_.widening_fold : loops_.narrowing_fold;
      if (!range.empty()) convert(*view, range, {find({half}), widens, packed});
    }
  }

  void unpack_converted(Scalar half, std::span<const Piece> pieces, int divisor) const override {
    for (const Piece& piece : pieces) {
      if (piece.range.empty()) continue;
      const bool narrows = piece.view->width() == width(half);
      const auto find = narrows ? loops_.narrowing_fold : loops_.widening_fold;
      const std::byte* const source = piece.packed;
      fold_into(find({half, divisor == 1 ? ReduceOp::kSum : ReduceOp::kAvg}),
                {{&source, 1}, {}, divisor}, *piece.view, piece.range);
    }
  }

  void reduce_widened(Reduction reduction, const Sources& sources, const View& to,
                      Range range) const override {
    if (!range.empty()) fold_into(loops_.widening_fold(reduction), sources, to, range);
  }

 private:
  void pack(const View& from, Range range, std::byte* to, bool streamed) const {
    if (range.empty()) return;
    const int64_t width = from.width();
    if (from.contiguous()) {
      const auto copy = streamed ? loops_.stream_run : loops_.copy_run;
      return copy(from.data() + range.begin * width, to, range.size() * width);
    }
    const Uncached uncached{is_uncached(from), streamed || range.size() * width >= kUncachedBytes};
    for_each_box(from, range, Direction::kPack, [&](const Plan& plan) {
      loops_.copy(plan, from.data() + plan.view_offset,
                  to + (plan.range.begin - range.begin) * width, uncached);
    });
  }

  Fold find_fold(Reduction reduction) const {
    const Fold fold = loops_.vector_fold(reduction);
    return fold ? fold : scalar_fold(reduction);
  }

  void fold_into(Fold fold, const Sources& sources, const View& to, Range range) const {
    const int64_t width = to.width();
    if (to.contiguous()) {
      fold(sources, 0, to.data() + range.begin * width, range.size() * width);
      return;
    }
    for_each_box(to, range, Direction::kUnpack, [&](const Plan& plan) {
      const int64_t offset = (plan.range.begin - range.begin) * width;
      std::byte* const box = to.data() + plan.view_offset;
      const auto is_long = [&](Axis axis) {
        return axis.from == plan.width && axis.size * plan.width >= kShortRunBytes;
      };
      if (plan.kind == Plan::Kind::kRows && is_long(plan.inner)) {
        reduce_rows(fold, sources, offset, plan, box);
      } else if (plan.kind != Plan::Kind::kRows && is_long(plan.next)) {
        reduce_tiles(fold, sources, offset, plan, box, is_uncached(to));
      } else {
        reduce_ranges(fold, sources, offset, to, plan.range);
      }
    });
  }

  static void reduce_rows(Fold fold, const Sources& sources, int64_t offset, const Plan& plan,
                          std::byte* box) {
    for_each_plane(plan, [&](int64_t from, int64_t to) {
      for (int64_t row = 0; row < plan.next.size; ++row) {
        fold(sources, offset + from + row * plan.next.from, box + to + row * plan.next.to,
             plan.inner.size * plan.width);
      }
    });
  }

  // The sources run along `next` and the output along `inner`: a tile is long in both.
  void reduce_tiles(Fold fold, const Sources& sources, int64_t offset, const Plan& plan,
                    std::byte* box, bool uncached) const {
    alignas(64) std::byte tile[kLargeTileBytes];
    const int64_t rows =
        std::min<int64_t>(plan.inner.size, uncached ? kShortRunBytes / plan.width : 32);
    const int64_t pitch = (uncached ? kLargeTileBytes : kTileBytes) / rows / 64 * 64;
    const int64_t columns = pitch / plan.width;
    Plan part = plan;
    part.outer_count = 0;
    part.inner.from = pitch;
    for_each_plane(plan, [&](int64_t from, int64_t to) {
      for (int64_t column = 0; column < plan.next.size; column += columns) {
        part.next.size = std::min(columns, plan.next.size - column);
        for (int64_t row = 0; row < plan.inner.size; row += rows) {
          part.inner.size = std::min(rows, plan.inner.size - row);
          for (int64_t i = 0; i < part.inner.size; ++i) {
            fold(sources, offset + from + (row + i) * plan.inner.from + column * plan.width,
                 tile + i * pitch, part.next.size * plan.width);
          }
          loops_.copy(part, tile, box + to + row * plan.inner.to + column * plan.next.to,
                      {.to = uncached});
        }
      }
    });
  }

  void reduce_ranges(Fold fold, const Sources& sources, int64_t offset, const View& to,
                     Range range) const {
    alignas(64) std::byte tile[kLargeTileBytes];
    const int64_t tile_bytes = is_uncached(to) ? kLargeTileBytes : kTileBytes;
    const int64_t step = tile_bytes / to.width();
    for (int64_t begin = range.begin; begin < range.end; begin += step, offset += tile_bytes) {
      const Range part = Range{begin, begin + step}.clipped(range.end);
      fold(sources, offset, tile, part.size() * to.width());
      unpack(tile, to, part);
    }
  }

  void convert(const View& from, Range range, const Converter& converter) const {
    const int64_t width = from.width();
    if (from.contiguous()) {
      return converter(from.data() + range.begin * width, 0, range.size() * width);
    }
    for_each_box(from, range, Direction::kPack, [&](const Plan& plan) {
      const std::byte* const box = from.data() + plan.view_offset;
      const Converter into_box = converter.from((plan.range.begin - range.begin) * width);
      if (plan.inner.size * plan.width < kShortRunBytes) {
        convert_ranges(from, plan.range, into_box);
      } else if (plan.kind == Plan::Kind::kRows) {
        convert_rows(plan, box, into_box);
      } else {
        convert_tiles(plan, box, into_box);
      }
    });
  }

  static void convert_rows(const Plan& plan, const std::byte* box, const Converter& converter) {
    for_each_plane(plan, [&](int64_t from, int64_t to) {
      for (int64_t row = 0; row < plan.next.size; ++row) {
        converter(box + from + row * plan.next.from, to + row * plan.next.to,
                  plan.inner.size * plan.width);
      }
    });
  }

  // The view runs along `next` and the packed form along `inner`: a tile is long in both.
  void convert_tiles(const Plan& plan, const std::byte* box, const Converter& converter) const {
    alignas(64) std::byte tile[kTileBytes];
    const int64_t rows = std::min<int64_t>(plan.next.size, 32);
    const int64_t pitch = kTileBytes / rows / 64 * 64;
    const int64_t columns = pitch / plan.width;
    Plan part = plan;
    part.outer_count = 0;
    part.next.to = pitch;
    for_each_plane(plan, [&](int64_t from, int64_t to) {
      for (int64_t column = 0; column < plan.inner.size; column += columns) {
        part.inner.size = std::min(columns, plan.inner.size - column);
        for (int64_t row = 0; row < plan.next.size; row += rows) {
          part.next.size = std::min(rows, plan.next.size - row);
          loops_.copy(part, box + from + row * plan.next.from + column * plan.inner.from, tile, {});
          for (int64_t i = 0; i < part.next.size; ++i) {
            converter(tile + i * pitch, to + (row + i) * plan.next.to + column * plan.width,
                      part.inner.size * plan.width);
          }
        }
      }
    });
  }

  void convert_ranges(const View& from, Range range, const Converter& converter) const {
    alignas(64) std::byte tile[kTileBytes];
    const int64_t step = kTileBytes / from.width();
    for (int64_t begin = range.begin; begin < range.end; begin += step) {
      const Range part = Range{begin, begin + step}.clipped(range.end);
      pack(from, part, tile);
      converter(tile, (begin - range.begin) * from.width(), part.size() * from.width());
    }
  }

  const Loops& loops_;
};

struct InstructionSet {
  std::string name;
  CpuKernels kernels;
};

const std::vector<InstructionSet>& instruction_sets() {
  // Never destroyed: a group's thread may still be working while the process exits.
  static const auto* const sets = [] {
    auto* found = new std::vector<InstructionSet>;
#if defined(DENSECOLL_HAS_AVX2)
    // The builtin also checks that the system saves the registers. Clang's does not know F16C.
    unsigned a, b, features, d;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &features, &d) &&
        (features & bit_F16C)) {
#ifdef DENSECOLL_HAS_AVX512
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        found->push_back({"avx512", CpuKernels(kAvx512Loops)});
      }
#endif
      found->push_back({"avx2", CpuKernels(kAvx2Loops)});
    }
#elif defined(DENSECOLL_HAS_NEON)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMD) found->push_back({"neon", CpuKernels(kNeonLoops)});
#endif
    found->push_back({"portable", CpuKernels(kPortableLoops)});
    return found;
  }();
  return *sets;
}

}  // namespace
}  // namespace cpu

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : cpu::instruction_sets()) names.push_back(set.name);
  return names;
}

const Kernels& cpu_kernels(std::string_view instruction_set) {
  for (const auto& set : cpu::instruction_sets()) {
    if (instruction_set == set.name) return set.kernels;
  }
  throw std::invalid_argument("densecoll: no kernels named " + std::string(instruction_set));
}

}  // namespace densecoll
