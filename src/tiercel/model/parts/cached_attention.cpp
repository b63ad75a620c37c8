#include "tiercel/model/parts/cached_attention.h"

#include <algorithm>

#include "tiercel/model/parts/sequence_cache.h"

namespace tiercel {
namespace {

constexpr int64_t kScoreAlignment = 8;

/// Copies the keys and values of the tokens from `first_position` on to their rows of the ring.
void remember(Backend& backend, Tensor k, Tensor v, int64_t first_position, Tensor ring) {
  for (int64_t token = std::max<int64_t>(0, k.rows - ring.rows); token < k.rows;) {
    const int64_t row = (first_position + token) % ring.rows;
    const Range run{0, std::min(k.rows - token, ring.rows - row)};
    const Tensor rows = ring.slice_rows(run.shifted(row));
    backend.copy(k.slice_rows(run.shifted(token)), rows.slice_cols({0, k.cols}));
    backend.copy(v.slice_rows(run.shifted(token)), rows.slice_cols({k.cols, rows.cols}));
    token += run.size();
  }
}

/// What one token's attention works in. Each has a row, or a value, for each head.
struct AttentionScratch {
  Tensor scores;
  Tensor weights;
  Tensor maxima;
  Tensor state;
  Tensor zeros;
};

/// The loss's gradient is the softmax less the target's one-hot, and this target is in no column.
void softmax(Backend& backend, const AttentionScratch& scratch, float cap) {
  LossTile tile{scratch.weights, scratch.maxima, scratch.zeros, 1, cap};
  backend.loss_tile(tile, scratch.scores, scratch.state, true);
  tile.cap = 0;  // Its slope is no part of the softmax.
  backend.loss_tile_backward(tile, scratch.state, 1);
}

/// `q` and `out` have a row for each head. The order of the rows of `seen` does not matter.
void attend(Backend& backend, const CachedHeads& settings, Tensor q, Tensor seen, Tensor sinks,
            AttentionScratch scratch, Tensor out) {
  const int64_t key_heads = settings.keys.size() / q.cols;
  const Range tokens{0, seen.rows};
  const Range with_sink{0, seen.rows + (sinks ? 1 : 0)};
  scratch.scores = scratch.scores.slice_cols(with_sink);
  scratch.weights = scratch.weights.slice_cols(with_sink);
  const auto group = [&](Tensor tensor, int64_t key_head) {
    return tensor.slice_rows(even_part(q.rows, key_heads, key_head));
  };
  const auto head = [&](Range cols, int64_t key_head) {
    return seen.slice_cols(even_part(cols.size(), key_heads, key_head).shifted(cols.begin));
  };
  for (int64_t i = 0; i < key_heads; ++i) {
    backend.matmul({.a = group(q, i),
                    .b = head(settings.keys, i),
                    .c = group(scratch.scores, i).slice_cols(tokens),
                    .transpose_b = true,
                    .scale = settings.scale});
  }
  if (sinks) backend.copy(sinks, scratch.scores.slice_cols({tokens.end, with_sink.end}));
  softmax(backend, scratch, settings.cap);
  for (int64_t i = 0; i < key_heads; ++i) {
    backend.matmul({.a = group(scratch.weights, i).slice_cols(tokens),
                    .b = head(settings.values, i),
                    .c = group(out, i)});
  }
}

}  // namespace

void start_cached_attention(const Pass& pass, const MicroBatch& batch, size_t slot,
                            const Qkv& tokens) {
  for (const auto& sequence : pass.cache->sequences(pass, batch, slot)) {
    pass.program.compute(
        {"cache keys and values"},
        [&length = *sequence.length](Backend& backend, Tensor k, Tensor v, Tensor ring) {
          remember(backend, k.slice_rows({0, length}), v.slice_rows({0, length}), 0, ring);
        },
        in(tokens.k.slice_rows(sequence.tokens)), in(tokens.v.slice_rows(sequence.tokens)),
        out(sequence.memory));
  }
}

Value extend_cached_attention(const Pass& pass, const MicroBatch& batch, size_t slot,
                              const Qkv& tokens, const CachedHeads& settings) {
  Program& program = pass.program;
  const auto sequences = pass.cache->sequences(pass, batch, slot);
  const int64_t head_dim = settings.head_dim;
  const int64_t heads = tokens.q.cols / head_dim;
  const int64_t value_dim = settings.values.size() / (settings.keys.size() / head_dim);
  const int64_t most_keys =
      round_up(sequences.front().memory.rows + (settings.sinks ? 1 : 0), kScoreAlignment);
  const Value mixed = program.temporary(pass.dtype, tokens.q.rows, heads * value_dim);
  const Value scores = program.temporary(DType::f32, heads, most_keys);
  const Value weights = program.temporary(pass.dtype, heads, most_keys);
  const Value maxima = program.temporary(DType::f32, 1, heads);
  const Value state = program.temporary(DType::f32, heads, kLossColumns);
  const Value zeros = program.temporary(DType::i32, 1, heads);
  program.zero(zeros);
  for (const auto& sequence : sequences) {
    const Range row = sequence.tokens;
    program.compute(
        {"cached attention", 2.0 * static_cast<double>(most_keys * (tokens.q.cols + mixed.cols))},
        [&length = *sequence.length, settings](
            Backend& backend, Tensor q, Tensor k, Tensor v, Tensor sinks, Tensor zeros, Tensor ring,
            Tensor scores, Tensor weights, Tensor maxima, Tensor state, Tensor out) {
          if (length == 0) return backend.zero(out);
          if (k) remember(backend, k, v, length - 1, ring);
          attend(backend, settings, q, ring.slice_rows({0, std::min(length, ring.rows)}), sinks,
                 {scores, weights, maxima, state, zeros}, out);
        },
        in(tokens.q.slice_rows(row).reshaped(heads, head_dim)), in(tokens.k.slice_rows(row)),
        in(tokens.v.slice_rows(row)), in(settings.sinks.reshaped(heads, 1)), in(zeros),
        inout(sequence.memory), out(scores), out(weights), out(maxima), out(state),
        out(mixed.slice_rows(row).reshaped(heads, value_dim)));
  }
  return mixed;
}

}  // namespace tiercel
