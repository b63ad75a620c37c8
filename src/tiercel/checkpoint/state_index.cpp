#include "tiercel/checkpoint/state_index.h"

#include <fmt/ranges.h>

namespace tiercel {
namespace {

// These names are part of the format, and each list is in the order of its enumeration.
constexpr auto kArrayNames = std::to_array<std::string_view>(
    {"weights", "remainder", "first_moment", "second_moment", "scales"});
constexpr auto kDTypeNames =
    std::to_array<std::string_view>({"fp32", "bf16", "fp16", "fp64", "int32", "int16", "int8"});

constexpr int64_t kMostSide = int64_t{1} << 30;

std::string_view kind_of(TensorId tensor) {
  if (tensor.factor == Factor::token_rows) return "token_rows";
  if (tensor.factor != Factor::none) return tensor.factor == Factor::a ? "lora_a" : "lora_b";
  return tensor.bias ? "bias" : "weight";
}

std::vector<NamedBlock> read_blocks(const JsonObject& line, int64_t values) {
  const std::vector<std::string> tensors = line.texts("tensors");
  const std::vector<int64_t> bounds = line.sizes("blocks");
  if (bounds.size() != 4 * tensors.size()) line.refuse("blocks", "but needs four for each tensor.");
  std::vector<NamedBlock> blocks;
  for (const std::string& tensor : tensors) {
    const int64_t* own = &bounds[4 * blocks.size()];
    const NamedBlock block{tensor, {own[0], own[1]}, {own[2], own[3]}};
    if (block.rows.empty() || block.cols.empty() || block.rows.end > kMostSide ||
        block.cols.end > kMostSide || block.size() > values) {
      line.refuse("blocks", "which does not fit the shard.");
    }
    values -= block.size();
    blocks.push_back(block);
  }
  return blocks;
}

}  // namespace

Value array_of(const Shard& shard, StateArray array) {
  return std::array{shard.weights, shard.remainder, shard.first_moment, shard.second_moment,
                    shard.scales}[static_cast<size_t>(array)];
}

NamedBlock named(const TensorBlock& block) {
  const TensorId tensor = block.tensor;
  return {fmt::format("{}.{}.{}", tensor.layer, tensor.role.name, kind_of(tensor)), block.rows,
          block.cols};
}

std::vector<NamedBlock> blocks_of(const Parameter& parameter, const Shard& shard, Range values) {
  std::vector<NamedBlock> blocks;
  for (const TensorBlock& block : parameter.blocks_in(values.shifted(shard.sharding.owned.begin))) {
    blocks.push_back(named(block));
  }
  return blocks;
}

std::string format_stored_shard(const StoredShard& shard) {
  std::vector<std::string> tensors;
  std::vector<int64_t> bounds;
  for (const NamedBlock& block : shard.blocks) {
    tensors.push_back('"' + block.tensor + '"');
    bounds.insert(bounds.end(),
                  {block.rows.begin, block.rows.end, block.cols.begin, block.cols.end});
  }
  std::string line = fmt::format(R"({{"values":{},"tensors":[{}],"blocks":[{}])", shard.values,
                                 fmt::join(tensors, ","), fmt::join(bounds, ","));
  for (size_t index = 0; index < shard.arrays.size(); ++index) {
    if (const auto& array = shard.arrays[index]) {
      line += fmt::format(R"(,"{}":{{"dtype":"{}","at":{}}})", kArrayNames[index],
                          dtype_name(array->dtype), array->offset);
    }
  }
  return line + "}\n";
}

StoredShard parse_stored_shard(std::string_view text, int64_t data_bytes,
                               const std::filesystem::path& path) {
  const JsonObject line = JsonObject::parse(text, path);
  StoredShard shard{.values = line.integer("values", 1, data_bytes)};
  shard.blocks = read_blocks(line, shard.values);
  const auto read = [&](StateArray which, int64_t count, std::initializer_list<DType> dtypes) {
    const auto index = static_cast<size_t>(which);
    const JsonObject array = line.object(kArrayNames[index]);
    const DType dtype = read_dtype(array, "dtype", dtypes);
    shard.arrays[index] = {dtype, array.integer("at", 0, data_bytes - count * size_of(dtype))};
    return dtype;
  };
  if (read(StateArray::weights, shard.values, {DType::f32, DType::bf16}) == DType::bf16) {
    read(StateArray::remainder, shard.values, {DType::i16});
  }
  const DType moments =
      read(StateArray::first_moment, shard.values, {DType::f32, DType::bf16, DType::u8});
  read(StateArray::second_moment, shard.values, {moments});
  if (moments == DType::u8) {
    read(StateArray::scales, 2 * ceil_div(shard.values, kMomentBlockValues), {DType::f32});
  }
  return shard;
}

std::string state_file_name(int rank) { return fmt::format("state-{:05}.bin", rank); }

std::string_view dtype_name(DType dtype) { return kDTypeNames[static_cast<size_t>(dtype)]; }

DType read_dtype(const JsonObject& object, std::string_view key,
                 std::initializer_list<DType> allowed) {
  const std::string name = object.text(key);
  for (const DType dtype : allowed) {
    if (dtype_name(dtype) == name) return dtype;
  }
  object.refuse(key, "which is no type that can stand there.");
}

}  // namespace tiercel
