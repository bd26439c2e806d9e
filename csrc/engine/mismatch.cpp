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

// Every rank has a value for each, and gets theirs.
template <class T>
std::vector<T> trade(const std::vector<T>& values, Transport& transport) {
  std::vector<T> theirs = values;
  Lane& lane = transport.lane(0);
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (peer == transport.rank()) continue;
    std::byte* const staged = lane.borrow(sizeof(T));
    std::memcpy(staged, &values[peer], sizeof(T));
    lane.send(peer, staged, sizeof(T));
    lane.receive(peer, reinterpret_cast<std::byte*>(&theirs[peer]), sizeof(T));
  }
  lane.wait();
  lane.release();
  return theirs;
}

std::string operands_in_words(const Party& party, const Call& call, Transport& transport) {
  const Record& record = party.record;
  const std::string dtype(text(record.dtype));
  if (is_pairwise(record.operation)) return dtype;
  if (record.operation == Operation::kSparseAllReduce) {
    return "a sparse tensor of " + to_string(record.count) + " x " + dtype;
  }
  if (is_composite(record.operation)) return "a list of " + to_string(record.count) + " tensors";
  if (record.operation != Operation::kAllGather && record.operation != Operation::kReduceScatter) {
    return to_string(record.count) + " x " + dtype;
  }
  return record.splits ? fetch_counts(call, transport, party.ranks.front()) + " x " + dtype
                       : to_string(record.count / transport.size()) + " x " + dtype + " per rank";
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

    std::string words = "passed " + operands_in_words(party, call, transport);
    if (differ(&Record::op)) words += " with " + std::string(name(record.op));
    if (differ(&Record::root)) words += " with root " + to_string(record.root);
    if (differ(&Record::on_gpu)) words += record.on_gpu ? " on a GPU" : " on the CPU";
    return words;
  };

  std::string message;
  for (size_t i = 0; i < std::min(parties.size(), kMostPartiesShown); ++i) {
    message += (i > 0 ? ", " : "") + in_words(parties[i].ranks) + " " + describe(parties[i]);
  }
  message += parties.size() > kMostPartiesShown ? ", and others differ too." : ".";
  if (!is_composite(call.operation) || differ(&Record::operation) || !differ(&Record::splits)) {
    return message;
  }
  return message + (call.operation == Operation::kSparseAllReduce
                        ? " The shapes, and the numbers of sparse dimensions, must match."
                        : " The lists must match in size and dtype, tensor by tensor.");
}

std::string explain_uneven_pair(const Call& call, Transport& transport) {
  struct Complaint {
    int64_t sender = 0, sent = 0, expected = 0;
  };
  const int size = transport.size();
  std::vector<int64_t> sent(size);
  std::ranges::transform(call.outgoing, sent.begin(), &Block::count);
  sent = trade(sent, transport);
  Complaint mine;
  for (int peer = 0; peer < size && mine.sent == mine.expected; ++peer) {
    mine = {peer, sent[peer], call.blocks[peer].count()};
  }
  const std::vector<Complaint> complaints = trade(std::vector(size, mine), transport);
  std::string message;
  size_t shown = 0;
  for (int receiver = 0; receiver < size; ++receiver) {
    const Complaint& complaint = complaints[receiver];
    if (complaint.sent == complaint.expected) continue;
    if (++shown > kMostPartiesShown) return message + ", and other pairs differ too.";
    message += (shown > 1 ? "; rank " : "rank ") + to_string(complaint.sender) + " sends " +
               to_string(complaint.sent) + " x " + std::string(text(call.dtype.name)) +
               " to rank " + to_string(receiver) + ", which expects " +
               to_string(complaint.expected);
  }
  return message + ".";
}

}  // namespace densecoll
