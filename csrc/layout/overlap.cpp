#include "layout/overlap.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace densecoll {
namespace {

constexpr int64_t kSearchSteps = 1 << 22;

// stride * x, for any x from 0 to most.
struct Term {
  int64_t stride;
  int64_t most;
};

// Decides whether a sum of terms can equal a target, depth first from the largest stride.
class Search {
 public:
  explicit Search(std::vector<Term> terms) {
    std::ranges::sort(terms, {}, &Term::stride);
    for (Term term : terms) {
      if (term.stride == 0 || term.most == 0) continue;
      // A smaller term that fills the gaps between this one's values absorbs it.
      const auto filler = std::ranges::find_if(terms_, [&](Term small) {
        return term.stride % small.stride == 0 && small.most + 1 >= term.stride / small.stride;
      });
      if (filler == terms_.end()) {
        terms_.push_back(term);
      } else {
        filler->most += term.most * (term.stride / filler->stride);
      }
    }
    for (Term term : terms_) {
      reach_.push_back(reach_.back() + term.stride * term.most);
      divisor_.push_back(std::gcd(divisor_.back(), term.stride));
    }
  }

  Overlap reaches(int64_t target) { return reaches(terms_.size(), target); }

 private:
  Overlap reaches(size_t count, int64_t target) {
    if (target < 0 || target > reach_[count]) return Overlap::kNo;
    if (target == 0) return Overlap::kYes;
    if (target % divisor_[count] != 0) return Overlap::kNo;
    const Term term = terms_[count - 1];
    for (int64_t x = std::min(term.most, target / term.stride);
         x >= 0 && target - x * term.stride <= reach_[count - 1]; --x) {
      if (++steps_ > kSearchSteps) return Overlap::kUndecided;
      const Overlap found = reaches(count - 1, target - x * term.stride);
      if (found != Overlap::kNo) return found;
    }
    return Overlap::kNo;
  }

  std::vector<Term> terms_;
  std::vector<int64_t> reach_{0};    // The largest sum of the first n terms.
  std::vector<int64_t> divisor_{0};  // The greatest common divisor of their strides.
  int64_t steps_ = 0;
};

// True when each stride steps over all that the smaller ones cover, as in any slice of a tensor.
bool nested(const View& view) {
  const std::vector<Dim>& dims = view.dims();
  return std::ranges::all_of(dims, [&](const Dim& dim) {
    int64_t covered = view.width();
    for (const Dim& other : dims) {
      if (&other != &dim && other.stride <= dim.stride) covered += (other.size - 1) * other.stride;
    }
    return dim.stride >= covered;
  });
}

}  // namespace

Overlap overlap(const View& a, const View& b) {
  if (a.count() == 0 || b.count() == 0) return Overlap::kNo;
  // Counting a's bytes up from its first and b's down from its last makes every term positive.
  const int64_t target =
      reinterpret_cast<intptr_t>(b.data()) + b.extent() - 1 - reinterpret_cast<intptr_t>(a.data());
  if (target < 0 || target > a.extent() + b.extent() - 2) return Overlap::kNo;
  std::vector<Term> terms;
  for (const View* view : {&a, &b}) {
    terms.push_back({1, view->width() - 1});
    for (Dim dim : view->dims()) terms.push_back({dim.stride, dim.size - 1});
  }
  return Search(std::move(terms)).reaches(target);
}

Overlap self_overlap(const View& view) {
  if (view.contiguous() || nested(view)) return Overlap::kNo;
  // Two indices of one address first differ in some dimension d, by 1 or more. Their differences
  // in the later dimensions lie within +-(size - 1), and are shifted here to start at 0.
  const std::vector<Dim>& dims = view.dims();
  for (size_t d = 0; d < dims.size(); ++d) {
    std::vector<Term> terms{{dims[d].stride, dims[d].size - 2}};
    int64_t target = -dims[d].stride;
    for (size_t later = d + 1; later < dims.size(); ++later) {
      terms.push_back({dims[later].stride, 2 * (dims[later].size - 1)});
      target += dims[later].stride * (dims[later].size - 1);
    }
    const Overlap found = Search(std::move(terms)).reaches(target);
    if (found != Overlap::kNo) return found;
  }
  return Overlap::kNo;
}

}  // namespace densecoll
