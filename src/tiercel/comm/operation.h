#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tiercel/comm/communicator.h"
#include "tiercel/comm/stream.h"

namespace tiercel {

/// One rank's part in a collective or a plain transfer, carried out a little at a time.
///
/// Every rank of a group sends straight to every other. That moves the same bytes as a ring, in one
/// hop, and gives a value's owner all its terms, which it can then add in the order of the ranks.
class MessageSet {
 public:
  MessageSet(const Collective& collective, const Grid& grid);
  MessageSet(std::vector<Message> sends, std::vector<Message> receives);

  /// Does what can be done without waiting. Returns whether that was anything.
  bool advance(Transport& transport, int tag);
  /// Leaves out all that has not been started.
  void cut_short(Transport& transport);

  bool done() const { return phase_ == phases_.size(); }
  int64_t bytes_to_send() const;
  int64_t unsent_bytes() const;
  /// Such as "rank 3 in the all-gather of "layer 2" on axis Z".
  std::string awaited() const;

 private:
  /// Transfers, and a sum that follows the received pieces. A sum of one term is a copy.
  struct Phase {
    MessageFlow out;
    MessageFlow in;
    std::vector<Tensor> terms;
    Tensor result;
    int64_t summed_values = 0;

    bool advance(Transport& transport, int tag);
  };

  void add_gather(const Grid& grid, const Tensor& own, const Tensor& all);
  void add_reduction(const Grid& grid, const Tensor& all, const Tensor& own);

  Collective collective_;
  bool is_collective_ = false;
  std::vector<Phase> phases_;
  size_t phase_ = 0;
};

}  // namespace tiercel
