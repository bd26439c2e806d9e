#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "base/traffic.h"
#include "device/stream_workspace.h"
#include "kernels/reduction.h"
#include "layout/view.h"

namespace densecoll {

// Gives a call on NCCL a contiguous tensor in place of each strided one, so that this rank makes
// the very call that a contiguous peer makes. One thread may use it, with the call's stream
// current.
//
// The strided tensors are packed into staging. If together they exceed the workspace, a dense one
// that the call writes is instead permuted in its own memory, a few slabs at a time.
class PackedOperands {
 public:
  struct Operand {
    at::Tensor tensor;
    bool is_read;
    bool is_written;
    // If set, the packed form is that part of another operand's, and NCCL works in place. It then
    // has that operand's dtype, to which float32 is rounded.
    std::optional<size_t> within{};
    int part = 0;
  };

  // Allocates, and queues the packing. If memory runs out, nothing has been written.
  PackedOperands(std::vector<Operand> operands, StreamWorkspace& workspace, int64_t workspace_bytes,
                 Traffic& traffic);

  size_t size() const { return operands_.size(); }
  // The contiguous tensors for a range of the operands. They own no staging.
  std::vector<at::Tensor> tensors(size_t begin, size_t end) const;
  // Queues the kernels that move the results into the written tensors.
  void unpack() const;

 private:
  struct Place {
    View view;
    std::byte* packed = nullptr;
    const std::byte* allocation = nullptr;  // That holds `packed`.
    int64_t permuted_count = 0;  // The elements to permute at a time, or 0 if it is not permuted.

    bool is_own_memory() const { return view.contiguous() && packed == view.data(); }
    View packed_view() const { return View::flat(packed, view.width(), view.count()); }
  };

  void allocate(StreamWorkspace& workspace, int64_t workspace_bytes);
  void pack() const;
  void copy_by_slabs(const View& from, const View& to, int64_t step) const;

  const std::vector<Operand> operands_;
  const std::unique_ptr<Kernels> kernels_;
  Traffic& traffic_;
  std::vector<Place> places_;
  std::byte* slabs_ = nullptr;  // Staging for copy_by_slabs().
};

}  // namespace densecoll
