#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tiercel/comm/grid.h"
#include "tiercel/core/error.h"
#include "tiercel/core/tensor.h"

namespace tiercel {

enum class CollectiveKind : uint8_t { all_gather, reduce_scatter, all_reduce };

/// An exchange among the g ranks of one axis, on contiguous f32 or bf16 tensors that do not
/// overlap. Sums are taken in fp32 in the order of the ranks and rounded once, so every rank and
/// every run gets the same bits.
///
///   kind            input    output    scratch
///   all_gather      n        g · n     none
///   reduce_scatter  g · n    n         (g - 1) · n
///   all_reduce      none     n, summed in place    (g - 1) · ceil(n / g)
struct Collective {
  CollectiveKind kind = CollectiveKind::all_reduce;
  Axis axis = Axis::x;
  Tensor input;
  Tensor output;
  Tensor scratch;
  std::string_view label;  ///< Names it in a time-out's message; outlives the collective.
};

/// The processes of one job. Blocking calls come from one thread, in the same order on all ranks.
/// Any wait ends in a RunError once the whole job has stood still for its time limit.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  /// The ranks on this host, this one included, in rising order.
  virtual std::vector<int> host_ranks() const = 0;

  /// Every rank's `message`, by rank. Waits for the slowest, using no CPU.
  virtual std::vector<std::string> exchange(std::string_view message) = 0;
  /// Blocking transfers between two ranks. Both give the same size.
  virtual void send(int to_rank, std::span<const std::byte> bytes) = 0;
  virtual void receive(int from_rank, std::span<std::byte> bytes) = 0;

  /// Forms the groups of each axis. Blocking, and needed before `start`.
  virtual void form_grid(const GridShape& shape) = 0;
  /// Starts a collective and returns; any thread may call it. Those of one axis end in the order
  /// of their start, but may run at once, so none may write what another uses. The axes advance
  /// independently. One that stalls ends in a RunError.
  virtual void start(const Collective& collective, Completion done) = 0;
  /// Ends every started collective with an error. On return their buffers are no longer used.
  virtual void cancel() = 0;
  /// Bytes that collectives have sent from this rank, by axis.
  virtual std::array<int64_t, 4> bytes_sent() const = 0;
  /// The most that transfers may add to this rank's resident memory after `form_grid`.
  virtual int64_t overhead_bytes() const = 0;
  /// Whether any rank is known to have made progress in the last `seconds`. Any thread may ask.
  virtual bool has_advanced_within(double /*seconds*/) const { return false; }
};

/// The job of a process that runs alone.
std::unique_ptr<Communicator> make_single_process();

}  // namespace tiercel
