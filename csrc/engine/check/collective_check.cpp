#include "engine/check/collective_check.h"

#include <algorithm>

namespace densecoll {
namespace {

constexpr int kChildren = 8;
constexpr int64_t kUnknownCalls = -1;

}  // namespace

CollectiveCheck::CollectiveCheck(CheckChannel& channel)
    : channel_(channel), rank_(channel.rank()), parent_(rank_ == 0 ? -1 : (rank_ - 1) / kChildren) {
  for (int i = 1; i <= kChildren && rank_ * kChildren + i < channel.size(); ++i) {
    children_[rank_ * kChildren + i];
  }
}

std::vector<int> CollectiveCheck::neighbours() const {
  std::vector<int> ranks;
  if (parent_ >= 0) ranks.push_back(parent_);
  for (const auto& [child, summaries] : children_) ranks.push_back(child);
  return ranks;
}

void CollectiveCheck::add(RecentCall call) {
  if (!broken_off_) calls_.push_back(std::move(call));
}

std::string CollectiveCheck::first_unsettled() const {
  return std::string(name(calls_.front().header.operation)) + " #" + std::to_string(matched_ + 1);
}

// A child that has children of its own may only be waiting for those.
std::vector<int> CollectiveCheck::late_ranks() const {
  std::vector<int> late;
  for (const auto& [child, summaries] : children_) {
    const bool is_leaf = child * kChildren + 1 >= channel_.size();
    if (merged_ == matched_ && summaries.empty() && is_leaf) late.push_back(child);
  }
  return late;
}

void CollectiveCheck::receive(const CheckChannel::Packet& packet) {
  if (broken_off_) return;
  const auto& [sender, kind, words] = packet;
  const auto names_a_merged_call = [&] {
    return words.size() == 1 && std::cmp_greater(words[0], matched_) &&
           std::cmp_less_equal(words[0], merged_);
  };
  if (kind == Kind::kSummaries && children_.contains(sender) && words.size() % 3 == 0) {
    for (size_t i = 0; i < words.size(); i += 3) {
      children_[sender].emplace_back(std::span(words).subspan(i).first<3>());
    }
  } else if (kind == Kind::kMatched && sender == parent_ && names_a_merged_call()) {
    note_matched(words[0]);
  } else if (kind == Kind::kHeaderRequest && sender == 0 && names_a_merged_call()) {
    channel_.send(0, Kind::kHeader, calls_[words[0] - matched_ - 1].encode());
  } else if (kind == Kind::kHeader && inquiry_) {
    inquiry_->by_rank[sender] = RecentCall::decode(words, sender, channel_.size());
  } else if (kind == Kind::kGone && words.size() == 2) {
    note_gone(words[0], words[1], sender);
  } else {
    throw_corrupt(sender);
  }
}

// The summary of the next call over this rank's subtree, once every rank in it has made the call.
std::optional<Summary> CollectiveCheck::next_summary(bool barriers_may_pass) {
  if (merged_ == added()) return std::nullopt;
  const RecentCall& call = calls_[merged_ - matched_];
  const auto is_behind = [](const auto& child) { return child.second.empty(); };
  if (std::ranges::any_of(children_, is_behind)) return std::nullopt;
  if (call.is_barrier() && !barriers_may_pass) return std::nullopt;
  Summary summary(call);
  for (auto& [child, summaries] : children_) {
    summary.merge(summaries.front());
    summaries.pop_front();
  }
  ++merged_;
  return summary;
}

void CollectiveCheck::advance(bool barriers_may_pass) {
  if (inquiry_) return conclude_inquiry();
  check_departure();
  if (is_settled()) return;
  CheckChannel::Words upwards;
  bool differs = false;
  while (const auto summary = differs ? std::nullopt : next_summary(barriers_may_pass)) {
    if (parent_ < 0) {
      differs = !summary->matches();
    } else {
      std::ranges::copy(summary->words(), std::back_inserter(upwards));
    }
  }
  if (!upwards.empty()) channel_.send(parent_, Kind::kSummaries, upwards);
  if (parent_ < 0 && merged_ - differs > matched_) note_matched(merged_ - differs);
  if (differs) return begin_inquiry();
  for (int peer : neighbours()) {
    const bool is_awaited = !is_settled() && (peer == parent_ || children_[peer].empty());
    if (is_awaited && channel_.is_gone(peer)) return note_gone(peer, kUnknownCalls, peer);
  }
}

void CollectiveCheck::note_matched(uint64_t calls) {
  calls_.erase(calls_.begin(), calls_.begin() + (calls - matched_));
  matched_ = calls;
  for (const auto& [child, summaries] : children_) {
    channel_.send(child, Kind::kMatched, {static_cast<int64_t>(calls)});
  }
}

// Passes the first report of a rank that has gone on through the tree.
void CollectiveCheck::note_gone(int rank, int64_t calls, int told_by) {
  if (broken_off_ || inquiry_ || (departed_ && calls != kUnknownCalls)) return;
  for (int peer : neighbours()) {
    if (peer != told_by) channel_.send(peer, Kind::kGone, {rank, calls});
  }
  if (std::cmp_equal(calls, matched_)) {
    departed_ = rank;
  } else {
    lost_ = rank;
    broken_off_ = true;
    calls_.clear();
  }
}

// An agreement finds out for itself that a rank has left.
void CollectiveCheck::check_departure() {
  if (!departed_ || is_settled()) return;
  if (!calls_.front().is_agreed() || calls_.front().is_barrier()) {
    throw Mismatch("Rank " + std::to_string(rank_) + " called " + first_unsettled() + ", but " +
                   has_left(*departed_));
  }
  broken_off_ = true;
  calls_.clear();
}

void CollectiveCheck::leave(bool in_order) {
  note_gone(rank_, in_order ? static_cast<int64_t>(matched_) : kUnknownCalls, rank_);
}

void CollectiveCheck::begin_inquiry() {
  using namespace std::chrono_literals;
  inquiry_ = {Clock::now() + 5s + channel_.size() * 1ms, {{rank_, calls_.front()}}};
  for (int peer = 1; peer < channel_.size(); ++peer) {
    channel_.send(peer, Kind::kHeaderRequest, {static_cast<int64_t>(matched_ + 1)});
  }
}

void CollectiveCheck::conclude_inquiry() const {
  std::vector<RecentCall> by_rank;
  std::vector<int> silent;
  const bool is_complete = std::ssize(inquiry_->by_rank) == channel_.size();
  if (!is_complete && Clock::now() < inquiry_->deadline) return;
  for (int rank = 0; rank < channel_.size(); ++rank) {
    const auto found = inquiry_->by_rank.find(rank);
    found == inquiry_->by_rank.end() ? silent.push_back(rank) : by_rank.push_back(found->second);
  }
  const bool is_one_operation = std::ranges::all_of(by_rank, [&](const RecentCall& call) {
    return call.header.operation == calls_.front().header.operation;
  });
  const std::string call =
      is_one_operation ? first_unsettled() : "call #" + std::to_string(matched_ + 1);
  throw Mismatch("In " + call + ", " +
                 (is_complete ? explain_mismatch(by_rank)
                              : in_words(silent) + " stopped before naming the arguments."));
}

}  // namespace densecoll
