#include "tiercel/model/parts/head_products.h"

#include "tiercel/model/parts/matmul.h"

namespace tiercel {
namespace {

/// Adds to the f32 `target` what `source` gives with `matrix`, which has the Linear's outputs
/// `tile`. A tile may start and end within a head.
void add_head_products(Program& program, const HeadProducts& products, Value matrix, Range tile,
                       Value source, Value target, bool transposed) {
  const int64_t heads = products.heads;
  const int64_t run = products.linear.tiles().back().rows.end / heads;
  const Range rows = products.rows;
  const int64_t terms = source.expected_rows() * matrix.size() * rows.size() / run;
  program.compute(
      {"products by head", 2.0 * static_cast<double>(terms)},
      [=](Backend& backend, Tensor source, Tensor matrix, Tensor target) {
        for (int64_t head = 0; head < heads; ++head) {
          const Range own = rows.shifted(head * run).intersect(tile);
          if (own.empty()) continue;
          const Range inputs = Range{head, head + 1}.scaled(matrix.cols);
          const Range outputs = own.shifted(head * (rows.size() - run) - rows.begin);
          const Tensor sums = target.slice_cols(transposed ? inputs : outputs);
          backend.matmul({.a = source.slice_cols(transposed ? outputs : inputs),
                          .b = matrix.slice_rows(own.shifted(-tile.begin)),
                          .c = sums,
                          .transpose_b = !transposed,
                          .addend = sums});
        }
      },
      in(source), in(matrix), inout(target));
}

Value zeroed_sums(Program& program, Value like, int64_t cols) {
  const Value sums = program.temporary_like(like, DType::f32, cols);
  program.zero(sums);
  return sums;
}

}  // namespace

Value HeadProducts::forward(const Pass& pass, Value x) const {
  Program& program = pass.program;
  const Value y = zeroed_sums(program, x, heads * rows.size());
  for (const Tile& tile : linear.tiles()) {
    add_head_products(program, *this, pass.parameters.weights(tile.parameter), tile.rows, x, y,
                      false);
  }
  if (!linear.adapter()) return y;
  const auto [a, b, scale] = linear.adapter().factors(pass);
  const Value reduced = program.temporary_like(x, pass.dtype, heads * a.rows);
  multiply(program, "adapter input",
           {.a = program.split_rows(x, heads),
            .b = a,
            .c = program.split_rows(reduced, heads),
            .transpose_b = true,
            .scale = scale});
  add_head_products(program, *this, b, {0, b.rows}, reduced, y, false);
  return y;
}

Value HeadProducts::transposed(const Pass& pass, Value y, int64_t inputs) const {
  Program& program = pass.program;
  const Value x = zeroed_sums(program, y, heads * inputs);
  for (const Tile& tile : linear.tiles()) {
    add_head_products(program, *this, pass.parameters.weights(tile.parameter), tile.rows, y, x,
                      true);
  }
  if (!linear.adapter()) return x;
  const auto [a, b, scale] = linear.adapter().factors(pass);
  const Value reduced = zeroed_sums(program, y, heads * a.rows);
  add_head_products(program, *this, b, {0, b.rows}, y, reduced, true);
  const Value by_head = program.split_rows(x, heads);
  multiply(program, "adapter output",
           {.a = program.split_rows(program.converted(reduced, pass.dtype), heads),
            .b = a,
            .c = by_head,
            .addend = by_head,
            .scale = scale});
  return x;
}

}  // namespace tiercel
