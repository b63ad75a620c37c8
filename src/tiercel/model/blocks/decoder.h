#pragma once

#include <vector>

#include "tiercel/model/blocks/embedding.h"
#include "tiercel/model/blocks/loss_head.h"
#include "tiercel/model/blocks/residual_block.h"

namespace tiercel {

/// One rank's part of a model. It holds no weights.
class Decoder {
 public:
  /// The grid must stay within `most_parts`.
  Decoder(const ModelConfig& config, const Grid& grid);

  const ModelConfig& config() const { return config_; }
  const Grid& grid() const { return grid_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  const RotaryTables& rotary() const { return rotary_; }
  const CacheLayout& cache() const { return cache_; }
  const RouterCount& routers() const { return routers_; }

  const Embedding& embedding() const { return embedding_; }
  const std::vector<ResidualBlock>& blocks() const { return blocks_; }
  const LossHead& head() const { return head_; }

  /// Each layer's run of the blocks.
  const std::vector<Range>& layers() const { return layers_; }
  /// So many blocks, from the first on, have to run to fill the cache.
  size_t blocks_that_fill_cache() const { return blocks_that_fill_cache_; }

  /// The parameters of the embedding, of each block, and of the head, in the order of their use.
  const std::vector<std::vector<ParameterId>>& stages() const { return stages_; }
  static size_t stage_of_block(int64_t block) { return block + 1; }

 private:
  Decoder(const ModelConfig& config, const Grid& grid, Assembly&& assembly);

  std::vector<ResidualBlock> make_blocks(Assembly& assembly);
  /// Makes a stage of the parameters that are in none yet.
  void end_stage(const Assembly& assembly);

  ModelConfig config_;
  Grid grid_;
  std::vector<std::vector<ParameterId>> stages_;
  ParameterId staged_ = 0;  ///< The first that is in none of them.
  std::vector<Range> layers_;
  size_t blocks_that_fill_cache_ = 0;
  Embedding embedding_;
  std::vector<ResidualBlock> blocks_;
  LossHead head_;
  std::vector<Parameter> parameters_;
  RotaryTables rotary_;
  CacheLayout cache_;
  RouterCount routers_;
};

}  // namespace tiercel
