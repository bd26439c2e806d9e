// Turns an instruction's text into a function. It knows the instructions that nvcc makes of
// densecoll's kernels, and any other is a fault.

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "ptx_kernel.h"

namespace mockgpu {
namespace {

using std::string_view;
using Run = Instruction::Run;
using V = Value;

// A type such as .s32. Bits of a register above its type's width hold anything.
struct Type {
  char kind;
  int bits;

  V extend(V x) const {
    const int spare = 64 - bits;
    return kind == 's' ? int64_t(x << spare) >> spare : x << spare >> spare;
  }
  __int128 number(V x) const { return kind == 's' ? __int128(int64_t(extend(x))) : extend(x); }
  bool less(V a, V b) const {
    return kind == 's' ? int64_t(extend(a)) < int64_t(extend(b)) : extend(a) < extend(b);
  }
  V high_product(V a, V b) const {
    using Unsigned = unsigned __int128;
    return Unsigned(number(a)) * Unsigned(number(b)) >> bits;
  }

  double real(V x) const {
    if (bits == 64) return std::bit_cast<double>(x);
    return bits == 32 ? std::bit_cast<float>(uint32_t(x)) : _cvtsh_ss(x);
  }
  // A double is wide enough that rounding a float's sum, product or quotient twice does no harm.
  V encode(double x) const {
    if (bits == 64) return std::bit_cast<V>(x);
    if (std::isnan(x)) return (V{1} << (bits - 1)) - 1;
    return bits == 32 ? std::bit_cast<uint32_t>(float(x)) : _cvtss_sh(float(x), 0);
  }
};

// A load or a store of one word, or of a vector of them.
struct Transfer {
  template <class Word>
  void run(Block& block, const Lanes& lanes) const {
    const V* const bases = block.row(base);
    const auto locate = [&](int lane) {
      const V address = is_shared ? kShared + uint32_t(bases[lane] + offset) : bases[lane] + offset;
      return reinterpret_cast<Word*>(
          block.locate(address, values.size() * sizeof(Word), stores, lane));
    };
    // Most loads are of a parameter, which all threads read from one address.
    const auto is_like_first = [&](int lane) { return bases[lane] == bases[lanes[0]]; };
    if (!stores && !is_shared && bases[lanes[0]] >> 60 == kParameters >> 60 &&
        std::ranges::all_of(lanes, is_like_first)) {
      const Word* word = locate(lanes[0]);
      for (int index : values) {
        V *const row = block.row(index), value = *word++;
        for (int lane : lanes) row[lane] = value;
      }
      return;
    }
    for (int lane : lanes) {
      Word* word = locate(lane);
      for (int index : values) {
        V& value = block.row(index)[lane];
        stores ? void(*word++ = value) : void(value = *word++);
      }
    }
  }

  bool stores, is_shared;
  int base;
  V offset;
  std::vector<int> values;
};

// An instruction such as `add.s32 %r1, %r2, 4` has the parts add and s32, and three operands.
class Decoder {
 public:
  Decoder(Kernel& kernel, string_view text, const std::vector<string_view>& words)
      : kernel_(kernel), text_(text), parts_(split(words[0], ".")), op_(parts_[0]) {
    std::vector<Type> types;
    for (string_view part : parts_) {
      if (part == "pred") types.push_back({'b', 1});
      if (part.size() > 1 && strchr("busf", part[0]) && isdigit(part[1])) {
        types.push_back({part[0], stoi(std::string(part.substr(1)))});
      }
      if (part.ends_with("x2")) throw lacking(text);
    }
    for (string_view part : {"bf16", "ftz", "sat", "approx", "local", "rz", "rm", "rp"}) {
      if (has(part)) throw lacking(text);
    }
    if (types.empty() || text.find('|') != text.npos) throw lacking(text);
    type_ = types.front();
    source_type_ = types.back();
    for (size_t i = 1; i < words.size(); ++i) rows_.push_back(kernel.row(words[i]));
  }

  Run decode() const {
    if (op_ == "ld" || op_ == "st") return load_or_store();
    if (op_ == "mov") return rows_.size() > 2 ? pack_or_unpack() : each([](V a) { return a; });
    if (op_ == "selp") return each([](V a, V b, V chosen) { return chosen & 1 ? a : b; });
    if (op_ == "cvta") {
      const V shift = !has("shared") ? 0 : has("to") ? -kShared : kShared;
      return each([=](V a) { return a + shift; });
    }
    if (op_ == "cvt") return conversion();
    if (op_ == "setp") return comparison();
    if (type_.kind == 'f') return floating();
    if (has("cc")) return with_carry();
    if (Run run = integer()) return run;
    return bitwise();
  }

 private:
  bool has(string_view part) const { return std::ranges::count(parts_, part) > 0; }

  // Sets the first operand to a function of the others, in each thread.
  template <class Function>
  Run each(Function function) const {
    std::vector<int> rows = rows_;
    rows.resize(5, rows[0]);
    return [=](Block& block, const Lanes& lanes) {
      const Function f = function;  // A local copy stays in the CPU's registers.
      V *to = block.row(rows[0]), *a = block.row(rows[1]), *b = block.row(rows[2]);
      V *c = block.row(rows[3]), *d = block.row(rows[4]);
      const auto in_lane = [&](size_t lane) -> V {
        if constexpr (std::is_invocable_v<Function, V>) {
          return f(a[lane]);
        } else if constexpr (std::is_invocable_v<Function, V, V>) {
          return f(a[lane], b[lane]);
        } else if constexpr (std::is_invocable_v<Function, V, V, V>) {
          return f(a[lane], b[lane], c[lane]);
        } else {
          return f(a[lane], b[lane], c[lane], d[lane]);
        }
      };
      const size_t first = lanes.front(), end = lanes.back() + 1;
      if (end - first == lanes.size()) {
#pragma GCC ivdep
        for (size_t lane = first; lane < end; ++lane) to[lane] = in_lane(lane);
      } else {
        for (size_t lane : lanes) to[lane] = in_lane(lane);
      }
    };
  }

  Run load_or_store() const {
    const bool stores = op_ == "st", is_signed = type_.kind == 's';
    const size_t count = has("v4") ? 4 : has("v2") ? 2 : 1, address_at = stores ? 0 : count;
    const V offset = rows_.size() == count + 2 ? kernel_.constants.at(rows_[address_at + 1]) : 0;
    const auto first = stores ? rows_.end() - count : rows_.begin();
    const Transfer transfer{
        stores, has("shared"), rows_[address_at], offset, {first, first + count}};
    const auto of = [&]<class Word>(Word) -> Run {
      return [transfer](Block& block, const Lanes& lanes) { transfer.run<Word>(block, lanes); };
    };
    if (type_.bits == 8) return is_signed ? of(int8_t()) : of(uint8_t());
    if (type_.bits == 16) return is_signed ? of(int16_t()) : of(uint16_t());
    if (type_.bits == 32) return is_signed ? of(int32_t()) : of(uint32_t());
    if (type_.bits == 64) return of(uint64_t());
    throw lacking(text_);
  }

  Run pack_or_unpack() const {
    const bool packs = text_.find('{') > text_.find(',');
    const Type part{'b', type_.bits / int(rows_.size() - 1)};
    return [=, rows = rows_](Block& block, const Lanes& lanes) {
      for (int lane : lanes) {
        V whole = packs ? 0 : block.row(rows.back())[lane];
        for (size_t i = 0; i + 1 < rows.size(); ++i) {
          if (packs) {
            whole |= part.extend(block.row(rows[i + 1])[lane]) << i * part.bits;
          } else {
            block.row(rows[i])[lane] = whole >> i * part.bits;
          }
        }
        if (packs) block.row(rows[0])[lane] = whole;
      }
    };
  }

  Run conversion() const {
    const Type to = type_, from = source_type_;
    if (to.kind != 'f' && from.kind != 'f') {
      return each([=](V a) { return to.extend(from.extend(a)); });
    }
    const bool rounds_twice = from.bits == 64 && to.bits < (from.kind == 'f' ? 32 : 64);
    if (to.kind != 'f' || has("rni") || has("rzi") || rounds_twice) throw lacking(text_);
    if (from.kind == 'f') return each([=](V a) { return to.encode(from.real(a)); });
    return each([=](V a) { return to.encode(double(from.number(a))); });
  }

  Run comparison() const {
    enum { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
    // For each comparison, the outcomes that make it true.
    static const auto& outcomes = *new std::map<string_view, int>{
        {"lt", 1},  {"lo", 1},   {"eq", 2},   {"le", 3},   {"ls", 3},   {"gt", 4},
        {"hi", 4},  {"ne", 5},   {"ge", 6},   {"hs", 6},   {"num", 7},  {"nan", 8},
        {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
    if (rows_.size() != 3) throw lacking(text_);
    const int wanted = outcomes.at(parts_[1]);
    const Type t = type_;
    if (t.kind != 'f') {
      return each([=](V a, V b) {
        return (wanted & (t.less(a, b) ? kLess : t.less(b, a) ? kGreater : kEqual)) != 0;
      });
    }
    return each([=](V a, V b) {
      const double x = t.real(a), y = t.real(b);
      return (wanted & (x < y ? kLess : x == y ? kEqual : x > y ? kGreater : kUnordered)) != 0;
    });
  }

  Run floating() const {
    const Type t = type_;
    const V sign = V{1} << (t.bits - 1);
    if (op_ == "add") return each([=](V a, V b) { return t.encode(t.real(a) + t.real(b)); });
    if (op_ == "sub") return each([=](V a, V b) { return t.encode(t.real(a) - t.real(b)); });
    if (op_ == "mul") return each([=](V a, V b) { return t.encode(t.real(a) * t.real(b)); });
    if (op_ == "div" && has("rn")) {
      return each([=](V a, V b) { return t.encode(t.real(a) / t.real(b)); });
    }
    if (op_ == "neg") return each([=](V a) { return a ^ sign; });
    if (op_ == "abs") return each([=](V a) { return a & ~sign; });
    throw lacking(text_);
  }

  Run with_carry() const {
    const bool takes_carry = op_ == "addc" || op_ == "subc", adds = op_.starts_with("add");
    if (type_.bits != 64 || op_.starts_with("mad")) throw lacking(text_);
    return [=, rows = rows_, carry = kernel_.row("%carry")](Block& block, const Lanes& lanes) {
      for (int lane : lanes) {
        const __int128 a = block.row(rows[1])[lane], b = block.row(rows[2])[lane];
        const int carried = takes_carry && block.row(carry)[lane];
        const __int128 result = adds ? a + b + carried : a - b - carried;
        block.row(rows[0])[lane] = result;
        block.row(carry)[lane] = result >> 64 != 0;
      }
    };
  }

  // Gives nothing for an instruction of another kind.
  Run integer() const {
    const Type t = type_;
    if (op_ == "add") return each([](V a, V b) { return a + b; });
    if (op_ == "sub") return each([](V a, V b) { return a - b; });
    if (op_ == "neg") return each([](V a) { return -a; });
    if (op_ == "abs") return each([=](V a) { return t.less(a, 0) ? -a : a; });
    if (op_ == "min") return each([=](V a, V b) { return t.less(a, b) ? a : b; });
    if (op_ == "max") return each([=](V a, V b) { return t.less(a, b) ? b : a; });
    if (op_ == "mul" && has("hi")) return each([=](V a, V b) { return t.high_product(a, b); });
    if (op_ == "mul") return each([=](V a, V b) { return t.extend(a) * t.extend(b); });
    if (op_ == "mad" && has("hi")) {
      return each([=](V a, V b, V c) { return t.high_product(a, b) + c; });
    }
    if (op_ == "mad") return each([=](V a, V b, V c) { return t.extend(a) * t.extend(b) + c; });
    if (op_ == "div") {
      return each([=](V a, V b) -> V { return t.extend(b) ? t.number(a) / t.number(b) : -1; });
    }
    if (op_ == "rem") {
      return each([=](V a, V b) -> V { return t.extend(b) ? t.number(a) % t.number(b) : a; });
    }
    if (op_ == "dp2a") {
      const Type half{t.kind, 16}, byte{source_type_.kind, 8};
      const int first = has("hi") ? 16 : 0;
      return each([=](V a, V b, V c) {
        return c + half.extend(a) * byte.extend(b >> first) +
               half.extend(a >> 16) * byte.extend(b >> (first + 8));
      });
    }
    return nullptr;
  }

  Run bitwise() const {
    const Type t = type_;
    if (op_ == "and") return each([](V a, V b) { return a & b; });
    if (op_ == "or") return each([](V a, V b) { return a | b; });
    if (op_ == "xor") return each([](V a, V b) { return a ^ b; });
    if (op_ == "not") return each([](V a) { return ~a; });
    if (op_ == "clz") return each([=](V a) { return std::countl_zero(t.extend(a)) - 64 + t.bits; });
    if (op_ == "shl") return each([](V a, uint32_t by) { return by > 63 ? 0 : a << by; });
    if (op_ == "shr" && t.kind == 's') {
      return each([=](V a, uint32_t by) { return int64_t(t.extend(a)) >> std::min(by, 63u); });
    }
    if (op_ == "shr")
      return each([=](V a, uint32_t by) { return by > 63 ? 0 : t.extend(a) >> by; });
    if (op_ == "bfi") {
      return each([](V field, V into, uint8_t at, uint8_t length) {
        if (length == 0 || at > 63) return into;
        const V mask = Type{'u', std::min<int>(length, 64)}.extend(-1) << at;
        return (into & ~mask) | (field << at & mask);
      });
    }
    if (op_ == "prmt" && parts_.size() == 2) {
      return each([](uint32_t low, V high, V selectors) {
        V picked = 0;
        for (int i = 0; i < 4; ++i, selectors >>= 4) {
          const int8_t byte = (high << 32 | low) >> (selectors & 7) * 8;
          picked |= V(uint8_t(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
        }
        return picked;
      });
    }
    throw lacking(text_);
  }

  Kernel& kernel_;
  const string_view text_;
  const std::vector<string_view> parts_;
  const string_view op_;
  Type type_, source_type_;
  std::vector<int> rows_;
};

}  // namespace

Instruction decode(Kernel& kernel, string_view text) {
  Instruction made{text};
  auto words = split(text, " \t\n,{}[]+");
  if (words[0][0] == '@') {
    made.negated = words[0][1] == '!';
    made.guard = kernel.row(words[0].substr(1 + made.negated));
    words.erase(words.begin());
  }
  const string_view op = words[0].substr(0, words[0].find('.'));
  if (op == "bra") {
    made.flow = Instruction::kBranch;
    made.target = kernel.labels.at(words[1]);
  } else if (op == "ret" || op == "exit") {
    made.flow = Instruction::kReturn;
  } else if (words[0] == "bar.sync") {
    made.flow = Instruction::kBarrier;
  } else {
    made.run = Decoder(kernel, text, words).decode();
  }
  return made;
}

}  // namespace mockgpu
