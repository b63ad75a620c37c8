"""A run keeps its options, and `--resume` takes those that the command does not give."""

from tiercel.resuming.keeping import forget, keep
from tiercel.resuming.recalling import resume

__all__ = ["forget", "keep", "resume"]
