#include "tiercel/plan/search/module_grid.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "tiercel/machine/probes.h"
#include "tiercel/plan/search/step_sketch.h"

namespace tiercel {
namespace {

constexpr int64_t kMomentBytes = 8;

int64_t state_bytes(const ModuleJob& job, bool trained) {
  return trained ? 2 * size_of(job.precision) + kMomentBytes : size_of(job.precision);
}

/// Writes the step of the first rank, whose parts are the largest. It is only ever simulated.
class ModuleStepWriter {
 public:
  ModuleStepWriter(const ModuleJob& job, const Grid& grid)
      : job_(job),
        grid_(grid),
        tokens_(grid.batch_share(job.batch_rows).size() * job.row_length),
        program_(Lifetime::repeating, grid, job.has_device, {}) {}

  Program write() && {
    for (const LinearShapes& layers : job_.layers) forward(layers);
    for (const LinearShapes& layers : std::views::reverse(job_.layers)) backward(layers);
    update();
    return std::move(program_);
  }

 private:
  static Axis input_axis(const LinearShapes& layers) {
    return layers.role == LinearRole::closing ? Axis::x : Axis::y;
  }
  static Axis output_axis(const LinearShapes& layers) {
    return layers.role == LinearRole::closing ? Axis::y : Axis::x;
  }

  /// Inside a block of experts, which is the side on X, a token has a row for each of its choices.
  Value activations(const LinearShapes& layers, Axis axis, int64_t width) {
    const int64_t rows = axis == Axis::x ? tokens_ * layers.chosen : tokens_;
    return program_.temporary(job_.precision, rows, grid_.share(axis, width).size());
  }
  Value joined(Axis axis, Value part) {
    return grid_.size(axis) == 1 ? part : program_.all_gather("join", axis, part);
  }
  Value shard(const LinearShapes& layers, Value x, Value y) {
    const int64_t rows = layers.experts * grid_.share(Axis::z, y.cols).size();
    return program_.temporary(job_.precision, rows, x.cols);
  }
  Value gathered(const LinearShapes& layers, Value x, Value y) {
    return joined(Axis::z, shard(layers, x, y)).reshaped(layers.experts * y.cols, x.cols);
  }
  /// The work of any of a layer's three products.
  static Work product(const char* name, Value x, Value y) {
    return {name, 2.0 * static_cast<double>(std::max(x.rows, y.rows) * x.cols * y.cols)};
  }
  void multiply(Work work, Value a, Value b, Value result) {
    program_.compute(
        work, [](Backend& /*backend*/, auto... /*tensors*/) {}, in(a), in(b), out(result));
  }
  /// Work that waits for `value` and passes over it once, as a norm or an activation does.
  void use(Value value, Work work = {"between layers"}) {
    program_.compute(
        work, [](Backend& /*backend*/, Tensor /*tensor*/) {}, inout(value));
  }
  void attend(const LinearShapes& layers, Value heads, int products) {
    if (layers.heads == 0) return;
    const int64_t width = grid_.share(Axis::x, layers.heads).size() * layers.inputs / layers.heads;
    use(heads, {"attention", static_cast<double>(tokens_ * width) *
                                 static_cast<double>(products * job_.row_length)});
  }

  /// Every rank of X and Y does all of this work.
  void multiply_whole(const LinearShapes& layers, int products) {
    for (const int64_t outputs : layers.outputs) {
      const Value y = program_.temporary(job_.precision, tokens_ * layers.chosen, outputs);
      use(y, {"linear",
              2.0 * products * static_cast<double>(y.size()) * static_cast<double>(layers.inputs)});
    }
  }

  void forward(const LinearShapes& layers) {
    if (layers.role == LinearRole::whole) return multiply_whole(layers, 1);
    const Value x = activations(layers, input_axis(layers), layers.inputs);
    attend(layers, x, 2);
    std::vector<Value> results;
    for (const int64_t outputs : layers.outputs) {
      const Value y = results.emplace_back(activations(layers, output_axis(layers), outputs));
      multiply(product("linear", x, y), x, gathered(layers, x, y), y);
      program_.all_reduce("sum outputs", input_axis(layers), y);
    }
    for (const Value& y : results) {
      use(layers.role == LinearRole::opening ? y : joined(output_axis(layers), y));
    }
  }

  void backward(const LinearShapes& layers) {
    if (layers.role == LinearRole::whole) return multiply_whole(layers, layers.trained ? 2 : 1);
    const Value x = activations(layers, input_axis(layers), layers.inputs);
    const Value dx = activations(layers, input_axis(layers), layers.inputs);
    std::vector<Value> gradients;
    for (const int64_t outputs : layers.outputs) {
      const Value dy = gradients.emplace_back(activations(layers, output_axis(layers), outputs));
      multiply(product("input gradient", x, dy), dy, gathered(layers, x, dy), dx);
    }
    program_.all_reduce("sum input gradients", output_axis(layers), dx);
    if (layers.trained) {
      for (const Value& dy : gradients) weight_gradient(layers, x, dy);
    }
    use(layers.role == LinearRole::closing ? dx : joined(input_axis(layers), dx));
    attend(layers, dx, 4);
  }

  void weight_gradient(const LinearShapes& layers, Value x, Value dy) {
    const Value own = gradients_.emplace_back(shard(layers, x, dy));
    const int parts = grid_.size(Axis::z);
    const Value all = parts == 1 ? own : program_.temporary(own.dtype, parts * own.rows, own.cols);
    multiply(product("weight gradient", x, dy), dy, x, all);
    if (parts > 1) program_.reduce_scatter("sum weight gradients", Axis::z, all, own);
  }

  void update() {
    int64_t values = 0;
    for (const Value& gradient : gradients_) {
      use(gradient);
      values += gradient.size();
    }
    if (values == 0) return;
    const Value all = program_.temporary(job_.precision, 1, values);
    use(all);
    program_.all_reduce("average gradients", Axis::d, all);
    use(all);
    use(program_.temporary(DType::u8, values, state_bytes(job_, true)), {"update"});
  }

  const ModuleJob& job_;
  Grid grid_;
  int64_t tokens_;
  Program program_;
  std::vector<Value> gradients_;
};

}  // namespace

Network measure_module_network(int ranks, int ranks_per_host, bool has_device,
                               const GroupTimer& seconds) {
  constexpr int64_t kMostValues = int64_t{1} << 24;
  Network network{.ranks_per_host = ranks_per_host};
  const auto measure = [&](int size) {
    Link link = measure_link(size, kMostValues / size, [&](CollectiveKind kind, int64_t part) {
      return seconds(kind == CollectiveKind::all_gather, size, part);
    });
    if (has_device) link.host_load = 0;
    // Smaller groups than the measured ones wait for fewer peers.
    network.seconds_per_peer = std::exchange(link.latency_seconds, 0) / (size - 1);
    return link;
  };
  if (ranks_per_host > 1) network.within_host = measure(ranks_per_host);
  if (ranks > ranks_per_host) network.between_hosts = measure(ranks);
  return network;
}

Program module_step(const ModuleJob& job, const Grid& grid) {
  return ModuleStepWriter(job, grid).write();
}

GridShape choose_module_grid(const ModuleJob& job, int ranks, const Machine& machine) {
  // Narrow layers leave some ranks idle, but attention is split in whole heads.
  GridLimits limits{ranks, ranks, job.batch_rows};
  int64_t split_bytes = 0;
  int64_t whole_bytes = 0;
  for (const LinearShapes& layers : job.layers) {
    if (layers.heads > 0) limits.most_on_x = std::min(limits.most_on_x, layers.heads);
    for (const int64_t outputs : layers.outputs) {
      (layers.role == LinearRole::whole ? whole_bytes : split_bytes) +=
          layers.experts * layers.inputs * outputs * state_bytes(job, layers.trained);
    }
  }
  std::vector<GridShape> possible = possible_grids(ranks, limits);
  std::erase_if(possible, [&](const GridShape& grid) {
    const int copies = grid[3];
    return copies > 1 && whole_bytes + split_bytes / (ranks / copies) > job.memory_bytes / 2;
  });
  // As for the decoder: as much as goes on Z, and then on X.
  const GridShape usual = std::ranges::max(
      possible, {}, [](const GridShape& grid) { return std::pair(grid[2], grid[0]); });
  const auto seconds_on = [&](const GridShape& grid) {
    return seconds_in_endless_memory(std::make_shared<Program>(module_step(job, {grid})), machine);
  };
  return search_grids(possible, usual, machine.network.ranks_per_host, seconds_on).front().shape;
}

}  // namespace tiercel
