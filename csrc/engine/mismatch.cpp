#include "engine/mismatch.h"

#include <algorithm>
#include <vector>

#include "engine/record.h"

namespace densecoll {
namespace {

using std::to_string;

constexpr size_t kMostPartiesShown = 8;

// Ranks that made the same call.
struct Party {
  Record record;
  std::vector<int> ranks;
};

std::vector<Party> parties_of(const Transport& transport) {
  std::vector<Party> parties;
  for (int rank = 0; rank < transport.size(); ++rank) {
    const Record record = record_from(transport, rank);
    auto party = std::ranges::find_if(parties, [&](const Party& other) {
      return other.record.signature() == record.signature();
    });
    if (party == parties.end()) party = parties.insert(party, {record, {}});
    party->ranks.push_back(rank);
  }
  // The odd ones out come first.
  std::ranges::stable_sort(parties, {}, [](const Party& party) { return party.ranks.size(); });
  return parties;
}

// "rank 1", or "ranks 0, 2-3".
std::string in_words(const std::vector<int>& ranks) {
  std::string words = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    words += (first > 0 ? ", " : "") + to_string(ranks[first]);
    if (last > first) words += "-" + to_string(ranks[last]);
  }
  return words;
}

std::string fetch_counts(const Call& call, Transport& transport, int from) {
  if (transport.profile().lane_bytes == 0) return "an uneven list";
  std::vector<int64_t> counts(transport.size());
  for (size_t i = 0; i < call.blocks.size(); ++i) counts[i] = call.blocks[i].count();
  const int64_t bytes = counts.size() * sizeof(int64_t);
  Lane& lane = transport.lane(0);
  if (transport.rank() == from) {
    std::byte* const staged = lane.borrow(bytes);
    std::memcpy(staged, counts.data(), bytes);
    for (int peer = 0; peer < transport.size(); ++peer) {
      if (peer != from) lane.send(peer, staged, bytes);
    }
  } else {
    lane.receive(from, reinterpret_cast<std::byte*>(counts.data()), bytes);
  }
  lane.wait();
  lane.release();
  std::string list;
  for (int64_t count : counts) list += (list.empty() ? "[" : ", ") + to_string(count);
  return list + "]";
}

}  // namespace

std::string explain_mismatch(const Call& call, Transport& transport) {
  const std::vector<Party> parties = parties_of(transport);
  const auto differ = [&](auto field) {
    const auto accepted = std::ranges::find_if(parties, [](auto& p) { return !p.record.refused; });
    return std::ranges::any_of(parties, [&](const Party& party) {
      return !party.record.refused && party.record.*field != accepted->record.*field;
    });
  };
  const auto describe = [&](const Party& party) -> std::string {
    const Record& record = party.record;
    const std::string operation(name(record.operation));
    if (record.refused) return "passed bad arguments to " + operation + " and raised the reason";
    if (differ(&Record::sequence)) return "called " + operation + " #" + to_string(record.sequence);
    if (differ(&Record::operation)) return "called " + operation;
    if (record.operation == Operation::kBarrier) return "called " + operation;

    const bool splits =
        record.operation == Operation::kAllGather || record.operation == Operation::kReduceScatter;
    std::string words = "passed ";
    words += record.splits ? fetch_counts(call, transport, party.ranks.front())
                           : to_string(splits ? record.count / transport.size() : record.count);
    words += " x " + std::string(text(record.dtype));
    if (splits && !record.splits) words += " per rank";
    if (differ(&Record::op)) words += " with " + std::string(name(record.op));
    if (differ(&Record::root)) words += " with root " + to_string(record.root);
    if (differ(&Record::on_gpu)) words += record.on_gpu ? " on a GPU" : " on the CPU";
    return words;
  };

  std::string message;
  for (size_t i = 0; i < std::min(parties.size(), kMostPartiesShown); ++i) {
    message += (i > 0 ? ", " : "") + in_words(parties[i].ranks) + " " + describe(parties[i]);
  }
  return message + (parties.size() > kMostPartiesShown ? ", and others differ too." : ".");
}

}  // namespace densecoll
