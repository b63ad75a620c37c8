#include "tiercel/core/units.h"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

#include "tiercel/core/error.h"

namespace tiercel {
namespace {

std::optional<double> bytes_in(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgtp").find(unit.front());
  if (power == std::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000.0, power + 1);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024.0, power + 1);
  return std::nullopt;
}

}  // namespace

int64_t parse_bytes(std::string_view text, std::string_view option) {
  std::string plain;
  for (const unsigned char letter : text) {
    if (std::isspace(letter) == 0) plain += static_cast<char>(std::tolower(letter));
  }
  double number = 0;
  const auto parsed = std::from_chars(plain.data(), plain.data() + plain.size(), number);
  const double bytes = number * bytes_in(parsed.ptr).value_or(0);
  if (parsed.ec != std::errc() || !(bytes >= 1 && bytes < 0x1p62)) {
    throw UserError("{}: '{}' is not a size. Write a positive number and a unit, such as 4GiB.",
                    option, text);
  }
  return std::llround(bytes);
}

std::string format_bytes(int64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; std::abs(value) >= 1024; ++unit) value /= 1024;
  const int decimals = unit == 0 || value >= 100 ? 0 : (value >= 10 ? 1 : 2);
  return fmt::format("{:.{}f} {}", value, decimals, kUnits.at(unit));
}

std::string format_seconds(double seconds) {
  if (seconds < 120) return fmt::format("{:.3g} s", seconds);
  if (seconds < 3600) return fmt::format("{:.3g} min", seconds / 60);
  if (seconds < 2 * 86400) return fmt::format("{:.3g} h", seconds / 3600);
  return fmt::format("{:.4g} days", seconds / 86400);
}

}  // namespace tiercel
