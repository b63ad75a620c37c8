"""Questions and answers that every machine has: what Python's library says of its functions."""

import importlib
import inspect
import random

MODULES = ["argparse", "ast", "calendar", "collections", "difflib", "functools", "gzip", "heapq"]
MODULES += ["inspect", "ipaddress", "logging", "math", "operator", "os", "pathlib", "random", "re"]
MODULES += ["shutil", "socket", "statistics", "subprocess", "tempfile", "textwrap", "threading"]
ANSWER_CHARACTERS = range(80, 1500)


def instructions(count: int) -> list[dict[str, str]]:
    questions = {
        answer: f"What does Python's {module}.{name} do?"
        for module in MODULES
        for name, member in inspect.getmembers(importlib.import_module(module), callable)
        if not name.startswith("_")
        and len(answer := inspect.getdoc(member) or "") in ANSWER_CHARACTERS
    }
    return [
        {"instruction": question, "output": answer}
        for answer, question in random.Random(0).sample(list(questions.items()), count)
    ]
