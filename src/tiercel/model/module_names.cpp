#include "tiercel/model/module_names.h"

namespace tiercel {

std::string_view parent_of(std::string_view module) { return module.substr(0, module.rfind('.')); }

std::string_view last_parts(std::string_view module, int count) {
  std::string_view before = module;
  for (; count > 0; --count) {
    if (before.find('.') == std::string_view::npos) return module;
    before = parent_of(before);
  }
  return module.substr(before.size() + 1);
}

bool names_module(std::string_view name, std::string_view module) {
  if (!module.ends_with(name)) return false;
  module.remove_suffix(name.size());
  return module.empty() || module.ends_with('.');
}

std::string released_name(std::string_view name, const ModelConfig& config) {
  std::string released(name);
  for (const auto& [part, replacement] : config.released_names) {
    if (const size_t at = released.find(part); at != std::string::npos) {
      released.replace(at, part.size(), replacement);
    }
  }
  return released;
}

}  // namespace tiercel
