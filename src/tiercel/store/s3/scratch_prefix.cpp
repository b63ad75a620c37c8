#include "tiercel/store/s3/scratch_prefix.h"

#include <curl/curl.h>

#include <filesystem>
#include <future>
#include <vector>

#include "tiercel/store/s3/remedy.h"

namespace tiercel {
namespace {

using Method = S3Request::Method;

constexpr std::string_view kPiecePrefix = "piece-";
/// Keys have at most 1024 bytes, and ours add about 60.
constexpr size_t kLongestPrefixBytes = 900;
/// Someone waits at the start and the end of a run, and no training is at stake.
constexpr Patience kBrief{.attempts = 3, .stall_seconds = 8};

bool is_piece_name(std::string_view name) {
  return name.starts_with(kPiecePrefix) && name.size() > kPiecePrefix.size() &&
         name.find_first_not_of("0123456789", kPiecePrefix.size()) == std::string::npos;
}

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

struct Listing {
  std::vector<std::string> names;  ///< The last segments of the objects and "folders".
  S3Response last;
};

Listing list(S3Client& client, const std::string& prefix) {
  S3Request request{.query = {{"delimiter", "/"}, {"list-type", "2"}, {"prefix", prefix}},
                    .patience = kBrief};
  Listing listing;
  for (;;) {
    listing.last = client.run(request);
    if (!listing.last.ok()) return listing;
    const auto add = [&](std::string_view key) {
      if (key.ends_with('/')) key.remove_suffix(1);
      listing.names.emplace_back(key.substr(key.rfind('/') + 1));
    };
    for (const std::string_view key : xml_elements(listing.last.body, "Key")) add(key);
    for (const std::string_view folder : xml_elements(listing.last.body, "CommonPrefixes")) {
      for (const std::string_view key : xml_elements(folder, "Prefix")) add(key);
    }
    const auto tokens = xml_elements(listing.last.body, "NextContinuationToken");
    if (tokens.empty() || tokens[0].empty()) return listing;
    if (std::exchange(request.query["continuation-token"], tokens[0]) == tokens[0]) return listing;
  }
}

/// Removes only the objects that a run makes, and the lease last. Gives the first failure, if any.
S3Response remove_scratch(S3Client& client, const std::string& scratch) {
  Listing listing = list(client, scratch + std::string(kPiecePrefix));
  if (!listing.last.ok()) return listing.last;
  std::erase_if(listing.names, [](const std::string& name) { return !is_piece_name(name); });
  std::vector<std::future<S3Response>> responses;
  for (size_t oldest = 0; oldest < listing.names.size(); ++oldest) {
    while (responses.size() < std::min(oldest + 2 * S3Client::kConnections, listing.names.size())) {
      responses.push_back(client.launch({.method = Method::kDelete,
                                         .key = scratch + listing.names[responses.size()],
                                         .patience = kBrief}));
    }
    S3Response response = responses[oldest].get();
    if (!response.ok() && response.status != 404) return response;
  }
  return client.run({.method = Method::kDelete, .key = scratch + kLeaseName, .patience = kBrief});
}

/// By the server's clock alone. Zero if it does not say.
int64_t age_seconds(const S3Response& response) {
  const time_t now = curl_getdate(value_of(response.headers, "date").c_str(), nullptr);
  const time_t then = curl_getdate(value_of(response.headers, "last-modified").c_str(), nullptr);
  return now < 0 || then < 0 ? 0 : now - then;
}

bool is_abandoned_prefix(S3Client& client, const std::string& scratch) {
  const S3Response lease = client.run({.key = scratch + kLeaseName, .patience = kBrief});
  if (lease.status != 404) return lease.ok() && is_abandoned(lease.body, age_seconds(lease));
  // An upload that was broken off may have been stored after its run removed the lease.
  const Listing pieces = list(client, scratch + std::string(kPiecePrefix));
  return !pieces.names.empty() &&
         is_abandoned("", age_seconds(client.run({.method = Method::kHead,
                                                  .key = scratch + pieces.names.back(),
                                                  .patience = kBrief})));
}

}  // namespace

ScratchPrefix::ScratchPrefix(const std::string& location, Warn warn)
    : location_(location), warn_(std::move(warn)) {
  const std::string rest = location.substr(std::string_view("s3://").size());
  const std::string bucket = rest.substr(0, rest.find('/'));
  parent_ = key_prefix(rest.substr(bucket.size()));
  own_ = parent_ + new_scratch_name() + "/";
  own_url_ = fmt::format("s3://{}/{}", bucket, own_);
  const Variables environment = aws_environment();
  const S3Settings settings = read_s3_settings(bucket, environment);
  bucket_url_ = settings.bucket_url;
  client_ = S3Client::open(settings);

  const std::string version =
      value_of(require(put_lease(), "write to").headers, "x-amz-version-id");
  try {
    require(client_->run({.key = own_ + kLeaseName, .patience = kBrief}), "read from");
    remove_abandoned();
  } catch (const UserError&) {
    client_->run({.method = Method::kDelete, .key = own_ + kLeaseName, .patience = kBrief});
    throw;
  }
  if (!version.empty() && version != "null") {
    warn_(fmt::format(
        "the bucket of {} keeps versions, so all that each step writes there stays and is charged "
        "for. Use a bucket without versioning.",
        location_));
  }
  renewal_.emplace([this, bucket, environment] {
    put_lease();
    // Temporary credentials in a profile are replaced while a long run goes on.
    client_->set_credentials(read_s3_settings(bucket, environment).credentials);
  });
}

ScratchPrefix::~ScratchPrefix() {
  renewal_.reset();
  if (const S3Response response = remove_scratch(*client_, own_); !response.ok()) {
    warn_(
        fmt::format("cannot remove the objects under {}: {}. Delete them, since the provider may "
                    "charge for them. The next run with that path on this host will try too.",
                    own_url_, response.problem()));
  }
}

std::string ScratchPrefix::piece_key(int64_t number) const {
  return fmt::format("{}{}{}", own_, kPiecePrefix, number);
}

S3Response ScratchPrefix::require(S3Response response, const char* verb) const {
  if (response.ok()) return response;
  throw UserError("cannot {} {} at {}: {}. {}", verb, location_, bucket_url_, response.problem(),
                  remedy_for(response));
}

S3Response ScratchPrefix::put_lease() const {
  const std::string lease = own_lease();
  return client_->run({.method = Method::kPut,
                       .key = own_ + kLeaseName,
                       .upload = std::as_bytes(std::span(lease)),
                       .patience = kBrief});
}

void ScratchPrefix::remove_abandoned() const {
  const Listing listing = list(*client_, parent_ + std::string(kScratchPrefix));
  require(listing.last, "list");
  for (const std::string& name : listing.names) {
    const std::string scratch = parent_ + name + "/";
    if (is_scratch_name(name) && scratch != own_ && is_abandoned_prefix(*client_, scratch)) {
      remove_scratch(*client_, scratch);
    }
  }
}

}  // namespace tiercel
