#pragma once

#include <string>

#include "tiercel/store/s3/keyring.h"
#include "tiercel/store/s3/request.h"

namespace tiercel {

/// What the user can do about a failed request, as a sentence.
std::string remedy_for(const S3Response& response, const S3Keyring& keyring);

}  // namespace tiercel
