#pragma once

#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "support/model_parts.h"
#include "support/temp_folder.h"
#include "tiercel/model/families/model_config.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel::testing {

/// Settings to put between the braces of a config.json. A key given again overrides them.
inline const std::string kTinyGpt2 =
    R"("model_type": "gpt2", "n_embd": 6, "n_head": 3, "n_layer": 2, "n_positions": 5,
       "vocab_size": 11)";
inline const std::string kTinyLlama =
    R"("model_type": "llama", "hidden_size": 12, "intermediate_size": 7, "num_hidden_layers": 2,
       "num_attention_heads": 3, "num_key_value_heads": 1, "vocab_size": 11)";

inline std::string read_text(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void write_text(const std::filesystem::path& path, std::string_view text) {
  std::ofstream(path, std::ios::binary) << text;
}

inline std::vector<float> read_block(WeightSource& source, const TensorBlock& block) {
  std::vector<float> values(block.rows.size() * block.cols.size());
  source.read(block, values);
  return values;
}

/// A temporary folder with a config.json.
class ModelFolder : public TempFolder {
 public:
  explicit ModelFolder(const std::string& settings) { configure(settings); }

  void configure(const std::string& settings) const {
    write_text(path() / "config.json", "{" + settings + "}");
  }
  ModelConfig config() const { return read_model_config(path()); }
  std::unique_ptr<WeightSource> open() const { return open_weights(path(), config(), {}); }

  /// A writer that has been given the random weights of `seed`, and awaits its commit.
  std::unique_ptr<ModelWriter> stage(ModelFolderOptions options, uint64_t seed = 0) const {
    options.source = path();
    if (options.target.empty()) options.target = path();
    const ModelConfig model = config();
    const auto source = random_weights(model, seed);
    auto writer = create_model_folder(model, options);
    for (const TensorSpec& tensor : tensors_of(model)) {
      writer->write(tensor.whole(), read_block(*source, tensor.whole()));
    }
    return writer;
  }
};

}  // namespace tiercel::testing
