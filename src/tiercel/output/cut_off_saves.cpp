#include "tiercel/output/cut_off_saves.h"

#include <unistd.h>

#include "tiercel/model/weights/save_journal.h"
#include "tiercel/output/failure.h"
#include "tiercel/store/file/scratch_folder.h"

namespace tiercel {
namespace {

FinishedSave finish_and_tell(const std::filesystem::path& folder, const Warn& note) {
  const FinishedSave finished = finish_recorded_save(folder);
  if (finished != FinishedSave::none) {
    remove_abandoned_scratch(folder, note);
    note(fmt::format("Finished the save in {}, which had been cut off.", folder.string()));
  }
  return finished;
}

}  // namespace

void remove_abandoned_scratch(const std::filesystem::path& out, const Warn& note) {
  const std::filesystem::path scratch = out / "scratch";
  if (std::error_code absent; !is_directory(scratch, absent)) return;
  failure_of([&] { const ScratchFolder sweeps_as_it_opens(scratch, note); });
  rmdir(scratch.c_str());
}

void finish_save_in(const std::filesystem::path& folder, const Warn& note) {
  finish_and_tell(folder, note);
}

void finish_inputs_saves(const ModelPaths& inputs, const Warn& note) {
  finish_save_in(inputs.model, note);
  finish_save_in(inputs.adapter, note);
}

void finish_saves(const ModelPaths& inputs, const std::filesystem::path& out, bool overwrites,
                  const Warn& note) {
  if (finish_and_tell(out, note) == FinishedSave::in_place && overwrites) {
    throw UserError(
        "{} now holds the result of the command that was cut off, so there is no need to repeat "
        "it. To change that result further, run this command once more.",
        out.string());
  }
  finish_inputs_saves(inputs, note);
}

}  // namespace tiercel
