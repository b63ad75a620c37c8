#include "tiercel/schedule/tier_hazards.h"

#include <algorithm>
#include <iterator>

namespace tiercel {

void merge(Frontier& into, const Frontier& other) {
  for (size_t queue = 0; queue < kQueueCount; ++queue) {
    into[queue] = std::max(into[queue], other[queue]);
  }
}

void TierHazards::arrive(ChunkId chunk, Range addresses) {
  Resident& resident = chunks_[chunk];
  resident.addresses = addresses;
  for (auto run = std::prev(freed_.upper_bound(addresses.begin));
       run != freed_.end() && run->first < addresses.end; ++run) {
    merge(resident.used, run->second);
  }
  resident.written = resident.used;
}

void TierHazards::leave(ChunkId chunk) {
  const Resident& resident = chunks_[chunk];
  const auto first = cut(resident.addresses.begin);
  const auto last = cut(resident.addresses.end);
  freed_.erase(std::next(first), last);
  first->second = resident.used;
}

TierHazards::Runs::iterator TierHazards::cut(int64_t address) {
  return freed_.emplace(address, std::prev(freed_.upper_bound(address))->second).first;
}

}  // namespace tiercel
