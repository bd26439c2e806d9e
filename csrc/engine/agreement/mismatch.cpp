#include "engine/agreement/mismatch.h"

#include <algorithm>
#include <map>
#include <vector>

#include "transport/subgroup.h"

namespace densecoll {
namespace {

using std::to_string;

constexpr size_t kMostPartiesShown = 8;
constexpr size_t kMostTextBytes = 1024;

// What each rank passed to one collective.
struct PeerCalls {
  const CallRecord& mine;
  Connection& connection;  // Fetches what a header has no room for, unless it is on a stream.
  std::vector<Header> headers;
};

// The first sender whose count is not what a receiver expects. The counts are equal if none is.
struct UnevenPair {
  int64_t sender = 0, sent = 0, expected = 0;
};

// Ranks that made the same call.
struct Party {
  Header header;
  std::vector<int> ranks;
};

std::vector<Party> parties_of(const PeerCalls& calls) {
  std::vector<Party> parties;
  for (int rank = 0; rank < std::ssize(calls.headers); ++rank) {
    const Header& header = calls.headers[rank];
    auto party = std::ranges::find_if(parties, [&](const Party& other) {
      return other.header.signature() == header.signature();
    });
    if (party == parties.end()) party = parties.insert(party, {header, {}});
    party->ranks.push_back(rank);
  }
  // The odd ones out come first.
  std::ranges::stable_sort(parties, {}, [](const Party& party) { return party.ranks.size(); });
  return parties;
}

std::vector<int64_t> fetch_counts(const PeerCalls& calls, int from) {
  Connection& connection = calls.connection;
  if (connection.capabilities().on_stream) return {};
  std::vector<int64_t> counts = calls.mine.counts;
  counts.resize(connection.size());
  const int64_t bytes = counts.size() * sizeof(int64_t);
  Traffic uncounted;
  Subgroup all(connection, uncounted);
  Lane& lane = all.lane(0);
  if (connection.rank() == from) {
    std::byte* const staged = lane.acquire(bytes);
    std::memcpy(staged, counts.data(), bytes);
    for (int peer = 0; peer < connection.size(); ++peer) {
      if (peer != from) lane.send(peer, staged, bytes);
    }
  } else {
    lane.receive(from, reinterpret_cast<std::byte*>(counts.data()), bytes);
  }
  lane.wait();
  lane.release();
  return counts;
}

// An all-to-all of one value for each pair of ranks.
template <class T>
std::vector<T> exchange_values(const std::vector<T>& values, Connection& connection) {
  std::vector<T> theirs = values;
  Traffic uncounted;
  Subgroup all(connection, uncounted);
  Lane& lane = all.lane(0);
  for (int peer = 0; peer < connection.size(); ++peer) {
    if (peer == connection.rank()) continue;
    std::byte* const staged = lane.acquire(sizeof(T));
    std::memcpy(staged, &values[peer], sizeof(T));
    lane.send(peer, staged, sizeof(T));
    lane.receive(peer, reinterpret_cast<std::byte*>(&theirs[peer]), sizeof(T));
  }
  lane.wait();
  lane.release();
  return theirs;
}

// Gathers every rank's text, in pieces that the smallest lane has room for.
std::vector<std::string> gather_text(const std::string& mine, Connection& connection) {
  using Piece = std::array<char, kBufferAlignment>;
  std::vector<std::string> texts(connection.size());
  bool more = true;
  for (size_t done = 0; more && done < kMostTextBytes; done += sizeof(Piece)) {
    Piece piece{};
    if (done < mine.size()) mine.copy(piece.data(), piece.size(), done);
    const std::vector<Piece> pieces = exchange_values(std::vector(texts.size(), piece), connection);
    more = false;
    for (size_t rank = 0; rank < texts.size(); ++rank) {
      texts[rank].append(pieces[rank].begin(), std::ranges::find(pieces[rank], '\0'));
      more = more || pieces[rank].back() != '\0';
    }
  }
  return texts;
}

std::string operands_in_words(const Party& party, const PeerCalls& calls) {
  const Header& header = party.header;
  const std::string dtype(text(header.dtype));
  if (is_pairwise(header.operation)) return dtype;
  if (header.operation == Operation::kSparseAllReduce) {
    return "a sparse tensor of " + to_string(header.count) + " x " + dtype;
  }
  if (is_composite(header.operation)) return "a list of " + to_string(header.count) + " tensors";
  if (header.operation != Operation::kAllGather && header.operation != Operation::kReduceScatter) {
    return to_string(header.count) + " x " + dtype;
  }
  if (header.splits == 0) {
    return to_string(header.count / std::ssize(calls.headers)) + " x " + dtype + " per rank";
  }
  const std::vector<int64_t> counts = fetch_counts(calls, party.ranks.front());
  return (counts.empty() ? "an uneven list" : bracketed(counts)) + " x " + dtype;
}

std::string float32_parts_in_words(int parts) {
  if (parts == 0) return "";
  if (parts == kFloat32Sums) return " with sums in float32";
  if (!(parts & kFloat32Output)) return " from a float32 input";
  return parts & kFloat32Input ? " as the wire_dtype of float32" : " for a float32 result";
}

std::string explain_shapes(const PeerCalls& calls) {
  const std::string remedy =
      " All ranks must pass the same dimensions, sizes and shape. If each rank has an extent of "
      "its own, pass sizes=\"auto\" to all_gather, or concat_sizes=\"auto\" to all_to_all.";
  std::vector<uint32_t> digests;
  std::map<uint32_t, int> ranks_with;
  for (const Header& header : calls.headers) {
    ++ranks_with[digests.emplace_back(header.declared_shape)];
  }
  std::vector<std::string> texts(digests.size());
  if (!calls.connection.capabilities().on_stream) {
    texts =
        gather_text(calls.mine.declared ? calls.mine.declared->in_words() : "", calls.connection);
  }
  std::vector<std::vector<int>> parties;
  for (int rank = 0; rank < std::ssize(digests); ++rank) {
    if (digests[rank] == 0) continue;
    auto party = std::ranges::find_if(parties, [&](const std::vector<int>& ranks) {
      return digests[ranks[0]] == digests[rank] && texts[ranks[0]] == texts[rank];
    });
    if (party == parties.end()) party = parties.emplace(party);
    party->push_back(rank);
  }
  // The odd ones out come first.
  std::ranges::stable_sort(parties, {}, [&](auto& ranks) { return ranks_with[digests[ranks[0]]]; });
  std::string message;
  for (size_t i = 0; i < std::min(parties.size(), kMostPartiesShown); ++i) {
    const std::string& text = texts[parties[i][0]];
    message += (i > 0 ? "; " : "") + in_words(parties[i]) + " passed " +
               (!text.empty() ? text
                : i > 0       ? "another shape"
                              : "one shape");
  }
  return message + (parties.size() > kMostPartiesShown ? "; and others differ too." : ".") + remedy;
}

std::string explain_headers(const PeerCalls& calls) {
  const std::vector<Party> parties = parties_of(calls);
  const auto accepted = std::ranges::find_if(parties, [](auto& p) { return !p.header.refused; });
  const auto differ = [&](auto field) {
    return std::ranges::any_of(parties, [&](const Party& party) {
      return !party.header.refused &&
             std::invoke(field, party.header) != std::invoke(field, accepted->header);
    });
  };
  const auto is_flat = [](const Header& header) { return (header.form & kFlat) != 0; };
  const auto is_forwarded = [](const Header& header) { return (header.form & kForwarded) != 0; };
  const auto is_captured = [](const Header& header) { return (header.form & kCaptured) != 0; };
  const auto float32_parts = [](const Header& header) { return header.form >> kFormBits; };
  const auto describe = [&](const Party& party) -> std::string {
    const Header& header = party.header;
    const std::string operation(name(header.operation));
    if (header.refused) return "passed bad arguments to " + operation + " and raised the reason";
    if (differ(&Header::sequence)) return "called " + operation + " #" + to_string(header.sequence);
    if (differ(&Header::operation)) return "called " + operation;
    if (header.operation == Operation::kBarrier) return "called " + operation;

    std::string words = "passed " + operands_in_words(party, calls);
    if (differ(float32_parts)) words += float32_parts_in_words(float32_parts(header));
    if (differ(&Header::op)) words += " with " + std::string(name(header.op));
    if (differ(&Header::root)) words += " with root " + to_string(header.root);
    if (differ(&Header::on_gpu)) words += header.on_gpu ? " on a GPU" : " on the CPU";
    if (differ(is_flat)) words += is_flat(header) ? " in the flat form" : " in the list form";
    if (differ(is_forwarded) && !differ(is_flat) && !differ(float32_parts)) {
      words += is_forwarded(header) ? " for one NCCL call" : " to go in chunks";
    }
    if (differ(is_captured)) words += is_captured(header) ? " in a graph capture" : " eagerly";
    return words;
  };

  ShapeCheck shapes;
  for (const Header& header : calls.headers) shapes.consider(header);
  const bool names_shapes =
      shapes.differ() && !differ(&Header::sequence) && !differ(&Header::operation);

  std::string message;
  for (size_t i = 0; i < std::min(parties.size(), kMostPartiesShown); ++i) {
    message += (i > 0 ? ", " : "") + in_words(parties[i].ranks) + " " + describe(parties[i]);
  }
  message += parties.size() > kMostPartiesShown ? ", and others differ too." : ".";
  if (names_shapes) return message + " The arguments differ: " + explain_shapes(calls);
  if (differ(&Header::operation) || !differ(&Header::splits) ||
      !is_composite(accepted->header.operation)) {
    return message;
  }
  return message + (accepted->header.operation == Operation::kSparseAllReduce
                        ? " The shapes, and the numbers of sparse dimensions, must match."
                        : " The lists must match in size and dtype, tensor by tensor.");
}

std::string explain_uneven_pairs(const PeerCalls& calls) {
  const auto& [header, counts, declared] = calls.mine;
  const int size = calls.connection.size();
  const std::vector<int64_t> sent =
      exchange_values(std::vector(counts.begin() + size, counts.end()), calls.connection);
  UnevenPair own;
  for (int peer = 0; peer < size && own.sent == own.expected; ++peer) {
    own = {peer, sent[peer], counts[peer]};
  }
  const std::vector<UnevenPair> pairs = exchange_values(std::vector(size, own), calls.connection);

  std::string message;
  size_t shown = 0;
  for (int receiver = 0; receiver < std::ssize(pairs); ++receiver) {
    const UnevenPair& pair = pairs[receiver];
    if (pair.sent == pair.expected) continue;
    if (++shown > kMostPartiesShown) {
      message += ", and other pairs differ too";
      break;
    }
    message += (shown > 1 ? "; rank " : "rank ") + to_string(pair.sender) + " sends " +
               to_string(pair.sent) + " x " + std::string(text(header.dtype)) + " to rank " +
               to_string(receiver) + ", which expects " + to_string(pair.expected);
  }
  if (header.declared_shape == 0) return message + ".";
  return message + ". Pass concat_sizes=\"auto\" to have the ranks exchange their sizes.";
}

std::string explain_threads(const PeerCalls& calls) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(calls.headers); ++rank) {
    if (calls.headers[rank].refused) return "";
    if (calls.headers[rank].among_threads) ranks.push_back(rank);
  }
  if (ranks.empty()) return "";
  return " Two threads have used this group on " + in_words(ranks) +
         ", and their calls may have come in different orders. Give each thread a group of its "
         "own.";
}

}  // namespace

CallRecord::CallRecord(const Call& call, const Header& header)
    : header(header), declared(call.declared) {
  if (header.splits == 0 && !is_pairwise(header.operation)) return;
  counts.reserve(call.blocks.size() + call.outgoing.size());
  for (const auto* side : {&call.blocks, &call.outgoing}) {
    for (const Block& block : *side) counts.push_back(block.count());
  }
}

std::string explain_mismatch(const CallRecord& mine, Connection& connection) {
  PeerCalls calls{mine, connection, {}};
  ShapeCheck shapes;
  bool headers_differ = mine.header.refused;
  for (int rank = 0; rank < connection.size(); ++rank) {
    const Header& theirs = calls.headers.emplace_back(connection.header_as<Header>(rank));
    headers_differ |= theirs.signature() != mine.header.signature();
    shapes.consider(theirs);
  }
  return (headers_differ    ? explain_headers(calls)
          : shapes.differ() ? explain_shapes(calls)
                            : explain_uneven_pairs(calls)) +
         explain_threads(calls);
}

}  // namespace densecoll
