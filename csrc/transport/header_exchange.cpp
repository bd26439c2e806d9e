#include "transport/header_exchange.h"

#include <algorithm>
#include <cstring>

namespace densecoll {
namespace {

using Prefix = HeaderExchange::Prefix;

constexpr int64_t kBareRecord = HeaderExchange::record_bytes(0);

// A bundle's data is at most a rank's own and all that it receives, and each record is padded.
int64_t longest_bundle(InlineLimits limits, int ranks) {
  return ranks * HeaderExchange::record_bytes(1) + limits.own_bytes + limits.received_bytes;
}

// A rank that disagrees may send less data than is then read, so a buffer ends in room for that.
int64_t buffer_bytes(InlineLimits limits, int ranks) {
  return aligned_up(longest_bundle(limits, ranks) + 2 * limits.own_bytes);
}

// Records start here in our buffers, so that the first one's data starts on a cache line.
constexpr int64_t kLead = aligned_up(kBareRecord) - kBareRecord;

int64_t own_record_bytes(InlineLimits limits) {
  return aligned_up(HeaderExchange::record_bytes(limits.own_bytes));
}

}  // namespace

std::vector<HeaderStep> header_steps(int host, int hosts) {
  std::vector<HeaderStep> steps;
  for (int first = 0, end = hosts; end - first > 1;) {
    const int middle = first + (end - first + 1) / 2;
    HeaderStep step{first, middle, end, 0, {}};
    const bool is_lower = host < middle;
    const int partner = is_lower ? host - first + middle : host - middle + first;
    step.from = std::min(partner, end - 1);
    if (partner < end) step.to.push_back(partner);
    if (host == end - 1 && (end - first) % 2 == 1) step.to.push_back(middle - 1);
    steps.insert(steps.begin(), std::move(step));
    (is_lower ? end : first) = middle;
  }
  return steps;
}

InlineLimits HeaderExchange::limits_within(int64_t workspace_bytes, int ranks) {
  const int64_t own = std::min<int64_t>(aligned_down(workspace_bytes / 256), 64 << 10);
  return {own, std::max(own, ranks * kBufferAlignment)};
}

int64_t HeaderExchange::shared_bytes(int64_t workspace_bytes, int ranks, int local_ranks) {
  const InlineLimits limits = limits_within(workspace_bytes, ranks);
  return kLead + local_ranks * own_record_bytes(limits) + buffer_bytes(limits, ranks);
}

HeaderExchange::HeaderExchange(Topology topology, int rank, int64_t workspace_bytes,
                               Connection* local, std::byte* shared)
    : topology_(std::move(topology)),
      rank_(rank),
      local_ranks_(topology_.ranks_on(topology_.host_of(rank))),
      limits_(limits_within(workspace_bytes, topology_.size())),
      bundle_bytes_(longest_bundle(limits_, topology_.size())),
      buffer_bytes_(buffer_bytes(limits_, topology_.size())),
      local_(local_ranks_.size() > 1 ? local : nullptr),
      shared_(local_ ? shared + kLead : nullptr),
      steps_(rank == local_ranks_.front() ? header_steps(topology_.host_of(rank), topology_.hosts())
                                          : std::vector<HeaderStep>()),
      memory_(new std::byte[kBufferAlignment + kLead + 4 * buffer_bytes_]) {
  for (int host = 0; host < topology_.hosts(); ++host) {
    ranks_before_.push_back(order_.size());
    std::ranges::copy(topology_.ranks_on(host), std::back_inserter(order_));
  }
  ranks_before_.push_back(order_.size());
  std::byte* const own =
      reinterpret_cast<std::byte*>(aligned_up(reinterpret_cast<int64_t>(memory_.get()))) + kLead;
  own_ = local_ ? shared_ + topology_.local_rank(rank) * own_record_bytes(limits_) : own;
  for (int i = 0; i < 3; ++i) buffers_[i] = own + (i + 1) * buffer_bytes_;
}

std::vector<int> HeaderExchange::partners() const {
  std::vector<int> ranks;
  for (const HeaderStep& step : steps_) {
    ranks.push_back(leader(step.from));
    for (int host : step.to) ranks.push_back(leader(host));
  }
  return ranks;
}

// Calls visit(record, prefix). In shared memory a prefix could change, so it is read once.
void HeaderExchange::for_each_record(const Bundle& bundle, auto visit) const {
  int64_t offset = 0;
  for (uint32_t left = bundle.ranks; left > 0;) {
    Prefix prefix;
    std::memcpy(&prefix, bundle.records + offset, sizeof prefix);
    if (prefix.bytes < kBareRecord || prefix.bytes % sizeof prefix != 0 ||
        offset + prefix.bytes > bundle_bytes_ || prefix.ranks == 0 || prefix.ranks > left) {
      throw_corrupt(bundle.rank);
    }
    visit(bundle.records + offset, prefix);
    offset += prefix.bytes;
    left -= prefix.ranks;
  }
}

// Makes one bundle of those that are held. Only ranks that disagree can have more data than fits,
// and that is dropped, since the headers then end the call.
void HeaderExchange::join_into(std::byte* to, const InlineReducer* reducer) {
  Bundle joined{to, 0, rank_};
  int64_t spare = bundle_bytes_ - topology_.size() * kBareRecord;
  Prefix* last = nullptr;
  operands_.clear();
  for (const Bundle& bundle : held_) {
    const int only_rank = bundle.ranks == 1 ? bundle.rank : InlineOperand::kPartial;
    operands_.push_back({bundle.records + kBareRecord, only_rank});
    joined.ranks += bundle.ranks;
    for_each_record(bundle, [&](const std::byte* record, Prefix prefix) {
      const int64_t data =
          reducer || prefix.bytes - kBareRecord > spare ? 0 : prefix.bytes - kBareRecord;
      const bool both_are_bare = last && data == 0 && (reducer || last->bytes == kBareRecord);
      if (both_are_bare && std::memcmp(last + 1, record + sizeof prefix, kHeaderBytes) == 0) {
        last->ranks += prefix.ranks;
        return;
      }
      std::memcpy(to + joined.bytes, record, kBareRecord + data);
      prefix.bytes = record_bytes(reducer && !last ? reducer->partial_bytes : data);
      last = new (to + joined.bytes) Prefix(prefix);
      joined.bytes += prefix.bytes;
      spare -= data;
    });
  }
  if (reducer) reducer->add(operands_, to + kBareRecord);
  held_.assign(1, joined);
}

void HeaderExchange::start_step(Connection& network, const HeaderStep& step,
                                const InlineReducer* reducer) {
  if (held_.size() > 1) join_into(next_buffer(), reducer);
  transfers_.clear();
  for (int host : step.to) {
    auto* const records = const_cast<std::byte*>(held_[0].records);
    transfers_.push_back({leader(host), /*outgoing=*/true, records, held_[0].bytes});
  }
  // A receive may be longer than its send.
  transfers_.push_back({leader(step.from), /*outgoing=*/false, buffers_[0], buffer_bytes_});
  network.start(kHeaderChannel, transfers_);
}

void HeaderExchange::start(Connection& network, int64_t inline_bytes,
                           const InlineReducer* reducer) {
  const Prefix* const own = new (own_) Prefix{static_cast<uint32_t>(record_bytes(inline_bytes)), 1};
  held_.assign(1, {own_, 1, rank_, own->bytes});
  turn_ = 0;
  if (local_) {
    local_->exchange_headers(0);
    for (size_t peer = 1; rank_ == local_ranks_.front() && peer < local_ranks_.size(); ++peer) {
      held_.push_back({shared_ + peer * own_record_bytes(limits_), 1, local_ranks_[peer]});
    }
  }
  if (!steps_.empty()) start_step(network, steps_.front(), reducer);
}

const std::byte* HeaderExchange::finish(Connection& network, const InlineReducer* reducer,
                                        std::span<const std::byte*> headers) {
  for (const HeaderStep& step : steps_) {
    if (&step != &steps_.front()) start_step(network, step, reducer);
    network.wait(kHeaderChannel, transfers_);
    const int coming = ranks_before_[step.end] - ranks_before_[step.first] - held_[0].ranks;
    held_.insert(step.from < step.middle ? held_.begin() : held_.end(),
                 {transfers_.back().data, coming, leader(step.from)});
  }

  if (local_) {
    std::byte* const result = shared_ + local_ranks_.size() * own_record_bytes(limits_);
    if (rank_ == local_ranks_.front()) join_into(result, reducer);
    local_->exchange_headers(0);
    held_.assign(1, {result, topology_.size(), local_ranks_.front()});
  } else if (reducer) {
    join_into(next_buffer(), reducer);
  }
  auto rank = order_.begin();
  for (const Bundle& bundle : held_) {
    for_each_record(bundle, [&](const std::byte* record, Prefix prefix) {
      while (prefix.ranks-- > 0) headers[*rank++] = record + sizeof prefix;
    });
  }
  return held_[0].records + kBareRecord;
}

}  // namespace densecoll
