#include "engine/check/recent_call.h"

#include <algorithm>
#include <bit>

#include "engine/agreement/mismatch.h"

namespace densecoll {
namespace {

using HeaderWords = std::array<int64_t, sizeof(Header) / sizeof(int64_t)>;

std::vector<UnevenPair> uneven_pairs(const std::vector<RecentCall>& by_rank) {
  const int size = std::ssize(by_rank);
  std::vector<UnevenPair> pairs(size);
  for (int receiver = 0; receiver < size; ++receiver) {
    UnevenPair& pair = pairs[receiver];
    for (int sender = 0; sender < size && pair.sent == pair.expected; ++sender) {
      pair = {sender, by_rank[sender].counts[size + receiver], by_rank[receiver].counts[sender]};
    }
  }
  return pairs;
}

}  // namespace

RecentCall RecentCall::of(const Call& call, int rank, bool captured) {
  RecentCall kept{header_of(call, 0), {}, call.declared};
  if (call.refused) return kept;
  Header& header = kept.header;
  const bool pairwise = is_pairwise(call.operation);
  header.form |= (call.flat && !pairwise ? kFlat : 0) | (captured ? kCaptured : 0) |
                 (call.forwarded ? kForwarded : 0);
  if (pairwise) {
    header.splits = count_balance(call, rank);
  } else {
    set_counts(header, call);
  }
  if (pairwise || header.splits != 0) {
    kept.counts.reserve(call.blocks.size() + call.outgoing.size());
    for (const auto* side : {&call.blocks, &call.outgoing}) {
      for (const Block& block : *side) kept.counts.push_back(block.count());
    }
  }
  return kept;
}

RecentCall RecentCall::of_agreed(Operation operation) {
  RecentCall call;
  call.header.operation = operation;
  call.header.form = kAgreed;
  return call;
}

// The header comes first, and then each list after its length.
std::vector<int64_t> RecentCall::encode() const {
  const auto fixed = std::bit_cast<HeaderWords>(header);
  std::vector<int64_t> words(fixed.begin(), fixed.end());
  const DeclaredShape shape = declared ? *declared : DeclaredShape();
  for (const std::vector<int64_t>* list : {&counts, &shape.shape, &shape.dims, &shape.sizes}) {
    words.push_back(std::ssize(*list));
    words.insert(words.end(), list->begin(), list->end());
  }
  return words;
}

RecentCall RecentCall::decode(std::span<const int64_t> words, int sender, int size) {
  const auto take = [&](uint64_t count) {
    if (count > words.size()) throw_corrupt(sender);
    return std::exchange(words, words.subspan(count)).first(count);
  };
  HeaderWords fixed;
  std::ranges::copy(take(fixed.size()), fixed.begin());
  RecentCall call{std::bit_cast<Header>(fixed), {}, nullptr};
  DeclaredShape shape;
  for (std::vector<int64_t>* list : {&call.counts, &shape.shape, &shape.dims, &shape.sizes}) {
    const std::span<const int64_t> items = take(take(1)[0]);
    list->assign(items.begin(), items.end());
  }
  const Header& header = call.header;
  const bool has_pairs = is_pairwise(header.operation) && !header.refused && !call.is_agreed();
  if (has_pairs && std::ssize(call.counts) != 2 * size) throw_corrupt(sender);
  if (header.declared_shape != 0) call.declared = std::make_shared<DeclaredShape>(shape);
  return call;
}

// A mismatch that an agreement finds leaves the group usable, so all agreed calls hash alike here.
// Only barriers are told apart.
Summary::Summary(const RecentCall& call)
    : balance(is_pairwise(call.header.operation) ? call.header.splits : 0),
      shape(call.header.declared_shape) {
  Digest digest;
  const auto add = [&]<class Field>(const Field& field) {
    if constexpr (std::is_class_v<Field>) {
      for (uint64_t word : std::bit_cast<std::array<uint64_t, 2>>(field)) digest.add(word);
    } else {
      digest.add(static_cast<uint64_t>(field));
    }
  };
  if (call.is_agreed()) {
    add(call.is_barrier());
  } else {
    std::apply([&](const auto&... fields) { (add(fields), ...); }, call.header.signature());
  }
  signature = digest.nonzero();
}

Summary::Summary(std::span<const int64_t, 3> words)
    : signature(words[0]), balance(words[1]), shape(words[2]) {}

std::array<int64_t, 3> Summary::words() const {
  return std::bit_cast<std::array<int64_t, 3>>(std::array{signature, balance, shape});
}

void Summary::merge(const Summary& other) {
  const bool shapes_differ = shape != 0 && other.shape != 0 && shape != other.shape;
  if (signature != other.signature || shapes_differ) signature = 0;
  balance += other.balance;
  shape = std::max(shape, other.shape);
}

std::string explain_mismatch(const std::vector<RecentCall>& by_rank) {
  PeerCalls calls;
  ShapeCheck shapes;
  for (const RecentCall& call : by_rank) {
    calls.headers.push_back(call.header);
    shapes.consider(call.header);
  }
  calls.counts_of = [&](int rank) { return by_rank[rank].counts; };
  calls.shapes_in_words = [&] {
    std::vector<std::string> texts;
    for (const RecentCall& each : by_rank) {
      texts.push_back(each.declared ? each.declared->in_words() : "");
    }
    return texts;
  };
  const Header& first = calls.headers.front();
  const auto differs = [&](const Header& other) { return other.signature() != first.signature(); };
  if (std::ranges::any_of(calls.headers, differs))
    return explain_mismatch(calls) + explain_threads(calls);
  if (shapes.differ()) return explain_shapes(calls) + explain_threads(calls);
  if (!is_pairwise(first.operation) || first.refused || by_rank.front().is_agreed()) {
    throw std::runtime_error("the hashes of a call differ, but its headers do not.");
  }
  return explain_uneven_pairs(uneven_pairs(by_rank), first) + explain_threads(calls);
}

}  // namespace densecoll
