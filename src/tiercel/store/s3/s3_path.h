#pragma once

#include <memory>
#include <string>

#include "tiercel/store/path.h"

namespace tiercel {

/// Scratch under s3://bucket/prefix, an object for each piece, reached as the AWS environment
/// variables and profile files say. Throws a UserError if it cannot be used.
std::unique_ptr<Path> open_s3_path(const std::string& location, const Warn& warn,
                                   double timeout_seconds);

}  // namespace tiercel
