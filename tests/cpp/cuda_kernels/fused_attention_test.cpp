#include "tiercel/backend/cuda/fused_attention.h"

#include "cuda/operands.h"
#include "cuda_kernels/documented_cudnn.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/core/units.h"

namespace tiercel::testing {
namespace {

using namespace cuda;
using ::testing::IsSubstring;

/// The least scratch memory in which a pass is cut into tiles of at least this length.
int64_t room_for_tile(const SdpaShape& whole, int64_t tile) {
  int64_t bytes = kMiB;
  while (piece_shapes(whole, bytes).empty() || piece_shapes(whole, bytes)[0].tile < tile) {
    bytes += 1024;
  }
  return bytes;
}

class FusedAttentionTest : public ::testing::Test {
 protected:
  /// Scratch memory starts as `filling`, which is NaNs unless it is given.
  bool run(const Attention& operands, const AttentionGradients& gradients, int64_t bytes,
           std::byte filling = std::byte{0xFF}) {
    std::vector<std::byte> scratch(bytes, filling);
    return FusedAttention(cudnn_, nullptr).try_run(operands, gradients, scratch);
  }

  void run_in_tiles(const AttentionOperands& operands, int64_t tile,
                    std::byte filling = std::byte{0xFF}) {
    for (const AttentionGradients& gradients : {AttentionGradients{}, operands.gradients}) {
      const int64_t bytes = room_for_tile(*sdpa_shape(operands.forward, gradients), tile);
      ASSERT_TRUE(run(operands.forward, gradients, bytes, filling));
    }
  }

  DocumentedCudnn cudnn_;
};

TEST_F(FusedAttentionTest, PiecesOfAnySizeGiveTheAttentionOfTheCpu) {
  constexpr int64_t kScratchBytes = 4 * kMiB;
  const AttentionCase shapes[] = {
      {.rows = 4, .head_dim = 8},
      {.head_dim = 8, .group_size = 3, .window = 20},
      {.rows = 3, .head_dim = 16, .key_heads = 1, .longest_document = 70},
      {.head_dim = 8, .key_heads = 4, .group_size = 2, .window = 9, .longest_document = 40}};
  for (const AttentionCase& shape : shapes) {
    for (const int64_t heads_that_fit : {100, 4, 3}) {
      cudnn_.head_bytes = kScratchBytes / (heads_that_fit + 1) + 1;
      Tensors tensors;
      const AttentionOperands operands = tensors.attention(shape);
      ASSERT_TRUE(run(operands.forward, {}, kScratchBytes));
      ASSERT_TRUE(run(operands.forward, operands.gradients, kScratchBytes));
      expect_like_cpu(operands, shape);
    }
  }
}

TEST_F(FusedAttentionTest, TilesGiveTheAttentionOfTheCpu) {
  for (const int64_t longest_document : {0, 1, 150, 900}) {
    for (const int64_t window : {0, 1, 2, 129, 130, 300}) {
      SCOPED_TRACE(::testing::Message()
                   << "documents " << longest_document << ", window " << window);
      const AttentionCase shape{.rows = 1,
                                .row_length = 640,
                                .head_dim = 8,
                                .key_heads = window == 0 ? 2 : 1,
                                .group_size = 2,
                                .window = window,
                                .longest_document = longest_document};
      Tensors tensors;
      const AttentionOperands operands = tensors.attention(shape);
      run_in_tiles(operands, window % 100 == 0 ? 256 : 128);
      expect_like_cpu(operands, shape);
    }
  }
}

TEST_F(FusedAttentionTest, TheBackwardPassTakesWhatSinksHaveChanged) {
  const AttentionCase shape{
      .rows = 1, .row_length = 256, .head_dim = 8, .window = 130, .longest_document = 900};
  Tensors tensors;
  Tensors twins;
  const AttentionOperands fused = tensors.attention(shape);
  const AttentionOperands plain = twins.attention(shape);
  const Tensor sinks = tensors.normal(DType::f32, 1, plain.forward.log_sums.rows);
  const auto cpu = make_cpu_backend({});
  const auto run_tiled = [&](const AttentionGradients& gradients) {
    return run(fused.forward, gradients, room_for_tile(*sdpa_shape(fused.forward, gradients), 128));
  };
  ASSERT_TRUE(run_tiled({}));
  cpu->attention(plain.forward);
  for (const Attention& done : {fused.forward, plain.forward}) {
    cpu->add_sinks({sinks, done.out, done.log_sums});
  }
  ASSERT_TRUE(run_tiled(fused.gradients));
  cpu->attention_backward(plain.forward, plain.gradients);
  for (size_t i = 0; i < plain.results().size(); ++i) {
    EXPECT_TRUE(agree(fused.results()[i], plain.results()[i], 2e-2F)) << "result " << i;
  }
}

TEST_F(FusedAttentionTest, RowsAndHeadsOfOnePieceHaveDocumentsOfTheirOwn) {
  const AttentionCase shape{.rows = 3, .row_length = 2176, .head_dim = 8, .longest_document = 1500};
  Tensors tensors;
  const AttentionOperands operands = tensors.attention(shape);
  const SdpaShape piece =
      piece_shapes(*sdpa_shape(operands.forward, operands.gradients), 32 * kMiB)[0];
  ASSERT_TRUE(piece.is_tiled() && piece.rows == 3 && piece.key_heads == 2);
  ASSERT_TRUE(run(operands.forward, {}, 32 * kMiB));
  ASSERT_TRUE(run(operands.forward, operands.gradients, 32 * kMiB));
  expect_like_cpu(operands, shape);
}

TEST_F(FusedAttentionTest, RecomputingGivesTheSameBitsWhateverMemoryHeld) {
  Tensors tensors;
  const AttentionOperands operands =
      tensors.attention({.row_length = 512, .head_dim = 8, .longest_document = 500});
  run_in_tiles(operands, 128);
  std::vector<std::vector<float>> first;
  for (const Tensor result : operands.results()) first.push_back(values_of(result));
  run_in_tiles(operands, 128, std::byte{0x41});
  for (size_t i = 0; i < first.size(); ++i)
    EXPECT_TRUE(values_of(operands.results()[i]) == first[i]);
}

TEST_F(FusedAttentionTest, TilesThatNoDocumentJoinsCostOneBlock) {
  constexpr int64_t kTile = 512;
  Tensors tensors;
  const AttentionCase shape{
      .rows = 1, .row_length = 4 * kTile, .head_dim = 8, .key_heads = 1, .longest_document = 100};
  const Attention operands = tensors.attention(shape).forward;
  ASSERT_TRUE(run(operands, {}, room_for_tile(*sdpa_shape(operands, {}), kTile)));
  // Four tiles on the diagonal, three pairs of neighbours, and three pairs further apart.
  EXPECT_LE(cudnn_.scores_computed, 4 * kTile * (kTile + 1) / 2 + 3 * 128 * kTile + 3 * 128 * 128);
}

TEST_F(FusedAttentionTest, AsksForAGraphOnceWhateverTheAnswer) {
  enum Answer : uint8_t { kBuilt, kDeclined, kTooLarge };
  std::vector<std::byte> scratch(4 * kMiB);
  for (const Answer answer : {kBuilt, kDeclined, kTooLarge}) {
    DocumentedCudnn cudnn;
    cudnn.declines = [&](const SdpaShape&) { return answer == kDeclined; };
    cudnn.head_bytes = answer == kTooLarge ? std::ssize(scratch) : 0;
    FusedAttention fused(cudnn, nullptr);
    Tensors tensors;
    for (int call = 0; call < 2; ++call) {
      const Attention operands =
          tensors.attention({.rows = 1, .head_dim = 8, .key_heads = 1}).forward;
      EXPECT_EQ(fused.try_run(operands, {}, scratch), answer == kBuilt);
    }
    EXPECT_EQ(cudnn.graphs_asked_for, 1);
  }
}

TEST_F(FusedAttentionTest, SaysWhatCudnnDeclines) {
  const FusedAttention fused(cudnn_, nullptr);
  const auto words = [&] { return fused.describe({DType::bf16, 16384, 128}, {24 * kGiB}); };
  EXPECT_PRED_FORMAT2(IsSubstring, "cuDNN as documented, in tiles of 2048 tokens", words());
  cudnn_.declines = [](const SdpaShape& shape) { return shape.uses(kQueryCounts); };
  EXPECT_PRED_FORMAT2(
      IsSubstring,
      "slower kernel: cuDNN as documented has no repeatable backward pass for packed rows",
      words());
  cudnn_.declines = [](const SdpaShape&) { return true; };
  EXPECT_PRED_FORMAT2(IsSubstring, "for these rows", words());
}

TEST(AttentionPlan, LeavesTheRestToOurKernel) {
  Tensors tensors;
  EXPECT_TRUE(sdpa_shape(tensors.attention({}).forward, {}));
  for (const AttentionCase& shape : {AttentionCase{.row_length = 100},
                                     {.head_dim = 12},
                                     {.head_dim = 192},
                                     {.head_dim = 512},
                                     {.misalignment = 1}}) {
    EXPECT_FALSE(sdpa_shape(tensors.attention(shape).forward, {}));
  }
  Attention split_group = tensors.attention({.group_size = 2}).forward;
  split_group.q.cols -= split_group.head_dim;
  EXPECT_FALSE(sdpa_shape(split_group, {}));
  Attention capped = tensors.attention({}).forward;
  capped.cap = 50;
  EXPECT_FALSE(sdpa_shape(capped, {}));
}

TEST(AttentionPlan, NamesWhatStandsInCudnnsWay) {
  const std::pair<Workload, const char*> cases[] = {
      {{DType::f32, 1024, 64}, "--precision bf16"},
      {{DType::bf16, 1088, 64}, "--seq-len that is a multiple of 128"},
      {{DType::bf16, 1024, 256}, "up to 128"},
      {{.row_length = 1024, .head_dim = 64, .caps_scores = true}, "caps its scores"},
      {{.row_length = 1024, .head_dim = 64, .splits_groups = true}, "--grid"}};
  for (const auto& [workload, reason] : cases) {
    EXPECT_PRED_FORMAT2(IsSubstring, reason, describe_gpu_attention(workload, {80 * kGiB}));
    EXPECT_EQ(attention_scratch_bytes(workload, {80 * kGiB}), 0) << reason;
  }
}

TEST_F(FusedAttentionTest, TakesHeadsOf256OnHopper) {
  const FusedAttention fused(cudnn_, nullptr);
  constexpr AttentionGpu kHopper{80 * kGiB, true};
  EXPECT_PRED_FORMAT2(IsSubstring, "takes each row whole",
                      fused.describe({DType::bf16, 1024, 256}, kHopper));
  const Workload mixed{.row_length = 1024, .head_dim = 512, .head_shapes = {{256, 1}, {512, 1}}};
  EXPECT_PRED_FORMAT2(IsSubstring, "only the narrower layers", fused.describe(mixed, kHopper));

  const AttentionCase shape{.rows = 1, .row_length = 128, .head_dim = 256, .key_heads = 1};
  Tensors tensors;
  const AttentionOperands operands = tensors.attention(shape);
  run_in_tiles(operands, 128);
  expect_like_cpu(operands, shape);
}

TEST(AttentionPlan, ReservesForNarrowHeadsBesideWideOnes) {
  const int64_t narrow = attention_scratch_bytes({DType::bf16, 1024, 128}, {80 * kGiB});
  const Workload mixed{.row_length = 1024, .head_dim = 256, .head_shapes = {{128, 1}, {256, 1}}};
  EXPECT_GT(narrow, 0);
  EXPECT_EQ(attention_scratch_bytes(mixed, {80 * kGiB}), narrow);
}

TEST(AttentionPlan, RowsOfAnyLengthFitInLinearMemory) {
  for (const int64_t gpu_bytes : {4 * kGiB, 24 * kGiB, 80 * kGiB}) {
    for (const int64_t group_size : {1, 4, 16}) {
      for (const int64_t row_length : {128, 4096, 7808, 16384, 131072, 1 << 20}) {
        const Workload workload{
            .row_length = row_length, .head_dim = 128, .group_size = group_size};
        const int64_t bytes = attention_scratch_bytes(workload, {gpu_bytes});
        EXPECT_LE(bytes, std::max(gpu_bytes / 48, 80 * kMiB + row_length * 1024));
        SdpaShape whole = packed_shape(workload);
        whole.rows = 4;
        whole.key_heads = 8;
        whole.strides.fill(8 * (group_size + 2) * 128);
        for (int kind = 0; kind < 4; ++kind) {
          whole.masked = kind / 2 == 1;
          whole.backward = kind % 2 == 1;
          const std::vector<SdpaShape> pieces = piece_shapes(whole, bytes);
          ASSERT_FALSE(pieces.empty()) << row_length;
          EXPECT_GE(pieces[0].tile, std::min<int64_t>(row_length, 1024));
        }
      }
    }
  }
}

}  // namespace
}  // namespace tiercel::testing
