"""Regular expressions for log lines. RE2 takes linear time whatever a site writes."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, Self

import re2

from nodevet.config import suggest
from nodevet.errors import BadInput

Regex = Any  # re2 has no type annotations

_ADDRESS = r"[0-9a-fA-F]+:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?"
_DISKS = r"(?P<drive>(?:s|v|xv)d[a-z]+)|nvme\d+n\d+|mmcblk\d+|pmem\d+"
PIECES = {
    "address": rf"(?P<address>{_ADDRESS})",
    "device": rf"[\w-]+ (?P<address>{_ADDRESS}): ",
    "nvrm": r"NVRM: (?:GPU\d+ )?",
    "xid": rf"NVRM: (?:GPU\d+ )?Xid \((?:PCI:)?(?P<address>{_ADDRESS})[^)]*\): ",
    "sxid": rf"(?:nvidia-nvswitch\d*: )?SXid \(PCI:(?P<address>{_ADDRESS})\): ",
    "amdgpu": rf"(?:amdgpu (?P<address>{_ADDRESS}): |amdgpu: |\[drm)(?:amdgpu: |\[drm)?"
    r"(?:\] |:\S+(?: \[amdgpu\]\])? )?(?:\*ERROR\* )?(?:\{\d+\} ?)?",
    "mlx": rf"mlx[45]_core (?P<address>{_ADDRESS})(?: [\w.-]+)?: (?:\S+:\d+:\(pid \d+\): )?",
    "block": r"(?:(?:blk_update_request|print_req_error|end_request): )?",
    "disk": rf"(?P<disk>{_DISKS})",
    "volume": rf"(?P<volume>(?:{_DISKS}|md\d+|dm-\d+|bcache\d+)p?\d*)",
    "process": r"(?:\\x[0-9a-f]{2}|#[0-7]{3}|\xef\xbf\xbd|.){0,15}",  # 15 bytes, however a log spells them
    "frame": r"\s*(?:\[<[0-9a-f]+>\] )?",
    "offset": r"\+0x[0-9a-f]+/0x[0-9a-f]+",
}


class Patterns(tuple[str, ...]):
    """One pattern, or a list of which any may match."""

    @classmethod
    def parse(cls, value: object) -> Self:
        texts: list[Any] = value if isinstance(value, list) else [value]
        for text in texts:
            if not isinstance(text, str):
                raise BadInput("must be a pattern in quotes, or a list of them")
            try:
                matches_nothing = compiled(text).match(b"")
                prefilter([text])
            except re2.error as error:
                why = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
                raise BadInput(f"not an RE2 pattern: {why}") from None
            if matches_nothing:
                raise BadInput(f"{text!r} matches an empty line; give some of the message's text")
        return cls(texts)


def _options(*, many: bool = False) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.encoding = re2.Options.Encoding.LATIN1  # a log is bytes, and need not be UTF-8
    options.never_nl = options.never_capture = many
    return options


def expanded(pattern: str) -> str:
    """The pattern with each `%{piece}` written out."""
    text, *parts = pattern.split("%{")
    for part in parts:
        name, _, rest = part.partition("}")
        if name not in PIECES:
            raise BadInput(f"unknown piece %{{{name}}}; {suggest(name, PIECES)}")
        text += PIECES[name] + rest
    return text


@cache
def compiled(pattern: str) -> Regex:
    return re2.compile(expanded(pattern).encode(), _options())


def groups(match: Any) -> dict[str, str]:
    return {_text(name): _text(value[:128]) for name, value in match.groupdict().items() if value}


def group_names(pattern: str) -> set[str]:
    return set(map(_text, compiled(pattern).groupindex))


def _text(value: bytes | str) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")


def selector(patterns: Iterable[str]) -> Regex:
    """Compiles a set that tells in one pass which of the patterns match the start of a line."""
    found = re2.Set.MatchSet(_options(many=True))
    for pattern in patterns:
        found.Add(expanded(pattern).encode())
    found.Compile()
    return found


def prefilter(patterns: Iterable[str]) -> Regex:
    """Compiles a search for any of the patterns in raw lines, whatever comes before and after the message."""
    either = "|".join(f"(?:{_loosened(pattern)})" for pattern in dict.fromkeys(patterns))
    return re2.compile(either.encode(), _options(many=True))


def _loosened(pattern: str) -> str:
    """The pattern without anchors, names or a leading wildcard, which would multiply the search's states."""

    def loosen(token: re.Match[str]) -> str:
        return "(?:" if token[0][0] == "(" else "(?:)" if token[0] in ("^", "$", r"\A", r"\z") else token[0]

    pattern = expanded(re.sub(r"\A\^?(?:\.\*|\\s\*|%\{process\}|%\{frame\})\??", "", pattern))
    return re.sub(r"\\Q.*?\\E|\\[pP]\{.*?\}|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|\(\?P?<\w+>|[$^]", loosen, pattern)
