#include "tiercel/passes/census_program.h"

#include "tiercel/passes/forward_writer.h"

namespace tiercel {

Program make_census_program(const TrainingJob& job, const Batching& batching, StepPorts& ports) {
  Program program = job.new_program(Lifetime::repeating);
  ForwardWriter writer(program, job);
  Pass& pass = writer.pass();
  // The same kernels as in the step give the same choices.
  pass.whole_rows = &ports.whole_rows;
  const std::vector<MicroBatch> batches = read_group(pass, job, job.layout(batching), ports);
  writer.hidden_states(batches, job.decoder.blocks().size());
  sum_tallies(pass);
  program.compute_on(
      Queue::host, {"report loads"},
      [&sums = ports.routers.loads](Backend& /*backend*/, Tensor loads) {
        for (size_t expert = 0; expert < sums.size(); ++expert) {
          sums[expert] += loads.row<float>(0)[expert];
        }
      },
      in(loads_of_tallies(pass)));
  return program;
}

}  // namespace tiercel
