#include "tiercel/checkpoint/manifest.h"

#include "input.h"
#include "tiercel/checkpoint/state_index.h"

// An input is a line of a state file's index, or a manifest without its checksum.
void tiercel::testing::parse(std::string_view input) {
  if (input.starts_with('{')) {
    constexpr int64_t kDataBytes = int64_t{1} << 44;
    const StoredShard shard = parse_stored_shard(input, kDataBytes, "index");
    for (const StateArray array : {StateArray::weights, StateArray::second_moment}) {
      const StoredArray stored = shard[array].value();
      TIERCEL_ASSERT(stored.offset + shard.values * size_of(stored.dtype) <= kDataBytes);
    }
    return;
  }
  const std::string text = format_manifest(parse_manifest(seal_manifest(input), "manifest"));
  TIERCEL_ASSERT(format_manifest(parse_manifest(text, "manifest")) == text);
}
