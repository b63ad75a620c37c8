#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <utility>

#include "backend/conformance.h"
#include "cuda_kernels/emulated_backend.h"
#include "support/expect_error.h"

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/core/error.h"

// The conformance suite, and the sizes and bits that matter only to these kernels.

namespace tiercel::testing {
namespace {

class Kernels : public Conformance {
 protected:
  Tensor clone(Tensor tensor) {
    return tensor ? copied(tensor, poisoned(tensor.dtype, tensor.rows, tensor.cols)) : Tensor{};
  }

  /// Each row starts at a multiple of 16 bytes, and has NaNs after it.
  Tensor aligned_clone(Tensor tensor) {
    if (!tensor) return {};
    const int64_t stride = round_up(tensor.cols + 1, 8);
    auto* room = static_cast<char*>(poisoned(tensor.dtype, 1, tensor.rows * stride + 8).data);
    room += -reinterpret_cast<uintptr_t>(room) % 16;
    return copied(tensor, {room, tensor.dtype, tensor.rows, tensor.cols, stride});
  }

  static Tensor copied(Tensor tensor, Tensor copy) {
    for (int64_t row = 0; row < tensor.rows; ++row) {
      std::memcpy(copy.slice_rows({row, row + 1}).data, tensor.slice_rows({row, row + 1}).data,
                  tensor.cols * size_of(tensor.dtype));
    }
    return copy;
  }

  /// A row whose size falls from block to block, from 2^`top` to below the denormals.
  Tensor fading(DType dtype, int64_t size, double top) {
    const Tensor row = normal(dtype, 1, size);
    for (int64_t i = 0; i < size; ++i) {
      const double power = top - (top + 150) * static_cast<double>(i) / static_cast<double>(size);
      set(row, 0, i, get(row, 0, i) * std::exp2(power));
    }
    return row;
  }

  void expect_the_cpus_bits(const AdamWUpdate& update) {
    constexpr Tensor AdamWUpdate::*kWritten[] = {&AdamWUpdate::weights, &AdamWUpdate::remainder,
                                                 &AdamWUpdate::first_moment,
                                                 &AdamWUpdate::second_moment, &AdamWUpdate::scales};
    AdamWUpdate expected = update;
    for (const auto member : kWritten) expected.*member = clone(update.*member);
    cpu_->adamw(expected);
    backend_->adamw(update);
    for (int index = 0; const auto member : kWritten) {
      const Tensor found = update.*member;
      const auto* bytes = static_cast<const char*>(found.data);
      const char* end = bytes + found.cols * size_of(found.dtype);
      const char* differs =
          std::mismatch(bytes, end, static_cast<char*>((expected.*member).data)).first;
      EXPECT_TRUE(differs == end) << "step " << update.step << ", tensor " << index << ", value "
                                  << (differs - bytes) / size_of(found.dtype);
      ++index;
    }
  }

  std::unique_ptr<Backend> cpu_ = make_cpu_backend({});
};

const BackendCase kEmulated{"CudaKernels", make_emulated_backend};
INSTANTIATE_TEST_SUITE_P(Emulated, Conformance, ::testing::Values(kEmulated));
INSTANTIATE_TEST_SUITE_P(Emulated, Kernels, ::testing::Values(kEmulated));

bool has_avx2() {
  const std::string name = describe_cpu().instruction_set;
  return name.starts_with("avx") || name == "amx";
}

TEST_P(Kernels, AdamWGivesTheBitsOfTheCpu) {
  if (!has_avx2()) GTEST_SKIP() << "Needs AVX2.";
  constexpr int64_t kSize = 150 * kMomentBlockValues + 13;
  for (int trial = 0; trial < 6; ++trial) {
    SCOPED_TRACE(trial);
    AdamWUpdate update = fresh_update(static_cast<MomentFormat>(trial / 2), kSize);
    update.weights = fading(DType::f32, kSize, 0);
    if (trial % 2 == 1) {
      const Tensor master = std::exchange(update.weights, poisoned(DType::bf16, 1, kSize));
      update.remainder = poisoned(DType::i16, 1, kSize);
      backend_->split_master(master, update.weights, update.remainder);
    }
    update.weight_decay = 0.1;
    update.first_index = (int64_t{5} << 32) - 1000;
    for (; update.step <= 8; ++update.step) {
      update.gradient = fading(kRealTypes[update.step % 2], kSize, update.step < 6 ? 20 : -40);
      update.gradient_scale = static_cast<float>(between(1, 100)) / 100;
      expect_the_cpus_bits(update);
    }
  }
}

// Products just below FLT_MIN reach it when rounded as denormals, but x86 flushes some of them.
TEST_P(Kernels, AdamWFlushesAtTheEdgeAsTheCpuDoes) {
  if (!has_avx2()) GTEST_SKIP() << "Needs AVX2.";
  for (int trial = 0; trial < 200; ++trial) {
    AdamWUpdate update = fresh_update(MomentFormat::fp32, 9);
    update.beta2 = static_cast<double>(between(500, 999)) / 1000;
    update.beta1 = 1 - update.beta2;
    update.gradient = zeros(DType::f32, 1, 9);
    const auto edge = std::bit_cast<int32_t>(static_cast<float>(FLT_MIN / update.beta2));
    for (int32_t i = 0; i < 9; ++i) {
      update.second_moment.row<int32_t>(0)[i] = update.gradient.row<int32_t>(0)[i] = edge + i - 4;
    }
    expect_the_cpus_bits(update);
  }
}

TEST_P(Kernels, LookupGradientOverSeveralSlabsOfMostlyOneId) {
  std::vector<int32_t> ids(4500);
  for (int32_t& id : ids) id = coin() ? 7 : static_cast<int32_t>(between(0, 4000));
  const Lookup operands{normal(DType::f32, 500, 9), 5, integers(ids), normal(DType::f32, 4500, 9)};
  const Tensor expected = clone(operands.table);
  cpu_->lookup_backward({expected, 5, operands.ids, operands.hidden});
  backend_->lookup_backward(operands);
  EXPECT_TRUE(is_near(operands.table, Values(expected), 3e-4));
}

// Only aligned factors load in the background, and only they have the code for whole patches.
TEST_P(Kernels, GroupedMatmulGivesTheSameBitsWhenAligned) {
  const auto check = [&](DType dtype, int layout, const std::vector<int32_t>& offsets,
                         int64_t inputs, int64_t outputs) {
    SCOPED_TRACE(::testing::Message() << "layout " << layout << ", " << inputs << " inputs");
    GroupedMatmul operands =
        random_grouped_matmul(dtype, layout, offsets, offsets.back(), inputs, outputs);
    GroupedMatmul aligned = operands;
    for (Tensor* tensor : aligned.product.tensors()) *tensor = aligned_clone(*tensor);
    GroupedMatmul expected = aligned;
    expected.product.c = poisoned(DType::f32, aligned.product.c.rows, outputs);
    if (expected.product.addend) {
      cpu_->copy(aligned.product.addend, expected.product.addend = expected.product.c);
    }
    cpu_->grouped_matmul(expected);
    backend_->grouped_matmul(operands);
    backend_->grouped_matmul(aligned);
    EXPECT_TRUE(is_near(aligned.product.c, Values(expected.product.c), 2e-4));
    EXPECT_TRUE(Values(aligned.product.c).all == Values(operands.product.c).all);
  };
  // Each is deep enough for the stages to come round.
  for (int layout = 0; layout < 3; ++layout) {
    check(DType::bf16, layout, {0, 0, 165, 170}, layout == 2 ? 131 : 165, 115);
    check(DType::f32, layout, {0, 99}, 99, 99);
  }
  // Two bands of patches, of which the second is short.
  check(DType::bf16, 1, {0, 1160}, 3, 131);
  check(DType::bf16, 2, {0, 3}, 1160, 131);
}

TEST_P(Kernels, ChoicesAreOrderedAcrossManyRuns) {
  std::vector<int32_t> values(140'001);
  for (int32_t& value : values) value = coin() ? 7 : static_cast<int32_t>(between(-1, 40));
  const Tensor choices = integers(values);
  const auto order_on = [&](Backend& backend) {
    std::vector<int32_t> places(values.size());
    std::vector<int32_t> offsets(40);
    backend.order_choices({choices, Tensor::dense(places.data(), DType::i32, 1, choices.cols),
                           Tensor::dense(offsets.data(), DType::i32, 1, std::ssize(offsets))});
    return std::pair(places, offsets);
  };
  EXPECT_TRUE(order_on(*backend_) == order_on(*cpu_));
}

TEST_P(Kernels, GroupSumsInSeveralParts) {
  const Tensor source = normal(DType::bf16, 500, 261);
  const Tensor offsets = integers({2, 5, 5, 499});
  const Tensor sums = normal(DType::f32, 3, source.cols);
  const Tensor expected = clone(sums);
  cpu_->add_group_sums(source, offsets, expected);
  backend_->add_group_sums(source, offsets, sums);
  EXPECT_TRUE(is_near(sums, Values(expected), 1e-4));
}

TEST_P(Kernels, ThreadsLoopOverWhatTheGridCannotHold) {
  constexpr int64_t kSize = 4096 * 2048 + 1029;
  std::vector<float> source(kSize, 0.5F);
  std::vector<float> target(kSize, 1);
  for (const int64_t cols : {kSize, int64_t{1025}}) {  // One long row, and rows with gaps.
    const auto view = [&](float* data) {
      return Tensor{data, DType::f32, kSize / (cols + 1) + 1, cols, cols + 1};
    };
    const Range rows{0, std::max<int64_t>(1, view(nullptr).rows - 1)};
    backend_->add(view(source.data()).slice_rows(rows), view(target.data()).slice_rows(rows));
  }
  EXPECT_EQ(std::ranges::count(target, 2.0F), kSize / 1026 * 1025);
  EXPECT_EQ(std::ranges::count(target, 1.5F), kSize - kSize / 1026 * 1025);
  const Tensor total = zeros(DType::f64, 1, 1);
  backend_->add_squares(Tensor::dense(source.data(), DType::f32, 1, kSize), total);
  EXPECT_EQ(get(total, 0, 0), 0.25 * kSize);
}

TEST_P(Kernels, NormOfMoreRowsThanBlocks) {
  const Tensor x = normal(DType::f32, 4099, 1025);
  const Norm norm{.width = x.cols,
                  .x = x,
                  .weight = x.slice_rows({0, 1}),
                  .stats = poisoned(DType::f32, x.rows, 2),
                  .sums = poisoned(DType::f32, x.rows, 2)};
  cpu_->norm_sums(norm);
  const Values expected(norm.sums);
  backend_->zero(norm.sums);
  backend_->norm_sums(norm);
  EXPECT_TRUE(is_near(norm.sums, expected, 2e-3));
}

TEST_P(Kernels, RowsMayLieBeyond32Bits) {
  constexpr int64_t kStride = (int64_t{1} << 31) + 8;
  constexpr size_t kBytes = 3 * kStride * sizeof(BFloat16);
  constexpr int64_t kCols = 16;
  auto* memory =
      static_cast<BFloat16*>(mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_NE(memory, MAP_FAILED);
  for (int64_t row = 0; row < 3; ++row)
    mprotect(memory + row * (kStride - 8), 4096, PROT_READ | PROT_WRITE);
  const Tensor far{memory, DType::bf16, 3, kCols, kStride};
  const Tensor near = normal(DType::bf16, 3, kCols);
  backend_->copy(near, far);
  EXPECT_TRUE(is_near(far, Values(near), 0));

  // The far rows are aligned and the near ones are not, which must not change a bit.
  const auto attend = [&](Tensor input) {
    const Tensor out = poisoned(DType::bf16, 3, kCols);
    backend_->attention(
        {input, input, input, out, poisoned(DType::f32, 1, 3), integers({0, 1, 2}), 3, kCols});
    return Values(out).all;
  };
  EXPECT_EQ(attend(far), attend(near));
  munmap(memory, kBytes);
}

TEST_P(Kernels, AttentionRefusesWiderHeads) {
  const Tensor wide = normal(DType::f32, 1, 513);
  EXPECT_THROW(
      backend_->attention({wide, wide, wide, wide, zeros(DType::f32, 1, 1), integers({0}), 1, 513}),
      RunError);
  EXPECT_NO_THROW(backend_->reserve({.head_dim = 512}));
  EXPECT_TRUE(fails_with<UserError>("--device cpu", [&] { backend_->reserve({.head_dim = 513}); }));
}

}  // namespace
}  // namespace tiercel::testing
