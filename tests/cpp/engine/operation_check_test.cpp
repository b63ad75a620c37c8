#include "tiercel/engine/check/operation_check.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <string>
#include <vector>

#include "support/forwarding_backend.h"
#include "support/simulated_device.h"
#include "support/thread_job.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/engine/check/device_check.h"
#include "tiercel/engine/check/operation_trial.h"

namespace tiercel::testing {
namespace {

/// `index` counts the outputs of one call.
using Spoil = std::function<void(std::string_view operation, Tensor output, size_t index)>;

std::string bytes_of(Tensor tensor) {
  std::string bytes;
  for (int64_t row = 0; row < tensor.rows; ++row) {
    bytes.append(static_cast<const char*>(tensor.slice_rows({row, row + 1}).data),
                 tensor.cols * size_of(tensor.dtype));
  }
  return bytes;
}

/// Whether this is `DeltaRule::chunks`, which each back end fills in its own way.
bool is_private(std::string_view operation, Tensor tensor) {
  return operation.starts_with("delta_rule") && tensor.cols >= delta_chunk_values(1, 1, 1);
}

/// After each operation, hands `spoil` every result in floating point or i32 that it has changed.
class SpoiledBackend final : public ForwardingBackend {
 public:
  explicit SpoiledBackend(Spoil spoil)
      : ForwardingBackend(make_cpu_backend({.threads = 2})), spoil_(std::move(spoil)) {}

 private:
  void forward(const BackendCall& call) override {
    std::vector<std::string> before;
    for (const Tensor* tensor : call.tensors) before.push_back(bytes_of(*tensor));
    call.run();
    std::set<void*> spoiled;  // An operation may be given one tensor twice.
    for (size_t i = 0; i < before.size(); ++i) {
      const Tensor tensor = *call.tensors[i];
      const DType dtype = tensor.dtype;
      if (dtype != DType::bf16 && size_of(dtype) < 4) continue;
      if (is_private(call.operation, tensor)) continue;
      if (bytes_of(tensor) == before[i] || !spoiled.insert(tensor.data).second) continue;
      spoil_(call.operation, tensor, spoiled.size() - 1);
    }
  }

  Spoil spoil_;
};

std::string error_of(const std::function<void()>& check) {
  try {
    check();
  } catch (const RunError& error) {
    return error.what();
  }
  return {};
}

std::unique_ptr<Device> spoiled_device(Spoil spoil) {
  return make_simulated_device({.backend = std::make_shared<SpoiledBackend>(std::move(spoil))});
}

int count_of(std::string_view words, std::string_view text) {
  int count = 0;
  for (size_t at = text.find(words); at != text.npos; at = text.find(words, at + 1)) ++count;
  return count;
}

std::string error_with(Spoil spoil) {
  const auto device = spoiled_device(std::move(spoil));
  return error_of([&] { check_operations(*device, *make_cpu_backend({})); });
}

/// Moves the last value by `part` of itself and of 1, or an integer by 1.
void nudge(Tensor tensor, float part) {
  const int64_t last = (tensor.rows - 1) * tensor.stride + tensor.cols - 1;
  const auto moved = [&](auto value) { return value + part * (1 + std::abs(value)); };
  if (tensor.dtype == DType::bf16) {
    BFloat16& value = tensor.row<BFloat16>(0)[last];
    value = to_bfloat16(moved(to_float(value)));
  } else if (tensor.dtype == DType::i32) {
    ++tensor.row<int32_t>(0)[last];
  } else if (tensor.dtype == DType::f64) {
    tensor.row<double>(0)[last] = moved(tensor.row<double>(0)[last]);
  } else {
    tensor.row<float>(0)[last] = moved(tensor.row<float>(0)[last]);
  }
}

TEST(OperationCheck, PassesOnADeviceThatIsRight) {
  EXPECT_EQ(error_with([](std::string_view, Tensor, size_t) {}), "");
}

// It fails for a new operation until the check has a case for it.
TEST(OperationCheck, NamesEachOperationThatIsSlightlyWrongInOneRun) {
  const std::set<std::string_view> all{
#define TIERCEL_OPERATION(name, parameters, arguments) #name,
#include "tiercel/backend/operation_list.h"
  };
  // The first run spoils each operation's first output, the second its second, and so on.
  for (size_t chosen = 0, last = 0; chosen <= last; ++chosen) {
    std::set<std::string_view> spoiled;
    const std::string error =
        error_with([&](std::string_view operation, Tensor output, size_t index) {
          last = std::max(last, index);
          if (index != chosen) return;
          nudge(output, 0.01F);
          spoiled.insert(operation);
        });
    for (const std::string_view name : chosen == 0 ? all : spoiled) {
      EXPECT_GT(count_of(fmt::format("\n  {} ", name), error), 0) << name << ", output " << chosen;
    }
  }
}

TEST(OperationCheck, ReachesTheShapesOfFusedAttention) {
  const std::string error = error_with([](std::string_view operation, Tensor output, size_t) {
    const bool round = output.dtype == DType::bf16 && output.cols == 512 && output.contiguous();
    if (operation == "attention" && round) nudge(output, 0.1F);
  });
  EXPECT_NE(error.find("(head_dim 128, window 0, packed) on 256 x 512 bf16"), std::string::npos)
      << error;
}

TEST(OperationCheck, SeesANaNAndAWritePastARow) {
  for (const int64_t past : {0, 1}) {
    const std::string error = error_with([&](std::string_view operation, Tensor output, size_t) {
      if (operation != "rotate" || output.dtype != DType::f32 || output.contiguous()) return;
      output.row<float>(0)[output.cols - 1 + past] = past ? 0 : NAN;
    });
    EXPECT_NE(error.find("rotate on 37 x 114 f32 values: 1 wrong"), std::string::npos) << error;
  }
}

TEST(OperationCheck, ListsEachWrongTensorOfAnOperation) {
  const auto device = make_simulated_device();
  Trial trial(*device);
  trial.start(false);
  const Tensor right = trial.zeros(DType::f32, 1, 4);
  const Tensor first = trial.random(DType::f32, 2, 3);
  const Tensor second = trial.random(DType::f32, 1, 5);
  trial.run_on_device(Stream::compute, [&](Twins on) {
    for (const Tensor tensor : {right, first, second}) device->backend().zero(on(tensor));
  });
  const std::vector<std::string> mismatches = trial.mismatches(0);
  ASSERT_EQ(mismatches.size(), 2);
  EXPECT_TRUE(mismatches[0].starts_with("6 wrong in a 2 x 3 f32 tensor. Row 0, column 0 is 0 "));
  EXPECT_TRUE(mismatches[1].starts_with("5 wrong in a 1 x 5 f32 tensor"));
}

TEST(DeviceCheck, ListsEveryMismatchOfOperationsAndTrainingAndNothingElse) {
  const auto device = spoiled_device([](std::string_view operation, Tensor output, size_t) {
    if (operation == "join_master" && output.cols == 16 * 301) nudge(output, 0.01F);
    if (operation == "loss_total") nudge(output, 0.1F);
  });
  const std::string error = error_of([&] { check_device(*device); });
  SCOPED_TRACE(error);
  const int joins = count_of("\n  join_master on 1 x 4816 f32", error);
  EXPECT_GE(joins, 2);  // For each precision, and each format of moments that this CPU can check.
  const int totals = 2 * 2 * 2;  // For each precision and size, with and without a cap.
  EXPECT_EQ(count_of("\n  loss_total on", error), totals);
  EXPECT_EQ(count_of("\n  a tiny training run in fp32: the loss", error), 3);
  EXPECT_EQ(count_of("\n  a tiny training run in bf16: the loss", error), 3);
  EXPECT_EQ(count_of("\n", error), joins + totals + 6);
  EXPECT_TRUE(error.starts_with(fmt::format("{} of ", joins + totals + 2)));
}

TEST(DeviceCheck, GoesOnAfterAnErrorThatTheDeviceSurvives) {
  const auto device = make_simulated_device();
  Findings findings(*device);
  EXPECT_FALSE(findings.attempt("matmul", [] { throw RunError("no algorithm"); }));
  EXPECT_TRUE(findings.attempt("norm", [] {}));
  findings.add("norm", {"too large"});
  findings.add("rotate", {});
  EXPECT_EQ(error_of([&] { findings.require_none(); }),
            "2 of 3 comparisons failed:\n  matmul: no algorithm\n  norm: too large");
}

TEST(DeviceCheck, KeepsItsFindingsWhenTheDeviceStops) {
  const auto device = spoiled_device([](std::string_view operation, Tensor output, size_t) {
    if (operation == "add") nudge(output, 0.01F);
    if (operation == "lookup") throw RunError("an illegal address");
  });
  const std::string error = error_of([&] { check_device(*device); });
  EXPECT_EQ(count_of("\n  add on", error), 1) << error;
  EXPECT_EQ(count_of("an illegal address", error), 1) << error;
  EXPECT_EQ(
      count_of("\n  lookup on 11 x 301 f32 values: an illegal address\nThe device then stopped",
               error),
      1)
      << error;
}

/// Each rank's error. If `mirrored`, ranks take themselves for those at the job's other end.
std::vector<std::string> collective_errors(const GridShape& shape, bool mirrored) {
  const int ranks = Grid{shape}.ranks();
  std::vector<std::string> errors(ranks);
  run_thread_job(ranks, [&](Communicator& job) {
    const auto device = make_simulated_device();
    job.form_grid(shape);
    device->form_grid(job, {shape, job.rank()});
    const Grid believed{shape, mirrored ? ranks - 1 - job.rank() : job.rank()};
    errors[job.rank()] = error_of([&] { check_collectives(*device, believed); });
  });
  return errors;
}

TEST(CollectiveCheck, PassesOnEachAxis) {
  for (const GridShape& shape : {GridShape{3, 1, 2, 1}, GridShape{1, 2, 1, 3}}) {
    EXPECT_EQ(collective_errors(shape, false), std::vector<std::string>(6));
  }
}

TEST(CollectiveCheck, FindsRanksInTheWrongPlaces) {
  for (const std::string& error : collective_errors({1, 1, 2, 1}, true)) {
    EXPECT_NE(error.find("all_gather over the 2 ranks of axis Z"), std::string::npos) << error;
    EXPECT_NE(error.find("reduce_scatter over the 2 ranks"), std::string::npos) << error;
  }
}

}  // namespace
}  // namespace tiercel::testing
