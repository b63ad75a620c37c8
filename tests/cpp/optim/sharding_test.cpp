#include <gtest/gtest.h>

#include <map>
#include <tuple>

#include "support/model_parts.h"
#include "tiercel/model/blocks/decoder.h"
#include "tiercel/optim/sharded_state.h"

namespace tiercel {
namespace {

ModelConfig awkward_model() {
  LlamaParts parts(0);
  parts.layers = 1;
  parts.model.hidden = 29;
  parts.model.vocabulary = 101;
  parts.model.max_positions = 13;
  parts.mlp.width = 37;
  parts.attention.heads = 9;
  parts.attention.kv_heads = 3;
  parts.attention.head_dim = 4;
  testing::make_like_gpt2(parts);
  testing::add_head_norms(parts);
  parts.mlp.gate = {.module = "gate", .bias = true};
  return parts.finish();
}

const ModelConfig kAwkward = awkward_model();

using Place = std::tuple<Role, bool, int64_t, int64_t>;

void count_owned(const Grid& grid, std::map<Place, int>& owners) {
  const Decoder decoder(kAwkward, grid);
  for (const Parameter& parameter : decoder.parameters()) {
    for (const TensorBlock& block : parameter.blocks_in(Sharding(parameter, grid).owned)) {
      for (int64_t row = block.rows.begin; row < block.rows.end; ++row) {
        for (int64_t col = block.cols.begin; col < block.cols.end; ++col) {
          ++owners[{block.tensor.role, block.tensor.bias, row, col}];
        }
      }
    }
  }
}

TEST(Sharding, EveryValueHasExactlyOneOwner) {
  for (const GridShape& shape :
       {GridShape{1, 1, 1, 1}, GridShape{2, 2, 2, 2}, GridShape{4, 3, 1, 1}, GridShape{9, 1, 3, 1},
        GridShape{1, 5, 2, 7}}) {
    std::map<Place, int> owners;
    for (int rank = 0; rank < Grid{shape}.ranks(); ++rank) count_owned({shape, rank}, owners);
    EXPECT_EQ(std::ssize(owners), parameter_count(kAwkward));
    EXPECT_TRUE(std::ranges::all_of(owners, [](const auto& entry) { return entry.second == 1; }));
  }
}

TEST(Sharding, RanksWithUnevenSharesHaveTheSameStages) {
  const GridShape shape{7, 4, 1, 1};
  const Decoder first(kAwkward, {shape, 0});
  for (int rank = 1; rank < Grid{shape}.ranks(); ++rank) {
    EXPECT_EQ(Decoder(kAwkward, {shape, rank}).stages(), first.stages());
  }
}

}  // namespace
}  // namespace tiercel
