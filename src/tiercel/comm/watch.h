#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tiercel/comm/job.h"
#include "tiercel/comm/transport.h"

namespace tiercel {

/// The notices by which ranks watch each other. Each tells the rank before it that it is alive, so
/// a healthy job of any size costs two messages a rank and second. A failure is told to all.
///
/// The signs of life carry two things round this ring. One is a count that any rank raises when it
/// makes progress, so that all go on waiting while one works. The other names a rank that waits for
/// no other, which is the one to blame when the count stands still.
class Watch {
 public:
  /// News of progress goes round the ring several times within `limit_seconds`.
  Watch(Transport& transport, int tag, double limit_seconds);

  struct OwnState {
    bool has_advanced = false;  ///< Since the last call.
    bool is_waiting = false;    ///< For another rank.
    std::string_view stage;
  };
  /// Reads what has arrived, and sends a sign of life if one is due.
  void advance(double passed_seconds, const OwnState& own);

  /// Since this rank made progress, or heard of another's.
  double quiet_seconds() const { return quiet_seconds_; }
  struct Holdup {
    int rank = 0;
    std::string stage;
  };
  /// The next rank in the ring that waits for no other.
  const std::optional<Holdup>& holdup() const { return holdup_; }

  int watched_rank() const { return (transport_.rank() + 1) % transport_.ranks(); }
  /// Since the watched rank's last sign of life; 0 once it has left.
  double silent_seconds() const { return watched_left_ ? 0 : silent_seconds_; }

  /// Tells all ranks that this one has stopped the job, unless another is known to have.
  void raise_alarm();
  /// The lowest rank that is known to have stopped the job.
  std::optional<int> first_to_stop() const { return first_to_stop_; }

  /// Tells all ranks this one's error. It also means that its transfers have ended.
  void testify(const Failure& failure);
  bool all_testified() const { return std::ssize(testimony_) == transport_.ranks(); }
  /// The error of `first_to_stop`, if it has arrived.
  std::optional<Failure> cause() const;

  /// Sends no more signs of life, and says so.
  void leave();
  bool watched_left() const { return watched_left_; }
  /// Withdraws the receive, after which `idle` comes true unless a peer is gone.
  void close();
  bool idle() const { return !receive_ && outbox_.empty(); }

 private:
  enum class Kind : int32_t { alive, left, alarm, testimony };

  /// Small enough for MPI to send without waiting for the receiver.
  struct Notice {
    Kind kind = Kind::alive;
    int32_t rank = 0;  ///< The sender, or in a sign of life the holdup or kNoRank.
    int32_t exit_code = 0;
    uint32_t length = 0;
    int64_t advances = 0;
    std::array<char, 3000> text{};
  };

  struct Outgoing {
    Notice notice;
    std::vector<Transport::Request> requests;
  };

  void listen();
  void read(const Notice& notice);
  void send_sign_of_life(const OwnState& own);
  void send(Kind kind, int rank, std::string_view text = {}, int exit_code = 0);

  Transport& transport_;
  int tag_;
  double seconds_between_signs_;
  Notice inbox_;
  std::optional<Transport::Request> receive_;
  std::list<Outgoing> outbox_;
  int64_t advances_ = 0;
  double quiet_seconds_ = 0;
  std::optional<Holdup> holdup_;
  double silent_seconds_ = 0;
  double seconds_to_next_sign_ = 0;
  bool left_ = false;
  bool watched_left_ = false;
  bool closed_ = false;
  std::optional<int> first_to_stop_;
  std::map<int, Failure> testimony_;
};

}  // namespace tiercel
