"""Makes times and foreign text fit for a message."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datetime import datetime

MAX_MESSAGE = 400
MAX_EVIDENCE = 4096


def format_utc(time: "datetime") -> str:
    """Formats a time in UTC for a message."""
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


def counted(number: int, thing: str) -> str:
    """A number with its noun, as in `1 check` and `2 checks`."""
    return f"{number:,} {thing}{'s' * (number != 1)}"


_ESCAPES = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))"


def one_line(text: str, limit: int = MAX_MESSAGE) -> str:
    """Makes foreign text safe for a terminal, a log line and a drain reason."""
    text = text[: limit * 8]
    if not text.isprintable():
        text = "".join(c if c.isprintable() else " " for c in re.sub(_ESCAPES, "", text))
    text = text.strip()
    return text if len(text) <= limit else text[: limit - 3] + "..."


def as_code(text: str) -> str:
    """Turns foreign text into a fault code: lower case, with no spaces."""
    return re.sub(r"[^a-z0-9_.]+", "-", text[:256].lower()).strip("-")[:64]
