// What the instructions that reach memory share.
#pragma once

#include "../memory.h"
#include "../table.h"

inline const std::pair<std::string, Space> SPACES[] = {{".global", Space::global}, {".const", Space::global},
                                                       {".shared", Space::shared}, {".local", Space::local},
                                                       {".param", Space::local},   {"", Space::generic}};

inline const std::pair<std::string, int> VECTORS[] = {
    {"", 1}, {".v1", 1}, {".v2", 2}, {".v4", 4}, {".v8", 8}};

// Return the address that an operand holds in a lane. `which` counts the instruction's addresses.
inline uint64_t address_in(Warp& warp, const Instruction& instruction, int position, int lane,
                           int which = 0) {
  return warp.operand(instruction, position).get<uint64_t>(lane) + instruction.offsets[which];
}

inline int thread_of(const Warp& warp, int lane) { return warp.index * LANES + lane; }
