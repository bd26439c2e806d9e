// Registers kernels and launches them.

#include <cxxabi.h>

#include <cstring>
#include <unordered_map>

#include "mpi_kernels.h"
#include "ptx.h"
#include "runtime.h"

namespace mockgpu {
namespace {

struct Function {
  const void* fat_binary;
  const char* mangled;
  unsigned loaded = 0;  // A bit for each device.
};
auto& functions = *new std::unordered_map<const void*, Function>;

// What <<<...>>> has been given.
struct Configuration {
  dim3 blocks, threads;
  size_t shared_bytes;
  void* stream;
};
thread_local Configuration configuration;

// What goes wrong at a launch, once that many more have gone well.
std::string& failure = *new std::string;
int launches_before_failure = -1;

// The name with its template's arguments, and without its parameters.
const std::string& name_of(const Function& function) {
  static auto& names = *new std::unordered_map<const char*, std::string>;
  std::string& name = names[function.mangled];
  if (!name.empty()) return name;
  char* const plain = abi::__cxa_demangle(function.mangled, nullptr, nullptr, nullptr);
  name = plain ? plain : function.mangled;
  free(plain);
  if (const size_t end = name.find(">("); end != name.npos) name.resize(end + 1);
  return name;
}

// Returns whether the kernel was not yet loaded.
bool load(Function& function) {
  const unsigned bit = 1u << current_device();
  return !(std::exchange(function.loaded, function.loaded | bit) & bit);
}

cudaError_t inject_failure(Lock& lock, Stream& stream) {
  if (launches_before_failure < 0 || launches_before_failure-- > 0) return cudaSuccess;
  if (failure == "error") return fail(cudaErrorLaunchFailure);
  enqueue_hold(stream);
  // A real launch blocks when the driver's queue is full.
  if (failure == "blocks") await(lock, stream.clock);
  return cudaSuccess;
}

}  // namespace

extern "C" {

void mockgpu_fail_launch(const char* kind, int after) {
  const Lock lock(machine().mutex);
  failure = kind;
  launches_before_failure = after;
}

cudaError_t cudaLaunchKernel(const void* handle, dim3 blocks, dim3 threads, void** arguments,
                             size_t shared_bytes, cudaStream_t stream_handle) {
  Call call;
  Stream& stream = stream_of(stream_handle);
  if (stream.device != current_device()) return fail(cudaErrorInvalidResourceHandle);
  const auto found = functions.find(handle);
  if (found == functions.end()) return fail(cudaErrorInvalidDeviceFunction);
  static const bool skips = setting("MOCKGPU_SKIP_KERNELS", 0);
  if (skips) return cudaSuccess;

  Function& function = found->second;
  if (strstr(function.mangled, "spin_kernel")) {  // This is torch.cuda._sleep, at 2 GHz.
    enqueue_sleep(stream, std::chrono::nanoseconds(*static_cast<int64_t*>(arguments[0]) / 2));
    return cudaSuccess;
  }
  const std::string& name = name_of(function);
  const Kernel* const kernel = find_kernel(function.fat_binary, function.mangled);
  if (!kernel) {
    Action stand_in = mpi_kernel(name, arguments);
    stand_in ? enqueue_action(stream, name, std::move(stand_in)) : fault("no PTX for " + name);
    return cudaSuccess;
  }
  const Shape shape{
      {blocks.x, blocks.y, blocks.z}, {threads.x, threads.y, threads.z}, shared_bytes};
  Action run = prepare_launch(*kernel, shape, arguments, stream.device);
  if (!run) return fail(cudaErrorInvalidValue);
  if (load(function)) count("lazy loads");
  if (const cudaError_t error = inject_failure(call, stream)) return error;
  count("kernel " + name);
  enqueue_action(stream, name, std::move(run));
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* handle) {
  const Call call;
  const auto found = functions.find(handle);
  if (found == functions.end()) return fail(cudaErrorInvalidDeviceFunction);
  load(found->second);
  *attributes = {};
  return cudaSuccess;
}

// The rest is what nvcc's generated code calls.

void** __cudaRegisterFatBinary(void** wrapper) {
  return wrapper;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

char __cudaInitModule(void**) {
  return 1;
}

void __cudaRegisterFunction(void** wrapper, const char* handle, char*, const char* mangled) {
  const Lock lock(machine().mutex);
  functions[handle] = {wrapper[1], mangled};
}

unsigned __cudaPushCallConfiguration(dim3 blocks, dim3 threads, size_t shared_bytes, void* stream) {
  configuration = {blocks, threads, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* blocks, dim3* threads, size_t* shared_bytes,
                                       void** stream) {
  *blocks = configuration.blocks;
  *threads = configuration.threads;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* handle) {
  *kernel = handle;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* handle, dim3 blocks, dim3 threads, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(handle, blocks, threads, arguments, shared_bytes, stream);
}

}  // extern "C"
}  // namespace mockgpu
