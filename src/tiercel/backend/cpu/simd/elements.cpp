#include "tiercel/backend/cpu/simd/targets.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tiercel/backend/cpu/simd/elements.cpp"
#include <hwy/foreach_target.h>

#include "tiercel/backend/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tiercel::cpu::HWY_NAMESPACE {
namespace {

void write_sum(Tensor source, Tensor bias, Tensor addend, Tensor target) {
  const Row biases(bias, 0);
  for (int64_t row = 0; row < target.rows; ++row) {
    const Row in(source, row);
    const Row extra(addend, row);
    const Row out(target, row);
    for_vectors(target.cols, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
      Floats values = in.load(index, count);
      if (biases) values += biases.load(index, count);
      if (extra) values += extra.load(index, count);
      out.store(values, index, count);
    });
  }
}

/// Shares out two tensors of one shape: by rows, or by columns if they are one long row.
void for_pieces(Workers& workers, Tensor source, Tensor target, Callback<Tensor, Tensor> body) {
  if (source.contiguous() && target.contiguous()) {
    source = Tensor::dense(source.data, source.dtype, 1, source.size());
    target = Tensor::dense(target.data, target.dtype, 1, target.size());
    workers.for_parts(target.cols, 1, [&](Range cols, float* /*scratch*/) {
      body(source.slice_cols(cols), target.slice_cols(cols));
    });
    return;
  }
  workers.for_parts(target.rows, target.cols, [&](Range rows, float* /*scratch*/) {
    body(source.slice_rows(rows), target.slice_rows(rows));
  });
}

void copy(Workers& workers, Tensor source, Tensor target) {
  for_pieces(workers, source, target, [](Tensor from, Tensor to) {
    if (from.dtype != to.dtype) return write_sum(from, {}, {}, to);
    for (int64_t row = 0; row < to.rows; ++row) {
      const Range one{row, row + 1};
      std::memmove(to.slice_rows(one).data, from.slice_rows(one).data,
                   static_cast<size_t>(to.cols * size_of(to.dtype)));
    }
  });
}

void add(Workers& workers, Tensor source, Tensor target) {
  for_pieces(workers, source, target, [](Tensor from, Tensor to) { write_sum(from, {}, to, to); });
}

void scale_row(const Row& in, float factor, const Row& out, int64_t cols) {
  for_vectors(cols, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
    out.store(in.load(index, count) * splat(factor), index, count);
  });
}

void scale(Workers& workers, Tensor source, float factor, Tensor target) {
  for_pieces(workers, source, target, [factor](Tensor from, Tensor to) {
    for (int64_t row = 0; row < to.rows; ++row) scale_row({from, row}, factor, {to, row}, to.cols);
  });
}

void scale_by(Workers& workers, Tensor factor, Tensor target) {
  HWY_NAMESPACE::scale(workers, target, *factor.row<float>(0), target);
}

void add_row(Tensor source, int64_t source_row, float* target) {
  const Row in(source, source_row);
  for_vectors(source.cols, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
    add_lanes(in.load(index, count), target + index, count);
  });
}

void add_column_sums(Workers& workers, Tensor source, Tensor sums) {
  workers.reserve(source.cols);
  const int64_t parts =
      workers.for_parts(source.rows, source.cols, [&](Range rows, float* partial) {
        std::fill_n(partial, source.cols, 0.0F);
        for (int64_t row = rows.begin; row < rows.end; ++row) add_row(source, row, partial);
      });
  add_partial_sums(workers, parts, 0, sums);
}

/// Sums in fp32 only over runs short enough to lose nothing that matters.
double sum_squares(Tensor source, Range range) {
  constexpr int64_t kRunValues = 32 * kLanes;
  double total = 0;
  for (int64_t begin = range.begin; begin < range.end; begin += kRunValues) {
    const Row in(source, 0, begin);
    Floats sum = splat(0);
    for_vectors(std::min(kRunValues, range.end - begin),
                [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
                  const Floats values = in.load(index, count);
                  sum = hn::MulAdd(values, values, sum);
                });
    total += sum_of(sum);
  }
  return total;
}

void add_squares(Workers& workers, Tensor source, Tensor total) {
  workers.reserve(2);
  const int64_t parts = workers.for_parts(source.size(), 1, [&](Range range, float* scratch) {
    const double partial = sum_squares(source, range);
    std::memcpy(scratch, &partial, sizeof(partial));
  });
  for (int64_t part = 0; part < parts; ++part) {
    double partial = 0;
    std::memcpy(&partial, workers.scratch(part), sizeof(partial));
    *total.row<double>(0) += partial;
  }
}

void lookup(Workers& workers, const Lookup& operands) {
  const Tensor hidden = operands.hidden;
  workers.for_parts(hidden.rows, hidden.cols, [&](Range tokens, float* /*scratch*/) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int64_t row = operands.ids.row<int32_t>(0)[token] - operands.first_row;
      if (row < 0 || row >= operands.table.rows) continue;
      add_row(operands.table, row, hidden.row<float>(token));
    }
  });
}

/// Each thread has columns of its own, so a repeated id is summed in the order of its tokens.
void lookup_backward(Workers& workers, const Lookup& operands) {
  constexpr int64_t kStrip = 64;
  const Tensor hidden = operands.hidden;
  const int64_t strip_count = ceil_div(hidden.cols, kStrip);
  workers.for_parts(strip_count, kStrip * hidden.rows, [&](Range strips, float* /*scratch*/) {
    const Range cols = strips.scaled(kStrip).intersect({0, hidden.cols});
    for (int64_t token = 0; token < hidden.rows; ++token) {
      const int64_t row = operands.ids.row<int32_t>(0)[token] - operands.first_row;
      if (row < 0 || row >= operands.table.rows) continue;
      add_row(hidden.slice_cols(cols), token, operands.table.row<float>(row) + cols.begin);
    }
  });
}

/// Loads `count` pairs of neighbours, from pair `index` on.
HWY_INLINE void load_neighbours(const Row& row, int64_t index, int64_t count, Floats& first,
                                Floats& second) {
  float both[2 * kLanes] = {};
  for_vectors(2 * count, [&](int64_t at, int64_t lanes) TIERCEL_VECTOR_LAMBDA {
    hn::StoreU(row.load(2 * index + at, lanes), kF32, both + at);
  });
  hn::LoadInterleaved2(kF32, both, first, second);
}

HWY_INLINE void store_neighbours(Floats first, Floats second, const Row& row, int64_t index,
                                 int64_t count) {
  float both[2 * kLanes];
  hn::StoreInterleaved2(first, second, kF32, both);
  for_vectors(2 * count, [&](int64_t at, int64_t lanes) TIERCEL_VECTOR_LAMBDA {
    row.store(hn::LoadU(kF32, both + at), 2 * index + at, lanes);
  });
}

template <bool kAdjacent>
void rotate_token(const Rotation& operands, int64_t token) {
  const int64_t half = operands.table.cols / 2;
  const float* cosines = operands.table.row<float>(operands.positions.row<int32_t>(0)[token]);
  const Floats direction = splat(operands.inverse ? -1 : 1);
  const int64_t head_dim = operands.head_dim > 0 ? operands.head_dim : 2 * half;
  for (int64_t head = 0; head < operands.x.cols; head += head_dim) {
    const Row values(operands.x, token, head + operands.first);
    for_vectors(half, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
      const Floats cosine = load_lanes(cosines + index, count);
      const Floats sine = load_lanes(cosines + half + index, count) * direction;
      Floats first;
      Floats second;
      if constexpr (kAdjacent) {
        load_neighbours(values, index, count, first, second);
      } else {
        first = values.load(index, count);
        second = values.load(half + index, count);
      }
      const Floats turned_first = hn::NegMulAdd(second, sine, first * cosine);
      const Floats turned_second = hn::MulAdd(first, sine, second * cosine);
      if constexpr (kAdjacent) {
        store_neighbours(turned_first, turned_second, values, index, count);
      } else {
        values.store(turned_first, index, count);
        values.store(turned_second, half + index, count);
      }
    });
  }
}

void rotate(Workers& workers, const Rotation& operands) {
  const auto turn = operands.adjacent ? rotate_token<true> : rotate_token<false>;
  workers.for_parts(operands.x.rows, operands.x.cols, [&](Range tokens, float* /*scratch*/) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) turn(operands, token);
  });
}

void install(Kernels& table) { table.write_sum = write_sum; }

}  // namespace
}  // namespace tiercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
TIERCEL_EXPORT_OPERATION(copy, (Tensor source, Tensor target), (source, target))
TIERCEL_EXPORT_OPERATION(add, (Tensor source, Tensor target), (source, target))
TIERCEL_EXPORT_OPERATION(scale, (Tensor source, float factor, Tensor target),
                         (source, factor, target))
TIERCEL_EXPORT_OPERATION(scale_by, (Tensor factor, Tensor target), (factor, target))
TIERCEL_EXPORT_OPERATION(add_column_sums, (Tensor source, Tensor sums), (source, sums))
TIERCEL_EXPORT_OPERATION(add_squares, (Tensor source, Tensor total), (source, total))
TIERCEL_EXPORT_OPERATION(lookup, (const Lookup& operands), (operands))
TIERCEL_EXPORT_OPERATION(lookup_backward, (const Lookup& operands), (operands))
TIERCEL_EXPORT_OPERATION(rotate, (const Rotation& operands), (operands))
TIERCEL_EXPORT_KERNELS(install_elements)
#endif
