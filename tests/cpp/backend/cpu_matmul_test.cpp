#include "backend/conformance.h"
#include "support/expect_error.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/backend/cpu/grouped_plan.h"
#include "tiercel/backend/cpu/instruction_set.h"
#include "tiercel/backend/cpu/kernels.h"
#include "tiercel/backend/cpu/matmul.h"
#include "tiercel/backend/cpu/matmul_plan.h"
#include "tiercel/core/error.h"
#include "tiercel/core/pages.h"

namespace tiercel::testing {
namespace {

/// Only the tensors of the conformance suite are used: each test makes its own back ends.
class CpuMatmul : public Conformance {};

INSTANTIATE_TEST_SUITE_P(Cpu, CpuMatmul,
                         ::testing::Values(BackendCase{"Cpu",
                                                       [] { return make_cpu_backend({}); }}));

TEST_P(CpuMatmul, SharingOutTheBlocksChangesNoBit) {
  for (int trial = 0; trial < 8; ++trial) {
    const int64_t rows = trial < 4 ? 2100 : 200;
    Matmul operands =
        random_matmul(kRealTypes[trial % 2], trial % 4, rows, 650, trial < 4 ? 20 : 800);
    operands.addend = {};
    make_cpu_backend({.threads = 1})->matmul(operands);
    const Values whole(operands.c);
    operands.c = poisoned(operands.c.dtype, rows, 650);
    make_cpu_backend({.threads = 2 + trial / 4})->matmul(operands);
    EXPECT_TRUE(Values(operands.c).all == whole.all) << "trial " << trial;
  }
}

// Strips of an aligned left operand are multiplied where they lie, and all others are copied first.
TEST_P(CpuMatmul, AlignmentChangesNoBit) {
  constexpr int64_t kRows = 211;
  constexpr int64_t kStride = 928;
  const Pages memory(kRows * kStride * 4);
  for (const DType dtype : kRealTypes) {
    for (const int64_t depth : {16, 32, 48, 576, 864, 901}) {
      Matmul operands = random_matmul(dtype, depth % 3 == 0 ? 1 : 0, kRows, 45, depth);
      operands.addend = {};
      ASSERT_TRUE(multiplies_correctly(*backend_, operands));
      const Values copied(operands.c);
      std::ranges::fill(memory.span(), std::byte{0xFF});
      const Tensor aligned{memory.data(), dtype, kRows, depth, kStride};
      backend_->copy(operands.a, aligned);
      operands.a = aligned;
      operands.c = poisoned(operands.c.dtype, kRows, 45);
      backend_->matmul(operands);
      EXPECT_TRUE(Values(operands.c).all == copied.all) << "depth " << depth;
    }
  }
}

// A few rows take another path than many.
TEST_P(CpuMatmul, OtherRowsChangeNoBit) {
  for (int trial = 0; trial < 12; ++trial) {
    const auto backend = make_cpu_backend({.emulate_native_bf16 = trial % 4 == 3});
    Matmul operands = random_matmul(kRealTypes[trial % 2], 1, 70, between(1, 90), between(1, 1700));
    if (operands.addend.data == operands.c.data) operands.addend = {};
    backend->matmul(operands);
    for (const int64_t rows : {1, 5, 16, 48}) {
      Matmul few = cpu::block_of(operands, {{0, rows}, {0, operands.c.cols}});
      const Values among_many(few.c);
      few.c = poisoned(few.c.dtype, rows, few.c.cols);
      backend->matmul(few);
      EXPECT_TRUE(Values(few.c).all == among_many.all) << "trial " << trial << ", rows " << rows;
    }
  }
}

/// The multiply-adds of a block, or 0 if it is empty or too large for the buffers.
int64_t products_in(const cpu::MatmulPart& part, int64_t depth, cpu::Arithmetic arithmetic) {
  const cpu::Blocking& blocking = cpu::blocking_of(arithmetic);
  const cpu::DepthSteps steps(depth, arithmetic);
  const int64_t sums = round_up(part.rows.size(), blocking.strip_rows) *
                       round_up(part.cols.size(), cpu::kColumnMultiple);
  if (part.cols.size() > blocking.most_cols) return 0;
  if (steps.count() > 1 && sums > cpu::kMostSumWords) return 0;
  int64_t products = 0;
  for (int64_t step = 0; step < steps.count(); ++step) {
    const int64_t words = cpu::words_for(steps[step].size(), arithmetic);
    if (words == 0 || words > blocking.most_depth_words) return 0;
    products += part.rows.size() * part.cols.size() * steps[step].size();
  }
  return products;
}

TEST_P(CpuMatmul, PlansCoverTheProductWithinTheBuffers) {
  const auto side = [&] { return between(1, int64_t{1} << between(1, 14)); };
  for (int trial = 0; trial < 2000; ++trial) {
    const int64_t rows = side();
    const int64_t cols = side();
    const int64_t depth = side();
    const auto arithmetic = static_cast<cpu::Arithmetic>(trial % 4);
    const cpu::MatmulPlan plan(
        {.a = {.rows = rows, .cols = depth}, .c = {.rows = rows, .cols = cols}}, arithmetic,
        static_cast<int>(between(1, 70)));
    int64_t covered = 0;
    for (int64_t task = 0; task < plan.tasks(); ++task) {
      const int64_t products = products_in(plan.part(task), depth, arithmetic);
      ASSERT_GT(products, 0) << "trial " << trial;
      covered += products;
    }
    ASSERT_EQ(covered, rows * cols * depth) << "trial " << trial;
  }
}

/// Has shapes and offsets, and no values. A weight gradient adds to itself.
GroupedMatmul grouped_shapes(Tensor offsets, int64_t inputs, int64_t outputs, bool transpose_a) {
  const int64_t rows = offsets.row<int32_t>(0)[offsets.cols - 1];
  return {{.a = {.rows = rows, .cols = inputs},
           .c = {.rows = transpose_a ? (offsets.cols - 1) * inputs : rows, .cols = outputs},
           .transpose_a = transpose_a},
          offsets};
}

TEST_P(CpuMatmul, GroupedPlansCoverTheProductsWithinTheBuffers) {
  const auto side = [&] { return between(1, int64_t{1} << between(1, 13)); };
  for (int trial = 0; trial < 800; ++trial) {
    std::vector<int32_t> offsets{0};
    for (int64_t group = between(1, 9); group > 0; --group) {
      offsets.push_back(offsets.back() + static_cast<int32_t>(side() - 1));
    }
    const int64_t inputs = side();
    const int64_t outputs = side();
    const bool transpose_a = coin();
    const auto arithmetic = static_cast<cpu::Arithmetic>(trial % 4);
    const cpu::GroupedPlan plan(grouped_shapes(integers(offsets), inputs, outputs, transpose_a),
                                arithmetic, static_cast<int>(between(1, 70)));
    int64_t covered = 0;
    for (int64_t task = 0; task < plan.tasks(); ++task) {
      const cpu::GroupedPart part = plan.part(task);
      const int64_t depth = transpose_a ? part.group_rows.size() : inputs;
      const int64_t products = products_in(part.block, depth, arithmetic);
      ASSERT_GT(products, 0) << "trial " << trial;
      covered += products;
    }
    ASSERT_EQ(covered, offsets.back() * inputs * outputs) << "trial " << trial;
  }
}

// The share of the threads' time that goes into products, if each takes the next task when free.
TEST_P(CpuMatmul, GroupedPlansKeepManyThreadsBusy) {
  const std::vector<int32_t> groupings[] = {{0, 512, 1024, 1536, 2048},
                                            {0, 3, 1400, 1400, 1500, 2048},
                                            {0, 0, 2048, 2048},
                                            {0, 1, 1, 2, 3, 3, 4, 5, 6, 7, 8}};
  for (const std::vector<int32_t>& offsets : groupings) {
    for (const int threads : {2, 3, 8, 24, 64}) {
      for (const bool transpose_a : {false, true}) {
        const cpu::GroupedPlan plan(grouped_shapes(integers(offsets), 1024, 1024, transpose_a),
                                    cpu::Arithmetic::fp32, threads);
        std::vector<int64_t> work(threads);
        for (int64_t task = 0; task < plan.tasks(); ++task) {
          const cpu::GroupedPart part = plan.part(task);
          const int64_t depth = transpose_a ? part.group_rows.size() : 1024;
          *std::ranges::min_element(work) += products_in(part.block, depth, cpu::Arithmetic::fp32);
        }
        const double fair_share = 1024.0 * 1024 * offsets.back() / threads;
        EXPECT_GT(fair_share / static_cast<double>(std::ranges::max(work)), 0.8)
            << "grouping " << &offsets - groupings << " on " << threads << " threads";
      }
    }
  }
}

// So no row's result depends on the other groups, on the other rows, or on the threads.
TEST_P(CpuMatmul, EachGroupGetsTheBitsOfItsOwnMatmul) {
  const std::vector<int32_t> offsets{0, 1, 1, 4, 70, 900};
  for (int trial = 0; trial < 6; ++trial) {
    GroupedMatmul operands =
        random_grouped_matmul(kRealTypes[trial % 2], trial % 3, offsets, 900, 400, 70);
    Matmul& product = operands.product;
    if (product.addend.data == product.c.data) product.addend = {};
    for (const Matmul& one : matmuls_of(operands)) backend_->matmul(one);
    const Values alone(product.c);
    for (const int threads : {1, 7}) {
      product.c = poisoned(product.c.dtype, product.c.rows, product.c.cols);
      make_cpu_backend({.threads = threads})->grouped_matmul(operands);
      EXPECT_TRUE(Values(product.c).all == alone.all) << "trial " << trial;
    }
  }
}

TEST_P(CpuMatmul, GroupsThatOverlapWriteEachRowOnce) {
  GroupedMatmul operands = random_grouped_matmul(DType::f32, 0, {0, 60, 20, 90}, 90, 30, 40);
  Matmul& product = operands.product;
  product.addend = product.c = zeros(DType::f32, 90, 40);
  make_cpu_backend({.threads = 3})->grouped_matmul(operands);
  const Values overlapping(product.c);
  product.addend = product.c = zeros(DType::f32, 90, 40);
  operands.offsets = integers({0, 60, 60, 90});
  backend_->grouped_matmul(operands);
  EXPECT_TRUE(Values(product.c).all == overlapping.all);
}

TEST_P(CpuMatmul, AnySideMayBeEmpty) {
  const int64_t shapes[][3] = {{0, 70, 40}, {70, 0, 40}, {130, 70, 0}, {0, 0, 0}};
  for (const auto& shape : shapes) {
    for (int trial = 0; trial < 32; ++trial) {
      const Matmul operands =
          random_matmul(kRealTypes[trial / 4 % 2], trial % 4, shape[0], shape[1], shape[2]);
      ASSERT_TRUE(multiplies_correctly(*backend_, operands)) << "trial " << trial;
    }
  }
}

TEST(MaxIsa, IsAvx2OrNothing) {
  EXPECT_FALSE(cpu::limits_to_avx2(""));
  EXPECT_TRUE(cpu::limits_to_avx2("AVX2"));
  EXPECT_TRUE(fails_with<UserError>("Set it to avx2", [] { cpu::limits_to_avx2("sse9"); }));
}

TEST(MaxIsa, HoldsTheBackEnd) {
  const char* limit = std::getenv("TIERCEL_MAX_ISA");  // NOLINT(concurrency-mt-unsafe)
  if (limit == nullptr) GTEST_SKIP() << "TIERCEL_MAX_ISA is not set";
  EXPECT_FALSE(describe_cpu().native_bf16);
  EXPECT_FALSE(describe_cpu().instruction_set.starts_with("avx512"));
  EXPECT_LE(cpu::kernels().vector_bytes, 32);
}

}  // namespace
}  // namespace tiercel::testing
