#include "tiercel/engine/export.h"

#include "tiercel/checkpoint/finder.h"
#include "tiercel/checkpoint/stored_state.h"
#include "tiercel/engine/merge.h"
#include "tiercel/model/families/model_config.h"
#include "tiercel/model/lora.h"
#include "tiercel/model/weights/adapter_config.h"
#include "tiercel/model/weights/carried_tensors.h"
#include "tiercel/model/weights/centring.h"
#include "tiercel/output/cut_off_saves.h"
#include "tiercel/output/output_files.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

std::vector<NamedBlock> whole_tensors(const ModelConfig& config) {
  std::vector<NamedBlock> blocks;
  for (const TensorSpec& tensor : trained_tensors_of(config))
    blocks.push_back(named(tensor.whole()));
  return blocks;
}

class MasterWeights final : public WeightSource {
 public:
  MasterWeights(const Checkpoint& checkpoint, const ModelConfig& config)
      : state_(checkpoint.folder, checkpoint.manifest, whole_tensors(config), 0) {}

  void read(const TensorBlock& block, std::span<float> values) override {
    state_.read(StateArray::weights, std::array{named(block)}, values);
  }
  DType dtype() const override { return DType::f32; }

 private:
  StoredState state_;
};

Checkpoint find(const fs::path& folder, Observer& observer) {
  const auto alone = make_single_process();
  if (std::error_code absent; exists(folder / kManifestName, absent)) {
    return open_checkpoint(folder, *alone, observer);
  }
  if (auto newest = newest_checkpoint(CheckpointFolder(folder), *alone, observer)) return *newest;
  throw UserError(
      "there is no checkpoint in {}. Name the --out of a run, or a folder such as "
      "DIR/checkpoints/step-000100.",
      folder.string());
}

}  // namespace

int64_t export_checkpoint(const ExportOptions& options, Observer& observer) {
  const OutputOptions& output = options.output;
  finish_saves({.model = options.checkpoint}, output.out, output.overwrite,
               [&](const std::string& message) { observer.note(message); });
  check_output(output);
  const Checkpoint checkpoint = find(options.checkpoint, observer);
  check_model_output({.model = checkpoint.folder / kModelFilesName}, output);
  if (std::error_code absent; equivalent(checkpoint.folder / kModelFilesName, output.out, absent)) {
    throw UserError("{} is a part of the checkpoint. Choose another --out.", output.out.string());
  }
  ModelFolderOptions folder{.source = checkpoint.folder / kModelFilesName,
                            .target = output.out,
                            .dtype = output.save_dtype.value_or(checkpoint.manifest.save_dtype),
                            .centring = centring_in(checkpoint.manifest.facts)};
  folder.carried = read_carried_file(folder.source);
  keep_canary_id(folder.source, folder);
  ModelConfig config = read_model_config(folder.source);
  if (exists(folder.source / kAdapterConfigName)) {
    const AdapterConfig adapter = read_adapter_config(folder.source);
    folder.base = adapter.base;
    config.frozen = true;
    config.lora = adapter.lora;
    config.lora.tokens = read_trained_tokens(folder.source, config);
    config.lora.targets = read_exported_targets(folder.source, config);
  }
  MasterWeights weights(checkpoint, config);
  write_model(config, weights, folder, "exporting", observer);
  return checkpoint.manifest.progress.step;
}

}  // namespace tiercel
