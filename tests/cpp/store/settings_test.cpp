#include "tiercel/store/s3/settings.h"

#include "store/fixtures.h"
#include "tiercel/store/path_spec.h"

namespace tiercel::testing {
namespace {

TEST(PathSpec, ReadsOptionsInAnyOrderAndKeepsOtherCommas) {
  const PathSpec spec = parse_path_spec("/mnt/a,b, size=100GB,rate=200MB/s");
  EXPECT_EQ(spec.location, "/mnt/a,b");
  EXPECT_EQ(spec.bytes_per_second, 200'000'000);
  EXPECT_EQ(spec.size_bytes, 100'000'000'000);
  EXPECT_EQ(parse_path_spec("s3://bucket,rate=1MiB").location, "s3://bucket");
  for (const char* folder : {"plain", "lr=1,batch=8/scratch", "model,size=7b/"}) {
    EXPECT_EQ(parse_path_spec(folder).location, folder);
  }
}

TEST(PathSpec, RefusesMistakes) {
  const std::map<std::string, std::string> mistakes = {
      {"", "empty"},
      {",rate=1MB/s", "empty"},
      {"a,rat=1MB/s", "no option 'rat'"},
      {"a,rate=fast", "not a size"},
      {"a,rate=0", "not a size"},
      {"a,size", "not a size"},
      {"a,size=1GB,size=2GB", "twice"},
      {"gs://bucket", "gs:// is not supported"},
      {"s3://", "not a bucket's name"},
      {"s3://a b/c", "not a bucket's name"},
      {"s3://key:se/cret@bucket/c", "takes no credentials"}};
  for (const auto& mistake : mistakes) {
    EXPECT_TRUE(fails_with<UserError>(mistake.second, [&] { parse_path_spec(mistake.first); }))
        << mistake.first;
  }
}

/// Settings are only worked out here: nothing is sent anywhere.
S3Settings settings_with(ScopedVariables::Values variables, const std::string& bucket = "bucket") {
  variables.insert({{"AWS_ACCESS_KEY_ID", "id"}, {"AWS_SECRET_ACCESS_KEY", "secret"}});
  for (const char* name : {"AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION",
                           "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"}) {
    variables.emplace(name, "");
  }
  const ScopedVariables scope(variables);
  return connect_to_bucket(bucket);
}

TEST(Settings, BuildAmazonsUrlWithoutAnEndpoint) {
  EXPECT_EQ(settings_with({}).bucket_url, "https://bucket.s3.us-east-1.amazonaws.com");
  EXPECT_EQ(settings_with({{"AWS_DEFAULT_REGION", "cn-north-1"}}, "a.b").bucket_url,
            "https://s3.cn-north-1.amazonaws.com.cn/a.b");
}

TEST(Settings, PreferTheS3EndpointAndDropItsPassword) {
  EXPECT_EQ(settings_with({{"AWS_ENDPOINT_URL", "http://other"},
                           {"AWS_ENDPOINT_URL_S3", "https://me:p@ss@host:9000/base/"}})
                .bucket_url,
            "https://host:9000/base/bucket");
}

TEST(Settings, RefuseMistakes) {
  const auto refused = [&](const char* name, const char* value, const char* fragment) {
    return fails_with<UserError>(fragment, [&] { settings_with({{name, value}}); });
  };
  EXPECT_TRUE(refused("AWS_SECRET_ACCESS_KEY", "", "no S3 credentials"));
  EXPECT_TRUE(refused("AWS_ENDPOINT_URL", "host:9000", "not a URL"));
  EXPECT_TRUE(refused("AWS_ENDPOINT_URL", "http://me:pa/ss@host", "not a URL"));
  EXPECT_TRUE(refused("AWS_REGION", "elsewhere.org/", "not a name"));
  EXPECT_TRUE(refused("AWS_SESSION_TOKEN", "two\nlines", "line break"));
}

}  // namespace
}  // namespace tiercel::testing
