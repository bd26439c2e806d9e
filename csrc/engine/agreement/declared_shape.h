#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace densecoll {

// What the caller of a collective along a dimension passed. torch's own collectives need only equal
// counts, but these would mix up samples if the ranks' shapes differed, so the agreement compares
// the declarations.
struct DeclaredShape {
  std::vector<int64_t> shape;  // Of the input, with its dimensions of size 1.
  std::vector<int64_t> dims;   // `dim`, or `split_dim` and `concat_dim`.
  // Each rank's extent along `dim`, or along one of the two and then along the other. An all_to_all
  // within one dimension has none, since each pair of ranks has a size of its own.
  std::vector<int64_t> sizes;

  // Whether this is an all_to_all whose blocks all have one size, on every rank.
  bool has_even_pairs() const;
  // A hash of all that the ranks must have in common. Never 0.
  uint32_t digest() const;
  // Such as "shape [2, 3] with dim 1".
  std::string in_words() const;
};

}  // namespace densecoll
