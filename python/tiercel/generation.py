"""`tiercel.generate`: turn a prompt into tokens, and the engine's tokens into text."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from tiercel import _engine, dataset
from tiercel.console.opening import open_display
from tiercel.console.stopping import unwinding_on_signals
from tiercel.dataset.text_stream import TextStream
from tiercel.errors import UserError
from tiercel.files import hub
from tiercel.memory.budget import Budget
from tiercel.options.inference import GenerateOptions
from tiercel.preparing.work import GENERATION, Work
from tiercel.reporting.inference import InferenceReporter
from tiercel.reporting.reporter import Reporter


@dataclass(frozen=True)
class GenerateResult:
    text: str
    """Without the prompt, and without what stopped it."""
    token_ids: list[int]
    prompt_ids: list[int]
    stopped: bool
    """Whether a stop token or a `stop` text ended it. If not, a limit did."""


def generate(
    model: str | os.PathLike[str],
    prompt: str | None = None,
    *,
    on_text: Callable[[str], object] | None = None,
    **options: object,
) -> GenerateResult:
    """Answers `prompt` if the model has a chat template, and otherwise continues it.

    The options are those of `tiercel generate`, with underscores: `max_tokens=50`, `top_p=0.9`,
    `memory="2GiB"`. `on_text` is given each piece of the text as soon as it is known.
    """
    with unwinding_on_signals(), open_display() as display:
        chosen = GenerateOptions.read(options | {"prompt": prompt})
        if (launch := _engine.find_launch()) and (launch.tasks > 1 or launch.task > 0):
            raise UserError(f"generation runs in one process. Start it without {launch.launcher}.")
        budget = Budget(chosen.memory)
        source = hub.find_model(os.fspath(model), budget)
        values = chosen.for_engine(model=source.folder, adapter=source.adapter)
        text = chosen.prompt + (chosen.system or "")
        with Work(budget, [source], GENERATION, values, prompt=text) as work:
            prompter = dataset.Prompter(source, chosen, budget)
            prompt_ids = prompter.encode(chosen.prompt, chosen.system, raw=bool(chosen.raw))
            _engine.check_generation(values, [prompt_ids])
            work.admit_engine(longest_prompt=len(prompt_ids))
            work.fetch_weights()
        values |= {"stop_ids": prompter.stop_ids, "ram_file_bytes": budget.file_bytes()}

        is_chat = prompter.has_template and not chosen.raw
        stream = TextStream(prompter.decode, [] if is_chat else prompt_ids, chosen.stop or [])

        def emit(piece: str) -> None:
            if piece and on_text:
                display.show(None)
                on_text(piece)

        def on_token(_prompt: int, token: int) -> bool:
            if token not in prompter.stop_ids:
                emit(stream.add(token))
            return not stream.stopped

        reporter = InferenceReporter(Reporter(display))
        [token_ids] = _engine.generate(values, [prompt_ids], reporter, on_token)
        emit(stream.finish())
    stopped = stream.stopped or token_ids[-1] in prompter.stop_ids
    return GenerateResult(stream.text, token_ids, prompt_ids, stopped)
