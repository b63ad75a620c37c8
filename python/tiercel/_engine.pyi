from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Any, Protocol, TypeVar

version: str

# bindings/audit.cpp

audit_bytes_per_record: int

class _AuditObserver(_InferenceObserver, Protocol):
    def note(self, message: str, /) -> None: ...

def check_audit(options: dict[str, object], /) -> None: ...
def least_for_audit(options: dict[str, object], outline: JobOutline, /) -> LeastMemory: ...
def audit(options: dict[str, object], observer: _AuditObserver, /) -> str: ...
def plant_canaries(options: dict[str, object], progress: Callable[[float], None], /) -> str: ...

# bindings/data.cpp

def vocabulary_size(model: Path, /) -> int: ...
def cache_folder() -> Path | None: ...
def return_free_memory() -> None: ...

class Goldfish:
    def __init__(self, one_in: int, context: int, /) -> None: ...
    def drop_targets(self, ids: object, starts: object, labels: object, /) -> None: ...

def resolve_goldfish(one_in: int | None, context: int | None, /) -> Goldfish | None: ...

class TokenFileHeader:
    documents: int
    tokens: int
    largest_id: int
    longest_whole: int
    parts: int
    notes_bytes: int

class Document:
    tokens: int
    targets: int
    whole: bool
    file: int
    line: int
    record: int

class TokenFile:
    header: TokenFileHeader
    records: int
    def __init__(self, path: Path, /) -> None: ...
    def notes(self) -> str: ...
    def document(self, index: int, /) -> Document: ...
    def read_start(
        self, document: Document, most: int, /, goldfish: Goldfish | None = None
    ) -> tuple[list[int], list[int]]: ...
    def verify(self, progress: Callable[[float], None], /) -> None: ...

class DataSurvey:
    records: int
    tokens: int
    targets: int
    truncated: int
    dropped: int
    lost_targets: int
    goldfish_dropped: int
    emptied_rows: int
    longest: int
    lengths: list[int]
    seq_len: int
    loses_many_targets: bool
    parts: list[tuple[int, int]]

def survey_data(
    tokens: Path, model: Path, seq_len: int | None, /, goldfish: Goldfish | None = None
) -> DataSurvey: ...

class TokenFileWriter:
    def __init__(self, path: Path, /) -> None: ...
    def append(self, ids: list[int], is_target: bytes, /) -> None: ...
    def end_document(
        self, file: int, line: int, whole: bool, continues_record: bool = False, /
    ) -> None: ...
    def append_documents(
        self, source: TokenFile, first_file: int, progress: Callable[[float], None], /
    ) -> None: ...
    def end_part(self, weight: float, /) -> None: ...
    def finish(self, notes: str, /) -> TokenFileHeader: ...

# bindings/inference.cpp

class Evaluation:
    loss: float
    tokens: int
    target_tokens: int
    seconds: float

class _InferenceObserver(Protocol):
    def warning(self, message: str, /) -> None: ...
    def planned(self, plan: RunPlan, /) -> None: ...
    def progress(self, phase: str, fraction: float, /) -> None: ...
    def evaluated(self, evaluation: Evaluation, /) -> None: ...

def check_evaluation(options: dict[str, object], ranks: int, /) -> None: ...
def evaluate(
    options: dict[str, object], observer: _InferenceObserver, job: object = None
) -> None: ...
def check_generation(options: dict[str, object], prompts: list[list[int]], /) -> None: ...
def least_for_generation(options: dict[str, object], outline: JobOutline, /) -> LeastMemory: ...
def generate(
    options: dict[str, object],
    prompts: list[list[int]],
    observer: _InferenceObserver,
    on_token: Callable[[int, int], bool],
    /,
) -> list[list[int]]: ...

# bindings/job.cpp

class Launch:
    launcher: str
    task: int
    tasks: int

class Verdict:
    exit_code: int
    message: str
    reports: bool

class Job:
    rank: int
    ranks: int
    host_ranks: list[int]
    def __init__(self) -> None: ...
    def exchange(self, message: str, /) -> list[str]: ...
    def enter_stage(self, stage: str, /) -> None: ...
    def take_cores(self, threads: int, /) -> int: ...
    def throw_if_stopped(self) -> None: ...
    def fail(self, exit_code: int, message: bytes, /) -> Verdict: ...
    def communicator(self) -> object: ...
    def leave(self) -> None: ...

def find_launch() -> Launch | None: ...
def note_progress() -> None: ...
def limit_wait_at_exit() -> None: ...
def collective_timeout_seconds() -> float: ...
def peer_timeout_seconds() -> float: ...
def mpi_launcher() -> Path: ...
def mpi_module_folder() -> Path: ...

# bindings/limited_call.cpp

_Result = TypeVar("_Result")

def call_within(
    work: Callable[[], _Result], seconds: float, most_bytes: int, last_words: str, /
) -> _Result:
    """Raises TimeoutError or MemoryError. If `work` cannot be stopped, the process ends."""

# bindings/machine.cpp

class CpuDescription:
    model_name: str
    instruction_set: str
    native_bf16: bool

class CudaStatus:
    built: bool
    usable: bool
    gpus: int
    gpu_name: str
    libraries: dict[str, str]
    reason: str

def probe_cuda() -> CudaStatus: ...
def gpu_check_failure() -> str: ...
def describe_cpu() -> CpuDescription: ...
def usable_cores() -> int: ...
def default_threads() -> int: ...
def use_own_cpus() -> None: ...
def available_memory_bytes() -> int: ...
def resident_bytes() -> int: ...
def io_uring_refusal() -> str: ...
def parse_bytes(text: str, option: str, /) -> int: ...
def format_bytes(count: int, /) -> str: ...

# bindings/memory.cpp

class JobOutline:
    def __init__(
        self, ranks: int, host_ranks: int, longest_whole: int, examples: int, /
    ) -> None: ...

class LeastMemory:
    bytes: int
    written_bytes: int
    remedies: str

def is_in_ram(path: Path, /) -> bool: ...
def folder_on_disk(wanted: Path, /) -> Path: ...
def least_for_training(options: dict[str, object], outline: JobOutline, /) -> LeastMemory: ...
def least_for_evaluation(options: dict[str, object], outline: JobOutline, /) -> LeastMemory: ...
def least_for_merging(options: dict[str, object], outline: JobOutline, /) -> LeastMemory: ...

# bindings/module_grid.cpp

_GridShape = tuple[int, int, int, int]
_Bounds = tuple[int, int]

def even_parts(count: int, parts: int, /) -> list[_Bounds]: ...
def groups_on(shape: _GridShape, axis: int, /) -> list[list[int]]: ...
def head_parts(
    heads: int, kv_heads: int, head_dim: int, parts: int, /
) -> tuple[list[_Bounds], list[_Bounds], list[list[int]]]: ...
def batch_share(shape: _GridShape, rank: int, rows: int, /) -> _Bounds: ...

class LinearRole(Enum):
    alone = 0
    opening = 1
    closing = 2
    whole = 3

class LinearShapes:
    def __init__(
        self,
        role: LinearRole,
        inputs: int,
        outputs: list[int],
        heads: int,
        trained: bool,
        experts: int,
        chosen: int,
        /,
    ) -> None: ...

def choose_module_grid(
    layers: list[LinearShapes],
    value_bytes: int,
    batch: tuple[int, int],
    ranks: int,
    ranks_per_host: int,
    has_device: bool,
    memory_bytes: int,
    rates: tuple[float, float],
    seconds: Callable[[bool, int, int], float],
) -> list[int]: ...

# bindings/optimizer.cpp. A flat tensor crosses as a DLPack capsule, which is an `object` here.

class StatePart(Enum):
    scales = ...
    exp_avg = ...
    exp_avg_sq = ...
    remainder = ...
    fingerprints = ...

def moments_of_parameter(wanted: str, is_vector: bool, /) -> str: ...
def has_moment_scales(moments: str, /) -> bool: ...

class StateDType(Enum):
    float32 = ...
    bfloat16 = ...
    int16 = ...
    uint8 = ...

class OutsideParameter:
    def __init__(self, size: int, dtype: StateDType, moments: str, /) -> None: ...
    def dtype_of(self, part: StatePart, /) -> StateDType: ...
    def entries_of(self, part: StatePart, /) -> int: ...

class _Stager(Protocol):
    def fetch(self, entry: int, begin: int, end: int, /) -> tuple[object, object]: ...
    def put_back(self, entry: int, begin: int, end: int, /) -> None: ...

# The parameter; its weights and gradient, unless staged; whether it starts afresh; the step; a
# seed; and the learning rate, both betas, epsilon, weight decay and a factor for the gradient.
_StepEntry = tuple[int, tuple[object, object] | None, bool, int, int, tuple[float, ...]]

class OffloadedAdamW:
    on_pause: Callable[[], None] | None
    def __init__(self, memory_bytes: int, paths: list[str], host_ranks: int, /) -> None: ...
    def open_store(self) -> None: ...
    def close(self) -> None: ...
    def staging_values(self) -> int: ...
    def traffic(self) -> tuple[int, int]: ...
    def take_warnings(self) -> list[str]: ...
    def add(self, parameters: list[OutsideParameter], /) -> int: ...
    def step(self, entries: list[_StepEntry], stager: _Stager, threads: int, /) -> None: ...
    def inspect(
        self, parameters: list[int], sink: Callable[[int, StatePart, int, bytes], None], /
    ) -> None: ...
    def modify(
        self, parameters: list[int], source: Callable[[int, StatePart, int, int], object], /
    ) -> None: ...
    def restore(
        self,
        parameters: list[OutsideParameter],
        source: Callable[[int, StatePart, int, int], object],
        /,
    ) -> None: ...

def offload_folder(path: str, /) -> str | None: ...
def check_offload_path(path: str, /) -> None: ...
def tensor_checksum(tensor: object, /) -> int: ...

# bindings/options.cpp. A function that takes `options` raises a TypeError for a key that it does
# not read.

defaults: dict[str, Any]
choices: dict[str, list[str]]
kept_options: list[str]

# bindings/outputs.cpp

class OutputFiles:
    def add(self, path: Path, option: str, opening: str, /) -> None: ...
    def add_replaceable(self, path: Path, option: str, /) -> None: ...
    def spare(self, path: Path, /) -> None: ...
    def require_replaceable(self, overwrite: bool | None) -> None: ...

def outputs_of_run(options: dict[str, object], ranks: int, /) -> OutputFiles | None: ...
def finish_save_in(folder: Path, note: Callable[[str], None], /) -> None: ...
def finish_output_save(out: Path, overwrites: bool, note: Callable[[str], None], /) -> None: ...

# bindings/planning.cpp

def plan(options: dict[str, object], warn: Callable[[str], None], job: object = None) -> str: ...
def plan_for_cluster(
    options: dict[str, object], cluster: dict[str, object], ranks: int, /
) -> str: ...

# bindings/training.cpp

class StatePlacement:
    name: str
    device_bytes: int
    memory_bytes: int
    storage_bytes: int

class S3Keyring:
    def is_in_use(self) -> bool: ...
    def renew(self, key_id: str, secret: str, token: str, /) -> None: ...
    def advise(self, advice: str, /) -> None: ...
    def report_refusals_to(self, descriptor: int, /) -> None: ...

class S3Traffic:
    write_bytes: float
    write_requests: float
    read_bytes: float
    read_requests: float

class PlannedPath:
    name: str
    s3: S3Traffic
    read_bytes_per_second: float
    write_bytes_per_second: float
    share: float

class RunPlan:
    family: str
    parameters: int
    active_parameters: int
    adapter_parameters: int
    steps: int
    seq_len: int
    batch_size: int
    micro_batch: int
    group: int
    groups: int
    device: str
    device_arena_bytes: int
    threads: int
    grid: list[int]
    experts: str
    layers: int
    recomputed_layers: int
    memory_budget_bytes: int
    peak_memory_bytes: int
    placement: list[StatePlacement]
    paths: list[PlannedPath]
    attention: str
    router_loss: float | None
    defaults: list[str]
    default_reasons: list[str]
    run_write_bytes: int
    step_seconds: float

class PathTraffic:
    name: str
    bytes_read: int
    bytes_written: int

class RouterMetrics:
    loss: float
    busiest: float
    unused: float

class StepMetrics:
    step: int
    loss: float
    tokens: int
    seconds: float
    paths: list[PathTraffic]
    routers: RouterMetrics | None

class RunEnd:
    step: int
    loss: float
    stop_request: int
    out_of_time: bool
    had_finished: bool

class _Observer(_InferenceObserver, Protocol):
    def stepped(self, metrics: StepMetrics, /) -> None: ...

def choose_token_rows(
    model: Path,
    has_weights: bool,
    tokens: Path,
    added: set[int],
    new_to_model: set[int],
    progress: Callable[[float], None],
    /,
) -> list[int]: ...
def base_of_adapter(adapter: Path, /) -> tuple[str, str]: ...
def merge(options: dict[str, object], observer: _Observer, /) -> None: ...

class _TrainingObserver(_Observer, Protocol):
    def note(self, message: str, /) -> None: ...
    def started(self, step: int, /) -> None: ...
    def stop_request(self) -> int: ...
    def saved(self, folder: str, /) -> None: ...
    def ended(self, end: RunEnd, /) -> None: ...

def export_checkpoint(options: dict[str, object], observer: _Observer, /) -> int: ...

class StoredRun:
    source: Path
    model_files: Path
    options: dict[str, str]
    caller_options: dict[str, str]
    facts: dict[str, str]
    ranks: int
    device: str

def find_stored_run(options: dict[str, object], /) -> StoredRun | None: ...
def check_training(options: dict[str, object], ranks: int, /) -> None: ...
def check_training_data(options: dict[str, object], ranks: int, /) -> None: ...
def train(options: dict[str, object], observer: _TrainingObserver, job: object = None) -> None: ...
