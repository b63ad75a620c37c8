#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tiercel/job/train_options.h"

namespace tiercel {

/// What a command would replace, and the one rule for that: a file goes only if Tiercel wrote it or
/// `--overwrite` is given, and an input never does. A breach is a UserError.
class OutputFiles {
 public:
  /// `option` chose the place. `opening` is how Tiercel's own such files begin, where a `*` stands
  /// for a plain JSON value. What is empty, or cut short within that, counts as Tiercel's.
  void add(const std::filesystem::path& path, std::string option, std::string_view opening);
  /// A file or folder that the caller has found may go, unless it is an input.
  void add_replaceable(const std::filesystem::path& path, std::string option);
  /// What saving a model in `out` replaces.
  void add_model(const ModelPaths& inputs, const std::filesystem::path& out);

  /// Refuses if `input` is among the outputs under any name, or lies in one.
  void spare(const std::filesystem::path& input) const;
  /// `overwrite` is unset for a command that has no such option.
  void require_replaceable(std::optional<bool> overwrite) const;

 private:
  struct Output {
    std::filesystem::path path;
    std::string option;
    bool is_users = false;
    bool may_be_folder = false;
  };

  std::vector<Output> outputs_;  ///< Only those that exist.
};

/// Where a rank writes the trace `path`.
std::filesystem::path trace_path(std::filesystem::path path, int rank);

/// Those of `train` on so many ranks. It has spared the inputs that `options` name. Nothing for a
/// finished run that is resumed as it was, and so writes nothing.
std::optional<OutputFiles> outputs_of_run(const TrainOptions& options, int ranks);

/// Throws a UserError if the output folder is a file, or has a model that is not to be replaced.
void check_output(const OutputOptions& output);

/// Throws a UserError unless `merge` or `export` may write its model.
void check_model_output(const ModelPaths& inputs, const OutputOptions& output);

}  // namespace tiercel
