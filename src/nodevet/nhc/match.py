"""NHC's match strings: `/regex/`, `{ranges}` or a glob, each of which a leading `!` negates."""

import functools
import re
from collections.abc import Callable

import re2

from nodevet.errors import BadInput

_QUIET = re2.Options()
_QUIET.log_errors, _QUIET.dot_nl = False, True
_BRACKET = re.compile(r"\[[!^]?\]?(?:\[:\w+:\]|[^\]])*\]")
RANGE = re.compile(r"([^.\[\]]+)\[([0-9]{1,18})-([0-9]{1,18})\]([^\[\]]*)")
_WORD_EDGES = {"<": r"\b", ">": r"\b", "`": r"\A", "'": r"\z"}
MAX_NEGATIONS = 8
Test = Callable[[str], bool]


def matches(text: str, pattern: str) -> bool:
    return compiled(pattern)(text)


@functools.lru_cache(maxsize=1024)
def compiled(pattern: str) -> Test:
    """Raises `BadInput` for a pattern that makes no sense."""
    if pattern.startswith("!"):
        plain = compiled(rest := pattern.lstrip("!"))
        return (lambda text: not plain(text)) if (len(pattern) - len(rest)) % 2 else plain
    if is_regex(pattern):
        return regex(pattern[1:-1])
    return _ranges(pattern[1:-1]) if is_range(pattern) else glob(pattern)


def is_regex(pattern: str) -> bool:
    return len(pattern) > 1 and pattern[0] == pattern[-1] == "/"


def is_range(pattern: str) -> bool:
    return pattern.startswith("{") and pattern.endswith("}")


@functools.lru_cache(maxsize=1024)
def regex(pattern: str) -> Test:
    """POSIX extended, as glibc reads it. It takes linear time: the text may be any user's command line."""
    parts, at, tame, last = [], 0, pattern.replace("[!", "[x"), pattern.rfind("]")
    while at < len(pattern):
        char = pattern[at]
        if char == "[" and at < last and (found := _BRACKET.match(tame, at)):
            parts.append(pattern[at : found.end()].replace("\\", "\\\\"))
            at = found.end()
        elif char == "\\" and (escaped := pattern[at + 1 : at + 2]):
            parts.append(
                char + escaped if escaped in "wWsSbB123456789" else _WORD_EDGES.get(escaped, _literal(escaped))
            )
            at += 2
        else:
            parts.append("{0" if pattern.startswith("{,", at) else char)
            at += 1
    return _test("".join(parts), pattern)


@functools.lru_cache(maxsize=1024)
def glob(pattern: str) -> Test:
    """Of the whole text, as in bash's `[[ == ]]`."""
    if not re.search(r"[?\[(\\]", pattern) and "*" not in (core := pattern.strip("*")):
        front, back = pattern.startswith("*"), pattern.endswith("*")
        if front or back:
            return lambda text: (
                core in text if front and back else text.endswith(core) if front else text.startswith(core)
            )
        return pattern.__eq__
    if negated := re.fullmatch(r"([^(]*)!\(([^()]*)\)(.*)", pattern, re.DOTALL):
        if pattern.count("!(") > MAX_NEGATIONS:
            raise BadInput(f"{pattern[:200]!r} has more than {MAX_NEGATIONS} of !(...)")
        return functools.partial(_around, glob(negated[1]), glob(f"@({negated[2]})"), glob(negated[3]))
    parts, closers, at, last = [], [], 0, pattern.rfind("]")
    while at < len(pattern):
        char, step = pattern[at], 1
        if char in "@?*+" and pattern[at + 1 : at + 2] == "(":
            part, step = "(?:", 2
            closers.append(")" + char.strip("@"))
        elif closers and char in "|)":
            part = closers.pop() if char == ")" else char
        elif char == "[" and at < last and (found := _BRACKET.match(pattern, at)):
            part, step = re.sub(r"^\[!", "[^", found[0]), len(found[0])
        elif char == "\\" and at + 1 < len(pattern):
            part, step = _literal(pattern[at + 1]), 2
        else:
            part = {"*": ".*", "?": "."}.get(char) or _literal(char)
        parts.append(part)
        at += step
    return _test(rf"\A(?:{''.join(parts)})\z", pattern)


def _around(head: Test, unwanted: Test, tail: Test, text: str) -> bool:
    """`head!(unwanted)tail`, which RE2 can't say."""
    cuts = range(len(text) + 1)
    starts = [at for at in cuts if head(text[:at])]
    ends = [at for at in cuts if tail(text[at:])] if starts else []
    return any(not unwanted(text[start:end]) for end in ends for start in starts if start <= end)


def _ranges(items: str) -> Test:
    """As in NHC, a number must have as many digits as the longer of its bounds."""

    def fits(text: str, item: str) -> bool:
        if not (span := RANGE.fullmatch(item)):
            return text == item
        width, (low, high) = max(len(span[2]), len(span[3])), sorted((int(span[2]), int(span[3])))
        number = re.fullmatch(rf"{re.escape(span[1])}([0-9]{{{width}}}){re.escape(span[4])}", text)
        return bool(number and low <= int(number[1]) <= high)

    return lambda text: any(fits(text, item) for item in items.split(","))


def _literal(char: str) -> str:
    return char if char.isalnum() or not char.isascii() else f"\\x{ord(char):02x}"


def _test(source: str, pattern: str) -> Test:
    try:
        search = re2.compile(source.encode(errors="replace"), _QUIET).search
    except re2.error:
        raise BadInput(f"{pattern!r} is not a pattern that can be matched") from None
    return lambda text: bool(search(text.encode(errors="replace")))
