// Loads, stores, atomics and asynchronous copies. Each access is checked for its bounds and its alignment.
#include <cmath>
#include <cstdio>

#include "code.h"

namespace ptx {

// The bits that mark a generic address as one in shared or in local memory.
constexpr u64 SHARED_WINDOW = 1ul << 54, LOCAL_WINDOW = 1ul << 53;

[[noreturn]] static void bad_access(Fault::Kind kind, const char* space, u64 address, size_t size, int lane) {
  char text[120];
  const char* problem = kind == Fault::ALIGNMENT ? "misaligned" : "out of bounds";
  std::snprintf(text, sizeof text, "lane %d's %zu bytes at %#lx in %s memory are %s", lane, size, address, space,
                problem);
  throw Fault{kind, text};
}

static u8* locate_global(Block& block, int lane, u64 address, size_t size) {
  auto holds = [&](const Region& region) { return address >= region.start && address < region.end; };
  auto region = std::ranges::find_if(block.regions, holds);
  if (region == block.regions.end()) {
    region = &block.regions[block.next_region++ % block.regions.size()];
    *region = block.launch.find_region(address);
  }
  if (!holds(*region) || address + size > region->end) bad_access(Fault::ADDRESS, "global", address, size, lane);
  return region->bytes + (address - region->start);
}

u8* locate(Warp& warp, int lane, Space space, u64 address, size_t size, bool is_load) {
  if (space == Space::GENERIC)
    space = address & SHARED_WINDOW ? Space::SHARED : address & LOCAL_WINDOW ? Space::LOCAL : Space::GLOBAL;
  static const char* const names[] = {"generic", "global", "shared", "local", "parameter"};
  const char* name = names[int(space)];
  if (address & (size - 1)) bad_access(Fault::ALIGNMENT, name, address, size, lane);
  // LLVM widens a load to its aligned block. That may pass an allocation's end, but never that of its last page.
  if (space == Space::GLOBAL) return locate_global(*warp.block, lane, address, is_load ? 1 : size);
  const std::vector<u8>& bytes = space == Space::SHARED  ? warp.block->shared
                                 : space == Space::LOCAL ? warp.threads[lane].local
                                                         : warp.block->launch.parameters;
  u64 offset = u32(address - (space == Space::SHARED ? SHARED_BASE : 0));
  if (offset + size > bytes.size()) bad_access(Fault::ADDRESS, name, offset, size, lane);
  return const_cast<u8*>(&bytes[offset]);
}

static Space space_of(const Statement& statement) {
  if (statement.has("global")) return Space::GLOBAL;
  if (statement.has("shared")) return Space::SHARED;
  if (statement.has("local")) return Space::LOCAL;
  return statement.has("param") ? Space::PARAMETER : Space::GENERIC;
}

struct Address {
  Register base;
  s64 offset;

  explicit Address(const Operand& operand) : base(operand.registers[0]), offset(operand.number) {}
  u64 of(Warp& warp, int lane) const { return warp[base][lane] + offset; }
};

static u64 read_bytes(const u8* bytes, int size) {
  return size == 4 ? *(u32*)bytes : size == 8 ? *(u64*)bytes : size == 2 ? *(u16*)bytes : *bytes;
}

static void write_bytes(u8* bytes, int size, u64 value) {
  if (size == 4) *(u32*)bytes = value;
  else if (size == 8) *(u64*)bytes = value;
  else if (size == 2) *(u16*)bytes = value;
  else *bytes = value;
}

// Hints for caches and orderings change nothing here, since one thread runs at a time.
static Step load_or_store(const Statement& statement) {
  bool is_load = statement.name != "st";
  Space space = space_of(statement);
  Address address(statement.operand(is_load ? 1 : 0));
  std::vector<Register> values = statement.operand(is_load ? 0 : 1).registers;
  int size = statement.type().bytes();
  Type type{statement.type().kind, 8 * size};
  return [=](Warp& warp, Mask mask) {
    FOR_EACH_LANE(lane, mask) {
      u8* bytes = locate(warp, lane, space, address.of(warp, lane), size * values.size(), is_load);
      for (Register value : values) {
        if (is_load) warp[value][lane] = type.extend(read_bytes(bytes, size));
        else write_bytes(bytes, size, warp[value][lane]);
        bytes += size;
      }
    }
  };
}

static float without_denormals(float value) {
  return std::isnormal(value) || !std::isfinite(value) ? value : 0 * value;
}

// What an atomic makes of the old value and its operands.
static std::function<u64(u64, u64, u64)> atomic_update(const Statement& statement) {
  Type type = statement.type();
  if (statement.has("add") && statement.has("f32"))
    return [=, flushes = !statement.has("shared")](u64 old, u64 value, u64) {
      float x = float_value(type, old), y = float_value(type, value);
      return std::bit_cast<u32>(flushes ? without_denormals(without_denormals(x) + without_denormals(y)) : x + y);
    };
  if (statement.has("add") && statement.has("f64"))
    return
        [=](u64 old, u64 value, u64) { return std::bit_cast<u64>(float_value(type, old) + float_value(type, value)); };
  if (type.is_float()) throw Invalid{"this type is not implemented"};
  if (statement.has("add")) return [](u64 old, u64 value, u64) { return old + value; };
  if (statement.has("and")) return [](u64 old, u64 value, u64) { return old & value; };
  if (statement.has("or")) return [](u64 old, u64 value, u64) { return old | value; };
  if (statement.has("xor")) return [](u64 old, u64 value, u64) { return old ^ value; };
  if (statement.has("exch")) return [](u64, u64 value, u64) { return value; };
  if (statement.has("cas"))
    return [=](u64 old, u64 expected, u64 value) { return type.extend(old ^ expected) ? old : value; };
  if (!statement.has("min") && !statement.has("max")) throw Invalid{"this operation is not implemented"};
  return [=, is_min = statement.has("min")](u64 old, u64 value, u64) {
    u64 x = type.extend(old), y = type.extend(value);
    return (type.kind == Type::SIGNED ? s64(x) < s64(y) : x < y) == is_min ? old : value;
  };
}

// `atom`, and `red`, which has no result.
static Step atomic(const Statement& statement) {
  bool has_result = statement.name == "atom";
  Space space = space_of(statement);
  Address address(statement.operand(has_result));
  Register result = statement[0], first = statement[has_result + 1], second = statement.or_zero(has_result + 2);
  int size = statement.type().bytes();
  return [=, update = atomic_update(statement)](Warp& warp, Mask mask) {
    FOR_EACH_LANE(lane, mask) {
      u8* bytes = locate(warp, lane, space, address.of(warp, lane), size, false);
      u64 old = read_bytes(bytes, size);
      write_bytes(bytes, size, update(old, warp[first][lane], warp[second][lane]));
      if (has_result) warp[result][lane] = old;
    }
  };
}

// The bytes arrive only when they are waited for. Until then their place holds poison.
static Step start_copy(const Statement& statement) {
  statement.allow({"async", "ca", "cg", "shared", "global"});
  Address target(statement.operand(0)), source(statement.operand(1));
  size_t size = statement.operand(2).number;
  if (size != 16 && (statement.has("cg") || (size != 4 && size != 8))) throw Invalid{"it cannot copy so many bytes"};
  Register source_size = statement.operands.back().registers[0];
  return [=](Warp& warp, Mask mask) {
    FOR_EACH_LANE(lane, mask) {
      Thread& thread = warp.threads[lane];
      PendingCopy copy{
          locate(warp, lane, Space::SHARED, target.of(warp, lane), size, false), {}, size, thread.committed_groups};
      u64 address = source.of(warp, lane);
      u32 count = warp[source_size][lane];
      if (count > size) throw Fault{Fault::INSTRUCTION, "a copy reads more bytes than it writes"};
      if (address % size) bad_access(Fault::ALIGNMENT, "global", address, size, lane);
      if (count) std::memcpy(copy.bytes.data(), locate_global(*warp.block, lane, address, count), count);
      std::memset(copy.target, POISON, size);
      thread.copies.push_back(copy);
    }
  };
}

static Step asynchronous_copy(const Statement& statement) {
  bool commits = statement.has("commit_group") || statement.has("wait_all");
  bool waits = statement.has("wait_group") || statement.has("wait_all");
  if (!commits && !waits) return start_copy(statement);
  u64 pending = statement.has("wait_group") ? statement.operand(0).number : 0;
  return [=](Warp& warp, Mask mask) {
    FOR_EACH_LANE(lane, mask) {
      auto& [local, copies, committed_groups] = warp.threads[lane];
      committed_groups += commits;
      for (; waits && !copies.empty() && copies[0].group + pending < committed_groups; copies.pop_front())
        std::memcpy(copies[0].target, copies[0].bytes.data(), copies[0].size);
    }
  };
}

Step decode_access(const Statement& statement) {
  const std::string& name = statement.name;
  if (name == "ld" || name == "ldu" || name == "st") return load_or_store(statement);
  if (name == "atom" || name == "red") return atomic(statement);
  if (name == "cp") return asynchronous_copy(statement);
  if (name == "membar" || name == "fence" || name == "prefetch") return [](Warp&, Mask) {};
  if (name != "cvta") return {};
  statement.allow({"to", "global", "shared", "local"});
  u64 window = statement.has("shared") ? SHARED_WINDOW : statement.has("local") ? LOCAL_WINDOW : 0;
  return lanewise(statement, [=](u64 address, u64, u64) { return address ^ window; });
}

}  // namespace ptx
