#include "tiercel/model/weights/shard_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <numeric>
#include <string>
#include <utility>

#include "tiercel/core/error.h"
#include "tiercel/core/units.h"

namespace tiercel {
namespace {

/// The bytes of one value. A tensor must start at a multiple of that for those who map it.
int64_t value_bytes_of(const ListedTensor& tensor) {
  int64_t bytes = tensor.bytes;
  for (const int64_t size : tensor.shape) bytes /= std::max<int64_t>(size, 1);
  return bytes;
}

/// The indices of each shard's tensors, those with the widest values first.
std::vector<std::vector<size_t>> cut_into_shards(std::span<const ListedTensor> tensors,
                                                 int64_t shard_bytes) {
  std::vector<std::vector<size_t>> shards;
  int64_t bytes = 0;
  for (size_t index = 0; index < tensors.size(); ++index) {
    bytes += tensors[index].bytes;
    if (shards.empty() || bytes > shard_bytes) {
      shards.emplace_back();
      bytes = tensors[index].bytes;
    }
    shards.back().push_back(index);
  }
  for (std::vector<size_t>& shard : shards) {
    std::ranges::sort(
        shard, {}, [&](size_t index) { return std::pair(-value_bytes_of(tensors[index]), index); });
  }
  return shards;
}

/// Finds a disk that is too small before any work is spent, where the file system can tell.
void reserve(const File& file, int64_t bytes, const std::filesystem::path& target,
             int64_t model_bytes) {
  std::error_code unknown;
  const bool fits = std::cmp_less_equal(bytes, space(target, unknown).available) || unknown;
  if (fits && fallocate(file.descriptor(), 0, 0, bytes) == 0) return;
  const auto is_full = [] { return errno == ENOSPC || errno == EDQUOT || errno == EFBIG; };
  // A TransposingWindow reads what it is about to write, so the file needs its size in any case.
  if (fits && !is_full() && (ftruncate(file.descriptor(), bytes) == 0 || !is_full())) return;
  throw UserError(
      "{} has no room for the model's {} ({}). Free some space, or choose another disk.",
      target.string(), format_bytes(model_bytes), system_message(fits ? errno : ENOSPC));
}

}  // namespace

ShardFiles stage_shard_files(const StagingFolder& staging, std::span<const ListedTensor> tensors,
                             const ShardOptions& options) {
  const int64_t model_bytes = std::transform_reduce(tensors.begin(), tensors.end(), int64_t{0},
                                                    std::plus(), std::mem_fn(&ListedTensor::bytes));
  const auto shards = cut_into_shards(tensors, options.shard_bytes);
  ShardFiles staged{.places = std::vector<SafetensorsEntry>(tensors.size())};
  std::map<std::string, std::string> shard_of;
  for (const std::vector<size_t>& shard : shards) {
    const std::string name = shards.size() == 1
                                 ? std::string(options.single_name)
                                 : fmt::format("model-{:05}-of-{:05}.safetensors",
                                               staged.files.size() + 1, shards.size());
    const auto file = std::make_shared<const File>(File::create(staging.path() / name));
    staged.files.push_back(file);
    std::vector<ListedTensor> members;
    for (const size_t index : shard) members.push_back(tensors[index]);
    const std::string header = safetensors_header(members);
    int64_t offset = std::ssize(header);
    for (const size_t index : shard) {
      staged.places[index] = {.file = file, .bytes = {offset, offset + tensors[index].bytes}};
      offset += tensors[index].bytes;
      shard_of[tensors[index].name] = name;
    }
    reserve(*file, offset, options.target, model_bytes);
    file->append(header);
  }
  if (shards.size() > 1) staging.write(kIndexFileName, safetensors_index(shard_of, model_bytes));
  return staged;
}

}  // namespace tiercel
