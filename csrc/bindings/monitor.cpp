#include "backend/backend.h"
#include "base/log.h"
#include "bindings/bindings.h"

namespace densecoll {
namespace {

py::dict as_dict(const FlightRecord& record) {
  using namespace py::literals;
  constexpr const char* kStates[] = {"pending", "completed", "failed", "on stream", "unmatched"};
  return py::dict("id"_a = record.id, "group"_a = record.group,
                  "operation"_a = name(record.operation), "state"_a = kStates[record.state],
                  "on_gpu_route"_a = record.on_gpu_route, "even"_a = record.even,
                  "sequence"_a = record.sequence, "peer"_a = record.peer,
                  "dtype"_a = c10::toString(record.dtype),
                  "shape"_a = std::vector(record.shape.begin(), record.shape.end()),
                  "input_count"_a = record.input_count, "output_count"_a = record.output_count,
                  "timeout_ms"_a = record.timeout.count(), "thread"_a = record.thread,
                  "created_ns"_a = record.created_ns, "ended_ns"_a = record.ended_ns);
}

}  // namespace

void bind_monitor(py::module_& module) {
  py::class_<GroupLabel, std::shared_ptr<GroupLabel>>(module, "GroupLabel")
      .def(py::init<std::string, std::string, std::string, std::vector<int>, int>())
      .def_readonly("name", &GroupLabel::name)
      .def_readonly("id", &GroupLabel::id)
      .def_readonly("description", &GroupLabel::description)
      .def_readonly("global_ranks", &GroupLabel::global_ranks)
      .def_readonly("rank", &GroupLabel::rank)
      .def_property_readonly("global_rank", &GroupLabel::global_rank);
  py::class_<Backend::Wait>(module, "Wait")
      .def_readonly("key", &Backend::Wait::key)
      .def_readonly("subject", &Backend::Wait::subject)
      .def_readonly("is_collective", &Backend::Wait::is_collective);
  py::class_<Backend::Watch, std::shared_ptr<Backend::Watch>>(module, "Watch")
      .def("look", &Backend::Watch::look, WithoutGil());
  module.def("flight_records", [] {
    const FlightRecords records = flight_records();
    py::list kept;
    for (const FlightRecord& record : records.kept) kept.append(as_dict(record));
    return std::pair(kept, records.greatest_overwritten);
  });
  module.def("log_line", &log_line);
  module.def("ranks_in_words", [](const std::vector<int>& ranks) { return in_words(ranks); });
}

}  // namespace densecoll
