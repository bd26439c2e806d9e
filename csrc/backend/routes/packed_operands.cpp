#include "backend/routes/packed_operands.h"

#include <map>

#include "backend/tensors.h"
#include "layout/slabs.h"
#include "transport/c10d/torch_types.h"

namespace densecoll {
namespace {

// Enough to hide a kernel's launch. A GPU's L2 cache can hold it between the two passes.
constexpr int64_t kPermutedBytes = 16 << 20;

// One launch takes views of one width.
using PiecesByWidth = std::map<int, std::vector<Piece>>;

}  // namespace

PackedOperands::PackedOperands(std::vector<Operand> operands, StreamWorkspace& workspace,
                               int64_t workspace_bytes, Traffic& traffic)
    : operands_(std::move(operands)),
      kernels_(current_kernels(workspace.device())),
      traffic_(traffic) {
  for (const Operand& operand : operands_) places_.push_back({view_of(operand.tensor)});
  allocate(workspace, workspace_bytes);
  pack();
}

void PackedOperands::allocate(StreamWorkspace& workspace, int64_t workspace_bytes) {
  const auto staged_bytes = [&](size_t i) -> int64_t {
    const Place& place = places_[i];
    const bool is_staged =
        !operands_[i].within && !place.view.contiguous() && !place.permuted_count;
    return is_staged ? aligned_up(operands_[i].tensor.nbytes()) : 0;
  };
  int64_t staged = 0, slab_bytes = 0;
  for (size_t i = 0; i < places_.size(); ++i) staged += staged_bytes(i);
  const bool all_fit = staged <= workspace_bytes;
  for (size_t i = 0; i < places_.size() && !all_fit; ++i) {
    const View& view = places_[i].view;
    const int64_t slab = operands_[i].is_written && staged_bytes(i) > 0 ? slab_count(view) : 0;
    if (slab == 0 || slab == view.count()) continue;
    const int64_t slabs = std::min(kPermutedBytes, workspace_bytes / 2) / (slab * view.width());
    staged -= staged_bytes(i);
    places_[i].permuted_count = std::min(std::max<int64_t>(slabs, 1) * slab, view.count());
    slab_bytes = std::max(slab_bytes, aligned_up(places_[i].permuted_count * view.width()));
  }

  workspace.reserve(slab_bytes + staged);
  slabs_ = slab_bytes + staged > 0 ? workspace.acquire(0, slab_bytes + staged) : nullptr;
  traffic_.staged += slab_bytes + staged;
  std::byte* next = slabs_ + slab_bytes;
  for (size_t i = 0; i < places_.size(); ++i) {
    const Operand& operand = operands_[i];
    Place& place = places_[i];
    if (operand.within) continue;
    if (staged_bytes(i) > 0) {
      place.packed = std::exchange(next, next + staged_bytes(i));
      place.allocation = workspace.allocation_of(place.packed);
    } else {
      place.packed = place.view.data();
      place.allocation = static_cast<const std::byte*>(operand.tensor.storage().data());
    }
  }
  for (size_t i = 0; i < places_.size(); ++i) {
    const Operand& operand = operands_[i];
    Place& place = places_[i];
    if (operand.within) {
      const Place& whole = places_[*operand.within];
      place.packed = whole.packed + operand.part * place.view.count() * whole.view.width();
      place.allocation = whole.allocation;
    }
    (place.is_own_memory() ? traffic_.passed_through : traffic_.packed) += operand.tensor.nbytes();
  }
}

void PackedOperands::pack() const {
  PiecesByWidth pieces;
  for (size_t i = 0; i < places_.size(); ++i) {
    const Operand& operand = operands_[i];
    const Place& place = places_[i];
    if (!operand.is_read || place.is_own_memory() || place.view.count() == 0) continue;
    const size_t whole = operand.within.value_or(i);
    const at::Tensor& whole_tensor = operands_[whole].tensor;
    const Piece piece{&place.view, {0, place.view.count()}, place.packed};
    if (whole_tensor.dtype() != operand.tensor.dtype()) {
      kernels_->pack_converted(scalar_of(whole_tensor.scalar_type()), {&piece, 1});
    } else if (places_[whole].permuted_count && whole_tensor.is_alias_of(operand.tensor)) {
      copy_by_slabs(place.view, place.packed_view(), places_[whole].permuted_count);
    } else {
      pieces[place.view.width()].push_back(piece);
    }
  }
  for (const auto& [width, alike] : pieces) kernels_->pack_all(alike);
}

std::vector<at::Tensor> PackedOperands::tensors(size_t begin, size_t end) const {
  std::vector<at::Tensor> found;
  for (size_t i = begin; i < end; ++i) {
    const at::Tensor& tensor = operands_[i].tensor;
    const at::ScalarType type = operands_[operands_[i].within.value_or(i)].tensor.scalar_type();
    const Place& place = places_[i];
    found.push_back(
        place.is_own_memory() && type == tensor.scalar_type()
            ? tensor
            : borrow(place.packed, tensor.sizes(), type, tensor.device(), place.allocation));
  }
  return found;
}

void PackedOperands::unpack() const {
  PiecesByWidth pieces;
  for (size_t i = 0; i < places_.size(); ++i) {
    const Place& place = places_[i];
    if (!operands_[i].is_written || place.is_own_memory() || place.view.count() == 0) continue;
    if (place.permuted_count) {
      copy_by_slabs(place.packed_view(), place.view, place.permuted_count);
    } else {
      pieces[place.view.width()].push_back({&place.view, {0, place.view.count()}, place.packed});
    }
  }
  for (const auto& [width, alike] : pieces) kernels_->unpack_all(alike);
}

// The two views may share memory, provided that each step's elements take up the same bytes in
// both.
void PackedOperands::copy_by_slabs(const View& from, const View& to, int64_t step) const {
  for (int64_t begin = 0; begin < from.count(); begin += step) {
    const Range range = Range{begin, begin + step}.clipped(from.count());
    kernels_->pack(from, range, slabs_);
    kernels_->unpack(slabs_, to, range);
  }
}

}  // namespace densecoll
