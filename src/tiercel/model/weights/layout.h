#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "tiercel/model/tensors.h"

namespace tiercel {

/// A tensor as a family's files hold it.
struct StoredTensor {
  std::string name;            ///< With the family's prefix.
  std::vector<int64_t> shape;  ///< Of one or two dimensions.

  int64_t cols() const { return shape.size() == 2 ? shape[1] : 1; }
  int64_t size() const { return shape[0] * cols(); }
};

/// A rectangle of a stored tensor.
struct StoredBlock {
  size_t index = 0;  ///< Into `FileLayout::tensors`.
  Range rows;
  Range cols;
  bool transposed = false;  ///< The values in memory go column by column.
};

/// Maps a model's tensors to those in a family's files.
class FileLayout {
 public:
  FileLayout() = default;
  explicit FileLayout(std::span<const TensorSpec> tensors);

  /// In the order given, so that a whole model has the token embedding first.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  StoredBlock locate(const TensorBlock& block) const;

 private:
  struct Place {
    size_t index;
    int64_t first_output;
    bool transposed;
    TensorShape shape;
  };

  std::vector<StoredTensor> tensors_;
  std::map<TensorId, Place> places_;
};

/// The name of a tensor in its family's files, with the prefix, or in those of peft.
std::string stored_name(const TensorSpec& tensor);

}  // namespace tiercel
