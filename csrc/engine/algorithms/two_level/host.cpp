#include "engine/algorithms/two_level/host.h"

namespace densecoll {
namespace {

int64_t longest_of(const Slices& slices) {
  int64_t longest = 0;
  for (const Slice& slice : slices) longest = std::max(longest, slice.count());
  return longest;
}

bool is_held_by(const Slice::Extent& extent, int local_rank) {
  return extent.holder == local_rank || extent.holder == Slice::kEveryRank;
}

// From the first to the last element of the range that a rank holds.
Range held_part(const Slice& slice, Range range, int local_rank) {
  Range held{0, 0};
  slice.for_each(range, [&](const Slice::Extent& extent, int64_t offset) {
    if (!is_held_by(extent, local_rank)) return;
    if (held.empty()) held.begin = range.begin + offset;
    held.end = range.begin + offset + extent.range.size();
  });
  return held;
}

}  // namespace

Host::Host(const Collective& c)
    : topology(*c.capabilities().topology),
      index(topology.host_of(c.rank)),
      rails(c.chosen.rails),
      c_(c),
      local_(*c.ranks.connection.local(), c.ranks.traffic),
      scratch_(c.ranks.connection.acquire(kScratch, c.capabilities().scratch_bytes)),
      stash_(buffer(buffers_of(c.chosen.algorithm))),
      stash_bytes_(scratch_ + c.capabilities().scratch_bytes - stash_) {
  local_.before_step = c.ranks.before_step;
  local_.scratch =
      c.ranks.scratch = {scratch_, static_cast<size_t>(c.capabilities().scratch_bytes)};
}

std::byte* Host::in_place_or(const Slices& slices, std::byte* otherwise) const {
  if (count(slices) == 0 || slices[local_.rank].extents().size() > 1) return otherwise;
  const auto& [block, range, holder] = slices[local_.rank].extents().front();
  std::byte* const own =
      block && range.end <= block->count() ? c_.uncopied(*block, range) : nullptr;
  return own ? own : otherwise;
}

bool Host::crosses_ranks(const Slices& slices) const {
  for (int rail = 0; rail < rails && local_.size > 1; ++rail) {
    for (const Slice::Extent& extent : slices[rail].extents()) {
      if (extent.holder != rail) return true;
    }
  }
  return false;
}

void Host::pack(const Slice& slice, Range range, std::byte* to) const {
  slice.for_each(range, [&](const Slice::Extent& extent, int64_t offset) {
    if (!extent.block || extent.block->bytes(extent.range) == 0) return;
    c_.pack(*extent.block, extent.range, to + offset * c_.width);
  });
}

void Host::unpack(const std::byte* from, const Slice& slice, Range range) const {
  slice.for_each(range, [&](const Slice::Extent& extent, int64_t offset) {
    if (!extent.block || extent.block->bytes(extent.range) == 0) return;
    c_.unpack(from + offset * c_.facts.result_width(), *extent.block, extent.range);
  });
}

// Every rank sends each rail what it holds of a range of that rail's slice, to a window of rails in
// each step. receive(source, part, is_last_step) returns where a part should land, or null to leave
// it in the sender's buffer. arrived() runs while the last step's buffers are still valid.
void Host::to_rails(const Slices& slices, Range range, const Windows& windows, auto receive,
                    auto arrived) {
  Lane& lane = local_.lane(0);
  // The last window is a full one, since its data is used in the senders' buffers, uncopied.
  for (int left = windows.shifts; left > 0;) {
    const int shifts = (left - 1) % windows.shifts_per_step + 1;
    const Range window{rails - left, rails - left + shifts};
    left -= shifts;
    for (int shift = window.begin; shift < window.end; ++shift) {
      const int rail = (local_.rank + shift) % rails;
      const Range part = held_part(slices[rail], range, local_.rank);
      if (rail == local_.rank || part.empty()) continue;
      std::byte* const packed = lane.acquire(part.size() * c_.width);
      pack(slices[rail], part, packed);
      lane.send(rail, packed, part.size() * c_.width);
    }
    for (int source = 0; source < local_.size && local_.rank < rails; ++source) {
      const int shift = (local_.rank - source % rails + rails) % rails;
      if (source == local_.rank || shift < window.begin || shift >= window.end) continue;
      const Range part = held_part(slices[local_.rank], range, source);
      if (part.empty()) continue;
      lane.receive(source, receive(source, part, left == 0), part.size() * c_.width);
    }
    lane.wait();
    if (left == 0) arrived();
    lane.release();
  }
  if (windows.shifts == 0) arrived();
}

void Host::reduce(const Slices& slices, const Partials& partials, std::byte* partial,
                  std::byte* result) {
  const Capabilities& shared = local_.connection.capabilities();
  const int64_t longest = longest_of(slices);
  const Windows windows = windows_for(shared, local_.size, rails, stash_bytes_, longest * c_.width);
  const int64_t chunk = windows.chunk_bytes / c_.width;
  const std::byte* const own = in_place_or(slices, nullptr);
  std::vector<Partials::Operand> operands(local_.size);
  for (Range range{0, chunk}; range.begin < longest; range = range.shifted(chunk)) {
    const auto stashed = [&](int source) { return stash_ + source * windows.chunk_bytes; };
    const auto receive = [&](int source, Range, bool is_last_step) {
      return is_last_step && shared.shared_buffers ? nullptr : stashed(source);
    };
    to_rails(slices, range, windows, receive, [&] {
      const int64_t count = range.clipped(this->count(slices)).size();
      if (count == 0) return;
      if (!own) pack(slices[local_.rank], range, stashed(local_.rank));
      for (int source = 0; source < local_.size; ++source) {
        operands[source] = {local_.lane(0).received(source), ranks()[source]};
      }
      operands[local_.rank].data = own ? own + range.begin * c_.width : stashed(local_.rank);
      const int64_t offset = range.begin * c_.chosen.wire.width;
      if (result) return partials.finish(operands, count, nullptr, result + offset);
      partials.add(operands, count, partial + offset);
    });
  }
}

void Host::collect_into(const Slices& slices, std::byte* buffer) {
  if (count(slices) > 0) pack(slices[local_.rank], {0, count(slices)}, buffer);
  collect_from_peers(slices, buffer);
}

const std::byte* Host::collect(const Slices& slices, std::byte* buffer) {
  const std::byte* const data = in_place_or(slices, buffer);
  data == buffer ? collect_into(slices, buffer) : collect_from_peers(slices, buffer);
  return data;
}

void Host::collect_from_peers(const Slices& slices, std::byte* buffer) {
  if (!crosses_ranks(slices)) return;
  const int64_t longest = longest_of(slices);
  const Windows windows = windows_for(local_.connection.capabilities(), local_.size, rails,
                                      stash_bytes_, longest * c_.width);
  const int64_t chunk = windows.chunk_bytes / c_.width;
  const auto receive = [&](int, Range part, bool) { return buffer + part.begin * c_.width; };
  for (Range range{0, chunk}; range.begin < longest; range = range.shifted(chunk)) {
    to_rails(slices, range, windows, receive, [] {});
  }
}

// A rail writes a chunk to shared memory once, for all of its readers.
void Host::distribute(const Slices& slices, const std::byte* data) {
  if (!crosses_ranks(slices)) {
    if (count(slices) > 0) unpack(data, slices[local_.rank], {0, count(slices)});
    return;
  }
  const int64_t width = c_.facts.result_width();
  const Capabilities& shared = local_.connection.capabilities();
  const int64_t chunk_bytes = multicast_chunk_bytes(shared, rails, stash_bytes_);
  const int64_t chunk = chunk_bytes / width, longest = longest_of(slices);
  Lane& lane = local_.lane(0);
  for (Range range{0, chunk}; range.begin < longest; range = range.shifted(chunk)) {
    const int64_t own_count = range.clipped(count(slices)).size();
    const std::byte* const own = own_count > 0 ? data + range.begin * width : nullptr;
    const std::byte* sent = shared.shared_buffers ? nullptr : own;
    for (int peer = 0; peer < local_.size && own; ++peer) {
      if (peer == local_.rank || held_part(slices[local_.rank], range, peer).empty()) continue;
      if (!sent) {
        std::byte* const copy = lane.acquire(own_count * width);
        c_.kernels.pack(View::flat(const_cast<std::byte*>(own), width, own_count), {0, own_count},
                        copy);
        sent = copy;
      }
      lane.send(peer, sent, own_count * width);
    }
    const auto is_wanted = [&](int rail) {
      return rail != local_.rank && !held_part(slices[rail], range, local_.rank).empty();
    };
    for (int rail = 0; rail < rails; ++rail) {
      if (!is_wanted(rail)) continue;
      lane.receive(rail, shared.shared_buffers ? nullptr : stash_ + rail * chunk_bytes,
                   range.clipped(slices[rail].count()).size() * width);
    }
    lane.launch();
    if (own) unpack(own, slices[local_.rank], range);
    lane.wait();
    for (int rail = 0; rail < rails; ++rail) {
      if (is_wanted(rail)) unpack(lane.received(rail), slices[rail], range);
    }
    lane.release();
  }
}

}  // namespace densecoll
