#pragma once

#include <filesystem>
#include <string>

#include "tiercel/core/file.h"
#include "tiercel/schedule/executor/run_state.h"

namespace tiercel {

/// Streams what ran and when to a file in the Trace Event format, which Perfetto opens.
class Trace {
 public:
  Trace(const std::filesystem::path& path, int rank, Warn warn);
  /// Closes the JSON array. Perfetto also opens the file of a run that was killed before this.
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// `step` counts from 1, and is 0 for the load and the save. A failure ends the trace, with a
  /// warning.
  void add(const Schedule& schedule, const Timeline& timeline, int64_t step);

 private:
  void write(const Schedule& schedule, const Timeline& timeline, int64_t step);
  void add_entry(Queue queue, const Entry& entry, const Interval& interval, int64_t step);
  double microseconds(Clock::time_point time) const;

  File file_;
  int rank_;
  Warn warn_;
  bool has_failed_ = false;
  Clock::time_point origin_ = Clock::now();
  std::string text_;
  int64_t spans_ = 0;
};

}  // namespace tiercel
