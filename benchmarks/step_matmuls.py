"""The matmuls of a training step, as src/tiercel/model/parts gives them to the back end."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.shapes import Shape

HEAD_TILE_ROWS = 4096


@dataclass(frozen=True)
class Product:
    name: str
    layout: str
    """nt for a forward pass, nn for an input gradient, and tn for a weight gradient."""
    rows: int
    cols: int
    depth: int
    count: float
    """How many times a step runs it."""
    in_fp32: bool = False
    """The result, which otherwise has the operands' type."""
    adds: bool = False
    has_bias: bool = False

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.cols * self.depth


def _passes(forward: Product) -> tuple[Product, Product, Product]:
    name, tokens, outputs, inputs = forward.name, forward.rows, forward.cols, forward.depth
    return (
        forward,
        Product(name, "nn", tokens, inputs, outputs, forward.count),
        Product(name, "tn", outputs, inputs, tokens, forward.count, in_fp32=True, adds=True),
    )


def _adapter(linear: Product, outputs: list[int], rank: int) -> Iterator[Product]:
    name, tokens, count = f"{linear.name} adapter", linear.rows, linear.count
    reduce = Product(name, "nt", tokens, rank * len(outputs), linear.depth, count)
    _, input_gradient, weight_gradient = _passes(reduce)
    yield from (replace(reduce, count=2 * count), replace(input_gradient, adds=True))
    yield weight_gradient
    for width in dict.fromkeys(outputs):
        times = count * outputs.count(width)
        yield from _passes(Product(name, "nt", tokens, width, rank, times, linear.in_fp32, True))


def step_products(shape: Shape, tokens: int, lora_rank: int = 0) -> list[Product]:
    hidden, is_gpt2 = shape.hidden, shape.family == "gpt2"
    key_width = (shape.qkv_width - hidden) // 2
    products: list[Product] = []
    for name, outputs, inputs, residual in (
        ("qkv", [shape.qkv_width] if is_gpt2 else [hidden, key_width, key_width], hidden, False),
        ("attention out", [hidden], hidden, True),
        ("mlp in", [shape.mlp] * (shape.mlp_input_width // shape.mlp), hidden, False),
        ("mlp out", [hidden], shape.mlp, True),
    ):
        linear = Product(
            name, "nt", tokens, sum(outputs), inputs, shape.layers, residual, residual, is_gpt2
        )
        products += _passes(linear)[: 2 if lora_rank else 3]
        if lora_rank:
            products += _adapter(linear, outputs, lora_rank)
    tile = min(HEAD_TILE_ROWS, shape.vocabulary)
    logits, input_gradient, weight_gradient = _passes(
        Product("head", "nt", tokens, tile, hidden, shape.vocabulary / tile, in_fp32=True)
    )
    products += (logits, replace(input_gradient, in_fp32=True, adds=True))
    return products if lora_rank else [*products, weight_gradient]
