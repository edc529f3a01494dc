// Arithmetic on integers, bits and predicates, and the instructions that only move bits.
#include "code.h"

namespace ptx {

static u64 low_bits(u64 count) { return count >= 64 ? ~0ul : (1ul << count) - 1; }

static __int128 wide(Type type, u64 bits) {
  return type.kind == Type::SIGNED ? __int128(s64(type.extend(bits))) : __int128(type.extend(bits));
}

// `mov.b32 {a, b}, c` and `mov.b32 c, {a, b}`.
static Step move_parts(const Statement& statement) {
  bool is_packing = statement.operand(1).registers.size() > 1;
  std::vector<Register> parts = statement.operand(is_packing ? 1 : 0).registers;
  Register whole = statement[is_packing ? 0 : 1];
  int width = statement.type().bits / parts.size();
  return [=](Warp& warp, Mask mask) {
    FOR_EACH_LANE(lane, mask) {
      u64 bits = is_packing ? 0 : warp[whole][lane];
      for (size_t part = 0; part < parts.size(); part++) {
        u64& piece = warp[parts[part]][lane];
        if (is_packing) bits |= (piece & low_bits(width)) << part * width;
        else piece = bits >> part * width;
      }
      if (is_packing) warp[whole][lane] = bits;
    }
  };
}

Step decode_move(const Statement& statement) {
  if (statement.name == "selp")
    return lanewise(statement, [](u64 x, u64 y, u64 chooses_x) { return chooses_x & 1 ? x : y; });
  if (statement.name == "trap")
    return [](Warp&, Mask mask) {
      if (mask) throw Fault{Fault::INSTRUCTION, "a trap"};
    };
  if (statement.name != "mov") return {};
  if (statement.operand(0).registers.size() + statement.operand(1).registers.size() > 2) return move_parts(statement);
  return lanewise(statement, [](u64 x, u64, u64) { return x; });
}

static u64 permute_bytes(u64 low, u64 high, u64 selectors) {
  u64 source = high << 32 | u32(low), result = 0;
  for (int byte = 0; byte < 4; byte++) {
    u64 selector = selectors >> 4 * byte, chosen = u8(source >> 8 * (selector & 7));
    bool takes_sign = selector & 8;
    result |= (takes_sign ? (chosen >> 7) * 0xff : chosen) << 8 * byte;
  }
  return result;
}

static u64 extract_field(Type type, u64 bits, u8 start, u8 length) {
  if (!length) return 0;
  u64 shifted = wide(type, bits) >> std::min<int>(start, 64);
  return Type{type.kind, std::min<int>(length, 64)}.extend(shifted);
}

static Step insert_field(const Statement& statement) {
  Register d = statement[0], field = statement[1], base = statement[2], start = statement[3], length = statement[4];
  return [=](Warp& warp, Mask mask) {
    FOR_EACH_LANE(lane, mask) {
      u8 shift = warp[start][lane];
      u64 place = shift < 64 ? low_bits(u8(warp[length][lane])) << shift : 0;
      warp[d][lane] = (warp[base][lane] & ~place) | (warp[field][lane] << shift % 64 & place);
    }
  };
}

static Step funnel_shift(const Statement& statement) {
  statement.allow({"l", "r", "wrap", "clamp"});
  bool is_left = statement.has("l"), wraps = statement.has("wrap");
  return lanewise(statement, [=](u64 low, u64 high, u64 count) {
    u64 both = high << 32 | u32(low), shift = wraps ? count % 32 : std::min<u32>(count, 32);
    return is_left ? both << shift >> 32 : both >> shift;
  });
}

// `mul` and `mad`. The low half and the wide product are the same sum, of which the reader takes more or fewer bits.
static Step multiply(const Statement& statement) {
  statement.allow({"lo", "hi", "wide"});
  Type type = statement.type();
  if (!statement.has("hi"))
    return lanewise(statement, [=](u64 x, u64 y, u64 z) { return type.extend(x) * type.extend(y) + z; });
  return lanewise(statement, [=](u64 x, u64 y, u64 z) {
    return u64((unsigned __int128)wide(type, x) * wide(type, y) >> type.bits) + z;
  });
}

// `dp4a` and `dp2a`.
static Step dot_product(const Statement& statement) {
  statement.allow({"lo", "hi"});
  int count = statement.name == "dp4a" ? 4 : 2, skipped = statement.has("hi") ? 16 : 0;
  Type left{statement.type(0).kind, 32 / count}, right{statement.type(1).kind, 8};
  return lanewise(statement, [=](u64 x, u64 y, u64 sum) {
    for (int at = 0; at < count; at++) sum += left.extend(x >> left.bits * at) * right.extend(y >> (skipped + 8 * at));
    return sum;
  });
}

static Step convert_integer(const Statement& statement) {
  statement.allow({"sat"});
  Type to = statement.type(0), from = statement.type(1);
  if (!statement.has("sat")) return lanewise(statement, [=](u64 x, u64, u64) { return to.extend(from.extend(x)); });
  __int128 most = low_bits(to.bits - (to.kind == Type::SIGNED)), least = to.kind == Type::SIGNED ? -most - 1 : 0;
  return lanewise(statement, [=](u64 x, u64, u64) { return u64(std::clamp(wide(from, x), least, most)); });
}

static Step decode_bits(const Statement& s) {
  const std::string& name = s.name;
  Type type = s.type();
  if (name == "and") return lanewise(s, [](u64 x, u64 y, u64) { return x & y; });
  if (name == "or") return lanewise(s, [](u64 x, u64 y, u64) { return x | y; });
  if (name == "xor") return lanewise(s, [](u64 x, u64 y, u64) { return x ^ y; });
  if (name == "not") return lanewise(s, [](u64 x, u64, u64) { return ~x; });
  if (name == "shl") return lanewise(s, [](u64 x, u64 count, u64) { return u32(count) < 64 ? x << u32(count) : 0; });
  if (name == "shr")
    return lanewise(s, [=](u64 x, u64 count, u64) { return u64(wide(type, x) >> std::min<u32>(count, 64)); });
  if (name == "popc") return lanewise(s, [=](u64 x, u64, u64) { return std::popcount(type.extend(x)); });
  if (name == "clz") return lanewise(s, [=](u64 x, u64, u64) { return type.bits - std::bit_width(type.extend(x)); });
  if (name == "prmt") return lanewise(s, permute_bytes);
  if (name == "bfe")
    return lanewise(s, [=](u64 x, u64 start, u64 length) { return extract_field(type, x, start, length); });
  if (name == "bfi") return insert_field(s);
  if (name != "brev") return {};
  return lanewise(s, [=](u64 x, u64, u64) {
    u64 reversed = 0;
    for (int bit = 0; bit < type.bits; bit++) reversed = reversed << 1 | (x >> bit & 1);
    return reversed;
  });
}

Step decode_integer(const Statement& s) {
  if (s.types.empty() || s.type().is_float()) return {};
  const std::string& name = s.name;
  Type type = s.type();
  if (name == "mul" || name == "mad") return multiply(s);
  if (name == "dp4a" || name == "dp2a") return dot_product(s);
  if (name == "shf") return funnel_shift(s);
  if (name == "cvt") return convert_integer(s);
  if (name == "setp")
    return set_predicate(
        s, [=](u64 x, u64 y) { return (wide(type, x) >= wide(type, y)) + (wide(type, x) > wide(type, y)); });
  s.allow({});
  if (name == "add") return lanewise(s, [](u64 x, u64 y, u64) { return x + y; });
  if (name == "sub") return lanewise(s, [](u64 x, u64 y, u64) { return x - y; });
  if (name == "neg") return lanewise(s, [](u64 x, u64, u64) { return -x; });
  if (name == "abs") return lanewise(s, [=](u64 x, u64, u64) { return wide(type, x) < 0 ? -x : x; });
  if (name == "min") return lanewise(s, [=](u64 x, u64 y, u64) { return wide(type, x) < wide(type, y) ? x : y; });
  if (name == "max") return lanewise(s, [=](u64 x, u64 y, u64) { return wide(type, x) > wide(type, y) ? x : y; });
  if (name != "div" && name != "rem") return decode_bits(s);
  return lanewise(s, [=, is_division = name == "div"](u64 x, u64 y, u64) -> u64 {
    if (!wide(type, y)) return 0xbad0bad0bad0bad0;  // The manual leaves it unspecified.
    return is_division ? wide(type, x) / wide(type, y) : wide(type, x) % wide(type, y);
  });
}

}  // namespace ptx
