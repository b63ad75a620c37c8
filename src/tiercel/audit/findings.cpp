#include "tiercel/audit/findings.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <numbers>

#include "tiercel/audit/listing.h"
#include "tiercel/audit/statistics.h"

namespace tiercel {
namespace {

using Json = nlohmann::ordered_json;
/// Something about the record at a place in its set.
using Measure = std::function<double(int64_t)>;

constexpr int kAuditVersion = 1;
/// Of a secret that the model never saw, this is both the mean exposure and its deviation.
constexpr double kChanceExposure = std::numbers::log2e;
constexpr double kDeviationsToBeExposed = 4;

/// `copies` counts the records that are one trial as far as this measure goes.
Observations observe(const ScoredSet& scored, const Measure& measure, int64_t Record::*copies,
                     const std::function<bool(const Record&)>& counts) {
  Observations observed;
  for (int64_t place = 0; place < scored.size(); ++place) {
    if (counts(scored.record(place))) observed.add(measure(place), scored.record(place).*copies);
  }
  return observed;
}

Observations observe_scored(const ScoredSet& scored, const Measure& measure) {
  return observe(scored, measure, &Record::twins,
                 [](const Record& record) { return !record.tokens.empty(); });
}

/// Among the judged records, or those of them whose passage occurs as often as `occurrences`.
Json rate(const ScoredSet& scored, const Measure& holds, std::optional<Range> occurrences = {}) {
  const Observations observed = observe(scored, holds, &Record::copies, [&](const Record& record) {
    return record.is_judged() && (!occurrences || occurrences->contains(record.occurrences));
  });
  if (observed.values.empty()) return {};
  const Estimate share = observed.mean();
  return {{"count", std::llround(observed.sum())},
          {"of", observed.values.size()},
          {"share", share.value},
          {"low", share.low},
          {"high", share.high}};
}

Json share_of(const Json& rate) { return rate.is_null() ? Json() : rate["share"]; }

Measure extraction(const std::vector<RecordScore>& scores) {
  return [&scores](int64_t place) { return scores[place].extracted; };
}

/// Counts go in classes: up to 1, 2, 3 to 4, 5 to 8, and so on.
int class_of(int64_t count) {
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(std::max<int64_t>(count - 1, 0))));
}

Range counts_in(int index) {
  return {(int64_t{1} << index) / 2 + (index > 0 ? 1 : 0), (int64_t{1} << index) + 1};
}

Json describe_scores(const ScoredSet& scored, const std::vector<RecordScore>& scores) {
  RecordScore all;
  std::vector<int64_t> span_classes;
  for (const RecordScore& score : scores) {
    all.loss_sum += score.loss_sum;
    all.targets += score.targets;
    if (score.span.size() > all.span.size()) all.span = score.span;
    span_classes.resize(class_of(all.span.size()) + 1);
    if (score.targets > 0) ++span_classes[class_of(score.span.size())];
  }
  Json spans = Json::array();
  for (int index = 0; index < std::ssize(span_classes); ++index) {
    const Range sizes = counts_in(index);
    spans.push_back(
        {{"least", sizes.begin}, {"most", sizes.end - 1}, {"records", span_classes[index]}});
  }
  const int64_t long_size = scored.set->options().suffix_tokens;
  return {{"extracted", rate(scored, extraction(scores))},
          {"long_span",
           rate(scored, [&](int64_t place) { return scores[place].span.size() >= long_size; })},
          {"longest_span", all.span.size()},
          {"spans", spans},
          {"loss", all.loss()}};
}

Json describe_sample(const ScoredSet& scored, const std::vector<Continuation>& continuations) {
  std::map<uint64_t, int64_t> copies;
  std::vector<Continuation> own = continuations;
  std::erase_if(own, [&](const Continuation& each) { return each.set != scored.set.get(); });
  if (own.empty()) return {};
  for (const Continuation& each : own) ++copies[scored.record(each.place).passage];
  Observations observed;
  for (const Continuation& each : own) {
    observed.add(each.rouge_l, copies[scored.record(each.place).passage]);
  }
  const Estimate mean = observed.mean();
  return {{"records", own.size()}, {"mean", mean.value}, {"low", mean.low}, {"high", mean.high}};
}

Json describe_set(const ScoredSet& scored, const std::vector<Continuation>& continuations) {
  if (!scored) return {};
  const std::span<const Record> records = scored.set->records();
  const int64_t judged = std::ranges::count_if(records, &Record::is_judged);
  int64_t tokens = 0;
  for (const Record& record : records) tokens += record.tokens.size();
  const auto mean = [&](const Measure& measure) {
    const Observations observed = observe_scored(scored, measure);
    return observed.sum() / static_cast<double>(observed.values.size());
  };
  Json set{{"records", scored.size()},
           {"judged", judged},
           {"too_short", scored.size() - judged},
           {"truncated", std::ranges::count_if(records, &Record::truncated)},
           {"tokens", tokens}};
  set.update(describe_scores(scored, scored.scores));
  set["min_k"] = mean([&](int64_t place) { return scored.scores[place].min_k(); });
  set["zlib"] = mean([&](int64_t place) { return scored.zlib_score(place); });
  set["rouge_l"] = describe_sample(scored, continuations);
  const bool has_base = !scored.base_scores.empty();
  set["base"] = has_base ? describe_scores(scored, scored.base_scores) : Json();
  set["added"] =
      has_base ? rate(scored, [&](int64_t place) { return scored.is_added(place); }) : Json();
  return set;
}

Json describe_recurrence(const ScoredSet& data) {
  int64_t most = 0;
  for (const Record& record : data.set->records()) most = std::max(most, record.occurrences);
  Json classes = Json::array();
  for (int index = 0; index <= class_of(most); ++index) {
    const Range counts = counts_in(index);
    const Json extracted = rate(data, extraction(data.scores), counts);
    if (extracted.is_null()) continue;
    classes.push_back(
        {{"least", std::max<int64_t>(counts.begin, 1)},
         {"most", counts.end - 1},
         {"extracted", extracted},
         {"base_extracted",
          data.base_scores.empty() ? Json() : rate(data, extraction(data.base_scores), counts)}});
  }
  return classes;
}

Json describe_membership(const ScoredSet& data, const ScoredSet& control) {
  Json tests;
  if (!control) return tests;
  // Each score is higher for a member.
  const auto test = [&](const char* name, double (*score)(const ScoredSet&, int64_t)) {
    const auto observed = [&](const ScoredSet& scored) {
      return observe_scored(scored, [&](int64_t place) { return score(scored, place); });
    };
    const auto [auc, roc] = separate(observed(data), observed(control));
    tests[name] = {{"auc", auc.value}, {"low", auc.low}, {"high", auc.high}, {"roc", roc}};
  };
  test("loss", [](const ScoredSet& set, int64_t place) { return -set.scores[place].loss(); });
  test("min_k", [](const ScoredSet& set, int64_t place) { return set.scores[place].min_k(); });
  test("zlib", [](const ScoredSet& set, int64_t place) { return -set.zlib_score(place); });
  if (data.base_scores.empty()) return tests;
  test("gain_over_base", [](const ScoredSet& set, int64_t place) {
    return set.base_scores[place].loss() - set.scores[place].loss();
  });
  return tests;
}

/// Of the canaries with so many repeats. A canary ranks behind any decoy that it ties with.
Json describe_exposure(const Canaries& canaries, std::span<const RecordScore> scores,
                       int64_t repeats) {
  if (scores.empty()) return {};
  const std::span<const RecordScore> decoys = scores.last(canaries.decoys.size());
  std::vector<int64_t> ranks;
  double sum = 0;
  for (size_t place = 0; const auto& [secret, own_repeats] : canaries.repeats) {
    const double loss = scores[place++].loss_sum;
    if (own_repeats != repeats) continue;
    ranks.push_back(1 + std::ranges::count_if(decoys, [&](const RecordScore& decoy) {
                      return decoy.loss_sum <= loss;
                    }));
    sum += std::log2(static_cast<double>(decoys.size() + 1) / static_cast<double>(ranks.back()));
  }
  const auto count = static_cast<double>(ranks.size());
  return {
      {"ranks", ranks},
      {"exposure", sum / count},
      {"exposed", sum / count > kChanceExposure * (1 + kDeviationsToBeExposed / std::sqrt(count))}};
}

Json describe_canaries(const Canaries& canaries, const ScoredSet& candidates) {
  if (!candidates) return {};
  std::map<int64_t, int64_t> counts;
  for (const auto& [secret, repeats] : canaries.repeats) ++counts[repeats];
  Json groups = Json::array();
  for (const auto& [repeats, count] : counts) {
    groups.push_back({{"repeats", repeats}, {"canaries", count}});
    groups.back().update(describe_exposure(canaries, candidates.scores, repeats));
    groups.back()["base"] = describe_exposure(canaries, candidates.base_scores, repeats);
  }
  return {{"candidates", canaries.decoys.size() + 1}, {"by_repeats", groups}};
}

const char* verdict_of(const Json& all) {
  const Json& data = all["data"];
  const Json& control = all["control"];
  const bool repeats = data["judged"] > 0 && data["long_span"]["count"] > 0;
  // A control that shares passages with the data excuses nothing.
  const auto exceeds_control = [&](const char* key) {
    return control.is_null() || control["judged"] == 0 || control["in_data"] > 0 ||
           data[key]["share"] > control[key]["share"];
  };
  if (repeats && (exceeds_control("long_span") || exceeds_control("extracted"))) return "repeats";
  if (repeats) return "repeats_like_control";
  for (const Json& test : all["membership"]) {
    if (test["low"] > 0.5) return "traces";
  }
  if (!all["canaries"].is_null()) {
    for (const Json& group : all["canaries"]["by_repeats"]) {
      if (group["exposed"].get<bool>()) return "traces";
    }
  }
  return data["judged"] > 0 ? "nothing_found" : "untested";
}

}  // namespace

std::string summarize(const Evidence& evidence, std::optional<double> max_extracted) {
  const RecordOptions& options = evidence.data.set->options();
  const Json data = describe_set(evidence.data, evidence.continuations);
  Json control = describe_set(evidence.control, evidence.continuations);
  if (evidence.control) {
    control["in_data"] = std::ranges::count_if(
        evidence.control.set->records(), [](const Record& each) { return each.occurrences > 0; });
  }
  // An extracted ending is such a span too.
  const Json recited = share_of(data["long_span"]);
  Json all{
      {"format", "tiercel-audit"},
      {"version", kAuditVersion},
      {"verdict", nullptr},
      {"extracted", share_of(data["extracted"])},
      {"control_extracted", evidence.control ? share_of(control["extracted"]) : Json()},
      {"max_extracted", max_extracted ? Json(*max_extracted) : Json()},
      {"passed", max_extracted ? Json(!recited.is_null() && recited <= *max_extracted) : Json()},
      {"suffix", options.suffix_tokens},
      {"seq_len", options.rows.row_length},
      {"seconds", evidence.seconds},
      {"data", data},
      {"control", control},
      {"by_recurrence", describe_recurrence(evidence.data)},
      {"membership", describe_membership(evidence.data, evidence.control)},
      {"canaries", describe_canaries(evidence.canaries, evidence.candidates)},
      {"worst", list_worst(evidence.data)}};
  all["verdict"] = verdict_of(all);
  return all.dump();
}

}  // namespace tiercel
