#include "tiercel/backend/cpu/simd/targets.h"

#include <algorithm>

#include "tiercel/backend/adamw_step.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tiercel/backend/cpu/simd/adamw.cpp"
#include <hwy/foreach_target.h>

#include "tiercel/backend/cpu/simd/vectors-inl.h"

// Each rounding here has its counterpart in cuda/kernels/adamw.cu. Change the two together.

HWY_BEFORE_NAMESPACE();
namespace tiercel::cpu::HWY_NAMESPACE {
namespace {

/// Master weights: fp32, or bf16 halves with the remainders that restore them.
class Master {
 public:
  Master(Tensor weights, Tensor remainder)
      : weights_(weights.data), remainders_(remainder.row<int16_t>(0)) {}

  HWY_INLINE Floats load(int64_t index, int64_t count) const {
    if (remainders_ == nullptr) return load_lanes(static_cast<float*>(weights_) + index, count);
    const Words halves =
        hn::ShiftLeft<16>(load_narrow(static_cast<uint16_t*>(weights_) + index, count));
    const Floats joined = from_bits(halves + load_narrow(remainders_ + index, count));
    // A PyTorch user may set a weight to zero, which its old remainder would turn into a NaN.
    return hn::IfThenElse(hn::IsNaN(joined), from_bits(halves), joined);
  }

  HWY_INLINE void store(Floats values, int64_t index, int64_t count) const {
    if (remainders_ == nullptr) {
      return store_lanes(values, static_cast<float*>(weights_) + index, count);
    }
    const Words bits = hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(values)),
                                      splat_bits(kMasterNaN), bits_of(values));
    const Words halves = hn::ShiftRight<16>(bits + splat_bits(0x8000));
    store_narrow(halves, static_cast<uint16_t*>(weights_) + index, count);
    store_narrow(bits - hn::ShiftLeft<16>(halves), remainders_ + index, count);
  }

 private:
  void* weights_;
  int16_t* remainders_;
};

void move_weights(Workers& workers, int64_t size, Master from, Master to) {
  workers.for_parts(size, 1, [&](Range range, float* /*scratch*/) HWY_ATTR {
    for_vectors(range.size(), [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
      to.store(from.load(range.begin + index, count), range.begin + index, count);
    });
  });
}

void split_master(Workers& workers, Tensor master, Tensor weights, Tensor remainder) {
  move_weights(workers, master.size(), {master, {}}, {weights, remainder});
}

void join_master(Workers& workers, Tensor weights, Tensor remainder, Tensor master) {
  move_weights(workers, master.size(), {weights, remainder}, {master, {}});
}

struct Moments {
  Floats first;
  Floats second;
};

/// The arithmetic of one step, whatever the moments' format.
class Step {
 public:
  explicit Step(const AdamWUpdate& update)
      : master_(update.weights, update.remainder), gradient_(update.gradient, 0), step_(update) {}

  /// Updates the weights at `index`, and returns their new moments.
  HWY_INLINE Moments apply(Moments old, int64_t index, int64_t count) const {
    const Floats gradient = gradient_.load(index, count) * splat(step_.gradient_scale);
    const Floats first = hn::MulAdd(gradient - old.first, splat(step_.first_rate), old.first);
    const Floats second =
        hn::MulAdd(gradient * splat(step_.second_rate), gradient, old.second * splat(step_.beta2));
    const Floats divisor =
        hn::MulAdd(hn::Sqrt(second), splat(step_.root_scale), splat(step_.epsilon));
    const Floats decayed = master_.load(index, count) * splat(step_.decay);
    master_.store(hn::NegMulAdd(first / divisor, splat(step_.step_size), decayed), index, count);
    return {first, second};
  }

  /// Two numbers below 2^16 for each value, hashed from its place in the whole tensor.
  HWY_INLINE void draw(int64_t index, Words& for_first, Words& for_second) const {
    const uint32_t counter = step_.first_counter + static_cast<uint32_t>(index);
    Words bits = splat_bits(counter) + hn::Iota(kU32, 0);
    bits = hn::Xor(bits, hn::ShiftRight<16>(bits)) * splat_bits(kFirstHashFactor);
    bits = hn::Xor(bits, splat_bits(step_.salt));
    bits = hn::Xor(bits, hn::ShiftRight<13>(bits)) * splat_bits(kSecondHashFactor);
    bits = hn::Xor(bits, hn::ShiftRight<16>(bits));
    for_first = hn::And(bits, splat_bits(0xFFFF));
    for_second = hn::ShiftRight<16>(bits);
  }

 private:
  Master master_;
  Row gradient_;
  AdamWStep step_;
};

/// Rounds up with a chance in proportion to the bits that bf16 drops.
HWY_INLINE void store_at_random(Floats values, Words random, uint16_t* target, int64_t count) {
  store_narrow(hn::ShiftRight<16>(bits_of(values) + random), target, count);
}

void update_real(const AdamWUpdate& update, Range range) {
  const Step step(update);
  const Row first(update.first_moment, 0);
  const Row second(update.second_moment, 0);
  const bool exact = update.format == MomentFormat::fp32;
  for_vectors(range.size(), [&](int64_t offset, int64_t count) TIERCEL_VECTOR_LAMBDA {
    const int64_t index = range.begin + offset;
    const Moments next =
        step.apply({first.load(index, count), second.load(index, count)}, index, count);
    if (exact) {
      first.store(next.first, index, count);
      second.store(next.second, index, count);
      return;
    }
    Words for_first;
    Words for_second;
    step.draw(index, for_first, for_second);
    store_at_random(next.first, for_first, update.first_moment.row<uint16_t>(0) + index, count);
    store_at_random(next.second, for_second, update.second_moment.row<uint16_t>(0) + index, count);
  });
}

HWY_INLINE Floats to_floats(Words integers) {
  return hn::ConvertTo(kF32, hn::BitCast(kI32, integers));
}

template <int kPower>
HWY_INLINE Floats raised(Floats code) {
  const Floats square = code * code;
  return kPower == 2 ? square : square * square;
}

/// Picks one of the two codes around `value`, so that on average they decode to `value`.
template <int kPower>
HWY_INLINE Floats encode(Floats value, Words random, float top_code) {
  const Floats root = kPower == 2 ? hn::Sqrt(value) : hn::Sqrt(hn::Sqrt(value));
  const Floats below = hn::Min(hn::Floor(root), splat(top_code - 1));
  const Floats above = below + splat(1);
  const Floats chance = hn::MulAdd(to_floats(random), splat(0x1p-16F), splat(0x1p-17F));
  const Floats low = raised<kPower>(below);
  return hn::IfThenElse(value > hn::MulAdd(raised<kPower>(above) - low, chance, low), above, below);
}

template <typename Code>
HWY_INLINE void store_codes(Floats codes, Code* target, int64_t count) {
  store_narrow(hn::BitCast(kU32, hn::ConvertTo(kI32, codes)), target, count);
}

void update_int8_block(const AdamWUpdate& update, const Step& step, int64_t block) {
  const int64_t begin = block * kMomentBlockValues;
  const int64_t size = std::min(kMomentBlockValues, update.weights.size() - begin);
  int8_t* first_codes = update.first_moment.row<int8_t>(0) + begin;
  uint8_t* second_codes = update.second_moment.row<uint8_t>(0) + begin;
  float* scales = update.scales.row<float>(0) + 2 * block;

  // Not Moments: on Arm, GCC cannot compile its implicit constructor for the vectors' target.
  Floats firsts[kMomentBlockValues / kLanes];
  Floats seconds[kMomentBlockValues / kLanes];
  Moments largest{splat(0), splat(0)};
  const Moments old_scales{splat(scales[0]), splat(scales[1])};
  for_vectors(size, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
    const Floats first = to_floats(load_narrow(first_codes + index, count));
    const Floats second = to_floats(load_narrow(second_codes + index, count));
    const Moments next = step.apply(
        {first * hn::Abs(first) * old_scales.first, raised<4>(second) * old_scales.second},
        begin + index, count);
    firsts[index / kLanes] = next.first;
    seconds[index / kLanes] = next.second;
    largest = {hn::Max(largest.first, hn::Abs(next.first)), hn::Max(largest.second, next.second)};
  });

  scales[0] = std::max(max_of(largest.first / raised<2>(splat(kTopFirstCode))), kSmallestScale);
  scales[1] = std::max(max_of(largest.second / raised<4>(splat(kTopSecondCode))), kSmallestScale);
  const Moments inverse{splat(1 / scales[0]), splat(1 / scales[1])};
  for_vectors(size, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
    const Moments next{firsts[index / kLanes], seconds[index / kLanes]};
    Words for_first;
    Words for_second;
    step.draw(begin + index, for_first, for_second);
    const Floats first = encode<2>(hn::Abs(next.first) * inverse.first, for_first, kTopFirstCode);
    store_codes(hn::CopySignToAbs(first, next.first), first_codes + index, count);
    // A second moment of zero under a first that is not would make the next update huge.
    const Floats least = hn::IfThenElseZero(next.second > splat(0), splat(1));
    const Floats second = encode<4>(next.second * inverse.second, for_second, kTopSecondCode);
    store_codes(hn::Max(second, least), second_codes + index, count);
  });
}

void adamw(Workers& workers, const AdamWUpdate& update) {
  const int64_t size = update.weights.size();
  const int64_t block_count = ceil_div(size, kMomentBlockValues);
  workers.for_parts(block_count, kMomentBlockValues, [&](Range blocks, float* /*scratch*/) {
    if (update.format != MomentFormat::int8) {
      return update_real(update, blocks.scaled(kMomentBlockValues).intersect({0, size}));
    }
    const Step step(update);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      update_int8_block(update, step, block);
    }
  });
}

}  // namespace
}  // namespace tiercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
TIERCEL_EXPORT_OPERATION(split_master, (Tensor master, Tensor weights, Tensor remainder),
                         (master, weights, remainder))
TIERCEL_EXPORT_OPERATION(join_master, (Tensor weights, Tensor remainder, Tensor master),
                         (weights, remainder, master))
TIERCEL_EXPORT_OPERATION(adamw, (const AdamWUpdate& operands), (operands))
#endif
