#include "tiercel/machine/profile_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tiercel/core/json_object.h"

namespace tiercel {
namespace {

bool is_sound(const ProfileFile::Numbers& numbers) {
  return std::ranges::all_of(numbers, [](double number) { return number >= 0 && number < 1e18; });
}

ProfileFile::Entries entries_in(const std::string& text) {
  try {
    auto entries = JsonObject::parse(text, {}).value().at("entries").get<ProfileFile::Entries>();
    std::erase_if(entries, [](const auto& entry) { return !is_sound(entry.second); });
    return entries;
  } catch (const std::exception&) {
    return {};
  }
}

}  // namespace

ProfileFile::ProfileFile(const std::filesystem::path& folder, const std::string& machine)
    : file_(folder, kProfileCache, machine),
      machine_(machine),
      entries_(entries_in(file_.read())) {}

std::optional<ProfileFile::Numbers> ProfileFile::find(const std::string& key, size_t count) const {
  const auto found = entries_.find(key);
  if (found == entries_.end() || found->second.size() != count) return std::nullopt;
  return found->second;
}

bool ProfileFile::update(const std::function<void(Entries&)>& change) {
  return file_.update([&](const std::string& text) {
    entries_ = entries_in(text);
    change(entries_);
    const nlohmann::json content{
        {"version", kProfileCache.version}, {"machine", machine_}, {"entries", entries_}};
    return content.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  });
}

}  // namespace tiercel
