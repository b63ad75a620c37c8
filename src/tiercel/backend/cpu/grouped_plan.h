#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "tiercel/backend/cpu/matmul_plan.h"
#include "tiercel/backend/expert_operations.h"

namespace tiercel::cpu {

/// A block of one group's result.
struct GroupedPart {
  int64_t group = 0;
  Range group_rows;
  MatmulPart block;
};

/// Cuts the results of all groups into one list of tasks, so that no thread waits between groups.
/// The groups with the most rows come first and get the most blocks.
class GroupedPlan {
 public:
  GroupedPlan(const GroupedMatmul& operands, Arithmetic arithmetic, int threads);

  int64_t tasks() const { return tasks_; }
  /// Its block has no rows past the last task.
  GroupedPart part(int64_t task) const;

 private:
  /// Has no initial values, since few of an array are ever used.
  struct Group {
    int32_t index;
    int32_t first_row;
    int32_t rows;
    int32_t down;
    int64_t first_task;
  };

  std::span<Group> groups() { return std::span(groups_).first(count_); }
  void list_groups(const GroupedMatmul& operands);
  int64_t height(const Group& group) const { return height_ > 0 ? height_ : group.rows; }
  int64_t depth(const Group& group) const { return height_ > 0 ? group.rows : depth_; }
  double cut(int64_t down, int64_t across);
  void choose_cut();
  void cut_last_blocks();

  Arithmetic arithmetic_;
  Blocking blocking_;
  int threads_;
  /// Of each group's result, or 0 if that has the group's own rows.
  int64_t height_;
  int64_t depth_;
  int64_t cols_;
  int64_t across_ = 1;
  int64_t tasks_ = 0;
  int64_t count_ = 0;
  std::array<Group, kMostExperts> groups_;  ///< Those that have any work.
};

}  // namespace tiercel::cpu
