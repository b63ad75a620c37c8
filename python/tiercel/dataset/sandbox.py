"""Jinja as transformers sets it up for chat templates, which are code from strangers."""

import json
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tiercel.errors import UserError

DICT_ATTRIBUTES = frozenset(dir(dict))
LOOP_NUMBERS = frozenset(["index", "index0", "first", "last"])


class _GenerationTag(Extension):
    """Such blocks only group text here: many take in the header that the prompt has written."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body).set_lineno(line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's, with short cuts."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Checking `message.role` and `loop.last` would take most of a template's time."""
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in LOOP_NUMBERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """The verdict depends on the type alone, and is slow to reach."""
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(4)
def compile_template(source: str) -> Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    try:
        return sandbox.from_string(source)
    except TemplateSyntaxError as error:
        fault = f"line {error.lineno}: {str(error.message).rstrip('.')}"
    except (RecursionError, SyntaxError):
        fault = "it is nested too deeply"
    except ValueError:
        fault = "it has a number of thousands of digits"
    raise UserError(f"the chat template is not valid Jinja: {fault}. Mend it, or give another.")
