#include <arpa/inet.h>
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "store/fixtures.h"
#include "tiercel/core/interruption.h"
#include "tiercel/store/s3/scratch_prefix.h"

namespace tiercel {
namespace {

constexpr Patience kQuick{.attempts = 4, .first_wait_seconds = 0.001, .stall_seconds = 1};
constexpr const char* kSilence = "silence";

std::string answer(int status, const std::string& body, const std::string& header = "A: b") {
  return fmt::format("HTTP/1.1 {} X\r\nConnection: close\r\n{}\r\nContent-Length: {}\r\n\r\n{}",
                     status, header, body.size(), body);
}

std::string page(const std::string& content = "") {
  return answer(200, "<ListBucketResult>" + content + "</ListBucketResult>\n");
}

/// A server on loopback that gives each connection the next of its answers.
class ScriptedServer {
 public:
  explicit ScriptedServer(std::vector<std::string> answers) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    TIERCEL_ASSERT(bind(listener_, generic, length) == 0 && listen(listener_, 8) == 0);
    getsockname(listener_, generic, &length);
    setenv("no_proxy", "127.0.0.1", 1);
    thread_ = std::thread([this, answers = std::move(answers)] {
      for (const std::string& text : answers) serve(text);
    });
    endpoint = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
    client = S3Client::open(
        {.bucket_url = endpoint + "/bucket", .region = "eu-west-1", .keyring = keyring});
  }
  ~ScriptedServer() {
    stop();
    close(listener_);
  }

  /// Returns the requests that came.
  const std::vector<std::string>& stop() {
    client.reset();
    shutdown(listener_, SHUT_RDWR);
    if (thread_.joinable()) thread_.join();
    return requests_;
  }

  /// Opens and closes a run's scratch there.
  void visit() const {
    const testing::ScopedVariables variables({{"AWS_ENDPOINT_URL_S3", endpoint},
                                              {"AWS_REGION", "us-east-1"},
                                              {"AWS_ACCESS_KEY_ID", "KEYID"},
                                              {"AWS_SECRET_ACCESS_KEY", "SECRET"}});
    const ScratchPrefix scratch(
        "s3://bucket", [](const std::string& text) { FAIL() << text; }, kQuick);
  }

  std::string endpoint;
  std::shared_ptr<S3Keyring> keyring =
      std::make_shared<S3Keyring>(S3Credentials{"KEYID", "SECRET", "TOKEN"});
  std::unique_ptr<S3Client> client;

 private:
  void serve(const std::string& text) {
    const int connection = accept(listener_, nullptr, nullptr);
    if (connection < 0) return;
    std::string& request = requests_.emplace_back();
    for (char letter = 0; recv(connection, &letter, 1, 0) == 1;) {
      request += letter;
      if (request.ends_with("\r\n\r\n") && text != kSilence) break;
    }
    send(connection, text.data(), text.size(), MSG_NOSIGNAL);
    // Closing with an upload unread would reset the connection.
    shutdown(connection, SHUT_WR);
    for (char letter = 0; recv(connection, &letter, 1, 0) == 1;) continue;
    close(connection);
  }

  const int listener_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::vector<std::string> requests_;
  std::thread thread_;
};

TEST(S3Client, RetriesThrottlingAndBrokenAnswers) {
  const std::string whole = answer(200, "data");
  ScriptedServer server(
      {answer(503, "<Code>SlowDown</Code>"), "", whole.substr(0, whole.size() - 2), whole});
  std::string content(4, ' ');
  const S3Response response = server.client->run(
      {.key = "k", .download = std::as_writable_bytes(std::span(content)), .patience = kQuick});
  EXPECT_EQ(response.attempts, 4);
  EXPECT_TRUE(response.ok());
  EXPECT_EQ(content, "data");
}

TEST(S3Client, GivesUpAfterItsAttempts) {
  ScriptedServer server(std::vector(5, answer(500, "<Code>InternalError</Code>")));
  EXPECT_EQ(server.client->run({.key = "k", .patience = kQuick}).problem(),
            "the server answered 500 InternalError (tried 4 times)");
}

TEST(S3Client, GivesAThrottledRequestTwiceTheAttempts) {
  ScriptedServer server(std::vector(9, answer(503, "<Code>SlowDown</Code>")));
  EXPECT_EQ(server.client->run({.key = "k", .patience = kQuick}).attempts, 8);
}

TEST(S3Client, NeitherRetriesARefusalNorRepeatsItsText) {
  ScriptedServer server({answer(403, "<Code>InvalidAccessKeyId</Code><Message>KEYID</Message>")});
  EXPECT_EQ(server.client->run({.key = "k", .patience = kQuick}).problem(),
            "the server answered 403 InvalidAccessKeyId");
}

TEST(S3Client, AbandonsAStalledAttempt) {
  ScriptedServer server({kSilence, answer(200, "late")});
  EXPECT_EQ(server.client->run({.key = "k", .patience = kQuick}).body, "late");
}

TEST(S3Client, CancelsARequestThatWouldGoOnForEver) {
  ScriptedServer server({answer(503, "")});
  auto response = server.client->launch({.patience = {.attempts = 1000, .first_wait_seconds = 9}});
  server.client->cancel();
  EXPECT_FALSE(response.get().ok());
}

TEST(S3Client, SignsTheSessionTokenAndTakesNewCredentials) {
  ScriptedServer server({answer(200, ""), answer(200, "")});
  server.client->run({.key = "a b/c", .query = {{"z", "1/2"}, {"a", "+"}}, .patience = kQuick});
  server.keyring->renew({"NEWKEY", "SECRET", ""});
  server.client->run({.key = "k", .patience = kQuick});
  const std::vector<std::string>& requests = server.stop();
  for (const char* part : {"GET /bucket/a%20b/c?a=%2B&z=1%2F2 ", "Credential=KEYID/",
                           "/eu-west-1/s3/", ";x-amz-security-token", "token: TOKEN\r\n"}) {
    EXPECT_NE(requests.at(0).find(part), std::string::npos) << part;
  }
  EXPECT_EQ(requests.at(0).find("SECRET"), std::string::npos);
  EXPECT_NE(requests.at(1).find("Credential=NEWKEY/"), std::string::npos);
}

TEST(S3Client, RetriesWhatTheApiCallsPassing) {
  const std::vector<std::pair<int, std::string>> errors = {
      {200, "InternalError"},        {400, "RequestTimeout"},   {400, "IncompleteBody"},
      {403, "RequestTimeTooSkewed"}, {409, "OperationAborted"}, {429, "TooManyRequests"}};
  for (const auto& [status, code] : errors) {
    ScriptedServer server(
        {answer(status, "<Error><Code>" + code + "</Code></Error>"), answer(200, "ok")});
    EXPECT_EQ(server.client->run({.key = "k", .patience = kQuick}).body, "ok") << code;
  }
}

TEST(S3Client, AsksForOtherCredentialsWhenAcceptedOnesAreRefused) {
  ScriptedServer server({answer(400, "<Code>ExpiredToken</Code>"), answer(200, "ok")});
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK), 0);
  server.keyring->report_refusals_to(ends[1]);
  server.keyring->mark_accepted();
  EXPECT_EQ(server.client->run({.key = "k", .patience = kQuick}).body, "ok");
  std::array<char, 8> reports{};
  EXPECT_EQ(read(ends[0], reports.data(), reports.size()), 1);
  close(ends[0]);
}

TEST(S3Client, LetsAWaitBeInterrupted) {
  ScriptedServer server({kSilence});
  const InterruptionScope scope([] { throw RunError("interrupted"); });
  EXPECT_THROW(server.client->run({.key = "k", .patience = {.stall_seconds = 3600}}), RunError);
}

TEST(S3Listing, FollowsPagesAndRepeatsOneThatIsCutShort) {
  ScriptedServer server(
      {page("<IsTruncated>true</IsTruncated><Contents><Key>p/a&amp;b</Key></Contents>"
            "<NextContinuationToken>x&#38;&#x3c;y</NextContinuationToken>"),
       answer(200, "<ListBucketResult><IsTruncated>false</IsTruncated>"),
       page("<IsTruncated>false</IsTruncated><CommonPrefixes><Prefix>p/c/</Prefix></"
            "CommonPrefixes>"),
       page("<IsTruncated>true</IsTruncated>")});
  const ListingQuery query{
      .prefix = "p/", .is_wanted = [](const Listed&) { return true; }, .patience = kQuick};
  const Listing listing = list_objects(*server.client, query);
  ASSERT_EQ(listing.entries.size(), 2);
  EXPECT_EQ(listing.entries[0].name, "a&b");
  EXPECT_EQ(listing.entries[1].name, "c");
  EXPECT_FALSE(list_objects(*server.client, query).last.ok());
  EXPECT_NE(server.stop().at(2).find("?continuation-token=x%26%3Cy&"), std::string::npos);
}

TEST(S3Scratch, FollowsABucketToItsRegion) {
  const std::string done = answer(200, "");
  ScriptedServer server(
      {answer(301, "<Code>PermanentRedirect</Code>", "x-amz-bucket-region: eu-north-1"), done, done,
       done, page(), page(), done, page(), page()});
  server.visit();
  EXPECT_NE(server.stop().at(1).find("/eu-north-1/s3/"), std::string::npos);
}

TEST(S3Scratch, TakesAStoreThatNamesVersionsAndHasNone) {
  const std::string stored = answer(200, "", "x-amz-version-id: 7");
  ScriptedServer server({stored, answer(200, ""), answer(501, "<Code>NotImplemented</Code>"),
                         page(), page(), page(), stored, page(), page()});
  server.visit();
  EXPECT_NE(server.stop().at(8).find("list-type=2"), std::string::npos);
}

}  // namespace
}  // namespace tiercel
