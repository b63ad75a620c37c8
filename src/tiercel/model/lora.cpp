#include "tiercel/model/lora.h"

#include <algorithm>
#include <cmath>

#include "tiercel/model/ends.h"

namespace tiercel {
namespace {

std::vector<TensorSpec> adapter_tensors_of(const ModelConfig& config) {
  std::vector<TensorSpec> tensors = factors_of(config);
  std::ranges::move(token_rows_of(config), std::back_inserter(tensors));
  return tensors;
}

}  // namespace

std::vector<TensorSpec> factors_of(const ModelConfig& config) {
  std::vector<TensorSpec> factors;
  for (TensorSpec& matrix : adaptable_matrices_of(config)) {
    if (!is_adapted(config, matrix.id)) continue;
    const bool opens_module = matrix.id.role == matrix.first_of_module;
    // peft wraps the module that holds the stacks, once for each. The first is the innermost.
    if (matrix.experts > 0) matrix.module = std::string(parent_of(matrix.module));
    if (matrix.experts > 0 && opens_module) {
      for (TensorSpec& earlier : factors) {
        if (earlier.experts > 0 && earlier.module.starts_with(matrix.module))
          earlier.module += kWrappedModule;
      }
    }
    if (opens_module) factors.push_back(factor_of(matrix, Factor::a, config.lora.rank));
    factors.push_back(factor_of(matrix, Factor::b, config.lora.rank));
  }
  return factors;
}

std::vector<TensorSpec> token_rows_of(const ModelConfig& config) {
  std::vector<TensorSpec> tensors;
  for (const TensorSpec& table : adaptable_tensors_of(config, Adaptation::token_rows)) {
    const int64_t rows = std::ssize(trained_tokens_of(config, table.id));
    if (rows == 0) continue;
    tensors.push_back(
        {.id = {.role = table.id.role, .factor = Factor::token_rows},
         .shape = {rows, table.shape.cols},
         .initial = table.initial,
         .module = table.id == token_table() ? table.module : std::string(kPyTorchHead),
         .first_of_module = table.first_of_module});
  }
  return tensors;
}

bool is_adapted(const ModelConfig& config, TensorId tensor) {
  return !tensor.bias && config.lora.targets.contains({tensor.layer, tensor.role});
}

TensorSpec factor_of(const TensorSpec& matrix, Factor factor, int64_t rank) {
  TensorSpec part{.id = {.role = matrix.id.role, .layer = matrix.id.layer, .factor = factor},
                  .shape = {matrix.shape.rows, rank},
                  .module = matrix.module,
                  .first_of_module = matrix.first_of_module,
                  .turns = factor == Factor::b ? matrix.turns : 1,
                  .experts = matrix.experts,
                  .chosen_experts = matrix.chosen_experts,
                  .of_one_expert = matrix.of_one_expert};
  if (factor == Factor::b) return part;
  const int64_t inputs = matrix.shape.cols;
  part.id.role = matrix.first_of_module;
  part.shape = {std::max<int64_t>(matrix.experts, 1) * rank, inputs};
  part.initial = {InitialValues::Kind::uniform, 1 / std::sqrt(static_cast<float>(inputs))};
  return part;
}

std::vector<TensorSpec> all_tensors_of(const ModelConfig& config) {
  std::vector<TensorSpec> tensors = tensors_of(config);
  std::ranges::move(adapter_tensors_of(config), std::back_inserter(tensors));
  return tensors;
}

std::vector<TensorSpec> trained_tensors_of(const ModelConfig& config) {
  return config.frozen ? adapter_tensors_of(config) : all_tensors_of(config);
}

int64_t trained_parameter_count(const ModelConfig& config) {
  return value_count(trained_tensors_of(config));
}

int64_t adapter_parameter_count(const ModelConfig& config) {
  return value_count(adapter_tensors_of(config));
}

std::vector<TensorSpec> adaptable_tensors_of(const ModelConfig& config, Adaptation adaptation) {
  std::vector<TensorSpec> tensors = tensors_of(config);
  std::erase_if(tensors, [&](const TensorSpec& tensor) { return tensor.adaptation != adaptation; });
  return tensors;
}

std::vector<TensorSpec> adaptable_matrices_of(const ModelConfig& config) {
  std::vector<TensorSpec> tensors = tensors_of(config);
  std::erase_if(tensors, [](const TensorSpec& tensor) {
    return tensor.adaptation != Adaptation::low_rank &&
           tensor.adaptation != Adaptation::low_rank_if_named;
  });
  return tensors;
}

}  // namespace tiercel
