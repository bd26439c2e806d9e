#pragma once

// What all parts of the mock share. One mutex guards every part's state: each API call and each
// step of a stream's operation holds it.
//
// A process that has only imported torch may fork, so nothing reads a variable, opens a file or
// starts a thread before its first use. No state is destroyed, since torch calls CUDA at exit.

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace mockgpu {

using Time = std::chrono::steady_clock::time_point;
using Lock = std::unique_lock<std::mutex>;

struct Machine {
  std::mutex mutex;
  std::map<std::string, long, std::less<>> counts;
  std::vector<std::string> faults;  // Those that no test has taken.
  std::string ignored;              // The CUDA call that does nothing, if any.
};
Machine& machine();

void count(std::string_view name, long amount = 1);

// Reports what a GPU would crash on, or get wrong. The program goes on.
void fault(const std::string& what);

// An API call holds the mutex, and is counted under its function's name.
struct Call : Lock {
  explicit Call(std::string_view name = __builtin_FUNCTION()) : Lock(machine().mutex) {
    count(name);
  }
};

inline Time now() {
  return std::chrono::steady_clock::now();
}

inline uintptr_t address_of(const void* data) {
  return reinterpret_cast<uintptr_t>(data);
}

long setting(const char* name, long otherwise);

// The folder, in memory, that the processes of one run share.
std::string shared_folder();

// The numbers in CUDA_VISIBLE_DEVICES.
const std::vector<int>& visible_devices();

// Keeps the text for the Python module, until this thread's next use.
const char* returned(std::string text);

}  // namespace mockgpu
