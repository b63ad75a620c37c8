"""The `tiercel` command."""

import argparse
import gc
import io
import os
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from typing import Any

from tiercel import _engine
from tiercel.commands import COMMANDS
from tiercel.console.display import PlainDisplay
from tiercel.console.error_stream import wait_for_reader
from tiercel.console.streams import guarded_streams
from tiercel.errors import Paused, PausedByCtrlC, exit_code_of
from tiercel.ranks.job import Stopped, is_echo, is_first_process

# A launcher kills every rank when one exits with an error, perhaps before the cause is printed.
ECHO_WAIT_SECONDS = 2
SIGNALLED = 128


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, by default that of this process, and returns its exit code."""
    with guarded_streams():
        code = _run(_parse_own() if arguments is None else _parse(arguments))
        if code < SIGNALLED:
            wait_for_reader()
    _engine.limit_wait_at_exit()
    return code


def _run(given: dict[str, Any]) -> int:
    try:
        return given.pop("command")(**given) or 0
    except (Paused, PausedByCtrlC) as pause:
        return exit_code_of(pause)
    except (Exception, KeyboardInterrupt, Stopped) as error:
        if is_echo(error):
            with suppress(KeyboardInterrupt):
                time.sleep(ECHO_WAIT_SECONDS)
        elif isinstance(error, KeyboardInterrupt):
            PlainDisplay().say("Interrupted.")
        elif os.environ.get("TIERCEL_TRACEBACK"):
            raise
        else:
            PlainDisplay().say(f"error: {str(error) or type(error).__name__}")
        return exit_code_of(error)


def _parse_own() -> dict[str, Any]:
    """Modules live as long as the process. Walking them for garbage would be a fifth of a start."""
    gc.disable()
    try:
        return _parse(sys.argv[1:])
    finally:
        gc.freeze()
        gc.enable()


def _parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Under a launcher, the first rank alone complains of a mistake."""
    parser = _parser(arguments)
    if not is_first_process():
        with suppress(SystemExit), redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            return vars(parser.parse_args(arguments))
        time.sleep(2 * ECHO_WAIT_SECONDS)  # If the job still runs then, the mistake is ours alone.
    return vars(parser.parse_args(arguments))


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    """If the arguments name a command, no other is imported."""
    # Abbreviations are off because each new option would break some of them.
    parser = argparse.ArgumentParser(
        prog="tiercel",
        description="Train language models that do not fit in the memory at hand.",
        epilog="`tiercel COMMAND --help` lists a command's options.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tiercel {_engine.version}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    named = [name for name in arguments[:1] if name in COMMANDS]
    for name in named or COMMANDS:
        import_module(f"tiercel.commands.{COMMANDS[name]}").declare(commands)
    return parser
