#pragma once

#include <cstdint>
#include <string>

#include "tiercel/data/packed_part.h"

namespace tiercel {

inline constexpr double kLostShareWithoutAsking = 0.05;

/// Whether more targets are lost than the user would expect without being asked: any at all, or
/// over that share in rows whose length the user gave.
bool needs_consent_to_truncate(const DataCounts& counts, const BatchOptions& options);

std::string describe_truncation(const DataCounts& counts, int64_t row_length);

/// Throws a UserError that names a record, if the loss lacks that consent or leaves no target.
void check_truncation(const PackedFile& packed, const BatchOptions& options);

}  // namespace tiercel
