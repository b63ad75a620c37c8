#pragma once

#include "tiercel/passes/paper_job.h"

namespace tiercel::testing {

inline JobShape llama_shape(int layers, int64_t hidden, int64_t rows, int64_t row_length) {
  return {.model = {.family = "llama",
                    .layers = std::vector<LayerConfig>(layers),
                    .hidden = hidden,
                    .mlp = 3 * hidden,
                    .heads = hidden / 64,
                    .kv_heads = hidden / 64,
                    .head_dim = 64,
                    .vocabulary = 4 * hidden,
                    .max_positions = 8192,
                    .rope_frequencies = std::vector<float>(32)},
          .batch_rows = rows,
          .row_length = row_length};
}

}  // namespace tiercel::testing
