// A kernel as it is parsed, and the state on which its instructions work.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <optional>
#include <string_view>

#include "ptx.h"

namespace ptx {

constexpr int WARP_SIZE = 32;
// One bit for each lane of a warp.
using Mask = u32;
constexpr Mask ALL_LANES = ~0u;

#define FOR_EACH_LANE(lane, mask) \
  for (Mask left_ = (mask), lane; left_ && (lane = std::countr_zero(left_), true); left_ &= left_ - 1)

// A row of the register file. Constants and special registers have rows too, so every operand is read alike.
// The bits above an operand's type may be anything.
using Register = u32;
using Row = std::array<u64, WARP_SIZE>;

// Where dynamic shared memory starts. It is not 0, so that a lost base shows.
constexpr u64 SHARED_BASE = 1024;
// What memory holds until it is written. As a float of any width, it is a NaN.
constexpr u8 POISON = 0xff;

struct Type {
  enum Kind { UNSIGNED, SIGNED, IEEE, BRAIN, TF32 } kind;
  int bits;
  // Whether a register holds two, as in f16x2.
  bool is_pair = false;

  bool is_float() const { return kind >= IEEE; }
  int bytes() const { return is_pair ? bits / 4 : bits / 8; }
  // A register's low bits, as a signed or unsigned integer of 64.
  u64 extend(u64 value) const {
    int spare = 64 - bits;
    return kind == SIGNED ? u64(s64(value << spare) >> spare) : value << spare >> spare;
  }
};

std::optional<Type> type_named(std::string_view name);
double float_value(Type type, u64 bits);

struct Operand {
  // More than one for `{a, b}` and for `a|b`.
  std::vector<Register> registers;
  // The 8 of `[a+8]`, or the value of a constant.
  s64 number = 0;
  // Its first word, by which a branch finds its label.
  std::string name;
};

// One instruction of the text, such as `ld.global.v2.f32 {a, b}, [c+8]`.
struct Statement {
  std::string name;
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  std::vector<Operand> operands;

  bool has(std::string_view modifier) const { return std::ranges::find(modifiers, modifier) != modifiers.end(); }
  // Refuses any modifier but these and types, since to ignore one would give wrong values.
  void allow(std::initializer_list<std::string_view> known) const;
  Type type(size_t position = 0) const;
  const Operand& operand(size_t position) const;
  Register operator[](size_t position) const { return operand(position).registers[0]; }
  // Row 0, which holds zeros, stands for an operand that is left out.
  Register or_zero(size_t position) const { return position < operands.size() ? (*this)[position] : 0; }
};

struct Block {
  const Launch& launch;
  std::vector<u8> shared;
  // The regions of global memory that were last used.
  std::array<Region, 16> regions = {};
  size_t next_region = 0;
};

// A `cp.async` that has been issued, and has not been waited for.
struct PendingCopy {
  u8* target;
  std::array<u8, 16> bytes;
  size_t size;
  u64 group;
};

struct Thread {
  std::vector<u8> local;
  std::deque<PendingCopy> copies;
  u64 committed_groups = 0;
};

struct Warp {
  Block* block;
  Row* rows;
  std::array<Thread, WARP_SIZE> threads;

  Row& operator[](Register row) { return rows[row]; }
};

// Runs an instruction for some lanes.
using Step = std::function<void(Warp&, Mask)>;

enum class Flow {
  PLAIN,
  BRANCH,
  EXIT,
  // It waits for the lanes in its member mask, and `bar.warp.sync` may meet them at another such instruction.
  MEMBERS,
  WARP_BARRIER,
  // It needs the whole warp at this very instruction.
  ALIGNED,
  BLOCK_BARRIER,
};

struct Instruction {
  Flow flow = Flow::PLAIN;
  Step step;
  std::optional<Register> guard;
  bool is_guard_negated = false;
  // A branch's index into its targets, or a member mask.
  Register selector = 0;
  std::vector<size_t> targets;
  int line = 0;
};

struct Code {
  std::vector<Instruction> instructions;
  size_t rows = 1, local_bytes = 0;
  std::map<u64, Register> constants = {{0, 0}};
  // Such as "%tid.x".
  std::map<std::string, Register> special_registers;
};

// Each gives an empty step for a statement that is not of its kind.
Step decode_integer(const Statement& statement);
Step decode_float(const Statement& statement);
Step decode_move(const Statement& statement);
Step decode_access(const Statement& statement);
Step decode_collective(const Statement& statement);

// The oldest architecture that has an instruction.
int first_architecture(const Statement& statement);

enum class Space { GENERIC, GLOBAL, SHARED, LOCAL, PARAMETER };
// The bytes of one thread's access, once it has been checked.
u8* locate(Warp& warp, int lane, Space space, u64 address, size_t size, bool is_load);

// An instruction whose first operand is a function of the bits of up to three others.
template <typename Function>
Step lanewise(const Statement& statement, Function function) {
  Register d = statement[0], a = statement[1], b = statement.or_zero(2), c = statement.or_zero(3);
  return [=](Warp& warp, Mask mask) {
    Row &result = warp[d], &x = warp[a], &y = warp[b], &z = warp[c];
    FOR_EACH_LANE(lane, mask) result[lane] = function(x[lane], y[lane], z[lane]);
  };
}

// `setp`, given how its operands compare: as 0 for less, 1 for equal, 2 for greater, or 3 for unordered.
template <typename Order>
Step set_predicate(const Statement& statement, Order order) {
  // For each test, the orders for which it holds, as bits.
  static const std::map<std::string, int> tests = {
      {"lt", 1}, {"eq", 2},  {"le", 3},  {"gt", 4},  {"ne", 5},   {"ge", 6},   {"lo", 1},   {"ls", 3},   {"hi", 4},
      {"hs", 6}, {"num", 7}, {"nan", 8}, {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  auto test = tests.find(statement.modifiers[0]);
  if (test == tests.end() || statement.operand(0).registers.size() != 1) throw Invalid{"this form is not implemented"};
  statement.allow({test->first, "and", "or", "xor", "ftz"});
  int orders = test->second;
  bool is_and = statement.has("and"), is_xor = statement.has("xor");
  return lanewise(statement, [=](u64 x, u64 y, u64 other) -> u64 {
    u64 holds = orders >> order(x, y);
    return is_and ? holds & other : is_xor ? holds ^ other : holds | other;
  });
}

}  // namespace ptx
