#include <gtest/gtest.h>

#include <random>

#include "tiercel/schedule/addresses.h"
#include "tiercel/schedule/memory_profile.h"

namespace tiercel {
namespace {

constexpr int64_t kDuration = 77;

Range random_time(std::mt19937& random) {
  const auto begin = static_cast<int64_t>(random() % kDuration);
  return Range{begin, begin + 1 + static_cast<int64_t>(random() % 30)}.intersect({0, kDuration});
}

TEST(MemoryProfile, AgreesWithCountingEveryMoment) {
  std::mt19937 random(1);
  MemoryProfile profile(kDuration);
  std::vector<int64_t> bytes(kDuration);
  for (int round = 0; round < 300; ++round) {
    const Range added = random_time(random);
    profile.add(added, round);
    for (int64_t time = added.begin; time < added.end; ++time) bytes[time] += round;
    const Range asked = random_time(random);
    ASSERT_EQ(profile.peak(asked),
              *std::max_element(bytes.begin() + asked.begin, bytes.begin() + asked.end));
  }
}

TEST(AddressSpace, FindsTheLowestFreeOffset) {
  std::mt19937 random(2);
  AddressSpace space(kDuration);
  std::vector<std::pair<Range, Range>> taken;
  for (int round = 0; round < 200; ++round) {
    const Range time = random_time(random);
    Range addresses{0, 1 + static_cast<int64_t>(random() % 9)};
    const auto collides = [&](const std::pair<Range, Range>& other) {
      return !other.first.intersect(time).empty() && !other.second.intersect(addresses).empty();
    };
    while (std::ranges::any_of(taken, collides)) addresses = addresses.shifted(1);
    ASSERT_EQ(space.first_fit({&time, 1}, addresses.size()), addresses.begin);
    space.take(time, addresses);
    taken.emplace_back(time, addresses);
  }
}

}  // namespace
}  // namespace tiercel
