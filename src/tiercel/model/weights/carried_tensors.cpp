#include "tiercel/model/weights/carried_tensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <utility>
#include <vector>

#include "tiercel/core/json_object.h"

namespace tiercel {
namespace {

constexpr const char* kPrefixKey = "prefix";
constexpr const char* kHeadKey = "head";
constexpr const char* kWideKey = "wide_vectors";  ///< Their names, with spaces between.
// These two are there only if they hold.
constexpr const char* kReleasedKey = "released_names";
constexpr const char* kOneByOneKey = "experts_one_by_one";

Content joined_content(std::span<const Content> parts) {
  auto by_end = std::make_shared<std::map<int64_t, Content>>();
  int64_t bytes = 0;
  for (const Content& part : parts) {
    if (part.bytes > 0) by_end->emplace(bytes += part.bytes, part);
  }
  return {bytes, [by_end](int64_t offset, std::span<std::byte> into) {
            for (auto next = by_end->upper_bound(offset); !into.empty(); ++next) {
              const auto& [end, part] = *next;
              const int64_t count = std::min(end - offset, std::ssize(into));
              part.read(offset - (end - part.bytes), into.first(count));
              into = into.subspan(count);
              offset += count;
            }
          }};
}

}  // namespace

StoredNames usual_names(const ModelConfig& config) {
  const auto may_lie_apart = [](const TensorSpec& tensor) { return !tensor.of_one_expert.empty(); };
  return {.prefix = std::string(config.prefix),
          .head = std::string(config.head.module),
          .released = !config.released_names.empty(),
          .one_by_one = std::ranges::any_of(tensors_of(config), may_lie_apart)};
}

Content content_of(const SafetensorsEntry& entry) {
  return {entry.bytes.size(),
          [file = entry.file, first = entry.bytes.begin](
              int64_t offset, std::span<std::byte> into) { file->read_at(first + offset, into); }};
}

Content carried_file(const CarriedTensors& carried, std::span<const Content> bytes) {
  std::map<std::string, std::string> metadata{
      {kPrefixKey, carried.names.prefix},
      {kHeadKey, carried.names.head},
      {kWideKey, fmt::format("{}", fmt::join(carried.wide_vectors, " "))}};
  if (carried.names.released) metadata[kReleasedKey] = "true";
  if (carried.names.one_by_one) metadata[kOneByOneKey] = "true";
  std::vector<Content> parts{text_content(safetensors_header(listed(carried.tensors), metadata))};
  parts.insert(parts.end(), bytes.begin(), bytes.end());
  return joined_content(parts);
}

std::shared_ptr<const CarriedTensors> read_carried_file(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kCarriedFileName;
  if (!exists(path)) return nullptr;
  const JsonObject metadata = read_safetensors_metadata(path);
  CarriedTensors carried{{metadata.text(kPrefixKey), metadata.text(kHeadKey),
                          metadata.has(kReleasedKey), metadata.has(kOneByOneKey)},
                         read_safetensors_file(path)};
  std::istringstream wide(metadata.text(kWideKey));
  for (std::string name; wide >> name;) carried.wide_vectors.insert(name);
  return std::make_shared<const CarriedTensors>(std::move(carried));
}

}  // namespace tiercel
