#include "tiercel/model/blocks/embedding.h"

#include "tiercel/model/blocks/owner_lookup.h"
#include "tiercel/model/ends.h"
#include "tiercel/model/parts/elementwise.h"

namespace tiercel {
namespace {

using IdsOf = Value MicroBatch::*;

void look_up(const Pass& pass, const IdTable& table, IdsOf ids, std::span<const MicroBatch> batches,
             std::span<const Value> hidden) {
  for (const Tile& tile : table.tiles) {
    const Value weights = table.weights(pass, tile);
    for (size_t i = 0; i < batches.size(); ++i) {
      add_lookup(pass.program, weights, table.first_id + tile.rows.begin, batches[i].*ids,
                 hidden[i]);
    }
  }
}

void look_up_backward(const Pass& pass, const IdTable& table, int64_t frozen_id, IdsOf ids,
                      std::span<const MicroBatch> batches, std::span<const Value> dhidden) {
  for (const Tile& tile : table.tiles) {
    const Value gradient = pass.parameters.gradient(tile.parameter);
    if (!gradient) continue;
    for (size_t i = 0; i < batches.size(); ++i) {
      add_lookup_backward(pass.program, gradient, table.first_id + tile.rows.begin, frozen_id,
                          batches[i].*ids, dhidden[i]);
    }
    pass.parameters.finish(tile.parameter);
  }
}

}  // namespace

void add_lookup(Program& program, Value table, int64_t first_id, Value ids, Value hidden) {
  program.compute(
      {"lookup"},
      [first_id](Backend& backend, Tensor table, Tensor ids, Tensor hidden) {
        backend.lookup({table, first_id, ids, hidden});
      },
      in(table), in(ids), inout(hidden));
}

void add_lookup_backward(Program& program, Value gradient, int64_t first_id, int64_t frozen_id,
                         Value ids, Value dhidden) {
  const Range all{first_id, first_id + gradient.rows};
  for (const Range part :
       {all.intersect({0, frozen_id}), all.intersect({frozen_id + 1, all.end})}) {
    if (part.empty()) continue;
    program.compute(
        {"lookup gradient"},
        [first = part.begin](Backend& backend, Tensor table, Tensor ids, Tensor hidden) {
          backend.lookup_backward({table, first, ids, hidden});
        },
        inout(gradient.slice_rows(part.shifted(-first_id))), in(ids), in(dhidden));
  }
}

IdTable::IdTable(ParameterTable& table, TensorId tensor) : trained(table, tensor) {
  const TensorRows ids = table.share_of(tensor, Axis::x);
  first_id = ids.rows.begin;
  width = table.hidden().size();
  tiles = table.add_matrix({{ids}, Axis::x, table.hidden(), Axis::y});
}

Embedding::Embedding(ParameterTable& table)
    : tokens_(table, token_table()),
      padding_token_(table.config().padding_token),
      scale_(table.config().embedding.scale) {
  if (const auto positions = position_table(table.config())) positions_ = {table, *positions};
}

std::vector<Value> Embedding::forward(const Pass& pass, std::span<const MicroBatch> batches,
                                      OwnerAccess* owners) const {
  std::vector<Value> hidden;
  if (owners != nullptr) {
    hidden = look_up_at_owners(pass.program, *owners, tokens_, batches);
  } else {
    for (const MicroBatch& batch : batches) {
      hidden.push_back(row_for_each(pass.program, batch.ids, DType::f32, tokens_.width));
      pass.program.zero(hidden.back());
    }
    look_up(pass, tokens_, &MicroBatch::ids, batches, hidden);
  }
  look_up(pass, positions_, &MicroBatch::positions, batches, hidden);
  for (Value& value : hidden) {
    pass.program.all_reduce("sum embeddings", Axis::x, value);
    value = scaled(pass.program, value, scale_, DType::f32);
  }
  return hidden;
}

void Embedding::backward(const Pass& pass, std::span<const MicroBatch> batches,
                         std::vector<Value> dhidden, OwnerAccess* owners) const {
  for (Value& value : dhidden) value = scaled(pass.program, value, scale_, DType::f32);
  if (owners != nullptr) {
    look_up_at_owners_backward(pass.program, *owners, tokens_, padding_token_, batches, dhidden);
  } else {
    look_up_backward(pass, tokens_, padding_token_, &MicroBatch::ids, batches, dhidden);
  }
  for (size_t i = 0; i < batches.size(); ++i) {
    tokens_.trained.add_lookup_gradient(pass, tokens_.ids(), padding_token_, batches[i].ids,
                                        dhidden[i]);
  }
  tokens_.trained.finish(pass);
  look_up_backward(pass, positions_, -1, &MicroBatch::positions, batches, dhidden);
}

}  // namespace tiercel
