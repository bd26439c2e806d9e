#include "memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace mockgpu {
namespace {

constexpr size_t kSpace = size_t{1} << 43, kAlignment = 2 << 20;
constexpr int kUnmapped = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
// New memory begins with this much junk. Filling all of it would make the file dense.
constexpr size_t kJunkBytes = 4 << 20;

auto& allocations = *new std::map<uintptr_t, Allocation>;
auto& used_bytes = *new std::map<int, size_t>;
bool full = false;

size_t aligned(size_t bytes) {
  return (bytes + kAlignment - 1) & -kAlignment;
}

// The first device address. Their backing follows them, kSpace higher.
uintptr_t space() {
  static const uintptr_t start =
      aligned(address_of(mmap(nullptr, 2 * kSpace + kAlignment, PROT_NONE, kUnmapped, -1, 0)));
  return start;
}

int memory_file() {
  static const int file = [] {
    const int made = memfd_create("mockgpu", MFD_CLOEXEC);
    if (made < 0 || ftruncate(made, kSpace) != 0) fault("no file for the device's memory");
    return made;
  }();
  return file;
}

bool map(uintptr_t address, size_t bytes, int file, size_t offset) {
  return mmap(backing(address), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
              offset) != MAP_FAILED;
}

}  // namespace

const Allocation* allocation_at(uintptr_t address) {
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  const Allocation& before = std::prev(next)->second;
  return address < before.end ? &before : nullptr;
}

size_t device_capacity() {
  static const size_t capacity = setting("MOCKGPU_MEMORY_MB", 4096) << 20;
  return capacity;
}

size_t free_bytes(int device) {
  return full ? 0 : device_capacity() - used_bytes[device];
}

bool is_full() {
  return full;
}

uintptr_t reserve_addresses(size_t bytes) {
  static uintptr_t next = space();
  return std::exchange(next, next + aligned(bytes));
}

bool add_allocation(const Allocation& allocation) {
  if (!allocation.is_on_host()) {
    const size_t bytes = allocation.bytes();
    if (bytes > free_bytes(allocation.device)) return false;
    if (!map(allocation.begin, bytes, memory_file(), allocation.begin - space())) return false;
    used_bytes[allocation.device] += bytes;
    memset(backing(allocation.begin), 0xA5, std::min(bytes, kJunkBytes));
  }
  allocations[allocation.begin] = allocation;
  return true;
}

void remove_allocation(uintptr_t begin) {
  const Allocation gone = allocations.extract(begin).mapped();
  if (gone.is_on_host()) return;
  mmap(backing(begin), gone.bytes(), PROT_NONE, kUnmapped | MAP_FIXED, -1, 0);
  if (gone.kind == Allocation::kImported) return;
  used_bytes[gone.device] -= gone.bytes();
  fallocate(memory_file(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, begin - space(),
            aligned(gone.bytes()));
}

char* backing(uintptr_t address) {
  static const size_t shift = setting("MOCKGPU_UNIFIED", 0) ? 0 : kSpace;
  return reinterpret_cast<char*>(address - space() < kSpace ? address + shift : address);
}

Export export_allocation(const Allocation& allocation) {
  return {getpid(), memory_file(), allocation.begin - space(), allocation.bytes()};
}

uintptr_t import_allocation(const Export& exported, int device) {
  const std::string path =
      "/proc/" + std::to_string(exported.process) + "/fd/" + std::to_string(exported.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return 0;
  // The extra byte leaves a gap, so an access beyond the end finds no neighbour.
  const uintptr_t begin = reserve_addresses(exported.bytes + 1);
  const bool mapped = map(begin, exported.bytes, file, exported.offset);
  close(file);
  if (!mapped) return 0;
  allocations[begin] = {begin, begin + exported.bytes, device, Allocation::kImported};
  return begin;
}

void Accesses::note(uintptr_t begin, size_t bytes, bool writes) {
  if (bytes == 0) return;
  Ranges& ranges = writes ? written_ : read_;
  // A kernel's threads mostly continue one of the last few ranges.
  for (size_t i = ranges.size(); i-- > 0 && ranges.size() - i <= 16;) {
    if (ranges[i].second != begin) continue;
    ranges[i].second += bytes;
    return;
  }
  ranges.emplace_back(begin, begin + bytes);
}

char* Accesses::touch(const void* data, size_t bytes, bool writes, const std::string& who) {
  const uintptr_t begin = address_of(data);
  for (uintptr_t at = begin; at < begin + bytes;) {
    const Allocation* const found = allocation_at(at);
    if (!found) {
      fault(who + (writes ? " writes" : " reads") + " outside any allocation");
      return nullptr;
    }
    at = found->end;
  }
  note(begin, bytes, writes);
  return backing(begin);
}

void Accesses::normalize() {
  for (Ranges* ranges : {&read_, &written_}) {
    std::ranges::sort(*ranges);
    Ranges merged;
    for (const auto& range : *ranges) {
      if (merged.empty() || range.first > merged.back().second) merged.push_back(range);
      merged.back().second = std::max(merged.back().second, range.second);
    }
    *ranges = std::move(merged);
  }
}

bool Accesses::conflicts_with(const Accesses& other) const {
  return overlap(written_, other.written_) || overlap(written_, other.read_) ||
         overlap(read_, other.written_);
}

bool Accesses::overlap(const Ranges& first, const Ranges& second) {
  for (auto a = first.begin(), b = second.begin(); a != first.end() && b != second.end();) {
    if (a->first < b->second && b->first < a->second) return true;
    ++(a->second <= b->first ? a : b);
  }
  return false;
}

extern "C" {

char* mockgpu_backing(uintptr_t address) {
  return backing(address);
}

void mockgpu_set_full(bool on) {
  const Lock lock(machine().mutex);
  full = on;
}

}  // extern "C"
}  // namespace mockgpu
