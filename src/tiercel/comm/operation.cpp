#include "tiercel/comm/operation.h"

#include <algorithm>
#include <array>
#include <utility>

#include "tiercel/comm/sum.h"

namespace tiercel {
namespace {

Tensor flat(const Tensor& tensor) {
  TIERCEL_ASSERT(tensor.contiguous());
  return Tensor::dense(tensor.data, tensor.dtype, 1, tensor.size());
}

std::span<std::byte> bytes_of(const Tensor& vector) {
  return {static_cast<std::byte*>(vector.data),
          static_cast<size_t>(vector.size() * size_of(vector.dtype))};
}

bool can_be_summed(const Tensor& tensor) {
  return tensor.dtype == DType::f32 || tensor.dtype == DType::bf16;
}

/// The ranks that differ from this one on one axis alone. Members are counted from 0.
struct Group {
  Grid grid;
  Axis axis;

  int size() const { return grid.size(axis); }
  int self() const { return grid.index(axis); }
  int after(int steps) const { return (self() + steps) % size(); }
  int before(int steps) const { return after(size() - steps); }
  int rank_of(int member) const { return grid.rank + (member - self()) * grid.stride(axis); }

  /// The last parts are shorter, or empty, when the size does not divide.
  Tensor part(const Tensor& all, int member) const {
    const int64_t length = ceil_div(all.cols, size());
    const auto edge = [&](int index) { return std::min(all.cols, index * length); };
    return all.slice_cols({edge(member), edge(member + 1)});
  }
};

}  // namespace

MessageSet::MessageSet(const Collective& collective, const Grid& grid)
    : collective_(collective), is_collective_(true) {
  const Tensor input = flat(collective.input);
  const Tensor output = flat(collective.output);
  const Group group{grid, collective.axis};
  switch (collective.kind) {
    case CollectiveKind::all_gather:
      TIERCEL_ASSERT(output.cols == input.cols * group.size() && input.dtype == output.dtype);
      add_gather(grid, input, output);
      break;
    case CollectiveKind::reduce_scatter:
      TIERCEL_ASSERT(input.cols == output.cols * group.size());
      add_reduction(grid, input, output);
      break;
    case CollectiveKind::all_reduce:
      add_reduction(grid, output, group.part(output, group.self()));
      add_gather(grid, group.part(output, group.self()), output);
      break;
  }
}

MessageSet::MessageSet(std::vector<Message> sends, std::vector<Message> receives) {
  phases_.push_back({.out{MessageFlow::Direction::out, std::move(sends)},
                     .in{MessageFlow::Direction::in, std::move(receives)}});
}

void MessageSet::add_gather(const Grid& grid, const Tensor& own, const Tensor& all) {
  const Group group{grid, collective_.axis};
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int steps = 1; steps < group.size(); ++steps) {
    const int sender = group.before(steps);
    sends.push_back({group.rank_of(group.after(steps)), bytes_of(own)});
    receives.push_back({group.rank_of(sender), bytes_of(group.part(all, sender))});
  }
  phases_.push_back({.out{MessageFlow::Direction::out, std::move(sends)},
                     .in{MessageFlow::Direction::in, std::move(receives)},
                     .terms{own},
                     .result = group.part(all, group.self())});
}

void MessageSet::add_reduction(const Grid& grid, const Tensor& all, const Tensor& own) {
  const Group group{grid, collective_.axis};
  const Tensor scratch =
      Tensor::dense(collective_.scratch.data, all.dtype, group.size() - 1, own.cols);
  TIERCEL_ASSERT(can_be_summed(all) && can_be_summed(own));
  TIERCEL_ASSERT(bytes_of(scratch).size() <= bytes_of(flat(collective_.scratch)).size());

  std::vector<Message> sends;
  std::vector<Message> receives;
  std::vector<Tensor> terms(group.size(), group.part(all, group.self()));
  for (int steps = 1; steps < group.size(); ++steps) {
    const int receiver = group.after(steps);
    const int sender = group.before(steps);
    terms[sender] = scratch.slice_rows({steps - 1, steps});
    sends.push_back({group.rank_of(receiver), bytes_of(group.part(all, receiver))});
    receives.push_back({group.rank_of(sender), bytes_of(terms[sender])});
  }
  phases_.push_back({.out{MessageFlow::Direction::out, std::move(sends)},
                     .in{MessageFlow::Direction::in, std::move(receives)},
                     .terms = std::move(terms),
                     .result = own});
}

bool MessageSet::Phase::advance(Transport& transport, int tag) {
  bool moved = in.advance(transport, tag);
  moved |= out.advance(transport, tag);
  if (summed_values == result.cols) return moved;

  const int64_t ready = std::min(result.cols, in.ready_bytes() / size_of(terms.front().dtype));
  if (ready == summed_values) return moved;
  sum_in_order(terms, result, {summed_values, ready});
  summed_values = ready;
  return true;
}

bool MessageSet::advance(Transport& transport, int tag) {
  bool moved = false;
  while (!done()) {
    Phase& phase = phases_[phase_];
    moved |= phase.advance(transport, tag);
    if (!phase.in.done() || !phase.out.done()) break;
    ++phase_;
  }
  return moved;
}

void MessageSet::cut_short(Transport& transport) {
  for (Phase& phase : phases_) {
    phase.in.cut_short(transport);
    phase.out.cut_short(transport);
    phase.summed_values = phase.result.cols;
  }
}

int64_t MessageSet::bytes_to_send() const {
  int64_t total = 0;
  for (const Phase& phase : phases_) total += phase.out.total_bytes();
  return total;
}

int64_t MessageSet::unsent_bytes() const {
  int64_t total = 0;
  for (const Phase& phase : phases_) total += phase.out.remaining_bytes();
  return total;
}

std::string MessageSet::awaited() const {
  constexpr std::array kKindNames{"all-gather", "reduce-scatter", "all-reduce"};
  const Phase& phase = phases_.at(phase_);
  const int peer = (phase.in.done() ? phase.out : phase.in).awaited_peer();
  if (!is_collective_) return fmt::format("rank {} in an exchange", peer);
  return fmt::format("rank {} in the {} of \"{}\" on axis {}", peer,
                     kKindNames.at(static_cast<int>(collective_.kind)), collective_.label,
                     name_of(collective_.axis));
}

}  // namespace tiercel
