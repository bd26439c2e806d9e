#include "engine/operands.h"

#include <algorithm>

#include "engine/algorithms/coalesced.h"
#include "layout/overlap.h"
#include "layout/suspects.h"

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

std::string both(const Operand& a, const Operand& b) {
  return to_string(std::min(a.index, b.index)) + " and " + to_string(std::max(a.index, b.index));
}

void check_outputs_apart(const Operand& a, const Operand& b) {
  refuse_overlap(overlap(*a.view, *b.view), [&] {
    return "passed outputs " + both(a, b) + " that overlap. Give each rank a tensor of its own.";
  });
}

std::vector<Operand> operands_of(const std::vector<View>& views, bool written) {
  std::vector<Operand> operands;
  operands.reserve(views.size());
  for (const View& view : views) operands.push_back({&view, written, operands.size()});
  return operands;
}

void check_length(const std::vector<View>& list, int size) {
  if (std::ssize(list) == size) return;
  throw Refusal("passed a list of " + to_string(list.size()) + " tensors, but the group has " +
                to_string(size) + " ranks.");
}

bool gathers(const Call& call) {
  return call.operation == Operation::kAllGather || call.operation == Operation::kGather;
}

// gather and scatter are an all_to_all in which only the root's row or column has elements.
void set_single(Call& call, View single, int size) {
  if (!is_pairwise(call.operation)) {
    call.single = Block(std::move(single));
    return;
  }
  if (!gathers(call)) std::swap(call.blocks, call.outgoing);
  call.blocks.resize(size);
  call.outgoing.resize(size);
  (gathers(call) ? call.outgoing : call.blocks)[call.root] = Block(std::move(single));
}

std::string single_side(const Call& call) {
  return gathers(call) ? "input" : "output";
}

std::string other_side(const Call& call) {
  return gathers(call) ? "output" : "input";
}

}  // namespace

void set_root(Call& call, int64_t root, int size) {
  if (root < 0 || root >= size) {
    throw Refusal("passed root " + to_string(root) + ", but the group has " + to_string(size) +
                  " ranks.");
  }
  call.root = static_cast<int>(root);
}

void set_tensor(Call& call, View tensor, bool written) {
  if (written) check_writable(tensor);
  call.blocks.emplace_back(std::move(tensor));
}

void set_input_and_output(Call& call, View input, View output) {
  if (!input.same_shape(output)) throw Refusal("passed an input and an output of two shapes.");
  if (!input.same_elements(output)) {
    refuse_overlap(overlap(input, output), [] {
      return std::string(
          "passed an input and an output that overlap. To work in place, pass one tensor as both.");
    });
    call.single = Block(std::move(input));
  }
  set_tensor(call, std::move(output), /*written=*/true);
}

void set_float32_parts(Call& call, uint8_t parts) {
  if (parts == 0) return;
  call.float32 = parts;
  for (Block& block : call.blocks) block.packed_width = call.dtype.width;
  // A reduce_scatter's output is written by the reduction, and never travels.
  if (call.has_single() && call.operation != Operation::kReduceScatter) {
    call.single.packed_width = call.dtype.width;
  }
}

void set_list(Call& call, View single, std::vector<View> list, int rank, int size) {
  check_length(list, size);
  if (list[rank].count() != single.count()) {
    throw Refusal("passed an " + single_side(call) + " of " + to_string(single.count()) +
                  " elements, but its own entry in the " + other_side(call) + " list has " +
                  to_string(list[rank].count()) + ".");
  }
  if (gathers(call)) {
    std::ranges::for_each(list, check_writable);
    for_each_suspect_pair(operands_of(list, true), check_outputs_apart);
  } else {
    check_writable(single);
  }
  call.in_place = single.same_elements(list[rank]);
  call.blocks.reserve(size);
  for (int peer = 0; peer < size; ++peer) {
    // In place, a scatter writes nothing new on its root.
    const bool harmless = peer == rank || call.operation == Operation::kScatter;
    if (!harmless || !call.in_place) check_apart(single, list[peer]);
    call.blocks.emplace_back(std::move(list[peer]));
  }
  set_single(call, std::move(single), size);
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
  set_single(call, std::move(single), size);
}

void set_off_root(Call& call, View single, int size) {
  if (!gathers(call)) check_writable(single);
  set_single(call, std::move(single), size);
}

void set_all_to_all(Call& call, std::vector<View> outputs, std::vector<View> inputs, int rank,
                    int size) {
  check_length(outputs, size);
  check_length(inputs, size);
  if (inputs[rank].count() != outputs[rank].count()) {
    throw Refusal("sends " + to_string(inputs[rank].count()) + " elements to itself, but expects " +
                  to_string(outputs[rank].count()) + ".");
  }
  std::ranges::for_each(outputs, check_writable);
  call.in_place = inputs[rank].same_elements(outputs[rank]);
  std::vector<Operand> operands = operands_of(outputs, true);
  for (const Operand& input : operands_of(inputs, false)) {
    if (!call.in_place || input.view != &inputs[rank]) operands.push_back(input);
  }
  for_each_suspect_pair(std::move(operands), [](const Operand& a, const Operand& b) {
    if (a.written && b.written) return check_outputs_apart(a, b);
    refuse_overlap(overlap(*a.view, *b.view), [] {
      return std::string(
          "passed an input and an output that overlap. Pass a clone() of the input.");
    });
  });
  call.blocks.reserve(size);
  call.outgoing.reserve(size);
  for (View& output : outputs) call.blocks.emplace_back(std::move(output));
  for (View& input : inputs) call.outgoing.emplace_back(std::move(input));
}

void set_parts(Call& call, std::vector<Call> parts) {
  std::vector<Operand> operands;
  for (size_t i = 0; i < parts.size(); ++i) {
    const bool scatters = parts[i].operation == Operation::kReduceScatter;
    operands.push_back({&parts[i].single.view, scatters, i});
    for (const Block& block : parts[i].blocks) operands.push_back({&block.view, !scatters, i});
  }
  for_each_suspect_pair(std::move(operands), [](const Operand& a, const Operand& b) {
    if (a.index == b.index) return;
    refuse_overlap(overlap(*a.view, *b.view), [&] {
      return "passed tensors " + both(a, b) + " that overlap. Make separate calls for them.";
    });
  });
  call.flat = !parts.empty() && parts[0].flat;
  call.manifest = coalesce(std::move(parts));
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
