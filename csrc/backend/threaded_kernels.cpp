#include "backend/threaded_kernels.h"

#include <ATen/Parallel.h>

#include <map>
#include <mutex>

#include "base/arena.h"

#include "base/process.h"

namespace densecoll {
namespace {

// Copying this much within a core's cache takes as long as handing it to another thread.
constexpr int64_t kLeastBytesPerThread = 64 << 10;
// Parts are multiples of this many elements, so that they start on cache lines as the whole does.
constexpr int64_t kPartStep = 1 << 10;

class ThreadedKernels final : public Kernels {
 public:
  ThreadedKernels(const Kernels& serial, int cores) : serial_(serial), cores_(cores) {}

  void pack(const View& from, Range range, std::byte* to) const override {
    divide(from, range,
           [&](Range part, int64_t done) { serial_.pack(from, part, to + done * from.width()); });
  }
  void pack_all(std::span<const Piece> pieces) const override {
    for (const Piece& piece : pieces) {
      divide(*piece.view, piece.range, [&](Range part, int64_t done) {
        std::byte* const to = piece.packed + done * piece.view->width();
        serial_.pack_all({{{piece.view, part, to, piece.for_peer}}});
      });
    }
  }
  void unpack(const std::byte* from, const View& to, Range range) const override {
    divide(to, range,
           [&](Range part, int64_t done) { serial_.unpack(from + done * to.width(), to, part); });
  }

  void reduce(Reduction reduction, const Sources& sources, const View& to,
              Range range) const override {
    fold(&Kernels::reduce, reduction, sources, to, range);
  }
  void reduce_widened(Reduction reduction, const Sources& sources, const View& to,
                      Range range) const override {
    fold(&Kernels::reduce_widened, reduction, sources, to, range);
  }

  void pack_converted(Scalar half, std::span<const Piece> pieces) const override {
    convert(half, pieces, [&](const Piece& part) { serial_.pack_converted(half, {&part, 1}); });
  }
  void unpack_converted(Scalar half, std::span<const Piece> pieces, int divisor) const override {
    convert(half, pieces,
            [&](const Piece& part) { serial_.unpack_converted(half, {&part, 1}, divisor); });
  }

 private:
  // Calls run(part, the elements of the range before that part) on each thread.
  void divide(const View& view, Range range, const auto& run) const {
    const int64_t most = range.size() * view.width() / kLeastBytesPerThread;
    const int64_t team = most < 2 ? 1 : at::get_num_threads();
    if (team == 1 || team > cores_) return run(range, 0);
    const int64_t threads = std::min(most, team);
    const int64_t length = divided_up(range.size(), threads * kPartStep) * kPartStep;
    at::parallel_for(0, threads, 1, [&](int64_t first, int64_t last) {
      const Range part = Range{first * length, last * length}.clipped(range.size());
      run(part.shifted(range.begin), part.begin);
    });
  }

  void fold(decltype(&Kernels::reduce) kernel, Reduction reduction, const Sources& sources,
            const View& to, Range range) const {
    divide(to, range, [&](Range part, int64_t done) {
      if (done == 0) return (serial_.*kernel)(reduction, sources, to, part);
      std::vector<const std::byte*> data(sources.data.begin(), sources.data.end());
      for (const std::byte*& source : data) source += done * width(reduction.scalar);
      (serial_.*kernel)(reduction, {data, sources.factors, sources.divisor}, to, part);
    });
  }

  void convert(Scalar half, std::span<const Piece> pieces, const auto& run) const {
    for (const Piece& piece : pieces) {
      const int packed_width = piece.view->width() == width(half) ? sizeof(float) : width(half);
      divide(*piece.view, piece.range, [&](Range part, int64_t done) {
        run(Piece{piece.view, part, piece.packed + done * packed_width});
      });
    }
  }

  const Kernels& serial_;
  const int cores_;
};

struct AllThreadedKernels {
  std::mutex mutex;
  std::map<std::pair<const Kernels*, int>, ThreadedKernels> made;
};

}  // namespace

const Kernels& threaded_kernels(const Kernels& serial, int cores) {
  if (cores <= 1) return serial;
  auto& [mutex, made] = process_state<AllThreadedKernels>();
  const std::lock_guard lock(mutex);
  return made.try_emplace({&serial, cores}, serial, cores).first->second;
}

}  // namespace densecoll
