#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tiercel {

/// What a command takes if it is given a limit on what is drawn from, and no temperature.
inline constexpr double kDrawingTemperature = 1;

/// How the next token is chosen. The limits apply in this order, as in `transformers`.
struct Sampling {
  double temperature = 0;  ///< 0 takes the likeliest token, and the lowest id among equals.
  int64_t top_k = 0;       ///< Keeps that many of the likeliest; 0 is no limit.
  double top_p = 1;        ///< Keeps the fewest of those whose probabilities add up to this.
};

class Sampler {
 public:
  /// Throws a UserError for a setting that is out of range.
  explicit Sampler(const Sampling& sampling);

  /// The memory that choosing takes.
  static int64_t scratch_bytes(int64_t vocabulary);

  /// A function of the logits and the random `bits` alone. Throws a RunError unless the logits are
  /// finite.
  int32_t choose(std::span<const float> logits, uint64_t bits);

 private:
  struct Candidate {
    int32_t id = 0;
    float logit = 0;
    double cumulative = 0;  ///< Of the probabilities up to this one, not normalized.
  };

  Sampling sampling_;
  std::vector<Candidate> candidates_;
};

}  // namespace tiercel
