#include "tiercel/model/weights/stored_factors.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tiercel/model/lora.h"

namespace tiercel {
namespace {

/// The matrices that PyTorch holds as one.
using ModuleMatrices = std::vector<TensorSpec>;

std::vector<ModuleMatrices> adaptable_modules_of(const ModelConfig& model) {
  std::vector<ModuleMatrices> modules;
  std::map<std::string, size_t> indices;
  for (const TensorSpec& matrix : adaptable_matrices_of(model)) {
    const auto [entry, is_new] = indices.emplace(matrix.module, modules.size());
    if (is_new) modules.emplace_back();
    modules[entry->second].push_back(matrix);
  }
  return modules;
}

class FactorFinder {
 public:
  FactorFinder(const SafetensorsEntries& entries, const ModelConfig& model,
               const StackSettings& stacks)
      : entries_(entries), model_(model), stacks_(stacks), found_{model.lora} {}

  /// `is_outer` says that no later stack has the same parent.
  void look_for(const ModuleMatrices& module, bool is_outer) {
    const TensorSpec& first = module.front();
    if (first.experts == 0) {
      const std::string released = released_name(stored_name(first), model_);
      if (!take_together(module, first.module)) take_together(module, parent_of(released));
    } else if (!take_apart(module, first.module) &&
               !take_apart(module, released_name(first.module, model_))) {
      look_in_wrappers(module, is_outer);
    }
  }

  StoredFactors finish() && {
    if (widest_ == 0) return std::move(found_);
    LoraConfig& lora = found_.lora;
    const double growth = static_cast<double>(widest_) / static_cast<double>(lora.rank);
    lora.alpha *= lora.rank_stabilized ? std::sqrt(growth) : growth;
    lora.rank = widest_;
    return std::move(found_);
  }

 private:
  /// Null if the file lacks it. It is the first expert's if they have names of their own.
  const SafetensorsEntry* entry_of(const TensorSpec& matrix, Factor factor) const {
    const TensorSpec part = factor_of(matrix, factor, 1);
    const auto entry =
        entries_.find(part.of_one_expert.empty() ? stored_name(part) : stored_name(part, 0));
    return entry == entries_.end() ? nullptr : &entry->second;
  }

  bool has_factor(const TensorSpec& matrix) const {
    return entry_of(matrix, Factor::a) != nullptr || entry_of(matrix, Factor::b) != nullptr;
  }

  static TensorSpec whole_in(TensorSpec matrix, std::string_view name) {
    matrix.module = name;
    matrix.of_one_expert = {};
    return matrix;
  }

  /// peft names a stack's factors after its parent, and tells two stacks apart by their nesting.
  /// Only its shape says which one a lone wrapper is for.
  void look_in_wrappers(const ModuleMatrices& module, bool is_outer) {
    const TensorSpec& first = module.front();
    const std::string outer(parent_of(first.module));
    const std::string inner = outer + std::string(kWrappedModule);
    if (has_factor(whole_in(first, inner))) {
      take_together(module, is_outer ? outer : inner);
      return;
    }
    const SafetensorsEntry* a = entry_of(whole_in(first, outer), Factor::a);
    const SafetensorsEntry* b = entry_of(whole_in(first, outer), Factor::b);
    int64_t outputs = 0;
    for (const TensorSpec& matrix : module) outputs += matrix.shape.rows / matrix.experts;
    if (a != nullptr && b != nullptr && a->shape.size() == 2 && b->shape.size() == 2 &&
        a->shape[1] == first.shape.cols && b->shape[0] == outputs) {
      take_together(module, outer);
    }
  }

  bool take_together(const ModuleMatrices& module, std::string_view name) {
    if (!has_factor(whole_in(module.front(), name))) return false;
    const LoraConfig own = stacks_.of(module.front().module, model_.lora);
    for (const TensorSpec& matrix : module) {
      found_.lora.targets.emplace(matrix.id.layer, matrix.id.role);
      const TensorSpec stored = whole_in(matrix, name);
      if (&matrix == &module.front()) add(matrix, stored, Factor::a, own, 0);
      add(matrix, stored, Factor::b, own, 0);
    }
    return true;
  }

  bool take_apart(const ModuleMatrices& module, const std::string& name) {
    const LoraConfig own = stacks_.of(module.front().module, model_.lora);
    int64_t used_ranks = 0;
    for (const TensorSpec& matrix : module) {
      TensorSpec stored = matrix;
      stored.module = name;
      stored.first_of_module = matrix.id.role;
      if (stored.of_one_expert.empty() || !has_factor(stored)) continue;
      add(matrix, stored, Factor::a, own, used_ranks);
      add(matrix, stored, Factor::b, own, used_ranks);
      used_ranks += own.rank;
    }
    if (used_ranks == 0) return false;
    for (const TensorSpec& matrix : module) {
      found_.lora.targets.emplace(matrix.id.layer, matrix.id.role);
    }
    return true;
  }

  void add(const TensorSpec& matrix, const TensorSpec& stored, Factor factor, const LoraConfig& own,
           int64_t first_rank) {
    found_.tensors.push_back(factor_of(stored, factor, own.rank));
    const bool is_rescaled = factor == Factor::b && own.scale() != model_.lora.scale();
    found_.parts[factor_of(matrix, factor, 1).id].push_back(
        {found_.tensors.back().id, Range{0, own.rank}.shifted(first_rank),
         is_rescaled ? own.scale() / model_.lora.scale() : 1});
    widest_ = std::max(widest_, first_rank + own.rank);
  }

  const SafetensorsEntries& entries_;
  const ModelConfig& model_;
  const StackSettings& stacks_;
  StoredFactors found_;
  int64_t widest_ = 0;
};

}  // namespace

StoredFactors find_factors(const SafetensorsEntries& entries, const ModelConfig& model,
                           const StackSettings& stacks) {
  const std::vector<ModuleMatrices> modules = adaptable_modules_of(model);
  FactorFinder finder(entries, model, stacks);
  for (size_t index = 0; index < modules.size(); ++index) {
    const auto parent = [&](size_t which) { return parent_of(modules[which].front().module); };
    finder.look_for(modules[index],
                    index + 1 == modules.size() || parent(index + 1) != parent(index));
  }
  return std::move(finder).finish();
}

}  // namespace tiercel
