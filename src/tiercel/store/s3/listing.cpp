#include "tiercel/store/s3/listing.h"

#include <curl/curl.h>

#include <ctime>

namespace tiercel {
namespace {

constexpr size_t kMostListedEntries = 5000;

std::string last_segment(std::string key) {
  if (key.ends_with('/')) key.pop_back();
  return key.substr(key.rfind('/') + 1);
}

/// Negative if it is no such time.
time_t parse_iso_time(const std::string& text) {
  std::tm fields{};
  return strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &fields) == nullptr ? -1 : timegm(&fields);
}

void add_page(const ListingQuery& query, Listing& listing) {
  for (const std::string_view tag : {"Contents", "Version", "DeleteMarker", "CommonPrefixes"}) {
    for (const std::string_view xml : xml_elements(listing.last.body, tag)) {
      Listed entry{.name = last_segment(xml_text(xml, tag == "CommonPrefixes" ? "Prefix" : "Key")),
                   .version = xml_text(xml, "VersionId"),
                   .is_current = tag != "DeleteMarker" && xml_text(xml, "IsLatest") != "false",
                   .age_seconds =
                       seconds_before(listing.last, parse_iso_time(xml_text(xml, "LastModified")))};
      if (query.is_wanted(entry)) listing.entries.push_back(std::move(entry));
    }
  }
}

}  // namespace

Listing list_objects(S3Client& client, const ListingQuery& query) {
  S3Request request{.query = {{"delimiter", "/"}, {"prefix", query.prefix}},
                    .patience = query.patience};
  request.query.emplace(query.with_versions ? "versions" : "list-type",
                        query.with_versions ? "" : "2");
  Listing listing;
  for (;;) {
    listing.last = client.run(request);
    if (!listing.last.ok()) return listing;
    add_page(query, listing);
    if (xml_text(listing.last.body, "IsTruncated") != "true") return listing;
    listing.has_more = listing.entries.size() >= kMostListedEntries;
    if (listing.has_more) return listing;

    const auto before = request.query;
    for (const auto& [parameter, tag] : {std::pair{"continuation-token", "NextContinuationToken"},
                                         {"key-marker", "NextKeyMarker"},
                                         {"version-id-marker", "NextVersionIdMarker"}}) {
      request.query[parameter] = xml_text(listing.last.body, tag);
      if (request.query[parameter].empty()) request.query.erase(parameter);
    }
    if (request.query == before) {
      listing.last = {.transport_error = "the listing does not say where it goes on"};
      return listing;
    }
  }
}

int64_t seconds_before(const S3Response& response, time_t then) {
  const time_t now = curl_getdate(response.header("date").c_str(), nullptr);
  return now < 0 || then < 0 ? 0 : now - then;
}

}  // namespace tiercel
