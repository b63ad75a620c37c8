#include "tiercel/backend/tuning_file.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <future>
#include <sstream>

#include "support/temp_folder.h"

namespace tiercel::testing {
namespace {

class TuningFileTest : public ::testing::Test {
 protected:
  std::filesystem::path file() const {
    std::filesystem::path path = std::filesystem::directory_iterator(folder_.path())->path();
    return path.extension() == ".lock" ? path.replace_extension() : path;
  }
  std::string text() const { return (std::ostringstream() << std::ifstream(file()).rdbuf()).str(); }
  void overwrite(const std::string& text) const { std::ofstream(file()) << text; }

  static std::optional<size_t> choose_in(const std::filesystem::path& folder, size_t measured,
                                         const std::string& machine = "machine") {
    constexpr std::array<std::string_view, 3> kNames{"first", "second", "third"};
    return TuningFile(folder, machine).choose("bf16 nt 8 7 5", kNames, [&] { return measured; });
  }
  std::optional<size_t> choose(size_t measured) const {
    return choose_in(folder_.path(), measured);
  }

  TempFolder folder_;
};

TEST_F(TuningFileTest, TheFirstChoiceStandsForItsMachineAlone) {
  EXPECT_EQ(choose(1), 1U);
  EXPECT_EQ(text(), "# machine\nbf16 nt 8 7 5 second\n");
  overwrite(text() + "bf16 nt 8 7 5 first\n");
  EXPECT_EQ(choose(0), 1U);
  EXPECT_EQ(choose_in(folder_.path(), 0, "another"), 0U);
}

TEST_F(TuningFileTest, RacingRunsAgree) {
  auto racing = std::async(std::launch::async, [&] { return choose(1); });
  const std::optional<size_t> chosen = choose(2);
  EXPECT_EQ(racing.get(), chosen);
  EXPECT_EQ(std::ranges::count(text(), '\n'), 2);
}

TEST_F(TuningFileTest, AnUnusableFolderKeepsNoChoice) {
  std::ofstream(folder_.path() / "file") << "not a folder";
  EXPECT_EQ(choose_in(folder_.path() / "file", 1), std::nullopt);
}

TEST_F(TuningFileTest, ADamagedFileIsMendedOnce) {
  choose(0);
  for (const std::string& damage : {std::string(100, '\0'), std::string("#\nbf16 nt 8 7 5 first"),
                                    std::string("#\nbf16 nt 8 7 5 fastest\n"), std::string()}) {
    overwrite(damage);
    EXPECT_EQ(choose(2), 2U);
    EXPECT_EQ(choose(1), 2U);
  }
  overwrite(std::string(2 << 20, 'x'));
  EXPECT_EQ(choose(2), std::nullopt);
}

}  // namespace
}  // namespace tiercel::testing
