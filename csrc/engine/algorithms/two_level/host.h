#pragma once

#include "engine/algorithms/collective.h"
#include "engine/algorithms/two_level/slice.h"
#include "engine/partials.h"

namespace densecoll {

// This rank's host in a two-level collective, and the steps that its ranks take together in shared
// memory. The first ranks of each host are its *rails*: rail i carries slice i of the host's data,
// and talks to the rails i of the other hosts.
//
// Every rank of the host must make the same calls. A pointer means something only on a rail.
class Host {
 public:
  explicit Host(const Collective& c);
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  // After an error the scratch is not released, since the network may still be writing to it.
  void release() { c_.ranks.connection.release(kScratch); }

  const Topology& topology;
  const int index;  // Among the hosts.
  const int rails;

  // The group's rank for this rail on the host that is `shift` places on.
  int counterpart(int shift) const { return topology.ranks_on(after(shift))[local_.rank]; }
  int after(int shift) const { return topology.after(index, shift); }
  std::span<const int> ranks() const { return topology.ranks_on(index); }
  int local_rank() const { return local_.rank; }
  // The count of this rank's slice, which is 0 unless it is a rail.
  int64_t count(const Slices& slices) const {
    return local_.rank < rails ? slices[local_.rank].count() : 0;
  }

  // One of the selection's buffers.
  std::byte* buffer(int number) const { return scratch_ + number * c_.chosen.buffer_bytes; }
  // The tensor's own memory, if this rail's slice lies there in one piece; or else `otherwise`.
  std::byte* in_place_or(const Slices& slices, std::byte* otherwise) const;

  // Reduces each slice over the host's ranks, to a partial on its rail. With a `result`, the host
  // is the whole group, and the reduction is finished there.
  void reduce(const Slices& slices, const Partials& partials, std::byte* partial,
              std::byte* result = nullptr);
  // Brings each slice from its holders to `buffer` on its rail. Each holder's extents in a slice
  // must be consecutive.
  void collect_into(const Slices& slices, std::byte* buffer);
  // The same, but a slice that is in place stays there. Returns where the slice is.
  const std::byte* collect(const Slices& slices, std::byte* buffer);
  // Brings each slice from its rail, where it lies at `data`, to its holders.
  void distribute(const Slices& slices, const std::byte* data);

 private:
  bool crosses_ranks(const Slices& slices) const;
  void pack(const Slice& slice, Range range, std::byte* to) const;
  void unpack(const std::byte* from, const Slice& slice, Range range) const;
  void collect_from_peers(const Slices& slices, std::byte* buffer);
  void to_rails(const Slices& slices, Range range, const Windows& windows, auto receive,
                auto arrived);

  const Collective& c_;
  Subgroup local_;
  std::byte* const scratch_;
  std::byte* const stash_;  // The scratch after the buffers, for what comes from local ranks.
  const int64_t stash_bytes_;
};

}  // namespace densecoll
