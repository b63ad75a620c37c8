#include "tiercel/engine/check/operation_check.h"

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/engine/check/operation_cases.h"
#include "tiercel/optim/moments.h"

namespace tiercel {
namespace {

void check_elements(const OperationCases& cases) {
  Trial& trial = cases.trial;
  trial.start(cases.ragged);
  const Tensor source = trial.random(DType::f32, cases.tokens(), cases.width());
  const Tensor real = trial.blank(cases.dtype, source.rows, source.cols);
  const Tensor target = trial.random(DType::f32, source.rows, source.cols);
  const Tensor sums = trial.random(DType::f32, 1, source.cols);
  const Tensor long_row = trial.random(cases.dtype, 1, source.size());
  const Tensor total = trial.zeros(DType::f64, 1, 1);
  *total.row<double>(0) = 1000;
  cases.compare("copy", real, kSameBits,
                [&](Backend& backend, Twins on) { backend.copy(on(source), on(real)); });
  cases.compare("add", target, kSameBits,
                [&](Backend& backend, Twins on) { backend.add(on(source), on(target)); });
  cases.compare("scale", real, kSameBits,
                [&](Backend& backend, Twins on) { backend.scale(on(source), 0.3F, on(real)); });
  cases.compare("scale_by", target, kSameBits, [&](Backend& backend, Twins on) {
    backend.scale_by(on(sums).slice_cols({0, 1}), on(target));
  });
  cases.compare("add_column_sums", real, kReordered,
                [&](Backend& backend, Twins on) { backend.add_column_sums(on(real), on(sums)); });
  cases.compare("add_squares", long_row, kReordered,
                [&](Backend& backend, Twins on) { backend.add_squares(on(long_row), on(total)); });
  cases.compare("zero", real, kSameBits,
                [&](Backend& backend, Twins on) { backend.zero(on(real)); });
}

void check_lookup_and_rotation(const OperationCases& cases) {
  Trial& trial = cases.trial;
  trial.start(cases.ragged);
  const Tensor table = trial.random(cases.dtype, 11, cases.width());
  const Tensor dtable = trial.random(DType::f32, table.rows, table.cols);
  const Tensor hidden = trial.random(DType::f32, cases.tokens(), table.cols);
  const Tensor ids = trial.integers(hidden.rows, [&](int64_t) { return trial.draw(20); });
  const Tensor angles = trial.random(DType::f32, 20, cases.ragged ? 38 : 64, 1);
  const Tensor heads = trial.random(cases.dtype, hidden.rows, 3 * angles.cols);
  cases.compare("lookup", table, kSameBits, [&](Backend& backend, Twins on) {
    backend.lookup({on(table), 4, on(ids), on(hidden)});
  });
  cases.compare("lookup_backward", dtable, kReordered, [&](Backend& backend, Twins on) {
    backend.lookup_backward({on(dtable), 4, on(ids), on(hidden)});
  });
  for (const bool inverse : {false, true}) {
    cases.compare(inverse ? "rotate (inverse)" : "rotate", heads, kReordered,
                  [&](Backend& backend, Twins on) {
                    backend.rotate({on(heads), on(angles), on(ids), inverse});
                  });
  }
  cases.compare("rotate (part of each head)", heads, kReordered, [&](Backend& backend, Twins on) {
    backend.rotate({on(heads), on(angles).slice_cols({0, 16}), on(ids), false, angles.cols});
  });
  cases.compare("rotate (adjacent pairs)", heads, kReordered, [&](Backend& backend, Twins on) {
    backend.rotate(
        {on(heads), on(angles).slice_cols({0, 22}), on(ids), false, angles.cols, 16, true});
  });
}

void check_norm(const OperationCases& cases, NormKind kind, int64_t groups, bool split) {
  Trial& trial = cases.trial;
  trial.start(cases.ragged);
  const int64_t cols = cases.width() / groups;
  const auto row_if = [&](bool wanted) {
    return wanted ? trial.random(DType::f32, 1, cols) : Tensor{};
  };
  const Tensor x =
      trial.random(groups > 1 ? cases.dtype : DType::f32, cases.tokens(), groups * cols);
  const Tensor y = trial.blank(cases.dtype, x.rows, x.cols);
  const Tensor dy = trial.random(cases.dtype, x.rows, x.cols);
  const Tensor addend = groups > 1 ? Tensor{} : trial.random(DType::f32, x.rows, x.cols);
  const Tensor stats = trial.blank(DType::f32, x.rows, 2 * groups);
  const Tensor sums = split ? trial.blank(DType::f32, x.rows, 2) : Tensor{};
  const Tensor weight = row_if(true);
  const Tensor dweight = row_if(true);
  const Tensor bias = row_if(kind == NormKind::layer);
  const Tensor dbias = row_if(kind == NormKind::layer);
  const float offset = kind == NormKind::rms ? 1 : 0;
  const auto norm = [&](Twins on) {
    return Norm{kind,     1e-2F, split ? 2 * cols : cols, on(x), on(weight), on(stats),
                on(sums), offset};
  };
  const std::string details = fmt::format("({}{}{})", kind == NormKind::layer ? "layer" : "rms",
                                          groups > 1 ? ", in groups" : "", split ? ", split" : "");
  if (split) {
    cases.compare("norm_sums " + details, x, kReordered,
                  [&](Backend& backend, Twins on) { backend.norm_sums(norm(on)); });
  }
  cases.compare("norm " + details, y, kReordered,
                [&](Backend& backend, Twins on) { backend.norm(norm(on), on(bias), on(y)); });
  if (split) {
    cases.compare("norm_backward_sums " + details, dy, kReordered, [&](Backend& backend, Twins on) {
      backend.norm_backward_sums(norm(on), on(dy));
    });
  }
  cases.compare("norm_backward " + details, dy, kReordered, [&](Backend& backend, Twins on) {
    backend.norm_backward(norm(on),
                          {on(dy), on(addend ? addend : dy), on(addend), on(dweight), on(dbias)});
  });
}

void check_activation(const OperationCases& cases, ActivationKind kind, bool gated,
                      Clamping clamping = {}) {
  Trial& trial = cases.trial;
  trial.start(cases.ragged);
  const Tensor x = trial.random(cases.dtype, 16, cases.width(), 6);
  const Tensor multiplier = gated ? trial.random(cases.dtype, x.rows, x.cols) : Tensor{};
  const Tensor y = trial.blank(cases.dtype, x.rows, x.cols);
  const Tensor dy = trial.random(cases.dtype, x.rows, x.cols);
  constexpr const char* kNames[] = {"gelu_tanh", "gelu_erf", "silu", "relu", "sigmoid", "identity"};
  const std::string details = fmt::format(
      "({}{})", clamping ? "clamped" : kNames[static_cast<int>(kind)], gated ? ", gated" : "");
  cases.compare("activate " + details, x, kReordered, [&](Backend& backend, Twins on) {
    backend.activate({kind, on(x), on(multiplier), clamping}, on(y));
  });
  cases.compare("activate_backward " + details, x, kReordered, [&](Backend& backend, Twins on) {
    backend.activate_backward({kind, on(x), on(multiplier), clamping}, on(dy));
  });
}

/// Three tiles, of which the first two are on one rank.
void check_loss(const OperationCases& cases, float cap) {
  Trial& trial = cases.trial;
  trial.start(cases.ragged);
  const int64_t tokens = cases.tokens();
  const int64_t cols = cases.width();
  const Tensor logits = trial.random(DType::f32, tokens, 3 * cols, 8);
  const Tensor exponentials = trial.blank(cases.dtype, tokens, cols);
  const Tensor maxima = trial.blank(DType::f32, 1, tokens);
  const Tensor targets =
      trial.integers(tokens, [&](int64_t) { return trial.draw(4 * cols) - cols; });
  const Tensor parts = trial.blank(DType::f32, 2, tokens * kLossColumns);
  const Tensor state = trial.blank(DType::f32, tokens, kLossColumns);
  const Tensor total = trial.zeros(DType::f64, 1, 1);
  *total.row<double>(0) = 10;
  const auto tile = [&](Twins on, int64_t index) {
    return LossTile{on(exponentials), on(maxima), on(targets), index * cols, cap};
  };
  const std::string details = cap != 0 ? " (capped)" : "";
  for (int64_t index = 0; index < 3; ++index) {
    const Tensor part =
        Tensor::dense(parts.row<float>(index / 2), DType::f32, tokens, kLossColumns);
    const Tensor own = logits.slice_cols(Range{index, index + 1}.scaled(cols));
    cases.compare("loss_tile" + details, exponentials, kReordered, [&](Backend& backend, Twins on) {
      backend.loss_tile(tile(on, index), on(own), on(part), index != 1);
    });
  }
  cases.compare("loss_merge", parts, kReordered,
                [&](Backend& backend, Twins on) { backend.loss_merge(on(parts), on(state)); });
  cases.compare("loss_total", state, kReordered, [&](Backend& backend, Twins on) {
    backend.loss_total(on(state), on(targets), on(total));
  });
  cases.compare("loss_tile_backward" + details, exponentials, kReordered,
                [&](Backend& backend, Twins on) {
                  backend.loss_tile_backward(tile(on, 2), on(state), 0.25F);
                });
}

/// Without fused multiply-add a CPU rounds differently, and may pick other codes for small moments.
bool cpu_fuses_products() {
  const std::string name = describe_cpu().instruction_set;
  return name.starts_with("avx") || name == "amx" || name == "neon";
}

void check_update(const OperationCases& cases, MomentFormat format, bool exact) {
  Trial& trial = cases.trial;
  trial.start(cases.ragged);
  const int64_t size = 16 * cases.width();
  const bool split = cases.dtype == DType::bf16 && exact;
  const Tensor master = trial.random(DType::f32, 1, size, 0.05F);
  const Tensor halves = trial.blank(DType::bf16, 1, size);
  const Tensor remainder = trial.blank(DType::i16, 1, size);
  const Tensor first = trial.zeros(moment_dtype(format), 1, size);
  const Tensor second = trial.zeros(first.dtype, 1, size);
  const Tensor scales = has_moment_scales(format)
                            ? trial.zeros(DType::f32, 1, moment_scales(format, {0, size}).size())
                            : Tensor{};
  cases.compare("split_master", master, kSameBits, [&](Backend& backend, Twins on) {
    backend.split_master(on(master), on(halves), on(remainder));
  });
  for (int64_t step = 1; step <= 2; ++step) {
    const Tensor gradient = trial.random(cases.dtype, 1, size, 0.01F);
    const std::string name =
        fmt::format("adamw ({} weights, step {})", split ? "split" : "whole", step);
    cases.compare(name, first, exact ? kSameBits : kReordered, [&](Backend& backend, Twins on) {
      backend.adamw({.weights = on(split ? halves : master),
                     .remainder = split ? on(remainder) : Tensor{},
                     .gradient = on(gradient),
                     .format = format,
                     .first_moment = on(first),
                     .second_moment = on(second),
                     .scales = on(scales),
                     .learning_rate = 1e-3,
                     .beta1 = 0.9,
                     .beta2 = 0.95,
                     .epsilon = 1e-8,
                     .weight_decay = 0.1,
                     .gradient_scale = 0.7F,
                     .step = step,
                     .seed = 7,
                     .first_index = 3 * kMomentBlockValues});
    });
  }
  const Tensor joined = trial.blank(DType::f32, 1, size);
  cases.compare("join_master", joined, kSameBits, [&](Backend& backend, Twins on) {
    backend.join_master(on(halves), on(remainder), on(joined));
  });
}

void check_all(const OperationCases& cases, bool exact_updates) {
  check_elements(cases);
  check_matmuls(cases);
  check_lookup_and_rotation(cases);
  for (const NormKind kind : {NormKind::layer, NormKind::rms}) {
    check_norm(cases, kind, 1, false);
    check_norm(cases, kind, 1, true);
    check_norm(cases, kind, 4, false);
  }
  check_attentions(cases);
  check_convolutions(cases);
  check_delta_rules(cases);
  check_experts(cases);
  for (const ActivationKind kind :
       {ActivationKind::gelu_tanh, ActivationKind::gelu_erf, ActivationKind::silu,
        ActivationKind::relu, ActivationKind::sigmoid, ActivationKind::identity}) {
    for (const bool gated : {false, true}) check_activation(cases, kind, gated);
  }
  check_activation(cases, ActivationKind::silu, true, {.limit = 1.5F, .slope = 1.702F});
  for (const float cap : {0.0F, 6.0F}) check_loss(cases, cap);
  for (const MomentFormat format : {MomentFormat::fp32, MomentFormat::bf16, MomentFormat::int8}) {
    if (exact_updates || format == MomentFormat::fp32) check_update(cases, format, exact_updates);
  }
}

}  // namespace

void OperationCases::compare(std::string_view name, Tensor subject, double tolerance,
                             const std::function<void(Backend&, Twins)>& operation) const {
  const std::string title = fmt::format("{} on {} values", name, describe_shape(subject));
  const bool ended = findings.attempt(title, [&] {
    trial.run_on_device(Stream::compute, [&](Twins on) { operation(device.backend(), on); });
  });
  operation(cpu, trial.on_host());
  if (ended) findings.add(title, trial.mismatches(tolerance));
}

void compare_operations(Device& device, Backend& cpu, Findings& findings) {
  Trial trial(device);
  const bool exact_updates = cpu_fuses_products();
  for (const bool ragged : {true, false}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      check_all({trial, cpu, device, findings, dtype, ragged}, exact_updates);
    }
  }
}

void check_operations(Device& device, Backend& cpu) {
  Findings findings(device);
  compare_operations(device, cpu, findings);
  findings.require_none();
}

}  // namespace tiercel
