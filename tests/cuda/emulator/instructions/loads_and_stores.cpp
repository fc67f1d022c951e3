// Loads, stores and asynchronous copies.
#include <cstring>

#include "addressing.h"

namespace {

template <class T>
Action load(Space space, int count) {
  return [=](Warp& warp, const Instruction& instruction) {
    const Access access = instruction.is_volatile ? Access::volatile_load : Access::load;
    for_lanes(warp.active, [&](int lane) {
      const uint64_t address = address_in(warp, instruction, count, lane);
      const uint8_t* place =
          warp.memory->reach(space, access, address, count * sizeof(T), thread_of(warp, lane));
      for (int i = 0; i < count; i++) {
        T value;
        std::memcpy(&value, place + i * sizeof(T), sizeof(T));
        warp.operand(instruction, i).set<int64_t>(lane, value);
      }
    });
    warp.memory->end_request(access);
  };
}

template <class T>
Action store(Space space, int count) {
  return [=](Warp& warp, const Instruction& instruction) {
    const int bytes = count * sizeof(T);
    T values[LANES][8];
    uint8_t* places[LANES];
    for_lanes(warp.active, [&](int lane) {
      for (int i = 0; i < count; i++) values[lane][i] = warp.operand(instruction, 1 + i).get<T>(lane);
      const uint64_t address = address_in(warp, instruction, 0, lane);
      places[lane] =
          warp.memory->reach(space, Access::store, address, bytes, thread_of(warp, lane), values[lane]);
      std::memcpy(places[lane], values[lane], bytes);
    });
    if (space == Space::global)
      for_lanes(warp.active, [&](int lane) {
        if (std::memcmp(places[lane], values[lane], bytes))
          throw Fault{"race: two lanes store different values in one place"};
      });
    warp.memory->end_request(Access::store);
  };
}

template <class T>
void define_accesses(std::initializer_list<const char*> types) {
  for (const char* type : types)
    for (const auto& [space_name, space] : SPACES)
      for (const auto& [vector, count] : VECTORS) {
        define("ld" + space_name + vector + "." + type, load<T>(space, count));
        define("st" + space_name + vector + "." + type, store<std::make_unsigned_t<T>>(space, count));
      }
}

// `cp.async [shared], [global], bytes, bytes_to_read`. The rest is zeros, and nothing arrives before a wait.
void start_copy(Warp& warp, const Instruction& instruction) {
  for_lanes(warp.active, [&](int lane) {
    PendingCopy copy{warp.committed_groups, warp.operand(instruction, 2).get<int>(lane),
                     uint32_t(address_in(warp, instruction, 0, lane))};
    const int read = instruction.operand_count > 3 ? warp.operand(instruction, 3).get<int>(lane) : copy.bytes;
    const uint64_t source = address_in(warp, instruction, 1, lane, 1);
    if (read)
      std::memcpy(copy.data,
                  warp.memory->reach(Space::global, Access::load, source, read, thread_of(warp, lane)), read);
    // It may land at any time from now on, so it races with whoever still reads there.
    warp.memory->reach(Space::shared, Access::store, copy.address, copy.bytes, thread_of(warp, lane));
    warp.copies.push_back(copy);
  });
  warp.memory->end_request(Access::load);
}

void finish_copies(Warp& warp, int groups_left_pending) {
  std::erase_if(warp.copies, [&](const PendingCopy& copy) {
    if (copy.group >= warp.committed_groups - groups_left_pending) return false;
    uint8_t* place =
        warp.memory->reach(Space::shared, Access::store, copy.address, copy.bytes, thread_of(warp, 0));
    std::memcpy(place, copy.data, copy.bytes);
    return true;
  });
}

Rows rows([] {
  define_accesses<uint8_t>({"b8"});
  define_accesses<uint16_t>({"b16"});
  define_accesses<uint32_t>({"b32", "f32"});
  define_accesses<uint64_t>({"b64", "s64", "f64"});
  define_accesses<int8_t>({"s8"});
  define_accesses<int16_t>({"s16"});
  define_accesses<int32_t>({"s32"});

  for (const char* name : {"cvta.global", "cvta.to.global", "cvta.const"})
    lanewise(name, "u64", [](uint64_t a) { return a; });
  lanewise("cvta.shared.u64", [](uint64_t a) { return a + SHARED_WINDOW; });
  lanewise("cvta.local.u64", [](uint64_t a) { return a + LOCAL_WINDOW; });
  lanewise("cvta.to.shared.u64", [](uint64_t a) { return a - SHARED_WINDOW; });
  lanewise("cvta.to.local.u64", [](uint64_t a) { return a - LOCAL_WINDOW; });

  define("cp.async.shared.global", start_copy);
  define("cp.async.commit_group", [](Warp& warp, const Instruction&) { warp.committed_groups++; });
  define("cp.async.wait_group", [](Warp& warp, const Instruction& instruction) {
    finish_copies(warp, warp.operand(instruction, 0).get<int>(0));
  });
  define("cp.async.wait_all", [](Warp& warp, const Instruction&) { finish_copies(warp, -1); });
});

}  // namespace
