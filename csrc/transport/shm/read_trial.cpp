#include "transport/shm/read_trial.h"

#include <cmath>
#include <cstring>

#include "transport/subgroup.h"

namespace densecoll::shm {
namespace {

constexpr int kRounds = 4;
constexpr int kWidth = sizeof(float);
// Together they outgrow a core's own cache, as the blocks that are worth reading do.
constexpr int kChunks = 4;
// The trial runs once, and ranks may later move to other cores. So reading has to win clearly.
constexpr double kMargin = 1.25;

// The nanoseconds that reading saved this process for each byte, once it has been timed.
std::atomic<double> known_saving{NAN};  // Publishes nothing but itself.

double sum_over_ranks(Connection& connection, double mine) {
  connection.share(mine);
  double total = 0;
  for (int peer = 0; peer < connection.size(); ++peer) total += connection.header_as<double>(peer);
  return total;
}

double measure_saving(Connection& connection, const Kernels& kernels) {
  const Capabilities& capabilities = connection.capabilities();
  Traffic uncounted;
  Subgroup all(connection, uncounted);
  Lane& lane = all.lane(0);
  std::vector<std::byte> source(kChunks * capabilities.contiguous_chunk_bytes);
  std::vector<std::byte> target(source.size());
  const View view = View::flat(source.data(), kWidth, source.size() / kWidth);
  // The farthest rank, since neighbours are likelier to share a cache than most pairs are.
  const int distance = all.size / 2;
  const auto time_per_byte = [&](bool staged) {
    const int64_t bytes =
        std::min(capabilities.contiguous_chunk_bytes, staged ? capabilities.lane_bytes : kAnySize);
    Clock::duration best = Clock::duration::max();
    for (int round = 0; round < kRounds; ++round) {
      // A program sends what it has just computed, which is in no other core's cache.
      std::memset(source.data(), round, source.size());
      connection.exchange_headers(0);
      const Clock::time_point start = Clock::now();
      for (int64_t offset = 0; offset < kChunks * bytes; offset += bytes) {
        std::byte* const data = staged ? lane.acquire(bytes) : &source[offset];
        const Range range{offset / kWidth, (offset + bytes) / kWidth};
        if (staged) kernels.pack_all({{{&view, range, data, /*for_peer=*/true}}});
        lane.send((all.rank + distance) % all.size, data, bytes);
        lane.receive((all.rank - distance + all.size) % all.size, &target[offset], bytes);
        lane.wait();
        lane.release();
      }
      best = std::min(best, Clock::now() - start);
    }
    return std::chrono::duration<double, std::nano>(best).count() / (kChunks * bytes);
  };
  const double staging = time_per_byte(true);
  return staging - kMargin * time_per_byte(false);
}

}  // namespace

// Buffers that are smaller than a chunk slow staging down, so such a group shares no result.
bool reading_is_faster(HostConnection& connection, const Kernels& kernels, Timeout timeout) {
  const Capabilities& capabilities = connection.capabilities();
  const bool is_typical = capabilities.lane_bytes >= capabilities.contiguous_chunk_bytes;
  Cancellation cancellation;
  const OperationContext context{"set-up", 0, "", connection.rank(), timeout, cancellation};
  connection.begin(context);
  double total = sum_over_ranks(connection, is_typical ? known_saving.load() : NAN);
  if (std::isnan(total)) {
    const double saving = measure_saving(connection, kernels);
    if (is_typical) known_saving = saving;
    total = sum_over_ranks(connection, saving);
  }
  connection.finish();
  return total > 0;
}

}  // namespace densecoll::shm
