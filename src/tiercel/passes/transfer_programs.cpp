#include "tiercel/passes/transfer_programs.h"

namespace tiercel {
namespace {

ParameterId parameter_count(const TrainingJob& job) {
  return static_cast<ParameterId>(job.decoder.parameters().size());
}

/// The host never touches the state itself, which may have its home on a device.
Value staging_for(Program& program, const Shard& shard) {
  return program.temporary(DType::f32, 1, shard.weights.size());
}

void call_port(Program& program, const char* name, const ShardPort& port, ParameterId parameter,
               Operand master) {
  program.compute_on(
      Queue::host, {name},
      [&port, parameter](Backend& /*backend*/, Tensor tensor) {
        port(parameter, tensor.values<float>());
      },
      master);
}

std::vector<std::pair<MomentArray, Value>> moments_of(const Shard& shard) {
  std::vector<std::pair<MomentArray, Value>> arrays{{MomentArray::first, shard.first_moment},
                                                    {MomentArray::second, shard.second_moment}};
  if (shard.scales) arrays.emplace_back(MomentArray::scales, shard.scales);
  return arrays;
}

void load_moments_on_host(Program& program, const MomentPort& read, ParameterId parameter,
                          const Shard& shard) {
  program.compute(
      {"read moments"},
      [&read, &shard, parameter](Backend& backend, Tensor chunk) {
        backend.zero(chunk);
        if (!read) return;
        for (const auto& [which, array] : moments_of(shard)) {
          read(parameter, which, array.at(static_cast<std::byte*>(chunk.data)));
        }
      },
      out(shard.optimizer));
}

void load_moments_on_device(Program& program, const MomentPort& read, ParameterId parameter,
                            const Shard& shard) {
  program.zero(shard.optimizer);
  for (const auto& [which, array] : moments_of(shard)) {
    // Any format travels as fp32 words, which a copy leaves as they are.
    Value words = array.reshaped(1, ceil_div(array.bytes(), size_of(DType::f32)));
    words.dtype = DType::f32;
    const Value staged = program.temporary(DType::f32, 1, words.cols);
    program.compute_on(
        Queue::host, {"read moments"},
        [&read, parameter, which = which, array = array](Backend& /*backend*/, Tensor tensor) {
          if (read) read(parameter, which, Tensor::dense(tensor.data, array.dtype, 1, array.cols));
        },
        out(staged));
    program.compute(
        {"copy"},
        [&read](Backend& backend, Tensor from, Tensor to) {
          if (read) backend.copy(from, to);
        },
        in(staged), out(words));
  }
}

}  // namespace

Program make_load_program(const TrainingJob& job, const ShardPort& read,
                          const MomentPort& read_moments) {
  Program program = job.new_program(Lifetime::opening);
  program.set_phase(Phase::load);
  for (ParameterId parameter = 0; parameter < parameter_count(job); ++parameter) {
    const Shard& shard = job.state.shard(parameter);
    program.begin_stage();
    const Value master = staging_for(program, shard);
    call_port(program, "read weights", read, parameter, out(master));
    if (shard.frozen()) {
      program.copy(master, shard.weights);
      continue;
    }
    job.has_device ? load_moments_on_device(program, read_moments, parameter, shard)
                   : load_moments_on_host(program, read_moments, parameter, shard);
    if (shard.remainder) {
      program.compute(
          {"split weights"},
          [](Backend& backend, Tensor master, Tensor weights, Tensor remainder) {
            backend.split_master(master, weights, remainder);
          },
          in(master), out(shard.weights), out(shard.remainder));
    } else {
      program.copy(master, shard.weights);
    }
    // The first step runs the same schedule as the others, so it fetches a gradient too.
    program.zero(shard.gradient);
  }
  return program;
}

Program make_save_program(const TrainingJob& job, const StepPorts& ports, const ShardPort& write) {
  // A save that fails is tried again, and training may go on after it.
  Program program = job.new_program(Lifetime::repeating);
  program.set_phase(Phase::save);
  for (ParameterId parameter = 0; parameter < parameter_count(job); ++parameter) {
    const Shard& shard = job.state.shard(parameter);
    if (shard.frozen()) continue;
    program.begin_stage();
    job.state.update(program, false, parameter, &ports.pending);
    const Value master = staging_for(program, shard);
    if (shard.remainder) {
      program.compute(
          {"join weights"},
          [](Backend& backend, Tensor weights, Tensor remainder, Tensor master) {
            backend.join_master(weights, remainder, master);
          },
          in(shard.weights), in(shard.remainder), out(master));
    } else {
      program.copy(shard.weights, master);
    }
    call_port(program, "write weights", write, parameter, in(master));
  }
  return program;
}

}  // namespace tiercel
