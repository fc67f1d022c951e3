// A parsed kernel, and the state of a warp that runs it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

constexpr int LANES = 32;
using Mask = uint32_t;  // A bit for each lane.
constexpr Mask ALL_LANES = ~Mask{0};

// Ends the launch. Triton raises its message as a RuntimeError.
struct Fault {
  std::string message;
};

template <class Visit>
void for_lanes(Mask lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

// One register of every lane. The halves lie apart, so that loops over 32-bit values vectorise.
struct alignas(64) Register {
  uint32_t low[LANES], high[LANES];

  template <class T>
  T get(int lane) const {
    if constexpr (std::is_same_v<T, bool>) return low[lane] & 1;
    else if constexpr (sizeof(T) == 8) return std::bit_cast<T>(uint64_t{high[lane]} << 32 | low[lane]);
    else if constexpr (sizeof(T) == 4) return std::bit_cast<T>(low[lane]);
    else if constexpr (sizeof(T) == 2) return std::bit_cast<T>(uint16_t(low[lane]));
    else return T(low[lane]);
  }

  template <class T>
  void set(int lane, T value) {
    if constexpr (sizeof(T) == 8) {
      low[lane] = std::bit_cast<uint64_t>(value);
      high[lane] = std::bit_cast<uint64_t>(value) >> 32;
    } else if constexpr (std::is_integral_v<T>) low[lane] = value;
    else if constexpr (sizeof(T) == 4) low[lane] = std::bit_cast<uint32_t>(value);
    else low[lane] = std::bit_cast<uint16_t>(value);
  }
};

// The registers that every kernel has. Its own, and its constants, follow.
enum FixedRegister {
  SINK,
  CARRY,
  THREAD_INDEX,
  THREAD_COUNT,
  LANE_INDEX,
  WARP_INDEX,
  PROGRAM_INDEX,                      // x, y and z
  PROGRAM_COUNT = PROGRAM_INDEX + 3,  // x, y and z
  SCRATCH = PROGRAM_COUNT + 3,        // One for each operand of an instruction that runs another.
  BETWEEN_STEPS = SCRATCH + 4,
  FIRST_OWN_REGISTER,
};

enum class Flow {
  next,
  collective,  // Waits for every lane of the warp.
  barrier,     // Waits for every warp of the program.
  branch,
  exit,
};

struct Warp;
struct Instruction;
using Action = std::function<void(Warp&, const Instruction&)>;

struct Instruction {
  const Action* action = nullptr;
  Flow flow = Flow::next;
  std::array<int, 24> operands{};  // Registers in the order written, with braces and brackets dropped.
  int operand_count = 0;
  int first_group = 0;               // How many of them the first operand holds: 2 for `{a, b}` or `p|q`.
  std::array<int64_t, 2> offsets{};  // Of the addresses, in the order written.
  int guard = -1;                    // The predicate of `@p`.
  bool guard_negated = false;
  bool is_volatile = false;  // Or relaxed, acquire or release: meant to meet other threads' accesses.
  int target = 0;            // Of a branch.
  int file = 0, line = 0;    // In the Python source.
};

struct Kernel {
  struct Constant {
    int index;
    uint64_t bits;
  };
  struct Parameter {
    int offset, bytes;  // In a thread's local memory.
  };

  std::string name;
  std::string error;  // Why it can't be launched.
  std::vector<Instruction> code;
  std::vector<Constant> constants;
  std::vector<Parameter> parameters;
  std::vector<std::vector<uint8_t>> tables;  // Its initialised global variables.
  std::vector<std::string> files;
  int register_count = FIRST_OWN_REGISTER;
  int local_bytes = 0;
};

// A `cp.async` that no `cp.async.wait_group` has completed yet.
struct PendingCopy {
  int group, bytes;
  uint32_t address;
  uint8_t data[16];
};

class Memory;

struct Warp {
  int index;
  Register* registers;
  Memory* memory;
  Mask active = ALL_LANES;  // The lanes that run the current instruction.
  std::vector<PendingCopy> copies;
  int committed_groups = 0;

  Register& operand(const Instruction& instruction, int position) {
    return registers[instruction.operands[position]];
  }

  // Copy the active lanes of `value`; the high halves too if it is `wide`.
  void write(Register& destination, const Register& value, bool wide) const;
};

Kernel parse(const char* ptx);

struct Launch {
  std::array<unsigned, 3> grid;
  int warps, shared_bytes;
  void** arguments;
};

void run(const Kernel& kernel, const Launch& launch);
