"""The commands of `tiercel`. Each module has `declare`, which adds its parser."""

COMMANDS = {
    "train": "train",
    "plan": "plan",
    "eval": "evaluate",
    "generate": "generate",
    "audit": "audit",
    "data": "data",
    "export": "export",
    "merge": "merge",
    "doctor": "doctor",
}
"""The module of each, in the order of the help."""
