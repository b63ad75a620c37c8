#include "tiercel/device/cuda_libraries.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <filesystem>
#include <string_view>
#include <utility>

namespace tiercel {
namespace {

constexpr std::pair<std::string_view, std::string_view> kNvidiaProducts[] = {
    {"libcublas", "cuBLAS"}, {"libcudnn", "cuDNN"}, {"libnccl", "NCCL"}, {"libnvrtc", "NVRTC"}};

std::string describe_absence(std::string_view file) {
  for (const auto& [prefix, product] : kNvidiaProducts) {
    if (!file.starts_with(prefix)) continue;
    return fmt::format(
        "{} of NVIDIA's {} is missing. Add its folder to LD_LIBRARY_PATH, or get the libraries of "
        "CUDA 13 with `pip install 'tiercel[cuda]'`",
        file, product);
  }
  return fmt::format(
      "{}, which the CUDA module needs, is missing. Install it, or add its folder to "
      "LD_LIBRARY_PATH",
      file);
}

/// Prefers the copy beside the library that has `function`, since the two must be of one version.
std::string load_beside(void* function, const std::string& file) {
  Dl_info owner{};
  dladdr(function, &owner);
  const auto beside = std::filesystem::path(owner.dli_fname).replace_filename(file);
  std::error_code ignored;
  const ModuleEntry late =
      load_library(exists(beside, ignored) ? beside.string() : file, RTLD_LOCAL);
  if (late.library != nullptr) return {};
  std::string missing = explain_missing_library(late);
  if (!missing.empty()) return missing;
  return fmt::format("{} could not be loaded ({}). Install it again", file, late.failure);
}

std::string dotted_version(size_t code) {
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

}  // namespace

std::string explain_missing_library(const ModuleEntry& module) {
  // The system's words start with a file: its path if it was found, and its bare name if not.
  const std::string file = module.failure.substr(0, module.failure.find(": "));
  if (module.library != nullptr || file.find('/') != std::string::npos) return {};
  return describe_absence(file);
}

std::string load_late_libraries(const ModuleEntry& module) {
  // NVRTC 13.0 does not look beside itself for these. Without them it compiles nothing for cuDNN.
  if (void* nvrtc_version = dlsym(module.library, "nvrtcVersion")) {
    int major = 0;
    int minor = 0;
    reinterpret_cast<int (*)(int*, int*)>(nvrtc_version)(&major, &minor);
    std::string failure =
        load_beside(nvrtc_version, fmt::format("libnvrtc-builtins.so.{}.{}", major, minor));
    if (!failure.empty()) return failure;
  }
  // Without this one, the first call of cuDNN aborts the process.
  void* cudnn_version = dlsym(module.library, "cudnnGetVersion");
  return cudnn_version == nullptr ? "" : load_beside(cudnn_version, "libcudnn_graph.so.9");
}

std::map<std::string, std::string> library_versions(const ModuleEntry& module) {
  std::map<std::string, std::string> versions;
  for (const auto& [product, name] :
       {std::pair{"cuBLAS", "cublasLtGetVersion"}, std::pair{"cuDNN", "cudnnGetVersion"}}) {
    if (void* function = dlsym(module.library, name)) {
      versions[product] = dotted_version(reinterpret_cast<size_t (*)()>(function)());
    }
  }
  if (void* function = dlsym(module.library, "ncclGetVersion")) {
    int code = 0;
    reinterpret_cast<int (*)(int*)>(function)(&code);
    versions["NCCL"] = dotted_version(code);
  }
  return versions;
}

}  // namespace tiercel
