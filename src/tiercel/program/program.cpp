#include "tiercel/program/program.h"

#include <algorithm>
#include <cmath>

#include "tiercel/core/interruption.h"
#include "tiercel/core/pages.h"
#include "tiercel/program/selection.h"

namespace tiercel {

int64_t Chunk::moved_bytes(int64_t Extent::*size) const {
  int64_t used = used_rows != nullptr ? used_rows->*size * row_bytes : bytes;
  if (used_rows != nullptr && size == &Extent::expected) used += used_rows->idle * row_bytes;
  return round_up(std::max<int64_t>(used, selected != nullptr ? 0 : 1), kPageBytes);
}

bool Operation::is_idle() const {
  return !work.runs_without_tokens && std::ranges::any_of(operands, [](const Operand& operand) {
    const Extent* extent =
        operand.value.used_rows ? operand.value.used_rows : operand.value.used_cols;
    return extent != nullptr && extent->count == 0;
  });
}

Program::Program(Lifetime lifetime, const Grid& grid, bool has_device, std::vector<Chunk> state,
                 int64_t groups)
    : lifetime_(lifetime),
      grid_(grid),
      has_device_(has_device),
      chunks_(std::move(state)),
      groups_(groups) {}

void Program::carry(Value temporary, ChunkKind kind) {
  Chunk& chunk = chunks_[temporary.chunk];
  if (groups_ == 1 || chunk.kind != ChunkKind::activations) return;
  chunk.kind = kind;
  chunk.carried = true;
}

Value Program::temporary(DType dtype, int64_t rows, int64_t cols) {
  TIERCEL_ASSERT(rows > 0 && cols > 0);
  const Value value{static_cast<ChunkId>(chunks_.size()), dtype, 0, rows, cols, cols};
  chunks_.push_back({ChunkKind::activations, value.bytes()});
  return value;
}

Value Program::temporary_like(Value other, DType dtype, int64_t cols) {
  const Value value = temporary(dtype, other.rows, cols);
  chunks_.back().used_rows = other.used_rows;
  chunks_.back().row_bytes = cols * size_of(dtype);
  return value.within(other.used_rows);
}

Value Program::split_rows(Value value, int64_t parts) {
  TIERCEL_ASSERT(value.stride == value.cols && value.cols % parts == 0 && !value.used_cols);
  const Value split = value.reshaped(value.rows * parts, value.cols / parts);
  const Extent* rows = value.used_rows;
  if (rows == nullptr) return split;
  std::shared_ptr<Extent>& multiple = multiples_[{rows, parts}];
  if (!multiple) {
    multiple = std::make_shared<Extent>(Extent{rows->expected * parts, rows->count * parts});
    count_with([multiple, rows, parts] { multiple->count = rows->count * parts; });
  }
  return split.within(multiple.get());
}

const Extent* Program::share_of_rows(Value value, double share) {
  const auto extent = std::make_shared<Extent>(Extent{
      std::llround(std::ceil(share * static_cast<double>(value.expected_rows()))), value.rows});
  extent->idle = value.expected_rows() - extent->expected;
  count_with([extent, all = value.used_rows] {
    if (all != nullptr) extent->count = all->count;
  });
  return extent.get();
}

const Selection& Program::decide(Value evidence, int64_t parts, int64_t expected,
                                 std::function<bool(Tensor, int64_t)> is_chosen) {
  TIERCEL_ASSERT(size_of(evidence.dtype) == size_of(DType::f32));
  const int64_t start = std::ssize(operations_);
  Selection& selection =
      *selections_.emplace_back(std::make_shared<Selection>(parts, expected, selections_.size()));
  if (has_device_) {
    // A chunk leaves the device while the host works on it, so the host gets one of its own.
    const DType dtype = std::exchange(evidence.dtype, DType::f32);
    const Value words = temporary_like(evidence, DType::f32, evidence.cols);
    copy(evidence, words);
    evidence = words;
    evidence.dtype = dtype;
  }
  compute_on(
      Queue::host, {"decide what to fetch"},
      [&chosen = selection.chosen, is_chosen = std::move(is_chosen)](Backend& /*backend*/,
                                                                     Tensor evidence) {
        for (int64_t part = 0; part < std::ssize(chosen); ++part) {
          chosen[part] = is_chosen(evidence, part);
        }
      },
      in(evidence));
  selection.deciding = {start, std::ssize(operations_)};
  return selection;
}

Value Program::select(Value matrices, const Selection& selection, Range parts) {
  Chunk& chunk = chunks_[matrices.chunk];
  TIERCEL_ASSERT(matrices.bytes() == chunk.bytes && chunk.used_rows == nullptr);
  chunk.selected =
      selected_parts_.emplace_back(std::make_shared<SelectedParts>(selection, parts, matrices))
          .get();
  chunk.used_rows = &chunk.selected->rows;
  chunk.row_bytes = matrices.bytes() / matrices.rows;
  return matrices.within(chunk.used_rows);
}

void Program::count_extents() const {
  for (const auto& count : counters_) count();
}

void Program::append(Operation operation) {
  check_interruption();
  operation.phase = phase_;
  operation.turn = turn_;
  operation.stage = stage_;
  for (Operand& operand : operation.operands) {
    if (!operand.value) continue;
    const Chunk& chunk = chunks_[operand.value.chunk];
    TIERCEL_ASSERT(chunk.selected == nullptr ||
                   (operand.access == Access::read && operand.value.used_rows == chunk.used_rows));
    // The rest of a chunk has to survive a write to part of it.
    if (operand.access == Access::overwrite && operand.value.bytes() < chunk.bytes) {
      operand.access = Access::modify;
    }
  }
  operations_.push_back(std::move(operation));
}

void Program::zero(Value target) {
  compute(
      {"zero"}, [](Backend& backend, Tensor tensor) { backend.zero(tensor); }, out(target));
}

void Program::copy(Value source, Value target) {
  compute(
      {"copy"}, [](Backend& backend, Tensor from, Tensor to) { backend.copy(from, to); },
      in(source), out(target));
}

Value Program::converted(Value source, DType dtype) {
  if (source.dtype == dtype) return source;
  const Value target = temporary_like(source, dtype, source.cols);
  copy(source, target);
  return target;
}

void Program::all_reduce(const char* name, Axis axis, Value value) {
  const int ranks = grid_.size(axis);
  if (ranks == 1) return;
  const Value scratch = temporary(value.dtype, ranks - 1, ceil_div(value.size(), ranks));
  append({.work = {name},
          .queue = queue_of(axis),
          .collective = CollectiveKind::all_reduce,
          .operands = {in({}), inout(value), out(scratch)}});
}

Value Program::all_gather(const char* name, Axis axis, Value part) {
  part = part.whole();
  const Value whole = temporary(part.dtype, grid_.size(axis), part.size());
  append({.work = {name},
          .queue = queue_of(axis),
          .collective = CollectiveKind::all_gather,
          .operands = {in(part), out(whole), out({})}});
  return whole;
}

void Program::reduce_scatter(const char* name, Axis axis, Value whole, Value part) {
  TIERCEL_ASSERT(whole.size() == part.size() * grid_.size(axis));
  const Value scratch = temporary(part.dtype, grid_.size(axis) - 1, part.size());
  append({.work = {name},
          .queue = queue_of(axis),
          .collective = CollectiveKind::reduce_scatter,
          .operands = {in(whole), out(part), out(scratch)}});
}

}  // namespace tiercel
