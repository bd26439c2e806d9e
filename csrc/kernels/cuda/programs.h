#pragma once

// A *program* is a kernel's body.
//
// Programs reach memory only through their Thread, which is the GPU's or a test's:
//
//   index()                                                    the thread's number in its block
//   load<Word>(address, active), store(address, word, active)  global memory
//   get<Word>(offset, active), put(offset, word, active)       shared memory, by its byte offset
//   reconverge()                                               ends a branch that only some of a
//                                                              warp's threads take
//   before_barrier(), after_barrier()                          whether to run each phase of a tile
//
// On a GPU, both of the last two are true, and the second waits for the block. A test runs all the
// threads with only the first true, and then again with only the second.
//
// An access that is not active touches nothing, and reads as zero. reconverge() does nothing on a
// GPU. It tells a test which accesses a warp makes together.
//
// kResidentBlocks must fit on a multiprocessor at once: 4 leave a thread 64 registers.

#include "kernels/cuda/conversions.h"
#include "kernels/cuda/element_tile.h"
#include "kernels/cuda/gather.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/readers.h"
#include "kernels/cuda/vector_tile.h"

namespace densecoll::cuda {

class CopyProgram {
 public:
  static constexpr int kResidentBlocks = 4;

  template <class Thread>
  DENSECOLL_ANYWHERE static void run(const Work& work, Thread& thread) {
    if (work.box().kind == Box::Kind::kVectorTiles) {
      VectorTileMover<kAnyWidth, Loader, Thread>(work, thread).run();
    } else if (work.box().kind == Box::Kind::kElementTiles) {
      const auto move = [&](auto word) {
        move_element_tile<decltype(word), gather_depth(sizeof(word)), Loader>(work, thread);
      };
      work.box().word == kVectorBytes ? move(Vector{}) : with_narrow_word(work, move);
    } else if (work.box().word == kVectorBytes) {
      gather<Vector, gather_depth(kVectorBytes), Loader>(work, thread);
    } else {
      gather_narrow_words(work, thread);
    }
  }

 private:
  // Finding the addresses before the branch on the word keeps the kernel small.
  template <class Thread>
  DENSECOLL_ANYWHERE static void gather_narrow_words(const Work& work, Thread& thread) {
    constexpr int kDepth = gather_depth(1);
    static_assert(kDepth == gather_depth(8));
    const uint32_t first = work.block * (kDepth * kThreads) + thread.index();
    if (first >= work.box().count) return;
    Places<kDepth> from(work, first, work.box().from);
    Places<kDepth> to(work, first, work.box().to);
    for_each_index<kDepth>(work, first, [&](const Loop& loop, int i, uint64_t index) {
      from.addresses[i] += index * loop.from;
      to.addresses[i] += index * loop.to;
    });
    with_narrow_word(work, [&](auto word) {
      decltype(word) words[kDepth];
      from.load(thread, 0, words);
      to.store(thread, words);
    });
  }
};

// A program for one type of Element. With Vectors, it has 16-byte words and vector tiles too.
template <class Element, bool Vectors, class Reader>
struct TypedProgram {
  static constexpr int kResidentBlocks = Vectors ? 4 : 2;

  template <class Thread>
  DENSECOLL_ANYWHERE static void run(const Work& work, Thread& thread) {
    if constexpr (Vectors) {
      if (work.box().kind == Box::Kind::kVectorTiles) {
        return VectorTileMover<sizeof(Element), Reader, Thread>(work, thread).run();
      }
      if (work.box().word == kVectorBytes) {
        return gather<Vector, fold_depth(kVectorBytes), Reader>(work, thread);
      }
    }
    constexpr int kDepth = fold_depth(sizeof(Element));
    if (!work.tiled()) return gather<Element, kDepth, Reader>(work, thread);
    move_element_tile<Element, kDepth, Reader>(work, thread);
  }
};

template <class Format>
struct ReduceProgram : TypedProgram<typename Format::Stored, kHasVectors<Format>, Folder<Format>> {
};

// Takes one element for each thread. Of the reductions, this alone is built for large tables, which
// only hundreds of sources need. Then each source's part is small, and needs many threads.
template <class Format>
struct PlainReduceProgram {
  static constexpr int kResidentBlocks = 2;

  template <class Thread>
  DENSECOLL_ANYWHERE static void run(const Work& work, Thread& thread) {
    gather<typename Format::Stored, 1, Folder<Format>>(work, thread);
  }
};

// Runs a copy or a reduction of float32 on memory that holds a half type on that side.
template <Side Half, class Program>
struct ConvertProgram {
  static constexpr int kResidentBlocks = Program::kResidentBlocks;

  template <class Thread>
  DENSECOLL_ANYWHERE static void run(const Work& work, Thread& thread) {
    ConvertingThread<Thread, Half> converting(thread, work.header().arithmetic);
    Program::run(work, converting);
  }
};

// Calls runner.run<Program, TableBytes>() for the kernel that a table needs.
template <class Runner>
void dispatch(const Header& header, int table_bytes, Runner& runner) {
  const auto run = [&](auto program) {
    runner.template run<decltype(program), kPortableTableBytes>();
  };
  const auto run_large = [&](auto program) {
    runner.template run<decltype(program), kLargeTableBytes>();
  };
  const auto reduce = [&]<class Format>(Format) {
    if (header.job == Job::kReduce) return run(ReduceProgram<Format>{});
    run_large(PlainReduceProgram<Format>{});
  };
  switch (header.job) {
    case Job::kCopy:
      if (table_bytes > kPortableTableBytes) return run_large(CopyProgram{});
      if (table_bytes > kSmallTableBytes) return run(CopyProgram{});
      return runner.template run<CopyProgram, kSmallTableBytes>();
    case Job::kWiden:
      return run(ConvertProgram<Side::kFrom, TypedProgram<uint32_t, true, Loader>>{});
    case Job::kNarrow:
      return run(ConvertProgram<Side::kTo, TypedProgram<uint32_t, true, Loader>>{});
    case Job::kReduceWidened:
      return run(ConvertProgram<Side::kFrom, ReduceProgram<Float32>>{});
    case Job::kReduceManyWidened:
      return run_large(ConvertProgram<Side::kFrom, PlainReduceProgram<Float32>>{});
    case Job::kReduce:
    case Job::kReduceMany:
      return with_format(header.arithmetic.reduction.scalar, reduce);
  }
}

}  // namespace densecoll::cuda
