#include "cuda_emulator.h"

#include <array>

#include "cuda_requests.h"
#include "kernels/cuda/programs.h"
#include "kernels/cuda/table_kernels.h"
#include "random_views.h"

namespace densecoll::test {
namespace {

using namespace cuda;
using Mode = Emulator::Mode;

constexpr int kMaxSharedBytes = 48 << 10;  // More needs a function attribute.

// A block's shared memory is exactly sized, and knows which of its bytes have been written.
struct Block {
  Emulator& emulator;
  std::vector<std::byte> shared;
  std::vector<uint8_t> written;
  bool after_barrier = false;
  bool reads_once = false;                               // Whether reading a byte uses it up.
  std::array<std::vector<Access>, kThreads> accesses{};  // Of each thread, in this phase.
};

// Accesses go through pointers of the words' types, so UBSan checks their alignment.
class HostThread {
 public:
  HostThread(Block& block, int index) : block_(block), index_(index), mode_(block.emulator.mode) {}

  int index() const { return index_; }

  template <class Word>
  Word load(Address address, bool active) {
    if (mode_ == Mode::kRun) {
      if (!active) return {};
      check_readable(address, sizeof(Word));
      return *reinterpret_cast<const Word*>(address);
    }
    Word word{};
    note({address, Access::kLoad, sizeof(Word), active});
    if (active && mode_ == Mode::kSample) imagine(address, &word, sizeof(Word));
    return word;
  }
  template <class Word>
  void store(Address address, Word word, bool active) {
    if (mode_ == Mode::kRun) {
      if (active) *reinterpret_cast<Word*>(address) = word;
      return;
    }
    note({address, Access::kStore, sizeof(Word), active});
    if (active && mode_ == Mode::kSample) note_moves(address, &word, sizeof(Word));
  }
  template <class Word>
  Word get(int offset, bool active) {
    const void* const word = claim(offset, sizeof(Word), active, false);
    return word ? *static_cast<const Word*>(word) : Word{};
  }
  template <class Word>
  void put(int offset, Word word, bool active) {
    if (void* const place = claim(offset, sizeof(Word), active, true)) {
      *static_cast<Word*>(place) = word;
    }
  }
  bool before_barrier() const { return !block_.after_barrier; }
  bool after_barrier() const { return block_.after_barrier; }
  void reconverge() {
    if (mode_ != Mode::kRun) note({0, Access::kReconverge, 0, false});
  }

 private:
  UNSANITIZED void check_readable(Address address, size_t bytes) const {
    const Address offset = address - reinterpret_cast<Address>(block_.emulator.readable);
    CHECK(offset <= block_.emulator.readable_bytes - bytes);
  }

  // A byte of shared memory is written once, and is read only after that. The exception is the
  // rest of a partial word at either end of a staged destination, which is read but never stored.
  UNSANITIZED void* claim(size_t offset, size_t bytes, bool active, bool writes) {
    if (mode_ != Mode::kRun) note({offset, Access::kShared, static_cast<uint8_t>(bytes), active});
    if (!active) return nullptr;
    CHECK(offset < block_.shared.size() && offset + bytes <= block_.shared.size());
    uint8_t* const written = block_.written.data() + offset;
    size_t found = 0;
    for (size_t i = 0; i < bytes; ++i) {
      found += written[i];
      if (writes || block_.reads_once) written[i] = writes;
    }
    const bool may_be_partial = bytes == kVectorBytes && !block_.reads_once;
    CHECK(writes ? found == 0 : may_be_partial ? found > 0 : found == bytes);
    return block_.shared.data() + offset;
  }

  // With no memory behind them, each 8 aligned bytes hold their own address.
  __attribute__((noinline)) static void imagine(Address address, void* word, size_t bytes) {
    const Address memory[] = {address / 8 * 8, address / 8 * 8 + 8};
    std::memcpy(word, reinterpret_cast<const std::byte*>(memory) + address % 8, bytes);
  }

  __attribute__((noinline)) void note_moves(Address address, const void* word, size_t bytes) {
    Address origins[2];
    std::memcpy(origins, word, bytes);
    for (size_t i = 0; i < bytes / 8; ++i) {
      block_.emulator.moves.emplace_back(address + 8 * i, origins[i]);
    }
  }

  __attribute__((noinline)) void note(Access access) { block_.accesses[index_].push_back(access); }

  Block& block_;
  const int index_;
  const Mode mode_;
};

using Body = void (*)(const Work&, HostThread&);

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
    run_blocks(Program::run);
  }

 private:
  void run_blocks(Body body) {
    CHECK(0 < launch_.blocks && launch_.blocks <= kMaxBlocks);
    CHECK(launch_.shared_bytes <= kMaxSharedBytes);
    std::array<int, kThreads> threads;
    std::iota(threads.begin(), threads.end(), 0);
    Block block{emulator_, std::vector<std::byte>(launch_.shared_bytes), {}};
    for (uint32_t index : shuffled_blocks()) {
      const Work work(table_.data(), index);
      if (work.block == 0) emulator_.box_bytes += box_bytes(work);
      const auto run_phase = [&](bool after_barrier) {
        block.after_barrier = after_barrier;
        std::shuffle(threads.begin(), threads.end(), engine_);
        for (int index : threads) {
          HostThread thread(block, index);
          body(work, thread);
        }
        if (emulator_.mode == Mode::kRun) return;
        for (int first = 0; first < kThreads; first += kWarpThreads) {
          count_requests(&block.accesses[first], emulator_);
        }
      };
      block.reads_once = work.box().kind == Box::Kind::kElementTiles;
      block.written.assign(block.shared.size(), false);
      if (!block.shared.empty()) std::memset(block.shared.data(), 0xA5, block.shared.size());
      run_phase(false);
      if (work.tiled()) run_phase(true);
    }
  }

  std::vector<uint32_t> shuffled_blocks() {
    std::vector<uint32_t> blocks;
    if (emulator_.mode == Mode::kSample) {
      for (int64_t last = launch_.blocks - 1; last >= 0;) {
        const Work work(table_.data(), last);
        const uint32_t first = last - work.block;
        blocks.push_back(first);
        if (last > first) blocks.push_back(last);
        // The last vector tile along a row may hold none of that row's words.
        if (work.box().kind == Box::Kind::kVectorTiles) {
          const uint32_t back = work.vector_tile().across_first ? work.loops()[0].size : 1;
          if (back < work.block) blocks.push_back(last - back);
        }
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
    if (!work.tiled()) return bytes;
    const int64_t tiles = int64_t{work.loops()[0].size} * work.loops()[1].size;
    if (work.box().kind == Box::Kind::kElementTiles) {
      return bytes / tiles * work.element_tile().sizes[0] * work.element_tile().sizes[1];
    }
    const uint32_t* const sizes = work.vector_tile().sizes;
    return bytes / tiles / work.loops()[kBatch].size * sizes[kAlong] * sizes[kAcross] *
           sizes[kBatch];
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
    dispatch(*Work::at<Header>(launch.table), launch.table_bytes, grid);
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
