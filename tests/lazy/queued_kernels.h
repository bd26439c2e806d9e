#pragma once

#include <thread>

#include "kernels/cpu/cpu_kernels.h"
#include "torch_device.h"

namespace lazy {

using namespace densecoll;

inline std::atomic<int64_t> launches{0};

// What goes wrong at a launch, once that many more have gone well.
enum class Fault { kError, kEndlessKernel, kLaunchBlocks };
inline std::atomic<Fault> fault;
inline std::atomic<int> launches_before_fault{-1};

// The CPU's kernels, queued. The CUDA kernels are compared with those in tests/native.
class QueuedKernels final : public Kernels {
 public:
  explicit QueuedKernels(c10::Stream stream) : stream_(stream) {}

  void pack(const View& from, Range range, std::byte* to) const override {
    pack_all({{{&from, range, to}}});
  }
  void unpack(const std::byte* from, const View& to, Range range) const override {
    unpack_all({{{&to, range, const_cast<std::byte*>(from)}}});
  }
  void pack_all(std::span<const Piece> pieces) const override {
    copy(pieces, /*converts=*/false, [](auto piece) { real().pack_all(piece); });
  }
  void unpack_all(std::span<const Piece> pieces) const override {
    copy(pieces, /*converts=*/false, [](auto piece) { real().unpack_all(piece); });
  }
  void pack_converted(Scalar half, std::span<const Piece> pieces) const override {
    copy(pieces, /*converts=*/true, [=](auto piece) { real().pack_converted(half, piece); });
  }
  void unpack_converted(Scalar half, std::span<const Piece> pieces, int divisor) const override {
    copy(pieces, /*converts=*/true,
         [=](auto piece) { real().unpack_converted(half, piece, divisor); });
  }

  void reduce(Reduction reduction, const Sources& sources, const View& to,
              Range range) const override {
    fold(reduction, sources, to, range, &Kernels::reduce);
  }
  void reduce_widened(Reduction reduction, const Sources& sources, const View& to,
                      Range range) const override {
    fold(reduction, sources, to, range, &Kernels::reduce_widened);
  }

 private:
  static const Kernels& real() { return cpu_kernels("portable"); }

  static void check(const View& view, Range range, const std::byte* packed, bool converts) {
    const int width = !converts ? view.width() : view.width() == 2 ? 4 : 2;
    Machine::get().check_reachable(view.data(), view.extent());
    Machine::get().check_reachable(packed, range.size() * width);
  }

  void fold(Reduction reduction, const Sources& sources, const View& to, Range range,
            decltype(&Kernels::reduce) how) const {
    if (range.empty()) return;
    for (const std::byte* source : sources.data) check(to, range, source, how != &Kernels::reduce);
    launch([=, data = std::vector(sources.data.begin(), sources.data.end()),
            factors = std::vector(sources.factors.begin(), sources.factors.end()),
            divisor = sources.divisor] {
      (real().*how)(reduction, {data, factors, divisor}, to, range);
    });
  }

  void copy(std::span<const Piece> pieces, bool converts,
            std::function<void(std::span<const Piece>)> how) const {
    std::vector<std::pair<View, Piece>> copies;
    for (const Piece& piece : pieces) {
      if (piece.range.empty()) continue;
      check(*piece.view, piece.range, piece.packed, converts);
      copies.emplace_back(*piece.view, piece);
    }
    if (copies.empty()) return;
    launch([=] {
      for (const auto& [view, piece] : copies) how({{{&view, piece.range, piece.packed}}});
    });
  }

  void launch(Work work) const {
    TORCH_CHECK(current_device == stream_.device_index(), "launched from another device");
    ++launches;
    if (launches_before_fault >= 0 && launches_before_fault-- == 0) {
      if (fault == Fault::kError) throw std::runtime_error("cudaLaunchKernel failed.");
      const Point held = Machine::get().hold(stream_.id());
      // A launch blocks when the driver's queue is full.
      while (fault == Fault::kLaunchBlocks && !Machine::get().run_to(held)) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
    Machine::get().enqueue(stream_.id(), std::move(work));
  }

  const c10::Stream stream_;
};

}  // namespace lazy
