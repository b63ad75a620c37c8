#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "tiercel/model/weights/block_stream.h"
#include "tiercel/model/weights/carried_tensors.h"

namespace tiercel {

/// What `entries` call the model's modules, after the `start` that all their names have.
StoredNames names_in(const SafetensorsEntries& entries, const ModelConfig& config,
                     std::string_view start = {});

/// The tensors of a folder, from which the model takes its own one by one. They are asked for by
/// the names that FileLayout gives them, whatever these files call them.
class Inventory {
 public:
  /// `config` must outlive this.
  Inventory(const std::filesystem::path& folder, const ModelConfig& config);

  const StoredNames& names() const { return names_; }
  bool has(const std::string& name) const { return find(name, names_) != entries_.end(); }
  /// Throws a UserError unless the files have it, in its shape and in a dtype that can be trained.
  FileMatrix take(const StoredTensor& tensor);
  /// What a saved model carries along, or null if a plain dense model has nothing. Throws a
  /// UserError for any other tensor: it would be a part of the model that training silently leaves
  /// out.
  std::shared_ptr<const CarriedTensors> take_rest(std::set<std::string> wide_vectors);

 private:
  /// Sets how the experts are named and stored. Throws a UserError if that differs among them.
  void find_form();
  SafetensorsEntries::const_iterator find(const std::string& name, const StoredNames& names) const;
  bool is_carried(std::string_view name) const;

  std::string folder_;
  const ModelConfig& config_;
  SafetensorsEntries entries_;
  StoredNames names_;
};

}  // namespace tiercel
