#include "tiercel/model/weights/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "tiercel/core/error.h"
#include "tiercel/core/json_object.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

/// A file is this many bytes of header length, the JSON header, and the tensors.
constexpr int64_t kLengthBytes = 8;
/// Of a header or an index. A hundred thousand experts' tensors take 12 MiB.
constexpr int64_t kMostListBytes = 32 * kMiB;

constexpr std::array<std::pair<DType, std::string_view>, 3> kDTypeNames = {
    {{DType::f32, "F32"}, {DType::bf16, "BF16"}, {DType::f16, "F16"}}};

[[noreturn]] void refuse_damaged(const File& file, std::string_view fault) {
  throw UserError("{} is {}. Download or save it again.", file.path().string(), fault);
}

std::string read_text(const File& file, int64_t offset, int64_t size) {
  std::string text(size, '\0');
  file.read_at(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string read_header(const File& file) {
  if (file.size() <= kLengthBytes) refuse_damaged(file, "truncated: it has no header");
  const std::string start = read_text(file, 0, std::min<int64_t>(file.size(), 64));
  if (start.starts_with("version https://git-lfs")) {
    throw UserError("{} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.",
                    file.path().string());
  }
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (start[kLengthBytes] != '{') refuse_damaged(file, "not a safetensors file");
  if (length > kMostListBytes) {
    refuse_damaged(file, fmt::format("damaged: its header claims {} bytes, and the limit is {}",
                                     length, format_bytes(kMostListBytes)));
  }
  if (std::cmp_greater(length, file.size() - kLengthBytes)) {
    refuse_damaged(file, "truncated: it ends within its header");
  }
  return read_text(file, kLengthBytes, static_cast<int64_t>(length));
}

bool fills_its_bytes(const SafetensorsEntry& entry, DType dtype) {
  int64_t bytes = size_of(dtype);
  for (const int64_t size : entry.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) return false;
  }
  return bytes == entry.bytes.size();
}

SafetensorsEntry read_entry(const JsonObject& fields, int64_t data_offset) {
  SafetensorsEntry entry{.dtype_name = fields.text("dtype"), .shape = fields.sizes("shape")};
  const std::vector<int64_t> offsets = fields.sizes("data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    fields.refuse("data_offsets", "which is no range of bytes. Download or save the file again.");
  }
  entry.bytes = Range{offsets[0], offsets[1]}.shifted(data_offset);
  for (const auto& [dtype, name] : kDTypeNames) {
    if (name == entry.dtype_name) entry.dtype = dtype;
  }
  if (entry.dtype && !fills_its_bytes(entry, *entry.dtype)) {
    fields.refuse("shape", fmt::format("which does not match its {} bytes of {}. Download or save "
                                       "the file again.",
                                       entry.bytes.size(), entry.dtype_name));
  }
  return entry;
}

/// The format demands that the tensors cover the rest of the file exactly.
void check_coverage(const File& file, const SafetensorsEntries& entries, int64_t data_offset) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> extents;
  for (const auto& [name, entry] : entries) {
    extents.emplace_back(entry.bytes.begin, entry.bytes.end, name);
  }
  std::sort(extents.begin(), extents.end());
  int64_t covered = data_offset;
  for (const auto& [begin, end, name] : extents) {
    if (begin != covered) {
      refuse_damaged(file, fmt::format("inconsistent: tensor {} {}", printable(name),
                                       begin < covered ? "overlaps another" : "follows a gap"));
    }
    covered = end;
  }
  if (covered != file.size()) {
    refuse_damaged(file, fmt::format("{}: it has {} bytes, and its header describes {}",
                                     covered > file.size() ? "truncated" : "inconsistent",
                                     file.size(), covered));
  }
}

JsonObject read_index_file(const fs::path& path) {
  const File file = File::open(path);
  if (file.size() <= kMaxJsonBytes) return JsonObject::read(path);
  if (file.size() > kMostListBytes) {
    throw UserError("{} is {}, and the limit is {}. Check that it is the right file.",
                    path.string(), format_bytes(file.size()), format_bytes(kMostListBytes));
  }
  return JsonObject::parse(read_text(file, 0, file.size()), path);
}

SafetensorsEntries read_shards(const fs::path& index_path) {
  const std::map<std::string, std::string> index = read_safetensors_index(index_path);
  std::set<std::string> shards;
  for (const auto& [name, shard] : index) shards.insert(shard);

  SafetensorsEntries entries;
  for (const std::string& shard : shards) {
    const fs::path path = index_path.parent_path() / shard;
    if (std::error_code error; !fs::exists(path, error) && !error) {
      throw UserError("{} lists {}, which is missing. Download or copy the whole model again.",
                      index_path.string(), printable(shard));
    }
    SafetensorsEntries found = read_safetensors_file(path);
    entries.merge(found);
    if (!found.empty()) {
      throw UserError("{} repeats tensor {} of another shard. Download or save the model again.",
                      path.string(), printable(found.begin()->first));
    }
  }
  for (const auto& [name, shard] : index) {
    if (!entries.contains(name)) {
      throw UserError("{} puts tensor {} in {}, which lacks it. Download or save the model again.",
                      index_path.string(), printable(name), printable(shard));
    }
  }
  return entries;
}

std::string json_text(const std::string& text) { return nlohmann::json(text).dump(); }

/// A dangling link counts, so that the error names it.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

}  // namespace

SafetensorsEntries read_safetensors_file(const fs::path& path) {
  const auto file = std::make_shared<const File>(File::open(path));
  const std::string text = read_header(*file);
  const JsonObject header = JsonObject::parse(text, path);
  const int64_t data_offset = kLengthBytes + std::ssize(text);
  SafetensorsEntries entries;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    entries[name] = read_entry(header.object(name), data_offset);
    entries[name].file = file;
  }
  check_coverage(*file, entries, data_offset);
  return entries;
}

std::map<std::string, std::string> read_safetensors_index(const fs::path& path) {
  const JsonObject weight_map = read_index_file(path).object("weight_map");
  std::map<std::string, std::string> index;
  for (const std::string& name : weight_map.keys()) {
    const std::string shard = weight_map.text(name);
    if (shard.find_first_of(std::string_view("/\0", 2)) != std::string::npos ||
        !shard.ends_with(".safetensors")) {
      weight_map.refuse(name, "but must name a .safetensors file in the same folder.");
    }
    index[name] = shard;
  }
  return index;
}

SafetensorsEntries read_safetensors_folder(const fs::path& folder) {
  if (is_present(folder / kSingleFileName)) return read_safetensors_file(folder / kSingleFileName);
  if (is_present(folder / kIndexFileName)) return read_shards(folder / kIndexFileName);
  if (is_present(folder / "pytorch_model.bin") ||
      is_present(folder / "pytorch_model.bin.index.json")) {
    throw UserError(
        "{} has its weights only as pytorch_model.bin, a pickle that Tiercel does not read. Load "
        "the model in transformers and call save_pretrained, which writes safetensors.",
        folder.string());
  }
  throw UserError(
      "{} has neither {} nor {}. Add the weights, or pass --from-scratch to start from random "
      "ones.",
      folder.string(), kSingleFileName, kIndexFileName);
}

JsonObject read_safetensors_metadata(const fs::path& path) {
  return JsonObject::parse(read_header(File::open(path)), path).object("__metadata__");
}

std::vector<ListedTensor> listed(std::span<const StoredTensor> tensors, DType dtype) {
  const auto* named = std::find_if(kDTypeNames.begin(), kDTypeNames.end(),
                                   [&](const auto& pair) { return pair.first == dtype; });
  TIERCEL_ASSERT(named != kDTypeNames.end());
  std::vector<ListedTensor> list;
  for (const StoredTensor& tensor : tensors) {
    list.push_back(
        {tensor.name, std::string(named->second), tensor.shape, tensor.size() * size_of(dtype)});
  }
  return list;
}

std::vector<ListedTensor> listed(const SafetensorsEntries& entries) {
  std::vector<ListedTensor> list;
  for (const auto& [name, entry] : entries) {
    list.push_back({name, entry.dtype_name, entry.shape, entry.bytes.size()});
  }
  return list;
}

std::string safetensors_header(std::span<const ListedTensor> tensors,
                               const std::map<std::string, std::string>& metadata) {
  std::string header(kLengthBytes, '\0');
  header += R"({"__metadata__":{"format":"pt")";
  for (const auto& [key, text] : metadata) {
    header += fmt::format(",{}:{}", json_text(key), json_text(text));
  }
  header += '}';
  int64_t offset = 0;
  for (const ListedTensor& tensor : tensors) {
    header += fmt::format(R"(,{}:{{"dtype":{},"shape":[{}],"data_offsets":[{},{}]}})",
                          json_text(tensor.name), json_text(tensor.dtype_name),
                          fmt::join(tensor.shape, ","), offset, offset + tensor.bytes);
    offset += tensor.bytes;
  }
  header += '}';
  header.resize(round_up(std::ssize(header), 8),
                ' ');  // Aligns the tensors for those who map them.
  const uint64_t length = header.size() - kLengthBytes;
  std::memcpy(header.data(), &length, kLengthBytes);
  return header;
}

std::string safetensors_index(const std::map<std::string, std::string>& shards,
                              int64_t total_bytes) {
  nlohmann::json index;
  index["metadata"]["total_size"] = total_bytes;
  index["weight_map"] = shards;
  return index.dump(2) + "\n";
}

}  // namespace tiercel
