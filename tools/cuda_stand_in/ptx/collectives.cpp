// The instructions in which the lanes of a warp exchange values. The scheduler has brought the lanes together.
#include "code.h"

namespace ptx {

static Step shuffle(const Statement& statement) {
  statement.allow({"sync", "up", "down", "bfly", "idx"});
  bool is_up = statement.has("up"), is_down = statement.has("down"), is_butterfly = statement.has("bfly");
  std::vector<Register> results = statement.operand(0).registers;
  Register value = statement[1], selector = statement[2], bounds = statement[3];
  return [=](Warp& warp, Mask mask) {
    Row values = warp[value];
    FOR_EACH_LANE(lane, mask) {
      int own = lane, step = warp[selector][lane] & 31, segment = warp[bounds][lane] >> 8 & 31;
      int first = own & segment, limit = first | (warp[bounds][lane] & 31 & ~segment);
      int source = is_up ? own - step : is_down ? own + step : is_butterfly ? own ^ step : first | (step & ~segment);
      bool is_in_range = is_up ? source >= limit : source <= limit;
      if (!is_in_range) source = own;
      // What comes from a lane that takes no part is undefined.
      warp[results[0]][lane] = mask >> source & 1 ? values[source] : ~0ul;
      if (results.size() > 1) warp[results[1]][lane] = is_in_range;
    }
  };
}

static Step vote(const Statement& statement) {
  statement.allow({"sync", "all", "any", "uni", "ballot"});
  bool is_ballot = statement.has("ballot"), is_any = statement.has("any"), is_uniform = statement.has("uni");
  Register result = statement[0], predicate = statement[1];
  return [=](Warp& warp, Mask mask) {
    Mask ballot = 0;
    FOR_EACH_LANE(lane, mask) ballot |= (warp[predicate][lane] & 1) << lane;
    u64 outcome = is_ballot ? ballot : is_any ? ballot != 0 : ballot == mask || (is_uniform && !ballot);
    FOR_EACH_LANE(lane, mask) warp[result][lane] = outcome;
  };
}

// Each eight lanes give the addresses of the rows of a matrix of 8 by 8. Each lane gets two neighbours from each.
static Step load_matrices(const Statement& statement) {
  statement.allow({"sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", "shared"});
  std::vector<Register> results = statement.operand(0).registers;
  if (results.size() > 4) throw Invalid{"it loads at most four matrices"};
  Operand address = statement.operand(1);
  Space space = statement.has("shared") ? Space::SHARED : Space::GENERIC;
  bool is_transposed = statement.has("trans");
  return [=](Warp& warp, Mask) {
    const u16* rows[WARP_SIZE];
    for (size_t lane = 0; lane < 8 * results.size(); lane++)
      rows[lane] = (const u16*)locate(warp, lane, space, warp[address.registers[0]][lane] + address.number, 16, true);
    for (size_t matrix = 0; matrix < results.size(); matrix++) {
      auto element = [&](int row, int column) -> u64 {
        return is_transposed ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
      };
      for (int lane = 0; lane < WARP_SIZE; lane++)
        warp[results[matrix]][lane] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  };
}

static double element_value(Type type, u64 bits) {
  return type.is_float() ? float_value(type, bits) : s64(type.extend(bits));
}

// Unpacks the part of a row of A, or of a column of B, that four lanes hold in one register.
static void unpack_fragment(Type type, const u64* four_lanes, double* elements) {
  int per_lane = 32 / type.bits;
  for (int at = 0; at < 4 * per_lane; at++)
    elements[at] = element_value(type, four_lanes[at / per_lane] >> at % per_lane * type.bits);
}

// D = A B + C, with 16 rows and 8 columns, for f16, bf16, tf32, s8 and u8.
static Step multiply_matrices(const Statement& statement) {
  statement.allow({"sync", "aligned", "row", "col", "m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"});
  std::vector<Register> d = statement.operand(0).registers, a = statement.operand(1).registers;
  std::vector<Register> b = statement.operand(2).registers, c = statement.operand(3).registers;
  Type sum_type = statement.type(0), a_type = statement.type(1), b_type = statement.type(2);
  int per_register = 128 / a_type.bits, depth = per_register * b.size();
  if (!statement.has("m16n8k" + std::to_string(depth)) || a.size() != 2 * b.size() || b.size() > 2 || c.size() != 4 ||
      d.size() != 4)
    throw Invalid{"the operands do not fit the shape"};
  return [=](Warp& warp, Mask) {
    double rows[16][32], columns[8][32];
    for (int group = 0; group < 8; group++) {
      for (size_t at = 0; at < a.size(); at++)
        unpack_fragment(a_type, &warp[a[at]][4 * group], &rows[group + at % 2 * 8][at / 2 * per_register]);
      for (size_t at = 0; at < b.size(); at++)
        unpack_fragment(b_type, &warp[b[at]][4 * group], &columns[group][at * per_register]);
    }
    for (int lane = 0; lane < WARP_SIZE; lane++) {
      double sums[4];
      for (int at = 0; at < 4; at++) {
        const double *row = rows[lane / 4 + at / 2 * 8], *column = columns[lane % 4 * 2 + at % 2];
        sums[at] = element_value(sum_type, warp[c[at]][lane]);
        for (int step = 0; step < depth; step++) sums[at] += row[step] * column[step];
      }
      for (int at = 0; at < 4; at++)
        warp[d[at]][lane] = sum_type.is_float() ? std::bit_cast<u32>(float(sums[at])) : s64(sums[at]);
    }
  };
}

Step decode_collective(const Statement& statement) {
  if (!statement.has("sync")) return {};
  if (statement.name == "shfl") return shuffle(statement);
  if (statement.name == "vote") return vote(statement);
  if (statement.name == "ldmatrix") return load_matrices(statement);
  if (statement.name == "mma") return multiply_matrices(statement);
  return {};
}

}  // namespace ptx
