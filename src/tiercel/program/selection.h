#pragma once

#include <cstdint>
#include <vector>

#include "tiercel/program/program.h"

namespace tiercel {

/// Which of some equal parts of the weights one run of a program needs, such as the experts that
/// its tokens choose. The run itself finds that out, so they cannot be fetched ahead of that.
struct Selection {
  /// Nothing is chosen yet. On average, `expected` of the `parts` will be.
  Selection(int64_t parts, int64_t expected, uint64_t seed);

  std::vector<bool> chosen;   ///< In the run that is under way, once it has decided.
  std::vector<bool> typical;  ///< Drawn at random. Plans are costed with it.
  double share = 1;           ///< Of the parts that are chosen, on average.
  /// The operations that do nothing but set `chosen`. The last runs on the host.
  Range deciding;
};

/// A chunk that consists of some of a selection's parts. Its fetches move only the chosen ones, and
/// leave anything in place of the others, so the program may only read it.
struct SelectedParts {
  SelectedParts(const Selection& selection, Range parts, Value matrices);

  /// Sets `runs` to the bytes of the chunk that the run under way needs, in order.
  void find_chosen(std::vector<Range>& runs) const;

  const Selection& selection;
  Range parts;
  int64_t part_bytes = 0;
  Extent rows;  ///< Operations get them all, but are costed by those of the typical parts.
};

/// Tells `store` the parts that `program` will read alone. It comes before they are written.
void divide_selected_chunks(const Program& program, ChunkStore& store);

}  // namespace tiercel
