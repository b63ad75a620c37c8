#include "tiercel/model/blocks/attention.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "tiercel/model/block_settings.h"
#include "tiercel/model/blocks/assembly.h"
#include "tiercel/model/blocks/body.h"
#include "tiercel/model/parts/head_layout.h"
#include "tiercel/model/parts/linear.h"
#include "tiercel/model/parts/normalization.h"
#include "tiercel/model/tensor_declarer.h"

namespace tiercel {
namespace {

constexpr Role kAttentionNorm("attention_norm", 2);
constexpr Role kQuery("query", 3);
constexpr Role kKey("key", 4);
constexpr Role kValue("value", 5);
constexpr Role kQueryNorm("query_norm", 6);
constexpr Role kKeyNorm("key_norm", 7);
constexpr Role kAttentionOutput("attention_output", 8);
constexpr Role kAttentionOutputNorm("attention_output_norm");

std::optional<Normalization> norm_over_heads(ParameterTable& table, TensorId tensor,
                                             const std::optional<NormConfig>& config) {
  if (!config) return {};
  return Normalization::over_heads(table, tensor, *config);
}

/// What Attention has besides tensors.
struct AttentionSettings {
  int64_t row_length, head_dim, group_size, group_offset, window;
  float scale;
  const bool* whole_rows;
  const RowCuts* cuts;

  Attention with(Tensor q, Tensor k, Tensor v, Tensor out, Tensor log_sums,
                 Tensor positions) const {
    Attention operands{q,         k,          v,          out,        log_sums,
                       positions, row_length, head_dim,   group_size, group_offset,
                       window,    scale,      *whole_rows};
    if (cuts != nullptr) {
      operands.row_length = cuts->length;
      operands.row_ends = cuts->ends;
    }
    return operands;
  }
};

class SelfAttention final : public Body {
 public:
  SelfAttention(Assembly& assembly, const AttentionConfig& config, int layer)
      : heads_(config.heads, config.kv_heads, config.head_dim, assembly.parameters.grid()),
        head_dim_(config.head_dim),
        window_(config.window),
        scale_(config.scale),
        rotary_(assembly.rotary.add(config.rotary)),
        cache_slot_(assembly.cache.size()),
        qkv_(Linear::from_hidden(assembly.parameters, {{{kQuery, layer}, heads_.queries},
                                                       {{kKey, layer}, heads_.projected_keys},
                                                       {{kValue, layer}, heads_.projected_keys}})),
        query_norm_(norm_over_heads(assembly.parameters, {kQueryNorm, layer}, config.query_norm)),
        key_norm_(norm_over_heads(assembly.parameters, {kKeyNorm, layer}, config.key_norm)),
        output_(Linear::to_hidden(assembly.parameters, {kAttentionOutput, layer}, heads_.queries)) {
    assembly.cache.push_back({heads_.key_width, window_});
  }

  void prepare(const Pass& pass, const MicroBatch& batch, Value x, std::any& kept) const override {
    if (kept.has_value()) return;
    auto& saved = started<Saved>(kept);
    saved.projected = qkv_.forward(pass, x);
    attend(pass, batch, saved);
  }

  Value output(const Pass& pass, const std::any& kept, Value residual) const override {
    return output_.forward(pass, std::any_cast<const Saved&>(kept).mixed, residual);
  }

  Value backward(const Pass& pass, const MicroBatch& batch, Value x, const std::any& kept,
                 Value dy) const override {
    const auto& saved = std::any_cast<const Saved&>(kept);
    const Value dmixed = output_.backward(pass, batch, saved.mixed, dy);
    return qkv_.backward(pass, batch, x, attend_backward(pass, batch, saved, dmixed));
  }

 private:
  struct Saved {
    Value projected;
    Normalized query;       ///< Rotated. The statistics are the head norm's, if there is one.
    Normalized key;         ///< Likewise.
    Value all_keys_values;  ///< Only where ranks share key heads.
    Value mixed;
    Value log_sums;
  };

  /// Sets the rest of `saved` from `projected`.
  void attend(const Pass& pass, const MicroBatch& batch, Saved& saved) const {
    Program& program = pass.program;
    saved.all_keys_values = zeroed_keys_values(pass, batch);
    if (heads_.shares_keys) {
      const Qkv own = columns_of(saved.projected);
      const Qkv slots = columns_of(saved.projected, saved.all_keys_values, heads_.projected_keys);
      program.copy(own.k, slots.k);
      program.copy(own.v, slots.v);
      program.all_reduce("share keys and values", Axis::x, saved.all_keys_values);
    }
    const Qkv raw = columns_of(saved.projected, saved.all_keys_values, heads_.used_keys);
    saved.query = query_norm_ ? query_norm_->forward(pass, raw.q) : Normalized{raw.q};
    saved.key = key_norm_ ? key_norm_->forward(pass, raw.k) : Normalized{raw.k};
    rotate(pass, batch, rotary_, saved.query.y, false);
    rotate(pass, batch, rotary_, saved.key.y, false);
    if (pass.extends_cache) {
      saved.mixed = pass.cache->extend(pass, cache_slot_, {saved.query.y, saved.key.y, raw.v},
                                       head_dim_, scale_);
      return;
    }
    if (pass.cache != nullptr) {
      pass.cache->start(pass, batch, cache_slot_, {{}, saved.key.y, raw.v});
    }

    saved.mixed = program.temporary_like(raw.q, pass.dtype, raw.q.cols);
    saved.log_sums = program.temporary(DType::f32, raw.q.cols / head_dim_, batch.tokens())
                         .within(nullptr, raw.q.used_rows);
    program.compute(
        {"attention", 2 * product_flops(pass, batch)},
        [settings = settings(pass, batch)](Backend& backend, Tensor q, Tensor k, Tensor v,
                                           Tensor positions, Tensor out, Tensor log_sums) {
          backend.attention(settings.with(q, k, v, out, log_sums, positions));
        },
        in(saved.query.y), in(saved.key.y), in(raw.v), in(batch.positions), out(saved.mixed),
        out(saved.log_sums));
  }

  /// Returns the gradient of `projected`.
  Value attend_backward(const Pass& pass, const MicroBatch& batch, const Saved& saved,
                        Value dmixed) const {
    Program& program = pass.program;
    const Value dprojected = program.temporary_like(dmixed, pass.dtype, saved.projected.cols);
    const Value dall = zeroed_keys_values(pass, batch);
    const Qkv raw = columns_of(saved.projected, saved.all_keys_values, heads_.used_keys);
    const Qkv d = columns_of(dprojected, dall, heads_.used_keys);
    program.compute(
        {"attention gradient", 5 * product_flops(pass, batch)},
        [settings = settings(pass, batch)](Backend& backend, Tensor q, Tensor k, Tensor v,
                                           Tensor positions, Tensor out, Tensor log_sums,
                                           Tensor dout, Tensor dq, Tensor dk, Tensor dv) {
          backend.attention_backward(settings.with(q, k, v, out, log_sums, positions),
                                     {dout, dq, dk, dv});
        },
        in(saved.query.y), in(saved.key.y), in(raw.v), in(batch.positions), in(saved.mixed),
        in(saved.log_sums), in(dmixed), out(d.q), out(d.k), out(d.v));

    rotate(pass, batch, rotary_, d.q, true);
    rotate(pass, batch, rotary_, d.k, true);
    if (query_norm_) query_norm_->backward(pass, batch, raw.q, saved.query.stats, d.q, d.q);
    if (key_norm_) key_norm_->backward(pass, batch, raw.k, saved.key.stats, d.k, d.k);
    if (heads_.shares_keys) {
      program.all_reduce("sum key and value gradients", Axis::x, dall);
      const Qkv own = columns_of(dprojected);
      const Qkv slots = columns_of(dprojected, dall, heads_.projected_keys);
      program.copy(slots.k, own.k);
      program.copy(slots.v, own.v);
    }
    return dprojected;
  }

  /// Room for the keys and values of all heads, where ranks share them.
  Value zeroed_keys_values(const Pass& pass, const MicroBatch& batch) const {
    if (!heads_.shares_keys) return {};
    const Value all = row_for_each(pass.program, batch.ids, pass.dtype, 2 * heads_.key_width);
    pass.program.zero(all);
    return all;
  }

  /// The three parts of `projected`. Given `all` keys and values, those at `keys` in it instead.
  Qkv columns_of(Value projected, Value all = {}, Range keys = {}) const {
    const Value q = projected.slice_cols({0, heads_.queries.size()});
    if (all) return {q, all.slice_cols(keys), all.slice_cols(keys.shifted(heads_.key_width))};
    const Range own{q.cols, q.cols + heads_.projected_keys.size()};
    return {q, projected.slice_cols(own), projected.slice_cols(own.shifted(own.size()))};
  }

  AttentionSettings settings(const Pass& pass, const MicroBatch& batch) const {
    return {pass.row_length, head_dim_, heads_.group_size, heads_.group_offset,
            window_,         scale_,    pass.whole_rows,   batch.cuts};
  }

  /// The flops of one product between the queries and the keys that they see.
  double product_flops(const Pass& pass, const MicroBatch& batch) const {
    const int64_t half = std::llround(std::ceil(pass.document_share * pass.row_length / 2));
    const int64_t keys = window_ > 0 ? std::min(window_, half) : half;
    return 2.0 * static_cast<double>(batch.ids.expected_cols() * keys * heads_.queries.size());
  }

  HeadLayout heads_;
  int64_t head_dim_;
  int64_t window_;
  float scale_;
  std::optional<size_t> rotary_;
  size_t cache_slot_;
  Linear qkv_;
  std::optional<Normalization> query_norm_;
  std::optional<Normalization> key_norm_;
  Linear output_;
};

}  // namespace

NormRoles AttentionConfig::norm_roles() const { return {kAttentionNorm, kAttentionOutputNorm}; }

void AttentionConfig::declare(TensorDeclarer& tensors) const {
  const int64_t hidden = tensors.hidden();
  tensors.projection(kQuery, query, {heads * head_dim, hidden});
  tensors.projection(kKey, key, {kv_heads * head_dim, hidden});
  tensors.projection(kValue, value, {kv_heads * head_dim, hidden});
  if (query_norm) tensors.norm(kQueryNorm, *query_norm, head_dim);
  if (key_norm) tensors.norm(kKeyNorm, *key_norm, head_dim);
  tensors.projection(kAttentionOutput, output, {hidden, heads * head_dim});
}

void AttentionConfig::list(BlockSettings& settings) const {
  settings.structure("heads", heads);
  settings.structure("kv_heads", kv_heads);
  settings.structure("head_dim", head_dim);
  settings.structure("rotary", fmt::format("{}", fmt::join(rotary, ",")));
  settings.structure("window", window);
  settings.constant("attention_scale", scale);
  if (query_norm) settings.norm(*query_norm);
  if (key_norm) settings.norm(*key_norm);
}

int64_t AttentionConfig::most_parts() const { return std::min(heads, kv_heads * head_dim); }

void AttentionConfig::widen(Workload& workload, int parts) const {
  const int64_t group_size = heads / kv_heads;
  workload.head_dim = std::max(workload.head_dim, head_dim);
  workload.widest_row = std::max(workload.widest_row, (heads + 2 * kv_heads) * head_dim);
  workload.group_size = std::max(workload.group_size, group_size);
  workload.head_shapes.emplace(head_dim, group_size);
  for (int part = 1; part < parts; ++part) {
    workload.splits_groups |= even_part(heads, parts, part).begin % group_size != 0;
  }
}

std::unique_ptr<Body> AttentionConfig::build(Assembly& assembly, int layer) const {
  return std::make_unique<SelfAttention>(assembly, *this, layer);
}

}  // namespace tiercel
