#include "tiercel/store/s3/scratch_prefix.h"

#include <curl/curl.h>

#include <algorithm>
#include <filesystem>

#include "tiercel/core/interruption.h"
#include "tiercel/store/s3/remedy.h"

namespace tiercel {
namespace {

constexpr std::string_view kPiecePrefix = "piece-";
/// Keys have at most 1024 bytes, and ours add about 60.
constexpr size_t kLongestPrefixBytes = 900;
/// Someone waits at the start and the end of a run, and no training is at stake.
constexpr int kBriefStallSeconds = 8;
constexpr long kNotImplemented = 501;

bool is_piece(const Listed& entry) {
  const std::string& name = entry.name;
  return name.starts_with(kPiecePrefix) && name.size() > kPiecePrefix.size() &&
         name.find_first_not_of("0123456789", kPiecePrefix.size()) == std::string::npos;
}

bool is_lease(const Listed& entry) { return entry.name == kLeaseName; }

bool is_made_by_a_run(const Listed& entry) { return is_piece(entry) || is_lease(entry); }

/// Leaves out empty and "." segments, which some servers refuse and others merge.
std::string key_prefix(const std::string& text) {
  std::string prefix;
  for (const std::filesystem::path& segment : std::filesystem::path(text).relative_path()) {
    if (segment == "..")
      throw UserError("--offload: an s3:// prefix may not hold '..'. Remove it.");
    if (!segment.empty() && segment != ".") prefix += segment.native() + "/";
  }
  if (prefix.size() > kLongestPrefixBytes) {
    throw UserError("--offload: an s3:// prefix may have {} bytes at most. Shorten it.",
                    kLongestPrefixBytes);
  }
  return prefix;
}

}  // namespace

ScratchPrefix::ScratchPrefix(const std::string& location, Warn warn, Patience patience)
    : location_(location), warn_(std::move(warn)), patience_(patience) {
  patience_.stall_seconds = kBriefStallSeconds;
  const std::string rest = location.substr(std::string_view("s3://").size());
  const std::string bucket_name = rest.substr(0, rest.find('/'));
  parent_ = key_prefix(rest.substr(bucket_name.size()));
  own_ = parent_ + new_scratch_name() + "/";
  own_url_ = fmt::format("s3://{}/{}", bucket_name, own_);

  connect(bucket_name);
  check_reading_and_deleting();
  remove_abandoned();
  require(put_lease(), "write to");
  bucket_->settings().keyring->mark_accepted();
  renewal_.emplace([this] { renew(); });
}

ScratchPrefix::~ScratchPrefix() {
  const InterruptionScope uninterrupted([] {});
  renewal_.reset();
  if (const S3Response response = remove_scratch(own_); !response.ok()) {
    warn_(fmt::format(
        "cannot remove the objects under {}: {}. Delete them{}, since the provider may charge for "
        "them. The next run with that path on this host will try too.",
        own_url_, response.problem(), bucket_->keeps_versions() ? " and their versions" : ""));
  }
}

std::string ScratchPrefix::piece_key(int64_t number) const {
  return fmt::format("{}{}{}", own_, kPiecePrefix, number);
}

/// Writes the lease. Like AWS's own tools, it follows a bucket to the region that it is in.
void ScratchPrefix::connect(const std::string& bucket_name) {
  bucket_.emplace(connect_to_bucket(bucket_name), patience_);
  S3Response response = put_lease();
  std::string region = response.header("x-amz-bucket-region");
  if (region.empty()) region = xml_text(response.body, "Region");
  const bool is_misdirected = response.status / 100 == 3 || response.status == 400;
  if (is_misdirected && !region.empty() && region != bucket_->settings().region) {
    bucket_.emplace(connect_to_bucket(bucket_name, region), patience_);
    response = put_lease();
  }
  require(response, "write to");
}

/// Reads the lease, and deletes it.
void ScratchPrefix::check_reading_and_deleting() {
  const S3Response reading = get_lease(own_);
  S3Response deletion = bucket_->client().await(
      future_response([&](S3Done done) { bucket_->remove(own_ + kLeaseName, std::move(done)); }));
  if (deletion.ok() && !bucket_->keeps_versions()) bucket_->look_for_marker(own_ + kLeaseName);
  if (deletion.ok() && bucket_->keeps_versions()) deletion = remove_scratch(own_);
  if (deletion.status == kNotImplemented) {
    bucket_->disregard_versions();
    deletion = remove_scratch(own_);
  }
  if (deletion.status / 100 == 4 && bucket_->keeps_versions()) {
    throw UserError(
        "the bucket of {} keeps versions, and they cannot be listed and deleted: {}. All that each "
        "step writes would stay, and be charged for. Allow s3:ListBucketVersions and "
        "s3:DeleteObjectVersion, or use a bucket without versioning and Object Lock. A small "
        "object may be left under {}.",
        location_, deletion.problem(), own_url_);
  }
  require(reading, "read from");
  require(deletion, "delete from");
}

void ScratchPrefix::require(const S3Response& response, const char* verb) const {
  if (response.ok()) return;
  const S3Settings& settings = bucket_->settings();
  throw UserError("cannot {} {} at {}: {}. {}", verb, location_, settings.bucket_url,
                  response.problem(), remedy_for(response, *settings.keyring));
}

S3Response ScratchPrefix::put_lease() {
  const std::string lease = own_lease();
  return bucket_->client().await(future_response([&](S3Done done) {
    bucket_->put(own_ + kLeaseName, std::as_bytes(std::span(lease)), patience_, std::move(done));
  }));
}

S3Response ScratchPrefix::get_lease(const std::string& scratch) const {
  return bucket_->client().run({.key = scratch + kLeaseName, .patience = patience_});
}

void ScratchPrefix::remove_abandoned() {
  const Listing listing =
      bucket_->list(parent_ + std::string(kScratchPrefix),
                    [](const Listed& entry) { return is_scratch_name(entry.name); });
  require(listing.last, "list");
  SilentScratch silent;
  for (const Listed& entry : listing.entries) {
    const std::string scratch = parent_ + entry.name + "/";
    const S3Response lease = get_lease(scratch);
    int64_t age_seconds = 0;
    if (lease.ok()) {
      age_seconds =
          seconds_before(lease, curl_getdate(lease.header("last-modified").c_str(), nullptr));
    } else if (lease.status == 404) {
      // An upload that was broken off may have been stored after its run removed the lease.
      const std::vector<Listed> left = bucket_->list(scratch, is_made_by_a_run).entries;
      if (!left.empty()) age_seconds = std::ranges::min(left, {}, &Listed::age_seconds).age_seconds;
    }
    if (is_abandoned(lease.ok() ? lease.body : "", age_seconds)) {
      remove_scratch(scratch);
    } else {
      silent.note(entry.name, age_seconds);
    }
  }
  silent.tell(location_, warn_);
}

/// Removes only the objects that a run makes, and the lease last.
S3Response ScratchPrefix::remove_scratch(const std::string& scratch) {
  const S3Response pieces = bucket_->remove_all(scratch, std::string(kPiecePrefix), is_piece);
  return pieces.ok() ? bucket_->remove_all(scratch, kLeaseName, is_lease) : pieces;
}

void ScratchPrefix::renew() {
  // If this fails, the transfers will tell of it.
  if (!put_lease().ok()) return;
  const S3Response sweep = bucket_->sweep(own_, is_made_by_a_run);
  if (sweep.status / 100 == 4 && !std::exchange(has_told_of_sweep_, true)) {
    warn_(fmt::format(
        "cannot delete what is no longer needed under {}: {}. It piles up, and may be charged for. "
        "Allow listing and deleting objects and their versions there.",
        own_url_, sweep.problem()));
  }
}

}  // namespace tiercel
