// Integer arithmetic and comparisons. The library is built with -fwrapv, so overflow wraps as on a GPU.
#include "../table.h"

namespace {

// Signed and unsigned types give the same bits.
template <class T>
void define_wrapping(const char* type) {
  lanewise("add", type, [](T a, T b) -> T { return a + b; });
  lanewise("sub", type, [](T a, T b) -> T { return a - b; });
  lanewise("mul.lo", type, [](T a, T b) -> T { return a * b; });
  lanewise("mad.lo", type, [](T a, T b, T c) -> T { return a * b + c; });
  lanewise("neg", type, [](T a) -> T { return -a; });
  lanewise("setp.eq", type, [](T a, T b) { return a == b; });
  lanewise("setp.ne", type, [](T a, T b) { return a != b; });
}

template <class T, class Wide>
void define_integer(const char* type) {
  constexpr int BITS = 8 * sizeof(T);
  define_wrapping<std::make_unsigned_t<T>>(type);
  lanewise("mul.hi", type, [](T a, T b) -> T { return Wide(a) * b >> BITS; });
  lanewise("mad.hi", type, [](T a, T b, T c) -> T { return (Wide(a) * b >> BITS) + c; });
  if constexpr (BITS < 64) {
    lanewise("mul.wide", type, [](T a, T b) -> Wide { return Wide(a) * b; });
    lanewise("mad.wide", type, [](T a, T b, Wide c) -> Wide { return Wide(a) * b + c; });
  }
  lanewise("div", type, [](T a, T b) -> T { return b ? Wide(a) / b : -1; });
  lanewise("rem", type, [](T a, T b) -> T { return b ? Wide(a) % b : -1; });
  lanewise("abs", type, [](T a) -> T { return a < 0 ? -a : a; });
  lanewise("min", type, [](T a, T b) { return a < b ? a : b; });
  lanewise("max", type, [](T a, T b) { return a > b ? a : b; });
  lanewise("shr", type, [](T a, uint32_t n) -> T { return n < BITS ? a >> n : -(a < 0); });
  for (const char* name : {"setp.lt", "setp.lo"}) lanewise(name, type, [](T a, T b) { return a < b; });
  for (const char* name : {"setp.le", "setp.ls"}) lanewise(name, type, [](T a, T b) { return a <= b; });
  for (const char* name : {"setp.gt", "setp.hi"}) lanewise(name, type, [](T a, T b) { return a > b; });
  for (const char* name : {"setp.ge", "setp.hs"}) lanewise(name, type, [](T a, T b) { return a >= b; });
}

enum class Sum { add, subtract, low_product, high_product };

// A `c` after the name takes the carry, and `.cc` gives it.
template <class T>
Action with_carry(Sum sum, bool takes_carry, bool gives_carry) {
  return [=](Warp& warp, const Instruction& instruction) {
    for_lanes(warp.active, [&](int lane) {
      const auto source = [&](int position) -> __uint128_t {
        return warp.operand(instruction, position).get<T>(lane);
      };
      const bool carry = takes_carry && warp.registers[CARRY].get<bool>(lane);
      const __uint128_t total = sum == Sum::add        ? source(1) + source(2) + carry
                                : sum == Sum::subtract ? source(1) - source(2) - carry
                                : sum == Sum::low_product
                                    ? T(source(1) * source(2)) + source(3) + carry
                                    : (source(1) * source(2) >> 8 * sizeof(T)) + source(3) + carry;
      warp.operand(instruction, 0).set(lane, T(total));
      if (gives_carry) warp.registers[CARRY].set(lane, total >> 8 * sizeof(T) != 0);
    });
  };
}

template <class T>
void define_carries(const std::string& bits) {
  for (auto [form, takes, gives] :
       {std::tuple{".cc", false, true}, {"c", true, false}, {"c.cc", true, true}}) {
    for (const char* sign : {".u", ".s"}) {
      define("add" + (form + (sign + bits)), with_carry<T>(Sum::add, takes, gives));
      define("sub" + (form + (sign + bits)), with_carry<T>(Sum::subtract, takes, gives));
    }
    define("mad" + (form + (".lo.u" + bits)), with_carry<T>(Sum::low_product, takes, gives));
    define("mad" + (form + (".hi.u" + bits)), with_carry<T>(Sum::high_product, takes, gives));
  }
}

Rows rows([] {
  define_integer<int16_t, int32_t>("s16");
  define_integer<uint16_t, uint32_t>("u16");
  define_integer<int32_t, int64_t>("s32");
  define_integer<uint32_t, uint64_t>("u32");
  define_integer<int64_t, __int128_t>("s64");
  define_integer<uint64_t, __uint128_t>("u64");
  define_carries<uint32_t>("32");
  define_carries<uint64_t>("64");
});

}  // namespace
