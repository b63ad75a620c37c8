#include "tiercel/store/tier/open_store.h"

#include <algorithm>
#include <map>

#include "tiercel/core/cpus.h"
#include "tiercel/core/pages.h"
#include "tiercel/store/file/file_path.h"
#include "tiercel/store/path_spec.h"
#include "tiercel/store/s3/s3_path.h"
#include "tiercel/store/tier/tier.h"

namespace tiercel {
namespace {

/// Each path has threads and open files of its own.
constexpr size_t kMostPaths = 64;

std::vector<PathSpec> parse_specs(const std::vector<std::string>& texts) {
  if (texts.size() > kMostPaths) {
    throw UserError("--offload is given {} times. Name at most {} paths.", texts.size(),
                    kMostPaths);
  }
  std::vector<PathSpec> specs;
  for (const std::string& text : texts) {
    PathSpec spec = parse_path_spec(text);
    const auto same = [&](const PathSpec& other) { return other.location == spec.location; };
    if (std::any_of(specs.begin(), specs.end(), same)) {
      throw UserError("--offload: {} is given twice. Name each path once.", spec.location);
    }
    specs.push_back(std::move(spec));
  }
  return specs;
}

/// Paths on one device share a lane. One with a rate is a device of its own, and takes no turns,
/// because each rank keeps to its own part of that rate.
void assign_lanes(std::span<Member> members, std::span<const PathSpec> specs,
                  const StoreOptions& options) {
  std::map<std::string, std::shared_ptr<Lane>> lanes;
  for (size_t i = 0; i < members.size(); ++i) {
    const PathTraits& traits = members[i].path->traits();
    if (const std::optional<int64_t> cap = specs[i].bytes_per_second) {
      members[i].lane = std::make_shared<Lane>(
          traits.depth, static_cast<double>(*cap) / options.host_ranks, nullptr);
      continue;
    }
    std::shared_ptr<Lane>& lane = lanes[traits.device];
    if (!lane) {
      const bool locked = options.lock_devices && traits.takes_turns;
      lane = std::make_shared<Lane>(traits.depth, std::nullopt,
                                    locked ? DeviceLock::open(traits.device) : nullptr);
    }
    members[i].lane = lane;
  }
}

/// Paths on one volume divide its free space.
void assign_capacities(std::span<Member> members, std::span<const PathSpec> specs, int host_ranks) {
  for (size_t i = 0; i < members.size(); ++i) {
    const PathTraits& traits = members[i].path->traits();
    int64_t free_bytes = 0;
    std::vector<double> on_volume;
    std::vector<double> sizes;
    for (size_t other = 0; other < members.size(); ++other) {
      const PathTraits& others = members[other].path->traits();
      on_volume.push_back(others.volume == traits.volume ? 1 : 0);
      sizes.push_back(static_cast<double>(specs[other].size_bytes.value_or(INT64_MAX)));
      // Opening a later path may have freed what a dead run left.
      if (others.volume == traits.volume) free_bytes = others.free_bytes;
    }
    const double bytes = divide(static_cast<double>(free_bytes), on_volume, sizes)[i];
    members[i].capacity_bytes = static_cast<int64_t>(bytes) / host_ranks / kPageBytes * kPageBytes;
  }
}

}  // namespace

std::unique_ptr<ChunkStore> open_chunk_store(const StoreOptions& options, const PathWrapper& wrap) {
  TIERCEL_ASSERT(options.host_ranks >= 1);
  use_own_cpus();
  const Warn warn = options.warn ? options.warn : [](const std::string&) {};
  const std::vector<PathSpec> specs = parse_specs(options.paths);
  Members members;
  for (const PathSpec& spec : specs) {
    auto path = spec.is_s3() ? open_s3_path(spec.location, warn, options.timeout_seconds)
                             : open_file_path(spec.location, warn);
    members.push_back({.name = spec.location, .path = wrap(spec.location, std::move(path))});
  }
  assign_lanes(members, specs, options);
  assign_capacities(members, specs, options.host_ranks);
  return make_tier(std::move(members), warn, options.timeout_seconds);
}

std::unique_ptr<ChunkStore> open_chunk_store(const StoreOptions& options) {
  return open_chunk_store(options,
                          [](const std::string&, std::unique_ptr<Path> path) { return path; });
}

}  // namespace tiercel
