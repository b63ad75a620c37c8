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

}  // namespace

RoutedRows RoutedRows::of(Program& program, Value choices, int64_t experts) {
  const RoutedRows rows{program.temporary_like(choices, DType::i32, choices.cols),
                        program.temporary(DType::i32, 1, experts + 1)};
  program.compute(
      {"order choices"},
      [](Backend& backend, Tensor choices, Tensor places, Tensor offsets) {
        backend.order_choices({choices, places, offsets});
      },
      in(choices), out(rows.places), out(rows.offsets));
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

Value RoutedRows::spread(Program& program, Value tokens) const {
  const Value rows = program.split_rows(
      program.temporary_like(tokens, tokens.dtype, places.cols * tokens.cols), places.cols);
  program.compute(
      {"spread rows"},
      [](Backend& backend, Tensor tokens, Tensor places, Tensor rows) {
        backend.spread_rows({tokens, rows, places});
      },
      in(tokens), in(places), out(rows));
  return rows;
}

Value RoutedRows::collect(Program& program, Value rows, DType dtype, Value addend) const {
  const Value tokens = program.temporary_like(places, dtype, rows.cols);
  collect_into(program, rows, places, addend, tokens);
  return tokens;
}

Value RoutedRows::by_row(Program& program, Value by_choice) const {
  return RoutedRows{program.split_rows(places, places.cols)}.spread(
      program, program.split_rows(by_choice, places.cols));
}

Value RoutedRows::by_choice(Program& program, Value by_row) const {
  const Value values = program.temporary_like(places, DType::f32, places.cols);
  collect_into(program, by_row, program.split_rows(places, places.cols), {},
               program.split_rows(values, places.cols));
  return values;
}

void weigh_rows(Program& program, Value weights, Value x) {
  program.compute(
      {"weigh rows"},
      [](Backend& backend, Tensor weights, Tensor x) { backend.weigh_rows(weights, x); },
      in(weights), inout(x));
}

Value row_products(Program& program, Value a, Value b) {
  const Value products = program.temporary_like(a, DType::f32, 1);
  program.compute(
      {"row products"},
      [](Backend& backend, Tensor a, Tensor b, Tensor products) {
        backend.row_products(a, b, products);
      },
      in(a), in(b), out(products));
  return products;
}

}  // namespace tiercel
