#include "engine/call.h"

#include <algorithm>
#include <numeric>

#include "layout/overlap.h"

namespace densecoll {
namespace {

using std::to_string;

void refuse_overlap(Overlap found, const auto& describe) {
  if (found == Overlap::kNo) return;
  throw Refusal(describe() + (found == Overlap::kUndecided
                                  ? " (The strides are too intricate to rule that out.)"
                                  : ""));
}

void check_writable(const View& output) {
  refuse_overlap(self_overlap(output), [] {
    return std::string(
        "passed an output that overlaps itself, as an expanded tensor does. Pass a clone() of it.");
  });
}

void check_apart(const View& single, const View& other) {
  refuse_overlap(overlap(single, other), [] {
    return std::string(
        "passed an input and an output that overlap. To work in place, the single tensor must be "
        "exactly this rank's part of the other side; otherwise pass a clone() of the input.");
  });
}

// Sorted by address, so that only outputs whose address ranges cross are compared.
void check_outputs_apart(const std::vector<View>& outputs) {
  std::vector<size_t> order(outputs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return outputs[i].data(); });
  for (auto a = order.begin(); a != order.end(); ++a) {
    const std::byte* const end = outputs[*a].data() + outputs[*a].extent();
    for (auto b = a + 1; b != order.end() && outputs[*b].data() < end; ++b) {
      refuse_overlap(overlap(outputs[*a], outputs[*b]), [&] {
        return "passed outputs " + to_string(std::min(*a, *b)) + " and " +
               to_string(std::max(*a, *b)) + " that overlap. Give each rank a tensor of its own.";
      });
    }
  }
}

bool gathers(const Call& call) {
  return call.operation == Operation::kAllGather;
}

std::string single_side(const Call& call) {
  return gathers(call) ? "input" : "output";
}

std::string other_side(const Call& call) {
  return gathers(call) ? "output" : "input";
}

}  // namespace

std::string_view name(Operation operation) {
  static constexpr std::array kNames{"all_gather", "reduce_scatter", "all_reduce", "broadcast",
                                     "barrier"};
  const auto index = static_cast<size_t>(operation);
  return index < kNames.size() ? kNames[index] : "an unknown operation";
}

std::string_view text(const std::array<char, 16>& name) {
  return {name.begin(), std::ranges::find(name, '\0')};
}

void set_tensor(Call& call, View tensor, bool written) {
  if (written) check_writable(tensor);
  call.blocks.emplace_back(std::move(tensor));
}

void set_list(Call& call, View single, std::vector<View> list, int rank, int size) {
  if (std::ssize(list) != size) {
    throw Refusal("passed a list of " + to_string(list.size()) + " tensors, but the group has " +
                  to_string(size) + " ranks.");
  }
  if (list[rank].count() != single.count()) {
    throw Refusal("passed an " + single_side(call) + " of " + to_string(single.count()) +
                  " elements, but its own entry in the " + other_side(call) + " list has " +
                  to_string(list[rank].count()) + ".");
  }
  if (gathers(call)) {
    std::ranges::for_each(list, check_writable);
    check_outputs_apart(list);
  } else {
    check_writable(single);
  }
  call.in_place = single.same_elements(list[rank]);
  call.blocks.reserve(size);
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank || !call.in_place) check_apart(single, list[peer]);
    call.blocks.emplace_back(std::move(list[peer]));
  }
  call.single = Block(std::move(single));
}

void set_flat(Call& call, View single, const View& flat, int rank, int size) {
  const int64_t count = single.count();
  if (flat.count() != count * size) {
    throw Refusal("passed an " + single_side(call) + " of " + to_string(count) +
                  " elements, so with " + to_string(size) + " ranks the " + other_side(call) +
                  " needs " + to_string(count * size) + ", but it has " + to_string(flat.count()) +
                  ".");
  }
  call.blocks.reserve(size);
  for (int peer = 0; peer < size; ++peer) {
    std::optional<View> piece = flat.piece(peer, size);
    call.blocks.push_back(piece ? Block(*std::move(piece))
                                : Block(flat, {peer * count, (peer + 1) * count}));
  }
  call.flat = true;
  call.in_place = single.same_elements(call.blocks[rank].view);
  check_writable(gathers(call) || call.in_place ? flat : single);
  if (!call.in_place) check_apart(single, flat);
  call.single = Block(std::move(single));
}

void set_reduction(Call& call, ReduceOp op, double factor) {
  call.op = op;
  call.factor = factor;
  if (!meaningful(call.reduction())) {
    throw Refusal("asked for " + std::string(name(op)) + ", which means nothing on " +
                  std::string(text(call.dtype.name)) + ".");
  }
}

}  // namespace densecoll
