#include "tiercel/model/parts/adapter.h"

#include "tiercel/model/lora.h"
#include "tiercel/model/parts/matmul.h"

namespace tiercel {

Adapter::Adapter(ParameterTable& table, const MatrixLayout& layout) {
  const ModelConfig& config = table.config();
  const Range one_module{0, config.lora.rank};
  std::vector<TensorBlock> a_blocks;
  std::vector<std::vector<TensorBlock>> b_blocks;
  Range outputs;
  for (const TensorRows& part : layout.parts) {
    outputs = {outputs.end, outputs.end + part.rows.size()};
    if (!is_adapted(config, part.tensor)) continue;
    const TensorSpec& matrix = table.tensors()[part.tensor];
    const TensorId a = factor_of(matrix, Factor::a, config.lora.rank).id;
    const TensorId b = factor_of(matrix, Factor::b, config.lora.rank).id;
    if (a_blocks.empty() || a_blocks.back().tensor != a) {
      modules_.push_back({.reduced = one_module.shifted(std::ssize(modules_) * config.lora.rank),
                          .outputs = outputs});
      a_blocks.push_back({a, one_module, layout.cols});
      b_blocks.emplace_back();
    }
    modules_.back().outputs.end = outputs.end;
    b_blocks.back().push_back({b, part.rows, one_module});
  }
  if (modules_.empty()) return;
  scale_ = config.lora.scale();
  a_ = table.add_factor(a_blocks, layout, Factor::a);
  for (size_t index = 0; index < modules_.size(); ++index) {
    modules_[index].b = table.add_factor(b_blocks[index], layout, Factor::b);
  }
}

Value Adapter::reduce(const Pass& pass, Value x) const {
  const Value a = pass.parameters.weights(a_);
  const Value reduced = pass.program.temporary_like(x, pass.dtype, a.rows);
  multiply(pass.program, "adapter input",
           {.a = x, .b = a, .c = reduced, .transpose_b = true, .scale = scale_});
  return reduced;
}

void Adapter::forward(const Pass& pass, Value x, Value y) const {
  const Value reduced = reduce(pass, x);
  for (const Module& module : modules_) {
    multiply(pass.program, "adapter output",
             {.a = reduced.slice_cols(module.reduced),
              .b = pass.parameters.weights(module.b),
              .c = y.slice_cols(module.outputs),
              .transpose_b = true,
              .addend = y.slice_cols(module.outputs)});
  }
}

Value Adapter::add_input_gradient(const Pass& pass, Value dy, Value dx) const {
  const Value dreduced = pass.program.temporary_like(dy, pass.dtype, modules_.back().reduced.end);
  for (const Module& module : modules_) {
    multiply(pass.program, "adapter output gradient",
             {.a = dy.slice_cols(module.outputs),
              .b = pass.parameters.weights(module.b),
              .c = dreduced.slice_cols(module.reduced),
              .scale = scale_});
  }
  multiply(pass.program, "adapter input gradient",
           {.a = dreduced, .b = pass.parameters.weights(a_), .c = dx, .addend = dx});
  return dreduced;
}

void Adapter::add_weight_gradients(const Pass& pass, const MicroBatch& batch, Value x, Value dy,
                                   Value dreduced) const {
  pass.parameters.add_product(a_, dreduced, x, {});
  if (batch.last) pass.parameters.finish(a_);
  const Value reduced = reduce(pass, x);
  for (const Module& module : modules_) {
    pass.parameters.add_product(module.b, dy.slice_cols(module.outputs),
                                reduced.slice_cols(module.reduced), {});
    if (batch.last) pass.parameters.finish(module.b);
  }
}

}  // namespace tiercel
