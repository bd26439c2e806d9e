#include "kernels/cuda/table_kernels.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/cuda/geometry.h"

namespace densecoll::cuda {
namespace {

Address address(const std::byte* pointer) {
  return reinterpret_cast<Address>(pointer);
}

int64_t most_sources(int table_bytes, ReduceOp op) {
  const size_t each = sizeof(Address) + (op == ReduceOp::kPremulSum ? sizeof(double) : 0);
  return (table_bytes - sizeof(Header) - TableWriter::kMaxBoxBytes) / each;
}

// The same loops over elements that are `scale` times as wide, as conversions.h needs them.
Plan scaled(Plan plan, int scale) {
  const auto widen = [&](Axis& axis) {
    axis.from *= scale;
    axis.to *= scale;
  };
  plan.width *= scale;
  widen(plan.inner);
  widen(plan.next);
  std::for_each_n(plan.outer, plan.outer_count, widen);
  return plan;
}

// Adds the pieces to a table, and launches it. The table's addresses in the views and in the packed
// forms are the real ones times these scales.
void move(TableWriter& table, const Abilities& abilities, std::span<const Piece> pieces,
          Direction direction, int view_scale = 1, int packed_scale = 1) {
  for (const Piece& piece : pieces) {
    if (piece.range.empty()) continue;
    const View& view = *piece.view;
    for_each_plan(view, piece.range, direction, [&](const Plan& plan) {
      Address from = (address(view.data()) + plan.view_offset) * view_scale;
      Address to = address(piece.packed) * packed_scale +
                   (plan.range.begin - piece.range.begin) * view.width() * view_scale;
      if (direction == Direction::kUnpack) std::swap(from, to);
      add_plan(table, abilities, scaled(plan, view_scale), from, to);
    });
  }
  table.flush();
}

class TableKernels final : public Kernels {
 public:
  explicit TableKernels(std::unique_ptr<const Launcher> launcher)
      : launcher_(std::move(launcher)) {}

  void pack(const View& from, Range range, std::byte* to) const override {
    const Piece piece{&from, range, to};
    pack_all({&piece, 1});
  }

  void unpack(const std::byte* from, const View& to, Range range) const override {
    const Piece piece{&to, range, const_cast<std::byte*>(from)};
    unpack_all({&piece, 1});
  }

  void pack_all(std::span<const Piece> pieces) const override { copy(pieces, Direction::kPack); }

  void unpack_all(std::span<const Piece> pieces) const override {
    copy(pieces, Direction::kUnpack);
  }

  void reduce(Reduction reduction, const Sources& sources, const View& to,
              Range range) const override {
    if (range.empty()) return;
    check(reduction, sources);
    reduction = simplified(reduction);
    fold(reduction, reduction.scalar, sources, to, range);
  }

  void pack_converted(Scalar half, std::span<const Piece> pieces) const override {
    convert(pieces, Direction::kPack, {{half}, 1});
  }

  void unpack_converted(Scalar half, std::span<const Piece> pieces, int divisor) const override {
    convert(pieces, Direction::kUnpack, {{half}, divisor});
  }

  void reduce_widened(Reduction reduction, const Sources& sources, const View& to,
                      Range range) const override {
    if (range.empty()) return;
    check(reduction, sources);
    std::vector<const std::byte*> data;
    for (const std::byte* source : sources.data) {
      data.push_back(reinterpret_cast<const std::byte*>(kWidening * address(source)));
    }
    fold(reduction, Scalar::kFloat32, {data, sources.factors, sources.divisor}, to, range);
  }

 private:
  void fold(Reduction reduction, Scalar result, const Sources& sources, const View& to,
            Range range) const {
    const size_t count = sources.data.size();
    const bool few = std::ssize(sources.data) <= most_sources(kPortableTableBytes, reduction.op);
    const Address first = address(sources.data[0]);
    const bool alike = std::ranges::all_of(sources.data, [&](const std::byte* source) {
      return (address(source) - first) % sizeof(Vector) == 0;
    });
    const bool has_vectors = is_half(result) || result == Scalar::kFloat32;  // As in kHasVectors.
    const Abilities abilities{.element = width(result),
                              .vectors = few && alike && has_vectors,
                              .element_tiles = few,
                              .depth = few ? fold_depth : +[](int) { return 1; }};
    const Job job = result == reduction.scalar ? (few ? Job::kReduce : Job::kReduceMany)
                    : few                      ? Job::kReduceWidened
                                               : Job::kReduceManyWidened;

    TableWriter table(*launcher_, few ? kPortableTableBytes : kLargeTableBytes);
    table.set_job(job, {reduction, sources.divisor}, sources.data,
                  sources.factors.first(reduction.op == ReduceOp::kPremulSum ? count : 0));
    for_each_plan(to, range, Direction::kUnpack, [&](const Plan& plan) {
      add_plan(table, abilities, plan, first + (plan.range.begin - range.begin) * to.width(),
               address(to.data()) + plan.view_offset);
    });
    table.flush();
  }

  void convert(std::span<const Piece> pieces, Direction direction,
               const Arithmetic& arithmetic) const {
    if (pieces.empty()) return;
    constexpr Abilities kAbilities{sizeof(float), true, true, fold_depth};
    const bool half_views = pieces.front().view->width() < int{sizeof(float)};
    TableWriter table(*launcher_, kPortableTableBytes);
    table.set_job(half_views == (direction == Direction::kPack) ? Job::kWiden : Job::kNarrow,
                  arithmetic);
    move(table, kAbilities, pieces, direction, half_views ? kWidening : 1,
         half_views ? 1 : kWidening);
  }

  void copy(std::span<const Piece> pieces, Direction direction) const {
    TableWriter table(*launcher_, launcher_->table_limit());
    move(table, kCopyAbilities, pieces, direction);
  }

  void check(Reduction reduction, const Sources& sources) const {
    if (!meaningful(reduction) || sources.data.empty()) {
      throw std::logic_error("densecoll: no kernel for a reduction that passed the checks");
    }
    const int64_t most = most_sources(launcher_->table_limit(), reduction.op);
    if (std::ssize(sources.data) <= most) return;
    const bool old = launcher_->table_limit() < kLargeTableBytes;
    throw std::runtime_error(
        "densecoll: the CUDA kernel for " + std::string(name(reduction.op)) + " combines at most " +
        std::to_string(most) + " ranks, not " + std::to_string(sources.data.size()) +
        ". Reduce in smaller groups" +
        (old ? ", or use a toolkit and a driver for CUDA 12.1 or later." : "."));
  }

  const std::unique_ptr<const Launcher> launcher_;
};

}  // namespace

std::unique_ptr<Kernels> table_kernels(std::unique_ptr<const Launcher> launcher) {
  return std::make_unique<TableKernels>(std::move(launcher));
}

}  // namespace densecoll::cuda
