"""Bytes to text, for every text file of the user's."""

import io
import json

NOT_TEXT = (
    "this is not UTF-8, UTF-16 or UTF-32 text. Save it as UTF-8 (in Excel, as CSV UTF-8 or .xlsx), "
    "or convert it, for example with `iconv -f cp1252 -t utf-8`."
)


def open_text(stream: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """Without a byte-order mark, and with LF for every line end.

    The library tells the forms of Unicode apart by their first bytes. Detectors that know code
    pages too go by statistics, and take some UTF-8 for them.
    """
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors)


def decode(content: bytes) -> str:
    """Raises UnicodeError, with the remedy."""
    try:
        return open_text(io.BufferedReader(io.BytesIO(content))).read()
    except UnicodeError:
        raise UnicodeError(NOT_TEXT) from None
