#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "tiercel/job/same_job.h"

namespace tiercel {

/// The facts that a checkpoint keeps, by name.
std::map<std::string, std::string> stored_facts(const std::vector<Fact>& facts);

/// How a run differs from the one that it continues. A fact that only one of them knows is no
/// change unless it has `if_not_stored`, so releases may add facts.
class Changes {
 public:
  Changes(const std::map<std::string, std::string>& stored, const std::vector<Fact>& facts);

  bool empty() const { return descriptions_.empty(); }
  std::string list() const;
  /// Throws a UserError that names them all, unless they are `allowed` and a run can take them.
  void refuse_unless(bool allowed, const std::filesystem::path& saved) const;

 private:
  std::vector<std::string> descriptions_;
  std::string explanation_;
  bool can_be_allowed_ = true;
};

}  // namespace tiercel
