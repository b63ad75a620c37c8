#include "tiercel/passes/paper_job.h"

#include <fmt/ranges.h>

#include <functional>

#include "tiercel/model/identity.h"
#include "tiercel/model/layer_kinds.h"
#include "tiercel/model/lora.h"
#include "tiercel/optim/moments.h"

namespace tiercel {
namespace {

constexpr double kTinyStepFlops = 5e9;
/// A parameter's update and transfers cost about as much as its arithmetic for so many tokens.
constexpr double kTokensPerUpdate = 64;

MomentFormat moments_of(const TrainingJob& job) {
  for (ParameterId id = 0; id < std::ssize(job.decoder.parameters()); ++id) {
    const DType dtype = job.state.shard(id).first_moment.dtype;
    if (dtype != DType::f32) return moment_format_of(dtype);
  }
  return MomentFormat::fp32;
}

}  // namespace

JobShape JobShape::of(const TrainingJob& job) {
  return {job.decoder.config(), job.decoder.grid(), job.precision,  moments_of(job),
          job.batch_rows,       job.row_length,     job.has_device, job.fill};
}

JobShape JobShape::with_layers(std::span<const int> chosen) const {
  JobShape shape = *this;
  shape.model = tiercel::with_layers(model, chosen);
  shape.model.tile_values = tile_values_of(model);
  return shape;
}

JobShape JobShape::with_fewer_layers(int64_t count) const {
  JobShape shape = with_layers(representative_layers(model, count));
  // Its embedding stays whole, and with it the size of each operation.
  if (auto& inputs = shape.model.embedding.layer_inputs) {
    inputs->absent_layers += std::ssize(model.layers) - std::ssize(shape.model.layers);
  }
  return shape;
}

bool JobShape::is_tiny() const {
  const double products = static_cast<double>(batch_rows * row_length) *
                          static_cast<double>(active_parameter_count(model));
  const double updates = kTokensPerUpdate * static_cast<double>(parameter_count(model));
  return 6 * (products + updates) < kTinyStepFlops;
}

std::string JobShape::key() const {
  // In full, these can run to many kilobytes.
  const size_t identity = std::hash<std::string>()(describe(model) + describe(model.lora));
  return fmt::format(
      "{} {:016x} {} trains {} tile {} grid {} types {}/{} batch {}x{} filled {:.3}/{:.3}{}{}",
      model.family, identity, has_device ? "gpu" : "cpu", trained_parameter_count(model),
      tile_values_of(model), fmt::join(grid.shape, ","), static_cast<int>(precision),
      static_cast<int>(moments), batch_rows, row_length, fill.tokens, fill.targets,
      model.router_loss > 0 ? " balanced" : "",
      keeps_experts_in_place(model, grid) ? " in place" : "");
}

PaperJob::PaperJob(const JobShape& shape)
    : decoder_(shape.model, shape.grid),
      state_(decoder_.parameters(), shape.grid, shape.precision, {.moments = shape.moments}, 0),
      job_{decoder_,         state_,           shape.precision, shape.batch_rows,
           shape.row_length, shape.has_device, shape.fill} {
  ports_.step.fill_row = [](int64_t /*row*/, const RowBuffers& /*buffers*/) {};
  ports_.step.whole_rows = shape.fill.document == 1;
  ports_.step.pending.emplace();
  ports_.takes_checkpoints = false;
}

}  // namespace tiercel
