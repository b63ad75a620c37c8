#pragma once

#include <cstdint>

#include "tiercel/backend/operations.h"
#include "tiercel/core/dtype.h"
#include "tiercel/core/range.h"
#include "tiercel/core/words.h"

// The rules of AdamW's moment formats, for `train` and for `tiercel.torch.AdamW` alike.

namespace tiercel {

inline constexpr Words<MomentFormat, 3> kMomentFormats{
    {{"fp32", MomentFormat::fp32}, {"bf16", MomentFormat::bf16}, {"int8", MomentFormat::int8}}};

/// Biases and norm weights keep exact moments, whatever is `wanted`.
constexpr MomentFormat moments_of_parameter(MomentFormat wanted, bool is_vector) {
  return is_vector ? MomentFormat::fp32 : wanted;
}

constexpr DType moment_dtype(MomentFormat format) {
  if (format == MomentFormat::fp32) return DType::f32;
  return format == MomentFormat::bf16 ? DType::bf16 : DType::u8;
}

constexpr MomentFormat moment_format_of(DType dtype) {
  if (dtype == DType::f32) return MomentFormat::fp32;
  return dtype == DType::bf16 ? MomentFormat::bf16 : MomentFormat::int8;
}

/// Whether moments are codes, which mean nothing without the f32 scale of their block.
constexpr bool has_moment_scales(MomentFormat format) { return format == MomentFormat::int8; }

/// The scales that serve a run of values: one for each of a block's two moments, or none.
constexpr Range moment_scales(MomentFormat format, Range values) {
  const Range blocks{values.begin / kMomentBlockValues, ceil_div(values.end, kMomentBlockValues)};
  return blocks.scaled(has_moment_scales(format) ? 2 : 0);
}

}  // namespace tiercel
