#include "machine.h"

#include <execinfo.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <sstream>
#include <utility>

namespace mockgpu {
namespace {

constexpr size_t kMostFaults = 20;

// The file by which the run script and pytest learn of this process's faults.
std::string fault_file() {
  const char* const folder = getenv("MOCKGPU_FAULTS");
  return folder ? folder + ("/" + std::to_string(getpid())) : "";
}

}  // namespace

Machine& machine() {
  static Machine* const one = new Machine;
  return *one;
}

void count(std::string_view name, long amount) {
  auto& counts = machine().counts;
  auto found = counts.find(name);
  if (found == counts.end()) found = counts.emplace(name, 0).first;
  found->second += amount;
}

void fault(const std::string& what) {
  count("faults");
  if (machine().faults.size() == kMostFaults) return;
  machine().faults.push_back(what);
  fprintf(stderr, "mockgpu: FAULT in process %d: %s\n", getpid(), what.c_str());
  std::ofstream(fault_file(), std::ios::app) << what << '\n';
  if (!setting("MOCKGPU_ABORT", 0)) return;
  void* frames[32];
  backtrace_symbols_fd(frames, backtrace(frames, std::size(frames)), STDERR_FILENO);
  abort();
}

long setting(const char* name, long otherwise) {
  const char* const text = getenv(name);
  return text && *text ? atol(text) : otherwise;
}

std::string shared_folder() {
  if (const char* const folder = getenv("MOCKGPU_TMP")) return folder;
  fputs("mockgpu: MOCKGPU_TMP is not set. Start the program with tests/mockgpu/run.\n", stderr);
  abort();
}

const std::vector<int>& visible_devices() {
  static const std::vector<int>& devices = *[] {
    const char* const variable = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream listed(variable ? variable : "0,1,2,3");
    auto* const found = new std::vector<int>;
    for (int index; listed >> index; listed.ignore()) found->push_back(index);
    return found;
  }();
  return devices;
}

const char* returned(std::string text) {
  static thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

extern "C" {

const char* mockgpu_counts() {
  const Lock lock(machine().mutex);
  std::string text;
  for (const auto& [name, amount] : machine().counts) {
    text += name + "\t" + std::to_string(amount) + "\n";
  }
  return returned(text);
}

const char* mockgpu_take_faults() {
  const Lock lock(machine().mutex);
  std::string text;
  for (const std::string& what : std::exchange(machine().faults, {})) text += what + "\n";
  if (!text.empty()) unlink(fault_file().c_str());
  return returned(text);
}

void mockgpu_ignore(const char* name) {
  const Lock lock(machine().mutex);
  machine().ignored = name;
}

// The Makefile sends here each function of the real libraries that the mock does not define.
int mockgpu_lacks(const char* name, int error) {
  const Lock lock(machine().mutex);
  fault(std::string("the mock lacks ") + name);
  return error;
}

}  // extern "C"
}  // namespace mockgpu
