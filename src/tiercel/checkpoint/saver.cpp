#include "tiercel/checkpoint/saver.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/hash.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/output/failure.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostProbeBytes = 64 * kMiB;

/// Zeros would flatter storage that compresses.
void fill_with_noise(int64_t offset, std::span<std::byte> bytes) {
  for (size_t at = 0; at + sizeof(uint64_t) <= bytes.size(); at += sizeof(uint64_t)) {
    const uint64_t word = mix_bits(offset + at);
    std::memcpy(&bytes[at], &word, sizeof word);
  }
}

/// Writing to a file that someone has deleted does not fail.
void require_state_file(const fs::path& folder, int rank) {
  const fs::path path = folder / state_file_name(rank);
  if (!exists(path)) throw RunError("{} is gone", path.string());
}

}  // namespace

CheckpointSaver::CheckpointSaver(const Options& options, const OutputClaim& claim,
                                 Communicator& job, const std::vector<Parameter>& parameters,
                                 const ShardedState& state)
    : folder_(options.out),
      keep_(options.keep),
      threads_(options.threads),
      saved_step_(options.resumed_step),
      claim_(claim),
      job_(job),
      parameters_(parameters),
      state_(state) {}

CheckpointSaver::~CheckpointSaver() {
  if (is_saving()) discard();
  await_removals();
  rmdir(folder_.root().c_str());
}

void CheckpointSaver::clear() {
  if (claim_.is_keeper()) {
    if (saved_step_ == 0) folder_.retire_after(0);
    folder_.remove_retired();
    folder_.remove_drafts();
  }
  job_.exchange({});
}

double CheckpointSaver::estimate_seconds() {
  const int64_t bytes = std::min(own_bytes(), kMostProbeBytes);
  const Stopwatch watch;
  // A disk that fails now is reported when it matters.
  failure_on_any_rank(job_, [&] {
    folder_.make_draft(0);
    StateFileWriter file(folder_.draft_of(0) / state_file_name(job_.rank()), bytes);
    file.append({0, bytes}, fill_with_noise);
    file.finish();
  });
  const double seconds = watch.seconds();
  remove_draft(0);
  return seconds * static_cast<double>(own_bytes()) / static_cast<double>(bytes);
}

bool CheckpointSaver::has_lost_newest() const {
  if (!claim_.is_keeper() || saved_step_ == 0) return false;
  std::error_code unknown;
  return !exists(folder_.path_of(saved_step_), unknown) && !unknown;
}

void CheckpointSaver::notice_losses() {
  if (!on_any_rank(job_, has_lost_newest())) return;
  int64_t newest = claim_.is_keeper() ? 0 : saved_step_;
  for (const int64_t step : folder_.steps()) {
    if (step <= saved_step_) newest = std::max(newest, step);
  }
  saved_step_ = std::ranges::min(from_all_ranks(job_, newest));
}

bool CheckpointSaver::remove_older() {
  await_removals();
  const std::vector<int64_t> steps = claim_.is_keeper() ? folder_.steps() : std::vector<int64_t>();
  const bool has_older = std::ranges::count(steps, saved_step_) > 0 && steps.front() < saved_step_;
  if (has_older) {
    failure_of([&] {
      folder_.retire_before(saved_step_);
      folder_.remove_retired();
    });
  }
  return on_any_rank(job_, has_older);
}

std::string CheckpointSaver::begin(Manifest manifest, std::string matmul_choices) {
  // The disk may need the room, also that of attempts which could not clear up.
  await_removals();
  if (claim_.is_keeper()) {
    failure_of([&] {
      folder_.remove_retired();
      folder_.remove_drafts();
    });
  }
  job_.exchange({});
  manifest_ = std::move(manifest);
  std::string failure = failure_on_any_rank(job_, [&] {
    folder_.make_draft(begun_step());
    writer_.emplace(folder_.draft_of(begun_step()) / state_file_name(job_.rank()), parameters_,
                    state_, std::move(matmul_choices));
  });
  if (!failure.empty()) discard();
  return failure;
}

std::string CheckpointSaver::commit(const Companions& companions) {
  StateFileInfo own;
  std::string failure = failure_on_any_rank(job_, [&] {
    own = writer_->finish();
    require_state_file(folder_.draft_of(begun_step()), job_.rank());
  });
  const Stopwatch watch;
  const auto unless_failed = [&](bool takes_part, const std::function<void()>& action) {
    if (!failure.empty()) return;
    failure = failure_on_any_rank(job_, [&] {
      if (takes_part) action();
    });
  };
  own.threads = threads_;
  manifest_.states = from_all_ranks(job_, own);
  // The first rank's folder has the manifest, so it is the last to get its name.
  unless_failed(claim_.is_keeper() && job_.rank() != 0, [&] { publish(); });
  unless_failed(job_.rank() == 0, [&] {
    add_first_ranks_files(companions);
    publish();
  });
  // A run without checkpoints has claimed only the first rank's folder. In any other, one rank
  // gives the draft its name, and for the rest it is gone by then.
  const bool is_claimed = sum_over_ranks(job_, {static_cast<double>(claim_.ranks().size())})[0] ==
                          static_cast<double>(job_.ranks());
  unless_failed(!is_claimed && !claim_.is_keeper(), [&] {
    failure_of([&] { folder_.publish(begun_step()); });
    require_state_file(folder_.path_of(begun_step()), job_.rank());
  });
  seconds_ = writer_->busy_seconds() + watch.seconds();
  discard();
  if (failure.empty()) {
    saved_step_ = begun_step();
    if (claim_.is_keeper()) sweep();
  }
  return failure;
}

void CheckpointSaver::add_first_ranks_files(const Companions& companions) {
  const fs::path draft = folder_.draft_of(begun_step());
  manifest_.companions = {copy_companion(companions.metrics(), draft, std::string(kMetricsName))};
  for (const auto& [name, source] : companions.model_files) {
    manifest_.companions.push_back(
        copy_companion(source, draft, fmt::format("{}/{}", kModelFilesName, name)));
  }
  write_manifest(draft / kManifestName, manifest_);
}

void CheckpointSaver::publish() {
  folder_.retire_after(saved_step_);
  folder_.publish(begun_step());
  for (const int rank : claim_.ranks()) require_state_file(folder_.path_of(begun_step()), rank);
}

void CheckpointSaver::sweep() {
  // One that will not go does no harm, and the next sweep tries again.
  failure_of([&] { folder_.retire_all_but_newest(keep_); });
  sweeping_ =
      std::async(std::launch::async, [this] { failure_of([&] { folder_.remove_retired(); }); });
}

void CheckpointSaver::await_removals() {
  if (sweeping_.valid()) sweeping_.wait();
}

void CheckpointSaver::discard() {
  writer_.reset();
  remove_draft(begun_step());
}

/// Other ranks may still be writing there, and the last to leave removes the folder.
void CheckpointSaver::remove_draft(int64_t step) const {
  const fs::path draft = folder_.draft_of(step);
  std::error_code absent;
  fs::remove(draft / state_file_name(job_.rank()), absent);
  if (job_.rank() == 0) {
    for (const auto name : {kManifestName, kMetricsName, kModelFilesName}) {
      remove_all(draft / name, absent);
    }
  }
  rmdir(draft.c_str());
}

}  // namespace tiercel
