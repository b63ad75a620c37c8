#include "tiercel/backend/cuda/kernels/kernel_backend.h"
#include "tiercel/backend/cuda/kernels/sums.cuh"

namespace tiercel::cuda {
namespace {

Tensor as_one_row(Tensor tensor) {
  return Tensor::dense(tensor.data, tensor.dtype, 1, tensor.size());
}

void launch_sum(Task task, Tensor source, Tensor bias, Tensor addend, Tensor target) {
  if (!bias && source.contiguous() && addend.contiguous() && target.contiguous()) {
    for (Tensor* tensor : {&source, &addend, &target}) *tensor = as_one_row(*tensor);
  }
  for_packs(task, target.rows, target.cols, [=] __device__(Spot spot) {
    Floats values = load(source, spot);
    if (is_present(bias)) values = values + load_as<float>(bias, spot.in_row(0));
    if (is_present(addend)) values = values + load_as<float>(addend, spot);
    store(values, target, spot);
  });
}

__device__ __forceinline__ void rotate_pack(const Rotation& operands, Spot in_table, Spot in_x) {
  const int64_t half = operands.table.cols / 2;
  const float direction = operands.inverse ? -1.0F : 1.0F;
  const Floats cosines = load_as<float>(operands.table, in_table);
  const Floats sines = load_as<float>(operands.table, in_table.shifted(half));
  const Floats first = load(operands.x, in_x);
  const Floats second = load(operands.x, in_x.shifted(half));
  const auto turned = [&](const Floats& along, const Floats& across, float sign) {
    return pack_of([&](int i) { return fmaf(across[i], sign * sines[i], along[i] * cosines[i]); });
  };
  store(turned(first, second, -direction), operands.x, in_x);
  store(turned(second, first, direction), operands.x, in_x.shifted(half));
}

/// A pack holds whole pairs, and so takes half as many angles.
__device__ __forceinline__ void rotate_neighbours(const Rotation& operands, Spot in_table,
                                                  Spot in_x) {
  const float direction = operands.inverse ? -1.0F : 1.0F;
  const float* angles = address_in<float>(operands.table, in_table.row, in_table.col / 2);
  const auto cosines = load_pack<kPackValues / 2>(angles, in_table.count / 2);
  const auto sines =
      load_pack<kPackValues / 2>(angles + operands.table.cols / 2, in_table.count / 2);
  const Floats values = load(operands.x, in_x);
  const Floats turned = pack_of([&](int i) {
    const float sign = i % 2 == 0 ? -direction : direction;
    return fmaf(values[i ^ 1], sign * sines[i / 2], values[i] * cosines[i / 2]);
  });
  store(turned, operands.x, in_x);
}

}  // namespace

void KernelBackend::zero(Tensor target) {
  const Task task{"zero", stream_};
  const int64_t size = size_of(target.dtype);
  if (target.contiguous()) {
    const auto bytes = static_cast<size_t>(target.size() * size);
    return task.check(cudaMemsetAsync(target.data, 0, bytes, stream_));
  }
  const Tensor bytes{target.data, DType::u8, target.rows, target.cols * size, target.stride * size};
  for_packs(task, bytes.rows, bytes.cols,
            [=] __device__(Spot spot) { store_as(Pack<uint8_t>{}, bytes, spot); });
}

void KernelBackend::copy(Tensor source, Tensor target) {
  launch_sum({"copy", stream_}, source, {}, {}, target);
}

void KernelBackend::add(Tensor source, Tensor target) {
  launch_sum({"add", stream_}, source, {}, target, target);
}

void KernelBackend::scale(Tensor source, float factor, Tensor target) {
  for_packs({"scale", stream_}, target.rows, target.cols, [=] __device__(Spot spot) {
    const Floats values = load(source, spot);
    store(pack_of([&](int i) { return factor * values[i]; }), target, spot);
  });
}

void KernelBackend::scale_by(Tensor factor, Tensor target) {
  for_packs({"scale_by", stream_}, target.rows, target.cols, [=] __device__(Spot spot) {
    const float stored = *address_in<float>(factor, 0);
    const Floats values = load_as<float>(target, spot);
    store_as(pack_of([&](int i) { return stored * values[i]; }), target, spot);
  });
}

void KernelBackend::write_sum(Tensor source, Tensor bias, Tensor addend, Tensor target) {
  launch_sum({"a matmul's epilogue", stream_}, source, bias, addend, target);
}

void KernelBackend::add_column_sums(Tensor source, Tensor sums) {
  sum_columns({"add_column_sums", stream_}, workspace(kWorkspaceBytes), source.rows,
              RealValues{source}, sums);
}

void KernelBackend::add_squares(Tensor source, Tensor total) {
  const int64_t size = source.size();
  const auto squares_of_pack = [=] __device__(int64_t pack) {
    const Floats values = load(source, spot_at(0, pack * kPackValues, size));
    return sum_over(kPackValues, [&](int i) { return values[i] * values[i]; });
  };
  sum_all({"add_squares", stream_}, workspace(kWorkspaceBytes), ceil_div(size, kPackValues),
          squares_of_pack, total);
}

void KernelBackend::rotate(const Rotation& operands) {
  const int64_t half = operands.table.cols / 2;
  const int64_t head_dim = operands.head_dim > 0 ? operands.head_dim : 2 * half;
  const int64_t heads = operands.x.cols / head_dim;
  // The matrix has a row for each head of each token: all that turns, or the first half of that.
  const int64_t cols = operands.adjacent ? 2 * half : half;
  for_packs({"rotate", stream_}, operands.x.rows * heads, cols, [=] __device__(Spot spot) {
    const int64_t token = spot.row / heads;
    const int32_t position = *address_in<int32_t>(operands.positions, 0, token);
    const Spot in_x =
        spot.in_row(token).shifted((spot.row - token * heads) * head_dim + operands.first);
    if (operands.adjacent) return rotate_neighbours(operands, spot.in_row(position), in_x);
    rotate_pack(operands, spot.in_row(position), in_x);
  });
}

}  // namespace tiercel::cuda
