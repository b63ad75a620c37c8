#pragma once

#include <memory>
#include <string>

#include "tiercel/backend/backend.h"

namespace tiercel {

struct CpuOptions {
  int threads = 1;
  /// For tests: takes the paths of a CPU with AVX512-BF16 and no AMX on any CPU with AVX-512, by
  /// emulating those instructions where it lacks them.
  bool emulate_native_bf16 = false;
};

/// What the back end runs on, after any limit from TIERCEL_MAX_ISA.
struct CpuDescription {
  std::string model_name;
  std::string instruction_set;
  bool native_bf16 = false;
};

CpuDescription describe_cpu();

std::unique_ptr<Backend> make_cpu_backend(const CpuOptions& options);

}  // namespace tiercel
