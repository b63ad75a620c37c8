"""The options of `tiercel audit`."""

from dataclasses import dataclass
from pathlib import Path

from tiercel.errors import UserError
from tiercel.options import values
from tiercel.options.base import OptionSet, option, python_option
from tiercel.options.data import DataOptions
from tiercel.options.inference import InferenceOptions
from tiercel.options.values import path, real_number, whole_number

AUDIT = "the audit"


@dataclass(frozen=True, kw_only=True)
class MeasureOptions(OptionSet):
    out: Path = python_option(
        AUDIT, path, "DIR", "folder for report.html and audit.json (required)"
    )
    control: list[str] | None = python_option(
        AUDIT, values.places, "DATA", "like DATA, but never trained on; repeat it for more"
    )
    holdout: float | None = option(
        AUDIT, real_number, "SHARE", "instead, what `train --holdout SHARE` left out of DATA"
    )
    base: Path | None = python_option(AUDIT, path, "MODEL", "the model before fine-tuning")
    canary_file: Path | None = python_option(
        AUDIT, path, "FILE", "the list of `train --canaries` (the one that MODEL names)"
    )
    max_extracted: float | None = option(
        AUDIT, real_number, "SHARE", "exit with 3 if it recites from more of the records than this"
    )
    suffix: int | None = option(
        AUDIT, whole_number, "N", "how many tokens in a row count as reciting ({default})"
    )
    sample: int | None = option(
        AUDIT,
        whole_number,
        "N",
        "records of each set to decode for ROUGE-L; 0 is quickest ({default})",
    )
    seed: int | None = option(
        AUDIT, values.seed, "N", "of the sample, and of --holdout (as trained)"
    )
    seq_len: int | None = option(AUDIT, whole_number, "L", "tokens in a row (as in training)")
    batch_size: int | None = option(
        AUDIT,
        whole_number,
        "B",
        "most rows in a pass over the weights "
        "({usual_batch_size}, or {decoding_batch_size} in decoding)",
    )


@dataclass(frozen=True, kw_only=True)
class AuditOptions(InferenceOptions, DataOptions, MeasureOptions):
    def check(self) -> None:
        super().check()
        if self.out is None:
            raise UserError("--out is missing. Name a folder for the report.")
        if self.mix is not None:
            raise UserError("an audit counts each record once. Leave --mix out.")
        if self.control and self.holdout:
            raise UserError("--control and --holdout both say what was not trained on. Give one.")

    def for_engine(self, **more: object) -> dict[str, object]:
        """An audit counts what its rows cut off, and needs no consent to that."""
        return super().for_engine(allow_truncation=None, **more)
