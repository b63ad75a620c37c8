#include <cstdlib>

#include "store/fixtures.h"
#include "tiercel/store/lease.h"
#include "tiercel/store/s3/bucket.h"

namespace tiercel::testing {
namespace {

using Method = S3Request::Method;

/// Runs against the server of scripts/with-s3-server, under a prefix of its own.
class S3Path : public StoreTest {
 protected:
  void SetUp() override {
    const char* const bucket = std::getenv("TIERCEL_TEST_S3");
    if (bucket == nullptr) GTEST_SKIP() << "no S3 server: run this under scripts/with-s3-server";
    ASSERT_TRUE(std::string(std::getenv("AWS_ENDPOINT_URL")).starts_with("http://127.0.0.1:"));
    prefix_ = root_.path().filename();
    location_ = fmt::format("{}/{}", bucket, prefix_);
    client_ = S3Client::open(connect_to_bucket(bucket + std::size("s3:/")));
  }

  std::vector<std::string> listed(const std::string& tag) {
    const S3Response listing = client_->run({.query = {{"list-type", "2"}, {"prefix", prefix_}}});
    EXPECT_TRUE(listing.ok()) << listing.problem();
    const std::vector<std::string_view> values = xml_elements(listing.body, tag);
    return {values.begin(), values.end()};
  }
  void plant(const std::string& name, std::string_view content) {
    ASSERT_TRUE(client_
                    ->run({.method = Method::kPut,
                           .key = prefix_ + "/" + name,
                           .upload = std::as_bytes(std::span(content))})
                    .ok());
  }

  std::string prefix_;
  std::string location_;
  std::unique_ptr<S3Client> client_;
};

TEST_F(S3Path, ReturnsWhatWasWrittenAndLeavesNothing) {
  open({location_, folder("a,rate=100MB/s")});
  store_->probe(Pages(2 * kMiB).span());
  exercise(1, 5, 5 * kMiB);
  EXPECT_GT(store_->paths()[0].bytes_read, 0);
  store_.reset();
  EXPECT_TRUE(listed("Key").empty());
  EXPECT_TRUE(warnings_.empty());
}

TEST_F(S3Path, OverwritesItsObjectsFromStepToStep) {
  open({location_});
  for (int step = 0; step < 4; ++step) put(0, 5 * kMiB, step);
  EXPECT_TRUE(holds(0, 5 * kMiB, 3));
  EXPECT_EQ(listed("Key").size(), 3);  // Two pieces and the lease.
}

TEST_F(S3Path, TakesAnyCharactersInAPrefix) {
  open({location_ + "//a b+c&d=é%20?#<*>'\"~,x/./"});
  put(0, kPageBytes, 1);
  EXPECT_TRUE(holds(0, kPageBytes, 1));
  EXPECT_EQ(listed("Key").size(), 2);
  store_.reset();
  EXPECT_TRUE(listed("Key").empty());
}

TEST_F(S3Path, ReportsAnObjectThatWasChangedOrDeleted) {
  open({location_});
  put(0, kPageBytes, 1);
  const std::string key = listed("Key").back();
  const auto fails_after = [&](const S3Request& request, const std::string& cause) {
    EXPECT_TRUE(client_->run(request).ok());
    return fails_with<RunError>(location_ + ": " + cause, [&] { holds(0, kPageBytes, 1); });
  };
  const Pages other = noise(2 * kPageBytes, 2);
  const auto upload = [&](size_t bytes) {
    return S3Request{.method = Method::kPut, .key = key, .upload = other.span().first(bytes)};
  };
  EXPECT_TRUE(fails_after(upload(kPageBytes), "its checksum is wrong"));
  EXPECT_TRUE(fails_after(upload(100), "the object was cut short"));
  EXPECT_TRUE(fails_after(upload(2 * kPageBytes), "the answer is longer"));
  EXPECT_TRUE(fails_after({.method = Method::kDelete, .key = key}, "the server answered 404"));
}

TEST_F(S3Path, RemovesWhatDeadRunsLeftAndNothingElse) {
  const std::string dead = new_scratch_name();
  plant(dead + "/lease", lease_of_ended_process());
  for (int number = 0; number < 40; ++number) plant(fmt::format("{}/piece-{}", dead, number), "x");
  plant(dead + "/piece-of-cake", "kept");
  plant("tiercel-scratch-notes/lease", lease_of_ended_process());
  plant(new_scratch_name() + "/lease", own_lease());
  plant(new_scratch_name() + "/lease", kLeaseOfAnotherHost);
  plant(new_scratch_name() + "/piece-0", "too young to be called lost");
  open({location_});
  store_.reset();
  EXPECT_EQ(listed("Key").size(), 5);
}

TEST_F(S3Path, NamesAMissingBucket) {
  EXPECT_TRUE(fails_with<UserError>("NoSuchBucket. Create the bucket",
                                    [&] { open({"s3://no-such-bucket/x"}); }));
}

TEST_F(S3Path, RefusesAWrongSecret) {
  if (std::string(std::getenv("TIERCEL_TEST_S3_SERVER")) != "minio") {
    GTEST_SKIP() << "this server checks no signatures";
  }
  const ScopedVariables wrong(ScopedVariables::Values{{"AWS_SECRET_ACCESS_KEY", "not-the-secret"}});
  EXPECT_TRUE(fails_with<UserError>("SignatureDoesNotMatch. Check the credentials",
                                    [&] { open({location_}); }));
}

/// In a bucket of its own, whose versioning is "Enabled" or "Suspended".
class S3Versions : public S3Path, public ::testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    S3Path::SetUp();
    if (IsSkipped() || HasFailure()) return;
    if (std::string(std::getenv("TIERCEL_TEST_S3_SERVER")) != "minio") {
      GTEST_SKIP() << "this server has neither suspended versioning nor a limit on keys";
    }
    bucket_ = new_scratch_name();
    prefix_ = "a&b";  // Listings escape it in their markers.
    location_ = fmt::format("s3://{}/{}", bucket_, prefix_);
    client_ = S3Client::open(connect_to_bucket(bucket_));
    ASSERT_TRUE(client_->run({.method = Method::kPut}).ok());
    set_versioning(GetParam());
  }

  void set_versioning(const std::string& status) {
    const std::string xml = fmt::format(
        "<VersioningConfiguration><Status>{}</Status></VersioningConfiguration>", status);
    ASSERT_TRUE(client_
                    ->run({.method = Method::kPut,
                           .query = {{"versioning", ""}},
                           .upload = std::as_bytes(std::span(xml))})
                    .ok());
  }
  /// Versions and delete markers.
  size_t stored() {
    const S3Response listing = client_->run({.query = {{"versions", ""}}});
    EXPECT_TRUE(listing.ok()) << listing.problem();
    return xml_elements(listing.body, "Key").size();
  }

  std::string bucket_;
};

TEST_P(S3Versions, DoNotPileUpDuringARunOrAfterIt) {
  open({location_});
  put(1, 2 * kMiB, 1);
  store_->discard(1);
  store_->probe(Pages(kPageBytes).span());  // Gives up the spare object.
  for (int step = 0; step < 6; ++step) {
    if (step == 3) set_versioning(GetParam() == "Enabled" ? "Suspended" : "Enabled");
    put(0, kPageBytes, step);
    ASSERT_TRUE(comes_true([&] { return stored() == 2; })) << step;  // A piece and the lease.
    EXPECT_TRUE(holds(0, kPageBytes, step));
  }
  store_.reset();
  EXPECT_EQ(stored(), 0);
  EXPECT_TRUE(warnings_.empty());
}

TEST_P(S3Versions, OfADeadRunAreRemovedOverSeveralPages) {
  const std::string dead = new_scratch_name();
  set_versioning("Enabled");
  for (int version = 0; version < 2; ++version) plant(dead + "/lease", lease_of_ended_process());
  for (int number = 0; number < (GetParam() == "Enabled" ? 1010 : 10); ++number) {
    plant(fmt::format("{}/piece-{}", dead, number / 3), "x");
  }
  set_versioning(GetParam());
  client_->run({.method = Method::kDelete, .key = prefix_ + "/" + dead + "/piece-1"});
  plant(dead + "/notes", "kept");
  open({location_});
  store_.reset();
  EXPECT_EQ(stored(), 1);
}

TEST_P(S3Versions, ThatFailedUploadsLeftAreSweptUp) {
  Bucket bucket(connect_to_bucket(bucket_), {});
  const auto put_object = [&](const std::string& name, std::string_view content) {
    return future_response([&](S3Done done) {
             bucket.put(prefix_ + "/" + name, std::as_bytes(std::span(content)), {},
                        std::move(done));
           })
        .get()
        .ok();
  };
  // As a run does at its start.
  EXPECT_TRUE(put_object("first", "x"));
  EXPECT_TRUE(
      future_response([&](S3Done done) { bucket.remove(prefix_ + "/first", std::move(done)); })
          .get()
          .ok());
  bucket.look_for_marker(prefix_ + "/first");
  // As if the answers to these had been lost.
  plant("live", "old");
  plant("given-up", "old");
  EXPECT_TRUE(put_object("live", "new"));
  EXPECT_FALSE(put_object(std::string(2000, 'x'), "has too long a key"));
  EXPECT_TRUE(bucket.sweep(prefix_ + "/", [](const Listed&) { return true; }).ok());
  EXPECT_EQ(stored(), 1);
  EXPECT_EQ(client_->run({.key = prefix_ + "/live"}).body, "new");
}

INSTANTIATE_TEST_SUITE_P(S3Path, S3Versions, ::testing::Values("Enabled", "Suspended"));

}  // namespace
}  // namespace tiercel::testing
