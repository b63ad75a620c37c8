#include <gtest/gtest.h>

#include <random>
#include <string_view>

#include "support/small_job.h"
#include "tiercel/passes/score_program.h"

namespace tiercel::testing {
namespace {

/// Rows of one document each, whose last tokens are the targets. A third of them are empty.
struct RaggedRows {
  RaggedRows(const JobShape& shape, uint64_t seed) {
    std::mt19937 random(seed);
    for (int64_t row = 0; row < shape.batch_rows; ++row) {
      const auto length = static_cast<int64_t>(2 + random() % (shape.row_length - 1));
      const auto prompt = static_cast<int64_t>(random() % (length - 1));
      const bool is_empty = random() % 3 == 0;
      predicting.push_back(is_empty ? Range{} : Range{prompt, length - 1});
      tokens += is_empty ? 0 : (length + 3 >= shape.row_length ? shape.row_length : length);
      targets += predicting.back().size();
    }
  }

  RowPort port() const {
    return [this](int64_t row, const RowBuffers& buffers) {
      std::fill_n(&buffers.targets[predicting[row].begin], predicting[row].size(), 1);
    };
  }

  std::vector<Range> predicting;
  int64_t tokens = 0;
  int64_t targets = 0;
};

/// By the operations of this name, in the run that has been counted.
int64_t values_written(const Program& program, std::string_view name) {
  std::byte anywhere{};
  int64_t values = 0;
  for (const Operation& operation : program.operations()) {
    if (operation.work.name != name || operation.is_idle()) continue;
    Value result = operation.operands.back().value;
    result.offset_bytes = 0;
    values += result.at(&anywhere).size();
  }
  return values;
}

TEST(RealTokens, AreAllThatLayersComputeAndTheHeadSeesOnlyTargets) {
  const JobShape shape = llama_shape(1, 64, 7, 50);
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const RaggedRows rows(shape, seed);
    const auto micro_batch_rows = static_cast<int64_t>(1 + seed % 7);
    PaperJob paper(shape);
    paper.ports().step.fill_row = rows.port();
    const ScorePorts score_ports{.fill_row = rows.port()};
    for (const Program& program :
         {paper.step({.micro_batch_rows = micro_batch_rows}),
          make_score_program(paper.job(), micro_batch_rows, score_ports)}) {
      program.count_extents();
      EXPECT_EQ(values_written(program, "activation"), rows.tokens * 3 * shape.model.hidden)
          << seed;
      EXPECT_EQ(values_written(program, "logits"), rows.targets * shape.model.vocabulary) << seed;
    }
  }
}

TEST(RealTokens, TakeFewShapesOnADeviceAndNoneForEmptyRows) {
  JobShape shape = llama_shape(1, 64, 1, 4096);
  shape.has_device = true;
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const RaggedRows rows(shape, seed);
    PaperJob paper(shape);
    paper.ports().step.fill_row = rows.port();
    const Program step = paper.step({});
    step.count_extents();
    EXPECT_EQ(values_written(step, "activation"),
              round_up(rows.tokens, 512) * 3 * shape.model.hidden);
    EXPECT_EQ(values_written(step, "logits"), round_up(rows.targets, 512) * shape.model.vocabulary);
  }
}

}  // namespace
}  // namespace tiercel::testing
