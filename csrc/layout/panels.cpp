#include "layout/panels.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace densecoll {
namespace {

// Beyond this length, a run gains too little to be worth staging a contiguous tensor for.
constexpr int64_t kUsefulRunBytes = 256;

// The elements along the side of a square chunk, rounded down to a power of two.
int64_t side_of(WireChunk chunk) {
  const auto side = static_cast<uint64_t>(std::sqrt(chunk.bytes / chunk.width));
  return std::bit_floor(std::max(side, uint64_t{1}));
}

// How many indices of each dimension lie in the first run of `length` elements of an order.
std::vector<int64_t> first_run(const View& view, std::span<const int> order, int64_t length) {
  std::vector<int64_t> indices(order.size(), 1);
  for (auto d = order.rbegin(); d != order.rend() && length > 1; ++d) {
    indices[*d] = std::min(view.dims()[*d].size, length);
    length = (length + indices[*d] - 1) / indices[*d];
  }
  return indices;
}

}  // namespace

int64_t reach_of_run(const View& view, std::span<const int> wire, std::span<const int> stored,
                     WireChunk chunk) {
  const int64_t length = std::min(kUsefulRunBytes / chunk.width, side_of(chunk));
  const std::vector<int64_t> run = first_run(view, stored, length);
  int64_t reach = chunk.width;
  int64_t step = chunk.width;
  for (auto d = wire.rbegin(); d != wire.rend(); ++d) {
    reach += (run[*d] - 1) * step;
    step *= view.dims()[*d].size;
  }
  return reach;
}

View in_panels(const View& view, std::span<const int> along, std::span<const int> across,
               WireChunk chunk) {
  const std::vector<int64_t> panel = first_run(view, along, side_of(chunk));
  // Only the outermost dimension of the run is cut, so only that one can leave a narrower panel.
  std::vector<Dim> whole, rest;
  int64_t rest_offset = 0;
  for (int d : across) {
    const Dim dim = view.dims()[d];
    const int64_t panels = dim.size / panel[d];
    const bool leaves_rest = dim.size % panel[d] != 0;
    whole.push_back({panels, panel[d] * dim.stride});
    if (leaves_rest) {
      rest_offset = panels * panel[d] * dim.stride;
    } else {
      rest.push_back(whole.back());
    }
  }
  bool has_rest = false;
  for (int d : along) {
    const Dim dim = view.dims()[d];
    const int64_t left = dim.size % panel[d];
    whole.push_back({panel[d], dim.stride});
    rest.push_back({left > 0 ? left : panel[d], dim.stride});
    has_rest = has_rest || left > 0;
  }
  return View::joined(
      View(view.data(), view.width(), std::move(whole)),
      has_rest ? View(view.data() + rest_offset, view.width(), std::move(rest)) : View());
}

}  // namespace densecoll
