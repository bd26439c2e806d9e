#include "cuda_emulator.h"

#include <array>

#include "kernels/cuda/programs.h"
#include "kernels/cuda/table_kernels.h"
#include "random_views.h"

namespace densecoll::test {
namespace {

using namespace cuda;
using Mode = Emulator::Mode;

constexpr int kMaxSharedBytes = 48 << 10;  // More needs a function attribute.

struct Access {
  enum Kind : uint8_t { kLoad, kStore, kShared };
  Address address;
  Kind kind;
  uint8_t bytes;
  bool active;
};

// A block's shared memory is exactly sized, and knows which of its slots have been written.
struct Block {
  Emulator& emulator;
  std::vector<std::byte> shared;
  std::vector<bool> written;
  std::array<std::vector<Access>, kThreads> accesses{};  // Of each thread, in this phase.
};

// Accesses go through pointers of the words' types, so UBSan checks their alignment.
class HostThread {
 public:
  HostThread(Block& block, int index) : block_(block), index_(index), mode_(block.emulator.mode) {}

  int index() const { return index_; }

  template <class Word>
  Word load(Address address, bool active) {
    if (mode_ != Mode::kRun) note({address, Access::kLoad, sizeof(Word), active});
    if (!active) return {};
    if (mode_ == Mode::kRun) return *reinterpret_cast<const Word*>(address);
    // With no memory behind it, a word says where it came from.
    if constexpr (std::is_same_v<Word, uint64_t>) return address;
    return {};
  }
  template <class Word>
  void store(Address address, Word word, bool active) {
    if (mode_ != Mode::kRun) note({address, Access::kStore, sizeof(Word), active});
    if (!active) return;
    if (mode_ == Mode::kRun) {
      *reinterpret_cast<Word*>(address) = word;
    } else if constexpr (std::is_same_v<Word, uint64_t>) {
      block_.emulator.moves.emplace_back(address, word);
    }
  }
  template <class Word>
  Word get(int slot, bool active) {
    const Word* const word = find<Word>(slot, active, false);
    return word ? *word : Word{};
  }
  template <class Word>
  void put(int slot, Word word, bool active) {
    if (Word* const place = find<Word>(slot, active, true)) *place = word;
  }

 private:
  template <class Word>
  Word* find(int slot, bool active, bool writes) {
    constexpr size_t kBytes = sizeof(Slot<Word>);
    if (mode_ != Mode::kRun) note({slot * kBytes, Access::kShared, kBytes, active});
    return active ? &static_cast<Slot<Word>*>(claim(slot, kBytes, writes))->word : nullptr;
  }

  // A slot is written once, and then read once.
  __attribute__((noinline)) void* claim(size_t slot, size_t bytes, bool writes) {
    CHECK(slot < block_.shared.size() / bytes);
    CHECK(block_.written[slot] != writes);
    block_.written[slot] = writes;
    return block_.shared.data() + slot * bytes;
  }

  __attribute__((noinline)) void note(Access access) { block_.accesses[index_].push_back(access); }

  Block& block_;
  const int index_;
  const Mode mode_;
};

int64_t count_distinct(std::vector<Address>& values) {
  std::ranges::sort(values);
  return std::unique(values.begin(), values.end()) - values.begin();
}

void count_global(std::span<const Access> request, Traffic& traffic) {
  std::vector<Address> sectors;
  for (Access access : request) {
    if (!access.active) continue;
    sectors.push_back(access.address / 32);
    traffic.begin = std::min(traffic.begin, access.address);
    traffic.end = std::max(traffic.end, access.address + access.bytes);
  }
  const int64_t bytes = sectors.size() * request[0].bytes;
  traffic.requests += bytes > 0;
  traffic.bytes += bytes;
  traffic.bytes_by_word[request[0].bytes] += bytes;
  traffic.sectors += count_distinct(sectors);
}

// Shared memory serves 128 bytes of a request at a time: all 32 threads, or 16, or 8. No two
// threads share a slot, so any two in one bank conflict.
void count_shared(std::span<const Access> request, Emulator& emulator) {
  const size_t together = 128 / request[0].bytes;
  uint32_t banks = 0;
  for (size_t lane = 0; lane < request.size(); ++lane) {
    if (lane % together == 0) banks = 0;
    if (!request[lane].active) continue;
    const uint32_t bank = 1u << request[lane].address / 4 % 32;
    emulator.bank_conflicts += (banks & bank) != 0;
    banks |= bank;
  }
  ++emulator.shared_requests;
}

// A warp's threads make the same accesses in the same order, except that some finish early.
void count_requests(Block& block) {
  for (int first = 0; first < kThreads; first += kWarpThreads) {
    const auto warp = std::span(block.accesses).subspan(first, kWarpThreads);
    const auto& longest = *std::ranges::max_element(warp, {}, &std::vector<Access>::size);
    for (size_t i = 0; i < longest.size(); ++i) {
      const Access::Kind kind = longest[i].kind;
      Access request[kWarpThreads];
      for (int lane = 0; lane < kWarpThreads; ++lane) {
        request[lane] =
            i < warp[lane].size() ? warp[lane][i] : Access{0, kind, longest[i].bytes, false};
        CHECK(request[lane].kind == kind);
      }
      if (kind == Access::kShared) {
        count_shared(request, block.emulator);
      } else {
        count_global(request, kind == Access::kLoad ? block.emulator.loads : block.emulator.stores);
      }
    }
    for (auto& accesses : warp) accesses.clear();
  }
}

using Phase = void (*)(const Work&, HostThread&);

class Grid {
 public:
  Grid(Emulator& emulator, const Launch& launch, std::minstd_rand& engine)
      : emulator_(emulator),
        launch_(launch),
        table_(launch.table, launch.table + launch.table_bytes),
        engine_(engine) {}

  template <class Program, int Bytes>
  void run() {
    CHECK(launch_.table_bytes <= Bytes && Bytes <= emulator_.table_limit);
    run_blocks(Program::before_barrier, Program::after_barrier);
  }

 private:
  void run_blocks(Phase before_barrier, Phase after_barrier) {
    CHECK(0 < launch_.blocks && launch_.blocks <= kMaxBlocks);
    CHECK(launch_.shared_bytes <= kMaxSharedBytes);
    std::array<int, kThreads> threads;
    std::iota(threads.begin(), threads.end(), 0);
    Block block{emulator_, std::vector<std::byte>(launch_.shared_bytes), {}};
    for (uint32_t index : shuffled_blocks()) {
      const Work work(table_.data(), index);
      if (work.block == 0) emulator_.box_bytes += box_bytes(work);
      const auto run_phase = [&](Phase phase) {
        std::shuffle(threads.begin(), threads.end(), engine_);
        for (int index : threads) {
          HostThread thread(block, index);
          phase(work, thread);
        }
        if (emulator_.mode != Mode::kRun) count_requests(block);
      };
      block.written.assign(block.shared.size() / 4, false);
      if (!block.shared.empty()) std::memset(block.shared.data(), 0xA5, block.shared.size());
      run_phase(before_barrier);
      if (work.transposes()) run_phase(after_barrier);
    }
  }

  std::vector<uint32_t> shuffled_blocks() {
    std::vector<uint32_t> blocks;
    if (emulator_.mode == Mode::kSample) {
      for (int64_t last = launch_.blocks - 1; last >= 0;) {
        const uint32_t first = last - Work(table_.data(), last).block;
        blocks.push_back(first);
        if (last > first) blocks.push_back(last);
        last = int64_t{first} - 1;
      }
    } else {
      blocks.resize(launch_.blocks);
      std::iota(blocks.begin(), blocks.end(), 0);
    }
    std::shuffle(blocks.begin(), blocks.end(), engine_);
    return blocks;
  }

  static int64_t box_bytes(const Work& work) {
    const int64_t bytes = int64_t{work.box().count} * work.box().word;
    if (!work.transposes()) return bytes;
    const int64_t tiles = int64_t{work.loops()[0].size} * work.loops()[1].size;
    return bytes / tiles * work.tile().short_size * work.tile().long_size;
  }

  Emulator& emulator_;
  const Launch& launch_;
  const std::vector<std::byte> table_;  // With no slack.
  std::minstd_rand& engine_;
};

class HostLauncher final : public Launcher {
 public:
  explicit HostLauncher(Emulator& emulator) : emulator_(emulator) {}

  int table_limit() const override { return emulator_.table_limit; }

  void launch(const Launch& launch) const override {
    emulator_.table_bytes.push_back(launch.table_bytes);
    Grid grid(emulator_, launch, engine_);
    Dispatcher<Grid>(launch, grid).dispatch();
  }

 private:
  Emulator& emulator_;
  mutable std::minstd_rand engine_;
};

}  // namespace

std::unique_ptr<Kernels> Emulator::kernels() {
  return table_kernels(std::make_unique<HostLauncher>(*this));
}

}  // namespace densecoll::test
