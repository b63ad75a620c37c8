#include "tiercel/engine/run/held_out.h"

#include <utility>

#include "tiercel/comm/agreement.h"

namespace tiercel {
namespace {

std::unique_ptr<Batches> open_rows(const TrainOptions& options, BatchOptions batches,
                                   const Warn& warn) {
  const bool own_file = !options.eval_tokens.empty();
  if (!own_file && batches.holdout == 0) return nullptr;
  if (own_file) batches.holdout = 0;
  try {
    return open_batches(own_file ? options.eval_tokens : options.tokens,
                        single_rows(batches, own_file ? Side::training : Side::held_out),
                        [&](const std::string& message) { warn("held-out data: " + message); });
  } catch (const UserError& error) {
    throw UserError("held-out data: {}", error.what());
  }
}

}  // namespace

std::unique_ptr<Batches> open_held_out(const TrainOptions& options, const Settings& settings,
                                       Communicator& job, const Warn& warn) {
  std::unique_ptr<Batches> rows;
  refuse_together(job, [&] { rows = open_rows(options, settings.batches, warn); });
  const std::string own = fmt::format("{} {} {}", rows ? rows->fingerprint() : 0,
                                      settings.batches.holdout, options.eval_every.value_or(0));
  for (const std::string& other : job.exchange(own)) {
    if (other == own) continue;
    throw UserError(
        "the ranks disagree on --eval-data, --holdout or --eval-every. Start every rank with the "
        "same command and the same files.");
  }
  return rows;
}

HeldOutEvaluator::HeldOutEvaluator(const TrainOptions& options, RankTrainer& trainer,
                                   Observer& observer, int64_t steps, Executor::Poll poll)
    : trainer_(trainer),
      observer_(observer),
      steps_(steps),
      every_(options.eval_every.value_or(steps)),
      poll_(std::move(poll)) {
  if (trainer.progress().step == 0) initial_ = evaluate();
  if (initial_) observer.evaluated(*initial_);
}

void HeldOutEvaluator::complete(StepMetrics& metrics) {
  metrics.initial_evaluation = std::exchange(initial_, {});
  if (metrics.step % every_ == 0 || metrics.step == steps_) metrics.evaluation = evaluate();
}

std::optional<Evaluation> HeldOutEvaluator::evaluate() {
  if (!trainer_.can_evaluate()) return std::nullopt;
  return trainer_.evaluate(poll_, [&] { return observer_.stop_request() > 0; });
}

}  // namespace tiercel
