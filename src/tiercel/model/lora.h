#pragma once

#include <string_view>
#include <vector>

#include "tiercel/model/lora_targets.h"
#include "tiercel/model/module_names.h"
#include "tiercel/model/tensors.h"

// peft adapts modules, and a module is a stored matrix: GPT-2's c_attn is one module, whose
// queries, keys and values share an A and have a part of its B each.

namespace tiercel {

inline constexpr int64_t kMostLoraRank = 1024;
inline constexpr double kMostLoraAlpha = 1e6;

/// What PyTorch, and so peft, calls the head. HeadConfig::module is its name in a model's files.
inline constexpr std::string_view kPyTorchHead = "lm_head";
/// After the name of a module that peft has wrapped once more.
inline constexpr std::string_view kWrappedModule = ".base_layer";

bool is_adapted(const ModelConfig& config, TensorId tensor);

/// The A or the B of a matrix, as peft initializes it. A module's A goes by its first matrix.
/// A stack of experts has an A and a B for each expert, one after the other.
TensorSpec factor_of(const TensorSpec& matrix, Factor factor, int64_t rank);

/// The factors of `config.lora`, by their modules in peft.
std::vector<TensorSpec> factors_of(const ModelConfig& config);
/// The trained tokens' rows.
std::vector<TensorSpec> token_rows_of(const ModelConfig& config);
/// The model's tensors, and then the adapters' factors and the trained tokens' rows.
std::vector<TensorSpec> all_tensors_of(const ModelConfig& config);
/// What training changes, each once: the adapters' factors, and the model unless it is frozen.
std::vector<TensorSpec> trained_tensors_of(const ModelConfig& config);
int64_t trained_parameter_count(const ModelConfig& config);
int64_t adapter_parameter_count(const ModelConfig& config);

/// The tensors that may have this kind of adapter.
std::vector<TensorSpec> adaptable_tensors_of(const ModelConfig& config, Adaptation adaptation);
/// Those that may have an A and a B, with the routers.
std::vector<TensorSpec> adaptable_matrices_of(const ModelConfig& config);

}  // namespace tiercel
