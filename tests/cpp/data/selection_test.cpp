#include <numeric>
#include <random>
#include <set>

#include "data/documents.h"
#include "support/expect_error.h"
#include "tiercel/data/packed_part.h"

namespace tiercel {
namespace {

using testing::fails_with;
using testing::NumberedDocuments;
using Ints = std::vector<int32_t>;

struct Chat {
  int64_t context = 0;
  int64_t answer = 0;
};

/// A token file in which each token's id is its index. Each list of chats is a part.
class Chats {
 public:
  explicit Chats(const std::vector<std::vector<Chat>>& parts, const std::vector<double>& weights) {
    TokenFileWriter writer(path());
    int64_t next = 0;
    for (size_t part = 0; part < parts.size(); ++part) {
      for (const auto [context, answer] : parts[part]) {
        Ints ids(context + answer);
        std::iota(ids.begin(), ids.end(), next);
        std::vector<uint8_t> is_target(ids.size(), 1);
        std::fill_n(is_target.begin(), context, 0);
        writer.append(ids, is_target);
        writer.end_document({.whole = true});
        next += context + answer;
      }
      writer.end_part(weights[part]);
    }
    writer.finish();
  }
  explicit Chats(const std::vector<Chat>& chats) : Chats({chats}, {1}) {}
  explicit Chats(Chat chat) : Chats(std::vector{chat}) {}

  std::filesystem::path path() const { return folder_.path() / "tokens"; }

 private:
  testing::TempFolder folder_;
};

/// Every target of the run in its order, having checked each step's count.
Ints targets_of(const std::filesystem::path& path, BatchOptions options, const Warn& warn = {}) {
  options.vocabulary = 1 << 30;
  options.batch_rows = 1;
  const auto batches = open_batches(path, options, warn);
  Ints all;
  for (int64_t step = 0; step < batches->steps(); ++step) {
    Ints ids(options.row_length);
    Ints positions = ids;
    Ints targets = ids;
    batches->fill(step, {0, 1}, {ids, positions, targets});
    std::erase(targets, -1);
    EXPECT_FALSE(targets.empty());
    EXPECT_EQ(batches->count(step).targets, std::ssize(targets));
    all.insert(all.end(), targets.begin(), targets.end());
  }
  return all;
}

Ints sorted(Ints values) {
  std::ranges::sort(values);
  return values;
}

TEST(Chats, AreNeverSplitAndWhatIsCutIsCounted) {
  std::mt19937_64 random(3);
  for (int trial = 0; trial < 30; ++trial) {
    const int64_t row_length = 4 + random() % 20;
    std::vector<Chat> chats{{1, 1}};
    while (chats.size() < 40) chats.push_back({1 + int64_t(random() % 15), int64_t(random() % 9)});
    Ints kept;
    DataCounts expected;
    int64_t begin = 0;
    for (const auto [context, answer] : chats) {
      for (int64_t at = context; at < context + answer; ++at) {
        if (at < row_length) kept.push_back(begin + at);
        expected.lost_targets += at < row_length ? 0 : 1;
      }
      expected.truncated += answer > 0 && context + answer > row_length ? 1 : 0;
      expected.dropped += answer == 0 || context >= row_length ? 1 : 0;
      begin += context + answer;
    }
    const Chats file(chats);
    const BatchOptions options{
        .row_length = row_length, .shuffle = trial % 2 == 0, .allow_truncation = true};
    EXPECT_EQ(sorted(targets_of(file.path(), options)), kept);
    const DataCounts counts = PackedFile(file.path(), options).counts;
    EXPECT_EQ(counts.targets, std::ssize(kept));
    EXPECT_EQ(counts.lost_targets, expected.lost_targets);
    EXPECT_EQ(counts.truncated, expected.truncated);
    EXPECT_EQ(counts.dropped, expected.dropped);
  }
}

TEST(Chats, LosingManyTargetsNeedsConsentAndLosingAllIsRefused) {
  const auto refuses = [](const char* why, const Chats& file, BatchOptions options) {
    return fails_with<UserError>(why, [&] { targets_of(file.path(), options); });
  };
  EXPECT_TRUE(refuses("--allow-truncation", Chats(Chat{2, 8}), {.row_length = 9}));
  EXPECT_TRUE(
      refuses("--seq-len 10", Chats(Chat{8, 2}), {.row_length = 8, .allow_truncation = true}));

  std::string warnings;
  targets_of(Chats(Chat{2, 98}).path(), {.row_length = 99},
             [&](const std::string& message) { warnings += message; });
  EXPECT_NE(warnings.find("loses 1 of 98 target tokens"), std::string::npos);
}

TEST(Chats, SetTheDefaultRowLength) {
  EXPECT_EQ(default_row_length(NumberedDocuments({5000}).path(), 4096), 1024);
  EXPECT_EQ(default_row_length(Chats(Chat{1000, 500}).path(), 4096), 1536);
  EXPECT_EQ(default_row_length(Chats(Chat{1000, 50}).path(), 4096), 1152);
  EXPECT_EQ(default_row_length(Chats(Chat{1000, 500}).path(), 1200), 1200);
}

TEST(Mixing, FollowsTheWeightsAllThroughTheRunAndLeavesNoRecordOut) {
  const Chats file({std::vector<Chat>(10, {3, 1}), std::vector<Chat>(20, {3, 1})}, {3, 1});
  const Ints targets = targets_of(file.path(), {.row_length = 4});
  ASSERT_EQ(targets.size(), 80U);
  EXPECT_EQ(std::set(targets.begin(), targets.end()).size(), 30U);
  for (auto first = targets.begin(); first != targets.end(); first += 4) {
    EXPECT_EQ(std::count_if(first, first + 4, [](int32_t id) { return id < 40; }), 3);
  }
  EXPECT_EQ(targets_of(file.path(), one_pass({.row_length = 4}, Side::training)).size(), 30U);
}

TEST(Holdout, SidesShareNoRecordAndDependOnTheSeedAlone) {
  const Chats file(std::vector<Chat>(200, {3, 1}));
  const BatchOptions options{.row_length = 16, .seed = 5, .holdout = 0.1};
  const Ints held_out = targets_of(file.path(), one_pass(options, Side::held_out));
  EXPECT_EQ(held_out.size(), 20U);
  Ints both = targets_of(file.path(), options);
  both.insert(both.end(), held_out.begin(), held_out.end());
  EXPECT_EQ(sorted(both), sorted(targets_of(file.path(), {.row_length = 16})));

  BatchOptions other{.row_length = 7, .seed = 5, .holdout = 0.1, .side = Side::held_out};
  EXPECT_EQ(sorted(targets_of(file.path(), other)), held_out);
  other.seed = 6;
  EXPECT_NE(sorted(targets_of(file.path(), other)), held_out);
}

TEST(Holdout, KeepsTheExamplesOfARecordTogether) {
  const testing::TempFolder folder;
  const std::filesystem::path path = folder.path() / "tokens";
  TokenFileWriter writer(path);
  // All on one line, as in a JSON array. Record r has r + 1 examples, whose target is r.
  for (int32_t record = 0; record < 8; ++record) {
    for (int32_t example = 0; example <= record; ++example) {
      writer.append(Ints{0, record});
      writer.end_document({.line = 1, .whole = true, .continues_record = example > 0});
    }
  }
  writer.finish();
  TokenFile(path).verify({});
  EXPECT_EQ(PackedFile(path, {.row_length = 8}).counts.records, 8);
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const BatchOptions options{.row_length = 8, .seed = seed, .holdout = 0.25};
    const Ints held_out = targets_of(path, one_pass(options, Side::held_out));
    const Ints trained = targets_of(path, options);
    const std::set records(held_out.begin(), held_out.end());
    EXPECT_EQ(records.size(), 2U);
    EXPECT_EQ(held_out.size() + trained.size(), 36U);
    for (const int32_t record : trained) EXPECT_FALSE(records.contains(record));
  }
}

TEST(Holdout, TakesTheEndOfALongText) {
  const NumberedDocuments text({1000});
  const BatchOptions options{.row_length = 50, .holdout = 0.2};
  EXPECT_EQ(sorted(targets_of(text.path(), options)).back(), 799);
  EXPECT_EQ(targets_of(text.path(), one_pass(options, Side::held_out)).front(), 801);
}

TEST(Holdout, RefusesAnEmptySide) {
  const BatchOptions options{.row_length = 8, .holdout = 0.5, .side = Side::held_out};
  EXPECT_TRUE(fails_with<UserError>("--eval-data", [&] {
    targets_of(Chats(Chat{2, 2}).path(), options);
  }));
}

}  // namespace
}  // namespace tiercel
