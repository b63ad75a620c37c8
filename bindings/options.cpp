#include "options.h"

#include <nanobind/stl/string_view.h>

#include <limits>
#include <type_traits>

#include "tiercel/audit/continuations.h"
#include "tiercel/data/truncation.h"
#include "tiercel/job/run_defaults.h"

namespace tiercel::bindings {
namespace {

template <typename Field>
constexpr bool kIsPlain =
    std::is_arithmetic_v<Field> || std::is_same_v<Field, std::pair<double, double>> ||
    std::is_same_v<Field, std::vector<int64_t>>;

/// Notes the words and the numbers that help and signatures show.
struct OptionLister {
  nb::dict defaults;
  nb::dict choices;

  template <typename Field>
  void operator()(const char* name, const Field& field) {
    if constexpr (kIsPlain<Field>) defaults[name] = field;
  }

  template <typename Field, typename Value, size_t Count>
  void operator()(const char* name, const Field& field, const Words<Value, Count>& words) {
    if constexpr (std::is_same_v<Field, Value>) defaults[name] = word_for(words, field);
    nb::list texts;
    for (const Word<Value>& word : words) texts.append(word.text);
    choices[name] = texts;
  }

  template <typename... Options>
  void add(Options... options) {
    (visit_options(options, *this), ...);
  }
};

/// Those that apply only in some case, and so are not what a member starts with.
void add_conditional_defaults(nb::dict& defaults) {
  defaults["goldfish_one_in"] = Goldfish{}.one_in;
  defaults["goldfish_context"] = Goldfish{}.context;
  defaults["lora_targets"] = kDefaultLoraTargets;
  defaults["save_every"] = kDefaultSaveIntervalSeconds;
  defaults["warmup"] = kWarmupShare;
  defaults["usual_seq_len"] = default_row_length({}, std::numeric_limits<int64_t>::max());
  defaults["usual_batch_size"] = kUsualBatchRows;
  defaults["decoding_batch_size"] = kSequencesPerPass;
  defaults["drawing_temperature"] = kDrawingTemperature;
  defaults["lost_share"] = kLostShareWithoutAsking;
}

nb::list kept_option_names() {
  nb::list names;
  const auto note = [&](const char* name, const auto&... /*field*/) { names.append(name); };
  TrainOptions options;
  visit_kept_options(options, note);
  return names;
}

}  // namespace

nb::object OptionReader::take(const char* name) {
  read_.insert(name);
  return values_.contains(name) ? nb::object(values_[name]) : nb::none();
}

void OptionReader::refuse_unread() const {
  for (const nb::handle key : values_.keys()) {
    const auto name = nb::cast<std::string>(key);
    if (read_.contains(name)) continue;
    throw nb::type_error(fmt::format("this job of the engine reads no option {}", name).c_str());
  }
}

void bind_options(nb::module_& module) {
  OptionLister lister;
  lister.add(TrainOptions{}, Planting{}, GenerationOptions{}, AuditOptions{});
  add_conditional_defaults(lister.defaults);
  module.attr("defaults") = lister.defaults;
  module.attr("choices") = lister.choices;
  module.attr("kept_options") = kept_option_names();
}

}  // namespace tiercel::bindings
