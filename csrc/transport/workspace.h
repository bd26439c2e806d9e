#pragma once

#include <cstddef>
#include <cstdint>

namespace densecoll {

// Staging memory of a fixed size, lent from the front and taken back all at once. It is mapped on
// first use, and only the pages that have been lent become resident.
class Workspace {
 public:
  explicit Workspace(int64_t bytes) : bytes_(bytes) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  int64_t bytes() const { return bytes_; }
  std::byte* borrow(int64_t bytes);
  void release() { lent_ = 0; }

 private:
  const int64_t bytes_;
  int64_t lent_ = 0;
  std::byte* data_ = nullptr;
};

}  // namespace densecoll
