#include "tiercel/schedule/addresses.h"

#include <algorithm>

namespace tiercel {
namespace {

void insert(std::vector<Range>& set, Range added) {
  const auto first = std::ranges::lower_bound(set, added.begin, {}, &Range::end);
  auto last = first;
  while (last != set.end() && last->begin <= added.end) ++last;
  if (first == last) {
    set.insert(first, added);
    return;
  }
  *first = {std::min(first->begin, added.begin), std::max((last - 1)->end, added.end)};
  set.erase(first + 1, last);
}

/// The lowest offset from `offset` on at which `bytes` miss everything that is `taken`. What lies
/// below that is dropped from it.
int64_t next_hole(std::span<const Range>& taken, int64_t offset, int64_t bytes) {
  auto next = taken.begin();
  if (next != taken.end() && next->end <= offset) {
    next = std::ranges::upper_bound(taken, offset, {}, &Range::end);
  }
  for (; next != taken.end() && next->begin < offset + bytes; ++next) offset = next->end;
  taken = {next, taken.end()};
  return offset;
}

}  // namespace

AddressSpace::AddressSpace(int64_t duration) : tree_(duration), nodes_(tree_.node_count()) {}

int64_t AddressSpace::first_fit(std::span<const Range> times, int64_t bytes) const {
  std::vector<std::span<const Range>> sets;
  for (const Range time : times) {
    tree_.walk(time, [&](size_t node, bool inside) {
      const AddressSet& set = inside ? nodes_[node].ever : nodes_[node].throughout;
      if (!set.empty()) sets.emplace_back(set);
    });
  }
  int64_t offset = 0;
  for (int64_t before = -1; before != offset;) {
    before = offset;
    for (std::span<const Range>& set : sets) offset = next_hole(set, offset, bytes);
  }
  return offset;
}

void AddressSpace::take(Range time, Range addresses) {
  tree_.walk(time, [&](size_t node, bool inside) {
    insert(nodes_[node].ever, addresses);
    if (inside && !tree_.is_leaf(node)) insert(nodes_[node].throughout, addresses);
  });
}

}  // namespace tiercel
