#include "tiercel/machine/profile_file.h"

#include <dirent.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>

#include "tiercel/core/error.h"
#include "tiercel/core/file.h"
#include "tiercel/core/machine_cache.h"
#include "tiercel/model/json_object.h"

namespace tiercel {
namespace {

constexpr int kFormatVersion = 2;

std::string file_name(const std::string& machine) {
  return machine_cache_stem("profile", kFormatVersion, machine) + ".json";
}

bool is_sound(const ProfileFile::Numbers& numbers) {
  return std::ranges::all_of(numbers, [](double number) { return number >= 0 && number < 1e18; });
}

}  // namespace

ProfileFile::ProfileFile(const std::filesystem::path& folder, const std::string& machine)
    : path_(folder.empty() ? folder : folder / file_name(machine)), machine_(machine) {
  read();
}

std::optional<ProfileFile::Numbers> ProfileFile::find(const std::string& key, size_t count) const {
  const auto found = entries_.find(key);
  if (found == entries_.end() || found->second.size() != count) return std::nullopt;
  return found->second;
}

void ProfileFile::read() {
  entries_.clear();
  if (path_.empty()) return;
  try {
    entries_ = JsonObject::read(path_).value().at("entries").get<Entries>();
  } catch (const std::exception&) {
    return;
  }
  std::erase_if(entries_, [](const auto& entry) { return !is_sound(entry.second); });
}

bool ProfileFile::update(const std::function<void(Entries&)>& change) {
  if (path_.empty()) return false;
  std::error_code error;
  create_directories(path_.parent_path(), error);
  const auto close_folder = [](DIR* folder) { closedir(folder); };
  const std::unique_ptr<DIR, decltype(close_folder)> folder(opendir(path_.parent_path().c_str()));
  if (!folder) return false;
  await_lock(dirfd(folder.get()));  // Without locks, another process's entries may be lost.
  read();
  change(entries_);
  const nlohmann::json content{
      {"version", kFormatVersion}, {"machine", machine_}, {"entries", entries_}};
  const std::filesystem::path fresh = fmt::format("{}.{}", path_.string(), getpid());
  try {
    File::create(fresh).append(
        content.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
    rename(fresh, path_);
    return true;
  } catch (const std::runtime_error&) {
    remove(fresh, error);
    return false;
  }
}

}  // namespace tiercel
