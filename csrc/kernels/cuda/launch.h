#pragma once

#include "kernels/cuda/table.h"

namespace densecoll::cuda {

inline constexpr int64_t kMaxBlocks = 0x7FFFFFFF;

struct Launch {
  const std::byte* table;  // kLargeTableBytes may be read here, of which table_bytes matter.
  int table_bytes;
  uint32_t blocks;
  int shared_bytes;
};

// Launches a table's kernel, on a GPU or on the tests' emulation of one.
class Launcher {
 public:
  virtual ~Launcher() = default;

  // kPortableTableBytes or kLargeTableBytes.
  virtual int table_limit() const = 0;
  // Keeps no reference to the table.
  virtual void launch(const Launch& launch) const = 0;
};

}  // namespace densecoll::cuda
