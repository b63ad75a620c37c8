#pragma once

#include "tiercel/core/words.h"
#include "tiercel/job/train_options.h"
#include "tiercel/optim/moments.h"

// The choices of each option, beside `kMomentFormats`. Checkpoints store these words.

namespace tiercel {

inline constexpr Words<DType, 2> kPrecisions{{{"bf16", DType::bf16}, {"fp32", DType::f32}}};

inline constexpr Words<DType, 3> kSaveDtypes{
    {{"bf16", DType::bf16}, {"fp16", DType::f16}, {"fp32", DType::f32}}};

inline constexpr Words<LearningRateSchedule, 3> kSchedules{
    {{"cosine", LearningRateSchedule::cosine},
     {"linear", LearningRateSchedule::linear},
     {"constant", LearningRateSchedule::constant}}};

inline constexpr Words<DeviceChoice, 3> kDeviceChoices{
    {{"auto", DeviceChoice::automatic}, {"cpu", DeviceChoice::cpu}, {"cuda", DeviceChoice::cuda}}};

inline constexpr Words<Recompute, 3> kRecomputeChoices{
    {{"none", Recompute::none}, {"all", Recompute::all}, {"auto", Recompute::automatic}}};

inline constexpr Words<ExpertLayout, 2> kExpertLayouts{
    {{"gathered", ExpertLayout::gathered}, {"in-place", ExpertLayout::in_place}}};

inline std::string_view word_for_experts(bool in_place) {
  return word_for(kExpertLayouts, in_place ? ExpertLayout::in_place : ExpertLayout::gathered);
}

}  // namespace tiercel
