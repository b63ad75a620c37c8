"""Tells the user which options a resumed run has taken."""

import json
import shlex
import textwrap
from typing import Any

from tiercel import _engine
from tiercel.options import Options, TrainingChoices, spelled, values
from tiercel.reporting.reporter import Reporter

LINE_WIDTH = 100
MOST_SHOWN_CHARS = 200


def announce(
    given: TrainingChoices, options: TrainingChoices, source: str, reporter: Reporter
) -> None:
    words = [
        word
        for name, value in options.as_dict().items()
        if value is not False and value != getattr(given, name)
        for word in _as_typed(name, value)
    ]
    if words:
        # A no-break space keeps an option and its value on one line.
        text = " ".join(word.replace(" ", "\xa0") for word in words)
        lines = textwrap.wrap(text, LINE_WIDTH - 2, break_long_words=False, break_on_hyphens=False)
        listed = "".join(f"\n  {line}" for line in lines).replace("\xa0", " ")
        reporter.display.say(f"Taken from {source}:{listed}")


def announce_lost(names: list[str], reporter: Reporter) -> None:
    if names:
        reporter.display.say(
            "Not taken, since they were for another machine or are no longer found: "
            f"{', '.join(map(spelled, names))}. Give them again if you want them."
        )


def _as_typed(name: str, value: Any) -> list[str]:
    if value is True:
        return [spelled(name)]
    if name == "chat_template" and not isinstance(value, str):
        return [f"{spelled(name)} (its stored text)"]
    if isinstance(value, dict):
        texts = [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in value.items()]
    elif Options.readers()[name] is values.places:
        texts = value
    elif Options.readers()[name] is values.size:
        texts = [_engine.format_bytes(value).replace(" ", "")]
    elif isinstance(value, list | tuple):
        texts = [",".join(map(str, value))]
    else:
        texts = [f"{value:g}s" if name == "save_every" and isinstance(value, float) else str(value)]
    return [f"{spelled(name)} {shlex.quote(text[:MOST_SHOWN_CHARS])}" for text in texts]
