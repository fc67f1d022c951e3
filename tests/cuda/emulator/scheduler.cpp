// Runs a launch: one program after another, and in each one warp after another up to the next barrier.
// Both go from last to first, which exposes a kernel that counts on their order.
#include <algorithm>
#include <cstring>

#include "memory.h"

void Warp::write(Register& destination, const Register& value, bool wide) const {
  if (active == ALL_LANES) {
    std::memcpy(destination.low, value.low, sizeof value.low);
    if (wide) std::memcpy(destination.high, value.high, sizeof value.high);
    return;
  }
  for_lanes(active, [&](int lane) {
    destination.low[lane] = value.low[lane];
    if (wide) destination.high[lane] = value.high[lane];
  });
}

namespace {

constexpr int64_t INSTRUCTIONS_UNTIL_HUNG = 200'000'000;  // Of one program.
constexpr int EXITED = -1;

// Lanes that are at the same instruction. A warp has several after a branch that only some take.
struct Path {
  int position;
  Mask lanes;
};

void fill(Register& destination, uint64_t value) {
  for (int lane = 0; lane < LANES; lane++) destination.set(lane, value);
}

Mask guarded(const Warp& warp, const Instruction& instruction, Mask lanes) {
  if (instruction.guard < 0) return lanes;
  Mask holds = 0;
  for (int lane = 0; lane < LANES; lane++) holds |= (warp.registers[instruction.guard].low[lane] & 1) << lane;
  return lanes & (instruction.guard_negated ? ~holds : holds);
}

class Scheduler {
 public:
  Scheduler(const Kernel& kernel, const Launch& launch)
      : kernel(kernel), grid(launch.grid), memory(kernel, launch) {
    static std::vector<Register> registers;
    registers.resize(std::max<size_t>(registers.size(), launch.warps * kernel.register_count));
    for (int index = 0; index < launch.warps; index++) {
      Register* own = &registers[index * kernel.register_count];
      for (auto [at, bits] : kernel.constants) fill(own[at], bits);
      for (int axis = 0; axis < 3; axis++) fill(own[PROGRAM_COUNT + axis], grid[axis]);
      fill(own[THREAD_COUNT], launch.warps * LANES);
      fill(own[WARP_INDEX], index);
      for (int lane = 0; lane < LANES; lane++) {
        own[LANE_INDEX].set(lane, lane);
        own[THREAD_INDEX].set(lane, index * LANES + lane);
      }
      warps.push_back({index, own, &memory});
    }
  }

  void run_program(uint64_t program) {
    const uint64_t place[] = {program % grid[0], program / grid[0] % grid[1], program / grid[0] / grid[1]};
    for (Warp& warp : warps) {
      for (int axis = 0; axis < 3; axis++) fill(warp.registers[PROGRAM_INDEX + axis], place[axis]);
      warp.copies.clear();
    }
    memory.start_program();
    counts.programs++;
    deadline = counts.instructions + INSTRUCTIONS_UNTIL_HUNG;
    for (int start = 0; start != EXITED;) {
      int stop = 0;
      for (int index = warps.size() - 1; index >= 0; index--) {
        try {
          const int reached = run_to_barrier(warps[index], start);
          if (index + 1 < int(warps.size()) && reached != stop)
            throw Fault{"divergent barrier: the warps of a program do not all reach the same one"};
          stop = reached;
        } catch (Fault& fault) {
          fault.message += " (" + source_line() + "program " + std::to_string(program) + ", warp " +
                           std::to_string(index) + ")";
          throw;
        }
      }
      counts.barriers += stop != EXITED;
      memory.pass_barrier();
      start = stop;
    }
  }

 private:
  // Return the position after the barrier that the warp has reached, or EXITED.
  int run_to_barrier(Warp& warp, int start) {
    paths.assign(1, {start, ALL_LANES});
    while (!paths.empty()) {
      Path& path = paths.size() == 1 ? paths[0] : rejoin_and_choose();
      current = &kernel.code[path.position++];
      warp.active = guarded(warp, *current, path.lanes);
      counts.instructions++;
      if (!warp.active) continue;
      if (waits(*current) && path.lanes != ALL_LANES) throw divergence();
      switch (current->flow) {
        case Flow::next:
        case Flow::collective:
          (*current->action)(warp, *current);
          break;
        case Flow::barrier:
          if (warp.active != ALL_LANES) throw divergence();
          return path.position;
        case Flow::branch:
          if (counts.instructions > deadline)
            throw Fault{"a loop does not end, or waits for another program"};
          if (warp.active == path.lanes) {
            path.position = current->target;
          } else {
            path.lanes &= ~warp.active;
            paths.push_back({current->target, warp.active});
          }
          break;
        case Flow::exit:
          path.lanes &= ~warp.active;
          std::erase_if(paths, [](Path each) { return !each.lanes; });
      }
    }
    return EXITED;
  }

  // Merge the paths that have met, and return the earliest that need not wait for the others.
  Path& rejoin_and_choose() {
    std::sort(paths.begin(), paths.end(), [](Path a, Path b) { return a.position < b.position; });
    for (size_t i = paths.size() - 1; i > 0; i--)
      if (paths[i].position == paths[i - 1].position) {
        paths[i - 1].lanes |= paths[i].lanes;
        paths.erase(paths.begin() + i);
      }
    for (Path& path : paths)
      if (!waits(kernel.code[path.position])) return path;
    return paths[0];
  }

  static bool waits(const Instruction& each) {
    return each.flow == Flow::collective || each.flow == Flow::barrier;
  }

  Fault divergence() const {
    const std::string what = current->flow == Flow::barrier ? "barrier" : "warp instruction";
    return {"divergent " + what + ": only some lanes of a warp reach it"};
  }

  std::string source_line() const {
    if (!current->line || current->file >= int(kernel.files.size())) return "";
    return kernel.files[current->file] + ":" + std::to_string(current->line) + ", ";
  }

  const Kernel& kernel;
  const std::array<unsigned, 3> grid;
  Memory memory;
  std::vector<Warp> warps;
  std::vector<Path> paths;
  const Instruction* current = nullptr;
  int64_t deadline = 0;
};

}  // namespace

void run(const Kernel& kernel, const Launch& launch) {
  if (!kernel.error.empty()) throw Fault{kernel.error};
  Scheduler scheduler(kernel, launch);
  for (uint64_t program = uint64_t{launch.grid[0]} * launch.grid[1] * launch.grid[2]; program-- > 0;)
    scheduler.run_program(program);
}
