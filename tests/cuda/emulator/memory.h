// Every access goes through here, and is checked for its bounds, its alignment and races.
#pragma once

#include <memory>

#include "machine.h"

enum class Space { global, shared, local, generic };
enum class Access { load, store, atomic, volatile_load };

// Where `cvta` puts the other spaces among generic addresses.
constexpr uint64_t SHARED_WINDOW = uint64_t{1} << 61, LOCAL_WINDOW = uint64_t{1} << 62;

// A tensor that the launch was given. __init__.py mirrors this and `Counts`.
struct Argument {
  const char* name;
  uint64_t start, bytes, element_bytes;
};

// A request is one warp's access to global memory, and a sector 32 aligned bytes that it touches.
struct Counts {
  int64_t launches, programs, instructions, barriers;
  struct {
    int64_t requests, sectors;
  } traffic[3];  // By `Access`.
};

extern Counts counts;
extern std::vector<Argument> arguments;  // Of the next launch.

class Region;

class Memory {
 public:
  Memory(const Kernel& kernel, const Launch& launch);
  ~Memory();

  void start_program();
  void pass_barrier() { ++interval; }

  // Return where a thread's access lies on the host. `stored` is what a store is about to write.
  uint8_t* reach(Space space, Access access, uint64_t address, int bytes, int thread,
                 const void* stored = nullptr);

  // Count the global accesses since the last call as one request.
  void end_request(Access access);

 private:
  friend class Region;
  Region* find_global(uint64_t address, int bytes);

  std::vector<std::unique_ptr<Region>> globals;
  std::vector<uint8_t> shared_data, local_data;
  std::unique_ptr<Region> shared;
  int local_bytes;
  std::vector<uint64_t> sectors;
  // An interval lasts from one barrier to the next. They are numbered through the whole launch.
  uint32_t interval = 0, first_interval_of_program = 0;
};
