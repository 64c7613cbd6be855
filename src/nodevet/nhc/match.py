"""NHC's match strings: `/regex/`, `{ranges}` or a glob, each of which a leading `!` negates."""

import functools
import re
from collections.abc import Callable

from nodevet.errors import BadInput

_BRACKET = re.compile(r"\[[!^]?\]?(?:\[:\w+:\]|[^\]])*\]")
RANGE = re.compile(r"([^.\[\]]+)\[([0-9]{1,18})-([0-9]{1,18})\]([^\[\]]*)")
_PLAIN = re.compile(r"(\^?)([\w /:=,@-]+|\([\w /:=,@|-]+\))(\$?)", re.ASCII)  # such as ^root: or (none|devpts)
_WORD_EDGES = {"<": r"\b", ">": r"\b", "`": r"\A", "'": r"\z"}
MAX_NEGATIONS = 8
Test = Callable[[str], bool]


def matches(text: str, pattern: str) -> bool:
    return compiled(pattern)(text)


@functools.lru_cache(maxsize=1024)
def compiled(pattern: str) -> Test:
    """The test for a match string. Raises `BadInput` for a pattern that makes no sense."""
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
    """The test for a POSIX extended regex. It takes linear time, since the text may be any user's command line."""
    if plain := _PLAIN.fullmatch(pattern):
        return _plain_words(bool(plain[1]), tuple(plain[2].strip("()").split("|")), bool(plain[3]))
    parts, at, unnegated, last = [], 0, pattern.replace("[!", "[x"), pattern.rfind("]")
    while at < len(pattern):
        char = pattern[at]
        if char == "[" and at < last and (found := _BRACKET.match(unnegated, at)):
            parts.append(pattern[at : found.end()].replace("\\", "\\\\"))
            at = found.end()
        elif char == "\\" and (escaped := pattern[at + 1 : at + 2]):
            is_same = escaped in "wWsSbB123456789"  # in RE2
            parts.append(char + escaped if is_same else _WORD_EDGES.get(escaped, _literal(escaped)))
            at += 2
        else:
            parts.append("{0" if pattern.startswith("{,", at) else char)
            at += 1
    return _compile_re2("".join(parts), pattern)


def _plain_words(at_start: bool, words: tuple[str, ...], at_end: bool) -> Test:
    """The test for a regex that only lists words, as most do. Loading RE2 would cost more than all the matching."""
    if at_start:
        return words.__contains__ if at_end else lambda text: text.startswith(words)
    return (lambda text: text.endswith(words)) if at_end else lambda text: any(map(text.__contains__, words))


@functools.lru_cache(maxsize=1024)
def glob(pattern: str) -> Test:
    """The test for a glob over the whole text, as in bash's `[[ == ]]`."""
    if not re.search(r"[?\[(\\]", pattern) and "*" not in (core := pattern.strip("*")):
        if pattern.startswith("*"):
            return (lambda text: core in text) if pattern.endswith("*") else lambda text: text.endswith(core)
        if pattern.endswith("*"):
            return lambda text: text.startswith(core)
        return pattern.__eq__
    if negated := re.fullmatch(r"([^(]*)!\(([^()]*)\)(.*)", pattern, re.DOTALL):
        if pattern.count("!(") > MAX_NEGATIONS:
            raise BadInput(f"{pattern[:200]!r} has more than {MAX_NEGATIONS} of !(...)")
        return functools.partial(_matches_negation, glob(negated[1]), glob(f"@({negated[2]})"), glob(negated[3]))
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
    return _compile_re2(rf"\A(?:{''.join(parts)})\z", pattern)


def _matches_negation(head: Test, unwanted: Test, tail: Test, text: str) -> bool:
    """Whether the text matches the glob `head!(unwanted)tail`, which RE2 can't express."""
    cuts = range(len(text) + 1)
    starts = [at for at in cuts if head(text[:at])]
    ends = [at for at in cuts if tail(text[at:])] if starts else []
    return any(not unwanted(text[start:end]) for end in ends for start in starts if start <= end)


def _ranges(items: str) -> Test:
    """The test for a list of names and ranges. As in NHC, a number has as many digits as its longer bound."""

    def fits(text: str, item: str) -> bool:
        if not (span := RANGE.fullmatch(item)):
            return text == item
        width, (low, high) = max(len(span[2]), len(span[3])), sorted((int(span[2]), int(span[3])))
        number = re.fullmatch(rf"{re.escape(span[1])}([0-9]{{{width}}}){re.escape(span[4])}", text)
        return bool(number and low <= int(number[1]) <= high)

    return lambda text: any(fits(text, item) for item in items.split(","))


def _literal(char: str) -> str:
    return char if char.isalnum() or not char.isascii() else f"\\x{ord(char):02x}"


def _compile_re2(source: str, pattern: str) -> Test:
    import re2  # many files have only plain words and simple globs

    options = re2.Options()
    options.log_errors = False
    options.dot_nl = True
    try:
        search = re2.compile(source.encode(errors="replace"), options).search
    except re2.error:
        raise BadInput(f"{pattern!r} is not a pattern that can be matched") from None
    return lambda text: bool(search(text.encode(errors="replace")))
