#include "tiercel/model/blocks/latent_attention.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "tiercel/model/block_settings.h"
#include "tiercel/model/blocks/assembly.h"
#include "tiercel/model/blocks/body.h"
#include "tiercel/model/parts/cached_attention.h"
#include "tiercel/model/parts/head_products.h"
#include "tiercel/model/parts/linear.h"
#include "tiercel/model/parts/normalization.h"
#include "tiercel/model/tensor_declarer.h"

namespace tiercel {
namespace {

constexpr Role kQueryLatent("query_latent");
constexpr Role kQueryLatentNorm("query_latent_norm");
constexpr Role kLatentQuery("latent_query");
constexpr Role kLatent("latent");
constexpr Role kLatentNorm("latent_norm");
constexpr Role kLatentKeyValue("latent_key_value");
constexpr Role kLatentOutput("latent_output");

/// The kernels have one width for keys and values, so the narrower ones are padded with zeros.
int64_t padded_head_dim(const LatentAttentionConfig& config) {
  return std::max(config.key_dim(), config.value_dim);
}

std::vector<TensorId> narrowing_matrices(const LatentAttentionConfig& config, int layer) {
  if (config.query_rank == 0) return {{kLatent, layer}};
  return {{kQueryLatent, layer}, {kLatent, layer}};
}

Linear query_projection(ParameterTable& table, const LatentAttentionConfig& config, Range heads,
                        int layer) {
  const TensorRows own{{kLatentQuery, layer}, heads.scaled(config.key_dim())};
  return config.query_rank > 0 ? Linear::from_whole(table, {own})
                               : Linear::from_hidden(table, {own});
}

/// Writes to each row of `sums` the sum of its equal run of `rows`, or adds that to it.
void sum_runs_of_rows(Program& program, Value rows, Value sums, bool adds) {
  program.compute(
      {"sum rows"},
      [adds](Backend& backend, Tensor rows, Tensor sums) {
        backend.collect_rows({sums, rows}, adds ? sums : Tensor{});
      },
      in(rows), adds ? inout(sums) : out(sums));
}

class LatentAttention final : public Body {
 public:
  LatentAttention(Assembly& assembly, const LatentAttentionConfig& config, int layer)
      : heads_(assembly.parameters.grid().share(Axis::x, config.heads)),
        latent_{config.query_rank, config.query_rank + config.latent_dim},
        plain_{0, config.plain_dim},
        rotated_{config.plain_dim, config.key_dim()},
        values_{config.plain_dim, config.plain_dim + config.value_dim},
        scores_{.heads = {config.heads, config.heads, padded_head_dim(config),
                          assembly.parameters.grid()},
                .head_dim = padded_head_dim(config),
                .scale = config.scale},
        query_rotary_(assembly.rotary, config.rotary, config.key_dim(), config.plain_dim,
                      config.adjacent_pairs),
        key_rotary_(assembly.rotary, config.rotary, config.rotary_dim, 0, config.adjacent_pairs),
        cache_slot_(add_slot(assembly.cache,
                             {CacheSlot::Kind::tokens, 0, config.latent_dim + config.rotary_dim})),
        narrowing_(Linear::to_whole(assembly.parameters, narrowing_matrices(config, layer))),
        query_norm_(config.query_rank > 0
                        ? std::optional(Normalization::over_runs(
                              assembly.parameters, {kQueryLatentNorm, layer}, config.query_norm))
                        : std::nullopt),
        query_(query_projection(assembly.parameters, config, heads_, layer)),
        latent_norm_(Normalization::over_runs(assembly.parameters, {kLatentNorm, layer},
                                              config.latent_norm)),
        key_value_(Linear::from_whole(assembly.parameters,
                                      {{{kLatentKeyValue, layer}, heads_.scaled(values_.end)}})),
        output_(Linear::to_hidden(assembly.parameters, {kLatentOutput, layer},
                                  heads_.scaled(config.value_dim))) {}

  void prepare(const Pass& pass, const MicroBatch& batch, Value x, std::any& kept) const override {
    auto& saved = started<Saved>(kept);
    if (saved.result) return;
    if (!saved.narrow) {
      saved.narrow = narrowing_.forward(pass, x);
      key_rotary_.turn_keys(pass, batch, shared_key_in(saved.narrow), false);
    }
    saved.query_input =
        query_norm_ ? query_norm_->forward(pass, query_latent_in(saved.narrow)) : Normalized{x};
    if (!saved.q) {
      saved.q = query_.forward(pass, saved.query_input.y);
      query_rotary_.turn_queries(pass, batch, saved.q, false);
    }
    saved.latent = latent_norm_.forward(pass, saved.narrow.slice_cols(latent_));
    saved.result =
        pass.extends_cache ? attend_to_cache(pass, batch, saved) : attend(pass, batch, saved);
  }

  Value output(const Pass& pass, const std::any& kept, Value residual) const override {
    return output_.forward(pass, std::any_cast<const Saved&>(kept).result, residual);
  }

  void forget_cheap(std::any& kept) const override {
    auto& saved = std::any_cast<Saved&>(kept);
    saved = {saved.narrow, saved.q, saved.expanded, saved.attended};
  }

  Value backward(const Pass& pass, const MicroBatch& batch, Value x, const std::any& kept,
                 Value dy) const override {
    Program& program = pass.program;
    const auto& saved = std::any_cast<const Saved&>(kept);
    const Value dmixed =
        resized(program, output_.backward(pass, batch, saved.result, dy), scores_.head_dim);
    const auto room = [&] { return program.temporary_like(dy, pass.dtype, dmixed.cols); };
    const Qkv gradients{room(), room(), room()};
    scores_.backward(pass, batch, saved.padded, saved.attended, dmixed, gradients);

    const Value dnarrow = program.temporary_like(dy, pass.dtype, saved.narrow.cols);
    keys_backward(pass, batch, saved, gradients, dnarrow);
    const Value dq = resized(program, gradients.q, rotated_.end);
    query_rotary_.turn_queries(pass, batch, dq, true);
    const Value dquery_input = query_.backward(pass, batch, saved.query_input.y, dq);
    if (query_norm_) {
      query_norm_->backward(pass, batch, query_latent_in(saved.narrow), saved.query_input.stats,
                            dquery_input, query_latent_in(dnarrow));
    }
    const Value dx = narrowing_.backward(pass, batch, x, dnarrow);
    if (!query_norm_) sum_runs_of_rows(program, dquery_input, dx, true);
    return dx;
  }

 private:
  struct Saved {
    Value narrow;    ///< The two latents before their norms, and the shared key after its rotation.
    Value q;         ///< Rotated.
    Value expanded;  ///< What `key_value_` makes of the latent.
    AttentionScores::Result attended;
    Normalized query_input;
    Normalized latent;
    Qkv padded;
    Value result;
  };

  Value attend(const Pass& pass, const MicroBatch& batch, Saved& saved) const {
    Program& program = pass.program;
    const Value shared_key = shared_key_in(saved.narrow);
    if (pass.cache != nullptr) {
      start_cached_attention(pass, batch, cache_slot_, {{}, saved.latent.y, shared_key});
    }
    if (!saved.expanded) saved.expanded = key_value_.forward(pass, saved.latent.y);
    const Value k = padded_room(program, saved.q, rotated_.end, scores_.head_dim);
    const Value v = padded_room(program, saved.q, values_.size(), scores_.head_dim);
    program.copy(of_heads(program, saved.expanded, plain_), of_heads(program, k, plain_));
    program.compute(
        {"share rotated key"},
        [](Backend& backend, Tensor key, Tensor rows) {
          backend.spread_rows({key, rows});
        },
        in(shared_key), out(of_heads(program, k, rotated_)));
    program.copy(of_heads(program, saved.expanded, values_),
                 of_heads(program, v, {0, values_.size()}));
    saved.padded = {resized(program, saved.q, scores_.head_dim), k, v};
    if (!saved.attended.mixed) saved.attended = scores_.forward(pass, batch, saved.padded);
    return resized(program, saved.attended.mixed, values_.size());
  }

  /// The cache has only latents and shared keys, and none is expanded again. Instead the keys'
  /// matrix takes each query to the latents, and the values' matrix takes their mix to the head.
  Value attend_to_cache(const Pass& pass, const MicroBatch& batch, const Saved& saved) const {
    Program& program = pass.program;
    const int64_t heads = heads_.size();
    const Range latent{0, latent_.size()};
    const Range key{0, latent.end + rotated_.size()};
    const Value latent_queries = HeadProducts{key_value_, heads, plain_}.transposed(
        pass, resized(program, saved.q, plain_.end), latent.end);
    const Value q = program.temporary_like(saved.q, pass.dtype, heads * key.end);
    program.copy(of_heads(program, latent_queries, latent), of_heads(program, q, latent));
    program.copy(of_heads(program, saved.q, rotated_), of_heads(program, q, {latent.end, key.end}));
    const Value mixed = extend_cached_attention(
        pass, batch, cache_slot_, {q, saved.latent.y, shared_key_in(saved.narrow)},
        {.head_dim = key.end, .keys = key, .values = latent, .scale = scores_.scale});
    return program.converted(HeadProducts{key_value_, heads, values_}.forward(pass, mixed),
                             pass.dtype);
  }

  /// Writes the gradients of the latent and of the shared key to `dnarrow`.
  void keys_backward(const Pass& pass, const MicroBatch& batch, const Saved& saved,
                     const Qkv& gradients, Value dnarrow) const {
    Program& program = pass.program;
    const Value dshared_key = program.temporary_like(dnarrow, DType::f32, rotated_.size());
    sum_runs_of_rows(program, of_heads(program, gradients.k, rotated_), dshared_key, false);
    program.all_reduce("sum shared key gradients", Axis::x, dshared_key);

    const Value dexpanded = program.temporary_like(dnarrow, pass.dtype, saved.expanded.cols);
    program.copy(of_heads(program, gradients.k, plain_), of_heads(program, dexpanded, plain_));
    program.copy(of_heads(program, gradients.v, {0, values_.size()}),
                 of_heads(program, dexpanded, values_));
    const Value dlatent = key_value_.backward(pass, batch, saved.latent.y, dexpanded);
    latent_norm_.backward(pass, batch, saved.narrow.slice_cols(latent_), saved.latent.stats,
                          dlatent, dnarrow.slice_cols(latent_));
    key_rotary_.turn_keys(pass, batch, dshared_key, true);
    program.copy(dshared_key, shared_key_in(dnarrow));
  }

  Value query_latent_in(Value narrow) const { return narrow.slice_cols({0, latent_.begin}); }
  Value shared_key_in(Value narrow) const { return narrow.slice_cols({latent_.end, narrow.cols}); }

  /// The same columns of each head, with a row for each head of each token.
  Value of_heads(Program& program, Value x, Range cols) const {
    return program.split_rows(x, heads_.size()).slice_cols(cols);
  }

  /// Heads of `width` columns, whose first `used` are for the caller to write. The rest are 0.
  Value padded_room(Program& program, Value like, int64_t used, int64_t width) const {
    const Value room = program.temporary_like(like, like.dtype, heads_.size() * width);
    if (used < width) program.zero(of_heads(program, room, {used, width}));
    return room;
  }

  /// With each head cut or padded to `width`. It is `x` itself where that would change nothing.
  Value resized(Program& program, Value x, int64_t width) const {
    if (x.cols == heads_.size() * width) return x;
    const Range kept{0, std::min(x.cols / heads_.size(), width)};
    const Value y = padded_room(program, x, kept.end, width);
    program.copy(of_heads(program, x, kept), of_heads(program, y, kept));
    return y;
  }

  Range heads_;
  Range latent_;   ///< Columns of what `narrowing_` makes.
  Range plain_;    ///< Columns of one head: of a query or a key, and of what `key_value_` makes.
  Range rotated_;  ///< Of a query or a key.
  Range values_;   ///< Of what `key_value_` makes.
  AttentionScores scores_;
  Rotary query_rotary_;
  Rotary key_rotary_;
  size_t cache_slot_;
  Linear narrowing_;
  std::optional<Normalization> query_norm_;  ///< Absent if the queries have no latent.
  Linear query_;
  Normalization latent_norm_;
  Linear key_value_;
  Linear output_;
};

}  // namespace

NormRoles LatentAttentionConfig::norm_roles() const {
  return {Role("latent_attention_norm"), Role("latent_attention_output_norm")};
}

void LatentAttentionConfig::declare(TensorDeclarer& tensors) const {
  TIERCEL_ASSERT(plain_dim > 0 && rotary_dim > 0 && !key_value.bias);
  const int64_t hidden = tensors.hidden();
  if (query_rank > 0) {
    tensors.projection(kQueryLatent, query_latent, {query_rank, hidden});
    tensors.norm(kQueryLatentNorm, query_norm, query_rank);
  }
  tensors.projection(kLatentQuery, query,
                     {heads * key_dim(), query_rank > 0 ? query_rank : hidden});
  tensors.projection(kLatent, latent, {latent_dim + rotary_dim, hidden});
  tensors.norm(kLatentNorm, latent_norm, latent_dim);
  tensors.projection(kLatentKeyValue, key_value, {heads * (plain_dim + value_dim), latent_dim});
  tensors.projection(kLatentOutput, output, {hidden, heads * value_dim});
}

void LatentAttentionConfig::list(BlockSettings& settings) const {
  settings.structure("latent_heads",
                     fmt::format("{}x({}+{}),{}", heads, plain_dim, rotary_dim, value_dim));
  rotary.list(settings);
  if (adjacent_pairs) settings.structure("rotary_pairs", "adjacent");
  settings.constant("attention_scale", scale);
  if (query_rank > 0) settings.norm(query_norm);
  settings.norm(latent_norm);
}

void LatentAttentionConfig::widen(Workload& workload, int /*parts*/) const {
  workload.head_dim = std::max(workload.head_dim, padded_head_dim(*this));
  workload.head_shapes.emplace(padded_head_dim(*this), 1);
  workload.widest_row = std::max(workload.widest_row, query_rank + latent_dim + rotary_dim);
}

std::unique_ptr<Body> LatentAttentionConfig::build(Assembly& assembly, int layer) const {
  return std::make_unique<LatentAttention>(assembly, *this, layer);
}

}  // namespace tiercel
