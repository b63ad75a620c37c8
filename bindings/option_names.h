#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>

#include "tiercel/audit/audit.h"
#include "tiercel/audit/planting.h"
#include "tiercel/engine/export.h"
#include "tiercel/engine/generation.h"
#include "tiercel/engine/merge.h"
#include "tiercel/job/kept_options.h"

// The name by which Python gives each member of the engine's options. job/kept_options.h has those
// that a resumed run takes up, and says what a visitor is.

namespace tiercel::bindings {

/// Of a `Resources`, or of `TrainOptions`, which has the same members.
template <typename Options, typename Visit>
void visit_resources(Options& options, Visit& visit) {
  visit("memory", options.memory_bytes);
  visit("outside_bytes", options.outside_bytes);
  int64_t ram_file_bytes = 0;
  visit("ram_file_bytes", ram_file_bytes);
  options.outside_bytes += ram_file_bytes;
  visit("offload", options.offload);
  visit("threads", options.threads);
  visit("device_memory", options.device_memory_bytes);
  visit("storage_timeout", options.storage_timeout_seconds);
}

template <typename Visit>
void visit_options(CheckpointOptions& options, Visit& visit) {
  visit("resume", options.resume);
  visit("resume_from", options.resume_from);
  visit("allow_changes", options.allow_changes);
  visit("caller_options", options.caller_options);
  visit("rereads_data", options.rereads_data);
  visit("threads_are_default", options.threads_are_default);
  std::optional<double> deadline;
  visit("deadline", deadline);
  if (deadline) {
    options.deadline = std::chrono::system_clock::time_point(
        std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(*deadline)));
  }
  // Python has taken them already, since it needs some to prepare the data.
  options.take_stored_options = false;
}

template <typename Visit>
void visit_options(TrainOptions& options, Visit& visit) {
  visit_kept_options(options, visit);
  visit("model", options.model);
  visit("adapter", options.adapter);
  visit("tokens", options.tokens);
  visit("eval_tokens", options.eval_tokens);
  visit("out", options.out);
  visit("overwrite", options.overwrite);
  visit("model_files", options.model_files);
  visit("token_rows", options.lora.token_rows);
  visit("base_name", options.lora.base_name);
  visit("trace", options.trace);
  visit("device", options.device, kDeviceChoices);
  visit("grid", options.grid);
  visit("experts", options.experts, kExpertLayouts);
  visit("micro_batch", options.micro_batch);
  visit("group", options.group);
  visit("chunk_size", options.chunk_bytes);
  visit("recompute", options.recompute, kRecomputeChoices);
  visit_resources(options, visit);
  visit_options(options.checkpoints, visit);
}

template <typename Visit>
void visit_options(Planting& planting, Visit& visit) {
  visit("canaries", planting.count);
  visit("canary_repeats", planting.repeats);
  visit("tokenizer", planting.format.tokenizer);
  visit("prefix", planting.format.prefix);
  visit("digits", planting.format.digits);
  visit("ending", planting.ending);
  visit("canary_key", planting.key);
  visit("planted_tokens", planting.tokens);
  visit("held_out_tokens", planting.held_out_tokens);
}

template <typename Visit>
void visit_options(InferenceOptions& options, Visit& visit) {
  visit("model", options.model);
  visit("adapter", options.adapter);
  visit("batch_size", options.batch_size);
  visit("seed", options.seed);
  visit("precision", options.precision, kPrecisions);
  visit("device", options.device, kDeviceChoices);
  visit("grid", options.grid);
  visit("micro_batch", options.micro_batch);
  visit_resources(options.resources, visit);
}

template <typename Visit>
void visit_options(RowOptions& rows, Visit& visit) {
  visit("tokens", rows.tokens);
  visit("seq_len", rows.seq_len);
  visit("holdout", rows.holdout);
  visit("allow_truncation", rows.allow_truncation);
}

template <typename Visit>
void visit_options(GenerationOptions& options, Visit& visit) {
  visit("max_tokens", options.max_tokens);
  visit("stop_ids", options.stop_ids);
  visit("temperature", options.sampling.temperature);
  visit("top_k", options.sampling.top_k);
  visit("top_p", options.sampling.top_p);
}

template <typename Visit>
void visit_options(AuditOptions& options, Visit& visit) {
  visit("data_tokens", options.data.tokens);
  visit("data_files", options.data.files);
  visit("control_tokens", options.control.tokens);
  visit("control_files", options.control.files);
  visit("holdout", options.holdout);
  visit("seq_len", options.seq_len);
  visit("base", options.base.model);
  visit("base_adapter", options.base.adapter);
  visit("canary_file", options.canaries);
  visit("suffix", options.suffix_tokens);
  visit("sample", options.sample);
  visit("max_extracted", options.max_extracted);
  visit("tokenizer", options.tokenizer);
  visit("text_of", options.text_of);
  visit("start_tokens", options.start_tokens);
  visit("stop_ids", options.stop_ids);
  visit("listing", options.listing);
  visit("scratch", options.scratch);
  visit("fetch_weights", options.fetch_weights);
}

template <typename Visit>
void visit_options(OutputOptions& output, Visit& visit) {
  visit("out", output.out);
  visit("overwrite", output.overwrite);
  visit("save_dtype", output.save_dtype, kSaveDtypes);
}

template <typename Visit>
void visit_options(MergeOptions& options, Visit& visit) {
  visit("model", options.paths.model);
  visit("adapter", options.paths.adapter);
  visit_options(options.output, visit);
}

template <typename Visit>
void visit_options(ExportOptions& options, Visit& visit) {
  visit("checkpoint", options.checkpoint);
  visit_options(options.output, visit);
}

template <typename First, typename Second, typename Visit>
void visit_options(std::pair<First, Second>& parts, Visit& visit) {
  visit_options(parts.first, visit);
  visit_options(parts.second, visit);
}

}  // namespace tiercel::bindings
