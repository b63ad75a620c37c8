"""The names of options: as they are typed, and which ones stand for each other."""

from collections.abc import Iterable
from difflib import get_close_matches

RIVALS = {"steps": "epochs", "epochs": "steps", "holdout": "eval_data", "eval_data": "holdout"}
"""Giving one of a pair also overrides the other one, in a file or a checkpoint."""


def spelled(name: str) -> str:
    """An option's name on the command line."""
    return "--" + name.replace("_", "-")


def suggest(name: str, known: Iterable[str]) -> str:
    guesses = get_close_matches(name, list(known), n=1)
    return f"Did you mean {guesses[0]}?" if guesses else "The command's --help lists them."
