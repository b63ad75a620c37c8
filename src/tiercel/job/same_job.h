#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tiercel/comm/communicator.h"
#include "tiercel/job/settings.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {

/// Whether a resumed run may differ in something. It may in what is `kept`, which is stored only
/// to be taken up again.
enum class OnResume : uint8_t { fixed, by_request, kept, free };

/// Something that all ranks must agree on. Checkpoints store those that are not free, so to spell
/// a value differently, give it a new name. One that is named as an option must be among
/// `visit_kept_options`, unless it is free.
struct Fact {
  std::string name;  ///< For users. If it is an option, they are shown the value too.
  std::string value;
  OnResume on_resume = OnResume::fixed;
  std::optional<std::string> if_not_stored;  ///< What held before checkpoints stored this.
  std::string if_changed;                    ///< Sentences that a refusal adds.
};

/// A run whose checkpoint lacks it goes on with the mask that it began with. Another would teach it
/// tokens that were kept from it, and change its rows.
inline constexpr const char* kGoldfishAnswersFact = "whether goldfish has its rule for answers";

/// The options, the model and the data. Folders, budgets and thread counts are not among them.
std::vector<Fact> facts_of(const TrainOptions& options, const Settings& settings,
                           WeightSource& weights, const Batches& batches);

/// The same of an evaluation. Only its ranks compare them.
std::vector<Fact> facts_of(const InferenceOptions& options, const Settings& settings,
                           WeightSource& weights, const Batches& rows);

/// Throws a UserError on all ranks unless they have the same values.
void require_same_facts(Communicator& job, const std::vector<Fact>& facts);

}  // namespace tiercel
