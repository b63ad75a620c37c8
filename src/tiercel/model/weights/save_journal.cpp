#include "tiercel/model/weights/save_journal.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <nlohmann/json.hpp>
#include <ranges>

#include "tiercel/core/error.h"
#include "tiercel/core/file.h"
#include "tiercel/core/folder.h"
#include "tiercel/core/hash.h"
#include "tiercel/core/interruption.h"
#include "tiercel/core/json_object.h"
#include "tiercel/core/stopwatch.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kJournalName = ".journal";
constexpr std::string_view kJournalDraftName = ".journal-draft";
constexpr int64_t kJournalVersion = 1;
constexpr double kLiveSaveSeconds = 10;
constexpr int64_t kMarkSamples = 4;
constexpr int64_t kMarkSampleBytes = 4096;

struct Journal {
  std::vector<std::string> keys;
  std::vector<std::string> removed;
  std::vector<std::string> moved;
};

/// Unlike `exists`, it does not take a failing disk for an absent file.
bool has_entry(const fs::path& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) == 0) return true;
  if (errno == ENOENT || errno == ENOTDIR) return false;
  throw RunError("cannot examine {}: {}", path.string(), system_message(errno));
}

void remove_entry(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (error) throw RunError("cannot remove {}: {}", path.string(), error.message());
}

/// Tells files of weights apart by a few samples, and survives a copy. Empty for any other file.
std::string mark_of(const fs::path& path) {
  std::error_code absent;
  if (path.extension() != ".safetensors" || !fs::is_regular_file(path, absent)) return "";
  const File file = File::open(path);
  const int64_t size = file.size();
  std::vector<std::byte> sample(std::min(size, kMarkSampleBytes));
  uint64_t hash = size;
  for (int64_t index = 1; index <= kMarkSamples; ++index) {
    file.read_at((size - std::ssize(sample)) * index / kMarkSamples, sample);
    for (const std::byte byte : sample) hash = mix_bits(hash, static_cast<uint64_t>(byte));
  }
  return fmt::format("{:016x}", hash);
}

/// Each step is harmless when it is repeated, since a file that has arrived is no longer staged.
void replay(const fs::path& target, const Journal& journal) {
  const fs::path staging = target / kStagingName;
  const auto is_key = [&](const std::string& name) {
    return std::ranges::count(journal.keys, name) > 0;
  };
  const auto move = [&](const std::string& name) {
    if (!has_entry(staging / name)) return;
    if (std::error_code unknown; fs::is_directory(staging / name, unknown)) {
      remove_entry(target / name);
    }
    move_into_place(staging / name, target / name);
  };
  sync_folder(staging);

  for (const std::string& name : journal.keys) {
    const bool has_arrived =
        std::ranges::count(journal.moved, name) > 0 && !has_entry(staging / name);
    if (has_arrived || !has_entry(target / name)) continue;
    remove_entry(target / name);
    sync_folder(target);
  }
  for (const std::string& name : journal.removed) remove_entry(target / name);
  for (const std::string& name : journal.moved) {
    if (!is_key(name)) move(name);
  }
  for (const std::string& name : journal.keys | std::views::reverse) {
    if (!has_entry(staging / name)) continue;
    sync_folder(target);
    move(name);
  }
  sync_folder(target);

  // Another process may have emptied the folders meanwhile.
  for (const std::string& name : journal.moved) {
    if (!has_entry(target / name)) throw RunError("{} has vanished", (target / name).string());
  }
  remove_entry(staging / kJournalName);
  sync_folder(staging);
}

/// A folder may come from a stranger, whose journal must not reach outside it.
std::vector<std::string> plain_names(const JsonObject& stored, std::string_view key) {
  const std::vector<std::string> names = stored.texts(key);
  for (const std::string& name : names) {
    if (name.empty() || name.starts_with('.') ||
        name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      stored.refuse(key, "but must name files of this folder.");
    }
  }
  return names;
}

/// Weights that somebody has put in the folder since must be neither replaced nor mixed with ours.
void require_as_left(const fs::path& target, const Journal& journal, const JsonObject& stored) {
  const fs::path staging = target / kStagingName;
  const auto require = [](bool is_as_left, const fs::path& path) {
    if (!is_as_left) throw UserError("{} has changed since.", path.string());
  };
  const auto require_old = [&](const std::string& name) {
    const std::string mark = mark_of(target / name);
    require(mark.empty() || mark == stored.object("old").text(name, ""), target / name);
  };
  std::ranges::for_each(journal.removed, require_old);
  for (const std::string& name : journal.moved) {
    const bool is_staged = has_entry(staging / name);
    const fs::path path = (is_staged ? staging : target) / name;
    require(has_entry(path) && mark_of(path) == stored.object("new").text(name, ""), path);
    if (is_staged) require_old(name);
  }
}

FinishedSave replay_stored(const fs::path& target) {
  const JsonObject stored = JsonObject::read(target / kStagingName / kJournalName);
  stored.integer("version", kJournalVersion, kJournalVersion);
  const Journal journal{plain_names(stored, "keys"), plain_names(stored, "removed"),
                        plain_names(stored, "moved")};
  require_as_left(target, journal, stored);
  replay(target, journal);
  rmdir((target / kStagingName).c_str());
  return stored.flag("in_place", false) ? FinishedSave::in_place : FinishedSave::elsewhere;
}

/// The lock ends with its process. A file system that has no locks goes without it.
bool locks_journal(int descriptor) {
  return flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

std::string journal_text(const fs::path& target, const Journal& journal, bool in_place) {
  nlohmann::json stored{{"version", kJournalVersion},     {"in_place", in_place},
                        {"keys", journal.keys},           {"removed", journal.removed},
                        {"moved", journal.moved},         {"old", nlohmann::json::object()},
                        {"new", nlohmann::json::object()}};
  for (const std::string& name : journal.removed) stored["old"][name] = mark_of(target / name);
  for (const std::string& name : journal.moved) {
    stored["old"][name] = mark_of(target / name);
    stored["new"][name] = mark_of(target / kStagingName / name);
  }
  return stored.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace

void commit_staged_files(const fs::path& target, const Replacement& replacement) {
  const fs::path staging = target / kStagingName;
  Journal journal{.keys = replacement.keys};
  for (const fs::directory_entry& entry : fs::directory_iterator(staging)) {
    // NFS, for one, leaves hidden files.
    if (entry.path().filename().string().starts_with('.')) continue;
    if (entry.is_directory()) sync_folder(entry);
    journal.moved.push_back(entry.path().filename());
  }
  std::ranges::sort(journal.moved);
  for (const std::string& name : replacement.removed) {
    if (name.starts_with('.') || std::ranges::binary_search(journal.moved, name)) continue;
    if (has_entry(target / name)) journal.removed.push_back(name);
  }

  const File draft = File::create(staging / kJournalDraftName);
  locks_journal(draft.descriptor());
  draft.append(journal_text(target, journal, replacement.in_place));
  draft.sync();
  sync_folder(staging);
  sync_folder(target);
  move_into_place(staging / kJournalDraftName, staging / kJournalName);
  replay(target, journal);
}

bool has_recorded_save(const fs::path& folder) {
  std::error_code absent;
  return is_directory(symlink_status(folder / kStagingName, absent)) &&
         is_regular_file(symlink_status(folder / kStagingName / kJournalName, absent));
}

FinishedSave finish_recorded_save(const fs::path& folder) {
  const fs::path staging = folder / kStagingName;
  const auto unwritable = [&](const std::string& cause) {
    return UserError(
        "a save in {} was cut off, and cannot be finished: {} Nothing is lost. Make the folder "
        "writable, or copy all of it, with its hidden {}, and name the copy.",
        folder.string(), as_sentence(cause), kStagingName);
  };
  for (const Stopwatch watch; !folder.empty() && has_recorded_save(folder);) {
    // For writing, since NFS shares no other kind of lock between hosts.
    const std::unique_ptr<FILE, int (*)(FILE*)> journal(
        std::fopen((staging / kJournalName).c_str(), "r+e"), &std::fclose);
    if (!journal && errno != ENOENT) throw unwritable(system_message(errno));
    try {
      if (journal && locks_journal(fileno(journal.get()))) {
        return has_recorded_save(folder) ? replay_stored(folder) : FinishedSave::none;
      }
    } catch (const RunError& error) {
      throw unwritable(error.what());
    } catch (const UserError& error) {
      throw UserError(
          "a save in {} was cut off, and cannot be finished: {} Mend that, or remove {} to give up "
          "the model that was being saved.",
          folder.string(), as_sentence(error.what()), staging.string());
    }
    if (watch.seconds() > kLiveSaveSeconds) {
      throw UserError("another run is writing a model to {}. Wait for it.", folder.string());
    }
    sleep_interruptibly(std::chrono::milliseconds(20));
  }
  return FinishedSave::none;
}

}  // namespace tiercel
