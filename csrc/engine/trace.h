#pragma once

#include <string>
#include <vector>

#include "base/traffic.h"
#include "engine/call.h"
#include "transport/capabilities.h"

namespace densecoll {

// How the log's lines about a collective begin: `all_reduce #3 in group "tp"`.
std::string log_subject(Operation operation, uint64_t sequence, std::string_view group);
// The log's words for a call's data, such as ": 4096 x float16", or nothing if it has none.
std::string log_operands(const Call& call);

// The line that DENSECOLL_LOG=debug prints when a collective ends. Its parts are noted as it runs.
class Trace {
 public:
  Trace(const Call& call, const OperationContext& context, const Capabilities& capabilities,
        const Traffic& traffic);

  void note_order(const Call& given, const Call& ordered);
  void note_algorithm(std::string_view name);
  void note_chunk(int64_t bytes);
  // Forgets what was noted on a wrong guess. Its bytes still count.
  void note_wrong_guess();
  // `error` is null if all went well.
  void print(int global_rank, const char* error) const;

 private:
  const Call& call_;
  const OperationContext& context_;
  const Capabilities& capabilities_;
  const Traffic& traffic_;
  const int64_t packed_, passed_through_, staged_;
  std::vector<std::string_view> algorithms_;
  const char* order_ = "logical order";
  int64_t chunks_ = 0;
  int64_t largest_chunk_ = 0;
};

}  // namespace densecoll
