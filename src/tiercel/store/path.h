#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "tiercel/core/error.h"
#include "tiercel/store/path_failure.h"

namespace tiercel {

/// Room on a path for one piece of a chunk. Only that path knows what the address means.
struct Place {
  int64_t address = 0;
  int64_t bytes = 0;
};

/// For storage that does not say how much it can hold.
inline constexpr int64_t kUnknownFreeBytes = int64_t{1} << 50;

/// What does not change while a path is open.
struct PathTraits {
  std::string device;  ///< The same for paths that compete for bandwidth, in any process.
  std::string volume;  ///< The same for paths that compete for space.
  int64_t free_bytes = 0;
  int64_t smallest_piece_bytes = 0;  ///< Smaller transfers work, but waste the path's time.
  int64_t largest_piece_bytes = 0;
  int depth = 0;               ///< The most transfers that may be in flight.
  bool takes_turns = false;    ///< Whether processes should use the device one at a time.
  int64_t overhead_bytes = 0;  ///< A bound on the resident memory of its threads and buffers.
};

/// Private scratch space in a folder or an object store. All storage access goes through here.
///
/// Sizes and buffers are aligned to kPageBytes. Calls to allocate, release and trim never overlap
/// each other; the rest may come from any thread. A transfer does not wait for storage and does not
/// throw: it ends by its Completion, with a PathFailure if it fails.
/// A path checks no content. The destructor, called with nothing in flight, removes the scratch.
class Path {
 public:
  virtual ~Path() = default;

  virtual const PathTraits& traits() const = 0;

  /// Finds room for `bytes`, or for fewer (even none) if the scratch would pass `limit_bytes`.
  /// Released room is used again before the scratch grows.
  virtual Place allocate(int64_t bytes, int64_t limit_bytes) = 0;
  virtual void release(Place place) = 0;
  /// Gives released room back to the system, where it can. Nothing may be in flight.
  virtual void trim() = 0;

  /// Succeeds only once storage has accepted every byte. A failure harms no other place.
  virtual void write(Place place, const std::byte* bytes, Completion done) = 0;
  /// Succeeds only if every byte was filled.
  virtual void read(Place place, std::byte* bytes, Completion done) = 0;
  /// Hastens the end of the transfers in flight, which may then fail.
  virtual void cancel() = 0;
};

}  // namespace tiercel
