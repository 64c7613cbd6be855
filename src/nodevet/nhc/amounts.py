"""Parses and formats numbers, sizes and counts as NHC writes them."""

import re
from collections.abc import Callable

from nodevet.errors import BadInput

_LETTERS = "kmgtpe"
_AMOUNT = re.compile(r"(0x[0-9a-f]{1,16}|\d{1,20}(?:\.\d{1,9})?)\s*([kmgtpe]?)(i?b)?")


def number(text: str) -> int:
    """Parses an integer as the shell does: a leading 0 is octal, and 0x hex."""
    word = text.strip().lower()
    try:
        return int(word, 16 if word.startswith("0x") else 8 if word.startswith("0") else 10)
    except ValueError:
        raise BadInput(f"{text!r} is not a whole number") from None


def size(text: str) -> int:
    """Parses a size into kB, which is also what a bare number means."""
    return _parse(text, "a size such as 512MB", lambda power: 1024 ** max(0, power - 1))


def count(text: str) -> int:
    return _parse(text, "a count such as 10k", lambda power: 1000**power)


def percent(text: str) -> int | None:
    """Parses a whole percentage. Gives None if the text is no percentage."""
    return number(text.strip()[:-1]) if text.strip().endswith("%") else None


def format_size(kb: int) -> str:
    return _shortened(kb, 1024, ["kB", "MB", "GB", "TB", "PB", "EB"])


def format_count(value: int) -> str:
    return _shortened(value, 1000, ["", "k", "M", "G", "T", "P", "E"])


def _parse(text: str, what: str, unit: Callable[[int], int]) -> int:
    """Parses a number and its letter, exactly, and rounds down. `unit` is given 0 for no letter, 1 for k, and so on."""
    if not (found := _AMOUNT.fullmatch(text.strip().lower())):
        raise BadInput(f"{text!r} is not {what}")
    whole, point, decimals = found[1].partition(".")
    value = (int(whole + decimals) if point else number(whole)) * unit(_LETTERS.index(found[2]) + 1 if found[2] else 0)
    divisor: int = 10 ** len(decimals)
    return value // divisor


def _shortened(value: int, step: int, units: list[str]) -> str:
    """Formats in the largest unit that rounds away no more than about a tenth of itself."""
    while value >= step and units[1:] and not 10 < value % step * 100 // step < 90:
        value, units = (value + step // 2) // step, units[1:]
    return f"{value}{units[0]}"
