#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <ranges>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/direct_plans.h"
#include "backend/flight_recorder.h"
#include "backend/routes/host_route.h"
#include "backend/routes/nccl_route.h"
#include "base/torch_versions.h"

namespace densecoll {

// What torch copies from a group to those that it splits from it.
struct BackendOptions final : c10d::Backend::Options {
  BackendOptions(std::shared_ptr<void> settings, Timeout timeout)
      : Options("densecoll", timeout), settings(std::move(settings)) {}
  c10::intrusive_ptr<Options> clone() const DENSECOLL_OVERRIDE_SINCE_2_14 {
    return c10::make_intrusive<BackendOptions>(*this);
  }

  std::shared_ptr<void> settings;  // A collectives.Options, or null to use the parent's.
};

// The c10d::Backend of one group. Turns torch's tensors into Calls, and gives each to its device's
// Route. Any thread may call it, but every rank must make its collective calls in the same order.
class Backend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Handle = c10::intrusive_ptr<c10d::Work>;

  // The ranks that are sure to take part in the first call with GPU tensors.
  struct Participants {
    std::optional<std::vector<int>> peers{};  // None for a collective. Empty for any source.
    bool batch = false;
    bool barrier = false;  // The call names no tensor, so its GPU is a guess.
  };
  // Whether a barrier involves a GPU, while the group has not been passed a CUDA tensor.
  enum class BarrierGpu {
    kNever,    // The group has no backend of ours for CUDA, or stands for gloo.
    kIfInUse,  // On each rank that has begun to use one.
    kAlways,   // The group stands for NCCL.
  };
  // The GPU that a rank would use. Ranks that cannot use NCCL together have equal ids, or 0.
  struct GpuOffer {
    c10::Device device;
    uint64_t id;
  };
  // How all ranks have chosen to move a GPU's tensors.
  struct GpuChoice {
    c10::Device device;
    std::string transport;
    std::string reason;
    int64_t workspace_bytes;
    bool device_pointers;                    // The host's transport takes the GPU's memory.
    c10::intrusive_ptr<c10d::Backend> nccl;  // Null unless the transport is NCCL.
    bool has_pair_communicators;
  };
  // Callbacks into the Python package.
  struct Hooks {
    // Called when the first GPU tensor is passed. With no device, it guesses one.
    std::function<GpuChoice(std::optional<c10::Device>, const Participants&)> choose_gpu;
    // Called at the first collective or batch, if point-to-point messages chose NCCL for the group.
    // Throws if NCCL does not suit all ranks.
    std::function<void(bool batch)> confirm;
    // Collective. Makes the connection over which the CallChecker compares collectives.
    std::function<std::shared_ptr<HostConnection>(bool mpi_has_threads)> connect_checks;
    // For a barrier: the given GPU, or else the one that this process uses, if there is one.
    std::function<std::optional<GpuOffer>(std::optional<c10::Device>)> offer_gpu;
    // Whether some rank has begun a batch of messages, and so needs all ranks to connect NCCL.
    std::function<bool()> batch_is_waiting;
    // The backend that the group would use for NCCL, or null if that cannot be made alone.
    std::function<c10::intrusive_ptr<c10d::Backend>()> unconnected_nccl;
    // Adds an ephemeral timeout to that backend, which before torch 2.14 only Python can do.
    std::function<void(const c10::intrusive_ptr<c10d::Backend>&, Timeout)> extend_timeout;
    // Collective over `ranks`, which are ranks of this group. A null store means this group's.
    std::function<c10::intrusive_ptr<c10d::Backend>(const c10::intrusive_ptr<c10d::Store>&,
                                                    const std::vector<int>& ranks,
                                                    const c10::intrusive_ptr<Options>&)>
        split;
  };

  // Something that this rank is waiting for. The key stays the same for as long as that lasts, and
  // for a collective it is the same on all ranks.
  struct Wait {
    std::string key;
    std::string subject;
    bool is_collective;
  };

  // Lets another thread ask for the waits without keeping the backend alive. A weak_intrusive_ptr
  // would put off the destructor, which closes the group.
  struct Watch {
    std::mutex mutex;
    const Backend* backend = nullptr;

    // The group's timeout and its waits, or nothing once it has ended.
    std::optional<std::pair<Timeout, std::vector<Wait>>> look();
  };

  struct Setup {
    std::shared_ptr<GroupLabel> label;
    std::shared_ptr<HostConnection> cpu;
    std::string reason;                   // Why CPU tensors take that transport.
    std::vector<std::vector<int>> hosts;  // The ranks of each.
    // A second host connection, for the GPU's route alone. May be null.
    std::shared_ptr<HostConnection> second;
    const Kernels& kernels;
    int cores;  // That no other rank needs.
    Rules rules;
    bool may_use_nccl;
    BarrierGpu barrier_gpu;
    bool checks_calls;  // Whether calls on NCCL get a CallChecker.
    Timeout timeout;
    Hooks hooks;
  };

  explicit Backend(Setup setup);
  ~Backend() override;

  // ---- collectives.cpp

  Handle allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override;
  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override;
  Handle reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                        const c10d::ReduceScatterOptions& options) override;
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override;
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  Handle gather(std::vector<Tensors>& outputs, Tensors& inputs,
                const c10d::GatherOptions& options) override;
  Handle gather_single(at::Tensor& output, at::Tensor& input,
                       const c10d::GatherOptions& options) DENSECOLL_OVERRIDE_SINCE_2_14;
  Handle scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                 const c10d::ScatterOptions& options) override;
  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                       std::vector<int64_t>& input_splits,
                       const c10d::AllToAllOptions& options) override;

  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override;
  Handle allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override;
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override;
  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override;

  // ---- barrier.cpp

  Handle barrier(const c10d::BarrierOptions& options) override;

  // ---- direct.cpp

  Handle run_along(const Along& along, const at::Tensor& output, const at::Tensor& input,
                   bool async);
  // Returns false, having done nothing, if the arguments are bad. On the CPU it makes no Work, and
  // reuses the plan of an earlier call.
  bool run_directly(const DirectCall& direct);

  // ---- observers.cpp

  const std::shared_ptr<Watch>& watch() const { return watch_; }

  // ---- messages.cpp

  Handle send(Tensors& tensors, int peer, int tag) override;
  Handle recv(Tensors& tensors, int peer, int tag) override;
  Handle recvAnysource(Tensors& tensors, int tag) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  bool supportsCoalescing() const override;
  void startCoalescing() override;
  Handle endCoalescing() override;

  // ---- gpu_route.cpp

  void enableCollectivesTiming() override;
  std::shared_ptr<c10::Allocator> getMemAllocator() override;
  bool supportsTensorAlloc(c10::DeviceIndex device) override;
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;
  void eagerConnectSingleDevice(at::Device device) override;
  void addEphemeralTimeout(const Timeout& extension) DENSECOLL_OVERRIDE_SINCE_2_14;
  void registerOnCompletionHook(
      std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) override;
  void waitForPendingWorks() override;
#if TORCH_VERSION_MINOR >= 14
  bool supportsWindow() const override;
  c10::intrusive_ptr<c10d::Window> new_window(const std::optional<at::Tensor>& tensor) override;
#endif
  // Collective. Chooses the route for CUDA tensors and connects it. With no device, it guesses one.
  void connect(std::optional<c10::Device> device, bool is_guess);
  // torch's NCCL backend, for a feature of its own. If the group cannot use it, the first returns
  // null, and the second throws the error that the third words.
  c10::intrusive_ptr<c10d::Backend> find_nccl() const;
  c10::intrusive_ptr<c10d::Backend> nccl_for(std::string_view feature) const;
  std::string lacks_nccl(std::string_view feature) const;

  // ---- backend.cpp

  const std::string getBackendName() const override { return "densecoll"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override;
  c10d::ErrorType getError() override;
  void setTimeout(Timeout timeout) override;
  void setSequenceNumberForGroup() override {}  // Every rank counts from zero.
  uint64_t getSequenceNumberForGroup() override;
  void shutdown() override;
  void abort() override;

  // Takes the place of a collective whose arguments this rank has refused, so that the peers raise
  // too and all stay in step. Returns its sequence number.
  uint64_t announce_refusal(Operation operation, c10::Device device,
                            std::optional<Timeout> timeout = {});
  // Why the peer will never call this group again, if that is known.
  std::optional<std::string> fate(int peer) const;

  const std::vector<std::vector<int>>& hosts() const { return hosts_; }
  const LinkTraffic* sent_to_other_hosts() const { return sent_to_other_hosts_.get(); }
  const Route& cpu_route() const { return *cpu_; }
  const Route* gpu_route() const { return gpu_; }  // Null until it is needed.

 private:
  // What one thread has called since startCoalescing().
  struct Batch {
    std::vector<Handle> works;
    std::vector<MessageCall> messages;  // GPU messages, which are posted at the batch's end.

    void withdraw(const char* why) const {
      for (const MessageCall& message : messages | std::views::reverse) message.withdraw(why);
    }
  };

  // `describe` adds the operands to the call, or throws Refusal.
  Handle launch(Operation operation, c10d::OpType type, const Manner& manner,
                at::TensorList outputs, at::TensorList inputs,
                c10::function_ref<void(Call&)> describe);
  // launch() for a coalesced list. `describe` fills in the call for each index.
  Handle launch_each(Operation coalesced, Operation each, const Manner& manner, size_t count,
                     at::TensorList outputs, at::TensorList inputs,
                     c10::function_ref<void(Call&, size_t)> describe);
  Handle post(Operation operation, Tensors& tensors, std::optional<int> peer, int64_t tag);
  // These tell the observers that a call starts, and return what tells them of its end.
  OnEnd observe(const Call& call, const Route& route, at::TensorList outputs,
                at::TensorList inputs) const;
  OnEnd observe(const MessageCall& message, bool on_stream) const;
  std::vector<Wait> waits() const;
  std::unique_ptr<DirectPlan> plan_for(const DirectCall& direct) const;
  Call new_call(Operation operation, c10::Device device) const;
  Route& route_for(c10::Device device, const Participants& participants);
  void choose_route(std::optional<c10::Device> device, const Participants& participants);
  NcclRoute* nccl_route() const { return nccl_; }  // Null unless the GPU's route is one.
  CallChecker* gpu_checker() const;
  Handle barrier_on_nccl(Manner manner, std::optional<c10::Device> device);
  Handle barrier_on_host(Manner manner, const std::optional<GpuOffer>& offer,
                         std::shared_ptr<bool> all_have_gpus);
  bool all_say(bool yes);  // Collective: a logical AND over the ranks.
  void make_gpu_route(c10::Device device);
  void check_device(c10::Device device, const Route& route) const;
  [[noreturn]] void refuse(const std::string& prefix, const std::exception& refusal) const;
  Batch* open_batch();
  Batch take_batch();
  void drop_batch() { take_batch().withdraw("its batch was never ended."); }

  static inline std::atomic<uint64_t> made_{0};  // Publishes nothing.
  const uint64_t serial_ = ++made_;
  const std::shared_ptr<GroupLabel> label_;
  const std::shared_ptr<Watch> watch_ = std::make_shared<Watch>();
  const std::vector<std::vector<int>> hosts_;
  const std::shared_ptr<const LinkTraffic> sent_to_other_hosts_;
  const std::shared_ptr<HostRoute> cpu_;
  const std::shared_ptr<Group> second_;
  const Hooks hooks_;
  const bool may_use_nccl_;
  const BarrierGpu barrier_gpu_;
  const bool checks_calls_;

  std::mutex connecting_;  // Guards the next four.
  std::optional<GpuChoice> choice_;
  std::vector<std::shared_ptr<Route>>
      gpu_routes_;  // The last is in use, and the others were guesses.
  bool is_device_guessed_ = true;
  bool all_have_chosen_ = false;
  std::atomic<Route*> gpu_{nullptr};       // Publishes that route.
  std::atomic<NcclRoute*> nccl_{nullptr};  // Likewise, if it is one.
  // Set by the first CUDA collective on NCCL, and so between the same two barriers on all ranks.
  std::atomic<bool> barriers_on_nccl_{false};
  std::atomic<bool> is_route_settled_{false};  // choose_route() has no more to do.

  std::atomic<bool> ended_{false};        // Publishes nothing but itself.
  std::atomic<bool> eager_{false};        // Likewise.
  std::atomic<bool> timed_{false};        // Likewise.
  std::atomic<Timeout> timeout_;          // Likewise.
  std::atomic<Timeout> extra_timeout_{};  // Likewise. It is ephemeral, and for CUDA calls.

  std::mutex mutex_;
  std::map<std::thread::id, Batch> batches_;
  std::atomic<bool> has_batches_{false};  // Lets other calls skip the mutex. Publishes nothing.
  c10::weak_intrusive_ptr<c10d::Store> split_store_{c10::intrusive_ptr<c10d::Store>()};
  c10::weak_intrusive_ptr<c10d::Backend> split_{c10::intrusive_ptr<c10d::Backend>()};
};

}  // namespace densecoll
