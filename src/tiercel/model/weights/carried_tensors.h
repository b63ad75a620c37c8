#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "tiercel/core/content.h"
#include "tiercel/model/weights/layout.h"
#include "tiercel/model/weights/safetensors.h"

namespace tiercel {

/// The tensors of a model's files that Tiercel computes nothing with, such as a vision tower's.
/// A saved model has them byte for byte. Their files are held open, so they may move meanwhile.
struct CarriedTensors {
  StoredNames names;  ///< What the same files call the rest, which must go with them.
  SafetensorsEntries tensors;
  /// Vectors and routers that these files hold in fp32 among narrower tensors, and that stay so.
  std::set<std::string> wide_vectors;
};

/// The names in a folder that is saved with nothing to carry: those of `save_pretrained`.
StoredNames usual_names(const ModelConfig& config);

Content content_of(const SafetensorsEntry& entry);

/// A checkpoint has them in this file, so that it can be exported wherever its source has gone.
inline constexpr std::string_view kCarriedFileName = "carried.safetensors";

/// That file. `bytes` has the content of each tensor.
Content carried_file(const CarriedTensors& carried, std::span<const Content> bytes);
/// Null if `folder` has no such file.
std::shared_ptr<const CarriedTensors> read_carried_file(const std::filesystem::path& folder);

}  // namespace tiercel
