#include "tiercel/model/layers/decoder.h"

#include <algorithm>
#include <numeric>

#include "tiercel/model/layers/attention.h"
#include "tiercel/model/layers/mlp.h"

namespace tiercel {

int64_t most_parts(const ModelConfig& config, Axis axis) {
  if (axis == Axis::y) return config.hidden;
  return std::min({config.heads, config.kv_heads * config.head_dim, config.mlp, config.vocabulary,
                   config.max_positions});
}

Decoder::Decoder(const ModelConfig& config, const Grid& grid)
    : table_(config, grid), embedding_(table_), blocks_(make_blocks()), head_(table_, embedding_) {
  end_stage();
  if (!config.tied_embeddings) return;
  if (const auto rows = head_.projection().trained.parameter()) stages_.back().push_back(*rows);
  for (const Tile& tile : head_.projection().tiles) stages_.back().push_back(tile.parameter);
}

std::vector<ResidualBlock> Decoder::make_blocks() {
  end_stage();
  std::vector<ResidualBlock> blocks;
  for (int layer = 0; layer < static_cast<int>(config().layers.size()); ++layer) {
    for (const auto make_block : {make_attention_block, make_mlp_block}) {
      blocks.push_back(make_block(table_, layer));
      end_stage();
    }
  }
  return blocks;
}

void Decoder::end_stage() {
  const ParameterId first = stages_.empty() ? 0 : stages_.back().back() + 1;
  std::vector<ParameterId>& stage = stages_.emplace_back(parameters().size() - first);
  std::iota(stage.begin(), stage.end(), first);
}

}  // namespace tiercel
