#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "tiercel/core/tensor.h"

// The operands of each Backend operation. "Real" means f32 or bf16. Unless a comment says
// otherwise, any tensor may be a strided view with any alignment, and has at least one value.
// `tensors()` lists those of a struct, for code that moves any operation's operands elsewhere.

namespace tiercel {

/// c = scale · op(a) · op(b) + bias + addend, summed in fp32 and rounded once.
struct Matmul {
  Tensor a;  ///< Real.
  Tensor b;  ///< The dtype of `a`.
  Tensor c;  ///< f32, or the dtype of `a`.
  bool transpose_a = false;
  bool transpose_b = false;
  Tensor bias;  ///< Optional f32 row, added to every row.
  /// Optional, in the dtype of `c`, and may be `c` itself. One in bf16 goes with no `bias`.
  Tensor addend;
  float scale = 1;

  auto tensors() { return std::array{&a, &b, &c, &bias, &addend}; }
};

/// One tile of an embedding table. Ids outside the tile are passed over.
struct Lookup {
  Tensor table;  ///< Rows `first_row` onward: real weights, or their f32 gradient.
  int64_t first_row = 0;
  Tensor ids;     ///< i32, one row with an id for each token.
  Tensor hidden;  ///< f32, a row for each token.

  auto tensors() { return std::array{&table, &ids, &hidden}; }
};

enum class NormKind : uint8_t { layer, rms };

/// What both passes of a norm share. Each run of `weight.cols` columns of `x` is a group that is
/// normalized alone: one group is the usual norm, several are a norm over each head.
struct Norm {
  NormKind kind = NormKind::rms;
  float epsilon = 0;
  int64_t width = 0;  ///< Values in a group over all ranks; above `weight.cols` only with `sums`.
  Tensor x;           ///< Real.
  Tensor weight;      ///< f32 row.
  Tensor stats;       ///< f32, two columns a group: written forward, read backward.
  /// Optional f32 with two columns, for a single group that is split over ranks: what the
  /// matching `*_sums` operation wrote, added up over those ranks.
  Tensor sums;
  float weight_offset = 0;  ///< Added to each weight, in fp32.

  auto tensors() { return std::array{&x, &weight, &stats, &sums}; }
};

struct NormGradients {
  Tensor dy;       ///< Real.
  Tensor dx;       ///< Real; may be `dy` itself.
  Tensor addend;   ///< Optional f32 that is added to `dx`; may be `dx` itself.
  Tensor dweight;  ///< Optional f32 row, added to.
  Tensor dbias;    ///< Optional f32 row, added to.

  auto tensors() { return std::array{&dy, &dx, &addend, &dweight, &dbias}; }
};

/// Turns the pairs (i, i + n) among 2n columns of each head, in place.
struct Rotation {
  Tensor x;               ///< Real, tokens × (heads · head_dim).
  Tensor table;           ///< f32, a row a position: n cosines, then as many sines.
  Tensor positions;       ///< i32, one row with a position for each token.
  bool inverse = false;   ///< Negates the sines, which is the backward pass.
  int64_t head_dim = 0;   ///< 0 is 2n, so that the whole head turns.
  int64_t first = 0;      ///< The first of the 2n columns, within a head.
  bool adjacent = false;  ///< The pairs are (2i, 2i + 1) instead.

  auto tensors() { return std::array{&x, &table, &positions}; }
};

/// Causal attention over packed documents. Token t is `positions[t]` tokens into its document, so
/// it sees the keys from t - min(positions[t], window - 1) to t. A position is 0 or one more than
/// the one before, and is 0 where a row starts: at every multiple of `row_length`.
struct Attention {
  Tensor q;          ///< Real, tokens × (heads · head_dim).
  Tensor k;          ///< tokens × (kv heads · head_dim), the dtype of `q` like `v` and `out`.
  Tensor v;          ///< The shape of `k`.
  Tensor out;        ///< The shape of `q`: written forward, read backward.
  Tensor log_sums;   ///< f32, heads × tokens: written forward, read backward.
  Tensor positions;  ///< i32, one row.
  int64_t row_length = 0;
  int64_t head_dim = 0;
  /// Query head h uses key head (h + group_offset) / group_size. The offset is not zero on a rank
  /// whose first head lies inside a group. Every key head is used by some query head.
  int64_t group_size = 1;
  int64_t group_offset = 0;
  int64_t window = 0;  ///< 0 is no limit.
  float scale = 1;
  /// A promise that each row is one document, for back ends that cannot look at `positions`.
  bool whole_rows = false;
  /// For the CPU alone: if there are any, rows end at these tokens instead, and may be shorter.
  std::span<const int64_t> row_ends;
  float cap = 0;  ///< Unless it is 0, a scaled score s becomes cap · tanh(s / cap).

  auto tensors() { return std::array{&q, &k, &v, &out, &log_sums, &positions}; }
};

/// All in the dtype of `Attention::q`. The last three are overwritten.
struct AttentionGradients {
  Tensor dout;
  Tensor dq;
  Tensor dk;
  Tensor dv;

  auto tensors() { return std::array{&dout, &dq, &dk, &dv}; }
};

/// Gives each head's softmax one more score, which has no value: its sink. It follows `attention`,
/// and `attention_backward` then takes `out` and `log_sums` as this has left them.
struct Sinks {
  Tensor sinks;  ///< f32 row with a value for each head.
  Tensor out;    ///< As in Attention, like the next: changed forward, read backward.
  Tensor log_sums;

  auto tensors() { return std::array{&sinks, &out, &log_sums}; }
};

enum class ActivationKind : uint8_t { gelu_tanh, gelu_erf, silu, relu, sigmoid, identity };

/// The gated activation of gpt-oss: with g = min(x, limit) and m = clamp(multiplier, ±limit), it is
/// g · sigmoid(slope · g) · (m + 1). A value that lies at a limit still has a gradient.
struct Clamping {
  float limit = 0;
  float slope = 1;

  explicit operator bool() const { return limit > 0; }
};

/// y = f(x), or f(x) · multiplier in a gated MLP. All tensors of a call have one real dtype.
struct Activation {
  ActivationKind kind = ActivationKind::silu;
  Tensor x;
  Tensor multiplier;  ///< Optional.
  Clamping clamping;  ///< If it has a limit, it takes the place of `kind`.
  Tensor row_count;   ///< Optional, one i32: only so many of the first rows are read and written.

  auto tensors() { return std::array{&x, &multiplier, &row_count}; }
};

inline constexpr int64_t kMostTaps = 8;

/// y = f(bias + each channel's weighted sum over the last few tokens). A token sees only those of
/// its own document, which are the `positions[t]` before it.
struct Convolution {
  Tensor x;  ///< Real, tokens × channels.
  /// Contiguous, channels × taps, in the dtype of `x`. The last tap weighs the token itself.
  Tensor weights;
  Tensor bias;       ///< Optional f32 row.
  Tensor positions;  ///< As in Attention.
  ActivationKind activation = ActivationKind::identity;

  auto tensors() { return std::array{&x, &weights, &bias, &positions}; }
};

struct ConvolutionGradients {
  Tensor dy;        ///< The dtype of `x`, like `dx`. What it holds afterwards is unspecified.
  Tensor dx;        ///< Overwritten.
  Tensor dweights;  ///< Optional f32, added to.
  Tensor dbias;     ///< Optional f32 row, added to.

  auto tensors() { return std::array{&dy, &dx, &dweights, &dbias}; }
};

/// The delta rule works on chunks of this many tokens, counted from the start of each row.
inline constexpr int64_t kDeltaChunk = 64;
inline constexpr int64_t kWidestDeltaHead = 256;

/// The gated delta rule (Yang, Kautz and Hatamizadeh, 2025) over packed documents. Each value head
/// has a state S, key_dim × value_dim, which is zero where a document starts. For each token,
///
///     S ← exp(-exp(log_rates) · softplus(decays + decay_biases)) · S
///     S ← S + sigmoid(strengths) · k (v - Sᵀ k)ᵀ
///     out = Sᵀ q / √key_dim
///
/// where each head x of `q` and `k` has first been divided by √(x · x + 1e-6).
struct DeltaRule {
  Tensor q;  ///< Real, tokens × (key heads · key_dim). The next five have its dtype.
  Tensor k;
  Tensor v;          ///< tokens × (heads · value_dim). Consecutive heads share a key head.
  Tensor strengths;  ///< tokens × heads, like the next.
  Tensor decays;
  Tensor out;        ///< The shape of `v`. The backward pass has none.
  Tensor log_rates;  ///< f32 row with a value for each head, like the next.
  Tensor decay_biases;
  Tensor positions;  ///< As in Attention, like `row_length` and `row_ends`.
  /// Contiguous f32, with a row of `delta_chunk_values` for each chunk of each row. The forward
  /// pass, where it is optional, leaves there what the backward pass reads and may overwrite.
  Tensor chunks;
  /// Optional contiguous f32, (heads · key_dim) × value_dim, for the forward pass. With it, there
  /// are no `positions`: the tokens are one row that goes on from these states, and leaves its own.
  Tensor states;
  int64_t key_dim = 0;
  int64_t row_length = 0;
  std::span<const int64_t> row_ends;

  auto tensors() {
    return std::array{&q,         &k,      &v,         &strengths,
                      &decays,    &out,    &log_rates, &decay_biases,
                      &positions, &chunks, &states};
  }
};

/// Room for each head's state where a chunk starts, and for the inverse of its triangular system.
constexpr int64_t delta_chunk_values(int64_t heads, int64_t key_dim, int64_t value_dim) {
  return heads * (key_dim * value_dim + kDeltaChunk * kDeltaChunk);
}

/// The first six have the dtype of `DeltaRule::q`, and all of those but `dout` are overwritten.
struct DeltaRuleGradients {
  Tensor dout;
  Tensor dq;
  Tensor dk;
  Tensor dv;
  Tensor dstrengths;
  Tensor ddecays;
  Tensor dlog_rates;  ///< Optional f32 row that is added to, like the next.
  Tensor ddecay_biases;
  Tensor
      scratch;  ///< For a GPU alone: like `DeltaRule::chunks`, and holds nothing before or after.

  auto tensors() {
    return std::array{&dout,          &dq,     &dk, &dv, &dstrengths, &ddecays, &dlog_rates,
                      &ddecay_biases, &scratch};
  }
};

/// The columns of a loss's running state, which has an f32 row for each token.
enum LossColumn : int64_t {
  kLossMaximum,      ///< The largest logit so far.
  kLossSum,          ///< The sum so far of exp(logit - maximum).
  kLossTargetLogit,  ///< The target's logit once its tile has passed, and 0 until then.
  kLossColumns
};

/// One tile of the vocabulary in a cross-entropy loss. Exponentials are kept instead of logits:
/// they lose far less in bf16, and the backward pass need not take them again.
struct LossTile {
  Tensor exponentials;  ///< Real, tokens × tile: exp(logit - the tile's largest in that row).
  Tensor maxima;        ///< f32, one row: the tile's largest logit for each token.
  Tensor targets;       ///< i32, one row: each token's target id, negative for none.
  int64_t first_id = 0;
  /// Unless it is 0, a logit x becomes cap · tanh(x / cap) before anything else. The backward pass
  /// then gives the gradient of x, with the slope that follows from the exponentials.
  float cap = 0;

  auto tensors() { return std::array{&exponentials, &maxima, &targets}; }
};

enum class MomentFormat : uint8_t { fp32, bf16, int8 };

/// int8 moments share one f32 scale among this many values; the last block may be shorter.
inline constexpr int64_t kMomentBlockValues = 256;

/// One step of PyTorch's AdamW on contiguous rows of equal length. All-zero bytes are zero
/// moments in every format.
struct AdamWUpdate {
  Tensor weights;    ///< f32, or the bf16 halves of split master weights.
  Tensor remainder;  ///< i16, present exactly when `weights` is bf16.
  Tensor gradient;   ///< Real.
  MomentFormat format = MomentFormat::fp32;
  Tensor first_moment;  ///< f32, bf16 or u8 as `format` says, like `second_moment`.
  Tensor second_moment;
  Tensor scales;  ///< For int8 only: f32, two for each block.
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  float gradient_scale = 1;  ///< The clipping factor.
  int64_t step = 1;          ///< From 1.
  /// Small moments are rounded at random, keyed on `seed`, `step` and `first_index` + position.
  uint64_t seed = 0;
  int64_t first_index = 0;

  auto tensors() {
    return std::array{&weights, &remainder, &gradient, &first_moment, &second_moment, &scales};
  }
};

}  // namespace tiercel
