"""What a command may use of the machine, and how it spreads over ranks."""

from dataclasses import dataclass

from tiercel.options import values
from tiercel.options.base import OptionSet, choice, option, python_option
from tiercel.options.values import several, whole_number

MACHINE = "memory, storage and processors"


@dataclass(frozen=True, kw_only=True)
class MachineOptions(OptionSet):
    memory: int | None = option(
        MACHINE, values.size, "SIZE", "cap on a host's resident memory (most of what is free)"
    )
    offload: list[str] | None = option(
        MACHINE,
        values.places,
        "PATH[,rate=200MB/s][,size=100GB]",
        "folder or s3://bucket/prefix for state; repeat it for more (a scratch folder in DIR)",
    )
    storage_timeout: float | None = option(
        MACHINE,
        values.duration,
        "TIME",
        "how long to wait for a full disk or a lost store ({default:time})",
    )
    device: str | None = choice(MACHINE, "what computes ({default})")
    device_memory: int | None = option(
        MACHINE, values.size, "SIZE", "cap on what a rank takes of its GPU (what is free)"
    )
    threads: int | None = option(
        MACHINE, whole_number, "N", "for each rank ($OMP_NUM_THREADS, or all its cores)"
    )


@dataclass(frozen=True, kw_only=True)
class GridOptions(OptionSet):
    ranks: int | None = python_option(
        MACHINE, whole_number, "N", "processes to start on this host (1, or the launcher's count)"
    )
    grid: tuple[int, ...] | None = option(
        MACHINE, several(4, whole_number, "2,1,2,1"), "X,Y,Z,D", "layout of the ranks (planned)"
    )
    micro_batch: int | None = option(MACHINE, whole_number, "N", "rows computed at once (planned)")


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(OptionSet):
    group: int | None = option(
        MACHINE, whole_number, "N", "micro-batches that pass the layers together (planned)"
    )
    experts: str | None = choice(MACHINE, "whether weights or tokens travel along Z (planned)")
    recompute: str | None = choice(MACHINE, "of activations ({default})")
    chunk_size: int | None = option(
        MACHINE, values.size, "SIZE", "the most weights that move and compute at once (planned)"
    )
