#include "tiercel/schedule/executor/trace.h"

#include <fmt/format.h>

#include <iterator>

#include "tiercel/schedule/names.h"

namespace tiercel {
namespace {

constexpr size_t kBufferBytes = size_t{64} * 1024;

}  // namespace

Trace::Trace(const std::filesystem::path& path, int rank, Warn warn)
    : file_(File::create(path)), rank_(rank), warn_(std::move(warn)) {
  file_.append(fmt::format(
      R"([{{"ph":"M","name":"process_name","pid":{0},"args":{{"name":"rank {0}"}}}})", rank));
}

Trace::~Trace() {
  try {
    file_.append("\n]\n");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the trace opens without it.
  }
}

double Trace::microseconds(Clock::time_point time) const {
  return std::chrono::duration<double, std::micro>(time - origin_).count();
}

void Trace::add(const Schedule& schedule, const Timeline& timeline, int64_t step) {
  if (has_failed_) return;
  try {
    write(schedule, timeline, step);
  } catch (const RunError& error) {
    has_failed_ = true;
    warn_(fmt::format("{} The trace ends here, and the run goes on.", as_sentence(error.what())));
  }
}

void Trace::write(const Schedule& schedule, const Timeline& timeline, int64_t step) {
  for (size_t queue = 0; queue < kQueueCount; ++queue) {
    for (size_t index = 0; index < timeline[queue].size(); ++index) {
      add_entry(static_cast<Queue>(queue), schedule.queues[queue][index], timeline[queue][index],
                step);
      if (text_.size() > kBufferBytes || index + 1 == timeline[queue].size()) {
        file_.append(text_);
        text_.clear();
      }
    }
  }
}

void Trace::add_entry(Queue queue, const Entry& entry, const Interval& interval, int64_t step) {
  const auto text = std::back_inserter(text_);
  const double start = microseconds(interval.start);
  const double end = microseconds(interval.end);
  if (computes(queue)) {
    fmt::format_to(text,
                   ",\n"
                   R"({{"ph":"X","name":"{}","cat":"{}","pid":{},"tid":{},"ts":{:.3f},)"
                   R"("dur":{:.3f},"args":{{"step":{},"flops":{:.0f}}}}})",
                   entry.operation->work.name,
                   kPhaseNames.at(static_cast<size_t>(entry.operation->phase)), rank_,
                   index_of(queue), start, end - start, step, entry.operation->work.flops);
    return;
  }
  // Transfers overlap without nesting, which only asynchronous events may do.
  const char* track = kQueueNames.at(index_of(queue));
  const std::string common =
      fmt::format(R"("name":"{0}","cat":"{0}","pid":{1},"tid":0,"id2":{{"local":{2}}})", track,
                  rank_, ++spans_);
  const std::string details =
      entry.operation != nullptr
          ? fmt::format(R"("collective":"{}")", entry.operation->work.name)
          : fmt::format(R"("chunk":{},"bytes":{})", entry.chunk, entry.bytes);
  fmt::format_to(text,
                 ",\n"
                 R"({{"ph":"b",{0},"ts":{1:.3f},"args":{{"step":{3},{4}}}}})"
                 ",\n"
                 R"({{"ph":"e",{0},"ts":{2:.3f}}})",
                 common, start, end, step, details);
}

}  // namespace tiercel
