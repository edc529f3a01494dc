// Arithmetic on floats. It is done in f64 and then rounded, which gives the right bits for one operation on narrower
// types.
#include <cfenv>
#include <cmath>

#include "code.h"

namespace ptx {

static int fraction_bits(Type type) {
  if (type.kind != Type::IEEE) return type.kind == Type::BRAIN ? 7 : 10;
  return type.bits == 16 ? 10 : type.bits == 32 ? 23 : 52;
}

// The exponent of the least normal number.
static int least_exponent(Type type) {
  return type.bits == 64 ? -1022 : type.kind == Type::IEEE && type.bits == 16 ? -14 : -126;
}

static double half_value(u16 bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent == 0 ? fraction * 0x1p-24 : (1024 + fraction) * 0x1p-25 * (1u << exponent);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

double float_value(Type type, u64 bits) {
  if (type.bits == 64) return std::bit_cast<double>(bits);
  if (type.bits == 32) return std::bit_cast<float>(u32(type.kind == Type::TF32 ? bits & ~0x1fff : bits));
  return type.kind == Type::BRAIN ? std::bit_cast<float>(u32(bits << 16)) : half_value(bits);
}

// Rounds to f16 or bf16, in the thread's rounding mode.
static u64 narrow_bits(Type type, double value) {
  int fraction = fraction_bits(type), least = least_exponent(type);
  u64 sign = std::signbit(value) << 15, infinity = 0x7fff >> fraction << fraction;
  if (std::isinf(value)) return sign | infinity;
  int exponent = std::max(std::ilogb(value), least);
  // A normal number's leading one carries into the exponent's field.
  u64 bits =
      (u64(exponent - least) << fraction) + u64(std::abs(std::nearbyint(std::ldexp(value, fraction - exponent))));
  if (bits < infinity) return sign | bits;
  int mode = std::fegetround();
  bool stays_finite = mode == FE_TOWARDZERO || mode == (sign ? FE_UPWARD : FE_DOWNWARD);
  return sign | (infinity - stays_finite);
}

static u64 float_bits(Type type, double value) {
  if (type.bits == 64) return std::bit_cast<u64>(value);
  if (std::isnan(value)) return (1ul << (type.bits - 1)) - 1;
  return type.bits == 32 ? std::bit_cast<u32>(float(value)) : narrow_bits(type, value);
}

// A type, as one instruction reads and writes it.
struct Format {
  Type type;
  bool flushes;

  Format(const Statement& statement, Type type) : type(type), flushes(statement.has("ftz")) {
    if (statement.name == "cvt" && type.bits != 32) flushes = false;
  }
  u64 flushed(u64 bits) const {
    u64 sign = 1ul << (type.bits - 1);
    return flushes && !((bits & (sign - 1)) >> fraction_bits(type)) ? bits & sign : bits;
  }
  double read(u64 bits) const { return float_value(type, flushed(bits)); }
  u64 write(double value) const { return flushed(float_bits(type, value)); }
};

static Step with_rounding(const Statement& statement, Step step) {
  auto has = [&](const std::string& name) { return statement.has(name) || statement.has(name + "i"); };
  int mode = has("rz") ? FE_TOWARDZERO : has("rm") ? FE_DOWNWARD : has("rp") ? FE_UPWARD : FE_TONEAREST;
  if (mode == FE_TONEAREST) return step;
  return [=](Warp& warp, Mask mask) {
    std::fesetround(mode);
    step(warp, mask);
    std::fesetround(FE_TONEAREST);
  };
}

template <typename Function>
static Step arithmetic(const Statement& statement, Function function) {
  // Most of a kernel's time goes here.
  if (statement.has("f32") && !statement.has("ftz"))
    return with_rounding(statement, lanewise(statement, [=](u32 x, u32 y, u32 z) {
                           float result =
                               function(std::bit_cast<float>(x), std::bit_cast<float>(y), std::bit_cast<float>(z));
                           return std::isnan(result) ? 0x7fffffff : std::bit_cast<u32>(result);
                         }));
  Format format(statement, statement.type());
  auto one = [=](u64 x, u64 y, u64 z) {
    return format.write(function(format.read(x), format.read(y), format.read(z)));
  };
  return with_rounding(statement, lanewise(statement, [=](u64 x, u64 y, u64 z) {
                         return format.type.is_pair ? one(x >> 16, y >> 16, z >> 16) << 16 | one(x, y, z)
                                                    : one(x, y, z);
                       }));
}

// An approximate instruction on f32, and the greatest error that the PTX manual gives for it.
struct Approximation {
  double (*exact)(double, double);
  enum { ULPS, RELATIVE, ABSOLUTE } measure;
  double bound;

  // The error depends on the operands alone, as on hardware. It is as large as is allowed, up or down, or else none.
  double operator()(double x, double y, double) const {
    double result = exact(x, y);
    float nearest = result;
    // The manual lists the results for zeros, infinities and NaNs.
    if (x == 0 || !std::isfinite(x) || nearest == 0 || !std::isfinite(nearest)) return result;
    u64 hash = (std::bit_cast<u64>(x) >> 29 ^ std::bit_cast<u64>(y)) * 0x9e3779b97f4a7c15;
    int direction = int((hash >> 32) % 3) - 1;
    double ulp = std::ldexp(1, std::max(std::ilogb(result), -126) - 23);
    double error = bound * (measure == ULPS ? ulp : measure == RELATIVE ? std::abs(result) : 1);
    float moved = result + direction * error;
    if (std::abs(moved - result) > error) moved = std::nextafter(moved, nearest);
    return measure == ABSOLUTE || moved * result > 0 ? moved : nearest;
  }
};

static Step approximate(const Statement& statement) {
  using enum decltype(Approximation::measure);
  static const std::map<std::string, Approximation> table = {
      {"ex2", {[](double x, double) { return std::exp2(x); }, ULPS, 2}},
      {"lg2", {[](double x, double) { return std::log2(x); }, ABSOLUTE, 0x1p-22}},
      {"rcp", {[](double x, double) { return 1 / x; }, ULPS, 1}},
      {"div", {[](double x, double y) { return x / y; }, ULPS, 2}},
      {"sqrt", {[](double x, double) { return std::sqrt(x); }, RELATIVE, 0x1p-23}},
      {"rsqrt", {[](double x, double) { return 1 / std::sqrt(x); }, RELATIVE, std::exp2(-22.9)}},
      {"sin", {[](double x, double) { return std::sin(x); }, ABSOLUTE, std::exp2(-20.5)}},
      {"cos", {[](double x, double) { return std::cos(x); }, ABSOLUTE, std::exp2(-20.5)}},
      {"tanh", {[](double x, double) { return std::tanh(x); }, RELATIVE, 0x1p-11}},
  };
  statement.allow({"approx", "full", "ftz"});
  if (!table.contains(statement.name) || !statement.has("f32")) return {};
  return arithmetic(statement, table.at(statement.name));
}

static u64 saturated(Type type, double value) {
  bool is_signed = type.kind == Type::SIGNED;
  u64 most = ~0ul >> (64 - type.bits + is_signed);
  double limit = std::ldexp(1, type.bits - is_signed);
  if (value >= limit) return most;
  if (value <= (is_signed ? -limit : 0)) return is_signed ? ~most : 0;
  return is_signed ? u64(s64(value)) : u64(value);
}

static Step convert_to_tf32(const Statement& statement) {
  statement.allow({"rna"});
  return lanewise(statement, [](u64 x, u64, u64) -> u64 {
    return std::isnan(std::bit_cast<float>(u32(x))) ? 0x7fffe000 : (x + 0x1000) & ~0x1ffful;
  });
}

static Step convert_float(const Statement& statement) {
  Format to(statement, statement.type(0)), from(statement, statement.type(1));
  statement.allow({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi", "ftz"});
  if (to.type.is_pair)
    return lanewise(statement,
                    [=](u64 high, u64 low, u64) { return to.write(from.read(high)) << 16 | to.write(from.read(low)); });
  if (!to.type.is_float())
    return lanewise(statement, [=](u64 x, u64, u64) -> u64 {
      double value = from.read(x);
      if (std::isnan(value)) return from.type.bits == 64 || to.type.bits == 64 ? 1ul << (to.type.bits - 1) : 0;
      return saturated(to.type, std::nearbyint(value));
    });
  if (!from.type.is_float())
    return lanewise(statement, [=](u64 x, u64, u64) {
      u64 value = from.type.extend(x);
      // Going through f64 would round a long integer twice.
      if (to.type.bits == 32) return to.write(from.type.kind == Type::SIGNED ? float(s64(value)) : float(value));
      return to.write(from.type.kind == Type::SIGNED ? double(s64(value)) : double(value));
    });
  bool is_integral = statement.modifiers[0].ends_with("i");
  return lanewise(statement,
                  [=](u64 x, u64, u64) { return to.write(is_integral ? std::nearbyint(from.read(x)) : from.read(x)); });
}

static Step extremum(const Statement& statement) {
  statement.allow({"NaN", "ftz"});
  return arithmetic(statement,
                    [is_max = statement.name == "max", keeps_nan = statement.has("NaN")](double x, double y, double) {
                      if (std::isunordered(x, y)) return keeps_nan ? NAN : std::isnan(x) ? y : x;
                      bool is_x_greater = x == y ? std::signbit(y) : x > y;
                      return is_x_greater == is_max ? x : y;
                    });
}

// `neg`, `abs` and `copysign`.
static Step change_sign(const Statement& statement) {
  statement.allow({"ftz"});
  Format format(statement, statement.type());
  u64 sign = format.type.is_pair ? 0x80008000 : 1ul << (format.type.bits - 1);
  if (statement.name == "neg") return lanewise(statement, [=](u64 x, u64, u64) { return format.flushed(x) ^ sign; });
  if (statement.name == "abs") return lanewise(statement, [=](u64 x, u64, u64) { return format.flushed(x) & ~sign; });
  return lanewise(statement, [=](u64 x, u64 y, u64) { return (x & sign) | (y & ~sign); });
}

Step decode_float(const Statement& s) {
  if (std::ranges::none_of(s.types, &Type::is_float)) return {};
  const std::string& name = s.name;
  Format format(s, s.type());
  if (name == "cvt") return s.has("tf32") ? convert_to_tf32(s) : with_rounding(s, convert_float(s));
  if (s.has("approx") || s.has("full")) return approximate(s);
  if (name == "min" || name == "max") return extremum(s);
  if (name == "neg" || name == "abs" || name == "copysign") return change_sign(s);
  if (name == "setp")
    return set_predicate(s, [=](u64 x, u64 y) {
      double left = format.read(x), right = format.read(y);
      return left < right ? 0 : left == right ? 1 : left > right ? 2 : 3;
    });
  s.allow({"rn", "rz", "rm", "rp", "ftz"});
  if (!s.modifiers[0].starts_with("r")) throw Invalid{"with no rounding mode, NVIDIA's compiler is free to fuse it"};
  if (name == "add") return arithmetic(s, [](double x, double y, double) { return x + y; });
  if (name == "sub") return arithmetic(s, [](double x, double y, double) { return x - y; });
  if (name == "mul") return arithmetic(s, [](double x, double y, double) { return x * y; });
  if (name == "div") return arithmetic(s, [](double x, double y, double) { return x / y; });
  if (name == "rcp") return arithmetic(s, [](double x, double, double) { return 1 / x; });
  if (name == "sqrt") return arithmetic(s, [](double x, double, double) { return std::sqrt(x); });
  if (name != "fma") return {};
  if (s.has("f32")) return arithmetic(s, [](float x, float y, float z) { return std::fma(x, y, z); });
  return arithmetic(s, [](double x, double y, double z) { return std::fma(x, y, z); });
}

}  // namespace ptx
