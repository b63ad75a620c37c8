"""A command's one refusal, with a budget that does for every stage that it has."""

import gc
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self

from tiercel import _engine
from tiercel.dataset import Source, token_folder
from tiercel.errors import UserError
from tiercel.files.hub import ModelSource
from tiercel.memory import needs
from tiercel.memory.budget import Budget, Shortage
from tiercel.memory.needs import MIB, Need
from tiercel.options.data import DataOptions

if TYPE_CHECKING:
    from tiercel.dataset.survey import Survey

Question = Callable[[dict[str, object], _engine.JobOutline], _engine.LeastMemory]


@dataclass(frozen=True)
class Stage:
    purpose: str
    least: Question
    keeps_tokenizer: bool = False
    bytes_per_record: int = 0
    more_bytes: int = 0


TRAINING = Stage("training", _engine.least_for_training)
EVALUATION = Stage("evaluating", _engine.least_for_evaluation)
GENERATION = Stage("generating", _engine.least_for_generation, keeps_tokenizer=True)
AUDIT = Stage("auditing", _engine.least_for_audit, True, _engine.audit_bytes_per_record)
MERGING = Stage("merging", _engine.least_for_merging, more_bytes=needs.merging().bytes)


@dataclass
class Work:
    """What a command is about to do. A Shortage within its `with` becomes the refusal.

    The forecast is made only then, so a run that fits pays nothing for it.
    """

    budget: Budget
    models: Sequence[ModelSource]
    """The first one's tokenizer reads the data."""
    stage: Stage | None = None
    """The engine's, which comes last."""
    values: dict[str, object] = field(default_factory=dict)
    """The engine's options, as far as they are known."""
    ranks: int = 1
    sources: Sequence[Source] = ()
    options: DataOptions | None = None
    token_folder: Path | None = None
    """Unless it is the usual one."""
    prompt: str | None = None
    out: Path | None = None
    """Where the command writes its result."""

    def __enter__(self) -> Self:
        self._start_bytes = self.budget.used_bytes()
        self._loaded = {name for name in needs.LIBRARIES if not needs.library(name, "").bytes}
        self._remedies = ""
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not isinstance(error, Shortage):
            return
        traceback.clear_frames(trace)  # They hold the tokenizer, and perhaps a large record.
        gc.collect()
        _engine.return_free_memory()
        raise self._refusal(error.need, max(error.total_bytes, self._forecast())) from None

    def admit_engine(self, longest_prompt: int = 0, records: int = 0, **known: object) -> None:
        """Once the data is tokenized, and before weights are downloaded.

        Training and evaluation are otherwise left to refuse by themselves, with the exact figure.
        """
        assert self.stage is not None
        # The engine loads botocore before it looks at the budget.
        is_cramped = self._uses_s3() and self.budget.spare_bytes() < needs.S3_LIBRARY_BYTES
        has_own_check = self.stage not in (AUDIT, MERGING)
        if has_own_check and not (self._downloads() or self._writes_to_ram() or is_cramped):
            return
        values = self.values | {name: value for name, value in known.items() if value is not None}
        need = self._last_need(values, longest_prompt, records)
        if not self.budget.has_room(need):
            # An adapter's new tokens are found with the tokenizer, which may not have been loaded.
            tokenizer = self._tokenizer_bytes() if values.get("lora") else 0
            raise self._refusal(need, self.budget.used_bytes() + max(need.bytes, tokenizer))

    def fetch_weights(self) -> None:
        for model in self._with_weights():
            for file in model.fetch_weights():
                self.budget.count_file(file)

    def ram_file_bytes(self, records: int) -> int:
        """With the weights that are still to be downloaded, and the lines still to be written."""
        return self.budget.file_bytes() + self._download_bytes() + self._listing_bytes(records)

    def _writes_to_ram(self) -> bool:
        return self.out is not None and _engine.is_in_ram(self.out)

    def _listing_bytes(self, records: int) -> int:
        return needs.audit_listing_bytes(records) * (self.stage is AUDIT and self._writes_to_ram())

    def _tokenizer_bytes(self) -> int:
        files = (model.tokenizer_folder / "tokenizer.json" for model in self.models)
        return max((needs.tokenizer(file).bytes for file in files if file.is_file()), default=0)

    def _with_weights(self) -> Sequence[ModelSource]:
        return () if self.stage is None or self.values.get("from_scratch") else self.models

    def _downloads(self) -> list[ModelSource]:
        return [model for model in self._with_weights() if model.lacks_weights()]

    def _download_bytes(self) -> int:
        """What they will take of memory, if the hub's cache is in RAM."""
        return sum(m.weight_bytes() for m in self._downloads() if _engine.is_in_ram(m.folder))

    def _last_need(self, values: dict[str, object], longest_whole: int, examples: int) -> Need:
        """Of downloading the weights, and of the engine."""
        need = self._engine_need(values, longest_whole, examples)
        if not self._downloads():
            return need
        if kept := self._download_bytes():
            self._remedies += " The hub's cache is in RAM: HF_HOME on a disk would spare that."
        need = max(need, needs.downloading())
        return need._replace(bytes=need.bytes + kept)

    def _engine_need(self, values: dict[str, object], longest_whole: int, examples: int) -> Need:
        assert self.stage is not None
        host_ranks = self.budget.host_ranks or self.ranks
        outline = _engine.JobOutline(self.ranks, host_ranks, longest_whole, examples)
        least = self.stage.least(values, outline)
        self._remedies = least.remedies
        needed = least.bytes + self.stage.more_bytes + self.stage.bytes_per_record * examples
        needed += self._listing_bytes(examples)
        if self.budget.limit_bytes is None:
            needed -= least.written_bytes
        if self.ranks > 1 and self.budget.host_ranks is None:
            needed += needs.LAUNCHER_BYTES + self.ranks * needs.RANK_BYTES
        if self._uses_s3():
            needed += host_ranks * needs.S3_LIBRARY_BYTES
        return Need(needed, self.stage.purpose)

    def _uses_s3(self) -> bool:
        paths = self.values.get("offload")
        return isinstance(paths, list) and any(path.startswith("s3://") for path in paths)

    def _forecast(self) -> int:
        """The most that any stage will hold. It loads no library, and holds no record."""
        from tiercel.dataset.survey import USUAL_ROW_TOKENS, survey_data, survey_prompt

        if self.prompt is not None:
            survey = survey_prompt(self.prompt)
        else:
            survey = survey_data(self.sources, self.options)
        held = self._start_bytes + needs.LEFT_BY_TOKENIZING_BYTES + self._token_file_bytes(survey)
        held += sum(needs.LIBRARIES[name] for name in survey.libraries - self._loaded)
        tokenizer = self._tokenizer_bytes()
        reading = held + tokenizer + self._working_bytes(survey)
        if self.stage is None:
            return reading
        engine = self._last_need(self.values, survey.longest_whole, survey.examples).bytes
        engine += held + (
            tokenizer if self.stage.keeps_tokenizer else needs.LIBRARIES["tokenizers"]
        )
        engine += survey.names_bytes // (1 if self.stage is AUDIT else 4)
        if engine < reading:
            self._remedies = ""
        elif (
            survey.longest_whole > USUAL_ROW_TOKENS
            and self.options
            and "seq_len" not in self.values
        ):
            self._remedies += " The data is not tokenized yet, so a byte was counted as a token."
        if survey.has_pipe:
            self._remedies += " A pipe cannot be read ahead, so a longer record may need more."
        return max(reading, engine)

    def _working_bytes(self, survey: "Survey") -> int:
        largest = survey.reading_bytes + survey.names_bytes
        template = needs.template().bytes if "jinja2" in survey.libraries else 0
        if self.prompt is not None:  # It is tokenized whole, without the pieces of a data file.
            return max(template, largest)
        # With that much to spare, further threads are started, and they stay.
        threads = getattr(self.options, "threads", None) or _engine.default_threads()
        started = min((threads - 1) * needs.THREAD_BYTES, largest // 3)
        return needs.tokenizing().bytes + max(template, largest + started)

    def _token_file_bytes(self, survey: "Survey") -> int:
        if not _engine.is_in_ram(self.token_folder or token_folder()):
            return 0
        copies = 2 if getattr(self.options, "canaries", None) else 1
        return copies * needs.token_file_bytes(survey.tokens, survey.examples) + survey.copy_bytes

    def _refusal(self, need: Need, total_bytes: int) -> UserError:
        total_bytes += needs.VARIATION_BYTES
        limit = self.budget.limit_bytes
        usable = self.budget.used_bytes() + _engine.available_memory_bytes()
        mib = math.ceil(total_bytes / MIB)
        if limit is not None and limit <= usable:
            purpose = "starting" if limit < self._start_bytes else need.purpose
            cause = f"--memory {_engine.format_bytes(limit)} is too small for {purpose}."
        else:
            cause = (
                f"{_engine.format_bytes(usable)} of free memory is too little for {need.purpose}."
            )
        first = "" if total_bytes <= usable else "free some memory and "
        advice = f"As it is, {first}give at least --memory {mib}MiB, which does for every stage."
        return UserError(" ".join(filter(None, [cause, self._remedies.strip(), advice])))
