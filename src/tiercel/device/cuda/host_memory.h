#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "tiercel/backend/cuda/runtime.h"
#include "tiercel/core/units.h"

namespace tiercel::cuda {

/// Pins host memory as far as the system allows, and copies between any host memory and one GPU.
/// What is not pinned passes through a small buffer that is, so no copy holds up its caller.
class HostMemory : public std::enable_shared_from_this<HostMemory> {
 public:
  /// One call may not pin everything, and a copy may not run from one call's range into another's.
  static constexpr int64_t kPieceBytes = 128 * kMiB;
  static constexpr int64_t kBufferBytes = 8 * kMiB;

  /// Takes its buffers at once, before anything else can use up what may be pinned.
  explicit HostMemory(int gpu);

  /// Until the last copy of the result goes, which any thread may drop.
  std::shared_ptr<void> pin(std::span<std::byte> host);
  /// Of all that `pin` has been given and still holds.
  int64_t refused_bytes() const;

  /// Each direction has one buffer, and so must keep to one stream.
  void upload(std::span<const std::byte> host, std::byte* device, cudaStream_t stream) const;
  void download(const std::byte* device, std::span<std::byte> host, cudaStream_t stream) const;

 private:
  using Buffer = Owned<std::byte*, cudaFreeHost>;

  /// As much of the start of some bytes as one copy can take.
  struct Stretch {
    size_t bytes = 0;
    bool is_pinned = false;
  };

  Stretch first_stretch(std::span<const std::byte> host) const;
  /// Returns how many bytes at the start of `host` are pinned.
  int64_t pin_pieces(std::span<std::byte> host);
  void unpin_pieces(std::span<std::byte> pinned);

  int gpu_;
  Buffer upload_buffer_;  ///< Null if even that was refused. The driver then stages by itself.
  Buffer download_buffer_;
  mutable std::mutex mutex_;
  std::map<const std::byte*, const std::byte*> starts_by_end_;  ///< Of the pinned pieces.
  int64_t refused_bytes_ = 0;
};

}  // namespace tiercel::cuda
