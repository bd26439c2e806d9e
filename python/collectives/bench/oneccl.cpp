// A C interface to oneCCL's C++ one. oneccl.py compiles it where oneCCL is installed.
// Each function returns null, or the text of an error.

#include <cstddef>
#include <exception>
#include <oneapi/ccl.hpp>
#include <optional>
#include <string>

namespace {

enum class Collective : int {  // In the order of COLLECTIVES in oneccl.py.
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kBroadcast,
  kReduce,
  kBarrier,
};

// ctypes converts each argument on each call, so a call passes one pointer to all of them.
struct Call {
  const void* input;
  void* output;
  size_t count;
  Collective collective;
  ccl::datatype type;
  ccl::reduction op;
  int root;
};

ccl::shared_ptr_class<ccl::kvs> store;
std::optional<ccl::communicator> world;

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

ccl::event launch(const Call& c) {
  switch (c.collective) {
    case Collective::kAllReduce:
      return ccl::allreduce(c.input, c.output, c.count, c.type, c.op, *world);
    case Collective::kAllGather:
      return ccl::allgather(c.input, c.output, c.count, c.type, *world);
    case Collective::kReduceScatter:
      return ccl::reduce_scatter(c.input, c.output, c.count, c.type, c.op, *world);
    case Collective::kAllToAll:
      return ccl::alltoall(c.input, c.output, c.count, c.type, *world);
    case Collective::kBroadcast:
      return ccl::broadcast(c.output, c.count, c.type, c.root, *world);
    case Collective::kReduce:
      return ccl::reduce(c.input, c.output, c.count, c.type, c.op, c.root, *world);
    default:
      return ccl::barrier(*world);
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

const char* run(const Call* call) {
  return error_of([&] { launch(*call).wait(); });
}

// The communicator must go before oneCCL's own static objects do.
const char* leave_world() {
  return error_of([] {
    world.reset();
    store.reset();
  });
}
}
