#pragma once

#include <cstdint>

namespace tiercel::cpu {

/// The scratch words that each thread needs.
int64_t attention_scratch_words(int64_t head_dim);
int64_t attention_backward_scratch_words(int64_t head_dim, int64_t row_length);

}  // namespace tiercel::cpu
