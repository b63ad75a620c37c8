#include "tiercel/schedule/schedule.h"

#include <algorithm>
#include <utility>

#include "tiercel/core/interruption.h"
#include "tiercel/core/pages.h"
#include "tiercel/program/selection.h"
#include "tiercel/schedule/group_transfers.h"
#include "tiercel/schedule/tier_hazards.h"

namespace tiercel {
namespace {

/// Stays in the order of one of their times, to be taken out as that time comes.
class Agenda {
 public:
  void add(int64_t time, const Stay& stay) { entries_.emplace_back(time, &stay); }
  void sort() { std::ranges::stable_sort(entries_, {}, &Item::first); }
  const Stay* take_due(int64_t time) {
    return next_ < entries_.size() && entries_[next_].first <= time ? entries_[next_++].second
                                                                    : nullptr;
  }
  size_t size() const { return entries_.size(); }

 private:
  using Item = std::pair<int64_t, const Stay*>;
  std::vector<Item> entries_;
  size_t next_ = 0;
};

struct Tier {
  TierHazards hazards;
  Agenda arrivals;
  Agenda write_backs;
  Agenda departures;
  size_t fetches = 0;

  Tier(const Program& program, const Placement& placement) : hazards(program.chunks().size()) {
    for (const Stay& stay : placement.stays) {
      arrivals.add(stay.time.begin, stay);
      if (stay.fetched) ++fetches;
      if (stay.written_back()) write_backs.add(stay.last_write, stay);
      departures.add(stay.time.end, stay);
    }
    for (Agenda* agenda : {&arrivals, &write_backs, &departures}) agenda->sort();
  }
};

/// Walks through the program in order. Every entry waits only for earlier ones, so no schedule
/// can deadlock, on one rank or between ranks.
class Assembler {
 public:
  Assembler(Schedule& schedule, const Placement& host, const Placement& device, bool checkpointed)
      : schedule_(schedule),
        program_(*schedule.program),
        host_(program_, host),
        device_(program_, device),
        checkpointed_(checkpointed) {}

  void assemble(const std::vector<bool>& running) {
    reserve_queues(running);
    for (int64_t time = 0; time < std::ssize(program_.operations()); ++time) {
      check_interruption();
      bring_in(host_, Queue::read, time);
      bring_in(device_, Queue::upload, time);
      const Operation& operation = program_.operations()[time];
      const bool runs = running[time];
      if (runs) add_operation(operation);
      downloaded_.clear();
      while (const Stay* stay = device_.write_backs.take_due(time)) {
        add_transfer(Queue::download, *stay);
        downloaded_.push_back(stay->chunk);
      }
      if (runs && checkpointed_) add_checkpoint_entries(operation);
      while (const Stay* stay = host_.write_backs.take_due(time)) add_transfer(Queue::write, *stay);
    }
  }

 private:
  struct Use {
    TierHazards::Resident* chunk = nullptr;  ///< Null for an absent operand.
    bool writes = false;
  };

  /// Growing would leave as much again behind in the heap.
  void reserve_queues(const std::vector<bool>& running) {
    std::array<size_t, kQueueCount> counts{};
    for (size_t time = 0; time < running.size(); ++time) {
      if (running[time]) ++counts[index_of(program_.operations()[time].queue)];
    }
    counts[index_of(Queue::read)] = host_.fetches;
    counts[index_of(Queue::write)] = host_.write_backs.size();
    counts[index_of(Queue::upload)] = device_.fetches;
    counts[index_of(Queue::download)] = device_.write_backs.size();
    for (size_t queue = 0; queue < kQueueCount; ++queue)
      schedule_.queues[queue].reserve(counts[queue]);
  }

  int64_t bytes_of(ChunkId chunk) const {
    return round_up(program_.chunks()[chunk].bytes, kPageBytes);
  }

  void bring_in(Tier& tier, Queue fetches, int64_t time) {
    while (const Stay* stay = tier.departures.take_due(time)) tier.hazards.leave(stay->chunk);
    while (const Stay* stay = tier.arrivals.take_due(time)) {
      tier.hazards.arrive(stay->chunk, {stay->offset, stay->offset + bytes_of(stay->chunk)});
      if (stay->fetched) add_transfer(fetches, *stay);
    }
  }

  /// The host's operation that says which of the chunk's parts to fetch, if there is one.
  Frontier decision_for(const Chunk& chunk) const {
    Frontier after{};
    if (chunk.selected == nullptr) return after;
    const Operation* decider = &program_.operations()[chunk.selected->selection.deciding.end - 1];
    const std::vector<Entry>& entries = schedule_.queue(Queue::host);
    const auto entry = std::ranges::lower_bound(entries, decider, {}, &Entry::operation);
    TIERCEL_ASSERT(entry != entries.end() && entry->operation == decider);
    after[index_of(Queue::host)] = static_cast<int32_t>(entry - entries.begin() + 1);
    return after;
  }

  void add_transfer(Queue queue, const Stay& stay) {
    uses_ = {{&host_.hazards[stay.chunk], queue == Queue::read || queue == Queue::download}};
    if (program_.is_stream(queue))
      uses_.push_back({&device_.hazards[stay.chunk], queue == Queue::upload});
    // State keeps its place on storage, since the next program may read it.
    const Chunk& chunk = program_.chunks()[stay.chunk];
    const bool is_state = chunk.kind != ChunkKind::activations && !chunk.carried;
    add(queue, {.after = decision_for(chunk),
                .chunk = stay.chunk,
                .bytes = chunk.moved_bytes(&Extent::expected),
                .last_read = queue == Queue::read && !is_state && !stay.needed_later});
  }

  void add_operation(const Operation& operation) {
    TierHazards& hazards = (program_.is_stream(operation.queue) ? device_ : host_).hazards;
    uses_.clear();
    for (const Operand& operand : operation.operands) {
      uses_.push_back({operand.value ? &hazards[operand.value.chunk] : nullptr,
                       operand.access != Access::read});
    }
    add(operation.queue, {.operation = &operation});
  }

  void add_checkpoint_entries(const Operation& operation) {
    if (operation.phase != Phase::update) return;
    ChunkId last = -1;
    for (const Operand& operand : operation.operands) {
      const ChunkId chunk = operand.value.chunk;
      if (!operand.value || operand.access == Access::read || chunk == last) continue;
      last = chunk;
      const bool on_device =
          program_.is_stream(operation.queue) && std::ranges::count(downloaded_, chunk) == 0;
      uses_ = {{&(on_device ? device_ : host_).hazards[chunk], false}};
      add(Queue::checkpoint, {.chunk = chunk, .bytes = bytes_of(chunk), .on_device = on_device});
    }
  }

  void add(Queue queue, Entry entry) {
    entry.first_offset = schedule_.offsets.size();
    for (const Use& use : uses_) {
      schedule_.offsets.push_back(use.chunk != nullptr ? use.chunk->addresses.begin : 0);
      if (use.chunk != nullptr)
        merge(entry.after, use.writes ? use.chunk->used : use.chunk->written);
    }
    keep_new_dependencies(queue, entry.after);
    std::vector<Entry>& entries = schedule_.queues[index_of(queue)];
    entries.push_back(entry);
    const auto count = static_cast<int32_t>(entries.size());
    for (const Use& use : uses_) {
      if (use.chunk == nullptr) continue;
      use.chunk->used[index_of(queue)] = count;
      if (use.writes) use.chunk->written[index_of(queue)] = count;
    }
  }

  /// Drops what the queue has waited for already, and makes streams signal the rest.
  void keep_new_dependencies(Queue queue, Frontier& after) {
    if (queue == Queue::host || program_.is_stream(queue)) after[index_of(queue)] = 0;
    Frontier& awaited = awaited_[index_of(queue)];
    for (size_t other = 0; other < kQueueCount; ++other) {
      if (after[other] <= awaited[other]) {
        after[other] = 0;
        continue;
      }
      awaited[other] = after[other];
      if (!program_.is_stream(static_cast<Queue>(other))) continue;
      Entry& source = schedule_.queues[other][after[other] - 1];
      if (!program_.is_stream(queue)) {
        source.awaited_by_host = true;
      } else if (source.event < 0) {
        source.event = events_++;
      }
    }
  }

  Schedule& schedule_;
  const Program& program_;
  Tier host_;
  Tier device_;
  bool checkpointed_;
  std::vector<ChunkId> downloaded_;  ///< After the operation at hand.
  std::vector<Use> uses_;            ///< Of the entry at hand.
  std::array<Frontier, kQueueCount> awaited_{};
  int32_t events_ = 0;
};

}  // namespace

int64_t Schedule::traffic_bytes(Queue which) const {
  int64_t bytes = 0;
  for (const Entry& entry : queue(which)) bytes += entry.bytes;
  return bytes;
}

Schedule make_schedule(std::shared_ptr<const Program> program, const Placement& host,
                       const Placement& device, bool checkpointed, GroupRole role) {
  Schedule schedule{.program = std::move(program)};
  const std::vector<bool> runs = running_operations(*schedule.program, role, host, device);
  if (schedule.program->groups() == 1 && schedule.program->selections().empty()) {
    Assembler(schedule, host, device, checkpointed).assemble(runs);
    return schedule;
  }
  Placement own_host = host;
  Placement own_device = device;
  drop_idle_transfers(*schedule.program, role, runs, own_host, own_device);
  Assembler(schedule, own_host, own_device, checkpointed).assemble(runs);
  // A step has up to four of these, within the memory that is set aside for planning.
  for (std::vector<Entry>& entries : schedule.queues) entries.shrink_to_fit();
  schedule.offsets.shrink_to_fit();
  return schedule;
}

const Schedule& StepSchedules::of_group(int64_t group) const {
  if (group == 0) return first();
  return group + 1 == program().groups() ? last() : parts[1].schedule;
}

int64_t StepSchedules::traffic_bytes(Queue which) const {
  int64_t bytes = 0;
  for (const std::vector<Part>* list : {&preludes, &parts}) {
    for (const auto& [schedule, runs] : *list) bytes += runs * schedule.traffic_bytes(which);
  }
  return bytes;
}

StepSchedules make_step_schedules(const std::shared_ptr<const Program>& program,
                                  const Placement& host, const Placement& device, bool updates) {
  StepSchedules step;
  const auto add = [&](GroupRole role, int64_t runs) {
    step.parts.push_back({make_schedule(program, host, device, false, role), runs});
  };
  const int64_t groups = program->groups();
  add({.last = groups == 1, .updates = updates}, 1);
  if (groups > 2) add({.first = false, .last = false}, groups - 2);
  if (groups > 1) add({.first = false}, 1);
  return step;
}

}  // namespace tiercel
