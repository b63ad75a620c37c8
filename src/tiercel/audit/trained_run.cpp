#include "tiercel/audit/trained_run.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "tiercel/core/error.h"
#include "tiercel/core/json_object.h"

namespace tiercel {

std::optional<HeldOutSplit> HeldOutSplit::read(const JsonObject& stored) {
  if (!stored.has("seed") || !stored.has("holdout")) return std::nullopt;
  const nlohmann::json& seed = stored.value().at("seed");
  if (!seed.is_number_unsigned()) stored.refuse("seed", "but must be a whole number from 0.");
  return HeldOutSplit{seed.get<uint64_t>(), stored.number("holdout", 0, 1)};
}

void HeldOutSplit::impose_on(BatchOptions& rows) const {
  rows.seed = seed;
  if (rows.holdout == 0 || rows.holdout == holdout) return;
  const std::string remedy = holdout > 0 ? fmt::format("--holdout {}", holdout) : "no --holdout";
  throw UserError(
      "this model was trained with {}, so --holdout {} would take training data for unseen text. "
      "Give {}, or name unseen text with --control.",
      remedy, rows.holdout, remedy);
}

TrainedRun TrainedRun::read(const std::filesystem::path& folder) {
  try {
    const JsonObject plan = JsonObject::read(folder / "plan.json");
    const int64_t length = plan.integer("seq_len", 0, std::numeric_limits<int32_t>::max());
    // Rows that were shortened to fit the records cut none of them, and might cut the control's.
    const bool was_shortened = plan.has("defaults") &&
                               std::ranges::count(plan.texts("defaults"), "seq_len") > 0 &&
                               length < default_row_length({}, std::numeric_limits<int64_t>::max());
    return {was_shortened ? 0 : length, HeldOutSplit::read(plan)};
  } catch (const UserError&) {
    return {};
  }
}

}  // namespace tiercel
