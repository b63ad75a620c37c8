#include "tiercel/checkpoint/finder.h"

#include <utility>

#include "tiercel/checkpoint/state_file.h"
#include "tiercel/comm/agreement.h"
#include "tiercel/output/failure.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

/// Gives all ranks the first one's manifest, or returns why it has none.
std::string share_manifest(const fs::path& path, Communicator& job, Manifest& manifest) {
  std::string text;
  std::string damage;
  refuse_together(job, [&] {
    if (job.rank() != 0) return;
    try {
      text = format_manifest(read_manifest(path));
    } catch (const UnknownCheckpointVersion&) {
      throw;
    } catch (const std::runtime_error& error) {
      damage = error.what();
    }
  });
  damage = job.exchange(damage).front();
  if (damage.empty()) manifest = parse_manifest(job.exchange(text).front(), path);
  return damage;
}

/// Carries an observer's exception past the code that would take it for damage.
struct NoDamage : std::exception {
  explicit NoDamage(std::exception_ptr error) : cause(std::move(error)) {}
  std::exception_ptr cause;
};

void verify_share(const Checkpoint& checkpoint, const Communicator& job, Observer& observer) {
  const auto& [folder, manifest] = checkpoint;
  if (manifest.states.empty()) throw RunError("its manifest names no state file");
  if (job.rank() == 0) {
    for (const CompanionFile& file : manifest.companions) read_companion(folder, file);
  }
  StateFileReader reader(folder, manifest.states);
  const auto files = static_cast<int>(manifest.states.size());
  for (int file = job.rank(); file < files; file += job.ranks()) {
    reader.verify(file, [&](double fraction) {
      const int earlier = file / job.ranks();
      try {
        observer.progress("checking",
                          (earlier + fraction) / static_cast<double>(ceil_div(files, job.ranks())));
      } catch (const std::runtime_error&) {
        throw NoDamage(std::current_exception());
      }
    });
  }
}

/// Fills in the manifest, and returns what is wrong, if anything.
std::string examine(Checkpoint& checkpoint, Communicator& job, Observer& observer) {
  std::string damage = share_manifest(checkpoint.folder / kManifestName, job, checkpoint.manifest);
  try {
    if (damage.empty()) {
      damage = failure_on_any_rank(job, [&] { verify_share(checkpoint, job, observer); });
    }
  } catch (const NoDamage& interruption) {
    std::rethrow_exception(interruption.cause);
  }
  if (damage.empty()) return damage;
  return fmt::format("checkpoint {} is damaged: {}", checkpoint.folder.string(),
                     as_sentence(damage));
}

}  // namespace

Checkpoint open_checkpoint(const fs::path& folder, Communicator& job, Observer& observer) {
  Checkpoint checkpoint{folder};
  if (const std::string damage = examine(checkpoint, job, observer); !damage.empty()) {
    throw UserError("{} Name another one.", damage);
  }
  return checkpoint;
}

std::optional<Checkpoint> newest_checkpoint(const CheckpointFolder& folder, Communicator& job,
                                            Observer& observer) {
  std::vector<int64_t> steps = job.rank() == 0 ? folder.steps() : std::vector<int64_t>();
  const size_t count = from_all_ranks(job, steps.size()).front();
  for (steps.resize(count); !steps.empty(); steps.pop_back()) {
    Checkpoint checkpoint{folder.path_of(from_all_ranks(job, steps.back()).front())};
    const std::string damage = examine(checkpoint, job, observer);
    if (damage.empty()) return checkpoint;
    if (steps.size() == 1) {
      throw UserError(
          "{} There is none before it. Restore it from a copy, or train from the start with "
          "--overwrite and without --resume.",
          damage);
    }
    if (job.rank() == 0) observer.warning(damage + " Trying the one before it.");
  }
  return std::nullopt;
}

std::optional<Manifest> read_record(const fs::path& path, Communicator& job) {
  Manifest manifest;
  if (!share_manifest(path, job, manifest).empty()) return std::nullopt;
  return manifest;
}

}  // namespace tiercel
