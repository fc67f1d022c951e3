// Turns PTX into a `Kernel`. Calls are inlined, and parameters live in a thread's local memory.
#include <map>
#include <set>
#include <unordered_map>

#include "table.h"
#include "tokens.h"

namespace {

using Scope = std::unordered_map<std::string, int>;  // A register, or the constant that holds an address.

// One copy of a function's body.
struct Frame {
  std::vector<Scope> scopes;
  bool is_inlined;
  std::map<std::string, int> labels;
  std::vector<std::pair<int, std::string>> branches;
};

struct Function {
  std::vector<std::string> parameters;  // Its result comes first.
  size_t body;
};

struct Variable {
  std::string name;
  int element_bytes = 1, bytes = 0;
};

uint64_t literal(const std::string& text) {
  const bool is_float_bits = text.size() > 2 && text[0] == '0' && std::strchr("fFdD", text[1]);
  return is_float_bits ? std::strtoull(&text[2], nullptr, 16) : std::strtoull(text.c_str(), nullptr, 0);
}

class Parser {
 public:
  Parser(const char* ptx, Kernel& kernel) : tokens(ptx), kernel(kernel) {
    globals = {{"_", SINK},
               {"%tid.x", THREAD_INDEX},
               {"%ntid.x", THREAD_COUNT},
               {"%laneid", LANE_INDEX},
               {"%warpid", WARP_INDEX}};
    for (int axis = 0; axis < 3; axis++) {
      const std::string name(1, "xyz"[axis]);
      globals["%ctaid." + name] = PROGRAM_INDEX + axis;
      globals["%nctaid." + name] = PROGRAM_COUNT + axis;
      globals.try_emplace("%tid." + name, constant(0));
      globals.try_emplace("%ntid." + name, constant(1));
    }
  }

  void module() {
    size_t entry = 0;
    while (!tokens.at_end()) {
      const std::string word = tokens.next();
      if (word == ".entry") entry = skip_entry();
      else if (word == ".func") function();
      else if (word == ".section") tokens.skip_block();
      else if (word == ".shared") globals[variable().name] = constant(0);  // Triton has one such array.
      else if (word == ".global" || word == ".const") table();
      else if (word == ".file") file_name();
    }
    tokens.position = entry;
    kernel.name = tokens.next();
    Scope parameters;
    for (const Variable& each : parameter_list())
      kernel.parameters.push_back({allocate(each, parameters), each.bytes});
    tokens.skip_past("{");
    body(parameters, false);
    kernel.code.push_back({.flow = Flow::exit});
    for (const auto& opcode : lacking)
      kernel.error += (kernel.error.empty() ? "the emulator's table of instructions lacks " : ", ") + opcode;
  }

 private:
  // The functions that it calls may follow it, so it is parsed last.
  size_t skip_entry() {
    const size_t start = tokens.position;
    tokens.skip_block();
    return start;
  }

  int constant(uint64_t bits) {
    auto [row, is_new] = constants.try_emplace(bits, kernel.register_count);
    if (is_new) kernel.constants.push_back({kernel.register_count++, bits});
    return row->second;
  }

  int allocate(const Variable& variable, Scope& scope) {
    const int offset = kernel.local_bytes;
    kernel.local_bytes += (variable.bytes + 15) & ~15;
    scope[variable.name] = constant(offset);
    return offset;
  }

  // As in `.align 4 .b8 name[24]`.
  Variable variable() {
    Variable result;
    while (tokens.peek()[0] == '.') {
      const std::string word = tokens.next();
      if (word == ".align") tokens.next();
      else if (size_t digits = word.find_first_of("1368"); digits != word.npos)
        result.element_bytes = std::atoi(&word[digits]) / 8;
    }
    result.name = tokens.next();
    result.bytes = result.element_bytes;
    if (tokens.take("[") && !tokens.take("]")) {
      result.bytes *= literal(tokens.next());
      tokens.expect("]");
    }
    return result;
  }

  std::vector<Variable> parameter_list() {
    std::vector<Variable> parameters;
    if (tokens.take("("))
      for (; !tokens.take(")"); tokens.take(",")) parameters.push_back(variable());
    return parameters;
  }

  void table() {
    const Variable declared = variable();
    auto& bytes = kernel.tables.emplace_back(declared.bytes);
    if (tokens.take("=")) {
      tokens.take("{");
      for (int at = 0; at == 0 || tokens.take(","); at += declared.element_bytes) {
        const uint64_t value = literal(tokens.next());
        std::memcpy(&bytes.at(at), &value, declared.element_bytes);
      }
    }
    globals[declared.name] = constant(uint64_t(bytes.data()));
  }

  void file_name() {
    const size_t number = literal(tokens.next());
    kernel.files.resize(std::max(kernel.files.size(), number + 1));
    const std::string path = tokens.next();
    kernel.files[number] = path.substr(path.rfind('/') + 1);
  }

  void function() {
    Function declared;
    for (const Variable& each : parameter_list()) declared.parameters.push_back(each.name);
    const std::string name = tokens.next();
    for (const Variable& each : parameter_list()) declared.parameters.push_back(each.name);
    while (tokens.peek()[0] == '.') tokens.next();
    if (tokens.peek() != "{") return;
    declared.body = tokens.position + 1;
    functions[name] = declared;
    tokens.skip_block();
  }

  void body(const Scope& parameters, bool is_inlined) {
    Frame frame{{parameters}, is_inlined};
    while (!frame.scopes.empty()) statement(frame);
    frame.labels["return"] = kernel.code.size();
    for (const auto& [position, label] : frame.branches)
      kernel.code[position].target = frame.labels.at(label);
  }

  void statement(Frame& frame) {
    if (tokens.take(";")) return;
    if (tokens.take("{")) frame.scopes.emplace_back();
    else if (tokens.take("}")) frame.scopes.pop_back();
    else if (tokens.take(".reg")) registers(frame.scopes.back());
    else if (tokens.take(".local") || tokens.take(".param")) allocate(variable(), frame.scopes.back());
    else if (tokens.take(".pragma")) tokens.skip_past(";");
    else if (tokens.take(".loc")) source_position();
    else instruction(frame);
  }

  void source_position() {
    file = literal(tokens.next());
    line = literal(tokens.next());
    tokens.skip_line();
  }

  // As in `.reg .b32 low, high;` or `.reg .b32 %r<12>;`.
  void registers(Scope& scope) {
    while (tokens.peek()[0] == '.') tokens.next();
    do {
      const std::string name = tokens.next();
      if (tokens.take("<")) {
        for (int number = literal(tokens.next()); number-- > 0;)
          scope[name + std::to_string(number)] = UNUSED;
        tokens.expect(">");
      } else {
        scope[name] = UNUSED;
      }
    } while (tokens.take(","));
  }

  int value(Frame& frame) {
    const std::string word = tokens.next();
    if (std::isdigit(word[0]) || word[0] == '-') return constant(literal(word));
    for (auto scope = frame.scopes.rbegin(); scope != frame.scopes.rend(); ++scope)
      if (auto row = scope->find(word); row != scope->end())
        return row->second == UNUSED ? row->second = kernel.register_count++ : row->second;
    if (auto row = globals.find(word); row != globals.end()) return row->second;
    throw Fault{"the emulator does not know the operand '" + word + "'"};
  }

  void operands(Frame& frame, Instruction& instruction) {
    const auto add = [&] { instruction.operands.at(instruction.operand_count++) = value(frame); };
    for (int addresses = 0; !tokens.take(";"); tokens.take(",")) {
      if (tokens.take("{")) {
        for (; !tokens.take("}"); tokens.take(",")) add();
      } else if (tokens.take("[")) {
        add();
        instruction.offsets.at(addresses++) = tokens.take("+") ? literal(tokens.next()) : 0;
        tokens.expect("]");
      } else {
        do add();
        while (tokens.take("|"));
      }
      if (!instruction.first_group) instruction.first_group = instruction.operand_count;
    }
  }

  void instruction(Frame& frame) {
    Instruction result{.file = file, .line = line};
    if (tokens.take("@")) {
      result.guard_negated = tokens.take("!");
      result.guard = value(frame);
    }
    std::string opcode = tokens.next();
    if (tokens.take(":")) {
      frame.labels[opcode] = kernel.code.size();
      return;
    }
    if (opcode.starts_with("call")) {
      if (result.guard >= 0) lacking.insert("a guarded call");
      if (inline_call(frame)) return;
      opcode = "trap";
    } else if (opcode.starts_with("bra") || (opcode == "ret" && frame.is_inlined)) {
      frame.branches.emplace_back(kernel.code.size(), opcode == "ret" ? "return" : tokens.next());
      opcode = "bra";
    } else if (look_up(opcode)) {
      operands(frame, result);
    } else {
      lacking.insert(opcode);
      return tokens.skip_past(";");
    }
    const Definition& definition = *look_up(opcode);
    if (definition.operand_count && definition.operand_count != result.operand_count)
      lacking.insert(opcode + " with " + std::to_string(result.operand_count) + " operands");
    result.action = &definition.action;
    result.flow = definition.flow;
    for (const char* ordering : {".volatile", ".relaxed", ".acquire", ".release"})
      result.is_volatile |= opcode.find(ordering) != opcode.npos;
    kernel.code.push_back(result);
  }

  // As in `(result), name, (first, second);`. Return false for a failed assertion, which only traps.
  bool inline_call(Frame& frame) {
    std::vector<int> arguments;
    std::string name;
    for (; !tokens.take(";"); tokens.take(",")) {
      if (!tokens.take("(")) name = tokens.next();
      else
        for (; !tokens.take(")"); tokens.take(",")) arguments.push_back(value(frame));
    }
    if (!functions.contains(name)) {
      if (name != "__assertfail") lacking.insert("a call of " + name);
      return false;
    }
    Scope parameters;
    for (size_t i = 0; i < arguments.size(); i++) parameters[functions[name].parameters.at(i)] = arguments[i];
    const size_t after_call = std::exchange(tokens.position, functions[name].body);
    body(parameters, true);
    tokens.position = after_call;
    return true;
  }

  static constexpr int UNUSED = -1;  // A register gets its index when first used.

  Tokens tokens;
  Kernel& kernel;
  Scope globals;
  std::map<std::string, Function> functions;
  std::unordered_map<uint64_t, int> constants;
  std::set<std::string> lacking;
  int file = 0, line = 0;
};

}  // namespace

Kernel parse(const char* ptx) {
  Kernel kernel;
  try {
    Parser(ptx, kernel).module();
  } catch (const Fault& fault) {
    kernel.error = fault.message;
  } catch (const std::exception& error) {
    kernel.error = std::string("the emulator can't parse the PTX: ") + error.what();
  }
  return kernel;
}
