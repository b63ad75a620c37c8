#include "tiercel/model/blocks/decoder.h"

#include <numeric>
#include <span>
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
      cache_(std::move(assembly.cache)),
      routers_(assembly.routers) {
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
    for (std::span<const BlockConfig> rest(config_.layers[layer].blocks); !rest.empty();) {
      size_t count = 1;
      while (count < rest.size() && rest[count].beside_previous) ++count;
      const bool scales = count == rest.size() && !config_.layers[layer].output_scale.empty();
      const size_t slots = assembly.cache.size();
      blocks.emplace_back(assembly, rest.first(count), layer, scales);
      rest = rest.subspan(count);
      end_stage(assembly);
      if (assembly.cache.size() > slots) blocks_that_fill_cache_ = blocks.size();
    }
    layers_.push_back({first, std::ssize(blocks)});
  }
  return blocks;
}

void Decoder::end_stage(const Assembly& assembly) {
  const ParameterId end = assembly.parameters.next_id();
  std::vector<ParameterId>& stage = stages_.emplace_back(end - staged_);
  std::iota(stage.begin(), stage.end(), std::exchange(staged_, end));
}

}  // namespace tiercel
