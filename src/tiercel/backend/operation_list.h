// Every operation of a Backend, as TIERCEL_OPERATION(name, (parameters), (arguments)). A file that
// needs a line for each defines that macro and includes this list, so it has no include guard.
// operations.h and expert_operations.h describe the operands.

TIERCEL_OPERATION(zero, (Tensor target), (target))
/// Between real tensors, rounding to nearest even.
TIERCEL_OPERATION(copy, (Tensor source, Tensor target), (source, target))
/// target += source, both f32.
TIERCEL_OPERATION(add, (Tensor source, Tensor target), (source, target))
/// target = factor · source, between real tensors.
TIERCEL_OPERATION(scale, (Tensor source, float factor, Tensor target), (source, factor, target))
/// Multiplies the f32 `target` by the one f32 value of `factor`.
TIERCEL_OPERATION(scale_by, (Tensor factor, Tensor target), (factor, target))
/// Adds each column's sum of the real `source` to the f32 row `sums`.
TIERCEL_OPERATION(add_column_sums, (Tensor source, Tensor sums), (source, sums))
/// Adds the squares of a contiguous real tensor to the one f64 value of `total`.
TIERCEL_OPERATION(add_squares, (Tensor source, Tensor total), (source, total))

TIERCEL_OPERATION(matmul, (const Matmul& operands), (operands))

/// Adds each token's row of the table to its row of `hidden`.
TIERCEL_OPERATION(lookup, (const Lookup& operands), (operands))
/// Adds each token's row of `hidden` to its row of the table.
TIERCEL_OPERATION(lookup_backward, (const Lookup& operands), (operands))

/// Writes this rank's part of `norm.sums` for the forward pass.
TIERCEL_OPERATION(norm_sums, (const Norm& norm), (norm))
/// `bias` is an optional f32 row, and `y` is real.
TIERCEL_OPERATION(norm, (const Norm& norm, Tensor bias, Tensor y), (norm, bias, y))
/// Writes this rank's part of `norm.sums` for the backward pass.
TIERCEL_OPERATION(norm_backward_sums, (const Norm& norm, Tensor dy), (norm, dy))
TIERCEL_OPERATION(norm_backward, (const Norm& norm, const NormGradients& gradients),
                  (norm, gradients))

TIERCEL_OPERATION(rotate, (const Rotation& operands), (operands))

TIERCEL_OPERATION(attention, (const Attention& operands), (operands))
TIERCEL_OPERATION(attention_backward,
                  (const Attention& operands, const AttentionGradients& gradients),
                  (operands, gradients))

TIERCEL_OPERATION(add_sinks, (const Sinks& operands), (operands))
/// Overwrites the f32 `dsinks`, tokens × heads, with each token's term of the sinks' gradient.
TIERCEL_OPERATION(add_sinks_backward, (const Sinks& operands, Tensor dout, Tensor dsinks),
                  (operands, dout, dsinks))

TIERCEL_OPERATION(route, (const Routing& routing, const RoutingResults& results),
                  (routing, results))
TIERCEL_OPERATION(route_backward, (const Routing& routing, const RoutingGradients& gradients),
                  (routing, gradients))
TIERCEL_OPERATION(order_choices, (const ChoiceOrder& operands), (operands))
/// Copies each token to its rows.
TIERCEL_OPERATION(spread_rows, (const TokenRowMap& map), (map))
/// Makes each token the optional real `addend`, which may be itself, plus its rows: summed in fp32
/// in that order, and rounded once.
TIERCEL_OPERATION(collect_rows, (const TokenRowMap& map, Tensor addend), (map, addend))
/// Multiplies each row of the real `x`, in place, by its value in the f32 column `weights`. Here
/// and in the next, `row_count` is as in Activation.
TIERCEL_OPERATION(weigh_rows, (Tensor weights, Tensor x, Tensor row_count), (weights, x, row_count))
/// Overwrites the f32 column `products` with the dot product of each row of `a` and of `b`, which
/// have one real dtype.
TIERCEL_OPERATION(row_products, (Tensor a, Tensor b, Tensor products, Tensor row_count),
                  (a, b, products, row_count))
TIERCEL_OPERATION(grouped_matmul, (const GroupedMatmul& operands), (operands))
/// Adds the column sums of each group of the real `source` to that group's row of the f32 `sums`.
/// The `offsets` are as in GroupedMatmul.
TIERCEL_OPERATION(add_group_sums, (Tensor source, Tensor offsets, Tensor sums),
                  (source, offsets, sums))

TIERCEL_OPERATION(convolve, (const Convolution& operands, Tensor y), (operands, y))
TIERCEL_OPERATION(convolve_backward,
                  (const Convolution& operands, const ConvolutionGradients& gradients),
                  (operands, gradients))

TIERCEL_OPERATION(delta_rule, (const DeltaRule& operands), (operands))
TIERCEL_OPERATION(delta_rule_backward,
                  (const DeltaRule& operands, const DeltaRuleGradients& gradients),
                  (operands, gradients))

TIERCEL_OPERATION(activate, (const Activation& operands, Tensor y), (operands, y))
/// Overwrites `x` and `multiplier` with their gradients.
TIERCEL_OPERATION(activate_backward, (const Activation& operands, Tensor dy), (operands, dy))

/// Writes a tile's exponentials and maxima from its f32 `logits`, and folds the tile into
/// `state`, which starts afresh if `first`. With no `state`, only the tile is written.
TIERCEL_OPERATION(loss_tile, (const LossTile& tile, Tensor logits, Tensor state, bool first),
                  (tile, logits, state, first))
/// Folds states side by side in `parts` (ranks × (tokens · kLossColumns)) into `state`.
TIERCEL_OPERATION(loss_merge, (Tensor parts, Tensor state), (parts, state))
/// Adds the loss of every token that has a target to the one f64 value of `total`.
TIERCEL_OPERATION(loss_total, (Tensor state, Tensor targets, Tensor total), (state, targets, total))
/// Overwrites the exponentials with scale · (softmax - one-hot), or 0 where there is no target.
/// The target's own probability comes from the fp32 logit in the finished `state`.
TIERCEL_OPERATION(loss_tile_backward, (const LossTile& tile, Tensor state, float scale),
                  (tile, state, scale))

/// Cuts contiguous f32 values into the nearest bf16 (ties away from zero) and the i16 that
/// restores them exactly. Infinities stay infinite, and a NaN is a NaN in both forms.
TIERCEL_OPERATION(split_master, (Tensor master, Tensor weights, Tensor remainder),
                  (master, weights, remainder))
TIERCEL_OPERATION(join_master, (Tensor weights, Tensor remainder, Tensor master),
                  (weights, remainder, master))
TIERCEL_OPERATION(adamw, (const AdamWUpdate& operands), (operands))

#undef TIERCEL_OPERATION
