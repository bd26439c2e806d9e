#pragma once

#include <memory>
#include <span>
#include <vector>

#include "transport/connection.h"

namespace densecoll {

// A host's part in one step of recursive doubling. Two neighbouring ranges of hosts swap what they
// hold. The ranges differ by one host at most, so any number takes ceil(log2(hosts)) steps.
struct HeaderStep {
  int first, middle, end;  // The ranges are [first, middle) and [middle, end).
  int from;
  std::vector<int> to;  // Usually that same host. For uneven ranges, none or two.
};

std::vector<HeaderStep> header_steps(int host, int hosts);

// Gathers the ranks' headers and inline data over a network. A host's first rank collects those of
// its host, takes the steps above, and hands the result out. One thread at a time may use it.
//
// What travels is a *bundle* of records, host by host. A record is a prefix, a header and inline
// data, and stands for all consecutive ranks that have that header and no data. In a reduction, a
// bundle's only data is the partial result of its ranks, in its first record. Every rank computes
// the same partials from the same operands, and so gets the same bits.
class HeaderExchange {
 public:
  struct alignas(16) Prefix {
    uint32_t bytes;  // Of the whole record.
    uint32_t ranks;
  };

  static constexpr int64_t record_bytes(int64_t inline_bytes) {
    return sizeof(Prefix) + kHeaderBytes + (inline_bytes + 15) / 16 * 16;
  }
  static InlineLimits limits_within(int64_t workspace_bytes, int ranks);

  // The memory that the ranks of a host share: a record for each, and the result.
  static int64_t shared_bytes(int64_t workspace_bytes, int ranks, int local_ranks);

  // `local` is the connection within this rank's host, and `shared` that memory. Neither is used on
  // a host of one rank. Both must outlive every exchange.
  HeaderExchange(Topology topology, int rank, int64_t workspace_bytes, Connection* local = nullptr,
                 std::byte* shared = nullptr);

  InlineLimits limits() const { return limits_; }
  // Where this rank writes its header and inline data.
  std::span<std::byte> own_header() const {
    return {own_ + sizeof(Prefix), kHeaderBytes + limits_.own_bytes};
  }
  // The ranks that this one sends to or receives from.
  std::vector<int> partners() const;

  // An exchange is these two calls, with the same reducer. start() returns once the first step is
  // in flight. finish() points `headers` at each rank's, and returns the partial result of all
  // ranks.
  void start(Connection& network, int64_t inline_bytes, const InlineReducer* reducer);
  const std::byte* finish(Connection& network, const InlineReducer* reducer,
                          std::span<const std::byte*> headers);

 private:
  struct Bundle {
    const std::byte* records;
    int ranks;
    int rank;           // Who gave it to this rank, for errors.
    int64_t bytes = 0;  // Known only for one that is to be sent.
  };

  void for_each_record(const Bundle& bundle, auto visit) const;
  std::byte* next_buffer() { return buffers_[1 + (turn_ ^= 1)]; }
  void join_into(std::byte* to, const InlineReducer* reducer);
  void start_step(Connection& network, const HeaderStep& step, const InlineReducer* reducer);
  int leader(int host) const { return topology_.ranks_on(host).front(); }

  const Topology topology_;
  const int rank_;
  const std::span<const int> local_ranks_;
  const InlineLimits limits_;
  const int64_t bundle_bytes_;  // The longest.
  const int64_t buffer_bytes_;
  Connection* const local_;
  std::byte* const shared_;
  const std::vector<HeaderStep> steps_;
  std::vector<int> ranks_before_;              // For each host, and for one beyond the last.
  std::vector<int> order_;                     // The ranks, host by host.
  const std::unique_ptr<std::byte[]> memory_;  // Only what is touched becomes resident.
  std::byte* own_;
  std::byte* buffers_[3];  // One to receive into, and two that are joined into in turn.
  int turn_ = 0;
  std::vector<Bundle> held_;
  std::vector<Transfer> transfers_;  // Of the step in flight. The last is its receive.
  std::vector<InlineOperand> operands_;
};

}  // namespace densecoll
