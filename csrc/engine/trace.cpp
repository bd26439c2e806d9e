#include "engine/trace.h"

#include <algorithm>
#include <sstream>

#include "base/log.h"

namespace densecoll {
namespace {

std::vector<View> views_in(const Call& call) {
  std::vector<View> views;
  for (const auto* side : {&call.blocks, &call.outgoing}) {
    for (const Block& block : *side) views.push_back(block.view);
  }
  return views;
}

int64_t total_count(const std::vector<Block>& blocks) {
  int64_t count = 0;
  for (const Block& block : blocks) count += block.count();
  return count;
}

}  // namespace

std::string log_subject(Operation operation, uint64_t sequence, std::string_view group) {
  return std::string(name(operation)) + " #" + std::to_string(sequence) + " in group \"" +
         std::string(group) + "\"";
}

std::string log_operands(const Call& call) {
  const int64_t count = std::max(total_count(call.blocks), total_count(call.outgoing));
  if (count == 0) return "";
  return ": " + std::to_string(count) + " x " + std::string(text(call.dtype.name));
}

Trace::Trace(const Call& call, const OperationContext& context, const Capabilities& capabilities,
             const Traffic& traffic)
    : call_(call),
      context_(context),
      capabilities_(capabilities),
      traffic_(traffic),
      packed_(traffic.packed.get()),
      passed_through_(traffic.passed_through.get()),
      staged_(traffic.staged.get()) {}

void Trace::note_order(const Call& given, const Call& ordered) {
  const std::vector<View> views = views_in(ordered);
  if (!std::ranges::equal(views_in(given), views, &View::same_elements)) order_ = "storage order";
  if (std::ranges::any_of(views, [](auto& view) { return !view.parts().empty(); })) {
    order_ = "in panels";
  }
}

void Trace::note_algorithm(std::string_view name) {
  if (std::ranges::find(algorithms_, name) == algorithms_.end()) algorithms_.push_back(name);
}

void Trace::note_chunk(int64_t bytes) {
  ++chunks_;
  largest_chunk_ = std::max(largest_chunk_, bytes);
}

void Trace::note_wrong_guess() {
  algorithms_.clear();
  order_ = "logical order";
  chunks_ = largest_chunk_ = 0;
}

void Trace::print(int global_rank, const char* error) const {
  std::ostringstream line;
  const std::string operands = log_operands(call_);
  line << log_subject(call_.operation, context_.sequence, context_.group) << " ends" << operands
       << (operands.empty() ? ": " : ", ") << capabilities_.name;
  if (call_.on_gpu && !capabilities_.on_stream) {
    line << (capabilities_.most_zero_copy == 0 ? " through pinned memory"
                                               : " with device pointers");
  }
  for (std::string_view algorithm : algorithms_) line << ", " << algorithm;
  if (chunks_ > 0) {
    line << ", " << chunks_ << (chunks_ > 1 ? " chunks of " : " chunk of ") << largest_chunk_
         << " B";
  }
  if (error) {
    line << "; failed: " << error;
  } else {
    if (!call_.blocks.empty()) line << ", " << order_;
    const auto took = std::chrono::ceil<std::chrono::microseconds>(Clock::now() - context_.began);
    line << "; bytes packed " << traffic_.packed.get() - packed_ << ", passed through "
         << traffic_.passed_through.get() - passed_through_ << ", staged "
         << traffic_.staged.get() - staged_ << (capabilities_.on_stream ? "; queued in " : "; ")
         << took.count() << " us";
  }
  log_line(global_rank, line.str());
}

}  // namespace densecoll
