// The table of instructions. Each file of instructions/ adds its rows:
//
//     lanewise("popc.b32", [](uint32_t a) { return std::popcount(a); });
//     define("bar.warp.sync", [](Warp&, const Instruction&) {}, Flow::collective);
//
// Modifiers may come in any order, and `b32` is the same as `u32`. table.cpp lists the modifiers that
// change nothing here, and derives the forms with `.ftz`, `.sat`, a rounding direction or `x2`.
#pragma once

#include <utility>

#include "machine.h"

struct Definition {
  Action action;
  Flow flow = Flow::next;
  int operand_count = 0;  // Zero for any.
};

void define(const std::string& opcode, Action action, Flow flow = Flow::next, int operand_count = 0);

// Return null if the table has no such instruction.
const Definition* look_up(const std::string& opcode);

// A file's `static Rows rows([] { ... });` runs when the library is loaded.
struct Rows {
  explicit Rows(void (*add)()) { add(); }
};

using Step = void (*)(Warp&, const Instruction&);

template <class Function, class Result, class... Source, size_t... position>
void run_on_lanes(Warp& warp, const Instruction& instruction, std::index_sequence<position...>) {
  const Register* sources[] = {&warp.operand(instruction, position + 1)...};
  Register result;
  for (int lane = 0; lane < LANES; lane++)
    result.set<Result>(lane, Function{}(sources[position]->template get<Source>(lane)...));
  warp.write(warp.operand(instruction, 0), result, sizeof(Result) == 8);
}

template <class Function, class Result, class... Source>
std::pair<Step, int> step_and_operand_count(Result (Function::*)(Source...) const) {
  const Step step = [](Warp& warp, const Instruction& instruction) {
    run_on_lanes<Function, Result, Source...>(warp, instruction, std::index_sequence_for<Source...>{});
  };
  return {step, sizeof...(Source) + 1};
}

// Return the step that sets the first operand of each lane to `function` of the others. The function's
// types say how they are read. It runs for inactive lanes too, so it must not trap.
template <class Function>
Step step_of(Function) {
  return step_and_operand_count(&Function::operator()).first;
}

void define_step(const char* name, const char* type, std::pair<Step, int> step_and_count);

template <class Function>
void lanewise(const char* opcode, Function) {
  define_step(opcode, nullptr, step_and_operand_count(&Function::operator()));
}

// The same for the opcode `name.type`.
template <class Function>
void lanewise(const char* name, const char* type, Function) {
  define_step(name, type, step_and_operand_count(&Function::operator()));
}
