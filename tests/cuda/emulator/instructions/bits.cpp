// Logic, shifts, bit fields and moves.
#include <algorithm>

#include "../table.h"

namespace {

template <class T>
void define_logic(const char* type) {
  lanewise("and", type, [](T a, T b) -> T { return a & b; });
  lanewise("or", type, [](T a, T b) -> T { return a | b; });
  lanewise("xor", type, [](T a, T b) -> T { return a ^ b; });
  lanewise("not", type, [](T a) -> T { return ~a; });
}

template <class T>
T low_bits(uint32_t count) {
  return count < 8 * sizeof(T) ? (T{1} << count) - 1 : ~T{0};
}

template <class T>
T extract_field(T a, uint32_t start, uint32_t length) {
  constexpr uint32_t BITS = 8 * sizeof(T);
  if (length == 0) return 0;
  if (start >= BITS) return -(a < 0);
  length = std::min(length, BITS - start);
  return T(a << (BITS - start - length)) >> (BITS - length);
}

template <class T>
void define_bits(const char* type, const char* signed_type) {
  using Signed = std::make_signed_t<T>;
  constexpr uint32_t BITS = 8 * sizeof(T);
  define_logic<T>(type);
  lanewise("shl", type, [](T a, uint32_t n) -> T { return n < BITS ? a << n : 0; });
  lanewise("popc", type, [](T a) { return std::popcount(a); });
  lanewise("clz", type, [](T a) { return std::countl_zero(a); });
  lanewise("bfind", type, [](T a) { return int(BITS) - 1 - std::countl_zero(a); });
  lanewise("bfind.shiftamt", type, [](T a) { return a ? std::countl_zero(a) : -1; });
  lanewise("brev", type, [](T a) {
    T reversed = 0;
    for (uint32_t bit = 0; bit < BITS; bit++) reversed = reversed << 1 | (a >> bit & 1);
    return reversed;
  });
  lanewise("bfe", type, [](T a, uint8_t start, uint8_t length) { return extract_field(a, start, length); });
  lanewise("bfe", signed_type,
           [](Signed a, uint8_t start, uint8_t length) { return extract_field(a, start, length); });
  lanewise("bfi", type, [](T field, T into, uint8_t start, uint8_t length) -> T {
    if (start >= BITS) return into;
    const T mask = low_bits<T>(length) << start;
    return (into & ~mask) | (field << start & mask);
  });
}

uint64_t joined(uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; }

uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selectors) {
  uint32_t result = 0;
  for (int place = 0; place < 4; place++, selectors >>= 4) {
    const int8_t byte = joined(a, b) >> 8 * (selectors & 7);
    result |= uint32_t{uint8_t(selectors & 8 ? byte >> 7 : byte)} << 8 * place;
  }
  return result;
}

uint32_t look_up_bits(uint32_t a, uint32_t b, uint32_t c, uint32_t truth_table) {
  uint32_t result = 0;
  for (int row = 0; row < 8; row++)
    if (truth_table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

// `mov d, a`, `mov d, {a, b}`, which packs, or `mov {d, e}, a`, which unpacks.
template <class T>
void move(Warp& warp, const Instruction& instruction) {
  const int parts = instruction.operand_count - 1, bits = 8 * sizeof(T) / parts;
  if (parts == 1)
    return warp.write(warp.operand(instruction, 0), warp.operand(instruction, 1), sizeof(T) == 8);
  Register result{};
  if (instruction.first_group == 1) {
    for (int part = 0; part < parts; part++)
      for (int lane = 0; lane < LANES; lane++) {
        const T piece = warp.operand(instruction, 1 + part).low[lane] & low_bits<uint32_t>(bits);
        result.set<T>(lane, result.get<T>(lane) | piece << part * bits);
      }
    return warp.write(warp.operand(instruction, 0), result, sizeof(T) == 8);
  }
  const Register whole = warp.operand(instruction, parts);
  for (int part = 0; part < parts; part++) {
    for (int lane = 0; lane < LANES; lane++)
      result.low[lane] = whole.get<T>(lane) >> part * bits & low_bits<uint32_t>(bits);
    warp.write(warp.operand(instruction, part), result, false);
  }
}

template <class T>
void define_moves(std::initializer_list<const char*> types) {
  for (const char* type : types) {
    define(std::string("mov.") + type, Step(move<T>));
    lanewise("selp", type, [](T a, T b, bool first) { return first ? a : b; });
  }
}

Rows rows([] {
  define_logic<uint32_t>("pred");  // Only the lowest bit is ever read.
  define_bits<uint16_t>("b16", "s16");
  define_bits<uint32_t>("b32", "s32");
  define_bits<uint64_t>("b64", "s64");
  define_moves<uint16_t>({"b8", "b16", "s16", "f16"});
  define_moves<uint32_t>({"pred", "b32", "s32", "f32"});
  define_moves<uint64_t>({"b64", "s64", "f64"});
  using Word = uint32_t;
  lanewise("prmt.b32", [](Word a, Word b, Word selectors) { return permute_bytes(a, b, selectors); });
  lanewise("lop3.b32", [](Word a, Word b, Word c, Word table) { return look_up_bits(a, b, c, table); });
  lanewise("shf.l.wrap.b32", [](Word a, Word b, Word n) -> Word { return joined(a, b) << (n & 31) >> 32; });
  lanewise("shf.r.wrap.b32", [](Word a, Word b, Word n) -> Word { return joined(a, b) >> (n & 31); });
  lanewise("shf.l.clamp.b32",
           [](Word a, Word b, Word n) -> Word { return joined(a, b) << std::min(n, 32u) >> 32; });
  lanewise("shf.r.clamp.b32",
           [](Word a, Word b, Word n) -> Word { return joined(a, b) >> std::min(n, 32u); });
});

}  // namespace
