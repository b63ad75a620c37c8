#include "tiercel/engine/run/run_files.h"

#include <unistd.h>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/ram_disk.h"
#include "tiercel/engine/run/held_out.h"
#include "tiercel/job/model_source.h"
#include "tiercel/output/output_files.h"

namespace tiercel {

void check_training_data(const TrainOptions& options, int ranks) {
  const Settings settings = resolve_settings(options, ranks);
  const Warn ignore = [](const std::string& /*message*/) {};
  open_batches(options.tokens, settings.batches, ignore);
  open_held_out(options, settings, *make_single_process(), ignore);
}

RunFiles::RunFiles(const TrainOptions& options, Communicator& job, WarningQueue& warnings) {
  const bool first = job.rank() == 0;
  const Warn warn_once = first ? warnings.sink() : [](const std::string& /*message*/) {};
  refuse_together(job, [&] {
    settings = resolve_settings(options, job.ranks());
    if (first) check_output(options.output());
    for (const std::string& warning : settings.model.warnings) warn_once(warning);
    weights = open_starting_weights(options.weights(), settings.model, warn_once);
    batches = open_batches(options.tokens, settings.batches, warn_once);
    facts = facts_of(options, settings, *weights, *batches);
  });
  require_same_facts(job, facts);
  held_out = open_held_out(options, settings, job, warn_once);
}

void RunFiles::open_outputs(const TrainOptions& options, Communicator& job,
                            WarningQueue& warnings) {
  // The model claims its disk space first, so that the store sees what is really left.
  refuse_together(job, [&] {
    if (job.rank() != 0) return;
    ModelFolderOptions folder =
        output_folder(options.paths(), options.output(), *weights, options.lora.base_name);
    folder.files = options.model_files;
    writer = create_model_folder(settings.model, folder);
  });
  refuse_together(job, [&] {
    StoreOptions store_options{.paths = options.offload,
                               .host_ranks = static_cast<int>(job.host_ranks().size()),
                               .warn = warnings.sink(),
                               .timeout_seconds = options.storage_timeout_seconds};
    // The final slash keeps a comma in the folder's name from being read as an option.
    if (options.offload.empty()) {
      default_scratch_ = options.out / "scratch/";
      store_options.paths = {folder_on_disk(default_scratch_)};
    }
    store = open_chunk_store(store_options);
    paths = store_options.paths;
  });
}

RunFiles::~RunFiles() {
  store.reset();
  // Ranks share the folder, and the one that made it may not be the last to leave it.
  if (!default_scratch_.empty()) rmdir(default_scratch_.c_str());
}

}  // namespace tiercel
