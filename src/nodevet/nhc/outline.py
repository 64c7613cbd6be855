"""What can be told of a line without running it: the commands in it, and the flags of the built-in ones."""

import re
import shlex
from dataclasses import dataclass

from nodevet.errors import BadInput
from nodevet.nhc.flags import LETTERS, MOUNTS, OFFENDERS, USERS, parse_flags

UNKNOWN = "\0"  # stands for a word that only bash can expand; no file holds it

_NESTED = r"\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)"
QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+\""""
_WORD = rf"""(?:{QUOTED}|\\.|[$=@!?*+]{_NESTED}|\$\{{[^{{}}]*+\}}|`[^`]*+`|[^\s;&|()<>'"])++"""
_TOKEN = re.compile(rf"(?P<comment>#.*)|\d?[<>]++&?\s*+(?:{_WORD})?|(?P<end>[;&|()])|(?P<word>{_WORD})", re.DOTALL)
_KEYWORDS = frozenset({"if", "then", "elif", "else", "while", "until", "do", "!", "{", "time"})

_ACTIONS = {
    **dict.fromkeys(MOUNTS, "reE"),
    **dict.fromkeys(OFFENDERS, "kKre"),
    "check_net_socket": "eE",
    "check_ps_service": "SrceskE",
}


@dataclass(frozen=True)
class ShellCommand:
    name: str
    args: tuple[str, ...]
    flags: tuple[tuple[str, str], ...] = ()  # of a built-in: letters and their values
    rest: tuple[str, ...] = ()
    error: str | None = None  # why its flags can't be read

    def values(self, letters: str) -> list[str]:
        return [value for letter, value in self.flags if letter in letters]

    def has(self, letters: str) -> bool:
        return bool(self.values(letters))

    @property
    def acts(self) -> bool:
        return (self.name in USERS and "kill" in self.rest) or self.has(_ACTIONS.get(self.name, ""))

    @property
    def folders(self) -> list[str]:
        """The mount points, if it is a mount check."""
        return [*self.values("fF"), *self.rest] if self.name in MOUNTS else []


def commands(code: str) -> list[ShellCommand]:
    """The commands in some shell code, roughly. Only advice rests on this: bash parses whatever runs."""
    found: list[list[str]] = [[]]
    for token in _TOKEN.finditer(code):
        if token["end"]:
            found.append([])
        elif token["word"] and (found[-1] or token["word"] not in _KEYWORDS):
            found[-1].append(_unquoted(token["word"]))
    return [_command(words[0], tuple(words[1:])) for words in found if words]


def uncommented(code: str) -> str:
    return code[: next((token.start() for token in _TOKEN.finditer(code) if token["comment"]), None)]


def settings(command: ShellCommand) -> dict[str, str]:
    """The variables that a command sets."""
    words = command.args if command.name in ("export", "declare", "readonly") else (command.name, *command.args)
    pairs = [re.match(r"([A-Za-z_]\w*)(?:\[.*?\])?\+?=(.*)", word, re.DOTALL) for word in words]
    return {pair[1]: pair[2] for pair in pairs if pair} if "=" in command.name or words is command.args else {}


def _unquoted(word: str) -> str:
    expands = re.search(r"\$[\w{(@*#?']|`", re.sub(r"""("(?:[^"\\]|\\.)*+")|\\.|'[^']+'""", r"\1", word))
    if expands or re.search(r"\{[^{}]*(?:,|\.\.)[^{}]*\}|^~|\(", re.sub(rf"{QUOTED}|\\.", "", word)):
        return (name[0] if (name := re.match(r"\w+(?:\[\w*\])?\+?=", word)) else "") + UNKNOWN
    try:
        return "".join(shlex.split(word))
    except ValueError:
        return UNKNOWN


def _command(name: str, args: tuple[str, ...]) -> ShellCommand:
    if name in MOUNTS and args and args[0].startswith("/"):
        return ShellCommand(name, args, tuple(pair for pair in zip("fsto", args, strict=False) if pair[1]))
    if name not in LETTERS:
        return ShellCommand(name, args, rest=args)
    try:
        flags, rest = parse_flags(name, args)
    except BadInput as error:
        return ShellCommand(name, args, error=str(error))
    return ShellCommand(name, args, tuple(flags), tuple(rest))
