#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tiercel/schedule/time_tree.h"

namespace tiercel {

/// Which addresses of an arena are taken at which times, for packing blocks whose lifetimes are
/// all known beforehand.
class AddressSpace {
 public:
  explicit AddressSpace(int64_t duration);

  /// The lowest offset at which `bytes` are free throughout all of `times`.
  int64_t first_fit(std::span<const Range> times, int64_t bytes) const;
  void take(Range time, Range addresses);

 private:
  /// Sorted, with neighbours merged. Tight packing keeps these short.
  using AddressSet = std::vector<Range>;

  struct Node {
    AddressSet throughout;  ///< Taken for the node's whole span.
    AddressSet ever;        ///< Taken here or below.
  };

  TimeTree tree_;
  std::vector<Node> nodes_;
};

}  // namespace tiercel
