#include "tiercel/comm/watch.h"

#include <algorithm>
#include <cstddef>

namespace tiercel {
namespace {

constexpr double kSignOfLifeSeconds = 0.5;
constexpr int kRoundsWithinLimit = 8;
constexpr int kNoRank = -1;

}  // namespace

Watch::Watch(Transport& transport, int tag, double limit_seconds)
    : transport_(transport),
      tag_(tag),
      seconds_between_signs_(
          std::min(kSignOfLifeSeconds, limit_seconds / kRoundsWithinLimit / transport.ranks())) {
  listen();
}

void Watch::listen() {
  receive_ =
      transport_.receive(Transport::kAnyRank, tag_, std::as_writable_bytes(std::span(&inbox_, 1)));
}

void Watch::advance(double passed_seconds, const OwnState& own) {
  silent_seconds_ += passed_seconds;
  quiet_seconds_ = own.has_advanced ? 0 : quiet_seconds_ + passed_seconds;
  if (own.has_advanced) ++advances_;
  while (receive_ && transport_.collect(*receive_)) {
    receive_.reset();
    if (closed_) break;
    read(inbox_);
    listen();
    transport_.poll();
  }

  for (Outgoing& outgoing : outbox_) {
    std::erase_if(outgoing.requests, [&](auto request) { return transport_.collect(request); });
  }
  outbox_.remove_if([](const Outgoing& outgoing) { return outgoing.requests.empty(); });

  seconds_to_next_sign_ -= passed_seconds;
  if (seconds_to_next_sign_ <= 0 && !left_ && !first_to_stop_) {
    seconds_to_next_sign_ = seconds_between_signs_;
    send_sign_of_life(own);
  }
}

void Watch::send_sign_of_life(const OwnState& own) {
  if (!own.is_waiting) {
    send(Kind::alive, transport_.rank(), own.stage);
  } else if (holdup_) {
    send(Kind::alive, holdup_->rank, holdup_->stage);
  } else {
    send(Kind::alive, kNoRank);
  }
}

void Watch::read(const Notice& notice) {
  switch (notice.kind) {
    case Kind::alive:
      silent_seconds_ = 0;
      if (notice.advances > advances_) quiet_seconds_ = 0;
      advances_ = std::max(advances_, notice.advances);
      holdup_.reset();
      if (notice.rank != kNoRank && notice.rank != transport_.rank()) {
        holdup_ = Holdup{notice.rank, std::string(notice.text.data(), notice.length)};
      }
      break;
    case Kind::left:
      watched_left_ = true;
      break;
    case Kind::alarm:
      first_to_stop_ = std::min(notice.rank, first_to_stop_.value_or(notice.rank));
      break;
    case Kind::testimony:
      testimony_[notice.rank] = {notice.rank, notice.exit_code,
                                 std::string(notice.text.data(), notice.length)};
      break;
  }
}

void Watch::send(Kind kind, int rank, std::string_view text, int exit_code) {
  const int self = transport_.rank();
  const int ranks = transport_.ranks();
  Outgoing& outgoing = outbox_.emplace_back(Outgoing{{kind, rank, exit_code}});
  Notice& notice = outgoing.notice;
  notice.advances = advances_;
  notice.length = text.copy(notice.text.data(), notice.text.size());

  const auto bytes =
      std::as_bytes(std::span(&notice, 1)).first(offsetof(Notice, text) + notice.length);
  const bool to_all = kind == Kind::alarm || kind == Kind::testimony;
  for (int steps = 1; steps <= (to_all ? ranks - 1 : 1); ++steps) {
    outgoing.requests.push_back(transport_.send((self + ranks - steps) % ranks, tag_, bytes));
  }
}

void Watch::raise_alarm() {
  if (first_to_stop_) return;
  first_to_stop_ = transport_.rank();
  send(Kind::alarm, transport_.rank());
}

void Watch::testify(const Failure& failure) {
  testimony_[transport_.rank()] = failure;
  send(Kind::testimony, transport_.rank(), failure.message, failure.exit_code);
}

std::optional<Failure> Watch::cause() const {
  const auto found = testimony_.find(first_to_stop_.value_or(-1));
  if (found == testimony_.end()) return std::nullopt;
  return found->second;
}

void Watch::leave() {
  left_ = true;
  send(Kind::left, transport_.rank());
}

void Watch::close() {
  closed_ = true;
  if (receive_) transport_.withdraw(*receive_);
}

}  // namespace tiercel
