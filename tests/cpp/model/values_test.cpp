#include <gtest/gtest.h>

#include <cmath>
#include <optional>

#include "model/model_folder.h"
#include "tiercel/model/weights/conversion.h"

namespace tiercel::testing {
namespace {

std::optional<uint16_t> to_half(float value) {
  uint16_t bits = 0;
  if (!encode_values(DType::f16, {&value, 1}, reinterpret_cast<std::byte*>(&bits))) return {};
  return bits;
}

/// By the definition in IEEE 754.
float half_value(int bits) {
  const int exponent = bits >> 10;
  const int significand = (bits & 0x3FF) + (exponent > 0 ? 0x400 : 0);
  return std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - 25);
}

TEST(Half, EveryValueWidensExactlyAndEveryTieRoundsToEven) {
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const uint16_t negative = bits | 0x8000;
    float value = 0;
    ASSERT_TRUE(
        decode_values(DType::f16, reinterpret_cast<const std::byte*>(&negative), {&value, 1}));
    ASSERT_EQ(value, -half_value(bits));
    ASSERT_EQ(to_half(value), negative);
    const float tie = (half_value(bits) + half_value(bits + 1)) / 2;
    ASSERT_EQ(to_half(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(to_half(tie), bits + bits % 2);
    ASSERT_EQ(to_half(std::nextafter(tie, INFINITY)), bits + 1);
  }
  EXPECT_EQ(to_half(65519), 0x7BFF);
  for (const float value : {65520.0F, -1e30F, INFINITY, NAN}) EXPECT_FALSE(to_half(value));
}

double moment(const std::vector<float>& values, int power) {
  double sum = 0;
  for (const float value : values) sum += std::pow(value, power);
  return sum / static_cast<double>(values.size());
}

TEST(RandomWeights, AreNormalAndDifferByTensorAndSeed) {
  const ModelConfig config =
      ModelFolder(kTinyGpt2 + R"(, "n_embd": 300, "initializer_range": 1)").config();
  const auto read = [&](const char* role, int layer = 0, uint64_t seed = 0) {
    return read_block(*random_weights(config, seed), tensor_named(config, role, layer).whole());
  };
  const std::vector<float> up = read("up");
  EXPECT_NEAR(moment(up, 1), 0, 0.01);
  EXPECT_NEAR(moment(up, 2), 1, 0.01);
  EXPECT_NEAR(moment(up, 4), 3, 0.1);
  EXPECT_NEAR(moment(read("down"), 2), 0.25, 0.01);
  EXPECT_TRUE(up != read("up", 1));
  EXPECT_TRUE(up != read("up", 0, 1));
  EXPECT_TRUE(read("query") != read("key"));
}

}  // namespace
}  // namespace tiercel::testing
