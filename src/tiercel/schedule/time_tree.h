#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "tiercel/core/range.h"

namespace tiercel {

/// The shape of a segment tree over time. Node 1 is the root, and n has the children 2n and 2n + 1.
class TimeTree {
 public:
  explicit TimeTree(int64_t duration) : leaves_(std::bit_ceil(static_cast<size_t>(duration))) {}

  size_t node_count() const { return 2 * leaves_; }
  bool is_leaf(size_t node) const { return node >= leaves_; }

  /// Calls `visit(node, inside)` on the largest nodes inside `time`, and on all that lie partly in
  /// it. Children come before their parents.
  template <typename Visitor>
  void walk(Range time, Visitor visit) const {
    if (!time.empty()) walk(1, {0, static_cast<int64_t>(leaves_)}, time, visit);
  }

 private:
  template <typename Visitor>
  // NOLINTNEXTLINE(misc-no-recursion): the depth is the logarithm of the duration.
  static void walk(size_t node, Range span, Range time, Visitor& visit) {
    const bool inside = time.begin <= span.begin && span.end <= time.end;
    if (!inside) {
      const int64_t middle = (span.begin + span.end) / 2;
      if (time.begin < middle) walk(2 * node, {span.begin, middle}, time, visit);
      if (middle < time.end) walk(2 * node + 1, {middle, span.end}, time, visit);
    }
    visit(node, inside);
  }

  size_t leaves_;
};

}  // namespace tiercel
