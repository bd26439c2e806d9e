// Reductions give the CPU kernels' bits, except that any NaN stands for any other.

#include <array>
#include <stdexcept>
#include <string>

#include "cuda_cases.h"
#include "kernels/cpu/cpu_kernels.h"

namespace densecoll::test {
namespace {

using enum Scalar;
using enum ReduceOp;

// The type of a complex number's parts, which is all that a pointer is aligned to.
Scalar part_of(Scalar scalar) {
  return simplified({scalar, kSum}).scalar;
}

bool is_nan(Scalar scalar, const std::byte* element) {
  uint64_t bits = 0;
  std::memcpy(&bits, element, width(scalar));
  switch (scalar) {
    case kFloat8E4M3:
      return (bits & 0x7F) == 0x7F;
    case kFloat8E5M2:
      return (bits & 0x7F) > 0x7C;
    case kFloat16:
      return (bits & 0x7FFF) > 0x7C00;
    case kBFloat16:
      return (bits & 0x7FFF) > 0x7F80;
    case kFloat32:
      return (bits & 0x7FFFFFFF) > 0x7F800000;
    case kFloat64:
      return bits << 1 > uint64_t{0x7FF} << 53;
    default:
      return false;  // One NaN at most.
  }
}

// Each buffer starts with some bytes, its skew, that are not part of the operand.
struct Operands {
  std::vector<Bytes> buffers;
  std::vector<int> skews = std::vector<int>(buffers.size());
};

void compare(Reduction reduction, const Operands& operands, const Layout& layout, Range range,
             int skew = 0, Emulator emulator = {}) {
  std::vector<const std::byte*> data;
  std::vector<double> factors;
  for (size_t i = 0; i < operands.buffers.size(); ++i) {
    data.push_back(operands.buffers[i].data() + operands.skews[i]);
    factors.push_back(std::array{0.1, 3.0, -1.0, 0.5, 7.0}[i % 5]);
  }
  const Sources sources{data, factors, static_cast<int>(data.size())};
  Bytes got(skew + layout.extent(), std::byte{0x11});
  Bytes want = got;
  cpu_kernels("portable").reduce(reduction, sources, layout.at(want.data() + skew), range);
  emulator.kernels()->reduce(reduction, sources, layout.at(got.data() + skew), range);
  check_same(reduction, got, want);
  CHECK(emulator.table_bytes.size() == (range.empty() ? 0 : 1));
}

// Any bits, or numbers of a similar size, whose sums round and so depend on their order.
Bytes random_operand(Scalar scalar, int64_t bytes, bool similar, Random& random) {
  Bytes operand = random.bytes(bytes);
  const int part = width(part_of(scalar));
  for (int64_t at = part - 1; similar && scalar >= kFloat16 && at < bytes; at += part) {
    operand[at] = (operand[at] & std::byte{0x80}) | std::byte{0x3F};
  }
  return operand;
}

// The sources and the output are aligned, or misaligned alike, or each in its own way.
void compare_random(Reduction reduction, const Layout& layout, Range range, int count,
                    Random& random) {
  const int part = width(part_of(reduction.scalar));
  const int alignment = random.up_to(2);
  const bool similar = random.up_to(1);
  const int skew = alignment == 0 ? 0 : part * random.up_to(7);
  Operands operands;
  for (int i = 0; i < count; ++i) {
    const int own = operands.skews.emplace_back(alignment == 2 ? part * random.up_to(7) : skew);
    operands.buffers.push_back(
        random_operand(reduction.scalar, own + range.size() * layout.width, similar, random));
  }
  compare(reduction, operands, layout, range, skew);
}

void every_kernel() {
  Random random(1);
  for (Reduction reduction : meaningful_reductions()) {
    const int bytes = width(reduction.scalar);
    for (const Layout& layout : {channels_last(bytes, 1, 3, 401), flat(bytes, 1001)}) {
      compare_random(reduction, layout, whole(layout), 3, random);
    }
  }
}

void into_vector_tiles() {
  for_each_tiled_layout({2, 2, 4}, 90, [](const Layout& layout, Range range, Random& random) {
    const Scalar half = random.up_to(1) ? kFloat16 : kBFloat16;
    const Scalar scalar = layout.width == 2 ? half : kFloat32;
    const int skew = layout.width * random.one_of({0, 0, 1, 5});
    Operands operands;
    for (int i = 0; i < 3; ++i) {
      operands.skews.push_back(skew);
      operands.buffers.push_back(
          random_operand(scalar, skew + range.size() * layout.width, true, random));
    }
    compare({scalar, kAvg}, operands, layout, range, layout.width * random.one_of({0, 0, 3}));
  });
}

template <class T>
Operands all_pairs(std::span<const T> values) {
  const size_t count = values.size();
  Operands operands{std::vector(2, Bytes(count * count * sizeof(T)))};
  for (size_t i = 0; i < count * count; ++i) {
    std::memcpy(&operands.buffers[0][i * sizeof(T)], &values[i / count], sizeof(T));
    std::memcpy(&operands.buffers[1][i * sizeof(T)], &values[i % count], sizeof(T));
  }
  return operands;
}

void compare_flat(Reduction reduction, const Operands& operands) {
  const int bytes = width(reduction.scalar);
  const Layout layout = flat(bytes, operands.buffers[0].size() / bytes);
  compare(reduction, operands, layout, whole(layout));
}

// Zeros of both signs, subnormals, infinities, NaNs, and the ends of the integers' ranges.
template <class T>
Operands edge_pairs(int mantissa_bits) {
  constexpr T kSign = T{1} << (8 * sizeof(T) - 1);
  const T normal = T{1} << mantissa_bits;
  std::vector<T> values;
  for (T around : {T{1}, normal, T(kSign / 2 - normal), T(kSign - normal), T(kSign - 2)}) {
    for (T value : {T(around - 1), around, T(around + 1)}) {
      values.insert(values.end(), {value, T(value | kSign)});
    }
  }
  return all_pairs<T>(values);
}

void special_values() {
  std::vector<uint8_t> bytes(256);
  std::iota(bytes.begin(), bytes.end(), 0);
  const Operands byte_pairs = all_pairs<uint8_t>(bytes);
  Operands halves{{Bytes(2 << 16), Random(2).bytes(2 << 16)}};
  for (int i = 0; i < 1 << 16; ++i) std::memcpy(&halves.buffers[0][2 * i], &i, 2);

  for (Reduction reduction : meaningful_reductions()) {
    const Scalar part = part_of(reduction.scalar);
    switch (width(part)) {
      case 1:
        compare_flat(reduction, byte_pairs);
        break;
      case 2:
        compare_flat(reduction, edge_pairs<uint16_t>(part == kBFloat16 ? 7 : 10));
        if (reduction.scalar != kFloat16 && reduction.scalar != kBFloat16) break;
        compare_flat(reduction, halves);
        if (reduction.op == kSum) compare_flat(reduction, {{halves.buffers[0]}});
        break;
      case 4:
        compare_flat(reduction, edge_pairs<uint32_t>(23));
        break;
      default:
        compare_flat(reduction, edge_pairs<uint64_t>(52));
    }
  }
}

void in_place() {
  Random random(3);
  for (Scalar scalar : {kInt8, kFloat16, kFloat32, kComplex64}) {
    for (int own = 0; own < 3; ++own) {
      const int bytes = width(scalar);
      const Range range{1, 5003};
      std::vector<Bytes> got;
      for (int i = 0; i < 3; ++i) got.push_back(random_operand(scalar, 5003 * bytes, true, random));
      std::vector<Bytes> want = got;
      const auto reduce = [&](const Kernels& kernels, std::vector<Bytes>& buffers) {
        const std::array<const std::byte*, 3> data{&buffers[0][bytes], &buffers[1][bytes],
                                                   &buffers[2][bytes]};
        kernels.reduce({scalar, kSum}, {data, {}, 3}, View::flat(buffers[own].data(), bytes, 5003),
                       range);
      };
      reduce(cpu_kernels("portable"), want);
      reduce(*Emulator{}.kernels(), got);
      CHECK(got == want);
    }
  }
}

void compare_many(Reduction reduction, int count, const Layout& layout, Emulator emulator = {}) {
  Random random(count);
  std::vector<Bytes> buffers;
  for (int i = 0; i < count; ++i) {
    buffers.push_back(random_operand(reduction.scalar, layout.extent(), true, random));
  }
  compare(reduction, {buffers}, layout, whole(layout), 0, emulator);
}

bool refuses(Reduction reduction, int count, int table_limit) {
  try {
    compare_many(reduction, count, flat(2, 8), {.table_limit = table_limit});
  } catch (const std::runtime_error& error) {
    return std::string(error.what()).find("ranks, not " + std::to_string(count)) !=
           std::string::npos;
  }
  return false;
}

void many_sources() {
  for (Scalar scalar : {kBFloat16, kInt64, kFloat8E5M2}) {
    compare_many({scalar, kAvg}, 3000, channels_last(width(scalar), 1, 3, 8));
  }
  compare_many({kFloat16, kSum}, 500, channels_last(2, 1, 3, 350));
  CHECK(!refuses({kFloat16, kSum}, 405, cuda::kPortableTableBytes));
  CHECK(refuses({kFloat16, kSum}, 406, cuda::kPortableTableBytes));
  CHECK(!refuses({kFloat16, kSum}, 3988, cuda::kLargeTableBytes));
  CHECK(refuses({kFloat16, kSum}, 3989, cuda::kLargeTableBytes));
  CHECK(!refuses({kFloat16, kPremulSum}, 1994, cuda::kLargeTableBytes));
  CHECK(refuses({kFloat16, kPremulSum}, 1995, cuda::kLargeTableBytes));
}

}  // namespace

void check_same(Reduction reduction, const Bytes& got, const Bytes& want) {
  if (got == want) return;
  const Scalar part = part_of(reduction.scalar);
  const int bytes = width(part);
  for (size_t at = 0; at < got.size(); at += bytes) {
    if (std::memcmp(&got[at], &want[at], bytes) == 0) continue;
    if (is_nan(part, &got[at]) && is_nan(part, &want[at])) continue;
    std::printf("scalar %d, %s, byte %zu\n", static_cast<int>(reduction.scalar),
                name(reduction.op).data(), at);
    CHECK(!"the CPU's bits");
  }
}

void check_reductions() {
  for_each_seeded_reduction(compare_random);
  every_kernel();
  into_vector_tiles();
  special_values();
  in_place();
  many_sources();
}

}  // namespace densecoll::test
