#include "tiercel/checkpoint/resumption.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/backend/matmul_choices.h"
#include "tiercel/checkpoint/changes.h"
#include "tiercel/checkpoint/state_file.h"
#include "tiercel/checkpoint/stored_options.h"
#include "tiercel/comm/agreement.h"
#include "tiercel/core/host.h"
#include "tiercel/core/json_object.h"
#include "tiercel/job/option_words.h"
#include "tiercel/model/families/model_config.h"
#include "tiercel/model/tensors.h"
#include "tiercel/model/weights/centring.h"
#include "tiercel/model/weights/weights.h"
#include "tiercel/output/cut_off_saves.h"
#include "tiercel/output/output_files.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCpu = "CPU: ";
/// Escaped, they must leave the manifest small enough to be read.
constexpr int64_t kMostCallerOptionBytes = 3 * kMiB;

std::string describe(const Device* device) {
  if (device != nullptr) return device->description();
  const CpuDescription cpu = describe_cpu();
  return fmt::format("{}{}, {}", kCpu, cpu.model_name, cpu.instruction_set);
}

fs::path chosen_folder(const TrainOptions& options) {
  return CheckpointFolder(options.out).named(options.checkpoints.resume_from);
}

bool lies_in_out(const fs::path& checkpoint, const TrainOptions& options) {
  std::error_code absent;
  return equivalent(checkpoint / "..", CheckpointFolder(options.out).root(), absent);
}

void check_choices(const CheckpointOptions& options) {
  if (options.keep < 1) throw UserError("--keep-checkpoints cannot be 0. It must be 1 or more.");
  if (options.allow_changes && !options.resume && options.resume_from.empty()) {
    throw UserError("--allow-changes is for a run that is resumed. Add --resume, or leave it out.");
  }
  int64_t bytes = 0;
  for (const auto& [name, value] : options.caller_options) bytes += std::ssize(name + value);
  if (bytes > kMostCallerOptionBytes) {
    throw UserError("a checkpoint keeps {} of options, and these take {}. Shorten the longest.",
                    format_bytes(kMostCallerOptionBytes), format_bytes(bytes));
  }
}

/// Whether what `out` holds is an earlier part of this run, as far as names can tell.
bool continues_in_place(const TrainOptions& options) {
  const CheckpointFolder folder(options.out);
  const std::vector<int64_t> steps = folder.steps();
  std::error_code absent;
  if (options.checkpoints.resume_from.empty()) {
    return options.checkpoints.resume &&
           (!steps.empty() || exists(options.out / kRecordName, absent));
  }
  const fs::path chosen = chosen_folder(options);
  // Only the first host's folder has the manifest.
  if (exists(chosen / kManifestName, absent) || lies_in_out(chosen, options)) {
    return lies_in_out(chosen, options);
  }
  throw UserError(
      "--resume-from: there is no checkpoint {}. Name a checkpoint's folder{}.", chosen.string(),
      steps.empty() ? "" : fmt::format(", or one of the steps {}", fmt::join(steps, ", ")));
}

void check_content(const TrainOptions& options, int ranks) {
  const std::optional<OutputFiles> outputs = outputs_of_run(options, ranks);
  if (outputs) CheckpointFolder(options.out).require_usable(options.checkpoints.every_steps != 0);
  if (!continues_in_place(options)) {
    check_output(options.output());
    if (!options.overwrite && !CheckpointFolder(options.out).steps().empty()) {
      throw UserError(
          "{} holds the checkpoints of an earlier run. Continue that with --resume, choose another "
          "--out, or discard them with --overwrite.",
          options.out.string());
    }
  }
  if (outputs) outputs->require_replaceable(options.overwrite);
}

/// A model that has come into `out` since a run stopped there is not that run's to replace.
void spare_later_model(const TrainOptions& options, const Manifest& saved) {
  const std::vector<int64_t> steps = CheckpointFolder(options.out).steps();
  std::error_code absent;
  const bool has_finished =
      exists(options.out / kRecordName, absent) || (!steps.empty() && steps.back() >= saved.steps);
  if (options.overwrite || !saved.out_had_no_model || has_finished || !holds_model(options.out)) {
    return;
  }
  throw UserError(
      "{} holds a model that was not there when the run stopped. Move it, or give --overwrite "
      "beside --resume to replace it.",
      options.out.string());
}

/// Hosts may have folders of their own. The first rank goes ahead, in case there are no locks.
const TrainOptions& with_saves_finished(const TrainOptions& options, Communicator& job,
                                        Observer& observer) {
  for (const bool is_turn : {job.rank() == 0, job.rank() != 0}) {
    refuse_together(job, [&] {
      if (!is_turn) return;
      finish_saves(options.paths(), options.out, options.overwrite && !options.checkpoints.resume,
                   [&](const std::string& text) { observer.note(text); });
    });
  }
  return options;
}

}  // namespace

void check_run_folder(const TrainOptions& options, int ranks) {
  check_choices(options.checkpoints);
  require_unclaimed(options.out);
  check_content(options, ranks);
}

Resumption::Resumption(const TrainOptions& options, const Device* device, Communicator& job,
                       Observer& observer)
    : options_(with_stored_options(with_saves_finished(options, job, observer), job, observer)),
      job_(job),
      observer_(observer),
      claim_(options.out, job, on_any_rank(job, options_.checkpoints.every_steps != 0)),
      identity_{.caller_options = options_.checkpoints.caller_options, .device = describe(device)} {
  const CheckpointOptions& wishes = options_.checkpoints;
  require_same_facts(job, {{"--resume", fmt::format("{}", wishes.resume)},
                           {"--resume-from", fmt::format("{}", wishes.resume_from.empty())},
                           {"--allow-changes", fmt::format("{}", wishes.allow_changes)},
                           {"--save-every", fmt::format("{} {}", wishes.every_steps.value_or(-1),
                                                        wishes.every_seconds.value_or(0))},
                           {"--keep-checkpoints", fmt::format("{}", wishes.keep)}});
  refuse_together(job, [&] {
    check_choices(wishes);
    if (job.rank() == 0) check_content(options, job.ranks());
  });
  if (!wishes.resume_from.empty()) {
    open_chosen();
  } else if (wishes.resume) {
    find_newest();
  }
  if (record_ || checkpoint_) {
    const auto& facts = record_ ? record_->facts : checkpoint_->manifest.facts;
    options_.centring = centring_in(facts);
    options_.goldfish_knows_answers =
        facts.contains(kGoldfishAnswersFact) && facts.at(kGoldfishAnswersFact) == "on";
  }
  refuse_together(job, [&] {
    if (job.rank() == 0 && is_own_) spare_later_model(options_, checkpoint_->manifest);
  });
  identity_.out_had_no_model = !on_any_rank(job, job.rank() == 0 && holds_model(options_.out));
  options_.overwrite |= is_own_ || record_.has_value();
}

void Resumption::open_chosen() {
  checkpoint_ = open_checkpoint(chosen_folder(options_), job_, observer_);
  is_own_ = from_all_ranks(job_, lies_in_out(checkpoint_->folder, options_) ? 1 : 0).front() != 0;
}

void Resumption::find_newest() {
  if (on_any_rank(job_, job_.rank() == 0 && holds_model(options_.out))) {
    record_ = read_record(options_.out / kRecordName, job_);
    if (record_ && !options_.checkpoints.allow_changes) return;
  }
  checkpoint_ = newest_checkpoint(CheckpointFolder(options_.out), job_, observer_);
  is_own_ = checkpoint_.has_value();
}

TrainOptions Resumption::pinned_options() const {
  TrainOptions options = options_;
  if (!checkpoint_) return options;
  const Manifest& saved = checkpoint_->manifest;
  if (std::ssize(saved.states) != job_.ranks() || options.batch_size != saved.batch_size ||
      options.grid.value_or(saved.grid) != saved.grid) {
    return options;
  }
  if (saved.experts_in_place && has_experts(read_model_config(options.model))) {
    const auto layout = *saved.experts_in_place ? ExpertLayout::in_place : ExpertLayout::gathered;
    if (options.experts.value_or(layout) != layout) return options;
    options.experts = layout;
  }
  options.grid = saved.grid;
  if (saved.device.starts_with(kCpu) != identity_.device.starts_with(kCpu)) return options;
  options.micro_batch = options.micro_batch.value_or(saved.micro_batch);
  if (options.micro_batch == saved.micro_batch) options.group = options.group.value_or(saved.group);
  if (!options.chunk_bytes && saved.tile_values > 0) {
    const DType precision =
        options.precision ? *options.precision : read_model_config(options.model).precision;
    options.chunk_bytes = saved.tile_values * size_of(precision);
  }
  if (!options.threads || options.checkpoints.threads_are_default) {
    options.threads = std::min(options.threads.value_or(default_threads()),
                               static_cast<int>(saved.states[job_.rank()].threads));
  }
  return options;
}

void Resumption::attempt(const std::function<void(const TrainOptions&)>& run) {
  const TrainOptions pinned = pinned_options();
  try {
    return run(pinned);
  } catch (const UserError&) {
    const bool has_pins = pinned.grid != options_.grid || pinned.experts != options_.experts ||
                          pinned.micro_batch != options_.micro_batch ||
                          pinned.group != options_.group;
    if (!is_being_planned_ || !has_pins) throw;
  }
  run(options_);
}

void Resumption::compare(const std::vector<Fact>& facts, int64_t steps) {
  identity_.steps = steps;
  identity_.facts = stored_facts(facts);
  const bool allowed = options_.checkpoints.allow_changes;
  if (record_ && Changes(record_->facts, facts).empty()) {
    if (claim_.is_keeper())
      remove_abandoned_scratch(options_.out, std::bind_front(&Resumption::note, this));
    return observer_.ended(
        {.step = record_->progress.step, .loss = record_->progress.loss, .had_finished = true});
  }
  if (record_ && !checkpoint_) {
    const Changes changes(record_->facts, facts);
    changes.refuse_unless(allowed, options_.out);
    if (!changes.empty()) {
      throw UserError(
          "the run in {} has finished and left no checkpoint, so it cannot go on with changes. "
          "Train further with that folder as MODEL and another --out.",
          options_.out.string());
    }
  }
  record_.reset();
  if (!checkpoint_) return;

  const Changes changes(checkpoint_->manifest.facts, facts);
  changes.refuse_unless(allowed, checkpoint_->folder);
  if (const int64_t step = checkpoint_->manifest.progress.step; step > steps) {
    throw UserError(
        "the run would end at step {}, and {} is past that. Give more --steps, or an earlier "
        "checkpoint with --resume-from.",
        steps, checkpoint_->folder.string());
  }
  if (!is_being_planned_ && !changes.empty()) note("Changed: " + changes.list() + ".");
  is_being_planned_ = true;
}

void Resumption::lend_matmul_choices(Backend& backend) const {
  MatmulChoices* choices = backend.matmul_choices();
  if (!checkpoint_ || choices == nullptr) return;
  const std::vector<StateFileInfo>& files = checkpoint_->manifest.states;
  if (std::ssize(files) != job_.ranks()) return;
  const StateFileInfo& own = files[job_.rank()];
  choices->adopt(StateFileReader(checkpoint_->folder, files)
                     .read_text(job_.rank(), own.data_bytes, own.choices_bytes));
}

void Resumption::settle(const RunPlan& plan) {
  is_being_planned_ = false;
  if (!checkpoint_) return;
  const Manifest& saved = checkpoint_->manifest;
  std::vector<std::string> others;
  if (saved.grid != plan.grid) others.push_back(fmt::format("grid {}", fmt::join(saved.grid, ",")));
  if (saved.experts_in_place && saved.grid == plan.grid) {
    const std::string_view layout = word_for_experts(*saved.experts_in_place);
    if (layout != plan.experts) others.push_back(fmt::format("--experts {}", layout));
  }
  if (saved.micro_batch != plan.micro_batch) {
    others.push_back(fmt::format("micro-batch {}", saved.micro_batch));
  } else if (saved.grid == plan.grid && saved.group != plan.group) {
    others.push_back(fmt::format("--group {}", saved.group));
  }
  if (const int64_t threads = saved.states.front().threads; threads != plan.threads) {
    others.push_back(fmt::format("--threads {}", threads));
  }
  if (saved.device != identity_.device) others.push_back(printable(saved.device));
  note(fmt::format("Resuming after step {}, from {}.", saved.progress.step,
                   checkpoint_->folder.string()));
  if (others.empty()) return;
  note(fmt::format("It was written with {}, so the result agrees to rounding and not to the bit.",
                   fmt::join(others, " and ")));
}

void Resumption::note(const std::string& message) const {
  if (job_.rank() == 0) observer_.note(message);
}

}  // namespace tiercel
