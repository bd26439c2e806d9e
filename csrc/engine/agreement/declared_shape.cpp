#include "engine/agreement/declared_shape.h"

#include <algorithm>

#include "base/digest.h"
#include "base/errors.h"

namespace densecoll {

bool DeclaredShape::has_even_pairs() const {
  const auto middle = sizes.begin() + sizes.size() / 2;
  return dims.size() == 2 && !sizes.empty() &&
         std::adjacent_find(sizes.begin(), middle, std::not_equal_to{}) == middle &&
         std::adjacent_find(middle, sizes.end(), std::not_equal_to{}) == sizes.end();
}

uint32_t DeclaredShape::digest() const {
  Digest digest;
  digest.add(shape.size());
  for (int64_t d = 0; d < std::ssize(shape); ++d) {
    // The extents along `dims` may be each rank's own, so the sizes stand for them.
    if (std::ranges::find(dims, d) == dims.end()) digest.add(shape[d]);
  }
  for (int64_t dim : dims) digest.add(dim);
  for (int64_t size : sizes) digest.add(size);
  return std::max(static_cast<uint32_t>(digest.value()), uint32_t{1});
}

std::string DeclaredShape::in_words() const {
  std::string words = "shape " + bracketed(shape);
  for (size_t i = 0; i < dims.size(); ++i) {
    words += dims.size() == 1 ? " with dim " : i == 0 ? " with split_dim " : " and concat_dim ";
    words += std::to_string(dims[i]);
  }
  const size_t ranks = dims.empty() ? 0 : sizes.size() / dims.size();
  for (size_t i = 0; i < dims.size(); ++i) {
    const std::vector<int64_t> each(sizes.begin() + i * ranks, sizes.begin() + (i + 1) * ranks);
    if (std::ranges::adjacent_find(each, std::not_equal_to{}) == each.end()) continue;
    words += dims.size() == 1 ? " and sizes " : i == 0 ? " and split_sizes " : " and concat_sizes ";
    words += bracketed(each);
  }
  return words;
}

}  // namespace densecoll
