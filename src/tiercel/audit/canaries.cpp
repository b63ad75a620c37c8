#include "tiercel/audit/canaries.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "tiercel/core/error.h"
#include "tiercel/core/json_object.h"

namespace tiercel {
namespace {

constexpr int64_t kCanariesVersion = 1;
constexpr const char* kCanariesFormat = "tiercel-canaries";

std::vector<int32_t> read_ids(const JsonObject& object, const std::string& key) {
  const std::vector<int64_t> ids = object.sizes(key);
  if (ids.empty() || std::ranges::max(ids) > std::numeric_limits<int32_t>::max()) {
    object.refuse(key, "but must be a list of token ids.");
  }
  return {ids.begin(), ids.end()};
}

bool is_secret(const std::string& text) {
  return std::ssize(text) == kSecretDigits &&
         text.find_first_not_of("0123456789") == std::string::npos;
}

}  // namespace

std::vector<int32_t> CanaryFormat::spell(const std::string& secret) const {
  std::vector<int32_t> ids = prefix;
  for (const char digit : secret) {
    ids.insert(ids.end(), digits.at(digit - '0').begin(), digits.at(digit - '0').end());
  }
  return ids;
}

void CanaryFormat::require_room(int64_t row_length, int64_t more_tokens) const {
  int64_t widest = 0;
  for (const std::vector<int32_t>& ids : digits) widest = std::max(widest, std::ssize(ids));
  const int64_t longest = std::ssize(prefix) + kSecretDigits * widest + more_tokens;
  if (longest <= row_length) return;
  throw UserError("a canary takes up to {} tokens, and a row has {}. Give --seq-len {} or more.",
                  longest, row_length, longest);
}

Canaries Canaries::read(const std::filesystem::path& file) {
  const JsonObject stored = JsonObject::read(file);
  if (stored.text("format", "") != kCanariesFormat) {
    throw UserError(
        "{} is no list of canaries. Give --canary-file one that `tiercel train` wrote, or move "
        "this one away.",
        file.string());
  }
  if (stored.integer("version", 0, std::numeric_limits<int32_t>::max()) != kCanariesVersion) {
    stored.refuse("version", "which this Tiercel does not read. Use the one that wrote it.");
  }
  Canaries canaries{.format = {stored.text("tokenizer"), read_ids(stored, "prefix")},
                    .decoys = stored.texts("decoys"),
                    .split = HeldOutSplit::read(stored)};
  for (size_t digit = 0; digit < canaries.format.digits.size(); ++digit) {
    canaries.format.digits.at(digit) = read_ids(stored.object("digits"), std::to_string(digit));
  }
  const std::string rule = fmt::format("but must hold secrets of {} digits.", kSecretDigits);
  const JsonObject repeats = stored.object("repeats");
  const std::vector<std::string> secrets = repeats.keys();
  if (secrets.empty() || !std::ranges::all_of(secrets, is_secret)) stored.refuse("repeats", rule);
  if (canaries.decoys.empty() || !std::ranges::all_of(canaries.decoys, is_secret)) {
    stored.refuse("decoys", rule);
  }
  for (const std::string& secret : secrets) {
    canaries.repeats[secret] = repeats.integer(secret, 1, kMostCanaryRepeats);
  }
  return canaries;
}

std::string Canaries::json() const {
  nlohmann::json stored{
      {"format", kCanariesFormat}, {"version", kCanariesVersion}, {"tokenizer", format.tokenizer},
      {"prefix", format.prefix},   {"repeats", repeats},          {"decoys", decoys}};
  for (size_t digit = 0; digit < format.digits.size(); ++digit) {
    stored["digits"][std::to_string(digit)] = format.digits.at(digit);
  }
  if (split) stored.update({{"seed", split->seed}, {"holdout", split->holdout}});
  return stored.dump(2) + '\n';
}

void Canaries::write_candidates(const std::filesystem::path& tokens) const {
  TokenFileWriter writer(tokens);
  const auto write = [&](const std::string& secret) {
    const std::vector<int32_t> ids = format.spell(secret);
    std::vector<uint8_t> is_target(format.prefix.size(), 0);
    is_target.resize(ids.size(), 1);
    writer.append(ids, is_target);
    writer.end_document();
  };
  for (const auto& [secret, count] : repeats) write(secret);
  for (const std::string& decoy : decoys) write(decoy);
  writer.finish();
}

}  // namespace tiercel
