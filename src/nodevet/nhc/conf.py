"""Reads `target || command` lines. Nothing here runs anything."""

import functools
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from nodevet.config import files
from nodevet.errors import BadInput

_QUOTED = r"""'[^']*'|"[^"$`\\]*\""""
_WORD = rf"""(?:[\w@%+=:,./*?!^\[\]-]|(?<=\S)#|{_QUOTED})+"""
_PLAIN = re.compile(rf"\s*+(?:(?>{_WORD})(?:\s++|$))++(?:#.*)?", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=", re.ASCII)
_ONLY_SETS = re.compile(r"""\s*((export|declare|readonly|unset)\s[^;&|]*|\w+\+?=("[^"]*"|[^\s;&|])*\s*)""")
# These two are compiled when first used, which `nodevet nhc` never does.
_SETS_UP = r"""(?x)
        (?: ^ | [;&|{()]\s* | \b(?:then|else|do)\s+ )
        (?: (?:[A-Za-z_]\w*(?:\[[^\]]*\])?\+?=[^\s;&|]*\s*)++ (?:$|[;&|#}])  # but not before a command
          | (?:export|declare|typeset|readonly|unset|source|\.|function|eval|cd|umask|read|mapfile|let)\s
          | nhc_common_ | \w+\s*\(\) )
        | check_cmd_output\s.*-O"""
_GROUPED = r"""'[^']*'|"[^"]*"|`[^`]*`|\$\{[^}]*\}|(?:\$|(?<==))\((?:[^()]|\([^()]*\))*\)"""


class ConfLine(NamedTuple):
    number: int
    target: str  # all of the line, if it has no `||`
    command: str  # empty if it has no `||`
    raw: str = ""  # as it is written, with its backslashes and blanks


def read(path: Path) -> str:
    """The text of one of NHC's files. Raises `OSError` or `BadInput`."""
    try:
        text = files.read_text(path, "surrogateescape")
    except UnicodeDecodeError:
        raise BadInput(f"{path}: is not valid UTF-16; save the file as UTF-8") from None
    if "\0" in text:
        raise BadInput(f"{path}: holds a NUL character, so it is not a text file")
    return text


def parse(text: str) -> list[ConfLine]:
    """The lines, but for comments and empty ones. As in NHC, one level of backslashes goes, and blanks collapse."""
    lines, number = [], 1
    for found in re.finditer(r"(?:[^\\\n]|\\.|\\\Z)*+\n?", text, re.DOTALL):
        raw = found[0].rstrip("\n")
        cooked = re.sub(r"\\(.?)", lambda escape: escape[1].strip("\n"), raw, flags=re.DOTALL).replace("\xa0", " ")
        target, bars, command = (part.strip() for part in re.sub(r"[ \t]+", " ", cooked).partition("||"))
        if target and not target.startswith("#") and (command or not bars):
            lines.append(ConfLine(number, target, command, raw))
        number += found[0].count("\n")
    return lines


@functools.lru_cache(maxsize=4096)  # the agent asks again at each round
def plain_words(command: str) -> tuple[str, ...] | None:
    """The command's words, if bash would do no more than remove their quotes."""
    if not _PLAIN.fullmatch(command):
        return None
    words = [word for word in re.findall(rf"(?>{_WORD})|#.*", command, re.DOTALL) if not word.startswith("#")]
    return tuple(shlex.split(word)[0] if "'" in word or '"' in word else word for word in words)


@functools.lru_cache(maxsize=4096)  # each line asks about all the lines that set up for it
def assignments(command: str) -> tuple[Mapping[str, str], bool] | None:
    """The values that a command sets and whether it exports them, if all it does is set plain text."""
    words = plain_words(command) or ()
    exports = words[:1] == ("export",)
    if not words[exports:] or not all(map(_ASSIGNMENT.match, words[exports:])) or command.lstrip()[0] in "'\"":
        return None
    return {word.partition("=")[0]: word.partition("=")[2] for word in words[exports:]}, exports


def is_check(command: str) -> bool:
    """Whether a line may test anything. One that only sets variables does not."""
    return bool(command) and not assignments(command) and not _ONLY_SETS.fullmatch(command)


def sets_up(command: str) -> bool:
    """Whether later lines may depend on what it leaves in the shell."""
    return bool(re.search(r"\$\{\w+:?=", command) or re.search(_SETS_UP, re.sub(_GROUPED, "x", command)))
