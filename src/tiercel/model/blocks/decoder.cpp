#include "tiercel/model/blocks/decoder.h"

#include <numeric>
#include <utility>

namespace tiercel {

Decoder::Decoder(const ModelConfig& config, const Grid& grid)
    : Decoder(config, grid, Assembly{ParameterTable(config, grid)}) {}

Decoder::Decoder(const ModelConfig& config, const Grid& grid, Assembly&& assembly)
    : config_(config),
      grid_(grid),
      embedding_(assembly.parameters),
      blocks_(make_blocks(assembly)),
      head_(assembly.parameters, embedding_),
      parameters_(assembly.parameters.all()),
      rotary_(std::move(assembly.rotary)),
      cache_(std::move(assembly.cache)) {
  end_stage(assembly);
  if (!config.tied_embeddings) return;
  if (const auto rows = head_.projection().trained.parameter()) stages_.back().push_back(*rows);
  for (const Tile& tile : head_.projection().tiles) stages_.back().push_back(tile.parameter);
}

std::vector<ResidualBlock> Decoder::make_blocks(Assembly& assembly) {
  end_stage(assembly);
  std::vector<ResidualBlock> blocks;
  for (int layer = 0; layer < std::ssize(config_.layers); ++layer) {
    const int64_t first = std::ssize(blocks);
    for (const BlockConfig& block : config_.layers[layer].blocks) {
      const size_t rings = assembly.cache.size();
      blocks.emplace_back(assembly, block, layer);
      end_stage(assembly);
      if (assembly.cache.size() > rings) blocks_that_fill_cache_ = blocks.size();
    }
    layers_.push_back({first, std::ssize(blocks)});
  }
  return blocks;
}

void Decoder::end_stage(const Assembly& assembly) {
  size_t first = 0;
  for (const std::vector<ParameterId>& earlier : stages_) first += earlier.size();
  std::vector<ParameterId>& stage = stages_.emplace_back(assembly.parameters.all().size() - first);
  std::iota(stage.begin(), stage.end(), static_cast<ParameterId>(first));
}

}  // namespace tiercel
