#include "tiercel/model/weights/exported_config.h"

#include <nlohmann/json.hpp>

#include "tiercel/core/json_object.h"

namespace tiercel {
namespace {

using Json = nlohmann::json;

const char* torch_name(DType dtype) {
  if (dtype == DType::f32) return "float32";
  return dtype == DType::bf16 ? "bfloat16" : "float16";
}

}  // namespace

std::string exported_config(const std::filesystem::path& source, const ModelConfig& config,
                            DType dtype) {
  Json output = JsonObject::read(source / "config.json").value();
  output["architectures"] = Json::array({std::string(config.architecture)});
  output["dtype"] = torch_name(dtype);
  output["torch_dtype"] = torch_name(dtype);
  output["tie_word_embeddings"] = config.tied_embeddings;
  for (const auto& [key, value] : config.spelled_out) output[key] = Json::parse(value);
  return output.dump(2) + "\n";
}

}  // namespace tiercel
