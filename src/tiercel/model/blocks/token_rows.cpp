#include "tiercel/model/blocks/token_rows.h"

#include "tiercel/model/blocks/id_table.h"
#include "tiercel/model/ends.h"
#include "tiercel/model/parts/matmul.h"

namespace tiercel {

TokenRows::TokenRows(ParameterTable& table, TensorId ids) {
  int64_t rows = 0;
  for (const int64_t id : trained_tokens_of(table.config(), ids)) {
    if (runs_.empty() || runs_.back().ids.end != id) runs_.push_back({{id, id}, rows});
    ++runs_.back().ids.end;
    ++rows;
  }
  if (rows == 0) return;
  const TensorId tensor{.role = ids.role, .factor = Factor::token_rows};
  parameter_ = table.add_shared({{tensor, {0, rows}, table.hidden()}}, Axis::x);
}

std::vector<TokenRows::Run> TokenRows::runs_within(Range ids) const {
  std::vector<Run> inside;
  for (const Run& run : runs_) {
    const Range part = run.ids.intersect(ids);
    if (!part.empty()) inside.push_back({part, run.first_row + part.begin - run.ids.begin});
  }
  return inside;
}

Value TokenRows::applied_to(const Pass& pass, ParameterId tile, int64_t first_id) const {
  const Value frozen = pass.parameters.weights(tile);
  const std::vector<Run> runs = runs_within({first_id, first_id + frozen.rows});
  if (!parameter_ || runs.empty()) return frozen;
  const Value rows = pass.parameters.weights(*parameter_);
  const Value result = pass.program.temporary(frozen.dtype, frozen.rows, frozen.cols);
  pass.program.copy(frozen, result);
  for (const Run& run : runs) {
    pass.program.copy(rows.slice_rows(run.rows()), result.slice_rows(run.ids.shifted(-first_id)));
  }
  return result;
}

void TokenRows::add_lookup_gradient(const Pass& pass, Range own_ids, int64_t frozen_id, Value ids,
                                    Value dhidden) const {
  if (!parameter_) return;
  for (const Run& run : runs_within(own_ids)) {
    add_lookup_backward(pass.program, pass.parameters.gradient(*parameter_).slice_rows(run.rows()),
                        run.ids.begin, frozen_id, ids, dhidden);
  }
}

void TokenRows::add_head_gradient(const Pass& pass, int64_t first_id, Value dlogits,
                                  Value x) const {
  if (!parameter_) return;
  for (const Run& run : runs_within({first_id, first_id + dlogits.cols})) {
    const Value sum = pass.parameters.gradient(*parameter_).slice_rows(run.rows());
    multiply(pass.program, "token rows gradient",
             {.a = dlogits.slice_cols(run.ids.shifted(-first_id)),
              .b = x,
              .c = sum,
              .transpose_a = true,
              .addend = sum});
  }
}

void TokenRows::finish(const Pass& pass) const {
  if (!parameter_) return;
  // A rank that has none of the ids adds zeros to the others' sum.
  pass.parameters.gradient(*parameter_);
  pass.parameters.finish(*parameter_);
}

}  // namespace tiercel
