#include "tiercel/model/blocks/attention.h"

#include <algorithm>

#include "tiercel/backend/backend.h"
#include "tiercel/model/block_settings.h"
#include "tiercel/model/tensor_declarer.h"

namespace tiercel {

NormRoles AttentionConfig::norm_roles() const {
  return {Role("attention_norm", 2), Role("attention_output_norm")};
}

void AttentionConfig::declare(TensorDeclarer& tensors) const {
  const TensorShape queries{heads * head_dim, tensors.hidden()};
  const TensorShape keys{kv_heads * head_dim, tensors.hidden()};
  tensors.projection(kQuery, query, queries);
  if (has_gate()) tensors.projection(kAttentionGate, gate, queries);
  if (has_keys()) tensors.projection(kKey, key, keys);
  if (has_values()) tensors.projection(kValue, value, keys);
  if (query_norm) tensors.norm(kQueryNorm, *query_norm, norms_span_heads ? queries.rows : head_dim);
  if (key_norm && has_keys()) {
    tensors.norm(kKeyNorm, *key_norm, norms_span_heads ? keys.rows : head_dim);
  }
  if (!sinks.empty()) tensors.attribute(kAttentionSinks, sinks, heads, tensors.usual_values());
  tensors.projection(kAttentionOutput, output, {queries.cols, queries.rows});
}

void AttentionConfig::list(BlockSettings& settings) const {
  settings.structure("heads", heads);
  settings.structure("kv_heads", kv_heads);
  settings.structure("head_dim", head_dim);
  rotary.list(settings);
  settings.structure("window", window);
  settings.constant("attention_scale", scale);
  if (cap != 0) settings.structure("score_cap", cap);
  if (query_norm) settings.norm(*query_norm);
  if (key_norm) settings.norm(*key_norm);
  if (value_norm_epsilon) settings.structure("value_norm", *value_norm_epsilon);
  if (sharing != Sharing::none) settings.structure(has_keys() ? "gives" : "takes", shared_as);
}

int64_t AttentionConfig::most_parts() const { return std::min(heads, kv_heads * head_dim); }

void AttentionConfig::widen(Workload& workload, int parts) const {
  const int64_t group_size = heads / kv_heads;
  const int64_t projected = (has_gate() ? 2 * heads : heads) + 2 * kv_heads;
  workload.head_dim = std::max(workload.head_dim, head_dim);
  workload.widest_row = std::max(workload.widest_row, projected * head_dim);
  workload.group_size = std::max(workload.group_size, group_size);
  workload.head_shapes.emplace(head_dim, group_size);
  workload.caps_scores |= cap != 0;
  for (int part = 1; part < parts; ++part) {
    workload.splits_groups |= even_part(heads, parts, part).begin % group_size != 0;
  }
}

}  // namespace tiercel
