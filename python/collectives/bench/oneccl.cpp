// A C interface to oneCCL's C++ one. oneccl.py compiles it where oneCCL is installed.
// A function that can fail returns null, or the text of an error.

#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <oneapi/ccl.hpp>
#include <optional>
#include <string>

namespace {

ccl::shared_ptr_class<ccl::kvs> store;
std::optional<ccl::communicator> world;
std::function<ccl::event()> prepared;

template <typename Action>
const char* error_of(Action action) {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    static std::string text;
    text = error.what();
    return text.c_str();
  }
}

}  // namespace

extern "C" {

extern const size_t address_bytes = sizeof(ccl::kvs::address_type);
extern const int version[] = {CCL_MAJOR_VERSION, CCL_MINOR_VERSION, CCL_UPDATE_VERSION};

// Rank 0 opens oneCCL's key-value store, and writes its address.
const char* initialize(int rank, ccl::kvs::address_type* address) {
  return error_of([&] {
    ccl::init();
    if (rank == 0) {
      store = ccl::create_main_kvs();
      *address = store->get_address();
    }
  });
}

const char* join_world(int rank, int size, const ccl::kvs::address_type* address) {
  return error_of([&] {
    if (rank != 0) store = ccl::create_kvs(*address);
    world.emplace(ccl::create_communicator(size, rank, store));
  });
}

// ctypes converts each argument on each call, so the timed call takes none.
void prepare(const char* name, const void* in, void* out, size_t count, ccl::datatype type,
             ccl::reduction op, int root) {
  prepared = std::map<std::string, decltype(prepared)>{
      {"all_reduce", [=] { return ccl::allreduce(in, out, count, type, op, *world); }},
      {"all_gather", [=] { return ccl::allgather(in, out, count, type, *world); }},
      {"reduce_scatter", [=] { return ccl::reduce_scatter(in, out, count, type, op, *world); }},
      {"all_to_all", [=] { return ccl::alltoall(in, out, count, type, *world); }},
      {"broadcast", [=] { return ccl::broadcast(out, count, type, root, *world); }},
      {"reduce", [=] { return ccl::reduce(in, out, count, type, op, root, *world); }},
      {"barrier", [] { return ccl::barrier(*world); }},
  }[name];
}

const char* run() {
  return error_of([] { prepared().wait(); });
}

// The communicator must go before oneCCL's own static objects do.
const char* leave_world() {
  return error_of([] {
    world.reset();
    store.reset();
  });
}
}
