#include "tiercel/model/layers/attention.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "tiercel/model/layers/head_layout.h"
#include "tiercel/model/layers/key_value_cache.h"
#include "tiercel/model/layers/rotary.h"

namespace tiercel {
namespace {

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

class SelfAttention final : public Mixer {
 public:
  SelfAttention(ParameterTable& table, const HeadLayout& heads, int layer)
      : heads_(heads),
        head_dim_(table.config().head_dim),
        index_(layer),
        layer_(table.config().layers[layer]) {
    if (table.config().head_norms) {
      query_norm_ = Normalization::over_heads(table, {Role::query_norm, layer});
      key_norm_ = Normalization::over_heads(table, {Role::key_norm, layer});
    }
  }

  void forward(const Pass& pass, const MicroBatch& batch, Activations& saved) const override {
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
    rotate(pass, batch, saved.query.y, false);
    rotate(pass, batch, saved.key.y, false);
    if (pass.extends_cache) {
      saved.mixed = pass.cache->extend(pass, index_, {saved.query.y, saved.key.y, raw.v});
      return;
    }
    if (pass.cache != nullptr) pass.cache->start(pass, batch, index_, {{}, saved.key.y, raw.v});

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

  Value backward(const Pass& pass, const MicroBatch& batch, const Activations& saved,
                 Value dmixed) const override {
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

    rotate(pass, batch, d.q, true);
    rotate(pass, batch, d.k, true);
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

  bool is_cheap() const override { return false; }

 private:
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
    return {pass.row_length,     head_dim_,     heads_.group_size,
            heads_.group_offset, layer_.window, layer_.attention_scale,
            pass.whole_rows,     batch.cuts};
  }

  /// The flops of one product between the queries and the keys that they see.
  double product_flops(const Pass& pass, const MicroBatch& batch) const {
    const int64_t half = std::llround(std::ceil(pass.document_share * pass.row_length / 2));
    const int64_t keys = layer_.window > 0 ? std::min(layer_.window, half) : half;
    return 2.0 * static_cast<double>(batch.ids.expected_cols() * keys * heads_.queries.size());
  }

  HeadLayout heads_;
  int64_t head_dim_;
  int index_;
  LayerConfig layer_;
  std::optional<Normalization> query_norm_;
  std::optional<Normalization> key_norm_;
};

}  // namespace

ResidualBlock make_attention_block(ParameterTable& table, int layer) {
  const ModelConfig& config = table.config();
  const HeadLayout heads(config, table.grid());
  const Range hidden = table.grid().share(Axis::y, config.hidden);
  const std::vector<TensorRows> parts{{{Role::query, layer}, heads.queries},
                                      {{Role::key, layer}, heads.projected_keys},
                                      {{Role::value, layer}, heads.projected_keys}};

  const Normalization norm = Normalization::over_hidden(table, {Role::attention_norm, layer});
  Linear qkv(table, {parts, Axis::x, hidden, Axis::y}, config.qkv_bias);
  auto attention = std::make_unique<SelfAttention>(table, heads, layer);
  Linear output(table,
                {{{{Role::attention_output, layer}, hidden}}, Axis::y, heads.queries, Axis::x},
                config.attention_output_bias);
  return {norm, std::move(qkv), std::move(attention), std::move(output)};
}

}  // namespace tiercel
