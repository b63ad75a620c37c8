#include "tiercel/backend/cuda/kernels/kernel_backend.h"
#include "tiercel/backend/cuda/kernels/row_groups.cuh"
#include "tiercel/backend/cuda/kernels/sums.cuh"

namespace tiercel::cuda {
namespace {

/// Calls `body(Spot)` with the same columns of each of a token's `count` rows, in order.
template <typename Body>
__device__ __forceinline__ void for_rows_of_token(const TokenRowMap& map, int64_t count, Spot spot,
                                                  const Body& body) {
  TIERCEL_KEEP_ROLLED
  for (int64_t choice = 0; choice < count; ++choice) {
    const int64_t row = is_present(map.places) ? *address_in<int32_t>(map.places, spot.row, choice)
                                               : spot.row * count + choice;
    if (row >= 0 && row < map.rows.rows) body(spot.in_row(row));
  }
}

/// The grid's x runs over strips of columns, its y over parts of a group, and its z over groups.
/// It writes a row of `target` for each part, or adds to that of the group if there is only one.
/// Without `offsets`, the groups are equally large.
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    group_sums_kernel(Tensor source, Tensor offsets, int64_t groups, Tensor target) {
  const int64_t step = int64_t{gridDim.y} * blockDim.y;
  for (int64_t group = blockIdx.z; group < groups; group += gridDim.z) {
    const Range rows = is_present(offsets) ? rows_of_group(offsets, group, source.rows)
                                           : even_part(source.rows, groups, group);
    const Spot spot = spot_at(group * gridDim.y + blockIdx.y, first_col_of_thread(), target.cols);
    Floats sum{};
    for (int64_t row = rows.begin + blockIdx.y * blockDim.y + threadIdx.y; row < rows.end;
         row += step) {
      sum = sum + load(source, spot.in_row(row));
    }
    sum = over_block_rows(sum);
    if (threadIdx.y != 0) continue;
    if (gridDim.y == 1) sum = load_as<float>(target, spot) + sum;
    store_as(sum, target, spot);
  }
}

}  // namespace

void KernelBackend::spread_rows(const TokenRowMap& map) {
  const int64_t count = map.rows.rows / map.tokens.rows;
  for_packs({"spread_rows", stream_}, map.tokens.rows, map.tokens.cols, [=] __device__(Spot spot) {
    const Floats values = load(map.tokens, spot);
    for_rows_of_token(map, count, spot, [&](Spot place) { store(values, map.rows, place); });
  });
}

void KernelBackend::collect_rows(const TokenRowMap& map, Tensor addend) {
  const int64_t count = map.rows.rows / map.tokens.rows;
  for_packs({"collect_rows", stream_}, map.tokens.rows, map.tokens.cols, [=] __device__(Spot spot) {
    Floats sum = is_present(addend) ? load(addend, spot) : Floats{};
    for_rows_of_token(map, count, spot, [&](Spot place) { sum = sum + load(map.rows, place); });
    store(sum, map.tokens, spot);
  });
}

void KernelBackend::weigh_rows(Tensor weights, Tensor x, Tensor row_count) {
  for_packs({"weigh_rows", stream_}, x.rows, x.cols, [=] __device__(Spot spot) {
    if (!is_counted(row_count, spot.row)) return;
    const float weight = *address_in<float>(weights, spot.row);
    const Floats values = load(x, spot);
    store(pack_of([&](int i) { return weight * values[i]; }), x, spot);
  });
}

void KernelBackend::row_products(Tensor a, Tensor b, Tensor products, Tensor row_count) {
  for_teams({"row_products", stream_}, a.rows, a.cols, [=] __device__(Team team) {
    const bool counted = is_counted(row_count, team.row);
    float sum = 0;
    team.for_packs([&](Spot spot) {
      if (!counted) return;
      const Floats terms = load(a, spot) * load(b, spot);
      sum += sum_over(kPackValues, [&](int i) { return terms[i]; });
    });
    sum = over_team(sum, Sum());
    if (counted && team.leads()) *address_in<float>(products, team.row) = sum;
  });
}

void KernelBackend::add_group_sums(Tensor source, Tensor offsets, Tensor sums) {
  constexpr int64_t kRowsWorthAThread = 8;
  constexpr int64_t kMostPartsOfAGroup = 32;
  const Task task{"add_group_sums", stream_};
  const int64_t groups = offsets.cols - 1;
  const dim3 block = block_for_columns(sums.cols);
  const auto strips = static_cast<unsigned>(ceil_div(sums.cols, block.x * kPackValues));
  const unsigned parts = blocks_for(source.rows / groups, block.y * kRowsWorthAThread,
                                    std::min(kMostParts / strips / groups, kMostPartsOfAGroup));
  const Tensor partial =
      parts > 1 ? Tensor::dense(workspace(kWorkspaceBytes), DType::f32, groups * parts, sums.cols)
                : sums;
  const unsigned depth = blocks_for(groups, 1);
  launch(task, {{strips, parts, depth}, block, kColumnSharedBytes}, group_sums_kernel, source,
         offsets, groups, partial);
  if (parts == 1) return;
  launch(task, {{strips, 1, depth}, block, kColumnSharedBytes}, group_sums_kernel, partial,
         Tensor{}, groups, sums);
}

}  // namespace tiercel::cuda
