// `cvt`, as a chain of steps through a 64-bit integer or a double.
#include <cmath>
#include <limits>

#include "../table.h"
#include "halves.h"

namespace {

struct Type {
  std::string name;
  bool is_float;
  Step widen, from_signed, from_unsigned, from_double;
};

// An integer result is extended to 64 bits, since its register may be wider than its type.
template <class T>
Type integer(const char* name) {
  const Step extend = step_of([](T a) -> int64_t { return a; });
  const Step clamp = step_of([](double a) -> int64_t {
    using Limits = std::numeric_limits<T>;
    if (a != a) return sizeof(T) == 8 ? INT64_MIN : 0;
    return a >= double(Limits::max()) ? Limits::max() : a <= double(Limits::min()) ? Limits::min() : T(a);
  });
  return {name, false, extend, extend, extend, clamp};
}

template <class T>
Type floating(const char* name) {
  return {name,
          true,
          step_of([](T a) -> double { return a; }),
          step_of([](int64_t a) -> T { return a; }),
          step_of([](uint64_t a) -> T { return a; }),
          step_of([](double a) -> T { return a; })};
}

Action chain(std::vector<Step> steps) {
  return [=](Warp& warp, const Instruction& whole) {
    Instruction part = whole;
    for (size_t i = 0; i < steps.size(); i++) {
      part.operands[0] = i + 1 < steps.size() ? BETWEEN_STEPS : whole.operands[0];
      steps[i](warp, part);
      part.operands[1] = BETWEEN_STEPS;
    }
  };
}

template <class T>
uint32_t pair_of(float high, float low) {
  return uint32_t{std::bit_cast<uint16_t>(T(high))} << 16 | std::bit_cast<uint16_t>(T(low));
}

Rows rows([] {
  const Type types[] = {integer<int8_t>("s8"),    integer<uint8_t>("u8"),   integer<int16_t>("s16"),
                        integer<uint16_t>("u16"), integer<int32_t>("s32"),  integer<uint32_t>("u32"),
                        integer<int64_t>("s64"),  integer<uint64_t>("u64"), floating<Half>("f16"),
                        floating<BFloat>("bf16"), floating<float>("f32"),   floating<double>("f64")};
  const std::pair<const char*, Step> roundings[] = {
      {".rni", step_of([](double a) { return std::nearbyint(a); })},
      {".rzi", step_of([](double a) { return std::trunc(a); })},
      {".rmi", step_of([](double a) { return std::floor(a); })},
      {".rpi", step_of([](double a) { return std::ceil(a); })}};
  for (const Type& to : types)
    for (const Type& from : types) {
      const std::string opcode = "cvt." + to.name + "." + from.name;
      const Step narrow = from.is_float        ? to.from_double
                          : from.name == "u64" ? to.from_unsigned
                                               : to.from_signed;
      define(opcode, chain({from.widen, narrow}), Flow::next, 2);
      if (from.is_float)
        for (auto [modifier, round] : roundings)
          define(opcode + modifier, chain({from.widen, round, narrow}), Flow::next, 2);
    }
  lanewise("cvt.f16x2.f32", [](float high, float low) { return pair_of<Half>(high, low); });
  lanewise("cvt.bf16x2.f32", [](float high, float low) { return pair_of<BFloat>(high, low); });
  lanewise("cvt.rna.tf32.f32",
           [](uint32_t a) { return (a & 0x7f800000) == 0x7f800000 ? a : (a + 0x1000) & ~0x1fffu; });
});

}  // namespace
