#include "tiercel/backend/tuning_file.h"

#include <fmt/core.h>

#include <utility>

namespace tiercel {
namespace {

/// Room for 20,000 shapes. A larger file is no longer added to.
constexpr int64_t kMostFileBytes = 1024 * 1024;

/// Only whole lines count, so damage costs no more than the lines that it touches.
std::optional<size_t> find_choice(std::string_view text, const std::string& key,
                                  std::span<const std::string_view> names) {
  std::optional<size_t> first;
  size_t first_offset = std::string_view::npos;
  for (size_t index = 0; index < names.size(); ++index) {
    const size_t offset = text.find(fmt::format("\n{} {}\n", key, names[index]));
    if (offset >= first_offset) continue;
    first = index;
    first_offset = offset;
  }
  return first;
}

}  // namespace

TuningFile::TuningFile(const std::filesystem::path& folder, std::string machine)
    : machine_(std::move(machine)), file_(folder, kMatmulCache, machine_) {}

std::optional<size_t> TuningFile::choose(const std::string& key,
                                         std::span<const std::string_view> names,
                                         const std::function<size_t()>& measure) const {
  if (const auto known = find_choice(file_.read(), key, names)) return known;
  file_.update([&](const std::string& text) -> std::optional<std::string> {
    if (find_choice(text, key, names) || std::ssize(text) >= kMostFileBytes) return std::nullopt;
    // The mark spoils a line that was cut short, which a bare newline might complete.
    const std::string lines =
        text.empty() ? "# " + machine_ + "\n" : text + (text.ends_with('\n') ? "" : "?\n");
    return lines + fmt::format("{} {}\n", key, names[measure()]);
  });
  return find_choice(file_.read(), key, names);
}

}  // namespace tiercel
