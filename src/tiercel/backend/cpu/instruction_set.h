#pragma once

#include <string>
#include <string_view>

namespace tiercel::cpu {

/// What the kernels may use.
struct InstructionSet {
  std::string name;
  bool avx512 = false;
  bool bf16 = false;
  bool amx = false;
};

/// Whether a value of TIERCEL_MAX_ISA holds us to AVX2. Throws a UserError for an unknown one.
bool limits_to_avx2(std::string_view max_isa);

/// The first call applies TIERCEL_MAX_ISA to Highway, for the life of the process.
const InstructionSet& instruction_set();

}  // namespace tiercel::cpu
