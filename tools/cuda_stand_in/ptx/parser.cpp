// Turns the text of a module into kernels. It takes the PTX that LLVM writes, and refuses what it does not know.
#include <cctype>
#include <unordered_map>

#include "code.h"

namespace ptx {

std::optional<Type> type_named(std::string_view name) {
  if (name == "pred") return Type{Type::UNSIGNED, 1};
  if (name == "tf32") return Type{Type::TF32, 32};
  if (name == "bf16" || name == "bf16x2") return Type{Type::BRAIN, 16, name.ends_with("x2")};
  if (name == "f16x2") return Type{Type::IEEE, 16, true};
  std::string_view width = name.substr(1);
  int bits = width == "8" ? 8 : width == "16" ? 16 : width == "32" ? 32 : width == "64" ? 64 : 0;
  if (bits && (name[0] == 'b' || name[0] == 'u')) return Type{Type::UNSIGNED, bits};
  if (bits && name[0] == 's') return Type{Type::SIGNED, bits};
  if (bits && name[0] == 'f') return Type{Type::IEEE, bits};
  return std::nullopt;
}

void Statement::allow(std::initializer_list<std::string_view> known) const {
  for (const std::string& modifier : modifiers)
    if (!type_named(modifier) && std::ranges::find(known, modifier) == known.end())
      throw Invalid{"the modifier ." + modifier + " is not implemented"};
}

Type Statement::type(size_t position) const {
  if (position >= types.size()) throw Invalid{"a type is missing"};
  return types[position];
}

const Operand& Statement::operand(size_t position) const {
  if (position >= operands.size()) throw Invalid{"an operand is missing"};
  return operands[position];
}

class Tokens {
 public:
  int line = 1;

  explicit Tokens(std::string_view text) : text(text) { advance(); }
  bool at_end() const { return current.empty(); }
  std::string_view peek() const { return current; }

  std::string take() {
    if (at_end()) throw Invalid{"the text ends too soon"};
    std::string taken(current);
    line = next_line;
    advance();
    return taken;
  }

  bool accept(std::string_view token) {
    if (current != token) return false;
    take();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) throw Invalid{"expected " + std::string(token) + ", not " + std::string(current)};
  }

  void skip_past(std::string_view token) {
    while (take() != token) continue;
  }

  u64 take_number() {
    bool is_negative = accept("-");
    std::string word = take();
    if (!std::isdigit(word[0])) throw Invalid{"expected a number, not " + word};
    bool is_float = word.starts_with("0f") || word.starts_with("0d");
    u64 number = is_float ? std::strtoull(word.c_str() + 2, nullptr, 16) : std::strtoull(word.c_str(), nullptr, 0);
    return is_negative ? -number : number;
  }

 private:
  std::string_view text, current;
  int next_line = 1;

  static bool is_in_word(char letter) {
    return std::isalnum(letter) || letter == '_' || letter == '%' || letter == '$' || letter == '.';
  }

  void advance() {
    while (!text.empty() && (std::isspace(text[0]) || text.starts_with("//"))) {
      next_line += text[0] == '\n';
      text.remove_prefix(text[0] == '/' ? std::min(text.find('\n'), text.size()) : 1);
    }
    size_t length = 0;
    while (length < text.size() && (is_in_word(text[length]) || text.substr(length, 2) == "::"))
      length += text[length] == ':' ? 2 : 1;
    current = text.substr(0, std::max<size_t>(length, 1));
    text.remove_prefix(current.size());
  }
};

// The addresses of variables, each in its own space.
using Symbols = std::map<std::string, u64>;

// What follows a state space, as in `.align 4 .b8 name[16]`.
struct Variable {
  std::string name;
  size_t size = 0, alignment = 0, pointee_alignment = 1;

  explicit Variable(Tokens& tokens) {
    bool is_pointer = false;
    while (tokens.peek().starts_with(".")) {
      std::string word = tokens.take();
      is_pointer |= word == ".ptr";
      if (word == ".align") (is_pointer ? pointee_alignment : alignment) = tokens.take_number();
      if (auto type = type_named(word.substr(1))) size = type->bytes();
    }
    if (!size) throw Invalid{"a variable has no type"};
    alignment = std::max(alignment, size);
    name = tokens.take();
    if (tokens.accept("[")) {
      size *= tokens.peek() == "]" ? 0 : tokens.take_number();
      tokens.expect("]");
    }
  }

  // Puts it after the `used` bytes of its space, and returns its address.
  size_t place(size_t& used) const {
    size_t address = (used + alignment - 1) / alignment * alignment;
    used = address + size;
    return address;
  }
};

class KernelParser {
 public:
  KernelParser(Tokens& tokens, Symbols symbols, int target) : tokens(tokens), symbols(symbols), target(target) {}

  Kernel parse() {
    parse_header();
    for (int depth = 1; depth;) {
      if (tokens.accept("{")) depth++;
      else if (tokens.accept("}")) depth--;
      else if (tokens.peek().starts_with(".")) parse_directive();
      else parse_instruction();
    }
    code.instructions.push_back({.flow = Flow::EXIT});
    for (auto& [position, name] : branches)
      for (const std::string& label : tables.contains(name) ? tables[name] : std::vector{name}) {
        if (!labels.contains(label)) throw Invalid{"there is no label " + label};
        code.instructions[position].targets.push_back(labels[label]);
      }
    kernel.code = std::make_shared<Code>(std::move(code));
    return kernel;
  }

 private:
  Tokens& tokens;
  Symbols symbols;
  int target;
  Kernel kernel;
  Code code;
  std::unordered_map<std::string, Register> registers;
  std::map<std::string, size_t> labels;
  std::map<std::string, std::vector<std::string>> tables;
  std::map<size_t, std::string> branches;

  void parse_header() {
    tokens.expect("(");
    while (tokens.accept(".param")) {
      Variable variable(tokens);
      symbols[variable.name] = variable.place(kernel.parameter_bytes);
      kernel.parameters.push_back({symbols[variable.name], variable.size, variable.pointee_alignment});
      tokens.accept(",");
    }
    tokens.expect(")");
    while (!tokens.accept("{")) {
      std::string word = tokens.take();
      if (word != ".maxntid" && word != ".reqntid") continue;
      kernel.max_threads = tokens.take_number();
      while (tokens.accept(",")) kernel.max_threads *= tokens.take_number();
    }
  }

  void parse_directive() {
    std::string directive = tokens.take();
    if (directive == ".local") {
      Variable variable(tokens);
      symbols[variable.name] = variable.place(code.local_bytes);
    } else if (directive != ".reg" && directive != ".pragma") {
      throw Invalid{directive + " is not implemented"};
    }
    tokens.skip_past(";");
  }

  void parse_label(const std::string& name) {
    if (!tokens.accept(".branchtargets")) {
      labels[name] = code.instructions.size();
      return;
    }
    do tables[name].push_back(tokens.take());
    while (tokens.accept(","));
    tokens.expect(";");
  }

  template <typename Rows, typename Key>
  Register row_for(Rows& rows, const Key& key) {
    auto [entry, is_new] = rows.try_emplace(key, code.rows);
    code.rows += is_new;
    return entry->second;
  }

  // `!p` becomes an instruction of its own.
  Register negated(Register predicate) {
    Register result = code.rows++;
    Statement negation{"not", {"pred"}, {*type_named("pred")}, {{{result}}, {{predicate}}}};
    code.instructions.push_back({.step = decode_integer(negation)});
    return result;
  }

  Register parse_value(Operand& operand) {
    if (tokens.accept("!")) return negated(parse_value(operand));
    if (tokens.peek() == "-" || (!tokens.at_end() && std::isdigit(tokens.peek()[0])))
      return row_for(code.constants, u64(operand.number = tokens.take_number()));
    std::string name = operand.name = tokens.take();
    if (name[0] != '%' && symbols.contains(name)) return row_for(code.constants, symbols[name]);
    bool is_special = name[0] == '%' && (name.find('.') != name.npos || name == "%laneid");
    return is_special ? row_for(code.special_registers, name) : row_for(registers, name);
  }

  Operand parse_operand() {
    Operand operand;
    if (tokens.accept("[")) {
      operand.registers = {parse_value(operand)};
      operand.number = tokens.accept("+") ? tokens.take_number() : 0;
      tokens.expect("]");
      return operand;
    }
    bool is_vector = tokens.accept("{");
    do operand.registers.push_back(parse_value(operand));
    while (tokens.accept(is_vector ? "," : "|"));
    if (is_vector) tokens.expect("}");
    return operand;
  }

  Statement parse_statement(const std::string& opcode) {
    Statement statement{opcode.substr(0, opcode.find('.'))};
    for (size_t dot = opcode.find('.'), next; dot != opcode.npos; dot = next) {
      next = opcode.find('.', dot + 1);
      std::string modifier = opcode.substr(dot + 1, next - dot - 1);
      if (modifier.empty()) throw Invalid{"a modifier is empty"};
      if (auto type = type_named(modifier)) statement.types.push_back(*type);
      if (modifier == "shared::cta" || modifier == "param::entry") modifier.resize(modifier.find(':'));
      statement.modifiers.push_back(modifier);
    }
    while (!tokens.accept(";")) {
      statement.operands.push_back(parse_operand());
      tokens.accept(",");
    }
    return statement;
  }

  void parse_instruction() {
    Instruction instruction;
    if (tokens.accept("@")) {
      instruction.is_guard_negated = tokens.accept("!");
      instruction.guard = row_for(registers, tokens.take());
    }
    std::string opcode = tokens.take();
    if (tokens.accept(":")) return parse_label(opcode);
    instruction.line = tokens.line;
    try {
      decode(parse_statement(opcode), instruction);
    } catch (Invalid& invalid) {
      throw Invalid{opcode + ": " + invalid.reason};
    }
    code.instructions.push_back(std::move(instruction));
  }

  void decode(const Statement& statement, Instruction& instruction) {
    const std::string& name = statement.name;
    if (int first = first_architecture(statement); first > target)
      throw Invalid{"it needs sm_" + std::to_string(first) + ", and the target is sm_" + std::to_string(target)};
    if (name == "ret" || name == "exit") {
      instruction.flow = Flow::EXIT;
    } else if (name == "bra" || name == "brx") {
      instruction.flow = Flow::BRANCH;
      instruction.selector = name == "brx" ? statement[0] : 0;
      branches[code.instructions.size()] = statement.operand(name == "brx" ? 1 : 0).name;
    } else if ((name == "bar" || name == "barrier") && statement.has("warp")) {
      instruction.flow = Flow::WARP_BARRIER;
      instruction.selector = statement[0];
    } else if (name == "bar" || name == "barrier") {
      statement.allow({"cta", "sync", "aligned"});
      if (statement.operands.size() != 1 || statement[0] != 0) throw Invalid{"only barrier 0 is implemented"};
      instruction.flow = Flow::BLOCK_BARRIER;
    } else if ((instruction.step = decode_collective(statement))) {
      instruction.flow = statement.has("aligned") ? Flow::ALIGNED : Flow::MEMBERS;
      instruction.selector = statement.operands.back().registers[0];
    } else {
      for (auto decoder : {decode_move, decode_access, decode_float, decode_integer})
        if ((instruction.step = decoder(statement))) return;
      throw Invalid{"the instruction is not implemented"};
    }
  }
};

static int parse_target(const std::string& name, int card) {
  int target = name.starts_with("sm_") ? std::atoi(name.c_str() + 3) : 0;
  bool is_specific = !std::isdigit(name.back());
  if (!target || target > card || (is_specific && target != card))
    throw Invalid{"code for " + name + " does not run on sm_" + std::to_string(card)};
  return target;
}

std::map<std::string, Kernel> load(const std::string& text, int card) {
  std::map<std::string, Kernel> kernels;
  Tokens tokens(text);
  Symbols symbols;
  int target = 0;
  try {
    while (!tokens.at_end()) {
      std::string directive = tokens.take();
      if (directive == ".version" || directive == ".address_size") {
        tokens.take();
      } else if (directive == ".target") {
        target = parse_target(tokens.take(), card);
      } else if (directive == ".extern" && tokens.accept(".shared")) {
        symbols[Variable(tokens).name] = SHARED_BASE;
        tokens.expect(";");
      } else if (directive == ".entry" && target) {
        std::string name = tokens.take();
        kernels[name] = KernelParser(tokens, symbols, target).parse();
      } else if (directive != ".visible") {
        throw Invalid{directive + " is not implemented"};
      }
    }
  } catch (Invalid& invalid) {
    throw Invalid{"line " + std::to_string(tokens.line) + ": " + invalid.reason};
  }
  return kernels;
}

}  // namespace ptx
