"""The `hq` command lines that start and stop a worker, and the access file that a stop needs."""

import itertools
import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nodevet.errors import BadInput


@dataclass(frozen=True)
class HqCommands:
    start: list[str]
    stop: list[str]  # lacks only the worker's id
    info: list[str]  # likewise
    client_dir: Path  # where those two find their access file

    @classmethod
    def parse(cls, words: Sequence[str], client_dir: Path | None = None) -> Self:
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
        if client_dir:
            if "client" not in (find_access(client_dir) or {}):
                advice = "put there, as access.json, the --client-file of `hq server generate-access`"
                raise BadInput(f"--client-dir: {client_dir} has no readable access file for clients; {advice}")
            folders = [str(client_dir)]
        client = [*_take("--server-dir", head)[1], *(["--server-dir", folders[-1]] if folders else [])]
        default = os.environ.get("HQ_SERVER_DIR") or os.path.expanduser("~/.hq-server")
        return cls(
            # The flag, as tasks would inherit HQ_OUTPUT_MODE.
            start=[*head, "--output-mode", "json", "worker", "start", *tail],
            stop=[*client, "worker", "stop"],
            info=[*client, "--output-mode", "json", "worker", "info"],
            client_dir=Path(folders[-1] if folders else default),
        )


def find_access(folder: Path) -> dict[str, Any] | None:
    """The access file that `hq` would read in this server directory, or None if we can't read one."""
    try:
        current = folder / "hq-current"
        access = json.loads(((current if current.is_dir() else folder) / "access.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return access if isinstance(access, dict) and access.keys() & {"client", "worker"} else None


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
