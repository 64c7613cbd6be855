"""The `hq` command lines that start and stop a worker."""

import itertools
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nodevet.errors import BadInput


@dataclass(frozen=True)
class HqCommands:
    start: list[str]
    stop: list[str]  # lacks only the worker's id

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        """Reads the worker's options alone, or a whole `/path/hq worker start ...` as autoalloc gives."""
        modes, rest = _take("--output-mode", words)
        if set(modes) - {"json"}:
            raise BadInput("leave out --output-mode: the worker's id is read from its JSON")
        folders, _ = _take("--server-dir", rest)
        pairs = list(itertools.pairwise(rest))
        if ("worker", "start") in pairs:
            at = pairs.index(("worker", "start"))
            head, tail = rest[:at], rest[at + 2 :]
        elif rest and not rest[0].startswith("-"):
            raise BadInput(f"expected the worker's options or a whole `hq worker start ...`, not {' '.join(rest)!r}")
        else:
            head, tail = [], rest
        if not head or head[0].startswith("-"):
            head = ["hq", *head]
        if not shutil.which(head[0]):
            raise BadInput(f"cannot find the program {head[0]}; put it on the PATH, or write `/path/hq worker start`")
        server = ["--server-dir", folders[-1]] if folders else []
        return cls(
            # The flag, as tasks would inherit HQ_OUTPUT_MODE.
            start=[*head, "--output-mode", "json", "worker", "start", *tail],
            stop=[*_take("--server-dir", head)[1], *server, "worker", "stop"],
        )


def _take(option: str, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """An option's values, and the other words."""
    values, others, left = [], [], iter(words)
    for word in left:
        name, equals, value = word.partition("=")
        if name == option:
            values.append(value if equals else next(left, ""))
        else:
            others.append(word)
    return values, others
