#include "tiercel/checkpoint/state_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <utility>

#include "tiercel/checkpoint/state_index.h"
#include "tiercel/core/folder.h"
#include "tiercel/store/checksum.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kChecksumBytes = sizeof(uint64_t);

int64_t blocks_in(int64_t bytes) { return ceil_div(bytes, kCheckpointBlockBytes); }

Range bytes_of_block(int64_t block, int64_t file_bytes) {
  return Range{block, block + 1}.scaled(kCheckpointBlockBytes).intersect({0, file_bytes});
}

uint64_t checksum_of(std::span<const uint64_t> blocks) { return checksum(std::as_bytes(blocks)); }

void require_size(const File& file, int64_t expected) {
  if (const int64_t size = file.size(); size != expected) {
    throw RunError("{} has {} bytes instead of {}.", file.path().string(), size, expected);
  }
}

void require_checksum(const File& file, uint64_t found, uint64_t expected) {
  if (found != expected) throw RunError("{} does not match its checksum.", file.path().string());
}

/// Reads all of it, for `take` if there is one, and returns its checksum.
uint64_t read_through(const Content& content, const std::function<void(std::string_view)>& take) {
  const Pages buffer(kCheckpointBlockBytes);
  std::vector<uint64_t> checksums;
  for (int64_t block = 0; block < blocks_in(content.bytes); ++block) {
    const Range range = bytes_of_block(block, content.bytes);
    const std::span bytes = buffer.span().first(range.size());
    content.read(range.begin, bytes);
    checksums.push_back(checksum(bytes));
    if (take) take({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  }
  return checksum_of(checksums);
}

}  // namespace

StateFileWriter::StateFileWriter(const fs::path& path, int64_t expected_bytes)
    : file_(File::create(path)), buffers_(kCheckpointBuffers * kCheckpointBlockBytes) {
  if (fallocate(file_.descriptor(), 0, 0, expected_bytes) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    throw RunError("cannot write {}: {}", path.string(), system_message(errno));
  }
  direct_ = fcntl(file_.descriptor(), F_SETFL, O_DIRECT) == 0;
  checksums_.reserve(blocks_in(expected_bytes) + 8);
}

std::span<std::byte> StateFileWriter::buffer(int64_t block) const {
  return buffers_.span().subspan(block % kCheckpointBuffers * kCheckpointBlockBytes,
                                 kCheckpointBlockBytes);
}

void StateFileWriter::append(Range range, const StateSink::ChunkReader& read) {
  while (!range.empty()) {
    const int64_t block = bytes_ / kCheckpointBlockBytes;
    std::future<void>& write = writes_[block % kCheckpointBuffers];
    if (write.valid()) write.get();
    const std::span room = buffer(block).subspan(bytes_ % kCheckpointBlockBytes);
    const int64_t count = std::min(std::ssize(room), range.size());
    read(range.begin, room.first(count));
    range.begin += count;
    bytes_ += count;
    if (count < std::ssize(room)) return;
    checksums_.push_back(checksum(buffer(block)));
    const auto task =
        std::make_shared<std::packaged_task<void()>>([this, block] { write_block(block); });
    write = task->get_future();
    writers_.submit([task] { (*task)(); });
  }
}

void StateFileWriter::append(std::string_view text) {
  append({0, std::ssize(text)}, [&](int64_t offset, std::span<std::byte> bytes) {
    std::memcpy(bytes.data(), &text[offset], bytes.size());
  });
}

void StateFileWriter::write_block(int64_t block) {
  const bool direct = direct_;
  try {
    file_.write_at(block * kCheckpointBlockBytes, buffer(block));
  } catch (const RunError&) {
    // Some file systems refuse direct writes only now, and a short one leaves the rest unaligned.
    if (!direct) throw;
    stop_writing_directly();
    file_.write_at(block * kCheckpointBlockBytes, buffer(block));
  }
}

void StateFileWriter::stop_writing_directly() {
  fcntl(file_.descriptor(), F_SETFL, 0);
  direct_ = false;
}

uint64_t StateFileWriter::finish() {
  for (std::future<void>& write : writes_) {
    if (write.valid()) write.get();
  }
  stop_writing_directly();
  const std::span tail =
      buffer(bytes_ / kCheckpointBlockBytes).first(bytes_ % kCheckpointBlockBytes);
  if (!tail.empty()) checksums_.push_back(checksum(tail));
  file_.write_at(bytes_ - std::ssize(tail), tail);
  file_.write_at(bytes_, std::as_bytes(std::span(checksums_)));
  file_.sync();
  return checksum_of(checksums_);
}

StateFileReader::StateFileReader(fs::path folder, std::vector<StateFileInfo> files)
    : folder_(std::move(folder)),
      files_(std::move(files)),
      buffers_(kCheckpointBuffers * kCheckpointBlockBytes) {}

fs::path StateFileReader::path(int file) const { return folder_ / state_file_name(file); }

const File& StateFileReader::open(int file) {
  if (file == open_index_) return *open_;
  File opened = File::open(path(file));
  const int64_t content = files_.at(file).content_bytes();
  require_size(opened, content + blocks_in(content) * kChecksumBytes);
  open_index_ = file;
  return open_.emplace(std::move(opened));
}

std::span<const std::byte> StateFileReader::load(int file, int64_t block) {
  auto slot = std::ranges::find_if(
      cached_, [&](const Cached& cached) { return cached.file == file && cached.block == block; });
  const bool known = slot != cached_.end();
  if (!known) slot = std::ranges::min_element(cached_, {}, &Cached::last_use);
  const int64_t content = files_.at(file).content_bytes();
  const Range range = bytes_of_block(block, content);
  const std::span bytes =
      buffers_.span().subspan((slot - cached_.begin()) * kCheckpointBlockBytes, range.size());
  if (!known) {
    *slot = {};
    const File& source = open(file);
    uint64_t expected = 0;
    source.read_at(range.begin, bytes);
    source.read_at(content + block * kChecksumBytes,
                   std::as_writable_bytes(std::span(&expected, 1)));
    require_checksum(source, checksum(bytes), expected);
  }
  *slot = {file, block, ++uses_};
  return bytes;
}

void StateFileReader::read(int file, int64_t offset, std::span<std::byte> bytes) {
  TIERCEL_ASSERT(offset >= 0 && offset + std::ssize(bytes) <= files_.at(file).content_bytes());
  while (!bytes.empty()) {
    const std::span rest =
        load(file, offset / kCheckpointBlockBytes).subspan(offset % kCheckpointBlockBytes);
    const size_t count = std::min(rest.size(), bytes.size());
    std::memcpy(bytes.data(), rest.data(), count);
    bytes = bytes.subspan(count);
    offset += static_cast<int64_t>(count);
  }
}

std::string StateFileReader::read_text(int file, int64_t offset, int64_t bytes) {
  open(file);  // Holds the claimed size against the real one before anything is allocated.
  std::string text(bytes, '\0');
  read(file, offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void StateFileReader::verify(int file, const std::function<void(double)>& poll) {
  const File& source = open(file);
  const int64_t content = files_[file].content_bytes();
  std::vector<uint64_t> checksums(blocks_in(content));
  source.read_at(content, std::as_writable_bytes(std::span(checksums)));
  require_checksum(source, checksum_of(checksums), files_[file].checksum);
  for (int64_t block = 0; block < std::ssize(checksums); ++block) {
    load(file, block);
    if (block % 64 == 0) poll(static_cast<double>(block) / static_cast<double>(checksums.size()));
  }
}

CompanionFile copy_companion(const Content& source, const fs::path& folder,
                             const std::string& name) {
  fs::path parent = folder;
  for (const fs::path& part : fs::path(name).parent_path()) make_folder(parent /= part);
  const File output = File::create(folder / name);
  const uint64_t sum = read_through(source, std::bind_front(&File::append, &output));
  output.sync();
  return {name, source.bytes, sum};
}

void read_companion(const fs::path& folder, const CompanionFile& expected,
                    const std::function<void(std::string_view)>& take) {
  const File file = File::open(folder / expected.name);
  require_size(file, expected.bytes);
  const Content content{expected.bytes, std::bind_front(&File::read_at, &file)};
  require_checksum(file, read_through(content, take), expected.checksum);
}

}  // namespace tiercel
