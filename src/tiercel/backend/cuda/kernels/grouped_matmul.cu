#include "tiercel/backend/cuda/kernels/block_products.cuh"
#include "tiercel/backend/cuda/kernels/kernel_backend.h"
#include "tiercel/backend/cuda/kernels/row_groups.cuh"
#include "tiercel/backend/cuda/kernels/teams.cuh"

// The patches of all groups are numbered through. One block sums each patch from start to end, so
// it does not matter to the result which block that is, or how many there are.

namespace tiercel::cuda {
namespace {

struct PatchOfGroup {
  int64_t group;
  int64_t index;  ///< Among the group's patches.
};

/// Finds the group of each of a rising series of patches, where the groups divide the rows of `c`.
/// A warp looks at 32 groups at a time, and never goes back.
class PatchFinder {
 public:
  /// Its group is negative if there are not so many patches. The whole warp calls it.
  __device__ __forceinline__ PatchOfGroup find(const GroupedMatmul& operands, int64_t patch) {
    const Tensor& c = operands.product.c;
    const int64_t groups = operands.offsets.cols - 1;
    for (; first_group_ < groups; first_group_ += kWarpLanes) {
      const int64_t group = first_group_ + lane();
      const Range rows = group < groups ? rows_of_group(operands.offsets, group, c.rows) : Range{};
      const int64_t own = ceil_div(rows.size(), kPatch) * ceil_div(c.cols, kPatch);
      const int64_t end = first_patch_ + sum_through_lane(own);
      const int passed = over_lanes(kWarpLanes, end <= patch ? 1 : 0, Sum());
      if (passed < kWarpLanes) {
        return {first_group_ + passed, patch - __shfl_sync(kAllLanes, end - own, passed)};
      }
      first_patch_ = __shfl_sync(kAllLanes, end, kWarpLanes - 1);
    }
    return {-1, 0};
  }

 private:
  int64_t first_group_ = 0;
  int64_t first_patch_ = 0;
};

/// Of a real tensor, which may be absent.
__device__ __forceinline__ Tensor rows_within(Tensor tensor, Range rows) {
  if (!is_present(tensor)) return tensor;
  tensor.data = tensor.dtype == DType::f32
                    ? static_cast<void*>(address_in<float>(tensor, rows.begin))
                    : address_in<BFloat16>(tensor, rows.begin);
  tensor.rows = rows.size();
  return tensor;
}

/// The plain matmul of one group.
template <Factors kFactors>
__device__ __forceinline__ Matmul product_of_group(const GroupedMatmul& operands, int64_t group) {
  constexpr bool kSumsRows = kFactors == Factors::tn;
  Matmul product = operands.product;
  const Range rows = rows_of_group(operands.offsets, group, product.a.rows);
  const int64_t height = kFactors == Factors::nt ? product.c.cols : product.a.cols;
  const Range matrix = Range{group, group + 1}.scaled(height);
  product.a = rows_within(product.a, rows);
  product.b = rows_within(product.b, kSumsRows ? rows : matrix);
  product.c = rows_within(product.c, kSumsRows ? matrix : rows);
  product.addend = rows_within(product.addend, kSumsRows ? matrix : rows);
  product.bias = kSumsRows ? Tensor{} : rows_within(product.bias, {group, group + 1});
  return product;
}

/// Patches go down bands of a few rows of them, so that those that run together share their
/// factors in the cache.
template <typename Value, Factors kFactors>
__device__ __forceinline__ void multiply_numbered_patch(const Matmul& product, int64_t index) {
  constexpr int64_t kBandHeight = 8;
  const int64_t band_patches = kBandHeight * ceil_div(product.c.cols, kPatch);
  const int64_t top = index / band_patches * kBandHeight;
  const auto height =
      static_cast<unsigned>(std::min(int64_t{kBandHeight}, ceil_div(product.c.rows, kPatch) - top));
  const auto in_band = static_cast<unsigned>(index % band_patches);
  multiply_patch<Value, kFactors>(product, (top + in_band % height) * kPatch,
                                  int64_t{in_band / height} * kPatch);
}

/// Only the offsets say how many patches there are, so the blocks take turns until none is left.
template <typename Value, Factors kFactors>
__global__ void __launch_bounds__(kPatchThreads, kResidentPatches)
    group_rows_kernel(GroupedMatmul operands) {
  PatchFinder finder;
  for (int64_t patch = blockIdx.x;; patch += gridDim.x) {
    const PatchOfGroup found = finder.find(operands, patch);
    if (found.group < 0) return;
    multiply_numbered_patch<Value, kFactors>(product_of_group<kFactors>(operands, found.group),
                                             found.index);
  }
}

/// With `transpose_a`, all groups have equally many patches, but of uneven depth. Each gets a block
/// of its own, so that the GPU evens out the work.
template <typename Value>
__global__ void __launch_bounds__(kPatchThreads, kResidentPatches)
    group_matrices_kernel(GroupedMatmul operands, unsigned patches_each) {
  const Matmul product = product_of_group<Factors::tn>(operands, blockIdx.x / patches_each);
  if (product.a.rows == 0 && product.addend.data == product.c.data) return;
  multiply_numbered_patch<Value, Factors::tn>(product, blockIdx.x % patches_each);
}

template <typename Value>
void launch_groups(Task task, int multiprocessors, const GroupedMatmul& operands) {
  const Matmul& product = operands.product;
  const int64_t groups = operands.offsets.cols - 1;
  const int64_t across = ceil_div(product.c.cols, kPatch);
  if (product.transpose_a) {
    const auto each = static_cast<unsigned>(ceil_div(product.a.cols, kPatch) * across);
    const Geometry geometry{each * static_cast<unsigned>(groups), kPatchThreads, kPatchSharedBytes};
    return launch(task, geometry, group_matrices_kernel<Value>, operands, each);
  }
  const int64_t most_patches = (product.c.rows / kPatch + groups) * across;
  const unsigned blocks = blocks_for(most_patches, 1, int64_t{multiprocessors} * kResidentPatches);
  launch(task, {blocks, kPatchThreads, kPatchSharedBytes},
         product.transpose_b ? group_rows_kernel<Value, Factors::nt>
                             : group_rows_kernel<Value, Factors::nn>,
         operands);
}

}  // namespace

void KernelBackend::grouped_matmul(const GroupedMatmul& operands) {
  const auto run =
      operands.product.a.dtype == DType::bf16 ? launch_groups<BFloat16> : launch_groups<float>;
  run({"grouped_matmul", stream_}, multiprocessors_, operands);
}

}  // namespace tiercel::cuda
