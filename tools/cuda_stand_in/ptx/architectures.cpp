// Which architecture introduced each instruction, from the "Target ISA notes" of the PTX manual. All are sm_70 or
// later.
#include "code.h"

namespace ptx {

int first_architecture(const Statement& statement) {
  const std::string& name = statement.name;
  bool has_bf16 = statement.has("bf16") || statement.has("bf16x2");
  bool has_f16 = statement.has("f16") || statement.has("f16x2");
  if (name == "cp" || name == "redux") return 80;
  if (name == "ldmatrix") return 75;
  if (name == "mma") return statement.has("m16n8k8") && has_f16 ? 75 : 80;
  if (name == "cvt") {
    if (statement.has("tf32")) return statement.has("rna") ? 80 : 90;
    if (has_bf16) return statement.has("f32") ? 80 : 90;
    return statement.has("f16x2") ? 80 : 0;
  }
  if (name == "min" || name == "max") return statement.has("NaN") || has_f16 || has_bf16 ? 80 : 0;
  if (has_bf16) return name == "fma" || name == "neg" || name == "abs" ? 80 : 90;
  return name == "tanh" || (name == "ex2" && has_f16) ? 75 : 0;
}

}  // namespace ptx
