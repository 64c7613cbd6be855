"""Numbers, sizes and counts as NHC spells them."""

import re
from fractions import Fraction

from nodevet.errors import BadInput

_LETTERS = "kmgtpe"
_AMOUNT = re.compile(r"(0x[0-9a-f]{1,16}|\d{1,20}(?:\.\d{1,9})?)\s*([kmgtpe]?)(i?b)?")


def number(text: str) -> int:
    """As the shell reads it: a leading 0 is octal, and 0x hex."""
    word = text.strip().lower()
    try:
        return int(word, 16 if word.startswith("0x") else 8 if word.startswith("0") else 10)
    except ValueError:
        raise BadInput(f"{text!r} is not a whole number") from None


def size(text: str) -> int:
    """In kB, which is also what a bare number means."""
    value, power = _split(text, "a size such as 512MB")
    return int(value * 1024 ** max(0, power - 1))


def count(text: str) -> int:
    value, power = _split(text, "a count such as 10k")
    return int(value * 1000**power)


def percent(text: str) -> int | None:
    """None if it is no percentage."""
    return number(text.strip()[:-1]) if text.strip().endswith("%") else None


def spell_size(kb: int) -> str:
    return _shortened(kb, 1024, [f"{letter.upper() if letter != 'k' else letter}B" for letter in _LETTERS])


def spell_count(value: int) -> str:
    return _shortened(value, 1000, ["", *(letter.upper() if letter != "k" else letter for letter in _LETTERS)])


def _split(text: str, what: str) -> tuple[Fraction, int]:
    if not (found := _AMOUNT.fullmatch(text.strip().lower())):
        raise BadInput(f"{text!r} is not {what}")
    value = Fraction(found[1]) if "." in found[1] else Fraction(number(found[1]))
    return value, _LETTERS.index(found[2]) + 1 if found[2] else 0


def _shortened(value: int, step: int, units: list[str]) -> str:
    """Only while that rounds away no more than about a tenth of the larger unit."""
    while value >= step and units[1:] and not 10 < value % step * 100 // step < 90:
        value, units = (value + step // 2) // step, units[1:]
    return f"{value}{units[0]}"
