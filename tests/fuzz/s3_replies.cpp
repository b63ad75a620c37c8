#include <cstdlib>

#include "input.h"
#include "tiercel/store/s3/scratch_prefix.h"

// An input is the replies that a run gets while it opens and removes its scratch, each ended by a
// form feed: a status, lines of headers, an empty line, and a body. libcurl, which parses the HTTP
// around them, is left out, so nothing is sent anywhere.

namespace tiercel {
namespace {

std::string_view unread;

std::string_view take_until(std::string_view& text, char end) {
  const std::string_view part = text.substr(0, text.find(end));
  text.remove_prefix(std::min(text.size(), part.size() + 1));
  return part;
}

class ScriptedClient final : public S3Client {
 public:
  void start(S3Request /*request*/, Done done) override {
    std::string_view reply = take_until(unread, '\f');
    S3Response response{.status =
                            std::strtol(std::string(reply.substr(0, 3)).c_str(), nullptr, 10)};
    take_until(reply, '\n');
    for (auto line = take_until(reply, '\n'); !line.empty(); line = take_until(reply, '\n')) {
      const std::string name(take_until(line, ':'));
      response.headers[name] = line;
    }
    response.body = reply;
    done(std::move(response));
  }
  void cancel() override {}
};

}  // namespace

std::unique_ptr<S3Client> S3Client::open(S3Settings /*settings*/) {
  return std::make_unique<ScriptedClient>();
}

S3Response S3Client::await(std::future<S3Response> response) { return response.get(); }

void testing::parse(std::string_view input) {
  static const bool kHasSettings = [] {
    clearenv();
    return setenv("AWS_ACCESS_KEY_ID", "id", 1) == 0 &&
           setenv("AWS_SECRET_ACCESS_KEY", "secret", 1) == 0;
  }();
  TIERCEL_ASSERT(kHasSettings);
  unread = input;
  const ScratchPrefix scratch("s3://bucket/prefix", [](const std::string& /*message*/) {}, {});
}

}  // namespace tiercel
