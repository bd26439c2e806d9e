#pragma once

// Ranks as threads. They share one mapping, so that ThreadSanitizer sees every access to a slot.

#include <cstring>
#include <numeric>
#include <thread>

#include "kernels/kernels.h"
#include "transport/shm/shm_connection.h"

namespace densecoll::test {

using namespace std::chrono_literals;
using shm::Reads;

using Numbers = std::vector<uint32_t>;

// For views of one dimension of uint32. The real kernels take minutes to instrument.
struct PlainKernels final : Kernels {
  // Unless the weight is 1, a reduction's result shows the order of its operands.
  explicit PlainKernels(uint32_t weight) : weight(weight) {}
  const uint32_t weight;

  static std::byte* at(const View& view, int64_t i) {
    return view.data() + (view.dims().empty() ? 0 : i * view.dims()[0].stride);
  }
  void pack(const View& from, Range range, std::byte* to) const override {
    for (int64_t i = range.begin; i < range.end; ++i, to += 4) std::memcpy(to, at(from, i), 4);
  }
  void unpack(const std::byte* from, const View& to, Range range) const override {
    for (int64_t i = range.begin; i < range.end; ++i, from += 4) std::memcpy(at(to, i), from, 4);
  }
  void pack_converted(Scalar, std::span<const Piece>) const override { std::abort(); }
  void unpack_converted(Scalar, std::span<const Piece>, int) const override { std::abort(); }
  void reduce_widened(Reduction, const Sources&, const View&, Range) const override {
    std::abort();
  }
  void reduce(Reduction, const Sources& sources, const View& to, Range range) const override {
    for (int64_t i = 0; i < range.size(); ++i) {
      uint32_t total = 0;
      for (const std::byte* source : sources.data) {
        total = weight * total + reinterpret_cast<const uint32_t*>(source)[i];
      }
      std::memcpy(at(to, range.begin + i), &total, 4);
    }
  }
};
inline const PlainKernels kKernels(3);

struct World {
  World(int size, int64_t workspace, Reads reads, int group_size = 0)
      : size(size),
        reads(reads),
        layout(size, workspace, group_size),
        segment(std::make_shared<shm::Segment>(layout.bytes())) {}

  std::shared_ptr<shm::ShmConnection> join(int rank) const {
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    auto connection = std::make_shared<shm::ShmConnection>(segment, layout, rank, ranks);
    connection->connect(reads, kKernels, 120s);
    return connection;
  }
  void on_each_rank(auto body) const {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < size; ++rank) threads.emplace_back(body, rank);
  }

  const int size;
  const Reads reads;
  const shm::SegmentLayout layout;
  const std::shared_ptr<shm::Segment> segment;
};

inline uint32_t value(int seed, int rank, int64_t position) {
  return seed * 7919 + rank * 104729 + static_cast<uint32_t>(position) * 31;
}

void test_messages();
void test_call_checks();
void test_selection();
void test_cluster();

}  // namespace densecoll::test
