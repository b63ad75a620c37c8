#include "tiercel/engine/check/operation_cases.h"

// The operations that a device may hand to its libraries, at shapes that those take and do not.

namespace tiercel {
namespace {

enum class Epilogue : uint8_t {
  none,
  bias,
  scale_and_accumulate,
  wide_output,
  accumulate,
  bias_and_addend
};

void check_matmul(const OperationCases& cases, bool transpose_a, bool transpose_b,
                  Epilogue epilogue) {
  Trial& trial = cases.trial;
  trial.start(cases.ragged);
  const int64_t rows = cases.tokens();
  const int64_t cols = cases.ragged ? 51 : 192;
  const int64_t depth = cases.ragged ? 83 : 256;
  const Tensor a =
      trial.random(cases.dtype, transpose_a ? depth : rows, transpose_a ? rows : depth);
  const Tensor b =
      trial.random(cases.dtype, transpose_b ? cols : depth, transpose_b ? depth : cols);
  const bool biased = epilogue == Epilogue::bias || epilogue == Epilogue::bias_and_addend;
  const Tensor bias = biased ? trial.random(DType::f32, 1, cols, 20) : Tensor{};
  const bool scaled = epilogue == Epilogue::scale_and_accumulate;
  const bool in_place = scaled || epilogue == Epilogue::accumulate;
  const DType output = epilogue >= Epilogue::wide_output ? DType::f32 : cases.dtype;
  const Tensor addend = in_place || epilogue == Epilogue::bias_and_addend
                            ? trial.random(output, rows, cols, 20)
                            : Tensor{};
  const Tensor c = in_place ? addend : trial.blank(output, rows, cols);
  const std::string name =
      fmt::format("matmul ({}{}{}{}{})", transpose_a ? 't' : 'n', transpose_b ? 't' : 'n',
                  bias ? ", bias" : "", addend ? ", addend" : "", scaled ? ", scale" : "");
  // Tensor cores truncate their partial sums.
  const double tolerance = cases.dtype == DType::bf16 ? 5 * kReordered : kReordered;
  cases.compare(name, a, tolerance, [&](Backend& backend, Twins on) {
    backend.matmul(
        {on(a), on(b), on(c), transpose_a, transpose_b, on(bias), on(addend), scaled ? 0.7F : 1});
  });
}

struct AttentionShape {
  int64_t head_dim = 0;
  int64_t heads = 4;
  int64_t group_size = 2;
  int64_t group_offset = 0;
  int64_t window = 0;
  bool whole_rows = false;
  bool one_long_row = false;
  float cap = 0;
  bool sinks = false;
};

/// cuDNN takes such a row in three tiles, and one document has tokens in all of them.
constexpr int64_t kLongRowTokens = 4224;
constexpr Range kLongDocument{1400, 2850};

constexpr AttentionShape kRaggedShapes[] = {
    {.head_dim = 18, .group_size = 3, .group_offset = 2},
    {.head_dim = 80, .heads = 2, .window = 20, .sinks = true},
    {.head_dim = 250, .heads = 1, .group_size = 1, .whole_rows = true},
    {.head_dim = 390, .heads = 1, .group_size = 1, .window = 9, .cap = 2}};

constexpr AttentionShape kRoundShapes[] = {{.head_dim = 64, .group_size = 1, .whole_rows = true},
                                           {.head_dim = 64, .window = 20, .sinks = true},
                                           {.head_dim = 128},
                                           {.head_dim = 128, .window = 50, .whole_rows = true},
                                           {.head_dim = 32, .heads = 2, .cap = 2}};

/// It leaves `out` and `log_sums` changed, for attention's backward pass to be checked with.
void check_sinks(const OperationCases& cases, Tensor out, Tensor log_sums, Tensor dout) {
  const Tensor sinks = cases.trial.random(DType::f32, 1, log_sums.rows, 4);
  const Tensor dsinks = cases.trial.blank(DType::f32, out.rows, sinks.cols);
  cases.compare("add_sinks", out, kReordered, [&](Backend& backend, Twins on) {
    backend.add_sinks({on(sinks), on(out), on(log_sums)});
  });
  cases.compare("add_sinks_backward", out, kReordered, [&](Backend& backend, Twins on) {
    backend.add_sinks_backward({on(sinks), on(out), on(log_sums)}, on(dout), on(dsinks));
  });
}

/// As a rule two rows, with q, k and v side by side as a layer has them.
void check_attention(const OperationCases& cases, const AttentionShape& shape) {
  Trial& trial = cases.trial;
  trial.start(cases.ragged);
  const int64_t row_length = shape.one_long_row ? kLongRowTokens : (cases.ragged ? 75 : 128);
  const int64_t tokens = shape.one_long_row ? row_length : 2 * row_length;
  const int64_t width = shape.heads * shape.head_dim;
  const int64_t key_width =
      ceil_div(shape.heads + shape.group_offset, shape.group_size) * shape.head_dim;
  const Range keys{width, width + key_width};
  const Range values = keys.shifted(key_width);
  const Tensor qkv = trial.random(cases.dtype, tokens, values.end);
  const Tensor dqkv = trial.blank(cases.dtype, tokens, values.end);
  const Tensor out = trial.blank(cases.dtype, tokens, width);
  const Tensor dout = trial.random(cases.dtype, tokens, width);
  const Tensor log_sums = trial.blank(DType::f32, shape.heads, tokens);
  int64_t position = 0;
  const Tensor positions = trial.integers(tokens, [&](int64_t token) {
    const bool starts = token % row_length == 0 ||
                        (!shape.whole_rows && token % 59 == 5 && !kLongDocument.contains(token));
    return position = starts ? 0 : position + 1;
  });
  const auto operands = [&](Twins on) {
    return Attention{.q = on(qkv).slice_cols({0, width}),
                     .k = on(qkv).slice_cols(keys),
                     .v = on(qkv).slice_cols(values),
                     .out = on(out),
                     .log_sums = on(log_sums),
                     .positions = on(positions),
                     .row_length = row_length,
                     .head_dim = shape.head_dim,
                     .group_size = shape.group_size,
                     .group_offset = shape.group_offset,
                     .window = shape.window,
                     .scale = 0.11F,
                     .whole_rows = shape.whole_rows,
                     .cap = shape.cap};
  };
  const std::string details =
      fmt::format("(head_dim {}, window {}, {}{})", shape.head_dim, shape.window,
                  shape.whole_rows ? "whole rows" : "packed", shape.cap != 0 ? ", capped" : "");
  // In bf16, each back end rounds probabilities and their gradients at places of its own.
  const double tolerance = cases.dtype == DType::bf16 ? 1e-2 : kReordered;
  cases.compare("attention " + details, out, tolerance,
                [&](Backend& backend, Twins on) { backend.attention(operands(on)); });
  if (shape.sinks) check_sinks(cases, out, log_sums, dout);
  cases.compare("attention_backward " + details, out, tolerance, [&](Backend& backend, Twins on) {
    const Tensor all = on(dqkv);
    backend.attention_backward(operands(on), {on(dout), all.slice_cols({0, width}),
                                              all.slice_cols(keys), all.slice_cols(values)});
  });
}

}  // namespace

void check_matmuls(const OperationCases& cases) {
  for (int layout = 0; layout < 4; ++layout) {
    for (const Epilogue epilogue :
         {Epilogue::none, Epilogue::bias, Epilogue::scale_and_accumulate, Epilogue::wide_output,
          Epilogue::accumulate, Epilogue::bias_and_addend}) {
      check_matmul(cases, layout / 2 == 1, layout % 2 == 1, epilogue);
    }
  }
}

void check_attentions(const OperationCases& cases) {
  using Shapes = std::span<const AttentionShape>;
  for (const AttentionShape& shape : cases.ragged ? Shapes(kRaggedShapes) : Shapes(kRoundShapes)) {
    check_attention(cases, shape);
  }
  if (!cases.ragged && cases.dtype == DType::bf16) {
    check_attention(cases, {.head_dim = 16, .heads = 2, .one_long_row = true, .sinks = true});
    check_attention(cases, {.head_dim = 256, .heads = 2, .window = 20});  // cuDNN's on Hopper.
  }
}

}  // namespace tiercel
