#include "tiercel/passes/generation_programs.h"

#include <algorithm>
#include <utility>

#include "tiercel/model/ends.h"
#include "tiercel/passes/forward_writer.h"

namespace tiercel {
namespace {

Program program_with_cache(const TrainingJob& job, const SequenceCache& cache) {
  TIERCEL_ASSERT(job.decoder.grid().ranks() == 1);
  std::vector<Chunk> state = job.state.chunks();
  state.insert(state.end(), cache.chunks().begin(), cache.chunks().end());
  return {Lifetime::repeating, job.decoder.grid(), job.has_device, std::move(state)};
}

/// For each token, the length of its prompt. That includes the last token, which decoding takes in.
Value prompt_lengths(Program& program, const MicroBatch& batch, int64_t row_length,
                     const GenerationPorts& ports) {
  const Value lengths = program.temporary(DType::i32, 1, batch.tokens());
  program.compute_on(
      Queue::host, {"measure prompts"},
      [&ports, row_length, first = batch.first_row](Backend& /*backend*/, Tensor lengths) {
        for (int64_t token = 0; token < lengths.cols; ++token) {
          lengths.row<int32_t>(0)[token] =
              static_cast<int32_t>(ports.lengths[first + token / row_length] + 1);
        }
      },
      out(lengths));
  return lengths;
}

/// For each sequence, itself if it is in use, and else the first that is.
Value sequences_in_use(Program& program, const GenerationPorts& ports) {
  const Value places = program.temporary(DType::i32, 1, std::ssize(ports.lengths));
  program.compute_on(
      Queue::host, {"find sequences in use"},
      [&lengths = ports.lengths](Backend& /*backend*/, Tensor places) {
        const int64_t first =
            std::ranges::find_if(lengths, [](int64_t length) { return length > 0; }) -
            lengths.begin();
        for (int64_t sequence = 0; sequence < places.cols; ++sequence) {
          places.row<int32_t>(0)[sequence] =
              static_cast<int32_t>(lengths[sequence] > 0 ? sequence : first);
        }
      },
      out(places));
  return places;
}

}  // namespace

Program make_prompt_program(const TrainingJob& job, int64_t micro_batch_rows,
                            const SequenceCache& cache, const GenerationPorts& ports) {
  Program program = program_with_cache(job, cache);
  ForwardWriter writer(program, job);
  writer.pass().cache = &cache;
  const RotaryTables& rotary = job.decoder.rotary();
  const bool by_length = rotary.vary_up_to(job.row_length + 1);
  if (!by_length) writer.pass().rotations = rotary.write_for_positions(program, job.row_length);
  std::vector<MicroBatch> batches =
      read_full_rows(program, job.layout({micro_batch_rows}), job.row_length,
                     as_looked_up(job.decoder.config(), std::cref(ports.fill_prompt)));
  if (by_length) {
    for (MicroBatch& batch : batches) {
      rotary.write_for_tokens(program, batch,
                              prompt_lengths(program, batch, job.row_length, ports));
    }
  }
  writer.hidden_states(batches, job.decoder.blocks_that_fill_cache());
  return program;
}

Program make_decoding_program(const TrainingJob& job, const SequenceCache& cache,
                              GenerationPorts& ports) {
  TrainingJob tokens = job;
  tokens.row_length = 1;
  Program program = program_with_cache(job, cache);
  ForwardWriter writer(program, tokens);
  writer.pass().cache = &cache;
  writer.pass().extends_cache = true;
  writer.pass().rotations = job.decoder.rotary().write_for_last_tokens(program, ports.lengths);
  // Rotary positions are rows of their tables, which here have one for each sequence.
  const bool rotary = !writer.pass().rotations.empty();
  TIERCEL_ASSERT(!rotary || !position_table(job.decoder.config()));
  const auto fill = [&ports, rotary](int64_t sequence, const RowBuffers& buffers) {
    const int64_t position = std::max<int64_t>(0, ports.lengths[sequence] - 1);
    buffers.ids[0] = ports.last_tokens[sequence];
    buffers.positions[0] = static_cast<int32_t>(rotary ? sequence : position);
  };
  std::vector<MicroBatch> batches = read_full_rows(program, tokens.layout({job.batch_rows}), 1,
                                                   as_looked_up(job.decoder.config(), fill));
  if (job.batch_rows > 1 && job.decoder.routers().layers > 0) {
    batches.front().routed_like = sequences_in_use(program, ports);
  }
  const Value hidden = writer.hidden_states(batches, job.decoder.blocks().size()).front();

  const Value logits = job.decoder.head().logits(writer.pass(), hidden);
  program.compute_on(
      Queue::host, {"choose tokens"},
      [&ports](Backend& /*backend*/, Tensor logits) {
        for (int64_t sequence = 0; sequence < logits.rows; ++sequence) {
          if (ports.lengths[sequence] == 0) continue;
          ports.take_logits(sequence, logits.slice_rows({sequence, sequence + 1}).values<float>());
        }
      },
      in(logits));
  return program;
}

}  // namespace tiercel
