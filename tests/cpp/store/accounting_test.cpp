#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "tiercel/store/file/extents.h"
#include "tiercel/store/s3/objects.h"
#include "tiercel/store/tier/placement.h"
#include "tiercel/store/tier/rates.h"

namespace tiercel {
namespace {

constexpr int64_t kLimit = 1000;

Place take_any(std::vector<Place>& places, std::mt19937& random) {
  std::swap(places[random() % places.size()], places.back());
  const Place place = places.back();
  places.pop_back();
  return place;
}

TEST(Extents, NeverOverlapAndGiveOutEveryByteWithinTheLimit) {
  std::mt19937 random(1);
  Extents extents;
  std::vector<Place> places;
  std::vector<int> owners(kLimit);
  const auto count = [&](Place place, int change) {
    for (int64_t i = 0; i < place.bytes; ++i) ASSERT_LE(owners.at(place.address + i) += change, 1);
  };
  for (int round = 0; round < 5000; ++round) {
    if (random() % 5 < 2 && !places.empty()) {
      const Place place = take_any(places, random);
      count(place, -1);
      extents.release(place);
    } else if (const Place place = extents.allocate(1 + random() % 40, kLimit); place.bytes > 0) {
      count(place, 1);
      places.push_back(place);
    } else {
      ASSERT_EQ(std::accumulate(owners.begin(), owners.end(), 0), kLimit);
    }
  }
  for (const Place place : places) extents.release(place);
  EXPECT_EQ(extents.end(), 0);
}

TEST(Extents, StayCloseToWhatIsHeldWhileSizesWander) {
  std::mt19937 random(2);
  Extents extents;
  std::vector<Place> places(500);
  for (int step = 0; step < 200; ++step) {
    for (Place& place : places) {
      if (place.bytes > 0) extents.release(place);
      place = extents.allocate(std::min<int64_t>(32, 4 + random() % 60), INT32_MAX);
    }
  }
  int64_t held = 0;
  for (const Place place : places) held += place.bytes;
  EXPECT_LT(extents.end(), held * 9 / 8);
}

TEST(Objects, KeepTheBucketWithinTheLimit) {
  std::mt19937 random(3);
  Objects objects;
  std::vector<Place> places;
  std::map<int64_t, int64_t> bucket;
  for (int round = 0; round < 5000; ++round) {
    const int64_t largest = round / 500 % 2 == 0 ? 4 : 100;
    if (random() % 5 < 2 && !places.empty()) {
      objects.release(take_any(places, random));
    } else if (const Place place = objects.allocate(1 + random() % largest, kLimit);
               place.bytes > 0) {
      for (const Place other : places) ASSERT_NE(other.address, place.address);
      bucket[place.address] = place.bytes;
      places.push_back(place);
    }
    for (const int64_t number : objects.take_unwanted()) ASSERT_EQ(bucket.erase(number), 1);
    int64_t stored = 0;
    for (const auto& [number, bytes] : bucket) stored += bytes;
    ASSERT_LE(stored, kLimit);
  }
}

TEST(Objects, DeleteARetiredObjectInsteadOfUsingItAgain) {
  Objects objects;
  const Place place = objects.allocate(10, kLimit);
  objects.retire(place.address);
  objects.release(place);
  EXPECT_EQ(objects.take_unwanted(), std::vector{place.address});
  EXPECT_NE(objects.allocate(10, kLimit).address, place.address);
}

TEST(Divide, GivesWhatALimitCutsOffToTheOthers) {
  EXPECT_EQ(divide(100, std::vector{6.0, 3.0, 0.0, 1.0}, std::vector{20.0, 99.0, 99.0, 99.0}),
            (std::vector{20.0, 60.0, 0.0, 20.0}));
}

TEST(Pacer, KeepsToItsRateAndSavesUpLittle) {
  using std::chrono::milliseconds;
  Pacer pacer(1000);
  for (const int idle_hours : {1, 2}) {
    const Pacer::Clock::time_point now{std::chrono::hours(idle_hours)};
    for (int i = 0; i < 9; ++i) pacer.admit(100, now);
    const auto wait = pacer.admit(100, now) - now;
    EXPECT_GE(wait, milliseconds(950));
    EXPECT_LE(wait, milliseconds(1000));
  }
}

TEST(RateMeter, FollowsADeviceThroughOverlapIdlenessAndASlowdown) {
  constexpr int64_t kBytes = 1'000'000;
  RateMeter meter;
  double now = 0;
  for (const double rate : {300e6, 100e6}) {
    for (int batch = 0; batch < 30; ++batch) {
      now += 5;
      std::vector<double> marks(4);
      for (double& mark : marks) mark = meter.begin(kBytes, now);
      for (const double mark : marks) {
        now += kBytes / rate;
        meter.record(Direction::kWrite, kBytes, meter.end(kBytes, mark, now));
      }
    }
    EXPECT_NEAR(meter.bytes_per_second(Direction::kWrite), rate, rate * 0.1);
  }
}

}  // namespace
}  // namespace tiercel
