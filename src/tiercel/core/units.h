#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tiercel {

inline constexpr int64_t kMiB = int64_t{1} << 20;
inline constexpr int64_t kGiB = int64_t{1} << 30;

/// Reads a size such as "768MiB", "1.5 GB" or "4g". GB is decimal; GiB and a bare G are binary.
/// `option` names the setting in the UserError for anything else.
int64_t parse_bytes(std::string_view text, std::string_view option);

/// Writes a size for people, such as "1.66 GiB".
std::string format_bytes(int64_t bytes);

/// Writes a time for people, such as "4 s" or "1.5 h".
std::string format_seconds(double seconds);

}  // namespace tiercel
