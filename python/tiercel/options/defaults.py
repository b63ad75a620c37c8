"""Puts the engine's defaults into an option's help, as a user would type them."""

from string import Formatter
from typing import Any

from tiercel import _engine
from tiercel.options.values import UNIT_SECONDS


def with_defaults(help_text: str, name: str) -> str:
    """`{default}` is that of the option `name`, and any other key of `_engine.defaults` works too.

    `{default:time}` shows seconds as 30m.
    """
    own = {"default": _engine.defaults[name]} if name in _engine.defaults else {}
    return _AsTyped().vformat(help_text, (), _engine.defaults | own)


class _AsTyped(Formatter):
    def format_field(self, value: Any, format_spec: str) -> Any:
        if format_spec == "time":
            unit = next((unit for unit, size in UNIT_SECONDS.items() if value % size == 0), "s")
            return f"{value / UNIT_SECONDS[unit]:g}{unit}"
        if isinstance(value, list | tuple):
            return ",".join(self.format_field(item, format_spec) for item in value)
        if isinstance(value, float) and not format_spec:
            return f"{value:g}".replace("e-0", "e-")
        return format(value, format_spec)
