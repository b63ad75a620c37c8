// A save is cut off at each of its calls in turn. The folder must never load as a mixture, and the
// next command must find the old model or the new one, whole.

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>
#include <map>

#include "faults/system_calls.h"
#include "model/model_folder.h"
#include "support/expect_error.h"
#include "support/tiny_job.h"
#include "tiercel/model/weights/save_journal.h"

namespace tiercel::testing {
namespace {

namespace fs = std::filesystem;
using Contents = std::map<std::string, std::string>;

Contents visible_files(const fs::path& folder) {
  Contents files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder);
    if (entry.is_regular_file() && !name.starts_with('.')) files[name] = read_text(entry);
  }
  return files;
}

void reset_to(const fs::path& original, const fs::path& folder) {
  remove_all(folder);
  copy(original, folder, fs::copy_options::recursive);
}

/// Runs `work` in a process whose call number `call` on `folder` meets the fault, if it has one.
bool strikes(FaultKind kind, int64_t call, const fs::path& folder,
             const std::function<void()>& work) {
  static void* const shared =
      mmap(nullptr, sizeof(FaultCounts), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  FaultCounts& counts = *new (shared) FaultCounts;
  const pid_t child = fork();
  if (child == 0) {
    inject(
        {.kind = kind, .folder = folder, .first_call = call, .seed = static_cast<uint64_t>(call)},
        folder.string(), counts);
    try {
      work();
    } catch (const std::runtime_error&) {
      _exit(1);
    }
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_TRUE(counts.struck > 0 || status == 0);
  return counts.struck > 0;
}

struct Save {
  int64_t old_shard_bytes;
  int64_t new_shard_bytes;
  bool in_place;
};

class CutOffSave : public ::testing::TestWithParam<Save> {
 protected:
  CutOffSave() {
    create_directory(source_.path() / "additional_chat_templates");
    write_text(source_.path() / "additional_chat_templates/tools.jinja", "template");
    write_text(source_.path() / "tokenizer.json", "tokens");
    source_.stage({.target = old_.path(), .shard_bytes = GetParam().old_shard_bytes}, 1)->commit();
    for (const char* name : {"adapter_config.json", "adapter_model.safetensors", "notes.txt"}) {
      write_text(old_.path() / name, name);
    }
    old_files_ = visible_files(old_.path());
    reset();
    stage()->commit();
    new_files_ = visible_files(out_.path());
  }

  void reset() const { reset_to(old_.path(), out_.path()); }

  std::unique_ptr<ModelWriter> stage() const {
    return (GetParam().in_place ? out_ : source_)
        .stage({.target = out_.path(), .shard_bytes = GetParam().new_shard_bytes}, 2);
  }

  /// Returns whether the new model is there in the end.
  bool check_and_finish() const {
    const Contents left = visible_files(out_.path());
    EXPECT_TRUE(!left.contains("config.json") || left == old_files_ || left == new_files_);
    const FinishedSave finished = finish_recorded_save(out_.path());
    const Contents after = visible_files(out_.path());
    EXPECT_TRUE(after == new_files_ || (after == old_files_ && finished == FinishedSave::none));
    EXPECT_NE(finished, GetParam().in_place ? FinishedSave::elsewhere : FinishedSave::in_place);
    EXPECT_FALSE(has_recorded_save(out_.path()));
    return after == new_files_;
  }

  /// Kills a commit as it enters its system call number `call`, if it has one.
  bool kills_commit_at(int call) const {
    reset();
    const pid_t child = fork();
    if (child == 0) {
      const auto writer = stage();
      if (ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0 || raise(SIGSTOP) != 0) _exit(1);
      writer->commit();
      _exit(0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    for (int stop = 0; stop <= 2 * call && WIFSTOPPED(status); ++stop) {
      ptrace(PTRACE_SYSCALL, child, nullptr, nullptr);
      waitpid(child, &status, 0);
    }
    if (!WIFSTOPPED(status)) return false;
    kill(child, SIGKILL);
    waitpid(child, &status, 0);
    return true;
  }

  /// Leaves a save that is recorded, and has moved nothing.
  void record() const {
    for (int64_t call = 0; !has_recorded_save(out_.path()); ++call) {
      reset();
      ASSERT_TRUE(strikes(FaultKind::kill, call, out_.path(), [&] { stage()->commit(); }));
    }
  }

  ModelFolder source_{kTinyLlama};
  ModelFolder out_{kTinyLlama};
  TempFolder old_;
  Contents old_files_;
  Contents new_files_;
};

TEST_P(CutOffSave, ByAKillAtEverySystemCall) {
  std::string outcomes;
  for (int call = 0; kills_commit_at(call) && !HasFailure(); ++call) {
    SCOPED_TRACE(call);
    outcomes += check_and_finish() ? 'y' : 'n';
  }
  EXPECT_TRUE(outcomes.starts_with('n') && outcomes.ends_with('y')) << outcomes;
  EXPECT_TRUE(std::ranges::is_sorted(outcomes)) << outcomes;
  EXPECT_FALSE(new_files_.contains("adapter_config.json"));
  EXPECT_TRUE(new_files_.contains("notes.txt"));
  RecordProperty("calls", static_cast<int>(outcomes.size()));
}

TEST_P(CutOffSave, ByAPowerCutOrAnErrorAtEveryCall) {
  for (const FaultKind kind : {FaultKind::power_cut, FaultKind::io_error}) {
    for (int64_t call = 0; !HasFailure(); ++call) {
      SCOPED_TRACE(fmt::format("fault {} at call {}", static_cast<int>(kind), call));
      reset();
      const bool struck = strikes(kind, call, out_.path(), [&] { stage()->commit(); });
      EXPECT_TRUE(check_and_finish() || struck);
      if (!struck) break;
    }
  }
}

TEST_P(CutOffSave, AndSoIsTheCommandThatFinishesIt) {
  record();
  const TempFolder recorded;
  reset_to(out_.path(), recorded.path());
  for (int64_t call = 0; !HasFailure(); ++call) {
    SCOPED_TRACE(call);
    reset_to(recorded.path(), out_.path());
    const bool struck = strikes(FaultKind::power_cut, call, out_.path(),
                                [&] { finish_recorded_save(out_.path()); });
    EXPECT_TRUE(check_and_finish());
    if (!struck) break;
  }

  reset_to(recorded.path(), out_.path());
  const fs::path weights = out_.path() / std::ranges::find_if(old_files_, [](const auto& file) {
                                           return file.first.starts_with("model");
                                         })->first;
  write_text(weights, "saved there since");
  EXPECT_TRUE(fails_with<UserError>("has changed", [&] { finish_recorded_save(out_.path()); }));
  EXPECT_EQ(read_text(weights), "saved there since");
}

INSTANTIATE_TEST_SUITE_P(, CutOffSave,
                         ::testing::Values(Save{kGiB, kGiB, true}, Save{2000, 2000, true},
                                           Save{2000, kGiB, false}, Save{kGiB, 2000, false}));

TEST(CutOffRun, InPlaceIsTrainedOnce) {
  struct Witness : Observer {
    void ended(const RunEnd& end) override { had_finished = end.had_finished; }
    bool had_finished = false;
  } witness;
  TinyJob job;
  TrainOptions& options = job.options;
  options.steps = 1;
  options.storage_timeout_seconds = 0;
  const auto run = [&] { train(options, *make_single_process(), witness); };
  run();
  const fs::path before = job.path() / "before";
  reset_to(options.out, before);
  // A record of this very run would say that there is nothing to do.
  remove(before / "tiercel-run.json");
  options.model = options.out;
  options.from_scratch = false;
  options.overwrite = options.checkpoints.resume = true;
  options.seed = 7;
  reset_to(before, options.out);
  run();
  const Contents expected = visible_files(options.out);
  const std::vector<std::string> figures = figures_in(options.out);

  int finished = 0;
  for (int64_t call = 0; !HasFailure(); ++call) {
    SCOPED_TRACE(call);
    reset_to(before, options.out);
    if (!strikes(FaultKind::kill, call, options.out / kStagingName, run)) break;
    const bool was_recorded = has_recorded_save(options.out);
    run();
    EXPECT_TRUE(witness.had_finished || !was_recorded);
    finished += was_recorded ? 1 : 0;
    const Contents after = visible_files(options.out);
    EXPECT_TRUE(after.at("model.safetensors") == expected.at("model.safetensors"));
    EXPECT_EQ(after.size(), expected.size());
    EXPECT_EQ(figures_in(options.out), figures);
    EXPECT_NE(after.at("plan.json").find("\"seed\": 7"), std::string::npos);
  }
  EXPECT_GT(finished, 0);
}

}  // namespace
}  // namespace tiercel::testing
