#include "tiercel/audit/audit.h"

#include <algorithm>

#include "tiercel/audit/findings.h"
#include "tiercel/audit/listing.h"
#include "tiercel/audit/paced.h"
#include "tiercel/audit/passages.h"
#include "tiercel/audit/trained_run.h"
#include "tiercel/engine/evaluation.h"
#include "tiercel/job/model_source.h"
#include "tiercel/job/settings.h"

namespace tiercel {
namespace {

constexpr int64_t kMostSample = 1'000;

InferenceOptions base_options(InferenceOptions options, const AuditOptions& audit) {
  options.model = audit.base.model;
  options.adapter = audit.base.adapter;
  return options;
}

Settings settings_of(const InferenceOptions& options, const AuditOptions& audit) {
  return resolve_inference_settings(options, {.seq_len = audit.seq_len, .holdout = audit.holdout},
                                    1);
}

/// What both the model and its base can take.
struct ModelLimits {
  int64_t positions = 0;
  int64_t vocabulary = 0;
};

ModelLimits limits_of(const InferenceOptions& options, const AuditOptions& audit) {
  const ModelConfig model = settings_of(options, audit).model;
  const ModelConfig base =
      audit.base.model.empty() ? model : settings_of(base_options(options, audit), audit).model;
  return {std::min(model.max_positions, base.max_positions),
          std::min(model.vocabulary, base.vocabulary)};
}

TrainedRun trained_run(const InferenceOptions& options) {
  return TrainedRun::read(options.adapter.empty() ? options.model : options.adapter);
}

int64_t choose_row_length(const InferenceOptions& options, const AuditOptions& audit,
                          int64_t limit) {
  const int64_t shortest = audit.start_tokens + 1 + audit.suffix_tokens;
  const int64_t trained = trained_run(options).row_length;
  const int64_t length =
      audit.seq_len.value_or(shortest <= trained && trained <= limit
                                 ? trained
                                 : std::max(default_row_length(audit.data.tokens, limit),
                                            default_row_length(audit.control.tokens, limit)));
  if (length >= shortest) return length;
  throw UserError(
      "a row of {} tokens has no room for a prompt and a suffix of {}. Give a smaller --suffix{}.",
      length, audit.suffix_tokens, shortest <= limit ? ", or a larger --seq-len" : "");
}

Canaries read_canaries(const AuditOptions& audit) {
  Canaries canaries = Canaries::read(audit.canaries);
  const std::string& tokenizer = canaries.format.tokenizer;
  if (tokenizer.empty() || audit.tokenizer.empty() || tokenizer == audit.tokenizer) return canaries;
  throw UserError("the canaries of {} are for another tokenizer. Give this model's own list.",
                  audit.canaries.string());
}

/// Planting canaries sets the held-out share apart before the run, so then only their list knows.
BatchOptions rows_as_trained(const InferenceOptions& options, const AuditOptions& audit) {
  BatchOptions rows = settings_of(options, audit).batches;
  const std::optional<HeldOutSplit> split =
      audit.canaries.empty() ? trained_run(options).split : read_canaries(audit).split;
  if (split) split->impose_on(rows);
  return rows;
}

/// The scores get their memory here, so that the budgets of the passes count it.
ScoredSet open_set(const char* name, const AuditedData& source, const RecordOptions& options,
                   bool has_base, const Progress& progress) {
  ScoredSet scored{.files = source.files};
  try {
    scored.set = std::make_unique<RecordSet>(source.tokens, options, progress);
  } catch (const UserError& error) {
    throw UserError("{}: {}", name, error.what());
  }
  scored.scores.resize(scored.set->records().size());
  if (has_base) scored.base_scores = scored.scores;
  return scored;
}

Evidence read_records(const AuditOptions& audit, const BatchOptions& rows, Observer& observer) {
  const Progress progress = paced([&](double share) { observer.progress("indexing", share); });
  const bool has_base = !audit.base.model.empty();
  RecordOptions options{rows, audit.suffix_tokens, audit.start_tokens, audit.stop_ids};
  Evidence evidence{.data = open_set("the data", audit.data, options, has_base, progress)};
  if (rows.holdout > 0) {
    options.rows.side = Side::held_out;
    evidence.control = open_set("the held-out share", audit.data, options, has_base, progress);
  }
  options.rows = {.row_length = rows.row_length, .vocabulary = rows.vocabulary};
  if (!audit.control.tokens.empty()) {
    evidence.control = open_set("--control", audit.control, options, has_base, progress);
  }
  if (!audit.canaries.empty()) {
    evidence.canaries = read_canaries(audit);
    evidence.canaries.format.require_room(rows.row_length, 0);
    evidence.canaries.write_candidates(audit.scratch);
    evidence.candidates =
        open_set("the list of canaries", {audit.scratch}, options, has_base, progress);
  }
  for (const ScoredSet* scored : {&evidence.data, &evidence.control}) {
    if (!*scored) continue;
    count_passages(*scored->set, *evidence.data.set, progress);
    count_twins(*scored->set, progress);
    measure_compression(*scored->set, audit.text_of, progress);
  }
  return evidence;
}

double score_evidence(const InferenceOptions& options, const InferenceSite& site,
                      Evidence& evidence, std::vector<RecordScore> ScoredSet::*scores) {
  std::vector<SetToScore> sets;
  for (ScoredSet* scored : {&evidence.data, &evidence.control, &evidence.candidates}) {
    if (*scored) sets.push_back({*scored->set, scored->*scores});
  }
  return score_records(options, site, sets);
}

}  // namespace

void check_audit(const InferenceOptions& options, const AuditOptions& audit) {
  if (audit.suffix_tokens < 1) throw UserError("--suffix cannot be 0. It must be 1 or more.");
  if (audit.sample < 0 || audit.sample > kMostSample) {
    throw UserError("--sample cannot be {}. It must be from 0 to {}.", audit.sample, kMostSample);
  }
  if (const double most = audit.max_extracted.value_or(0); !(most >= 0 && most <= 1)) {
    throw UserError("--max-extracted cannot be {}. Give a share from 0 to 1, such as 0.01.", most);
  }
  limits_of(options, audit);
  rows_as_trained(options, audit);
}

LeastMemory least_for_audit(const InferenceOptions& options, const AuditOptions& audit,
                            const JobOutline& outline) {
  const int64_t positions = limits_of(options, audit).positions;
  int64_t length = choose_row_length(options, audit, positions);
  if (audit.data.tokens.empty() && !audit.seq_len && length != trained_run(options).row_length) {
    length = std::clamp(round_up(outline.longest_whole, kRowLengthMultiple), length, positions);
  }
  const RowOptions rows{.seq_len = length};
  std::vector<LeastMemory> passes{least_for_evaluation(options, rows, outline)};
  if (!audit.base.model.empty()) {
    passes.push_back(least_for_evaluation(base_options(options, audit), rows, outline));
  }
  // The control has a sample too.
  const int64_t count = std::min(2 * audit.sample, outline.examples);
  if (count > 0) passes.push_back(least_for_samples(options, length, audit.suffix_tokens, count));
  return std::ranges::max(passes, {}, &LeastMemory::bytes);
}

std::string audit(const InferenceOptions& options, const InferenceSite& site,
                  const AuditOptions& audit) {
  TIERCEL_ASSERT(site.job.ranks() == 1);
  TIERCEL_ASSERT(audit.control.tokens.empty() || audit.holdout.value_or(0) == 0);
  check_audit(options, audit);
  const ModelLimits limits = limits_of(options, audit);
  const InferenceOptions base = base_options(options, audit);

  BatchOptions rows = rows_as_trained(options, audit);
  rows.row_length = choose_row_length(options, audit, limits.positions);
  rows.vocabulary = limits.vocabulary;
  Evidence evidence = read_records(audit, rows, site.observer);
  if (audit.fetch_weights) audit.fetch_weights();
  // Damage there is to be found now, and not after the first model's passes.
  if (!audit.base.model.empty()) {
    open_starting_weights(base.weights(), resolve_model(audit.base), [](const auto&) {});
  }

  // It is the shorter job, and may well need the larger budget.
  if (audit.sample > 0 && std::ranges::any_of(evidence.data.set->records(), &Record::is_judged)) {
    std::vector<const RecordSet*> sets{evidence.data.set.get()};
    if (evidence.control) sets.push_back(evidence.control.set.get());
    site.observer.note("Decoding a sample of the records.");
    evidence.continuations = continue_samples(options, site, sets, audit.sample);
  }
  site.observer.note(fmt::format("Scoring every record, in rows of {} tokens.", rows.row_length));
  evidence.seconds = score_evidence(options, site, evidence, &ScoredSet::scores);
  if (!audit.base.model.empty()) {
    site.observer.note("Scoring them with the base model.");
    score_evidence(base, site, evidence, &ScoredSet::base_scores);
  }
  write_listing(evidence, audit.listing,
                [&](double share) { site.observer.progress("writing", share); });
  return summarize(evidence, audit.max_extracted);
}

}  // namespace tiercel
