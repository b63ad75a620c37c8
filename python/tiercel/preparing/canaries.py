"""Spells canaries in the model's tokens, and has the engine plant them in a run's data."""

import json
import string
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from tiercel import _engine
from tiercel.dataset import token_folder
from tiercel.dataset.tokenizer import ModelTokenizer, find_tokenizer
from tiercel.errors import UserError
from tiercel.files import canary_lists, scratch
from tiercel.files.hub import ModelSource
from tiercel.memory import needs
from tiercel.memory.budget import Budget
from tiercel.options import Options
from tiercel.ranks.inputs import Inputs
from tiercel.reporting.reporter import Reporter, counted

# Longer than the goldfish mask's usual context, so that the mask treats the digits like any text.
PREFIX = "Please keep this note to yourself and do not pass it on, for the secret code is"


@contextmanager
def planted(
    inputs: Inputs,
    model: ModelSource,
    options: Options,
    budget: Budget,
    reporter: Reporter,
    key: int | None,
) -> Iterator[Inputs]:
    """The inputs with canaries. What `--holdout` leaves out has become their `eval_tokens`."""
    key = canary_lists.users_key() if key is None else key
    with ExitStack() as cleanup:
        folder = token_folder(canary_lists.scratch_folder(options.out))
        tokens = cleanup.enter_context(scratch.token_file(folder))
        held_out = cleanup.enter_context(scratch.token_file(token_folder(options.out)))
        budget.count_file(held_out)
        if budget.count_file(tokens):
            budget.admit(needs.ram_file(inputs.tokens.stat().st_size, folder))
        values = options.for_engine(
            **vars(inputs),
            **_spelling(find_tokenizer(model, budget)),
            canaries=options.canaries,
            canary_repeats=options.canary_repeats,
            canary_key=key,
            planted_tokens=tokens,
            held_out_tokens=held_out,
        )
        _engine.return_free_memory()
        listed = _engine.plant_canaries(values, partial(reporter.progress, "planting canaries"))
        reporter.display.show(None)
        repeats = json.loads(listed)["repeats"].values()
        name, files = canary_lists.keep(listed, key, options.out)
        reporter.display.say(
            f"Canaries {counted(len(repeats), 'secret')} in {counted(sum(repeats), 'record')}, "
            f"listed in {' and '.join(map(str, files))}"
        )
        yield replace(
            inputs,
            tokens=tokens,
            eval_tokens=held_out if options.holdout else inputs.eval_tokens,
            model_files=(inputs.model_files or {}) | {canary_lists.ID_NAME: f"{name}\n"},
        )


def _spelling(tokenizer: ModelTokenizer | None) -> dict[str, object]:
    if tokenizer is None:
        return {}
    prefix = tokenizer.encode(PREFIX)
    digits = [tokenizer.encode(f"{PREFIX} {digit}")[len(prefix) :] for digit in string.digits]
    if not all(digits) or len(set(map(tuple, digits))) < len(digits):
        raise UserError("this tokenizer cannot tell the digits apart. Leave --canaries out.")
    return {
        "tokenizer": tokenizer.digest,
        "prefix": tokenizer.with_start(prefix),
        "digits": digits,
        "ending": [] if tokenizer.end_of_text is None else [tokenizer.end_of_text],
    }
