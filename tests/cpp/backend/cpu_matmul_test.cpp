#include "backend/conformance.h"
#include "support/expect_error.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/backend/cpu/instruction_set.h"
#include "tiercel/backend/cpu/kernels.h"
#include "tiercel/core/error.h"

namespace tiercel::testing {
namespace {

/// Only the tensors of the conformance suite are used: each test makes its own back ends.
class CpuMatmul : public Conformance {};

INSTANTIATE_TEST_SUITE_P(Cpu, CpuMatmul,
                         ::testing::Values(BackendCase{"Cpu",
                                                       [] { return make_cpu_backend({}); }}));

TEST_P(CpuMatmul, SharingOutTheBlocksChangesNoBit) {
  for (int layout = 0; layout < 4; ++layout) {
    Matmul operands = random_matmul(DType::f32, layout, 2100, 800, 20);
    operands.addend = {};
    make_cpu_backend({.threads = 1})->matmul(operands);
    const Values whole(operands.c);
    operands.c = poisoned(operands.c.dtype, 2100, 800);
    make_cpu_backend({.threads = 2})->matmul(operands);
    EXPECT_TRUE(Values(operands.c).all == whole.all) << "layout " << layout;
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
