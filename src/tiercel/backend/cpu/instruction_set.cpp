#include "tiercel/backend/cpu/instruction_set.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/backend/cpu/kernels.h"
#include "tiercel/backend/cpu/simd/targets.h"
#include "tiercel/core/error.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

// After our choice of targets.
#include <hwy/targets.h>

namespace tiercel {
namespace cpu {
namespace {

std::string lower_case(std::string_view text) {
  std::string lowered(text);
  for (char& letter : lowered) letter = static_cast<char>(std::tolower(letter & 0xFF));
  return lowered;
}

#if defined(__x86_64__)
/// Whether one of eax, ebx, ecx and edx has this bit, in a page of CPUID's extended features.
bool has_feature(unsigned page, size_t word, int bit) {
  std::array<unsigned, 4> words{};
  __get_cpuid_count(7, page, words.data(), &words[1], &words[2], &words[3]);
  return (words[word] >> bit & 1) != 0;
}

bool has_bf16_vectors() { return has_feature(1, 0, 5); }

/// Linux lets a process use the tiles only once it has asked, and refuses before version 5.16.
bool may_use_bf16_tiles() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return has_feature(0, 3, 22) && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#else
bool has_bf16_vectors() { return false; }
bool may_use_bf16_tiles() { return false; }
#endif

InstructionSet choose_instruction_set() {
  // Asked before any limit: in Highway 1.0 the question resets dispatch to the CPU's best target.
  int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
  const char* limit = std::getenv("TIERCEL_MAX_ISA");  // NOLINT(concurrency-mt-unsafe)
  if (limit != nullptr && limits_to_avx2(limit)) {
    constexpr int64_t kAboveAvx2 = HWY_AVX2 - 1;  // The better a target, the lower its bit.
    targets &= ~kAboveAvx2;
    hwy::DisableTargets(kAboveAvx2);
  }
  const int64_t best = targets & -targets;
  InstructionSet set{.name = lower_case(hwy::TargetName(best))};
  if (best < HWY_AVX2) {
    set.avx512 = true;
    set.bf16 = has_bf16_vectors();
    set.amx = set.bf16 && may_use_bf16_tiles();
    set.name = set.amx ? "amx" : (set.bf16 ? "avx512_bf16" : "avx512");
  }
  return set;
}

std::string read_model_name() {
  std::ifstream lines("/proc/cpuinfo");
  for (std::string line; std::getline(lines, line);) {
    const size_t colon = line.find(": ");
    if (colon == std::string::npos) continue;
    if (line.starts_with("model name")) return line.substr(colon + 2);
    if (line.starts_with("CPU part")) return "Arm part " + line.substr(colon + 2);
  }
  return "unknown CPU";
}

}  // namespace

bool limits_to_avx2(std::string_view max_isa) {
  if (max_isa.empty()) return false;
  if (lower_case(max_isa) == "avx2") return true;
  throw UserError(
      "TIERCEL_MAX_ISA is '{}', which is not a known limit. Set it to avx2, or unset it.", max_isa);
}

const InstructionSet& instruction_set() {
  static const InstructionSet set = choose_instruction_set();
  return set;
}

const Kernels& kernels() {
  static const Kernels installed = [] {
    instruction_set();
    Kernels table{};
    for (const auto install : {install_elements, install_pack, install_product, install_softmax}) {
      install(table);
    }
    return table;
  }();
  return installed;
}

}  // namespace cpu

CpuDescription describe_cpu() {
  const cpu::InstructionSet& set = cpu::instruction_set();
  return {
      .model_name = cpu::read_model_name(), .instruction_set = set.name, .native_bf16 = set.bf16};
}

}  // namespace tiercel
