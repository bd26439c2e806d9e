#include "transport/shm/shm_connection.h"

#include <cerrno>
#include <cstring>
#include <thread>
#include <utility>

#include "transport/shm/read_trial.h"

namespace densecoll::shm {
namespace {

using namespace std::chrono_literals;

// A wait spins, then yields, then sleeps. Yielding returns at once on a core that nobody else
// wants, and on a crowded one lets the peer run. Waking a sleeper costs tens of microseconds.
constexpr auto kSpinning = 1us;
constexpr auto kYielding = 300us;
// How often a sleeper looks for what does not wake it: a dead peer, a timeout, an abort.
constexpr auto kLongestSleep = 50ms;
constexpr auto kLongestPollingSleep = 5ms;
// How often a sleeper tests the peers that it is not waiting for yet, at a system call each.
constexpr auto kLivenessInterval = 500ms;

// Below this, the system call and the acknowledgement cost more than the copy that they save.
constexpr int64_t kLeastRead = 128 << 10;
// From here on memory is the limit, and unpacking saves a third of its traffic by streaming stores.
constexpr int64_t kUncachedBlock = 16 << 20;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

Capabilities ShmConnection::capabilities_for(const Topology& topology,
                                             const SegmentLayout& layout) {
  return {.name = "shm",
          .lane_bytes = layout.buffer_bytes(),
          // A transpose needs many channels in a chunk to use up its cache lines.
          .chunk_bytes = 1 << 20,
          // A plain copy is best while source and buffer both fit in a core's cache.
          .contiguous_chunk_bytes = 256 << 10,
          .least_zero_copy = kLeastRead,
          .most_zero_copy = 0,
          .shared_buffers = true,
          .inlined = {.own_bytes = layout.inline_bytes()},
          .topology = &topology,
          .scratch_bytes = aligned_up(layout.workspace_bytes() / 4),
          .shared_bytes = layout.buffer_bytes()};
}

ShmConnection::ShmConnection(std::shared_ptr<const Segment> segment, const SegmentLayout& layout,
                             int rank, const std::vector<int>& group_ranks)
    : HostConnection(rank, std::ssize(group_ranks), {},
                     {.slot_bytes = layout.slot_bytes(),
                      .window_bytes = layout.ring_bytes() / 2,
                      .inline_bytes = layout.ring_bytes() / 8,
                      .shared_slots = true}),
      topology_(Topology::regular(1, size())),
      scratch_(capabilities_for(topology_, layout).scratch_bytes),
      peers_(std::move(segment), layout, rank, group_ranks) {
  capabilities_ = capabilities_for(topology_, layout);
  local_ = this;
  futex_ = &peers_.state(rank).packets;
  completed_ = &peers_.state(rank).completed;
  next_header_ = {header_slot(rank, 1).header, kHeaderBytes + layout.inline_bytes()};
  for (Channel lane : {0, 1}) begin_turn(lane);
}

Reads ShmConnection::connect(Reads wanted, const Kernels& kernels, Timeout timeout) {
  synchronize(timeout);
  const bool permitted = peers_.identify(wanted != Reads::kNever && size() > 1);
  next_header()[0] =
      static_cast<std::byte>(permitted || wanted == Reads::kNever ? wanted : Reads::kNotPermitted);
  synchronize(timeout);
  Reads reads = Reads::kAlways;
  for (int peer = 0; peer < size(); ++peer) {
    reads = std::min(reads, static_cast<Reads>(*header_from(peer)));
  }
  reads_messages_ = reads >= Reads::kIfFaster;
  if (reads == Reads::kAlways) capabilities_.most_zero_copy = kAnySize;
  if (reads != Reads::kIfFaster) return reads;
  if (!reading_is_faster(*this, kernels, timeout)) return Reads::kSlower;
  capabilities_.most_zero_copy = kUncachedBlock - 1;
  return reads;
}

HeaderSlot& ShmConnection::header_slot(int rank, uint64_t number) const {
  return *peers_.at<HeaderSlot>(peers_.layout.header(rank, number));
}

void ShmConnection::exchange_headers(int64_t, const InlineReducer*) {
  const uint64_t number = ++exchanges_;
  publish(header_slot(rank(), number).number, number);
  next_header_ = {header_slot(rank(), number + 1).header, next_header_.size()};
  for (int peer = 0; peer < size(); ++peer) {
    headers_[peer] = header_slot(peer, number).header;
    if (has_reached(peer, header_slot(peer, number).number, number)) continue;
    // In a cluster, the peer may itself be waiting for another host.
    if (is_part()) context().time_out(never_arrived(control().find_absent(begun())));
    std::vector absent{peers_.group_ranks[peer]};
    while (++peer < size()) {
      if (header_slot(peer, number).number < number) absent.push_back(peers_.group_ranks[peer]);
    }
    context().time_out(never_arrived(absent));
  }
  check_notices();  // A rank that comes late finds the header of one that has given up.
}

std::byte* ShmConnection::buffer_of(int rank, Channel lane) const {
  return peers_.at<std::byte>(peers_.layout.buffer(rank, lane, lanes_[lane].turn));
}

void ShmConnection::begin_turn(Channel lane) {
  lanes_[lane].arena = Arena({buffer_of(rank(), lane), size_t(peers_.layout.buffer_bytes())});
}

std::byte* ShmConnection::acquire(Channel channel, int64_t bytes) {
  if (channel == kScratch) return scratch_.get().data();
  if (channel >= kFirstSendSlot) {
    const SegmentLayout& layout = peers_.layout;
    if (!has_slots_) {
      peers_.segment->commit(peers_.at<void>(layout.slot(rank(), 0)), kSlots * layout.slot_bytes());
      has_slots_ = true;
    }
    return peers_.at<std::byte>(layout.slot(rank(), channel - kFirstSendSlot));
  }
  LaneState& lane = lanes_[channel];
  std::byte* const buffer = lane.arena.acquire(0, bytes);
  if (int64_t& committed = lane.committed[lane.turn % 2]; lane.arena.used(0) > committed) {
    peers_.segment->commit(buffer_of(rank(), channel) + committed, lane.arena.used(0) - committed);
    committed = lane.arena.used(0);
  }
  return buffer;
}

// In a slot, the packet that announces a chunk publishes it.
void ShmConnection::start(Channel channel, std::span<Transfer> transfers) {
  const SegmentLayout& layout = peers_.layout;
  if (channel >= kFirstSendSlot) {
    Transfer& chunk = transfers.front();
    if (!chunk.data)
      chunk.data = peers_.at<std::byte>(layout.slot(chunk.peer, channel - kFirstSendSlot));
    return;
  }
  LaneState& lane = lanes_[channel];
  const uint64_t step = ++lane.steps;
  auto* const descriptors = peers_.at<Descriptor>(layout.descriptors(rank(), channel, step));
  for (const Transfer& send : transfers) {
    if (!send.outgoing) continue;
    const auto address = reinterpret_cast<uintptr_t>(send.data);
    const uint64_t offset = address - reinterpret_cast<uintptr_t>(buffer_of(rank(), channel));
    const bool in_buffer = offset < static_cast<uint64_t>(lane.arena.used(0));
    descriptors[send.peer] = {in_buffer ? offset : address, uint64_t(send.bytes), in_buffer};
    if (!in_buffer) peers_.state(rank()).lanes[channel].offered = step;
  }
  publish(peers_.state(rank()).lanes[channel].posted, step);
}

// Even peers that send nothing are awaited, since that frees the buffer of the turn before. If any
// rank sends from a tensor, all wait until all have read, and so learn alike whether that worked.
void ShmConnection::wait(Channel lane, std::span<Transfer> transfers) {
  if (!is_beside_mpi()) context().check();
  const uint64_t step = lanes_[lane].steps;
  const auto await_step = [&](int peer) {
    await(peer, peers_.state(peer).lanes[lane].posted, step);
  };
  for (Transfer& receive : transfers) {
    if (receive.outgoing) continue;
    await_step(receive.peer);
    collect(lane, receive);
  }
  bool is_offered = false;
  for (int peer = 0; peer < size(); ++peer) {
    await_step(peer);
    is_offered |= peers_.state(peer).lanes[lane].offered == step;
  }
  if (!is_offered) return;
  // A peer that has given up may have reused its memory. The store keeps the reads above ahead of
  // the check for that, on any processor.
  publish(peers_.state(rank()).lanes[lane].taken, step);
  check_notices();
  bool is_refused = false;
  for (int peer = 0; peer < size(); ++peer) {
    await(peer, peers_.state(peer).lanes[lane].taken, step);
    is_refused |= peers_.state(peer).lanes[lane].refused == step;
  }
  if (!is_refused) return;
  capabilities_.most_zero_copy = 0;
  resend(lane, transfers);
}

Descriptor ShmConnection::descriptor(Channel lane, int sender, int receiver) const {
  return peers_.at<Descriptor>(
      peers_.layout.descriptors(sender, lane, lanes_[lane].steps))[receiver];
}

void ShmConnection::collect(Channel lane, Transfer& receive) {
  const int peer = receive.peer;
  const Descriptor sent = descriptor(lane, peer, rank());
  const int64_t last_place = peers_.layout.buffer_bytes() - receive.bytes;
  if (sent.bytes != uint64_t(receive.bytes) ||
      (sent.in_buffer ? std::cmp_greater(sent.place, last_place) : !receive.data)) {
    throw_corrupt(peers_.group_ranks[peer]);
  }
  if (sent.in_buffer) {
    std::byte* const theirs = buffer_of(peer, lane) + sent.place;
    receive.data ? void(std::memcpy(receive.data, theirs, receive.bytes))
                 : void(receive.data = theirs);
    return;
  }
  const int code = peers_.read(peer, sent.place, receive.data, receive.bytes);
  if (code == ESRCH) throw_death_of(peer);
  if (code != 0) peers_.state(rank()).lanes[lane].refused = lanes_[lane].steps;
}

// All ranks repeat the transfers of a step that were to be read from tensors. The lanes' buffers
// may be in use, so the data goes in the headers, each of which starts by saying whether more
// follows.
void ShmConnection::resend(Channel lane, std::span<const Transfer> transfers) {
  const int64_t piece = std::ssize(next_header()) - 1;
  const auto data_of = [&](int sender, int receiver) {
    const bool outgoing = sender == rank();
    for (const Transfer& transfer : transfers) {
      if (transfer.outgoing != outgoing || transfer.peer != (outgoing ? receiver : sender))
        continue;
      if (!descriptor(lane, sender, receiver).in_buffer)
        return std::span(transfer.data, transfer.bytes);
    }
    return std::span<std::byte>();
  };
  for (int shift = 1; shift < size(); ++shift) {
    const int source = (rank() - shift + size()) % size();
    std::span<std::byte> unsent = data_of(rank(), (rank() + shift) % size());
    std::span<std::byte> unfilled = data_of(source, rank());
    const auto cut = [&](std::span<std::byte>& rest) {
      const size_t bytes = std::min(piece, std::ssize(rest));
      return std::exchange(rest, rest.subspan(bytes)).first(bytes);
    };
    do {
      std::ranges::copy(cut(unsent), next_header().begin() + 1);
      next_header()[0] = std::byte{!unsent.empty()};
      exchange_headers(0);
      const std::span<std::byte> into = cut(unfilled);
      std::copy_n(header_from(source) + 1, into.size(), into.begin());
    } while (std::ranges::any_of(headers_, [](auto header) { return *header != std::byte{0}; }));
  }
}

bool ShmConnection::can_read(int, int64_t bytes) const {
  return reads_messages_ && bytes >= kLeastRead && bytes < kUncachedBlock;
}

// A rank that gives up sends its notice before it reuses its memory. The atomic addition keeps the
// copy ahead of the check for notices, on any processor.
bool ShmConnection::read(int peer, uint64_t address, std::span<std::byte> into) {
  const int code = peers_.read(peer, address, into.data(), into.size());
  if (peers_.group().notices.fetch_add(0) != 0) {
    if (const Failure failure = control().failure()) throw_fault(*failure);
  }
  if (code == ESRCH) throw std::runtime_error(was_killed(peers_.group_ranks[peer]));
  return code == 0;
}

void ShmConnection::release(Channel channel) {
  if (channel == kScratch) return;
  LaneState& lane = lanes_[channel];
  lane.turn += std::exchange(lane.steps_at_release, lane.steps) != lane.steps;
  begin_turn(channel);
}

void ShmConnection::publish(Counter& counter, uint64_t value) const {
  counter.store(value);
  peers_.state(rank()).progress.wake();
}

// While no rank has sent a notice, this is one load.
void ShmConnection::check_notices() {
  if (peers_.group().notices != 0) control().check(begun());
}

// A peer that exited after a notice was not killed.
void ShmConnection::throw_death_of(int peer) {
  check_notices();
  throw std::runtime_error(was_killed(peers_.group_ranks[peer]));
}

// Ranks that have completed the collective do not answer the failure detector either. That shows
// only for those of this host, so the others are named only if none of these has stopped.
void ShmConnection::await(int peer, const Counter& counter, uint64_t value) {
  // With MPI's transfers under way, giving up would strand the other hosts and end the job. So a
  // collective that keeps moving ends first, as it does over MPI alone.
  if (has_reached(peer, counter, value, std::min<Timeout>(1s, context().timeout))) return;
  std::vector<int> stalled = control().find_absent(begun());
  std::vector<int> here;
  for (int other = 0; other < size(); ++other) {
    const bool is_silent = std::erase(stalled, peers_.group_ranks[other]) > 0;
    if (is_silent && peers_.state(other).completed < begun())
      here.push_back(peers_.group_ranks[other]);
  }
  context().time_out(stopped_midway(here.empty() ? stalled : here));
}

// A peer may do its part and then die at once, so the counter is read again after that test.
bool ShmConnection::await_slowly(int peer, const Counter& counter, uint64_t value, Timeout grace) {
  const auto reached = [&] { return counter.load() >= value; };
  const Clock::time_point start = Clock::now();
  for (Clock::duration waited{}; waited < kYielding; waited = Clock::now() - start) {
    if (waited > kSpinning) std::this_thread::yield();
    for (int look = 0; look < 4; ++look, relax()) {
      if (reached()) return true;
    }
  }
  const bool polls = is_beside_mpi();
  uint64_t notices_checked = 0;
  for (Clock::time_point next_round = start + kLivenessInterval;;) {
    if (const Futex::Sleeper sleeper(peers_.state(peer).progress);
        !reached() && peers_.group().notices == notices_checked) {
      const Clock::duration waited = Clock::now() - start;
      sleeper.sleep(polls ? std::min<Clock::duration>(waited / 8, kLongestPollingSleep)
                          : kLongestSleep);
    }
    if (reached()) return true;
    notices_checked = peers_.group().notices;
    if (polls && Clock::now() - start < grace) {
      control().failure();  // Polls MPI, and does not throw.
      continue;
    }
    control().check(begun());
    if (peers_.has_died(peer) && !reached()) throw_death_of(peer);
    const Clock::time_point now = Clock::now();
    if (context().overdue(now - start)) return reached();
    if (now < next_round) continue;
    // A rank that is late must not hide one that will never come.
    for (int other = 0; other < size(); ++other) {
      if (peers_.has_died(other) && peers_.state(other).completed < begun()) throw_death_of(other);
    }
    next_round = now + kLivenessInterval;
  }
}

}  // namespace densecoll::shm
