#include "tiercel/output/output_claim.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <utility>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/file.h"
#include "tiercel/core/hash.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

// A regular file that is open for writing, since NFS shares no other kind of lock between hosts.
constexpr std::string_view kLockName = ".tiercel-lock";
constexpr std::string_view kMarkerPrefix = ".tiercel-marker-";

[[noreturn]] void refuse_taken(const fs::path& out) {
  throw UserError(
      "another run is writing a model to {}. Wait for it, or choose another --out. To train "
      "together, processes must be started by mpirun, by srun with --mpi=, or by --ranks.",
      out.string());
}

/// Returns false if the file system has no locks.
bool lock_or_refuse(int descriptor, int kind, const fs::path& out) {
  if (flock(descriptor, kind | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) return false;
  close(descriptor);
  refuse_taken(out);
}

bool is_still_named(int descriptor, const fs::path& path) {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

void remove_markers(const fs::path& out) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(out, ignored)) {
    if (entry.path().filename().string().starts_with(kMarkerPrefix)) fs::remove(entry, ignored);
  }
}

}  // namespace

OutputClaim::OutputClaim(fs::path out, Communicator& job, bool all_ranks_write)
    : out_(std::move(out)) {
  try {
    if (all_ranks_write && job.ranks() > 1) {
      find_keepers(job);
      return;
    }
    refuse_together(job, [&] {
      if (job.rank() != 0) return;
      lock();
      ranks_ = {0};
    });
  } catch (...) {
    release();
    throw;
  }
}

void OutputClaim::find_keepers(Communicator& job) {
  // A new name, which no host's cache can remember to be absent.
  std::random_device random;
  const uint64_t token = from_all_ranks(job, mix_bits(random(), random())).front();
  std::vector<int> keepers(job.ranks(), -1);
  for (int keeper = 0; keeper < job.ranks(); ++keeper) {
    if (keepers[keeper] >= 0) continue;
    const fs::path marker = out_ / fmt::format("{}{:016x}-{}", kMarkerPrefix, token, keeper);
    refuse_together(job, [&] {
      if (job.rank() != keeper) return;
      lock();
      File::create(marker);
    });
    std::error_code absent;
    const int own = keepers[job.rank()];
    const bool sees_it = own < 0 && (job.rank() == keeper || exists(marker, absent));
    keepers = from_all_ranks(job, sees_it ? keeper : own);
    if (job.rank() == keeper) remove_markers(out_);
  }
  for (int rank = 0; rank < job.ranks(); ++rank) {
    if (keepers[rank] == job.rank()) ranks_.push_back(rank);
  }
}

void OutputClaim::lock() {
  const fs::path path = out_ / kLockName;
  // The run before may remove the file between our opening and locking it.
  while (lock_ < 0) {
    std::error_code error;
    made_out_ |= create_directories(out_, error);
    constexpr int kFlags = O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW;
    int descriptor = open(path.c_str(), kFlags | O_EXCL, 0666);
    const bool was_there = descriptor < 0 && errno == EEXIST;
    if (was_there) descriptor = open(path.c_str(), kFlags, 0666);
    if (descriptor < 0) {
      throw UserError("cannot write a model to {}: {}. Choose a folder that you can write to.",
                      out_.string(), error ? error.message() : system_message(errno));
    }
    const bool needs_pulse =
        !lock_or_refuse(descriptor, LOCK_EX, out_) || is_on_shared_file_system(descriptor);
    try {
      if (needs_pulse && was_there && !take_over_if_still(descriptor, path)) refuse_taken(out_);
    } catch (...) {
      close(descriptor);
      throw;
    }
    if (is_still_named(descriptor, path)) {
      lock_ = descriptor;
      if (needs_pulse) pulse_ = start_pulse(lock_);
    } else {
      close(descriptor);
    }
  }
}

void OutputClaim::renew() {
  if (!is_keeper() || is_still_named(lock_, out_ / kLockName)) return;
  pulse_.reset();
  if (lock_ >= 0) close(std::exchange(lock_, -1));
  lock();
}

void OutputClaim::release() {
  pulse_.reset();
  if (is_still_named(lock_, out_ / kLockName)) {
    remove_markers(out_);
    unlink((out_ / kLockName).c_str());
  }
  if (lock_ >= 0) close(std::exchange(lock_, -1));
  if (made_out_) rmdir(out_.c_str());
}

void require_unclaimed(const fs::path& out) {
  const int descriptor = open((out / kLockName).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return;
  lock_or_refuse(descriptor, LOCK_SH, out);
  close(descriptor);
}

}  // namespace tiercel
