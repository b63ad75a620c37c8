#include "tiercel/comm/lanes.h"

#include <algorithm>
#include <utility>

namespace tiercel {

void Lanes::add(Task task) {
  if (draining_) task.operation.cut_short(transport_);
  lanes_.at(task.lane).tasks.push_back(std::move(task));
}

bool Lanes::advance_lane(int index, std::vector<Completion>& due) {
  Lane& lane = lanes_[index];
  // Plain transfers are between any two ranks, whose counts of them differ.
  const int64_t tags = index == kTransferLane ? 1 : kTagsOfAxis;
  bool moved = false;
  int64_t bytes_ahead = 0;
  for (int64_t place = 0; place < std::min(tags, std::ssize(lane.tasks));) {
    MessageSet& operation = lane.tasks[place].operation;
    const auto tag = static_cast<int>(index * int64_t{kTagsOfAxis} + (lane.ended + place) % tags);
    moved |= operation.advance(transport_, tag);
    if (place == 0 && operation.done()) {
      due.push_back(std::move(lane.tasks.front().done));
      lane.tasks.pop_front();
      ++lane.ended;
      moved = true;
      continue;
    }
    bytes_ahead += operation.unsent_bytes();
    if (bytes_ahead >= kWindowBytes) break;
    ++place;
  }
  return moved;
}

bool Lanes::advance(double passed_seconds, std::vector<Completion>& due) {
  bool any_moved = false;
  for (int tag = 0; tag < kLaneTags; ++tag) any_moved |= discard_arrivals(tag);
  for (int index = 0; index < kLanes; ++index) {
    Lane& lane = lanes_[index];
    const bool moved = advance_lane(index, due);
    lane.still_seconds = moved || lane.tasks.empty() ? 0 : lane.still_seconds + passed_seconds;
    any_moved |= moved;
  }
  return any_moved;
}

void Lanes::drop_all(std::vector<Completion>& due) {
  for (Lane& lane : lanes_) {
    for (Task& task : lane.tasks) due.push_back(std::move(task.done));
    lane.tasks.clear();
  }
}

bool Lanes::empty() const {
  return std::ranges::all_of(lanes_, [](const Lane& lane) { return lane.tasks.empty(); });
}

std::optional<Lanes::Stall> Lanes::stalled_for(double seconds) const {
  std::optional<Stall> longest;
  for (const Lane& lane : lanes_) {
    if (lane.tasks.empty() || lane.still_seconds < seconds) continue;
    seconds = lane.still_seconds;
    longest = {seconds, lane.tasks.front().operation.awaited()};
  }
  return longest;
}

void Lanes::start_draining() {
  discarded_ = Pages(kLaneTags * kPieceBytes);
  draining_ = true;
  for (Lane& lane : lanes_) {
    for (Task& task : lane.tasks) task.operation.cut_short(transport_);
  }
}

bool Lanes::discard_arrivals(int tag) {
  std::optional<Transport::Request>& discard = discards_[tag];
  const bool arrived = discard && transport_.collect(*discard);
  if (arrived) discard.reset();
  if (draining_ && !discard) {
    discard = transport_.receive(Transport::kAnyRank, tag,
                                 discarded_.span().subspan(tag * kPieceBytes, kPieceBytes));
  }
  return arrived;
}

void Lanes::stop_discarding() {
  draining_ = false;
  for (const auto& discard : discards_) {
    if (discard) transport_.withdraw(*discard);
  }
}

bool Lanes::discarding() const {
  return std::ranges::any_of(discards_, [](const auto& discard) { return discard.has_value(); });
}

}  // namespace tiercel
