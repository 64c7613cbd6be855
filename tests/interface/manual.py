"""What the user docs show. Only that is promised."""

import functools
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
NOT_FOR_USERS = ("architecture", "campaign", "figures", "manual", "releasing")
PAGES = {path.stem: path for path in sorted((ROOT / "docs").rglob("*.md")) if path.stem not in NOT_FOR_USERS}


def text(*pages):
    """Of these pages, or of all."""
    return "\n".join(PAGES[page].read_text() for page in pages or PAGES)


@functools.cache
def code(*pages):
    """Their examples, and what they have in backticks."""
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text(*pages), re.DOTALL))


@functools.cache
def words(*pages):
    return set(re.findall(r"[\w-]+", code(*pages)))


def sections(page):
    """The text under each heading of the second level."""
    return dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", text(page), re.DOTALL | re.MULTILINE))


def kinds():
    """The section of each kind of check."""
    return {name: section for name, section in sections("checks").items() if name.islower()}
