#include "tiercel/passes/forward_writer.h"

namespace tiercel {
namespace {

constexpr bool kWholeRows = false;
constexpr int64_t kTilesGatheredAhead = 2;

}  // namespace

ForwardWriter::ForwardWriter(Program& program, const TrainingJob& job)
    : job_(job),
      pass_{program, *this, job.precision, job.row_length, &kWholeRows},
      weights_(program, job.decoder.parameters(), job.state, job.decoder.stages(),
               {.tiles_ahead = kTilesGatheredAhead, .first_kept_stage = WeightPolicy::kKeepsNone},
               nullptr) {}

std::vector<Value> ForwardWriter::hidden_states(std::span<const MicroBatch> batches,
                                                size_t blocks) {
  begin_stage();
  std::vector<Value> hidden = job_.decoder.embedding().forward(pass_, batches);
  for (const ResidualBlock& block : std::span(job_.decoder.blocks()).first(blocks)) {
    begin_stage();
    for (size_t i = 0; i < batches.size(); ++i) {
      Activations unused;
      hidden[i] = block.forward(pass_, batches[i], hidden[i], Keep::input, unused);
    }
  }
  begin_stage();
  return hidden;
}

void ForwardWriter::begin_stage() {
  pass_.program.begin_stage();
  weights_.begin_stage();
}

}  // namespace tiercel
