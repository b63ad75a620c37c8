#include "tiercel/model/blocks/loss_head.h"

#include <cmath>

#include "tiercel/model/ends.h"
#include "tiercel/model/parts/matmul.h"

namespace tiercel {
namespace {

/// The state over the whole vocabulary, from that over this rank's part.
Value merged_state(Program& program, Value state) {
  if (program.grid().size(Axis::x) == 1) return state;
  const Value parts = program.all_gather("gather loss statistics", Axis::x, state);
  const Value merged = program.temporary_like(state, DType::f32, state.cols);
  program.compute(
      {"merge loss"},
      [](Backend& backend, Tensor parts, Tensor state) { backend.loss_merge(parts, state); },
      in(parts), out(merged));
  return merged;
}

/// The rows of `hidden` that have a target.
Value predicting_rows(Program& program, const MicroBatch& batch, Value hidden) {
  const Value rows = row_for_each(program, batch.predicting, DType::f32, hidden.cols);
  program.zero(rows);
  add_lookup(program, hidden, 0, batch.predicting, rows);
  return rows;
}

/// The gradient of all rows, from that of those.
Value spread_over_tokens(Program& program, const MicroBatch& batch, Value gradient) {
  const Value all = row_for_each(program, batch.ids, DType::f32, gradient.cols);
  program.zero(all);
  program.compute(
      {"spread gradient"},
      [](Backend& backend, Tensor all, Tensor places, Tensor rows) {
        backend.lookup_backward({all, 0, places, rows});
      },
      inout(all), in(batch.predicting), in(gradient));
  return all;
}

}  // namespace

LossHead::LossHead(ParameterTable& table, const Embedding& embedding)
    : norm_(Normalization::over_hidden(table, final_norm(), table.config().head.norm)),
      tied_(table.config().tied_embeddings),
      projection_(tied_ ? embedding.tokens() : IdTable(table, head_table(table.config()))),
      logit_scale_(table.config().head.scale),
      cap_(table.config().head.cap) {}

void LossHead::project(const Pass& pass, const Tile& tile, Value x, Value logits) const {
  multiply(pass.program, "logits",
           {.a = x,
            .b = projection_.weights(pass, tile),
            .c = logits,
            .transpose_b = true,
            .scale = logit_scale_});
}

std::vector<LossHead::Saved> LossHead::forward(const Pass& pass,
                                               std::span<const MicroBatch> batches,
                                               std::span<const Value> hidden, bool keep_logits,
                                               Value total) const {
  Program& program = pass.program;
  std::vector<Saved> saved;
  for (size_t i = 0; i < batches.size(); ++i) {
    const Value x = predicting_rows(program, batches[i], hidden[i]);
    saved.push_back({.input = x,
                     .normalized = norm_.forward(pass, x),
                     .state = program.temporary_like(x, DType::f32, kLossColumns)});
  }
  for (const Tile& tile : projection_.tiles) {
    for (size_t i = 0; i < batches.size(); ++i) {
      const Exponentials scores =
          score(pass, batches[i], tile, saved[i].normalized.y, saved[i].state);
      if (keep_logits) saved[i].tiles.push_back(scores);
    }
  }
  for (size_t i = 0; i < batches.size(); ++i) {
    saved[i].state = merged_state(program, saved[i].state);
    if (!total) continue;
    program.compute(
        {"total loss"},
        [](Backend& backend, Tensor state, Tensor targets, Tensor total) {
          backend.loss_total(state, targets, total);
        },
        in(saved[i].state), in(batches[i].targets), inout(total));
  }
  return saved;
}

Value LossHead::logits(const Pass& pass, Value hidden) const {
  const Value x = norm_.forward(pass, hidden).y;
  const Value all = pass.program.temporary(DType::f32, x.rows, projection_.tiles.back().rows.end);
  for (const Tile& tile : projection_.tiles) {
    project(pass, tile, x, all.slice_cols(tile.rows));
  }
  if (cap_ == 0) return all;
  pass.program.compute_on(
      Queue::host, {"cap logits"},
      [cap = cap_](Backend& /*backend*/, Tensor all) {
        for (float& logit : all.values<float>()) logit = cap * std::tanh(logit / cap);
      },
      inout(all));
  return all;
}

LossHead::Exponentials LossHead::score(const Pass& pass, const MicroBatch& batch, const Tile& tile,
                                       Value x, Value state) const {
  Program& program = pass.program;
  // Logits stay in fp32: GPT-2's lie near -100, where bf16 moves in steps of a half.
  const Value logits = program.temporary_like(x, DType::f32, tile.rows.size());
  project(pass, tile, x, logits);
  program.all_reduce("sum logits", Axis::y, logits);
  const Exponentials result{program.temporary_like(x, pass.dtype, logits.cols),
                            program.temporary(DType::f32, 1, x.rows).within(nullptr, x.used_rows)};
  program.compute(
      {"softmax"},
      [first_id = projection_.first_id + tile.rows.begin, first = tile.rows.begin == 0, cap = cap_](
          Backend& backend, Tensor logits, Tensor targets, Tensor values, Tensor maxima,
          Tensor state) {
        backend.loss_tile({values, maxima, targets, first_id, cap}, logits, state, first);
      },
      in(logits), in(batch.targets), out(result.values), out(result.maxima), inout(state));
  return result;
}

Value LossHead::logit_gradient(const Pass& pass, const MicroBatch& batch, size_t tile_index,
                               const Saved& saved, const float* scale) const {
  const Tile& tile = projection_.tiles[tile_index];
  pass.program.set_phase(Phase::recompute);
  const Exponentials scores = saved.tiles.empty() ? score(pass, batch, tile, saved.normalized.y, {})
                                                  : saved.tiles[tile_index];
  pass.program.set_phase(Phase::backward);
  pass.program.compute(
      {"softmax gradient"},
      [first_id = projection_.first_id + tile.rows.begin, scale, logit_scale = logit_scale_,
       cap = cap_](Backend& backend, Tensor values, Tensor maxima, Tensor targets, Tensor state) {
        backend.loss_tile_backward({values, maxima, targets, first_id, cap}, state,
                                   *scale * logit_scale);
      },
      inout(scores.values), in(scores.maxima), in(batch.targets), in(saved.state));
  return scores.values;
}

std::vector<Value> LossHead::backward(const Pass& pass, std::span<const MicroBatch> batches,
                                      std::span<const Saved> saved, const float* scale) const {
  Program& program = pass.program;
  std::vector<Value> gradients;
  for (const Saved& one : saved) {
    gradients.push_back(program.temporary_like(one.input, DType::f32, one.input.cols));
  }
  for (size_t index = 0; index < projection_.tiles.size(); ++index) {
    const Tile& tile = projection_.tiles[index];
    const ParameterId parameter = tile.parameter;
    for (size_t i = 0; i < batches.size(); ++i) {
      const Value dlogits = logit_gradient(pass, batches[i], index, saved[i], scale);
      multiply(program, "input gradient",
               {.a = dlogits,
                .b = projection_.weights(pass, tile),
                .c = gradients[i],
                .addend = index == 0 ? Value{} : gradients[i]});
      pass.parameters.add_product(parameter, dlogits, saved[i].normalized.y, {});
      projection_.trained.add_head_gradient(pass, projection_.first_id + tile.rows.begin, dlogits,
                                            saved[i].normalized.y);
    }
    if (tied_) {
      pass.parameters.pause(parameter);
    } else {
      pass.parameters.finish(parameter);
    }
  }
  if (!tied_) projection_.trained.finish(pass);
  for (size_t i = 0; i < batches.size(); ++i) {
    program.all_reduce("sum input gradients", Axis::x, gradients[i]);
    norm_.backward(pass, batches[i], saved[i].input, saved[i].normalized.stats, gradients[i],
                   gradients[i]);
    gradients[i] = spread_over_tokens(program, batches[i], gradients[i]);
  }
  return gradients;
}

}  // namespace tiercel
