#include "tiercel/backend/cpu/grouped_plan.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "tiercel/backend/cpu/row_groups.h"
#include "tiercel/core/error.h"

namespace tiercel::cpu {
namespace {

/// With this many tasks for each thread, smaller blocks would only pack their operands more often.
constexpr int64_t kEnoughRounds = 4;

}  // namespace

GroupedPlan::GroupedPlan(const GroupedMatmul& operands, Arithmetic arithmetic, int threads)
    : arithmetic_(arithmetic),
      blocking_(blocking_of(arithmetic)),
      threads_(threads),
      height_(operands.product.transpose_a ? operands.product.a.cols : 0),
      depth_(operands.product.a.cols),
      cols_(operands.product.c.cols) {
  list_groups(operands);
  if (count_ == 0) return;
  choose_cut();
  cut_last_blocks();
}

void GroupedPlan::list_groups(const GroupedMatmul& operands) {
  const Matmul& product = operands.product;
  TIERCEL_ASSERT(operands.offsets.cols - 1 <= kMostExperts);
  if (product.c.size() == 0) return;
  const bool writes_empty_groups = product.transpose_a && product.addend.data != product.c.data;
  Range unclaimed{0, product.a.rows};
  for (int32_t index = 0; index + 1 < operands.offsets.cols; ++index) {
    // Offsets that fall and rise again must not set two threads to write one row.
    const Range rows = rows_of_group(operands.offsets, index, product.a.rows).intersect(unclaimed);
    if (rows.empty() && !writes_empty_groups) continue;
    if (!product.transpose_a) unclaimed.begin = rows.end;
    groups_[count_++] = {index, static_cast<int32_t>(rows.begin), static_cast<int32_t>(rows.size()),
                         1, 0};
  }
  std::ranges::sort(groups(), {},
                    [](const Group& group) { return std::pair(-group.rows, group.index); });
}

/// Cuts the first group into `down` by `across` blocks, and the others into blocks of about as much
/// work. Returns the time until the last thread finishes, if each round lasts as long as its first
/// task.
double GroupedPlan::cut(int64_t down, int64_t across) {
  const int64_t width = share_of(cols_, kColumnMultiple, across, 0).size();
  const int64_t most_rows = std::max(groups_[0].rows, 1);
  across_ = across;
  tasks_ = 0;
  double time = 0;
  for (Group& group : groups()) {
    const int64_t steps = DepthSteps(depth(group), arithmetic_).count();
    group.down = static_cast<int32_t>(std::clamp(
        ceil_div(down * group.rows, most_rows), fewest_down(height(group), width, steps, blocking_),
        ceil_div(height(group), blocking_.strip_rows)));
    group.first_task = tasks_;
    tasks_ += group.down * across;
    const int64_t rounds = ceil_div(tasks_, threads_) - ceil_div(group.first_task, threads_);
    const int64_t rows = share_of(height(group), blocking_.strip_rows, group.down, 0).size();
    // Even a block without depth has a result to write.
    const int64_t words = words_for(depth(group), arithmetic_) + kBlockMultiple;
    time += static_cast<double>(rounds * words) * block_cost(rows, width, blocking_);
  }
  return time;
}

void GroupedPlan::choose_cut() {
  const int64_t enough_tasks = kEnoughRounds * threads_;
  const int64_t least_across = fewest_across(cols_, blocking_);
  const int64_t most_down = ceil_div(height(groups_[0]), blocking_.strip_rows);
  double least_time = std::numeric_limits<double>::infinity();
  std::pair<int64_t, int64_t> best{1, least_across};
  for (int64_t across = least_across; across <= ceil_div(cols_, kColumnMultiple); ++across) {
    for (int64_t down = 1; down <= most_down; ++down) {
      if (const double time = cut(down, across); time < least_time) {
        least_time = time;
        best = {down, across};
      }
      if (tasks_ >= enough_tasks) break;
    }
    if (count_ * across >= enough_tasks) break;
  }
  cut(best.first, best.second);
}

void GroupedPlan::cut_last_blocks() {
  const int64_t last_round = tasks_ - threads_;
  tasks_ = 0;
  for (Group& group : groups()) {
    if (group.first_task + group.down * across_ > last_round) {
      group.down *=
          static_cast<int32_t>(last_pieces(height(group) / group.down, threads_, blocking_));
    }
    group.first_task = tasks_;
    tasks_ += group.down * across_;
  }
}

GroupedPart GroupedPlan::part(int64_t task) const {
  if (task >= tasks_) return {};
  const auto listed = std::span(groups_).first(count_);
  const Group& group = *std::prev(std::ranges::upper_bound(listed, task, {}, &Group::first_task));
  const int64_t block = task - group.first_task;
  return {group.index,
          Range{0, group.rows}.shifted(group.first_row),
          {share_of(height(group), blocking_.strip_rows, group.down, block / across_),
           share_of(cols_, kColumnMultiple, across_, block % across_)}};
}

}  // namespace tiercel::cpu
