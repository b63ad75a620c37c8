#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "model/model_folder.h"
#include "support/expect_error.h"
#include "tiercel/model/ends.h"
#include "tiercel/model/families/model_config.h"

namespace tiercel::testing {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

Names names_in(const fs::path& folder) {
  Names names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

/// Cuts every tensor at a random row and column, and shuffles the quarters.
std::vector<TensorBlock> random_blocks(const ModelConfig& config, std::mt19937& random) {
  std::vector<TensorBlock> blocks;
  for (const TensorSpec& tensor : tensors_of(config)) {
    const TensorShape shape = tensor.shape;
    const int64_t row = std::uniform_int_distribution<int64_t>(0, shape.rows)(random);
    const int64_t col = std::uniform_int_distribution<int64_t>(0, shape.cols)(random);
    for (const Range rows : {Range{0, row}, Range{row, shape.rows}}) {
      blocks.push_back({tensor.id, rows, {0, col}});
      blocks.push_back({tensor.id, rows, {col, shape.cols}});
    }
  }
  std::shuffle(blocks.begin(), blocks.end(), random);
  return blocks;
}

bool holds_seed(const fs::path& folder, uint64_t seed) {
  const ModelConfig config = read_model_config(folder);
  const TensorBlock block = tensor_named(config, "down", 1).whole();
  return read_block(*open_weights(folder, config, {}), block) ==
         read_block(*random_weights(config, seed), block);
}

void check_round_trip(const std::string& settings, DType dtype, std::mt19937& random) {
  const ModelFolder folder(settings);
  const ModelConfig config = folder.config();
  const auto original = random_weights(config, 1);
  const auto writer = create_model_folder(config, {folder.path(), folder.path(), dtype, 1 << 20});
  for (const TensorBlock& block : random_blocks(config, random)) {
    writer->write(block, read_block(*original, block));
  }
  writer->commit();
  const auto saved = folder.open();
  EXPECT_EQ(saved->dtype(), dtype);
  for (const TensorBlock& block : random_blocks(config, random)) {
    std::vector<float> expected = read_block(*original, block);
    if (dtype == DType::bf16) {
      for (float& value : expected) value = to_float(to_bfloat16(value));
    }
    ASSERT_TRUE(read_block(*saved, block) == expected) << settings;
  }
}

TEST(Writing, AnyRectanglesComeBackAsAnyOthers) {
  std::mt19937 random(1);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    check_round_trip(kTinyGpt2 + R"(, "n_embd": 381, "n_inner": 601)", dtype, random);
    check_round_trip(kTinyLlama + R"(, "model_type": "qwen3", "vocab_size": 30011)", dtype, random);
    // Rows longer than the buffers.
    check_round_trip(kTinyGpt2 + R"(, "n_embd": 3, "n_inner": 200003)", dtype, random);
    check_round_trip(kTinyLlama + R"(, "intermediate_size": 100003, "num_hidden_layers": 1)", dtype,
                     random);
  }
}

TEST(Writing, TheOldModelStaysUntilTheCommitAndLeavesNothingAfter) {
  const ModelFolder folder(kTinyLlama);
  const TempFolder out;
  const auto stage = [&](int64_t shard_bytes, uint64_t seed) {
    return folder.stage({.target = out.path(), .dtype = DType::f32, .shard_bytes = shard_bytes},
                        seed);
  };
  EXPECT_FALSE(holds_model(out.path()));
  stage(1000, 1)->commit();
  EXPECT_TRUE(holds_model(out.path()));
  write_text(out.path() / "notes.txt", "mine");
  const Names before = names_in(out.path());
  stage(1000, 2).reset();
  EXPECT_EQ(names_in(out.path()), before);

  const auto writer = stage(kGiB, 3);
  EXPECT_TRUE(holds_seed(out.path(), 1));
  writer->commit();
  EXPECT_TRUE(holds_seed(out.path(), 3));
  EXPECT_EQ(names_in(out.path()), (Names{"config.json", "model.safetensors", "notes.txt"}));

  stage(4000, 4)->commit();
  EXPECT_TRUE(holds_seed(out.path(), 4));
  EXPECT_EQ(names_in(out.path()), (Names{"config.json", "model-00001-of-00002.safetensors",
                                         "model-00002-of-00002.safetensors",
                                         "model.safetensors.index.json", "notes.txt"}));
}

TEST(Writing, CopiesTheTokenizerThroughLinksAndDropsTheOldOne) {
  const ModelFolder folder(kTinyLlama);
  write_text(folder.path() / "blob", "tokens");
  fs::create_symlink("blob", folder.path() / "tokenizer.json");
  fs::create_directory(folder.path() / "additional_chat_templates");
  write_text(folder.path() / "additional_chat_templates/tools.jinja", "template");
  const ModelFolder out(kTinyGpt2);
  write_text(out.path() / "chat_template.jinja", "of the old model");

  folder.stage({.target = out.path()})->commit();
  EXPECT_FALSE(fs::is_symlink(out.path() / "tokenizer.json"));
  out.stage({})->commit();  // Onto itself.
  EXPECT_EQ(read_text(out.path() / "tokenizer.json"), "tokens");
  EXPECT_EQ(read_text(out.path() / "additional_chat_templates/tools.jinja"), "template");
  EXPECT_FALSE(fs::exists(out.path() / "chat_template.jinja"));
}

TEST(Writing, ClearsUpAfterAKilledRunButNotALiveOne) {
  const ModelFolder folder(kTinyLlama);
  fs::create_directory(folder.path() / ".tiercel-partial");
  write_text(folder.path() / ".tiercel-partial/model-00001-of-00009.safetensors", "half");
  const auto writer = folder.stage({});
  EXPECT_TRUE(fails_with<UserError>("another run", [&] { folder.stage({}); }));
  writer->commit();
  EXPECT_EQ(names_in(folder.path()), (Names{"config.json", "model.safetensors"}));
}

TEST(Writing, RefusesWhatItCannotSaveAndLeavesNoFolder) {
  const ModelFolder folder(kTinyLlama);
  const fs::path out = folder.path() / "out";
  EXPECT_TRUE(fails_with<RunError>("--save-dtype", [&] {
    create_model_folder(folder.config(), {folder.path(), out, DType::f16})
        ->write({final_norm(), {0, 1}, {0, 1}}, std::vector<float>{70000});
  }));
  EXPECT_TRUE(fails_with<UserError>(
      "cannot write a model", [&] { folder.stage({.target = folder.path() / "config.json"}); }));
  EXPECT_FALSE(fs::exists(out));
}

}  // namespace
}  // namespace tiercel::testing
