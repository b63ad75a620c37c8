#include "tiercel/backend/cpu/simd/targets.h"

#include <algorithm>
#include <cstring>

#include "tiercel/backend/cpu/row_groups.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tiercel/backend/cpu/simd/expert_rows.cpp"
#include <hwy/foreach_target.h>

#include "tiercel/backend/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tiercel::cpu::HWY_NAMESPACE {
namespace {

Tensor one_row(Tensor tensor, int64_t row) { return tensor.slice_rows({row, row + 1}); }

void add_to_sums(Tensor source, int64_t row, float* sums) {
  const Row in(source, row);
  for_vectors(source.cols, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
    add_lanes(in.load(index, count), sums + index, count);
  });
}

/// Runs `body(row)` for those of a token's rows that exist.
void for_rows_of(const TokenRowMap& map, int64_t token, Callback<int64_t> body) {
  const int64_t choices = map.rows.rows / map.tokens.rows;
  for (int64_t choice = 0; choice < choices; ++choice) {
    const int64_t row =
        map.places ? map.places.row<int32_t>(token)[choice] : token * choices + choice;
    if (row >= 0 && row < map.rows.rows) body(row);
  }
}

/// Runs `body(token, sums)` for each token, where `sums` is scratch of the shape of its row.
void for_tokens(Workers& workers, const TokenRowMap& map, Callback<int64_t, Tensor> body) {
  workers.reserve(map.tokens.cols);
  const int64_t values_each = map.rows.size() / map.tokens.rows;
  workers.for_parts(map.tokens.rows, values_each, [&](Range tokens, float* scratch) {
    const Tensor sums = Tensor::dense(scratch, DType::f32, 1, map.tokens.cols);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) body(token, sums);
  });
}

void spread_rows(Workers& workers, const TokenRowMap& map) {
  const auto bytes = static_cast<size_t>(map.rows.cols * size_of(map.rows.dtype));
  for_tokens(workers, map, [&](int64_t token, Tensor converted) {
    Tensor source = one_row(map.tokens, token);
    if (source.dtype != map.rows.dtype) {
      converted.dtype = map.rows.dtype;
      kernels().write_sum(source, {}, {}, converted);
      source = converted;
    }
    for_rows_of(map, token, [&](int64_t row) {
      std::memmove(one_row(map.rows, row).data, source.data, bytes);
    });
  });
}

void collect_rows(Workers& workers, const TokenRowMap& map, Tensor addend) {
  for_tokens(workers, map, [&](int64_t token, Tensor sums) {
    std::ranges::fill(sums.values<float>(), 0.0F);
    if (addend) add_to_sums(addend, token, sums.row<float>(0));
    for_rows_of(map, token, [&](int64_t row) { add_to_sums(map.rows, row, sums.row<float>(0)); });
    kernels().write_sum(sums, {}, {}, one_row(map.tokens, token));
  });
}

void weigh_row(float weight, Tensor x, int64_t row) {
  const Row values(x, row);
  for_vectors(x.cols, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
    values.store(values.load(index, count) * splat(weight), index, count);
  });
}

void weigh_rows(Workers& workers, Tensor weights, Tensor x, Tensor row_count) {
  workers.for_parts(counted_rows(row_count, x.rows), x.cols, [&](Range rows, float* /*scratch*/) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      weigh_row(*weights.row<float>(row), x, row);
    }
  });
}

void row_products(Workers& workers, Tensor a, Tensor b, Tensor products, Tensor row_count) {
  workers.for_parts(counted_rows(row_count, a.rows), a.cols, [&](Range rows, float* /*scratch*/) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      kernels().row_dots(one_row(a, row), one_row(b, row), products.row<float>(row));
    }
  });
}

/// One thread sums a strip of a group from top to bottom, so the number of threads changes no bit.
void add_group_sums(Workers& workers, Tensor source, Tensor offsets, Tensor sums) {
  constexpr int64_t kStrip = 256;
  const int64_t strips = sums.rows * ceil_div(source.cols, kStrip);
  workers.reserve(kStrip);
  workers.for_parts(strips, ceil_div(source.size(), strips), [&](Range own, float* partial) {
    for (int64_t strip = own.begin; strip < own.end; ++strip) {
      const int64_t group = strip % sums.rows;
      const Range rows = rows_of_group(offsets, group, source.rows);
      if (rows.empty()) continue;
      const Range cols = piece({0, source.cols}, kStrip, strip / sums.rows);
      std::fill_n(partial, cols.size(), 0.0F);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        add_to_sums(source.slice_cols(cols), row, partial);
      }
      add_to_sums(Tensor::dense(partial, DType::f32, 1, cols.size()), 0,
                  sums.row<float>(group) + cols.begin);
    }
  });
}

}  // namespace
}  // namespace tiercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
TIERCEL_EXPORT_OPERATION(spread_rows, (const TokenRowMap& map), (map))
TIERCEL_EXPORT_OPERATION(collect_rows, (const TokenRowMap& map, Tensor addend), (map, addend))
TIERCEL_EXPORT_OPERATION(weigh_rows, (Tensor weights, Tensor x, Tensor row_count),
                         (weights, x, row_count))
TIERCEL_EXPORT_OPERATION(row_products, (Tensor a, Tensor b, Tensor products, Tensor row_count),
                         (a, b, products, row_count))
TIERCEL_EXPORT_OPERATION(add_group_sums, (Tensor source, Tensor offsets, Tensor sums),
                         (source, offsets, sums))
#endif
