// Runs a kernel. A block's threads run in step, those at the lowest instruction first.

#include <algorithm>
#include <numeric>

#include "ptx_kernel.h"

namespace mockgpu {
namespace {

using std::runtime_error, std::string;

constexpr size_t kMostParameterBytes = 32764, kMostSharedBytes = 48 << 10;

void note_use(Block::Use& use, bool writes, int lane) {
  const auto is_other = [&](int user) { return user != use.kNobody && user != lane; };
  if (is_other(use.writer) || (writes && is_other(use.reader))) {
    throw runtime_error("a race in shared memory");
  }
  if (writes) {
    use.writer = lane;
  } else {
    use.reader = is_other(use.reader) ? use.kSeveral : lane;
  }
}

void add_lanes(Lanes& lanes, const Lanes& more) {
  const auto middle = lanes.insert(lanes.end(), more.begin(), more.end());
  std::inplace_merge(lanes.begin(), middle, lanes.end());
}

using Positions = std::map<size_t, Lanes>;  // The threads at each instruction.

// Runs the threads that are furthest behind, until they branch, return or reach a barrier.
void run_stretch(const Kernel& kernel, Block& block, Positions& ready, Positions& at_barrier) {
  size_t at = ready.begin()->first;
  for (Lanes lanes, taken, others;; ++at) {
    if (!ready.empty() && ready.begin()->first == at) {
      add_lanes(lanes, ready.extract(ready.begin()).mapped());
    }
    const Instruction& next = kernel.code[at];
    taken.clear();
    others.clear();
    if (next.guard >= 0) {
      const Value* const guard = block.row(next.guard);
      for (int lane : lanes) ((guard[lane] & 1) != next.negated ? taken : others).push_back(lane);
    }
    const Lanes& active = next.guard < 0 ? lanes : taken;
    if (active.empty()) continue;
    if (next.flow == Instruction::kPlain) {
      try {
        next.run(block, active);
      } catch (const runtime_error& error) {
        throw runtime_error(error.what() + (" at " + string(next.text)));
      }
      continue;
    }
    if (next.flow == Instruction::kBranch) add_lanes(ready[next.target], active);
    if (next.flow == Instruction::kBarrier) add_lanes(at_barrier[at + 1], active);
    if (!others.empty()) add_lanes(ready[at + 1], others);
    return;
  }
}

void run_block(const Kernel& kernel, Block& block) {
  Positions ready{{0, Lanes(block.threads)}}, at_barrier;
  std::iota(ready[0].begin(), ready[0].end(), 0);
  for (; !ready.empty(); ready.swap(at_barrier)) {
    std::ranges::fill(block.uses, Block::Use{});
    while (!ready.empty()) run_stretch(kernel, block, ready, at_barrier);
    if (at_barrier.size() > 1) throw runtime_error("threads at different barriers");
  }
}

void run_grid(const Kernel& kernel, const Shape& shape, const string& parameters, int device,
              Accesses& accesses) {
  static auto& registers = *new std::vector<Value>;
  const size_t threads = shape.threads[0];
  registers.resize(std::max(registers.size(), kernel.rows.size() * threads), 0xDEADBEEFDEADBEEF);
  Block block{threads, device, registers.data(), accesses, parameters, {}, {}};
  block.uses.resize(shape.shared_bytes);
  for (const auto& [row, value] : kernel.constants) std::fill_n(block.row(row), threads, value);
  std::iota(block.row(kThreadIndex), block.row(kThreadIndex) + threads, 0);
  std::fill_n(block.row(kBlockSize), threads, threads);
  // The blocks run backwards, since a GPU promises no order.
  for (unsigned index = shape.blocks[0]; index-- > 0;) {
    std::fill_n(block.row(kBlockIndex), threads, index);
    block.shared.assign(shape.shared_bytes, '\xA5');
    run_block(kernel, block);
  }
}

bool fits(const Kernel& kernel, const Shape& shape) {
  const bool is_flat = shape.blocks[1] == 1 && shape.blocks[2] == 1 && shape.threads[1] == 1 &&
                       shape.threads[2] == 1;
  return is_flat && shape.blocks[0] > 0 && shape.blocks[0] < 1u << 31 && shape.threads[0] > 0 &&
         shape.threads[0] <= kernel.most_threads && shape.shared_bytes <= kMostSharedBytes;
}

}  // namespace

char* Block::locate(Value address, size_t bytes, bool writes, int lane) {
  if (address & (bytes - 1)) throw runtime_error("a misaligned access");
  if (address >> 60 == kParameters >> 60) {
    address -= kParameters;
    if (writes || address + bytes > parameters.size()) {
      throw runtime_error("a bad access to the parameters");
    }
    return &parameters[address];
  }
  if (address >> 60 == kShared >> 60) {
    address -= kShared;
    if (address + bytes > shared.size()) throw runtime_error("an access beyond shared memory");
    for (size_t i = 0; i < bytes; ++i) note_use(uses[address + i], writes, lane);
    return &shared[address];
  }
  if (address < last_used.begin || address + bytes > last_used.end) {
    const Allocation* const found = allocation_at(address);
    if (!found || address + bytes > found->end) {
      throw runtime_error("an access outside any allocation");
    }
    if (found->device != device && !found->is_on_host()) {
      throw runtime_error("an access to another device");
    }
    last_used = *found;
  }
  accesses.note(address, bytes, writes);
  return backing(address);
}

Action prepare_launch(const Kernel& kernel, const Shape& shape, void** arguments, int device) {
  string parameters;
  for (size_t size : kernel.parameter_sizes) {
    parameters.resize(next_parameter(parameters.size()));
    parameters.append(static_cast<const char*>(*arguments++), size);
  }
  if (parameters.size() > kMostParameterBytes || !fits(kernel, shape)) {
    fault("a launch beyond the limits, of " + kernel.name);
    return nullptr;
  }
  return [=, &kernel](Accesses& accesses) {
    try {
      run_grid(kernel, shape, parameters, device, accesses);
    } catch (const runtime_error& error) {
      fault(error.what() + (" in " + kernel.name));
    }
  };
}

}  // namespace mockgpu
