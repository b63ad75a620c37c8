#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tiercel/store/s3/client.h"

namespace tiercel {

/// An object, one of its versions or delete markers, or a "folder".
struct Listed {
  std::string name;         ///< The last segment of its key.
  std::string version;      ///< Empty unless versions were asked for.
  bool is_current = true;   ///< False for an old version, and for any delete marker.
  int64_t age_seconds = 0;  ///< By the server's clock alone. Zero if it does not say.
};

struct ListingQuery {
  std::string prefix;
  bool with_versions = false;
  std::function<bool(const Listed&)> is_wanted;
  Patience patience;
};

struct Listing {
  std::vector<Listed> entries;
  bool has_more = false;  ///< Whether it stopped early, to bound its memory.
  S3Response last;
};

/// What lies under a prefix, as far as the next slash, over as many pages as it takes.
Listing list_objects(S3Client& client, const ListingQuery& query);

/// The time from `then` to the sending of `response`. Zero if either is not known.
int64_t seconds_before(const S3Response& response, time_t then);

}  // namespace tiercel
