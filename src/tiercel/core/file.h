#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace tiercel {

/// An open file. Transfers are whole or throw a RunError that names the file.
class File {
 public:
  /// Opens an existing regular file for reading, or throws a UserError.
  static File open(const std::filesystem::path& path);
  /// Creates or empties a file for reading and writing, or throws a UserError.
  static File create(const std::filesystem::path& path);

  ~File();
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const;
  /// Whether `path` still leads to this file. One that was deleted or moved goes on working.
  bool is_still_named() const;

  void read_at(int64_t offset, std::span<std::byte> bytes) const;
  void write_at(int64_t offset, std::span<const std::byte> bytes) const;
  /// Writes after the last append. Works on pipes and terminals too.
  void append(std::string_view text) const;
  /// Returns once what was written would survive a power cut.
  void sync() const;

 private:
  File(std::filesystem::path path, int descriptor);

  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace tiercel
