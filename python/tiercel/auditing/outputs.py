"""An audit's files. They appear whole, and replace only those of an earlier audit."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiercel.auditing.page import SIGNATURE
from tiercel.errors import RunError, UserError
from tiercel.files import outputs, scratch

FIGURES, LISTING, REPORT = "audit.json", "audit-records.jsonl", "report.html"
OPENINGS = {
    FIGURES: '{\n  "format": "tiercel-audit"',
    LISTING: '{"set":"data","record":',
    REPORT: f"<!doctype html>{SIGNATURE}",
}


@dataclass(frozen=True)
class Drafts:
    out: Path
    listing: Path
    """The engine writes this one."""
    report: Path
    figures: Path

    def publish(self, found: dict[str, Any], page: str) -> None:
        """audit.json goes first and comes last, so it never stands beside another audit's files."""
        try:
            _write(self.report, page)
            _write(self.figures, json.dumps(found, indent=2) + "\n")
            _refuse_strangers(self.out)
            (self.out / FIGURES).unlink(missing_ok=True)
            self.listing.replace(self.out / LISTING)
            self.report.replace(self.out / REPORT)
            self.figures.replace(self.out / FIGURES)
        except OSError as error:
            raise RunError(f"cannot write in {self.out}: {error.strerror}") from None


@contextmanager
def drafted(out: Path, inputs: Iterable[object]) -> Iterator[Drafts]:
    """Refuses a folder that will not do, before any work is spent. The files are private."""
    if os.path.isfile(out):
        raise UserError(f"--out {out} is a file. Name a folder instead.")
    _refuse_strangers(outputs.finish_save(out), inputs)
    with (
        scratch.token_file(out) as listing,
        scratch.token_file(out) as report,
        scratch.token_file(out) as figures,
    ):
        yield Drafts(out, listing, report, figures)


def _refuse_strangers(out: Path, inputs: Iterable[object] = ()) -> None:
    outputs.check({out / name: text for name, text in OPENINGS.items()}, "--out", inputs, None)


def _write(file: Path, text: str) -> None:
    with file.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
