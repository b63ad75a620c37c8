#pragma once

#include <cstddef>
#include <cstdint>

#include "tiercel/device/device.h"

namespace tiercel {

/// The entries of a queue start in order. Queues advance independently of each other. From
/// `device` on they are the streams of a device, except that without one the host runs the axes.
enum class Queue : uint8_t { host, read, write, checkpoint, device, upload, download, x, y, z, d };
inline constexpr size_t kQueueCount = 11;

constexpr size_t index_of(Queue queue) { return static_cast<size_t>(queue); }
constexpr bool computes(Queue queue) { return queue == Queue::host || queue == Queue::device; }
constexpr bool is_axis(Queue queue) { return queue >= Queue::x; }

constexpr Queue queue_of(Axis axis) {
  return static_cast<Queue>(index_of(Queue::x) + static_cast<size_t>(axis));
}
constexpr Axis axis_of(Queue queue) {
  return static_cast<Axis>(index_of(queue) - index_of(Queue::x));
}
constexpr Stream stream_of(Queue queue) {
  return static_cast<Stream>(index_of(queue) - index_of(Queue::device));
}
static_assert(stream_of(Queue::download) == Stream::download && stream_of(Queue::d) == Stream::d);

}  // namespace tiercel
