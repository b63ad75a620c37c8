#pragma once

#include <memory>
#include <string>

#include "tiercel/store/path.h"

namespace tiercel {

/// The requests that move a chunk, on average, for a path that has `share` of it.
double expected_s3_requests(int64_t chunk_bytes, double share);

/// Scratch under s3://bucket/prefix, an object for each piece, reached as the S3Connector says.
/// Throws a UserError if it cannot be used.
std::unique_ptr<Path> open_s3_path(const std::string& location, const Warn& warn,
                                   double timeout_seconds);

}  // namespace tiercel
