#include "backend/conformance.h"
#include "support/expect_error.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/backend/cpu/instruction_set.h"
#include "tiercel/backend/cpu/kernels.h"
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
    const cpu::Blocking& blocking = plan.blocking();
    int64_t covered = 0;
    for (int64_t task = 0; task < plan.tasks(); ++task) {
      for (int64_t step = 0; step < plan.steps(); ++step) {
        const cpu::MatmulPart part = plan.part(task, step);
        const int64_t sums = round_up(part.rows.size(), blocking.strip_rows) *
                             round_up(part.cols.size(), cpu::kColumnMultiple);
        ASSERT_TRUE(!part.rows.empty() && !part.cols.empty() && !part.depth.empty() &&
                    part.cols.size() <= blocking.most_cols &&
                    cpu::words_for(part.depth.size(), arithmetic) <= blocking.most_depth_words &&
                    (plan.steps() == 1 || sums <= cpu::kMostSumWords))
            << "trial " << trial;
        covered += part.rows.size() * part.cols.size() * part.depth.size();
      }
    }
    ASSERT_EQ(covered, rows * cols * depth) << "trial " << trial;
  }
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
