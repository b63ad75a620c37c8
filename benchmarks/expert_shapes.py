"""Shapes whose MLPs are mixtures of experts."""

from dataclasses import dataclass, replace

from benchmarks.shapes import Shape


@dataclass(frozen=True, kw_only=True)
class MixtureShape(Shape):
    """Granite MoE. `mlp` is the width of one expert."""

    experts: int
    chosen: int

    @property
    def _expert_parameters(self) -> int:
        return 3 * self.mlp * self.hidden

    @property
    def matmul_parameters(self) -> int:
        """Those that a token meets: the router's, and its chosen experts'."""
        attention_and_router = self.hidden * (self.qkv_width + self.hidden + self.experts)
        layer = attention_and_router + self.chosen * self._expert_parameters
        return self.layers * layer + self.hidden * self.vocabulary

    @property
    def _other_parameters(self) -> int:
        idle = self.layers * (self.experts - self.chosen) * self._expert_parameters
        return idle + super()._other_parameters

    def shrunk(self) -> "MixtureShape":
        few = replace(self, layers=2, experts=8, chosen=2)
        return replace(few, hidden=256, mlp=64, heads=4, kv_heads=2, vocabulary=2048)

    def config(self) -> dict[str, object]:
        return super().config() | {
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.chosen,
            # The default of 1 would saturate attention.
            "attention_multiplier": (self.hidden // self.heads) ** -0.5,
        }


EXPERTS = MixtureShape("granitemoe", 6, 1024, 512, 16, 8, 49155, experts=32, chosen=8)
