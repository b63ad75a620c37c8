#include "tiercel/model/parts/routed_rows.h"

#include <cmath>

namespace tiercel {
namespace {

void collect_into(Program& program, Value rows, Value places, Value addend, Value tokens) {
  program.compute(
      {"collect rows"},
      [](Backend& backend, Tensor rows, Tensor places, Tensor addend, Tensor tokens) {
        backend.collect_rows({tokens, rows, places}, addend);
      },
      in(rows), in(places), in(addend), out(tokens));
}

void spread_into(Program& program, Value tokens, Value places, Value rows) {
  program.compute(
      {"spread rows"},
      [](Backend& backend, Tensor tokens, Tensor places, Tensor rows) {
        backend.spread_rows({tokens, rows, places});
      },
      in(tokens), in(places), out(rows));
}

/// The rows of all ranks of Z, used or not, one rank's under the other's.
Value from_ranks_of_z(Program& program, Value own) {
  // Collectives know no integers, and a gather only copies.
  const DType dtype = own.dtype;
  if (dtype == DType::i32) own.dtype = DType::f32;
  Value all = program.all_gather("send tokens", Axis::z, own);
  all.dtype = dtype;
  return all.reshaped(all.rows * own.rows, own.cols);
}

RoutedRows order(Program& program, Value choices, Value ids, Range experts) {
  const RoutedRows rows{program.temporary_like(choices, DType::i32, choices.cols),
                        program.temporary(DType::i32, 1, experts.size() + 1)};
  program.compute(
      {"order choices"},
      [first = experts.begin](Backend& backend, Tensor choices, Tensor ids, Tensor places,
                              Tensor offsets) {
        backend.order_choices({choices, places, offsets, ids, first});
      },
      in(choices), in(ids), out(rows.places), out(rows.offsets));
  return rows;
}

}  // namespace

RoutedRows RoutedRows::of(Program& program, Value choices, int64_t experts) {
  return order(program, choices, {}, {0, experts});
}

RoutedRows RoutedRows::pooled(Program& program, Value choices, Value ids, Range own_experts) {
  const Value all_ids = from_ranks_of_z(program, ids);
  RoutedRows rows = order(program, from_ranks_of_z(program, choices),
                          all_ids.reshaped(1, all_ids.size()), own_experts);
  rows.own_choices = choices;
  return rows;
}

void RoutedRows::select_experts(Program& program) {
  const int64_t experts = offsets.cols - 1;
  // Taking the tokens to choose evenly and independently.
  const double passed_over =
      std::pow(1 - static_cast<double>(places.cols) / static_cast<double>(experts),
               static_cast<double>(places.expected_rows()));
  const int64_t expected = std::llround((1 - passed_over) * static_cast<double>(experts));
  selection = &program.decide(offsets, experts, expected, [](Tensor offsets, int64_t expert) {
    return offsets.row<int32_t>(0)[expert] < offsets.row<int32_t>(0)[expert + 1];
  });
}

Value RoutedRows::row_count() const {
  return is_pooled() ? offsets.slice_cols({offsets.cols - 1, offsets.cols}) : Value{};
}

Value RoutedRows::pool(Program& program, Value own_tokens) const {
  return is_pooled() ? from_ranks_of_z(program, own_tokens) : own_tokens;
}

Value RoutedRows::return_to_owners(Program& program, Value tokens) const {
  if (!is_pooled()) return tokens;
  const Value own = program.temporary_like(own_choices, tokens.dtype, tokens.cols);
  program.reduce_scatter("return tokens", Axis::z, tokens, own.whole());
  return own;
}

Value RoutedRows::room_for_rows(Program& program, DType dtype, int64_t cols) const {
  const Value rows =
      program.split_rows(program.temporary_like(places, dtype, places.cols * cols), places.cols);
  if (!is_pooled()) return rows;
  // On average, a rank computes as many rows as its own tokens make.
  const double share =
      static_cast<double>(own_choices.expected_rows()) / static_cast<double>(places.rows);
  return rows.within(program.share_of_rows(rows, kBusiestRankLoad * share));
}

Value RoutedRows::spread(Program& program, Value tokens) const {
  const Value rows = room_for_rows(program, tokens.dtype, tokens.cols);
  spread_into(program, tokens, places, rows);
  return rows;
}

Value RoutedRows::collect(Program& program, Value rows, DType dtype, Value addend) const {
  TIERCEL_ASSERT(!addend || !is_pooled());
  const Value tokens = program.temporary_like(places, dtype, rows.cols);
  collect_into(program, rows, places, addend, tokens);
  return return_to_owners(program, tokens);
}

Value RoutedRows::by_row(Program& program, Value by_choice) const {
  const Value column = room_for_rows(program, DType::f32, 1);
  spread_into(program, program.split_rows(pool(program, by_choice), places.cols),
              program.split_rows(places, places.cols), column);
  return column;
}

Value RoutedRows::by_choice(Program& program, Value by_row) const {
  const Value values = program.temporary_like(places, DType::f32, places.cols);
  collect_into(program, by_row, program.split_rows(places, places.cols), {},
               program.split_rows(values, places.cols));
  return return_to_owners(program, values);
}

void weigh_rows(Program& program, Value weights, Value x, Value row_count) {
  program.compute(
      {"weigh rows"},
      [](Backend& backend, Tensor weights, Tensor row_count, Tensor x) {
        backend.weigh_rows(weights, x, row_count);
      },
      in(weights), in(row_count), inout(x));
}

Value row_products(Program& program, Value a, Value b, Value row_count) {
  const Value products = program.temporary_like(a, DType::f32, 1);
  program.compute(
      {"row products"},
      [](Backend& backend, Tensor a, Tensor b, Tensor row_count, Tensor products) {
        backend.row_products(a, b, products, row_count);
      },
      in(a), in(b), in(row_count), out(products));
  return products;
}

}  // namespace tiercel
