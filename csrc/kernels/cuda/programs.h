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
      move_element_tile(work, thread);
    } else if (work.box().word == kVectorBytes) {
      gather<Vector, gather_depth(kVectorBytes), Loader>(work, thread);
    } else {
      gather_narrow_words(work, thread);
    }
  }

 private:
  // Both of these find their addresses before they branch on the word, which keeps the kernel
  // small.
  template <class Thread>
  DENSECOLL_ANYWHERE static void move_element_tile(const Work& work, Thread& thread) {
    if (thread.before_barrier()) {
      const Walk walk(work, thread.index(), Side::kFrom);
      with_word(work, [&](auto word) {
        fill_element_tile<decltype(word), gather_depth(sizeof(word)), Loader>(work, thread, walk);
      });
    }
    if (thread.after_barrier()) {
      const Walk walk(work, thread.index(), Side::kTo);
      with_word(work, [&](auto word) { drain_element_tile<decltype(word)>(thread, walk); });
    }
  }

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

  template <class Visit>
  DENSECOLL_ANYWHERE static void with_word(const Work& work, Visit visit) {
    work.box().word == kVectorBytes ? visit(Vector{}) : with_narrow_word(work, visit);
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
    if (thread.before_barrier()) {
      fill_element_tile<Element, kDepth, Reader>(work, thread,
                                                 Walk(work, thread.index(), Side::kFrom));
    }
    if (thread.after_barrier()) {
      drain_element_tile<Element>(thread, Walk(work, thread.index(), Side::kTo));
    }
  }
};

template <class Format, bool Vectors>
struct ReduceProgram : TypedProgram<typename Format::Stored, Vectors, Folder<Format>> {};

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

// Copies between packed float32 and a half type, which is on that side.
template <Side Half>
struct ConvertProgram {
  using Copy = TypedProgram<uint32_t, true, Loader>;
  static constexpr int kResidentBlocks = Copy::kResidentBlocks;

  template <class Thread>
  DENSECOLL_ANYWHERE static void run(const Work& work, Thread& thread) {
    ConvertingThread<Thread, Half> converting(thread, work.header().arithmetic);
    Copy::run(work, converting);
  }
};

// Runs a reduction of float32 on sources of a half type.
template <class Reduce>
struct WideningProgram {
  static constexpr int kResidentBlocks = Reduce::kResidentBlocks;

  template <class Thread>
  DENSECOLL_ANYWHERE static void run(const Work& work, Thread& thread) {
    ConvertingThread<Thread, Side::kFrom> converting(thread, work.header().arithmetic);
    Reduce::run(work, converting);
  }
};

// Calls runner.run<Program, TableBytes>() for the kernel that a launch needs.
template <class Runner>
class Dispatcher {
 public:
  Dispatcher(const Launch& launch, Runner& runner) : launch_(launch), runner_(runner) {}

  void dispatch() const {
    const Header& header = *Work::at<Header>(launch_.table);
    if (header.job == Job::kCopy) return copy();
    if (header.job == Job::kWiden) return convert<Side::kFrom>();
    if (header.job == Job::kNarrow) return convert<Side::kTo>();
    if (header.job == Job::kReduceWidened) {
      using Reduce = TypedProgram<uint32_t, true, Folder<Float32>>;
      return runner_.template run<WideningProgram<Reduce>, kPortableTableBytes>();
    }
    if (header.job == Job::kReduceManyWidened) {
      return runner_.template run<WideningProgram<PlainReduceProgram<Float32>>, kLargeTableBytes>();
    }
    switch (const Scalar scalar = header.arithmetic.reduction.scalar) {
      case Scalar::kFloat16:
        return reduce<Float16, has_vectors(Scalar::kFloat16)>();
      case Scalar::kBFloat16:
        return reduce<BFloat16, has_vectors(Scalar::kBFloat16)>();
      case Scalar::kFloat32:
        return reduce<Float32, has_vectors(Scalar::kFloat32)>();
      case Scalar::kFloat64:
        return reduce<Float64>();
      case Scalar::kComplex32:
        return reduce<Complex<Float16>>();
      case Scalar::kComplex64:
        return reduce<Complex<Float32>>();
      case Scalar::kComplex128:
        return reduce<Complex<Float64>>();
      default:
        return scalar <= Scalar::kUInt64 ? reduce_integers(width(scalar)) : reduce<Float8>();
    }
  }

 private:
  void copy() const {
    if (launch_.table_bytes <= kSmallTableBytes) {
      runner_.template run<CopyProgram, kSmallTableBytes>();
    } else if (launch_.table_bytes <= kPortableTableBytes) {
      runner_.template run<CopyProgram, kPortableTableBytes>();
    } else {
      runner_.template run<CopyProgram, kLargeTableBytes>();
    }
  }

  template <Side Half>
  void convert() const {
    runner_.template run<ConvertProgram<Half>, kPortableTableBytes>();
  }

  template <class Format, bool Vectors = false>
  void reduce() const {
    if (Work::at<Header>(launch_.table)->job == Job::kReduce) {
      runner_.template run<ReduceProgram<Format, Vectors>, kPortableTableBytes>();
    } else {
      runner_.template run<PlainReduceProgram<Format>, kLargeTableBytes>();
    }
  }

  void reduce_integers(int width) const {
    if (width == 1) return reduce<Integer<uint8_t>>();
    if (width == 2) return reduce<Integer<uint16_t>>();
    if (width == 4) return reduce<Integer<uint32_t>>();
    reduce<Integer<uint64_t>>();
  }

  const Launch& launch_;
  Runner& runner_;
};

}  // namespace densecoll::cuda
