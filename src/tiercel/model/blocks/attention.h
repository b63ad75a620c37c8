#pragma once

#include <optional>
#include <string>

#include "tiercel/model/block_config.h"
#include "tiercel/model/rotary_config.h"

namespace tiercel {

/// Causal self-attention, with its heads split on X.
struct AttentionConfig final : BodyConfig {
  /// Later layers may take a layer's finished keys and values, and then have no tensors for them.
  enum class Sharing : uint8_t { none, gives, takes };

  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t window = 0;  ///< 0 is no limit.
  float scale = 1;     ///< Of the scores.
  float cap = 0;       ///< As in Attention.
  RotaryConfig rotary;

  Projection query;  ///< It and the next three all have a bias, or none has.
  Projection gate;   ///< If it has a module, its sigmoid multiplies the heads' results.
  Projection key;
  Projection value;  ///< Without a module, the values are the keys before their norm.
  Projection output;
  std::optional<NormConfig> query_norm;  ///< An RMS norm over each head, like the next.
  std::optional<NormConfig> key_norm;
  bool norms_span_heads = false;            ///< Those two go over all heads at once instead.
  std::optional<float> value_norm_epsilon;  ///< Of an RMS norm over each head, without a weight.
  /// The name of a vector, if there is one, with a further score for each head: as in Sinks. It
  /// does not go with a `cap`.
  std::string_view sinks;

  Sharing sharing = Sharing::none;
  std::string shared_as;  ///< A layer takes from the last one that gave under this name.

  bool has_gate() const { return !gate.module.empty(); }
  bool has_keys() const { return sharing != Sharing::takes; }
  bool has_values() const { return has_keys() && !value.module.empty(); }

  std::string_view kind() const override { return "attention"; }
  NormRoles norm_roles() const override;
  void declare(TensorDeclarer& tensors) const override;
  void list(BlockSettings& settings) const override;
  int64_t most_parts() const override;
  void widen(Workload& workload, int parts) const override;
  std::unique_ptr<Body> build(Assembly& assembly, int layer) const override;
};

inline constexpr Role kQuery("query", 3);
inline constexpr Role kKey("key", 4);
inline constexpr Role kValue("value", 5);
inline constexpr Role kQueryNorm("query_norm", 6);
inline constexpr Role kKeyNorm("key_norm", 7);
inline constexpr Role kAttentionOutput("attention_output", 8);
inline constexpr Role kAttentionGate("attention_gate");
inline constexpr Role kAttentionSinks("attention_sinks");

}  // namespace tiercel
