#include <optional>
#include <vector>

#include "tiercel/model/blocks/attention.h"
#include "tiercel/model/blocks/attention_keys.h"
#include "tiercel/model/blocks/body.h"
#include "tiercel/model/blocks/shared_keys.h"
#include "tiercel/model/parts/activation.h"
#include "tiercel/model/parts/attention_sinks.h"
#include "tiercel/model/parts/cached_attention.h"
#include "tiercel/model/parts/linear.h"

namespace tiercel {
namespace {

std::vector<TensorRows> projected_parts(const AttentionConfig& config, const HeadLayout& heads,
                                        int layer) {
  std::vector<TensorRows> parts{{{kQuery, layer}, heads.queries}};
  if (config.has_gate()) parts.push_back({{kAttentionGate, layer}, heads.queries});
  if (config.has_keys()) parts.push_back({{kKey, layer}, heads.projected_keys});
  if (config.has_values()) parts.push_back({{kValue, layer}, heads.projected_keys});
  return parts;
}

std::optional<Normalization> norm_of_queries(ParameterTable& table, const AttentionConfig& config,
                                             const HeadLayout& heads, int layer) {
  if (!config.query_norm) return {};
  const TensorId tensor{kQueryNorm, layer};
  return config.norms_span_heads
             ? Normalization::across_heads(table, tensor, *config.query_norm, heads.queries)
             : Normalization::over_heads(table, tensor, *config.query_norm);
}

std::optional<AttentionSinks> sinks_of(ParameterTable& table, const AttentionConfig& config,
                                       int layer) {
  if (config.sinks.empty()) return {};
  TIERCEL_ASSERT(config.cap == 0);
  return AttentionSinks(table, table.share_of({kAttentionSinks, layer}, Axis::x));
}

/// A layer that takes its keys reads the giver's place in the cache.
size_t slot_in_cache(Assembly& assembly, const AttentionConfig& config) {
  if (!config.has_keys()) return assembly.shared_slots[config.shared_as];
  const size_t slot = add_slot(assembly.cache, {CacheSlot::Kind::tokens, config.window,
                                                2 * config.kv_heads * config.head_dim});
  if (config.sharing == AttentionConfig::Sharing::gives) {
    assembly.shared_slots[config.shared_as] = slot;
  }
  return slot;
}

class SelfAttention final : public Body {
 public:
  SelfAttention(Assembly& assembly, const AttentionConfig& config, int layer)
      : scores_{{config.heads, config.kv_heads, config.head_dim, assembly.parameters.grid()},
                config.head_dim,
                config.window,
                config.scale,
                config.cap},
        has_gate_(config.has_gate()),
        gives_(config.sharing == AttentionConfig::Sharing::gives),
        shared_(config.shared_as),
        rotary_(assembly.rotary, config.rotary, config.head_dim),
        cache_slot_(slot_in_cache(assembly, config)),
        opening_(Linear::from_hidden(assembly.parameters,
                                     projected_parts(config, scores_.heads, layer))),
        query_norm_(norm_of_queries(assembly.parameters, config, scores_.heads, layer)),
        keys_(config.has_keys() ? std::optional(AttentionKeys(assembly, config, layer))
                                : std::nullopt),
        sinks_(sinks_of(assembly.parameters, config, layer)),
        output_(Linear::to_hidden(assembly.parameters, {kAttentionOutput, layer},
                                  scores_.heads.queries)) {}

  void prepare(const Pass& pass, const MicroBatch& batch, Value x, std::any& kept) const override {
    auto& saved = started<Saved>(kept);
    if (!saved.projected) {
      saved.projected = opening_.forward(pass, x);
      finish_operands(pass, batch, saved);
      saved.attended = attend(pass, batch, saved.operands());
    }
    if (saved.result) return;
    saved.result = has_gate_ ? activated(pass.program, ActivationKind::sigmoid,
                                         gates_in(saved.projected), saved.attended.mixed)
                             : saved.attended.mixed;
  }

  Value output(const Pass& pass, const std::any& kept, Value residual) const override {
    return output_.forward(pass, std::any_cast<const Saved&>(kept).result, residual);
  }

  void forget_cheap(std::any& kept) const override { std::any_cast<Saved&>(kept).result = {}; }

  Value backward(const Pass& pass, const MicroBatch& batch, Value x, const std::any& kept,
                 Value dy) const override {
    const auto& saved = std::any_cast<const Saved&>(kept);
    Value dmixed = output_.backward(pass, batch, saved.result, dy);
    const Value dprojected = pass.program.temporary_like(dmixed, pass.dtype, saved.projected.cols);
    if (has_gate_) dmixed = gate_backward(pass.program, saved, dmixed, gates_in(dprojected));
    attend_backward(pass, batch, saved, dmixed, dprojected);
    return opening_.backward(pass, batch, x, dprojected);
  }

 private:
  struct Saved {
    Value projected;
    Normalized query;  ///< Rotated. The statistics are the norm's, if there is one.
    AttentionKeys::Saved keys;
    AttentionScores::Result attended;
    Value result;  ///< After the gate.

    Qkv operands() const { return {query.y, keys.finished.k, keys.finished.v}; }
  };

  void finish_operands(const Pass& pass, const MicroBatch& batch, Saved& saved) const {
    const Value q = queries_in(saved.projected);
    saved.query = query_norm_ ? query_norm_->forward(pass, q) : Normalized{q};
    rotary_.turn_queries(pass, batch, saved.query.y, false);
    if (keys_) {
      saved.keys = keys_->forward(pass, batch, keys_in(saved.projected));
      if (gives_) shared_.give(batch, saved.keys.finished);
    } else if (!pass.extends_cache) {
      saved.keys.finished = shared_.take(pass, batch, scores_.heads.used_keys.size());
    }
  }

  AttentionScores::Result attend(const Pass& pass, const MicroBatch& batch,
                                 const Qkv& operands) const {
    if (pass.extends_cache) {
      const Range keys = scores_.heads.used_keys;
      return {
          extend_cached_attention(pass, batch, cache_slot_, operands,
                                  {scores_.head_dim, keys, keys.shifted(keys.size()), scores_.scale,
                                   scores_.cap, sinks_ ? sinks_->scores(pass) : Value{}})};
    }
    if (pass.cache != nullptr && keys_) start_cached_attention(pass, batch, cache_slot_, operands);
    const AttentionScores::Result attended = scores_.forward(pass, batch, operands);
    if (sinks_) sinks_->forward(pass, attended);
    return attended;
  }

  /// Writes `dgates`, and returns the gradient of what they multiply. Attention still needs that.
  Value gate_backward(Program& program, const Saved& saved, Value dresult, Value dgates) const {
    const Value dmixed = program.temporary_like(dresult, dresult.dtype, dresult.cols);
    program.copy(saved.attended.mixed, dmixed);
    program.copy(gates_in(saved.projected), dgates);
    activate_backward(program, ActivationKind::sigmoid, dgates, dmixed, dresult);
    return dmixed;
  }

  void attend_backward(const Pass& pass, const MicroBatch& batch, const Saved& saved, Value dmixed,
                       Value dprojected) const {
    Program& program = pass.program;
    const auto room = [&] {
      return program.temporary_like(dmixed, pass.dtype, saved.keys.finished.k.cols);
    };
    const Value dq = queries_in(dprojected);
    const AttentionKeys::Gradients dkeys = keys_ ? keys_->make_room(pass, keys_in(dprojected))
                                                 : AttentionKeys::Gradients{{room(), room()}};
    if (sinks_) sinks_->backward(pass, batch, saved.attended, dmixed);
    scores_.backward(pass, batch, saved.operands(), saved.attended, dmixed,
                     {dq, dkeys.finished.k, dkeys.finished.v});
    rotary_.turn_queries(pass, batch, dq, true);
    if (query_norm_) {
      query_norm_->backward(pass, batch, queries_in(saved.projected), saved.query.stats, dq, dq);
    }
    if (!keys_) return shared_.hand_back(program, batch, dkeys.finished);
    if (gives_) shared_.collect(program, batch, dkeys.finished);
    keys_->backward(pass, batch, keys_in(saved.projected), saved.keys, dkeys, keys_in(dprojected));
  }

  int64_t width() const { return scores_.heads.queries.size(); }
  Value queries_in(Value projected) const { return projected.slice_cols({0, width()}); }
  Value gates_in(Value projected) const { return projected.slice_cols({width(), 2 * width()}); }
  Value keys_in(Value projected) const {
    return projected.slice_cols({has_gate_ ? 2 * width() : width(), projected.cols});
  }

  AttentionScores scores_;
  bool has_gate_;
  bool gives_;
  SharedKeys shared_;
  Rotary rotary_;
  size_t cache_slot_;
  Linear opening_;
  std::optional<Normalization> query_norm_;
  std::optional<AttentionKeys> keys_;  ///< Absent if it takes another layer's.
  std::optional<AttentionSinks> sinks_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Body> AttentionConfig::build(Assembly& assembly, int layer) const {
  return std::make_unique<SelfAttention>(assembly, *this, layer);
}

}  // namespace tiercel
