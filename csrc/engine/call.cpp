#include "engine/call.h"

#include <algorithm>

namespace densecoll {

std::string_view name(Operation operation) {
  static constexpr std::array kNames{"all_gather",
                                     "reduce_scatter",
                                     "all_reduce",
                                     "broadcast",
                                     "barrier",
                                     "reduce",
                                     "gather",
                                     "scatter",
                                     "all_to_all",
                                     "all_gather_coalesced",
                                     "reduce_scatter_coalesced",
                                     "all_reduce_coalesced",
                                     "sparse all_reduce",
                                     "send",
                                     "recv"};
  const auto index = static_cast<size_t>(operation);
  return index < kNames.size() ? kNames[index] : "an unknown operation";
}

std::string_view text(const std::array<char, 16>& name) {
  return {name.begin(), std::ranges::find(name, '\0')};
}

Call part_of(const Call& whole, Operation operation) {
  Call part;
  part.operation = operation;
  part.dtype = whole.dtype;
  part.op = whole.op;
  part.factor = whole.factor;
  part.on_gpu = whole.on_gpu;
  return part;
}

}  // namespace densecoll
