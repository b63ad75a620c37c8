"""The values of --template-arg, with which a trained model must be prompted as it was trained."""

import re
from collections.abc import Mapping

from tiercel.dataset.template_source import DATE_ARGUMENT
from tiercel.errors import UserError

DEFAULT = "{{% set {0} = {0} if {0} is defined and {0} is not none else {1!a} %}}\n"
DEFAULTS = re.compile(r"(?:\{% set (\w+) = \1 if \1 is defined and \1 is not none else .* %\}\n)*")


def check_arguments(sources: Mapping[str, str], arguments: Mapping[str, object]) -> None:
    """A misspelled name would leave the template in another mode than the user means."""
    words = set(re.findall(r"\w+", " ".join(sources.values())))
    for name in arguments:
        if name not in words and name != DATE_ARGUMENT:
            raise UserError(
                f"the chat template does not use --template-arg {name}. Check its spelling, or "
                "leave it out."
            )


def with_defaults(sources: Mapping[str, str], arguments: Mapping[str, object]) -> str:
    """The default template, which now has the arguments unless its caller gives others."""
    source = sources["default"]
    if len(sources) > 1:  # It would be saved in place of all of them.
        return source
    lines = "".join(
        DEFAULT.format(name, value)
        for name, value in arguments.items()
        if name != DATE_ARGUMENT and name.isidentifier()
    )
    return source if source.startswith(lines) else lines + source


def without_defaults(source: str) -> str:
    return DEFAULTS.sub("", source, count=1)
