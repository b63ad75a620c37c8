"""Turns data files into a token file, as a stream, and prompts into tokens."""

from tiercel.dataset.prompter import Prompter
from tiercel.dataset.sources import Names, Source
from tiercel.dataset.splits import find_sources, find_splits, find_unseen
from tiercel.dataset.tokens import Tokens, token_file, token_folder

__all__ = [
    "Names",
    "Prompter",
    "Source",
    "Tokens",
    "find_sources",
    "find_splits",
    "find_unseen",
    "token_file",
    "token_folder",
]
