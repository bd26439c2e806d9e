#pragma once

// Device memory. A device address is never mapped, so the host faults on it, and is never used
// twice. The bytes lie elsewhere, in one sparse file that other processes can map.

#include <utility>

#include "machine.h"

namespace mockgpu {

struct Allocation {
  enum Kind {
    kPlain,     // From cudaMalloc. CUDA IPC exports only these.
    kPooled,    // From cudaMallocAsync, or one piece of an expandable segment.
    kImported,  // Another process's.
    kPinned,
    kManaged,
  };
  uintptr_t begin = 0, end = 0;
  int device = 0;
  Kind kind = kPlain;

  size_t bytes() const { return end - begin; }
  bool is_on_host() const { return kind == kPinned || kind == kManaged; }
};

const Allocation* allocation_at(uintptr_t address);

size_t device_capacity();
size_t free_bytes(int device);
bool is_full();  // Whether a test has made every allocation fail.

// Ranges begin at multiples of 2 MiB, each at the first one after the range before.
uintptr_t reserve_addresses(size_t bytes);

// Returns false if there is no room.
bool add_allocation(const Allocation& allocation);
void remove_allocation(uintptr_t begin);

// Where the mock itself reads and writes an address.
char* backing(uintptr_t address);

// What another process needs to map an allocation. It fits in a cudaIpcMemHandle_t.
struct Export {
  int process, file;
  size_t offset, bytes;
};
Export export_allocation(const Allocation& allocation);
// Returns 0 if the exporter has gone.
uintptr_t import_allocation(const Export& exported, int device);

// The bytes that an operation has read and written.
class Accesses {
 public:
  void note(uintptr_t begin, size_t bytes, bool writes);
  // Notes the access and gives its backing, or reports a fault and gives null.
  char* touch(const void* data, size_t bytes, bool writes, const std::string& who);

  // Sorts the ranges, as conflicts_with() needs.
  void normalize();
  // Whether the two share a byte that one of them writes.
  bool conflicts_with(const Accesses& other) const;
  bool empty() const { return read_.empty() && written_.empty(); }

 private:
  using Ranges = std::vector<std::pair<uintptr_t, uintptr_t>>;
  static bool overlap(const Ranges& first, const Ranges& second);

  Ranges read_, written_;
};

}  // namespace mockgpu
