#include "table.h"

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <set>
#include <unordered_map>

namespace {

// An opcode taken apart: `cvt.rzi.s32.f32` has a name, one modifier and two types.
struct Opcode {
  std::string name;
  std::set<std::string> modifiers;
  std::vector<std::string> types;

  explicit Opcode(const std::string& text) {
    // The default rounding, hints to caches, and scopes and orderings. Approximations are exact here.
    static const std::set<std::string> IGNORED = {
        "rn",  "approx", "noftz",   "uni",     "sync",    "aligned", "nc",      "ca",
        "cg",  "cs",     "cv",      "wb",      "wt",      "L1",      "L2",      "cta",
        "gpu", "sys",    "relaxed", "acquire", "release", "acq_rel", "volatile"};
    for (size_t start = 0, end; start < text.size(); start = end + 1) {
      end = std::min(text.find('.', start), text.size());
      std::string part = text.substr(start, std::min(end, text.find("::", start)) - start);
      if (start == 0) name = part;
      else if (is_type(part)) types.push_back(part[0] == 'b' && part[1] != 'f' ? "u" + part.substr(1) : part);
      else if (!IGNORED.contains(part)) modifiers.insert(part);
    }
  }

  static bool is_type(const std::string& part) {
    const size_t digits = part.find_first_of("123456789");
    const std::string kind = part.substr(0, digits);
    return digits != part.npos &&
           (kind == "b" || kind == "u" || kind == "s" || kind == "f" || kind == "bf" || kind == "tf");
  }

  std::string key() const {
    std::string text = name;
    for (const auto& part : modifiers) text += "." + part;
    for (const auto& part : types) text += "." + part;
    return text;
  }
};

std::unordered_map<std::string, Definition>& table() {
  static std::unordered_map<std::string, Definition> rows;
  return rows;
}

float flushed(float value) { return std::fabs(value) < 0x1p-126f ? std::copysign(0.0f, value) : value; }
float saturated(float value) { return value > 0 ? std::min(value, 1.0f) : 0; }

Action with_sources_flushed(Action action) {
  return [=](Warp& warp, Instruction instruction) {
    for (int position = 1; position < instruction.operand_count; position++) {
      for (int lane = 0; lane < LANES; lane++)
        warp.registers[SCRATCH + position].set(lane,
                                               flushed(warp.operand(instruction, position).get<float>(lane)));
      instruction.operands[position] = SCRATCH + position;
    }
    action(warp, instruction);
  };
}

Action with_result(float (*change)(float), Action action) {
  return [=](Warp& warp, const Instruction& instruction) {
    action(warp, instruction);
    Register& result = warp.operand(instruction, 0);
    for_lanes(warp.active, [&](int lane) { result.set(lane, change(result.get<float>(lane))); });
  };
}

Action with_rounding(int direction, Action action) {
  return [=](Warp& warp, const Instruction& instruction) {
    std::fesetround(direction);
    action(warp, instruction);
    std::fesetround(FE_TONEAREST);
  };
}

// Run an instruction on 16-bit floats for both halves of its operands. A comparison has two results.
Action for_both_halves(Action action) {
  return [=](Warp& warp, const Instruction& instruction) {
    const int results = instruction.first_group;
    Register packed{};
    for (int half = 0; half < 2; half++) {
      Instruction single = instruction;
      single.operands[0] = results == 2 ? instruction.operands[half] : SCRATCH;
      for (int source = 1; source <= instruction.operand_count - results; source++) {
        for (int lane = 0; lane < LANES; lane++)
          warp.registers[SCRATCH + source].low[lane] =
              warp.operand(instruction, results + source - 1).low[lane] >> 16 * half;
        single.operands[source] = SCRATCH + source;
      }
      action(warp, single);
      for (int lane = 0; lane < LANES; lane++)
        packed.low[lane] |= (warp.registers[SCRATCH].low[lane] & 0xffff) << 16 * half;
    }
    if (results == 1) warp.write(warp.operand(instruction, 0), packed, false);
  };
}

const Definition* find_or_derive(const Opcode& opcode) {
  if (auto row = table().find(opcode.key()); row != table().end()) return &row->second;
  if (opcode.types.empty()) return nullptr;
  const bool takes_float = opcode.types.back() == "f32",
             gives_float = opcode.types[0] == "f32" && opcode.name != "setp";
  const bool is_packed = opcode.types.size() == 1 && opcode.types[0].ends_with("f16x2");

  Opcode simpler = opcode;
  std::function<Action(Action)> wrap;
  const auto rounding = [](int direction) {
    return [=](Action action) { return with_rounding(direction, action); };
  };
  if (simpler.modifiers.erase("ftz")) {
    wrap = [&](Action action) {
      if (takes_float) action = with_sources_flushed(action);
      return gives_float ? with_result(flushed, action) : action;
    };
  } else if (gives_float && simpler.modifiers.erase("sat")) {
    wrap = [](Action action) { return with_result(saturated, action); };
  } else if (is_packed) {
    simpler.types[0].resize(simpler.types[0].size() - 2);
    wrap = for_both_halves;
  } else if (opcode.types[0] != "f32" && opcode.types[0] != "f64") {
    return nullptr;
  } else if (simpler.modifiers.erase("rz")) {
    wrap = rounding(FE_TOWARDZERO);
  } else if (simpler.modifiers.erase("rm")) {
    wrap = rounding(FE_DOWNWARD);
  } else if (simpler.modifiers.erase("rp")) {
    wrap = rounding(FE_UPWARD);
  }
  const Definition* base = wrap ? find_or_derive(simpler) : nullptr;
  if (!base) return nullptr;
  return &(table()[opcode.key()] = {wrap(base->action), base->flow, is_packed ? 0 : base->operand_count});
}

}  // namespace

void define(const std::string& opcode, Action action, Flow flow, int operand_count) {
  table()[Opcode(opcode).key()] = {action, flow, operand_count};
}

void define_step(const char* name, const char* type, std::pair<Step, int> step_and_count) {
  define(type ? name + std::string(".") + type : name, step_and_count.first, Flow::next,
         step_and_count.second);
}

const Definition* look_up(const std::string& opcode) {
  static std::unordered_map<std::string, const Definition*> as_written;
  auto [row, is_new] = as_written.try_emplace(opcode);
  if (is_new) row->second = find_or_derive(Opcode(opcode));
  return row->second;
}
