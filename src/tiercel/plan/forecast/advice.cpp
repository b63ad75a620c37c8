#include "tiercel/plan/forecast/advice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <functional>
#include <future>

#include "tiercel/core/host.h"
#include "tiercel/core/interruption.h"
#include "tiercel/core/units.h"
#include "tiercel/job/option_words.h"
#include "tiercel/optim/moments.h"
#include "tiercel/plan/search/estimate.h"

namespace tiercel {
namespace {

constexpr size_t kOtherGrids = 3;
constexpr int kMostThreads = 8;
constexpr int64_t kBatchFactor = 4;
constexpr double kLeastSpeedup = 1.02;
constexpr double kLargestWriteShare = 0.9;
constexpr Effort kAdviceEffort{.descending = 25'000};

/// Rounded up to two significant bits, as memory is sold.
int64_t round_size(int64_t bytes) {
  return round_up(bytes, std::max<int64_t>(kMiB, std::bit_floor(static_cast<uint64_t>(bytes)) / 2));
}

void run_side_by_side(const std::vector<std::function<void()>>& tasks) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> is_unwanted = false;
  const auto work = [&] {
    const InterruptionScope scope([&] {
      if (is_unwanted) throw RunError("planning was given up");
    });
    for (size_t index = next++; index < tasks.size(); index = next++) tasks[index]();
  };
  // Other threads have heaps of their own, and would not reuse what planning has freed.
  return_free_memory();
  std::vector<std::future<void>> workers(std::min(usable_cores(), kMostThreads));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  try {
    for (auto& worker : workers) {
      while (worker.wait_for(kTimeBetweenPolls) != std::future_status::ready) check_interruption();
      worker.get();
    }
  } catch (...) {
    is_unwanted = true;
    throw;
  }
}

/// What an alternative may change.
struct Case {
  JobShape shape;
  Pins pins;
  Arenas room;
  Machine machine;
};

class Adviser {
 public:
  explicit Adviser(const PlannedJob& job)
      : job_(job),
        base_{job.shape, job.pins.pinned_to(job.plan.recipe.batching()), job.room, job.machine},
        step_(job.plan.schedules.step),
        options_{miniature_layers(job.shape.layers(), 2 * std::ssize(step_.program().operations())),
                 job.plan.setting, kAdviceEffort} {}

  Outlook weigh() && {
    add_other_grids();
    add_other_choices();
    if (step_.traffic_bytes(Queue::read) > 0) add_storage_advice();
    add_processor_advice();
    add_training_advice();
    cost_cases();
    std::erase_if(outlook_.advice, [](const Alternative& advice) {
      return advice.speedup < kLeastSpeedup && advice.write_share > kLargestWriteShare;
    });
    for (auto* list : {&outlook_.runners_up, &outlook_.advice}) {
      std::ranges::stable_sort(*list, std::greater(), &Alternative::speedup);
    }
    return std::move(outlook_);
  }

 private:
  struct Question {
    std::vector<Alternative>* list = nullptr;
    Alternative answer;
    Case changed;
    StepCost cost;
  };

  void add(std::vector<Alternative>& list, std::string change,
           const std::function<void(Case&)>& apply, std::string caveat = {}) {
    questions_.push_back(
        {&list, {.change = std::move(change), .caveat = std::move(caveat)}, base_});
    apply(questions_.back().changed);
  }

  void cost_cases() {
    questions_.push_back({.changed = base_});
    std::vector<std::function<void()>> tasks{
        [this] { outlook_.hiding_batch = find_hiding_batch(job_, options_); }};
    for (Question& question : questions_) {
      tasks.emplace_back([this, &question] {
        const Case& one = question.changed;
        question.cost =
            estimate(one.shape, one.pins, one.room, one.machine, options_, *make_single_process())
                .cost;
      });
    }
    run_side_by_side(tasks);

    const StepCost& base = questions_.back().cost;
    for (auto& [list, answer, changed, cost] : questions_) {
      if (list == nullptr || !cost.fits() || !std::isfinite(base.seconds)) continue;
      const double tokens = static_cast<double>(changed.shape.batch_rows) /
                            static_cast<double>(base_.shape.batch_rows);
      answer.speedup = tokens * base.seconds / cost.seconds;
      if (base.written_bytes > 0) {
        answer.write_share = static_cast<double>(cost.written_bytes) / tokens /
                             static_cast<double>(base.written_bytes);
      }
      list->push_back(answer);
    }
  }

  /// The next best grids with the plan's layout of experts, and the best with the other.
  void add_other_grids() {
    const bool in_place = base_.shape.model.experts_in_place;
    const auto own = std::ranges::find_if(job_.grids, [&](const CostedGrid& grid) {
      return grid.shape == base_.shape.grid.shape && grid.experts_in_place == in_place;
    });
    if (own == job_.grids.end()) return;
    const auto list = [&](const CostedGrid& grid) {
      std::string change = fmt::format("--grid {}", fmt::join(grid.shape, ","));
      if (in_place || grid.experts_in_place) {
        change += fmt::format(" --experts {}", word_for_experts(grid.experts_in_place));
      }
      outlook_.runners_up.push_back({std::move(change), own->seconds / grid.seconds});
    };
    for (const CostedGrid& grid : job_.grids) {
      if (grid.experts_in_place != in_place || outlook_.runners_up.size() == kOtherGrids) continue;
      if (grid.shape != own->shape) list(grid);
    }
    const auto other = std::ranges::find(job_.grids, !in_place, &CostedGrid::experts_in_place);
    if (other != job_.grids.end()) list(*other);
  }

  GroupLayout layout_of(const Batching& batching) const {
    return {base_.shape.grid, base_.shape.batch_rows, batching};
  }

  void add_other_group(int64_t wanted) {
    const int64_t group = layout_of({job_.plan.recipe.micro_batch_rows, wanted}).micro_batches;
    add(outlook_.runners_up, fmt::format("--group {}", group),
        [&](Case& one) { one.pins.group = group; });
  }

  void add_other_choices() {
    std::vector<Alternative>& list = outlook_.runners_up;
    const Recipe& recipe = job_.plan.recipe;
    if (recipe.recomputed_layers < base_.shape.layers()) {
      add(list, "--recompute all", [](Case& one) { one.pins.recompute = true; });
    }
    if (recipe.recomputed_layers > 0) {
      add(list, "--recompute none", [](Case& one) { one.pins.recompute = false; });
    }
    const int64_t rows = recipe.micro_batch_rows;
    const int64_t group_rows = layout_of(recipe.batching()).rows;
    for (const int64_t other : {rows / 2, 2 * rows}) {
      if (other < 1 || other > base_.shape.grid.batch_share(base_.shape.batch_rows).size())
        continue;
      add(list, fmt::format("--micro-batch {}", other),
          [&](Case& one) { one.pins = one.pins.pinned_to(job_.pins.batching(other, group_rows)); });
    }
    if (recipe.group > 1) add_other_group(recipe.group / 2);
    if (step_.program().groups() > 1) add_other_group(2 * recipe.group);
    const int64_t size = size_of(base_.shape.precision);
    const std::vector<int64_t> tile_sizes = other_tile_sizes(base_.shape);
    if (tile_sizes.empty()) return;
    const int64_t bytes = round_size(size * tile_sizes.front());
    if (bytes >= size * tile_values_of(base_.shape.model)) return;
    add(list, fmt::format("--chunk-size {}MiB", bytes / kMiB),
        [&](Case& one) { one.shape.model.tile_values = bytes / size; });
  }

  void add_storage_advice() {
    const int64_t neighbours = base_.machine.network.ranks_per_host;
    const int64_t stored = job_.plan.schedules.host.total_storage_bytes();
    // What is in transit needs room too until nothing is.
    const int64_t for_all = round_size((stored + stored / 16) * neighbours);
    const int64_t doubled = round_size(base_.room.host_bytes * neighbours);
    for (const int64_t bytes : {doubled, for_all}) {
      if (bytes == doubled && bytes > for_all) continue;
      add(outlook_.advice, fmt::format("{} more RAM", format_bytes(bytes)),
          [&](Case& one) { one.room.host_bytes += bytes / neighbours; });
      if (bytes == for_all) break;
    }
    const bool one_path = base_.machine.storage.paths.size() == 1;
    add(outlook_.advice, one_path ? "a second disk" : "twice as many disks",
        [](Case& one) { one.machine.storage.rates = one.machine.storage.rates.scaled(2); });
  }

  void add_processor_advice() {
    const bool has_device = base_.shape.has_device;
    if (job_.plan.schedules.device.total_storage_bytes() > 0) {
      const int64_t bytes = round_size(base_.room.device_bytes);
      add(outlook_.advice, fmt::format("{} more GPU memory", format_bytes(bytes)),
          [&](Case& one) { one.room.device_bytes += bytes; });
      add(outlook_.advice, "a link to the GPU twice as fast",
          [](Case& one) { one.machine.copied_bytes_per_second *= 2; });
    }
    add(outlook_.advice, has_device ? "a GPU twice as fast" : "a CPU twice as fast",
        [&](Case& one) {
          Processor& processor = has_device ? one.machine.device : one.machine.host;
          processor.flops_per_second *= 2;
          processor.memory_bytes_per_second *= 2;
          for (auto& [signature, seconds] : processor.timed_seconds) seconds /= 2;
        });
    if (base_.shape.grid.ranks() == 1) return;
    add(outlook_.advice, "links between ranks twice as fast", [](Case& one) {
      const auto double_rates = [](Link& link) {
        link.gathered_bytes_per_second *= 2;
        link.reduced_bytes_per_second *= 2;
      };
      double_rates(one.machine.network.within_host);
      double_rates(one.machine.network.between_hosts);
      for (auto& [group, link] : one.machine.network.groups) double_rates(link);
    });
  }

  void add_training_advice() {
    const int64_t rows = kBatchFactor * base_.shape.batch_rows;
    add(
        outlook_.advice, fmt::format("--batch-size {}", rows),
        [&](Case& one) {
          one.shape.batch_rows = rows;
          if (step_.program().groups() > 1) return;
          one.pins.micro_batch_rows = job_.pins.micro_batch_rows;
          one.pins.group = job_.pins.group.value_or(kWholeStep);
        },
        "fewer, larger steps for the same tokens");
    const RunSchedules& schedules = job_.plan.schedules;
    if (schedules.host.total_storage_bytes() + schedules.device.total_storage_bytes() == 0) return;
    for (const Word<MomentFormat>& format : kMomentFormats) {
      if (format.value <= base_.shape.moments) continue;
      add(
          outlook_.advice, fmt::format("--moments {}", format.text),
          [&](Case& one) { one.shape.moments = format.value; }, "rounds Adam's moments");
    }
  }

  const PlannedJob& job_;
  Case base_;
  const StepSchedules& step_;
  EstimateOptions options_;
  std::vector<Question> questions_;
  Outlook outlook_;
};

}  // namespace

Outlook weigh_alternatives(const PlannedJob& job) { return Adviser(job).weigh(); }

}  // namespace tiercel
