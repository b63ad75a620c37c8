#include "tiercel/program/selection.h"

#include <algorithm>

#include "tiercel/core/hash.h"

namespace tiercel {

Selection::Selection(int64_t parts, int64_t expected, uint64_t seed)
    : chosen(parts),
      typical(parts),
      share(static_cast<double>(expected) / static_cast<double>(parts)) {
  for (int64_t part = 0, left = expected; part < parts; ++part) {
    typical[part] = static_cast<int64_t>(mix_bits(seed, part) % (parts - part)) < left;
    left -= typical[part] ? 1 : 0;
  }
}

SelectedParts::SelectedParts(const Selection& selection, Range parts, Value matrices)
    : selection(selection), parts(parts), part_bytes(matrices.bytes() / parts.size()) {
  TIERCEL_ASSERT(matrices.rows % parts.size() == 0 && parts.end <= std::ssize(selection.chosen));
  const auto first = selection.typical.begin() + parts.begin;
  rows = {std::count(first, first + parts.size(), true) * (matrices.rows / parts.size()),
          matrices.rows};
}

void SelectedParts::find_chosen(std::vector<Range>& runs) const {
  runs.clear();
  for (int64_t part = 0; part < parts.size(); ++part) {
    if (!selection.chosen[parts.begin + part]) continue;
    const Range bytes = Range{part, part + 1}.scaled(part_bytes);
    if (!runs.empty() && runs.back().end == bytes.begin) {
      runs.back().end = bytes.end;
    } else {
      runs.push_back(bytes);
    }
  }
}

void divide_selected_chunks(const Program& program, ChunkStore& store) {
  for (ChunkId id = 0; id < std::ssize(program.chunks()); ++id) {
    const SelectedParts* selected = program.chunks()[id].selected;
    if (selected != nullptr) store.divide(id, selected->part_bytes);
  }
}

}  // namespace tiercel
