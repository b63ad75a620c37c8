#include "tiercel/model/weights/layout.h"

#include <gtest/gtest.h>

#include <array>
#include <numeric>

#include "model/model_folder.h"
#include "support/expect_error.h"
#include "tiercel/model/lora.h"
#include "tiercel/model/weights/block_stream.h"
#include "tiercel/model/weights/carried_tensors.h"

namespace tiercel::testing {
namespace {

using Sizes = std::vector<int64_t>;

TensorSpec fused(Role role, int64_t rows) {
  return {.id = {role}, .shape = {rows, 2}, .module = "fused", .turns = 3};
}

TEST(Layout, TheTensorsOfAModuleTakeTurns) {
  const std::vector<TensorSpec> tensors{fused(Role("wide"), 6), fused(Role("narrow"), 3)};
  const FileLayout layout(tensors);
  ASSERT_EQ(layout.tensors().size(), 1);
  EXPECT_EQ(layout.tensors()[0].shape, (Sizes{9, 2}));

  const TempFolder folder;
  const FileMatrix matrix{std::make_shared<const File>(File::create(folder.path() / "values")), 0,
                          DType::f32, 2};
  BlockStream stream;
  for (const TensorSpec& tensor : tensors) {
    std::vector<float> values(tensor.shape.rows * 2);
    std::iota(values.begin(), values.end(), tensor.shape.rows == 6 ? 0.0F : 100.0F);
    ASSERT_TRUE(stream.write(matrix, layout.locate(tensor.whole())[0].parts, values));
  }
  std::vector<float> stored(18);
  matrix.file->read_at(0, std::as_writable_bytes(std::span(stored)));
  EXPECT_EQ(stored, (std::vector<float>{0, 1, 2, 3, 100, 101, 4, 5, 6, 7, 102, 103, 8, 9, 10, 11,
                                        104, 105}));
  std::vector<float> column(4);
  ASSERT_TRUE(stream.read(matrix, layout.locate({tensors[0].id, {1, 5}, {1, 2}})[0].parts, column));
  EXPECT_EQ(column, (std::vector<float>{3, 5, 7, 9}));

  const std::vector<TensorSpec> factors{factor_of(tensors[0], Factor::b, 4),
                                        factor_of(tensors[1], Factor::b, 4)};
  EXPECT_EQ(FileLayout(factors).locate({factors[1].id, {1, 2}, {0, 4}})[0].parts[0].rows.begin, 5);
}

TEST(Layout, NamesAndShapesFollowHowPyTorchHoldsATensor) {
  const FileLayout layout(std::vector<TensorSpec>{
      {.id = {Role("decay")},
       .shape = {5, 1},
       .is_vector = true,
       .module = "mixer.A_log",
       .holding = Holding::attribute},
      {.id = {Role("first")}, .shape = {5, 4}, .module = "conv", .holding = Holding::filters},
      {.id = {Role("second")}, .shape = {2, 4}, .module = "conv", .holding = Holding::filters}});
  EXPECT_EQ(layout.tensors()[0].name, "mixer.A_log");
  EXPECT_EQ(layout.tensors()[0].shape, Sizes{5});
  EXPECT_EQ(layout.tensors()[1].name, "conv.weight");
  EXPECT_EQ(layout.tensors()[1].shape, (Sizes{7, 1, 4}));
  EXPECT_EQ(layout.tensors()[1].size(), 28);
}

/// Too large for one window: its lines lie far apart, close together, or are too long for it.
TEST(Layout, ATransposedStackPassesThroughItsWindowInAnyOrder) {
  for (const Transposition form :
       {Transposition{2101, 75, 200'000}, {19, 5003, 200'000}, {3, 211, 400}}) {
    const auto [lines, length, window_bytes] = form;
    const TempFolder folder;
    const auto file = std::make_shared<const File>(File::create(folder.path() / "values"));
    std::vector<float> stored(lines * length + 2, -1);
    file->write_at(0, std::as_bytes(std::span(stored)));
    const FileMatrix matrix{file, sizeof(float), DType::f32, length, form};
    std::vector<float> values(lines * length);
    std::iota(values.begin(), values.end(), 0.0F);
    BlockStream stream;
    for (const Range rows : {Range{1, lines}, Range{0, 1}}) {
      ASSERT_TRUE(
          stream.write(matrix, std::array{StoredBlock{rows, {0, length}}},
                       std::span(values).subspan(rows.begin * length, rows.size() * length)));
    }
    stream.flush();

    file->read_at(0, std::as_writable_bytes(std::span(stored)));
    int64_t misplaced = 0;
    for (int64_t index = 0; index < lines * length; ++index) {
      misplaced += stored[1 + index] == values[index % lines * length + index / lines] ? 0 : 1;
    }
    EXPECT_EQ(misplaced, 0) << lines;
    EXPECT_EQ(stored.front() + stored.back(), -2);
    std::vector<float> read(values.size());
    ASSERT_TRUE(BlockStream().read(matrix, std::array{StoredBlock{{0, lines}, {0, length}}}, read));
    EXPECT_TRUE(read == values) << lines;
  }
}

std::string text_of(const Content& content) {
  std::string text(content.bytes, '\0');
  content.read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

/// A tiny Llama whose file has other tensors too.
class Carrying : public ::testing::Test {
 protected:
  Carrying() {
    config.unused_modules = {"mtp", "layers.1.extra"};
    std::vector<ListedTensor> tensors =
        listed(FileLayout(tensors_of(config)).tensors(), DType::f32);
    std::string data(parameter_count(config) * sizeof(float), '\0');
    for (const auto& [tensor, bytes] : others) {
      tensors.push_back(tensor);
      data += bytes;
    }
    write_text(folder.path() / kSingleFileName, safetensors_header(tensors) + data);
  }

  std::unique_ptr<ModelWriter> create(std::shared_ptr<const CarriedTensors> carried) const {
    return create_model_folder(config, {.source = folder.path(),
                                        .target = out.path(),
                                        .shard_bytes = 1000,
                                        .carried = std::move(carried)});
  }

  void finish_and_check(ModelWriter& writer) const {
    for (const TensorSpec& tensor : tensors_of(config)) {
      writer.write(tensor.whole(), std::vector<float>(tensor.shape.rows * tensor.shape.cols, 1));
    }
    writer.commit();
    const SafetensorsEntries saved = read_safetensors_folder(out.path());
    for (const auto& [tensor, bytes] : others) {
      const SafetensorsEntry& entry = saved.at(tensor.name);
      EXPECT_EQ(entry.dtype_name, tensor.dtype_name);
      EXPECT_EQ(entry.shape, tensor.shape);
      EXPECT_TRUE(text_of(content_of(entry)) == bytes) << tensor.name;
    }
    EXPECT_EQ(saved.at("mtp.steps").bytes.begin % 8, 0);
  }

  ModelFolder folder{kTinyLlama};
  TempFolder out;
  ModelConfig config = folder.config();
  std::vector<std::pair<ListedTensor, std::string>> others{
      {{"model.layers.1.extra.weight", "U8", {1, 1, 3, 100'001}, 300'003},
       std::string(300'000, 'x') + "end"},
      {{"mtp.\"mask\"", "BOOL", {3}, 3}, "abc"},
      {{"mtp.none", "F32", {0, 2}, 0}, ""},
      {{"mtp.steps", "I64", {}, 8}, "12345678"}};
};

TEST_F(Carrying, UnusedTensorsOutlastTheirFileAndASecondAttempt) {
  const auto writer = create(open_weights(folder.path(), config)->carried());
  std::filesystem::remove(folder.path() / kSingleFileName);
  writer->start_again(DType::f16);
  finish_and_check(*writer);
}

TEST_F(Carrying, ACheckpointsCopyIsEnough) {
  const TempFolder checkpoint;
  const auto companions = create(open_weights(folder.path(), config)->carried())->companions();
  write_file(checkpoint.path() / kCarriedFileName, companions.at(std::string(kCarriedFileName)));
  finish_and_check(*create(read_carried_file(checkpoint.path())));
}

TEST_F(Carrying, AModuleIsMatchedByItsWholeName) {
  config.unused_modules = {"mt", "layers.1.extra"};
  EXPECT_TRUE(fails_with<UserError>("unexpected tensor mtp.",
                                    [&] { open_weights(folder.path(), config); }));
}

}  // namespace
}  // namespace tiercel::testing
