#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "tiercel/core/units.h"
#include "tiercel/model/tensors.h"

namespace tiercel {

/// Says that a file has each `lines` × `length` values of a tensor as `length` × `lines`.
struct Transposition {
  int64_t lines = 0;  ///< 0 for none.
  int64_t length = 0;
  int64_t window_bytes = 0;  ///< How much of that to hold in memory at once.
};

/// Holds a whole expert of gpt-oss in bf16, which is then read and written in long runs.
inline constexpr int64_t kStackWindowBytes = 32 * kMiB;
inline constexpr int64_t kFactorWindowBytes = 8 * kMiB;

/// A tensor as a family's files hold it.
struct StoredTensor {
  std::string name;  ///< With the family's prefix.
  std::vector<int64_t> shape;
  /// Of a stack of experts, whose blocks count rows and columns as if this were undone.
  Transposition transposition;
  int64_t width = 0;  ///< Of those rows, unless the shape ends with it.

  int64_t cols() const;
  int64_t size() const;
};

/// A rectangle of a stored tensor.
struct StoredBlock {
  Range rows;
  Range cols;
  bool transposed = false;  ///< The values in memory go column by column.
};

/// Where one stored tensor has some rows of a block of the model's.
struct StoredPlace {
  size_t index = 0;                ///< In the FileLayout.
  std::vector<StoredBlock> parts;  ///< In memory they follow each other.

  int64_t size() const;
};

/// Maps a model's tensors to those in a family's files. These may be a hundred thousand, so each is
/// described only when it is asked for.
class FileLayout {
 public:
  FileLayout() = default;
  /// With `one_by_one`, each expert has tensors of its own, if its family has names for them.
  explicit FileLayout(std::span<const TensorSpec> tensors, bool one_by_one = false);

  size_t size() const { return size_; }
  /// In the order given, so that a whole model has the token embedding first.
  StoredTensor operator[](size_t index) const;
  std::vector<StoredTensor> tensors() const;
  /// In the order of the block's values.
  std::vector<StoredPlace> locate(const TensorBlock& block) const;

 private:
  /// One stored tensor, or one for each expert.
  struct Module {
    TensorSpec first;
    bool one_by_one = false;
    size_t index = 0;
    int64_t outputs = 0;  ///< Of one expert, as below.
  };
  struct Member {
    size_t module;
    int64_t earlier_outputs;  ///< Of the module's tensors before this one.
    int64_t outputs;
  };

  std::vector<Module> modules_;
  std::map<TensorId, Member> members_;
  size_t size_ = 0;
};

/// Before the name of every module in the files of peft.
inline constexpr std::string_view kAdapterPrefix = "base_model.model.";

/// The name of a tensor in its family's files, with the prefix, or in those of peft.
std::string stored_name(const TensorSpec& tensor);
/// The same for one expert's part of it, in files that have them one by one.
std::string stored_name(const TensorSpec& stack, int64_t expert);

/// What one model's files call its modules. Releases of a family differ in that.
struct StoredNames {
  std::string prefix;       ///< In place of ModelConfig::prefix.
  std::string head;         ///< In place of HeadConfig::module.
  bool released = false;    ///< Whether they use ModelConfig::released_names.
  bool one_by_one = false;  ///< As in FileLayout.

  /// `name` is that of one of the model's own tensors or modules.
  std::string of(std::string_view name, const ModelConfig& config) const;
};

}  // namespace tiercel
