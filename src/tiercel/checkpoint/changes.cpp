#include "tiercel/checkpoint/changes.h"

#include <fmt/ranges.h>

#include "tiercel/core/json_object.h"

namespace tiercel {

std::map<std::string, std::string> stored_facts(const std::vector<Fact>& facts) {
  std::map<std::string, std::string> stored;
  for (const Fact& fact : facts) {
    if (fact.on_resume != OnResume::free) stored[fact.name] = fact.value;
  }
  return stored;
}

Changes::Changes(const std::map<std::string, std::string>& stored, const std::vector<Fact>& facts) {
  for (const Fact& fact : facts) {
    const auto found = stored.find(fact.name);
    const std::string before =
        found != stored.end() ? found->second : fact.if_not_stored.value_or(fact.value);
    const bool is_compared = fact.on_resume != OnResume::free && fact.on_resume != OnResume::kept;
    if (!is_compared || before == fact.value) continue;
    if (!fact.if_changed.empty()) explanation_ += ' ' + fact.if_changed;
    can_be_allowed_ &= fact.on_resume == OnResume::by_request;
    descriptions_.push_back(
        fact.name.starts_with("--")
            ? fmt::format("{} (was {}, is {})", fact.name, printable(before), fact.value)
            : fact.name);
  }
}

std::string Changes::list() const { return fmt::format("{}", fmt::join(descriptions_, ", ")); }

void Changes::refuse_unless(bool allowed, const std::filesystem::path& saved) const {
  if (empty() || (allowed && can_be_allowed_)) return;
  throw UserError("this run differs from the one in {} in {}.{} Give the same as before, or {}.",
                  saved.string(), list(), explanation_,
                  can_be_allowed_ ? "add --allow-changes to go on with the new values"
                                  : "start a new run in another --out. `tiercel export` makes a "
                                    "checkpoint into a model to start from");
}

}  // namespace tiercel
