#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "tiercel/schedule/time_tree.h"

namespace tiercel {

/// The bytes in use at each time. Both operations take logarithmic time.
class MemoryProfile {
 public:
  explicit MemoryProfile(int64_t duration) : tree_(duration), nodes_(tree_.node_count()) {}

  void add(Range time, int64_t bytes) {
    tree_.walk(time, [&](size_t index, bool inside) {
      Node& node = nodes_[index];
      if (inside) node.throughout += bytes;
      node.peak = node.throughout;
      if (!tree_.is_leaf(index)) {
        node.peak += std::max(nodes_[2 * index].peak, nodes_[2 * index + 1].peak);
      }
    });
  }

  int64_t peak(Range time) const {
    int64_t peak = 0;
    tree_.walk(time, [&](size_t index, bool inside) {
      if (!inside) return;
      int64_t bytes = nodes_[index].peak;
      for (size_t above = index / 2; above > 0; above /= 2) bytes += nodes_[above].throughout;
      peak = std::max(peak, bytes);
    });
    return peak;
  }

 private:
  struct Node {
    int64_t throughout = 0;  ///< Added to the node's whole span.
    int64_t peak = 0;        ///< Of what was added here and below.
  };

  TimeTree tree_;
  std::vector<Node> nodes_;
};

}  // namespace tiercel
