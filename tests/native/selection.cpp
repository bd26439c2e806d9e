// select()'s table: the algorithm and chunk for each kind of call, on each kind of connection.

#include "engine/select.h"
#include "random_views.h"
#include "shm_world.h"
#include "transport/cluster/cluster_connection.h"

namespace densecoll::test {
namespace {

constexpr int64_t kKiB = 1 << 10, kMiB = 1 << 20;
constexpr uint8_t kDense = kAdjacent | kContiguous | kSeparate, kMixed = 0;

const ReductionSet kFloatSums([](Reduction reduction) {
  return reduction.scalar == Scalar::kFloat32 && reduction.op == ReduceOp::kSum;
});
const ReductionSet kAllSums([](Reduction reduction) { return reduction.op == ReduceOp::kSum; });

const Capabilities kShm{.name = "shm",
                        .lane_bytes = 900 * kKiB,
                        .chunk_bytes = kMiB,
                        .contiguous_chunk_bytes = 256 * kKiB,
                        .least_zero_copy = 128 * kKiB,
                        .most_zero_copy = 16 * kMiB - 1,
                        .shared_buffers = true};
const Capabilities kGloo{.name = "gloo", .lane_bytes = 7 * kMiB, .chunk_bytes = 2 * kMiB};
const Capabilities kMpi{.name = "mpi",
                        .lane_bytes = 7 * kMiB,
                        .chunk_bytes = kMiB,
                        .native = {.chunk_bytes = 2 * kMiB,
                                   .largest_all_gather = 4 * kMiB,
                                   .largest_broadcast = 2 * kMiB,
                                   .preferred = kFloatSums,
                                   .on_request = kFloatSums}};
const Capabilities kLocalMpi = [] {
  Capabilities mpi = kMpi;
  mpi.within_host = true;
  return mpi;
}();
Capabilities cluster_of(const Topology& topology) {
  return ClusterConnection::capabilities_for(topology, 16 * kMiB);
}
const Topology k2x3 = Topology::regular(2, 3), k4x1 = Topology::regular(4, 1),
               k128x8 = Topology::regular(128, 8), k1x64 = Topology::regular(1, 64);
const Capabilities kSix = cluster_of(k2x3), kFour = cluster_of(k4x1), kBig = cluster_of(k128x8);
const Topology k2x1 = Topology::regular(2, 1);
const Capabilities kTwo = cluster_of(k2x1);
const Capabilities kWide = shm::ShmConnection::capabilities_for(k1x64, {64, 16 * kMiB});
const Capabilities kNccl{.name = "nccl",
                         .lane_bytes = 64 * kMiB,
                         .chunk_bytes = 64 * kMiB,
                         .on_stream = true,
                         .native = {.chunk_bytes = 64 * kMiB,
                                    .largest_all_gather = kAnySize,
                                    .largest_broadcast = kAnySize,
                                    .always_best = true,
                                    .has_all_to_all = true,
                                    .in_place = true,
                                    .preferred = kAllSums}};

Capabilities nccl_on(int64_t hosts, int64_t ranks_per_host) {
  Capabilities capabilities = kNccl;
  capabilities.native.pairs_across_link = ranks_per_host * (hosts - 1) * ranks_per_host;
  return capabilities;
}
const Capabilities kNccl2x8 = nccl_on(2, 8), kNccl4x2 = nccl_on(4, 2), kNccl16x1 = nccl_on(16, 1);

enum Flag {
  kNone = 0,
  kHalf = 1,
  kExact = 2,
  kRequested = 4,
  kUneven = 8,
  kUnexportable = 64,
  kToFloat32 = 128 | kHalf
};
// What else the selection says.
enum Way { kStages = 0, kUncopied = 1, kOverlapped = 2, kWidened = 4 };

struct Row {
  const Capabilities& on;
  Operation operation;
  int ranks;
  int64_t block_bytes;
  uint8_t traits;
  int flags;
  Algorithm algorithm;
  int64_t chunk_bytes;
  int ways;
};

void check_row(const Row& row) {
  const int width = row.flags & kHalf ? 2 : 4;
  const Selection chosen =
      select({.operation = row.operation,
              .reduction = {width == 2 ? Scalar::kBFloat16 : Scalar::kFloat32, ReduceOp::kSum},
              .width = width,
              .float32 = static_cast<uint8_t>(row.flags & 128 ? kFloat32Output | kFloat32Sums : 0),
              .size = row.ranks,
              .longest = row.block_bytes / width,
              .even = !(row.flags & kUneven),
              .unexportable = (row.flags & kUnexportable) != 0,
              .traits = row.traits,
              .reducing = row.flags & kExact       ? Reducing::kExact
                          : row.flags & kRequested ? Reducing::kNative
                                                   : Reducing::kAuto},
             row.on);
  const int ways = chosen.sends_uncopied * kUncopied + chosen.overlapped * kOverlapped +
                   chosen.wire.widened * kWidened;
  const bool is_right = chosen.algorithm == row.algorithm &&
                        chosen.chunk * width == row.chunk_bytes && ways == row.ways;
  if (!is_right) {
    std::printf("%s of %ld bytes on %s: algorithm %d, chunks of %ld bytes, ways %d\n",
                name(row.operation).data(), row.block_bytes, row.on.name.data(),
                static_cast<int>(chosen.algorithm), chosen.chunk * width, ways);
  }
  CHECK(is_right);
}

// A page that two ranks committed could lie on the NUMA node of either.
void check_pages_have_one_owner() {
  const int64_t page = sysconf(_SC_PAGESIZE);
  for (int ranks : {2, 3, 7, 64}) {
    const shm::SegmentLayout layout(ranks, 5 * kMiB + 300);
    for (int rank = 0; rank < ranks; ++rank) {
      for (int64_t start : {layout.area(rank), layout.ring(rank, 0), layout.slot(rank, 0)}) {
        CHECK(start % page == 0);
      }
      CHECK(layout.buffer(rank, 1, 1) + layout.buffer_bytes() <= layout.area(rank + 1));
      CHECK(layout.ring(rank, ranks - 1) + layout.ring_bytes() <= layout.ring(rank + 1, 0));
    }
  }
}

}  // namespace

void test_selection() {
  using A = Algorithm;
  using O = Operation;
  constexpr int kBoth = kUncopied | kOverlapped;
  // clang-format off
  const Row rows[] = {
    // on   operation        ranks  block      traits    flags          algorithm           chunk       ways
    {kShm,  O::kAllGather,      4, 64 * kKiB,  kDense,   kNone,         A::kPairwise,       256 * kKiB, kStages},
    {kShm,  O::kAllGather,      4, kMiB,       kDense,   kNone,         A::kPairwise,       kMiB,       kUncopied},
    {kShm,  O::kAllGather,      4, 16 * kMiB,  kDense,   kNone,         A::kPairwise,       256 * kKiB, kStages},
    {kShm,  O::kAllGather,      4, kMiB,       kMixed,   kNone,         A::kPairwise,       900 * kKiB, kStages},
    {kGloo, O::kAllGather,      4, 8 * kMiB,   kMixed,   kNone,         A::kPairwise,      1792 * kKiB, kUncopied},
    {kMpi,  O::kAllGather,      4, kMiB,       kDense,   kNone,         A::kNative,         kMiB,       kUncopied},
    {kMpi,  O::kAllGather,      2, kMiB,       kDense,   kNone,         A::kPairwise,       kMiB,       kUncopied},
    {kMpi,  O::kAllGather,      4, 2 * kMiB,   kDense,   kNone,         A::kPairwise,       kMiB,       kUncopied},
    {kMpi,  O::kAllGather,      4, kMiB,       kStrided, kNone,         A::kNative,         512 * kKiB, kBoth},
    {kMpi,  O::kAllGather,      4, kMiB,       kDense,   kUnexportable, A::kNative,         512 * kKiB, kOverlapped},
    {kMpi,  O::kAllGather,      4, 8 * kKiB,   kMixed,   kNone,         A::kNative,         512 * kKiB, kUncopied},
    {kMpi,  O::kAllGather,      4, 8 * kKiB,   kMixed,   kUneven,       A::kPairwise,       kMiB,       kUncopied},
    {kNccl, O::kAllGather,      8, 256 * kMiB, kDense,   kNone,         A::kNative,         256 * kMiB, kUncopied},
    {kNccl, O::kAllGather,      8, 256 * kMiB, kMixed,   kNone,         A::kNative,         8 * kMiB,   kBoth},

    {kShm,  O::kReduceScatter,  4, kMiB,       kMixed,   kNone,         A::kPairwise,       225 * kKiB, kStages},
    {kMpi,  O::kReduceScatter,  4, 512 * kKiB, kDense,   kNone,         A::kNative,         512 * kKiB, kUncopied},
    {kMpi,  O::kReduceScatter,  2, 512 * kKiB, kDense,   kNone,         A::kPairwise,       kMiB,       kUncopied},
    {kMpi,  O::kReduceScatter,  4, kMiB,       kDense,   kNone,         A::kPairwise,       kMiB,       kUncopied},
    {kMpi,  O::kReduceScatter,  4, kMiB,       kStrided, kNone,         A::kNative,         512 * kKiB, kBoth},
    {kMpi,  O::kReduceScatter,  4, kMiB,       kStrided, kHalf,         A::kPairwise,       kMiB,       kUncopied},
    {kMpi,  O::kReduceScatter,  4, kMiB,       kMixed,   kRequested | kHalf | kUneven,
                                                                        A::kNative,         256 * kKiB, kUncopied | kWidened},
    {kNccl, O::kReduceScatter,  8, 256 * kMiB, kDense,   kNone,         A::kNative,         256 * kMiB, kUncopied},
    {kNccl, O::kReduceScatter,  2, 256 * kMiB, kDense,   kExact,        A::kNativeAllToAll, 16 * kMiB,  kBoth},

    {kShm,  O::kAllReduce,      4, 8 * kKiB,   kDense,   kNone,         A::kOneShot,        8 * kKiB,   kStages},
    {kShm,  O::kAllReduce,      4, kMiB,       kDense,   kNone,         A::kTwoShot,        180 * kKiB, kStages},
    {kGloo, O::kAllReduce,      5, 8 * kMiB,   kMixed,   kNone,         A::kTwoShot,        512 * kKiB, kUncopied},
    {kMpi,  O::kAllReduce,      4, 8 * kMiB,   kDense,   kNone,         A::kNative,         2 * kMiB,   kUncopied},
    {kMpi,  O::kAllReduce,      4, 8 * kMiB,   kMixed,   kNone,         A::kNative,         2 * kMiB,   kBoth},
    {kMpi,  O::kAllReduce,      4, 8 * kMiB,   kMixed,   kRequested,    A::kNative,         2 * kMiB,   kUncopied},
    {kMpi,  O::kAllReduce,      2, 8 * kMiB,   kDense,   kRequested,    A::kNative,         2 * kMiB,   kUncopied},
    {kMpi,  O::kAllReduce,      2, 8 * kMiB,   kDense,   kNone,         A::kTwoShot,        kMiB,       kUncopied},
    {kLocalMpi, O::kAllReduce,  2, 512 * kKiB, kDense,   kNone,         A::kTwoShot,        kMiB,       kUncopied},
    {kTwo,  O::kAllReduce,      2, 512 * kKiB, kDense,   kNone,         A::kOneShot,        512 * kKiB, kUncopied},
    {kMpi,  O::kAllReduce,      4, 8 * kKiB,   kDense,   kHalf,         A::kOneShot,        8 * kKiB,   kUncopied},
    {kMpi,  O::kAllReduce,      4, 8 * kMiB,   kDense,   kExact,        A::kTwoShot,        kMiB,       kUncopied},
    {kNccl, O::kAllReduce,      8, 256 * kMiB, kMixed,   kNone,         A::kNative,         64 * kMiB,  kBoth},
    {kNccl, O::kAllReduce,      8, 256 * kMiB, kDense,   kNone,         A::kNative,         256 * kMiB, kUncopied},

    {kShm,  O::kBroadcast,      8, kMiB,       kMixed,   kNone,         A::kFlat,           900 * kKiB, kStages},
    {kShm,  O::kBroadcast,      2, kMiB,       kDense,   kNone,         A::kFlat,           256 * kKiB, kStages},
    {kGloo, O::kBroadcast,      3, 8 * kMiB,   kDense,   kNone,         A::kFlat,           2 * kMiB,   kUncopied},
    {kGloo, O::kBroadcast,      4, 8 * kMiB,   kMixed,   kNone,         A::kTwoShot,        896 * kKiB, kUncopied},
    {kMpi,  O::kBroadcast,      4, 2 * kMiB,   kMixed,   kNone,         A::kNative,         2 * kMiB,   kUncopied},
    {kMpi,  O::kBroadcast,      4, 4 * kMiB,   kDense,   kNone,         A::kTwoShot,        kMiB,       kUncopied},

    {kShm,  O::kReduce,         2, kMiB,       kMixed,   kNone,         A::kFlat,           900 * kKiB, kStages},
    {kShm,  O::kReduce,         4, kMiB,       kMixed,   kNone,         A::kTwoShot,        180 * kKiB, kStages},
    {kMpi,  O::kReduce,         4, 8 * kMiB,   kDense,   kNone,         A::kNative,         2 * kMiB,   kUncopied},

    {kShm,  O::kAllToAll,       4, kMiB,       kMixed,   kNone,         A::kPairwise,       225 * kKiB, kStages},
    {kGloo, O::kGather,         4, 8 * kMiB,   kMixed,   kNone,         A::kPairwise,      1792 * kKiB, kUncopied},

    {kNccl, O::kReduceScatter,  8, 256 * kMiB, kMixed,   kToFloat32, A::kNativeAllToAll, 4 * kMiB, kBoth},
    {kNccl16x1, O::kReduceScatter, 16, 256 * kMiB, kMixed, kToFloat32, A::kNativeAllToAll, 2 * kMiB, kBoth},
    {kNccl4x2, O::kReduceScatter, 8, 256 * kMiB, kMixed, kToFloat32, A::kNativeAllToAll, 4 * kMiB, kBoth},
    {kNccl2x8, O::kReduceScatter, 16, 256 * kMiB, kMixed, kToFloat32, A::kNativeWidened, kMiB, kBoth | kWidened},
    {kNccl2x8, O::kReduceScatter, 16, 256 * kMiB, kMixed, kToFloat32 | kExact, A::kNativeAllToAll, 2 * kMiB, kBoth},
    {kNccl4x2, O::kAllReduce,   8, 256 * kMiB, kMixed,   kToFloat32, A::kNativeWidened, 2 * kMiB, kBoth | kWidened},

    {kSix,  O::kAllReduce,      6, 8 * kMiB,   kMixed,   kNone,         A::kTwoLevelPairwise, 611'648,  kUncopied},
    {kSix,  O::kAllReduce,      6, 8 * kMiB,   kMixed,   kHalf,         A::kTwoLevelPairwise, 305'824,  kUncopied | kWidened},
    {kSix,  O::kAllReduce,      6, 8 * kMiB,   kDense,   kExact,        A::kTwoShot,        kMiB,       kUncopied},
    {kSix,  O::kAllGather,      6, 8 * kMiB,   kDense,   kExact,        A::kTwoLevelPairwise, 611'648,  kUncopied},
    {kSix,  O::kBroadcast,      6, 64 * kKiB,  kDense,   kNone,         A::kTwoLevelPairwise, 611'648,  kUncopied},
    {kSix,  O::kAllToAll,       6, 4 * kKiB,   kMixed,   kNone,         A::kCombined,       1'376'256,  kUncopied},
    {kSix,  O::kAllToAll,       6, 8 * kKiB,   kDense,   kNone,         A::kPairwise,       kMiB,       kUncopied},
    {kFour, O::kReduceScatter,  4, 32 * kKiB,  kDense,   kNone,         A::kTwoLevelPairwise, 611'648,  kUncopied},
    {kFour, O::kReduceScatter,  4, 16 * kKiB,  kDense,   kNone,         A::kTwoLevelBruck,  1'376'240,  kUncopied},
    {kBig,  O::kAllReduce,   1024, 64 * kMiB,  kDense,   kNone,         A::kTwoLevelPairwise, 611'648,  kUncopied},
    {kBig,  O::kAllReduce,   1024, 16 * kMiB,  kDense,   kNone,         A::kTwoLevelBruck,  1'375'744,  kUncopied},
    {kBig,  O::kAllReduce,   1024, 64 * kMiB,  kDense,   kExact,        A::kInRankOrder,    64 * kKiB,  kUncopied},
    {kBig,  O::kReduceScatter, 1024, kMiB,     kMixed,   kExact | kHalf, A::kInRankOrder,   64 * kKiB,  kUncopied | kWidened},
    {kBig,  O::kAllToAll,    1024, kMiB,       kMixed,   kNone,         A::kPairwise,       66'112,     kUncopied},
    {kWide, O::kAllReduce,     64, 64 * kMiB,  kMixed,   kExact,        A::kWindowed,       48 * kKiB,  kUncopied},
    {kWide, O::kAllToAll,      64, kMiB,       kMixed,   kNone,         A::kPairwise,       17'024,     kStages},
  };
  // clang-format on
  for (const Row& row : rows) check_row(row);
  check_pages_have_one_owner();
  CHECK(select({.longest = 4, .is_inline = true}, kMpi).algorithm == A::kInline);
}

}  // namespace densecoll::test
