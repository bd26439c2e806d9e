// All that only a GPU can run: a thread's accesses, the kernel around a program, and its launch.

#include "kernels/cuda/cuda_kernels.h"

#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>
#include <string>

#include "kernels/cuda/programs.h"
#include "kernels/cuda/table_kernels.h"

namespace densecoll {
namespace cuda {

// Global accesses use generic addresses: __cvta_global_to_generic() here hangs nvcc 13.0.
class GpuThread {
 public:
  __device__ explicit GpuThread(void* shared)
      : index_(threadIdx.x), shared_(__cvta_generic_to_shared(shared)) {
    // Without this, the compiler works the address out again for each access that has a predicate.
    asm("" : "+r"(shared_));
  }

  DENSECOLL_ANYWHERE int index() const { return index_; }

  template <class Word>
  DENSECOLL_ANYWHERE Word load(Address address, bool active) const {
    Word word{};
    if (active) word = *reinterpret_cast<const Word*>(address);
    return word;
  }
  template <class Word>
  DENSECOLL_ANYWHERE void store(Address address, Word word, bool active) const {
    if (active) *reinterpret_cast<Word*>(address) = word;
  }
#ifdef __CUDA_ARCH__
  // The compiler sometimes splits the store of a word that was put together from its parts.
  DENSECOLL_ANYWHERE void store(Address address, Vector word, bool active) const {
    if (!active) return;
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(word.parts[0]),
                 "r"(word.parts[1]), "r"(word.parts[2]), "r"(word.parts[3])
                 : "memory");
  }
#endif
  template <class Word>
  DENSECOLL_ANYWHERE Word get(int offset, bool active) const {
    Word word{};
    if (active) word = *static_cast<const Word*>(shared(offset));
    return word;
  }
  template <class Word>
  DENSECOLL_ANYWHERE void put(int offset, Word word, bool active) const {
    if (active) *static_cast<Word*>(shared(offset)) = word;
  }
  DENSECOLL_ANYWHERE void reconverge() const {}
  DENSECOLL_ANYWHERE bool before_barrier() const { return true; }
  DENSECOLL_ANYWHERE bool after_barrier() const {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
    return true;
  }

 private:
  DENSECOLL_ANYWHERE void* shared([[maybe_unused]] int offset) const {
#ifdef __CUDA_ARCH__
    return __cvta_shared_to_generic(shared_ + offset);
#else
    return nullptr;
#endif
  }

  const int index_;
  uint32_t shared_;
};

template <int Bytes>
struct alignas(8) Table {
  std::byte bytes[Bytes];
};

template <class Program, int Bytes>
__global__ void __launch_bounds__(kThreads, Program::kResidentBlocks)
    kernel(const __grid_constant__ Table<Bytes> table) {
  extern __shared__ Vector shared[];
  const Work work(table.bytes, blockIdx.x);
  GpuThread thread(shared);
  Program::run(work, thread);
}

namespace {

// The toolkit and driver version that parameters above 4 KiB need.
constexpr int kLargeTablesVersion = 12010;

std::atomic<uint64_t> launches{0};  // Publishes nothing but itself.

// torch shares this runtime, and would take an error that is left there for one of its own.
void check(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("densecoll: ") + call + " failed: " + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
    message += ". Rebuild densecoll with this GPU in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message + ".");
}

struct Runner {
  const Launch& launch;
  cudaStream_t stream;

  template <class Program, int Bytes>
  void run() const {
    if constexpr (Bytes <= kPortableTableBytes || CUDART_VERSION >= kLargeTablesVersion) {
      void* arguments[] = {const_cast<std::byte*>(launch.table)};
      check(cudaLaunchKernel(kernel<Program, Bytes>, dim3(launch.blocks), dim3(kThreads), arguments,
                             launch.shared_bytes, stream),
            "cudaLaunchKernel");
    } else {
      throw std::logic_error("densecoll: a kernel's table is too large for this CUDA toolkit");
    }
  }
};

struct Preloader {
  template <class Program, int Bytes>
  void run() const {
    if constexpr (Bytes <= kPortableTableBytes || CUDART_VERSION >= kLargeTablesVersion) {
      cudaFuncAttributes attributes;
      check(cudaFuncGetAttributes(&attributes, kernel<Program, Bytes>), "cudaFuncGetAttributes");
    }
  }
};

class StreamLauncher final : public Launcher {
 public:
  explicit StreamLauncher(cudaStream_t stream) : stream_(stream) {}

  int table_limit() const override {
    static const bool large = [] {
      int driver = 0;
      check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
      return least(driver, CUDART_VERSION) >= kLargeTablesVersion;
    }();
    return large ? kLargeTableBytes : kPortableTableBytes;
  }

  void launch(const Launch& launch) const override {
    launches.fetch_add(1, std::memory_order_relaxed);
    Runner runner{launch, stream_};
    dispatch(*Work::at<Header>(launch.table), launch.table_bytes, runner);
  }

 private:
  const cudaStream_t stream_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Kernels> cuda_kernels(void* stream) {
  return cuda::table_kernels(
      std::make_unique<cuda::StreamLauncher>(static_cast<cudaStream_t>(stream)));
}

void cuda_load_kernels() {
  using namespace cuda;
  Preloader preloader;
  const auto load = [&](Job job, int table_bytes, Scalar scalar = Scalar::kOpaque) {
    Header header{};
    header.job = job;
    header.arithmetic.reduction.scalar = scalar;
    dispatch(header, table_bytes, preloader);
  };
  const int largest = StreamLauncher(nullptr).table_limit();
  for (int bytes : {kSmallTableBytes, kPortableTableBytes, largest}) load(Job::kCopy, bytes);
  for (Job job : {Job::kWiden, Job::kNarrow, Job::kReduceWidened}) load(job, kPortableTableBytes);
  if (largest > kPortableTableBytes) load(Job::kReduceManyWidened, largest);
  for (int index = static_cast<int>(Scalar::kBool); index <= static_cast<int>(Scalar::kComplex128);
       ++index) {
    load(Job::kReduce, kPortableTableBytes, static_cast<Scalar>(index));
    if (largest > kPortableTableBytes) load(Job::kReduceMany, largest, static_cast<Scalar>(index));
  }
}

uint64_t cuda_launches() {
  return cuda::launches.load(std::memory_order_relaxed);
}

}  // namespace densecoll
