#include "tiercel/device/cuda/host_memory.h"

#include <algorithm>
#include <cstring>

namespace tiercel::cuda {
namespace {

/// Systems refuse with many codes. One that has broken the GPU comes again with the next call.
bool is_granted(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

std::byte* try_allocate_pinned(int64_t bytes) {
  void* memory = nullptr;
  const bool granted = is_granted(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault));
  return granted ? static_cast<std::byte*>(memory) : nullptr;
}

/// Has the driver's thread copy within the host, in the order of the stream.
void copy_in_turn(void* target, const void* source, size_t bytes, cudaStream_t stream) {
  struct Copy {
    void* target;
    const void* source;
    size_t bytes;
  };
  const auto run = [](void* pending) {
    const std::unique_ptr<Copy> copy(static_cast<Copy*>(pending));
    std::memcpy(copy->target, copy->source, copy->bytes);
  };
  auto copy = std::make_unique<Copy>(Copy{target, source, bytes});
  check(cudaLaunchHostFunc(stream, run, copy.get()), "copy through a pinned buffer");
  std::ignore = copy.release();
}

}  // namespace

HostMemory::HostMemory(int gpu) : gpu_(gpu) {
  use_gpu(gpu);
  upload_buffer_.reset(try_allocate_pinned(kBufferBytes));
  download_buffer_.reset(try_allocate_pinned(kBufferBytes));
}

std::shared_ptr<void> HostMemory::pin(std::span<std::byte> host) {
  use_gpu(gpu_);
  const std::span<std::byte> pinned = host.first(pin_pieces(host));
  const int64_t refused = std::ssize(host) - std::ssize(pinned);
  const std::scoped_lock lock(mutex_);
  refused_bytes_ += refused;
  return {host.data(), [self = shared_from_this(), pinned, refused](void* /*start*/) {
            cudaSetDevice(self->gpu_);
            self->unpin_pieces(pinned);
            const std::scoped_lock unpinning(self->mutex_);
            self->refused_bytes_ -= refused;
          }};
}

int64_t HostMemory::pin_pieces(std::span<std::byte> host) {
  for (int64_t start = 0; start < std::ssize(host); start += kPieceBytes) {
    const std::span piece = host.subspan(start, std::min(kPieceBytes, std::ssize(host) - start));
    if (!is_granted(cudaHostRegister(piece.data(), piece.size(), cudaHostRegisterDefault))) {
      // The driver and NCCL pin memory of their own, so a piece goes back.
      const int64_t kept = std::max<int64_t>(0, start - kPieceBytes);
      unpin_pieces(host.subspan(kept, start - kept));
      return kept;
    }
    const std::scoped_lock lock(mutex_);
    starts_by_end_[piece.data() + piece.size()] = piece.data();
  }
  return std::ssize(host);
}

void HostMemory::unpin_pieces(std::span<std::byte> pinned) {
  for (int64_t start = 0; start < std::ssize(pinned); start += kPieceBytes) {
    is_granted(cudaHostUnregister(&pinned[start]));
    const std::scoped_lock lock(mutex_);
    starts_by_end_.erase(starts_by_end_.upper_bound(&pinned[start]));
  }
}

int64_t HostMemory::refused_bytes() const {
  const std::scoped_lock lock(mutex_);
  return refused_bytes_;
}

HostMemory::Stretch HostMemory::first_stretch(std::span<const std::byte> host) const {
  const auto up_to = [&](const std::byte* end) {
    return std::min<size_t>(host.size(), end - host.data());
  };
  const std::scoped_lock lock(mutex_);
  const auto piece = starts_by_end_.upper_bound(host.data());
  if (piece == starts_by_end_.end()) return {std::min<size_t>(host.size(), kBufferBytes), false};
  const auto [end, start] = *piece;
  if (start <= host.data()) return {up_to(end), true};
  return {std::min<size_t>(up_to(start), kBufferBytes), false};
}

void HostMemory::upload(std::span<const std::byte> host, std::byte* device,
                        cudaStream_t stream) const {
  for (size_t done = 0; done < host.size();) {
    const auto [bytes, is_pinned] = first_stretch(host.subspan(done));
    const std::byte* source = &host[done];
    if (!is_pinned && upload_buffer_) {
      copy_in_turn(upload_buffer_.get(), source, bytes, stream);
      source = upload_buffer_.get();
    }
    check(cudaMemcpyAsync(device + done, source, bytes, cudaMemcpyHostToDevice, stream),
          "copy to the GPU");
    done += bytes;
  }
}

void HostMemory::download(const std::byte* device, std::span<std::byte> host,
                          cudaStream_t stream) const {
  for (size_t done = 0; done < host.size();) {
    const auto [bytes, is_pinned] = first_stretch(host.subspan(done));
    const bool is_buffered = !is_pinned && download_buffer_;
    std::byte* target = is_buffered ? download_buffer_.get() : &host[done];
    check(cudaMemcpyAsync(target, device + done, bytes, cudaMemcpyDeviceToHost, stream),
          "copy from the GPU");
    if (is_buffered) copy_in_turn(&host[done], target, bytes, stream);
    done += bytes;
  }
}

}  // namespace tiercel::cuda
