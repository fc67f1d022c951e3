// Floating-point arithmetic and comparisons.
#include <cmath>

#include "../table.h"
#include "halves.h"

namespace {

// A NaN loses, and -0 is less than +0.
template <class T>
T smaller(T a, T b) {
  return b != b || a < b || (a == b && std::signbit(a)) ? a : b;
}

template <class T>
T larger(T a, T b) {
  return -smaller<T>(-a, -b);
}

// `T` is stored, and `Exact` computed in.
template <class T, class Exact>
void define_float(const char* type) {
  lanewise("add", type, [](T a, T b) -> T { return a + b; });
  lanewise("sub", type, [](T a, T b) -> T { return a - b; });
  lanewise("mul", type, [](T a, T b) -> T { return a * b; });
  lanewise("fma", type, [](T a, T b, T c) -> T { return std::fma(Exact(a), Exact(b), Exact(c)); });
  lanewise("neg", type, [](T a) -> T { return -a; });
  lanewise("abs", type, [](T a) -> T { return std::fabs(Exact(a)); });
  lanewise("min", type, [](T a, T b) -> T { return smaller<Exact>(a, b); });
  lanewise("max", type, [](T a, T b) -> T { return larger<Exact>(a, b); });
  lanewise("min.NaN", type, [](T a, T b) -> T { return a != a || b != b ? NAN : smaller<Exact>(a, b); });
  lanewise("max.NaN", type, [](T a, T b) -> T { return a != a || b != b ? NAN : larger<Exact>(a, b); });
  lanewise("ex2", type, [](T a) -> T { return std::exp2(Exact(a)); });
  lanewise("tanh", type, [](T a) -> T { return std::tanh(Exact(a)); });

  // With a `u`, a comparison also holds if either side is NaN.
  lanewise("setp.eq", type, [](T a, T b) { return a == b; });
  lanewise("setp.ne", type, [](T a, T b) { return a < b || a > b; });
  lanewise("setp.lt", type, [](T a, T b) { return a < b; });
  lanewise("setp.le", type, [](T a, T b) { return a <= b; });
  lanewise("setp.gt", type, [](T a, T b) { return a > b; });
  lanewise("setp.ge", type, [](T a, T b) { return a >= b; });
  lanewise("setp.equ", type, [](T a, T b) { return !(a < b || a > b); });
  lanewise("setp.neu", type, [](T a, T b) { return a != b; });
  lanewise("setp.ltu", type, [](T a, T b) { return !(a >= b); });
  lanewise("setp.leu", type, [](T a, T b) { return !(a > b); });
  lanewise("setp.gtu", type, [](T a, T b) { return !(a <= b); });
  lanewise("setp.geu", type, [](T a, T b) { return !(a < b); });
  lanewise("setp.num", type, [](T a, T b) { return a == a && b == b; });
  lanewise("setp.nan", type, [](T a, T b) { return a != a || b != b; });
}

template <class T>
void define_wide_float(const char* type) {
  define_float<T, T>(type);
  lanewise("div", type, [](T a, T b) { return a / b; });
  lanewise("rcp", type, [](T a) { return 1 / a; });
  lanewise("sqrt", type, [](T a) { return std::sqrt(a); });
  lanewise("rsqrt", type, [](T a) { return 1 / std::sqrt(a); });
  lanewise("lg2", type, [](T a) { return std::log2(a); });
  lanewise("sin", type, [](T a) { return std::sin(a); });
  lanewise("cos", type, [](T a) { return std::cos(a); });
  lanewise("copysign", type, [](T sign, T size) { return std::copysign(size, sign); });
  lanewise("testp.finite", type, [](T a) -> bool { return std::isfinite(a); });
  lanewise("testp.infinite", type, [](T a) -> bool { return std::isinf(a); });
}

Rows rows([] {
  define_float<Half, double>("f16");
  define_float<BFloat, double>("bf16");
  define_wide_float<float>("f32");
  define_wide_float<double>("f64");
  // Triton's `/`, which may be 2 ulp off. Multiplying by the reciprocal shows a kernel that needs it exact.
  lanewise("div.full.f32", [](float a, float b) { return std::isnormal(1 / b) ? a * (1 / b) : a / b; });
});

}  // namespace
