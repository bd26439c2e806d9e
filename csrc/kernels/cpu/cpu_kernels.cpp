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
      if (!range.empty()) convert(converting_fold({half}, widens), widens, *view, range, packed);
    }
  }

  void unpack_converted(Scalar half, std::span<const Piece> pieces, int divisor) const override {
    for (const Piece& piece : pieces) {
      if (piece.range.empty()) continue;
      const bool widens = piece.view->width() != width(half);
      const std::byte* const source = piece.packed;
      fold_into(converting_fold({half, divisor == 1 ? ReduceOp::kSum : ReduceOp::kAvg}, widens),
                {{&source, 1}, {}, divisor}, *piece.view, piece.range);
    }
  }

  void reduce_widened(Reduction reduction, const Sources& sources, const View& to,
                      Range range) const override {
    if (!range.empty()) fold_into(converting_fold(reduction, /*widens=*/true), sources, to, range);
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

  Fold converting_fold(Reduction reduction, bool widens) const {
    if (is_half(reduction.scalar))
      return (widens ? loops_.widening_fold : loops_.narrowing_fold)(reduction);
    return scalar_fold(reduction, widens ? Conversion::kToFloat32 : Conversion::kFromFloat32);
  }

  void fold_into(Fold fold, const Sources& sources, const View& to, Range range) const {
    for_each_run</*Packs=*/false>(to, range, [&](std::byte* run, int64_t offset, int64_t bytes) {
      fold(sources, offset, run, bytes);
    });
  }

  void convert(Fold fold, bool widens, const View& from, Range range, std::byte* to) const {
    const auto scaled = [&](int64_t bytes) { return widens ? 2 * bytes : bytes / 2; };
    for_each_run</*Packs=*/true>(from, range,
                                 [&](const std::byte* run, int64_t offset, int64_t bytes) {
                                   fold({{&run, 1}, {}, 1}, 0, to + scaled(offset), scaled(bytes));
                                 });
  }

  // Cuts a range into contiguous runs, and calls visit(run, its offset in the packed range, bytes)
  // to read each if it packs, or else to write it. Where the view has no long runs of its own,
  // they lie in a tile, which is copied from the view before or to the view afterwards.
  template <bool Packs, class Visit>
  void for_each_run(const View& view, Range range, Visit visit) const {
    const int64_t width = view.width();
    if (view.contiguous()) return visit(view.data() + range.begin * width, 0, range.size() * width);
    for_each_box(view, range, Packs ? Direction::kPack : Direction::kUnpack, [&](const Plan& plan) {
      const int64_t first = (plan.range.begin - range.begin) * width;
      const auto in_box = [&](std::byte* run, int64_t offset, int64_t bytes) {
        visit(run, first + offset, bytes);
      };
      const bool rows = plan.kind == Plan::Kind::kRows;
      const Axis along = Packs || rows ? plan.inner : plan.next;
      if ((Packs ? along.to : along.from) != plan.width ||
          along.size * plan.width < kShortRunBytes) {
        visit_ranges<Packs>(view, plan.range, in_box);
      } else if (rows) {
        visit_rows<Packs>(plan, view.data() + plan.view_offset, in_box);
      } else {
        visit_tiles<Packs>(plan, view.data() + plan.view_offset, !Packs && is_uncached(view),
                           in_box);
      }
    });
  }

  template <bool Packs, class Visit>
  static void visit_rows(const Plan& plan, std::byte* box, Visit visit) {
    for_each_plane(plan, [&](int64_t from, int64_t to) {
      for (int64_t row = 0; row < plan.next.size; ++row) {
        const int64_t f = from + row * plan.next.from, t = to + row * plan.next.to;
        visit(box + (Packs ? f : t), Packs ? t : f, plan.inner.size * plan.width);
      }
    });
  }

  // The packed form runs along one axis and the view across it: a tile is long in both.
  template <bool Packs, class Visit>
  void visit_tiles(const Plan& plan, std::byte* box, bool uncached, Visit visit) const {
    alignas(64) std::byte tile[Packs ? kTileBytes : kLargeTileBytes];
    Plan part = plan;
    part.outer_count = 0;
    Axis& part_along = Packs ? part.inner : part.next;
    Axis& part_across = Packs ? part.next : part.inner;
    const Axis along = part_along, across = part_across;
    const int64_t rows =
        std::min<int64_t>(across.size, uncached ? kShortRunBytes / plan.width : 32);
    const int64_t pitch = (uncached ? kLargeTileBytes : kTileBytes) / rows / 64 * 64;
    const int64_t columns = pitch / plan.width;
    (Packs ? part_across.to : part_across.from) = pitch;
    for_each_plane(plan, [&](int64_t from, int64_t to) {
      for (int64_t column = 0; column < along.size; column += columns) {
        part_along.size = std::min(columns, along.size - column);
        for (int64_t row = 0; row < across.size; row += rows) {
          part_across.size = std::min(rows, across.size - row);
          const int64_t f = from + row * across.from + column * along.from;
          const int64_t t = to + row * across.to + column * along.to;
          if (Packs) loops_.copy(part, box + f, tile, {});
          for (int64_t i = 0; i < part_across.size; ++i) {
            visit(tile + i * pitch, Packs ? t + i * across.to : f + i * across.from,
                  part_along.size * plan.width);
          }
          if (!Packs) loops_.copy(part, tile, box + t, {.to = uncached});
        }
      }
    });
  }

  template <bool Packs, class Visit>
  void visit_ranges(const View& view, Range range, Visit visit) const {
    alignas(64) std::byte tile[Packs ? kTileBytes : kLargeTileBytes];
    const int64_t step = (is_uncached(view) ? sizeof tile : kTileBytes) / view.width();
    for (int64_t begin = range.begin; begin < range.end; begin += step) {
      const Range part = Range{begin, begin + step}.clipped(range.end);
      if (Packs) pack(view, part, tile);
      visit(tile, (begin - range.begin) * view.width(), part.size() * view.width());
      if (!Packs) unpack(tile, view, part);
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
