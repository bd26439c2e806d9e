#pragma once

#include <deque>
#include <map>
#include <optional>

#include "engine/check/check_channel.h"
#include "engine/check/recent_call.h"

namespace densecoll {

// Compares the ranks' collectives after they were made. Summaries are merged up a tree, and its
// root, rank 0, sends down how many calls have matched. If one has not, the root asks every rank
// for that call's header. One thread at a time may use it.
//
// A difference is thrown as a Mismatch, on the root or on a rank that has outlived a peer.
class CollectiveCheck {
 public:
  explicit CollectiveCheck(CheckChannel& channel);

  void add(RecentCall call);
  void receive(const CheckChannel::Packet& packet);
  // Compares what it can, but goes no further than a barrier unless `barriers_may_pass`.
  void advance(bool barriers_may_pass);

  uint64_t matched() const { return matched_; }
  // Whether the first `calls` calls have matched, or never can since a rank is gone.
  bool is_settled(uint64_t calls) const { return matched_ >= calls || broken_off_; }
  bool is_settled() const { return is_settled(added()); }
  // The rank that is gone, if that is why the first `calls` calls can never match.
  std::optional<int> lost_before(uint64_t calls) const {
    return matched_ < calls ? lost_ : std::nullopt;
  }
  // Some of the ranks that have not made the first unsettled call, as far as this rank knows.
  std::vector<int> late_ranks() const;
  // Such as "all_reduce #14". The check must not be settled.
  std::string first_unsettled() const;

  // Tells the peers that this rank takes no further part. If `in_order`, the check must be
  // settled, and any further call of theirs is a mismatch.
  void leave(bool in_order);

 private:
  using Kind = CheckChannel::Kind;
  // The root's request for every rank's header of the call that differs.
  struct Inquiry {
    Clock::time_point deadline;
    std::map<int, RecentCall> by_rank;
  };

  uint64_t added() const { return matched_ + calls_.size(); }
  std::vector<int> neighbours() const;
  std::optional<Summary> next_summary(bool barriers_may_pass);
  void note_matched(uint64_t calls);
  void note_gone(int rank, int64_t calls, int told_by);
  void begin_inquiry();
  void conclude_inquiry() const;
  void check_departure();

  CheckChannel& channel_;
  const int rank_;
  const int parent_;                             // -1 on the root.
  std::map<int, std::deque<Summary>> children_;  // Each child's summaries, until they are merged.
  std::deque<RecentCall> calls_;                 // The calls after the first `matched_`.
  uint64_t matched_ = 0;
  uint64_t merged_ = 0;
  std::optional<Inquiry> inquiry_;
  std::optional<int> departed_;  // The first rank that closed cleanly.
  bool broken_off_ = false;      // A rank is gone, and it is not known what it called.
  std::optional<int> lost_;      // That rank.
};

}  // namespace densecoll
