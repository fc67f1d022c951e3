// `atom`, which returns the old value, and `red`, which does not.
#include <cmath>
#include <cstring>

#include "addressing.h"
#include "halves.h"

namespace {

// Return the new value. Only compare-and-swap has a second operand.
template <class T>
using Update = T (*)(T old, T operand, T second);

template <class T>
Action atomic(Space space, int count, bool returns_old, Update<T> update) {
  return [=](Warp& warp, const Instruction& instruction) {
    const int address_at = returns_old ? count : 0;
    for (int lane = LANES - 1; lane >= 0; lane--) {  // A GPU promises no order.
      if (!(warp.active >> lane & 1)) continue;
      const uint64_t address = address_in(warp, instruction, address_at, lane);
      uint8_t* place =
          warp.memory->reach(space, Access::atomic, address, count * sizeof(T), thread_of(warp, lane));
      for (int i = 0; i < count; i++, place += sizeof(T)) {
        T old;
        std::memcpy(&old, place, sizeof(T));
        const T updated = update(old, warp.operand(instruction, address_at + 1 + i).get<T>(lane),
                                 warp.operand(instruction, address_at + 2).get<T>(lane));
        std::memcpy(place, &updated, sizeof(T));
        if (returns_old) warp.operand(instruction, i).set(lane, old);
      }
    }
    warp.memory->end_request(Access::atomic);
  };
}

template <class T>
void define_atomic(const char* operation, const char* type, Update<T> update) {
  for (const auto& [space_name, space] : SPACES)
    for (const auto& [vector, count] : VECTORS) {
      const std::string form = space_name + vector + "." + operation + "." + type;
      define("atom" + form, atomic(space, count, true, update));
      define("red" + form, atomic(space, count, false, update));
    }
}

template <class T>
void define_integer(const char* type) {
  define_atomic<T>("add", type, [](T old, T a, T) -> T { return old + a; });
  define_atomic<T>("min", type, [](T old, T a, T) { return std::min(old, a); });
  define_atomic<T>("max", type, [](T old, T a, T) { return std::max(old, a); });
  define_atomic<T>("and", type, [](T old, T a, T) -> T { return old & a; });
  define_atomic<T>("or", type, [](T old, T a, T) -> T { return old | a; });
  define_atomic<T>("xor", type, [](T old, T a, T) -> T { return old ^ a; });
  define_atomic<T>("exch", type, [](T, T a, T) { return a; });
  define_atomic<T>("cas", type, [](T old, T expected, T desired) { return old == expected ? desired : old; });
}

template <class T>
T add(T old, T a, T) {
  return old + a;
}

template <class T>
using Pair = std::array<T, 2>;

template <class T>
Pair<T> add_pairs(Pair<T> old, Pair<T> a, Pair<T>) {
  return {T(old[0] + a[0]), T(old[1] + a[1])};
}

// The float32 atomic flushes subnormal numbers.
float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? 0 : value; }

Rows rows([] {
  define_integer<uint16_t>("u16");
  define_integer<int32_t>("s32");
  define_integer<uint32_t>("u32");
  define_integer<int64_t>("s64");
  define_integer<uint64_t>("u64");
  define_atomic<float>("add", "f32",
                       [](float old, float a, float) { return flushed(flushed(old) + flushed(a)); });
  define_atomic<double>("add", "f64", add);
  define_atomic<Half>("add", "f16", add);
  define_atomic<BFloat>("add", "bf16", add);
  define_atomic<Pair<Half>>("add", "f16x2", add_pairs);
  define_atomic<Pair<BFloat>>("add", "bf16x2", add_pairs);
});

}  // namespace
