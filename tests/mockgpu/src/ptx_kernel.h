#pragma once

// A kernel as the interpreter holds it. Whatever goes wrong is thrown as a std::runtime_error.

#include <stdexcept>

#include "ptx.h"

namespace mockgpu {

using Value = uint64_t;               // What a register holds, whatever its type.
using Lanes = std::vector<uint16_t>;  // Threads of a block, in ascending order.

// The generic addresses of the parameters and of shared memory.
constexpr Value kParameters = 1ull << 60, kShared = 2ull << 60;

// The registers that every kernel has.
enum { kThreadIndex, kBlockIndex, kBlockSize };

// A block of threads while it runs.
struct Block {
  // Who has used a byte of shared memory since the last barrier.
  struct Use {
    static constexpr int kNobody = -1, kSeveral = -2;
    int writer = kNobody, reader = kNobody;
  };

  // A register's value in each thread.
  Value* row(int index) const { return registers + index * threads; }
  // Checks an access, and gives its bytes.
  char* locate(Value address, size_t bytes, bool writes, int lane);

  const size_t threads;
  const int device;
  Value* const registers;
  Accesses& accesses;
  std::string parameters, shared;
  std::vector<Use> uses;
  Allocation last_used = {};
};

struct Instruction {
  enum Flow { kPlain, kBranch, kBarrier, kReturn };
  using Run = std::function<void(Block&, const Lanes&)>;

  std::string_view text;
  Flow flow = kPlain;
  int guard = -1;  // The predicate's register, if there is one.
  bool negated = false;
  int target = 0;
  Run run = {};
};

struct Kernel {
  // The index of a register. A constant or a symbol is a register that is set at the launch.
  int row(std::string_view word);

  std::string name, body;
  std::vector<size_t> parameter_sizes;
  std::map<std::string, Value, std::less<>> symbols;
  std::map<std::string_view, int> labels;
  std::map<std::string, int, std::less<>> rows{
      {"%tid.x", kThreadIndex}, {"%ctaid.x", kBlockIndex}, {"%ntid.x", kBlockSize}};
  std::map<int, Value> constants;
  std::vector<Instruction> code;
  unsigned most_threads = 1024;
};

Instruction decode(Kernel& kernel, std::string_view text);

std::vector<std::string_view> split(std::string_view text, std::string_view separators);

inline std::runtime_error lacking(std::string_view what) {
  return std::runtime_error("the mock lacks " + std::string(what));
}

// Each parameter begins at a multiple of 16 bytes.
inline size_t next_parameter(size_t offset) {
  return (offset + 15) & -16;
}

}  // namespace mockgpu
