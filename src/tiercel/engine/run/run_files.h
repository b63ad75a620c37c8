#pragma once

#include <memory>
#include <optional>

#include "tiercel/comm/communicator.h"
#include "tiercel/job/same_job.h"
#include "tiercel/job/settings.h"
#include "tiercel/job/warning_queue.h"
#include "tiercel/model/weights/weights.h"
#include "tiercel/store/chunk_store.h"

namespace tiercel {

/// What a run reads and writes, opened and checked before anything is planned.
struct RunFiles {
  Settings settings;
  std::unique_ptr<WeightSource> weights;
  std::unique_ptr<Batches> batches;
  std::vector<Fact> facts;
  std::unique_ptr<Batches> held_out;    ///< Null if there is nothing to evaluate on.
  std::unique_ptr<ModelWriter> writer;  ///< On the first rank alone.
  std::unique_ptr<ChunkStore> store;
  std::vector<std::string> paths;  ///< That the store was opened with.

  /// Opens what the run reads. Every rank calls it, and all throw the same UserError. `warnings`
  /// must outlive the result.
  RunFiles(const TrainOptions& options, Communicator& job, WarningQueue& warnings);
  /// The same for the writer and the store.
  void open_outputs(const TrainOptions& options, Communicator& job, WarningQueue& warnings);
  ~RunFiles();

 private:
  std::filesystem::path default_scratch_;
};

/// Throws the UserError that `train` would for the token files. It needs no weights.
void check_training_data(const TrainOptions& options, int ranks);

}  // namespace tiercel
