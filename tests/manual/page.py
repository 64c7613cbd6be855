"""Reads the examples of a page of the manual. docs/develop/manual.md explains the comments that steer them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"^((?:<!-- [^\n]* -->\n)*)```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_VARIES = re.compile(
    r"""
      [0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}                            # a UUID
    | \d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?    # a date
    | (?<![\w:])\d\d:\d\d(:\d\d)?Z?(?![\w:])                               # a time of day
    | \b(\d+(\.\d+)?[ ]?(ms|s|m|h|d)[ ]?)+\b                               # a duration
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Block:
    """A fenced block, and the comments just above it."""

    language: str
    text: str
    comments: tuple[tuple[str, str], ...]
    span: tuple[int, int]  # of the text, in the page

    def said(self, key):
        return [value for name, value in self.comments if name == key]

    @property
    def runs(self):
        return self.language == "console" and not self.said("not run")

    @property
    def commands(self):
        """Each command of a `console` block, with the output that is shown for it."""
        return _COMMAND.findall(self.text)


def blocks(text):
    for found in _BLOCK.finditer(text):
        comments = tuple(re.findall(r"<!-- ([a-z ]+?)(?:: (.*))? -->", found[1]))
        yield Block(found[2], found[3], comments, found.span(3))


def agrees(shown, printed, *, numbers_vary=False):
    """Whether a page shows what was printed, but for times, ids and spacing. A line of `...` stands for any lines."""

    def lines(text):
        text = _VARIES.sub(" ", text)
        text = re.sub(r"\d+([.,]\d+)*", "0", text) if numbers_vary else text
        return [" ".join(line.split()) for line in text.splitlines() if line.strip()]

    pattern = "".join(r"(?:.*\n)*" if line == "..." else re.escape(line) + "\n" for line in lines(shown))
    return bool(re.fullmatch(pattern, "".join(f"{line}\n" for line in lines(printed))))
