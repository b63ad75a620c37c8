#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "tiercel/backend/backend.h"
#include "tiercel/comm/communicator.h"
#include "tiercel/program/queue.h"
#include "tiercel/program/value.h"

namespace tiercel {

struct SelectedParts;
struct Selection;

enum class Phase : uint8_t { load, update, forward, recompute, backward, save };

/// Activations live within one program. The other kinds are state, which outlives it.
enum class ChunkKind : uint8_t { weights, gradients, optimizer, activations };

struct Chunk {
  ChunkKind kind = ChunkKind::activations;
  int64_t bytes = 0;
  bool carried = false;  ///< State that lasts only from the first group of a step to the last.
  /// If its rows follow the data, transfers move only the used ones.
  const Extent* used_rows = nullptr;
  int64_t row_bytes = 0;
  const SelectedParts* selected = nullptr;  ///< If a run needs only some parts of it.

  /// In whole pages, with `size` as Extent::expected or Extent::count.
  int64_t moved_bytes(int64_t Extent::*size) const;
};

/// A step runs its program once for each group of its rows. This says which groups run an
/// operation.
enum class Turn : uint8_t { every, first, last };

/// Where a group stands in its step. The only group of a step is both.
struct GroupRole {
  bool first = true;
  bool last = true;
  bool updates = true;  ///< False if the pending update has been applied before the step.

  bool runs(Turn turn, Phase phase) const {
    if (phase == Phase::update && !updates) return false;
    return turn == Turn::every || (turn == Turn::first ? first : last);
  }
};

/// An operation's name, and its arithmetic where that and not memory bounds its speed.
struct Work {
  const char* name = "";
  double flops = 0;  ///< At the expected sizes.
  /// Other operations are left out when an operand has no tokens.
  bool runs_without_tokens = false;
};

struct Operation {
  Work work;
  Phase phase = Phase::forward;
  Turn turn = Turn::every;
  Queue queue = Queue::host;
  CollectiveKind collective = CollectiveKind::all_reduce;  ///< On the queue of an axis.
  int32_t stage = 0;  ///< Operations of one stage work on the same weights.
  /// For a collective: its input, output and scratch.
  std::vector<Operand> operands;
  /// On a queue that computes: does the work, given a tensor for each operand.
  std::function<void(Backend&, std::span<const Tensor>)> task;

  /// In the run that is under way.
  bool is_idle() const;
};

/// How a program meets the state: it creates it, carries it to its own next run, or uses it up.
enum class Lifetime : uint8_t { opening, repeating, closing };

/// Arithmetic and collectives on chunks, in an order that would be correct on one thread with
/// endless memory. It allocates nothing and runs nothing: the planner makes a schedule of it.
class Program {
 public:
  /// The chunks of `state` take the first ids.
  Program(Lifetime lifetime, const Grid& grid, bool has_device, std::vector<Chunk> state,
          int64_t groups = 1);

  Lifetime lifetime() const { return lifetime_; }
  const Grid& grid() const { return grid_; }
  bool has_device() const { return has_device_; }
  bool is_stream(Queue queue) const { return has_device_ && queue >= Queue::device; }
  const std::vector<Chunk>& chunks() const { return chunks_; }
  const std::vector<Operation>& operations() const { return operations_; }

  int64_t groups() const { return groups_; }
  /// How many groups run an operation.
  int64_t runs_of(const Operation& operation) const {
    return operation.turn == Turn::every ? groups_ : 1;
  }
  /// The operations that `write` adds run in one group alone.
  template <typename Write>
  void only_in(Turn turn, Write write) {
    const Turn before = std::exchange(turn_, groups_ > 1 ? turn : Turn::every);
    write();
    turn_ = before;
  }
  /// Makes a temporary keep its content from one group to the next.
  void carry(Value temporary, ChunkKind kind);

  Phase phase() const { return phase_; }
  void set_phase(Phase phase) { phase_ = phase; }
  void begin_stage() { ++stage_; }

  /// A new chunk, which takes up room from its first use to its last.
  Value temporary(DType dtype, int64_t rows, int64_t cols);
  /// One with a row for each of those of `other`, of which as many are used.
  Value temporary_like(Value other, DType dtype, int64_t cols);

  /// A contiguous value with each of its rows cut into so many equal rows.
  Value split_rows(Value value, int64_t parts);

  /// An extent that gives operations all rows of `value`, and tells plans that they touch only a
  /// share of them.
  const Extent* share_of_rows(Value value, double share);

  /// Has the host find out which of so many parts a run needs, by asking `is_chosen` about each.
  /// That gets the contiguous `evidence`, whose values take 4 bytes. A schedule that fetches none
  /// of the parts leaves this out.
  const Selection& decide(Value evidence, int64_t parts, int64_t expected,
                          std::function<bool(Tensor evidence, int64_t part)> is_chosen);
  /// Says that `matrices`, a whole chunk, are some `parts` of a selection, one under the other.
  /// The program may use that chunk only through the result, and only for the chosen parts.
  Value select(Value matrices, const Selection& selection, Range parts);
  const std::vector<std::shared_ptr<Selection>>& selections() const { return selections_; }

  /// Adds a call that comes before each run, and sets the counts of extents. It keeps them alive.
  void count_with(std::function<void()> count) { counters_.push_back(std::move(count)); }
  void count_extents() const;

  /// Adds a call of `task(backend, tensors...)`, with one tensor for each of `operands`. It runs
  /// on the device if there is one, so it may only pass the tensors on to the back end.
  template <typename Task, typename... Operands>
  void compute(Work work, Task task, Operands... operands) {
    compute_on(has_device_ ? Queue::device : Queue::host, work, std::move(task), operands...);
  }

  /// The same on a given queue. A task on the host's may read and write its tensors itself.
  template <typename Task, typename... Operands>
  void compute_on(Queue queue, Work work, Task task, Operands... operands) {
    append({.work = work,
            .queue = queue,
            .operands = {operands...},
            .task = spread(std::move(task), std::index_sequence_for<Operands...>())});
  }

  void zero(Value target);
  void copy(Value source, Value target);
  /// `source` itself if it has that dtype, or else a converted copy.
  Value converted(Value source, DType dtype);

  /// Collectives take contiguous values. On an axis of one rank, the first does nothing.
  void all_reduce(const char* name, Axis axis, Value value);
  /// The result has a row for each rank, with all of its `part`, whatever is used of that.
  Value all_gather(const char* name, Axis axis, Value part);
  void reduce_scatter(const char* name, Axis axis, Value whole, Value part);

 private:
  template <typename Task, size_t... Index>
  static auto spread(Task task, std::index_sequence<Index...> /*indices*/) {
    return [task = std::move(task)](Backend& backend, std::span<const Tensor> tensors) {
      task(backend, tensors[Index]...);
    };
  }

  void append(Operation operation);

  Lifetime lifetime_;
  Grid grid_;
  bool has_device_;
  std::vector<Chunk> chunks_;
  int64_t groups_;
  std::vector<Operation> operations_;
  std::vector<std::function<void()>> counters_;
  std::map<std::pair<const Extent*, int64_t>, std::shared_ptr<Extent>> multiples_;
  std::vector<std::shared_ptr<Selection>> selections_;
  std::vector<std::shared_ptr<SelectedParts>> selected_parts_;
  Turn turn_ = Turn::every;
  Phase phase_ = Phase::forward;
  int32_t stage_ = 0;
};

}  // namespace tiercel
