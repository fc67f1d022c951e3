// Control flow, and what the lanes of a warp do together.
#include "../table.h"

namespace {

// Return the lane to read, or -1 for none. `segment` masks the bits of a lane that name its segment.
using ChooseLane = int (*)(int lane, int operand, int segment, int last);

// `shfl d|p, value, operand, segment_and_clamp, members`
Action shuffle(ChooseLane choose) {
  return [=](Warp& warp, const Instruction& instruction) {
    const int at = instruction.first_group;
    Register result, in_range;
    for (int lane = 0; lane < LANES; lane++) {
      const int bounds = warp.operand(instruction, at + 2).low[lane], segment = bounds >> 8 & 31;
      const int last = (lane & segment) | (bounds & 31 & ~segment);
      const int source = choose(lane, warp.operand(instruction, at + 1).low[lane] & 31, segment, last);
      result.low[lane] = warp.operand(instruction, at).low[source < 0 ? lane : source];
      in_range.low[lane] = source >= 0;
    }
    warp.write(warp.operand(instruction, 0), result, false);
    if (at == 2) warp.write(warp.operand(instruction, 1), in_range, false);
  };
}

// `redux d, value, members`, and the votes, which have the same form.
template <class T>
Action reduce(T (*combine)(T, T)) {
  return [=](Warp& warp, const Instruction& instruction) {
    const Register values = warp.operand(instruction, 1);
    for_lanes(warp.active, [&](int lane) {
      const Mask members = warp.operand(instruction, 2).low[lane];
      T total = values.get<T>(lane);
      for_lanes(members & ~(1u << lane), [&](int other) { total = combine(total, values.get<T>(other)); });
      warp.operand(instruction, 0).set(lane, total);
    });
  };
}

template <class T>
void define_reductions(const std::string& type) {
  define("redux.add." + type, reduce<T>([](T a, T b) { return a + b; }), Flow::collective);
  define("redux.min." + type, reduce<T>([](T a, T b) { return a < b ? a : b; }), Flow::collective);
  define("redux.max." + type, reduce<T>([](T a, T b) { return a > b ? a : b; }), Flow::collective);
  define("redux.and." + type, reduce<T>([](T a, T b) { return a & b; }), Flow::collective);
  define("redux.or." + type, reduce<T>([](T a, T b) { return a | b; }), Flow::collective);
  define("redux.xor." + type, reduce<T>([](T a, T b) { return a ^ b; }), Flow::collective);
}

void ballot(Warp& warp, const Instruction& instruction) {
  Mask votes = 0;
  for_lanes(warp.active,
            [&](int lane) { votes |= Mask{warp.operand(instruction, 1).get<bool>(lane)} << lane; });
  for_lanes(warp.active, [&](int lane) {
    warp.operand(instruction, 0).set(lane, votes & warp.operand(instruction, 2).low[lane]);
  });
}

void nothing(Warp&, const Instruction&) {}

Rows rows([] {
  define("bra", nothing, Flow::branch);
  for (const char* name : {"ret", "exit"}) define(name, nothing, Flow::exit);
  for (const char* name : {"bar.sync", "barrier.sync"}) define(name, nothing, Flow::barrier, 1);
  define("bar.warp.sync", nothing, Flow::collective);
  define("trap", [](Warp&, const Instruction&) { throw Fault{"an assertion on the device failed"}; });
  // One warp runs at a time, and there are no caches.
  for (const char* name : {"fence", "fence.sc", "membar", "membar.gl", "createpolicy.fractional.b64"})
    define(name, nothing);

  const std::pair<std::string, ChooseLane> shuffles[] = {
      {"up", [](int lane, int by, int, int last) { return lane - by >= last ? lane - by : -1; }},
      {"down", [](int lane, int by, int, int last) { return lane + by <= last ? lane + by : -1; }},
      {"bfly", [](int lane, int mask, int, int last) { return (lane ^ mask) <= last ? lane ^ mask : -1; }},
      {"idx", [](int lane, int index, int segment, int last) {
         const int source = (lane & segment) | (index & ~segment);
         return source <= last ? source : -1;
       }}};
  for (const auto& [mode, choose] : shuffles)
    define("shfl." + mode + ".b32", shuffle(choose), Flow::collective);

  define_reductions<int32_t>("s32");
  define_reductions<uint32_t>("u32");
  define("vote.any.pred", reduce<bool>([](bool a, bool b) { return a || b; }), Flow::collective);
  define("vote.all.pred", reduce<bool>([](bool a, bool b) { return a && b; }), Flow::collective);
  define("vote.ballot.b32", ballot, Flow::collective);
});

}  // namespace
