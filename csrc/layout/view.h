#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace densecoll {

// Every dimension kept in a view has at least two elements, and counts are 64-bit.
inline constexpr int kMaxDims = 63;

struct Dim {
  int64_t size;
  int64_t stride;  // In bytes, never negative.
  bool operator==(const Dim&) const = default;
};

// Elements [begin, end) of a wire order.
struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range clipped(int64_t count) const { return {std::min(begin, count), std::min(end, count)}; }
  Range shifted(int64_t by) const { return {begin + by, end + by}; }
};

// Strided memory that someone else owns. Its *wire order*, in which its elements are packed and
// sent, is row-major over dims().
class View {
 public:
  View() = default;
  // Takes torch's sizes and strides (in elements), and drops the dimensions of size 1.
  View(void* data, int width, std::span<const int64_t> sizes, std::span<const int64_t> strides);
  View(std::byte* data, int width, std::vector<Dim> dims);
  static View flat(void* data, int width, int64_t count);
  // The wire order of `head`, and then that of `tail`. Only the CPU's kernels take such a view.
  // Its dims() are the head's, so whatever reads them must go through parts() instead.
  static View joined(View head, View tail);

  std::byte* data() const { return data_; }
  int width() const { return width_; }
  int64_t count() const { return count_; }
  const std::vector<Dim>& dims() const { return dims_; }
  // The head and the tail of a joined view. Any other view has no parts.
  std::span<const View> parts() const { return parts_ ? *parts_ : std::span<const View>(); }

  // True when wire order is address order, with no gaps.
  bool contiguous() const { return contiguous_; }
  // Bytes from the start of the first element to the end of the last.
  int64_t extent() const;
  bool same_shape(const View& other) const;
  // True when both list the same addresses in the same order, whatever their shapes.
  bool same_elements(const View& other) const;

  // The dimensions from the largest stride to the smallest. Expanded ones come first.
  std::vector<int> storage_order() const;
  View permuted(std::span<const int> order) const;
  // A contiguous view in the shape of another that has the same count.
  View shaped_like(const View& other) const;
  // Makes this the view that starts `bytes` further on. It must not be joined.
  void move_by(int64_t bytes) {
    data_ = reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(data_) + bytes);
  }
  // The same wire order in the fewest dimensions.
  View fused() const;
  // The index-th of `pieces` equal ranges of the wire order, if that range is itself a view.
  std::optional<View> piece(int index, int pieces) const;

 private:
  std::byte* data_ = nullptr;
  int width_ = 1;
  int64_t count_ = 0;
  bool contiguous_ = true;
  std::vector<Dim> dims_;
  std::shared_ptr<const std::vector<View>> parts_;
};

// Writes the fewest dimensions that give the same wire order, and returns how many.
int fuse(std::span<const Dim> dims, Dim* fused);

}  // namespace densecoll
